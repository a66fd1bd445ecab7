"""What train_flow.py scores, it has not learnt."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from support import call, load, read_json, refused, write_flow_pairs

import train_flow as tf

SHORT = "-n small --total_iter 1 --batch_size 2 --crop_size 32 32 --iters 1 --eval_iters 1 --seed 0 --amp off".split()


def sides(*flags, checkpoint=None):
    """The first frames that are trained on, and those of each scored set."""
    train_set, val_sets, _ = tf.load_data(tf.parse_args([*SHORT, *map(str, flags)]), checkpoint)
    scored = {name: {pair[0] for _, pair in dataset.pairs} for name, dataset in val_sets.items()}
    return {pair[0] for _, pair in train_set.pairs}, scored


def samples(folder="run"):
    return {name: figures["samples"] for name, figures in read_json(Path(folder, "test.json")).items()}


def noise(*seed):
    return np.random.default_rng(seed).integers(0, 256, (32, 32, 3), np.uint8)


def write_pair(first, second, truth, frames):
    for path, frame in zip((first, second), frames, strict=True):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(path, frame)
    Path(truth).parent.mkdir(parents=True, exist_ok=True)
    cv2.writeOpticalFlow(truth, np.ones((32, 32, 2), np.float32))


def write_own(stem, *frames):
    write_pair(f"{stem}_img1.png", f"{stem}_img2.png", f"{stem}_flow.flo", frames)


def test_a_fifth_of_a_flat_folder_is_held_out():
    write_flow_pairs(Path("pairs"), range(10))
    train, scored = sides("--data", "pairs")
    assert (len(train), len(scored["own"]), len(train | scored["own"])) == (8, 2, 10)


@pytest.mark.parametrize("name", ["pairs/{scene}_{n:03d}", "pairs/{scene}/{n}"])
def test_a_sequence_stays_together_by_its_name_or_folder(name):
    for number, scene in enumerate("abcde"):
        for n in range(4):
            write_own(name.format(scene=scene, n=n), noise(number, n, 1), noise(number, n, 2))
    train, scored = sides("--data", "pairs")
    assert len(scored["own"]) == 4 and len({path[6] for path in scored["own"]}) == 1 and len(train) == 16


@pytest.mark.parametrize("length", [4, 20])
def test_no_frame_is_on_both_sides_where_only_the_frames_tell_the_sequences(length):
    for i in range(20):
        scene, n = divmod(i, length)
        write_own(f"pairs/{i:03d}", noise(scene, n), noise(scene, n + 1))
    train, scored = sides("--data", "pairs")

    def frames(paths):
        return {Path(path.replace("img1", f"img{k}")).read_bytes() for path in paths for k in (1, 2)}

    assert len(scored["own"]) == 4 and len(train) >= 15 and not frames(train) & frames(scored["own"])


def test_group_by_joins_pairs_or_is_refused(capsys):
    for i, name in enumerate("abcdefghijkl"):
        write_own(f"pairs/{name}_camera{i % 4}_{name}0", noise(i, 1), noise(i, 2))
    _, scored = sides("--data", "pairs", "--group_by", r"camera\d")
    assert len(scored["own"]) == 3 and len({path.split("_")[1] for path in scored["own"]}) == 1
    assert "--group_by" in refused(capsys, "flow", "-n", "small", "--group_by", "camera")


def test_a_pair_in_both_splits_is_not_trained_on():
    write_flow_pairs(Path("pairs/train"), range(4))
    write_flow_pairs(Path("pairs/val"), [3, 4])
    train, scored = sides("--data", "pairs")
    assert train == {f"pairs/train/{n}_img1.png" for n in range(3)} and len(scored["own"]) == 2


def test_a_lone_test_split_does_not_choose_the_best_weights():
    write_flow_pairs(Path("pairs/Training"), range(5))
    write_flow_pairs(Path("pairs/Testing"), [5, 6])
    call("flow", *SHORT, "--data", "pairs", "--work_dir", "run")
    assert list(samples().items()) == [("own", 1), ("own_test", 2)]
    assert load("run/best.pth")["score"] == -read_json(Path("run/test.json"))["own"]["epe"]


def test_a_benchmark_is_divided_by_scene_except_in_its_own_stage():
    for number, scene in enumerate("abcde"):
        for style in ("clean", "final"):
            frames = [f"Sintel/training/{style}/{scene}/frame_000{n}.png" for n in (1, 2)]
            images = [noise(number, n, len(style), ord(style[0])) for n in (1, 2)]
            write_pair(*frames, f"Sintel/training/flow/{scene}/frame_0001.flo", images)

    train, scored = sides("--data", "Sintel")
    held_out = {Path(path).parent.name for paths in scored.values() for path in paths}
    assert list(scored) == ["sintel_clean", "sintel_final"] and len(held_out) == 1
    assert len(train) == 8 and not held_out & {Path(path).parent.name for path in train}

    train, scored = sides("--data", "Sintel", "--stage", "sintel")
    assert len(train) == 10 and train == scored["sintel_clean"] | scored["sintel_final"]

    # A set that is trained on whole, as another validates, is still known to be learnt.
    write_flow_pairs(Path("mine"), range(5))
    call("flow", *SHORT, "--data", ".", "--mix", "own", "--validation", "sintel_final", "--work_dir", "run")
    assert samples() == {"sintel_final": 5} and load("run/latest.pth")["checksums"]["data"][0] == 5
    call("flow", "--test", "--work_dir", "run")
    assert samples() == {"sintel_clean": 5, "sintel_final": 5, "own_train": 5}
    write_flow_pairs(Path("mine"), [5])
    assert sides("--data", "mine", "--test", checkpoint=tf.read_checkpoint("run/best.pth"))[1] == {
        "own": {"mine/5_img1.png"}
    }


def test_a_test_scores_what_was_held_out_and_what_is_new_after_a_move():
    write_flow_pairs(Path("pairs"), range(10))
    _, scored = sides("--data", "pairs")
    call("flow", *SHORT, "--data", "pairs", "--work_dir", "run")

    write_flow_pairs(Path("moved"), [10])
    for path in Path("pairs").iterdir():
        shutil.copy(path, f"moved/7{path.name}")
    _, after = sides("--data", "moved", "--test", checkpoint=tf.read_checkpoint("run/best.pth"))
    assert after["own"] == {path.replace("pairs/", "moved/7") for path in scored["own"]} | {"moved/10_img1.png"}


def test_repeating_a_command_learns_added_pairs_and_keeps_the_old_run():
    write_flow_pairs(Path("pairs"), range(5))
    call("flow", *SHORT, "--data", "pairs", "--work_dir", "run")
    write_flow_pairs(Path("pairs"), range(5, 10))
    call("flow", *SHORT, "--data", "pairs", "--work_dir", "run")
    assert [load(f"{run}/latest.pth")["checksums"]["data"][0] for run in ("run.old1", "run")] == [4, 8]


def test_a_single_pair_is_scored_under_the_name_of_training_data():
    write_flow_pairs(Path("pairs"), [0])
    for flags in (SHORT, [*SHORT, "--total_iter", 2], ["--test"]):
        call("flow", *flags, "--data", "pairs", "--work_dir", "run")
        assert samples() == {"own_train": 1}


def test_a_run_that_recorded_no_split_goes_on_with_all_of_a_flat_folder(capsys):
    write_flow_pairs(Path("pairs"), range(5))
    write_flow_pairs(Path("pairs/val"), [5])
    call("flow", *SHORT, "--data", "pairs", "--work_dir", "run")
    shutil.move("pairs/val", "other")
    for path in Path("run").glob("*.pth"):
        torch.save({name: value for name, value in load(path).items() if name != "split"}, path)

    for steps in (2, 3):
        call("flow", *SHORT, "--data", "pairs", "--work_dir", "run", "--total_iter", steps)
        assert (
            samples() == {"own_train": 5} and load("run/latest.pth")["step"] == steps and not Path("run.old1").exists()
        )

    shutil.move("pairs", "moved")
    for data, expected in {"moved": {"own_train": 5}, "other": {"own": 1}}.items():
        call("flow", "--test", "--checkpoint", "run/latest.pth", "--data", data, "--work_dir", f"on_{data}")
        assert samples(f"on_{data}") == expected

    write_flow_pairs(Path("moved"), [6])
    test = ["--test", "--checkpoint", "run/latest.pth", "--work_dir", "on_more", "--data"]
    assert "val folder" in refused(capsys, "flow", *test, "moved")
    write_flow_pairs(Path("new/val"), range(6, 12))
    call("flow", *test, "new")
    assert samples("on_more") == {"own": 6}


def test_chairs_without_its_split_file_is_not_scored_on_what_a_run_learnt():
    for n in (1, 2, 3):
        stem = f"Chairs/data/0000{n}"
        write_pair(f"{stem}_img1.ppm", f"{stem}_img2.ppm", f"{stem}_flow.flo", [noise(n, 1), noise(n, 2)])
    call("flow", *SHORT, "--data", "Chairs", "--work_dir", "run")
    call("flow", "--test", "--work_dir", "run")
    assert samples() == {"chairs": 1} and load("run/latest.pth")["checksums"]["data"][0] == 2
