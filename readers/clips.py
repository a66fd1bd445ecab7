"""Skeleton clips as people keep them: a PYSKL pickle with any splits or none, a .npy file, and Kinetics' rows."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import common
from common import Args, Record, UserError, log
from readers import clip_checks, files, holdout
from readers.splits import split_of

# isort: split
import numpy as np

BENCHMARKS = r"(ntu60|ntu120|gym|ucf101|hmdb51|diving48|k400)_(3danno|hrnet)"  # PYSKL's names for its pickles
MOST_PEOPLE = 10  # in a frame of Kinetics

# ---------------------------------------------------------------- files


def read_annotations(path: str) -> Record:
    """A file -> its "annotations", each with an "id", and its "split", "names", "layout" and "from_videos"."""
    suffix = Path(path).suffix.lower()
    if suffix == ".skeleton" or any(Path(path).rglob("*.skeleton")):
        raise UserError(f"{path}: NTU RGB+D's raw files must become a pickle first; run tools/convert_ntu.py")
    if suffix in files.VIDEO_TYPES or Path(path).is_dir():
        raise UserError(f"{path} is no pickle of clips; for videos, see tools/video_to_clips.py and label_video.py")

    data: Any = {"keypoint": read_array(path)} if suffix == ".npy" else common.read_pickle(path)
    if not isinstance(data, dict):
        data = {"annotations": data}
    elif "keypoint" in data:  # one clip, as pose extraction writes it for a video
        data = {"annotations": [{"frame_dir": path} | data]}

    entries = data.get("annotations")
    if not isinstance(entries, list | tuple) or {isinstance(entry, dict) for entry in entries} != {True}:
        raise UserError(f"{path}: no annotations; it should be a dict of 'split' and 'annotations' (docs/skeleton.md)")

    splits = {} if data.get("split") is None else data["split"]
    if not isinstance(splits, dict) or not all(isinstance(ids, Collection) for ids in splits.values()):
        raise UserError(f"{path}: 'split' must be a dict from each split's name to a list of its ids")

    for index, entry in enumerate(entries):
        entry["id"] = str(entry.get("filename", entry.get("frame_dir", index)))
        if "from_videos" in data and "source" in entry:  # of its video's bytes: the same with any pose model
            entry["digest"] = entry["source"]
    about = {"names": names_in(data, path), "layout": layout_in(data, path), "from_videos": data.get("from_videos")}
    return about | {"annotations": entries, "split": {str(name): ids for name, ids in splits.items()}}


def read_array(path: str) -> np.ndarray:
    try:
        return np.load(path)
    except (ValueError, EOFError, MemoryError):
        raise UserError(f"{path}: not a plain numpy array; save (M, T, V, C) numbers with np.save") from None


def names_in(data: Record, path: str) -> list[str]:
    names = data.get("names")
    if isinstance(names, dict) and set(names) == set(range(len(names))):
        names = [names[label] for label in range(len(names))]
    if names is not None and not isinstance(names, list | tuple | np.ndarray):
        raise UserError(f"{path}: 'names' must be a list, with the name of label 0 first")
    return [] if names is None else [str(name) for name in names]


def layout_in(data: Record, path: str) -> str | None:
    """The skeleton that the file states, as --edges or --layout would."""
    if data.get("edges") is None:
        return data["layout"] if isinstance(data.get("layout"), str) else None

    edges = clip_checks.numbers(data, "edges", path)
    if edges.size and edges.shape[1:] != (2,):
        raise UserError(f"{path}: 'edges' must be pairs of joints, as in [(0, 1), (1, 2)]")
    return ",".join(f"{a:.0f}-{b:.0f}" for a, b in edges)


def unpack_rows(entries: list[Record]) -> None:
    """Kinetics lists people row by row, and keeps the rows in other pickles. Each of those is read once."""
    by_file: dict[str, list[Record]] = {}
    for entry in entries:
        if "frame_inds" in entry:
            by_file.setdefault("" if "keypoint" in entry else str(entry.get("raw_file", "")), []).append(entry)

    for path, group in by_file.items():
        side_file = common.read_pickle(path) if path else {}
        for entry in group:
            where = f"{path or 'the annotations'}: clip {entry['id']}"
            try:
                rows = np.asarray((side_file[entry["frame_dir"]] if path else entry)["keypoint"], np.float16)
                frames = np.asarray(entry.pop("frame_inds"), int)
            except (LookupError, TypeError, ValueError):
                fix = "its raw_file must be a dict from frame_dir to {'keypoint': rows}"
                raise UserError(f"{where} has frame_inds, but no keypoint array; {fix}") from None

            if rows.ndim == 4:  # plain already, and frame_inds tells where its frames came from
                entry.setdefault("keypoint", rows)
            elif rows.ndim != 3 or rows.shape[::2] != (frames.size, 3) or (np.diff(frames.ravel()) < 0).any():
                raise UserError(f"{where} needs a row of (joints, 3) for each of its frame_inds, in rising order")
            else:
                x = scatter_rows(rows, frames.ravel())
                entry |= {"keypoint": x[..., :2], "keypoint_score": x[..., 2]}


def scatter_rows(rows: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """DecompressPose: (rows, V, 3) -> (M, T, V, 3), without the frames that show nobody."""
    _, starts, times, counts = np.unique(frames, return_index=True, return_inverse=True, return_counts=True)
    if counts.max(initial=0) > MOST_PEOPLE:  # then every frame has its surest people first
        rows = rows[np.lexsort((-rows[..., 2].sum(1), times))]

    x = np.zeros((counts.max(initial=0), len(counts), *rows.shape[1:]), rows.dtype)
    x[np.arange(len(rows)) - starts[times], times] = rows
    return x[:MOST_PEOPLE].copy()


# ---------------------------------------------------------------- splits


def choose_splits(args: Args, names: list[str], is_benchmark: bool) -> Record:
    """The name of the split for "train", "val" and "test". A "val" that is none of `names` is to be held out."""
    train = args.train_split or next((name for name in names if "train" in name.lower()), "train")

    # xsub_val for xsub_train, and a validation split before a test split
    partners = [train.replace("train", word) for word in ("val", "valid", "validation", "test")]
    partners += [name for kind in ("val", "test") for name in names if split_of(name) == kind]
    val = args.val_split or next((name for name in partners if name in names and name != train), "val")

    test = args.test_split or val
    if "val_split" in args.typed and "test_split" not in args.typed:  # it overrules a config's test split too
        test = val
    if split_of(val) == "test" and not (args.val_split or is_benchmark):  # it must not choose best.pth
        val = "val"
    return {"train": train, "val": val, "test": test}


def select(data: Record, name: str, source: str) -> list[Record]:
    """Copies of the annotations of a split. "all" has every clip, and so has "train" in a file without splits."""
    listed = data["split"]
    ids = set(map(str, listed.get(name, [])))
    has_all = name not in listed and name in ("all", None if listed else "train")
    chosen = [entry | {"split": name} for entry in data["annotations"] if has_all or entry["id"] in ids]
    if not chosen:
        flags = "--train_split, --val_split and --test_split"
        raise UserError(f"{source}: no clip in split {name}; {flags} take {[*listed, 'all']}")
    if lost := ids - {entry["id"] for entry in chosen}:
        log(f"warning: split {name} lists {common.plural(len(lost), 'id')} without an annotation, such as {min(lost)}")
    return chosen


def read_sets(args: Args, checkpoint: Any, prepare: Callable[..., Record]) -> Record:
    """A pickle's "roles", "splits" and "names", for train_skeleton.py's load_data. `prepare` is its prepare_clip."""
    source = args.data
    data = read_annotations(source)
    listed = list(data["split"])
    is_published = bool(listed and re.fullmatch(BENCHMARKS, Path(source).stem))
    is_benchmark = is_published and args.recipe in (None, "pyskl") and not args.group_by
    roles = choose_splits(args, listed, is_benchmark)

    names = dict.fromkeys(roles.values())
    if "val" not in listed and not (args.val_split and len(listed) > 1):
        names.pop("val", None)  # the hold-out makes it
    if args.test and roles["test"] in names:  # the others only tell what the weights have learnt
        others = [] if is_benchmark else listed or ["train"]
        names = dict.fromkeys(name for name in names if name == roles["test"] or name in others)
    if not args.test and (unused := [name for name in listed if name not in names]):
        chosen = ", ".join(f"--{role}_split {name}" for role, name in roles.items())
        log(f"splits: {chosen}; not used: {', '.join(unused)}")

    splits = {name: select(data, name, source) for name in names}
    del data["annotations"]
    unpack_rows([entry for split in splits.values() for entry in split])
    for name, split in splits.items():
        splits[name] = [clip_checks.tidy(entry, source) | {"label": read_label(entry, source)} for entry in split]
        if all(map(clip_checks.is_empty, splits[name])):
            raise UserError(f"{source}: the clips of {name} {clip_checks.NOBODY}; {clip_checks.NO_SCORES}")

    # A split that is scored under the name of the training set, or as "all", claims nothing.
    claims_nothing = roles["test" if args.test else "val"] in (roles["train"], "all")
    if not (is_benchmark or claims_nothing):
        data["learnt"] = hold_out(args, roles, splits, checkpoint, prepare)

    roles = {"test": roles["test"]} if args.test else roles
    splits = {name: splits[name] for name in roles.values()}
    labels = {entry["label"] for split in splits.values() for entry in split}
    if not args.test:
        check_labels(labels, splits[roles["train"]], roles["train"], source)
    if not (args.continues and checkpoint["ours"]):
        data["names"] = class_names(args, checkpoint, data["names"], max(labels) + 1)
    elif max(labels) >= len(checkpoint["spec"]["names"]):
        raise common.DataChanged(f"{source} has a class that this run lacks, {max(labels)}; add --fresh to start over")
    return data | {"roles": roles, "splits": splits, "benchmark": is_benchmark}


def hold_out(args: Args, roles: Record, splits: Record, checkpoint: Any, prepare: Any) -> Record:
    """Change `splits` and `roles`, so that no clip is both learnt and scored. Returns the record of what is learnt."""
    sides = {name: role for role, name in reversed(roles.items()) if name in splits}
    if roles["test"] == "all":
        del sides["all"]
    samples = [as_sample(entry, sides[name]) for name in splits if name in sides for entry in splits[name]]
    check_ids(samples, args.data)

    def checksum(entries: list[Record]) -> tuple[int, str]:
        clips = common.Packed(prepare(entry, checkpoint["spec"], args.data) for entry in entries)
        return len(clips), common.data_checksum(clips)

    sets, record = holdout.make_sets(args, samples, checkpoint, checksum)

    # A set has the name of the split that it comes from, unless it is held out of the training split.
    found = {}
    for role, entries in sets.items():
        name = roles["train"] if role == "train" else entries[0]["split"]
        if role != "train" and name == roles["train"]:
            name = "held_out" if name == "val" else "val"
        splits[name] = entries
        found[role] = name

    if roles["test"] not in (roles["train"], "all"):
        if args.test and roles["test"] in sides and roles["test"] not in found.values():
            raise UserError(f"{args.data}: the weights have learnt every clip of {roles['test']}; give other clips")
        roles["test"] = found.get("test") or found["val"]
    roles |= found
    return record


def as_sample(entry: Record, side: str) -> holdout.Sample:
    content = entry["keypoint"]
    if "digest" in entry or clip_checks.is_empty(entry):  # two clips that show nobody are no copies of each other
        content = np.array(list(map(ord, str(entry.get("digest", entry["id"])))))

    group, video = str(entry.get("group", "")), str(entry.get("video", entry["id"]))
    return holdout.Sample(entry["id"], [content], entry["label"], side, group, video, entry)


def check_ids(samples: list[holdout.Sample], source: str) -> None:
    """Splits list ids, so they cannot part clips that share one."""
    learnt = Counter(sample.name for sample in samples if sample.split == "train")
    for sample in samples:
        if sample.split != "train" and learnt[sample.name] > 1:
            found = f"two splits list {sample.name}, which {learnt[sample.name]} clips have"
            raise UserError(f"{source}: {found}; give each its own frame_dir")


# ---------------------------------------------------------------- classes


def read_label(entry: Record, source: str) -> int:
    label = entry.get("label")
    if isinstance(label, int | float | np.number) and 0 <= label < common.MAX_CLASSES and label == int(label):
        return int(label)
    fix = f"give one whole number from 0 and below the limit of {common.MAX_CLASSES:,} classes"
    raise UserError(f"{source}: clip {entry['id']} has the label {label!r:.40}; {fix}")


def check_labels(labels: set[int], entries: list[Record], train: str, source: str) -> None:
    """`labels` are those of all splits, and `entries` the clips of the split `train`."""
    taught = {entry["label"] for entry in entries if not clip_checks.is_empty(entry)}
    if lost := {entry["label"] for entry in entries} - taught:
        raise UserError(f"{source}: every clip of class {min(lost)} in {train} shows nobody; add one that does")
    if len(taught) < 2:
        raise UserError(f"{source}: a single class in {train} leaves nothing to learn; add another's clips")

    if min(labels) > 0:
        log(f"warning: labels start at {min(labels)}, so class 0 has no clip; the numbers are kept as they are")
    if untaught := set(range(min(labels), max(labels) + 1)) - taught:
        log(f"warning: {train} has no clip of {common.plural(len(untaught), 'class')}, such as {min(untaught)}")


def class_names(args: Args, checkpoint: Record | None, own: list[str], count: int) -> list[str]:
    """The pickle's `own` names, or else those of a labels.txt beside it. Weights under test must agree."""
    tested = checkpoint["spec"] if checkpoint and args.test else {}
    if "names" in tested and "classes" not in args.typed:
        known = tested["names"]
        for label, name in enumerate(own):
            if known[label : label + 1] != [name] and name in known:
                found = f"{name} is class {label} in {args.data} and class {known.index(name)} in the weights"
                raise UserError(f"{found}; number the labels as in training")

    path = Path(args.data).with_name("labels.txt")
    if own or args.classes or "names" in tested or not path.exists():
        return own

    count = (args.backbone if args.config else tested.get("model", {})).get("num_classes", count)
    names = common.read_lines(path)
    if len(names) != count:
        log(f"warning: {path} has {len(names)} names for {count} classes, and is ignored")
        return []
    log(f"the class names are read from {path}; --classes overrides that")
    return names
