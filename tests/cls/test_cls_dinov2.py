"""DINOv2 from Meta's files. test_cls_timm.py holds its output against timm's."""

import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import call, load, read_json, real_data, refused, write_class_folders

import common
import train_cls as tc
from models.cls import dinov2
from readers import cifar


@pytest.mark.parametrize("grid", [(1, 1), (8, 19), (37, 37), (50, 16)])
def test_positions_are_resized_as_by_torchs_antialiased_bicubic(grid):
    model = dinov2.build(2, width=64, depth=0)
    table = model.pos_embed[:, 1:].reshape(1, 37, 37, 64).permute(0, 3, 1, 2)
    expected = F.interpolate(table, grid, mode="bicubic", antialias=True)
    torch.testing.assert_close(model.positions(*grid), expected[0].flatten(1).T)


def write_weights():
    """One narrow block, under the names of Meta's repository."""
    shapes = {"cls_token": (1, 1, 64), "pos_embed": (1, 1370, 64), "mask_token": (1, 64)}
    layers = {"attn.qkv": (192, 64), "attn.proj": (64, 64), "mlp.fc1": (256, 64), "mlp.fc2": (64, 256)}
    layers = {f"blocks.0.{name}": shape for name, shape in (layers | {"norm1": (64,), "norm2": (64,)}).items()}
    for name, shape in (layers | {"patch_embed.proj": (64, 3, 14, 14), "norm": (64,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    shapes |= {"blocks.0.ls1.gamma": (64,), "blocks.0.ls2.gamma": (64,)}
    torch.save({name: 0.1 * torch.randn(shape) for name, shape in shapes.items()}, "dinov2.pth")
    write_class_folders(Path("photos"), range(15))
    return ["--checkpoint", "dinov2.pth", "--data", "photos", "--work_dir", "run"]


def test_the_weights_tell_the_size_and_are_tuned_gently_and_predict_at_another_size():
    call("cls", *write_weights(), "--im_size", 28, "--total_iter", 1)
    saved = load("run/best.pth")
    assert saved["spec"]["model"] == {"name": "dinov2", "width": 64, "depth": 1, "num_classes": 3}
    assert saved["settings"]["lr"] < tc.RECIPES["finetune"]["lr"] / 10
    call("cls", "--checkpoint", "run/best.pth", "--predict", "photos/cat", "--im_size", 42, "--work_dir", "out")
    assert len(read_json(Path("out/predictions.json"))) == 5


def test_what_it_cannot_do_is_refused(capsys):
    flags = write_weights()
    assert "-n probe" in refused(capsys, "cls", *flags, "--test")
    torch.save(load("dinov2.pth") | {"register_tokens": torch.zeros(1, 4, 64)}, "dinov2.pth")
    assert "register_tokens" in refused(capsys, "cls", *flags)


@pytest.mark.slow
def test_metas_weights_learn_from_four_pictures_a_class_without_timm(monkeypatch):
    names, splits = cifar.read(real_data("cls/cifar10_subset"), testing=False)
    for (split, items), count in zip(splits.items(), (4, 10), strict=True):
        for label in (1, 2, 8):
            for number, image in enumerate([image for image, its in items if its == label][:count]):
                common.write_image(Path("few", split, names[label], f"{number}.png"), image)
    monkeypatch.setitem(sys.modules, "timm", None)
    flags = ["--checkpoint", "hf:facebook/dinov2-small", "--im_size", 140, "--work_dir", "run"]
    call("cls", "-n", "probe", "--data", "few", *flags)
    figures = read_json(Path("run/test.json"))["val"]
    assert figures["samples"] == 30 and figures["top1"] > 80
