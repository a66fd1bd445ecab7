"""-n probe, the head that finetune starts from, and unbalanced classes."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from support import assert_same_run, call, load, metrics, python, read_json, refused, script

import common
import train_cls as tc
from compat import linear_probe

NET = """
from torch import nn

class Net(nn.Sequential):
    style = dict(crop=4, resize=4)
    head_name = "last"

def build(num_classes):
    net = Net(nn.AdaptiveAvgPool2d(1), nn.Conv2d(3, 3, 1))
    {head}
    return net
"""
HEADS = {
    "linear": 'net.append(nn.Flatten()).add_module("last", nn.Linear(3, num_classes))',
    "no bias": 'net.append(nn.Flatten()).add_module("last", nn.Linear(3, num_classes, bias=False))',
    "convolution": 'net.add_module("last", nn.Sequential(nn.Conv2d(3, num_classes, 1), nn.Flatten()))',
}
FLAGS = ["--model", "mine.py", "--checkpoint", "start.pth", "--data", "set", "--seed", 0, "--group_by", "none"]
COLOURS = {"blue": (170, 90, 90), "green": (90, 170, 90), "red": (90, 90, 170)}


def write_net(head=HEADS["linear"], classes=7):
    """A model whose features are a picture's mean colour."""
    Path("mine.py").write_text(NET.format(head=head))
    model = common.import_model("cls", "mine", "mine.py").build(classes)
    torch.nn.init.dirac_(model[1].weight)
    torch.nn.init.zeros_(model[1].bias)
    torch.save(model.state_dict(), "start.pth")


def write_set(train=(6, 6, 6), val=(4, 4, 4), spread=5):
    rng = np.random.default_rng(0)
    for split, counts in {"train": train, "val": val}.items():
        for (name, colour), count in zip(COLOURS.items(), counts, strict=True):
            for number in range(count):
                image = rng.normal(colour, spread) + rng.normal(0, 3, (8, 8, 3))
                common.write_image(Path(f"set/{split}/{name}/{number}.png"), image.clip(0, 255).astype(np.uint8))


def validations(folder):
    return [row for row in metrics(Path(folder)) if row["split"] == "val"]


