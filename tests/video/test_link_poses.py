"""link_poses.py, on predictions in the form of train_pose.py's."""

import json
from pathlib import Path

import pytest
from support.dots import refused

import common
from tools import link_poses


def write(frames):
    """`frames` has the places of the people in each input."""
    people = {x: {"keypoints": [x, 10, 1, x, 30, 1], "bbox": [x, 10, 20, 20]} for xs in frames.values() for x in xs}
    known = {"height": 40, "width": 200, "edges": [[0, 1]]}
    rows = [known | {"input": name, "detections": [people[x] for x in xs]} for name, xs in frames.items()]
    Path("found.json").write_text(json.dumps(rows))


def test_videos_and_folders_of_frames_become_labelled_clips_in_which_people_keep_their_slots():
    places = [[20, 100], [103, 22], [106], [109, 26], [28, 112]]
    write({f"wave/a.mp4#{frame}": xs for frame, xs in enumerate(places)} | {"sit/b/0.jpg": [], "sit/b/1.jpg": []})
    link_poses.main(["found.json", "clips.pkl", "--label_by_folder"])

    data = common.read_pickle("clips.pkl")
    wave, sit = data["annotations"]
    assert wave["keypoint"][:, :, 0, 0].tolist() == [[100, 103, 106, 109, 112], [20, 22, 0, 26, 28]]
    assert sit["keypoint"].shape == (1, 2, 2, 2) and not sit["keypoint_score"].any()
    assert [data["names"][clip["label"]] for clip in (wave, sit)] == ["wave", "sit"] and data["edges"] == [[0, 1]]


@pytest.mark.parametrize("content", ["[]", '{"a": 1}', '[{"input": "a.jpg", "top": []}]', '[{"input": 1}]'])
def test_other_json_is_refused(content, capsys):
    Path("found.json").write_text(content)
    assert "found.json" in refused(capsys, link_poses.main, ["found.json", "clips.pkl"])


def test_no_file_is_overwritten(capsys):
    write({"a.mp4#0": [20]})
    Path("mine.pkl").write_text("mine")
    assert "mine.pkl" in refused(capsys, link_poses.main, ["found.json", "mine.pkl"])
    assert Path("mine.pkl").read_text() == "mine"
