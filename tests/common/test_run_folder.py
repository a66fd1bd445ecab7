"""What a run writes, and what the same or another command then does with the folder."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT, TASKS, assert_same_run, call, load, metrics, read_json, refused, save_pickle, skeleton_data

import common

FIGURES = dict(skeleton="top1 top5 mean_class", flow="epe zero_epe fl_all px1 px3 px5", cls="top1 top5")
FIGURES["pose"] = "AP AP50 AP75 APm APl AR AR50 AR75 ARm ARl"


@pytest.fixture
def again(tiny, finished):
    """Flags that point at a copy of a finished skeleton run."""
    shutil.copytree(finished("skeleton"), "run")
    return [*tiny["skeleton"], "--work_dir", "run"]


def contents(folder, pattern="*"):
    return {path.name: path.read_bytes() for path in Path(folder).glob(pattern)}


@pytest.mark.parametrize("task", TASKS)
def test_a_run_leaves_its_files_and_a_test_repeats_its_figures(task, tiny, finished):
    run = Path(shutil.copytree(finished(task), "run"))
    assert read_json(run / "config.json")["seed"] == 1 and "parameters" in (run / "train.log").read_text()
    assert (run / f"train_{task}.py").read_bytes() == (ROOT / f"train_{task}.py").read_bytes()
    assert (run / "preview.png").exists()  # each task's tests look at what it shows
    assert [
        (load(run / f"{name}.pth")["format"], load(run / f"{name}.pth")["step"]) for name in ("previous", "latest")
    ] == [(1, 8), (1, 10)]
    assert [row["step"] for row in metrics(run) if row["split"] == "train"] == list(range(1, 11))
    name, figures = next(iter(read_json(run / "test.json").items()))
    assert set(figures) >= {"samples", "weights", "settings", *FIGURES[task].split()} and figures["samples"] == 7
    before = contents(run, "*.pth") | contents(run, "*.log") | contents(run, "config.json") | contents(run, "*.jsonl")
    # the checkpoint alone tells the data, the model and its preprocessing
    call(task, "--test", "--checkpoint", run / "latest.pth", "--work_dir", run, "--test_batch_size", 2)
    assert read_json(run / "test.json")[name] == figures
    call(task, *tiny[task], "--test", "--work_dir", run)
    assert read_json(run / "test.json")[name]["weights"] == "best.pth" and before.items() <= contents(run).items()


def test_best_holds_the_best_validation(finished):
    rows = [row for row in metrics(finished("flow")) if row["split"] == "own"]
    assert load(finished("flow") / "best.pth")["step"] == min(rows, key=lambda row: row["epe"])["step"]


def test_a_finished_run_says_so_and_goes_on_if_made_longer(again, capsys):
    before = contents("run")
    call("skeleton", *again)
    assert "finished" in capsys.readouterr().out and contents("run") == before
    call("skeleton", *again, "--total_iter", 12)
    output = capsys.readouterr().out
    assert "resuming from step 10" in output and "moves the learning rate" in output


@pytest.mark.parametrize(
    ("change", "named"), [(["--lr", 0.5], "--lr 0.1"), (["--seed", 2], "--seed 1"), (["--total_iter", 5], "10 steps")]
)
def test_other_settings_are_refused_until_fresh(change, named, again, capsys):
    before = contents("run")
    line = refused(capsys, "skeleton", *again, *change)
    assert named in line and "--fresh" in line and contents("run") == before
    call("skeleton", *again, *change, "--fresh")
    assert contents("run.old1") == before and contents("run") != before


def test_a_restart_by_the_launcher_ignores_fresh(again, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    call("skeleton", *again, "--fresh")
    assert "finished" in capsys.readouterr().out


def test_data_may_move_but_a_change_is_noticed(again, capsys):
    call("skeleton", *again, "--data", save_pickle(Path("moved.pkl"), skeleton_data()), "--total_iter", 11)
    assert "changed" not in capsys.readouterr().out
    assert "--data moved.pkl" in refused(
        capsys, "skeleton", *again, "--data", save_pickle(Path("other.pkl"), skeleton_data(30))
    )
    call("skeleton", *again, "--data", save_pickle(Path("moved.pkl"), skeleton_data(30)), "--total_iter", 12)
    assert [load(f"{run}/latest.pth")["step"] for run in ("run.old1", "run")] == [11, 12]


def test_a_folder_with_foreign_checkpoints_is_refused(tiny, capsys):
    os.mkdir("run")
    torch.save({"state_dict": {"a": torch.ones(1)}}, "run/latest.pth")
    assert "--fresh" in refused(capsys, "skeleton", *tiny["skeleton"], "--work_dir", "run")


def test_resume_needs_a_run_and_takes_its_settings(tiny, finished, capsys):
    assert "latest.pth" in refused(capsys, "skeleton", *tiny["skeleton"], "--resume")
    source = finished("skeleton", "--keep_every", 1) / "epoch_1.pth"
    call("skeleton", "--resume", "--checkpoint", source, "--work_dir", "run", "--eval_steps", 4)
    assert "resuming from step 4" in capsys.readouterr().out
    torch.testing.assert_close(
        *(load(Path(run, "latest.pth"))["state_dict"] for run in ("run", source.parent)), rtol=0, atol=0
    )


def test_a_damaged_latest_falls_back_to_previous(again, finished, capsys):
    content = bytearray(Path("run/latest.pth").read_bytes())
    content[len(content) // 2] ^= 1
    Path("run/latest.pth").write_bytes(content)
    call("skeleton", *again)
    assert "latest.pth is damaged" in (output := capsys.readouterr().out) and "resuming from step 8" in output
    assert_same_run(Path("run"), finished("skeleton"))
    assert load("run/previous.pth")["step"] == 8


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_leaves_the_last_checkpoint_whole(again, capsys):
    before = contents("run", "[lp]*.pth")
    os.symlink("/dev/full", "run/latest.pth.partial")
    assert os.strerror(errno.ENOSPC) in refused(capsys, "skeleton", *again, "--total_iter", 11)
    assert contents("run", "[lp]*.pth*") == before


def test_a_loss_that_is_not_finite_stops_the_run_and_is_not_saved(tiny, capsys):
    line = refused(capsys, "flow", *tiny["flow"], "--lr", 1e30, "--save_steps", 1, "--work_dir", "run")
    assert "not saved" in line and "--lr" in line
    assert all(
        value.isfinite().all() for path in Path("run").glob("*.pth") for value in load(path)["state_dict"].values()
    )


def test_running_out_of_memory_names_the_flag_and_a_bug_keeps_its_traceback(tiny, monkeypatch, capsys):
    monkeypatch.setattr(common.Run, "update", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert "--accum" in refused(capsys, "skeleton", *tiny["skeleton"])
    monkeypatch.setattr(common.Run, "update", lambda *_: torch.ones(2) + torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        call("skeleton", *tiny["skeleton"])


def test_a_drawn_seed_is_reused_and_a_resume_loads_no_skipped_sample(tiny, monkeypatch):
    flags = [word for word in tiny["skeleton"] if word not in ("--seed", "1")]
    call("skeleton", *flags, "--work_dir", "run")
    seed, positions, real = load("run/latest.pth")["settings"]["seed"], [], common.seed_everything
    monkeypatch.setattr(common, "seed_everything", lambda *position: (positions.append(position), real(*position)))
    call("skeleton", *flags, "--work_dir", "run", "--total_iter", 11)
    assert [position[:2] for position in positions if len(position) == 3] == [(seed, 2)] * 6


@pytest.mark.parametrize("task", TASKS)
def test_a_set_smaller_than_one_batch_trains(task, tiny):
    flags = [word for word in tiny[task] if word not in ("--total_iter", "10")]
    call(task, *flags, "--batch_size", 64, "--epochs", 2, "--work_dir", "run")
    assert load("run/latest.pth")["step"] == 2


def test_a_typed_batch_must_divide_and_a_recipes_is_rounded_up(tiny, capsys):
    assert "--batch_size 6" in refused(capsys, "skeleton", *tiny["skeleton"], "--accum", 4)
    call("skeleton", "-n", "demo", *tiny["skeleton"][-4:], "--total_iter", 1, "--accum", 3)
    assert "rounded up to 33" in capsys.readouterr().out and os.path.exists("work_dirs/skeleton_demo_clips/best.pth")


def test_testing_other_weights_leaves_the_default_runs_figures_alone(tiny, finished):
    data = tiny["skeleton"][-4:]
    call("skeleton", *data, "--total_iter", 1, "--batch_size", 4)
    (own,) = Path("work_dirs").iterdir()
    before = contents(own)
    call("skeleton", *data, "--test", "--checkpoint", shutil.copy(finished("skeleton") / "best.pth", "other.pth"))
    assert contents(own) == before and os.path.exists("work_dirs/skeleton_other_clips/test.json")
    call("skeleton", *data, "--test", "--checkpoint", own.resolve() / "best.pth")
    assert [figures["weights"][-8:] for figures in read_json(own / "test.json").values()] == ["best.pth"]


@pytest.mark.parametrize(("task", "data"), list(itertools.product(TASKS, ["absent", "empty", "notes.txt"])))
def test_bad_data_ends_in_one_line_that_names_it(task, data, capsys):
    os.mkdir("empty")
    Path("notes.txt").write_text("not data")
    assert data in refused(capsys, task, "--data", data)


def test_tensorboard_profile_and_deterministic(tiny, finished, capsys):
    call("skeleton", *tiny["skeleton"], "--tensorboard", "--profile", "--deterministic", "--work_dir", "run")
    assert "aten::" in capsys.readouterr().out and read_json(Path("run/trace.json"))["traceEvents"]
    assert b"val/top1" in b"".join(contents("run/tensorboard").values())
    assert_same_run(Path("run"), finished("skeleton"))


def test_errors_of_torch_are_told_apart_and_keep_what_they_know():
    held = "CUDA out of memory. Tried to allocate 2 GiB. Process 77 has 70 GiB memory in use. If reserved but ..."
    line = common.explain(torch.OutOfMemoryError(held))
    assert "--accum" in line and "Process 77 has 70 GiB" in line
    assert common.explain(RuntimeError("out of resource: shared memory, Required: 131072")) is None  # Triton's
