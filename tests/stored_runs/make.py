"""Stores runs made by a release's own code: python tests/stored_runs/make.py CHECKOUT_OF_THE_RELEASE NEW_FOLDER

TASK.zip holds generated data and a run that SIGTERM stopped halfway; TASK.npz, a seeded sample of the weights on which
the release finishes it. answers.json has each run's flags, and what the release scores and predicts from halfway;
interface.json, its flags and public names. They show what users have on disk, so never remake them to pass a test.
"""

import argparse
import contextlib
import importlib
import inspect
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import zipfile
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import torch

SHARED = "--seed 1 --batch_size 4 --total_iter 10 --eval_steps 4 --test_batch_size 2 --amp off --device cpu --workers 0"
COMMANDS = {  # none has a given split, but for the events
    "skeleton": '-n small --data clips.pkl --clip_len 8 --warmup 2 --backbone {"base_channels":12,"num_stages":2}',
    "flow": '-n small --data pairs --crop_size 32 32 --iters 2 --lr 2e-4 --network {"levels":2,"thin":8}',
    "cls": '-n small --data photos --warmup 2 --ema 0.5 --network {"depths":[1,1],"widths":[8,16],"strides":[1,2]}',
    "pose": "-n small --data people --input_res 64 --lr 2e-4 --sigmas 1 --metric loss "
    '--network {"stages":2,"width":8,"up_width":8,"head_conv":8}',
    "events": "-n small --data pairs --crop_size 32 32 --lr 2e-4",
    "faces": "-n demo --data faces.json --model narrow --head_conv 8 --input_res 64 --lr 2e-4 --iou 0.01",
}
NARROW = [4, 4, 4, 4, 4, 8, 8, 8]  # a fork's row in the faces' MODELS: a run of the smallest stock one takes 6 MB


def script(task):
    return importlib.import_module(f"projects.train_{task}" if task in ("events", "faces") else f"train_{task}")


def sample_weights(path):
    """Up to 128 values of each weight and buffer in a checkpoint, those of an EMA too."""
    checkpoint = torch.load(path, weights_only=True)
    tensors = dict(checkpoint["state_dict"])
    for module, state in checkpoint["modules"].items():
        tensors |= {f"{module}/{name}": value for name, value in state.items()}

    # RandomState, because its stream is the same in every release of numpy
    places = {name: np.random.RandomState(0).permutation(value.numel())[:128] for name, value in tensors.items()}
    return {name: value.flatten().numpy()[places[name]] for name, value in tensors.items()}


def score(task, data, checkpoint="run/latest.pth"):
    """What --test reports, and the mean of each input that it was given, which tells the samples apart."""
    import common

    inputs = []

    def eval_batches(run, *args, real=common.Run.eval_batches, **options):
        for batch in real(run, *args, **options):
            largest = max(filter(torch.is_tensor, batch.values()), key=torch.numel)
            inputs.extend(largest.flatten(1).double().mean(1).tolist())
            yield batch

    with mock.patch.object(common.Run, "eval_batches", eval_batches), tempfile.TemporaryDirectory() as folder:
        script(task).main(f"--test --checkpoint {checkpoint} --data {data} --work_dir {folder} --device cpu".split())
        return {"test": json.loads(Path(folder, "test.json").read_text()), "inputs": sorted(inputs)}


def predict(task):
    """Some numbers of the Predictor's answer to noise."""
    rng = np.random.RandomState(0)
    first, second = rng.randint(256, size=(2, 10, 12, 3), dtype=np.uint8).repeat(4, 1).repeat(4, 2)
    settings = {"vis_thresh": 0} if task in ("pose", "faces") else {}
    predictor = script(task).Predictor("run/latest.pth", "cpu", **settings)

    if task == "flow":
        return predictor(first, second)[::16, ::16].flatten().tolist()
    if task == "events":
        events = np.c_[rng.randint(40, size=(900, 2)), np.linspace(0, 1, 900), rng.randint(2, size=900)]
        return predictor(first, events)[::16, ::16].flatten().tolist()
    if task == "cls":
        return [[row["name"], row["score"]] for row in predictor(first)]
    if task == "skeleton":
        clip = script(task).common.read_pickle("clips.pkl")["annotations"][0]
        return [[row["name"], row["score"]] for row in predictor(clip)]
    best = predictor(first)[0]
    return [best["score"], *best["bbox"], *best["keypoints"]]


