"""Hourglass-104 as in CenterNet (Zhou et al., 2019): two stacks, each with its own six heads."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIDE_MULTIPLE = 128  # stride 4, and five more halvings
WIDTHS = (1, 1, 1.5, 1.5, 1.5, 2)  # of the five levels and the bottom, as multiples of the first
STACKS = 2


def conv_bn(c_in: int, c_out: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(c_in, c_out, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(c_out)]


class Unit(nn.Module):
    def __init__(self, c_in: int, c_out: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.conv, self.bn = conv_bn(c_in, c_out, kernel, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x)).relu_()


class Block(nn.Module):
    """ResNet's basic block."""

    def __init__(self, c_in: int, c_out: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv_bn(c_in, c_out, 3, stride)
        self.conv2, self.bn2 = conv_bn(c_out, c_out, 3)
        self.skip = nn.Sequential()
        if stride > 1 or c_in != c_out:
            self.skip.extend(conv_bn(c_in, c_out, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        return self.bn2(self.conv2(y)).add_(self.skip(x)).relu_()


class Level(nn.Module):
    """One path keeps the resolution. The other halves it, goes through all deeper levels, and doubles it again."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        outer, inner = widths[:2]
        self.up1 = nn.Sequential(Block(outer, outer), Block(outer, outer))
        self.low1 = nn.Sequential(Block(outer, inner, 2), Block(inner, inner))
        if len(widths) > 2:
            self.low2: nn.Module = Level(widths[1:])
        else:
            self.low2 = nn.Sequential(*(Block(inner, inner) for _ in range(4)))
        self.low3 = nn.Sequential(Block(inner, inner), Block(inner, outer))

    def forward(self, x: Tensor) -> Tensor:
        coarse = self.low3(self.low2(self.low1(x)))
        return self.up1(x) + F.interpolate(coarse, scale_factor=2)


def make_head(name: str, c_in: int, hidden: int, c_out: int) -> nn.Module:
    first = nn.ModuleDict({"conv": nn.Conv2d(c_in, hidden, 3, padding=1)})
    last: Any = nn.Conv2d(hidden, c_out, 1)
    if name in ("hm", "hm_hp"):
        nn.init.constant_(last.bias, -2.19)  # a heat map starts at 0.1
    return nn.ModuleList([first, last])


def windows_at(features: Tensor, cells: Tensor) -> Tensor:
    """(N, C, H, W) and (N, P) cell numbers -> (N P, C, 3, 3): the zero-padded window round each."""
    n, c, h, w = features.shape
    steps = torch.arange(-1, 2, device=cells.device)
    ys = (cells // w)[..., None, None] + steps[:, None]  # (N, P, 3, 1)
    xs = (cells % w)[..., None, None] + steps  # (N, P, 1, 3)
    inside = (ys >= 0) & (ys < h) & (xs >= 0) & (xs < w)

    # Read the windows as rows of one (N H W, C) table. What lies outside reads row 0, and is then zeroed.
    image = torch.arange(n, device=cells.device).view(n, 1, 1, 1)
    rows = ((image * h + ys) * w + xs) * inside
    table = features.permute(0, 2, 3, 1).reshape(-1, c)
    found = table.index_select(0, rows.flatten()) * inside.view(-1, 1)
    return found.view(-1, 3, 3, c).permute(0, 3, 1, 2)


class Hourglass(nn.Module):
    """(N, 3, H, W) normalised BGR -> for each stack, the maps by name, each (N, C, H/4, W/4)."""

    takes_only_at = True

    def __init__(self, heads: dict[str, int], head_conv: int, width: int) -> None:
        super().__init__()
        widths = [int(width * factor) for factor in WIDTHS]
        self.pre = nn.Sequential(Unit(3, width // 2, 7, 2), Block(width // 2, width, 2))
        self.kps = nn.ModuleList(Level(widths) for _ in range(STACKS))
        self.cnvs = nn.ModuleList(Unit(width, width, 3) for _ in range(STACKS))

        # Between two stacks: the first one's input and its output are projected, added and refined.
        self.inters = nn.ModuleList(Block(width, width) for _ in range(STACKS - 1))
        self.inters_ = nn.ModuleList(nn.Sequential(*conv_bn(width, width, 1)) for _ in range(STACKS - 1))
        self.cnvs_ = nn.ModuleList(nn.Sequential(*conv_bn(width, width, 1)) for _ in range(STACKS - 1))

        self.heads = list(heads)
        for name, channels in heads.items():
            self.add_module(name, nn.ModuleList(make_head(name, width, head_conv, channels) for _ in range(STACKS)))

    def forward(self, images: Tensor, only_at: tuple[Tensor, Tensor] | None = None) -> list[dict[str, Tensor]]:
        """With `only_at`, (N, P) numbers of centre cells and of joint cells, the regression maps are just those."""
        x = self.pre(images)
        outputs = []
        for stack in range(STACKS):
            features = self.cnvs[stack](self.kps[stack](x))
            outputs.append(self.maps_of(stack, features, only_at))

            if stack < STACKS - 1:
                x = self.inters_[stack](x) + self.cnvs_[stack](features)
                x = self.inters[stack](x.relu_())
        return outputs

    def maps_of(self, stack: int, features: Tensor, only_at: Any) -> dict[str, Tensor]:
        maps = {}
        for name in ("hm", "hm_hp") if only_at else self.heads:
            first, last = getattr(self, name)[stack]
            maps[name] = last(first.conv(features).relu_())

        for cells, names in zip(only_at or (), [("wh", "hps", "reg"), ("hp_offset",)], strict=False):
            windows = windows_at(features, cells)
            for name in names:
                first, last = getattr(self, name)[stack]
                hidden = F.conv2d(windows, first.conv.weight, first.conv.bias)  # unpadded: a window gives one cell
                maps[name] = last(hidden.relu_()).reshape(*cells.shape, -1)  # (N, P, C)
        return maps


def build(heads: dict[str, int], head_conv: int = 256, width: int = 256) -> nn.Module:
    """A smaller `width` narrows every layer in proportion."""
    if not (isinstance(width, int) and 16 <= width <= 512 and head_conv >= 1):
        raise ValueError(f"it takes a width of 16 to 512 and a head_conv of 1 or more, not {width} and {head_conv}")
    return Hourglass(heads, head_conv, width)


def read_architecture(state: dict[str, Tensor]) -> dict[str, int] | None:
    """The keywords of `build`, if these are its weights."""
    if not {"cnvs.1.conv.weight", "hm.1.0.conv.weight"} <= state.keys():
        return None
    head_conv, width = state["hm.1.0.conv.weight"].shape[:2]
    return {"head_conv": head_conv, "width": width}
