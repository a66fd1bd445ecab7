"""WIDER FACE for train_faces.py: its three kinds of list, its truth and its AP.

A picture becomes one of train_pose.py's records. Those for validation also have "levels", (faces, 3): whether each
face counts as easy, as medium and as hard.
"""

import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import common
from common import Args, Record, UserError, log

# isort: split
import numpy as np

import train_pose

POINTS = ["left_eye", "right_eye", "nose", "left_mouth", "right_mouth"]  # the picture's left
SKELETON = {"names": POINTS, "edges": [], "categories": [1], "mirror": [1, 0, 2, 4, 3]}
HEIGHTS = {"easy": 50, "medium": 30, "hard": 10}  # from which a face counts, where there is no truth to tell

# ---------------------------------------------------------------- the lists


def read_face(line: str) -> Record:
    """A line of x, y, w, h and then nothing, WIDER's six attributes, or RetinaFace's five points and quality."""
    numbers = [float(word) for word in line.split()]
    face: Record = {"bbox": numbers[:4], "category_id": 1}
    if len(numbers) == 10:
        face["iscrowd"] = numbers[7]  # invalid
    elif len(numbers) in (19, 20):
        points = np.reshape(numbers[4:19], (5, 3))
        points[:, 2] = points[:, 2] >= 0  # the flags 0 and 1 both mean labelled
        face["keypoints"] = points.flatten().tolist()
    elif len(numbers) != 4:
        raise ValueError
    return face


def read_text_list(path: Path) -> Record:
    """RetinaFace's label.txt or one of WIDER's own lists, in COCO's form."""
    images: list[Record] = []
    faces = []
    for number, line in enumerate(map(str.strip, common.read_text(path).split("\n")), 1):
        if line.lower().endswith(common.IMAGE_TYPES):
            images.append({"id": len(images) + 1, "file_name": line.removeprefix("#").strip()})
        elif images and line.isdigit():
            images[-1]["count"] = int(line)
        elif line:
            try:
                face = read_face(line) | {"image_id": images[-1]["id"]}
            except (ValueError, IndexError):
                expected = "a picture's name, a count, or a face of 4, 10 or 20 numbers"
                raise UserError(f"{path}, line {number}: {line!r:.60} is not {expected}; see docs/faces.md") from None
            if images[-1].get("count") != 0:  # a count of 0 is followed by a line of zeros
                faces.append(face)

    counts = np.bincount([face["image_id"] for face in faces], minlength=len(images) + 1)
    for image in images:
        if image.get("count", counts[image["id"]]) != counts[image["id"]]:
            found = f"{image['file_name']} has a count of {image['count']} but {counts[image['id']]} faces"
            raise UserError(f"{path}: {found}; mend the list, or copy it again")
    return {"images": images, "annotations": faces}


def as_records(coco: Record, source: Path) -> list[Record]:
    try:
        if len({str(face.get("category_id", 1)) for face in coco["annotations"]}) > 1:
            log(f"warning: {source} has several categories, and all are taken for faces")
        faces = [face | {"category_id": 1} for face in coco["annotations"]]
        if not faces:
            raise UserError(f"{source} lists no face; give a list with boxes")
        records = train_pose.read_records(coco | {"annotations": faces}, SKELETON, str(source))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise UserError(f"{source}: not COCO faces with five points ({error!r:.100}); see docs/faces.md") from None

    for record in records:
        record["boxes"][:, 2:] = record["boxes"][:, 2:].clip(0)  # a few of WIDER's sides are negative
        record["ignored"] = record["crowd"]  # unlike a person, a face without points is learnt
    return records


def find_pictures(records: list[Record], path: Path) -> Path:
    """The folder that the file names start from: near the list, in the port's, RetinaFace's or WIDER's layout."""
    split = common.split_of(path.stem) or common.split_of(path.absolute().parent.name) or "train"
    names = ("images", "image", f"WIDER_{split}/images", f"{split}/images", f"images/{split}", split, "")
    folders = [top / name for top in path.absolute().parents[:3] for name in names]
    return max(folders, key=lambda folder: sum((folder / record["file"]).is_file() for record in records[:20]))


