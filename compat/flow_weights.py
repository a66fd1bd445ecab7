"""torchvision's RAFTs: where they are published, and their tensors under the names of RAFT's own code."""

import re
from typing import Any

# Each file's name ends in the first digits of its sha256. V1 are the authors' weights, V2 torchvision's retraining.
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
WEIGHTS = {
    name: (f"https://download.pytorch.org/models/{name}-{digest}.pth", digest) for name, digest in DIGESTS.items()
}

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


def rename(name: str, small: bool) -> str:
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return re.sub(r"(gru\.conv\w)1", r"\1", name) if small else name


def from_torchvision(state: dict[str, Any]) -> dict[str, Any]:
    small = "mask_predictor.conv.weight" not in state
    state = {rename(name, small): value for name, value in state.items()}
    return state | {name.replace("downsample.1", "norm3"): value for name, value in state.items()}  # stored twice
