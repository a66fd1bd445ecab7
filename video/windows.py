"""From a long video's intervals to windows, each with the label of its middle: as label_video.py will see them."""

import bisect
import itertools
import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from common import UserError, log
from video.intervals import Interval
from video.tracks import Scene

BACKGROUND = "(background)"


class Window(NamedTuple):
    start: float
    seconds: float
    label: str | None
    person: int | None = None  # the number of a track; by default the most prominent
    suffix: str = ""  # to the video's name
    part: str = ""  # the interval that it is of or next to; a lone video is held out by these


def choose_length(intervals: list[Interval]) -> float:
    typical = statistics.median(interval.end - interval.start for interval in intervals)
    seconds = min(max(typical, 1), 3)
    log(f"windows of {seconds:.3g} s, from intervals of typically {typical:.3g} s; --window overrides that")
    return seconds


def cut(intervals: list[Interval], scene: Scene, seconds: float, is_alone: bool) -> list[Window]:
    """If the intervals name people, each person has their own windows. The first has its middle where they appear."""
    for interval in intervals:
        if interval.start >= scene.seconds:
            found = f"it starts at {interval.start:g} s, and its video has {scene.seconds:.1f} s"
            raise UserError(f"{interval.where}: {found}; give seconds from the start of that video")
        if interval.person is not None and interval.person >= len(scene.tracks):
            fix = "take the numbers from label_video.py with the same --pose, or leave them out"
            raise UserError(f"{interval.where}: no person {interval.person} is found in its video; {fix}")

    seconds = min(seconds, scene.seconds)
    intervals = [interval._replace(end=min(interval.end, scene.seconds)) for interval in intervals]
    starts, borders = parts(intervals)
    by_person = any(interval.person is not None for interval in intervals)
    spans = {track.number: (track.start, track.end) for track in scene.tracks}

    windows = {}
    for person, (first, last) in spans.items() if by_person else [(None, (0.0, scene.seconds))]:
        own = [interval for interval in intervals if interval.person in (None, person)]
        for start, label in labelled(own, first - seconds / 2, max(first, last - seconds), seconds):
            begins, middle, ends = (bisect.bisect(borders, start + share * seconds) for share in (0, 0.5, 1))
            if not (is_alone and label == BACKGROUND and begins != ends):  # it would overlap one that is held out
                suffix = f"#{start:09.2f} {label}" + (f" of {person}" if by_person else "")
                windows[suffix] = Window(start, seconds, label, person, suffix, f"#{starts[middle]:.1f}")
    return [windows[suffix] for suffix in sorted(windows)]


def parts(intervals: list[Interval]) -> tuple[list[float], list[float]]:
    """The start of each run of intervals that overlap, and the times halfway between two runs."""
    runs: list[list[float]] = []
    for start, end in sorted((interval.start, interval.end) for interval in intervals):
        if runs and start < runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], end)
        else:
            runs.append([start, end])
    return [start for start, _ in runs] or [0], [(one[1] + other[0]) / 2 for one, other in itertools.pairwise(runs)]


def labelled(intervals: list[Interval], first: float, last: float, seconds: float) -> Iterator[tuple[float, str]]:
    """(start, label) of windows that start from `first` to `last`. One whose middle is in doubt is left out."""
    begins, ends = np.reshape([(interval.start, interval.end) for interval in intervals], (-1, 2)).T
    for start in np.linspace(first, last, 1 + math.ceil(6 * (last - first) / seconds)).tolist():
        middle = start + seconds / 2
        depths = np.minimum(middle - begins, ends - middle) / seconds  # negative outside an interval
        yield from ((start, intervals[index].label) for index in np.flatnonzero(depths >= 1 / 8))
        if (depths < -1 / 8).all():
            yield start, BACKGROUND

    for interval in intervals:  # a short one may fall between those
        yield min(max((interval.start + interval.end - seconds) / 2, first), last), interval.label


def thinned(by_video: list[list[Window]]) -> list[list[Window]]:
    """Hours of background must not drown minutes of action: it keeps about twice as many windows at most."""
    is_background = [window.label == BACKGROUND for windows in by_video for window in windows]
    step = max(1, sum(is_background) // (2 * max(is_background.count(False), 1)))
    count = itertools.count()
    return [[one for one in windows if one.label != BACKGROUND or next(count) % step == 0] for windows in by_video]
