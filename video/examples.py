"""The videos to learn from: those in a folder of classes, or in a table of intervals."""

import dataclasses
import os
from collections import Counter
from pathlib import Path
from typing import Any

import common
from common import UserError, log, plural
from readers import files, splits
from video import intervals
from video.intervals import Interval
from video.tracks import Scene


@dataclasses.dataclass
class Video:
    path: str
    name: str  # within the set
    label: str | None = None  # of the whole video
    split: str = "train"
    intervals: list[Interval] | None = None  # in place of a label
    groups: list[Any] = dataclasses.field(default_factory=list)  # videos that share one are held out together
    digest: str = ""  # of its bytes
    scene: Scene = dataclasses.field(default_factory=lambda: Scene([], 0, (0, 0)))

    @property
    def labels(self) -> list[str]:
        return [self.label] if self.label else [interval.label for interval in self.intervals or []]


def check_classes(videos: list[Video], taught: set[str], why: str) -> None:
    for video in videos:
        for label in set(video.labels) - taught:
            raise UserError(f"{video.path}: the class {label} has no video to train on; {why}")


def in_folder(folder: Path) -> list[Video]:
    paths = list(common.list_files(folder))
    found = [path for path in paths if path.lower().endswith(files.VIDEO_TYPES)]
    if not found:
        raise UserError(f"{folder} holds no videos; put them in a folder for each class, as in {folder}/wave/1.mp4")
    if others := sorted(set(paths) - set(found)):
        log(f"not videos by their names, and ignored: {plural(len(others), 'file')}, such as {others[0]}")

    names = {path: Path(path).relative_to(folder).as_posix() for path in found}
    if not any("/" in name for name in names.values()):
        log(f"warning: {folder} has no class folders, so the clips get no labels and serve only for --predict")
        return [Video(path, name) for path, name in names.items()]

    _, by_split = splits.find_classes(folder, files.VIDEO_TYPES)
    return [Video(path, names[path], label, split) for split, pairs in by_split.items() for path, label in pairs]


def in_table(table: Path) -> list[Video]:
    by_path: dict[str, list[Interval]] = {}
    for row in intervals.read(table):
        by_path.setdefault(os.path.normpath(row.video), []).append(row)

    videos = []
    for path, rows in by_path.items():
        stated = sorted({splits.split_of(row.split) or row.split for row in rows if row.split})
        if len(stated) > 1 or set(stated) - set(splits.SPELLINGS):
            raise UserError(f"{rows[0].where}: its video has the split {stated}; give one of train, val and test")

        name = Path(os.path.relpath(path, table.parent))
        split = next(filter(None, [*stated, *map(splits.split_of, name.parent.parts[::-1])]), "train")
        labelled = [row for row in rows if row.label]
        videos.append(Video(path, name.as_posix(), None, split, labelled, [row.group for row in rows]))

    if not any(video.intervals for video in videos if video.split == "train"):
        raise UserError(f"{table} has no interval to train on; label some rows, or give them train in a column split")
    counts = Counter(video.split for video in videos)
    log(f"{table}: " + ", ".join(f"{plural(count, 'video')} in {split}" for split, count in counts.items()))
    return videos
