"""Long videos and their tables of intervals."""

from pathlib import Path

import numpy as np
import pytest
from support import call, read_json
from support.dots import film, label, refused

import common
from tools import video_to_clips
from video import intervals, scores

TABLES = {
    "ours.csv": "video,start,end,label\nfilms/a.avi,1.5,3,up\nfilms/a.avi,1:04,1:05.25,aside\n",
    "excel.csv": "Video;Start (s);End (s);Label\nfilms\\a.avi;1,5;3;up\nfilms\\a.avi;64;65,25;aside\n",
    "boris_aggregated.csv": "Observation id,Media file,Start time,Subject,Behavior,Behavior type,Start (s),Stop (s)\n"
    "1,T:/lab/a.avi,2000-01-01T00:00:00,No focal subject,up,STATE,1.500,3.000\n"
    "1,T:/lab/a.avi,2000-01-01T00:00:00,No focal subject,aside,STATE,64.000,65.250\n",
    "boris_tabular.tsv": "Observation id\t1\n\nTime offset (s)\t0\n\nTime\tMedia file path\tSubject\tBehavior\tStatus\n"
    + "".join(f"{time}\t/lab/a.avi\t\t{rest}\n" for time, rest in [(1.5, "up\tSTART"), (3, "up\tSTOP")])
    + "".join(f"{time}\t/lab/a.avi\t\t{rest}\n" for time, rest in [(64, "aside\tSTART"), (65.25, "aside\tSTOP")]),
    "a.txt": "hands\t\t00:00:01.500\t1.5\t00:00:03.000\t3.0\t00:00:01.500\t1.5\tup\n"
    "hands\t\t00:01:04.000\t64.0\t00:01:05.250\t65.25\t00:00:01.250\t1.25\taside\n",
    "elan_media.txt": '"#file:///C:/lab/a.avi -- offset: 0, duration: 00:01:10.000 / 70.000 / 70000"\n\n'
    "hands\t\t1.5\t3.0\tup\nhands\t\t64.0\t65.25\taside\n",
    "elan_tiers.txt": "Begin Time - ss.msec\tEnd Time - ss.msec\tDuration - ss.msec\tleft\tright\tFile\n"
    "1.5\t3.0\t1.5\tup\t\ta.eaf\n64.0\t65.25\t1.25\t\taside\ta.eaf\n",
}


@pytest.mark.parametrize("name", TABLES)
def test_each_tools_table_gives_the_same_intervals(name):
    Path("films").mkdir()
    Path("films/a.avi").touch()
    Path(name).write_text(TABLES[name])
    found = [(Path(row.video), row.start, row.end, row.label, row.group) for row in intervals.read(Path(name))]
    assert found == [(Path("films/a.avi"), 1.5, 3, "up", ""), (Path("films/a.avi"), 64, 65.25, "aside", "")]


def test_a_label_is_one_however_it_is_typed():
    Path("a.avi").touch()
    Path("a.csv").write_text("start,end,label\n0,1,caf\xe9\n2,3,Cafe\u0301.\n", "utf-8")
    assert [row.label for row in intervals.read(Path("a.csv"))] == ["caf\xe9"] * 2


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ("b.avi,0,1,up,", "b.avi"),
        ("a.avi,1,0.5,up,", "line 2"),
        ("a.avi,,1,up,", "line 2"),
        ("a.avi,nan,1,up,", "line 2"),
        ("a.avi,500,900,up,", "line 2"),  # milliseconds
        ("a.avi,0,1,up,3", "person 3"),
        ("a.avi,,,,", "t.csv"),
    ],
)
def test_a_wrong_row_is_named(row, said, dots, capsys):
    film("a.avi", [(20, [])], 1)
    Path("t.csv").write_text(f"video,start,end,label,person\n{row}\n")
    assert said in refused(capsys, video_to_clips.main, ["t.csv", "clips.pkl"])


