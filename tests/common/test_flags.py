"""The command line, and the commands in the docs."""

import importlib
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT, TASKS, call, refused
from torch.distributed.run import get_args_parser

import common
import train_cls
import train_flow
import train_pose


def help_of(task, capsys, flag="--help"):
    with pytest.raises(SystemExit):
        call(task, flag)
    return capsys.readouterr().out


def flags_in(text):
    return set(re.findall(r"^  (--\w+)", text, re.M))


def test_precedence_and_spellings():
    args = train_flow.parse_args(
        "--stage kitti --batch-size=4 --epoch 3 --wdecay 0.5 --gpus 0 1 -launcher none".split()
    )
    assert (args.lr, args.batch_size, args.epochs, args.total_iter, args.weight_decay) == (1e-4, 4, 3, None, 0.5)
    assert args.gpus == [0, 1] and train_flow.parse_args(["--gpus", "-1", "--eval_feq", "2"]).eval_steps is None
    assert [train_pose.parse_args(flags).recipe for flags in ([], ["--data", "x"], ["multi_pose"])] == [
        "demo",
        "coco",
        "coco",
    ]


@pytest.mark.parametrize(
    "flags", ["--lr fast", "--batch_size 0", "--no_such 1", "--epochs 1 --total_iter 1", "--lr nan", "--model vit"]
)
@pytest.mark.parametrize("task", TASKS)
def test_a_wrong_flag_is_named(task, flags, capsys):
    assert flags.split()[0] in refused(capsys, task, *flags.split())


@pytest.mark.parametrize("task", TASKS)
def test_only_demo_and_small_use_generated_data(task, capsys):
    recipe = list(importlib.import_module(f"train_{task}").RECIPES)[2]
    assert "--data" in refused(capsys, task, "-n", recipe)


@pytest.mark.parametrize("task", TASKS)
def test_help_opens_with_examples_is_short_and_gives_the_values_that_apply(task, capsys):
    text = help_of(task, capsys)
    assert text.index(f"python train_{task}.py") < text.index("--help") and 18 <= len(flags_in(text)) <= 26

    shown = re.search(r"--lr LR peak learning rate \((.*?)\)", " ".join(text.split()))[1]
    module = importlib.import_module(f"train_{task}")
    rates = {name: part.split(": ")[1] for part in shown.split("; ") for name in part.split(": ")[0].split(", ")}
    for recipe in module.RECIPES:
        assert float(rates.get(recipe) or rates["default"]) == pytest.approx(module.parse_args(["-n", recipe]).lr, 1e-3)


@pytest.mark.parametrize("task", TASKS)
def test_every_setting_of_a_recipe_has_a_flag_and_none_clashes_with_torchrun(task, capsys):
    text = help_of(task, capsys, "--help_all")
    settings = {name for recipe in importlib.import_module(f"train_{task}").RECIPES.values() for name in recipe}
    assert {f"--{name}" for name in settings} <= flags_in(text)
    for flag in set(re.findall(r"(?<![\w-])--?[a-zA-Z]\w*", text.split("options:")[1])) - {"-h", "--help"}:
        assert get_args_parser().parse_args(["script.py", flag]).training_script_args == [flag]


def test_switches_aliases_refusals_and_the_originals_defaults():
    parser = common.Parser("toy", "", {"demo": dict(mirror=True, test_batch_size=7)})
    parser.group("training")("--mirror", "", False)
    parser.group("training")("--warmup", "a fork's own", "yes")
    parser.alias(num_steps="total_iter")
    parser.refuse(debug="use --profile")

    words = "--no-mirror --num_steps 3 --local_rank -1 --test_batch_size -1 --warmup no".split()
    args = parser.resolve(parser.typed(words), "demo")
    assert (args.mirror, args.total_iter, args.warmup) == (False, 3, "no")
    assert (args.local_rank, args.test_batch_size) == (None, 7)
    with pytest.raises(common.UserError, match="--debug is not supported: use --profile"):
        parser.typed(["--debug=4"])
    with pytest.raises(common.UserError, match="--total is not a flag"):
        parser.typed(["--total", "3"])


def documented_commands():
    texts = [path.read_text() for path in (ROOT / "README.md", *ROOT.glob("docs/*.*[dh]"))]
    texts += [path.read_text().split('"""')[1] for path in (*ROOT.glob("train_*.py"), *ROOT.glob("tools/*.py"))]
    pattern = r"(?:python|torchrun|sbatch|srun)\b[^`\n|]*? (?:plainvision\.)?"
    pattern += r"(train_[a-z]+|tools/\w+|benchmarks/\w+)(?:\.py)?\b([^`\n|;&]*)"
    found = re.findall(pattern, "\n".join(texts).replace("\\\n", " "))
    return sorted({(name, flags.split(" #")[0].strip()) for name, flags in found if name != "train_seg"})


