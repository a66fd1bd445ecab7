"""What speed.py times. A workload takes a device and `turns`, and does its work once for each turn.

The current folder holds its generated data.
"""

import contextlib
import importlib
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import common
from common import Record

# isort: split
import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import train_flow
import train_pose
import train_skeleton

Turns = Iterable[None]
SCORED_IMAGES = 5000  # as in COCO's validation set

# ---------------------------------------------------------------- generated data, of the real sets' sizes


def photo(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    grain = rng.normal(0, 6, (height, width, 3))  # so that files are as large as photographs
    return (train_flow.generate_texture(rng, height, width) + grain).clip(0, 255).astype(np.uint8)


def people(rng: np.random.Generator, images: int) -> Record:
    person = dict(id=1, keypoints=train_pose.COCO_NAMES, skeleton=[])
    coco: Record = dict(info={}, images=[], annotations=[], categories=[person])
    for image in range(1, images + 1):
        coco["images"].append({"id": image, "file_name": f"{image}.jpg", "height": 480, "width": 640})
        for _ in range(rng.integers(1, 5)):
            box = rng.uniform((0, 0, 30, 60), (440, 220, 200, 260)).round(2)
            joints = np.c_[box[:2] + rng.random((17, 2)) * box[2:], 2 * (rng.random(17) < 0.7)].astype(int)
            known = dict(id=len(coco["annotations"]) + 1, image_id=image, category_id=1, iscrowd=0, bbox=box.tolist())
            known |= dict(area=box[2] * box[3] / 2, num_keypoints=int((joints[:, 2] > 0).sum()))
            coco["annotations"].append(known | {"keypoints": joints.flatten().tolist()})
    return coco


def write_clips(path: Path, rng: np.random.Generator) -> None:
    """As NTU's two pickles: 25 joints in metres, or 17 in pixels with scores. Four clips in five have one person."""
    entries = []
    for i in range(401):
        shape = (1 + (i % 5 == 0), rng.integers(50, 130))
        entry: Record = {"frame_dir": str(i), "label": i % 60, "total_frames": shape[1]}
        if path.stem == "ntu":
            entry["keypoint"] = rng.normal(size=(*shape, 25, 3)).astype(np.float16)
        else:
            entry["keypoint"] = rng.normal(500, 100, (*shape, 17, 2)).astype(np.float16)
            entry["keypoint_score"] = rng.uniform(0.5, 1, (*shape, 17)).astype(np.float16)
            entry["img_shape"] = (1080, 1920)
        entries.append(entry)
    ids = [entry["frame_dir"] for entry in entries]
    common.write_file(path, pickle.dumps({"annotations": entries, "split": {"train": ids[1:], "val": ids[:1]}}))


def write_pairs(folder: Path, rng: np.random.Generator) -> None:
    pairs = train_flow.GeneratedPairs(range(17), (384, 512))
    for i in range(17):
        sample, stem = pairs[i], folder / ("train" if i else "val") / str(i)
        for number, frame in enumerate(sample["frames"], 1):
            common.write_image(Path(f"{stem}_img{number}.ppm"), frame)
        cv2.writeOpticalFlow(f"{stem}_flow.flo", sample["flow"])


def write_photos(folder: Path, rng: np.random.Generator) -> None:
    for part, count in {"train": 200, "val": 2}.items():
        for i in range(count):
            common.write_image(folder / f"{part}/class{i % 2}/{i}.jpg", photo(rng, 375, 500))


def write_people(folder: Path, rng: np.random.Generator) -> None:
    for part, count in {"train": 32, "val": 1}.items():
        common.write_json(folder / f"{part}.json", people(rng, count))
        for i in range(1, count + 1):
            common.write_image(folder / f"{part}/{i}.jpg", photo(rng, 480, 640))


def write_detections(folder: Path, rng: np.random.Generator) -> None:
    coco, results = people(rng, SCORED_IMAGES), []
    for annotation in coco["annotations"]:  # 100 detections an image, on average
        joints = annotation["keypoints"] + rng.normal(size=(40, 51)) * rng.uniform(0, 60, (40, 1))
        known = {"image_id": annotation["image_id"], "category_id": 1}
        results += [known | {"keypoints": row, "score": rng.random()} for row in joints.round(2).tolist()]
    common.write_json(folder / "truth.json", coco, None)
    common.write_json(folder / "results.json", results, None)


WRITERS = {
    "ntu.pkl": write_clips,
    "hrnet.pkl": write_clips,
    "pairs": write_pairs,
    "photos": write_photos,
    "people": write_people,
    "detections": write_detections,
}


def write_data(name: str) -> None:
    if name in WRITERS and not Path(name).exists():
        WRITERS[name](Path(name), np.random.default_rng(0))


# ---------------------------------------------------------------- ours, through the scripts' own main


class Done(BaseException):
    """Leaves a script's main."""


def train(command: str, device: str, rounds: Callable[..., Any]) -> None:
    """Run a script with this in place of Run.rounds."""
    script, *flags = command.split()
    flags += f"--device {device} --amp off --accum 1 --workers 0 --seed 0".split()
    with mock.patch.object(common.Run, "rounds", rounds), contextlib.suppress(Done):
        importlib.import_module(script).main([*flags, "--work_dir", tempfile.mkdtemp(dir=".")])


def step(command: str, device: str, turns: Turns) -> None:
    """The body of the training loop, on one batch again and again."""

    def repeated(batch: Record) -> Iterator[Record]:
        for _ in turns:
            yield dict(batch)
        raise Done

    def rounds(*args: Any, real: Any = common.Run.rounds, **options: Any) -> Iterator[Any]:
        yield repeated(next(next(real(*args, **options))))

    train(command, device, rounds)


def loader(command: str, device: str, turns: Turns, then: Callable[[Record], Any] = len) -> None:
    """One worker's share: reading, augmenting and collating all training samples, on one thread."""

    def rounds(run: common.Run, dataset: Any, *args: Any, **options: Any) -> None:
        torch.set_num_threads(1)
        reader: Any = common.JobReader(dataset)
        for _ in turns:
            for indices in np.arange(min(400, len(dataset))).reshape(-1, 8):
                (batch,) = reader[(0,), indices.tolist(), 1.0]
                then(batch)
        raise Done

    train(command, device, rounds)


def heatmap_feed(command: str, device: str, turns: Turns) -> None:
    """The loader, and the drawing of its heatmaps."""

    def draw(batch: Record) -> None:
        common.import_model("skeleton", "slowonly").draw(
            batch["clips"][:, 0].to(device), 56, limbs=command.endswith("--feats b")
        )

    loader(command, device, turns, draw)


@torch.no_grad()
def stgcn_inference(device: str, turns: Turns) -> None:
    """With the device and the model tuned as --predict has them."""
    common.tune_device(train_flow.parse_args([]), common.choose_device(device))
    model = train_skeleton.Recognizer(**train_skeleton.MODELS["stgcn++"])
    common.to_device(model, torch.device(device)).eval()

    clips = torch.randn(20, 2, 100, 25, 3)
    clips[torch.arange(20) % 5 > 0, 1] = 0
    clips = clips.to(device)
    for _ in turns:
        model(clips, share_absent=True)


def keypoint_ap(device: str, turns: Turns) -> None:
    records, spec = train_pose.read_coco(common.read_json(Path("detections/truth.json")))
    rows: dict[int, list[Any]] = {record["id"]: [] for record in records}
    for result in sorted(common.read_json(Path("detections/results.json")), key=lambda result: -result["score"]):
        xy = np.reshape(result["keypoints"], (17, 3))[:, :2]
        rows[result["image_id"]].append([0, 0, *np.ptp(xy, 0), result["score"], 1, *result["keypoints"]])

    detections = list(map(np.array, rows.values()))
    for _ in turns:
        train_pose.score(records, detections, spec | {"sigmas": train_pose.COCO_SIGMAS})


# ---------------------------------------------------------------- peers, as their own documentation uses them


def peer_step(optimizer: torch.optim.Optimizer, loss: Callable[[], Any], turns: Turns) -> None:
    for _ in turns:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()


def peer_raft(device: str, turns: Turns) -> None:
    from torchvision.models.optical_flow import raft_large

    model = raft_large().to(device)
    frames = torch.rand(2, 1, 3, 368, 496, device=device)
    truth = torch.randn(1, 2, 368, 496, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), 4e-4)
    peer_step(optimizer, lambda: sum((flow - truth).abs().mean() for flow in model(*frames)), turns)


