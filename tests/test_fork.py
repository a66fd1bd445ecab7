"""A script as a researcher takes it: edited in an empty folder, imported, exported; and the docs' fifth task."""

import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, TASKS, assert_same_run, load, metrics, python, read_json, skeleton_data, write_flow_pairs

import train_cls
import train_flow
import train_pose
import train_skeleton

# For each script a backbone, a loss term and a data set: (a piece of the script, what takes its place).
# "..." stands for that piece itself.
EDITS = {
    "skeleton": [
        ("self.blocks_name =", "blocks = nn.Sequential(nn.Conv2d(in_channels, c_out, 5))\n        ..."),
        (
            'return F.cross_entropy(logits.float(), batch["label"], label_smoothing=args.label_smoothing), {}',
            'mine = logits.square().mean()\n    return F.cross_entropy(logits, batch["label"]) + mine, {"mine": mine}',
        ),
        (
            'if path.lower().endswith(".npy"):',
            'if path.endswith(".npz"):\n        data = [{"keypoint": x, "label": y} for x, y in '
            "zip(*np.load(path).values())]\n    el...",
        ),
    ],
    "flow": [
        ("Encoder(128 if small else 256, instance_norm, small)", "nn.Conv2d(3, 32, 5, 8)"),
        ("LOSSES = {", '..."mine": lambda output, *_: output["flows"][-1].diff().abs().mean(), '),
        (
            '    "own": (list_own',
            '    "mine": (lambda root, part: [(f"{root}/a.png", f"{root}/b.png", f"{root}/ab.flo")], ["ab.flo"]),\n...',
        ),
    ],
    "cls": [
        (
            "    return AnyNet(**options)\n",
            '    if "mine" in options:\n        layers = nn.Conv2d(3, 8, 5), nn.AdaptiveAvgPool2d(1), nn.Flatten()\n'
            '        return nn.Sequential(*layers, nn.Linear(8, options["num_classes"]))\n...\n\n'
            'MODELS["mine"] = {"mine": True}\n',
        ),
        (
            "return torch.stack(losses).sum(), {}",
            'mine = logits.square().mean()\n    return torch.stack(losses).sum() + mine, {"mine": mine}',
        ),
        (
            "if cifar := find_cifar(args.data):",
            'if args.data.endswith(".npz"):\n        items = list(zip(*np.load(args.data).values()))\n'
            '        return ["a", "b"], items[:7], items[7:]\n    ...',
        ),
    ],
    "pose": [
        ("def neighbourhoods(", 'MODELS["mine"] = lambda: ({"mine": nn.Conv2d(3, 16, 5, 4, 2)}, 16)\n\n\n...'),
        ('        "wh_loss": (', '        "mine": (0.1, maps["hm"].square().mean()),\n...'),
        (
            '    if args.recipe == "demo" and not',
            '    if args.data == "mine.pkl":\n        source, (train, skeleton) = args.data, '
            "common.read_pickle(args.data)\n        train, val = train[:7], train[7:]\n"
            '    elif args.recipe == "demo" and not',
        ),
    ],
}


SECTIONS = {  # as docs/forking.md lists them
    "recipes": [],
    "data": ["load_data"],
    "model": ["read_architecture", "describe", "load_model"],
    "loss and metrics": ["compute_loss", "evaluate"],
    "prediction": ["infer", "predict"],
    "flags": ["parse_args"],
    "main": ["main"],
}


@pytest.mark.parametrize("task", TASKS)
def test_the_scripts_have_the_same_sections_and_names(task):
    _, *parts = re.split(r"^# -{20,} (.*)$", (ROOT / f"train_{task}.py").read_text(), flags=re.M)
    assert parts[::2] == list(SECTIONS)
    for text, names in zip(parts[1::2], SECTIONS.values(), strict=True):
        assert [name for name in re.findall(r"^def (\w+)", text, re.M) if name in names] == names


def own_data(task):
    """Flags that name data in a format which only the edited script reads."""
    if task == "flow":
        folder = write_flow_pairs(Path("mine"), [0])
        for old, new in {"0_img1.png": "a.png", "0_img2.png": "b.png", "0_flow.flo": "ab.flo"}.items():
            (folder / old).rename(folder / new)
        return ["--data", "mine", "--loss", "l1", "mine", "--crop_size", 32, 32]
    if task == "pose":
        Path("mine.pkl").write_bytes(pickle.dumps(train_pose.generate_figures(range(10))))
        return ["--data", "mine.pkl", "--model", "mine"]
    clips = [entry["keypoint"][:, :20] for entry in skeleton_data(10)["annotations"]]
    np.savez("mine.npz", clips if task == "skeleton" else np.zeros((10, 32, 32, 3), np.uint8), np.arange(10) % 2)
    return ["--data", "mine.npz"] + ["--model", "mine"] * (task == "cls")


