"""Skeleton action recognition with ST-GCN, ST-GCN++ and CTR-GCN, on PYSKL's pickles, configs and checkpoints.

python train_skeleton.py                                    # demo on generated figures
python train_skeleton.py -n small --data my.pkl             # a small set, on a CPU
torchrun --nproc_per_node 8 train_skeleton.py --data ntu60_3danno.pkl --train_split xsub_train
python train_skeleton.py configs/stgcn++/stgcn++_ntu60_xsub_3dkp/j.py --test-best
python train_skeleton.py --checkpoint best.pth --predict clips.pkl
"""

import ast
import inspect
import io
import itertools
import re
from collections.abc import Iterator, Sequence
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

NARROW = dict(base_channels=36, num_stages=4, inflate_stages=[3], down_stages=[3])
QUICK = dict(backbone=NARROW, feats=["j", "b", "jm"], clip_len=16, normalize_2d="auto", amp="auto")
QUICK |= dict(batch_size=32, lr=0.1, weight_decay=5e-4, warmup=50)
RECIPES: dict[str, Record] = {
    "demo": dict(QUICK, total_iter=1000, eval_steps=250),
    "small": dict(QUICK, total_iter=1800, eval_steps=450, rotation=0.7, scale=0.2, shortest=0.8, label_smoothing=0.1),
    "pyskl": dict(epochs=16, repeat=5, batch_size=128, lr=0.1, weight_decay=5e-4),
}

# ---------------------------------------------------------------- data

LAYOUTS = {  # child-parent; the joint that is nobody's child is the centre
    "nturgb+d": "0-1,1-20,2-20,3-2,4-20,5-4,6-5,7-6,8-20,9-8,10-9,11-10,12-0,13-12,14-13,15-14,16-0,17-16,18-17,"
    "19-18,21-7,22-7,23-11,24-11",
    "coco": "15-13,13-11,16-14,14-12,11-5,12-6,9-7,7-5,10-8,8-6,5-0,6-0,1-0,3-1,2-0,4-2",
    "openpose": "4-3,3-2,7-6,6-5,13-12,12-11,10-9,9-8,11-5,8-2,5-1,2-1,0-1,15-0,14-0,17-15,16-14",
    "handmp": ",".join(f"{joint}-{0 if joint % 4 == 1 else joint - 1}" for joint in range(1, 21)),
}
BONE_PARTNERS = {"nturgb+d": {21: 22, 23: 24}, "coco": {11: 0, 12: 0}, "openpose": {1: 0, 0: 0}}  # if not the parent


def edges_of(layout: str) -> list[tuple[int, int]]:
    """(child, parent) pairs. A user's own edges, as in 0-1,1-2, are turned towards the first joint named."""
    if not re.fullmatch(r"\s*\d+-\d+([\s,]+\d+-\d+)*[\s,]*", text := LAYOUTS.get(layout, layout)):
        raise UserError(f"layout {layout}: give one of {', '.join(LAYOUTS)}, or --edges as in 0-1,1-2,1-3")
    edges = [(int(a), int(b)) for a, b in re.findall(r"(\d+)-(\d+)", text)]
    if layout in LAYOUTS:
        return edges
    hops = hop_counts(edges)[edges[0][0]]
    return [(a, b) if hops[a] > hops[b] else (b, a) for a, b in edges]


def hop_counts(edges: Sequence[tuple[int, int]]) -> np.ndarray:
    """(V, V) lengths of the shortest paths; inf between parts that no edge joins."""
    hops = np.where(np.eye(np.max(edges) + 1), 0, np.inf)
    for a, b in edges:
        hops[a, b] = hops[b, a] = min(hops[a, b], 1)
    for via in range(len(hops)):
        hops = np.minimum(hops, hops[:, via, None] + hops[via])
    return hops


def layout_for(joints: int) -> str | None:
    return next((name for name in LAYOUTS if np.max(edges_of(name)) + 1 == joints), None)


# A clip is a dict. "x" is (M persons, T frames, V joints, C); the first "dims" channels are coordinates, and a
# further one is the score. Each step below changes it in place, and takes the options of its namesake in PYSKL.


def shortest_arc(vector: np.ndarray, target: Sequence[int]) -> np.ndarray:
    """The rotation that turns `vector` onto the unit vector `target`."""
    axis = np.cross(vector, target)
    if np.abs(axis).sum() < 1e-6:
        return np.eye(3)
    angle = np.arccos(np.clip(vector @ target / np.linalg.norm(vector), -1, 1))
    return cv2.Rodrigues(axis * angle / np.linalg.norm(axis))[0]


def normalize_3d(
    clip: Record, zaxis: Any = (0, 1), xaxis: Any = (8, 4), align_spine: bool = True, align_center: bool = True
) -> None:
    """Has no randomness, so it runs once, at loading. The rotation is kept apart, so that x can stay float16."""
    x = clip["x"]
    seen = x != 0
    seen = seen[..., 0] | seen[..., 1] | seen[..., 2]
    frames = seen.any(2)  # (M, T)
    if not frames.any():
        return
    lead = frames.sum(1).argmax()
    kept = np.ix_([lead, *(m for m in range(len(x)) if m != lead)], frames[lead])
    x, seen = x[kept], seen[kept]
    if align_center:
        centre = x[0, 0, 1 if x.shape[2] == 25 else -1].astype(np.float32)
        x = ((x - centre) * seen[..., None]).astype(x.dtype)
    clip["x"] = x
    if align_spine:
        first = x[0, 0].astype(np.float64)
        upright = shortest_arc(first[zaxis[1]] - first[zaxis[0]], (0, 0, 1))
        facing = shortest_arc(upright @ (first[xaxis[0]] - first[xaxis[1]]), (1, 0, 0))
        clip["rotation"] = (facing @ upright).T.astype(np.float32)


def normalize_2d(clip: Record, img_shape: Any = (1080, 1920), threshold: float = 0.01, mode: str = "fix") -> None:
    x, clip["dims"] = clip["x"], 2
    seen = x[..., 2] > threshold if x.shape[3] == 3 else np.ones(x.shape[:3], bool)
    if mode == "fix":
        half = np.array(clip.get("img_shape", img_shape)[::-1], np.float32) / 2
        x[..., :2] = (x[..., :2] - half) / half
    elif seen.any():
        low, high = x[seen][:, :2].min(0), x[seen][:, :2].max(0)
        if (high - low > 10).all():
            x[..., :2] = (x[..., :2] - (low + high) / 2) / (high - low) * 2
    x[~seen, :2] = 0


def random_rotation(clip: Record, theta: float = 0.3) -> None:
    dims, matrix = clip["dims"], np.eye(3)
    for axis in np.eye(3) if dims == 3 else np.eye(3)[2:]:
        matrix = matrix @ cv2.Rodrigues(axis * np.random.uniform(-theta, theta))[0]
    clip["x"][..., :dims] = clip["x"][..., :dims] @ matrix[:dims, :dims].astype(np.float32)


def random_scale(clip: Record, scale: Any = 0.2) -> None:
    clip["x"][..., : clip["dims"]] *= 1 + np.random.uniform(-1, 1, clip["dims"]) * scale


