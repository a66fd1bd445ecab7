"""Image classification with RegNet, ResNet and EfficientNet, on pycls's configs and on pycls's or timm's weights.

python train_cls.py                                         # demo on generated shapes
python train_cls.py -n small --data my_folders              # a small set from scratch, on a CPU
python train_cls.py --data my_folders --checkpoint hf:timm/resnet18.a1_in1k
torchrun --nproc_per_node 8 train_cls.py --cfg RegNetY-400MF_dds_8gpu.yaml --data imagenet OPTIM.MAX_EPOCH 50
python train_cls.py --checkpoint best.pth --predict photos
"""

import ast
import contextlib
import copy
import json
import math
import re
import sys
import zlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import common
    from common import Args, Record, UserError, log
else:  # installed from the wheel
    from . import common
    from .common import Args, Record, UserError, log

# ---------------------------------------------------------------- recipes

QUICK = dict(model="resnet8", style="cifar", batch_size=64, lr=0.1, weight_decay=1e-3, warmup=100, amp="auto")
PYCLS = dict(lr_policy="cos", precise_bn=8192, test_batch_size=100)
IMAGENET_RUN = dict(PYCLS, epochs=100, batch_size=1024, lr=0.8, weight_decay=5e-5, warmup_epochs=5, lighting=0.1)
CIFAR_RUN = dict(PYCLS, epochs=200, batch_size=128, lr=0.1, weight_decay=5e-4, precise_bn=1024, style="cifar")
RECIPES: dict[str, Record] = {
    "demo": dict(QUICK, total_iter=600, eval_steps=150),
    "small": dict(QUICK, total_iter=2600, eval_steps=650, label_smoothing=0.1, weight_decay=2e-3),
    "imagenet": dict(IMAGENET_RUN, model="regnety_400mf"),
    "cifar10": dict(CIFAR_RUN, model="resnet56"),
    "finetune": dict(epochs=10, optimizer="adamw", schedule="onecycle", lr=3e-4, head_lr=30.0, weight_decay=0.01),
}

# ---------------------------------------------------------------- data

# How a picture becomes an input: the short side goes to "resize", then "crop" is cut out. Mean and std are R, G, B.
IMAGENET = dict(crop=224, resize=256, mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225], bgr=False, shift=False)
CIFAR = dict(mean=[value / 255 for value in (125.3, 123.0, 113.9)], std=[value / 255 for value in (63.0, 62.1, 66.7)])
STYLES: dict[str, Record] = {
    "pycls": dict(IMAGENET, filter="opencv", bgr=True),
    "torchvision": dict(IMAGENET, filter="bilinear"),
    "timm": dict(IMAGENET, filter="bicubic", resize=235),
    "cifar": dict(CIFAR, filter="bilinear", crop=32, resize=32, bgr=False, shift=True),
}
TORCHVISION_V2 = "11ad3fa6|cd907fc2|f82ba261|1a0047aa|110c445d|9ba9bcbe|d733dc28"  # these resize to 232
LIGHTING = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]])
LIGHTING *= [0.2175, 0.0188, 0.0045]  # ImageNet's principal colours, each times its weight


def read_photo(source: str | np.ndarray) -> np.ndarray:
    return source if isinstance(source, np.ndarray) else common.read_image(source)


def resize(image: np.ndarray, height: int, width: int, method: str) -> np.ndarray:
    """With OpenCV's plain bilinear, as pycls does, or with Pillow's antialiased filters, which torch also has."""
    if method == "opencv" or image.shape[:2] == (height, width):
        return cv2.resize(image, (width, height))
    pixels = torch.from_numpy(np.ascontiguousarray(image)).permute(2, 0, 1)[None]
    return F.interpolate(pixels, (height, width), mode=method, antialias=True)[0].permute(1, 2, 0).numpy()


