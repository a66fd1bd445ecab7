"""tools/report.py"""

import collections
import csv
import itertools
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import ROOT, call, load, save_pickle, skeleton_data, write_class_folders

import common
import train_cls
import train_skeleton
from tools import report

QUICK = ["-n", "demo", "--seed", 1, "--total_iter", 4, "--batch_size", 6, "--amp", "off", "--work_dir", "run"]
SMALL_NET = ["--im_size", 16, "--network", '{"depths": [1], "widths": [16], "strides": [2]}']


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def assert_tables_say(folder, truth, answers):
    """`truth` has each input's class name, and `answers` the Predictor's best entry for it."""
    wrong = sorted((name for name in truth if truth[name] != answers[name]["name"]), key=lambda n: -answers[n]["score"])
    rows = read_csv(folder / "mistakes.csv")
    assert len(wrong) > 1
    assert [(row["input"], row["name"], row["predicted_name"]) for row in rows] == [
        (name, truth[name], answers[name]["name"]) for name in wrong
    ]
    assert [float(row["score"]) for row in rows] == pytest.approx([answers[name]["score"] for name in wrong], abs=1e-5)

    for row in read_csv(folder / "per_class.csv"):
        actual = {name for name in truth if truth[name] == row["name"]}
        called = {name for name in truth if answers[name]["name"] == row["name"]}
        for column, whole in {"recall": actual, "precision": called}.items():
            assert row[column] == (str(round(100 * len(actual & called) / len(whole), 2)) if whole else "")
    assert cv2.imread(str(folder / "confusion.png")) is not None


def assert_pictures_reported(folder, pictures, weights="run/best.pth"):
    truth = {str(path): path.parent.name for path in Path(pictures).glob("*/*.png")}
    predict = train_cls.Predictor(weights, "cpu")
    assert_tables_say(Path(folder), truth, {name: predict(name)[0] for name in truth})


def assert_clips_reported(pickle):
    data = common.read_pickle(pickle)
    predict = train_skeleton.Predictor("run/best.pth", "cpu")
    clips = {clip["frame_dir"]: clip for clip in data["annotations"] if clip["frame_dir"] in data["split"]["val"]}
    truth = {name: predict.spec["names"][clip["label"]] for name, clip in clips.items()}
    assert_tables_say(Path("run"), truth, {name: predict(clip["keypoint"])[0] for name, clip in clips.items()})


def refused(capsys, *words):
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        report.main([str(word) for word in words])
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_pictures_are_reported_as_the_predictor_sees_them():
    write_class_folders(Path("photos/train"), range(12))
    write_class_folders(Path("photos/val"), range(12, 26))
    call("cls", *QUICK, *SMALL_NET, "--data", "photos")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}

    report.main(["run"])
    assert_pictures_reported("run", "photos/val")
    assert all(path.read_bytes() == data for path, data in before.items())

    Path("run/mistakes.csv").write_text("my notes")
    report.main(["run"])
    assert [path.read_text() for path in Path("run").glob("*.old*")] == ["my notes"]

    # Other data gets a folder of its own.
    report.main(["run", "--data", str(write_class_folders(Path("others"), range(30, 40)))])
    (folder,) = Path("run").glob("test_others_*")
    assert_pictures_reported(folder, "others")
    assert_pictures_reported("run", "photos/val")

    Path("photos/val/cat/broken.jpg").write_text("no picture")
    report.main(["run"])
    assert_pictures_reported("run", "photos/val")


def test_without_a_val_folder_only_the_held_out_pictures_count():
    call("cls", *QUICK, *SMALL_NET, "--data", write_class_folders(Path("photos"), range(30)))
    report.main(["run"])
    rows = read_csv("run/per_class.csv")
    assert [row["samples"] for row in rows] == ["2", "2", "2"]
    assert 100 * sum(int(row["correct"]) for row in rows) / 6 == pytest.approx(load("run/best.pth")["score"])

    write_class_folders(Path(shutil.copytree("photos", "more")), range(30, 33))
    report.main(["run", "--data", "more"])
    assert [row["samples"] for row in read_csv(*Path("run").glob("test_more*/per_class.csv"))] == ["3", "3", "3"]


def test_clips_are_reported_as_the_predictor_sees_them():
    save_pickle(Path("clips.pkl"), skeleton_data() | {"names": ["wave", "kick", "jump"]})
    call("skeleton", *QUICK, "--data", "clips.pkl", "--clip_len", 8)
    report.main(["run"])
    assert_clips_reported("clips.pkl")


@pytest.mark.parametrize("task", ["cls", "skeleton"])
def test_a_folder_of_the_first_release_is_reported(task):
    shutil.unpack_archive(ROOT / f"tests/stored_runs/5ec80e4/{task}.zip", ".")
    shutil.copy("run/latest.pth", "run/best.pth")
    report.main(["run"])
    if task == "cls":
        assert_pictures_reported("run", "photos/val")
    else:
        assert_clips_reported("clips.pkl")


