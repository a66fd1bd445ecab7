"""Link the people that train_pose.py --predict found in videos into tracks, and write a pickle for train_skeleton.py.

python tools/link_poses.py work_dirs/pose/predictions.json clips.pkl
python tools/link_poses.py work_dirs/pose/predictions.json clips.pkl --label_by_folder    # for training
"""

import argparse
import collections
import pickle
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common
from train_pose import read_json

MAX_GAP = 30  # frames for which a person may go unseen and still be the same


def link(frames: list[common.Record], joints: int, persons: int) -> np.ndarray:
    """(M, T, V, 3): the best `persons` tracks. Nearest pairs link first, within one body's size of each other."""
    tracks: list[dict[int, common.Record]] = []
    for time, frame in enumerate(frames):
        pairs, found = [], dict(enumerate(frame["detections"]))
        for t, track in enumerate(tracks):
            if time - max(track) > MAX_GAP:
                continue
            last = track[max(track)]
            for d, detection in found.items():
                moves = np.subtract(detection["keypoints"], last["keypoints"]).reshape(-1, 3)[:, :2]
                pairs.append((np.hypot(*moves.T).mean() / max(*last["bbox"][2:], 1), t, d))
        for distance, t, d in sorted(pairs):
            if distance < 1 and d in found and time not in tracks[t]:
                tracks[t][time] = found.pop(d)
        tracks += [{time: detection} for detection in found.values()]
    tracks.sort(key=lambda track: -sum(detection["score"] for detection in track.values()))
    clip = np.zeros((max(1, len(tracks[:persons])), len(frames), joints, 3), np.float32)
    for person, track in zip(clip, tracks, strict=False):
        for time, detection in track.items():
            person[time] = np.reshape(detection["keypoints"], (-1, 3))
    return clip


@common.command()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("predictions", help="predictions.json, of one or many videos or folders of frames")
    parser.add_argument("out", type=Path, help="the pickle to write")
    parser.add_argument("--num_person", type=common.COUNT, default=2, help="tracks to keep in a clip (default: 2)")
    parser.add_argument("--label_by_folder", action="store_true", help="a clip's class is the folder that it lies in")
    args = parser.parse_args(argv)
    clips, entries = collections.defaultdict(list), read_json(args.predictions)
    try:
        for entry in entries:
            video, _, number = entry["input"].rpartition("#")
            clips[video if number.isdigit() else str(Path(entry["input"]).parent)].append(entry)
        joints = next(len(found["keypoints"]) // 3 for entry in entries for found in entry["detections"])
    except (KeyError, TypeError, AttributeError, StopIteration):
        fix = "give train_pose.py's predictions.json, or lower its --vis_thresh"
        raise common.UserError(f"{args.predictions} holds no detections; {fix}") from None
    names, annotations = sorted({Path(name).parent.name for name in clips}), []
    for name, frames in clips.items():
        clip = link(frames, joints, args.num_person)
        annotation = dict(frame_dir=name, total_frames=len(frames), img_shape=(frames[0]["height"], frames[0]["width"]))
        annotation |= dict(keypoint=clip[..., :2], keypoint_score=clip[..., 2])
        if args.label_by_folder:
            annotation["label"] = names.index(Path(name).parent.name)
        annotations.append(annotation)
    data: common.Record = {"annotations": annotations}
    edges = entries[0]["edges"]
    if args.label_by_folder:
        data["names"] = names
    if not (joints == 17 and [0, 1] in edges and [13, 15] in edges):  # COCO's have a layout in train_skeleton.py
        data["edges"] = edges
    common.write_file(args.out, pickle.dumps(data))
    print(f"wrote {len(annotations)} clips to {args.out}")


if __name__ == "__main__":
    main()
