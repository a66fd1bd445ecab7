"""Keypoints of any skeleton with CenterNet (multi_pose), from COCO, DeepLabCut or YOLO labels.

python train_pose.py                                        # demo on generated stick figures
python train_pose.py -n small --data my_set --pretrained    # a small set, on a CPU
torchrun --nproc_per_node 8 train_pose.py --data coco --pretrained
python train_pose.py --checkpoint best.pth --predict video.mp4

pixel_error is the mean distance to the labelled joints. AP is COCO's, in percent, and forgives by the object's size.
"""

import collections
import functools
import itertools
import json
import math
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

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
MAX_OBJECTS = 10_000  # in one image
MEAN = (0.40789654, 0.44719302, 0.47026115)  # B, G, R
STD = (0.28863828, 0.27408164, 0.27809835)
LIGHTING = np.array([[-0.58753, -0.69563, 0.4134], [-0.58327, 0.00995, -0.81221], [-0.56089, 0.71833, 0.41159]])
LIGHTING *= [0.21418, 0.01818, 0.00342]  # principal colours, each times its weight

COCO_PARTS = dict(eye=0.25, ear=0.35, shoulder=0.79, elbow=0.72, wrist=0.62, hip=1.07, knee=0.87, ankle=0.89)
COCO_NAMES = ["nose"] + [f"{side}_{part}" for part in COCO_PARTS for side in ("left", "right")]
COCO_SIGMAS = [0.26 / 10] + [sigma / 10 for sigma in COCO_PARTS.values() for _ in ("left", "right")]

# ---- COCO's files. An image becomes a record: "id", "file", "size" and the arrays of `read_objects`.
# A skeleton has the joints' "names", the "edges" between them, and the ids of the "categories" that have them.


