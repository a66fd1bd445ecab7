"""The model of the recipe small."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import call, load, read_json, save_pickle

import train_skeleton as ts

SHORT = ["-n", "small", "--seed", 0, "--workers", 0, "--warmup", 2, "--clip_len", 8, "--test_clips", 1]
TWO_HANDS = ts.LAYOUTS["handmp"] + "".join(f",{a + 21}-{b + 21}" for a, b in ts.edges_of("handmp"))


def pickled(keypoints, labels, held_out):
    clips = [{"frame_dir": str(i), "label": labels[i], "keypoint": x} for i, x in enumerate(keypoints)]
    ids = [clip["frame_dir"] for clip in clips]
    data = {"annotations": clips, "split": {"train": ids[held_out:], "val": ids[:held_out]}}
    return save_pickle(Path("clips.pkl"), data)


@pytest.mark.parametrize(
    ("layout", "twins"),
    [
        ("coco", [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15]),
        ("nturgb+d", [0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 16, 17, 18, 19, 12, 13, 14, 15, 20, 23, 24, 21, 22]),
        ("handmp", list(range(21))),
        (TWO_HANDS, [*range(21, 42), *range(21)]),
    ],
    ids=["coco", "ntu", "hand", "hands"],
)
def test_twins_follow_from_the_edges(layout, twins):
    assert ts.mirror_order(layout) == twins


@pytest.mark.parametrize(("edges", "shape"), [("0-1", (1, 5, 2, 2)), (TWO_HANDS, (2, 1, 42, 3))], ids=["rod", "hands"])
def test_any_skeleton_trains_with_a_last_batch_of_one(edges, shape):
    keypoints = np.random.default_rng(0).uniform(-50, 50, (7, *shape)).astype(np.float32)
    flags = ["--data", pickled(keypoints, [0, 1] * 4, 2), "--edges", edges, "--dims", shape[3], "--batch_size", 4]
    call("skeleton", *SHORT, *flags, "--total_iter", 2, "--amp", "off", "--work_dir", "run")
    top = ts.Predictor("run/latest.pth")(keypoints[0])[0]
    assert np.load("run/scores.npz")["scores"][0, top["label"]] == pytest.approx(top["score"], abs=1e-5)


def test_place_size_and_an_empty_slot_make_no_difference():
    torch.manual_seed(0)
    model = ts.Signals(5, "coco", 2, 2, dims=2, streams=1).eval()
    clips = torch.rand(3, 1, 8, 17, 2)
    expected = model(clips)
    assert (expected[0] - expected[1]).abs().max() > 1e-3
    torch.testing.assert_close(model(3 * clips + torch.tensor([2, -1])), expected)
    torch.testing.assert_close(model(torch.cat([clips, 0 * clips], 1)), expected)


def test_a_short_clip_keeps_its_order():
    clip = {"x": np.arange(5).reshape(1, 5, 1, 1), "test": True}
    ts.uniform_sample(clip, 15, stretch=True)
    assert clip["x"].ravel().tolist() == np.arange(5).repeat(3).tolist()


@pytest.mark.slow
def test_mirror_images_may_be_different_classes():
    rng = np.random.default_rng(0)
    poses = np.array([clip["keypoint"][:, :1] for clip in ts.generate_annotations(60)["annotations"]])
    keypoints = poses + rng.normal(0, 1, (60, 1, 12, 17, 2))
    for index, keypoint in enumerate(keypoints):  # the left or the right arm rises
        keypoint[0, :, [7 + index % 2, 9 + index % 2], 1] -= 8 * np.arange(12)

    flags = ["--data", pickled(keypoints.astype(np.float32), [0, 1] * 30, 30), "--batch_size", 16]
    call("skeleton", *SHORT, *flags, "--total_iter", 40, "--work_dir", "run")
    assert read_json(Path("run/test.json"))["val"]["top1"] > 90


def test_it_resumes_exactly_and_other_models_keep_the_recipes_sizes(tiny):
    flags = [*SHORT, "--data", tiny["skeleton"][-3], "--batch_size", 10, "--total_iter", 4, "--eval_steps", 2]
    call("skeleton", *flags, "--keep_every", 1, "--work_dir", "whole")
    call("skeleton", "--resume", "--checkpoint", "whole/epoch_1.pth", "--eval_steps", 2, "--work_dir", "resumed")
    whole, resumed = (load(f"{name}/latest.pth") for name in ("whole", "resumed"))
    assert whole["spec"]["model"]["arch"] == "signals"
    torch.testing.assert_close(whole["state_dict"], resumed["state_dict"], rtol=0, atol=0)

    spec = ts.load_data(ts.parse_args([*map(str, flags), "--model", "stgcn++"]), None)[2]
    assert spec["model"].items() >= ts.NARROW.items()
