"""export.py and report.py, given the weights of a fork."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from support import ROOT, call, load, write_class_folders
from test_tools_report import QUICK, SMALL_NET, read_csv

import common
from tools import export, report

COMMANDS = {"export": (export, ["run/best.pth", "model.onnx"]), "report": (report, ["run"])}


def assert_refused(capsys, name, flag, *flags):
    tool, words = COMMANDS[name]
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        tool.main([*words, *flags])
    assert flag in capsys.readouterr().err
    assert not Path("model.onnx").exists() and not Path("run/mistakes.csv").exists()


def test_a_forks_weights_need_the_fork(capsys):
    stock = (ROOT / "train_cls.py").read_text()
    Path("mine.py").write_text(stock.replace("AdaptiveAvgPool2d", "AdaptiveMaxPool2d"))  # this changes no tensor
    fork = runpy.run_path("mine.py")
    flags = [*QUICK, *SMALL_NET, "--data", write_class_folders(Path("photos"), range(30))]
    common.import_path(Path("mine.py").resolve()).main(list(map(str, flags)))
    for name in COMMANDS:
        assert_refused(capsys, name, "--script")
        assert_refused(capsys, name, "--script", "--script", str(ROOT / "train_cls.py"))

    export.main(["run/best.pth", "model.onnx", "--script", "run/mine.py"])
    report.main(["run", "--script", "run/mine.py"])
    predict = fork["Predictor"]("run/best.pth", "cpu")
    session = onnxruntime.InferenceSession("model.onnx")
    rows = read_csv("run/mistakes.csv")
    assert rows
    for row in rows:
        score = predict(row["input"])[0]["score"]
        image = predict.crop(row["input"])[None, :, :, ::-1].transpose(0, 3, 1, 2).astype(np.float32)
        assert [float(row["score"]), session.run(None, {"image": image})[0].max()] == pytest.approx(
            [score] * 2, abs=1e-5
        )


@pytest.mark.parametrize("name", COMMANDS)
def test_a_fork_of_a_release_that_stored_no_answer_is_told_by_its_checksum(name, capsys):
    shutil.unpack_archive(ROOT / "tests/stored_runs/eca1d8e/cls.zip", ".")
    checkpoint = load("run/latest.pth")
    torch.save(checkpoint | {"checksums": checkpoint["checksums"] | {"script": 1}}, "run/best.pth")
    assert_refused(capsys, name, "--script")

    tool, words = COMMANDS[name]
    written = Path({"export": "model.onnx", "report": "run/mistakes.csv"}[name])
    tool.main([*words, "--script", str(ROOT / "train_cls.py")])
    vouched = written.read_bytes()
    written.unlink()
    torch.save(checkpoint, "run/best.pth")
    tool.main(words)
    assert written.read_bytes() == vouched


def test_a_file_that_the_checkpoint_names_is_not_run(capsys):
    call("cls", *QUICK, *SMALL_NET, "--data", write_class_folders(Path("photos"), range(12)))
    Path("run/theirs.py").write_text("open('ran', 'w').close()")
    checkpoint = load("run/best.pth")
    checkpoint["settings"]["model_file"] = "run/theirs.py"
    checkpoint["spec"]["model"] = {"name": "theirs", "num_classes": 3}
    torch.save(checkpoint, "run/best.pth")
    for name in COMMANDS:
        assert_refused(capsys, name, "--model")
    assert not Path("ran").exists()
