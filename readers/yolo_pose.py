"""A YOLO-pose set: a yaml, and for images/NAME.jpg a labels/NAME.txt with a line for each object."""

import re
from pathlib import Path
from typing import Any

import common
from common import Record, UserError, log
from readers import keypoints, sides

# isort: split
import numpy as np


def read_splits(path: Path) -> dict[str, Record]:
    """The labels of each split in COCO's form."""
    config = keypoints.read_yaml(path)
    try:
        count, dims = map(int, config["kpt_shape"])
        if dims not in (2, 3) or not 1 <= count <= common.MAX_JOINTS:
            raise ValueError(f"kpt_shape is [joints, 2 or 3], with {common.MAX_JOINTS:,} joints at most")
        skeleton = read_skeleton(config, count)
        classes = config.get("names") or ["object"] * min(config.get("nc", 1), common.MAX_CLASSES)
        ids = list(map(int, classes if isinstance(classes, dict) else range(len(classes))))
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise UserError(f"{path}: not a YOLO-pose set ({error!s:.100}); mend it") from None
    categories = [{"id": number, "keypoints": skeleton["names"]} for number in ids]

    listed: dict[str, list[str]] = {}
    for split in ("train", "val", "test"):
        pictures = list_pictures(path, config, split)
        if pictures and pictures not in listed.values() and "val" not in listed:  # val often just repeats train
            listed[split] = pictures

    found = {}
    for split, pictures in listed.items():
        images, annotations = [], []
        for number, file in enumerate(pictures, 1):
            (height, width), _ = keypoints.sizes_of(file)
            images.append({"id": number, "file_name": file, "height": height, "width": width})
            annotations += [one | {"image_id": number} for one in read_objects(file, (width, height), count, dims, ids)]
        found[split] = dict(images=images, annotations=annotations, categories=categories, of_the_skeleton=skeleton)
    return found


def read_skeleton(config: Record, count: int) -> Record:
    order = config.get("flip_idx") or list(range(count))
    if [order[twin] for twin in order] != list(range(count)):
        raise ValueError(f"flip_idx must swap pairs among {count} joints")

    skeleton: Record = {"names": list(map(str, range(count)))}
    if stated := config.get("kpt_names"):
        skeleton["names"] = list(map(str, next(iter(stated.values())) if isinstance(stated, dict) else stated))
    elif order == sides.mirror_order(sides.COCO_NAMES):
        log("the joints have COCO's flip_idx, so they are taken for COCO's; kpt_names in the yaml overrules that")
        skeleton = {"names": sides.COCO_NAMES, "edges": sides.COCO_EDGES}
    if len(skeleton["names"]) != count:
        raise ValueError(f"kpt_names must name {count} joints")
    return skeleton if order == sorted(order) else skeleton | {"mirror": order}


def locate(entry: Any, bases: list[Path]) -> Path | None:
    """A yaml's paths are often another machine's, or start with a stray "../". So their ends are tried too."""
    parts = Path(str(entry).replace("\\", "/")).parts
    tries = (base.joinpath(*parts[start:]) for start in range(max(1, len(parts) - 1)) for base in bases)
    return next(filter(Path.exists, tries), None)


def list_pictures(path: Path, config: Record, split: str) -> list[str]:
    """A split is a folder, a text file of paths, or a list of such."""
    top = str(config.get("path") or "")
    bases = [path.absolute().parent / top, path.absolute().parent]
    entries = config.get(split) or []

    pictures: list[str] = []
    for entry in entries if isinstance(entries, list) else [entries]:
        place = locate(entry, bases)
        if not place and split != "test":  # Roboflow lists a test split, whether or not there is one
            raise UserError(f"{path}: its {split}, {entry}, is not beside it; mend that line, or remove it")
        if place and place.is_dir():
            pictures += common.list_files(place, common.IMAGE_TYPES)
        elif place:
            pictures += [str(locate(line, [place.parent, *bases]) or line) for line in common.read_lines(place)]
    return pictures


def read_objects(picture: str, size: tuple[int, int], count: int, dims: int, ids: list[int]) -> list[Record]:
    """A line is the class, the box's centre and sides, and each joint's x, y and perhaps v, as shares of the image."""
    path = Path(re.sub(r"(.*[\\/])images([\\/])", r"\1labels\2", picture)).with_suffix(".txt")
    if not path.exists():
        path = path.with_suffix(".TXT")

    objects = []
    for number, line in enumerate(common.read_text(path).splitlines() if path.exists() else [], 1):
        if not line.strip():
            continue
        try:
            values = np.array(line.split(), float)
            box, joints = values[1:5].reshape(2, 2), values[5:].reshape(count, dims)
            if values[0] not in ids or not (abs(box) < 2).all():
                raise ValueError
        except ValueError:
            expected = f"one of the yaml's classes, a box and {count} x {dims} numbers, as shares of the picture"
            raise UserError(f"{path}, line {number}: {line!r:.50} is not {expected}; mend it") from None

        seen = joints[:, 2] if dims == 3 else 2 * ((joints >= 0).all(1) & joints.any(1))
        centre, extent = box * size
        joints = np.c_[joints[:, :2] * size, seen].flatten().tolist()
        objects.append({"category_id": int(values[0]), "bbox": [*centre - extent / 2, *extent], "keypoints": joints})
    return objects
