"""Write the folders that the Sintel and KITTI servers take, with the flags of train_flow.py for device and output.

python tools/flow_submission.py --checkpoint raft-sintel.pth --data datasets/Sintel --warm_start --work_dir sintel
python tools/flow_submission.py --checkpoint raft-kitti.pth --data datasets/KITTI --work_dir kitti
"""

import inspect
import itertools
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common  # first: it sets what torch and OpenCV read as they load

# isort: split
import numpy as np
import torch
from torch import Tensor, nn

import train_flow
from prediction import flows

KITTI_FRAMES = ("image_2", "colored_0", "image_0")  # 2015; 2012 in colour and in grey


def project_forward(coarse: Tensor) -> Tensor:
    """The warm start (1, 2, h, w): each vector moves to where it points, and each cell takes the nearest one."""
    cells = train_flow.pixel_grid(coarse).view(-1, 2)  # (h w, 2)
    vectors = coarse[0].flatten(1).T
    moved = cells + vectors

    size = cells[-1] + 1
    inside = ((moved > 0) & (moved < size)).all(1)
    if not inside.any():
        return torch.zeros_like(coarse)

    survivors = moved[inside]
    nearest = [(part[:, None] - survivors).square().sum(2).argmin(1) for part in cells.split(512)]  # in little memory
    return vectors[inside][torch.cat(nearest)].T.reshape(coarse.shape)


def read_frame(run: common.Run, path: str | Path) -> Tensor:
    return run.images(torch.from_numpy(common.read_image(path)).flip(2)[None])


def write_sintel(run: common.Run, model: nn.Module, root: Path) -> int:
    """PASS/SCENE/frame0001.flo for this process's scenes. Gives the number of files."""
    scenes = sorted(path for path in root.glob("*/[!.]*") if path.is_dir())
    iters = train_flow.iterations(run.args, "sintel")
    count = 0

    for scene in scenes[run.rank :: run.world]:
        warm: dict[str, Tensor] = {}
        for number, pair in enumerate(itertools.pairwise(common.list_images(scene)), 1):
            frames = [read_frame(run, path) for path in pair]
            with run.autocast():
                output = model(*frames, iters=iters, last_only=True, **warm)
            if run.args.warm_start:
                warm["start"] = project_forward(output["coarse"])

            flow = output["flows"][-1][0].permute(1, 2, 0).float().cpu().numpy()
            flows.write_flow(run.dir / scene.relative_to(root) / f"frame{number:04d}.flo", flow)
            count += 1
    return count


def write_kitti(run: common.Run, model: nn.Module, root: Path) -> int:
    """flow/000000_10.png for this process's pairs. Gives the number of files."""
    folder = next(root / name for name in KITTI_FRAMES if (root / name).is_dir())
    firsts = sorted(folder.glob("[0-9]*_10.png"))[run.rank :: run.world]

    for first in firsts:
        second = first.with_name(first.name.replace("_10.", "_11."))
        frames = torch.from_numpy(np.stack([common.read_image(first), common.read_image(second)])).flip(3)
        flow = train_flow.infer(run, model, frames[None], "kitti")[0]

        stored = (flow * 64 + 32768).round().clip(0, 65535)
        valid = np.ones(flow.shape[:2])
        common.write_image(run.dir / "flow" / first.name, np.dstack([valid, stored[..., ::-1]]).astype(np.uint16))
    return len(firsts)


def parse_args(argv: list[str] | None) -> common.Args:
    parser = common.Parser("flow", __doc__, {}, train_flow.MODELS)
    add = parser.group("testing")
    add("--warm_start", "Sintel: start each pair from the one before", False)
    add("--alternate_corr", "tile by tile, in little memory; otherwise only where memory is short", False)
    add = parser.group("model")
    add("--eval_iters", "refinements; otherwise 24 on KITTI and 32 on Sintel", None, common.COUNT, "--iters")
    parser.settings("model", network={}, crop_size=[0, 0])
    parser.show("warm_start", "eval_iters")

    args = parser.resolve(parser.typed(argv) | {"test": True}, "submission")
    if not (args.data and args.checkpoint):
        raise common.UserError("give --checkpoint, and --data: the Sintel or the KITTI folder")
    return args


@common.command()
@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    sintel = Path(args.data, "test")
    kitti = Path(args.data, "testing")
    if not sintel.is_dir() and not any((kitti / name).is_dir() for name in KITTI_FRAMES):
        raise common.UserError(f"{args.data} has neither Sintel's test nor KITTI's testing images; download them")
    if args.warm_start and not sintel.is_dir():
        raise common.UserError("--warm_start needs Sintel's sequences, and KITTI has single pairs; leave it out")

    with common.Run(args, lambda source: train_flow.read_checkpoint(source, args)) as run:
        train_flow.follow_model(run)
        model, _ = train_flow.prepare_model(run, train_flow.describe(args, run.checkpoint))
        model.eval()
        if args.warm_start and "start" not in inspect.signature(model.forward).parameters:
            raise common.UserError("--warm_start: this model takes no starting flow; leave it out")

        count = write_sintel(run, model, sintel) if sintel.is_dir() else write_kitti(run, model, kitti)
        common.log(f"wrote {sum(run.gather({run.rank: count}))} flow files to {run.dir}")


if __name__ == "__main__":
    main()
