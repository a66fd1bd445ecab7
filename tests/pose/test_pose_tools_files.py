"""The files of DeepLabCut, YOLO and labelling tools as input, and tracks in DeepLabCut's form as output."""

import csv
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from support import call, load, read_json, real_data, refused
from test_pose_annotations import QUICK, noise

import train_pose as tp
from prediction import videos
from readers import deeplabcut, keypoints


def loaded(data, *flags):
    """The records by split, and the spec."""
    train, scored, spec = tp.load_data(tp.parse_args(["--data", str(data), *flags]), None)
    return {name: list(part.records) for name, part in ({"train": train} | scored).items()}, spec


def by_name(sets):
    return {"/".join(Path(record["file"]).parts[-2:]): record for records in sets.values() for record in records}


def write_picture(path, size=(96, 128)):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), noise(path, size))


# ---- DeepLabCut

HEADER = "scorer,me,me,me,me\nbodyparts,nose,nose,tail,tail\ncoords,x,y,x,y\n"


def write_project(header=HEADER, row="labeled-data/{video}/img{i}.png,{i}0.5,20,90,70", videos="a", **config):
    for video in videos:
        for i in range(1, 7):
            write_picture(f"dlc/labeled-data/{video}/img{i}.png")
        rows = "".join(row.format(video=video, i=i) + "\n" for i in range(1, 7))
        Path(f"dlc/labeled-data/{video}/CollectedData_me.csv").write_text(header + rows)
    config = dict(scorer="me", bodyparts=["nose", "tail"], skeleton=[["nose", "tail"]]) | config
    Path("dlc/config.yaml").write_text(yaml.safe_dump(config))
    return "dlc"


@pytest.mark.parametrize(
    "form",
    [
        {},
        dict(row="labeled-data\\{video}\\img{i}.png,{i}0.5,20,90,70"),
        dict(
            header="scorer,,,me,me,me,me\nbodyparts,,,tail,tail,nose,nose\ncoords,,,x,y,x,y\n",
            row="labeled-data,{video},img{i}.png,90,70,{i}0.5,20",
        ),
        dict(header=HEADER.replace(",", ";"), row="labeled-data/{video}/img{i}.png;{i}0,5;20;90;70"),
    ],
    ids=["plain", "Windows", "three columns for the path, and another order", "a German spreadsheet"],
)
@pytest.mark.parametrize("data", ["dlc", "dlc/config.yaml", "dlc/labeled-data/a/CollectedData_me.csv"])
def test_a_deeplabcut_project_is_read_as_it_lies(form, data):
    write_project(**form)
    sets, spec = loaded(data)
    assert by_name(sets)["a/img3.png"]["joints"].tolist() == [[[30.5, 20, 2], [90, 70, 2]]]
    assert (spec["names"], spec["edges"], spec["individuals"]) == (["nose", "tail"], [[0, 1]], 1)


def test_several_animals_and_the_frames_of_a_video_stay_together():
    header = "scorer" + ",me" * 10 + "\nindividuals" + ",one" * 4 + ",two" * 4 + ",single" * 2
    header += "\nbodyparts" + ",nose,nose,tail,tail" * 2 + ",corner,corner\ncoords" + ",x,y" * 5 + "\n"
    config = dict(multianimalproject=True, bodyparts="MULTI!", multianimalbodyparts=["nose", "tail"])
    write_project(header, "labeled-data/{video}/img{i}.png,1{i},20,30,40,,,90,70,5,5", "abcde", **config)
    sets, spec = loaded("dlc")
    assert by_name(sets)["c/img2.png"]["joints"].tolist() == [[[12, 20, 2], [30, 40, 2]], [[0, 0, 0], [90, 70, 2]]]
    assert spec["individuals"] == 2
    assert len(sets["val"]) == 6 and len({Path(record["file"]).parent for record in sets["val"]}) == 1


