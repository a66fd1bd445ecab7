"""Train `-n small` on each task's real set, and print the final figure and the CPU seconds of each seed.

python benchmarks/time_to_accuracy.py DATA                  # DATA is laid out as the tests' TEST_DATA
python benchmarks/time_to_accuracy.py DATA --tasks cls --seeds 0

Each run has one thread and no loader workers. Finished runs are kept in --out, so the same command goes on.
"""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common
from common import Record, UserError

TASKS = {  # the set, the figure, and further flags
    "skeleton": ("skeleton/jhmdb14/jhmdb14.pkl", "top1", ""),
    "flow": ("flow/Middlebury", "epe", ""),
    "cls": ("cls/cifar10_subset", "top1", ""),
    "pose": ("pose/glue_tubes", "AP", "--sigmas 0.1 --checkpoint hf:timm/resnet18.a1_in1k"),
}


def run_script(task: str, folder: Path, *flags: object) -> float:
    """Returns the CPU seconds of the whole command."""
    words = [sys.executable, common.HERE / f"train_{task}.py", "--device", "cpu", "--workers", 0, "--work_dir", folder]
    command = [str(word) for word in (*words, *flags)]

    before = os.times()
    if subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.DEVNULL).returncode:
        raise UserError(f"this command failed, for the reason above: {' '.join(command)}")
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def measure(task: str, root: Path, seed: int, folder: Path) -> Record:
    """One run from its start, and the figure of its final weights."""
    data, metric, flags = TASKS[task]
    training = ["-n", "small", "--fresh", "--seed", seed, *flags.split()]
    if task == "flow":  # five pairs are too few to train on, so the run generates its own
        seconds = run_script(task, folder, *training)
        run_script(task, folder / "scored", "--test", "--checkpoint", folder / "latest.pth", "--data", root / data)
        folder /= "scored"
    else:
        seconds = run_script(task, folder, *training, "--data", root / data)

    *_, figures = common.read_json(folder / "test.json").values()
    return {"figure": figures[metric], "seconds": seconds}


@common.command()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the real sets")
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=common.NATURAL, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("work_dirs/time_to_accuracy"))
    args = parser.parse_args(argv)
    for task in args.tasks:
        if not (args.data / TASKS[task][0]).exists():
            raise UserError(f"{args.data / TASKS[task][0]} does not exist; put it there, or leave {task} out")

    for task in args.tasks:
        runs = []
        for seed in args.seeds:
            path = args.out / f"{task}_{seed}.json"
            if not path.exists():
                common.write_json(path, measure(task, args.data, seed, path.with_suffix("")))
            runs.append(common.read_json(path))

        figure, seconds = (statistics.mean(run[name] for run in runs) for name in ("figure", "seconds"))
        each = ", ".join(f"{run['figure']:.3g}" for run in runs)
        print(f"{task}: {TASKS[task][1]} {figure:.3g} ({each}) in {seconds:.0f} CPU seconds", flush=True)


if __name__ == "__main__":
    main()
