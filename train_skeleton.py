"""Skeleton action recognition with ST-GCN, ST-GCN++ and CTR-GCN, on PYSKL's pickles, configs and checkpoints.

python train_skeleton.py                                    # demo on generated figures
python train_skeleton.py -n small --data my.pkl             # a small set, on a CPU
torchrun --nproc_per_node 8 train_skeleton.py --data ntu60_3danno.pkl --train_split xsub_train
python train_skeleton.py configs/stgcn++/stgcn++_ntu60_xsub_3dkp/j.py --test-best
python train_skeleton.py --checkpoint best.pth --predict clips.pkl
"""

import contextlib
import copy
import functools
import inspect
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or not __package__:  # first: it sets what torch and OpenCV read as they load
    import common
    from common import Args, Record, UserError, log
else:  # installed from the wheel
    from . import common
    from .common import Args, Record, UserError, log

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

# ---------------------------------------------------------------- recipes

NARROW = dict(base_channels=36, num_stages=4, inflate_stages=[3], down_stages=[3])
QUICK = dict(
    backbone=NARROW,
    feats=["j", "b", "jm"],  # one model on three streams, where PYSKL trains a model for each
    clip_len=16,
    normalize_2d="auto",
    fill_gaps=True,
    amp="auto",
    batch_size=32,
    lr=0.1,
    weight_decay=5e-4,
    warmup=50,
)
AUGMENTED = dict(rotation=0.4, scale=0.2, shortest=0.5, occlusion=0.9)
MUON = dict(optimizer="muon", lr=0.02, weight_decay=0.1, warmup=20)
RECIPES: dict[str, Record] = {
    "demo": dict(QUICK, total_iter=1000, eval_steps=250),
    "small": dict(QUICK | AUGMENTED | MUON, total_iter=720, eval_steps=240, label_smoothing=0.1),
    "pyskl": dict(epochs=16, repeat=5, batch_size=128, gpu_batch=16, lr=0.1, weight_decay=5e-4),
}

# ---------------------------------------------------------------- data

# Throughout: N clips, M persons, T frames, V joints, C channels.

LAYOUTS = {  # child-parent; the joint that is nobody's child is the centre
    "nturgb+d": "0-1,1-20,2-20,3-2,4-20,5-4,6-5,7-6,8-20,9-8,10-9,11-10,12-0,13-12,14-13,15-14,16-0,17-16,18-17,"
    "19-18,21-7,22-7,23-11,24-11",
    "coco": "15-13,13-11,16-14,14-12,11-5,12-6,9-7,7-5,10-8,8-6,5-0,6-0,1-0,3-1,2-0,4-2",
    "openpose": "4-3,3-2,7-6,6-5,13-12,12-11,10-9,9-8,11-5,8-2,5-1,2-1,0-1,15-0,14-0,17-15,16-14",
    "handmp": "1-0,2-1,3-2,4-3,5-0,6-5,7-6,8-7,9-0,10-9,11-10,12-11,13-0,14-13,15-14,16-15,17-0,18-17,19-18,20-19",
}
BONE_PARTNERS = {"nturgb+d": {21: 22, 23: 24}, "coco": {11: 0, 12: 0}, "openpose": {1: 0, 0: 0}}  # if not the parent
MAX_SAMPLE = 2**24  # views x persons x frames x joints; PYSKL's largest has 50,000


@functools.cache
def edges_of(layout: str) -> list[tuple[int, int]]:
    """(child, parent) pairs. A user's own edges, as in 0-1,1-2, are turned towards the first joint named."""
    text = LAYOUTS.get(layout, layout)
    if not re.fullmatch(r"\s*\d{1,9}-\d{1,9}([\s,]+\d{1,9}-\d{1,9})*[\s,]*", text):
        raise UserError(f"layout {layout:.60}: give --layout {', '.join(LAYOUTS)}, or --edges as in 0-1,1-2,1-3")

    edges = [(int(a), int(b)) for a, b in re.findall(r"(\d+)-(\d+)", text)]
    if np.max(edges) >= common.MAX_JOINTS:
        raise UserError(f"--edges names joint {np.max(edges)}; the limit is {common.MAX_JOINTS} joints, from 0")
    if layout in LAYOUTS:
        return edges

    to_centre = hop_counts(edges)[edges[0][0]]
    return [(a, b) if to_centre[a] > to_centre[b] else (b, a) for a, b in edges]


def hop_counts(edges: Sequence[tuple[int, int]]) -> np.ndarray:
    """(V, V) lengths of the shortest paths; inf between parts that no edge joins."""
    joints = np.max(edges) + 1
    hops = np.full((joints, joints), np.inf, np.float32)
    for a, b in edges:
        hops[a, b] = hops[b, a] = 1
    np.fill_diagonal(hops, 0)

    for via in range(joints):  # Floyd-Warshall
        hops = np.minimum(hops, hops[:, via, None] + hops[via])
    return hops


@functools.cache
def hops_of(layout: str) -> np.ndarray:
    return hop_counts(edges_of(layout))


@functools.cache
def joint_count(layout: str) -> int:
    return int(np.max(edges_of(layout))) + 1


def layout_for(joints: int) -> str | None:
    return next((name for name in LAYOUTS if joint_count(name) == joints), None)


# ---- The pipeline
#
# A clip is a dict. "x" is (M, T, V, C); the first "dims" channels are coordinates, and a further one is the score.
# An unseen joint is zero. Each step changes the clip in place, and takes the options of its namesake in PYSKL.


def shortest_arc(vector: np.ndarray, target: Sequence[int]) -> np.ndarray:
    """The rotation that turns `vector` onto the unit vector `target`."""
    x, y, z = vector.tolist()  # numpy's cross product takes longer than all the rest
    u, v, w = target
    axis = [y * w - z * v, z * u - x * w, x * v - y * u]
    if sum(map(abs, axis)) < 1e-6:
        return np.eye(3)
    length = math.hypot(*axis)
    angle = math.atan2(length, x * u + y * v + z * w)
    return cv2.Rodrigues(np.multiply(axis, angle / length))[0]


def cast(x: np.ndarray, dtype: Any) -> np.ndarray:
    """To float32 or float16. numpy's own cast between the two is slow."""
    tensor = torch.from_numpy(x)
    return (tensor.half() if dtype == np.float16 else tensor.float()).numpy()


def normalize_3d(
    clip: Record, zaxis: Any = (0, 1), xaxis: Any = (8, 4), align_spine: bool = True, align_center: bool = True
) -> None:
    """Centre the main person's first pose, and find the "rotation" that stands it upright."""
    x = cast(clip["x"], np.float32)
    nonzero = x != 0
    seen = nonzero[..., 0] | nonzero[..., 1] | nonzero[..., 2]  # (M, T, V); faster than any() over so short an axis
    present = seen.any(2)  # (M, T)
    if not present.any():
        return

    # The person who is there longest comes first, and frames without that person are dropped.
    lead = present.sum(1).argmax()
    persons = [lead, *(person for person in range(len(x)) if person != lead)]
    x = x.take(persons, 0).compress(present[lead], 1)
    seen = seen.take(persons, 0).compress(present[lead], 1)

    if align_center:
        middle = 1 if x.shape[2] == 25 else -1  # NTU's spine; otherwise PYSKL takes the last joint
        x -= np.tile(x[0, 0, middle], (x.shape[2], 1))  # a whole pose, since numpy is slow along an axis of three
        x[~seen] = 0
    x = clip["x"] = cast(x, clip["x"].dtype)  # PYSKL rounds to float16 here too

    if align_spine:
        if max(*zaxis, *xaxis) >= x.shape[2]:
            raise UserError(
                "PreNormalize3D names joints that the clips lack; set zaxis and xaxis, or align_spine=False"
            )
        pose = x[0, 0].astype(np.float64)
        spine = pose[zaxis[1]] - pose[zaxis[0]]
        shoulders = pose[xaxis[0]] - pose[xaxis[1]]
        upright = shortest_arc(spine, (0, 0, 1))
        facing = shortest_arc(upright @ shoulders, (1, 0, 0))
        clip["rotation"] = (facing @ upright).T.astype(np.float32)


def normalize_2d(
    clip: Record, img_shape: Any = (1080, 1920), threshold: float = 0.01, mode: str = "fix", min_box: float = 10
) -> None:
    """Map pixels to [-1, 1]: the whole image ("fix"), or the box around the clip's joints ("auto")."""
    x = clip["x"]
    clip["dims"] = 2
    seen = x[..., 2] > threshold if x.shape[3] == 3 else np.ones(x.shape[:3], bool)

    if mode == "fix":
        height, width = clip.get("img_shape", img_shape)[:2]
        half = np.array([width, height], np.float32) / 2
        x[..., :2] = (x[..., :2] - half) / half
    elif seen.any():
        points = x[seen][:, :2]
        low, high = points.min(0), points.max(0)
        if (high - low > min_box).all():  # PYSKL leaves a box of under 10 pixels as it is
            x[..., :2] = (x[..., :2] - (low + high) / 2) / (high - low) * 2
    x[~seen, :2] = 0


def fill_joints(x: np.ndarray, seen: np.ndarray, layout: str) -> None:
    """Fill in one person's (T, V, dims) where not `seen` (T, V), from the nearest joints that have no gaps.

    A joint's offset from those is interpolated over time, so it moves with the body. One never seen lies on them.
    """
    hops = hops_of(layout)
    whole: Any = seen.all(0)
    for joint in np.argsort(-seen.sum(0), kind="stable")[whole.sum() :]:  # those with the fewest gaps first
        nearest = whole & (hops[joint] == hops[joint].min(where=whole, initial=np.inf))
        anchor = x[:, nearest].sum(1) / max(nearest.sum(), 1)  # (T, dims); zero while all joints have gaps
        times = np.flatnonzero(seen[:, joint])
        offsets = (x[:, joint] - anchor)[times]

        x[:, joint] = anchor
        for axis in range(x.shape[2] if len(times) else 0):
            x[:, joint, axis] += np.interp(np.arange(len(x)), times, offsets[:, axis])
        whole[joint] = True


def fill_gaps(clip: Record, layout: str) -> None:
    """Leave no joint unseen: a zero among coordinates is a leap across the picture. Runs once, at loading."""
    x = clip["x"].astype(np.float32)
    dims = clip["dims"]
    seen = x[..., :dims].any(3) & (x[..., dims:] > 0.01).all(3)  # (M, T, V)
    if not seen.any():
        clip["x"][:] = 0
        return

    # Empty slots go, and so do the frames before the first person comes and after the last has left.
    times = np.flatnonzero(seen.any((0, 2)))
    kept = seen.any((1, 2)), slice(times[0], times[-1] + 1)
    x = x[kept]
    for person, person_seen in zip(x, seen[kept], strict=True):
        fill_joints(person[..., :dims], person_seen, layout)
    x[..., dims:] = 1  # the score, for weights that take one
    clip["x"] = x.astype(clip["x"].dtype)


def random_occlusion(clip: Record, layout: str, share: float) -> None:
    """In a `share` of the samples, hide some joints throughout and fill them in. Shorter gaps need no training."""
    _, frames, joints, _ = clip["x"].shape
    most = 3 * joints // 10  # a skeleton of three joints has none to spare
    if not most or np.random.rand() >= share:
        return
    for x in clip["x"][..., : clip["dims"]]:
        order = np.random.permutation(joints)
        if np.random.rand() < 0.5:  # neighbours, as when a limb is covered
            order = order[np.argsort(hops_of(layout)[order[0], order], kind="stable")]
        hidden = order[: np.random.randint(most) + 1]
        seen = np.ones((frames, joints), bool)
        seen[:, hidden] = False
        fill_joints(x, seen, layout)


