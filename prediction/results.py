"""--predict for any task: its inputs, and its results. Each is stored as it comes, so a kill loses nothing.

with Predictions(run) as out:
    for frame in out.frames():
        out.add(frame, {"answer": predictor(frame.image)})
"""

import bisect
import collections
import concurrent.futures
import contextlib
import dataclasses
import itertools
import json
import math
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import common
from common import Record, UserError, log, plural
from prediction import inputs, videos

# isort: split
import cv2
import numpy as np

Key = tuple[int, int]  # the number of an input, and of a frame or clip within it
Place = tuple[Key, Path, int]  # of a stored row: its file and offset. The rows themselves may not fit in memory

THREADS = 4  # that decode pictures while the model works


@dataclasses.dataclass
class Item:
    """What gets one row: a picture, a frame, a clip."""

    key: Key
    name: str  # frame 7 of a video is video.mp4#7
    path: str  # the input that holds it
    time: float | None = None  # in seconds, if it is a video's frame


@dataclasses.dataclass
class Frame(Item):
    image: Any = None  # (H, W, 3) uint8 BGR, after --max_side and `prepare`
    size: tuple[int, ...] = ()  # its height and width before those
    scale: float = 1.0  # by which --max_side has shrunk it


class Predictions:
    """The results go on from those of a stopped command, if weights, code, flags and all files are the same.

    `paths` are the inputs, where they are not the pictures and videos of --predict. `side_files` are all other files
    that the results depend on, such as a list of class names.
    """

    def __init__(self, run: common.Run, paths: Sequence[str] | None = None, side_files: Iterable[Any] = ()) -> None:
        self.run = run
        self.dir = run.dir / "predictions"  # for pictures and the like
        self.json = run.dir / "predictions.json"
        self.stride = getattr(run.args, "stride", 1)
        self.errors: list[str] = []

        with contextlib.ExitStack() as self.exits:
            self.paths, unread = run.from_rank_0(lambda: inputs.find(run.args.predict, paths, self.dir))
            self.stems = inputs.unique_stems(self.paths)
            self.done: set[Key] = run.from_rank_0(lambda: self._claim(side_files))
            self.file = self.exits.enter_context(open(run.dir / f"predictions.rank{run.rank}.jsonl", "ab"))  # noqa: SIM115
            self.file.write(b"\n")  # ends a line that a kill has cut
            self.exits.enter_context(common.handling_stop_signals(lambda signum, _: sys.exit(128 + signum)))
            self.exits = self.exits.pop_all()

        self.given = len(self.done)
        self.places: list[Place] | None = None  # of all rows, once all ranks are through
        for message in unread:
            self.skip(UserError(message))

    def _claim(self, side_files: Iterable[Any]) -> set[Key]:
        """Move the results of anything else aside. Returns what this command has done before."""
        run = self.run
        self.exits.enter_context(common.locked(run.dir / ".predictions.lock"))

        flags = common.settings_of(run.args, "data", "model", "testing", "prediction") | {"amp": run.args.amp}
        contents = [inputs.checksum(path) for path in [*run.sources, *filter(None, side_files)]]
        checkpoint = run.checkpoint or {}
        model = [common.weights_checksum(run.checkpoint), zlib.crc32(ascii(checkpoint.get("spec")).encode())]
        origin = common.short_hash([model, flags, contents, list(map(inputs.stamp, self.paths))])
        common.claim_results(run.dir, "predictions", origin, [self.dir.name, self.json.name, "predictions.rank*.jsonl"])

        done = {key for key, _, _ in self._stored()}
        if done:
            log(f"going on after {plural(len(done), 'prediction')}")
        return done

    # ---- what is left to do

    def _wants(self, key: Key) -> bool:
        number, position = key
        return (number + position // self.stride) % self.run.world == self.run.rank and key not in self.done

    def _counted(self, items: Iterable[Any]) -> Iterator[Any]:
        yield from common.progress_bar(items, self.run.rank, desc="predicting", initial=self.given)

    def items(self, read: Callable[[str], Iterable[tuple[str, Any]]]) -> Iterator[tuple[Item, Any]]:
        """For inputs of any kind. read(path) gives the (name, data) in one; this gives (item, data) for those to do."""

        def pending() -> Iterator[tuple[Item, Any]]:
            for number, path in enumerate(self.paths):
                with self.skipping():
                    for position, (name, data) in enumerate(read(path)):
                        if self._wants((number, position)):
                            yield Item((number, position), name, path), data

        return self._counted(pending())

    def frames(self, prepare: Callable[[np.ndarray], Any] | None = None) -> Iterator[Frame]:
        """The pictures and video frames to do. A thread calls prepare(image), which may crop it or refuse it."""
        return self._counted(self._decoded((frame for frame in self._located() if self._wants(frame.key)), prepare))

    def pairs(self, together: Callable[[str, str], bool]) -> Iterator[tuple[Frame, Frame]]:
        """Each frame to do with the next of its video; or of its folder, if together(path, next path) holds."""
        count = 0
        breaks = []
        for first, second in self._counted(itertools.pairwise(self._decoded(self._located()))):
            if first.time is None and second.time is None:
                if second.key[0] != first.key[0] + 1:
                    continue  # an unreadable picture lies between them
                same_folder = os.path.dirname(first.path) == os.path.dirname(second.path)
                named_as_a_pair = list(self.run.args.predict) == [first.path, second.path]
                belong = named_as_a_pair or (same_folder and together(first.path, second.path))
            else:
                belong = first.key[0] == second.key[0]

            if not belong:
                breaks.append(f"{first.name} and {second.name}")
                continue
            count += 1
            if first.size != second.size:
                self.skip(UserError(f"{second.name} is {second.size}, but {first.name} is {first.size}; give one size"))
            elif self._wants(first.key):
                yield first, second

        if breaks:
            log(f"not paired, being of two videos or sequences: {len(breaks)}, such as {breaks[0]}")
        if not count:
            raise UserError("--predict needs two frames or more of one sequence: two pictures, a folder or a video")

    def _located(self) -> Iterator[Frame]:
        """Every frame. A picture has no image yet, since any thread can decode that."""
        for number, path in enumerate(self.paths):
            if inputs.is_picture(path):
                yield Frame((number, 0), path, path)
                continue
            with self.skipping():
                for position, (time, image) in self._video(path):
                    yield Frame((number, position), f"{path}#{position}", path, time, image=image)

    def _video(self, path: str) -> Iterator[tuple[int, videos.Timed]]:
        return itertools.islice(enumerate(videos.read_video(path)), 0, None, self.stride)

    def _decoded(self, frames: Iterator[Frame], prepare: Any = None) -> Iterator[Frame]:
        with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
            jobs = (pool.submit(self._decode, frame, prepare) for frame in frames)
            ahead = collections.deque(itertools.islice(jobs, THREADS))
            while ahead:
                ahead.extend(itertools.islice(jobs, 1))
                with self.skipping():
                    yield ahead.popleft().result()

    def _decode(self, frame: Frame, prepare: Any = None) -> Frame:
        image = common.read_image(frame.path) if frame.image is None else frame.image
        size = image.shape[:2]
        scale = min(1.0, (getattr(self.run.args, "max_side", None) or math.inf) / max(size))
        if scale < 1:
            height, width = (max(1, round(side * scale)) for side in size)
            image = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)

        try:
            return dataclasses.replace(frame, image=prepare(image) if prepare else image, size=size, scale=scale)
        except UserError as error:
            raise UserError(f"{frame.name}: {error}") from None

    # ---- results

    def add(self, item: Item, row: Record, line: str = "") -> None:
        """Store a row, which gains "input" and, in a video, "time". The first ten `line`s are logged."""
        about: Record = {"input": item.name}
        if item.time is not None:
            about |= {"frame": item.key[1], "time": item.time}
        self.file.write(json.dumps([item.key, about | row]).encode() + b"\n")
        self.file.flush()

        self.given += 1
        if line and self.given <= 10:
            log(f"{item.name}: {line}")

    def file_for(self, item: Item, suffix: str) -> Path:
        """Where to write a picture or the like. Write it before `add`, so that no row lacks its files."""
        number, position = item.key
        is_whole_input = item.name == item.path
        return self.dir / (self.stems[number] + ("" if is_whole_input else f"#{position:06d}") + suffix)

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

    def rows(self, video: Item | None = None) -> Iterator[Record]:
        """All ranks' rows in order, those of a stopped command too; or those of one video. It waits for the ranks."""
        return map(read_row, self._places(video))

    def videos(self) -> list[Item]:
        """This rank's share of the videos that have rows, for `rows`, `file_for` and `show`."""
        numbers = dict.fromkeys(number for (number, _), _, _ in self._places())
        found = [Item((number, 0), self.paths[number], self.paths[number]) for number in numbers]
        return [video for video in found if not inputs.is_picture(video.path)][self.run.rank :: self.run.world]

    def show(self, video: Item, draw: Callable[[Frame, Record], np.ndarray]) -> None:
        """Write an mp4 of draw(frame, row). The video is read once more, so no picture had to be kept for it."""
        places = {key[1]: (key, path, offset) for key, path, offset in self._places(video)}
        target = self.file_for(video, ".mp4")

        # A lacking end, which was named the first time, is not reached.
        with videos.video_writer(target) as write:
            for position, (time, image) in common.progress_bar(self._video(video.path), self.run.rank, desc="drawing"):
                if place := places.pop(position, None):
                    frame = Frame(place[0], f"{video.path}#{position}", video.path, time, image=image)
                    write(time, draw(self._decode(frame), read_row(place)))
                if not places:
                    break
        log(f"{video.path} is shown in {target}")

    def _places(self, video: Item | None = None) -> list[Place]:
        if self.places is None:
            self.run.gather({})
            self.places = self._stored()
        if not video:
            return self.places
        first, end = (bisect.bisect_left(self.places, ((video.key[0] + step, 0),)) for step in (0, 1))
        return self.places[first:end]

    def _stored(self) -> list[Place]:
        places = {}
        for path in self.run.dir.glob("predictions.rank*.jsonl"):
            offset = 0
            with path.open("rb") as file:
                for line in file:
                    with contextlib.suppress(ValueError):  # a kill may have cut it
                        key = tuple(json.loads(line)[0])
                        places[key] = key, path, offset
                    offset += len(line)
        return sorted(places.values())

    def __enter__(self) -> "Predictions":
        return self

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        with self.exits:
            if error:
                return self._stop()
            self._places()
            errors = list(dict.fromkeys(itertools.chain(*self.run.gather({self.run.rank: self.errors}))))
            self.run.from_rank_0(self._finish)

        if errors:
            if self.run.rank == 0:
                common.warn(f"error: {errors[0]} ({len(errors)} skipped; the other results are in {self.json})")
            self.run.gather({})  # a launcher ends rank 0 as soon as another has left
            sys.exit(2)

    def _finish(self) -> None:
        places = self._places()
        write_rows(self.json, places)
        self.file.close()
        for path in self.run.dir.glob("predictions.rank*.jsonl"):
            path.unlink()
        log(f"{plural(len(places), 'prediction')} in {self.json}")

    def _stop(self) -> None:
        """Leave what is done in predictions.json, unless an earlier command got further."""
        if self.run.rank > 0:
            return
        places = self._stored()
        if len(places) > count_rows(self.json):
            write_rows(self.json, places)
            log(f"stopped with {plural(len(places), 'prediction')} in {self.json}; the same command goes on")


def batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, size)):
        yield batch


def read_row(place: Place) -> Record:
    _, path, offset = place
    with path.open("rb") as file:
        file.seek(offset)
        return json.loads(file.readline())[1]


def write_rows(path: Path, places: Iterable[Place]) -> None:
    """A JSON list, a row a line."""
    with common.replacing(path) as file:
        file.write(b"[")
        for count, place in enumerate(places):
            file.write((b",\n" if count else b"\n") + json.dumps(read_row(place)).encode())
        file.write(b"\n]\n")


def count_rows(path: Path) -> int:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return sum(line.startswith(b"{") for line in file)
    return 0
