import functools
import os

os.environ["OMP_NUM_THREADS"] = "1"  # before torch starts; runs in this process then equal those in subprocesses

import hypothesis
import pytest
import torch

pytest.register_assert_rewrite("support")
import support

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return support.TinySets(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def finished(tiny, tmp_path_factory):
    """The folder of an undisturbed tiny run with these further flags. Do not write into it."""

    @functools.cache
    def folder(task, *flags):
        path = tmp_path_factory.mktemp(task)
        if "--nprocs" in flags:
            support.python(*support.script(task), *tiny[task], *flags, "--work_dir", path)
        else:
            support.call(task, *tiny[task], *flags, "--work_dir", path)
        return path

    return folder
