"""Optical flow with RAFT and RAFT-small, on RAFT's data sets, stages and checkpoints.

python train_flow.py                                        # demo on generated pairs
python train_flow.py -n small                               # a usable model from generated pairs, on a CPU
torchrun --nproc_per_node 2 train_flow.py --stage chairs --data datasets
python train_flow.py --test --checkpoint raft-things.pth --data datasets/Sintel
python train_flow.py --checkpoint raft-things.pth --predict video.mp4
"""

import itertools
import math
import os
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import common
    from common import Args, Record, UserError, log
else:  # installed from the wheel
    from . import common
    from .common import Args, Record, UserError, log

# ---------------------------------------------------------------- recipes

BASE = dict(clip=1.0, weight_decay=1e-4, schedule="onecycle_linear", test_batch_size=1)
QUICK = dict(BASE, model="raft_small", network=dict(levels=2, thin=2, relative=True), iters=4, eval_iters=4, amp="auto")
QUICK |= dict(loss=["l1", "matching"], loss_weights=[1, 2], batch_size=4, lr=1.5e-3, crop_size=[128, 128])
# RAFT's stages. "mix" gives each source's repeats; "zoom" the range of log2 scale.
STAGE = dict(BASE, total_iter=100_000, eval_steps=5000, spare_steps=100, seed=1234, batch_size=6, lr=1.25e-4)
LATER = dict(STAGE, freeze_bn=True, weight_decay=1e-5, gamma=0.85, validation=["sintel"])
RECIPES: dict[str, Record] = {
    "demo": dict(QUICK, total_iter=600, eval_steps=150),
    "small": dict(QUICK, total_iter=2000, eval_steps=500),
    "chairs": dict(STAGE, mix={"chairs": 1}, validation=["chairs"], batch_size=10, lr=4e-4),
    "things": dict(LATER, mix={"things": 1}, crop_size=[400, 720], zoom=[-0.4, 0.8], weight_decay=1e-4, gamma=0.8),
    "sintel": dict(
        LATER, mix={"sintel": 100, "kitti": 200, "hd1k": 5, "things_clean": 1}, crop_size=[368, 768], zoom=[-0.2, 0.6]
    ),
    "kitti": dict(
        LATER,
        mix={"kitti": 1},
        validation=["kitti"],
        crop_size=[288, 960],
        zoom=[-0.2, 0.4],
        flip=False,
        total_iter=50_000,
        lr=1e-4,
    ),
    "chairs2": dict(
        BASE,
        mix={"chairs2": 1},
        validation=["chairs2"],
        epochs=200,
        eval_every=5,
        keep_every=5,
        schedule="onecycle",
        batch_size=4,
        lr=4e-4,
        iters=6,
        eval_iters=6,
        zoom=[-0.2, 0.4],
        seed=20,
    ),
}
ZOOM_IN_MIX = {"kitti": [-0.3, 0.5], "hd1k": [-0.5, 0.2]}

# ---------------------------------------------------------------- data

Pair = tuple[str, str, str]  # the files of frame 1, frame 2 and the truth


def read_flow(path: str | Path) -> tuple[np.ndarray, np.ndarray]:
    """A .flo, .pfm or KITTI .png -> flow (H, W, 2) and valid (H, W). Unknown vectors are zero."""
    if str(path).lower().endswith(".png"):
        stored = common.read_image(path, cv2.IMREAD_UNCHANGED)
        if stored.dtype != np.uint16 or stored.shape[2:] != (3,):
            raise UserError(f"{path}: a flow png has three 16-bit channels; this looks like a picture of the flow")
        valid = stored[..., 0] > 0
        flow = (np.dstack([stored[..., 2], stored[..., 1]]) - np.float32(32768)) / 64
        return flow * valid[..., None], valid
    data = Path(path).read_bytes()
    if pfm := re.match(rb"PF\s+(\d+)\s+(\d+)\s+(-?)[\d.]+(?:[eE][-+]?\d+)? *\r?\n", data):
        width, height, start, channels, dtype = int(pfm[1]), int(pfm[2]), pfm.end(), 3, "<f4" if pfm[3] else ">f4"
    elif data[:4] == b"PIEH" and len(data) >= 12:
        (width, height), start, channels, dtype = struct.unpack("<ii", data[4:12]), 12, 2, "<f4"
    else:
        raise UserError(f"{path}: neither a .flo nor a three-channel .pfm; replace it")
    if min(width, height) < 1 or len(data) != start + width * height * channels * 4:
        raise UserError(f"{path}: its header says {width}x{height}, but it has {len(data):,} bytes; copy it again")
    flow = np.frombuffer(data, dtype, offset=start).reshape(height, width, channels)
    flow = np.dstack([flow[::-1, :, 0], flow[::-1, :, 1]]) if pfm else flow
    known = np.abs(flow) < 1000  # false for NaN too, and for Middlebury's marker
    valid = known[..., 0] & known[..., 1]
    return (flow if valid.all() else np.where(valid[..., None], flow, 0)).astype(np.float32), valid


def write_flow(path: Path, flow: np.ndarray) -> None:
    common.write_file(path, b"PIEH" + struct.pack("<ii", *flow.shape[1::-1]) + flow.astype("<f4").tobytes())


def names_in(folder: Path, pattern: str = "(.*)") -> list[str]:
    """The first group of `pattern` in each name that it matches."""
    names = common.list_folder(folder) if folder.is_dir() else []
    return [found[1] for name in names if (found := re.fullmatch(pattern, name))]


def numbers_in(*folders: Path) -> list[int]:
    return sorted({int(n) for folder in folders for n in names_in(folder, r"\D*(\d+)(?:_L)?\.(?:png|flo|pfm)")})


# Each list_ function takes a set's folder and a part: "train", "val", "test", or a pass such as "clean".


def list_named(folder: Path) -> list[Pair]:
    """Chairs, Chairs2 and a user's own: NAME_img1, NAME_img2 and NAME_flow, with any extensions."""
    files = {Path(name).stem: name for name in names_in(folder)}
    pairs = []
    for parts in (("_img1", "_img2", "_flow"), ("-img_0", "-img_1", "-flow_01")):
        for name in sorted({stem.removesuffix(part) for stem in files for part in parts if stem.endswith(part)}):
            first, second, truth = (f"{folder}/{files.get(name + part, name + part + '.*')}" for part in parts)
            pairs.append((first, second, truth))
    return pairs


