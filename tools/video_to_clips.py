"""Turn videos of actions into a pickle of skeleton clips for train_skeleton.py. See docs/video.md.

python tools/video_to_clips.py my_videos clips.pkl     # my_videos/CLASS/*.mp4, or train/ and val/ of those
python tools/video_to_clips.py my_dogs clips.pkl --pose work_dirs/dogs/best.pth
"""

import argparse
import math
import pickle
import statistics
import sys
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common  # first: it sets what torch and OpenCV read as they load
from common import Record, UserError, log

# isort: split
import numpy as np

if TYPE_CHECKING or not __package__:
    import segments
    import tracking
else:
    from . import segments, tracking

VIDEO_TYPES = tuple(".mp4 .m4v .mov .avi .mkv .webm .wmv .flv .mpg .mpeg .mts .m2ts .ts .3gp .ogv .gif".split())
USUAL_RATE = 15  # frames a second: enough for a person's actions, at half the cost of 30


class Video(NamedTuple):
    path: str
    name: str | None  # of its class
    split: str | None


# ---------------------------------------------------------------- the folder


def list_videos(folder: Path) -> list[Video]:
    files = list(common.list_files(folder))
    paths = [path for path in files if path.lower().endswith(VIDEO_TYPES)]
    if not paths:
        raise UserError(f"{folder} holds no videos; put them in a folder for each class, as in {folder}/wave/1.mp4")
    if others := sorted(set(files) - set(paths)):
        log(f"{len(others)} files are not videos by their names and are ignored, such as {others[0]}")

    places = {path: Path(path).relative_to(folder).parent.parts for path in paths}  # the folders that each lies in
    if not any(places.values()):
        log(f"warning: {folder} has no class folders, so the clips get no labels and serve only for --predict")
        return [Video(path, None, None) for path in paths]

    # A class may be called "training" too; a split is told by the class folders in it.
    splits = sorted({place[0] for place in places.values() if len(place) > 1 and common.split_of(place[0])})
    if splits:
        log(f"the folders {', '.join(splits)} are taken for splits, and those in them for classes")
    return [classified(path, place, splits) for path, place in places.items()]


def classified(path: str, place: tuple[str, ...], splits: list[str]) -> Video:
    if place and not splits:
        return Video(path, place[0], None)
    if len(place) > 1 and place[0] in splits:
        return Video(path, place[1], common.split_of(place[0]))
    wanted = f"a class folder in {' or '.join(splits)}" if splits else "the folder of its class"
    raise UserError(f"{path} has no class; move it into {wanted}, or away")


def check_classes(videos: list[Video]) -> None:
    taught = {video.name for video in videos if video.split in ("train", None)}
    for video in videos:
        if video.name not in taught:
            fix = "add some to the training folder, or spell the class alike in all splits"
            raise UserError(f"{video.path}: the class {video.name} has no videos to train on; {fix}")


def choose_rate(videos: list[Video]) -> float:
    """The typical video's frame rate, divided by a whole number so that it is about USUAL_RATE at most."""
    typical = statistics.median_low(common.frame_rate(video.path) for video in videos)
    rate = typical / math.ceil(typical / USUAL_RATE - 0.1) if typical > USUAL_RATE else typical
    log(f"the clips get {rate:.4g} frames a second, from videos of typically {typical:.4g}; --fps overrides that")
    return rate


# ---------------------------------------------------------------- the clips


def track_all(videos: list[Video], model: tracking.PoseModel, rate: float, cache: Path) -> tuple[Record, list[str]]:
    """The scene of each video that shows somebody, by its path; and what is wrong with the unreadable ones."""
    scenes = {}
    errors = []
    for number, video in enumerate(videos, 1):
        try:
            scene = tracking.track_video(video.path, model, rate, cache)
            if scene.damage:
                raise scene.damage
        except UserError as error:
            errors.append(str(error))
            common.warn(f"warning: {error}")
            continue

        if scene.tracks:
            scenes[video.path] = scene
            log(f"{number}/{len(videos)} {video.path}: {scene.seconds:.1f} s, {len(scene.tracks)} found")
        else:
            log(f"warning: nobody was found in {video.path}, so it is left out")
    return scenes, errors


