"""train_cls.py on folders as people keep them, on pycls's configs, and on other people's weights."""

import re
import shutil
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from support import call, load, python, read_json, refused, save_pickle, script, write_class_folders

import common
import train_cls as tc

QUICK = ["-n", "demo", "--total_iter", 2, "--batch_size", 8, "--im_size", 16, "--seed", 0, "--work_dir", "run"]
CONFIG = """MODEL:
  TYPE: regnet
  NUM_CLASSES: 3
REGNET:
  DEPTH: 2
OPTIM:
  BASE_LR: 1
  WEIGHT_DECAY: 5e-5
  MAX_EPOCH: 2
TRAIN:
  BATCH_SIZE: 10
  IM_SIZE: 32
TEST:
  IM_SIZE: 36
DATA_LOADER:
  NUM_WORKERS: 0
OUT_DIR: .
"""


@pytest.fixture
def photos():
    write_class_folders(Path("photos/train"), range(20))
    return write_class_folders(Path("photos/val"), range(20, 26)).parent


def loaded(*flags):
    train_set, sets, spec = tc.load_data(tc.parse_args([str(flag) for flag in flags]), None)
    return train_set, sets["val"], spec


def test_labels_hold_without_a_class_in_val_and_among_litter(photos):
    shutil.rmtree(photos / "val/cat")
    for name in (".DS_Store", "cat/Thumbs.db", "cat/._1.png", ".ipynb_checkpoints/a.png", "__MACOSX/a.png", "a.txt"):
        (photos / "train" / name).parent.mkdir(exist_ok=True)
        (photos / "train" / name).write_text("litter")
    train_set, val_set, spec = loaded("--data", photos)
    assert spec["names"] == ["cat", "dog", "eel"] and len(train_set) == 20
    assert {(Path(file).parent.name, label) for file, label in val_set.items} == {("dog", 1), ("eel", 2)}
    Path("classes.txt").write_bytes("eel\r\ndog\r\ncat\r\n".encode("utf-16"))
    assert {label for _, label in loaded("--data", photos, "--classes", "classes.txt")[1].items} == {0, 1}


def test_one_folder_of_two_classes_is_split_the_same_way_each_time(capsys):
    write_class_folders(Path("two"), range(30), ("chien", "猫"))
    call("cls", *QUICK, "--data", "two")
    trained = read_json(Path("run/test.json"))
    assert "held out" in capsys.readouterr().out and (trained["val"]["samples"], trained["val"]["top5"]) == (6, None)
    call("cls", "--test", "--data", "two", "--checkpoint", "run/latest.pth", "--work_dir", "run")
    assert read_json(Path("run/test.json")) == trained


def test_flat_validation_images_and_unknown_classes_are_refused(photos, capsys):
    (photos / "val/cat").rename(photos / "val/fox")
    assert "fox" in refused(capsys, "cls", "--data", photos)
    (photos / "val/fox").rename("flat")
    shutil.rmtree(photos / "val")
    Path("flat").rename(photos / "val")
    assert "lie flat" in refused(capsys, "cls", "--data", photos)


@pytest.mark.parametrize("kind", ["10", "100"])
def test_cifar_batches(kind, capsys):
    planes = np.random.default_rng(0).integers(0, 256, (4, 3072), np.uint8)
    fine, files = (b"fine_", ["train", "test"]) if kind == "100" else (b"", ["test_batch"])
    Path("cifar").mkdir()
    for name in files + [f"data_batch_{n}" for n in range(1, 6) if kind == "10"]:
        save_pickle(Path("cifar", name), {b"data": planes, fine + b"labels": [1, 0, 1, 0]})
    save_pickle(Path("cifar/meta" if fine else "cifar/batches.meta"), {fine + b"label_names": [b"ant", b"bee"]})
    train_set, val_set, spec = loaded("--data", "cifar")
    assert (len(train_set), spec["names"], val_set[0]["label"]) == (4 if fine else 20, ["ant", "bee"], 1)
    assert np.array_equal(val_set[0]["image"][..., 2].ravel(), planes[0, :1024])  # red comes first there
    Path("classes.txt").write_text("bee\nant")
    assert "--classes" in refused(capsys, "cls", "--data", "cifar", "--classes", "classes.txt")


@pytest.mark.parametrize("mode", ["L", "CMYK", "RGBA", "P", "turned"])
def test_photos_of_any_kind_look_as_they_do_in_pillow(mode):
    picture = Image.fromarray(cv2.resize(np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8), (64, 40)))
    (exif := Image.Exif())[0x0112] = 6
    path = "photo.png" if mode in ("RGBA", "P") else "photo.jpg"
    if mode == "turned":
        picture.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif, quality=98)
    else:
        (picture := picture.convert(mode)).save(path, quality=98)
    assert np.abs(common.read_image(path)[..., ::-1] - np.array(picture.convert("RGB"), float)).mean() < 4


