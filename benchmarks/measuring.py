"""What the peers_*.py benchmarks share: their flags, timing a script's command, and the table."""

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import common
from common import Args, Record, UserError


def parse_args(doc: str | None, argv: Sequence[str] | None) -> Args:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the real sets, laid out as the tests' TEST_DATA")
    parser.add_argument("--seeds", nargs="+", type=common.NATURAL, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("work_dirs/peers"), help="where finished runs are kept")
    return parser.parse_args(argv)


def run_script(task: str, folder: Path, *flags: object) -> float:
    """On one thread. Returns the CPU seconds of the whole command."""
    words = [sys.executable, common.HERE / f"train_{task}.py", "--device", "cpu", "--workers", 0, "--work_dir", folder]
    command = [str(word) for word in (*words, *flags)]

    before = os.times()
    if subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.DEVNULL).returncode:
        raise UserError(f"this command failed, for the reason above: {' '.join(command)}")
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def kept(folder: Path, measure: Callable[[Path], Record]) -> Record:
    """measure(folder), stored beside the folder, so that the same command goes on after a stop."""
    path = folder.with_name(folder.name + ".json")
    if not path.exists():
        common.write_json(path, measure(folder))
    return common.read_json(path)


def print_table(methods: dict[str, list[Record]]) -> None:
    """A row for each method, from its runs' {column: figure}: the mean, and each run's where there are several."""
    columns = list(dict.fromkeys(name for runs in methods.values() for name in runs[0]))
    print("| method | " + " | ".join(columns) + " |")
    print("|---" * (len(columns) + 1) + "|")
    for method, runs in methods.items():
        cells = []
        for column in columns:
            values = [run[column] for run in runs if column in run]
            cell = f"{statistics.mean(values):.3g}" if values else ""
            if len(values) > 1 and "CPU" not in column:
                cell += " (" + ", ".join(f"{value:.3g}" for value in values) + ")"
            cells.append(cell)
        print(f"| {method} | " + " | ".join(cells) + " |", flush=True)
