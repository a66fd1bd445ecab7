"""SEA-RAFT (Wang, Lipson and Deng, ECCV 2024), with its mixture loss and its stages.

It differs from RAFT in four ways: ResNet encoders, a first flow regressed from both frames, ConvNeXt blocks in place of
the GRU, and a loss that lets the model say where it is unsure. The names are those of the original's checkpoints.
"""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NAMES = ("sea_raft_s", "sea_raft_m")
DEPTHS = {"sea_raft_s": (2, 2, 2), "sea_raft_m": (3, 4, 6)}  # the first three stages of ResNet-18 and ResNet-34
WIDTH = 128  # of the hidden state, the context and the motion features
LEVELS = 4
RADIUS = 4
VOLUME_BYTES = 2**30  # without gradients, a larger correlation volume is computed in strips of this size

Record = dict[str, Any]

# ---------------------------------------------------------------- what it changes in train_flow.py's recipes

# The original ran on eight GPUs, and never freezes batch norm. Sets, scales and flips are those of RAFT's stages.
LATER = dict(crop_size=[432, 960], batch_size=32, gpu_batch=4, lr=4e-4, weight_decay=1e-5, gamma=0.85, freeze_bn=False)
STAGES: dict[str | None, Record] = {
    "chairs": dict(batch_size=16, gpu_batch=2, lr=2.5e-4),
    "things": dict(LATER, total_iter=120_000),
    "sintel": dict(LATER, total_iter=300_000, mix={"sintel": 20, "kitti": 80, "hd1k": 30, "things_clean": 1}),
    "kitti": dict(LATER, total_iter=10_000, batch_size=16, gpu_batch=2, lr=1e-4),
}


def settings(recipe: str | None) -> Record:
    return dict(iters=4, eval_iters=4, loss=["mixture"], loss_weights=[1]) | STAGES.get(recipe, {})


# ---------------------------------------------------------------- loss


