"""`make test-gpu`: the scripts on a real CUDA GPU, with generated data. CI runs this file on the stand-in."""

import gc
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from driving import Enough, all_models, stop_after_one_step, watch
from support import TASKS, assert_same_run, call, metrics, model_flags, python, script

import common

# The stand-in takes one model a script, by leaving out those marked slow. A real GPU takes all.
FEW = ["ctrgcn", "raft", "regnety_200mf", "resdcn_18"]
MODELS = [pytest.param(*pair, marks=[] if pair[1] in FEW else pytest.mark.slow) for pair in all_models()]


@pytest.fixture(scope="module", autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.exit(f"torch {torch.__version__} finds no CUDA GPU", 1)
    print(f"\n{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}")


@pytest.fixture
def show(capsys):
    def line(text):
        with capsys.disabled():
            print(f"\n{text}", end=" ")

    return line


def flags_of(task, tiny):
    """Without noise that is drawn on the device, where the numbers differ from the CPU's."""
    flags = [word for word in tiny[task] if word != "--add_noise"]
    return [*flags, "--workers", 0, "--lr", 1e-4, "--total_iter", 3, "--eval_steps", 3, "--device", "cuda"]


def losses(folder):
    return [row["loss"] for row in metrics(Path(folder)) if row["split"] == "train"]


def first_gradient(task, flags):
    """The gradient of a script's first micro-step, as one vector."""
    models, gradients = [], []

    def prepare(run, model, *args, real=common.Run.prepare, **options):
        models.append(model)
        return real(run, model, *args, **options)

    def take(run):
        gradients.extend(p.grad.cpu().flatten() for p in models[0].parameters() if p.grad is not None)
        raise Enough

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(common.Run, "prepare", prepare)
        patch.setattr(torch, "rand_like", torch.ones_like)  # a GPU draws other numbers, for dropout too
        for name in ("dropout", "dropout2d"):
            patch.setattr(F, name, lambda x, *_, **__: x)
        watch(task, flags, take)
    return torch.cat(gradients).double()


@pytest.mark.parametrize(("task", "model"), MODELS)
def test_the_gradient_equals_the_cpus(task, model, tiny):
    flags = [*flags_of(task, tiny), *model_flags(model), "--amp", "off", "--fp32", "--batch_size", 12, "--accum", 2]
    if task == "cls":
        flags += ["--im_size", 64]  # batch norm on maps of one pixel would magnify the rounding
    here = first_gradient(task, [*flags, "--device", "cpu", "--work_dir", "cpu"])
    there = first_gradient(task, [*flags, "--work_dir", "gpu"])

    # Rounding flips ReLUs, and in a deep untrained network each flip spreads. A wrong kernel changes far more.
    assert F.cosine_similarity(here, there, dim=0) > 0.99
    assert float(there.norm()) == pytest.approx(float(here.norm()), rel=0.02)


@pytest.mark.parametrize("task", TASKS)
def test_a_stopped_run_resumes(task, tiny):
    flags = [*flags_of(task, tiny), "--amp", "auto", "--deterministic", "--workers", 1]
    call(task, *flags, "--work_dir", "whole")
    stop_after_one_step(task, *flags, "--work_dir", "run")
    call(task, *flags, "--work_dir", "run")

    if task == "flow":  # CUDA has no repeatable backward for grid_sample
        assert losses("run") == pytest.approx(losses("whole"), rel=0.01)
    else:
        assert_same_run(Path("run"), Path("whole"))


@pytest.mark.parametrize("task", TASKS)
def test_compiled_steps_have_the_same_losses(task, tiny):
    flags = [*flags_of(task, tiny), "--amp", "off", "--fp32"]
    call(task, *flags, "--work_dir", "eager")
    call(task, *flags, "--work_dir", "compiled", "--compile")
    assert losses("compiled") == pytest.approx(losses("eager"), rel=0.01)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_over_nccl_have_the_losses_of_one(tiny):
    flags = [*flags_of("flow", tiny), "--amp", "off", "--fp32"]  # RAFT-small has no batch norm
    call("flow", *flags, "--work_dir", "one")
    assert "2 processes over nccl" in python(*script("flow"), *flags, "--gpus", "0,1", "--work_dir", "two")
    assert losses("two") == pytest.approx(losses("one"), rel=0.01)


FULL_SIZE = {  # batches that fit 8 GiB
    "skeleton": "-n pyskl --batch_size 16",
    "flow": "-n chairs --batch_size 5",
    "cls": "-n imagenet --batch_size 128",
    "pose": "-n coco --batch_size 8",
}


@pytest.mark.parametrize("task", TASKS)
def test_throughput_and_memory_at_full_size(task, data, show, monkeypatch):
    warm_up, timed = 10, 40
    if "fake_cuda" in sys.modules:  # the stand-in would compute for hours
        monkeypatch.setattr("fake_cuda.kernels.dry", True)
        warm_up, timed = 1, 1
    times, peaks = [], []

    def clock(run):
        if run.step + 1 in (warm_up, warm_up + timed):
            torch.cuda.synchronize()
            times.append(time.perf_counter())
            peaks.append(torch.cuda.max_memory_allocated() / 2**30)
            torch.cuda.reset_peak_memory_stats()  # cuDNN's benchmarking borrows much more
        if len(times) == 2:
            raise Enough

    gc.collect()
    flags = [*FULL_SIZE[task].split(), "--amp", "auto", "--accum", 1, "--total_iter", 10_000, "--eval_steps", 10_000]
    watch(task, [*flags, "--data", data / task, "--device", "cuda", "--work_dir", "run"], clock)

    speed = timed * int(FULL_SIZE[task].split()[-1]) / (times[1] - times[0])
    show(f"train_{task}.py {FULL_SIZE[task]} --amp auto: {speed:.0f} samples/s, {peaks[1]:.1f} GiB")
    assert peaks[1] < 8
