"""The hold-out of every task: which samples to train on, which to score, and what a checkpoint has learnt."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import common
from common import Args, Record, UserError, log
from readers import twins, unrecorded
from readers.kin import Kin, Sample, joined, natural_order

VAL_FLAGS = {"cls": "--val_folders", "skeleton": "--val_split", "pose": "--val_json", "faces": "--val_json"}
NO_GUESS = "--group_by none does not judge by looks"


def make_sets(
    args: Args, samples: Sequence[Sample], checkpoint: Record | None, checksum: Any = None, source: Any = None
) -> tuple[dict[str, list[Any]], Record]:
    """The samples' items under "train", "val" and "test", and the record of that for the checkpoint.

    Nothing that the checkpoint has learnt is scored, and nothing that is scored is trained on. A set to score that
    would be empty is left out. For a checkpoint without a record, checksum(items) gives the count and the checksum
    that it has stored if those are its training set. `source` is for messages.
    """
    source = source or args.data
    val_flag = VAL_FLAGS.get(args.task, "a val folder")
    if not samples:
        raise UserError(f"{source} has no samples")

    # From here on, a set of samples is a mask.
    val, test = (np.array([sample.split == name for sample in samples]) for name in ("val", "test"))
    given = val | test
    stored = recorded(checkpoint)
    kin = Kin(samples, looks_of(stored), args.group_by)
    if checkpoint and checkpoint.get("split") == "unrecorded":
        learnt = unrecorded.find_learnt(args, samples, given, checkpoint, checksum, val_flag)
        if learnt is not None:
            stored = as_record(kin.keys[learnt], kin.looks[learnt], kin.keys[~learnt])
            if not val.any():  # a lone test split was its "val"
                val, test = test, val

    # What was held out stays so, even if it is a twin of something learnt: the ends of a stretch can be.
    learnt, was_held, unused = (np.isin(kin.keys, stored[name].numpy()) for name in KEYS)
    was_held &= ~learnt
    if args.test and args.group_by:  # the run may have had no groups
        was_held &= ~np.isin(kin.units, kin.units[learnt])
    seen = kin.twins_of(learnt, absent=True) & ~was_held

    pool = ~given & ~val.any()  # what a validation set may be taken from
    if args.test and given.any():
        val |= pool & was_held
    elif args.test:
        val = was_held | seen | ~unused
    elif pool.any():
        val = choose_val(samples, kin, pool, seen, was_held, args.continues)
        if val.any():
            log(f"{source}: {val.sum()} of {pool.sum()} samples held out; --group_by or {val_flag} changes which")
        elif test.any() and learnt[pool].all():
            log("warning: the checkpoint has learnt all but the test split, so that has to serve for validation")
            val, test = test, val

    scored = (val | test) & ~seen
    offered = ~val & ~test & (not args.test)
    train = offered & ~kin.twins_of(scored)
    if args.continues:  # too late to leave it out
        train |= offered & learnt
    log_left_out(samples, (val | test) & seen, "not scored, for being learnt or having a twin or group that is")
    log_left_out(samples, offered & ~train, "not trained on, for being held out or having a twin or group that is")

    masks = {"train": train, "val": val & scored, "test": test & scored}
    sets = {name: [sample.item for sample in itertools.compress(samples, mask)] for name, mask in masks.items()}
    sets = {name: items for name, items in sets.items() if items or name == "train"}
    if args.test and scored.any():
        return sets, stored
    if args.test or ("val" not in sets and seen.any()):
        error = common.DataChanged if args.continues else UserError
        raise error(f"{source}: the checkpoint has learnt all that could be scored, or its twins; give new data")
    if not train.any():
        raise UserError(f"{source}: no sample to train on that is not held out too, or a twin; give distinct splits")
    if "val" not in sets:
        fix = f"add samples that are no copies and of another group or video, or give {val_flag}"
        raise UserError(f"{source}: too few distinct samples to hold one out; {fix}")

    record = as_record(kin.keys[train], kin.looks[train], kin.keys[scored], kin.keys[pool & ~train & ~scored])
    return sets, united([all_learnt([], checkpoint), record])


def log_left_out(samples: Sequence[Sample], which: np.ndarray, why: str) -> None:
    if which.any():
        example = samples[int(which.argmax())].name
        log(f"data: {common.plural(which.sum(), 'sample')} {why}, such as {example}; {NO_GUESS}")


# ---------------------------------------------------------------- the fifth


def choose_val(
    samples: Sequence[Sample], kin: Kin, pool: np.ndarray, seen: np.ndarray, was_held: np.ndarray, continues: bool
) -> np.ndarray:
    """About a fifth of each label in `pool`: what `was_held` out, and more that the checkpoint has not `seen`."""
    near_test = kin.twins_of(~pool)
    barred = seen | near_test
    held = pool & was_held & ~barred
    if continues and held.any():
        return held
    if 2 * held.sum() > pool.sum():  # a new run may learn what another held out
        held[:] = False

    pool = pool & ~near_test
    labels = [sample.label for sample in samples]
    total = Counter(labels[i] for i in np.flatnonzero(pool))
    quota = {label: max(count // 5, 1) for label, count in total.items()}
    have = Counter(labels[i] for i in np.flatnonzero(held))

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
        log(f"data: some samples are all alike, as from a fixed camera, so their last {held.sum() - before} are scored")
    return held


# ---------------------------------------------------------------- a checkpoint's "split": its record of the samples

KEYS = ("learnt", "held_out", "unused")  # the last are twins of held-out samples, and are not scored either


def as_record(learnt: Any = (), looks: Any = (), held_out: Any = (), unused: Any = ()) -> Record:
    """The samples' keys under KEYS, and the "looks" of the learnt."""
    learnt, first = np.unique(learnt, return_index=True)
    keys = [torch.tensor(np.unique(values), dtype=torch.int64) for values in (learnt, held_out, unused)]
    looks = np.array(looks, np.int8).reshape(-1, 64)[first]
    return dict(
        zip(KEYS, keys, strict=True), looks=torch.tensor(looks if looks.any() else looks[:0])
    )  # clips have none


def looks_of(record: Record) -> dict[int, np.ndarray]:
    looks = itertools.chain(record["looks"].numpy(), itertools.repeat(twins.NO_LOOK))
    return dict(zip(record["learnt"].tolist(), looks, strict=False))


def recorded(checkpoint: Record | None) -> Record:
    record = (checkpoint or {}).get("split")
    return record if isinstance(record, dict) else as_record()


def united(records: Sequence[Record]) -> Record:
    """One record of several, such as those of the sets in a mix."""
    learnt, held_out, unused = (torch.cat([record[name] for record in records]).numpy() for name in KEYS)
    looks = [look for record in records for look in looks_of(record).values()]
    return as_record(learnt, looks, held_out, unused)


def all_learnt(samples: Sequence[Sample], checkpoint: Record | None = None) -> Record:
    """The record of a run that starts from `checkpoint` and trains on all of `samples`, as another set validates."""
    known = looks_of(recorded(checkpoint))
    if samples:
        kin = Kin(samples, known)
        known |= zip(kin.keys.tolist(), kin.looks, strict=True)
    return as_record(list(known), list(known.values()))
