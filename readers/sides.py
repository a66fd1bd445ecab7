"""Left and right: which joint becomes which in a mirror image."""

import re

from common import Args, Record, log

# isort: split
import numpy as np

SIDES = r"(?i:left|right)|(?<![A-Za-z])[lr](?![a-z])|(?<![A-Z])[LR](?![a-z])"  # left_eye, Right Hip, l_ear, legL1

COCO_PARTS = "eye ear shoulder elbow wrist hip knee ankle".split()
COCO_NAMES = ["nose"] + [f"{side}_{part}" for part in COCO_PARTS for side in ("left", "right")]
COCO_EDGES = [[0, 1], [0, 2], [1, 3], [2, 4], [5, 6], [5, 11], [6, 12], [11, 12]]  # head and torso
COCO_EDGES += [[joint, joint + 2] for joint in (5, 6, 7, 8, 11, 12, 13, 14)]  # limbs


def plain_twins(names: list[str]) -> list[int]:
    """For each joint, the one whose name has the other of SIDES; or itself."""
    other = {"left": "right", "right": "left", "l": "r", "r": "l"}
    known = [name.lower() for name in names]
    order = []
    for joint, name in enumerate(names):
        twin = re.sub(SIDES, lambda side: other[side[0].lower()], name).lower()
        order.append(known.index(twin) if twin in known and twin != known[joint] else joint)
    return order


def mirror_order(names: list[str]) -> list[int]:
    """For each joint, its twin on the other side; or itself."""
    twins = plain_twins(names)
    order = [twin if twins[twin] == joint else joint for joint, twin in enumerate(twins)]

    # Names that are still single pair up if they differ in one l and r: lhip and rhip, FL_paw and FR_paw, or
    # LKnee and right-knee.
    single = {}
    for joint, name in enumerate(names):
        if order[joint] == joint:
            short = name.lower().replace("left", "l").replace("right", "r")
            single[re.sub(r"[\W_]", "", short)] = joint
    for name, joint in single.items():
        for letter in re.finditer("l", name):
            twin = single.get(name[: letter.start()] + "r" + name[letter.end() :])
            if twin is not None and (order[joint], order[twin]) == (joint, twin):
                order[joint], order[twin] = twin, joint
    return order


def keep_to_one_side(order: np.ndarray, joints: np.ndarray) -> np.ndarray:
    """Which unpaired joints are nearly always nearer to the same joint of a pair. Names can be in any language."""
    first = (order != np.arange(len(order))).argmax()
    ends = joints[:, [first, order[first]]]  # (objects, 2, 3)
    seen = (joints[..., 2] > 0) & (ends[..., 2] > 0).all(1, keepdims=True)
    distances = np.linalg.norm(joints[:, :, None, :2] - ends[:, None, :, :2], axis=3)  # (objects, J, 2)
    lean = (np.sign(distances[..., 0] - distances[..., 1]) * seen).sum(0) / seen.sum(0).clip(8)
    return (abs(lean) > 0.8) & (order == np.arange(len(order)))


def choose_mirror(args: Args, skeleton: Record, joints: np.ndarray) -> list[int]:
    """Swaps nothing if a joint has a side but no twin, since mirroring would teach it on both sides."""
    names = skeleton["names"]
    order = skeleton.get("mirror") or mirror_order(names)
    unswapped = list(range(len(names)))

    sided = keep_to_one_side(np.array(order), joints)
    single = [name for j, name in enumerate(names) if sided[j] or (order[j] == j and re.search(SIDES, name))]
    if single:
        effect = "--flip teaches them on both sides" if args.flip else "there is no mirroring"
        log(f"warning: {single[:8]} have a side but no twin, so {effect}; name twins left and right, or give --flip")
        order = order if args.flip else unswapped

    if args.flip or (args.flip is None and order != unswapped):
        pairs = [f"{names[joint]}/{names[twin]}" for joint, twin in enumerate(order) if twin > joint]
        log(f"mirroring is on, and swaps {', '.join(pairs[:8]) or 'no joints'}" + " ..." * (len(pairs) > 8))
    elif not single:
        log("no mirroring: --flip is 0, or the names do not pair left and right; --flip 0.5 turns it on")
    return order
