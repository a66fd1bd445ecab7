"""projects/train_events.py: the model against the original's outputs, and the commands."""

import json
import signal
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from support import (
    GOLDEN,
    ROOT,
    assert_same_run,
    call,
    load,
    metrics,
    python,
    read_json,
    real_data,
    refused,
    with_golden_weights,
    write_flow_pairs,
)
from test_events_data import SIZE, grid_of, random_events, short_mvsec, write_chairs2, write_recording  # noqa: F401

import common
import train_flow
from projects import train_events as te
from tools import export

sys.path.insert(0, str(ROOT / "tests/devices"))
import test_cuda
import test_devices

SCRIPT = ROOT / "projects/train_events.py"
GOLD = dict(np.load(GOLDEN / "events/dceiflow.npz"))
TINY = ["-n", "demo", "--seed", 1, "--batch_size", 2, "--total_iter", 3, "--eval_steps", 2, "--crop_size", 16, 24]
TINY += ["--workers", 0, "--isbi"]


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """Of a tiny run on simulated events."""
    return [*TINY, "--data", write_flow_pairs(tmp_path_factory.mktemp("pairs"), range(4), SIZE), "--ema", 0.5]


@pytest.fixture(scope="module")
def trained(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("events")
    call("events", *flags, "--device", "cpu", "--work_dir", folder)
    return folder


@pytest.fixture(scope="module")
def published():
    return with_golden_weights(te.DCEIFlow(), GOLD)


def golden_batch():
    flow = torch.tensor([6.0, -3.0]).expand(1, 128, 160, 2)
    valid = torch.ones(1, 128, 160, dtype=torch.bool)
    grid = torch.from_numpy(grid_of(GOLD["events"], (128, 160))[None])
    batch = {"grid": grid, "flow": flow, "valid": valid & (torch.arange(160) >= 40)}
    return torch.from_numpy(GOLD["input"]).float(), batch | {"backward_flow": -flow, "backward_valid": valid}


def save_as_the_original(model, path, **more):
    torch.save({"model": {f"module.{name}": value for name, value in model.state_dict().items()}} | more, path)


# ---- the published model


@torch.no_grad()
def test_the_model_is_the_originals_in_both_directions(published):
    frames, batch = golden_batch()
    grids = te.both_ways(batch, signed=False)["grid"].permute(0, 3, 1, 2).contiguous()
    output = published.eval()(frames[:1], grids, 4, frames[1:])

    coarse = torch.from_numpy(GOLD["output_backward_low"][None])
    backward = torch.nn.functional.interpolate(8 * coarse, (128, 160), mode="bilinear", align_corners=True)[0]
    np.testing.assert_allclose(output["flows"][-1], np.stack([GOLD["output"], backward]), atol=2e-3, rtol=0)
    np.testing.assert_allclose(output["guess"][0, ::16], GOLD["output_pseudo_sub"], atol=2e-4)


@pytest.mark.parametrize("case", ["one", pytest.param("bi", marks=pytest.mark.slow)])
def test_both_losses_and_their_gradients_are_the_originals(case):
    model = with_golden_weights(te.DCEIFlow(), GOLD).train()
    frames, batch = golden_batch()
    if case == "bi":
        batch = te.both_ways(batch, signed=False)

    output = model(frames[:1], batch["grid"].permute(0, 3, 1, 2), 4, frames[1:])
    loss, terms = te.compute_loss(output, batch, te.parse_args([]))
    assert loss.item() == pytest.approx(GOLD[f"loss_{case}"], rel=1e-4)
    assert terms["features"].item() == pytest.approx(GOLD[f"loss_{case}_feature"], rel=1e-4)
    # the original averages the two directions' EPE, and we pool their pixels
    assert terms["epe"].item() == pytest.approx(GOLD[f"loss_{case}_epe"], rel=1e-4 if case == "one" else 0.02)

    loss.backward()
    norms = [torch.stack([p.grad.norm() for p in part.parameters()]).norm().item() for part in model.children()]
    assert norms == pytest.approx(GOLD[f"grad_{case}"], rel=2e-3)


@pytest.mark.slow
def test_the_predictor_takes_the_originals_checkpoint_and_needs_no_second_frame(published):
    save_as_the_original(published, "DCEIFlow.pth")
    flow = te.Predictor("DCEIFlow.pth", "cpu", iters=4)(GOLD["input"][0, ::-1].transpose(1, 2, 0), GOLD["events"])
    assert flow.dtype == np.float32
    np.testing.assert_allclose(flow.transpose(2, 0, 1), GOLD["output"], atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("channels", "flags", "grid"),
    [(10, "", (5, False)), (5, "", (5, True)), (10, "--no_event_polarity", (10, True)), (10, "--event_bins 3", None)],
)
def test_the_grid_is_read_from_the_originals_weights(channels, flags, grid):
    checkpoint = {"state_dict": {"enet.conv1.weight": torch.ones(64, channels)}, "source": "theirs", "ours": False}
    args = te.parse_args(flags.split())
    checkpoint = te.read_checkpoint(checkpoint, args)
    if grid:
        assert tuple(te.describe(args, checkpoint)["grid"].values()) == grid
    else:
        with pytest.raises(common.UserError, match="has --event_bins 5, not 3"):
            te.describe(args, checkpoint)


@pytest.mark.slow
def test_the_readmes_commands_resume_and_test_the_originals_checkpoint(published, short_mvsec, capsys):  # noqa: F811
    order = list(GOLD["parameter_order"])
    shapes = [published.get_parameter(name).shape for name in order]
    state = [dict(step=i, exp_avg=torch.zeros(shape), exp_avg_sq=torch.ones(shape)) for i, shape in enumerate(shapes)]
    optimizer = {"state": dict(enumerate(state)), "param_groups": [{"params": list(range(len(order)))}]}
    save_as_the_original(published, "DCEIFlow_199.pth", optimizer=optimizer, lr_scheduler={}, index=199)

    write_chairs2(Path("data/FlyingChairs2"))
    train = "--task train --stage chairs2 --isbi --model DCEIFlow --batch_size 4 --epoch 200 --lr 0.0004"
    train += " --weight_decay 0.0001 --loss_gamma=0.80 --name DCEIFlow --crop_size 16 24"
    call("events", *train.split(), "--resume", "--checkpoint", "DCEIFlow_199.pth")
    assert "resuming from step 199, with the optimiser's state" in capsys.readouterr().out
    state = load("work_dirs/DCEIFlow/epoch_200.pth")["optimizer"]["state"]
    assert [order[int(state[i]["step"]) - 1] for i in range(len(order))] == list(dict(published.named_parameters()))

    call("events", *"--task test --stage mvsec --checkpoint DCEIFlow_199.pth --skip_num 4".split(), "--work_dir", "run")
    assert read_json(Path("run/test.json")).keys() == {"indoor_flying1", "outdoor_day1"}


@pytest.mark.parametrize("words", ["--isbi", "--model DCEIFlow", "--stage mvsec", "--test --checkpoint theirs.pth"])
def test_train_flow_points_here(words, capsys):
    torch.save({"enet.conv1.weight": torch.ones(1)}, "theirs.pth")
    assert "projects/train_events.py" in refused(capsys, "flow", *words.split())


# ---- runs


def test_a_stopped_run_ends_as_an_undisturbed_one(flags, trained, monkeypatch):
    def update(run, *args, real=common.Run.update, **terms):
        if run.step == 0:
            signal.raise_signal(signal.SIGTERM)
        return real(run, *args, **terms)

    monkeypatch.setattr(common.Run, "update", update)
    with pytest.raises(SystemExit, match="143"):
        call("events", *flags, "--device", "cpu", "--work_dir", "run")
    assert load("run/latest.pth")["step"] == 1

    call("events", *flags, "--device", "cpu", "--work_dir", "run")
    assert_same_run(Path("run"), trained)
    assert read_json(trained / "test.json").keys() == {"own", "own_ema"} and (trained / "preview.png").exists()


def losses(folder):
    return [row["loss"] for row in metrics(folder) if "loss" in row]


@pytest.mark.slow
def test_two_ranks_have_the_losses_and_scores_of_one(flags, trained):
    assert "2 processes" in python(SCRIPT, *flags, "--device", "cpu", "--nprocs", 2, "--work_dir", "run")
    assert losses(Path("run")) == pytest.approx(losses(trained), rel=1e-3)
    two, one = (read_json(folder / "test.json")["own"] for folder in (Path("run"), trained))
    assert (two.pop("weights"), two.pop("settings")) == (one.pop("weights"), one.pop("settings"))
    assert two == pytest.approx(one, rel=0.01)


ON_A_DEVICE = """
import sys
sys.path.insert(0, sys.argv[1])
from projects.train_events import main

main([*sys.argv[3:], "--device", sys.argv[2], "--work_dir", "run"])
main([*sys.argv[3:], "--device", sys.argv[2], "--work_dir", "big", *"--model dceiflow --iters 2 --amp bf16".split()])
for folder in ("run", "big"):
    main(["--device", sys.argv[2], "--work_dir", folder, "--predict", "recording"])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "env"),
    [
        pytest.param("npu", test_devices.STAND_IN, marks=test_devices.needs_stand_in),
        pytest.param("cuda", test_cuda.STAND_IN, marks=test_cuda.pytestmark),
    ],
)
def test_both_models_train_and_predict_on_the_stand_in_devices(device, env, flags, trained):
    write_recording(Path("recording"), frames=2)
    output = python("-c", ON_A_DEVICE, ROOT, device, *flags, "--total_iter", 1, env=env)
    assert output.count(f"device: {device}") == 2 and "precision: bf16" in output
    assert losses(Path("run")) == pytest.approx(losses(trained)[:1], rel=1e-3)

    for folder in map(Path, ("run", "big")):
        (row,) = read_json(folder / "predictions.json")
        events = random_events(0, 300)[: row["events"]]
        expected = te.Predictor(folder / "best.pth", "cpu")(row["input"], events)
        np.testing.assert_allclose(train_flow.read_flow(row["flow"])[0], expected, atol=0.01)


def test_mvsec_is_scored_densely_and_at_events(trained, short_mvsec):  # noqa: F811
    """Its frames are blank, so the flow is zero, and the error is the truth's length."""
    words = "--task test --stage mvsec --skip_num 4 --work_dir run"
    call("events", *words.split(), "--checkpoint", trained / "best.pth")
    for scores in read_json(Path("run/test.json")).values():
        found = [scores[name] for name in ("samples", "epe", "sparse_epe", "sparse_zero_epe", "ol")]
        assert found == pytest.approx([1, 20**0.5, 20**0.5, 20**0.5, 100], abs=0.02)


def test_predict_gives_the_predictors_flow_and_goes_on_past_a_damaged_frame(trained, capsys):
    events = write_recording(Path("recording"))
    Path("recording/images/1.png").write_text("damaged")
    words = ["--checkpoint", trained / "best.pth", "--predict", "recording", "--work_dir", "run"]
    assert "images/1.png" in refused(capsys, "events", *words)

    predict = te.Predictor(trained / "best.pth")
    rows = read_json(Path("run/predictions.json"))
    assert [(row["start"], row["end"]) for row in rows] == [(0, 0.25), (0.5, 0.75)]
    for row in rows:
        expected = predict(row["input"], events[(row["start"] <= events[:, 2]) & (events[:, 2] < row["end"])])
        assert np.abs(expected).max() > 0.01 and Path(row["picture"]).exists()
        np.testing.assert_allclose(train_flow.read_flow(row["flow"])[0], expected, atol=1e-5)


def test_a_bad_recording_does_not_stop_the_next(trained, capsys):
    for name in ("bad", "good"):
        write_recording(Path(name), frames=3)
    with open("bad/events.txt", "a") as file:
        file.write("0.5 ?? 3\n")
    words = ["--checkpoint", trained / "best.pth", "--predict", "bad", "good", "--work_dir", "run"]
    assert "bad/events.txt" in refused(capsys, "events", *words)
    assert [row["input"] for row in read_json(Path("run/predictions.json"))] == [f"good/images/{i}.png" for i in (0, 1)]


def test_a_resume_after_the_events_changed_keeps_no_old_flow(trained, monkeypatch):
    write_recording(Path("recording"))
    words = ["--checkpoint", trained / "best.pth", "--predict", "recording", "--work_dir", "run"]

    def write_flow(path, flow, real=te.write_flow):
        if path.stem.endswith("2"):
            signal.raise_signal(signal.SIGTERM)
        real(path, flow)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(te, "write_flow", write_flow)
        call("events", *words)
    Path("recording/events.txt").write_text("0.1 1 2 1\n0.3 1 2 1\n0.6 1 2 1\n")
    call("events", *words)
    assert [row["events"] for row in read_json(Path("run/predictions.json"))] == [1, 1, 1]


def test_a_flat_folder_has_pairs_held_out_and_a_test_scores_those(trained):
    call("events", "--test", "--checkpoint", trained / "best.pth", "--work_dir", "run")
    scored = read_json(Path("run/test.json"))["own"]["samples"]
    assert (
        scored
        == read_json(trained / "test.json")["own"]["samples"]
        == 4 - load(trained / "best.pth")["checksums"]["data"][0]
    )


def test_an_edited_network_refuses_the_weights(trained, monkeypatch):
    monkeypatch.setattr(te.ShiftNet, "radius", 2)
    with pytest.raises(common.UserError, match="best.pth"):
        te.Predictor(trained / "best.pth")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["shiftnet", "dceiflow"])
