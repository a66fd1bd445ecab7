"""PoseC3D (Duan, Zhao, Chen, Lin and Dai, 2022): 3D convolutions over heatmaps of 2D joints or limbs.

The loader crops and flips keypoints, and the model draws the heatmaps on its own device. The state-dict names, the
initialisation, and the options and random draws of the pipeline's steps are PYSKL's.
"""

import functools
import math
import random
import string
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

NAMES = ("slowonly", "c3d", "x3d")

Record = dict[str, Any]
Pairs = Sequence[Sequence[int]]

ALWAYS = dict(feats=["j"], normalize_2d="auto", nesterov=False, clip=40)
QUICK = dict(
    ALWAYS,
    backbone=dict(base_channels=16, stage_blocks=[1, 1, 1], sizes=[24, 28], dropout=0.2),
    clip_len=12,
    batch_size=16,
)
RECIPES = {  # laid over the script's
    "demo": QUICK,
    "small": QUICK,
    "pyskl": dict(ALWAYS, clip_len=48, epochs=24, repeat=10, batch_size=256, gpu_batch=32, lr=0.4, weight_decay=3e-4),
}

# ---------------------------------------------------------------- the pipeline

# clip["x"] is (M persons, T frames, V joints, 3): x and y in pixels of a picture of clip["img_shape"], and a score.

LEFT_JOINTS = (1, 3, 5, 7, 9, 11, 13, 15)  # COCO's
RIGHT_JOINTS = (2, 4, 6, 8, 10, 12, 14, 16)

# PYSKL has two orders of COCO's limbs: that of GeneratePoseTarget's default, and that of its limb configs.
DEFAULT_LIMBS = [(0, 1), (0, 2), (1, 3), (2, 4), (0, 5), (5, 7), (7, 9), (0, 6), (6, 8), (8, 10)]
DEFAULT_LIMBS += [(5, 11), (11, 13), (13, 15), (6, 12), (12, 14), (14, 16), (11, 12)]
CONFIG_LIMBS = [DEFAULT_LIMBS[index] for index in (4, 7, 5, 6, 8, 9, 10, 11, 12, 13, 14, 15, 0, 1, 2, 3, 16)]


def picture_size(clip: Record) -> tuple[int, int]:
    height, width = clip.get("img_shape", (1080, 1920))
    return width, height


def compact(
    clip: Record,
    padding: float = 0.25,
    threshold: float = 10,
    hw_ratio: float | None = None,
    allow_imgpad: bool = True,
    magnify: bool = False,
) -> None:
    """Crop to the box around all joints. One with a side under `threshold` is left alone, unless to `magnify`."""
    xy = clip["x"][..., :2]
    seen = xy != 0
    if not seen.any((0, 1, 2)).all():
        return
    low = xy.min((0, 1, 2), where=seen, initial=np.inf)
    high = xy.max((0, 1, 2), where=seen, initial=-np.inf)

    if (high - low).min() < threshold:
        if not magnify:
            return
        zoom = 100 / max((high - low).max(), 0.01)  # the corners below are whole pixels
        for values in (xy, low, high):
            values *= zoom

    half = np.maximum((high - low) / 2 * (1 + padding), 1)  # width, height
    if hw_ratio:
        half[1] = max(half[1], half[0] * hw_ratio)
        half[0] = max(half[0], half[1] / hw_ratio)
    corners = (high + low) / 2 + np.stack([-half, half])
    if not allow_imgpad:
        corners = corners.clip(0, picture_size(clip))

    first, last = np.trunc(corners)
    xy -= first * seen
    width, height = np.maximum(last - first, 1).tolist()
    clip["img_shape"] = (int(height), int(width))


def resize(clip: Record, scale: Sequence[int], keep_ratio: bool = True) -> None:
    """To `scale`, a width and a height; or with `keep_ratio`, to fit into it either way up, where -1 is no bound."""
    old = np.array(picture_size(clip))
    new = np.array(scale)
    if keep_ratio:
        bounds = np.sort(np.where(new == -1, np.inf, new))
        new = (old * (bounds / np.sort(old)).min() + 0.5).astype(int)

    clip["x"][..., :2] *= (new / old).astype(np.float32)
    clip["img_shape"] = (int(new[1]), int(new[0]))


