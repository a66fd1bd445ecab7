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
import itertools
import json
import math
import operator
import os
import re
import sys
import zlib
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or not __package__:  # first: it sets what torch and OpenCV read as they load
    import common
    from common import Args, Record, UserError, log
else:  # installed from the wheel
    from . import common
    from .common import Args, Record, UserError, log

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

RECIPES: dict[str, Record] = {
    "demo": dict(QUICK, total_iter=600, eval_steps=150),
    "small": dict(QUICK | MUON, total_iter=900, eval_steps=300, label_smoothing=0.1),
    "imagenet": dict(IMAGENET_RUN, model="regnety_400mf"),
    "cifar10": dict(CIFAR_RUN, model="resnet56"),
    "finetune": dict(epochs=10, optimizer="adamw", schedule="onecycle", lr=3e-4, head_lr=30.0, weight_decay=0.01),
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
FILTERS = ("opencv", "bilinear", "bicubic")

LIGHTING = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]])
LIGHTING *= [0.2175, 0.0188, 0.0045]  # ImageNet's principal colours, each times its weight


def read_photo(source: str | np.ndarray) -> np.ndarray:
    return source if isinstance(source, np.ndarray) else common.read_image(source)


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


def random_crop(image: np.ndarray, style: Record, min_area: float = 0.08) -> np.ndarray:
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

    Unless `strict`, a file that cannot be read is named under "skipped", and a random other one stands in.
    """

    def __init__(
        self, items: common.Packed, style: Record, train: bool, strict: bool = False, flip: float = 0.5
    ) -> None:
        self.items = items
        self.style = style
        self.train = train
        self.strict = strict
        self.flip = flip
        self.min_area = 0.08
        self.checksum: Any = items.checksum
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

            if self.train and np.random.rand() < self.flip:
                image = cv2.flip(image, 1)
            return {"image": np.ascontiguousarray(image), "label": label, "skipped": problem}

        raise UserError(f"too many files cannot be read, such as {problem}")

    def picture(self, source: str | np.ndarray) -> np.ndarray:
        if self.style["shift"]:
            image = self.small_picture(source)
            return random_shift(image, self.style) if self.train else image

        image = read_photo(source)
        return random_crop(image, self.style, self.min_area) if self.train else centre_crop(image, self.style)

    def small_picture(self, source: str | np.ndarray) -> np.ndarray:
        """Decoding a photo takes longer than a small model's step, so up to 128 MiB of crops are kept."""
        if not isinstance(source, str):
            return centre_crop(source, self.style)
        if source in self.shrunk:
            return self.shrunk[source]

        image = centre_crop(read_photo(source), self.style).copy()
        if len(self.shrunk) * image.size < 2**27:
            self.shrunk[source] = image
        return image

    def count_skipped(self, batch: Record) -> None:
        """Name each unreadable file once, and stop at more than 1% of the set."""
        for problem in set(filter(None, batch["skipped"])) - self.skipped:
            self.skipped.add(problem)
            message = f"warning: {len(self.skipped)} skipped so far; {problem}"
            log(message, show=False)
            print(message, file=sys.stderr)  # from any rank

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
    """uint8 BGR (N, S, S, 3) -> normalised (N, 3, S, S) on the device, with colour noise of deviation `lighting`."""
    tints = np.random.normal(0, lighting, (len(pixels), 3)) @ LIGHTING.T
    return normalise(run.images(pixels), style, tints)


# ---- generated shapes and CIFAR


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


def find_cifar(data: str | None) -> Path | None:
    for name in ("", "cifar-10-batches-py", "cifar-100-python"):
        if data and any(Path(data, name, file).is_file() for file in ("data_batch_1", "test_batch", "train")):
            return Path(data, name)
    return None


def as_text(name: Any) -> str:
    """Python 2's pickles hold bytes. And numpy's strings would make a checkpoint that weights_only=True refuses."""
    return name.decode(errors="replace") if isinstance(name, bytes) else str(name)


def read_cifar(path: Path, *fields: str) -> list[Any]:
    """Those of `fields` that the pickle has."""
    found = common.read_pickle(path)
    found = {as_text(key): value for key, value in found.items()} if isinstance(found, dict) else {}
    values = [found[field] for field in fields if field in found]
    if not values:
        raise UserError(f"{path} is not a CIFAR file: it has no {fields[0]}; copy it again")
    return values


def cifar_items(root: Path, files: list[str], classes: int) -> Iterator[tuple[np.ndarray, int]]:
    for name in files:
        try:
            planes, labels = read_cifar(root / name, "data", "labels", "fine_labels")
            images = np.reshape(planes, (len(labels), 3, 32, 32)).transpose(0, 2, 3, 1)  # (N, 32, 32, 3) RGB
            fits = images.dtype == np.uint8 and set(labels) <= set(range(classes))
        except (ValueError, TypeError):
            fits = False
        if not fits:
            raise UserError(f"{root / name} must hold N x 3072 uint8 data, and N labels from 0 to {classes - 1}")
        yield from zip(images[..., ::-1].copy(), map(int, labels), strict=True)


def load_cifar(root: Path, testing: bool) -> tuple[list[str], Any, Any]:
    """The class names, and the training and validation items."""
    if (root / "train").is_file():  # CIFAR-100
        meta, train, val = "meta", ["train"], ["test"]
    else:
        meta, train, val = "batches.meta", [f"data_batch_{n}" for n in range(1, 6)], ["test_batch"]

    names = list(map(as_text, read_cifar(root / meta, "label_names", "fine_label_names")[0]))
    return names, cifar_items(root, [] if testing else train, len(names)), cifar_items(root, val, len(names))


# ---- folders of pictures: which are splits, and which are classes (docs/cls.md has the layouts)

LABEL_TABLE = r"(?i)\.(csv|tsv|xlsx?|jsonl?|parquet)$|(label|annot|train|val|test|list).*\.(txt|mat)$"
ONLY_A_SPLIT = r"(?i)(training|val|validation|test|testing)[\W_]*(set|data|images|imgs|\d*)"  # unlike "train"
AS_CLASSES = "if these folders are classes, add --no_find_splits"


def subfolders(root: Path) -> Iterator[str]:
    """In text order, less links that lead back up."""
    for name in sorted(common.list_folder(root)):
        if name.lower().endswith(common.IMAGE_TYPES):
            continue
        path = root / name
        if not path.exists():
            raise UserError(f"{path} is a link to nothing; mend or remove it")
        loops = path.is_symlink() and root.resolve().is_relative_to(path.resolve())
        if path.is_dir() and not loops:
            yield name


def picture_folders(root: Path, most: int | None = None) -> list[str]:
    """The subfolders with pictures at any depth; `most` spares a walk through the rest."""
    return list(itertools.islice((name for name in subfolders(root) if any(common.list_images(root / name))), most))


def count_loose(folder: Path) -> int:
    """The pictures that lie in no subfolder."""
    return sum(name.lower().endswith(common.IMAGE_TYPES) for name in common.list_folder(folder))


def label_table(folder: Path) -> Path | None:
    return min((path for path in folder.glob("[!.]*") if re.search(LABEL_TABLE, path.name)), default=None)


def not_in_classes(folder: Path) -> UserError:
    """Why `folder` does not give two classes."""
    common.log_ignored(folder, sum(1 for _ in common.list_images(folder)))  # stops if the file format is the cause
    if not any(common.list_images(folder)):
        cause = "no images"
    elif table := label_table(folder) or label_table(folder.parent):
        cause = f"its images lie flat, and a label table such as {table} is not read"
    else:
        cause = "its images lie flat or in one folder"
    return UserError(f"{folder}: {cause}; put them in one folder a class, for two classes or more")


def class_folders(root: Path) -> list[str]:
    """Empty ones count too: a class's label is its rank."""
    if names := list(subfolders(root)):
        return names
    raise not_in_classes(root)


def holds_splits(folder: Path) -> bool:
    """Whether it has a training split beside another split, and little else."""
    kinds = [common.split_of(name) for name in subfolders(folder)]
    return "train" in kinds and len(set(kinds) - {None}) > 1 and 2 * kinds.count(None) <= len(kinds)


def unwrap(folder: Path, keep: Collection[str | None]) -> Path:
    """Go down through folders that only wrap another, as an archive's does, but not into those named in `keep`."""
    while len(inside := picture_folders(folder, 2)) == 1 and count_loose(folder) < 4:  # a cover picture or so
        only = folder / inside[0]
        starts_split = common.split_of(only.name) and not common.split_of(folder.name)  # unlike seg_train/seg_train
        if only.name in keep or starts_split or not picture_folders(only, 1):
            break
        folder = only
    return folder


