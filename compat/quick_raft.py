"""A variant of RAFT that starts to learn in minutes on a CPU, and its loss. Stored runs of `demo` and `small` are such.

It has fewer correlation `levels`, an update block `thin` times narrower, and `relative` matches: of features of one
length, less frame 1's matches with itself. Those are zero where nothing moves and where the picture is flat, which RAFT
takes thousands of steps to learn.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common import Record, UserError

LIMITS = {"levels": range(1, 9), "thin": range(1, 33), "small": range(2), "relative": range(2)}


def matching_loss(output: Record, truth: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """Cross-entropy of the correlation at the true match. It teaches the features directly, which spares a new model
    its first thousand steps at zero flow's score."""
    if "features" not in output:
        raise UserError('--loss matching needs a model that gives "features"; use --loss l1')
    first, second = output["features"].float().chunk(2)
    _, channels, height, width = first.shape
    volume = first.flatten(2).transpose(1, 2) / channels**0.5 @ second.flatten(2)
    log_probabilities = volume.log_softmax(2).view(-1, 1, height, width)

    u, v = F.interpolate(truth, (height, width), mode="bilinear").unbind(1)
    x = torch.arange(width, device=u.device) + u / 8
    y = torch.arange(height, device=u.device)[:, None] + v / 8
    targets = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)  # the edges are at -1 and 1
    at_match = F.grid_sample(log_probabilities, targets.view(-1, 1, 1, 2), align_corners=False).flatten()

    known = F.interpolate(mask, (height, width), mode="bilinear").flatten() > 0.99
    return -(at_match * known).mean()


def narrow(model: Any, small: bool, thin: int) -> None:
    """Put narrower convolutions in place of the update block's, and of the one that feeds it."""
    widths = (96, 64, 80, 128, 96, 96, 64, 32) if small else (128, 128, 126, 256, 256, 192, 128, 64)
    hidden, context, motion, head, c1, c2, f1, f2 = (width // thin for width in widths)
    channels = {  # in and out, by the end of a name; 0 stays as it is
        "cnet.conv2": (0, hidden + context),
        "convc1": (0, c1),
        "convc2": (c1, c2),
        "convf1": (0, f1),
        "convf2": (f1, f2),
        "encoder.conv": (c2 + f2, motion),
        r"gru\.\w+": (hidden + context + motion + 2, hidden),
        "(flow_head.conv1|mask.0)": (hidden, head),
        "(flow_head.conv2|mask.2)": (head, 0),
    }
    for name, old in list(model.named_modules()):
        for ending, (c_in, c_out) in channels.items():
            if re.search(f"{ending}$", name):
                new = nn.Conv2d(c_in or old.in_channels, c_out or old.out_channels, old.kernel_size, 1, old.padding)
                model.set_submodule(name, new)

    nn.init.kaiming_normal_(model.cnet.conv2.weight, mode="fan_out", nonlinearity="relu")
    model.hidden = hidden
    model.update_block.gru.widths = [hidden, context, motion + 2]


def build(raft: Any, **options: Any) -> nn.Module:
    """`raft` is the script's class."""
    for key, value in options.items():
        if not isinstance(value, int) or value not in LIMITS.get(key, ()):
            raise UserError(f"--network: RAFT takes levels (1 to 8), thin (1 to 32) and relative, not {key} = {value}")

    class RelativeRAFT(raft):
        def correlation(self, first: Tensor, second: Tensor) -> Callable:
            n, _, height, width = first.shape
            xs, ys = (torch.arange(side, device=first.device).float() for side in (width, height))
            grid = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1).expand(n, -1, -1, -1)
            matches = super().correlation(first, second)
            at_rest = super().correlation(first, first)(grid)
            return lambda targets: matches(targets) - at_rest

    model = (RelativeRAFT if options.get("relative") else raft)(options["small"], options.get("levels", 4))
    narrow(model, options["small"], options.get("thin", 1))
    if options.get("relative"):
        model.fnet.register_forward_hook(lambda _, __, found: F.normalize(found.float()) * found.shape[1] ** 0.5)
    return model
