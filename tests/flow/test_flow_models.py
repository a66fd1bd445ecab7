"""train_flow.py's models, loss and metrics against RAFT's outputs."""

import copy
import sys
import types

import numpy as np
import pytest
import torch
from devices import test_cuda
from support import (
    GOLDEN,
    ROOT,
    assert_same_gradients,
    call,
    python,
    read_json,
    real_data,
    with_golden_weights,
)

import train_flow as tf
from compat import quick_raft
from prediction import tiles
from tools import convert_torchvision_raft, flow_submission


@pytest.mark.parametrize("name", ["raft", "raft_small"])
@torch.no_grad()
def test_models_and_warm_start(name):
    golden = np.load(GOLDEN / f"flow/{name}.npz")
    model = with_golden_weights(tf.RAFT(**tf.MODELS[name]), golden).to(memory_format=torch.channels_last)
    frames = torch.from_numpy(golden["input"]).float().split(1)
    output = model(*frames, iters=4)
    np.testing.assert_allclose(output["flows"][-1][0], golden["output"], atol=2e-3)
    np.testing.assert_allclose(output["coarse"][0], golden["output_low"], atol=2e-3)
    np.testing.assert_allclose(model(*frames, 4, output["coarse"])["coarse"][0], golden["output_warm_low"], atol=2e-3)
    (last,) = model(*frames, iters=4, last_only=True)["flows"]
    assert torch.equal(last, output["flows"][-1])


@pytest.mark.parametrize("name", ["raft", "raft_small"])
def test_torchvision_checkpoints_load_and_convert(name):
    golden = np.load(GOLDEN / f"flow/{name}.npz")
    state = with_golden_weights(tf.RAFT(**tf.MODELS[name]), golden).state_dict()
    table = (line.split("\t") for line in (GOLDEN / f"flow/torchvision_keys_{name}.tsv").read_text().splitlines())
    torch.save({"model": {theirs: state[ours] for theirs, ours in table}}, "theirs.pth")
    torch.testing.assert_close(tf.load_model("theirs.pth").state_dict(), state, rtol=0, atol=0)
    convert_torchvision_raft.main(["theirs.pth", "ours.pth"])
    torch.testing.assert_close(torch.load("ours.pth"), state, rtol=0, atol=0)
    with pytest.raises(SystemExit):
        convert_torchvision_raft.main(["ours.pth", "theirs.pth"])
    assert "model" in torch.load("theirs.pth")


def test_loss_and_training_epe():
    golden = np.load(GOLDEN / "flow/raft.npz")
    batch = {
        "flow": torch.from_numpy(golden["loss_gt"]).permute(0, 2, 3, 1),
        "valid": torch.from_numpy(golden["loss_valid"]) >= 0.5,
    }
    args = tf.parse_args(
        ["--stage", "chairs", "--gamma", str(golden["loss_gamma"]), "--loss", "L1Loss", "--loss_weights", "2"]
    )
    loss, terms = tf.compute_loss({"flows": list(torch.from_numpy(golden["loss_preds"]))}, batch, args)
    expected = [2 * golden["loss_value"], golden["loss_value"], golden["loss_metrics"][0]]
    np.testing.assert_allclose([loss, terms["l1"], terms["epe"]], expected, rtol=1e-5)


def test_matching_loss_is_least_at_the_true_match():
    first = 3 * torch.randn(1, 64, 6, 6)
    output, mask = {"features": torch.cat([first, first.roll(1, 3)])}, torch.ones(1, 1, 48, 48)
    right = torch.tensor([8.0, 0]).view(1, 2, 1, 1) * mask
    loss = quick_raft.matching_loss
    assert loss(output, right, mask, 1) < 0.01 and loss(output, right.flip(1), mask, 1) > 10


@pytest.mark.parametrize("small", [False, True])
def test_gru_with_the_context_computed_once_equals_the_plain_one(small):
    gru, (hidden, context, motion) = tf.GRU([4, 3, 5], small), torch.randn(2, 12, 6, 7).split([4, 3, 5], 1)
    fast = gru(hidden, motion, gru.prepare(context))
    for suffix in gru.kernels:
        z, r = (getattr(gru, f"conv{gate}{suffix}")(torch.cat([hidden, context, motion], 1)).sigmoid() for gate in "zr")
        hidden = (1 - z) * hidden + z * getattr(gru, f"convq{suffix}")(
            torch.cat([r * hidden, context, motion], 1)
        ).tanh()
    assert_same_gradients(gru, fast.square().sum(), hidden.square().sum())


