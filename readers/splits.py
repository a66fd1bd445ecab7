"""Finding the splits that users give, by the names of their folders and files. docs/data.md has the layouts."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterable
from pathlib import Path

import common
from common import Args, UserError, list_files, list_subfolders, log
from readers import files

SPELLINGS = {  # in this order: train_val is for training, and test-dev a test
    "train": "train training trainval trn",
    "test": "test testing testdev tst",
    "val": "val valid validation validate validating minival dev eval evaluation",
}
ONLY_A_SPLIT = r"(?i)(training|val|validation|test|testing)[\W_]*(set|data|images|imgs|\d*)"  # "train" may be a class


def split_of(name: str) -> str | None:
    """Which of train, val and test a name stands for, by its words; or None."""
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}  # myTrain_2017: my, train
    for split, spellings in SPELLINGS.items():
        if words & {spelling + ending for spelling in spellings.split() for ending in ("", "set", "data")}:
            return split
    return None


def find_splits(paths: Iterable[Path], fix: str = "rename one", kinds: Iterable[str] = SPELLINGS) -> dict[str, Path]:
    """Which of these folders or files is "train", "val" and "test". train/ wins over train_old/."""
    paths = list(paths)
    splits = {}
    for kind in kinds:
        found = [path for path in paths if split_of(path.name) == kind]
        found = [path for path in found if kind in (path.name, path.stem)] or found
        if len(found) > 1:
            raise UserError(f"{found[0]} and {found[1]} both look like the {kind} split; {fix}")
        if found:
            splits[kind] = found[0]
    return splits


def find_classes(
    root: Path, types: tuple[str, ...] = common.IMAGE_TYPES, classes: Collection[str] = (), args: Args | None = None
) -> tuple[list[str], dict[str, list[tuple[str, str]]]]:
    """The class folders' names, and (file, class) by split, of CLASS/*, SPLIT/CLASS/* or CLASS/SPLIT/*.

    Where there are no splits, all is "train". `classes` are the names that are known already.
    `args` may have train_cls.py's train_folder, val_folders and find_splits.
    """
    tree = Tree(types, args)
    splits = tree.locate(root, list(classes))
    for folder in splits.values():
        tree.log_ignored(folder)
    first = next(iter(splits.values()))
    names = list_subfolders(first)  # empty ones count too: a class's label is its rank
    if not names:
        raise tree.not_in_classes(first)
    if tree.guesses and not (args and args.test):
        tree.check_classes(first)

    if list(splits) == ["train"] and tree.guesses and tree.has_inner_splits(first):
        found: dict[str, list[tuple[str, str]]] = {}
        for name in names:
            for part in tree.filled(first / name):
                if not (kind := split_of(part)):
                    log(f"warning: {first / name / part} is none of train, val and test, and is not used")
                    continue
                found.setdefault(kind, []).extend((file, name) for file in list_files(first / name / part, types))
        return names, found

    return names, {
        kind: [(file, name) for name in list_subfolders(folder) for file in list_files(folder / name, types)]
        for kind, folder in splits.items()
    }


class Tree:
    """Which folders are splits, and which are classes. A name alone does not tell: "test_tube" can be a class."""

    def __init__(self, types: tuple[str, ...], args: Args | None) -> None:
        self.types = types
        self.args = args
        self.things = "images" if types == common.IMAGE_TYPES else "videos"
        self.guesses = getattr(args, "find_splits", True)
        self.as_classes = "if these folders are classes, " + ("add --no_find_splits" if args else "rename them")

    def has_samples(self, folder: Path) -> bool:
        return any(list_files(folder, self.types))

    def filled(self, root: Path, most: int | None = None) -> list[str]:
        """The subfolders with samples at any depth; `most` spares a walk through the rest."""
        names = (name for name in list_subfolders(root) if self.has_samples(root / name))
        return list(itertools.islice(names, most))

    def count_loose(self, folder: Path) -> int:
        return sum(name.lower().endswith(self.types) for name in common.list_folder(folder))

    def log_ignored(self, folder: Path) -> None:
        if self.things == "images":
            files.log_unread(folder)
        if (loose := self.count_loose(folder)) and self.filled(folder, 1):
            log(f"warning: {common.plural(loose, self.things[:-1])} in {folder} ignored, for lying in no class folder")

    def not_in_classes(self, folder: Path) -> UserError:
        cause = f"its {self.things} lie flat or in one folder" if self.has_samples(folder) else f"no {self.things}"
        return UserError(f"{folder}: {cause}; put them in one folder a class, for two classes or more, or give a table")

    def unwrap(self, folder: Path, keep: Collection[str | None]) -> Path:
        """Go down through folders that only wrap another, as an archive's does, but not into those named in `keep`."""
        while len(inside := self.filled(folder, 2)) == 1 and self.count_loose(folder) < 4:  # a cover picture or so
            only = folder / inside[0]
            starts_split = split_of(only.name) and not split_of(folder.name)  # unlike seg_train/seg_train
            if only.name in keep or starts_split or not self.filled(only, 1):
                break
            folder = only
        return folder

    def by_flag(self, root: Path, flag: str) -> Path | None:
        """The first that exists of the folders that this flag names."""
        names = getattr(self.args, flag, None) or []
        for name in [names] if isinstance(names, str) else names:
            if (root / name).is_dir():
                return root / name
        if self.args and flag in self.args.typed:
            raise UserError(f"--{flag} {names}: {root} has no such folder; check the spelling")
        return None

    def split_folders(self, root: Path, certain: bool) -> list[Path]:
        """The subfolders that are splits; if it is `certain` that there are some, all that are named so."""
        named = [root / name for name in list_subfolders(root) if split_of(name)]
        for folder in named:
            if not self.has_samples(folder):
                self.log_ignored(folder)  # a whole split in an unread format must not look absent
        named = [folder for folder in named if self.has_samples(folder)]

        nested = [folder for folder in named if self.filled(folder, 1)]
        mostly_named = len(self.filled(root, 2 * len(named) + 1)) <= 2 * len(named)
        if certain or len(nested) >= (1 if mostly_named else 2) or holds_splits(root):
            return named
        flat = [root / name for name in list_subfolders(root) if re.fullmatch(ONLY_A_SPLIT, name)]
        if doubtful := nested or (self.things == "images" and flat):  # "training" can be an action
            raise UserError(f"{doubtful[0]} may be a split or a class; move it away, or {self.as_classes}")
        if named:
            log(f"{[folder.name for folder in named]} in {root} hold no class folders, so they are taken as classes")
        return []

    def locate(self, root: Path, classes: list[str]) -> dict[str, Path]:
        """The folder of class folders of each split."""
        if not root.is_dir():
            raise UserError(f"{root}: no such folder; give a folder of class folders")
        if self.guesses:
            root = self.unwrap(root, [*classes, getattr(self.args, "train_folder", None)])
        train, val = self.by_flag(root, "train_folder"), self.by_flag(root, "val_folders")
        splits = {kind: folder for kind, folder in (("train", train), ("val", val)) if folder}
        if not self.guesses:
            return splits or {"train": root}

        folders = [folder for folder in self.split_folders(root, bool(train)) if folder not in (train, val)]
        for kind, flag in (("train", "train_folder"), ("val", "val_folders")):
            if kind not in splits:
                splits |= find_splits(folders, f"choose one with --{flag}" if self.args else "rename one", [kind])
        if "train" in splits and not classes:
            classes = list_subfolders(self.unwrap(splits["train"], []))

        tests = [folder for folder in folders if split_of(folder.name) == "test" and self.has_labels(folder, classes)]
        if len(tests) == 1 or "val" not in splits:
            splits |= find_splits(tests, "choose one with --val_folders" if self.args else "rename one")
        if not splits:
            return {"train": root}

        found = ", ".join(f"{kind} {folder}" for kind, folder in splits.items())
        log(f"splits, by their names: {found}" + ("; --train_folder and --val_folders choose others" * bool(self.args)))
        unused = [name for name in self.filled(root) if root / name not in splits.values()]
        if unused and val != root:
            log(f"warning: {unused} in {root} not used; --test --data FOLDER scores one with labels, --predict any")
        return {kind: self.unwrap(splits[kind], classes) for kind in ("train", "val", "test") if kind in splits}

    def has_labels(self, folder: Path, classes: list[str]) -> bool:
        inside = self.filled(self.unwrap(folder, classes))
        return any(name in classes for name in inside) if classes else len(inside) > 1

    def check_classes(self, root: Path) -> None:
        """Stop unless the folders to train on look like classes."""
        folders = self.filled(root)
        if len(folders) < (2 if self.args else 1):
            raise self.not_in_classes(root)
        named = filter(split_of, folders)
        if holds_splits(root) or any(set(list_subfolders(root / name)) & set(folders) for name in named):
            raise UserError(f"{root} holds splits of its own; give that folder itself, or {self.as_classes}")

    def has_inner_splits(self, root: Path) -> bool:
        """Whether the layout is CLASS/train/*, CLASS/val/*."""
        holders = [root / name for name in list_subfolders(root) if holds_splits(root / name)]
        splits = [holder / name for holder in holders for name in self.filled(holder)]
        if not splits:
            return False

        hold_classes = any(len(self.filled(split, 2)) > 1 for split in splits)  # as in fold1/train/CLASS
        if hold_classes or len(holders) < len(self.filled(root)):
            raise UserError(f"{holders[0]} holds splits of its own; give that folder itself, or {self.as_classes}")
        log(f"each class in {root} has its own splits" + "; --no_find_splits merges them" * bool(self.args))
        return True


def holds_splits(folder: Path) -> bool:
    """Whether it has a training split beside another split, and little else."""
    kinds = [split_of(name) for name in list_subfolders(folder)]
    return "train" in kinds and len(set(kinds) - {None}) > 1 and 2 * kinds.count(None) <= len(kinds)
