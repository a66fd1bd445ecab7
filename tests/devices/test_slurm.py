"""Against a real one-node Slurm: make test-slurm."""

import os
import sys
import time
from pathlib import Path

import pytest
from support import ROOT, assert_same_run, launch, script, wait_for

ours = os.environ.get("PLAINVISION_TEST_SLURM")  # never submit to somebody's real cluster
pytestmark = [pytest.mark.slurm, pytest.mark.skipif(not ours, reason="needs the Slurm that `make test-slurm` starts")]


def test_srun_equals_nprocs(tiny, finished):
    launch("srun", "-n", 2, sys.executable, *script("cls"), *tiny["cls"], "--work_dir", "run")
    assert_same_run(Path("run"), finished("cls", "--nprocs", 2))


def test_sbatch_without_srun_is_one_process(tiny):
    command = " ".join([sys.executable, *script("skeleton"), *tiny["skeleton"]])
    launch("sbatch", "--wait", "-n", 2, "-o", "out", "--wrap", command)
    assert "1 process," in Path("out").read_text()


def test_the_documented_sbatch_file_requeues_and_resumes(tiny, finished):
    flags = ["--total_iter", 150, "--eval_steps", 50]
    command = [
        ROOT / "docs/train.sbatch",
        *script("skeleton"),
        *tiny["skeleton"],
        *flags,
        "--fresh",
        "--work_dir",
        "run",
    ]
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    job = launch("sbatch", "--parsable", "-o", "out", *command, env=path).strip()

    def state():
        return launch("squeue", "--noheader", "--format", "%T").strip()

    wait_for(Path("run/metrics.jsonl").exists)
    launch("scancel", "--signal=USR1", job)  # what the time limit sends
    wait_for(lambda: state() == "PENDING")
    time.sleep(2)  # Slurm kills a job that starts again in the second in which its credential was revoked
    launch("scontrol", "update", f"JobId={job}", "StartTime=now")  # skips a wait of two minutes
    wait_for(lambda: not state(), 240)
    assert "SIGUSR1: saved step" in (output := Path("out").read_text()) and "resuming from step" in output
    assert_same_run(Path("run"), finished("skeleton", *flags, "--nprocs", 2))