def test_an_exported_model_gives_the_predictors_flow(model, trained, request):
    weights = trained / "best.pth"
    if model == "dceiflow":
        save_as_the_original(request.getfixturevalue("published"), weights := "DCEIFlow.pth")
    export.main([str(weights), *"events.onnx --size 35 42 --iters 2".split()])
    session = onnxruntime.InferenceSession("events.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["grid"]) == {"bins": 5, "signed": False}

    predict = te.Predictor(weights, "cpu", iters=2)
    picture = train_flow.generate_texture(np.random.default_rng(0), 35, 42)
    events = random_events(0, 500, (35, 42))
    grid = predict.grid(events, (35, 42)).transpose(2, 0, 1)
    (flow,) = session.run(
        None, {"frame": picture[None, ..., ::-1].transpose(0, 3, 1, 2).astype("f"), "grid": grid[None]}
    )
    np.testing.assert_allclose(flow[0].transpose(1, 2, 0), predict(picture, events), atol=2e-3)


@pytest.mark.parametrize("size", [(1, 1), (21, 37)])
def test_without_events_the_small_model_gives_no_flow_at_any_size(size, trained):
    flow = te.Predictor(trained / "best.pth")(np.random.default_rng(0).integers(0, 256, size, np.uint8), [])
    assert flow.shape == (*size, 2) and np.abs(flow).max() < 1e-4


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--small", "no effect in DCEIFlow"),
        ("--iters 3", "--model dceiflow"),
        ("-n demo --skip_num 4", "is not MVSEC"),
        ("--stage chairs2", "data/FlyingChairs2: no such folder"),
        ("--test --checkpoint raft.pth", "use train_flow.py"),
    ],
)
def test_what_cannot_be_honoured_is_refused(words, cause, capsys):
    torch.save({"fnet.conv1.weight": torch.ones(1)}, "raft.pth")
    assert cause in refused(capsys, "events", *words.split())


@pytest.mark.slow
def test_a_short_demo_learns_and_finds_a_real_cameras_motion():
    recording = real_data("events/slider_depth")
    call("events", "--seed", 0, "--total_iter", 400, "--batch_size", 4, "--crop_size", 48, 48, "--work_dir", "run")
    scores = read_json(Path("run/test.json"))["generated"]
    assert scores["epe"] < 0.75 * scores["zero_epe"]

    call("events", "--work_dir", "run", "--predict", recording)
    u, v = np.median([row["median"] for row in read_json(Path("run/predictions.json"))], 0)
    assert -4.5 < u < -1.5 and abs(v) < 1
