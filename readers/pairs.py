"""Flow data beyond RAFT's five sets: own pairs and masks, Chairs2 and Middlebury; the checks and hold-out of all."""

import functools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import common
from common import Args, Record, UserError, log, plural
from readers import holdout, splits

Pair = tuple[str, ...]  # the files of frame 1, frame 2, the truth, and perhaps a mask
Sources = dict[str, list[Pair]]  # by a name such as "own" or "sintel_final"

# ---------------------------------------------------------------- layouts


def list_named(folder: Path) -> list[Pair]:
    """NAME_img1, NAME_img2 and NAME_flow with any suffixes, or the same under Chairs2's names."""
    names = common.list_folder(folder) if folder.is_dir() else []
    files = {Path(name).stem: name for name in names}
    for name in names:
        if name.lower().endswith((".flo", ".pfm")):
            files[Path(name).stem] = name  # a png of the same name is its colour picture
        elif re.fullmatch(r".*_valid\.(?!png$|PNG$)\w+", name):
            raise UserError(f"{folder / name}: a mask must be a png; save it as NAME_valid.png")

    pairs = []
    for endings in (("_img1", "_img2", "_flow"), ("-img_0", "-img_1", "-flow_01")):
        for name in sorted({stem.removesuffix(end) for stem in files for end in endings if stem.endswith(end)}):
            found = [files.get(name + end, name + end + ".*") for end in endings]  # a missing one is reported later
            pairs.append(tuple(f"{folder}/{file}" for file in found))
    return pairs


def subfolders(folder: Path) -> list[Path]:
    return [folder / name for name in common.list_subfolders(folder) if (folder / name).is_dir()]


def list_split(folder: Path) -> list[Pair]:
    """The pairs in a folder, or else in its subfolders."""
    return list_named(folder) or [pair for scene in subfolders(folder) for pair in list_split(scene)]


def find_parts(root: Path) -> Sources:
    """The pairs by split. Where there are no splits, all is "train"."""
    inside = {folder: pairs for folder in subfolders(root) if (pairs := list_split(folder))}
    parts = {split: inside[folder] for split, folder in splits.find_splits(inside).items()}
    if loose := list_named(root):
        parts.setdefault("train", loose)
    elif not parts:  # the folders are scenes, or only wrap the splits
        for folder in inside:
            for split, pairs in find_parts(folder).items():
                parts.setdefault(split, []).extend(pairs)

    if not any(os.path.exists(pair[2]) for pair in parts.get("test", ())):
        parts.pop("test", None)
    return parts


def list_own(root: Path, part: str) -> list[Pair]:
    """Without a split to score, it gives the training pairs, of which `hold_out` then takes some."""
    parts = find_parts(root)
    order = ["train"] if part == "train" else ["val", "test", "train"]
    return next(filter(None, map(parts.get, order)), [])


def split_chairs(folder: Path, part: str) -> list[str]:
    """The names of a part's pairs, where the official split is missing. Every 36th validates, and "test" is all."""
    found = (re.fullmatch(r"(.*)_(img\d\.ppm|flow\.flo)", name) for name in common.list_folder(folder))
    names = sorted({match[1] for match in found if match})
    if part == "train":
        del names[::36]
        return names
    log(f"warning: {folder} has no FlyingChairs_train_val.txt, so this is not the official split")
    return names[::36] if part == "val" else names


def list_middlebury(root: Path, part: str) -> Iterator[Pair]:
    for truths in sorted(root.glob("other-gt-flow/[!.]*/")):
        frames = root / "other-data" / truths.name
        yield f"{frames}/frame10.png", f"{frames}/frame11.png", f"{truths}/flow10.flo"


TRAIN = "[Tt][Rr][Aa][Ii][Nn]*"
LAYOUTS: Record = {  # as in train_flow.py
    "chairs2": (list_own, "train/*-img_0.png", "val/*-img_0.png"),
    "middlebury": (list_middlebury, "other-data", "other-gt-flow"),
    "own": (list_own, "*_img1.*", "*-img_0.*", f"{TRAIN}/*_img1.*", f"{TRAIN}/*/*_img1.*", "val/*_img1.*"),
}


def find_sets(root: Path, standard: Record, recognise: Callable) -> Record:
    """As train_flow.find_sets, of its `standard` layouts and those above. Each set is listed through `complete`."""
    layouts = standard | LAYOUTS
    folders = [root] if recognise(root, layouts) else subfolders(root)
    kinds = {folder: kind for folder in folders if (kind := recognise(folder, layouts))}
    if set(kinds.values()) <= {"own"}:  # scenes, or splits of any spelling
        if not list_split(root):
            raise UserError(f"{root}: no flow data in a known layout; name your own NAME_img1, NAME_img2 and NAME_flow")
        kinds = {root: "own"}

    sets: Record = {}
    for folder, kind in kinds.items():
        if kind in sets:
            raise UserError(f"{folder} and {sets[kind][1]} have the same layout; give --data one of them")
        sets[kind] = functools.partial(complete, layouts[kind][0]), folder
    return sets


