"""train_cls.py's flags, a user's own model file, other projects' weights, and prediction."""

import argparse
import copy
import json
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import ROOT, call, load, python, read_json, refused, write_class_folders

import common
import train_cls as tc

NET = """
import torch
from torch import nn

class Net(nn.Module):
    {says}

    def __init__(self, num_classes):
        super().__init__()
        self.trunk = nn.Conv2d(3, 4, 3)
        self.norm = {norm}
        self.out = nn.Linear(4, num_classes)

    def forward(self, x):
        return self.out(self.norm(self.trunk(x)).mean((2, 3)))

def build(num_classes):
    return Net(num_classes)
"""
SAYS = 'head_name = "out"; style = dict(crop=12, resize=12, mean=[0, 0, 0], std=[1, 1, 1])'
STEPS = ["--model", "mine.py", "--total_iter", 2, "--batch_size", 4, "--seed", 0]


def write_net(says=SAYS, norm="nn.BatchNorm2d(4)"):
    Path("mine.py").write_text(NET.format(says=says, norm=norm))


@pytest.fixture
def photos():
    return write_class_folders(Path("photos"), range(20))


# ---- a model file


def test_a_model_file_gets_the_input_that_it_states(photos):
    write_net()
    call("cls", *STEPS, "--data", photos, "--work_dir", "run")
    assert load("run/best.pth")["spec"]["model"] == {"name": "mine", "num_classes": 3}

    predictor, seen = tc.Predictor("run/best.pth", "cpu", "mine.py"), []
    predictor.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    predictor(np.full((30, 40, 3), (0, 51, 255), np.uint8))
    torch.testing.assert_close(seen[0], torch.tensor([1, 0.2, 0]).view(1, 3, 1, 1).expand(1, 3, 12, 12))


def test_the_documented_model_file_trains_and_loads_from_models_cls(photos, monkeypatch):
    text = (ROOT / "docs/cls.md").read_text().split("# mine.py\n")[1].split("```")[0]
    common.write_file(Path("models/cls/documented.py"), text.encode())
    common.write_file(Path("readers/__init__.py"), b"")
    monkeypatch.setattr(common, "HERE", Path.cwd())
    call("cls", "-n", "demo", "--model", "documented", *STEPS[2:], "--data", photos, "--work_dir", "run")
    model = tc.load_model("run/best.pth")
    assert (model.classifier.out_features, model.style["crop"], model.style["resize"]) == (3, 96, 110)


def test_a_model_that_states_nothing_gets_rgb_and_cannot_be_frozen(photos, capsys):
    write_net("pass", "nn.Identity()")  # nor has it a batch norm for the recipe's precise BN
    call("cls", *STEPS, "--data", photos, "--im_size", 16, "--work_dir", "run")
    assert load("run/best.pth")["spec"]["style"]["bgr"] is False
    for flags in (["--freeze"], ["--head_lr", 10]):
        line = refused(capsys, "cls", *STEPS, "--data", photos, *flags)
        assert "head_name" in line and flags[0] in line


def test_a_model_file_is_fine_tuned_through_the_head_that_it_names(photos):
    write_net()
    torch.save(before := common.import_model("cls", "mine", "mine.py").build(7).state_dict(), "plain.pth")
    call("cls", *STEPS, "--data", photos, "--checkpoint", "plain.pth", "--freeze", "--head_lr", 30, "--work_dir", "run")
    saved = load("run/latest.pth")
    moved = [name for name, value in saved["state_dict"].items() if not torch.equal(value, before[name])]
    assert moved == ["out.weight", "out.bias"]

    norm, bias, rest, head = saved["optimizer"]["param_groups"]
    assert [len(group["params"]) for group in (norm, bias, rest, head)] == [2, 1, 1, 2]
    assert head["lr"] == pytest.approx(30 * rest["lr"])

    call("cls", "--model", "mine.py", "--checkpoint", "plain.pth", "--predict", photos / "cat", "--work_dir", "out")
    assert len(read_json(Path("out/predictions.json"))[0]["top"]) == 5


