"""Every way of starting several processes, with real ones."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from support import (
    ROOT,
    TASKS,
    TORCHRUN,
    assert_same_run,
    call,
    finish,
    free_port,
    in_standard_layout,
    launch,
    load,
    python,
    read_json,
    script,
    started,
    write_flow_pairs,
)

pytestmark = pytest.mark.slow  # each process spends seconds on importing torch


@pytest.mark.parametrize("task", TASKS)
def test_torchrun_trains_a_script_copied_into_an_empty_folder(task, tiny):
    for name in ("common.py", f"train_{task}.py"):
        shutil.copy(ROOT / name, ".")
    flags = [*in_standard_layout(task, tiny), "--device", "cpu", "--work_dir", "run"]
    output = launch(*TORCHRUN, "--nproc_per_node", 2, f"train_{task}.py", *flags)
    assert output.count("2 processes over gloo") == 1 and "\r" not in output
    # one process scores these weights as the two did
    together = next(iter(read_json(Path("run/test.json")).values()))
    call(task, "--test", "--checkpoint", "run/latest.pth", "--work_dir", "run", "--test_batch_size", 2)
    assert next(iter(read_json(Path("run/test.json")).values())) == together


def run_all(*commands):
    if commands:
        with started(*commands[0]) as process:
            others = run_all(*commands[1:])
            return finish(process) + others
    return ""


def test_two_torchrun_agents_equal_nprocs(tiny, finished):
    meeting = ["--nnodes", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    run_all(
        *(
            [*TORCHRUN, *meeting, "--node_rank", n, *script("skeleton"), *tiny["skeleton"], "--work_dir", "run"]
            for n in (0, 1)
        )
    )
    assert_same_run(Path("run"), finished("skeleton", "--nprocs", 2))


@pytest.mark.parametrize("task", ["skeleton", "pose", "cls"])
def test_one_command_a_rank_gives_exactly_two_processes(task, tiny):
    Path("two.yaml").write_text(yaml.dump({"MODEL": {"TYPE": "regnet", "NUM_CLASSES": 3}, "REGNET": {"DEPTH": 2}}))
    flags = {  # ours, and those of the two Ascend ports
        "skeleton": "--ip 127.0.0.1 --world_size 2 --rank_id {}",
        "pose": "multi_pose --distributed_launch --world_size 2 --local_rank {} --device_list 0,1",
        "cls": "--cfg two.yaml --rank_id {0} --device_id {0} NUM_GPUS 2 DIST_BACKEND hccl DATA_LOADER.NUM_WORKERS 0",
    }[task]
    shared = [sys.executable, *script(task), *tiny[task], "--device", "cpu", "--port", free_port(), "--work_dir", "run"]
    output = run_all(*([*shared, *flags.format(rank).split()] for rank in (0, 1)))
    assert output.count("2 processes over gloo") == 1 and load("run/latest.pth")["step"] == 10


def test_eight_ranks_on_the_cpu_with_fewer_samples_than_ranks():
    write_flow_pairs(Path("pairs/train"), range(3))
    write_flow_pairs(Path("pairs/val"), range(3, 6))
    flags = ["-n", "demo", "--data", "pairs", "--total_iter", 2, "--work_dir", "run"]
    output = launch(*TORCHRUN, "--nproc_per_node", 8, *script("flow"), "--gpus", "0,1", "--device", "cpu", *flags)
    assert "8 processes" in output and output.count("--gpus is unused") == 1
    together = read_json(Path("run/test.json"))
    call("flow", *flags, "--test", "--checkpoint", "run/latest.pth")
    assert read_json(Path("run/test.json")) == together and together["own"]["samples"] == 3


def test_a_mistake_is_told_once_by_several_processes():
    output = python(*script("cls"), "--nprocs", 2, "--data", "absent", ok=False)
    assert output.count("error:") == 1 and "absent" in output and "Traceback" not in output


LATE_MESSAGE = """
import sys, time
import toy, common, torch

with common.Run(toy.parse_args(None)) as run:
    run.from_rank_0(lambda: None)
    if run.rank == 1:
        time.sleep(0.05)  # so gloo's thread in rank 0 finishes after its main thread, as on a busy machine
    torch.distributed.all_reduce(torch.ones(1), async_op=True)
    sys.exit(3)
"""


def test_ranks_that_stop_right_after_a_message_keep_their_exit_status():
    Path("late.py").write_text(LATE_MESSAGE)
    paths = {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests/support'}"}
    with started(sys.executable, "late.py", "--nprocs", 2, env=paths) as process:
        output = finish(process, ok=False)
    assert process.returncode == 3 and "terminate" not in output, output


@pytest.mark.parametrize("task", TASKS)
def test_workers_under_spawn_change_nothing(task, tiny, finished):
    flags = ["--eval_steps", 10]  # each loader starts its workers anew, which is slow under spawn
    python(
        *script(task, faulty=True),
        *tiny[task],
        *flags,
        "--workers",
        1,
        "--work_dir",
        "run",
        env={"START_METHOD": "spawn"},
    )
    assert_same_run(Path("run"), finished(task, *flags))


@pytest.mark.skipif(sys.platform == "win32" or sys.version_info < (3, 11), reason="needs a pseudo-terminal with a size")
def test_a_terminal_gets_a_bar(tiny):
    import pty
    import termios

    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 160))
    flags = [*tiny["skeleton"], "--total_iter", 4]
    with started(sys.executable, *script("skeleton"), *flags, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        while b"done:" not in shown:
            shown += os.read(ours, 4096)
        assert process.wait(60) == 0
    assert b"%|" in shown and b"samples/s" in shown and b"left" in shown and b"step 2/4" not in shown


def test_a_compiled_run_loads_without_compile(tiny):
    python(*script("cls"), *tiny["cls"], "--compile", "--total_iter", 2, "--work_dir", "run", timeout=600)
    call("cls", *tiny["cls"], "--total_iter", 3, "--work_dir", "run")
    assert load("run/latest.pth")["step"] == 3 and "stem.conv.weight" in load("run/previous.pth")["state_dict"]
