"""Real processes are killed at exact moments (see faults.py); the same command must then end bit for bit the same."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from support import (
    TORCHRUN,
    assert_same_run,
    call,
    finish,
    free_port,
    launch,
    load,
    python,
    refused,
    script,
    started,
    wait_for,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals")
slow = pytest.mark.slow


def interrupted(task, flags, fault, **env):
    return python(*script(task, faulty=True), *flags, "--work_dir", "run", env={"FAULT": fault} | env, ok=False)


@pytest.mark.parametrize(
    ("task", "fault", "flags"),
    [
        pytest.param("skeleton", "update:3", [], marks=slow),  # in mid-epoch
        pytest.param("skeleton", "update:5", [], marks=slow),  # on an epoch's boundary
        ("skeleton", "write:3", []),  # in the middle of a save
        pytest.param(
            "skeleton", "rename:2", [], marks=slow
        ),  # latest.pth has become previous.pth, and the new one is not in place
        pytest.param("skeleton", "rename:6", [], marks=slow),  # between best.pth and latest.pth
        pytest.param("skeleton", "validation:14", [], marks=slow),  # in the last test
        pytest.param("flow", "update:16", ["--accum", 2], marks=slow),  # in a later epoch, between micro-steps
        pytest.param("cls", "update:8", [], marks=slow),  # with EMA, mixup and precise batch norm
        pytest.param("pose", "update:8", [], marks=slow),
        pytest.param("flow", "update:8", ["--amp", "fp16"], marks=slow),  # with loss scaling
        pytest.param("cls", "update:8", ["--amp", "fp16"], marks=slow),
    ],
)
def test_kill_9_and_resume_with_other_workers(task, fault, flags, tiny, finished):
    command = [*tiny[task], *flags, "--save_steps", 1]
    interrupted(task, [*command, "--workers", 2], f"{fault}:SIGKILL")
    call(task, *command, "--work_dir", "run")
    assert_same_run(Path("run"), finished(task, *flags))


@slow
@pytest.mark.parametrize(("task", "ranks"), [("skeleton", 2), ("cls", 3), ("flow", 2), ("pose", 2)])
def test_kill_9_of_one_rank_among_several(task, ranks, tiny, finished):
    command = [*tiny[task], "--nprocs", ranks, "--save_steps", 3]
    interrupted(task, [*command, "--workers", 1], "update:8:SIGKILL:1")
    assert "resuming from step 6" in python(*script(task), *command, "--work_dir", "run")
    assert_same_run(Path("run"), finished(task, "--nprocs", ranks))


@pytest.mark.parametrize(
    ("task", "fault", "step"),
    [
        ("skeleton", "update:3:all-SIGINT", 3),
        pytest.param("flow", "update:6:all-SIGTERM", 6, marks=slow),
        pytest.param("cls", "validation:3:SIGUSR1", 4, marks=slow),
    ],
)
def test_a_signal_saves_and_exits(task, fault, step, tiny, finished):
    output = interrupted(task, [*tiny[task], "--workers", 2], fault)
    assert f"saved step {step}" in output and "Traceback" not in output and load("run/latest.pth")["step"] == step
    call(task, *tiny[task], "--work_dir", "run")
    assert_same_run(Path("run"), finished(task))


@slow
def test_ranks_agree_on_a_signal_in_a_validation_and_torchrun_restarts(tiny, finished):
    command = [
        *TORCHRUN,
        "--nproc_per_node",
        2,
        "--max-restarts",
        1,
        *script("skeleton", faulty=True),
        *tiny["skeleton"],
    ]
    output = launch(*command, "--fresh", "--work_dir", "run", env={"FAULT": "validation:1:SIGTERM:1"})
    assert "saved step 4" in output and "resuming from step 4" in output
    assert_same_run(Path("run"), finished("skeleton", "--nprocs", 2))


@slow
def test_ranks_agree_on_timed_saves_and_another_number_of_them_goes_on():
    flags = ["--seed", 0, "--eval_every", 0]
    interrupted("toy", [*flags, "--nprocs", 2], "update:4:SIGKILL:1", SAVE_SECONDS="0")
    assert load("run/latest.pth")["step"] in (2, 3)
    call("toy", *flags, "--work_dir", "run")
    call("toy", *flags, "--work_dir", "alone")
    # without batch norm, the same samples give the same weights on any number of processes
    torch.testing.assert_close(*(load(f"{run}/latest.pth")["state_dict"] for run in ("run", "alone")))


@slow
@pytest.mark.parametrize("what", ["SIGKILL", "SIGSTOP"])
def test_without_a_launcher_the_others_end_when_a_rank_dies_or_freezes(what, tiny):
    command = [sys.executable, *script("skeleton", faulty=True), *tiny["skeleton"], "--world_size", 2, "--workers", 1]
    command += ["--port", free_port()]
    with (
        started(*command, "--rank_id", 0) as survivor,
        started(*command, "--rank_id", 1, env={"FAULT": f"update:3:{what}"}),
    ):
        wait_for(Path("struck").exists)
        output = finish(survivor, ok=False, timeout=60)
    assert "error: another process" in output and "Traceback" not in output


@slow
def test_two_runs_cannot_share_a_folder_and_killing_the_launcher_frees_it(tiny, capsys):
    flags = [*tiny["skeleton"], "--total_iter", 10**5, "--work_dir", "run"]
    with started(sys.executable, *script("skeleton"), *flags, "--nprocs", 2) as process:
        wait_for(Path("run/latest.pth").exists)
        assert "in use" in refused(capsys, "skeleton", *flags, "--fresh")
        os.kill(process.pid, signal.SIGKILL)
        assert "saved step" in finish(process, ok=False, timeout=60)
    call("skeleton", *tiny["skeleton"], "--work_dir", "run", "--fresh")
    assert load("run/latest.pth")["step"] == 10


@slow
def test_running_out_of_shared_memory_names_workers(tiny):
    # a limit on file size holds for shared memory too
    limited = ["bash", "-c", 'ulimit -f 200 && exec "$@"', "-", sys.executable]
    output = launch(*limited, *script("pose"), *tiny["pose"], "--input_res", 256, "--workers", 1, ok=False)
    assert "--workers" in output.splitlines()[-1] and "Traceback" not in output
