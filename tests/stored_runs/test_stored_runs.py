"""What users of earlier releases rely on: their half-finished runs and clips, their flags and their imports."""

import importlib
import pkgutil
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from stored_runs import make
from support import metrics, read_json
from torch.optim.optimizer import register_optimizer_step_pre_hook

import common

HERE = Path(__file__).parent
RUNS = [f"{path.parent.name}/{path.stem}" for path in sorted(HERE.glob("*/*.zip"))]
HELD_OUT = [f"eca1d8e/{task}" for task in ("skeleton", "cls", "pose", "faces")]  # the release chose their split
LEARNT_ALL = "eca1d8e/flow"  # of a flat folder of pairs, which the release scored as if it were held out
ROUNDING = 0.02  # of how far the second half moves the weights; SSE4 kernels in place of AVX-512 give 0.004


class Stored:
    """A run, unpacked into the current folder."""

    def __init__(self, name):
        self.name = name
        release, self.task = name.split("/")
        self.answers = read_json(HERE / release / "answers.json")[self.task]
        self.flags = self.answers["flags"]
        self.data = self.flags[self.flags.index("--data") + 1]
        self.script = make.script(self.task)
        self.final = HERE / f"{name}.npz"
        shutil.unpack_archive(HERE / f"{name}.zip", ".")


@pytest.fixture(params=RUNS)
def stored(request, monkeypatch):
    if not request.param.endswith(("skeleton", "cls")) and not cv2.__version__.startswith("5"):
        pytest.skip("the stored run needs the warpAffine of OpenCV 5")
    monkeypatch.setitem(make.script("faces").MODELS, "narrow", make.NARROW)
    cv2.setUseOptimized(False)  # as it was stored
    yield Stored(request.param)
    cv2.setUseOptimized(True)


# ---------------------------------------------------------------- using the weights


def assert_scores_as_the_release(stored, data):
    found = make.score(stored.task, data)
    assert found["inputs"] == pytest.approx(stored.answers["inputs"], abs=1e-3)
    for (name, figures), (its_name, ours) in zip(stored.answers["test"].items(), found["test"].items(), strict=True):
        numbers = {key: value for key, value in figures.items() if isinstance(value, int | float)}
        assert {key: ours[key] for key in numbers} == pytest.approx(numbers, rel=1e-3)
        assert "train" in its_name if stored.name == LEARNT_ALL else its_name == name


def test_it_scores_the_same_on_the_same_samples(stored):
    assert_scores_as_the_release(stored, stored.data)


@pytest.mark.parametrize("stored", HELD_OUT, indirect=True)
def test_moving_the_data_does_not_make_it_score_what_it_has_learnt(stored):
    assert_scores_as_the_release(stored, Path(stored.data).rename(f"moved_{stored.data}"))


def test_it_predicts_the_same(stored):
    found, expected = make.predict(stored.task), stored.answers["predicted"]
    if stored.task in ("skeleton", "cls"):
        assert dict(found) == pytest.approx(dict(expected), abs=1e-5)
    else:
        assert found == pytest.approx(expected, rel=1e-3, abs=2e-3)


# ---------------------------------------------------------------- going on


def miss_after(stored, flags):
    """How far from the release's weights these flags end, as a share of the way that the release went from halfway.

    Each tensor is judged by its median, and the run by the tensor that nine in ten beat: rounding can flip a ReLU.
    """
    halfway = make.sample_weights("run/latest.pth")
    stored.script.main(flags)
    found, expected = make.sample_weights("run/latest.pth"), np.load(stored.final)
    assert list(found) == list(expected)

    shares = []
    for name in found:
        if name.endswith("bias"):
            continue  # where a norm follows, its gradient is rounding noise, which Adam turns into whole steps
        way = np.abs(expected[name] - halfway[name]).mean()
        if way > 0:
            shares.append(np.median(np.abs(found[name] - expected[name])) / way)
        else:
            np.testing.assert_allclose(found[name], expected[name], atol=1e-6, err_msg=name)
    return np.quantile(shares, 0.9)


def assert_finishes_as_the_release(stored, flags):
    rows_before = metrics(Path("run"))
    assert miss_after(stored, flags) < ROUNDING

    rows = metrics(Path("run"))
    assert rows[: len(rows_before)] == rows_before
    assert [row["step"] for row in rows if row["split"] == "train"] == list(range(1, 11))
    assert sorted({row["step"] for row in rows if row["split"] != "train"}) == [4, 8, 10]
    assert not Path("run.old1").exists()