def random_crop(
    clip: Record, area_range: Sequence[float] = (0.08, 1), aspect_ratio_range: Sequence[float] = (3 / 4, 4 / 3)
) -> None:
    """The first of ten random windows that fits into the picture, or else a square in its middle."""
    width, height = picture_size(clip)
    narrowest, widest = np.log(aspect_ratio_range)
    aspects = np.exp(np.random.uniform(narrowest, widest, 10))
    areas = np.random.uniform(area_range[0], area_range[1], 10) * width * height
    windows = np.sqrt([areas * aspects, areas / aspects]).round().astype(int).clip(1).T  # (10, 2): width, height

    fitting = windows[(windows <= (width, height)).all(1)].tolist()
    if fitting:
        new_width, new_height = fitting[0]
        corner = random.randint(0, width - new_width), random.randint(0, height - new_height)
    else:
        new_width = new_height = min(width, height)
        corner = (width - new_width) // 2, (height - new_height) // 2

    clip["x"][..., :2] -= np.array(corner, np.float32)
    clip["img_shape"] = (new_height, new_width)


def swapped(count: int, left: Sequence[int], right: Sequence[int]) -> np.ndarray:
    order = np.arange(count)
    order[[*left, *right]] = [*right, *left]
    return order


def flip(clip: Record, flip_ratio: float = 0.5, left_kp: Sequence[int] = (), right_kp: Sequence[int] = ()) -> None:
    if np.random.rand() < flip_ratio:
        x = clip["x"][:, :, swapped(clip["x"].shape[2], left_kp, right_kp)]
        x[..., 0] = np.where(x[..., 0] != 0, picture_size(clip)[0] - x[..., 0], 0)
        clip["x"] = x


def to_strokes(
    clip: Record,
    feats: Sequence[str] = ("j",),
    skeletons: Pairs = DEFAULT_LIMBS,
    use_score: bool = True,
    double: bool = False,
    left_kp: Sequence[int] = LEFT_JOINTS,
    right_kp: Sequence[int] = RIGHT_JOINTS,
    left_limb: Sequence[int] = (0, 2, 4, 5, 6, 10, 11, 12),
    right_limb: Sequence[int] = (1, 3, 7, 8, 9, 13, 14, 15),
) -> None:
    """What to draw -> (M, T, heatmaps, 6): x and y of both ends, the strength, and 1 if it is to be mirrored.

    `feats` is ["j"] for joints, which are strokes of no length, or ["b"] for limbs. `double` adds the mirrored views.
    """
    start: Any = clip["x"]
    end = start
    left, right = left_kp, right_kp
    if "b" in feats:
        start, end = (clip["x"][:, :, joints] for joints in np.transpose(skeletons))
        left, right = left_limb, right_limb

    # A limb is as strong as its weaker end. One that is shorter than a pixel is drawn as its first joint.
    weaker = np.minimum(start[..., 2:], end[..., 2:])
    short = np.square(end - start)[..., :2].sum(3, keepdims=True) < 1
    end = np.where(short, start, end)
    strength = np.where(short, start[..., 2:], weaker) * (weaker >= 0.001) if use_score else np.ones_like(weaker)
    strokes = np.concatenate([start[..., :2], end[..., :2], strength, np.zeros_like(strength)], 3)

    if double:
        mirrored = strokes[:, :, swapped(strokes.shape[2], left, right)]
        mirrored[..., 5] = 1
        strokes = np.concatenate([strokes, mirrored], 1)
        clip["views"] = 2 * clip.get("views", 1)
    clip["x"] = strokes


STEPS = {
    "PoseCompact": compact,
    "Resize": resize,
    "RandomResizedCrop": random_crop,
    "Flip": flip,
    "GeneratePoseTarget": to_strokes,
}


def adapt(spec: Record, edges: Pairs) -> Record:
    """The script's usual pipelines, with crops and strokes in place of normalisation and streams. None flips."""
    first, streams = spec["pipelines"]["test"][:2]
    if spec["dims"] == 3:
        raise ValueError("PoseC3D draws 2D joints, and the clips are 3D; use another --model, or leave out z")
    if first["mode"] != "auto":
        raise ValueError("--normalize_2d: PoseC3D always crops to a clip's own box; leave the flag out")
    if streams["feats"] not in (["j"], ["b"]):
        raise ValueError("--feats: PoseC3D draws either joints (j) or limbs (b); give one of them")

    model = {"sizes": [56, 64]} | spec["model"] | {"in_channels": 3}  # a joint without a score gets 1
    train_side, test_side = model["sizes"]

    drawing = {"type": "GeneratePoseTarget", "feats": streams["feats"]}
    limbs = model.pop("limbs", None) or (CONFIG_LIMBS if model["layout"] == "coco" else edges)
    if streams["feats"] == ["b"]:
        model["limbs"] = drawing["skeletons"] = [list(pair) for pair in limbs]

    def square(side: int) -> Record:
        return {"type": "Resize", "scale": [side, side], "keep_ratio": False}

    pipelines = {}
    for role, steps in spec["pipelines"].items():
        *sampling, last = (step for step in steps if step["type"] not in ("PreNormalize2D", "GenSkeFeat"))
        crops = [{"type": "PoseCompact", "hw_ratio": 1, "magnify": True}, square(test_side)]
        if role == "train":
            crops += [{"type": "RandomResizedCrop", "area_range": [0.56, 1]}, square(train_side)]
        pipelines[role] = [*sampling, *crops, drawing, last]
    return spec | {"model": model, "pipelines": pipelines}


