"""The three commands of videos-to-actions on real footage. Prints the figures of docs/video.md.

python benchmarks/actions.py DATA
"""

import argparse
import contextlib
import io
import itertools
import random
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common
import train_skeleton
from common import Record
from prediction import videos
from readers import tables
from tools import label_video, video_to_clips

RATE = 15  # UTD-MHAD's frames a second


def join(paths: list[Path], target: Path) -> list[tuple[float, float, str]]:
    """Write the videos as one, in a random order. Returns each one's start, end and class."""
    random.Random(target.name).shuffle(paths)
    frames: list = []
    rows = []
    for path in paths:
        start = len(frames)
        frames += [image for _, image in videos.read_video(path)]
        rows.append((start / RATE, len(frames) / RATE, path.parent.name))
    videos.write_video(target, ((number / RATE, image) for number, image in enumerate(frames)))
    return rows


class Trial:
    """One seed. The poses and the finished runs in `out` serve again, so the same command goes on after a stop."""

    def __init__(self, data: Path, out: Path, seed: int) -> None:
        self.data = data
        self.out = out
        self.seed = seed
        self.figures: Counter[str] = Counter()

    def learn(self, name: str, examples: Path, joints: str = "body") -> Path:
        """The final weights, which no validation has chosen."""
        clips = str(self.out / "clips.pkl")
        pose = self.data / "pose" / ("blazepose" if joints == "body" else "blazehand")
        video_to_clips.main([str(examples), clips, f"--pose={pose}", f"--joints={joints}"])

        run = self.out / f"{name}_{self.seed}"
        train_skeleton.main(["-n", "small", f"--data={clips}", f"--seed={self.seed}", f"--work_dir={run}"])
        return run / "latest.pth"

    def label(self, video: Path, weights: Path, truth: Path | None = None) -> list[Record]:
        flags = [f"--checkpoint={weights}", f"--out={self.out / 'labelled'}", f"--pose={self.data / 'pose/blazepose'}"]
        label_video.main([str(video), *flags, *([f"--truth={truth}"] if truth else [])])
        return common.read_json(self.out / "labelled/actions.json")

    def found(self) -> int:
        return common.read_json(self.out / "labelled/scores.json")["found"]

    def segments_in_street(self, weights: Path) -> int:
        return sum(len(self.label(video, weights)) for video in sorted(self.data.glob("video/street/*.mp4")))

    def gestures(self) -> None:
        """Three of five actions are taught, in five choices. Each person who is not in training gives one video."""
        folder = self.data / "video/utd_mhad"
        by_person = defaultdict(list)
        for path in sorted(folder.glob("val/*/*.mp4")):
            by_person[self.out / f"{path.name.split('_')[1]}.mp4"].append(path)
        joined = {video: join(paths, video) for video, paths in by_person.items()}

        names = common.list_subfolders(folder / "train")
        for first in range(len(names)):
            taught = (names * 2)[first : first + 3]
            with tempfile.TemporaryDirectory() as examples:
                for split, name in itertools.product(("train", "val"), taught):
                    shutil.copytree(folder / split / name, Path(examples, split, name))
                weights = self.learn(f"gestures{first}", Path(examples))

            for video, rows in joined.items():
                truth = [(video.name, *row) for row in rows if row[2] in taught]
                tables.write_table(self.out / "truth.csv", [("video", "start", "end", "label"), *truth])
                actions = self.label(video, weights, self.out / "truth.csv")
                middles = [(action["start"] + action["end"]) / 2 for action in actions]
                untaught = [(start, end) for start, end, name in rows if name not in taught]
                named = [any(start <= time < end for time in middles) for start, end in untaught]
                self.figures.update({"taught": len(truth), "taught, found": self.found()})
                self.figures.update({"untaught": len(named), "untaught, named": sum(named)})
            self.figures["gestures in street/"] += self.segments_in_street(weights)

    def falls(self) -> None:
        table = self.data / "video/falls/falls.csv"
        weights = self.learn("falls", table)
        for video in sorted(table.parent.glob("val/*/*.mp4")):
            segments = len(self.label(video, weights, table))
            if video.parent.name == "Fall":
                self.figures.update({"falls": 1, "falls, found once": int(segments == self.found() == 1)})
            else:
                self.figures["falls in daily activity"] += segments
        self.figures["falls in street/"] += self.segments_in_street(weights)

    def signs(self) -> None:
        weights = self.learn("signs", self.data / "video/signs", "hands")
        self.figures["signs, top1"] = round(common.read_json(weights.with_name("test.json"))["val"]["top1"], 1)


@common.command()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of the real sets, laid out as the tests' TEST_DATA")
    parser.add_argument("--seeds", nargs="+", type=common.NATURAL, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default="work_dirs/actions", help="where poses and runs are kept")
    args = parser.parse_args(argv)

    args.out.mkdir(parents=True, exist_ok=True)
    trials = [Trial(args.data, args.out, seed) for seed in args.seeds]
    for trial in common.progress_bar(trials, unit=" seeds"):
        with contextlib.redirect_stdout(io.StringIO()):
            trial.gestures()
            trial.falls()
            trial.signs()
    for name in trials[0].figures:
        print(f"| {name} | {', '.join(str(trial.figures[name]) for trial in trials)} |")


if __name__ == "__main__":
    main()
