"""Which folders train_cls.py takes as splits and as classes, and what it says of the rest."""

import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from support import call, load, metrics, read_json, refused, save_pickle

import common
import train_cls as tc

CLASSES = ["cat", "dog", "eel"]
QUICK = ["-n", "demo", "--total_iter", 1, "--batch_size", 4, "--im_size", 8, "--seed", 0, "--work_dir", "run"]


def write(*patterns, count=5, names=CLASSES):
    """`count` pictures in each folder set/PATTERN, with each class's name for {}."""
    for pattern in patterns:
        for folder in {Path("set", pattern.format(name)) for name in names}:
            folder.mkdir(parents=True, exist_ok=True)
            for number in range(count):
                pixels = np.random.default_rng(list(os.fsencode(folder / str(number)))).integers(0, 256, (8, 8, 3))
                (folder / f"{number}.png").write_bytes(cv2.imencode(".png", pixels.astype(np.uint8))[1])


def loaded(*flags, data="set"):
    train_set, sets, spec = tc.load_data(tc.parse_args(["-n", "demo", "--data", data, *flags]), None)
    return train_set, sets["val"], spec


def labelled(dataset):
    return {(os.path.relpath(os.path.dirname(file), "set"), label) for file, label in dataset.items}


def expected(pattern):
    return {(pattern.format(name), label) for label, name in enumerate(CLASSES)}


@pytest.mark.parametrize(
    "layout",
    [
        "TRAIN/{} Val/{}",
        "training_set/{} validation_set/{}",
        "train2017/{} val2017/{} test2017",
        "train/{} Validation/{} test/{}",
        "train/{} val/{} train_extra/{}",
        "seg_train/seg_train/{} seg_val/seg_val/{} seg_pred/seg_pred",
        "train/images/{} valid/images/{}",
        "archive/v2/Train/{} archive/v2/Dev/{}",
        "train/{} val/{} samples figures old",
        "{}/train {}/val {}/test",
        "photos/{}/train photos/{}/valid",
    ],
)
def test_splits_however_spelt_or_nested(layout):
    train, val, *others = layout.split()
    write(train, val, *others)
    train_set, val_set, spec = loaded()
    assert spec["names"] == CLASSES
    assert (labelled(train_set), labelled(val_set)) == (expected(train), expected(val))


@pytest.mark.parametrize("layout", ["Training/{} Testing/{}", "{}/Training {}/Testing", "a/train_set/{} a/test_set/{}"])
def test_a_lone_test_split_is_scored_at_the_end_and_does_not_choose_the_weights(layout):
    train, test = layout.split()
    write(train)
    write(test, count=2)
    call("cls", *QUICK, "--data", "set", "--total_iter", 2, "--eval_steps", 1)
    assert {name: row["samples"] for name, row in read_json(Path("run/test.json")).items()} == {"val": 3, "test": 6}
    rows = [row for row in metrics(Path("run")) if row["split"] != "train"]
    assert [(row["step"], row["split"]) for row in rows] == [(1, "val"), (2, "val"), (2, "test")]
    assert load("run/best.pth")["score"] == max(row["mean_class"] for row in rows[:2])


@pytest.mark.parametrize(
    "layout",
    ["{}", "images/{}", "Train/{}", "train/{} test", "train/{} Test/unknown", "train/{} test1 test2", "{}/day1"],
)
def test_without_a_labelled_split_a_fifth_is_held_out(layout, capsys):
    write(*layout.split())
    train_set, val_set, spec = loaded()
    assert (spec["names"], len(train_set), len(val_set)) == (CLASSES, 12, 3)
    assert labelled(train_set) == labelled(val_set) == expected(layout.split()[0])
    assert not set(train_set.items) & set(val_set.items) and "held out" in capsys.readouterr().out


@pytest.mark.parametrize("names", ["bus car train", "invalid valid", "apple bullet_train fig pear test_tube"])
@pytest.mark.parametrize("layout", ["{}", "train/{} val/{}"])
def test_a_class_may_be_called_like_a_split(names, layout):
    write(*layout.split(), names=names.split())
    assert loaded()[2]["names"] == names.split()


