"""--flip_test of train_pose.py."""

import functools

import torch
from torch import Tensor

from common import log

warn_once = functools.cache(log)


def average(maps: dict[str, Tensor], mirrored: dict[str, Tensor], order: list[int], stride: int) -> dict[str, Tensor]:
    """The mean of an image's maps and its mirror image's. The two sub-cell offsets stay the image's own."""
    if order == sorted(order):
        warn_once("warning: --flip_test swaps no joints, which is right only if none of them has a side")
    back = {name: value.flip(3) for name, value in mirrored.items()}
    back["hm_hp"] = back["hm_hp"][:, order]

    # Offsets start at a cell's first pixel, and that is its last one in the mirror.
    x, y = back["hps"].unflatten(1, (-1, 2))[:, order].unbind(2)
    back["hps"] = torch.stack([1 - 1 / stride - x, y], 2).flatten(1, 2)
    return maps | {name: (maps[name] + back[name]) / 2 for name in ("hm", "hm_hp", "wh", "hps")}
