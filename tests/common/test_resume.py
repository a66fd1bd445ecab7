"""A run takes its settings from its checkpoint, and goes on exactly; a fork's mistakes are named."""

import math
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
from support import ROOT, assert_same_run, call, load, metrics, python, read_json, refused, stopped_at
from torch.optim import swa_utils

import common

RUN = ["--seed", 0, "--work_dir", "run"]


def write_files(folder, content=b"same", count=8):
    Path(folder).mkdir(parents=True)
    for number in range(count):
        Path(folder, f"{number}.bin").write_bytes(content)
    return folder


@pytest.mark.parametrize(
    "optimizer", "SGD Adam AdamW RMSprop Adagrad Adadelta Adafactor Adamax NAdam RAdam ASGD Rprop".split()
)
def test_any_optimiser_resumes_exactly(optimizer):
    call("toy", "--optimizer", optimizer, "--seed", 0, "--work_dir", "whole")
    stopped_at(6, "--optimizer", optimizer, *RUN)
    call("toy", "--optimizer", optimizer, *RUN)
    assert_same_run(Path("run"), Path("whole"))


def test_a_save_just_after_a_validation_keeps_its_row():
    flags = ["--total_iter", 150, "--eval_steps", 30, "--seed", 0, "--work_dir"]
    call("toy", *flags, "whole")
    stopped_at(31, *flags, "run")
    call("toy", *flags, "run")
    assert [row["step"] for row in metrics(Path("run")) if row["split"] == "val"] == [30, 60, 90, 120, 150]
    assert_same_run(Path("run"), Path("whole"))


@pytest.mark.parametrize("alone", [False, True])
def test_resume_takes_the_interval_and_the_micro_steps_from_the_checkpoint(alone):
    flags = ["--eval_steps", 5, "--accum", 2, "--lr", 0.01, "--seed", 0, "--work_dir"]
    call("toy", *flags, "whole")
    stopped_at(2, *flags, "run")
    if alone:
        shutil.move("run/latest.pth", "taken.pth")
        shutil.rmtree("run")
    call("toy", "--resume", "--work_dir", "run", *["--checkpoint", "taken.pth"] * alone)
    assert [row["step"] for row in metrics(Path("run")) if row["split"] == "val"] == [5, 10, 12]
    assert read_json(Path("run/config.json"))["accum"] == 2
    assert torch.equal(*(load(f"{name}/latest.pth")["state_dict"]["weight"] for name in ("run", "whole")))


def test_a_retuned_recipe_and_a_new_setting_leave_a_stored_run_as_it_was(monkeypatch, capsys):
    call("toy", "--seed", 0, "--work_dir", "whole")
    stopped_at(6, *RUN)

    def parse_args(argv):
        parser = common.Parser("toy", "", {"demo": dict(epochs=9, batch_size=8, lr=0.5, eval_steps=7, boost=3.0)})
        parser.group("training")("--optimizer", "", "Adam")
        parser.group("training")("--boost", "", 2.0, float, older=1.0)
        return parser.resolve(parser.typed(argv), "demo")

    monkeypatch.setattr(toy, "parse_args", parse_args)
    assert "--boost 1.0, not 2.0" in refused(capsys, "toy", *RUN, "--boost", 2)
    call("toy", *RUN)
    assert "keeps its own settings" in capsys.readouterr().out
    assert load("run/latest.pth")["settings"]["boost"] == 1.0
    assert_same_run(Path("run"), Path("whole"))


def test_the_same_data_is_told_by_its_content_not_by_its_path(capsys):
    stopped_at(3, "--data", write_files("first"), *RUN)
    assert "other samples" in refused(capsys, "toy", "--data", write_files("other", b"diff"), *RUN)
    call("toy", "--data", write_files("staged/first"), *RUN)
    assert "changed" not in capsys.readouterr().out and load("run/latest.pth")["step"] == 12


def test_packed_arrays_are_the_same_data_after_numpy_is_upgraded(monkeypatch, capsys):
    """numpy 1 and 2 pickle an array differently, and the checksum of a Packed is of those bytes."""
    with monkeypatch.context() as other:
        other.setattr(np, "__version__", "2.0.0" if np.__version__.startswith("1") else "1.26.4")
        other.setattr(common, "data_checksum", lambda *_: "0badcafe")
        call("toy", "--data", write_files("data"), *RUN)
    call("toy", "--data", "data", *RUN, "--total_iter", 13)
    assert "resuming from step 12" in capsys.readouterr().out and not Path("run.old1").exists()


