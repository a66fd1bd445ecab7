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


def find_parts(root: Path) -> tuple[Sources, list[Path]]:
    """The pairs by split, and the folders whose pairs are not used. Where there are no splits, all is "train"."""
    inside = {folder: pairs for folder in subfolders(root) if (pairs := list_split(folder))}
    found = splits.find_splits(inside)
    parts = {split: inside[folder] for split, folder in found.items()}
    unused = [folder for folder in inside if folder not in found.values()]

    loose = list_named(root)
    if loose and "train" in parts:
        unused.append(root)
    elif loose:
        parts["train"] = loose
    elif not found:  # the folders are scenes, or only wrap the splits
        unused = []
        for folder in inside:
            inner, inner_unused = find_parts(folder)
            unused += inner_unused
            for split, pairs in inner.items():
                parts.setdefault(split, []).extend(pairs)

    if "test" in parts and not any(os.path.exists(pair[2]) for pair in parts["test"]):
        unused.append(Path(parts.pop("test")[0][0]).parent)
    return parts, unused


def list_own(root: Path, part: str) -> list[Pair]:
    """Without a split to score, it gives the training pairs, of which `hold_out` then takes some."""
    parts, _ = find_parts(root)
    if part == "train":
        return parts.get("train", [])
    return parts.get("val") or parts.get("test") or parts.get("train", [])


def list_middlebury(root: Path, part: str) -> Iterator[Pair]:
    for truths in sorted(root.glob("other-gt-flow/[!.]*/")):
        frames = root / "other-data" / truths.name
        yield f"{frames}/frame10.png", f"{frames}/frame11.png", f"{truths}/flow10.flo"


TRAIN = "[Tt][Rr][Aa][Ii][Nn]*"
LAYOUTS: Record = {  # as in train_flow.py
    "chairs2": (list_own, ["train/*-img_0.png", "val/*-img_0.png"]),
    "middlebury": (list_middlebury, ["other-data", "other-gt-flow"]),
    "own": (list_own, ["*_img1.*", "*-img_0.*", f"{TRAIN}/*_img1.*", f"{TRAIN}/*/*_img1.*", "val/*_img1.*"]),
}


def find_sets(root: Path, standard: Record) -> Record:
    """As train_flow.find_sets, of its `standard` layouts and those above. Each set is listed through `complete`."""
    layouts = standard | LAYOUTS

    def kind_in(folder: Path) -> str | None:
        fitting = (kind for kind, (_, patterns) in layouts.items() if any(any(folder.glob(p)) for p in patterns))
        return next(fitting, None)

    found = [(kind, folder) for folder in ([root] if kind_in(root) else subfolders(root)) if (kind := kind_in(folder))]
    if all(kind == "own" for kind, _ in found):  # scenes, or splits of any spelling
        if not list_split(root):
            raise UserError(f"{root}: no flow data in a known layout; name your own NAME_img1, NAME_img2 and NAME_flow")
        found = [("own", root)]

    folders = dict(found)
    for kind, folder in found:
        if folders[kind] != folder:
            raise UserError(f"{folder} and {folders[kind]} have the same layout; give --data one of them")
    return {kind: (functools.partial(complete, layouts[kind][0]), folder) for kind, folder in found}


def complete(list_pairs: Callable[[Path, str], Iterable[Pair]], root: Path, part: str) -> list[Pair]:
    return with_truth(root, list(list_pairs(root, part)))


def with_truth(source: str | Path, pairs: list[Pair]) -> list[Pair]:
    """The pairs whose truth is there, each with its mask if it has one. A missing frame is an error."""
    if absent := {frame for pair in pairs for frame in pair[:2] if not os.path.exists(frame)}:
        raise UserError(f"{source} lacks {plural(len(absent), 'frame')}, such as {min(absent)}; finish the download")

    whole = [pair for pair in pairs if os.path.exists(pair[2])]
    if lost := set(pairs) - set(whole):
        log(f"warning: {plural(len(lost), 'pair')} left out of {source} for lack of truth, such as {min(lost)[2]}")
    return list(map(with_mask, whole))


