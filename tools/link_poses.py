"""Link the people that train_pose.py --predict found in videos into tracks, and write a pickle for train_skeleton.py.

python tools/link_poses.py work_dirs/pose/predictions.json clips.pkl
python tools/link_poses.py work_dirs/pose/predictions.json clips.pkl --label_by_folder    # for training
"""

import argparse
import collections
import pickle
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING or __package__ != "plainvision.tools":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    import common
else:  # installed from the wheel
    from .. import common

MAX_GAP = 30  # frames for which a person may go unseen and still be the same

Track = list[tuple[int, common.Record]]  # (frame number, detection), in order


def points_of(detections: list[common.Record]) -> np.ndarray:
    """(detections, V, 2)"""
    return np.reshape([detection["keypoints"] for detection in detections], (len(detections), -1, 3))[..., :2]


def expected_points(track: Track, time: int) -> np.ndarray:
    """(V, 2): the last pose, moved on at the track's recent speed. So two who pass each other do not swap."""
    (earlier, first), (latest, last) = track[-5:][0], track[-1]
    then, now = points_of([first, last])
    speed = np.median(now - then, 0) / max(latest - earlier, 1)  # the median ignores a limb that swings
    return now + speed * min(time - latest, 5)


def close_pairs(
    tracks: list[Track], detections: list[common.Record], joints: int, time: int | None = None
) -> list[tuple[int, int]]:
    """(track, detection) where the joints lie within the body's size of their expected place, nearest first."""
    points = np.reshape([detection["keypoints"] for detection in detections], (-1, joints, 3))[..., :2]
    pairs = []
    for t, track in enumerate(tracks):
        latest, last = track[-1]
        moves = points - expected_points(track, time or latest)
        distances = np.hypot(moves[..., 0], moves[..., 1]).mean(1) / max(*last["bbox"][2:], 1)

        # A track that has lost its person, or was a false detection, must not take over one that is being followed.
        handicap = 0.1 if time and latest < time - 1 else 0
        pairs += [(distances[d] + handicap, t, d) for d in np.flatnonzero(distances < 1).tolist()]
    return [(t, d) for _, t, d in sorted(pairs)]


def find_tracks(frames: list[common.Record], joints: int, max_gap: int = MAX_GAP) -> list[Track]:
    tracks: list[Track] = []
    live: list[Track] = []  # only these are searched, so the time grows linearly with the frames
    for time, frame in enumerate(frames):
        live = [track for track in live if time - track[-1][0] <= max_gap]

        unlinked = dict(enumerate(frame["detections"]))
        for t, d in close_pairs(live, frame["detections"], joints, time):
            if d in unlinked and live[t][-1][0] < time:
                live[t].append((time, unlinked.pop(d)))

        new = [[(time, detection)] for detection in unlinked.values()]
        live += new
        tracks += new
    return tracks


def link(frames: list[common.Record], joints: int, persons: int) -> np.ndarray:
    """(M, T, V, 3): the `persons` tracks with the highest total score, and zeros where one is not seen."""
    tracks = find_tracks(frames, joints)
    tracks.sort(key=lambda track: -sum(detection["score"] for _, detection in track))
    tracks = tracks[:persons]

    clip = np.zeros((max(1, len(tracks)), len(frames), joints, 3), np.float32)
    for person, track in enumerate(tracks):
        for time, detection in track:
            clip[person, time] = np.reshape(detection["keypoints"], (joints, 3))
    return clip


def link_clips(entries: list[common.Record], persons: int) -> list[common.Record]:
    """An annotation in PYSKL's form for each video, and for each folder of frames."""
    clips = collections.defaultdict(list)
    for entry in entries:
        video, _, number = entry["input"].rpartition("#")
        name = video if number.isdigit() else str(Path(entry["input"]).parent)
        clips[name].append(entry)

    sizes = {len(detection["keypoints"]) for entry in entries for detection in entry["detections"]}
    if not sizes:
        return []

    annotations = []
    for name, frames in clips.items():
        clip = link(frames, max(sizes) // 3, persons)
        annotations.append(
            {
                "frame_dir": name,
                "total_frames": len(frames),
                "img_shape": (frames[0]["height"], frames[0]["width"]),
                "keypoint": clip[..., :2],
                "keypoint_score": clip[..., 2],
            }
        )
    return annotations


def labelled_by_folder(annotations: list[common.Record]) -> common.Record:
    folders = [Path(annotation["frame_dir"]).parent.name for annotation in annotations]
    labels = {name: label for label, name in enumerate(sorted(set(folders)))}
    labelled = [annotation | {"label": labels[name]} for annotation, name in zip(annotations, folders, strict=True)]
    return {"annotations": labelled, "names": list(labels)}


def is_coco(joints: int, edges: list[list[int]]) -> bool:
    """train_skeleton.py has a layout for COCO's joints, and needs the edges of any other skeleton."""
    return joints == 17 and [0, 1] in edges and [13, 15] in edges


@common.command()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("predictions", help="predictions.json, of one or many videos or folders of frames")
    parser.add_argument("out", type=Path, help="the pickle to write")
    parser.add_argument("--num_person", type=common.COUNT, default=2, help="tracks to keep in a clip (default: 2)")
    parser.add_argument("--label_by_folder", action="store_true", help="a clip's class is the folder that it lies in")
    args = parser.parse_args(argv)

    entries = common.read_json(args.predictions)
    try:
        annotations = link_clips(entries, args.num_person)
        if not annotations:
            raise common.UserError(f"{args.predictions} holds no detections; lower train_pose.py's --vis_thresh")
        edges = list(entries[0]["edges"])
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        fix = "give the predictions.json of train_pose.py --predict"
        raise common.UserError(f"{args.predictions} holds no poses of one skeleton ({error!r:.80}); {fix}") from None

    if empty := [annotation["frame_dir"] for annotation in annotations if not annotation["keypoint"].any()]:
        print(f"warning: nobody was found in {len(empty)} of {len(annotations)} clips, such as {empty[0]}")

    data = labelled_by_folder(annotations) if args.label_by_folder else {"annotations": annotations}
    if not is_coco(annotations[0]["keypoint"].shape[2], edges):
        data["edges"] = edges
    common.write_file(args.out, pickle.dumps(data))
    print(f"wrote {len(annotations)} clips to {args.out}")


if __name__ == "__main__":
    main()
