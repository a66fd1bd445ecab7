"""The person detector, and who is found with it in real videos."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import real_data

import common
from prediction import videos
from video import detr, estimators, everybody, poses


@pytest.fixture(scope="module")
def model():
    folder = str(real_data("pose/blazepose"))
    try:
        return everybody.Everybody(folder, detr.Detector())
    except common.UserError as error:
        pytest.skip(str(error))


def first_frames(name, count):
    return [image for _, image in videos.read_video(real_data(f"video/{name}"))][:count]


def shares_seen(model, images):
    videos.write_video(Path("a.mp4"), ((number / 15, image) for number, image in enumerate(images)))
    scene = poses.track_video("a.mp4", model, 15, Path("poses"))
    return [track.seconds_seen / scene.seconds for track in scene.tracks]


@pytest.mark.parametrize(("pose", "detector"), [(None, "other.pth"), ("pose.pth", detr.DEFAULT)])
def test_a_detector_that_cannot_serve_is_refused(pose, detector):
    torch.save({"weight": torch.zeros(1)}, "other.pth")
    with pytest.raises(common.UserError, match="--detector"):
        estimators.load(argparse.Namespace(pose=pose, detector=detector))


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(common.UserError, match="pip install huggingface_hub safetensors"):
        estimators.load(argparse.Namespace(pose=None, detector=None))


@pytest.mark.slow
def test_detr_gives_what_transformers_gives(model, monkeypatch):
    """The figures are those of transformers 5.27's DetrForObjectDetection."""
    monkeypatch.setattr(common, "fastest_precision", lambda device: "off")
    images = np.sin(np.arange(3 * 96 * 128, dtype=np.float32) ** 1.1 / 50).reshape(1, 3, 96, 128)
    logits, boxes = detr.Detector().forward(torch.from_numpy(images))
    np.testing.assert_allclose(logits[0, :3], [-15.1274, -1.3920, -8.1390], atol=0.01)
    np.testing.assert_allclose(
        boxes[:2], [[0.0931, 0.2775, 0.1781, 0.2316], [0.4095, 0.2047, 0.1553, 0.1295]], atol=0.002
    )


@pytest.mark.slow
def test_four_side_by_side_are_all_found(model):
    names = ["wave/a3_s1", "clap/a4_s3", "throw/a5_s5", "swipe_left/a1_s7"]
    four = [first_frames(f"utd_mhad/train/{name}_t1.mp4", 7) for name in names]
    images = [np.hstack([image[:, 80:240] for image in frame]) for frame in zip(*four, strict=True)]
    assert shares_seen(model, images) == pytest.approx([1] * 4, abs=0.01)


@pytest.mark.slow
def test_a_small_person_is_found(model):
    images = first_frames("utd_mhad/train/wave/a3_s1_t1.mp4", 7)
    padded = [np.pad(image, ((300, 180), (500, 460), (0, 0)), constant_values=128) for image in images]
    assert shares_seen(model, padded) == pytest.approx([1], abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count"),
    [("street/classroom.mp4", 4), ("falls/train/Fall/s3_01.mp4", 1), ("two_people/ntu_sample.avi", 2)],
)
def test_each_person_has_one_track(name, count, model):
    scene = poses.track_video(str(real_data(f"video/{name}")), model, 15, Path("poses"))
    assert len(scene.tracks) == count and min(track.seconds_seen for track in scene.tracks) > 0.7 * scene.seconds
    hips = [track.at(np.arange(15, 36) / 15)[:, 11:13, 0].mean(1) for track in scene.tracks]
    assert len({tuple(order) for order in np.argsort(hips, 0).T}) == 1  # nobody changes places
