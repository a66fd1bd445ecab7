"""train_cls.py's data in any form: class folders as people keep them, a label table, or CIFAR's batches."""

import re
import zlib
from pathlib import Path
from typing import Any

import common
from common import Args, Record, UserError, log
from readers import cifar, holdout, label_tables, masks, splits
from readers.holdout import Sample

SYNSET = re.compile(r"n\d{8}")  # the name of a class folder of ImageNet


def add_flags(add: Any) -> None:
    add("--find_splits", "recognise split folders, however they are spelt or nested", True, older=False)
    add("--group_by", "a regular expression: pictures whose path gives the same match stay on one side of the hold-out")
    add("--find_table", "take the classes from a csv or tsv that lies in --data", True, older=False)
    add("--file_column", "a label table's column of pictures; otherwise found by its cells")
    add("--label_column", "its column of classes, or one column a class; otherwise found", nargs="+")
    add("--skip_masks", "leave out the masks that lie beside photos", True, older=False)
    add("--dataset", "without --data, the folder to read in pycls/datasets/data")


def read(args: Args, names: Any, checkpoint: Any, checksum_of: Any) -> tuple[list[str], Record, Record | None]:
    """The class names; the (file or BGR array, label) items of "train", "val" and "test"; and the hold-out's record.

    `names` are the classes, if they are known. `checksum_of` recognises the data of a checkpoint that has no record.
    """
    usual = args.dataset or ("cifar10" if args.style == "cifar" else "imagenet")
    root = Path(args.data or f"pycls/datasets/data/{usual}")
    if not root.exists():
        raise UserError(f"{root}: no such folder; give --data class folders, a label table or CIFAR's batches")

    # A paper's benchmark keeps its published split under its recipe, or under a config, which has none.
    if folder := cifar.find(root):
        if args.classes:
            raise UserError(f"--classes {args.classes}: this data set names its own classes; leave the flag out")
        is_papers = args.recipe in ("cifar10", None)
        names, given = cifar.read(folder, args.test and is_papers)
        if is_papers:
            return names, given, None
        samples = [
            Sample(f"{kind} picture {number}", [item[0]], item[1], kind, item=item)
            for kind, items in {"train": given["train"], "test": given["val"]}.items()  # it must not choose best.pth
            for number, item in enumerate(items)
        ]
    else:
        found, samples = label_tables.read(args, root) or read_folders(args, root, names or [])
        names = names or found
        samples = with_labels(samples, names, root)
        if args.recipe in ("imagenet", None) and len(names) == 1000 and all(map(SYNSET.fullmatch, names)):
            given = {kind: [sample.item for sample in samples if sample.split == kind] for kind in ("train", "val")}
            if given["val"]:
                return names, given, None

    if not args.test:
        present = {sample.label for sample in samples if sample.split == "train"}
        if not present:
            raise UserError(f"{root} has no training split; add one, name it with --train_folder, or add --test")
        if absent := [name for label, name in enumerate(names) if label not in present]:
            log(f"warning: no pictures to train on in {common.plural(len(absent), 'class')}, such as {absent[:3]}")

    def checksum(items: list[Any]) -> tuple[int, str]:
        return len(items), checksum_of(common.Packed(items))

    return names, *holdout.make_sets(args, samples, checkpoint, checksum, root)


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
    return [sample._replace(label=labels[sample.label], item=(sample.name, labels[sample.label])) for sample in samples]
