"""The hold-out of every task: which samples to train on, which to score, and what a checkpoint has learnt."""

from __future__ import annotations

import os
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import common
from common import Args, Record, UserError, log
from readers import twins

KEYS = ("learnt", "held_out", "unused")  # the last are twins of held-out samples, and are not scored either
NO_GUESS = "--group_by none does not judge by looks"


class Sample(NamedTuple):
    name: str  # its path or id
    content: Sequence[Any]  # the files or arrays that the model sees, without the labels
    label: Any = None  # each label gives a fifth
    split: str | None = None  # "train", "val" or "test", where the user says so
    group: Any = None  # a subject, say. A group is never parted
    video: Any = None  # nor is a video, unless it is the only one


class Parts(NamedTuple):
    train: list[int]  # indices of samples, rising; none with --test
    scored: dict[str, list[int]]  # "val", then "test"; with --test either may be absent
    split: Record  # for the checkpoint: the samples' keys under KEYS, and the "looks" of the learnt


def divide(
    args: Args,
    samples: Sequence[Sample],
    checkpoint: Record | None,
    continues: bool,
    source: Any,
    task: str = "",
    checksum: Callable[[list[int]], Any] | None = None,
    val_flag: str = "a val folder",
) -> Parts:
    """Nothing that the checkpoint has learnt is scored, and nothing that is scored is trained on.

    `source` and `val_flag`, the way to name a validation set, are for messages. `task` and `checksum`, which gives
    the data checksum of a training set from its indices, serve a checkpoint that did not record its split.
    """
    if not samples:
        raise UserError(f"{source} has no samples")
    sides = np.array([sample.split or "train" for sample in samples], "U5")
    had_learnt = None
    if checkpoint and checkpoint.get("split") == "unrecorded":
        had_learnt = recover_sides(args, samples, sides, checkpoint, continues, source, task, checksum, val_flag)

    stored = recorded(checkpoint)
    group_by = getattr(args, "group_by", None)
    kin = Kin(samples, stored, group_by)
    if had_learnt is not None:
        stored = as_split(kin.keys[had_learnt], kin.looks[had_learnt], kin.keys[~had_learnt])

    # What was held out stays so, even if it is a twin of something learnt: the ends of a stretch can be.
    learnt = np.isin(kin.keys, stored["learnt"].numpy())
    was_held = np.isin(kin.keys, stored["held_out"].numpy()) & ~learnt
    if args.test and group_by:  # the run may have had no groups
        was_held &= ~np.isin(kin.units, kin.units[learnt])
    seen = kin.twins_of(learnt, absent=True) & ~was_held

    given = sides != "train"
    pool = ~given & ~(sides == "val").any()  # what a validation set may be taken from
    if args.test:
        new = ~seen & ~np.isin(kin.keys, stored["unused"].numpy())
        sides[pool & (was_held if given.any() else was_held | new)] = "val"
    elif pool.any():
        barred = seen | kin.twins_of(given)
        held = pool & was_held & ~barred
        if not continues and 2 * held.sum() > pool.sum():  # a new run may learn what another held out
            held[:] = False
        if not (continues and held.any()):
            held = choose_fifth(samples, kin, pool & ~kin.twins_of(given), held, barred)
        sides[held] = "val"
        if held.any():
            log(f"{source}: {held.sum()} of {pool.sum()} samples are held out; --group_by or {val_flag} changes which")
        elif given.any() and learnt[pool].all():
            log("warning: the checkpoint has learnt all but the test split, so that has to serve for validation")
            sides[given] = "val"

    scored = (sides != "train") & ~seen
    train = (sides == "train") & ~kin.twins_of(scored)
    train |= (sides == "train") & learnt & continues  # too late to leave it out
    if args.test:
        log_left_out(samples, seen & (given | pool & ~given.any()), "are not scored, as they are learnt")
    else:
        log_left_out(samples, seen & given, "are not scored, as they are learnt")
        log_left_out(samples, (sides == "train") & ~train, "are not trained on, as they are held out")

    sets = {name: np.flatnonzero(scored & (sides == name)).tolist() for name in ("val", "test")}
    sets = {name: indices for name, indices in sets.items() if indices}
    if args.test and sets:
        return Parts([], sets, stored)
    if "val" not in sets and seen.any():
        error = common.DataChanged if continues else UserError
        raise error(f"{source}: the checkpoint has learnt all that could be scored, or its twins; give new data")
    if not train.any():
        raise UserError(f"{source}: no sample to train on that is not held out too, or a twin; give distinct splits")
    if "val" not in sets:
        fix = f"add samples that are no copies and of another group or video, or give {val_flag}"
        raise UserError(f"{source}: too few distinct samples to hold one out; {fix}")

    split = as_split(kin.keys[train], kin.looks[train], kin.keys[scored], kin.keys[pool & ~train & ~scored])
    return Parts(np.flatnonzero(train).tolist(), sets, united([all_learnt([], checkpoint), split]))