@pytest.mark.parametrize(("name", "flags"), documented_commands())
def test_documented_commands_parse(name, flags, monkeypatch):
    class Parsed(Exception):
        pass

    def stop(*_, **__):
        raise Parsed

    def parse_and_stop(parser, argv=None, real=common.argparse.ArgumentParser.parse_args):
        real(parser, argv)
        stop()

    def parse_known_and_stop(parser, argv=None, real=common.argparse.ArgumentParser.parse_known_args):
        assert real(parser, argv)[1] in ([], ["--data", "other_photos"])  # the rest is the script's
        stop()

    if name == "tools/report":
        monkeypatch.setattr(common.argparse.ArgumentParser, "parse_known_args", parse_known_and_stop)
    monkeypatch.setattr(common.Run, "__init__", stop)
    monkeypatch.setattr(common.argparse.ArgumentParser, "parse_args", parse_and_stop)
    # the configs that the docs name are the originals'
    monkeypatch.setattr("compat.pyskl.read_config", lambda *_: {"max_gpus": 1})
    monkeypatch.setattr("compat.pycls.read_config", lambda *_: {"network": {}})
    Path("datasets/Sintel/test").mkdir(parents=True)
    Path("datasets/KITTI/testing/image_2").mkdir(parents=True)
    with pytest.raises(Parsed):
        importlib.import_module(name.replace("/", ".")).main(shlex.split(re.sub(r"\$\w+", "0", flags)))


@pytest.fixture
def cards(monkeypatch):
    """Pretends that there are four CUDA cards, and gives the device that a command would take."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)

    def chosen(*flags):
        def stop(value):
            raise StopIteration(value)

        monkeypatch.setattr(common, "tune_device", lambda args, device: stop(device))
        monkeypatch.setattr(torch.cuda, "set_device", stop)
        monkeypatch.setattr(common, "spawn_ranks", lambda count, *_: stop(count))
        with pytest.raises(StopIteration) as stopped:
            common.Run(train_flow.parse_args(flags))
        return str(stopped.value.value)

    return chosen


def test_ranks_are_dealt_round_the_listed_cards(cards, monkeypatch):
    assert [cards(), cards("--gpus", "2"), cards("--gpus", "1,3"), cards("--gpus", "-1")] == [
        "cuda:0",
        "cuda:2",
        "2",
        "4",
    ]
    assert cards("--distributed", "dp") == "4"
    assert cards("--world_size", "2", "--local_rank", "1", "--gpus", "2,3") == "cuda:3"
    for rank in range(8):
        for name, value in dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=8).items():
            monkeypatch.setenv(name, str(value))
        assert cards("--gpus", "0,1") == f"cuda:{rank % 2}"
    with pytest.raises(common.UserError, match="visible"):
        cards("--gpus", "7")


@pytest.mark.skipif(
    torch.cuda.is_available() or torch.backends.mps.is_available(), reason="needs a machine with no GPU"
)
def test_an_absent_device_is_never_replaced_by_the_cpu(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    assert "--device cpu" in refused(capsys, "flow", "--gpus", "0,1")
    assert "--device cpu" in refused(capsys, "cls", "--device", "gpu")
    assert "pip install torch_npu" in refused(capsys, "pose", "--device", "npu")


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[03-05,9],big1", "gpu03"), ("a1,b[2-3]", "a1"), ("r[1-2]n[07,09]", "r1n07")]
)
def test_slurm_across_nodes_meets_at_the_first_node(nodes, first, monkeypatch):
    values = dict(
        STEP_NUM_TASKS=4, STEP_NUM_NODES=2, STEP_NODELIST=nodes, JOB_ID=123456, STEP_ID=0, PROCID=3, LOCALID=1
    )
    for name, value in values.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert common.find_place(train_cls.parse_args([])) == (3, 4, 1, f"tcp://{first}:18456")
    assert common.find_place(train_cls.parse_args(["--launcher", "none"])) is None
    monkeypatch.setenv("SLURM_PTY_PORT", "4000")  # the shell of `srun -n 4 --pty bash` has no peers
    assert common.find_place(train_cls.parse_args([])) is None