def named_like_splits(root: Path) -> list[str]:
    """The subfolders that hold pictures and have a split's name."""
    names = []
    for name in filter(common.split_of, subfolders(root)):
        if any(common.list_images(root / name)):
            names.append(name)
        else:  # a whole split in an unread format must not look absent
            common.log_ignored(root / name, 0)
    return names


def find_splits(root: Path) -> list[str]:
    """The subfolders that are splits. A name alone does not tell, for "train" and "test_tube" can be classes."""
    named = named_like_splits(root)
    nested = [name for name in named if picture_folders(root / name, 1)]
    mostly_named = len(picture_folders(root, 2 * len(named) + 1)) <= 2 * len(named)

    if len(nested) >= (1 if mostly_named else 2) or holds_splits(root):
        return named
    if doubtful := nested or [name for name in subfolders(root) if re.fullmatch(ONLY_A_SPLIT, name)]:
        fix = f"move it away, give --train_folder, or {AS_CLASSES}"
        raise UserError(f"{root / doubtful[0]} may be a split or a class; {fix}")
    if named:
        log(f"warning: {named} in {root} hold no class folders, so they are taken as classes, not as splits")
    return []


def named_split(args: Args, root: Path, flag: str) -> Path | None:
    """The first that exists of the folders that this flag names."""
    names = getattr(args, flag) or []
    for name in [names] if isinstance(names, str) else names:
        if (root / name).is_dir():
            return root / name
    if flag in args.typed:
        raise UserError(f"--{flag} {names}: {root} has no such folder; check the spelling")
    return None


def split_of_kind(root: Path, splits: list[str], kind: str, flag: str) -> Path | None:
    found = [name for name in splits if common.split_of(name) == kind]
    if kind in found:
        return root / kind
    if len(found) > 1:
        raise UserError(f"{root}: any of {found} may be the {kind} split; choose one with --{flag}")
    return root / found[0] if found else None


def choose_val(root: Path, splits: list[str], classes: Collection[str]) -> Path | None:
    """The validation split; without one, a test split that has labels."""
    if val := split_of_kind(root, splits, "val", "val_folders"):
        return val

    labelled = []
    for name in splits:
        inside = picture_folders(unwrap(root / name, classes), 2)
        if len(inside) > 1 or any(folder in classes for folder in inside):
            labelled.append(name)
    return split_of_kind(root, labelled, "test", "val_folders")


def log_splits(root: Path, train: Path | None, val: Path | None) -> None:
    log(f"splits, by their names: train {train}, val {val}; --train_folder and --val_folders choose others")
    unused = [name for name in picture_folders(root) if root / name not in (train, val)]
    if unused and val != root:
        log(f"warning: {unused} in {root} not used; --test --data FOLDER scores one with labels, --predict any")


def recognise_splits(args: Args, classes: list[str]) -> tuple[Path | None, Path | None]:
    """The folders of class folders to train on and to score. Either may be absent, but not both."""
    root = unwrap(Path(args.data), [*classes, args.train_folder])
    if train := named_split(args, root, "train_folder"):
        splits = named_like_splits(root)
    else:
        splits = find_splits(root)
        train = split_of_kind(root, splits, "train", "train_folder")

    if train and not classes:
        classes = list(subfolders(unwrap(train, [])))
    val = named_split(args, root, "val_folders") or choose_val(root, splits, classes)
    if not (train or val):
        return root, None

    log_splits(root, train, val)
    return train and unwrap(train, classes), val and unwrap(val, classes)


def locate_splits(args: Args, classes: list[str]) -> tuple[Path | None, Path | None]:
    root = Path(args.data)
    if not root.is_dir():
        raise UserError(f"{root}: no such folder; give --data a folder of class folders, or CIFAR's batches")

    if args.find_splits:
        train, val = recognise_splits(args, classes)
    else:
        val = named_split(args, root, "val_folders")
        train = named_split(args, root, "train_folder") or (None if val else root)
    if not (train or args.test):
        raise UserError(f"{root} has no train folder; add one, name it with --train_folder, or add --test")
    return train, val


def inner_split(root: Path) -> str | None:
    """In the layout CLASS/train/*, CLASS/val/*, the kind of split to score."""
    holders = [root / name for name in subfolders(root) if holds_splits(root / name)]
    splits = [holder / name for holder in holders for name in picture_folders(holder)]
    if not splits:
        return None

    hold_classes = any(len(picture_folders(split, 2)) > 1 for split in splits)  # as in fold1/train/CLASS
    if hold_classes or len(holders) < len(picture_folders(root)):
        raise UserError(f"{holders[0]} holds splits of its own; give it as --data, or {AS_CLASSES}")

    kind = "val" if "val" in {common.split_of(split.name) for split in splits} else "test"
    log(f"each class in {root} has its own splits: train to train on, {kind} to score; --no_find_splits merges them")
    return kind


def check_classes(root: Path) -> None:
    """Stop unless the folders to train on look like classes."""
    folders = picture_folders(root)
    if len(folders) < 2:
        raise not_in_classes(root)

    named = list(filter(common.split_of, folders))
    if holds_splits(root) or any(set(subfolders(root / name)) & set(folders) for name in named):
        raise UserError(f"{root} holds splits of its own; give it as --data, or {AS_CLASSES}")

    table = label_table(root)
    if table and (named or re.search("(?i)images|imgs", " ".join(folders))):
        raise UserError(f"a label table such as {table} is not read; make one folder a class, or {AS_CLASSES}")


def class_files(folder: Path, split: str | None) -> list[str]:
    """The pictures of one class; with `split`, only those in its subfolders of that kind."""
    parts = [name for name in subfolders(folder) if common.split_of(name) == split] if split else [""]
    return [file for name in parts for file in common.list_images(folder / name)]


