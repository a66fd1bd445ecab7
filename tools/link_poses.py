"""Link the people that train_pose.py --predict has found into tracks, and write them as clips for train_skeleton.py.

python tools/link_poses.py work_dirs/pose/predictions.json clips.pkl
python tools/link_poses.py work_dirs/pose/predictions.json clips.pkl --label_by_folder    # for training
"""

import argparse
import collections
import os
import pickle
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common
from common import Record, UserError, log, plural

# isort: split
import numpy as np

from video import clips, estimators, tracks

RATE = 30  # frames a second, where the predictions have no times


def link(name: str, rows: list[Record], persons: int, joints: int) -> Record:
    """A clip of all frames, with the most prominent people."""
    times = np.array([row.get("time", number / RATE) for number, row in enumerate(rows)])
    shape = rows[0]["height"], rows[0]["width"]
    tracker = tracks.Tracker()
    for time, row in zip(times, rows, strict=True):
        tracker.add(time, row["detections"], shape[1])

    seconds = times[-1] + 1 / RATE
    scene = tracks.Scene(tracker.finish(seconds), seconds, shape)
    return clips.annotation(name, clips.prominent(scene, times, persons, joints), shape)


@common.command()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("predictions", help="predictions.json, of videos or of folders of frames")
    add("out", type=Path, help="the pickle to write")
    add("--num_person", "--num-person", type=common.COUNT, default=2, help="people in a clip (default: 2)")
    add("--label_by_folder", "--label-by-folder", action="store_true", help="a clip's class is its folder's name")
    args = parser.parse_args(argv)
    if os.path.lexists(args.out):
        raise UserError(f"{args.out} exists; give another name for the pickle")

    by_clip = collections.defaultdict(list)
    try:
        rows = common.read_json(args.predictions)
        for row in rows:
            video, _, frame = row["input"].rpartition("#")
            by_clip[video if frame.isdigit() else os.path.dirname(row["input"])].append(row)
        (joints,) = {len(found["keypoints"]) // 3 for row in rows for found in row["detections"]}
        annotations = [link(name, own, args.num_person, joints) for name, own in by_clip.items()]
        data: Record = {"annotations": annotations} | estimators.skeleton_of(joints, rows[0]["edges"])
    except (KeyError, TypeError, AttributeError, ValueError):
        fix = "give the predictions.json of train_pose.py --predict, and lower its --vis_thresh if it found nobody"
        raise UserError(f"{args.predictions} holds no poses of one skeleton; {fix}") from None

    if args.label_by_folder:
        data["names"] = sorted({Path(name).parent.name for name in by_clip})
        for clip in annotations:
            clip["label"] = data["names"].index(Path(clip["frame_dir"]).parent.name)
    common.write_file(args.out, pickle.dumps(data))
    log(f"wrote {plural(len(annotations), 'clip')} to {args.out}")


if __name__ == "__main__":
    main()
