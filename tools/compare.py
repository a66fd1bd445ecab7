"""Print a Markdown table of runs' results: a row for each group that differs only in seed, with mean ± sd.

python tools/compare.py work_dirs/cls_*
"""

import argparse
import json
import os
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common  # first: it sets what torch and OpenCV read as they load
from common import Record, UserError

# isort: split
import numpy as np

# ---------------------------------------------------------------- groups of seeds; plot.py uses them too


class Group(NamedTuple):
    settings: Record  # only those in which the groups differ
    runs: list[Path]


def read_settings(run: Path) -> Record:
    """What config.json says of the experiment: not its seed, nor where and on what it ran."""
    config = common.read_run_config(run)
    if not config:
        return {"folder": str(run)}  # nothing is known, so it stands alone

    group_of = common.Parser("", "", {}).group_of
    ignored = {name for name, group in group_of.items() if group not in ("data", "model", "training")}
    ignored |= {"seed", "command", "typed", "chosen", "git_commit", "versions", "notes"}
    settings = {name: value for name, value in config.items() if name not in ignored}
    if isinstance(settings.get("data"), str):
        settings["data"] = os.path.normpath(settings["data"])
    return settings


def differences(all_settings: list[Record]) -> list[Record]:
    """Of each run's settings, those that are not the same in all."""
    differing: list[Record] = [{} for _ in all_settings]
    for name in dict.fromkeys(name for settings in all_settings for name in settings):
        # A run that is older than a setting had it switched off, however the others spell that.
        off = next((settings[name] for settings in all_settings if not settings.get(name, True)), None)
        values = [settings.get(name, off) for settings in all_settings]
        if values.count(values[0]) < len(values):
            for own, value in zip(differing, values, strict=True):
                own[name] = value
    return differing


def group_seeds(runs: list[Path]) -> list[Group]:
    """In the order of their first runs. A folder that is named twice counts once."""
    runs = list({run.resolve(): run for run in runs}.values())
    groups: list[Group] = []
    for run, settings in zip(runs, differences([read_settings(run) for run in runs]), strict=True):
        group = next((group for group in groups if group.settings == settings), None)
        if group:
            warn_of_same_seed(run, group)
            group.runs.append(run)
        else:
            groups.append(Group(settings, [run]))
    return groups


def warn_of_same_seed(run: Path, group: Group) -> None:
    seed = common.read_run_config(run).get("seed")
    for other in group.runs:
        if common.read_run_config(other).get("seed") == seed:
            common.warn(f"warning: {other} and {run} have the same settings and seed, so the spread is understated")
            return


def as_text(value: Any) -> str:
    """On one line, and with no character that a terminal would obey."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


# ---------------------------------------------------------------- the table


def has_results(run: Path) -> bool:
    """False, with a warning, for what a wildcard may also match: other folders, and runs that are still going."""
    if not run.exists():
        raise UserError(f"{run} does not exist; name run folders")
    if not common.read_run_config(run):
        common.warn(f"warning: {run} is no run folder, and is left out")
        return False

    rows = [row for _, row in common.read_json_lines(run / "metrics.jsonl")]
    training = rows and rows[-1].get("split") == "train"  # a run that is made longer keeps its old test.json
    if training or not (run / "test.json").exists():
        common.warn(f"warning: {run} has not finished, and is left out")
        return False
    return True


def read_results(run: Path) -> tuple[dict[str, float], str]:
    """The figures of test.json under names such as "val top1", and the weights that gave them."""
    path = run / "test.json"
    sets = common.read_json(path)
    if not sets or not common.is_our_test(path):
        raise UserError(f"{path} holds no results of ours; the script's --test writes them")

    results = {}
    for split, figures in sets.items():
        for name, value in figures.items():
            if name != "samples" and isinstance(value, int | float):
                results[f"{split} {name}"] = value
    return results, next(iter(sets.values()))["weights"]


def summarise(values: list[float], runs: int) -> str:
    """Mean ± the sample's standard deviation, to two decimals, or below 1 to three significant digits."""
    if not values:
        return ""
    mean = float(np.mean(values))
    decimals = 2 - int(np.floor(np.log10(abs(mean)))) if 0 < abs(mean) < 1 else 2

    text = f"{mean:.{decimals}f}"
    if len(values) > 1:
        text += f" ± {np.std(values, ddof=1):.{decimals}f}"
    if len(values) < runs:
        text += f" ({len(values)} of {runs})"
    return text


def escape(value: Any) -> str:
    """Text that Markdown shows as it is. An underscore within a word means nothing to it."""
    text = re.sub(r"[\\`*\[\]|]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", as_text(value))
    return re.sub(r"[&<~$]", lambda found: f"&#{ord(found[0])};", text)  # not every renderer knows these escaped


def as_markdown(rows: list[list[Any]]) -> str:
    cells = [[escape(value) for value in row] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def make_table(runs: list[Path]) -> str:
    results = {}
    scored_with = {}
    for run in runs:
        results[run], weights = read_results(run)
        scored_with[weights] = run
    if len(scored_with) > 1:
        mixed = " and ".join(f"{run} with {weights}" for weights, run in scored_with.items())
        common.warn(f"warning: other weights were scored, {mixed}; --test each run, so that all give best.pth's")

    groups = group_seeds(runs)
    figures = list(dict.fromkeys(name for found in results.values() for name in found))
    rows: list[list[Any]] = [[*groups[0].settings, "runs", *figures]]
    for group in groups:
        row = [*group.settings.values(), len(group.runs)]
        for name in figures:
            values = [results[run][name] for run in group.runs if name in results[run]]
            row.append(summarise(values, len(group.runs)))
        rows.append(row)
    return as_markdown(rows)


@common.command()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders")
    runs = list(filter(has_results, parser.parse_args(argv).runs))
    if not runs:
        raise UserError("none of these is the folder of a finished run; name those, as in work_dirs/*")
    common.log(make_table(runs))


if __name__ == "__main__":
    main()
