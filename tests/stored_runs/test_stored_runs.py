"""What users of the first release rely on: their half-finished runs, their copied scripts, their flags and imports."""

import argparse
import functools
import importlib
import inspect
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from release import make
from support import ROOT, TASKS, call, metrics, python, read_json
from torch.optim.optimizer import register_optimizer_step_pre_hook

import common

# ---------------------------------------------------------------- half-finished runs

ROUNDING = 0.02  # of how far the second half moves the weights; SSE4 kernels in place of AVX-512 give 0.006


def unpack(task):
    if task == "pose" and not cv2.__version__.startswith("5"):
        pytest.skip("the stored run needs the warpAffine of OpenCV 5")
    shutil.unpack_archive(make.HERE / f"{task}.zip", ".")
    if task == "flow":
        Path("final.npz").write_bytes(flow_weights_on_this_cpu())


def check_out_release(folder):
    try:
        return make.check_out(folder)
    except (OSError, subprocess.CalledProcessError):
        if (ROOT / ".git").exists():
            pytest.fail(f"commit {make.RELEASE} is not in this clone: git fetch --unshallow")
        pytest.skip("needs a git clone")


@functools.cache
def flow_weights_on_this_cpu():
    """What the release reaches here. OpenCV's augmented pixels depend on the CPU, and that moves RAFT's encoder."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.unpack_archive(make.HERE / "flow.zip", folder)
        python(check_out_release(folder / "release") / "train_flow.py", *make.flags_of("flow"), cwd=folder)
        np.savez(folder / "final.npz", **make.sample_weights(folder / "run/latest.pth"))
        return (folder / "final.npz").read_bytes()


def miss_after(finish):
    """How far from the release's weights `finish` ends, as a share of the way that the release went from halfway.

    Each tensor is judged by its median, and the run by the tensor that nine in ten beat: rounding can flip a ReLU.
    """
    halfway = make.sample_weights("run/latest.pth")
    finish()
    found, expected = make.sample_weights("run/latest.pth"), np.load("final.npz")
    assert list(found) == list(expected)

    shares = []
    for name in found:
        if re.fullmatch(r"fnet\..*bias", name):
            continue  # an instance norm follows, so its gradient is rounding noise, which Adam turns into whole steps
        way = np.abs(expected[name] - halfway[name]).mean()
        if way > 0:
            shares.append(np.median(np.abs(found[name] - expected[name])) / way)
        else:
            np.testing.assert_allclose(found[name], expected[name], atol=1e-6, err_msg=name)
    return np.quantile(shares, 0.9)


def assert_finishes_as_the_release(task, *flags):
    rows_before = metrics(Path("run"))
    assert miss_after(lambda: call(task, *flags)) < ROUNDING

    rows = metrics(Path("run"))
    assert rows[: len(rows_before)] == rows_before
    assert [row["step"] for row in rows if row["split"] == "train"] == list(range(1, 11))
    assert sorted({row["step"] for row in rows if row["split"] != "train"}) == [4, 8, 10]


@pytest.mark.parametrize("task", TASKS)
def test_its_own_command_finishes_a_stored_run(task):
    unpack(task)
    assert_finishes_as_the_release(task, *make.flags_of(task))


@pytest.mark.parametrize("task", TASKS)
def test_resume_and_the_folder_alone_finish_a_stored_run(task):
    unpack(task)
    assert_finishes_as_the_release(task, "--resume", "--work_dir", "run", "--device", "cpu")


RETUNED_DEMO = {
    "skeleton": dict(weight_decay=0.1, feats=["j"], backbone=dict(base_channels=12), momentum=0.5),
    "flow": dict(weight_decay=0.5, loss_weights=[1, 0.1], network=dict(levels=3), gamma=0.2),
    "cls": {},  # its run has a config in place of a recipe
    "pose": dict(schedule="cosine", clip=0.01, network=dict(stages=2), hm_weight=5.0),
}


@pytest.mark.parametrize("task", TASKS)
def test_a_stored_run_finishes_after_a_recipe_and_the_defaults_are_retuned(task, monkeypatch):
    def typed(parser, argv, real=common.Parser.typed):
        parser.defaults |= {"warmup": 50, "clip": 1e-3, "weight_decay": 0.3, "head_lr": 9.0}
        return real(parser, argv)

    recipes = importlib.import_module(f"train_{task}").RECIPES
    monkeypatch.setitem(recipes, "demo", recipes["demo"] | RETUNED_DEMO[task])
    monkeypatch.setattr(common.Parser, "typed", typed)
    unpack(task)
    assert_finishes_as_the_release(task, *make.flags_of(task))


@pytest.mark.parametrize("fault", ["rate", "state"])
@pytest.mark.parametrize("task", TASKS)
def test_the_comparison_notices_a_rate_5_percent_off_or_a_lost_optimiser_state(task, fault):
    optimizers = set()

    def spoil(optimizer, args, kwargs):
        if fault == "rate":
            for group in optimizer.param_groups:
                group["lr"] *= 1.05
        elif optimizer not in optimizers:
            optimizer.state.clear()
        optimizers.add(optimizer)

    unpack(task)
    with register_optimizer_step_pre_hook(spoil):
        assert miss_after(lambda: call(task, *make.flags_of(task))) > 2 * ROUNDING


# ---------------------------------------------------------------- the release's code, from git


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return check_out_release(tmp_path_factory.mktemp("release"))


OTHER_RUNS = {  # too large to store
    "skeleton": "--data clips.pkl --model ctrgcn --clip_len 8 --lr 0.002",
    "flow": "--data pairs --crop_size 32 32 --iters 2 --lr 2e-5",
    "cls": "-n demo --data photos --im_size 16 --cutmix 1 --lr 0.002",
    "pose": "--data people --model resdcn_18 --input_res 64 --lr 2e-5",
}


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_a_run_of_another_recipe_and_model_finishes_as_the_release(task, release):
    flags = make.flags_of(task, OTHER_RUNS[task])
    unpack(task)
    shutil.rmtree("run")
    make.train_halfway(release, Path.cwd(), task, flags)
    assert_finishes_as_the_release(task, *flags)


RUN_COMMANDS = """
import json, runpy, sys
for sys.argv in json.loads(sys.argv[1]):
    sys.path.insert(0, "fork")
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_on_todays_common(release, *commands):
    """Run each command with the release's scripts and tools beside today's common.py. One process saves the imports."""
    shutil.copytree(release, "fork", dirs_exist_ok=True)
    shutil.copy(ROOT / "common.py", "fork")
    return python("-c", RUN_COMMANDS, json.dumps([f"fork/{command}".split() for command in commands]))


