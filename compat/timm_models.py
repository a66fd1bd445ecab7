"""timm: what it records of a model, and any of its models, for --model timm:NAME or --checkpoint hf:timm/NAME."""

import contextlib
import functools
import re
import sys
from pathlib import Path
from typing import Any

import common
from common import Args, Record, UserError
from compat.pycls_zoo import STYLE

# What a config.json says of the input. Its other keys may name files and addresses to load, and are never passed on.
INPUT_KEYS = ("input_size", "fixed_input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std")
SIZED = r"pos_emb|pos_block|rel_pos|relative_position|attention_biases|mlp_tokens"  # tensors that follow the input


def read_config(checkpoint: Record) -> Record:
    """The flags of timm's training script, or the config.json on the hub or beside a download; else {}."""
    if "arch" in checkpoint and isinstance(checkpoint.get("args"), Args):
        config = {key: value for key, value in vars(checkpoint["args"]).items() if value}  # the others were not typed
        if size := config.get("img_size"):
            config.setdefault("input_size", [3, size, size])
        for key in config.keys() & {"mean", "std"}:
            config[key] = (list(config[key]) * 3)[:3]  # one number may stand for all channels
        return config | {"architecture": checkpoint["arch"].split(".")[0], "model_args": config.get("model_kwargs")}

    source = checkpoint["source"]
    path = Path(source).with_name("config.json")
    if source.startswith("hf:"):
        try:
            path = common.download(source, ["config.json"])
        except UserError:
            if checkpoint["state_dict"].keys() & {"layer4.0.conv1.weight", "s1.b1.conv2.conv.weight"}:
                raise
            return {}  # a model of the user's own needs none
    elif Path(source).name not in ("model.safetensors", "pytorch_model.bin") or not path.exists():
        return {}

    config = common.read_json(path)
    return config.get("pretrained_cfg", {}) | config


def style_of(config: Record, source: str) -> Record:
    """timm's preprocessing, in the keys of train_cls.py."""
    channels, height, width = config.get("input_size", (3, 224, 224))
    method = config.get("interpolation", "bicubic")
    if channels != 3 or method not in ("bilinear", "bicubic"):
        raise UserError(f"{source} takes {channels} channels, resized by {method}; choose an RGB model that is bicubic")
    if height != width or config.get("crop_mode") == "border" or config["crop_pct"] > 1:
        raise UserError(f"{source} pads the picture, or takes no square; choose another model")

    style = dict(STYLE, crop=height, resize=int(height / config["crop_pct"]), filter=method, bgr=False)
    if config.get("crop_mode") == "squash":
        style["squash"] = True
    return style | {key: list(config[key]) for key in ("mean", "std") if key in config}


def options_of(config: Record) -> Record:
    """The arguments of `build`, but for the name."""
    kept = {key: config[key] for key in INPUT_KEYS if config.get(key) is not None}
    arguments = dict(config.get("model_args") or {})
    if config.get("fixed_input_size") and "img_size" in arguments:  # input_size is then still the architecture's
        size = arguments.pop("img_size")
        kept["input_size"] = [3, size, size] if isinstance(size, int) else [3, *size]
    return {"config": kept | {"model_args": arguments}} if config else {}


def build(num_classes: int, name: str, config: Record | None = None, size: int | None = None) -> Any:
    """`config` replaces timm's defaults for this architecture. A model for one size of input is built for `size`."""
    import timm

    config = config or {}
    overlay = {key: config[key] for key in INPUT_KEYS if key in config}
    if size:
        overlay["input_size"] = (3, size, size)
    arguments = config.get("model_args", {}) | {"num_classes": num_classes}
    no_weights: Record = dict(pretrained=False, checkpoint_path=None)  # spelt out, so `arguments` cannot ask for any

    architecture = name.removeprefix("timm:")
    try:
        # create_model would also follow a name such as hf-hub:owner/name, and this one may come from a checkpoint.
        if not re.fullmatch(r"[\w.-]+", architecture) or not timm.is_model(architecture):
            raise ValueError("there is no such model; timm.list_models() has the names")
        model: Any = timm.create_model(architecture, pretrained_cfg_overlay=overlay, **no_weights, **arguments)
    except (ValueError, TypeError, AssertionError, RuntimeError) as error:  # how timm refuses a name or an argument
        raise UserError(f"{name} cannot be built ({error!s:.200}); check the name and --im_size") from None

    model.head_name = model.pretrained_cfg.get("classifier") or "head"  # a distilled model names several
    model.style = style_of(model.pretrained_cfg | overlay, name)
    model.resized = functools.partial(resized, model)
    return model


def resized(model: Any, checkpoint: Record) -> Record:
    """`checkpoint`, with the position tables resampled to this model's input, as timm does when it loads weights."""
    state, own = checkpoint["state_dict"], model.state_dict()
    tables = [name for name in own if name in state and re.search(SIZED, name) and state[name].shape != own[name].shape]
    if not tables:
        return checkpoint

    with contextlib.suppress(AttributeError, AssertionError, RuntimeError, KeyError):  # not every family can
        converted = sys.modules[type(model).__module__].checkpoint_filter_fn(dict(state), model)
        if all(converted[name].shape == own[name].shape for name in tables):
            return checkpoint | {"state_dict": state | {name: converted[name] for name in tables}}
    found = f"timm cannot bring {tables[0]} of {checkpoint['source']} to {model.style['crop']} px"
    raise UserError(f"{found}; give the --im_size and the --model that the weights are for")
