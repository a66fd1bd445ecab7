"""The units of CTR-GCN (Chen, Zhang, Yuan, Li, Deng and Hu, 2021), in which each channel refines the shared graph.

Recognizer(ctr=True) stacks them. They take and give (N M persons, C, T frames, V joints), and have PYSKL's names.
"""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NAMES = ()  # --model ctrgcn is a row of the script's MODELS


def pointwise(c_in: int, c_out: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(c_in, c_out, 1, (stride, 1)), nn.BatchNorm2d(c_out))


def temporal_conv(channels: int, stride: int, dilation: int) -> nn.Sequential:
    conv = nn.Conv2d(channels, channels, (5, 1), (stride, 1), (2 * dilation, 0), (dilation, 1))
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(channels)))


class ChannelTopology(nn.Module):
    """One subset of CTR-GCN's spatial unit: each channel refines the shared graph."""

    def __init__(self, c_in: int, c_out: int) -> None:
        super().__init__()
        reduced = 8 if c_in <= 16 else c_in // 8
        self.conv1 = nn.Conv2d(c_in, reduced, 1)
        self.conv2 = nn.Conv2d(c_in, reduced, 1)
        self.conv3 = nn.Conv2d(c_in, c_out, 1)
        self.conv4 = nn.Conv2d(reduced, c_out, 1)

    def forward(self, x: Tensor, mean: Tensor, A: Tensor, alpha: Tensor) -> Tensor:
        differences = self.conv1(mean).transpose(2, 3) - self.conv2(mean)  # (N M, reduced, V, V)
        graph = self.conv4(differences.tanh()) * alpha + A  # (N M, C, V, V)
        return self.conv3(x) @ graph


class CTRGraphConv(nn.Module):
    """The spatial unit of CTR-GCN."""

    def __init__(self, c_in: int, c_out: int, A: Tensor) -> None:
        super().__init__()
        self.A = nn.Parameter(A.clone())
        self.alpha = nn.Parameter(torch.zeros(1))
        self.convs = nn.ModuleList(ChannelTopology(c_in, c_out) for _ in A)
        self.down = pointwise(c_in, c_out) if c_in != c_out else nn.Identity()
        self.bn = nn.BatchNorm2d(c_out)
        nn.init.constant_(self.bn.weight, 1e-6)  # the unit starts as its residual

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean(2, keepdim=True)  # over time; it commutes with the 1x1 convolutions that follow
        y = sum(conv(x, mean, self.A[k], self.alpha) for k, conv in enumerate(self.convs))
        return F.relu(self.down(x) + self.bn(y))


class CTRTemporalConv(nn.Module):
    """The temporal unit of CTR-GCN: two dilated convolutions, a max-pool and a 1x1, side by side."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        width = channels // 4
        tails: list[list[nn.Module]] = [
            [temporal_conv(width, stride, dilation=1)],
            [temporal_conv(width, stride, dilation=2)],
            [nn.MaxPool2d((3, 1), (stride, 1), (1, 0)), nn.BatchNorm2d(width)],
        ]
        self.branches = nn.ModuleList(nn.Sequential(*pointwise(channels, width), nn.ReLU(), *tail) for tail in tails)
        self.branches.append(pointwise(channels, channels - 3 * width, stride))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(torch.cat([branch(x) for branch in self.branches], 1))


def units(c_in: int, c_out: int, stride: int, A: Tensor) -> dict[str, nn.Module]:
    both = {"gcn1": CTRGraphConv(c_in, c_out, A), "tcn1": CTRTemporalConv(c_out, stride)}
    for conv in nn.ModuleDict(both).modules():
        if isinstance(conv, nn.Conv2d) and conv.bias is not None:
            nn.init.kaiming_normal_(conv.weight, mode="fan_out")
            nn.init.zeros_(conv.bias)
    return both
