"""How far train_pose.py's joints lie from the labelled ones, in pixels. Unlike AP, this needs no object sizes."""

from collections.abc import Iterable

import numpy as np

from common import Record


def distances_in(record: Record, found: np.ndarray) -> np.ndarray:
    """(objects, J), NaN where a joint has no label. `found` has x, y and confidence for each joint in a row."""
    joints = record["joints"][~record["ignored"], None]  # (objects, 1, J, 3)
    distances = np.hypot(found[:, 0::3] - joints[..., 0], found[:, 1::3] - joints[..., 1])
    seen = joints[..., 2] > 0

    # Pair them off, nearest first. An object that is left over is off by its box's diagonal.
    errors = np.hypot(*record["boxes"][~record["ignored"], 2:].T)[:, None] * seen[:, 0]
    costs = distances.mean(2, where=seen)  # (objects, detections)
    for _ in range(min(costs.shape)):
        k, d = np.unravel_index(costs.argmin(), costs.shape)
        errors[k] = distances[k, d]
        costs[k] = costs[:, d] = np.inf
    return np.where(seen[:, 0], errors, np.nan)


def figures(records: Iterable[Record], best: list[np.ndarray], names: list[str]) -> Record:
    """The mean, and that of each joint in `names`. For an image with N objects, `best` has its N best detections."""
    errors = np.concatenate(list(map(distances_in, records, best)))
    columns = {"pixel_error": errors} | {f"pixel_error_{name}": errors[:, joint] for joint, name in enumerate(names)}
    return {name: None if np.isnan(values).all() else float(np.nanmean(values)) for name, values in columns.items()}
