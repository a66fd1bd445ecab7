"""From the people in each frame to one track a person."""

import bisect
import dataclasses
import functools
from collections.abc import Iterable

import numpy as np

from common import Record, UserError
from prediction.linking import GLIMPSE_SECONDS, Linker

UNSEEN = 0.01  # the highest score of a joint that is not seen, as in train_skeleton.py
LOST_SECONDS = 10.0  # whoever is unseen for longer comes back as a new person


@dataclasses.dataclass(eq=False)
class Track:
    """One person. Each row holds until the next, and a row of zeros begins a time in which they are not seen."""

    number: int = -1
    times: list[float] = dataclasses.field(default_factory=list)  # in seconds
    rows: list[np.ndarray] = dataclasses.field(default_factory=list)  # each (V, 3): x and y in pixels, and a score
    clothes: np.ndarray | None = None  # their recent colour, if the pose model tells it

    def add(self, time: float, joints: np.ndarray) -> None:
        self.times.append(time)
        self.rows.append(np.where(joints[:, 2:] > UNSEEN, joints, 0).astype(np.float32))

    def lose(self, time: float) -> None:
        if self.rows[-1].any():
            self.add(time, 0 * self.rows[-1])

    @property
    def start(self) -> float:
        return self.times[0]

    @property
    def end(self) -> float:
        return self.times[-1]

    @property
    def seconds_seen(self) -> float:
        return float(np.diff(self.times) @ np.any(self.rows, (1, 2))[:-1])

    def at(self, times: Iterable[float], bridge: float = 0) -> np.ndarray:
        """(times, V, 3): the joints move in a straight line between two frames, and over a gap of under `bridge` s."""
        found = []
        for time in times:
            after = bisect.bisect(self.times, time + 1e-3)  # stamps may be rounded to milliseconds
            before = after - 1
            joints = self.rows[before] * (after > 0)
            if 0 < after < len(self.rows):
                if before and not joints.any() and self.times[after] - self.times[before] < bridge:
                    before -= 1
                    joints = self.rows[before]
                share = max(time - self.times[before], 0) / (self.times[after] - self.times[before])
                both_seen = (joints[:, 2:] > 0) & (self.rows[after][:, 2:] > 0)
                joints = joints + (self.rows[after] - joints) * both_seen * float(share)
            found.append(joints)
        return np.array(found, np.float32)


@dataclasses.dataclass
class Scene:
    """All that is kept of a video."""

    tracks: list[Track]  # in order of appearance, and then from left to right
    seconds: float
    shape: tuple[int, int]  # height, width
    damage: UserError | None = None  # why only the beginning could be read

    @functools.cached_property
    def spans(self) -> np.ndarray:
        return np.reshape([(track.start, track.end) for track in self.tracks], (-1, 2)).T.copy()

    def during(self, first: float, last: float) -> list[Track]:
        """Those who are there at some moment of that time, of maybe thousands who pass by."""
        starts, ends = self.spans
        return [self.tracks[index] for index in np.flatnonzero((starts <= last) & (first < ends))]


class Tracker:
    """Links people from frame to frame. What lasts gets a number: that of one who was lost there, or a new one."""

    def __init__(self) -> None:
        self.link = Linker(patience=0.5)
        self.followed: dict[int, Track] = {}  # by the linker's numbers
        self.tracks: list[Track] = []  # those with a number

    def add(self, time: float, people: list[Record], width: int) -> None:
        people = sorted(people, key=lambda person: person["bbox"][0])
        seen = dict(zip(self.link(time, people), people, strict=True))
        for key, person in seen.items():
            track = self.followed.setdefault(key, Track())
            track.add(time, np.reshape(person["keypoints"], (-1, 3)))
            if "clothes" in person:
                clothes = np.array(person["clothes"])
                track.clothes = clothes if track.clothes is None else 0.9 * track.clothes + 0.1 * clothes

        for key, track in list(self.followed.items()):
            if key not in seen:
                track.lose(time)
            if time - track.end > LOST_SECONDS:
                del self.followed[key]

        for key, track in list(self.followed.items()):
            if track.number < 0 and track.seconds_seen > GLIMPSE_SECONDS + 1e-3:
                self.admit(key, track, width)

    def admit(self, key: int, new: Track, width: int) -> None:
        distances = {
            known: distance_to_lost(new, old, width) for known, old in self.followed.items() if old.number >= 0
        }
        nearest = min(distances, key=distances.__getitem__, default=key)
        if distances.get(nearest, np.inf) > 1.5:
            self.number(new)
            return

        old = self.followed[key] = self.followed.pop(nearest)
        kept = max(1, bisect.bisect_left(old.times, new.start))
        old.times[kept:], old.rows[kept:] = new.times, new.rows

    def number(self, track: Track) -> None:
        track.number = len(self.tracks)
        self.tracks.append(track)

    def finish(self, seconds: float) -> list[Track]:
        least = min(GLIMPSE_SECONDS, seconds / 2)  # a video may be that short
        for track in self.followed.values():
            track.lose(seconds)
            if track.number < 0 and track.seconds_seen >= least:
                self.number(track)
        return self.tracks


def distance_to_lost(new: Track, old: Track, width: int) -> float:
    """In body sizes, from where `old` was last seen. It is infinite if `new` must be somebody else."""
    gap = new.start - old.end
    if old.rows[-1].any() or gap < -GLIMPSE_SECONDS or new.start <= old.start:
        return np.inf

    last, first = (joints[joints[:, 2] > 0, :2] for joints in (old.rows[-2], new.rows[0]))
    if not (len(last) and len(first)):
        return np.inf
    has_left = not 0.08 * width < last[:, 0].mean() < 0.92 * width
    looks_other = old.clothes is not None and new.clothes is not None and abs(old.clothes - new.clothes).max() > 50
    if gap > GLIMPSE_SECONDS and (has_left or looks_other):
        return np.inf

    size = max(np.ptp(last, axis=0).max(), np.ptp(first, axis=0).max(), 1)
    return float(np.linalg.norm(last.mean(0) - first.mean(0)) / size)
