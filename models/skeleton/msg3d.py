"""MS-G3D (Liu, Zhang, Chen, Wang and Ouyang, 2020): graph convolutions over many distances, and across frames.

The state-dict names and the initialisation are PYSKL's. Each unit takes and gives (N M persons, C, T frames, V joints),
with the channels last in memory.
"""

from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

RECIPES = dict.fromkeys(("demo", "small"), {"backbone": dict(base_channels=18, num_gcn_scales=5, num_g3d_scales=3)})


def scale_graphs(adjacent: Tensor, scales: int, window: int = 1) -> Tensor:
    """(scales, nodes, nodes). Graph k joins each node to itself and to those exactly k hops away.

    A node is a joint in one frame of the window, and is adjacent to that joint and its neighbours in all frames.
    """
    step = (adjacent + torch.eye(len(adjacent))).repeat(window, window)
    itself = torch.eye(len(step))

    graphs = [itself]
    reached = itself
    for _ in range(1, scales):
        further = (reached @ step).clamp(max=1)
        graph = further - reached + itself
        graphs.append(graph / graph.sum(0))
        reached = further
    return torch.stack(graphs)


def pointwise(c_in: int, c_out: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(c_in, c_out, 1, (stride, 1)), nn.BatchNorm2d(c_out))


class GraphConv(nn.Module):
    """Sums along each scale's graph, side by side, and a 1x1 convolution over them all."""

    def __init__(self, c_in: int, c_out: int, A: Tensor) -> None:
        super().__init__()
        self.PA = nn.Parameter(torch.empty_like(A).uniform_(-1e-6, 1e-6))
        self.A: Tensor
        self.register_buffer("A", A)
        self.mlp: Any = nn.ModuleDict({"layers": pointwise(len(A) * c_in, c_out)})

    def forward(self, x: Tensor) -> Tensor:
        n, c, t, v = x.shape
        graph = (self.A + self.PA).permute(2, 0, 1).reshape(1, -1, v)  # (1, V scales, V)
        y = torch.bmm(graph.expand(n * t, -1, -1), x.permute(0, 2, 3, 1).reshape(n * t, v, c))
        return self.mlp.layers(y.view(n, t, v, -1).permute(0, 3, 1, 2)).relu_()


class WindowConv(nn.Module):
    """G3D: a graph convolution over all joints in a window of frames, which is then collapsed into one frame."""

    def __init__(self, c_in: int, inner: int, c_out: int, stride: int, window: int, A: Tensor) -> None:
        super().__init__()
        self.stride = stride
        self.window = window
        self.gcn3d = nn.Sequential(nn.Identity(), GraphConv(c_in, inner, A))  # PYSKL's name for it is gcn3d.1
        self.out_conv = nn.Conv3d(inner, c_out, (1, window, 1))
        self.out_bn = nn.BatchNorm2d(c_out)

    def forward(self, x: Tensor) -> Tensor:
        n, _, t, v = x.shape
        reach = self.window // 2
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 0, 0, reach, reach))
        windows = torch.cat([padded[:, start : start + t : self.stride] for start in range(self.window)], 2)
        y = self.gcn3d(windows.permute(0, 3, 1, 2))  # (N M, C, windows, frames V)

        # Each window is a picture of frames by joints, as high as the kernel.
        y = y.permute(0, 2, 3, 1).reshape(-1, self.window, v, self.out_conv.in_channels)
        y = F.conv2d(y.permute(0, 3, 1, 2), self.out_conv.weight[:, :, 0], self.out_conv.bias)
        y = y.permute(0, 2, 3, 1).reshape(n, -1, v, self.out_conv.out_channels)
        return self.out_bn(y.permute(0, 3, 1, 2))


