"""No work is lost: predictions are kept as they come, and nothing overwrites another's files."""

import os
import signal
import threading
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import toy
from support import ROOT, call, python, read_json, refused, write_video

import common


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
        seen.append(frame.index)
        if seen == [0, 1, 2]:
            signal.raise_signal(signal.SIGTERM)
        return real(frame)

    monkeypatch.setattr(toy, "mean_of", mean_of)
    with pytest.raises(SystemExit, match="143"):
        call("toy", *pictures)
    assert means() == [0, 10]

    Path("run/predictions.json").unlink()  # as kill -9 leaves it: no such file, and half a line
    with open("run/predictions.rank0.jsonl", "a") as file:
        file.write('{"index": 2, "ro')
    call("toy", *pictures)
    assert seen == [0, 1, 2, 2, 3, 4] and means() == [0, 10, 20, 30, 40]
    assert not list(Path("run").glob("*.rank*"))


@pytest.mark.slow
def test_two_ranks_share_the_inputs_and_name_a_bad_one_once(pictures):
    Path("in/3.png").write_bytes(b"")
    output = python(ROOT / "tests/toy.py", *pictures, "--nprocs", 2, ok=False)
    assert output.count("error:") == 1 and "3.png" in output.splitlines()[-1] and means() == [0, 10, 20, 40]


def noisy_frames(count):
    return list(np.random.default_rng(0).integers(0, 255, (count, 32, 32, 3), np.uint8))


def test_a_damaged_video_keeps_its_frames_and_fails(pictures, capsys):
    whole = write_video(Path("clip.avi"), noisy_frames(40)).read_bytes()
    call("toy", "--work_dir", "run", "--predict", "clip.avi")
    assert len(means()) == 40

    Path("clip.avi").write_bytes(whole[: len(whole) // 2])
    line = refused(capsys, "toy", "--work_dir", "run", "--predict", "clip.avi")
    assert 10 < len(means()) < 30 and f"only {len(means())} of 40 frames" in line


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9.avi"), "concat:a.avi"])
def test_a_video_may_have_any_name(name, pictures):
    write_video(Path("clip.avi"), noisy_frames(3)).rename(name)
    call("toy", "--work_dir", "run", "--predict", name)
    assert [row["input"] for row in read_json(Path("run/predictions.json"))] == [f"{name}#{i}" for i in range(3)]


def test_predictions_of_other_inputs_are_moved_aside_with_their_pictures(pictures):
    call("toy", *pictures)
    call("toy", *pictures)  # the same again replaces itself
    call("toy", "--work_dir", "run", "--predict", "in/4.png")
    assert means() == [40] and os.listdir("run/predictions") == ["0_4.png"]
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
    write_video(Path("clip.avi"), [np.full((30, 64, 3), 20 * number, np.uint8) for number in range(9)])
    call("toy", "--work_dir", "run", "--predict", "in", "clip.avi", "--stride", 2, "--max_side", 32)
    assert means()[5:] == pytest.approx([0, 40, 80, 120, 160], abs=3)

    (path,) = Path("run/predictions").glob("*.mp4")
    frames = list(common.read_video(str(path)))
    assert [frame.mean() for frame in frames] == pytest.approx([0, 40, 80, 120, 160], abs=8)
    assert frames[0].shape == (16, 32, 3) and common.frame_rate(str(path)) == 5


def test_results_that_land_in_the_input_folder_are_no_input(pictures):
    for _ in range(2):
        call("toy", "--checkpoint", "run/best.pth", "--work_dir", "in", "--predict", "in")
    assert means("in/predictions.json") == [0, 10, 20, 30, 40] and not Path("in/predictions.old1").exists()


# ---- threads


def test_threads_work_together_keep_the_order_and_read_only_so_far_ahead():
    both = threading.Barrier(2, timeout=60)
    taken = []

    def numbers():
        for number in range(100):
            taken.append(number)
            yield number

    def square(number):
        if number < 2:
            both.wait()
        return number**2

    squares = common.in_threads(square, numbers(), 2)
    assert next(squares) == 0 and taken == [0, 1, 2]
    assert list(squares) == [number**2 for number in range(1, 100)]


@pytest.mark.parametrize(("batches", "each"), [(0, 4), (1, 4), (5, 2)])
def test_a_cpu_halves_its_threads_only_for_several_batches(batches, each):
    torch.set_num_threads(4)
    try:
        with common.Predictions(Path("out"), [], 0, {}, common.Ranks(torch.device("cpu"))) as out:
            found = list(out.answers(lambda batch: (-batch, torch.get_num_threads()), range(batches)))
        assert found == [(batch, (-batch, each)) for batch in range(batches)]
        assert torch.get_num_threads() == 4
    finally:
        torch.set_num_threads(1)
