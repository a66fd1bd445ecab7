"""From published or trained flow weights to a result: fine-tuning, --ema, videos, and the page's own example."""

import functools
import hashlib
import http.server
import re
import shlex
import threading
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from support import GOLDEN, ROOT, call, load, metrics, read_json, refused, write_flow_pairs, write_video

import common
import train_flow as tf
from compat import flow_weights
from prediction import flows, videos
from tools import export

PAGE = (ROOT / "docs/flow.md").read_text()
SHORT = ["--total_iter", 2, "--batch_size", 2, "--crop_size", 32, 32]
QUICK = [*SHORT, "--iters", 1, "--eval_iters", 1]


@pytest.fixture
def pairs():
    write_flow_pairs(Path("pairs/train"), range(2))
    write_flow_pairs(Path("pairs/val"), [2])
    return ["--data", "pairs"]


@pytest.fixture
def weights():
    """A RAFT-small whose one iteration gives (4, 0) everywhere."""
    state = tf.RAFT(small=True).state_dict()
    state["update_block.flow_head.conv2.weight"].zero_()
    state["update_block.flow_head.conv2.bias"].copy_(torch.tensor([0.5, 0]))
    torch.save(state, "raft.pth")
    return ["--checkpoint", "raft.pth"]


def scores(folder):
    return {(row["step"], row["split"]): row["epe"] for row in metrics(Path(folder)) if row["split"] != "train"}


# ---- fine-tuning


@pytest.mark.parametrize(
    ("flags", "recipe"),
    [
        ("--data pairs --checkpoint a.pth", "finetune"),
        ("--data pairs", "chairs"),
        ("--data pairs --checkpoint a.pth --stage kitti", "kitti"),
        ("--data pairs --checkpoint a.pth --test", "chairs"),
        ("--data pairs --checkpoint a.pth --resume", "chairs"),
    ],
)
def test_weights_and_data_alone_mean_fine_tuning(flags, recipe):
    assert tf.parse_args(flags.split()).recipe == recipe


def test_fine_tuning_needs_weights(pairs, capsys):
    assert "--checkpoint" in refused(capsys, "flow", "-n", "finetune", *pairs)


def test_the_start_is_scored_and_kept_if_training_does_harm(pairs, weights):
    call("flow", *pairs, *weights, *QUICK, "--lr", 0.5, "--work_dir", "run")
    truth = cv2.readOpticalFlow("pairs/val/2_flow.flo")
    found = scores("run")
    assert found[0, "own"] == pytest.approx(np.linalg.norm(truth - [4, 0], axis=2).mean(), rel=1e-5)
    assert found[2, "own"] > found[0, "own"]
    torch.testing.assert_close(load("run/best.pth")["state_dict"], dict(load("raft.pth")), rtol=0, atol=0)


def test_fine_tuning_keeps_a_runs_iterations_and_loss_unless_typed(pairs, finished):
    write_flow_pairs(Path("pairs/val"), [99])  # which that run has not learnt
    start = ["--checkpoint", finished("flow") / "best.pth"]
    call("flow", *pairs, *start, *SHORT, "--eval_iters", 3, "--work_dir", "run")
    settings = load("run/latest.pth")["settings"]
    assert (settings["iters"], settings["eval_iters"], settings["loss"]) == (2, 3, ["robust"])
    assert (settings["recipe"], settings["freeze_bn"]) == ("finetune", True)


@pytest.mark.slow
def test_a_run_of_chairs_that_this_command_began_goes_on(pairs, weights):
    call("flow", "--stage", "chairs", *pairs, *weights, *QUICK)
    call("flow", *pairs, *weights, *QUICK, "--total_iter", 3)
    (folder,) = Path("work_dirs").iterdir()
    assert load(folder / "latest.pth")["step"] == 3
    assert tf.parse_args([*pairs, "--checkpoint", "other.pth"]).recipe == "finetune"


def test_ema_is_scored_beside_the_model(pairs, weights):
    call("flow", *pairs, *weights, *QUICK, "--lr", 0.05, "--ema", 0.9, "--work_dir", "run")
    found = scores("run")
    assert found[0, "own_ema"] == found[0, "own"] != found[2, "own_ema"] != found[2, "own"]

    torch.save(load("run/latest.pth")["modules"]["val_ema"], "average.pth")
    call("flow", "--test", *pairs, "--checkpoint", "average.pth", "--iters", 1, "--work_dir", "tested")
    assert read_json(Path("tested/test.json"))["own"]["epe"] == pytest.approx(found[2, "own_ema"], rel=1e-5)