def test_a_clip_that_shows_nobody_is_a_mistake():
    data = skeleton_data()
    clip = next(clip for clip in data["annotations"] if clip["frame_dir"] in data["split"]["val"] and not clip["label"])
    clip["keypoint"] = np.zeros_like(clip["keypoint"])
    save_pickle(Path("clips.pkl"), data)
    call("skeleton", *QUICK, "--data", "clips.pkl", "--clip_len", 8)
    report.main(["run"])
    assert {row["input"]: row["predicted_label"] for row in read_csv("run/mistakes.csv")}[clip["frame_dir"]] == "-1"


def test_recall_and_precision_of_a_known_case():
    cases = [(0, 0), (0, 0), (0, 1), (1, 1), (1, 0), (1, 0), (1, 2)]
    answers = [report.Answer("", label, guess, 0.5) for label, guess in cases]
    assert report.per_class(list("abcd"), answers)[1:] == [
        [0, "a", 3, 4, 2, 66.67, 50.0],
        [1, "b", 4, 2, 1, 25.0, 50.0],
        [2, "c", 0, 1, 0, None, 0.0],
        [3, "d", 0, 0, 0, None, None],
    ]


def test_names_stay_text_in_a_spreadsheet():
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1"]
    plain = ['a,"b"\n=c', "größe 猫", "$x^$"]
    data = skeleton_data() | {"names": formulas + plain}
    for number, clip in enumerate(data["annotations"]):
        clip.update(label=number % 10, frame_dir=f"=clip{number}")
    ids = [clip["frame_dir"] for clip in data["annotations"]]
    save_pickle(Path("clips.pkl"), data | {"split": {"train": ids[:17], "val": ids[17:]}})
    call("skeleton", *QUICK, "--data", "clips.pkl", "--clip_len", 8)

    report.main(["run"])
    expected = ["'" + name for name in formulas] + plain
    assert [row["name"] for row in read_csv("run/per_class.csv")] == expected
    assert Path("run/per_class.csv").read_bytes().startswith(b"\xef\xbb\xbf")

    rows = read_csv("run/mistakes.csv")
    assert len(rows) > 5 and all(row["input"].startswith("'=clip") for row in rows)
    assert {row[column] for row in rows for column in ("name", "predicted_name")} <= set(expected)


def counts_shown(axes):
    """{(true class, predicted class): count}, as a reader finds them by the ticks."""
    columns, rows = ([tick.get_text() for tick in ticks] for ticks in (axes.get_xticklabels(), axes.get_yticklabels()))
    return {
        (rows[text.get_position()[1]], columns[text.get_position()[0]]): int(text.get_text()) for text in axes.texts
    }


def test_a_small_matrix_shows_every_count():
    answers = [report.Answer("", *pair, 0.5) for pair in [(0, 0), (0, 1), (0, 1), (2, 0)]]
    (axes,) = report.draw_confusion(["cat", "dog", "猫"], answers).axes
    assert counts_shown(axes) == {("cat (0)", "cat (0)"): 1, ("cat (0)", "dog (1)"): 2, ("2", "cat (0)"): 1}


def test_the_matrix_of_1000_classes_names_the_worst_and_stays_legible():
    rng = np.random.default_rng(0)
    cells = collections.Counter({(k, k): 9 for k in range(1000)})
    cells.update((k, int(rng.integers(1000))) for k in range(1000) if k != 900)
    cells.update({(900, 17): 8, (900, 5): 1})
    answers = [report.Answer("", *cell, 0.5) for cell in cells.elements()]

    figure = report.draw_confusion([f"class {k} of a thousand, with a long name" for k in range(1000)], answers)
    figure.draw_without_rendering()
    whole, part = figure.axes
    assert {(y, x) for x, y in whole.collections[0].get_offsets().tolist()} == cells.keys()
    assert counts_shown(part)["class 900 of a thousand… (900)", "class 17 of a thousand,… (17)"] == 8
    assert sum(count for (row, _), count in counts_shown(part).items() if "(900)" in row) == 18

    boxes = [tick.get_window_extent() for tick in part.get_yticklabels()]
    assert all(box.height >= 12 and box.x0 > whole.bbox.x1 for box in boxes)
    assert not any(one.overlaps(other) for one, other in itertools.pairwise(boxes))
    assert max(figure.bbox.size) < 2500


def test_many_classes_and_no_mistake_are_drawn():
    answers = [report.Answer("", k, k, 1.0) for k in range(40)]
    (axes,) = report.draw_confusion(list(map(str, range(40))), answers).axes
    assert len(axes.collections[0].get_offsets()) == 40


def test_a_mistake_gets_one_line(capsys):
    assert "nowhere has no best.pth" in refused(capsys, "nowhere")
    call("toy", "--work_dir", "toy")
    assert "the report is for cls and skeleton" in refused(capsys, "toy")

    call("cls", *QUICK, *SMALL_NET, "--data", write_class_folders(Path("photos"), range(12)))
    assert "--nprocs does not apply" in refused(capsys, "run", "--nprocs", 2)
    assert "--work_dir does not apply" in refused(capsys, "run", "--work_dir", "elsewhere")
    shutil.rmtree("photos")
    assert "photos" in refused(capsys, "run")