@pytest.mark.parametrize("style", ["dict(size=12)", "dict(crop=100000)", "dict(std=[1])", "dict(crop=9.5)", "'rgb'"])
def test_a_wrong_style_is_refused(style, photos, capsys):
    write_net(f"style = {style}")
    assert "Net.style must be" in refused(capsys, "cls", *STEPS, "--data", photos)


# ---- flags


def test_every_setting_has_a_flag(capsys):
    with pytest.raises(SystemExit):
        call("cls", "--help_all")
    text = capsys.readouterr().out
    settings = {name for name, group in tc.parse_args([]).group_of.items() if group in ("data", "model", "training")}
    assert not [name for name in settings.union(*tc.RECIPES.values()) if f"--{name}" not in text]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--momentum 0.5 --dampening 0.25 --no_nesterov", dict(momentum=0.5, dampening=0.25, nesterov=False)),
        ("--optimizer adam --betas 0.5 0.75", dict(betas=(0.5, 0.75))),
    ],
)
def test_optimiser_flags_reach_the_optimiser(flags, expected, tiny):
    call("cls", *tiny["cls"], *flags.split(), "--total_iter", 1, "--work_dir", "run")
    group = load("run/latest.pth")["optimizer"]["param_groups"][0]
    assert {name: group[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--optimizer adamw --momentum 0.5", "--momentum needs --optimizer sgd"),
        ("--betas 0.5 0.9", "--betas needs --optimizer adam"),
        ("--schedule onecycle --momentum 0.5", "--momentum needs another --schedule"),
        ("--momentum 0", "--no_nesterov"),
        ("--warmup_epochs 1", "--warmup_epochs needs --lr_policy"),
        ("--lr_policy exp", "--min_lr"),
        ("--mode time", "--profile"),
        ("OPTIM.BASE_LR 1", "--cfg"),
        ("--im_size 100000", "8192"),
        ("--network [1]", "--network"),
        ('--network {"depths":[1],"widths":[8],"strides":[1],"block_type":"basic"}', "res_basic_block"),
        ('--sizes {"resize":8}', "--sizes"),
        ('--network {"depths":[1],"widths":[8]}', "strides"),
        ('--network {"depths":[1000000000],"widths":[8],"strides":[1]}', "2,000 blocks"),
    ],
)
def test_a_flag_that_cannot_take_effect_is_refused(flags, advice, capsys):
    assert advice in refused(capsys, "cls", *flags.split())


@pytest.mark.parametrize(("flags", "mirrored"), [([], {False, True}), (["--flip", "0"], {False})])
def test_mirroring_can_be_turned_off(flags, mirrored):
    ramp = np.tile(np.arange(0, 256, 8, np.uint8), (32, 1))
    common.write_image(Path("set/train/a/0.png"), ramp)
    write_class_folders(Path("set/train"), range(4), "bc")
    write_class_folders(Path("set/val"), range(4, 6), "bc")
    train_set = tc.load_data(tc.parse_args(["-n", "small", "--data", "set", *flags]), None)[0]
    np.random.seed(0)
    images = [train_set[0]["image"] for _ in range(20)]
    assert {bool(image[16, 8, 0] > image[16, 24, 0]) for image in images} == mirrored


def test_network_and_sizes_flags_build_what_they_say(photos):
    network, sizes = '{"depths": [1], "widths": [8], "strides": [2]}', '{"crop": 12, "bgr": true}'
    call(
        "cls", "-n", "small", *STEPS[2:], "--data", photos, "--network", network, "--sizes", sizes, "--work_dir", "run"
    )
    model = tc.load_model("run/best.pth")
    assert (model.head.fc.in_features, model.style["crop"], model.style["bgr"]) == (8, 12, True)


def test_a_run_keeps_its_spec_when_the_tables_change(tiny, monkeypatch):
    flags = [*tiny["cls"], "--schedule", "step", "--total_iter"]
    call("cls", *flags, 8, "--work_dir", "whole")
    call("cls", *flags, 4, "--work_dir", "run")
    monkeypatch.setitem(tc.MODELS, "resnet8", tc.MODELS["resnet20"])
    monkeypatch.setitem(tc.STYLES, "cifar", tc.STYLES["pycls"])
    call("cls", "--resume", "--total_iter", 8, "--work_dir", "run")
    assert load("run/latest.pth")["spec"] == load("whole/latest.pth")["spec"]
    assert read_json(Path("run/test.json")) == read_json(Path("whole/test.json"))