def random_rotation(clip: Record, theta: float = 0.3) -> None:
    dims = clip["dims"]
    axes = np.eye(3) if dims == 3 else np.eye(3)[2:]  # a 2D pose turns about z alone
    matrix = np.eye(3)
    for axis in axes:
        angle = np.random.uniform(-theta, theta)
        matrix = matrix @ cv2.Rodrigues(axis * angle)[0]
    clip["x"][..., :dims] = clip["x"][..., :dims] @ matrix[:dims, :dims].astype(np.float32)


def random_scale(clip: Record, scale: Any = 0.2) -> None:
    dims = clip["dims"]
    clip["x"][..., :dims] *= 1 + np.random.uniform(-1, 1, dims) * scale


def random_noise(clip: Record, sigma: float = 0.01, base: str = "frame", shared: bool = False) -> None:
    """Move each joint by about `sigma` times the size of its person, in that frame or in the whole clip."""
    x = clip["x"][..., : clip["dims"]]
    persons, frames, joints, dims = x.shape
    present = x.any((2, 3), keepdims=True)

    over = (2,) if base == "frame" else (1, 2)
    high = x.max(over, keepdims=True, where=present, initial=-1e9)
    low = x.min(over, keepdims=True, where=present, initial=1e9)
    size = np.linalg.norm(high - low, axis=3, keepdims=True) * present  # (M, T, 1, 1); 0 in an empty frame

    shape = (persons, 1 if shared else frames, joints)
    direction = np.random.uniform(-1, 1, (*shape, dims))
    direction /= np.linalg.norm(direction, axis=3, keepdims=True)
    x += direction * np.random.randn(*shape, 1) * sigma * size


def bones(x: np.ndarray, layout: str, scored: bool) -> np.ndarray:
    """Each joint less its parent. Scores are averaged, not subtracted."""
    partners = dict(edges_of(layout)) | BONE_PARTNERS.get(layout, {})
    other = x[:, :, [partners.get(joint, joint) for joint in range(x.shape[2])]]
    result = x - other
    if scored:
        result[..., 2] = (x[..., 2] + other[..., 2]) / 2
    return result


def motion(x: np.ndarray, scored: bool) -> np.ndarray:
    """The next frame less this one; zero in the last frame."""
    result = np.zeros_like(x)
    result[:, :-1] = x[:, 1:] - x[:, :-1]
    if scored:
        result[:, :-1, :, 2] = (x[:, 1:, :, 2] + x[:, :-1, :, 2]) / 2
    return result


def features(
    clip: Record, dataset: str = "nturgb+d", feats: Sequence[str] = ("j",), axis: int = -1, has_z: bool = False
) -> None:
    """The input streams, side by side: joints (j), bones (b), and the motion of each (jm, bm)."""
    x = clip["x"]
    flat = clip["dims"] == 2 or dataset in ("coco", "openpose", "handmp")  # PYSKL takes these three for 2D, always
    scored = x.shape[3] == 3 and flat and not has_z

    streams = []
    for name in feats:
        stream = bones(x, dataset, scored) if name.startswith("b") else x
        if name.endswith("m"):
            stream = motion(stream, scored and dataset != "handmp")  # PYSKL subtracts a hand's scores
        streams.append(stream)
    clip["x"] = streams[0] if len(streams) == 1 else np.concatenate(streams, axis)


def spread_frames(length: int, clip_len: int, rng: Any) -> np.ndarray:
    """One frame from each of `clip_len` equal parts of `length` frames."""
    if length < 2 * clip_len:  # parts of one or two frames: skip the spare frames at random places
        skips = np.zeros(clip_len + 1, int)
        skips[rng.choice(clip_len + 1, length - clip_len, replace=False)] = 1
        return np.arange(clip_len) + skips.cumsum()[:-1]
    bounds = np.arange(clip_len + 1) * length // clip_len
    return bounds[:-1] + rng.randint(np.diff(bounds))


def uniform_sample(
    clip: Record,
    clip_len: int,
    num_clips: int = 1,
    p_interval: Any = 1,
    seed: int = 255,
    test_mode: Any = None,
    decode: bool = False,
) -> None:
    """`num_clips` views of `clip_len` frames. The draws are PYSKL's, in its order, so that test scores agree."""
    rng: Any = np.random.RandomState(seed) if clip["test"] else np.random
    total = clip["x"].shape[1]
    low, high = np.broadcast_to(p_interval, 2)

    views = []
    for view in range(num_clips):
        # A view is taken from a window, which covers a random share of the clip.
        length = max(1, int((low + rng.rand() * (high - low)) * total))
        offset = rng.randint(total - length + 1)

        if length >= clip_len:
            frames = spread_frames(length, clip_len, rng)
        elif decode:  # UniformSampleDecode loops a short window, and UniformSample runs on past its end
            frames = (rng.randint(length) + np.arange(clip_len)) % length
        elif clip["test"]:
            start = view if length < num_clips else view * length // num_clips
            frames = start + np.arange(clip_len)
        else:
            frames = rng.randint(length) + np.arange(clip_len)
        views.append((frames + offset) % total)

    clip["x"] = clip["x"].take(np.concatenate(views), 1)  # (M, views x clip_len, V, C)
    clip["views"] = num_clips


def pad_to(clip: Record, length: int, mode: str = "loop") -> None:
    total = clip["x"].shape[1]
    if total > length:
        raise UserError(f"clip {clip['id']} has {total} frames: raise PadTo's length of {length}")
    clip["x"] = clip["x"].take(np.arange(length) % total, 1)
    if mode == "zero":
        clip["x"][:, total:] = 0


def format_input(clip: Record, num_person: int = 2, mode: str = "zero") -> None:
    """Fill `num_person` slots -> (views, M, T, V, C). PYSKL's mode "loop" fills with zeros too."""
    persons, frames, joints, channels = clip["x"].shape
    x = np.zeros((num_person, frames, joints, channels), np.float32)
    x[:persons] = clip["x"][:num_person]
    clip["x"] = x.reshape(num_person, clip.get("views", 1), -1, joints, channels).swapaxes(0, 1)


STEPS: Record = {
    "PreNormalize3D": normalize_3d,
    "PreNormalize2D": normalize_2d,
    "RandomOcclusion": random_occlusion,
    "RandomRot": random_rotation,
    "RandomScale": random_scale,
    "RandomGaussianNoise": random_noise,
    "GenSkeFeat": features,
    "UniformSample": uniform_sample,
    "UniformSampleFrames": uniform_sample,
    "UniformSampleDecode": functools.partial(uniform_sample, decode=True),
    "PadTo": pad_to,
    "FormatGCNInput": format_input,
}


@functools.cache
def further_steps() -> Record:
    """The steps that the files in models/skeleton/ bring along."""
    files = [common.import_model("skeleton", name) for name in common.model_files("skeleton")]
    return {kind: step for file in files for kind, step in getattr(file, "STEPS", {}).items()}


def options_of(step: Record) -> Record:
    return {name: value for name, value in step.items() if name != "type"}


def option(pipeline: list[Record], name: str, default: Any = None) -> Any:
    """The value of an option, in the first step that sets it."""
    return next((step[name] for step in pipeline if name in step), default)


def view_count(pipeline: list[Record]) -> int:
    return option(pipeline, "num_clips", 1) * (2 if option(pipeline, "double") else 1)


def default_pipelines(
    args: Args, layout: str, entry: Record, persons: int, dims: int = 0, feats: Sequence[str] = ()
) -> dict[str, list[Record]]:
    """PYSKL's usual pipelines, for annotations such as `entry`."""
    streams = {"type": "GenSkeFeat", "dataset": layout, "feats": feats or args.feats}
    if (dims or guess_dims([entry])[0]) == 3:
        first = {"type": "PreNormalize3D", "align_spine": layout == "nturgb+d"}  # it knows only NTU's spine
        streams["has_z"] = True
    elif "img_shape" in entry:  # also the size for a later clip that comes without one
        first = {"type": "PreNormalize2D", "mode": args.normalize_2d, "img_shape": list(map(int, entry["img_shape"]))}
    else:
        first = {"type": "PreNormalize2D", "mode": args.normalize_2d if "normalize_2d" in args.typed else "auto"}

    if args.fill_gaps and first["type"] == "PreNormalize2D":
        first["min_box"] = 0  # so that coordinates may also be in 0..1

    hide = [{"type": "RandomOcclusion", "layout": layout, "share": args.occlusion}] if args.occlusion else []
    augment = []
    if args.scale:
        augment.append({"type": "RandomScale", "scale": args.scale})
    if args.rotation:
        augment.append({"type": "RandomRot", "theta": args.rotation})

    sample = {"type": "UniformSample", "clip_len": args.clip_len}
    last = {"type": "FormatGCNInput", "num_person": persons}
    return {
        "train": [*hide, first, *augment, streams, sample | {"p_interval": [args.shortest, 1]}, last],
        "val": [first, streams, sample, last],
        "test": [first, streams, sample | {"num_clips": args.test_clips}, last],
    }


def make_sample(clip: Record, pipeline: list[Record], test: bool) -> np.ndarray:
    """Run the pipeline on a clip from `prepare_clip` -> (views, M, T, V, C)."""
    clip = clip | {"test": test}
    for step in pipeline:
        if step["type"] == "PreNormalize3D":  # before all else, on the type of float that was stored
            normalize_3d(clip, **options_of(step))

    x = clip["x"] = cast(clip["x"], np.float32)
    if "rotation" in clip:
        clip["x"] = (x.reshape(-1, 3) @ clip["rotation"]).reshape(x.shape)

    for step in pipeline:
        if step["type"] != "PreNormalize3D":
            function = STEPS.get(step["type"]) or further_steps()[step["type"]]
            function(clip, **options_of(step))
    return clip["x"]


class Clips(torch.utils.data.Dataset):
    """The clips of one split, held once for all workers, and the pipeline that makes samples of them."""

    def __init__(
        self,
        clips: common.Packed,
        pipeline: list[Record],
        test: bool,
        repeat: int = 1,
        split: str = "val",
        class_prob: Sequence[int] | None = None,  # how often a pass takes each clip, by its label
    ) -> None:
        copies = [class_prob[clip["label"]] for clip in clips] if class_prob else 1
        self.order = np.arange(len(clips)).repeat(copies)
        self.clips = clips
        self.pipeline = pipeline
        self.test = test
        self.repeat = repeat
        self.split = split
        self.checksum = common.data_checksum(clips, [])

    def __len__(self) -> int:
        return len(self.order) * self.repeat

    def __getitem__(self, index: int) -> Record:
        clip = self.clips[self.order[index % len(self.order)]]
        return {"clips": make_sample(clip, self.pipeline, self.test), "label": clip["label"]}


def is_finite(x: np.ndarray) -> bool:
    if x.dtype == np.float16:  # numpy is ten times as fast on the bits: the exponent of NaN and inf is all ones
        return bool((x.view(np.uint16) & 0x7C00).max() < 0x7C00)
    return bool(np.isfinite(x).all())


