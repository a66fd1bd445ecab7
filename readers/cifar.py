"""The batches of CIFAR-10 and CIFAR-100, in their Python version."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import common
from common import Record, UserError


def find(root: Path) -> Path | None:
    for folder in (root, root / "cifar-10-batches-py", root / "cifar-100-python"):
        if any((folder / file).is_file() for file in ("data_batch_1", "test_batch", "train")):
            return folder
    return None


def read(root: Path, testing: bool) -> tuple[list[str], Record]:
    """The class names, and the (BGR array, label) items of "train" and "val", which is the test batch."""
    if (root / "train").is_file():  # CIFAR-100
        meta, train, val = "meta", ["train"], ["test"]
    else:
        meta, train, val = "batches.meta", [f"data_batch_{n}" for n in range(1, 6)], ["test_batch"]

    names = list(map(as_text, read_fields(root / meta).get("label_names", [])))
    if not names:
        raise UserError(f"{root / meta} is not a CIFAR file: it has no label_names; copy it again")
    files = {"train": [] if testing else train, "val": val}
    return names, {
        kind: [item for name in files[kind] for item in read_batch(root / name, len(names))] for kind in files
    }


def read_batch(path: Path, classes: int) -> Iterator[tuple[np.ndarray, int]]:
    fields = read_fields(path)
    with contextlib.suppress(ValueError, TypeError, KeyError):
        labels = fields["labels"]
        images = np.reshape(fields["data"], (len(labels), 3, 32, 32)).transpose(0, 2, 3, 1)  # (N, 32, 32, 3) RGB
        if images.dtype == np.uint8 and set(labels) <= set(range(classes)):
            return zip(images[..., ::-1].copy(), map(int, labels), strict=True)
    raise UserError(f"{path} must hold N x 3072 uint8 data, and N labels from 0 to {classes - 1}")


def read_fields(path: Path) -> Record:
    """CIFAR-100's fine_labels are its labels."""
    found = common.read_pickle(path)
    return {as_text(key).removeprefix("fine_"): found[key] for key in found} if isinstance(found, dict) else {}


def as_text(name: Any) -> str:
    """Python 2's pickles hold bytes. And numpy's strings would make a checkpoint that weights_only=True refuses."""
    return name.decode(errors="replace") if isinstance(name, bytes) else str(name)