def centre_crop(image: np.ndarray, style: Record) -> np.ndarray:
    short, size = min(image.shape[:2]), style["crop"]
    h, w = (side * style["resize"] // short for side in image.shape[:2])
    top, left = ((math.ceil if style["filter"] == "opencv" else round)((side - size) / 2) for side in (h, w))
    return resize(image, h, w, style["filter"])[top : top + size, left : left + size]


def random_crop(image: np.ndarray, style: Record) -> np.ndarray:
    """pycls's: 8 to 100% of the area, cut out before anything else is done to it."""
    (height, width), size = image.shape[:2], style["crop"]
    for _ in range(10):
        area, aspect = np.random.uniform(0.08, 1) * height * width, np.random.uniform(3 / 4, 4 / 3)
        h, w = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        h, w = (w, h) if np.random.rand() < 0.5 else (h, w)
        if 0 < h <= height and 0 < w <= width:
            top, left = np.random.randint(max(1, height - h)), np.random.randint(max(1, width - w))
            return resize(image[top : top + h, left : left + w], size, size, style["filter"])
    return centre_crop(image, style | {"resize": size})


def random_shift(image: np.ndarray, style: Record) -> np.ndarray:
    """For small pictures: move by up to an eighth, filling with the mean colour."""
    size, pad = len(image), max(1, len(image) // 8)
    colour = [255 * value for value in style["mean"][::-1]]
    top, left = np.random.randint(2 * pad, size=2)
    padded = cv2.copyMakeBorder(image, pad, pad, pad, pad, cv2.BORDER_CONSTANT, value=colour)
    return padded[top : top + size, left : left + size]


class Images(torch.utils.data.Dataset):
    """Samples of image (S, S, 3) uint8 BGR and label, from packed (file or array, label) items.

    Unless `strict`, a file that cannot be read is named under "skipped", and a random other one stands in.
    """

    def __init__(self, items: common.Packed, style: Record, train: bool, strict: bool = False) -> None:
        self.items, self.style, self.train, self.strict, self.checksum = items, style, train, strict, items.checksum
        self.skipped: set[str] = set()
        self.shrunk: dict[str, np.ndarray] = {}  # decoding a photo takes longer than a small model's step

    def __len__(self) -> int:
        return len(self.items)

    def picture(self, source: str | np.ndarray) -> np.ndarray:
        if not self.style["shift"]:
            return (random_crop if self.train else centre_crop)(read_photo(source), self.style)
        image = self.shrunk.get(source) if isinstance(source, str) else None
        if image is None:
            image = centre_crop(read_photo(source), self.style).copy()
            if isinstance(source, str) and len(self.shrunk) * image.size < 2**27:
                self.shrunk[source] = image
        return random_shift(image, self.style) if self.train else image

    def __getitem__(self, index: int) -> Record:
        problems: list[str] = []
        while len(problems) < 20:
            source, label = self.items[np.random.randint(len(self)) if problems else index]
            try:
                image = self.picture(source)
            except (UserError, OSError) as error:
                if self.strict:
                    raise
                problems.append(str(error))
                continue
            image = cv2.flip(image, 1) if self.train and np.random.rand() < 0.5 else np.ascontiguousarray(image)
            return {"image": image, "label": label, "skipped": "".join(problems[:1])}
        raise UserError(f"too many files cannot be read, such as {problems[0]}")

    def count_skipped(self, batch: Record) -> None:
        for problem in set(filter(None, batch["skipped"])) - self.skipped:
            self.skipped.add(problem)
            message = f"warning: {len(self.skipped)} skipped so far; {problem}"
            log(message, show=False)
            print(message, file=sys.stderr)  # from any rank
            if len(self.skipped) > min(1000, max(5, len(self) // 100)):
                raise UserError(f"{len(self.skipped)} files cannot be read, which is too many; the last is {problem}")


def to_input(run: common.Run, pixels: Tensor, style: Record, lighting: float = 0) -> Tensor:
    """uint8 BGR (N, S, S, 3) -> normalised (N, 3, S, S) in the model's channel order, on the device."""
    mean = 255 * (style["mean"] - np.random.normal(0, lighting, (len(pixels), 3)) @ LIGHTING.T)  # a tint an image
    numbers = np.stack([mean, np.broadcast_to(255 * np.array(style["std"]), mean.shape)]).astype(np.float32)
    numbers = numbers[..., ::-1].copy() if style["bgr"] else numbers
    shift, scale = torch.from_numpy(numbers).to(run.device, non_blocking=True)[..., None, None]
    return run.images(pixels if style["bgr"] else pixels.flip(3)).sub_(shift).div_(scale)


def find_cifar(data: str | None) -> Path | None:
    folders = [Path(data, name) for name in ("", "cifar-10-batches-py", "cifar-100-python")] if data else []
    marks = ("data_batch_1", "test_batch", "train")
    return next((folder for folder in folders if any((folder / name).is_file() for name in marks)), None)


def read_cifar(path: Path, *fields: str) -> list[Any]:
    """Those of `fields` that the pickle has."""
    found = common.read_pickle(path)
    found = {k.decode() if isinstance(k, bytes) else k: v for k, v in found.items()} if isinstance(found, dict) else {}
    if not (values := [found[field] for field in fields if field in found]):
        raise UserError(f"{path} is not a CIFAR file: it has no {fields[0]}; copy it again")
    return values


def load_cifar(root: Path, testing: bool) -> tuple[list[str], Any, Any]:
    def items(names: list[str]) -> Iterator[tuple[np.ndarray, int]]:
        for name in names:
            planes, labels = read_cifar(root / name, "data", "labels", "fine_labels")
            yield from zip(planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)[..., ::-1].copy(), labels, strict=True)

    ten = not (root / "train").is_file()
    names = read_cifar(root / ("batches.meta" if ten else "meta"), "label_names", "fine_label_names")[0]
    train = [] if testing else [f"data_batch_{n}" for n in range(1, 6)] if ten else ["train"]
    names = [name.decode() if isinstance(name, bytes) else name for name in names]
    return names, items(train), items(["test_batch" if ten else "test"])


def class_folders(root: Path) -> list[str]:
    if not (names := sorted(name for name in common.list_folder(root) if (root / name).is_dir())):
        flat = any(common.list_images(root))
        raise UserError(f"{root}: {'its images lie flat' if flat else 'no images'}; put them in one folder a class")
    return names


def list_classes(root: Path, names: list[str], held_out: bool | None = None) -> Iterator[tuple[str, int]]:
    """(file, label) for the class folders in `root`; or only for the fifth that is held out, or for the rest."""
    labels = {name: label for label, name in enumerate(names)}
    for name in class_folders(root):
        files = list(common.list_images(root / name))
        if files and name not in labels:
            raise UserError(f"{root / name} is none of the {len(names)} classes; rename it, or give --classes FILE")
        if held_out is not None:  # by a hash of the name, so the split is the same in every run
            files.sort(key=lambda file: zlib.crc32(Path(file).name.encode(errors="replace")))
            count = max(len(files) // 5, len(files) > 1)
            files = files[:count] if held_out else files[count:]
        yield from ((file, labels[name]) for file in files)


def load_folders(args: Args, names: list[str] | None, trained_on: str | None) -> tuple[list[str], Any, Any]:
    root = Path(args.data)
    if not root.is_dir():
        raise UserError(f"{root}: no such folder; give --data a folder of class folders, or CIFAR's batches")
    val = next((root / name for name in args.val_folders if (root / name).is_dir()), None)
    train = root / args.train_folder if (root / args.train_folder).is_dir() else None if val else root
    if not (train or args.test):
        raise UserError(f"{root} has no {args.train_folder} folder; add one, or add --test")
    names = names or class_folders(train or val or root)
    if val:
        return names, list_classes(train, names) if train and not args.test else [], list_classes(val, names)
    assert train
    if args.test and trained_on != root.resolve().name:
        return names, [], list_classes(train, names)
    log(f"{root} has no val folder: a fixed, random fifth of each class is held out")
    return names, [] if args.test else list_classes(train, names, False), list_classes(train, names, True)


def generate_shapes(numbers: range) -> Iterator[tuple[np.ndarray, int]]:
    """The demo's data: a shape of any colour, size and angle, among clutter."""
    outlines = [[1] * 3, [1] * 4, [1] * 24, [1, 0.45] * 5, [1, 0.3] * 4, [1, 0.4] * 2]  # radii round the centre
    for number in numbers:
        rng, radii = np.random.default_rng(number), np.array(outlines[number % 6])
        image = cv2.resize(rng.integers(0, 130, (4, 4, 3), np.uint8), (32, 32))
        for ends in rng.integers(0, 32, (2, 2, 2)).tolist():
            cv2.line(image, *ends, rng.integers(0, 256, 3).tolist(), 1, cv2.LINE_AA)
        points = radii * rng.uniform(8, 13) * np.exp(2j * np.pi * (np.arange(len(radii)) / len(radii) + rng.random()))
        corners = 16 * (np.column_stack([points.real, points.imag]) + rng.uniform(12, 20, 2))
        cv2.fillPoly(image, [corners.astype(np.int32)], rng.integers(110, 256, 3).tolist(), cv2.LINE_AA, shift=4)
        yield image, number % 6


def load_data(args: Args, checkpoint: Record | None) -> tuple[Images, Images, Record]:
    """The training and validation sets, and the description of a model for them."""
    ours = checkpoint.get("spec", {}) if checkpoint and (args.test or args.resume) else {}
    given = common.read_lines(args.classes) if args.classes else None
    if given == []:
        raise UserError(f"{args.classes} is empty; give one class name a line")
    if not args.data and args.recipe == "demo":
        names = ["triangle", "square", "circle", "star", "cross", "diamond"]
        train, val = generate_shapes(range(600, 12_600)), generate_shapes(range(600))
    else:
        usual = args.dataset or ("cifar10" if args.style == "cifar" else "imagenet")
        args.data = args.data or f"pycls/datasets/data/{usual}"
        if cifar := find_cifar(args.data):
            names, train, val = load_cifar(cifar, args.test)
        else:
            names, train, val = load_folders(args, given or ours.get("names"), ours.get("data"))
    if given and given != names:
        raise UserError(f"--classes {args.classes}: this data set names its own classes; leave the flag out")
    train_items, val_items = common.Packed(train), common.Packed(val)
    if not len(val_items) or not (len(train_items) or args.test):
        raise UserError(f"{args.data}: no {'training' if len(val_items) else 'validation'} images in its class folders")
    if len(set(names)) < max(2, len(names)):
        raise UserError(f"{args.classes or args.data}: two classes or more are needed, each named once")
    counts = f"{len(train_items)} to train on, {len(val_items)} to score, {len(names)} classes"
    log(f"data: {args.data or 'generated shapes'}, {counts}")
    spec = describe(args, checkpoint, names, val_items)
    spec["data"] = Path(args.data or "").resolve().name
    return Images(train_items, spec["style"], True), Images(val_items, spec["style"], False, args.test), spec


# ---------------------------------------------------------------- model

ACTIVATIONS: Record = {"relu": lambda: nn.ReLU(inplace=True), "silu": nn.SiLU, "swish": nn.SiLU, "gelu": nn.GELU}
STEMS = {"simple_stem_in": (3, 2), "res_stem_cifar": (3, 1), "res_stem_in": (7, 2), "pool": (3, 1)}  # kernel, stride
BLOCKS = ("res_bottleneck_block", "res_bottleneck_linear_block", "res_basic_block", "vanilla_block")
# fmt: off
REGNETS = {  # depth, w0, wa, wm and group width, of RegNetX and of RegNetY
    "200mf": [(13, 24, 36.44, 2.49, 8),    (13, 24, 36.44, 2.49, 8)],
    "400mf": [(22, 24, 24.48, 2.54, 16),   (16, 48, 27.89, 2.09, 8)],
    "600mf": [(16, 48, 36.97, 2.24, 24),   (15, 48, 32.54, 2.32, 16)],
    "800mf": [(16, 56, 35.73, 2.28, 16),   (14, 56, 38.84, 2.4, 16)],
    "1.6gf": [(18, 80, 34.01, 2.25, 24),   (27, 48, 20.71, 2.65, 24)],
    "3.2gf": [(25, 88, 26.31, 2.25, 48),   (21, 80, 42.63, 2.66, 24)],
    "4.0gf": [(23, 96, 38.65, 2.43, 40),   (22, 96, 31.41, 2.24, 64)],
    "6.4gf": [(17, 184, 60.83, 2.07, 56),  (25, 112, 33.22, 2.27, 72)],
    "8.0gf": [(23, 80, 49.56, 2.88, 120),  (17, 192, 76.82, 2.19, 56)],
    "12gf":  [(19, 168, 73.36, 2.37, 112), (19, 168, 73.36, 2.37, 112)],
    "16gf":  [(22, 216, 55.59, 2.1, 128),  (18, 200, 106.23, 2.48, 112)],
    "32gf":  [(23, 320, 69.86, 2.0, 168),  (20, 232, 115.89, 2.53, 232)],
}
EFFICIENTNETS = [  # B0 to B5: stem width, depths, widths, crop and resize
    (32, [1, 2, 2, 3, 3, 4, 1], [16, 24, 40, 80, 112, 192, 320], 224, 256),
    (32, [2, 3, 3, 4, 4, 5, 2], [16, 24, 40, 80, 112, 192, 320], 240, 274),
    (32, [2, 3, 3, 4, 4, 5, 2], [16, 24, 48, 88, 120, 208, 352], 260, 298),
    (40, [2, 3, 3, 5, 5, 6, 2], [24, 32, 48, 96, 136, 232, 384], 300, 342),
    (48, [2, 4, 4, 6, 6, 8, 2], [24, 32, 56, 112, 160, 272, 448], 380, 434),
    (48, [3, 5, 5, 7, 7, 9, 3], [24, 40, 64, 128, 176, 304, 512], 456, 522),
]
# fmt: on
RESNETS = {18: [2, 2, 2, 2], 34: [3, 4, 6, 3], 50: [3, 4, 6, 3], 101: [3, 4, 23, 3], 152: [3, 8, 36, 3]}


def regnet(depth: int, w0: int, wa: float, wm: float, group_w: int, bot_mul: float = 1, stride: int = 2) -> Record:
    """The stages that RegNet's six numbers stand for."""
    powers = np.round(np.log((w0 + wa * np.arange(depth)) / w0) / np.log(wm))
    widths, depths = np.unique(np.round(w0 * wm**powers / 8).astype(int) * 8, return_counts=True)
    stages: Record = {"depths": depths.tolist(), "widths": [], "group_ws": []}
    for width in widths.tolist():
        inner = max(1, int(width * bot_mul))
        group = min(group_w, inner)
        unit = math.lcm(group, int(bot_mul)) if bot_mul > 1 else group
        stages["widths"].append(int(max(unit, round(inner / unit) * unit) / bot_mul))
        stages["group_ws"].append(group)
    return stages | {"strides": [stride] * len(widths), "bot_muls": [bot_mul] * len(widths)}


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


def efficientnet(stem_w: int, depths: list[int], widths: list[int]) -> Record:
    stages = dict(strides=[1, 2, 2, 2, 1, 2, 1], exp_ratios=[1, 6, 6, 6, 6, 6, 6], kernels=[3, 3, 5, 3, 5, 5, 3])
    sizes = dict(stem_w=stem_w, depths=depths, widths=widths, head_w=4 * widths[-1])
    return dict(stages | sizes, block_type="mbconv", se_r=0.25, activation="silu")


MODELS: dict[str, Record] = {  # AnyNet's arguments
    "resnet8": resnet(8) | dict(stem_type="pool", stem_w=64, widths=[64, 128, 256]),
    **{f"resnet{depth}": resnet(depth) for depth in (*RESNETS, 20, 32, 44, 56, 110)},
    **{f"resnext{depth}": resnet(depth, 32, 4) for depth in (50, 101, 152)},
    **{f"regnetx_{size}": regnet(*x) for size, (x, _) in REGNETS.items()},
    **{f"regnety_{size}": regnet(*y) | dict(se_r=0.25) for size, (_, y) in REGNETS.items()},
    **{f"efficientnet_b{i}": efficientnet(*row[:3]) for i, row in enumerate(EFFICIENTNETS)},
}


def conv_bn(
    name: str, c_in: int, c_out: int, kernel: int, stride: int = 1, groups: int = 1, act: str = "", bn: str = ""
) -> Record:
    """Layers by name: a convolution, its batch norm (NAME_bn, or `bn`), and the activation if one is given."""
    conv = nn.Conv2d(c_in, c_out, kernel, stride, kernel // 2, groups=groups, bias=False)
    nn.init.normal_(conv.weight, std=math.sqrt(2 / (kernel * kernel * c_out)))
    return {name: conv, bn or f"{name}_bn": nn.BatchNorm2d(c_out)} | ({f"{name}_af": ACTIVATIONS[act]()} if act else {})


def chain(layers: Record) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int, width: int, act: str) -> None:
        super().__init__()
        squeeze, excite = nn.Conv2d(channels, width, 1), nn.Conv2d(width, channels, 1)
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
            self.proj, self.bn = list[nn.Module](conv_bn("proj", c_in, c_out, 1, stride).values())
        self.f, self.af = chain(layers), ACTIVATIONS[act]() if act else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.f(x)
        if self.same or self.projects:
            y += x if self.same else self.bn(self.proj(x))
        return self.af(y)


class MBConv(nn.Sequential):
    def __init__(
        self, c_in: int, c_out: int, stride: int, ratio: float, kernel: int, se_r: float, act: str, drop: float
    ) -> None:
        inner = int(c_in * ratio)
        layers = conv_bn("exp", c_in, inner, 1, act=act) if inner != c_in else {}
        layers |= conv_bn("dwise", inner, inner, kernel, stride, inner, act)
        layers |= {"se": SqueezeExcite(inner, int(c_in * se_r), act)} | conv_bn("lin_proj", inner, c_out, 1)
        super().__init__(OrderedDict(layers))
        self.same, self.drop = c_in == c_out and stride == 1, drop

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        if self.same and self.training and self.drop:  # drop-connect: whole samples skip the block
            y = y * F.dropout(torch.ones_like(y[:, :1, :1, :1]), self.drop)
        return x + y if self.same else y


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
        def block(stage: int, c_in: int, c_out: int, stride: int, act: str = activation) -> nn.Module:
            if block_type == "mbconv":
                return MBConv(c_in, c_out, stride, exp_ratios[stage], kernels[stage], se_r, act, dc_ratio)
            if "bottleneck" in block_type:
                inner = round(c_out * (bot_muls[stage] if bot_muls else 1))
                groups = inner // group_ws[stage] if group_ws else inner
                f = conv_bn("a", c_in, inner, 1, stride if stride_1x1 else 1, act=act)
                f |= conv_bn("b", inner, inner, 3, 1 if stride_1x1 else stride, groups, act)
                f |= {"se": SqueezeExcite(inner, round(c_in * se_r), act)} if se_r else {}
                f |= conv_bn("c", inner, c_out, 1)
            else:
                f = conv_bn("a", c_in, c_out, 3, stride, act=act) | conv_bn("b", c_out, c_out, 3)
            if block_type == "vanilla_block":
                return chain(f | {"b_af": ACTIVATIONS[act]()})
            if zero_init:
                nn.init.zeros_(list(f.values())[-1].weight)
            return ResidualBlock(c_in, c_out, stride, f, "" if "linear" in block_type else act)

        stem = conv_bn("conv", 3, stem_w, *STEMS[stem_type], act=activation, bn="bn")
        stem |= {"pool": nn.MaxPool2d(3, 2, 1)} if stem_type in ("res_stem_in", "pool") else {}
        parts, c_in = {"stem": chain(stem)}, stem_w
        for stage, (depth, width, stride) in enumerate(zip(depths, widths, strides, strict=True)):
            blocks = {"b1": block(stage, c_in, width, stride)}
            blocks |= {f"b{i + 1}": block(stage, width, width, 1) for i in range(1, depth)}
            parts[f"s{stage + 1}"], c_in = chain(blocks), width
        bn_name = "conv_bn" if block_type == "mbconv" else "bn"
        head = conv_bn("conv", c_in, head_w, 1, act=activation, bn=bn_name) if head_w else {}
        head |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "dropout": nn.Dropout(dropout_ratio)}
        head["fc"] = nn.Linear(head_w or c_in, num_classes)
        nn.init.normal_(head["fc"].weight, std=0.01)
        nn.init.zeros_(head["fc"].bias)
        super().__init__(OrderedDict(parts | {"head": chain(head)}))
        for norm in batch_norms(self):
            norm.eps, norm.momentum = bn_eps, bn_momentum


def build_model(options: Record) -> nn.Module:
    """From a row of MODELS and "num_classes". A fork's own class needs a row there and a branch here."""
    return AnyNet(**options)


def batch_norms(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]


def from_torchvision(checkpoint: Record) -> tuple[Record, Record]:
    """Give a torchvision or timm ResNet pycls's names, and return its architecture and style."""
    state, source = {}, checkpoint["source"]
    for name, value in checkpoint["state_dict"].items():
        name = re.sub(r"^(conv|bn)1\.", r"stem.\1.", re.sub(r"^fc\.", "head.fc.", name))
        name = re.sub(r"^layer(\d)\.(\d+)", lambda m: f"s{m[1]}.b{int(m[2]) + 1}", name)
        for number, letter in enumerate("abc", 1):
            name = name.replace(f".conv{number}.", f".f.{letter}.").replace(f".bn{number}.", f".f.{letter}_bn.")
        state[name.replace("downsample.0", "proj").replace("downsample.1", "bn")] = value
    checkpoint["state_dict"] = state
    depths = [sum(bool(re.fullmatch(rf"s{stage}\.b\d+\.f\.a\.weight", name)) for name in state) for stage in "1234"]
    model = resnet(18)
    if "s1.b1.f.c.weight" in state:
        inner, group_w = state["s1.b1.f.b.weight"].shape[:2]
        model = resnet(50, inner // group_w, group_w)
    style = STYLES["torchvision"] | ({"resize": 232} if re.search(TORCHVISION_V2, source) else {})
    if re.search(r"^hf:|\.safetensors$|_a[123][-_]", source):
        style = STYLES["timm"]
    if source.startswith("hf:"):
        about = json.loads(common.read_text(common.download(source, ["config.json"])))["pretrained_cfg"]
        style = style | dict(mean=about["mean"], std=about["std"], filter=about["interpolation"])
        style |= dict(crop=about["input_size"][1], resize=int(about["input_size"][1] / about["crop_pct"]))
    return model | {"depths": depths}, style


def read_architecture(checkpoint: Record, resume: bool = False) -> tuple[Record | None, Record | None]:
    """The architecture and input style that a checkpoint tells of. Leaves its weights and epoch in our form."""
    if "spec" in checkpoint:
        return checkpoint["spec"]["model"], checkpoint["spec"]["style"]
    if {"conv1.weight", "layer4.0.conv1.weight"} <= checkpoint["state_dict"].keys():
        return from_torchvision(checkpoint)
    if "stem.conv.weight" not in checkpoint["state_dict"]:
        raise UserError(f"{checkpoint['source']} is neither pycls's nor a plain torchvision or timm ResNet; use one")
    if not resume and checkpoint.get("ema_err", 100) < checkpoint.get("test_err", 100):
        log(f"{checkpoint['source']}: taking the EMA weights, which scored better")
        checkpoint["state_dict"] = common.load_state(checkpoint["ema_state"])
    if "epoch" in checkpoint:  # pycls counts from 0
        checkpoint |= {"epoch": checkpoint["epoch"] + 1, "optimizer": checkpoint.get("optimizer_state")}
    if not isinstance(checkpoint.get("cfg"), str):
        return None, None
    cfg = DEFAULTS | parse_yaml(checkpoint["cfg"], checkpoint["source"])
    return model_of_config(cfg, checkpoint["source"]), style_of_config(cfg)


def describe(args: Args, checkpoint: Record | None, names: list[str] | None, items: common.Packed) -> Record:
    """The model's arguments, its input style and the class names."""
    told_model, told_style = read_architecture(checkpoint, args.resume) if checkpoint else (None, None)
    if checkpoint and not (told_model or args.network or "model" in args.typed):
        raise UserError(f"{checkpoint['source']} does not tell its architecture; add --model or --cfg")
    if "model" in args.typed or not (args.network or told_model):
        if not args.model:
            raise UserError(f"-n {args.recipe} needs a model: give --checkpoint or --model")
        model = MODELS[args.model]
    else:
        model, args.model = args.network or told_model or {}, None
    style = told_style or args.sizes or STYLES[args.style]
    if (args.model or "").startswith("efficientnet") and not told_style and not style["shift"]:
        style = style | dict(zip(("crop", "resize"), EFFICIENTNETS[int(args.model[-1])][3:], strict=True))
    if args.recipe == "small" and not checkpoint and not args.im_size:
        with contextlib.suppress(UserError):  # larger pictures get twice the size, and a stem that halves it again
            if min(read_photo(items[0][0]).shape[:2]) >= 64:
                style, model = style | dict(crop=64, resize=64), model | dict(stem_type="res_stem_in")
    if args.sizes:
        style = style | {name: args.sizes[name] for name in ("crop", "resize")}
    if args.im_size:
        style = style | dict(crop=args.im_size, resize=round(args.im_size * style["resize"] / style["crop"]))
    head = checkpoint["state_dict"].get("head.fc.bias") if checkpoint and (args.test or args.predict) else None
    classes = len(head) if head is not None else (args.network or {}).get("num_classes")
    names = names or [str(label) for label in range(classes or 0)]
    if classes not in (None, len(names)):
        fix = f"set MODEL.NUM_CLASSES {len(names)}" if head is None else "list all of them in order in --classes FILE"
        raise UserError(f"the model has {classes} classes, but {args.classes or args.data} has {len(names)}; {fix}")
    order = "BGR" if style["bgr"] else "RGB"
    log(f"input: {order}, short side {style['resize']} ({style['filter']}), crop {style['crop']}")
    return {"model": model | {"num_classes": len(names)}, "style": style, "names": names}


def load_model(source: str) -> nn.Module:
    """A checkpoint of ours, pycls's, torchvision's or timm's, in eval mode. Its `style` says what input it takes."""
    options, style = read_architecture(checkpoint := common.read_checkpoint(source))
    if not options:
        raise UserError(f"{source} does not tell its architecture; build an AnyNet and call common.load_weights")
    if (bias := checkpoint["state_dict"].get("head.fc.bias")) is not None:
        options["num_classes"] = len(bias)
    model: Any = build_model(options)
    common.load_weights(model, checkpoint)
    model.style = style
    return model.eval()


# ---------------------------------------------------------------- loss and metrics


def mix(images: Tensor, labels: Tensor, mixup: float, cutmix: float) -> tuple[Tensor, list[tuple[float, Tensor]]]:
    """Mixup or CutMix: the images, and their labels as (share, labels) pairs."""
    if not (mixup or cutmix):
        return images, [(1, labels)]
    cut = cutmix and (not mixup or np.random.rand() < 0.5)
    alpha, partners = cutmix if cut else mixup, torch.randperm(len(images), device=images.device)
    share = float(np.random.beta(alpha, alpha))
    if cut:
        size = np.array(images.shape[2:])
        centre, half = np.random.randint(size), (size * math.sqrt(1 - share)).astype(int) // 2
        (top, left), (bottom, right) = (centre - half).clip(0, size), (centre + half).clip(0, size)
        images[:, :, top:bottom, left:right] = images[partners, :, top:bottom, left:right]
        share = float(1 - (bottom - top) * (right - left) / size.prod())
    else:
        images = torch.lerp(images[partners], images, share)
    return images, [(share, labels), (1 - share, labels[partners])]


def compute_loss(logits: Tensor, targets: list[tuple[float, Tensor]], args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    logits, smoothing = logits.float(), args.label_smoothing
    losses = [share * F.cross_entropy(logits, labels, label_smoothing=smoothing) for share, labels in targets]
    return torch.stack(losses).sum(), {}


def policy_factor(args: Args, epoch: int, epochs: int) -> float:
    """pycls's learning rate, which changes once an epoch, as a share of --lr."""
    done, floor = epoch / epochs, args.min_lr
    factor = {
        "cos": floor + (1 - floor) * (1 + math.cos(math.pi * done)) / 2,
        "lin": floor + (1 - floor) * (1 - done),
        "exp": floor**done,
        "steps": args.lr_mult ** sum(0 < drop <= epoch for drop in args.lr_step),
    }[args.lr_policy]
    if epoch < args.warmup_epochs:
        factor *= args.warmup_factor + (1 - args.warmup_factor) * epoch / args.warmup_epochs
    return factor


def schedule(run: common.Run, step: int) -> tuple[float, None]:
    warm_up, _ = common.lr_schedule("step", step, run.total_steps, run.args.warmup)  # without drops: --warmup alone
    return warm_up * policy_factor(run.args, step // run.epoch_steps, count_epochs(run)), None


def count_epochs(run: common.Run) -> int:
    return math.ceil(run.total_steps / run.epoch_steps)


def build_optimizer(run: common.Run, model: nn.Module) -> torch.optim.Optimizer:
    """With pycls's groups in pycls's order, so that its optimiser state fits."""
    args, groups = run.args, []
    head = {name: p for name, p in model.named_parameters() if args.head_lr != 1 and name.startswith("head.fc.")}
    rest = {name: p for name, p in model.named_parameters() if name not in head}
    decays = {"bn": args.bn_weight_decay, "bias": args.bias_weight_decay, "": None}
    for word, decay in decays.items():
        params = [p for name, p in rest.items() if next(w for w in decays if w in name) == word]
        groups.append({"params": params, "weight_decay": args.weight_decay if decay is None else decay})
    if head:  # at the trunk's rate, a new last layer would not learn in the few steps that a small set gives
        groups.append({"params": list(head.values()), "lr": args.lr * args.head_lr})
    if args.optimizer == "sgd":
        options = dict(momentum=args.momentum, dampening=args.dampening, nesterov=args.nesterov)
        return run.optimizer(torch.optim.SGD, groups, **options)
    kind = torch.optim.AdamW if args.optimizer == "adamw" else torch.optim.Adam
    return run.optimizer(kind, groups, betas=tuple(args.betas))


@torch.no_grad()
def update_ema(run: common.Run, ema: nn.Module, model: nn.Module) -> None:
    args, (epoch, position) = run.args, divmod(run.step, run.epoch_steps)
    if position % args.ema_period == 0:
        alpha = args.ema_alpha * run.batch_size * args.ema_period / count_epochs(run)
        for average, value in zip(ema.state_dict().values(), model.state_dict().values(), strict=True):
            if epoch < args.warmup_epochs or alpha >= 1 or not value.is_floating_point():
                average.copy_(value)
            else:
                average.lerp_(value, alpha)


@torch.no_grad()
def precise_bn(run: common.Run, model: nn.Module, dataset: Images) -> None:
    """Set the running statistics to plain averages over augmented training batches."""
    probe, size = copy.deepcopy(model).train(), max(2, run.batch_size // run.world)  # a stop leaves `model` as it was
    for norm in (norms := batch_norms(probe)):
        norm.momentum = 1
    count = max(size, min(run.args.precise_bn, len(dataset)) // size * size)
    order = np.random.default_rng([run.args.seed, run.step]).permutation(len(dataset))[:count].tolist()
    found = {}
    for batch in run.eval_batches(torch.utils.data.Subset(dataset, order), size, seed=run.step):
        common.seed_everything(run.args.seed, run.step, batch["index"][0])
        probe(to_input(run, batch["image"], dataset.style, run.args.lighting))
        statistics = [torch.stack([norm.running_mean, norm.running_var]) for norm in norms]
        found[batch["index"][0]] = torch.cat(statistics, 1).cpu()
    means = torch.stack(run.gather(found)).mean(0).split([norm.num_features for norm in norms], 1)
    for norm, (mean, variance) in zip(batch_norms(model), means, strict=True):
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)


def evaluate(run: common.Run, model: nn.Module, dataset: Images, spec: Record) -> Record:
    found = {i: (i, np.argsort(-p, kind="stable")[:5].copy(), p.max()) for i, p in infer(run, model, dataset)}
    indices, ranked, confidence = map(np.array, zip(*run.gather(found), strict=True))
    labels, names, tiles = np.array([dataset.items[index][1] for index in indices]), spec["names"], []
    for i in np.lexsort((-confidence, ranked[:, 0] == labels))[:12]:  # the most confident mistakes come first
        caption = f"{names[labels[i]]} -> {names[ranked[i, 0]]} {confidence[i]:.0%}"
        tiles.append((dataset[indices[i]]["image"], caption))
    run.preview(tiles)
    hits = ranked == labels[:, None]
    top5 = 100 * float(hits.any(1).mean()) if len(names) > 5 else None
    return {"samples": len(labels), "top1": 100 * float(hits[:, 0].mean()), "top5": top5}


def validate(run: common.Run, models: dict[str, nn.Module], train_set: Images, val_set: Images, spec: Record) -> None:
    """Score the model, and its EMA if there is one; best.pth takes the better."""
    results = {}
    for name, model in models.items():
        if run.args.precise_bn and not run.args.freeze:
            precise_bn(run, model, train_set)
        results[name] = evaluate(run, model, val_set, spec)
    better = max(results, key=lambda name: results[name]["top1"])
    run.report(results, "top1", best=(better, models[better]))


# ---------------------------------------------------------------- prediction


@torch.no_grad()
def infer(run: common.Run, model: nn.Module, dataset: Images) -> Iterator[tuple[int, np.ndarray]]:
    """(index, probabilities) for this rank's readable images."""
    for batch in run.eval_batches(dataset):
        dataset.count_skipped(batch)
        with run.autocast():
            scores = model(to_input(run, batch["image"], dataset.style)).float().softmax(1).cpu().numpy()
        yield from ((i, row) for i, row, bad in zip(batch["index"], scores, batch["skipped"], strict=True) if not bad)


def predict(run: common.Run) -> None:
    args, checkpoint = run.args, run.checkpoint or {}
    items = common.Packed((path, 0) for path in common.list_inputs(args.predict))
    names = common.read_lines(args.classes) if "classes" in args.typed else checkpoint.get("spec", {}).get("names")
    spec = describe(args, checkpoint, names, items)
    run.prepare(model := build_model(spec["model"]), spec)
    found = {}
    for index, scores in infer(run, model, Images(items, spec["style"], train=False, strict=True)):
        best = np.argsort(-scores, kind="stable")[:5].tolist()
        top = [{"label": k, "name": spec["names"][k], "score": float(scores[k])} for k in best]
        found[index] = {"input": items[index][0], "top": top}
    run.write_predictions(run.gather(found))


# ---------------------------------------------------------------- flags

# fmt: off
STEM_AND_BLOCK = dict(STEM_TYPE="simple_stem_in", STEM_W=32, BLOCK_TYPE=BLOCKS[0], HEAD_W=0, SE_ON=False, SE_R=0.25)
SECTIONS: dict[str, Record] = {  # the keys of pycls's configs that count here, with its defaults
    "": dict(NUM_GPUS=1, OUT_DIR=".", RNG_SEED=1, DIST_BACKEND="nccl"),
    "MODEL.": dict(TYPE="", DEPTH=0, NUM_CLASSES=10, ACTIVATION_FUN="relu", LOSS_FUN="cross_entropy"),
    "REGNET.": dict(STEM_AND_BLOCK, DEPTH=10, W0=32, WA=5.0, WM=2.5, GROUP_W=16, BOT_MUL=1.0, STRIDE=2),
    "ANYNET.": dict(STEM_AND_BLOCK, DEPTHS=[], WIDTHS=[], STRIDES=[], BOT_MULS=[], GROUP_WS=[]),
    "RESNET.": dict(TRANS_FUN="basic_transform", NUM_GROUPS=1, WIDTH_PER_GROUP=64, STRIDE_1X1=True),
    "EN.": dict(STEM_W=32, DEPTHS=[], WIDTHS=[], EXP_RATIOS=[], STRIDES=[], KERNELS=[], SE_R=0.25, HEAD_W=1280,
                DC_RATIO=0.0, DROPOUT_RATIO=0.0),
    "BN.": dict(EPS=1e-5, MOM=0.1, USE_PRECISE_STATS=True, NUM_SAMPLES_PRECISE=8192, ZERO_INIT_FINAL_GAMMA=False,
                USE_CUSTOM_WEIGHT_DECAY=False, CUSTOM_WEIGHT_DECAY=0.0),
    "OPTIM.": dict(OPTIMIZER="sgd", BASE_LR=0.1, MIN_LR=0.0, LR_POLICY="cos", STEPS=[], LR_MULT=0.1, MAX_EPOCH=200,
                   MOMENTUM=0.9, DAMPENING=0.0, NESTEROV=True, BETA1=0.9, BETA2=0.999, WEIGHT_DECAY=5e-4,
                   BIAS_USE_CUSTOM_WEIGHT_DECAY=False, BIAS_CUSTOM_WEIGHT_DECAY=0.0, WARMUP_EPOCHS=0,
                   WARMUP_FACTOR=0.1, EMA_ALPHA=1e-5, EMA_UPDATE_PERIOD=32),
    "TRAIN.": dict(DATASET="", SPLIT="train", BATCH_SIZE=128, IM_SIZE=224, AUTO_RESUME=True, WEIGHTS="", PCA_STD=0.1,
                   MIXED_PRECISION=False, LABEL_SMOOTHING=0.0, MIXUP_ALPHA=0.0, CUTMIX_ALPHA=0.0, AUGMENT=""),
    "TEST.": dict(DATASET="", SPLIT="val", BATCH_SIZE=200, IM_SIZE=256, WEIGHTS=""),
    "DATA_LOADER.": dict(NUM_WORKERS=8, MODE="pytorch"), "CUDNN.": dict(BENCHMARK=True), "FSDP.": dict(ENABLED=False),
}
CHOICES: Record = {
    "MODEL.TYPE": ["regnet", "anynet", "resnet", "effnet"], "MODEL.ACTIVATION_FUN": list(ACTIVATIONS),
    "MODEL.LOSS_FUN": ["cross_entropy"], "RESNET.TRANS_FUN": ["basic_transform", "bottleneck_transform"],
    "REGNET.STEM_TYPE": list(STEMS), "ANYNET.STEM_TYPE": list(STEMS), "REGNET.BLOCK_TYPE": BLOCKS,
    "ANYNET.BLOCK_TYPE": BLOCKS, "OPTIM.OPTIMIZER": ["sgd", "adam", "adamw"], "DIST_BACKEND": ["nccl", "hccl", "gloo"],
    "OPTIM.LR_POLICY": ["cos", "lin", "exp", "steps"], "TRAIN.DATASET": ["imagenet", "cifar10", ""],
    "TRAIN.AUGMENT": [""], "DATA_LOADER.MODE": ["pytorch"], "FSDP.ENABLED": [False],
}
FLAG_KEYS = dict(
    lr="OPTIM.BASE_LR", min_lr="OPTIM.MIN_LR", lr_policy="OPTIM.LR_POLICY", lr_step="OPTIM.STEPS", seed="RNG_SEED",
    lr_mult="OPTIM.LR_MULT", epochs="OPTIM.MAX_EPOCH", optimizer="OPTIM.OPTIMIZER", momentum="OPTIM.MOMENTUM",
    dampening="OPTIM.DAMPENING", nesterov="OPTIM.NESTEROV", weight_decay="OPTIM.WEIGHT_DECAY", max_cards="NUM_GPUS",
    warmup_epochs="OPTIM.WARMUP_EPOCHS", warmup_factor="OPTIM.WARMUP_FACTOR", ema_alpha="OPTIM.EMA_ALPHA",
    ema_period="OPTIM.EMA_UPDATE_PERIOD", batch_size="TRAIN.BATCH_SIZE", label_smoothing="TRAIN.LABEL_SMOOTHING",
    mixup="TRAIN.MIXUP_ALPHA", cutmix="TRAIN.CUTMIX_ALPHA", dataset="TRAIN.DATASET", train_folder="TRAIN.SPLIT",
    workers="DATA_LOADER.NUM_WORKERS",
)
# fmt: on
DEFAULTS = {section + key: value for section, keys in SECTIONS.items() for key, value in keys.items()}
INERT_KEYS = (  # they change no result, or pycls has retired them
    r"(LAUNCH|PREC_TIME|VIT|LN|MEM)\..*|MODEL\.(ACTIVATION_INPLACE|SCALING_TYPE|SCALING_FACTOR)|OPTIM\.(MTA|GAMMA)|"
    r"FSDP\.(RESHARD_AFTER_FW|LAYER_NORM_FP32)|TRAIN\.(EVAL|CHECKPOINT)_PERIOD|DATA_LOADER\.PIN_MEMORY|DESC|VERBOSE|"
    r"MAX_GPUS_PER_NODE|CFG_DEST|LOG_DEST|LOG_PERIOD|HOST|PORT|PORT_RANGE|DOWNLOAD_CACHE"
)


def parse_yaml(text: str, source: str) -> Record:
    """-> {"OPTIM.BASE_LR": 0.1, ...}"""
    yaml, flat = common.require("yaml", source, "pyyaml"), dict[str, Any]()
    try:
        for section, value in yaml.safe_load(text).items():
            flat |= {f"{section}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {section: value}
    except (yaml.YAMLError, AttributeError) as error:
        raise UserError(f"{source}: not a YAML file of pycls's keys ({error})") from None
    return {key: literal(key, value) for key, value in flat.items()}


def literal(key: str, value: Any) -> Any:
    """YAML reads 5e-5 as text, and the command line everything."""
    if isinstance(value, str) and not isinstance(DEFAULTS.get(key), str):
        with contextlib.suppress(ValueError, SyntaxError):
            value = ast.literal_eval(value.capitalize())
    return list(value) if isinstance(value, tuple) else value


def model_of_config(cfg: Record, source: str) -> Record:
    kind, depth = cfg["MODEL.TYPE"], cfg["MODEL.DEPTH"]
    if kind not in CHOICES["MODEL.TYPE"]:
        raise UserError(f"{source}: MODEL.TYPE {kind} is not supported; use one of {CHOICES['MODEL.TYPE']}")
    section = "EN." if kind == "effnet" else f"{kind.upper()}."
    model = {key.lower(): cfg[section + key] for key in SECTIONS[section]}
    if kind == "resnet":
        basic, cifar = model["trans_fun"] == "basic_transform", cfg["TRAIN.DATASET"] == "cifar10"
        if basic != cifar or not (depth % 6 == 2 and depth not in RESNETS if cifar else depth in (50, 101, 152)):
            fix = "6n + 2 with basic_transform on cifar10, or 50, 101 or 152 with bottleneck_transform"
            raise UserError(f"{source}: MODEL.DEPTH {depth} with {model['trans_fun']} is not supported; use {fix}")
        model = resnet(depth, model["num_groups"], model["width_per_group"]) | {"stride_1x1": model["stride_1x1"]}
    elif kind == "regnet":
        model |= regnet(*(model.pop(key) for key in ("depth", "w0", "wa", "wm", "group_w", "bot_mul", "stride")))
    if not model["depths"] or {len(v) for v in model.values() if isinstance(v, list) and v} != {len(model["depths"])}:
        raise UserError(f"{source}: the lists under {section[:-1]} need one entry a stage each")
    model |= {"block_type": "mbconv"} if kind == "effnet" else {} if model.pop("se_on", False) else {"se_r": 0}
    model |= dict(bn_eps=cfg["BN.EPS"], bn_momentum=cfg["BN.MOM"], zero_init=cfg["BN.ZERO_INIT_FINAL_GAMMA"])
    return model | dict(activation=cfg["MODEL.ACTIVATION_FUN"], num_classes=cfg["MODEL.NUM_CLASSES"])


def style_of_config(cfg: Record) -> Record:
    if cfg["TRAIN.DATASET"] == "cifar10":
        return STYLES["cifar"]
    sizes = dict(crop=cfg["TRAIN.IM_SIZE"], resize=max(cfg["TEST.IM_SIZE"], cfg["TRAIN.IM_SIZE"]))
    return STYLES["pycls"] | sizes | dict(bgr=cfg["DATA_LOADER.MODE"] != "ffcv")


def read_config(path: str, overrides: list[str], training: bool) -> Record:
    """A pycls config and its KEY VALUE overrides as flag values."""
    if len(overrides) % 2:
        raise UserError(f"{overrides[-1]} has no value: overrides come in pairs, KEY VALUE")
    given = parse_yaml(common.read_text(path), path)
    given |= {key: literal(key, value) for key, value in zip(overrides[::2], overrides[1::2], strict=True)}
    for key, value in given.items():
        if key not in DEFAULTS and not re.fullmatch(INERT_KEYS, key):
            raise UserError(f"{path}: {key} is not a key of pycls's; check the spelling")
        kind = type(DEFAULTS.get(key, value))
        if type(value) is not kind and not (kind is float and type(value) is int):
            raise UserError(f"{path}: {key} must be of type {kind.__name__}, not {value!r}")
        if value not in CHOICES.get(key, [value]):
            raise UserError(f"{path}: {key} {value} is not supported; use one of {CHOICES[key]}")
        least = 1 if re.search("SIZE|EPOCH$|GPUS|CLASSES", key) else 0
        if key in DEFAULTS and isinstance(value, int | float) and value < least:
            raise UserError(f"{path}: {key} is {value}; give {least} or more")
    cfg = DEFAULTS | given
    flags = {flag: cfg[key] for flag, key in FLAG_KEYS.items()}
    return flags | dict(
        network=model_of_config(cfg, path),
        sizes=style_of_config(cfg),
        betas=[cfg["OPTIM.BETA1"], cfg["OPTIM.BETA2"]],
        lighting=0 if cfg["TRAIN.DATASET"] == "cifar10" else cfg["TRAIN.PCA_STD"],
        precise_bn=cfg["BN.NUM_SAMPLES_PRECISE"] * cfg["BN.USE_PRECISE_STATS"],
        bn_weight_decay=cfg["BN.CUSTOM_WEIGHT_DECAY"] if cfg["BN.USE_CUSTOM_WEIGHT_DECAY"] else None,
        bias_weight_decay=cfg["OPTIM.BIAS_CUSTOM_WEIGHT_DECAY"] if cfg["OPTIM.BIAS_USE_CUSTOM_WEIGHT_DECAY"] else None,
        amp="fp16" if cfg["TRAIN.MIXED_PRECISION"] else "off",
        checkpoint=cfg["TRAIN.WEIGHTS" if training else "TEST.WEIGHTS"] or None,
        val_folders=[cfg["TEST.SPLIT"]],
        test_batch_size=max(1, cfg["TEST.BATCH_SIZE"] // cfg["NUM_GPUS"]),
        work_dir=None if cfg["OUT_DIR"] == "." else cfg["OUT_DIR"],
        fresh=not cfg["TRAIN.AUTO_RESUME"],
        not_cuda_benchmark=not cfg["CUDNN.BENCHMARK"],
    )


def parse_args(argv: Sequence[str] | None = None) -> Args:
    parser = common.Parser("cls", __doc__, RECIPES, MODELS)
    parser.group("data")("--classes", "class names in label order, one a line")
    parser.settings("data", dataset=None, train_folder="train", val_folders=["val", "valid", "validation", "test"])
    parser.group("model")("--im_size", "side of the input; otherwise the weights' or the recipe's", None, common.COUNT)
    parser.settings("model", network=None, sizes=None, style="pycls")
    add = parser.group("training")
    add("--freeze", "train the last layer only", False)
    add("--lr_policy", "pycls's schedules, which move once an epoch, not --schedule", None, CHOICES["OPTIM.LR_POLICY"])
    add("--min_lr", "where cos, lin and exp end, as a share of --lr", 0.0, common.SHARE)
    add("--lr_mult", "the factor of each drop of steps", 0.1, common.AMOUNT)
    add("--warmup_epochs", "of --lr_policy", 0, common.NATURAL)
    add("--warmup_factor", "where that warm-up starts", 0.1, common.SHARE)
    add("--bn_weight_decay", "otherwise --weight_decay", None, common.AMOUNT)
    add("--bias_weight_decay", "otherwise --weight_decay", None, common.AMOUNT)
    add("--label_smoothing", "share of the target spread over all classes", 0.0, common.SHARE)
    add("--mixup", "its alpha; 0 is off", 0.0, common.AMOUNT)
    add("--cutmix", "its alpha; 0 is off", 0.0, common.AMOUNT)
    add("--lighting", "deviation of the colour noise", 0.0, common.AMOUNT)
    add("--ema_alpha", "an EMA update moves by ALPHA x batch x period / epochs; 0 is off", 0.0, common.AMOUNT)
    add("--ema_period", "steps between EMA updates", 32, common.NATURAL)
    add("--precise_bn", "samples for new batch-norm statistics before each validation", 0, common.NATURAL)
    parser.settings("training", head_lr=1.0)  # the last layer's learning rate, as a multiple of --lr
    parser.settings("training", optimizer="sgd", momentum=0.9, dampening=0.0, nesterov=True, betas=[0.9, 0.999])
    add = parser.group("pycls and its Ascend port")
    add("--cfg", "a pycls config", dest="config")
    add("overrides", "KEY VALUE pairs, for --cfg", nargs="*")
    add("--mode", "test is --test", None, ["train", "test"])
    add("--profperf", "1 is --profile", None, int, nargs="?", const=1)
    parser.alias(device_id="gpus")
    typed = parser.typed(argv)
    typed |= {"test": True} if typed.get("mode") == "test" else {}
    typed |= {"profile": True} if typed.get("profperf") else {}
    typed = {"lr_policy": None} | typed if "schedule" in typed else typed
    training, config = not typed.keys() & {"test", "predict"}, None
    if "config" in typed:
        config = read_config(typed["config"], typed.get("overrides", []), training)
        config["world_size"] = config["max_cards"] if "rank_id" in typed else None
    elif "overrides" in typed:
        raise UserError(f"{typed['overrides'][0]}: KEY VALUE overrides need --cfg; flags start with --")
    tuning = "checkpoint" in typed and training and "resume" not in typed
    standard = "finetune" if tuning else "cifar10" if find_cifar(typed.get("data")) else "imagenet"
    args = parser.resolve(typed, standard, config)
    if args.lr_policy == "exp" and not args.min_lr:
        raise UserError("the exp policy needs --min_lr (OPTIM.MIN_LR) above 0; OPTIM.GAMMA is retired")
    if not args.lr_policy and args.typed & {"min_lr", "lr_mult", "warmup_epochs", "warmup_factor"}:
        raise UserError("--min_lr, --lr_mult and --warmup_epochs belong to pycls's schedules; add --lr_policy")
    args.schedule = args.lr_policy or args.schedule
    return args


# ---------------------------------------------------------------- main


@common.command()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with common.Run(args) as run:
        if args.predict:
            return predict(run)
        train_set, val_set, spec = load_data(args, run.checkpoint)
        model = build_model(spec["model"])
        for name, parameter in model.named_parameters():
            parameter.requires_grad = not args.freeze or name.startswith("head.fc.")
        net = run.prepare(model, spec, fresh=r"head\.")
        if args.test:
            return run.write_test({"val": evaluate(run, model, val_set, spec)})

        ema = {"val_ema": copy.deepcopy(model)} if args.ema_alpha and args.ema_period else {}
        if ema and args.resume and run.checkpoint and "ema_state" in run.checkpoint:  # pycls's
            ema["val_ema"].load_state_dict(common.load_state(run.checkpoint["ema_state"]))
        optimizer = build_optimizer(run, model)
        policy = (lambda step: schedule(run, step)) if args.lr_policy else None
        for batches in run.rounds(train_set, optimizer, policy, modules=ema):
            model.train(not args.freeze)  # a frozen trunk keeps its batch-norm statistics
            for batch in batches:
                train_set.count_skipped(batch)
                images = to_input(run, batch["image"], spec["style"], args.lighting)
                images, targets = mix(images, batch["label"], args.mixup, args.cutmix)
                with run.autocast():
                    logits = net(images)
                loss, terms = compute_loss(logits, targets, args)
                if run.update(loss, **terms) and ema:
                    update_ema(run, ema["val_ema"], model)
            validate(run, {"val": model} | ema, train_set, val_set, spec)


if __name__ == "__main__":
    main()
