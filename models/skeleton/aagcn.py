"""AAGCN (Shi, Zhang, Cheng and Lu, 2019): graphs that adapt to each clip, and attention on joints, frames and channels.

The state-dict names and the initialisation are PYSKL's. Each unit takes and gives (N M persons, C, V joints, T frames)
with the channels last in memory, so that a sum over joints is one matmul and needs no copy.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def side_by_side(convs: Sequence[Any], x: Tensor) -> Tensor:
    """Narrow 1x1 convolutions of one input, run as one for speed -> (N M, V, T, all their channels)."""
    weight = torch.cat([conv.weight for conv in convs])
    bias = torch.cat([conv.bias for conv in convs])
    return F.conv2d(x, weight, bias).permute(0, 2, 3, 1)


class TemporalConv(nn.Module):
    def __init__(self, c_in: int, c_out: int, kernel: int, stride: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(c_in, c_out, (kernel, 1), (stride, 1), (kernel // 2, 0))
        self.bn = nn.BatchNorm2d(c_out)

    def forward(self, x: Tensor) -> Tensor:
        conv: Any = self.conv  # its weight has PYSKL's axes, with time first
        return self.bn(F.conv2d(x, conv.weight.transpose(2, 3), conv.bias, conv.stride[::-1], conv.padding[::-1]))


class AdaptiveGraphConv(nn.Module):
    """For each subset, a learned graph plus the similarity of the joints in this clip. Three gates follow."""

    def __init__(self, c_in: int, c_out: int, A: Tensor) -> None:
        super().__init__()
        subsets, joints, _ = A.shape
        self.A = nn.Parameter(A.clone())
        self.alpha = nn.Parameter(torch.zeros(1))
        self.conv_d = nn.ModuleList(nn.Conv2d(c_in, c_out, 1) for _ in A)
        self.conv_a = nn.ModuleList(nn.Conv2d(c_in, c_out // 4, 1) for _ in A)
        self.conv_b = nn.ModuleList(nn.Conv2d(c_in, c_out // 4, 1) for _ in A)

        reach = (joints - 1) // 2
        self.conv_ta = nn.Conv1d(c_out, 1, 9, padding=4)
        self.conv_sa = nn.Conv1d(c_out, 1, 2 * reach + 1, padding=reach)
        self.fc1c = nn.Linear(c_out, c_out // 2)
        self.fc2c = nn.Linear(c_out // 2, c_out)

        self.down = nn.Sequential()
        if c_in != c_out:
            self.down.extend([nn.Conv2d(c_in, c_out, 1), nn.BatchNorm2d(c_out)])
        self.bn = nn.BatchNorm2d(c_out)

        initialise(self)
        for conv in self.conv_d:
            nn.init.normal_(conv.get_parameter("weight"), std=(2 / (c_in * c_out * subsets)) ** 0.5)
        nn.init.xavier_normal_(self.conv_sa.weight)
        nn.init.kaiming_normal_(self.fc1c.weight)
        nn.init.zeros_(self.conv_ta.weight)
        nn.init.zeros_(self.fc2c.weight)
        nn.init.constant_(self.bn.weight, 1e-6)  # the unit starts as its residual

    def forward(self, x: Tensor) -> Tensor:
        n, c, v, t = x.shape
        count = len(self.conv_d)
        embedded = side_by_side([*self.conv_a, *self.conv_b], x).chunk(2 * count, 3)

        subsets = []
        for k, conv_d in enumerate(self.conv_d):
            # graph[:, u, w] weighs what joint w receives from joint u.
            source, target = embedded[k].flatten(2), embedded[count + k].flatten(2)  # (N M, V, T C / 4)
            similarity = (source / source.shape[2]) @ target.transpose(1, 2)  # divided first: a sum overflows float16
            graph = self.A[k] + self.alpha * similarity.tanh()

            mixed = graph.transpose(1, 2) @ x.permute(0, 2, 3, 1).flatten(2)
            subsets.append(conv_d(mixed.view(n, v, t, c).permute(0, 3, 1, 2)))

        y = self.bn(sum(subsets[1:], subsets[0]))
        y += self.down(x)
        return self.attend(y.relu_())

    def attend(self, x: Tensor) -> Tensor:
        """Each gate sees the result of the one before. That needs only weighted means, so `x` is scaled at the end."""
        n, c, v, t = x.shape
        x = x.permute(0, 2, 3, 1)  # (N M, V, T, C)
        joints = 1 + self.conv_sa(x.mean(2).transpose(1, 2)).sigmoid()  # (N M, 1, V)

        by_frame = (joints / v @ x.flatten(2)).view(n, t, c)
        frames = 1 + self.conv_ta(by_frame.transpose(1, 2)).sigmoid()  # (N M, 1, T)

        overall = frames / t @ by_frame  # (N M, 1, C)
        channels = 1 + self.fc2c(self.fc1c(overall).relu()).sigmoid()

        gates = joints.view(n, v, 1, 1) * (frames.transpose(1, 2) * channels)[:, None]
        return (x * gates).permute(0, 3, 1, 2)


def initialise(unit: nn.Module) -> None:
    for module in unit.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out")
        if isinstance(bias := getattr(module, "bias", None), Tensor):
            nn.init.zeros_(bias)


class Block(nn.Module):
    def __init__(self, c_in: int, c_out: int, stride: int, A: Tensor, first: bool = False) -> None:
        super().__init__()
        self.gcn = AdaptiveGraphConv(c_in, c_out, A)
        self.tcn = TemporalConv(c_out, c_out, 9, stride)
        initialise(self.tcn)

        self.residual: nn.Module | None = None
        if not first:
            self.residual = nn.Identity() if (c_in, stride) == (c_out, 1) else TemporalConv(c_in, c_out, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = self.tcn(self.gcn(x))
        if self.residual is not None:
            y += self.residual(x)
        return y.relu_()


class AAGCN(nn.Module):
    """(N, M, T, V, C) -> (N, classes) logits. `A` is the skeleton's (subsets, V, V) graph."""

    def __init__(
        self,
        A: Tensor,
        num_classes: int = 60,
        in_channels: int = 3,
        num_person: int = 2,
        data_bn_type: str = "MVC",
        base_channels: int = 64,
        num_stages: int = 10,
        inflate_stages: Sequence[int] = (5, 8),
        down_stages: Sequence[int] = (5, 8),
        dropout: float = 0,
    ) -> None:
        super().__init__()
        blocks = nn.Sequential()
        if in_channels != base_channels:
            blocks.append(Block(in_channels, base_channels, 1, A, first=True))

        width = base_channels
        for stage in range(2, num_stages + 1):
            wider = 2 * width if stage in inflate_stages else width
            blocks.append(Block(width, wider, 2 if stage in down_stages else 1, A))
            width = wider

        slots = num_person if data_bn_type == "MVC" else 1
        data_bn = nn.BatchNorm1d(slots * A.shape[1] * in_channels)
        self.backbone: Any = nn.ModuleDict({"data_bn": data_bn, "gcn": blocks})
        self.backbone.register_buffer("A", A.clone())  # unused, but in PYSKL's checkpoints

        self.dropout = dropout
        linear = nn.Linear(width, num_classes)
        nn.init.normal_(linear.weight, std=0.01)
        nn.init.zeros_(linear.bias)
        self.cls_head: Any = nn.ModuleDict({"fc_cls": linear})

    def forward(self, clips: Tensor) -> Tensor:
        n, m, t, v, c = clips.shape
        data_bn = self.backbone.data_bn
        x = data_bn(clips.permute(0, 1, 3, 4, 2).contiguous().view(-1, data_bn.num_features, t))
        x = x.view(n * m, v, c, t).transpose(2, 3).contiguous()  # (N M, V, T, C): persons join the batch

        x = self.backbone.gcn(x.permute(0, 3, 1, 2)).mean((2, 3))  # over joints and frames
        x = x.view(n, m, -1).mean(1)  # over persons
        return self.cls_head.fc_cls(F.dropout(x, self.dropout, self.training))


build = AAGCN


def adapt(spec: dict[str, Any], edges: Any) -> dict[str, Any]:
    """Record that the model has statistics for each person's slot, so that a test keeps their number."""
    return spec | {"model": {"data_bn_type": "MVC"} | spec["model"]}