def test_the_small_recipes_own_command_tests_its_64_pixel_model():
    rng = np.random.default_rng(0)
    for number in range(10):
        common.write_image(Path(f"set/{number % 2}/{number}.png"), rng.integers(0, 256, (64, 80, 3), np.uint8))
    flags = ["-n", "small", "--model", "resnet8", *STEPS[2:], "--data", "set", "--work_dir", "run"]
    call("cls", *flags)
    trained = read_json(Path("run/test.json"))["val"]
    assert load("run/best.pth")["state_dict"]["stem.conv.weight"].shape[2:] == (7, 7)
    call("cls", *flags, "--test")
    assert read_json(Path("run/test.json"))["val"]["top1"] == trained["top1"]


def test_the_papers_batch_per_gpu():
    Path("net.yaml").write_text("MODEL: {TYPE: regnet}\nTRAIN: {BATCH_SIZE: 256}\nNUM_GPUS: 8")
    commands = ["-n imagenet", "-n cifar10", "--cfg net.yaml"]
    assert [tc.parse_args(command.split()).gpu_batch for command in commands] == [1024 // 8, 128, 32]


# ---- other projects' weights


def write_timm_resnet(folder, classes=3, **config):
    """A ResNet of one block a stage under torchvision's names, as a download from the hub."""
    state = {}

    def add(conv, norm, *shape):
        state[f"{conv}.weight"] = torch.randn(*shape) / np.prod(shape[1:]) ** 0.5
        state.update({f"{norm}.{name}": value for name, value in torch.nn.BatchNorm2d(shape[0]).state_dict().items()})

    add("conv1", "bn1", 64, 3, 7, 7)
    for stage, (c_in, c_out) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        add(f"layer{stage}.0.conv1", f"layer{stage}.0.bn1", c_out, c_in, 3, 3)
        add(f"layer{stage}.0.conv2", f"layer{stage}.0.bn2", c_out, c_out, 3, 3)
        if stage > 1:
            add(f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1", c_out, c_in, 1, 1)
    state |= {"fc.weight": torch.zeros(classes, 512), "fc.bias": -torch.arange(classes).float()}  # label 0 wins

    about = dict(input_size=[3, 32, 32], crop_pct=0.8, interpolation="bicubic", mean=[0.5] * 3, std=[0.25] * 3)
    common.write_json(Path(folder, "config.json"), dict(architecture="resnet18", pretrained_cfg=about) | config)
    save_file(state, f"{folder}/model.safetensors")
    return f"{folder}/model.safetensors"


@pytest.mark.parametrize("labels", [["eel", "cat", "dog"], {"1": "cat", "0": "eel", "2": "dog"}])
def test_a_hub_model_brings_its_preprocessing_and_its_class_order(labels, photos):
    source = write_timm_resnet("hub", label_names=labels)
    predictor = tc.Predictor(source, "cpu")
    assert [entry["name"] for entry in predictor(photos / "cat/0.png")] == ["eel", "cat", "dog"]
    assert [predictor.model.style[key] for key in ("crop", "resize", "std")] == [32, 40, [0.25] * 3]

    call("cls", "--test", "--checkpoint", source, "--data", photos, "--work_dir", "run")
    assert read_json(Path("run/test.json"))["val"]["top1"] == pytest.approx(100 * 6 / 20)  # 6 eels, but 7 cats


def test_imagenet_names_come_from_an_installed_timm(monkeypatch):
    checkpoint = write_timm_resnet("hub", 1000)
    lemmas = "".join(f"n{number}\tthing {number}\n" for number in range(3000))
    common.write_file(Path("site/timm/__init__.py"), b"raise ImportError('no torchvision')")
    common.write_file(Path("site/timm/data/_info/imagenet_synset_to_lemma.txt"), lemmas.encode())
    Path("site/timm/data/_info/imagenet_synsets.txt").write_text("".join(f"n{2 * k}\n" for k in range(1000)))
    monkeypatch.syspath_prepend("site")
    monkeypatch.delitem(sys.modules, "timm", raising=False)
    assert tc.load_model(checkpoint).names[7] == "thing 14"
    monkeypatch.setitem(sys.modules, "timm", None)
    assert tc.load_model(checkpoint).names[7] == "7"


@pytest.mark.parametrize("architecture", ["resnetaa50", "resnetblur50"])
def test_a_resnet_with_the_same_tensors_but_other_layers_needs_timm(architecture, monkeypatch, capsys):
    source = write_timm_resnet("hub", architecture=architecture)
    monkeypatch.setitem(sys.modules, "timm", None)
    assert "pip install timm" in refused(capsys, "cls", "--checkpoint", source, "--predict", "a.png")
    with pytest.raises(common.UserError, match=f"not a plain ResNet; add --model timm:{architecture}"):
        tc.load_model(shutil.copy(source, f"{architecture}.a1h_in1k.safetensors"))


def test_describing_changes_neither_the_flags_nor_the_checkpoint(photos):
    checkpoint = tc.read_checkpoint(write_timm_resnet("hub"))
    args = tc.parse_args(["-n", "small", "--data", str(photos), "--checkpoint", checkpoint["source"]])
    flags, entries, names = copy.deepcopy(vars(args)), set(checkpoint), list(checkpoint["state_dict"])
    assert tc.load_data(args, checkpoint)[2]["model"]["depths"] == [1, 1, 1, 1]
    assert (vars(args), set(checkpoint), list(checkpoint["state_dict"])) == (flags, entries, names)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (dict(img_size=64, input_size=None, crop_pct=None, interpolation="", mean=None), [64, 67, "bicubic", 0.456]),
        (dict(input_size=[3, 48, 48], crop_pct=0.75, interpolation="bilinear", mean=[0.5]), [48, 64, "bilinear", 0.5]),
    ],
)
def test_the_input_that_timms_training_script_recorded_is_honoured(flags, expected):
    state = load_file(write_timm_resnet("hub"))
    torch.save(dict(epoch=9, arch="resnet18", state_dict=state, args=argparse.Namespace(**flags)), "best.pth.tar")
    style = tc.load_model("best.pth.tar").style
    assert [style["crop"], style["resize"], style["filter"], style["mean"][1]] == expected


