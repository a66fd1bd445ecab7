"""train_skeleton.py's recipe small beside classical models on statistics of the joints, and what gaps cost it."""

import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import ensemble, linear_model, pipeline, preprocessing

import common
import train_skeleton
from benchmarks import peers
from common import Record

SETS = {"JHMDB": "jhmdb14/jhmdb14.pkl", "NW-UCLA": "nwucla/nwucla.pkl"}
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


def classical(model: Any, train: list[Record], val: list[Record]) -> Record:
    began = time.process_time()
    model.fit(list(map(statistics, train)), [clip["label"] for clip in train])
    top1 = 100 * model.score(list(map(statistics, val)), [clip["label"] for clip in val])
    return {"top1": top1, "CPU s": time.process_time() - began}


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


def measure(data: Path, out: Path, seed: int) -> Iterator[Any]:
    for name, file in SETS.items():
        seconds = peers.train("skeleton", out / name, "-n", "small", "--data", data / file, "--seed", seed)
        top1 = common.read_json(out / name / "test.json")["val"]["top1"]
        yield f"{name}: `-n small`", {"top1": top1, "CPU s": seconds}

        splits = read_splits(data / file)
        linear = pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression(max_iter=1000))
        yield f"{name}: logistic regression", classical(linear, *splits)
        yield f"{name}: extra trees", classical(ensemble.ExtraTreesClassifier(300, random_state=seed), *splits)

    predictor = train_skeleton.Predictor(out / "JHMDB/latest.pth", "cpu")
    _, val = read_splits(data / SETS["JHMDB"])
    rng = np.random.default_rng(0)
    hits: Counter[str] = Counter()
    for clip in val:
        kinds = spoilt(clip["keypoint"].astype(np.float32), rng)
        for kind, top in zip(kinds, predictor.batch(list(kinds.values())), strict=True):
            hits[kind] += top[0]["label"] == clip["label"]
    for kind, count in hits.items():
        yield f"JHMDB: {kind}", {"top1": 100 * count / len(val)}
