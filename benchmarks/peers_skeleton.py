"""train_skeleton.py's recipe small beside classical models on statistics of the joints, and what gaps cost it.

python benchmarks/peers_skeleton.py DATA
"""

import functools
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import common
from common import Record

# isort: split
import numpy as np
import torch
from sklearn import ensemble, linear_model, pipeline, preprocessing
from threadpoolctl import threadpool_limits

import train_skeleton
from benchmarks import measuring

SETS = {"JHMDB": "skeleton/jhmdb14/jhmdb14.pkl", "NW-UCLA": "skeleton/nwucla/nwucla.pkl"}
PEERS = ("logistic regression", "extra trees")
LIMBS = [(7, 9), (8, 10), (13, 15), (14, 16)]  # the last two joints of each, in COCO's layout


def read_splits(path: Path) -> tuple[list[Record], list[Record]]:
    """As in the script, a training clip that is a copy of a validation clip is left out."""
    data = common.read_pickle(path)
    clips = {clip["frame_dir"]: clip for clip in data["annotations"]}
    train, val = ([clips[name] for name in data["split"][split]] for split in ("train", "val"))
    scored = {clip["keypoint"].tobytes() for clip in val}
    return [clip for clip in train if clip["keypoint"].tobytes() not in scored], val


def statistics(clip: Record) -> np.ndarray:
    """Of each coordinate and each distance between two joints, over 32 frames."""
    x = clip["keypoint"][0].astype(np.float32)
    times = np.linspace(0, len(x) - 1, 32)
    x = np.apply_along_axis(lambda values: np.interp(times, np.arange(len(values)), values), 0, x)

    if x.shape[2] == 2:
        x = x[:, 4:] - x[:, 11:13].mean((0, 1))  # JHMDB has one point for the head
    else:  # Kinect's 20 joints, turned about the vertical so that shoulders and hips start along x
        x = x[:, :20] - x[0, 0]
        across = (x[:4, [8, 16]] - x[:4, [4, 12]]).sum((0, 1))
        angle = np.arctan2(across[2], across[0])
        x = x @ np.array([[np.cos(angle), 0, -np.sin(angle)], [0, 1, 0], [np.sin(angle), 0, np.cos(angle)]])
    x /= np.sqrt(x.var(1).sum(1).mean())

    first, second = np.triu_indices(x.shape[1], 1)
    signals = np.hstack([x.reshape(32, -1), np.linalg.norm(x[:, first] - x[:, second], axis=2)])
    quarters = signals.reshape(4, 8, -1).mean(1)
    return np.hstack([*quarters, signals.std(0), signals.min(0), signals.max(0), abs(np.diff(signals.T)).mean(1)])


def classical(name: str, seed: int, train: list[Record], val: list[Record], _: Path) -> Record:
    model: Any = ensemble.ExtraTreesClassifier(300, random_state=seed)
    if name == "logistic regression":
        model = pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression(max_iter=1000))

    began = time.process_time()
    model.fit(list(map(statistics, train)), [clip["label"] for clip in train])
    top1 = 100 * model.score(list(map(statistics, val)), [clip["label"] for clip in val])
    return {"top1": top1, "CPU s": time.process_time() - began}


def ours(path: Path, seed: int, folder: Path) -> Record:
    seconds = measuring.run_script("skeleton", folder, "-n", "small", "--data", path, "--seed", seed, "--fresh")
    return {"top1": common.read_json(folder / "test.json")["val"]["top1"], "CPU s": seconds}


def spoilt(keypoint: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """A clip of JHMDB with each kind of gap."""
    frames, joints = keypoint.shape[1:3]
    frame, joint = np.arange(frames)[:, None], np.arange(joints)
    limb = np.isin(joint, LIMBS[rng.integers(4)])
    start = rng.integers(frames // 2 + 1)
    unseen = {
        "5% of the joints missing": rng.random((frames, joints)) < 0.05,
        "a tenth of the frames empty": rng.random((frames, 1)) < 0.1,
        "a limb's last two joints hidden for half the clip": limb & (start <= frame) & (frame < start + frames // 2),
        "one joint never seen": rng.permutation(joints) < 1,
        "two joints never seen": rng.permutation(joints) < 2,
        "a limb's last two joints never seen": limb,
        "the person arrives after a third of the action": frame < frames // 3,
    }
    gaps = {name: keypoint * ~mask[..., None] for name, mask in unseen.items()}
    return {"clean": keypoint, "coordinates in 0..1 of a 16:9 picture": keypoint / (1920, 1080)} | gaps


def with_gaps(weights: Path, val: list[Record], _: Path) -> Record:
    predict = train_skeleton.Predictor(weights, "cpu")
    rng = np.random.default_rng(0)
    hits: dict[str, list[bool]] = {}
    for clip in val:
        kinds = spoilt(clip["keypoint"].astype(np.float32), rng)
        for name, top in zip(kinds, predict.batch(list(kinds.values())), strict=True):
            hits.setdefault(name, []).append(top[0]["label"] == clip["label"])
    return {name: 100 * float(np.mean(found)) for name, found in hits.items()}


@common.command()
def main(argv: Sequence[str] | None = None) -> None:
    args = measuring.parse_args(__doc__, argv)
    threadpool_limits(1)
    torch.set_num_threads(1)

    rows: dict[str, list[Record]] = {}
    gaps: dict[str, list[Record]] = {}
    for name, file in SETS.items():
        train, val = read_splits(args.data / file)
        for seed in args.seeds:
            folder = args.out / f"skeleton/{name}_{seed}"
            methods = {"`-n small`": measuring.kept(folder, functools.partial(ours, args.data / file, seed))}
            for peer in PEERS if seed == args.seeds[0] else PEERS[1:]:  # the regression has no seed
                measure = functools.partial(classical, peer, seed, train, val)
                methods[peer] = measuring.kept(Path(f"{folder} {peer}"), measure)
            for method, figures in methods.items():
                rows.setdefault(f"{name}: {method}", []).append(figures)

            if name == "JHMDB":
                measure = functools.partial(with_gaps, folder / "latest.pth", val)
                for kind, top1 in measuring.kept(Path(f"{folder} gaps"), measure).items():
                    gaps.setdefault(kind, []).append({"top1": top1})

    measuring.print_table(rows)
    print()
    measuring.print_table(gaps)


if __name__ == "__main__":
    main()
