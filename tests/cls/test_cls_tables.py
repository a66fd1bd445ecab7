"""Label tables, as spreadsheets, competitions and labelling tools write them."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import call, load, refused

import common
import train_cls as tc

KINDS = ["cat", "dog", "eel"]


def write(picture, tables, numbers=range(15)):
    """Pictures under set/, and tables from a header and a row. {n} is a picture's number, and {k} its class."""
    fields = [
        dict(n=n, k=KINDS[n % 3], i=n % 3, b=n % 2, hot=",".join("01"[n % 3 == i] for i in range(3))) for n in numbers
    ]
    for field in fields:
        path = Path("set", picture.format(**field))
        common.write_image(path, np.random.default_rng(field["n"]).integers(0, 256, (8, 8, 3), np.uint8))
    for name, (header, row) in tables.items():
        lines = [header, *(row.format(**field) for field in fields)]
        common.write_file(Path("set", name), "\n".join(filter(None, lines)).encode())


def read(*flags, data="set"):
    """{split: {a picture's number: its class}}"""
    train_set, sets, spec = tc.load_data(tc.parse_args(["-n", "demo", "--data", data, *flags]), None)
    return {
        name: {int(Path(file).stem.lstrip("p")): spec["names"][label] for file, label in dataset.items}
        for name, dataset in ({"train": train_set} | sets).items()
    }


def truth(numbers):
    return {number: KINDS[number % 3] for number in numbers}


@pytest.mark.parametrize(
    ("picture", "header", "row"),
    [
        ("p{n}.jpg", "file,label", "p{n}.jpg,{k}"),
        ("train/p{n}.jpg", "id,sort", "p{n},{k}"),
        ("images/{n:05}.png", "Class;Image", "{k};{n}"),
        ("images/p{n}.JPG", "name\tlabel", "p{n}.jpg\t{k}"),
        ("images/p{n}.jpg", "", "p{n}.jpg,{k}"),
        ("images/{n}.jpg", ",id,label,note", "{n},{n},{k},{b}"),
        ("images/p{n}.jpg", "id,label,class_name", "p{n},{i},{k}"),
        ("images/p{n}.jpg", "image,cat,dog,eel", "p{n},{hot}"),
        ("images/p{n}.jpg", "image,site,cat,dog,eel,UNK", "p{n},s{b},{hot},0.0"),
        ("batch{b}/p{n}.jpg", "file,label", "batch{b}/p{n}.jpg,{k}"),
        ("images_part_{b}/p{n}.jpg", "file,label", "C:\\Users\\me\\p{n}.jpg,{k}"),
        ("images/p{n}.jpg", "annotator,choice,id,image", "1,{k},{n},/data/upload/3/0a1b2c3d-p{n}.jpg"),
        ("{k}/p{n}.jpg", "file,width,animal", "p{n}.jpg,{b}00,{k}"),
    ],
)
@pytest.mark.parametrize("data", ["set", "set/labels.csv"])
def test_a_table_gives_each_picture_its_class(picture, header, row, data):
    write(picture, {"labels.csv": (header, row)})
    found = read(data=data)
    assert found["train"] | found["val"] == truth(range(15))
    assert sorted(found["val"].values()) == KINDS


def test_a_competition_trains_and_its_unlabelled_pictures_are_passed_over():
    write("train/{n}.jpg", {"train.csv": ("id,site,species", "{n},s{b},{k}")})
    write("test/{n}.jpg", {"test.csv": ("id,site", "{n},s{b}"), "sample_submission.csv": ("id,species", "{n},cat")})
    call(
        "cls", "-n", "demo", "--data", "set", "--total_iter", 1, "--batch_size", 4, "--im_size", 8, "--work_dir", "run"
    )
    saved = load("run/best.pth")
    assert (saved["spec"]["names"], saved["checksums"]["data"][0]) == (KINDS, 12)


def test_a_table_in_each_split_as_roboflow_writes():
    splits = {"train": range(9), "valid": range(9, 12), "test": range(12, 15)}
    for name, numbers in splits.items():
        write(name + "/p{n}.jpg", {f"{name}/_classes.csv": ("filename, cat, dog, eel", "p{n}.jpg, {hot}")}, numbers)
    assert list(read().values()) == [truth(numbers) for numbers in splits.values()]


def test_a_column_gives_the_split():
    write("p{n}.jpg", {})
    rows = [f"p{n},{KINDS[n % 3]},{['Train', 'train', 'Train', 'validation', 'test'][n // 3]}" for n in range(15)]
    Path("set/train.csv").write_text("\n".join(["id,label,split", *rows]))
    assert read() == {"train": truth(range(9)), "val": truth(range(9, 12)), "test": truth(range(12, 15))}


