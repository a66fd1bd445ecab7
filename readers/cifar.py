"""The batches of CIFAR-10 and CIFAR-100, in their Python version."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import common
from common import UserError


def find(root: Path) -> Path | None:
    for folder in (root, root / "cifar-10-batches-py", root / "cifar-100-python"):
        if any((folder / file).is_file() for file in ("data_batch_1", "test_batch", "train")):
            return folder
    return None


def read(root: Path, testing: bool) -> tuple[list[str], dict[str, list[tuple[np.ndarray, int]]]]:
    """The class names, and the (BGR array, label) items of "train" and "val", which is the test batch."""
    if (root / "train").is_file():  # CIFAR-100
        meta, train, val = "meta", ["train"], ["test"]
    else:
        meta, train, val = "batches.meta", [f"data_batch_{n}" for n in range(1, 6)], ["test_batch"]

    names = list(map(as_text, read_fields(root / meta, "label_names", "fine_label_names")[0]))
    files = {"train": [] if testing else train, "val": val}
    return names, {kind: list(read_batches(root, files[kind], len(names))) for kind in files}


def read_batches(root: Path, files: list[str], classes: int) -> Iterator[tuple[np.ndarray, int]]:
    for name in files:
        try:
            planes, labels = read_fields(root / name, "data", "labels", "fine_labels")
            images = np.reshape(planes, (len(labels), 3, 32, 32)).transpose(0, 2, 3, 1)  # (N, 32, 32, 3) RGB
            fits = images.dtype == np.uint8 and set(labels) <= set(range(classes))
        except (ValueError, TypeError):
            fits = False
        if not fits:
            raise UserError(f"{root / name} must hold N x 3072 uint8 data, and N labels from 0 to {classes - 1}")
        yield from zip(images[..., ::-1].copy(), map(int, labels), strict=True)


def read_fields(path: Path, *fields: str) -> list[Any]:
    """Those of `fields` that the pickle has."""
    found = common.read_pickle(path)
    found = {as_text(key): value for key, value in found.items()} if isinstance(found, dict) else {}
    values = [found[field] for field in fields if field in found]
    if not values:
        raise UserError(f"{path} is not a CIFAR file: it has no {fields[0]}; copy it again")
    return values


def as_text(name: Any) -> str:
    """Python 2's pickles hold bytes. And numpy's strings would make a checkpoint that weights_only=True refuses."""
    return name.decode(errors="replace") if isinstance(name, bytes) else str(name)
