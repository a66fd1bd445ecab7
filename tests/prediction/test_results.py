"""No work is lost: predictions are kept as they come, and nothing overwrites another's files."""

import itertools
import os
import signal
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest
import toy
from support import ROOT, call, python, read_json, refused, write_video

import common
from prediction import videos
from prediction.results import Predictions

STRIDED = [0, 2, 4, 6, 8]


@pytest.fixture
def pictures():
    """A trained run, and five pictures whose means are 0, 10, ... 40."""
    call("toy", "--work_dir", "run")
    for number in range(5):
        common.write_image(Path(f"in/{number}.png"), np.full((4, 4, 3), 10 * number, np.uint8))
    return ["--work_dir", "run", "--predict", "in"]


def means(path="run/predictions.json"):
    return [row["mean"] for row in read_json(Path(path))]


def test_a_typo_in_the_last_input_stops_before_any_work(pictures, capsys):
    assert "typo.png" in refused(capsys, "toy", *pictures, "typo.png")
    assert not Path("run/predictions").exists()


def test_an_unreadable_picture_is_named_and_the_others_are_kept(pictures, capsys):
    Path("in/2.png").write_bytes(b"")
    assert "2.png" in refused(capsys, "toy", *pictures)
    assert means() == [0, 10, 30, 40]


def test_a_signal_keeps_the_results_and_the_same_command_does_only_the_rest(pictures, monkeypatch):
    seen = []

    def mean_of(frame, real=toy.mean_of):
        seen.append(int(Path(frame.name).stem))
        if seen == [0, 1, 2]:
            signal.raise_signal(signal.SIGTERM)
        return real(frame)

    monkeypatch.setattr(toy, "mean_of", mean_of)
    with pytest.raises(SystemExit, match="143"):
        call("toy", *pictures)
    assert means() == [0, 10]

    Path("run/predictions.json").unlink()  # as kill -9 leaves it: no such file, and half a line
    with open("run/predictions.rank0.jsonl", "a") as file:
        file.write('[[2, 0], {"inp')
    call("toy", *pictures)
    assert seen == [0, 1, 2, 2, 3, 4] and means() == [0, 10, 20, 30, 40]
    assert not list(Path("run").glob("*.rank*"))


@pytest.mark.slow
def test_two_ranks_share_the_inputs_and_name_a_bad_one_once(pictures):
    Path("in/3.png").write_bytes(b"")
    for name in "ab":
        write_video(Path(f"in/{name}.avi"), grey_frames(3))
    output = python(ROOT / "tests/support/toy.py", *pictures, "--nprocs", 2, ok=False)
    assert output.count("error:") == 1 and "3.png" in output.splitlines()[-1]
    assert means() == pytest.approx([0, 10, 20, 40, 0, 20, 40, 0, 20, 40], abs=2)
    assert [len(list(videos.read_video(f"run/predictions/{name}.mp4"))) for name in "ab"] == [3, 3]


def grey_frames(count):
    return [np.full((30, 64, 3), 20 * number, np.uint8) for number in range(count)]


def noisy_frames(count):
    return list(np.random.default_rng(0).integers(0, 255, (count, 32, 32, 3), np.uint8))


