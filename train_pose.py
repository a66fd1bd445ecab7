"""Keypoints of any skeleton with CenterNet (multi_pose), on COCO-style json and CenterNet's checkpoints.

python train_pose.py                                        # demo on generated stick figures
python train_pose.py -n small --data my_set --checkpoint hf:timm/resnet18.a1_in1k
torchrun --nproc_per_node 8 train_pose.py --data coco --arch dla_34 --pretrained
python train_pose.py --test --results results.json --val_json person_keypoints_val2017.json
python train_pose.py --checkpoint best.pth --predict video.mp4
"""

import collections
import functools
import gc
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recomputed

if TYPE_CHECKING or not __package__:
    import common
    from common import Args, Record, UserError, log
else:  # installed from the wheel
    from . import common
    from .common import Args, Record, UserError, log

# ---------------------------------------------------------------- recipes

QUICK = dict(model="res_18", batch_size=8, schedule="onecycle_linear", clip=35.0, amp="auto", test_batch_size=8)
TINY = dict(network=dict(stages=3, width=16, up_width=32, head_conv=32), input_res=96, sigmas=[0.1])
CROPS = dict(network=dict(stages=3, up_width=64), input_res=128, object_size=56, keep_res=True, rotate=45.0)
COCO = dict(epochs=140, lr=1.25e-4, schedule="step", lr_step=[90, 120], eval_every=5, seed=317, test_batch_size=8)
RECIPES: dict[str, Record] = {
    "demo": dict(QUICK | TINY, total_iter=3000, eval_steps=750, lr=5e-3),
    "small": dict(QUICK | CROPS, total_iter=1200, eval_steps=300, lr=2e-3),
    "coco": dict(COCO, model="dla_34"),
}

# ---------------------------------------------------------------- data

STRIDE = 4  # input pixels to an output cell
MEAN, STD = (0.40789654, 0.44719302, 0.47026115), (0.28863828, 0.27408164, 0.27809835)  # B, G, R
LIGHTING = np.array([[-0.58753, -0.69563, 0.4134], [-0.58327, 0.00995, -0.81221], [-0.56089, 0.71833, 0.41159]])
LIGHTING *= [0.21418, 0.01818, 0.00342]  # principal colours, each times its weight
COCO_PARTS = dict(eye=0.25, ear=0.35, shoulder=0.79, elbow=0.72, wrist=0.62, hip=1.07, knee=0.87, ankle=0.89)
COCO_NAMES = ["nose"] + [f"{side}_{part}" for part in COCO_PARTS for side in ("left", "right")]
COCO_SIGMAS = [0.26 / 10] + [sigma / 10 for sigma in COCO_PARTS.values() for _ in "lr"]
COCO_EDGES = [[0, 1], [0, 2], [1, 3], [2, 4], [5, 6], [5, 11], [6, 12], [11, 12]]
COCO_EDGES += [[joint, joint + 2] for joint in (5, 6, 7, 8, 11, 12, 13, 14)]


def read_json(path: str | Path, lazy: bool = False) -> Any:
    """With `lazy`, each list of keypoints stays text: four fifths of a results file are never looked at."""
    text = common.read_text(path)
    text = re.sub(r'"keypoints"\s*:\s*(\[[^]]*\])', lambda found: f'"keypoints":"{found[1]}"', text) if lazy else text
    gc.disable()  # millions of new lists would set the collector off again and again
    try:
        return json.loads(text, strict=False)
    except ValueError as error:
        raise UserError(f"{path}: not json ({error}); export it again") from None
    finally:
        gc.enable()


def read_skeleton(coco: Record, source: str) -> Record:
    """Joint names, edges and the ids of the categories that have these joints."""
    counts = {len(a["keypoints"]) / 3 for a in coco["annotations"] if a.get("keypoints")}
    if not counts:
        what = "boxes but no keypoints" if coco["annotations"] else "no annotations"
        raise UserError(f"{source} has {what}; export it as COCO keypoints")
    used = {a["category_id"] for a in coco["annotations"] if a.get("keypoints")}
    categories = [c for c in coco.get("categories", []) if c["id"] in used] or [{}]
    named = {tuple(c["keypoints"]) for c in categories if c.get("keypoints")}
    if len(counts | set(map(len, named))) > 1 or len(named) > 1 or min(counts) % 1:
        raise UserError(f"{source} mixes skeletons, or its names and x, y, v triples disagree; keep to one skeleton")
    count = int(min(counts))
    names = [str(name) for name in (min(named) if named else range(count))]
    edges = np.array(categories[0].get("skeleton") or [], int).reshape(-1, 2)
    edges -= edges.all()  # COCO counts from 1, but a few tools from 0
    used |= {c["id"] for c in coco.get("categories", []) if tuple(c.get("keypoints") or ()) in named}
    return {"names": names, "edges": edges[(edges < count).all(1)].tolist(), "categories": sorted(used)}


def mirror_order(names: list[str]) -> list[int]:
    """For each joint, its twin on the other side: left_eye, Right Hip, l_ear, forelegL1."""
    sides = r"(?i:left|right)|(?<![A-Za-z])[lr](?![a-z])|(?<![A-Z])[LR](?![a-z])"
    other = {"left": "right", "right": "left", "l": "r", "r": "l"}
    twins = [re.sub(sides, lambda side: other[side[0].lower()], name).lower() for name in names]
    known = [name.lower() for name in names]
    return [known.index(twin) if twin in known and twin != known[j] else j for j, twin in enumerate(twins)]


def read_objects(annotations: list[Record], count: int) -> Record:
    """One image's annotations as arrays, with what the file leaves out derived from the joints."""
    joints = np.array([a.get("keypoints") or [0] * 3 * count for a in annotations], float).reshape(-1, count, 3)
    joints[~np.isfinite(joints).all(2)] = 0
    boxes = np.array([a.get("bbox") or [0] * 4 for a in annotations], float).reshape(-1, 4)
    boxes[~np.isfinite(boxes).all(1)] = 0
    seen = joints[..., 2] > 0
    for i in np.flatnonzero(~boxes[:, 2:].any(1) & seen.any(1)):
        points = joints[i, seen[i], :2]
        boxes[i] = [*points.min(0), *np.ptp(points, axis=0).clip(1)]
    fields = [[a.get("iscrowd"), a.get("num_keypoints", 1), a.get("area"), a["category_id"]] for a in annotations]
    crowds, counts, areas, categories = np.array(fields, float).reshape(-1, 4).T  # what is missing becomes NaN
    crowd, labelled, categories = crowds > 0, (counts != 0) & seen.any(1), categories.astype(int)
    areas = np.where(areas > 0, areas, boxes[:, 2] * boxes[:, 3])
    return dict(joints=joints, boxes=boxes, areas=areas, crowd=crowd, ignored=crowd | ~labelled, categories=categories)


def read_coco(path: str | Path) -> tuple[list[Record], Record]:
    """A keypoint json -> one record an image, and the skeleton."""
    coco = read_json(path)
    try:
        for part, key in (("annotations", "category_id"), ("categories", "id")):
            for item in coco.get(part, []):
                item[key] = int(item[key])  # some tools write numbers as text
        skeleton = read_skeleton(coco, str(path))
        by_image: dict[Any, list[Record]] = {image["id"]: [] for image in coco["images"]}
        for annotation in coco["annotations"]:
            if annotation["image_id"] not in by_image:
                raise UserError(f"{path}: image {annotation['image_id']} is annotated but not listed; add it")
            if annotation["category_id"] in skeleton["categories"]:
                by_image[annotation["image_id"]].append(annotation)
        return [
            {"id": image["id"], "file": image.get("file_name", "").replace("\\", "/")}
            | {"size": tuple(int(image.get(side) or 0) for side in ("height", "width"))}
            | read_objects(by_image[image["id"]], len(skeleton["names"]))
            for image in sorted(coco["images"], key=lambda image: image["id"])
        ], skeleton
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path}: not COCO keypoint annotations ({error!r}); see docs/pose.md for the form") from None


