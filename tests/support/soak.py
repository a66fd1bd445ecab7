"""Kill runs of the four scripts with SIGKILL at random moments; each must end as an undisturbed one does.

python tests/support/soak.py --kills 100
"""

import argparse
import collections
import contextlib
import io
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # DDP warns at each start
sys.path[:0] = map(str, Path(__file__).resolve().parents[1:3])
import torch._dynamo  # noqa: F401  optimisers import it; done here, each forked run is spared seconds

import support

# The runs of several ranks have 150 steps, so a row of metrics.jsonl covers three, and most saves fall between rows.
SHORT = ["--total_iter", 14, "--save_steps", 1]
SPARSE = ["--total_iter", 150, "--eval_steps", 40, "--save_steps", 2]
RUNS = [(task, 1, SHORT) for task in support.TASKS] + [("cls", 2, SPARSE), ("cls", 3, SPARSE)]


def attempt(task, world, flags, seconds=None, victim=0):
    """Run `world` ranks, and kill one after `seconds`. True if they finished before."""
    meeting = ["--world_size", world, "--port", support.free_port(), "--rank_id"]
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=support.call, args=(task, *flags, *meeting, rank)) for rank in range(world)]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        for rank in ranks:
            rank.start()

    ranks[victim].join(seconds)
    ranks[victim].kill()
    ranks[victim].join()
    finished = ranks[victim].exitcode == 0
    assert finished or ranks[victim].exitcode == -9

    for rank in ranks:  # as a launcher does, if they have not noticed by themselves
        rank.join(None if finished else 1)
        rank.kill()
        rank.join()
    return finished


def soak(task, world, flags, root, kills):
    rng = random.Random(f"{task}{world}")
    tally = collections.Counter()
    whole = root / f"{task}{world}"
    began = time.monotonic()
    attempt(task, world, [*flags, "--work_dir", whole])
    duration = time.monotonic() - began

    while tally["kills"] < kills:
        folder = root / f"{task}{world}-{tally['runs, all bit-identical']}"
        command = [*flags, "--work_dir", folder, "--workers"]
        while tally["kills"] < kills:
            moment = rng.uniform(0, 0.6 * duration)
            if attempt(task, world, [*command, rng.randrange(3)], moment, rng.randrange(world)):
                break
            tally["kills"] += 1
            tally["of them in a save"] += any(folder.glob("*.partial"))

        assert attempt(task, world, [*command, 0])
        support.assert_same_run(folder, whole)
        tally["runs, all bit-identical"] += 1
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="in all, shared among the scripts and process counts")
    share = -(-parser.parse_args().kills // len(RUNS))
    with tempfile.TemporaryDirectory() as name:
        tiny = support.TinySets(Path(name))
        for task, world, length in RUNS:
            tally = soak(task, world, [*tiny[task], *length], Path(name), share)
            print(f"{task} on {world}:", ", ".join(f"{count} {what}" for what, count in tally.items()), flush=True)