@pytest.mark.parametrize("task", TASKS)
def test_a_backbone_a_loss_and_a_data_set_each_go_in_one_place(task):
    text = (ROOT / f"train_{task}.py").read_text()
    for piece, new in EDITS[task]:
        assert text.count(piece) == 1
        text = text.replace(piece, new.replace("...", piece))
    Path("train.py").write_text(text)
    shutil.copy(ROOT / "common.py", ".")
    python("train.py", "-n", "demo", *own_data(task), "--total_iter", 2, "--work_dir", "run")
    assert any(value.shape[2:] == (5, 5) for value in load("run/latest.pth")["state_dict"].values())
    assert metrics(Path("run"))[0]["mine"] > 0


def test_the_fifth_task_learns_and_resumes_exactly_on_two_processes():
    text = re.findall(r"```python\n(.*?)```", (ROOT / "docs/forking.md").read_text(), re.S)[0]
    assert text.count("\n") < 80
    Path("train_seg.py").write_text(text)
    shutil.copy(ROOT / "common.py", ".")
    flags = ["train_seg.py", "--nprocs", 2, "--seed", 0, "--total_iter", 60, "--eval_steps", 25, "--work_dir"]
    python(*flags, "whole")
    assert read_json(Path("whole/test.json"))["val"]["pixel_accuracy"] > 85  # the background alone is 79
    shutil.copytree("whole", "resumed", ignore=shutil.ignore_patterns("latest.pth", "test.json"))
    assert "resuming from step 50" in python(*flags, "resumed")
    assert_same_run(Path("resumed"), Path("whole"))
    assert "error: train_seg.py has no --predict" in python(
        "train_seg.py", "--work_dir", "whole", "--predict", "a", ok=False
    )
    assert_same_run(Path("resumed"), Path("whole"))


IMPORTS = """
import os, signal, sys, cv2, numpy, torch
def state():
    return dict(os.environ), torch.get_num_threads(), cv2.getNumThreads(), torch.get_rng_state().tolist(), os.listdir()
sys.modules["fcntl"] = sys.modules["resource"] = None  # as on Windows
del signal.SIGUSR1
before = state()
import train_cls, train_flow, train_pose, train_skeleton
assert state() == before and not {"yaml", "matplotlib", "tensorboard", "huggingface_hub"} & set(sys.modules)
"""


def test_importing_has_no_side_effects():
    assert python("-c", IMPORTS, env={"PYTHONPATH": str(ROOT)}) == ""


def every_model():
    few = dict(num_stages=3, inflate_stages=[3], down_stages=[3])
    for name, options in train_skeleton.MODELS.items():
        yield pytest.param(train_skeleton.Recognizer, options | few, [(2, 2, 8, 25, 3)], {}, id=name)
    for name, options in (train_flow.MODELS | {"quick": train_flow.QUICK["network"] | {"small": True}}).items():
        yield pytest.param(train_flow.RAFT, options, [(1, 3, 60, 68)] * 2, {"iters": 2}, id=name)
    for name in ("resnet18", "regnety_200mf", "efficientnet_b0"):
        yield pytest.param(train_cls.AnyNet, train_cls.MODELS[name], [(2, 3, 32, 32)], {}, id=name)
    for name in ("res_18", "resdcn_18", "dla_34"):
        yield pytest.param(train_pose.CenterNet, {"arch": name}, [(2, 3, 64, 64)], {}, id=name)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options", "shapes", "more"), list(every_model()))
def test_models_export_and_compile_without_a_graph_break(kind, options, shapes, more):
    model, inputs = kind(**options).eval(), tuple(map(torch.rand, shapes))
    exported, others = torch.export.export(model, inputs, more).module(), tuple(map(torch.rand, shapes))
    torch.testing.assert_close(exported(*others, **more), model(*others, **more))
    if kind is train_pose.CenterNet:
        more = {"only_at": (torch.tensor([[0], [7]]), torch.tensor([[3, 5], [255, 9]]))}
    torch._dynamo.reset()
    compiled = torch.compile(model.train(), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*inputs, **more), model(*inputs, **more))
