"""train_cls.py never scores what it has learnt, and learns what is added."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import call, load, read_json, refused, save_pickle

import common
import train_cls as tc

QUICK = ["-n", "demo", "--total_iter", 1, "--batch_size", 4, "--im_size", 8, "--seed", 0, "--work_dir", "run"]


def scene(number):
    blots = np.random.default_rng(number).integers(30, 190, (4, 4, 3), np.uint8)
    return cv2.resize(blots, (64, 64), interpolation=cv2.INTER_CUBIC)


def write(folder, numbers, names="ab"):
    for number in numbers:
        common.write_image(Path(folder, names[number % len(names)], f"{number}.jpg"), scene(number))


def files(*flags):
    """Those to train on, and those to score."""
    train_set, sets, _ = tc.load_data(tc.parse_args(["-n", "demo", "--data", "set", *flags]), None)
    return [[Path(file) for file, _ in dataset.items] for dataset in (train_set, *sets.values())]


@pytest.mark.parametrize("exposures", [(1, 1, 1), (0.85, 1, 1.15)])
def test_copies_and_other_exposures_stay_on_one_side(exposures):
    names = iter(np.random.default_rng(0).permutation(90_000))
    scenes = {}
    for number in range(40):
        for exposure in exposures:
            scenes[path := Path(f"set/{number % 4}/{next(names)}.jpg")] = number
            common.write_image(path, (scene(number) * exposure).clip(0, 255).astype(np.uint8))
    train, val = ({scenes[file] for file in side} for side in files())
    assert not train & val and len(train | val) == 40 and len(val) == pytest.approx(40 / 5, abs=2)


@pytest.mark.parametrize("form", ["{}.png", "{}_mask.jpg", "masks/{}.png"])
def test_masks_beside_photos_are_left_out(form, capsys):
    write("set", range(20))
    for number in range(20):
        mask = cv2.circle(np.zeros((64, 64), np.uint8), (10 + 2 * number, 30), 6, 255, -1)
        common.write_image(Path("set", "ab"[number % 2], form.format(number)), mask)
    train, val = files()
    assert {file.name for file in train + val} == {f"{number}.jpg" for number in range(20)}
    assert "--no_skip_masks" in capsys.readouterr().out
    assert sum(map(len, files("--no_skip_masks"))) == 40


def test_two_photos_of_one_name_and_a_class_of_drawings_are_no_masks():
    write("set", range(20))
    common.write_image(Path("set/a/0.png"), scene(99))
    for number in range(5):
        common.write_image(
            Path(f"set/mask/{number}.png"), cv2.circle(np.zeros((64, 64), np.uint8), (9, 9 * number), 4, 255)
        )
    assert sum(map(len, files())) == 26


def test_group_by_keeps_a_patient_on_one_side():
    for number in range(60):
        common.write_image(Path(f"set/{number % 2}/patient{number // 6}_{number}.png"), scene(number))
    train, val = ({file.name.split("_")[0] for file in side} for side in files("--group_by", r"patient\d+"))
    assert (len(train), len(val), train & val) == (8, 2, set())


def test_a_picture_in_both_splits_is_not_trained_on(capsys):
    write("set/train", range(12))
    write("set/val", range(10, 16))
    train, val = files()
    assert (sorted(int(file.stem) for file in train), len(val)) == (list(range(10)), 6)

    shutil.rmtree("set/val")
    shutil.copytree("set/train", "set/test")
    assert "set" in refused(capsys, "cls", *QUICK, "--data", "set")


def test_a_renamed_and_grown_copy_scores_only_what_was_not_learnt():
    write("set", range(40))
    call("cls", *QUICK, "--data", "set")
    shutil.copytree("set", "other")
    write("other", [40])
    call("cls", "--test", "--checkpoint", "run/best.pth", "--data", "other", "--work_dir", "out")
    assert read_json(Path("out/test.json"))["val"]["samples"] == 8 + 1


@pytest.mark.parametrize(("added", "names", "count"), [("ab", ["a", "b"], 24), ("c", ["a", "b", "c"], 24)])
def test_the_same_command_learns_added_pictures_and_keeps_the_old_run(added, names, count):
    write("set", range(20))
    call("cls", *QUICK, "--data", "set")
    before = Path("run/best.pth").read_bytes()
    write("set", range(20, 30), added)
    call("cls", *QUICK, "--data", "set")
    saved = load("run/best.pth")
    assert (saved["spec"]["names"], saved["checksums"]["data"][0]) == (names, count)
    assert Path("run.old1/best.pth").read_bytes() == before


def test_cifar_keeps_its_published_split_under_its_own_recipe_only():
    planes = np.random.default_rng(0).integers(0, 256, (8, 3072), np.uint8)
    Path("set").mkdir()
    for name, rows in {"train": planes[:6], "test": planes[4:]}.items():
        save_pickle(Path("set", name), {"data": rows, "fine_labels": [0, 1] * (len(rows) // 2)})
    save_pickle(Path("set/meta"), {"fine_label_names": ["ant", "bee"]})
    counts = [len(tc.load_data(tc.parse_args(["--data", "set", *flags]), None)[0]) for flags in ([], ["-n", "small"])]
    assert counts == [6, 2]  # less the two copies of test pictures, and one a class to validate on


@pytest.mark.parametrize(("recipe", "samples"), [("cifar10", {"val": 6}), ("demo", {"val": 4, "test": 6})])
def test_cifars_test_batch_chooses_best_under_its_own_recipe_only(recipe, samples):
    planes = np.random.default_rng(0).integers(0, 256, (26, 3072), np.uint8)
    Path("set").mkdir()
    for name, rows in {"train": planes[:20], "test": planes[20:]}.items():
        save_pickle(Path("set", name), {"data": rows, "fine_labels": [0, 1] * (len(rows) // 2)})
    save_pickle(Path("set/meta"), {"fine_label_names": ["ant", "bee"]})
    for flags in ([], ["--test"]):
        call("cls", *QUICK, "-n", recipe, "--model", "resnet8", "--data", "set", *flags)
        assert {name: row["samples"] for name, row in read_json(Path("run/test.json")).items()} == samples
