"""models/flow/sea_raft.py against SEA-RAFT's outputs, and through train_flow.py."""

import copy
import signal
from pathlib import Path

import cv2
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from support import (
    GOLDEN,
    assert_same_gradients,
    assert_same_run,
    call,
    load,
    metrics,
    read_json,
    refused,
    with_golden_weights,
    write_flow_pairs,
)

import common
import train_flow as tf
from tools import export, flow_submission

sea = common.import_model("flow", "sea_raft_s")
SMALL = np.load(GOLDEN / "flow/sea_raft_s.npz")
FRAMES = torch.from_numpy(SMALL["input"]).float().split(1)


@pytest.fixture(scope="module")
def model():
    """Do not change it."""
    return with_golden_weights(sea.build("sea_raft_s"), SMALL)


@pytest.fixture
def weights(model):
    torch.save(model.state_dict(), "sea.pth")
    return "sea.pth"


@torch.no_grad()
def test_the_small_model_and_its_loss_equal_the_originals(model):
    output = model(*FRAMES)
    assert list(model.state_dict()) == list(SMALL["keys"]) and len(output["flows"]) == 5
    np.testing.assert_allclose(output["flows"][-1][0], SMALL["output"], atol=2e-3)
    np.testing.assert_allclose(output["mixtures"][-1][0, :, ::8, ::8], SMALL["output_info_sub"], atol=2e-3)

    mask = torch.ones(1, 1, 128, 160)
    mask[..., :40] = 0
    truth = torch.tensor([6.0, -3]).view(1, 2, 1, 1)
    assert sea.mixture_loss(output, truth, mask, 0.85) == pytest.approx(SMALL["loss_value"], rel=1e-5)
    assert sea.mixture_loss(output, truth, 0 * mask, 0.85) == 0


@pytest.mark.slow
@torch.no_grad()
def test_the_medium_model_equals_the_original_and_is_recognised():
    golden = np.load(GOLDEN / "flow/sea_raft_m.npz")
    state = with_golden_weights(sea.build("sea_raft_m"), golden).state_dict()
    (flow,) = tf.load_model({"state_dict": state, "source": "m.pth"})(*FRAMES, last_only=True)["flows"]
    np.testing.assert_allclose(flow[0, :, ::4, ::4], golden["output_sub"], atol=2e-3)


def test_the_loss_is_a_laplace_mixtures_likelihood():
    flow, truth = 5 * torch.randn(2, 2, 2, 6, 7)
    mixture = (8 * torch.randn(2, 4, 6, 7)).requires_grad_()  # log scales on both sides of the clamp
    scales = torch.stack([mixture[:, 2].clamp(0, 10).exp(), torch.ones(2, 6, 7)], -1)[:, None]
    parts = torch.distributions.Laplace(flow[..., None], scales)
    shares = mixture[:, :2].log_softmax(1).permute(0, 2, 3, 1)[:, None]
    expected = -(shares + parts.log_prob(truth[..., None])).logsumexp(-1).mean()

    found = sea.mixture_loss({"flows": [flow], "mixtures": [mixture]}, truth, torch.ones(2, 1, 6, 7), 0.8)
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss, mixture)] for loss in (found, expected)))


def test_the_refine_block_equals_the_plain_one():
    block = sea.RefineBlock()
    torch.nn.init.normal_(block.gamma)
    x = torch.randn(2, 384, 5, 6)
    y = block.pwconv2(F.gelu(block.pwconv1(block.norm(block.dwconv(x).permute(0, 2, 3, 1)))))
    plain = block.final(x + (block.gamma * y).permute(0, 3, 1, 2))
    assert_same_gradients(block, block(x).square().mean(), plain.square().mean())


def test_initialisation():
    state = sea.build("sea_raft_s").state_dict()
    assert state["fnet.layer2.0.conv1.weight"].std() == pytest.approx((2 / (128 * 9)) ** 0.5, rel=0.02)  # fan-out
    assert not state["cnet.final_conv.bias"].any() and state["init_conv.bias"].any()
    assert (state["update_block.refine.1.gamma"] == 1e-6).all()


@torch.no_grad()
def test_strips_give_the_whole_volumes_matches(monkeypatch):
    first, second = torch.randn(2, 2, 8, 10, 13)
    flow = 3 * torch.randn(2, 2, 10, 13)
    whole = sea.Correlation(first, second)(flow)
    monkeypatch.setattr(sea, "VOLUME_BYTES", 4 * 2 * 130 * 50)
    strips = sea.Correlation(first, second)
    assert (strips.strip, strips.volumes) == (50, [])
    torch.testing.assert_close(strips(flow), whole)


@pytest.mark.parametrize("size", [(1, 1), (7, 90), (35, 20)])
@torch.no_grad()
def test_frames_of_any_size_give_finite_flow(size, model):
    flow = model(*255 * torch.rand(2, 1, 3, *size), iters=1)["flows"][-1]
    assert flow.shape == (1, 2, *size) and flow.isfinite().all()


# ---- checkpoints


def test_a_hub_checkpoint_predicts_with_the_originals_iterations(model, capsys):
    safetensors.torch.save_model(model, "model.safetensors")  # as the hub does: a shared tensor under one name
    assert len(safetensors.torch.load_file("model.safetensors")) == len(model.state_dict()) - 20
    for name, frame in zip(("a.png", "b.png"), SMALL["input"], strict=True):
        cv2.imwrite(name, frame[::-1].transpose(1, 2, 0))

    call("flow", "--checkpoint", "model.safetensors", "--predict", "a.png", "b.png", "--work_dir", "out")
    (row,) = read_json(Path("out/predictions.json"))
    np.testing.assert_allclose(cv2.readOpticalFlow(row["flow"]).transpose(2, 0, 1), SMALL["output"], atol=2e-3)
    assert tf.Predictor("model.safetensors").iters == 4

    other = ["--checkpoint", "model.safetensors", "--model", "sea_raft_m", "--predict", "a.png", "b.png"]
    assert "does not fit" in refused(capsys, "flow", *other)


