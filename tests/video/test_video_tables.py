"""Other tools' tracks as --pose."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import call, load
from support.dots import WAYS, film, film_at, hand_at, label, refused

import common
from readers import tables
from tools import link_poses, video_to_clips
from video.keypoint_tables import Tables

PARTS = ["head", "hand", "foot"]


def joints_at(time, x, name="up", start=0):
    hand = (x, 24) + hand_at(name, np.clip((time - start) / 2, 0, 1))
    return [x, 24, 0.9, *hand.tolist(), 0.9, x + 1, 84, 0.9]


def deeplabcut(path, rows, individuals=(), parts=PARTS):
    columns = [(one, part, axis) for one in individuals or [""] for part in parts for axis in ("x", "y", "likelihood")]
    levels = zip(["individuals", "bodyparts", "coords"], zip(*columns, strict=True), strict=True)
    header = [["scorer"] + ["DLC"] * len(columns), *([level, *names] for level, names in levels if any(names))]
    tables.write_table(Path(path), [*header, *([frame, *row] for frame, row in enumerate(rows))])


def sleap(path, rows):
    header = [
        "track",
        "frame_idx",
        "instance.score",
        *(f"{part}.{axis}" for part in PARTS for axis in ("x", "y", "score")),
    ]
    tables.write_table(Path(path), [header, *([track, frame, 1, *row] for track, frame, row in rows)])


@pytest.mark.parametrize("tool", ["deeplabcut", "sleap"])
def test_two_individuals_with_gaps_keep_the_videos_clock(tool):
    times = [0, 0.1, 0.2, 0.6, 1.0]
    film_at("a.mp4", [], times)
    one, other = ([joints_at(time, x) for time in times] for x in (20, 80))
    one[1][5] = 0.05
    if tool == "sleap":
        rows = [("m", frame, one[frame]) for frame in range(5)] + [("f", frame, other[frame]) for frame in (1, 2)]
        sleap("t/labels.v001.000_a.analysis.csv", rows)
    else:
        rows = [one[frame] + (other[frame] if frame in (1, 2) else [""] * 9) for frame in range(5)]
        deeplabcut("t/aDLC_resnet50_miceMay1shuffle1_1000_el.csv", rows, ["m", "f"])

    first, second = Tables("t").scene("a.mp4").tracks
    one[1][3:6] = 0, 0, 0
    np.testing.assert_allclose(first.at(times).reshape(5, 9), one, atol=1e-4)
    assert (first.end, second.start, second.end) == pytest.approx((1.4, 0.1, 0.6))


def test_tables_serve_all_three_commands_and_their_joints_go_by_name():
    for name in WAYS:
        for number in range(3):
            film(f"v/{name}/{number}.avi", [(20 + 9 * number, [(0, name)])], 2)
            deeplabcut(f"t/{name}/{number}.csv", [joints_at(frame / 10, 20 + 9 * number, name) for frame in range(20)])
    video_to_clips.main(["v", "clips.pkl", "--pose", "t"])
    assert {frozenset(edge) for edge in common.read_pickle("clips.pkl")["edges"]} == {
        frozenset({0, 1}),
        frozenset({1, 2}),
    }

    tiny = ["--backbone", '{"base_channels": 12, "num_stages": 1}', "--batch_size", 6, "--clip_len", 8]
    short = ["--total_iter", 40, "--warmup", 2, "--seed", 0, "--workers", 0, "--work_dir", "run"]
    call("skeleton", "-n", "small", "--data", "clips.pkl", *tiny, *short)
    rows = [np.roll(joints_at(frame / 10, 50, "aside", start=1), 3) for frame in range(40)]
    deeplabcut("tracks.csv", rows, parts=["foot", "head", "hand"])
    (action,) = label(film("new.avi", [], 4), "run/latest.pth", "--pose", "tracks.csv")
    assert action["name"] == "aside" and action["start"] == pytest.approx(1, abs=0.35)


@pytest.mark.parametrize(("table", "frames", "said"), [("other", 5, "a.avi"), ("a", 50, "a.csv"), ("a", 2, "a.csv")])
def test_a_table_that_is_not_the_videos_is_refused(table, frames, said, capsys):
    film("v/up/a.avi", [], 1)
    deeplabcut(f"t/{table}.csv", [joints_at(0, 20)] * frames)
    assert said in refused(capsys, video_to_clips.main, ["v", "clips.pkl", "--pose", "t"])


@pytest.mark.slow
def test_the_tracks_of_predict_are_read_also_where_videos_share_a_name(finished):
    checkpoint = load(finished("pose") / "latest.pth")
    checkpoint["testing"] |= {"vis_thresh": 0.0, "K": 1}  # ten steps have taught it nothing
    torch.save(checkpoint, "pose.pth")
    for number, name in enumerate(WAYS):
        film(f"v/{name}/1.avi", [(20, [])], 0.3 + 0.5 * number)
    call("pose", "--checkpoint", "pose.pth", "--predict", "v", "--work_dir", "found")

    found = Tables("found/predictions")
    assert [len(tables.Table(found.table_of(f"v/{name}/1.avi")).rows) for name in WAYS] == [2 + 3, 2 + 8]
    assert found.scene("v/up/1.avi").seconds == pytest.approx(0.3)

    link_poses.main(["found/predictions.json", "clips.pkl"])
    assert [clip["keypoint"].shape[1:] for clip in common.read_pickle("clips.pkl")["annotations"]] == [
        (8, 7, 2),
        (3, 7, 2),
    ]