def list_chairs(root: Path, part: str) -> list[Pair]:
    held_out, testing = part != "train", part == "test"
    pairs = list_named(root / "data" if (root / "data").is_dir() else root)
    places = itertools.product((root, root.parent, Path()), ("FlyingChairs_train_val.txt", "chairs_split.txt"))
    path = next((folder / name for folder, name in places if (folder / name).exists()), None)
    if not path:
        instead = "all pairs are scored, training pairs too" if testing else "every 36th pair is held out"
        if held_out:
            log(f"warning: {root} has no FlyingChairs_train_val.txt, so {instead}; that is not the official split")
        return [pair for i, pair in enumerate(pairs) if testing or (i % 36 == 0) == held_out]
    marks, by_name = common.read_text(path).split(), {Path(pair[0]).name.split("_")[0]: pair for pair in pairs}
    if not marks or set(marks) - {"1", "2"}:
        raise UserError(f"{path}: each line must be 1 (training) or 2 (validation); copy the file again")
    names = [f"{number:05d}" for number, mark in enumerate(marks, 1) if mark == "12"[held_out]]
    return [by_name.get(name) or (f"{root}/data/{name}_img1.ppm",) * 3 for name in names]


def list_things(root: Path, part: str) -> Iterator[Pair]:
    tops = root / f"frames_{part}pass", root / "optical_flow"
    scenes = {path.relative_to(top) for top in tops for path in top.glob("TRAIN/[ABC]/[0-9]*")}
    for scene, (way, step) in itertools.product(sorted(scenes), (("Future", 1), ("Past", -1))):
        frames, truths = tops[0] / scene / "left", tops[1] / scene / f"into_{way.lower()}/left"
        for n in numbers_in(frames, truths)[::step][:-1]:
            truth = f"{truths}/OpticalFlowInto{way}_{n:04d}_L.pfm"
            yield f"{frames}/{n:04d}.png", f"{frames}/{n + step:04d}.png", truth


def list_sintel(root: Path, part: str) -> Iterator[Pair]:
    for scene in sorted({*names_in(root / "training" / part), *names_in(root / "training/flow")}):
        frames, truths = root / "training" / part / scene, root / "training/flow" / scene
        for n in sorted({*numbers_in(frames)[:-1], *numbers_in(truths)}):
            yield f"{frames}/frame_{n:04d}.png", f"{frames}/frame_{n + 1:04d}.png", f"{truths}/frame_{n:04d}.flo"


def list_kitti(root: Path, part: str) -> Iterator[Pair]:
    root = root / "training"
    frames = next(root / name for name in ("image_2", "colored_0", "image_0") if (root / name).is_dir())
    for n in sorted({n for folder in (frames, root / "flow_occ") for n in names_in(folder, r"(\d+)_10\.png")}):
        yield f"{frames}/{n}_10.png", f"{frames}/{n}_11.png", f"{root}/flow_occ/{n}_10.png"


def list_hd1k(root: Path, part: str) -> Iterator[Pair]:
    frames, truths = root / "hd1k_input/image_2", root / "hd1k_flow_gt/flow_occ"
    names = sorted({n for folder in (frames, truths) for n in names_in(folder, r"(\d+_\d+)\.png")})
    for name, later in itertools.pairwise(names):
        if later[:6] == name[:6]:  # a sequence's last frame starts no pair
            yield f"{frames}/{name}.png", f"{frames}/{name[:7]}{int(name[7:]) + 1:04d}.png", f"{truths}/{name}.png"


def list_middlebury(root: Path, part: str) -> Iterator[Pair]:
    for name in names_in(root / "other-gt-flow", r"([^.]*)"):
        frames = root / "other-data" / name
        yield f"{frames}/frame10.png", f"{frames}/frame11.png", f"{root}/other-gt-flow/{name}/flow10.flo"


def list_own(root: Path, part: str) -> list[Pair]:
    folders = [root / "train", root] if part == "train" else [root / "val", root / "train", root]
    return list_named(next(folder for folder in folders if folder.is_dir()))


LAYOUTS: Record = {  # what lists each one, and what it is recognised by, in this order
    "chairs": (list_chairs, ["data/*_img1.ppm", "[0-9][0-9][0-9][0-9][0-9]_img1.ppm"]),
    "chairs2": (list_own, ["train/*-img_0.png", "val/*-img_0.png"]),
    "things": (list_things, ["frames_*pass", "optical_flow"]),
    "sintel": (list_sintel, ["training/clean", "training/final", "training/flow"]),
    "kitti": (list_kitti, ["training/image_2"]),
    "kitti2012": (list_kitti, ["training/colored_0", "training/image_0"]),
    "hd1k": (list_hd1k, ["hd1k_input", "hd1k_flow_gt"]),
    "middlebury": (list_middlebury, ["other-data", "other-gt-flow"]),
    "own": (list_own, ["*_img1.*", "train/*_img1.*", "val/*_img1.*"]),
}


def find_sets(data: str) -> dict[str, Path]:
    """The set in the folder `data`, or the sets in its subfolders, by layout."""

    def layouts(folders: list[Path]) -> dict[str, Path]:
        found: dict[str, Path] = {}
        for folder in folders:
            kind = next((k for k, (_, marks) in LAYOUTS.items() if any(any(folder.glob(m)) for m in marks)), "")
            if kind and found.setdefault(kind, folder) != folder:
                raise UserError(f"{found[kind]} and {folder} have the same layout; give --data one of them")
        return found

    root = Path(data)
    if not root.is_dir():
        raise UserError(f"{data}: no such folder; give --data a flow data set, or a folder of them")
    if not (sets := layouts([root]) or layouts([root / name for name in names_in(root)])):
        raise UserError(f"{data}: no flow data in a known layout; name your own NAME_img1, NAME_img2 and NAME_flow")
    return sets


