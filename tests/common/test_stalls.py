"""A run that cannot go on says what it waits for, and can always be ended."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
import toy
from support import ROOT, call, finish, free_port, refused, started, wait_for

import common

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals")
TOY = [sys.executable, ROOT / "tests/support/toy.py"]


def read_until(process, words):
    output = ""
    while words not in output:
        line = process.stdout.readline()
        assert line, output
        output += line
    return output


@pytest.fixture
def dead_mount():
    """A data set whose one file never answers."""
    os.mkdir("mount")
    os.mkfifo("mount/0.bin")
    return ["--data", "mount"]


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "signum"), [(0, signal.SIGINT), (1, signal.SIGTERM)])
def test_a_stalled_read_is_named_and_a_second_signal_ends_the_run(workers, signum, dead_mount):
    with started(*TOY, *dead_mount, "--workers", workers, "--work_dir", "run") as process:
        wait_for(Path("run/metrics.jsonl").exists)
        process.send_signal(signum)
        assert "the samples of step 1 from mount" in read_until(process, "a second one ends the run")
        time.sleep(0.2)
        process.send_signal(signum)
        assert "stopped by a second signal" in finish(process, ok=False, timeout=60)  # the worker has gone too
        assert process.returncode == 128 + signum


def test_a_long_wait_is_reported_without_a_signal(monkeypatch, capsys):
    def slow(points, index, real=toy.Points.__getitem__):
        if not reports:
            wait_for(lambda: reports)
        return real(points, index)

    reports = []
    monkeypatch.setattr(common, "STALL_SECONDS", 0)
    monkeypatch.setattr(common, "warn", reports.append)
    monkeypatch.setattr(toy.Points, "__getitem__", slow)
    call("toy")
    assert reports[0].startswith("warning: waiting for the samples of step 1")


def test_a_killed_worker_ends_in_one_line(monkeypatch, capsys):
    monkeypatch.setattr(toy.Points, "__getitem__", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    assert "a loader worker was killed" in refused(capsys, "toy", "--workers", 1)


FORKSERVER = "import multiprocessing, sys, toy; multiprocessing.set_start_method('forkserver'); toy.main(sys.argv[1:])"


@pytest.mark.slow
def test_workers_of_a_fork_server_end_with_their_trainer():
    flags = ["--workers", 1, "--total_iter", 10**6, "--work_dir", "run"]
    with started(sys.executable, "-c", FORKSERVER, *flags, env={"PYTHONPATH": str(ROOT / "tests/support")}) as process:
        wait_for(Path("run/previous.pth").exists)
        process.kill()
        finish(process, ok=False, timeout=60)  # returns once no worker holds the pipe


@pytest.mark.slow
def test_a_rank_says_for_whom_it_waits_and_heeds_ctrl_c():
    port = free_port()
    with started(*TOY, "--world_size", 3, "--rank_id", 0, "--port", port) as process:
        read_until(process, f"rank 0 of 3 is waiting for the other 2 at 127.0.0.1:{port}")
        process.send_signal(signal.SIGINT)
        finish(process, ok=False, timeout=30)


@pytest.mark.slow
def test_a_test_ends_when_its_peer_dies(dead_mount):
    call("toy", "--work_dir", "run")
    command = [*TOY, "--work_dir", "run", "--test", *dead_mount, "--world_size", 2, "--port", free_port()]
    with (
        started(*command, "--rank_id", 0) as stalled,
        started(*command, "--rank_id", 1) as peer,
        open("mount/0.bin", "wb"),  # opens once rank 0 reads, and keeps it waiting
    ):
        peer.kill()
        assert "error: another process" in finish(stalled, ok=False, timeout=90)
