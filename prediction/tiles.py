"""RAFT's correlation for frames so large that the whole volume does not fit in memory."""

import itertools
from typing import Any

import torch
from torch import Tensor

TILE = 24  # pixels of the 1/8 grid


def fits(volume_bytes: int, device: torch.device) -> bool:
    """Whether an accelerator has room for a volume, its coarser scales and the activations. A CPU's is not known."""
    if device.type == "cpu":
        return False
    if device.type == "mps":
        free = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    else:
        backend = torch.get_device_module(device.type)
        free = backend.mem_get_info(device)[0] + backend.memory_reserved(device) - backend.memory_allocated(device)
    return 1.75 * volume_bytes <= free


def look_up(correlation: Any, first: Tensor, scales: list[Tensor], radius: int, targets: Tensor) -> Tensor:
    """correlation(first, scales, radius)(targets), with each tile correlated to just the box that its windows cover."""
    n, _, height, width = first.shape
    found = first.new_zeros(n, height, width, len(scales), (2 * radius + 1) ** 2)

    for (i, second), top, left in itertools.product(enumerate(scales), range(0, height, TILE), range(0, width, TILE)):
        rows = slice(top, top + TILE)
        columns = slice(left, left + TILE)
        centres = targets[:, rows, columns] / 2**i

        low = (centres.amin((0, 1, 2)).floor() - radius).clamp(min=0)
        high = (centres.amax((0, 1, 2)) + radius + 2).clamp(min=0)
        x0, y0, x1, y1 = torch.cat([low, high]).int().tolist()  # this waits for the device
        box = second[:, :, y0:y1, x0:x1]
        if box.numel():
            matches = correlation(first[:, :, rows, columns], [box], radius)(centres - low)
            found[:, rows, columns, i] = matches.permute(0, 2, 3, 1)
    return found.flatten(3).permute(0, 3, 1, 2)
