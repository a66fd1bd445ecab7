"""video_to_clips.py and label_video.py, on videos of dots."""

import errno
import json
import pickle
import shutil
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import torch
from support import call, load, read_json
from support.dots import WAYS, Dots, film, film_at, hand_at, label, refused

import common
import train_pose
from prediction import videos
from tools import video_to_clips
from video import drawing

TINY = ["-n", "small", "--backbone", '{"base_channels": 12, "num_stages": 1}', "--total_iter", 1, "--workers", 0]


def clips_of(folder, *flags):
    video_to_clips.main([folder, "clips.pkl", *flags])
    return common.read_pickle("clips.pkl")


# ---------------------------------------------------------------- video_to_clips.py


def test_folders_become_splits_and_classes_at_one_frame_rate(dots):
    film("v/Training/up/a.AVI", [(20, [(0, "up")])], 2)
    film("v/Training/aside é/day 1/a.avi", [(30, [(0, "aside")])], 2)
    film("v/valid/up/a.avi", [(40, [(0, "up")])], 2, rate=25)
    Path("v/Training/up/._a.avi").write_text("what macOS leaves")
    Path("v/notes.txt").write_text("no video")
    video_to_clips.main(["v", "clips.pkl"])

    data = common.read_pickle("clips.pkl")
    aside, up, faster = data["annotations"]
    assert data["split"] == {"train": [aside["frame_dir"], "Training/up/a.AVI"], "val": ["valid/up/a.avi"]}
    assert [data["names"][clip["label"]] for clip in data["annotations"]] == ["aside é", "up", "up"]
    assert data["edges"] == Dots.skeleton["edges"] and data["from_videos"]["fps"] == 10 and up["img_shape"] == (96, 144)

    hands = [(20, 24) + hand_at("up", frame / 20) for frame in range(20)]
    np.testing.assert_allclose(up["keypoint"][0, :, 1], hands, atol=1)
    np.testing.assert_allclose(faster["keypoint"][0, :, 1] - (20, 0), hands, atol=3)


@pytest.mark.parametrize(("pairs", "persons"), [(1, 1), (2, 2)])
def test_a_second_person_is_kept_only_if_most_videos_have_one(pairs, persons, dots):
    for number in range(3):
        film(f"v/training/{number}.avi", [(20, []), (90, [])][: 1 + (number < pairs)], 0.5)
    video_to_clips.main(["v", "clips.pkl"])
    data = common.read_pickle("clips.pkl")
    assert len(data["annotations"][0]["keypoint"]) == persons
    assert data["names"] == ["training"] and "split" not in data


def test_unreadable_and_empty_videos_are_named_and_the_others_kept(dots, capsys):
    film("v/up/good.avi", [(20, [])], 1)
    film("v/up/empty.avi", [], 1)
    Path("v/up/bad.mp4").write_text("no video")
    with pytest.raises(SystemExit, match="2"):
        video_to_clips.main(["v", "clips.pkl"])
    printed = capsys.readouterr()
    assert "error: v/up/bad.mp4" in printed.err and "nobody was found in v/up/empty.avi" in printed.out
    clips = common.read_pickle("clips.pkl")["annotations"]
    assert {clip["frame_dir"]: clip["keypoint"].any() for clip in clips} == {"up/empty.avi": False, "up/good.avi": True}


def two_classes(*numbers, folder="v/{}"):
    for name in WAYS:
        for number in numbers:
            film(f"{folder.format(name)}/s{number}.avi", [(20 + 9 * number, [(-0.5, name)])], 0.8)


def test_splits_inside_the_classes_are_honoured(dots):
    two_classes(0, folder="v/{}/train")
    two_classes(1, folder="v/{}/val")
    expected = {"train": ["aside/train/s0.avi", "up/train/s0.avi"], "val": ["aside/val/s1.avi", "up/val/s1.avi"]}
    assert clips_of("v")["split"] == expected