def complete(list_pairs: Callable, root: Path, part: str) -> list[Pair]:
    """The pairs whose truth is there, each with its mask if it has one. A missing frame is an error."""
    pairs = list(list_pairs(root, part))
    if absent := {frame for pair in pairs for frame in pair[:2] if not os.path.exists(frame)}:
        raise UserError(f"{root} lacks {plural(len(absent), 'frame')}, such as {min(absent)}; finish the download")
    if lost := [pair[2] for pair in pairs if not os.path.exists(pair[2])]:
        log(f"warning: {plural(len(lost), 'pair')} left out of {root} for lack of truth, such as {lost[0]}")
    return with_truth(pairs)


def with_truth(pairs: list[Pair]) -> list[Pair]:
    whole = []
    for pair in filter(lambda pair: os.path.exists(pair[2]), pairs):
        named = re.fullmatch(r"(.*)_flow\.\w+", pair[2])
        masks = [f"{named[1]}_valid.png", f"{named[1]}_valid.PNG"] if named else []
        whole.append((*pair, *filter(os.path.exists, masks))[:4])
    return whole


# ---------------------------------------------------------------- masks and checks


def read_mask(path: str, size: tuple[int, ...]) -> np.ndarray:
    """False where it is black or transparent, at any bit depth."""
    pixels = np.atleast_3d(common.read_image(path, cv2.IMREAD_UNCHANGED)) > 0
    if pixels.shape[:2] != size:
        raise UserError(f"{path}: this mask and its truth differ in size; mend or remove it")

    coloured = pixels[..., :3].max(2)
    if pixels[..., 3:].all():
        return coloured
    opaque = pixels[..., 3]
    return opaque & coloured if coloured[opaque].any() else opaque  # black on a transparent ground


def check_truth(args: Args, train: Sources, scored: Sources, read: Callable, is_sparse: Callable, longest: int) -> None:
    """Read some pairs of each set now, so that a fault that they share shows before training."""
    only_scored = [(name, pairs) for name, pairs in scored.items() if pairs not in train.values()]
    for name, pairs in [*train.items(), *only_scored]:
        looked_at = pairs[:: math.ceil(len(pairs) / 64)]
        empty = []
        still = sparse = 0
        for pair in looked_at:
            _, flow, valid = read(pair)
            if not (valid & (cv2.magnitude(flow[..., 0], flow[..., 1]) < longest)).any():
                empty.append(pair[2])
            elif not flow.any():
                still += 1
            sparse += is_sparse(name, pair, valid, args.truth)

        of_them = f"of the {plural(len(looked_at), 'pair')} of {name} that were checked"
        if empty:
            problem = f"{len(empty)} {of_them} have no valid vector under {longest} px, such as {empty[0]}"
            if len(empty) == len(looked_at):
                raise UserError(
                    f"{problem}; check the truth's encoding, and that masks are not black where it is known"
                )
            log(f"warning: {problem}; they teach nothing")
        if still:
            log(f"warning: {still} {of_them} have a truth of zero everywhere")
        if sparse and not args.test:
            log(f"data: {sparse} {of_them} have sparse truth, which is resized vector by vector (--truth)")


# ---------------------------------------------------------------- the hold-out


def kind_of(name: str) -> str:
    return name.partition("_")[0]


def sequence_of(kind: str, pair: Pair) -> str:
    """What the pairs of one sequence have in common: their truth's folder, and its name but for the last number."""
    if kind == "things":
        return str(Path(pair[2]).parents[2])  # forward and backward
    if kind.startswith("kitti"):
        return ""  # a pair a scene
    folder, name = os.path.split(pair[2])
    return os.path.join(folder, re.sub(r"\d+(\D*|-flow_01\.\w+)$", "", name))


def as_samples(kind: str, root: Path, sources: Sources) -> list[holdout.Sample]:
    """All of one set, with (source, pair) as the items. A set that has no splits is all "train"."""
    if kind in ("own", "chairs2"):
        parts = find_parts(root)
        log_unused(root, parts)
        if {"val", "test"} <= parts.keys():  # no list has had the test split yet
            complete(lambda *_: parts["test"], root, "test")
        rows = [(split, kind, pair) for split, pairs in parts.items() for pair in with_truth(pairs)]
    else:
        rows = [("train", name, pair) for name, pairs in sources.items() for pair in pairs]

    # Pairs that are only numbered through may be of any scenes; their frames tell.
    has_sequences = len({sequence_of(kind, pair) for split, _, pair in rows if split == "train"}) > 1
    samples = []
    for split, name, pair in rows:
        video = sequence_of(kind, pair) if has_sequences and split == "train" else None
        group = pair[2]  # Sintel's two passes share their truth
        samples.append(holdout.Sample(pair[0], pair[:2], None, split, group, video, (name, pair)))
    return samples