def read_picture(record: Record) -> np.ndarray:
    if "pixels" in record:
        return record["pixels"]
    for flags in (cv2.IMREAD_COLOR, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION):  # some tools label it unturned
        image = common.read_image(record["file"], flags)
        if not all(record["size"]) or image.shape[:2] == record["size"]:
            return image
    raise UserError(f"{record['file']} is {image.shape[:2]}, but its json says {record['size']}; mend one of them")


def locate_images(records: list[Record], path: Path) -> None:
    """Make each file name a path, and check now that all images are there and of the size that was labelled."""
    split, tops = path.stem.split("_")[-1], (path.parent, path.absolute().parent.parent)
    folders = [top / name for top in tops for name in (split, f"images/{split}", "images", "image", "")]
    folder = max(folders, key=lambda folder: sum((folder / record["file"]).is_file() for record in records[:20]))
    if absent := [record["file"] for record in records if not (folder / record["file"]).is_file()]:
        raise UserError(f"{path}: {len(absent)} images are missing, such as {folder / absent[0]}; put them there")
    for record in records:
        record["file"] = str(folder / record["file"])
        with open(record["file"], "rb") as file:
            if common.stated_size(file) != record["size"]:
                record["size"] = read_picture(record).shape[:2]


def find_json(args: Args) -> tuple[Path | None, Path | None]:
    """The training and the validation file."""
    train, val, root = args.train_json, args.val_json, Path(args.data or "data/coco")
    if args.data or not (train or val):
        files = [root] if root.is_file() else sorted([*root.glob("[!.]*.json"), *root.glob("[!._]*/[!.]*.json")])
        files = [file for file in files if "keypoint" in file.name] or files
        if not files:
            raise UserError(f"{root}: no such folder, or no json in it; give --data, or --train_json and --val_json")
        named = {w: [f for f in files if w in str(f.relative_to(root)).lower()] for w in ("train", "val", "test")}
        if len(files) > 1 and not (train or len(named["train"]) == 1 or args.test):
            raise UserError(f"{root} holds several json files; choose with --train_json and --val_json")
        train, val = train or (named["train"] or files)[0], val or next(iter(named["val"] + named["test"]), None)
    return train and Path(train), val and Path(val)


def generate_figures(numbers: range, size: int = 96) -> tuple[list[Record], Record]:
    """The demo's data: up to three stick figures an image, among clutter."""
    names, records = ["head", "neck", "hip", "left_hand", "right_hand", "left_foot", "right_foot"], []
    edges = [[1, 0], [1, 2], [1, 3], [1, 4], [2, 5], [2, 6]]
    for number in numbers:
        rng, annotations = np.random.default_rng(number), []
        image = cv2.resize(rng.integers(0, 120, (5, 5, 3), np.uint8), (size, size))
        for ends in rng.integers(0, size, (3, 2, 2)).tolist():
            cv2.line(image, *ends, rng.integers(0, 160, 3).tolist(), 1, cv2.LINE_AA)
        for place in rng.permutation([0.2, 0.5, 0.8])[: rng.integers(1, 4)]:
            points = np.full(7, complex(*size * rng.uniform((place - 0.04, 0.15), (place + 0.04, 0.65))))
            length, colour = rng.uniform(9, 14), rng.integers(130, 256, 3).tolist()
            for (a, b), angle in zip(edges, (-1.57, 1.57, 0.3, 2.84, 1.1, 2.04), strict=True):
                points[b] = points[a] + length * (1 if b else 0.6) * np.exp(1j * (angle + rng.uniform(-0.45, 0.45)))
            xy = np.column_stack([points.real, points.imag]).round().astype(int)
            cv2.polylines(image, list(xy[edges].astype(np.int32)), False, colour, 1, cv2.LINE_AA)
            cv2.circle(image, xy[0].tolist(), 3, colour, -1, cv2.LINE_AA)
            box = [*xy.min(0) - 3, *np.ptp(xy, axis=0) + 6]
            annotations.append({"keypoints": np.c_[xy, [2] * 7].flatten().tolist(), "bbox": box, "category_id": 1})
        records.append({"id": number, "pixels": image} | read_objects(annotations, 7))
    return records, {"names": names, "edges": edges, "categories": [1]}


def affine(centre: Any, scale: float, size: Sequence[int], angle: float = 0) -> np.ndarray:
    """The 2x3 map that takes `centre` to the middle of an input of `size` (height, width)."""
    turn = scale * np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    return np.column_stack([turn, np.array(size[::-1]) / 2 - turn @ centre])


def input_size(args: Args) -> tuple[int, int]:
    return args.input_h or args.input_res, args.input_w or args.input_res