def write_data(task):
    """With the helpers of the release's own tests."""
    import support
    import test_faces_data
    import test_video

    if task == "skeleton":
        for number in range(15):
            name = ["up", "aside", "none"][number % 3]
            test_video.film(f"videos/{name}/{number}.avi", [(10 + 6 * number, [(number / 20 - 0.3, name)])], 2)
        with mock.patch.object(test_video.tracking, "load_pose_model", lambda source: test_video.Dots()):
            test_video.video_to_clips.main(["videos", "clips.pkl"])
        shutil.rmtree("videos")
        shutil.rmtree("clips.pkl.poses")
    elif task == "flow":
        support.write_flow_pairs(Path("pairs"), range(10))
    elif task == "events":
        support.write_flow_pairs(Path("pairs/train"), range(8))
        support.write_flow_pairs(Path("pairs/val"), range(8, 10))
    elif task == "cls":
        support.write_class_folders(Path("photos"), range(18))
    elif task == "pose":
        support.write_coco(Path("people"), "labelled", range(15))
    else:
        records = script("faces").generate_faces(range(15))
        Path("faces.json").write_text(test_faces_data.as_text("port", records))
        for record in records:
            script("faces").common.write_image(Path(test_faces_data.name_of(record)), record["pixels"])


def store(task, target):
    import common

    def update(run, *args, real=common.Run.update, **terms):
        if run.step == 4:
            signal.raise_signal(signal.SIGTERM)
        return real(run, *args, **terms)

    write_data(task)
    flags = f"{SHARED} {COMMANDS[task]} --work_dir run".split()
    sys.argv = [f"train_{task}.py", *flags]  # for config.json
    with mock.patch.object(common.Run, "update", update), contextlib.suppress(SystemExit):
        script(task).main(flags)
    answers = {"flags": flags, "predicted": predict(task)} | score(task, flags[flags.index("--data") + 1])

    with zipfile.ZipFile(target / f"{task}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        kept = ["run/latest.pth", "run/metrics.jsonl", "run/config.json", "run/train.log"]  # best.pth would double it
        for path in [*sorted(path for path in Path().rglob("*.*") if path.parts[0] != "run"), *kept]:
            archive.write(path)

    script(task).main(flags)
    np.savez_compressed(target / f"{task}.npz", **sample_weights("run/latest.pth"))
    return answers


def parser_of(module):
    """The parser that a program's main builds."""
    built = []

    def stop(parser, *args, **options):
        built.append(parser)
        sys.exit()

    parsing = mock.patch.multiple(argparse.ArgumentParser, parse_known_args=stop, parse_intermixed_args=stop)
    with parsing, contextlib.suppress(SystemExit):
        module.main([])
    return built[0]


def flags_of(module):
    """Each flag with each of its choices, or with 1; and for a script, the values that this gives."""
    parser = parser_of(module)
    if not hasattr(module, "RECIPES"):
        return dict.fromkeys(parser._option_string_actions)

    commands = [["--model", name] for name in module.MODELS]
    for action in parser._actions:
        count = action.nargs if isinstance(action.nargs, int) else 1
        if not action.dest.startswith("help") and action.dest != "model":
            commands += [[flag, *[value] * count] for flag in action.option_strings for value in action.choices or [1]]
    typed = {}
    for command in (" ".join(map(str, words)) for words in commands):
        with contextlib.suppress(module.common.UserError):  # 1 is not a value of this flag
            typed[command] = {name: value for name, value in parser.typed(command.split()).items() if value is not None}
    return typed


def public_names(guide):
    """The arguments of what the table "What is public" names, as `name` or `name=default`."""
    import common

    names = re.findall(r"`(\w+)", guide.partition("## What is public")[2].partition("\n## ")[0])
    names += ["__init__", "Recognizer", "RAFT", "AnyNet", "CenterNet"]
    owners = {"common": common, "common.Run": common.Run, "common.Parser": common.Parser}
    owners |= {script(task).__name__: script(task) for task in COMMANDS}
    return {
        f"{owner}.{name}": arguments(value)
        for owner in owners
        for name, value in vars(owners[owner]).items()
        if name in names and callable(value) and owner.startswith(value.__module__) and name != "UserError"
    }


def arguments(function):
    return [str(each.replace(annotation=each.empty)) for each in inspect.signature(function).parameters.values()]


def write_rows(path, table):
    rows = ",\n".join(f'"{name}": {json.dumps(row)}' for name, row in table.items())
    path.write_text(f"{{\n{rows}\n}}\n")


def main(release, target):
    torch.set_num_threads(1)
    cv2.setUseOptimized(False)  # or the augmented pixels would depend on the CPU
    sys.path[:0] = [str(release), str(release / "tests")]

    target.mkdir()
    answers = {}
    for task in COMMANDS:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            with mock.patch.dict(script("faces").MODELS, narrow=NARROW):
                answers[task] = store(task, target)
            os.chdir(target)
    write_rows(target / "answers.json", answers)

    programs = [script(task).__name__ for task in COMMANDS]
    programs += [f"tools.{path.stem}" for path in sorted(release.glob("tools/*.py")) if "def main" in path.read_text()]
    flags = {name: flags_of(importlib.import_module(name)) for name in programs}
    write_rows(target / "interface.json", flags | {"public": public_names((release / "docs/forking.md").read_text())})


if __name__ == "__main__":
    main(*(Path(name).resolve() for name in sys.argv[1:]))
