"""Tables of intervals: ours, and the exports of BORIS and ELAN. docs/video.md has their columns."""

import functools
import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import common
from common import Record, UserError, log, plural
from readers import files, tables

COLUMNS = {  # the first of each one's names that a table has; ours come first, then BORIS's, then ELAN's
    "video": ["video", "media file name", "media file", "media file path", "source", "file", "filename", "path"],
    "start": ["start", "time", "start time", "begin", "begin time - ss.msec", "begin time - hh:mm:ss.ms", "begin time"],
    "end": ["end", "stop", "end time", "stop time", "end time - ss.msec", "end time - hh:mm:ss.ms"],
    "label": ["label", "behavior", "behaviour", "action", "annotation", "class", "name"],
    "status": ["status", "behavior type"],
    "group": ["group", "subject"],
    "split": ["split"],
    "person": ["person"],
}


class Interval(NamedTuple):
    video: str  # the path of a file that exists
    start: float  # in seconds
    end: float
    label: str  # empty if the row only lists its video
    person: int | None = None  # the number of a track, as in actions.csv
    group: str = ""
    split: str = ""
    where: str = ""  # the row, for messages


def read(path: Path, video: str | None = None) -> list[Interval]:
    """`video` is the one that is meant if the table names none. By default that is the video of the table's name."""
    rows = tables.read_rows(path)
    media = re.search(r"#(?:file:/*?(?=/[^/]))?(.+?) -- offset", " ".join(next(iter(rows.values()), [])))  # ELAN's
    has_header = any(tables.plain(cell) in map(tables.plain, COLUMNS["start"]) for row in rows.values() for cell in row)
    found = list(paired(with_header(path)) if has_header else without_header(path, rows))
    if not found:
        raise UserError(f"{path} has no intervals; it needs the columns video, start, end and label, in seconds")

    spellings: dict[str, str] = {}
    for row in found:
        row["label"] = spellings.setdefault(plain_label(row["label"]), row["label"])

    locate = locator(path.parent, video)
    unnamed = media[1] if media else video or path.name
    intervals = [interval(row, locate(row.get("video") or unnamed, row["where"])) for row in found]
    if points := sum(bool(row["label"]) and row["start"] == row["end"] for row in found):
        log(f"{path}: {plural(points, 'event')} with no duration, each taken to be the middle of one second")
    return intervals


def plain_label(label: str) -> str:
    """Fall, fall and "fall." are one label."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def interval(row: Record, video: str) -> Interval:
    where = row["where"]
    start = end = 0.0
    if row["label"]:
        start, end = seconds(row["start"], where), seconds(row["end"], where)
        if end < start:
            raise UserError(f"{where}: it ends at {end:g} s, before its start; mend the row")
        if start == end:
            start, end = max(start - 0.5, 0), end + 0.5

    person = row.get("person", "")
    group = row.get("group") or ("" if person.isdecimal() else person)
    group = "" if group == "No focal subject" else group  # BORIS's
    number = int(person) if person.isdecimal() else None
    return Interval(video, start, end, row["label"], number, group, row.get("split", ""), where)


def seconds(text: str, where: str) -> float:
    if not re.fullmatch(r"(\d{1,9}:){0,2}(\d{1,9}|(?=[.,]\d))([.,]\d*)?", text):
        raise UserError(f"{where}: {text!r:.40} is no time; write seconds, as in 75.5, or 0:01:15.5")
    return sum(float(part) * 60**place for place, part in enumerate(reversed(text.replace(",", ".").split(":"))))


# ---------------------------------------------------------------- the forms, each to rows of text


def with_header(path: Path) -> Iterator[Record]:
    table = tables.Table(path)
    columns = {}
    for kind, names in COLUMNS.items():
        if present := [name for name in names if table.find(name)]:
            columns[kind] = table.column(present[0])

    # ELAN can give each tier a column.
    tiers = [columns["label"]] if "label" in columns else []
    if not tiers and table.header[0].lower().startswith("begin time"):
        tiers = [
            i for i, name in enumerate(table.header) if not re.match("(?i)begin time|end time|duration|file", name)
        ]
    if not (tiers and "start" in columns and columns.keys() & {"end", "status"}):
        raise UserError(f"{path} needs the columns video, start, end and label, and has {table.header}; rename them")
    if re.search(r"(?i)[(\[]\s*(ms|msec|milli|frame|min)", table.header[columns["start"]]):
        raise UserError(f"{path}: the column {table.header[columns['start']]} is not in seconds; convert it")

    for index, cells in enumerate(table.rows):
        row = {kind: cells[column] for kind, column in columns.items()} | {"where": table.where(index)}
        for label in [cells[tier] for tier in tiers if cells[tier]] or [""]:
            yield row | {"label": label}


def paired(rows: Iterator[Record]) -> Iterator[Record]:
    """BORIS's tabular events have one row for a START and one for its STOP."""
    begun: dict[tuple, Record] = {}
    for row in rows:
        key = row.get("video"), row.get("group"), row["label"]
        if "end" in row:
            yield row
        elif row["status"].upper() == "POINT":
            yield row | {"end": row["start"]}
        elif row["status"].upper() == "START" and key not in begun:
            begun[key] = row
        elif row["status"].upper() == "STOP" and key in begun:
            yield begun.pop(key) | {"end": row["start"]}
        else:
            raise UserError(f"{row['where']}: {row['status']} of {row['label']} is out of turn; pair START with STOP")
    for row in begun.values():
        raise UserError(f"{row['where']}: {row['label']} has no STOP; add one")


