"""Anybody's tracks, in place of a pose model: the csv files of DeepLabCut, SLEAP and train_pose.py --predict."""

import re
from pathlib import Path

import common
from common import Record, UserError

# isort: split
import numpy as np

from prediction import inputs, videos
from readers import tables
from video import intervals
from video.tracks import Scene, Track

LEAST_LIKELIHOOD = 0.1  # DeepLabCut places every joint, also a hidden one
COCO_PARTS = ["nose"] + [
    side + part for part in "eye ear shoulder elbow wrist hip knee ankle".split() for side in ("left", "right")
]
AFTER_THE_NAME = r"(DLC|DeepCut)[_A-Z].*|\.analysis$"  # what these tools add to a video's name
BEFORE_THE_NAME = r"^.*\.\d{3}_(?=.*\.analysis$)"

Individuals = dict[str, dict[int, np.ndarray]]  # by name, and then by frame: (V, 3)


class Tables:
    """`source` is a folder with a table for each video, or one table. `parts` are the joints that are wanted."""

    def __init__(self, source: str, parts: list[str] | None = None) -> None:
        self.name = source
        self.is_one = Path(source).is_file()
        self.paths = [source] if self.is_one else list(filter(is_tracks, common.list_files(Path(source), (".csv",))))
        if not self.paths:
            fix = "have DeepLabCut save them as csv, or SLEAP export an Analysis CSV"
            raise UserError(f"--pose {source} holds neither tables of tracks nor MediaPipe's .tflite files; {fix}")

        self.parts = parts or read(self.paths[0], None)[0]
        self.joints = len(self.parts)
        self.skeleton: Record = {}
        if sorted(map(tables.plain, self.parts)) == sorted(COCO_PARTS):
            self.parts = sorted(self.parts, key=lambda part: COCO_PARTS.index(tables.plain(part)))
            self.skeleton = {"layout": "coco"}

        self.by_video = by_video(self.paths)
        self.used: dict[str, str] = {}  # by table, its video

    def table_of(self, video: str) -> str:
        found = self.paths
        if not self.is_one:
            found = [path for name in intervals.most_alike(video, list(self.by_video)) for path in self.by_video[name]]
            found = [path for path in found if path.endswith("_filtered.csv")] or found
        if len(found) != 1:
            cause = f"both {found[0]} and {found[1]}" if found else "no table"
            raise UserError(f"{video}: --pose {self.name} has {cause} for it; give one, named {Path(video).stem}.csv")
        if self.used.setdefault(found[0], video) != video:
            fix = "give each video its own table, in folders named as the videos' are"
            raise UserError(f"{found[0]} would serve both {self.used[found[0]]} and {video}; {fix}")
        return found[0]

    def scene(self, video: str) -> Scene:
        path = self.table_of(video)
        _, individuals = read(path, self.parts)
        times = []
        for time, image in videos.read_video(video):
            times.append(time)
            shape = image.shape[:2]
        times.append(2 * times[-1] - times[-2] if len(times) > 1 else 1 / 30)

        frames = sorted({frame for rows in individuals.values() for frame in rows})
        step = int(np.diff(frames).min()) if len(frames) > 1 else 1  # more than 1 after --video_stride
        spare = len(times) - 2 - max(frames, default=0)
        slack = step + 1 + len(times) / 100
        if spare < -slack or (spare > slack and b"scorer" in head(path)):  # SLEAP skips empty frames
            raise UserError(
                f"{path} ends at frame {max(frames, default=0)}, and {video} has {len(times) - 1}; give its own table"
            )

        tracks: list[Track] = []
        for rows in individuals.values():
            track = Track(len(tracks))
            for frame in sorted(rows):
                if frame < len(times) - 1 and rows[frame].any():
                    track.add(times[frame], rows[frame])
                    if not np.any(rows.get(frame + step, 0)) or frame + step >= len(times) - 1:
                        track.lose(times[min(frame + step, len(times) - 1)])
            tracks += [track] if track.rows else []
        return Scene(tracks, times[-1], shape)


