"""The five functions that work pasted alone, and the sampler."""

import inspect
import random
import re
import types

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from support import free_port, python

import common


def with_imports(name):
    """The function's text, after the imports that it says it needs."""
    source = inspect.getsource(getattr(common, name))
    return re.search("# needs: (.*)", source)[1] + "\n" + source


def pasted(name):
    """Run with nothing of ours in sight."""
    exec(with_imports(name), scope := {})
    return scope[name]


def rates_of(make_scheduler, total):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1, momentum=0.9)
    scheduler, found = make_scheduler(optimizer), []
    for step in range(total):
        if step:
            optimizer.step(), scheduler.step()
        found.append((optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]))
    return np.array(found)


@given(st.integers(1, 300), st.booleans())
def test_onecycle_equals_torch(total, linear):
    assume(not (linear and total == 20))  # where torch divides by zero
    options = dict(pct_start=0.05, anneal_strategy="linear", cycle_momentum=False) if linear else {}
    expected = rates_of(lambda o: torch.optim.lr_scheduler.OneCycleLR(o, 1, total, **options), total)
    schedule, name = pasted("lr_schedule"), "onecycle_linear" if linear else "onecycle"
    found = [(rate, momentum or 0.9) for rate, momentum in (schedule(name, step, total) for step in range(total))]
    np.testing.assert_allclose(found, expected, atol=1e-12)


@given(st.integers(1, 100), st.lists(st.integers(1, 100), max_size=3))
def test_cosine_and_step_equal_torch(total, drops):
    schedulers = torch.optim.lr_scheduler
    references = {
        "cosine": lambda o: schedulers.CosineAnnealingLR(o, total),
        "step": lambda o: schedulers.MultiStepLR(o, drops),
    }
    for name, reference in references.items():
        found = [common.lr_schedule(name, step, total, drops=drops)[0] for step in range(total)]
        np.testing.assert_allclose(found, rates_of(reference, total)[:, 0], atol=1e-12)


@pytest.mark.parametrize("name", ["onecycle", "onecycle_linear", "step", "cosine"])
@pytest.mark.parametrize("total", [1, 2, 20])
def test_short_runs_have_a_rate_at_every_step(name, total):
    assert all(0 < common.lr_schedule(name, step, total)[0] <= 1 for step in range(total))


@given(st.sampled_from(["onecycle", "onecycle_linear", "step", "cosine"]), st.integers(1, 99), st.integers(0, 999))
def test_a_schedule_stays_at_its_last_rate_past_its_end(name, total, past):
    assert common.lr_schedule(name, total + past, total) == common.lr_schedule(name, total - 1, total)


def test_warm_up_is_linear():
    assert [common.lr_schedule("step", step, 9, warmup=3)[0] for step in range(5)] == [0.25, 0.5, 0.75, 1, 1]


def test_seeding_depends_on_the_position_alone():
    def draws(*position):
        pasted("seed_everything")(*position)
        return random.random(), np.random.rand(), float(torch.rand(()))

    assert draws(1, 23) == draws(np.int64(1), 23)
    assert not set(draws(1, 23)) & set(draws(12, 3))


def test_the_idle_scaler_has_the_whole_interface():
    weight, scaler = torch.ones(1, requires_grad=True), pasted("grad_scaler")(torch.device("cpu"), fp16=False)
    optimizer = torch.optim.SGD([weight], lr=0.25)
    scaler.scale(2 * weight).backward()
    scaler.unscale_(optimizer), scaler.step(optimizer), scaler.update(), scaler.load_state_dict(scaler.state_dict())
    assert weight.item() == 0.5 and scaler.get_scale() == 1
    assert pasted("grad_scaler")(torch.device("cpu"), fp16=True).get_scale() > 1


@pytest.mark.parametrize("key", [None, "model", "model_state_dict", "state_dict", "model_state", "net"])
def test_prefixes_are_stripped_as_prefixes_only(key):
    state = {"module._orig_mod.module.a": torch.ones(1), "b.module.c": torch.ones(1), "submodule.d": torch.ones(1)}
    state["trunk._orig_mod.e"] = torch.ones(1)
    torch.save({key: state, "epoch": 3} if key else state, "file.pth")
    assert list(pasted("load_state")("file.pth")) == ["a", "b.module.c", "submodule.d", "trunk.e"]


@pytest.mark.parametrize("state", [{"epoch": 3}, {"teacher": {"a": torch.ones(1)}, "student": {"a": torch.ones(1)}}])
def test_weights_that_cannot_be_told_are_an_error(state):
    with pytest.raises(ValueError, match=next(iter(state))):
        pasted("load_state")(state)


def test_distributed_init():
    use = f"print(init_distributed(torch.device('cpu'), 0, 1, 'tcp://127.0.0.1:{free_port()}'), dist.get_world_size())"
    assert "gloo 1" in python("-c", with_imports("init_distributed") + use)


@pytest.mark.parametrize(("other_card", "backend"), [("mine", "gloo"), ("another", "nccl")])
def test_nccl_is_used_unless_ranks_share_a_physical_card(other_card, backend, monkeypatch):
    store = torch.distributed.HashStore()
    store.set("attempt0/card1", f"{common.socket.gethostname()} {other_card}")
    monkeypatch.setattr(common.dist, "rendezvous", lambda *_: iter([(store, 0, 2)]))
    monkeypatch.setattr(common.dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(common.dist, "init_process_group", lambda *_, **__: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(uuid="mine"))
    assert common.init_distributed(torch.device("cuda", 0)) == backend


def jobs(count, size, total, first=0, rank=0, world=1, accum=1):
    run = types.SimpleNamespace(step=first, total_steps=total, batch_size=size, epoch_steps=-(-count // size))
    vars(run).update(rank=rank, world=world, args=types.SimpleNamespace(seed=7, accum=accum))
    return list(common.Run._jobs(run, count))


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 5), st.integers(1, 3), st.integers(0, 30))
def test_any_layout_from_any_step_draws_the_same_batches(count, size, world, accum, first):
    epoch_steps = -(-count // size)
    alone = jobs(count, size, first + epoch_steps)
    assert sorted(index for _, indices, _ in alone[:epoch_steps] for index in indices) == list(range(count))
    ranks = [jobs(count, size, first + epoch_steps, first, rank, world, accum) for rank in range(world)]
    for i, (position, indices, _) in enumerate(alone[first:]):
        parts = [job for mine in ranks for job in mine[i * accum : (i + 1) * accum]]
        assert sorted(index for _, part, share in parts if share for index in part) == sorted(indices)
        assert sum(share for *_, share in parts) == pytest.approx(1)
        assert all(part and where == position for where, part, _ in parts)
