"""The data of train_events.py: the voxel grid, a simulator, and the sets to train on and to score.

Events are (N, 4) rows of x, y, t and polarity. A positive polarity means brighter, and 0 or -1 darker.
"""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import common
from common import Args, Record, UserError, log, plural

# isort: split
import cv2
import numpy as np
import torch

import train_flow
from prediction.flows import longest_vector
from readers import pairs as flow_pairs
from readers.events import read_hdf5
from train_flow import Pair

# ---------------------------------------------------------------- events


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
    steps = min(MAX_RENDERINGS, 1 + int(longest_vector(flow)))  # about one for each pixel moved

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


def event_file(pair: Pair) -> str:
    """train/0000007-img_0.png -> events_train/0000007-event.hdf5"""
    frame = Path(pair[0])
    return f"{frame.parent.parent}/events_{frame.parent.name}/{frame.stem.removesuffix('-img_0')}-event.hdf5"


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

    split: Any = None  # what the hold-out records for the checkpoint

    def __init__(self, pairs: Any, to_grid: Any, args: Args, training: bool = False, files: Sequence[str] = ()) -> None:
        self.pairs = pairs
        self.to_grid = to_grid  # of events and a size
        self.args = args
        self.training = training
        self.files = common.Packed(files)
        self.checksum = common.data_checksum([getattr(pairs, "checksum", None)], files)

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Record:
        sample = self.pairs[index]
        sample["frame"], sample["frame2"] = sample.pop("frames")
        size = sample["valid"].shape
        if len(self.files):
            sample |= self.recorded(index, size)
        else:
            sample["flow"] = fill_gaps(sample["flow"], sample["valid"])

        if self.training:
            if np.less(size, self.args.crop_size).any():
                name = self.pairs.pairs[index][1][0]
                raise UserError(f"{name} is {size[1]}x{size[0]}, smaller than the crop; lower --crop_size")
            sample = crop_and_flip(sample, self.args.crop_size)
        if not len(self.files):
            sample |= self.simulated(sample)  # after the crop, which spares the rest of the frame
        if self.training:
            sample["frame"], sample["frame2"] = recolour(sample["frame"], sample["frame2"])
        return sample

    def recorded(self, index: int, size: Sequence[int]) -> Record:
        found = {"grid": self.to_grid(read_hdf5(self.files[index], size), size)}
        if self.training and self.args.isbi:
            _, pair = self.pairs.pairs[index]
            path = "flow_10".join(pair[2].rsplit("flow_01", 1))
            found["backward_flow"], found["backward_valid"] = train_flow.read_flow(path)
            if found["backward_valid"].shape != size:
                raise UserError(f"{path} and its frames differ in size; mend or remove the pair")
        return found

    def simulated(self, sample: Record) -> Record:
        """Frame 2 becomes the picture at which the events end, whose flow back to frame 1 is known exactly."""
        frame, flow, valid = sample["frame"], sample["flow"], sample["valid"]
        threshold = math.exp(np.random.uniform(*np.log(self.args.threshold)))
        grid = self.to_grid(simulate(frame, flow, threshold), valid.shape)
        return {"grid": grid, "frame2": move(frame, flow), "backward_flow": -flow, "backward_valid": valid}


def list_chairs2(root: Path, part: str) -> list[Pair]:
    """DCEIFlow's "train", its "trainval" that it holds out of train/, or "val". The split goes by a pair's number."""
    split = common.read_json(Path(__file__).with_name("chairs2_split.json"))
    held_out, skipped = ({f"{number:07d}-img_0" for number in split[key]} for key in ("held_out", "skipped"))

    folder = root / ("val" if part == "val" else "train")
    pairs = [pair for pair in flow_pairs.list_named(folder) if Path(pair[0]).stem not in skipped]
    if part != "val":
        pairs = [pair for pair in pairs if (Path(pair[0]).stem in held_out) == (part == "trainval")]
    return pairs


def open_pairs(name: str, pairs: list[Pair], to_grid: Any, args: Args, training: bool = False) -> EventPairs:
    """With the event files, where FlyingChairs2 has a folder of them. None of them may then be missing."""
    root = Path(pairs[0][0]).parent.parent
    has_files = name.startswith("chairs2") and any((root / f"events_{part}").is_dir() for part in ("train", "val"))
    files = list(map(event_file, pairs)) if has_files else []
    if absent := [path for path in files if not os.path.exists(path)]:
        raise UserError(f"{name} lacks {plural(len(absent), 'event file')}, such as {absent[0]}; finish the download")
    if files and "threshold" in args.typed:
        raise UserError(f"--threshold is for simulated events, and {root} has event files; leave it out")

    found = f"{plural(len(pairs), 'pair')} of {name} to {'train on' if training else 'score'}, such as {pairs[0][0]}"
    log(f"data: {found}; " + (f"events such as {files[0]}" if files else f"no event files, so {SIMULATED}"))
    return EventPairs(train_flow.Pairs({name: pairs}), to_grid, args, training, files)


def list_pairs(root: Path, args: Args, checkpoint: Record | None) -> tuple[Record, Record, Any]:
    """The pairs to train on and those to score, each by the name of their set, and the record of that split."""
    sets = train_flow.find_sets(str(root))
    if "chairs2" not in sets:
        if len(sets) > 1:
            raise UserError(f"{root} holds several sets; give --data the folder of one: {', '.join(sets)}")
        (kind,) = sets
        train = {} if args.test else train_flow.list_sources(sets, kind, "train")
        is_foreign_test = args.test and not (checkpoint or {}).get("ours")
        scored = train_flow.list_sources(sets, kind, "test" if is_foreign_test else "val")
        return flow_pairs.hold_out(
            args, checkpoint, sets, train, scored, lambda sources: EventPairs(train_flow.Pairs(sources), None, args)
        )
    if args.group_by:
        raise UserError("--group_by: FlyingChairs2 has its published split; leave it out")

    _, folder = sets["chairs2"]

    def part(name: str) -> Record:
        pairs = flow_pairs.complete(list_chairs2, folder, name)
        if not pairs:
            raise UserError(f"{folder} has no pairs for '{name}'; add them, or finish the download")
        return {f"chairs2{name}": pairs}

    if args.test:
        return {}, part("train" if args.recipe == "chairs2train" else "val"), None
    return part("train"), part("trainval" if list_chairs2(folder, "trainval") else "val"), None