def peer_classifier(library: str, name: str, size: int, device: str, turns: Turns) -> None:
    module = importlib.import_module(library)
    model = (module.create_model if library == "timm" else module.models.get_model)(name, num_classes=2).to(device)
    images, labels = torch.randn(size, 3, 224, 224, device=device), torch.arange(size, device=device) % 2
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, nesterov=True, weight_decay=5e-5)
    peer_step(optimizer, lambda: F.cross_entropy(model(images), labels), turns)


def peer_deform_conv(device: str, turns: Turns) -> None:
    """Our dla_34 with whole heads and torchvision's operator."""
    from torchvision.ops import deform_conv2d

    def forward(layer: Any, x: Tensor) -> Tensor:
        offsets, mask = layer.conv_offset_mask(x).split([18, 9], 1)
        return deform_conv2d(x, offsets, layer.weight, layer.bias, padding=1, mask=mask.sigmoid())

    train_pose.DeformConv.forward = forward  # type: ignore[method-assign, assignment]
    train_pose.CenterNet.takes_only_at = False
    step(STEPS["dla_34"], device, turns)


def peer_ap(library: str, device: str, turns: Turns) -> None:
    if library == "pycocotools":
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval
    else:
        from faster_coco_eval import COCO, COCOeval_faster as COCOeval  # type: ignore[no-redef]  # isort: skip

    truth = COCO("detections/truth.json")
    found = truth.loadRes("detections/results.json")
    for _ in turns:
        evaluation = COCOeval(truth, found, "keypoints")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()


