"""Show where a run of train_cls.py or train_skeleton.py goes wrong: per_class.csv, mistakes.csv and confusion.png.

python tools/report.py work_dirs/RUN
python tools/report.py work_dirs/RUN --data other_photos      # also takes the script's flags for data and testing
"""

import argparse
import io
import sys
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common  # first: it sets what torch and OpenCV read as they load
from common import UserError, log, plural

# isort: split
import numpy as np

from compat import forks
from readers import files, tables

NAMED_CLASSES = 30  # the most that a matrix with names and counts can show legibly


class Answer(NamedTuple):
    input: str  # the file, or the clip's id
    label: int
    guess: int  # -1 for a clip that shows nobody
    score: float  # of the guess


Confusion = Counter[tuple[int, int]]  # by (label, guess): a full matrix of 100,000 classes would not fit


def score(script: Any, run: common.Run) -> tuple[list[str], list[Answer]]:
    """The classes' names, and an answer for each sample."""
    _, sets, spec = script.load_data(run.args, run.checkpoint)
    model, _ = script.prepare_model(run, spec)

    def answer(name: Any, label: int, scores: Any) -> Answer:
        return Answer(str(name), int(label), int(scores.argmax()) if scores.any() else -1, float(scores.max()))

    dataset = next(iter(sets.values()))  # of pictures val, if there is one
    if run.args.task == "skeleton":
        found = zip(dataset.clips, script.infer(run, model, dataset), strict=True)
        return spec["names"], [answer(clip["id"], clip["label"], scores) for clip, scores in found]

    dataset.strict = False  # as in validation, an unreadable file is named and left out
    answers = {}
    for index, scores in script.infer(run, model, dataset):
        source, label = dataset.items[index]
        answers[index] = answer(source if isinstance(source, str) else f"picture {index}", label, scores)
    return spec["names"], run.gather(answers)


# ---------------------------------------------------------------- tables


def percent(part: int, whole: int) -> float | None:
    return round(100 * part / whole, 2) if whole else None


def per_class(names: list[str], answers: list[Answer]) -> list[Any]:
    samples = Counter(answer.label for answer in answers)
    predicted = Counter(answer.guess for answer in answers)
    correct = Counter(answer.label for answer in answers if answer.guess == answer.label)

    rows: list[Any] = ["label name samples predicted correct recall precision".split()]
    for k, name in enumerate(names):
        recall, precision = percent(correct[k], samples[k]), percent(correct[k], predicted[k])
        rows.append([k, name, samples[k], predicted[k], correct[k], recall, precision])
    return rows


def mistakes(names: list[str], answers: list[Answer]) -> list[Any]:
    names = [*names, "nobody seen"]  # -1
    rows: list[Any] = ["input label name predicted_label predicted_name score".split()]
    for source, label, guess, score in sorted(answers, key=lambda answer: -answer.score):
        if guess != label:
            rows.append([source, label, names[label], guess, names[guess], round(score, 6)])
    return rows


# ---------------------------------------------------------------- the picture


def most_confused(confusion: Confusion) -> list[int]:
    """The classes of the most frequent mistakes, each next to the one that it is taken for."""
    classes: dict[int, None] = {}
    for (label, guess), _ in confusion.most_common():
        grown = classes | dict.fromkeys([label, guess])
        if label != guess and len(grown) <= NAMED_CLASSES:
            classes = grown
    return list(classes)


def tick_labels(names: list[str], classes: list[int]) -> list[str]:
    """The label and the start of the name; the label alone where the font lacks the name's letters."""
    from matplotlib import font_manager as fonts

    letters = fonts.get_font(fonts.findfont(fonts.FontProperties())).get_charmap()

    labels = []
    for k in classes:
        name = names[k] if len(names[k]) <= 24 else names[k][:23] + "…"
        drawable = all(ord(letter) in letters for letter in name)
        labels.append(f"{name} ({k})" if drawable and name != str(k) else str(k))
    return labels


def draw_named(axes: Any, names: list[str], confusion: Confusion, classes: list[int]) -> None:
    """The counts among `classes`, shaded by their share of the row. A last column takes all other guesses."""
    place = {label: position for position, label in enumerate(classes)}
    rows = tick_labels(names, classes)
    columns = rows if len(classes) == len(names) else [*rows, "any other"]

    counts = np.zeros((len(rows), len(columns)), int)
    for (label, guess), count in confusion.items():
        if label in place:
            counts[place[label], place.get(guess, -1)] += count
    shares = counts / counts.sum(1, keepdims=True).clip(1)

    axes.imshow(np.sqrt(shares), cmap="Blues", vmin=0, vmax=1)  # the root makes rare mistakes visible
    size = 9 if counts.max() < 1000 else 6
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.4 else "black"
        axes.text(column, row, counts[row, column], color=colour, size=size, ha="center", va="center")

    axes.set_yticks(range(len(rows)), rows, parse_math=False)
    axes.set_xticks(range(len(columns)), columns, parse_math=False, rotation=45, ha="right", rotation_mode="anchor")