def test_a_held_out_video_that_shows_nobody_is_a_miss(dots):
    two_classes(0, 1, folder="v/train/{}")
    for name in WAYS:
        film(f"v/val/{name}/empty.avi", [], 0.5)
    film("v/val/up/seen.avi", [(70, [(-0.5, "up")])], 0.8)
    clips_of("v")
    call("skeleton", *TINY, "--data", "clips.pkl", "--work_dir", "run")
    figures = read_json(Path("run/test.json"))["val"]
    assert figures["samples"] == 3 and figures["top1"] < 34


def test_a_class_in_which_nobody_is_found_stops_the_command(dots, capsys):
    two_classes(0)
    film("v/sleep/a.avi", [], 0.5)
    assert "sleep" in refused(capsys, clips_of, "v")
    assert not Path("clips.pkl").exists()


def test_a_copy_of_a_held_out_video_is_not_trained_on(dots):
    two_classes(0, 1, 2, folder="v/train/{}")
    two_classes(3, folder="v/val/{}")
    shutil.copy("v/train/up/s0.avi", "v/val/up/same_bytes.avi")
    film_at("v/val/aside/encoded_again.mp4", [(29, [(-0.5, "aside")])], np.arange(8) / 10)
    expected = ["aside/s0", "aside/s2", "up/s1", "up/s2"]
    assert clips_of("v")["split"]["train"] == [f"train/{name}.avi" for name in expected]


def test_group_by_keeps_a_person_on_one_side_of_the_hold_out(dots, capsys):
    two_classes(*range(5))
    assert "--group_by" in refused(capsys, clips_of, "v", "--group_by", "person")
    clips_of("v", "--group_by", r"s\d")
    call("skeleton", *TINY, "--data", "clips.pkl", "--work_dir", "run")
    aside, up = np.load("run/scores.npz")["ids"]
    assert Path(aside).name == Path(up).name


def test_added_videos_are_learnt_and_learnt_ones_never_scored(dots):
    two_classes(*range(4))
    command = ["skeleton", *TINY, "--data", "clips.pkl", "--work_dir", "run"]
    first = clips_of("v")
    call(*command)
    held_out = set(np.load("run/scores.npz")["ids"])

    clips_of("v", "--fps", "5")  # no clip has the numbers that it had
    call("skeleton", "--checkpoint", "run/best.pth", "--test", "--data", "clips.pkl", "--work_dir", "test")
    assert set(np.load("test/scores.npz")["ids"]) == held_out

    two_classes(4, 5)
    clips_of("v")
    call(*command)
    assert len(load("run/best.pth")["split"]["learnt"]) > len(load("run.old1/best.pth")["split"]["learnt"])
    assert pickle.dumps(common.read_pickle("clips.pkl.old1")) == pickle.dumps(first)


@pytest.mark.parametrize("name", ["intervals.csv", "mine.pkl", "notes", "notes/clips.pkl"])
def test_a_users_file_is_never_the_output(name, dots, capsys):
    two_classes(0)
    mine = Path(Path(name).parts[0])
    mine.write_bytes(content := pickle.dumps({"annotations": []}))
    assert mine.name in refused(capsys, video_to_clips.main, ["v", name])
    assert mine.read_bytes() == content and dots.calls == 0


def test_a_clip_follows_the_clock_of_an_uneven_video(dots):
    film_at("v/up/a.mp4", [(20, [(0, "up")])], [*np.arange(0, 1, 1 / 30), *np.arange(1, 2, 0.1)])
    (clip,) = clips_of("v", "--fps", "10")["annotations"]
    hands = [(20, 24) + hand_at("up", frame / 20) for frame in range(20)]
    np.testing.assert_allclose(clip["keypoint"][0, :, 1], hands, atol=1.5)


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (["a.txt"], "holds no videos"),
        (["train/up/a.mp4", "val/Up/b.mp4"], "class Up"),
    ],
)
def test_an_unclear_folder_is_refused_before_any_work(files, said, dots, capsys):
    for name in files:
        Path("v", name).parent.mkdir(parents=True, exist_ok=True)
        Path("v", name).touch()
    assert said in refused(capsys, video_to_clips.main, ["v", "clips.pkl"])


