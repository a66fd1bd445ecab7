"""Guesses and checks on skeleton clips: their arrays, 2D or 3D, the skeleton, and whether a model can read them."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

from common import Args, Record, UserError, log, plural
from readers import clip_options

# isort: split
import numpy as np

MAX_SAMPLE = 2**24  # views x persons x frames x joints; PYSKL's largest has 50,000
NOBODY = "show nobody: every joint is zero or NaN, or has a score of about 0"
NO_SCORES = "if the detector gives no scores, leave them out"

# ---------------------------------------------------------------- one clip


def numbers(record: Record, field: str, where: str) -> np.ndarray:
    with contextlib.suppress(ValueError):  # which numpy raises for lists of unequal lengths
        array = np.asarray(record.get(field))
        if array.dtype.kind in "biuf":
            return array
    raise UserError(f"{where}: '{field}' is missing, ragged or not numbers; give one array, with 0 for what is unseen")


def tidy(entry: Record, source: str) -> Record:
    """An annotation with checked arrays of the full shapes. An optional field that is None is left out."""
    where = f"{source}: clip {entry['id']}"
    x = numbers(entry, "keypoint", where)
    if x.size and (x.ndim not in (3, 4) or x.shape[-1] not in (2, 3)):
        raise UserError(f"{where} needs a 'keypoint' array of (M, T, V, 2 or 3), not {x.shape}")
    x = x[None] if x.ndim == 3 else x
    found = {name: value for name, value in entry.items() if value is not None} | {"keypoint": x}

    if found.pop("keypoint_score", None) is not None and x.size:
        scores = numbers(entry, "keypoint_score", where)
        if scores.squeeze().shape != x[..., 0].squeeze().shape:
            raise UserError(f"{where}: keypoint_score must be {x.shape[:3]}, keypoint's shape less its last axis")
        found["keypoint_score"] = scores.reshape(x.shape[:3])

    if "img_shape" in found:
        size = numbers(entry, "img_shape", where)
        if size.shape not in ((2,), (3,)) or not 0 < size.min() <= size.max() < math.inf:
            raise UserError(f"{where} has the img_shape {size.tolist()!s:.40}; give (height, width), or leave it out")
        found["img_shape"] = tuple(entry["img_shape"][:2])  # an image's own shape also has its channels
    return found


def has_joints(x: np.ndarray) -> bool:
    return bool(x.size) and any(value and not math.isnan(value) for value in x[..., :2].flat)  # mostly ends at once


def is_empty(entry: Record, dims: int = 3) -> bool:
    """Whether a tidy annotation shows nobody. In 2D, a third channel is a score."""
    x = entry["keypoint"]
    if not has_joints(x):
        return True
    scores = x[..., 2] if x.shape[3] > dims else entry.get("keypoint_score")
    return scores is not None and not any(score > 0.01 for score in scores.flat)


# ---------------------------------------------------------------- guesses


def sample_poses(entries: list[Record]) -> np.ndarray:
    """(poses, V, C): a few poses from each of up to 200 clips. There are none if nobody is seen."""
    arrays = [entry["keypoint"] for entry in entries if has_joints(entry["keypoint"])]
    shape = arrays[0].shape[-2:] if arrays else (1, 2)
    found = [np.zeros((0, *shape), np.float32)]
    for x in arrays[:: len(arrays) // 200 + 1]:
        if x.shape[-2:] == shape:  # the others are named when they are prepared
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
    if np.abs(xy).max() > 20:  # values near 0 could still be a hand's depth
        sure = bool(np.median(np.abs(third)) > 0.2)
        return 2, "x and y are pixels, and the third channel has the range of a score", sure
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


def check_new_model(args: Args, entries: list[Record], guessed: str | None, edges: Sequence[Any]) -> int:
    """Check --backbone, and the layout if it is `guessed`. Returns whether the clips are 2D or 3D."""
    if "backbone" in args.typed and not args.model_file:  # a name may mean something else to the user's own model
        clip_options.take(args.backbone, "--backbone", args.backbone)
    dims = choose_dims(args, entries)
    if guessed:
        check_layout(args, entries, dims, guessed, edges)
    return dims


def check_layout(args: Args, entries: list[Record], dims: int, layout: str, edges: Sequence[Any]) -> None:
    """`layout` was chosen for its number of joints, but other skeletons have that many too."""
    poses = sample_poses(entries)
    joints = poses.shape[1]

    doubts = []
    if (layout, dims) in {("coco", 3), ("openpose", 3), ("nturgb+d", 2)}:
        doubts.append(f"that layout is seldom {dims}D")
    if not edges_are_bones(poses[..., :dims], edges):
        doubts.append("its edges join joints that lie far apart")

    fix = "give the skeleton with --layout or --edges"
    if len(doubts) == 2:
        source = args.data or "the input"
        raise UserError(f"{source} has the {joints} joints of {layout}, but {' and '.join(doubts)}; {fix}")
    if doubts:
        log(f"warning: the layout is taken to be {layout}, for its {joints} joints, but {doubts[0]}; {fix}")
    else:
        log(f"the layout is taken to be {layout}, for its {joints} joints; --layout or --edges overrides that")


def edges_are_bones(poses: np.ndarray, edges: Sequence[Any]) -> bool:
    """A body's bones average 0.3 to 0.45 of the distance between two joints; a wrong skeleton's, 0.6 to 1.1."""
    seen = np.abs(poses).sum(2) > 0  # (poses, V)
    both = seen[:, :, None] & seen[:, None]
    distances = np.linalg.norm(poses[:, :, None] - poses[:, None], axis=3)
    distances = (distances * both).sum(0) / both.sum(0).clip(1)  # (V, V), the mean over poses

    bone = np.mean([distances[edge] for edge in edges])
    nearest = np.sort(distances)[:, 1].mean()  # in shapeless data all distances are alike, and tell nothing
    return bool(bone <= max(0.55 * distances.mean(), 1.5 * nearest))


# ---------------------------------------------------------------- clips against a model


def options_of(pipeline: list[Record]) -> Record:
    """Each option's value in the first step that sets it."""
    return {name: value for step in reversed(pipeline) for name, value in step.items()}


