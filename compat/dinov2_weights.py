"""Meta's DINOv2 weights, as on the hub or as its own repository saves them, for models/cls/dinov2.py."""

import re

import torch

from common import Record

RENAMED = {  # the hub's spelling, or the repository's -> ours
    r"^embeddings\.": "",
    r"^position_embeddings": "pos_embed",
    r"^(patch_embeddings\.projection|patch_embed\.proj)": "patches",
    r"^encoder\.layer": "blocks",
    r"attention\.output\.dense": "proj",
    r"(attention\.attention|attn|mlp)\.": "",
    r"(?:layer_scale|ls)(\d)\.(lambda1|gamma)": r"scale\1",
    r"^layernorm": "norm",
}


def fits(state: Record) -> bool:
    on_hub = {"embeddings.mask_token", "encoder.layer.0.layer_scale1.lambda1"}
    return on_hub <= state.keys() or {"mask_token", "blocks.0.ls1.gamma"} <= state.keys()


def translate(theirs: Record) -> tuple[Record, Record]:
    """The model's options, and the weights under its names."""
    state = {}
    for name, value in theirs.items():
        for pattern, ours in RENAMED.items():
            name = re.sub(pattern, ours, name)
        state[name] = value
    del state["mask_token"]  # for pretraining only

    for name in [name for name in state if ".query." in name]:
        parts = [state.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        state[name.replace("query", "qkv")] = torch.cat(parts)

    depth = sum(name.endswith("scale1") for name in state)
    return {"name": "dinov2", "width": state["cls_token"].shape[-1], "depth": depth}, state