@pytest.mark.parametrize(
    ("layout", "file", "advice"),
    [
        ("images", "labels.txt", "labels.txt"),
        ("images_part_1 images_part_2", "metadata.jsonl", "metadata.jsonl"),
        ("{}", "labels.xlsx", "labels.xlsx"),
        ("train/{} val/images", "val/val_annotations.txt", "val_annotations.txt"),
        ("train/{} val", "", "lie flat"),
        ("Training Testing", "", "lie flat"),
        ("train test samples", "", "lie flat"),
        ("cat", "dog/notes.md", "one folder"),
        ("Testing/{}", "", "--train_folder"),
        ("train2014/{} train2017/{}", "", "--train_folder"),
        ("train/{} val_a/{} val_b/{}", "", "--val_folders"),
        ("bus/{} car/{} train/{}", "", "--no_find_splits"),
        ("{} test", "", "set/test may be a split"),
        ("{} Test_Images", "", "set/Test_Images may be a split"),
        ("{}", "val/notes.md", "set/val may be a split"),
        ("train/{}", "val/cat/0.heic", "1 of 1 pictures are .heic"),
        (". thumbnails/{}", "", "lie flat"),
        ("train/{} train/val/{}", "", "train holds splits"),
        ("fold1/train/{} fold1/val/{} fold2/train/{} fold2/val/{}", "", "fold1 holds splits"),
        ("data/train/{} data/val/{} assets", "", "data holds splits"),
        ("train/train/{} train/val/{}", "", "train holds splits"),
    ],
)
def test_a_doubtful_layout_is_refused_with_its_cause(layout, file, advice, capsys):
    write(*layout.split())
    if file:
        common.write_file(Path("set", file), b"id,label\n0.png,cat\n")
    assert advice in refused(capsys, "cls", *QUICK, "--data", "set")


def test_flags_override_the_recognition(capsys):
    write("bus/{}", "car/{}", "train/{}")
    assert loaded("--no_find_splits")[2]["names"] == ["bus", "car", "train"]
    train_set, val_set, _ = loaded("--train_folder", "bus", "--val_folders", "absent", "car")
    assert (labelled(train_set), labelled(val_set)) == (expected("bus/{}"), expected("car/{}"))
    assert "--val_folders" in refused(capsys, "cls", "--data", "set", "--train_folder", "bus", "--val_folders", "van")


def test_a_test_split_beside_val_can_be_scored_alone():
    write("train/{}", "val/{}")
    write("test/{}", count=2)
    call("cls", *QUICK, "--data", "set")
    call("cls", "--test", "--checkpoint", "run/best.pth", "--data", "set/test", "--work_dir", "out")
    assert read_json(Path("out/test.json"))["val"]["samples"] == 6


def test_the_same_pictures_under_another_path_are_the_same_data(capsys):
    write("{}")
    call("cls", *QUICK, "--data", "set")
    shutil.move("set", "staged")
    call("cls", *QUICK, "--data", "staged", "--total_iter", 2)
    assert load("run/latest.pth")["step"] == 2 and "has changed" not in capsys.readouterr().out

    # A test must not score the four fifths that the model has trained on.
    shutil.copytree("staged", "third")
    call("cls", "--test", "--checkpoint", "run/best.pth", "--data", "third", "--work_dir", "out")
    assert read_json(Path("out/test.json"))["val"]["samples"] == 3

    for picture in Path("third/cat").iterdir():  # the same names and sizes, but other pixels
        shutil.copy(Path("third/dog", picture.name), picture)
    assert "--data" in refused(capsys, "cls", *QUICK, "--data", "third", "--total_iter", 3)


