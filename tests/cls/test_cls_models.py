"""train_cls.py's models, schedules and training tricks against pycls's outputs and definitions."""

import csv
import json
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import GOLDEN, call, load, read_json, real_data, with_golden_weights

import train_cls as tc
from compat import pycls
from readers import cifar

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


@pytest.mark.parametrize("entry", ZOO["models"], ids=lambda entry: entry["name"])
def test_a_zoo_name_stands_for_the_layers_and_the_input_of_its_published_config(entry, monkeypatch):
    monkeypatch.setattr(tc.common, "download", lambda address, sha256: "zoo.pyth")
    torch.save({"stem.conv.weight": torch.zeros(1)}, "zoo.pyth")
    args = configured(entry["cfg"])
    spec = tc.read_checkpoint(entry["name"], args)["spec"]
    with torch.device("meta"):
        ours, theirs = (tc.AnyNet(**options | {"dropout_ratio": 0.0}) for options in (spec["model"], args.network))
    assert repr(ours) == repr(theirs) and spec["style"] == args.sizes


def test_defaults_are_those_of_pycls_and_its_dumped_config_is_accepted():
    defaults, ours = pycls.parse_yaml(yaml.dump(ZOO["defaults"]), "zoo.json"), pycls.DEFAULTS
    assert {key: defaults[key] for key in ours} | {"OUT_DIR": "."} == ours
    assert configured(ZOO["defaults"] | {"MODEL": {"TYPE": "regnet"}}).epochs == 200


@pytest.mark.parametrize("case", ZOO["lr"], ids=lambda case: case["OPTIM"]["LR_POLICY"])
def test_learning_rate_policies(case):
    args = configured({"MODEL": {"TYPE": "regnet"}, "OPTIM": case["OPTIM"]})
    run = SimpleNamespace(args=args, epoch_steps=3, total_steps=3 * args.epochs)
    assert [args.lr * tc.schedule(run, 3 * epoch + 2)[0] for epoch in case["epochs"]] == pytest.approx(case["lr"])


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


@pytest.fixture
def photos_run(tiny):
    return [*tiny["cls"], "--total_iter", 1, "--ema_alpha", 0, "--amp", "off", "--work_dir", "run"]


@pytest.mark.parametrize(("flags", "size"), [("", 6), ("--accum 3", 2), ("--accum 3 --no_split_precise_bn", 6)])
def test_precise_bn_averages_the_statistics_of_batches_as_large_as_a_micro_step(flags, size, photos_run):
    seen = []

    def record(module, inputs):
        if isinstance(module, torch.nn.BatchNorm2d) and module.training and not torch.is_grad_enabled():
            seen.append(inputs[0].clone())

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        call("cls", *photos_run, "--precise_bn", 18, *flags.split())
    stem = seen[:: len(tc.batch_norms(tc.AnyNet(**tc.MODELS["resnet8"])))]
    assert [len(batch) for batch in stem] == [size] * (18 // size)

    state = load("run/latest.pth")["state_dict"]
    for name, statistic in {"running_mean": torch.mean, "running_var": torch.var}.items():
        expected = torch.stack([statistic(batch, (0, 2, 3)) for batch in stem]).mean(0)
        torch.testing.assert_close(state[f"stem.bn.{name}"], expected)


@given(st.lists(st.integers(0, 6), min_size=1, max_size=30))
def test_best_labels_are_those_of_a_stable_sort(scores):
    expected = sorted(range(len(scores)), key=lambda label: -scores[label])[:5]
    assert tc.best_labels(np.array(scores, np.float32)).tolist() == expected


def test_ranking_21841_classes_sorts_only_the_best(monkeypatch):
    scores, lengths = np.random.default_rng(0).random(21_841), []
    expected = np.argsort(-scores)[:5].tolist()

    def argsort(values, real=np.argsort, **options):
        lengths.append(len(values))
        return real(values, **options)

    monkeypatch.setattr(np, "argsort", argsort)
    assert tc.best_labels(scores).tolist() == expected and sum(lengths) <= 5


def test_accuracy_and_the_preview_of_known_scores(monkeypatch):
    scores = np.array([[7, 6, 5, 4, 3, 2], [9, 1, 2, 3, 4, 5], [8, 1, 7, 3, 4, 5], [1, 2, 3, 6, 4, 5]]) / 10
    items = tc.common.Packed((np.full((32, 32, 3), label, np.uint8), label) for label in range(4))
    monkeypatch.setattr(tc, "infer", lambda *_: enumerate(scores))
    tiles = []
    run = SimpleNamespace(gather=lambda found: list(found.values()), preview=tiles.extend)
    figures = tc.evaluate(run, None, tc.Images(items, tc.STYLES["cifar"]), {"names": list("abcdef")})
    assert figures == {"samples": 4, "top1": 50, "top5": 75, "mean_class": 50, "largest_class": 25}
    shown = [(image[0, 0, 0], caption) for image, caption in tiles]
    assert shown == [(1, "b -> a 90%"), (2, "c -> a 80%"), (0, "a -> a 70%"), (3, "d -> d 60%")]


@pytest.mark.parametrize("name", ["pycls", "timm"])
def test_normalising_and_tinting(name):
    rng, style = np.random.default_rng(0), tc.STYLES[name]
    rgb, tints = rng.integers(0, 256, (2, 4, 4, 3)), rng.normal(0, 0.1, (2, 3))
    expected = (rgb / 255 + tints[:, None, None] - style["mean"]) / style["std"]
    images = torch.from_numpy(rgb[..., ::-1].astype(np.float32)).permute(0, 3, 1, 2)
    found = tc.normalise(images, style, tints).permute(0, 2, 3, 1)
    np.testing.assert_allclose(found, expected[..., ::-1] if name == "pycls" else expected, atol=1e-5)


@pytest.mark.parametrize("on_mps", [False, True])
def test_the_mean_is_copied_without_waiting_except_on_mps(on_mps, monkeypatch):
    copies = []
    monkeypatch.setattr(torch.Tensor, "is_mps", on_mps)
    monkeypatch.setattr(torch.Tensor, "to", lambda self, device, non_blocking: copies.append(non_blocking) or self)
    tc.normalise(torch.zeros(2, 3, 4, 4), tc.STYLES["timm"])
    assert copies == [not on_mps]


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
    names, splits = cifar.read(real_data("cls/cifar10_subset"), testing=False)
    for (split, items), count in zip(splits.items(), (12, 30), strict=True):
        for label in range(3):
            (folder := tmp_path / "few" / split / names[label]).mkdir(parents=True)
            for number, image in enumerate([image for image, its in items if its == label][:count]):
                cv2.imwrite(str(folder / f"{number}.png"), image)
    flags = ["--freeze", "--im_size", 160, "--eval_every", 0, "--seed", 0, "--work_dir", "run"]
    call("cls", "--data", "few", "--checkpoint", "hf:timm/resnet18.a1_in1k", *flags)
    figures = read_json(tmp_path / "run/test.json")["val"]
    assert figures["samples"] == 90 and figures["top1"] > 66  # twice chance