def all_learnt(samples: Sequence[Sample], checkpoint: Record | None = None) -> Record:
    """The record of a run that starts from `checkpoint` and trains on all of `samples`, as another set validates."""
    stored = recorded(checkpoint)
    records = [as_split(stored["learnt"].numpy(), stored_looks(stored))]
    if samples:
        kin = Kin(samples, stored, None)
        records.append(as_split(kin.keys, kin.looks))
    return united(records)


def recorded(checkpoint: Record | None) -> Record:
    split = (checkpoint or {}).get("split")
    return split if isinstance(split, dict) else as_split(np.zeros(0, np.int64), np.zeros((0, 64), np.int8))


def united(splits: Sequence[Record]) -> Record:
    """One record of several, such as those of the sets in a mix."""
    learnt, held_out, unused = (torch.cat([split[name] for split in splits]) for name in KEYS)
    return as_split(learnt.numpy(), np.concatenate(list(map(stored_looks, splits))), held_out.numpy(), unused.numpy())


def as_split(learnt: np.ndarray, looks: np.ndarray, held_out: Any = (), unused: Any = ()) -> Record:
    learnt, first = np.unique(learnt, return_index=True)
    keys = [torch.tensor(np.unique(values), dtype=torch.int64) for values in (learnt, held_out, unused)]
    looks = looks[first] if looks.any() else looks[:0]  # clips have none
    return dict(zip(KEYS, keys, strict=True), looks=torch.tensor(looks))


def stored_looks(split: Record) -> np.ndarray:
    return split["looks"].numpy() if len(split["looks"]) else np.zeros((len(split["learnt"]), 64), np.int8)


def log_left_out(samples: Sequence[Sample], which: np.ndarray, why: str) -> None:
    if which.any():
        example = samples[int(which.argmax())].name
        log(f"data: {which.sum()} samples {why}, or a twin or their group is; such as {example}; {NO_GUESS}")


# ---------------------------------------------------------------- what belongs together

# What the names of a picture, of its mask and of Roboflow's variants of it differ in, besides the suffix.
VARIANT = re.compile(r"(?i)[/_.-](masks?|gt|images?)(?=/|$)|\.rf\.[0-9a-f]{32}$")


