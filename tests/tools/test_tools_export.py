"""tools/export.py: what it writes is run by onnxruntime, as a user would, and held against the Predictor."""

import importlib
import json
import re
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
from support import ROOT, TASKS, call, load, model_flags, real_data, skeleton_data
from torch import nn

import common
import train_cls
import train_flow
import train_pose
import train_skeleton
from compat import onnx_graphs
from tools import export

COUNT = 5  # the tool traces 2 samples and checks 3
SIZES = {"cls": ["--im_size", 64], "pose": ["--input_res", 128], "flow": [], "skeleton": []}
SMALL_NET = ["--network", '{"depths": [1], "widths": [16], "strides": [2]}']
FLOW_SIZE = ["--size", 68, 90, "--iters", 2]  # no multiples of 8


def pictures(height, width):
    rng = np.random.default_rng(1)
    return [cv2.resize(rng.integers(0, 256, (9, 9, 3), np.uint8), (width, height)) for _ in range(COUNT)]


def clips():
    return [entry["keypoint"] for entry in skeleton_data(COUNT)["annotations"]]


def pairs():
    return [(picture, np.roll(picture, 2, 1)) for picture in pictures(68, 90)]


def rgb(batch):
    return np.stack([cv2.cvtColor(picture, cv2.COLOR_BGR2RGB) for picture in batch]).transpose(0, 3, 1, 2).astype("f")


def calibrate(predictor, inputs):
    """Batch norm's first statistics would let the activations vanish or explode."""
    for module in predictor.model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            module.train().momentum = 1
    predictor.batch(inputs)


def save_weights(task, tiny, *flags):
    """best.pth of the model that these flags build, with an output that depends on every layer and on the input."""
    script = importlib.import_module(f"train_{task}")
    args = script.parse_args([str(word) for word in (*tiny[task], *SIZES[task], *flags)])
    spec = script.load_data(args, None)[2]
    model = script.build_model(spec["model"], args.model_file)
    for parameter in model.parameters():
        if parameter.abs().max() < 0.01:  # gates, offsets and last layers start at about zero
            inputs = parameter.shape[1:].numel()
            nn.init.normal_(parameter, std=0.1 / inputs**0.5)
    for name, parameter in model.named_parameters():
        if name.startswith("hm") and parameter.shape[2:] == (1, 1):  # a heat map that saturates at 1 is all ties
            parameter.data *= 0.05
        elif name.endswith("conv_offset_mask.weight"):  # offsets that follow the input closely magnify rounding
            parameter.data *= 0.1

    checkpoint = {
        "format": 1,
        "task": task,
        "spec": spec,
        "state_dict": model.state_dict(),
        "chosen": {"device": "cpu"},
    }
    checkpoint["checksums"] = {"data": [0, ""], "script": 0}
    checkpoint["settings"] = common.settings_of(args, "data", "model", "training")
    checkpoint["testing"] = common.settings_of(args, "testing")

    predictor = script.Predictor(checkpoint | {"ours": True, "source": "new"}, "cpu", model_file=args.model_file)
    calibrate(predictor, {"skeleton": clips(), "flow": pairs()}.get(task) or pictures(128, 128))
    answer = common.answer_of(predictor.model.eval(), spec, script.probe)
    torch.save(checkpoint | {"state_dict": predictor.model.state_dict(), "answer": answer}, "best.pth")


