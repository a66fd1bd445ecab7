"""Kernels and peak memory at full size. These are dry runs of the stand-in: tensors get memory, but no values."""

import gc

import pytest
import torch
from driving import Enough, watch
from fake_cuda import kernels, runtime

import common
import train_flow
from benchmarks import workloads

GIB = 2**30


@pytest.fixture(autouse=True)
def dry(monkeypatch):
    monkeypatch.setattr(kernels, "dry", True)
    gc.collect()
    kernels.seen.clear()
    torch.cuda.reset_peak_memory_stats()


def flags_of(task, words, data):
    return [*words.split(), "--data", data / task, "--device", "cuda", "--workers", 0, "--work_dir", "run"]


def measure(task, flags):
    """--accum, the kernels of the second update, and the peak GiB of the first two."""
    counts, accum = [], []

    def note(run):
        counts.append(kernels.seen.kernels.total())
        accum.append(run.args.accum)
        if len(counts) == 2 * run.args.accum:
            raise Enough

    watch(task, [*flags, "--total_iter", 10_000, "--eval_steps", 10_000], note)
    return accum[0], counts[-1] - counts[accum[0] - 1], torch.cuda.max_memory_allocated() / GIB


# script, flags: the default --accum on one GPU, the most kernels in an update, and the most GiB
BUDGETS = {
    ("skeleton", "-n pyskl --model stgcn"): (8, 3100, 1.7),
    ("skeleton", "-n pyskl --model stgcn++"): (8, 10500, 2.7),
    ("skeleton", "-n pyskl --model ctrgcn"): (8, 17200, 3.2),
    ("skeleton", "-n pyskl --model dgstgcn"): (8, 16400, 3.4),
    ("flow", "-n chairs"): (2, 6600, 7.1),
    ("flow", "-n things"): (2, 6500, 6.9),
    ("flow", "-n sintel"): (2, 6500, 6.8),
    ("flow", "-n kitti"): (2, 6500, 6.6),
    ("flow", "-n chairs2"): (1, 2200, 4.3),
    ("flow", "-n chairs --amp fp16 --accum 1"): (1, 4000, 8.8),  # the original RAFT's peak
    ("cls", "-n imagenet"): (8, 7200, 4.3),
    ("cls", "-n imagenet --model resnet50"): (8, 4800, 11.0),
    ("cls", "-n cifar10"): (1, 600, 0.6),
    ("pose", "-n coco"): (2, 4500, 8.0),
    ("pose", "-n coco --model res_18"): (2, 1200, 3.7),
}


@pytest.mark.parametrize(("task", "words"), BUDGETS)
def test_a_papers_recipe_keeps_to_its_budget(task, words, data):
    accum, count, peak = measure(task, flags_of(task, words, data))
    print(f"\ntrain_{task}.py {words}: --accum {accum}, {count} kernels, {peak:.2f} GiB")
    expected_accum, most_kernels, most_memory = BUDGETS[task, words]
    assert accum == expected_accum
    assert count <= most_kernels
    assert 0.8 * most_memory < peak <= most_memory  # a far lower figure is a wrong measurement, or news for the docs


def test_precise_batch_norm_needs_no_more_memory_than_training(data, monkeypatch):
    def report(*args, **options):
        raise Enough

    peaks = []
    monkeypatch.setattr(common.Run, "report", report)
    flags = flags_of("cls", "-n imagenet --model regnetx_200mf --total_iter 1 --accum 8", data)
    watch("cls", flags, lambda run: peaks.append(torch.cuda.max_memory_allocated()))
    assert torch.cuda.max_memory_allocated() == peaks[-1]


@torch.no_grad()
def flow_at_1080p(iters):
    model, frames = train_flow.RAFT().eval().cuda(), torch.empty(2, 1, 3, 1080, 1920, device="cuda")
    kernels.seen.clear()
    assert model(*frames, iters=iters, last_only=True)["flows"][-1].shape == (1, 2, 1080, 1920)
    return torch.cuda.max_memory_allocated() / GIB


def test_a_1080p_pair_is_not_tiled_where_it_fits(monkeypatch):
    monkeypatch.setattr(runtime.gpu, "memory", 16 * GIB)
    peak = flow_at_1080p(iters=32)
    print(f"\nRAFT on a 1080p pair: {kernels.seen.kernels.total()} kernels, {peak:.2f} GiB")
    assert not kernels.seen.waits
    assert kernels.seen.kernels.total() <= 3100 and peak <= 6.0


def test_a_1080p_pair_fits_a_gpu_of_4_gib(monkeypatch):
    monkeypatch.setattr(runtime.gpu, "memory", 4 * GIB)
    assert flow_at_1080p(iters=1) < 4


@pytest.mark.parametrize("name", workloads.ALL)
def test_our_side_of_each_benchmark_runs(name, monkeypatch):
    monkeypatch.setattr(workloads, "SCORED_IMAGES", 20)
    taken = []

    def turns():
        kernels.seen.clear()
        yield
        taken.append(kernels.seen.kernels.copy())

    workloads.write_data(workloads.ALL[name]["data"])
    workloads.ALL[name]["ours"]("cuda", turns())

    (counts,) = taken
    if name.endswith("feed"):
        assert counts["exp_"] == 50 * 2  # batches x persons, drawn on the device
    elif name.endswith(("step", "inference")):
        assert counts["convolution"] == 6 if name == "c3d_step" else counts["convolution"] > 10
        assert bool(counts["convolution_backward"]) == name.endswith("step")