def mixture_loss(output: Record, truth: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """Each component's negative log likelihood under two Laplace distributions: one of scale 1, and a wider one."""
    terms = []
    for flow, mixture in zip(output["flows"], output["mixtures"], strict=True):
        wide_logit, narrow_logit, log_scale, _ = mixture.split(1, 1)  # the original clamps the second log scale to 0
        log_scale = log_scale.clamp(0, 10)
        odds = wide_logit - narrow_logit  # only their difference counts
        error = (flow - truth).abs()

        # -log(p exp(-error / scale) / 2 scale + (1 - p) exp(-error) / 2), where p = sigmoid(odds)
        likelihood = torch.logaddexp(odds - log_scale - error * (-log_scale).exp(), -error)
        terms.append(((F.softplus(odds) + math.log(2) - likelihood) * mask).sum())

    total = torch.stack([gamma**age * term for age, term in enumerate(reversed(terms))]).sum()
    return total / (2 * mask.sum()).clamp(min=1)


# ---------------------------------------------------------------- model


def conv(c_in: int, c_out: int, kernel: int = 3, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(c_in, c_out, kernel, stride, padding=kernel // 2, groups=groups)


class ResidualBlock(nn.Module):
    def __init__(self, c_in: int, c_out: int, stride: int) -> None:
        super().__init__()
        self.conv1 = conv(c_in, c_out, 3, stride)
        self.conv2 = conv(c_out, c_out)
        self.bn1 = nn.BatchNorm2d(c_out)
        self.bn2 = nn.BatchNorm2d(c_out)

        shortcut = nn.Sequential()
        if stride > 1:
            self.bn3 = nn.BatchNorm2d(c_out)  # checkpoints hold it under both names
            shortcut.extend([conv(c_in, c_out, 1, stride), self.bn3])
        self.downsample = shortcut

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        return (y + self.downsample(x)).relu_()


class Encoder(nn.Sequential):
    """A ResNet without its max-pool and its last stage: (N, c_in, H, W) -> (N, 256, H/8, W/8)"""

    def __init__(self, c_in: int, depths: tuple[int, ...]) -> None:
        super().__init__()

        def layer(c_in: int, c_out: int, stride: int, depth: int) -> nn.Module:
            first = ResidualBlock(c_in, c_out, stride)
            return nn.Sequential(first, *(ResidualBlock(c_out, c_out, 1) for _ in range(depth - 1)))

        self.conv1 = conv(c_in, 64, 7, stride=2)
        self.bn1 = nn.BatchNorm2d(64)
        self.relu = nn.ReLU(inplace=True)
        self.layer1 = layer(64, 64, 1, depths[0])
        self.layer2 = layer(64, 128, 2, depths[1])
        self.layer3 = layer(128, 256, 2, depths[2])
        self.final_conv = conv(256, 2 * WIDTH, 1)

        for module in self.modules():
            if isinstance(module, nn.Conv2d) and module.bias is not None:
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
                nn.init.zeros_(module.bias)


class Correlation:
    """How well each pixel of frame 1 matches a window of frame 2, at several scales. Always float32."""

    def __init__(self, first: Tensor, second: Tensor) -> None:
        self.queries = first.flatten(2).transpose(1, 2) / math.sqrt(first.shape[1])  # (N, h w, C)
        steps = torch.arange(-RADIUS, RADIUS + 1, device=first.device, dtype=torch.float32)
        self.window = torch.stack(torch.meshgrid(steps, steps, indexing="ij"), -1).view(-1, 2)  # x is the slow index

        # The original's bilinear halving is this average. A level without pixels is zero.
        self.levels = [second]
        for _ in range(LEVELS - 1):
            last = self.levels[-1]
            self.levels.append(F.avg_pool2d(last, 2) if min(last.shape[2:]) > 1 else torch.zeros_like(last))

        # The volume of large frames is not kept, but computed again for each lookup, `strip` pixels at a time.
        n, pixels, _ = self.queries.shape
        self.strip = pixels if torch.is_grad_enabled() else max(1, VOLUME_BYTES // (4 * n * pixels))
        self.volumes = self.correlate(self.queries) if self.strip >= pixels else []

    def correlate(self, queries: Tensor) -> list[Tensor]:
        """(N, P, C) -> (N P, 1, H, W) for each level"""
        with torch.autocast(queries.device.type, enabled=False):
            return [(queries @ level.flatten(2)).view(-1, 1, *level.shape[2:]) for level in self.levels]

    def look_up(self, volumes: list[Tensor], targets: Tensor) -> Tensor:
        """Bilinear, zero outside: (N, P, 2) -> (N, P, levels x window)"""
        found = []
        for i, volume in enumerate(volumes):
            height, width = volume.shape[2:]
            x, y = (targets.reshape(-1, 1, 1, 2) / 2**i + self.window).unbind(-1)
            grid = torch.stack([(2 * x + 1) / width - 1, (2 * y + 1) / height - 1], -1)  # the edges are at -1 and 1
            with torch.autocast(volume.device.type, enabled=False):
                found.append(F.grid_sample(volume, grid, align_corners=False))
        return torch.cat(found, 3).view(*targets.shape[:2], -1)

    def __call__(self, flow: Tensor) -> Tensor:
        """The matches around where `flow` points: (N, 2, h, w) -> (N, levels x window, h, w)"""
        n, _, h, w = flow.shape
        xs = torch.arange(w, device=flow.device, dtype=torch.float32)
        ys = torch.arange(h, device=flow.device, dtype=torch.float32)
        grid = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)
        targets = (grid + flow.permute(0, 2, 3, 1)).flatten(1, 2)  # (N, h w, 2)

        if self.volumes:
            found = self.look_up(self.volumes, targets)
        else:
            strips = zip(self.queries.split(self.strip, 1), targets.split(self.strip, 1), strict=True)
            found = torch.cat([self.look_up(self.correlate(queries), part) for queries, part in strips], 1)
        return found.view(n, h, w, -1).permute(0, 3, 1, 2)


class MotionEncoder(nn.Module):
    """The flow so far and the matches around it -> (N, WIDTH, h, w), of which the last two are that flow."""

    def __init__(self) -> None:
        super().__init__()
        self.convc1 = conv(LEVELS * (2 * RADIUS + 1) ** 2, 256, 1)
        self.convc2 = conv(256, 192)
        self.convf1 = conv(2, 128, 7)
        self.convf2 = conv(128, 64)
        self.conv = conv(192 + 64, WIDTH - 2)

    def forward(self, flow: Tensor, matches: Tensor) -> Tensor:
        matches = self.convc1(matches).relu_()
        matches = self.convc2(matches).relu_()

        moves = self.convf1(flow).relu_()
        moves = self.convf2(moves).relu_()

        motion = self.conv(torch.cat([matches, moves], 1)).relu_()
        return torch.cat([motion, flow.to(motion.dtype)], 1)


class RefineBlock(nn.Module):
    """A ConvNeXt block on (hidden, context, motion), and a 1x1 convolution from there to the next hidden state."""

    def __init__(self) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((3 * WIDTH,), 1e-6))
        self.dwconv = conv(3 * WIDTH, 3 * WIDTH, 7, groups=3 * WIDTH)
        self.norm = nn.LayerNorm(3 * WIDTH, eps=1e-6)
        self.pwconv1 = nn.Linear(3 * WIDTH, 4 * WIDTH)
        self.pwconv2 = nn.Linear(4 * WIDTH, 3 * WIDTH)
        self.final = conv(3 * WIDTH, WIDTH, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)  # channels_last, in a spelling that NPUs take
        y = self.dwconv(x).permute(0, 2, 3, 1)
        y = F.gelu(self.pwconv1(self.norm(y)))  # (N, h, w, 512)

        # final(x + gamma pwconv2(y)) is linear, so y goes straight to 128 channels: a third of pwconv2's work.
        with torch.autocast(x.device.type, enabled=False):
            scaled = self.final.weight.flatten(1) * self.gamma
            weight = scaled @ self.pwconv2.weight
            bias = (scaled * self.pwconv2.bias).sum(1)
        return self.final(x) + F.linear(y, weight, bias).permute(0, 3, 1, 2)


class SeaRAFT(nn.Module):
    """Two (N, 3, H, W) RGB frames in 0..255, of any size -> a dict of tensors; see `forward`."""

    losses: ClassVar[Record] = {"mixture": mixture_loss}
    # All that an ImageNet ResNet lacks, and which is reinitialised when training starts from one.
    head_names = r"init_conv|upsample_weight|flow_head|update_block|.net\.final_conv|.*(conv\d|downsample\.0)\.bias"

    def __init__(self, depths: tuple[int, ...]) -> None:
        super().__init__()
        # cnet gives the first hidden state and the context, from both frames; fnet, the features to match.
        self.cnet = Encoder(6, depths)
        self.init_conv = conv(2 * WIDTH, 2 * WIDTH)
        self.upsample_weight = nn.Sequential(conv(WIDTH, 256), nn.ReLU(inplace=True), conv(256, 9 * 64, 1))
        self.flow_head = nn.Sequential(conv(WIDTH, 256), nn.ReLU(inplace=True), conv(256, 2 + 4))
        self.fnet = Encoder(3, depths)

        self.update_block: Any = nn.ModuleDict()
        self.update_block.encoder = MotionEncoder()
        self.update_block.refine = nn.ModuleList([RefineBlock(), RefineBlock()])

    def upsample(self, maps: Tensor, hidden: Tensor) -> Tensor:
        """(N, C, h, w) -> (N, C, 8h, 8w): each of a cell's 64 pixels is a learnt convex mix of the nine cells near."""
        n, c, h, w = maps.shape
        logits = 0.25 * self.upsample_weight(hidden).float()
        mix = logits.permute(0, 2, 3, 1).reshape(-1, 9, 64).softmax(1)  # (N h w, 9, 64)
        near = F.unfold(maps, 3, padding=1).transpose(1, 2).contiguous().view(-1, c, 9)  # (N h w, C, 9)
        with torch.autocast(maps.device.type, enabled=False):
            fine = (near @ mix).view(n, h, w, c, 8, 8)
        return fine.permute(0, 3, 1, 4, 2, 5).reshape(n, c, 8 * h, 8 * w)

    def forward(self, frame1: Tensor, frame2: Tensor, iters: int = 4, last_only: bool = False) -> Record:
        """Gives "flows", `iters` + 1 of (N, 2, H, W); for each, "mixtures" of (N, 4, H, W), which are two logits and
        two log scales; and both frames' "features". `last_only` upsamples just the last of them."""
        height, width = frame1.shape[2:]
        frames, top, left = pad_frames(torch.cat([frame1, frame2], 1) / 127.5 - 1)
        hidden, context = self.init_conv(self.cnet(frames)).chunk(2, 1)

        first, second = (self.fnet(frame).float() for frame in frames.chunk(2, 1))  # each under its own batch norm
        correlation = Correlation(first, second)

        flow = torch.zeros_like(first[:, :2])  # on the 1/8 grid
        outputs = []
        for iteration in range(iters + 1):
            if iteration:  # the first flow comes from cnet alone
                flow = flow.detach()
                motion = self.update_block.encoder(flow, correlation(flow))
                for block in self.update_block.refine:
                    hidden = block(torch.cat([hidden, context, motion], 1))

            step, mixture = self.flow_head(hidden).float().split([2, 4], 1)
            flow = flow + step
            if iteration == iters or not last_only:
                fine = self.upsample(torch.cat([8 * flow, mixture], 1), hidden)
                outputs.append(fine.narrow(2, top, height).narrow(3, left, width).split([2, 4], 1))

        flows, mixtures = map(list, zip(*outputs, strict=True))
        return {"flows": flows, "mixtures": mixtures, "features": torch.cat([first, second])}

    def rename(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """A checkpoint of the original's, or an ImageNet ResNet for both encoders, under this model's names."""
        if "conv1.weight" in state:
            trunk = {name: value for name, value in state.items() if not name.startswith(("layer4.", "fc."))}
            state = {f"{net}.{name}": value for net in ("fnet", "cnet") for name, value in trunk.items()}
            state["cnet.conv1.weight"] = trunk["conv1.weight"].repeat(1, 2, 1, 1)  # the same for each frame

        # A shortcut's batch norm has two names, of which safetensors files and ResNets hold one.
        for one, other in ((".bn3.", ".downsample.1."), (".downsample.1.", ".bn3.")):
            state = {name.replace(one, other): value for name, value in state.items()} | state
        return state


def pad_frames(frames: Tensor) -> tuple[Tensor, int, int]:
    """Repeat the edges until the sides are multiples of 8, and 16 at least. Also gives the top and left margins."""
    down, across = (max(-side % 8, 16 - side) for side in frames.shape[2:])
    top = down // 2
    left = across // 2
    if down or across:
        frames = F.pad(frames, (left, across - left, top, down - top), "replicate")
    return frames, top, left


def read_architecture(state: dict[str, Tensor]) -> Record | None:
    if "init_conv.weight" not in state:
        return None
    return {"name": "sea_raft_m" if "fnet.layer3.2.conv1.weight" in state else "sea_raft_s"}


def build(name: str = "sea_raft_s") -> nn.Module:
    return SeaRAFT(DEPTHS[name])
