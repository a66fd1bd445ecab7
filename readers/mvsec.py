"""MVSEC's sequences, cut into samples as DCEIFlow scores them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import Args, Record, UserError, log
from readers.events import checked, open_hdf5

# isort: split
import cv2
import numpy as np

FRAMES = {  # DCEIFlow's ranges, which are not EV-FlowNet's or E-RAFT's
    "indoor_flying1": (314, 2199),
    "indoor_flying2": (314, 2199),
    "indoor_flying3": (314, 2199),
    "outdoor_day1": (245, 3000),
    "outdoor_day2": (4375, 7002),
}
SIDE = 256  # of the central square that is scored
ROWS_ABOVE_BONNET = 190


def starts_of(name: str, span: int, overlapping: bool) -> range:
    """The first frame of each sample. DCEIFlow leaves the last whole one out, unless they overlap."""
    first, end = FRAMES[name]
    if overlapping:
        return range(first, end - span)
    return range(first, end - 2 * span, span)


def flow_between(maps: Any, stamps: np.ndarray, start: float, end: float) -> np.ndarray:
    """(H, W, 2) from `start` to `end`. maps[i] is (2, H, W), the flow from stamps[i] to the next, and 0 if unknown."""
    pieces = []
    for i in range(np.searchsorted(stamps, start, "right") - 1, np.searchsorted(stamps, end)):
        share = (min(end, stamps[i + 1]) - max(start, stamps[i])) / (stamps[i + 1] - stamps[i])
        pieces.append((np.dstack(maps[i]).astype(np.float32), float(share)))

    # Carry each pixel through the maps in turn. One that meets a gap, or leaves the frame, is unknown too.
    origin = np.dstack([*np.indices(maps.shape[2:], np.float32)[::-1]])  # x, y
    position = origin.copy()
    known = np.ones(origin.shape, bool)
    for flow, share in pieces:
        step = cv2.remap(flow, position, None, cv2.INTER_NEAREST)
        known &= step != 0
        position += share * step
    return np.where(known, position - origin, 0)


class MVSEC:
    """One sequence, to score. Its files are opened for each sample, as HDF5's handles do not survive a fork."""

    def __init__(self, name: str, path: Path, to_grid: Callable[..., np.ndarray], args: Args) -> None:
        self.path = path
        self.truth_path = path.with_name(f"{name}_gt.hdf5")
        self.to_grid = to_grid  # of events and a size
        self.span = args.skip_num
        self.starts = starts_of(name, self.span, args.skip_mode in ("c", "continue"))
        self.rows = ROWS_ABOVE_BONNET if name.startswith("outdoor") else SIDE

        with open_hdf5(path) as file:
            self.stamps = file["davis/left/image_raw_ts"][:]
            self.first_event = file["davis/left/image_raw_event_inds"][:].clip(min=0)
        with open_hdf5(self.truth_path) as file:
            self.truth_stamps = file["davis/left/flow_dist_ts"][:]

        last = self.starts[-1] + self.span
        if last >= len(self.stamps):
            raise UserError(f"{path} has {len(self.stamps)} frames, and frame {last} is scored; download it again")
        if self.stamps[self.starts[0]] < self.truth_stamps[0] or self.stamps[last] > self.truth_stamps[-1]:
            raise UserError(f"{self.truth_path} does not cover the frames that are scored; download it again")
        log(f"data: {len(self)} samples of {name} to score, at dt {self.span}")

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Record:
        first = self.starts[index]
        last = first + self.span
        with open_hdf5(self.path) as file:
            grey = file["davis/left/image_raw"][first]
            events = file["davis/left/events"][self.first_event[first] : self.first_event[last]]
        with open_hdf5(self.truth_path) as file:
            flow = flow_between(file["davis/left/flow_dist"], self.truth_stamps, self.stamps[first], self.stamps[last])

        valid = flow.any(2) & (np.abs(flow) < 1000).all(2)
        flow[~valid] = 0
        grid = self.to_grid(checked(events, grey.shape, self.path), grey.shape)
        sample = {"frame": np.dstack([grey] * 3), "grid": grid, "flow": flow, "valid": valid}

        top, left = (max(0, side - SIDE) // 2 for side in grey.shape)
        sample = {name: array[top : top + SIDE, left : left + SIDE] for name, array in sample.items()}
        sample["valid"][self.rows :] = False
        return sample


def find_sequences(root: Path) -> dict[str, Path]:
    """The data file of each sequence that is there: in `root`, or in a folder of it."""
    paths = {path.name: path for pattern in ("*/*_data.hdf5", "*_data.hdf5") for path in root.glob(pattern)}
    found = {name: paths[f"{name}_data.hdf5"] for name in FRAMES if f"{name}_data.hdf5" in paths}
    if found and len(found) < len(FRAMES):
        log(f"warning: {root} lacks {', '.join(name for name in FRAMES if name not in found)}")
    return found