def check_run(args: Args, spec: Record, entries: list[Record], source: str) -> None:
    """The flags and the clips of a command, against its spec."""
    check_flags(args, spec, sample_poses(entries).shape[1])
    check_clips(entries, spec, source, args.dims if "dims" in args.typed or not args.config else None)
    if args.predict:
        return

    classes = len(spec["names"])
    labels = {entry["label"] for entry in entries}
    if max(labels) >= classes:
        fix = "they start at 1, so subtract 1" if min(labels) == 1 else "raise num_classes, or use other weights"
        raise UserError(f"{source}: labels reach {max(labels)}, but the model has {classes} classes from 0; {fix}")

    if empty := [entry["id"] for entry in entries if is_empty(entry, spec["dims"])]:
        found = f"{source}: {len(empty)} of {len(entries)} clips, such as {empty[0]}, {NOBODY}"
        if len(empty) == len(entries):
            raise UserError(f"{found}; {NO_SCORES}")
        log(f"warning: {found}; they count as misses{', and are not trained on' if spec.get('skip_empty') else ''}")


def check_input(predictor: Any, entries: list[Record], describe: Any, parse_args: Any) -> list[Record]:
    """A Predictor's clips, tidy. Only the first that show somebody are checked: a stream would warn for ever.

    PYSKL's weights get their spec from those, by the script's `describe` and `parse_args`.
    """
    entries = [tidy(entry, "the input") for entry in entries]
    if not predictor.checked and len(sample_poses(entries)):
        if "pipelines" not in predictor.spec:
            predictor.spec = describe(parse_args(["--test", "-n", "pyskl"]), predictor.checkpoint, {}, entries)
        check_clips(entries, predictor.spec, "the input", predictor.checkpoint.get("settings", {}).get("dims"))
        predictor.checked = True
    return entries


