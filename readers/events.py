"""Events as cameras and their libraries give them: arrays, HDF5 files, and recordings in text or csv.

Here they become (N, 4) rows of x, y, t and polarity. A positive polarity means brighter, and 0 or -1 darker.
"""

import contextlib
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import common
from common import UserError, log

# isort: split
import numpy as np

Span = tuple[Path, float, float, np.ndarray]  # a frame, its time, that of a later one, and the events between the two

COLUMNS = {"x": "x|xs|col|column", "y": "y|ys|row", "t": "t|ts|time|timestamps?|stamp", "p": "p|ps|pol|polarity|on"}
EVENT_FILES = [f"events.{kind}{packed}" for kind in ("txt", "csv", "tsv") for packed in ("", ".gz")] + ["events.npy"]
FRAME_LISTS = ["images.txt", "images.csv"]
NUMBER = r"[-+]?(?:\d+[.,]?\d*|\.\d+)(?:[eE][-+]?\d+)?"
COMMENT = r"(%|#(?![A-Za-z/0]+[!?]|N/A)).*"  # but not a spreadsheet's #VALUE!
NAME_THEM = "give `t x y p` a line, or name the columns in the first line"

# ---------------------------------------------------------------- arrays


def find_columns(names: Sequence[str]) -> list[int] | None:
    """Where x, y, t and p are among names such as `X`, `t_us` or `timestamp [s]`, if each is there once."""
    words = [re.match(r"[\W_]*([a-z]*)", name.lower())[1] for name in names]  # type: ignore[index]
    found = [[i for i, word in enumerate(words) if re.fullmatch(pattern, word)] for pattern in COLUMNS.values()]
    return [places[0] for places in found] if all(len(places) == 1 for places in found) else None


def checked(events: Any, size: Sequence[int], source: Any) -> np.ndarray:
    """Events in float64, which keeps Unix times apart, if they fit a sensor of `size`. Named fields have any order."""
    events = np.asarray(events.to_records(index=False) if hasattr(events, "to_records") else events)  # pandas
    if names := events.dtype.names:
        if not (columns := find_columns(names)):
            raise UserError(f"{source}: the fields are {', '.join(names)}; name them x, y, t and p")
        events = np.column_stack([events[names[column]].astype(np.float64) for column in columns])
    if events.size == 0:
        return np.zeros((0, 4))
    if events.shape[1:] != (4,) or events.dtype.kind not in "fiu":
        raise UserError(f"{source}: events are (N, 4) numbers, x, y, t and p, not {events.dtype} {events.shape}")

    events = events.astype(np.float64, copy=False)
    x, y, t, p = events.T
    height, width = size
    fits = (x >= 0) & (x < width) & (y >= 0) & (y < height) & np.isfinite(t) & ((p == 0) | (np.abs(p) == 1))
    if not fits.all():
        found = "x {:g}, y {:g}, t {:g}, p {:g}".format(*events[fits.argmin()])
        fix = "check the order of the columns, and that frames have the sensor's size"
        raise UserError(f"{source}: an event has {found}, but the frame is {width}x{height} and p is 1, 0 or -1; {fix}")
    return events


@contextlib.contextmanager
def open_hdf5(path: str | Path) -> Iterator[Any]:
    import h5py

    try:
        with h5py.File(path) as file:
            yield file
    except FileNotFoundError:
        raise UserError(f"{path} does not exist; see docs/events.md") from None
    except (OSError, KeyError) as error:
        raise UserError(f"{path}: damaged, or of another layout ({error!s:.150}); see docs/events.md") from None


def read_hdf5(path: str, size: Sequence[int]) -> np.ndarray:
    with open_hdf5(path) as file:
        columns = [file[name][()] for name in COLUMNS]
    if len({np.shape(column) for column in columns}) > 1:
        raise UserError(f"{path}: x, y, t and p differ in length; write it again")
    return checked(np.column_stack(columns), size, path)


# ---------------------------------------------------------------- text


def plain(text: str) -> str:
    """Lines without their comments, as numbers between blanks."""
    text = re.sub(COMMENT, "", text).lower().replace("true", "1").replace("false", "0")
    if ";" in text:  # commas beside those are decimal ones
        text = text.replace(",", ".")
    return text.replace(",", " ").replace(";", " ").replace('"', " ")


def names_of(header: str) -> list[str]:
    header = re.sub(r"^[#%\s]*[#%]| *(\[.*?\]|\(.*?\))", "", header)  # a comment's mark, and units
    return header.rstrip(",; \t\n").split(next((mark for mark in ";\t," if mark in header), None))


def choose_columns(above: list[str], count: int, path: Path) -> list[int]:
    """Where x, y, t and p are among `count` numbers: as a line above names them, or else in the order t x y p."""
    for line in reversed(above):
        names = names_of(line)
        columns = find_columns(names)
        if columns and len(names) == count:
            return columns
        if columns or plain(line).strip():  # more than a comment
            raise UserError(f"{path}: cannot match `{line.strip():.60}` to the columns; name them t, x, y and p")

    if count != 4:
        raise UserError(f"{path}: its events are not four numbers; {NAME_THEM}")
    return [1, 2, 0, 3]


