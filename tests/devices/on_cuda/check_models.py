"""Every model trains, validates, resumes and predicts on the stand-in GPU, in each precision."""

import functools
import math
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from driving import Enough, all_models, stop_after_one_step, train_flags, watch
from fake_cuda import kernels, runtime
from support import TASKS, assert_same_run, call, load, metrics, read_json

import common
import train_cls
import train_pose

PRECISIONS = {"off": "float32", "bf16": "bfloat16", "fp16": "float16"}
ONE_A_SCRIPT = [("skeleton", "stgcn++"), ("flow", "pyramid"), ("cls", "regnety_200mf"), ("pose", "resdcn_18")]


def slimmed(options):
    """A classifier with the same kinds of block, but few and narrow ones. At full size they hold a billion weights."""
    stages = len(options["depths"])
    small = dict(depths=[2] + [1] * (stages - 1), widths=[16] * stages, group_ws=[4] * stages, stem_w=16, head_w=16)
    return options | {key: value for key, value in small.items() if options.get(key)}


def slimmed_network(task, model):
    """Equal for models that `slim` makes the same network."""
    if task == "cls" and model in train_cls.MODELS:
        return str(slimmed(train_cls.MODELS[model]))
    if task == "flow":
        return model.replace("sea_raft_m", "sea_raft_s")
    if task == "pose":
        return model.replace("_34", "_18").replace("_101", "_50").replace("_152", "_50")
    return model


def distinct_models():
    first = {}
    for task, model in all_models():
        first.setdefault((task, slimmed_network(task, model)), (task, model))
    return list(first.values())


def cases(models, precisions=PRECISIONS):
    return [(task, model, amp) for task, model in models for amp in precisions]


@pytest.fixture(autouse=True)
def afresh():
    kernels.seen.clear()
    torch.backends.cudnn.allow_tf32 = True  # as torch starts
    torch.backends.cuda.matmul.allow_tf32 = False


@pytest.fixture
def slim(monkeypatch):
    for name, options in train_cls.MODELS.items():
        monkeypatch.setitem(train_cls.MODELS, name, slimmed(options))
    monkeypatch.setitem(common.import_model("flow", "sea_raft_s").DEPTHS, "sea_raft_s", (2, 1, 1))
    dinov2 = common.import_model("cls", "dinov2")
    monkeypatch.setattr(dinov2, "build", lambda num_classes: dinov2.DINOv2(num_classes, width=64, depth=2))
    for depth in train_pose.RESNETS:
        monkeypatch.setitem(train_pose.RESNETS, depth, [2, 1, 1, 1])
    monkeypatch.setattr(common.import_model("pose", "hourglass"), "WIDTHS", (1, 1, 1.5))  # two levels of five


def inputs_of(task, tiny):
    data = Path(tiny[task][tiny[task].index("--data") + 1])
    return [data] if task == "skeleton" else sorted(data.glob("val/**/*.png"))[:2]


# ---------------------------------------------------------------- what Apple's GPUs can run


@functools.cache
def operator_table():
    """torch's own list of its operators, with the devices that each has a kernel for."""
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    return {entry["func"].partition("(")[0]: entry for entry in yaml.load(path.read_text(), yaml.CSafeLoader)}


def runs_on_mps(name):
    entry = operator_table()[name]
    if "structured_delegate" in entry and runs_on_mps(entry["structured_delegate"]):
        return True
    return any("MPS" in devices or "Composite" in devices for devices in entry.get("dispatch", {}))


def test_the_table_tells_what_mps_has_and_lacks():
    assert runs_on_mps("add.Tensor") and runs_on_mps("convolution")
    assert not runs_on_mps("fractional_max_pool2d") and not runs_on_mps("mode")


def assert_mps_could_do_the_same():
    assert [name for name in kernels.seen.kernels if not runs_on_mps(name)] == []
    assert torch.float64 not in kernels.seen.dtypes
    assert kernels.seen.unpinned == []  # there, such a copy can read memory that has been freed


# ---------------------------------------------------------------- all models


@pytest.mark.parametrize(("task", "model", "amp"), cases(distinct_models()))
def test_train_validate_resume_and_predict(task, model, amp, tiny, slim):
    flags = [*train_flags(task, model, tiny), "--amp", amp]
    call(task, *flags, "--work_dir", "whole")
    losses = [row["loss"] for row in metrics(Path("whole")) if row["split"] == "train"]
    assert len(losses) == 2 and all(map(math.isfinite, losses))
    assert load("whole/latest.pth")["chosen"]["device"] == "cuda"
    assert ("convolution_backward", PRECISIONS[amp].replace("float32", "tf32")) in kernels.seen.products

    stop_after_one_step(task, *flags)
    assert load("run/latest.pth")["step"] == 1
    call(task, *flags)
    assert_same_run(Path("run"), Path("whole"))

    kernels.seen.products.clear()
    inputs = inputs_of(task, tiny)
    call(task, "--checkpoint", "run/latest.pth", "--predict", *inputs, "--amp", amp, "--work_dir", "predicted")
    assert len(read_json(Path("predicted/predictions.json"))) == {"skeleton": 27, "flow": 1}.get(task, 2)
    assert ("convolution", PRECISIONS[amp]) in kernels.seen.products

    if amp == "off":
        assert_mps_could_do_the_same()


