"""pycls's zoo by name, from a local server, and what docs/cls.md says of weights and of deploying."""

import functools
import http.server
import json
import re
import shlex
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from support import GOLDEN, ROOT, call, read_json, refused, with_golden_weights, write_class_folders

import train_cls as tc
from compat import pycls_zoo
from tools import export, report

ZOO = json.loads((GOLDEN / "cls/zoo.json").read_text())["models"]
PAGE = (ROOT / "docs/cls.md").read_text()


def test_the_names_have_pyclss_addresses():
    assert {entry["name"]: entry["weights_url"] for entry in ZOO} == pycls_zoo.ADDRESSES


def test_a_misspelt_name_is_corrected(capsys):
    assert "RegNetY-1.6GF" in refused(capsys, "cls", "--checkpoint", "RegnetY-1.6GF", "--predict", "a.png")


def test_the_page_has_pyclss_published_scores():
    rows = re.findall(r"^\| `(\w+)-SIZE` \| (.*?) \|", PAGE, re.M)
    listed = {f"{family}-{size}": top1 for family, row in rows for size, top1 in re.findall(r"(\S+): ([\d.]+)", row)}
    assert listed == {entry["name"]: f"{100 - entry['top1_err']:.1f}" for entry in ZOO}


def test_a_zoo_file_is_fetched_once_and_computes_what_pycls_does_whatever_config_it_holds(tmp_path, monkeypatch):
    golden = np.load(GOLDEN / "cls/effnet_b0.npz")
    state = with_golden_weights(tc.AnyNet(**tc.MODELS["efficientnet_b0"]), golden).state_dict()
    torch.save(dict(epoch=99, model_state=state, cfg="ANYNET: {GROUPS: [1]}"), "zoo.pyth")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setitem(pycls_zoo.ADDRESSES, "EfficientNet-B0", f"http://127.0.0.1:{server.server_port}/zoo.pyth")
        try:
            tc.load_model("EfficientNet-B0")
        finally:
            server.shutdown()

    model = tc.Predictor("EfficientNet-B0", "cpu").model
    found = model(torch.from_numpy(golden["input"])).detach()
    np.testing.assert_allclose(found, golden["output"], atol=1e-4 * np.abs(golden["output"]).max())
    assert (model.style["bgr"], model.style["crop"], model.style["resize"]) == (True, 224, 256)
    assert model.names[335].startswith("fox squirrel")


@pytest.mark.slow
def test_the_way_from_files_to_a_deployed_model(capsys):
    section = PAGE.split("## From your files to a deployed model")[1]
    commands, program = re.findall(r"```\w+\n(.*?)```", section, re.S)[:2]
    write_class_folders(Path("pets"), range(15))
    Path("new").mkdir()
    Path("pets/cat/0.png").rename("new/one.png")

    programs = {"train_cls.py": lambda words: call("cls", *words), "tools/report.py": report.main}
    programs["tools/export.py"] = export.main
    for number, line in enumerate(commands.splitlines()):
        _, name, *words = shlex.split(line, comments=True)
        shorter = ["--im_size", "32", "--total_iter", "2", "--eval_every", "0"] if number == 0 else []
        programs[name](words + shorter)

    capsys.readouterr()
    exec(program, scope := {})
    (row,) = read_json(Path("run/predictions.json"))
    assert capsys.readouterr().out.splitlines()[-1] == row["top"][0]["name"]
    assert scope["probabilities"].max() == pytest.approx(row["top"][0]["score"], abs=1e-3)
    assert Path("run/mistakes.csv").exists()