def choose_persons(scenes: list[tracking.Scene]) -> int:
    """Two if the actions seem to be of pairs. A passer-by in some videos must not become a part of the action."""
    pairs = sum(sum(track.seconds_seen > scene.seconds / 2 for track in scene.tracks) > 1 for scene in scenes)
    persons = 2 if pairs > len(scenes) / 2 else 1
    kept = "two most prominent people" if persons == 2 else "most prominent person"
    log(f"{pairs} of {len(scenes)} videos show several people, so a clip keeps its {kept}; --num_person overrides that")
    return persons


def make_clip(name: str, scene: tracking.Scene, rate: float, persons: int) -> Record:
    """An annotation in PYSKL's form, of those who are largest and seen for longest."""
    tracks = sorted(scene.tracks, key=lambda track: -track.seconds_seen * segments.body_size(track.joints))
    times = np.arange(max(1, round(scene.seconds * rate))) / rate
    joints = np.stack([track.at(times) for track in tracks[:persons]])  # (M, T, V, 3)
    return {
        "frame_dir": name,
        "total_frames": len(times),
        "img_shape": scene.shape,
        "keypoint": joints[..., :2],
        "keypoint_score": joints[..., 2],
    }


def labelled(videos: list[Video], clips: list[Record]) -> Record:
    """The pickle's class names and splits. Each clip gets its label."""
    names = sorted({video.name for video in videos if video.name})
    labels = {name: label for label, name in enumerate(names)}
    splits: dict[str, list[str]] = {}
    for video, clip in zip(videos, clips, strict=True):
        if video.name:
            clip["label"] = labels[video.name]
        if video.split:
            splits.setdefault(video.split, []).append(clip["frame_dir"])

    data: Record = {"annotations": clips, "names": names}
    if len(splits) > 1:  # otherwise train_skeleton.py holds some clips out
        data["split"] = splits
    return data


def measure(videos: list[Video], clips: list[Record]) -> Record:
    """What label_video.py needs to know of the training clips, to tell an action from a pause."""
    by_class: dict[str, list[np.ndarray]] = {}
    for video, clip in zip(videos, clips, strict=True):
        if video.name and video.split in ("train", None):
            joints = np.concatenate([clip["keypoint"], clip["keypoint_score"][..., None]], -1)
            by_class.setdefault(video.name, []).append(joints)
    return {"movement": segments.least_movements(by_class), "rest": segments.find_rest(by_class)}


@common.command()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="CLASS/*.mp4, or train/ and val/ of those; one action a video")
    parser.add_argument("out", type=Path, help="the pickle to write; each video's poses are kept in OUT.poses/")
    tracking.add_pose_flag(parser)
    parser.add_argument("--fps", type=common.number(float, 0.1, 1000), help="of the clips (default: 15 at most)")
    parser.add_argument("--num_person", type=common.COUNT, help="people in a clip (default: 2 if most have, else 1)")
    args = parser.parse_args(argv)
    if args.out.is_dir() or args.out.name.lower().endswith(VIDEO_TYPES):
        raise UserError(f"{args.out} is no name for the pickle; give one such as clips.pkl")

    videos = list_videos(args.folder)
    check_classes(videos)
    model = tracking.load_pose_model(args.pose)
    rate = args.fps or choose_rate(videos)

    scenes, errors = track_all(videos, model, rate, Path(f"{args.out}.poses"))
    if not scenes:
        nobody = f"{model.name} finds nobody in {args.folder}; docs/video.md says where it fails, and what to use then"
        raise UserError(errors[0] if errors else nobody)
    videos = [video for video in videos if video.path in scenes]
    persons = args.num_person or choose_persons(list(scenes.values()))
    names = [Path(video.path).relative_to(args.folder).as_posix() for video in videos]
    clips = [make_clip(name, scene, rate, persons) for name, scene in zip(names, scenes.values(), strict=True)]

    data = labelled(videos, clips)
    data["from_videos"] = {"fps": rate, "pose": model.name} | measure(videos, clips)
    if model.edges is not None:
        data["edges"] = model.edges
    common.write_file(args.out, pickle.dumps(data))
    log(f"wrote {len(clips)} clips of {len(data['names'])} classes to {args.out}")
    if errors:
        raise UserError(f"{errors[0]} ({len(errors)} videos could not be read; the others are in {args.out})")


if __name__ == "__main__":
    main()
