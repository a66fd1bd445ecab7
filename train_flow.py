"""Optical flow: a pyramid that learns in minutes on a CPU, and RAFT with its data sets, stages and checkpoints.

python train_flow.py                                        # demo on generated pairs
python train_flow.py -n small                               # a usable model from generated pairs, on a CPU
torchrun --nproc_per_node 2 train_flow.py --stage chairs --data datasets
python train_flow.py --test --checkpoint raft-things.pth --data datasets/Sintel
python train_flow.py --checkpoint raft_large_C_T_V2 --data my_pairs   # fine-tune published weights
python train_flow.py --checkpoint raft_large_C_T_V2 --predict video.mp4

epe is the mean distance in pixels from the true vector; zero_epe is that of no motion, and dis_epe of OpenCV's DIS.
fl_all is the percentage of errors above both 3 px and 5% of the length; px1, px3 and px5, of those below 1, 3 and 5 px.
"""

import inspect
import itertools
import math
import os
import re
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import common  # first: it sets what torch and OpenCV read as they load
from common import Args, Record, UserError, log

# isort: split
import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

# ---------------------------------------------------------------- recipes

BASE = dict(clip=1.0, weight_decay=1e-4, schedule="onecycle_linear", test_batch_size=1)

QUICK = dict(
    BASE,
    model="pyramid",
    iters=4,  # for another --model
    eval_iters=4,
    crop_size=[96, 96],
    batch_size=4,
    optimizer="muon",
    lr=0.01,
    weight_decay=0.01,
    amp="auto",
)
PYRAMID = dict(iters=2, eval_iters=8, gamma=0.75, loss=["robust"], loss_weights=[1])  # that model's, in any recipe

# RAFT's four stages, which it trained on two GPUs. Each starts from the weights of the one before.
STAGE = dict(BASE, total_iter=100_000, eval_steps=5000, spare_steps=100, seed=1234)
LATER = dict(STAGE, batch_size=6, gpu_batch=3, lr=1.25e-4, freeze_bn=True, weight_decay=1e-5, gamma=0.85)

RECIPES: dict[str, Record] = {
    "demo": dict(QUICK, total_iter=200, eval_steps=100),
    "small": dict(QUICK, total_iter=400, eval_steps=400),
    "chairs": dict(STAGE, mix={"chairs": 1}, validation=["chairs"], batch_size=10, gpu_batch=5, lr=4e-4),
    "things": dict(
        LATER,
        mix={"things": 1},
        validation=["sintel"],
        crop_size=[400, 720],
        zoom=[-0.4, 0.8],
        weight_decay=1e-4,
        gamma=0.8,
    ),
    "sintel": dict(
        LATER,
        mix={"sintel": 100, "kitti": 200, "hd1k": 5, "things_clean": 1},
        validation=["sintel"],
        crop_size=[368, 768],
        zoom=[-0.2, 0.6],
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
    "finetune": dict(LATER, total_iter=2000, eval_steps=200, spare_steps=0, zoom=[-0.2, 0.4], lr=1e-4),
}
ZOOM_IN_MIX = {"kitti": [-0.3, 0.5], "hd1k": [-0.5, 0.2]}  # among other sets, these two have their own --zoom

MAX_FLOW = 400  # pixels; the loss ignores longer true vectors, as RAFT's does
MAX_CROP_PIXELS = 2048 * 2048  # the correlation volume grows with its square, and is 16 GiB a pair here

# ---------------------------------------------------------------- data

Pair = tuple[str, ...]  # the files of frame 1, frame 2 and the truth; a user's own may have a mask too
Sources = dict[str, list[Pair]]  # by a name such as "kitti" or "sintel_final"


def read_floats(path: str | Path) -> np.ndarray:
    """The (H, W, 2) float32 of a .flo or .pfm. Its header is checked before the rest is read."""
    with open(path, "rb") as file:
        header = file.read(256)

    if pfm := re.match(rb"PF\s+(\d+)\s+(\d+)\s+(-?)[\d.]+(?:[eE][-+]?\d+)? *\r?\n", header):
        width, height = map(int, pfm.group(1, 2))
        channels, start = 3, pfm.end()
    elif header.startswith(b"PIEH") and len(header) >= 12:
        width, height = struct.unpack("<ii", header[4:12])
        channels, start = 2, 12
    else:
        raise UserError(f"{path}: neither a .flo nor a three-channel .pfm; replace it")

    if height * width > common.MAX_PIXELS:
        raise UserError(f"{path}: {width}x{height} is over the limit of {common.MAX_PIXELS:,} pixels; shrink it")
    if min(width, height) < 1 or os.path.getsize(path) != start + 4 * height * width * channels:
        raise UserError(f"{path}: its size does not fit the {width}x{height} of its header; copy it again")

    dtype = ">f4" if pfm and not pfm[3] else "<f4"  # a pfm with a positive scale is big-endian
    flow = np.fromfile(path, dtype, offset=start).reshape(height, width, channels)
    if pfm:  # stored bottom row first, with a third channel that is not used
        flow = np.dstack([flow[::-1, :, 0], flow[::-1, :, 1]])
    return flow.astype(np.float32, copy=False)


def read_flow(path: str | Path) -> tuple[np.ndarray, np.ndarray]:
    """A .flo, .pfm or KITTI .png -> flow (H, W, 2) and valid (H, W). Unknown vectors are zero."""
    if str(path).lower().endswith(".png"):
        stored = common.read_image(path, cv2.IMREAD_UNCHANGED)  # (H, W, 3): valid, v, u
        if stored.dtype != np.uint16 or stored.shape[2:] != (3,):
            raise UserError(f"{path}: a flow png has three 16-bit channels; this looks like a picture of the flow")
        flow = (np.dstack([stored[..., 2], stored[..., 1]]) - np.float32(32768)) / 64
        valid = stored[..., 0] > 0
        return flow * valid[..., None], valid

    flow = read_floats(path)
    known = np.abs(flow) < 1000  # false for NaN too, and for Middlebury's marker
    valid = known[..., 0] & known[..., 1]
    if not valid.all():
        flow[~valid] = 0
    return flow, valid


def read_pair(pair: Pair) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Two BGR frames, flow (H, W, 2) and valid (H, W)."""
    frames = [common.read_image(path) for path in pair[:2]]
    flow, valid = read_flow(pair[2])
    if any(frame.shape[:2] != valid.shape for frame in frames):
        raise UserError(f"{pair[0]}: its frames and truth differ in size; mend or remove the pair")

    if len(pair) > 3:
        from readers import pairs

        valid = valid & pairs.read_mask(pair[3], valid.shape)
    return frames, flow, valid


# ---- RAFT's five sets. A list_ function takes a set's folder and a part: "train", "val", "test", or a render pass.
# It goes by the frames and by the truth, so that a file that is missing on either side is noticed.

NUMBERED = r"\D*(\d{4})(?:_L)?\.(?:png|flo|pfm)"


def names_in(pattern: str, *folders: Path) -> list[str]:
    """The first group of `pattern` in the names of the folders' files: each once, in order."""
    names = [name for folder in folders if folder.is_dir() for name in common.list_folder(folder)]
    return sorted({found[1] for name in names if (found := re.fullmatch(pattern, name))})


def list_chairs(root: Path, part: str) -> Iterator[Pair]:
    folder = root / "data" if (root / "data").is_dir() else root
    places = (root, root.parent, Path())  # RAFT keeps the split's file in the current folder
    files = [place / name for place in places for name in ("FlyingChairs_train_val.txt", "chairs_split.txt")]
    if file := next(filter(Path.exists, files), None):
        marks = common.read_text(file).split()
        if not marks or set(marks) - {"1", "2"}:
            raise UserError(f"{file}: each line must be 1 (training) or 2 (validation); copy it again")
        names = [f"{n:05d}" for n, mark in enumerate(marks, 1) if (mark == "1") == (part == "train")]
    else:
        from readers import pairs

        names = pairs.split_chairs(folder, part)

    for name in names:
        yield f"{folder}/{name}_img1.ppm", f"{folder}/{name}_img2.ppm", f"{folder}/{name}_flow.flo"


def list_things(root: Path, part: str) -> Iterator[Pair]:
    images = root / f"frames_{part}pass"
    flows = root / "optical_flow"
    scenes = {path.relative_to(top) for top in (images, flows) for path in top.glob("TRAIN/[ABC]/[0-9]*")}

    for scene in sorted(scenes):
        for way, step in (("Future", 1), ("Past", -1)):
            frames = images / scene / "left"
            truths = flows / scene / f"into_{way.lower()}/left"
            for n in names_in(NUMBERED, frames, truths)[::step][:-1]:
                truth = f"{truths}/OpticalFlowInto{way}_{n}_L.pfm"
                yield f"{frames}/{n}.png", f"{frames}/{int(n) + step:04d}.png", truth


def list_sintel(root: Path, part: str) -> Iterator[Pair]:
    images = root / "training" / part
    flows = root / "training/flow"
    for scene in names_in("(.*)", images, flows):
        frames = images / scene
        for n in sorted({*names_in(NUMBERED, frames)[:-1], *names_in(NUMBERED, flows / scene)}):
            yield f"{frames}/frame_{n}.png", f"{frames}/frame_{int(n) + 1:04d}.png", f"{flows}/{scene}/frame_{n}.flo"


def list_kitti(root: Path, part: str) -> Iterator[Pair]:
    cameras = [root / "training" / name for name in ("image_2", "colored_0", "image_0")]  # 2015; 2012 in colour, grey
    frames = next(filter(Path.is_dir, cameras))
    truths = root / "training/flow_occ"
    for n in names_in(r"(\d+)_10\.png", frames, truths):
        yield f"{frames}/{n}_10.png", f"{frames}/{n}_11.png", f"{truths}/{n}_10.png"


def list_hd1k(root: Path, part: str) -> Iterator[Pair]:
    frames = root / "hd1k_input/image_2"
    truths = root / "hd1k_flow_gt/flow_occ"
    for name, later in itertools.pairwise(names_in(r"(\d+_\d+)\.png", frames, truths)):
        sequence, n = name.split("_")
        if later.startswith(f"{sequence}_"):  # a sequence's last frame starts no pair
            yield f"{frames}/{name}.png", f"{frames}/{sequence}_{int(n) + 1:04d}.png", f"{truths}/{name}.png"


LAYOUTS: Record = {  # what lists each one, and what it is recognised by, in this order
    "chairs": (list_chairs, "data/*_img1.ppm", "[0-9][0-9][0-9][0-9][0-9]_img1.ppm"),
    "things": (list_things, "frames_*pass", "optical_flow"),
    "sintel": (list_sintel, "training/clean", "training/final", "training/flow"),
    "kitti": (list_kitti, "training/image_2"),
    "kitti2012": (list_kitti, "training/colored_0", "training/image_0"),
    "hd1k": (list_hd1k, "hd1k_input", "hd1k_flow_gt"),
}


def recognise(folder: Path, layouts: Record) -> str | None:
    for kind, (_, *patterns) in layouts.items():
        if any(any(folder.glob(pattern)) for pattern in patterns):
            return kind
    return None


def find_sets(data: str) -> Record:
    """The set in the folder `data`, or the sets in its subfolders: {kind: (what lists it, its folder)}."""
    root = Path(data)
    if not root.is_dir():
        raise UserError(f"{data}: no such folder; give --data a flow data set, or a folder of them")

    found = {kind: folder for folder in [*root.iterdir(), root] if (kind := recognise(folder, LAYOUTS))}
    if found and not common.has_folder("readers"):
        return {kind: (LAYOUTS[kind][0], folder) for kind, folder in found.items()}

    from readers import pairs  # also a user's own, Chairs2 and Middlebury; and it names missing files

    return pairs.find_sets(root, LAYOUTS, recognise)


def list_sources(sets: Record, name: str, part: str) -> Sources:
    """The pairs of a set such as "kitti" or "sintel_final"; "sintel" and "things" give both their passes."""
    kind, _, render_pass = name.partition("_")
    passes = ("clean", "final") if kind in ("sintel", "things") else ()
    if kind not in sets or render_pass not in ("", *passes):
        raise UserError(f"--data has no {name}, only {', '.join(sets)}; add it, or change --stage or --validation")
    if passes and not render_pass:
        return list_sources(sets, f"{kind}_clean", part) | list_sources(sets, f"{kind}_final", part)

    list_pairs, folder = sets[kind]
    pairs = list(list_pairs(folder, render_pass or part))
    if not pairs:
        raise UserError(f"{folder} has no pairs with truth for '{part}'; add them, or finish the download")
    return {name: pairs}


# ---- augmentation


def is_sparse(name: str, pair: Pair, valid: np.ndarray, setting: str) -> bool:
    """Whether the truth is scattered points, as from a laser, of which interpolation would leave little."""
    if setting == "by_format":
        return pair[2].lower().endswith(".png")
    if setting != "auto":
        return setting == "sparse"
    if name == "hd1k":  # in patches, but RAFT treats it as KITTI
        return True

    in_patches = cv2.erode(valid.view(np.uint8), np.ones((2, 2), np.uint8))  # valid with three neighbours
    return bool(np.count_nonzero(in_patches) < 0.7 * np.count_nonzero(valid))


def jitter_colours(image: np.ndarray, strength: float, hue: float) -> np.ndarray:
    """torchvision's ColorJitter on RGB bytes."""
    grey = np.array([0.299, 0.587, 0.114])
    for change in np.random.permutation(["brightness", "contrast", "saturation", "hue"]):
        factor = np.random.uniform(1 - strength, 1 + strength)
        if change == "brightness":
            image = cv2.addWeighted(image, factor, image, 0, 0)
        elif change == "contrast":
            mean = grey @ cv2.mean(image)[:3]
            image = cv2.addWeighted(image, factor, image, 0, (1 - factor) * mean)
        elif change == "saturation":
            image = cv2.transform(image, factor * np.eye(3) + (1 - factor) * grey)
        else:
            shift = round(180 * np.random.uniform(-hue, hue))  # a full turn is 180 in OpenCV
            hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV)
            hsv[..., 0] = cv2.LUT(hsv[..., 0], ((np.arange(256) + shift) % 180).astype(np.uint8))
            image = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
    return image