class Kin:
    """The samples' keys and looks, and which samples belong together."""

    def __init__(self, samples: Sequence[Sample], stored: Record, group_by: str | None) -> None:
        known = dict(zip(stored["learnt"].tolist(), stored_looks(stored), strict=True))
        if len(samples) > 20_000:
            log(f"data: reading {len(samples):,} samples to find copies")

        def fingerprints(start: int) -> list[tuple[int, list[int], np.ndarray]]:
            return [twins.fingerprint(samples[i].content, known) for i in range(start, min(start + 64, len(samples)))]

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as threads:
            found = [one for chunk in threads.map(fingerprints, range(0, len(samples), 64)) for one in chunk]
        self.keys = np.array([key for key, _, _ in found], np.int64)
        self.looks = np.stack([look for _, _, look in found])
        self.names = [sample.name for sample in samples]
        if group_by == "none":
            group_by = None
            self.looks[:] = 0

        # What was learnt and is no longer here follows the samples, for its near copies may be here.
        absent = ~np.isin(stored["learnt"].numpy(), self.keys)
        keys = np.concatenate([self.keys, stored["learnt"].numpy()[absent]])
        copies, alike = twins.find_pairs(keys, np.concatenate([self.looks, stored_looks(stored)[absent]]))
        self.copies_of_absent = copies[(copies < len(samples)).sum(1) == 1].min(1)
        self.copies = copies[copies.max(1) < len(samples)]
        self.alike = alike[alike.max(1) < len(samples)]

        videos = [sample.video for sample in samples]
        ties = [self.keys.tolist(), [sample.group for sample in samples], matches(group_by, self.names)]
        ties.append([picture_name(sample) for sample in samples])
        ties.append(videos if len(set(videos)) > 1 else [])
        self.in_one_video = equal_pairs(videos)
        starts = {keys[0]: i for i, (_, keys, _) in enumerate(found) if len(keys) > 1}
        ends = [(i, starts[keys[1]]) for i, (_, keys, _) in enumerate(found) if len(keys) > 1 and keys[1] in starts]
        self.in_a_row = np.array(ends, int).reshape(-1, 2)  # one pair ends with the frame that the other starts with
        self.units = joined(np.arange(len(samples)), *map(equal_pairs, ties))  # these are never parted

    def twins_of(self, which: np.ndarray, absent: bool = False) -> np.ndarray:
        """These samples, their units and their near copies; with `absent`, also those of what was learnt elsewhere."""
        found = which.copy()
        copied = np.isin(self.keys, self.keys[which])
        links = np.concatenate([self.copies, self.in_a_row]).T
        for one, other in (links, links[::-1]):
            found[other[copied[one]]] = True
        found[self.copies_of_absent] |= absent
        return np.isin(self.units, self.units[found])

    def scenes(self) -> np.ndarray:
        """Units joined by guesses: pictures that are alike, and files that are numbered in a row and look like it."""
        vectors = twins.unit_vectors(self.looks)
        pairs = [self.alike, self.in_one_video, self.in_a_row]
        for names in (self.names, list(map(os.path.basename, self.names))):  # one video may lie in several classes
            order = natural_order(names)
            series = np.array([zlib.crc32(ascii(re.sub(r"\d+", "", names[i])).encode()) for i in order])
            for gap in (1, 2):  # an odd frame between two that are alike is of their video too
                cosines = (vectors[order[gap:]] * vectors[order[:-gap]]).sum(1)
                (starts,) = np.nonzero((series[gap:] == series[:-gap]) & (2 - 2 * cosines < twins.NEXT_FRAME**2))
                pairs += [np.stack([order[starts], order[starts + step]], 1) for step in range(1, gap + 1)]
        return joined(self.units, *pairs)


def picture_name(sample: Sample) -> str | None:
    is_one_file = len(sample.content) == 1 and not isinstance(sample.content[0], np.ndarray)
    return VARIANT.sub("", os.path.splitext(sample.content[0])[0]) if is_one_file else None


def matches(pattern: str | None, names: list[str]) -> list[Any]:
    """What --group_by finds in each name. Where the data lies must not matter, so its own folder is tried last."""
    if not pattern:
        return []
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise UserError(f"--group_by {pattern} is no regular expression: {error}") from None

    for start in (os.path.commonprefix(names).rfind(os.sep) + 1, 0):
        found = [(match := expression.search(name[start:])) and (match.groups() or match[0]) for name in names]
        if any(found):
            log(f"--group_by: {len(set(found) - {None})} groups, and {found.count(None)} samples that do not match")
            return found
    raise UserError(f"--group_by {pattern} matches no sample, such as {names[0]}; mend the expression")


def natural_order(names: list[str]) -> np.ndarray:
    return np.array(sorted(range(len(names)), key=lambda i: common.natural_key(names[i])))


def equal_pairs(values: Iterable[Any]) -> np.ndarray:
    first: dict[Any, int] = {}
    pairs = [(first.setdefault(value, i), i) for i, value in enumerate(values) if value not in (None, "")]
    return np.array(pairs, int).reshape(-1, 2)


def joined(roots: np.ndarray, *pairs: np.ndarray) -> np.ndarray:
    """Connected components. Each sample has the lowest index of its component, before and after."""
    one, other = np.concatenate(pairs).T
    roots = roots.copy()
    while (roots[one] != roots[other]).any():
        np.minimum.at(roots, np.maximum(roots[one], roots[other]), np.minimum(roots[one], roots[other]))
        while (roots != roots[roots]).any():
            roots = roots[roots]
    return roots


# ---------------------------------------------------------------- the fifth


