"""Flow learnt from generated pairs alone, beside OpenCV's DIS: the end-point error on real pairs.

python benchmarks/peers_flow.py DATA     # DATA/flow holds Middlebury, Sintel, KITTI and KITTI2012
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import common
from common import Record

# isort: split
import numpy as np
import torch

import train_flow
from benchmarks import measuring

Method = Callable[[list[np.ndarray]], np.ndarray]  # two BGR frames -> flow


def list_columns(root: Path) -> dict[str, list[train_flow.Pair]]:
    """Middlebury as a whole, each scene and pass of Sintel, and both of KITTI's sets."""
    sets = train_flow.find_sets(str(root))
    columns: dict[str, list[train_flow.Pair]] = {}
    for kind in ("middlebury", "sintel", "kitti", "kitti2012"):
        for name, pairs in train_flow.list_sources(sets, kind, "val").items():
            for pair in pairs:
                column = " ".join(Path(pair[0]).parts[-3:-1]) if kind == "sintel" else name
                columns.setdefault(column, []).append(pair)
    return columns


def seconds_a_pair(methods: dict[str, Method]) -> Record:
    """The median of five rounds, in which the methods take turns."""
    frames = list(train_flow.GeneratedPairs(range(1), (388, 584))[0]["frames"])
    times: dict[str, list[float]] = {name: [] for name in methods}
    for name, method in 5 * list(methods.items()):
        start = time.process_time()
        method(frames)
        times[name].append(time.process_time() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def score(method: Method, columns: dict[str, list[train_flow.Pair]]) -> Record:
    figures = {}
    for column, pairs in columns.items():
        samples = map(train_flow.read_pair, pairs)
        errors = [train_flow.score_pair(method(frames), truth, valid)["epe"] for frames, truth, valid in samples]
        figures[column] = float(np.mean(errors))
    return figures


def dis(frames: list[np.ndarray]) -> np.ndarray:
    return train_flow.dis_flow(torch.from_numpy(np.stack(frames)).flip(3))


def train_and_score(recipe: str, seed: int, columns: Record, folder: Path) -> Record:
    seconds = measuring.run_script("flow", folder, "-n", recipe, "--seed", seed)
    predict = train_flow.Predictor(folder / "latest.pth", "cpu")
    return score(lambda frames: predict(*frames), columns) | {"CPU s, training": seconds}


@common.command()
def main(argv: Sequence[str] | None = None) -> None:
    args = measuring.parse_args(__doc__, argv)
    torch.set_num_threads(1)
    common.tune_device(train_flow.parse_args([]), torch.device("cpu"))
    columns = list_columns(args.data / "flow")

    methods = {"DIS, full size": [score(dis, columns)]}
    for recipe, seeds in {"small": args.seeds, "demo": args.seeds[:1]}.items():
        methods[f"`-n {recipe}`"] = [
            measuring.kept(
                args.out / f"flow_{recipe}_{seed}", functools.partial(train_and_score, recipe, seed, columns)
            )
            for seed in seeds
        ]

    raft = common.to_device(train_flow.RAFT(small=True), torch.device("cpu")).eval()
    predict = train_flow.Predictor(args.out / f"flow_small_{args.seeds[0]}/latest.pth", "cpu")
    timed: dict[str, Method] = {
        "DIS, full size": dis,
        "`-n small`": lambda frames: predict(*frames),
        "RAFT-small": lambda frames: train_flow.estimate(raft, torch.tensor(np.stack([frames])), 12).numpy(),
    }
    for name, seconds in seconds_a_pair(timed).items():
        methods.setdefault(name, [{}])[0]["CPU s, a pair"] = seconds
    measuring.print_table(methods)


if __name__ == "__main__":
    main()