# ---------------------------------------------------------------- masks and checks


def with_mask(pair: Pair) -> Pair:
    named = re.fullmatch(r"(.*)_flow\.\w+", pair[2])
    masks = [f"{named[1]}_valid.png", f"{named[1]}_valid.PNG"] if named else []
    return (*pair, *filter(os.path.exists, masks))[:4]


def masked(valid: np.ndarray, path: str) -> np.ndarray:
    """`valid`, less where the mask is black or transparent, at any bit depth."""
    pixels = np.atleast_3d(common.read_image(path, cv2.IMREAD_UNCHANGED)) > 0
    if pixels.shape[:2] != valid.shape:
        raise UserError(f"{path}: this mask and its truth differ in size; mend or remove it")

    coloured = pixels[..., :3].max(2)
    if pixels.shape[2] < 4 or pixels[..., 3].all():
        return valid & coloured
    opaque = pixels[..., 3]
    return valid & opaque & coloured if coloured[opaque].any() else valid & opaque  # black on a transparent ground


def check_truth(args: Args, sides: list[Sources], read: Callable, is_sparse: Callable, longest: float) -> None:
    """Read some pairs of each set now, so that a fault that they share shows before training."""
    checked: list[list[Pair]] = []
    for sources in sides:
        for name, pairs in sources.items():
            if pairs not in checked:
                check_pairs(args, name, pairs, read, is_sparse, longest)
                checked.append(pairs)


def check_pairs(args: Args, name: str, pairs: list[Pair], read: Callable, is_sparse: Callable, longest: float) -> None:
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

    of_them = f"of the {len(looked_at)} pairs of {name} that were checked"
    if empty:
        problem = f"{len(empty)} {of_them} have no valid vector under {longest} px, such as {empty[0]}"
        if len(empty) == len(looked_at):
            raise UserError(f"{problem}; check the truth's encoding, and that masks are not black where it is known")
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


def as_samples(kind: str, rows: list[tuple[str, str, Pair]]) -> list[holdout.Sample]:
    """From (source, split, pair). Pairs that are only numbered through may be of any scenes; their frames tell."""
    sequences = [sequence_of(kind, pair) for _, _, pair in rows]
    pooled = {sequence for sequence, (_, split, _) in zip(sequences, rows, strict=True) if split == "train"}
    samples = []
    for sequence, (_, split, pair) in zip(sequences, rows, strict=True):
        video = sequence if len(pooled) > 1 and split == "train" else None
        group = pair[2]  # Sintel's two passes share their truth
        samples.append(holdout.Sample(pair[0], pair[:2], split=split, group=group, video=video))
    return samples


def list_rows(kind: str, root: Path, sources: Sources) -> list[tuple[str, str, Pair]]:
    """(source, split, pair) for all of one set. A set that has no splits is all "train"."""
    if kind not in ("own", "chairs2"):
        return [(name, "train", pair) for name, pairs in sources.items() for pair in pairs]

    parts, unused = find_parts(root)
    for folder in unused:
        log(f"warning: the pairs in {folder} are ignored; only train, val and a test with truth are read")
    if "val" in parts and "test" in parts:  # no list has had it yet
        with_truth(root, parts["test"])
    rows = [(kind, split, pair) for split, pairs in parts.items() for pair in pairs]
    return [(kind, split, with_mask(pair)) for _, split, pair in rows if os.path.exists(pair[2])]


def is_learnt(samples: list[holdout.Sample], checkpoint: Record | None) -> bool:
    return len(holdout.all_learnt(samples, checkpoint)["learnt"]) == len(holdout.recorded(checkpoint)["learnt"])