def choose_fifth(
    samples: Sequence[Sample], kin: Kin, pool: np.ndarray, held: np.ndarray, barred: np.ndarray
) -> np.ndarray:
    """Add to `held` until it has about a fifth of each label in `pool`, and nothing that is `barred`."""
    labels = [sample.label for sample in samples]
    total = Counter(labels[i] for i in np.flatnonzero(pool))
    quota = {label: max(count // 5, 1) for label, count in total.items()}
    have = Counter(labels[i] for i in np.flatnonzero(held))
    held = held.copy()

    def grouped(roots: np.ndarray, order: np.ndarray) -> list[list[int]]:
        free = pool & ~held & ~np.isin(roots, roots[barred])
        groups = defaultdict(list)
        for i in order[free[order]].tolist():
            groups[roots[i]].append(i)
        return list(groups.values())

    def take(groups: list[list[int]], wanted: Callable[[Counter], bool]) -> None:
        for group in groups:
            counts = Counter(labels[i] for i in group)
            if all(have[label] + count < total[label] for label, count in counts.items()) and wanted(counts):
                held[group] = True
                have.update(counts)

    def comes_closer(counts: Counter) -> bool:
        return sum(count * ((have[label] + count / 2) / quota[label] - 1) for label, count in counts.items()) < 0

    def fits(counts: Counter) -> bool:
        return comes_closer(counts) and sum(have[label] + counts[label] - 1.3 * quota[label] for label in counts) <= 0

    def fills_a_gap(counts: Counter) -> bool:
        is_small = all(have[label] + count <= 0.7 * total[label] for label, count in counts.items())
        return is_small and any(2 * have[label] < quota[label] for label in counts)

    # Whole scenes, in the order of their keys: as good as random, and the same at any seed and path.
    scenes = kin.scenes()
    by_key = np.argsort(kin.keys, kind="stable")
    take(grouped(scenes, by_key), fits)
    take(sorted(grouped(scenes, by_key), key=len), fills_a_gap)
    if shared := int((np.bincount(scenes)[scenes] > 1)[pool].sum()):
        log(f"data: {shared} samples stay with their copies, look-alikes or group; {NO_GUESS}")

    # A label that is nearly all one scene gives its last frames. In a short one, near copies would leave no others.
    short = np.array([label in quota and 2 * have[label] < quota[label] for label in labels])
    units = kin.units if pool.sum() >= 20 * len(total) else joined(kin.units, kin.copies)
    before = held.sum()
    take([group for group in grouped(units, natural_order(kin.names)[::-1]) if short[group].any()], comes_closer)
    if held.sum() > before:
        log(
            f"data: some samples are all alike, as a fixed camera's are, so their last {held.sum() - before} are scored"
        )
    return held


# ---------------------------------------------------------------- checkpoints that did not record their split


def recover_sides(
    args: Args,
    samples: Sequence[Sample],
    sides: np.ndarray,
    checkpoint: Record,
    continues: bool,
    source: Any,
    task: str,
    checksum: Callable[[list[int]], Any] | None,
    val_flag: str,
) -> np.ndarray | None:
    """Which samples the run learnt, if this is its data. A lone test split was its "val", so `sides` changes."""
    given = (sides != "train").any()
    learnt = sides == "train" if given else ~earlier_fifth(samples, task)

    count, stored = checkpoint["checksums"]["data"]
    unchanged = count == learnt.sum()
    if unchanged and checksum and isinstance(stored, str):  # the first release's number cannot be compared
        unchanged = checksum(np.flatnonzero(learnt).tolist()) == stored

    if unchanged or (given and continues):
        if "val" not in sides:
            sides[sides == "test"] = "val"
        return learnt

    cause = f"{source} is not the data that the checkpoint learnt, and its release did not record which samples it did"
    same_name = Path(checkpoint["settings"].get("data") or "").name == Path(args.data or "-").name
    if continues:
        raise common.DataChanged(f"{cause}; add --fresh to start over")
    if not given and (args.test or same_name):
        raise UserError(f"{cause}; name samples that it has never seen with {val_flag}")
    return None


def earlier_fifth(samples: Sequence[Sample], task: str) -> np.ndarray:
    """What the releases that recorded no split held out."""
    held = np.zeros(len(samples), bool)
    if task == "cls":
        classes = defaultdict(list)
        for i, sample in enumerate(samples):
            classes[sample.label].append(i)
        for members in classes.values():
            members.sort(key=lambda i: zlib.crc32(Path(samples[i].name).name.encode(errors="replace")))
            held[members[: max(len(members) // 5, min(1, len(members) - 1))]] = True
    elif task == "skeleton":
        ids = list(dict.fromkeys(sample.name for sample in samples))
        ranks = dict(zip(ids, np.random.default_rng(0).permutation(len(ids)), strict=True))
        held[:] = [ranks[sample.name] < len(ids) / 5 for sample in samples]
    elif task == "pose":
        held[np.random.default_rng(0).permutation(len(samples))[: max(1, len(samples) // 5)]] = True
    return held