def list_classes(
    root: Path, names: list[str], held_out: bool | None = None, split: str | None = None
) -> Iterator[tuple[str, int]]:
    """(file, label) for the class folders in `root`; or only for the fifth that is held out, or for the rest."""
    labels = {name: label for label, name in enumerate(names)}
    for name in class_folders(root):
        files = class_files(root / name, split)
        if files and name not in labels:
            if label_table(root) and len(picture_folders(root, 2)) == 1:  # as in Tiny ImageNet's val/images
                raise not_in_classes(root)
            raise UserError(f"{root / name} is none of the {len(names)} classes; rename it, or give --classes FILE")

        if held_out is not None:  # by a hash of the name, so the split is the same in every run
            files.sort(key=lambda file: zlib.crc32(Path(file).name.encode(errors="replace")))
            count = max(len(files) // 5, min(1, len(files) - 1))
            files = files[:count] if held_out else files[count:]
        for file in files:
            yield file, labels[name]


def report_ignored(root: Path) -> None:
    """Count what lies among the class folders and is not read."""
    common.log_ignored(root, sum(1 for _ in common.list_images(root)))
    loose = count_loose(root)
    if loose and picture_folders(root, 1):
        log(f"warning: {loose} pictures in {root} lie in no class folder, and are ignored")


def split_one_folder(
    args: Args, root: Path, names: list[str], trained_on: str | None, checksum: Any
) -> tuple[Any, Any]:
    """The training and validation items, where no folder of validation classes lies beside `root`."""
    if args.find_splits and (kind := inner_split(root)):
        return list_classes(root, names, split="train"), list_classes(root, names, split=kind)

    # A test scores all the pictures, unless the model was trained on four fifths of them.
    rest = common.Packed(list_classes(root, names, held_out=False))
    if args.test and trained_on != Path(args.data).resolve().name and checksum != checksum_of(rest):
        return [], list_classes(root, names)

    log(f"{root} has no labelled val folder beside it: a fixed, random fifth of each class is held out")
    return rest, list_classes(root, names, held_out=True)


def load_folders(
    args: Args, names: list[str] | None, trained_on: str | None, checksum: Any = None
) -> tuple[list[str], Any, Any]:
    """The class names, and the training and validation items. `trained_on` and `checksum` identify a model's data."""
    train, val = locate_splits(args, names or [])
    folders = list(filter(None, (train, val)))
    for folder in folders:
        report_ignored(folder)
    if args.find_splits and not args.test:
        check_classes(folders[0])

    names = names or class_folders(folders[0])
    if not val:
        return names, *split_one_folder(args, folders[0], names, trained_on, checksum)
    return names, list_classes(train, names) if train else [], list_classes(val, names)


# ---- the data set


def checksum_of(items: common.Packed) -> Any:
    """The same for the same pictures and labels, wherever they lie."""
    if not items or not isinstance(items[0][0], str):
        return common.data_checksum(items, [])
    facts = ((os.path.basename(file), label) for file, label in items)
    return common.data_checksum(facts, [file for file, _ in items])


def read_classes(path: str) -> list[str]:
    if names := common.read_lines(path):
        return names
    raise UserError(f"{path} is empty; give one class name a line")


def read_items(args: Args, known: list[str] | None, stored: Record) -> tuple[list[str], Any, Any]:
    """The class names, and the (file or BGR array, label) items for training and for validation."""
    if not args.data and args.recipe == "demo":
        names = ["triangle", "square", "circle", "star", "cross", "diamond"]
        return names, generate_shapes(range(600, 12_600)), generate_shapes(range(600))

    if not args.data:  # where pycls keeps it
        usual = args.dataset or ("cifar10" if args.style == "cifar" else "imagenet")
        args = Args(**vars(args) | {"data": f"pycls/datasets/data/{usual}"})
    if cifar := find_cifar(args.data):
        return load_cifar(cifar, args.test)
    return load_folders(args, known, stored.get("data"), stored.get("checksum"))


def settle_classes(args: Args, stored: Record) -> tuple[list[str], Any, Any]:
    """`read_items` with one list of classes: that of --classes, else the stored one, else the data's own."""
    given = None
    if args.classes and ("classes" in args.typed or not stored):
        given = read_classes(args.classes)

    names, train, val = read_items(args, given or stored.get("names"), stored)
    names = list(map(as_text, names))
    if given not in (None, names):
        raise UserError(f"--classes {args.classes}: this data set names its own classes; leave the flag out")
    if not 2 <= len(set(names)) == len(names) <= common.MAX_CLASSES:
        raise UserError(f"{args.classes or args.data}: 2 to {common.MAX_CLASSES:,} classes are needed, each named once")
    return names, train, val


def check_items(args: Args, names: list[str], train: common.Packed, val: common.Packed) -> None:
    """Stop at data that teaches or scores nothing, and say what there is."""
    source = args.data or "the recipe's own"
    log(f"data: {source}, {len(train)} to train on, {len(val)} to score, {len(names)} classes")
    log(f"the first classes: {names[:8]}")
    if not val:
        raise UserError(f"{source}: no validation images in its class folders")
    if args.test:
        return
    if not train:
        raise UserError(f"{source}: no training images in its class folders")

    present = {label for _, label in train}
    if absent := [name for label, name in enumerate(names) if label not in present]:
        log(f"warning: {len(absent)} classes have no pictures to train on, such as {absent[:3]}")


def load_data(args: Args, checkpoint: Record | None, continued: Record | None = None) -> tuple[Images, Images, Record]:
    """The training and validation sets, and the `spec` of a model for them: `continued`, if a saved run goes on."""
    stored = continued or {}
    if checkpoint and args.test:
        stored = checkpoint.get("spec") or {"names": own_names(checkpoint)}

    names, train, val = settle_classes(args, stored)
    if continued and continued["names"] != names:
        raise UserError(f"{args.classes or args.data} has other classes than this run began with; add --fresh")

    train = common.Packed([] if args.test else train)
    val = common.Packed(val)
    check_items(args, names, train, val)

    checksum = checksum_of(train)
    origin = {"data": Path(args.data or "").resolve().name, "checksum": checksum}
    spec = continued or describe(args, checkpoint, names, val) | origin
    if "min_area" in args.typed and spec["style"]["shift"]:
        raise UserError("--min_area needs random crops, and this model's pictures are shifted; leave it out")

    train_set = Images(train, spec["style"], train=True, flip=args.flip)
    train_set.checksum = checksum
    return train_set, Images(val, spec["style"], train=False, strict=args.test), spec


# ---------------------------------------------------------------- model

ACTIVATIONS: Record = {"relu": lambda: nn.ReLU(inplace=True), "silu": nn.SiLU, "swish": nn.SiLU, "gelu": nn.GELU}
STEMS = {"simple_stem_in": (3, 2), "res_stem_cifar": (3, 1), "res_stem_in": (7, 2), "pool": (3, 1)}  # kernel, stride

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

    layers = {name: conv, bn or f"{name}_bn": nn.BatchNorm2d(c_out)}
    if act:
        layers[f"{name}_af"] = ACTIVATIONS[act]()
    return layers


def chain(layers: Record) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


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
            shortcut = conv_bn("proj", c_in, c_out, 1, stride)
            self.proj = shortcut["proj"]
            self.bn = shortcut["proj_bn"]
        self.f = chain(layers)
        self.af = ACTIVATIONS[act]() if act else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.f(x)
        if self.same:
            y += x
        elif self.projects:
            y += self.bn(self.proj(x))
        return self.af(y)


class MBConv(nn.Sequential):
    """EfficientNet's block: expand, filter each channel, gate, and project."""

    def __init__(
        self, c_in: int, c_out: int, stride: int, ratio: float, kernel: int, se_r: float, act: str, drop: float
    ) -> None:
        inner = int(c_in * ratio)
        layers = conv_bn("exp", c_in, inner, 1, act=act) if inner != c_in else {}
        layers |= conv_bn("dwise", inner, inner, kernel, stride, inner, act)
        layers["se"] = SqueezeExcite(inner, int(c_in * se_r), act)
        layers |= conv_bn("lin_proj", inner, c_out, 1)

        super().__init__(OrderedDict(layers))
        self.same = c_in == c_out and stride == 1
        self.drop = drop

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        if not self.same:
            return y
        if self.training and self.drop:  # drop-connect: whole samples skip the block
            y = y * F.dropout(torch.ones_like(y[:, :1, :1, :1]), self.drop)
        return x + y


def bottleneck(
    c_in: int, inner: int, c_out: int, stride: int, stride_1x1: bool, groups: int, se_r: float, act: str
) -> Record:
    """The layers of a residual branch: 1x1, grouped 3x3, perhaps a gate, and 1x1."""
    stride_a, stride_b = (stride, 1) if stride_1x1 else (1, stride)
    layers = conv_bn("a", c_in, inner, 1, stride_a, act=act)
    layers |= conv_bn("b", inner, inner, 3, stride_b, groups, act)
    if se_r:
        layers["se"] = SqueezeExcite(inner, round(c_in * se_r), act)
    return layers | conv_bn("c", inner, c_out, 1)


def build_stem(kind: str, width: int, act: str) -> nn.Sequential:
    layers = conv_bn("conv", 3, width, *STEMS[kind], act=act, bn="bn")
    if kind in ("res_stem_in", "pool"):
        layers["pool"] = nn.MaxPool2d(3, 2, 1)
    return chain(layers)


def build_block(kind: str, c_in: int, c_out: int, stride: int, f: Record, act: str, zero_init: bool) -> nn.Module:
    """A block around the layers `f`."""
    if kind == "vanilla_block":
        return chain(f | {"b_af": ACTIVATIONS[act]()})

    if zero_init:  # of the last batch norm, so that the block starts as its shortcut
        nn.init.zeros_(list(f.values())[-1].weight)
    return ResidualBlock(c_in, c_out, stride, f, "" if "linear" in kind else act)


def build_head(block_type: str, c_in: int, width: int, classes: int, act: str, dropout: float) -> nn.Sequential:
    layers = {}
    if width:
        layers = conv_bn("conv", c_in, width, 1, act=act, bn="conv_bn" if block_type == "mbconv" else "bn")

    fc = nn.Linear(width or c_in, classes)
    nn.init.normal_(fc.weight, std=0.01)
    nn.init.zeros_(fc.bias)
    return chain(layers | dict(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), dropout=nn.Dropout(dropout), fc=fc))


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
        def block(stage: int, c_in: int, c_out: int, stride: int) -> nn.Module:
            if block_type == "mbconv":
                return MBConv(c_in, c_out, stride, exp_ratios[stage], kernels[stage], se_r, activation, dc_ratio)

            if "bottleneck" in block_type:
                inner = round(c_out * bot_muls[stage]) if bot_muls else c_out
                groups = inner // group_ws[stage] if group_ws else inner
                f = bottleneck(c_in, inner, c_out, stride, stride_1x1, groups, se_r, activation)
            else:
                f = conv_bn("a", c_in, c_out, 3, stride, act=activation) | conv_bn("b", c_out, c_out, 3)
            return build_block(block_type, c_in, c_out, stride, f, activation, zero_init)

        super().__init__()
        self.stem = build_stem(stem_type, stem_w, activation)

        c_in = stem_w
        for stage, (depth, width, stride) in enumerate(zip(depths, widths, strides, strict=True)):
            blocks = {"b1": block(stage, c_in, width, stride)}  # only the first strides and widens
            for number in range(2, depth + 1):
                blocks[f"b{number}"] = block(stage, width, width, 1)
            self.add_module(f"s{stage + 1}", chain(blocks))
            c_in = width

        self.head = build_head(block_type, c_in, head_w, num_classes, activation, dropout_ratio)

        for norm in batch_norms(self):
            norm.eps = bn_eps
            norm.momentum = bn_momentum