# ---- our own checkpoints

ALONE = """
import json, train_cls
flags = "-n small --data photos --batch_size 4 --seed 0 --schedule step --work_dir alone --total_iter".split()
for more in (["1"], ["2"], ["2", "--test"]):
    train_cls.main(flags + more)
print(json.dumps(train_cls.Predictor("alone/latest.pth", "cpu")("photos/val/cat/21.png")))
train_cls.main(["--data", "photos/train"])
"""


@pytest.mark.slow
def test_two_files_alone_train_resume_test_and_predict_on_the_standard_layout():
    write_class_folders(Path("photos/train"), range(20))
    write_class_folders(Path("photos/val"), range(20, 26))
    for name in ("train_cls.py", "common.py"):
        shutil.copy(ROOT / name, ".")
    *_, answer, error = python("-c", ALONE, ok=False, env={"PYTHONPATH": ""}).splitlines()
    assert error.startswith("error:") and "readers/" in error

    flags = "-n small --data photos --batch_size 4 --seed 0 --schedule step --total_iter 2"
    call("cls", *flags.split(), "--work_dir", "clone")
    assert json.loads(answer) == tc.Predictor("clone/latest.pth", "cpu")("photos/val/cat/21.png")

    call("cls", *flags.split(), "--total_iter", 3, "--work_dir", "alone")  # the copy's run goes on in a clone
    assert load("alone/latest.pth")["spec"]["names"] == ["cat", "dog", "eel"] and not Path("alone.old1").exists()


def test_a_checkpoints_settings_cannot_name_code_to_run(finished, photos, capsys):
    Path("theirs.py").write_text("open('ran', 'w').close()")
    saved = load(finished("cls") / "best.pth")
    saved["settings"] |= {"model": "theirs", "model_file": "theirs.py"}
    saved["spec"]["model"] = {"name": "theirs", "num_classes": 3}
    torch.save(saved, "theirs.pth")
    for flags in (["--test"], ["--predict", photos]):
        assert "--model" in refused(capsys, "cls", "--checkpoint", "theirs.pth", *flags)
    assert not Path("ran").exists()