def list_sources(sets: dict[str, Path], name: str, part: str) -> dict[str, list[Pair]]:
    """The pairs of a set such as "kitti" or "sintel_final"; "sintel" and "things" give both their passes."""
    kind, _, style = name.partition("_")
    passes = ("clean", "final") if kind in ("sintel", "things") else ()
    if kind not in sets or style not in ("", *passes):
        raise UserError(f"--data has no {name}, only {', '.join(sets)}; add it, or change --stage or --validation")
    if passes and not style:
        return list_sources(sets, f"{kind}_clean", part) | list_sources(sets, f"{kind}_final", part)
    pairs = list(LAYOUTS[kind][0](sets[kind], style or part))
    if absent := [frame for pair in pairs for frame in pair[:2] if not os.path.exists(frame)]:
        raise UserError(f"{name} lacks {len(set(absent))} frames, such as {absent[0]}; finish the download")
    whole = [pair for pair in pairs if os.path.exists(pair[2])]
    example = next((pair[2] for pair in pairs if not os.path.exists(pair[2])), sets[kind])
    if not whole:
        raise UserError(f"{name} has no pair with truth for '{part}'; finish the download, and look at {example}")
    if lost := len(pairs) - len(whole):
        log(f"warning: {name} lacks the truth of {lost} pairs, which are left out, such as {example}")
    read_pair(whole[0])  # a fault that all files share shows now, not in mid-run
    return {name: whole}


def read_pair(pair: Pair) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    frames, (flow, valid) = [common.read_image(path) for path in pair[:2]], read_flow(pair[2])
    mask_path = re.sub(r"_flow\.\w+$", "_valid.png", pair[2])
    mask = common.read_image(mask_path)[..., 0] > 0 if mask_path != pair[2] and os.path.exists(mask_path) else valid
    if len(sizes := {array.shape[:2] for array in (*frames, flow, mask)}) > 1:
        raise UserError(f"{pair[0]}: its frames and truth differ in size, {sorted(sizes)}; mend or remove the pair")
    return frames, flow, valid & mask


def jitter_colours(image: np.ndarray, strength: float, hue: float) -> np.ndarray:
    """torchvision's ColorJitter on RGB bytes."""
    grey = np.array([0.299, 0.587, 0.114])
    for change in np.random.permutation(["brightness", "contrast", "saturation", "hue"]):
        factor = np.random.uniform(1 - strength, 1 + strength)
        if change == "hue":
            hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)  # in which a turn is 180
            shifted = (np.arange(180) + round(180 * np.random.uniform(-hue, hue))) % 180
            hsv[..., 0] = cv2.LUT(hsv[..., 0], np.resize(shifted, 256).astype(np.uint8))
            image = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
        elif change == "saturation":
            image = cv2.transform(image, factor * np.eye(3) + (1 - factor) * grey)
        else:
            centre = grey @ cv2.mean(image)[:3] if change == "contrast" else 0
            image = cv2.addWeighted(image, factor, image, 0, (1 - factor) * centre)
    return image


def draw_crop(size: np.ndarray, crop: np.ndarray, zoom: Sequence[float], sparse: bool) -> tuple[np.ndarray, np.ndarray]:
    """RAFT's random scale, and the crop's corner in the scaled frame. Everything is (x, y)."""
    scale = np.full(2, 2 ** np.random.uniform(zoom[0], zoom[1]))
    if not sparse and np.random.rand() < 0.8:
        scale *= 2 ** np.random.uniform(-0.2, 0.2, 2)
    scale = np.maximum(scale, ((crop + (1 if sparse else 8)) / size).max())
    if np.random.rand() >= 0.8 and (size >= crop).all():
        scale = np.ones(2)
    room = np.round(size * scale).astype(int) - crop
    before, after = ((50, 0), (50, 20)) if sparse else ((0, 0), (1, 1))  # sparse truth lies at the bottom and sides
    return scale, np.random.randint(-np.array(before), room + after).clip(0, room)


def augment(
    frames: list[np.ndarray], flow: np.ndarray, valid: np.ndarray, sparse: bool, zoom: Sequence[float], args: Args
) -> Record:
    """RAFT's augmentation. Only the crop is ever resized or recoloured, which is most of the speed."""
    size, crop = np.array(valid.shape[::-1]), np.array(args.crop_size[::-1])
    if np.random.rand() < 0.5:  # occlusions in frame 2
        colour = cv2.mean(frames[1])[:3]
        for _ in range(np.random.randint(1, 3)):
            (x, y), (w, h) = np.random.randint(0, size), np.random.randint(50, 100, 2)
            frames[1][y : y + h, x : x + w] = colour
    scale, corner = draw_crop(size, crop, zoom, sparse)
    to_source = np.column_stack([np.diag(1 / scale), (corner + 0.5) / scale - 0.5])

    def cut(array: np.ndarray) -> np.ndarray:
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(array, to_source, crop.tolist(), flags=flags, borderMode=cv2.BORDER_REPLICATE)

    if sparse:  # vectors move to their nearest pixel; blending would spread the gaps
        xs, ys = (np.round(np.arange(size[a]) * scale[a]).astype(int) - corner[a] for a in (0, 1))
        y, x = np.nonzero(valid & ((ys >= 0) & (ys < crop[1]))[:, None] & (xs >= 0) & (xs < crop[0]))
        truth = np.zeros((*args.crop_size, 3), np.float32)
        truth[ys[y], xs[x]] = np.column_stack([flow[y, x], np.ones(len(y), np.float32)])
    else:
        truth = cut(cv2.merge([flow, valid.astype(np.float32)]))
    images = cv2.cvtColor(np.vstack([cut(frame) for frame in frames]), cv2.COLOR_BGR2RGB)
    parts = np.split(images, 2) if not sparse and np.random.rand() < 0.2 else [images]
    strength, hue = (0.3, 0.3 / 3.14) if sparse else (0.4, 0.5 / 3.14)
    parts = np.split(np.vstack([jitter_colours(part, strength, hue) for part in parts]), 2)
    for axis, chance in enumerate((0.5, 0 if sparse else 0.1)):
        if args.flip and np.random.rand() < chance:
            parts, truth = [cv2.flip(part, 1 - axis) for part in parts], cv2.flip(truth, 1 - axis)
            scale[axis] *= -1
    flow = cv2.transform(truth, np.eye(2, 3) * scale[:, None])
    return {"frames": np.stack(parts), "flow": flow, "valid": truth[..., 2] > 0.999}


