"""Keypoint labels as people keep them: finding them and their pictures, checking both, and holding some out.

Records and skeletons are those of train_pose.py.
"""

import collections
import os
import re
import struct
import urllib.parse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import common
from common import Args, Record, UserError, log
from readers import coco_labels, holdout, sides, splits

# isort: split
import cv2
import numpy as np

AS_STORED = cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION
EXIF_TURN = rb"\x01\x12\0\x03\0\0\0\x01\0[\x05-\x08]|\x12\x01\x03\0\x01\0\0\0[\x05-\x08]\0"  # in either byte order


def read_sets(args: Args, checkpoint: Record | None, read_coco: Callable, checksum: Callable) -> tuple:
    """As train_pose.py's, whose functions `read_coco` and `checksum` are."""
    labels = find_labels(args)
    parts = {split: read_labels(*labels[split], read_coco) for split in labels}
    first = next(iter(labels))
    source = labels[first][0]
    skeleton = parts[first][1]
    log(f"skeleton: {common.plural(len(skeleton['names']), 'joint')}, category ids {skeleton['categories']!s:.60}")

    sets = {}
    for split, (path, _) in labels.items():
        sets[split], own = parts[split]
        if own["names"] != skeleton["names"]:
            raise UserError(f"{source} and {path} name different joints; give both the same skeleton")
        unknown = sorted({*own["categories"]} - {*skeleton["categories"]})
        if unknown == own["categories"]:
            raise UserError(f"{source} and {path} have no category id in common; number them alike")
        if unknown:
            log(f"warning: {path} has the category ids {unknown[:8]}, which {source} lacks")

        find_pictures(sets[split], picture_folder(sets[split], path), path, args.exif)
        check_objects(sets[split], skeleton["names"], path)

    record = None
    is_benchmark = args.recipe == "coco" and skeleton["names"] == sides.COCO_NAMES and len(sets.get("val", [])) == 5000
    if not is_benchmark:
        sets, record = hold_out(args, sets, checkpoint, checksum, source)
    if not (args.test or (args.continues and checkpoint and checkpoint["ours"])):  # those have their own
        labelled = [one for one in sets["train"] if len(one["joints"])]
        skeleton["mirror"] = sides.choose_mirror(args, skeleton, stacked(labelled[:2000], "joints"))
    return sets, skeleton, record


def read_labels(path: Path, coco: Record | None, read_coco: Callable) -> tuple[list[Record], Record]:
    """The records and the skeleton of what `find_labels` has found."""
    coco = coco or common.read_json(path)
    records, skeleton = read_coco(coco_labels.completed(coco, path))
    return records, skeleton | coco.get("of_the_skeleton", {})


def hold_out(args: Args, sets: Record, checkpoint: Record | None, checksum: Callable, source: Any) -> tuple:
    """The records to train on and to score, by split, and what the checkpoint is to store of that."""
    samples = []
    for split, records in sets.items():
        for record in records:
            file = record["file"]
            folder = Path(file).parent
            video = folder.name if folder.parent.name == "labeled-data" else None  # DeepLabCut's frames
            samples.append(holdout.Sample(file, [file], record["ignored"].all(), split, video=video, item=record))

    def count_and_checksum(records: list[Record]) -> tuple[int, str]:
        learnt = [record for record in records if len(record["boxes"])]
        return len(learnt), checksum(learnt)

    return holdout.make_sets(args, samples, checkpoint, count_and_checksum, args.data or source)


# ---------------------------------------------------------------- which file is which


def find_labels(args: Args) -> dict[str, tuple[Path, Any]]:
    """By split: a file, and what it holds in COCO's form, or None if it is a COCO json itself."""
    typed = {"train": args.train_json, "val": args.val_json}
    found: Record = {split: (Path(file), None) for split, file in typed.items() if file}
    if (args.data or not found) and len(found) < 2:
        found = find_in(Path(args.data or "data/coco"), args) | found

    if args.test and "val" in found:
        return {"val": found["val"]}
    if "train" not in found and not args.test:
        raise UserError(f"{args.data or args.val_json} gives nothing to train on; add --train_json, or --test")
    if "val" in found:
        found.pop("test", None)
    return {split: found[split] for split in ("train", "val", "test") if split in found}


