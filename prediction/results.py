"""--predict for any task: its inputs, and its results. Each is stored as it comes, so a kill loses nothing.

with Predictions(run) as out:
    for frame in out.frames():
        out.add(frame, {"answer": predictor(frame.image)})
"""

import collections
import contextlib
import itertools
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import common
from common import Record, UserError, log, plural
from prediction import inputs, videos

# isort: split
import cv2
import numpy as np

THREADS = 4  # that decode pictures while the model works
JOURNALS = "predictions.rank*.jsonl"  # a line is [number, position, row]


class Frame(NamedTuple):
    """What gets one row: a picture, a video's frame, or an item of another kind, such as a clip."""

    number: int  # of the input that holds it
    position: int  # within that
    name: str  # frame 7 of a video is video.mp4#7
    path: str  # of the input
    time: float | None = None  # in seconds, if it is a video's frame
    image: Any = None  # (H, W, 3) uint8 BGR, after --max_side and `prepare`
    size: tuple[int, ...] = ()  # its height and width before those


class Predictions:
    """The results go on from those of a stopped command, if weights, code, flags and all files are the same.

    `paths` are the inputs, where they are not the pictures and videos of --predict. `side_files` are all other files
    that the results depend on, such as a list of class names.
    """

    def __init__(self, run: common.Run, paths: Sequence[str] | None = None, side_files: Iterable[Any] = ()) -> None:
        self.run = run
        self.dir = run.dir / "predictions"  # for pictures and the like
        self.json = run.dir / "predictions.json"
        self.stride = getattr(run.args, "stride", 1)  # a task without videos has no such flag
        self.errors: list[str] = []
        self.paths, unread = run.from_rank_0(lambda: inputs.find(run.args.predict, paths, self.dir))
        self.stems = inputs.unique_stems(self.paths)

        with contextlib.ExitStack() as exits:
            self.stored: Stored = run.from_rank_0(lambda: self._claim(side_files, exits))
            self.file = exits.enter_context((run.dir / JOURNALS.replace("*", str(run.rank))).open("ab"))
            self.file.write(b"\n")  # ends a line that a kill has cut
            exits.enter_context(common.handling_stop_signals(lambda signum, _: sys.exit(128 + signum)))
            self.exits = exits.pop_all()

        self.count = count_rows(self.stored)
        self.is_complete = False  # whether `stored` has all ranks' rows
        if self.count:
            log(f"going on after {plural(self.count, 'prediction')}")
        if unread:
            self.skip(unread)

    def _claim(self, side_files: Iterable[Any], exits: contextlib.ExitStack) -> "Stored":
        """Move the results of anything else aside. Returns what this command has done before."""
        run = self.run
        exits.enter_context(common.locked(run.dir / ".predictions.lock"))

        model = [common.weights_checksum(run.checkpoint), ascii((run.checkpoint or {}).get("spec"))]
        flags = [common.settings_of(run.args, "data", "model", "testing", "prediction"), run.args.amp]
        contents = [inputs.checksum(path) for path in [*run.sources, *side_files] if path]
        origin = common.short_hash([model, flags, contents, list(map(inputs.stamp, self.paths))])
        common.claim_results(run.dir, "predictions", origin, [self.dir.name, self.json.name, JOURNALS])
        return find_rows(run.dir)

    # ---- what is left to do

    def _wants(self, item: Frame) -> bool:
        turn = item.number + item.position // self.stride
        return turn % self.run.world == self.run.rank and item.position not in self.stored.get(item.number, ())

    def _counted(self, items: Iterable[Any]) -> Iterator[Any]:
        yield from common.progress_bar(items, self.run.rank, desc="predicting", initial=self.count)

    def items(self, read: Callable[[str], Iterable[tuple[str, Any]]]) -> Iterator[tuple[Frame, Any]]:
        """For inputs of any kind. read(path) gives the (name, data) in one; this gives (item, data) for those to do."""

        def pending() -> Iterator[tuple[Frame, Any]]:
            for number, path in enumerate(self.paths):
                with self.skipping():
                    for position, (name, data) in enumerate(read(path)):
                        if self._wants(item := Frame(number, position, name, path)):
                            yield item, data

        return self._counted(pending())

    def frames(self, prepare: Callable[[np.ndarray], Any] | None = None) -> Iterator[Frame]:
        """The pictures and video frames to do. A thread calls prepare(image), which may crop it or refuse it."""
        return self._counted(self._decoded(filter(self._wants, self._located()), prepare))

    def pairs(self, together: Callable[[str, str], bool]) -> Iterator[tuple[Frame, Frame]]:
        """Each frame to do with the next of its video; or of its folder, if together(path, next path) holds."""
        any_pair = False
        breaks = []
        for first, second in self._counted(itertools.pairwise(self._decoded(self._located()))):
            if first.time is not None or second.time is not None:
                belong = first.number == second.number
            elif second.number == first.number + 1:
                same_folder = os.path.dirname(first.path) == os.path.dirname(second.path)
                named_as_a_pair = self.run.args.predict == [first.path, second.path]
                belong = named_as_a_pair or (same_folder and together(first.path, second.path))
            else:  # an unreadable picture lies between them
                continue

            any_pair |= belong
            if not belong:
                breaks.append(f"{first.name} and {second.name}")
            elif first.size != second.size:
                self.skip(UserError(f"{second.name} is {second.size}, but {first.name} is {first.size}; give one size"))
            elif self._wants(first):
                yield first, second

        if breaks:
            log(f"not paired, being of two videos or sequences: {len(breaks)}, such as {breaks[0]}")
        if not any_pair:
            raise UserError("--predict needs two frames or more of one sequence: two pictures, a folder or a video")

    def _located(self) -> Iterator[Frame]:
        """Every frame. A picture has no image yet, since any thread can decode that."""
        for number, path in enumerate(self.paths):
            whole = Frame(number, 0, path, path)
            with self.skipping():
                yield from [whole] if inputs.is_picture(path) else self._frames_of(whole)

    def _frames_of(self, video: Frame) -> Iterator[Frame]:
        for position, (time, image) in enumerate(videos.read_video(video.path)):
            if position % self.stride == 0:
                yield Frame(video.number, position, f"{video.path}#{position}", video.path, time, image)

    def _decoded(self, frames: Iterator[Frame], prepare: Any = None) -> Iterator[Frame]:
        with ThreadPoolExecutor(THREADS) as pool:
            jobs = (pool.submit(self._decode, frame, prepare) for frame in frames)
            ahead = collections.deque(itertools.islice(jobs, THREADS))
            while ahead:
                ahead.extend(itertools.islice(jobs, 1))
                with self.skipping():
                    yield ahead.popleft().result()

    def _decode(self, frame: Frame, prepare: Any = None) -> Frame:
        image = common.read_image(frame.path) if frame.image is None else frame.image
        size = image.shape[:2]
        scale = (getattr(self.run.args, "max_side", None) or math.inf) / max(size)
        if scale < 1:
            image = cv2.resize(
                image, [max(1, round(side * scale)) for side in size[::-1]], interpolation=cv2.INTER_AREA
            )

        try:
            return frame._replace(image=prepare(image) if prepare else image, size=size)
        except UserError as error:
            raise UserError(f"{frame.name}: {error}") from None

    # ---- results

    def add(self, item: Frame, row: Record, line: str = "") -> None:
        """Store a row, which gains "input" and, in a video, "frame" and "time". The first ten `line`s are logged."""
        when = {} if item.time is None else {"frame": item.position, "time": item.time}
        self.file.write(json.dumps([item.number, item.position, {"input": item.name} | when | row]).encode() + b"\n")
        self.file.flush()

        self.count += 1
        if line and self.count <= 10:
            log(f"{item.name}: {line}")

    def file_for(self, item: Frame, suffix: str) -> Path:
        """Where to write a picture or the like. Write it before `add`, so that no row lacks its files."""
        part = "" if item.name == item.path else f"#{item.position:06d}"
        return self.dir / f"{self.stems[item.number]}{part}{suffix}"

    def skip(self, error: Exception) -> None:
        """Name an input that cannot be used. The others go on, and the exit status tells."""
        self.errors.append(common.explain(error) or str(error))
        common.warn(f"warning: {self.errors[-1]}")

    @contextlib.contextmanager
    def skipping(self) -> Iterator[None]:
        """A user's error inside is skipped. It is for reading: a failure to write must end the command."""
        try:
            yield
        except (UserError, OSError) as error:
            self.skip(error)

    # ---- after the last `add`; all ranks must call these

    def _all_stored(self) -> "Stored":
        if not self.is_complete:
            self.run.gather({})  # waits for the other ranks
            self.stored = find_rows(self.run.dir)
            self.is_complete = True
        return self.stored

    def rows(self, video: Frame | None = None) -> Iterator[Record]:
        """All ranks' rows in order, those of a stopped command too; or those of one video."""
        stored = self._all_stored()
        return read_rows([stored[video.number]] if video else stored.values())

    def videos(self) -> list[Frame]:
        """This rank's share of the videos that have rows, for `rows`, `file_for` and `show`."""
        found = [Frame(number, 0, self.paths[number], self.paths[number]) for number in self._all_stored()]
        return [video for video in found if not inputs.is_picture(video.path)][self.run.rank :: self.run.world]

    def show(self, video: Frame, draw: Callable[[Frame, Record], np.ndarray]) -> None:
        """Write an mp4 of draw(frame, row). The video is read once more, so no picture had to be kept for it."""
        done = self._all_stored()[video.number]
        frames = (frame for frame in self._frames_of(video) if frame.position in done)
        rows = common.progress_bar(self.rows(video), self.run.rank, desc="drawing")

        target = self.file_for(video, ".mp4")
        pairs = zip(rows, frames, strict=False)  # the rows first, so a lacking end is not reached and named again
        videos.write_video(target, ((row["time"], draw(self._decode(frame), row)) for row, frame in pairs))
        log(f"{video.path} is shown in {target}")

    def __enter__(self) -> "Predictions":
        return self

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        with self.exits:
            if error:
                return self._stop()
            self._all_stored()
            errors = list(dict.fromkeys(itertools.chain(*self.run.gather({self.run.rank: self.errors}))))
            self.run.from_rank_0(self._finish)

        if errors:
            if self.run.rank == 0:
                common.warn(f"error: {errors[0]} ({len(errors)} skipped; the other results are in {self.json})")
            self.run.gather({})  # a launcher ends rank 0 as soon as another has left
            sys.exit(2)

    def _finish(self) -> None:
        write_rows(self.json, self.stored)
        self.file.close()
        for path in self.run.dir.glob(JOURNALS):
            path.unlink()
        log(f"{plural(count_rows(self.stored), 'prediction')} in {self.json}")

    def _stop(self) -> None:
        """Leave what is done in predictions.json, unless an earlier command got further."""
        if self.run.rank > 0:
            return
        stored = find_rows(self.run.dir)
        earlier = common.read_bytes(self.json).count(b"\n{") if self.json.exists() else 0
        if count_rows(stored) > earlier:
            write_rows(self.json, stored)
            log(f"stopped with {plural(count_rows(stored), 'prediction')} in {self.json}; the same command goes on")


def batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch


# ---------------------------------------------------------------- the rows on disk, as they may not fit in memory

Stored = dict[int, dict[int, tuple[Path, int]]]  # by number and position, both rising: a row's journal and offset


def find_rows(folder: Path) -> Stored:
    found: list[Any] = []
    for path in folder.glob(JOURNALS):
        offset = 0
        with path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):  # a kill may have cut it
                    found.append((*json.loads(line)[:2], path, offset))
                offset += len(line)

    stored: Stored = {}
    for number, position, path, offset in sorted(found):
        stored.setdefault(number, {})[position] = path, offset
    return stored


def count_rows(stored: Stored) -> int:
    return sum(map(len, stored.values()))


def read_rows(by_input: Iterable[Any]) -> Iterator[Record]:
    for places in by_input:
        for path, offset in places.values():
            with path.open("rb") as file:
                file.seek(offset)
                yield json.loads(file.readline())[2]


def write_rows(path: Path, stored: Stored) -> None:
    """A JSON list, a row a line."""
    with common.replacing(path) as file:
        file.write(b"[")
        for count, row in enumerate(read_rows(stored.values())):
            file.write((b",\n" if count else b"\n") + json.dumps(row).encode())
        file.write(b"\n]\n")
