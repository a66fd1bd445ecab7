"""DLA-34 with its authors' own way up (Yu et al., 2018), as in CenterNet. Unlike dla_34 it has only plain layers."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PRETRAINED = "hf:timm/dla34.in1k"  # the trunk, for --pretrained


def conv_bn(c_in: int, c_out: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(c_in, c_out, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out")
    return [conv, nn.BatchNorm2d(c_out)]


def unit(c_in: int, c_out: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(*conv_bn(c_in, c_out, kernel, stride), nn.ReLU(inplace=True))


class Block(nn.Module):
    """ResNet's basic block, with the shortcut handed in."""

    def __init__(self, c_in: int, c_out: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv_bn(c_in, c_out, 3, stride)
        self.conv2, self.bn2 = conv_bn(c_out, c_out, 3)

    def forward(self, x: Tensor, shortcut: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        return self.bn2(self.conv2(y)).add_(shortcut).relu_()


class Tree(nn.Module):
    """A stage: two blocks, or two such trees, whose outputs are merged with `extra` more channels."""

    def __init__(self, depth: int, c_in: int, c_out: int, extra: int = 0, with_input: bool = False) -> None:
        super().__init__()
        self.depth = depth
        self.stride = c_out // c_in  # the stages that double the width halve the size
        self.with_input = with_input  # whether the pooled input is merged too
        if with_input:
            extra += c_in

        if depth > 1:
            self.tree1: nn.Module = Tree(1, c_in, c_out)
            self.tree2: nn.Module = Tree(1, c_out, c_out, extra + c_out)
        else:
            self.tree1 = Block(c_in, c_out, self.stride)
            self.tree2 = Block(c_out, c_out, 1)
            conv, bn = conv_bn(2 * c_out + extra, c_out, 1)
            self.root = nn.ModuleDict({"conv": conv, "bn": bn})

        self.project = nn.Sequential(*conv_bn(c_in, c_out, 1) if c_in != c_out else ())
        self.project.requires_grad_(depth == 1)  # otherwise unused, but in CenterNet's checkpoints

    def forward(self, x: Tensor, extras: Sequence[Tensor] = ()) -> Tensor:
        pooled = F.max_pool2d(x, 2) if self.stride > 1 else x
        if self.with_input:
            extras = [*extras, pooled]
        if self.depth > 1:
            first = self.tree1(x)
            return self.tree2(first, [*extras, first])

        first = self.tree1(x, self.project(pooled))
        merged = torch.cat([self.tree2(first, first), first, *extras], 1)
        return self.root["bn"](self.root["conv"](merged)).relu_()


class Trunk(nn.Module):
    """An image -> maps at strides 4, 8, 16 and 32."""

    def __init__(self) -> None:
        super().__init__()
        self.base_layer = unit(3, 16, 7)
        self.level0 = unit(16, 16, 3)
        self.level1 = unit(16, 32, 3, 2)
        self.level2 = Tree(1, 32, 64)
        self.level3 = Tree(2, 64, 128, with_input=True)
        self.level4 = Tree(2, 128, 256, with_input=True)
        self.level5 = Tree(1, 256, 512, with_input=True)
        self.fc = nn.Conv2d(512, 1000, 1).requires_grad_(False)  # unused, but in CenterNet's checkpoints
        nn.init.kaiming_normal_(self.fc.weight, mode="fan_out")

    def forward(self, images: Tensor) -> list[Tensor]:
        x = self.level1(self.level0(self.base_layer(images)))
        levels = []
        for tree in (self.level2, self.level3, self.level4, self.level5):
            x = tree(x)
            levels.append(x)
        return levels


class Upsample(nn.ConvTranspose2d):
    """Doubles each channel by itself; bilinear at the start."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width, 4, 2, 1, groups=width, bias=False)
        ramp = torch.tensor([0.25, 0.75, 0.75, 0.25])
        self.weight.data[:] = ramp[:, None] * ramp

    def forward(self, x: Tensor, output_size: Any = None) -> Tensor:
        if x.device.type == "npu" and torch.get_autocast_dtype("npu") == torch.bfloat16:  # which it lacks here
            with torch.autocast("npu", enabled=False):
                return super().forward(x.float())
        return super().forward(x)


class Merge(nn.ModuleDict):
    """Folds `count` maps of half the size and twice the width, one by one, into a fine one. Gives every stage."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        for i in range(1, count + 1):
            self[f"proj_{i}"] = unit(2 * width, width, 1)
            self[f"up_{i}"] = Upsample(width)
        for i in range(1, count + 1):  # after the others, as in CenterNet's optimiser state
            self[f"node_{i}"] = unit(2 * width, width, 3)

    def forward(self, fine: Tensor, coarse_maps: list[Tensor]) -> list[Tensor]:
        stages = [fine]
        for i, coarse in enumerate(coarse_maps, 1):
            enlarged = self[f"up_{i}"](self[f"proj_{i}"](coarse))
            fine = self[f"node_{i}"](torch.cat([fine, enlarged], 1))
            stages.append(fine)
        return stages


def make_head(name: str, c_in: int, hidden: int, c_out: int) -> nn.Module:
    convs: list[Any] = [nn.Conv2d(c_in, hidden, 3, padding=1)] if hidden else []
    convs.append(nn.Conv2d(hidden or c_in, c_out, 1))

    if name in ("hm", "hm_hp"):
        nn.init.constant_(convs[-1].bias, -2.19)  # a heat map starts at 0.1
    else:
        for conv in convs:
            nn.init.normal_(conv.weight, std=0.001)
            nn.init.zeros_(conv.bias)
    return nn.Sequential(convs[0], nn.ReLU(inplace=True), convs[1]) if hidden else convs[0]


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


class PlainDLA(nn.Module):
    """(N, 3, H, W) normalised BGR -> the maps by name, each (N, C, H/4, W/4)."""

    def __init__(self, heads: dict[str, int], head_conv: int) -> None:
        super().__init__()
        self.takes_only_at = head_conv > 0  # a lone 1x1 leaves nothing to save
        self.base = Trunk()
        self.dla_up = nn.ModuleDict({"ida_0": Merge(256, 1), "ida_1": Merge(128, 2), "ida_2": Merge(64, 3)})

        self.heads = list(heads)
        for name, channels in heads.items():
            self.add_module(name, make_head(name, 64, head_conv, channels))

    def forward(self, images: Tensor, only_at: tuple[Tensor, Tensor] | None = None) -> dict[str, Tensor]:
        """With `only_at`, (N, P) numbers of centre cells and of joint cells, the regression maps are just those."""
        levels = self.base(images)
        merged = [levels.pop()]
        for merge in self.dla_up.values():
            merged = merge(levels.pop(), merged)
        features = merged[-1]
        if only_at is None:
            return {name: getattr(self, name)(features) for name in self.heads}

        maps = {name: getattr(self, name)(features) for name in ("hm", "hm_hp")}
        for cells, names in zip(only_at, [("wh", "hps", "reg"), ("hp_offset",)], strict=True):
            windows = windows_at(features, cells)
            for name in names:
                first, relu, last = getattr(self, name)
                hidden = F.conv2d(windows, first.weight, first.bias)  # unpadded: a window gives one cell
                maps[name] = last(relu(hidden)).reshape(*cells.shape, -1)  # (N, P, C)
        return maps


def build(heads: dict[str, int], head_conv: int = 256) -> nn.Module:
    return PlainDLA(heads, head_conv)


def read_architecture(state: dict[str, Tensor]) -> dict[str, int] | None:
    """The keywords of `build`, if these are its weights."""
    if not {"base.level5.root.conv.weight", "dla_up.ida_0.node_1.0.weight"} <= state.keys():
        return None
    return {"head_conv": len(state.get("hm.0.weight", ()))}