def check_flags(args: Args, spec: Record, joints: int) -> None:
    channels = spec["model"]["in_channels"]
    if "feats" in args.typed and channels / len(args.feats) not in (2, 3):
        raise UserError(f"--feats: {args.checkpoint} takes {channels} channels, 2 or 3 a stream")

    for options in map(options_of, spec["pipelines"].values()):
        frames = options.get("clip_len") or options.get("length", 1)
        sides = options.get("num_clips", 1), options.get("num_person", 2), frames, joints
        if math.prod(sides) > MAX_SAMPLE:
            found = f"(views, persons, frames, joints) {sides} make a sample over the limit of {MAX_SAMPLE:,} joints"
            raise UserError(f"{found}; lower --test_clips, --num_person or --clip_len")


def check_clips(entries: list[Record], spec: Record, source: str, insisted: Any) -> None:
    """Refuse clips that the pipeline would misread. If the user has `insisted` on 2D or 3D, that stands."""
    dims = spec["dims"]
    seeming, reason, sure = guess_dims(entries)
    if sure and sample_poses(entries).shape[2] < dims:
        raise UserError(f"{source}: the clips are 2D, but are to be read as 3D; use a 2D model or config, or --dims 2")
    if sure and seeming != dims and not insisted:
        fix = f"use a {seeming}D model or config, or insist with --dims {dims}"
        raise UserError(f"{source}: the clips look {seeming}D, as {reason}, but the model is for {dims}D; {fix}")

    pipeline = spec["pipelines"]["test"]
    for step in pipeline:
        if step["type"] == "PreNormalize2D" and step.get("mode", "fix") == "fix":
            problem = misfit_to_image(entries, tuple(step.get("img_shape", (1080, 1920))))
            if problem and "skip_empty" in spec:
                raise UserError(f"{source}: {problem}")
            if problem:  # a run from before that key was allowed to learn such clips, and may expect them
                log(f"warning: {source}: {problem}")

    slots = options_of(pipeline).get("num_person", 2)
    if crowded := sum(len(entry["keypoint"]) > slots for entry in entries):
        log(f"warning: more people than --num_person {slots} in {plural(crowded, 'clip')}; the first are used")


def misfit_to_image(entries: list[Record], usual: tuple) -> str | None:
    """For a pipeline that scales the joints by the image's size, which is the `usual` one if a clip has none."""
    if unsized := sum("img_shape" not in entry for entry in entries):
        log(f"warning: no img_shape in {plural(unsized, 'clip')}; (height, width) is taken to be {usual}")

    shares = []  # of each clip's joints: those outside the image, outside it if turned, and in its first pixels
    for entry in entries[:500]:
        points = entry["keypoint"][..., :2].reshape(-1, 2) if entry["keypoint"].size else np.zeros((0, 2))
        points = points[points[:, 0] > 0]
        height, width = entry.get("img_shape", usual)
        if len(points):
            outside = [(points > size).any(1).mean() for size in ((width, height), (height, width))]
            shares.append([*outside, points.max() < 2 < min(height, width)])
    outside, if_turned, in_corner = np.reshape(shares, (-1, 3)).T

    if unsized < len(entries) and (outside > 0.25).sum() > 0.05 * len(shares) + 4 * (if_turned > 0.25).sum():
        return "joints fit the image only with img_shape reversed; write it as (height, width)"
    if (outside > 0.9).sum() > len(shares) / 2:
        return "the joints lie outside the image; give each clip the img_shape of its pixels"
    if in_corner.sum() > len(shares) / 2:
        return "x and y stay below 2, but are scaled as pixels; multiply them by img_shape's sides"
    return None
