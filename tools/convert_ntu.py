"""Turn raw NTU RGB+D .skeleton files into a pickle for train_skeleton.py, with the benchmark's splits.

python tools/convert_ntu.py nturgb+d_skeletons ntu60_3danno.pkl --skip missing_skeletons.txt
"""

import argparse
import pickle
import re
import sys
from pathlib import Path

import numpy as np
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common
from readers import files

NAME = r"S(\d{3})C(\d{3})P(\d{3})R\d{3}A(\d{3})"  # setup, camera, subject, repeat, action
# fmt: off
TRAINING_SUBJECTS = {
    1, 2, 4, 5, 8, 9, 13, 14, 15, 16, 17, 18, 19, 25, 27, 28, 31, 34, 35, 38, 45, 46, 47, 49, 50, 52, 53, 54, 55, 56,
    57, 58, 59, 70, 74, 78, 80, 81, 82, 83, 84, 85, 86, 89, 91, 92, 93, 94, 95, 97, 98, 100, 103,
}
# fmt: on
Track = tuple[int, np.ndarray]  # a body's first frame, and its joints (T, 25, 3)


def read_tracks(path: Path) -> list[Track]:
    """Frames with nobody in them are not counted."""
    lines = iter(common.read_lines(path))
    starts: dict[str, int] = {}
    joints: dict[str, list] = {}
    frame = 0
    try:
        for _ in range(int(next(lines))):
            bodies = int(next(lines))
            for _ in range(bodies):
                body = next(lines).split()[0]
                count = int(next(lines))
                starts.setdefault(body, frame)
                joints.setdefault(body, []).append([next(lines).split()[:3] for _ in range(count)])
            if bodies:
                frame += 1
        return [(starts[body], np.array(rows, np.float32).reshape(len(rows), 25, 3)) for body, rows in joints.items()]
    except (StopIteration, ValueError):
        raise common.UserError(f"{path}: cut short, or not an NTU skeleton file; copy it again, or --skip it") from None


def upright(joints: np.ndarray) -> np.ndarray:
    """The frames in which a body is much taller than wide. The sensor also takes furniture for people."""
    extent = np.ptp(joints, axis=1)
    return joints[extent[:, 0] <= 0.8 * extent[:, 1]]


def motion(joints: np.ndarray) -> float:
    return float(joints.reshape(-1, 3).var(0).sum())


def people_among(tracks: list[Track]) -> list[Track]:
    """The tracks that are neither short nor squat, the liveliest first. The thresholds are PYSKL's."""
    tracks = [track for track in tracks if len(track[1]) > 11] or tracks
    tracks = [track for track in tracks if 1 - len(upright(track[1])) / len(track[1]) < 0.69754] or tracks
    return sorted(tracks, key=lambda track: -min(motion(part) for part in (track[1], upright(track[1])) if len(part)))


def pack_tracks(tracks: list[Track]) -> np.ndarray:
    """(1 or 2, T, 25, 3): each person's track goes into the first of two slots that is free at its time."""
    tracks = people_among(tracks)
    if len(tracks) == 1:
        return tracks[0][1][None]

    slots = np.zeros((2, max(start + len(joints) for start, joints in tracks), 25, 3), np.float32)
    spans: list[list[int]] = [[], []]
    for start, joints in tracks:
        end = start + len(joints)
        for slot, span in enumerate(spans):
            if not span or end <= min(span) or start >= max(span):
                slots[slot, start:end] = joints
                span += [start, end] if slot == 0 else [0, end]  # as in PYSKL, the second slot only fills forwards
                break

    used = np.flatnonzero(slots.any((0, 2, 3)))
    slots = slots[:, used[0] : used[-1] + 1]
    if slots[1, 0, 1].any() and not slots[0, 0, 1].any():  # the first slot should have a spine in the first frame
        return slots[::-1]
    return slots


def splits_of(setup: int, camera: int, subject: int) -> list[str]:
    """The clip's split in each of the benchmark's three protocols."""
    trains = dict(xsub=subject in TRAINING_SUBJECTS, xview=camera != 1, xset=setup % 2 == 0)
    return [f"{protocol}_train" if trains[protocol] else f"{protocol}_val" for protocol in trains]


def find_files(folder: Path) -> list[Path]:
    found: dict[str, Path] = {}
    for path in folder.rglob("[!.]*"):
        if path.suffix.lower() != ".skeleton":
            continue
        if not re.fullmatch(NAME, path.stem):
            raise common.UserError(f"{path}: the label is read from a name such as S001C001P001R001A001; rename it")
        if found.setdefault(path.stem, path) != path:
            raise common.UserError(f"{path} and {found[path.stem]} are the same clip; remove one")
    return [found[name] for name in sorted(found)]


@common.command()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds the .skeleton files, at any depth")
    parser.add_argument("out", type=Path, help="the pickle to write")
    parser.add_argument("--skip", help="a text file with names to leave out, such as NTU's list of faulty samples")
    args = parser.parse_args(argv)
    skipped = {found[0] for found in re.finditer(NAME, common.read_text(args.skip))} if args.skip else set()

    annotations = []
    splits: dict[str, list[str]] = {}
    for path in tqdm(find_files(args.folder), disable=None):
        if path.stem in skipped or not (tracks := read_tracks(path)):
            print(f"left out {path.name}: {'listed in --skip' if path.stem in skipped else 'nobody in it'}")
            continue
        setup, camera, subject, action = map(int, re.findall(NAME, path.stem)[0])
        joints = pack_tracks(tracks).astype(np.float16)
        annotations.append(dict(frame_dir=path.stem, label=action - 1, keypoint=joints, total_frames=joints.shape[1]))
        for name in splits_of(setup, camera, subject):
            splits.setdefault(name, []).append(path.stem)

    if not annotations:
        raise common.UserError(f"{args.folder}: no .skeleton file with a person; name the folder that holds them")
    files.write_keeping(args.out, pickle.dumps({"split": splits, "annotations": annotations}))
    print(f"wrote {common.plural(len(annotations), 'clip')} to {args.out}")


if __name__ == "__main__":
    main()
