"""train_skeleton.py's graphs, models and pipelines against PYSKL's outputs."""

import ast

import numpy as np
import pytest
import torch
from support import GOLDEN, assert_same_gradients, real_data, with_golden_weights

import train_skeleton as ts
from compat import pyskl

PIPELINE = np.load(GOLDEN / "skeleton/pipeline.npz")
CASES = {k: v for k, v in ast.literal_eval(str(PIPELINE["cases"])).items() if not k.startswith("heatmap")}


@pytest.mark.parametrize("layout", ts.LAYOUTS)
def test_graphs_and_bones(layout):
    golden = np.load(GOLDEN / "skeleton/graphs.npz")
    for mode in ("spatial", "stgcn_spatial", "binary_adj"):
        np.testing.assert_allclose(ts.adjacency(layout, mode), golden[f"{layout}/{mode}"])
    np.testing.assert_allclose(ts.adjacency(layout, "stgcn_spatial", 2), golden[f"{layout}/stgcn_spatial_hop2"])
    pairs = golden[f"{layout}/bone_pairs"]
    clip = {"x": np.arange(len(pairs), dtype=float).reshape(1, 1, -1, 1), "dims": 3}
    ts.features(clip, layout, ["b"])
    assert clip["x"][0, 0, pairs[:, 0], 0].tolist() == (pairs[:, 0] - pairs[:, 1]).tolist()


def test_own_edges_turn_towards_the_first_joint():
    assert ts.edges_of("1-0, 1-2,3-2") == [(0, 1), (2, 1), (3, 2)]


@pytest.mark.parametrize("name", ["stgcn", "stgcn++", "ctrgcn", "dgstgcn"])
def test_models(name):
    golden = np.load(GOLDEN / f"skeleton/{name.replace('++', 'pp')}.npz")
    configured = pyskl.read_model_config(ast.literal_eval(str(golden["note"])), "config")["backbone"]
    for options in (ts.MODELS.get(name, {"arch": name, "layout": "nturgb+d"}), configured):
        model = with_golden_weights(ts.build_model(options), golden).to(memory_format=torch.channels_last)
        assert list(model.state_dict()) == list(golden["keys"])  # the optimiser's state goes by position
        for training, field in ((False, "output"), (True, "output_batch_stats")):
            found = model.train(training)(torch.from_numpy(golden["input"])).detach()
            np.testing.assert_allclose(found, golden[field], atol=1e-4 * np.abs(golden[field]).max())
    torch.save({"state_dict": model.state_dict(), "meta": {"epoch": 1}}, "pyskl.pth")
    clips = torch.from_numpy(golden["input"])
    torch.testing.assert_close(ts.load_model("pyskl.pth")(clips), model.eval()(clips), rtol=0, atol=0.02)


def test_dgstgcn_starts_as_in_pyskl():
    model = ts.build_model({"arch": "dgstgcn", "layout": "nturgb+d"})
    assert sum(p.numel() for p in model.parameters()) == 1_701_172
    first, *others = (block.gcn.A.detach() for block in model.backbone.gcn)
    assert (first.mean(), first.std()) == pytest.approx((0.04, 0.02), abs=1e-3)
    assert all(torch.equal(A, first) and A.data_ptr() != first.data_ptr() for A in others)
    state = model.state_dict()
    assert not any(state[key].any() for key in state if key.endswith(("alpha", "beta", "add_coeff", "fc_cls.bias")))
    assert state["cls_head.fc_cls.weight"].std() == pytest.approx(0.01, rel=0.05)


@pytest.mark.parametrize(("joints", "base", "ratio"), [(17, 36, 0.125), (33, 50, 0.3)])
def test_dgstgcn_of_any_size_is_recognised_from_its_weights(joints, base, ratio):
    sizes = dict(base_channels=base, gcn_ratio=ratio, num_filter=3, num_stages=3, inflate_stages=[3], down_stages=[3])
    model = ts.build_model({"arch": "dgstgcn", "layout": f"0-{joints - 1}", "in_channels": 2} | sizes).eval()
    torch.save(model.state_dict(), "bare.pth")
    clips = torch.randn(2, 1, 6, joints, 2)
    torch.testing.assert_close(ts.load_model("bare.pth")(clips), model(clips))


def test_hagrid_checkpoint_reproduces_its_logits():
    expected = np.load(real_data("skeleton/hagrid_checkpoint/expected.npz"))
    model = ts.load_model(str(real_data("skeleton/hagrid_checkpoint/hagrid.pth")))
    found = model(torch.from_numpy(expected["input"])).detach()
    np.testing.assert_allclose(found, expected["output"], atol=1e-4 * np.abs(expected["output"]).max())


