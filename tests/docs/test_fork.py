"""A script as a researcher takes it: copied into an empty folder, imported, exported; and the docs' fifth task."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support import (
    ROOT,
    TASKS,
    assert_same_run,
    call,
    in_standard_layout,
    load,
    python,
    read_json,
    refused,
    save_pickle,
    skeleton_data,
)

import common
import train_cls
import train_flow
import train_pose
import train_skeleton

IN_THE_FORK = """
import contextlib, importlib, io, json, sys
import common, numpy as np

task, commands = sys.argv[1], json.loads(sys.argv[2])
script = importlib.import_module(f"train_{task}")
endings = {}
for name, flags in commands.items():
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        try:
            script.main([str(flag) for flag in flags])
        except SystemExit as stop:
            endings[name] = [stop.code, errors.getvalue()]

picture = np.full((40, 48, 3), 99, np.uint8)
if task == "skeleton":
    inputs = [common.read_pickle(commands["train"][commands["train"].index("--data") + 1])["annotations"][0]]
else:
    inputs = [picture] * (2 if task == "flow" else 1)
settings = {"vis_thresh": 0} if task == "pose" else {}
assert len(script.Predictor("run/best.pth", "cpu", **settings)(*inputs))
json.dump(endings, open("endings.json", "w"))
"""


def beyond_two_files(task, tiny):
    """Flags that need a folder, with its name."""
    torch.save({"weight": torch.zeros(1)}, "theirs.pth")
    data = Path(tiny[task][tiny[task].index("--data") + 1])
    other_layout = {
        "skeleton": save_pickle(Path("unsplit.pkl"), {"annotations": skeleton_data()["annotations"]}),
        "cls": data / "train",
    }
    needs = {
        "prediction": ["--checkpoint", "run/best.pth", "--predict", data],
        "compat": ["--checkpoint", "theirs.pth", "--test"],
        "readers": ["-n", "demo", "--data", other_layout.get(task, data)],
    }
    return {folder: [*flags, "--work_dir", f"needs_{folder}"] for folder, flags in needs.items()}


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_a_copy_of_two_files_does_the_standard_things_and_names_the_folder_for_others(task, tiny):
    for name in ("common.py", f"train_{task}.py"):
        shutil.copy(ROOT / name, ".")
    flags = in_standard_layout(task, tiny)
    needs = beyond_two_files(task, tiny)
    commands = {
        "demo": ["--total_iter", 1, "--batch_size", 2, "--work_dir", "demo"],
        "train": [*flags, "--total_iter", 4, "--work_dir", "run"],
        "resume": ["--resume", "--total_iter", 6, "--work_dir", "run"],
        "test": ["--test", "--checkpoint", "run/latest.pth", "--work_dir", "tested"],
        "tune": [*flags[flags.index("--seed") :], "--total_iter", 1, "--checkpoint", "run/best.pth", "--name", "tuned"],
    }
    output = python("-c", IN_THE_FORK, task, json.dumps(commands | needs, default=str))

    endings = read_json(Path("endings.json"))
    assert endings.keys() == needs.keys(), endings
    for folder, (code, error) in endings.items():
        assert code and error.count("\n") == 1 and f"{folder}/" in error

    assert Path("demo/preview.png").exists() and "resuming from step 4" in output
    assert load("work_dirs/tuned/latest.pth")["step"] == 1
    trained, tested = (list(read_json(Path(name, "test.json")).values())[-1] for name in ("run", "tested"))
    figures = {name: value for name, value in tested.items() if isinstance(value, int | float)}
    assert figures["samples"] == 7 and figures == {name: trained[name] for name in figures}

    # With its folders, the script trains the same weights.
    call(task, *flags, "--total_iter", 4, "--work_dir", "clone")
    call(task, "--resume", "--total_iter", 6, "--work_dir", "clone")
    torch.testing.assert_close(*(load(f"{name}/latest.pth")["state_dict"] for name in ("run", "clone")), rtol=0, atol=0)


@pytest.mark.parametrize(("task", "flags"), [("skeleton", ["config.py"]), ("cls", ["--cfg", "config.yaml"])])
def test_a_copy_of_two_files_names_the_folder_for_a_config(task, flags, monkeypatch, capsys):
    monkeypatch.setattr(common, "HERE", Path.cwd())
    monkeypatch.setitem(sys.modules, "compat", None)
    Path(flags[-1]).touch()
    assert "compat/" in refused(capsys, task, *flags)


@pytest.mark.parametrize("flags", [["--theirs", "1"], ["--model", "theirs"]])
def test_a_copy_of_two_files_names_the_folder_that_may_know_a_name(flags, monkeypatch):
    parser = common.Parser("seg", "", {})
    with pytest.raises(common.UserError) as in_a_clone:
        parser.typed(flags)
    monkeypatch.setattr(common, "HERE", Path.cwd())
    with pytest.raises(common.UserError, match="theirs.*compat/"):
        parser.typed(flags)
    assert "compat/" not in str(in_a_clone.value)


def test_a_checkpoint_names_a_model_and_never_a_path():
    Path("evil.py").write_text("open('sprung', 'w')")
    for name in ("evil", "evil.py", str(Path("evil").resolve()), "../../common"):
        with pytest.raises(common.UserError, match="is not here"):
            common.import_model("skeleton", name)
    assert not Path("sprung").exists()


def test_a_file_in_models_is_listed_without_being_run(monkeypatch):
    monkeypatch.setattr(common, "HERE", Path.cwd())
    common.write_file(Path("models/seg/unet.py"), b"raise ImportError")
    common.write_file(Path("models/seg/vit.py"), b'NAMES = ("vit_s", "vit_b")\nraise ImportError')
    parser = common.Parser("seg", "", {})
    assert "unet, vit_s, vit_b" in " ".join(parser.format_help().split())
    assert parser.typed(["--model", "ViT-B"]) == {"model": "vit_b"}

    Path("unet.py").touch()
    with pytest.raises(common.UserError, match="unet is taken"):
        parser.typed(["--model", "unet.py"])


@pytest.mark.slow
def test_the_fifth_task_learns_and_resumes_exactly_on_two_processes():
    (text,) = re.findall(r'```python\n("""Segmentation.*?)```', (ROOT / "docs/forking.md").read_text(), re.S)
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
import os, signal, sys, cv2, filelock, numpy, torch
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
    for name in ("stgcn", "stgcn++", "ctrgcn"):
        options = train_skeleton.MODELS[name]
        yield pytest.param(train_skeleton.Recognizer, options | few, [(2, 2, 8, 25, 3)], {}, id=name)
    for name, options in (
        train_flow.MODELS | {"quick_raft": {"small": True, "levels": 2, "thin": 2, "relative": True}}
    ).items():
        yield pytest.param(train_flow.build_model, {"options": options}, [(1, 3, 60, 68)] * 2, {"iters": 2}, id=name)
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
