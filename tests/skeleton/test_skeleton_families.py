"""The models in models/skeleton/ against PYSKL's outputs, and in the script."""

import ast
from pathlib import Path

import numpy as np
import pytest
import torch
from support import GOLDEN, ROOT, call, load, python, with_golden_weights

import common
import train_skeleton as ts
from compat import pyskl
from models.skeleton import posec3d

FILES = common.model_files("skeleton")
PARAMETERS = dict(aagcn=3_781_668, msg3d=3_194_595, slowonly=2_024_860, c3d=3_404_892, x3d=254_508)


def built(name, **options):
    return ts.build_model({"arch": name, "layout": "coco" if name in posec3d.NAMES else "nturgb+d"} | options)


def small(name):
    if recipes := getattr(common.import_model("skeleton", name), "RECIPES", None):
        return built(name, **recipes["small"]["backbone"])
    return built(name, base_channels=12, num_stages=2, inflate_stages=[2], down_stages=[2])


@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.slow) for name in PARAMETERS])
def test_golden_outputs_from_a_config_and_from_the_weights_alone(name):
    golden = np.load(GOLDEN / f"skeleton/{name}.npz")
    options = pyskl.read_model_config(ast.literal_eval(str(golden["note"])), "config", FILES)["backbone"]
    configured = with_golden_weights(built(name, **options | {"dropout": 0}), golden)
    assert list(configured.state_dict()) == list(golden["keys"])  # the optimiser's state goes by position
    assert sum(p.numel() for p in configured.parameters()) == PARAMETERS[name]

    torch.save({"state_dict": configured.state_dict(), "meta": {"epoch": 1}}, "pyskl.pth")
    for model, field in ((ts.load_model("pyskl.pth"), "output"), (configured.train(), "output_batch_stats")):
        with torch.no_grad():
            found = getattr(model, "classify", model)(torch.from_numpy(golden["input"]))
        np.testing.assert_allclose(found, golden[field], atol=1e-4 * np.abs(golden[field]).max())


@pytest.mark.parametrize("layout", ["nturgb+d", "coco"])
def test_msg3d_builds_pyskls_graphs_from_any_mode(layout):
    golden = np.load(GOLDEN / "skeleton/msg3d_graphs.npz")
    keys = {"scales": "sgcn2.0", "window3": "gcn3d2.gcn3d.0.gcn3d.1", "window5": "gcn3d2.gcn3d.1.gcn3d.1"}
    for mode in ("binary_adj", "spatial"):
        state = built("msg3d", layout=layout, graph=mode, base_channels=6).state_dict()
        for name, key in keys.items():
            np.testing.assert_allclose(state[f"backbone.{key}.A"], golden[f"{layout}/{name}"], atol=1e-7)
            assert 0 < state[f"backbone.{key}.PA"].abs().max() <= 1e-6


def test_aagcn_starts_as_in_pyskl():
    state = built("aagcn", num_stages=2, inflate_stages=[2]).state_dict()
    block = {key.removeprefix("backbone.gcn.1."): value for key, value in state.items()}
    variances = {
        "gcn.conv_a.0": 2 / 32,
        "gcn.conv_d.2": 2 / (64 * 128 * 3),
        "gcn.conv_sa": 2 / (129 * 25),
        "gcn.conv_ta": 0,
        "gcn.fc1c": 2 / 128,
        "gcn.fc2c": 0,
        "gcn.down.0": 2 / 128,
        "tcn.conv": 2 / (128 * 9),
        "cls_head.fc_cls": 1e-4,
    }
    for key, variance in variances.items():
        assert block[f"{key}.weight"].var() == pytest.approx(variance, rel=0.1) and not block[f"{key}.bias"].any()
    assert block["gcn.bn.weight"].max() == pytest.approx(1e-6) and block["gcn.alpha"] == 0
    assert block["residual.conv.weight"].var() == pytest.approx(1 / (3 * 64), rel=0.1)  # torch's own


