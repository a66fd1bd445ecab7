"""The flags of RAFT's and DCEIFlow's own scripts, turned into those of train_flow.py."""

import itertools
import sys
from collections.abc import Sequence

import common
from common import Record, UserError

# DCEIFlow's settings, and those of its RAFT baseline.
DCEIFLOW = dict(epochs=200, eval_every=5, keep_every=5, schedule="onecycle", batch_size=4, lr=4e-4, seed=20)
CHAIRS2 = dict(DCEIFLOW, mix={"chairs2": 1}, validation=["chairs2"], iters=6, eval_iters=6, zoom=[-0.2, 0.4])

FOR_EVENTS = "it is for event cameras; use projects/train_events.py"


def add_flags(parser: common.Parser) -> None:
    """Those that train_events.py takes too."""
    add = parser.group("RAFT's and DCEIFlow's")
    add("--mixed_precision", "--amp fp16", False)
    add("--task", "test is --test", None, ["train", "test"], dest="mode")
    add("--distributed", "either way, one process a GPU", None, ["ddp", "dp"])
    add("--pad", "only 8", None, int)

    parser.alias(epoch="epochs", jobs="workers", eval_feq="eval_every", save_feq="keep_every", loss_gamma="gamma")
    parser.refuse(
        path="give the input in --predict",
        log_path="the log is train.log in --work_dir",
        not_save_log="leave it out; train.log is always written",
        not_save_board="leave it out; TensorBoard is off unless --tensorboard is given",
        debug="for a short run, use --total_iter 10",
        **dict.fromkeys(["backbone", "corr", "decoder"], "give a model of your own in --model FILE.py"),
    )


def in_our_flags(typed: Record) -> Record:
    if typed.get("dropout"):
        raise UserError("--dropout: RAFT's stages use none; leave it out, or add an nn.Dropout2d to Encoder")
    if typed.get("pad", 8) != 8:
        raise UserError("--pad: the model pads frames to multiples of 8 by itself; leave it out")

    if typed.get("small"):
        if typed.get("model", "raft") not in ("raft", "raft_small"):
            raise UserError(f"--small means RAFT-small, not {typed['model']}; leave one of them out")
        typed["model"] = "raft_small"
    if typed.get("mixed_precision"):
        typed.setdefault("amp", "fp16")
    if typed.get("mode") == "test":
        typed["test"] = True
    if "distributed" in typed:
        typed["max_gpus"] = 1024
    if "loss" in typed:
        typed["loss"] = [name.replace("L1Loss", "l1") for name in typed["loss"]]
    return typed


def read_flags(parser: common.Parser, argv: Sequence[str] | None) -> Record:
    """`parser.typed`, with the originals' flags too."""
    for flag, value in itertools.pairwise(sys.argv if argv is None else argv):
        if (flag, value) in (("--model", "DCEIFlow"), ("--stage", "mvsec")):
            raise UserError(f"{flag} {value}: {FOR_EVENTS}")

    add_flags(parser)
    add = parser.group("RAFT's and DCEIFlow's")
    add("--small", "--model raft_small", False)
    add("--dropout", "only 0", None, float)
    parser.alias(restore_ckpt="checkpoint", wdecay="weight_decay", num_steps="total_iter", image_size="crop_size")
    parser.alias(dataset="validation")
    parser.refuse(warm_start="use tools/flow_submission.py --warm_start")
    parser.refuse(**dict.fromkeys(["isbi", "event_bins", "no_event_polarity", "skip_num", "skip_mode"], FOR_EVENTS))
    parser.show()  # the short --help leaves these out

    typed = in_our_flags(parser.typed(argv))
    if began_as_chairs(parser, typed):
        typed["recipe"] = "chairs"
    return typed


def began_as_chairs(parser: common.Parser, typed: Record) -> bool:
    """As in RAFT, --data with --checkpoint once meant the first stage. A run that began so goes on."""
    if typed.keys() & {"data", "checkpoint", "test", "predict", "resume", "fresh", "recipe"} != {"data", "checkpoint"}:
        return False
    begun = common.read_config(common.find_folder(parser.resolve(typed | {"fresh": True}, "chairs")))
    return (begun.get("recipe"), begun.get("checkpoint")) == ("chairs", typed["checkpoint"])
