"""Reading other people's checkpoints and pickles, and noticing damage in our own."""

import argparse
import collections
import contextlib
import errno
import functools
import hashlib
import http.server
import os
import pickle
import sys
import threading
import types
from pathlib import Path

import huggingface_hub.errors
import hypothesis
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import call, load, refused

import common

STATE = {"layer.weight": torch.arange(6.0).view(2, 3)}


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


class History(list):
    """Like mmengine's log buffers: a foreign class with items, state and a bound method."""

    def __init__(self):
        super().__init__([1, 2])
        self.method = "text".upper


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 4])
def test_foreign_objects_are_passed_over_and_never_run(zipped, protocol):
    extras = dict(lr=np.float64(0.1), args=argparse.Namespace(a=1), rng=np.random.get_state(), where=Path("x"))
    extras |= dict(log=History(), trap=Trap(), counts=collections.defaultdict(list, a=[1]), dtype=torch.float16)
    torch.save({"model": STATE} | extras, "file.pth", _use_new_zipfile_serialization=zipped, pickle_protocol=protocol)
    found = common.read_checkpoint("file.pth")
    torch.testing.assert_close(found["state_dict"], STATE)
    assert found["lr"] == 0.1 and not os.path.exists("sprung")


@pytest.mark.parametrize("device", ["cuda:3", "npu:0"])
def test_tensors_saved_on_a_card_load(device, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: device)
    torch.save(STATE, "file.pth")
    assert device.encode() in Path("file.pth").read_bytes()
    torch.testing.assert_close(common.read_checkpoint("file.pth")["state_dict"], STATE)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_data_pickles_hold_arrays_but_no_code(protocol):
    Path("good.pkl").write_bytes(pickle.dumps({"a": np.eye(2), "b": np.zeros(0), "c": np.int64(3)}, protocol))
    np.testing.assert_equal(common.read_pickle("good.pkl"), {"a": np.eye(2), "b": np.zeros(0), "c": 3})
    Path("bad.pkl").write_bytes(pickle.dumps(np.array([Trap()], object), protocol))
    with pytest.raises(common.UserError, match="bad.pkl.*mkdir"):
        common.read_pickle("bad.pkl")
    assert not os.path.exists("sprung")


