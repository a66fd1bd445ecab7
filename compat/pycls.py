"""pycls's configs: their keys, defaults and limits, and the flags of train_cls.py that they stand for."""

import ast
import contextlib
import re
import reprlib
from typing import Any

import common
from common import Record, UserError
from compat.pycls_zoo import STYLE

STEM_AND_BLOCK = dict(
    STEM_TYPE="simple_stem_in", STEM_W=32, BLOCK_TYPE="res_bottleneck_block", HEAD_W=0, SE_ON=False, SE_R=0.25
)
SECTIONS: dict[str, Record] = {  # the keys that we honour, with pycls's defaults
    "": dict(NUM_GPUS=1, OUT_DIR=".", RNG_SEED=1, DIST_BACKEND="nccl"),
    "MODEL.": dict(TYPE="", DEPTH=0, NUM_CLASSES=10, ACTIVATION_FUN="relu", LOSS_FUN="cross_entropy"),
    "REGNET.": dict(STEM_AND_BLOCK, DEPTH=10, W0=32, WA=5.0, WM=2.5, GROUP_W=16, BOT_MUL=1.0, STRIDE=2),
    "ANYNET.": dict(STEM_AND_BLOCK, DEPTHS=[], WIDTHS=[], STRIDES=[], BOT_MULS=[], GROUP_WS=[]),
    "RESNET.": dict(TRANS_FUN="basic_transform", NUM_GROUPS=1, WIDTH_PER_GROUP=64, STRIDE_1X1=True),
    "EN.": dict(
        STEM_W=32,
        DEPTHS=[],
        WIDTHS=[],
        EXP_RATIOS=[],
        STRIDES=[],
        KERNELS=[],
        SE_R=0.25,
        HEAD_W=1280,
        DC_RATIO=0.0,
        DROPOUT_RATIO=0.0,
    ),
    "BN.": dict(
        EPS=1e-5,
        MOM=0.1,
        ZERO_INIT_FINAL_GAMMA=False,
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
        DATASET="",
        IM_SIZE=224,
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
    "TEST.": dict(DATASET="", IM_SIZE=256, SPLIT="val", BATCH_SIZE=200, WEIGHTS=""),
    "DATA_LOADER.": dict(NUM_WORKERS=8, MODE="pytorch"),
    "CUDNN.": dict(BENCHMARK=True),
    "FSDP.": dict(ENABLED=False),
}
DEFAULTS = {section + key: value for section, keys in SECTIONS.items() for key, value in keys.items()}

INERT_KEYS = (  # they change no result, or pycls has retired them
    r"(LAUNCH|PREC_TIME|VIT|LN|MEM)\..*|MODEL\.(ACTIVATION_INPLACE|SCALING_TYPE|SCALING_FACTOR)|OPTIM\.(MTA|GAMMA)|"
    r"FSDP\.(RESHARD_AFTER_FW|LAYER_NORM_FP32)|TRAIN\.(EVAL|CHECKPOINT)_PERIOD|DATA_LOADER\.PIN_MEMORY|DESC|VERBOSE|"
    r"MAX_GPUS_PER_NODE|CFG_DEST|LOG_DEST|LOG_PERIOD|HOST|PORT|PORT_RANGE|DOWNLOAD_CACHE"
)

MODEL_SECTIONS = {"regnet": "REGNET.", "anynet": "ANYNET.", "resnet": "RESNET.", "effnet": "EN."}
CHOICES: dict[str, list[Any]] = {  # cls_checks.py has those of stems, blocks and activations
    "MODEL.TYPE": list(MODEL_SECTIONS),
    "MODEL.LOSS_FUN": ["cross_entropy"],
    "RESNET.TRANS_FUN": ["basic_transform", "bottleneck_transform"],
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
    max_gpus="NUM_GPUS",
)


def check_value(key: str, value: Any, kind: type, source: str) -> None:
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise UserError(f"{source}: {key} must be of type {kind.__name__}, not {reprlib.repr(value)}")

    if kind is list:
        for item in value:
            check_value(key, item, float if key.endswith(("BOT_MULS", "EXP_RATIOS")) else int, source)
    elif kind in (int, float):
        least, most = next(limits for pattern, limits in LIMITS.items() if re.search(pattern, key))
        if not least <= value <= most:
            raise UserError(f"{source}: {key} is {value}; give {least} to {most:,}")
    elif value not in CHOICES.get(key, [value]):
        raise UserError(f"{source}: {key} {value} is not supported; use one of {CHOICES[key]}")


def as_flags(cfg: Record, training: bool) -> Record:
    """The flag values for a complete config, less the model."""
    return {flag: cfg[key] for flag, key in FLAG_KEYS.items()} | dict(
        sizes=style_of_config(cfg),
        betas=[cfg["OPTIM.BETA1"], cfg["OPTIM.BETA2"]],
        lighting=0 if cfg["TRAIN.DATASET"] == "cifar10" else cfg["TRAIN.PCA_STD"],
        precise_bn=cfg["BN.NUM_SAMPLES_PRECISE"] if cfg["BN.USE_PRECISE_STATS"] else 0,
        bn_weight_decay=cfg["BN.CUSTOM_WEIGHT_DECAY"] if cfg["BN.USE_CUSTOM_WEIGHT_DECAY"] else None,
        bias_weight_decay=cfg["OPTIM.BIAS_CUSTOM_WEIGHT_DECAY"] if cfg["OPTIM.BIAS_USE_CUSTOM_WEIGHT_DECAY"] else None,
        amp="fp16" if cfg["TRAIN.MIXED_PRECISION"] else "off",
        checkpoint=cfg["TRAIN.WEIGHTS" if training else "TEST.WEIGHTS"] or None,
        val_folders=[cfg["TEST.SPLIT"]],
        gpu_batch=max(1, cfg["TRAIN.BATCH_SIZE"] // cfg["NUM_GPUS"]),  # pycls's batch sizes are totals
        test_batch_size=max(1, cfg["TEST.BATCH_SIZE"] // cfg["NUM_GPUS"]),
        work_dir=None if cfg["OUT_DIR"] == "." else cfg["OUT_DIR"],
        fresh=not cfg["TRAIN.AUTO_RESUME"],
        not_cuda_benchmark=not cfg["CUDNN.BENCHMARK"],
    )


def parse_yaml(text: str, source: str) -> Record:
    """-> {"OPTIM.BASE_LR": 0.1, ...}. Within limits, since a few nested aliases can stand for gigabytes."""
    import yaml

    depth = aliases = 0
    try:
        for event in yaml.parse(text[:100_000]):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            aliases += isinstance(event, yaml.AliasEvent)
            if len(text) > 100_000 or depth > 8 or aliases > 16:
                raise ValueError("over the limit of 100,000 characters, 8 levels of nesting or 16 aliases")
        tree = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{source}: not a YAML file of pycls's keys ({error})") from None
    if not isinstance(tree, dict):
        raise UserError(f"{source}: not a YAML file of pycls's keys; it must have sections such as MODEL:")

    flat: Record = {}
    for section, value in tree.items():
        if isinstance(value, dict):
            flat |= {f"{section}.{key}": item for key, item in value.items()}
        else:
            flat[str(section)] = value
    return {key: literal(key, value) for key, value in flat.items()}


def literal(key: str, value: Any) -> Any:
    """YAML reads 5e-5 as text, and the command line everything. Paths and names stay text."""
    if isinstance(value, str) and not re.search("OUT_DIR|WEIGHTS|SPLIT", key):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(value.capitalize())
    return list(value) if isinstance(value, tuple) else value


def model_of_config(cfg: Record, source: str, families: Record) -> Record:
    """AnyNet's arguments. `families` has train_cls.py's functions regnet and resnet."""
    kind = cfg["MODEL.TYPE"]
    check_value("MODEL.TYPE", kind, str, source)
    section = MODEL_SECTIONS[kind]
    model = {key.lower(): cfg[section + key] for key in SECTIONS[section]}

    if len({len(value) for value in model.values() if isinstance(value, list) and value}) > 1:
        raise UserError(f"{source}: the lists under {section[:-1]} need one entry a stage each")

    if kind == "resnet":
        depth, block = cfg["MODEL.DEPTH"], model.pop("trans_fun")
        is_cifar = cfg["TRAIN.DATASET"] == "cifar10"
        depths = set(range(2, 2001, 6)) - {50, 152} if is_cifar else {50, 101, 152}
        if depth not in depths or is_cifar != (block == "basic_transform"):
            fix = "6n + 2 with basic_transform on cifar10, or 50, 101 or 152 with bottleneck_transform"
            raise UserError(f"{source}: MODEL.DEPTH {depth} with {block} is not supported; use {fix}")
        model |= families["resnet"](depth, model.pop("num_groups"), model.pop("width_per_group"))
    elif kind == "regnet":
        model |= families["regnet"](*map(model.pop, ("depth", "w0", "wa", "wm", "group_w", "bot_mul", "stride")))

    if kind == "effnet":
        model["block_type"] = "mbconv"
    elif not model.pop("se_on", False):
        model["se_r"] = 0

    model |= dict(bn_eps=cfg["BN.EPS"], bn_momentum=cfg["BN.MOM"], zero_init=cfg["BN.ZERO_INIT_FINAL_GAMMA"])
    return model | dict(activation=cfg["MODEL.ACTIVATION_FUN"], num_classes=cfg["MODEL.NUM_CLASSES"])


def style_of_config(cfg: Record) -> Record:
    if cfg["TRAIN.DATASET"] == "cifar10":
        colours = dict(mean=[125.3 / 255, 123.0 / 255, 113.9 / 255], std=[63.0 / 255, 62.1 / 255, 66.7 / 255])
        return dict(colours, filter="bilinear", crop=32, resize=32, bgr=False, shift=True)
    crop = cfg["TRAIN.IM_SIZE"]
    return dict(STYLE, crop=crop, resize=max(crop, cfg["TEST.IM_SIZE"]), bgr=cfg["DATA_LOADER.MODE"] != "ffcv")


def read_stored(text: str, source: str, families: Record) -> tuple[Record, Record]:
    """The model and the style that the config in a .pyth file states."""
    cfg = parse_yaml(text, source)
    if cfg.get("MODEL.TYPE") == "effnet":  # older files lack this key
        cfg.setdefault("MODEL.ACTIVATION_FUN", "silu")
    return model_of_config(DEFAULTS | cfg, source, families), style_of_config(DEFAULTS | cfg)


def translate_flags(typed: Record, families: Record) -> Record:
    """Add to `typed` the flags of ours that pycls's stand for. Returns the flag values of --cfg, if it is given."""
    if typed.get("mode") == "test":
        typed["test"] = True
    elif typed.get("mode", "train") != "train":
        fix = "the log gives the model's size, --profile times a few steps, and --network sets another size"
        raise UserError(f"--mode {typed['mode']} is not supported, only train and test; {fix}")
    if typed.get("profperf"):
        typed["profile"] = True

    if "config" in typed:
        return read_config(typed, families)
    if "overrides" in typed:
        raise UserError(f"{typed['overrides'][0]}: KEY VALUE overrides need --cfg; flags start with --")
    return {}


def read_config(typed: Record, families: Record) -> Record:
    """The flag values that --cfg and its KEY VALUE overrides stand for."""
    path, overrides = typed["config"], typed.get("overrides", [])
    if len(overrides) % 2:
        raise UserError(f"{overrides[-1]} has no value: overrides come in pairs, KEY VALUE")

    given = parse_yaml(common.read_text(path), path)
    for key, value in zip(overrides[::2], overrides[1::2], strict=True):
        given[key] = literal(key, value)
    for key, value in given.items():
        if key in DEFAULTS:
            check_value(key, value, type(DEFAULTS[key]), path)
        elif not re.fullmatch(INERT_KEYS, key):
            raise UserError(f"{path}: {key} is not a key of pycls's; check the spelling")

    cfg = DEFAULTS | given
    flags = as_flags(cfg, training=not typed.keys() & {"test", "predict"})
    if "model" not in typed:
        flags["network"] = model_of_config(cfg, path, families)
    if "rank_id" in typed:  # one command a GPU, as in the Ascend port
        flags["world_size"] = cfg["NUM_GPUS"]
    return flags