class Pairs(torch.utils.data.Dataset):
    """Samples of frames (2, H, W, 3) uint8 RGB, flow (H, W, 2) and valid (H, W). With `args`, augmented ones."""

    def __init__(self, sources: dict[str, list[Pair]], repeats: Record | None = None, args: Args | None = None) -> None:
        self.pairs = common.Packed((name, pair) for name, pairs in sources.items() for pair in pairs)
        counts = [(repeats or {}).get(name, 1) for name, pairs in sources.items() for _ in pairs]
        self.order, self.args, self.mixed = np.repeat(np.arange(len(counts)), counts), args, len(sources) > 1
        self.checksum = sum(os.path.getsize(pair[2]) for pairs in sources.values() for pair in pairs)

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> Record:
        name, pair = self.pairs[self.order[index]]
        frames, flow, valid = read_pair(pair)
        if not (args := self.args):
            return {"frames": np.stack(frames)[..., ::-1].copy(), "flow": flow, "valid": valid}
        zoom = ZOOM_IN_MIX.get(name, args.zoom) if self.mixed else args.zoom
        return augment(frames, flow, valid, pair[2].lower().endswith(".png"), zoom, args)


def generate_texture(rng: np.random.Generator, h: int, w: int) -> np.ndarray:
    """Noise at every scale, as in photographs: of any colour, from nearly flat to harsh, some with edges or stripes."""
    noise, roughness = rng.standard_normal((2, 2), np.float32), rng.uniform(0.5, 1.2)
    for octave in range(int(math.log2(max(h, w))) - rng.integers(1, 3)):
        noise = cv2.pyrUp(noise)
        noise += roughness**octave * rng.standard_normal(noise.shape, np.float32)
    noise = cv2.resize((noise - noise.mean()) / noise.std(), (w, h), interpolation=cv2.INTER_CUBIC)
    ramp = np.add.outer(*(rng.normal(0, 0.4) * np.arange(side, dtype=np.float32) for side in (h, w)))
    patterns = [noise, np.tanh(8 * (noise - rng.normal())), np.sin(ramp + noise)]
    strengths = 2 ** rng.uniform(1, 5.5, 3) * (rng.random(3) < (1, 0.5, 0.25))
    colours = np.column_stack([strengths * rng.normal(1, 0.4, (3, 3)), rng.uniform(15, 230, 3)])
    return cv2.transform(cv2.merge(patterns), colours).clip(0, 255).astype(np.uint8)


class GeneratedPairs(torch.utils.data.Dataset):
    """The data of `demo` and `small`: layers of texture, each with its own affine motion, so the flow is exact."""

    def __init__(self, numbers: range, size: Sequence[int]) -> None:
        self.numbers, self.size = numbers, size

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Record:
        rng, (h, w) = np.random.default_rng(self.numbers[index]), self.size
        frames, flow = np.zeros((2, h, w, 3), np.uint8), np.zeros((h, w, 2), np.float32)
        points, speed = np.dstack(np.meshgrid(np.arange(w), np.arange(h))).astype(np.float32), rng.uniform(1, 8)
        for layer in range(rng.integers(2, 5)):
            texture = generate_texture(rng, h, w)
            centre, mask = rng.uniform(0, (w, h)), np.full((h, w), layer == 0, np.uint8)
            corners = centre + rng.normal(0, 0.2 * min(h, w), (6, 2))
            cv2.fillConvexPoly(mask, cv2.convexHull(corners.astype(np.int32)), 1)
            warp = rng.normal(0, 0.003 * speed, (2, 2))
            motion = np.column_stack([warp, rng.normal(0, speed, 2) - warp @ centre])
            cv2.copyTo(texture, mask, frames[0])
            cv2.copyTo(cv2.transform(points, motion), mask, flow)
            layer_and_mask, move = np.dstack([texture, mask]), np.eye(2, 3) + motion
            moved = cv2.warpAffine(layer_and_mask, move, (w, h), borderMode=cv2.BORDER_REFLECT)
            cv2.copyTo(moved[..., :3], moved[..., 3], frames[1])
        grain = rng.integers(0, rng.integers(1, 5), frames.shape, np.uint8)
        frames += np.minimum(grain, 255 - frames)
        return {"frames": frames, "flow": flow, "valid": np.ones((h, w), bool)}


def load_data(args: Args, checkpoint: Record | None) -> tuple[Any, Record, Record]:
    """The training set, the validation sets by name, and the description of a model for them."""
    spec = describe(args, checkpoint)
    if not args.data and args.recipe in ("demo", "small"):
        if "validation" in args.typed:
            raise UserError("--validation names sets in --data; give that too")
        log("data: generated pairs of layered textures, 100000 to train on and 48 others to validate")
        train_set, val_set = (GeneratedPairs(numbers, args.crop_size) for numbers in (range(48, 100_048), range(48)))
        return train_set, {"generated": val_set}, spec
    sets = find_sets(args.data or "datasets")
    alone = len(sets) == 1 and (args.data or len(args.mix or ()) < 2)  # one set is used whatever the recipe's mix
    mix = args.mix if args.mix and not alone else dict.fromkeys(sets, 1)
    sources, repeats, val_sets = {}, {}, {}
    if not args.test:
        for name, times in mix.items():
            for source, pairs in list_sources(sets, name, "train").items():
                sources[source], repeats[source] = pairs, times
                often = f", {times} times an epoch" if times > 1 else ""
                log(f"data: {len(pairs)} pairs of {source} to train on{often}")
    named = "validation" in args.typed or (args.validation and not alone and not args.test)
    for name in args.validation if named else [name for name in sets if name != "things" or alone]:
        for source, pairs in list_sources(sets, name, "test" if args.test else "val").items():
            val_sets[source] = Pairs({source: pairs})
            seen = "; this score is on training data" if pairs[0] in sources.get(source, ()) else ""
            log(f"data: {len(pairs)} pairs of {source} to score{seen}")
    return Pairs(sources, repeats, args), val_sets, spec


# ---------------------------------------------------------------- model

MODELS: dict[str, Record] = {"raft": dict(small=False), "raft_small": dict(small=True)}
VOLUME_BYTES = 2**30  # without gradients, a larger correlation volume is never built whole


