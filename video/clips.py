"""From the tracks in labelled videos to the clips that train_skeleton.py learns."""

import dataclasses
import re

import numpy as np

from common import Record, log, plural
from readers import kin
from video import measures, novelty, windows
from video.examples import Video, check_classes
from video.tracks import Scene
from video.windows import Window

NO_ACTION = r"(?i)\W*(background|nothing|none|no[\W_]?action|others?)\W*"  # classes that are learnt but never reported


def prominent(scene: Scene, times: np.ndarray, persons: int, joints: int, lead: int | None = None) -> np.ndarray:
    """(M, T, V, 3): the person numbered `lead`, and those who are largest and seen for longest. Zero if nobody is."""
    found = [track.at(times) for track in scene.during(times[0], times[-1]) if track.number != lead]
    found = list(filter(np.any, found))
    found.sort(key=lambda one: -one.any((1, 2)).sum() * measures.body_size(one))
    if lead is not None:
        found.insert(0, scene.tracks[lead].at(times))
    return np.stack(found[:persons]) if found else np.zeros((1, len(times), joints, 3), np.float32)


def annotation(name: str, joints: np.ndarray, shape: tuple[int, int]) -> Record:
    """(M, T, V, 3) in PYSKL's form."""
    return {
        "frame_dir": name,
        "total_frames": joints.shape[1],
        "img_shape": shape,
        "keypoint": joints[..., :2],
        "keypoint_score": joints[..., 2],
    }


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
    """Copies and all that share a group become one group. No part of a held-out group is trained on."""
    owners = np.array([index for index, video in enumerate(videos) for _ in video.groups], int)
    shared = owners[kin.equal_pairs(group for video in videos for group in video.groups)]
    firsts = kin.joined(np.arange(len(videos)), shared, kin.equal_pairs(first_copies(videos, joints)))
    videos = [dataclasses.replace(video, groups=[videos[i].name]) for video, i in zip(videos, firsts, strict=True)]

    held_out = {video.groups[0] for video in videos if video.split != "train"}
    if leaked := [video.path for video in videos if video.split == "train" and video.groups[0] in held_out]:
        log(f"not trained on, as a copy or the group is held out: {plural(len(leaked), 'video')}, such as {leaked[0]}")
    return [video for video in videos if video.split != "train" or video.groups[0] not in held_out]


def cut(videos: list[Video], seconds: float | None, is_alone: bool) -> list[list[Window]]:
    """Each video's clips: itself, or windows of so many `seconds`."""
    if seconds:
        return windows.thinned([windows.cut(video.intervals or [], video.scene, seconds, is_alone) for video in videos])
    return [[Window(0, video.scene.seconds, video.label)] for video in videos]


def collect(videos: list[Video], rate: float, persons: int, joints: int, seconds: float | None = None) -> Record:
    """The pickle's content, in PYSKL's form. `seconds` is the windows' length, for videos with intervals."""
    kept = without_leaks([video for video in videos if video.scene.seconds], joints)
    is_one_group = len({video.groups[0] for video in kept}) == 1
    if is_one_group and seconds:
        log("all is of one video or one group, so whole intervals are held out, and the score says little of others")

    annotations = []
    splits: dict[str, list[str]] = {}
    taught: dict[str, list[np.ndarray]] = {}
    for video, own in zip(kept, cut(kept, seconds, is_one_group), strict=True):
        for window in own:
            times = window.start + np.arange(max(1, round(window.seconds * rate))) / rate
            first = 0 if window.person is None else video.scene.tracks[window.person].start
            times = times.clip(first)  # a window that begins earlier holds the first pose
            found = prominent(video.scene, times, persons, joints, window.person)
            if seconds and found[0].any((1, 2)).mean() < 0.5:  # too little of it is seen
                if window.label == windows.BACKGROUND:
                    continue
                found[:] = 0

            clip = annotation(video.name + window.suffix, found, video.scene.shape)
            clip["group"] = video.groups[0] + window.part * is_one_group
            clip["source"] = video.digest + window.part  # how the hold-out knows it, at any name, rate and pose model
            annotations.append(clip | {"label": window.label} if window.label else clip)
            splits.setdefault(video.split, []).append(clip["frame_dir"])
            if window.label and video.split == "train" and found.any():
                taught.setdefault(window.label, []).append(found)

    check_classes(videos, set(taught), "each is unreadable, held out too or shows nobody; add others, or see --pose")
    names = sorted({clip["label"] for clip in annotations if "label" in clip})
    for clip in annotations if names else []:
        clip["label"] = names.index(clip["label"])

    data = {"annotations": annotations, "names": names, "from_videos": measure(taught, names, rate, bool(seconds))}
    return data | {"split": splits} if len(splits) > 1 else data  # otherwise train_skeleton.py holds some clips out


def measure(taught: dict[str, list[np.ndarray]], names: list[str], rate: float, are_windows: bool) -> Record:
    """What label_video.py needs to know of the training clips, to tell an action from a pause and from any other."""
    background = [name for name in names if re.fullmatch(NO_ACTION, name)]
    for name in set(background) - {windows.BACKGROUND}:
        log(f"the class {name} is taken for the background, which is never reported; another name changes that")

    actions = {name: clips for name, clips in taught.items() if name not in background}
    return {
        "fps": rate,
        "background": background,
        "are_windows": are_windows,
        "movement": measures.least_movements(actions),
        "rest": None if are_windows else measures.find_rest(actions),  # windows begin anywhere
        "classes": novelty.learn(actions),
    }