def test_a_frame_without_labels_is_no_background():
    write_project(HEADER + "labeled-data/a/never_looked_at.png,,,,\n")
    assert len(by_name(loaded("dlc")[0])) == 6


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (dict(row="labeled-data/a/img{i}.png,left,20,90,70"), "CollectedData_me.csv, line 4"),
        (dict(row="labeled-data/a/gone{i}.png,10,20,90,70"), "gone1.png"),
        (dict(header="file,x,y,x,y\n"), "CollectedData_me.csv"),
        (dict(header=HEADER.replace("x,y,x,y", "x,y,likelihood,x")), "CollectedData_me.csv"),
        (dict(bodyparts=["nose"]), "tail"),
    ],
)
def test_a_broken_project_is_refused(fault, named, capsys):
    assert named in refused(capsys, "pose", *QUICK, "--data", write_project(**fault))


def test_a_video_with_labels_only_in_h5_is_not_passed_over(capsys):
    write_project(videos="ab")
    Path("dlc/labeled-data/b/CollectedData_me.csv").rename("dlc/labeled-data/b/CollectedData_me.h5")
    assert "labeled-data/b" in refused(capsys, "pose", *QUICK, "--data", "dlc")


def test_the_reaching_mouse_trains_is_scored_on_its_last_frames_and_follows_the_pixel_error():
    root = real_data("pose/dlc_reaching")
    call("pose", *QUICK, "--data", root)
    figures = read_json(Path("run/test.json"))["val"]
    assert load("run/best.pth")["score"] == -figures["pixel_error"]
    assert {result["image_id"] for result in read_json(Path("run/results.json"))} == set(range(45, 56))

    records, _ = keypoints.read_labels(root, deeplabcut.read_project(root), tp.read_coco)
    assert (keypoints.stacked(records, "joints")[..., 2] > 0).sum(0).tolist() == [
        54,
        54,
        15,
        55,
        55,
    ]  # as SOURCE.md counts


# ---- YOLO

LINE = "1 0.5 0.5 0.5 0.25 0.25 0.5 2 0.75 0.625 1 0 0 0\n"


def write_yolo(folder="{kind}/{split}", line=LINE, **config):
    for split, count in {"train": 5, "val": 2}.items():
        for i in range(count):
            write_picture(f"yolo/{folder.format(kind='images', split=split)}/{split}{i}.png")
            label = Path("yolo", folder.format(kind="labels", split=split), f"{split}{i}.txt")
            label.parent.mkdir(parents=True, exist_ok=True)
            if i < 4:  # a picture without a file is background
                label.write_text(line)
    standard = dict(train="images/train", val="images/val", kpt_shape=[3, 3], names={0: "cat", 1: "dog"})
    Path("yolo/data.yaml").write_text(yaml.safe_dump(standard | config))
    return "yolo"


@pytest.mark.parametrize(
    "form",
    [
        dict(path="../datasets/gone"),
        dict(folder="{split}/{kind}", train="../train/images", val="../val/images", test="../test/images"),
        dict(train="C:\\Users\\me\\set\\images\\train", val=["/content/set/images/val"], names=["cat", "dog"]),
        dict(train="train.txt"),
        dict(kpt_shape=[3, 2], line="1 0.5 0.5 0.5 0.25 0.25 0.5 0.75 0.625 0 0\r\n\r\n"),
    ],
    ids=["Ultralytics", "Roboflow", "another machine's paths", "a list", "no visibility"],
)
@pytest.mark.parametrize("data", ["yolo", "yolo/data.yaml"])
def test_a_yolo_set_is_read_in_pixels(form, data):
    write_yolo(**form)
    Path("yolo/train.txt").write_text("".join(f"./images/train/train{i}.png\n" for i in range(5)))
    sets, spec = loaded(data)
    assert (len(sets["train"]), len(sets["val"]), spec["categories"]) == (4, 2, [0, 1])
    for record in by_name(sets).values():
        assert record["boxes"].tolist() == [[32, 36, 64, 24]] and record["categories"].tolist() == [1]
        assert record["joints"].clip(None, [200, 200, 1]).tolist() == [[[32, 48, 1], [96, 60, 1], [0, 0, 0]]]


