"""projects/train_faces.py as it is run: resume, ranks, devices, the port's commands, prediction and export."""

import json
import signal
import sys
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
from support import ROOT, assert_same_run, call, load, metrics, python, read_json, real_data, refused
from test_faces_data import SPLITS, write_set
from test_faces_method import write_release

import common
from compat import centerface
from projects import train_faces
from tools import export

sys.path.insert(0, str(ROOT / "tests/devices"))
import test_cuda
import test_devices

SCRIPT = ROOT / "projects/train_faces.py"
TINY = ["--model", "mobilev2_5", "--head_conv", 8, "--input_res", 64, "--batch_size", 4, "--seed", 1, "--workers", 0]
STEPS = ["-n", "demo", "--total_iter", 3, "--eval_steps", 2, "--ema", 0.5, "--rotate", 10, "--amp", "off"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faces")
    write_set(folder)
    return folder


@pytest.fixture(scope="module")
def whole(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    call("faces", *TINY, *STEPS, "--data", data, "--work_dir", folder)
    return folder


def test_a_stopped_run_resumes_exactly(data, whole, monkeypatch):
    def update(run, *args, real=common.Run.update, **terms):
        if run.step == 0:
            signal.raise_signal(signal.SIGTERM)
        return real(run, *args, **terms)

    monkeypatch.setattr(common.Run, "update", update)
    with pytest.raises(SystemExit, match="143"):
        call("faces", *TINY, *STEPS, "--data", data, "--work_dir", "run")
    call("faces", "--resume", "--work_dir", "run", "--workers", 0)
    assert_same_run(Path("run"), whole)
    assert read_json(whole / "test.json").keys() == {"val", "val_ema"} and (whole / "preview.png").exists()


def test_predictor_predict_and_test_agree(data, whole):
    pictures = sorted(data.glob("image/*/1[01].jpg"))
    flags = ["--checkpoint", whole / "latest.pth", "--vis_thresh", 0, "--K", 5, "--work_dir", "out"]
    call("faces", *flags, "--predict", *pictures)
    call("faces", *flags, "--test", "--iou", 0.4, "--workers", 0)
    assert read_json(Path("out/test.json"))["val"]["iou"] == 0.4

    answers = train_faces.Predictor(whole / "latest.pth", vis_thresh=0, K=5).batch(pictures)
    predicted = [row["detections"] for row in read_json(Path("out/predictions.json"))]
    tested = read_json(Path("out/results.json"))[10:]
    for key in ("bbox", "score", "keypoints"):
        expected = [face[key] for face in sum(answers, [])]
        np.testing.assert_allclose([face[key] for face in sum(predicted, [])], expected, atol=0.02)
        np.testing.assert_allclose([face[key] for face in tested], expected, atol=0.02)


def test_an_edited_network_refuses_the_weights(whole, monkeypatch):
    monkeypatch.setattr(train_faces.InvertedResidual, "forward", lambda block, x: block.conv(x) + 1)
    with pytest.raises(common.UserError, match="latest.pth"):
        train_faces.Predictor(whole / "latest.pth")


def test_the_released_trunk_stays_as_it_is_under_a_new_neck(data, capsys):
    state = write_release("release.onnx")
    flags = ["--input_res", 32, "--batch_size", 2, "--total_iter", 1, "--workers", 0]
    call("faces", "-n", "small", "--data", data, "--checkpoint", "release.onnx", *flags, "--work_dir", "run")
    assert "reinitialised dla_up, hm, hm_offset, landmarks, wh" in capsys.readouterr().out

    model = train_faces.load_model("run/best.pth")
    torch.testing.assert_close(model.base.state_dict(), train_faces.load_model("release.onnx").base.state_dict())
    assert model.wh.weight.abs().max() < 0.02 < state["wh.weight"].abs().max()  # new heads start near zero
    assert "ONNX already" in refused_export(capsys, "release.onnx")


def refused_export(capsys, weights):
    with pytest.raises(SystemExit):
        export.main([weights, "out.onnx"])
    return capsys.readouterr().err


# ---------------------------------------------------------------- the port's commands and checkpoints


def test_the_ports_commands_name_no_data_and_still_mean_wider(capsys):
    one = "--batch_size=32 --lr=5e-4 --lr_step=75,95 --num_epochs=2 --device_list=0 --head_conv -1 --load_model="
    args = train_faces.parse_args(one.split())
    assert (args.recipe, args.epochs, args.lr_step, args.input_res, args.head_conv) == ("wider", 2, [75, 95], 800, 64)
    assert not capsys.readouterr().err

    eight = "--device_list=0,1,2,3,4,5,6,7 --world_size=8 --batch_size=16 --port=34577 --local_rank=3 --pretrained"
    assert train_faces.parse_args(eight.split()).checkpoint == centerface.IMAGENET
    assert "total over all devices" in "".join(capsys.readouterr())


def test_a_checkpoint_of_the_port_resumes_with_its_optimiser(data, capsys):
    model = train_faces.CenterFace("mobilev2_5", 16)
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    state = {f"module.{name}": value for name, value in model.state_dict().items()}
    torch.save({"epoch": 1, "state_dict": state, "optimizer": optimizer.state_dict()}, "model_last.pth")

    flags = ["--data", data, "--load_model", "model_last.pth", "--input_res", 32, "--num_workers", 0]
    call("faces", *flags, "--resume", "--num_epochs", 2, "--batch_size", 8, "--exp_id", "more")
    assert "resuming from step 1, with the optimiser's state" in capsys.readouterr().out
    assert "--model" in refused(capsys, "faces", *flags, "--test", "--arch", "mobilev2_10")
    assert "projects/train_faces.py" in refused(capsys, "pose", "--load_model", "model_last.pth", "--predict", data)


@pytest.mark.parametrize("flags", ["--arch mobilev2_10", "--dataset=facehp", "--task multi_pose --lm_weight 0.1"])
def test_train_pose_points_here(flags, capsys):
    assert "projects/train_faces.py" in refused(capsys, "pose", *flags.split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--input_res 100", "multiples of 32"),
        ("--head_conv 0", "width of 1"),
        ("--not_rand_crop", "edit Faces"),
        ("--arch mobilev2_5 --pretrained", "no weights"),
        ("--checkpoint other.pth --predict a.jpg", "neither CenterFace"),
        ("--checkpoint other.onnx --predict a.jpg", "only CenterFace's release"),
        ("--checkpoint cut.onnx --predict a.jpg", "damaged"),
    ],
)
def test_what_cannot_be_done_is_refused(flags, message, capsys):
    torch.save({"conv1.weight": torch.zeros(1)}, "other.pth")
    Path("other.onnx").write_bytes(b"\x08\x04")
    Path("cut.onnx").write_bytes(b"\x08\x04\x12\x07py")
    assert message in refused(capsys, "faces", *flags.split())


OWN_MODEL = """
from torch import nn

class Heads(nn.ModuleDict):
    def forward(self, images):
        return {name: head(images) for name, head in self.items()}

def build(heads, head_conv):
    return Heads({name: nn.Conv2d(3, channels, 4, 4) for name, channels in heads.items()})
"""


def test_a_model_of_ones_own(data):
    Path("mine.py").write_text(OWN_MODEL)
    call("faces", *TINY, *STEPS, "--data", data, "--model", "mine.py", "--work_dir", "run")
    assert train_faces.load_model("run/best.pth", "mine.py")["landmarks"].weight.shape == (10, 3, 4, 4)


# ---------------------------------------------------------------- ranks and devices


@pytest.mark.slow
def test_two_ranks_learn_as_two_micro_steps_do_and_score_every_picture(data):
    flags = [*TINY, *STEPS, "--data", data, "--test_batch_size", 1, "--lr", 1e-4]
    output = python(SCRIPT, *flags, "--nprocs", 2, "--work_dir", "two")
    call("faces", *flags, "--accum", 2, "--work_dir", "one")

    two, one = ([row["loss"] for row in metrics(Path(folder)) if "loss" in row] for folder in ("two", "one"))
    assert "2 processes" in output and len(two) == 3 and two == pytest.approx(one, rel=1e-3)
    assert {face["image_id"] for face in read_json(Path("two/results.json"))} == {8, 9, 10, 11}


@test_devices.needs_stand_in
@pytest.mark.slow
@pytest.mark.parametrize("amp", ["fp16", "bf16"])
def test_the_ports_command_on_an_npu(amp):
    write_set("data/wider_face")
    command = (
        "--task multi_pose --dataset facehp --arch mobilev2_5 --exp_id dla --batch_size=2 --lr=5e-4 --num_epochs=1"
    )
    command += f" --lr_step=75,95 --device_list=1 --bin_mode 1 --input_res 64 --num_workers 0 --device npu --amp {amp}"
    output = python(SCRIPT, *command.split(), env=test_devices.STAND_IN)

    report = read_json(Path("npu.json"))
    assert "device: npu:1" in output and load("work_dirs/dla/latest.pth")["chosen"]["precision"] == amp
    assert ("NpuFusedAdam" in output) == (amp == "fp16")
    assert amp == "fp16" or report["waits"][1] == ["copy_"]  # the host only reads the loss


@test_cuda.pytestmark
@pytest.mark.slow
def test_on_the_stand_in_gpu():
    test_cuda.check("check_faces.py")


# ---------------------------------------------------------------- export


@pytest.mark.slow
def test_the_exported_graph_gives_the_predictors_faces(whole):
    pictures = [cv2.resize(record["pixels"], (64, 64)) for record in SPLITS["train"][:5]]
    checkpoint = load(whole / "latest.pth")
    predictor = train_faces.Predictor(whole / "latest.pth", vis_thresh=0)
    for module in predictor.model.modules():  # after three steps, the statistics would leave the heat map flat
        if isinstance(module, torch.nn.BatchNorm2d):
            module.train().momentum = 1
    predictor.batch(pictures)
    checkpoint["answer"] = common.answer_of(predictor.model, predictor.spec, train_faces.probe)
    torch.save(checkpoint | {"state_dict": predictor.model.eval().state_dict()}, "best.pth")

    export.main(["best.pth", "faces.onnx"])
    session = onnxruntime.InferenceSession("faces.onnx")
    (detections,) = session.run(None, {"image": np.stack(pictures)[..., ::-1].transpose(0, 3, 1, 2).astype("f")})
    expected = [[*best["bbox"], best["score"], 1, *best["keypoints"]] for best, *_ in predictor.batch(pictures)]
    np.testing.assert_allclose(detections[:, 0], expected, atol=0.02)
    assert json.loads(session.get_modelmeta().custom_metadata_map["task"]) == "faces"


# ---------------------------------------------------------------- the release on real pictures


@pytest.mark.slow
def test_the_release_finds_its_makers_146_faces():
    folder = real_data("face/models")
    weights = folder / "centerface_bnmerged.onnx"
    call("faces", "--checkpoint", weights, "--predict", folder / "000388.jpg", "--work_dir", "out")

    found = []
    for face in read_json(Path("out/predictions.json"))[0]["detections"]:
        x, y, w, h = face["bbox"]
        found.append([x, y, x + w, y + h, 100 * face["score"], *np.reshape(face["keypoints"], (5, 3))[:, :2].flat])
    expected = np.array(read_json(folder / "expected.json")["000388.jpg"]["detections"])
    expected[:, 4] *= 100
    assert len(found) == 146
    np.testing.assert_allclose(found, expected, atol=0.05)


@pytest.mark.slow
def test_the_release_scores_here_what_it_scores_at_home():
    folder = real_data("face/wider_small")
    weights = real_data("face/models/centerface_bnmerged.onnx")
    call("faces", "--test", "--data", folder, "--checkpoint", weights, "--workers", 0, "--work_dir", "out")
    figures = read_json(Path("out/test.json"))["val"]
    assert [figures[level] for level in ("easy", "medium", "hard")] == pytest.approx([85.02, 73.95, 48.98], abs=0.005)