@pytest.mark.parametrize(("task", "model", "amp"), cases(ONE_A_SCRIPT))
def test_muon_trains_and_resumes(task, model, amp, tiny, slim):
    flags = [*train_flags(task, model, tiny), "--amp", amp, "--optimizer", "muon", "--lr", 0.002]
    call(task, *flags, "--work_dir", "whole")
    stop_after_one_step(task, *flags)
    call(task, *flags)
    assert_same_run(Path("run"), Path("whole"))
    if amp == "off":
        assert_mps_could_do_the_same()


def test_fine_tuning_dinov2_from_a_fitted_head(tiny, slim):
    flags = train_flags("cls", "dinov2", tiny)
    call("cls", *flags, "--work_dir", "start")
    call("cls", *flags, "-n", "finetune", "--checkpoint", "start/latest.pth")
    assert [row["step"] for row in metrics(Path("run")) if row["split"] == "val"][0] == 0
    assert load("run/best.pth")["chosen"]["precision"] == "bf16"


# ---------------------------------------------------------------- waiting for the GPU

# For each update. Without a fused optimiser, GradScaler reads whether a gradient overflowed; SGD in fp16 is not fused.
ALLOWED_WAITS = {("skeleton", "fp16"): 1, ("cls", "fp16"): 1}


@pytest.mark.parametrize(("task", "model", "amp"), cases(all_models(), ["fp16"]) + cases(ONE_A_SCRIPT, ["off", "bf16"]))
def test_between_two_log_lines_the_host_does_not_wait_for_the_gpu(task, model, amp, tiny, monkeypatch):
    """A dry run, of each model at its own depth and width unless `model_flags` narrows it."""

    def note(run):
        if not micro_steps:
            kernels.seen.clear()  # the set-up may wait
        micro_steps.append(run.step)
        if len(micro_steps) == 3:
            raise Enough

    micro_steps = []
    monkeypatch.setattr(kernels, "dry", True)
    flags = ["--amp", amp, "--accum", 2, "--batch_size", 4, "--clip", 1, "--total_iter", 10_000, "--eval_steps", 5000]
    flags += ["--optimizer", "adamw"] if task == "flow" else []  # as its stages have
    watch(task, [*train_flags(task, model, tiny), *flags], note)

    assert micro_steps == [0, 0, 1]
    assert len(kernels.seen.waits) <= ALLOWED_WAITS.get((task, amp), 0), kernels.seen.waits


# ---------------------------------------------------------------- precision


def precisions_seen(*operators):
    return {precision for name, precision in kernels.seen.products if not operators or name in operators}


@pytest.mark.parametrize("task", TASKS)
def test_test_and_predict_use_no_tf32(task, tiny, finished):
    weights = ["--checkpoint", finished(task, "--device", "cpu", "--total_iter", 1) / "latest.pth"]
    for flags in (["--test"], ["--predict", *inputs_of(task, tiny)]):
        kernels.seen.clear()
        torch.backends.cudnn.allow_tf32 = True
        call(task, *weights, *flags, "--workers", 0, "--work_dir", "run")
        assert precisions_seen() == {"float32"}


def first_step(task, tiny, *flags):
    def stop(run):
        raise Enough

    watch(task, [*tiny[task], "--workers", 0, *flags], stop)


def test_fp32_trains_without_tf32(tiny):
    first_step("cls", tiny, "--amp", "off", "--fp32")
    assert precisions_seen() == {"float32"}


@pytest.mark.parametrize("amp", ["off", "fp16"])
def test_rafts_correlation_and_upsampling_stay_float32_in_training(amp, tiny, monkeypatch):
    def backward(*args, **options):
        raise Enough  # only the forward pass

    monkeypatch.setattr(torch.Tensor, "backward", backward)
    first_step("flow", tiny, "--model", "raft", "--amp", amp)
    assert precisions_seen("bmm") == {"float32"}


@pytest.mark.parametrize(("capability", "precision"), [((6, 1), "tf32"), ((7, 5), "float16"), ((8, 0), "bfloat16")])
def test_amp_auto_follows_the_gpus_generation(capability, precision, tiny, monkeypatch):
    monkeypatch.setattr(runtime.gpu, "capability", capability)
    first_step("cls", tiny, "--amp", "auto")
    assert precisions_seen("convolution") == {precision}
