"""Draw the curves of runs, a panel for each figure in their metrics.jsonl. Seeds become a mean with a band of ± sd.

python tools/plot.py work_dirs/flow_pyramid_demo [MORE_RUNS...] --out curves.png
"""

import argparse
import io
import math
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common  # first: it sets what torch and OpenCV read as they load
from common import Record, UserError

# isort: split
import numpy as np

from readers import files, runs

Curve = dict[int, list[float]]  # by step, the values of the seeds that have got there
STYLES = [("-", "."), ("--", "x"), (":", "+"), ("-.", "1")]  # a split's line and marker


def read_curves(seeds: list[Path]) -> dict[tuple[str, str], Curve]:
    """By (figure, split)."""
    curves: dict[Any, Curve] = {}
    for run in seeds:
        for row in runs.read_metrics(run):
            for name, value in row.items():
                if isinstance(value, int | float) and name not in ("step", "epoch", "samples"):
                    curves.setdefault((name, row["split"]), {}).setdefault(row["step"], []).append(value)
    return curves


def label_of(group: runs.Group, groups: list[runs.Group]) -> str:
    """The settings that set it apart; its folder where that is as good, or they are too long."""
    label = ", ".join(f"{name} {runs.as_text(value)}" for name, value in group.settings.items())
    if not 0 < len(label) <= 80 or all(len(other.runs) == 1 for other in groups):
        names_differ = len({other.runs[0].name for other in groups}) == len(groups)
        label = (names_differ and group.runs[0].name) or str(group.runs[0])
    return f"{label} ({len(group.runs)} seeds)" if len(group.runs) > 1 else label


def draw_mean(axes: Any, curve: Curve, colour: Any, style: tuple[str, str]) -> Any:
    """Returns the line."""
    steps = sorted(curve)
    mean = np.array([np.mean(curve[step]) for step in steps])
    spread = [np.std(curve[step], ddof=1) if len(curve[step]) > 1 else 0 for step in steps]
    if any(spread):
        axes.fill_between(steps, mean - spread, mean + spread, color=colour, alpha=0.2, linewidth=0)

    dashes, marker = style
    return axes.plot(steps, mean, color=colour, linestyle=dashes, marker=marker if len(steps) < 30 else "")[0]


def draw(folders: list[Path]) -> Any:
    """A colour for each group of seeds, a kind of line for each split, and one legend below the panels."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    groups = runs.group_seeds({run: runs.read_settings(run) for run in folders})
    curves = [read_curves(group.runs) for group in groups]
    names = dict.fromkeys(name for its in curves for name, _ in its)
    if not names:
        raise UserError(f"{folders[0]} has logged nothing yet; try again later")

    columns = min(4, max(2, len(names)))
    rows = math.ceil(len(names) / columns)
    figure = Figure(layout="constrained")
    panels = {name: figure.add_subplot(rows, columns, place, xlabel="step") for place, name in enumerate(names, 1)}
    for name, axes in panels.items():
        axes.set_title(runs.as_text(name), parse_math=False)

    lines = {}
    styles: Record = {}
    for number, group in enumerate(groups):
        colour = f"C{number}" if len(groups) <= 10 else colormaps["turbo"](number / (len(groups) - 1))
        for (name, split), curve in curves[number].items():
            style = styles.setdefault(split, STYLES[len(styles) % 4])
            lines[runs.as_text(f"{label_of(group, groups)}: {split}")] = draw_mean(panels[name], curve, colour, style)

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


@common.command()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", help="run folders")
    parser.add_argument("--out", type=Path, default="curves.png", help="the picture (default: curves.png)")
    args = parser.parse_args(argv)

    folders = []
    for run in runs.expand(args.runs):
        if (run / "metrics.jsonl").exists():
            folders.append(run)
        else:  # a wildcard also matches the folders of tests and predictions
            runs.leave_out(run, "has no metrics.jsonl")
    if not folders:
        raise UserError("none of these is the folder of a training run; name those, as in work_dirs/*")

    figure = draw(folders)
    out = args.out if args.out.suffix or args.out.is_dir() else args.out.with_suffix(".png")
    kind = out.suffix[1:].lower()
    if kind not in figure.canvas.get_supported_filetypes():
        raise UserError(f"--out {out} is no picture's name; end it in .png, .pdf or .svg")

    # Only a plot of the same runs is replaced, as when it follows them while they train.
    mark = f"curves of {common.short_hash([str(run.resolve()) for run in folders])}"
    picture = io.BytesIO()
    figure.savefig(picture, format=kind, metadata={"Title": mark} if kind in ("png", "pdf", "svg") else None)
    is_earlier_plot = out.is_file() and mark.encode() in common.read_bytes(out)
    (common.write_file if is_earlier_plot else files.write_keeping)(out, picture.getvalue())
    common.log(f"wrote {out}")


if __name__ == "__main__":
    main()