def locate(records: list[Record], folder: Path, source: Path) -> None:
    for record in records:
        record["file"] = str(folder / record["file"])
    if missing := [record["file"] for record in records if not Path(record["file"]).is_file()]:
        raise UserError(f"{source}: {len(missing)} pictures are missing, such as {missing[0]}; put them there")


def read_list(path: Path) -> tuple[list[Record], Path]:
    """The records of any of the three kinds of list, and the folder of their pictures."""
    records = as_records(common.read_json(path) if path.suffix.lower() == ".json" else read_text_list(path), path)
    if not train_pose.usable(records).any():
        raise UserError(f"{path} has no usable face: each is invalid or has a side of 0; mend the labels")
    if (train_pose.stacked(records, "boxes") <= 1).all():
        raise UserError(f"{path}: all boxes lie within the first pixel; give coordinates in pixels")

    folder = find_pictures(records, path)
    locate(records, folder, path)
    return records, folder


def find_list(files: list[Path], split: str) -> Path | None:
    """The port's json, else RetinaFace's label.txt, else WIDER's own list, which has no points."""
    for pattern in (r".*\.json", r"label\.txt", r".*_bbx_gt\.txt"):
        named = [file for file in files if re.fullmatch(pattern, file.name.lower())]
        found = [file for file in named if (common.split_of(file.stem) or common.split_of(file.parent.name)) == split]
        if len(found) > 1:
            raise UserError(f"{train_pose.listed(found)} all look like {split} lists; choose with --{split}_json")
        if found:
            log(f"{found[0]} is the {split} list, judged by its name; --{split}_json overrules that")
            return found[0]
    return None


# ---------------------------------------------------------------- which faces count


def with_levels_by_height(records: list[Record]) -> list[Record]:
    for record in records:
        record["levels"] = (record["boxes"][:, 3:] >= list(HEIGHTS.values())) & ~record["ignored"][:, None]
    return records