def occlude(frame: np.ndarray) -> None:
    """Paint one or two rectangles in the frame's mean colour, so that some pixels have no match."""
    colour = cv2.mean(frame)[:3]
    for _ in range(np.random.randint(1, 3)):
        x, y = np.random.randint(0, [frame.shape[1], frame.shape[0]])
        width, height = np.random.randint(50, 100, 2)
        frame[y : y + height, x : x + width] = colour


def draw_crop(size: np.ndarray, crop: np.ndarray, zoom: Sequence[float], sparse: bool) -> tuple[np.ndarray, np.ndarray]:
    """RAFT's random scale, and the crop's corner in the scaled frame. Everything is (x, y)."""
    scale = np.full(2, 2 ** np.random.uniform(zoom[0], zoom[1]))
    if not sparse and np.random.rand() < 0.8:
        scale *= 2 ** np.random.uniform(-0.2, 0.2, 2)  # stretch

    # The crop has to fit. One time in five the frame keeps its size, if that allows it.
    margin = 1 if sparse else 8
    scale = np.maximum(scale, ((crop + margin) / size).max())
    if np.random.rand() >= 0.8 and (size >= crop).all():
        scale = np.ones(2)

    room = np.round(size * scale).astype(int) - crop
    if sparse:  # such truth lies at the bottom and the sides, so the draw overshoots there
        return scale, np.random.randint([-50, 0], room + [50, 20]).clip(0, room)
    return scale, np.random.randint([0, 0], room + 1)


