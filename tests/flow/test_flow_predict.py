"""train_flow.py's Predictor and --predict, a model from a file, and the submission tool."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from support import ROOT, call, load, read_json, refused, write_flow_pairs, write_video

import common
import train_flow as tf
from prediction import tiles
from tools import flow_submission

SCENE = tf.GeneratedPairs(range(1), (40, 56))[0]["frames"][0]
FRAMES = [np.roll(SCENE, n * n, 1) for n in range(6)]


@pytest.fixture
def weights():
    torch.save(tf.RAFT(small=True).state_dict(), "raft.pth")
    return "raft.pth"


def write_frames(*names, frames=FRAMES):
    for name, frame in zip(names, frames, strict=False):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(name, frame)
    return names


def predicted(weights, *flags):
    call("flow", "--checkpoint", weights, "--iters", 1, "--work_dir", "out", "--predict", *flags)
    return read_json(Path("out/predictions.json"))


def inputs_of(rows):
    return [" ".join(row["input"]) for row in rows]


def test_predictor_equals_the_model_on_rgb_and_predict_equals_predictor(finished, capsys):
    source = finished("flow") / "best.pth"
    images = [torch.from_numpy(frame).flip(2).permute(2, 0, 1)[None].float() for frame in FRAMES[:2]]
    expected = tf.load_model(str(source))(*images, iters=8)["flows"][-1]  # the recipe's own iterations

    predict = tf.Predictor(source, device="cpu")
    flow = predict(*FRAMES[:2])
    assert flow.dtype == np.float32
    np.testing.assert_allclose(flow, expected[0].permute(1, 2, 0).detach(), atol=1e-3)
    assert np.array_equal(predict(*write_frames("a.png", "b.png")), flow)

    call("flow", "--checkpoint", source, "--device", "cpu", "--work_dir", "out", "--predict", "a.png", "b.png")
    (row,) = read_json(Path("out/predictions.json"))
    assert np.array_equal(cv2.readOpticalFlow(row["flow"]), flow)
    assert f"a.png: up to {np.linalg.norm(flow, axis=2).max():.1f} px" in capsys.readouterr().out


def test_pairs_of_one_size_share_a_batch(weights):
    predict = tf.Predictor(weights, iters=2)
    pairs = [FRAMES[0:2], FRAMES[2:4], [frame[:30] for frame in FRAMES[4:6]]]
    alone = [predict(*pair) for pair in pairs]

    sizes = []
    predict.model.register_forward_pre_hook(lambda _, frames: sizes.append(len(frames[0])))
    for found, expected in zip(predict.batch(pairs), alone, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3)
    assert sizes == [2, 1]
    with pytest.raises(common.UserError, match="one size"):
        predict(FRAMES[0], FRAMES[1][:30])


def test_a_folder_in_natural_order_on_one_colour_scale(weights):
    write_frames("frames/9.png", "frames/10.png", "frames/11.png")
    rows = predicted(weights, "frames", "--same_scale", "--test_batch_size", 2)
    assert inputs_of(rows) == ["frames/9.png frames/10.png", "frames/10.png frames/11.png"]
    longest = max(row["max_length"] for row in rows)
    assert longest > 1
    for row in rows:
        assert np.array_equal(cv2.imread(row["picture"]), tf.colour_flow(cv2.readOpticalFlow(row["flow"]), longest))


def test_frames_are_not_paired_across_videos_or_folders(weights):
    videos = [write_video(Path(name), FRAMES[:3]) for name in ("a.avi", "b_flow.avi")]
    files = write_frames("scenes/x/1.png", "scenes/x/2.png", "scenes/y/3.png", "scenes/y/4.png")
    assert len(predicted(weights, *files)) == 2 and len(predicted(weights, videos[0], videos[0])) == 4
    assert inputs_of(predicted(weights, *videos, "scenes")) == [
        *("a.avi#0 a.avi#1", "a.avi#1 a.avi#2", "b_flow.avi#0 b_flow.avi#1", "b_flow.avi#1 b_flow.avi#2"),
        *("scenes/x/1.png scenes/x/2.png", "scenes/y/3.png scenes/y/4.png"),
    ]


@pytest.mark.parametrize("by_folder", [True, False])
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a_img1 a_img2 b_img1 b_img2", [0, 2]),
        ("a_img1 a_img2 a_valid b_flow b_img1 b_img2", [0, 4]),
        ("a_img1 b_img1 b_img2", [1]),
        ("01-img_0 01-img_1 01-occ_01 01-occ_10 02-img_0 02-img_1", [0, 4]),
        ("000045_10 000045_11 000157_10 000157_11", [0, 2]),
        ("cat_1 cat_2 cat_3 dog_1 dog_2", [0, 1, 3]),
        ("run_img1 run_img2 run_img3", [0, 1]),
        ("1305031102.97 1305031103.01 1305031103.04", [0, 1]),
        ("early late later", [0, 1]),
    ],
)
def test_frames_are_not_paired_across_the_sequences_of_a_folder(names, expected, by_folder, weights):
    files = write_frames(*(f"in/{name}.png" for name in names.split()))
    rows = predicted(weights, *(["in"] if by_folder else files))
    assert [row["input"] for row in rows] == [list(files[i : i + 2]) for i in expected]


def test_two_named_pictures_are_a_pair_whatever_their_names(weights, capsys):
    assert inputs_of(predicted(weights, *write_frames("b_img2.png", "a_img1.png"))) == ["b_img2.png a_img1.png"]
    assert "two frames" in refused(capsys, "flow", "--checkpoint", weights, "--predict", "a_img1.png")


@pytest.mark.parametrize("fault", ["empty", "another size"])
def test_a_bad_frame_is_named_and_loses_only_its_own_pairs(fault, weights, capsys):
    write_frames(*(f"in/{n}.png" for n in range(5)))
    Path("in/2.png").write_bytes(b"" if fault == "empty" else cv2.imencode(".png", SCENE[:20])[1].tobytes())
    with pytest.raises(SystemExit) as stop:
        predicted(weights, "in")
    assert stop.value.code and "in/2.png" in "".join(capsys.readouterr())
    assert inputs_of(read_json(Path("out/predictions.json"))) == ["in/0.png in/1.png", "in/3.png in/4.png"]


def test_predict_goes_on_where_it_was_stopped(weights, monkeypatch):
    write_frames(*(f"in/{n}.png" for n in range(6)))
    calls = []

    def dies_at_the_third(*given, estimate=tf.estimate):
        calls.append(given)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return estimate(*given)

    monkeypatch.setattr(tf, "estimate", dies_at_the_third)
    with pytest.raises(SystemExit):
        predicted(weights, "in", "--same_scale")
    rows = predicted(weights, "in", "--same_scale")
    assert len(calls) == 2 + 1 + 3

    predict = tf.Predictor(weights, iters=1)
    flows = [predict(*FRAMES[n : n + 2]) for n in range(5)]
    longest = float(np.hypot(*np.transpose(flows)).max())
    for row, flow in zip(rows, flows, strict=True):
        assert np.array_equal(cv2.readOpticalFlow(row["flow"]), flow)
        assert np.array_equal(cv2.imread(row["picture"]), tf.colour_flow(flow, longest))


@pytest.mark.parametrize("flags", [[], ["--same_scale"]])
def test_a_still_scene_is_nearly_white(flags):
    state = tf.RAFT(small=True).state_dict()
    state["update_block.flow_head.conv2.weight"].zero_()
    state["update_block.flow_head.conv2.bias"].copy_(torch.tensor([0.04 / 8, 0]))
    torch.save(state, "still.pth")
    (row,) = predicted("still.pth", *2 * write_frames("a.png"), *flags)
    assert row["max_length"] == pytest.approx(0.04) and cv2.imread(row["picture"]).min() == int(255 * 0.96)


def test_predict_honours_or_refuses_typed_flags(weights, monkeypatch, capsys):
    frames = write_frames("a.png", "b.png")
    plain = cv2.readOpticalFlow(predicted(weights, *frames)[0]["flow"])
    for flags in (["--amp", "bf16"], ["--eval_iters", 2], ["--network", '{"relative": true}']):
        assert not np.array_equal(cv2.readOpticalFlow(predicted(weights, *frames, *flags)[0]["flow"]), plain)
    assert "does not fit" in refused(capsys, "flow", "--checkpoint", weights, "--model", "raft", "--predict", *frames)

    monkeypatch.setattr(tiles, "look_up", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        predicted(weights, *frames, "--alternate_corr")


# ---- a model from a file

MODEL_FILE = """
import torch
from torch import nn

