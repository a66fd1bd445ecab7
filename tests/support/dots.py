"""Videos of dots, and a pose model for them: a head, and a hand that goes up or aside."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from prediction import videos
from support import read_json
from tools import label_video

WAYS = {"up": (0, -40), "aside": (24, -12)}


def hand_at(name, share):
    """Its offset from the head. An action begins and ends at rest."""
    reach = np.clip(3 * np.sin(np.pi * share) - 1.5, 0, 1)
    return np.array([8, 28]) + reach * np.array(WAYS.get(name, (0, 0)))


def picture(people, time):
    """`people` are (x, [(start, name), ...]). An action takes 2 s."""
    image = np.zeros((96, 144, 3), np.uint8)
    for x, actions in people:
        start, name = next(((s, name) for s, name in actions if s <= time < s + 2), (time, None))
        hand = (x, 24) + hand_at(name, (time - start) / 2)
        cv2.circle(image, (x, 24), 3, (0, 255, 0), -1)
        cv2.circle(image, hand.round().astype(int).tolist(), 3, (0, 0, 255), -1)
    return image


def film_at(path, people, times):
    """As a phone does, with no one rate."""
    videos.write_video(Path(path), ((time, picture(people, time)) for time in times))
    return Path(path)


def film(path, people, seconds, rate=10):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    writer = cv2.VideoWriter("draft.avi", cv2.VideoWriter_fourcc(*"MJPG"), rate, (144, 96))
    for time in np.arange(round(seconds * rate)) / rate:
        writer.write(picture(people, time))
    writer.release()
    return Path(shutil.move("draft.avi", path))


class Dots:
    """A pose model for those videos. The third joint is a foot, below the head."""

    name = checksum = "dots"
    joints = 3
    skeleton = {"edges": [[0, 1], [0, 2]]}

    def __init__(self):
        self.calls = 0
        self.stop_at = None

    def __call__(self, image, previous, search):
        self.calls += 1
        if self.calls == self.stop_at:
            raise KeyboardInterrupt
        heads, hands = (cv2.connectedComponentsWithStats(np.uint8(image[..., c] > 128))[3][1:] for c in (1, 2))
        people = []
        for x, y in heads.tolist():
            hand = hands[np.abs(hands[:, 0] - x - 16).argmin()].tolist()
            age = 1 + max((person["age"] for person in previous), default=0)  # what a resume has to restore
            people.append({"bbox": [x, y, 30, 60], "keypoints": [x, y, 1, *hand, 1, x + 1, y + 60, 1], "age": age})
        return people


def label(video, weights, *flags):
    label_video.main([str(word) for word in (video, "--checkpoint", weights, "--out", "out", *flags)])
    return read_json(Path("out/actions.json"))


def refused(capsys, function, *arguments):
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        function(*arguments)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("warning")]
    return line
