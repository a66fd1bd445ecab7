"""train_cls.py's probe and finetune beside a plain linear probe, on parts of CIFAR-10's first five classes.

python benchmarks/peers_cls.py DATA

Each seed learns from other training pictures. All are scored on the classes' 500 test pictures.
"""

import functools
import itertools
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import common
from common import Record

# isort: split
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import train_cls
from benchmarks import measuring
from readers import cifar

SETS = {"few": ([12] * 5, 1), "unbalanced": ([120, 20, 10, 5, 5], 20)}  # to train on, and in val/ a class
WEIGHTS = {"DINOv2": ("hf:facebook/dinov2-small", 224), "ResNet-18": ("hf:timm/resnet18.a1_in1k", 64)}
ROWS = [
    ("few", "DINOv2", "probe"),
    ("unbalanced", "ResNet-18", "probe"),
    ("unbalanced", "ResNet-18", "finetune"),
]


def write_pictures(folder: Path, label: int, images: Sequence[np.ndarray]) -> None:
    for number, image in enumerate(images):
        common.write_image(folder / str(label) / f"{number}.png", image)


def write_sets(data: Path, out: Path, seeds: list[int]) -> None:
    """Each seed's draw in file order. val/ comes from the end of the training batches."""
    _, splits = cifar.read(data / "cls/cifar10_subset", testing=False)
    for label in range(5):
        train, test = ([image for image, its in items if its == label] for items in splits.values())
        write_pictures(out / "test", label, test)
        for (name, (counts, val)), seed in itertools.product(SETS.items(), seeds):
            drawn = [train[(seed * counts[label] + i) % (len(train) - val)] for i in range(counts[label])]
            write_pictures(out / f"{name}_{seed}/train", label, drawn)
            write_pictures(out / f"{name}_{seed}/val", label, train[-val:])


def head_of(model: Any) -> torch.nn.Module:
    return model.get_submodule(train_cls.head_names(model)[0])


def features(model: Any, folder: Path) -> tuple[Tensor, Tensor]:
    """What the head is given for each picture, and the labels. In bf16 where that is faster."""
    files = [Path(file) for file in common.list_images(folder)]
    cpu = torch.device("cpu")

    found: list[Tensor] = []
    with head_of(model).register_forward_pre_hook(lambda _, inputs: found.append(inputs[0].float())):
        for start in range(0, len(files), 16):
            crops = [train_cls.centre_crop(common.read_image(file), model.style) for file in files[start : start + 16]]
            images = train_cls.normalise(common.to_images(torch.from_numpy(np.stack(crops)), cpu), model.style)
            with torch.autocast("cpu", enabled=common.fastest_precision(cpu) == "bf16"):
                model(images)
    return torch.cat(found), torch.tensor([int(file.parent.name) for file in files])


def top1(scores: Tensor, labels: Tensor) -> float:
    return 100 * float((scores.argmax(1) == labels).float().mean())


def by_hand(model: Any, train: Path, test: tuple[Tensor, Tensor]) -> Record:
    """Subtract the training mean, scale to length 1, and solve a class-balanced ridge regression with penalty 1."""
    began = time.process_time()
    x, labels = features(model, train)
    counts = torch.bincount(labels)
    shares = counts.float().mean() / counts[labels, None]
    mean = (shares * x).mean(0)
    x = F.normalize(x - mean)
    weight = torch.linalg.solve(x.T @ (shares * x) + torch.eye(x.shape[1]), x.T @ (shares * F.one_hot(labels)))
    return {"top1": top1((test[0] - mean) @ weight, test[1]), "CPU s": time.process_time() - began}


def measure(recipe: str, weights: str, pictures: Path, seed: int, known: Record, folder: Path) -> Record:
    """Figures by method. A probe leaves the trunk as it is, so the test's features are computed once, into `known`."""
    source, size = WEIGHTS[weights]
    flags = ["-n", recipe, "--checkpoint", source, "--im_size", size, "--seed", seed, "--data", pictures, "--fresh"]
    seconds = measuring.run_script("cls", folder, *flags)
    model = train_cls.Predictor(folder / "best.pth", "cpu").model

    trunk = weights if recipe == "probe" else str(folder)
    if trunk not in known:
        known[trunk] = features(model, pictures.with_name("test"))
    x, labels = known[trunk]

    found = {f"`-n {recipe}`": {"top1": top1(head_of(model)(x), labels), "CPU s": seconds}}
    if recipe == "probe":
        found["a probe by hand"] = by_hand(model, pictures / "train", known[trunk])
    return found


@common.command()
@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    args = measuring.parse_args(__doc__, argv)
    torch.set_num_threads(1)
    out = args.out / "cls"
    write_sets(args.data, out, args.seeds)

    known: Record = {}
    table: dict[str, list[Record]] = {}
    for (name, weights, recipe), seed in itertools.product(ROWS, args.seeds):
        one = functools.partial(measure, recipe, weights, out / f"{name}_{seed}", seed, known)
        for method, figures in measuring.kept(out / f"{name}_{weights}_{recipe}_{seed}", one).items():
            table.setdefault(f"{name}, {weights}: {method}", []).append(figures)
    measuring.print_table(table)


if __name__ == "__main__":
    main()
