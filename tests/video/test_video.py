"""video_to_clips.py and label_video.py, on videos of dots: a head, and a hand that goes up or aside."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from support import call, load, read_json

import common
import train_pose
from tools import label_video, tracking, video_to_clips

WAYS = {"up": (0, -40), "aside": (24, -12)}


def hand_at(name, share):
    """Its offset from the head. An action begins and ends at rest."""
    reach = np.clip(3 * np.sin(np.pi * share) - 1.5, 0, 1)
    return np.array([8, 28]) + reach * np.array(WAYS.get(name, (0, 0)))


def film(path, people, seconds, rate=10):
    """`people` are (x, [(start, name), ...]). An action takes 2 s."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    writer = cv2.VideoWriter("draft.avi", cv2.VideoWriter_fourcc(*"MJPG"), rate, (144, 96))
    for time in np.arange(round(seconds * rate)) / rate:
        image = np.zeros((96, 144, 3), np.uint8)
        for x, actions in people:
            start, name = next(((s, name) for s, name in actions if s <= time < s + 2), (time, None))
            hand = (x, 24) + hand_at(name, (time - start) / 2)
            cv2.circle(image, (x, 24), 3, (0, 255, 0), -1)
            cv2.circle(image, hand.round().astype(int).tolist(), 3, (0, 0, 255), -1)
        writer.write(image)
    writer.release()
    return Path(shutil.move("draft.avi", path))


class Dots:
    """A pose model for those videos. The third joint is a foot, below the head."""

    name = checksum = "dots"
    joints = 3
    edges = [[0, 1], [0, 2]]

    def __init__(self):
        self.calls = 0
        self.stop_at = None

    def __call__(self, image, previous, search):
        self.calls += 1
        if self.calls == self.stop_at:
            raise KeyboardInterrupt
        heads, hands = (cv2.connectedComponentsWithStats(np.uint8(image[..., c] > 128))[3][1:] for c in (1, 2))
        people = []
        for x, y in heads.tolist():
            hand = hands[np.abs(hands[:, 0] - x - 16).argmin()].tolist()
            age = 1 + max((person["age"] for person in previous), default=0)  # what a resume has to restore
            people.append({"bbox": [x, y, 30, 60], "keypoints": [x, y, 1, *hand, 1, x + 1, y + 60, 1], "age": age})
        return people