@pytest.mark.parametrize("size", [(1, 1), (2, 3000), (1_000_000, 1), (3000, 4000)])
@pytest.mark.parametrize("style", tc.STYLES)
def test_tiny_long_and_huge_photos_give_a_full_crop(size, style):
    items, side = common.Packed([(np.full((*size, 3), 7, np.uint8), 0)]), tc.STYLES[style]["crop"]
    assert tc.Images(items, tc.STYLES[style], tc.parse_args([]))[0]["image"].shape == (side, side, 3)
    assert np.array_equal(tc.Images(items, tc.STYLES[style])[0]["image"], np.full((side, side, 3), 7))


@pytest.mark.slow  # OpenCV reads its limit as it loads
def test_an_image_past_the_limit_is_refused_from_its_header(finished):
    png = bytearray(cv2.imencode(".png", np.zeros((8, 8), np.uint8))[1])
    jpeg = bytearray(cv2.imencode(".jpg", np.zeros((8, 8), np.uint8))[1])
    png[16:24] = struct.pack(">II", 20000, 20000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 20000, 20000)
    Path("bomb.png").write_bytes(png)
    Path("bomb.jpg").write_bytes(jpeg)
    flags = ["--checkpoint", finished("cls") / "best.pth", "--predict", "bomb.png", "bomb.jpg"]
    output = python(*script("cls"), *flags, ok=False)
    assert all(re.search(f"bomb.{kind}: .*{common.MAX_PIXELS:,}", output) for kind in ("png", "jpg"))


def test_a_few_truncated_files_are_skipped_and_many_stop_the_run(photos, capsys):
    def write_half(name, seed):
        picture = np.random.default_rng(seed).integers(0, 256, (64, 64, 3), np.uint8)
        (photos / name).write_bytes(cv2.imencode(".jpg", picture)[1].tobytes()[:1500])

    write_half("train/cat/half.jpg", 8)
    write_half("val/cat/half.jpg", 9)
    call("cls", *QUICK, "--data", photos, "--total_iter", 6)
    assert "train/cat/half.jpg" in Path("run/train.log").read_text()
    assert read_json(Path("run/test.json"))["val"]["samples"] == 6
    assert "half.jpg" in refused(capsys, "cls", "--test", "--work_dir", "run")
    for number in range(8):
        write_half(f"train/dog/half{number}.jpg", number)
    assert "too many" in refused(capsys, "cls", *QUICK, "--data", photos, "--total_iter", 12, "--fresh")


def test_a_config_as_people_save_it_with_overrides(photos):
    Path("net.yaml").write_bytes(b"\xef\xbb\xbf" + CONFIG.replace("\n", "\r\n").encode())
    call("cls", "--cfg", "net.yaml", "--data", photos, "OPTIM.LR_POLICY", "steps", "OPTIM.STEPS", "[0, 1]")
    saved = load("work_dirs/cls_net_photos/latest.pth")
    group = saved["optimizer"]["param_groups"][-1]
    assert (saved["step"], group["lr"], group["weight_decay"]) == (4, pytest.approx(0.1), 5e-5)


@pytest.mark.parametrize(
    "override",
    ["MODEL.TYPE vit", "FSDP.ENABLED True", "TRAIN.AUGMENT RandAugment", "OPTIM.BASE_RL 1", "OPTIM.MAX_EPOCH many"],
)
def test_keys_that_are_not_honoured_are_refused_by_name(override, capsys):
    Path("net.yaml").write_text(CONFIG)
    assert override.split()[0] in refused(capsys, "cls", "--cfg", "net.yaml", *override.split())


BOMB = "".join(f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        pytest.param("MODEL: " + "[" * 40_000 + "]" * 40_000, "8 levels", id="nested"),
        pytest.param("a0: &a0 {x: 1}\n" + BOMB, "16 aliases", id="aliases"),
        pytest.param("DESC: " + "x" * 200_000, "100,000 characters", id="long"),
        pytest.param("OPTIM: {BASE_LR: '" + "-" * 50_000 + "1'}", "OPTIM.BASE_LR", id="nested literal"),
        ("OPTIM: {STEPS: &loop [*loop]}", "OPTIM.STEPS"),
        ("MODEL: {TYPE: regnet, NUM_CLASSES: 1000000000}", "100,000"),
        ("MODEL: {TYPE: regnet}\nREGNET: {DEPTH: 1000000000}", "2,000"),
        ("MODEL: {TYPE: regnet}\nREGNET: {WM: 1.0}", "REGNET.WM"),
        ("MODEL: {TYPE: regnet}\nTRAIN: {IM_SIZE: 100000}", "8,192"),
        ("MODEL: {TYPE: regnet}\nOPTIM: {BASE_LR: .nan}", "OPTIM.BASE_LR"),
        ("MODEL: {TYPE: anynet}\nANYNET: {DEPTHS: [1], WIDTHS: [1000000000], STRIDES: [1]}", "65,536"),
        ("MODEL: {TYPE: anynet}\nANYNET: {DEPTHS: [1], WIDTHS: [8], STRIDES: [1], GROUP_WS: [16]}", "groups"),
        ("", "sections"),
    ],
)
def test_a_config_past_a_limit_is_refused(text, advice, capsys):
    Path("net.yaml").write_text(text)
    assert advice in refused(capsys, "cls", "--cfg", "net.yaml")