def find_in(root: Path, args: Args) -> Record:
    if not root.exists():
        raise UserError(f"{root}: no such folder or file; give --data, or --train_json and --val_json")
    folder = root.parent if root.is_file() else root
    if root.suffix.lower() != ".json":
        if (folder / "labeled-data").is_dir() or any(folder.glob("CollectedData*")):
            from readers import deeplabcut

            return {"train": (folder / "config.yaml", deeplabcut.read_project(folder))}

        configs = [root] if root.is_file() else sorted(root.glob("[!.]*.y*ml"))
        configs = [path for path in configs if "kpt_shape" in common.read_text(path)]
        if len(configs) > 1:
            raise UserError(f"{configs[0]} and {configs[1]} both describe a YOLO set; give one as --data")
        if configs:
            from readers import yolo_pose

            return {split: (configs[0], coco) for split, coco in yolo_pose.read_splits(configs[0]).items()}

    chosen = {"train": root} if root.is_file() else choose_json(root, args)
    return {split: (path, None) for split, path in chosen.items()}


def choose_json(root: Path, args: Args) -> dict[str, Path]:
    """Among the json files in a folder and one level down, by their names or else their folders'."""
    standard = {split: root / f"annotations/person_keypoints_{split}2017.json" for split in ("train", "val")}
    if all(path.is_file() for path in standard.values()):
        return standard

    paths = sorted([*root.glob("[!.]*.[jJ][sS][oO][nN]"), *root.glob("[!._]*/[!.]*.[jJ][sS][oO][nN]")])
    if any("keypoint" in path.name for path in paths):  # COCO's folder holds other annotations too
        paths = [path for path in paths if not re.match("captions_|instances_|image_info_", path.name)]
    if not paths:
        raise UserError(f"{root} holds no COCO json, no YOLO yaml with kpt_shape and no DeepLabCut labeled-data")

    by_split = collections.defaultdict(list)
    for path in paths:
        named = splits.split_of(path.stem) or splits.split_of(path.parent.relative_to(root).name)
        by_split["train" if len(paths) == 1 and not args.train_json else named].append(path)

    wanted = {"train": by_split["train"] or by_split[None]}
    if args.train_json or (args.test and by_split["val"]):
        wanted = {}
    if not args.val_json:
        wanted |= {"val": by_split["val"]} if by_split["val"] else {"test": by_split["test"]}

    chosen = {}
    for split, found in wanted.items():
        for pattern in ("keypoint", "^(?!.*train.?val)"):  # a trainval file holds the validation images too
            found = [path for path in found if re.search(pattern, path.name.lower())] or found
        if len(found) > 1:
            raise UserError(
                f"{found[0]} and {found[1]} both look like {split}; choose with --train_json and --val_json"
            )
        if found:
            chosen[split] = found[0]

    roles = {path: split for split, path in chosen.items()}
    uses = ", ".join(f"{path} ({roles.get(path, 'unused')})" for path in [*roles, *sorted({*paths} - {*roles})][:8])
    log(f"json files, judged by their names: {uses}; --train_json and --val_json overrule that")
    return chosen


