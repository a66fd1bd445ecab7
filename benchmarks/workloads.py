"""What speed.py times. Each function takes a device and a folder of generated data, and returns the work to do."""

import contextlib
import importlib
import io
import json
import pickle
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import common
import train_cls
import train_flow
import train_pose
import train_skeleton

Work = Callable[[], Any]
SCORED_IMAGES = 5000  # as in COCO's validation set
GRAPH_NETWORKS = {"aagcn": 8, "dgstgcn": 8, "msg3d": 4}  # with the clips in a step
HEATMAP_NETWORKS = {"slowonly": 4, "c3d": 4, "x3d": 4}

# ---------------------------------------------------------------- generated data, of the real sets' sizes


def photo(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    grain = rng.normal(0, 6, (height, width, 3))  # so that files are as large as photographs
    return (train_flow.generate_texture(rng, height, width) + grain).clip(0, 255).astype(np.uint8)


def people(rng: np.random.Generator, images: int) -> common.Record:
    coco: common.Record = {
        "images": [],
        "annotations": [],
        "categories": [{"id": 1, "keypoints": train_pose.COCO_NAMES}],
    }
    for image in range(1, images + 1):
        coco["images"].append({"id": image, "file_name": f"{image}.jpg", "height": 480, "width": 640})
        for _ in range(rng.integers(1, 5)):
            box = rng.uniform((0, 0, 30, 60), (440, 220, 200, 260)).round(2)
            joints = np.c_[box[:2] + rng.random((17, 2)) * box[2:], 2 * (rng.random(17) < 0.7)].astype(int)
            known = dict(id=len(coco["annotations"]) + 1, image_id=image, category_id=1, iscrowd=0, bbox=box.tolist())
            known |= dict(area=box[2] * box[3] / 2, num_keypoints=int((joints[:, 2] > 0).sum()))
            coco["annotations"].append(known | {"keypoints": joints.flatten().tolist()})
    return coco


def write_clips(path: Path, rng: np.random.Generator, count: int, dims: int) -> None:
    """As NTU's two pickles: 25 joints in metres, or 17 in pixels with scores."""
    entries = []
    for i in range(count):
        shape = (1 + (i % 5 == 0), rng.integers(50, 130))
        entry: common.Record = {"frame_dir": str(i), "label": i % 60, "total_frames": shape[1]}
        if dims == 3:
            entry["keypoint"] = rng.normal(size=(*shape, 25, 3)).astype(np.float16)
        else:
            entry["keypoint"] = rng.normal(500, 100, (*shape, 17, 2)).astype(np.float16)
            entry["keypoint_score"] = rng.uniform(0.5, 1, (*shape, 17)).astype(np.float16)
            entry["img_shape"] = (1080, 1920)
        entries.append(entry)
    split = {"train": [entry["frame_dir"] for entry in entries], "val": ["held out"]}
    entries.append(entries[0] | {"frame_dir": "held out"})
    common.write_file(path, pickle.dumps({"annotations": entries, "split": split}))


def write_data(name: str, folder: Path) -> None:
    rng = np.random.default_rng(0)
    family = name.removesuffix("_step")
    if name == "skeleton_loader" or family in GRAPH_NETWORKS:
        write_clips(folder / "ntu.pkl", rng, 400, dims=3)
    if name.endswith("_feed") or family in HEATMAP_NETWORKS:
        write_clips(folder / "hrnet.pkl", rng, 60, dims=2)
    if name == "flow_loader":
        for i in range(16):
            for frame in (1, 2):
                common.write_image(folder / f"pairs/{i}_img{frame}.ppm", photo(rng, 384, 512))
            train_flow.write_flow(folder / f"pairs/{i}_flow.flo", rng.normal(size=(384, 512, 2)))
    if name == "imagenet_loader":
        for part, count in {"train": 200, "val": 2}.items():
            for i in range(count):
                common.write_image(folder / f"photos/{part}/n0000000{i % 2}/{i}.jpg", photo(rng, 375, 500))
    if name == "pose_loader" or family in ("res_18", "dla_34", "dlav0_34", "hourglass"):
        common.write_json(folder / "people/train.json", people(rng, 32))
        for i in range(1, 33):
            common.write_image(folder / f"people/train/{i}.jpg", photo(rng, 480, 640))
    if name.startswith("ap") and not (folder / "results.json").exists():
        coco, results = people(rng, SCORED_IMAGES), []
        for annotation in coco["annotations"]:  # 100 detections an image, on average
            joints = annotation["keypoints"] + rng.normal(size=(40, 51)) * rng.uniform(0, 60, (40, 1))
            known = {"image_id": annotation["image_id"], "category_id": 1}
            results += [known | {"keypoints": row, "score": rng.random()} for row in joints.round(2).tolist()]
        common.write_json(folder / "truth.json", coco | {"info": {}}, None)
        common.write_json(folder / "results.json", results, None)


# ---------------------------------------------------------------- ours, set up as the scripts set it up


def start(script: Any, device: str, folder: Path, *flags: Any) -> common.Run:
    common.log = script.log = lambda *_, **__: None  # type: ignore[assignment]
    flags += ("--device", device, "--work_dir", tempfile.mkdtemp(dir=folder), "--amp", "off")
    return common.Run(script.parse_args([str(flag) for flag in flags]))


def stepper(optimizer: torch.optim.Optimizer, loss: Callable[[], Tensor]) -> Work:
    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def loader(dataset: Any) -> Work:
    """One worker's share: reading, augmenting and collating all samples, on one thread."""
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    jobs = [common.Job((0,), list(range(at, at + 8)), 1.0) for at in range(0, len(dataset), 8)]
    reader = common.BatchReader(dataset)

    def read_all() -> int:
        return sum(reader[job] is not None for job in jobs)  # batches

    return read_all


def clips(count: int, device: Any) -> Tensor:
    x = torch.randn(count, 2, 100, 25, 3)
    x[torch.arange(count) % 5 > 0, 1] = 0  # four clips in five have one person
    return x.to(device)


def stgcn(training: bool, device: str, folder: Path) -> Work:
    run, model = start(train_skeleton, device, folder), train_skeleton.Recognizer(**train_skeleton.MODELS["stgcn++"])
    run.prepare(model.train(training))
    x, labels = clips(16 if training else 20, run.device), torch.arange(16, device=run.device)
    if not training:
        return torch.no_grad()(lambda: model(x, share_absent=True))
    optimizer = run.optimizer(torch.optim.SGD, model.parameters(), momentum=0.9, nesterov=True)
    return stepper(optimizer, lambda: F.cross_entropy(model(x), labels))


def skeleton_setup(name: str, device: str, folder: Path, *flags: Any) -> tuple[common.Run, Any, common.Record]:
    data = folder / ("ntu.pkl" if name in GRAPH_NETWORKS else "hrnet.pkl")
    run = start(train_skeleton, device, folder, "--model", name, "--data", data, *flags)
    run.adopt(train_skeleton.model_recipe(run.args, None))
    dataset, _, spec = train_skeleton.load_data(run.args, None)
    return run, dataset, spec


def skeleton_family(name: str, size: int, device: str, folder: Path) -> Work:
    run, dataset, spec = skeleton_setup(name, device, folder)
    model = train_skeleton.build_model(spec["model"])
    run.prepare(model)
    batch = torch.utils.data.default_collate([dataset[i] for i in range(size)])
    x, labels = batch["clips"][:, 0].to(run.device), batch["label"].to(run.device)
    optimizer = run.optimizer(torch.optim.SGD, model.parameters(), momentum=0.9, nesterov=True)
    return stepper(optimizer, lambda: F.cross_entropy(model(x), labels))


def heatmap_feed(feats: str, device: str, folder: Path) -> Work:
    """From keypoints to the heatmaps of 40 samples, on one thread."""
    run, dataset, _ = skeleton_setup("slowonly", device, folder, "--feats", feats)
    draw = common.import_model("skeleton", "slowonly").draw
    torch.set_num_threads(1)

    def feed() -> None:
        for at in range(0, 40, 8):
            batch = torch.utils.data.default_collate([dataset[i] for i in range(at, at + 8)])
            draw(batch["clips"][:, 0].to(run.device), 56, limbs=feats == "b")

    return feed


def raft(training: bool, device: str, folder: Path) -> Work:
    run, model = start(train_flow, device, folder, "--stage", "chairs"), train_flow.RAFT()
    run.prepare(model.train(training))
    frames = torch.randint(256, (2, 1, 368, 496, 3), dtype=torch.uint8, device=run.device)
    truth = torch.randn(1, 368, 496, 2, device=run.device)
    batch = {"flow": truth, "valid": truth[..., 0] < 9}
    if not training:
        return torch.no_grad()(lambda: model(*map(run.images, frames), iters=24, last_only=True))
    optimizer = run.optimizer(torch.optim.AdamW, model.parameters())
    return stepper(optimizer, lambda: train_flow.compute_loss(model(*map(run.images, frames)), batch, run.args)[0])


def sea_raft(name: str, device: str, folder: Path) -> Work:
    run = start(train_flow, device, folder, "--model", name, "--stage", "chairs")
    train_flow.follow_model(run)
    model = train_flow.build_model(train_flow.describe(run.args, None)["model"])
    run.prepare(model)
    frames = torch.randint(256, (2, 1, 368, 496, 3), dtype=torch.uint8, device=run.device)
    truth = torch.randn(1, 368, 496, 2, device=run.device)
    batch = {"flow": truth, "valid": truth[..., 0] < 9}
    losses = train_flow.losses_of(model, run.args)

    def loss() -> Tensor:
        output = model(*map(run.images, frames), iters=run.args.iters)
        return train_flow.compute_loss(output, batch, run.args, losses)[0]

    return stepper(run.optimizer(torch.optim.AdamW, model.parameters()), loss)


def dceiflow(device: str, folder: Path) -> Work:
    """One pair, in both directions."""
    train_events = importlib.import_module("projects.train_events")
    run, model = start(train_events, device, folder, "--stage", "chairs2"), train_events.DCEIFlow()
    run.prepare(model)
    frames = torch.randint(256, (2, 1, 368, 496, 3), dtype=torch.uint8, device=run.device)
    grids = torch.rand(2, 368, 496, 10, device=run.device)
    truth = torch.randn(2, 368, 496, 2, device=run.device)
    batch = {"flow": truth, "valid": truth[..., 0] < 9}

    def loss() -> Tensor:
        with train_events.winograd.where_faster(run):
            output = model(run.images(frames[0]), run.images(grids), run.args.iters, run.images(frames[1]))
        return train_events.compute_loss(output, batch, run.args)[0]

    return stepper(run.optimizer(torch.optim.AdamW, model.parameters()), loss)


def classifier(name: str, size: int, device: str, folder: Path) -> Work:
    run, model = start(train_cls, device, folder, "--lr", 0.01), train_cls.build_model(train_cls.MODELS[name])
    run.prepare(model)
    pixels = torch.randint(256, (size, 224, 224, 3), dtype=torch.uint8, device=run.device)
    images, labels = partial(train_cls.to_input, run, pixels, train_cls.STYLES["pycls"], 0.1), pixels[:, 0, 0, 0].long()
    return stepper(train_cls.build_optimizer(run, model), lambda: F.cross_entropy(model(images()), labels))


def poses(device: str, folder: Path, side: int = 512) -> tuple[common.Run, Any]:
    path = folder / "people/train.json"
    run = start(train_pose, device, folder, "--train_json", path, "--val_json", path, "--input_res", side)
    return run, train_pose.load_data(run.args, None)[0]


def centernet(arch: str, size: int, device: str, folder: Path, plain: bool = False, side: int = 512) -> Work:
    run, dataset = poses(device, folder, side)
    model = train_pose.build_model({"arch": arch, "joints": 17, "classes": 1})
    run.prepare(model)
    batch = torch.utils.data.default_collate([dataset[i] for i in range(size)])
    batch = {name: value.to(run.device) for name, value in batch.items()}

    def loss() -> Tensor:
        images = train_pose.to_input(run, batch["image"], batch["colours"])
        maps = model(images, only_at=None if plain else (batch["ind"], batch["hp_ind"].flatten(1)))
        return train_pose.compute_loss(maps, batch, run.args)[0]

    return stepper(run.optimizer(torch.optim.Adam, model.parameters()), loss)


def centerface(device: str, folder: Path) -> Work:
    """Two images of 800 px."""
    train_faces = importlib.import_module("projects.train_faces")
    run = start(train_faces, device, folder, "-n", "demo", "--input_res", 800, "--reg_loss", "sl1")
    dataset = train_faces.load_data(run.args, None)[0]
    model = train_faces.CenterFace()
    run.prepare(model, depthwise=True)
    batch = torch.utils.data.default_collate([dataset[0], dataset[1]])
    batch = {name: value.to(run.device) for name, value in batch.items()}

    def loss() -> Tensor:
        maps = model(train_pose.to_input(run, batch["image"], batch["colours"]))
        return train_faces.compute_loss(maps, batch, run.args)[0]

    return stepper(run.optimizer(torch.optim.Adam, model.parameters()), loss)


def script_loader(script: str, data: str, device: str, folder: Path) -> Work:
    module = importlib.import_module(script)
    dataset = module.load_data(start(module, "cpu", folder, "--data", folder / data).args, None)[0]
    return loader(torch.utils.data.Subset(dataset, range(min(400, len(dataset)))))


def pose_loader(device: str, folder: Path) -> Work:
    return loader(poses("cpu", folder)[1])


def keypoint_ap(with_reading: bool, device: str, folder: Path) -> Work:
    files = ["--results", str(folder / "results.json"), "--val_json", str(folder / "truth.json")]
    score = partial(train_pose.score_results, train_pose.parse_args(["--test", *files]))
    if with_reading:
        return score
    records, rows = train_pose.read_coco(folder / "truth.json")[0], dict[int, list[Any]]()
    for result in json.loads((folder / "results.json").read_text()):
        xy = np.reshape(result["keypoints"], (17, 3))[:, :2]
        rows.setdefault(result["image_id"], []).append([0, 0, *np.ptp(xy, 0), result["score"], 1, *result["keypoints"]])
    return partial(train_pose.keypoint_ap, records, list(map(np.array, rows.values())), train_pose.COCO_SIGMAS)


# ---------------------------------------------------------------- peers, as their own documentation uses them


def peer_raft(training: bool, device: str, folder: Path) -> Work:
    model = importlib.import_module("torchvision.models.optical_flow").raft_large().to(device).train(training)
    frames, truth = torch.rand(2, 1, 3, 368, 496, device=device), torch.randn(1, 2, 368, 496, device=device)
    if not training:
        return torch.no_grad()(lambda: model(*frames, num_flow_updates=24))
    optimizer = torch.optim.AdamW(model.parameters(), 4e-4)
    return stepper(optimizer, lambda: torch.stack([(flow - truth).abs().mean() for flow in model(*frames)]).sum())


def peer_classifier(library: str, name: str, size: int, device: str, folder: Path) -> Work:
    module = importlib.import_module(library)
    model = (module.create_model if library == "timm" else module.models.get_model)(name).to(device)
    images, labels = torch.randn(size, 3, 224, 224, device=device), torch.arange(size, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, nesterov=True, weight_decay=5e-5)
    return stepper(optimizer, lambda: F.cross_entropy(model(images), labels))


def peer_deform_conv(device: str, folder: Path) -> Work:
    """Our dla_34 with whole heads and torchvision's operator."""
    deform_conv2d = importlib.import_module("torchvision.ops").deform_conv2d

    def forward(layer: Any, x: Tensor) -> Tensor:
        offsets, mask = layer.conv_offset_mask(x).split([18, 9], 1)
        return deform_conv2d(x, offsets, layer.weight, layer.bias, padding=1, mask=mask.sigmoid())

    train_pose.DeformConv.forward = forward  # type: ignore[method-assign, assignment]
    return centernet("dla_34", 1, device, folder, plain=True)


def peer_ap(library: str, with_reading: bool, device: str, folder: Path) -> Work:
    if library == "pycocotools":
        coco, scorer = (importlib.import_module(f"pycocotools.{name}") for name in ("coco", "cocoeval"))
        reader, evaluator = coco.COCO, scorer.COCOeval
    else:
        reader, evaluator = (getattr(importlib.import_module(library), name) for name in ("COCO", "COCOeval_faster"))

    def read() -> tuple[Any, Any]:
        return (truth := reader(str(folder / "truth.json"))), truth.loadRes(str(folder / "results.json"))

    with contextlib.redirect_stdout(io.StringIO()):
        loaded = None if with_reading else read()

    def score() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            evaluation = evaluator(*(loaded or read()), "keypoints")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()

    return score


def classifiers(name: str, torchvision: str, timm: str, size: int) -> common.Record:
    peers = {"torchvision": torchvision, "timm": timm}
    found = {library: partial(peer_classifier, library, theirs, size) for library, theirs in peers.items()}
    return {"ours": partial(classifier, name, size)} | found


def scorers(with_reading: bool) -> common.Record:
    peers = {library: partial(peer_ap, library, with_reading) for library in ("pycocotools", "faster_coco_eval")}
    return {"ours": partial(keypoint_ap, with_reading)} | peers


ALL: dict[str, common.Record] = {
    "stgcn_step": {"ours": partial(stgcn, True)},
    "stgcn_inference": {"ours": partial(stgcn, False)},
    "skeleton_loader": {"ours": partial(script_loader, "train_skeleton", "ntu.pkl")},
    **{f"{name}_step": {"ours": partial(skeleton_family, name, size)} for name, size in GRAPH_NETWORKS.items()},
    **{f"{name}_step": {"ours": partial(skeleton_family, name, size)} for name, size in HEATMAP_NETWORKS.items()},
    "joint_feed": {"ours": partial(heatmap_feed, "j")},
    "limb_feed": {"ours": partial(heatmap_feed, "b")},
    "raft_step": {"ours": partial(raft, True), "torchvision": partial(peer_raft, True)},
    "raft_inference": {"ours": partial(raft, False), "torchvision": partial(peer_raft, False)},
    "sea_raft_s_step": {"ours": partial(sea_raft, "sea_raft_s")},
    "sea_raft_m_step": {"ours": partial(sea_raft, "sea_raft_m")},
    "dceiflow_step": {"ours": dceiflow},
    "flow_loader": {"ours": partial(script_loader, "train_flow", "pairs")},
    "regnet_step": classifiers("regnety_400mf", "regnet_y_400mf", "regnety_004", 32),
    "resnet50_step": classifiers("resnet50", "resnet50", "resnet50", 16),
    "imagenet_loader": {"ours": partial(script_loader, "train_cls", "photos")},
    "res_18_step": {"ours": partial(centernet, "res_18", 2)},
    "dla_34_step": {"ours": partial(centernet, "dla_34", 1), "deform_conv2d": peer_deform_conv},
    "dlav0_34_step": {"ours": partial(centernet, "dlav0_34", 2)},
    "hourglass_step": {"ours": partial(centernet, "hourglass", 2, side=256)},
    "centerface_step": {"ours": centerface},
    "pose_loader": {"ours": pose_loader},
    "ap": scorers(with_reading=False),
    "ap_with_reading": scorers(with_reading=True),
}