def clean_clip(entry: Record, shape: tuple[int, int], source: str, dims: int = 0) -> Record:
    """An annotation as a clip of `shape` (V, C): unseen joints are zero, and a score is the last channel."""
    x = entry["keypoint"]
    if not x.size:  # nobody, or no frame
        x = np.zeros((1, 1, *shape), x.dtype)
    elif x.shape[-1] == 2 and shape[1] == 3 and dims != 3:
        seen = (x != 0).any(-1).astype(np.float16)
        x = np.concatenate([x, entry.get("keypoint_score", seen)[..., None]], -1)
        dims = 2
    check_shape(x.shape[-2:], shape, dims, f"{source}: clip {entry['id']}")

    x = x.astype(np.float16 if x.dtype == np.float16 else np.float32)  # a copy; float16 halves a large set
    if not is_finite(x):
        x[~np.isfinite(x).all(-1)] = 0

    clip = {"x": x, "dims": dims or shape[1], "id": entry["id"], "label": entry.get("label", -1)}
    if "img_shape" in entry:
        clip["img_shape"] = entry["img_shape"]
        clip["dims"] = dims or 2  # for an older run, whose spec has no "dims"
    return clip


def prepare_clip(entry: Record, pipeline: list[Record], spec: Record, source: str) -> Record:
    """The work that is done once for a clip, and not for each sample."""
    joints = joint_count(spec["model"]["layout"])
    channels = spec["model"]["in_channels"] // len(option(pipeline, "feats", ["j"]))
    dims = dims_of(pipeline) or spec.get("dims", 0)
    clip = clean_clip(entry, (joints, 3 if spec.get("fill_gaps") else channels), source, dims)
    if spec.get("fill_gaps"):
        fill_gaps(clip, spec["model"]["layout"])
        clip["x"] = clip["x"][..., :channels]
    return clip


def dims_of(pipeline: list[Record]) -> int:
    """2 or 3; or 0 for a pipeline that does not tell."""
    kinds = {step["type"] for step in pipeline}
    if "PreNormalize3D" in kinds:
        return 3
    return 2 if "PreNormalize2D" in kinds else 0


def shows_somebody(clip: Record, pipeline: list[Record]) -> bool:
    """Whether any joint of a prepared clip reaches the model."""
    x = clip["x"]
    if dims_of(pipeline) != 3:  # PreNormalize3D moves somebody to the first slot
        x = x[: option(pipeline, "num_person", 2)]
    if clip["dims"] == 2 and x.shape[3] == 3:
        x = x[x[..., 2] > pipeline[0].get("threshold", 0.01)]
    return any(x[..., : clip["dims"]].flat)  # this mostly ends at the first number


def pack(entries: list[Record], pipeline: list[Record], spec: Record, source: str, free: bool = False) -> common.Packed:
    """With `free`, each entry gives up its arrays as it is packed, so that the set is never in memory twice."""
    empty = []

    def clips() -> Iterator[Record]:
        for entry in entries:
            clip = prepare_clip(entry, pipeline, spec, source)
            if not shows_somebody(clip, pipeline):
                empty.append(clip["id"])
            if free:
                entry["keypoint"] = entry["keypoint_score"] = None
            yield clip

    packed = common.Packed(clips())
    if empty:
        found = f"{source}: {len(empty)} of {len(entries)} clips, such as {empty[0]}, {NOBODY}"
        if len(empty) == len(entries):
            raise UserError(f"{found}; if the detector gives no scores, leave them out")
        log(f"warning: {found}; they are kept, as empty input")
    return packed


# ---- Annotations and splits


def read_annotations(path: str) -> Record:
    """A PYSKL pickle, or one clip as .npy -> {"annotations", "split", ...}, each annotation with its "id"."""
    if path.lower().endswith(".npy"):  # noqa: SIM108 (a further format is one more branch)
        data: Any = {"keypoint": read_array(path)}
    else:
        data = common.read_pickle(path)

    if not isinstance(data, dict):
        data = {"annotations": data}
    elif "keypoint" in data:  # one clip, as pose extraction writes it for a video
        data = {"annotations": [{"frame_dir": path} | data]}

    check_structure(data, path)
    for index, entry in enumerate(data["annotations"]):
        entry["id"] = str(entry.get("filename", entry.get("frame_dir", index)))
    return data


def read_array(path: str) -> np.ndarray:
    try:
        return np.load(io.BytesIO(common.read_bytes(path)))
    except (ValueError, EOFError, MemoryError):
        raise UserError(f"{path}: not a plain numpy array; save (M, T, V, C) numbers with np.save") from None


def read_side_files(entries: list[Record]) -> None:
    """Kinetics' annotations list people row by row, and keep the rows in other pickles."""
    if rowwise := [entry for entry in entries if "frame_inds" in entry]:
        with refusals():
            common.import_file("compat/pyskl.py", "Kinetics' format").unpack_rows(rowwise, common.read_pickle)


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """The files in compat/ and models/ import nothing of ours, so they refuse with a ValueError."""
    try:
        yield
    except ValueError as error:
        raise UserError(str(error)) from None


def hold_out(entries: Sequence[Record], source: str) -> dict[str, list[str]]:
    """A fixed, random fifth of the ids as "val". Clips that share an id may be of one video, so they stay together."""
    counts = Counter(entry["id"] for entry in entries)
    ids = np.array(list(counts))
    held_out = np.random.default_rng(0).permutation(len(ids)) < len(ids) / 5
    log(f"{source} has no split: a fixed, random fifth of the clips is held out as val; --test_split all tests all")

    commonest, count = counts.most_common(1)[0]
    if count > 1:
        if len(ids) == 1:
            raise UserError(f"{source}: every clip has the id {commonest!r}; give each its own frame_dir")
        log(f"warning: ids repeat, such as {commonest}; clips with the same id go into the same split")
    return {"train": ids[~held_out].tolist(), "val": ids[held_out].tolist(), "all": ids.tolist()}


def choose_splits(args: Args, data: Record) -> dict[str, str]:
    """The name of the split for each role that this command needs: "train", "val" and "test"."""
    names = list(map(str, data.get("split") or ["train", "val"]))
    train = args.train_split or next((name for name in names if "train" in name.lower()), "train")
    val = args.val_split or partner_split(train, names)

    test = args.test_split or val
    if "val_split" in args.typed and "test_split" not in args.typed:  # it overrules a config's test split too
        test = val
    return {"test": test} if args.test else {"train": train, "val": val, "test": test}


def partner_split(train: str, names: list[str]) -> str:
    """The split to validate on: xsub_val for xsub_train, and a validation split before a test split."""
    candidates = [train.replace("train", word) for word in ("val", "valid", "validation", "test")]
    for kind in ("val", "test"):
        candidates += [name for name in names if common.split_of(name) == kind]
    return next((name for name in candidates if name in names and name != train), "val")


def split_annotations(args: Args, data: Record) -> dict[str, list[Record]]:
    """The annotations of each split that this command needs, by the split's name."""
    source = args.data or "generated figures"
    splits = data.get("split") or hold_out(data["annotations"], source)

    chosen = {}
    for name in dict.fromkeys(choose_splits(args, data).values()):
        ids = set(map(str, splits.get(name, [])))
        chosen[name] = [entry for entry in data["annotations"] if entry["id"] in ids]
        if not chosen[name]:
            raise UserError(f"{source}: no clip in split {name}; --train_split and --val_split take {list(splits)}")
        if lost := ids - {entry["id"] for entry in chosen[name]}:
            log(f"warning: {len(lost)} ids of split {name} have no annotation, such as {min(lost)}")
    return chosen


def generate_annotations(count: int = 1800) -> Record:
    """The demo's data: noisy 2D figures. The class is the limb that swings, and whether slowly or fast."""
    rng = np.random.default_rng(0)
    parents = dict(edges_of("coco"))
    limbs = [(7, 9), (13, 15), (8, 10), (14, 16)]
    # Each joint's offset from its parent at rest, as x + iy: a bone then turns by one multiplication.
    rest = [0, -1 - 1j, 1 - 1j, -1, 1, -2 + 2j, 2 + 2j, -1 + 3j, 1 + 3j, 3j, 3j, 1 + 6j, -1 + 6j, 4j, 4j, 4j, 4j]

    entries = []
    for index in range(count):
        label = index % 8
        limb, fast = divmod(label, 2)
        time = np.linspace(0, 1, rng.integers(24, 60))

        # Every bone drifts, and those of one limb also swing.
        angles = rng.normal(0, 0.2, (17, 1)) + rng.normal(0, 0.4, (17, 1)) * (time - 0.5)  # (V, T)
        cycles = rng.uniform(0.8, 1.2) * (3 if fast else 1)
        angles[limbs[limb], :] += rng.uniform(0.3, 0.8) * np.sin(2 * np.pi * (cycles * time + rng.random()))

        joints = np.zeros((17, len(time)), complex)
        for joint in range(1, 17):
            joints[joint] = joints[parents[joint]] + rest[joint] * np.exp(1j * angles[joint])

        xy = np.stack([joints.T.real, joints.T.imag], -1)  # (T, V, 2)
        pixels = xy * rng.uniform(10, 20) + rng.uniform(100, 180, 2) + rng.normal(0, 2, xy.shape)
        entries.append({"id": str(index), "label": label, "keypoint": pixels[None].astype(np.float32)})

    names = [" ".join(words) for words in itertools.product(("left", "right"), ("arm", "leg"), ("slow", "fast"))]
    return {"annotations": entries, "names": names, "split": {"train": range(400, count), "val": range(400)}}


def load_data(args: Args, checkpoint: Record | None, spec: Record | None = None) -> tuple[Any, Record, Record]:
    """The training set, the sets for "val" and "test", and `spec`, which only a continued run brings along."""
    if not args.data and args.recipe != "demo":
        raise UserError("--data is missing: name a PYSKL pickle")
    source = args.data or "generated figures"
    data = read_annotations(args.data) if args.data else generate_annotations()

    roles = choose_splits(args, data)
    splits = split_annotations(args, data)
    entries = list(itertools.chain(*splits.values()))
    read_side_files(entries)
    for entry in entries:
        tidy_annotation(entry, source)
        entry["label"] = read_label(entry, source)

    if not spec:
        check_splits(roles, splits, data, source)
        spec = describe(args, checkpoint, data, entries)
    check_labels(roles, splits, len(spec["names"]), source)
    check_clips(entries, spec, source)

    sets = {}
    packed: Record = {}  # val and test are mostly one split, which is held once
    disjoint = len(set(map(id, entries))) == len(entries)
    for role, name in roles.items():
        pipeline = spec["pipelines"][role]
        if name not in packed:
            packed[name] = pack(splits[name], pipeline, spec, source, free=disjoint)
        if role == "train":
            sets[role] = Clips(packed[name], pipeline, False, args.repeat, name, args.class_prob)
        else:
            sets[role] = Clips(packed[name], pipeline, True, split=name)

    log_data(packed, sets["test"], spec, source)
    return sets.pop("train", None), sets, spec


# ---- Checks and guesses on users' data. None of the method is here: it goes on at "model".

NOBODY = "show nobody: every joint is zero or NaN, or has a score of about 0"


def log_data(packed: Record, test_set: Clips, spec: Record, source: str) -> None:
    counts = ", ".join(f"{len(clips)} clips in {name}" for name, clips in packed.items())
    views, persons, frames, joints, channels = test_set[0]["clips"].shape
    log(f"data: {source}, {counts}; {len(spec['names'])} classes, layout {spec['model']['layout']}")
    log(f"input: {persons} persons, {frames} frames, {joints} joints, {channels} channels; {views} views in the test")


