"""timm's models in train_cls.py, held against timm itself."""

import importlib
import json
import shutil
import sys
import types
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from support import call, load, read_json, refused, write_class_folders

import common
import train_cls as tc
from tools import export

pytestmark = pytest.mark.slow

PICTURE = cv2.resize(np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8), (330, 250))
STEPS = ["--total_iter", 2, "--batch_size", 4, "--seed", 0, "--data", "photos", "--work_dir", "run"]


@pytest.fixture(scope="module", autouse=True)
def timm():
    """timm imports torchvision, which fits one build of torch only. Its models use none of it."""
    parts = ["", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"]
    with pytest.MonkeyPatch.context() as patch:
        for name in (f"torchvision{part}" for part in parts):
            module = types.ModuleType(name)
            module.__getattr__ = lambda key: mock.MagicMock() if key[0] != "_" else getattr(object, key)
            module.FrozenBatchNorm2d = type("FrozenBatchNorm2d", (), {})
            patch.setitem(sys.modules, name, module)
        return importlib.import_module("timm")


def publish(timm, name, labels=None, **arguments):
    """timm's model with random weights, and the file that timm writes for the hub beside its config.json."""
    model = timm.create_model(name, **arguments)
    for key, value in model.state_dict().items():  # so that no branch starts as nothing
        if value.dim() == 1 and key.endswith(("weight", "gamma")):
            value.uniform_(0.5, 1)
    for norm in tc.batch_norms(model):
        norm.momentum = 1
    with torch.no_grad():
        model(torch.randn(2, 3, *[arguments.get("img_size", 64)] * 2))

    about = {"label_names": labels} if labels else {}
    timm.models._hub.save_for_hf(model.eval(), "hub", model_config=about, safe_serialization=True)
    return model, "hub/model.safetensors"


def timms_input(timm, model):
    """PICTURE, by timm's data config and Pillow."""
    config = timm.data.resolve_model_data_config(model)
    size = config["input_size"][1]
    short = int(size / config["crop_pct"])
    width = short if config["crop_mode"] == "squash" else short * 330 // 250
    image = Image.fromarray(PICTURE[..., ::-1]).resize((width, short), getattr(Image, config["interpolation"].upper()))

    top, left = round((short - size) / 2), round((width - size) / 2)
    pixels = (np.array(image)[top : top + size, left : left + size] / 255 - config["mean"]) / config["std"]
    return torch.from_numpy(pixels).float().permute(2, 0, 1)[None]


@torch.no_grad()
def assert_answers_as(model, image, predictor):
    """Returns timm's label."""
    seen = []
    with predictor.model.register_forward_hook(lambda module, inputs, output: seen.extend([*inputs, output])):
        predictor(PICTURE)
    torch.testing.assert_close(seen[0], image, rtol=0, atol=0.04)  # two grey levels, for Pillow's rounding
    expected = model(seen[0])
    torch.testing.assert_close(seen[1], expected, rtol=0, atol=1e-3 * float(expected.abs().max()))
    return int(expected.argmax())


SQUASHED = dict(
    crop_mode="squash", crop_pct=0.8, mean=(0.1, 0.2, 0.9), interpolation="bilinear", input_size=(3, 64, 64)
)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("test_efficientnet", {}),
        ("test_convnext", dict(pretrained_cfg_overlay=SQUASHED)),
        ("test_vit", dict(img_size=64, depth=2)),
        ("resnetblur18", dict(layers=(1, 1, 1, 1), pretrained_cfg_overlay=dict(input_size=(3, 64, 64)))),
    ],
)
def test_a_hub_model_answers_as_in_timm(name, arguments, timm):
    model, source = publish(timm, name, ["eel", "cat", "dog"], num_classes=3, **arguments)
    predictor = tc.Predictor(source, "cpu")
    label = assert_answers_as(model, timms_input(timm, model), predictor)
    assert predictor(PICTURE)[0]["name"] == ["eel", "cat", "dog"][label]

    cv2.imwrite("a.png", PICTURE)
    call("cls", "--checkpoint", source, "--model", f"timm:{name}", "--predict", "a.png", "--work_dir", "out")
    assert read_json(Path("out/predictions.json"))[0]["top"][0] == pytest.approx(predictor(PICTURE)[0], abs=1e-4)


@pytest.mark.parametrize(("name", "ours"), [("regnetx_002", "regnetx_200mf"), ("regnety_004", "regnety_400mf")])
def test_a_regnet_port_loads_into_ours_without_timm(name, ours, timm, monkeypatch):
    model, source = publish(timm, f"{name}.pycls_in1k")
    image = timms_input(timm, model)
    monkeypatch.setitem(sys.modules, "timm", None)
    for path in (source, shutil.copy(source, "bare.safetensors")):
        predictor = tc.Predictor(path, "cpu")
        assert isinstance(predictor.model, tc.AnyNet)
        assert_answers_as(model, image, predictor)
    assert tc.read_checkpoint(source)["spec"]["model"] == tc.MODELS[ours] | {"num_classes": 1000}


@pytest.mark.parametrize("count", [1000, 11821])
def test_imagenets_classes_have_timms_names(count, timm):
    model, source = publish(timm, "test_efficientnet", num_classes=count)
    info = timm.data.ImageNetInfo(timm.data.infer_imagenet_subset(model))
    assert tc.load_model(source).names == [info.index_to_description(index) for index in range(count)]


