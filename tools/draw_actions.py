"""The pictures of label_video.py. They need only OpenCV."""

import itertools
import sys
from pathlib import Path
from typing import TYPE_CHECKING

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import Record  # first: it sets what torch and OpenCV read as they load

# isort: split
import cv2
import numpy as np

if TYPE_CHECKING or not __package__:
    from tracking import Scene
else:
    from .tracking import Scene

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

    def __init__(self, scene: Scene, actions: list[Record], names: list[str], edges: list[tuple[int, int]]) -> None:
        self.scene = scene
        self.edges = edges
        self.actions: list[list[Record]] = [[] for _ in scene.tracks]  # by person
        for action in actions:
            self.actions[action["person"]].append(action)

        used = {action["name"] for action in actions}
        self.colours = {name: colour for name, colour in zip(names, palette(len(names)), strict=True) if name in used}

    # ---- the video

    def on_frame(self, image: np.ndarray, time: float) -> np.ndarray:
        """Draw each person's skeleton and label into `image`."""
        for person, track in enumerate(self.scene.tracks):
            if track.start - 1e-6 <= time < track.end:
                action = next((one for one in self.actions[person] if one["start"] <= time < one["end"]), None)
                label = f"{person}: {action['name']}" if action else str(person)
                colour = self.colours[action["name"]] if action else IDLE
                self.draw_person(image, track.at(np.array([time]))[0], label, colour)
        return image

    def draw_person(self, image: np.ndarray, joints: np.ndarray, label: str, colour: Colour) -> None:
        seen = joints[:, 2] > 0
        if not seen.any():
            return
        points = joints[:, :2].round().astype(int)
        scale = max(0.45, max(image.shape) / 1600)

        bones = [points[[a, b]] for a, b in self.edges if seen[a] and seen[b]]
        cv2.polylines(image, bones, False, WHITE, round(4 * scale) + 2, cv2.LINE_AA)  # shows on any background
        cv2.polylines(image, bones, False, colour, round(4 * scale), cv2.LINE_AA)

        # Above the person, but inside the picture
        width, height = text_size(label, scale)
        x = int(np.clip(points[seen, 0].mean() - width / 2, 4, max(4, image.shape[1] - width - 4)))
        y = int(np.clip(points[seen, 1].min() - 2 * height, height + 4, max(height + 4, image.shape[0] - height)))
        cv2.rectangle(image, (x - 4, y - height - 4), (x + width + 4, y + height // 2), colour, -1)
        put_text(image, label, x, y, scale, WHITE)

    # ---- the timeline

    def timeline(self) -> np.ndarray:
        """A row a person: grey while in view, and coloured during an action."""
        rows = [self.row(person) for person in range(len(self.scene.tracks))]
        if not rows:
            rows = [blank(ROW)]
            put_text(rows[0], "nobody was found", LEFT, 22, 0.5, INK)
        return np.vstack([blank(8), *rows, self.axis(), *self.legend()])

    def column(self, time: float) -> int:
        return LEFT + round((RIGHT - LEFT) * time / self.scene.seconds)

    def row(self, person: int) -> np.ndarray:
        image = blank(ROW)
        track = self.scene.tracks[person]
        put_text(image, f"person {person}", 8, 22, 0.5, INK)
        image[4:-4, self.column(track.start) : self.column(track.end)] = IN_VIEW

        for action in self.actions[person]:
            left = self.column(action["start"])
            right = max(self.column(action["end"]) - 1, left + 1)  # a gap parts two that touch
            image[4:-4, left:right] = self.colours[action["name"]]
            width, _ = text_size(action["name"], 0.45)
            if width + 4 <= right - left:  # otherwise the legend tells
                put_text(image, action["name"], (left + right - width) // 2, 22, 0.45, WHITE)
        return image

    def axis(self) -> np.ndarray:
        image = blank(ROW)
        image[2, LEFT : RIGHT + 1] = INK
        put_text(image, "seconds", 8, 24, 0.45, INK)

        steps = (digit * 10.0**power for power in itertools.count(-1) for digit in (1, 2, 5))
        step = next(step for step in steps if self.scene.seconds / step <= 15)
        for time in np.arange(0, self.scene.seconds + 1e-6, step):
            image[2:8, self.column(time)] = INK
            put_text(image, f"{time:g}", self.column(time) - text_size(f"{time:g}", 0.45)[0] // 2, 24, 0.45, INK)
        return image

    def legend(self) -> list[np.ndarray]:
        lines: list[np.ndarray] = []
        x = WIDTH
        for name, colour in self.colours.items():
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