@pytest.mark.parametrize(
    ("config", "mirror"),
    [
        (dict(flip_idx=[1, 0, 2]), [1, 0, 2]),
        (dict(flip_idx=[0, 1, 2]), [0, 1, 2]),
        (dict(kpt_names={0: ["ear_l", "ear_r", "tail"]}), [1, 0, 2]),
    ],
)
def test_flip_idx_or_the_names_tell_the_twins(config, mirror):
    assert loaded(write_yolo(**config))[1]["mirror"] == mirror


def test_a_val_that_repeats_train_gets_a_hold_out():
    sets, _ = loaded(write_yolo(val="images/train"))
    assert len(sets["val"]) == 1 and len(by_name(sets)) == len(sets["train"]) + 1 == 4


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (dict(line=LINE + "1 0.5 0.5 0.5 0.25\n"), "train0.txt, line 2"),
        (dict(line="7" + LINE[1:]), "train0.txt, line 1"),
        (dict(line="1 64 48 64 24 32 48 2 96 60 1 0 0 0"), "train0.txt, line 1"),
        (dict(flip_idx=[1, 2, 0]), "flip_idx"),
        (dict(kpt_shape=[3, 4]), "kpt_shape"),
        (dict(val="images/valid"), "images/valid"),
    ],
)
def test_a_broken_yolo_set_is_refused(fault, named, capsys):
    assert named in refused(capsys, "pose", *QUICK, "--data", write_yolo(**fault))


# ---- exports of labelling tools


def write_export(stated, joints=(20, 30, 2, 60, 80, 2)):
    images = [dict(id=i, file_name=stated.format(i=i), width=128, height=96) for i in range(6)]
    objects = [dict(image_id=i, category_id=0, keypoints=joints) for i in range(6)]
    Path("set/result.json").write_text(json.dumps(dict(images=images, annotations=objects)))
    return "set"


@pytest.mark.parametrize(
    ("stated", "lying"),
    [
        ("..\\..\\tool\\media\\upload\\4\\photo{i}.png", "images/photo{i}.png"),
        ("/data/upload/4/0a1b2c3d-photo{i}.png", "images/photo{i}.png"),
        ("/data/local-files/?d=my%20photo{i}.png", "images/default/my photo{i}.png"),
        ("/store/day{i}/0.png", "photos/day{i}/0.png"),
    ],
)
def test_pictures_are_found_by_the_ends_of_the_tools_paths(stated, lying):
    for i in range(6):
        write_picture("set/" + lying.format(i=i))
    records = by_name(loaded(write_export(stated))[0]).values()
    assert len(records) == 6 and all(record["file"].endswith(lying.format(i=record["id"])) for record in records)


@pytest.mark.parametrize(
    ("stated", "lying"), [("/store/{i}.png", ["a/{i}.png", "b/{i}.png"]), ("/{i}/0.png", ["0.png"])]
)
def test_a_name_that_fits_two_pictures_or_two_names_for_one_are_refused(stated, lying, capsys):
    for i in range(6):
        for path in lying:
            write_picture("set/" + path.format(i=i))
    assert "0.png" in refused(capsys, "pose", *QUICK, "--data", write_export(stated))


def test_a_missing_picture_is_not_replaced_by_a_namesake(capsys):
    for path in ["val/0.png", *(f"images/{i}.png" for i in range(1, 6))]:
        write_picture("set/" + path)
    assert "images/0.png" in refused(capsys, "pose", *QUICK, "--data", write_export("{i}.png"))


def write_turned_photos(joints):
    """Stored 128 wide and 96 high, and shown 96 wide and 128 high."""
    exif = b"Exif\0\0MM\0*" + bytes.fromhex("00000008 0001 0112 0003 00000001 0006 0000 00000000")
    Path("set").mkdir()
    for i in range(6):
        jpeg = cv2.imencode(".jpg", noise(i))[1].tobytes()
        Path(f"set/{i}.jpg").write_bytes(jpeg[:2] + b"\xff\xe1\0" + bytes([len(exif) + 2]) + exif + jpeg[2:])
    return write_export("{i}.jpg", joints)


