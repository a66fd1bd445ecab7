"""Other projects' flow weights: RAFT's, torchvision's, and those that a file in models/flow/ recognises."""

from collections.abc import Callable
from typing import Any

import common
from common import Args, Record, UserError
from compat import published

# torchvision's. Each file's name ends in the first digits of its sha256. V1 are the authors' weights, V2 its own.
DIGESTS = {
    "raft_small_C_T_V1": "ad48884c",
    "raft_small_C_T_V2": "01064c6d",
    "raft_large_C_T_V1": "22a6c225",
    "raft_large_C_T_V2": "1bb1363a",
    "raft_large_C_T_SKHT_V1": "0b8c9e55",
    "raft_large_C_T_SKHT_V2": "ff5fadd5",
    "raft_large_C_T_SKHT_K_V1": "4a6a5039",
    "raft_large_C_T_SKHT_K_V2": "b5c70766",
}
WEIGHTS = {name: f"https://download.pytorch.org/models/{name}-{digest}.pth" for name, digest in DIGESTS.items()}

RENAMES = {  # applied in this order
    r"^feature_encoder": "fnet",
    r"^context_encoder": "cnet",
    r"net\.conv\.": "net.conv2.",
    r"convnormrelu\.": "convnormrelu1.",
    r"convnormrelu(\d)\.0": r"conv\1",
    r"convnormrelu(\d)\.1": r"norm\1",
    r"motion_encoder\.conv(?:(c)orr|(f)low)?(\d?)\.0": r"encoder.conv\1\2\3",
    r"recurrent_block\.convgru(\d)\.conv(\w)": r"gru.conv\2\1",
    r"^mask_predictor\.convrelu\.0": "update_block.mask.0",
    r"^mask_predictor\.conv\.": "update_block.mask.2.",
}


def from_torchvision(state: Record) -> Record:
    renames = RENAMES if "mask_predictor.conv.weight" in state else RENAMES | {r"(gru\.conv\w)1": r"\1"}  # one GRU
    state = published.renamed(state, renames)
    return state | {name.replace("downsample.1", "norm3"): value for name, value in state.items()}  # stored twice


def recognise(state: Record, source: str) -> Record:
    """The options of `train_flow.build_model`."""
    if "enet.conv1.weight" in state:
        raise UserError(f"{source} is for event cameras, as DCEIFlow is; use projects/train_events.py")
    if "update_block.flow_head.conv1.weight" in state:
        return {"small": len(state["update_block.flow_head.conv1.weight"]) == 128}

    for name in common.model_files("flow"):
        module = common.import_model("flow", name)
        if hasattr(module, "read_architecture") and (found := module.read_architecture(state)):
            return found
    raise UserError(f"{source} is not a RAFT checkpoint; check --checkpoint, or give its model's file in --model")


def translate(checkpoint: Any, args: Args | None, build: Callable) -> Record:
    """A checkpoint or its name -> with our tensors' names and a spec."""
    if isinstance(checkpoint, str):
        checkpoint = published.fetch(checkpoint, WEIGHTS, "docs/flow.md", DIGESTS.get(checkpoint, ""))
    state = checkpoint["state_dict"]

    if args and "model" in args.typed and (args.model_file or args.model in common.model_files("flow")):
        options = {"name": args.model} | args.network
    else:
        options = recognise(state, checkpoint["source"])

    if "name" in options:
        model = build(options, args and args.model_file)
        state = model.rename(state) if hasattr(model, "rename") else state
    elif "feature_encoder.convnormrelu.0.weight" in state:
        state = from_torchvision(state)
    return checkpoint | {"state_dict": state, "spec": {"model": options}}