def test_a_kill_costs_no_frame_and_changes_no_result(dots):
    film("v/up/a.avi", [(20, [(0, "up")])], 2)
    film("v/up/b.avi", [(40, [(0, "up")])], 2)
    video_to_clips.main(["v", "whole.pkl"])

    dots.calls, dots.stop_at = 0, 28
    with pytest.raises(SystemExit, match="130"):
        video_to_clips.main(["v", "clips.pkl"])
    with min(Path("clips.pkl.poses").glob("*.jsonl"), key=lambda path: path.stat().st_size).open("a") as file:
        file.write('{"frame": 7, "sha')
    video_to_clips.main(["v", "clips.pkl"])

    assert dots.calls == 41
    assert Path("clips.pkl").read_bytes() == Path("whole.pkl").read_bytes()
    for whole in Path("whole.pkl.poses").glob("*.jsonl"):
        lines = Path("clips.pkl.poses", whole.name).read_text().splitlines()
        assert [line for line in lines if line.endswith("}")] == whole.read_text().strip().splitlines()


def test_kept_poses_follow_the_content_of_a_video_and_the_model(dots):
    def head_and_calls():
        dots.calls = 0
        video_to_clips.main(["v", "clips.pkl"])
        return round(common.read_pickle("clips.pkl")["annotations"][0]["keypoint"][0, 0, 0, 0]), dots.calls

    film("v/up/a.avi", [(20, [])], 0.5)
    assert head_and_calls() == (20, 5)
    Path("v/up").rename("v/down")
    assert head_and_calls() == (20, 0)
    film("v/down/a.avi", [(50, [])], 0.5)
    assert head_and_calls() == (50, 5)
    dots.checksum = "retrained"
    assert head_and_calls() == (50, 5)


# ---------------------------------------------------------------- label_video.py


