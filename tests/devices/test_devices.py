"""Training, validation and resume on a stand-in npu, and on CUDA and MPS where there is one."""

from pathlib import Path

import pytest
import torch
from support import ROOT, TASKS, call, load, metrics, model_flags, python, read_json, script

import common

STAND_IN = {"PYTHONPATH": str(ROOT / "tests/devices/standins"), "NPU_REPORT": "npu.json"}
needs_stand_in = pytest.mark.skipif(
    not torch.__version__.startswith("2.13") or torch.cuda.is_available(),
    reason="the stand-in npu needs torch 2.13 and no GPU",
)
DEVICES = [
    pytest.param("npu", marks=[needs_stand_in, pytest.mark.slow]),
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS device")),
]


def on(device, task, *flags, fault="nowhere:0:"):
    env = {"FAULT": fault} | (STAND_IN if device == "npu" else {})
    words = [*script(task, faulty=True), *flags, "--device", device, "--work_dir", "run"]
    return python(*words, env=env, ok=fault.startswith("nowhere"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("task", TASKS)
def test_train_validate_resume_and_test_on_the_cpu(task, device, tiny):
    flags = [*tiny[task], "--total_iter", 4, "--eval_steps", 3, "--amp", "off"]
    assert f"device: {device}" in on(device, task, *flags, fault="update:1:SIGTERM")
    assert "resuming from step 1" in on(device, task, *flags)
    there = next(iter(read_json(Path("run/test.json")).values()))
    call(task, "--test", "--checkpoint", "run/latest.pth", "--device", "cpu", "--work_dir", "run")
    here = next(iter(read_json(Path("run/test.json")).values()))
    assert all(here[name] == pytest.approx(value, rel=0.02) for name, value in there.items() if type(value) is float)
    if device == "npu":  # from update 2 to update 3 nothing is saved or validated, so the host only reads the loss
        assert read_json(Path("npu.json"))["waits"][1] == ["copy_"]


@pytest.mark.slow
@needs_stand_in
def test_two_ranks_over_hccl_equal_two_on_the_cpu(tiny, finished):
    output = on("npu", "skeleton", *tiny["skeleton"], "--gpus", "0,1", "--amp", "off", "--total_iter", 3)
    assert "2 processes over hccl" in output and [read_json(Path(f"npu.json{r}"))["card"] for r in (0, 1)] == [0, 1]
    expected = metrics(finished("skeleton", "--nprocs", 2, "--amp", "off", "--total_iter", 3))
    assert [row["loss"] for row in metrics(Path("run"))[:3]] == pytest.approx(
        [row["loss"] for row in expected[:3]], rel=1e-3
    )


@needs_stand_in
@pytest.mark.slow
def test_two_ranks_on_one_npu_are_refused_before_hccl_would_fail(tiny):
    flags = [*tiny["skeleton"], "--device", "npu", "--gpus", 0, "--nprocs", 2]
    output = python(*script("skeleton"), *flags, env=STAND_IN, ok=False)
    assert output.count("error: ranks share an NPU") == 1 and "--accum" in output and "Traceback" not in output


@pytest.mark.slow
@needs_stand_in
def test_fp16_takes_the_npus_own_scaler_and_fused_adam_also_from_a_cpu_run(tiny):
    flags = [*tiny["pose"], "--amp", "fp16", "--total_iter", 2]
    call("pose", *flags, "--total_iter", 1, "--work_dir", "run")
    assert "NpuFusedAdam" in on("npu", "pose", *flags, "--bin_mode", "1", "--hf32")
    report = read_json(Path("npu.json"))
    assert (report["scaler"], report["jit_compile"], report["conv"]) == ("npu", False, {"allow_hf32": True})


@needs_stand_in
@pytest.mark.slow
def test_the_ports_float32_flags(tiny):
    assert "precision: float32" in on("npu", "pose", *tiny["pose"], "--total_iter", 1, "--use_fp32", "--fp32")
    report = read_json(Path("npu.json"))
    assert report["ACL_PRECISION_MODE"] == "must_keep_origin_dtype" and report["config"] == {
        "allow_internal_format": False
    }
    assert report["conv"] == report["matmul"] == {"allow_hf32": False}


@needs_stand_in
@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "model"),
    [
        ("pose", "dla_34"),
        ("flow", "pyramid"),
        ("flow", "raft"),
        ("flow", "sea_raft_s"),
        ("skeleton", "ctrgcn"),
        ("skeleton", "signals"),
        ("cls", "efficientnet_b0"),
        ("cls", "dinov2"),
    ],
)
def test_the_other_models_in_bf16_avoid_what_the_npu_lacks(task, model, tiny):
    on("npu", task, *tiny[task], *model_flags(model), "--amp", "bf16", "--total_iter", 1, "--eval_steps", 1)
    assert load("run/latest.pth")["chosen"]["precision"] == "bf16"


def test_fp16_on_mps_scales_the_loss():
    assert common.grad_scaler(torch.device("mps"), fp16=True).get_scale() == 2**16
    assert common.grad_scaler(torch.device("mps"), fp16=False).get_scale() == 1
