"""DG-STGCN (Duan, Wang, Chen and Lin, 2022): graph convolutions whose graphs are learned, and differ for each clip.

The state-dict names and the initialisation are PYSKL's. Each unit takes and gives (N M persons, C, T frames, V joints),
with the channels last in memory.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def pointwise(c_in: int, c_out: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(c_in, c_out, 1), nn.BatchNorm2d(c_out))


def side_by_side(convs: Sequence[Any], x: Tensor) -> Tensor:
    """Narrow 1x1 convolutions of one input, run as one for speed -> (N M, T, V, all their channels)."""
    weight = torch.cat([conv.weight for conv in convs])
    bias = torch.cat([conv.bias for conv in convs])
    return F.conv2d(x, weight, bias).permute(0, 2, 3, 1)


def transposed(x: Tensor) -> Tensor:
    """(N M, a, b) -> (N M, b, a), copied."""
    x = x.flatten(1).view(x.shape)  # no work here, but its backward pass puts the gradient into the layout of x
    return x.transpose(1, 2).contiguous()


def temporal_conv(c_in: int, c_out: int, kernel: int, stride: int, dilation: int = 1, bn: bool = True) -> nn.Module:
    conv = nn.Conv2d(c_in, c_out, (kernel, 1), (stride, 1), (dilation * (kernel // 2), 0), (dilation, 1))
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(c_out) if bn else nn.Identity()))


class DynamicGraphConv(nn.Module):
    """K groups of channels, each with its own graph: a learned one, plus two terms that depend on the clip."""

    def __init__(self, c_in: int, c_out: int, A: Tensor, ratio: float) -> None:
        super().__init__()
        groups = len(A)
        inner = groups * max(1, int(ratio * c_out))
        self.A = nn.Parameter(A.clone())
        self.alpha = nn.Parameter(torch.zeros(groups))  # PYSKL stores K of each, and uses the first
        self.beta = nn.Parameter(torch.zeros(groups))

        self.pre = nn.Sequential(*pointwise(c_in, inner), nn.ReLU(inplace=True))
        self.post = nn.Conv2d(inner, c_out, 1)
        self.conv1 = nn.Conv2d(c_in, inner, 1)
        self.conv2 = nn.Conv2d(c_in, inner, 1)
        self.down = pointwise(c_in, c_out) if c_in != c_out else nn.Identity()
        self.bn = nn.BatchNorm2d(c_out)

    def forward(self, x: Tensor) -> Tensor:
        n, _, t, v = x.shape
        mean = x.mean(2, keepdim=True)  # over time
        source = self.conv1(mean).contiguous().view(n, len(self.A), -1, v)  # (N M, K, C / K, V)
        target = self.conv2(mean).contiguous().view(n, len(self.A), -1, v)

        # graph[..., u, w] weighs what joint w receives from joint u.
        by_channel = (source[..., :, None] - target[..., None, :]).tanh_()  # (N M, K, C / K, V, V)
        by_group = (source.transpose(2, 3) @ target).softmax(2)  # (N M, K, V, V)
        graph = torch.addcmul((self.A + self.beta[0] * by_group)[:, :, None], by_channel, self.alpha[0])

        # Each channel has its own graph, so for this one product the channels come first in memory.
        y = transposed(self.pre(x).permute(0, 2, 3, 1).flatten(1, 2)).view(n, -1, t, v)
        y = transposed((y @ graph.flatten(1, 2)).flatten(2)).view(n, t, v, -1)
        y = self.bn(self.post(y.permute(0, 3, 1, 2)))
        y += self.down(x)
        return y.relu_()


class DynamicTemporalConv(nn.Module):
    """ST-GCN++'s six branches, run on the joints and on their mean, which is then mixed back into each joint."""

    def __init__(self, channels: int, stride: int, joints: int) -> None:
        super().__init__()
        self.add_coeff = nn.Parameter(torch.zeros(joints))

        width = channels // 6
        widths = [channels - 5 * width] + [width] * 3  # the first branch takes the remainder
        self.branches = nn.ModuleList()
        for dilation, own in enumerate(widths, 1):
            conv = temporal_conv(own, own, 3, stride, dilation, bn=False)
            self.branches.append(nn.Sequential(*pointwise(channels, own), nn.ReLU(inplace=True), conv))
        pool = nn.MaxPool2d((3, 1), (stride, 1), (1, 0))
        self.branches.append(nn.Sequential(*pointwise(channels, width), nn.ReLU(inplace=True), pool))
        self.branches.append(nn.Conv2d(channels, width, 1, (stride, 1)))

        self.transform = nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(True), nn.Conv2d(channels, channels, 1))
        self.bn = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        v = x.shape[3]
        branches: Any = self.branches
        *branches, last = branches
        convs = [branch[0] for branch in branches] + [last]
        y = side_by_side(convs, x)
        y = torch.cat([y, y.mean(2, keepdim=True)], 2)  # the whole body, as one more joint; a 1x1 commutes with that
        *parts, direct = y.split([conv.out_channels for conv in convs], 3)

        outputs = []
        for (_, bn, relu, tail), part in zip(branches, parts, strict=True):
            outputs.append(tail(relu(bn(part.contiguous().permute(0, 3, 1, 2)))).permute(0, 2, 3, 1))
        joints, body = torch.cat([*outputs, direct[:, :: last.stride[0]]], 3).split([v, 1], 2)

        y = torch.addcmul(joints, body, self.add_coeff[:v, None].to(body.dtype))
        return self.bn(self.transform(y.permute(0, 3, 1, 2)))


