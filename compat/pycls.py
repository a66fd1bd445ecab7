"""pycls's configs: their keys, defaults and limits, and the flags of train_cls.py that they stand for.

The keys that describe a model and its input are in train_cls.py, which needs them to open a .pyth checkpoint.
"""

import re
import reprlib
from typing import Any

Record = dict[str, Any]

SECTIONS: dict[str, Record] = {  # the keys that set up a run, with pycls's defaults
    "": dict(NUM_GPUS=1, OUT_DIR=".", RNG_SEED=1, DIST_BACKEND="nccl"),
    "MODEL.": dict(LOSS_FUN="cross_entropy"),
    "BN.": dict(
        USE_PRECISE_STATS=True,
        NUM_SAMPLES_PRECISE=8192,
        USE_CUSTOM_WEIGHT_DECAY=False,
        CUSTOM_WEIGHT_DECAY=0.0,
    ),
    "OPTIM.": dict(
        OPTIMIZER="sgd",
        BASE_LR=0.1,
        MIN_LR=0.0,
        LR_POLICY="cos",
        STEPS=[],
        LR_MULT=0.1,
        MAX_EPOCH=200,
        MOMENTUM=0.9,
        DAMPENING=0.0,
        NESTEROV=True,
        BETA1=0.9,
        BETA2=0.999,
        WEIGHT_DECAY=5e-4,
        BIAS_USE_CUSTOM_WEIGHT_DECAY=False,
        BIAS_CUSTOM_WEIGHT_DECAY=0.0,
        WARMUP_EPOCHS=0,
        WARMUP_FACTOR=0.1,
        EMA_ALPHA=1e-5,
        EMA_UPDATE_PERIOD=32,
    ),
    "TRAIN.": dict(
        SPLIT="train",
        BATCH_SIZE=128,
        AUTO_RESUME=True,
        WEIGHTS="",
        PCA_STD=0.1,
        MIXED_PRECISION=False,
        LABEL_SMOOTHING=0.0,
        MIXUP_ALPHA=0.0,
        CUTMIX_ALPHA=0.0,
        AUGMENT="",
    ),
    "TEST.": dict(DATASET="", SPLIT="val", BATCH_SIZE=200, WEIGHTS=""),
    "DATA_LOADER.": dict(NUM_WORKERS=8),
    "CUDNN.": dict(BENCHMARK=True),
    "FSDP.": dict(ENABLED=False),
}
DEFAULTS = {section + key: value for section, keys in SECTIONS.items() for key, value in keys.items()}

INERT_KEYS = (  # they change no result, or pycls has retired them
    r"(LAUNCH|PREC_TIME|VIT|LN|MEM)\..*|MODEL\.(ACTIVATION_INPLACE|SCALING_TYPE|SCALING_FACTOR)|OPTIM\.(MTA|GAMMA)|"
    r"FSDP\.(RESHARD_AFTER_FW|LAYER_NORM_FP32)|TRAIN\.(EVAL|CHECKPOINT)_PERIOD|DATA_LOADER\.PIN_MEMORY|DESC|VERBOSE|"
    r"MAX_GPUS_PER_NODE|CFG_DEST|LOG_DEST|LOG_PERIOD|HOST|PORT|PORT_RANGE|DOWNLOAD_CACHE"
)

STEMS = ["simple_stem_in", "res_stem_cifar", "res_stem_in", "pool"]
BLOCKS = ["res_bottleneck_block", "res_bottleneck_linear_block", "res_basic_block", "vanilla_block"]
CHOICES: dict[str, list[Any]] = {
    "MODEL.TYPE": ["regnet", "anynet", "resnet", "effnet"],
    "MODEL.ACTIVATION_FUN": ["relu", "silu", "swish", "gelu"],
    "MODEL.LOSS_FUN": ["cross_entropy"],
    "RESNET.TRANS_FUN": ["basic_transform", "bottleneck_transform"],
    "REGNET.STEM_TYPE": STEMS,
    "ANYNET.STEM_TYPE": STEMS,
    "REGNET.BLOCK_TYPE": BLOCKS,
    "ANYNET.BLOCK_TYPE": BLOCKS,
    "OPTIM.OPTIMIZER": ["sgd", "adam", "adamw"],
    "OPTIM.LR_POLICY": ["cos", "lin", "exp", "steps"],
    "TRAIN.DATASET": ["imagenet", "cifar10", ""],
    "TRAIN.AUGMENT": [""],
    "DATA_LOADER.MODE": ["pytorch"],
    "FSDP.ENABLED": [False],
    "DIST_BACKEND": ["nccl", "hccl", "gloo"],
}

LIMITS = {  # the first pattern that a key matches gives the least and the most of its number, or of each in its list
    r"NUM_CLASSES": (1, 100_000),
    r"IM_SIZE": (1, 8192),
    r"MODEL\.DEPTH": (0, 2000),
    r"DEPTH": (1, 2000),
    r"HEAD_W": (0, 65_536),
    r"WIDTH|STEM_W|GROUP|W0": (1, 65_536),
    r"REGNET\.WA": (0, 65_536),
    r"REGNET\.WM": (1.001, 64),
    r"STRIDE|KERNELS": (1, 64),
    r"BOT_MUL|EXP_RATIOS": (0.001, 64),
    r"RATIO$|SE_R|SMOOTHING|BETA|MOM|DAMPENING": (0, 1),
    r"BATCH_SIZE|MAX_EPOCH|NUM_GPUS": (1, 10**9),
    r"": (0, 2**63),
}