@pytest.mark.parametrize(
    ("name", "arguments", "head"),
    [
        ("test_efficientnet", dict(num_classes=7), "classifier"),
        ("test_convnext", dict(num_classes=0), "head.fc"),
        ("deit_tiny_distilled_patch16_224", dict(num_classes=7, img_size=32, depth=1), "head"),
    ],
)
def test_fine_tuning_replaces_timms_head_and_the_result_exports(name, arguments, head, timm):
    model, source = publish(timm, name, **arguments)
    write_class_folders(Path("photos"), range(15))
    call("cls", *STEPS, "--checkpoint", source, "--freeze", "--im_size", 32)
    before, after = model.state_dict(), load("run/best.pth")["state_dict"]
    assert len(after[f"{head}.weight"]) == 3
    assert all(torch.equal(after[key], before[key]) for key in before if not key.startswith((head, "head")))

    shutil.rmtree("hub")
    export.main(["run/best.pth", "model.onnx"])  # which compares with the Predictor
    assert tc.load_model("run/best.pth").names == ["cat", "dog", "eel"]


def test_both_heads_of_a_distilled_model_learn_under_freeze(timm):
    _, source = publish(timm, "deit_tiny_distilled_patch16_224", num_classes=7, img_size=32, depth=1)
    write_class_folders(Path("photos"), range(15))
    call("cls", *STEPS, "--checkpoint", source, "--freeze")
    optimizer = load("run/latest.pth")["optimizer"]
    assert len(optimizer["param_groups"][-1]["params"]) == len(optimizer["state"]) == 4


def test_a_resnet_without_norms_is_left_to_timm(timm):
    model, source = publish(timm, "nf_resnet26", num_classes=3, pretrained_cfg_overlay=dict(input_size=(3, 64, 64)))
    assert_answers_as(model, timms_input(timm, model), tc.Predictor(source, "cpu"))


def test_a_transformer_trains_from_scratch_at_any_size_and_resumes():
    write_class_folders(Path("photos"), range(15))
    flags = ["-n", "small", "--model", "timm:test_vit", "--im_size", 32, "--data", "photos", "--batch_size", 4]
    call("cls", *flags, "--total_iter", 1)
    call("cls", *flags, "--total_iter", 2)
    saved = load("work_dirs/cls_timm_test_vit_small_photos/latest.pth")
    assert (saved["step"], saved["state_dict"]["pos_embed"].shape[1]) == (2, 1 + (32 // 16) ** 2)


@pytest.mark.parametrize("name", ["nonesuch", "test_vit.no_tag", "local-dir:test_vit", ""])
def test_a_name_that_timm_lacks_is_refused(name, tiny, capsys):
    assert f"timm:{name} cannot be built" in refused(capsys, "cls", *tiny["cls"], "--model", f"timm:{name}")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (dict(model_args=dict(checkpoint_path="other.pth")), "checkpoint_path"),
        (dict(input_size=[1, 64, 64]), "1 channels"),
        (dict(crop_mode="border"), "pads"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(change, cause, timm):
    _, source = publish(timm, "test_efficientnet", num_classes=3)
    path = Path("hub/config.json")
    path.write_text(json.dumps(read_json(path) | change))
    with pytest.raises(common.UserError, match=cause):
        tc.load_model(source)


# ---- transformers at another size


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("vit_tiny_patch16_224", dict(depth=1)),
        ("deit_tiny_distilled_patch16_224", dict(depth=1)),
        ("swin_tiny_patch4_window7_224", dict(depths=(1, 1), num_heads=(1, 1), embed_dim=8, window_size=8)),
    ],
)
def test_a_transformer_takes_another_size_as_in_timm(name, arguments, timm):
    model, source = publish(timm, name, num_classes=3, img_size=64, **arguments)
    given = dict(pretrained=True, pretrained_cfg_overlay=dict(state_dict=model.state_dict(), num_classes=3))
    expected = timm.create_model(name, num_classes=3, img_size=32, **given, **arguments).state_dict()

    write_class_folders(Path("photos"), range(15))
    call("cls", *STEPS, "--checkpoint", source, "--freeze", "--im_size", 32)
    found = load("run/best.pth")["state_dict"]
    assert any(found[key].shape != value.shape for key, value in model.state_dict().items())
    assert all(torch.equal(found[key], expected[key]) for key in expected if not key.startswith("head"))
    call("cls", "--checkpoint", "run/best.pth", "--predict", "photos/cat", "--im_size", 64, "--work_dir", "out")


def test_weights_that_timm_cannot_bring_to_another_size_are_refused(timm, capsys):
    _, source = publish(timm, "mixer_s32_224", img_size=64, num_classes=3)
    write_class_folders(Path("photos"), range(15))
    assert "--im_size" in refused(capsys, "cls", *STEPS, "--checkpoint", source, "--im_size", 32)


@torch.no_grad()
def test_dinov2_from_metas_weights_gives_timms_output(timm):
    write_class_folders(Path("photos"), range(6))
    flags = ["--checkpoint", "hf:facebook/dinov2-small", "--im_size", 14, "--data", "photos", "--work_dir", "run"]
    with torch.enable_grad():
        call("cls", "-n", "probe", *flags)
    ours = tc.load_model("run/best.pth")
    ours.head = torch.nn.Identity()

    theirs = timm.create_model("vit_small_patch14_dinov2", dynamic_img_size=True, dynamic_img_pad=True).eval()
    theirs.load_state_dict(common.read_checkpoint("hf:timm/vit_small_patch14_dinov2.lvd142m")["state_dict"])
    for size in ((224, 224), (28, 560), (32, 45)):
        image = torch.nn.functional.interpolate(timms_input(timm, theirs), size)
        torch.testing.assert_close(ours(image), theirs(image), rtol=0, atol=1e-3)
    assert all(list(theirs.pretrained_cfg[key]) == ours.style[key] for key in ("mean", "std"))
