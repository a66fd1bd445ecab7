"""RAFT's precision on a GPU."""

import pytest
import torch
from fake_cuda import kernels
from support import call

import train_flow


@pytest.mark.parametrize("amp", ["off", "fp16"])
def test_correlation_and_upsampling_train_in_full_float32(amp, tiny):
    kernels.seen.clear()
    flags = ["--model", "raft", "--amp", amp, "--total_iter", 2, "--eval_steps", 1, "--batch_size", 1, "--workers", 0]
    call("flow", *tiny["flow"], *flags, "--eval_iters", 1, "--device", "cuda")
    assert {precision for name, precision in kernels.seen.products if name == "bmm"} == {"float32"}
    assert ("convolution_backward", "tf32" if amp == "off" else "float16") in kernels.seen.products


@torch.no_grad()
def test_instance_norm_keeps_half_precision_and_the_cpus_values():
    norm, x = train_flow.InstanceNorm(4), torch.randn(2, 4, 6, 6)
    with torch.autocast("cuda", torch.float16):
        found = norm(x.half().cuda())
    assert found.dtype == torch.float16
    torch.testing.assert_close(found.float().cpu(), norm(x), atol=5e-3, rtol=0)
