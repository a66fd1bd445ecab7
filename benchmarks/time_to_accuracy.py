"""Train `-n small` on each task's real set, with the first release and with this checkout, and compare CPU seconds.

python benchmarks/time_to_accuracy.py DATA                  # DATA is laid out as the tests' TEST_DATA
python benchmarks/time_to_accuracy.py DATA --tasks cls --seeds 0

Each run has one thread and no loader workers. Linux only.
Finished runs are kept in --out, so the same command goes on; after a change of the code, delete its *_today_*.json.
"""

import argparse
import io
import itertools
import os
import re
import shutil
import statistics
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
import common
from common import Record, UserError

RELEASE = "5ec80e4"
SIDES = ("release", "today")


class Task(NamedTuple):
    data: str
    metric: str
    flags: tuple[str, ...] = ()
    only_scored: bool = False  # too small to train on: the run generates its data, and so its curve is of that


TASKS = {
    "skeleton": Task("skeleton/jhmdb14/jhmdb14.pkl", "top1"),
    "flow": Task("flow/Middlebury", "epe", only_scored=True),
    "cls": Task("cls/cifar10_subset", "top1"),
    "pose": Task("pose/glue_tubes", "AP", ("--sigmas", "0.1", "--checkpoint", "hf:timm/resnet18.a1_in1k")),
}


def unpack_release(folder: Path) -> Path:
    if folder.exists():
        return folder
    git = subprocess.run(["git", "-C", ROOT, "archive", "--format=zip", RELEASE], capture_output=True)
    if git.returncode:
        raise UserError(f"{ROOT} lacks the commit {RELEASE}; run this from a whole clone of the repository")
    zipfile.ZipFile(io.BytesIO(git.stdout)).extractall(folder)
    return folder


def cpu_seconds(pid: int) -> float:
    """User and system time so far, from the start of Python. An ended process has it until it is waited for."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def follow(command: list[str], metric: str) -> Record:
    """Run a script. Returns the (CPU seconds, figure) of each score that it prints, and its whole time."""
    curve = []
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen([*command, "--device", "cpu", "--workers", "0"], stdout=subprocess.PIPE, env=env) as process:
        for line in io.TextIOWrapper(process.stdout):  # type: ignore[type-var]
            if found := re.match(rf"(step \d+|test) \w+:.* {metric} (\S+)", line):
                curve.append((cpu_seconds(process.pid), float(found[2])))
        seconds = cpu_seconds(process.pid)
    if process.returncode:
        raise UserError(f"this command failed, for the reason above: {' '.join(command)}")
    return {"curve": curve, "seconds": seconds}


def measure(script: Path, task: Task, data: Path, seed: int, folder: Path) -> Record:
    """One run from its start, and the figure of its final weights."""
    shutil.rmtree(folder, ignore_errors=True)  # a resumed run's time would be too short
    python = [sys.executable, str(script), "--work_dir", str(folder)]
    on_data = ["--data", str(data / task.data)]
    train = [*python, "-n", "small", "--seed", str(seed), *task.flags]

    result = scored = follow(train if task.only_scored else train + on_data, task.metric)
    if task.only_scored:
        scored = follow([*python, "--test", "--checkpoint", str(folder / "latest.pth"), *on_data], task.metric)
    return result | {"final": scored["curve"][-1][1]}


def read_results(out: Path, name: str, side: str) -> list[Record]:
    return [common.read_json(path) for path in sorted(out.glob(f"{name}_{side}_*.json"))]


def summarise(runs: list[Record]) -> tuple[str, float]:
    """Two cells of the table, and the mean time."""
    finals = [run["final"] for run in runs]
    seconds = statistics.mean(run["seconds"] for run in runs)
    each = ", ".join(f"{final:.3g}" for final in finals)
    return f"{statistics.mean(finals):.3g} ({each}) | {seconds:.0f}", seconds


def print_table(out: Path, names: list[str]) -> None:
    print("| task | release | its CPU seconds | today | its CPU seconds | share of the time |\n" + "|---" * 6 + "|")
    for name in names:
        (old, old_seconds), (new, new_seconds) = (summarise(read_results(out, name, side)) for side in SIDES)
        print(f"| {name}, {TASKS[name].metric} | {old} | {new} | {new_seconds / old_seconds:.2f} |")


def draw_curves(out: Path, names: list[str]) -> None:
    figure = common.require("matplotlib.figure", "the curves", "matplotlib").Figure((3 * len(names), 3), layout="tight")
    for place, name in enumerate(names, 1):
        label = TASKS[name].metric + (" on generated pairs" if TASKS[name].only_scored else "")
        axes = figure.add_subplot(1, len(names), place, title=name, xlabel="CPU seconds", ylabel=label)
        for side, colour in zip(SIDES, ("grey", "C0"), strict=True):
            for run in read_results(out, name, side):
                (line,) = axes.plot(*zip(*run["curve"], strict=True), color=colour, marker=".")
            line.set_label(side)
        axes.set_xlim(left=0)
        axes.legend(frameon=False)
    figure.savefig(out / "curves.png")
    print(f"the curves are in {out / 'curves.png'}")


@common.command()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the real sets")
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=common.NATURAL, default=[0, 1, 2])
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES, help="to give each its own core")
    parser.add_argument("--out", type=Path, default=Path("work_dirs/time_to_accuracy"))
    args = parser.parse_args(argv)
    for name in args.tasks:
        if not (args.data / TASKS[name].data).exists():
            raise UserError(f"{args.data / TASKS[name].data} does not exist; put it there, or leave {name} out")
    code = {"release": unpack_release(args.out / RELEASE), "today": ROOT}

    for name, seed, side in itertools.product(args.tasks, args.seeds, args.sides):  # the sides take turns
        folder = args.out / f"{name}_{side}_{seed}"
        if not folder.with_suffix(".json").exists():
            result = measure(code[side] / f"train_{name}.py", TASKS[name], args.data, seed, folder)
            common.write_json(folder.with_suffix(".json"), result)
            print(f"{folder.name}: {result['final']:.4g} in {result['seconds']:.0f} CPU seconds", flush=True)

    if names := [name for name in args.tasks if all(read_results(args.out, name, side) for side in SIDES)]:
        print_table(args.out, names)
        draw_curves(args.out, names)


if __name__ == "__main__":
    main()