def exported(*flags, weights="best.pth"):
    export.main([str(word) for word in (weights, "model.onnx", *flags)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession("model.onnx", options)
    assert {entry.shape[0] for entry in (*session.get_inputs(), *session.get_outputs())} == {"N"}
    return session, {name: json.loads(text) for name, text in session.get_modelmeta().custom_metadata_map.items()}


@pytest.fixture
def runs(monkeypatch):
    """The inputs and the output of each call of onnxruntime."""
    found = []
    real = onnxruntime.InferenceSession.run

    def run(session, names, inputs):
        found.append((inputs, *real(session, names, inputs)))
        return [found[-1][1]]

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", run)
    return found


def assert_same_in_other_runtimes(inputs, expected):
    """OpenCV and OpenVINO against onnxruntime, on model.onnx. Detections may tie, so their best row counts."""
    sys.modules["openvino.tools.ovc"] = None  # importing that converter would send telemetry
    import openvino

    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    found = {"openvino": openvino.Core().compile_model("model.onnx", "CPU", options)(inputs)[0]}
    if cv2.__version__ >= "5":  # the dnn module of OpenCV 4 lacks operators
        net = cv2.dnn.readNetFromONNX("model.onnx")
        for name, array in inputs.items():
            net.setInput(array, name)
        found["opencv"] = net.forward()

    part = np.s_[:, 0] if expected.ndim == 3 else ...
    gaps = {name: float(np.abs(output[part] - expected[part]).max()) for name, output in found.items()}
    assert max(gaps.values()) < 0.005, gaps


def refused(capsys, *words):
    with pytest.raises(SystemExit, match="2"):
        export.main([str(word) for word in words])
    out, err = capsys.readouterr()
    (line,) = err.splitlines()
    assert "graph(" not in out
    assert line.startswith("error: ") and not Path("model.onnx").exists()
    return line


# ---------------------------------------------------------------- the four interfaces


def assert_same_classes(probabilities, answers, names):
    assert np.ptp(probabilities, axis=0).max() > 1e-3, "the samples must differ for this to prove anything"
    for row, top in zip(probabilities, answers, strict=True):
        assert [row[entry["label"]] for entry in top] == pytest.approx([entry["score"] for entry in top], abs=1e-4)
        assert names[top[0]["label"]] == top[0]["name"]


def check_cls(*flags, weights="best.pth", **options):
    session, metadata = exported(*flags, weights=weights)
    short, (side, _) = metadata["resizing"]["short_side"], metadata["resizing"]["size"]
    short += (short - side) % 2  # the crop is then in the very middle
    photos = pictures(short, short)
    predictor = train_cls.Predictor(weights, "cpu", **options)
    predictor.model.style |= {"crop": side, "resize": short}

    edge = (short - side) // 2
    (found,) = session.run(["probabilities"], {"image": rgb(photos)[:, :, edge : edge + side, edge : edge + side]})
    assert_same_classes(found, predictor.batch(photos), metadata["names"])
    return metadata


def check_skeleton(*flags, **options):
    session, metadata = exported(*flags)
    predictor = train_skeleton.Predictor("best.pth", "cpu", **options)

    found = []
    for clip in clips():
        views = predictor.sample({"id": "clip", "keypoint": clip}, "a test")
        found.append(session.run(["probabilities"], {"clips": views})[0].mean(0))
    assert_same_classes(np.array(found), predictor.batch(clips()), metadata["names"])
    return metadata


def check_flow(*flags, weights="best.pth", **options):
    session, metadata = exported(*FLOW_SIZE, *flags, weights=weights)
    first, second = zip(*pairs(), strict=True)
    (found,) = session.run(["flow"], {"frame1": rgb(first), "frame2": rgb(second)})

    expected = np.stack(train_flow.Predictor(weights, "cpu", iters=2, **options).batch(pairs()))
    assert np.ptp(expected, axis=0).max() > 0.02
    np.testing.assert_allclose(found.transpose(0, 2, 3, 1), expected, atol=2e-3, rtol=1e-3)
    return metadata


def check_pose(*flags, **options):
    session, metadata = exported(*flags)
    height, width = metadata["resizing"]["size"]
    photos = pictures(height, width)
    (found,) = session.run(["detections"], {"image": rgb(photos)})

    settings = dict(vis_thresh=0, keep_res=False, input_h=height, input_w=width)
    answers = train_pose.Predictor("best.pth", "cpu", **settings, **options).batch(photos)
    for rows, answer in zip(found, answers, strict=True):
        expected = np.array([[*a["bbox"], a["score"], a["category_id"], *a["keypoints"]] for a in answer[:3]])
        np.testing.assert_allclose(rows[:3, 4], expected[:, 4], atol=1e-4)
        np.testing.assert_allclose(rows[:3], expected, atol=0.02)  # the Predictor rounds to 0.01 px
    return metadata


CHECKS = {"cls": check_cls, "skeleton": check_skeleton, "flow": check_flow, "pose": check_pose}


@pytest.mark.parametrize("style, short_side, method", [("pycls", 73, "opencv"), ("timm", 67, "bicubic")])
def test_a_classifier_takes_rgb_whatever_its_weights_take(style, short_side, method, tiny):
    save_weights("cls", tiny, "--style", style, *SMALL_NET)
    resizing = {"mode": "centre_crop", "short_side": short_side, "filter": method, "size": [64, 64]}
    assert check_cls() == {"task": "cls", "names": ["cat", "dog", "eel"], "resizing": resizing}

    Path("names.txt").write_text("=a\nb\nü\n", encoding="utf-16")
    metadata = exported("--size", 32, 32, "--classes", "names.txt")[1]
    assert (metadata["names"], metadata["resizing"]["size"]) == (["=a", "b", "ü"], [32, 32])


def test_another_file_of_that_name_is_kept(tiny):
    save_weights("cls", tiny, *SMALL_NET)
    Path("model.onnx").write_text("mine")
    exported()
    exported()
    assert [path.read_text() for path in Path().glob("model.onnx.*")] == ["mine"]


def test_a_recognizer_takes_the_views_of_its_pipeline(tiny):
    save_weights("skeleton", tiny)
    metadata = check_skeleton()
    assert metadata["pipeline"] == load("best.pth")["spec"]["pipelines"]["test"]
    assert exported("--clip_len", 6)[0].get_inputs()[0].shape == ["N", 1, 6, 17, 6]


@pytest.mark.slow
def test_whole_clips_may_have_any_length(tiny):
    save_weights("skeleton", tiny)
    checkpoint = load("best.pth")
    pipelines = checkpoint["spec"]["pipelines"]
    pipelines["test"] = [step for step in pipelines["test"] if step["type"] != "UniformSample"]
    torch.save(checkpoint, "best.pth")
    check_skeleton()


def test_flow_is_of_the_frames_size(tiny, monkeypatch, runs):
    monkeypatch.setattr(train_flow, "VOLUME_BYTES", 0)  # as for large frames, where the Predictor works tile by tile
    save_weights("flow", tiny, "--model", "raft_small")
    assert check_flow() == {"task": "flow", "iters": 2, "resizing": {"mode": "none", "size": [68, 90]}}
    assert_same_in_other_runtimes(*runs[-1])


@pytest.mark.parametrize("flags, resizing", [([], {"mode": "fit"}), (["--keep_res", "--flip_test"], {"mode": "pad"})])
def test_detections_are_in_pixels_with_the_datas_category_ids(flags, resizing, tiny):
    save_weights("pose", tiny, *flags)
    checkpoint = load("best.pth")
    checkpoint["spec"]["categories"] = [7]
    torch.save(checkpoint, "best.pth")

    metadata = check_pose("--size", 64, 96)
    assert metadata["resizing"].items() >= (resizing | {"size": [64, 96]}).items()
    assert (metadata["names"], metadata["categories"]) == (checkpoint["spec"]["names"], [7])


def test_the_example_in_the_docs_names_the_class(tiny, capsys):
    save_weights("cls", tiny, *SMALL_NET)
    export.main(["best.pth", "model.onnx"])
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/tools.md").read_text(), re.S)[1]
    predict = train_cls.Predictor("best.pth", "cpu")
    for picture in pictures(64, 64):
        cv2.imwrite("cat.png", picture)
        capsys.readouterr()
        exec(example, {})
        assert capsys.readouterr().out == predict("cat.png")[0]["name"] + "\n"


# ---------------------------------------------------------------- every model


def families():
    """Of each family of built-in models the first size, and of each file in models/ the first name."""
    found = {}
    for task in TASKS:
        for name in importlib.import_module(f"train_{task}").MODELS:
            found.setdefault((task, re.sub(r"_?b?[\d.]+([mg]f)?$", "", name)), (task, name))
        for name, path in common.model_files(task).items():
            found.setdefault(path, (task, name))
    return list(found.values())


@pytest.mark.slow
@pytest.mark.parametrize("task, name", families())
def test_every_model_exports(task, name, tiny, runs):
    # At 128 px the hourglass's bottom is one pixel, and batch norm from so few values would magnify the rounding.
    save_weights(task, tiny, *model_flags(name), *["--input_res", 256] if name == "hourglass" else [])
    assert CHECKS[task]()["task"] == task
    assert_same_in_other_runtimes(*runs[-1])


@pytest.mark.slow
@pytest.mark.parametrize("task, flags", [("events", FLOW_SIZE), ("faces", ["--size", 64, 96])])
def test_the_projects_export(task, flags, runs, monkeypatch):
    faces = importlib.import_module("projects.train_faces")
    monkeypatch.setitem(faces.MODELS, "narrow", [4, 4, 4, 4, 4, 8, 8, 8])  # the stored run's
    shutil.unpack_archive(ROOT / f"tests/stored_runs/eca1d8e/{task}.zip", ".")
    if task == "faces":  # after so few steps its heat map is flat, and the peaks would tie
        predictor = faces.Predictor("run/latest.pth", "cpu")
        calibrate(predictor, pictures(128, 128))
        torch.save(load("run/latest.pth") | {"state_dict": predictor.model.state_dict()}, "run/latest.pth")
    assert exported(*flags, weights="run/latest.pth")[1]["task"] == task
    assert_same_in_other_runtimes(*runs[-1])


@pytest.mark.parametrize("task", TASKS)
def test_the_model_of_your_own_in_the_docs_exports(task, tiny, capsys):
    section = (ROOT / f"docs/{task}.md").read_text().split("## Your own model")[1]
    Path("mine.py").write_text(re.search(r"```python\n(.*?)```", section, re.S)[1])
    save_weights(task, tiny, "--model", "mine.py")

    capsys.readouterr()
    assert "--model path/to/mine.py" in refused(capsys, "best.pth", "model.onnx")
    assert CHECKS[task]("--model", "mine.py", model_file="mine.py")["task"] == task


# ---------------------------------------------------------------- weights from elsewhere


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_the_first_releases_checkpoints_export(task):
    shutil.unpack_archive(ROOT / f"tests/stored_runs/5ec80e4/{task}.zip", ".")
    assert exported(*FLOW_SIZE if task == "flow" else [], weights="run/latest.pth")[1]["task"] == task


@pytest.mark.slow
@pytest.mark.parametrize("task", ["flow", "pose", "skeleton"])
def test_a_bare_state_dict_tells_its_task(task, tiny):
    if task == "flow":  # as published: bare weights do not show the changes of our quick recipes
        state = train_flow.RAFT(small=True).state_dict()
    elif task == "pose":
        state = train_pose.build_model({"arch": "res_18", "joints": 17, "classes": 1}).state_dict()
    else:
        save_weights(task, tiny, "--model", "stgcn", "--feats", "j")
        state = load("best.pth")["state_dict"]
    torch.save(state, "bare.pth")
    flags = {"flow": FLOW_SIZE, "pose": ["--size", 64, 64], "skeleton": []}[task]
    assert exported(*flags, weights="bare.pth")[1]["task"] == task


def test_a_pyskl_config_gives_the_input_of_bare_weights(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/skeleton")
    config = importlib.import_module("test_skeleton_data").configured()
    call("skeleton", config, "--total_iter", 1, "--work_dir", "run")
    torch.save(load("run/best.pth")["state_dict"], "bare.pth")

    session, metadata = exported("--config", config, weights="bare.pth")
    assert session.get_inputs()[0].shape == ["N", 2, 8, 17, 3]
    assert metadata["pipeline"] == load("run/best.pth")["spec"]["pipelines"]["test"]


@pytest.mark.slow
def test_rafts_own_weights_export():
    check_flow(weights=real_data("flow/models/raft-small.pth"))


@pytest.mark.slow
def test_pyskls_own_weights_export():
    folder = real_data("skeleton/hagrid_checkpoint")
    session, metadata = exported("--clip_len", 10, "--classes", folder / "labels.txt", weights=folder / "hagrid.pth")
    assert (metadata["layout"], metadata["names"]) == ("handmp", common.read_lines(folder / "labels.txt"))

    clip = torch.rand(COUNT, 2, 10, 21, 2) - 0.5
    expected = train_skeleton.load_model(folder / "hagrid.pth")(clip).softmax(1).detach()
    np.testing.assert_allclose(session.run(None, {"clips": clip.numpy()})[0], expected, atol=1e-4)


# ---------------------------------------------------------------- what is refused

MODEL = """
import torch

class Net(torch.nn.Linear):
    def forward(self, images):
        x = super().forward(images[:, :, 0, 0])
        return {}

def build(num_classes):
    return Net(3, num_classes)
"""


@pytest.mark.parametrize(
    "result, message",
    [
        ("x.view(len(x), 3)", "onnxruntime fails on a batch of 3"),
        ("x if len(x) % 2 else -x", "differs from the Predictor"),
        ("x.lgamma()", "ONNX cannot express this model"),
    ],
)
def test_a_model_that_does_not_export_truly_is_not_written(result, message, tiny, capfd):
    Path("odd.py").write_text(MODEL.format(result))
    save_weights("cls", tiny, "--model", "odd.py")
    assert message in refused(capfd, "best.pth", "model.onnx", "--model", "odd.py")


def test_a_detector_may_choose_among_tied_peaks_but_not_move_a_clear_one():
    def difference(scores, expected_x, found_x):
        answer = [
            {"bbox": [x, 0, 4, 4], "score": score, "category_id": 1, "keypoints": []}
            for x, score in zip(expected_x, scores, strict=True)
        ]
        rows = np.array([[x, 0, 4, 4, score, 1] for x, score in zip(found_x, scores, strict=True)])
        return onnx_graphs.detection_difference([answer], rows[None])

    assert difference([0.5, 0.5, 0.1], [0, 8, 40], [0, 16, 40]) == 0
    assert difference([0.5, 0.5, 0.1], [0, 8, 40], [16, 8, 40]) == 0
    assert difference([0.5] * 4 + [0.3, 0.1], [0, 8, 16, 24, 32, 40], [0, 8, 16, 24, 36, 40]) == 0  # a flat map
    assert difference([0.9] + [0.5] * 4, [0, 8, 16, 24, 32], [4, 8, 16, 24, 32]) > export.TOLERANCE
    assert difference([0.9, 0.5, 0.1], [0, 8, 40], [0, 16, 40]) > export.TOLERANCE
    assert difference([0.9, 0.1, 0.1], [0, 8, 40], [1, 8, 40]) > export.TOLERANCE


def test_a_size_that_the_model_cannot_take_is_refused(tiny, capsys):
    Path("odd.py").write_text(MODEL.format("x + images.view(-1, 3, 64 * 64).mean(2)"))
    save_weights("cls", tiny, "--model", "odd.py")
    assert "fails at that size" in refused(capsys, "best.pth", "model.onnx", "--model", "odd.py", "--size", 32, 32)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["flow", "pose", "skeleton"])
def test_the_check_notices_one_wrong_sample(task, tiny, capsys, monkeypatch):
    save_weights(task, tiny)
    run = onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *values: [run(*values)[0][[0, 1, 0]]])
    assert "differs" in refused(capsys, "best.pth", "model.onnx", *FLOW_SIZE if task == "flow" else [])


@pytest.mark.parametrize(
    "task, words, message",
    [
        ("cls", "best.pth other.pth", "ends in .onnx"),
        ("cls", ". model.onnx", "is a folder"),
        ("cls", "none.pth model.onnx", "none.pth: No such file"),
        ("cls", "best.pth model.onnx --size 32 48", "square"),
        ("cls", "best.pth model.onnx --iters 3", "--iters does not apply"),
        ("cls", "best.pth model.onnx --task pose", "a checkpoint of train_cls.py"),
        ("cls", "best.pth model.onnx --model resnet8", "no Python file"),
        ("cls", "best.pth model.onnx --classes two.txt", "2 names for 3 classes"),
        ("skeleton", "best.pth model.onnx --size 32 32", "--size does not apply"),
        ("flow", "best.pth model.onnx --size 1080 1920", "1,048,576 pixels at most"),
        ("pose", "best.pth model.onnx --size 100 128", "multiples of 32"),
    ],
)
def test_a_mistake_gets_one_line(task, words, message, finished, capsys):
    shutil.copy(finished(task) / "best.pth", ".")
    Path("two.txt").write_text("a\nb\n")
    capsys.readouterr()
    assert message in refused(capsys, *words.split())


@pytest.mark.parametrize("package", ["onnx", "onnxruntime"])
def test_a_missing_extra_is_named_at_once(package, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    assert f"pip install {package}" in refused(capsys, "best.pth", "model.onnx")
