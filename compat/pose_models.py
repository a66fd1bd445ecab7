"""Checks for train_pose.py: of --network, and of whether a model file keeps the contract in docs/pose.md."""

from pathlib import Path
from typing import Any

import torch

from common import Record, UserError


def check_sizes(arch: str, sizes: Record) -> None:
    """What --network may set of a built-in model."""
    limits = {"head_conv": 4096} | ({"stages": 4, "width": 512, "up_width": 4096} if arch.startswith("res") else {})
    for name, size in sizes.items():
        if not (isinstance(size, int) and 1 <= size <= limits.get(name, 0)):
            raise UserError(f"--network: {arch} takes no {name} of {size}; it takes from 1 up to {limits}")


def build_checked(module: Any, keywords: Record, stride: int) -> torch.nn.Module:
    flag = f"--model {Path(module.__file__).stem}"
    try:
        model = module.build(**keywords)
    except (TypeError, ValueError) as error:
        if isinstance(error, TypeError) and "keyword argument" not in str(error):
            raise
        raise UserError(f"{flag}: {error}; check --network and --head_conv") from None

    side = getattr(module, "SIDE_MULTIPLE", 32)
    with torch.no_grad():
        output = model.eval()(torch.zeros(1, 3, side, side))
    maps = output if isinstance(output, dict) else output[-1]
    for name, channels in keywords["heads"].items():
        shape = (1, channels, side // stride, side // stride)
        if name not in list(maps) or maps[name].shape != shape:
            raise UserError(f"{flag} must give a dict whose {name} is {shape} for {side} px; see docs/pose.md")
    return model.train()