# ---------------------------------------------------------------- the table

STEPS = {
    "stgcn": "train_skeleton --data ntu.pkl --model stgcn++ --batch_size 16",
    "aagcn": "train_skeleton --data ntu.pkl --model aagcn --batch_size 8",
    "dgstgcn": "train_skeleton --data ntu.pkl --model dgstgcn --batch_size 8",
    "msg3d": "train_skeleton --data ntu.pkl --model msg3d --batch_size 4",
    "slowonly": "train_skeleton --data hrnet.pkl --model slowonly --batch_size 4",
    "c3d": "train_skeleton --data hrnet.pkl --model c3d --batch_size 4",
    "x3d": "train_skeleton --data hrnet.pkl --model x3d --batch_size 4",
    "raft": "train_flow --data pairs --stage chairs --batch_size 1",
    "sea_raft_s": "train_flow --data pairs --stage chairs --model sea_raft_s --batch_size 1",
    "sea_raft_m": "train_flow --data pairs --stage chairs --model sea_raft_m --batch_size 1",
    "dceiflow": "projects.train_events -n demo --model dceiflow --isbi --crop_size 368 496 --batch_size 1",
    "regnet": "train_cls --data photos --model regnety_400mf --lr 0.01 --batch_size 32",
    "resnet50": "train_cls --data photos --model resnet50 --lr 0.01 --batch_size 16",
    "res_18": "train_pose --data people --model res_18 --batch_size 2",
    "dla_34": "train_pose --data people --model dla_34 --batch_size 1",
    "dlav0_34": "train_pose --data people --model dlav0_34 --batch_size 2",
    "hourglass": "train_pose --data people --model hourglass --input_res 256 --batch_size 2",
    "centerface": "projects.train_faces -n demo --model mobilev2_10 --head_conv 64 --input_res 800 --batch_size 2",
}
LOADERS = {"skeleton": "stgcn", "flow": "raft", "imagenet": "regnet", "pose": "res_18"}  # and whose step each feeds


def of_script(work: Callable[..., None], command: str) -> Record:
    return {"data": command.split()[2], "ours": partial(work, command)}


ALL: dict[str, Record] = {  # the data to write, and the contenders
    **{f"{name}_step": of_script(step, command) for name, command in STEPS.items()},
    **{f"{name}_loader": of_script(loader, STEPS[model]) for name, model in LOADERS.items()},
    "joint_feed": of_script(heatmap_feed, STEPS["slowonly"] + " --feats j"),
    "limb_feed": of_script(heatmap_feed, STEPS["slowonly"] + " --feats b"),
    "stgcn_inference": {"data": "", "ours": stgcn_inference},
    "ap": {"data": "detections", "ours": keypoint_ap},
}
ALL["raft_step"]["torchvision"] = peer_raft
ALL["regnet_step"]["torchvision"] = partial(peer_classifier, "torchvision", "regnet_y_400mf", 32)
ALL["regnet_step"]["timm"] = partial(peer_classifier, "timm", "regnety_004", 32)
ALL["resnet50_step"] |= {name: partial(peer_classifier, name, "resnet50", 16) for name in ("torchvision", "timm")}
ALL["dla_34_step"]["torchvision"] = peer_deform_conv
ALL["ap"] |= {name: partial(peer_ap, name) for name in ("pycocotools", "faster_coco_eval")}
