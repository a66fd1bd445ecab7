"""Print a Markdown table of runs' results: a row for each group that differs only in seed, with mean ± sd.

python tools/compare.py work_dirs/cls_*
"""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common  # first: it sets what torch and OpenCV read as they load
from common import Record, UserError

# isort: split
import numpy as np

from readers import runs

LENGTHS = {"total_iter", "epochs"}


def has_finished(run: Path) -> bool:
    """A run that is made longer keeps its old test.json, and at first its old checkpoint too."""
    rows = runs.read_metrics(run) if (run / "metrics.jsonl").exists() else []
    last = rows[-1] if rows else {"split": None, "step": 0}
    if last["split"] == "train" or not (run / "test.json").exists():
        return False

    try:
        state = common.read_checkpoint(run / "latest.pth")
    except (OSError, UserError):  # people delete it to save space
        return True
    config = common.read_config(run)
    same_length = all(state["settings"][name] == config.get(name) for name in LENGTHS & state["settings"].keys())
    return same_length and last["step"] <= state["step"] == state["total_steps"]


def read_results(path: Path) -> tuple[Record, Record]:
    """The figures of a test.json under names such as "val top1", and the weights and settings that gave them."""
    sets = common.read_json(path)
    if not sets or not common.is_our_test(path):
        raise UserError(f"{path} holds no results of ours; the script's --test writes them")

    results = {}
    for split, figures in sets.items():
        for name, value in figures.items():
            if name != "samples" and isinstance(value, int | float):
                results[f"{split} {name}"] = value
    first = next(iter(sets.values()))
    return results, {"weights": first["weights"]} | first.get("settings", {})


def summarise(values: list[float], count: int) -> str:
    """Mean ± the sample's standard deviation, to two decimals, or below 1 to three significant digits."""
    if not values:
        return ""
    mean = np.mean(values)
    decimals = 2 - int(np.floor(np.log10(abs(mean)))) if 0 < abs(mean) < 1 else 2

    text = f"{mean:.{decimals}f}"
    if len(values) > 1:
        text += f" ± {np.std(values, ddof=1):.{decimals}f}"
    if len(values) < count:
        text += f" ({len(values)} of {count})"
    return text


def escape(value: Any) -> str:
    """Text that Markdown shows as it is. An underscore within a word means nothing to it."""
    text = re.sub(r"[\\`*\[\]|]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", runs.as_text(value))
    return re.sub(r"[&<~$]", lambda found: f"&#{ord(found[0])};", text)  # not every renderer knows these escaped


def as_markdown(rows: list[list[Any]]) -> str:
    cells = [list(map(escape, row)) for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


@common.command()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", help="run folders")

    results, settings = {}, {}
    for run in runs.expand(parser.parse_args(argv).runs):
        if not common.read_config(run):
            runs.leave_out(run, "is no run folder")
        elif not has_finished(run):
            runs.leave_out(run, "has not finished")
        else:  # runs that were scored in other ways, such as by best.pth and by latest.pth, get rows of their own
            results[run], way = read_results(run / "test.json")
            settings[run] = runs.read_settings(run) | way
    if not results:
        raise UserError("none of these is the folder of a finished run; name those, as in work_dirs/*")

    groups = runs.group_seeds(settings)
    figures = dict.fromkeys(name for found in results.values() for name in found)
    rows: list[Any] = [[*groups[0].settings, "runs", *figures]]
    for differing, seeds in groups:
        columns = ([results[run][name] for run in seeds if name in results[run]] for name in figures)
        rows.append([*differing.values(), len(seeds), *(summarise(values, len(seeds)) for values in columns)])
    common.log(as_markdown(rows))


if __name__ == "__main__":
    main()