@pytest.mark.parametrize("name", posec3d.NAMES)
def test_posec3d_starts_as_in_pyskl(name):
    for key, value in built(name, stage_blocks=[1, 1, 1]).state_dict().items():
        if key.endswith("conv.weight") and value.numel() > 2000:
            assert value.var() == pytest.approx(2 / value[:, 0].numel(), rel=0.15)
        elif key.endswith("bn.weight"):
            assert value.unique().tolist() == [0 if ".conv3." in key else 1]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("aagcn", dict(ts.NARROW, num_person=1, in_channels=2, layout="openpose")),
        ("msg3d", dict(base_channels=8, num_gcn_scales=3, num_g3d_scales=2, num_person=3, in_channels=6)),
        *((name, dict(base_channels=8, stage_blocks=[2, 1, 3], layout="handmp")) for name in posec3d.NAMES),
    ],
)
def test_any_size_is_recognised_from_its_weights(name, options):
    model = built(name, **options)
    torch.save(model.state_dict(), "bare.pth")
    found = ts.read_checkpoint("bare.pth")["spec"]["model"]
    assert found["arch"] == name and all(found[key] == value for key, value in options.items() if key != "layout")
    torch.testing.assert_close(ts.load_model("bare.pth").state_dict(), model.state_dict())


def test_a_users_file_in_models_recognises_its_own_weights(monkeypatch):
    Path("mine.py").write_text("def read_architecture(state):\n    return {'width': len(state['mix.bias'])}\n")
    monkeypatch.setattr(common, "model_files", lambda task: {"mine": Path("mine.py")})
    torch.save({"mix.bias": torch.ones(7), "cls_head.fc_cls.weight": torch.ones(3, 7)}, "bare.pth")
    assert ts.read_checkpoint("bare.pth")["spec"]["model"] == dict(arch="mine", width=7, num_classes=3, num_person=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_no_graph_break(name):
    model = small(name)
    model.dropout = 0
    clips = torch.rand(2, 2, 8, 25, 3)
    if name in posec3d.NAMES:
        clips = torch.rand(2, 2, 8, 17, 6) * torch.tensor([20, 20, 20, 20, 1, 0])
    torch._dynamo.reset()
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(clips), model(clips))


@pytest.mark.slow
@pytest.mark.parametrize("name", PARAMETERS)
def test_a_users_pickle_trains_and_predicts(name, tiny):
    call(
        "skeleton",
        *tiny["skeleton"],
        "-n",
        "small",
        "--model",
        name,
        "--total_iter",
        2,
        "--test_clips",
        1,
        "--work_dir",
        "run",
    )
    data = common.read_pickle(tiny["skeleton"][-3])
    (top, *_) = ts.Predictor("run/latest.pth")(data["annotations"][20])
    assert np.load("run/scores.npz")["scores"][0, top["label"]] == pytest.approx(top["score"], abs=1e-5)


def test_a_models_recipe_beats_the_scripts_but_no_flag(tiny):
    flags = ["--data", tiny["skeleton"][-3], "--total_iter", 1, "--test_clips", 1, "--work_dir", "run"]
    call("skeleton", "-n", "small", "--model", "x3d", "--clip", 7, *flags)
    saved = load("run/latest.pth")
    recipe = posec3d.RECIPES["small"]
    assert [saved["settings"][name] for name in ("clip", "batch_size")] == [7, recipe["batch_size"]]
    assert ts.option(saved["spec"]["pipelines"]["test"], "clip_len") == recipe["clip_len"]


@pytest.mark.parametrize("name", ["aagcn", "msg3d"])
def test_statistics_for_each_slot_keep_the_number_of_persons(name, tiny):
    spec = ts.load_data(ts.parse_args([*tiny["skeleton"], "--model", name]), None)[2]
    with pytest.raises(common.UserError, match="--num_person"):
        ts.describe(ts.parse_args(["--test", "--num_person", "2"]), {"spec": spec}, {}, [])


@pytest.mark.slow
@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="the stand-in npu needs torch 2.13")
def test_each_family_trains_on_the_stand_in_npu(tiny):
    program = "import sys, train_skeleton as ts\n"
    program += f"for name in {list(FILES)}: ts.main([*sys.argv[1:], '--model', name, '--work_dir', name])"
    flags = [*tiny["skeleton"], "--device", "npu", "--amp", "bf16", "--total_iter", 1, "--batch_size", 2]
    flags += ["--test_clips", 1, "--test_batch_size", 8, "--workers", 0]
    python("-c", program, *flags, env={"PYTHONPATH": f"{ROOT}:{ROOT / 'tests/devices/standins'}"}, timeout=900)
    assert [load(f"{name}/latest.pth")["chosen"]["device"] for name in FILES] == ["npu"] * len(FILES)
