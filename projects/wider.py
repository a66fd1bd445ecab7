"""WIDER FACE for train_faces.py: its sets, which faces count in them, and its AP.

A picture becomes one of train_pose.py's records. It also has "levels", (faces, 3): whether each
face counts as easy, as medium and as hard.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from common import Args, Record, UserError, log

# isort: split
import numpy as np

import train_pose
from readers import coco_labels, faces, keypoints
from readers.splits import split_of

HEIGHTS = {"easy": 50, "medium": 30, "hard": 10}  # from which a face counts, where there is no truth to tell
BENCHMARK_PICTURES = 3226  # for validation. The benchmark's own split stands as it is

# ---------------------------------------------------------------- the lists


def as_records(coco: Record, source: Any) -> list[Record]:
    try:
        coco = coco | {"annotations": faces.faces_in(coco, source)}
        coco = coco_labels.with_skeleton(coco, {"keypoints": faces.POINTS, "skeleton": []}, {1}, source)
        records, _ = train_pose.read_coco(coco)
    except coco_labels.MISREAD as error:
        raise UserError(f"{source}: not COCO faces with five points ({error!r:.100}); see docs/faces.md") from None

    for record in records:
        record["boxes"][:, 2:] = record["boxes"][:, 2:].clip(0)  # a few of WIDER's sides are negative
        record["ignored"] = record["crowd"]  # unlike a person, a face without points is learnt
        record["levels"] = (record["boxes"][:, 3:] >= list(HEIGHTS.values())) & ~record["crowd"][:, None]
    return records


def usable(records: list[Record]) -> bool:
    return any((~record["ignored"] & record["boxes"][:, 2:].all(1)).any() for record in records)


def read_list(path: Path, args: Args) -> tuple[list[Record], Path]:
    """The records of any of the three kinds of list, and the folder of their pictures."""
    records = as_records(faces.read_list(path), path)
    if not usable(records):
        raise UserError(f"{path} has no usable face: each is invalid or has a side of 0; mend the labels")
    if (keypoints.stacked(records, "boxes") <= 1).all():
        raise UserError(f"{path}: all boxes lie within the first pixel; give coordinates in pixels")

    split = split_of(path.stem) or split_of(path.absolute().parent.name) or "train"
    names = f"WIDER_{split}/images", f"{split}/images", f"images/{split}", split
    folder = keypoints.picture_folder(records, path, names, above=2)
    keypoints.find_pictures(records, folder, path, args.exif)
    return records, folder


# ---------------------------------------------------------------- which faces count


def read_truth(folder: Path) -> list[Record]:
    """The benchmark's own validation set. Its pictures all count, whether or not a list has them."""
    levels = [faces.read_level(folder / f"wider_{level}_val.mat") for level in HEIGHTS]
    counts = [{name: len(boxes) for name, (boxes, _) in level.items()} for level in levels]
    if not counts[0] == counts[1] == counts[2]:
        raise UserError(f"{folder}: the easy, medium and hard files hold different faces; copy all three again")

    coco: Record = {"images": [], "annotations": []}
    for number, (name, (boxes, _)) in enumerate(levels[0].items()):
        coco["images"].append({"id": number, "file_name": name})
        coco["annotations"] += [{"image_id": number, "bbox": box} for box in boxes.tolist()]

    records = as_records(coco, folder)
    for record in records:
        record["levels"] = np.column_stack([level[record["file"]][1] for level in levels])
    return records


def read_validation(path: Path, truth: Path | None, args: Args) -> list[Record]:
    """The pictures of a list, with the boxes and levels of the `truth` if that is about them."""
    records, folder = read_list(path, args)
    listed = {record["file"]: record for record in records}
    official = read_truth(truth) if truth else []
    if not truth or not listed.keys() <= {str(folder / record["file"]) for record in official}:
        if args.ground_truth:
            raise UserError(f"--ground_truth {truth} lacks pictures of {path}; give that list's truth, or none")
        log(f"no wider_easy_val.mat covers {path}, so faces count by height, {HEIGHTS} px; --ground_truth names it")
        return records

    log(f"the faces that count are those in {truth}; --ground_truth overrules that")
    keypoints.find_pictures(official, folder, path, args.exif)
    for record in official:
        own = listed.get(record["file"], record | {"id": Path(record["file"]).stem})
        record["id"] = own["id"]
        if len(own["joints"]) == len(record["joints"]):  # for the preview
            record["joints"] = own["joints"]
    return official


