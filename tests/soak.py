"""Kill runs of the four scripts with SIGKILL at random moments; each must end as an undisturbed one does.

python tests/soak.py --kills 100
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
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import support
import torch._dynamo  # noqa: F401  optimisers import it; done here, each forked run is spared seconds


def attempt(task, flags, seconds=None):
    """Run in a process of its own, and kill that after `seconds`. True if it finished before."""
    with contextlib.redirect_stdout(io.StringIO()):
        process = multiprocessing.get_context("fork").Process(target=support.call, args=(task, *flags))
        process.start()
    process.join(seconds)
    process.kill()
    process.join()
    assert process.exitcode in (0, -9)
    return process.exitcode == 0


def soak(task, flags, root, kills):
    rng, tally, began = random.Random(task), collections.Counter(), time.monotonic()
    flags = [*flags, "--total_iter", 14, "--save_steps", 1, "--work_dir"]
    attempt(task, [*flags, root / task])
    duration = time.monotonic() - began
    while tally["kills"] < kills:
        folder = root / f"{task}{tally['kills']}-{rng.random()}"
        while not attempt(task, [*flags, folder, "--workers", rng.randrange(3)], rng.uniform(0, 0.6 * duration)):
            tally.update(["kills"] + ["of them in a save"] * any(folder.glob("*.partial")))
            if tally["kills"] == kills:
                attempt(task, [*flags, folder])
                break
        support.assert_same_run(folder, root / task)
        tally["runs, all bit-identical"] += 1
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="in all, a quarter for each script")
    share = parser.parse_args().kills // 4
    with tempfile.TemporaryDirectory() as name:
        for task, flags in support.write_tiny_sets(Path(name)).items():
            tally = soak(task, flags, Path(name), share)
            print(f"{task}:", ", ".join(f"{count} {what}" for what, count in tally.items()), flush=True)