def temporal_conv(c_in: int, c_out: int, kernel: int, stride: int, dilation: int = 1) -> nn.Module:
    conv = nn.Conv2d(c_in, c_out, (kernel, 1), (stride, 1), (dilation * (kernel // 2), 0), (dilation, 1))
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(c_out)))


class MultiScaleConv(nn.Module):
    """Four dilated convolutions over time, a max-pool and a 1x1, side by side, and a residual."""

    def __init__(self, c_in: int, c_out: int, stride: int = 1, relu: bool = True) -> None:
        super().__init__()
        width = c_out // 6
        tails: list[list[nn.Module]] = [[temporal_conv(width, width, 3, stride, dilation)] for dilation in (1, 2, 3, 4)]
        tails.append([nn.MaxPool2d((3, 1), (stride, 1), (1, 0)), nn.BatchNorm2d(width)])

        self.branches = nn.ModuleList(nn.Sequential(*pointwise(c_in, width), nn.ReLU(True), *tail) for tail in tails)
        self.branches.append(pointwise(c_in, c_out - 5 * width, stride))
        self.residual = nn.Identity() if (c_in, stride) == (c_out, 1) else temporal_conv(c_in, c_out, 1, stride)
        self.relu = relu

    def forward(self, x: Tensor) -> Tensor:
        y = torch.cat([branch(x) for branch in self.branches], 1)
        y += self.residual(x)
        return y.relu_() if self.relu else y


class MSG3D(nn.Module):
    """(N, M, T, V, C) -> (N, classes) logits. Of the skeleton's graph `A` it uses only which joints are adjacent."""

    def __init__(
        self,
        A: Tensor,
        num_classes: int = 60,
        in_channels: int = 3,
        num_person: int = 2,
        data_bn_type: str = "MVC",
        base_channels: int = 96,
        num_gcn_scales: int = 13,
        num_g3d_scales: int = 6,
        tcn_dropout: float = 0,
        dropout: float = 0,
    ) -> None:
        super().__init__()
        adjacent = (A.sum(0) > 0).float().fill_diagonal_(0)
        slots = num_person if data_bn_type == "MVC" else 1
        self.backbone: Any = nn.ModuleDict({"data_bn": nn.BatchNorm1d(slots * len(adjacent) * in_channels)})
        self.backbone.register_buffer("A", adjacent)  # unused, but in PYSKL's checkpoints

        c_in = in_channels
        for stage, stride in enumerate((1, 2, 2), 1):
            c_out = base_channels * 2 ** (stage - 1)
            inner = c_out if stage == 1 else c_in  # only the first stage widens in its graph convolutions

            windows = nn.ModuleList()
            for window in (3, 5):
                graphs = scale_graphs(adjacent, num_g3d_scales, window)
                windows.append(WindowConv(c_in, inner, c_out, stride, window, graphs))

            self.backbone[f"gcn3d{stage}"] = nn.ModuleDict({"gcn3d": windows})
            self.backbone[f"sgcn{stage}"] = nn.Sequential(
                GraphConv(c_in, inner, scale_graphs(adjacent, num_gcn_scales)),
                MultiScaleConv(inner, c_out, stride),
                MultiScaleConv(c_out, c_out, relu=False),
            )
            self.backbone[f"tcn{stage}"] = MultiScaleConv(c_out, c_out)
            c_in = c_out

        self.tcn_dropout = tcn_dropout
        self.dropout = dropout
        linear = nn.Linear(c_out, num_classes)
        nn.init.normal_(linear.weight, std=0.01)
        nn.init.zeros_(linear.bias)
        self.cls_head: Any = nn.ModuleDict({"fc_cls": linear})

    def forward(self, clips: Tensor) -> Tensor:
        n, m, t, v, c = clips.shape
        data_bn = self.backbone.data_bn
        x = data_bn(clips.permute(0, 1, 3, 4, 2).contiguous().view(-1, data_bn.num_features, t))
        x = x.view(n * m, v, c, t).permute(0, 3, 1, 2).contiguous()  # (N M, T, V, C): persons join the batch
        x = x.permute(0, 3, 1, 2)

        for stage in (1, 2, 3):
            y = self.backbone[f"sgcn{stage}"](x)  # space, then time
            for window in self.backbone[f"gcn3d{stage}"].gcn3d:  # both at once
                y += window(x)
            x = F.dropout(self.backbone[f"tcn{stage}"](y.relu_()), self.tcn_dropout, self.training)

        x = x.mean((2, 3)).view(n, m, -1).mean(1)  # over frames and joints, then over persons
        return self.cls_head.fc_cls(F.dropout(x, self.dropout, self.training))


build = MSG3D


def adapt(spec: dict[str, Any], edges: Any) -> dict[str, Any]:
    """Record that the model has statistics for each person's slot, so that a test keeps their number."""
    return spec | {"model": {"data_bn_type": "MVC"} | spec["model"]}
