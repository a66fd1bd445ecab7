"""Keypoints with gaps, and in other units than pixels, under our own recipes."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import call, real_data, refused, save_pickle, skeleton_data

import common
import train_skeleton as ts

POSE = ts.generate_annotations(1)["annotations"][0]["keypoint"][0, 0]
WALK = (POSE + np.arange(20)[:, None, None] * (3, 1))[None].astype(np.float32)  # stiffly, at one speed


def spec_for(keypoint, *flags):
    entries = [{"id": "0", "label": 1, "keypoint": keypoint, "img_shape": (480, 640)}]
    return ts.describe(ts.parse_args(["--data", "any", "--layout", "coco", *flags]), None, {}, entries)


def sample(spec, keypoint, **fields):
    clip = ts.prepare_clip({"id": "0", "keypoint": keypoint} | fields, spec, "the test")
    return ts.make_sample(clip, spec["pipelines"]["val"], test=True)["clips"]


@pytest.fixture(scope="module")
def small():
    return spec_for(WALK, "-n", "small")


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.floats(0, 0.6), st.sampled_from(["zero", "nan", "score", "zero with a score"]))
def test_any_gaps_in_a_steady_walk_are_filled_exactly(small, seed, share, mark):
    rng = np.random.default_rng(seed)
    unseen = rng.random(WALK.shape[:3]) < share
    unseen[:, rng.integers(1, 19, 3)] = True  # empty frames
    unseen[:, [0, -1]] = False
    keypoint = WALK.copy()
    keypoint[unseen] = {"nan": np.nan, "score": 999}.get(mark, 0)
    scores = rng.uniform(0.3, 1, unseen.shape) * ~(unseen & (mark == "score"))
    np.testing.assert_allclose(sample(small, keypoint, keypoint_score=scores), sample(small, WALK), atol=1e-4)


def test_a_joint_that_is_hidden_to_the_end_moves_with_the_body(small):
    keypoint = WALK.copy()
    keypoint[:, 4:, [7, 9]] = 0
    np.testing.assert_allclose(sample(small, keypoint), sample(small, WALK), atol=1e-4)


def test_a_joint_that_is_never_seen_lies_on_its_neighbours(small):
    keypoint, expected = WALK.copy(), WALK.copy()
    keypoint[:, :, [7, 10]] = 0
    expected[:, :, 7] = (WALK[:, :, 5] + WALK[:, :, 9]) / 2  # an elbow, between shoulder and wrist
    expected[:, :, 10] = WALK[:, :, 8]  # a wrist, on the elbow
    np.testing.assert_allclose(sample(small, keypoint), sample(small, expected), atol=1e-4)


def test_a_late_arrival_an_empty_slot_and_the_unit_make_no_difference(small):
    late = np.pad(WALK, [(1, 0), (15, 4), (0, 0), (0, 0)])
    for keypoint in (late, WALK / (640, 480), np.dstack([WALK[0] / (640, 480), np.full((20, 17, 1), 0.8)])[None]):
        np.testing.assert_allclose(sample(small, keypoint), sample(small, WALK), atol=1e-4)


def test_3d_clips_are_filled_before_they_are_centred():
    walk = np.concatenate([WALK, WALK[..., :1] - 500], -1) / 100
    keypoint = walk.copy()
    keypoint[:, :5, -1] = 0  # the joint that becomes the origin
    spec = spec_for(walk, "-n", "small")
    np.testing.assert_allclose(sample(spec, keypoint), sample(spec, walk), atol=1e-4)


def test_training_hides_joints_as_if_they_were_never_seen(small):
    assert small["pipelines"]["train"][0]["type"] == "RandomOcclusion"
    np.random.seed(0)
    counts = []
    for _ in range(200):
        clip = {"x": WALK.copy(), "dims": 2}
        ts.random_occlusion(clip, "coco", 0.75)
        hidden = (clip["x"] != WALK).any((0, 1, 3))
        unseen = {"x": WALK * ~hidden[:, None], "dims": 2}
        ts.fill_gaps(unseen, "coco")
        np.testing.assert_allclose(clip["x"], unseen["x"], atol=1e-3)
        counts.append(hidden.sum())
    assert set(counts) == set(range(6))
    assert 30 < counts.count(0) < 70


def test_pyskls_recipe_and_older_checkpoints_keep_their_zeros(small):
    keypoint = WALK.copy()
    keypoint[:, :, 9] = 0
    older = spec_for(np.concatenate([WALK, np.ones((1, 20, 17, 1))], -1), "-n", "small", "--no_fill_gaps")
    del older["fill_gaps"]
    assert not sample(older, keypoint)[..., 9, :3].any()

    pyskl = spec_for(WALK, "-n", "pyskl")
    assert (sample(pyskl, keypoint)[..., 9, :] == -1).all()  # the picture's corner
    assert [step["type"] for step in pyskl["pipelines"]["train"]][:2] == ["PreNormalize2D", "GenSkeFeat"]


def test_trained_weights_keep_their_way(capsys):
    flags = ["--data", save_pickle(Path("clips.pkl"), skeleton_data()), "--workers", 0, "--work_dir", "run"]
    call("skeleton", "-n", "demo", *flags, "--total_iter", 1, "--batch_size", 2, "--clip_len", 4, "--test_clips", 1)
    assert "--fill_gaps: these weights" in refused(capsys, "skeleton", *flags, "--test", "--no_fill_gaps")


@pytest.mark.slow
def test_gaps_cost_little_on_jhmdb():
    path = real_data("skeleton/jhmdb14/jhmdb14.pkl")
    short = ["--total_iter", 300, "--batch_size", 16, "--warmup", 10, "--eval_every", 0, "--test_clips", 1]
    call("skeleton", "-n", "small", "--data", path, *short, "--seed", 0, "--workers", 0, "--work_dir", "run")
    data = common.read_pickle(path)
    clips = [clip for clip in data["annotations"] if clip["frame_dir"] in data["split"]["val"]]
    predict = ts.Predictor("run/latest.pth")

    def top1(shape, share):
        rng = np.random.default_rng(0)
        spoilt = [clip["keypoint"] * (rng.random(shape(clip["keypoint"])) >= share) for clip in clips]
        answers = predict.batch(spoilt)
        return 100 * np.mean([top[0]["label"] == clip["label"] for top, clip in zip(answers, clips, strict=True)])

    clean = top1(lambda x: 1, 0)
    assert clean > 45  # chance is 7
    assert top1(lambda x: (*x.shape[:3], 1), 0.05) > clean - 5  # joints
    assert top1(lambda x: (x.shape[1], 1, 1), 0.1) > clean - 5  # frames
    assert top1(lambda x: (17, 1), 0.05) > clean - 5  # joints that are never seen
