"""--predict of train_flow.py: a .flo and a colour picture for each pair, and an mp4 of each video's pictures."""

import itertools
import re
import struct
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch

import common
from common import Record, UserError, log
from prediction.results import Frame, Predictions, batches

Colouring = Callable[[np.ndarray, float], np.ndarray]  # train_flow.colour_flow


def write_flow(path: Path, flow: np.ndarray) -> None:
    height, width, _ = flow.shape
    common.write_file(path, b"PIEH" + struct.pack("<ii", width, height) + flow.astype("<f4").tobytes())


def write_picture(path: Path, flow: np.ndarray, scale: float, colour_flow: Colouring) -> None:
    """The flow in colour. Where there is room, its key is in the top left corner: the wheel, and its rim in pixels."""
    picture = colour_flow(flow, scale)
    side = max(48, min(flow.shape[:2]) // 8)
    if min(flow.shape[:2]) >= 2 * side:
        vectors = np.dstack(np.meshgrid(*[np.linspace(-1.05, 1.05, side)] * 2))
        vectors[np.linalg.norm(vectors, axis=2) > 1] = 0
        picture[: side * 4 // 3, :side] = 255
        picture[:side, :side] = colour_flow(vectors, 1)
        text = f"{max(scale, 1):.3g} px"
        cv2.putText(picture, text, (2, side * 5 // 4), cv2.FONT_HERSHEY_SIMPLEX, side / 140, (0, 0, 0), 1, cv2.LINE_AA)
    common.write_image(path, picture)


def longest_vector(flow: np.ndarray) -> float:
    return float(np.hypot(flow[..., 0], flow[..., 1]).max())


def in_one_sequence(*paths: str) -> bool:
    """Whether two neighbours in a folder are of one scene, by their names."""
    names = [Path(path).stem for path in paths]
    if any(re.search(r"(_flow|_valid|\d-(flow|mb|occ|oids)_\d+)$", name) for name in names):
        return False  # truth that lies among the frames

    one, other = (re.fullmatch(r"(.*[^\d.])(\d{1,30})", name) for name in names)  # what is counted, and the count
    if not one or not other or one[1] == other[1]:
        return True
    if one[1].endswith(("_img", "-img_")):
        return False  # NAME_img, before another NAME
    return int(other[2]) >= int(one[2])  # the count starts again from 000045_11 to 000046_10, or a_99 to b_01


def store(out: Predictions, first: Frame, second: Frame, found: np.ndarray, colour_flow: Colouring) -> None:
    """All is in the frames' own pixels. Only the picture keeps the size that --max_side gave them."""
    args = out.run.args
    height, width = first.size
    flow = found * np.array([width / found.shape[1], height / found.shape[0]], np.float32)
    longest = longest_vector(flow)

    picture = out.file_for(first, ".png")
    write_picture(picture, flow, args.colour_scale or longest, colour_flow)
    row: Record = {"input": [first.name, second.name], "picture": str(picture), "max_length": longest}
    if args.flo:
        row["flow"] = str(out.file_for(first, ".flo"))
        write_flow(Path(row["flow"]), cv2.resize(flow, (width, height)))
    out.add(first, row, f"up to {longest:.1f} px to {second.name}, {picture}")


def recolour_on_one_scale(out: Predictions, colour_flow: Colouring) -> None:
    run = out.run
    longest = max((row["max_length"] for row in out.rows()), default=0)
    for row in itertools.islice(out.rows(), run.rank, None, run.world):
        data = common.read_bytes(row["flow"])
        width, height = struct.unpack("<ii", data[4:12])
        flow = np.frombuffer(data, "<f4", offset=12).reshape(height, width, 2)
        shown = common.read_image(row["picture"]).shape[1::-1]
        write_picture(Path(row["picture"]), cv2.resize(flow, shown), longest, colour_flow)
    run.gather({})  # another rank may show these pictures


def predict(run: common.Run, estimate: Callable[[torch.Tensor], np.ndarray], colour_flow: Colouring) -> None:
    """`estimate` turns (N, 2, H, W, 3) uint8 RGB into (N, H, W, 2)."""
    args = run.args
    if args.same_scale and (args.colour_scale or not args.flo):
        raise UserError("--same_scale reads its scale from the .flo files; with --no_flo, give only --colour_scale PX")

    with Predictions(run) as out:
        told = 0  # the largest .flo whose size the log has given
        for size, alike in itertools.groupby(out.pairs(in_one_sequence), lambda pair: pair[0].size):
            if args.flo and 8 * size[0] * size[1] > told:
                told = 8 * size[0] * size[1]
                minute = f"{1800 * told / 1e9:.2g} GB a minute at 30 pairs a second"
                log(f".flo files take {told / 1e6:.3g} MB each, {minute}; --no_flo leaves them out")

            for pairs in batches(alike, args.test_batch_size):
                frames = torch.from_numpy(np.array([(first.image, second.image) for first, second in pairs]))
                for (first, second), flow in zip(pairs, estimate(frames.flip(4)), strict=True):
                    store(out, first, second, flow, colour_flow)

        if args.same_scale:
            recolour_on_one_scale(out, colour_flow)
        for video in out.videos():
            out.show(video, lambda frame, row: common.read_image(row["picture"]))