def test_a_config_may_use_an_alias():
    Path("net.yaml").write_text("MODEL: {TYPE: anynet}\nANYNET: {DEPTHS: &two [2, 2], WIDTHS: [8, 8], STRIDES: *two}")
    assert tc.parse_args(["--cfg", "net.yaml", "OUT_DIR", "2024"]).network["strides"] == [2, 2]


def test_a_pyth_file_gives_its_better_weights_its_input_and_its_epoch(photos, capsys):
    Path("net.yaml").write_text(CONFIG)
    model, ema = (tc.AnyNet(**tc.parse_args(["--cfg", "net.yaml"]).network).state_dict() for _ in range(2))
    saved = dict(epoch=0, model_state=model, ema_state=ema, test_err=50.0, cfg=yaml.dump(yaml.safe_load(CONFIG)))
    for error, better in {40.0: ema, 60.0: model}.items():
        torch.save(saved | {"ema_err": np.float64(error)}, "model.pyth")
        found = tc.load_model("model.pyth")
        assert torch.equal(found.state_dict()["head.fc.weight"], better["head.fc.weight"])
        assert (found.style["bgr"], found.style["crop"], found.style["resize"]) == (True, 32, 36)
    call("cls", "--cfg", "net.yaml", "--data", photos, "--resume", "--checkpoint", "model.pyth")
    assert "resuming from step 2, without the optimiser" in capsys.readouterr().out


def test_fine_tuning_a_frozen_trunk_on_other_classes_and_predicting(finished, capsys):
    source = finished("cls") / "latest.pth"
    write_class_folders(Path("two"), range(100, 120), ("up", "down"))
    call("cls", "--data", "two", "--checkpoint", source, "--freeze", "--epochs", 2, "--work_dir", "run")
    before, after = load(source), load("run/latest.pth")
    assert after["spec"]["style"] == before["spec"]["style"] and len(after["state_dict"]["head.fc.bias"]) == 2
    moved = [name for name, value in after["state_dict"].items() if not torch.equal(value, before["state_dict"][name])]
    assert moved == ["head.fc.weight", "head.fc.bias"]
    call("cls", "--checkpoint", "run/latest.pth", "--predict", "two/up", "two/down/101.png", "--work_dir", "out")
    found = read_json(Path("out/predictions.json"))
    assert [Path(entry["input"]).stem for entry in found] == [*map(str, range(100, 120, 2)), "101"]
    assert {(top["label"], top["name"]) for top in found[0]["top"]} == {(0, "down"), (1, "up")}
    assert all(entry["top"][0]["score"] >= 0.5 for entry in found)


def test_a_1000_class_model_on_a_few_folders_needs_the_class_list(photos, capsys):
    torch.save(tc.AnyNet(**tc.MODELS["regnetx_200mf"]).state_dict(), "model.pyth")
    flags = ["--test", "--checkpoint", "model.pyth", "--model", "RegNetX-200MF", "--data", photos, "--work_dir", "run"]
    assert "--classes" in refused(capsys, "cls", *flags)
    Path("classes.txt").write_text("\n".join([*map(str, range(997)), "cat", "dog", "eel"]))
    call("cls", *flags, "--classes", "classes.txt")
    assert read_json(Path("run/test.json"))["val"]["samples"] == 6


@pytest.mark.parametrize(
    ("function", "workers"), [("flip", 0), pytest.param("flip", 1, marks=pytest.mark.slow), ("imdecode", 0)]
)
def test_a_loader_that_runs_out_of_memory_ends_in_one_line(function, workers, tiny, monkeypatch, capsys):
    def too_large(*_):  # for any address space
        return cv2.copyMakeBorder(np.zeros((1, 1), np.uint8), 0, 2**30, 0, 2**30, cv2.BORDER_CONSTANT)

    monkeypatch.setattr(cv2, function, too_large)
    assert "out of memory: lower --workers" in refused(capsys, "cls", *tiny["cls"], "--workers", workers)
