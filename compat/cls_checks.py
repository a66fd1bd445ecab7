"""Checks of what users tell train_cls.py in flags, in a pycls config or in a model file."""

import contextlib
from typing import Any

import numpy as np
import torch

import common
from common import Args, Record, UserError

FILTERS = ("opencv", "bilinear", "bicubic")
BLOCKS = ("res_bottleneck_block", "res_bottleneck_linear_block", "res_basic_block", "vanilla_block", "mbconv")


def check_values(args: Args, build_sample: Any) -> None:
    """Refuse values that cannot go together."""
    if args.lr_policy == "exp" and not args.min_lr:
        raise UserError("the exp policy needs --min_lr (OPTIM.MIN_LR) above 0; OPTIM.GAMMA is retired")
    if args.optimizer == "sgd" and args.nesterov and (args.dampening or not args.momentum):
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


def check_classes(args: Args, stated: Record, names: list[str]) -> None:
    """`stated` are the options of the checkpoint's model."""
    only_runs = args.test or args.predict
    outputs = (stated if only_runs else args.network or {}).get("num_classes", len(names))
    if outputs != len(names):
        fix = "list all of them in order in --classes FILE" if only_runs else f"set MODEL.NUM_CLASSES {len(names)}"
        raise UserError(f"the model has {outputs} classes, but {args.classes or args.data} has {len(names)}; {fix}")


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
