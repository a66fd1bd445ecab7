"""Skeleton action recognition with ST-GCN++ and its kin, on PYSKL's pickles, configs and checkpoints.

python train_skeleton.py                                    # demo on generated figures
python train_skeleton.py -n small --data my.pkl             # a small set, in a minute on a CPU
torchrun --nproc_per_node 8 train_skeleton.py --data ntu60_3danno.pkl --train_split xsub_train
python train_skeleton.py configs/stgcn++/stgcn++_ntu60_xsub_3dkp/j.py --test-best
python train_skeleton.py --checkpoint best.pth --predict clips.pkl

top1, top5: % of the clips whose class is the first guess, or among five. mean_class: top1, averaged over classes.
"""

import copy
import functools
import inspect
import itertools
import math
import re
from collections import OrderedDict
from collections.abc import Iterator, Sequence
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

NARROW = dict(base_channels=36, num_stages=4, inflate_stages=[3], down_stages=[3])
QUICK = dict(
    backbone=NARROW,  # for a graph network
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
MUON = dict(optimizer="muon", lr=0.02, weight_decay=0.1, warmup=20, label_smoothing=0.1)
RECIPES: dict[str, Record] = {
    "demo": dict(QUICK, total_iter=1000, eval_steps=250),
    "small": dict(QUICK | AUGMENTED | MUON, total_iter=720, eval_steps=240),  # of the model "signals"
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
FLAT_LAYOUTS = ("coco", "openpose", "handmp")  # PYSKL takes these for 2D, always


@functools.cache
def edges_of(layout: str) -> list[tuple[int, int]]:
    """(child, parent) pairs. A user's own edges, as in 0-1,1-2, are turned towards the first joint named."""
    text = LAYOUTS.get(layout, layout)
    if not re.fullmatch(r"\s*\d{1,3}-\d{1,3}([\s,]+\d{1,3}-\d{1,3})*[\s,]*", text):
        raise UserError(f"layout {layout:.60}: give --layout, or --edges as in 0-1,1-2,1-3; the limit is 1000 joints")

    edges = [(int(a), int(b)) for a, b in re.findall(r"(\d+)-(\d+)", text)]
    if layout in LAYOUTS:
        return edges

    to_centre = hop_counts(*edges)[edges[0][0]]
    return [(a, b) if to_centre[a] > to_centre[b] else (b, a) for a, b in edges]


@functools.cache
def hop_counts(*edges: tuple[int, int]) -> np.ndarray:
    """(V, V) lengths of the shortest paths; inf between parts that no edge joins."""
    joints = np.max(edges) + 1
    hops = np.full((joints, joints), np.inf, np.float32)
    for a, b in edges:
        hops[a, b] = hops[b, a] = 1
    np.fill_diagonal(hops, 0)

    for via in range(joints):  # Floyd-Warshall
        hops = np.minimum(hops, hops[:, via, None] + hops[via])
    return hops


def hops_of(layout: str) -> np.ndarray:
    return hop_counts(*edges_of(layout))


def joint_count(layout: str) -> int:
    return len(hops_of(layout))


def layout_for(joints: int) -> str:
    for name in LAYOUTS:
        if joint_count(name) == joints:
            return name
    raise UserError(f"no layout has {joints} joints; give --edges, as in 0-1,1-2,1-3. The limit is 1000 joints")


# ---- the pipeline

# A clip is a dict. "x" is (M, T, V, C); the first "dims" channels are coordinates, and a further one is the score.
# An unseen joint is zero. Each step changes the clip in place, and takes the options of its namesake in PYSKL.
# What a step puts into clip["targets"], which holds the "label", arrives in the batch under that name.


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


def normalize_3d(
    clip: Record, zaxis: Any = (0, 1), xaxis: Any = (8, 4), align_spine: bool = True, align_center: bool = True
) -> None:
    """Centre the main person's first pose, and stand it upright."""
    x = clip["x"]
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
    if clip["float16"]:  # PYSKL works in the type that was stored
        x = torch.from_numpy(x).half().float().numpy()

    if align_spine:
        pose = x[0, 0].astype(np.float64)
        spine = pose[zaxis[1]] - pose[zaxis[0]]
        shoulders = pose[xaxis[0]] - pose[xaxis[1]]
        upright = shortest_arc(spine, (0, 0, 1))
        facing = shortest_arc(upright @ shoulders, (1, 0, 0))
        x = (x.reshape(-1, 3) @ (facing @ upright).T.astype(np.float32)).reshape(x.shape)
    clip["x"] = x


def normalize_2d(
    clip: Record,
    img_shape: Any = (1080, 1920),
    threshold: float = 0.01,
    mode: str = "fix",
    min_box: float = 10,
    square: bool = False,
) -> None:
    """Map pixels to [-1, 1]: the whole image ("fix"), or the box or `square` around the clip's joints ("auto")."""
    x = clip["x"]
    seen = x[..., 2] > threshold if x.shape[3] == 3 else np.ones(x.shape[:3], bool)

    height, width = clip.get("img_shape", img_shape)[:2]
    if mode == "fix":
        half = np.array([width, height], np.float32) / 2
        x[..., :2] = (x[..., :2] - half) / half
    elif seen.any():
        if square and x[seen][:, :2].max() < 2:  # shares of the image, which would distort the body
            x[..., :2] *= (width, height)
        points = x[seen][:, :2]
        low, high = points.min(0), points.max(0)
        sides = (high - low).max() if square else high - low
        if (sides > min_box).all():  # PYSKL leaves a box of under 10 pixels as it is; 0 admits coordinates in 0..1
            x[..., :2] = (x[..., :2] - (low + high) / 2) / sides * 2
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
        seen = np.ones((frames, joints), bool)
        seen[:, order[: np.random.randint(most) + 1]] = False
        fill_joints(x, seen, layout)


def random_rotation(clip: Record, theta: float = 0.3) -> None:
    dims = clip["dims"]
    matrix = np.eye(3)
    for axis in np.eye(3)[0 if dims == 3 else 2 :]:  # a 2D pose turns about z alone
        angle = np.random.uniform(-theta, theta)
        matrix = matrix @ cv2.Rodrigues(axis * angle)[0]
    clip["x"][..., :dims] = clip["x"][..., :dims] @ matrix[:dims, :dims].astype(np.float32)


def random_scale(clip: Record, scale: Any = 0.2) -> None:
    dims = clip["dims"]
    clip["x"][..., :dims] *= 1 + np.random.uniform(-1, 1, dims) * scale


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
    flat = clip["dims"] == 2 or dataset in FLAT_LAYOUTS
    scored = x.shape[3] == 3 and flat and not has_z

    streams = []
    for name in feats:
        stream = bones(x, dataset, scored) if name.startswith("b") else x
        if name.endswith("m"):
            stream = motion(stream, scored and dataset != "handmp")  # PYSKL subtracts a hand's scores
        streams.append(stream)
    clip["x"] = np.concatenate(streams, axis)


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
    stretch: bool = False,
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
        elif stretch:  # repeating frames keeps their order
            frames = ((np.arange(clip_len) + rng.rand()) * length / clip_len).astype(int)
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
    "GenSkeFeat": features,
    "UniformSample": uniform_sample,
    "UniformSampleFrames": uniform_sample,
    "UniformSampleDecode": functools.partial(uniform_sample, decode=True),
    "FormatGCNInput": format_input,
}


@functools.cache
def step_function(kind: str) -> Any:
    """One of STEPS, or a step that a file in models/skeleton/ brings along, or one that only PYSKL's configs use."""
    if kind in STEPS:
        return STEPS[kind]
    for name in common.model_files("skeleton"):
        if function := getattr(common.import_model("skeleton", name), "STEPS", {}).get(kind):
            return function

    from compat import pyskl

    return pyskl.STEPS[kind]


def option(pipeline: list[Record], name: str, default: Any = None) -> Any:
    """The value of an option, in the first step that sets it."""
    return next((step[name] for step in pipeline if name in step), default)


def set_option(pipelines: dict[str, list[Record]], kind: str, name: str, value: Any) -> bool:
    """Set an option of each step whose type starts with `kind`, and say whether there was one."""
    steps = [step for step in itertools.chain(*pipelines.values()) if step["type"].startswith(kind)]
    for step in steps:
        step[name] = value
    return bool(steps)


def default_pipelines(args: Args, model: Record, dims: int, feats: list[str], img_shape: Any) -> Record:
    """PYSKL's usual pipelines. `img_shape` is also the size for a later clip that comes without one."""
    layout = model["layout"]
    signals = model.get("arch") == "signals"  # it measures distances, and tells a clip's start from its end

    first = {"type": "PreNormalize3D", "align_spine": layout == "nturgb+d"}  # it knows only NTU's spine
    if dims == 2:
        mode = args.normalize_2d if img_shape or "normalize_2d" in args.typed else "auto"
        first = {"type": "PreNormalize2D", "mode": mode, "square": signals, "min_box": 0 if args.fill_gaps else 10}
        if img_shape or mode == "auto":
            first["img_shape"] = img_shape or [1, 1]

    hide = [{"type": "RandomOcclusion", "layout": layout, "share": args.occlusion}] if args.occlusion else []
    augment = []
    if args.scale:
        augment.append({"type": "RandomScale", "scale": args.scale})
    if args.rotation:
        augment.append({"type": "RandomRot", "theta": args.rotation})

    streams = {"type": "GenSkeFeat", "dataset": layout, "feats": feats, "has_z": dims == 3}
    sample = {"type": "UniformSample", "clip_len": args.clip_len, "stretch": signals}
    last = {"type": "FormatGCNInput", "num_person": model["num_person"]}
    return {
        "train": [*hide, first, *augment, streams, sample | {"p_interval": [args.shortest, 1]}, last],
        "val": [first, streams, sample, last],
        "test": [first, streams, sample | {"num_clips": args.test_clips}, last],
    }


def make_sample(clip: Record, pipeline: list[Record], test: bool) -> Record:
    """Run the pipeline on a clip from `prepare_clip` -> "clips" (views, M, T, V, C), and the targets."""
    x = torch.from_numpy(clip["x"]).float().numpy()  # numpy's own cast from float16 is slow
    clip = clip | {"x": x, "float16": clip["x"].dtype == np.float16, "test": test, "targets": {"label": clip["label"]}}

    for step in sorted(pipeline, key=lambda step: step["type"] != "PreNormalize3D"):  # that one goes first
        options = dict(step)
        step_function(options.pop("type"))(clip, **options)
    return {"clips": clip["x"]} | clip["targets"]


# ---- clips


def prepare_clip(entry: Record, spec: Record, source: str) -> Record:
    """An annotation as a clip: the work that is done once, and not for each sample."""
    layout, dims = spec["model"]["layout"], spec["dims"]
    channels = spec["model"]["in_channels"] // len(option(spec["pipelines"]["test"], "feats", ["j"]))
    shape = joint_count(layout), 3 if spec.get("fill_gaps") else channels

    x = np.asarray(entry["keypoint"])
    if not x.size:  # nobody, or no frame
        x = np.zeros((1, 1, *shape), x.dtype)
    elif x.ndim == 3:
        x = x[None]
    if x.shape[3] == dims == 2 and shape[1] == 3:
        scores = entry["keypoint_score"] if "keypoint_score" in entry else (x != 0).any(3).astype(np.float16)
        x = np.concatenate([x, np.reshape(scores, (*x.shape[:3], 1))], 3)
    if x.shape[2:] != shape:
        found = f"{source}: clip {entry['id']} has (joints, channels) {x.shape[2:]}, and the {dims}D model {shape}"
        raise UserError(f"{found}; check --layout or --edges, --dims and --checkpoint")

    x = x.astype(np.float16 if x.dtype == np.float16 else np.float32)  # a copy; float16 halves a large set
    if not torch.from_numpy(x).sum(dtype=torch.float32).isfinite():  # numpy is slow on float16
        x[~np.isfinite(x).all(-1)] = 0

    clip = {"x": x, "dims": dims, "id": entry["id"], "label": entry.get("label", -1)}
    if "img_shape" in entry:
        clip["img_shape"] = tuple(entry["img_shape"][:2])
    if spec.get("fill_gaps"):
        fill_gaps(clip, layout)
        clip["x"] = clip["x"][..., :channels]
    return clip


def shows_somebody(clip: Record, pipeline: list[Record]) -> bool:
    """Whether any joint of a prepared clip reaches the model."""
    x = clip["x"]
    if clip["dims"] == 2:  # in 3D, somebody is moved to the first slot, and there are no scores
        x = x[: option(pipeline, "num_person", 2)]
        if x.shape[3] == 3:
            x = x[x[..., 2] > pipeline[0].get("threshold", 0.01)]
    return any(x[..., : clip["dims"]].flat)  # this mostly ends at the first number


class Clips(torch.utils.data.Dataset):
    """The clips of the split `name`, held once for all workers. With `args` they are for training."""

    def __init__(self, name: str, clips: common.Packed, pipeline: list[Record], args: Args | None = None) -> None:
        self.name = name
        self.clips = clips
        self.pipeline = pipeline
        self.test = not args
        self.checksum = common.data_checksum(clips)
        self.split: Record | None = None  # which clips are learnt and which held out, for the checkpoints

        copies = [args.class_prob[clip["label"]] for clip in clips] if args and args.class_prob else 1
        self.order = np.tile(np.arange(len(clips)).repeat(copies), args.repeat if args else 1)

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> Record:
        return make_sample(self.clips[self.order[index]], self.pipeline, self.test)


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
        entries.append({"frame_dir": str(index), "label": label, "keypoint": pixels[None].astype(np.float32)})

    names = [" ".join(words) for words in itertools.product(("left", "right"), ("arm", "leg"), ("slow", "fast"))]
    return {"annotations": entries, "names": names, "split": {"train": range(400, count), "val": range(400)}}


def read_splits(args: Args) -> Record:
    """A pickle with its splits: the name of the split for each of the "roles", and the annotations of the "splits"."""
    data = common.read_pickle(args.data) if args.data else generate_annotations()
    listed = data["split"] if "split" in data else {}  # noqa: SIM401 (it may be a bare list)

    train = args.train_split or next((name for name in listed if "train" in name), "train")
    val = args.val_split or train.replace("train", "val")
    test = args.test_split or val
    roles = {"test": test} if args.test else {"train": train, "val": val, "test": test}
    if missing := {*roles.values()} - {*listed}:
        raise UserError(f"{args.data} has no split {min(missing)}; give --val_split, or copy readers/ for a hold-out")

    ids = {name: set(map(str, listed[name])) for name in roles.values()}
    for name in ids.keys() - {train} if train in ids else ():
        ids[train] -= ids[name]  # what is scored is not trained on
    entries = [entry | {"id": str(entry.get("filename", entry.get("frame_dir")))} for entry in data.pop("annotations")]
    splits = {name: [dict(entry) for entry in entries if entry["id"] in ids[name]] for name in ids}

    layout = ",".join(f"{a}-{b}" for a, b in data.get("edges", [])) or data.get("layout")
    return data | {"roles": roles, "splits": splits, "layout": layout}


def load_data(args: Args, checkpoint: Any) -> tuple[Any, Record, Record]:
    """The training set, the sets "val" and "test", and the spec of a model for them."""
    source = args.data or "generated figures"
    if not args.data and args.recipe != "demo":
        raise UserError("--data is missing: name a PYSKL pickle")
    if args.data and (args.group_by or common.has_folder("readers")):
        from readers import clips  # checks the file, finds its splits and names, and holds clips out

        data = clips.read_sets(args, checkpoint, prepare_clip)
    else:
        data = read_splits(args)

    if args.continues and checkpoint["ours"]:
        spec = checkpoint["spec"]
    else:
        spec = describe(args, checkpoint, data, list(itertools.chain(*data["splits"].values())))

    def prepared(name: str) -> Iterator[Record]:
        skip_empty = name == data["roles"].get("train") and spec.get("skip_empty")
        for entry in data["splits"][name]:
            clip = prepare_clip(entry, spec, source)
            entry.clear()  # so the set is never in memory twice
            if not skip_empty or shows_somebody(clip, spec["pipelines"]["test"]):
                yield clip

    packed = {name: common.Packed(prepared(name)) for name in data["splits"]}  # val and test are mostly one split
    sets = {}
    for role, name in data["roles"].items():
        sets[role] = Clips(name, packed[name], spec["pipelines"][role], args if role == "train" else None)
        sets[role].split = data.get("learnt")

    counts = ", ".join(f"{common.plural(len(clips), 'clip')} in {name}" for name, clips in packed.items())
    log(f"data: {source}, {counts}; {len(spec['names'])} classes, layout {spec['model']['layout']}")
    sizes = map(common.plural, sets["test"][0]["clips"].shape, ("view", "person", "frame", "joint", "channel"))
    log(f"test input: {', '.join(sizes)}")
    return sets.pop("train", None), sets, spec


# ---------------------------------------------------------------- model

MODELS: dict[str, Record] = {  # Signals, and Recognizer's arguments; further models are the files in models/skeleton/
    "signals": dict(arch="signals"),
    "stgcn": dict(graph="stgcn_spatial"),
    "stgcn++": dict(graph="spatial", gcn_adaptive="init", gcn_with_res=True, tcn_type="mstcn"),
    "ctrgcn": dict(graph="spatial", ctr=True, data_bn_type="MVC"),
}


def adjacency(layout: str, mode: str, max_hop: int = 1) -> np.ndarray:
    """(K, V, V): in subset k, joint w receives the sum over v of x[v] * A[k, v, w]."""
    itself = np.eye(joint_count(layout))
    inward = np.zeros_like(itself)
    for child, parent in edges_of(layout):
        inward[parent, child] = 1

    if mode == "spatial":  # the joint itself, its parent, its children
        return np.stack([A / np.maximum(A.sum(0), 1) for A in (itself, inward, inward.T)])

    from models.skeleton import stgcn  # PYSKL's other graphs

    return stgcn.graph(mode, inward, hops_of(layout), max_hop)


# The units below take and give (N M, C, T, V). Their attribute names are PYSKL's, so its checkpoints load.


def pointwise(c_in: int, c_out: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(c_in, c_out, 1, (stride, 1)), nn.BatchNorm2d(c_out))


def temporal_conv(c_in: int, c_out: int, kernel: int, stride: int, dilation: int = 1, bn: bool = True) -> nn.Module:
    conv = nn.Conv2d(c_in, c_out, (kernel, 1), (stride, 1), (dilation * (kernel // 2), 0), (dilation, 1))
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(c_out) if bn else nn.Identity()))


class GraphConv(nn.Module):
    """The spatial unit of ST-GCN and ST-GCN++: a 1x1 convolution for each subset, summed along the graph."""

    def __init__(self, c_in: int, c_out: int, A: Tensor, adaptive: str | None, with_res: bool) -> None:
        super().__init__()
        self.adaptive = adaptive
        self.with_res = with_res

        # ST-GCN++ learns the graph itself; ST-GCN keeps it, and learns a weight for each edge.
        self.A = nn.Parameter(A.clone()) if adaptive == "init" else nn.Buffer(A.clone())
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
            tails.append(temporal_conv(own, own, 3, stride, dilation, bn=False))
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


class Block(nn.ModuleDict):
    """A spatial unit, then a temporal one. All blocks but the first have dropout, and a residual around both."""

    def forward(self, x: Tensor) -> Tensor:
        spatial, temporal, *_ = self.values()
        y = temporal(spatial(x))
        if "residual" not in self:
            return y.relu()
        return (self["dropout"](y) + self["residual"](x)).relu_()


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

        blocks = nn.Sequential()
        c_out = in_channels
        for stage in range(1, num_stages + 1):  # the first only widens the input
            inflations = sum(earlier in inflate_stages for earlier in range(2, stage + 1))
            c_in, c_out = c_out, int(base_channels * ch_ratio**inflations + 1e-4)
            stride = 2 if stage > 1 and stage in down_stages else 1

            if ctr:
                from models.skeleton import ctrgcn

                units = ctrgcn.units(c_in, c_out, stride, A)
            elif stage == 1 and c_in == c_out:
                continue  # as in PYSKL
            else:
                tcn = MultiScaleConv(c_out, stride) if tcn_type == "mstcn" else temporal_conv(c_out, c_out, 9, stride)
                units = {"gcn": GraphConv(c_in, c_out, A, gcn_adaptive, gcn_with_res), "tcn": tcn}

            residual = nn.Identity() if (c_in, stride) == (c_out, 1) else temporal_conv(c_in, c_out, 1, stride)
            if stage > 1:
                units |= {"residual": residual, "dropout": nn.Dropout(tcn_dropout)}
            blocks.append(Block(units))

        # The input is normalised for each joint and channel; with "MVC", for each person's slot too.
        slots = num_person if data_bn_type == "MVC" else 1
        data_bn = nn.BatchNorm1d(slots * A.shape[1] * in_channels)
        self.backbone: Any = nn.ModuleDict({"data_bn": data_bn, "net" if ctr else "gcn": blocks})
        if ctr:
            self.backbone.register_buffer("A", A)  # unused, but in PYSKL's checkpoints

        self.dropout = dropout
        linear = nn.Linear(c_out, num_classes)
        nn.init.normal_(linear.weight, std=0.01)
        nn.init.zeros_(linear.bias)
        self.cls_head: Any = nn.ModuleDict({"fc_cls": linear})

        # Further heads, each named after the target that it learns, as in {"reversed": nn.Linear(c_out, 2)}.
        self.aux_heads = nn.ModuleDict({})

    def forward(self, clips: Tensor, share_absent: bool = False) -> Any:
        """`share_absent` is for eval mode, where an all-zero person's features depend only on the slot."""
        n, m, t, v, c = clips.shape
        data_bn, blocks = self.backbone.values()
        x = clips.permute(0, 1, 3, 4, 2).contiguous()  # a strided batch norm exports wrongly on torch 2.5
        x = data_bn(x.view(-1, data_bn.num_features, t))
        x = x.view(n * m, v, c, t).permute(0, 3, 1, 2).contiguous()  # (N M, T, V, C): persons join the batch

        if share_absent:
            present = clips.flatten(2).ne(0).any(2).cpu().numpy()  # (N, M)
            keys = np.where(present, m + np.arange(n * m).reshape(n, m), range(m))  # a slot's absent persons have one
            _, distinct, spread = np.unique(keys.ravel(), return_index=True, return_inverse=True)
            x = x[distinct.tolist()]
        x = blocks(x.permute(0, 3, 1, 2)).mean((2, 3))  # over frames and joints
        if share_absent:
            x = x[spread.tolist()]

        x = x.view(n, m, -1).mean(1)  # over persons
        logits = self.cls_head.fc_cls(F.dropout(x, self.dropout, self.training))
        if self.training and self.aux_heads:
            return logits, {name: head(x) for name, head in self.aux_heads.items()}
        return logits


# ---- for small sets: no graph, but the joints and their distances as signals over time


def mirror_order(layout: str) -> list[int]:
    """Each joint's twin on the other side: the one that lies alike in the skeleton. Five fingers stay as they are."""
    distances = np.sort(hops_of(layout))
    twins = []
    for joint, own in enumerate(distances):
        alike = np.flatnonzero((distances == own).all(1)).tolist()
        shift = 0 if len(alike) % 2 else len(alike) // 2
        twins.append(alike[alike.index(joint) - shift])
    return twins


def statistics(x: Tensor) -> Tensor:
    """(N, T, S) -> (N, 8 S): each quarter's mean, the deviation, the extremes, and the mean change."""
    t = int(x.shape[1])
    quarters = [x[:, k * t // 4 : math.ceil((k + 1) * t / 4)].mean(1) for k in range(4)]
    deviation = (x - x.mean(1, keepdim=True)).square().mean(1).sqrt()
    change = (x[:, 1:] - x[:, :-1]).abs().sum(1) / t
    return torch.cat([*quarters, deviation, x.amin(1), x.amax(1), change], 1)


class Standardize(nn.Module):
    """By running averages, in training too, so any batch size will do. Outliers are tamed."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(count))
        self.var = nn.Buffer(torch.ones(count))
        self.steps = nn.Buffer(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            rate = 1 / self.steps.add_(1).clamp(max=100)
            self.mean.lerp_(x.flatten(0, -2).mean(0), rate)
            self.var.lerp_((x - self.mean).square().flatten(0, -2).mean(0), rate)
        return 2 * torch.tanh((x - self.mean) * (0.5 / (self.var + 1e-5).sqrt()))


class Signals(nn.Module):
    """(N, M, T, V, C) -> logits: a weighted mean of three small models, which err in different ways."""

    def __init__(
        self,
        num_classes: int,
        layout: str,
        in_channels: int,
        num_person: int,
        dims: int,
        streams: int,
        base_channels: int = 96,
        num_stages: int = 3,
    ) -> None:
        super().__init__()
        joints = joint_count(layout)
        pairs = torch.triu_indices(joints, joints, 1)
        self.pairs = nn.Buffer(pairs[:, :: math.ceil(pairs.shape[1] / 500)].clone())  # at most 500 distances
        self.twins = nn.Buffer(torch.tensor(mirror_order(layout)))
        self.flip = nn.Buffer(torch.where(torch.arange(in_channels) % (in_channels // streams) == 0, -1.0, 1.0))
        self.dims = dims

        count = joints * in_channels + self.pairs.shape[1]
        self.norms = nn.ModuleList([Standardize(8 * count), Standardize(count)])
        self.attention = nn.Parameter(torch.zeros(8 * count))

        self.stem = nn.Sequential(nn.Dropout2d(0.1), pointwise(count, base_channels), nn.GELU())
        dilations = [2 ** (stage % 3) for stage in range(num_stages)]
        self.blocks = nn.ModuleList(temporal_conv(base_channels, base_channels, 3, 1, d) for d in dilations)

        layers = temporal_conv(in_channels, 16, 5, 2), nn.ReLU(), temporal_conv(16, 16, 3, 1), nn.ReLU()
        self.each_joint = nn.Sequential(nn.BatchNorm2d(in_channels, affine=False), *layers)
        self.joint_norm = nn.BatchNorm1d(16 * joints, affine=False)

        sizes = 8 * count, 2 * base_channels, 16 * joints
        self.cls_head = nn.ModuleList(nn.Linear(size, 2 * num_classes) for size in sizes)

    def features(self, clips: Tensor) -> list[Tensor]:
        """(N M, features) for each of the three models."""
        points, others = clips[..., : self.dims], clips[..., self.dims :]
        spread = (points - points.mean(3, keepdim=True)).square().mean((1, 2, 3, 4), keepdim=True)
        x = torch.cat([points - points.mean((1, 2, 3), keepdim=True), others], 4) / (spread + 1e-8).sqrt()
        x = x.flatten(0, 1)  # (N M, T, V, C), whatever the place and the size of the bodies
        x = x.view(x.shape[0], *map(int, x.shape[1:]))  # ONNX's batch norm must know the sizes

        points = x[..., : self.dims].permute(0, 2, 3, 1).contiguous()
        distances = (points[:, self.pairs[0]] - points[:, self.pairs[1]]).square().sum(2).sqrt()
        signals = torch.cat([x.flatten(2), distances.transpose(1, 2)], 2)  # (N M, T, S)

        # 1. Statistics of each signal. The attention picks out the few that may matter.
        summary = self.norms[0](statistics(signals)) * (8 * self.attention).softmax(0).sqrt()

        # 2. Convolutions over time, of all signals together. Their means are damped, or it learns clips by their poses.
        signals = self.norms[1](signals - 0.8 * signals.mean(1, keepdim=True))
        body = self.stem(signals[:, :, None].permute(0, 3, 1, 2))  # (N M, S, T, 1)
        for block in self.blocks:
            body = body + F.gelu(block(body))

        # 3. The same convolutions for each joint's movement. They learn a repeated one from few clips.
        moves = self.each_joint((x - x.mean(1, keepdim=True)).permute(0, 3, 1, 2))  # (N M, 16, T / 2, V)
        moves = moves.transpose(2, 3).reshape(x.shape[0], self.joint_norm.num_features, int(moves.shape[2]))
        moves = self.joint_norm(moves).mean(2)
        return [summary, torch.cat([body.mean((2, 3)), body.amax((2, 3))], 1), 0.3 * moves]

    def members(self, clips: Tensor, side: Tensor) -> Tensor:
        """(3, N, classes) logits. `side` is (N, 1), and -1 for a clip that has been mirrored.

        That clip teaches the same class. Slower weights that know the side can still tell left from right.
        """
        logits = []
        for head, found in zip(self.cls_head, self.features(clips), strict=True):
            found = found.view(-1, clips.shape[1], int(found.shape[1])).mean(1)  # over persons
            either, sided = head(F.dropout(found, 0.3, self.training)).float().chunk(2, 1)
            logits.append(either + 0.5 * side * sided)
        return torch.stack(logits)

    def forward(self, clips: Tensor) -> Tensor:
        present = clips.abs().amax((2, 3, 4), keepdim=True).sign()
        clips = clips + (1 - present) * clips[:, :1]  # the first person stands in for an absent one
        mirrored = clips[:, :, :, self.twins] * self.flip

        side = torch.ones_like(clips[:, :1, 0, 0, 0])
        if not self.training:
            summary, body, moves = (self.members(clips, side) + self.members(mirrored, -side)) / 2
            return 0.44 * (summary + body) + 0.12 * moves

        side = torch.rand_like(side).round() * 2 - 1
        clips = torch.where(side.view(-1, 1, 1, 1, 1) > 0, clips, mirrored)
        return self.members(clips, side).flatten(0, 1)  # (3 N, classes): each model learns on its own


def build_model(options: Record, model_file: Any = None) -> nn.Module:
    """The model of spec["model"]. With "arch", that is the file of this name in models/skeleton/, or `model_file`."""
    options = dict(options)
    name = options.pop("arch", None)
    build: Any = Signals if name else Recognizer
    if file := file_of(name, model_file):
        build = getattr(file, name) if name in getattr(file, "NAMES", ()) else file.build
        A = adjacency(options.pop("layout"), options.pop("graph", "spatial"), options.pop("max_hop", 1))
        options["A"] = torch.tensor(A, dtype=torch.float32)

    try:
        inspect.signature(build).bind(**options)
    except TypeError as error:
        raise UserError(f"the model's arguments: {error}; check --backbone, the config or the model's file") from None
    return build(**options)


def file_of(arch: Any, model_file: Any) -> Any:
    """The module of a model that is not in this script; else None."""
    return None if arch in (None, "signals") else common.import_model("skeleton", arch, model_file)


# ---------------------------------------------------------------- loss and metrics


def compute_loss(outputs: Any, batch: Record, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and further terms to log. `outputs` are the logits; or those, and the auxiliary heads' by name."""
    logits, auxiliary = outputs if isinstance(outputs, tuple) else (outputs, {})
    labels = batch["label"].repeat(len(logits) // len(batch["label"]))  # Signals gives those of three models
    loss = F.cross_entropy(logits.float(), labels, label_smoothing=args.label_smoothing)
    terms = {name: F.cross_entropy(found.float(), batch[name]) for name, found in auxiliary.items()}
    return sum(terms.values(), loss), terms


def build_optimizer(run: common.Run, model: nn.Module) -> torch.optim.Optimizer:
    args = run.args
    if args.optimizer == "muon":
        if "nesterov" in args.typed and not args.nesterov:
            raise UserError("--no_nesterov needs --optimizer sgd")
        return run.optimizer(common.Muon, model.parameters(), momentum=args.momentum)
    nesterov = args.nesterov and args.momentum > 0
    return run.optimizer(torch.optim.SGD, model.parameters(), momentum=args.momentum, nesterov=nesterov)


def probabilities(model: nn.Module, clips: Tensor, average: str) -> np.ndarray:
    """(N, views, M, T, V, C) -> (N, classes). Views are averaged after the softmax ("prob") or before ("score")."""
    shortcut = {"share_absent": True} if isinstance(model, Recognizer) else {}
    logits = model(clips.flatten(0, 1), **shortcut).float().unflatten(0, clips.shape[:2])
    merged = logits.softmax(2).mean(1) if average == "prob" else logits.mean(1).softmax(1)
    return merged.cpu().numpy()


@torch.no_grad()
def infer(run: common.Run, model: nn.Module, dataset: Clips) -> np.ndarray:
    """(clips, classes) probabilities. They are all zero for a clip that shows nobody."""
    views = len(dataset[0]["clips"])
    scores: dict[int, np.ndarray] = {}
    for batch in run.eval_batches(dataset, max(1, run.args.test_batch_size // views)):
        with run.autocast():
            found = probabilities(model, batch["clips"], run.args.average_clips)
        for index, row in zip(batch["index"], found, strict=True):
            scores[index] = row * shows_somebody(dataset.clips[index], dataset.pipeline)
    return np.stack(run.gather(scores))


def class_metrics(scores: np.ndarray, labels: np.ndarray) -> Record:
    classes = scores.shape[1]
    ranking = np.argsort(-scores, kind="stable")  # of equal scores, the lower class comes first
    answered = scores.max(1) > 0  # a clip that shows nobody is a miss
    ranks = np.where(answered, (ranking == labels[:, None]).argmax(1), classes)

    seen = np.union1d(labels, ranking[answered, 0])  # as in PYSKL, a class that is only predicted counts as 0
    recalls = np.bincount(labels, ranks == 0, classes) / np.bincount(labels, minlength=classes).clip(1)
    return {
        "samples": len(labels),
        "top1": 100 * float(np.mean(ranks == 0)),
        "top5": 100 * float(np.mean(ranks < 5)) if classes > 5 else None,
        "mean_class": 100 * float(recalls[seen].mean()),
    }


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
    pixels = ((points - (low + high) / 2) * scale + size / 2).astype(np.int32)

    lines = np.array(edges_of(layout) + [(joint, joint) for joint in range(x.shape[2])])  # a lone joint is a dot
    ink = np.array((40, 130, 0) if right else (30, 30, 210))  # BGR
    for moment in range(5):
        colour = 245 + (ink - 245) * ((moment + 1) / 5) ** 2
        ends = pixels[:, moment, lines][seen[:, moment, lines].all(2)]  # (lines, 2, 2)
        cv2.polylines(image, list(ends), False, colour.tolist(), 2, cv2.LINE_AA)
    return image


def evaluate(run: common.Run, model: nn.Module, dataset: Clips, spec: Record, save_as: str = "") -> Record:
    """Accuracy in percent. Also writes preview.png, and the scores if they get a file's name."""
    scores = infer(run, model, dataset)
    ids, labels = zip(*((clip["id"], clip["label"]) for clip in dataset.clips), strict=True)
    if save_as and not run.rank:
        with common.replacing(run.dir / save_as) as file:
            np.savez(file, ids=ids, labels=labels, scores=scores)

    tiles = []
    for index in np.random.default_rng(0).permutation(len(dataset))[:12]:
        truth = labels[index]
        guess = scores[index].argmax()
        picture = draw(dataset.clips[index], spec["model"]["layout"], truth == guess)
        answer = spec["names"][guess] if scores[index].any() else "nobody seen"
        tiles.append((picture, f"{spec['names'][truth]} -> {answer}"))
    run.preview(tiles)
    return class_metrics(scores, np.array(labels))


def test(run: common.Run, dataset: Clips, spec: Record) -> Record:
    """The test with all its views, of the weights at hand and, if asked after training, of the best ones."""
    results = {}
    for ending, model in run.models.items():  # with --ema, the average too
        results[dataset.name + ending] = evaluate(run, model, dataset, spec, f"scores{ending}.npz")

    if run.args.test_best and run.training:
        checkpoint = run.from_rank_0(lambda: common.read_checkpoint(run.dir / "best.pth"))
        best = load_model(checkpoint, run.args.model_file).to(run.device)
        figures = evaluate(run, best, dataset, spec, "scores_best.npz")
        results[dataset.name + "_best"] = figures | {"weights": "best.pth"}
    return results


# ---------------------------------------------------------------- the spec: what rebuilds a model and its input


def read_checkpoint(source: Any, args: Args | None = None) -> Record:
    """Ours; or PYSKL's, also by its name. Its spec has the "model", as far as the weights show it, and no more."""
    if not common.is_name(source):
        source = common.read_checkpoint(source, "skeleton")
        if source.get("ours") and "dims" in source["spec"]:  # version 0.1.0 did not store that
            return source

    from compat import skeleton_weights

    return skeleton_weights.translate(source, MODELS, args)


def choose_model(args: Args, checkpoint: Any) -> Record:
    """The model's arguments that do not follow from the data. Typed flags beat the weights, which beat the recipe."""
    name = args.model or ("signals" if args.recipe == "small" else "stgcn++")
    row = {"arch": name} if args.model_file or name not in MODELS else MODELS[name]
    sizes = args.backbone if name != "signals" or "backbone" in args.typed else {}  # the recipes' are a graph network's
    return common.choose_model(args, row, checkpoint and checkpoint["spec"].get("model"), sizes)


def model_recipe(args: Args, checkpoint: Any) -> Record:
    """What the model's file changes in the recipe. Typed flags stay."""
    file = args.recipe and file_of(choose_model(args, checkpoint).get("arch"), args.model_file)
    recipe = getattr(file, "RECIPES", {}).get(args.recipe, {})
    return {flag: recipe[flag] for flag in recipe.keys() - args.explicit}


def describe(args: Args, checkpoint: Any, data: Record, entries: list[Record]) -> Record:
    """The spec: the model's arguments, the pipelines and the class names."""
    stored = checkpoint["spec"] if checkpoint and (args.test or args.predict) else {}
    if args.config:
        from compat import pyskl

        spec = pyskl.describe(args, data, entries, LAYOUTS)
    elif "pipelines" in stored:
        spec = stored_spec(args, checkpoint)
    else:
        spec = new_spec(args, checkpoint, data, entries)
    if "pipelines" not in stored:
        spec["skip_empty"] = not data.get("benchmark")  # PYSKL trains on clips that show nobody

    count = spec["model"]["num_classes"]
    names = stored.get("names") or data.get("names") or range(count)
    if args.classes and ("classes" in args.typed or "names" not in stored):
        names = common.read_lines(args.classes)
    if len(names) != count:
        raise UserError(f"{args.classes or args.data}: {len(names)} names for {count} classes; give one for each label")
    spec["names"] = list(map(str, names))

    if "splits" in data and common.has_folder("readers"):
        from readers import clip_checks

        clip_checks.check_run(args, spec, entries, args.data)
    return spec


def new_spec(args: Args, checkpoint: Any, data: Record, entries: list[Record]) -> Record:
    """A model and pipelines that fit the data, the flags, and the weights if there are any."""
    args = Args(**vars(args) | model_recipe(args, checkpoint))
    model = choose_model(args, checkpoint)
    arrays = [entry["keypoint"] for entry in entries if entry["keypoint"].size]  # each (M, T, V, C)
    joints, channels = arrays[0].shape[-2:]

    stated = args.layout or args.edges or data.get("layout") or model.get("layout")
    layout = model["layout"] = stated or layout_for(joints)
    dims = args.dims or channels  # PYSKL keeps scores apart
    if common.has_folder("readers"):
        from readers import clip_checks

        dims = clip_checks.check_new_model(args, entries, None if stated else layout, edges_of(layout))

    feats = args.feats
    if checkpoint and "in_channels" in model and "feats" not in args.typed:  # as the weights were trained
        if checkpoint["ours"]:
            feats = option(checkpoint["spec"]["pipelines"]["test"], "feats", ["j"])
        else:
            from compat import skeleton_flags

            feats = skeleton_flags.guess_feats(args, checkpoint["source"], model["in_channels"])

    if args.fill_gaps:  # scores only mark the gaps: as input, they would tie the model to one pose estimator
        channels = dims
    elif any("keypoint_score" in entry for entry in entries):
        channels = 3

    model.setdefault("in_channels", channels * len(feats))
    if model.get("arch") == "signals":
        model |= {"dims": dims, "streams": len(feats)}
    model["num_person"] = args.num_person or model.get("num_person", min(2, max(map(len, arrays))))
    if "num_classes" not in model or not (args.test or args.predict):  # training gets a head for its own data
        model["num_classes"] = max(entry.get("label", 0) for entry in entries) + 1

    # The image's size can serve to normalise only if every clip has one.
    img_shape = all("img_shape" in entry for entry in entries) and list(map(int, entries[0]["img_shape"][:2]))
    pipelines = default_pipelines(args, model, dims, feats, img_shape)
    spec = {"model": model, "pipelines": pipelines, "dims": dims, "fill_gaps": args.fill_gaps}

    # For tools/label_video.py: how long an action takes, and what tools/video_to_clips.py has measured.
    spec |= {"frames": float(np.median([x.shape[1] for x in arrays])), "from_videos": data.get("from_videos")}

    file = file_of(model.get("arch"), args.model_file)
    try:
        return file.adapt(spec, edges_of(layout)) if hasattr(file, "adapt") else spec
    except ValueError as error:  # a model's file imports nothing of ours
        raise UserError(str(error)) from None


def stored_spec(args: Args, checkpoint: Record) -> Record:
    """For a test or a prediction. A typed flag may change the sampling, but not what was learned."""
    spec = copy.deepcopy(checkpoint["spec"])
    model = spec["model"]
    if choose_model(args, checkpoint) != model:
        raise UserError(f"--model or --backbone: these weights were trained with {model}; leave the flag out")

    pipeline = spec["pipelines"]["test"]
    learned = {
        "layout": model["layout"],
        "edges": model["layout"],
        "dims": spec["dims"],
        "fill_gaps": spec.get("fill_gaps", False),
        "feats": list(option(pipeline, "feats", ["j"])),
        "normalize_2d": pipeline[0].get("mode", "fix"),
    }
    if model.get("data_bn_type") == "MVC":  # it has statistics for each slot
        learned["num_person"] = model.get("num_person", 2)
    for flag in args.typed & learned.keys():
        if getattr(args, flag) != learned[flag]:
            raise UserError(f"--{flag}: these weights were trained with {learned[flag]}; leave the flag out")

    for flag in args.typed & {"clip_len", "test_clips", "num_person"}:
        kind = "FormatGCNInput" if flag == "num_person" else "UniformSample"
        if not set_option(spec["pipelines"], kind, flag.replace("test_", "num_"), getattr(args, flag)):
            raise UserError(f"--{flag}: these weights take whole clips and sample no frames; leave the flag out")
    return spec


def probe(model: nn.Module, spec: Record) -> Tensor:
    """The logits for a fixed clip. A checkpoint stores them, and so knows code that has been edited since."""
    keypoint = common.pattern(2, 6, joint_count(spec["model"]["layout"]), spec["dims"])
    clip = prepare_clip({"id": "probe", "keypoint": keypoint * (200 if spec["dims"] == 2 else 1)}, spec, "the probe")
    steps = [step for step in spec["pipelines"]["val"] if not step["type"].startswith(("Random", "Flip"))]
    view = make_sample(clip, steps, test=True)["clips"][:1]
    return model(torch.from_numpy(view).to(next(model.parameters()).device))


def prepare_model(run: common.Run, spec: Record) -> tuple[nn.Module, nn.Module]:
    """The model with its weights on the device, and the same wrapped for training."""
    model = build_model(spec["model"], run.args.model_file)
    head = re.escape(getattr(model, "head_name", "cls_head"))
    return model, run.prepare(model, spec, fresh=rf"({head}|aux\w*)\.", probe=probe)  # heads may be reinitialised


def load_model(source: Any, model_file: Any = None, options: Record | None = None) -> Any:
    """A checkpoint of ours or of PYSKL's, in eval mode. `model_file` is for a model of your own."""
    checkpoint = read_checkpoint(source)
    options = options or checkpoint["spec"]["model"]
    if "layout" not in options:  # the graph comes with PYSKL's weights, so any skeleton of their size will do
        options = options | {"layout": f"0-{checkpoint['spec']['joints'] - 1}"}

    model = build_model(options, model_file).eval()
    common.load_weights(model, checkpoint)
    common.check_answer(model, checkpoint, probe)
    return model


# ---------------------------------------------------------------- prediction


class Predictor:
    """predict = Predictor("best.pth"); predict(keypoint) -> [{"label", "name", "score"}, ...], best first.

    A clip is a keypoint array or an annotation's dict. The answer is empty where nobody is seen.
    """

    def __init__(self, source: Any, device: Any = "auto", model_file: Any = None, spec: Record | None = None) -> None:
        self.checkpoint = read_checkpoint(source)
        self.spec = spec or self.checkpoint["spec"]
        self.average = self.checkpoint.get("settings", {}).get("average_clips", "prob")
        self.device = common.choose_device(device)
        self.model = common.to_device(load_model(self.checkpoint, model_file, self.spec["model"]), self.device)
        self.checked = False

    def __call__(self, clip: Any) -> list[Record]:
        return self.batch([clip])[0]

    def batch(self, clips: Sequence[Any]) -> list[list[Record]]:
        entries = [clip if isinstance(clip, dict) else {"keypoint": clip} for clip in clips]
        entries = [{"id": str(index)} | entry for index, entry in enumerate(entries)]

        if common.has_folder("readers") or "pipelines" not in self.spec:
            from readers import clip_checks

            entries = clip_checks.check_input(self, entries, describe, parse_args)
            if "pipelines" not in self.spec:  # PYSKL's weights get theirs from the first clips that show somebody
                return [[] for _ in entries]

        with common.full_float32(self.device):
            return self.answer([self.sample(entry, "the input") for entry in entries])

    def sample(self, entry: Record, source: str) -> np.ndarray | None:
        """The model's input for an annotation, (views, M, T, V, C); or None if it shows nobody."""
        pipeline = self.spec["pipelines"]["test"]
        clip = prepare_clip(entry, self.spec, source)
        return make_sample(clip, pipeline, test=True)["clips"] if shows_somebody(clip, pipeline) else None

    @torch.no_grad()
    def answer(self, samples: Sequence[Any]) -> list[list[Record]]:
        """For each of the results of `sample`, the five likeliest classes."""
        answers: list[list[Record]] = []
        for shape, group in itertools.groupby(samples, np.shape):  # whole clips differ in length, and None has no shape
            if not shape:
                answers += [[] for _ in group]
                continue

            clips = torch.from_numpy(np.stack(list(group))).to(self.device)
            for row in probabilities(self.model, clips, self.average):
                best = np.argsort(-row, kind="stable")[:5].tolist()
                answers.append([{"label": k, "name": self.spec["names"][k], "score": float(row[k])} for k in best])
        return answers


# ---------------------------------------------------------------- flags


def make_parser() -> common.Parser:
    parser = common.Parser("skeleton", __doc__, RECIPES, MODELS)

    add = parser.group("data")
    add("--train_split", "otherwise the first split with 'train' in its name")
    add("--val_split", "otherwise the one that goes with the training split")
    add("--test_split", "for --test, and the test after training; otherwise the validation split")
    add("--group_by", "a regular expression: clips whose ids give the same match stay on one side of the hold-out")
    add("--classes", "class names, one a line; otherwise the pickle's, or labels.txt beside it")

    add = parser.group("model")
    add("--dims", "2D, where a third channel is a score, or 3D; otherwise guessed", None, int, choices=[2, 3])
    add("--layout", "skeleton; otherwise the one with the data's joint count", None, list(LAYOUTS))
    add("--edges", "your own skeleton, as 0-1,1-2,1-3; the first joint named is the centre")
    add("--feats", "input streams: joints, bones, the motion of each", ["j"], ["j", "b", "jm", "bm"], nargs="+")
    add("--clip_len", "frames in a view", 100, common.number(int, 1, common.MAX_FRAMES))
    add("--num_person", "person slots; otherwise as in the data, up to 2", None, common.COUNT)
    add("--backbone", "the model's arguments in JSON, in place of the recipe's", {}, common.json_object)
    add("--normalize_2d", "scale by img_shape (fix) or by each clip's own box (auto)", "fix", ["fix", "auto"])
    add("--fill_gaps", "interpolate unseen joints and empty frames, and keep scores from the model", False)
    add("--test_clips", "views of each clip in a test or a prediction", 10, common.COUNT)
    add("--average_clips", "average the views' probabilities, or their logits", "prob", ["prob", "score"])

    add = parser.group("training")
    add("--repeat", "passes over the data in an epoch", 1, common.number(int, 1, 1000))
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
    parser.settings("model", pipelines=None)  # what a config's run has stored
    parser.settings("training", class_prob=None, batch_per_process=None)
    if common.has_folder("compat"):
        from compat import skeleton_flags

        skeleton_flags.add_flags(parser)

    parser.show("layout", "edges", "dims", "feats", "clip_len", "train_split")
    return parser


def parse_args(argv: Sequence[str] | None = None) -> Args:
    parser = make_parser()
    typed = parser.typed(argv)
    if "layout" in typed and "edges" in typed:
        raise UserError("give --layout or --edges, not both")
    if "batch_per_process" in typed:
        if "batch_size" in typed:
            raise UserError("give --batch_size or --batch_per_process, not both")
        typed["batch_size"] = None  # main works it out, once the processes are known
    if "config" not in typed:
        return parser.resolve(typed, "pyskl")

    from compat import pyskl

    return parser.resolve(typed, "pyskl", pyskl.read_config(typed, STEPS))


# ---------------------------------------------------------------- main


@common.command()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with common.Run(args, lambda source: read_checkpoint(source, args)) as run:
        if args.predict:
            from prediction import actions  # over files of clips, with the results stored as they come

            return actions.label_clips(run, describe, Predictor)

        run.adopt(model_recipe(args, run.checkpoint))
        train_set, sets, spec = load_data(args, run.checkpoint)
        model, net = prepare_model(run, spec)
        if args.test:
            return run.write_test(test(run, sets["test"], spec))

        args.batch_size = args.batch_size or args.batch_per_process * run.world
        optimizer = build_optimizer(run, model)
        val_set = sets["val"]

        for batches in run.rounds(train_set, optimizer, drop_last=False, score_start=True):  # each ends in a validation
            for batch in batches:
                with run.autocast():
                    outputs = net(batch["clips"][:, 0])  # a training sample has one view
                loss, terms = compute_loss(outputs, batch, args)
                run.update(loss, **terms)

            results = {val_set.name + end: evaluate(run, scored, val_set, spec) for end, scored in run.models.items()}
            run.report(results, "top1")
            if run.step == run.total_steps:
                tested = test(run, sets["test"], spec)
                run.write_test(results | tested)
                for name, figures in tested.items():
                    log(f"{name} with all views: {common.as_text(figures)}")


if __name__ == "__main__":
    main()
