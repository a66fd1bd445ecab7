"""train_cls.py's data in any form: class folders as people keep them, a label table, or CIFAR's batches."""

import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import common
from common import Args, Record, UserError, log
from readers import cifar, holdout, label_tables, masks, splits
from readers.holdout import Sample

Items = list[tuple[Any, int]]  # (file or BGR array, label)


def read_once(run: common.Run | None, *arguments: Any) -> tuple[list[str], dict[str, Items], Record | None]:
    """`read_items` on the first of a run's processes only, since the hold-out reads every file."""
    return run.from_rank_0(lambda: read_items(*arguments)) if run else read_items(*arguments)


def read_items(
    args: Args,
    root: Path,
    names: list[str] | None,
    checkpoint: Record | None,
    continues: bool,
    checksum: Callable[[common.Packed], str],
) -> tuple[list[str], dict[str, Items], Record | None]:
    """The class names; the items of "train", "val" and "test"; and the hold-out's record of what is learnt.

    `names` are the classes, if they are known. `checksum` recognises the data of a checkpoint that has no record.
    """
    if not root.exists():
        raise UserError(f"{root}: no such folder; give --data class folders, a label table or CIFAR's batches")

    if folder := cifar.find(root):
        if args.classes:
            raise UserError(f"--classes {args.classes}: this data set names its own classes; leave the flag out")
        names, given = cifar.read(folder, args.test and is_papers_run(args, "cifar10"))
        if is_papers_run(args, "cifar10"):
            return names, given, None
        samples = [
            Sample(f"{kind} picture {number}", [image], label, kind)
            for kind, items in {"train": given["train"], "test": given["val"]}.items()  # it must not choose best.pth
            for number, (image, label) in enumerate(items)
        ]
    else:
        found, samples = label_tables.read(args, root) or read_folders(args, root, names or [])
        names = names or found
        samples = with_labels(samples, names, root)
        if is_papers_run(args, "imagenet") and is_imagenet(names, samples):
            return names, {kind: as_items(s for s in samples if s.split == kind) for kind in ("train", "val")}, None

    if not args.test:
        check_training_split(root, samples, names)

    def chosen(indices: list[int]) -> Items:
        return as_items(samples[index] for index in indices)

    def checksum_of(indices: list[int]) -> str:
        return checksum(common.Packed(chosen(indices)))

    parts = holdout.divide(args, samples, checkpoint, continues, root, "cls", checksum_of, "--val_folders")
    return (
        names,
        {kind: chosen(indices) for kind, indices in ({"train": parts.train} | parts.scored).items()},
        parts.split,
    )


def as_items(samples: Any) -> Items:
    return [(sample.content[0], sample.label) for sample in samples]


def is_papers_run(args: Args, recipe: str) -> bool:
    return args.recipe in (recipe, None)  # None: a config


def is_imagenet(names: list[str], samples: list[Sample]) -> bool:
    are_synsets = len(names) == 1000 and all(re.fullmatch(r"n\d{8}", name) for name in names)
    return are_synsets and any(sample.split == "val" for sample in samples)


def read_folders(args: Args, root: Path, known: list[str]) -> tuple[list[str], list[Sample]]:
    """The class folders' names, and the samples, each with its folder's name for a label."""
    try:
        names, found = splits.find_classes(root, classes=known, args=args)
        for kind in found.keys() & {"val", "test"}:
            if not {name for _, name in found[kind]} & {*names, *known}:
                raise UserError(f"{root}: the {kind} split's images lie flat, or in no class's folder; sort them")
    except UserError as error:
        raise UserError(f"{error}{label_tables.why_unread(root)}") from None

    left_out = masks.find(args, (file for pairs in found.values() for file, _ in pairs))
    if list(found) == ["train"]:  # the order in which stored runs go on
        found["train"].sort(key=lambda pair: (pair[1], zlib.crc32(Path(pair[0]).name.encode(errors="replace"))))
    samples = [Sample(file, [file], name, kind) for kind, pairs in found.items() for file, name in pairs]
    return names, [sample for sample in samples if sample.name not in left_out]


def with_labels(samples: list[Sample], names: list[str], root: Path) -> list[Sample]:
    """Numbers in place of the classes' names."""
    labels = {name: label for label, name in enumerate(names)}
    for sample in samples:
        if sample.label not in labels:
            found = f"{root}: {sample.label}, the class of {sample.name}, is none of the {len(names)} classes"
            raise UserError(f"{found}; rename it, or give --classes FILE")
    return [sample._replace(label=labels[sample.label]) for sample in samples]


def check_training_split(root: Path, samples: list[Sample], names: list[str]) -> None:
    present = {sample.label for sample in samples if sample.split == "train"}
    if not present:
        raise UserError(f"{root} has no training split; add one, name it with --train_folder, or add --test")
    if absent := [name for label, name in enumerate(names) if label not in present]:
        log(f"warning: {len(absent)} classes have no pictures to train on, such as {absent[:3]}")
