"""Keypoints of any skeleton with CenterNet (multi_pose), from COCO, DeepLabCut or YOLO labels.

python train_pose.py                                        # demo on generated stick figures
python train_pose.py -n small --data my_set --pretrained    # a small set, on a CPU
torchrun --nproc_per_node 8 train_pose.py --data coco --pretrained
python train_pose.py --checkpoint best.pth --predict video.mp4

pixel_error is the mean distance to the labelled joints. AP is COCO's, in percent, and forgives by the object's size.
"""

import collections
import contextlib
import functools
import itertools
import json
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from torch.utils.checkpoint import checkpoint as recomputed

# ---------------------------------------------------------------- recipes

QUICK = dict(model="res_18", batch_size=8, schedule="onecycle_linear", clip=35.0, amp="auto", test_batch_size=8)
TINY = dict(network=dict(stages=3, width=16, up_width=32, head_conv=32), input_res=96, sigmas=[0.1])
CROPS = dict(network=dict(stages=3, up_width=64), input_res=128, object_size=56, keep_res=True, rotate=45.0)
COCO = dict(epochs=140, lr=1.25e-4, schedule="step", lr_step=[90, 120], eval_every=5, seed=317, test_batch_size=8)
MUON = dict(optimizer="muon", lr=4e-3, batch_size=6)
RECIPES: dict[str, Record] = {
    "demo": dict(QUICK | TINY, total_iter=3000, eval_steps=750, lr=5e-3, snap_margin=-1.0),
    "small": dict(QUICK | CROPS | MUON, total_iter=600, eval_steps=200, snap_margin=-1.0),
    "coco": dict(COCO, model="dla_34", gpu_batch=16),  # the paper had a batch of 128 on 8 GPUs
}

# ---------------------------------------------------------------- data

STRIDE = 4  # input pixels to an output cell
MEAN = (0.40789654, 0.44719302, 0.47026115)  # B, G, R
STD = (0.28863828, 0.27408164, 0.27809835)
LIGHTING = np.array([[-0.58753, -0.69563, 0.4134], [-0.58327, 0.00995, -0.81221], [-0.56089, 0.71833, 0.41159]])
LIGHTING *= [0.21418, 0.01818, 0.00342]  # principal colours, each times its weight

COCO_PARTS = dict(eye=0.25, ear=0.35, shoulder=0.79, elbow=0.72, wrist=0.62, hip=1.07, knee=0.87, ankle=0.89)
COCO_NAMES = ["nose"] + [f"{side}_{part}" for part in COCO_PARTS for side in ("left", "right")]
COCO_SIGMAS = [0.26 / 10] + [sigma / 10 for sigma in COCO_PARTS.values() for _ in ("left", "right")]

# ---- COCO's files. An image becomes a record: "id", "file", "size" and the arrays of `read_objects`.
# A skeleton has the joints' "names", "edges" and "mirror" order, and the ids of the "categories" that have them.


def read_objects(annotations: list[Record], joints: int) -> Record:
    """One image's annotations as arrays."""

    def column(key: str, *shape: int) -> np.ndarray:
        return np.array([annotation[key] for annotation in annotations], float).reshape(len(annotations), *shape)

    crowd = column("iscrowd") > 0
    return {
        "joints": column("keypoints", joints, 3),  # x, y, v
        "boxes": column("bbox", 4),  # x, y, w, h
        "areas": column("area"),
        "categories": column("category_id").astype(int),
        "crowd": crowd,
        "ignored": crowd | (column("num_keypoints") == 0),  # neither learnt nor scored, nor background
    }


def read_coco(coco: Record) -> tuple[list[Record], Record]:
    """The records and the skeleton."""
    jointed = [category for category in coco["categories"] if category.get("keypoints")]
    names = jointed[0]["keypoints"]
    edges = [[a - 1, b - 1] for a, b in jointed[0]["skeleton"]]

    by_image = collections.defaultdict(list)
    for annotation in coco["annotations"]:
        by_image[annotation["image_id"]].append(annotation)

    records = []
    for image in sorted(coco["images"], key=lambda image: image["id"]):
        record = {"id": image["id"], "file": image["file_name"], "size": (image["height"], image["width"])}
        records.append(record | read_objects(by_image[image["id"]], len(names)))
    return records, {"names": names, "edges": edges, "categories": sorted(category["id"] for category in jointed)}


def mirror_order(names: list[str]) -> list[int]:
    """The order of the joints in a mirror image. If it swaps none, there is no mirroring."""
    twins = [name.replace("left", "right") if "left" in name else name.replace("right", "left") for name in names]
    return [names.index(twin) for twin in twins] if set(twins) == set(names) else list(range(len(names)))


def read_picture(record: Record) -> np.ndarray:
    if "pixels" in record:
        return record["pixels"]
    image = common.read_image(record["file"], record.get("flags", cv2.IMREAD_COLOR))
    if image.shape[:2] != record["size"]:
        raise UserError(f"{record['file']} is {image.shape[:2]} upright, but labelled as {record['size']}; mend one")
    return image


def generate_figures(numbers: range, size: int = 96) -> tuple[list[Record], Record]:
    """The demo's data: up to three stick figures an image, among clutter."""
    names = ["head", "neck", "hip", "left_hand", "right_hand", "left_foot", "right_foot"]
    edges = [[1, 0], [1, 2], [1, 3], [1, 4], [2, 5], [2, 6]]
    angles = [-1.57, 1.57, 0.3, 2.84, 1.1, 2.04]  # of each edge, in radians

    records = []
    for number in numbers:
        rng = np.random.default_rng(number)
        image = cv2.resize(rng.integers(0, 120, (5, 5, 3), np.uint8), (size, size))
        for ends in rng.integers(0, size, (3, 2, 2)).tolist():
            cv2.line(image, *ends, rng.integers(0, 160, 3).tolist(), 1, cv2.LINE_AA)

        annotations = []
        for place in rng.permutation([0.2, 0.5, 0.8])[: rng.integers(1, 4)]:
            neck = size * rng.uniform((place - 0.04, 0.15), (place + 0.04, 0.65))
            length = rng.uniform(9, 14)
            colour = rng.integers(130, 256, 3).tolist()
            points = np.tile(neck, (7, 1))
            for (start, end), angle in zip(edges, angles, strict=True):
                angle += rng.uniform(-0.45, 0.45)
                reach = 0.6 * length if names[end] == "head" else length
                points[end] = points[start] + reach * np.array([math.cos(angle), math.sin(angle)])

            xy = points.round().astype(np.int32)
            cv2.polylines(image, list(xy[edges]), False, colour, 1, cv2.LINE_AA)
            cv2.circle(image, xy[0].tolist(), 3, colour, -1, cv2.LINE_AA)
            box = [*xy.min(0) - 3, *np.ptp(xy, axis=0) + 6]
            figure = dict(category_id=1, iscrowd=0, bbox=box, area=box[2] * box[3])
            annotations.append(figure | dict(keypoints=np.c_[xy, [2] * 7], num_keypoints=7))
        records.append({"id": number, "pixels": image} | read_objects(annotations, 7))
    return records, {"names": names, "edges": edges, "categories": [1], "mirror": mirror_order(names)}


# ---- a sample: a window of the picture, and the targets in it


def affine(centre: Any, scale: float, size: Sequence[int], angle: float = 0) -> np.ndarray:
    """The 2x3 map that takes `centre` to the middle of an input of `size` (height, width)."""
    turn = scale * np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    shift = np.flip(size) / 2 - turn @ centre
    return np.column_stack([turn, shift])


def input_size(args: Args) -> tuple[int, int]:
    return args.input_h or args.input_res, args.input_w or args.input_res


