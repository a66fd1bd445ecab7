"""Give a checkpoint of torchvision's raft_large or raft_small the names of RAFT's own, which train_flow.py loads.

python tools/convert_torchvision_raft.py raft_large_C_T_V2.pth raft.pth
"""

import argparse
import io
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common  # first: it sets what torch and OpenCV read as they load

# isort: split
import torch

from train_flow import RAFT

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


@common.command()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="torchvision's checkpoint: a file or a URL")
    parser.add_argument("out", type=Path, help="the file to write")
    args = parser.parse_args(argv)

    checkpoint = common.read_checkpoint(args.source)
    small = "mask_predictor.conv.weight" not in checkpoint["state_dict"]
    state = {rename(name, small): value for name, value in checkpoint["state_dict"].items()}
    state |= {name.replace("downsample.1", "norm3"): value for name, value in state.items()}  # RAFT stores it twice

    model = RAFT(small)
    common.load_weights(model, checkpoint | {"state_dict": state})  # checks every name and shape
    buffer = io.BytesIO()
    torch.save(model.state_dict(), buffer)
    common.write_file(args.out, buffer.getvalue())
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
