"""Time our steps and loaders beside the peers that pip installs. Each contender has a process of its own.

python benchmarks/speed.py                          # everything, on the fastest device
python benchmarks/speed.py raft_step ap --device cpu --rounds 7
"""

import argparse
import contextlib
import importlib
import io
import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common
from benchmarks import workloads
from common import Record

# isort: split
import numpy as np
import torch


def peak_megabytes(device: str) -> float:
    if device in ("cuda", "npu"):
        return torch.get_device_module(device).max_memory_allocated() / 2**20
    status = Path("/proc/self/status")
    return int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) / 1024 if status.exists() else float("nan")


def serve(pipe: Any, workload: Callable[..., None], device: str) -> None:
    """Give the workload a turn for each message, and answer with what that took."""

    def turns() -> Iterator[None]:
        while pipe.recv():
            began = time.perf_counter()
            yield
            torch.get_device_module(device).synchronize()
            pipe.send((time.perf_counter() - began, peak_megabytes(device)))

    with contextlib.redirect_stdout(io.StringIO()):
        workload(device, turns())


def compare(title: str, contenders: Record, device: str, rounds: int) -> None:
    """The contenders take turns, so that all meet the same noise. A peer is named after its package."""

    def turn(pipe: Any) -> tuple[float, float]:
        pipe.send(True)
        return pipe.recv()

    context = multiprocessing.get_context("spawn")
    pipes = {}
    with contextlib.ExitStack() as exits:
        for name, workload in contenders.items():
            try:
                if name != "ours":
                    importlib.import_module(name)
            except ImportError as error:
                print(f"{title:20} {name:18} skipped: {error}")
                continue
            pipes[name], theirs = context.Pipe()
            process = context.Process(target=serve, args=(theirs, workload, device))
            process.start()
            exits.callback(process.kill)  # if another fails; it would wait for ever
            theirs.close()

        found = np.array([list(map(turn, pipes.values())) for _ in range(rounds + 1)])
        for pipe in pipes.values():
            pipe.send(False)
        exits.pop_all()

    seconds, megabytes = found[1:].T  # each (contenders, rounds); the first round is not counted
    for place, name in enumerate(pipes):
        line = f"{title:20} {name:18} {np.median(seconds[place]):7.3f} s {megabytes[place, -1]:6.0f} MB"
        if name != "ours":
            ratios = seconds[place] / seconds[0]
            line += f"  ours is {np.median(ratios):.2f}x as fast ({min(ratios):.2f} to {max(ratios):.2f})"
        print(line, flush=True)


@common.command()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"any of: {' '.join(workloads.ALL)}")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda", "npu", "mps"], default="auto")
    parser.add_argument("--rounds", type=common.COUNT, default=5, help="timed turns of each contender (default: 5)")
    args = parser.parse_args(argv)
    if unknown := set(args.names) - set(workloads.ALL):
        raise common.UserError(f"{min(unknown)} is no benchmark; choose among {' '.join(workloads.ALL)}")

    device = common.choose_device(args.device).type
    print(
        f"torch {torch.__version__} on {device}, {torch.get_num_threads()} threads, float32; median time, peak memory"
    )

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as exits:
        exits.callback(os.chdir, Path.cwd())
        os.chdir(folder)
        for name in args.names or workloads.ALL:
            contenders = dict(workloads.ALL[name])
            workloads.write_data(contenders.pop("data"))
            compare(name, contenders, device, args.rounds)


if __name__ == "__main__":
    main()