def random_noise(clip: Record, sigma: float = 0.01, base: str = "frame", shared: bool = False) -> None:
    x = clip["x"][..., : clip["dims"]]
    present = x.any((2, 3), keepdims=True)
    over = (2,) if base == "frame" else (1, 2)
    high = x.max(over, keepdims=True, where=present, initial=-1e9)
    low = x.min(over, keepdims=True, where=present, initial=1e9)
    size = np.linalg.norm(high - low, axis=3, keepdims=True) * present
    shape = (len(x), 1 if shared else x.shape[1], x.shape[2])
    direction = np.random.uniform(-1, 1, (*shape, x.shape[3]))
    x += direction / np.linalg.norm(direction, axis=3, keepdims=True) * np.random.randn(*shape, 1) * sigma * size


def features(clip: Record, dataset: str = "nturgb+d", feats: Sequence[str] = ("j",), axis: int = -1) -> None:
    """The streams: joints, bones, and the motion of each. Scores are averaged, not subtracted."""
    scored = clip["x"].shape[3] == 3 and (dataset in ("coco", "openpose", "handmp") or clip["dims"] == 2)
    streams = {"j": clip["x"]}
    if {"b", "bm"} & set(feats):
        partners = dict(edges_of(dataset)) | BONE_PARTNERS.get(dataset, {})
        other = clip["x"][:, :, [partners.get(joint, joint) for joint in range(clip["x"].shape[2])]]
        streams["b"] = clip["x"] - other
        if scored:
            streams["b"][..., 2] = (clip["x"][..., 2] + other[..., 2]) / 2
    for name in {"jm", "bm"} & set(feats):
        x = streams[name[0]]
        streams[name] = np.zeros_like(x)
        streams[name][:, :-1] = x[:, 1:] - x[:, :-1]
        if scored and dataset != "handmp":
            streams[name][:, :-1, :, 2] = (x[:, 1:, :, 2] + x[:, :-1, :, 2]) / 2
    clip["x"] = streams[feats[0]] if len(feats) == 1 else np.concatenate([streams[name] for name in feats], axis)


