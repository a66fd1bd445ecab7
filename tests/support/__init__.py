"""Tiny data sets, and ways to run the scripts on them."""

import contextlib
import importlib
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest
import torch
from golden.fill import fill

ROOT = Path(__file__).resolve().parents[2]
GOLDEN = ROOT / "tests/golden"
TASKS = ["skeleton", "flow", "cls", "pose"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def real_data(name):
    if not (path := Path(os.environ.get("TEST_DATA", "no-test-data"), name)).exists():
        pytest.skip(f"needs {name} under TEST_DATA")
    return path


def with_golden_weights(model, golden):
    """Also checks that the state dict has the original's names and shapes."""
    shapes = {name: ",".join(map(str, value.shape)) for name, value in model.state_dict().items()}
    assert shapes == dict(zip(golden["keys"], golden["shapes"], strict=True))
    model.load_state_dict(fill(model.state_dict(), float(golden["gain"])))
    return model.eval()


def assert_same_gradients(model, fast, plain, tolerance=1e-4):
    parameters = [p for p in model.parameters() if p.requires_grad]
    found, expected = (torch.autograd.grad(loss, parameters, allow_unused=True) for loss in (fast, plain))
    torch.testing.assert_close(fast, plain, rtol=tolerance, atol=tolerance)
    scale = max(g.abs().max() for g in expected if g is not None)
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * float(scale))


# ---- data


def save_pickle(path, value):
    path.write_bytes(pickle.dumps(value))
    return path


def skeleton_data(count=27):
    import train_skeleton

    entries = train_skeleton.generate_annotations(count)["annotations"]
    annotations = [entry | {"label": entry["label"] % 3} for entry in entries]
    ids = [entry["frame_dir"] for entry in annotations]
    return {"annotations": annotations, "split": {"train": ids[:-7], "val": ids[-7:]}}


def write_flow_pairs(folder, numbers, size=(40, 48)):
    import train_flow

    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        sample = train_flow.GeneratedPairs(range(1000), size)[number]
        for i, frame in enumerate(sample["frames"], 1):
            cv2.imwrite(str(folder / f"{number}_img{i}.png"), frame)
        cv2.writeOpticalFlow(str(folder / f"{number}_flow.flo"), sample["flow"])
    return folder


def write_class_folders(folder, numbers, names=("cat", "dog", "eel")):
    import train_cls

    for number, (image, label) in zip(numbers, train_cls.generate_shapes(numbers), strict=True):
        (folder / names[label % len(names)]).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(folder / names[label % len(names)] / f"{number}.png"), image)
    return folder


def write_coco(folder, split, numbers):
    import train_pose

    records, skeleton = train_pose.generate_figures(numbers)
    category = {"id": 1, "keypoints": skeleton["names"], "skeleton": (np.array(skeleton["edges"]) + 1).tolist()}
    coco = {"images": [], "annotations": [], "categories": [category]}
    (folder / split).mkdir(parents=True)
    for record in records:
        cv2.imwrite(str(folder / split / f"{record['id']}.png"), record["pixels"])
        coco["images"].append(dict(id=record["id"], file_name=f"{record['id']}.png", height=96, width=96))
        for joints, box in zip(record["joints"], record["boxes"], strict=True):
            known = dict(id=len(coco["annotations"]) + 1, image_id=record["id"], category_id=1, iscrowd=0)
            sizes = dict(bbox=box.tolist(), area=box[2] * box[3], num_keypoints=7)
            coco["annotations"].append(known | sizes | {"keypoints": joints.flatten().tolist()})
    (folder / f"{split}.json").write_text(json.dumps(coco))
    return coco


def write_video(path, frames):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"MJPG"), 10, frames[0].shape[1::-1])
    for frame in frames:
        writer.write(frame)
    writer.release()
    return path


