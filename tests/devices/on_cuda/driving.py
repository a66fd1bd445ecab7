"""Ways to list the models, and to watch or stop a script's run in this process."""

import contextlib
import importlib
import signal

import pytest
from support import TASKS, call, model_flags

import common


def models_of(task):
    """The script's own models, and those in models/TASK."""
    return [*importlib.import_module(f"train_{task}").MODELS, *common.model_files(task)]


def all_models():
    return [(task, name) for task in TASKS for name in models_of(task)]


def train_flags(task, model, tiny):
    """Two steps of one model on the tiny data, in `run`."""
    flags = [*tiny[task], *model_flags(model), "--batch_size", 2, "--total_iter", 2, "--warmup", 0, "--lr", 1e-4]
    return [*flags, "--test_batch_size", 64, "--device", "cuda", "--workers", 0, "--work_dir", "run"]


@contextlib.contextmanager
def after_each_update(function):
    """Call `function(run)` after each of a script's micro-steps."""

    def update(run, *args, real=common.Run.update, **terms):
        stepped = real(run, *args, **terms)
        function(run)
        return stepped

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(common.Run, "update", update)
        yield


class Enough(BaseException):
    """Ends a run at once, with no save."""


def watch(task, flags, function):
    """Run a script, calling `function(run)` after each micro-step, until something raises Enough."""
    with after_each_update(function), pytest.raises(Enough):
        call(task, *flags)


def stop_after_one_step(task, *flags):
    with after_each_update(lambda run: signal.raise_signal(signal.SIGTERM)), pytest.raises(SystemExit) as stop:
        call(task, *flags)
    assert stop.value.code == 128 + signal.SIGTERM