# ---------------------------------------------------------------- drawing

SIGMA = 0.6  # pixels


def draw(strokes: Tensor, size: int, limbs: bool) -> Tensor:
    """(N, M, T, K, 6) -> heatmaps (N, K, T, size, size), with K last in memory. Persons merge by the maximum."""
    n, _, t, k, _ = strokes.shape
    canvas = strokes.new_zeros(n, t, size * size * k)

    for number, person in enumerate(strokes.unbind(1)):
        index, value = paint(person, size, size if limbs else int(6 * SIGMA) + 2)
        if number:
            value = torch.maximum(value, canvas.gather(2, index))
        canvas.scatter_(2, index, value)
    return canvas.view(n, t, size, size, k).permute(0, 4, 1, 2, 3)


def paint(strokes: Tensor, size: int, length: int) -> tuple[Tensor, Tensor]:
    """A band of pixels along each stroke: their places in a flat (size, size, K), and a Gaussian of their distance.

    Outside the band that is under 1e-4. A pixel beyond the stroke's box is moved to its edge, and so just comes twice.
    """
    x0, y0, x1, y1, strength, mirrored = strokes[..., None, None].unbind(3)  # each (N, T, K, 1, 1)

    # u is the axis that the stroke runs along most, and v the other one.
    steep = (y1 - y0).abs() > (x1 - x0).abs()
    u0, v0 = torch.where(steep, y0, x0), torch.where(steep, x0, y0)
    u1, v1 = torch.where(steep, y1, x1), torch.where(steep, x1, y1)
    du, dv = u1 - u0, v1 - v0

    # PYSKL draws within the stroke's box, widened by 3 sigma and cut to whole pixels.
    u_low, v_low = ((torch.minimum(*ends) - 3 * SIGMA).int() for ends in ((u0, u1), (v0, v1)))
    u_high, v_high = ((torch.maximum(*ends) + 3 * SIGMA).int() for ends in ((u0, u1), (v0, v1)))
    in_picture = (u_high >= 0) & (v_high >= 0) & (u_low < size) & (v_low < size)
    u_low, v_low, u_high, v_high = (edge.clamp(0, size - 1).to(du.dtype) for edge in (u_low, v_low, u_high, v_high))

    reach = math.ceil(6.1 * SIGMA)
    along = torch.arange(length, device=strokes.device, dtype=strokes.dtype)
    across = torch.arange(-reach, reach + 1, device=strokes.device, dtype=strokes.dtype)[:, None]
    u = torch.minimum(u_low + along, u_high)  # (N, T, K, 1, length)
    middle = v0 + dv * ((u - u0) * du / du.square().clamp(min=1e-6)).clamp(0, 1)
    v = (middle.round() + across).clamp_min_(v_low).clamp_max_(v_high)  # (N, T, K, across, length)

    # A step along x goes one column to the right, or to the left in a mirrored view.
    k = strokes.shape[2]
    sideways = 1 - 2 * mirrored
    u_step, v_step = torch.where(steep, size, sideways), torch.where(steep, sideways, size)
    first = (mirrored * (size - 1) + u * u_step).long() * k + torch.arange(k, device=strokes.device)[:, None, None]
    index = v.long().mul_(v_step.long() * k).add_(first)

    # The nearest point of the stroke lies this share of the way from its start. In place, as the bands are large.
    u, v = u - u0, v.sub_(v0)
    span = (du.square() + dv.square()).clamp(min=1)
    share = (v * (dv / span)).add_(u * (du / span)).clamp_(0, 1)
    distance = v.addcmul_(share, -dv).square_().add_(share.mul_(du).sub_(u).square_())
    value = distance.mul_(-0.5 / SIGMA**2).exp_().mul_(strength * in_picture)
    return index.flatten(2), value.flatten(2)