def draw_all(axes: Any, count: int, confusion: Confusion) -> None:
    """A dot for each cell that is not empty. As a pixel, a cell would be too small to see."""
    cells = np.array([[label, guess, n] for (label, guess), n in confusion.most_common()])  # small ones on top
    labels, guesses, counts = cells.T
    shares = counts / np.bincount(labels, counts)[labels]

    largest = max(7, 450 / count)  # in points; a cell's side, where that is enough
    colours = np.where(labels == guesses, "tab:blue", "tab:red")
    axes.scatter(guesses, labels, s=np.maximum(largest**2 * shares, 1.5), c=colours, marker="s", linewidths=0)
    axes.set(xlim=(-0.5, count - 0.5), ylim=(count - 0.5, -0.5), aspect=1)
    axes.set_title(f"all {count:,} classes by label; a square's area grows with its share of the row")


def draw_confusion(names: list[str], answers: list[Answer]) -> Any:
    from matplotlib.figure import Figure

    confusion = Counter((answer.label, answer.guess) for answer in answers if answer.guess >= 0)
    labelled = dict(xlabel="predicted", ylabel="true class")
    if len(names) <= NAMED_CLASSES:
        side = 4 + len(names) / 4
        figure = Figure((side, side), layout="constrained")
        draw_named(figure.add_subplot(**labelled), names, confusion, list(range(len(names))))
        return figure

    classes = most_confused(confusion)
    panels = 2 if classes else 1
    figure = Figure((10.5 * panels, 11), layout="constrained")
    draw_all(figure.add_subplot(1, panels, 1, **labelled), len(names), confusion)
    if classes:
        title = f"the {len(classes)} classes of the most frequent mistakes"
        draw_named(figure.add_subplot(1, 2, 2, title=title, **labelled), names, confusion, classes)
    return figure


# ---------------------------------------------------------------- main


def find_task(folder: Path) -> str:
    found = [path for path in (folder / "best.pth", folder / "latest.pth") if path.is_file()]
    checkpoint = common.read_checkpoint(found[0]) if found else {}
    if not checkpoint.get("ours"):
        raise UserError(f"{folder} has no best.pth of ours; name the folder of a run")
    if checkpoint["task"] not in ("cls", "skeleton"):
        raise UserError(f"{folder} is a run of train_{checkpoint['task']}.py; the report is for cls and skeleton")
    return checkpoint["task"]


@common.command()
def main(argv: list[str] | None = None) -> None:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout, allow_abbrev=False)
    parser.add_argument("run", type=Path, help="a run folder; flags as for --test may follow: --data, --checkpoint ...")
    parser.add_argument("--script", type=Path, help=forks.HELP)
    given, flags = parser.parse_known_args(argv)
    import matplotlib  # noqa: F401 (if it is missing, say so before the scoring, which may take minutes)

    script = forks.load_script(find_task(given.run), given.script)
    asked = script.parse_args([*flags, "--test"])
    for name in sorted(asked.typed - {"test", "checkpoint", "device", "workers", "amp", "model_file", "edited"}):
        if name == "predict" or asked.group_of.get(name) not in ("data", "model", "testing"):
            raise UserError(f"--{name} does not apply to a report; leave it out")

    args = script.parse_args([*flags, "--test", f"--work_dir={given.run}"])
    with common.Run(args, lambda source: script.read_checkpoint(source, args)) as run:
        if not (given.script or args.edited):
            forks.refuse_unknown_code(run.checkpoint, args.model_file)
        names, answers = score(script, run)
        if not answers:
            raise UserError("none of the validation pictures can be read; replace them")
        if run.rank:
            return

        wrong = mistakes(names, answers)
        files.write_keeping(run.dir / "per_class.csv", tables.as_bytes(per_class(names, answers)))
        files.write_keeping(run.dir / "mistakes.csv", tables.as_bytes(wrong))
        picture = io.BytesIO()
        draw_confusion(names, answers).savefig(picture, format="png")
        files.write_keeping(run.dir / "confusion.png", picture.getvalue())

        count = len(wrong) - 1  # less the header
        top1 = 100 - 100 * count / len(answers)
        log(f"{plural(count, 'mistake')} in {plural(len(answers), 'sample')}: top1 {top1:.4g}")
        log(f"wrote per_class.csv, mistakes.csv and confusion.png in {run.dir}")


if __name__ == "__main__":
    main()
