"""The data of train_events.py: the voxel grid, a simulator, and readers of FlyingChairs2, MVSEC and plain recordings.

Events are (N, 4) rows of x, y, t and polarity. A positive polarity means brighter, and 0 or -1 darker.
"""

import contextlib
import gzip
import json
import math
import warnings
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import common  # first: it sets what torch and OpenCV read as they load
from common import Args, Record, UserError, log

# isort: split
import cv2
import numpy as np
import torch

import train_flow

# ---------------------------------------------------------------- events


def checked(events: Any, size: Sequence[int], source: Any) -> np.ndarray:
    """Events in float64, which keeps Unix times apart, if they fit a sensor of `size`."""
    events = np.asarray(events)
    if events.size == 0:
        return np.zeros((0, 4))
    if events.shape[1:] != (4,) or events.dtype.kind not in "fiu":
        raise UserError(f"{source}: events are (N, 4) numbers, x, y, t and p, not {events.dtype} {events.shape}")

    events = events.astype(np.float64, copy=False)
    x, y, t, p = events.T
    height, width = size
    fits = (x >= 0) & (x < width) & (y >= 0) & (y < height) & np.isfinite(t) & ((p == 0) | (np.abs(p) == 1))
    if not fits.all():
        found = "x {:g}, y {:g}, t {:g}, p {:g}".format(*events[fits.argmin()])
        fix = "check the order of the columns, and that frames have the sensor's size"
        raise UserError(f"{source}: an event has {found}, but the frame is {width}x{height} and p is 1, 0 or -1; {fix}")
    return events


def voxel_grid(events: np.ndarray, size: Sequence[int], bins: int, signed: bool) -> np.ndarray:
    """(H, W, 2 bins) float32: brighter events over time, then darker ones. If `signed`, their difference."""
    height, width = size
    x, y, t, p = events.T

    # The first event is at bin 0 and the last at the last bin. With one stamp in all, they are at bin 0.
    elapsed = t - t.min(initial=math.inf)
    position = elapsed / (elapsed.max(initial=0) or 1) * (bins - 1)
    before = position.astype(int)
    after = np.minimum(before + 1, bins - 1)
    share = position - before

    start = ((y.astype(int) * width + x.astype(int)) * 2 + (p <= 0)) * bins
    cells = height * width * 2 * bins
    counts = np.bincount(start + before, 1 - share, cells) + np.bincount(start + after, share, cells)

    grid = counts.astype(np.float32).reshape(height, width, 2 * bins)
    return grid[..., :bins] - grid[..., bins:] if signed else grid


# ---------------------------------------------------------------- simulation

SIMULATED = "events are simulated from the truth, and scores do not compare with published ones"
MAX_RENDERINGS = 32
DARK = 0.02  # added before the logarithm, or noise near black would fire without end


