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
    right: set[tuple[int, int]] = set()  # (row, person)
    found: set[int] = set()
    for action in actions:
        rows = [row for row, truth in enumerate(truths) if overlap(action, truth) >= LEAST_IOU]
        if rows := [row for row in rows if (row, action["person"]) not in right]:
            row = min(rows, key=found.__contains__)  # two people may do the same at once
            right.add((row, action["person"]))
            found.add(row)

    precision = 100 * len(right) / len(actions) if actions else 100.0 * (not truths)
    recall = 100 * len(found) / len(truths) if truths else 100.0
    f1 = 2 * precision * recall / (precision + recall) if precision else 0.0
    counts = {"intervals": len(truths), "found": len(found), "segments": len(actions)}
    return {"precision": precision, "recall": recall, "f1": f1} | counts