@pytest.mark.parametrize("rate", [6, 25])
def test_each_person_gets_their_actions_at_any_frame_rate(rate, weights, dots):
    people = [(10, [(1, "up"), (3, "up")]), (80, [(0, "aside"), (5, "up")])]
    actions = label(film("new.avi", people, 7, rate), weights)

    expected = [(1, "aside", 0), (0, "up", 1), (0, "up", 3), (1, "up", 5)]
    assert [(action["person"], action["name"]) for action in actions] == [row[:2] for row in expected]
    for action, (_, _, start) in zip(actions, expected, strict=True):
        assert action.keys() == {"person", "start", "end", "name", "score"}
        assert (action["start"], action["end"]) == pytest.approx((start, start + 2), abs=0.35)

    # Between head and foot, the skeleton is grey at rest, and in an action has that action's colour on the timeline.
    times, frames = zip(*videos.read_video("out/actions.mp4"), strict=True)
    timeline = cv2.imread("out/timeline.png")
    assert times == pytest.approx(np.arange(7 * rate) / rate, abs=1e-3)
    resting, acting = (frames[round(time * rate)][66:76, 10].mean(0) for time in (0.2, 2))
    bar = timeline[14, 100 + 1070 * 2 // 7]
    assert resting.min() > 80 and np.ptp(resting) < 20
    assert np.ptp(bar) > 100 and np.corrcoef(acting, bar)[0, 1] > 0.9
    assert np.ptp(timeline[14 + 34, 100 + 1070 * 3 // 7]) == 0  # the second row is at rest then


def test_a_movement_that_was_not_taught_gets_no_name(weights, dots, monkeypatch):
    monkeypatch.setitem(WAYS, "across", (-22, -16))
    video = film("new.avi", [(40, [(0, "across"), (3, "up")])], 5)
    assert [(action["name"], round(action["start"])) for action in label(video, weights)] == [("up", 3)]
    assert len(label(video, weights, "--tolerance", 10, "--threshold", 0.5)) == 2


def test_actions_and_the_written_video_follow_the_clock_of_an_uneven_video(weights, dots):
    times = [*np.arange(0, 2, 1 / 30), *np.arange(2, 6, 1 / 8)]
    (action,) = label(film_at("new.mp4", [(10, [(3, "up")])], times), weights)
    assert (action["start"], action["end"]) == pytest.approx((3, 5), abs=0.35)
    with av.open("out/actions.mp4") as video:
        assert video.streams.video[0].codec_context.name == "h264"  # which browsers play
        assert [frame.time for frame in video.decode()] == pytest.approx(times, abs=1e-3)


def results(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[at]*") if path.is_file()}


def test_earlier_results_are_kept(weights, dots):
    label(film("first.avi", [(10, [(0, "up")])], 2), weights)
    first = results("out")

    label(film("second.avi", [(10, [(0, "aside")])], 2), weights)
    Path("out/actions.json").write_text('"corrected"')
    label("second.avi", weights)
    assert results("out/actions.old1") == first and results("out/actions.old2")["actions.json"] == b'"corrected"'


def test_a_full_disk_leaves_the_earlier_results(weights, dots, capsys, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    label(film("first.avi", [(10, [(0, "up")])], 2), weights)
    first = results("out")
    monkeypatch.setattr(drawing.Painter, "person", fail)
    assert "actions.mp4" in refused(capsys, label, film("second.avi", [(10, [])], 1), weights)
    assert results("out") == first and not list(Path("out").glob("*.partial"))


@pytest.mark.parametrize("people", [[], [(30, [])]])
def test_nobody_and_a_person_at_rest_get_no_segment(people, weights, dots):
    assert label(film("new.avi", people, 3), weights) == []
    assert Path("out/timeline.png").exists() and len(list(videos.read_video("out/actions.mp4"))) == 30


def test_a_cut_video_is_labelled_as_far_as_it_goes(weights, dots, capsys):
    path = film("new.avi", [(10, [(0, "up")])], 6)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    assert "new.avi: damaged" in refused(capsys, label, path, weights)
    assert [action["name"] for action in read_json(Path("out/actions.json"))] == ["up"]
    assert Path("out/actions.mp4").exists()


def test_weights_that_do_not_know_their_clips_say_what_is_guessed(weights, dots, capsys):
    checkpoint = load(weights)
    del checkpoint["spec"]["from_videos"], checkpoint["spec"]["frames"]
    torch.save(checkpoint, "older.pth")
    assert [action["name"] for action in label(film("new.avi", [(10, [(0, "up")])], 2), "older.pth")] == ["up"]
    printed = capsys.readouterr().out
    assert "--window" in printed and "--fps" in printed


def test_what_cannot_work_is_refused_before_any_frame(weights, dots, capsys):
    video = film("out/actions.mp4", [(10, [])], 0.5)
    assert "--out" in refused(capsys, label, video, weights)
    assert "typo.mp4" in refused(capsys, label, "typo.mp4", weights)

    video = video.rename("new.avi")
    Path("taken").touch()
    assert "taken" in refused(capsys, label, video, weights, "--out", "taken")
    torch.save(load(weights) | {"task": "pose"}, "pose.pth")
    assert "train_pose.py" in refused(capsys, label, video, "pose.pth")
    dots.joints = 17
    assert "takes 3 joints, and dots finds 17" in refused(capsys, label, video, weights)
    assert dots.calls == 0


@pytest.mark.slow
def test_a_train_pose_checkpoint_serves_all_three_commands(finished):
    checkpoint = load(finished("pose") / "latest.pth")
    checkpoint["testing"] |= {"vis_thresh": 0.0, "K": 1}  # ten steps have taught it nothing
    torch.save(checkpoint, "pose.pth")
    for number in range(6):
        film(f"v/{list(WAYS)[number % 2]}/{number}.avi", [(20 + number, [])], 0.4)
    video_to_clips.main(["v", "clips.pkl", "--pose", "pose.pth"])

    data = common.read_pickle("clips.pkl")
    (found,) = train_pose.Predictor("pose.pth")(next(videos.read_video("v/aside/1.avi"))[1])
    joints = np.reshape(found["keypoints"], (7, 3))
    np.testing.assert_allclose(data["annotations"][0]["keypoint"][0, 0], joints[:, :2] * (joints[:, 2:] > 0.01), 1e-5)
    assert json.dumps(data["edges"]) == json.dumps(checkpoint["spec"]["edges"])

    call("skeleton", "-n", "small", "--data", "clips.pkl", "--total_iter", 1, "--work_dir", "run")
    label("v/aside/1.avi", "run/latest.pth", "--pose", "pose.pth")
    assert len(list(videos.read_video("out/actions.mp4"))) == 4