@pytest.mark.parametrize(("picture", "header", "label"), [("p{n}.jpg", "label", "{}"), ("{k}/p{n}.jpg", "", "")])
def test_a_subject_stays_on_one_side(picture, header, label):
    write(picture, {}, range(60))
    rows = [f"p{n},s{n // 6},{label.format(KINDS[n % 3])}" for n in range(60)]
    Path("set/about.csv").write_text("\n".join([f"id,subject,{header}", *rows]))
    found = read()
    train, val = ({number // 6 for number in found[name]} for name in ("train", "val"))
    assert (len(train), len(val), found["train"] | found["val"]) == (8, 2, truth(range(60)))


def test_numbers_keep_their_order_and_a_row_without_a_class_is_counted(capsys):
    write("p{n}.jpg", {}, range(37))
    Path("set/a.csv").write_text("\n".join(["id,target", *(f"p{n},{n % 12}.0" for n in range(36)), "p36,"]))
    assert tc.load_data(tc.parse_args(["-n", "demo", "--data", "set"]), None)[2]["names"] == list(map(str, range(12)))
    assert "1 picture in" in capsys.readouterr().out


@pytest.mark.parametrize(
    "text",
    ["file,label\ncat/0.jpg,cat", "id,name\n0,cat\n1,dog\n2,eel", "epoch,loss\n100,0.5", "file,size\ncat/0.jpg,8"],
)
def test_a_table_that_adds_nothing_to_class_folders_does_no_harm(text):
    write("{k}/{n}.jpg", {})
    Path("set/about.csv").write_text(text)
    found = read()
    assert found["train"] | found["val"] == truth(range(15))


@pytest.mark.parametrize(
    ("picture", "header", "row", "told", "flags"),
    [
        ("p{n}.jpg", "id,dx,sex", "p{n},{k},s{b}", "'dx', 'sex'", ["--label_column", "dx"]),
        ("camera{b}/p{n}.jpg", "id,dx", "p{n},{k}", "--no_find_table", ["--label_column", "dx"]),
        ("p{n}.jpg", "id,cat,dog,eel,blurry", "p{n},{hot},{b}", "'dog', 'blurry'", ["--label_column", *KINDS]),
    ],
)
def test_doubtful_columns_are_named_with_the_flag_that_chooses(picture, header, row, told, flags, capsys):
    write(picture, {"a.csv": (header, row)})
    line = refused(capsys, "cls", "--data", "set")
    assert "a.csv" in line and told in line and flags[0] in line
    found = read(*flags)
    assert found["train"] | found["val"] == truth(range(15))


def test_two_columns_of_pictures_need_the_flag(capsys):
    write("p{n}.jpg", {})
    Path("set/a.csv").write_text(
        "\n".join(["left,right,label", *(f"p{14 - n},p{n},{KINDS[n % 3]}" for n in range(15))])
    )
    assert "--file_column" in refused(capsys, "cls", "--data", "set")
    found = read("--file_column", "right")
    assert found["train"] | found["val"] == truth(range(15))


@pytest.mark.parametrize(
    ("row", "told"),
    [
        ("p15,cat|dog", "line 17"),
        ("p15,cat dog", "line 17"),
        ('p15,"cat, dog"', "line 17"),
        ('p15,"' + json.dumps({"choices": ["cat", "dog"]}).replace('"', '""') + '"', "line 17"),
        ("p0,dog", "p0.jpg"),
        ("p99,cat", "p99"),
        ("p15,Cat", "'Cat' and 'cat'"),
    ],
)
def test_a_row_that_gives_no_one_class_to_one_picture_is_refused(row, told, capsys):
    write("p{n}.jpg", {}, [15])
    write("p{n}.jpg", {"a.csv": ("id,label", "p{n},{k}")})
    Path("set/a.csv").write_text(Path("set/a.csv").read_text() + "\n" + row)
    assert told in refused(capsys, "cls", "--data", "set")


def test_a_table_of_which_few_pictures_are_here_is_not_ignored(capsys):
    write("day{b}/p{n}.jpg", {"a.csv": ("id,label", "p{n},{k}")})
    for number in range(5, 15):
        Path(f"set/day{number % 2}/p{number}.jpg").unlink()
    assert "a.csv, line 7" in refused(capsys, "cls", "--data", "set")


def test_a_name_that_fits_two_pictures_is_refused(capsys):
    write("one/p{n}.jpg", {"a.csv": ("id,label", "p{n},{k}")})
    write("two/p{n}.jpg", {}, [3])
    assert "set/two/p3.jpg" in refused(capsys, "cls", "--data", "set")


def test_a_flag_for_tables_or_for_folders_is_not_ignored(capsys):
    write("{k}/p{n}.jpg", {})
    assert "--label_column" in refused(capsys, "cls", "--data", "set", "--label_column", "label")
    write("{k}/p{n}.jpg", {"a.csv": ("id,label", "p{n},s{b}")})
    assert "--val_folders" in refused(capsys, "cls", "--data", "set", "--val_folders", "cat")
    assert set(read()["train"].values()) == {"s0", "s1"}
    assert set(read("--no_find_table")["train"].values()) == set(KINDS)
