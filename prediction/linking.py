"""Who is who from frame to frame. It needs only the past, so it serves a live stream too."""

import collections
import itertools

import numpy as np

from common import Record

GLIMPSE_SECONDS = 0.3  # what is seen for less may be a false detection


class Followed:
    """One individual's last few sightings."""

    def __init__(self, number: int, time: float) -> None:
        self.number = number
        self.first = self.last = time
        self.size = 1.0
        self.recent: collections.deque[tuple[float, np.ndarray]] = collections.deque(maxlen=5)

    def see(self, time: float, points: np.ndarray, size: float) -> None:
        self.last = time
        self.size = max(size, 1)
        self.recent.append((time, points))

    def is_awaited(self, time: float, patience: float) -> bool:
        is_glimpse = self.last - self.first < GLIMPSE_SECONDS
        return time - self.last <= (GLIMPSE_SECONDS if is_glimpse else patience) + 1e-3

    def distances(self, time: float, points: np.ndarray) -> np.ndarray:
        """From (N, V, 2) points to the last pose, moved on at its recent speed: so two who pass do not swap."""
        (earlier, then), (_, now) = self.recent[0], self.recent[-1]
        speed = np.median(now - then, 0) / max(self.last - earlier, 1e-3)  # the median ignores a limb that swings
        expected = now + speed * min(time - self.last, 0.4)
        return np.linalg.norm(points - expected, axis=2).mean(1) / self.size


class Linker:
    """link = Linker(); link(seconds, people) -> each one's number, from 0 in order of appearance.

    Call it for every frame, also an empty one. A person is a dict with "keypoints" and "bbox", as in COCO's results.
    """

    def __init__(self, patience: float = 2.0) -> None:
        self.patience = patience  # in seconds; whoever is unseen for longer comes back under a new number
        self.followed: list[Followed] = []
        self.numbers = itertools.count()
        self.time = 0.0  # of the frame before

    def __call__(self, time: float, people: list[Record]) -> list[int]:
        self.followed = [one for one in self.followed if one.last == self.time or one.is_awaited(time, self.patience)]
        points = np.array([np.reshape(person["keypoints"], (-1, 3))[:, :2] for person in people], float)
        owners = self.match(time, points) if people and self.followed else {}

        for index, person in enumerate(people):
            if index not in owners:
                owners[index] = Followed(next(self.numbers), time)
                self.followed.append(owners[index])
            owners[index].see(time, points[index], max(person["bbox"][2:]))
        self.time = time
        return [owners[index].number for index in range(len(people))]

    def match(self, time: float, points: np.ndarray) -> dict[int, Followed]:
        """Pairs that are less than a body's size apart, nearest first."""
        distances = np.stack([one.distances(time, points) for one in self.followed])  # (followed, N)

        # One who is lost gets no pose that lies nearer to somebody in view: that is a double, or a neighbour.
        lost = np.array([one.last < self.time for one in self.followed])
        distances[lost[:, None] & (distances > distances[~lost].min(0, initial=np.inf))] = np.inf
        costs = np.where(distances < 1, distances + 0.1 * lost[:, None], np.inf)

        owners = {}
        while np.isfinite(costs.min()):
            row, index = np.unravel_index(costs.argmin(), costs.shape)
            owners[int(index)] = self.followed[row]
            costs[row] = costs[:, index] = np.inf
        return owners
