"""Muon against torch's optimisers and the singular value decomposition, and in each script."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TASKS, call, load, refused

import common


@given(st.integers(1, 20), st.integers(1, 20), st.integers(-6, 6))
def test_three_steps_of_the_polynomial_act_on_the_singular_values_alone(rows, columns, exponent):
    matrix = np.random.default_rng([rows, columns]).normal(size=(rows, columns)) * 10.0**exponent
    u, values, vh = np.linalg.svd(matrix, full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    found = common.orthogonalise(torch.tensor(matrix, dtype=torch.float32))
    np.testing.assert_allclose(found, u * values @ vh, atol=2e-3)


def moved(kind, shape, **options):
    """How far five steps on fixed gradients take a parameter."""
    torch.manual_seed(0)
    start = torch.randn(shape)
    parameter = torch.nn.Parameter(start.clone())
    optimizer = kind([parameter], lr=0.05, weight_decay=0.1, **options)
    for _ in range(5):
        parameter.grad = torch.randn(shape)
        optimizer.step()
    return (parameter.detach() - start).flatten()


@pytest.mark.parametrize("shape", [(8, 4, 3, 3), (40, 6, 1, 1), (8, 2, 3, 1, 3)])
def test_a_kernel_moves_as_in_torchs_muon(shape):
    if not hasattr(torch.optim, "Muon"):
        pytest.skip("needs torch 2.9")
    options = dict(momentum=0.9, ns_steps=3, adjust_lr_fn="match_rms_adamw")
    expected = moved(torch.optim.Muon, (shape[0], np.prod(shape[1:])), **options)
    assert (moved(common.Muon, shape) - expected).norm() < 0.04 * expected.norm()  # torch's is in bf16


@pytest.mark.parametrize("shape", [(), (7,), (5, 6), (6, 1, 3, 3)])
def test_all_else_moves_as_in_adamw(shape):
    torch.testing.assert_close(moved(common.Muon, shape), moved(torch.optim.AdamW, shape, betas=(0.9, 0.99)))


def test_a_closure_gives_the_gradient_and_its_loss_comes_back():
    parameter = torch.nn.Parameter(torch.ones(3))

    def closure():
        loss = parameter.sum()
        loss.backward()
        return loss

    assert common.Muon([parameter], lr=0.1).step(closure) == 3
    torch.testing.assert_close(parameter.detach(), torch.full((3,), 0.9))


def test_a_kernel_with_a_gradient_of_zero_stays():
    assert not common.orthogonalise(torch.zeros(3, 5)).any()


@pytest.mark.parametrize("task", TASKS)
def test_each_script_resumes_exactly_with_it(task, tiny):
    flags = [*tiny[task], "--optimizer", "muon", "--lr", 0.01, "--total_iter", 4, "--eval_steps", 2, "--workers", 0]
    call(task, *flags, "--keep_every", 1, "--batch_size", 10, "--work_dir", "whole")
    assert "optimiser: Muon" in Path("whole/train.log").read_text()

    call(task, "--resume", "--checkpoint", "whole/epoch_1.pth", "--workers", 0, "--work_dir", "rest")
    halfway, whole, rest = map(load, map(Path, ("whole/epoch_1.pth", "whole/latest.pth", "rest/latest.pth")))
    torch.testing.assert_close(rest["state_dict"], whole["state_dict"], rtol=0, atol=0)
    assert any(not value.equal(halfway["state_dict"][name]) for name, value in whole["state_dict"].items())


@pytest.mark.parametrize("task", ["skeleton", "cls"])
def test_a_flag_of_sgd_is_refused(task, tiny, capsys):
    assert "--optimizer sgd" in refused(capsys, task, *tiny[task], "--optimizer", "muon", "--no_nesterov")
