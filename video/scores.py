"""How well a timeline agrees with a table of intervals."""

from common import Record
from video.intervals import Interval, plain_label

LEAST_IOU = 0.5


def overlap(action: Record, truth: Interval) -> float:
    """Their IoU in time, if they have the same name and are not of different people."""
    if plain_label(action["name"]) != plain_label(truth.label) or truth.person not in (None, action["person"]):
        return 0
    shared = min(action["end"], truth.end) - max(action["start"], truth.start)
    return shared / (max(action["end"], truth.end) - min(action["start"], truth.start))


def score(actions: list[Record], truths: list[Interval], seconds: float) -> Record:
    """In percent. An interval is found once for a person: a second segment on it is a false one."""
    truths = [truth._replace(end=min(truth.end, seconds)) for truth in truths]
    pairs = [
        (iou, index, row)
        for index, action in enumerate(actions)
        for row, truth in enumerate(truths)
        if (iou := overlap(action, truth)) >= LEAST_IOU
    ]

    right: dict[int, tuple[int, int]] = {}  # by action, its row and its person
    for _, index, row in sorted(pairs, reverse=True):
        if (row, actions[index]["person"]) not in right.values():
            right.setdefault(index, (row, actions[index]["person"]))

    found = len({row for row, _ in right.values()})
    precision = 100 * len(right) / len(actions) if actions else 100.0 * (not truths)
    recall = 100 * found / len(truths) if truths else 100.0
    f1 = 2 * precision * recall / (precision + recall) if precision else 0.0
    counts = {"intervals": len(truths), "found": found, "segments": len(actions)}
    return {"precision": precision, "recall": recall, "f1": f1} | counts
