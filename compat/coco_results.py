"""train_pose.py's --results: anybody's detections, from a file in COCO's form."""

from collections.abc import Callable
from typing import Any

import common
from common import Args, Record, UserError
from readers import keypoints

# isort: split
import numpy as np


def as_rows(results: list[Record], joints: int, boxed: bool) -> np.ndarray:
    """x, y, w, h, score, category id, then the joints; best first. Without boxes, the joints' extent is the size."""
    rows = np.zeros((len(results), 6 + 3 * joints))
    if results:
        rows[:, 4:6] = [(result["score"], result["category_id"]) for result in results]
        rows[:, 6:] = [result["keypoints"].reshape(3 * joints) for result in results]
        if boxed:
            rows[:, :4] = [result["bbox"] for result in results]
        else:
            rows[:, 2:4] = np.ptp(rows[:, 6:].reshape(-1, joints, 3)[..., :2], axis=1)
    return rows[np.argsort(-rows[:, 4], kind="stable")]


def figures(args: Args, read_coco: Callable, choose_sigmas: Callable, score: Callable) -> Record:
    """The three functions are the script's."""
    path = args.results
    *_, labels = keypoints.find_labels(args).values()
    records, skeleton = keypoints.read_labels(*labels, read_coco)

    def compact(item: Record) -> Record:  # an array takes a quarter of a list's memory
        return item | {"keypoints": np.array(item.get("keypoints", []))}

    by_image: dict[Any, list[Record]] = {record["id"]: [] for record in records}
    try:
        results = common.read_json(path, object_hook=compact)
        for result in results:
            by_image[result["image_id"]].append(result)
        boxed = bool(results and results[0].get("bbox"))  # as in pycocotools, the first result decides
        detections = [as_rows(found, len(skeleton["names"]), boxed) for found in by_image.values()]
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path}: not COCO results for these images and joints ({error!r:.100})") from None

    if unknown := {int(result["category_id"]) for result in results} - set(skeleton["categories"]):
        common.log(f"warning: {path} has the category ids {sorted(unknown)[:8]}, which match no object")
    skeleton["sigmas"] = choose_sigmas(args, skeleton["names"])
    return score(records, detections, skeleton) | {"weights": path}
