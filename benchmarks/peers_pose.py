"""`train_pose.py -n small --pretrained` beside what needs no training: the labels of the most similar picture."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import common
import train_pose
from benchmarks import peers
from common import Record
from readers import keypoints

SETS = {"glue_tubes": ["--sigmas", "0.1"], "dlc_reaching": []}


def thumbnail(record: Record) -> np.ndarray:
    return cv2.resize(train_pose.read_picture(record), (32, 32), interpolation=cv2.INTER_AREA).astype(float)


def nearest_picture(flags: list[str]) -> Record:
    """A joint that this picture has no label for is put at its mean place."""
    train, sets, spec = train_pose.load_data(train_pose.parse_args(flags), None)
    thumbnails = np.stack(list(map(thumbnail, train.records)))
    known = keypoints.stacked(train.records, "joints")
    mean = known.mean(0, where=known[..., 2:] > 0)

    detections = []
    for record in sets["val"].records:
        nearest = train.records[np.square(thumbnails - thumbnail(record)).sum((1, 2, 3)).argmin()]
        joints = np.where(nearest["joints"][..., 2:] > 0, nearest["joints"], mean)
        joints[..., :2] *= np.divide(record["size"], nearest["size"])[::-1]
        columns = nearest["boxes"], np.ones(len(joints)), nearest["categories"], joints.reshape(len(joints), -1)
        detections.append(np.column_stack(columns))
    return train_pose.score(sets["val"].records, detections, spec)


def as_row(figures: Record, seconds: float) -> Record:
    return {"pixel error": figures["pixel_error"], "AP": figures["AP"], "CPU s": seconds}


def measure(data: Path, out: Path, seed: int) -> Iterator[Any]:
    for name, further in SETS.items():
        flags = [f"--data={data / name}", *further]
        began = time.process_time()
        figures = nearest_picture(flags)
        yield f"{name}: nearest picture", as_row(figures, time.process_time() - began)

        seconds = peers.train("pose", out / name, "-n", "small", "--pretrained", "--seed", seed, *flags)
        yield f"{name}: `small`", as_row(common.read_json(out / name / "test.json")["val"], seconds)