def test_the_head_is_a_ridge_regression_in_which_every_class_weighs_the_same():
    labels = np.repeat([0, 1, 2], [12, 4, 2])
    x = np.random.default_rng(0).normal(3 + labels[:, None], 1, (18, 30))
    weight, bias = linear_probe.ridge(torch.tensor(x).float(), torch.tensor(labels), 3, True)

    # Least squares, with each sample repeated until its class has 12, and with rows for the penalty.
    repeated = np.repeat(np.arange(18), 12 // np.bincount(labels)[labels])
    penalty = linear_probe.PENALTY * 36 / 18 * np.square(x - x[repeated].mean(0)).sum(1).mean()
    rows = np.block([[x[repeated], np.ones((36, 1))], [np.sqrt(penalty) * np.eye(30), np.zeros((30, 1))]])
    expected = np.linalg.lstsq(rows, np.vstack([np.eye(3)[labels[repeated]], np.zeros((30, 3))]), rcond=None)[0]
    found = np.vstack([weight.T, bias])
    np.testing.assert_allclose(found / np.linalg.norm(found), expected / np.linalg.norm(expected), atol=1e-4)


def test_a_probes_confidence_is_about_its_accuracy():
    labels = torch.arange(2060) % 5
    x = torch.randn(2060, 200) + 0.2 * torch.randn(5, 200)[labels]
    head = linear_probe.ridge(x[:60], labels[:60], 5, True)
    confidence, guesses = torch.nn.functional.linear(x[60:], *head).softmax(1).max(1)
    accuracy = (guesses == labels[60:]).float().mean()
    assert 0.5 < accuracy < 0.9 and abs(confidence.mean() - accuracy) < 0.12


@pytest.mark.parametrize("head", HEADS)
def test_a_probe_is_an_ordinary_checkpoint_with_the_trunk_as_it_came(head, capsys):
    write_net(HEADS[head])
    write_set()
    command = ["-n", "probe", *FLAGS, "--work_dir", "run", "--eval_every", 0]
    call("cls", *command)
    assert read_json(Path("run/test.json"))["val"]["top1"] == 100
    assert torch.equal(load("run/best.pth")["state_dict"]["1.weight"], load("start.pth")["1.weight"])
    assert tc.Predictor("run/best.pth", "cpu", "mine.py")("set/val/green/0.png")[0]["name"] == "green"

    call("cls", *command)
    assert "is finished" in capsys.readouterr().out
    Path("set/train/red/0.png").write_bytes(b"")  # other data, and an unreadable file
    call("cls", *command)
    assert "17 pictures" in capsys.readouterr().out and Path("run.old1/best.pth").exists()


def test_a_probe_needs_weights_and_a_linear_head_but_fine_tuning_does_not(capsys):
    write_net('net.add_module("last", nn.Sequential(nn.Conv2d(3, num_classes, 3, padding=1), nn.Flatten()))')
    write_set()
    assert "head_name" in refused(capsys, "cls", "-n", "probe", *FLAGS)
    assert "--checkpoint" in refused(capsys, "cls", "-n", "probe", "--model", "resnet8", "--data", "set")
    call("cls", *FLAGS, "--total_iter", 1, "--work_dir", "run")
    assert [row["step"] for row in validations("run")] == [1]


def test_a_large_set_is_fitted_on_a_part_that_has_all_of_the_rare_classes(monkeypatch, capsys):
    write_net()
    write_set(train=(30, 2, 1))
    monkeypatch.setattr(linear_probe, "MAX_PICTURES", 6)
    call("cls", "-n", "probe", *FLAGS, "--work_dir", "run")
    assert "6 pictures" in capsys.readouterr().out and validations("run")[0]["mean_class"] == 100


def test_fine_tuning_starts_from_the_probe_and_keeps_it_until_it_is_beaten():
    write_net()
    write_set()
    call("cls", "-n", "probe", *FLAGS, "--work_dir", "probe")
    call("cls", *FLAGS, "--total_iter", 4, "--lr", 100, "--ema", 0.5, "--work_dir", "run")
    assert validations("run")[-1]["top1"] < 100
    best = load("run/best.pth")
    for state in (best["state_dict"], best["modules"]["val_ema"]):
        torch.testing.assert_close(state, load("probe/best.pth")["state_dict"], rtol=0, atol=0)
    assert best["settings"]["amp"] == "auto"


def test_only_the_papers_recipe_is_said_to_need_an_accelerator(capsys):
    write_net()
    write_set()
    for flags, is_said in ((FLAGS, False), (["--model", "mine.py", "--data", "set", "--batch_size", 4], True)):
        call("cls", *flags, "--total_iter", 1, "--device", "cpu")
        assert ("accelerators" in capsys.readouterr().out) == is_said


def test_a_head_stays_if_it_knows_the_classes_and_goes_if_it_has_only_their_number():
    write_net(classes=3)
    write_set()
    for sign, stays in ((1, True), (-1, False)):
        given = {"last.weight": sign * torch.eye(3).flip(1), "last.bias": torch.zeros(3)}  # the input is RGB
        torch.save(load("start.pth") | given, "start.pth")
        call("cls", *FLAGS, "--total_iter", 1, "--work_dir", "run", "--fresh")
        assert validations("run")[0]["top1"] == 100
        assert torch.equal(load("run/best.pth")["state_dict"]["last.weight"], given["last.weight"]) == stays


def test_rare_classes_are_learnt_and_best_follows_their_mean():
    write_net()
    write_set(train=(120, 8, 8), val=(60, 15, 15), spread=45)
    flags = [*FLAGS, "--total_iter", 60, "--eval_steps", 20, "--lr", 0.02, "--head_lr", 3, "--batch_size", 16]
    call("cls", *flags, "--work_dir", "run")
    call("cls", *flags, "--no_fit_head", "--metric", "top1", "--work_dir", "plain")
    balanced, plain = validations("run"), validations("plain")
    assert min(row["mean_class"] for row in balanced) > plain[-1]["mean_class"] + 5
    assert load("run/best.pth")["score"] == max(row["mean_class"] for row in balanced)
    assert load("plain/best.pth")["score"] == max(row["top1"] for row in plain)

    predict = tc.Predictor("plain/latest.pth", "cpu", "mine.py")
    right = [[predict(cv2.imread(str(f)))[0]["name"] == c for f in Path("set/val", c).iterdir()] for c in COLOURS]
    assert plain[-1]["mean_class"] == pytest.approx(100 * np.mean([np.mean(hits) for hits in right]))
    assert plain[-1]["largest_class"] == pytest.approx(100 * 60 / 90)


def test_a_balanced_run_resumes_exactly():
    write_net()
    write_set(train=(12, 3, 3), spread=45)
    flags = [*FLAGS, "--schedule", "step", "--eval_steps", 1, "--total_iter"]
    for steps, folder in ((1, "run"), (3, "run"), (3, "whole")):
        call("cls", *flags, steps, "--work_dir", folder)
    assert_same_run(Path("run"), Path("whole"))


@pytest.mark.slow
def test_two_processes_fit_the_same_head_and_only_one_reads_for_the_hold_out():
    write_net()
    write_set()
    shutil.rmtree("set/val")
    flags = ["-n", "probe", *FLAGS, "--test_batch_size", 4, "--device", "cpu"]
    call("cls", *flags, "--work_dir", "one")

    spy = "from readers import holdout; import os\nif os.environ.get('RANK') == '1': del holdout.make_sets\n"
    Path("mine.py").write_text(spy + Path("mine.py").read_text())
    python(*script("cls"), *flags, "--nprocs", 2, "--work_dir", "two")
    assert_same_run(Path("one"), Path("two"))
