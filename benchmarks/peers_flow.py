"""Flow learnt from generated pairs alone, beside OpenCV's DIS: the end-point error on real pairs."""

import statistics
import time
import timeit
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import common
import train_flow
from benchmarks import peers


def score(method: Any, data: Path) -> dict[str, float]:
    """Middlebury as a whole, each scene and pass of Sintel, and both of KITTI's sets. `method` takes two BGR frames."""
    sets = train_flow.find_sets(str(data))
    errors = defaultdict(list)
    for kind in ("middlebury", "sintel", "kitti", "kitti2012"):
        for name, pairs in train_flow.list_sources(sets, kind, "val").items():
            for pair in pairs:
                frames, truth, valid = train_flow.read_pair(pair)
                column = " ".join(Path(pair[0]).parts[-3:-1]) if kind == "sintel" else name
                errors[column].append(train_flow.score_pair(method(*frames), truth, valid)["epe"])
    return {column: statistics.fmean(values) for column, values in errors.items()}


def dis(*frames: np.ndarray) -> np.ndarray:
    return train_flow.dis_flow(np.stack(frames)[..., ::-1])


def measure(data: Path, out: Path, seed: int) -> Iterator[Any]:
    cpu = torch.device("cpu")
    common.tune_device(train_flow.parse_args([]), cpu)
    methods: dict[str, Any] = {"DIS, full size": dis}
    yield "DIS, full size", score(dis, data)

    for recipe in ("small", "demo"):
        seconds = peers.train("flow", out / recipe, "-n", recipe, "--seed", seed)
        methods[f"`-n {recipe}`"] = predictor = train_flow.Predictor(out / recipe / "latest.pth", "cpu")
        yield f"`-n {recipe}`", score(predictor, data) | {"CPU s, training": seconds}

    raft = common.to_device(train_flow.RAFT(small=True), cpu).eval()
    methods["RAFT-small"] = lambda *frames: train_flow.estimate(raft, torch.tensor(np.stack([frames])), 12)

    # The median of five rounds, in which the methods take turns.
    frames = train_flow.GeneratedPairs(range(1), (388, 584))[0]["frames"]
    times = defaultdict(list)
    for name, method in 5 * list(methods.items()):
        times[name].append(timeit.timeit(partial(method, *frames), timer=time.process_time, number=1))
    for name, values in times.items():
        yield name, {"CPU s, a pair": statistics.median(values)}
