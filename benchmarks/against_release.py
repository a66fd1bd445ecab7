"""Time whole commands of the first release and of this checkout in turns, on generated data. Linux only.

python benchmarks/against_release.py                        # everything
python benchmarks/against_release.py predict_cls start_up --rounds 5
"""

import argparse
import contextlib
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "benchmarks")]
import common

# isort: split
import numpy as np
import time_to_accuracy
import workloads

PREDICTIONS = {  # the script, the flags that give its model, and the input
    "predict_skeleton": ("skeleton", "-n pyskl --data ntu.pkl", "clips.pkl"),
    "predict_skeleton_small": ("skeleton", "-n small --data ntu.pkl", "many_clips.pkl"),
    "predict_flow": ("flow", "-n chairs --data pairs --crop_size 64 64 --iters 1", "short.mp4"),
    "predict_flow_small": ("flow", "-n small", "video.mp4"),
    "predict_cls": ("cls", "-n imagenet --data classes --im_size 224", "photos"),
    "predict_cls_small": ("cls", "-n small --data classes", "many_photos"),
    "predict_pose": ("pose", "-n coco --model res_18 --data people --input_res 512", "video.mp4"),
    "predict_pose_small": ("pose", "-n small --data people", "long.mp4"),
}

START_UP = """
import time, common, train_skeleton
args = train_skeleton.parse_args(["--data", "ntu120.pkl", "--device", "cpu", "--work_dir", "out"])
with common.Run(args):
    began = time.process_time()
    train_skeleton.load_data(args, None)
    print(time.process_time() - began)
"""


def write_inputs(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for name, count in {"ntu.pkl": 60, "clips.pkl": 24, "many_clips.pkl": 600}.items():
        workloads.write_clips(folder / name, rng, count, dims=3)
    workloads.write_data("flow_loader", folder)
    workloads.write_data("pose_loader", folder)

    photos = [workloads.photo(rng, 375, 500) for _ in range(10)]
    for name, count in {"classes/a": 5, "classes/b": 5, "photos": 600, "many_photos": 2000}.items():
        for number in range(count):
            common.write_image(folder / f"{name}/{number}.jpg", photos[number % 10])

    scene = workloads.photo(rng, 360, 1240)
    for name, count in {"short.mp4": 3, "video.mp4": 33, "long.mp4": 97}.items():
        common.write_video(folder / name, (scene[:, 2 * at : 2 * at + 640] for at in range(count)), 30)


def run(code: Path, folder: Path, *words: str) -> tuple[float, str]:
    """Python in `folder`, with `code` to import from. Returns its wall time and its output."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    env = os.environ | {"PYTHONPATH": str(code)}
    began = time.perf_counter()
    output = subprocess.check_output([sys.executable, *words], cwd=folder, env=env, text=True)
    return time.perf_counter() - began, output


def run_script(code: Path, folder: Path, task: str, flags: str) -> float:
    return run(code, folder, "-m", f"train_{task}", "--device", "cpu", "--work_dir", "out", *flags.split())[0]


def print_row(name: str, slow: list[float], fast: list[float]) -> None:
    ratios = [one / other for one, other in zip(slow, fast, strict=True)]
    times = f"{statistics.median(slow):6.1f} s against {statistics.median(fast):6.1f} s"
    print(f"{name:24} {times}  {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})", flush=True)


def time_prediction(name: str, codes: list[Path], folder: Path, rounds: int) -> None:
    """The weights are the release's after one step, so both sides read them."""
    task, flags, source = PREDICTIONS[name]
    run_script(codes[0], folder, task, f"{flags} --total_iter 1 --batch_size 2")
    shutil.copy(folder / "out/latest.pth", folder / "weights.pth")

    command = f"--checkpoint weights.pth --predict {source}"
    times = [run_script(code, folder, task, command) for _ in range(rounds) for code in codes]
    print_row(name, times[::2], times[1::2])


def time_start_up(codes: list[Path], folder: Path, rounds: int) -> None:
    """CPU seconds to read and pack as many clips as NTU 120 has."""
    workloads.write_clips(folder / "ntu120.pkl", np.random.default_rng(0), 114_000, dims=3)
    times = [float(run(code, folder, "-c", START_UP)[1].split()[-1]) for _ in range(rounds) for code in codes]
    print_row("start_up", times[::2], times[1::2])


@contextlib.contextmanager
def busy_jobs(count: int) -> Iterator[None]:
    with contextlib.ExitStack() as exits:
        for _ in range(count):
            job = exits.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            exits.callback(job.kill)
        yield


def time_steps(folder: Path, **env: str) -> float:
    """The wall time of steps 3 to 12 of the flow demo. The run is ended there, before its validation."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    flags = "--device cpu --work_dir out --total_iter 50".split()  # so short a run logs each step
    command = [sys.executable, str(ROOT / "train_flow.py"), *flags]
    with subprocess.Popen(command, cwd=folder, env=os.environ | env, stdout=subprocess.PIPE, text=True) as process:
        steps = (time.perf_counter() for line in process.stdout or () if line.startswith("step "))
        times = list(itertools.islice(steps, 12))
        process.kill()
    return times[11] - times[1]


def time_beside_busy_jobs(codes: list[Path], folder: Path, rounds: int) -> None:
    """Beside a busy job for each core, half the CPU should take twice the time. The release takes too long to time."""
    alone, beside, spinning = [], [], []
    for _ in range(rounds):
        alone.append(time_steps(folder))
        spinning.append(time_steps(folder, OMP_WAIT_POLICY="ACTIVE"))
        with busy_jobs(len(os.sched_getaffinity(0))):
            beside.append(time_steps(folder))
    print_row("busy against alone", beside, alone)
    print_row("alone against spinning", alone, spinning)


@common.command()
def main(argv: list[str] | None = None) -> None:
    others = {"start_up": time_start_up, "busy": time_beside_busy_jobs}
    names = [*PREDICTIONS, *others]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"any of: {' '.join(names)}")
    parser.add_argument("--rounds", type=common.COUNT, default=3, help="turns of each side (default: 3)")
    args = parser.parse_args(argv)
    if unknown := set(args.names) - set(names):
        raise common.UserError(f"{min(unknown)} is no benchmark; choose among {' '.join(names)}")

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        codes = [time_to_accuracy.unpack_release(folder / "release"), ROOT]
        write_inputs(folder)
        for name in args.names or names:
            if name in others:
                others[name](codes, folder, args.rounds)
            else:
                time_prediction(name, codes, folder, args.rounds)


if __name__ == "__main__":
    main()