# ---------------------------------------------------------------- the networks

# Each unit takes and gives (N, C, T, H, W) with the channels last in memory, where frames are pictures at no cost.


def each_frame(x: Tensor, function: Any, *arguments: Any) -> Tensor:
    """Apply a 2D operation to each frame. Its kernels are faster than those of its 3D form."""
    n, _, t, _, _ = x.shape
    y = function(x.transpose(1, 2).flatten(0, 1), *arguments)
    return y.view(n, t, *y.shape[1:]).transpose(1, 2)


def depthwise_conv(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    """A depthwise 3x3x3 convolution as the sum of three 2D ones, whose gradients are several times as fast."""
    before, now, after = (each_frame(x, F.conv2d, w, None, stride, 1, 1, len(weight)) for w in weight.unbind(2))
    before, now, after = (y.permute(0, 2, 3, 4, 1) for y in (before, now, after))  # (N, T, H, W, C)
    same = (0, 0) * 3
    y = now + F.pad(before[:, :-1], (*same, 1, 0)) + F.pad(after[:, 1:], (*same, 0, 1))
    return y.permute(0, 4, 1, 2, 3)


class Unit(nn.Module):
    """A convolution that keeps the size but for its strides, batch norm and ReLU. Both pairs are (time, space)."""

    def __init__(
        self,
        c_in: int,
        c_out: int,
        kernel: tuple[int, int] = (1, 1),
        stride: tuple[int, int] = (1, 1),
        groups: int = 1,
        bn: bool = True,
        relu: bool = True,
    ) -> None:
        super().__init__()
        sides = (*kernel, kernel[1])
        padding: Any = tuple(side // 2 for side in sides)
        self.conv = nn.Conv3d(c_in, c_out, sides, (*stride, stride[1]), padding, groups=groups, bias=False)
        self.bn = nn.BatchNorm3d(c_out) if bn else nn.Identity()
        self.relu = relu
        nn.init.kaiming_normal_(self.conv.weight, mode="fan_out")

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn(self.convolve(x))
        return y.relu_() if self.relu else y

    def convolve(self, x: Tensor) -> Tensor:
        """self.conv(x), by the fastest way."""
        conv: Any = self.conv
        if conv.kernel_size[0] == 1:
            frames = x[:, :, :: conv.stride[0]] if conv.stride[0] > 1 else x
            return each_frame(frames, F.conv2d, conv.weight[:, :, 0], None, conv.stride[1:], conv.padding[1:])
        if conv.kernel_size[1] == 1:  # a picture of frames by pixels
            y = F.conv2d(x.flatten(3), conv.weight[..., 0], None, 1, (conv.padding[0], 0), 1, conv.groups)
            return y.view(*y.shape[:3], *x.shape[3:])
        if conv.groups > 1 and conv.stride[0] == 1:
            return depthwise_conv(x, conv.weight, conv.stride[1])
        return conv(x)


class Residual(nn.ModuleDict):
    """conv1, conv2 and conv3, added to the input or to its `downsample`. The block starts as that shortcut."""

    def __init__(self, units: dict[str, Unit]) -> None:
        super().__init__(units)
        nn.init.zeros_(self.get_parameter("conv3.bn.weight"))

    def forward(self: Any, x: Tensor) -> Tensor:
        y = self.conv3(self.conv2(self.conv1(x)))
        y += self.downsample(x) if "downsample" in self else x
        return y.relu_()


class Pool(nn.Module):
    def __init__(self, function: Any, *arguments: int) -> None:
        super().__init__()
        self.function = function
        self.arguments = arguments

    def forward(self, x: Tensor) -> Tensor:
        return each_frame(x, self.function, *self.arguments)


def slowonly_layers(c_in: int, base: int, blocks: Sequence[int], strides: Sequence[int]) -> tuple[Record, int]:
    """A ResNet of bottlenecks that see three frames from the second stage on. Also gives its last width."""
    layers: Record = {"conv1": Unit(c_in, base, (1, 7)), "pool": Pool(F.max_pool2d, 3, 1, 1)}
    c_in = base
    for stage, count in enumerate(blocks):
        inner = base * 2**stage
        layer = layers[f"layer{stage + 1}"] = nn.Sequential()
        for block in range(count):
            stride = (1, 1) if block else (strides[stage], 2)
            units = dict(
                conv1=Unit(c_in, inner, (3 if stage else 1, 1)),
                conv2=Unit(inner, inner, (1, 3), stride),
                conv3=Unit(inner, 4 * inner, relu=False),
            )
            if block == 0:
                units["downsample"] = Unit(c_in, 4 * inner, stride=stride, relu=False)
            layer.append(Residual(units))
            c_in = 4 * inner
    return layers, c_in


def c3d_layers(c_in: int, base: int, blocks: Sequence[int], strides: Sequence[int]) -> tuple[Record, int]:
    """Plain 3x3x3 convolutions, with an average over 2x2 pixels before each stage."""
    layers: Record = {"conv1a": Unit(c_in, base, (3, 3))}
    c_in = base
    for stage, count in enumerate(blocks):
        width = base * 2 ** (stage + 1)
        layers[f"pool{stage + 1}"] = Pool(F.avg_pool2d, 2)
        for block, letter in enumerate(string.ascii_lowercase[:count]):
            layers[f"conv{stage + 2}{letter}"] = Unit(c_in, width, (3, 3), (1 if block else strides[stage], 1))
            c_in = width
    return layers, c_in


def x3d_layers(c_in: int, base: int, blocks: Sequence[int], strides: Sequence[int]) -> tuple[Record, int]:
    """Inverted bottlenecks around a depthwise 3x3x3 convolution."""
    layers: Record = {
        "conv1_s": Unit(c_in, base, (1, 3), (1, 2), bn=False, relu=False),
        "conv1_t": Unit(base, base, (5, 1), groups=base),
    }
    c_in = base
    for stage, count in enumerate(blocks):
        width = base * 2**stage
        inner = int(2.25 * width)
        layer = layers[f"layer{stage + 1}"] = nn.Sequential()
        for block in range(count):
            stride = (1, 1) if block else (strides[stage], 2)
            units = {} if block else {"downsample": Unit(c_in, width, stride=stride, relu=False)}
            units["conv1"] = Unit(c_in, inner)
            units["conv2"] = Unit(inner, inner, (3, 3), stride, groups=inner, relu=False)
            units["conv3"] = Unit(inner, width, relu=False)
            layer.append(Residual(units))
            c_in = width
    return layers | {"conv5": Unit(c_in, inner)}, inner


class PoseC3D(nn.Module):
    """Strokes (N, M, T, heatmaps, 6) -> (N, classes) logits.

    There is a heatmap for each of `limbs`, or else for each joint of the graph `A`. Its side is sizes[0] in training,
    else sizes[1]. The model takes any number of persons, and `in_channels` are the keypoints', not its own.
    """

    def __init__(
        self,
        layers: Any,
        A: Tensor,
        base_channels: int,
        stage_blocks: Sequence[int],
        temporal_strides: Sequence[int] = (1, 1, 1),
        limbs: Pairs = (),
        sizes: Sequence[int] = (56, 64),
        num_classes: int = 60,
        dropout: float = 0.5,
        in_channels: int = 3,
        num_person: int = 2,
    ) -> None:
        super().__init__()
        self.limbs = bool(limbs)
        self.sizes = sizes
        self.dropout = dropout

        named, width = layers(len(limbs) or A.shape[-1], base_channels, stage_blocks, temporal_strides)
        self.backbone = nn.Sequential(OrderedDict(named))

        linear = nn.Linear(width, num_classes)
        nn.init.normal_(linear.weight, std=0.01)
        nn.init.zeros_(linear.bias)
        self.cls_head: Any = nn.ModuleDict({"fc_cls": linear})

    def forward(self, strokes: Tensor) -> Tensor:
        size = self.sizes[0] if self.training else self.sizes[1]
        return self.classify(draw(strokes, size, self.limbs))

    def classify(self, heatmaps: Tensor) -> Tensor:
        """(N, heatmaps, T, H, W) -> (N, classes)"""
        x = self.backbone(heatmaps).mean((2, 3, 4))
        return self.cls_head.fc_cls(F.dropout(x, self.dropout, self.training))


slowonly = functools.partial(
    PoseC3D, slowonly_layers, base_channels=32, stage_blocks=(4, 6, 3), temporal_strides=(1, 1, 2)
)
c3d = functools.partial(PoseC3D, c3d_layers, base_channels=32, stage_blocks=(1, 2, 2))
x3d = functools.partial(PoseC3D, x3d_layers, base_channels=24, stage_blocks=(2, 5, 3))
build = slowonly  # for a copy of this file under another name
