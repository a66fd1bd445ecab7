"""A form of train_flow.py's pyramid that OpenCV's dnn module loads quickly."""

from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor


def shifted(x: Tensor, offsets: Sequence[Any], step: int = 1) -> list[Tensor]:
    def move(x: Tensor, axis: int, by: int) -> Tensor:
        side = int(x.shape[axis])
        return x.index_select(axis, torch.from_numpy(np.clip(np.arange(side) + by, 0, side - 1))) if by else x

    columns = {right: move(x, 3, step * right) for right in dict(offsets)}
    return [move(columns[right], 2, step * down) for right, down in offsets]


def blend(options: list[Tensor], logits: Tensor) -> Tensor:
    return (torch.stack(options, 1) * logits.softmax(1)[:, :, None]).sum(1)


def fewer_nodes(script: Any) -> Any:
    """A context for exporting, in which the two above stand in for the script's. They are slower in torch, but halve
    the graph, and OpenCV loads it ten times as fast."""
    return mock.patch.multiple(script, create=True, shifted=shifted, blend=blend)