def read_skeleton(coco: Record, source: Any) -> Record:
    """The one skeleton that the file's annotations use."""
    jointed = [annotation for annotation in coco["annotations"] if annotation.get("keypoints")]
    if not jointed:
        what = "boxes but no keypoints" if coco["annotations"] else "no annotations"
        raise UserError(f"{source} has {what}; export the labels with their keypoints")

    ids = {int(annotation["category_id"]) for annotation in jointed}  # some tools write numbers as text
    categories = {int(category["id"]): category for category in coco.get("categories", [])}
    used = [categories[i] for i in categories if i in ids] or [{}]
    namings = {tuple(category["keypoints"]) for category in used if category.get("keypoints")}
    names = list(min(namings, default=range(len(jointed[0]["keypoints"]) // 3)))
    if len(namings) > 1 or any(len(annotation["keypoints"]) != 3 * len(names) for annotation in jointed):
        raise UserError(f"{source} mixes skeletons, or its names and x, y, v triples disagree; keep to one skeleton")
    ids |= {i for i in categories if categories[i].get("keypoints") == names}  # classes with no object in this file

    edges = np.array(used[0].get("skeleton") or [], int).reshape(-1, 2)
    edges -= edges.all()  # COCO counts from 1, but a few tools from 0
    edges = edges[((edges >= 0) & (edges < len(names))).all(1)]
    return {"names": list(map(str, names)), "edges": edges.tolist(), "categories": sorted(ids)}


def read_objects(annotations: list[Record], count: int) -> Record:
    """One image's annotations as arrays, with what the file leaves out derived from the joints."""

    def column(key: str, missing: Any) -> np.ndarray:
        values = [annotation.get(key) or missing for annotation in annotations]
        return np.array(values, float).reshape(len(annotations), *np.shape(missing))

    joints = column("keypoints", np.zeros(3 * count)).reshape(-1, count, 3)  # x, y, v
    joints[~np.isfinite(joints).all(2)] = 0
    seen = joints[..., 2] > 0

    boxes = column("bbox", np.zeros(4))  # x, y, w, h
    boxes[~np.isfinite(boxes).all(1)] = 0
    for i in np.flatnonzero(~boxes[:, 2:].any(1) & seen.any(1)):
        points = joints[i, seen[i], :2]
        boxes[i] = [*points.min(0), *np.ptp(points, axis=0).clip(1)]

    areas = column("area", 0)
    crowd = column("iscrowd", 0) > 0
    stated_counts = np.array([annotation.get("num_keypoints") for annotation in annotations], float)
    return {
        "joints": joints,
        "boxes": boxes,
        "areas": np.where(np.isfinite(areas) & (areas > 0), areas, boxes[:, 2:].prod(1)),
        "categories": column("category_id", 0).astype(int),
        "crowd": crowd,
        "ignored": crowd | ~seen.any(1) | (stated_counts == 0),  # neither learnt nor scored, nor background
    }


def read_records(coco: Record, skeleton: Record, source: Any) -> list[Record]:
    by_image: dict[Any, list[Record]] = {image["id"]: [] for image in coco["images"]}
    if len(by_image) < len(coco["images"]):
        raise UserError(f"{source} gives several images the same id; number them again")

    wanted = set(skeleton["categories"])
    for annotation in coco["annotations"]:
        if int(annotation["category_id"]) in wanted:
            by_image[annotation["image_id"]].append(annotation)

    records = []
    for image in sorted(coco["images"], key=lambda image: image["id"]):
        record = read_objects(by_image[image["id"]], len(skeleton["names"]))
        record["id"] = image["id"]
        record["file"] = image.get("file_name", "").replace("\\", "/")
        record["size"] = int(image.get("height") or 0), int(image.get("width") or 0)
        records.append(record)
    return records


def read_coco(path: Any, coco: Any = None) -> tuple[list[Record], Record]:
    """A keypoint json, or the `coco` that a reader has made of other labels -> the records and the skeleton."""
    coco = coco or common.read_json(path)
    try:
        skeleton = read_skeleton(coco, path) | coco.get("of_the_skeleton", {})
        if common.has_folder("readers"):
            from readers import keypoints

            keypoints.check_annotations(coco, skeleton, path, MAX_OBJECTS)
        return read_records(coco, skeleton, path), skeleton
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UserError(f"{path}: not COCO keypoint annotations ({error!r:.100}); see docs/pose.md") from None


def locate_images(records: list[Record], path: Path) -> None:
    """Make each file name a path. The images lie beside the json or one level up, perhaps in a folder of their own."""
    split = path.stem.split("_")[-1]
    tops = path.parent, path.absolute().parent.parent
    folders = [top / name for top in tops for name in (split, f"images/{split}", "images", "image", "")]

    folder = max(folders, key=lambda folder: sum((folder / record["file"]).is_file() for record in records[:20]))
    for record in records:
        record["file"] = str(folder / record["file"])


def read_picture(record: Record) -> np.ndarray:
    if "pixels" in record:
        return record["pixels"]
    image = common.read_image(record["file"], record.get("flags", cv2.IMREAD_COLOR))
    if all(record.get("size", [0])) and image.shape[:2] != record["size"]:
        raise UserError(f"{record['file']} is {image.shape[:2]} upright, but labelled as {record['size']}; mend one")
    return image


def stacked(records: Sequence[Record], key: str) -> np.ndarray:
    return np.concatenate([record[key] for record in records])


def usable(records: list[Record]) -> np.ndarray:
    return ~stacked(records, "ignored") & stacked(records, "boxes")[:, 2:].all(1)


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
            annotations.append({"keypoints": np.c_[xy, [2] * 7].flatten().tolist(), "bbox": box, "category_id": 1})
        records.append({"id": number, "pixels": image} | read_objects(annotations, 7))
    return records, {"names": names, "edges": edges, "categories": [1]}


# ---- a sample: a window of the picture, and the targets in it


def affine(centre: Any, scale: float, size: Sequence[int], angle: float = 0) -> np.ndarray:
    """The 2x3 map that takes `centre` to the middle of an input of `size` (height, width)."""
    height, width = size
    turn = scale * np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    shift = np.array([width, height]) / 2 - turn @ centre
    return np.column_stack([turn, shift])


def input_size(args: Args) -> tuple[int, int]:
    return args.input_h or args.input_res, args.input_w or args.input_res


def test_window(args: Args, image: np.ndarray, zoom: float | None, multiple: int = 32) -> tuple[np.ndarray, Any]:
    """The map and the input size for a whole image: fitted into the input, or with --keep_res only padded."""
    height, width = image.shape[:2]
    if not args.keep_res:
        size = input_size(args)
        scale = min(size[0] / height, size[1] / width)
        return affine((width / 2, height / 2), scale, size), size

    scale = min(zoom, 2048 / max(height, width)) if zoom else 1
    if max(height, width) * scale > common.MAX_SIDE:
        raise UserError(f"--keep_res takes {common.MAX_SIDE:,} pixels a side, not {max(height, width):,}; shrink it")
    padded = [(int(side * scale) // multiple + 1) * multiple for side in (height, width)]
    return affine((width // 2, height // 2), scale, padded), padded


SHRINKS = np.arange(6, 14) / 10  # CenterNet's: the window spans 0.6 to 1.3 times its usual size


def margin(side: int) -> int:
    """How far the window's centre keeps from the edge: 128 px, halved until the picture has room for it."""
    pixels = 128
    while side <= 2 * pixels:
        pixels //= 2
    return pixels


def train_window(
    args: Args, record: Record, image: np.ndarray, zoom: float | None, flip: float = 0.5
) -> tuple[np.ndarray, bool]:
    """A random 2x3 map from the picture to the input, and whether it mirrors. --flip overrules `flip`."""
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

    mirrored = np.random.rand() < (flip if args.flip is None else args.flip)
    if mirrored:
        matrix[0] = [0, 0, width] - matrix[0]  # x becomes width - x
    return matrix, mirrored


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
    """CenterNet's targets, in output cells: three maps, and rows of which the k-th is for object k."""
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


def to_input(run: common.Run, pixels: Tensor, colours: Tensor | None = None) -> Tensor:
    """uint8 BGR (N, H, W, 3) -> the model's input, on the run's device."""
    return normalise(run.images(pixels), colours)


class Poses(torch.utils.data.Dataset):
    """Samples of image (H, W, 3) uint8, the "matrix" that led there from the picture, and the targets."""

    def __init__(self, records: list[Record], spec: Record, args: Args, train: bool, split: Any = None) -> None:
        self.records = common.Packed(records)
        self.spec = spec
        self.args = args
        self.train = train
        self.split = split  # which images are learnt and which held out, for the checkpoint
        self.checksum = checksum_of(records) if train else None
        self.mirror = spec["mirror"]
        self.flip = 0.0 if self.mirror == sorted(self.mirror) else 0.5
        self.counts = np.array([len(record["boxes"]) for record in records], int)
        self.slots = int(self.counts.max(initial=1))  # rows of targets in each sample

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Record:
        record = self.records[index]
        image = read_picture(record)

        sample = {}
        if self.train:
            size: Sequence[int] = input_size(self.args)
            matrix, mirrored = train_window(self.args, record, image, self.spec["zoom"], self.flip)
            if mirrored:
                record["joints"] = record["joints"][:, self.mirror]
            sample["colours"] = draw_colours()
        else:
            matrix, size = test_window(self.args, image, self.spec["zoom"], self.spec["multiple"])

        sample["image"] = cv2.warpAffine(image, matrix, size[::-1])
        sample["matrix"] = matrix.astype(np.float32)
        if self.train or self.args.metric == "loss":
            sample |= make_targets(record, matrix, size, self.spec["categories"], self.slots)
        return sample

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


def find_labels(args: Args) -> dict[str, tuple[Path, Any]]:
    """The arguments of `read_coco`, by split."""
    files = {"train": args.train_json, "val": args.val_json}
    if not any(files.values()):
        files = {split: f"{args.data or 'data/coco'}/annotations/person_keypoints_{split}2017.json" for split in files}
    if args.test:
        del files["train"]
    if all(file and Path(file).is_file() for file in files.values()):
        return {split: (Path(file), None) for split, file in files.items()}

    from readers import keypoints  # COCO's form as tools export it, DeepLabCut's and YOLO's

    return keypoints.find_labels(args)


def read_sets(args: Args, checkpoint: Record | None, continues: bool) -> tuple[Record, Record, Any]:
    """The records by split, their skeleton, and what the checkpoint is to store of the hold-out."""
    if args.recipe == "demo" and not any((args.data, args.train_json, args.val_json)):
        log("the data is generated stick figures; --data names your own")
        train, skeleton = generate_figures(range(0) if args.test else range(200, 2200))
        return {"train": train, "val": generate_figures(range(200))[0]}, skeleton, None

    sets, skeletons, paths = {}, {}, {}
    for split, (path, coco) in find_labels(args).items():
        paths[split] = path
        sets[split], skeletons[split] = read_coco(path, coco)
        locate_images(sets[split], path)
    skeleton = next(iter(skeletons.values()))
    if not common.has_folder("readers"):
        return sets, skeleton, None

    from readers import keypoints

    keypoints.check_sets(args, sets, skeletons, paths)
    if args.recipe == "coco" and skeleton["names"] == COCO_NAMES and len(sets.get("val", [])) == 5000:
        return sets, skeleton, None  # the benchmark's own protocol
    sets, held_out = keypoints.divide(args, sets, paths, checkpoint, continues, checksum_of)
    return sets, skeleton, held_out


def choose_mirror(args: Args, skeleton: Record, records: list[Record]) -> list[int]:
    """The order of the joints in a mirror image. If it swaps none, there is no mirroring."""
    if common.has_folder("readers"):
        from readers import sides  # knows more spellings, and checks them against the labels

        return sides.choose_mirror(args, skeleton, stacked(records[:2000], "joints"))

    names = skeleton["names"]
    twins = [re.sub("left|right", lambda side: "left" if side[0] == "right" else "right", name) for name in names]
    return [names.index(twin) for twin in twins] if set(twins) == set(names) else list(range(len(names)))


def choose_sigmas(args: Args, names: list[str]) -> list[float]:
    """The OKS tolerance of each joint."""
    if args.sigmas:
        if len(args.sigmas) not in (1, len(names)):
            raise UserError(f"--sigmas has {len(args.sigmas)} values for {len(names)} joints; give one, or one a joint")
        return np.resize(args.sigmas, len(names)).tolist()
    if names == COCO_NAMES:
        return list(COCO_SIGMAS)
    log("these are not COCO's joints, so OKS uses the sigma 0.05 for each; --sigmas sets others")
    return [0.05] * len(names)


def choose_zoom(args: Args, records: list[Record]) -> float | None:
    """The scale at which a typical object spans --object_size pixels."""
    if not args.object_size:
        return None
    sizes = stacked(records, "boxes")[~stacked(records, "ignored"), 2:].max(1)
    return min(2.0, args.object_size / float(np.median(sizes)))


def load_data(args: Args, checkpoint: Record | None, continued: Record | None = None) -> tuple[Poses, Record, Record]:
    """The training set, the sets to score, and the `spec` of a model for them: `continued`, if a saved run goes on."""
    sets, skeleton, split = read_sets(args, checkpoint, bool(continued))
    train = [record for record in sets.pop("train", []) if len(record["boxes"])]
    log(f"data: {len(train)} images to train on, {sum(map(len, sets.values()))} to score")
    log(f"skeleton: {len(skeleton['names'])} joints, {len(skeleton['categories'])} categories")

    if continued:
        spec = continued
        if any(spec[key] != skeleton[key] for key in ("names", "categories")):
            raise common.DataChanged("the data has other joints or categories than this run; add --fresh")
    elif checkpoint and args.test:
        spec = describe_trained(args, checkpoint, skeleton)
        spec["sigmas"] = choose_sigmas(args, spec["names"])
    else:
        spec = describe(args, checkpoint, skeleton)
        spec["sigmas"] = choose_sigmas(args, spec["names"])
        spec["zoom"] = choose_zoom(args, train)
        spec["mirror"] = choose_mirror(args, skeleton, train)

    scored = {name: Poses(records, spec, args, train=False) for name, records in sets.items()}
    return Poses(train, spec, args, train=True, split=split), scored, spec


# ---------------------------------------------------------------- model

NARROWING = {"stages": 4, "width": 512, "up_width": 4096}  # what --network may set of a ResNet, and up to what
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
        if project and (stride > 1 or c_in != c_out):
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

    def __init__(self, depth: int, c_in: int, c_out: int, stride: int, extra: int = 0, with_input: int = 0) -> None:
        super().__init__()
        self.depth = depth
        self.stride = stride
        self.with_input = with_input  # whether the pooled input is merged too
        if with_input:
            extra += c_in

        if depth > 1:
            self.tree1: nn.Module = Tree(1, c_in, c_out, stride)
            self.tree2: nn.Module = Tree(1, c_out, c_out, 1, extra + c_out)
        else:
            self.tree1 = ResidualBlock(c_in, c_out, stride, project=False)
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

    def __init__(self, widths: Sequence[int], factors: Sequence[int] = (2, 2, 2), last: bool = False) -> None:
        super().__init__()
        self.last = last
        width = widths[0]
        for i in range(1, len(widths)):
            self[f"proj_{i}"] = DeformUnit(widths[i], width)
            self[f"up_{i}"] = Upsample(width, width, factors[i - 1], groups=width)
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
        merged = levels[3:]
        found: list[Tensor] = []
        for level, merge in zip(reversed(levels[:3]), self.values(), strict=True):
            merged = merge([level, *merged])
            found.insert(0, merged[-1])
        return found


def dla_34() -> tuple[Record, int]:
    base = Levels()
    base["base_layer"] = nn.Sequential(*conv_bn(3, 16, 7), nn.ReLU(inplace=True))
    base["level0"] = nn.Sequential(*conv_bn(16, 16, 3), nn.ReLU(inplace=True))
    base["level1"] = nn.Sequential(*conv_bn(16, 32, 3, 2), nn.ReLU(inplace=True))
    base["level2"] = Tree(1, 32, 64, 2)
    base["level3"] = Tree(2, 64, 128, 2, with_input=True)
    base["level4"] = Tree(2, 128, 256, 2, with_input=True)
    base["level5"] = Tree(1, 256, 512, 2, with_input=True)
    base["fc"] = nn.Conv2d(512, 1000, 1).requires_grad_(False)  # unused, but in CenterNet's checkpoints

    merges = Merges()
    merges["ida_0"] = Merge([256, 512])
    merges["ida_1"] = Merge([128, 256, 256])
    merges["ida_2"] = Merge([64, 128, 128, 128])
    return {"base": base, "dla_up": merges, "ida_up": Merge([64, 128, 256], (2, 4), last=True)}, 64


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


def neighbourhoods(features: Tensor, cells: Tensor, kernel: int) -> Tensor:
    """(N, C, H, W) and (N, P) cell numbers -> (N P, C, kernel, kernel): the zero-padded window round each."""
    n, c, h, w = features.shape
    steps = torch.arange(kernel, device=cells.device) - kernel // 2
    ys = (cells // w)[..., None, None] + steps[:, None]  # (N, P, kernel, 1)
    xs = (cells % w)[..., None, None] + steps  # (N, P, 1, kernel)
    inside = (ys >= 0) & (ys < h) & (xs >= 0) & (xs < w)

    # Read the windows as rows of one (N H W, C) table. What lies outside reads row 0, and is then zeroed.
    image = torch.arange(n, device=cells.device).view(n, 1, 1, 1)
    rows = ((image * h + ys) * w + xs) * inside
    table = features.permute(0, 2, 3, 1).reshape(-1, c)
    found = table.index_select(0, rows.flatten()) * inside.view(-1, 1)
    return found.view(-1, kernel, kernel, c).permute(0, 3, 1, 2)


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

    def forward(self, images: Tensor, only_at: tuple[Tensor, Tensor] | None = None, lazy: bool = False) -> Record:
        """`only_at` is a shortcut for a loss that reads the four regression maps at a few cells only.

        Given the (N, P) numbers of centre cells and of joint cells, it computes just those, each as (N, P, C).
        `lazy` is the same for decoding, which finds its cells in the heat maps: the four come as functions of cells.
        """
        features = images
        for name in self.trunk:
            features = getattr(self, name)(features)
        if only_at is None and not lazy:
            return {name: getattr(self, name)(features) for name in self.heads}

        maps = {name: getattr(self, name)(features) for name in ("hm", "hm_hp")}
        if only_at is None:
            return {name: functools.partial(self.head_at, features, name) for name in self.heads} | maps

        centre_cells, joint_cells = only_at
        maps |= self.heads_at(features, centre_cells, ["wh", "hps", "reg"])
        maps |= self.heads_at(features, joint_cells, ["hp_offset"])
        return maps

    def head_at(self, features: Tensor, name: str, cells: Tensor) -> Tensor:
        return self.heads_at(features, cells, [name])[name].float()

    def heads_at(self, features: Tensor, cells: Tensor, names: list[str]) -> dict[str, Tensor]:
        windows = neighbourhoods(features, cells, 3 if self.head_conv else 1)
        maps = {}
        for name in names:
            head = getattr(self, name)
            if self.head_conv:
                hidden = F.conv2d(windows, head[0].weight, head[0].bias)  # unpadded: a window gives one cell
                values = head[1:](hidden)
            else:
                values = head(windows)
            maps[name] = values.reshape(*cells.shape, -1)
        return maps


def stacks(output: Any) -> list[dict[str, Tensor]]:
    """A model gives its maps, or a list of such from several stacks. All are trained; the last is decoded."""
    return [output] if isinstance(output, dict) else list(output)


def build_model(options: Record, model_file: Any = None) -> nn.Module:
    """The model for spec["model"]: one of MODELS, or what a file in models/pose/ or `model_file` builds."""
    if options["arch"] in MODELS and not model_file:
        return CenterNet(**options)

    keywords = dict(options)
    arch = keywords.pop("arch")
    heads = head_channels(keywords.pop("joints"), keywords.pop("classes"))
    try:
        model = common.import_model("pose", arch, model_file).build(heads=heads, **keywords)
    except (TypeError, ValueError) as error:
        if isinstance(error, TypeError) and "keyword argument" not in str(error):
            raise
        raise UserError(f"--model {arch}: {error}; check --network and --head_conv") from None

    side = side_multiple(arch, model_file)
    with torch.no_grad():
        maps = stacks(model.eval()(torch.zeros(1, 3, side, side)))[-1]
    for name, channels in heads.items():
        shape = (1, channels, side // STRIDE, side // STRIDE)
        if name not in list(maps) or maps[name].shape != shape:
            raise UserError(f"--model {arch} must give a dict whose {name} is {shape} for {side} px; see docs/pose.md")
    return model.train()


def side_multiple(arch: str, model_file: Any) -> int:
    if arch in MODELS and not model_file:
        return 32
    return getattr(common.import_model("pose", arch, model_file), "SIDE_MULTIPLE", 32)


# ---- the spec: what a checkpoint stores to rebuild the model and its input


def read_checkpoint(source: Any, args: Args | None = None) -> Record:
    """Ours as it is. CenterNet's, or an ImageNet trunk, gets our names and a spec."""
    checkpoint = source if isinstance(source, dict) else common.read_checkpoint(source)
    if checkpoint["ours"]:
        common.check_task(checkpoint, "pose")
        return upgraded(checkpoint)

    from compat import centernet

    return centernet.translate(checkpoint, args, MODELS)


def upgraded(checkpoint: Record) -> Record:
    """The first release stored neither the mirror order nor the multiple of an input's sides."""
    spec = checkpoint["spec"]
    if "mirror" in spec:
        return checkpoint

    from readers import sides

    return checkpoint | {"spec": spec | {"mirror": sides.plain_twins(spec["names"]), "multiple": 32}}


def check_input_size(args: Args, multiple: int) -> None:
    if any(side % multiple for side in input_size(args)):
        flags = "--input_res, --input_h and --input_w"
        raise UserError(f"the input is {input_size(args)}: give {flags} multiples of {multiple}")


def describe(args: Args, checkpoint: Record | None, skeleton: Record) -> Record:
    """`skeleton`, with the model's arguments and what the input's sides must be a multiple of."""
    stated = checkpoint["spec"]["model"] if checkpoint else {}
    arch = args.model if "model" in args.typed else stated.get("arch", args.model)
    trained = stated if "joints" in stated else None  # a bare trunk tells only its kind
    if trained and arch != trained["arch"] and not args.model_file:
        raise UserError(f"--model {arch} does not fit the checkpoint's {trained['arch']}; leave it out")
    options = dict(common.choose_model(args, stated | {"arch": arch}, trained))

    is_built_in = arch in MODELS and not args.model_file
    limits = {"head_conv": 4096} | (NARROWING if is_built_in and arch.startswith("res") else {})
    for name, value in args.network.items():
        if "network" not in args.typed:
            if name not in limits and not trained:  # a recipe's sizes are written for a ResNet
                del options[name]
        elif is_built_in and not (isinstance(value, int) and 1 <= value <= limits.get(name, 0)):
            raise UserError(f"--network: {arch} takes no {name} of {value}; it takes from 1 up to {limits}")

    if args.head_conv >= 0:
        options["head_conv"] = args.head_conv
    options |= {"joints": len(skeleton["names"]), "classes": len(skeleton["categories"])}

    multiple = side_multiple(arch, args.model_file)
    check_input_size(args, multiple)
    return skeleton | {"model": options, "multiple": multiple}


def describe_trained(args: Args, checkpoint: Record, labelled: Record | None = None) -> Record:
    """The spec of weights that are tested or predict, in the terms of the `labelled` data if there is any."""
    if "names" not in checkpoint["spec"]:
        raise UserError(f"{checkpoint['source']} holds no trained heads; train from it first")
    if "object_size" in args.typed and args.object_size != checkpoint.get("settings", {}).get("object_size"):
        raise UserError("--object_size sets the scale of a new run, and trained weights keep theirs; leave it out")

    spec = checkpoint["spec"]
    if labelled and any(spec[key] != labelled[key] for key in ("names", "categories")):
        from readers import keypoints

        spec = keypoints.in_terms_of(labelled, spec, checkpoint["ours"])
    if args.flip_test and spec["mirror"] == sorted(spec["mirror"]):
        log("warning: --flip_test swaps no joints, which is right only if none of them has a side")
    return describe(args, checkpoint, spec)


def prepare_model(run: common.Run, spec: Record) -> tuple[nn.Module, nn.Module]:
    """The model with its weights on the device, and the same wrapped for training."""
    fresh = r"(.*\.)?(hm|wh|hps|reg|hm_hp|hp_offset)\."  # what may be reinitialised: the heads,
    if run.checkpoint and "names" not in run.checkpoint["spec"]:  # and all that a bare trunk lacks or has spare
        fresh += r"|(fc|deconv_layers|dla_up|ida_up|base\.fc|base\.level[34]\.project)\."
        fresh += rf"|layer[^1-{spec['model'].get('stages', 4)}]\."

    model = build_model(spec["model"], run.args.model_file)
    return model, run.prepare(model, spec, fresh, probe, large=run.args.input_res >= 256)


def probe(model: nn.Module, spec: Record) -> Record:
    """The answer to a fixed picture. Checkpoints store it, so that a fork's weights are not run by other code."""
    side = max(64, spec["multiple"])
    pixels = torch.from_numpy(255 * common.pattern(1, 3, side, side)).to(next(model.parameters()).device)
    maps = stacks(model(normalise(pixels)))[-1]
    return {name: maps[name][..., ::4, ::4] for name in head_channels(1, 1)}


def load_model(source: str, model_file: Any = None) -> nn.Module:
    """A checkpoint of ours or of CenterNet's, in eval mode. A model of your own needs its `model_file`."""
    return Predictor(source, "cpu", model_file).model


# ---------------------------------------------------------------- loss and metrics


def at_cells(maps: Any, cells: Tensor) -> Tensor:
    """(N, C, H, W), or a lazy map, and (N, P) cell numbers -> (N, P, C)"""
    if callable(maps):
        return maps(cells)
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


# ---- COCO's keypoint AP. A detection is a row: x, y, w, h, score, category id, then each joint's x, y, confidence.

SCORE, CATEGORY, JOINTS = 4, 5, 6  # columns of such a row
MAX_DETECTIONS = 20  # that count in an image, for each category
OKS_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREA_RANGES = np.array([[0, 1e10], [32**2, 96**2], [96**2, 1e10]])  # all, medium, large


def keypoint_similarity(rows: np.ndarray, joints: np.ndarray, boxes: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """OKS, (images, detections, objects). With no labelled joint, distance counts from three times an object's box."""
    seen = joints[:, None, ..., 2] > 0  # (images, 1, objects, J)
    unlabelled = ~seen.any(3, keepdims=True)

    squares = 0
    for axis in (0, 1):
        points = rows[:, :, None, JOINTS + axis :: 3]  # (images, detections, 1, J)
        corner = boxes[:, None, :, axis, None]
        side = boxes[:, None, :, axis + 2, None]
        truth = np.where(unlabelled, points.clip(corner - side, corner + 2 * side), joints[:, None, ..., axis])
        squares += (points - truth) ** 2

    counted = seen | unlabelled
    return (np.exp(-squares / spread[:, None]) * counted).sum(3) / counted.sum(3)


def match(rows: np.ndarray, truth: Record, sigmas: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """COCO's greedy matching, at once for I images of D detections and equally many objects, 3 ranges, 10 thresholds.

    Returns true and false positives, each (I D, 3, 10), and the number of objects that count in each range, (I, 3).
    """
    images, detections, _ = rows.shape
    objects = truth["areas"].shape[1]
    low, high = AREA_RANGES.T[..., None]
    areas = truth["areas"][:, None]
    counts = ~truth["ignored"][:, None] & (areas >= low) & (areas <= high)  # (I, 3, objects)

    spread = 2 * (2 * sigmas) ** 2 * (truth["areas"][..., None] + np.spacing(1))
    oks = keypoint_similarity(rows, truth["joints"], truth["boxes"], spread)[:, :, None, None]  # (I, D, 1, 1, objects)

    # An object's appeal to a detection is its rank by OKS, from 1; on a tie the later one wins. Any object that
    # counts comes before any that is ignored.
    ranks = oks.argsort(4, kind="stable").argsort(4) + 1
    bonus = np.where(counts, objects, 0)[:, :, None]

    # From the best score down, each detection takes the most appealing object that is free and close enough.
    best = np.zeros((images, detections, 3, 10), int)  # the appeal of what it took; 0 for nothing
    free = np.ones((images, 3, 10, objects), bool)
    for d in range(detections):
        available = free & (oks[:, d] >= OKS_THRESHOLDS[:, None])
        appeal = np.where(available, ranks[:, d] + bonus, 0)
        best[:, d] = appeal.max(3, initial=0)
        taken = available & (appeal == best[:, d, ..., None])
        free &= ~taken | truth["crowd"][:, None, None]  # a crowd can be taken again

    # A detection that took nothing is false only in the ranges that its own size falls in.
    took = best.reshape(-1, 3, 10)
    sizes = (rows[..., 2] * rows[..., 3]).reshape(-1, 1, 1)
    return took > objects, (took == 0) & (sizes >= low) & (sizes <= high), counts.sum(2)


def best_rows(rows: np.ndarray, category: int) -> np.ndarray:
    """The detections of one image and category that count, best first."""
    own = np.flatnonzero(rows[:, CATEGORY] == category)
    order = np.argsort(-rows[own, SCORE], kind="stable")
    return rows[own[order[:MAX_DETECTIONS]]]


def match_images(records: Any, detections: Iterable[np.ndarray], sigmas: np.ndarray) -> dict[int, list[tuple]]:
    """For each category, a list of (image numbers, scores, what `match` returns)."""
    fields = ("joints", "boxes", "areas", "crowd", "ignored")
    matches = collections.defaultdict(list)
    pairs = enumerate(zip(records, detections, strict=True))

    # Images with equally many detections and objects are matched together, 128 at a time to bound the memory.
    for _ in range(0, len(records), 128):
        groups = collections.defaultdict(list)
        for image, (record, rows) in itertools.islice(pairs, 128):
            for category in {*record["categories"].tolist(), *rows[:, CATEGORY].tolist()}:
                own = best_rows(rows, category)
                objects = np.flatnonzero(record["categories"] == category)
                truth = [record[name][objects] for name in fields]
                groups[category, len(own), len(objects)].append((image, own, *truth))

        for (category, count, _), group in groups.items():
            images, rows, *truth = map(np.array, zip(*group, strict=True))
            outcome = match(rows, dict(zip(fields, truth, strict=True)), sigmas)
            matches[category].append((images.repeat(count), rows[..., SCORE].flatten(), *outcome))
    return matches


def precision_and_recall(hits: np.ndarray, misses: np.ndarray, objects: int) -> tuple[float, float]:
    """The average precision and the final recall of detections that are sorted by score."""
    true = hits.cumsum()
    recall = true / objects
    precision = true / (true + misses.cumsum() + np.spacing(1))

    # Read the best precision at or beyond each of 101 recalls; it is 0 at a recall that is never reached.
    best_beyond = np.maximum.accumulate(np.append(precision, 0)[::-1])[::-1]
    places = np.searchsorted(recall, np.linspace(0, 1, 101))
    return best_beyond[places].mean(), recall.max(initial=0)


def keypoint_ap(records: Any, detections: Iterable[np.ndarray], sigmas: Sequence[float]) -> Record:
    """COCO's ten figures in percent, from each image's record and its detection rows."""
    curves: list[list[Any]] = [[], [], []]  # for each range: (categories with objects in it, 10 thresholds, AP and AR)
    for parts in match_images(records, detections, np.array(sigmas)).values():
        images, scores, hits, misses, counts = map(np.concatenate, zip(*parts, strict=True))
        order = np.lexsort((images, -scores))
        hits, misses, objects = hits[order], misses[order], counts.sum(0)
        for area in np.flatnonzero(objects):
            curve = [precision_and_recall(hits[:, area, t], misses[:, area, t], objects[area]) for t in range(10)]
            curves[area].append(curve)

    every = slice(None)
    columns: Record = {"": (0, every), "50": (0, 0), "75": (0, 5), "m": (1, every), "l": (2, every)}
    figures: Record = {"samples": len(records)}
    for k, kind in enumerate(["AP", "AR"]):
        for suffix, (area, thresholds) in columns.items():
            values = np.reshape(curves[area], (-1, 10, 2))[:, thresholds, k]
            figures[kind + suffix] = 100 * float(values.mean()) if values.size else None
    return figures


def pixel_errors(records: Any, detections: Iterable[np.ndarray]) -> np.ndarray:
    """(objects, J) distances, NaN where a joint has no label. An image's N objects share its N best detections."""
    errors = []
    for record, rows in zip(records, detections, strict=True):
        rows = rows[np.argsort(-rows[:, SCORE], kind="stable")[: len(record["boxes"])]]
        joints = record["joints"][~record["ignored"], None]  # (objects, 1, J, 3)
        distances = np.hypot(rows[:, JOINTS::3] - joints[..., 0], rows[:, JOINTS + 1 :: 3] - joints[..., 1])
        seen = joints[..., 2] > 0

        # Pair them off, nearest first. An object that is left over is off by its box's diagonal.
        found = np.hypot(*record["boxes"][~record["ignored"], 2:].T)[:, None] * seen[:, 0]
        costs = (distances * seen).sum(2) / seen.sum(2)  # (objects, detections)
        for _ in range(min(costs.shape)):
            k, d = np.unravel_index(costs.argmin(), costs.shape)
            found[k] = distances[k, d]
            costs[k] = costs[:, d] = np.inf
        errors.append(np.where(seen[:, 0], found, np.nan))
    return np.concatenate(errors)


def score(records: Any, detections: Iterable[np.ndarray], spec: Record, by_joint: bool = True) -> Record:
    """COCO's figures, and the mean error in pixels over the labelled joints."""
    errors = pixel_errors(records, detections)
    columns = {"pixel_error": errors}
    if by_joint:
        columns |= {f"pixel_error_{name}": column for name, column in zip(spec["names"], errors.T, strict=True)}
    means = {name: None if np.isnan(values).all() else float(np.nanmean(values)) for name, values in columns.items()}
    return keypoint_ap(records, detections, spec["sigmas"]) | means


def score_results(args: Args) -> Record:
    """The figures of --results, a file of detections in COCO's form."""
    from compat import coco_results

    *_, labels = find_labels(args).values()
    records, skeleton = read_coco(*labels)
    spec = skeleton | {"sigmas": choose_sigmas(args, skeleton["names"])}
    return score(records, coco_results.read_rows(args.results, records, skeleton), spec) | {"weights": args.results}


class Detections:
    """Each image's rows, kept in a scratch file: those of a large set with many joints would fill the memory."""

    def __init__(self, run: common.Run, count: int, file: IO[bytes]) -> None:
        self.run = run
        self.count = count
        self.file = file
        self.places: dict[int, int] = {}

    def add(self, index: int, rows: np.ndarray) -> None:
        self.places[index] = self.file.seek(0, 2)  # its end
        np.save(self.file, rows)

    def __iter__(self) -> Iterator[np.ndarray]:
        """The rows of all ranks, in the images' order. Every rank must iterate equally far."""
        for start in range(0, self.count, 32):
            mine = {}
            for index in range(start, start + 32):
                if index in self.places:
                    self.file.seek(self.places[index])
                    mine[index] = np.load(self.file)
            yield from self.run.gather(mine)


def write_results(run: common.Run, records: Any, detections: Detections, name: str) -> None:
    """In COCO's form, a row a line."""
    pairs = zip(records, detections, strict=True)
    lines = (json.dumps({"image_id": record["id"]} | as_result(row)) for record, rows in pairs for row in rows)
    if run.rank > 0:
        collections.deque(detections, 0)  # this hands our rows to rank 0
        return

    with common.replacing(run.dir / name) as file:
        file.write(b"[" + next(lines, "").encode())
        file.writelines(b",\n" + line.encode() for line in lines)
        file.write(b"]\n")


def write_preview(run: common.Run, records: Any, detections: Detections, spec: Record) -> None:
    tiles = []
    for record, rows in zip(records, itertools.islice(detections, 4), strict=False):
        image = read_picture(record)
        tiles.append((draw(image, record["joints"], spec), "truth"))
        tiles.append((draw(image, rows[rows[:, SCORE] >= run.args.vis_thresh, JOINTS:], spec), "predicted"))
    run.preview(tiles, width=384)


def sample_losses(maps: Record, batch: Record, args: Args) -> Iterator[tuple[int, float]]:
    """Each sample's own loss, so that their mean does not depend on the batch size."""
    for i, index in enumerate(batch["index"]):
        own_maps = {name: value[i : i + 1] for name, value in maps.items()}
        targets = {name: value[i : i + 1] for name, value in batch.items() if torch.is_tensor(value)}
        yield index, compute_loss(own_maps, targets, args)[0].item()


@torch.no_grad()
def evaluate(run: common.Run, model: nn.Module, dataset: Poses, spec: Record, name: str = "val") -> Record:
    """The figures of the set `name`. Also writes preview.png, and in a test or at a run's end the detections."""
    is_last = run.args.test or run.step == run.total_steps
    losses: dict[int, float] = {}
    run.dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=run.dir) as scratch:
        detections = Detections(run, len(dataset), scratch)
        for batch in run.eval_batches(dataset):
            found, maps = infer(run, model, batch["image"], batch["matrix"].cpu().numpy(), spec)
            for index, rows in zip(batch["index"], found, strict=True):
                detections.add(index, rows)
            if run.args.metric == "loss":
                losses.update(sample_losses(maps, dataset.trimmed(batch), run.args))

        write_preview(run, dataset.records, detections, spec)
        if is_last:
            write_results(run, dataset.records, detections, f"results_{name}.json".replace("_val", ""))
        figures = score(dataset.records, detections, spec, by_joint=is_last)

    if run.args.metric == "loss":
        figures["loss"] = float(np.mean(run.gather(losses)))
    return figures


# ---------------------------------------------------------------- prediction


def best_peaks(heat: Tensor, k: int, groups: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The k highest 3x3 maxima in each of `groups` groups of channels: score, channel, cell number and (x, y)."""
    n, _, h, w = heat.shape
    is_peak = F.max_pool2d(heat, 3, 1, 1) == heat
    peaks = (heat * is_peak).reshape(n, groups, -1)
    scores, places = peaks.topk(min(k, peaks.shape[2]))
    cells = places % (h * w)
    return scores, places // (h * w), cells.flatten(1), torch.stack([cells % w, cells // w], -1).float()


def joint_peaks(maps: dict[str, Tensor], joints: Tensor, k: int, refine: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The k best peaks of each kind: heat (N, J, k), places (N, J, k, 2), squared ways to `joints` (N, J, K, k)."""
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

    peaks = xy + offsets
    across = joints[..., 0, None] - peaks[:, :, None, :, 0]
    down = joints[..., 1, None] - peaks[:, :, None, :, 1]
    return strengths, peaks, across**2 + down**2


def snap_in_box(maps: dict[str, Tensor], joints: Tensor, centres: Tensor, sides: Tensor, k: int, margin: float) -> Any:
    """CenterNet's rule: the nearest peak, if that is strong, near and in the box."""
    strengths, peaks, squares = joint_peaks(maps, joints, k, refine=False)
    distance, chosen = squares.sqrt().masked_fill(strengths[:, :, None] <= 0.1, math.inf).min(3)
    places = peaks.gather(2, chosen[..., None].expand_as(joints))

    in_box = ((places - centres[:, None]).abs() <= sides[:, None] / 2 + margin / STRIDE).all(3)
    snaps = in_box & (distance <= 0.3 * sides.amax(2)[:, None])
    return moved(maps, joints, places, strengths.gather(2, chosen), snaps)


def claim_peaks(maps: dict[str, Tensor], joints: Tensor, scores: Tensor, sides: Tensor, k: int) -> Any:
    """The peak that is best by heat and nearness, with no box: a short run learns peaks long before boxes and ways.

    Also gives new scores, which take in the joints' heat, and are low for an object that repeats a better one.
    """
    strengths, peaks, squares = joint_peaks(maps, joints, k, refine=True)
    reach = 1 + (0.3 * sides.amax(2)).square()[:, None]  # (N, 1, K)
    fits, chosen = (strengths[:, :, None].square() / (1 + squares / reach[..., None])).max(3)
    found = (fits > 0.04**2).float()  # as good as a heat of 0.04 on the very spot

    # Objects that choose mostly the same peaks are one. Between others, a peak stays with the stronger claim.
    shared = (chosen[..., None] == chosen[:, :, None]) * found[..., None] * found[:, :, None]  # (N, J, K, rivals)
    overlap = shared.sum(1, keepdim=True) / found.sum(1, keepdim=True).clamp(min=1)[..., None]
    claims = found * fits / reach * scores.square()
    snaps = claims > (shared * (overlap < 0.7) * claims[:, :, None]).amax(3)

    places = peaks.gather(2, chosen[..., None].expand_as(joints))
    joints = moved(maps, joints, places, strengths.gather(2, chosen), snaps)
    repeats = (overlap * (scores[:, :, None] > scores[..., None])).amax(3)
    return joints, (scores * joints[..., 2].mean(1, keepdim=True)).sqrt() * (1 - 0.9 * repeats.square())


def moved(maps: dict[str, Tensor], joints: Tensor, places: Tensor, strengths: Tensor, snaps: Tensor) -> Tensor:
    """(N, J, K, 3): each joint at its peak if it `snaps`, with the heat where it ends up as its confidence."""
    h, w = maps["hm_hp"].shape[2:]
    own_cells = joints[..., 1].clamp(0, h - 1).long() * w + joints[..., 0].clamp(0, w - 1).long()
    confidence = torch.where(snaps, strengths, maps["hm_hp"].flatten(2).gather(2, own_cells))
    return torch.cat([torch.where(snaps[..., None], places, joints), confidence[..., None]], 3)


def decode(maps: dict[str, Tensor], k: int, snap_margin: float = 0) -> Tensor:
    """Maps, the two heat maps as probabilities -> (N, k, 6 + 3 J) detections in cells, with class numbers from 0."""
    scores, classes, cells, xy = best_peaks(maps["hm"], k, 1)  # xy: (N, 1, K, 2)
    centres = xy[:, 0] + at_cells(maps["reg"], cells)  # (N, K, 2)
    sides = at_cells(maps["wh"], cells)

    # Each regressed joint snaps to a peak of its kind, by one of two rules.
    joints = xy + at_cells(maps["hps"], cells).unflatten(2, (-1, 2)).transpose(1, 2)  # (N, J, K, 2)
    if snap_margin < 0:
        joints, scores = claim_peaks(maps, joints, scores, sides, k)
    else:
        joints = snap_in_box(maps, joints, centres, sides, k, snap_margin)

    rows = torch.cat([centres - sides / 2, sides, scores.mT, classes.mT.float(), joints.transpose(1, 2).flatten(2)], 2)
    if snap_margin < 0:  # best first again
        rows = rows.gather(1, scores.topk(scores.shape[2]).indices.mT.expand_as(rows))
    return rows


def average_mirrored(maps: dict[str, Tensor], mirrored: dict[str, Tensor], order: list[int]) -> dict[str, Tensor]:
    """The mean of an image's maps and its mirror image's. The two sub-cell offsets stay the image's own."""
    back = {name: value.flip(3) for name, value in mirrored.items()}
    back["hm_hp"] = back["hm_hp"][:, order]

    # Offsets start at a cell's first pixel, and that is its last one in the mirror.
    x, y = back["hps"].unflatten(1, (-1, 2))[:, order].unbind(2)
    back["hps"] = torch.stack([1 - 1 / STRIDE - x, y], 2).flatten(1, 2)
    return maps | {name: (maps[name] + back[name]) / 2 for name in ("hm", "hm_hp", "wh", "hps")}


def to_picture(rows: np.ndarray, matrix: np.ndarray, categories: list[int]) -> np.ndarray:
    """Decoded rows in the picture's pixels and with the file's category ids, for a `matrix` that does not turn."""
    rows = rows[rows[:, SCORE] > 0].astype(float)
    scales = matrix.diagonal()
    for axis in (0, 1):
        columns = [axis, *range(JOINTS + axis, rows.shape[1], 3)]  # the box's corner, and the joints
        rows[:, columns] = ((STRIDE * rows[:, columns] - matrix[axis, 2]) / scales[axis]).round(2)
    rows[:, 2:4] = (rows[:, 2:4] * STRIDE / scales).round(2)
    rows[:, JOINTS + 2 :: 3] = rows[:, JOINTS + 2 :: 3].round(3)
    rows[:, CATEGORY] = np.array(categories)[rows[:, CATEGORY].astype(int)]
    return rows


def detect(model: nn.Module, images: Tensor, matrices: Any, spec: Record, args: Args, lazy: bool = False) -> Any:
    """Each input's detection rows, and the raw maps."""

    def maps_of(view: Tensor) -> Record:
        maps = model(view, lazy=True) if lazy else stacks(model(view))[-1]
        return {name: value if callable(value) else value.float() for name, value in maps.items()}

    def as_probabilities(maps: Record) -> Record:
        return maps | {"hm": maps["hm"].sigmoid(), "hm_hp": maps["hm_hp"].sigmoid()}

    raw = maps_of(images)
    maps = as_probabilities(raw)
    if args.flip_test:
        maps = average_mirrored(maps, as_probabilities(maps_of(images.flip(3))), spec["mirror"])

    decoded = decode(maps, args.K, args.snap_margin).cpu().numpy()
    return [to_picture(rows, matrix, spec["categories"]) for rows, matrix in zip(decoded, matrices, strict=True)], raw


@torch.no_grad()
def infer(run: common.Run, model: nn.Module, pixels: Tensor, matrices: Any, spec: Record) -> tuple[list, Record]:
    """`detect` for uint8 BGR (N, H, W, 3), on the run's device and in its precision."""
    images = to_input(run, pixels)
    with run.autocast():
        return detect(model, images, matrices, spec, run.args)


def as_result(row: np.ndarray) -> Record:
    return {
        "category_id": int(row[CATEGORY]),
        "bbox": row[:4].tolist(),
        "score": float(row[SCORE]),
        "keypoints": row[JOINTS:].tolist(),
    }


def draw(image: np.ndarray, people: np.ndarray, spec: Record) -> np.ndarray:
    """Skeletons on a copy of the image, enlarged if it is tiny. Each joint has its own colour."""
    scale = max(1, 384 // max(image.shape))
    image = cv2.resize(image, None, fx=scale, fy=scale)
    thickness = 1 + max(image.shape) // 600
    count = len(spec["names"])
    shades = np.linspace([30], [225], count).astype(np.uint8)
    colours = cv2.applyColorMap(shades, cv2.COLORMAP_TURBO)[:, 0].tolist()

    for joints in people.reshape(-1, count, 3):
        points = ((joints[:, :2] + 0.5) * scale).clip(-1e5, 1e5).astype(int).tolist()
        shown = joints[:, 2] >= 0.05  # neither unlabelled, nor a guess with no sign of it in the heat map
        for a, b in spec["edges"]:
            if shown[a] and shown[b]:
                cv2.line(image, points[a], points[b], (0, 255, 0), thickness, cv2.LINE_AA)
        for joint in np.flatnonzero(shown):
            cv2.circle(image, points[joint], thickness + 2, colours[joint], -1, cv2.LINE_AA)
    return image


def settings_of(checkpoint: Record, model_file: Any, changes: Record, args: Args) -> Args:
    """The flags that --predict would have with this checkpoint, laid over the paper's in `args`."""
    known = common.settings_of(args, "data", "model", "training", "testing")
    if unknown := changes.keys() - vars(args).keys():
        raise TypeError(f"Predictor has no setting {min(unknown)}")

    stored = checkpoint.get("settings", {}) | checkpoint.get("testing", {})
    vars(args).update({name: stored[name] for name in known if name in stored} | changes, model_file=model_file)
    return args


class Predictor:
    """Predictor("best.pth")("photo.jpg") -> [{"category_id", "bbox", "score", "keypoints"}, ...], best first.

    `settings` overrule the checkpoint's, under the flags' names: vis_thresh=0.5, flip_test=True, keep_res=True ...
    """

    def __init__(
        self, source: Any, device: Any = "auto", model_file: Any = None, args: Args | None = None, **settings: Any
    ) -> None:
        self.args = args or parse_args(["--recipe", "coco"])
        self.args.model_file = model_file or self.args.model_file
        checkpoint = read_checkpoint(source, self.args)
        if not args:
            settings_of(checkpoint, model_file, settings, self.args)

        self.spec = describe_trained(self.args, checkpoint)
        self.device = common.choose_device(device)
        self.precision: Callable[[], Any] = functools.partial(common.full_float32, self.device)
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
        inputs = []
        for image in map(common.as_picture, pictures):
            matrix, size = test_window(self.args, image, self.spec["zoom"], self.spec["multiple"])
            inputs.append((cv2.warpAffine(image, matrix, size[::-1]), matrix))

        answers = []
        lazy = isinstance(self.model, CenterNet) and not self.args.flip_test  # that averages whole maps
        for _, group in itertools.groupby(inputs, lambda pair: pair[0].shape):
            pixels, matrices = zip(*group, strict=True)
            images = normalise(common.to_images(torch.from_numpy(np.stack(pixels)), self.device))
            with self.precision():
                found, _ = detect(self.model, images, matrices, self.spec, self.args, lazy)
            for rows in found:
                answers.append([as_result(row) for row in rows if row[SCORE] >= self.args.vis_thresh])
        return answers

    def draw(self, image: np.ndarray, found: list[Record]) -> np.ndarray:
        return draw(image, np.array([detection["keypoints"] for detection in found]), self.spec)


def predict(run: common.Run) -> None:
    from prediction import poses  # over folders and videos, with the results stored as they come

    poses.predict(run, Predictor(run.checkpoint, run.device, args=run.args), test_window)


# ---------------------------------------------------------------- flags


def input_side(text: str) -> int | None:
    if text == "-1":  # CenterNet's way to leave it unset
        return None
    return common.number(int, 1, common.MAX_SIDE)(text)


def make_parser() -> common.Parser:
    parser = common.Parser("pose", __doc__, RECIPES, MODELS)

    add = parser.group("data")
    add("--train_json", "the training annotations; otherwise found in --data")
    add("--val_json", "the validation annotations")
    add("--group_by", "a regular expression: images whose path gives the same match stay on one side of the hold-out")
    add("--exif", "how photos with an EXIF turn were labelled, if unclear", None, ["upright", "stored"], older="stored")

    add = parser.group("model")
    add("--head_conv", "width of the heads; -1 is 64 for a ResNet, else 256", -1, common.number(int, -1, 4096))
    add("--network", "json: a ResNet's stages, width and up_width, or a model file's keywords", {}, common.json_object)
    add("--input_res", "side of the input, a multiple of 32", 512, input_side)
    add("--input_h", "its height, if that differs", None, input_side)
    add("--input_w", "its width, if that differs", None, input_side)
    add("--keep_res", "evaluate images at their own size", False)
    add(
        "--snap_margin",
        "input pixels by which a peak may lie outside its box; -1: no box",
        0.0,
        common.number(float, -1),
    )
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
    add("--K", "detections an image", 100, common.number(int, 1, MAX_OBJECTS))
    add("--flip_test", "average with the mirror image", False)
    add("--vis_thresh", "lowest score that is drawn, and kept by --predict", 0.3, common.SHARE)
    add("--results", "with --test: score this COCO results file; needs no images or model")
    parser.add_video_flags()

    add = parser.group("others' weights")
    add("--pretrained", "start the trunk from timm's ImageNet weights", False)
    if common.has_folder("compat"):
        from compat import centernet

        centernet.add_pose_flags(parser)

    parser.show("train_json", "val_json", "input_res", "sigmas", "pretrained", "vis_thresh")
    return parser


def parse_args(argv: Sequence[str] | None = None) -> Args:
    parser = make_parser()
    if common.has_folder("compat"):
        from compat import centernet

        typed = centernet.typed(parser, argv)
    else:
        typed = parser.typed(argv)
    typed = {name: value for name, value in typed.items() if value not in (None, "")}  # CenterNet's "not given"
    if typed.get("object_size"):  # crops at one scale need a test at that scale
        typed.setdefault("keep_res", True)

    args = parser.resolve(typed, "coco")
    check_input_size(args, 32)
    if args.pretrained and not any((args.checkpoint, args.resume, args.test, args.predict)):
        from compat import centernet

        args.checkpoint = centernet.imagenet_weights(args, MODELS)
    if args.results:
        if not args.test:
            raise UserError("--results scores an existing file; add --test")
        args.name = args.name or f"pose_{Path(args.results).stem}"  # a run's test.json is about its own weights
    if getattr(args, "save_all", False):
        args.keep_every = args.keep_every or args.eval_every
    return args


# ---------------------------------------------------------------- main


@common.command()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with common.Run(args, lambda source: read_checkpoint(source, args), needs_weights=not args.results) as run:
        if args.results:
            return run.write_test({"val": score_results(args)})
        if args.predict:
            return predict(run)

        train_set, sets, spec = load_data(args, run.checkpoint, run.spec if run.continues else None)
        model, net = prepare_model(run, spec)
        if args.test:
            return run.write_test({name: evaluate(run, model, sets[name], spec, name) for name in sets})

        if "individuals" in spec:  # DeepLabCut's labels have no boxes, by which AP measures
            run.adopt({"metric": "pixel_error"})
        optimizer = run.optimizer(common.Muon if args.optimizer == "muon" else torch.optim.Adam, model.parameters())

        for batches in run.rounds(train_set, optimizer, score_start=True):  # from one validation to the next
            for batch in map(train_set.trimmed, batches):
                images = to_input(run, batch["image"], batch["colours"])
                cells = batch["ind"], batch["hp_ind"].flatten(1)  # all that the loss reads of the regression maps
                with run.autocast():
                    maps = net(images, only_at=cells) if getattr(model, "takes_only_at", False) else net(images)
                loss, terms = compute_loss(maps, batch, args)
                run.update(loss, **terms)

            results = {}
            for name, ending in itertools.product(sets, run.models):
                results[name + ending] = evaluate(run, run.models[ending], sets[name], spec, name + ending)
            run.report(results, args.metric, lower=args.metric != "AP")


if __name__ == "__main__":
    main()
