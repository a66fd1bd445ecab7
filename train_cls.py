"""Image classification with RegNet, ResNet, EfficientNet and DINOv2, on pycls's configs and on published weights.

python train_cls.py                                         # demo on generated shapes
python train_cls.py -n probe --data my_folders --checkpoint hf:facebook/dinov2-small  # a last layer, in seconds
python train_cls.py --data my_folders --checkpoint hf:timm/resnet18.a1_in1k           # fine-tune all layers
python train_cls.py -n small --data my_folders              # a small set from scratch, on a CPU
torchrun --nproc_per_node 8 train_cls.py --cfg RegNetY-400MF_dds_8gpu.yaml --data imagenet OPTIM.MAX_EPOCH 50
python train_cls.py --checkpoint best.pth --predict photos

In percent: top1 and top5 are accuracies, mean_class is the mean of each class's accuracy, and largest_class is the
top1 of always naming the commonest class.
"""

import contextlib
import copy
import math
import os
import re
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import common  # first: it sets what torch and OpenCV read as they load
from common import Args, Record, UserError, log

# isort: split
import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

# ---------------------------------------------------------------- recipes

QUICK = dict(model="resnet8", style="cifar", batch_size=64, lr=0.1, weight_decay=1e-3, warmup=100, amp="auto")
MUON = dict(optimizer="muon", lr=0.01, weight_decay=0.2, warmup=20)
PYCLS = dict(lr_policy="cos", precise_bn=8192, test_batch_size=100, gpu_batch=128)
IMAGENET_RUN = dict(PYCLS, epochs=100, batch_size=1024, lr=0.8, weight_decay=5e-5, warmup_epochs=5, lighting=0.1)
CIFAR_RUN = dict(PYCLS, epochs=200, batch_size=128, lr=0.1, weight_decay=5e-4, precise_bn=1024, style="cifar")
TUNE = dict(fit_head=True, optimizer="adamw", schedule="onecycle", lr=3e-4, weight_decay=0.01, amp="auto")

RECIPES: dict[str, Record] = {
    "demo": dict(QUICK, total_iter=600, eval_steps=150),
    "small": dict(QUICK | MUON, total_iter=900, eval_steps=300, label_smoothing=0.1),
    "imagenet": dict(IMAGENET_RUN, model="regnety_400mf"),
    "cifar10": dict(CIFAR_RUN, model="resnet56"),
    "probe": dict(TUNE, epochs=0, freeze=True),
    "finetune": dict(TUNE, epochs=10, head_lr=30.0),
}

# ---------------------------------------------------------------- data

# A style is a model's preprocessing: the short side goes to "resize" pixels by "filter", a square of "crop" is cut out,
# and "mean" and "std" (R, G, B in 0..1) normalise it. "shift" augments by small moves in place of random crops.
IMAGENET = dict(crop=224, resize=256, mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225], bgr=False, shift=False)
CIFAR = dict(mean=[125.3 / 255, 123.0 / 255, 113.9 / 255], std=[63.0 / 255, 62.1 / 255, 66.7 / 255])
STYLES: dict[str, Record] = {
    "pycls": dict(IMAGENET, filter="opencv", bgr=True),
    "torchvision": dict(IMAGENET, filter="bilinear"),
    "timm": dict(IMAGENET, filter="bicubic", resize=235),
    "cifar": dict(CIFAR, filter="bilinear", crop=32, resize=32, bgr=False, shift=True),
}

LIGHTING = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]])
LIGHTING *= [0.2175, 0.0188, 0.0045]  # ImageNet's principal colours, each times its weight


def resize(image: np.ndarray, height: int, width: int, method: str) -> np.ndarray:
    """With OpenCV's plain bilinear, as pycls does, or with Pillow's antialiased filters, which torch also has."""
    if method == "opencv" or image.shape[:2] == (height, width):
        return cv2.resize(image, (width, height))

    pixels = torch.from_numpy(np.ascontiguousarray(image)).permute(2, 0, 1)[None]  # (1, 3, H, W)
    pixels = F.interpolate(pixels, (height, width), mode=method, antialias=True)
    return pixels[0].permute(1, 2, 0).numpy()