def by_video(paths: list[str]) -> dict[str, list[str]]:
    """Each table under what is known of its video's path."""
    known: dict[Path, str] = {}
    for folder in {Path(path).parent for path in paths}:
        # --predict numbers the tables of videos that share a name, and its predictions.json tells their order.
        index = folder.resolve().parent / "predictions.json"
        rows = common.read_json(index) if folder.resolve().name == "predictions" and index.exists() else []
        read = list(dict.fromkeys(row["input"].rpartition("#")[0] if "frame" in row else row["input"] for row in rows))
        known |= {folder / f"{stem}.csv": video for stem, video in zip(inputs.unique_stems(read), read, strict=True)}

    found: dict[str, list[str]] = {}
    for path in map(Path, paths):
        stem = re.sub(f"{BEFORE_THE_NAME}|{AFTER_THE_NAME}", "", path.stem)
        found.setdefault(known.get(path, f"{path.parent / stem}.csv"), []).append(str(path))
    return found


def head(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(4096).replace(b"\0", b"").lower()  # also of UTF-16


def is_tracks(path: str) -> bool:
    return b"scorer" in head(path) or b"frame_idx" in head(path)


def read(path: str, wanted: list[str] | None) -> tuple[list[str], Individuals]:
    """The joints' names, and everybody's joints in that order. Those that are unseen are zero."""
    table = tables.Table(path)
    is_sleap = bool(table.find("frame_idx"))
    columns, first = (sleap_columns(table), 0) if is_sleap else deeplabcut_columns(table)
    parts = wanted or list(dict.fromkeys(part for _, part, _ in columns))
    frames = table.numbers(table.column("frame_idx") if is_sleap else 0, first)
    if not (parts and np.isfinite(frames).all()):
        raise UserError(f"{path} names no joints, or has a row without a frame number; export the tracks again")

    individuals: Individuals = {}
    for individual in dict.fromkeys(individual for individual, _, _ in columns):
        joints = np.ones((len(frames), len(parts), 3), np.float32)
        for joint, part in enumerate(parts):
            if not {(individual, part, "x"), (individual, part, "y")} <= columns.keys():
                raise UserError(f"{path} lacks the joint {part}; all tables need {', '.join(parts)}")
            for axis, name in enumerate(("x", "y", "likelihood")):
                if (individual, part, name) in columns:
                    joints[:, joint, axis] = table.numbers(columns[individual, part, name], first)

        joints[..., 2] = np.nan_to_num(joints[..., 2], nan=1)  # a point that was placed by hand
        joints[~np.isfinite(joints).all(2) | (joints[..., 2] < LEAST_LIKELIHOOD)] = 0
        names = table.texts(table.column("track")) if table.find("track") else [individual] * len(frames)
        for name, frame, row in zip(names, frames, joints, strict=True):
            if individuals.setdefault(name, {}).setdefault(int(frame), row) is not row:
                raise UserError(f"{path} has frame {frame:.0f} twice for one individual; run the tracker first")
    return parts, individuals


def sleap_columns(table: tables.Table) -> dict[tuple[str, str, str], int]:
    """By (individual, joint, axis). SLEAP has a row for each individual in a frame."""
    columns = {}
    for index, name in enumerate(table.header):
        part, _, axis = name.rpartition(".")
        if part and part != "instance":
            columns["", part, axis.replace("score", "likelihood")] = index
    return columns


def deeplabcut_columns(table: tables.Table) -> tuple[dict[tuple[str, str, str], int], int]:
    """The same, and the first row of numbers. "single" holds the landmarks of the arena, not an animal."""
    levels = {row[0].lower(): row for row in [table.header, *table.rows[:3]]}
    if not {"bodyparts", "coords"} <= levels.keys():
        raise UserError(f"{table.path} is neither DeepLabCut's table of tracks nor SLEAP's; give one of those")

    individuals = levels.get("individuals", [""] * len(table.header))
    keys = list(zip(individuals, levels["bodyparts"], levels["coords"], strict=True))
    columns = {key: index for index, key in enumerate(keys) if index and key[0] != "single"}
    return columns, list(levels).index("coords")


def spanning_edges(clips: list[Record]) -> list[list[int]]:
    """A table names no bones. So join the joints of these clips by the tree of the shortest distances."""
    some = clips[:: len(clips) // 200 + 1]
    points = np.concatenate([clip["keypoint"][0, :: clip["total_frames"] // 8 + 1] for clip in some])  # (poses, V, 2)
    points = np.ma.masked_equal(points, 0)
    distances = (((points[:, :, None] - points[:, None]) ** 2).sum(3) ** 0.5).mean(0).filled(1e9)

    inside = [int(distances.sum(0).argmin())]
    edges = []
    while outside := [joint for joint in range(len(distances)) if joint not in inside]:
        _, parent, child = min((distances[a, b], a, b) for a in inside for b in outside)
        edges.append([parent, child])
        inside.append(child)
    return edges or [[0, 0]]
