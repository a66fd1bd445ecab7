"""Remakes the stored runs with the first release's own code, read from git: python tests/release/make.py

Each TASK.zip holds generated data, a run folder that SIGTERM stopped halfway, and in `final.npz` a seeded sample of the
weights on which the release finishes that run. They show what users have on disk, so never remake them to pass a test.
"""

import io
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import torch

HERE = Path(__file__).resolve().parent
RELEASE = "5ec80e4"
HALFWAY = 5

SHARED = "--seed 1 --batch_size 4 --total_iter 10 --eval_steps 4 --test_batch_size 2 --amp off --device cpu"
COMMANDS = {
    "skeleton": "-n demo --data clips.pkl --clip_len 8 --warmup 2 --lr 0.02",
    "flow": "-n demo --data pairs --crop_size 32 32 --iters 2 --add_noise --lr 2e-4",
    "cls": "--cfg tiny.yaml --data photos --mixup 0.2 --ema_alpha 0.1 --ema_period 1 --precise_bn 8",
    "pose": "-n demo --data people --input_res 64 --head_conv 8 --rotate 20 --lr 2e-4",
}
DATA = {"skeleton": ["clips.pkl"], "flow": ["pairs"], "cls": ["photos", "tiny.yaml"], "pose": ["people"]}

WRITE_DATA = """
import sys
from pathlib import Path
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/tests"]
import support

support.save_pickle(Path("clips.pkl"), support.skeleton_data(19))
for split, numbers in {"train": range(12), "val": range(12, 15)}.items():
    support.write_flow_pairs(Path("pairs", split), numbers)
    support.write_class_folders(Path("photos", split), numbers)
    support.write_coco(Path("people"), split, numbers)
"""
TINY_YAML = """\
MODEL: {TYPE: anynet, NUM_CLASSES: 3}
ANYNET: {STEM_W: 8, BLOCK_TYPE: res_bottleneck_block, DEPTHS: [1, 1], WIDTHS: [16, 32], STRIDES: [1, 2],
         BOT_MULS: [1.0, 1.0], GROUP_WS: [8, 8], SE_ON: true}
OPTIM: {BASE_LR: 0.02, WARMUP_EPOCHS: 1}
TRAIN: {IM_SIZE: 24, LABEL_SMOOTHING: 0.1}
TEST: {IM_SIZE: 28}
DATA_LOADER: {NUM_WORKERS: 0}
"""


def flags_of(task, command=None):
    return f"{SHARED} {command or COMMANDS[task]} --work_dir run".split()


def check_out(folder):
    """The release's files, in `folder`."""
    git = ["git", "-c", f"safe.directory={HERE.parents[1]}", "-C", HERE.parents[1]]  # CI runs as another user
    archive = subprocess.check_output([*git, "archive", "--format=zip", RELEASE, "*.py", "docs/forking.md"])
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)
    return folder


def write_data(release, folder):
    subprocess.run([sys.executable, "-c", WRITE_DATA, release], cwd=folder, check=True)
    (folder / "tiny.yaml").write_text(TINY_YAML)


def sample_weights(path):
    """Up to 128 values of each weight and buffer in a checkpoint, those of an EMA too."""
    checkpoint = torch.load(path, weights_only=True)
    tensors = dict(checkpoint["state_dict"])
    for module, state in checkpoint["modules"].items():
        tensors |= {f"{module}/{name}": value for name, value in state.items()}

    # RandomState, because its stream is the same in every release of numpy
    places = {name: np.random.RandomState(0).permutation(value.numel())[:128] for name, value in tensors.items()}
    return {name: value.flatten().numpy()[places[name]] for name, value in tensors.items()}


def train_halfway(release, folder, task, flags):
    """Leave `folder`/run as SIGTERM does, and write `folder`/final.npz from a copy that the release finishes."""

    def train(fault):
        words = [sys.executable, os.path.relpath(release / "tests/faults.py", folder), task, *flags]
        env = os.environ | {"OMP_NUM_THREADS": "1", "FAULT": fault}
        return subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True)

    stopped = train(f"update:{HALFWAY}:SIGTERM")
    assert "the same command resumes" in stopped.stdout, stopped.stdout + stopped.stderr
    shutil.copytree(folder / "run", folder / "halfway")

    finished = train("nowhere:0:")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    np.savez_compressed(folder / "final.npz", **sample_weights(folder / "run/latest.pth"))

    shutil.rmtree(folder / "run")
    (folder / "halfway").rename(folder / "run")
    (folder / "struck").unlink()


def main():
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        release = check_out(top / "release")
        (folder := top / "work").mkdir()
        write_data(release, folder)

        for task in COMMANDS:
            train_halfway(release, folder, task, flags_of(task))

            # best.pth and previous.pth would triple the size
            kept = [*DATA[task], "final.npz", "run/latest.pth", "run/metrics.jsonl", "run/config.json", "run/train.log"]
            with zipfile.ZipFile(HERE / f"{task}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
                for path in (folder / name for name in kept):
                    for file in sorted(path.rglob("*.*")) if path.is_dir() else [path]:
                        archive.write(file, file.relative_to(folder))
            shutil.rmtree(folder / "run")


if __name__ == "__main__":
    main()