def test_window(args: Args, image: np.ndarray, zoom: float | None) -> tuple[np.ndarray, Sequence[int]]:
    """The map and the input size for a whole image: fitted into the input, or with --keep_res only padded."""
    height, width = image.shape[:2]
    if not args.keep_res:
        size = input_size(args)
        return affine((width / 2, height / 2), min(size[0] / height, size[1] / width), size), size
    scale = min(zoom, 2048 / max(height, width)) if zoom else 1
    padded = [(int(side * scale) | 31) + 1 for side in (height, width)]
    return affine((width // 2, height // 2), scale, padded), padded


def train_window(args: Args, record: Record, image: np.ndarray, zoom: float | None) -> tuple[np.ndarray, bool]:
    """A random map, and whether it mirrors. With `zoom`, crops keep the objects' size and mostly hold an object."""
    size, sides = input_size(args), np.array(image.shape[1::-1])
    scale = (zoom or (size[::-1] / sides).min()) / np.random.choice(np.arange(6, 14) / 10)
    border = np.array([0 if zoom else next(b for b in (128, 64, 32, 16, 8, 4, 2, 1, 0) if s > 2 * b) for s in sides])
    centre, boxes = np.random.randint(border, sides - border), record["boxes"][~record["ignored"]]
    if zoom and len(boxes) and np.random.rand() < 0.8:
        box = boxes[np.random.randint(len(boxes))]
        centre = box[:2] + box[2:] / 2 + np.random.uniform(-0.3, 0.3, 2) * size[::-1] / scale
    angle = np.clip(np.random.randn(), -2, 2) * math.radians(args.rotate) * (np.random.rand() < args.aug_rot)
    matrix, mirrored = affine(centre, scale, size, angle), np.random.rand() < args.flip
    if mirrored:
        matrix[0] = [0, 0, size[1]] - matrix[0]
    return matrix, mirrored


@functools.cache
def gaussian(radius: int) -> np.ndarray:
    steps = np.arange(-radius, radius + 1) ** 2
    return np.exp(-(steps + steps[:, None]) / (2 * ((2 * radius + 1) / 6) ** 2)).astype(np.float32)


def draw_peak(heat: np.ndarray, cell: np.ndarray, radius: int) -> None:
    x, y = cell.tolist()
    top, left = max(y - radius, 0), max(x - radius, 0)
    window = heat[top : y + radius + 1, left : x + radius + 1]
    peak = gaussian(radius)[top - y + radius :, left - x + radius :]
    np.maximum(window, peak[: window.shape[0], : window.shape[1]], out=window)


def make_targets(record: Record, matrix: np.ndarray, size: Sequence[int], categories: list[int], slots: int) -> Record:
    """CenterNet's targets, in output cells. Slot k is object k; the "ignore" map covers crowds and the unlabelled."""
    (h, w), (n, count, _) = (side // STRIDE for side in size), record["joints"].shape
    turn, shift, seen = matrix[:, :2] / STRIDE, matrix[:, 2] / STRIDE, record["joints"][..., 2:] > 0
    joints = record["joints"][..., :2] @ turn.T + shift
    middle = (record["boxes"][:, :2] + record["boxes"][:, 2:] / 2) @ turn.T + shift
    half = np.sqrt(record["boxes"][:, 2:] ** 2 @ turn.T**2) / 2  # of the ellipse in the box: turned corners overshoot
    low, high = middle - half, middle + half
    if turn[0, 1]:
        low = np.minimum(low, joints.min(1, where=seen, initial=np.inf))
        high = np.maximum(high, joints.max(1, where=seen, initial=-np.inf))
    low, high = low.clip(0, (w - 1, h - 1)), high.clip(0, (w - 1, h - 1))
    sides, centres = high - low, (low + high) / 2
    cells, joint_cells = centres.astype(int), np.floor(joints).astype(int)
    present = (sides > 0).all(1)
    learnt = present & ~record["ignored"] & np.isin(record["categories"], categories)
    inside = learnt[:, None] & (seen & (joints >= 0) & (joints < (w, h))).all(2)
    # CenterNet's radius. It solves its quadratics wrongly, but the loss was tuned with it.
    total, product = np.ceil(sides).sum(1), np.ceil(sides).prod(1)
    radii = ((np.sqrt(1.96 * total**2 + 3.36 * product) - 1.4 * total) / 2).astype(int).tolist()
    hm, hm_hp = (np.zeros((channels, h, w), np.float32) for channels in (len(categories), count))
    ignore = np.zeros((1, h, w), bool)
    for k in np.flatnonzero(present & ~learnt):
        ignore[0, int(low[k, 1]) : int(high[k, 1]) + 1, int(low[k, 0]) : int(high[k, 0]) + 1] = True
    for k in np.flatnonzero(learnt):
        draw_peak(hm[categories.index(record["categories"][k])], cells[k], radii[k])
        for j in np.flatnonzero(inside[k]):
            draw_peak(hm_hp[j], joint_cells[k, j], radii[k])
    targets = {"hm": hm, "hm_hp": hm_hp, "ignore": ignore}
    rows = {"ind": cells @ (1, w) * learnt, "reg_mask": learnt, "wh": sides, "reg": centres - cells}
    rows |= {"hp_ind": joint_cells @ (1, w) * inside, "hp_mask": inside}
    rows |= {"hps": joints - cells[:, None], "hp_offset": joints - joint_cells}
    for name, values in rows.items():
        targets[name] = np.zeros((slots, *values.shape[1:]), np.float32 if values.dtype == float else values.dtype)
        targets[name][:n] = values
    return targets


def draw_colours() -> np.ndarray:
    """Brightness, contrast, saturation and lighting, as weights of (pixel, its grey, mean grey) and a B, G, R tint."""
    weights = np.array([1.0, 0, 0])
    for towards in np.random.permutation(np.diag([0, 1, 1])):  # black, the grey image, the mean grey
        weights = towards + np.random.uniform(0.6, 1.4) * (weights - towards)
    return np.concatenate([weights, LIGHTING @ np.random.normal(0, 0.1, 3)]).astype(np.float32)


def to_input(run: common.Run, pixels: Tensor, colours: Tensor | None = None) -> Tensor:
    """uint8 BGR (N, H, W, 3) -> normalised (N, 3, H, W). Colours change here, on the device, so workers send bytes."""
    x = run.images(pixels).div_(255)
    mean, std = torch.tensor([MEAN, STD]).to(run.device, non_blocking=True)[..., None, None]
    if colours is not None:
        own, to_grey, to_mean, tint = colours[..., None, None].split([1, 1, 1, 3], 1)
        grey = 0.114 * x[:, :1] + 0.587 * x[:, 1:2] + 0.299 * x[:, 2:]
        x.mul_(own).add_(to_grey * grey + to_mean * grey.mean((2, 3), keepdim=True)).add_(tint)
    return x.sub_(mean).div_(std)


class Poses(torch.utils.data.Dataset):
    """Samples of image (H, W, 3) uint8, the "matrix" that led there from the picture, and the targets."""

    def __init__(self, records: list[Record], spec: Record, args: Args, train: bool) -> None:
        self.records, self.spec, self.args, self.train = common.Packed(records), spec, args, train
        self.slots = max([1] + [len(record["boxes"]) for record in records])
        self.checksum = common.Packed(record["joints"] for record in records).checksum
        self.mirror = mirror_order(spec["names"])

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Record:
        record, args, sample = self.records[index], self.args, {}
        image = read_picture(record)
        if self.train:
            size: Sequence[int] = input_size(args)
            matrix, mirrored = train_window(args, record, image, self.spec["zoom"])
            record["joints"] = record["joints"][:, self.mirror] if mirrored else record["joints"]
            sample["colours"] = draw_colours()
        else:
            matrix, size = test_window(args, image, self.spec["zoom"])
        if self.train or args.metric == "loss":
            sample |= make_targets(record, matrix, size, self.spec["categories"], self.slots)
        return sample | {"image": cv2.warpAffine(image, matrix, size[::-1]), "matrix": matrix.astype(np.float32)}


def choose_sigmas(args: Args, names: list[str]) -> list[float]:
    if args.sigmas and len(args.sigmas) not in (1, len(names)):
        raise UserError(f"--sigmas has {len(args.sigmas)} values for {len(names)} joints; give one, or one a joint")
    if not args.sigmas and names != COCO_NAMES:
        log("these are not COCO's joints, so OKS uses the sigma 0.05 for each; --sigmas sets others")
    return np.resize(args.sigmas or (COCO_SIGMAS if names == COCO_NAMES else 0.05), len(names)).tolist()


def load_data(args: Args, checkpoint: Record | None) -> tuple[Poses, Poses, Record]:
    """The training and validation sets, and the description of a model for them."""
    if args.recipe == "demo" and not (args.data or args.train_json or args.val_json):
        source = "generated stick figures"
        (train, skeleton), (val, _) = generate_figures(range(200, 2200)), generate_figures(range(200))
    else:
        train_path, val_path = find_json(args)
        if not (train_path or args.test):
            raise UserError("--val_json alone gives nothing to train on; add --train_json, or --test")
        paths = [path for path in dict.fromkeys([None if args.test and val_path else train_path, val_path]) if path]
        files, source = [read_coco(path) for path in paths], " and ".join(map(str, paths))
        (train, skeleton), (val, other) = files[0], files[-1]
        if other["names"] != skeleton["names"]:
            raise UserError(f"{source} name different joints; give both the same skeleton")
        for (records, _), path in zip(files, paths, strict=True):
            locate_images(records, path)
        if len(paths) == 1 and not (args.test or args.val_json):
            order, count = np.random.default_rng(0).permutation(len(train)), max(1, len(train) // 5)
            train, val = [train[i] for i in sorted(order[count:])], [train[i] for i in sorted(order[:count])]
            log("there is no validation file: a fixed, random fifth of the images is held out")
    train = [] if args.test else [record for record in train if len(record["boxes"])]
    spec = describe(args, checkpoint, skeleton)
    if args.object_size and train:  # the scale at which a typical object spans that many pixels
        sizes = np.concatenate([record["boxes"][~record["ignored"], 2:].max(1) for record in train])
        spec["zoom"] = min(2.0, args.object_size / float(np.median(sizes)))
    if args.flip is None:
        args.flip = 0.0 if mirror_order(spec["names"]) == list(range(len(spec["names"]))) else 0.5
    log(f"data: {source}, {len(train)} images to train on, {len(val)} to score")
    mirroring = "mirroring is on" if args.flip else "no mirroring (no left and right in the names, or --flip 0)"
    log(f"skeleton: {len(spec['names'])} joints, {len(spec['categories'])} categories; {mirroring}")
    spec["sigmas"] = choose_sigmas(args, spec["names"])
    return Poses(train, spec, args, True), Poses(val, spec, args, False), spec


# ---------------------------------------------------------------- model

NARROWING = ("stages", "width", "up_width")  # what a recipe may set of a ResNet
RESNETS = {18: [2, 2, 2, 2], 34: [3, 4, 6, 3], 50: [3, 4, 6, 3], 101: [3, 4, 23, 3], 152: [3, 8, 36, 3]}


def conv_bn(c_in: int, c_out: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(c_in, c_out, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(c_out)]


class ResidualBlock(nn.Module):
    """ResNet's basic block or bottleneck. DLA hands in the shortcut."""

    def __init__(self, c_in: int, c_out: int, stride: int, bottleneck: bool = False, project: bool = True) -> None:
        super().__init__()
        shapes = [(c_in, c_out // 4, 1), (c_out // 4, c_out // 4, 3, stride), (c_out // 4, c_out, 1)]
        shapes = shapes if bottleneck else [(c_in, c_out, 3, stride), (c_out, c_out, 3)]
        self.depth = len(shapes)
        for i, shape in enumerate(shapes, 1):
            for name, layer in zip((f"conv{i}", f"bn{i}"), conv_bn(*shape), strict=True):
                self.add_module(name, layer)
        reshapes = project and (stride > 1 or c_in != c_out)
        self.downsample = nn.Sequential(*conv_bn(c_in, c_out, 1, stride) if reshapes else ())

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        y = x
        for i in range(1, self.depth + 1):
            y = getattr(self, f"bn{i}")(getattr(self, f"conv{i}")(y.relu_() if i > 1 else y))
        return y.add_(self.downsample(x) if shortcut is None else shortcut).relu_()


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
        taps, rows, columns = (torch.arange(size, device=x.device) for size in (9, h, w))
        ys = moves[:, 0:18:2] + (taps // 3 - 1)[:, None, None] + rows[:, None]  # (N, 9, H, W)
        xs = moves[:, 1:18:2] + (taps % 3 - 1)[:, None, None] + columns
        grid = torch.stack([(2 * xs + 1) / w - 1, (2 * ys + 1) / h - 1], -1).reshape(n, 9, h * w, 2)
        sampled = F.grid_sample(x.float().contiguous(), grid, align_corners=False)  # (N, C, 9, H W)
        sampled = sampled * moves[:, 18:].sigmoid().reshape(n, 1, 9, h * w).contiguous()
        y = self.weight.reshape(1, -1, 9 * c).expand(n, -1, -1) @ sampled.view(n, 9 * c, h * w)
        return y.view(n, -1, h, w) + self.bias[:, None, None]


class Upsample(nn.ConvTranspose2d):
    def __init__(self, c_in: int, c_out: int, factor: int = 2, groups: int = 1, bilinear: bool = True) -> None:
        super().__init__(c_in, c_out, 2 * factor, factor, factor // 2, groups=groups, bias=False)
        ramp = 1 - (torch.arange(2 * factor) - factor + 0.5).abs() / factor
        if bilinear:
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
        self.depth, self.stride, self.with_input = depth, stride, with_input
        extra += c_in * with_input
        self.tree1 = Tree(1, c_in, c_out, stride) if depth > 1 else ResidualBlock(c_in, c_out, stride, project=False)
        self.tree2 = Tree(1, c_out, c_out, 1, extra + c_out) if depth > 1 else ResidualBlock(c_out, c_out, 1)
        if depth == 1:
            self.root = nn.ModuleDict(dict(zip(("conv", "bn"), conv_bn(2 * c_out + extra, c_out, 1), strict=True)))
        self.project = nn.Sequential(*conv_bn(c_in, c_out, 1) if c_in != c_out else ())
        self.project.requires_grad_(depth == 1)  # otherwise unused, but in CenterNet's checkpoints

    def forward(self, x: Tensor, extras: Sequence[Tensor] = ()) -> Tensor:
        pooled = F.max_pool2d(x, 2) if self.stride > 1 and (self.with_input or self.depth == 1) else x
        extras = [*extras, pooled] if self.with_input else extras
        if self.depth > 1:
            first = self.tree1(x)
            return self.tree2(first, [*extras, first])
        first = self.tree1(x, self.project(pooled))
        return self.root["bn"](self.root["conv"](torch.cat([self.tree2(first), first, *extras], 1))).relu_()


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
        self.last, width = last, widths[0]
        for i, (coarse, factor) in enumerate(zip(widths[1:], factors, strict=False), 1):
            self[f"proj_{i}"] = DeformUnit(coarse, width)
            self[f"up_{i}"] = Upsample(width, width, factor, groups=width)
            self[f"node_{i}"] = DeformUnit(width, width)

    def forward(self, maps: list[Tensor]) -> Any:
        results = maps[:1]
        for i, coarse in enumerate(maps[1:], 1):
            results.append(self[f"node_{i}"](self[f"up_{i}"](self[f"proj_{i}"](coarse)) + results[-1]))
        return results[-1] if self.last else results


class Levels(nn.ModuleDict):
    def forward(self, x: Tensor) -> list[Tensor]:
        return [x := layer(x) for name, layer in self.items() if name != "fc"][3:]  # strides 4 to 32


class Merges(nn.ModuleDict):
    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        merged, found = levels[3:], []
        for level, merge in zip(levels[2::-1], self.values(), strict=True):
            merged = merge([level, *merged])
            found.append(merged[-1])
        return found[::-1]  # strides 4 to 16


def dla_34() -> tuple[Record, int]:
    stem = {"base_layer": (3, 16, 7), "level0": (16, 16, 3), "level1": (16, 32, 3, 2)}
    base = Levels({name: nn.Sequential(*conv_bn(*shape), nn.ReLU(inplace=True)) for name, shape in stem.items()})
    for level, depth in enumerate((1, 2, 2, 1), 2):
        base[f"level{level}"] = Tree(depth, 8 * 2**level, 16 * 2**level, 2, with_input=level > 2)
    base["fc"] = nn.Conv2d(512, 1000, 1).requires_grad_(False)  # unused, but in CenterNet's checkpoints
    merges = Merges({f"ida_{i}": Merge([256 >> i] + [512 >> i] * (i + 1)) for i in range(3)})
    return {"base": base, "dla_up": merges, "ida_up": Merge((64, 128, 256), (2, 4), last=True)}, 64


def resnet(depth: int, deform: bool, stages: int = 4, width: int = 64, up_width: int = 256) -> tuple[Record, int]:
    layers: Record = dict(zip(("conv1", "bn1"), conv_bn(3, width, 7, 2), strict=True))
    layers |= {"relu": nn.ReLU(inplace=True), "pool": nn.MaxPool2d(3, 2, 1)}
    c_in, up = width, nn.Sequential()
    for stage, count in enumerate(RESNETS[depth][:stages]):
        c_out = width * 2**stage * (4 if depth >= 50 else 1)
        blocks = [ResidualBlock(c_in, c_out, 2 if stage else 1, depth >= 50)]
        blocks += [ResidualBlock(c_out, c_out, 1, depth >= 50) for _ in range(count - 1)]
        layers[f"layer{stage + 1}"], c_in = nn.Sequential(*blocks), c_out
    for c_out in (256, 128, 64)[4 - stages :] if deform else [up_width] * (stages - 1):
        if deform:
            up.extend([DeformConv(c_in, c_out), nn.BatchNorm2d(c_out), nn.ReLU(inplace=True)])
        up.extend([Upsample(c_out if deform else c_in, c_out, bilinear=deform), nn.BatchNorm2d(c_out), nn.ReLU(True)])
        c_in = c_out
    return layers | {"deconv_layers": up}, c_in


# A backbone gives its layers by name, which run in turn and end at stride 4, and the channels that come out.
MODELS: Record = {f"res_{depth}": functools.partial(resnet, depth, False) for depth in RESNETS}
MODELS |= {f"resdcn_{depth}": functools.partial(resnet, depth, True) for depth in RESNETS} | {"dla_34": dla_34}


def neighbourhoods(features: Tensor, cells: Tensor, kernel: int) -> Tensor:
    """(N, C, H, W) and (N, P) cell numbers -> (N P, C, kernel, kernel): the zero-padded window round each."""
    n, c, h, w = features.shape
    steps = torch.arange(kernel, device=cells.device) - kernel // 2
    ys, xs = (cells // w)[..., None, None] + steps[:, None], (cells % w)[..., None, None] + steps
    inside = (ys >= 0) & (ys < h) & (xs >= 0) & (xs < w)
    rows = (torch.arange(n, device=cells.device).view(n, 1, 1, 1) * h * w + ys * w + xs) * inside
    found = features.permute(0, 2, 3, 1).reshape(-1, c).index_select(0, rows.flatten()) * inside.view(-1, 1)
    return found.view(-1, kernel, kernel, c).permute(0, 3, 1, 2)


class CenterNet(nn.Module):
    """(N, 3, H, W) normalised BGR, sides multiples of 32 -> six maps by name, each (N, C, H/4, W/4).

    `sizes` go to the backbone: `stages`, `width` and `up_width` make a res_N shallower and narrower.
    """

    def __init__(
        self, arch: str = "dla_34", joints: int = 17, classes: int = 1, head_conv: int = -1, **sizes: int
    ) -> None:
        super().__init__()
        kind, (layers, channels) = arch.split("_")[0], MODELS[arch](**sizes)
        self.head_conv = head_conv = head_conv if head_conv >= 0 else 256 if kind == "dla" else 64
        heads = {"hm": classes, "wh": 2, "hps": 2 * joints, "reg": 2, "hm_hp": joints, "hp_offset": 2}
        # the heads are in the order of CenterNet's optimiser state
        self.trunk, self.heads = list(layers), sorted(heads) if kind == "res" else list(heads)
        for name in self.heads:
            convs: Any = [nn.Conv2d(channels, head_conv, 3, padding=1)] if head_conv else []
            convs.append(nn.Conv2d(head_conv or channels, heads[name], 1))
            nn.init.constant_(convs[-1].bias, -2.19 if "hm" in name else 0)  # a heat map starts at 0.1
            if "hm" not in name and kind != "dla":
                for conv in convs if kind == "resdcn" else convs[-1:]:
                    nn.init.normal_(conv.weight, std=0.001)
            layers[name] = nn.Sequential(convs[0], nn.ReLU(inplace=True), convs[1]) if head_conv else convs[0]
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, images: Tensor, only_at: tuple[Tensor, Tensor] | None = None) -> dict[str, Tensor]:
        """The loss reads the four regression maps at a few cells only. Given those, as (N, P) numbers of centre cells
        and of joint cells, just they are computed, each as (N, P, C), with the same gradients."""
        features = images
        for name in self.trunk:
            features = getattr(self, name)(features)
        if only_at is None:
            return {name: getattr(self, name)(features) for name in self.heads}
        maps = {name: getattr(self, name)(features) for name in ("hm", "hm_hp")}
        for cells, names in zip(only_at, (("wh", "hps", "reg"), ("hp_offset",)), strict=True):
            windows = neighbourhoods(features, cells, 3 if self.head_conv else 1)
            for name in names:
                head = getattr(self, name)
                y = head[1:](F.conv2d(windows, head[0].weight, head[0].bias)) if self.head_conv else head(windows)
                maps[name] = y.reshape(*cells.shape, -1)
        return maps


def read_architecture(checkpoint: Record) -> Record:
    """CenterNet's arguments, as far as a checkpoint tells. An ImageNet trunk is given our names and channel order."""
    state, source = checkpoint["state_dict"], checkpoint["source"]
    if "spec" in checkpoint:
        return checkpoint["spec"]["model"]
    for pattern, name in {r"kps\.": "Hourglass", r"landmarks\.|base\.features\.": "CenterFace's MobileNetV2"}.items():
        if any(re.match(pattern, key) for key in state):
            raise UserError(f"{source} is {name}, which is not supported; use res_N, resdcn_N or dla_34")
    if "base_layer.0.weight" in state:
        state = checkpoint["state_dict"] = {f"base.{name}": value for name, value in state.items()}
    depths = [sum(bool(re.fullmatch(rf"layer{s}\.\d+\.conv1\.weight", name)) for name in state) for s in "1234"]
    fits = [d for d, counts in RESNETS.items() if counts == depths and (d >= 50) == ("layer1.0.conv3.weight" in state)]
    stem = "conv1.weight" if fits else "base.base_layer.0.weight"
    if stem not in state:
        raise UserError(f"{source} holds neither a ResNet nor a DLA-34; check --checkpoint")
    arch = f"{'resdcn' if 'deconv_layers.0.bias' in state else 'res'}_{fits[0]}" if fits else "dla_34"
    heads = {name.split(".")[0]: len(value) for name, value in state.items() if name.endswith(".weight")}
    if "hm" not in heads:
        state[stem] = state[stem].flip(1)  # ImageNet weights take RGB
        return {"arch": arch}
    head_conv = len(state.get("hm.0.weight", ()))
    return {"arch": arch, "head_conv": head_conv, "classes": heads["hm"], "joints": heads.get("hm_hp", 17)}


def describe(args: Args, checkpoint: Record | None, skeleton: Record | None) -> Record:
    """The model's arguments, the skeleton, and the zoom at which the model sees pictures (None: whole images)."""
    told, ours = read_architecture(checkpoint) if checkpoint else {}, (checkpoint or {}).get("spec", {})
    model = (told if "joints" in told else args.network) | {"arch": told.get("arch", args.model)}
    model |= {"arch": args.model} if "model" in args.typed else {}
    model = model if model["arch"].startswith("res") else {k: v for k, v in model.items() if k not in NARROWING}
    model |= {"head_conv": args.head_conv} if args.head_conv >= 0 else {}
    args.model, joints, classes = model["arch"], told.get("joints", 17), told.get("classes", 1)
    if args.test or args.predict:
        if skeleton and len(skeleton["names"]) != joints:
            raise UserError(f"the checkpoint has {joints} joints, the data {len(skeleton['names'])}; check both")
        names, edges = (COCO_NAMES, COCO_EDGES) if joints == 17 else (list(map(str, range(joints))), [])
        skeleton = ours or skeleton or {"names": names, "edges": edges, "categories": list(range(1, classes + 1))}
    assert skeleton
    model |= {"joints": len(skeleton["names"]), "classes": len(skeleton["categories"])}
    return {"zoom": None} | skeleton | {"model": model}


def fresh_tensors(checkpoint: Record | None, spec: Record) -> str:
    """What may start anew in training: the heads, and after a bare trunk all that a trunk does not have."""
    names = "hm|wh|hps|reg|hm_hp|hp_offset"
    if checkpoint and not any(name.startswith("hm.") for name in checkpoint["state_dict"]):
        names += r"|fc|deconv_layers|dla_up|ida_up|base\.(fc|level[34]\.project)"
        names += "|layer4" if spec["model"].get("stages", 4) < 4 else ""
    return rf"({names})\."


def load_model(source: str) -> CenterNet:
    """A checkpoint of ours or of CenterNet's, in eval mode."""
    checkpoint = common.read_checkpoint(source)
    common.load_weights(model := CenterNet(**read_architecture(checkpoint)), checkpoint)
    return model.eval()


# ---------------------------------------------------------------- loss and metrics


def at_cells(maps: Tensor, cells: Tensor) -> Tensor:
    """(N, C, H, W) and (N, P) cell numbers -> (N, P, C)"""
    return maps.flatten(2).transpose(1, 2).gather(1, cells[..., None].expand(-1, -1, maps.shape[1]))


def focal_loss(logits: Tensor, target: Tensor, ignore: Tensor) -> Tensor:
    # The value is CenterNet's, whose probabilities are clamped to 1e-4 from 0 and 1. The gradient passes the clamp,
    # or a peak that is badly missed would never be learnt.
    logits = logits.float().contiguous()
    limit, positive = math.log(1 / 1e-4 - 1), target == 1
    logits = logits + (logits.clamp(-limit, limit) - logits).detach()
    wrongness = torch.where(positive, -logits, logits)
    weight = torch.where(positive, 1.0, (1 - target).square().square() * ~(ignore & (target == 0)))
    return (weight * wrongness.sigmoid().square() * F.softplus(wrongness)).sum() / positive.sum().clamp(min=1)


def compute_loss(maps: dict[str, Tensor], batch: Record, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    def l1(name: str, cells: str, mask: str) -> Tensor:
        found = maps[name] if maps[name].dim() == 3 else at_cells(maps[name], batch[cells].flatten(1))
        errors = (found.float().reshape(batch[name].shape) - batch[name]).abs() * batch[mask][..., None]
        return errors.sum() / (2 * batch[mask].sum() + 1e-4)

    terms = {  # each with its weight
        "hm_loss": (args.hm_weight, focal_loss(maps["hm"], batch["hm"], batch["ignore"])),
        "hm_hp_loss": (args.hm_hp_weight, focal_loss(maps["hm_hp"], batch["hm_hp"], batch["ignore"])),
        "wh_loss": (args.wh_weight, l1("wh", "ind", "reg_mask")),
        "off_loss": (args.off_weight, l1("reg", "ind", "reg_mask")),
        "hp_loss": (args.hp_weight, l1("hps", "ind", "hp_mask")),
        "hp_offset_loss": (args.off_weight, l1("hp_offset", "hp_ind", "hp_mask")),
    }
    total = torch.stack([weight * term for weight, term in terms.values()]).sum()
    return total, {name: term for name, (_, term) in terms.items()}


# Detections are rows: x, y, w, h, score, category id, then x, y and confidence of each joint.
OKS_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREA_RANGES = np.array([[0, 1e10], [32**2, 96**2], [96**2, 1e10]])  # all, medium, large


def keypoint_similarity(rows: np.ndarray, joints: np.ndarray, boxes: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """OKS, (images, detections, objects). With no labelled joint, distance counts from three times an object's box."""
    seen, squares = joints[:, None, ..., 2] > 0, 0
    unlabelled = ~seen.any(3, keepdims=True)
    for axis in (0, 1):
        points, corner, side = rows[:, :, None, 6 + axis :: 3], *(boxes[:, None, :, [axis + k]] for k in (0, 2))
        nearest = np.where(unlabelled, points.clip(corner - side, corner + 2 * side), joints[:, None, ..., axis])
        squares += (points - nearest) ** 2
    return (np.exp(-squares / spread[:, None]) * (seen | unlabelled)).sum(3) / (seen | unlabelled).sum(3)


def match(rows: np.ndarray, truth: Record, sigmas: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """COCO's greedy matching, at once for I images of D detections and equally many objects, 3 ranges, 10 thresholds.

    Returns true and false positives, each (I D, 3, 10), and the objects that count in each range, (I, 3).
    """
    (low, high), areas, objects = AREA_RANGES.T[..., None], truth["areas"][:, None], truth["areas"].shape[1]
    counts = ~truth["ignored"][:, None] & (areas >= low) & (areas <= high)  # (I, 3, objects)
    spread = 2 * (2 * sigmas) ** 2 * (truth["areas"][..., None] + np.spacing(1))
    oks = keypoint_similarity(rows, truth["joints"], truth["boxes"], spread)[:, :, None, None]
    ranks = oks.argsort(4, kind="stable").argsort(4) + 1  # on a tie the later object wins
    best, free = np.zeros((*rows.shape[:2], 3, 10), int), np.ones((len(rows), 3, 10, objects), bool)
    for d in range(rows.shape[1]):  # any object that counts comes before any that is ignored
        appeal = (ranks[:, d] + objects * counts[:, :, None]) * (free & (oks[:, d] >= OKS_THRESHOLDS[:, None]))
        best[:, d] = appeal.max(3, initial=0)
        free &= (appeal != best[:, d, ..., None]) | (appeal == 0) | truth["crowd"][:, None, None]
    best, sizes = best.reshape(-1, 3, 10), (rows[..., 2] * rows[..., 3]).reshape(-1, 1, 1)
    return best > objects, (best == 0) & (sizes >= low) & (sizes <= high), counts.sum(2)


def keypoint_ap(records: Any, detections: Sequence[np.ndarray], sigmas: Sequence[float]) -> Record:
    """COCO's ten figures in percent, from each image's record and its detection rows."""
    groups, found = collections.defaultdict(list), collections.defaultdict(list)
    fields = ("joints", "boxes", "areas", "crowd", "ignored")
    for image, (record, rows) in enumerate(zip(records, detections, strict=True)):
        for category in {*record["categories"].tolist(), *rows[:, 5].tolist()}:
            own, objects = np.flatnonzero(rows[:, 5] == category), np.flatnonzero(record["categories"] == category)
            own = rows[own[np.argsort(-rows[own, 4], kind="stable")[:20]]]
            groups[category, len(own), len(objects)].append((image, own, *(record[name][objects] for name in fields)))
    for (category, count, _), group in groups.items():
        images, rows, *truth = map(np.array, zip(*group, strict=True))
        flags = match(rows, dict(zip(fields, truth, strict=True)), np.array(sigmas))
        found[category].append((images.repeat(count), rows[..., 4].ravel(), *flags))
    curves: list[list[Any]] = [[], [], []]  # for each range and category: AP and recall at each threshold
    for parts in found.values():
        images, scores, hits, misses, counts = map(np.concatenate, zip(*parts, strict=True))
        order = np.lexsort((images, -scores))
        true, false = (flags[order].transpose(1, 2, 0).copy().cumsum(2) for flags in (hits, misses))
        for area in np.flatnonzero(totals := counts.sum(0)):
            precision = np.pad(true[area] / (true[area] + false[area] + np.spacing(1)), ((0, 0), (0, 1)))
            precision, recall = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1], true[area] / totals[area]
            ap = [p[np.searchsorted(r, np.linspace(0, 1, 101))].mean() for p, r in zip(precision, recall, strict=True)]
            curves[area].append([ap, recall.max(1, initial=0)])
    figures: Record = {"samples": len(detections)}
    columns: Record = {"": (0, slice(None)), "50": (0, 0), "75": (0, 5), "m": (1, slice(None)), "l": (2, slice(None))}
    for row, kind in enumerate(("AP", "AR")):
        for suffix, (area, at) in columns.items():
            figures[kind + suffix] = 100 * float(np.array(curves[area])[:, row, at].mean()) if curves[area] else None
    return figures


def score_results(args: Args) -> Record:
    """The figures of an existing COCO results file."""
    train_path, val_path = find_json(args)
    (records, skeleton), results = read_coco(val_path or train_path or ""), read_json(args.results, lazy=True)
    groups, length = collections.defaultdict(list), 3 * len(skeleton["names"])
    by_image: Record = {record["id"]: [] for record in records}
    try:
        for result in results:
            groups[result["image_id"], result["category_id"]].append(result)
        for (image, category), group in groups.items():
            for result in sorted(group, key=lambda result: -result["score"])[:20]:
                joints = json.loads(result["keypoints"])
                xs, ys = joints[0::3], joints[1::3]
                box = result["bbox"] if results[0].get("bbox") else [0, 0, max(xs) - min(xs), max(ys) - min(ys)]
                by_image[image].append([*box, result["score"], category, *joints])
        detections = [np.array(rows, float).reshape(len(rows), 6 + length) for rows in by_image.values()]
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{args.results}: not COCO results for these images and joints ({error!r}); check it") from None
    return keypoint_ap(records, detections, choose_sigmas(args, skeleton["names"])) | {"weights": args.results}


@torch.no_grad()
def evaluate(run: common.Run, model: nn.Module, dataset: Poses, spec: Record) -> Record:
    found, losses = dict[int, np.ndarray](), {}
    for batch in run.eval_batches(dataset):
        detections, maps = infer(run, model, batch["image"], batch["matrix"].cpu().numpy(), spec)
        found.update(zip(batch["index"], detections, strict=True))
        if run.args.metric == "loss":
            for i, index in enumerate(batch["index"]):
                one = {name: value[i : i + 1] for name, value in batch.items() if torch.is_tensor(value)}
                losses[index] = compute_loss({name: m[i : i + 1] for name, m in maps.items()}, one, run.args)[0].item()
    detections, tiles = run.gather(found), []
    for record, rows in zip(dataset.records, detections[:4], strict=False):
        image, sure = read_picture(record), rows[rows[:, 4] >= run.args.vis_thresh]
        tiles += [(draw(image, record["joints"], spec), "truth"), (draw(image, sure[:, 6:], spec), "predicted")]
    run.preview(tiles, width=384)
    if (run.args.test or run.step == run.total_steps) and not run.rank:
        pairs = zip(dataset.records, detections, strict=True)
        results = [{"image_id": record["id"]} | as_result(row) for record, rows in pairs for row in rows]
        common.write_json(run.dir / "results.json", results, indent=None)
    loss = {"loss": float(np.mean(run.gather(losses)))} if run.args.metric == "loss" else {}
    return keypoint_ap(dataset.records, detections, spec["sigmas"]) | loss


# ---------------------------------------------------------------- prediction


def best_peaks(heat: Tensor, k: int, groups: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The k highest 3x3 maxima in each of `groups` groups of channels: score, channel, cell number and (x, y)."""
    n, _, h, w = heat.shape
    peaks = (heat * (F.max_pool2d(heat, 3, 1, 1) == heat)).reshape(n, groups, -1)
    scores, places = peaks.topk(min(k, peaks.shape[2]))
    cells = places % (h * w)
    return scores, places // (h * w), cells.flatten(1), torch.stack([cells % w, cells // w], -1).float()


def decode(maps: dict[str, Tensor], k: int) -> Tensor:
    """Maps, the two heat maps as probabilities -> (N, k, 6 + 3 J) detections in cells, with class numbers from 0."""
    n, count, h, w = maps["hm_hp"].shape
    scores, classes, cells, xy = best_peaks(maps["hm"], k, 1)
    centres, sides = xy[:, 0] + at_cells(maps["reg"], cells), at_cells(maps["wh"], cells)  # (N, K, 2)
    joints = xy + at_cells(maps["hps"], cells).view(n, -1, count, 2).transpose(1, 2)  # (N, J, K, 2)
    # a regressed joint moves to the nearest peak of its kind, if that is strong, near and in the box
    strengths, _, cells, peaks = best_peaks(maps["hm_hp"], k, count)
    peaks = peaks + at_cells(maps["hp_offset"], cells).view_as(peaks)
    across, down = (joints[..., axis, None] - peaks[:, :, None, :, axis] for axis in (0, 1))
    distance, nearest = (across**2 + down**2).sqrt().masked_fill(strengths[:, :, None] <= 0.1, math.inf).min(3)
    peaks = peaks.gather(2, nearest[..., None].expand_as(joints))
    snap = ((peaks - centres[:, None]).abs() <= sides[:, None] / 2).all(3) & (distance <= 0.3 * sides.amax(2)[:, None])
    under = joints[..., 1].clamp(0, h - 1).long() * w + joints[..., 0].clamp(0, w - 1).long()
    confidence = torch.where(snap, strengths.gather(2, nearest), maps["hm_hp"].flatten(2).gather(2, under))
    joints = torch.cat([torch.where(snap[..., None], peaks, joints), confidence[..., None]], 3)
    return torch.cat([centres - sides / 2, sides, scores.mT, classes.mT.float(), joints.transpose(1, 2).flatten(2)], 2)


def average_mirrored(maps: dict[str, Tensor], mirrored: dict[str, Tensor], order: list[int]) -> dict[str, Tensor]:
    back = {name: value.flip(3) for name, value in mirrored.items()}
    x, y = back["hps"].unflatten(1, (-1, 2))[:, order].unbind(2)
    # offsets start at a cell's first pixel, and that is its last one in the mirror
    back |= {"hps": torch.stack([1 - 1 / STRIDE - x, y], 2).flatten(1, 2), "hm_hp": back["hm_hp"][:, order]}
    return maps | {name: (maps[name] + back[name]) / 2 for name in ("hm", "hm_hp", "wh", "hps")}


def to_picture(rows: np.ndarray, matrix: np.ndarray, categories: list[int]) -> np.ndarray:
    """Decoded rows in the picture's pixels and with the file's category ids, for a `matrix` that does not turn."""
    rows, scale = rows[rows[:, 4] > 0].astype(float), float(matrix[0, 0])
    for axis in (0, 1):
        columns = [axis, *range(6 + axis, rows.shape[1], 3)]
        rows[:, columns] = ((STRIDE * rows[:, columns] - matrix[axis, 2]) / scale).round(2)
    rows[:, 2:4], rows[:, 8::3] = (rows[:, 2:4] * STRIDE / scale).round(2), rows[:, 8::3].round(3)
    rows[:, 5] = np.array(categories)[rows[:, 5].astype(int)]
    return rows


@torch.no_grad()
def infer(run: common.Run, model: nn.Module, pixels: Tensor, matrices: Any, spec: Record) -> tuple[list, Record]:
    """Each image's detection rows, and the raw maps."""
    images, raw = to_input(run, pixels), []
    for view in (images, images.flip(3)) if run.args.flip_test else (images,):
        with run.autocast():
            raw.append({name: value.float() for name, value in model(view).items()})
    views = [maps | {name: maps[name].sigmoid() for name in ("hm", "hm_hp")} for maps in raw]
    maps = average_mirrored(views[0], views[1], mirror_order(spec["names"])) if run.args.flip_test else views[0]
    decoded = decode(maps, run.args.K).cpu().numpy()
    return [to_picture(rows, m, spec["categories"]) for rows, m in zip(decoded, matrices, strict=True)], raw[0]


def as_result(row: np.ndarray) -> Record:
    return {"category_id": int(row[5]), "bbox": row[:4].tolist(), "score": row[4], "keypoints": row[6:].tolist()}


def draw(image: np.ndarray, people: np.ndarray, spec: Record) -> np.ndarray:
    """Skeletons on a copy of the image, enlarged if it is tiny. Each joint has its own colour."""
    scale, count = max(1, 384 // max(image.shape)), len(spec["names"])
    image, thickness = cv2.resize(image, None, fx=scale, fy=scale), 1 + scale * max(image.shape) // 600
    colours = cv2.applyColorMap(np.linspace([30], [225], count).astype(np.uint8), cv2.COLORMAP_TURBO)[:, 0].tolist()
    for joints in people.reshape(-1, count, 3):
        points = ((joints[:, :2] + 0.5) * scale).clip(-1e5, 1e5).astype(int).tolist()
        shown = joints[:, :2].any(1) & (joints[:, 2] >= 0)
        for a, b in spec["edges"]:
            if shown[a] and shown[b]:
                cv2.line(image, points[a], points[b], (0, 255, 0), thickness, cv2.LINE_AA)
        for joint in np.flatnonzero(shown):
            cv2.circle(image, points[joint], thickness + 2, colours[joint], -1, cv2.LINE_AA)
    return image


def predict(run: common.Run) -> None:
    spec, found = describe(run.args, run.checkpoint, None), {}
    run.prepare(model := CenterNet(**spec["model"]).eval(), spec)
    for index, (name, image) in enumerate(common.read_frames(run.args.predict)):
        if index % run.world == run.rank:
            matrix, size = test_window(run.args, image, spec["zoom"])
            pixels = torch.from_numpy(cv2.warpAffine(image, matrix, size[::-1]))
            (rows,), _ = infer(run, model, pixels[None], [matrix], spec)
            rows = rows[rows[:, 4] >= run.args.vis_thresh]
            path = run.dir / "predictions" / f"{index:06d}_{Path(name).stem}.jpg"
            common.write_image(path, draw(image, rows[:, 6:], spec))
            found[index] = {"input": name, "picture": str(path), "height": image.shape[0], "width": image.shape[1]}
            found[index] |= {"edges": spec["edges"], "detections": list(map(as_result, rows))}
    run.write_predictions(run.gather(found))


# ---------------------------------------------------------------- flags


def parse_args(argv: Sequence[str] | None = None) -> Args:
    parser = common.Parser("pose", __doc__, RECIPES, MODELS)
    add = parser.group("data")
    add("--train_json", "the training annotations; otherwise found in --data")
    add("--val_json", "the validation annotations")
    add = parser.group("model")
    add("--head_conv", "width of the heads; -1 is 256 for dla_34, else 64", -1, common.number(int, -1))
    add("--input_res", "side of the input, a multiple of 32", 512, common.COUNT)
    add("--input_h", "its height, if that differs", None, common.COUNT)
    add("--input_w", "its width, if that differs", None, common.COUNT)
    add("--keep_res", "evaluate images at their own size", False)
    parser.settings("model", network={}, object_size=None)
    add = parser.group("training")
    for name in ("hm", "hm_hp", "hp", "off", "wh"):
        add(f"--{name}_weight", f"of {name}_loss", 0.1 if name == "wh" else 1.0, common.AMOUNT)
    add("--rotate", "deviation of the random rotation, in degrees", 0.0, common.AMOUNT)
    add("--aug_rot", "share of the samples that it applies to", 1.0, common.SHARE)
    add("--flip", "share that is mirrored; otherwise 0.5 if joint names have left and right", None, common.SHARE)
    add("--sigmas", "OKS tolerance: one value, or one a joint", None, common.number(float, 1e-6), nargs="+")
    add("--metric", "what best.pth follows", "AP", ["AP", "loss"])
    add = parser.group("testing")
    add("--K", "detections an image", 100, common.COUNT)
    add("--flip_test", "average with the mirror image", False)
    add("--vis_thresh", "lowest score that is drawn, and kept by --predict", 0.3, common.SHARE)
    add("--results", "with --test: score this COCO results file; needs no images or model")
    add = parser.group("CenterNet and its Ascend port")
    add("centernet_task", "the only task here", None, ["multi_pose"], nargs="?", metavar="multi_pose")
    add("--dataset", "the recipe coco", None, ["coco_hp"])
    add("--pretrained", "start the trunk from timm's ImageNet weights", False)
    add("--save_all", "keep a checkpoint at each validation", False)
    add("--distributed_launch", "implied by --world_size", False)
    parser.alias(arch="model", exp_id="name", num_workers="workers", num_epochs="epochs", val_intervals="eval_every")
    parser.alias(load_model="checkpoint", pretrained_weight_path="checkpoint", device_list="gpus")
    typed = parser.typed(argv)
    if "results" in typed and "test" not in typed:
        raise UserError("--results scores an existing file; add --test")
    args = parser.resolve(({"recipe": "coco"} if typed.keys() & {"dataset", "centernet_task"} else {}) | typed, "coco")
    if any(side % 32 for side in input_size(args)):
        raise UserError(f"the input is {input_size(args)}: give --input_res, --input_h and --input_w multiples of 32")
    if args.pretrained and not (args.checkpoint or args.resume or args.test or args.predict):
        trunk = "dla34.in1k" if args.model == "dla_34" else f"resnet{args.model.split('_')[-1]}.a1_in1k"
        args.checkpoint = f"hf:timm/{trunk}"
    if args.results and not args.name:  # the default folder's test.json is about a run's own weights
        args.name = f"pose_{Path(args.results).stem}"
    if args.save_all and not args.keep_every:
        args.keep_every = args.eval_every
    return args


# ---------------------------------------------------------------- main


@common.command()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with common.Run(args, needs_weights=not args.results) as run:
        if args.results:
            return run.write_test({"val": score_results(args)})
        if args.predict:
            return predict(run)
        train_set, val_set, spec = load_data(args, run.checkpoint)
        model = CenterNet(**spec["model"])
        net = run.prepare(model, spec, fresh=fresh_tensors(run.checkpoint, spec), large=min(input_size(args)) >= 256)
        if args.test:
            return run.write_test({"val": evaluate(run, model, val_set, spec)})

        optimizer = run.optimizer(torch.optim.Adam, model.parameters())
        for batches in run.rounds(train_set, optimizer):
            for batch in batches:
                images = to_input(run, batch["image"], batch["colours"])
                with run.autocast():
                    maps = net(images, only_at=(batch["ind"], batch["hp_ind"].flatten(1)))
                loss, terms = compute_loss(maps, batch, args)
                run.update(loss, **terms)
            run.report({"val": evaluate(run, model, val_set, spec)}, args.metric, lower=args.metric == "loss")


if __name__ == "__main__":
    main()