def test_input(image: np.ndarray, spec: Record, args: Args) -> tuple[np.ndarray, np.ndarray]:
    """A whole image fitted into the input, or with --keep_res only padded; and the 2x3 map that does that."""
    height, width = image.shape[:2]
    if args.keep_res:
        longer = max(height, width)
        scale = min(spec["zoom"], 2048 / longer) if spec["zoom"] else 1
        if longer * scale > common.MAX_SIDE:
            raise UserError(f"--keep_res takes {common.MAX_SIDE:,} pixels a side, not {longer:,}; shrink it")
        size: Any = [(int(side * scale) // spec["multiple"] + 1) * spec["multiple"] for side in (height, width)]
        matrix = affine((width // 2, height // 2), scale, size)
    else:
        size = input_size(args)
        matrix = affine((width / 2, height / 2), min(size[0] / height, size[1] / width), size)
    return cv2.warpAffine(image, matrix, size[::-1]), matrix


SHRINKS = np.arange(6, 14) / 10  # CenterNet's: the window spans 0.6 to 1.3 times its usual size


def margin(side: int) -> int:
    """How far the window's centre keeps from the edge: 128 px, halved until the picture has room for it."""
    pixels = 128
    while side <= 2 * pixels:
        pixels //= 2
    return pixels


def train_input(image: np.ndarray, record: Record, spec: Record, args: Args) -> tuple[np.ndarray, np.ndarray]:
    """A random window of the image, and the 2x3 map that leads there. If that mirrors, `record` swaps its joints."""
    zoom = spec["zoom"]
    height, width = input_size(args)
    window = np.array([width, height])
    picture = np.array([image.shape[1], image.shape[0]])

    # With `zoom`, objects keep their size and the window is a crop. Without it, the whole picture fits in.
    usual_scale = zoom or (window / picture).min()
    scale = usual_scale / np.random.choice(SHRINKS)

    border = np.array([0 if zoom else margin(side) for side in picture])
    centre = np.random.randint(border, picture - border)

    # A crop at a random place is mostly background, so four in five are moved onto an object.
    boxes = record["boxes"][~record["ignored"]]  # (objects, 4): x, y, w, h
    if zoom and len(boxes) and np.random.rand() < 0.8:
        box = boxes[np.random.randint(len(boxes))]
        jitter = np.random.uniform(-0.3, 0.3, 2) * window / scale
        centre = box[:2] + box[2:] / 2 + jitter

    angle = np.clip(np.random.randn(), -2, 2) * math.radians(args.rotate)
    if np.random.rand() >= args.aug_rot:
        angle = 0.0
    matrix = affine(centre, scale, (height, width), angle)

    has_sides = spec["mirror"] != sorted(spec["mirror"])
    if np.random.rand() < (0.5 * has_sides if args.flip is None else args.flip):
        matrix[0] = [0, 0, width] - matrix[0]  # x becomes width - x
        record["joints"] = record["joints"][:, spec["mirror"]]
    return cv2.warpAffine(image, matrix, (width, height)), matrix


@functools.cache
def gaussian(radius: int) -> np.ndarray:
    squares = np.arange(-radius, radius + 1) ** 2
    sigma = (2 * radius + 1) / 6
    return np.exp(-(squares + squares[:, None]) / (2 * sigma**2)).astype(np.float32)


def draw_peak(heat: np.ndarray, cell: np.ndarray, radius: int) -> None:
    x, y = cell.tolist()
    top = max(y - radius, 0)
    left = max(x - radius, 0)
    window = heat[top : y + radius + 1, left : x + radius + 1]
    peak = gaussian(radius)[top - y + radius :, left - x + radius :]
    np.maximum(window, peak[: window.shape[0], : window.shape[1]], out=window)


def peak_radii(sides: np.ndarray) -> list[int]:
    """CenterNet's radius for boxes of these (w, h). It solves its quadratics wrongly, but the loss was tuned so."""
    total = np.ceil(sides).sum(1)
    product = np.ceil(sides).prod(1)
    return ((np.sqrt(1.96 * total**2 + 3.36 * product) - 1.4 * total) / 2).astype(int).tolist()


def to_cells(record: Record, matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The joints (objects, J, 2), and the boxes' low and high corners (objects, 2), in output cells."""
    turn = matrix[:, :2] / STRIDE
    shift = matrix[:, 2] / STRIDE
    joints = record["joints"][..., :2] @ turn.T + shift

    # A turned box's corners overshoot its object, so we turn the ellipse inside the box, and take in the joints.
    corners, sides = record["boxes"][:, :2], record["boxes"][:, 2:]
    middle = (corners + sides / 2) @ turn.T + shift
    half = np.sqrt(sides**2 @ turn.T**2) / 2
    low = middle - half
    high = middle + half
    if turn[0, 1]:
        seen = record["joints"][..., 2:] > 0
        low = np.minimum(low, joints.min(1, where=seen, initial=np.inf))
        high = np.maximum(high, joints.max(1, where=seen, initial=-np.inf))
    return joints, low, high


def make_targets(record: Record, matrix: np.ndarray, size: Sequence[int], categories: list[int], slots: int) -> Record:
    """CenterNet's targets, in output cells: three maps, and `slots` rows of which the k-th is for object k."""
    h, w = size[0] // STRIDE, size[1] // STRIDE
    joints, low, high = to_cells(record, matrix)
    low = low.clip(0, (w - 1, h - 1))
    high = high.clip(0, (w - 1, h - 1))
    sides = high - low
    centres = (low + high) / 2
    cells = centres.astype(int)
    joint_cells = np.floor(joints).astype(int)

    present = (sides > 0).all(1)
    learnt = present & ~record["ignored"] & np.isin(record["categories"], categories)
    inside = ((joints >= 0) & (joints < (w, h))).all(2)
    learnt_joints = learnt[:, None] & inside & (record["joints"][..., 2] > 0)  # (objects, J)

    hm = np.zeros((len(categories), h, w), np.float32)  # a peak at each centre
    hm_hp = np.zeros((joints.shape[1], h, w), np.float32)  # and at each joint
    radii = peak_radii(sides)
    for k in np.flatnonzero(learnt):
        draw_peak(hm[categories.index(record["categories"][k])], cells[k], radii[k])
        for j in np.flatnonzero(learnt_joints[k]):
            draw_peak(hm_hp[j], joint_cells[k, j], radii[k])

    ignore = np.zeros((1, h, w), bool)  # crowds and unlabelled objects are not background
    for k in np.flatnonzero(present & ~learnt):
        ignore[0, int(low[k, 1]) : int(high[k, 1]) + 1, int(low[k, 0]) : int(high[k, 0]) + 1] = True

    rows = {
        "reg_mask": learnt,
        "ind": np.where(learnt, cells @ (1, w), 0),  # the centre's cell number, y w + x
        "wh": sides,
        "reg": centres - cells,
        "hp_mask": learnt_joints,
        "hp_ind": np.where(learnt_joints, joint_cells @ (1, w), 0),
        "hps": joints - cells[:, None],
        "hp_offset": joints - joint_cells,
    }
    targets = {"hm": hm, "hm_hp": hm_hp, "ignore": ignore}
    for name, values in rows.items():
        dtype = np.float32 if values.dtype == float else values.dtype
        targets[name] = np.zeros((slots, *values.shape[1:]), dtype)
        targets[name][: len(values)] = values
    return targets


def draw_colours() -> np.ndarray:
    """Brightness, contrast, saturation and lighting, as weights of (pixel, its grey, mean grey) and a B, G, R tint."""
    weights = np.array([1.0, 0, 0])
    for towards in np.random.permutation(np.diag([0, 1, 1])):  # black, the grey image, the mean grey
        weights = towards + np.random.uniform(0.6, 1.4) * (weights - towards)
    tint = LIGHTING @ np.random.normal(0, 0.1, 3)
    return np.concatenate([weights, tint]).astype(np.float32)


def normalise(images: Tensor, colours: Tensor | None = None) -> Tensor:
    """BGR in 0..255, (N, 3, H, W) -> the model's input, in place. Colours change here so that workers send bytes."""
    images.div_(255)
    if colours is not None:
        own, to_grey, to_mean, tint = colours[..., None, None].split([1, 1, 1, 3], 1)
        grey = 0.114 * images[:, :1] + 0.587 * images[:, 1:2] + 0.299 * images[:, 2:]
        images.mul_(own).add_(to_grey * grey + to_mean * grey.mean((2, 3), keepdim=True)).add_(tint)
    for channel in range(3):  # plain numbers need no copy to the device
        images[:, channel].sub_(MEAN[channel]).div_(STD[channel])
    return images


class Poses(torch.utils.data.Dataset):
    """Samples of image (H, W, 3) uint8, the "matrix" that led there from the picture, and the targets."""

    def __init__(self, records: list[Record], spec: Record, args: Args, train: bool, split: Any = None) -> None:
        self.records = common.Packed(records)
        self.spec = spec
        self.args = args
        self.train = train
        self.split = split  # which images are learnt and which held out, for the checkpoint
        self.checksum = checksum_of(records) if train else None
        self.counts = np.array([len(record["boxes"]) for record in records], int)
        self.slots = int(self.counts.max(initial=1))  # rows of targets in each sample

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Record:
        record = self.records[index]
        image = read_picture(record)
        sample = {}
        if self.train:
            pixels, matrix = train_input(image, record, self.spec, self.args)
            sample["colours"] = draw_colours()
        else:
            pixels, matrix = test_input(image, self.spec, self.args)

        if self.train or self.args.metric == "loss":
            sample |= make_targets(record, matrix, pixels.shape, self.spec["categories"], self.slots)
        return sample | {"image": pixels, "matrix": matrix.astype(np.float32)}

    def trimmed(self, batch: Record) -> Record:
        """`batch` without the empty rows that only a fuller image needs: one crowded image must not slow all steps."""
        slots = 32
        while slots < self.counts[batch["index"]].max():  # few sizes, since kernels are tuned for each
            slots *= 2
        rows = ("reg_mask", "ind", "wh", "reg", "hp_mask", "hp_ind", "hps", "hp_offset")
        return batch | {name: batch[name][:, :slots] for name in rows}


# ---- the sets


def checksum_of(records: list[Record]) -> str:
    labels = (record[key] for record in records for key in ("joints", "boxes", "categories", "ignored"))
    return common.data_checksum(labels, [record["file"] for record in records if "pixels" not in record])


def read_sets(args: Args, checkpoint: Record | None) -> tuple[Record, Record, Any]:
    """The records by split, their skeleton, and what the checkpoint is to store of the hold-out."""
    if args.recipe == "demo" and not any((args.data, args.train_json, args.val_json)):
        log("the data is generated stick figures; --data names your own")
        train, skeleton = generate_figures(range(0) if args.test else range(200, 2200))
        return {"train": train, "val": generate_figures(range(200))[0]}, skeleton, None

    files = {"val": args.val_json} if args.test else {"val": args.val_json, "train": args.train_json}
    if not (args.train_json or args.val_json):
        files = {split: f"{args.data or 'data/coco'}/annotations/person_keypoints_{split}2017.json" for split in files}

    if common.has_folder("readers") or not all(file and Path(file).is_file() for file in files.values()):
        from readers import keypoints  # also DeepLabCut's, YOLO's and other tools' labels; checks; the hold-out

        return keypoints.read_sets(args, checkpoint, read_coco, checksum_of)

    sets = {}
    for split, file in files.items():
        try:
            sets[split], skeleton = read_coco(common.read_json(file))
        except (LookupError, TypeError, ValueError) as error:
            raise UserError(f"{file} is not quite in COCO's form ({error!r:.100}); that needs readers/") from None

        # The images of annotations/person_keypoints_val2017.json are in val2017/, or in a folder beside the json.
        name = Path(file).stem.split("_")[-1]
        folders = [Path(file).parent / place for place in (name, f"../{name}", "images", "")]
        folder = next(filter(Path.is_dir, folders))
        for record in sets[split]:
            record["file"] = str(folder / record["file"])
    return sets, skeleton | {"mirror": mirror_order(skeleton["names"])}, None


def choose_sigmas(args: Args, names: list[str]) -> list[float]:
    """The OKS tolerance of each joint."""
    if args.sigmas:
        if len(args.sigmas) not in (1, len(names)):
            raise UserError(f"--sigmas has {len(args.sigmas)} values for {len(names)} joints; give one, or one a joint")
        return np.resize(args.sigmas, len(names)).tolist()
    if names == COCO_NAMES:
        return COCO_SIGMAS
    log("these are not COCO's joints, so OKS uses the sigma 0.05 for each; --sigmas sets others")
    return [0.05] * len(names)


def choose_zoom(args: Args, records: list[Record]) -> float | None:
    """The scale at which a typical object spans --object_size pixels."""
    if not args.object_size:
        return None
    sizes = np.concatenate([record["boxes"][~record["ignored"], 2:] for record in records]).max(1)
    return min(2.0, args.object_size / float(np.median(sizes)))


def load_data(args: Args, checkpoint: Record | None) -> tuple[Poses, Record, Record]:
    """The training set, the sets to score, and the `spec` of a model for them."""
    sets, skeleton, split = read_sets(args, checkpoint)
    train = [record for record in sets.pop("train", []) if len(record["boxes"])]
    log(f"data: {common.plural(len(train), 'image')} to train on, {sum(map(len, sets.values()))} to score")

    goes_on = args.continues and checkpoint and checkpoint["ours"]  # CenterNet's own checkpoints hold no skeleton
    if checkpoint and (goes_on or args.test):
        spec = trained_spec(args, checkpoint)
        if any(spec[key] != skeleton[key] for key in ("names", "categories")):
            if goes_on:
                raise common.DataChanged("the data has other joints or categories than this run; add --fresh")
            from readers import keypoints

            spec = keypoints.in_terms_of(skeleton, spec, checkpoint["ours"])
        spec = describe(args, checkpoint, spec)
    else:
        spec = describe(args, checkpoint, skeleton) | {"zoom": choose_zoom(args, train)}
    if not goes_on:
        spec["sigmas"] = choose_sigmas(args, spec["names"])

    scored = {name: Poses(records, spec, args, train=False) for name, records in sets.items()}
    return Poses(train, spec, args, train=True, split=split), scored, spec


# ---------------------------------------------------------------- model

RESNETS = {18: [2, 2, 2, 2], 34: [3, 4, 6, 3], 50: [3, 4, 6, 3], 101: [3, 4, 23, 3], 152: [3, 8, 36, 3]}


def conv_bn(c_in: int, c_out: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(c_in, c_out, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(c_out)]


class ResidualBlock(nn.Module):
    """ResNet's basic block or bottleneck. DLA hands in the shortcut."""

    def __init__(self, c_in: int, c_out: int, stride: int, bottleneck: bool = False, project: bool = True) -> None:
        super().__init__()
        self.bottleneck = bottleneck
        if bottleneck:
            self.conv1, self.bn1 = conv_bn(c_in, c_out // 4, 1)
            self.conv2, self.bn2 = conv_bn(c_out // 4, c_out // 4, 3, stride)
            self.conv3, self.bn3 = conv_bn(c_out // 4, c_out, 1)
        else:
            self.conv1, self.bn1 = conv_bn(c_in, c_out, 3, stride)
            self.conv2, self.bn2 = conv_bn(c_out, c_out, 3)

        self.downsample = nn.Sequential()
        if project and c_in != c_out:
            self.downsample.extend(conv_bn(c_in, c_out, 1, stride))

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y))
        if self.bottleneck:
            y = self.bn3(self.conv3(y.relu_()))
        if shortcut is None:
            shortcut = self.downsample(x)
        return y.add_(shortcut).relu_()


class DeformConv(nn.Module):
    """DCNv2, 3x3, in plain torch: each tap is sampled where the input tells it to look."""

    def __init__(self, c_in: int, c_out: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(c_out, c_in, 3, 3).uniform_(-1, 1) / math.sqrt(9 * c_in))
        self.bias = nn.Parameter(torch.zeros(c_out))
        self.conv_offset_mask = nn.Conv2d(c_in, 27, 3, padding=1)  # 9 x (dy, dx), then 9 mask logits
        for parameter in self.conv_offset_mask.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        moves = self.conv_offset_mask(x).float()
        if self.training:  # the taps are nine times the input: sample them again in backward, as DCNv2 does
            return recomputed(self.convolve, x, moves, use_reentrant=False, preserve_rng_state=False)
        return self.convolve(x, moves)

    def convolve(self, x: Tensor, moves: Tensor) -> Tensor:
        n, c, h, w = x.shape
        taps = torch.arange(9, device=x.device)[:, None, None]
        rows = torch.arange(h, device=x.device)[:, None]
        columns = torch.arange(w, device=x.device)

        # Where each tap looks, (N, 9, H, W): its move, plus its place in the kernel, plus the kernel's place.
        ys = moves[:, 0:18:2] + (taps // 3 - 1) + rows
        xs = moves[:, 1:18:2] + (taps % 3 - 1) + columns
        grid = torch.stack([(2 * xs + 1) / w - 1, (2 * ys + 1) / h - 1], -1).reshape(n, 9, h * w, 2)

        sampled = F.grid_sample(x.float().contiguous(), grid, align_corners=False)  # (N, C, 9, H W)
        mask = moves[:, 18:].sigmoid().reshape(n, 1, 9, h * w).contiguous()
        weight = self.weight.reshape(1, -1, 9 * c).expand(n, -1, -1)
        y = weight @ (sampled * mask).view(n, 9 * c, h * w)
        return y.view(n, -1, h, w) + self.bias[:, None, None]


class Upsample(nn.ConvTranspose2d):
    def __init__(self, c_in: int, c_out: int, factor: int = 2, groups: int = 1, bilinear: bool = True) -> None:
        super().__init__(c_in, c_out, 2 * factor, factor, factor // 2, groups=groups, bias=False)
        if bilinear:
            ramp = 1 - (torch.arange(2 * factor) - factor + 0.5).abs() / factor
            self.weight.data[:, 0] = ramp[:, None] * ramp
        else:
            nn.init.normal_(self.weight, std=0.001)

    def forward(self, x: Tensor, output_size: Any = None) -> Tensor:
        if x.device.type == "npu" and torch.get_autocast_dtype("npu") == torch.bfloat16:  # which it lacks here
            with torch.autocast("npu", enabled=False):
                return super().forward(x.float())
        return super().forward(x)


class Tree(nn.Module):
    """A stage of DLA: two blocks, or two such trees, whose outputs are merged with `extra` more channels."""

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
            self.tree1 = ResidualBlock(c_in, c_out, self.stride, project=False)
            self.tree2 = ResidualBlock(c_out, c_out, 1)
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
        merged = torch.cat([self.tree2(first), first, *extras], 1)
        return self.root["bn"](self.root["conv"](merged)).relu_()


class DeformUnit(nn.Module):
    def __init__(self, c_in: int, c_out: int) -> None:
        super().__init__()
        self.actf = nn.Sequential(nn.BatchNorm2d(c_out), nn.ReLU(inplace=True))
        self.conv = DeformConv(c_in, c_out)

    def forward(self, x: Tensor) -> Tensor:
        return self.actf(self.conv(x))


class Merge(nn.ModuleDict):
    """Folds maps, from fine to coarse, one by one into the first. Gives each stage of that, or just the `last`."""

    def __init__(self, widths: Sequence[int], last: bool = False) -> None:
        super().__init__()
        self.last = last
        width = widths[0]
        for i in range(1, len(widths)):
            self[f"proj_{i}"] = DeformUnit(widths[i], width)
            self[f"up_{i}"] = Upsample(width, width, widths[i] // width, groups=width)  # as much wider, as much coarser
            self[f"node_{i}"] = DeformUnit(width, width)

    def forward(self, maps: list[Tensor]) -> Any:
        results = maps[:1]
        for i in range(1, len(maps)):
            enlarged = self[f"up_{i}"](self[f"proj_{i}"](maps[i]))
            results.append(self[f"node_{i}"](enlarged + results[-1]))
        return results[-1] if self.last else results


class Levels(nn.ModuleDict):
    """DLA's way down: an image -> maps at strides 4, 8, 16 and 32."""

    def forward(self, x: Tensor) -> list[Tensor]:
        x = self["base_layer"](x)
        levels = []
        for level in range(6):
            x = self[f"level{level}"](x)
            levels.append(x)
        return levels[2:]


class Merges(nn.ModuleDict):
    """DLA's way up: maps at strides 4 to 32 -> at 4, 8 and 16, each merged with all that are coarser."""

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        merged = [levels.pop()]
        found = []
        for merge in self.values():
            merged = merge([levels.pop(), *merged])
            found.append(merged[-1])
        return found[::-1]


def dla_34() -> tuple[Record, int]:
    base = {
        "base_layer": nn.Sequential(*conv_bn(3, 16, 7), nn.ReLU(inplace=True)),
        "level0": nn.Sequential(*conv_bn(16, 16, 3), nn.ReLU(inplace=True)),
        "level1": nn.Sequential(*conv_bn(16, 32, 3, 2), nn.ReLU(inplace=True)),
        "level2": Tree(1, 32, 64),
        "level3": Tree(2, 64, 128, with_input=True),
        "level4": Tree(2, 128, 256, with_input=True),
        "level5": Tree(1, 256, 512, with_input=True),
        "fc": nn.Conv2d(512, 1000, 1).requires_grad_(False),  # unused, but in CenterNet's checkpoints
    }
    merges = {"ida_0": Merge([256, 512]), "ida_1": Merge([128, 256, 256]), "ida_2": Merge([64, 128, 128, 128])}
    return {"base": Levels(base), "dla_up": Merges(merges), "ida_up": Merge([64, 128, 256], last=True)}, 64


def resnet(depth: int, deform: bool, stages: int = 4, width: int = 64, up_width: int = 256) -> tuple[Record, int]:
    conv, bn = conv_bn(3, width, 7, 2)
    layers: Record = {"conv1": conv, "bn1": bn, "relu": nn.ReLU(inplace=True), "pool": nn.MaxPool2d(3, 2, 1)}

    bottleneck = depth >= 50
    c_in = width
    for stage, count in enumerate(RESNETS[depth][:stages]):
        c_out = width * 2**stage * (4 if bottleneck else 1)
        blocks = [ResidualBlock(c_in, c_out, 2 if stage else 1, bottleneck)]
        blocks += [ResidualBlock(c_out, c_out, 1, bottleneck) for _ in range(count - 1)]
        layers[f"layer{stage + 1}"] = nn.Sequential(*blocks)
        c_in = c_out

    # One doubling for each stage after the first leads back to stride 4.
    up = nn.Sequential()
    for c_out in [256, 128, 64][4 - stages :] if deform else [up_width] * (stages - 1):
        if deform:
            up.extend([DeformConv(c_in, c_out), nn.BatchNorm2d(c_out), nn.ReLU(inplace=True)])
            c_in = c_out
        up.extend([Upsample(c_in, c_out, bilinear=deform), nn.BatchNorm2d(c_out), nn.ReLU(inplace=True)])
        c_in = c_out
    return layers | {"deconv_layers": up}, c_in


# A backbone gives its layers by name, which run in turn and end at stride 4, and the channels that come out.
MODELS: Record = {f"res_{depth}": functools.partial(resnet, depth, False) for depth in RESNETS}
MODELS |= {f"resdcn_{depth}": functools.partial(resnet, depth, True) for depth in RESNETS}
MODELS["dla_34"] = dla_34


def head_channels(joints: int, classes: int) -> dict[str, int]:
    return {
        "hm": classes,  # logits of the objects' centres
        "wh": 2,  # at a centre: the box's width and height,
        "hps": 2 * joints,  # the way to each joint,
        "reg": 2,  # and the centre's place within its cell
        "hm_hp": joints,  # logits of the joints
        "hp_offset": 2,  # at a joint: its place within its cell
    }


def make_head(name: str, kind: str, c_in: int, hidden: int, c_out: int) -> nn.Module:
    """A head, initialised as CenterNet does it for this `kind` of backbone."""
    convs: list[Any] = [nn.Conv2d(c_in, hidden, 3, padding=1)] if hidden else []
    convs.append(nn.Conv2d(hidden or c_in, c_out, 1))

    is_heat_map = name in ("hm", "hm_hp")
    nn.init.constant_(convs[-1].bias, -2.19 if is_heat_map else 0)  # a heat map starts at 0.1
    if not is_heat_map and kind != "dla":
        for conv in convs if kind == "resdcn" else convs[-1:]:
            nn.init.normal_(conv.weight, std=0.001)
    return nn.Sequential(convs[0], nn.ReLU(inplace=True), convs[1]) if hidden else convs[0]


def neighbourhoods(features: Tensor, cells: Tensor) -> Tensor:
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


class CenterNet(nn.Module):
    """(N, 3, H, W) normalised BGR, sides multiples of 32 -> six maps by name, each (N, C, H/4, W/4).

    `sizes` go to the backbone: `stages`, `width` and `up_width` make a res_N shallower and narrower.
    """

    takes_only_at = True

    def __init__(
        self, arch: str = "dla_34", joints: int = 17, classes: int = 1, head_conv: int = -1, **sizes: int
    ) -> None:
        super().__init__()
        layers, channels = MODELS[arch](**sizes)
        self.trunk = list(layers)
        for name, layer in layers.items():
            self.add_module(name, layer)

        kind = arch.split("_")[0]
        if head_conv < 0:
            head_conv = 256 if kind == "dla" else 64
        self.head_conv = head_conv

        heads = head_channels(joints, classes)
        self.heads = sorted(heads) if kind == "res" else list(heads)  # the order of CenterNet's optimiser state
        for name in self.heads:
            self.add_module(name, make_head(name, kind, channels, head_conv, heads[name]))

    def forward(self, images: Tensor, only_at: tuple[Tensor, Tensor] | None = None) -> dict[str, Tensor]:
        """`only_at` is a shortcut for a loss that reads the four regression maps at a few cells only.

        Given the (N, P) numbers of centre cells and of joint cells, it computes just those, each as (N, P, C).
        """
        features = images
        for name in self.trunk:
            features = getattr(self, name)(features)
        if only_at is None or not self.head_conv:  # a lone 1x1 leaves nothing to save
            return {name: getattr(self, name)(features) for name in self.heads}

        maps = {name: getattr(self, name)(features) for name in ("hm", "hm_hp")}
        for cells, names in zip(only_at, [("wh", "hps", "reg"), ("hp_offset",)], strict=True):
            windows = neighbourhoods(features, cells)
            for name in names:
                first, relu, last = getattr(self, name)
                hidden = F.conv2d(windows, first.weight, first.bias)  # unpadded: a window gives one cell
                maps[name] = last(relu(hidden)).reshape(*cells.shape, -1)
        return maps


def stacks(output: Any) -> list[dict[str, Tensor]]:
    """A model gives its maps, or a list of such from several stacks. All are trained; the last is decoded."""
    return [output] if isinstance(output, dict) else list(output)


def build_model(options: Record, model_file: Any = None) -> nn.Module:
    """The model for spec["model"]: one of MODELS, or what a file in models/pose/ or `model_file` builds."""
    if options["arch"] in MODELS and not model_file:
        return CenterNet(**options)

    keywords = dict(options)
    module = common.import_model("pose", keywords.pop("arch"), model_file)
    keywords["heads"] = head_channels(keywords.pop("joints"), keywords.pop("classes"))
    if common.has_folder("compat"):
        from compat import pose_models

        return pose_models.build_checked(module, keywords, STRIDE)
    return module.build(**keywords)


# ---------------------------------------------------------------- loss and metrics


def at_cells(maps: Tensor, cells: Tensor) -> Tensor:
    """(N, C, H, W) and (N, P) cell numbers -> (N, P, C)"""
    return maps.flatten(2).transpose(1, 2).gather(1, cells[..., None].expand(-1, -1, maps.shape[1]))


def focal_loss(logits: Tensor, target: Tensor, ignore: Tensor) -> Tensor:
    # The value is CenterNet's, whose probabilities are clamped to 1e-4 from 0 and 1. The gradient passes the clamp,
    # or a peak that is badly missed would never be learnt.
    logits = logits.float().contiguous()
    limit = math.log(1 / 1e-4 - 1)
    logits = logits + (logits.clamp(-limit, limit) - logits).detach()

    # Cells near a peak count less as negatives, and ignored cells not at all.
    positive = target == 1
    counted = ~(ignore & (target == 0))
    weight = torch.where(positive, 1.0, (1 - target).square().square() * counted)

    wrongness = torch.where(positive, -logits, logits)
    losses = weight * wrongness.sigmoid().square() * F.softplus(wrongness)  # -(1 - p)^2 log p, for the right answer's p
    return losses.sum() / positive.sum().clamp(min=1)


def compute_loss(maps: Any, batch: Record, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The weighted sum, and its unweighted terms. Each is the mean over the model's stacks."""

    def focal(name: str) -> Tensor:
        return torch.stack([focal_loss(stack[name], batch[name], batch["ignore"]) for stack in stacks(maps)]).mean()

    def l1(name: str, cells: str, mask: str) -> Tensor:
        sums = []
        for stack in stacks(maps):
            found = stack[name]
            if found.dim() == 4:  # a whole map; `only_at` has already picked the cells
                found = at_cells(found, batch[cells].flatten(1))
            errors = (found.float().reshape(batch[name].shape) - batch[name]).abs()  # (..., 2): x, y
            sums.append((errors * batch[mask][..., None]).sum())
        return torch.stack(sums).mean() / (2 * batch[mask].sum() + 1e-4)

    terms = {  # each with its weight
        "hm_loss": (args.hm_weight, focal("hm")),
        "hm_hp_loss": (args.hm_hp_weight, focal("hm_hp")),
        "wh_loss": (args.wh_weight, l1("wh", "ind", "reg_mask")),
        "off_loss": (args.off_weight, l1("reg", "ind", "reg_mask")),
        "hp_loss": (args.hp_weight, l1("hps", "ind", "hp_mask")),
        "hp_offset_loss": (args.off_weight, l1("hp_offset", "hp_ind", "hp_mask")),
    }
    total = torch.stack([weight * term for weight, term in terms.values()]).sum()
    return total, {name: term for name, (_, term) in terms.items()}


# ---- the figures. An image's detections are rows, best first: x, y, w, h, score, category id, then x, y and
# confidence for each joint.

SCORE, CATEGORY, JOINTS = 4, 5, 6  # columns of such a row
MAX_DETECTIONS = 20  # that count for COCO's AP in an image, for each category
OKS_THRESHOLDS = np.linspace(0.5, 0.95, 10).tolist()
AREAS = {"": (0, 1e10), "m": (32**2, 96**2), "l": (96**2, 1e10)}  # of all, medium and large objects


def keypoint_similarity(rows: np.ndarray, record: Record, sigmas: np.ndarray) -> np.ndarray:
    """OKS, (detections, objects). With no labelled joint, distance counts from three times an object's box."""
    points = rows[:, JOINTS:].reshape(-1, 1, len(sigmas), 3)[..., :2]  # (detections, 1, J, 2)
    seen = record["joints"][..., 2] > 0  # (objects, J)
    unlabelled = ~seen.any(1, keepdims=True)

    corners, sides = np.split(record["boxes"][:, None], 2, 2)
    in_box = points.clip(corners - sides, corners + 2 * sides)
    truth = np.where(unlabelled[..., None], in_box, record["joints"][..., :2])

    spread = 2 * (2 * sigmas) ** 2 * (record["areas"][:, None] + np.spacing(1))
    return np.exp(-np.square(points - truth).sum(3) / spread).mean(2, where=seen | unlabelled)


def match(oks: list[list[float]], threshold: float, counts: list[bool], crowd: np.ndarray) -> list[int]:
    """The object that each detection takes in turn, or -1: the most similar free one, and rather one that `counts`."""
    free = set(range(len(counts)))
    taken = []
    for similarities in oks:
        close = [(counts[k], similarities[k], k) for k in free if similarities[k] >= threshold]
        best = max(close)[2] if close else -1
        if close and not crowd[best]:  # a crowd can be taken again
            free.remove(best)
        taken.append(best)
    return taken


def match_image(record: Record, rows: np.ndarray, sigmas: np.ndarray) -> Iterator[tuple]:
    """By area and category: scores, true and false positives (thresholds, detections), and the objects that count."""
    for category in {*record["categories"], *rows[:, CATEGORY]}:
        found = rows[rows[:, CATEGORY] == category][:MAX_DETECTIONS]
        own = record["categories"] == category
        oks = (keypoint_similarity(found, record, sigmas) * own).tolist()
        found_areas = found[:, 2] * found[:, 3]

        for area, (low, high) in AREAS.items():
            counts = own & ~record["ignored"] & (low <= record["areas"]) & (record["areas"] <= high)
            taken = np.array([match(oks, limit, counts.tolist(), record["crowd"]) for limit in OKS_THRESHOLDS], int)
            true = np.append(counts, False)[taken]
            false = (taken < 0) & (low <= found_areas) & (found_areas <= high)
            yield (area, category), (found[:, SCORE].copy(), true, false, counts)


def coco_figures(outcomes: dict[tuple, list]) -> Record:
    """COCO's ten figures, in percent: means over the categories and the thresholds."""
    values = collections.defaultdict(list)
    for (area, _), by_image in outcomes.items():
        scores, true, false, counts = map(np.hstack, zip(*by_image, strict=True))
        if not counts.any():
            continue

        order = np.argsort(-scores, kind="stable")
        hits = true[:, order].cumsum(1)  # (thresholds, detections)
        precision = hits / (hits + false[:, order].cumsum(1) + np.spacing(1))
        recall = hits / counts.sum()

        # The best precision at or beyond each of 101 recalls; it is 0 at a recall that is never reached.
        best = [precision.max(1, where=recall >= level, initial=0) for level in np.linspace(0, 1, 101)]
        for name, by_threshold in (f"AP{area}", np.mean(best, 0)), (f"AR{area}", recall.max(1, initial=0)):
            values[name].extend(by_threshold)
            values[f"{name}50"].append(by_threshold[0])
            values[f"{name}75"].append(by_threshold[5])

    names = "AP AP50 AP75 APm APl AR AR50 AR75 ARm ARl".split()
    return {name: 100 * float(np.mean(values[name])) if values[name] else None for name in names}


def pixel_errors(record: Record, rows: np.ndarray) -> np.ndarray:
    """(objects, J) distances, NaN where a joint has no label. An image's N objects share its N best detections."""
    rows = rows[: len(record["boxes"])]
    joints = record["joints"][~record["ignored"], None]  # (objects, 1, J, 3)
    distances = np.hypot(rows[:, JOINTS::3] - joints[..., 0], rows[:, JOINTS + 1 :: 3] - joints[..., 1])
    seen = joints[..., 2] > 0

    # Pair them off, nearest first. An object that is left over is off by its box's diagonal.
    errors = np.hypot(*record["boxes"][~record["ignored"], 2:].T)[:, None] * seen[:, 0]
    costs = distances.mean(2, where=seen)  # (objects, detections)
    for _ in range(min(costs.shape)):
        k, d = np.unravel_index(costs.argmin(), costs.shape)
        errors[k] = distances[k, d]
        costs[k] = costs[:, d] = np.inf
    return np.where(seen[:, 0], errors, np.nan)


def score(records: Any, detections: Iterable[np.ndarray], spec: Record, by_joint: bool = True) -> Record:
    """COCO's figures, and the mean error in pixels over the labelled joints."""
    outcomes = collections.defaultdict(list)
    errors: list[np.ndarray] = []
    for record, rows in zip(records, detections, strict=True):
        errors.extend(pixel_errors(record, rows))
        for key, outcome in match_image(record, rows, np.array(spec["sigmas"])):
            outcomes[key].append(outcome)

    columns = {"pixel_error": np.reshape(errors, (-1, len(spec["names"])))}
    if by_joint:
        columns |= {f"pixel_error_{name}": columns["pixel_error"][:, j] for j, name in enumerate(spec["names"])}
    means = {name: None if np.isnan(values).all() else float(np.nanmean(values)) for name, values in columns.items()}
    return {"samples": len(records)} | coco_figures(outcomes) | means


# ---- a validation


def detect_all(run: common.Run, dataset: Poses, find: Callable) -> Iterator[np.ndarray]:
    """Each image's rows, in order and on every rank. They come batch by batch: a whole set's could fill the memory."""

    def own_share() -> Iterator[tuple[int, np.ndarray]]:
        for batch in run.eval_batches(dataset):
            with run.autocast():
                found = find(normalise(run.images(batch["image"])), batch)
            for index, rows, matrix in zip(batch["index"], found, batch["matrix"].cpu().numpy(), strict=True):
                yield index, to_picture(rows, matrix, dataset.spec["categories"])

    mine = own_share()
    size = run.args.test_batch_size
    for _ in range(0, len(dataset), size * run.world):  # the ranks take batches in turn
        yield from run.gather(dict(itertools.islice(mine, size)))


def recorded(run: common.Run, dataset: Poses, detections: Any, name: str, draw: Callable) -> Iterator[np.ndarray]:
    """Passes `detections` on. The first four go into preview.png, and in the last validation all into results.json."""
    first = list(itertools.islice(detections, 4))
    tiles = []
    for record, rows in zip(dataset.records, first, strict=False):
        image = read_picture(record)
        objects = zip(record["boxes"], record["joints"], strict=True)
        truth = [{"bbox": box, "keypoints": joints} for box, joints in objects]
        tiles.append((draw(image, truth, dataset.spec), "truth"))
        tiles.append((draw(image, as_results(rows, run.args.vis_thresh), dataset.spec), "predicted"))
    run.preview(tiles, width=384)

    detections = itertools.chain(first, detections)
    if run.rank == 0 and is_last(run):
        return written(run.dir / f"results_{name}.json".replace("_val", ""), dataset.records, detections)
    return detections


def is_last(run: common.Run) -> bool:
    return run.args.test or run.step == run.total_steps


def written(path: Path, records: Any, detections: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    """Passes `detections` on, and writes them in COCO's form, one a line."""
    with common.replacing(path) as file:
        file.write(b"[")
        separator = b""
        for record, rows in zip(records, detections, strict=True):
            for result in as_results(rows):
                file.write(separator + json.dumps({"image_id": record["id"]} | result).encode())
                separator = b",\n"
            yield rows
        file.write(b"]\n")


@torch.no_grad()
def evaluate(run: common.Run, model: nn.Module, dataset: Poses, name: str = "val") -> Record:
    """The figures of the set `name`."""
    losses = {}

    def find(images: Tensor, batch: Record) -> Tensor:
        if run.args.metric == "loss":  # image by image, so that it does not depend on the batch size
            maps = stacks(model(images))[-1]
            for i, index in enumerate(batch["index"]):
                own_maps, targets = common.map_tensors(operator.itemgetter([i]), [maps, batch])
                losses[index] = compute_loss(own_maps, targets, run.args)[0].item()
        return detect(model, images, dataset.spec, run.args)

    detections = recorded(run, dataset, detect_all(run, dataset, find), name, draw)
    figures = score(dataset.records, detections, dataset.spec, by_joint=is_last(run))
    if run.args.metric == "loss":
        figures["loss"] = float(np.mean(run.gather(losses)))
    return figures


# ---------------------------------------------------------------- the spec: what rebuilds a model and its input


def read_checkpoint(source: Any, args: Args | None = None) -> Record:
    """Ours as it is. CenterNet's, an ImageNet trunk, or one of our first release gets our names and a whole spec."""
    checkpoint = common.read_checkpoint(source, "pose")
    if "mirror" in checkpoint.get("spec", ()):
        return checkpoint

    from compat import centernet

    return centernet.translate(checkpoint, args, MODELS)


def trained_spec(args: Args, checkpoint: Record) -> Record:
    """The spec of weights that are tested or predict."""
    spec = checkpoint["spec"]
    if "names" not in spec:
        raise UserError(f"{checkpoint['source']} holds no trained heads; train from it first")
    if "object_size" in args.typed and args.object_size != checkpoint.get("settings", {}).get("object_size"):
        raise UserError("--object_size sets the scale of a new run, and trained weights keep theirs; leave it out")
    if args.flip_test and spec["mirror"] == sorted(spec["mirror"]):
        log("warning: --flip_test swaps no joints, which is right only if none of them has a side")
    return spec


def describe(args: Args, checkpoint: Record | None, skeleton: Record) -> Record:
    """`skeleton`, with the model's arguments and what the input's sides must be a multiple of."""
    stated = checkpoint["spec"]["model"] if checkpoint else {}
    arch = args.model if "model" in args.typed else stated.get("arch", args.model)
    trained = stated if "joints" in stated else None  # a bare trunk tells only its kind
    if trained and arch != trained["arch"] and not args.model_file:
        raise UserError(f"--model {arch} does not fit the checkpoint's {trained['arch']}; leave it out")

    is_built_in = arch in MODELS and not args.model_file
    sizes = args.network
    if "network" not in args.typed and not (is_built_in and arch.startswith("res")):
        sizes = {name: sizes[name] for name in sizes.keys() & {"head_conv"}}  # a recipe's others are a ResNet's
    if is_built_in and common.has_folder("compat"):
        from compat import pose_models

        pose_models.check_sizes(arch, sizes)

    options = common.choose_model(args, stated | {"arch": arch}, trained, sizes)
    if args.head_conv >= 0:
        options["head_conv"] = args.head_conv
    options |= {"joints": len(skeleton["names"]), "classes": len(skeleton["categories"])}

    multiple = 32 if is_built_in else getattr(common.import_model("pose", arch, args.model_file), "SIDE_MULTIPLE", 32)
    check_input_size(args, multiple)
    return skeleton | {"model": options, "multiple": multiple}


def check_input_size(args: Args, multiple: int) -> None:
    if any(side % multiple for side in input_size(args)):
        raise UserError(f"--input_res, --input_h and --input_w take multiples of {multiple}, not {input_size(args)}")


def probe(model: nn.Module, spec: Record) -> Record:
    """The answer to a fixed picture. Checkpoints store it, so that a fork's weights are not run by other code."""
    side = max(64, spec["multiple"])
    pixels = torch.from_numpy(255 * common.pattern(1, 3, side, side)).to(next(model.parameters()).device)
    maps = stacks(model(normalise(pixels)))[-1]
    return {name: maps[name][..., ::4, ::4] for name in head_channels(1, 1)}


def prepare_model(run: common.Run, spec: Record) -> tuple[nn.Module, nn.Module]:
    """The model with its weights on the device, and the same wrapped for training."""
    fresh = r"(.*\.)?(hm|wh|hps|reg|hm_hp|hp_offset)\."  # what may be reinitialised: the heads,
    if run.checkpoint and "names" not in run.checkpoint["spec"]:  # and all that a bare trunk lacks or has spare
        fresh += r"|(fc|deconv_layers|dla_up|ida_up|base\.fc|base\.level[34]\.project)\."
        fresh += rf"|layer[^1-{spec['model'].get('stages', 4)}]\."

    model = build_model(spec["model"], run.args.model_file)
    return model, run.prepare(model, spec, fresh, probe, large=run.args.input_res >= 256)


def load_model(source: str, model_file: Any = None) -> nn.Module:
    """A checkpoint of ours or of CenterNet's, in eval mode. A model of your own needs its `model_file`."""
    return Predictor(source, "cpu", model_file).model


# ---------------------------------------------------------------- prediction


def best_peaks(heat: Tensor, k: int, groups: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The k highest 3x3 maxima in each of `groups` groups of channels: score, channel, cell number and (x, y)."""
    n, _, h, w = heat.shape
    is_peak = F.max_pool2d(heat, 3, 1, 1) == heat
    peaks = (heat * is_peak).reshape(n, groups, -1)
    scores, places = peaks.topk(min(k, peaks.shape[2]))
    cells = places % (h * w)
    return scores, places // (h * w), cells.flatten(1), torch.stack([cells % w, cells // w], -1).float()


def joint_peaks(maps: dict[str, Tensor], joints: Tensor, k: int, refine: bool) -> tuple[Tensor, Tensor]:
    """The k best peaks of each kind, (N, J, k, 3), and the squared ways to them from `joints`, (N, J, K, k)."""
    heat = maps["hm_hp"]
    strengths, _, cells, xy = best_peaks(heat, k, heat.shape[1])
    offsets = at_cells(maps["hp_offset"], cells).view_as(xy)

    # Offsets are learnt last, and stay near the cell's middle until then. The heat round a peak leans earlier.
    if refine:
        steps = torch.arange(-1.0, 2, device=heat.device).expand(3, 3)
        kernels = torch.stack([steps, steps.T, torch.ones_like(steps)])[:, None]
        moments = F.conv2d(heat.square().flatten(0, 1)[:, None], kernels, padding=1)
        moments = at_cells(moments, cells.view_as(strengths).flatten(0, 1))  # (N J, k, 3): x, y, mass
        lean = (moments[..., :2] / (moments[..., 2:] + 1e-9)).view_as(xy)
        offsets = torch.where(lean.abs() > (offsets - 0.5).abs(), 0.5 + lean, offsets)

    peaks = torch.cat([xy + offsets, strengths[..., None]], 3)
    across = joints[..., 0, None] - peaks[:, :, None, :, 0]
    down = joints[..., 1, None] - peaks[:, :, None, :, 1]
    return peaks, across**2 + down**2


def snap_in_box(maps: dict[str, Tensor], joints: Tensor, centres: Tensor, sides: Tensor, k: int, margin: float) -> Any:
    """CenterNet's rule: the nearest peak, if that is strong, near and in the box."""
    peaks, squares = joint_peaks(maps, joints, k, refine=False)
    distance, chosen = squares.sqrt().masked_fill(peaks[:, :, None, :, 2] <= 0.1, math.inf).min(3)
    nearest = peaks.gather(2, chosen[..., None].expand_as(joints))

    in_box = ((nearest[..., :2] - centres[:, None]).abs() <= sides[:, None] / 2 + margin / STRIDE).all(3)
    snaps = in_box & (distance <= 0.3 * sides.amax(2)[:, None])
    return torch.where(snaps[..., None], nearest, joints)


def claim_peaks(maps: dict[str, Tensor], joints: Tensor, scores: Tensor, sides: Tensor, k: int) -> Any:
    """The peak that is best by heat and nearness, with no box: a short run learns peaks long before boxes and ways.

    Also gives new scores, which take in the joints' heat, and are low for an object that repeats a better one.
    """
    peaks, squares = joint_peaks(maps, joints, k, refine=True)
    reach = 1 + (0.3 * sides.amax(2)).square()[:, None]  # (N, 1, K)
    fits, chosen = (peaks[:, :, None, :, 2].square() / (1 + squares / reach[..., None])).max(3)
    found = (fits > 0.04**2).float()  # as good as a heat of 0.04 on the very spot

    # Objects that choose mostly the same peaks are one. Between others, a peak stays with the stronger claim.
    shared = (chosen[..., None] == chosen[:, :, None]) * found[..., None] * found[:, :, None]  # (N, J, K, rivals)
    overlap = shared.sum(1, keepdim=True) / found.sum(1, keepdim=True).clamp(min=1)[..., None]
    claims = found * fits / reach * scores.square()
    snaps = claims > (shared * (overlap < 0.7) * claims[:, :, None]).amax(3)

    joints = torch.where(snaps[..., None], peaks.gather(2, chosen[..., None].expand_as(joints)), joints)
    repeats = (overlap * (scores[:, :, None] > scores[..., None])).amax(3)
    return joints, (scores * joints[..., 2].mean(1, keepdim=True)).sqrt() * (1 - 0.9 * repeats.square())


def decode(maps: dict[str, Tensor], k: int, snap_margin: float = 0) -> Tensor:
    """Maps, the two heat maps as probabilities -> (N, k, 6 + 3 J) detections in cells, with class numbers from 0."""
    scores, classes, cells, xy = best_peaks(maps["hm"], k, 1)  # xy: (N, 1, K, 2)
    centres = xy[:, 0] + at_cells(maps["reg"], cells)  # (N, K, 2)
    sides = at_cells(maps["wh"], cells)

    # A joint, like a peak, is x, y and the heat there, which serves as its confidence: (N, J, K, 3).
    h, w = maps["hm"].shape[2:]
    places = xy + at_cells(maps["hps"], cells).unflatten(2, (-1, 2)).transpose(1, 2)
    own_cells = places[..., 1].clamp(0, h - 1).long() * w + places[..., 0].clamp(0, w - 1).long()
    joints = torch.cat([places, maps["hm_hp"].flatten(2).gather(2, own_cells)[..., None]], 3)

    # Each snaps to a peak of its kind, by one of two rules.
    if snap_margin < 0:
        joints, scores = claim_peaks(maps, joints, scores, sides, k)
    else:
        joints = snap_in_box(maps, joints, centres, sides, k, snap_margin)

    columns = [column.transpose(1, 2).flatten(2) for column in (scores, classes.float(), joints)]
    rows = torch.cat([centres - sides / 2, sides, *columns], 2)
    if snap_margin < 0:  # best first again
        rows = rows.gather(1, scores.topk(scores.shape[2]).indices.transpose(1, 2).expand_as(rows))
    return rows


def average_mirrored(maps: dict[str, Tensor], mirrored: dict[str, Tensor], order: list[int]) -> dict[str, Tensor]:
    """The mean of an image's maps and its mirror image's. The two sub-cell offsets stay the image's own."""
    back = {name: value.flip(3) for name, value in mirrored.items()}
    back["hm_hp"] = back["hm_hp"][:, order]

    # Offsets start at a cell's first pixel, and that is its last one in the mirror.
    x, y = back["hps"].unflatten(1, (-1, 2))[:, order].unbind(2)
    back["hps"] = torch.stack([1 - 1 / STRIDE - x, y], 2).flatten(1, 2)
    return maps | {name: (maps[name] + back[name]) / 2 for name in ("hm", "hm_hp", "wh", "hps")}


def detect(model: nn.Module, images: Tensor, spec: Record, args: Args) -> Tensor:
    """The model's input -> (N, K, 6 + 3 J) detections, in cells."""

    def maps_of(view: Tensor) -> Record:
        maps = {name: value.float() for name, value in stacks(model(view))[-1].items()}
        return maps | {"hm": maps["hm"].sigmoid(), "hm_hp": maps["hm_hp"].sigmoid()}

    maps = maps_of(images)
    if args.flip_test:
        maps = average_mirrored(maps, maps_of(images.flip(3)), spec["mirror"])
    return decode(maps, args.K, args.snap_margin)


def to_picture(decoded: Tensor, matrix: np.ndarray, categories: list[int]) -> np.ndarray:
    """Decoded rows in the picture's pixels and with the file's category ids, for a `matrix` that does not turn."""
    rows = decoded.cpu().numpy().astype(float)
    rows = rows[rows[:, SCORE] > 0]
    scales = matrix.diagonal()
    for axis in (0, 1):
        columns = [axis, *range(JOINTS + axis, rows.shape[1], 3)]  # the box's corner, and the joints
        rows[:, columns] = ((STRIDE * rows[:, columns] - matrix[axis, 2]) / scales[axis]).round(2)
    rows[:, 2:4] = (rows[:, 2:4] * STRIDE / scales).round(2)
    rows[:, JOINTS + 2 :: 3] = rows[:, JOINTS + 2 :: 3].round(3)
    rows[:, CATEGORY] = np.array(categories)[rows[:, CATEGORY].astype(int)]
    return rows


def as_results(rows: np.ndarray, lowest_score: float = 0) -> list[Record]:
    return [
        {"category_id": int(row[CATEGORY]), "bbox": row[:4], "score": row[SCORE], "keypoints": row[JOINTS:]}
        for row in rows.tolist()
        if row[SCORE] >= lowest_score
    ]


def draw(image: np.ndarray, found: list[Record], spec: Record) -> np.ndarray:
    """Skeletons on a copy of the image, enlarged if it is tiny. Each joint has its own colour."""
    scale = max(1, 384 // max(image.shape))
    image = cv2.resize(image, None, fx=scale, fy=scale)
    thickness = 1 + max(image.shape) // 600
    shades = np.linspace([30], [225], len(spec["names"])).astype(np.uint8)
    colours = cv2.applyColorMap(shades, cv2.COLORMAP_TURBO)[:, 0].tolist()

    for one in found:
        joints = np.reshape(one["keypoints"], (-1, 3))
        points = ((joints[:, :2] + 0.5) * scale).clip(-1e5, 1e5).astype(int).tolist()
        sure = joints[:, 2] >= 0.05  # neither unlabelled, nor a guess with no sign of it in the heat map
        for a, b in spec["edges"]:
            if sure[a] and sure[b]:
                cv2.line(image, points[a], points[b], (0, 255, 0), thickness, cv2.LINE_AA)
        for joint in np.flatnonzero(sure):
            cv2.circle(image, points[joint], thickness + 2, colours[joint], -1, cv2.LINE_AA)
    return image


def take_settings(args: Args, checkpoint: Record, changes: Record) -> None:
    """Give `args` the settings that the checkpoint has stored, and then these `changes`."""
    if unknown := changes.keys() - vars(args).keys():
        raise TypeError(f"Predictor has no setting {min(unknown)}")
    if checkpoint["ours"]:
        common.take_settings(args, checkpoint, continues=False)
    vars(args).update(changes)


class Predictor:
    """Predictor("best.pth")("photo.jpg") -> [{"category_id", "bbox", "score", "keypoints"}, ...], best first.

    `settings` overrule the checkpoint's, under the flags' names: vis_thresh=0.5, flip_test=True, keep_res=True ...
    """

    autocast: Any = contextlib.nullcontext  # float32, unless --predict was given --amp

    def __init__(
        self, source: Any, device: Any = "auto", model_file: Any = None, args: Args | None = None, **settings: Any
    ) -> None:
        self.args = args or parse_args(["--recipe", "coco"])
        self.args.model_file = model_file or self.args.model_file
        checkpoint = read_checkpoint(source, self.args)
        take_settings(self.args, checkpoint, settings)

        self.spec = describe(self.args, checkpoint, trained_spec(self.args, checkpoint))
        self.device = common.choose_device(device)
        self.model = build_model(self.spec["model"], self.args.model_file).eval()
        common.load_weights(self.model, checkpoint)
        common.check_answer(self.model, checkpoint, probe)
        common.to_device(self.model, self.device)

    def __call__(self, picture: Any) -> list[Record]:
        """`picture` is a path, or a BGR uint8 array."""
        return self.batch([picture])[0]

    @torch.no_grad()
    def batch(self, pictures: Sequence[Any]) -> list[list[Record]]:
        """Each picture's answer. Neighbours whose inputs have the same size go through the model together."""
        answers = []
        for _, group in itertools.groupby(map(self.prepare, pictures), lambda pair: pair[0].shape):
            pixels, matrices = zip(*group, strict=True)
            images = normalise(common.to_images(torch.from_numpy(np.stack(pixels)), self.device))
            with common.full_float32(self.device), self.autocast():
                found = self.rows(images)
            for rows, matrix in zip(found, matrices, strict=True):
                answers.append(as_results(to_picture(rows, matrix, self.spec["categories"]), self.args.vis_thresh))
        return answers

    def prepare(self, picture: Any) -> tuple[np.ndarray, np.ndarray]:
        return test_input(common.as_picture(picture), self.spec, self.args)

    def rows(self, images: Tensor) -> Any:
        return detect(self.model, images, self.spec, self.args)


# ---------------------------------------------------------------- flags


def make_parser() -> common.Parser:
    parser = common.Parser("pose", __doc__, RECIPES, MODELS)

    add = parser.group("data")
    add("--train_json", "the training annotations; otherwise found in --data")
    add("--val_json", "the validation annotations")
    add("--group_by", "a regular expression: images whose path gives the same match stay on one side of the hold-out")
    add("--exif", "how photos with an EXIF turn were labelled, if unclear", None, ["upright", "stored"], older="stored")

    add = parser.group("model")
    side = common.number(int, 1, common.MAX_SIDE)
    add("--head_conv", "width of the heads; -1 is 64 for a ResNet, else 256", -1, common.number(int, -1, 4096))
    add("--network", "json: a ResNet's stages, width and up_width, or a model file's keywords", {}, common.json_object)
    add("--input_res", "side of the input, a multiple of 32", 512, side)
    add("--input_h", "its height, if that differs", None, side)
    add("--input_w", "its width, if that differs", None, side)
    add("--keep_res", "evaluate images at their own size", False)
    add("--snap_margin", "input pixels that a peak may lie outside its box; -1: no box", 0.0, common.number(float, -1))
    add("--object_size", "train on crops in which the median object spans N pixels; 0 is off", None, common.NATURAL)

    add = parser.group("training")
    add("--optimizer", "the optimiser", "adam", ["adam", "muon"])
    add("--hm_weight", "weight of the centres' heat map in the loss", 1.0, common.AMOUNT)
    add("--hm_hp_weight", "of the joints' heat maps", 1.0, common.AMOUNT)
    add("--hp_weight", "of the regressed joints", 1.0, common.AMOUNT)
    add("--off_weight", "of the sub-cell offsets", 1.0, common.AMOUNT)
    add("--wh_weight", "of the box's size", 0.1, common.AMOUNT)
    add("--rotate", "deviation of the random rotation, in degrees", 0.0, common.AMOUNT)
    add("--aug_rot", "share of the samples that it applies to", 1.0, common.SHARE)
    add("--flip", "share that is mirrored; otherwise 0.5 if joint names have left and right", None, common.SHARE)
    add("--sigmas", "OKS tolerance: one value, or one a joint", None, common.number(float, 1e-6), nargs="+")
    add("--metric", "what best.pth follows", "AP", ["AP", "pixel_error", "loss"])

    add = parser.group("testing")
    add("--K", "detections an image", 100, common.number(int, 1, 10_000))
    add("--flip_test", "average with the mirror image", False)
    add("--vis_thresh", "lowest score that is drawn, and kept by --predict", 0.3, common.SHARE)
    add("--results", "with --test: score this COCO results file; needs no images or model")
    parser.add_video_flags()

    add = parser.group("others' weights")
    add("--pretrained", "start the trunk from timm's ImageNet weights", False)

    parser.show("train_json", "val_json", "input_res", "sigmas", "pretrained", "vis_thresh")
    return parser


def parse_args(argv: Sequence[str] | None = None) -> Args:
    parser = make_parser()
    if common.has_folder("compat"):
        from compat import centernet

        typed = centernet.typed(parser, argv)  # with CenterNet's own flags
    else:
        typed = parser.typed(argv)
    if typed.get("object_size"):  # crops at one scale need a test at that scale
        typed.setdefault("keep_res", True)

    args = parser.resolve(typed, "coco")
    check_input_size(args, 32)
    if args.pretrained and not args.checkpoint:
        from compat import centernet

        args.checkpoint = centernet.imagenet_weights(args, MODELS)
    return args


# ---------------------------------------------------------------- main


@common.command()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with common.Run(args, lambda source: read_checkpoint(source, args), needs_weights=not args.results) as run:
        if args.results:
            from compat import coco_results

            return run.write_test({"val": coco_results.figures(args, read_coco, choose_sigmas, score)})
        if args.predict:
            from prediction import poses  # over folders and videos, with the results stored as they come

            return poses.predict(run, Predictor(run.checkpoint, run.device, args=args), draw)

        train_set, sets, spec = load_data(args, run.checkpoint)
        model, net = prepare_model(run, spec)
        if args.test:
            return run.write_test({name: evaluate(run, model, sets[name], name) for name in sets})

        if "individuals" in spec:  # DeepLabCut's labels have no boxes, by which AP measures
            run.adopt({"metric": "pixel_error"})
        optimizer = run.optimizer(common.Muon if args.optimizer == "muon" else torch.optim.Adam, model.parameters())

        for batches in run.rounds(train_set, optimizer, score_start=True):  # from one validation to the next
            for batch in map(train_set.trimmed, batches):
                images = normalise(run.images(batch["image"]), batch["colours"])
                cells = batch["ind"], batch["hp_ind"].flatten(1)  # all that the loss reads of the regression maps
                with run.autocast():
                    maps = net(images, only_at=cells) if getattr(model, "takes_only_at", False) else net(images)
                loss, terms = compute_loss(maps, batch, args)
                run.update(loss, **terms)

            results = {}
            for name, ending in itertools.product(sets, run.models):
                results[name + ending] = evaluate(run, run.models[ending], sets[name], name + ending)
            run.report(results, args.metric, lower=args.metric != "AP")


if __name__ == "__main__":
    main()
