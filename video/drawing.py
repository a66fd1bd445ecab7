"""The pictures of label_video.py: skeletons with labels on a frame, and the timeline."""

import collections
import itertools
from collections.abc import Iterable, Iterator

from common import Record

# isort: split
import cv2
import numpy as np

from prediction.videos import Timed
from video.tracks import Scene, Track

Colour = tuple[int, ...]  # BGR
WHITE = (255, 255, 255)
INK = (50, 50, 50)
IDLE = (120, 120, 120)  # a person with no action
IN_VIEW = (226, 226, 226)

# The timeline's layout, in pixels
WIDTH = 1200
LEFT = 100
RIGHT = WIDTH - 30
ROW = 34
MAX_ROWS = 20


def text_size(text: str, scale: float) -> tuple[int, int]:
    return cv2.getTextSize(printable(text), cv2.FONT_HERSHEY_SIMPLEX, scale, 1 + int(scale))[0]


def put_text(image: np.ndarray, text: str, x: int, y: int, scale: float, colour: Colour) -> None:
    cv2.putText(image, printable(text), (x, y), cv2.FONT_HERSHEY_SIMPLEX, scale, colour, 1 + int(scale), cv2.LINE_AA)


def printable(text: str) -> str:
    return text.encode(errors="replace").decode()  # OpenCV crashes on text that is not UTF-8


def palette(count: int) -> list[Colour]:
    """Dark enough for white text. Steps of the golden ratio keep the hues of neighbours apart."""
    hsv = [(int(180 * ((0.58 + 0.618 * index) % 1)), 215, 190) for index in range(count)]
    return list(map(tuple, cv2.cvtColor(np.array([hsv], np.uint8), cv2.COLOR_HSV2BGR)[0].tolist()))


class Painter:
    """An action has the same colour in the video and on the timeline."""

    def __init__(self, names: list[str], edges: list[tuple[int, int]]) -> None:
        self.colours = dict(zip(names, palette(len(names)), strict=True))
        self.edges = edges

    def video(self, frames: Iterable[Timed], scene: Scene, actions: list[Record]) -> Iterator[Timed]:
        """`actions` are in the order of their starts."""
        to_begin = collections.deque(actions)
        going_on: list[Record] = []
        for time, image in frames:
            while to_begin and to_begin[0]["start"] <= time:
                going_on.append(to_begin.popleft())
            going_on = [action for action in going_on if time < action["end"]]

            names = {action["person"]: action["name"] for action in going_on}
            for track in scene.during(time, time):
                self.person(image, track, time, names.get(track.number))
            yield time, image

    def person(self, image: np.ndarray, track: Track, time: float, name: str | None) -> None:
        joints = track.at([time])[0]
        seen = joints[:, 2] > 0
        if not seen.any():
            return
        points = joints[:, :2].round().astype(int)
        scale = max(0.45, max(image.shape) / 1600)
        label, colour = (f"{track.number}: {name}", self.colours[name]) if name else (str(track.number), IDLE)

        bones = [points[[a, b]] for a, b in self.edges if seen[a] and seen[b]]
        cv2.polylines(image, bones, False, WHITE, round(4 * scale) + 2, cv2.LINE_AA)  # shows on any background
        cv2.polylines(image, bones, False, colour, round(4 * scale), cv2.LINE_AA)

        # Above the person, but inside the picture
        width, height = text_size(label, scale)
        x = int(np.clip(points[seen, 0].mean() - width / 2, 4, max(4, image.shape[1] - width - 4)))
        y = int(np.clip(points[seen, 1].min() - 2 * height, height + 4, max(height + 4, image.shape[0] - height)))
        cv2.rectangle(image, (x - 4, y - height - 4), (x + width + 4, y + height // 2), colour, -1)
        put_text(image, label, x, y, scale, WHITE)

    def timeline(self, scene: Scene, actions: list[Record]) -> np.ndarray:
        """A row a person: grey while in view, and coloured during an action. Many people share the rows."""
        tracks, seconds = scene.tracks, scene.seconds
        rows = [blank(ROW) for _ in tracks[:MAX_ROWS]] or [blank(ROW)]
        if not tracks:
            put_text(rows[0], "nobody was found", LEFT, 22, 0.5, INK)

        row_of = {}
        free_from = [-1.0] * len(rows)
        for track in tracks:
            index = int(np.argmin(free_from))
            free_from[index] = track.end
            row = row_of[track.number] = rows[index]
            row[4:-4, column(track.start, seconds) : column(track.end, seconds) + 1] = IN_VIEW
            if len(tracks) <= MAX_ROWS:
                put_text(row, f"person {track.number}", 8, 22, 0.5, INK)

        for action in actions:
            row = row_of[action["person"]]
            left = column(action["start"], seconds)
            right = max(column(action["end"], seconds) - 1, left + 1)  # a gap parts two that touch
            row[4:-4, left:right] = self.colours[action["name"]]
            width, _ = text_size(action["name"], 0.45)
            if width + 4 <= right - left:  # otherwise the legend tells
                put_text(row, action["name"], (left + right - width) // 2, 22, 0.45, WHITE)

        used = {action["name"] for action in actions}
        colours = {name: colour for name, colour in self.colours.items() if name in used}
        return np.vstack([blank(8), *rows, axis(seconds), *legend(colours)])


def column(time: float, seconds: float) -> int:
    return LEFT + round((RIGHT - LEFT) * time / seconds)


def axis(seconds: float) -> np.ndarray:
    image = blank(ROW)
    image[2, LEFT : RIGHT + 1] = INK
    put_text(image, "seconds", 8, 24, 0.45, INK)

    steps = (digit * 10.0**power for power in itertools.count(-1) for digit in (1, 2, 5))
    step = next(step for step in steps if seconds / step <= 15)
    for time in np.arange(0, seconds + 1e-6, step):
        x = column(time, seconds)
        image[2:8, x] = INK
        put_text(image, f"{time:g}", x - text_size(f"{time:g}", 0.45)[0] // 2, 24, 0.45, INK)
    return image


def legend(colours: dict[str, Colour]) -> list[np.ndarray]:
    lines: list[np.ndarray] = []
    x = WIDTH
    for name, colour in colours.items():
        width = 44 + text_size(name, 0.45)[0]
        if x + width > WIDTH:
            lines.append(blank(26))
            x = LEFT
        lines[-1][5:19, x : x + 14] = colour
        put_text(lines[-1], name, x + 20, 17, 0.45, INK)
        x += width
    return lines


def blank(height: int) -> np.ndarray:
    return np.full((height, WIDTH, 3), 255, np.uint8)