class Block(nn.ModuleDict):
    """All blocks but the first have dropout, and a residual."""

    def forward(self: Any, x: Tensor) -> Tensor:
        y = self.tcn(self.gcn(x))
        if "residual" in self:
            y = self.dropout(y)
            y += self.residual(x)
        return y.relu_()


class DGSTGCN(nn.Module):
    """(N, M, T, V, C) -> (N, classes) logits. Of the skeleton's graph `A` it uses only the number of joints."""

    def __init__(
        self,
        A: Tensor,
        num_classes: int = 60,
        in_channels: int = 3,
        num_person: int = 2,
        data_bn_type: str = "VC",
        base_channels: int = 64,
        ch_ratio: float = 2,
        num_stages: int = 10,
        inflate_stages: Sequence[int] = (5, 8),
        down_stages: Sequence[int] = (5, 8),
        gcn_ratio: float = 0.125,
        num_filter: int = 8,
        init_off: float = 0.04,
        init_std: float = 0.02,
        tcn_num_joints: int = 25,
        tcn_dropout: float = 0,
        dropout: float = 0,
    ) -> None:
        super().__init__()
        joints = A.shape[-1]
        graphs = torch.randn(num_filter, joints, joints) * init_std + init_off  # every block starts from this one draw

        def block(c_in: int, c_out: int, stride: int, **others: nn.Module) -> Block:
            gcn = DynamicGraphConv(c_in, c_out, graphs, gcn_ratio)
            tcn = DynamicTemporalConv(c_out, stride, max(joints, tcn_num_joints))  # PYSKL keeps 25 for fewer joints
            return Block(dict(gcn=gcn, tcn=tcn, **others))

        blocks = nn.Sequential()
        if in_channels != base_channels:
            blocks.append(block(in_channels, base_channels, 1))

        c_out = base_channels
        for stage in range(2, num_stages + 1):
            inflations = sum(earlier in inflate_stages for earlier in range(2, stage + 1))
            c_in, c_out = c_out, int(base_channels * ch_ratio**inflations + 1e-4)
            stride = 2 if stage in down_stages else 1
            residual = nn.Identity() if (c_in, stride) == (c_out, 1) else temporal_conv(c_in, c_out, 1, stride)
            blocks.append(block(c_in, c_out, stride, residual=residual, dropout=nn.Dropout(tcn_dropout)))

        slots = num_person if data_bn_type == "MVC" else 1
        self.backbone: Any = nn.ModuleDict({"data_bn": nn.BatchNorm1d(slots * joints * in_channels), "gcn": blocks})

        self.dropout = dropout
        linear = nn.Linear(c_out, num_classes)
        nn.init.normal_(linear.weight, std=0.01)
        nn.init.zeros_(linear.bias)
        self.cls_head: Any = nn.ModuleDict({"fc_cls": linear})

    def forward(self, clips: Tensor) -> Tensor:
        n, m, t, v, c = clips.shape
        data_bn = self.backbone.data_bn
        x = clips.permute(0, 1, 3, 4, 2).contiguous()
        x = data_bn(x.view(-1, data_bn.num_features, t))
        x = x.view(n * m, v, c, t).permute(0, 3, 1, 2).contiguous()  # (N M, T, V, C): persons join the batch

        x = self.backbone.gcn(x.permute(0, 3, 1, 2)).mean((2, 3))  # over frames and joints
        x = x.view(n, m, -1).mean(1)  # over persons
        return self.cls_head.fc_cls(F.dropout(x, self.dropout, self.training))


build = DGSTGCN