def cut_dense(array: np.ndarray, scale: np.ndarray, corner: np.ndarray, crop: np.ndarray) -> np.ndarray:
    """A bilinear resize and a crop in one step, which never computes what lies outside the crop."""
    to_source = np.column_stack([np.diag(1 / scale), (corner + 0.5) / scale - 0.5])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(array, to_source, crop.tolist(), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def cut_sparse(truth: np.ndarray, scale: np.ndarray, corner: np.ndarray, crop: np.ndarray) -> np.ndarray:
    """The same for scattered (u, v, valid): each vector moves to its nearest pixel. Blending would spread the gaps."""
    width, height = crop
    new_x = np.round(np.arange(truth.shape[1]) * scale[0]).astype(int) - corner[0]
    new_y = np.round(np.arange(truth.shape[0]) * scale[1]).astype(int) - corner[1]
    inside = np.outer((new_y >= 0) & (new_y < height), (new_x >= 0) & (new_x < width))

    y, x = np.nonzero(inside & (truth[..., 2] > 0))
    result = np.zeros((height, width, 3), np.float32)
    result[new_y[y], new_x[x]] = truth[y, x]
    return result


def recolour(images: np.ndarray, sparse: bool) -> np.ndarray:
    """Jitter two RGB frames, stacked as (2H, W, 3): alike, or one time in five each on its own."""
    if sparse:
        return jitter_colours(images, 0.3, 0.3 / 3.14)
    parts = np.split(images, 2) if np.random.rand() < 0.2 else [images]
    return np.vstack([jitter_colours(part, 0.4, 0.5 / 3.14) for part in parts])


def augment(
    frames: list[np.ndarray], flow: np.ndarray, valid: np.ndarray, sparse: bool, zoom: Sequence[float], args: Args
) -> Record:
    """RAFT's augmentation. Only the crop is ever resized or recoloured, which is most of the speed."""
    if np.random.rand() < 0.5:
        occlude(frames[1])

    size = np.array(valid.shape[::-1])  # (x, y), as are crop, scale and corner
    crop = np.array(args.crop_size[::-1])
    scale, corner = draw_crop(size, crop, zoom, sparse)
    cut_truth = cut_sparse if sparse else cut_dense
    truth = cut_truth(cv2.merge([flow, valid.astype(np.float32)]), scale, corner, crop)  # (h, w, 3): u, v, valid

    images = np.vstack([cut_dense(frame, scale, corner, crop) for frame in frames])
    images = recolour(cv2.cvtColor(images, cv2.COLOR_BGR2RGB), sparse)
    first, second = np.split(images, 2)

    # A mirror image also turns that component of the flow around. Sparse truth is never upside down.
    for axis, chance in enumerate([0.5, 0 if sparse else 0.1]):
        if args.flip and np.random.rand() < chance:
            first, second, truth = (cv2.flip(array, 1 - axis) for array in (first, second, truth))
            scale[axis] *= -1

    return {
        "frames": np.stack([first, second]),
        "flow": cv2.transform(truth, np.eye(2, 3) * scale[:, None]),  # vectors grow with the picture
        "valid": truth[..., 2] > 0.999,  # not blended with an unknown neighbour
    }


def add_noise(frames: list[Tensor]) -> list[Tensor]:
    sigma = np.random.uniform(0, 5)
    return [(frame + sigma * torch.randn_like(frame)).clamp(0, 255) for frame in frames]


# ---- data sets


class Pairs(torch.utils.data.Dataset):
    """Samples of frames (2, H, W, 3) uint8 RGB, flow (H, W, 2) and valid (H, W). With `args`, augmented ones."""

    split: Any = None  # what the hold-out records for the checkpoint

    def __init__(self, sources: Sources, repeats: Record | None = None, args: Args | None = None) -> None:
        named_pairs = []
        facts: list[Any] = []  # these and some files tell this set from others, wherever it is stored
        files: list[str] = []
        times = dict.fromkeys(sources, 1) | (repeats or {})
        for name, pairs in sources.items():
            named_pairs += [(name, pair) for pair in pairs]
            facts += [name, times[name], *((os.path.basename(pair[2]), os.path.getsize(pair[2])) for pair in pairs)]
            files += itertools.chain(*pairs[:: math.ceil(len(pairs) / 64)])

        self.pairs = common.Packed(named_pairs)
        self.order = np.repeat(np.arange(len(named_pairs)), [times[name] for name, _ in named_pairs])
        self.checksum = common.data_checksum(facts, files)
        self.zooms = ZOOM_IN_MIX if len(sources) > 1 else {}
        self.args = args

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> Record:
        name, pair = self.pairs[self.order[index]]
        frames, flow, valid = read_pair(pair)
        if not self.args:
            return {"frames": np.stack(frames)[..., ::-1].copy(), "flow": flow, "valid": valid}

        sparse = is_sparse(name, pair, valid, self.args.truth)
        return augment(frames, flow, valid, sparse, self.zooms.get(name, self.args.zoom), self.args)


def generate_texture(rng: np.random.Generator, h: int, w: int) -> np.ndarray:
    """Noise at every scale, as in photographs: of any colour, from nearly flat to harsh, some with edges or stripes."""
    noise = rng.standard_normal((2, 2), np.float32)
    roughness = rng.uniform(0.5, 1.2)
    for octave in range(int(math.log2(max(h, w))) - rng.integers(1, 3)):
        noise = cv2.pyrUp(noise)
        noise += roughness**octave * rng.standard_normal(noise.shape, np.float32)
    noise = cv2.resize((noise - noise.mean()) / noise.std(), (w, h), interpolation=cv2.INTER_CUBIC)

    down = rng.normal(0, 0.4) * np.arange(h, dtype=np.float32)
    across = rng.normal(0, 0.4) * np.arange(w, dtype=np.float32)
    stripes = np.sin(np.add.outer(down, across) + noise)
    edges = np.tanh(8 * (noise - rng.normal()))

    # Each of the three patterns tints a base colour: the noise always, edges half the time, stripes a quarter.
    strengths = 2 ** rng.uniform(1, 5.5, 3)
    strengths[rng.random(3) >= (1, 0.5, 0.25)] = 0
    tints = strengths * rng.normal(1, 0.4, (3, 3))
    colours = np.column_stack([tints, rng.uniform(15, 230, 3)])
    return cv2.transform(cv2.merge([noise, edges, stripes]), colours).clip(0, 255).astype(np.uint8)


def photograph(rng: np.random.Generator, frames: np.ndarray) -> np.ndarray:
    """Both frames blurred and dimmed alike, at times in grey, and each in its own uneven light."""
    if rng.random() < 0.25:
        frames = frames[..., [0, 0, 0]]
    sigmas = 2 ** rng.normal(-0.8, 0.8, 2)
    lights = rng.uniform(0.2, 1.1) * rng.normal(1, 0.25 * rng.random() ** 4, (2, 5, 5))
    lit = [
        cv2.GaussianBlur(frame, None, sigmas[0], sigmaY=sigmas[1]) * cv2.resize(light, frame.shape[1::-1])[..., None]
        for frame, light in zip(frames, lights, strict=True)
    ]
    return np.clip(lit, 0, 255).astype(np.uint8)


class GeneratedPairs(torch.utils.data.Dataset):
    """The data of `demo` and `small`: layers of texture, each with its own affine motion, so the flow is exact.

    `hard` pairs have motion of any length, stronger deformation, and what a camera adds.
    """

    def __init__(self, numbers: range, size: Sequence[int], hard: bool = False) -> None:
        self.numbers = numbers
        self.size = size
        self.hard = hard

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Record:
        rng = np.random.default_rng(self.numbers[index])
        h, w = self.size
        frames = np.zeros((2, h, w, 3), np.uint8)
        flow = np.zeros((h, w, 2), np.float32)
        points = np.dstack(np.meshgrid(np.arange(w), np.arange(h))).astype(np.float32)
        speed = 2 ** rng.uniform(-0.5, 4.2) if self.hard else rng.uniform(1, 8)

        for layer in range(rng.integers(2, 8 if self.hard else 5)):
            # The first layer is the background, and each further one a polygon on top.
            texture = generate_texture(rng, h, w)
            centre = rng.uniform(0, (w, h))
            corners = centre + rng.normal(0, 0.2 * min(h, w), (6, 2))
            mask = np.full((h, w), layer == 0, np.uint8)
            cv2.fillConvexPoly(mask, cv2.convexHull(corners.astype(np.int32)), 1)
            cv2.copyTo(texture, mask, frames[0])

            # It shifts, and deforms about its centre. Or it moves with the last one: not every edge is one of motion.
            if not (self.hard and layer and rng.random() < 0.5):
                warp = rng.normal(0, (0.012 if self.hard else 0.003) * speed, (2, 2))
                motion = np.column_stack([warp, rng.normal(0, speed, 2) - warp @ centre])  # (2, 3): a point -> its flow
            cv2.copyTo(cv2.transform(points, motion), mask, flow)

            layer_and_mask = np.dstack([texture, mask])
            moved = cv2.warpAffine(layer_and_mask, np.eye(2, 3) + motion, (w, h), borderMode=cv2.BORDER_REFLECT)
            cv2.copyTo(moved[..., :3], moved[..., 3], frames[1])

        if self.hard:
            frames = photograph(rng, frames)
        grain = rng.integers(0, rng.integers(1, 7 if self.hard else 5), frames.shape, np.uint8)
        frames += np.minimum(grain, 255 - frames)
        return {"frames": frames, "flow": flow, "valid": np.ones((h, w), bool)}


def choose_sets(args: Args, sets: Record, flag: str) -> Any:
    """The value of --mix or --validation: as typed, else the recipe's, else each set once."""
    names = getattr(args, flag)
    is_alone = len(sets) == 1 and (args.data or len(args.mix or ()) < 2)

    # A single set stands in for the recipe's own, so that any recipe fine-tunes on it.
    stands_in = is_alone and any(name.partition("_")[0] not in sets for name in names or ())
    if flag in args.typed or (names and not stands_in and not args.test):
        return names
    return {name: 1 for name in sets if name != "things" or is_alone or flag == "mix"}  # Things takes hours to score


def load_data(args: Args, checkpoint: Record | None) -> tuple[Any, Record, Record]:
    """The training set, the validation sets by name, and the `spec` of a model for them."""
    spec = describe(args, checkpoint)
    if not args.data and args.recipe in ("demo", "small"):
        if unused := args.typed & {"validation", "mix", "truth", "zoom", "flip", "group_by"}:
            raise UserError(f"--{min(unused)} does not apply to generated pairs; give --data too")
        log("data: generated pairs of layered textures, 100000 to train on and 48 others to validate")
        val_sets = {"generated": GeneratedPairs(range(48), args.crop_size, args.hard_pairs)}
        return GeneratedPairs(range(48, 100_048), args.crop_size, args.hard_pairs), val_sets, spec

    sets = find_sets(args.data or "datasets")
    train: Sources = {}
    repeats: Record = {}
    if not args.test:
        for name, times in choose_sets(args, sets, "mix").items():
            sources = list_sources(sets, name, "train")
            train |= sources
            repeats |= dict.fromkeys(sources, times)

    # Where Chairs lacks its split, only another project's weights are scored on all of it.
    part = "test" if args.test and not (checkpoint or {}).get("ours") else "val"
    scored: Sources = {}
    for name in choose_sets(args, sets, "validation"):
        scored |= list_sources(sets, name, part)

    split = None
    if common.has_folder("readers") or args.group_by:
        from readers import pairs

        train, scored, split = pairs.hold_out(args, checkpoint, sets, train, scored, Pairs)
        pairs.check_truth(args, train, scored, read_pair, is_sparse, MAX_FLOW)

    for name, files in train.items():
        often = f", {repeats[name]} times an epoch" if repeats[name] > 1 else ""
        log(f"data: {common.plural(len(files), 'pair')} of {name} to train on{often}, such as {files[0][0]}")
    for name, files in scored.items():
        purpose = "score on training data" if files == train.get(name) else "score"
        log(f"data: {common.plural(len(files), 'pair')} of {name} to {purpose}, such as {files[0][0]}")

    train_set = Pairs(train, repeats, args)
    train_set.split = split
    return train_set, {name: Pairs({name: files}) for name, files in scored.items()}, spec


# ---------------------------------------------------------------- model

MODELS: dict[str, Record] = {"pyramid": dict(width=32), "raft": dict(small=False), "raft_small": dict(small=True)}


def conv(c_in: int, c_out: int, kernel: Any = 3, stride: int = 1) -> nn.Conv2d:
    """A convolution that keeps the size, but for its stride."""
    height, width = (kernel, kernel) if isinstance(kernel, int) else kernel
    return nn.Conv2d(c_in, c_out, kernel, stride, padding=(height // 2, width // 2))


def pixel_grid(like: Tensor) -> Tensor:
    """(H, W, 2): each pixel's own (x, y)."""
    xs = torch.arange(like.shape[-1], device=like.device, dtype=torch.float32)
    ys = torch.arange(like.shape[-2], device=like.device, dtype=torch.float32)
    return torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)


# ---- the pyramid

SQUARE = list(itertools.product((0, -1, 1), repeat=2))  # (right, down): a pixel, and then its eight neighbours
PEERS = [(0, 0), (0, 2), (0, -2), (2, 0), (-2, 0), (4, 4), (4, -4), (-4, 4), (-4, -4)]  # whose vectors it tries
PATCH = list(itertools.product(range(-2, 3), repeat=2))
MAX_SEARCHED = 8192  # pixels of a level that is searched as a whole; the cost grows with their square


def shifted(x: Tensor, offsets: Sequence[Any], step: int = 1) -> list[Tensor]:
    """What each pixel of (N, C, H, W) sees at each offset. Exports use the one in compat/opencv.py."""
    h, w = x.shape[2:]
    margin = step * max(map(max, offsets))
    x = F.pad(x, [margin] * 4, "replicate")
    return [x.narrow(2, margin + step * down, h).narrow(3, margin + step * right, w) for right, down in offsets]


def blur(x: Tensor, *steps: int) -> Tensor:
    """By [1, 2, 1] with taps `step` apart. Sums of shifts stay float32, and are quicker than pooling on a CPU."""
    for step, line in itertools.product(steps, [[(-1, 0), (1, 0)], [(0, -1), (0, 1)]]):
        x = torch.add(*shifted(x, line, step)).add_(x, alpha=2).mul_(0.25)
    return x


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(x, tuple(map(int, size)), mode="bilinear")


def resize_flow(flow: Tensor, size: Sequence[int]) -> Tensor:
    u, v = flow.split(1, 1)
    down, across = (int(new) / int(old) for new, old in zip(size, flow.shape[2:], strict=True))
    return resize(torch.cat([across * u, down * v], 1), size)


def warp(image: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """(N, C, h, w) where each of K flows, (N, K, h, w), points -> (N, C, K, h, w), and 1 where that is inside."""
    k, h, w = map(int, u.shape[1:])
    x, y = (pixel_grid(u) + 0.5).permute(2, 0, 1).contiguous().split(1)
    x, y = (x + u) * (2 / w) - 1, (y + v) * (2 / h) - 1  # the edges are at -1 and 1
    moved = F.grid_sample(image, torch.stack([x, y], 4).flatten(1, 2), "bilinear", "border", False)
    return moved.view(-1, image.shape[1], k, h, w), (torch.maximum(x.abs(), y.abs()) < 1).float()


def distances(x: Tensor, others: list[Tensor]) -> Tensor:
    """L1, with a channel for each of the others."""
    return torch.stack(others, 1).sub_(x[:, None]).abs_().sum(2)


def blend(options: list[Tensor], logits: Tensor) -> Tensor:
    """A mean of the options, with each pixel's own weights. Exports use the one in compat/opencv.py."""
    total = torch.zeros_like(options[0])
    for option, weight in zip(options, logits.softmax(1).split(1, 1), strict=True):
        total = total.addcmul(option, weight)
    return total


def search(one: Tensor, two: Tensor) -> Tensor:
    """The flow to each patch's best match in all of frame 2. It finds what is too small or fast for coarser levels."""
    first, second = (F.normalize(torch.cat(shifted(x[:, :3], PATCH), 1)).flatten(2) for x in (one, two))
    grid = pixel_grid(one)
    with torch.autocast(one.device.type, enabled=False):
        queries = 40 * first.transpose(1, 2)
        parts = [queries[:, i : i + 256] for i in range(0, int(first.shape[2]), 256)]  # each stays in the cache
        targets = torch.cat([(part @ second).softmax(2) @ grid.view(-1, 2) for part in parts], 1)  # (N, h w, 2)
    return (targets.view(-1, *grid.shape) - grid).permute(0, 3, 1, 2).contiguous()


class Judge(nn.Module):
    """Cues -> how much each piece of evidence counts at each pixel. It starts at zero."""

    def __init__(self, c_in: int, c_out: int, width: int) -> None:
        super().__init__()
        self.stem = nn.Conv2d(c_in, width, 1)
        self.blocks = nn.ModuleList(conv(width, width) for _ in range(2))  # dilated ones crash oneDNN in bf16
        self.head = nn.Conv2d(width, c_out, 1)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, cues: list[Tensor]) -> Tensor:
        x = torch.cat(cues, 1)
        if x.device.type == "cpu":  # quicker there; an NPU lacks it
            x = x.contiguous(memory_format=torch.channels_last)
        x = self.stem(x).relu_()
        for block in self.blocks:
            x = x + block(x).relu_()
        return self.head(x).float().contiguous()


class Pyramid(nn.Module):
    """Classical flow from coarse to fine, in which two small networks, the same at every level, weigh the evidence.

    They see errors of matches and never the scene, so what they learn on generated pairs holds for real ones.
    A level of a frame is (N, 6, h, w): its detail, which has the same contrast in any light, and its colours.
    """

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.chooser = Judge(7 * 14, 14 + 7, width)  # seven cues of each of 14 candidates
        self.weigher = Judge(16, 15, width)

    def match(self, one: Tensor, two: Tensor, found: Tensor, flow: Tensor) -> Tensor:
        """Each pixel chooses among its vector, its peers' vectors, and the one that the search has `found`."""
        near, far = shifted(flow, PEERS[1:5], 2), shifted(flow, PEERS[1:5], 4)
        slopes = [2 * a - b for a, b in zip(near, far, strict=True)]  # as of the ground, carried on to this pixel
        candidates = [*shifted(flow, PEERS), *slopes, found]
        sources = [*PEERS, *PEERS[1:5], (0, 0)]
        u, v = torch.stack(candidates, 2).unbind(1)  # (N, 14, h, w), as is each cue

        # Seven cues: how well a candidate matches, how smooth it is, and how far the peer that it is from is trusted.
        moved, inside = warp(two, u, v)
        errors = [blur(inside * part.sum(1), 1) for part in moved.sub_(one[:, :, None]).abs_().split(3, 1)]
        errors_at_home = torch.cat(shifted(errors[0][:, :1], sources), 1)
        bumps = (u - blur(u, 1)).abs() + (v - blur(v, 1)).abs()
        gaps = distances(one[:, 3:], shifted(one[:, 3:], sources)), distances(flow, candidates)
        cues = [(cue + 0.3).log_() for cue in (*errors, 1 - inside, errors_at_home, bumps, *gaps)]

        logits, *gains = self.chooser(cues).split([14] + [1] * 7, 1)
        for cue, gain, usual in zip(cues, gains, (4, 0.5, 4, 1, 1, 0.5, 0.3), strict=True):
            logits = logits.addcmul(-usual - gain, cue)
        return blend(candidates, logits)

    def refine(self, one: Tensor, two: Tensor, colour: Tensor, flow: Tensor) -> Tensor:
        """Lucas and Kanade's step, in a window that each pixel shapes. The frames are of the next finer level."""
        size = flow.shape[2:]
        moved, inside = warp(two, *resize_flow(flow, one.shape[2:]).split(1, 1))
        moved = moved.flatten(1, 2)
        left, right, up, down = shifted(one + moved, [(-1, 0), (1, 0), (0, -1), (0, 1)])
        x, y, t = right - left, down - up, 2 * (moved - one)  # gradients across, down and in time

        def pooled(product: Tensor) -> Tensor:  # (N, 2, h, w): of the detail, and of the colours
            return resize(torch.cat([part.sum(1, keepdim=True) for part in product.chunk(2, 1)], 1), size)

        xx, yy, tt, xy, xt, yt = (pooled(a * b) for a, b in [(x, x), (y, y), (t, t), (x, y), (x, t), (y, t)])
        energy = xx + yy + tt + 0.01
        inside = resize(inside, size)
        rough = flow - blur(flow, 1, 2)
        bump = rough.abs().sum(1, keepdim=True) + 0.02
        cues = [(term + 0.003).log() / 2 for term in (xx, yy, tt, bump)] + [2 * term / energy for term in (xy, xt, yt)]
        gains = self.weigher([*cues, rough / bump, inside]).clamp(-6, 6).exp()
        trust, inertia, *windows = gains.split([2, 1, 3, 3, 3, 3], 1)

        # Two equations for each pixel's new vector: it should explain the gradients, and stay near the old one.
        trust = trust * inside / energy
        xx, yy, xy, xt, yt = ((trust * term).sum(1, keepdim=True) for term in (xx, yy, xy, xt, yt))
        inertia = 0.05 * inertia + 0.002 * (xx + yy)
        xx, yy = xx + inertia, yy + inertia
        u, v = flow.split(1, 1)
        equations = torch.cat([xx, yy, xy, xx * u + xy * v - xt, xy * u + yy * v - yt], 1)

        # Pool them over ever farther neighbours, as far as those look and move alike. Then solve.
        for step, window in zip((1, 2, 4, 8), windows, strict=True):
            by_colour, by_flow, by_distance = window.split(1, 1)
            colours, moves = (distances(x, shifted(x, SQUARE[1:], step)) for x in (colour, flow))
            costs = (by_colour * colours + by_flow * moves + 0.3 * step * by_distance).clamp(max=20)
            equations = blend(shifted(equations, SQUARE, step), torch.cat([0 * u, -costs], 1))
        xx, yy, xy, across, down = equations.split(1, 1)
        return torch.cat([yy * across - xy * down, xx * down - xy * across], 1) / (xx * yy - xy * xy)

    def forward(self, frame1: Tensor, frame2: Tensor, iters: int = 8, last_only: bool = False) -> Record:
        """As RAFT's, with "flows" alone. Levels of an eighth of the size or less get `iters` passes, others one."""
        images = torch.cat([frame1, frame2]).contiguous() / 64
        levels: list[Any] = []
        while len(levels) < 4 or min(images.shape[2:]) >= 10:
            detail = images - blur(images, 1, 2)
            contrast = blur(detail.abs().mean(1, keepdim=True), 1, 2) + 0.02 / 2 ** len(levels)  # the noise
            levels.append(torch.cat([detail / contrast, images], 1).chunk(2))
            images = resize(blur(images, 1), [(int(side) + 1) // 2 for side in images.shape[2:]])

        flow = torch.zeros_like(levels[-1][0][:, :2])
        flows = []
        for depth in range(len(levels) - 1, 0, -1):
            one, two = levels[depth]
            flow = resize_flow(flow, one.shape[2:])
            found = search(one, two) if depth > 1 and math.prod(one.shape[2:]) <= MAX_SEARCHED else flow.detach()
            for _ in range(iters if depth > 2 else 1):
                if depth > 1:
                    flow = self.match(one, two, found, flow.detach())
                    flows.append(flow)
                flow = self.refine(*levels[depth - 1], one[:, 3:], flow.detach())  # type: ignore[call-arg]
                flows.append(flow)

        near = shifted(flow, SQUARE, 2)
        flows[-1] = blend(near, -2 * distances(flow, near).detach())  # less noise, with the edges kept
        return {"flows": [resize_flow(flow, frame1.shape[2:]) for flow in flows[-1 if last_only else 0 :]]}


# ---- RAFT

VOLUME_BYTES = 2**30  # without gradients, a larger correlation volume may be computed tile by tile


def pad_frames(frames: Tensor) -> tuple[Tensor, Any]:
    """Repeat the edges until the sides are multiples of 8, and 16 at least. Also gives the index that undoes it."""
    height, width = frames.shape[2:]
    down, across = (max(-side % 8, 16 - side) for side in (height, width))
    top = down // 2
    left = across // 2
    if down or across:
        frames = F.pad(frames, (left, across - left, top, down - top), "replicate")
    return frames, (..., slice(top, top + height), slice(left, left + width))


class InstanceNorm(nn.InstanceNorm2d):
    def forward(self, x: Tensor) -> Tensor:
        # CUDA's autocast would run group_norm in float32, and OpenCV cannot read its export.
        if x.device.type != "cpu" or torch.jit.is_tracing():
            return super().forward(x)

        # The same sums in two ways that keep channels_last. In that layout, group_norm's backward is slow.
        if self.training and not x.is_contiguous():
            return torch.cat([F.batch_norm(sample, None, None, training=True) for sample in x.split(1)])
        return F.group_norm(x, self.num_features)


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions, or if `small` a bottleneck of three. The names are those of RAFT's checkpoints."""

    def __init__(self, c_in: int, c_out: int, stride: int, norm: Callable, small: bool) -> None:
        super().__init__()
        if small:
            thin = c_out // 4
            convs = [conv(c_in, thin, 1), conv(thin, thin, 3, stride), conv(thin, c_out, 1)]
        else:
            convs = [conv(c_in, c_out, 3, stride), conv(c_out, c_out, 3)]

        self.depth = len(convs)
        for i, layer in enumerate(convs, 1):
            self.add_module(f"conv{i}", layer)
        for i, layer in enumerate(convs, 1):
            self.add_module(f"norm{i}", norm(layer.out_channels))

        shortcut = nn.Sequential()
        if stride > 1:
            shortcut.extend([conv(c_in, c_out, 1, stride), norm(c_out)])
            self.add_module(f"norm{self.depth + 1}", shortcut[1])  # RAFT's checkpoints hold it under both names
        self.downsample = shortcut

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for i in range(1, self.depth + 1):
            y = getattr(self, f"conv{i}")(y)
            y = getattr(self, f"norm{i}")(y).relu_()
        return (self.downsample(x) + y).relu_()


class Encoder(nn.Sequential):
    """(N, 3, H, W) -> (N, c_out, H/8, W/8)"""

    def __init__(self, c_out: int, norm: Callable, small: bool) -> None:
        super().__init__()
        widths = (32, 32, 64, 96) if small else (64, 64, 96, 128)
        self.conv1 = conv(3, widths[0], 7, stride=2)
        self.norm1 = norm(widths[0])
        self.relu = nn.ReLU(inplace=True)
        for i, stride in enumerate((1, 2, 2), 1):
            first = ResidualBlock(widths[i - 1], widths[i], stride, norm, small)
            self.add_module(f"layer{i}", nn.Sequential(first, ResidualBlock(widths[i], widths[i], 1, norm, small)))
        self.conv2 = conv(widths[3], c_out, 1)

        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")


class Correlation:
    """How well each pixel of frame 1 matches a window of frame 2, at each of its `scales`. Always float32."""

    def __init__(self, first: Tensor, scales: list[Tensor], radius: int) -> None:
        steps = torch.arange(-radius, radius + 1, device=first.device, dtype=torch.float32)
        self.window = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1).view(-1, 2)  # x is the slow index

        self.volumes = []  # each is (N h w, 1, H, W): all pairs of features
        for second in scales:
            queries = first.flatten(2).transpose(1, 2) / math.sqrt(first.shape[1])  # (N, h w, C)
            with torch.autocast(first.device.type, enabled=False):
                self.volumes.append((queries @ second.flatten(2)).reshape(-1, 1, *second.shape[2:]))

    def __call__(self, targets: Tensor) -> Tensor:
        """(N, h, w, 2) positions in frame 2 -> (N, scales x window, h, w). Bilinear, and zero outside."""
        found = []
        for i, volume in enumerate(self.volumes):
            height, width = volume.shape[2:]
            x, y = (targets.reshape(-1, 1, 1, 2) / 2**i + self.window).unbind(-1)
            grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)  # the edges are at -1 and 1
            with torch.autocast(volume.device.type, enabled=False):
                found.append(F.grid_sample(volume, grid, align_corners=False))
        return torch.cat(found, 3).view(*targets.shape[:3], -1).permute(0, 3, 1, 2)


class MotionEncoder(nn.Module):
    """The flow so far and the matches around it -> (N, c_out + 2, h, w), of which the last two are that flow."""

    def __init__(self, c_in: int, c_out: int, small: bool) -> None:
        super().__init__()
        c1, c2, f1, f2 = (96, 96, 64, 32) if small else (256, 192, 128, 64)
        self.convc1 = conv(c_in, c1, 1)
        self.convc2 = None if small else conv(c1, c2)
        self.convf1 = conv(2, f1, 7)
        self.convf2 = conv(f1, f2)
        self.conv = conv(c2 + f2, c_out)

    def forward(self, flow: Tensor, matches: Tensor) -> Tensor:
        matches = self.convc1(matches).relu_()
        if self.convc2:
            matches = self.convc2(matches).relu_()

        moves = self.convf1(flow).relu_()
        moves = self.convf2(moves).relu_()

        motion = self.conv(torch.cat([matches, moves], 1)).relu_()
        return torch.cat([motion, flow.to(motion.dtype)], 1)


class GRU(nn.Module):
    """Its convolutions read (hidden, context, motion), of these `widths`: once with 3x3, or with 1x5 and then 5x1."""

    def __init__(self, widths: list[int], small: bool) -> None:
        super().__init__()
        self.widths = widths
        self.kernels = {"": 3} if small else {"1": (1, 5), "2": (5, 1)}
        for suffix, kernel in self.kernels.items():
            for gate in "zrq":
                self.add_module(f"conv{gate}{suffix}", conv(sum(widths), widths[0], kernel))

    def gate(self, context: Tensor, *names: str) -> Callable:
        """These convolutions as one, of (hidden, motion). The context's share is the same in every iteration."""
        convs = [getattr(self, name) for name in names]
        weight = torch.cat([layer.weight for layer in convs])
        bias = torch.cat([layer.bias for layer in convs])
        padding = convs[0].padding

        of_hidden, of_context, of_motion = weight.split(self.widths, 1)
        others = torch.cat([of_hidden, of_motion], 1)
        share = F.conv2d(context, of_context, bias, padding=padding)
        return lambda *inputs: F.conv2d(torch.cat(inputs, 1), others, padding=padding).add_(share)

    def prepare(self, context: Tensor) -> list[Any]:
        return [(self.gate(context, f"convz{i}", f"convr{i}"), self.gate(context, f"convq{i}")) for i in self.kernels]

    def forward(self, hidden: Tensor, motion: Tensor, gates: list[Any]) -> Tensor:
        for gate_zr, gate_q in gates:
            z, r = gate_zr(hidden, motion).sigmoid_().chunk(2, 1)
            q = gate_q(r * hidden, motion).tanh_()
            hidden = torch.lerp(hidden, q, z)  # (1 - z) hidden + z q
        return hidden


class RAFT(nn.Module):
    """Two (N, 3, H, W) RGB frames in 0..255, of any size -> a dict of tensors; see `forward`."""

    head_names = r"update_block\."  # the tensors that are reinitialised where a starting checkpoint's do not fit

    def __init__(self, small: bool = False, levels: int = 4) -> None:
        super().__init__()
        hidden, context, motion, head = (96, 64, 80, 128) if small else (128, 128, 126, 256)
        self.hidden = hidden
        self.levels = levels
        self.radius = 3 if small else 4
        self.always_tile = False  # --alternate_corr

        # fnet gives the features to match; cnet, from frame 1 alone, the GRU's first state and its context.
        self.fnet = Encoder(128 if small else 256, InstanceNorm, small)
        self.cnet = Encoder(hidden + context, nn.Identity if small else nn.BatchNorm2d, small)

        block: Any = nn.ModuleDict()
        block.encoder = MotionEncoder(levels * (2 * self.radius + 1) ** 2, motion, small)
        block.gru = GRU([hidden, context, motion + 2], small)
        block.flow_head = nn.Sequential(OrderedDict(conv1=conv(hidden, head), relu=nn.ReLU(True), conv2=conv(head, 2)))
        if not small:
            block.mask = nn.Sequential(conv(hidden, head), nn.ReLU(), conv(head, 9 * 64, 1))
        self.update_block = block

    def correlation(self, first: Tensor, second: Tensor) -> Callable:
        """A Correlation; or where its volume would not fit, what gives the same matches in little memory."""
        # Pooling the features equals pooling the volume, at a fraction of the cost. A scale without pixels is zero.
        scales = [second]
        for _ in range(self.levels - 1):
            last = scales[-1]
            scales.append(F.avg_pool2d(last, 2) if min(last.shape[2:]) > 1 else torch.zeros_like(last))

        if not torch.is_grad_enabled():
            volume_bytes = 4 * len(first) * first[0, 0].numel() ** 2
            if self.always_tile or (volume_bytes > VOLUME_BYTES and common.has_folder("prediction")):
                from prediction import tiles

                if self.always_tile or not tiles.fits(volume_bytes, first.device):
                    return lambda targets: tiles.look_up(Correlation, first, scales, self.radius, targets)
        return Correlation(first, scales, self.radius)

    def upsample(self, flow: Tensor, hidden: Tensor) -> Tensor:
        """(N, 2, h, w) -> (N, 2, 8h, 8w)"""
        n, _, h, w = flow.shape
        if "mask" not in self.update_block:  # RAFT-small
            return F.interpolate(8 * flow.contiguous(), (8 * h, 8 * w), mode="bilinear", align_corners=True)

        # Each of a cell's 64 pixels is a learnt convex mix of the flow of the nine cells around it.
        logits = 0.25 * self.update_block.mask(hidden).float()
        mix = logits.permute(0, 2, 3, 1).reshape(-1, 9, 64).softmax(1)  # (N h w, 9, 64)
        near = F.unfold(8 * flow, 3, padding=1).transpose(1, 2).contiguous().view(-1, 2, 9)  # (N h w, 2, 9)
        with torch.autocast(flow.device.type, enabled=False):
            fine = (near @ mix).view(n, h, w, 2, 8, 8)
        return fine.permute(0, 3, 1, 4, 2, 5).reshape(n, 2, 8 * h, 8 * w)

    def forward(
        self, frame1: Tensor, frame2: Tensor, iters: int = 12, start: Tensor | None = None, last_only: bool = False
    ) -> Record:
        """Gives "flows", a list of (N, 2, H, W), one an iteration; "coarse", the last on the 1/8 grid, which can be
        another call's `start`; and both frames' "features". `last_only` upsamples just the last flow."""
        n = frame1.shape[0]
        frames, unpadded = pad_frames(torch.cat([frame1, frame2]) / 127.5 - 1)
        features = self.fnet(frames).float()  # (2N, C, h, w), on the 1/8 grid

        block = self.update_block
        context = self.cnet(frames[:n])
        hidden = context[:, : self.hidden].tanh()
        gates = block.gru.prepare(context[:, self.hidden :].relu())
        correlation = self.correlation(features[:n], features[n:])

        grid = pixel_grid(hidden)
        flow = torch.zeros_like(features[:n, :2]) if start is None else start
        flows = []
        for iteration in range(1, iters + 1):
            # Look at the matches around where the flow points, and correct it.
            flow = flow.detach()
            matches = correlation(grid + flow.permute(0, 2, 3, 1))
            hidden = block.gru(hidden, block.encoder(flow, matches), gates)
            flow = flow + block.flow_head(hidden)

            if iteration == iters or not last_only:
                flows.append(self.upsample(flow, hidden)[unpadded])
        return {"flows": flows, "coarse": flow, "features": features}


def build_model(options: Record, model_file: str | None = None) -> Any:
    """From a row of MODELS, or a model file's "name" and keyword arguments."""
    keywords = dict(options)
    if name := keywords.pop("name", None):
        module = common.import_model("flow", name, model_file)
        return module.build(**options if name in getattr(module, "NAMES", ()) else keywords)
    if "small" in options and options.keys() & {"levels", "thin", "relative"}:
        from compat import quick_raft

        return quick_raft.build(RAFT, **options)

    kind = RAFT if "small" in options else Pyramid
    width = options.get("width", 1)
    if options.keys() - inspect.signature(kind).parameters.keys() or type(width) is not int or not 0 < width <= 512:
        raise UserError(f"--network: the pyramid takes a width of 1 to 512, and RAFT nothing; not {options}")
    return kind(**options)


def estimate(model: nn.Module, frames: Tensor, iters: int) -> Tensor:
    """(N, 2, H, W, 3) RGB in 0..255 -> the last flow, (N, H, W, 2). All that does not train comes this way."""
    device = next(model.parameters()).device
    images = [common.to_images(frame, device) for frame in frames.unbind(1)]
    with torch.no_grad():
        return model(*images, iters=iters, last_only=True)["flows"][-1].permute(0, 2, 3, 1).float()


# ---------------------------------------------------------------- loss and metrics


def l1_loss(output: Record, truth: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """RAFT's sequence loss. Masked pixels count in the divisor, as they do there."""
    errors = [((flow - truth).abs() * mask).mean() for flow in output["flows"]]
    return torch.stack([gamma**age * error for age, error in enumerate(reversed(errors))]).sum()


def robust_loss(output: Record, truth: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """The same of the errors' square roots, so that a few lost vectors do not drown all fine errors."""
    roots = [((flow - truth).abs().sum(1, keepdim=True) + 0.01).sqrt() for flow in output["flows"]]
    return l1_loss({"flows": roots}, torch.zeros_like(mask), mask, gamma)


# A new loss goes here, and --loss names it. `output` is the model's, and also has the two "frames", (N, 3, H, W).
LOSSES = {"l1": l1_loss, "robust": robust_loss}


def losses_of(model: nn.Module, args: Args) -> Record:
    """The losses that --loss may name: ours, and the model's own."""
    losses = LOSSES | getattr(model, "losses", {})
    if "matching" in args.loss:
        from compat import quick_raft

        losses["matching"] = quick_raft.matching_loss
    if set(args.loss) - set(losses) or not len(args.loss) == len(set(args.loss)) == len(args.loss_weights):
        raise UserError(f"--loss {' '.join(args.loss)}: choose among {list(losses)}, each with one of --loss_weights")
    return losses


def compute_loss(output: Record, batch: Record, args: Args, losses: Record = LOSSES) -> tuple[Tensor, Record]:
    """The weighted sum of --loss; and to log, each term and the last flow's end-point error."""
    truth = batch["flow"].permute(0, 3, 1, 2).contiguous()  # (N, 2, H, W)
    in_reach = truth.square().sum(1) < MAX_FLOW**2
    mask = (batch["valid"] & in_reach)[:, None].float()  # (N, 1, H, W)

    terms = {name: losses[name](output, truth, mask, args.gamma) for name in args.loss}
    weighted = [weight * term for weight, term in zip(args.loss_weights, terms.values(), strict=True)]

    errors = (output["flows"][-1].detach() - truth).square().sum(1, keepdim=True).sqrt()
    terms["epe"] = (errors * mask).sum() / mask.sum().clamp(min=1)
    return torch.stack(weighted).sum(), terms


def schedule(run: common.Run, step: int) -> tuple[float, float | None]:
    """--schedule, which RAFT's stages lay out for `spare_steps` more than they run."""
    args = run.args
    drops = [epoch * run.epoch_steps for epoch in args.lr_step]
    return common.lr_schedule(args.schedule, step, run.total_steps + args.spare_steps, args.warmup, drops)


def freeze_batch_norm(model: nn.Module) -> None:
    """Use the running statistics and leave them as they are. Scale and shift still learn."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval()


def score_pair(flow: np.ndarray, truth: np.ndarray, valid: np.ndarray) -> Record:
    """One pair's metrics, or {} if no pixel is valid. A new one is a line here, and --metric can then name it."""
    if not valid.any():
        return {}
    flow, truth = flow[valid], truth[valid]  # (pixels, 2)
    error = np.hypot(*(flow - truth).T, dtype=np.float64)
    length = np.hypot(*truth.T, dtype=np.float64)

    return {
        "pixels": len(error),
        "epe": error.mean(),
        "zero_epe": length.mean(),
        "fl_all": 100 * np.mean((error > 3) & (error > 0.05 * length)),  # KITTI's outliers
        "px1": 100 * np.mean(error < 1),
        "px3": 100 * np.mean(error < 3),
        "px5": 100 * np.mean(error < 5),
    }


HIGHER_IS_BETTER = ("px1", "px3", "px5")  # every other metric is an error
OVER_PIXELS = ("fl_all", "px1", "px3", "px5")  # every other is a mean over pairs


def flow_metrics(scores: list[Record]) -> Record:
    """A set's metrics, from those of its pairs."""
    columns = {name: [score[name] for score in scores] for name in scores[0]}
    pixels = columns.pop("pixels")
    return {
        name: float(np.average(values, weights=pixels if name in OVER_PIXELS else None))
        for name, values in columns.items()
    }


def iterations(args: Args, benchmark: str) -> int:
    """How many refinements to score with: unless a flag or the recipe says, as many as RAFT uses on that benchmark."""
    return args.eval_iters or (24 if benchmark.startswith(("chairs", "kitti")) else 32)


def infer(run: common.Run, model: nn.Module, frames: Tensor, benchmark: str = "") -> np.ndarray:
    """`estimate`, with the benchmark's own iterations and padding."""
    height = frames.shape[2]
    if benchmark.startswith("kitti"):  # all at the bottom; the model itself pads both sides
        frames = torch.cat([frames, *[frames[:, :, -1:]] * (-height % 8)], 2)
    with torch.no_grad(), run.autocast():
        return estimate(model, frames, iterations(run.args, benchmark))[:, :height].cpu().numpy()


def colour_flow(flow: np.ndarray, scale: float) -> np.ndarray:
    """The Middlebury wheel in BGR: hue is direction, and saturation is length as a share of `scale`."""
    scale = max(scale, 1)  # or the noise in a still scene would be drawn at full strength

    # 55 colours, in six ramps: red, yellow, green, cyan, blue, magenta, red.
    corners = [(0, 0, 0, 1, 1, 1, 0), (0, 1, 1, 1, 0, 0, 0), (1, 1, 0, 0, 0, 1, 1)]
    u, v = flow[..., 0], flow[..., 1]
    position = 27 * (np.arctan2(-v, -u) / np.pi + 1)  # 0 to 54
    colour = np.dstack([np.interp(position, (0, 15, 21, 25, 36, 49, 55), channel) for channel in corners])

    # From white at rest to the full colour at `scale`; what is longer still is darker.
    length = np.hypot(u, v)[..., None] / (scale + 1e-5)
    return (255 * np.where(length <= 1, 1 - length * (1 - colour), 0.75 * colour)).astype(np.uint8)


def dis_flow(frames: np.ndarray) -> np.ndarray:
    """OpenCV's DIS at full size, the figure to beat: (2, H, W, 3) uint8 RGB -> (H, W, 2)."""
    _, height, width, _ = frames.shape
    margin = 16 if min(height, width) < 16 else 0  # it cannot take smaller frames
    first, second = (np.pad(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), (0, margin), "edge") for frame in frames)

    dis: Any = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    dis.setFinestScale(0)
    return dis.calc(first, second, None)[:height, :width]


def preview_row(name: str, frame: np.ndarray, flow: np.ndarray, truth: np.ndarray, valid: np.ndarray) -> list[Any]:
    """Frame 1, the truth and the prediction, both on the truth's colour scale."""
    scale = np.hypot(*truth[valid].T).max(initial=0)
    return [
        (frame[..., ::-1], name),
        (colour_flow(truth, scale) * valid[..., None], "truth"),
        (colour_flow(flow, scale), f"predicted, EPE {score_pair(flow, truth, valid).get('epe', math.nan):.2f}"),
    ]


def evaluate(run: common.Run, model: nn.Module, val_sets: Record) -> dict[str, Record]:
    """The metrics of each set. Also writes preview.png."""
    is_last = run.args.test or run.step == run.total_steps
    results = {}
    tiles: list[Any] = []
    for name, dataset in val_sets.items():
        found = {}
        rows = {}
        for batch in run.eval_batches(dataset):
            flows = infer(run, model, batch["frames"], name)
            samples = [batch[key].cpu().numpy() for key in ("frames", "flow", "valid")]
            for index, flow, frames, truth, valid in zip(batch["index"], flows, *samples, strict=True):
                found[index] = score_pair(flow, truth, valid)
                if found[index] and is_last:
                    found[index]["dis_epe"] = score_pair(dis_flow(frames), truth, valid)["epe"]
                if index < max(1, 4 // len(val_sets)):
                    rows[index] = preview_row(name, frames[0], flow, truth, valid)

        scores = list(filter(None, run.gather(found)))
        if not scores:
            raise UserError(f"no pair of {name} has a valid vector; check the truth's encoding")
        settings = {"iters": iterations(run.args, name)}
        results[name] = {"samples": len(scores), **flow_metrics(scores), "settings": settings}
        tiles += itertools.chain(*run.gather(rows))

    run.preview(tiles, columns=3)
    return results


def validate(run: common.Run, val_sets: Record) -> None:
    """Score the model, and with --ema its average."""
    results: Record = {}
    for ending, model in run.models.items():
        results |= evaluate(run, model, {name + ending: pairs for name, pairs in val_sets.items()})
    metric = run.args.metric[0]
    run.report(results, metric, lower=metric not in HIGHER_IS_BETTER)


# ---------------------------------------------------------------- the spec: what rebuilds a model and its input


def read_checkpoint(source: Any, args: Args | None = None) -> Record:
    """Ours as it is. Another project's, or the name of published ones, gets our tensors' names and a spec."""
    if not common.is_name(source):
        source = common.read_checkpoint(source, "flow")
        if "spec" in source:
            return source

    from compat import flow_weights  # RAFT's, torchvision's and SEA-RAFT's

    return flow_weights.translate(source, args, build_model)


def describe(args: Args, checkpoint: Record | None) -> Record:
    row = MODELS.get(args.model or "raft", {"name": args.model})
    stated = checkpoint["spec"]["model"] if checkpoint else None
    return {"model": common.choose_model(args, row, stated)}


def model_settings(options: Record, recipe: str | None, model_file: str | None) -> Record:
    """The values that a model puts in place of the recipe's."""
    if "name" not in options:
        return {} if "small" in options else PYRAMID
    module = common.import_model("flow", options["name"], model_file)
    return module.settings(recipe) if hasattr(module, "settings") else {}


def follow_model(run: common.Run) -> None:
    """Adopt the model's own settings. Fine-tuning also keeps the iterations and the loss that it was trained with."""
    args = run.args
    run.adopt(model_settings(describe(args, run.checkpoint)["model"], args.recipe, args.model_file))
    if args.recipe == "finetune":
        if not run.checkpoint:
            raise UserError("-n finetune starts from trained weights; give them in --checkpoint")
        before = run.checkpoint.get("settings", {})
        run.adopt({name: before[name] for name in ("iters", "eval_iters", "loss", "loss_weights") if name in before})


def probe(model: nn.Module, spec: Record) -> Tensor:
    """A checkpoint stores this answer, which tells an edited network from the one that it was trained in."""
    return estimate(model, 255 * torch.from_numpy(common.pattern(1, 2, 64, 64, 3)), iters=2)


def prepare_model(run: common.Run, spec: Record) -> tuple[Any, nn.Module]:
    """The model with its weights on the device, and the same wrapped for training."""
    args = run.args
    model = build_model(spec["model"], args.model_file)
    if args.alternate_corr:
        if not hasattr(model, "always_tile"):
            raise UserError("--alternate_corr is an option of RAFT, not of this model; leave it out")
        model.always_tile = True

    if run.checkpoint and run.checkpoint["spec"] != spec:  # --network has changed the answer
        run.checkpoint.pop("answer", None)
    return model, run.prepare(model, spec, getattr(model, "head_names", ""), probe, large=min(args.crop_size) >= 256)


def load_model(source: str | Path | Record, model_file: str | None = None) -> Any:
    """A checkpoint of ours or of an original's, in eval mode. A model of your own needs its `model_file` again."""
    checkpoint = read_checkpoint(source)
    model = build_model(checkpoint["spec"]["model"], model_file)
    common.load_weights(model, checkpoint)
    common.check_answer(model, checkpoint, probe)
    return model.eval()


# ---------------------------------------------------------------- prediction


class Predictor:
    """predict = Predictor("best.pth"); predict(picture1, picture2) is float32 (H, W, 2): right and down, in pixels.

    A picture is a path or a BGR uint8 array. `iters` is by default that of the checkpoint's recipe or model, else 32.
    """

    def __init__(self, source: Any, device: Any = "auto", iters: int | None = None, model_file: Any = None) -> None:
        checkpoint = read_checkpoint(source)
        self.device = common.choose_device(device)
        self.model = common.to_device(load_model(checkpoint, model_file), self.device)
        settings = checkpoint.get("settings") or model_settings(checkpoint["spec"]["model"], None, model_file)
        self.iters = iters or settings.get("eval_iters") or 32

    def __call__(self, picture1: Any, picture2: Any) -> np.ndarray:
        return self.batch([(picture1, picture2)])[0]

    def batch(self, pairs: Sequence[tuple[Any, Any]]) -> list[np.ndarray]:
        """A flow for each pair of pictures. Neighbouring pairs of one size go through the model together."""
        stacks = []
        for pair in pairs:
            first, second = map(common.as_picture, pair)
            if first.shape != second.shape:
                raise UserError(f"a pair is {first.shape[:2]} and {second.shape[:2]}; give frames of one size")
            stacks.append(np.stack([first, second]))

        flows: list[np.ndarray] = []
        for _, alike in itertools.groupby(stacks, np.shape):
            frames = torch.from_numpy(np.stack(list(alike))).flip(4)  # (N, 2, H, W, 3), RGB
            with common.full_float32(self.device):
                flows.extend(estimate(self.model, frames, self.iters).contiguous().cpu().numpy())
        return flows


def predict(run: common.Run) -> None:
    from prediction import flows  # over folders and videos, with the results stored as they come

    model, _ = prepare_model(run, describe(run.args, run.checkpoint))
    flows.predict(run, lambda frames: infer(run, model.eval(), frames), colour_flow)


# ---------------------------------------------------------------- flags


def repeats_by_set(text: str) -> Record:
    """--mix, as 'sintel=100,kitti=200'."""
    parts = [part.partition("=") for part in text.split(",")]
    return {name: common.number(int, 1, 10_000)(times or "1") for name, _, times in parts}


def make_parser(recipes: Record) -> common.Parser:
    parser = common.Parser("flow", __doc__, recipes, MODELS)
    side = common.number(int, 1, common.MAX_SIDE)
    refinements = common.number(int, 1, 1000)
    _, *metrics = score_pair(np.ones((1, 2)), np.ones((1, 2)), np.ones(1, bool))  # their names
    truths = ["auto", "dense", "sparse", "by_format"]

    add = parser.group("data")
    add("--validation", "sets to score, the main one first, as kitti sintel_final own", nargs="+")
    add("--mix", "sets to train on and their repeats an epoch, as sintel=100,kitti=200", None, repeats_by_set)
    add("--truth", "whether to augment it as scattered points; by_format: if a png", "auto", truths, older="by_format")
    add("--group_by", "a regular expression: pairs whose path gives the same match stay on one side of the hold-out")

    add = parser.group("model")
    add("--iters", "refinements in training; typed with --test or --predict, in those", 12, refinements)
    add("--eval_iters", "refinements in evaluation; otherwise 24 on Chairs and KITTI, else 32", None, refinements)
    add("--network", "the model's keyword arguments, as json", {}, common.json_object)

    add = parser.group("training")
    add("--crop_size", "of training pairs", [368, 496], side, nargs=2, metavar=("H", "W"))
    add("--zoom", "range of log2 scale", [-0.1, 1.0], common.number(float, -4, 4), nargs=2, metavar=("MIN", "MAX"))
    add("--flip", "mirror training pairs at random", True)
    add("--hard_pairs", "generated pairs have large motion, blur and changing light", True, older=False)
    add("--add_noise", "Gaussian noise on the frames", False)
    add("--loss", f"a weighted sum of: {', '.join(LOSSES)}", ["l1"], nargs="+")
    add("--loss_weights", "one a loss; otherwise 1 each", [1], common.AMOUNT, nargs="+")
    add("--gamma", "each earlier iteration's loss counts this much less", 0.8, common.AMOUNT)
    add("--optimizer", "the optimiser", "adamw", ["adamw", "muon"])
    add("--epsilon", "AdamW's", 1e-8, common.AMOUNT)
    add("--freeze_bn", "keep batch norm's running statistics as they are", False)
    add("--spare_steps", "lay the schedule out for this many more steps than are run", 0, common.NATURAL)
    add("--metric", "best.pth follows the first", ["epe"], metrics, nargs="+")

    add = parser.group("testing")
    add("--alternate_corr", "evaluate tile by tile, in little memory; otherwise only where memory is short", False)

    parser.add_video_flags()
    add = parser.group("prediction")
    add("--flo", "--predict: write the flow itself, beside its picture", True)
    add("--same_scale", "--predict: colour all pairs on one scale", False)
    add("--colour_scale", "--predict: the length in pixels that gets full colour", None, common.number(float, 1, 1e4))

    parser.alias(stage="recipe")
    parser.show("validation", "iters", "crop_size", "same_scale", "flo", "max_side")
    return parser


def parse_args(argv: Sequence[str] | None = None) -> Args:
    if common.has_folder("compat"):
        from compat import raft  # RAFT's and DCEIFlow's spellings, and DCEIFlow's stage

        parser = make_parser(RECIPES | {"chairs2": BASE | raft.CHAIRS2})
        typed = raft.read_flags(parser, argv)
    else:
        parser = make_parser(RECIPES)
        parser.refuse(small="RAFT's own flags need plainvision's folder compat/; or give --model raft_small")
        typed = parser.typed(argv)

    training = not typed.keys() & {"test", "predict"}
    if "iters" in typed and not training:
        typed.setdefault("eval_iters", typed["iters"])
    if "loss" in typed:
        typed.setdefault("loss_weights", [1] * len(typed["loss"]))

    tunes = training and typed.keys() >= {"data", "checkpoint"} and "resume" not in typed
    args = parser.resolve(typed, "finetune" if tunes else "chairs")
    if math.prod(args.crop_size) > MAX_CROP_PIXELS:
        raise UserError(f"--crop_size {args.crop_size} is over the limit of {MAX_CROP_PIXELS:,} pixels; lower it")
    return args


# ---------------------------------------------------------------- main


@common.command()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with common.Run(args, lambda source: read_checkpoint(source, args)) as run:
        follow_model(run)
        if args.predict:
            return predict(run)

        train_set, val_sets, spec = load_data(args, run.checkpoint)
        model, net = prepare_model(run, spec)
        if args.test:
            return run.write_test(evaluate(run, model, val_sets))

        losses = losses_of(model, args)
        kind = common.Muon if args.optimizer == "muon" else torch.optim.AdamW
        optimizer = run.optimizer(kind, model.parameters(), eps=args.epsilon)

        for batches in run.rounds(train_set, optimizer, lambda step: schedule(run, step), score_start=True):
            # RAFT's only matrix products are the correlation and the upsampling, where TF32 rounds flow by 0.1 px.
            torch.backends.cuda.matmul.allow_tf32 = False
            if args.freeze_bn:
                freeze_batch_norm(model)

            for batch in batches:
                frames = [run.images(frame) for frame in batch["frames"].unbind(1)]  # two of (N, 3, H, W)
                inputs = add_noise(frames) if args.add_noise else frames
                with run.autocast():
                    output = net(*inputs, iters=args.iters)
                loss, terms = compute_loss(output | {"frames": frames}, batch, args, losses)
                run.update(loss, **terms)

            validate(run, val_sets)


if __name__ == "__main__":
    main()