class Mine(nn.Module):
    head_names = r"head\\."

    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(6, 4, 3, padding=1), nn.BatchNorm2d(4))
        self.head = nn.Sequential(nn.Conv2d(4, width, 1), nn.Conv2d(width, 2, 1))

    def forward(self, frame1, frame2, iters=12, last_only=False):
        return {"flows": [self.head(self.body(torch.cat([frame1, frame2], 1) / 255))]}

def build(width=3):
    return Mine(width)
"""


def test_a_model_from_a_file_trains_resumes_tests_and_predicts(capsys):
    Path("mine.py").write_text(MODEL_FILE)
    data = ["--data", write_flow_pairs(Path("pairs"), range(10))]
    mine = ["--model", "mine.py", "--work_dir", "run"]
    call("flow", "-n", "demo", *data, *mine, "--network", '{"width": 5}', "--total_iter", 1, "--crop_size", 32, 32)
    first = load("run/latest.pth")
    assert first["spec"] == {"model": {"name": "mine", "width": 5}}

    call("flow", *mine, "--resume", "--total_iter", 3)
    assert not torch.equal(load("run/latest.pth")["state_dict"]["head.1.bias"], first["state_dict"]["head.1.bias"])
    call("flow", *mine, "--test")
    assert read_json(Path("run/test.json"))["own"]["samples"] == 2

    frames = write_frames("a.png", "b.png")
    (row,) = predicted("run/best.pth", *frames, "--model", "mine.py")
    assert np.array_equal(cv2.readOpticalFlow(row["flow"]), tf.Predictor("run/best.pth", model_file="mine.py")(*frames))
    assert "mine.py" in refused(capsys, "flow", "--checkpoint", "run/best.pth", "--predict", *frames)

    # Fine-tuning with another head keeps the body, whose batch norm --freeze_bn reaches.
    tune = [*data, "--model", "mine.py", "--checkpoint", "run/latest.pth", "--total_iter", 1, "--crop_size", 32, 32]
    call("flow", *tune, "--network", '{"width": 7}', "--freeze_bn", "--work_dir", "tuned")
    before, after = (load(f"{name}/latest.pth")["state_dict"] for name in ("run", "tuned"))
    assert len(after["head.0.bias"]) == 7 and torch.equal(before["body.1.running_mean"], after["body.1.running_mean"])
    assert "--loss l1" in refused(capsys, "flow", *tune, "--loss", "matching")
    assert "option of RAFT" in refused(capsys, "flow", *tune, "--alternate_corr", "--name", "tiled")


@pytest.mark.parametrize("name", ["mine.py", "mine"])
def test_the_model_in_the_docs_trains_by_path_and_by_name(name, monkeypatch):
    example = (ROOT / "docs/flow.md").read_text().split("## Your own model")[1].split("```")[1].removeprefix("python")
    folder = Path.cwd() if name.endswith(".py") else Path("models/flow").resolve()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "mine.py").write_text(example)
    monkeypatch.setattr(common, "HERE", Path.cwd())

    call("flow", "--model", name, "--total_iter", 2, "--crop_size", 16, 16, "--work_dir", "run")
    model = tf.load_model("run/best.pth", name if name.endswith(".py") else None)
    assert type(model).__name__ == "Mine" and read_json(Path("run/test.json"))["generated"]["samples"] == 48


# ---- submissions


def submit(data, out, *flags):
    flow_submission.main(["--checkpoint", "raft.pth", "--data", data, "--work_dir", out, "--iters", "2", *flags])


def test_sintel_submission(weights):
    write_frames(*(f"Sintel/test/final/wall/frame_000{n}.png" for n in (1, 2, 3)))
    flows = {}
    for name, flags in {"plain": [], "warm": ["--warm_start"], "mixed": ["--amp", "bf16"]}.items():
        submit("Sintel", name, *flags)
        flows[name] = np.stack([cv2.readOpticalFlow(f"{name}/final/wall/frame000{n}.flo") for n in (1, 2)])

    expected = tf.Predictor(weights, iters=2).batch([FRAMES[0:2], FRAMES[1:3]])
    np.testing.assert_allclose(flows["plain"], expected, atol=1e-3)
    assert np.array_equal(flows["warm"][0], flows["plain"][0])
    assert np.abs(flows["warm"][1] - flows["plain"][1]).max() > 0.1
    assert 1e-3 < np.abs(flows["mixed"] - flows["plain"]).mean() < 1


def test_kitti_submission(weights, capsys):
    write_frames("KITTI/testing/image_2/000000_10.png", "KITTI/testing/image_2/000000_11.png")
    submit("KITTI", "out")
    flow, valid = tf.read_flow("out/flow/000000_10.png")
    assert valid.all()
    np.testing.assert_allclose(flow, tf.Predictor(weights, iters=2)(*FRAMES[:2]), atol=1 / 64)

    with pytest.raises(SystemExit):
        submit("KITTI", "out", "--warm_start")
    assert "--warm_start needs Sintel" in capsys.readouterr().err
