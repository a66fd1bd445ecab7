import pytest
from support import call
from support.dots import WAYS, Dots, film

from tools import video_to_clips
from video import estimators


@pytest.fixture
def dots(monkeypatch):
    model = Dots()
    monkeypatch.setattr(estimators, "load", lambda *_: model)
    return model


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """The first two of the three commands."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("actions"))
        patch.setattr(estimators, "load", lambda *_: Dots())
        for name in WAYS:
            for number, split in enumerate(["train", "train", "train", "val"]):
                film(f"videos/{split}/{name}/{number}.avi", [(20 + 9 * number, [(0, name)])], 2)
        video_to_clips.main(["videos", "clips.pkl"])

        tiny = ["--backbone", '{"base_channels": 12, "num_stages": 1}', "--batch_size", 6, "--clip_len", 8]
        short = ["--total_iter", 40, "--warmup", 2, "--seed", 0, "--workers", 0, "--work_dir", "run"]
        call("skeleton", "-n", "small", "--data", "clips.pkl", *tiny, *short)
    return folder / "run/latest.pth"
