"""projects/train_faces.py on the stand-in GPU."""

from pathlib import Path

import pytest
import torch
from driving import Enough, stop_after_one_step, watch
from fake_cuda import kernels
from support import assert_same_run, call, read_json
from test_faces_data import write_set

FLAGS = ["-n", "demo", "--data", "set", "--head_conv", 8, "--input_res", 64, "--batch_size", 2, "--seed", 1]
FLAGS += ["--device", "cuda", "--workers", 0, "--work_dir", "run"]


@pytest.fixture(autouse=True)
def afresh(own_folder):
    write_set("set")
    kernels.seen.clear()


def test_train_validate_resume_and_predict():
    flags = [*FLAGS, "--total_iter", 2, "--amp", "bf16"]
    call("faces", *flags, "--work_dir", "whole")
    stop_after_one_step("faces", *flags)
    call("faces", *flags)
    assert_same_run(Path("run"), Path("whole"))
    assert ("convolution_backward", "bfloat16") in kernels.seen.products

    kernels.seen.products.clear()
    torch.backends.cudnn.allow_tf32 = True
    call("faces", "--checkpoint", "run/latest.pth", "--predict", "set/image/0--Some event/0.jpg", "--work_dir", "out")
    assert len(read_json(Path("out/predictions.json"))) == 1
    assert {precision for _, precision in kernels.seen.products} == {"float32"}


def test_between_two_log_lines_the_host_does_not_wait_for_the_gpu(monkeypatch):
    def note(run):
        if run.step == 0:
            kernels.seen.clear()  # the set-up may wait
        else:
            raise Enough

    monkeypatch.setattr(kernels, "dry", True)
    watch("faces", [*FLAGS, "--amp", "fp16", "--total_iter", 10_000], note)
    assert kernels.seen.kernels and kernels.seen.waits == []
