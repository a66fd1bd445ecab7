"""Turn videos of actions into a pickle of skeleton clips for train_skeleton.py. See docs/video.md.

python tools/video_to_clips.py my_videos clips.pkl     # my_videos/CLASS/*.mp4, or train/ and val/ of those
python tools/video_to_clips.py intervals.csv clips.pkl # long videos, with the columns video, start, end and label
python tools/video_to_clips.py my_dogs clips.pkl --pose work_dirs/dogs/best.pth
"""

import argparse
import contextlib
import math
import os
import pickle
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common
from common import Args, UserError, log, plural
from prediction.videos import frame_rate
from readers import files, kin, tables
from video import clips, estimators, examples, hands, intervals, poses, windows
from video.examples import Video
from video.keypoint_tables import Tables, spanning_edges
from video.tracks import Scene

USUAL_RATE = 15  # frames a second: enough for a person's actions, at half the cost of 30


def choose_rate(videos: list[Video]) -> float:
    """The typical video's frame rate, divided by a whole number so that it is about USUAL_RATE at most."""
    rates = []
    for video in videos[:: len(videos) // 50 + 1]:
        with contextlib.suppress(UserError):  # it is named when its turn comes
            rates.append(frame_rate(video.path))

    typical = statistics.median_low(rates or [USUAL_RATE])
    rate = typical / math.ceil(typical / USUAL_RATE - 0.1) if typical > USUAL_RATE else typical
    log(f"the clips get {rate:.4g} frames a second, from videos of typically {typical:.4g}; --fps overrides that")
    return rate


def track_all(videos: list[Video], model: estimators.Estimator | Tables, rate: float, cache: Path) -> list[str]:
    """Give each video its scene, and return what is wrong with those that cannot be read."""
    errors = []
    for number, video in enumerate(videos, 1):
        try:
            video.digest = poses.digest(video.path)
            scene = poses.track_video(video.path, model, rate, cache)
            if scene.damage:
                raise scene.damage
        except UserError as error:
            errors.append(str(error))
            common.warn(f"warning: {error}")
            continue

        video.scene = scene
        log(f"{number}/{len(videos)} {video.path}: {scene.seconds:.1f} s, {len(scene.tracks)} found")
        if not scene.tracks:
            log(f"warning: nobody was found in {video.path}: it is not trained on, and a miss if it is held out")
    return errors


def choose_persons(args: Args, rows: list[intervals.Interval], scenes: list[Scene]) -> int:
    """Two if the actions seem to be of pairs. A passer-by in some videos must not become a part of the action."""
    if args.joints == "hands":
        return 2
    if any(row.person is not None for row in rows):
        return 1

    pairs = sum(sum(track.seconds_seen > scene.seconds / 2 for track in scene.tracks) > 1 for scene in scenes)
    persons = 2 if pairs > len(scenes) / 2 else 1
    kept = "two most prominent people" if persons == 2 else "most prominent person"
    log(f"{pairs} of {len(scenes)} videos show several people, so a clip keeps its {kept}; --num_person overrides that")
    return persons


def is_pickle_of_ours(path: Path) -> bool:
    with contextlib.suppress(UserError, OSError):
        content = common.read_pickle(path)
        return isinstance(content, dict) and "from_videos" in content
    return False


def parse_args(argv: list[str] | None) -> Args:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("videos", type=Path, help="a folder of CLASS/*.mp4 with one action a video, or a table of intervals")
    add("out", type=Path, help="the pickle to write; each video's poses are kept in OUT.poses/")
    estimators.add_flags(parser)
    add("--joints", choices=["body", "hands"], default="body", help="hands, for gestures and signs (default: body)")
    add("--fps", type=common.number(float, 0.1, 1000), help="of the clips (default: 15 at most)")
    add("--window", type=common.number(float, 0.1, 600), help="a clip's seconds, for a table (default: 1 to 3)")
    add("--num_person", "--num-person", type=common.COUNT, help="people in a clip (default: 2 if most have, else 1)")
    add("--group_by", "--group-by", metavar="REGEX", help="paths with the same match are held out together")
    args = parser.parse_args(argv)

    if args.videos.is_file() and args.videos.name.lower().endswith(files.VIDEO_TYPES):
        raise UserError(f"{args.videos} is one video; give a folder of videos, or a table of their intervals")
    if args.window and args.videos.is_dir():
        raise UserError(f"--window is for a table of intervals; each video in {args.videos} is one clip")
    if args.out.name.lower().endswith(files.VIDEO_TYPES + tables.TABLE_TYPES):
        raise UserError(f"{args.out} is no name for the pickle to write; give one such as clips.pkl")
    if os.path.lexists(args.out) and not is_pickle_of_ours(args.out):
        raise UserError(f"{args.out} exists, and this tool has not written it; give another name for the pickle")
    return args


@common.command()
def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    videos = examples.in_table(args.videos) if args.videos.is_file() else examples.in_folder(args.videos)
    taught = {label for video in videos if video.split == "train" for label in video.labels}
    examples.check_classes(videos, taught, "add some to the training split, or spell the class alike in all splits")
    for video, match in zip(videos, kin.matches(args.group_by, [video.name for video in videos]), strict=False):
        video.groups.append(match)
    rows = [row for video in videos for row in video.intervals or []]
    seconds = (args.window or windows.choose_length(rows)) if rows else None

    cache = Path(f"{args.out}.poses")
    with common.locked(cache / ".lock"):
        model = estimators.load(args, args.joints == "hands")
        if args.joints == "hands" and model.skeleton != hands.Hands.skeleton:
            raise UserError(f"--joints hands is MediaPipe's, and --pose {args.pose} has its own joints; leave one out")
        rate = args.fps or choose_rate(videos)
        errors = track_all(videos, model, rate, cache)

        scenes = [video.scene for video in videos if video.scene.tracks]
        if not scenes:
            nobody = f"{model.name} finds nobody in {args.videos}; docs/video.md says what to use then"
            raise UserError(errors[0] if errors else nobody)
        persons = args.num_person or choose_persons(args, rows, scenes)
        data = clips.collect(videos, rate, persons, model.joints, seconds)
        data["from_videos"]["pose"] = model.name
        if isinstance(model, Tables):
            data["from_videos"]["parts"] = model.parts
        content = pickle.dumps(data | (model.skeleton or {"edges": spanning_edges(data["annotations"])}))

        files.write_keeping(args.out, content)

    counts = f"{plural(len(data['annotations']), 'clip')} of {plural(len(data['names']), 'class')}"
    log(f"wrote {counts} to {args.out}")
    if errors:
        raise UserError(f"{errors[0]} ({plural(len(errors), 'video')} could not be read; the others are in {args.out})")


if __name__ == "__main__":
    main()