def train_test_predict(task, inputs):
    flags = " ".join(make.flags_of(task))
    data = f"--data {make.DATA[task][0]}"
    return [
        f"train_{task}.py {flags}",
        f"train_{task}.py {flags} --work_dir new --total_iter 2",
        f"train_{task}.py {data} --checkpoint new/latest.pth --test --work_dir tested --device cpu",
        f"train_{task}.py --checkpoint run/latest.pth --predict {inputs} --work_dir predicted --device cpu",
    ]


def assert_trained_tested_and_predicted(release, commands, predictions):
    assert miss_after(lambda: run_on_todays_common(release, *commands)) < ROUNDING

    trained, tested = (next(iter(read_json(Path(name, "test.json")).values())) for name in ("new", "tested"))
    figures = {name: value for name, value in trained.items() if isinstance(value, float)}
    assert figures and {name: tested[name] for name in figures} == pytest.approx(figures, rel=1e-3)
    assert len(read_json(Path("predicted/predictions.json"))) == predictions


@pytest.mark.slow
def test_the_releases_skeleton_script_and_its_tools_run_on_todays_common(release):
    unpack("skeleton")
    Path("raw").mkdir()
    frame = "1\n7 0 0 0 0 0 0 0 0 2\n25\n" + "".join(f"{joint / 25} 0.5 3 0 0 0 0 0 0 0 0 2\n" for joint in range(25))
    Path("raw/S001C002P001R001A004.skeleton").write_text("3\n" + 3 * frame)

    commands = train_test_predict("skeleton", "clips.pkl")
    commands += ["tools/fuse_scores.py run new", "tools/plot.py run new", "tools/convert_ntu.py raw ntu.pkl"]
    assert_trained_tested_and_predicted(release, commands, 19)

    assert cv2.imread("curves.png") is not None
    (clip,) = common.read_pickle("ntu.pkl")["annotations"]
    assert (clip["label"], clip["keypoint"].shape) == (3, (1, 3, 25, 3))


@pytest.mark.slow
def test_the_releases_flow_script_and_its_tools_run_on_todays_common(release):
    unpack("flow")
    shutil.copytree("pairs/val", "Sintel/test/clean/scene", ignore=shutil.ignore_patterns("*.flo", "1[34]*"))
    rows = [line.split("\t") for line in (ROOT / "tests/golden/flow/torchvision_keys_raft_small.tsv").open()]
    shapes = np.load(ROOT / "tests/golden/flow/raft_small.npz")
    shapes = {name: json.loads(f"[{shape}]") for name, shape in zip(shapes["keys"], shapes["shapes"], strict=True)}
    torch.save({row[0]: torch.rand(shapes[row[1].strip()]) for row in rows}, "torchvision.pth")

    commands = train_test_predict("flow", "Sintel/test/clean/scene")
    commands.append("tools/flow_submission.py --checkpoint run/latest.pth --data Sintel --work_dir submission")
    commands.append("tools/convert_torchvision_raft.py torchvision.pth raft.pth")
    assert_trained_tested_and_predicted(release, commands, 1)

    assert cv2.readOpticalFlow("submission/clean/scene/frame0001.flo").shape == (40, 48, 2)
    assert set(torch.load("raft.pth")) == set(shapes)


def test_the_releases_cls_script_runs_on_todays_common(release):
    unpack("cls")
    assert_trained_tested_and_predicted(release, train_test_predict("cls", "photos/val"), 3)


