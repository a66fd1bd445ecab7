"""Runs a script with something going wrong at an exact moment: FAULT=WHERE:NTH:WHAT[:RANK] faults.py TASK FLAGS...

WHERE is `update`, `validation` (a batch of it), `write` (a checkpoint is half written) or `rename` (of one).
WHAT is a signal for this process, or with "all-" in front for its process group. It happens once in a folder.
"""

import importlib
import itertools
import multiprocessing
import os
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
import common

WHERE, NTH, WHAT, RANK = (*os.environ.get("FAULT", "nowhere:0:").split(":"), "0")[:4]
calls = itertools.count(1)


def due(where):
    rank = os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0"))
    return where == WHERE and rank == RANK and next(calls) == int(NTH) and not os.path.exists("struck")


def strike():
    Path("struck").touch()
    os.kill(0 if WHAT.startswith("all-") else os.getpid(), getattr(signal, WHAT.removeprefix("all-")))


def update(run, *args, real=common.Run.update, **terms):
    if due("update"):
        strike()
    return real(run, *args, **terms)


def eval_batches(run, *args, real=common.Run.eval_batches, **options):
    for batch in real(run, *args, **options):
        if due("validation"):
            strike()
        yield batch


def write_checkpoint(path, checkpoint, real=common.write_checkpoint):
    if due("write"):
        path.with_name(path.name + ".partial").write_bytes(b"PK\3\4 cut short")
        strike()
    real(path, checkpoint)


def replace(source, target, real=os.replace):
    real(source, target)
    if str(target).endswith(".pth") and due("rename"):
        strike()


def spawn_ranks(count, words, real=common.spawn_ranks):
    real(count, sys.argv)  # this file again, not the script alone


if __name__ == "__main__":
    common.Run.update = update
    common.Run.eval_batches = eval_batches
    common.write_checkpoint = write_checkpoint
    common.spawn_ranks = spawn_ranks
    os.replace = replace
    if os.environ.get("RANK", RANK) == RANK:  # one rank's clock decides for all
        common.SAVE_SECONDS = float(os.environ.get("SAVE_SECONDS", common.SAVE_SECONDS))
    multiprocessing.set_start_method(os.environ.get("START_METHOD"))
    importlib.import_module("toy" if sys.argv[1] == "toy" else f"train_{sys.argv[1]}").main(sys.argv[2:])