@pytest.mark.parametrize("name", CASES)
def test_pipelines(name):
    case, prefix = CASES[name], CASES[name]["sample"] + "/"
    entry = {key.removeprefix(prefix): PIPELINE[key] for key in PIPELINE if key.startswith(prefix)} | {"id": name}
    layout = ts.layout_for(entry["keypoint"].shape[2])
    pipeline = pyskl.read_pipeline(case["pipeline"], name, ts.STEPS | pyskl.STEPS)
    model = {"layout": layout, "in_channels": PIPELINE[f"out/{name}"].shape[-1]}
    clip = ts.prepare_clip(
        entry, {"model": model, "dims": 3 if layout == "nturgb+d" else 2, "pipelines": {"test": pipeline}}, name
    )
    np.random.seed(case["seed"])
    found = ts.make_sample(clip, pipeline, test=case["seed"] is None)["clips"]
    np.testing.assert_allclose(found, PIPELINE[f"out/{name}"], atol=2e-3 if "3d" in name else 1e-5)


@pytest.mark.parametrize("key", [key for key in PIPELINE if key.startswith("inds/")])
def test_frames_of_a_test(key):
    total, views = map(int, key[5:].split("_"))
    clip = {"x": np.arange(total)[None], "test": True}
    ts.uniform_sample(clip, 100, views)
    assert clip["x"][0].tolist() == PIPELINE[key].tolist()


def test_uniform_sample_decode_loops_within_its_window():
    for _ in range(20):
        clip = {"x": np.arange(40)[None], "test": False}
        ts.STEPS["UniformSampleDecode"](clip, 30, p_interval=0.25)
        assert np.ptp(clip["x"]) == 9 and np.bincount(clip["x"][0]).max() == 3


def test_noise_scales_with_the_body_and_spares_empty_frames():
    x = np.random.default_rng(0).uniform(0, 1, (1, 200, 25, 3)).astype(np.float32)
    x[0, 0] = 0
    clip = {"x": x.copy(), "dims": 3}
    pyskl.random_noise(clip, sigma=0.1)
    moved = np.linalg.norm(clip["x"] - x, axis=3)[0, 1:] / np.linalg.norm(np.ptp(x, axis=2), axis=2)[0, 1:, None]
    assert np.sqrt((moved**2).mean()) == pytest.approx(0.1, rel=0.05) and not clip["x"][0, 0].any()


@pytest.mark.parametrize("name", ["stgcn++", "ctrgcn"])
def test_absent_persons_are_computed_once_with_the_same_result(name):
    model = with_golden_weights(
        ts.Recognizer(**ts.MODELS[name]), np.load(GOLDEN / f"skeleton/{name.replace('++', 'pp')}.npz")
    )
    clips = torch.randn(4, 2, 8, 25, 3)
    clips[[0, 1, 2], [1, 1, 0]] = 0
    assert_same_gradients(model, model(clips, share_absent=True).square().mean(), model(clips).square().mean())


def test_graph_step_equals_the_plain_sum():
    unit, x = ts.GraphConv(4, 6, torch.rand(3, 5, 5), "importance", False), torch.randn(2, 4, 7, 5)
    plain = unit.bn(torch.einsum("nkctv,kvw->nctw", unit.conv(x).view(2, 3, 6, 7, 5), unit.A * unit.PA)).relu()
    assert_same_gradients(unit, unit(x).pow(3).mean(), plain.pow(3).mean())


def test_mean_class_counts_a_class_that_is_only_predicted():
    figures = ts.class_metrics(np.eye(3)[[0, 0, 2, 1]], np.array([0, 0, 0, 1]))
    assert figures == {"samples": 4, "top1": 75, "top5": None, "mean_class": pytest.approx(100 * (2 / 3 + 1) / 3)}


@pytest.mark.parametrize("seed", range(5))
def test_top1_and_top5_equal_a_stable_sort_even_with_ties(seed):
    rng = np.random.default_rng(seed)
    scores, labels = rng.integers(0, 4, (200, 9)) / 4, rng.integers(0, 9, 200)
    hits = np.argsort(-scores, kind="stable") == labels[:, None]
    figures = ts.class_metrics(scores, labels)
    assert [figures["top1"], figures["top5"]] == pytest.approx([100 * hits[:, :k].any(1).mean() for k in (1, 5)])


def test_the_preview_draws_a_bone_where_it_is_and_upright():
    x = np.array([[0, 1, 0], [0, 2, 0], [1, 2, 0]], np.float32)[None, None] + 1  # a post with an arm at its larger y
    for dims, right, arm_row, colour in ((2, True, 243, (40, 130, 0)), (3, False, 12, (30, 30, 210))):
        image = ts.draw({"x": x, "dims": dims}, "0-1,1-2", right)
        assert tuple(image[arm_row, 128]) == tuple(image[128, 12]) == colour
        assert (image[255 - arm_row, 128] == 245).all()
