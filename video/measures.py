"""How much a person moves, and how far they are from a pose of rest.

A model that has only seen actions names one for a person who stands still, and surely too. So two measures of the
training clips say when not to ask it: how much each class moves, and the pose of rest that all of them leave.
"""

import itertools

import numpy as np

from common import Record

# ---------------------------------------------------------------- of one person's (T, V, 3) joints


def placed(joints: np.ndarray) -> np.ma.MaskedArray:
    """(T, V, 2), with the unseen joints masked."""
    return np.ma.masked_array(joints[..., :2], (joints[..., 2:] <= 0).repeat(2, -1))


def sizes(joints: np.ndarray) -> np.ma.MaskedArray:
    """(T,): the longer side of the box around the joints."""
    points = placed(joints)
    return (points.max(1) - points.min(1)).max(1).clip(1)


def body_size(joints: np.ndarray) -> float:
    return float(np.ma.filled(np.ma.median(sizes(joints)), 1))


def movement(joints: np.ndarray) -> float:
    """How far the liveliest joint strays from its mean place, in body sizes."""
    spreads = np.sqrt(placed(joints).var(0).sum(1).filled(0))
    return float(spreads.max()) / body_size(joints)


def postures(joints: np.ndarray) -> np.ma.MaskedArray:
    """(T, V, 2): each frame's pose, whatever its place and size."""
    points = placed(joints)
    return (points - points.mean(1, keepdims=True)) / sizes(joints)[:, None, None]


def distances_from(pose: np.ndarray, joints: np.ndarray) -> np.ndarray:
    """(T,): how far the farthest joint is from its place in `pose`, in body sizes. NaN in an empty frame."""
    return np.sqrt(((postures(joints) - pose) ** 2).sum(2).max(1).filled(np.nan))


# ---------------------------------------------------------------- what the training clips tell, each (M, T, V, 3)


def least_movements(by_class: dict[str, list[np.ndarray]]) -> dict[str, float]:
    """For each class, half the movement that nine in ten of its clips reach. So a class may also be a still pose."""
    movements = {name: [max(map(movement, clip)) for clip in clips] for name, clips in by_class.items()}
    return {name: float(np.quantile(values, 0.1)) / 2 for name, values in movements.items()}


def find_rest(by_class: dict[str, list[np.ndarray]]) -> Record | None:
    """{"pose", "radius"}, if the clips begin and end within that radius of one pose, and each class goes far beyond."""
    clips = list(itertools.chain(*by_class.values()))
    if not clips or max(map(len, clips)) > 1:  # of a pair, one may rest while the other acts
        return None
    ends = np.concatenate([clip[0, clip[0].any((1, 2))][[0, -1]] for clip in clips])  # (2 x clips, V, 3)
    pose = np.ma.median(postures(ends), 0).filled(0)

    reaches = [[np.nanmax(distances_from(pose, clip[0])) for clip in own] for own in by_class.values()]
    radius = min(np.quantile(own, 0.1) for own in reaches) / 2
    if np.quantile(distances_from(pose, ends), 0.8) >= radius:
        return None
    return {"pose": pose.tolist(), "radius": float(radius)}