def without_header(path: Path, rows: dict[int, list[str]]) -> Iterator[Record]:
    """ELAN's: a tier, a participant, then begin, end and duration in one form or several, the text, and maybe files."""
    for line, cells in rows.items():
        if cells[0].startswith("#"):
            continue
        where = f"{path}, line {line}"
        names = [cell for cell in cells if cell.lower().endswith(".eaf")]
        *cells, label = (cell for cell in cells if cell not in names)
        times = [seconds(cell, where) for cell in cells[1:] if re.fullmatch(r"[\d:]+\.\d+", cell)]
        ends = [time for time in times if not math.isclose(time, times[0], abs_tol=0.002)]
        if not ends:
            fix = "give it the header video, start, end, label, or export from ELAN with the times as ss.msec"
            raise UserError(f"{where} is no interval; {fix}")

        video = [*names, cells[0] if cells[0].lower().endswith(files.VIDEO_TYPES) else ""][0]
        yield {"video": video, "start": f"{times[0]:f}", "end": f"{ends[0]:f}", "label": label, "where": where}


def locator(folder: Path, known: str | None) -> Callable[[str, str], str]:
    """Finds a row's video. Labelling tools write the paths of another computer, so the name may have to do."""

    @functools.cache
    def below() -> list[str]:
        return list(common.list_files(folder, files.VIDEO_TYPES))

    @functools.cache
    def candidates(name: str) -> list[str]:
        path = folder / name.replace("\\", "/")
        if path.suffix.lower() in files.VIDEO_TYPES and path.is_file():
            return [str(path)]
        return most_alike(name, below()) or most_alike(name, [known] if known else [])

    def locate(name: str, where: str) -> str:
        found = candidates(name)
        if len(found) > 1:
            raise UserError(f"{where}: {name} may be {found[0]} or {found[1]}; write its path from {folder}")
        if not (found or known):
            raise UserError(f"{where}: there is no video for {name} in {folder}; put it there, or write its path")
        return found[0] if found else name

    return locate


def most_alike(name: str, paths: list[str]) -> list[str]:
    """Those of that stem, whose folders agree with those in `name` for longest."""
    wanted = PureWindowsPath(name)  # takes both slashes, and ignores the case

    def agreement(path: str) -> tuple[int, bool]:
        own = PureWindowsPath(Path(path).absolute())
        pairs = zip(own.parent.parts[::-1], wanted.parent.parts[::-1], strict=False)
        return [*(a.lower() == b.lower() for a, b in pairs), False].index(False), own.name == wanted.name

    paths = [path for path in paths if Path(path).stem.lower() in (wanted.stem.lower(), wanted.name.lower())]
    return [path for path in paths if agreement(path) == max(map(agreement, paths))]


def write(path: Path, video: str, actions: list[Record]) -> None:
    rows = [[video, *(action[key] for key in ("start", "end", "name", "person", "score"))] for action in actions]
    header = ["video", "start", "end", "label", "person", "score"]
    tables.write_table(path, [header, *(rows or [[video, "", "", "", "", ""]])])
