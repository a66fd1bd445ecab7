"""train_pose.py from fine-tuning to video and ONNX."""

import re
import shlex
import shutil
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
from support import ROOT, call, load, metrics, read_json, write_coco, write_video

import common
import train_pose as tp
from prediction import videos
from tools import export

# ---- training


def test_the_start_is_scored_and_kept_if_training_spoils_it(tiny, finished):
    start = finished("pose") / "latest.pth"
    flags = ["--checkpoint", start, "--metric", "loss", "--lr", 0.3, "--warmup", 0, "--total_iter", 2]
    call("pose", *tiny["pose"], *flags, "--work_dir", "run")
    first, last = (row for row in metrics(Path("run")) if row["split"] == "val")
    assert (first["step"], last["step"]) == (0, 2) and first["loss"] < last["loss"]
    torch.testing.assert_close(load("run/best.pth")["state_dict"], load(start)["state_dict"], rtol=0, atol=0)


def test_the_average_and_the_model_each_get_their_own_figures_and_results(tiny):
    call("pose", *tiny["pose"], "--ema", 0.9, "--metric", "loss", "--total_iter", 4, "--work_dir", "run")
    saved, figures = load("run/latest.pth"), read_json(Path("run/test.json"))
    assert figures["val"]["loss"] != figures["val_ema"]["loss"]

    for ending, state in {"": saved["state_dict"], "_ema": saved["modules"]["val_ema"]}.items():
        torch.save(saved | {"state_dict": state, "answer": None}, "weights.pth")
        call("pose", "--test", "--checkpoint", "weights.pth", "--work_dir", tested := Path("tested" + ending))
        assert read_json(tested / "test.json")["val"]["loss"] == pytest.approx(figures["val" + ending]["loss"])
        assert read_json(tested / "results.json") == read_json(Path(f"run/results{ending}.json"))


# ---- video


def find_the_bright_square(self, pictures):
    answers = []
    for picture in pictures:
        light = picture[..., 1] / picture[..., 1].sum()
        x, y = light.sum(0) @ np.arange(light.shape[1]), light.sum(1) @ np.arange(light.shape[0])
        side = float(np.sqrt(picture[..., 1].sum() / 255))
        box = [x - side / 2, y - side / 2, side, side]
        answers.append([{"category_id": 1, "bbox": box, "score": 1.0, "keypoints": [x, y, 0.5] * 7}])
    return answers


def test_a_shrunk_video_gives_an_mp4_and_the_originals_coordinates(finished, monkeypatch):
    frames = np.zeros((5, 204, 480, 3), np.uint8)  # 204 is no multiple of the factor, 7.5
    for number, frame in enumerate(frames):
        frame[128:192, 64 * number : 64 * number + 64] = 255
    write_video(Path("clip.avi"), frames)
    monkeypatch.setattr(tp.Predictor, "batch", find_the_bright_square)
    flags = ["--predict", "clip.avi", "--stride", 2, "--max_side", 64, "--work_dir", "out"]
    call("pose", "--checkpoint", finished("pose") / "best.pth", *flags)

    rows = read_json(Path("out/predictions.json"))
    for number, row in zip((0, 2, 4), rows, strict=True):
        (found,) = row["detections"]
        assert (row["input"], row["height"], row["width"]) == (f"clip.avi#{number}", 204, 480)
        assert found["keypoints"] == pytest.approx([64 * number + 31.5, 159.5, 0.5] * 7, abs=0.2)
        assert found["bbox"] == pytest.approx([64 * number - 0.5, 127.5, 64, 64], abs=0.3)

    (video,) = map(str, Path("out/predictions").glob("*.mp4"))
    for number, (time, shown) in zip((0, 2, 4), videos.read_video(video), strict=True):
        assert time == pytest.approx(number / 10)
        blue, _, red = shown.astype(int).transpose(2, 0, 1)
        _, columns = np.nonzero(abs(red - blue) > 60)  # only the joints have a colour
        assert columns.mean() / shown.shape[1] == pytest.approx((64 * number + 32) / 480, abs=0.01)


# ---- the page


def test_the_pages_way_from_files_to_a_deployed_model(monkeypatch, capsys):
    section = (ROOT / "docs/pose.md").read_text().split("\n## ")[0]
    commands, program = re.findall(r"```\w+\n(.*?)```", section, re.S)
    write_coco(Path("my_set"), "train", range(10))
    shutil.copy("my_set/train/0.png", "my_photo.jpg")
    videos.write_video(Path("my_video.mp4"), [(i / 10, cv2.imread("my_photo.jpg")) for i in range(3)])

    state = tp.CenterNet("res_18").state_dict()
    torch.save({name: value for name, value in state.items() if re.match("conv1|bn1|layer", name)}, "trunk.pth")
    monkeypatch.setattr(common, "download", lambda source, *_: {"hf:timm/resnet18.a1_in1k": Path("trunk.pth")}[source])
    brief = dict(total_iter=2, batch_size=2, workers=0, seed=383184)  # this seed leaves tied peaks for the export
    monkeypatch.setitem(tp.RECIPES, "small", tp.RECIPES["small"] | brief)
    for line in commands.splitlines():
        _, name, *words = shlex.split(line)
        {"train_pose.py": tp, "tools/export.py": export}[name].main(words)

    assert len(read_json(Path("shown/predictions.json"))) == 2 and list(Path("shown/predictions").glob("*.mp4"))
    (rows,) = onnxruntime.InferenceSession("pose.onnx").run(None, {"image": np.zeros((1, 3, 256, 320), "f")})
    assert rows.shape == (1, 100, 6 + 3 * 7)

    capsys.readouterr()
    exec(program.replace("vis_thresh=0.2", "vis_thresh=0"), {})  # two steps find nothing for sure
    assert len(re.findall(r"^1 0\.\d+ \[", capsys.readouterr().out, re.M)) == 100