def centre_crop(image: np.ndarray, style: Record) -> np.ndarray:
    """The input for evaluation: the middle square of the resized picture."""
    size = style["crop"]
    short = min(image.shape[:2])

    # A thin strip would fill the memory when enlarged, and its ends are cut off anyway.
    top, left = (max(0, side - 64 * short) // 2 for side in image.shape[:2])
    image = image[top : image.shape[0] - top, left : image.shape[1] - left]

    height, width = (side * style["resize"] // short for side in image.shape[:2])
    if style.get("squash"):  # some of timm's models give up the proportions
        height = width = style["resize"]
    image = resize(image, height, width, style["filter"])

    whole = math.ceil if style["filter"] == "opencv" else round  # as pycls does, or as torchvision does
    top = whole((height - size) / 2)
    left = whole((width - size) / 2)
    return image[top : top + size, left : left + size]


def random_crop(image: np.ndarray, style: Record, min_area: float) -> np.ndarray:
    """pycls's augmentation: a share of the area from `min_area` up, cut out before anything else is done to it."""
    height, width = image.shape[:2]
    size = style["crop"]

    for _ in range(10):
        area = np.random.uniform(min_area, 1) * height * width
        aspect = np.random.uniform(3 / 4, 4 / 3)
        h = round(math.sqrt(area / aspect))
        w = round(math.sqrt(area * aspect))
        if np.random.rand() < 0.5:
            h, w = w, h

        if 0 < h <= height and 0 < w <= width:
            top = np.random.randint(max(1, height - h))
            left = np.random.randint(max(1, width - w))
            return resize(image[top : top + h, left : left + w], size, size, style["filter"])

    return centre_crop(image, style | {"resize": size})  # no box fitted


def random_shift(image: np.ndarray, style: Record) -> np.ndarray:
    """The augmentation for small pictures: move by up to an eighth, filling with the mean colour."""
    size = len(image)
    pad = max(1, size // 8)
    colour = [255 * value for value in style["mean"][::-1]]  # BGR
    padded = cv2.copyMakeBorder(image, pad, pad, pad, pad, cv2.BORDER_CONSTANT, value=colour)

    top, left = np.random.randint(2 * pad, size=2)
    return padded[top : top + size, left : left + size]


class Images(torch.utils.data.Dataset):
    """Samples of image (S, S, 3) uint8 BGR and label, from packed (file or array, label) items.

    With `args` they are augmented. Unless `strict`, a file that cannot be read is named under "skipped", and a random
    other one stands in.
    """

    def __init__(self, items: Any, style: Record, args: Args | None = None, strict: bool = False) -> None:
        self.items = items
        self.style = style
        self.args = args
        self.strict = strict
        self.checksum: str | None = None  # by these two, a checkpoint knows its data
        self.split: Record | None = None
        self.skipped: set[str] = set()
        self.shrunk: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Record:
        problem = ""
        for _ in range(20):
            source, label = self.items[index]
            try:
                image = self.picture(source)
            except (UserError, OSError) as error:
                if self.strict:
                    raise
                problem = problem or str(error)
                index = np.random.randint(len(self))
                continue

            if self.args and np.random.rand() < self.args.flip:
                image = cv2.flip(image, 1)
            return {"image": np.ascontiguousarray(image), "label": label, "skipped": problem}

        raise UserError(f"too many files cannot be read, such as {problem}")

    def picture(self, source: str | np.ndarray) -> np.ndarray:
        if self.style["shift"]:
            image = self.small_picture(source)
            return random_shift(image, self.style) if self.args else image

        image = common.as_picture(source)
        return random_crop(image, self.style, self.args.min_area) if self.args else centre_crop(image, self.style)

    def small_picture(self, source: str | np.ndarray) -> np.ndarray:
        """Decoding a photo takes longer than a small model's step, so up to 128 MiB of crops are kept."""
        if not isinstance(source, str):
            return centre_crop(source, self.style)
        if source in self.shrunk:
            return self.shrunk[source]

        image = centre_crop(common.read_image(source), self.style).copy()
        if len(self.shrunk) * image.size < 2**27:
            self.shrunk[source] = image
        return image

    def count_skipped(self, batch: Record) -> None:
        """Name each unreadable file once, and stop at more than 1% of the set."""
        for problem in set(filter(None, batch["skipped"])) - self.skipped:
            self.skipped.add(problem)
            message = f"warning: {len(self.skipped)} skipped so far; {problem}"
            log(message, show=False)
            common.warn(message)  # from any rank
            if len(self.skipped) > min(1000, max(5, len(self) // 100)):
                raise UserError(f"{len(self.skipped)} files cannot be read, which is too many; the last is {problem}")


def normalise(images: Tensor, style: Record, tints: np.ndarray | float = 0) -> Tensor:
    """Float BGR (N, 3, S, S) in 0..255 -> the model's input. `tints`, (N, 3) RGB in 0..1, are added to the pictures."""
    mean = np.array([style["mean"]]) - tints
    numbers = 255 * np.stack(np.broadcast_arrays(mean, style["std"]))  # (2, N or 1, 3)
    if style["bgr"]:
        numbers = numbers[..., ::-1]
    else:
        images = images.flip(1)

    # The copy must not make a step wait for the GPU. But on MPS, one that does not wait may read freed memory.
    staged = torch.from_numpy(numbers.astype(np.float32))[..., None, None]
    if images.is_cuda:
        staged = staged.pin_memory()
    shift, scale = staged.to(images.device, non_blocking=not images.is_mps)
    return images.sub_(shift).div_(scale)


def to_input(run: common.Run, pixels: Tensor, style: Record, lighting: float = 0) -> Tensor:
    """uint8 BGR (N, S, S, 3) -> a model's input (N, 3, crop, crop), with colour noise of deviation `lighting`."""
    images = run.images(pixels)
    if images.shape[-1] != style["crop"]:  # for a second model, such as a teacher
        images = F.interpolate(images, style["crop"], mode="bilinear", antialias=True)

    tints = np.random.normal(0, lighting, (len(pixels), 3)) @ LIGHTING.T
    return normalise(images, style, tints)


def generate_shapes(numbers: range) -> Iterator[tuple[np.ndarray, int]]:
    """The demo's data: a shape of any colour, size and angle, among clutter."""
    outlines = [[1] * 3, [1] * 4, [1] * 24, [1, 0.45] * 5, [1, 0.3] * 4, [1, 0.4] * 2]  # radii round the centre
    for number in numbers:
        rng = np.random.default_rng(number)
        label = number % 6

        image = cv2.resize(rng.integers(0, 130, (4, 4, 3), np.uint8), (32, 32))
        for ends in rng.integers(0, 32, (2, 2, 2)).tolist():
            cv2.line(image, *ends, rng.integers(0, 256, 3).tolist(), 1, cv2.LINE_AA)

        radii = np.array(outlines[label]) * rng.uniform(8, 13)
        turns = np.arange(len(radii)) / len(radii) + rng.random()
        points = radii * np.exp(2j * np.pi * turns)
        corners = 16 * (np.column_stack([points.real, points.imag]) + rng.uniform(12, 20, 2))  # in 1/16 px
        cv2.fillPoly(image, [corners.astype(np.int32)], rng.integers(110, 256, 3).tolist(), cv2.LINE_AA, shift=4)
        yield image, label


def list_classes(folder: Path, names: list[str]) -> Iterator[tuple[str, int]]:
    """(file, label) for the pictures in folder/CLASS/."""
    labels = {name: label for label, name in enumerate(names)}
    for name in common.list_subfolders(folder):
        for file in common.list_images(folder / name):
            if name not in labels:
                raise UserError(f"{folder / name} is none of the {len(names)} classes; rename it, or give --classes")
            yield file, labels[name]


def checksum_of(items: common.Packed) -> str:
    """The same for the same pictures and labels, wherever they lie."""
    if not items or not isinstance(items[0][0], str):
        return common.data_checksum(items)
    facts = ((os.path.basename(file), label) for file, label in items)
    return common.data_checksum(facts, [file for file, _ in items])


def given_classes(args: Args, checkpoint: Any) -> Any:
    """The names in --classes. Weights that are only run bring their own, and a run remembers those of its file."""
    is_known = args.test or args.predict or (args.continues and args.classes)
    stored = checkpoint["spec"]["names"] if is_known else None
    if not args.classes or (stored and "classes" not in args.typed):
        return stored
    if names := common.read_lines(args.classes):
        return names
    raise UserError(f"{args.classes} is empty; give one class name a line")


def read_items(args: Args, checkpoint: Any, run: Any) -> tuple[list[str], Record, Any]:
    """The class names, the (file or BGR array, label) items of each split, and the hold-out's record."""
    if not args.data and args.recipe == "demo":
        names = ["triangle", "square", "circle", "star", "cross", "diamond"]
        return names, {"train": generate_shapes(range(600, 12_600)), "val": generate_shapes(range(600))}, None

    names = given_classes(args, checkpoint)
    if args.data and not common.has_folder("readers"):
        train = Path(args.data, args.train_folder or "train")
        val = Path(args.data, args.val_folders[0] if args.val_folders else "val")
        if train.is_dir() and val.is_dir():
            names = names or common.list_subfolders(train)
            return names, {"train": list_classes(train, names), "val": list_classes(val, names)}, None

    from readers import pictures  # reads every layout, and keeps what is scored out of training

    read = partial(pictures.read, args, names, checkpoint, checksum_of)
    return run.from_rank_0(read) if run else read()


def load_data(args: Args, checkpoint: Any, run: Any = None) -> tuple[Images, Record, Record]:
    """The training set, the sets to score, and the `spec` of a model for them."""
    names, items, split = read_items(args, checkpoint, run)
    if not 2 <= len(set(names)) == len(names) <= common.MAX_CLASSES:
        raise UserError(f"{args.classes or args.data}: 2 to {common.MAX_CLASSES:,} classes are needed, each named once")

    sets = {name: common.Packed(items[name]) for name in items if name != "train" or not args.test}
    counts = ", ".join(f"{len(its)} in {name}" for name, its in sets.items())
    log(f"data: {counts}; {len(names)} classes: {', '.join(names[:8])}{', ...' if len(names) > 8 else ''}")
    if not all(sets.values()):
        raise UserError(f"{args.data}: a split has no pictures in its class folders")

    if args.continues and checkpoint["ours"]:
        spec = checkpoint["spec"]
    else:
        spec = describe(args, checkpoint, names, sets.get("val"))
    if spec["names"] != names:
        raise common.DataChanged(f"{args.classes or args.data} has other classes than this run began with; add --fresh")

    train_set = Images(sets.pop("train", []), spec["style"], args)
    train_set.checksum = checksum_of(train_set.items)
    train_set.split = split
    return train_set, {name: Images(its, spec["style"], strict=args.test) for name, its in sets.items()}, spec


# ---------------------------------------------------------------- model

ACTIVATIONS: Record = {"relu": lambda: nn.ReLU(inplace=True), "silu": nn.SiLU, "swish": nn.SiLU, "gelu": nn.GELU}
STEMS = {"simple_stem_in": (3, 2), "res_stem_cifar": (3, 1), "res_stem_in": (7, 2), "pool": (3, 1)}  # kernel, stride
RESNETS = {18: [2, 2, 2, 2], 34: [3, 4, 6, 3], 50: [3, 4, 6, 3], 101: [3, 4, 23, 3], 152: [3, 8, 36, 3]}


def regnet(depth: int, w0: int, wa: float, wm: float, group_w: int, bot_mul: float = 1, stride: int = 2) -> Record:
    """The stages that RegNet's six numbers stand for."""
    # Block j is w0 + wa * j wide, rounded to w0 times a power of wm. Blocks of equal width form a stage.
    powers = np.round(np.log((w0 + wa * np.arange(depth)) / w0) / np.log(wm))
    block_widths = np.round(w0 * wm**powers / 8).astype(int) * 8
    stage_widths, depths = np.unique(block_widths, return_counts=True)

    # The inner width must be a multiple of the group width.
    widths, group_ws = [], []
    for width in stage_widths.tolist():
        inner = max(1, int(width * bot_mul))
        group = min(group_w, inner)
        unit = math.lcm(group, int(bot_mul)) if bot_mul > 1 else group
        widths.append(int(max(unit, round(inner / unit) * unit) / bot_mul))
        group_ws.append(group)

    count = len(widths)
    return dict(
        depths=depths.tolist(), widths=widths, group_ws=group_ws, strides=[stride] * count, bot_muls=[bot_mul] * count
    )


def resnet(depth: int, groups: int = 1, group_w: int = 64) -> Record:
    """The ImageNet form for the depths in RESNETS; otherwise the CIFAR form, of depth 6n + 2."""
    if depth not in RESNETS:
        stages = dict(depths=[(depth - 2) // 6] * 3, widths=[16, 32, 64], strides=[1, 2, 2])
        return dict(stages, stem_type="res_stem_cifar", stem_w=16, block_type="res_basic_block")

    found = dict(stem_type="res_stem_in", stem_w=64, depths=RESNETS[depth], strides=[1, 2, 2, 2])
    if depth < 50:
        return dict(found, widths=[64, 128, 256, 512], block_type="res_basic_block")

    group_ws = [group_w * 2**stage for stage in range(4)]
    return dict(found, widths=[256, 512, 1024, 2048], bot_muls=[groups * group_w / 256] * 4, group_ws=group_ws)


MODELS: dict[str, Record] = {  # AnyNet's arguments
    "resnet8": resnet(8) | dict(stem_type="pool", stem_w=64, widths=[64, 128, 256]),
    **{f"resnet{depth}": resnet(depth) for depth in (*RESNETS, 20, 32, 44, 56, 110)},
    "regnety_400mf": regnet(16, 48, 27.89, 2.09, 8) | dict(se_r=0.25),
}
SIZES: Record = {}  # the crop and resize of a model that is not made for 224 px
FAMILIES: Record = {"regnet": regnet, "resnet": resnet}  # with which compat/ describes other projects' models

if common.has_folder("compat"):
    from compat import pycls_zoo  # RegNetX and RegNetY in twelve sizes each, ResNeXt and EfficientNet

    MODELS |= pycls_zoo.list_models(**FAMILIES)
    SIZES |= pycls_zoo.SIZES


def conv_bn(
    name: str, c_in: int, c_out: int, kernel: int, stride: int = 1, groups: int = 1, act: str = "", bn: str = ""
) -> Record:
    """Layers by name: a convolution, its batch norm (NAME_bn, or `bn`), and the activation if one is given."""
    conv = nn.Conv2d(c_in, c_out, kernel, stride, kernel // 2, groups=groups, bias=False)
    nn.init.normal_(conv.weight, std=math.sqrt(2 / (kernel * kernel * c_out)))

    layers = {name: conv, bn or f"{name}_bn": nn.BatchNorm2d(c_out)}
    if act:
        layers[f"{name}_af"] = ACTIVATIONS[act]()
    return layers


def chain(layers: Record, **more: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers | more))


class SqueezeExcite(nn.Module):
    """Scales each channel by a gate that is computed from the means of all channels."""

    def __init__(self, channels: int, width: int, act: str) -> None:
        super().__init__()
        squeeze = nn.Conv2d(channels, width, 1)
        excite = nn.Conv2d(width, channels, 1)
        for conv in (squeeze, excite):
            nn.init.normal_(conv.weight, std=math.sqrt(2 / conv.out_channels))
        self.f_ex = nn.Sequential(squeeze, ACTIVATIONS[act](), excite, nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.f_ex(F.adaptive_avg_pool2d(x, 1))


class ResidualBlock(nn.Module):
    """act(shortcut + f); without `act`, f plus the input where the shapes allow."""

    def __init__(self, c_in: int, c_out: int, stride: int, layers: Record, act: str) -> None:
        super().__init__()
        self.same = c_in == c_out and stride == 1
        self.projects = bool(act) and not self.same
        if self.projects:
            self.proj, self.bn = conv_bn("proj", c_in, c_out, 1, stride).values()
        self.f = chain(layers)
        self.af = ACTIVATIONS[act]() if act else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.f(x)
        if self.same:
            y += x
        elif self.projects:
            y += self.bn(self.proj(x))
        return self.af(y)


class AnyNet(nn.Sequential):
    """(N, 3, H, W), normalised -> (N, classes) logits. A stem, stages of one kind of block, and a head."""

    def __init__(
        self,
        depths: Sequence[int],
        widths: Sequence[int],
        strides: Sequence[int],
        num_classes: int = 1000,
        stem_type: str = "simple_stem_in",
        stem_w: int = 32,
        block_type: str = "res_bottleneck_block",
        bot_muls: Sequence[float] = (),
        group_ws: Sequence[int] = (),
        stride_1x1: bool = False,
        exp_ratios: Sequence[float] = (),
        kernels: Sequence[int] = (),
        se_r: float = 0,
        head_w: int = 0,
        activation: str = "relu",
        dc_ratio: float = 0,
        dropout_ratio: float = 0,
        bn_eps: float = 1e-5,
        bn_momentum: float = 0.1,
        zero_init: bool = False,
    ) -> None:
        super().__init__()
        act = activation

        def block(stage: int, c_in: int, c_out: int, stride: int) -> nn.Module:
            if block_type == "mbconv":
                from compat.pycls_zoo import MBConv  # EfficientNet's

                sizes = c_in, c_out, stride, exp_ratios[stage], kernels[stage]
                return MBConv(*sizes, se_r, dc_ratio, act, conv_bn, SqueezeExcite)

            if "bottleneck" in block_type:  # 1x1, grouped 3x3, perhaps a gate, and 1x1
                inner = round(c_out * bot_muls[stage]) if bot_muls else c_out
                groups = inner // group_ws[stage] if group_ws else inner
                stride_a, stride_b = (stride, 1) if stride_1x1 else (1, stride)
                f = conv_bn("a", c_in, inner, 1, stride_a, act=act)
                f |= conv_bn("b", inner, inner, 3, stride_b, groups, act)
                if se_r:
                    f["se"] = SqueezeExcite(inner, round(c_in * se_r), act)
                f |= conv_bn("c", inner, c_out, 1)
            else:
                f = conv_bn("a", c_in, c_out, 3, stride, act=act)
                f |= conv_bn("b", c_out, c_out, 3)

            if block_type == "vanilla_block":
                return chain(f, b_af=ACTIVATIONS[act]())
            if zero_init:  # of the last batch norm, so that the block starts as its shortcut
                nn.init.zeros_(list(f.values())[-1].weight)
            return ResidualBlock(c_in, c_out, stride, f, "" if "linear" in block_type else act)

        self.stem = chain(conv_bn("conv", 3, stem_w, *STEMS[stem_type], act=act, bn="bn"))
        if stem_type in ("res_stem_in", "pool"):
            self.stem.pool = nn.MaxPool2d(3, 2, 1)

        c_in = stem_w
        for stage, (depth, width, stride) in enumerate(zip(depths, widths, strides, strict=True)):
            blocks = {"b1": block(stage, c_in, width, stride)}  # only the first strides and widens
            for number in range(2, depth + 1):
                blocks[f"b{number}"] = block(stage, width, width, 1)
            self.add_module(f"s{stage + 1}", chain(blocks))
            c_in = width

        head = {}
        if head_w:
            head = conv_bn("conv", c_in, head_w, 1, act=act, bn="conv_bn" if block_type == "mbconv" else "bn")
        fc = nn.Linear(head_w or c_in, num_classes)
        nn.init.normal_(fc.weight, std=0.01)
        nn.init.zeros_(fc.bias)
        self.head = chain(
            head, pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), dropout=nn.Dropout(dropout_ratio), fc=fc
        )

        for norm in batch_norms(self):
            norm.eps = bn_eps
            norm.momentum = bn_momentum


def build_model(options: Record, model_file: str | None = None) -> nn.Module:
    """From "num_classes" and a row of MODELS, or a model file's "name". A fork's class needs a row and a branch."""
    if "name" not in options:
        return AnyNet(**options)
    if options["name"].startswith("timm:"):
        from compat import timm_models

        return timm_models.build(**options)

    sizes = dict(options)
    return common.import_model("cls", sizes.pop("name"), model_file).build(**sizes)


def batch_norms(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]


def head_names(model: nn.Module) -> list[str]:
    """The submodules that give the logits. A model of your own names one or more in its attribute `head_name`."""
    names = getattr(model, "head_name", "head.fc")
    return [names] if isinstance(names, str) else list(names)


def head_parameters(model: nn.Module) -> list[nn.Parameter]:
    heads = tuple(f"{name}." for name in head_names(model))
    if found := [parameter for name, parameter in model.named_parameters() if name.startswith(heads)]:
        return found
    fix = "name it in the attribute head_name, or give --head_lr 1 and no --freeze"
    raise UserError(f"{type(model).__name__} has no last layer called {head_names(model)}; {fix}")


# ---------------------------------------------------------------- loss and metrics


def mix(images: Tensor, labels: Tensor, mixup: float, cutmix: float) -> tuple[Tensor, list[tuple[float, Tensor]]]:
    """Mixup or CutMix: the images, and their labels as (share, labels) pairs."""
    if not (mixup or cutmix):
        return images, [(1, labels)]

    cut = cutmix and (not mixup or np.random.rand() < 0.5)  # with both, a coin decides for each batch
    alpha = cutmix if cut else mixup
    share = float(np.random.beta(alpha, alpha))
    partners = torch.randperm(len(images), device=images.device)

    if cut:
        size = np.array(images.shape[2:])
        centre = np.random.randint(size)
        half = (size * math.sqrt(1 - share)).astype(int) // 2
        top, left = (centre - half).clip(0, size)
        bottom, right = (centre + half).clip(0, size)
        images[:, :, top:bottom, left:right] = images[partners, :, top:bottom, left:right]
        share = float(1 - (bottom - top) * (right - left) / size.prod())  # the border may have clipped the box
    else:
        images = torch.lerp(images[partners], images, share)
    return images, [(share, labels), (1 - share, labels[partners])]


def compute_loss(logits: Tensor, targets: list[Any], args: Args, prior: Any = 0) -> tuple[Tensor, Record]:
    """The loss, and further terms to log. With the classes' log shares as `prior`, the model learns them as equals."""
    logits = logits.float() + prior
    loss: Any = 0
    for share, labels in targets:
        loss += share * F.cross_entropy(logits, labels, label_smoothing=args.label_smoothing)
    return loss, {}


def parameter_groups(args: Args, model: nn.Module) -> list[Record]:
    """pycls's groups in pycls's order, so that its optimiser state fits; then the head, if it has a rate of its own."""
    # At the trunk's rate, a new last layer would not learn in the few steps that a small set gives.
    head = head_parameters(model) if args.head_lr != 1 else []

    group_of = {parameter: "bias" if "bias" in name else "rest" for name, parameter in model.named_parameters()}
    for norm in batch_norms(model):
        group_of |= dict.fromkeys(norm.parameters(), "bn")
    group_of |= dict.fromkeys(head, "head")

    groups = []
    for group, decay in {"bn": args.bn_weight_decay, "bias": args.bias_weight_decay, "rest": None}.items():
        params = [parameter for parameter, its in group_of.items() if its == group]
        groups.append({"params": params, "weight_decay": args.weight_decay if decay is None else decay})
    if head:
        groups.append({"params": head, "lr": args.lr * args.head_lr})
    return groups


def build_optimizer(run: common.Run, model: nn.Module) -> torch.optim.Optimizer:
    args = run.args
    groups = parameter_groups(args, model)
    if args.optimizer == "sgd":
        return run.optimizer(
            torch.optim.SGD, groups, momentum=args.momentum, dampening=args.dampening, nesterov=args.nesterov
        )
    if args.optimizer == "muon":
        return run.optimizer(common.Muon, groups, momentum=args.momentum)

    kind = torch.optim.AdamW if args.optimizer == "adamw" else torch.optim.Adam
    return run.optimizer(kind, groups, betas=tuple(args.betas))


def schedule(run: common.Run, step: int) -> tuple[float, None]:
    """--lr_policy: pycls's learning rate, which changes once an epoch, as a share of --lr."""
    args = run.args
    epoch = step // run.epoch_steps
    done = epoch / math.ceil(run.total_steps / run.epoch_steps)
    if args.lr_policy == "cos":
        factor = args.min_lr + (1 - args.min_lr) * (1 + math.cos(math.pi * done)) / 2
    else:
        from compat import pycls_training

        factor = pycls_training.other_policy(args, epoch, done)

    if epoch < args.warmup_epochs:
        factor *= args.warmup_factor + (1 - args.warmup_factor) * epoch / args.warmup_epochs
    return factor * min(1, (step + 1) / (args.warmup + 1)), None


def set_mode(model: nn.Module, args: Args) -> None:
    """A layer in eval mode keeps its batch-norm statistics, and normalises by them."""
    model.train(not args.freeze)
    if args.freeze_bn:
        for norm in batch_norms(model):
            norm.eval()


def best_labels(scores: np.ndarray) -> np.ndarray:
    """The best five in order, the lower label among equals. Sorting all of 21,841 would take longer than the model."""
    count = min(5, len(scores))
    least = np.partition(scores, -count)[-count]
    candidates = np.flatnonzero(~(scores < least))
    return candidates[np.argsort(-scores[candidates], kind="stable")[:count]]


@torch.no_grad()
def infer(run: common.Run, model: nn.Module, dataset: Images) -> Iterator[tuple[int, np.ndarray]]:
    """(index, probabilities) for this rank's readable images."""
    for batch in run.eval_batches(dataset):
        dataset.count_skipped(batch)
        with run.autocast():
            logits = model(to_input(run, batch["image"], dataset.style))
        scores = logits.float().softmax(1).cpu().numpy()

        for index, row, skipped in zip(batch["index"], scores, batch["skipped"], strict=True):
            if not skipped:
                yield index, row


def evaluate(run: common.Run, model: nn.Module, dataset: Images, spec: Record) -> Record:
    """Accuracy in percent. Also writes preview.png."""
    found = {index: (index, best_labels(scores), scores.max()) for index, scores in infer(run, model, dataset)}
    if not (rows := run.gather(found)):
        raise UserError("none of the validation pictures can be read; replace them")
    indices, ranked, confidence = map(np.array, zip(*rows, strict=True))
    labels = np.array([dataset.items[index][1] for index in indices])
    hits = ranked == labels[:, None]  # (samples, up to 5)

    names = spec["names"]
    tiles = []
    for i in np.lexsort((-confidence, hits[:, 0]))[:12]:  # the most confident mistakes come first
        caption = f"{names[labels[i]]} -> {names[ranked[i, 0]]} {confidence[i]:.0%}"
        tiles.append((dataset[indices[i]]["image"], caption))
    run.preview(tiles)

    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return {
        "samples": len(labels),
        "top1": 100 * float(hits[:, 0].mean()),
        "top5": 100 * float(hits.any(1).mean()) if len(names) > 5 else None,
        "mean_class": 100 * float(np.mean(np.bincount(classes, hits[:, 0]) / counts)),
        "largest_class": 100 * int(counts.max()) / len(labels),
    }


def validate(run: common.Run, train_set: Images, sets: dict[str, Images], spec: Record) -> None:
    """Score the model, and its EMA if there is one. Step 0 scores the weights as they came."""
    args = run.args
    results = {}
    for ending, model in run.models.items():
        if args.precise_bn and run.step and not (args.freeze or args.freeze_bn) and batch_norms(model):
            precise_bn(run, model, train_set, spec["style"])
        for name in sets if run.step == run.total_steps else ["val"]:  # a test split is scored once
            results[name + ending] = evaluate(run, model, sets[name], spec)
    run.report(results, args.metric)


@torch.no_grad()
def precise_bn(run: common.Run, model: nn.Module, dataset: Images, style: Record) -> None:
    """Set the running statistics to plain averages over augmented training batches."""
    args = run.args
    twin = copy.deepcopy(model).train()  # so a stop leaves `model` as it was
    norms = batch_norms(twin)
    for norm in norms:
        norm.momentum = 1  # the running statistics become the last batch's

    # Batches as large as batch norm sees in training, which also fit the memory.
    parts = run.world * args.accum if args.split_precise_bn else run.world
    size = max(2, run.batch_size // parts)
    count = max(size, min(args.precise_bn, len(dataset)) // size * size)
    order = np.random.default_rng([args.seed, run.step]).permutation(len(dataset))[:count].tolist()

    found = {}
    for batch in run.eval_batches(torch.utils.data.Subset(dataset, order), size, seed=run.step):
        first = batch["index"][0]
        common.seed_everything(args.seed, run.step, first)
        twin(to_input(run, batch["image"], style, args.lighting))
        statistics = [torch.stack([norm.running_mean, norm.running_var]) for norm in norms]
        found[first] = torch.cat(statistics, 1).cpu()  # (2, all channels)

    averages = torch.stack(run.gather(found)).mean(0).split([norm.num_features for norm in norms], 1)
    for norm, (mean, variance) in zip(batch_norms(model), averages, strict=True):
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)


# ---------------------------------------------------------------- the spec: what rebuilds a model and its input


def read_checkpoint(source: Any, args: Args | None = None) -> Record:
    """Ours, as it is. Any other weights, or their name in pycls's zoo, get our tensors' names and a spec."""
    if not common.is_name(source):
        source = common.read_checkpoint(source, "cls")
        if source["ours"]:
            return source

    from compat import cls_weights  # pycls's, torchvision's, timm's and Meta's

    return cls_weights.translate(source, args, build_sample, FAMILIES)


def build_sample(options: Record, model_file: str | None) -> nn.Module:
    """A throwaway model to ask about its input and its head. It leaves torch's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        return build_model(options | {"num_classes": 2}, model_file)


def choose_model(args: Args, stated: Record) -> Record:
    """`build_model`'s options. --network, and a config, describe a whole model."""
    if "network" in args.explicit:
        return args.network
    if not (args.model or stated):
        raise UserError(f"-n {args.recipe} needs a model: give --checkpoint or --model")

    if "model" in args.typed and args.model in MODELS:  # a checkpoint may vary a row, but RegNetY is no RegNetX
        variable = {"stem_type", "activation", "stride_1x1", "bn_eps", "bn_momentum", "dc_ratio", "dropout_ratio"}
        return MODELS[args.model] | {name: stated[name] for name in stated if name in variable}
    return common.choose_model(args, MODELS.get(args.model, {"name": args.model}), stated)


def at_size(style: Record, crop: int) -> Record:
    """`style` for another side of the input, showing the same share of a picture."""
    return style | dict(crop=crop, resize=round(crop * style["resize"] / style["crop"]))


def overlay(style: Record, changes: Any, source: str) -> Record:
    """`style` with a user's changes. `source` is for messages."""
    if common.has_folder("compat"):
        from compat import cls_checks

        cls_checks.check_style(style, changes, source)
    return at_size(style, changes.get("crop", style["crop"])) | changes


def default_style(args: Args, options: Record, side: int) -> Record:
    """The preprocessing of a model whose weights do not state one."""
    style = overlay(STYLES[args.style], args.sizes or {}, "--sizes")
    if side:
        style = at_size(style, side)
    if "name" in options:  # BGR is pycls's habit, and nobody else's
        sample = build_sample(options, args.model_file)
        return overlay(style | dict(bgr=False), getattr(sample, "style", {}), f"{type(sample).__name__}.style")
    return style if style["shift"] else style | SIZES.get(args.model, {})


def describe(args: Args, checkpoint: Any, names: list[str], val_items: Any = None) -> Record:
    """The spec: the model's options, its style and the class names."""
    stated = checkpoint["spec"] if checkpoint else {"model": {}, "style": None}
    options = choose_model(args, stated["model"])

    # The small recipe gives larger pictures twice the size, and a stem that halves it again.
    side = 0
    if args.recipe == "small" and not (checkpoint or args.im_size):
        with contextlib.suppress(UserError):  # the loader reports an unreadable file
            side = 64 if min(common.as_picture(val_items[0][0]).shape[:2]) >= 64 else 0
    if side and "depths" in options:
        options = options | dict(stem_type="res_stem_in")

    style = STYLES[args.style] if "style" in args.typed else stated["style"] or default_style(args, options, side)
    if "sizes" in args.explicit - args.typed:  # a config sets the sizes, while the colours stay those of the weights
        style = style | dict(crop=args.sizes["crop"], resize=args.sizes["resize"])
    if args.im_size:
        style = at_size(style, args.im_size)
    if "sizes" in args.typed:
        style = overlay(style, args.sizes, "--sizes")
    if options.get("name", "").startswith("timm:"):  # a transformer is built for one size
        options = options | dict(size=style["crop"])

    if "min_area" in args.typed and style["shift"]:
        raise UserError("--min_area needs random crops, and this model's pictures are shifted; leave it out")
    if common.has_folder("compat"):
        from compat import cls_checks

        cls_checks.check_classes(args, stated["model"], names)

    order = "BGR" if style["bgr"] else "RGB"
    log(f"input: {order}, short side {style['resize']} ({style['filter']}), crop {style['crop']}")
    return {"model": options | {"num_classes": len(names)}, "style": style, "names": names}


def probe(model: nn.Module, spec: Record) -> Tensor:
    """The logits for a fixed picture. A checkpoint stores them, and so tells its own network from an edited one."""
    picture = cv2.resize((255 * common.pattern(6, 8, 3)).astype(np.uint8), (64, 48), interpolation=cv2.INTER_NEAREST)
    pixels = torch.from_numpy(centre_crop(picture, spec["style"]).copy())[None]
    return model(normalise(common.to_images(pixels, next(model.parameters()).device), spec["style"]))


def prepare_model(run: common.Run, spec: Record) -> tuple[nn.Module, nn.Module]:
    """The model with its weights on the device, and the same wrapped for training."""
    model: Any = build_model(spec["model"], run.args.model_file)
    if run.spec and run.spec["model"] != spec["model"]:  # a flag has changed the network
        run.checkpoint.pop("answer", None)
    if run.checkpoint and hasattr(model, "resized"):  # a transformer of timm's, whose weights are for one size
        run.checkpoint = model.resized(run.checkpoint)

    if run.args.freeze and run.training:
        model.requires_grad_(False)
        for parameter in head_parameters(model):
            parameter.requires_grad = True

    heads = "|".join([r"(aux_)?head\w*", *map(re.escape, head_names(model))])  # may be reinitialised for other classes
    return model, run.prepare(model, spec, rf"({heads})\.", probe)


def fit_head(run: common.Run, model: nn.Module, train_set: Images, val_set: Images) -> Any:
    """Fit the last layer to the features. Returns the `prior` for `compute_loss`."""
    if run.args.recipe == "finetune" and not common.has_folder("compat"):
        log("no last layer is fitted before fine-tuning, unless you copy plainvision's compat/ here")
        run.adopt({"fit_head": False})
    if not run.args.fit_head:
        return 0

    from compat import linear_probe

    return linear_probe.start(run, head_names(model), train_set, val_set, to_input)


def load_model(source: Any, model_file: str | None = None, spec: Any = None) -> nn.Module:
    """A checkpoint of ours, pycls's, torchvision's or timm's, in eval mode, with its `style` and its class `names`."""
    checkpoint = read_checkpoint(source)
    spec = spec or checkpoint["spec"]
    model: Any = build_model(spec["model"], model_file).eval()
    common.load_weights(model, getattr(model, "resized", dict)(checkpoint))
    if spec["model"] == checkpoint["spec"]["model"]:
        common.check_answer(model, checkpoint, probe)

    model.style = spec["style"] or model.style
    model.names = spec["names"]
    return model


# ---------------------------------------------------------------- prediction


class Predictor:
    """Predictor("best.pth")("cat.jpg") -> up to five of {"label", "name", "score"}, best first.

    A picture is a path, or a BGR uint8 array as OpenCV reads it.
    """

    def __init__(self, source: Any, device: Any = "auto", model_file: str | None = None, spec: Any = None) -> None:
        self.device = common.choose_device(device)
        self.model: Any = common.to_device(load_model(source, model_file, spec), self.device)
        self.autocast: Any = contextlib.nullcontext  # float32, unless --predict was given --amp

    def __call__(self, picture: Any) -> list[Record]:
        return self.batch([picture])[0]

    def batch(self, pictures: Sequence[Any]) -> list[list[Record]]:
        return self.classify([self.crop(picture) for picture in pictures])

    def crop(self, picture: Any) -> np.ndarray:
        return centre_crop(common.as_picture(picture), self.model.style).copy()

    @torch.no_grad()
    def classify(self, crops: Sequence[np.ndarray]) -> list[list[Record]]:
        pixels = torch.from_numpy(np.stack(crops))  # (N, S, S, 3)
        images = normalise(common.to_images(pixels, self.device), self.model.style)
        with common.full_float32(self.device), self.autocast():
            logits = self.model(images)

        answers = []
        for scores in logits.float().softmax(1).cpu().numpy():
            best = best_labels(scores).tolist()
            answers.append([{"label": k, "name": self.model.names[k], "score": float(scores[k])} for k in best])
        return answers


def predict(run: common.Run) -> None:
    from prediction import classes  # over folders and videos, with the results stored as they come

    args = run.args
    spec = describe(args, run.checkpoint, given_classes(args, run.checkpoint))
    classes.label_pictures(run, Predictor(run.checkpoint, run.device, args.model_file, spec))


# ---------------------------------------------------------------- flags

CIFAR_FILES = ("batches.meta", "cifar-10-batches-py/batches.meta", "meta", "cifar-100-python/meta")


def make_parser() -> common.Parser:
    parser = common.Parser("cls", __doc__, RECIPES, [*MODELS, "timm:NAME"])

    add = parser.group("data")
    add("--classes", "a file of class names in label order, one a line")
    add("--train_folder", "the split to train on; otherwise found by its name")
    add("--val_folders", "the split to score: the first of these that exists; otherwise found by its name", nargs="+")
    parser.settings("data", find_splits=True)  # so that readers/ finds the splits of a run that began without it
    if common.has_folder("readers"):
        from readers import pictures

        pictures.add_flags(add)

    add = parser.group("model")
    add("--im_size", "the input's side, if not the weights' or recipe's", None, common.number(int, 1, common.MAX_SIDE))
    add("--style", "whose preprocessing to use; if not typed, the weights' own comes first", "pycls", list(STYLES))
    add("--sizes", 'changes to the preprocessing, as {"crop": 96, "bgr": false}', None, common.json_object)
    add("--network", 'an AnyNet, as {"depths": [2], "widths": [64], "strides": [2]}', None, common.json_object)

    add = parser.group("training")
    add("--metric", "what best.pth follows", "mean_class", ["mean_class", "top1"], older="top1")
    add("--fit_head", "start from a last layer fitted to the features, with rates to suit, and balance the loss", False)
    add("--freeze", "train the last layer only", False)
    add("--freeze_bn", "keep batch norm's statistics, as finetune does", False)
    add("--head_lr", "the last layer's learning rate, as a multiple of --lr", 1.0, common.AMOUNT)
    add("--optimizer", "the optimiser", "sgd", ["sgd", "adam", "adamw", "muon"])
    add("--momentum", "of sgd and muon", 0.9, common.SHARE)
    add("--nesterov", "Nesterov's momentum in sgd", True)
    add("--betas", "of adam and adamw", [0.9, 0.999], common.number(float, 0, 0.999999), nargs=2)
    add("--bn_weight_decay", "otherwise --weight_decay", None, common.AMOUNT)
    add("--bias_weight_decay", "otherwise --weight_decay", None, common.AMOUNT)
    add("--lr_policy", "pycls's --schedule, which moves once an epoch", None, ["cos", "lin", "exp", "steps"])
    add("--warmup_epochs", "of --lr_policy", 0, common.NATURAL)
    add("--precise_bn", "samples for new batch-norm statistics before each validation", 0, common.NATURAL)
    add("--split_precise_bn", "split the batches of --precise_bn as --accum splits training's", True, older=False)

    add("--flip", "share of the pictures that is mirrored; 0 for digits or text", 0.5, common.SHARE)
    add("--min_area", "least share of a picture in a random crop", 0.08, common.SHARE)
    add("--lighting", "deviation of the colour noise", 0.0, common.AMOUNT)
    add("--label_smoothing", "share of the target spread over all classes", 0.0, common.SHARE)
    add("--mixup", "its alpha; 0 is off", 0.0, common.AMOUNT)
    add("--cutmix", "its alpha; 0 is off", 0.0, common.AMOUNT)

    add = parser.group("pycls and its Ascend port")
    add("--cfg", "a pycls config", dest="config")
    add("overrides", "KEY VALUE pairs, for --cfg", nargs="*")
    parser.settings("training", dampening=0.0, min_lr=0.0, warmup_factor=0.1, ema_alpha=0.0)  # no recipe changes these
    if common.has_folder("compat"):
        from compat import pycls_training

        pycls_training.add_flags(parser)

    parser.show("classes", "im_size", "freeze", "optimizer", "flip", "cfg")
    return parser


def parse_args(argv: Sequence[str] | None = None) -> Args:
    parser = make_parser()
    typed = parser.typed(argv)
    if "schedule" in typed:
        typed.setdefault("lr_policy", None)  # a recipe's would overrule it

    config = None
    if typed.keys() & {"config", "overrides", "mode", "profperf"}:
        from compat import pycls

        config = pycls.translate_flags(typed, FAMILIES)

    if "checkpoint" in typed and not typed.keys() & {"test", "predict", "resume"}:
        standard = "finetune"
    elif "data" in typed and any(Path(typed["data"], name).is_file() for name in CIFAR_FILES):
        standard = "cifar10"
    else:
        standard = "imagenet"

    args = parser.resolve(typed, standard, config)
    args.schedule = args.lr_policy or args.schedule
    return args


def check_flags(args: Args) -> None:
    """Refuse a typed flag that would have no effect."""
    sgd = args.optimizer == "sgd"
    adam = "adam" in args.optimizer
    needs = [  # flags, whether they take effect, and what they need
        ({"min_lr", "lr_mult", "warmup_epochs", "warmup_factor"}, args.lr_policy, "--lr_policy"),
        ({"dampening", "nesterov"}, sgd, "--optimizer sgd"),
        ({"momentum"}, not adam, "--optimizer sgd or muon"),
        ({"betas"}, adam, "--optimizer adam or adamw"),
        ({"momentum", "betas"}, args.schedule != "onecycle", "another --schedule, as onecycle cycles the momentum"),
        ({"precise_bn"}, not (args.precise_bn and args.freeze_bn), "no --freeze_bn"),
        ({"network"}, "model" not in args.typed, "no --model"),
        ({"ema_alpha", "ema_period"}, not (args.ema and args.ema_alpha), "no --ema"),
    ]
    for flags, effective, need in needs:
        if flags & args.typed and not effective:
            raise UserError(f"--{min(flags & args.typed)} needs {need}")

    if common.has_folder("compat"):
        from compat import cls_checks

        cls_checks.check_values(args, build_sample)


# ---------------------------------------------------------------- main


@common.command()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with common.Run(args, partial(read_checkpoint, args=args)) as run:
        check_flags(args)
        if args.predict:
            return predict(run)

        train_set, sets, spec = load_data(args, run.checkpoint, run)
        model, net = prepare_model(run, spec)
        if args.test:
            return run.write_test({name: evaluate(run, model, sets[name], spec) for name in sets})

        prior = fit_head(run, model, train_set, sets["val"]) if args.fit_head else 0
        if args.ema_alpha:
            from compat import pycls_training

            pycls_training.start_ema(run)

        optimizer = build_optimizer(run, model)
        policy = partial(schedule, run) if args.lr_policy else None
        for batches in run.rounds(train_set, optimizer, policy, score_start=True):  # from one validation to the next
            set_mode(model, args)
            for batch in batches:
                train_set.count_skipped(batch)
                images = to_input(run, batch["image"], spec["style"], args.lighting)
                images, targets = mix(images, batch["label"], args.mixup, args.cutmix)

                with run.autocast():
                    logits = net(images)
                loss, terms = compute_loss(logits, targets, args, prior)
                run.update(loss, **terms)

            validate(run, train_set, sets, spec)


if __name__ == "__main__":
    main()
