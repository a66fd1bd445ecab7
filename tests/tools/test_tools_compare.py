"""tools/compare.py and tools/plot.py, on runs of toy.py."""

import json
import re
import shutil
import statistics
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
from markdown import markdown
from support import ROOT, call, metrics, read_json, stopped_at

from tools import compare, plot


def train(name, *flags):
    call("toy", "--work_dir", name, *flags)
    return Path(name)


def seeds(lr, count=3):
    return [train(f"lr{lr}_{seed}", "--lr", lr, "--seed", seed) for seed in range(count)]


def edit(path, **changes):
    path.write_text(json.dumps(read_json(path) | changes))


def table(capsys, *runs):
    """The cells as a Markdown renderer shows them, and the warnings."""
    capsys.readouterr()
    compare.main([str(run) for run in runs])
    out, err = capsys.readouterr()
    rows = ElementTree.fromstring(markdown(out, extensions=["tables"])).iter("tr")
    cells = [list(row) for row in rows]
    assert not any(len(cell) for row in cells for cell in row), "a cell holds markup"
    return [[cell.text or "" for cell in row] for row in cells], err


def refused(capsys, tool, *words):
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        tool.main([str(word) for word in words])
    (line,) = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("warning")]
    return line


# ---------------------------------------------------------------- the table


def test_a_loop_over_seeds_and_settings_becomes_a_row_for_each_setting(capsys):
    errors = {}
    for lr in (0.05, 0.01):
        for seed in range(3):
            before = set(Path().glob("work_dirs/*"))
            call("toy", "--lr", lr, "--seed", seed, "--save_steps", seed + 1)
            (folder,) = set(Path().glob("work_dirs/*")) - before
            errors.setdefault(str(lr), []).append(read_json(folder / "test.json")["val"]["error"])

    (header, *rows), warnings = table(capsys, *sorted(Path().glob("work_dirs/*")))
    assert (header, len(rows), warnings) == (["lr", "runs", "val error"], 2, "")
    for lr, count, cell in rows:
        expected = [statistics.mean(errors[lr]), statistics.stdev(errors[lr])]
        assert count == "3" and list(map(float, cell.split(" ± "))) == pytest.approx(expected, abs=0.0051)


@pytest.mark.parametrize(
    "values, runs, text",
    [
        ([71.234], 1, "71.23"),
        ([70, 72, 74], 3, "72.00 ± 2.00"),
        ([0.00123, 0.00125], 2, "0.00124 ± 0.00001"),
        ([0, 0], 3, "0.00 ± 0.00 (2 of 3)"),
        ([1, float("nan")], 2, "nan ± nan"),
        ([], 2, ""),
    ],
)
def test_a_cell(values, runs, text):
    assert compare.summarise(values, runs) == text


@pytest.mark.parametrize("text", ["a|b", "*x* _y_ __z__ a_b", "`c` [l](u) ![i](u)", "<b>x</b> &amp; <!--", "C:\\*\\|d"])
def test_users_text_stays_text(text, capsys):
    runs = seeds(0.05, 2)
    edit(runs[0] / "config.json", data=text)
    edit(runs[1] / "config.json", data="two\nlines\x1b[0m\udcff")
    edit(runs[1] / "test.json", **{text: {"samples": 1, "weights": "latest.pth", "top1": 5}})

    (header, first, second), _ = table(capsys, *runs)
    assert header == ["data", "runs", "val error", f"{text} top1"]
    assert (first[0], first[3], second[0], second[3]) == (text, "", r"two\nlines\x1b[0m\udcff", "5.00")


def test_a_run_that_lacks_a_setting_had_it_off(capsys):
    old, new = seeds(0.05, 2)
    config = read_json(old / "config.json")
    (old / "config.json").write_text(json.dumps({name: config[name] for name in config.keys() - {"ema", "typed"}}))
    rows, _ = table(capsys, old, new, train("averaged", "--ema", 0.5, "--seed", 0))
    assert [row[:2] for row in rows] == [["ema", "runs"], ["0.0", "2"], ["0.5", "1"]]


def test_what_would_falsify_a_mean_is_named(capsys):
    one, other = seeds(0.05, 2)
    stopped_at(6, "--work_dir", "stopped", "--seed", 5)
    stopped_at(14, "--work_dir", train("longer", "--seed", 6), "--total_iter", 20)
    Path("notes").mkdir()
    rows, warnings = table(capsys, one, one.resolve(), other, "stopped", "longer", "notes")
    assert [row[0] for row in rows] == ["runs", "2"]
    assert re.findall(r"warning: (\w+) .* left out", warnings) == ["stopped", "longer", "notes"]

    rows, warnings = table(capsys, one, shutil.copytree(one, "copy"))
    assert rows[1][0] == "1" and "copy" in warnings
    call("toy", "--test", "--work_dir", other)
    assert [row[:2] for row in table(capsys, one, other)[0]] == [
        ["weights", "runs"],
        ["latest.pth", "1"],
        ["best.pth", "1"],
    ]