@pytest.mark.slow
def test_a_submission_has_no_warm_start(weights, capsys):
    Path("Sintel/test/final/wall").mkdir(parents=True)
    frames = [frame[:, :24, :32].transpose(1, 2, 0).copy() for frame in SMALL["input"]]
    for number, frame in enumerate(frames, 1):
        cv2.imwrite(f"Sintel/test/final/wall/frame_000{number}.png", frame)

    flags = ["--checkpoint", weights, "--data", "Sintel", "--work_dir", "out"]
    flow_submission.main(flags)
    written = cv2.readOpticalFlow("out/final/wall/frame0001.flo")
    np.testing.assert_allclose(written, tf.Predictor(weights)(*frames), atol=1e-3)
    with pytest.raises(SystemExit):
        flow_submission.main([*flags, "--warm_start"])
    assert "no starting flow" in capsys.readouterr().err


@pytest.mark.slow
def test_both_encoders_start_from_a_resnet(model):
    resnet = {"fc.weight": torch.ones(1000, 512), "layer4.0.conv1.weight": torch.ones(512, 256, 3, 3)}
    for name, value in model.fnet.state_dict().items():
        is_conv_bias = name.endswith(("conv1.bias", "conv2.bias", "downsample.0.bias"))
        if not (is_conv_bias or "bn3" in name or "final_conv" in name):
            resnet[name] = value
    torch.save(resnet, "resnet18.pth")

    flags = ["--data", write_flow_pairs(Path("pairs"), [0]), "--crop_size", 32, 32, "--total_iter", 1, "--lr", 0]
    call("flow", "--model", "sea_raft_s", "--checkpoint", "resnet18.pth", "-n", "chairs", *flags, "--work_dir", "run")
    state = load("run/latest.pth")["state_dict"]
    assert torch.equal(state["cnet.conv1.weight"], torch.cat([resnet["conv1.weight"]] * 2, 1))
    for net in ("fnet", "cnet"):
        assert torch.equal(state[f"{net}.layer3.1.conv2.weight"], resnet["layer3.1.conv2.weight"])
        assert torch.equal(state[f"{net}.layer2.0.bn3.bias"], resnet["layer2.0.downsample.1.bias"])


# ---- training


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--stage chairs", dict(batch_size=16, accum=8, lr=2.5e-4, gamma=0.8, weight_decay=1e-4, total_iter=100_000)),
        ("--stage things", dict(batch_size=32, accum=8, lr=4e-4, gamma=0.85, total_iter=120_000, freeze_bn=False)),
        ("--stage sintel", dict(mix={"sintel": 20, "kitti": 80, "hd1k": 30, "things_clean": 1}, total_iter=300_000)),
        ("--stage kitti", dict(crop_size=[432, 960], batch_size=16, lr=1e-4, total_iter=10_000, flip=False)),
        ("--stage kitti --epochs 2 --batch_size 4 --iters 6", dict(total_iter=None, accum=2, iters=6, eval_iters=4)),
        ("--data pairs", dict(recipe="finetune", freeze_bn=True, iters=4, loss=["mixture"])),
    ],
)
def test_the_stages_hold_the_originals_values(flags, expected):
    torch.save({"init_conv.weight": torch.ones(1)}, "sea.pth")  # the checkpoint alone tells the model
    args = tf.parse_args([*flags.split(), "--checkpoint", "sea.pth"])
    with common.Run(args, tf.read_checkpoint) as run:
        tf.follow_model(run)
    assert {name: getattr(args, name) for name in expected} == expected


@pytest.mark.slow
def test_a_stopped_run_ends_on_the_same_weights(monkeypatch):
    monkeypatch.setitem(sea.DEPTHS, "sea_raft_s", (1, 1, 1))  # smaller files
    flags = ["--data", write_flow_pairs(Path("pairs"), range(2)), "--model", "sea_raft_s", "--stage", "chairs"]
    flags += ["--crop_size", 32, 32, "--batch_size", 2, "--total_iter", 2, "--iters", 1, "--eval_iters", 1]
    call("flow", *flags, "--work_dir", "whole")
    assert all(row["loss"] == row["mixture"] for row in metrics(Path("whole")) if row["split"] == "train")

    def stop(run, *args, update=common.Run.update, **terms):
        signal.raise_signal(signal.SIGTERM)
        return update(run, *args, **terms)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(common.Run, "update", stop)
        call("flow", *flags, "--work_dir", "run")
    assert load("run/latest.pth")["step"] == 1
    call("flow", "--resume", "--work_dir", "run")
    assert_same_run(Path("run"), Path("whole"))


@pytest.mark.slow
def test_it_compiles_as_one_graph(model):
    model = copy.deepcopy(model).train()
    frames = 255 * torch.rand(2, 2, 3, 36, 44)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*frames, iters=1)["flows"], model(*frames, iters=1)["flows"], rtol=0, atol=2e-3)


@pytest.mark.slow
def test_it_exports(weights):
    export.main([weights, "sea.onnx", "--size", "60", "68"])  # which checks the result against the Predictor
    assert Path("sea.onnx").stat().st_size > 4 * 8_000_000