def test_a_run_that_lacks_a_setting_goes_on_as_it_began():
    """The first release took a process's whole batch for precise BN. Neither of the two read tables or told masks."""
    write("train/{}", "val/{}")
    cv2.imwrite("set/train/cat/0_mask.png", np.zeros((8, 8), np.uint8))
    rows = [f"{file.relative_to('set')},{int(file.stem[0]) % 2}" for file in Path("set").glob("*/*/?.png")]
    Path("set/labels.csv").write_text("\n".join(["file,label", *rows]))

    flags = [*QUICK[:-2], "--data", "set", "--schedule", "step", "--accum", 2, "--precise_bn", 8, "--eval_steps", 1]
    flags += ["--train_folder", "train", "--val_folders", "val"]
    older = ["find_splits", "split_precise_bn", "find_table", "skip_masks"]
    call("cls", *flags, *[f"--no_{name}" for name in older], "--total_iter", 2, "--work_dir", "whole")
    call("cls", *flags, *[f"--no_{name}" for name in older], "--work_dir", "run")

    saved = load("run/latest.pth")
    for name in [*older, "flip"]:
        del saved["settings"][name]
    del saved["split"]
    torch.save(saved, "run/latest.pth")
    call("cls", *flags, "--total_iter", 2, "--work_dir", "run")
    expected = load("whole/latest.pth")["state_dict"]
    torch.testing.assert_close(load("run/latest.pth")["state_dict"], expected, rtol=0, atol=0)


def test_what_is_dropped_is_counted(capsys):
    write("train/{}", "val/{}")
    write("train", count=2)
    for number in range(4):
        common.write_file(Path(f"set/train/fox/{number}.heic"), b"picture")
    assert len(loaded()[0]) == 15
    warnings = "\n".join(line for line in capsys.readouterr().out.splitlines() if line.startswith("warning"))
    assert "2 images in set/train ignored, for lying in no class folder" in warnings and "heic" in warnings
    assert "in 1 class, such as ['fox']" in warnings

    for number in range(20):
        Path(f"set/train/cat/{number}.gif").write_bytes(b"picture")
    assert "gif" in refused(capsys, "cls", "--data", "set")


def test_links_are_followed_once_and_a_dangling_one_is_refused(capsys):
    write("{}")
    Path("set/eel").rename("elsewhere")
    Path("set/eel").symlink_to("../elsewhere")
    Path("set/again").symlink_to(".")
    Path("set/cat/self").symlink_to(".")
    Path("set/dog/up").symlink_to("..")
    train_set, val_set, spec = loaded()
    assert (spec["names"], len(train_set), len(val_set)) == (CLASSES, 12, 3)

    shutil.rmtree("elsewhere")
    assert "set/eel is a link" in refused(capsys, "cls", "--data", "set")


def test_a_folder_name_that_is_not_utf8_trains_and_predicts():
    names = [os.fsdecode(b"caf\xe9"), "tea"]
    write("{}", names=names)
    call("cls", *QUICK, "--data", "set")
    assert load("run/best.pth")["spec"]["names"] == names
    call("cls", "--checkpoint", "run/best.pth", "--predict", "set", "--work_dir", "out")
    rows = read_json(Path("out/predictions.json"))
    assert len(rows) == 10 and {entry["name"] for entry in rows[0]["top"]} == set(names)


def write_cifar(labels, names):
    Path("set").mkdir()
    rng = np.random.default_rng(0)
    for name in ("train", "test"):
        planes = rng.integers(0, 256, (len(labels), 3072), np.uint8)
        save_pickle(Path("set", name), {"data": planes, "fine_labels": labels})
    save_pickle(Path("set/meta"), {"fine_label_names": names})


def test_numpy_names_and_labels_give_a_checkpoint_that_torch_loads_safely():
    write_cifar(np.array([0, 1, 0, 1], np.uint8), np.array(["ant", "bee"]))
    call("cls", *QUICK, "--data", "set")
    assert load("run/best.pth")["spec"]["names"] == ["ant", "bee"]


@pytest.mark.parametrize("label", [10**9, -1, 0.5, "ant"])
def test_a_label_that_is_no_class_is_refused(label, capsys):
    write_cifar([0, label], ["ant", "bee"])
    assert "labels from 0 to 1" in refused(capsys, "cls", "--data", "set")


def test_more_classes_than_the_limit_are_refused(capsys):
    write("{}")
    Path("classes.txt").write_text("\n".join([*CLASSES, *map(str, range(common.MAX_CLASSES))]))
    assert "100,000 classes" in refused(capsys, "cls", "--data", "set", "--classes", "classes.txt")
