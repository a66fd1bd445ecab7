"""A script as a researcher takes it: copied into an empty folder, imported, exported; and the docs' fifth task."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT, assert_same_run, python, read_json, refused

import common
import train_cls
import train_flow
import train_pose
import train_skeleton


@pytest.mark.parametrize(
    ("task", "flags", "needed"),
    [
        ("skeleton", ["config.py"], "compat/pyskl.py"),
        ("cls", ["--cfg", "config.yaml"], "compat/pycls.py"),
        ("flow", ["--checkpoint", "raft_large", "--test"], "compat/TASK_weights.py"),
    ],
)
def test_a_copy_of_two_files_says_which_third_one_it_needs(task, flags, needed, monkeypatch, capsys):
    monkeypatch.setattr(common, "HERE", Path.cwd())
    Path("config.py").touch()
    Path("config.yaml").touch()
    assert needed in refused(capsys, task, *flags)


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