def build_model(options: Record, model_file: str | None = None) -> nn.Module:
    """From "num_classes" and a row of MODELS, or a model file's "name". A fork's class needs a row and a branch."""
    if is_timm(options.get("name")):
        return build_timm(options)
    if "name" in options:
        return common.import_model("cls", options["name"], model_file).build(num_classes=options["num_classes"])
    return AnyNet(**options)


def is_timm(name: str | None) -> bool:
    return str(name).startswith("timm:")


def timm_file(purpose: str) -> Any:
    common.require("timm", purpose)
    return common.import_file("models/cls/timm_model.py", purpose)


def build_timm(options: Record) -> nn.Module:
    file = timm_file(options["name"])
    try:
        return file.build(**options)
    except (ValueError, TypeError, AssertionError, RuntimeError) as error:  # how timm refuses a name or an argument
        raise UserError(f"{options['name']} cannot be built ({error!s:.200}); check the name and --im_size") from None


def model_name(options: Record) -> str:
    """For the log: a config or a checkpoint may hold another model than the recipe's."""
    rows = (name for name, row in MODELS.items() if row | {"num_classes": options["num_classes"]} == options)
    return options.get("name") or next(rows, "AnyNet")


def batch_norms(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]


def head_name(model: nn.Module) -> str:
    """The submodule that gives the logits. A model of your own names it in its attribute `head_name`."""
    return getattr(model, "head_name", "head.fc")


def head_parameters(model: nn.Module, purpose: str) -> list[nn.Parameter]:
    try:
        return list(model.get_submodule(head_name(model)).parameters())
    except AttributeError:
        fix = f"name it in the attribute head_name, or {purpose}"
        raise UserError(f"{type(model).__name__} has no last layer called {head_name(model)}; {fix}") from None


# ---- other projects' checkpoints

TORCHVISION_V2 = "11ad3fa6|cd907fc2|f82ba261|1a0047aa|110c445d|9ba9bcbe|d733dc28"  # these files resize to 232
# timm's names for what AnyNet computes. Its anti-aliased ResNets have the same tensors, but compute something else.
TIMM_ANYNET = r"([a-z]+_)?resne(t\d+(_2|_v1b)?|xt\d+_\d+x\d+d)|regnet[xy]_\d+(_tv)?"

STEM_AND_BLOCK = dict(
    STEM_TYPE="simple_stem_in", STEM_W=32, BLOCK_TYPE="res_bottleneck_block", HEAD_W=0, SE_ON=False, SE_R=0.25
)
SECTIONS: dict[str, Record] = {  # the keys of a pycls config that describe the model and its input, with their defaults
    "MODEL.": dict(TYPE="", DEPTH=0, NUM_CLASSES=10, ACTIVATION_FUN="relu"),
    "REGNET.": dict(STEM_AND_BLOCK, DEPTH=10, W0=32, WA=5.0, WM=2.5, GROUP_W=16, BOT_MUL=1.0, STRIDE=2),
    "ANYNET.": dict(STEM_AND_BLOCK, DEPTHS=[], WIDTHS=[], STRIDES=[], BOT_MULS=[], GROUP_WS=[]),
    "RESNET.": dict(TRANS_FUN="basic_transform", NUM_GROUPS=1, WIDTH_PER_GROUP=64, STRIDE_1X1=True),
    "EN.": dict(STEM_W=32, DEPTHS=[], WIDTHS=[], EXP_RATIOS=[], STRIDES=[], KERNELS=[], SE_R=0.25, HEAD_W=1280,
                DC_RATIO=0.0, DROPOUT_RATIO=0.0),
    "BN.": dict(EPS=1e-5, MOM=0.1, ZERO_INIT_FINAL_GAMMA=False),
    "TRAIN.": dict(DATASET="", IM_SIZE=224),
    "TEST.": dict(IM_SIZE=256),
    "DATA_LOADER.": dict(MODE="pytorch"),
}  # fmt: skip
DEFAULTS = {section + key: value for section, keys in SECTIONS.items() for key, value in keys.items()}


def load_yaml(text: str, source: str) -> Any:
    """Within limits, since a few nested aliases can stand for gigabytes."""
    yaml = common.require("yaml", source, "pyyaml")
    seen: Counter[str] = Counter()
    try:
        for event in yaml.parse(text[:100_000]):
            seen.update(kind.__name__ for kind in type(event).__mro__)
            depth = seen["CollectionStartEvent"] - seen["CollectionEndEvent"]
            if len(text) > 100_000 or depth > 8 or seen["AliasEvent"] > 16:
                raise ValueError("over the limit of 100,000 characters, 8 levels of nesting or 16 aliases")
        return yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{source}: not a YAML file of pycls's keys ({error})") from None


def parse_yaml(text: str, source: str) -> Record:
    """-> {"OPTIM.BASE_LR": 0.1, ...}"""
    tree = load_yaml(text, source)
    if not isinstance(tree, dict):
        raise UserError(f"{source}: not a YAML file of pycls's keys; it must have sections such as MODEL:")

    flat: Record = {}
    for section, value in tree.items():
        if isinstance(value, dict):
            flat |= {f"{section}.{key}": item for key, item in value.items()}
        else:
            flat[str(section)] = value
    return {key: literal(key, value) for key, value in flat.items()}


def literal(key: str, value: Any) -> Any:
    """YAML reads 5e-5 as text, and the command line everything. Paths and names stay text."""
    if isinstance(value, str) and not re.search("OUT_DIR|WEIGHTS|SPLIT", key):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(value.capitalize())
    return list(value) if isinstance(value, tuple) else value


def resnet_of_config(cfg: Record, source: str) -> Record:
    depth, block = cfg["MODEL.DEPTH"], cfg["RESNET.TRANS_FUN"]
    if cfg["TRAIN.DATASET"] == "cifar10":
        supported = block == "basic_transform" and depth % 6 == 2 and depth not in RESNETS
    else:
        supported = block != "basic_transform" and depth in (50, 101, 152)
    if not supported:
        fix = "6n + 2 with basic_transform on cifar10, or 50, 101 or 152 with bottleneck_transform"
        raise UserError(f"{source}: MODEL.DEPTH {depth} with {block} is not supported; use {fix}")

    model = resnet(depth, cfg["RESNET.NUM_GROUPS"], cfg["RESNET.WIDTH_PER_GROUP"])
    return model | dict(stride_1x1=cfg["RESNET.STRIDE_1X1"])


def model_of_config(cfg: Record, source: str) -> Record:
    """AnyNet's arguments for a flat pycls config, which a .pyth file holds too."""
    kind = cfg["MODEL.TYPE"]
    sections = {"regnet": "REGNET.", "anynet": "ANYNET.", "resnet": "RESNET.", "effnet": "EN."}
    if kind not in sections:
        raise UserError(f"{source}: MODEL.TYPE {kind} is not supported; use one of {list(sections)}")

    model = {key.lower(): cfg[sections[kind] + key] for key in SECTIONS[sections[kind]]}
    if kind == "resnet":
        model = resnet_of_config(cfg, source)
    elif kind == "regnet":
        model |= regnet(*map(model.pop, ("depth", "w0", "wa", "wm", "group_w", "bot_mul", "stride")))

    if kind == "effnet":
        model["block_type"] = "mbconv"
    elif not model.pop("se_on", False):
        model["se_r"] = 0

    lengths = {len(value) for value in model.values() if isinstance(value, list)} - {0}
    if lengths != {len(model["depths"])}:
        raise UserError(f"{source}: the lists under {sections[kind][:-1]} need one entry a stage each")

    model |= dict(bn_eps=cfg["BN.EPS"], bn_momentum=cfg["BN.MOM"], zero_init=cfg["BN.ZERO_INIT_FINAL_GAMMA"])
    return model | dict(activation=cfg["MODEL.ACTIVATION_FUN"], num_classes=cfg["MODEL.NUM_CLASSES"])