def test_a_papers_batch_per_gpu_sets_the_micro_steps_and_keeps_the_batch():
    call("toy", "-n", "paper", *RUN)
    assert (load("run/latest.pth")["chosen"]["accum"], load("run/latest.pth")["batch_size"]) == (3, 10)
    call("toy", "-n", "paper", "--accum", 1, "--seed", 0, "--work_dir", "whole")
    assert load("whole/latest.pth")["chosen"]["accum"] == 1
    torch.testing.assert_close(*(load(f"{name}/latest.pth")["state_dict"] for name in ("run", "whole")))


def test_a_spec_with_numpy_values_opens_with_weights_only():
    call("toy", *RUN)
    assert load("run/best.pth")["spec"] == {"names": ["a", "b"], "count": 2}


def test_a_buffer_may_hold_infinity_but_a_parameter_may_not(monkeypatch, capsys):
    model = toy.build_model()
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    monkeypatch.setattr(toy, "build_model", lambda: model)
    call("toy", *RUN)
    assert load("run/latest.pth")["state_dict"]["mask"][1] == -math.inf

    model.unused = torch.nn.Parameter(torch.tensor(math.inf))
    assert "unused is not finite" in refused(capsys, "toy", "--work_dir", "other")


@pytest.mark.parametrize(
    ("sample", "named"),
    [
        (lambda index: (np.zeros(3), 1), "is a tuple; return a dict"),
        (lambda index: {"y": 0, "x": np.zeros(3 + index)}, "differ in size; resize"),
    ],
)
def test_a_sample_of_the_wrong_kind_is_named(sample, named, monkeypatch, capsys):
    monkeypatch.setattr(toy.Points, "__getitem__", lambda _, index: sample(index))
    assert named in refused(capsys, "toy")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_forks_own_os_error_keeps_its_traceback_and_a_users_file_gets_a_line(workers, monkeypatch, capsys):
    Path(write_files("data"), "3.bin").unlink()
    Path("data/3.bin").symlink_to("gone")
    assert "3.bin: No such file" in refused(capsys, "toy", "--data", "data", "--workers", workers)

    monkeypatch.setattr(toy.Points, "__getitem__", lambda *_: Path("my_table.txt").read_text())
    with pytest.raises(FileNotFoundError, match="my_table.txt"):
        call("toy", "--workers", workers)


def test_run_works_in_a_notebook_cell(capsys):
    cell = {"__name__": "__main__", "__spec__": None}
    source = (ROOT / "tests/support/toy.py").read_text().split("# isort: split")[1].split("if __name__")[0]
    exec(compile("import os, common\nfrom pathlib import Path" + source, "/no/such/cell123.py", "exec"), cell)
    cell["main"](["--work_dir", "run"])
    assert load("run/latest.pth")["step"] == 12

    with pytest.raises(SystemExit):
        cell["main"](["--nprocs", "2"])
    assert "--nprocs 1" in capsys.readouterr().err