def test_weights_are_refused_by_an_edited_network_but_not_at_another_size(finished, photos, monkeypatch, capsys):
    source = finished("cls") / "best.pth"
    commands = [["--checkpoint", source, "--work_dir", "out", *flags] for flags in (["--test"], ["--predict", photos])]
    for command in commands:
        call("cls", *command, "--im_size", 24)
        assert "crop 24" in capsys.readouterr().out

    monkeypatch.setattr(torch.nn, "AdaptiveAvgPool2d", torch.nn.AdaptiveMaxPool2d)
    for command in commands:
        assert "--edited" in refused(capsys, "cls", *command)
        call("cls", *command, "--edited")
    with pytest.raises(common.UserError, match="best.pth"):
        tc.Predictor(source, "cpu")


# ---- prediction


def scores_of(answers):
    return [[entry["score"] for entry in sorted(top, key=lambda entry: entry["label"])] for top in answers]


def test_predictor_and_predict_give_what_the_model_gives(finished, photos, capsys):
    source, files = finished("cls") / "best.pth", sorted((photos / "cat").iterdir())
    model = tc.load_model(source)
    crops = np.stack([tc.resize(cv2.imread(str(file)), 16, 16, "bilinear") for file in files])
    inputs = (crops[..., ::-1] / 255 - model.style["mean"]) / model.style["std"]
    expected = model(torch.from_numpy(inputs).float().permute(0, 3, 1, 2)).softmax(1).detach()

    predictor = tc.Predictor(source, "cpu")
    np.testing.assert_allclose(scores_of(map(predictor, files)), expected, atol=1e-5)
    assert predictor(cv2.imread(str(files[0]))) == predictor(files[0])

    call("cls", "--checkpoint", source, "--predict", *files, "--test_batch_size", 3, "--work_dir", "out")
    rows = read_json(Path("out/predictions.json"))
    np.testing.assert_allclose(scores_of(row["top"] for row in rows), expected, atol=1e-5)
    best = int(expected[0].argmax())
    assert f"{files[0]}: {['cat', 'dog', 'eel'][best]} {expected[0, best]:.0%}" in capsys.readouterr().out


def test_predict_keeps_its_results_over_a_stop_and_an_unreadable_file(finished, photos, monkeypatch, capsys):
    flags = ["--checkpoint", finished("cls") / "best.pth", "--test_batch_size", 4, "--predict", photos]
    call("cls", *flags, "--work_dir", "whole")
    done = []

    def classify(self, pictures, real=tc.Predictor.classify):
        done.append(len(pictures))
        if len(done) == 3:
            raise KeyboardInterrupt
        return real(self, pictures)

    monkeypatch.setattr(tc.Predictor, "classify", classify)
    with pytest.raises(SystemExit):
        call("cls", *flags, "--work_dir", "out")
    call("cls", *flags, "--work_dir", "out")
    assert sum(done[3:]) == 20 - 8
    assert read_json(Path("out/predictions.json")) == read_json(Path("whole/predictions.json"))

    (photos / "dog/empty.jpg").touch()
    with pytest.raises(SystemExit) as stop:
        call("cls", *flags, "--work_dir", "other")
    assert stop.value.code and "empty.jpg" in "".join(capsys.readouterr())
    assert read_json(Path("other/predictions.json")) == read_json(Path("whole/predictions.json"))


def test_a_stopped_predict_does_not_keep_the_names_of_a_corrected_class_list(finished, photos, monkeypatch):
    flags = ["--checkpoint", finished("cls") / "best.pth", "--predict", photos, "--classes", "names.txt"]
    calls = []

    def classify(self, pictures, real=tc.Predictor.classify):
        calls.append(len(pictures))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(self, pictures)

    monkeypatch.setattr(tc.Predictor, "classify", classify)
    Path("names.txt").write_text("b\na\nc")
    with pytest.raises(SystemExit):
        call("cls", *flags, "--work_dir", "out")
    Path("names.txt").write_text("a\nb\nc")
    call("cls", *flags, "--work_dir", "out")
    rows = read_json(Path("out/predictions.json"))
    assert [entry["name"] for row in rows for entry in row["top"] if entry["label"] == 0] == ["a"] * 20
