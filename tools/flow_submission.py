"""Write the folders that the Sintel and KITTI servers take, with the flags of train_flow.py for device and output.

python tools/flow_submission.py --checkpoint raft-sintel.pth --data datasets/Sintel --warm_start --work_dir sintel
python tools/flow_submission.py --checkpoint raft-kitti.pth --data datasets/KITTI --work_dir kitti
"""

import itertools
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common
import train_flow

KITTI_FRAMES = ("image_2", "colored_0", "image_0")  # 2015; 2012 in colour and in grey


def project_forward(coarse: Tensor) -> Tensor:
    """The warm start (1, 2, h, w): each vector moves to where it points, and each cell takes the nearest one."""
    cells, vectors = train_flow.pixel_grid(coarse).view(-1, 2), coarse[0].flatten(1).T
    moved, size = cells + vectors, cells[-1] + 1
    inside = ((moved > 0) & (moved < size)).all(1)
    if not inside.any():
        return torch.zeros_like(coarse)
    nearest = torch.cat([(part[:, None] - moved[inside]).square().sum(2).argmin(1) for part in cells.split(512)])
    return vectors[inside][nearest].T.reshape(coarse.shape)


def read_frame(run: common.Run, path: str | Path) -> Tensor:
    return run.images(torch.from_numpy(common.read_image(path)).flip(2)[None])


def write_sintel(run: common.Run, model: train_flow.RAFT, root: Path) -> int:
    scenes, count = sorted(path for path in root.glob("*/[!.]*") if path.is_dir()), 0
    for scene in scenes[run.rank :: run.world]:
        start = None
        for number, pair in enumerate(itertools.pairwise(common.list_images(scene)), 1):
            frames = (read_frame(run, path) for path in pair)
            output = model(*frames, iters=train_flow.iterations(run.args, "sintel"), start=start, last_only=True)
            start = project_forward(output["coarse"]) if run.args.warm_start else None
            flow = output["flows"][-1][0].permute(1, 2, 0).cpu().numpy()
            train_flow.write_flow(run.dir / scene.relative_to(root) / f"frame{number:04d}.flo", flow)
            count += 1
    return count


def write_kitti(run: common.Run, model: train_flow.RAFT, root: Path) -> int:
    folder = next(root / name for name in KITTI_FRAMES if (root / name).is_dir())
    firsts = sorted(folder.glob("[0-9]*_10.png"))[run.rank :: run.world]
    for first in firsts:
        second = first.with_name(first.name.replace("_10.", "_11."))
        frames = torch.from_numpy(np.stack([common.read_image(first), common.read_image(second)])).flip(3)
        flow = torch.from_numpy(train_flow.infer(run, model, frames[None], "kitti")[0])
        stored = F.pad((flow * 64 + 32768).round().clamp(0, 65535), (0, 1), value=1).flip(2)  # valid, v, u
        common.write_image(run.dir / "flow" / first.name, stored.numpy().astype(np.uint16))
    return len(firsts)


@common.command()
@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = common.Parser("flow", __doc__, {})
    parser.group("testing")("--warm_start", "Sintel: start each pair from the one before", False)
    parser.settings("model", iters=12, eval_iters=None)
    args = parser.resolve(parser.typed(argv) | {"test": True}, "submission")
    if not (args.data and args.checkpoint):
        raise common.UserError("give --checkpoint, and --data: the Sintel or the KITTI folder")
    sintel, kitti = Path(args.data, "test"), Path(args.data, "testing")
    if not (sintel.is_dir() or any((kitti / name).is_dir() for name in KITTI_FRAMES)):
        raise common.UserError(f"{args.data} has neither Sintel's test nor KITTI's testing images; download them")
    with common.Run(args) as run:
        assert run.checkpoint
        run.prepare(model := train_flow.RAFT(**train_flow.read_architecture(run.checkpoint)).eval())
        count = write_sintel(run, model, sintel) if sintel.is_dir() else write_kitti(run, model, kitti)
        common.log(f"wrote {sum(run.gather({run.rank: count}))} flow files to {run.dir}")


if __name__ == "__main__":
    main()
