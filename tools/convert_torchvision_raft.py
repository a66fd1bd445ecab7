"""Give a checkpoint of torchvision's raft_large or raft_small RAFT's own names, for the original code.

python tools/convert_torchvision_raft.py raft_large_C_T_V2.pth raft.pth
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common  # first: it sets what torch and OpenCV read as they load

# isort: split
import torch

import train_flow


@common.command()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="torchvision's checkpoint: a file, a URL or a name")
    parser.add_argument("out", type=Path, help="the file to write")
    args = parser.parse_args(argv)
    if args.out.exists():
        raise common.UserError(f"{args.out} exists; give another name, or remove it")

    model = train_flow.load_model(args.source)  # checks every name and shape
    with common.replacing(args.out) as file:
        torch.save(model.state_dict(), file)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