def read_table(file: Any, size: Sequence[int], path: Path) -> np.ndarray:
    """Above the events may be comments, the names of the columns, and the sensor's width and height."""
    above = []
    for line in itertools.islice(file, 1000):
        cells = plain(line).split()
        if not cells or not all(re.fullmatch(NUMBER, cell) for cell in cells):
            above.append(line)
        elif len(cells) != 2:
            break
        elif cells != [str(size[1]), str(size[0])]:
            raise UserError(f"{path} is of a {'x'.join(cells)} sensor, but its frames are {size[1]}x{size[0]}")
    else:
        raise UserError(f"{path}: found no line of four numbers; {NAME_THEM}")
    columns = choose_columns(above, len(cells), path)

    # A block at a time, since a minute of events has millions of lines.
    blocks = itertools.chain([line], iter(lambda: file.read(2**20) + file.readline(), ""))
    lines = itertools.chain.from_iterable(plain(block).splitlines() for block in blocks)
    return np.loadtxt(lines, comments=None, ndmin=2)[:, columns]


def read_events(path: Path, size: Sequence[int]) -> np.ndarray:
    """A table, plain or in gzip, or an array -> events in time order."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        if path.suffix.lower() == ".npy":
            events = np.load(path, allow_pickle=False)
        else:
            with opener(path, "rb") as file:
                encoding = json.detect_encoding(file.read(4))
            with opener(path, "rt", encoding=encoding, errors="replace") as file:
                events = read_table(file, size, path)
    except (OSError, ValueError, EOFError, zlib.error) as error:
        raise UserError(f"{path}: cannot be read ({str(error).split(';')[0]:.100}); mend it") from None

    # Sensors deliver a few events late, but a column that is not the time falls every other line.
    events = checked(events, size, path)
    if np.count_nonzero(np.diff(events[:, 2]) < 0) > 1 + len(events) / 10:
        raise UserError(f"{path}: its events are not in the order of their times; {NAME_THEM}")
    return events[np.argsort(events[:, 2], kind="stable")]


# ---------------------------------------------------------------- a recording


def find_file(folder: Path, names: list[str]) -> Path:
    found = {name.lower(): folder / name for name in common.list_folder(folder)} if folder.is_dir() else {}
    for name in names:
        if name in found:
            return found[name]
    raise UserError(f"{folder} has no {names[0]} or {names[0][:6]}.csv; give --predict a folder with events and images")


def read_frame_list(path: Path) -> tuple[np.ndarray, list[Path]]:
    """Lines of `t file`, whose files are named from the list's folder."""
    stamps = []
    frames = []
    for line in (line.replace('"', "").strip(" \t,;") for line in common.read_lines(path)):
        if found := re.fullmatch(rf"({NUMBER})\s*[\s,;]\s*(.+)", line):
            stamps.append(float(found[1].replace(",", ".")))
            frames.append(path.parent / found[2].replace("\\", "/"))
        elif not line.startswith("#") and (line.lower().endswith(common.IMAGE_TYPES) or (line and frames)):
            raise UserError(f"{path}: `{line:.60}` is not `t file`; mend it, or put # before it")

    if len(stamps) < 2 or not (np.diff(stamps) > 0).all():
        raise UserError(f"{path}: needs two frames or more, as `t file` at rising times; add or sort them")
    return np.array(stamps), frames


def files_of(folder: Path) -> list[Path]:
    """All that a recording's results depend on, as far as it can be read."""
    files = []
    with contextlib.suppress(UserError, OSError):
        files += [find_file(folder, EVENT_FILES), find_file(folder, FRAME_LISTS)]
        files += read_frame_list(files[1])[1]
    return files


def in_events_unit(stamps: np.ndarray, times: np.ndarray, folder: Path) -> np.ndarray:
    """The frames' stamps, in the unit of the events' times."""

    def overlap(factor: float) -> float:  # of the two stretches, over their union
        starts, ends = (times[0], stamps[0] * factor), (times[-1], stamps[-1] * factor)
        return (min(ends) - max(starts)) / (max(ends) - min(starts))

    factor = max((1000.0**power for power in range(-3, 4)), key=overlap)
    if overlap(1) >= 0 and (factor == 1 or overlap(factor) < 0.05):
        return stamps

    # An excerpt of a long recording could look the same, but would not have whole ticks on one side alone.
    ticks, seconds = (times, stamps) if factor > 1 else (stamps, times)
    if overlap(factor) > 0.5 and not (ticks % 1).any() and (seconds % 1).any():
        log(f"{folder}: the events' times are {factor:g} times the frames', so they are taken to be in another unit")
        return (stamps * factor).round() if factor > 1 else stamps / round(1 / factor)
    found = f"events from {times[0]:.12g} to {times[-1]:.12g}, and frames from {stamps[0]:.12g} to {stamps[-1]:.12g}"
    raise UserError(f"{folder} has {found}; give both files one clock and one unit, over one stretch of time")


def read_recording(folder: Path, span: int) -> Iterator[Span]:
    """For every `span`th frame, what leads from it to the frame `span` later."""
    path = find_file(folder, EVENT_FILES)
    stamps, frames = read_frame_list(find_file(folder, FRAME_LISTS))
    if span >= len(frames):
        raise UserError(f"--skip_num {span}: {folder} has only {len(frames)} frames; give less")
    events = read_events(path, common.read_image(frames[0]).shape[:2])
    if not len(events):
        raise UserError(f"{path} holds no event; copy it again")

    times = events[:, 2]
    first_event = np.searchsorted(times, in_events_unit(stamps, times, folder))
    if outside := int(np.count_nonzero((first_event[1:] == 0) | (first_event[:-1] == len(events)))):
        log(f"warning: {folder} has {common.plural(outside, 'frame')} before its first event or after its last")

    for i in range(0, len(frames) - span, span):
        yield frames[i], float(stamps[i]), float(stamps[i + span]), events[first_event[i] : first_event[i + span]]