def test_a_test_records_each_sets_iterations_and_the_precision(pairs, weights):
    for flags, expected in {
        "": (32, "float32"),
        "--iters 3": (3, "float32"),
        "--eval_iters 7 --amp bf16": (7, "bf16"),
    }.items():
        call("flow", "--test", *pairs, *weights, *flags.split(), "--work_dir", "run")
        settings = read_json(Path("run/test.json"))["own"]["settings"]
        assert (settings["iters"], settings["precision"]) == expected


# ---- weights by name


def test_torchvisions_weights_come_by_name(pairs, weights, tmp_path, monkeypatch, capsys):
    table = (line.split("\t") for line in (GOLDEN / "flow/torchvision_keys_raft_small.tsv").read_text().splitlines())
    state = load("raft.pth")
    torch.save({theirs: state[ours] for theirs, ours in table}, "theirs.pth")
    digest = hashlib.sha256(Path("theirs.pth").read_bytes()).hexdigest()[:8]

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/theirs.pth"
        monkeypatch.setitem(flow_weights.WEIGHTS, "raft_small_C_T_V2", url)
        with pytest.raises(common.UserError, match="01064c6d"):  # the published file's sha256
            tf.Predictor("raft_small_C_T_V2")
        monkeypatch.setitem(flow_weights.DIGESTS, "raft_small_C_T_V2", digest)
        call("flow", *pairs, "--checkpoint", "raft_small_C_T_V2", *QUICK, "--lr", 0, "--work_dir", "run")
        server.shutdown()
    torch.testing.assert_close(load("run/latest.pth")["state_dict"], dict(state), rtol=0, atol=0)

    frame = cv2.imread("pairs/val/2_img1.png")
    np.testing.assert_allclose(tf.Predictor("raft_small_C_T_V2", iters=1)(frame, frame)[..., 0], 4, atol=1e-5)
    assert "raft_small_C_T_V2" in refused(capsys, "flow", "--test", *pairs, "--checkpoint", "raft_small_C_T")


def test_the_page_lists_every_name():
    assert set(re.findall(r"`(raft_\w+_V\d)`", PAGE)) == set(flow_weights.WEIGHTS)


# ---- videos and pictures


def predicted(*flags):
    call("flow", "--iters", 1, "--work_dir", "out", *flags)
    return read_json(Path("out/predictions.json"))


@pytest.fixture
def video():
    scene = tf.GeneratedPairs(range(1), (192, 256))[0]["frames"][0]
    return ["--predict", write_video(Path("clip.avi"), [np.roll(scene, n, 1) for n in range(7)])]  # 10 a second


def test_a_video_gives_an_mp4_with_stride_and_max_side(weights, video, capsys):
    rows = predicted(*weights, *video, "--stride", 2, "--max_side", 128)
    assert [row["input"] for row in rows] == [[f"clip.avi#{n}", f"clip.avi#{n + 2}"] for n in (0, 2, 4)]
    assert [row["time"] for row in rows] == pytest.approx([0, 0.2, 0.4])
    assert capsys.readouterr().out.count(".flo files take 0.393 MB each, 0.71 GB a minute") == 1

    (path,) = Path("out/predictions").glob("*.mp4")
    times, frames = zip(*videos.read_video(path), strict=True)
    assert times == pytest.approx([0, 0.2, 0.4]) and frames[0].shape == (96, 128, 3)
    assert cv2.absdiff(frames[1], cv2.imread(rows[1]["picture"])).mean() < 8


@pytest.mark.parametrize("flags", [[], ["--same_scale"]])
def test_max_side_gives_flow_of_the_frames_own_size_and_pixels(flags, weights):
    cv2.imwrite("a.png", np.zeros((45, 100, 3), np.uint8))
    cv2.imwrite("b.png", np.ones((45, 100, 3), np.uint8))
    state = load("raft.pth")
    state["update_block.flow_head.conv2.bias"][1] = -0.25  # so (4, -2) in frames of 14 x 32
    torch.save(state, "raft.pth")

    (row,) = predicted(*weights, "--predict", "a.png", "b.png", "--max_side", 32, *flags)
    expected = np.full((45, 100, 2), (4 * 100 / 32, -2 * 45 / 14))
    np.testing.assert_allclose(cv2.readOpticalFlow(row["flow"]), expected, rtol=1e-5)
    assert row["max_length"] == pytest.approx(np.hypot(*expected[0, 0]))
    assert cv2.imread(row["picture"]).shape == (14, 32, 3)