CALLER = """
import toy
print("the caller starts", flush=True)
toy.main(["--nprocs", "2", "--work_dir", "run"])
print("the caller goes on")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="several processes have run on Linux only")
def test_ranks_run_the_script_and_not_the_program_that_calls_it():
    Path("sweep.py").write_text(CALLER)
    output = python("sweep.py", env={"PYTHONPATH": str(ROOT / "tests/support")})
    assert output.count("the caller starts") == 1 and output.endswith("the caller goes on\n")
    assert load("run/latest.pth")["chosen"]["world"] == 2


def test_the_ema_is_torchs_and_resumes_exactly(monkeypatch):
    flags = ["--ema", 0.7, "--lr", 0.9, "--schedule", "step", "--seed", 0, "--work_dir"]
    stopped_at(6, *flags, "run")
    call("toy", *flags, "run")

    reference = []

    def follow(run):  # called before each update, so first with the initial weights
        if not reference:
            reference.append(swa_utils.AveragedModel(run.models[""], multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.7)))
        reference[0].update_parameters(run.models[""])
        reference[1:] = [run.models[""]]

    monkeypatch.setattr(toy, "before_update", follow)
    call("toy", *flags, "whole")
    average, last = reference
    average.update_parameters(last)
    torch.testing.assert_close(load("run/latest.pth")["modules"]["val_ema"], dict(average.module.state_dict()))
    assert_same_run(Path("run"), Path("whole"))

    # at this learning rate the average is the better model, and best.pth holds it
    best = min((row for row in metrics(Path("run")) if "error" in row), key=lambda row: row["error"])
    saved = load("run/best.pth")
    assert (best["split"], best["step"]) == ("val_ema", saved["step"])
    torch.testing.assert_close(saved["state_dict"], saved["modules"]["val_ema"])


def test_complete_weights_are_scored_first_so_that_best_is_never_worse():
    call("toy", "--total_iter", 60, "--seed", 0, "--work_dir", "good")
    flags = ["--checkpoint", "good/best.pth", "--lr", 3, "--seed", 0, "--work_dir"]
    call("toy", *flags, "whole")
    assert [row["step"] for row in metrics(Path("whole")) if "error" in row] == [0, 4, 8, 12]
    assert load("whole/best.pth")["step"] == 0
    torch.testing.assert_close(*(load(f"{name}/best.pth")["state_dict"] for name in ("whole", "good")))

    stopped_at(2, *flags, "run")
    call("toy", *flags, "run")
    assert_same_run(Path("run"), Path("whole"))


def test_a_loop_over_seeds_and_settings_gives_each_run_a_folder_and_finds_it_again(capsys):
    commands = [["--seed", seed, *flags] for seed in (0, 1) for flags in (["--lr", 0.1], ["--lr", 0.2], [])]
    commands.append(["--seed", 0, "--lr", 0.1, "--total_iter", 4])
    for flags in commands:
        call("toy", *flags)
    rates = {path.parent.name: read_json(path)["lr"] for path in Path("work_dirs").glob("*/config.json")}
    endings = {"": 0.1, "_lr0.2": 0.2, "_default": 0.05}
    expected = {f"toy_demo_seed{seed}{ending}": lr for seed in (0, 1) for ending, lr in endings.items()}
    assert rates == expected | {"toy_demo_seed0_lr0.1_total_iter4": 0.1}

    capsys.readouterr()
    for flags in commands:
        call("toy", *flags)
    assert capsys.readouterr().out.count("is finished") == 7

    call("toy", "--seed", 1, "--lr", 0.1, "--total_iter", 16)  # more steps continue a run
    assert load("work_dirs/toy_demo_seed1/latest.pth")["step"] == 16


def test_a_run_that_is_just_starting_keeps_its_folder():
    with common.locked(Path("work_dirs/toy_demo/.lock")):
        call("toy", "--lr", 0.2)
    assert Path("work_dirs/toy_demo_lr0.2/best.pth").exists()


# ---------------------------------------------------------------- results belong to their data and their code


@pytest.mark.parametrize("finished", [True, False])
def test_the_same_command_on_added_data_learns_it_and_keeps_the_old_run(finished):
    flags = ["--data", write_files("data"), *RUN]
    call("toy", *flags) if finished else stopped_at(11, *flags)
    old = Path("run/latest.pth").read_bytes()

    write_files("more", count=4)
    for path in Path("more").iterdir():
        path.rename(f"data/new{path.name}")
    call("toy", *flags)
    call("toy", *flags, "--work_dir", "anew")
    assert_same_run(Path("run"), Path("anew"))
    assert Path("run.old1/latest.pth").read_bytes() == old


@pytest.mark.slow
def test_two_ranks_start_over_on_added_data_together():
    flags = ["--data", write_files("data"), *RUN]
    call("toy", *flags)
    Path("data/new.bin").write_bytes(b"new")
    python(toy.__file__, *flags, "--nprocs", 2)
    assert [load(f"{run}/latest.pth")["checksums"]["data"][0] for run in ("run.old1", "run")] == [8, 9]


def test_a_run_under_way_goes_on_without_a_removed_file(capsys):
    stopped_at(6, "--data", write_files("data"), *RUN)
    Path("data/3.bin").unlink()
    call("toy", "--data", "data", *RUN)
    assert "resuming from step 6" in capsys.readouterr().out and not Path("run.old1").exists()


def test_resume_never_starts_over_and_never_calls_changed_data_learnt(capsys):
    call("toy", "--data", write_files("data"), *RUN)
    Path("data/new.bin").write_bytes(b"new")
    assert "--fresh" in refused(capsys, "toy", "--resume", "--work_dir", "run")
    call("toy", "--resume", "--work_dir", "run", "--total_iter", 14)
    assert "resuming from step 12" in capsys.readouterr().out and not Path("run.old1").exists()


def test_starting_over_never_moves_the_data(capsys):
    call("toy", "--data", write_files("run/data"), *RUN)
    Path("run/data/new.bin").write_bytes(b"new")
    assert "holds --data" in refused(capsys, "toy", "--data", "run/data", *RUN)


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("use", [["--test"], ["--total_iter", 13]])
def test_weights_are_refused_by_an_edited_network_with_the_same_tensors(use, monkeypatch, capsys):
    call("toy", *RUN)
    monkeypatch.setattr(toy, "build_model", lambda: Doubled(3, 2))
    assert "--edited" in refused(capsys, "toy", *RUN, *use)
    call("toy", *RUN, *use, "--edited")
    call("toy", "--checkpoint", "run/best.pth", "--work_dir", "tuned")  # any network may start from them


def test_weights_that_a_user_has_changed_are_not_taken_for_a_forks():
    call("toy", *RUN)
    saved = load("run/best.pth")
    saved["state_dict"]["weight"][0] = 0
    torch.save(saved, "pruned.pth")
    call("toy", "--test", "--checkpoint", "pruned.pth", "--work_dir", "scored")
    assert read_json(Path("scored/test.json"))["val"]["error"] > 0


def test_a_resume_keeps_the_code_that_ran_before():
    call("toy", *RUN)
    Path("run/toy.py").write_text("# the only copy of an edit")
    call("toy", *RUN, "--total_iter", 13)
    assert Path("run/toy.py.old1").read_text() == "# the only copy of an edit"
    assert Path("run/toy.py").read_bytes() == Path(toy.__file__).read_bytes()


@pytest.mark.parametrize("use", [["--test"], ["--total_iter", 13]])
def test_a_checkpoint_decides_no_code_and_no_place_to_write(use, monkeypatch):
    call("toy", *RUN)
    for name in ("latest", "best"):
        saved = load(f"run/{name}.pth")
        for part in ("settings", "testing"):
            saved[part] |= {"model_file": "theirs.py", "work_dir": "elsewhere", "fresh": True}
        torch.save(saved, f"run/{name}.pth")

    seen = []
    monkeypatch.setattr(toy, "evaluate", lambda run, *_: seen.append(run.args) or {"error": 0.0})
    call("toy", *RUN, *use)
    assert {(args.model_file, args.work_dir, args.fresh) for args in seen} == {(None, "run", False)}


@pytest.mark.parametrize(
    ("metric", "lower", "step"),
    [("pixel_error", None, 4), ("val_MAE", None, 4), ("accuracy", None, 12), ("repeats", None, 12), ("odd", True, 4)],
)
def test_best_follows_an_error_down_and_a_score_up(metric, lower, step, monkeypatch):
    def report(run, *_, real=common.Run.report):
        real(run, {"val": {metric: run.step}}, metric, lower)

    monkeypatch.setattr(common.Run, "report", report)
    call("toy", *RUN)
    assert load("run/best.pth")["step"] == step


def test_a_teacher_stays_in_eval_mode_and_a_learning_module_follows_the_model(monkeypatch):
    norm = torch.nn.BatchNorm1d
    modules = {"in_eval": norm(3).eval(), "frozen": norm(3).requires_grad_(False), "learning": norm(3)}
    modes = set()

    def rounds(run, *args, real=common.Run.rounds, **options):
        return real(run, *args, modules=modules, **options)

    monkeypatch.setattr(common.Run, "rounds", rounds)
    monkeypatch.setattr(toy, "before_update", lambda _: modes.add(tuple(one.training for one in modules.values())))
    call("toy", *RUN)
    assert modes == {(False, False, True)} and not modules["learning"].training


def test_a_test_records_its_settings_and_keeps_other_figures():
    call("toy", *RUN)
    call("toy", *RUN, "--test")
    earlier = read_json(Path("run/test.json"))
    call("toy", *RUN, "--test", "--amp", "bf16")
    assert earlier["val"]["settings"] == {"precision": "float32"}
    assert read_json(Path("run/test.json"))["val"]["settings"] == {"precision": "bf16"}
    assert earlier in [read_json(path) for path in Path("run").glob("test.json.old*")]
