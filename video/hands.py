"""Google's MediaPipe Hands (Zhang et al., 2020): 21 joints of each hand in a picture. A hand counts as a person."""

import numpy as np

from common import Record
from video import mediapipe

PALM = [0, 1, 2, 3, 5, 6, 9, 10, 13, 14, 17, 18]  # the joints that stay in place when the fingers bend


class Hands:
    """`folder` holds Google's two files. Without it they are downloaded."""

    name = "MediaPipe Hands"
    joints = 21
    skeleton: Record = {"layout": "handmp"}

    def __init__(self, folder: str | None = None) -> None:
        self.palms = mediapipe.Network("palm_detection_full.tflite", folder, 192, ["Identity", "Identity_1"])
        self.landmarks = mediapipe.Network("hand_landmark_full.tflite", folder, 224, ["Identity", "Identity_1"])
        self.checksum = self.palms.checksum + self.landmarks.checksum

    def __call__(self, image: np.ndarray, previous: list[Record], search: bool) -> list[Record]:
        """Hands move fast and come in pairs, so each frame is searched until two are held."""
        hands: list[Record] = []
        for hand in previous:
            self.add(hands, image, np.array(hand["circle"]))
        if search or len(hands) < max(len(previous), 2):
            for size, points in zip(*mediapipe.detect(self.palms, {24: 2, 12: 6}, image), strict=True):
                up = direction(points[1], points[3])  # from the wrist to the middle finger
                self.add(hands, image, circle_of(points[0] + up * size[1] / 2, up, 2.6 * size.max()))
        return hands

    def add(self, hands: list[Record], image: np.ndarray, circle: np.ndarray) -> None:
        """Add the hand in the circle, if there is one and it is new."""
        if not is_new(circle, hands):
            return
        crop, matrix = mediapipe.crop(image, circle, self.landmarks.side)
        rows, presence = self.landmarks(crop)
        joints = rows.reshape(21, 3)[:, :2].astype(float) @ matrix[:, :2].T + matrix[:, 2]

        up = direction(joints[0], (joints[5] + 2 * joints[9] + joints[13]) / 4)
        axes = np.array([[-up[1], up[0]], up])
        along = joints[PALM] @ axes.T
        sides = np.ptp(along, axis=0)
        circle = circle_of((along.min(0) + sides * (0.5, 0.6)) @ axes, up, 2 * sides.max())
        if presence[0] > 0.5 and is_new(circle, hands):
            hands.append(mediapipe.as_person(joints, np.ones(21), presence[0], circle))


def direction(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    return (end - start) / max(np.linalg.norm(end - start), 1e-6)


def circle_of(centre: np.ndarray, up: np.ndarray, side: float) -> np.ndarray:
    """The circle whose crop has that side."""
    return np.array([centre, centre + up * side / 2.5])


def is_new(circle: np.ndarray, hands: list[Record]) -> bool:
    side = 2.5 * np.linalg.norm(circle[1] - circle[0])
    return all(np.linalg.norm(circle[0] - hand["circle"][0]) > side / 4 for hand in hands)
