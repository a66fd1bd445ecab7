"""A variant of train_flow.py's RAFT that starts to learn in minutes on a CPU, with its `matching` loss.

It has fewer correlation `levels`, an update block `thin` times narrower, and `relative` matches: of features of one
length, less frame 1's matches with itself. Those are zero where nothing moves and where the picture is flat, which RAFT
takes thousands of steps to learn.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import train_flow
from common import Record, UserError
from train_flow import Correlation, conv, pixel_grid

NAMES = ("quick_raft",)
LIMITS = {"levels": range(1, 9), "thin": range(1, 33), "small": range(2), "relative": range(2)}


def settings(recipe: str | None) -> Record:
    values: Record = dict(iters=4, eval_iters=4, loss=["l1", "matching"], loss_weights=[1, 2])
    if recipe in ("demo", "small"):
        values |= dict(crop_size=[128, 128], lr=4e-3, weight_decay=0.1, hard_pairs=False)
    return values


def matching_loss(output: Record, truth: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """Cross-entropy of the correlation at the true match. It teaches the features directly, which spares a new model
    its first thousand steps at zero flow's score."""
    if "features" not in output:
        raise UserError('--loss matching needs a model that gives "features"; use --loss l1')
    first, second = output["features"].float().chunk(2)

    size = first.shape[2:]
    targets = pixel_grid(first) + F.interpolate(truth, size, mode="bilinear").permute(0, 2, 3, 1) / 8  # (N, h, w, 2)
    known = F.interpolate(mask, size, mode="bilinear").flatten() > 0.99

    volume = train_flow.correlate(first, second)
    log_probabilities = volume.flatten(1).log_softmax(1).view_as(volume)
    at_match = train_flow.sample(log_probabilities, targets.reshape(-1, 1, 2)).flatten()
    return -(at_match * known).mean()


LOSSES = {"matching": matching_loss}


class QuickRAFT(train_flow.RAFT):
    def __init__(self, small: bool = False, levels: int = 4, thin: int = 1, relative: bool = False) -> None:
        super().__init__(small)
        self.levels = levels
        self.relative = relative

        widths = (96, 64, 80, 128, 96, 96, 64, 32) if small else (128, 128, 126, 256, 256, 192, 128, 64)
        self.hidden, context, motion, head, c1, c2, f1, f2 = (width // thin for width in widths)
        self.cnet = train_flow.Encoder(self.hidden + context, nn.Identity if small else nn.BatchNorm2d, small)

        block = self.update_block
        block.encoder.convc1 = conv(levels * (2 * self.radius + 1) ** 2, c1, 1)
        block.encoder.convf1 = conv(2, f1, 7)
        block.encoder.convf2 = conv(f1, f2)
        block.encoder.conv = conv(c2 + f2, motion)
        block.gru = train_flow.GRU(self.hidden, self.hidden + context + motion + 2, small)
        block.flow_head = nn.ModuleDict({"conv1": conv(self.hidden, head), "conv2": conv(head, 2)})
        if not small:
            block.encoder.convc2 = conv(c1, c2)
            block.mask = nn.Sequential(conv(self.hidden, head), nn.ReLU(), conv(head, 9 * 64, 1))

    def forward(
        self, frame1: Tensor, frame2: Tensor, iters: int = 12, start: Tensor | None = None, last_only: bool = False
    ) -> Record:
        if not self.relative:
            return super().forward(frame1, frame2, iters, start, last_only)

        n, _, height, width = frame1.shape
        tiled = self.needs_tiles(frame1, volumes=2)
        frames, top, left = train_flow.pad_frames(torch.cat([frame1, frame2]) / 127.5 - 1)
        features = torch.cat([self.fnet(part) for part in frames.chunk(2 if tiled else 1)]).float()
        features = F.normalize(features) * features.shape[1] ** 0.5

        block = self.update_block
        context = self.cnet(frames[:n])
        hidden = context[:, : self.hidden].tanh()
        terms = block.gru.prepare(context[:, self.hidden :].relu())

        grid = pixel_grid(hidden)
        correlation = Correlation(features[:n], features[n:], self.levels, self.radius, tiled)
        at_rest = Correlation(features[:n], features[:n], self.levels, self.radius, tiled)(grid.expand(n, -1, -1, -1))

        flow = torch.zeros_like(features[:n, :2]) if start is None else start
        flows = []
        for iteration in range(1, iters + 1):
            flow = flow.detach()
            matches = correlation(grid + flow.permute(0, 2, 3, 1)) - at_rest
            hidden = block.gru(hidden, block.encoder(flow, matches), terms)
            flow = flow + block.flow_head.conv2(block.flow_head.conv1(hidden).relu_())

            if iteration == iters or not last_only:
                flows.append(self.upsample(flow, hidden).narrow(2, top, height).narrow(3, left, width))
        return {"flows": flows, "coarse": flow, "features": features}


def build(name: str | None = None, **options: Any) -> nn.Module:
    """By its name it has all three changes; as RAFT with --network, only those that are given."""
    for key, value in options.items():
        if not isinstance(value, int) or value not in LIMITS.get(key, ()):
            raise UserError(f"--network: RAFT takes levels (1 to 8), thin (1 to 32) and relative, not {key} = {value}")
    usual: Record = dict(small=True, levels=2, thin=2, relative=True) if name else {}
    return QuickRAFT(**usual | options)