@pytest.fixture
def dots(monkeypatch):
    model = Dots()
    monkeypatch.setattr(tracking, "load_pose_model", lambda source: model)
    return model


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """The first two of the three commands."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("actions"))
        patch.setattr(tracking, "load_pose_model", lambda source: Dots())
        for name in WAYS:
            for number, split in enumerate(["train", "train", "train", "val"]):
                film(f"videos/{split}/{name}/{number}.avi", [(20 + 9 * number, [(0, name)])], 2)
        video_to_clips.main(["videos", "clips.pkl"])

        tiny = ["--backbone", '{"base_channels": 12, "num_stages": 1}', "--batch_size", 6, "--clip_len", 8]
        short = ["--total_iter", 40, "--warmup", 2, "--seed", 0, "--workers", 0, "--work_dir", "run"]
        call("skeleton", "-n", "small", "--data", "clips.pkl", *tiny, *short)
    return folder / "run/latest.pth"


def label(video, weights, *flags):
    label_video.main([str(word) for word in (video, "--checkpoint", weights, "--out", "out", *flags)])
    return read_json(Path("out/actions.json"))


def refused(capsys, function, *arguments):
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        function(*arguments)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("warning")]
    return line


# ---------------------------------------------------------------- video_to_clips.py


def test_folders_become_splits_and_classes_at_one_frame_rate(dots):
    film("v/Training/up/a.AVI", [(20, [(0, "up")])], 2)
    film("v/Training/aside é/day 1/a.avi", [(30, [(0, "aside")])], 2)
    film("v/valid/up/a.avi", [(20, [(0, "up")])], 2, rate=25)
    Path("v/Training/up/._a.avi").write_text("what macOS leaves")
    Path("v/notes.txt").write_text("no video")
    video_to_clips.main(["v", "clips.pkl"])

    data = common.read_pickle("clips.pkl")
    aside, up, faster = data["annotations"]
    assert data["split"] == {"train": [aside["frame_dir"], "Training/up/a.AVI"], "val": ["valid/up/a.avi"]}
    assert [data["names"][clip["label"]] for clip in data["annotations"]] == ["aside é", "up", "up"]
    assert data["edges"] == Dots.edges and data["from_videos"]["fps"] == 10 and up["img_shape"] == (96, 144)

    hands = [(20, 24) + hand_at("up", frame / 20) for frame in range(20)]
    np.testing.assert_allclose(up["keypoint"][0, :, 1], hands, atol=1)
    np.testing.assert_allclose(faster["keypoint"][0, :, 1], hands, atol=3)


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
    assert [clip["frame_dir"] for clip in common.read_pickle("clips.pkl")["annotations"]] == ["up/good.avi"]


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (["a.txt"], "holds no videos"),
        (["up/a.mp4", "b.mp4"], "b.mp4 has no class"),
        (["train/up/a.mp4", "train/b.mp4"], "b.mp4 has no class"),
        (["train/up/a.mp4", "val/Up/b.mp4"], "class Up has no videos to train on"),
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
    with min(Path("clips.pkl.poses").iterdir(), key=lambda path: path.stat().st_size).open("a") as file:
        file.write('{"frame": 7, "sha')
    video_to_clips.main(["v", "clips.pkl"])

    assert dots.calls == 41
    assert Path("clips.pkl").read_bytes() == Path("whole.pkl").read_bytes()
    for whole in Path("whole.pkl.poses").iterdir():
        lines = [[line for _, line in common.read_json_lines(p)] for p in (whole, Path("clips.pkl.poses", whole.name))]
        assert lines[0] == lines[1]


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
    frames = list(common.read_video("out/actions.mp4"))
    timeline = cv2.imread("out/timeline.png")
    assert len(frames) == 7 * rate and common.frame_rate("out/actions.mp4") == rate
    resting, acting = (frames[round(time * rate)][66:76, 10].mean(0) for time in (0.2, 2))
    bar = timeline[14, 100 + 1070 * 2 // 7]
    assert resting.min() > 80 and np.ptp(resting) < 20
    assert np.ptp(bar) > 100 and np.corrcoef(acting, bar)[0, 1] > 0.9
    assert np.ptp(timeline[14 + 34, 100 + 1070 * 3 // 7]) == 0  # the second row is at rest then


@pytest.mark.parametrize("people", [[], [(30, [])]])
def test_nobody_and_a_person_at_rest_get_no_segment(people, weights, dots):
    assert label(film("new.avi", people, 3), weights) == []
    assert Path("out/timeline.png").exists() and len(list(common.read_video("out/actions.mp4"))) == 30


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
    assert "would be overwritten" in refused(capsys, label, video, weights)
    assert "typo.mp4" in refused(capsys, label, "typo.mp4", weights)

    video = video.rename("new.avi")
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
    (found,) = train_pose.Predictor("pose.pth")(next(common.read_video("v/aside/1.avi")))
    joints = np.reshape(found["keypoints"], (7, 3))
    np.testing.assert_allclose(data["annotations"][0]["keypoint"][0, 0], joints[:, :2] * (joints[:, 2:] > 0.01), 1e-5)
    assert json.dumps(data["edges"]) == json.dumps(checkpoint["spec"]["edges"])

    call("skeleton", "-n", "small", "--data", "clips.pkl", "--total_iter", 1, "--work_dir", "run")
    label("v/aside/1.avi", "run/latest.pth", "--pose", "pose.pth")
    assert len(list(common.read_video("out/actions.mp4"))) == 4