FLAG_KEYS = dict(  # the flags that take a key's value as it is
    lr="OPTIM.BASE_LR",
    min_lr="OPTIM.MIN_LR",
    lr_policy="OPTIM.LR_POLICY",
    lr_step="OPTIM.STEPS",
    lr_mult="OPTIM.LR_MULT",
    epochs="OPTIM.MAX_EPOCH",
    optimizer="OPTIM.OPTIMIZER",
    momentum="OPTIM.MOMENTUM",
    dampening="OPTIM.DAMPENING",
    nesterov="OPTIM.NESTEROV",
    weight_decay="OPTIM.WEIGHT_DECAY",
    warmup_epochs="OPTIM.WARMUP_EPOCHS",
    warmup_factor="OPTIM.WARMUP_FACTOR",
    ema_alpha="OPTIM.EMA_ALPHA",
    ema_period="OPTIM.EMA_UPDATE_PERIOD",
    batch_size="TRAIN.BATCH_SIZE",
    label_smoothing="TRAIN.LABEL_SMOOTHING",
    mixup="TRAIN.MIXUP_ALPHA",
    cutmix="TRAIN.CUTMIX_ALPHA",
    dataset="TRAIN.DATASET",
    train_folder="TRAIN.SPLIT",
    workers="DATA_LOADER.NUM_WORKERS",
    seed="RNG_SEED",
    max_cards="NUM_GPUS",
)


def check_number(key: str, value: Any, kind: type) -> None:
    if type(value) not in (int, kind):
        raise ValueError(f"{key} must be of type {kind.__name__}, not {reprlib.repr(value)}")
    least, most = next(limits for pattern, limits in LIMITS.items() if re.search(pattern, key))
    if not least <= value <= most:
        raise ValueError(f"{key} is {value}; give {least} to {most:,}")


def check_value(key: str, value: Any, default: Any) -> None:
    """The type must be the default's, except that an int may stand for a float."""
    kind = type(default)
    if kind in (int, float):
        check_number(key, value, kind)
    elif type(value) is not kind:
        raise ValueError(f"{key} must be of type {kind.__name__}, not {reprlib.repr(value)}")
    elif kind is list:
        for item in value:
            check_number(key, item, float if key.endswith(("BOT_MULS", "EXP_RATIOS")) else int)
    elif value not in CHOICES.get(key, [value]):
        raise ValueError(f"{key} {value} is not supported; use one of {CHOICES[key]}")


def complete(given: Record, model_defaults: Record, source: str) -> Record:
    """The flat config `given`, checked, with the defaults for what it leaves out."""
    defaults = DEFAULTS | model_defaults
    try:
        for key, value in given.items():
            if key in defaults:
                check_value(key, value, defaults[key])
            elif not re.fullmatch(INERT_KEYS, key):
                raise ValueError(f"{key} is not a key of pycls's; check the spelling")
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    return defaults | given


def as_flags(cfg: Record, training: bool) -> Record:
    """The flag values for a complete config, less the model and its preprocessing."""

    def if_on(switch: str, key: str, otherwise: Any = None) -> Any:
        return cfg[key] if cfg[switch] else otherwise

    return {flag: cfg[key] for flag, key in FLAG_KEYS.items()} | dict(
        betas=[cfg["OPTIM.BETA1"], cfg["OPTIM.BETA2"]],
        lighting=0 if cfg["TRAIN.DATASET"] == "cifar10" else cfg["TRAIN.PCA_STD"],
        precise_bn=if_on("BN.USE_PRECISE_STATS", "BN.NUM_SAMPLES_PRECISE", 0),
        bn_weight_decay=if_on("BN.USE_CUSTOM_WEIGHT_DECAY", "BN.CUSTOM_WEIGHT_DECAY"),
        bias_weight_decay=if_on("OPTIM.BIAS_USE_CUSTOM_WEIGHT_DECAY", "OPTIM.BIAS_CUSTOM_WEIGHT_DECAY"),
        amp="fp16" if cfg["TRAIN.MIXED_PRECISION"] else "off",
        checkpoint=cfg["TRAIN.WEIGHTS" if training else "TEST.WEIGHTS"] or None,
        val_folders=[cfg["TEST.SPLIT"]],
        gpu_batch=max(1, cfg["TRAIN.BATCH_SIZE"] // cfg["NUM_GPUS"]),  # pycls's batch sizes are totals
        test_batch_size=max(1, cfg["TEST.BATCH_SIZE"] // cfg["NUM_GPUS"]),
        work_dir=None if cfg["OUT_DIR"] == "." else cfg["OUT_DIR"],
        fresh=not cfg["TRAIN.AUTO_RESUME"],
        not_cuda_benchmark=not cfg["CUDNN.BENCHMARK"],
    )
