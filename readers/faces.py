"""Lists of faces, as WIDER FACE, RetinaFace and CenterFace's port have them, and WIDER's truth files."""

import io
import re
from pathlib import Path

import common
from common import Args, Record, UserError, log
from readers.splits import split_of

# isort: split
import numpy as np

POINTS = ["left_eye", "right_eye", "nose", "left_mouth", "right_mouth"]  # the picture's left
SKELETON = {"names": POINTS, "edges": [], "categories": [1], "mirror": [1, 0, 2, 4, 3]}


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


def read_list(path: Path) -> Record:
    return common.read_json(path) if path.suffix.lower() == ".json" else read_text_list(path)


def faces_in(coco: Record, source: Path) -> list[Record]:
    """Where some categories are called faces, only those. Otherwise all, as in a set of `mask` and `no_mask`."""
    named = {kind["id"] for kind in coco.get("categories", []) if "face" in str(kind.get("name")).lower()}
    faces = [face for face in coco["annotations"] if face.get("category_id") in named] or coco["annotations"]
    if not faces:
        raise UserError(f"{source} lists no face; give a list with boxes")
    if len({str(face.get("category_id")) for face in coco["annotations"]}) > 1:
        log(f"{source} has several categories; by their names, {len(faces)} of {len(coco['annotations'])} are faces")
    return [face | {"category_id": 1} for face in faces]


def find_list(paths: list[Path], split: str) -> Path | None:
    """The port's json, else RetinaFace's label.txt, else WIDER's own list, which has no points."""
    for pattern in (r".*\.json", r"label\.txt", r".*_bbx_gt\.txt"):
        named = [file for file in paths if re.fullmatch(pattern, file.name.lower())]
        found = [file for file in named if (split_of(file.stem) or split_of(file.parent.name)) == split]
        if len(found) > 1:
            raise UserError(f"{found[0]} and {found[1]} both look like {split} lists; choose with --{split}_json")
        if found:
            log(f"{found[0]} is the {split} list, judged by its name; --{split}_json overrules that")
            return found[0]
    return None


def find_lists(args: Args) -> tuple[Path | None, Path | None, Path | None]:
    """The training list, the validation list and the folder of the truth."""
    train, val, truth = (name and Path(name) for name in (args.train_json, args.val_json, args.ground_truth))
    root = Path(args.data or "data/wider_face")
    if root.is_file():
        train = train or root
    elif args.data or not (train or val):
        if not root.is_dir():
            raise UserError(f"{root}: no such folder; give --data, or --train_json and --val_json")
        paths = [Path(file) for file in common.list_files(root, (".json", ".txt", ".mat"))]
        train = train or find_list(paths, "train")
        val = val or find_list(paths, "val")
        truth = truth or next((file.parent for file in paths if file.name == "wider_easy_val.mat"), None)
    return train, val, truth


def read_level(path: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each picture of one truth file: all its boxes, and which of them count."""
    from scipy.io import loadmat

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