def style_of_config(cfg: Record) -> Record:
    if cfg["TRAIN.DATASET"] == "cifar10":
        return STYLES["cifar"]
    sizes = dict(crop=cfg["TRAIN.IM_SIZE"], resize=max(cfg["TEST.IM_SIZE"], cfg["TRAIN.IM_SIZE"]))
    return STYLES["pycls"] | sizes | dict(bgr=cfg["DATA_LOADER.MODE"] != "ffcv")


def is_torchvision(checkpoint: Record) -> bool:
    return {"conv1.weight", "layer4.0.conv1.weight"} <= checkpoint["state_dict"].keys()


def timm_regnet(checkpoint: Record) -> Any:
    """The file that reads timm's RegNets; None for other weights."""
    if "s1.b1.conv2.conv.weight" not in checkpoint["state_dict"]:
        return None
    return common.import_file("compat/timm_regnet.py", checkpoint["source"])


def timm_config(checkpoint: Record) -> Record:
    """The config.json that comes with timm's weights on the hub, or lies beside a download. Empty for other files."""
    source = checkpoint["source"]
    path = Path(source).with_name("config.json")
    if source.startswith("hf:"):
        try:
            path = common.download(source, ["config.json"])
        except UserError:
            if is_torchvision(checkpoint) or timm_regnet(checkpoint):
                raise
            return {}  # a model of the user's own needs none
    elif Path(source).name not in ("model.safetensors", "pytorch_model.bin") or not path.exists():
        return {}

    config = common.read_json(path)
    return config.get("pretrained_cfg", {}) | config


def pycls_name(name: str) -> str:
    """For a tensor of a torchvision or timm ResNet: layer1.0.conv2.weight -> s1.b1.f.b.weight"""
    name = re.sub(r"^(conv|bn)1\.", r"stem.\1.", name)
    name = re.sub(r"^fc\.", "head.fc.", name)
    name = re.sub(r"^layer(\d)\.(\d+)", lambda found: f"s{found[1]}.b{int(found[2]) + 1}", name)
    for number, letter in enumerate("abc", 1):
        name = name.replace(f".conv{number}.", f".f.{letter}.").replace(f".bn{number}.", f".f.{letter}_bn.")
    return name.replace("downsample.0", "proj").replace("downsample.1", "bn")


def style_of_weights(source: str, config: Record) -> Record:
    """The preprocessing of torchvision's or timm's weights, from its config.json or else from its file's name."""
    if "crop_pct" in config:
        crop = config["input_size"][1]
        sizes = dict(crop=crop, resize=int(crop / config["crop_pct"]), filter=config["interpolation"])
        if config.get("crop_mode") == "squash":
            sizes["squash"] = True
        return STYLES["timm"] | sizes | dict(mean=config["mean"], std=config["std"])

    name = "timm" if re.search(r"^hf:|\.safetensors$|_a[123][-_]", source) else "torchvision"
    log(f"by its name, {source} takes {name}'s preprocessing; --style and --sizes choose another")
    return STYLES[name] | (dict(resize=232) if re.search(TORCHVISION_V2, source) else {})


