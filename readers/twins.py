"""Telling samples by their content: a key that copies share, and a look that near copies of a picture share."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import cv2
import numpy as np
import torch

import common

SIDE = 24  # of the thumbnail
PROJECTION = np.random.RandomState(0).randn(SIDE * SIDE * 3, 64).astype(np.float32)  # checkpoints depend on it
NO_LOOK = np.zeros(64, np.int8)  # of a clip, or a blank picture

# Distances between looks. Unrelated pictures are about 1.4 apart.
COPY = 0.25  # another exposure, size or encoding
ALIKE = 0.45  # another shot of one scene
NEXT_FRAME = 0.7  # enough between files that are numbered in a row

NEIGHBOURS = 8
LEAF = 2048  # so many looks are compared each with each


def fingerprint(content: Sequence[Any], known: Mapping[int, np.ndarray]) -> tuple[int, list[int], np.ndarray]:
    """The key of some files and arrays, the key of each, and the look of the first, which may be `known` by the key."""
    try:
        parts = [part if isinstance(part, np.ndarray) else common.read_bytes(part) for part in content]
    except (OSError, common.UserError):  # the loader reports it, by the script's rule for unreadable files
        return key_of(ascii(content).encode()), [], NO_LOOK
    keys = [key_of(part.astype(np.float32).tobytes() if isinstance(part, np.ndarray) else part) for part in parts]
    key = key_of(str(keys).encode())

    first = content[0]
    if key in known:
        look = known[key]
    elif isinstance(first, np.ndarray):
        look = look_of(first) if first.dtype == np.uint8 and first.shape[2:] == (3,) else NO_LOOK
    else:
        look = look_of(decode(parts[0])) if str(first).lower().endswith(common.IMAGE_TYPES) else NO_LOOK
    return key, keys, look


def key_of(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True)


def decode(data: Any) -> np.ndarray | None:
    is_large_jpeg = len(data) > 100_000 and data.startswith(b"\xff\xd8")
    flags = cv2.IMREAD_REDUCED_COLOR_4 if is_large_jpeg else cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH
    try:
        return common.decode_image(data, flags, "")
    except common.UserError:  # the loader names the file
        return None


def look_of(picture: np.ndarray | None) -> np.ndarray:
    """64 numbers that exposure, size and encoding hardly change."""
    if picture is None:
        return NO_LOOK
    small = cv2.resize(picture.astype(np.float32), (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    small -= small.mean((0, 1))
    if not small.std() > 1e-3:
        return NO_LOOK

    small -= 0.8 * cv2.GaussianBlur(small, (0, 0), 3)  # or all pictures of sky above ground would be alike
    look = small.ravel() @ PROJECTION
    return (look * 127 / np.abs(look).max()).round().astype(np.int8)


def unit_vectors(looks: np.ndarray) -> np.ndarray:
    return torch.nn.functional.normalize(torch.from_numpy(looks).float()).numpy()


def leaves(vectors: np.ndarray, members: np.ndarray, rng: np.random.RandomState) -> Iterator[np.ndarray]:
    """Halve the set along random directions. Close vectors seldom part."""
    if len(members) <= LEAF:
        yield members
        return
    order = np.argsort(vectors[members] @ rng.randn(vectors.shape[1]).astype(np.float32), kind="stable")
    for half in np.array_split(members[order], 2):
        yield from leaves(vectors, half, rng)


def find_pairs(keys: np.ndarray, looks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices, (pairs, 2), of near copies and of pictures that are alike. Exact copies stand for each other.

    Near copies must be far closer to each other than to their other neighbours. So the frames of a fixed camera,
    or photos of one product, are only alike.
    """
    _, members = np.unique(keys, return_index=True)
    members = members[looks[members].any(1)]
    if len(members) < 2:
        return np.zeros((0, 2), int), np.zeros((0, 2), int)

    vectors = unit_vectors(looks)
    rng = np.random.RandomState(0)
    count = min(NEIGHBOURS, (len(members) + 1) // 2)
    room = np.full(len(keys), 2.0)  # the distance to the last of the nearest neighbours
    found = []
    for _ in range(1 if len(members) <= LEAF else 6):
        for leaf in leaves(vectors, members, rng):
            block = torch.from_numpy(vectors[leaf])
            cosines, nearest = (block @ block.T).fill_diagonal_(-1).topk(count)
            distances = (2 - 2 * cosines).clamp(min=0).sqrt().numpy()
            if count > 1:
                room[leaf] = np.minimum(room[leaf], distances[:, -1])
            rows, ranks = np.nonzero(distances < ALIKE)
            found.append(np.stack([leaf[rows], leaf[nearest.numpy()[rows, ranks]]], 1))

    alike = np.concatenate(found)
    apart = np.linalg.norm(vectors[alike[:, 0]] - vectors[alike[:, 1]], axis=1)
    return alike[apart < np.minimum(COPY, room[alike].min(1) / 3)], alike
