"""The package, installed outside the checkout."""

import ast
import shutil
import zipfile
from pathlib import Path

import pytest
from support import ROOT, TORCHRUN, launch, load, python

pytestmark = pytest.mark.slow
FOLDERS = ["compat", "models", "prediction", "projects", "readers", "tools", "video"]


def clone(folder):
    left_out = shutil.ignore_patterns(".*", "tests", "work_dirs", "build", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, folder / "clone", ignore=left_out)


def install(package, folder):
    python("-m", "pip", "install", "--no-deps", "--target", folder / "site", package)
    return folder / "site"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    python("-m", "pip", "wheel", "--no-deps", clone(folder), cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def site(wheel):
    return install(wheel, wheel.parent)


def test_the_wheel_holds_all_the_code_and_imports_none_of_it_by_a_plain_name(wheel):
    checkout, archive = wheel.parent / "clone", zipfile.ZipFile(wheel)
    code = [checkout / "common.py", *checkout.glob("train_*.py")]
    code += [path for folder in FOLDERS for path in (checkout / folder).rglob("*.*")]
    names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names == {f"plainvision/{path.relative_to(checkout).as_posix()}" for path in code}

    ours = {*FOLDERS, *(path.stem for path in code if path.parent.name in ("clone", "projects", "tools"))}
    for name in filter(lambda name: name.endswith(".py"), names):
        for node in ast.walk(ast.parse(archive.read(name))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                assert not ours & {module.split(".")[0] for module in modules}, (name, node.lineno)


IMPORT_ALL = """
import importlib, pathlib, sys
import plainvision

before = list(sys.path)
root = pathlib.Path(*plainvision.__path__)
for path in root.rglob("[!_]*.py"):
    importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
assert str(root) not in sys.path
"""


def test_it_imports_beside_a_users_own_files_of_the_same_names(site):
    for name in ("common", "train_flow", *FOLDERS):
        Path(f"{name}.py").write_text("raise SystemExit(__file__)")
    python("-c", IMPORT_ALL, env={"PYTHONPATH": str(site)})


@pytest.mark.parametrize(("task", "count"), [("skeleton", 1), ("flow", 2), ("cls", 1), ("pose", 1)])
def test_the_installed_commands_train_and_predict(task, count, site, tiny):
    command, env = site / f"bin/train-{task}", {"PYTHONPATH": str(site)}
    launch(command, *tiny[task], "--total_iter", 2, "--nprocs", count, "--work_dir", "run", env=env)
    assert load("run/latest.pth")["chosen"]["world"] == count

    data = Path(tiny[task][tiny[task].index("--data") + 1])
    inputs = [data] if task == "skeleton" else sorted(data.glob("val/**/*.png"))[:2]
    launch(command, "--work_dir", "run", "--predict", *inputs, env=env)
    assert Path("run/predictions.json").exists()


RUN_MODULES = """
import runpy, sys
for command in sys.argv[1:]:
    sys.argv = command.split()
    runpy.run_module("plainvision." + sys.argv[0], run_name="__main__", alter_sys=True)
"""


def test_models_configs_projects_and_tools_work_from_the_wheel(site, tiny):
    Path("net.yaml").write_text("MODEL: {TYPE: regnet, NUM_CLASSES: 3}\nREGNET: {DEPTH: 2}\nNUM_GPUS: 1\n")
    commands = [
        f"train_cls --cfg net.yaml {' '.join(tiny['cls'])} --total_iter 1 --work_dir cls",
        f"train_skeleton {' '.join(tiny['skeleton'])} --model dgstgcn --total_iter 1 --work_dir skeleton",
        "projects.train_events --crop_size 16 16 --total_iter 1",
        "projects.train_faces --input_res 32 --total_iter 1",
        "tools.export cls/best.pth cls.onnx",
        "tools.report skeleton",
        "tools.compare cls skeleton",
        "tools.plot cls",
    ]
    python("-c", RUN_MODULES, *commands, env={"PYTHONPATH": str(site)})
    assert all(map(Path.exists, map(Path, ["cls.onnx", "skeleton/mistakes.csv", "curves.png"])))


def test_an_install_from_git_runs_under_torchrun(tiny, tmp_path):
    checkout = clone(tmp_path)
    for words in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m all"):
        launch("git", "-C", checkout, *words.split())
    env = {"PYTHONPATH": str(install(f"git+{checkout.as_uri()}", tmp_path))}

    command = [*TORCHRUN, "--nproc_per_node", 2, "-m", "plainvision.train_flow", *tiny["flow"], "--total_iter", 2]
    assert "2 processes" in launch(*command, env=env)


def test_an_editable_install_runs_the_checkout(tiny, tmp_path):
    checkout = clone(tmp_path)
    python("-m", "pip", "install", "--no-deps", "--ignore-installed", "--prefix", "prefix", "--editable", checkout)
    (hook,) = Path("prefix").rglob("*.pth")

    start = f"import site; site.addsitedir({str(hook.parent)!r}); from plainvision import train_cls; train_cls.main()"
    python("-c", f"{start}; assert train_cls.common.HERE.name == 'clone'", *tiny["cls"], "--total_iter", 1)