def test_a_damaged_video_keeps_its_frames_and_fails(pictures, capsys):
    whole = write_video(Path("clip.avi"), noisy_frames(40)).read_bytes()
    call("toy", "--work_dir", "run", "--predict", "clip.avi")
    assert len(means()) == 40

    Path("clip.avi").write_bytes(whole[: len(whole) // 2])
    line = refused(capsys, "toy", "--work_dir", "run", "--predict", "clip.avi")
    assert 10 < len(means()) < 30 and "clip.avi" in line
    assert len(list(videos.read_video("run/predictions/clip.mp4"))) == len(means())


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9.avi"), "concat:a.avi"])
def test_a_video_may_have_any_name(name, pictures):
    write_video(Path("clip.avi"), noisy_frames(3)).rename(name)
    call("toy", "--work_dir", "run", "--predict", name)
    assert [row["input"] for row in read_json(Path("run/predictions.json"))] == [f"{name}#{i}" for i in range(3)]


def test_predictions_of_other_inputs_are_moved_aside_with_their_pictures(pictures):
    call("toy", *pictures)
    call("toy", *pictures)  # the same again replaces itself
    call("toy", "--work_dir", "run", "--predict", "in/4.png")
    assert means() == [40] and os.listdir("run/predictions") == ["4.png"]
    assert means("run/predictions.old1/predictions.json") == [0, 10, 20, 30, 40]
    assert len(os.listdir("run/predictions.old1/predictions")) == 5 and not Path("run/predictions.old2").exists()


def test_each_runs_best_predicts_into_its_own_locked_folder(pictures, monkeypatch, capsys):
    call("toy", "--work_dir", "second")
    for run in ("run", "second"):
        call("toy", "--checkpoint", f"{run}/best.pth", "--predict", "in")
    assert sorted(os.listdir("work_dirs")) == ["toy_run_best", "toy_second_best"]

    monkeypatch.setattr(common, "LOCK_SECONDS", 0)
    with common.locked(Path("run/.predictions.lock")):
        assert "in use" in refused(capsys, "toy", *pictures)


def test_a_test_of_other_data_or_weights_leaves_the_runs_own(pictures):
    call("toy", "--work_dir", "second")
    own = Path("run/test.json").read_bytes()
    call("toy", "--work_dir", "run", "--test", "--data", "in")
    call("toy", "--work_dir", "run", "--test", "--checkpoint", "second/best.pth")
    assert Path("run/test.json").read_bytes() == own
    assert sorted(read_json(path)["val"]["samples"] for path in Path("run").glob("test_*/test.json")) == [5, 16]


def test_in_a_folder_of_tests_an_earlier_one_is_moved_aside(pictures):
    for flags in ([], [], ["--data", "in"]):
        call("toy", "--work_dir", "scores", "--test", "--checkpoint", "run/best.pth", *flags)
    found = {str(path): read_json(path)["val"]["samples"] for path in Path("scores").rglob("test.json")}
    assert found == {"scores/test.json": 5, "scores/test.old1/test.json": 16}


@pytest.mark.parametrize("name", ["common.py", "toy.py", "config.json", "test.json", "metrics.jsonl", "preview.png"])
@pytest.mark.parametrize("flags", [[], ["--fresh"]])
def test_a_users_own_files_in_the_work_dir_are_never_overwritten(name, flags, capsys):
    common.write_file(Path("mine", name), b'{"mine": 1}')
    assert name in refused(capsys, "toy", "--work_dir", "mine", *flags)
    assert Path("mine", name).read_bytes() == b'{"mine": 1}'


def test_a_folder_with_other_files_takes_a_run_but_a_users_test_json_takes_no_test(capsys):
    common.write_file(Path("mine/notes.txt"), b"notes")
    call("toy", "--work_dir", "mine")
    assert Path("mine/notes.txt").read_bytes() == b"notes"

    common.write_json(Path("coco/test.json"), {"images": []})
    assert "test.json" in refused(capsys, "toy", "--test", "--checkpoint", "mine/best.pth", "--work_dir", "coco")
    assert read_json(Path("coco/test.json")) == {"images": []}


def test_a_preview_shows_each_picture_and_takes_any_caption():
    tiles = [(np.full((8, 8, 3), colour, np.uint8), os.fsdecode(b"caf\xe9")) for colour in ((255, 0, 0), (0, 0, 255))]
    sheet = common.contact_sheet(tiles, 2, 64)
    assert sheet[30, 30].tolist() == [255, 0, 0] and sheet[30, 100].tolist() == [0, 0, 255]
    assert (cv2.cvtColor(sheet[68:], cv2.COLOR_BGR2GRAY) < 128).any()  # the caption's ink


def test_a_videos_pictures_become_an_mp4_with_stride_and_max_side(pictures):
    write_video(Path("clip.avi"), grey_frames(9))
    call("toy", "--work_dir", "run", "--predict", "in", "clip.avi", "--stride", 2, "--max_side", 32)
    assert means()[5:] == pytest.approx([0, 40, 80, 120, 160], abs=3)

    rows = read_json(Path("run/predictions.json"))
    assert "time" not in rows[0] and [(row["frame"], row["time"]) for row in rows[5:]] == [(i, i / 10) for i in STRIDED]

    times, frames = zip(*videos.read_video("run/predictions/clip.mp4"), strict=True)
    assert [frame.mean() for frame in frames] == pytest.approx([0, 40, 80, 120, 160], abs=8)
    assert frames[0].shape == (16, 32, 3) and times == pytest.approx([i / 10 for i in STRIDED])


def test_results_that_land_in_the_input_folder_are_no_input(pictures):
    common.write_image(Path("in/predictions_todo/b.png"), np.full((4, 4, 3), 50, np.uint8))
    for _ in range(2):
        call("toy", "--checkpoint", "run/best.pth", "--work_dir", "in", "--predict", "in")
    assert means("in/predictions.json") == [0, 10, 20, 30, 40, 50] and not Path("in/predictions.old1").exists()


def test_inputs_where_the_results_go_are_refused_and_stay(pictures, capsys):
    call("toy", *pictures)
    assert "--work_dir" in refused(capsys, "toy", "--work_dir", "run", "--predict", "run/predictions")
    assert len(os.listdir("run/predictions")) == 5


def test_a_folders_videos_are_done_and_what_cannot_be_read_is_named(pictures, capsys):
    write_video(Path("in/clip.avi"), grey_frames(2))
    Path("in/IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    assert "IMG_1.HEIC" in refused(capsys, "toy", *pictures)
    assert len(means()) == 7


def test_a_text_file_is_no_video(pictures, capsys):
    Path("notes.txt").write_text("These photos were taken in May.\n" * 60)
    assert "notes.txt" in refused(capsys, "toy", *pictures, "notes.txt")
    assert len(means()) == 5


def test_inputs_of_one_name_keep_their_own_files(pictures):
    for name, grey in (("other/4.png", 200), ("other/4.bmp", 100)):
        common.write_image(Path(name), np.full((4, 4, 3), grey, np.uint8))
    call("toy", *pictures, "other")
    assert sorted(common.read_image(path).mean() for path in Path("run/predictions").glob("4*")) == [40, 100, 200]


# ---- stopping and going on


def stop_after(count, *flags):
    calls = itertools.count()

    def mean_of(frame, real=toy.mean_of):
        if next(calls) == count:
            signal.raise_signal(signal.SIGTERM)
        return real(frame)

    with mock.patch.object(toy, "mean_of", mean_of), pytest.raises(SystemExit, match="143"):
        call("toy", *flags)


def test_stopping_a_repeat_leaves_the_finished_result(pictures):
    call("toy", *pictures)
    whole = Path("run/predictions.json").read_bytes()
    stop_after(2, *pictures)
    assert Path("run/predictions.json").read_bytes() == whole


def test_a_video_that_was_stopped_is_shown_whole(pictures):
    flags = ["--work_dir", "run", "--predict", write_video(Path("clip.avi"), grey_frames(6))]
    stop_after(3, *flags)
    call("toy", *flags)
    assert os.listdir("run/predictions") == ["clip.mp4"]
    shown = [frame.mean() for _, frame in videos.read_video("run/predictions/clip.mp4")]
    assert shown == pytest.approx(range(0, 120, 20), abs=8)


def test_an_input_that_changed_but_kept_its_size_and_date_is_done_anew(pictures):
    flags = ["--work_dir", "run", "--predict", "a.bmp", "in"]
    for grey in (1, 2):
        common.write_image(Path("a.bmp"), np.full((4, 4, 3), grey, np.uint8))
        os.utime("a.bmp", (1e9, 1e9))
        stop_after(2, *flags)
    call("toy", *flags)
    assert means() == [2, 0, 10, 20, 30, 40]


def test_a_video_that_failed_for_a_while_shifts_no_other(pictures):
    names = [write_video(Path(name), grey_frames(count)) for name, count in (("a.avi", 2), ("b.avi", 4))]

    def read_video(path, real=videos.read_video):
        if path == "a.avi":
            raise OSError("the server does not answer")
        return real(path)

    with mock.patch.object(videos, "read_video", read_video):
        stop_after(3, "--work_dir", "run", "--predict", *names)
    call("toy", "--work_dir", "run", "--predict", *names)
    expected = ["a.avi#0", "a.avi#1", *(f"b.avi#{i}" for i in range(4))]
    assert [row["input"] for row in read_json(Path("run/predictions.json"))] == expected


@pytest.mark.parametrize("change", ["nothing", "side file", "flag", "weights"])
def test_a_resume_takes_up_only_results_of_the_same_origin(change, pictures, monkeypatch, capsys):
    def predict(run):
        with Predictions(run, side_files=["names.txt", None]) as out:
            for frame in out.frames():
                out.add(frame, {"mean": toy.mean_of(frame), "round": len(rounds)})

    monkeypatch.setattr(toy, "predict", predict)
    Path("names.txt").write_text("dog\ncat\n")
    rounds = []
    stop_after(2, *pictures)

    rounds.append(1)
    Path("names.txt").write_text("cat\ndog\n" if change == "side file" else "dog\ncat\n")
    if change == "weights":
        call("toy", "--work_dir", "second", "--lr", 0.01)
    flags = {"flag": ["--max_side", 99], "weights": ["--checkpoint", "second/best.pth"]}.get(change, [])
    call("toy", *pictures, *flags)
    expected = [0, 0, 1, 1, 1] if change == "nothing" else [1] * 5
    assert [row["round"] for row in read_json(Path("run/predictions.json"))] == expected


# ---- other inputs than single pictures


def test_pairs_never_span_two_sequences_or_an_unreadable_frame(pictures, monkeypatch, capsys):
    def predict(run):
        with Predictions(run) as out:
            for first, second in out.pairs(lambda path, following: following != "in/1.png"):
                out.add(first, {"input": [first.name, second.name]})

    monkeypatch.setattr(toy, "predict", predict)
    Path("in/3.png").write_bytes(b"")
    names = [write_video(Path(name), grey_frames(2)) for name in ("a.avi", "b.avi")]
    assert "3.png" in refused(capsys, "toy", *pictures, *names)
    expected = [["in/1.png", "in/2.png"], ["a.avi#0", "a.avi#1"], ["b.avi#0", "b.avi#1"]]
    assert [row["input"] for row in read_json(Path("run/predictions.json"))] == expected


def test_any_kind_of_input_and_a_bad_one_does_not_stop_the_next(pictures, monkeypatch, capsys):
    def read(path):
        for number, word in enumerate(common.read_lines(path)):
            if not word.isdigit():
                raise common.UserError(f"{path}: {word} is no number")
            yield f"{path}#{number}", int(word)

    def predict(run):
        with Predictions(run, run.args.predict) as out:
            for item, value in out.items(read):
                out.add(item, {"mean": value})

    monkeypatch.setattr(toy, "predict", predict)
    Path("a.txt").write_text("1\n??\n2\n")
    Path("b.txt").write_text("3\n4\n")
    assert "a.txt" in refused(capsys, "toy", "--work_dir", "run", "--predict", "a.txt", "b.txt")
    assert means() == [1, 3, 4]
