"""DINOv2 (Oquab et al. 2023) with a linear head on its class token: --checkpoint hf:facebook/dinov2-small."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PATCH = 14
GRID = 37  # the position table is for 518 px
HEAD_WIDTH = 64


def resampling(cells: int, device: torch.device) -> Tensor:
    """(cells, GRID): antialiased bicubic resizing along one axis. As a matrix, it exports and runs on any device."""
    scale = GRID / cells
    centres = (torch.arange(cells, device=device)[:, None] + 0.5) * scale
    d = (torch.arange(GRID, device=device) + 0.5 - centres).abs() / max(scale, 1)
    weights = torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, -0.5 * (d - 1) * (2 - d).relu() ** 2)  # Keys's cubic
    return weights / weights.sum(1, keepdim=True)


class Block(nn.Module):
    """Attention and an MLP, each normalised first and scaled by a learnt vector."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.scale1 = nn.Parameter(torch.ones(width))
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.fc1 = nn.Linear(width, 4 * width)
        self.fc2 = nn.Linear(4 * width, width)
        self.scale2 = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        tokens = int(x.shape[1])
        qkv = self.qkv(self.norm1(x)).reshape(-1, tokens, 3 * self.width // HEAD_WIDTH, HEAD_WIDTH)
        query, key, value = qkv.transpose(1, 2).split(self.width // HEAD_WIDTH, 1)  # each (N, heads, tokens, 64)
        attended = F.scaled_dot_product_attention(query, key, value, scale=HEAD_WIDTH**-0.5)

        x = x + self.scale1 * self.proj(attended.transpose(1, 2).reshape(-1, tokens, self.width))
        return x + self.scale2 * self.fc2(F.gelu(self.fc1(self.norm2(x))))


class DINOv2(nn.Module):
    """(N, 3, H, W), normalised RGB -> (N, classes) logits."""

    head_name = "head"
    style = dict(crop=224, resize=224, filter="bicubic", bgr=False, shift=False)
    style |= dict(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])

    def __init__(self, num_classes: int, width: int = 384, depth: int = 12) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, PATCH, PATCH)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + GRID**2, width))  # the class token's, then row by row
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.head = nn.Linear(width, num_classes)

    def positions(self, rows: int, columns: int) -> Tensor:
        """(rows * columns, width)"""
        device = self.pos_embed.device
        table = resampling(rows, device) @ self.pos_embed[0, 1:].reshape(GRID, -1)
        table = resampling(columns, device) @ table.reshape(rows, GRID, -1)
        return table.flatten(0, 1)

    def forward(self, images: Tensor) -> Tensor:
        height, width = map(int, images.shape[2:])
        if height % PATCH or width % PATCH:  # the last patches are filled with the mean colour, as timm can do
            images = F.pad(images, (0, -width % PATCH, 0, -height % PATCH))

        patches = self.patches(images).float()  # the sum over the blocks stays in float32
        x = patches.flatten(2).transpose(1, 2) + self.positions(*map(int, patches.shape[2:]))
        first = torch.zeros_like(x[:, :1]) + (self.cls_token + self.pos_embed[:, :1])
        return self.head(self.norm(self.blocks(torch.cat([first, x], 1))[:, 0]))


build = DINOv2
