"""The people in each frame of a video. They are kept on disk, so that none is computed twice."""

import contextlib
import hashlib
import json
import math
from collections.abc import Iterator
from pathlib import Path

import common
from common import Record, UserError, log

# isort: split
import numpy as np

from prediction import videos
from video.estimators import Estimator
from video.keypoint_tables import Tables
from video.tracks import Scene, Tracker

SEARCH_SECONDS = 0.5  # between two searches for newcomers; twice that while the detector agrees with all who are seen


def digest(path: str) -> str:
    """Of a file's bytes, so that a video may be moved or given another class."""
    checksum = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            checksum.update(block)
    return checksum.hexdigest()[:24]


def with_progress(path: str, task: str) -> Iterator[videos.Timed]:
    """The video's frames, with a bar on a terminal and otherwise a line now and then."""
    with common.progress_bar(videos.read_video(path), desc=task, unit=" frames") as frames:
        for count, (time, image) in enumerate(frames, 1):
            if count % 500 == 0:
                log(f"{path}: {task}, at {time:.0f} s", show=bool(frames.disable))
            yield time, image


def distinct(people: list[Record]) -> list[Record]:
    """Of those whose joints nearly coincide, only the first: two crops can settle on one person."""
    points = [np.reshape(person["keypoints"], (-1, 3))[:, :2] for person in people]
    kept: list[int] = []
    for index, person in enumerate(people):
        distances = [np.linalg.norm(points[other] - points[index], axis=1).mean() for other in kept]
        if min(distances, default=math.inf) >= 0.09 * max(person["bbox"][2:]):
            kept.append(index)
    return [people[index] for index in kept]


def is_due(time: float, before: float, rate: float) -> bool:
    """Whether a new 1 / `rate` of a second has begun since `before`. Stamps may be rounded."""
    return math.floor(time * rate + 0.1) > math.floor(before * rate + 0.1)


def look(model: Estimator, time: float, image: np.ndarray, before: Record | None) -> Record:
    """A frame's {"time", "shape", "people"}. Those of the frame `before` are all its past, so a resume is exact."""
    previous = before["people"] if before else []
    period = SEARCH_SECONDS * (2 if previous and all(person.get("boxed") for person in previous) else 1)
    search = not before or time // period > before["time"] // period
    people = distinct(model(image, previous, search))
    return {"time": time, "shape": image.shape[:2], "people": people}


def stored_lines(store: Path) -> Iterator[Record]:
    with store.open("a+b") as file:
        file.seek(0)
        for line in file:
            with contextlib.suppress(ValueError):  # a kill may have cut it
                yield json.loads(line)


def find_people(path: str, model: Estimator, rate: int, store: Path) -> Iterator[Record]:
    """`rate` frames a second at most, and then the video's {"end"}. What `store` lacks is added to it."""
    store.parent.mkdir(parents=True, exist_ok=True)
    last = None
    for last in stored_lines(store):
        yield last
        if "end" in last:
            return
    if last:
        log(f"{path}: going on from {last['time']:.1f} s")

    before = time = 0.0  # of the last two frames, looked at or not
    with store.open("ab", buffering=0) as file:
        file.write(b"\n")  # ends a line that a kill has cut
        for now, image in with_progress(path, "finding people"):
            before, time = time, now
            if not last or is_due(time, last["time"], rate):
                last = look(model, time, image, last)
                file.write(json.dumps(last).encode() + b"\n")
                yield last
        end = {"end": 2 * time - before}
        file.write(json.dumps(end).encode() + b"\n")
        yield end


def track_video(path: str, model: Estimator | Tables, rate: float, cache: Path) -> Scene:
    """Look at `rate` frames a second, or somewhat more. The poses are kept in the folder `cache`."""
    if isinstance(model, Tables):
        return model.scene(path)

    whole_rate = math.ceil(rate - 0.01)  # so that 29.97 and 30 share their poses
    store = cache / f"{digest(path)}-{common.short_hash([model.checksum, whole_rate])}.jsonl"

    tracker = Tracker()
    scene = Scene([], 0, (0, 0))
    try:
        for line in find_people(path, model, whole_rate, store):
            if "people" in line:
                tracker.add(line["time"], line["people"], line["shape"][1])
                scene.shape = tuple(line["shape"])
                scene.seconds = line["time"] + 1 / rate
            elif line["end"]:  # a single frame has no length of its own
                scene.seconds = line["end"]
    except UserError as error:
        if not scene.seconds:
            raise
        scene.damage = error

    scene.tracks = tracker.finish(scene.seconds)
    return scene
