"""Winograd's convolution, for training on a CPU: `with winograd.where_faster(run): output = model(...)`.

torch's CPU kernels multiply everything out, near the processor's peak, so only fewer products can be faster. A tile of
4x4 outputs needs 36 instead of 144 for a 3x3 kernel, and one of 4 outputs 8 instead of 20 for a 1x5 kernel. On a GPU
cuDNN makes that choice itself. The result is the same to rounding.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

TILE = {1: 1, 3: 4, 5: 4}  # outputs along an axis, by the kernel's length
POINTS = [0, 1, -1, 0.5, -2, 2, -0.5]  # close to 1 in size, which keeps rounding small
MIN_CHANNELS = 64  # with fewer, the transforms cost more than they save


def powers(count: int, degree: int) -> np.ndarray:
    """(count, degree): evaluates a polynomial at count - 1 points, and at infinity."""
    return np.vstack([np.vander(POINTS[: count - 1], degree, increasing=True), np.eye(degree)[-1]])


@functools.cache
def transforms(kernel: tuple[int, int]) -> list[Tensor]:
    """The matrices for a patch of the input, for the kernel, and from their product to a tile of the output."""
    axes = []
    for length in kernel:
        patch = TILE[length] + length - 1
        axes.append([np.linalg.inv(powers(patch, patch)).T, powers(patch, length), powers(patch, TILE[length]).T])
    return [torch.tensor(np.kron(down, across), dtype=torch.float32) for down, across in zip(*axes, strict=True)]


def convolve(x: Tensor, kernels: Tensor, kernel: tuple[int, int]) -> Tensor:
    """A convolution with stride 1 that keeps the size. `kernels` is (points, c_in, c_out): the weight, transformed."""
    n, c_in, height, width = x.shape
    kh, kw = kernel
    th, tw = TILE[kh], TILE[kw]
    of_patch, _, to_tile = transforms(kernel)

    # Gather the overlapping patches by index, whose backward is much faster than unfold's.
    margins = (0, 0, kw // 2, kw // 2 + -width % tw, kh // 2, kh // 2 + -height % th)
    pixels = F.pad(x.permute(0, 2, 3, 1), margins)
    index = torch.arange(pixels.shape[:3].numel()).view(pixels.shape[:3])
    index = index.unfold(1, th + kh - 1, th).unfold(2, tw + kw - 1, tw)  # (N, rows, columns, patch height, width)
    patches = pixels.reshape(-1, c_in).index_select(0, index.flatten()).view(-1, len(kernels), c_in)

    count = len(patches)
    patches = torch.bmm(of_patch.expand(count, -1, -1), patches)  # (tiles, points, c_in)
    products = torch.bmm(patches.transpose(0, 1), kernels)  # (points, tiles, c_out)
    tiles = torch.bmm(to_tile.expand(count, -1, -1), products.transpose(0, 1))

    rows, columns = index.shape[1:3]
    y = tiles.view(n, rows, columns, th, tw, -1).transpose(2, 3).reshape(n, rows * th, columns * tw, -1)
    return y[:, :height, :width].permute(0, 3, 1, 2)


class Convolutions(torch.overrides.TorchFunctionMode):
    """Within it, F.conv2d takes this way where that applies and pays. One is good for one forward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels: dict[Tensor, Tensor] = {}  # by weight, as iterations use the same ones again

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.conv2d if func is F.conv2d else func)(*args, **(kwargs or {}))

    def conv2d(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        c_out, c_in, kh, kw = weight.shape
        if np.max(stride) > 1:
            x = x.contiguous()  # our results are channels_last, where such a layer's backward is 3 times as slow

        is_plain = np.max(stride) == np.max(dilation) == groups == 1
        keeps_size = (padding, padding) == (kh // 2, kw // 2) or padding == (kh // 2, kw // 2)
        pays = (kh, kw) in ((3, 3), (1, 5), (5, 1)) and min(c_in, c_out) >= MIN_CHANNELS
        if not (is_plain and keeps_size and pays):
            return F.conv2d(x, weight, bias, stride, padding, dilation, groups)

        if weight not in self.kernels:
            _, of_kernel, _ = transforms((kh, kw))
            self.kernels[weight] = (of_kernel @ weight.permute(2, 3, 1, 0).reshape(kh * kw, -1)).view(-1, c_in, c_out)
        y = convolve(x, self.kernels[weight], (kh, kw))
        return y.clone() if bias is None else y + bias[:, None, None]


def where_faster(run: Any) -> Any:
    """Convolutions() in float32 on an AVX2 CPU, the one kind of device on which it has been measured."""
    is_avx2 = run.device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2"
    if is_avx2 and not torch.is_autocast_enabled("cpu") and not run.args.compile:
        return Convolutions()
    return contextlib.nullcontext()
