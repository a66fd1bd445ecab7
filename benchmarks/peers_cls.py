"""train_cls.py's probe and finetune beside a plain linear probe, on parts of CIFAR-10's first five classes."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import common
import train_cls
from benchmarks import peers
from readers import cifar

SETS = {"few": ([12] * 5, 1), "unbalanced": ([120, 20, 10, 5, 5], 20)}  # to train on, and in val/ a class
DINOV2 = "--checkpoint hf:facebook/dinov2-small --im_size 224"
RESNET = "--checkpoint hf:timm/resnet18.a1_in1k --im_size 64"
ROWS = [("few", DINOV2, "probe"), ("unbalanced", RESNET, "probe"), ("unbalanced", RESNET, "finetune")]


def write_sets(data: Path, out: Path, seed: int) -> None:
    """Each seed draws other pictures, in file order. val/ comes from the end of the training batches."""
    _, splits = cifar.read(data / "cifar10_subset", testing=False)
    for label in range(5):
        train, test = ([image for image, its in items if its == label] for items in splits.values())
        parts = {"test": test}
        for name, (counts, val) in SETS.items():
            drawn = seed * counts[label] + np.arange(counts[label])
            parts[f"{name}/train"] = [train[i] for i in drawn % (len(train) - val)]
            parts[f"{name}/val"] = train[-val:]

        for part, images in parts.items():
            for number, image in enumerate(images):
                common.write_image(out / f"{part}/{label}/{number}.png", image)


def features(predictor: Any, head: Any, folder: Path) -> tuple[Tensor, Tensor]:
    """What the head is given for each picture, and the labels. In bf16 where that is faster."""
    files = sorted(folder.glob("*/*.png"))
    crops = torch.from_numpy(np.stack(list(map(predictor.crop, files))))
    in_bf16 = common.fastest_precision(predictor.device) == "bf16"

    found: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, inputs: found.append(inputs[0].float())):
        for batch in crops.split(16):
            images = train_cls.normalise(common.to_images(batch, predictor.device), predictor.model.style)
            with torch.autocast("cpu", enabled=in_bf16):
                predictor.model(images)
    return torch.cat(found), torch.tensor([int(file.parent.name) for file in files])


def ridge(x: Tensor, labels: Tensor) -> Any:
    """Subtract the training mean, scale to length 1, and solve a class-balanced ridge regression with penalty 1."""
    counts = torch.bincount(labels)
    shares = counts.float().mean() / counts[labels, None]
    mean = (shares * x).mean(0)
    x = F.normalize(x - mean)
    weight = torch.linalg.solve(x.T @ (shares * x) + torch.eye(x.shape[1]), x.T @ (shares * F.one_hot(labels)))
    return lambda test: (test - mean) @ weight


@torch.no_grad()
def measure(data: Path, out: Path, seed: int) -> Iterator[Any]:
    write_sets(data, out, seed)
    for name, weights, recipe in ROWS:
        run = out / f"{name}_{recipe}"
        seconds = peers.train("cls", run, "-n", recipe, "--seed", seed, "--data", out / name, *weights.split())
        predictor = train_cls.Predictor(run / "best.pth", "cpu")
        head = predictor.model.get_submodule(train_cls.head_names(predictor.model)[0])
        heads = {f"`-n {recipe}`": (head, seconds)}

        if recipe == "probe":  # which leaves the trunk as it is
            began = time.process_time()
            by_hand = ridge(*features(predictor, head, out / name / "train"))
            heads["a probe by hand"] = by_hand, time.process_time() - began

        test, labels = features(predictor, head, out / "test")
        for method, (classify, seconds) in heads.items():
            hits = classify(test).argmax(1) == labels
            yield f"{name}: {method}", {"top1": 100 * hits.float().mean().item(), "CPU s": seconds}