@contextlib.contextmanager
def serving(folder):
    """A local server for `folder`. Yields its address."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "cache"


def test_safetensors_and_a_url_that_is_cached(cache, tmp_path):
    safetensors.torch.save_file(STATE, "model.safetensors")
    Path("page.html").write_text("<html>please log in</html>")
    with serving(tmp_path) as url:
        common.read_checkpoint(url + "model.safetensors")
        for name in ("absent.pth", "page.html"):
            with pytest.raises(common.UserError, match=name):
                common.read_checkpoint(url + name)
    torch.testing.assert_close(common.read_checkpoint(url + "model.safetensors")["state_dict"], STATE)
    assert len([path for path in cache.rglob("*") if path.is_file()]) == 1


def test_a_download_is_checked_against_its_checksum(cache, tmp_path):
    torch.save(STATE, "a.pth")
    digest = hashlib.sha256(Path("a.pth").read_bytes()).hexdigest()
    with serving(tmp_path) as url:
        assert common.download(url + "a.pth", sha256=digest[:8]).read_bytes() == Path("a.pth").read_bytes()
        with pytest.raises(common.UserError, match="invalid hash"):
            common.download(url + "a.pth?", sha256="0" * 8)


@pytest.fixture
def hub(monkeypatch):
    """A mock hub: {(repository, revision, file): a path, or an error to raise}."""
    files = {}

    def download(repository, name, revision=None, local_files_only=False):
        found = files.get((repository, revision, name), huggingface_hub.errors.EntryNotFoundError(name))
        if isinstance(found, Exception):
            raise found
        return found

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return files


@pytest.mark.parametrize("source", ["hf:own/net@v2", "hf://own/net@v2"])
def test_the_hubs_revisions_and_shards(source, hub):
    safetensors.torch.save_file(STATE, "1.safetensors")
    safetensors.torch.save_file({"bias": torch.ones(2)}, "2.safetensors")
    index = {"weight_map": {"layer.weight": "1.safetensors", "bias": "2.safetensors"}}
    common.write_json(Path("model.safetensors.index.json"), index)
    hub |= {("own/net", "v2", name): name for name in os.listdir()}
    torch.testing.assert_close(common.read_checkpoint(source)["state_dict"], STATE | {"bias": torch.ones(2)})


def test_each_failure_of_the_hub_is_told_as_what_it_is(hub):
    hub["own/full", None, "model.safetensors"] = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    hub["own/far", None, "model.safetensors"] = huggingface_hub.errors.LocalEntryNotFoundError("offline")
    for name, cause in {"full": "No space left", "far": "offline.*network", "bare": "no model.safetensors"}.items():
        with pytest.raises(common.UserError, match=f"hf:own/{name}.*{cause}"):
            common.read_checkpoint(f"hf:own/{name}")


def test_an_older_ascend_checkpoint_loads(monkeypatch):
    def _rebuild_npu_tensor(): ...

    module = types.ModuleType("old_npu_storage")
    module._rebuild_npu_tensor = _rebuild_npu_tensor
    _rebuild_npu_tensor.__module__, _rebuild_npu_tensor.__qualname__ = module.__name__, "_rebuild_npu_tensor"
    monkeypatch.setitem(sys.modules, module.__name__, module)

    class OnNpu:
        def __reduce__(self):
            return _rebuild_npu_tensor, (*STATE["layer.weight"].__reduce_ex__(2)[1][:6], True)

    torch.save({"layer.weight": OnNpu()}, "npu.pth")
    torch.testing.assert_close(common.read_checkpoint("npu.pth")["state_dict"], STATE)


@pytest.mark.slow
def test_hub_weights_work_offline_afterwards(monkeypatch):
    online = common.read_checkpoint("hf:timm/resnet18.a1_in1k")["state_dict"]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    torch.testing.assert_close(common.read_checkpoint("hf:timm/resnet18.a1_in1k")["state_dict"], online)


@pytest.mark.parametrize("content", [b"", b"hello", pickle.dumps([1]), b"PK\3\4 cut short"])
def test_a_file_that_is_no_checkpoint_is_refused_by_name(content, capsys):
    Path("odd.pth").write_bytes(content)
    assert "odd.pth" in refused(capsys, "flow", "--checkpoint", "odd.pth")


@hypothesis.settings(max_examples=400)
@given(st.data())
def test_a_changed_byte_of_ours_is_noticed_or_changes_nothing(data):
    common.write_checkpoint(Path("a.pth"), {"state_dict": STATE, "step": 7})
    content = bytearray(Path("a.pth").read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    Path("a.pth").write_bytes(content)
    try:
        found = common.read_checkpoint("a.pth")
    except common.UserError as error:
        assert "a.pth" in str(error)
    else:
        assert found["step"] == 7 and torch.equal(found["state_dict"]["layer.weight"], STATE["layer.weight"])


def test_training_takes_another_head_or_a_backbone_but_a_test_does_not(tiny, finished, capsys):
    saved = load(finished("skeleton") / "latest.pth")
    backbone = {name: value for name, value in saved["state_dict"].items() if name.startswith("backbone.")}
    for name, head in {"backbone": {}, "other_head": {"cls_head.fc_cls.weight": torch.zeros(9, 72)}}.items():
        torch.save(backbone | head, f"{name}.pth")
        flags = [*tiny["skeleton"], "--model", "stgcn++", "--checkpoint", f"{name}.pth", "--work_dir", name]
        assert "does not fit" in refused(capsys, "skeleton", *flags, "--test")
        call("skeleton", *flags, "--total_iter", 1, "--lr", 0)
        assert "reinitialised cls_head" in capsys.readouterr().out
        key = "backbone.gcn.0.gcn.conv.weight"
        assert torch.equal(load(f"{name}/latest.pth")["state_dict"][key], backbone[key])
    assert "does not fit" in refused(
        capsys, "skeleton", *tiny["skeleton"], "--model", "stgcn", "--checkpoint", "backbone.pth"
    )


def test_another_scripts_checkpoint_is_refused(tiny, finished, capsys):
    assert "train_pose.py" in refused(capsys, "cls", *tiny["cls"], "--checkpoint", finished("pose") / "best.pth")