class TinySets(dict):
    """For each task, the flags of a run of 10 steps, 3 or 4 an epoch: 20 samples to train on and 7 to score."""

    def __init__(self, root):
        self.root = root

    def __missing__(self, task):
        write = {"flow": write_flow_pairs, "cls": write_class_folders}.get(task)
        data = self.root / {"skeleton": "clips.pkl", "flow": "pairs", "cls": "photos", "pose": "people"}[task]
        for split, numbers in {"train": range(20), "val": range(20, 27)}.items():
            if write:
                write(data / split, numbers)
            elif task == "pose":
                write_coco(data, split, numbers)
        if task == "skeleton":
            save_pickle(data, skeleton_data())

        own = {
            "skeleton": "--clip_len 8",
            "flow": "--crop_size 32 32 --iters 2 --add_noise",
            "cls": "--im_size 16 --mixup 0.2 --ema_alpha 0.1 --ema_period 1 --precise_bn 12",
            "pose": "--input_res 64 --rotate 20",
        }
        shared = "-n demo --seed 1 --batch_size 6 --total_iter 10 --eval_steps 4 --warmup 2 --test_batch_size 2"
        self[task] = [*shared.split(), "--data", str(data), *own[task].split()]
        return self[task]


def in_standard_layout(task, tiny):
    """The tiny run's flags, with its data in the form that a script reads without the folder readers/."""
    flags = list(tiny[task])
    data = Path(flags[flags.index("--data") + 1])
    if task == "cls":  # pycls's average is compat/'s
        first = flags.index("--ema_alpha")
        flags[first : first + 4] = ["--ema", "0.9"]
    if task == "pose":
        return [*flags, "--train_json", str(data / "train.json"), "--val_json", str(data / "val.json")]
    if task == "flow":
        Path("chairs/data").mkdir(parents=True)
        Path("chairs/FlyingChairs_train_val.txt").write_text("1\n" * 20 + "2\n" * 7)
        for path in data.glob("*/*"):
            number, part = path.stem.split("_")
            name = f"chairs/data/{int(number) + 1:05d}_{part}"
            if part == "flow":
                Path(f"{name}.flo").write_bytes(path.read_bytes())
            else:
                cv2.imwrite(f"{name}.ppm", cv2.imread(str(path)))
        flags[flags.index("--data") + 1] = "chairs"
    return flags


def model_flags(model):
    """--model, with what it needs on the tiny data. At its own width, a checkpoint of the hourglass takes 2.3 GB."""
    needs = {"hourglass": ["--input_res", 128, "--network", '{"width": 16, "head_conv": 16}']}
    needs["dinov2"] = ["--im_size", 28]
    return ["--model", model, *needs.get(model, [])]


# ---- running


def call(task, *flags):
    """Run a script in this process."""
    name = {"toy": "toy", "events": "projects.train_events", "faces": "projects.train_faces"}.get(task, f"train_{task}")
    importlib.import_module(name).main([str(flag) for flag in flags])


def stopped_at(step, *flags):
    """Run toy.py in this process, with a SIGTERM in that step."""
    with mock.patch.dict(os.environ, TOY_STOP=str(step)), pytest.raises(SystemExit, match="143"):
        call("toy", *flags)


def refused(capsys, task, *flags):
    """The one line with which a script refuses these flags."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        call(task, *flags)
    lines = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("warning")]
    assert stop.value.code and len(lines) == 1 and lines[0].startswith("error: "), lines
    return lines[0]


def script(task, faulty=False):
    return [str(ROOT / "tests/support/faults.py"), task] if faulty else [str(ROOT / f"train_{task}.py")]


@contextlib.contextmanager
def started(*words, env=None, **options):
    """A process in a session of its own, which is killed with all its children at the end."""
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | (env or {})
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True)
    with subprocess.Popen([str(word) for word in words], env=env, **pipes | options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finish(process, ok=True, timeout=240):
    """Its output. That ends only when all its children have gone too, for they hold the pipe."""
    output = process.communicate(timeout=timeout)[0]
    assert (process.returncode == 0) == ok, output
    return output


def launch(*words, ok=True, timeout=240, **options):
    with started(*words, **options) as process:
        return finish(process, ok, timeout)


def python(*words, **options):
    return launch(sys.executable, *words, **options)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


# ---- results


def load(path):
    return torch.load(path, weights_only=True)


def read_json(path):
    return json.loads(path.read_text())


def metrics(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{name: value for name, value in row.items() if name not in ("samples_per_s", "data_wait")} for row in rows]


def assert_same_run(one, other):
    """Bit for bit."""
    for name in ("latest.pth", "best.pth"):
        a, b = load(one / name), load(other / name)
        assert a["step"] == b["step"]
        torch.testing.assert_close([a["state_dict"], a["modules"]], [b["state_dict"], b["modules"]], rtol=0, atol=0)
    assert metrics(one) == metrics(other)
    assert read_json(one / "test.json") == read_json(other / "test.json")