def test_a_video_of_uneven_frames_keeps_its_clock(weights):
    times = [0, 0.04, 0.08, 0.5, 0.54, 1.5]
    videos.write_video(
        Path("uneven.mp4"), [(time, np.full((32, 48, 3), 40 * n, np.uint8)) for n, time in enumerate(times)]
    )
    rows = predicted(*weights, "--predict", "uneven.mp4")
    assert [row["time"] for row in rows] == pytest.approx(times[:-1], abs=1e-3)
    assert [time for time, _ in videos.read_video("out/predictions/uneven.mp4")] == pytest.approx(times[:-1], abs=1e-3)


def test_the_size_of_flo_files_is_said_before_the_first_is_written(weights, video, monkeypatch, capsys):
    monkeypatch.setattr(flows, "write_flow", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        predicted(*weights, *video, "--max_side", 64)
    assert "--no_flo" in capsys.readouterr().out


def test_no_flo_leaves_pictures_on_a_given_scale(weights, video, capsys):
    rows = predicted(*weights, *video, "--max_side", 64, "--no_flo", "--colour_scale", 32)
    assert {path.suffix for path in Path("out/predictions").iterdir()} == {".png", ".mp4"}
    assert "flow" not in rows[0] and ".flo" not in capsys.readouterr().out
    np.testing.assert_allclose(cv2.imread(rows[0]["picture"])[20, 20], [127, 127, 255], atol=6)  # half red, at 16 px
    assert "--colour_scale" in refused(capsys, "flow", *weights, *video, "--no_flo", "--same_scale")


@pytest.mark.parametrize("flags", [[], ["--same_scale"]])
def test_the_key_shows_each_directions_colour(flags, weights, video):
    picture = cv2.imread(predicted(*weights, *video, "--stride", 6, *flags)[0]["picture"])
    assert picture.shape == (192, 256, 3) and (picture[64:, 48:, 2] == 255).all()
    rim = [picture[24, 45], picture[45, 24], picture[24, 2], picture[2, 24], picture[24, 24]]
    wheel = [(0, 0, 255), (0, 229, 255), (255, 209, 0), (255, 0, 88), (255, 255, 255)]  # right, down, left, up, still
    np.testing.assert_allclose(rim, wheel, atol=25)


def test_the_key_states_the_scale(monkeypatch):
    texts = []
    monkeypatch.setattr(cv2, "putText", lambda picture, text, *_: texts.append(text))
    for scale in (12.34, 0.2):
        flows.write_picture(Path("flow.png"), np.zeros((100, 100, 2)), scale, tf.colour_flow)
    assert texts == ["12.3 px", "1 px"]


# ---- the page


@pytest.mark.slow
def test_the_way_from_a_users_files_to_a_deployed_model():
    section = PAGE.split("## From your files to a deployed model")[1]
    commands, program = re.findall(r"```(?:bash|python)\n(.*?)```", section, re.S)[:2]
    write_flow_pairs(Path("my_pairs/train"), range(2))
    write_flow_pairs(Path("my_pairs/val"), [2])
    frames = [cv2.imread(f"my_pairs/val/2_img{n}.png") for n in (1, 2)]
    write_video(Path("my_video.avi"), frames).rename("my_video.mp4")
    for name, frame in zip(("a.png", "b.png"), frames, strict=True):
        cv2.imwrite(name, frame)

    train, predict, deploy = (shlex.split(line, comments=True) for line in commands.splitlines())
    assert [words[1] for words in (train, predict, deploy)] == ["train_flow.py", "train_flow.py", "tools/export.py"]
    call("flow", *train[2:], *SHORT)
    call("flow", *predict[2:])
    export.main([*deploy[2:], "--size", "40", "48"])
    assert len(list(Path("my_run/predictions").glob("*.mp4"))) == 1

    names = {}
    exec(program, names)
    assert names["flow"].shape == (40, 48, 2)
    expected = tf.Predictor("my_run/best.pth", iters=int(deploy[-1]))(*frames)
    inputs = {
        f"frame{n}": np.float32(frame[None, ..., ::-1]).transpose(0, 3, 1, 2) for n, frame in enumerate(frames, 1)
    }
    (flow,) = pytest.importorskip("onnxruntime").InferenceSession("flow.onnx").run(None, inputs)
    np.testing.assert_allclose(flow[0].transpose(1, 2, 0), expected, atol=1e-3)
