"""train_cls.py's models, schedules and training tricks against pycls's outputs and definitions."""

import csv
import json

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from support import GOLDEN, call, load, read_json, real_data, with_golden_weights

import train_cls as tc

ZOO = json.loads((GOLDEN / "cls/zoo.json").read_text())


def configured(cfg, *overrides):
    with open("config.yaml", "w") as file:
        yaml.dump(cfg, file)
    return tc.parse_args(["--cfg", "config.yaml", *overrides])


@pytest.mark.parametrize("path", sorted((GOLDEN / "cls").glob("*.npz")), ids=lambda path: path.stem)
def test_models(path):
    golden = np.load(path)
    model = with_golden_weights(tc.AnyNet(**configured(json.loads(str(golden["note"]))["cfg"]).network), golden)
    assert list(model.state_dict()) == list(golden["keys"])
    found = model.to(memory_format=torch.channels_last)(torch.from_numpy(golden["input"])).detach()
    np.testing.assert_allclose(found, golden["output"], atol=1e-4 * np.abs(golden["output"]).max())


@pytest.mark.parametrize("entry", ZOO["models"], ids=lambda entry: entry["name"])
def test_zoo_sizes_by_name_and_by_config(entry):
    name = entry["name"].lower().replace("-", "" if entry["name"].startswith("Res") else "_")
    for options in (tc.MODELS[name], configured(entry["cfg"]).network):
        with torch.device("meta"):
            model = tc.AnyNet(**options)
        assert sum(p.numel() for p in model.parameters()) == entry["params"]
        assert len(model.state_dict()) == entry["state_dict_entries"]


def test_defaults_are_those_of_pycls_and_its_dumped_config_is_accepted():
    defaults = tc.parse_yaml(yaml.dump(ZOO["defaults"]), "zoo.json")
    assert {key: defaults[key] for key in tc.DEFAULTS} | {"OUT_DIR": "."} == tc.DEFAULTS
    assert configured(ZOO["defaults"] | {"MODEL": {"TYPE": "regnet"}}).epochs == 200


@pytest.mark.parametrize("case", ZOO["lr"], ids=lambda case: case["OPTIM"]["LR_POLICY"])
def test_learning_rate_policies(case):
    args = configured({"MODEL": {"TYPE": "regnet"}, "OPTIM": case["OPTIM"]})
    assert [args.lr * tc.policy_factor(args, epoch, args.epochs) for epoch in case["epochs"]] == pytest.approx(
        case["lr"]
    )


@pytest.mark.parametrize(("mixup", "cutmix"), [(1, 0), (0, 1)])
def test_mixed_labels_weigh_what_the_pixels_weigh(mixup, cutmix):
    for seed in range(10):
        np.random.seed(seed)
        labels, logits = torch.arange(5), torch.randn(5, 5)
        images, targets = tc.mix(torch.eye(5)[..., None, None].repeat(1, 1, 9, 12), labels, mixup, cutmix)
        soft = 0.9 * images.mean((2, 3)) + 0.1 / 5  # channel k holds the share of sample k
        loss, _ = tc.compute_loss(logits, targets, tc.parse_args(["--label_smoothing", "0.1"]))
        torch.testing.assert_close(loss, F.cross_entropy(logits, soft))


def test_weight_decay_groups(tiny, tmp_path):
    call(
        "cls", *tiny["cls"], "--total_iter", 1, "--bn_weight_decay", 0, "--bias_weight_decay", 0.5, "--work_dir", "run"
    )
    groups = load(tmp_path / "run/latest.pth")["optimizer"]["param_groups"]
    assert [(group["weight_decay"], len(group["params"])) for group in groups] == [(0, 18), (0.5, 1), (1e-3, 10)]


def test_ema_moves_by_its_formula(tiny, tmp_path):
    flags = [*tiny["cls"], "--precise_bn", 0, "--total_iter", 2, "--save_steps", 1, "--work_dir", "run"]
    call("cls", *flags)
    before, after = load(tmp_path / "run/previous.pth"), load(tmp_path / "run/latest.pth")
    old, new = (state["modules"]["val_ema"]["head.fc.weight"] for state in (before, after))
    torch.testing.assert_close(new, old + 0.1 * 6 * (after["state_dict"]["head.fc.weight"] - old))


def test_precise_bn_averages_the_batches_statistics(tiny):
    args = tc.parse_args([*tiny["cls"], "--test", "--precise_bn", "18"])
    with tc.common.Run(args, needs_weights=False) as run:
        pixels = np.random.default_rng(0).integers(0, 256, (18, 8, 8, 3), np.uint8)
        style = tc.STYLES["cifar"] | dict(crop=8, resize=8)
        images = tc.Images(tc.common.Packed((image, 0) for image in pixels), style, train=False)
        run.prepare(model := torch.nn.Sequential(torch.nn.BatchNorm2d(3)))
        run.batch_size = 6
        tc.precise_bn(run, model, images)
    inputs = (pixels[..., ::-1] / 255 - style["mean"]) / style["std"]
    np.testing.assert_allclose(model[0].running_mean, inputs.mean((0, 1, 2)), atol=1e-5)
    np.testing.assert_allclose(model[0].running_var, inputs.var((0, 1, 2)), rtol=0.01)


@pytest.mark.slow
def test_timm_resnet18_predicts_what_timm_predicts(tmp_path):
    root, weights = real_data("cls/imagenet_sample"), ["--checkpoint", "hf:timm/resnet18.a1_in1k", "--work_dir", "."]
    call("cls", *weights, "--predict", root / "val")
    found = {
        entry["input"].split("/")[-1]: entry["top"][0]["label"] for entry in read_json(tmp_path / "predictions.json")
    }
    with real_data("cls/expected_top1.csv").open() as file:
        agreeing = sum(found[row["path"].split("/")[-1]] == int(row["top1"]) for row in csv.DictReader(file))
    print(agreeing, "of 200 agree")
    assert agreeing >= 198
    call("cls", *weights, "--test", "--data", root, "--classes", root / "synsets.txt")
    assert read_json(tmp_path / "test.json")["val"]["top1"] == pytest.approx(78, abs=1)


@pytest.mark.slow
def test_the_fine_tuning_recipe_learns_from_twelve_pictures_a_class(tmp_path):
    names, *splits = tc.load_cifar(real_data("cls/cifar10_subset"), testing=False)
    for split, items, count in zip(("train", "val"), splits, (12, 30), strict=True):
        for label in range(3):
            (folder := tmp_path / "few" / split / names[label]).mkdir(parents=True)
            for number, image in enumerate([image for image, its in items if its == label][:count]):
                cv2.imwrite(str(folder / f"{number}.png"), image)
    flags = ["--freeze", "--im_size", 160, "--eval_every", 0, "--seed", 0, "--work_dir", "run"]
    call("cls", "--data", "few", "--checkpoint", "hf:timm/resnet18.a1_in1k", *flags)
    assert read_json(tmp_path / "run/test.json")["val"]["top1"] > 66  # twice chance
