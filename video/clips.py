"""From the tracks in labelled videos to the clips that train_skeleton.py learns."""

import dataclasses
from typing import Any

import numpy as np

from common import Record, UserError, log, plural
from readers import holdout
from video import measures, novelty
from video.tracks import Scene


@dataclasses.dataclass
class Video:
    path: str
    name: str  # within the set
    label: str | None = None
    split: str = "train"
    group: Any = None  # videos of one group stay on one side of the hold-out
    digest: str = ""  # of its bytes
    scene: Scene = dataclasses.field(default_factory=lambda: Scene([], 0, (0, 0)))


def check_classes(videos: list[Video], taught: list[Video], why: str) -> None:
    labels = {video.label for video in taught if video.split == "train"}
    for video in videos:
        if video.label not in labels:
            raise UserError(f"{video.path}: the class {video.label} has no video to train on; {why}")


def choose_persons(scenes: list[Scene]) -> int:
    """Two if the actions seem to be of pairs. A passer-by in some videos must not become a part of the action."""
    pairs = sum(sum(track.seconds_seen > scene.seconds / 2 for track in scene.tracks) > 1 for scene in scenes)
    persons = 2 if pairs > len(scenes) / 2 else 1
    kept = "two most prominent people" if persons == 2 else "most prominent person"
    log(f"{pairs} of {len(scenes)} videos show several people, so a clip keeps its {kept}; --num_person overrides that")
    return persons


def prominent(scene: Scene, times: np.ndarray, persons: int, joints: int) -> np.ndarray:
    """(M, T, V, 3): those who are largest and seen for longest in that time. It is all zero if nobody is."""
    found = [track.at(times) for track in scene.tracks if track.start <= times[-1] and times[0] < track.end]
    found = sorted(filter(np.any, found), key=lambda one: -one.any((1, 2)).sum() * measures.body_size(one))
    return np.stack(found[:persons]) if found else np.zeros((1, len(times), joints, 3), np.float32)


def first_copies(videos: list[Video], joints: int) -> list[int]:
    """For each video, the first that has the same bytes, or is as long and has the same joints in the same places."""
    firsts: list[int] = []
    lengths = np.array([video.scene.seconds for video in videos])
    paths = []
    for index, video in enumerate(videos):
        scene = video.scene
        found = prominent(scene, np.linspace(0, scene.seconds, 24, endpoint=False), 1, joints)[0]
        paths.append(measures.placed(found) / max(scene.shape))
        least = min(0.01 * measures.body_size(found), 0.15 * measures.movement(found) * measures.body_size(found))

        for other in np.flatnonzero(abs(lengths[:index] - scene.seconds) < 0.1).tolist():
            apart = np.ma.filled(abs(paths[other] - paths[index]).mean((0, 2)).max(), np.inf) * max(scene.shape)
            if videos[other].digest == video.digest or apart < least:
                firsts.append(firsts[other])
                break
        else:
            firsts.append(index)
    return firsts


def without_leaks(videos: list[Video], joints: int) -> list[Video]:
    """Copies join one group, which is named after its first video. No part of a held-out group is trained on."""
    ties = first_copies(videos, joints), [video.group for video in videos]
    firsts = holdout.joined(np.arange(len(videos)), *map(holdout.equal_pairs, ties))
    videos = [dataclasses.replace(video, group=videos[first].name) for video, first in zip(videos, firsts, strict=True)]

    held_out = {video.group for video in videos if video.split != "train"}
    if leaked := [video.path for video in videos if video.split == "train" and video.group in held_out]:
        log(
            f"not trained on, as a copy or their group is held out: {plural(len(leaked), 'video')}, such as {leaked[0]}"
        )
    return [video for video in videos if video.split != "train" or video.group not in held_out]


def annotation(video: Video, joints: np.ndarray) -> Record:
    """In PYSKL's form. The hold-out knows a clip by its "source", whatever its name, rate and pose model."""
    return {
        "frame_dir": video.name,
        "total_frames": joints.shape[1],
        "img_shape": video.scene.shape,
        "keypoint": joints[..., :2],
        "keypoint_score": joints[..., 2],
        "group": video.group,
        "source": video.digest,
    }


def collect(videos: list[Video], rate: float, persons: int, joints: int) -> Record:
    """The pickle's content."""
    kept = without_leaks([video for video in videos if video.scene.seconds], joints)
    shown = [video for video in kept if video.scene.tracks]
    check_classes(videos, shown, "each is unreadable, held out too or shows nobody; add others, or see --pose")

    names = sorted({video.label for video in videos if video.label})
    data: Record = {"annotations": [], "names": names}
    splits: dict[str, list[str]] = {}
    taught: dict[str, list[np.ndarray]] = {}
    for video in kept:
        times = np.arange(max(1, round(video.scene.seconds * rate))) / rate
        found = prominent(video.scene, times, persons, joints)
        clip = annotation(video, found)
        data["annotations"].append(clip)
        splits.setdefault(video.split, []).append(clip["frame_dir"])
        if video.label:
            clip["label"] = names.index(video.label)
            if video.split == "train" and found.any():
                taught.setdefault(video.label, []).append(found)

    if len(splits) > 1:  # otherwise train_skeleton.py holds some clips out
        data["split"] = splits

    # What label_video.py needs to know of the training clips, to tell an action from a pause
    data["from_videos"] = {
        "fps": rate,
        "movement": measures.least_movements(taught),
        "rest": measures.find_rest(taught),
        "classes": novelty.learn(taught),
    }
    return data
