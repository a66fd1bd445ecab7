"""DETR (Carion et al., 2020) on a ResNet-50, for inference alone: the boxes of the people in a picture.

It runs straight on the tensors of Hugging Face's file, in which the batch norms are frozen.
"""

import math

import common
from common import UserError

# isort: split
import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

DEFAULT = "hf:facebook/detr-resnet-50"
RESNET = "model.backbone.conv_encoder.model."
BLOCKS = 3, 4, 6, 3  # in each of the ResNet's layers
PERSON = 1  # among COCO's classes


class Detector:
    def __init__(self, source: str = DEFAULT) -> None:
        weights = common.read_checkpoint(source)["state_dict"]
        blocks = sum(name.startswith(RESNET) and name.endswith("conv3.weight") for name in weights)
        if blocks != sum(BLOCKS) or len(weights.get("class_labels_classifier.bias", ())) != 92:
            raise UserError(f"--detector {source} is no DETR-R50 with COCO's classes; give {DEFAULT}, or its file")
        self.checksum = str(common.weights_checksum({"state_dict": dict(sorted(weights.items()))}))

        for name, kernel in list(weights.items()):  # fold each batch norm into its convolution
            if name.startswith(RESNET) and kernel.ndim == 4:
                conv = name.removesuffix(".weight")
                norm = RESNET + conv.removeprefix(RESNET).replace("conv", "bn").replace("downsample.0", "downsample.1")
                scale = weights[f"{norm}.weight"] * (weights[f"{norm}.running_var"] + 1e-5).rsqrt()
                weights[name] = (kernel * scale[:, None, None, None]).contiguous(memory_format=torch.channels_last)
                weights[f"{conv}.bias"] = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale

        self.dtype = torch.bfloat16 if common.fastest_precision(torch.device("cpu")) == "bf16" else torch.float32
        self.weights = {name.removeprefix(RESNET): value.to(self.dtype) for name, value in weights.items()}

    @torch.no_grad()
    def __call__(self, image: np.ndarray, side: int) -> np.ndarray:
        """(people, 4) boxes as x, y, width, height. The BGR `image` is scaled to a longer side of `side`."""
        size = np.array(image.shape[1::-1])
        small = cv2.resize(image, np.maximum(size * side // size.max(), 32).tolist(), interpolation=cv2.INTER_AREA)
        rgb = (small[..., ::-1] / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        logits, boxes = self.forward(torch.from_numpy(rgb)[None].permute(0, 3, 1, 2))

        centres, sizes = np.hsplit(boxes.numpy(), 2)
        found = np.hstack([(centres - sizes / 2) * size, sizes * size])
        kept = cv2.dnn.NMSBoxes(found, logits.softmax(1)[:, PERSON].numpy(), 0.7, 0.6)  # small pictures get doubles
        return found[np.array(kept, int)]

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """(1, 3, H, W) -> (100, 92) logits, and (100, 4) centres and sizes in 0..1."""
        maps = self.resnet(images.to(self.dtype))
        places = sine_positions(*maps.shape[2:]).to(self.dtype)
        memory = self.linear(maps[0].flatten(1).T, "model.input_projection")  # (H W, 256)
        for number in range(6):
            layer = f"model.encoder.layers.{number}."
            memory = self.attend(memory, places, memory, places, layer + "self_attn")
            memory = self.feed_forward(memory, layer)

        queries = self.weights["model.query_position_embeddings.weight"]
        x = torch.zeros_like(queries)
        for number in range(6):
            layer = f"model.decoder.layers.{number}."
            x = self.attend(x, queries, x, queries, layer + "self_attn")
            x = self.attend(x, queries, memory, places, layer + "encoder_attn")
            x = self.feed_forward(x, layer)
        x = self.norm(x, "model.decoder.layernorm")

        hidden = self.linear(x, "bbox_predictor.layers.0").relu()
        hidden = self.linear(hidden, "bbox_predictor.layers.1").relu()
        boxes = self.linear(hidden, "bbox_predictor.layers.2").float().sigmoid()
        return self.linear(x, "class_labels_classifier").float(), boxes

    def resnet(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(self.conv(x, "conv1", 2).relu_(), 3, 2, 1)
        for layer, count in enumerate(BLOCKS, 1):
            for number in range(count):
                block = f"layer{layer}.{number}."
                stride = 2 if layer > 1 and number == 0 else 1
                y = self.conv(x, block + "conv1").relu_()
                y = self.conv(y, block + "conv2", stride).relu_()
                y = self.conv(y, block + "conv3")
                x = y.add_(x if number else self.conv(x, block + "downsample.0", stride)).relu_()
        return x

    def attend(self, x: Tensor, places: Tensor, source: Tensor, source_places: Tensor, name: str) -> Tensor:
        inputs = {"q": x + places, "k": source + source_places, "v": source}
        q, k, v = (
            self.linear(y, f"{name}.{kind}_proj").view(1, -1, 8, 32).transpose(1, 2) for kind, y in inputs.items()
        )
        heads = F.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)
        return self.norm(x + self.linear(heads, f"{name}.out_proj"), f"{name}_layer_norm")

    def feed_forward(self, x: Tensor, layer: str) -> Tensor:
        hidden = self.linear(x, layer + "fc1").relu_()
        return self.norm(x + self.linear(hidden, layer + "fc2"), layer + "final_layer_norm")

    def conv(self, x: Tensor, name: str, stride: int = 1) -> Tensor:
        kernel = self.weights[f"{name}.weight"]
        return F.conv2d(x, kernel, self.weights[f"{name}.bias"], stride, kernel.shape[2] // 2)

    def linear(self, x: Tensor, name: str) -> Tensor:
        return F.linear(x, self.weights[f"{name}.weight"].flatten(1), self.weights[f"{name}.bias"])

    def norm(self, x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, [256], self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])


def sine_positions(height: int, width: int) -> Tensor:
    """(H W, 256): sines and cosines of the row, and then of the column."""
    y, x = torch.meshgrid(torch.arange(1, height + 1) / height, torch.arange(1, width + 1) / width, indexing="ij")
    angles = torch.stack([y, x], 2)[..., None] * 2 * math.pi / 10000 ** (torch.arange(64) / 64)
    return torch.stack([angles.sin(), angles.cos()], 4).reshape(-1, 256)