def read_yaml(path: Path) -> Record:
    import yaml

    try:
        return dict(yaml.safe_load(common.read_text(path)))
    except (yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{path}: not a YAML table of settings ({error!s:.200}); mend it") from None


# ---------------------------------------------------------------- the labels


def stacked(records: Sequence[Record], key: str) -> np.ndarray:
    return np.concatenate([record[key] for record in records])


def check_objects(records: list[Record], names: list[str], source: Path) -> None:
    """Count what will teach nothing, and say so."""
    joints, boxes, ignored = (stacked(records, key) for key in ("joints", "boxes", "ignored"))
    flat = ~ignored & ~boxes[:, 2:].all(1)
    if (ignored | flat).all():
        causes = "each is a crowd, has v = 0 or NaN in all joints, or has a box with a side of 0"
        raise UserError(f"{source} has no usable object: {causes}; mend the labels")
    tiny = ~ignored & (joints[..., :2] <= 1).all((1, 2))
    if (ignored | tiny).all():
        raise UserError(f"{source}: all joints lie within the first pixel; give coordinates in pixels")

    faults = {
        "are ignored: crowds, or num_keypoints 0, or v = 0 for every joint": ignored,
        "have a box with a side of 0, and are not learnt; give real boxes": flat,
        "have labelled joints outside the image": np.concatenate([outside(one, one["size"]) for one in records]),
        "lie within the first pixel; give coordinates in pixels": tiny,
    }
    for fault, objects in faults.items():
        if objects.any():
            log(f"warning: {source}: {objects.sum()} of {len(objects)} objects {fault}")
    if never := [names[joint] for joint in np.flatnonzero(~(joints[..., 2] > 0).any(0))]:
        log(f"warning: {source}: no object has a label for {', '.join(never[:8])}" + " ..." * (len(never) > 8))


def outside(record: Record, size: Any) -> np.ndarray:
    """Which objects have a labelled joint outside a picture of this (height, width)."""
    points = record["joints"][..., :2]
    return (((points < 0) | (points > size[::-1])).any(2) & (record["joints"][..., 2] > 0)).any(1)


def in_terms_of(labelled: Record, spec: Record, is_named: bool) -> Record:
    """A checkpoint's `spec` for a test on data with another skeleton. CenterNet's checkpoints hold no names."""
    names, ours, theirs = spec["names"], spec["categories"], labelled["categories"]
    if len(names) != len(labelled["names"]):
        raise UserError(f"the checkpoint has {len(names)} joints, the data {len(labelled['names'])}; check both")
    if not is_named:
        spec = spec | {"mirror": sides.mirror_order(labelled["names"])} | labelled
    elif any(name != other and other in names for name, other in zip(names, labelled["names"], strict=True)):
        raise UserError(f"the data has the checkpoint's joints in another order; export them as {names[:30]}")

    ids = f"the checkpoint has the category ids {ours[:8]}, the data {theirs[:8]}"
    if set(theirs) <= set(ours):
        return spec | {"categories": ours}
    if len(theirs) == len(ours):
        log(f"warning: {ids}, and they are matched in this order")
        return spec | {"categories": theirs}
    if set(ours) < set(theirs):
        log(f"warning: {ids}, so the other objects count as missed")
        return spec | {"categories": ours}
    raise UserError(f"{ids}; check both")


# ---------------------------------------------------------------- the pictures


def picture_folder(records: list[Record], path: Path, more: Sequence[str] = (), above: int = 1) -> Path:
    """Where the file names start from: beside the labels or above them, perhaps in a folder of their own."""
    split = path.stem.split("_")[-1]
    names = split, f"images/{split}", "images", "image", *more, ""
    folders = [top / name for top in (path.parent, *path.absolute().parents[1 : 1 + above]) for name in names]
    return max(folders, key=lambda folder: sum((folder / record["file"]).is_file() for record in records[:20]))


def find_pictures(records: list[Record], folder: Path, source: Path, exif: str | None) -> None:
    """Give each record a "file" that exists, its "size", and how to turn it."""
    for record in records:
        record["file"] = str(folder / record["file"])
    find_strays(records, source)
    measure(records, source, exif)


def find_strays(records: list[Record], source: Path) -> None:
    """An export may name pictures by their place in the tool's own store. Find those by the ends of their paths."""
    missing = [record["file"] for record in records if not os.path.isfile(record["file"])]
    if not missing:
        return
    if len(missing) < len(records):  # the paths are right, so a namesake elsewhere is another picture
        raise UserError(f"{source}: {common.plural(len(missing), 'image')} missing, such as {missing[0]}; add them")

    def parts(path: str) -> list[str]:  # Label Studio quotes names, and puts an id before an upload's
        words = re.split(r"/|\?d=", urllib.parse.unquote(path))
        return [re.sub(r"^[0-9a-f]{8}-", "", word) for word in reversed(words)]

    root = source.absolute().parent
    if root.name.lower().startswith(("annotation", "label")):
        root = root.parent
    by_name = collections.defaultdict(list)
    for path in common.list_files(root, common.IMAGE_TYPES):
        by_name[parts(path)[0]].append(path)

    owners: dict[str, str] = {}
    for record in records:
        stated = record["file"]
        name = os.path.basename(stated)
        fits = {
            path: (path.endswith(name), len(os.path.commonprefix([parts(path), parts(stated)])))
            for path in by_name[parts(stated)[0]]
        }
        best = [path for path in fits if fits[path] == max(fits.values())]
        if not best:
            raise UserError(f"{source}: no picture in {root} is named {name}; put the images there")
        if len(best) > 1 or owners.setdefault(best[0], stated) != stated:
            raise UserError(f"{source}: {name} may be {best[-1]} or another picture; give file_name as it lies here")
        record["file"] = best[0]
    log(f"{source}: the images were found by their names, such as {records[0]['file']}")


def stated_size(head: bytes) -> tuple[int, int] | None:
    """(height, width) by the header of a PNG or a JPEG. Decoding all of COCO for it would take minutes."""
    if head.startswith(b"\x89PNG"):
        return int.from_bytes(head[20:24], "big"), int.from_bytes(head[16:20], "big")

    offset = 2
    while head.startswith(b"\xff\xd8") and head[offset : offset + 1] == b"\xff" and offset + 9 <= len(head):
        kind, length, _, height, width = struct.unpack_from(">xBHBHH", head, offset)
        if kind in (0xC0, 0xC1, 0xC2):
            return height, width
        offset += 2 + length
    return None


def sizes_of(file: str) -> tuple[Any, Any]:
    """A picture's (height, width) upright and as stored."""
    with open(file, "rb") as opened:
        head = opened.read(2**17)
    if re.search(EXIF_TURN, head):
        return common.read_image(file).shape[:2], common.read_image(file, AS_STORED).shape[:2]
    size = stated_size(head) or common.read_image(file).shape[:2]
    return size, size


def measure(records: list[Record], source: Path, exif: str | None) -> None:
    """Check each picture's size. Tools list a photo with an EXIF turn at its stored size, however they show it."""
    turned = []
    for record in records:
        upright, stored = sizes_of(record["file"])
        if not all(record["size"]) or record["size"] == upright:
            record["size"] = upright
        elif record["size"] == stored:
            turned.append(record)
        else:
            raise UserError(f"{record['file']} is {upright}, but {source} says {record['size']}; mend one of them")
    if not turned:
        return

    photos = common.plural(len(turned), "photo")
    found = f"{source} lists {photos} with an EXIF turn at the stored size, such as {turned[0]['file']}"
    if not exif:
        only_upright = only_stored = 0
        for record in turned:
            off_stored, off_upright = outside(record, record["size"]), outside(record, record["size"][::-1])
            only_upright += (off_stored & ~off_upright).sum()
            only_stored += (off_upright & ~off_stored).sum()
        if bool(only_upright) == bool(only_stored):
            raise UserError(f"{found}; say how the labelling tool showed them, with --exif upright or --exif stored")
        exif = "upright" if only_upright else "stored"
        log(f"warning: {found}. Their joints fit only the {exif} picture, so that is taken; --exif overrules it")

    for record in turned:
        record |= {"size": record["size"][::-1]} if exif == "upright" else {"flags": AS_STORED}
