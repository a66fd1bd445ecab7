"""From a user's files to a deployed model: fine-tuning, --ema, weights by name, and the commands of the page."""

import functools
import http.server
import importlib
import re
import shlex
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, call, load, metrics, read_json, save_pickle, skeleton_data

import common
import train_skeleton as ts
from compat import skeleton_weights

PAGE = (ROOT / "docs/skeleton.md").read_text()
CLIP = skeleton_data(1)["annotations"][0]["keypoint"]


def validations(folder):
    return [(row["step"], row["split"]) for row in metrics(Path(folder)) if row["split"] != "train"]


def test_whole_weights_are_scored_before_they_can_get_worse(tiny, finished):
    start = finished("skeleton") / "latest.pth"
    call("skeleton", *tiny["skeleton"], "--checkpoint", start, "--lr", 0, "--total_iter", 1, "--work_dir", "run")
    assert validations("run") == [(0, "val"), (1, "val")]
    assert metrics(Path("run"))[0]["top1"] == metrics(finished("skeleton"))[-1]["top1"]
    assert validations(finished("skeleton"))[0] == (4, "val")  # random weights are not worth scoring


def test_the_average_is_validated_and_tested_beside_the_model(finished):
    folder = finished("skeleton", "--ema", 0.5)
    assert validations(folder) == [(step, name) for step in (4, 8, 10) for name in ("val", "val_ema")]
    assert {"val", "val_ema"} <= read_json(folder / "test.json").keys()

    saved = common.read_checkpoint(folder / "latest.pth")
    clip = skeleton_data()["annotations"][20]
    firsts = []
    for name, state in (("scores.npz", saved["state_dict"]), ("scores_ema.npz", saved["modules"]["val_ema"])):
        top = ts.Predictor(saved | {"state_dict": state, "answer": None})(clip)[0]
        assert np.load(folder / name)["scores"][0, top["label"]] == pytest.approx(top["score"], abs=1e-6)
        firsts.append(top["score"])
    assert firsts[0] != firsts[1]


@pytest.mark.parametrize(
    ("name", "path"),  # as on PYSKL's pages
    [
        ("stgcn++_ntu60_xsub_3dkp_j", "stgcnpp/stgcnpp_ntu60_xsub_3dkp/j.pth"),
        ("stgcn_vanilla_ntu60_xview_hrnet_bm", "stgcn/stgcn_vanilla_ntu60_xview_hrnet/bm.pth"),
        ("ctrgcn_ntu120_xset_hrnet_b", "ctrgcn/ctrgcn_pyskl_ntu120_xset_hrnet/b.pth"),
        ("x3d_gym_hrnet_b", "posec3d/x3d_shallow_gym/limb.pth"),
        ("dgstgcn_ntu120_xsub_3dkp_jm", "dgstgcn/ntu120_xsub_3dkp/jm.pth"),
    ],
)
def test_a_name_leads_to_its_address(name, path):
    assert skeleton_weights.WEIGHTS[name] == f"https://download.openmmlab.com/mmaction/pyskl/ckpt/{path}"


def test_the_page_lists_each_family_of_weights():
    page = (ROOT / "docs/skeleton_models.md").read_text()
    section = page.partition("## Weights and data sets")[2].partition("\n## ")[0]
    listed = set(re.findall(r"^\| `([a-z]\S+)` \|", section, re.M))
    assert listed == skeleton_weights.GCNS.keys() | skeleton_weights.CNNS.keys()


def test_named_weights_are_fetched_and_get_the_stream_of_their_name(monkeypatch, tmp_path):
    name = "stgcn++_ntu60_xsub_hrnet_bm"
    torch.save(ts.Recognizer(4, "coco", **ts.NARROW, **ts.MODELS["stgcn++"]).state_dict(), "served.pth")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setitem(skeleton_weights.WEIGHTS, name, f"http://127.0.0.1:{server.server_port}/served.pth")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            answer = ts.Predictor(name)(CLIP)
        finally:
            server.shutdown()

    np.save("clip.npy", CLIP)
    call("skeleton", "--checkpoint", "served.pth", "--feats", "bm", "--predict", "clip.npy", "--work_dir", "out")
    (row,) = read_json(Path("out/predictions.json"))
    assert [top["score"] for top in answer] == pytest.approx([top["score"] for top in row["top"]], abs=1e-7)
    assert answer != ts.Predictor("served.pth")(CLIP)

    data = save_pickle(Path("clips.pkl"), skeleton_data())
    call("skeleton", "-n", "small", "--checkpoint", name, "--data", data, "--total_iter", 1, "--work_dir", "run")
    assert ts.option(load("run/latest.pth")["spec"]["pipelines"]["test"], "feats") == ["bm"]  # from the cache


def test_the_pages_way_from_files_to_a_deployed_model(monkeypatch):
    pytest.importorskip("onnxruntime")
    commands, program = re.findall(r"```\w+\n(.*?)```", PAGE, re.S)[:2]
    monkeypatch.setitem(ts.RECIPES, "small", ts.RECIPES["small"] | dict(total_iter=3, batch_size=4, clip_len=8))
    save_pickle(Path("my_clips.pkl"), skeleton_data())
    np.save("my_clip.npy", CLIP)

    for line in commands.splitlines():
        _, script, *flags = shlex.split(line, comments=True)
        importlib.import_module(script.removesuffix(".py").replace("/", ".")).main(flags)
    names = {}
    exec(program, names)

    assert all(Path("my_run", name).exists() for name in ("per_class.csv", "mistakes.csv", "confusion.png"))
    (row,) = read_json(Path("my_answers/predictions.json"))
    for printed, top in zip(row["top"], names["answer"], strict=True):
        assert printed["score"] == pytest.approx(top["score"], abs=1e-6)
        assert names["probabilities"][top["label"]] == pytest.approx(top["score"], abs=1e-4)
