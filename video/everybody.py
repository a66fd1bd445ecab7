"""Find everybody, once: BlazePose, started in the boxes of a person detector.

BlazePose's own detector sees only a few large faces. Its landmark model can read anybody, given a circle.
"""

import numpy as np

from common import Record
from video import blazepose, detr


def overlaps(box: np.ndarray, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What a box shares with each of (N, 4) others, as a part of their union and as a part of the smaller one."""
    sides = np.minimum(box[:2] + box[2:], others[:, :2] + others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(1)
    own, theirs = box[2:].prod(), others[:, 2:].prod(1)
    return shared / (own + theirs - shared).clip(1), shared / np.minimum(own, theirs).clip(1)


def visible_box(person: Record) -> np.ndarray:
    """Around the joints that show: the model also places the legs behind a table."""
    joints = np.reshape(person["keypoints"], (-1, 3))
    points = joints[joints[:, 2] >= min(0.5, joints[:, 2].max()), :2]
    return np.concatenate([points.min(0), np.ptp(points, axis=0)])


def is_double(person: Record, other: Record) -> bool:
    """Two crops can settle on one person, and then seldom give the same joints."""
    own, theirs = (np.reshape(one["keypoints"], (17, 3))[:, :2] for one in (person, other))
    torso = np.linalg.norm(theirs[5:7].mean(0) - theirs[11:13].mean(0))
    same_head = np.linalg.norm(own[:5].mean(0) - theirs[:5].mean(0)) < torso / 4
    _, covered = overlaps(np.array(person["bbox"]), np.array([other["bbox"]]))
    are_two = person.get("boxed") and other.get("boxed")  # as the detector says of two who embrace
    return bool(same_head or covered[0] > 0.7) and not are_two


class Everybody(blazepose.BlazePose):
    def __init__(self, folder: str | None, detector: detr.Detector) -> None:
        super().__init__(folder)
        self.detector = detector
        self.checksum += detector.checksum

    def __call__(self, image: np.ndarray, previous: list[Record], search: bool) -> list[Record]:
        people = []
        for before in previous:
            if person := self.follow(image, before):
                people.append(person | {"boxed": before.get("boxed", False)})

        if search:  # with nobody to follow, there is time to look for smaller people
            side = 416 if people or max(image.shape) < 640 else 640
            people = self.add_by_boxes(image, people, self.detector(image, side))
        if len(people) < max(len(previous), 1):  # the detector misses some who lie, and runs only now and then
            people = self.add_by_faces(image, people)

        kept: list[Record] = []
        for person in sorted(people, key=lambda person: (not person.get("boxed"), -person["score"])):
            if not any(is_double(person, other) for other in kept):
                kept.append(person)
        return kept

    def add_by_boxes(self, image: np.ndarray, people: list[Record], boxes: np.ndarray) -> list[Record]:
        """Each box gets one person, who is then "boxed". Any other in a box is a double, or has gone astray."""
        shares = np.reshape([overlaps(visible_box(person), boxes) for person in people], (len(people), 2, len(boxes)))
        fits, covered = shares[:, 0].copy(), shares[:, 1]
        for index, person in enumerate(people):  # of one who lies, the detector may box only a part
            is_part = boxes[:, 2:].prod(1) < np.prod(person["bbox"][2:]) / 2
            fits[index] += 0.25 * (is_part & (overlaps(np.array(person["bbox"]), boxes)[1] > 0.5))

        owners = {}
        while fits.max(initial=0) > 0.25:
            index, box = divmod(int(fits.argmax()), len(boxes))
            owners[box] = index
            fits[index] = fits[:, box] = 0

        found = [people[owners[n]] if n in owners else self.read_box(image, box) for n, box in enumerate(boxes)]
        taken = np.array([person is not None for person in found], bool)
        others = [
            one for i, one in enumerate(people) if i not in owners.values() and not (covered[i, taken] > 0.5).any()
        ]
        return [one | {"boxed": True} for one in found if one] + [one | {"boxed": False} for one in others]

    def read_box(self, image: np.ndarray, box: np.ndarray) -> Record | None:
        centre = box[:2] + box[2:] / 2
        ups = [(0, -1)] if box[3] > 1.2 * box[2] else [(0, -1), (-1, 0), (1, 0)]  # a wide box may hold one who lies
        best, best_fit = None, 0.0
        for up in ups:
            if person := self.read_twice(image, np.array([centre, centre + 0.6 * box[2:].max() * np.array(up)])):
                (fit,), (covered,) = overlaps(visible_box(person), box[None])
                neck = np.reshape(person["keypoints"], (17, 3))[5:7, 0].mean()
                is_inside = 0 < neck < image.shape[1]  # both models can take a cut-off chair for a cut-off person
                if is_inside and fit > 0.1 and covered > 0.5 and fit * person["score"] > best_fit:
                    best, best_fit = person, fit * person["score"]
        return best