@pytest.mark.parametrize("spread", [2, 100])
def test_lookup_by_tiles_equals_the_whole_volume(spread):
    first, second = torch.randn(2, 2, 8, 30, 27)
    targets = tf.pixel_grid(first) + spread * torch.randn(2, 30, 27, 2) + spread
    scales = [torch.nn.functional.avg_pool2d(second, 2**i) for i in range(4)]
    tiled, whole = tiles.look_up(tf.Correlation, first, scales, 3, targets), tf.Correlation(first, scales, 3)(targets)
    torch.testing.assert_close(tiled, whole, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("device", "size", "free_gib", "tiled"),
    [
        ("cpu", (720, 1280), None, False),
        ("cpu", (1080, 1920), None, True),
        ("meta", (720, 1280), None, False),  # without asking the device
        ("meta", (1080, 1920), 7.5, False),
        ("meta", (1080, 1920), 5.5, True),
        ("meta", (2160, 3840), 78, True),
    ],
)
def test_tiles_are_for_where_memory_is_short(device, size, free_gib, tiled, monkeypatch):
    backend = types.SimpleNamespace(mem_get_info=lambda _: [free_gib * 2**30])
    backend.memory_reserved = backend.memory_allocated = lambda _: 0
    monkeypatch.setattr(torch, "get_device_module", lambda _: backend)
    monkeypatch.setattr(tf, "Correlation", lambda *_: "whole")
    model, features = tf.RAFT(small=True), torch.zeros(1, 1, size[0] // 8, size[1] // 8, device=device)
    with torch.no_grad():
        assert (model.correlation(features, features) != "whole") == tiled
    assert model.correlation(features, features) == "whole"


@pytest.mark.parametrize("options", [{"small": False}, {"small": True, "levels": 2, "thin": 2, "relative": True}])
@torch.no_grad()
def test_a_tiled_model_gives_the_same_flow(options):
    model, frames = tf.build_model(options).eval(), 255 * torch.rand(2, 1, 3, 40, 200)
    whole = model(*frames, iters=2)["flows"]
    model.always_tile = True
    torch.testing.assert_close(model(*frames, iters=2)["flows"], whole, atol=1e-3, rtol=0)


def test_instance_norm_is_the_same_on_the_cpu_as_elsewhere():
    norm, x = tf.InstanceNorm(5), 3 * torch.randn(2, 5, 6, 7) + 1
    torch.testing.assert_close(norm(x), torch.nn.InstanceNorm2d.forward(norm, x))


@pytest.mark.parametrize("small", [False, True])
def test_a_plain_forward_gives_every_iteration_and_reaches_every_parameter(small):
    model = tf.RAFT(small)
    flows = model(*255 * torch.rand(2, 1, 3, 32, 32))["flows"]
    assert len(flows) == 12
    flows[-1].abs().mean().backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if name.endswith("weight"))


def test_correlation_and_upsampling_stay_float32_under_autocast():
    model = tf.RAFT()
    first, second = torch.randn(2, 1, 8, 6, 6)
    flow = torch.full((1, 2, 6, 6), 30.03)  # which bfloat16 rounds to 30
    exact = model.correlation(first, second)(tf.pixel_grid(first)[None] + 0.3)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model.correlation(first, second)(tf.pixel_grid(first)[None] + 0.3), exact)
        fine = model.upsample(flow, torch.randn(1, 128, 6, 6))
    torch.testing.assert_close(fine[..., 8:-8, 8:-8], torch.full((1, 2, 32, 32), 240.24))


def test_describe_changes_neither_the_flags_nor_the_checkpoint():
    args = tf.parse_args(["-n", "demo", "--network", '{"relative": true}'])
    checkpoint = {"spec": {"model": {"small": False}}}
    before = copy.deepcopy([vars(args), checkpoint])
    assert tf.describe(args, checkpoint) == {"model": {"small": False, "relative": True}}
    assert [vars(args), checkpoint] == before


@pytest.mark.parametrize("size", [(1, 1), (7, 90), (64, 64), (101, 35)])
@pytest.mark.parametrize("small", [False, True])
def test_frames_of_any_size_give_finite_flow(size, small):
    flow = tf.RAFT(small).eval()(*255 * torch.rand(2, 1, 3, *size), iters=2)["flows"][-1]
    assert flow.shape == (1, 2, *size) and flow.isfinite().all()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory as Linux reports it")
def test_1440p_frames_fit_in_4_gib():
    torch.save(tf.RAFT().state_dict(), "raft.pth")
    frames = tf.GeneratedPairs(range(1), (1440, 2560))[0]["frames"]
    for name, frame in zip(("a.jpg", "b.jpg"), frames, strict=True):
        tf.cv2.imwrite(name, frame)
    flags = "--checkpoint raft.pth --iters 2 --predict a.jpg b.jpg --work_dir out --device cpu".split()
    code = f"import train_flow; train_flow.main({flags})\n"
    code += "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    assert int(python("-c", code, env={"PYTHONPATH": str(ROOT)}).split()[-1]) < 4 * 2**20
    assert tf.read_flow("out/predictions/a.flo")[1].all()