@pytest.mark.slow
def test_the_releases_pose_script_and_its_tool_run_on_todays_common(release):
    unpack("pose")
    commands = train_test_predict("pose", "people/val --vis_thresh 0 --K 2")
    commands.append("tools/link_poses.py predicted/predictions.json clips.pkl")
    assert_trained_tested_and_predicted(release, commands, 3)

    (clip,) = common.read_pickle("clips.pkl")["annotations"]
    assert clip["keypoint"].shape[1:] == (3, 7, 2)


# ---------------------------------------------------------------- flags and names

PROGRAMS = [f"train_{task}" for task in TASKS]
PROGRAMS += [f"tools.{name}" for name in "convert_ntu convert_torchvision_raft flow_submission".split()]
PROGRAMS += [f"tools.{name}" for name in "fuse_scores link_poses plot".split()]


def parser_of(module):
    """The parser that a program's main builds."""

    class Built(Exception):
        pass

    def stop(parser, *args, **kwargs):
        raise Built(parser)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Built) as built:
        patch.setattr(argparse.ArgumentParser, "parse_args", stop)
        patch.setattr(argparse.ArgumentParser, "parse_intermixed_args", stop)
        module.main([])
    return built.value.args[0]


@pytest.fixture(scope="module")
def old(release):
    """The release's modules by name, imported beside today's."""
    with pytest.MonkeyPatch.context() as patch:
        modules = {}
        for name in ["common", *PROGRAMS]:
            spec = importlib.util.spec_from_file_location(name, release / f"{name.replace('.', '/')}.py")
            modules[name] = importlib.util.module_from_spec(spec)
            patch.setitem(sys.modules, name, modules[name])
            patch.setattr(sys, "path", list(sys.path))  # the tools add their checkout
            spec.loader.exec_module(modules[name])
    return modules


def examples_of(action):
    """Lists of words that the release takes after this flag."""
    if action.nargs == 0:
        return [[]]
    count = action.nargs if isinstance(action.nargs, int) else 1
    values = action.choices or ["1"]
    bare = [[]] if action.nargs == "?" else []
    return bare + [[value] * count for value in values]


@pytest.mark.parametrize("task", TASKS)
def test_every_flag_model_and_recipe_of_the_release_means_the_same(task, old):
    before, now = parser_of(old[f"train_{task}"]), parser_of(importlib.import_module(f"train_{task}"))
    commands = [["--model", name] for name in old[f"train_{task}"].MODELS]
    for action in before._actions:
        if action.dest not in ("help", "model"):
            commands += [[flag, *words] for flag in action.option_strings for words in examples_of(action)]
    assert len(commands) > 70

    for words in commands:
        assert before.typed(words).items() <= now.typed(words).items(), words


@pytest.mark.parametrize("name", PROGRAMS[4:])
def test_the_tools_keep_their_flags(name, old):
    before, now = parser_of(old[name]), parser_of(importlib.import_module(name))
    assert set(before._option_string_actions) <= set(now._option_string_actions)


def assert_takes_the_same_calls(before, now, name):
    """Every argument keeps its name, place and default, and new ones are optional."""
    kept, offered = (list(inspect.signature(function).parameters.values()) for function in (before, now))
    for place, parameter in enumerate(kept):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            assert parameter.kind in [other.kind for other in offered], (name, parameter)
            continue
        assert parameter.name in [other.name for other in offered[place : place + 1]], (name, parameter)
        assert offered[place].kind == parameter.kind, (name, parameter)
        if parameter.default is not parameter.empty:
            assert offered[place].default == parameter.default, (name, parameter)

    for parameter in offered:
        if parameter.name not in [other.name for other in kept]:
            variable = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            assert variable or parameter.default is not parameter.empty, (name, parameter)


@pytest.mark.parametrize("module", ["common", *PROGRAMS[:4]])
def test_the_names_in_the_releases_forking_guide_keep_their_arguments(module, old, release):
    quoted = " ".join(re.findall(r"`+([^`]+)`+", (release / "docs/forking.md").read_text()))
    mentioned = {*re.findall(r"\b[a-zA-Z]\w*", quoted), "read_config", "__init__", "forward"}
    mentioned |= {name for name in vars(old[module]) if name.startswith("generate_")}

    names = [name for name in vars(old[module]) if name in mentioned]
    names = [name for name in names if getattr(getattr(old[module], name), "__module__", module) == module]
    names = [name for name in names if not inspect.ismodule(getattr(old[module], name))]
    assert len(names) > 10

    for name in names:
        before, now = getattr(old[module], name), getattr(importlib.import_module(module), name)
        if inspect.isclass(before):
            for method in mentioned & set(vars(before)):
                assert_takes_the_same_calls(getattr(before, method), getattr(now, method), f"{name}.{method}")
        elif callable(before):
            assert_takes_the_same_calls(before, now, name)
        elif isinstance(before, dict):
            assert set(before) <= set(now), name
