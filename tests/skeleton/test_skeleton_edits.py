"""A fork of two files: as it comes, and with a usual research edit."""

import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT, load, metrics, python, read_json

AUXILIARY_HEAD = {
    # the augmentation sets a label
    "        angle = np.random.uniform(-theta, theta)\n": (
        '        angle = np.random.uniform(-theta, theta)\n        clip["targets"]["clockwise"] = int(angle > 0)\n'
    ),
    # and a head of that name learns it
    "self.aux_heads = nn.ModuleDict({})": 'self.aux_heads = nn.ModuleDict({"clockwise": nn.Linear(c_out, 2)})',
}


def fork(edits):
    text = (ROOT / "train_skeleton.py").read_text()
    for old, new in edits.items():
        assert text.count(old) == 1
        text = text.replace(old, new)
    Path("train_skeleton.py").write_text(text)
    shutil.copy(ROOT / "common.py", ".")


@pytest.mark.slow
def test_two_files_train_test_and_predict_as_a_clone_does(tiny, finished):
    fork({})
    program = """import sys, pickle, train_skeleton as ts
ts.main([*sys.argv[1:], "--work_dir", "run"])
ts.main(["--test", "--work_dir", "run"])
clip = pickle.load(open(sys.argv[-3], "rb"))["annotations"][0]
print(len(ts.Predictor("run/best.pth")(clip["keypoint"][0])), "answers")
ts.main(["--work_dir", "run", "--predict", sys.argv[-3]])
"""
    output = python("-c", program, *tiny["skeleton"], ok=False)
    assert "3 answers" in output and "prediction/" in output.splitlines()[-1]
    ours, clones = (load(folder / "latest.pth") for folder in (Path("run"), finished("skeleton")))
    torch.testing.assert_close(ours["state_dict"], clones["state_dict"], rtol=0, atol=0)
    assert ours["spec"] == clones["spec"] and ours["checksums"] == clones["checksums"]


@pytest.mark.slow
def test_an_auxiliary_head_with_an_augmentations_label_is_fine_tuned_from_stock_weights(tiny, finished):
    fork(AUXILIARY_HEAD)
    stock = finished("skeleton") / "latest.pth"
    flags = ["--checkpoint", stock, "--rotation", 1, "--total_iter", 150, "--eval_steps", 150, "--work_dir", "run"]
    output = python("train_skeleton.py", *tiny["skeleton"], *flags)

    tensors = len(load(stock)["state_dict"])
    assert f"{tensors} of {tensors + 2} tensors" in output
    losses = [row["clockwise"] for row in metrics(Path("run")) if row["split"] == "train"]
    assert sum(losses[-10:]) / 10 < 0.5  # chance is 0.69
    assert read_json(Path("run/test.json"))["val"]["samples"] == 7