@pytest.mark.slow
@test_cuda.pytestmark
def test_precision_on_the_stand_in_gpu():
    assert "3 passed" in test_cuda.check("check_flow.py")


def test_metrics_follow_their_definitions():
    truth = np.array([[[100.0, 0], [0, 10], [0, 0], [0, 0]]])
    flow = truth + [[[4, 0], [0, 4], [0.5, 0], [99, 99]]]  # 4 px is an outlier only for the shorter vector
    one = tf.score_pair(flow, truth, np.array([[1, 1, 1, 0]], bool))
    other = tf.score_pair(flow, truth, np.array([[0, 0, 1, 0]], bool))
    expected = dict(epe=(8.5 / 3 + 0.5) / 2, zero_epe=110 / 6, fl_all=25, px1=50, px3=50, px5=100)
    assert tf.flow_metrics([one, other]) == pytest.approx(expected)
    assert tf.score_pair(flow, truth, np.zeros((1, 4), bool)) == {}


def test_colour_wheel():
    colours = tf.colour_flow(np.array([[[1.0, 0], [0, 1], [-1, 0], [0, -1], [0, 0]]]), 1)[0, :, ::-1]
    np.testing.assert_allclose(
        colours, [(255, 0, 0), (255, 229, 0), (0, 209, 255), (88, 0, 255), (255, 255, 255)], atol=1
    )


def test_warm_start_carries_vectors_to_where_they_point():
    coarse = torch.zeros(1, 2, 5, 9)
    coarse[0, 0, 2, :] = 1
    coarse[0, 0, 2, 2] = 1.25
    assert flow_submission.project_forward(coarse)[0, 0, 2, 2:5].tolist() == [1, 1.25, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("Middlebury", {"middlebury": (0.3636, 3.8480)}),
        ("Sintel", {"sintel_clean": (2.0763, 17.4865), "sintel_final": (2.3516, 17.4865)}),
        ("KITTI2012", {"kitti2012": (0.2842, 2.840)}),
        ("FlyingChairs_release", {"chairs": (1.8488, 5.2796)}),
    ],
)
def test_raft_small_scores_what_it_scores_in_the_original(folder, expected, tmp_path):
    weights = real_data("flow/models/raft-small.pth")
    call("flow", "--test", "--checkpoint", weights, "--data", real_data(f"flow/{folder}"), "--work_dir", ".")
    found = {name: (figures["epe"], figures["zero_epe"]) for name, figures in read_json(tmp_path / "test.json").items()}
    assert found == {name: pytest.approx(values, abs=0.002) for name, values in expected.items()}


@pytest.mark.slow
def test_kitti_2015_scores_what_it_scores_in_the_original_in_float64(tmp_path, monkeypatch):
    """This pair amplifies rounding: in float32 the original itself gives 7.549 to 7.562, by threads and kernels."""
    flags = ["--checkpoint", real_data("flow/models/raft-small.pth"), "--data", real_data("flow/KITTI")]
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    monkeypatch.setattr(torch, "float32", torch.float64)
    monkeypatch.setattr(tf, "build_model", lambda *given, real=tf.build_model: real(*given).double())
    call("flow", "--test", *flags, "--device", "cpu", "--work_dir", ".")
    assert read_json(tmp_path / "test.json")["kitti"]["epe"] == pytest.approx(7.560658, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frames", "truth", "expected"),
    [
        (
            "KITTI2012/training/image_0/000045_1{}.png",
            "KITTI2012/training/flow_noc/000045_10.png",
            (0.7895, 4.98, 86.98),
        ),
        ("KITTI2012/training/image_0/000157_1{}.png", "KITTI2012/training/flow_noc/000157_10.png", (0.2824, 0, 98.23)),
        (
            "FlyingChairs_release/data/00001_img{1}.ppm",
            "FlyingChairs_release/data/00001_flow.flo",
            (2.7311, 17.72, 69.98),
        ),
        (
            "FlyingChairs_release/data/00002_img{1}.ppm",
            "FlyingChairs_release/data/00002_flow.flo",
            (0.9665, 3.83, 88.13),
        ),
    ],
)
def test_single_pairs_score_what_they_score_in_the_original(frames, truth, expected):
    root = real_data("flow")
    pair = (*(str(root / frames.format(i, i + 1)) for i in (0, 1)), str(root / truth))
    name, args = (
        frames[:5].lower().replace("flyin", "chairs"),
        tf.parse_args(["--test", "--checkpoint", str(root / "models/raft-small.pth")]),
    )
    with tf.common.Run(args) as run:
        run.prepare(model := tf.RAFT(small=True))
        figures = tf.evaluate(run, model, {name: tf.Pairs({name: [pair]})})[name]
    assert figures["epe"] == pytest.approx(expected[0], abs=0.005)
    assert (figures["fl_all"], figures["px1"]) == pytest.approx(expected[1:], abs=0.05)
