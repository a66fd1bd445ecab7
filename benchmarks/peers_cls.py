"""train_cls.py's probe and finetune beside a plain linear probe, on parts of CIFAR-10's first five classes.

python benchmarks/peers_cls.py DATA

Each seed learns from other training pictures. All are scored on the classes' 500 test pictures.
"""

import functools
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

import train_cls
from benchmarks import measuring
from readers import cifar

SETS = {"12 a class": ([12] * 5, 1), "unbalanced": ([120, 20, 10, 5, 5], 20)}  # to train on, and in val/ a class
WEIGHTS = {"DINOv2": ("hf:facebook/dinov2-small", 224), "ResNet-18": ("hf:timm/resnet18.a1_in1k", 64)}
ROWS = [
    ("12 a class", "DINOv2", "probe"),
    ("unbalanced", "ResNet-18", "probe"),
    ("unbalanced", "ResNet-18", "finetune"),
]


def write_set(data: Path, folder: Path, counts: list[int], val: int, seed: int) -> None:
    """The seed's draw in file order. val/ comes from the end of the training batches."""
    _, splits = cifar.read(data / "cls/cifar10_subset", testing=False)
    for label, count in enumerate(counts):
        train, test = ([image for image, its in items if its == label] for items in splits.values())
        drawn = np.take(train[:-val], range(seed * count, (seed + 1) * count), 0, mode="wrap")
        for split, images in {"train": list(drawn), "val": train[-val:], "test": test}.items():
            for number, image in enumerate(images):
                common.write_image(folder / split / str(label) / f"{number}.png", image)


@torch.no_grad()
def features(model: Any, folder: Path, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """What the head is given for each whole picture, and the labels. In bf16 where that is faster."""
    files = [Path(file) for file in common.list_images(folder)]
    style = model.style | dict(crop=size, resize=size)
    cpu = torch.device("cpu")
    head = model.get_submodule(train_cls.head_names(model)[0])

    found: list[torch.Tensor] = []
    with head.register_forward_pre_hook(lambda _, inputs: found.append(inputs[0].float())):
        for start in range(0, len(files), 16):
            crops = np.stack([train_cls.centre_crop(common.read_image(file), style) for file in files[start:][:16]])
            with torch.autocast("cpu", enabled=common.fastest_precision(cpu) == "bf16"):
                model(train_cls.normalise(common.to_images(torch.from_numpy(crops), cpu), style))
    return torch.cat(found), torch.tensor([int(file.parent.name) for file in files])


def plain_probe(model: Any, pictures: Path, size: int, test: Any, _: Path) -> Record:
    """Subtract the training mean, scale to length 1, and solve a class-balanced ridge regression with penalty 1."""
    began = time.process_time()
    x, labels = features(model, pictures / "train", size)
    counts = torch.bincount(labels)
    shares = counts.float().mean() / counts[labels, None]
    mean = (shares * x).mean(0)
    x = F.normalize(x - mean)
    weight = torch.linalg.solve(x.T @ (shares * x) + torch.eye(x.shape[1]), x.T @ (shares * F.one_hot(labels)))
    seconds = time.process_time() - began

    right = ((test()[0] - mean) @ weight).argmax(1) == test()[1]
    return {"top1": 100 * float(right.float().mean()), "CPU s": seconds}


def ours(flags: list[Any], pictures: Path, folder: Path) -> Record:
    """The time is the whole command's, which also scores val/. best.pth is then tested."""
    learning = pictures.with_name(pictures.name + "_without_test")
    learning.mkdir(exist_ok=True)
    for split in ("train", "val"):
        if not (learning / split).exists():
            (learning / split).symlink_to((pictures / split).resolve())

    seconds = measuring.run_script("cls", folder, *flags, "--data", learning, "--fresh")
    flags = ["--test", "--checkpoint", folder / "best.pth", "--data", pictures, "--val_folders", "test"]
    measuring.run_script("cls", folder / "test", *flags, "--amp", "auto")
    return {"top1": common.read_json(folder / "test/test.json")["val"]["top1"], "CPU s": seconds}


@common.command()
def main(argv: Sequence[str] | None = None) -> None:
    args = measuring.parse_args(__doc__, argv)
    torch.set_num_threads(1)
    out = args.out / "cls"

    table: dict[str, list[Record]] = {}
    for name, weights, recipe in ROWS:
        source, size = WEIGHTS[weights]
        test = None
        for seed in args.seeds:
            pictures = out / f"{name.replace(' ', '_')}_{seed}"
            if not pictures.exists():
                write_set(args.data, pictures, *SETS[name], seed)

            folder = out / f"{pictures.name}_{weights}_{recipe}"
            flags = ["-n", recipe, "--checkpoint", source, "--im_size", size, "--seed", seed]
            figures = measuring.kept(folder, functools.partial(ours, flags, pictures))
            table.setdefault(f"{name}, {weights}: `-n {recipe}`", []).append(figures)
            if recipe != "probe":
                continue

            model = train_cls.Predictor(folder / "best.pth", "cpu").model  # whose trunk is the published one
            test = test or functools.cache(functools.partial(features, model, pictures / "test", size))
            figures = measuring.kept(
                Path(f"{folder}_peer"), functools.partial(plain_probe, model, pictures, size, test)
            )
            table.setdefault(f"{name}, {weights}: a ridge probe by hand", []).append(figures)
    measuring.print_table(table)


if __name__ == "__main__":
    main()