def check_structure(data: Record, path: str) -> None:
    entries = data.get("annotations")
    if not isinstance(entries, list | tuple) or {isinstance(entry, dict) for entry in entries} != {True}:
        raise UserError(f"{path}: no annotations; it should be a dict of 'split' and 'annotations' (docs/skeleton.md)")

    splits = {} if data.get("split") is None else data["split"]
    if not isinstance(splits, dict) or not all(isinstance(ids, Collection) for ids in splits.values()):
        raise UserError(f"{path}: 'split' must be a dict from each split's name to a list of its ids")


def numbers(record: Record, field: str, where: str) -> np.ndarray:
    with contextlib.suppress(ValueError):  # which numpy raises for lists of unequal lengths
        array = np.asarray(record.get(field))
        if array.dtype.kind in "biuf":
            return array
    raise UserError(f"{where}: '{field}' is missing, ragged or not numbers; give one array, with 0 for what is unseen")


def tidy_annotation(entry: Record, source: str) -> None:
    """Check an annotation's arrays, and give each its full shape. An optional field that is None is removed."""
    where = f"{source}: clip {entry['id']}"
    x = numbers(entry, "keypoint", where)
    if x.size and (x.ndim not in (3, 4) or x.shape[-1] not in (2, 3)):
        raise UserError(f"{where} needs a 'keypoint' array of (M, T, V, 2 or 3), not {x.shape}")
    x = entry["keypoint"] = x[None] if x.ndim == 3 else x

    if entry.get("keypoint_score") is None or not x.size:
        entry.pop("keypoint_score", None)
    elif (scores := numbers(entry, "keypoint_score", where)).squeeze().shape == x[..., 0].squeeze().shape:
        entry["keypoint_score"] = scores.reshape(x.shape[:3])
    else:
        raise UserError(f"{where}: keypoint_score must be {x.shape[:3]}, keypoint's shape less its last axis")

    if entry.get("img_shape") is None:
        entry.pop("img_shape", None)
    else:
        entry["img_shape"] = read_image_shape(entry, where)


def read_image_shape(entry: Record, where: str) -> tuple:
    size = numbers(entry, "img_shape", where)
    if size.shape not in ((2,), (3,)) or not 0 < size.min() <= size.max() < math.inf:
        raise UserError(f"{where} has the img_shape {size.tolist()!s:.40}; give (height, width), or leave it out")
    return tuple(entry["img_shape"][:2])  # an image's own shape also has its channels


def read_label(entry: Record, source: str) -> int:
    label = entry.get("label")
    if isinstance(label, int | float | np.number) and 0 <= label < common.MAX_CLASSES and label == int(label):
        return int(label)
    fix = f"give one whole number from 0 and below the limit of {common.MAX_CLASSES:,} classes"
    raise UserError(f"{source}: clip {entry['id']} has the label {label!r:.40}; {fix}")


def check_shape(found: Sequence[int], wanted: Sequence[int], dims: int, where: str) -> None:
    """Both are (joints, channels)."""
    if found[0] != wanted[0]:
        fix = "give --edges that reach every joint, counted from 0"
        if fits := layout_for(found[0]):
            fix += f", or use the layout {fits}"
        raise UserError(f"{where} has {found[0]} joints, and the model {wanted[0]}; {fix}")
    if found[1] < dims:
        raise UserError(f"{where} is 2D, but is to be read as 3D; use a 2D model or config, or --dims 2")
    if found[1] != wanted[1]:
        fix = "use a model or a config made for such data: 2D, 2D with scores, or 3D"
        raise UserError(f"{where} has {found[1]} channels, and the model takes {wanted[1]}; {fix}")


def check_splits(roles: dict[str, str], splits: dict[str, list[Record]], data: Record, source: str) -> None:
    """Say which splits are left out, and catch validation clips that would be trained on."""
    if unused := [str(name) for name in data.get("split") or () if name not in splits]:
        chosen = ", ".join(f"--{role}_split {name}" for role, name in roles.items())
        log(f"splits: {chosen}; not used: {', '.join(unused)}")

    if "train" in roles:
        for name in sorted(splits.keys() - {roles["train"]}):
            check_overlap(splits[roles["train"]], splits[name], f"{source}: {roles['train']} and {name}")


def check_overlap(train: list[Record], held_out: list[Record], both: str) -> None:
    trained_on = {entry["id"] for entry in train}
    shared = Counter(entry["id"] for entry in held_out if entry["id"] in trained_on)
    if shared:
        example, count = shared.most_common(1)[0]
        found = f"{both} share {len(shared)} ids, such as {example}"
        if count > 1:
            raise UserError(f"{found}, which {count} clips have; give each clip its own frame_dir")
        log(f"warning: {found}, so the figures will be too high")


def check_labels(roles: dict[str, str], splits: dict[str, list[Record]], classes: int, source: str) -> None:
    labels = {entry["label"] for entry in itertools.chain(*splits.values())}
    if max(labels) >= classes:
        fix = "they start at 1, so subtract 1" if min(labels) == 1 else "raise num_classes, or use other weights"
        raise UserError(f"{source}: labels reach {max(labels)}, but the model has {classes} classes from 0; {fix}")
    if "train" not in roles:
        return

    taught = {entry["label"] for entry in splits[roles["train"]]}
    if len(taught) < 2:
        raise UserError(f"{source}: a single class in {roles['train']} leaves nothing to learn; add another's clips")
    if min(labels) > 0:
        log(f"warning: labels start at {min(labels)}, so class 0 has no clip; the numbers are kept as they are")
    if untaught := set(range(min(labels), classes)) - taught:
        log(f"warning: {len(untaught)} classes, such as {min(untaught)}, have no clip in {roles['train']}")


def check_clips(entries: list[Record], spec: Record, source: str) -> None:
    """Speak up about clips that the pipeline would misread or cut."""
    pipeline = spec["pipelines"]["test"]
    dims = dims_of(pipeline) or spec.get("dims")
    seeming, reason, sure = guess_dims(entries)
    if sure and dims not in (None, seeming):
        log(f"warning: {source} looks {seeming}D, as {reason}, but this model reads it as {dims}D")

    if dims_of(pipeline) == 2 and option(pipeline, "mode", "fix") != "auto":
        check_image_shapes(entries[:500], source)
        if unsized := sum("img_shape" not in entry for entry in entries):
            size = tuple(option(pipeline, "img_shape", (1080, 1920)))
            log(f"warning: {unsized} clips have no img_shape; their (height, width) is taken to be {size}")

    slots = option(pipeline, "num_person", 2)
    if crowded := sum(len(entry["keypoint"]) > slots for entry in entries):
        log(f"warning: {crowded} clips hold more than {slots} people; the first {slots} are used (see --num_person)")


def check_image_shapes(entries: list[Record], source: str) -> None:
    outside = outside_if_reversed = 0  # clips in which a quarter of the joints leave the image
    for entry in entries:
        if "img_shape" in entry and entry["keypoint"].size:
            points = entry["keypoint"][..., :2]
            height, width = entry["img_shape"]
            outside += (points > (width, height)).any(-1).mean() > 0.25
            outside_if_reversed += (points > (height, width)).any(-1).mean() > 0.25
    if outside > 0.05 * len(entries) + 4 * outside_if_reversed:
        raise UserError(f"{source}: joints fit the image only with img_shape reversed; write it as (height, width)")

    poses = sample_poses(entries)
    if len(poses) and poses[..., :2].max() < 2:
        log(f"warning: {source}: x and y stay below 2 but are scaled as pixels; multiply them by the image's size")