def test_its_own_command_finishes_it(stored):
    assert_finishes_as_the_release(stored, stored.flags)

    # The checkpoint is of today's code from here on, and has to know the same split.
    assert make.score(stored.task, stored.data)["inputs"] == pytest.approx(stored.answers["inputs"], abs=1e-3)


def test_resume_and_the_folder_alone_finish_it(stored):
    assert_finishes_as_the_release(stored, ["--resume", "--work_dir", "run", "--device", "cpu"])


RETUNED = {
    "skeleton": dict(weight_decay=0.7, feats=["j"], backbone=dict(base_channels=18), momentum=0.5, optimizer="sgd"),
    "flow": dict(weight_decay=0.5, loss_weights=[1, 0.1], network=dict(levels=3), gamma=0.2, optimizer="adamw"),
    "cls": dict(label_smoothing=0.4, optimizer="sgd", model="resnet20", flip=0.0),
    "pose": dict(schedule="cosine", clip=0.01, network=dict(stages=4), hm_weight=5.0, optimizer="adam"),
    "events": dict(threshold=[0.3, 0.4], event_bins=3, schedule="cosine"),
    "faces": dict(schedule="cosine", wh_weight=5.0, reg_loss="sl1"),
}


@pytest.mark.slow
def test_it_finishes_after_its_recipe_and_the_defaults_are_retuned(stored, monkeypatch):
    def typed(parser, argv, real=common.Parser.typed):
        parser.defaults |= {"warmup": 50, "clip": 1e-3, "weight_decay": 0.3, "head_lr": 9.0}
        return real(parser, argv)

    for name in ("demo", "small"):
        monkeypatch.setitem(stored.script.RECIPES, name, stored.script.RECIPES[name] | RETUNED[stored.task])
    monkeypatch.setattr(common.Parser, "typed", typed)
    assert_finishes_as_the_release(stored, stored.flags)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["rate", "state"])
def test_the_comparison_notices_a_rate_5_percent_off_or_a_lost_optimiser_state(stored, fault):
    optimizers = set()

    def spoil(optimizer, args, kwargs):
        if fault == "rate":
            for group in optimizer.param_groups:
                group["lr"] *= 1.05
        elif optimizer not in optimizers:
            optimizer.state.clear()
        optimizers.add(optimizer)

    with register_optimizer_step_pre_hook(spoil):
        assert miss_after(stored, stored.flags) > 2 * ROUNDING


def test_a_pickle_of_video_to_clips_trains_a_new_run_that_knows_its_videos():
    stored = Stored("eca1d8e/skeleton")
    stored.script.main([*stored.flags, "--total_iter", "1", "--work_dir", "new"])

    clips = common.read_pickle("clips.pkl")
    spec = common.read_checkpoint("new/latest.pth")["spec"]
    assert spec["names"] == clips["names"] and spec["from_videos"]["fps"] == clips["from_videos"]["fps"]


# ---------------------------------------------------------------- flags and names

INTERFACE = read_json(HERE / "eca1d8e/interface.json")
PUBLIC = INTERFACE.pop("public")

# CHANGELOG.md has the upgrade step for each of these.
GONE = {"common.Run.predictions"}
RENAMED = {"max_cards": "max_gpus"}
CHANGED_FROM_ARGUMENT = {
    "train_flow.RAFT": 2,
    "Run.__init__": 2,
    "Run.prepare": 4,
    "Run.report": 3,
    "Run.write_test": 2,
}


@pytest.mark.parametrize("name", sorted(INTERFACE.keys() - GONE))
def test_every_flag_model_and_recipe_means_the_same(name):
    parser = make.parser_of(importlib.import_module(name))
    for command, values in INTERFACE[name].items():
        if values is not None:
            expected = {RENAMED.get(setting, setting): value for setting, value in values.items()}
            assert expected.items() <= parser.typed(command.split()).items(), command
        else:
            assert command in parser._option_string_actions


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - GONE))
def test_a_public_name_takes_the_same_calls(name):
    """Every argument keeps its name, place and default, and new ones are optional."""
    offered = make.arguments(pkgutil.resolve_name(name))

    kept = [argument for argument in PUBLIC[name] if not argument.startswith("**")]
    kept = kept[: CHANGED_FROM_ARGUMENT.get(name.removeprefix("common."))]
    assert [now if "=" in then else now.split("=")[0] for then, now in zip(kept, offered, strict=False)] == kept
    assert all("=" in argument or argument.startswith("*") for argument in offered[len(kept) :])
