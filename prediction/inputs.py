"""Which files --predict works on, what tells that one has changed, and what its results are called."""

import collections
import contextlib
import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import common
from common import UserError, log, plural
from readers import files

UNREAD_TYPES = tuple(set(files.UNREAD_TYPES) - {".gif"})  # which is read as a video


def is_picture(path: str) -> bool:
    return path.lower().endswith(common.IMAGE_TYPES)


def find(names: Sequence[str], paths: Sequence[str] | None, results: Path) -> tuple[Sequence[str], UserError | None]:
    """`paths`, or else the files named and the pictures and videos in the folders named; and an error, if any."""
    for name in names:
        if not os.path.exists(name):  # a typo stops here, before any work
            raise UserError(f"{name} does not exist; check --predict")

    error = None
    if paths is None:
        found = [path for name in names for path in (in_folder(name, results) if os.path.isdir(name) else [name])]
        paths = [path for path in found if not path.lower().endswith(UNREAD_TYPES)]
        if unread := set(found) - set(paths):
            error = UserError(f"{plural(len(unread), 'file')} cannot be read, such as {min(unread)}; convert to JPEG")
            if not paths:
                raise error

    for path in paths:
        if Path(os.path.abspath(path)).is_relative_to(os.path.abspath(results)):
            raise UserError(f"{path} lies in {results}, where the results go; choose another --work_dir")
    return paths, error


def in_folder(folder: str, results: Path) -> list[str]:
    found = list(common.list_files(Path(folder)))
    ours = re.compile(re.escape(os.path.abspath(results)) + r"(\.old\d+)?[./\\]")  # the run folder may lie in this one
    if (results.parent / ".predictions_of").exists() and not ours.match(os.path.abspath(folder) + os.sep):
        found = [path for path in found if not ours.match(os.path.abspath(path))]

    taken = [path for path in found if path.lower().endswith(common.IMAGE_TYPES + files.VIDEO_TYPES + UNREAD_TYPES)]
    if not taken:
        raise UserError(f"{folder}: no images or videos in this folder; name the folder that holds them")
    if others := set(found) - set(taken):
        log(f"left out {plural(len(others), 'file')} of other kinds, such as {min(others)}")
    return taken


def stamp(path: str) -> list[Any]:
    """Copies and archives may keep a date, so the first bytes count too."""
    with contextlib.suppress(OSError):  # it is named when its turn comes
        status = os.stat(path)
        return [path, os.path.abspath(path), status.st_size, status.st_mtime_ns, checksum(path, blocks=1)]
    return [path]


def checksum(path: str | Path, blocks: int = 2**40) -> int:
    value = 0
    if os.path.isfile(path):  # a pipe would block
        with contextlib.suppress(OSError), open(path, "rb") as file:
            while blocks and (block := file.read(2**16)):
                value = zlib.crc32(block, value)
                blocks -= 1
    return value


def unique_stems(paths: Sequence[str]) -> list[str]:
    """Each file's name without its suffix. Of a/1.jpg and b/1.jpg, the second is 1~2."""
    stems = []
    seen: collections.Counter[str] = collections.Counter()
    for path in paths:
        stem = re.sub(r"[^\w.-]", "_", Path(os.path.abspath(path)).stem)[:50]
        seen[stem.casefold()] += 1  # as some file systems compare names
        count = seen[stem.casefold()]
        stems.append(stem if count == 1 else f"{stem}~{count}")
    return stems