def log_unused(root: Path, parts: Sources) -> None:
    found = {pair for folder in (root, *subfolders(root)) for pair in list_split(folder)}
    for folder in sorted({os.path.dirname(pair[0]) for pair in found.difference(*parts.values())}):
        log(f"warning: the pairs in {folder} are ignored; only train, val and a test with truth are read")


def learnt_unrecorded(args: Args, checkpoint: Record, sets: Record, kind: str, scored: Any) -> bool:
    """Whether a run that recorded no split took this set, and so all of it. `scored` is its data set."""
    settings = checkpoint["settings"]
    same_name = settings["data"] and Path(settings["data"]).name == Path(args.data or "").name
    in_its_mix = len(sets) == 1 or kind in map(kind_of, settings.get("mix") or sets)
    count, checksum = checkpoint["checksums"]["data"]
    if (same_name and in_its_mix) or checksum == scored.checksum:
        return True
    if args.test and kind == "own" and settings["data"] and len(scored) > count:
        cause = f"{sets[kind][1]} may hold the {plural(count, 'pair')} that the checkpoint learnt"
        raise UserError(f"{cause}, as it did not record which; put pairs that it has never seen in a val folder")
    return False


def by_source(names: Iterable[str], items: Iterable[tuple[str, Pair]]) -> Sources:
    return {name: [pair for source, pair in items if source == name] for name in names}


def divide(
    args: Args, checkpoint: Any, sets: Record, kind: str, train: Sources, scored: Sources, dataset: Callable
) -> tuple[Sources, Sources, Any]:
    """`hold_out` for the sources of one set."""
    root = sets[kind][1]
    samples = as_samples(kind, root, train | scored)
    given = {sample.split for sample in samples} - {"train"}
    as_learnt = {f"{name}_train": pairs for name, pairs in scored.items()}  # must not pass for a held-out figure

    if not given and checkpoint and checkpoint.get("split") == "unrecorded":
        if (args.continues and train) or learnt_unrecorded(args, checkpoint, sets, kind, dataset(scored)):
            return train, as_learnt, "unrecorded"
        checkpoint = None

    learnt_before = len(holdout.recorded(checkpoint)["learnt"])
    if train:
        is_whole = len(samples) == 1 or not scored
    elif given:
        is_whole = False
    elif learnt_before:
        is_whole = len(holdout.all_learnt(samples, checkpoint)["learnt"]) == learnt_before
    else:  # all of it is new
        return train, scored, holdout.all_learnt([])
    if is_whole:
        return train, as_learnt, holdout.all_learnt([sample for sample in samples if sample.split == "train"])

    as_asked = Args(**vars(args) | {"test": not train})  # a set may only validate
    parts, record = holdout.make_sets(as_asked, samples, checkpoint, source=root)
    scored = by_source(scored, parts.get("val", ()))
    if "test" in parts and (args.test or "val" not in given):
        scored[f"{kind}_test"] = [pair for _, pair in parts["test"]]
    elif "test" in parts:
        log(f"data: the test split of {root} is left for --test")
    return by_source(train, parts["train"]), scored, record


def hold_out(
    args: Args, checkpoint: Record | None, sets: Record, train: Sources, scored: Sources, dataset: Callable
) -> tuple[Sources, Sources, Any]:
    """What to train on, what to score, and the checkpoint's "split". `dataset` makes a data set of sources."""
    published = {"chairs", *map(kind_of, args.recipes.get(args.recipe, {}).get("mix", ()))}  # these stay as they are
    kinds = dict.fromkeys(map(kind_of, scored | train))
    if "group_by" in args.typed and published.issuperset(kinds):
        raise UserError(f"--group_by: {', '.join(sets)} keeps its published split in this recipe; leave it out")

    to_train = dict(train)  # keeps the order of --mix
    to_score: Sources = {}
    records = [holdout.all_learnt([], checkpoint)]
    for kind in kinds:
        trained, tested = ({name: side[name] for name in side if kind_of(name) == kind} for side in (train, scored))
        if kind not in published:
            trained, tested, record = divide(args, checkpoint, sets, kind, trained, tested, dataset)
            records.append(record)
        to_train |= trained
        to_score |= tested

    held_out_first = sorted(to_score, key=lambda name: name.endswith("_train"))  # best.pth follows the first
    to_train = {name: pairs for name, pairs in to_train.items() if pairs}
    to_score = {name: to_score[name] for name in held_out_first if to_score[name]}
    return to_train, to_score, "unrecorded" if "unrecorded" in records else holdout.united(records)
