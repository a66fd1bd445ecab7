"""Kill runs of the four scripts with SIGKILL at random moments; each must end as an undisturbed one does.

python tests/soak.py --kills 100
"""

import argparse
import collections
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import support


def soak(task, flags, root, kills):
    rng, tally = random.Random(task), collections.Counter()
    command = [sys.executable, *support.script(task), *flags, "--total_iter", 60, "--eval_steps", 7, "--save_steps", 2]
    support.launch(*command, "--work_dir", root / task)
    for attempt in itertools.count():
        if tally["kills"] == kills:
            return tally
        folder, done = root / f"{task}{attempt}", False
        while not done:
            with support.started(*command, "--work_dir", folder, "--workers", rng.choice([0, 0, 1, 2])) as process:
                next((line for line in process.stdout if line.startswith("precision")), None)  # start-up is over
                try:
                    process.wait(rng.uniform(0, 1.2) if tally["kills"] < kills else None)
                    support.finish(process)
                    done = True
                except subprocess.TimeoutExpired:
                    os.kill(process.pid, 9)
                    support.finish(process, ok=False)
                    tally.update(["kills"] + ["of them in a save"] * any(folder.glob("*.partial")))
        support.assert_same_run(folder, root / task)
        tally["runs, all bit-identical"] += 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="in all, a quarter for each script")
    share, began = parser.parse_args().kills // 4, time.monotonic()
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(2) as pool:
        tiny = support.write_tiny_sets(Path(name))
        for task, tally in zip(
            tiny, pool.map(lambda task: soak(task, tiny[task], Path(name), share), tiny), strict=True
        ):
            print(f"{task}:", ", ".join(f"{count} {what}" for what, count in tally.items()))
    print(f"{time.monotonic() - began:.0f} s")
