"""From a video to a track of joints for each person: what video_to_clips.py and label_video.py share."""

import argparse
import dataclasses
import hashlib
import itertools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common  # first: it sets what torch and OpenCV read as they load
from common import Record, UserError, log

# isort: split
import cv2
import numpy as np

import train_pose

if TYPE_CHECKING or not __package__:
    import blazepose
    import link_poses
else:
    from . import blazepose, link_poses

SEARCH_SECONDS = 0.5  # between two searches for newcomers
ABSENT_SECONDS = 2.0  # whoever is unseen for longer comes back as a new person
GLIMPSE_SECONDS = 0.3  # a track that is seen for less is a false detection
UNSEEN = 0.01  # the highest score of a joint that is not seen, as in train_skeleton.py


# ---------------------------------------------------------------- the people in each frame


class TrainedPose:
    """A checkpoint of train_pose.py, with BlazePose's interface."""

    def __init__(self, source: str) -> None:
        checkpoint = common.read_checkpoint(source)
        self.predict = train_pose.Predictor(checkpoint)
        self.name = source
        self.checksum = str(common.weights_checksum(checkpoint))
        self.joints = len(self.predict.spec["names"])

        edges = np.array(self.predict.spec["edges"]).tolist()
        self.edges = None if link_poses.is_coco(self.joints, edges) else edges

    def __call__(self, image: np.ndarray, previous: list[Record], search: bool) -> list[Record]:
        return self.predict(image)


PoseModel = blazepose.BlazePose | TrainedPose


def add_pose_flag(parser: argparse.ArgumentParser) -> None:
    text = "a train_pose.py checkpoint, or a folder with BlazePose's two files (default: download BlazePose)"
    parser.add_argument("--pose", metavar="SRC", help=text)


def load_pose_model(source: str | None) -> PoseModel:
    if source is None or os.path.isdir(source):
        return blazepose.BlazePose(source)
    if source.lower().endswith(".tflite"):
        raise UserError(f"--pose {source}: BlazePose is two files, so give the folder that holds them")
    return TrainedPose(source)


def distinct(people: list[Record]) -> list[Record]:
    """Of those whose joints nearly coincide, only the first: two crops can settle on one person."""
    kept: list[Record] = []
    for person in people:
        others = link_poses.points_of([*kept, person])
        distances = np.linalg.norm(others[:-1] - others[-1], axis=2).mean(1)
        if not (distances < 0.09 * max(person["bbox"][2:])).any():
            kept.append(person)
    return kept


def find_people(path: str, model: PoseModel, stride: int, store: Path) -> Iterator[Record]:
    """{"frame", "shape", "people"} for every `stride`th frame. Each is added to `store`, and none is computed twice."""
    done = 0
    people: list[Record] = []  # all that the next frame needs to know, so a resume is exact
    for _, line in common.read_json_lines(store):
        if line["frame"] == done:
            if "people" not in line:  # the end of the video
                return
            yield line
            people = line["people"]
            done += stride
    if done:
        log(f"{path}: going on from frame {done}")

    search_every = stride * max(1, round(SEARCH_SECONDS * common.frame_rate(path) / stride))
    store.parent.mkdir(parents=True, exist_ok=True)
    with store.open("ab", buffering=0) as file:
        file.write(b"\n")  # ends a line that a kill has cut
        for image in itertools.islice(with_progress(path, "finding people"), done, None, stride):
            people = distinct(model(image, people, search=done % search_every == 0))
            line = {"frame": done, "shape": image.shape[:2], "people": people}
            file.write(json.dumps(line).encode() + b"\n")
            yield line
            done += stride
        file.write(json.dumps({"frame": done}).encode() + b"\n")


def with_progress(path: str, task: str) -> Iterator[np.ndarray]:
    """The video's frames, with a bar on a terminal and otherwise a line now and then."""
    with common.open_video(path) as video:
        total = max(0, int(video.get(cv2.CAP_PROP_FRAME_COUNT)))
    with common.progress_bar(common.read_video(path), desc=task, total=total or None, unit=" frames") as frames:
        for count, image in enumerate(frames, 1):
            if count % 500 == 0:
                log(f"{path}: {task}, frame {count} of {total or '?'}", show=bool(frames.disable))
            yield image


# ---------------------------------------------------------------- tracks


@dataclasses.dataclass
class Track:
    """One person, from the first frame in which they are seen to the last."""

    start: float  # in seconds
    rate: float  # of `joints`, in frames a second
    joints: np.ndarray  # (T, V, 3): x and y in pixels, and a score; zero where unseen

    @property
    def end(self) -> float:
        return self.start + len(self.joints) / self.rate

    @property
    def seconds_seen(self) -> float:
        return float(self.joints.any((1, 2)).sum() / self.rate)

    def at(self, times: np.ndarray) -> np.ndarray:
        """(times, V, 3): the joints at any moments. They move in a straight line between two frames."""
        position = ((times - self.start) * self.rate).round(4)  # rounded, so that a frame's own time hits it
        first = np.floor(position).astype(int)
        share = (position - first)[:, None, None]
        before = self.joints.take(first, 0, mode="clip")
        after = self.joints.take(first + 1, 0, mode="clip")

        both_seen = (before[..., 2:] > 0) & (after[..., 2:] > 0)
        nearest = np.where(share < 0.5, before, after)
        joints = np.where(both_seen, before + (after - before) * share, nearest).astype(np.float32)
        joints[(first < 0) | (first >= len(self.joints))] = 0
        return joints


@dataclasses.dataclass
class Scene:
    """All that is kept of a video."""

    tracks: list[Track]  # in order of appearance, and then from left to right
    seconds: float
    shape: tuple[int, int]  # height, width
    damage: UserError | None = None  # why only the beginning could be read


def track_video(path: str, model: PoseModel, rate: float, cache: Path) -> Scene:
    """Look at `rate` frames a second, or somewhat more. The poses are kept in the folder `cache`."""
    stride = max(1, int(common.frame_rate(path) / rate + 0.1))
    rate = common.frame_rate(path) / stride
    with common.open_file(path) as file:  # by content, so a video may be moved or given another class
        identity = hashlib.sha256(repr((model.checksum, stride)).encode())
        for block in iter(lambda: file.read(2**20), b""):
            identity.update(block)

    frames = []
    damage = None
    try:
        for line in find_people(path, model, stride, cache / f"{identity.hexdigest()[:24]}.jsonl"):
            shape = tuple(line["shape"])
            frames.append({"detections": list(map(compact, line["people"]))})
    except UserError as error:
        if not frames:
            raise
        damage = error
    return Scene(link(frames, model.joints, rate), len(frames) / rate, shape, damage)


def compact(person: Record) -> Record:
    """An hour of one person is 100,000 of these."""
    return {"bbox": np.float32(person["bbox"]), "keypoints": np.float32(person["keypoints"])}


def link(frames: list[Record], joints: int, rate: float) -> list[Track]:
    tracks = []
    for sightings in link_poses.find_tracks(frames, joints, max_gap=max(1, round(ABSENT_SECONDS * rate))):
        if len(sightings) < min(GLIMPSE_SECONDS * rate, len(frames) / 2):
            continue
        first, last = sightings[0][0], sightings[-1][0]
        array = np.zeros((last + 1 - first, joints, 3), np.float32)
        for time, person in sightings:
            array[time - first] = person["keypoints"].reshape(joints, 3)
        array[array[..., 2] <= UNSEEN] = 0
        tracks.append(Track(first / rate, rate, array))
    return sorted(tracks, key=lambda track: (track.start, track.joints[0, :, 0].max()))
