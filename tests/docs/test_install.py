"""The package, installed outside the checkout."""

import shutil
import zipfile
from pathlib import Path

import pytest
from support import ROOT, TASKS, TORCHRUN, launch, load, python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_commands_train(source, tiny, tmp_path):
    shutil.copytree(ROOT, "clone", ignore=shutil.ignore_patterns(".*", "golden", "work_dirs", "build", "*.egg-info"))
    if source == "wheel":
        python("-m", "pip", "wheel", "--no-deps", "./clone")
        (package,) = Path().glob("*.whl")
        names = {name for name in zipfile.ZipFile(package).namelist() if ".dist-info/" not in name}
        patterns = "*.py compat/*.py models/*/*.py projects/*.py projects/*.json tools/*.py".split()
        code = [path for pattern in patterns for path in ROOT.glob(pattern)]
        assert names == {f"plainvision/{path.relative_to(ROOT).as_posix()}" for path in code}
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m all"):
            launch("git", "-C", "clone", *words.split())
        package = f"git+{(tmp_path / 'clone').as_uri()}"
    python("-m", "pip", "install", "--no-deps", "--target", "site", package)
    env, short = {"PYTHONPATH": str(tmp_path / "site")}, ["--total_iter", 2]
    for number, task in enumerate(TASKS):
        count = 1 + (number + (source == "git")) % 2  # each command meets both counts
        launch(f"site/bin/train-{task}", *tiny[task], *short, "--nprocs", count, "--work_dir", task, env=env)
        assert load(f"{task}/latest.pth")["chosen"]["world"] == count
    command = [*TORCHRUN, "--nproc_per_node", 2, "-m", "plainvision.train_flow", *tiny["flow"], *short]
    assert "2 processes" in launch(*command, env=env)
    if source == "wheel":
        use_the_folders(tiny, env)


def use_the_folders(tiny, env):
    """models/, compat/, projects/ and tools/, from the installed package."""
    Path("net.yaml").write_text("MODEL: {TYPE: regnet, NUM_CLASSES: 3}\nREGNET: {DEPTH: 2}\nNUM_GPUS: 1\n")
    launch("site/bin/train-cls", "--cfg", "net.yaml", *tiny["cls"], "--total_iter", 1, "--work_dir", "cfg", env=env)
    launch("site/bin/train-skeleton", *tiny["skeleton"], "--model", "dgstgcn", "--total_iter", 1, env=env)
    python("-m", "plainvision.projects.train_events", "--crop_size", 16, 16, "--total_iter", 1, env=env)
    python("-m", "plainvision.projects.train_faces", "--input_res", 32, "--total_iter", 1, env=env)

    tools = "export cls/best.pth cls.onnx", "report skeleton", "compare cls pose", "plot flow"
    for words in tools:
        python("-m", *f"plainvision.tools.{words}".split(), env=env)
    assert all(map(Path.exists, map(Path, ["cls.onnx", "skeleton/mistakes.csv", "curves.png"])))