def sample_poses(entries: list[Record]) -> np.ndarray:
    """(poses, V, C): a few poses from each of up to 200 clips. There are none if nobody is seen."""
    arrays = [entry["keypoint"] for entry in entries if entry["keypoint"].size]
    shape = arrays[0].shape[-2:] if arrays else (1, 2)
    found = [np.zeros((0, *shape), np.float32)]
    for x in arrays[:: len(arrays) // 200 + 1]:
        if x.shape[-2:] == shape:  # clean_clip names the others
            poses = np.where(np.isfinite(x), x, 0).reshape(-1, *shape)
            poses = poses[poses[..., :2].any((1, 2))]
            found.append(poses[:: len(poses) // 8 + 1].astype(np.float32))
    return np.concatenate(found)


def guess_dims(entries: list[Record]) -> tuple[int, str, bool]:
    """Whether the clips are 2D or 3D, the reason, and whether that is beyond doubt."""
    poses = sample_poses(entries)
    if poses.shape[2] == 2 or not len(poses):
        return 2, "the joints have two coordinates", len(poses) > 0

    # Detectors' scores stray a little out of [0, 1], COCO's visibility reaches 2, and -1 can mark an unseen joint.
    xy, third = poses[..., :2], poses[..., 2]
    if third.max() > 2 or third[third != -1].min(initial=0) < -0.1:
        return 3, f"the third channel runs from {third.min():.3g} to {third.max():.3g}, unlike a score", True
    if np.abs(xy).max() > 20:
        return 2, "x and y are pixels, and the third channel has the range of a score", True
    if "img_shape" in entries[0] and xy.min() > -0.1:
        return 2, "img_shape is given, and the third channel could be a score", False
    return 3, "x and y are not pixels, though the third channel could be a score", False


def choose_dims(args: Args, entries: list[Record]) -> int:
    if args.dims:
        return args.dims

    dims, reason, sure = guess_dims(entries)
    if dims == 3 and "img_shape" in entries[0]:
        reason += ", so img_shape is ignored"
        sure = False
    log(f"{'' if sure else 'warning: '}the clips are read as {dims}D: {reason}; --dims overrides that")
    return dims


def given_layout(args: Args, data: Record) -> str | None:
    """The skeleton that the flags or the pickle state, if any."""
    if args.layout or args.edges or data.get("edges") is None:
        return args.layout or args.edges

    edges = numbers(data, "edges", args.data or "the input")
    if edges.size and edges.shape[1:] != (2,):
        raise UserError(f"{args.data or 'the input'}: 'edges' must be pairs of joints, as in [(0, 1), (1, 2)]")
    return ",".join(f"{a:.0f}-{b:.0f}" for a, b in edges)


def guess_layout(poses: np.ndarray, dims: int, source: str) -> str:
    """The layout with as many joints as `poses`, checked against them: other skeletons have that count too."""
    joints = poses.shape[1]
    layout = layout_for(joints)
    if not layout:
        fix = f"give --edges, as in 0-1,1-2,1-3; the limit is {common.MAX_JOINTS} joints"
        raise UserError(f"{source}: no layout has {joints} joints; {fix}")

    doubts = []
    if (layout, dims) in {("coco", 3), ("openpose", 3), ("nturgb+d", 2)}:
        doubts.append(f"that layout is seldom {dims}D")
    if not edges_are_bones(poses[..., :dims], layout):
        doubts.append("its edges join joints that lie far apart")

    fix = "give the skeleton with --layout or --edges"
    if len(doubts) == 2:
        raise UserError(f"{source} has the {joints} joints of {layout}, but {' and '.join(doubts)}; {fix}")
    if doubts:
        log(f"warning: the layout is taken to be {layout}, for its {joints} joints, but {doubts[0]}; {fix}")
    else:
        log(f"the layout is taken to be {layout}, for its {joints} joints; --layout or --edges overrides that")
    return layout


def edges_are_bones(poses: np.ndarray, layout: str) -> bool:
    """A body's bones average 0.3 to 0.45 of the distance between two joints; a wrong skeleton's, 0.6 to 1.1."""
    seen = np.abs(poses).sum(2) > 0  # (poses, V)
    both = seen[:, :, None] & seen[:, None]
    distances = np.linalg.norm(poses[:, :, None] - poses[:, None], axis=3)
    distances = (distances * both).sum(0) / both.sum(0).clip(1)  # (V, V), the mean over poses

    bone = np.mean([distances[edge] for edge in edges_of(layout)])
    nearest = np.sort(distances)[:, 1].mean()  # in shapeless data all distances are alike, and tell nothing
    return bool(bone <= max(0.55 * distances.mean(), 1.5 * nearest))


# ---------------------------------------------------------------- model

MODELS: dict[str, Record] = {  # Recognizer's arguments; further models are the files in models/skeleton/
    "stgcn": dict(graph="stgcn_spatial"),
    "stgcn++": dict(graph="spatial", gcn_adaptive="init", gcn_with_res=True, tcn_type="mstcn"),
    "ctrgcn": dict(graph="spatial", ctr=True, data_bn_type="MVC"),
}


def adjacency(layout: str, mode: str, max_hop: int = 1) -> np.ndarray:
    """(K, V, V): in subset k, joint w receives the sum over v of x[v] * A[k, v, w]."""

    def normalized(matrix: np.ndarray) -> np.ndarray:
        return matrix / np.maximum(matrix.sum(0), 1)

    edges = edges_of(layout)
    children, parents = zip(*edges, strict=True)
    joints = joint_count(layout)
    inward = np.zeros((joints, joints))
    inward[parents, children] = 1

    if mode == "spatial":  # the joint itself, its parent, its children
        return np.stack([np.eye(joints), normalized(inward), normalized(inward.T)])
    if mode == "binary_adj":
        return (inward + inward.T)[None]
    if mode != "stgcn_spatial":
        raise UserError(f"the graph {mode} is not supported; use spatial, stgcn_spatial or binary_adj")

    # ST-GCN's partition: the joint itself, then for each hop the neighbours away from the centre and towards it.
    hops = hop_counts(edges)
    near = normalized(1.0 * (hops <= max_hop))
    centre = min(set(parents) - set(children), default=parents[0])
    to_centre = np.where(hops[centre] <= max_hop, hops[centre], np.inf)  # as in PYSKL, all far joints tie
    outer = to_centre[:, None] >= to_centre

    subsets = [near * (hops == 0)]
    for hop in range(1, max_hop + 1):
        ring = near * (hops == hop)
        subsets += [ring * outer, ring * ~outer]
    return np.stack(subsets)


# The units below take and give (N M, C, T, V). Their attribute names are PYSKL's, so its checkpoints load.


def pointwise(c_in: int, c_out: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(c_in, c_out, 1, (stride, 1)), nn.BatchNorm2d(c_out))


class TemporalConv(nn.Module):
    def __init__(self, c_in: int, c_out: int, kernel: int, stride: int, dilation: int = 1, bn: bool = True) -> None:
        super().__init__()
        padding = dilation * (kernel // 2)
        self.conv = nn.Conv2d(c_in, c_out, (kernel, 1), (stride, 1), (padding, 0), (dilation, 1))
        self.bn = nn.BatchNorm2d(c_out) if bn else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x))


class GraphConv(nn.Module):
    """The spatial unit of ST-GCN and ST-GCN++: a 1x1 convolution for each subset, summed along the graph."""

    def __init__(self, c_in: int, c_out: int, A: Tensor, adaptive: str | None, with_res: bool) -> None:
        super().__init__()
        self.adaptive = adaptive
        self.with_res = with_res

        # ST-GCN++ learns the graph itself; ST-GCN keeps it, and learns a weight for each edge.
        if adaptive == "init":
            self.A = nn.Parameter(A.clone())
        else:
            self.register_buffer("A", A.clone())
        if adaptive == "importance":
            self.PA = nn.Parameter(torch.ones_like(A))
        elif adaptive == "offset":
            self.PA = nn.Parameter(torch.empty_like(A).uniform_(-1e-6, 1e-6))

        self.bn = nn.BatchNorm2d(c_out)
        self.conv = nn.Conv2d(c_in, len(A) * c_out, 1)
        self.down = pointwise(c_in, c_out) if with_res and c_in != c_out else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        A: Tensor = self.A
        if self.adaptive == "importance":
            A = A * self.PA
        elif self.adaptive == "offset":
            A = A + self.PA

        # With channels last, the sum over joints and subsets is one matmul and needs no copy.
        n, _, t, v = x.shape
        y = self.conv(x).permute(0, 2, 3, 1).reshape(n * t, v * len(A), -1)  # (N M T, V K, C)
        graph = A.permute(2, 1, 0).reshape(1, v, -1).expand(n * t, -1, -1)  # (N M T, V, V K)
        y = torch.bmm(graph, y).view(n, t, v, -1).permute(0, 3, 1, 2)

        y = self.bn(y)
        if self.with_res:
            y = y + self.down(x)
        return y.relu_()


class MultiScaleConv(nn.Module):
    """The temporal unit of ST-GCN++: four dilated convolutions, a max-pool and a 1x1, side by side."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        width = channels // 6
        widths = [channels - 5 * width] + [width] * 4  # the first branch takes the remainder

        tails: list[nn.Module] = []
        for dilation, own in enumerate(widths[:4], 1):
            tails.append(TemporalConv(own, own, 3, stride, dilation, bn=False))
        tails.append(nn.MaxPool2d((3, 1), (stride, 1), (1, 0)))

        self.branches = nn.ModuleList()
        for own, tail in zip(widths, tails, strict=True):
            self.branches.append(nn.Sequential(*pointwise(channels, own), nn.ReLU(inplace=True), tail))
        self.branches.append(nn.Conv2d(channels, width, 1, (stride, 1)))

        self.transform = nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(True), nn.Conv2d(channels, channels, 1))
        self.bn = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        y = torch.cat([branch(x) for branch in self.branches], 1)
        return self.bn(self.transform(y))


class ChannelTopology(nn.Module):
    """One subset of CTR-GCN's spatial unit: each channel refines the shared graph."""

    def __init__(self, c_in: int, c_out: int) -> None:
        super().__init__()
        reduced = 8 if c_in <= 16 else c_in // 8
        self.conv1 = nn.Conv2d(c_in, reduced, 1)
        self.conv2 = nn.Conv2d(c_in, reduced, 1)
        self.conv3 = nn.Conv2d(c_in, c_out, 1)
        self.conv4 = nn.Conv2d(reduced, c_out, 1)

    def forward(self, x: Tensor, mean: Tensor, A: Tensor, alpha: Tensor) -> Tensor:
        differences = self.conv1(mean).transpose(2, 3) - self.conv2(mean)  # (N M, reduced, V, V)
        graph = self.conv4(differences.tanh()) * alpha + A  # (N M, C, V, V)
        return self.conv3(x) @ graph


class CTRGraphConv(nn.Module):
    """The spatial unit of CTR-GCN."""

    def __init__(self, c_in: int, c_out: int, A: Tensor) -> None:
        super().__init__()
        self.A = nn.Parameter(A.clone())
        self.alpha = nn.Parameter(torch.zeros(1))
        self.convs = nn.ModuleList(ChannelTopology(c_in, c_out) for _ in A)
        self.down = pointwise(c_in, c_out) if c_in != c_out else nn.Identity()
        self.bn = nn.BatchNorm2d(c_out)
        nn.init.constant_(self.bn.weight, 1e-6)  # the unit starts as its residual

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean(2, keepdim=True)  # over time; it commutes with the 1x1 convolutions that follow
        y = sum(conv(x, mean, self.A[k], self.alpha) for k, conv in enumerate(self.convs))
        return F.relu(self.down(x) + self.bn(y))


class CTRTemporalConv(nn.Module):
    """The temporal unit of CTR-GCN: two dilated convolutions, a max-pool and a 1x1, side by side."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        width = channels // 4
        tails: list[list[nn.Module]] = [
            [TemporalConv(width, width, 5, stride, dilation=1)],
            [TemporalConv(width, width, 5, stride, dilation=2)],
            [nn.MaxPool2d((3, 1), (stride, 1), (1, 0)), nn.BatchNorm2d(width)],
        ]
        self.branches = nn.ModuleList(nn.Sequential(*pointwise(channels, width), nn.ReLU(), *tail) for tail in tails)
        self.branches.append(pointwise(channels, channels - 3 * width, stride))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(torch.cat([branch(x) for branch in self.branches], 1))


def ctr_units(c_in: int, c_out: int, stride: int, A: Tensor) -> dict[str, nn.Module]:
    units = {"gcn1": CTRGraphConv(c_in, c_out, A), "tcn1": CTRTemporalConv(c_out, stride)}
    for conv in nn.ModuleDict(units).modules():
        if isinstance(conv, nn.Conv2d) and conv.bias is not None:
            nn.init.kaiming_normal_(conv.weight, mode="fan_out")
            nn.init.zeros_(conv.bias)
    return units


def stage_shapes(
    c_in: int, base: int, ratio: float, count: int, inflate: Sequence[int], down: Sequence[int]
) -> Iterator[tuple[int, int, int, int]]:
    """(stage, c_in, c_out, stride) for each block. Stages count from 1, and the first only widens the input."""
    yield 1, c_in, base, 1
    c_in = base
    inflations = 0
    for stage in range(2, count + 1):
        if stage in inflate:
            inflations += 1
        c_out = int(base * ratio**inflations + 1e-4)
        yield stage, c_in, c_out, 2 if stage in down else 1
        c_in = c_out


class Block(nn.Module):
    """A spatial unit, then a temporal one, with a residual around both."""

    def __init__(self, units: dict[str, nn.Module], residual: nn.Module | None, dropout: float) -> None:
        super().__init__()
        self.names = list(units)
        for name, unit in units.items():
            self.add_module(name, unit)
        self.residual = residual
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        spatial, temporal = (getattr(self, name) for name in self.names)
        y = F.dropout(temporal(spatial(x)), self.dropout, self.training)
        if self.residual is None:
            return y.relu()
        return (y + self.residual(x)).relu_()


class Recognizer(nn.Module):
    """(N, M persons, T frames, V joints, C) -> (N, classes) logits. MODELS holds the arguments of the three models."""

    def __init__(
        self,
        num_classes: int = 60,
        layout: str = "nturgb+d",
        graph: str = "spatial",
        max_hop: int = 1,
        in_channels: int = 3,
        num_person: int = 2,
        data_bn_type: str = "VC",
        base_channels: int = 64,
        ch_ratio: float = 2,
        num_stages: int = 10,
        inflate_stages: Sequence[int] = (5, 8),
        down_stages: Sequence[int] = (5, 8),
        ctr: bool = False,
        gcn_adaptive: str | None = "importance",
        gcn_with_res: bool = False,
        tcn_type: str = "unit_tcn",
        tcn_dropout: float = 0,
        dropout: float = 0,
    ) -> None:
        super().__init__()
        A = torch.tensor(adjacency(layout, graph, max_hop), dtype=torch.float32)
        stages = stage_shapes(in_channels, base_channels, ch_ratio, num_stages, inflate_stages, down_stages)

        blocks = nn.Sequential()
        for stage, c_in, c_out, stride in stages:
            if ctr:
                units = ctr_units(c_in, c_out, stride, A)
            elif stage == 1 and c_in == c_out:
                continue  # as in PYSKL
            else:
                tcn = MultiScaleConv(c_out, stride) if tcn_type == "mstcn" else TemporalConv(c_out, c_out, 9, stride)
                units = {"gcn": GraphConv(c_in, c_out, A, gcn_adaptive, gcn_with_res), "tcn": tcn}
            residual = nn.Identity() if (c_in, stride) == (c_out, 1) else TemporalConv(c_in, c_out, 1, stride)
            blocks.append(Block(units, residual, tcn_dropout) if stage > 1 else Block(units, None, 0))

        # The input is normalised for each joint and channel; with "MVC", for each person's slot too.
        slots = num_person if data_bn_type == "MVC" else 1
        data_bn = nn.BatchNorm1d(slots * A.shape[1] * in_channels)

        self.blocks_name = "net" if ctr else "gcn"
        self.backbone: Any = nn.ModuleDict({"data_bn": data_bn, self.blocks_name: blocks})
        if ctr:
            self.backbone.register_buffer("A", A)  # unused, but in PYSKL's checkpoints

        self.dropout = dropout
        linear = nn.Linear(c_out, num_classes)
        nn.init.normal_(linear.weight, std=0.01)
        nn.init.zeros_(linear.bias)
        self.cls_head: Any = nn.ModuleDict({"fc_cls": linear})

    @staticmethod
    def distinct_persons(clips: Tensor) -> tuple[list[int], list[int]]:
        """Of the N M persons, those present and one absent one a slot; and for each person, its place among these."""
        slots = clips.shape[1]
        present = clips.flatten(2).ne(0).any(2).flatten().tolist()
        first_absent: dict[int, int] = {}
        twins = [i if there else first_absent.setdefault(i % slots, i) for i, there in enumerate(present)]
        distinct, spread = np.unique(twins, return_inverse=True)
        return distinct.tolist(), spread.tolist()

    def forward(self, clips: Tensor, share_absent: bool = False) -> Tensor:
        """`share_absent` is for eval mode, where an all-zero person's features depend only on the slot."""
        n, m, t, v, c = clips.shape
        data_bn = self.backbone.data_bn
        x = clips.permute(0, 1, 3, 4, 2).contiguous()  # a strided batch norm exports wrongly on torch 2.5
        x = data_bn(x.view(-1, data_bn.num_features, t))
        x = x.view(n * m, v, c, t).permute(0, 3, 1, 2).contiguous()  # (N M, T, V, C): persons join the batch

        if share_absent:
            distinct, spread = self.distinct_persons(clips)
            x = x[distinct]
        x = self.backbone[self.blocks_name](x.permute(0, 3, 1, 2))
        x = x.mean((2, 3))  # over frames and joints
        if share_absent:
            x = x[spread]

        x = x.view(n, m, -1).mean(1)  # over persons
        return self.cls_head.fc_cls(F.dropout(x, self.dropout, self.training))


def build_model(options: Record, model_file: Any = None) -> nn.Module:
    """The model of spec["model"]. With "arch", that is the file of this name in models/skeleton/, or `model_file`."""
    options = dict(options)
    build: Any = Recognizer
    if "arch" in options:
        name = options.pop("arch")
        file = common.import_model("skeleton", name, model_file)
        build = getattr(file, name) if name in getattr(file, "NAMES", ()) else file.build
        A = adjacency(options.pop("layout"), options.pop("graph", "spatial"), options.pop("max_hop", 1))
        options["A"] = torch.tensor(A, dtype=torch.float32)

    try:
        inspect.signature(build).bind(**options)
    except TypeError as error:
        raise UserError(f"the model's arguments: {error}; check --backbone, the config or the model's file") from None
    return build(**options)


def model_name(options: Record) -> str:
    if "arch" in options:
        return options["arch"]
    if options.get("ctr"):
        return "ctrgcn"
    return "stgcn++" if options.get("tcn_type") == "mstcn" else "stgcn"


def model_recipe(args: Args, checkpoint: Record | None) -> Record:
    """What the model's file changes in the recipe. Typed flags stay."""
    name = args.recipe and choose_architecture(args, checkpoint).get("arch")
    recipes = getattr(common.import_model("skeleton", name, args.model_file), "RECIPES", {}) if name else {}
    return {flag: value for flag, value in recipes.get(args.recipe, {}).items() if flag not in args.explicit}


def read_architecture(checkpoint: Record) -> Record:
    """A model's arguments, as far as the shapes in a PYSKL checkpoint tell. Strides are taken to be the usual."""
    state = checkpoint["state_dict"]
    if "cls_head.fc_cls.weight" in state:
        head = {"num_classes": len(state["cls_head.fc_cls.weight"]), "num_person": 2}
        if found := read_recognizer(state):
            return head | found
        for name in common.model_files("skeleton"):
            recognise = getattr(common.import_model("skeleton", name), "read_architecture", None)
            if recognise and (found := recognise(state)):
                return head | {"arch": name} | found

    known = ", ".join([*MODELS, *common.model_files("skeleton")])
    fix = "for a backbone, add --model; for another model, copy its file to models/skeleton/"
    raise UserError(f"{checkpoint['source']} is no whole model of {known}; {fix}")


def read_recognizer(state: dict[str, Tensor]) -> Record | None:
    if (first := state.get("backbone.net.0.gcn1.convs.0.conv3.weight")) is not None:
        name = "ctrgcn"
    elif (first := state.get("backbone.gcn.0.gcn.conv.weight")) is not None:
        name = "stgcn++" if "backbone.gcn.0.tcn.transform.0.weight" in state else "stgcn"
    else:
        return None

    widths = [len(value) for key, value in state.items() if re.fullmatch(r"backbone\.\w+\.\d+\.gcn1?\.bn\.bias", key)]
    wider = [stage for stage, (before, after) in enumerate(itertools.pairwise(widths), 2) if before != after]
    plain = dict(ctr=False, data_bn_type="VC", gcn_adaptive="importance", gcn_with_res=False, tcn_type="unit_tcn")
    sizes = dict(base_channels=widths[0], num_stages=len(widths), inflate_stages=wider, down_stages=wider)
    return plain | MODELS[name] | sizes | {"in_channels": first.shape[1]}


def describe(args: Args, checkpoint: Record | None, data: Record, entries: list[Record]) -> Record:
    """`spec`: the model's arguments, the pipelines and the class names, which a checkpoint stores."""
    ours = checkpoint.get("spec") if checkpoint else None
    trained = ours if args.test or args.predict else None
    if args.config:
        spec = describe_config(args, data, entries)
    elif trained:
        spec = with_typed_flags(args, trained)
    else:
        spec = describe_data(args, checkpoint, data, entries)

    check_size(spec)
    known = trained["names"] if trained else []
    return spec | {"names": class_names(args, data, spec["model"]["num_classes"], known)}


def describe_data(args: Args, checkpoint: Record | None, data: Record, entries: list[Record]) -> Record:
    """A model and pipelines that fit the data, the flags, and the weights if there are any."""
    source = args.data or "the input"
    poses = sample_poses(entries)
    if not len(poses):
        raise UserError(f"{source}: the clips {NOBODY}")

    args = Args(**vars(args) | model_recipe(args, checkpoint))
    model = choose_architecture(args, checkpoint)
    dims = choose_dims(args, entries)
    model["layout"] = given_layout(args, data) or model.get("layout") or guess_layout(poses, dims, source)

    feats = choose_feats(args, checkpoint, model)
    channels = 3 if any("keypoint_score" in entry for entry in entries) else poses.shape[2]
    if args.fill_gaps:  # scores only mark the gaps: as input, they would tie the model to one pose estimator
        channels = dims
    model = sizes_for(entries, channels, len(feats)) | model

    # The image's size can serve to normalise only if every clip has one.
    example = next((entry for entry in entries if "img_shape" not in entry), entries[0])
    pipelines = default_pipelines(args, model["layout"], example, model["num_person"], dims, feats)
    spec = {"model": model, "pipelines": pipelines, "dims": dims, "fill_gaps": args.fill_gaps}

    # For tools/label_video.py: how long an action takes, and what tools/video_to_clips.py has measured.
    spec["frames"] = float(np.median([entry["keypoint"].shape[1] for entry in entries if entry["keypoint"].size]))
    spec["from_videos"] = data.get("from_videos")

    file = common.import_model("skeleton", model["arch"], args.model_file) if "arch" in model else None
    if adapt := getattr(file, "adapt", None):  # a model that wants another input
        with refusals():
            return adapt(spec, edges_of(model["layout"]))
    return spec


def sizes_for(entries: list[Record], channels: int, streams: int) -> Record:
    """The model's arguments that follow from the data."""
    most = max(len(entry["keypoint"]) for entry in entries)
    return {
        "in_channels": channels * streams,
        "num_person": 2 if most > 1 else 1,
        "num_classes": max(entry.get("label", 0) for entry in entries) + 1,
    }


def choose_architecture(args: Args, checkpoint: Record | None) -> Record:
    """The model's arguments that do not follow from the data: the weights' own, unless --model names another."""
    name = args.model or "stgcn++"
    model = {"arch": name} if args.model_file or name not in MODELS else dict(MODELS[name])
    model |= args.backbone

    if checkpoint and (found := architecture_of(checkpoint, args.model)):
        model = found | args.backbone if "backbone" in args.typed else found
    if args.num_person:
        model["num_person"] = args.num_person
    if not (args.test or args.predict):
        model.pop("num_classes", None)  # training gets a head for its own data
    return model


def architecture_of(checkpoint: Record, name: str | None = None) -> Record | None:
    """With `name`, None for weights that are no whole model of that name, such as a bare backbone."""
    try:
        found = dict(checkpoint["spec"]["model"]) if checkpoint.get("spec") else read_architecture(checkpoint)
    except UserError:
        if name:
            return None
        raise
    return found if name in (None, model_name(found)) else None


def choose_feats(args: Args, checkpoint: Record | None, model: Record) -> list[str]:
    """The streams: as typed, or else those that the weights were trained on."""
    if not checkpoint or "in_channels" not in model:
        return args.feats

    fits = model["in_channels"] / len(args.feats) in (2, 3)
    if "feats" in args.typed:
        if not fits:
            raise UserError(f"--feats: {checkpoint['source']} takes {model['in_channels']} channels, 2 or 3 a stream")
        return args.feats
    if checkpoint.get("spec"):
        return option(checkpoint["spec"]["pipelines"]["test"], "feats", ["j"])

    feats = args.feats if fits else ["j"]
    if named := re.search(r"(?:^|/|_3dkp_|_hrnet_)([jb]m?|limb)(\.pth)?$", checkpoint["source"]):  # as in PYSKL's zoo
        feats = [named[1].replace("limb", "b")]
    assumed = f"--feats {' '.join(feats)} and --clip_len {args.clip_len} are assumed"
    log(f"warning: {checkpoint['source']} does not record its input, so {assumed}; give its config, or those flags")
    return feats


def describe_config(args: Args, data: Record, entries: list[Record]) -> Record:
    """A config states it all, but it may name a layout that only a fork of PYSKL has."""
    model = {"num_person": 2} | args.backbone
    pipelines = copy.deepcopy(args.pipelines)
    if args.layout or args.edges or model["layout"] not in LAYOUTS:
        if not (layout := given_layout(args, data)):
            raise UserError(f"{args.config}: the layout {model['layout']} is unknown here; give its --edges")
        model["layout"] = layout
        set_option(pipelines, "GenSkeFeat", "dataset", layout)

    if option(pipelines["test"], "num_person", 2) is None:  # PoseC3D draws everybody
        set_option(pipelines, "FormatGCNInput", "num_person", max(1, *(len(entry["keypoint"]) for entry in entries)))

    dims = dims_of(pipelines["test"]) or choose_dims(args, entries)
    check_config_dims(args, dims, entries)
    return {"model": model, "pipelines": pipelines, "dims": dims}


def check_config_dims(args: Args, dims: int, entries: list[Record]) -> None:
    seeming, reason, sure = guess_dims(entries)
    if args.dims and args.dims != dims:
        raise UserError(f"--dims {args.dims} does not go with {args.config}, which has PreNormalize{dims}D")
    if sure and seeming != dims and "dims" not in args.typed:
        fix = f"use a {seeming}D config, or insist with --dims {dims}"
        raise UserError(f"{args.config} is for {dims}D clips, but the clips look {seeming}D, as {reason}; {fix}")


def set_option(pipelines: dict[str, list[Record]], kind: str, name: str, value: Any) -> bool:
    """Set an option of each step whose type starts with `kind`, and say whether there was one."""
    steps = [step for step in itertools.chain(*pipelines.values()) if step["type"].startswith(kind)]
    for step in steps:
        step[name] = value
    return bool(steps)


def with_typed_flags(args: Args, stored: Record) -> Record:
    """A stored spec, for a test or a prediction. A typed flag may change the sampling, but not what was learned."""
    spec = copy.deepcopy(stored)
    model = spec["model"]
    pipeline = spec["pipelines"]["test"]
    learned = {
        "model": model_name(model),
        "backbone": {name: model.get(name) for name in args.backbone},
        "layout": model["layout"],
        "edges": model["layout"],
        "feats": list(option(pipeline, "feats", ["j"])),
        "dims": dims_of(pipeline) or spec.get("dims"),
        "normalize_2d": pipeline[0].get("mode", "fix"),
        "fill_gaps": spec.get("fill_gaps", False),
    }
    if model.get("data_bn_type") == "MVC":  # it has statistics for each slot
        learned["num_person"] = model.get("num_person", 2)
    for name in sorted(args.typed & learned.keys()):
        if getattr(args, name) != learned[name]:
            raise UserError(f"--{name}: these weights were trained with {learned[name]}; leave the flag out")

    sampling = {
        "clip_len": ("UniformSample", "clip_len"),
        "test_clips": ("UniformSample", "num_clips"),
        "num_person": ("FormatGCNInput", "num_person"),
    }
    for name in sorted(args.typed & sampling.keys()):
        if not set_option({"test": pipeline}, *sampling[name], getattr(args, name)):
            raise UserError(f"--{name}: these weights take whole clips and sample no frames; leave the flag out")
    return spec


def check_size(spec: Record) -> None:
    joints = joint_count(spec["model"]["layout"])
    for pipeline in spec["pipelines"].values():
        frames = option(pipeline, "clip_len") or option(pipeline, "length", 1)
        sides = option(pipeline, "num_clips", 1), option(pipeline, "num_person", 2), frames, joints
        if math.prod(sides) > MAX_SAMPLE:
            found = f"(views, persons, frames, joints) {sides} make a sample over the limit of {MAX_SAMPLE:,} joints"
            raise UserError(f"{found}; lower --test_clips, --num_person or --clip_len")


def class_names(args: Args, data: Record, count: int, known: list[str]) -> list[str]:
    """From --classes; else those `known` to trained weights; else labels.txt beside the pickle, or the pickle's."""
    if known and len(known) == count and "classes" not in args.typed:
        if args.test:
            check_numbering(names_in(data), known, args.data)
        return known

    path = args.classes or labels_beside(args.data, count)
    names = common.read_lines(path) if path else names_in(data) or list(map(str, range(count)))
    if len(names) != count:
        raise UserError(f"{path or args.data}: {len(names)} names for {count} classes; give one for each label from 0")
    return names


def check_numbering(names: list[str], known: list[str], source: str) -> None:
    labels = {name: label for label, name in enumerate(known)}
    for label, name in enumerate(names):
        if name in labels and known[label : label + 1] != [name]:
            found = f"{name} is class {label} in {source} and class {labels[name]} in the weights"
            raise UserError(f"{found}; number the labels as in training")


def labels_beside(data: str | None, count: int) -> Path | None:
    path = Path(data).parent / "labels.txt" if data else None
    if not path or not path.exists():
        return None
    if (found := len(common.read_lines(path))) != count:
        log(f"warning: {path} has {found} names for {count} classes, and is ignored")
        return None
    log(f"the class names are read from {path}; --classes overrides that")
    return path


def names_in(data: Record) -> list[str]:
    """The pickle's class names as plain strings: with numpy's, torch.load would refuse the checkpoint."""
    names = data.get("names")
    if isinstance(names, dict) and set(names) == set(range(len(names))):
        names = [names[label] for label in range(len(names))]
    if names is not None and not isinstance(names, list | tuple | np.ndarray):
        raise UserError("the pickle's 'names' must be a list, with the name of label 0 first")
    return [] if names is None else [str(name) for name in names]


def load_model(source: Any, model_file: Any = None) -> Any:
    """A checkpoint of ours or of PYSKL's, in eval mode. `model_file` is for a model of your own."""
    checkpoint = source if isinstance(source, dict) else common.read_checkpoint(source)
    options: Any = architecture_of(checkpoint)
    if "layout" not in options:  # the graph comes with the weights, so any skeleton of their size will do
        graph = next(value for name, value in checkpoint["state_dict"].items() if name.endswith(".A"))
        options["layout"] = f"0-{graph.shape[-1] - 1}"

    model = build_model(options, model_file)
    common.load_weights(model, checkpoint)
    return model.eval()


# ---------------------------------------------------------------- loss and metrics


def compute_loss(logits: Tensor, batch: Record, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    return F.cross_entropy(logits.float(), batch["label"], label_smoothing=args.label_smoothing), {}


def build_optimizer(run: common.Run, model: nn.Module) -> torch.optim.Optimizer:
    args = run.args
    if args.optimizer == "muon":
        if "nesterov" in args.typed and not args.nesterov:
            raise UserError("--no_nesterov needs --optimizer sgd")
        return run.optimizer(common.Muon, model.parameters(), momentum=args.momentum)
    nesterov = args.nesterov and args.momentum > 0
    return run.optimizer(torch.optim.SGD, model.parameters(), momentum=args.momentum, nesterov=nesterov)


def class_metrics(scores: np.ndarray, labels: np.ndarray) -> Record:
    # The true class's place in the ranking, without a sort. Of equal scores the lower class comes first.
    classes = scores.shape[1]
    own = np.take_along_axis(scores, labels[:, None], 1)
    lower = np.arange(classes) < labels[:, None]
    behind = np.where(lower, scores < own, scores <= own)  # the class itself counts; a NaN does not
    ranks = classes - behind.sum(1)

    seen = np.union1d(labels, scores.argmax(1))  # as in PYSKL, a class that is only ever predicted counts as 0
    recalls = np.bincount(labels, ranks == 0, classes) / np.bincount(labels, minlength=classes).clip(1)
    return {
        "samples": len(labels),
        "top1": 100 * float(np.mean(ranks == 0)),
        "top5": 100 * float(np.mean(ranks < 5)) if classes > 5 else None,
        "mean_class": 100 * float(recalls[seen].mean()),
    }


def evaluate(run: common.Run, model: nn.Module, dataset: Clips, spec: Record, save_as: str = "") -> Record:
    scores = infer(run, model, dataset)
    ids, labels = zip(*((clip["id"], clip["label"]) for clip in dataset.clips), strict=True)
    if save_as and not run.rank:
        buffer = io.BytesIO()
        np.savez(buffer, ids=ids, labels=labels, scores=scores)
        common.write_file(run.dir / save_as, buffer.getvalue())

    tiles = []
    for index in np.random.default_rng(0).permutation(len(dataset))[:12]:
        truth = labels[index]
        guess = scores[index].argmax()
        picture = draw(dataset.clips[index], spec["model"]["layout"], truth == guess)
        tiles.append((picture, f"{spec['names'][truth]} -> {spec['names'][guess]}"))
    run.preview(tiles)
    return class_metrics(scores, np.array(labels))


def test(run: common.Run, model: nn.Module, dataset: Clips, spec: Record) -> None:
    """The test with all its views, of the weights at hand and, if asked after training, of the best ones."""
    results = {
        dataset.split + end: evaluate(run, scored, dataset, spec, f"scores{end}.npz")
        for end, scored in (run.models | {"": model}).items()  # with --ema, the average too
    }
    if run.args.test_best and run.training:
        checkpoint = run.from_rank_0(lambda: common.read_checkpoint(run.dir / "best.pth"))
        best = load_model(checkpoint, run.args.model_file).to(run.device)
        figures = evaluate(run, best, dataset, spec, "scores_best.npz")
        results[f"{dataset.split}_best"] = figures | {"weights": "best.pth"}
    run.write_test(results)


def draw(clip: Record, layout: str, right: bool, size: int = 256) -> np.ndarray:
    """Five moments of a clip, from pale to dark: green if the prediction is right, else red."""
    moments = np.linspace(0, clip["x"].shape[1] - 1, 5).astype(int)
    x = clip["x"][:, moments].astype(np.float32)
    seen = x[..., : clip["dims"]].any(-1)  # (M, 5, V)
    image = np.full((size, size, 3), 245, np.uint8)
    if not seen.any():
        return image

    points = x[..., :2] * (1, -1 if clip["dims"] == 3 else 1)  # y is up in 3D
    low, high = points[seen].min(0), points[seen].max(0)
    scale = 0.9 * size / max((high - low).max(), 1e-6)
    pixels = ((points - (low + high) / 2) * scale + size / 2).astype(int)

    ink = np.array((40, 130, 0) if right else (30, 30, 210))  # BGR
    for moment, person, (a, b) in itertools.product(range(5), range(len(x)), edges_of(layout)):
        if seen[person, moment, a] and seen[person, moment, b]:
            colour = 245 + (ink - 245) * ((moment + 1) / 5) ** 2
            start, end = pixels[person, moment, [a, b]].tolist()
            cv2.line(image, start, end, colour.tolist(), 2, cv2.LINE_AA)
    return image


# ---------------------------------------------------------------- prediction


def probabilities(model: nn.Module, clips: Tensor, average: str) -> np.ndarray:
    """(N, views, M, T, V, C) -> (N, classes). Views are averaged after the softmax ("prob") or before ("score")."""
    shortcut = {"share_absent": True} if isinstance(model, Recognizer) else {}
    logits = model(clips.flatten(0, 1), **shortcut).float().unflatten(0, clips.shape[:2])
    merged = logits.softmax(2).mean(1) if average == "prob" else logits.mean(1).softmax(1)
    return merged.cpu().numpy()


@torch.no_grad()
def infer(run: common.Run, model: nn.Module, dataset: Clips) -> np.ndarray:
    """(clips, classes) probabilities."""
    scores: dict[int, np.ndarray] = {}
    for batch in run.eval_batches(dataset, max(1, run.args.test_batch_size // view_count(dataset.pipeline))):
        with run.autocast():
            found = probabilities(model, batch["clips"], run.args.average_clips)
        scores.update(zip(batch["index"], found, strict=True))
    return np.stack(run.gather(scores))


class Predictor:
    """predict = Predictor("best.pth"); predict(keypoint) -> [{"label", "name", "score"}, ...], best first.

    A clip is a keypoint array or an annotation's dict. The answer is empty where nobody is seen.
    """

    def __init__(self, source: Any, device: Any = "auto", model_file: Any = None, spec: Record | None = None) -> None:
        checkpoint = source if isinstance(source, dict) else common.read_checkpoint(source)
        self.checkpoint = checkpoint | {"spec": spec} if spec else checkpoint
        self.spec: Any = self.checkpoint.get("spec")  # PYSKL's weights have none; it follows from the first clips
        self.average = checkpoint.get("settings", {}).get("average_clips", "prob")
        self.device = common.choose_device(device)
        self.precision: Any = functools.partial(common.full_float32, self.device)
        self.model = common.for_prediction(load_model(self.checkpoint, model_file), self.device)
        self.checked = False

    def __call__(self, clip: Any) -> list[Record]:
        return self.batch([clip])[0]

    def batch(self, clips: Sequence[Any]) -> list[list[Record]]:
        entries = []
        for index, clip in enumerate(clips):
            entries.append({"id": str(index)} | (clip if isinstance(clip, dict) else {"keypoint": clip}))
            tidy_annotation(entries[-1], "the input")

        if not self.checked:  # once: a live stream would repeat each warning for ever
            if not len(sample_poses(entries)):
                return [[] for _ in entries]
            self.spec = self.spec or describe(parse_args(["--test", "-n", "pyskl"]), self.checkpoint, {}, entries)
            check_clips(entries, self.spec, "the input")
            self.checked = True
        return self.answer([self.sample(entry, "the input") for entry in entries])

    def sample(self, entry: Record, source: str) -> np.ndarray | None:
        """The model's input for a tidy annotation, or None if it shows nobody."""
        pipeline = self.spec["pipelines"]["test"]
        clip = prepare_clip(entry, pipeline, self.spec, source)
        return make_sample(clip, pipeline, test=True) if shows_somebody(clip, pipeline) else None

    @torch.no_grad()
    def answer(self, samples: Sequence[Any]) -> list[list[Record]]:
        answers: list[list[Record]] = [[] for _ in samples]
        seen = [index for index, sample in enumerate(samples) if sample is not None]
        for _, group in itertools.groupby(seen, lambda index: samples[index].shape):  # whole clips differ in length
            indices = list(group)
            clips = torch.from_numpy(np.stack([samples[index] for index in indices]))
            with self.precision():
                scores = probabilities(self.model, clips.to(self.device), self.average)
            for index, row in zip(indices, scores, strict=True):
                best = np.argsort(-row, kind="stable")[:5].tolist()
                answers[index] = [{"label": k, "name": self.spec["names"][k], "score": float(row[k])} for k in best]
        return answers


def predict(run: common.Run) -> None:
    args = run.args
    with run.predictions() as out:
        data, clips = read_inputs(args.predict, out)
        if not clips:
            return
        entries = [entry for _, entry in clips]
        spec = describe(args, run.checkpoint, data, entries)
        check_clips(entries, spec, "the input")

        predictor = Predictor(run.checkpoint, run.device, args.model_file, spec)
        predictor.average = args.average_clips
        predictor.precision = run.autocast

        def samples() -> Iterator[tuple[int, Any]]:
            for index in filter(out.wants, range(len(clips))):
                path, entry = clips[index]
                try:
                    yield index, predictor.sample(entry, path)
                except UserError as error:
                    out.skip(error)

        size = max(1, args.test_batch_size // view_count(spec["pipelines"]["test"]))
        batches = map(dict, out.batches(samples(), size))  # each {index: sample}
        for batch, answers in out.answers(lambda batch: predictor.answer(list(batch.values())), batches):
            for index, top in zip(batch, answers, strict=True):
                out.add(index, [{"input": entries[index]["id"], "top": top}])
                log_answer(index, entries[index]["id"], top)


def read_inputs(paths: Sequence[str], out: common.Predictions) -> tuple[Record, list[tuple[str, Record]]]:
    """The first file's contents, and (path, annotation) for every clip. What is unreadable is named and left out."""
    first: Record = {}
    clips = []
    for path in paths:
        try:
            data = read_annotations(path)
            read_side_files(data["annotations"])
        except (UserError, OSError) as error:
            out.skip(error)
            continue
        first = first or data
        for entry in data["annotations"]:
            try:
                tidy_annotation(entry, path)
                clips.append((path, entry | {"label": 0}))
            except UserError as error:
                out.skip(error)
    return first, clips


def log_answer(index: int, name: str, top: list[Record]) -> None:
    if not top:
        log(f"warning: {name} shows nobody, so it gets no label")
    elif index < 20:  # predictions.json has them all
        log(f"{name}: {top[0]['name']} ({top[0]['score']:.0%})")


# ---------------------------------------------------------------- flags


def read_config(path: str, training: bool) -> Record:
    """A PYSKL config as flag values. It is Python and is executed, as it is there."""
    translator = common.import_file("compat/pyskl.py", "a PYSKL config")
    steps = further_steps() | STEPS
    with refusals():
        return translator.read_config(common.read_text(path), path, training, steps, common.model_files("skeleton"))


def follow_pyskl(run: common.Run) -> None:
    """A config's batch is per process and its learning rate for eight of them. A checkpoint's epoch is in "meta"."""
    args = run.args
    args.batch_size = args.batch_size or args.batch_per_process * run.world
    if args.config and "lr" not in args.typed:
        share = args.batch_size / (8 * args.batch_per_process)
        if share != 1:
            log(f"warning: PYSKL's configs are meant for 8 GPUs; for this batch, use --lr {args.lr * share:g}")
    if run.checkpoint and "meta" in run.checkpoint:
        run.checkpoint["epoch"] = run.checkpoint["meta"].get("epoch")


def read_backbone(text: str) -> Record:
    """The value of --backbone."""
    options = common.json_object(text)
    allowed: Record = {
        "num_stages": range(1, 101),
        "base_channels": range(6, 1025),
        "max_hop": range(1, 17),
        "tcn_type": ["unit_tcn", "mstcn"],
        "gcn_adaptive": ["importance", "init", "offset", None],
        "data_bn_type": ["VC", "MVC"],
    }
    for name, value in options.items():
        if name in ("inflate_stages", "down_stages") and not isinstance(value, list):
            raise UserError(f"--backbone: {name} must be a list, as in [5, 8]")
        if name in allowed and value not in allowed[name]:
            raise UserError(f"--backbone: {name} must be in {allowed[name]}")
    return options


def make_parser() -> common.Parser:
    parser = common.Parser("skeleton", __doc__, RECIPES, MODELS)

    add = parser.group("data")
    add("--train_split", "otherwise the first split with 'train' in its name")
    add("--val_split", "otherwise the one that goes with the training split")
    add("--test_split", "for --test, and the test after training; otherwise the validation split")
    add("--classes", "class names, one a line; otherwise labels.txt beside the pickle")

    add = parser.group("model")
    add("--dims", "2D, where a third channel is a score, or 3D; otherwise guessed", None, int, choices=[2, 3])
    add("--layout", "skeleton; otherwise the one with the data's joint count", None, list(LAYOUTS))
    add("--edges", "your own skeleton, as 0-1,1-2,1-3; the first joint named is the centre")
    add("--feats", "input streams: joints, bones, the motion of each", ["j"], ["j", "b", "jm", "bm"], nargs="+")
    add("--clip_len", "frames in a view", 100, common.number(int, 1, common.MAX_FRAMES))
    add("--num_person", "person slots; otherwise as in the data, up to 2", None, common.COUNT)
    add("--backbone", "the model's arguments in JSON, in place of the recipe's", {}, read_backbone)
    add("--normalize_2d", "scale by img_shape (fix) or by each clip's own box (auto)", "fix", ["fix", "auto"])
    add("--fill_gaps", "interpolate unseen joints and empty frames, and keep scores from the model", False)
    add("--test_clips", "views of each clip in a test or a prediction", 10, common.COUNT)
    add("--average_clips", "average the views' probabilities, or their logits", "prob", ["prob", "score"])
    parser.settings("model", pipelines=None)  # a config's

    add = parser.group("training")
    add("--repeat", "passes over the data in an epoch", 1, common.number(int, 1, 1000))
    add("--batch_per_process", "in place of --batch_size: PYSKL's videos_per_gpu", None, common.COUNT)
    add("--optimizer", "the optimiser", "sgd", ["sgd", "muon"])
    add("--momentum", "of the optimiser", 0.9, common.SHARE)
    add("--nesterov", "Nesterov momentum", True)
    add("--label_smoothing", "share of the target that is spread over all classes", 0.0, common.SHARE)
    add("--rotation", "largest random rotation about each axis, in radians", 0.0, common.number(float, 0, 7))
    add("--scale", "largest random change of scale along each axis", 0.0, common.SHARE)
    add("--occlusion", "share of the samples in which some joints are hidden and filled in", 0.0, common.SHARE)
    add("--shortest", "least share of a clip that a training view covers", 1.0, common.SHARE)

    add = parser.group("PYSKL")
    add("config", "a PYSKL config; it is executed", nargs="?")
    add("--test_best", "after training, also test best.pth", False)
    add("--test_last", "always done", False)
    add("--validate", "always done", False)
    parser.settings("training", class_prob=None)
    parser.settings("PYSKL", notes=[])
    parser.alias(C="checkpoint")
    parser.refuse(
        out="the scores go to scores.npz in --work_dir",
        eval="leave it out: top1, top5 and mean_class are always reported",
        tmpdir="leave it out: the processes exchange their results in memory",
        fuse_conv_bn="leave it out: it changes no result",
    )

    parser.show("layout", "edges", "dims", "feats", "clip_len", "train_split")
    return parser


def parse_args(argv: Sequence[str] | None = None) -> Args:
    parser = make_parser()
    typed = parser.typed(argv)
    for one, other in (("layout", "edges"), ("batch_size", "batch_per_process")):
        if {one, other} <= typed.keys():
            raise UserError(f"give --{one} or --{other}, not both")
    if "batch_per_process" in typed:
        typed["batch_size"] = None  # follow_pyskl works it out, once the processes are known
    if "config" not in typed:
        return parser.resolve(typed, "pyskl")

    decided = "recipe model backbone feats clip_len num_person normalize_2d test_clips rotation scale shortest"
    if clashes := typed.keys() & [*decided.split(), "batch_per_process", "fill_gaps", "occlusion"]:
        raise UserError(f"--{min(clashes)} does not go with a config, which decides that; edit {typed['config']}")
    training = not typed.keys() & {"test", "predict"}
    return parser.resolve(typed, "pyskl", read_config(typed["config"], training))


# ---------------------------------------------------------------- main


@common.command()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with common.Run(args) as run:
        for note in args.notes:
            log(note)
        if args.predict:
            return predict(run)

        run.adopt(model_recipe(args, run.checkpoint))
        train_set, val_sets, spec = load_data(args, run.checkpoint, run.spec if run.continues else None)
        model = build_model(spec["model"], args.model_file)
        head = getattr(model, "head_name", "cls_head")
        net = run.prepare(model, spec, fresh=re.escape(head + "."), name=model_name(spec["model"]))
        if args.test:
            return test(run, model, val_sets["test"], spec)

        follow_pyskl(run)
        optimizer = build_optimizer(run, model)

        # A round ends in a validation.
        for batches in run.rounds(train_set, optimizer, drop_last=False, score_start=True):
            for batch in batches:
                with run.autocast():
                    logits = net(batch["clips"][:, 0])  # a training sample has one view
                loss, terms = compute_loss(logits, batch, args)
                run.update(loss, **terms)

            val_set = val_sets["val"]
            results = {val_set.split + end: evaluate(run, scored, val_set, spec) for end, scored in run.models.items()}
            run.report(results, "top1")
            if run.step == run.total_steps:
                test(run, model, val_sets["test"], spec)


if __name__ == "__main__":
    main()