def divide(
    args: Args, checkpoint: Record | None, continues: bool, kind: str, root: Path, train: Sources, scored: Sources
) -> tuple[Sources, Sources, Record]:
    """`hold_out` for the sources of one set."""
    rows = list_rows(kind, root, train | scored)
    samples = as_samples(kind, rows)
    given = {split for _, split, _ in rows} - {"train"}

    if not given and not len(holdout.recorded(checkpoint)["learnt"]):
        checkpoint = None
        if not train:  # all of it is new
            return train, scored, holdout.all_learnt([])
    is_whole = len(rows) == 1 if train else not given and is_learnt(samples, checkpoint)  # none can be held out
    if is_whole or not scored:
        return train, as_learnt(scored), holdout.all_learnt([one for one in samples if one.split == "train"])

    as_asked = args if train else Args(**vars(args) | {"test": True})  # a set that only validates
    parts = holdout.divide(as_asked, samples, checkpoint, continues, root, "flow")

    def pick(names: Iterable[str], indices: Iterable[int]) -> Sources:
        found: Sources = {name: [] for name in names}
        for name, _, pair in (rows[i] for i in indices):
            found.get(name, []).append(pair)
        return found

    scored = pick(scored, parts.scored.get("val", ()))
    if "test" in parts.scored and (args.test or "val" not in given):
        scored[f"{kind}_test"] = [rows[i][2] for i in parts.scored["test"]]
    elif "test" in parts.scored:
        log(f"data: the test split of {root} is left for --test")
    return pick(train, parts.train), scored, parts.split


def as_learnt(scored: Sources) -> Sources:
    """A figure of pairs that were trained on must not pass for a held-out one."""
    return {f"{name}_train": pairs for name, pairs in scored.items()}


def hold_out(
    args: Args,
    checkpoint: Record | None,
    continues: bool,
    sets: Record,
    train: Sources,
    scored: Sources,
    published: Iterable[str],
    checksum_of: Callable[[Sources, Record], str],
) -> tuple[Sources, Sources, Record | str]:
    """What to train on, what to score, and the checkpoint's "split". Chairs and `published` sets stay as they are."""
    fixed = {"chairs", *map(kind_of, published)}
    if "group_by" in args.typed and fixed >= set(map(kind_of, train | scored)):
        raise UserError(f"--group_by: {', '.join(sets)} keeps its published split in this recipe; leave it out")

    def was_all_learnt(kind: str, trained: Sources, tested: Sources) -> bool:
        """A run that recorded no split took all of a set that has none."""
        if not checkpoint or checkpoint.get("split") != "unrecorded":
            return False
        if kind in ("own", "chairs2") and set(find_parts(sets[kind][1])[0]) != {"train"}:
            return False
        settings = checkpoint["settings"]
        same_name = settings["data"] and Path(settings["data"]).name == Path(args.data or "").name
        in_its_mix = len(sets) == 1 or kind in map(kind_of, settings.get("mix") or sets)
        count, checksum = checkpoint["checksums"]["data"]
        if (continues and trained) or (same_name and in_its_mix) or checksum == checksum_of(tested, {}):
            return True
        if args.test and kind == "own" and settings["data"] and len(tested[kind]) > count:
            cause = f"{sets[kind][1]} may hold the {plural(count, 'pair')} that the checkpoint learnt"
            raise UserError(f"{cause}, as it did not record which; put pairs that it has never seen in a val folder")
        return False

    to_train: Sources = {}
    to_score: Sources = {}
    records: list[Any] = [holdout.all_learnt([], checkpoint)]
    for kind in dict.fromkeys(map(kind_of, scored | train)):
        trained, tested = ({name: side[name] for name in side if kind_of(name) == kind} for side in (train, scored))
        if kind not in fixed and was_all_learnt(kind, trained, tested):
            tested = as_learnt(tested)
            records.append("unrecorded")
        elif kind not in fixed:
            trained, tested, record = divide(args, checkpoint, continues, kind, sets[kind][1], trained, tested)
            records.append(record)
        to_train |= trained
        to_score |= tested

    to_train = {name: to_train[name] for name in train if to_train[name]}  # in the order of --mix
    held_out_first = sorted(to_score, key=lambda name: name.endswith("_train"))  # best.pth follows the first
    to_score = {name: to_score[name] for name in held_out_first if to_score[name]}
    return to_train, to_score, "unrecorded" if "unrecorded" in records else holdout.united(records)
