"""train_cls.py from given weights: the score at step 0, the moving average, and the finetune recipe."""

import json
from pathlib import Path

import pytest
import torch
from support import assert_same_run, call, load, metrics, refused, write_class_folders

import train_cls as tc

NETWORK = dict(depths=[1], widths=[8], strides=[2], stem_w=8)
CONFIG = "MODEL: {TYPE: anynet, NUM_CLASSES: 3}\nANYNET: {DEPTHS: [1], WIDTHS: [8], STRIDES: [2], STEM_W: 8}\n"
CONFIG += "TRAIN: {IM_SIZE: 16}\nTEST: {IM_SIZE: 16}"


def write_weights(classes=3, **more):
    """As pycls saves them."""
    state = tc.AnyNet(**NETWORK, num_classes=classes).state_dict()
    torch.save(dict(model_state=state, cfg=CONFIG, **more), "start.pyth")
    return state


@pytest.fixture
def flags():
    write_class_folders(Path("photos"), range(18))  # 15 to train on
    return ["--data", "photos", "--checkpoint", "start.pyth", "--seed", 0]


def scored(folder):
    return [(row["step"], row["split"]) for row in metrics(Path(folder)) if row["split"] != "train"]


def test_complete_weights_are_scored_as_they_came_and_stay_the_best_unless_beaten(flags):
    start = write_weights()
    call("cls", *flags, "--total_iter", 1, "--lr", 1e-9, "--precise_bn", 8, "--no_fit_head", "--work_dir", "run")
    assert scored("run") == [(0, "val"), (1, "val")]
    best = load("run/best.pth")
    assert best["step"] == 0
    torch.testing.assert_close(best["state_dict"], dict(start), rtol=0, atol=0)


def test_a_random_head_is_not_scored_at_step_0(flags):
    write_weights(classes=7)
    call("cls", *flags, "--total_iter", 1, "--no_fit_head", "--work_dir", "run")
    assert scored("run") == [(1, "val")]


def test_ema_follows_its_decay_and_is_exact_across_a_resume(flags):
    start = write_weights()["head.fc.weight"]
    flags += ["--ema", 0.75, "--no_fit_head", "--schedule", "step", "--eval_steps", 1, "--total_iter"]
    call("cls", *flags, 1, "--work_dir", "run")
    saved = load("run/latest.pth")
    expected = 0.75 * start + 0.25 * saved["state_dict"]["head.fc.weight"]
    torch.testing.assert_close(saved["modules"]["val_ema"]["head.fc.weight"], expected)

    call("cls", *flags, 2, "--work_dir", "run")
    call("cls", *flags, 2, "--work_dir", "whole")
    assert_same_run(Path("run"), Path("whole"))
    assert scored("run") == [(step, split) for step in range(3) for split in ("val", "val_ema")]


def test_a_resumed_pycls_run_keeps_its_average(flags):
    average = tc.AnyNet(**NETWORK, num_classes=3).state_dict()
    write_weights(epoch=0, ema_state=average)
    Path("net.yaml").write_text(CONFIG)
    overrides = ["OPTIM.MAX_EPOCH", 2, "OPTIM.EMA_ALPHA", 1e-12, "DATA_LOADER.NUM_WORKERS", 0]
    call("cls", *flags, "--resume", "--cfg", "net.yaml", "--work_dir", "run", *overrides)
    torch.testing.assert_close(
        load("run/latest.pth")["modules"]["val_ema"]["head.fc.weight"], average["head.fc.weight"]
    )


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("--ema 0.9", "--ema_alpha needs no --ema"),
        ("--freeze_bn", "--precise_bn needs no --freeze_bn"),
        ("--min_area 0.5", "--min_area needs random crops"),
    ],
)
def test_a_flag_that_another_setting_would_undo_is_refused(typed, advice, tiny, capsys):
    assert advice in refused(capsys, "cls", *tiny["cls"], *typed.split())


# ---- few pictures


def statistics_moved(start):
    return not torch.equal(load("run/latest.pth")["state_dict"]["stem.bn.running_mean"], start["stem.bn.running_mean"])


@pytest.mark.parametrize(
    ("count", "typed", "steps", "moved"),
    [
        (60, [], 48 // 8, False),
        (60, ["--no_freeze_bn", "--batch_size", 20], 48 // 20, True),
        (186, [], 150 // 32, False),
    ],
)
def test_few_pictures_get_more_updates_and_keep_batch_norms_statistics(count, typed, steps, moved, flags):
    start = write_weights(classes=7)
    write_class_folders(Path("photos"), range(count))
    call("cls", *flags, *typed, "--epochs", 1, "--work_dir", "run")
    saved = load("run/latest.pth")
    assert (saved["step"], statistics_moved(start)) == (steps, moved)
    assert not torch.equal(saved["state_dict"]["stem.bn.weight"], start["stem.bn.weight"])


def test_few_pictures_get_mild_crops_also_after_a_resume(flags, monkeypatch):
    areas = []

    def resize(image, *args, real=tc.resize):
        areas.append(image[..., 0].size / 32**2)
        return real(image, *args)

    monkeypatch.setattr(tc, "resize", resize)
    write_weights()
    flags += ["--schedule", "step", "--work_dir", "run"]
    for epochs in (2, 4):
        call("cls", *flags, "--epochs", epochs)
    call("cls", *flags, "--epochs", 4, "--work_dir", "whole")
    assert_same_run(Path("run"), Path("whole"))
    assert 0.47 < min(areas) < 0.6  # half, less the rounding of the sides


def test_a_run_from_before_these_settings_goes_on_without_them(flags):
    start = write_weights(classes=7)
    flags += ["--schedule", "step", "--work_dir", "run"]
    call("cls", *flags, "--epochs", 1)
    saved = load("run/latest.pth")
    for name in ("freeze_bn", "min_area", "fit_head", "metric"):
        del saved["settings"][name]
    torch.save(saved, "run/latest.pth")
    call("cls", *flags, "--epochs", 2)
    settings = load("run/latest.pth")["settings"]
    assert statistics_moved(start)
    assert [settings[name] for name in ("min_area", "fit_head", "metric")] == [0.08, False, "top1"]


@pytest.mark.parametrize(("more", "tensor"), [(dict(se_r=0.25), "se.f_ex"), (dict(stem_w=16), "stem.conv")])
def test_a_typed_model_takes_a_checkpoints_settings_but_not_its_further_weights(more, tensor, tiny, capsys):
    def flags(folder, extra):
        network = json.dumps(tc.MODELS["regnetx_200mf"] | extra)
        call("cls", *tiny["cls"], "--network", network, "--total_iter", 1, "--amp", "off", "--work_dir", folder)
        return ["--test", "--checkpoint", f"{folder}/best.pth", "--model", "regnetx_200mf", "--work_dir", folder]

    assert tensor in refused(capsys, "cls", *flags("other", more))
    if "se_r" in more:
        call("cls", *flags("same", dict(activation="silu")))  # its stored answer would refuse ReLU
