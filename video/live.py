"""Actions from a camera or a stream, as they happen, in constant memory."""

import bisect
import collections
import dataclasses
import math
import re
import threading
import time as clock
from collections.abc import Callable, Iterator

import common
from common import Record, UserError, log

# isort: split
import cv2
import numpy as np

from prediction.videos import Timed
from video import poses
from video.drawing import Painter
from video.estimators import Estimator
from video.segments import IN_ORDER, LINE, Labeller
from video.tracks import Scene, Track, Tracker

BACKLOG_SECONDS = 0.25  # of frames that may wait; older ones are dropped
TICK_SECONDS = 0.4  # between two looks at the tracks
SILENT_SECONDS = 10  # after which a stream is given up


def is_live(source: str) -> bool:
    return bool(re.fullmatch(r"\d{1,3}|[a-z][a-z0-9]+://.+", source))


def public(source: str) -> str:
    """Without the password that a camera's address may hold."""
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", source)


class Camera:
    """A thread reads all the time, so that what waits is never old. Iterating gives `rate` frames a second at most."""

    def __init__(self, source: str, rate: float) -> None:
        self.name = public(source)
        self.rate = rate
        self.waiting: collections.deque[Timed] = collections.deque(maxlen=math.ceil(BACKLOG_SECONDS * rate))
        self.stop = threading.Event()
        self.opened = clock.monotonic()
        if source.isdecimal():
            self.video = cv2.VideoCapture(int(source))
        else:
            limits = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, 1000 * SILENT_SECONDS, cv2.CAP_PROP_READ_TIMEOUT_MSEC]
            self.video = cv2.VideoCapture(source, cv2.CAP_FFMPEG, [*limits, 1000 * SILENT_SECONDS])
        if not self.video.isOpened():
            raise UserError(f"{self.name}: no such camera or stream answers; check it, and that it is not in use")

        is_mjpeg = int(self.video.get(cv2.CAP_PROP_FOURCC)) == cv2.VideoWriter.fourcc(*"MJPG")
        self.has_stamps = not (source.isdecimal() or is_mjpeg)  # FFmpeg makes up those of a stream of JPEGs
        self.thread = threading.Thread(target=self.read, daemon=True)
        self.thread.start()

    def read(self) -> None:
        start = None
        taken = -1 / self.rate
        while not self.stop.is_set() and (image := self.video.read()[1]) is not None:
            now = self.video.get(cv2.CAP_PROP_POS_MSEC) / 1000 if self.has_stamps else clock.monotonic()
            start = now if start is None else start
            time = now - start
            self.stop.wait(self.opened + time - clock.monotonic())  # a file on a server comes faster than it plays
            if poses.is_due(time, taken, self.rate):
                taken = time
                self.waiting.append((time, image))
        self.video.release()

    def __iter__(self) -> Iterator[Timed]:
        while (self.thread.is_alive() or self.waiting) and not self.stop.is_set():
            if self.waiting:
                yield self.waiting.popleft()
            else:
                clock.sleep(0.005)

    def close(self) -> None:
        self.stop.set()
        self.thread.join()


class Watcher:
    """The actions so far. Of the joints it keeps only the last two windows."""

    def __init__(self, labeller: Labeller) -> None:
        self.labeller = dataclasses.replace(labeller, hops=4)  # each tick names its windows anew
        self.window = labeller.window / labeller.rate  # in seconds
        self.long_enough = self.window * (1.25 if labeller.rest else 1)  # one between two rests is given time to end
        self.actions: list[Record] = []
        self.latest: dict[int, Record] = {}  # by actor

    def actor(self, track: Track) -> int:
        return 0 if self.labeller.are_hands else track.number

    def tell(self, scene: Scene, is_over: bool = False) -> None:
        """Print each action once it has ended or filled a window. While it goes on, its end is moved."""
        now = scene.seconds
        since = now - 2 * self.window
        for track in scene.tracks:
            forget(track, since)
            for found in self.labeller.segments(track, scene, since):
                before = self.latest.get(self.actor(track), {"name": None, "end": 0})
                if before["name"] == found["name"] and found["start"] < before["end"] - self.window / 4:
                    before["end"] = max(before["end"], found["end"])
                    continue

                has_ended = is_over or found["end"] < now - 1.5 / self.labeller.rate
                # What began before `since` is the tail of something, unless a long doubt has only now been settled.
                is_tail = found["start"] < since + 0.1 and (has_ended or before["name"] == found["name"])
                is_new = not is_tail and (found["start"] + found["end"]) / 2 > before["end"]
                if is_new and (has_ended or found["end"] - found["start"] >= self.long_enough):
                    self.latest[self.actor(track)] = found
                    self.actions.append(found)
                    log(LINE.format(**found))

    def doing(self, track: Track, time: float) -> str | None:
        """The name to draw. It is known only once the action is told, so it stays for a second."""
        action = self.latest.get(self.actor(track))
        return action["name"] if action and time < action["end"] + 1 else None


def watch(
    camera: Camera, model: Estimator, labeller: Labeller, painter: Painter, write: Callable[[float, np.ndarray], None]
) -> tuple[Scene, list[Record]]:
    """Until the stream ends or a signal comes."""
    tracker = Tracker()
    watcher = Watcher(labeller)
    last = None
    tracks: list[Track] = []
    log("watching; Ctrl-C stops that, and writes the results")
    with common.handling_stop_signals(lambda *_: camera.stop.set()):
        for time, image in camera:
            is_tick = last and time // TICK_SECONDS > last["time"] // TICK_SECONDS
            last = poses.look(model, time, image, last)
            tracker.add(time, last["people"], image.shape[1])
            tracks = [track for track in tracker.followed.values() if track.number >= 0]
            if is_tick:
                watcher.tell(Scene(tracks, time, last["shape"]))

            for track in tracks:
                painter.person(image, track, time, watcher.doing(track, time))
            write(time, image)

    if not last:
        raise UserError(f"{camera.name} gave no frame; check the camera or the stream")
    seconds = last["time"] + 1 / labeller.rate
    scene = Scene(tracker.finish(seconds), seconds, last["shape"])
    watcher.tell(Scene(tracks, seconds, scene.shape), is_over=True)
    return scene, sorted(watcher.actions, key=IN_ORDER)


def forget(track: Track, before: float) -> None:
    """Drop the rows up to that time. The first time stays, for the timeline."""
    count = bisect.bisect(track.times, before) - 2
    if count > 1:
        del track.times[1:count], track.rows[1:count]