def fill_gaps(flow: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Give each unknown pixel its nearest known vector, so that sparse truth moves whole surfaces."""
    if valid.all() or not valid.any():
        return flow
    gaps = (~valid).astype(np.uint8)
    _, nearest = cv2.distanceTransformWithLabels(gaps, cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL)
    return flow[valid][nearest - 1]  # the known pixels are numbered from 1, row by row


def move(image: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """The image sampled at x - flow(x). That is wrong at the edges of moving things, but needs no scene."""
    height, width = flow.shape[:2]
    x = np.arange(width, dtype=np.float32) - flow[..., 0]
    y = np.arange(height, dtype=np.float32)[:, None] - flow[..., 1]
    return cv2.remap(image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def simulate(frame: np.ndarray, flow: np.ndarray, threshold: float) -> np.ndarray:
    """The events, in no order, of an RGB frame that moves by `flow` from time 0 to 1.

    As in ESIM, a pixel fires whenever its log brightness is `threshold` away from where it last fired.
    """
    grey = cv2.cvtColor(frame.astype(np.float32), cv2.COLOR_RGB2GRAY) / 255 + DARK
    steps = min(MAX_RENDERINGS, 1 + int(train_flow.longest_vector(flow)))  # about one for each pixel moved

    # Brightness is counted in thresholds from the start, so pixels fire at whole numbers.
    before = np.zeros(grey.size, np.float32)
    fired_at = np.zeros(grey.size, np.float32)
    found = []
    for step in range(steps):
        after = np.log(move(grey, flow * ((step + 1) / steps)) / grey).ravel() / threshold
        crossed = np.trunc(after - fired_at)

        active = np.flatnonzero(crossed)
        counts = np.abs(crossed[active]).astype(int)
        pixel = np.repeat(active, counts)
        nth = 1 + np.arange(len(pixel)) - np.repeat(counts.cumsum() - counts, counts)  # among its pixel's events
        polarity = np.sign(crossed[pixel])

        level = fired_at[pixel] + polarity * nth
        time = (step + (level - before[pixel]) / (after - before)[pixel]) / steps
        y, x = np.divmod(pixel, grey.shape[1])
        found.append(np.stack([x, y, time, polarity]))

        fired_at += crossed
        before = after
    return np.hstack(found).T


# ---------------------------------------------------------------- pairs with truth: FlyingChairs2, or any flow set


@contextlib.contextmanager
def open_hdf5(path: Path) -> Iterator[Any]:
    h5py = common.require("h5py", f"reading {path}")
    with common.open_file(path):  # names a missing file as any other
        try:
            with h5py.File(path) as file:
                yield file
        except (OSError, KeyError) as error:
            raise UserError(f"{path}: damaged, or of another layout ({error!s:.150}); see docs/events.md") from None


def event_file(pair: train_flow.Pair) -> Path:
    """train/0000007-img_0.png -> events_train/0000007-event.hdf5"""
    frame = Path(pair[0])
    return frame.parent.parent / f"events_{frame.parent.name}" / f"{frame.stem.removesuffix('-img_0')}-event.hdf5"


def read_event_file(path: Path, size: Sequence[int]) -> np.ndarray:
    with open_hdf5(path) as file:
        columns = [file[name][()] for name in "xytp"]
    if len({np.shape(column) for column in columns}) > 1:
        raise UserError(f"{path}: x, y, t and p differ in length; write it again")
    return checked(np.column_stack(columns), size, path)


def crop_and_flip(sample: Record, crop: Sequence[int]) -> Record:
    """DCEIFlow's augmentation never resizes, which would change how many events a pixel has."""
    top, left = np.random.randint(np.subtract(sample["valid"].shape, crop) + 1)
    sample = {name: array[top : top + crop[0], left : left + crop[1]] for name, array in sample.items()}

    for axis, chance, signs in ((1, 0.5, [-1, 1]), (0, 0.1, [1, -1])):
        if np.random.rand() < chance:
            sample = {name: np.flip(array, axis) for name, array in sample.items()}
            sample |= {name: sample[name] * np.array(signs, np.float32) for name in sample if name.endswith("flow")}
    return {name: np.ascontiguousarray(array) for name, array in sample.items()}


def recolour(frame: np.ndarray, frame2: np.ndarray) -> list[np.ndarray]:
    """Both frames alike, or one time in five each on its own."""
    parts = [frame, frame2] if np.random.rand() < 0.2 else [np.vstack([frame, frame2])]
    return np.split(np.vstack([train_flow.recolour(part, sparse=True) for part in parts]), 2)


class EventPairs(torch.utils.data.Dataset):
    """A data set of train_flow.py with events: from `files`, one a pair, or else simulated.

    A sample has frame (H, W, 3) uint8 RGB, grid (H, W, C), flow (H, W, 2) and valid (H, W).
    In `training` it is augmented and has frame2, and for --isbi backward_flow and backward_valid.
    """

    def __init__(self, pairs: Any, files: Sequence[Path], layout: Record, args: Args, training: bool) -> None:
        self.pairs = pairs
        self.files = common.Packed([str(path) for path in files])
        self.layout = layout  # the grid's `bins` and `signed`
        self.args = args
        self.training = training
        self.checksum = common.data_checksum([getattr(pairs, "checksum", None)], files)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Record:
        sample = self.pairs[index]
        sample["frame"], sample["frame2"] = sample.pop("frames")
        if len(self.files):
            sample |= self.recorded(index, sample["valid"].shape)
        else:
            sample["flow"] = fill_gaps(sample["flow"], sample["valid"])

        if self.training:
            self.check_size(index, *sample["valid"].shape)
            sample = crop_and_flip(sample, self.args.crop_size)
        if not len(self.files):
            sample |= self.simulated(sample)  # after the crop, which spares the rest of the frame
        if self.training:
            sample["frame"], sample["frame2"] = recolour(sample["frame"], sample["frame2"])
        return sample

    def pair(self, index: int) -> train_flow.Pair:
        return self.pairs.pairs[index][1]

    def check_size(self, index: int, height: int, width: int) -> None:
        if height < self.args.crop_size[0] or width < self.args.crop_size[1]:
            raise UserError(f"{self.pair(index)[0]} is {width}x{height}, smaller than the crop; lower --crop_size")

    def recorded(self, index: int, size: Sequence[int]) -> Record:
        found = {"grid": voxel_grid(read_event_file(Path(self.files[index]), size), size, **self.layout)}
        if self.training and self.args.isbi:
            path = "flow_10".join(self.pair(index)[2].rsplit("flow_01", 1))
            found["backward_flow"], found["backward_valid"] = train_flow.read_flow(path)
            if found["backward_valid"].shape != size:
                raise UserError(f"{path} and its frames differ in size; mend or remove the pair")
        return found

    def simulated(self, sample: Record) -> Record:
        """Frame 2 becomes the picture at which the events end, whose flow back to frame 1 is known exactly."""
        frame, flow, valid = sample["frame"], sample["flow"], sample["valid"]
        threshold = math.exp(np.random.uniform(*np.log(self.args.threshold)))
        grid = voxel_grid(simulate(frame, flow, threshold), valid.shape, **self.layout)
        return {"grid": grid, "frame2": move(frame, flow), "backward_flow": -flow, "backward_valid": valid}


def list_chairs2(root: Path, part: str) -> list[train_flow.Pair]:
    """DCEIFlow's "train", its "trainval" that it holds out of train/, or "val". The split goes by a pair's number."""
    split = common.read_json(Path(__file__).with_name("chairs2_split.json"))
    held_out, skipped = ({f"{number:07d}-img_0" for number in split[key]} for key in ("held_out", "skipped"))

    folder = root / ("val" if part == "val" else "train")
    pairs = [pair for pair in train_flow.list_named(folder) if Path(pair[0]).stem not in skipped]
    if part != "val":
        pairs = [pair for pair in pairs if (Path(pair[0]).stem in held_out) == (part == "trainval")]
    return pairs


def open_pairs(name: str, pairs: list[train_flow.Pair], layout: Record, args: Args, training: bool) -> EventPairs:
    """With the event files, where FlyingChairs2 has a folder of them. None of them may then be missing."""
    files = [event_file(pair) for pair in pairs]
    root = files[0].parent.parent
    if not name.startswith("chairs2") or not any((root / f"events_{part}").is_dir() for part in ("train", "val")):
        files = []
    elif absent := [path for path in files if not path.exists()]:
        raise UserError(f"{name} lacks {len(absent)} event files, such as {absent[0]}; add them, or remove their pairs")
    elif "threshold" in args.typed:
        raise UserError(f"--threshold is for simulated events, and {files[0].parent} has files; leave it out")

    events = f"events from {files[0].parent}" if files else f"no event files, so {SIMULATED}"
    log(f"data: {len(pairs)} pairs of {name} to {'train on' if training else 'score'}, such as {pairs[0][0]}; {events}")
    return EventPairs(train_flow.Pairs({name: pairs}), files, layout, args, training)


def list_pairs(root: Path, args: Args) -> tuple[Record, Record]:
    """The pairs to train on and those to score, each by the name of their set."""
    sets = train_flow.find_sets(str(root))
    if "chairs2" not in sets:
        if len(sets) > 1:
            raise UserError(f"{root} holds several sets; give --data one of them, such as {min(sets.values())}")
        (kind,) = sets
        training = {} if args.test else train_flow.list_sources(sets, kind, "train")
        return training, train_flow.list_sources(sets, kind, "test" if args.test else "val")

    def part(name: str) -> Record:
        pairs = list_chairs2(sets["chairs2"], name)
        if not pairs:
            raise UserError(f"{sets['chairs2']} has no pairs for '{name}'; add them, or finish the download")
        return {f"chairs2{name}": train_flow.with_truth(f"chairs2{name}", pairs)}

    if args.test:
        return {}, part("train" if args.recipe == "chairs2train" else "val")
    return part("train"), part("trainval" if list_chairs2(sets["chairs2"], "trainval") else "val")


# ---------------------------------------------------------------- MVSEC

MVSEC_FRAMES = {  # DCEIFlow's ranges, which are not EV-FlowNet's or E-RAFT's
    "indoor_flying1": (314, 2199),
    "indoor_flying2": (314, 2199),
    "indoor_flying3": (314, 2199),
    "outdoor_day1": (245, 3000),
    "outdoor_day2": (4375, 7002),
}
MVSEC_SIDE = 256  # of the central square that is scored
ROWS_ABOVE_BONNET = 190


def mvsec_starts(name: str, span: int, overlapping: bool) -> range:
    """The first frame of each sample. DCEIFlow leaves the last whole one out, unless they overlap."""
    first, end = MVSEC_FRAMES[name]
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
    origin = train_flow.pixel_grid(torch.empty(maps.shape[2:])).numpy()
    position = origin.copy()
    known = np.ones(origin.shape, bool)
    for flow, share in pieces:
        step = cv2.remap(flow, position, None, cv2.INTER_NEAREST)
        known &= step != 0
        position += share * step
    return np.where(known, position - origin, 0)


class MVSEC(torch.utils.data.Dataset):
    """One sequence, to score. Its files are opened for each sample, as HDF5's handles do not survive a fork."""

    def __init__(self, name: str, path: Path, layout: Record, args: Args) -> None:
        self.path = path
        self.truth_path = path.with_name(f"{name}_gt.hdf5")
        self.layout = layout
        self.span = args.skip_num
        self.starts = mvsec_starts(name, self.span, args.skip_mode in ("c", "continue"))
        self.rows = ROWS_ABOVE_BONNET if name.startswith("outdoor") else MVSEC_SIDE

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
        grid = voxel_grid(checked(events, grey.shape, self.path), grey.shape, **self.layout)
        sample = {"frame": np.dstack([grey] * 3), "grid": grid, "flow": flow, "valid": valid}

        top, left = (max(0, side - MVSEC_SIDE) // 2 for side in grey.shape)
        sample = {name: array[top : top + MVSEC_SIDE, left : left + MVSEC_SIDE] for name, array in sample.items()}
        sample["valid"][self.rows :] = False
        return sample


def find_mvsec(root: Path) -> dict[str, Path]:
    """The data file of each sequence that is there: in `root`, or in a folder of it."""
    paths = {path.name: path for pattern in ("*/*_data.hdf5", "*_data.hdf5") for path in root.glob(pattern)}
    found = {name: paths[f"{name}_data.hdf5"] for name in MVSEC_FRAMES if f"{name}_data.hdf5" in paths}
    if found and len(found) < len(MVSEC_FRAMES):
        log(f"warning: {root} lacks {', '.join(name for name in MVSEC_FRAMES if name not in found)}")
    return found


# ---------------------------------------------------------------- a plain recording


def read_events(path: Path, size: Sequence[int]) -> np.ndarray:
    """Lines of `t x y p`, plain or in gzip -> events in time order."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with opener(path, "rt", encoding=encoding) as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about an empty file
            rows = np.loadtxt(file, ndmin=2)
    except (OSError, ValueError, EOFError, zlib.error) as error:
        problem = str(error).partition(";")[0]
        raise UserError(f"{path}: {problem:.150}; give `t x y p` a line, with spaces, and # before a header") from None

    # Sensors deliver a few events late, but a column that is not the time falls every other line.
    falls = np.count_nonzero(np.diff(rows[:, 0]) < 0)
    if rows.shape[1] != 4 or falls > 1 + len(rows) / 10:
        raise UserError(f"{path}: its lines are not four numbers in the order of the first; give `t x y p` a line")
    order = np.argsort(rows[:, 0], kind="stable")
    return checked(rows[order[:, None], [1, 2, 0, 3]], size, path)


def read_frame_list(path: Path) -> tuple[list[float], list[Path]]:
    """Lines of `t file`, whose files are named from the list's folder."""
    stamps: list[float] = []
    frames = []
    for line in common.read_lines(path):
        if line.startswith("#"):
            continue
        try:
            stamp, name = line.split(maxsplit=1)
            stamps.append(float(stamp))
        except ValueError:
            raise UserError(f"{path}: `{line:.60}` is not `t file`; mend it, or put # before it") from None
        frames.append(path.parent / name.replace("\\", "/"))

    if len(stamps) < 2 or not (np.diff(stamps) > 0).all():
        raise UserError(f"{path}: needs two frames or more, at rising times; add or sort them")
    return stamps, frames


def read_recording(folder: Path, span: int) -> Iterator[tuple[Path, float, float, np.ndarray]]:
    """For every `span`th frame: its file, its time, that of the frame `span` later, and the events between the two."""
    files = {name.lower(): folder / name for name in train_flow.names_in(folder)}
    path = files.get("events.txt") or files.get("events.txt.gz")
    if not path or "images.txt" not in files:
        raise UserError(f"{folder} is no recording; give --predict a folder with events.txt and images.txt")

    stamps, frames = read_frame_list(files["images.txt"])
    if span >= len(frames):
        raise UserError(f"--skip_num {span}: {folder} has only {len(frames)} frames; give less")
    events = read_events(path, common.read_image(frames[0]).shape[:2])
    first_event = np.searchsorted(events[:, 2], stamps)
    if first_event[0] == first_event[-1]:
        times = f"events from {events[0, 2]:g} to {events[-1, 2]:g}, and frames from {stamps[0]:g} to {stamps[-1]:g}"
        raise UserError(f"{folder} has {times}; give both files one clock and one unit")

    for i in range(0, len(frames) - span, span):
        yield frames[i], stamps[i], stamps[i + span], events[first_event[i] : first_event[i + span]]
