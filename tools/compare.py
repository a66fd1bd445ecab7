"""Print a Markdown table of runs' results: a row for each group that differs only in seed, with mean ± sd.

python tools/compare.py work_dirs/cls_*
"""

import argparse
import contextlib
import glob
import json
import os
import re
import sys
import zlib
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common  # first: it sets what torch and OpenCV read as they load
from common import Record, UserError

# isort: split
import numpy as np

LENGTHS = ("total_iter", "epochs")

# ---------------------------------------------------------------- groups of seeds; plot.py uses them too


class Group(NamedTuple):
    settings: Record  # only those in which the groups differ
    runs: list[Path]


def expand(paths: list[Path]) -> list[Path]:
    """Wildcards that no shell has expanded, as on Windows. A folder that is named twice counts once."""
    found = []
    for path in paths:
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(str(path))))
        if not matches:
            raise UserError(f"{path} does not exist; name run folders")
        found += matches
    return list({path.resolve(): path for path in found}.values())


def read_state(run: Path) -> Record:
    """The run's newest checkpoint, or {} if they were deleted."""
    for name in ("latest.pth", "best.pth"):
        with contextlib.suppress(OSError, UserError):
            if (checkpoint := common.read_checkpoint(run / name))["ours"]:
                return checkpoint
    return {}


def code_of(run: Path) -> str:
    """The checksum of the code that trained the run: its checkpoint's, or else the same of the folder's copies."""
    checksum = read_state(run).get("checksums", {}).get("script")
    if checksum is None:
        copies = sorted(run.glob("*.py"), key=lambda path: (path.name != "common.py", "train" not in path.name))
        checksum = zlib.crc32(b"".join(map(common.read_bytes, copies)))
    return f"{checksum:08x}"


def read_settings(run: Path) -> Record:
    """What makes the experiment: not its seed, nor where and on what it ran."""
    config = common.read_config(run)
    if not config:
        return {"folder": str(run)}  # nothing is known, so it stands alone

    group_of = common.Parser("", "", {}).group_of
    ignored = {name for name, group in group_of.items() if group not in ("data", "model", "training")}
    ignored |= {"seed", "command", "typed", "chosen", "git_commit", "versions", "notes"}
    settings = {name: value for name, value in config.items() if name not in ignored}
    if isinstance(settings.get("data"), str):
        settings["data"] = os.path.normpath(settings["data"])
    return settings | {"code": code_of(run)}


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


def group_seeds(runs: list[Path], all_settings: list[Record]) -> list[Group]:
    """In the order of their first runs."""
    groups: list[Group] = []
    for run, settings in zip(runs, differences(all_settings), strict=True):
        group = next((group for group in groups if group.settings == settings), None)
        if not group:
            groups.append(Group(settings, [run]))
        elif common.read_config(run).get("seed") in [common.read_config(other).get("seed") for other in group.runs]:
            common.warn(f"warning: {run} has the same settings and seed as an earlier run, and is left out")
        else:
            group.runs.append(run)
    return groups


def as_text(value: Any) -> str:
    """On one line, and with no character that a terminal would obey."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


# ---------------------------------------------------------------- the table


def has_finished(run: Path, config: Record) -> bool:
    """A run that is made longer keeps its old test.json, and at first its old checkpoint too."""
    lines = common.read_lines(run / "metrics.jsonl") if (run / "metrics.jsonl").exists() else []
    try:
        last = json.loads(lines[-1]) if lines else {}
    except ValueError:  # it is being written
        return False
    if last.get("split") == "train" or not (run / "test.json").exists():
        return False

    state = read_state(run) if (run / "latest.pth").exists() else {}
    if not state:
        return True
    same_length = all(state["settings"].get(name, config.get(name)) == config.get(name) for name in LENGTHS)
    return same_length and last.get("step", 0) <= state["step"] == state["total_steps"]


def has_results(run: Path) -> bool:
    """False, with a warning, for what a wildcard may also match: other folders, and runs that are still going."""
    config = common.read_config(run)
    if config and has_finished(run, config):
        return True
    common.warn(f"warning: {run} {'has not finished' if config else 'is no run folder'}, and is left out")
    return False


def read_results(run: Path) -> tuple[dict[str, float], Record]:
    """The figures of test.json under names such as "val top1", and the weights and settings that gave them."""
    path = run / "test.json"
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
    """Runs that were scored in other ways, such as by best.pth and by latest.pth, get rows of their own."""
    results, ways = {}, []
    for run in runs:
        results[run], way = read_results(run)
        ways.append(read_settings(run) | way)

    groups = group_seeds(runs, ways)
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
    runs = list(filter(has_results, expand(parser.parse_args(argv).runs)))
    if not runs:
        raise UserError("none of these is the folder of a finished run; name those, as in work_dirs/*")
    common.log(make_table(runs))


if __name__ == "__main__":
    main()
