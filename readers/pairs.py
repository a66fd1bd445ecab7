"""Flow data beyond RAFT's five sets: own pairs and masks, Chairs2 and Middlebury; the checks and hold-out of all."""

import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np

import common
from common import Args, Record, UserError, log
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
            if name + "_valid" in files:
                found.append(files[name + "_valid"])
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


def as_one_set(root: Path) -> dict[str, Path]:
    """A folder that holds no known set may still hold scenes, or splits of any spelling."""
    if not list_split(root):
        raise UserError(f"{root}: no flow data in a known layout; name your own NAME_img1, NAME_img2 and NAME_flow")
    return {"own": root}


# ---------------------------------------------------------------- masks and checks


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


def list_rows(kind: str, root: Path, train: Sources, scored: Sources) -> list[tuple[str, str, Pair]]:
    """(source, split, pair) for all of one set. A set that has no splits is all "train"."""
    if kind not in ("own", "chairs2"):
        sources = {name: pairs for name, pairs in (train | scored).items() if kind_of(name) == kind}
        return [(name, "train", pair) for name, pairs in sources.items() for pair in pairs]

    parts, unused = find_parts(root)
    for folder in unused:
        log(f"warning: the pairs in {folder} are ignored; only train, val and a test with truth are read")
    return [(kind, split, pair) for split, pairs in parts.items() for pair in pairs if os.path.exists(pair[2])]


def learnt_unrecorded(args: Args, checkpoint: Record, kind: str, sets: Record, checksum: str) -> bool:
    """Whether a run that recorded no split trained on this set. Those runs took all of a set that has no splits."""
    settings = checkpoint["settings"]
    same_place = settings["data"] and Path(settings["data"]).name == Path(args.data or "").name
    in_its_mix = len(sets) == 1 or kind in map(kind_of, settings.get("mix") or sets)
    return checkpoint["checksums"]["data"][1] == checksum or bool(same_place and in_its_mix)


def hold_out(
    args: Args,
    checkpoint: Record | None,
    continues: bool,
    sets: dict[str, Path],
    train: Sources,
    scored: Sources,
    published: Iterable[str],
    checksum_of: Callable[[Sources, Record], str],
) -> tuple[Sources, Sources, Record | str | None]:
    """What to train on, what to score, and the checkpoint's "split". The sets that are `published` stay as they are.

    Pairs that have to be scored although they are learnt are called NAME_train, and come last.
    """
    known = (checkpoint or {}).get("split")
    to_divide = [kind for kind in sets if kind not in ("chairs", *map(kind_of, published))]  # Chairs has its split
    to_divide = [kind for kind in to_divide if kind in map(kind_of, train | scored)]
    if "group_by" in args.typed and not to_divide:
        raise UserError(f"--group_by: {', '.join(sets)} has its published split here; leave it out, or use -n finetune")

    train, scored = dict(train), dict(scored)
    records = []
    unrecorded = False
    for kind in to_divide:
        rows = list_rows(kind, sets[kind], train, scored)
        samples = as_samples(kind, rows)
        trained = [name for name in train if kind_of(name) == kind]
        tested = [name for name in scored if kind_of(name) == kind]
        has_splits = any(split != "train" for _, split, _ in rows)

        if known == "unrecorded" and not has_splits:
            assert checkpoint
            checksum = checksum_of({name: scored[name] for name in tested}, {})
            if (trained and continues) or learnt_unrecorded(args, checkpoint, kind, sets, checksum):
                scored |= {f"{name}_train": scored.pop(name) for name in tested}
                unrecorded = True
                continue
        source = None if known == "unrecorded" and not has_splits else checkpoint

        if not (trained or has_splits or isinstance(known, dict)):
            continue  # all of it is new
        if not tested or (len(samples) == 1 and (trained or is_learnt(samples, known))):
            scored |= {f"{name}_train": scored.pop(name) for name in tested}
            records.append(all_learnt([sample for sample in samples if sample.split == "train"]))
            continue

        as_asked = args if trained else Args(**vars(args) | {"test": True})  # a set that only validates
        parts = holdout.divide(as_asked, samples, source, continues, sets[kind], "flow")
        records.append(parts.split)
        for name in trained:
            train[name] = [rows[i][2] for i in parts.train if rows[i][0] == name]
        for name in tested:
            scored[name] = [rows[i][2] for i in parts.scored.get("val", ()) if rows[i][0] == name]

        if "test" in parts.scored and (args.test or "val" not in (split for _, split, _ in rows)):
            scored[f"{kind}_test"] = [rows[i][2] for i in parts.scored["test"]]
        elif "test" in parts.scored:
            log(f"data: the test split of {sets[kind]} is left for --test")

    scored = {name: scored[name] for name in sorted(scored, key=lambda name: name.endswith("_train")) if scored[name]}
    if isinstance(known, dict):
        records.append(known | {"held_out": known["held_out"][:0]})
    split = "unrecorded" if unrecorded else holdout.united(records) if records else None
    return train, scored, split


def all_learnt(samples: list[holdout.Sample]) -> Record:
    nothing = holdout.as_split(np.zeros(0, np.int64), np.zeros((0, 64), np.int8), np.zeros(0, np.int64))
    kin = holdout.Kin(samples, nothing, None)
    return holdout.as_split(kin.keys, kin.looks, kin.keys[:0])


def is_learnt(samples: list[holdout.Sample], split: Record | None) -> bool:
    return bool(split) and bool(np.isin(all_learnt(samples)["learnt"], split["learnt"]).all())
