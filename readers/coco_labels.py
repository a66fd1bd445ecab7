"""COCO keypoints as labelling tools write them -> in the full form of COCO's own files, which train_pose.py reads."""

from collections import Counter
from typing import Any

import common
from common import Record, UserError, log

# isort: split
import numpy as np

MAX_OBJECTS = 10_000  # in one image
MISREAD = (KeyError, TypeError, ValueError, AttributeError, OverflowError)  # what json of another shape raises


def completed(coco: Record, source: Any) -> Record:
    try:
        return with_skeleton(coco, *find_skeleton(coco, source), source)
    except MISREAD as error:
        raise UserError(f"{source}: not COCO keypoint annotations ({error!r:.100}); see docs/pose.md") from None


def find_skeleton(coco: Record, source: Any) -> tuple[Record, set[int]]:
    """The one skeleton that the annotations use, as a category has it, and the ids of all that share it."""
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
    edges += not edges.all()  # COCO counts from 1, but a few tools from 0
    edges = edges[((edges > 0) & (edges <= len(names))).all(1)]
    return {"keypoints": list(map(str, names)), "skeleton": edges.tolist()}, ids


def with_skeleton(coco: Record, skeleton: Record, ids: set[int], source: Any) -> Record:
    """`coco` with just these categories, and with every field of its images and annotations."""
    images = {image["id"]: completed_image(image) for image in coco["images"]}
    if len(images) < len(coco["images"]):
        raise UserError(f"{source} gives several images the same id; number them again")
    in_image = Counter(annotation["image_id"] for annotation in coco["annotations"])
    if unlisted := in_image.keys() - images.keys():
        raise UserError(f"{source}: image {min(unlisted)} is annotated but not listed; add it")

    limits = {
        "joints": (len(skeleton["keypoints"]), common.MAX_JOINTS),
        "categories": (len(ids), common.MAX_CLASSES),
        "as a category id": (max(map(abs, ids)), 2**53),  # detections hold ids as floats
        "objects in one image": (max(in_image.values()), MAX_OBJECTS),
    }
    for what, (count, limit) in limits.items():
        if count > limit:
            raise UserError(f"{source} has {count:,} {what}, over the limit of {limit:,}; reduce that")

    annotations = []
    faults: Counter[str] = Counter()
    for annotation in coco["annotations"]:
        if (category := int(annotation["category_id"])) in ids:
            annotations.append(completed_object(annotation, len(skeleton["keypoints"]), faults))
        else:
            faults[f"count as background, since category {category} has no joints; give each box its joints"] += 1
    for fault, count in faults.most_common(8):
        log(f"warning: {source}: {count} of {in_image.total()} objects {fault}")
    return {"images": images.values(), "annotations": annotations, "categories": [skeleton | {"id": i} for i in ids]}


def completed_image(image: Record) -> Record:
    """A side of 0 is still to be measured."""
    sides = {side: int(image.get(side) or 0) for side in ("height", "width")}
    return image | sides | {"file_name": image.get("file_name", "").replace("\\", "/")}


def completed_object(annotation: Record, count: int, faults: Counter[str]) -> Record:
    """What it leaves out is derived from its joints. What is poor about it is counted in `faults`."""
    joints = np.array(annotation.get("keypoints") or [0] * 3 * count, float).reshape(count, 3)
    if not np.isfinite(joints).all():
        faults["have NaN or infinite joints, which count as unlabelled"] += 1
        joints[~np.isfinite(joints).all(1)] = 0
    points = joints[joints[:, 2] > 0, :2]

    box = np.array(annotation.get("bbox") or [0] * 4, float).reshape(4)
    if not np.isfinite(box).all():
        box[:] = 0
    if len(points) and not box[2:].any():
        sides = np.ptp(points, axis=0)
        box[:] = *points.min(0), *sides.clip(1)
        if not sides.all():
            faults["have no box and joints in one point or line, so AP forgives no error; see pixel_error"] += 1

    area = float(annotation.get("area") or 0)
    return annotation | {
        "keypoints": joints,
        "num_keypoints": 0 if annotation.get("num_keypoints") in (0, "0") else len(points),
        "bbox": box,
        "area": area if 0 < area < np.inf else box[2] * box[3],
        "iscrowd": float(annotation.get("iscrowd") or 0),
    }
