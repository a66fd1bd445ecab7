"""Fuse the scores.npz that train_skeleton.py's tests of several streams wrote. Clips are matched by id.

python tools/fuse_scores.py runs/j runs/b                                      # 1:1
python tools/fuse_scores.py runs/j runs/b runs/jm runs/bm --weights 2 2 1 1
"""

import argparse
import json
import sys
import zipfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common  # first: it sets what torch and OpenCV read as they load

# isort: split
import numpy as np

from train_skeleton import class_metrics


def read_scores(path: Path) -> list[np.ndarray]:
    """Ids, labels and scores, sorted by id. Clips that share an id are told apart by their label, then their order."""
    try:
        with np.load(path / "scores.npz" if path.is_dir() else path) as file:
            order = np.lexsort((file["labels"], file["ids"]))
            return [file[name][order] for name in ("ids", "labels", "scores")]
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        raise common.UserError(f"{path} is no scores.npz; train_skeleton.py --test writes one") from None


@common.command()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders, or score files")
    parser.add_argument("--weights", nargs="+", type=common.AMOUNT, help="one a run; otherwise equal")
    args = parser.parse_args(argv)

    weights = args.weights or [1] * len(args.runs)
    if len(weights) != len(args.runs) or not any(weights):
        raise common.UserError(f"--weights is {weights} for {len(args.runs)} runs; give one a run, and not only zeros")

    ids, labels, first = read_scores(args.runs[0])
    fused = np.zeros(first.shape)
    for path, weight in zip(args.runs, weights, strict=True):
        own_ids, own_labels, scores = read_scores(path)
        if not (np.array_equal(ids, own_ids) and np.array_equal(labels, own_labels) and scores.shape == first.shape):
            raise common.UserError(f"{path} scored other clips or classes than {args.runs[0]}; test both on one split")
        fused += weight * scores
    print(json.dumps(class_metrics(fused, labels)))


if __name__ == "__main__":
    main()
