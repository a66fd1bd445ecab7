"""None of these: a model names any movement, and surely too. So a name also needs a likeness to that class's clips.

What is compared is the posture, how each joint moves about its mean place, and how fast, with time warped to fit.
A class's limit is a little more than its training clips differ from each other.
"""

import numpy as np

from common import Record
from video import measures

FRAMES = 32
WARP = 4  # frames by which one movement may be ahead of another
EXAMPLES = 16  # that are kept of a class
MARGIN = 1.2
LEAST_LIMIT = 0.8  # a few takes of one person are more alike than anybody else's will be


def signature(clip: np.ndarray) -> np.ndarray:
    """(M, T, V, 3) -> (FRAMES, 2 V): the joints of the person who moves most, in body sizes from their centre."""
    joints = max(filter(np.any, clip), key=measures.movement)
    joints = joints[joints.any((1, 2))]
    points = measures.placed(joints) / measures.body_size(joints)
    places = points.mean(0)
    moves = points - places
    moves = moves - np.ma.median(moves, 1, keepdims=True)  # a camera may move too
    points = moves.filled(0) + (places - places.mean(0)).filled(0)
    points = points * (2 * joints[..., 2].mean(0)).clip(max=1)[:, None]  # a hidden joint is guessed, and wanders

    times = np.linspace(0, len(points) - 1, FRAMES)
    return np.stack([np.interp(times, np.arange(len(points)), one) for one in points.reshape(len(points), -1).T], 1)


def normalised(values: np.ndarray) -> np.ndarray:
    """(N, FRAMES, C), with frames of about the length 1. What is next to nothing stays small."""
    return values / np.sqrt((values**2).sum((1, 2), keepdims=True) / FRAMES + 5e-5 * values.shape[2])


def features(signatures: np.ndarray) -> np.ndarray:
    """(N, FRAMES, 6 V): places, moves and speeds. The speeds' root lets a small shake count beside a large sweep."""
    moves = normalised(signatures - signatures.mean(1, keepdims=True))
    speeds = normalised(np.gradient(moves, axis=1))
    speeds = normalised(speeds / np.sqrt(np.linalg.norm(speeds, axis=2, keepdims=True) + 1e-3))
    return np.concatenate([signatures, moves, speeds], 2)


def distances(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    """(A, B) between signatures: the root of the mean square along the best warping of time."""
    some, others = features(some), features(others)
    totals = np.full((FRAMES + 1, FRAMES + 1, len(some), len(others)), np.inf)
    totals[0, 0] = 0
    for i in range(FRAMES):
        for j in range(max(0, i - WARP), min(FRAMES, i + WARP + 1)):
            cost = ((some[:, None, i] - others[:, j]) ** 2).sum(2)
            totals[i + 1, j + 1] = cost + np.min([totals[i, j + 1], totals[i + 1, j], totals[i, j] + cost], 0)
    return np.sqrt(totals[-1, -1] / (2 * FRAMES))


def learn(by_class: dict[str, list[np.ndarray]]) -> dict[str, Record]:
    """For each class of several clips, its "examples" in thousandths and its "limit", in lists for a checkpoint."""
    known = {}
    spreads = {}
    for name, clips in by_class.items():
        if len(clips) > 1:
            chosen = np.linspace(0, len(clips) - 1, min(len(clips), EXAMPLES)).astype(int)
            own = np.array([signature(clips[index]) for index in chosen])
            to_others = np.sort(distances(own, own))[:, 1:]
            spreads[name] = np.median(to_others, 1)
            known[name] = {"examples": (1000 * own).round().astype(int).tolist()}

    for name, spread in spreads.items():
        usual = max(np.quantile(spread, 0.9), np.quantile(np.concatenate(list(spreads.values())), 0.9))
        known[name]["limit"] = max(MARGIN * float(usual), LEAST_LIMIT)
    return known


def strangeness(clips: list[np.ndarray], classes: list[Record]) -> np.ndarray:
    """For each class, that of the likeliest of these clips. Above 1 is beyond its limit."""
    examples = [np.array(known["examples"]) / 1000 for known in classes]
    found = distances(np.array(list(map(signature, clips))), np.concatenate(examples))
    by_class = np.split(found, np.cumsum(list(map(len, examples)))[:-1], axis=1)
    return np.array([np.median(own, 1).min() / known["limit"] for own, known in zip(by_class, classes, strict=True)])


def weighed(answers: list[Record], clip: np.ndarray, classes: dict[str, Record]) -> list[Record]:
    """The model's answers, with their scores shifted to the classes that the clip is like. That settles close calls."""
    known = [answer for answer in answers if answer["name"] in classes]
    if len(known) < 2:
        return answers
    scores = np.array([answer["score"] for answer in known])
    weights = scores * np.exp(-4 * strangeness([clip], [classes[answer["name"]] for answer in known]))
    for answer, weight in zip(known, weights, strict=True):
        answer["score"] = weight / max(weights.sum(), 1e-30) * scores.sum()
    return answers
