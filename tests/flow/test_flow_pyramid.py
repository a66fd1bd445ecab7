"""The model of `demo` and `small`, its pairs, and DIS's figure beside it."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from support import call, load, metrics, read_json, real_data, write_flow_pairs

import train_flow as tf
from compat import opencv


def flow_of(first, second):
    return tf.estimate(tf.Pyramid(), torch.from_numpy(np.stack([first, second]))[None], 3)[0].numpy()


def texture(height, width, seed=0):
    noise = np.random.default_rng(seed).normal(128, 120, (height, width, 3))
    return cv2.GaussianBlur(noise, None, 1.5).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("shift", [(0, 0), (1.5, -0.25), (-23, 14)])
def test_untrained_it_finds_a_shift(shift):
    first = texture(101, 135)
    second = cv2.warpAffine(first, np.float32([[1, 0, shift[0]], [0, 1, shift[1]]]), (135, 101), flags=cv2.INTER_CUBIC)
    assert np.linalg.norm(flow_of(first, second)[25:-25, 35:-35] - shift, axis=2).mean() < 0.15


def test_it_finds_a_thing_that_moves_farther_than_its_own_size():
    first, second = texture(128, 192), texture(128, 192)
    first[20:68, 12:60] = second[68:116, 132:180] = texture(48, 48, seed=1)
    np.testing.assert_allclose(np.median(flow_of(first, second)[32:56, 24:48], (0, 1)), (120, 48), atol=0.5)


@pytest.mark.parametrize("size", [(1, 1), (7, 90), (13, 400), (101, 35)])
def test_flat_and_noisy_frames_of_any_size_give_finite_flow_and_so_does_dis(size):
    for frames in (torch.zeros(2, *size, 3), 255 * torch.rand(2, *size, 3)):
        for flow in (flow_of(*frames.byte().numpy()), tf.dis_flow(frames.byte().numpy())):
            assert flow.shape == (*size, 2) and np.isfinite(flow).all()


def test_the_form_for_export_gives_the_same_flow():
    frames = texture(40, 56), np.roll(texture(40, 56), 3, 1)
    with opencv.fewer_nodes(tf):
        found = flow_of(*frames)
    np.testing.assert_allclose(found, flow_of(*frames), atol=1e-3)


def test_hard_pairs_have_long_vectors_that_are_true():
    lengths, gains = [], []
    for sample in map(tf.GeneratedPairs(range(40), (96, 96), hard=True).__getitem__, range(40)):
        first, second = np.float32(sample["frames"])
        points = np.dstack(np.meshgrid(range(96), range(96))).astype("f")
        moved = (cv2.remap(second, points + way * sample["flow"], None, cv2.INTER_LINEAR) for way in (1, -1))
        right, wrong = (np.abs(image - first)[24:-24, 24:-24].mean() for image in moved)
        lengths.append(np.linalg.norm(sample["flow"], axis=2).mean())
        gains.append(right / wrong)
    assert min(lengths) < 1.5 and max(lengths) > 20 and np.median(gains) < 0.7


def test_the_robust_loss_sums_roots_of_valid_errors():
    truth, mask = torch.zeros(1, 2, 1, 2), torch.tensor([[[[1.0, 0]]]])
    flows = [torch.full((1, 2, 1, 2), error) for error in (-4.495, 1.995)]
    assert tf.robust_loss({"flows": flows}, truth, mask, 0.5) == pytest.approx((0.5 * 3 + 2) / 2)


def test_a_test_gives_the_error_of_dis_at_full_size(finished):
    write_flow_pairs(Path("new"), [99], (48, 64))
    call("flow", "--test", "--checkpoint", finished("flow") / "best.pth", "--data", "new", "--work_dir", "run")
    dis = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    dis.setFinestScale(0)
    flow = dis.calc(*(cv2.cvtColor(cv2.imread(f"new/99_img{n}.png"), cv2.COLOR_BGR2GRAY) for n in (1, 2)), None)
    expected = np.linalg.norm(flow - cv2.readOpticalFlow("new/99_flow.flo"), axis=2).mean()
    assert read_json(Path("run/test.json"))["own"]["dis_epe"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("model", "loss"), [("pyramid", ["robust"]), ("raft_small", ["l1"])])
def test_each_model_brings_its_own_loss_to_the_demo(model, loss, tiny):
    call("flow", *tiny["flow"], "--model", model, "--total_iter", 1, "--work_dir", "run")
    assert load("run/latest.pth")["settings"]["loss"] == loss


@pytest.mark.slow
def test_a_short_demo_beats_dis_on_its_own_pairs_and_its_medium_preset_on_real_ones():
    data = real_data("flow/Middlebury")
    call("flow", "--seed", 0, "--total_iter", 100, "--eval_steps", 25, "--work_dir", "run")
    errors = [row["epe"] for row in metrics(Path("run")) if row["split"] == "generated"]
    assert errors[-1] < min(errors[0], read_json(Path("run/test.json"))["generated"]["dis_epe"])
    call("flow", "--test", "--checkpoint", "run/latest.pth", "--data", data, "--work_dir", "tested")
    figures = read_json(Path("tested/test.json"))["middlebury"]
    assert figures["dis_epe"] == pytest.approx(0.235, abs=0.01)  # at full size, which takes `small` to beat
    assert figures["epe"] < 0.333  # of the medium preset
