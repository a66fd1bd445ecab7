"""From a person's track to segments with the names of actions."""

import collections
import dataclasses
import itertools
import operator
from collections.abc import Iterator

import numpy as np

import common
import train_skeleton
from common import Record
from video import novelty
from video.measures import body_size, distances_from, movement, placed
from video.tracks import Scene, Track

LINE = "person {person}, {start:.1f} to {end:.1f} s: {name} ({score:.0%})"
IN_ORDER = operator.itemgetter("start", "person")


def runs(values: np.ndarray) -> list[tuple[int, int]]:
    """(start, stop) of each run of equal values."""
    changes = np.flatnonzero(values[1:] != values[:-1]) + 1
    return list(itertools.pairwise([0, *changes.tolist(), len(values)]))


def stretches(joints: np.ndarray, rest: Record | None, window: int) -> list[tuple[int, int]]:
    """(start, stop) frames between two rests, with some of the rest on either side, as a training clip has."""
    if not rest:
        return [(0, len(joints))]

    distances = distances_from(np.array(rest["pose"]), joints)
    seen = np.flatnonzero(~np.isnan(distances))
    if not len(seen):
        return []
    away = np.interp(np.arange(len(joints)), seen, distances[seen]) > rest["radius"]

    # To swing through the pose of rest is no rest, and a glitch of the joints is no action.
    for start, stop in runs(away)[1:-1]:
        if stop - start < window / 10:
            away[start:stop] = away[start - 1]
    found = [(start, stop) for start, stop in runs(away) if away[start]]

    limits = [0, *((stop + start) // 2 for (_, stop), (start, _) in itertools.pairwise(found)), len(joints)]
    margin = window // 4
    return [
        (max(start - margin, limits[i]), min(stop + margin, limits[i + 1])) for i, (start, stop) in enumerate(found)
    ]


def once(actions: list[Record]) -> list[Record]:
    """Where two hands give the same sign at the same time, it is one sign, of the hand that began."""
    kept = []
    latest: dict[str, Record] = {}
    for action in actions:
        if action["name"] in latest and action["start"] < latest[action["name"]]["end"]:
            latest[action["name"]]["end"] = max(latest[action["name"]]["end"], action["end"])
        else:
            kept.append(action)
            latest[action["name"]] = action
    return kept


@dataclasses.dataclass
class Labeller:
    predictor: train_skeleton.Predictor
    rate: float  # of the training clips, in frames a second; tracks are resampled to it
    window: int  # in such frames
    threshold: float
    hops: int = 8  # a window slides by this part of its length
    persons: int = 1  # that the model takes
    movement: dict[str, float] = dataclasses.field(default_factory=dict)  # the least, by class
    rest: Record | None = None
    classes: dict[str, Record] = dataclasses.field(default_factory=dict)  # what novelty.learn gives
    tolerance: float = 1.0
    are_windows: bool = False  # whether the training clips were, each with the label of its middle
    are_hands: bool = False  # then two tracks, however far apart, make one sign
    background: list[str] = dataclasses.field(default_factory=list)  # classes that are no action

    def actions(self, scene: Scene) -> list[Record]:
        tracks = common.progress_bar(scene.tracks, desc="naming actions", unit=" people")
        actions = sorted((found for track in tracks for found in self.segments(track, scene)), key=IN_ORDER)
        return once(actions) if self.are_hands else actions

    def segments(self, track: Track, scene: Scene, since: float = 0) -> Iterator[Record]:
        """{"person", "start", "end", "name", "score"}, in seconds."""
        since = max(since, track.start)
        times = since + np.arange(round((track.end - since) * self.rate)) / self.rate
        if len(times) < self.window / 3:
            return
        for first, last in stretches(track.at(times), self.rest, self.window):
            stretch = times[first:last]
            clip = self.cast(track, scene, stretch)
            names, scores = self.best_by_frame(track, scene, stretch)

            # An action must be sure at some moment, and lasts while it has two thirds of that score.
            for start, stop in runs(np.where(scores >= self.threshold * 2 / 3, names, "")):
                is_action = scores[start:stop].max() >= self.threshold and stop - start >= self.window / 4
                if is_action and self.is_familiar(names[start], clip, start, stop):
                    yield {
                        "person": track.number,
                        "start": round(float(stretch[start]), 2),
                        "end": round(min(float(stretch[stop - 1]) + 1 / self.rate, track.end), 2),
                        "name": str(names[start]),
                        "score": round(float(scores[start:stop].mean()), 3),
                    }

    def windows(self, frames: int) -> list[slice]:
        length = min(self.window, frames)
        spare = frames - length
        starts = np.unique(np.linspace(0, spare, 1 + round(self.hops * spare / length + 0.5)).round().astype(int))
        return [slice(start, start + length) for start in starts]

    def is_familiar(self, name: str, clip: np.ndarray, start: int, stop: int) -> bool:
        """Whether these frames of a clip, or a window about them, are like the class's training clips."""
        first, last = max(start - self.window // 4, 0), stop + self.window // 4
        about = clip[:, first:last]
        parts = [clip[:, start:stop], *(about[:, frames] for frames in self.windows(about.shape[1]))]
        parts = list(filter(np.any, parts))
        if all(movement(joints) < self.movement.get(name, 0) for part in parts for joints in part):
            return False
        return name not in self.classes or novelty.strangeness(parts, [self.classes[name]])[0] <= self.tolerance

    def best_by_frame(self, track: Track, scene: Scene, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each frame's best action and its score, as a mean over the windows that hold the frame."""
        # As in training, the first pose is held before it. Or an action soon after would seem to begin with the track.
        lead = self.window // 2 if self.are_windows and times[0] == track.start else 0
        times = np.pad(times, (lead, 0), "edge")

        weights = np.hanning(min(self.window, len(times)) + 2)[1:-1] ** 2  # a window speaks for its middle
        totals = np.zeros(len(times), np.float32)
        sums = collections.defaultdict(lambda: 0 * totals, {"": 0 * totals})
        for frames in self.windows(len(times)):
            totals[frames] += weights
            for answer in self.classify(self.cast(track, scene, times[frames]), scene.shape):
                sums[answer["name"]][frames] += weights * answer["score"]

        scores = np.stack(list(sums.values()))[:, lead:] / totals[lead:]  # (names, T)
        return np.array(list(sums))[scores.argmax(0)], scores.max(0)

    def cast(self, track: Track, scene: Scene, times: np.ndarray) -> np.ndarray:
        """(M, T, V, 3): the person, and for a model of several, the nearest others within two body sizes."""
        joints = track.at(times, bridge=self.window / self.rate)  # a fast movement is when a pose model loses one
        if self.persons == 1:
            return joints[None]

        def apart(theirs: np.ndarray) -> float:
            return float(np.ma.filled(abs(placed(joints) - placed(theirs)).max(2).mean(), np.inf))

        reach = np.inf if self.are_hands else 2 * body_size(joints)
        others = [other.at(times) for other in scene.during(times[0], times[-1]) if other is not track]
        near = sorted((theirs for theirs in others if apart(theirs) < reach), key=apart)
        return np.stack([joints, *near][: self.persons])

    def classify(self, clip: np.ndarray, shape: tuple[int, int]) -> list[Record]:
        """The model's answers, less the background and what the clip is too still for; none if it is mostly empty."""
        if clip[0].any((1, 2)).mean() < 0.5:
            return []
        # A model that knows the background has learnt stillness, and an action may end in it, as a fall does.
        moved = np.inf if self.background else max(map(movement, clip))
        if moved < min(self.movement.values(), default=0):
            return []
        answers = self.predictor({"keypoint": clip[..., :2], "keypoint_score": clip[..., 2], "img_shape": shape})
        answers = [one for one in novelty.weighed(answers, clip, self.classes) if one["name"] not in self.background]
        return [answer for answer in answers if moved >= self.movement.get(answer["name"], 0)]