def test_a_table_teaches_actions_and_a_background_that_is_never_reported(dots):
    film("train/a.avi", [(20, [(1, "up"), (5, "aside"), (9, "up")])], 13)
    film("train/idle.avi", [(30, [(1, "aside")])], 4)
    film("val/b.avi", [(40, [(1, "aside"), (5, "up")])], 9)
    rows = ["train/a.avi,1.2,2.8,up", "train/a.avi,9.2,10.8,up", "train/idle.avi,,,", "val/b.avi,5.2,6.8,up"]
    Path("t.csv").write_text("\n".join(["video,start,end,label", *rows]))
    video_to_clips.main(["t.csv", "clips.pkl"])
    assert {name.split("#")[0] for name in common.read_pickle("clips.pkl")["split"]["val"]} == {"val/b.avi"}

    tiny = ["--backbone", '{"base_channels": 12, "num_stages": 1}', "--batch_size", 16, "--clip_len", 8]
    short = ["--total_iter", 60, "--warmup", 2, "--seed", 0, "--workers", 0, "--work_dir", "run"]
    call("skeleton", "-n", "small", "--data", "clips.pkl", *tiny, *short)
    (action,) = label("val/b.avi", "run/latest.pth", "--truth", "t.csv")
    assert (action["name"], action["start"], action["end"]) == (
        "up",
        pytest.approx(5.2, abs=0.5),
        pytest.approx(6.8, abs=0.5),
    )
    assert read_json(Path("out/scores.json"))["f1"] == 100


def test_an_action_soon_after_a_person_appears_does_not_begin_with_their_track(dots):
    for number, start in enumerate([0.8, 1, 4]):
        film(f"{number}.avi", [(20 + 9 * number, [(start, "up")])], 8)
    Path("t.csv").write_text(
        "video,start,end,label,split\n0.avi,1.1,2.5,up,train\n2.avi,4.3,5.7,up,train\n1.avi,1.3,2.7,up,val"
    )
    video_to_clips.main(["t.csv", "clips.pkl", "--window", "3"])
    tiny = ["--backbone", '{"base_channels": 12, "num_stages": 1}', "--batch_size", 16, "--clip_len", 8]
    call("skeleton", "-n", "small", "--data", "clips.pkl", *tiny, "--total_iter", 80, "--seed", 0, "--work_dir", "run")

    (action,) = label("1.avi", "run/latest.pth")
    assert action["start"] == pytest.approx(1.3, abs=0.5)


def test_corrected_actions_of_one_video_are_trained_on_and_held_out_apart(weights, dots):
    film("new.avi", [(10, [(start, "up") for start in (0, 5, 10)]), (80, [(2.5, "aside"), (7.5, "aside")])], 13)
    label("new.avi", weights)
    table = Path("out/actions.csv")
    table.write_text(table.read_text().replace("aside", "point"))
    video_to_clips.main([str(table), "clips.pkl"])

    data = common.read_pickle("clips.pkl")
    heads = {(data["names"][clip["label"]], round(clip["keypoint"][0, 0, 0, 0])) for clip in data["annotations"]}
    assert heads == {("up", 10), ("point", 80), ("(background)", 10), ("(background)", 80)}

    call("skeleton", "-n", "small", "--data", "clips.pkl", "--total_iter", 1, "--workers", 0, "--work_dir", "run")
    held_out = set(np.load("run/scores.npz")["ids"])
    sides = [
        {clip["group"] for clip in data["annotations"] if (clip["frame_dir"] in held_out) == side} for side in (0, 1)
    ]
    assert all(sides) and not sides[0] & sides[1]


def test_a_class_named_nothing_is_the_background_and_leaves_the_rest_alone(dots):
    for number, name in enumerate(["up", "aside", "nothing"]):
        film(f"v/{name}/a.avi", [(20 + 9 * number, [(0, name)])], 2)
    video_to_clips.main(["v", "clips.pkl"])
    known = common.read_pickle("clips.pkl")["from_videos"]
    assert known["background"] == ["nothing"] and known["rest"]


def test_an_interval_is_found_once_by_a_segment_of_its_name_that_covers_half():
    truths = [intervals.Interval("a", start, start + 4, "up") for start in (0, 10, 20, 30)]
    spans = [(0, 2, "up"), (2, 4, "up"), (10, 11.9, "up"), (20, 24, "aside"), (29, 33, "up")]
    actions = [{"person": 0, "start": start, "end": end, "name": name} for start, end, name in spans]
    figures = scores.score(actions, truths, 40)
    assert [figures[name] for name in ("precision", "recall", "f1")] == pytest.approx([40, 50, 400 / 9])


def test_two_people_who_act_at_once_find_an_interval_each():
    actions = [{"person": person, "start": 0, "end": 4, "name": "up"} for person in (0, 1)]
    assert scores.score(actions, [intervals.Interval("a", 0, 4, "up")] * 2, 4)["f1"] == 100


def test_a_truth_that_is_not_of_the_video_is_refused(weights, dots, capsys):
    Path("t.csv").write_text("video,start,end,label\nother.avi,0,1,up\n")
    assert "--truth" in refused(capsys, label, film("new.avi", [], 0.5), weights, "--truth", "t.csv")
