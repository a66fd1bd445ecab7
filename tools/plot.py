"""Draw the curves of runs, a panel for each figure in their metrics.jsonl. Seeds become a mean with a band of ± sd.

python tools/plot.py work_dirs/flow_pyramid_demo [MORE_RUNS...] --out curves.png
"""

import argparse
import collections
import io
import json
import math
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common  # first: it sets what torch and OpenCV read as they load
from common import Record, UserError

# isort: split
import numpy as np

from readers import files
from tools import compare

Curve = list[tuple[int, float]]  # (step, value)
DASHES = ["-", "--", ":", "-."]
MARKERS = ".x+1"


def read_run(run: Path) -> dict[tuple[str, str], Curve]:
    """The curves by (figure, split) of a run folder, or of a metrics.jsonl."""
    path = run / "metrics.jsonl" if run.is_dir() else run
    curves = collections.defaultdict(list)
    for line in common.read_text(path).split("\n")[:-1]:  # a live run's last line may be unfinished
        try:
            row = json.loads(line)
            step = int(row.pop("step"))
            split = str(row.pop("split"))
        except (ValueError, KeyError, AttributeError, TypeError, RecursionError):
            raise UserError(f"{path} is not a run's metrics.jsonl; name a run folder") from None
        for name, value in row.items():
            if isinstance(value, int | float) and name not in ("epoch", "samples"):
                curves[name, split].append((step, value))
    return curves


def read_curves(runs: list[Path]) -> Record:
    """Each run by itself: {figure: {label: [(step, value), ...]}}"""
    curves: Record = collections.defaultdict(lambda: collections.defaultdict(list))
    for run in runs:
        folder = run if run.is_dir() else run.parent
        for (name, split), points in read_run(run).items():
            curves[name][f"{folder.name} {split}"] += points
    if not curves:
        raise UserError(f"{runs[0]} has logged nothing yet; try again later")
    return curves


def label_of(group: compare.Group, groups: list[compare.Group]) -> str:
    """The settings that set it apart; its folder where that is as good, or they are too long."""
    label = ", ".join(f"{name} {compare.as_text(value)}" for name, value in group.settings.items())
    any_seeds = any(len(other.runs) > 1 for other in groups)
    if not (any_seeds and 0 < len(label) <= 80):
        names = [other.runs[0].name for other in groups]
        is_telling = group.runs[0].is_dir() and group.runs[0].name and len(set(names)) == len(names)
        label = compare.as_text(group.runs[0].name if is_telling else str(group.runs[0]))
    return f"{label} ({len(group.runs)} seeds)" if len(group.runs) > 1 else label


def draw_mean(axes: Any, curves: list[Curve], colour: Any, kind: int) -> Any:
    """At each step, of the seeds that have got there. Returns the line."""
    by_step = collections.defaultdict(list)
    for curve in curves:
        for step, value in curve:
            by_step[step].append(value)
    steps = sorted(by_step)
    mean = np.array([np.mean(by_step[step]) for step in steps])

    if len(curves) > 1:
        spread = np.array([np.std(by_step[step], ddof=1) if len(by_step[step]) > 1 else 0 for step in steps])
        axes.fill_between(steps, mean - spread, mean + spread, color=colour, alpha=0.2, linewidth=0)
    marker = MARKERS[kind % 4] if len(steps) < 30 else ""
    return axes.plot(steps, mean, color=colour, linestyle=DASHES[kind % 4], marker=marker)[0]


def draw(runs: list[Path]) -> Any:
    """A colour for each group of seeds, a kind of line for each split, and one legend below the panels."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    names = list(read_curves(runs))
    groups = compare.group_seeds(runs, [compare.read_settings(run) for run in runs])
    columns = min(4, max(2, len(names)))
    rows = math.ceil(len(names) / columns)

    figure = Figure(layout="constrained")
    panels = {name: figure.add_subplot(rows, columns, place, xlabel="step") for place, name in enumerate(names, 1)}
    for name, axes in panels.items():
        axes.set_title(compare.as_text(name), parse_math=False)

    lines = {}
    splits: dict[str, int] = {}
    for number, group in enumerate(groups):
        colour = f"C{number}" if len(groups) <= 10 else colormaps["turbo"](number / (len(groups) - 1))
        seeds = collections.defaultdict(list)
        for run in group.runs:
            for key, curve in read_run(run).items():
                seeds[key].append(curve)
        for (name, split), curves in seeds.items():
            line = draw_mean(panels[name], curves, colour, splits.setdefault(split, len(splits)))
            lines[f"{label_of(group, groups)}: {compare.as_text(split)}"] = line

    add_legend(figure, lines, 4 * columns, 3 * rows)
    return figure


def add_legend(figure: Any, lines: Record, width: float, height: float) -> None:
    """`width` and `height` are the panels', in inches. The figure grows by what the legend needs."""
    entry_width = 0.8 + 0.09 * max(map(len, lines))
    columns = max(1, int(width / entry_width))
    legend = figure.legend(lines.values(), [""] * len(lines), loc="outside lower center", ncols=columns, frameon=False)
    for text, label in zip(legend.get_texts(), lines, strict=True):
        text.set(text=label, parse_math=False)  # given to `legend`, one that starts with _ might be dropped

    box = legend.get_window_extent()
    figure.set_size_inches(max(width, box.width / figure.dpi + 0.3), height + box.height / figure.dpi)


def with_metrics(runs: list[Path]) -> list[Path]:
    """A wildcard also matches the folders of tests and predictions. Where it matches nothing else, that is an error."""
    others = [run for run in runs if run.is_dir() and not (run / "metrics.jsonl").exists()]
    if others == runs:
        raise UserError(f"{runs[0]} has no metrics.jsonl; name the folder of a training run")
    for folder in others:
        common.warn(f"warning: {folder} has no metrics.jsonl, and is left out")
    return [run for run in runs if run not in others]


@common.command()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders")
    parser.add_argument("--out", type=Path, default=Path("curves.png"), help="the picture (default: curves.png)")
    args = parser.parse_args(argv)

    runs = with_metrics(compare.expand(args.runs))
    figure = draw(runs)
    out = args.out if args.out.suffix or args.out.is_dir() else args.out.with_suffix(".png")
    kind = out.suffix[1:].lower()
    if kind not in figure.canvas.get_supported_filetypes():
        raise UserError(f"--out {out} is no picture's name; end it in .png, .pdf or .svg")

    # Only a plot of the same runs is replaced, as when it follows them while they train.
    mark = f"curves of {common.short_hash([str(run.resolve()) for run in runs])}"
    picture = io.BytesIO()
    figure.savefig(picture, format=kind, metadata={"Title": mark} if kind in ("png", "pdf", "svg") else None)
    is_earlier_plot = out.is_file() and mark.encode() in common.read_bytes(out)
    (common.write_file if is_earlier_plot else files.write_keeping)(out, picture.getvalue())
    common.log(f"wrote {out}")


if __name__ == "__main__":
    main()
