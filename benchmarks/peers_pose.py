"""`train_pose.py -n small --pretrained` beside what needs no training: the labels of the most similar training picture.

python benchmarks/peers_pose.py DATA
"""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common
import train_pose
from benchmarks import measuring
from common import Record

# isort: split
import cv2
import numpy as np

SETS = {"glue_tubes": ["--sigmas", "0.1"], "dlc_reaching": []}


def thumbnail(record: Record) -> np.ndarray:
    return cv2.resize(train_pose.read_picture(record), (32, 32), interpolation=cv2.INTER_AREA).astype(float)


def nearest_picture(flags: list[str]) -> Record:
    """A joint that this picture has no label for is put at its mean place."""
    start = time.process_time()
    train, sets, spec = train_pose.load_data(train_pose.parse_args(flags), None)
    thumbnails = np.stack([thumbnail(record) for record in train.records])
    known = train_pose.stacked(train.records, "joints")
    mean = known.mean(0, where=known[..., 2:] > 0)

    detections = []
    for record in sets["val"].records:
        nearest = train.records[np.square(thumbnails - thumbnail(record)).sum((1, 2, 3)).argmin()]
        joints = np.where(nearest["joints"][..., 2:] > 0, nearest["joints"], mean)
        joints[..., :2] *= np.divide(record["size"], nearest["size"])[::-1]
        columns = nearest["boxes"], np.ones(len(joints)), nearest["categories"], joints.reshape(len(joints), -1)
        detections.append(np.column_stack(columns))

    figures = train_pose.score(sets["val"].records, detections, spec)
    return {"pixel error": figures["pixel_error"], "AP": figures["AP"], "CPU s": time.process_time() - start}


def trained(folder: Path, flags: list[str], seed: int) -> Record:
    training = ["-n", "small", "--pretrained", "--fresh", "--seed", seed, *flags]
    return measuring.kept(folder, lambda _: {"CPU s": measuring.run_script("pose", folder, *training)})


def scored(weights: Path, folder: Path, *flags: object) -> Record:
    measuring.run_script("pose", folder, "--test", "--checkpoint", weights, *flags)
    figures = common.read_json(folder / "test.json")["val"]
    return {"pixel error": figures["pixel_error"], "AP": figures["AP"]}


@common.command()
def main(argv: Sequence[str] | None = None) -> None:
    args = measuring.parse_args(__doc__, argv)
    methods: dict[str, list[Record]] = {}
    for name, further in SETS.items():
        flags = ["--data", str(args.data.absolute() / "pose" / name), *further]
        methods[f"{name}: nearest training picture"] = [nearest_picture(flags)]
        for seed in args.seeds:
            run = args.out / f"pose_{name}_{seed}"
            seconds = trained(run, flags, seed)
            figures = scored(run / "latest.pth", run.with_name(f"{run.name}_scored"))
            methods.setdefault(f"{name}: `small`", []).append(figures | seconds)
    measuring.print_table(methods)


if __name__ == "__main__":
    main()
