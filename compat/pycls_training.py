"""What pycls's configs may ask of training, and no recipe of train_cls.py does: flags, rate policies and its EMA."""

import math

import common
from common import Args


def add_flags(parser: common.Parser) -> None:
    add = parser.group("training")
    add("--dampening", "of sgd's momentum", 0.0, common.SHARE)
    add("--min_lr", "where --lr_policy cos, lin and exp end, as a share of --lr", 0.0, common.SHARE)
    add("--lr_mult", "the factor of each drop of --lr_policy steps", 0.1, common.AMOUNT)
    add("--warmup_factor", "where --warmup_epochs start", 0.1, common.SHARE)
    add("--ema_alpha", "pycls's --ema: an update moves by ALPHA x batch x period / epochs", 0.0, common.AMOUNT)
    add("--ema_period", "steps between EMA updates", 32, common.NATURAL)

    add = parser.group("pycls and its Ascend port")
    add("--mode", "train, or test for --test")
    add("--profperf", "1 is --profile", None, int, nargs="?", const=1)
    parser.alias(device_id="gpus")


def other_policy(args: Args, epoch: int, done: float) -> float:
    """The share of --lr in this epoch, which begins when the share `done` of the run is over."""
    if args.lr_policy == "lin":
        return args.min_lr + (1 - args.min_lr) * (1 - done)
    if args.lr_policy == "exp":
        return args.min_lr**done
    return args.lr_mult ** sum(0 < drop <= epoch for drop in args.lr_step)


def start_ema(run: common.Run) -> None:
    """pycls's flags drive the average of --ema, unless that is given too. A resumed .pyth file brings its own."""
    args = run.args

    def rate(step: int) -> float:
        epoch, position = divmod(step, run.epoch_steps)
        if position % args.ema_period:
            return 0
        if epoch < args.warmup_epochs:
            return 1
        return args.ema_alpha * run.batch_size * args.ema_period / math.ceil(run.total_steps / run.epoch_steps)

    if args.ema_period and not args.ema:
        run.average(rate)
    if "_ema" in run.models and args.resume and "ema_state" in run.checkpoint:
        run.models["_ema"].load_state_dict(common.load_state(run.checkpoint["ema_state"]))
