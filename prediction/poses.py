"""--predict of train_pose.py: a drawing of each picture, and for each video an mp4 and a table of tracks."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import common
from common import Record, log
from prediction.linking import Linker
from prediction.results import Frame, Predictions, batches
from readers import tables

# isort: split
import numpy as np

MAX_INDIVIDUALS = 50  # in a table, where the training data did not tell their number


def predict(run: common.Run, predictor: Any, draw_found: Callable[..., np.ndarray]) -> None:
    """With a script's Predictor and its `draw`."""
    spec = predictor.spec
    log(f"model: {spec['model']['arch']}, on {run.device}")

    def within_limits(image: np.ndarray) -> np.ndarray:
        predictor.prepare(image)
        return image

    def draw(frame: Frame, row: Record) -> np.ndarray:
        shrunk = [resized(found, frame.size, frame.image.shape[:2]) for found in row["detections"]]
        return draw_found(frame.image, shrunk, spec)

    predictor.autocast = run.autocast
    with Predictions(run) as out:
        for frames in batches(out.frames(within_limits), run.args.test_batch_size):
            for frame, answer in zip(frames, predictor.batch([frame.image for frame in frames]), strict=True):
                row = {"height": frame.size[0], "width": frame.size[1], "edges": spec["edges"]}
                row["detections"] = [resized(found, frame.image.shape[:2], frame.size) for found in answer]
                if frame.time is None:
                    row["picture"] = str(path := out.file_for(frame, ".jpg"))
                    common.write_image(path, draw(frame, row))

                scores = ", ".join(f"{found['score']:.2f}" for found in answer[:8])
                out.add(frame, row, f"{len(answer)} found, scoring {scores}" if answer else "none found")

        for video in out.videos():
            write_tracks(out, video, spec)
            out.show(video, draw)


def resized(found: Record, old: Any, new: Any) -> Record:
    """A detection in a picture of `old` (height, width), once that has the size `new`."""
    growth = np.flip(np.divide(new, old))  # x, y
    box = np.reshape(found["bbox"], (2, 2)) * growth
    joints = np.reshape(found["keypoints"], (-1, 3))
    joints[:, :2] *= growth

    shift = (growth - 1) / 2  # a pixel's middle is that of the block which it was made of
    box[0] += shift
    joints[:, :2] += shift
    return found | {"bbox": box.round(2).flatten().tolist(), "keypoints": joints.round(3).flatten().tolist()}


def individuals(rows: Iterable[Record], count: int) -> Iterator[dict[int, Record]]:
    """Each frame's best detections, by a number below `count`.

    Once all numbers are taken, a newcomer is one of those who are out of view: the one last seen nearest.
    """
    link = Linker()
    tracks: dict[int, int] = {}  # by individual, the linker's number
    places: dict[int, np.ndarray] = {}  # and the box last seen
    for row in rows:
        best = row["detections"][:count]
        in_view = dict(zip(link(row["time"], best), best, strict=True))
        for track, found in in_view.items():
            if track not in tracks.values():
                away = [i for i in tracks if tracks[i] not in in_view]
                distances = {i: np.linalg.norm(places[i] - found["bbox"]) for i in away}
                tracks[len(tracks) if len(tracks) < count else min(away, key=distances.__getitem__)] = track

        named = {i: in_view[track] for i, track in tracks.items() if track in in_view}
        places |= {i: np.array(found["bbox"]) for i, found in named.items()}
        yield named


def write_tracks(out: Predictions, video: Frame, spec: Record) -> None:
    """NAME.csv as DeepLabCut writes it. SimBA takes no further column, so the frames' times go to NAME.times.txt."""
    limit = spec.get("individuals", MAX_INDIVIDUALS)
    count = spec.get("individuals") or 1 + max(max(named, default=0) for named in individuals(out.rows(video), limit))
    columns = [(i, name, axis) for i in range(count) for name in spec["names"] for axis in ("x", "y", "likelihood")]

    def lines() -> Iterator[list[Any]]:
        yield ["scorer"] + ["plainvision"] * len(columns)
        if count > 1:
            yield ["individuals"] + [f"individual{i + 1}" for i, _, _ in columns]
        yield ["bodyparts"] + [name for _, name, _ in columns]
        yield ["coords"] + [axis for _, _, axis in columns]

        unseen = {"keypoints": ["", "", 0.0] * len(spec["names"])}
        for row, named in zip(out.rows(video), individuals(out.rows(video), limit), strict=True):
            yield [row["frame"]] + [value for i in range(count) for value in named.get(i, unseen)["keypoints"]]

    tables.write_table(out.file_for(video, ".csv"), lines())
    times = ([row["frame"], row["time"]] for row in out.rows(video))
    tables.write_table(out.file_for(video, ".times.txt"), [["frame", "seconds"], *times])
    log(f"{video.path}: the tracks of {common.plural(count, 'individual')} are in {out.file_for(video, '.csv')}")
