"""The CUDA path on two stand-in GPUs. The stand-in cannot be unloaded, so the checks in on_cuda/ get a pytest each."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, TORCHRUN, finish, free_port, launch, metrics, python, script, started, wait_for

STAND_IN = {"PYTHONPATH": str(ROOT / "tests/devices/standins/fake_cuda/site")}
REUSE_MEMORY = dict.fromkeys(["MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"], str(2**30))  # fewer page faults
pytestmark = pytest.mark.skipif(
    not (sys.platform == "linux" and re.fullmatch(r"2\.13\.\d+\+cpu", torch.__version__) and shutil.which("g++")),
    reason="the stand-in GPU needs Linux, g++ and the CPU build of torch 2.13",
)
slow = pytest.mark.slow


def check(name, *choice):
    options = ["-q", "--tb=short", "--show-capture=no", "--basetemp=checks", "-p", "no:cacheprovider", *choice]
    output = python(
        "-m", "pytest", ROOT / "tests/devices/on_cuda" / name, *options, env=STAND_IN | REUSE_MEMORY, timeout=1200
    )
    assert "skipped" not in output.splitlines()[-1]
    return output


@slow
@pytest.mark.parametrize("part", ["skeleton", "pose", "not skeleton and not pose"])
def test_every_model_in_every_precision(part):
    check("check_models.py", "-k", part)


@slow
def test_kernels_and_memory_at_full_size():
    check("check_budgets.py")


@slow
def test_the_checks_for_a_real_gpu_run_on_the_stand_in():
    assert len(re.findall(r"\d+ samples/s, [\d.]+ GiB", check("check_gpu.py", "-m", "not slow"))) == 4


@slow
def test_eight_ranks_on_two_gpus_have_the_losses_of_one_process(tiny, finished):
    flags = ["--batch_size", 8, "--total_iter", 3, "--amp", "off", "--lr", 1e-5, "--workers", 0]
    flags.append("--no_add_noise")  # each rank would draw its own
    command = [*TORCHRUN, "--nproc_per_node", 8, *script("flow"), "--gpus", "0,1", *tiny["flow"], *flags]
    output = launch(*command, "--work_dir", "run", env=STAND_IN | {"FAKE_CUDA_LOG": "gpus"}, timeout=600)

    assert "8 processes over gloo" in output  # NCCL would refuse them
    assert set(Path("gpus").read_text().splitlines()) == {f"{rank} {rank % 2}" for rank in range(8)}

    folders = Path("run"), finished("flow", *flags)
    found, expected = ([row["loss"] for row in metrics(folder) if "loss" in row] for folder in folders)
    assert len(found) == 3 and found == pytest.approx(expected, rel=0.005)


OUT_OF_MEMORY = """
import sys, torch
sys.path.insert(0, sys.argv[1])
import common, train_skeleton

def update(run, *args, real=common.Run.update, **terms):
    if run.step == 2:
        open("struck", "w").close()
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    return real(run, *args, **terms)

common.Run.update = update
train_skeleton.main(sys.argv[2:])
"""


@slow
def test_a_rank_that_waits_in_nccl_ends_when_its_peer_runs_out_of_memory(tiny):
    flags = [*tiny["skeleton"], "--world_size", 2, "--port", free_port(), "--workers", 0, "--work_dir", "run"]
    with (
        started(sys.executable, *script("skeleton"), *flags, "--rank_id", 0, env=STAND_IN) as survivor,
        started(sys.executable, "-c", OUT_OF_MEMORY, ROOT, *flags, "--rank_id", 1, env=STAND_IN) as failing,
    ):
        wait_for(Path("struck").exists)
        assert "--accum" in finish(failing, ok=False, timeout=60)
        output = finish(survivor, ok=False, timeout=60)
    assert "over nccl" in output and "error: another process" in output and "Traceback" not in output
