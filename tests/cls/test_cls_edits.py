"""A usual research edit, made in a copy of train_cls.py: distilling from a teacher with another input size."""

import importlib.util
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT, assert_same_run, load

import train_cls

BEFORE_THE_LOOP = "        optimizer = build_optimizer(run, model)\n"
TEACHER = """\
        teacher = load_model("teacher.pth").to(run.device).requires_grad_(False)
        train_set.style = at_size(spec["style"], max(spec["style"]["crop"], teacher.style["crop"]))
"""
IN_THE_LOOP = """\
                images, targets = mix(images, batch["label"], args.mixup, args.cutmix)
"""
SOFT_LABELS = """\
                taught = teacher(to_input(run, batch["image"], teacher.style)).softmax(1)
                labels = (taught + F.one_hot(batch["label"], taught.shape[1])) / 2
                images, targets = mix(images, labels, args.mixup, args.cutmix)
"""


@pytest.fixture
def fork():
    text = (ROOT / "train_cls.py").read_text()
    assert text.count(BEFORE_THE_LOOP) == text.count(IN_THE_LOOP) == 1
    Path("fork.py").write_text(
        text.replace(BEFORE_THE_LOOP, TEACHER + BEFORE_THE_LOOP).replace(IN_THE_LOOP, SOFT_LABELS)
    )
    spec = importlib.util.spec_from_file_location("fork", "fork.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize("size", [12, 24])  # the teacher's is 16
def test_distilling_from_a_teacher_with_another_input_size(size, fork, tiny, finished):
    shutil.copy(finished("cls") / "latest.pth", "teacher.pth")
    flags = [*tiny["cls"], "--im_size", str(size), "--schedule", "step", "--eval_steps", "1", "--ema_alpha", "0"]
    seen = set()

    def record(module, inputs):
        if isinstance(module, fork.AnyNet) and torch.is_grad_enabled():
            seen.add((module.head.fc.weight.requires_grad, module.training, inputs[0].shape[-1]))

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        fork.main([*flags, "--total_iter", "2", "--work_dir", "whole"])
    assert seen == {(True, True, size), (False, False, 16)}  # the student, and the teacher

    for steps in "12":
        fork.main([*flags, "--total_iter", steps, "--work_dir", "resumed"])
    assert_same_run(Path("resumed"), Path("whole"))

    train_cls.main([*flags, "--total_iter", "2", "--work_dir", "stock"])
    taught, stock = train_cls.load_model("whole/latest.pth"), load("stock/latest.pth")["state_dict"]
    assert taught.style["crop"] == size and not torch.equal(taught.head.fc.weight, stock["head.fc.weight"])
