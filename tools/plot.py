"""Draw the curves of one or several runs: a panel for each figure in their metrics.jsonl.

python tools/plot.py work_dirs/flow_raft_small_demo [MORE_RUNS...] --out curves.png
"""

import argparse
import collections
import json
import math
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common


def read_curves(runs: list[Path]) -> common.Record:
    """{figure: {label: [(step, value), ...]}}"""
    curves: common.Record = collections.defaultdict(lambda: collections.defaultdict(list))
    for run in runs:
        path = run / "metrics.jsonl" if run.is_dir() else run
        for line in common.read_text(path).split("\n")[:-1]:  # a live run's last line may be unfinished
            try:
                row = json.loads(line)
                step, label = row.pop("step"), f"{path.parent.name} {row.pop('split')}"
            except (ValueError, KeyError, AttributeError):
                raise common.UserError(f"{path} is not a run's metrics.jsonl; name a run folder") from None
            for name, value in row.items():
                if value is not None and name not in ("epoch", "samples"):
                    curves[name][label].append((step, value))
    if not curves:
        raise common.UserError(f"{runs[0]} has logged nothing yet; try again later")
    return curves


@common.command()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders")
    parser.add_argument("--out", type=Path, default=Path("curves.png"), help="the picture (default: curves.png)")
    args = parser.parse_args(argv)
    curves = read_curves(args.runs)
    rows = math.ceil(len(curves) / 4)
    figure = common.require("matplotlib.figure", "plotting", "matplotlib").Figure((16, 3 * rows), layout="constrained")
    for position, (name, lines) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(rows, 4, position, title=name, xlabel="step")
        for label, points in lines.items():
            axes.plot(*zip(*points, strict=True), marker="." if len(points) < 30 else "", label=label)
        axes.legend(fontsize="small")
    figure.savefig(args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