def without_small_faces(records: list[Record], height: float) -> list[Record]:
    """They become neither faces nor background. A short run that learns them gives its best scores to false boxes."""
    return [record | {"ignored": record["ignored"] | (record["boxes"][:, 3] < height)} for record in records]


def read_sets(args: Args, checkpoint: Record | None) -> tuple[list[Record], list[Record], Any]:
    """The pictures to train on, of which a test has none; those to score; and the record of that split."""
    train, val, truth = faces.find_lists(args)
    if args.ground_truth and not val:
        if not args.test:
            raise UserError("--ground_truth needs its validation list; add --val_json")
        val = train

    sets = {}
    if not (val and args.test):
        if not train:
            raise UserError("found no list of faces to train on; name one with --train_json, or see docs/faces.md")
        sets["train"] = read_list(train, args)[0]
    if val:
        sets["val"] = read_validation(val, truth, args)
    if args.recipe == "wider" and len(sets.get("val", [])) == BENCHMARK_PICTURES and not args.group_by:
        return sets.get("train", []), sets["val"], None

    def checksum_of(records: list[Record]) -> str:  # as the checkpoint's run had it
        return train_pose.checksum_of(without_small_faces(records, (checkpoint or {})["settings"]["min_face"]))

    sets, split = keypoints.hold_out(args, sets, checkpoint, checksum_of, val or train)
    return sets["train"], sets["val"], split


# ---------------------------------------------------------------- AP


def overlaps(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """IoU, (boxes, others), of x, y, w, h. The benchmark counts each side one pixel longer."""
    one, other = boxes[:, None] + [0, 0, 1, 1], others + [0, 0, 1, 1]
    low = np.maximum(one[..., :2], other[:, :2])
    high = np.minimum(one[..., :2] + one[..., 2:], other[:, :2] + other[:, 2:])
    shared = (high - low).clip(0).prod(2)
    return shared / (one[..., 2:].prod(2) + other[:, 2:].prod(1) - shared)


def match(rows: np.ndarray, record: Record, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """For detections that come best first: which are true, and which count at all. Each is (detections, 3)."""
    if not len(record["boxes"]):
        return np.zeros((len(rows), 3), bool), np.ones((len(rows), 3), bool)

    # A detection looks only at its best face, even where that is taken or does not count.
    iou = overlaps(rows[:, :4], record["boxes"])
    best = iou.argmax(1)
    close = iou.max(1) >= threshold
    wanted = record["levels"][best]

    first = np.zeros(len(rows), bool)
    first[np.flatnonzero(close)[np.unique(best[close], return_index=True)[1]]] = True
    return first[:, None] & wanted, ~close[:, None] | wanted


def as_submitted(rows: np.ndarray) -> np.ndarray:
    """x, y, w, h, score as both originals write them for the benchmark: with sides + 1, and rounded."""
    return np.column_stack([(rows[:, :4] + [0, 0, 1, 1]).round(1), rows[:, 4].round(3)])


def average_precision(records: Sequence[Record], detections: Iterable[np.ndarray], threshold: float) -> Record:
    """WIDER's three figures in percent, from each picture's record and its rows of x, y, w, h, score."""
    parts = []
    counts = np.zeros(3, int)
    for record, rows in zip(records, detections, strict=True):
        parts.append((rows[:, 4], *match(rows, record, threshold)))
        counts += record["levels"].sum(0)
    scores, true, counted = map(np.concatenate, zip(*parts, strict=True))

    # The curve has 1,000 points, at even steps from the set's highest score down to its lowest.
    lowest, highest = scores.min(initial=1), scores.max(initial=0)
    scores = (scores - lowest) / (highest - lowest or 1)
    steps = 1 - np.arange(1, 1001) / 1000
    first_step = np.searchsorted(-steps, -scores)

    figures: Record = {}
    for column, level in enumerate(HEIGHTS):
        hits = np.bincount(first_step, true[:, column], 1000).cumsum()
        tries = np.bincount(first_step, counted[:, column], 1000).cumsum()
        best_beyond = np.maximum.accumulate((hits / tries.clip(1))[::-1])[::-1]
        area = float(np.diff(hits, prepend=0) @ best_beyond)
        figures[level] = 100 * area / int(counts[column]) if counts[column] else None
    return figures