def conv(c_in: int, c_out: int, kernel: Any = 3, stride: int = 1) -> nn.Conv2d:
    height, width = (kernel, kernel) if isinstance(kernel, int) else kernel
    return nn.Conv2d(c_in, c_out, kernel, stride, (height // 2, width // 2))


def instance_norm(channels: int) -> nn.Module:
    return nn.GroupNorm(channels, channels, affine=False)  # the same sums, but it keeps channels_last


class ResidualBlock(nn.Module):
    def __init__(self, c_in: int, c_out: int, stride: int, norm: Callable[[int], nn.Module], small: bool) -> None:
        super().__init__()
        thin = c_out // 4
        shapes = [(c_in, thin, 1, 1), (thin, thin, 3, stride), (thin, c_out, 1, 1)]
        shapes = shapes if small else [(c_in, c_out, 3, stride), (c_out, c_out, 3, 1)]
        self.depth = len(shapes)
        for i, shape in enumerate(shapes, 1):
            self.add_module(f"conv{i}", conv(*shape))
        for i, shape in enumerate(shapes, 1):
            self.add_module(f"norm{i}", norm(shape[1]))
        shortcut = nn.Sequential()
        if stride > 1:
            shortcut.extend([conv(c_in, c_out, 1, stride), norm(c_out)])
            self.add_module(f"norm{self.depth + 1}", shortcut[1])  # RAFT's checkpoints hold it under both names
        self.downsample = shortcut

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for i in range(1, self.depth + 1):
            y = getattr(self, f"norm{i}")(getattr(self, f"conv{i}")(y)).relu_()
        return (self.downsample(x) + y).relu_()


class Encoder(nn.Sequential):
    """(N, 3, H, W) -> (N, c_out, H/8, W/8)"""

    def __init__(self, c_out: int, norm: Callable[[int], nn.Module], small: bool) -> None:
        super().__init__()
        widths = (32, 32, 64, 96) if small else (64, 64, 96, 128)
        self.conv1, self.norm1, self.relu = conv(3, widths[0], 7, 2), norm(widths[0]), nn.ReLU(inplace=True)
        for i, (before, width) in enumerate(itertools.pairwise(widths), 1):
            blocks = ResidualBlock(before, width, min(i, 2), norm, small), ResidualBlock(width, width, 1, norm, small)
            self.add_module(f"layer{i}", nn.Sequential(*blocks))
        self.conv2 = conv(widths[-1], c_out, 1)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")


def pixel_grid(like: Tensor) -> Tensor:
    """(H, W, 2): each pixel's own (x, y)."""
    xs, ys = (torch.arange(side, device=like.device, dtype=torch.float32) for side in like.shape[:-3:-1])
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)


def correlate(first: Tensor, second: Tensor) -> Tensor:
    """All pairs of features: (N, C, h, w) and (N, C, H, W) -> (N h w, 1, H, W)"""
    volume = (first.flatten(2).transpose(1, 2) / math.sqrt(first.shape[1])) @ second.flatten(2)
    return volume.reshape(-1, 1, *second.shape[2:])


def sample(volume: Tensor, points: Tensor) -> Tensor:
    """Bilinear, zero outside: (P, 1, H, W) at (P, S, 2) pixel positions -> (P, S)"""
    x, y = points.unbind(-1)
    grid = torch.stack([(2 * x + 1) / volume.shape[3] - 1, (2 * y + 1) / volume.shape[2] - 1], -1)
    return F.grid_sample(volume, grid[:, None], align_corners=False).flatten(1)


class Correlation:
    """How well each pixel of frame 1 matches a window of frame 2, at several scales. Always float32."""

    def __init__(self, first: Tensor, second: Tensor, levels: int, radius: int, tiled: bool) -> None:
        steps = torch.arange(-radius, radius + 1, device=first.device, dtype=torch.float32)
        self.window = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1).view(-1, 2)  # x is the slow index
        self.first, self.radius, self.tiled, self.levels = first, radius, tiled, [second]
        for _ in range(levels - 1):  # pooling the features equals pooling the volume, at a fraction of the cost
            last = self.levels[-1]
            self.levels.append(F.avg_pool2d(last, 2) if min(last.shape[2:]) > 1 else torch.zeros_like(last))
        self.volumes = [] if tiled else [correlate(first, level) for level in self.levels]

    def __call__(self, targets: Tensor) -> Tensor:
        """(N, h, w, 2) positions in frame 2 -> (N, levels x window, h, w)"""
        found = []
        for i, level in enumerate(self.levels):
            centres = targets / 2**i
            if self.tiled:
                found.append(self.look_up_by_tiles(level, centres))
            else:
                points = centres.reshape(-1, 1, 2) + self.window
                found.append(sample(self.volumes[i], points).view(*targets.shape[:3], -1))
        return torch.cat(found, 3).permute(0, 3, 1, 2)

    def look_up_by_tiles(self, level: Tensor, centres: Tensor, tile: int = 24) -> Tensor:
        """The same numbers in little memory: each tile is correlated with just the box that its windows cover."""
        found = centres.new_zeros(*centres.shape[:3], len(self.window))
        for top, left in itertools.product(range(0, centres.shape[1], tile), range(0, centres.shape[2], tile)):
            rows, columns = slice(top, top + tile), slice(left, left + tile)
            points = centres[:, rows, columns].reshape(-1, 1, 2)
            low = (points.amin((0, 1)).floor() - self.radius).clamp(min=0)
            (x0, y0), (x1, y1) = low.int().tolist(), (points.amax((0, 1)) + self.radius + 2).clamp(min=0).int().tolist()
            if (box := level[:, :, y0:y1, x0:x1]).numel():
                values = sample(correlate(self.first[:, :, rows, columns], box), points - low + self.window)
                found[:, rows, columns] = values.view_as(found[:, rows, columns])
        return found