def from_torchvision(checkpoint: Record, config: Record) -> tuple[Record, Record]:
    """The architecture and style of a torchvision or timm ResNet."""
    state, source = checkpoint["state_dict"], checkpoint["source"]
    if "architecture" not in config and (found := re.search(r"resnet(aa|blur)\d+", Path(source).name)):
        raise UserError(f"{source} is a {found[0]}, not a plain ResNet; add --model timm:{found[0]}")

    model = resnet(18)
    if "layer1.0.conv3.weight" in state:
        inner, group_w = state["layer1.0.conv2.weight"].shape[:2]
        model = resnet(50, inner // group_w, group_w)
    stages = re.findall(r"^layer(\d)\.\d+\.conv1\.weight$", "\n".join(state), re.MULTILINE)  # one for each block
    return model | dict(depths=[stages.count(stage) for stage in "1234"]), style_of_weights(source, config)


def read_architecture(checkpoint: Record, resume: bool = False) -> tuple[Record | None, Record | None]:
    """The architecture and the style that a checkpoint states, if it does. `resume` changes neither."""
    source = checkpoint["source"]
    if "spec" in checkpoint:
        return checkpoint["spec"]["model"], checkpoint["spec"]["style"]

    config = timm_config(checkpoint)
    if "architecture" in config and not re.fullmatch(TIMM_ANYNET, config["architecture"]):
        return timm_file(source).options_of(config), None  # the model states its style
    if is_torchvision(checkpoint):
        return from_torchvision(checkpoint, config)
    if file := timm_regnet(checkpoint):
        return file.architecture(checkpoint["state_dict"]), style_of_weights(source, config or file.PORTS)

    if "stem.conv.weight" not in checkpoint["state_dict"]:
        fix = "add --model timm:NAME, or give its code as --model FILE.py"
        raise UserError(f"{source} is neither pycls's nor a plain torchvision or timm ResNet; {fix}")
    if not isinstance(checkpoint.get("cfg"), str):
        return None, None

    cfg = parse_yaml(checkpoint["cfg"], source)
    if cfg.get("MODEL.TYPE") == "effnet":  # the zoo's files are older than this key
        cfg.setdefault("MODEL.ACTIVATION_FUN", "silu")
    cfg = DEFAULTS | cfg
    return model_of_config(cfg, source), style_of_config(cfg)


def in_our_form(checkpoint: Record, model: nn.Module, resume: bool = False) -> Record:
    """The entries to replace in another project's checkpoint, so that it loads into `model`."""
    if checkpoint.get("ours") or not isinstance(model, AnyNet):
        return {}
    if is_torchvision(checkpoint):
        return {"state_dict": {pycls_name(name): value for name, value in checkpoint["state_dict"].items()}}
    if file := timm_regnet(checkpoint):
        return {"state_dict": file.rename(checkpoint["state_dict"])}

    if resume and "epoch" in checkpoint:  # pycls counts from 0
        return {"epoch": checkpoint["epoch"] + 1, "optimizer": checkpoint.get("optimizer_state")}
    if checkpoint.get("ema_err", 100) < checkpoint.get("test_err", 100):
        log(f"{checkpoint['source']}: taking the EMA weights, which scored better")
        return {"state_dict": common.load_state(checkpoint["ema_state"])}
    return {}


def count_outputs(checkpoint: Record, head: str = "head.fc") -> int | None:
    """The number of classes that these weights tell apart: the rows of the head's last tensor."""
    if "spec" in checkpoint:
        return checkpoint["spec"]["model"]["num_classes"]
    prefixes = (f"{head}.", "fc.")  # the second is torchvision's
    rows = [len(value) for name, value in checkpoint["state_dict"].items() if name.startswith(prefixes) and value.dim()]
    return rows[-1] if rows else None


def own_names(checkpoint: Record) -> list[str] | None:
    """The class names that we stored, or that a hub model's config.json has."""
    if "spec" in checkpoint:
        return checkpoint["spec"]["names"]
    config = timm_config(checkpoint)
    labels = config.get("label_names")
    if isinstance(labels, dict):  # by label, perhaps with gaps
        count = config.get("num_classes") or count_outputs(checkpoint) or 0
        return [labels.get(str(label), str(label)) for label in range(count)]
    return labels


def class_names(checkpoint: Record, count: int) -> list[str]:
    """The checkpoint's own; for published weights, those of timm's ImageNet of that size; otherwise the numbers."""
    if names := own_names(checkpoint):
        return names

    is_published = not os.path.exists(checkpoint["source"]) or timm_config(checkpoint)
    imagenet = common.HERE / "compat/imagenet.py"
    if count >= 1000 and is_published and imagenet.exists():
        names = common.import_path(imagenet).class_names(count)
    if names:
        log(f"by their number, the {count} classes are ImageNet's; --classes FILE names others")
        return names

    log("the classes have numbers only: give --classes FILE; ImageNet's names need compat/imagenet.py and timm")
    return list(map(str, range(count)))


# ---- the spec: what a checkpoint stores to rebuild the model and its input


def stated_by(checkpoint: Record | None, args: Args) -> tuple[Record | None, Record | None]:
    """The checkpoint's architecture and style. A model file knows its own better than a guess from tensor names."""
    is_file = "model" in args.typed and (args.model_file or args.model not in MODELS)
    if checkpoint and (not is_file or "spec" in checkpoint or (is_timm(args.model) and timm_config(checkpoint))):
        return read_architecture(checkpoint)
    return None, None


def named_model(args: Args, stated: Record | None) -> Record:
    """`build_model`'s options for --model."""
    if args.model_file or args.model not in MODELS:
        return stated if stated and stated.get("name") == args.model else {"name": args.model}

    # The small recipe may have given this very model another stem.
    row = MODELS[args.model]
    if stated and stated == row | {key: stated.get(key) for key in ("stem_type", "num_classes")}:
        return stated
    return row


def choose_model(args: Args, checkpoint: Record | None, stated: Record | None) -> Record:
    """`build_model`'s options: a typed --model, else the config's, else the checkpoint's, else the recipe's."""
    if "model" in args.typed:
        return named_model(args, stated)
    if "network" in args.explicit:
        return args.network
    if found := stated or args.network:
        return found

    if checkpoint:
        raise UserError(f"{checkpoint['source']} does not tell its architecture; add --model or --cfg")
    if not args.model:
        raise UserError(f"-n {args.recipe} needs a model: give --checkpoint or --model")
    return named_model(args, None)


def at_size(style: Record, crop: int) -> Record:
    """`style` for another side of the input, showing the same share of a picture."""
    return style | dict(crop=crop, resize=round(crop * style["resize"] / style["crop"]))


def overlay(style: Record, changes: Record, source: str) -> Record:
    """`style` with a user's changes, checked."""
    try:
        result = at_size(style, (style | changes)["crop"]) | changes
        sizes = 0 < operator.index(result["crop"]) <= operator.index(result["resize"]) <= common.MAX_SIDE
        colours = np.shape([result["mean"], result["std"]]) == (2, 3) and min(result["std"]) > 0
        if sizes and colours and result.keys() <= {*style, "squash"} and result["filter"] in FILTERS:
            return json.loads(json.dumps(result))
    except (TypeError, ValueError, AttributeError):
        pass
    limits = f"crop <= resize <= {common.MAX_SIDE} and a filter among {FILTERS}"
    raise UserError(f"{source} must be a dict with keys as in {style}, with {limits}")


def default_style(args: Args, model: nn.Module, large_pictures: bool) -> Record:
    """The preprocessing of a model whose weights do not state one."""
    style = overlay(STYLES[args.style], args.sizes or {}, "--sizes")
    if large_pictures:
        style = at_size(style, 64)

    if hasattr(model, "style") or not isinstance(model, AnyNet):  # BGR is pycls's habit, and nobody else's
        return overlay(style | dict(bgr=False), getattr(model, "style", {}), f"{type(model).__name__}.style")
    if re.fullmatch("efficientnet_b[0-5]", args.model or "") and not style["shift"]:
        *_, crop, short_side = EFFICIENTNETS[int(args.model[-1])]
        return style | dict(crop=crop, resize=short_side)
    return style


def asked_style(args: Args, style: Record) -> Record:
    """`style`, as the flags and the config change it."""
    if "style" in args.typed:
        style = STYLES[args.style]
    if "sizes" in args.explicit - args.typed:  # a config sets the sizes, while the colours stay those of the weights
        style = style | dict(crop=args.sizes["crop"], resize=args.sizes["resize"])
    if args.im_size:
        style = at_size(style, args.im_size)
    if "sizes" in args.typed:
        style = overlay(style, args.sizes, "--sizes")
    return style


def wants_64_pixels(args: Args, items: common.Packed) -> bool:
    """The small recipe gives larger pictures twice the size, and a stem that halves it again."""
    if args.recipe != "small" or args.im_size:
        return False
    with contextlib.suppress(UserError):
        return min(read_photo(items[0][0]).shape[:2]) >= 64
    return False


def build_sample(options: Record, model_file: str | None) -> nn.Module:
    """A throwaway model to ask about its input and its head. It leaves torch's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        return build_model(options | {"num_classes": 2}, model_file)


def check_network(network: Record) -> None:
    """AnyNet's arguments as a user wrote them, in --network or in a config."""
    try:
        if sum(network["depths"]) > 2000 or max(network["widths"]) > 65_536:
            raise ValueError("over the limit of 2,000 blocks or 65,536 channels")
        with torch.device("meta"):
            AnyNet(**network)
    except (TypeError, ValueError, LookupError, ArithmeticError, RuntimeError) as error:
        raise UserError(f"--network or --cfg describes no AnyNet ({error!r}); check the stages' lists") from None


def settle_names(args: Args, weights: Record | None, names: list[str] | None, head: str) -> list[str]:
    """The class names: as many as there are outputs in `weights`, which are only run, or else in the config."""
    if weights and (outputs := count_outputs(weights, head)):
        names = names or class_names(weights, outputs)
        fix = "list all of them in order in --classes FILE"
    elif names:
        outputs = (args.network or {}).get("num_classes", len(names))
        fix = f"set MODEL.NUM_CLASSES {len(names)}"
    else:
        raise UserError("these weights do not tell their classes; give --classes FILE")

    if outputs != len(names):
        raise UserError(f"the model has {outputs} classes, but {args.classes or args.data} has {len(names)}; {fix}")
    return list(map(as_text, names))


def describe(args: Args, checkpoint: Record | None, names: list[str] | None, items: common.Packed) -> Record:
    """The spec: the model's options, its style and the class names."""
    stated_model, stated_style = stated_by(checkpoint, args)
    options = choose_model(args, checkpoint, stated_model)
    large_pictures = not checkpoint and wants_64_pixels(args, items)
    sample = build_sample(options, args.model_file)
    if large_pictures and "depths" in options:
        options = options | dict(stem_type="res_stem_in")

    style = asked_style(args, stated_style or default_style(args, sample, large_pictures))
    if is_timm(options.get("name")):  # a transformer is built for one size
        options = options | dict(size=style["crop"])
    names = settle_names(args, checkpoint if args.test or args.predict else None, names, head_name(sample))

    order = "BGR" if style["bgr"] else "RGB"
    log(f"input: {order}, short side {style['resize']} ({style['filter']}), crop {style['crop']}")
    return {"model": options | {"num_classes": len(names)}, "style": style, "names": names}


def load_model(source: str | Record, model_file: str | None = None) -> nn.Module:
    """A checkpoint of ours, pycls's, torchvision's or timm's, in eval mode, with its `style` and its class `names`."""
    checkpoint = source if isinstance(source, dict) else common.read_checkpoint(source)
    if model_file and "spec" not in checkpoint:
        raise UserError(f"{checkpoint['source']} is not ours; call {model_file}'s build and common.load_weights")
    options, style = read_architecture(checkpoint)
    if not options:
        fix = "build an AnyNet and call common.load_weights"
        raise UserError(f"{checkpoint['source']} does not tell its architecture; {fix}")

    count = count_outputs(checkpoint) or options.get("num_classes", 1000)
    model: Any = build_model(options | {"num_classes": count}, model_file)
    common.load_weights(model, checkpoint | in_our_form(checkpoint, model))
    model.style = style or model.style
    model.names = class_names(checkpoint, count)
    return model.eval()


def prepare_model(run: common.Run, spec: Record) -> tuple[nn.Module, nn.Module]:
    """The model with its weights on the device, and the same wrapped for training."""
    args = run.args
    model = build_model(spec["model"], args.model_file)
    if run.checkpoint:
        run.checkpoint.update(in_our_form(run.checkpoint, model, args.resume))

    if args.freeze and run.training:
        model.requires_grad_(False)
        for parameter in head_parameters(model, "leave --freeze out"):
            parameter.requires_grad = True

    fresh = rf"((aux_)?head\w*|{re.escape(head_name(model))})\."  # what may be reinitialised for other classes
    return model, run.prepare(model, spec, fresh, name=model_name(spec["model"]))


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


def compute_loss(logits: Tensor, targets: list[tuple[float, Tensor]], args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and further terms to log."""
    logits = logits.float()
    losses = [
        share * F.cross_entropy(logits, labels, label_smoothing=args.label_smoothing) for share, labels in targets
    ]
    return torch.stack(losses).sum(), {}


def policy_factor(args: Args, epoch: int, epochs: int) -> float:
    """pycls's learning rate, which changes once an epoch, as a share of --lr."""
    done = epoch / epochs
    floor = args.min_lr
    if args.lr_policy == "cos":
        factor = floor + (1 - floor) * (1 + math.cos(math.pi * done)) / 2
    elif args.lr_policy == "lin":
        factor = floor + (1 - floor) * (1 - done)
    elif args.lr_policy == "exp":
        factor = floor**done
    else:
        factor = args.lr_mult ** sum(0 < drop <= epoch for drop in args.lr_step)

    if epoch < args.warmup_epochs:
        factor *= args.warmup_factor + (1 - args.warmup_factor) * epoch / args.warmup_epochs
    return factor


def schedule(run: common.Run, step: int) -> tuple[float, None]:
    warm_up, _ = common.lr_schedule("step", step, run.total_steps, run.args.warmup)  # without drops: --warmup alone
    return warm_up * policy_factor(run.args, step // run.epoch_steps, count_epochs(run)), None


def count_epochs(run: common.Run) -> int:
    return math.ceil(run.total_steps / run.epoch_steps)


def parameter_groups(args: Args, model: nn.Module) -> list[Record]:
    """pycls's groups in pycls's order, so that its optimiser state fits; then the head, if it has a rate of its own."""
    # At the trunk's rate, a new last layer would not learn in the few steps that a small set gives.
    head = head_parameters(model, "add --head_lr 1") if args.head_lr != 1 else []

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


def set_mode(model: nn.Module, args: Args) -> None:
    """A layer in eval mode keeps its batch-norm statistics, and normalises by them."""
    model.train(not args.freeze)
    if args.freeze_bn:
        for norm in batch_norms(model):
            norm.eval()


def build_optimizer(run: common.Run, model: nn.Module) -> torch.optim.Optimizer:
    args = run.args
    groups = parameter_groups(args, model)
    if args.optimizer == "sgd":
        options = dict(momentum=args.momentum, dampening=args.dampening, nesterov=args.nesterov)
        return run.optimizer(torch.optim.SGD, groups, **options)
    if args.optimizer == "muon":
        return run.optimizer(common.Muon, groups, momentum=args.momentum)

    kind = torch.optim.AdamW if args.optimizer == "adamw" else torch.optim.Adam
    return run.optimizer(kind, groups, betas=tuple(args.betas))


def adapt_to_few_pictures(run: common.Run, train_set: Images, classes: int) -> None:
    """With few pictures, fine-tuning needs more updates and milder crops, and cannot learn batch norm's statistics."""
    args = run.args
    if args.recipe == "finetune" and args.checkpoint and not run.continues and len(train_set) < 50 * classes:
        batch_size = min(32, max(8, len(train_set) // 8))
        run.adopt(dict(batch_size=batch_size, min_area=0.5, freeze_bn=not args.precise_bn))
        statistics = "--freeze_bn" if args.freeze_bn else "--no_freeze_bn"
        log(f"under 50 pictures a class, so --batch_size {args.batch_size} --min_area {args.min_area} {statistics}")
    train_set.min_area = args.min_area


def ema_rate(run: common.Run, step: int) -> float:
    """The share by which pycls's average moves after this update."""
    args = run.args
    epoch, position = divmod(step, run.epoch_steps)
    if position % args.ema_period:
        return 0
    if epoch < args.warmup_epochs:
        return 1
    return args.ema_alpha * run.batch_size * args.ema_period / count_epochs(run)


def start_pycls_ema(run: common.Run) -> None:
    """pycls's flags drive the average of --ema, unless that is given too. A resumed .pyth file brings its own."""
    args = run.args
    if args.ema_alpha and args.ema_period and not args.ema:
        run.average(lambda step: ema_rate(run, step))
    if "_ema" in run.models and args.resume and run.checkpoint and "ema_state" in run.checkpoint:
        run.models["_ema"].load_state_dict(common.load_state(run.checkpoint["ema_state"]))


@torch.no_grad()
def precise_bn(run: common.Run, model: nn.Module, dataset: Images) -> None:
    """Set the running statistics to plain averages over augmented training batches."""
    args = run.args
    probe = copy.deepcopy(model).train()  # so a stop leaves `model` as it was
    norms = batch_norms(probe)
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
        probe(to_input(run, batch["image"], dataset.style, args.lighting))
        statistics = [torch.stack([norm.running_mean, norm.running_var]) for norm in norms]
        found[first] = torch.cat(statistics, 1).cpu()  # (2, all channels)

    averages = torch.stack(run.gather(found)).mean(0).split([norm.num_features for norm in norms], 1)
    for norm, (mean, variance) in zip(batch_norms(model), averages, strict=True):
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)


def best_labels(scores: np.ndarray, count: int = 5) -> np.ndarray:
    """Best first, and the lower label among equals. Sorting all of 21,841 classes would take longer than the model."""
    count = min(count, len(scores))
    least = np.partition(scores, -count)[-count]
    candidates = np.flatnonzero(~(scores < least))
    return candidates[np.argsort(-scores[candidates], kind="stable")[:count]]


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

    top5 = 100 * float(hits.any(1).mean()) if len(names) > 5 else None
    return {"samples": len(labels), "top1": 100 * float(hits[:, 0].mean()), "top5": top5}


def validate(run: common.Run, train_set: Images, val_set: Images, spec: Record) -> None:
    """Score the model, and its EMA if there is one. Step 0 scores the weights as they came."""
    args = run.args
    results = {}
    for ending, model in run.models.items():
        if args.precise_bn and run.step and not (args.freeze or args.freeze_bn) and batch_norms(model):
            precise_bn(run, model, train_set)
        results["val" + ending] = evaluate(run, model, val_set, spec)
    run.report(results, "top1")


# ---------------------------------------------------------------- prediction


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


class Predictor:
    """Predictor("best.pth")("cat.jpg") -> up to five of {"label", "name", "score"}, best first.

    A picture is a path, or a BGR uint8 array as OpenCV reads it.
    """

    def __init__(self, source: str | Record, device: Any = "auto", model_file: str | None = None) -> None:
        self.device = common.choose_device(device)
        self.model: Any = common.for_prediction(load_model(source, model_file), self.device)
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


def fold_batch_norms(model: nn.Module) -> None:
    """In eval mode a batch norm only scales and shifts, which the convolution before it can do for nothing."""
    for layers in list(model.modules()):
        if not isinstance(layers, nn.Sequential):
            continue
        for position, (conv, norm) in enumerate(itertools.pairwise(list(layers))):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                layers[position] = nn.utils.fuse_conv_bn_eval(conv, norm)
                layers[position + 1] = nn.Identity()


def predict(run: common.Run) -> None:
    args, checkpoint = run.args, run.checkpoint or {}
    names = read_classes(args.classes) if "classes" in args.typed else None
    spec = describe(args, checkpoint, names, common.Packed([]))
    predictor = Predictor(checkpoint | {"spec": spec}, run.device, args.model_file)
    predictor.autocast = run.autocast
    if isinstance(predictor.model, AnyNet):  # another model may read what lies between the two layers
        fold_batch_norms(predictor.model)

    def crop(frame: common.Frame) -> common.Frame:  # as it comes: a batch of whole photos would take gigabytes
        return frame._replace(image=predictor.crop(frame.image))

    def classify(frames: list[common.Frame]) -> list[list[Record]]:
        return predictor.classify([frame.image for frame in frames])

    with run.predictions() as out:
        cropped = common.in_threads(crop, out.frames(), common.READERS)
        for frames, answers in out.answers(classify, out.batches(cropped, args.test_batch_size)):
            for frame, top in zip(frames, answers, strict=True):
                out.add(frame.index, [{"input": frame.name, "top": top}])
                if frame.index < 10:  # the rest is in predictions.json
                    log(f"{frame.name}: " + "; ".join(f"{entry['name']} {entry['score']:.0%}" for entry in top[:3]))


# ---------------------------------------------------------------- flags


def read_config(path: str, overrides: list[str], training: bool) -> Record:
    """A pycls config and its KEY VALUE overrides as flag values."""
    pycls = common.import_file("compat/pycls.py", "a pycls config")
    if len(overrides) % 2:
        raise UserError(f"{overrides[-1]} has no value: overrides come in pairs, KEY VALUE")

    given = parse_yaml(common.read_text(path), path)
    for key, value in zip(overrides[::2], overrides[1::2], strict=True):
        given[key] = literal(key, value)
    try:
        cfg = pycls.complete(given, DEFAULTS, path)
    except ValueError as error:
        raise UserError(str(error)) from None
    return pycls.as_flags(cfg, training) | dict(network=model_of_config(cfg, path), sizes=style_of_config(cfg))


def add_flags(parser: common.Parser) -> None:
    add = parser.group("data")
    add("--classes", "a file of class names in label order, one a line")
    add("--train_folder", "the split to train on; otherwise found by its name")
    add("--val_folders", "the split to score: the first of these that exists; otherwise found by its name", nargs="+")
    add("--find_splits", "recognise split folders, however they are spelt or nested", True, older=False)
    add("--dataset", "without --data, the folder to read in pycls/datasets/data")

    add = parser.group("model")
    add(
        "--im_size",
        "side of the input; otherwise the weights' or the recipe's",
        None,
        common.number(int, 1, common.MAX_SIDE),
    )
    add("--style", "whose preprocessing to use; if not typed, the weights' own comes first", "pycls", list(STYLES))
    add("--sizes", 'changes to the preprocessing, as {"crop": 96, "bgr": false}', None, common.json_object)
    add("--network", 'an AnyNet, as {"depths": [2], "widths": [64], "strides": [2]}', None, common.json_object)

    add = parser.group("training")
    add("--freeze", "train the last layer only", False)
    add("--freeze_bn", "keep batch norm's statistics; finetune does with under 50 pictures a class", False)
    add("--head_lr", "the last layer's learning rate, as a multiple of --lr", 1.0, common.AMOUNT)
    add("--optimizer", "the optimiser", "sgd", ["sgd", "adam", "adamw", "muon"])
    add("--momentum", "of sgd and muon", 0.9, common.SHARE)
    add("--dampening", "of sgd's momentum", 0.0, common.SHARE)
    add("--nesterov", "Nesterov's momentum in sgd", True)
    add("--betas", "of adam and adamw", [0.9, 0.999], common.number(float, 0, 0.999999), nargs=2)
    add("--bn_weight_decay", "otherwise --weight_decay", None, common.AMOUNT)
    add("--bias_weight_decay", "otherwise --weight_decay", None, common.AMOUNT)

    add(
        "--lr_policy",
        "pycls's schedules, which move once an epoch, not --schedule",
        None,
        ["cos", "lin", "exp", "steps"],
    )
    add("--min_lr", "where cos, lin and exp end, as a share of --lr", 0.0, common.SHARE)
    add("--lr_mult", "the factor of each drop of steps", 0.1, common.AMOUNT)
    add("--warmup_epochs", "of --lr_policy", 0, common.NATURAL)
    add("--warmup_factor", "where that warm-up starts", 0.1, common.SHARE)

    add("--flip", "share of the pictures that is mirrored; 0 for digits or text", 0.5, common.SHARE)
    add("--min_area", "least share of a picture in a random crop", 0.08, common.SHARE)
    add("--lighting", "deviation of the colour noise", 0.0, common.AMOUNT)
    add("--label_smoothing", "share of the target spread over all classes", 0.0, common.SHARE)
    add("--mixup", "its alpha; 0 is off", 0.0, common.AMOUNT)
    add("--cutmix", "its alpha; 0 is off", 0.0, common.AMOUNT)

    add("--ema_alpha", "pycls's --ema: an update moves by ALPHA x batch x period / epochs", 0.0, common.AMOUNT)
    add("--ema_period", "steps between EMA updates", 32, common.NATURAL)
    add("--precise_bn", "samples for new batch-norm statistics before each validation", 0, common.NATURAL)
    add("--split_precise_bn", "split the batches of --precise_bn as --accum splits training's", True, older=False)

    add = parser.group("pycls and its Ascend port")
    add("--cfg", "a pycls config", dest="config")
    add("overrides", "KEY VALUE pairs, for --cfg", nargs="*")
    add("--mode", "train, or test for --test")
    add("--profperf", "1 is --profile", None, int, nargs="?", const=1)
    parser.alias(device_id="gpus")
    parser.show("classes", "im_size", "freeze", "optimizer", "flip", "cfg")


def in_our_flags(typed: Record) -> Record:
    """What was typed, with the flags of ours that pycls's stand for."""
    if typed.get("mode") not in (None, "train", "test"):
        fix = "the log gives the model's size, --profile times a few steps, and --network sets another size"
        raise UserError(f"--mode {typed['mode']} is not supported, only train and test; {fix}")
    if "overrides" in typed and "config" not in typed:
        raise UserError(f"{typed['overrides'][0]}: KEY VALUE overrides need --cfg; flags start with --")

    implied: Record = {}
    if typed.get("mode") == "test":
        implied["test"] = True
    if typed.get("profperf"):
        implied["profile"] = True
    if "schedule" in typed:
        implied["lr_policy"] = None  # a recipe's would overrule it
    return implied | typed


def parse_args(argv: Sequence[str] | None = None) -> Args:
    parser = common.Parser("cls", __doc__, RECIPES, [*MODELS, "timm:NAME"])
    add_flags(parser)
    typed = in_our_flags(parser.typed(argv))
    training = not typed.keys() & {"test", "predict"}

    config = None
    if "config" in typed:
        config = read_config(typed["config"], typed.get("overrides", []), training)
        config["world_size"] = config["max_cards"] if "rank_id" in typed else None

    if training and "checkpoint" in typed and "resume" not in typed:
        standard = "finetune"
    elif find_cifar(typed.get("data")):
        standard = "cifar10"
    else:
        standard = "imagenet"

    args = parser.resolve(typed, standard, config)
    args.schedule = args.lr_policy or args.schedule
    return args


def check_settings(args: Args) -> None:
    """Refuse a typed flag that would have no effect, and values that cannot go together."""
    sgd = args.optimizer == "sgd"
    needs = [  # flags, whether they take effect, and what they need
        ({"min_lr", "lr_mult", "warmup_epochs", "warmup_factor"}, args.lr_policy, "--lr_policy"),
        ({"dampening", "nesterov"}, sgd, "--optimizer sgd"),
        ({"momentum"}, "adam" not in args.optimizer, "--optimizer sgd or muon"),
        ({"betas"}, "adam" in args.optimizer, "--optimizer adam or adamw"),
        ({"momentum", "betas"}, args.schedule != "onecycle", "another --schedule, as onecycle cycles the momentum"),
        ({"precise_bn"}, not (args.precise_bn and args.freeze_bn), "no --freeze_bn"),
        ({"network"}, "model" not in args.typed, "no --model"),
        ({"ema_alpha", "ema_period"}, not (args.ema and args.ema_alpha), "no --ema"),
    ]
    for flags, effective, need in needs:
        if flags & args.typed and not effective:
            raise UserError(f"--{min(flags & args.typed)} needs {need}")

    if args.network:
        check_network(args.network)
    if args.lr_policy == "exp" and not args.min_lr:
        raise UserError("the exp policy needs --min_lr (OPTIM.MIN_LR) above 0; OPTIM.GAMMA is retired")
    if sgd and args.nesterov and (args.dampening or not args.momentum):
        raise UserError("Nesterov's momentum needs --momentum above 0 and no --dampening; add --no_nesterov")


# ---------------------------------------------------------------- main


@common.command()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with common.Run(args) as run:
        check_settings(args)
        if args.predict:
            return predict(run)

        train_set, val_set, spec = load_data(args, run.checkpoint, run.spec if run.continues else None)
        model, net = prepare_model(run, spec)
        if args.test:
            return run.write_test({"val": evaluate(run, model, val_set, spec)})

        adapt_to_few_pictures(run, train_set, len(spec["names"]))
        start_pycls_ema(run)
        optimizer = build_optimizer(run, model)
        policy = (lambda step: schedule(run, step)) if args.lr_policy else None

        for batches in run.rounds(train_set, optimizer, policy, score_start=True):  # from one validation to the next
            set_mode(model, args)
            for batch in batches:
                train_set.count_skipped(batch)
                images = to_input(run, batch["image"], spec["style"], args.lighting)
                images, targets = mix(images, batch["label"], args.mixup, args.cutmix)

                with run.autocast():
                    logits = net(images)
                loss, terms = compute_loss(logits, targets, args)
                run.update(loss, **terms)

            validate(run, train_set, val_set, spec)


if __name__ == "__main__":
    main()