def read_level(path: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each picture of one truth file: all its boxes, and which of them count."""
    loadmat = common.require("scipy.io", str(path), "scipy").loadmat
    data = common.read_bytes(path)
    pictures = {}
    try:
        truth = loadmat(io.BytesIO(data))
        columns = [truth[name][:, 0] for name in ("event_list", "file_list", "face_bbx_list", "gt_list")]
        for event, *cells in zip(*columns, strict=True):
            for name, boxes, numbers in zip(*(cell[:, 0] for cell in cells), strict=True):
                counts = np.isin(np.arange(1, len(boxes) + 1), numbers)
                pictures[f"{event[0]}/{name[0]}.jpg"] = boxes.reshape(-1, 4).astype(float), counts
    except Exception as error:  # damaged bytes can raise almost anything
        raise UserError(f"{path}: damaged, or not WIDER's truth ({error!r:.100}); copy it again") from None
    return pictures


def read_truth(folder: Path) -> list[Record]:
    """The benchmark's own validation set. Its pictures all count, whether or not a list has them."""
    levels = [read_level(folder / f"wider_{level}_val.mat") for level in HEIGHTS]
    counts = [{name: len(boxes) for name, (boxes, _) in level.items()} for level in levels]
    if not counts[0] == counts[1] == counts[2]:
        raise UserError(f"{folder}: the easy, medium and hard files hold different faces; copy all three again")

    records: list[Record] = []
    for name, (boxes, _) in levels[0].items():
        record = train_pose.read_objects([{"bbox": box} for box in boxes.tolist()], len(POINTS))
        record["levels"] = np.column_stack([level[name][1] for level in levels])
        records.append(record | {"id": len(records) + 1, "file": name, "size": (0, 0)})
    return records


def read_validation(path: Path, truth: Path | None, typed: bool) -> list[Record]:
    """The pictures of a list, with the boxes and levels of the `truth` if that is about them."""
    records, folder = read_list(path)
    listed = {record["file"]: record for record in records}
    official = read_truth(truth) if truth else []
    if not truth or not listed.keys() <= {str(folder / record["file"]) for record in official}:
        if typed:
            raise UserError(f"--ground_truth {truth} lacks pictures of {path}; give that list's truth, or none")
        log(f"no wider_easy_val.mat covers {path}, so faces count by height, {HEIGHTS} px; --ground_truth names it")
        return with_levels_by_height(records)

    log(f"the faces that count are those in {truth}; --ground_truth overrules that")
    locate(official, folder, truth)
    for record in official:
        own = listed.get(record["file"], record | {"id": Path(record["file"]).stem})
        record["id"] = own["id"]
        if len(own["joints"]) == len(record["joints"]):  # for the preview
            record["joints"] = own["joints"]
    return official


def read_sets(args: Args, checkpoint: Record | None) -> tuple[list[Record], list[Record]]:
    """The pictures to train on, of which a test has none, and those to score."""
    train, val, truth = (name and Path(name) for name in (args.train_json, args.val_json, args.ground_truth))
    root = Path(args.data or "data/wider_face")
    if root.is_file():
        train = train or root
    elif args.data or not (train or val):
        if not root.is_dir():
            raise UserError(f"{root}: no such folder; give --data, or --train_json and --val_json")
        files = [Path(file) for file in common.list_files(root)]
        train = train or find_list(files, "train")
        val = val or find_list(files, "val")
        truth = truth or next((file.parent for file in files if file.name == "wider_easy_val.mat"), None)

    if val and (train or args.test):
        return [] if args.test else read_list(train)[0], read_validation(val, truth, bool(args.ground_truth))
    if not train:
        raise UserError("found no list of faces to train on; name one with --train_json, or see docs/faces.md")
    return split_one_list(train, args, checkpoint)


def split_one_list(path: Path, args: Args, checkpoint: Record | None) -> tuple[list[Record], list[Record]]:
    """A fifth is held out. A test scores the same fifth if the run has learnt the rest, and otherwise all."""
    if args.test and not train_pose.has_learnt(args, checkpoint):
        return [], read_validation(path, args.ground_truth and Path(args.ground_truth), bool(args.ground_truth))
    if args.ground_truth:
        raise UserError("--ground_truth needs its validation list; add --val_json")
    train, val = train_pose.hold_out(read_list(path)[0], path)
    log(f"faces count by height, {HEIGHTS} px")
    return [] if args.test else train, with_levels_by_height(val)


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
    faces = iou.argmax(1)
    close = iou.max(1) >= threshold
    wanted = record["levels"][faces]

    first = np.zeros(len(rows), bool)
    first[np.flatnonzero(close)[np.unique(faces[close], return_index=True)[1]]] = True
    return first[:, None] & wanted, ~close[:, None] | wanted


def as_submitted(rows: np.ndarray) -> np.ndarray:
    """x, y, w, h, score as both originals write them for the benchmark: with sides + 1, and rounded."""
    return np.column_stack([(rows[:, :4] + [0, 0, 1, 1]).round(1), rows[:, 4].round(3)])


def average_precision(records: Sequence[Record], detections: Iterable[np.ndarray], threshold: float) -> Record:
    """WIDER's three figures in percent, from each picture's record and its rows of x, y, w, h, score."""
    parts = []
    faces = np.zeros(3, int)
    for record, rows in zip(records, detections, strict=True):
        parts.append((rows[:, 4], *match(rows, record, threshold)))
        faces += record["levels"].sum(0)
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
        figures[level] = 100 * area / int(faces[column]) if faces[column] else None
    return figures