class MotionEncoder(nn.Module):
    def __init__(self, c_in: int, c_out: int, small: bool, thin: int) -> None:
        super().__init__()
        c1, c2, f1, f2 = (width // thin for width in ((96, 96, 64, 32) if small else (256, 192, 128, 64)))
        self.convc1, self.convc2 = conv(c_in, c1, 1), None if small else conv(c1, c2)
        self.convf1, self.convf2 = conv(2, f1, 7), conv(f1, f2)
        self.conv = conv(c2 + f2, c_out)

    def forward(self, flow: Tensor, matches: Tensor) -> Tensor:
        matches = self.convc1(matches).relu_()
        matches = self.convc2(matches).relu_() if self.convc2 else matches
        moves = self.convf2(self.convf1(flow).relu_()).relu_()
        motion = self.conv(torch.cat([matches, moves], 1)).relu_()
        return torch.cat([motion, flow.to(motion.dtype)], 1)


class GRU(nn.Module):
    """Its convolutions read (hidden, context, motion): once with 3x3, or with 1x5 and then 5x1."""

    def __init__(self, hidden: int, c_in: int, small: bool) -> None:
        super().__init__()
        self.hidden, self.kernels = hidden, {"": 3} if small else {"1": (1, 5), "2": (5, 1)}
        for (suffix, kernel), gate in itertools.product(self.kernels.items(), "zrq"):
            self.add_module(f"conv{gate}{suffix}", conv(c_in, hidden, kernel))

    def prepare(self, context: Tensor) -> list[Any]:
        """The context is the same in every iteration, so its share of each convolution is computed once, here."""
        terms = []
        for suffix, gates in itertools.product(self.kernels, ("zr", "q")):  # z and r read the same input
            convs = [getattr(self, f"conv{gate}{suffix}") for gate in gates]
            weight, bias = torch.cat([c.weight for c in convs]), torch.cat([c.bias for c in convs])
            padding = convs[0].padding
            before, own, after = weight.tensor_split([self.hidden, self.hidden + context.shape[1]], 1)
            terms.append((torch.cat([before, after], 1), padding, F.conv2d(context, own, bias, padding=padding)))
        return terms

    def forward(self, hidden: Tensor, motion: Tensor, terms: list[Any]) -> Tensor:
        def gate(state: Tensor, weight: Tensor, padding: Any, share: Tensor) -> Tensor:
            return F.conv2d(torch.cat([state, motion], 1), weight, padding=padding).add_(share)

        for zr, q in zip(terms[::2], terms[1::2], strict=True):
            z, r = gate(hidden, *zr).sigmoid_().chunk(2, 1)
            hidden = torch.lerp(hidden, gate(r * hidden, *q).tanh_(), z)
        return hidden


class RAFT(nn.Module):
    """Two (N, 3, H, W) RGB frames in 0..255, of any size -> a dict of tensors; see `forward`.

    Three options that are not RAFT's make it quick to train on a CPU: fewer correlation `levels`, an update block
    `thin` times narrower, and `relative` matches: of features of one length, less frame 1's matches with itself.
    Those are zero where nothing moves and where the picture is flat, which RAFT takes thousands of steps to learn.
    """

    def __init__(self, small: bool = False, levels: int = 4, thin: int = 1, relative: bool = False) -> None:
        super().__init__()
        widths = (96, 64, 80, 128) if small else (128, 128, 126, 256)
        self.hidden, context, motion, head = (width // thin for width in widths)
        self.small, self.levels, self.relative, self.radius = small, levels, relative, 3 if small else 4
        self.fnet = Encoder(128 if small else 256, instance_norm, small)
        self.cnet = Encoder(self.hidden + context, nn.Identity if small else nn.BatchNorm2d, small)
        self.update_block: Any = nn.ModuleDict()
        self.update_block.encoder = MotionEncoder(levels * (2 * self.radius + 1) ** 2, motion, small, thin)
        self.update_block.gru = GRU(self.hidden, self.hidden + context + motion + 2, small)
        self.update_block.flow_head = nn.ModuleDict({"conv1": conv(self.hidden, head), "conv2": conv(head, 2)})
        if not small:
            self.update_block.mask = nn.Sequential(conv(self.hidden, head), nn.ReLU(), conv(head, 9 * 64, 1))

    def upsample(self, flow: Tensor, hidden: Tensor) -> Tensor:
        n, _, h, w = flow.shape
        if self.small:
            return F.interpolate(8 * flow.contiguous(), (8 * h, 8 * w), mode="bilinear", align_corners=True)
        # each fine pixel is a learnt convex mix of its nine coarse neighbours
        mix = (0.25 * self.update_block.mask(hidden).float()).permute(0, 2, 3, 1).reshape(-1, 9, 64).softmax(1)
        near = F.unfold(8 * flow, 3, padding=1).transpose(1, 2).contiguous().view(-1, 2, 9)
        with torch.autocast(flow.device.type, enabled=False):
            return (near @ mix).view(n, h, w, 2, 8, 8).permute(0, 3, 1, 4, 2, 5).reshape(n, 2, 8 * h, 8 * w)

    def forward(
        self, frame1: Tensor, frame2: Tensor, iters: int = 12, start: Tensor | None = None, last_only: bool = False
    ) -> Record:
        """Gives "flows", a list of (N, 2, H, W), one an iteration; "coarse", the last on the 1/8 grid, which can be
        another call's `start`; and both frames' "features". `last_only` upsamples just the last flow."""
        n, _, height, width = frame1.shape
        down, across = (max(-side % 8, 16 - side) for side in (height, width))
        frames = torch.cat([frame1, frame2]) / 127.5 - 1
        if down or across:
            frames = F.pad(frames, (across // 2, across - across // 2, down // 2, down - down // 2), "replicate")
        tiled = not torch.is_grad_enabled() and 4 * n * (height * width // 64) ** 2 > VOLUME_BYTES
        features = torch.cat([self.fnet(part) for part in frames.chunk(2 if tiled else 1)]).float()
        if self.relative:
            features = F.normalize(features) * features.shape[1] ** 0.5
        context = self.cnet(frames[:n])
        block, hidden = self.update_block, context[:, : self.hidden].tanh()
        terms, grid = block.gru.prepare(context[:, self.hidden :].relu()), pixel_grid(hidden)
        with torch.autocast(frames.device.type, enabled=False):
            correlation = Correlation(features[:n], features[n:], self.levels, self.radius, tiled)
            itself = self.relative and Correlation(features[:n], features[:n], self.levels, self.radius, tiled)
            at_rest = itself(grid.expand(n, -1, -1, -1)) if itself else None
        flow, flows = torch.zeros_like(features[:n, :2]) if start is None else start, []
        for iteration in range(1, iters + 1):
            flow = flow.detach()
            with torch.autocast(frames.device.type, enabled=False):
                matches = correlation(grid + flow.permute(0, 2, 3, 1))
            matches = matches if at_rest is None else matches - at_rest
            hidden = block.gru(hidden, block.encoder(flow, matches), terms)
            flow = flow + block.flow_head.conv2(block.flow_head.conv1(hidden).relu_())
            if iteration == iters or not last_only:
                flows.append(self.upsample(flow, hidden).narrow(2, down // 2, height).narrow(3, across // 2, width))
        return {"flows": flows, "coarse": flow, "features": features}


def read_architecture(checkpoint: Record) -> Record:
    state, source = checkpoint["state_dict"], checkpoint["source"]
    if "spec" in checkpoint:
        return checkpoint["spec"]["model"]
    tops = {name.split(".")[0] for name in state}
    for key, name in {"init_conv": "SEA-RAFT", "enet": "DCEIFlow, an event-camera model"}.items():
        if key in tops:
            raise UserError(f"{source} is {name}, which is not supported; use a RAFT or RAFT-small checkpoint")
    if "feature_encoder" in tops:
        raise UserError(f"{source} has torchvision's names; convert it with tools/convert_torchvision_raft.py")
    if "fnet.conv1.weight" not in state:
        raise UserError(f"{source} is not a RAFT checkpoint; check --checkpoint")
    return {"small": len(state["fnet.conv1.weight"]) == 32}


def describe(args: Args, checkpoint: Record | None) -> Record:
    """The model's arguments: from the checkpoint, else from the flags."""
    options = MODELS[args.model or "raft"] | args.network
    if checkpoint:
        options = read_architecture(checkpoint) | (MODELS[args.model] if "model" in args.typed else {})
        args.model = "raft_small" if options["small"] else "raft"
    return {"model": options}


def load_model(source: str) -> RAFT:
    """A checkpoint of ours or of RAFT's, in eval mode."""
    checkpoint = common.read_checkpoint(source)
    common.load_weights(model := RAFT(**read_architecture(checkpoint)), checkpoint)
    return model.eval()


# ---------------------------------------------------------------- loss and metrics


def l1_loss(output: Record, truth: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """RAFT's sequence loss. Masked pixels count in the divisor, as they do there."""
    errors = [((flow - truth).abs() * mask).mean() for flow in output["flows"]]
    return torch.stack([gamma**age * error for age, error in enumerate(reversed(errors))]).sum()


def matching_loss(output: Record, truth: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """Cross-entropy of the correlation at the true match. It teaches the features directly, which spares a new model
    its first thousand steps at zero flow's score."""
    first, second = output["features"].chunk(2)
    size = first.shape[2:]
    targets = pixel_grid(first) + F.interpolate(truth, size, mode="bilinear").permute(0, 2, 3, 1) / 8
    volume = correlate(first, second)
    likelihood = sample(volume.flatten(1).log_softmax(1).view_as(volume), targets.reshape(-1, 1, 2))
    return -(likelihood.flatten() * (F.interpolate(mask, size, mode="bilinear").flatten() > 0.99)).mean()


LOSSES = {"l1": l1_loss, "matching": matching_loss}


def compute_loss(output: Record, batch: Record, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    truth = batch["flow"].permute(0, 3, 1, 2).contiguous()
    mask = (batch["valid"] & (truth.square().sum(1) < 400**2))[:, None].float()
    terms = {name: LOSSES[name](output, truth, mask, args.gamma) for name in args.loss}
    weighted = [weight * term for weight, term in zip(args.loss_weights, terms.values(), strict=True)]
    errors = (output["flows"][-1].detach() - truth).square().sum(1, keepdim=True).sqrt()
    return torch.stack(weighted).sum(), terms | {"epe": (errors * mask).sum() / mask.sum().clamp(min=1)}


def schedule(run: common.Run, step: int) -> tuple[float, float | None]:
    """--schedule, which RAFT's stages lay out for `spare_steps` more than they run."""
    args, drops = run.args, [epoch * run.epoch_steps for epoch in run.args.lr_step]
    return common.lr_schedule(args.schedule, step, run.total_steps + args.spare_steps, args.warmup, drops)


def count_errors(flow: np.ndarray, truth: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """One pair's sums: valid pixels, EPE, zero flow's EPE, outliers, and errors under 1, 3 and 5 px."""
    error, length = (np.hypot(*vectors[valid].T.astype(np.float64)) for vectors in (flow - truth, truth))
    outliers = (error > 3) & (error > 0.05 * length)
    return np.array([len(error), error.sum(), length.sum(), outliers.sum(), *((error < px).sum() for px in (1, 3, 5))])


def flow_metrics(counts: np.ndarray) -> Record:
    """EPE is a mean over pairs; the shares are of all valid pixels together."""
    rows = counts[counts[:, 0] > 0]
    values = [*(rows[:, 1:3] / rows[:, :1]).mean(0), *100 * rows[:, 3:].sum(0) / rows[:, 0].sum()] if len(rows) else []
    names = ("epe", "zero_epe", "fl_all", "px1", "px3", "px5")
    return {"samples": len(counts)} | dict(itertools.zip_longest(names, map(float, values)))


def evaluate(run: common.Run, model: nn.Module, val_sets: Record) -> dict[str, Record]:
    results, tiles = {}, list[Any]()
    for name, dataset in val_sets.items():
        counts, pictures = {}, {}
        for batch in run.eval_batches(dataset):
            flows = infer(run, model, batch["frames"], name)
            for i, (index, flow) in enumerate(zip(batch["index"], flows, strict=True)):
                truth, valid = batch["flow"][i].cpu().numpy(), batch["valid"][i].cpu().numpy()
                counts[index] = count_errors(flow, truth, valid)
                if index < max(1, 4 // len(val_sets)):
                    scale, epe = np.hypot(*truth.T).max(), counts[index][1] / max(1, counts[index][0])
                    pictures[index] = [
                        (batch["frames"][i, 0].flip(2).cpu().numpy(), name),
                        (colour_flow(truth, scale) * valid[..., None], "truth"),
                        (colour_flow(flow, scale), f"predicted, EPE {epe:.2f}"),
                    ]
        results[name] = flow_metrics(np.stack(run.gather(counts)))
        tiles += itertools.chain(*run.gather(pictures))
    run.preview(tiles, columns=3)
    return results


# ---------------------------------------------------------------- prediction


def iterations(args: Args, benchmark: str) -> int:
    if "iters" in args.typed and (args.test or args.predict):
        return args.iters
    return args.eval_iters or (24 if benchmark.startswith(("chairs", "kitti")) else 32)


@torch.no_grad()
def infer(run: common.Run, model: nn.Module, frames: Tensor, benchmark: str = "") -> np.ndarray:
    """(N, 2, H, W, 3) uint8 -> (N, H, W, 2), with the benchmark's own iterations and padding."""
    height, images = frames.shape[2], [run.images(frame) for frame in frames.unbind(1)]
    if benchmark.startswith("kitti"):  # all at the bottom; the model itself pads both sides
        images = [F.pad(image, (0, 0, 0, -height % 8), "replicate") for image in images]
    with run.autocast():
        flow = model(*images, iters=iterations(run.args, benchmark), last_only=True)["flows"][-1]
    return flow[:, :, :height].permute(0, 2, 3, 1).cpu().numpy()


def colour_flow(flow: np.ndarray, scale: float) -> np.ndarray:
    """The Middlebury wheel in BGR: hue is direction, and saturation is length as a share of `scale`."""
    corners = np.array([(0, 0, 1), (0, 1, 1), (0, 1, 0), (1, 1, 0), (1, 0, 0), (1, 0, 1), (0, 0, 1)])
    ramps = zip(itertools.pairwise(corners), (15, 6, 4, 11, 13, 6), strict=True)
    wheel = np.array([a + (b - a) * (255 * k // steps) / 255 for (a, b), steps in ramps for k in range(steps)])
    u, v = flow[..., 0], flow[..., 1]
    position, length = 27 * (np.arctan2(-v, -u) / np.pi + 1), np.hypot(u, v)[..., None] / (scale + 1e-5)
    colour = np.dstack([np.interp(position, np.arange(55), channel) for channel in wheel.T])
    return (255 * np.where(length <= 1, 1 - length * (1 - colour), 0.75 * colour)).astype(np.uint8)


def predict(run: common.Run) -> None:
    spec, found = describe(run.args, run.checkpoint), dict[int, Record]()
    run.prepare(model := RAFT(**spec["model"]).eval(), spec)
    for index, ((name, first), (later, second)) in enumerate(itertools.pairwise(common.read_frames(run.args.predict))):
        if first.shape != second.shape:
            raise UserError(f"{later} is {second.shape[:2]}, but {name} is {first.shape[:2]}; give frames of one size")
        if index % run.world == run.rank:
            flow = infer(run, model, torch.from_numpy(np.stack([first, second])).flip(3)[None])[0]
            path = run.dir / "predictions" / f"{index:06d}_{Path(name).stem}.flo"
            write_flow(path, flow)
            found[index] = {"input": [name, later], "flow": str(path), "picture": str(path.with_suffix(".png"))}
            found[index]["max_length"] = float(np.hypot(*flow.T).max())
    if not (entries := run.gather(found)):
        raise UserError("--predict needs two frames or more: two images, a folder of frames or a video")
    longest = max(entry["max_length"] for entry in entries)
    for entry in found.values():
        scale = longest if run.args.same_scale else entry["max_length"]
        common.write_image(Path(entry["picture"]), colour_flow(read_flow(entry["flow"])[0], scale))
    run.write_predictions(entries)


# ---------------------------------------------------------------- flags


def parse_args(argv: Sequence[str] | None = None) -> Args:
    parser = common.Parser("flow", __doc__, RECIPES, MODELS)
    add = parser.group("data")
    add("--validation", f"sets to score, the main one first: {', '.join(LAYOUTS)}", nargs="+", metavar="SET")
    parser.settings("data", mix=None)
    add = parser.group("model")
    add("--iters", "refinements in training; typed with --test or --predict, in those", 12, common.COUNT)
    parser.settings("model", network={}, eval_iters=None)
    add = parser.group("training")
    add("--crop_size", "of training pairs", [368, 496], common.COUNT, nargs=2, metavar=("H", "W"))
    add("--loss", f"a weighted sum of: {', '.join(LOSSES)}", ["l1"], nargs="+")
    add("--loss_weights", "one a loss; otherwise 1 each", [1], common.AMOUNT, nargs="+")
    add("--gamma", "each earlier iteration's loss counts this much less", 0.8, common.AMOUNT)
    add("--epsilon", "AdamW's", 1e-8, common.AMOUNT)
    add("--add_noise", "Gaussian noise on the frames", False)
    add("--metric", "best.pth follows the first", ["epe"], ["epe", "fl_all", "px1", "px3", "px5"], nargs="+")
    parser.settings("training", zoom=[-0.1, 1.0], flip=True, freeze_bn=False, spare_steps=0)
    add = parser.group("testing")
    add("--same_scale", "--predict: colour all pairs on one scale", False)
    add = parser.group("RAFT and its descendants")
    add("--small", "--model raft_small", False)
    add("--mixed_precision", "--amp fp16", False)
    add("--task", "test is --test", None, ["train", "test"], dest="mode")
    add("--distributed", "either way, one process a card", None, ["ddp", "dp"])
    parser.alias(stage="recipe", restore_ckpt="checkpoint", image_size="crop_size", wdecay="weight_decay")
    parser.alias(epoch="epochs", num_steps="total_iter", jobs="workers", eval_feq="eval_every", save_feq="keep_every")
    typed = parser.typed(argv)
    for flag, meaning in {"small": {"model": "raft_small"}, "mixed_precision": {"amp": "fp16"}}.items():
        typed = meaning | typed if flag in typed else typed
    typed |= {"test": True} if typed.get("mode") == "test" else {}
    typed |= {"max_cards": 1024} if "distributed" in typed else {}
    if "loss" in typed:
        typed["loss"] = [name.replace("L1Loss", "l1") for name in typed["loss"]]
        typed.setdefault("loss_weights", [1] * len(typed["loss"]))
    args = parser.resolve(typed, "chairs")
    if set(args.loss) - set(LOSSES) or len(set(args.loss)) != len(args.loss_weights):
        raise UserError(f"--loss {' '.join(args.loss)}: choose among {list(LOSSES)}, each with one of --loss_weights")
    return args


# ---------------------------------------------------------------- main


@common.command()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with common.Run(args) as run:
        if args.predict:
            return predict(run)
        train_set, val_sets, spec = load_data(args, run.checkpoint)
        model = RAFT(**spec["model"])
        net = run.prepare(model, spec, fresh=r"update_block\.", large=min(args.crop_size) >= 256)
        if args.test:
            return run.write_test(evaluate(run, model, val_sets))

        optimizer = run.optimizer(torch.optim.AdamW, model.parameters(), eps=args.epsilon)
        for batches in run.rounds(train_set, optimizer, lambda step: schedule(run, step)):
            model.cnet.train(not args.freeze_bn)  # the only part with batch norm
            for batch in batches:
                frames = [run.images(frame) for frame in batch["frames"].unbind(1)]
                if args.add_noise:
                    sigma = np.random.uniform(0, 5)
                    frames = [(frame + sigma * torch.randn_like(frame)).clamp(0, 255) for frame in frames]
                with run.autocast():
                    output = net(*frames, iters=args.iters)
                loss, terms = compute_loss(output, batch, args)
                run.update(loss, **terms)
            run.report(evaluate(run, model, val_sets), args.metric[0], lower=args.metric[0] in ("epe", "fl_all"))


if __name__ == "__main__":
    main()