@pytest.mark.parametrize("kept", ["latest.pth", "metrics.jsonl"])
def test_a_run_that_was_made_longer_and_killed_does_not_give_its_old_figures(kept, capsys):
    short = shutil.copytree(train("run", "--seed", 0), Path("short"))
    train("run", "--seed", 0, "--total_iter", 20)  # its last row is a validation, as after a kill at that moment
    for name in {"test.json", "latest.pth", kept}:
        shutil.copy(short / name, "run")
    rows, warnings = table(capsys, "run", short)
    assert [row[0] for row in rows] == ["runs", "1"] and "run has not finished" in warnings


def test_a_fork_is_no_further_seed_and_a_star_is_expanded(capsys):
    runs = seeds(0.05)
    with open(runs[2] / "toy.py", "a") as file:
        file.write("LOSS = 2\n")
    for path in runs[0].glob("*.pth"):  # as people do to save space
        path.unlink()
    (header, stock, fork), _ = table(capsys, "lr*")
    assert (header[:2], stock[1], fork[1]) == (["code", "runs"], "2", "1") and stock[0] != fork[0]


def test_compare_refuses_in_one_line(capsys):
    assert "nowhere does not exist" in refused(capsys, compare, "nowhere")
    assert "none of these" in refused(capsys, compare, ".")
    for text, message in {"[1]": "no results of ours", "{}": "no results of ours", "{": "not valid JSON"}.items():
        (train("run") / "test.json").write_text(text)
        assert message in refused(capsys, compare, "run")


# ---------------------------------------------------------------- the curves


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def test_seeds_are_drawn_as_a_mean_with_a_band():
    runs = seeds(0.05)
    stopped_at(6, "--work_dir", "stopped", "--lr", 0.05, "--seed", 3)
    runs.append(Path("stopped"))
    figure = plot.draw([*runs, *seeds(0.01, 1)])
    assert legend_of(figure) == ["lr 0.05 (4 seeds): train", "lr 0.05 (4 seeds): val", "lr 0.01: train", "lr 0.01: val"]

    (axes,) = [axes for axes in figure.axes if axes.get_title() == "error"]
    (band,) = axes.collections
    corners = band.get_paths()[0].vertices
    assert len(axes.lines) == 2 and list(axes.lines[0].get_xdata()) == [4, 8, 12]
    for step, drawn in axes.lines[0].get_xydata():
        errors = [row["error"] for run in runs for row in metrics(run) if (row["step"], row["split"]) == (step, "val")]
        mean, sd = statistics.mean(errors), statistics.stdev(errors)
        edges = corners[corners[:, 0] == step, 1]
        assert [drawn, edges.min(), edges.max()] == pytest.approx([mean, mean - sd, mean + sd])


def test_the_legend_of_many_runs_is_whole_and_off_the_curves():
    names = ["_first", "$x^$", "long " * 45, *map(str, range(9))]
    figure = plot.draw([train(name, "--lr", (1 + number) / 100) for number, name in enumerate(names)])
    figure.draw_without_rendering()
    assert legend_of(figure)[::2] == [f"{name}: train" for name in names]
    assert len({line.get_color() for line in figure.axes[0].lines}) == 12

    box = figure.legends[0].get_window_extent()
    assert np.all(box.min >= 0) and np.all(box.max <= figure.bbox.max)
    assert all(axes.get_tightbbox().y0 >= box.y1 and axes.bbox.height > 180 for axes in figure.axes)


def test_folders_of_one_name_stay_apart():
    figure = plot.draw([train("a/run", "--lr", 0.1), train("b/run", "--lr", 0.2)])
    assert legend_of(figure)[::2] == ["a/run: train", "b/run: train"]


def test_plot_writes_a_picture_of_a_run_that_is_still_writing():
    shutil.unpack_archive(ROOT / "tests/stored_runs/5ec80e4/cls.zip", ".")
    mine = train("mine")
    with open(mine / "metrics.jsonl", "a") as file:
        file.write('{"step": 13, "spl')
    plot.main(["run", "mine"])
    assert cv2.imread("curves.png").std() > 10

    figure = plot.draw([Path("run"), mine])
    assert legend_of(figure) == ["run: train", "run: val", "run: val_ema", "mine: train", "mine: val"]
    assert list(figure.axes[-1].lines[0].get_xdata()) == [4, 8, 12]


def test_plot_leaves_out_the_other_folders_that_a_wildcard_matches(capsys):
    Path("answers").mkdir()
    plot.main([str(train("run")), "--out", "alone.png"])
    plot.main(["answers", "run", "--out", "both.png"])
    assert "answers has no metrics.jsonl, and is left out" in capsys.readouterr().err
    assert Path("both.png").read_bytes() == Path("alone.png").read_bytes()
    assert "folder of a training run" in refused(capsys, plot, "answers")


def test_plot_replaces_only_its_own_picture_of_the_same_runs():
    Path("curves.png").write_bytes(b"mine")
    plot.main([str(train("run"))])
    plot.main([str(train("run", "--total_iter", 20))])
    assert [path.read_bytes() for path in Path().glob("curves.png.*")] == [b"mine"]


def test_plot_refuses_in_one_line(capsys):
    assert "nowhere does not exist" in refused(capsys, plot, "nowhere")
    assert "is no picture's name" in refused(capsys, plot, train("run"), "--out", "curves.txt")
    for text, message in {"": "logged nothing", "[1]\n": "not a run's", "step,loss\n": "not a run's"}.items():
        Path("run/metrics.jsonl").write_text(text)
        assert message in refused(capsys, plot, "run")