def uniform_sample(
    clip: Record, clip_len: int, num_clips: int = 1, p_interval: Any = 1, seed: int = 255, test_mode: Any = None
) -> None:
    """One frame from each of `clip_len` equal parts. The draws are PYSKL's, in its order, so that scores agree."""
    if clip["test"]:
        np.random.seed(seed)
    total, chosen = clip["x"].shape[1], []
    low, high = p_interval if isinstance(p_interval, list | tuple) else (p_interval, p_interval)
    for view in range(num_clips):
        n = max(1, int((low + np.random.rand() * (high - low)) * total))
        offset = np.random.randint(total - n + 1)
        if n < clip_len:
            start = (view if n < num_clips else view * n // num_clips) if clip["test"] else np.random.randint(0, n)
            frames = start + np.arange(clip_len)
        elif n < 2 * clip_len:
            skips = np.zeros(clip_len + 1, int)
            skips[np.random.choice(clip_len + 1, n - clip_len, replace=False)] = 1
            frames = np.arange(clip_len) + skips.cumsum()[:-1]
        else:
            bounds = np.arange(clip_len + 1) * n // clip_len
            frames = bounds[:-1] + np.random.randint(np.diff(bounds))
        chosen.append((frames + offset) % total)
    clip["x"], clip["views"] = clip["x"].take(np.concatenate(chosen), 1), num_clips


def pad_to(clip: Record, length: int, mode: str = "loop") -> None:
    if (total := clip["x"].shape[1]) > length:
        raise UserError(f"clip {clip['id']} has {total} frames: raise PadTo's length of {length}")
    clip["x"] = clip["x"].take(np.arange(length) % total, 1)
    if mode == "zero":
        clip["x"][:, total:] = 0


def format_input(clip: Record, num_person: int = 2, mode: str = "zero") -> None:
    """-> (views, M, T, V, C). PYSKL's mode "loop" fills with zeros too."""
    x = np.zeros((num_person, *clip["x"].shape[1:]), np.float32)
    x[: len(clip["x"])] = clip["x"][:num_person]
    clip["x"] = x.reshape(num_person, clip.get("views", 1), -1, *x.shape[2:]).swapaxes(0, 1)


STEPS: Record = {
    "PreNormalize3D": normalize_3d,
    "PreNormalize2D": normalize_2d,
    "RandomRot": random_rotation,
    "RandomScale": random_scale,
    "RandomGaussianNoise": random_noise,
    "GenSkeFeat": features,
    "UniformSample": uniform_sample,
    "UniformSampleFrames": uniform_sample,
    "PadTo": pad_to,
    "FormatGCNInput": format_input,
}
NO_STEPS = ("PoseDecode", "Collect", "ToTensor")  # their work is done by the others


def options_of(step: Record) -> Record:
    return {name: value for name, value in step.items() if name != "type"}


def clean_clip(entry: Record, shape: tuple[int, int], source: str) -> Record:
    """An annotation as a clip of `shape` (V, C): unseen joints are zero, and the score is the last channel."""
    x = np.asarray(entry["keypoint"])
    dims = 2 if x.shape[-1] == 2 or "img_shape" in entry else 3
    if x.shape[-1] == 2 and shape[1] == 3:
        score = entry.get("keypoint_score", (x != 0).any(-1).astype(np.float16))
        if np.size(score) != x[..., 0].size:
            raise UserError(f"{source}: clip {entry['id']}: keypoint_score must be keypoint's shape less its last axis")
        x = np.concatenate([x, np.reshape(score, (*x.shape[:-1], 1))], -1)
    if x.shape[-2:] != shape:
        fits = layout_for(x.shape[-2])
        fix = f"use the layout {fits}" if fits else "give --edges"
        fix = fix if x.shape[-2] != shape[0] else "use a model and a pipeline made for such data"
        raise UserError(f"{source}: clip {entry['id']} has (joints, channels) {x.shape[-2:]}, the model {shape}; {fix}")
    x = x if x.dtype == np.float16 else x.astype(np.float32)
    x = x[None] if x.ndim == 3 else x
    if not x.size:  # nobody, or no frame
        x = np.zeros((1, 1, *shape), x.dtype)
    if not np.isfinite(x).all():
        x = np.where(np.isfinite(x).all(-1, keepdims=True), x, 0)
    clip = {"x": x, "dims": dims, "id": entry["id"], "label": entry.get("label", -1)}
    return clip | ({"img_shape": tuple(entry["img_shape"])} if entry.get("img_shape") is not None else {})


class Clips(torch.utils.data.Dataset):
    """Clips held once for all workers, and the pipeline that makes samples of them."""

    def __init__(self, clips: common.Packed, pipeline: list[Record], test: bool, repeat: int = 1) -> None:
        self.clips, self.test, self.repeat, self.checksum = clips, test, repeat, clips.checksum
        self.steps = [(STEPS[step["type"]], options_of(step)) for step in pipeline if step["type"] != "PreNormalize3D"]

    def __len__(self) -> int:
        return len(self.clips) * self.repeat

    def __getitem__(self, index: int) -> Record:
        clip = self.clips[index % len(self.clips)] | {"test": self.test}
        clip["x"] = torch.from_numpy(clip["x"]).float().numpy()  # numpy's own float16 cast is slow
        if "rotation" in clip:
            clip["x"] = (clip["x"].reshape(-1, 3) @ clip["rotation"]).reshape(clip["x"].shape)
        for step, options in self.steps:
            step(clip, **options)
        return {"clips": clip["x"], "label": clip["label"]}


def pack(entries: list[Record], pipeline: list[Record], spec: Record, source: str, free: bool = False) -> common.Packed:
    """With `free`, each entry gives up its arrays as it is packed, so that the set is never in memory twice."""
    steps = {step["type"]: options_of(step) for step in pipeline}
    streams = len(steps.get("GenSkeFeat", {}).get("feats", "j"))
    shape = (int(np.max(edges_of(spec["model"]["layout"]))) + 1, spec["model"]["in_channels"] // streams)
    if "PreNormalize2D" in steps and steps["PreNormalize2D"].get("mode", "fix") == "fix":
        check_image_shapes(entries[:500], source)
    slots = steps["FormatGCNInput"].get("num_person", 2)
    if crowded := sum(np.ndim(entry["keypoint"]) == 4 and len(entry["keypoint"]) > slots for entry in entries):
        log(f"warning: {crowded} clips hold more than {slots} people; the first {slots} are used (see --num_person)")

    def clips() -> Iterator[Record]:
        for entry in entries:
            clip = clean_clip(entry, shape, source)
            if "PreNormalize3D" in steps:
                if np.shape(entry["keypoint"])[-1] != 3:
                    raise UserError(f"{source} is 2D, but the pipeline has PreNormalize3D; use a 2D model or config")
                normalize_3d(clip, **steps["PreNormalize3D"])
            if free:
                entry["keypoint"] = entry["keypoint_score"] = None
            yield clip

    return common.Packed(clips())


def check_image_shapes(entries: list[Record], source: str) -> None:
    outside = np.zeros(2)  # clips that leave the image: as img_shape is written, and with its sides swapped
    for entry in entries:
        if entry.get("img_shape") is not None and np.size(entry["keypoint"]):
            points = np.nan_to_num(np.asarray(entry["keypoint"], np.float32)[..., :2]).reshape(-1, 2)
            height, width = entry["img_shape"][:2]
            outside += [(points > size).any(1).mean() > 0.25 for size in ((width, height), (height, width))]
    if outside[0] > 0.05 * len(entries) + 4 * outside[1]:
        raise UserError(f"{source}: joints fit the image only with img_shape reversed; write it as (height, width)")


def read_annotations(path: str) -> Record:
    """A PYSKL pickle, or one clip as .npy -> {"annotations", "split"}, each annotation with its "id"."""
    if path.endswith(".npy"):
        try:
            data = [{"keypoint": np.load(io.BytesIO(Path(path).read_bytes())), "frame_dir": path}]
        except (ValueError, EOFError):
            raise UserError(f"{path}: not a plain numpy array; save (M, T, V, C) numbers with np.save") from None
    else:
        data = common.read_pickle(path)
    found: Record = data if isinstance(data, dict) else {"annotations": data}
    if not isinstance(found.get("annotations"), list | tuple) or not found["annotations"]:
        raise UserError(f"{path}: no annotations; it should be a dict of 'split' and 'annotations' (docs/skeleton.md)")
    for index, entry in enumerate(found["annotations"]):
        shape = np.shape(entry.get("keypoint", 0)) if isinstance(entry, dict) else ()
        if len(shape) not in (3, 4) or shape[-1] not in (2, 3):
            raise UserError(f"{path}: annotation {index} needs a 'keypoint' array of (M, T, V, 2 or 3), not {shape}")
        entry["id"] = str(entry.get("filename", entry.get("frame_dir", index)))
    return found


def split_annotations(args: Args, data: Record) -> dict[str, list[Record]]:
    """The clips of each split that this command needs; the names chosen go into `args`."""
    entries, splits = data["annotations"], data.get("split")
    if not splits:
        held_out = np.random.default_rng(0).permutation(len(entries)) < len(entries) / 5
        every = np.array([entry["id"] for entry in entries])
        splits = {"train": every[~held_out], "val": every[held_out]}
        log(f"{args.data} has no split: a fixed, random fifth of the clips is held out as val")
    args.train_split = args.train_split or next((name for name in splits if "train" in name), "train")
    twins = [args.train_split.replace("train", word) for word in ("val", "valid", "test")]
    args.val_split = args.val_split or next((name for name in twins if name in splits), twins[0])
    args.test_split = args.val_split if "val_split" in args.typed else args.test_split or args.val_split
    chosen = {}
    for name in [args.test_split] if args.test else dict.fromkeys([args.train_split, args.val_split, args.test_split]):
        ids = set(map(str, splits.get(name, [])))
        chosen[name] = [entry for entry in entries if entry["id"] in ids]
        if not chosen[name]:
            raise UserError(f"{args.data}: no clip in split {name}; --train_split and --val_split take {list(splits)}")
        if lost := ids - {entry["id"] for entry in chosen[name]}:
            log(f"warning: {len(lost)} ids of split {name} have no annotation, such as {min(lost)}")
    for entry in itertools.chain(*chosen.values()):
        label = entry.get("label")
        if not isinstance(label, int | float | np.number) or not (label >= 0 and float(label).is_integer()):
            raise UserError(f"{args.data}: clip {entry['id']} has the label {label!r}; give one whole number from 0")
        entry["label"] = int(label)
    return chosen


def generate_annotations(count: int = 1800) -> Record:
    """The demo's data: noisy 2D figures. The class is the limb that swings, and whether slowly or fast."""
    rng, entries = np.random.default_rng(0), []
    parents = dict(edges_of("coco"))
    rest = [0, -1 - 1j, 1 - 1j, -1, 1, -2 + 2j, 2 + 2j, -1 + 3j, 1 + 3j, 3j, 3j, 1 + 6j, -1 + 6j, 4j, 4j, 4j, 4j]
    for index in range(count):
        label, time = index % 8, np.linspace(0, 1, rng.integers(24, 60))
        angles = rng.normal(0, 0.2, (17, 1)) + rng.normal(0, 0.4, (17, 1)) * (time - 0.5)
        limb = [(7, 9), (13, 15), (8, 10), (14, 16)][label // 2]
        cycles = rng.uniform(0.8, 1.2) * (1 + 2 * (label % 2))
        angles[limb, :] += rng.uniform(0.3, 0.8) * np.sin(2 * np.pi * (cycles * time + rng.random()))
        joints = np.zeros((17, len(time)), complex)
        for joint in range(1, 17):
            joints[joint] = joints[parents[joint]] + rest[joint] * np.exp(1j * angles[joint])
        xy = np.stack([joints.T.real, joints.T.imag], -1) * rng.uniform(10, 20) + rng.uniform(100, 180, 2)
        keypoint = (xy + rng.normal(0, 2, xy.shape))[None].astype(np.float32)
        entries.append({"id": str(index), "label": label, "keypoint": keypoint})
    names = [" ".join(words) for words in itertools.product(("left", "right"), ("arm", "leg"), ("slow", "fast"))]
    return {"annotations": entries, "names": names, "split": {"train": range(400, count), "val": range(400)}}


def default_pipelines(args: Args, layout: str, entry: Record, persons: int) -> dict[str, list[Record]]:
    """PYSKL's usual pipelines, made to fit data whose first annotation is `entry`."""
    first: Record = {"type": "PreNormalize3D", "align_spine": layout == "nturgb+d"}  # it knows only NTU's spine
    if np.shape(entry["keypoint"])[-1] == 2 or "img_shape" in entry:
        first = {"type": "PreNormalize2D", "mode": args.normalize_2d if "img_shape" in entry else "auto"}
    augment: list[Record] = [{"type": "RandomScale", "scale": args.scale}] if args.scale else []
    augment += [{"type": "RandomRot", "theta": args.rotation}] if args.rotation else []
    streams = {"type": "GenSkeFeat", "dataset": layout, "feats": args.feats}
    sample = {"type": "UniformSample", "clip_len": args.clip_len}
    last = {"type": "FormatGCNInput", "num_person": persons}
    return {
        "train": [first, *augment, streams, sample | {"p_interval": [args.shortest, 1]}, last],
        "val": [first, streams, sample, last],
        "test": [first, streams, sample | {"num_clips": args.test_clips}, last],
    }


def load_data(args: Args, checkpoint: Record | None) -> tuple[Any, dict[str, Clips], Record]:
    """The training set, the sets for "val" and "test", and the description of a model for them."""
    if not args.data and args.recipe != "demo":
        raise UserError("--data is missing: name a PYSKL pickle")
    data = read_annotations(args.data) if args.data else generate_annotations()
    source, splits = args.data or "generated figures", split_annotations(args, data)
    entries = list(itertools.chain(*splits.values()))
    spec = describe(args, checkpoint, data, entries)
    labels, classes = {entry["label"] for entry in entries}, len(spec["names"])
    if max(labels) >= classes:
        fix = "they start at 1, so subtract 1" if min(labels) == 1 else "raise num_classes, or use other weights"
        raise UserError(f"{source}: labels reach {max(labels)}, but the model has {classes} classes from 0; {fix}")
    if len(labels) < 2 and not args.test:
        raise UserError(f"{source}: a single class leaves nothing to learn; add clips of another class")
    if min(labels) > 0 and not args.test:
        log(f"warning: labels start at {min(labels)}, so class 0 has no clip; the numbers are kept as they are")
    sets, packed = {}, {}
    disjoint = len({id(entry) for entry in entries}) == len(entries)
    for role in ["test"] if args.test else ["train", "val", "test"]:
        name, pipeline = getattr(args, f"{role}_split"), spec["pipelines"][role]
        if name not in packed:
            packed[name] = pack(splits[name], pipeline, spec, source, free=disjoint)
        sets[role] = Clips(packed[name], pipeline, role != "train", args.repeat if role == "train" else 1)
    views, persons, frames, joints, channels = sets["test"][0]["clips"].shape
    counts = ", ".join(f"{len(clips)} clips in {name}" for name, clips in packed.items())
    log(f"data: {source}, {counts}; {classes} classes, layout {spec['model']['layout']}")
    log(f"input: {persons} persons, {frames} frames, {joints} joints, {channels} channels; {views} views in the test")
    return sets.pop("train", None), sets, spec


# ---------------------------------------------------------------- model

MODELS: dict[str, Record] = {
    "stgcn": dict(graph="stgcn_spatial"),
    "stgcn++": dict(graph="spatial", gcn_adaptive="init", gcn_with_res=True, tcn_type="mstcn"),
    "ctrgcn": dict(graph="spatial", ctr=True, data_bn_type="MVC"),
}


def adjacency(layout: str, mode: str, max_hop: int = 1) -> np.ndarray:
    """(K, V, V): in subset k, joint w receives the sum over v of x[v] * A[k, v, w]."""

    def normalized(matrix: np.ndarray) -> np.ndarray:
        return matrix / np.maximum(matrix.sum(0), 1)

    edges = edges_of(layout)
    hops = hop_counts(edges)
    inward = np.zeros(hops.shape)
    for child, parent in edges:
        inward[parent, child] = 1
    if mode == "spatial":
        return np.stack([np.eye(len(hops)), normalized(inward), normalized(inward.T)])
    if mode == "binary_adj":
        return (inward + inward.T)[None]
    near, centre = normalized(1.0 * (hops <= max_hop)), min({p for _, p in edges} - {c for c, _ in edges})
    distance = np.where(hops[centre] <= max_hop, hops[centre], np.inf)  # as in PYSKL, all far joints tie
    closer = distance[:, None] >= distance
    rings = [near * (hops == hop) * side for hop in range(1, max_hop + 1) for side in (closer, ~closer)]
    return np.stack([near * (hops == 0), *rings])


def pointwise(c_in: int, c_out: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(c_in, c_out, 1, (stride, 1)), nn.BatchNorm2d(c_out))


class TemporalConv(nn.Module):
    def __init__(self, c_in: int, c_out: int, kernel: int, stride: int, dilation: int = 1, bn: bool = True) -> None:
        super().__init__()
        self.conv = nn.Conv2d(c_in, c_out, (kernel, 1), (stride, 1), (dilation * (kernel // 2), 0), (dilation, 1))
        self.bn = nn.BatchNorm2d(c_out) if bn else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x))


class GraphConv(nn.Module):
    """The spatial unit of ST-GCN and ST-GCN++."""

    def __init__(self, c_in: int, c_out: int, A: Tensor, adaptive: str | None, with_res: bool) -> None:
        super().__init__()
        self.adaptive, self.with_res = adaptive, with_res
        if adaptive == "init":
            self.A = nn.Parameter(A.clone())
        else:
            self.register_buffer("A", A.clone())
        if adaptive in ("importance", "offset"):
            start = torch.ones_like(A) if adaptive == "importance" else torch.empty_like(A).uniform_(-1e-6, 1e-6)
            self.PA = nn.Parameter(start)
        self.bn = nn.BatchNorm2d(c_out)
        self.conv = nn.Conv2d(c_in, len(A) * c_out, 1)
        self.down = pointwise(c_in, c_out) if with_res and c_in != c_out else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        A = self.A * self.PA if self.adaptive == "importance" else self.A
        A = A + self.PA if self.adaptive == "offset" else A
        n, _, t, v = x.shape
        # with channels last, the sum over joints and subsets is one matmul and needs no copy
        y = self.conv(x).permute(0, 2, 3, 1).reshape(n * t, v * len(A), -1)
        y = torch.bmm(A.permute(2, 1, 0).reshape(1, v, -1).expand(n * t, -1, -1), y)  # (N T, V, C)
        y = self.bn(y.view(n, t, v, -1).permute(0, 3, 1, 2))
        return (y + self.down(x) if self.with_res else y).relu_()


class MultiScaleConv(nn.Module):
    """The temporal unit of ST-GCN++: four dilated convolutions, a max-pool and a 1x1, side by side."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        width = channels // 6
        self.widths = [channels - 5 * width] + [width] * 4
        tails: list[nn.Module] = [TemporalConv(w, w, 3, stride, d + 1, bn=False) for d, w in enumerate(self.widths[:4])]
        tails.append(nn.MaxPool2d((3, 1), (stride, 1), (1, 0)))
        self.branches: Any = nn.ModuleList()
        for w, tail in zip(self.widths, tails, strict=True):
            self.branches.append(nn.Sequential(*pointwise(channels, w), nn.ReLU(inplace=True), tail))
        self.branches.append(nn.Conv2d(channels, width, 1, (stride, 1)))
        self.transform = nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(True), nn.Conv2d(channels, channels, 1))
        self.bn = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.transform(torch.cat([branch(x) for branch in self.branches], 1)))


class ChannelTopology(nn.Module):
    """One subset of CTR-GCN's spatial unit: each channel refines the shared graph."""

    def __init__(self, c_in: int, c_out: int) -> None:
        super().__init__()
        reduced = 8 if c_in <= 16 else c_in // 8
        self.conv1, self.conv2 = nn.Conv2d(c_in, reduced, 1), nn.Conv2d(c_in, reduced, 1)
        self.conv3, self.conv4 = nn.Conv2d(c_in, c_out, 1), nn.Conv2d(reduced, c_out, 1)

    def forward(self, x: Tensor, mean: Tensor, A: Tensor, alpha: Tensor) -> Tensor:
        graph = self.conv4((self.conv1(mean).transpose(2, 3) - self.conv2(mean)).tanh()) * alpha + A  # (N, C, V, V)
        return self.conv3(x) @ graph


class CTRGraphConv(nn.Module):
    def __init__(self, c_in: int, c_out: int, A: Tensor) -> None:
        super().__init__()
        self.A, self.alpha = nn.Parameter(A.clone()), nn.Parameter(torch.zeros(1))
        self.convs = nn.ModuleList(ChannelTopology(c_in, c_out) for _ in A)
        self.down = pointwise(c_in, c_out) if c_in != c_out else nn.Identity()
        self.bn = nn.BatchNorm2d(c_out)
        nn.init.constant_(self.bn.weight, 1e-6)

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean(2, keepdim=True)  # over time; it commutes with the 1x1 convolutions that follow
        y = sum(conv(x, mean, self.A[k], self.alpha) for k, conv in enumerate(self.convs))
        return F.relu(self.down(x) + self.bn(y))


class CTRTemporalConv(nn.Module):
    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        w = channels // 4
        tails: Any = [[TemporalConv(w, w, 5, stride, dilation)] for dilation in (1, 2)]
        pool = [nn.MaxPool2d((3, 1), (stride, 1), (1, 0)), nn.BatchNorm2d(w)]
        branches = [nn.Sequential(*pointwise(channels, w), nn.ReLU(), *tail) for tail in (*tails, pool)]
        self.branches = nn.ModuleList([*branches, pointwise(channels, channels - 3 * w, stride)])

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(torch.cat([branch(x) for branch in self.branches], 1))


class Block(nn.Module):
    def __init__(self, units: dict[str, nn.Module], residual: nn.Module | None, dropout: float) -> None:
        super().__init__()
        self.names, self.dropout = list(units), dropout
        for name, unit in units.items():
            self.add_module(name, unit)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        spatial, temporal = (getattr(self, name) for name in self.names)
        y = F.dropout(temporal(spatial(x)), self.dropout, self.training)
        return y.relu() if self.residual is None else (y + self.residual(x)).relu_()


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
        blocks, c_in = nn.Sequential(), in_channels
        for stage in range(1 + (in_channels == base_channels and not ctr), num_stages + 1):
            c_out = int(base_channels * ch_ratio ** sum(1 < s <= stage for s in inflate_stages) + 1e-4)
            stride = 2 if stage in down_stages and stage > 1 else 1
            if ctr:
                units = {"gcn1": CTRGraphConv(c_in, c_out, A), "tcn1": CTRTemporalConv(c_out, stride)}
                for conv in nn.ModuleDict(units).modules():
                    if isinstance(conv, nn.Conv2d) and conv.bias is not None:
                        nn.init.kaiming_normal_(conv.weight, mode="fan_out")
                        nn.init.zeros_(conv.bias)
            else:
                tcn = MultiScaleConv(c_out, stride) if tcn_type == "mstcn" else TemporalConv(c_out, c_out, 9, stride)
                units = {"gcn": GraphConv(c_in, c_out, A, gcn_adaptive, gcn_with_res), "tcn": tcn}
            residual = nn.Identity() if c_in == c_out and stride == 1 else TemporalConv(c_in, c_out, 1, stride)
            blocks.append(Block(units, residual, tcn_dropout) if stage > 1 else Block(units, None, 0))
            c_in = c_out
        self.blocks_name, self.dropout = "net" if ctr else "gcn", dropout
        data_bn = nn.BatchNorm1d(A.shape[1] * in_channels * (num_person if data_bn_type == "MVC" else 1))
        self.backbone: Any = nn.ModuleDict({"data_bn": data_bn, self.blocks_name: blocks})
        if ctr:
            self.backbone.register_buffer("A", A)  # unused, but in PYSKL's checkpoints
        self.cls_head: Any = nn.ModuleDict({"fc_cls": (last := nn.Linear(c_in, num_classes))})
        nn.init.normal_(last.weight, std=0.01)
        nn.init.zeros_(last.bias)

    @staticmethod
    def distinct_persons(clips: Tensor) -> tuple[list[int], list[int]]:
        """Of the N M persons, those present and one absent one a slot; and for each person, its place among these."""
        present, firsts = clips.flatten(2).ne(0).any(2).flatten().tolist(), dict[int, int]()
        twins = [i if there else firsts.setdefault(i % clips.shape[1], i) for i, there in enumerate(present)]
        distinct, spread = np.unique(twins, return_inverse=True)
        return distinct.tolist(), spread.tolist()

    def forward(self, clips: Tensor, share_absent: bool = False) -> Tensor:
        """`share_absent` is for eval mode, where an all-zero person's features depend only on the slot."""
        n, m, t, v, c = clips.shape
        data_bn = self.backbone.data_bn
        x = clips.permute(0, 1, 3, 4, 2).contiguous()  # a strided batch norm exports wrongly on torch 2.5
        x = data_bn(x.view(-1, data_bn.num_features, t))
        x = x.view(n * m, v, c, t).permute(0, 3, 1, 2).contiguous()  # (N M, T, V, C)
        if share_absent:
            distinct, spread = self.distinct_persons(clips)
            x = x[distinct]
        x = self.backbone[self.blocks_name](x.permute(0, 3, 1, 2)).mean((2, 3))
        if share_absent:
            x = x[spread]
        return self.cls_head.fc_cls(F.dropout(x.view(n, m, -1).mean(1), self.dropout, self.training))


def read_architecture(checkpoint: Record) -> Record:
    """Recognizer's arguments, as far as the shapes in a PYSKL checkpoint tell. Strides are taken to be the usual."""
    state = checkpoint["state_dict"]
    widths = [len(value) for name, value in state.items() if re.fullmatch(r"backbone\.\w+\.\d+\.gcn1?\.bn\.bias", name)]
    ctr = "backbone.net.0.gcn1.convs.0.conv3.weight" in state
    entry = state.get("backbone.net.0.gcn1.convs.0.conv3.weight", state.get("backbone.gcn.0.gcn.conv.weight"))
    if entry is None or "cls_head.fc_cls.weight" not in state:
        raise UserError(f"{checkpoint['source']} is no whole ST-GCN, ST-GCN++ or CTR-GCN; for a backbone, add --model")
    name = "ctrgcn" if ctr else "stgcn++" if "backbone.gcn.0.tcn.transform.0.weight" in state else "stgcn"
    stages = [i + 2 for i, (before, after) in enumerate(itertools.pairwise(widths)) if before != after]
    found = dict(base_channels=widths[0], num_stages=len(widths), inflate_stages=stages, down_stages=stages)
    found |= dict(in_channels=entry.shape[1], num_classes=len(state["cls_head.fc_cls.weight"]), num_person=2)
    plain = dict(ctr=False, data_bn_type="VC", gcn_adaptive="importance", gcn_with_res=False, tcn_type="unit_tcn")
    return plain | MODELS[name] | found


def describe(args: Args, checkpoint: Record | None, data: Record, entries: list[Record]) -> Record:
    """The model's arguments, pipelines and class names: from the config, else the checkpoint, else the data."""
    ours = checkpoint.get("spec") if checkpoint else None
    if ours and not args.config and (args.test or args.predict):
        return ours
    first, classes = entries[0], max(entry.get("label", 0) for entry in entries) + 1
    joints, channels = np.shape(first["keypoint"])[-2:]
    channels += channels == 2 and "keypoint_score" in first
    model, pipelines = args.backbone, args.pipelines
    if not args.config:
        own_edges = args.edges or ",".join(f"{a}-{b}" for a, b in data.get("edges", []))
        layout = args.layout or own_edges or (ours["model"]["layout"] if ours else layout_for(joints))
        if not layout:
            raise UserError(f"{args.data}: no layout has {joints} joints; give --edges, as in 0-1,1-2,1-3")
        most = max(len(entry["keypoint"]) if np.ndim(entry["keypoint"]) == 4 else 1 for entry in entries)
        model = MODELS[args.model or "stgcn++"] | model | {"num_person": args.num_person or (2 if most > 1 else 1)}
        model |= {"layout": layout, "in_channels": channels * len(args.feats)}
        if checkpoint and not args.model:
            model |= ours["model"] if ours else read_architecture(checkpoint)
        if not (args.test or args.predict) or "num_classes" not in model:
            model["num_classes"] = classes
        pipelines = default_pipelines(args, layout, first, model["num_person"])
    args.model = args.model or next((name for name, row in MODELS.items() if row.items() <= model.items()), None)
    beside = Path(args.data or "").parent / "labels.txt"
    names = data.get("names") or [str(label) for label in range(model["num_classes"])]
    if args.classes or (args.data and beside.exists() and len(common.read_lines(beside)) == len(names)):
        names = common.read_lines(args.classes or beside)
    if len(names) != model["num_classes"]:
        raise UserError(f"{args.classes}: {len(names)} names for {model['num_classes']} classes; give one a line")
    return {"model": model, "pipelines": pipelines, "names": names}


def load_model(source: str) -> Recognizer:
    """A checkpoint of ours or of PYSKL's, in eval mode."""
    checkpoint = common.read_checkpoint(source)
    options = checkpoint["spec"]["model"] if "spec" in checkpoint else read_architecture(checkpoint)
    joints = next(value.shape[-1] for name, value in checkpoint["state_dict"].items() if name.endswith(".A"))
    options.setdefault("layout", layout_for(joints))
    common.load_weights(model := Recognizer(**options), checkpoint)
    return model.eval()


# ---------------------------------------------------------------- loss and metrics


def compute_loss(logits: Tensor, batch: Record, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    return F.cross_entropy(logits.float(), batch["label"], label_smoothing=args.label_smoothing), {}


def class_metrics(scores: np.ndarray, labels: np.ndarray) -> Record:
    hits = np.argsort(-scores, axis=1, kind="stable")[:, :5] == labels[:, None]
    seen = np.union1d(labels, scores.argmax(1))  # as in PYSKL, a class that is only ever predicted counts as 0
    recalls = [hits[labels == k, 0].sum() / max(1, (labels == k).sum()) for k in seen]
    return {
        "samples": len(labels),
        "top1": 100 * float(hits[:, 0].mean()),
        "top5": 100 * float(hits.any(1).mean()) if scores.shape[1] > 5 else None,
        "mean_class": 100 * float(np.mean(recalls)),
    }


def evaluate(run: common.Run, model: nn.Module, dataset: Clips, spec: Record, save_as: str = "") -> Record:
    scores = infer(run, model, dataset)
    ids, labels = zip(*((clip["id"], clip["label"]) for clip in dataset.clips), strict=True)
    if save_as and not run.rank:
        np.savez(buffer := io.BytesIO(), ids=ids, labels=labels, scores=scores)
        common.write_file(run.dir / save_as, buffer.getvalue())
    tiles = []
    for index in np.random.default_rng(0).permutation(len(dataset))[:12]:
        truth, guess = spec["names"][labels[index]], spec["names"][scores[index].argmax()]
        tiles.append((draw(dataset.clips[index], spec["model"]["layout"], truth == guess), f"{truth} -> {guess}"))
    run.preview(tiles)
    return class_metrics(scores, np.array(labels))


def test(run: common.Run, model: nn.Module, dataset: Clips, spec: Record) -> None:
    """The test with all its views, of the weights at hand and, if asked after training, of the best ones."""
    name = run.args.test_split
    results = {name: evaluate(run, model, dataset, spec, "scores.npz")}
    if run.args.test_best and run.training:
        best = Recognizer(**spec["model"])
        common.load_weights(best, run.from_rank_0(lambda: common.read_checkpoint(run.dir / "best.pth")))
        figures = evaluate(run, best.to(run.device).eval(), dataset, spec, "scores_best.npz")
        results[f"{name}_best"] = figures | {"weights": "best.pth"}
    run.write_test(results)


# ---------------------------------------------------------------- prediction


@torch.no_grad()
def infer(run: common.Run, model: nn.Module, dataset: Clips) -> np.ndarray:
    """(clips, classes) probabilities, averaged over each clip's views."""
    scores, views = dict[int, np.ndarray](), len(dataset[0]["clips"])
    for batch in run.eval_batches(dataset, max(1, run.args.test_batch_size // views)):
        with run.autocast():
            logits = model(batch["clips"].flatten(0, 1), share_absent=True).float().unflatten(0, (-1, views))
        merged = logits.softmax(2).mean(1) if run.args.average_clips == "prob" else logits.mean(1).softmax(1)
        scores.update(zip(batch["index"], merged.cpu().numpy(), strict=True))
    return np.stack(run.gather(scores))


def draw(clip: Record, layout: str, right: bool, size: int = 256) -> np.ndarray:
    """Five moments of a clip, from pale to dark: green if the prediction is right, else red."""
    x = clip["x"].astype(np.float32)[:, np.linspace(0, clip["x"].shape[1] - 1, 5).astype(int)]
    points, seen = x[..., :2] * (1, -1 if clip["dims"] == 3 else 1), x[..., : clip["dims"]].any(-1)  # y is up in 3D
    image = np.full((size, size, 3), 245, np.uint8)
    if seen.any():
        low, high = points[seen].min(0), points[seen].max(0)
        pixels = ((points - (low + high) / 2) / max((high - low).max(), 1e-6) * 0.9 * size + size / 2).astype(int)
        for moment, person, (a, b) in itertools.product(range(5), range(len(x)), edges_of(layout)):
            if seen[person, moment, a] and seen[person, moment, b]:
                colour = 245 + (np.array((40, 130, 0) if right else (30, 30, 210)) - 245) * ((moment + 1) / 5) ** 2
                cv2.line(image, *pixels[person, moment, [a, b]].tolist(), colour.tolist(), 2, cv2.LINE_AA)
    return image


def predict(run: common.Run) -> None:
    files = [read_annotations(path) for path in run.args.predict]
    entries = [entry | {"label": 0} for data in files for entry in data["annotations"]]
    spec = describe(run.args, run.checkpoint, files[0], entries)
    pipeline = spec["pipelines"]["test"]
    dataset = Clips(pack(entries, pipeline, spec, " ".join(run.args.predict)), pipeline, test=True)
    run.prepare(model := Recognizer(**spec["model"]), spec)
    found = []
    for entry, scores in zip(entries, infer(run, model, dataset), strict=True):
        best = np.argsort(-scores, kind="stable")[:5].tolist()
        top = [{"label": k, "name": spec["names"][k], "score": float(scores[k])} for k in best]
        found.append({"input": entry["id"], "top": top})
    run.write_predictions(found)


# ---------------------------------------------------------------- flags


def take(section: Any, where: str, *free: str, **fixed: Any) -> Record:
    """A section of a config. `free` keys may have any value, `fixed` ones one of those listed; others are refused."""
    if not isinstance(section, dict):
        raise UserError(f"{where} must be a dict, as in PYSKL's configs")
    for key, value in sorted(section.items(), key=lambda item: item[0] != "type"):
        if key not in free and value not in fixed.get(key, []):
            fix = f"use one of {fixed[key]}" if key in fixed else "remove it"
            raise UserError(f"{where}: {key}={value!r} is not supported; {fix}")
    return section


def read_pipeline(steps: list[Record], where: str) -> list[Record]:
    choices: Record = {"PreNormalize2D": ["fix", "auto"], "PadTo": ["loop", "zero"], "FormatGCNInput": ["loop", "zero"]}
    steps = [step for step in steps if step["type"] not in NO_STEPS]
    for position, step in enumerate(steps):
        kind = take({"type": step["type"]}, where, type=list(STEPS))["type"]
        free = set(inspect.signature(STEPS[kind]).parameters) - {"mode", "axis", "base", "dataset"}
        limited = dict(mode=choices.get(kind, []), axis=[-1], base=["frame", "video"], dataset=list(LAYOUTS))
        take(step, f"{where}: {kind}", "type", *free, **limited)
        if set(step.get("feats", [])) - {"j", "b", "jm", "bm"}:
            raise UserError(f"{where}: feats={step['feats']} is not supported; choose among j, b, jm and bm")
        if (kind == "PreNormalize3D" and position) or (kind == "FormatGCNInput") != (step is steps[-1]):
            raise UserError(f"{where}: PreNormalize3D must come first, and FormatGCNInput last")
    return steps


def read_model_config(model: Record, path: str) -> Record:
    take({"type": model["backbone"]["type"]}, f"{path}: backbone", type=["STGCN", "CTRGCN"])
    take(model, f"{path}: model", "backbone", "cls_head", "test_cfg", type=["RecognizerGCN"], train_cfg=[None, {}])
    free = "type graph_cfg in_channels num_person base_channels num_stages inflate_stages down_stages".split()
    fixed: Record = dict(pretrained=[None])
    if model["backbone"]["type"] == "STGCN":
        free += ["ch_ratio", "tcn_dropout"]
        fixed |= dict(data_bn_type=["VC", "MVC"], tcn_type=["unit_tcn", "mstcn"], gcn_with_res=[False, True])
        fixed |= dict(gcn_adaptive=["importance", "init", "offset", None])
    backbone = options_of(take(model["backbone"], f"{path}: backbone", *free, **fixed))
    modes = ["spatial", "stgcn_spatial", "binary_adj"]
    graph = take(backbone.pop("graph_cfg"), f"{path}: graph_cfg", "max_hop", layout=list(LAYOUTS), mode=modes)
    loss = [dict(type="CrossEntropyLoss")]
    free = ["num_classes", "in_channels", "dropout"]
    head = take(model["cls_head"], f"{path}: cls_head", *free, type=["GCNHead"], loss_cls=loss)
    backbone.pop("pretrained", None)
    found = (MODELS["ctrgcn"] if model["backbone"]["type"] == "CTRGCN" else {}) | {"in_channels": 3} | backbone
    found |= dict(layout=graph.get("layout", "coco"), max_hop=graph.get("max_hop", 1))
    found["graph"] = graph.get("mode", "spatial")
    merge = take(model.get("test_cfg") or {}, f"{path}: test_cfg", average_clips=["prob", "score"])
    return {"backbone": found | dict(num_classes=head["num_classes"], dropout=head.get("dropout", 0))} | merge


def read_data_config(data: Record, path: str) -> Record:
    loaders = "videos_per_gpu", "workers_per_gpu", "val_dataloader", "test_dataloader", "persistent_workers"
    take(data, f"{path}: data", "train", "val", "test", *loaders)
    flags: Record = {"pipelines": {}, "batch_size": None, "batch_per_process": data["videos_per_gpu"], "notes": []}
    for role in ("test", "val", "train"):
        dataset = data.get(role) or data["val" if role == "test" else "test"]
        if dataset["type"] == "RepeatDataset" and role == "train":
            flags["repeat"], dataset = dataset["times"], dataset["dataset"]
        free = "ann_file", "pipeline", "split", "memcached", "mc_cfg", "test_mode"
        take(dataset, f"{path}: data.{role}", *free, type=["PoseDataset"], multi_class=[False], class_prob=[None])
        flags["pipelines"][role] = read_pipeline(dataset["pipeline"], f"{path}: data.{role}")
        flags[f"{role}_split"], first = dataset.get("split"), flags["pipelines"][role][0]
        if flags.setdefault("data", dataset["ann_file"]) != dataset["ann_file"]:
            raise UserError(f"{path}: the sets have different ann_file; put them in one pickle, as splits")
        if "PreNormalize3D" in str([first, flags["pipelines"]["test"][0]]) and first != flags["pipelines"]["test"][0]:
            raise UserError(f"{path}: PreNormalize3D differs between the pipelines; give all three the same")
    return flags | {"workers": data.get("workers_per_gpu")}


def read_config(path: str, training: bool) -> Record:
    """A PYSKL config as flag values. It is Python and is executed, as it is there."""
    text, cfg = common.read_text(path), dict[str, Any]()
    try:
        exec(compile(text, path, "exec"), cfg)
    except Exception as error:
        raise UserError(f"{path}: not a PYSKL config that runs ({type(error).__name__}: {error})") from None
    unhonoured = ("_base_", "fp16", "custom_hooks", "custom_imports", "momentum_config", "runner", "workflow")
    take({key: cfg[key] for key in unhonoured if cfg.get(key)}, path, workflow=[[("train", 1)]])
    try:
        flags = read_model_config(cfg["model"], path)
        if "data" not in cfg and not training:  # as in PYSKL's gesture demo
            return flags | {"pipelines": {"test": read_pipeline(cfg["test_pipeline"], path)}}
        flags |= read_data_config(cfg["data"], path)
        sgd = take(cfg["optimizer"], f"{path}: optimizer", "lr", "momentum", "weight_decay", "nesterov", type=["SGD"])
        flags |= dict(momentum=0, nesterov=False) | options_of(sgd)
        clip = take(cfg.get("optimizer_config", {}), f"{path}: optimizer_config", "grad_clip").get("grad_clip") or {}
        flags["clip"] = take(clip, f"{path}: grad_clip", "max_norm", norm_type=[2]).get("max_norm", 0)
        policy = {"by_epoch": True} | cfg["lr_config"]
        if policy["policy"] == "step" and isinstance(policy["step"], list | tuple):
            take(policy, f"{path}: lr_config", "policy", "step", by_epoch=[True], gamma=[0.1], warmup=[None])
            flags |= dict(schedule="step", lr_step=list(policy["step"]))
        else:
            take(policy, f"{path}: lr_config", policy=["CosineAnnealing"], by_epoch=[False], min_lr=[0], warmup=[None])
        flags["epochs"] = cfg["total_epochs"]
    except (KeyError, TypeError) as error:
        raise UserError(f"{path}: {error} is missing or malformed; see PYSKL's configs for the form") from None
    evaluation = take(cfg.get("evaluation", {}), f"{path}: evaluation", "interval", "metrics", "topk")
    keeping = take(cfg.get("checkpoint_config", {}), f"{path}: checkpoint_config", "interval")
    flags |= dict(eval_every=evaluation.get("interval", 1), keep_every=keeping.get("interval", 0))
    flags |= dict(work_dir=cfg.get("work_dir"), fresh=not cfg.get("auto_resume", True))
    if training:
        flags |= dict(checkpoint=cfg.get("resume_from") or cfg.get("load_from"), resume=bool(cfg.get("resume_from")))
    if "memcached" in text:
        flags["notes"].append("memcached is not needed and not started: all workers share one copy of the skeletons")
    known = """model data optimizer optimizer_config lr_config total_epochs evaluation checkpoint_config work_dir
    auto_resume resume_from load_from memcached mc_cfg log_config log_level find_unused_parameters workflow"""
    read = {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name) and type(node.ctx) is ast.Load}
    if unused := sorted(set(cfg) - set(known.split()) - read - {"__builtins__", "__doc__"}):
        flags["notes"].append(f"warning: {path} sets {', '.join(unused)}, which nothing here reads")
    return flags


def follow_pyskl(run: common.Run) -> None:
    """A config's batch is per process and its learning rate for eight of them. A checkpoint's epoch is in "meta"."""
    if (args := run.args).config:
        args.batch_size = args.batch_size or args.batch_per_process * run.world
        if (share := args.batch_size / (8 * args.batch_per_process)) != 1 and "lr" not in args.typed:
            log(f"warning: PYSKL's configs are meant for 8 GPUs; for this batch, use --lr {args.lr * share:g}")
    if run.checkpoint and "meta" in run.checkpoint:
        run.checkpoint["epoch"] = run.checkpoint["meta"].get("epoch")


def parse_args(argv: Sequence[str] | None = None) -> Args:
    parser = common.Parser("skeleton", __doc__, RECIPES, MODELS)
    add = parser.group("data")
    add("--train_split", "otherwise the first split with 'train' in its name")
    add("--val_split", "otherwise the one that goes with the training split")
    add("--classes", "class names, one a line; otherwise labels.txt beside the pickle")
    parser.settings("data", test_split=None)
    add = parser.group("model")
    add("--layout", "skeleton; otherwise the one with the data's joint count", None, list(LAYOUTS))
    add("--edges", "your own skeleton, as 0-1,1-2,1-3; the first joint named is the centre")
    add("--feats", "input streams, side by side", ["j"], ["j", "b", "jm", "bm"], nargs="+")
    add("--clip_len", "frames in a view", 100, common.COUNT)
    add("--num_person", "person slots; otherwise as in the data, up to 2", None, common.COUNT)
    parser.settings("model", backbone={}, pipelines=None, normalize_2d="fix", test_clips=10, average_clips="prob")
    parser.settings("training", repeat=1, batch_per_process=None, momentum=0.9, nesterov=True, label_smoothing=0.0)
    parser.settings("training", rotation=0.0, scale=0.0, shortest=1.0)  # augmentation, when there is no config
    add = parser.group("PYSKL")
    add("config", "a PYSKL config; it is executed", nargs="?")
    add("--test_best", "after training, also test best.pth", False)
    add("--test_last", "always done", False)
    add("--validate", "always done", False)
    parser.settings("PYSKL", notes=[])
    typed = parser.typed(argv)
    if "config" not in typed:
        return parser.resolve(typed, "pyskl")
    if clashes := typed.keys() & {"model", "layout", "edges", "feats", "clip_len", "num_person", "recipe"}:
        raise UserError(f"--{min(clashes)} does not go with a config, which decides that; edit {typed['config']}")
    return parser.resolve(typed, "pyskl", read_config(typed["config"], not typed.keys() & {"test", "predict"}))


# ---------------------------------------------------------------- main


@common.command()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with common.Run(args) as run:
        for note in args.notes:
            log(note)
        if args.predict:
            return predict(run)
        train_set, val_sets, spec = load_data(args, run.checkpoint)
        model = Recognizer(**spec["model"])
        net = run.prepare(model, spec, fresh=r"cls_head\.")
        if args.test:
            return test(run, model, val_sets["test"], spec)

        follow_pyskl(run)
        optimizer = run.optimizer(torch.optim.SGD, model.parameters(), momentum=args.momentum, nesterov=args.nesterov)
        for batches in run.rounds(train_set, optimizer, drop_last=False):
            for batch in batches:
                with run.autocast():
                    logits = net(batch["clips"][:, 0])
                loss, terms = compute_loss(logits, batch, args)
                run.update(loss, **terms)
            run.report({args.val_split: evaluate(run, model, val_sets["val"], spec)}, "top1")
            if run.step == run.total_steps:
                test(run, model, val_sets["test"], spec)


if __name__ == "__main__":
    main()