@pytest.mark.parametrize(
    ("x", "y", "flags", "upright"),
    [
        (60, 120, [], True),
        (120, 60, [], False),
        (60, 60, ["--exif", "upright"], True),
        (60, 60, ["--exif=stored"], False),
    ],
)
def test_a_turned_photo_is_shown_as_it_was_labelled(x, y, flags, upright):
    sets, _ = loaded(write_turned_photos([20, 30, 2, x, y, 2]), *flags)
    for record in by_name(sets).values():
        stored = cv2.imread(record["file"], cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
        np.testing.assert_array_equal(tp.read_picture(record), np.rot90(stored, -1) if upright else stored)


def test_labels_that_fit_a_photo_either_way_up_are_refused(capsys):
    assert "--exif" in refused(capsys, "pose", *QUICK, "--data", write_turned_photos([20, 30, 2, 60, 80, 2]))


# ---- tracks


def tracks(finished, monkeypatch, places, times, **spec):
    """The table for a video in whose frames figures of seven joints are found at these x."""
    answers = iter(places)

    def batch(self, pictures):
        self.spec |= spec
        found = [next(answers) for _ in pictures]
        return [
            [dict(category_id=1, bbox=[x, 5, 20, 20], score=0.9, keypoints=[x, 9, 0.5] * 7) for x in xs] for xs in found
        ]

    monkeypatch.setattr(tp.Predictor, "batch", batch)
    videos.write_video(Path("mice.mp4"), [(time, noise(time)) for time in times])
    call("pose", "--checkpoint", finished("pose") / "best.pth", "--predict", "mice.mp4", "--work_dir", "out")
    return list(csv.reader(Path("out/predictions/mice.csv").read_text().splitlines()))


def test_a_video_gives_tracks_with_identity_and_time_and_no_pictures(finished, monkeypatch):
    times = [0, 0.05, 0.1, 0.3]
    rows = tracks(finished, monkeypatch, [[10, 100], [103, 12], [106], [16, 109]], times)
    assert [row[0] for row in rows] == ["scorer", "individuals", "bodyparts", "coords", "0", "1", "2", "3"]
    assert {len(row) for row in rows} == {1 + 2 * 7 * 3}  # SimBA counts the columns
    assert [row[22:25] for row in rows[1:5]] == [
        ["individual2"] * 3,
        ["head"] * 3,
        ["x", "y", "likelihood"],
        ["100.0", "9.0", "0.5"],
    ]
    assert [(row[1], row[22]) for row in rows[5:]] == [("12.0", "103.0"), ("", "106.0"), ("16.0", "109.0")]

    assert sorted(path.name for path in Path("out/predictions").iterdir()) == ["mice.csv", "mice.mp4", "mice.times.txt"]
    assert np.loadtxt("out/predictions/mice.times.txt", delimiter=",", skiprows=1)[:, 1] == pytest.approx(times)


def test_a_newcomer_gets_new_columns(finished, monkeypatch):
    rows = tracks(finished, monkeypatch, [[10], [], [10]], [0, 1, 5])
    assert [(row[1], row[22]) for row in rows[4:]] == [("10.0", ""), ("", ""), ("", "10.0")]


def test_a_project_of_one_animal_gives_one_track_under_three_header_rows(finished, monkeypatch):
    rows = tracks(finished, monkeypatch, [[10, 50], [], [100]], [0, 1, 5], individuals=1)
    assert [row[:2] for row in rows[1:]] == [
        ["bodyparts", "head"],
        ["coords", "x"],
        ["0", "10.0"],
        ["1", ""],
        ["2", "100.0"],
    ]
    assert len(rows[0]) == 1 + 7 * 3


def test_animals_of_a_project_who_come_back_get_their_columns_again(finished, monkeypatch):
    rows = tracks(finished, monkeypatch, [[10, 100], [], [95], [15, 95]], [0, 1, 5, 5.1], individuals=2)
    assert [(row[1], row[22]) for row in rows[6:]] == [("", "95.0"), ("15.0", "95.0")]
