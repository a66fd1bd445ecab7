"""Checks of what users tell train_cls.py in flags, in a pycls config or in a model file."""

import contextlib
from typing import Any

import numpy as np
import torch

import common
from common import Args, Record, UserError

FILTERS = ("opencv", "bilinear", "bicubic")
BLOCKS = ("res_bottleneck_block", "res_bottleneck_linear_block", "res_basic_block", "vanilla_block", "mbconv")


def check_flags(args: Args, build_sample: Any) -> None:
    """Refuse a typed flag that would have no effect, and values that cannot go together."""
    sgd = args.optimizer == "sgd"
    adam = "adam" in args.optimizer
    needs = [  # flags, whether they take effect, and what they need
        ({"min_lr", "lr_mult", "warmup_epochs", "warmup_factor"}, args.lr_policy, "--lr_policy"),
        ({"dampening", "nesterov"}, sgd, "--optimizer sgd"),
        ({"momentum"}, not adam, "--optimizer sgd or muon"),
        ({"betas"}, adam, "--optimizer adam or adamw"),
        ({"momentum", "betas"}, args.schedule != "onecycle", "another --schedule, as onecycle cycles the momentum"),
        ({"precise_bn"}, not (args.precise_bn and args.freeze_bn), "no --freeze_bn"),
        ({"network"}, "model" not in args.typed, "no --model"),
        ({"ema_alpha", "ema_period"}, not (args.ema and args.ema_alpha), "no --ema"),
    ]
    for flags, effective, need in needs:
        if flags & args.typed and not effective:
            raise UserError(f"--{min(flags & args.typed)} needs {need}")

    if args.lr_policy == "exp" and not args.min_lr:
        raise UserError("the exp policy needs --min_lr (OPTIM.MIN_LR) above 0; OPTIM.GAMMA is retired")
    if sgd and args.nesterov and (args.dampening or not args.momentum):
        raise UserError("Nesterov's momentum needs --momentum above 0 and no --dampening; add --no_nesterov")
    if args.network:
        check_network(args.network, build_sample)


def check_network(network: Record, build_sample: Any) -> None:
    try:
        if sum(network["depths"]) > 2000 or max(network["widths"]) > 65_536:
            raise ValueError("over the limit of 2,000 blocks or 65,536 channels")
        if network.get("block_type", BLOCKS[0]) not in BLOCKS:
            raise ValueError(f"the block type is none of {', '.join(BLOCKS)}")
        with torch.device("meta"):
            build_sample(network, None)
    except (TypeError, ValueError, LookupError, ArithmeticError, RuntimeError) as error:
        fix = "check the stages' lists, the stem type and the activation"
        raise UserError(f"--network or --cfg describes no AnyNet ({error!r}); {fix}") from None


def check_spec(args: Args, stated: Record, style: Record, names: list[str]) -> None:
    """`stated` are the options of the checkpoint's model."""
    only_runs = args.test or args.predict
    outputs = (stated if only_runs else args.network or {}).get("num_classes", len(names))
    if outputs != len(names):
        fix = "list all of them in order in --classes FILE" if only_runs else f"set MODEL.NUM_CLASSES {len(names)}"
        raise UserError(f"the model has {outputs} classes, but {args.classes or args.data} has {len(names)}; {fix}")
    if "min_area" in args.typed and style["shift"]:
        raise UserError("--min_area needs random crops, and this model's pictures are shifted; leave it out")


def check_style(style: Record, changes: Any, source: str) -> None:
    with contextlib.suppress(TypeError, ValueError):
        new = style | changes
        crop, resize = new["crop"], changes.get("resize", new["crop"])  # otherwise it follows the crop
        sizes = type(crop) is type(resize) is int and 0 < crop <= resize <= common.MAX_SIDE
        colours = np.shape([new["mean"], new["std"]]) == (2, 3) and min(new["std"]) > 0
        if sizes and colours and new.keys() <= {*style, "squash"} and new["filter"] in FILTERS:
            return
    limits = f"crop <= resize <= {common.MAX_SIDE} and a filter among {FILTERS}"
    raise UserError(f"{source} must be a dict with keys as in {style}, with {limits}")
