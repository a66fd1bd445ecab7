"""Google's BlazePose (Bazarevsky et al., 2020): COCO's 17 joints of the people in a picture, with no training.

A person's circle has its centre between the hips, and its top above the head.
"""

import numpy as np

from common import Record
from video import mediapipe

COCO_JOINTS = [0, 2, 5, 7, 8, 11, 12, 13, 14, 15, 16, 23, 24, 25, 26, 27, 28]  # among the model's 39 points
NEXT_CIRCLE = [33, 34]


class BlazePose:
    """`folder` holds Google's two files. Without it they are downloaded."""

    name = "BlazePose"
    joints = 17
    skeleton: Record = {"layout": "coco"}  # as a pickle of clips states it

    def __init__(self, folder: str | None = None) -> None:
        self.faces = mediapipe.Network("pose_detection.tflite", folder, 224, ["Identity", "Identity_1"], low=-1)
        outputs = ["Identity", "Identity_1", "Identity_3"]
        self.landmarks = mediapipe.Network("pose_landmark_full.tflite", folder, 256, outputs)
        self.checksum = self.faces.checksum + self.landmarks.checksum

    def __call__(self, image: np.ndarray, previous: list[Record], search: bool) -> list[Record]:
        """Follow the people of the `previous` frame. Look for others if `search` says so, or if somebody is lost."""
        people = list(filter(None, (self.follow(image, person) for person in previous)))
        if search or len(people) < max(len(previous), 1):
            people = self.add_by_faces(image, people)
        return people

    def follow(self, image: np.ndarray, person: Record) -> Record | None:
        """The circle that the model proposes can miss one whose hips are hidden. Then the last that served is kept."""
        return self.read(image, np.array(person["circle"])) or self.read(image, np.array(person["read_in"]))

    def add_by_faces(self, image: np.ndarray, people: list[Record]) -> list[Record]:
        _, points = mediapipe.detect(self.faces, {28: 2, 14: 2, 7: 6}, image)
        for circle in points[:, 1:3]:
            if is_new(circle, people) and (person := self.read_twice(image, circle)):
                people = [*people, person]
        return people

    def read_twice(self, image: np.ndarray, circle: np.ndarray) -> Record | None:
        """A detector's circle is rough, so a newcomer is read again in the landmark model's own."""
        rough = self.read(image, circle)
        return rough and (self.read(image, np.array(rough["circle"])) or rough)

    def read(self, image: np.ndarray, circle: np.ndarray) -> Record | None:
        """The person in the circle, if there is one."""
        crop, matrix = mediapipe.crop(image, circle, self.landmarks.side)
        rows, presence, heatmaps = self.landmarks(crop)
        if presence[0] <= 0.5:
            return None

        rows = rows.reshape(39, 5).astype(float)  # x, y, z, and the logits of visibility and presence
        points = refine(rows[:, :2], heatmaps) @ matrix[:, :2].T + matrix[:, 2]
        visibility = mediapipe.sigmoid(rows[COCO_JOINTS, 3])
        person = mediapipe.as_person(points[COCO_JOINTS], visibility, presence[0], points[NEXT_CIRCLE])
        chest = np.median(crop[84:124:2, 118:138:2], (0, 1))
        return person | {"read_in": circle.round(2).tolist(), "clothes": chest.tolist()}


def is_new(circle: np.ndarray, people: list[Record]) -> bool:
    known = np.reshape([person["circle"] for person in people], (-1, 2, 2))
    distances = np.linalg.norm(known - circle, axis=2).mean(1)
    return bool((distances > 0.15 * np.linalg.norm(circle[1] - circle[0])).all())


def refine(points: np.ndarray, heatmaps: np.ndarray) -> np.ndarray:
    """Move each of the (P, 2) points to the centre of mass of its (64, 64, P) heat map nearby, where that is sure."""
    refined = points.copy()
    for index in COCO_JOINTS + NEXT_CIRCLE:
        column, row = (points[index] // 4).astype(int).tolist()
        if not (0 <= column < 64 and 0 <= row < 64):
            continue
        rows = np.arange(max(row - 3, 0), min(row + 4, 64))
        columns = np.arange(max(column - 3, 0), min(column + 4, 64))
        weights = mediapipe.sigmoid(heatmaps[rows[:, None], columns, index])
        if weights.max() >= 0.5:
            refined[index] = 4 * np.array([weights.sum(0) @ columns, weights.sum(1) @ rows]) / weights.sum()
    return refined
