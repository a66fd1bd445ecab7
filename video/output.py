"""label_video.py's folder of results, in which nothing is ever overwritten."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import common

NAMES = ("actions.json", "actions.csv", "actions.mp4", "timeline.png", "scores.json")


@contextlib.contextmanager
def drafting(out: Path) -> Iterator[Path]:
    """A folder to write into. Its files come to `out` once all are whole; earlier ones go to actions.oldN/ first."""
    draft = out / "actions.partial"
    with common.locked(out / ".lock"):
        shutil.rmtree(draft, ignore_errors=True)  # of a run that was killed
        draft.mkdir()
        try:
            yield draft
            publish(draft, out)
        finally:
            shutil.rmtree(draft)


def publish(draft: Path, out: Path) -> None:
    if earlier := [name for name in NAMES if (out / name).exists()]:  # maybe of another video, or corrected by hand
        aside = common.unused_name(out / "actions")
        aside.mkdir()
        for name in earlier:
            (out / name).rename(aside / name)
        common.log(f"moved the earlier results to {aside}")

    for path in list(draft.iterdir()):
        path.replace(out / path.name)
