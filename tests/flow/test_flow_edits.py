"""The edits that researchers make to a copy of train_flow.py."""

import importlib.util
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import ROOT, load, metrics, read_json, refused, write_flow_pairs

import train_flow as tf

SHORT = "--total_iter 2 --eval_steps 1 --batch_size 2 --crop_size 32 32 --iters 2 --seed 0 --amp off".split()


def fork(line, replacement):
    """The script with one line edited."""
    text = (ROOT / "train_flow.py").read_text()
    assert text.count(line) == 1
    Path("my_flow.py").write_text(text.replace(line, replacement))
    spec = importlib.util.spec_from_file_location("my_flow", "my_flow.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def flags():
    write_flow_pairs(Path("pairs/train"), range(2))
    write_flow_pairs(Path("pairs/val"), [2])
    return ["-n", "demo", "--data", "pairs", *SHORT]


PHOTOMETRIC = """
def photometric_loss(output, truth, mask, gamma):
    first, second = output["frames"]
    points = pixel_grid(first) + output["flows"][-1].permute(0, 2, 3, 1)
    grid = (2 * points + 1) / points.new_tensor([first.shape[3], first.shape[2]]) - 1
    return (F.grid_sample(second, grid, align_corners=False) - first).abs().mean() / 255


LOSSES = {"photometric": photometric_loss, """


def test_a_loss_on_the_frames_themselves_is_one_edit(flags):
    script = fork("LOSSES = {", PHOTOMETRIC)
    for name, more in {"run": [], "still": ["--lr", "0"]}.items():
        script.main([*flags, "--loss", "photometric", "--work_dir", name, *more])

    rows = [row for row in metrics(Path("run")) if row["split"] == "train"]
    assert len(rows) == 2 and all(0 < row["loss"] == row["photometric"] < 1 for row in rows)
    moved, still = (load(f"{name}/latest.pth")["state_dict"]["weigher.head.weight"] for name in ("run", "still"))
    assert (moved - still).abs().max() > 1e-4


def test_a_new_metric_is_one_edit_and_is_minimised(flags):
    line = '        "zero_epe": length.mean(),\n'
    script = fork(line, line + '        "worst": error.max(),\n')
    script.main([*flags, "--metric", "worst", "--work_dir", "run"])

    found = [row["worst"] for row in metrics(Path("run")) if row["split"] == "own"]
    assert len(set(found)) == 2 and load("run/best.pth")["score"] == -min(found)
    flow = tf.Predictor("run/latest.pth")("pairs/val/2_img1.png", "pairs/val/2_img2.png")
    error = np.linalg.norm(flow - cv2.readOpticalFlow("pairs/val/2_flow.flo"), axis=2)
    assert read_json(Path("run/test.json"))["own"]["worst"] == pytest.approx(error.max(), rel=1e-4)


def test_weights_of_an_edited_network_are_refused_by_the_stock_one(flags, capsys):
    fork(".contiguous() / 64", ".contiguous() / 255").main([*flags, "--work_dir", "run"])
    frames = ["pairs/val/2_img1.png", "pairs/val/2_img2.png"]
    for command in (["--test"], ["--predict", *frames], ["--resume", "--total_iter", 3]):
        assert "--edited" in refused(capsys, "flow", "--work_dir", "run", *command)
    with pytest.raises(tf.UserError, match="--edited"):
        tf.Predictor("run/best.pth")
    tf.main(["--work_dir", "run", "--predict", *frames, "--edited"])
    assert len(read_json(Path("run/predictions.json"))) == 1
