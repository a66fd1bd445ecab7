"""Export a trained model to ONNX, with a free batch size, and check it with onnxruntime against the Predictor.

python tools/export.py work_dirs/RUN/best.pth model.onnx
python tools/export.py raft-things.pth raft.onnx --size 436 1024 --iters 12
"""

import argparse
import contextlib
import io
import itertools
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common  # first: it sets what torch and OpenCV read as they load
from common import Args, Record, UserError, log

# isort: split
import cv2
import numpy as np
import torch
from torch import Tensor, nn

from compat import flow_weights, forks, skeleton_weights
from readers import clip_checks, files

OPSET = 17
TRACED_BATCH = 2
CHECKED_BATCH = 3
MAX_BYTES = 2**31 - 2**24  # an ONNX file holds 2 GiB, and the nodes need some of it
SKELETON_FLAGS = ("config", "clip_len", "feats", "layout", "edges", "dims")
MAX_FLOW_PIXELS = 2**20  # the graph builds the whole correlation volume, which is 1.4 GB a pair there

# Each task has a module whose forward is the graph. It has `example`, the inputs for CHECKED_BATCH generated samples,
# `metadata`, and `difference`, which holds the graph's output for the example against the Predictor's answers.

# ---------------------------------------------------------------- generated input


def generate_pictures(height: int, width: int) -> np.ndarray:
    """(N, H, W, 3) uint8 BGR: coloured blobs, which a model tells apart better than noise."""
    rng = np.random.default_rng(0)
    blobs = rng.integers(0, 256, (CHECKED_BATCH, height // 8 + 2, width // 8 + 2, 3), np.uint8)
    return np.stack([cv2.resize(picture, (width, height), interpolation=cv2.INTER_CUBIC) for picture in blobs])


def as_input(pictures: np.ndarray) -> np.ndarray:
    """(N, H, W, 3) uint8 BGR -> (N, 3, H, W) float32 RGB"""
    return np.ascontiguousarray(pictures[..., ::-1].transpose(0, 3, 1, 2), np.float32)


def generate_clip(seed: int, persons: int, joints: int, channels: int) -> Record:
    """An annotation of 8 + seed frames. Its joints are 3D points for NTU's count of them, else pixels and scores."""
    keypoint = np.random.default_rng(seed).uniform(0.1, 1, (persons, 8 + seed, joints, channels)).astype(np.float32)
    if joints == 25 and channels == 3:
        keypoint[..., 2] += 3
    else:
        keypoint[..., :2] *= 500
    return clip_checks.tidy({"id": str(seed), "keypoint": keypoint}, "a generated clip")


def per_channel(values: Any) -> Tensor:
    return 255 * torch.tensor(values, dtype=torch.float32)[:, None, None]


def probability_difference(probabilities: np.ndarray, answers: list[list[Record]]) -> float:
    """Relative, since among 1,000 classes any two probabilities are close."""
    errors = []
    for row, top in zip(probabilities, answers, strict=True):
        errors += [abs(row[entry["label"]] - entry["score"]) / (entry["score"] + 1e-6) for entry in top]
    return float(np.max(errors))


# ---------------------------------------------------------------- the graphs


class Classifier(nn.Module):
    output = "probabilities"
    flags = ("size", "classes")

    def __init__(self, script: Any, checkpoint: Record, args: Args) -> None:
        super().__init__()
        self.predictor = script.Predictor(checkpoint, "cpu", model_file=args.model)
        self.model = self.predictor.model
        if args.size:
            if args.size[0] != args.size[1]:
                raise UserError("--size: a classifier takes a square crop; give the same number twice")
            self.model.style = script.at_size(self.model.style, args.size[0])

        style = self.model.style
        self.mean = per_channel(style["mean"])
        self.std = per_channel(style["std"])
        self.bgr = style["bgr"]

        self.pictures = list(generate_pictures(style["resize"], style["resize"]))
        self.example = {"image": as_input(np.stack([self.predictor.crop(picture) for picture in self.pictures]))}
        mode = "squash" if style.get("squash") else "centre_crop"
        resizing = {"mode": mode, "short_side": style["resize"], "filter": style["filter"]}
        self.metadata = {"names": self.model.names, "resizing": resizing | {"size": [style["crop"]] * 2}}

    def forward(self, image: Tensor) -> Tensor:
        image = (image - self.mean) / self.std
        return self.model(image.flip(1) if self.bgr else image).softmax(1)

    def difference(self, probabilities: np.ndarray) -> float:
        return probability_difference(probabilities, self.predictor.batch(self.pictures))


class Recognizer(nn.Module):
    """A row of `clips` is one view of a clip, as the test pipeline gives it."""

    output = "probabilities"
    flags = ("classes", *SKELETON_FLAGS)

    def __init__(self, script: Any, checkpoint: Record, args: Args) -> None:
        super().__init__()
        self.predictor = script.Predictor(checkpoint, "cpu", model_file=args.model)
        self.model = self.predictor.model
        spec = self.predictor.spec = self.describe(script, checkpoint, args)

        pipeline = spec["pipelines"]["test"]
        joints = script.joint_count(spec["model"]["layout"])
        channels = spec["model"]["in_channels"] // len(script.option(pipeline, "feats", ["j"]))
        entries = [generate_clip(seed, 1 + seed % 2, joints, channels) for seed in range(CHECKED_BATCH)]
        views: Any = [self.predictor.sample(entry, "a generated clip") for entry in entries]

        # A pipeline that samples no frames passes whole clips on, so there the length is free too.
        self.free_axes = {2: "T"} if views[0].shape != views[1].shape else {}
        frames = min(sample.shape[2] for sample in views) if self.free_axes else None
        self.example = {"clips": np.stack([sample[0, :, :frames] for sample in views])}

        self.metadata = {"names": spec["names"], "layout": spec["model"]["layout"], "pipeline": pipeline}
        self.metadata["average_clips"] = self.predictor.average

    def describe(self, script: Any, checkpoint: Record, args: Args) -> Record:
        """The spec that --predict would have. PYSKL's weights store none, so the script judges by a generated clip."""
        flags = [*args.config, "--test"] if args.config else ["--test", "--recipe", "pyskl"]
        for name in SKELETON_FLAGS:
            if name != "config" and (words := getattr(args, name)):
                flags += [f"--{name}", *words]
        settings = script.parse_args(flags)
        if args.config:
            self.predictor.average = settings.average_clips

        model = checkpoint["spec"]["model"]
        joints = checkpoint["spec"].get("joints") or script.joint_count(model["layout"])
        channels = 3 if model["in_channels"] % 3 == 0 else 2
        entry = generate_clip(0, 2, joints, channels) | {"img_shape": (1080, 1920)}  # PYSKL's default
        return script.describe(settings, checkpoint, {}, [entry])

    def forward(self, clips: Tensor) -> Tensor:
        return self.model(clips).softmax(1)

    def difference(self, probabilities: np.ndarray) -> float:
        return probability_difference(probabilities, self.predictor.answer(list(self.example["clips"][:, None])))


class Flow(nn.Module):
    output = "flow"
    flags = ("size", "iters")
    usual_size = (384, 512)

    def __init__(self, script: Any, checkpoint: Record, args: Args) -> None:
        super().__init__()
        height, width = args.size or self.usual_size
        if height * width > MAX_FLOW_PIXELS:
            raise UserError(f"--size: an exported flow model takes {MAX_FLOW_PIXELS:,} pixels at most; give less")
        self.predictor = script.Predictor(checkpoint, "cpu", iters=args.iters, model_file=args.model)
        self.model = self.predictor.model
        self.metadata = {"iters": self.predictor.iters, "resizing": {"mode": "none", "size": [height, width]}}
        self.pairs, self.example = self.generate(script, generate_pictures(height, width))

    def generate(self, script: Any, first: np.ndarray) -> tuple[list[Any], Record]:
        """The Predictor's inputs, and the graph's."""
        second = np.roll(first, (1, 2), (1, 2))
        return list(zip(first, second, strict=True)), {"frame1": as_input(first), "frame2": as_input(second)}

    def forward(self, frame1: Tensor, frame2: Tensor) -> Tensor:
        with torch.enable_grad():  # without, RAFT saves memory by tiles whose bounds depend on the frames
            return self.model(frame1, frame2, iters=self.predictor.iters, last_only=True)["flows"][-1]

    def difference(self, flow: np.ndarray) -> float:
        """The mean end-point error, in pixels; for long vectors, as a share of their length."""
        expected = np.stack([self.predictor(*pair) for pair in self.pairs])
        error = np.linalg.norm(flow.transpose(0, 2, 3, 1) - expected, axis=3)
        return float(np.mean(error / np.linalg.norm(expected, axis=3).clip(1)))


class EventFlow(Flow):
    """`grid` is the voxel grid of the events that follow `frame`, as the Predictor's `grid` gives it."""

    usual_size = (260, 346)  # a DAVIS346's

    def generate(self, script: Any, first: np.ndarray) -> tuple[list[Any], Record]:
        self.metadata["grid"] = self.predictor.spec["grid"]
        motion = np.full((*first.shape[1:3], 2), (2, 1), np.float32)
        pairs = [(frame, script.event_data.simulate(frame, motion, 0.2)) for frame in first]
        grids = np.stack([self.predictor.grid(events, first.shape[1:3]) for _, events in pairs])
        return pairs, {"frame": as_input(first), "grid": grids.transpose(0, 3, 1, 2).copy()}

    def forward(self, frame: Tensor, grid: Tensor) -> Tensor:
        with torch.enable_grad():
            return self.model(frame, grid, self.predictor.iters)["flows"][-1]


class Detector(nn.Module):
    """A row of `detections` is x, y, w, h, score, category id, then x, y and confidence for each joint."""

    output = "detections"
    flags = ("size",)

    def __init__(self, script: Any, checkpoint: Record, args: Args) -> None:
        super().__init__()
        self.script = script
        self.pose = getattr(script, "train_pose", script)  # faces build on it
        self.predictor = script.Predictor(checkpoint, "cpu", model_file=args.model, vis_thresh=0.0)
        self.model = self.predictor.model
        settings, spec = self.predictor.args, self.predictor.spec

        if settings.keep_res:  # its training crops are smaller than pictures
            resizing = {"mode": "pad", "scale": spec["zoom"] or 1}
            height, width = args.size or (512, 512)
        else:
            resizing = {"mode": "fit"}
            height, width = args.size or self.pose.input_size(settings)
        if height % spec["multiple"] or width % spec["multiple"]:
            raise UserError(f"--size {height} {width}: this model takes multiples of {spec['multiple']}")
        vars(settings).update(keep_res=False, input_h=height, input_w=width)  # so the pictures go in as they are

        self.mean = per_channel(self.pose.MEAN)
        self.std = per_channel(self.pose.STD)
        self.categories = torch.tensor(spec["categories"], dtype=torch.float32)
        stride = self.pose.STRIDE
        self.to_pixels = torch.tensor([stride] * 4 + [1, 1] + [stride, stride, 1] * len(spec["names"])).float()

        self.pictures = generate_pictures(height, width)
        self.example = {"image": as_input(self.pictures)}
        self.metadata = {name: spec[name] for name in ("names", "edges", "categories")}
        self.metadata["resizing"] = resizing | {"size": [height, width]}

    def maps_of(self, image: Tensor) -> Record:
        maps = self.script.stacks(self.model(image))[-1]
        return maps | {"hm": maps["hm"].sigmoid(), "hm_hp": maps["hm_hp"].sigmoid()}

    def decoded(self, image: Tensor) -> Tensor:
        maps = self.maps_of(image)
        if self.predictor.args.flip_test:
            maps = self.script.average_mirrored(maps, self.maps_of(image.flip(3)), self.predictor.spec["mirror"])
        return self.script.decode(maps, self.predictor.args.K, self.predictor.args.snap_margin)

    def forward(self, image: Tensor) -> Tensor:
        """Rows in the input's pixels, and with the file's category ids."""
        rows = self.decoded((image.flip(1) - self.mean) / self.std) * self.to_pixels  # the model takes BGR
        column = self.pose.CATEGORY
        ids = self.categories[rows[..., column : column + 1].long()]
        return torch.cat([rows[..., :column], ids, rows[..., column + 1 :]], 2)

    def difference(self, detections: np.ndarray) -> float:
        """Of a picture's best score, and of its median row, where 10 px count as 1.

        Rounding decides among peaks of nearly one score, as on a flat map, so such rows do not count.
        """
        errors = [0.0]
        for rows, answer in zip(detections, self.predictor.batch(list(self.pictures)), strict=True):
            row_errors = []
            gaps = -np.diff([np.inf] + [found["score"] for found in answer])  # each row's, to the one above
            for found, (above, below) in zip(answer, itertools.pairwise(gaps), strict=False):  # the last may be tied
                expected = [*found["bbox"], found["score"], found["category_id"], *found["keypoints"]]
                if min(above, below) > 1e-5:
                    row_errors.append(np.abs(rows - expected).max(1).min() / 10)

            best = answer[0]["score"] if answer else 0
            errors += [abs(rows[0, 4] - best), np.median(row_errors or [0])]
        return float(np.max(errors))


class FaceDetector(Detector):
    def decoded(self, image: Tensor) -> Tensor:
        maps = self.script.find_maps(self.model, image, self.predictor.args.flip_test)
        return self.script.decode(maps, self.predictor.args.K, self.predictor.spec.get("has_points", True))


GRAPHS: Record = {"cls": Classifier, "skeleton": Recognizer, "flow": Flow, "pose": Detector}
GRAPHS |= {"events": EventFlow, "faces": FaceDetector}
TOLERANCE = 0.005
ZOOS: Record = {"flow": flow_weights.WEIGHTS, "skeleton": skeleton_weights.WEIGHTS}

# Of the names of other projects' tensors. The first that is found decides: DCEIFlow has RAFT's parts too.
TELLING_PARTS = {"enet": "events", "fnet": "flow", "feature_encoder": "flow"}
TELLING_PARTS |= {"cls_head": "skeleton", "hm_hp": "pose", "landmarks": "faces"}

# ---------------------------------------------------------------- tracing and checking


class Exportable(torch.overrides.TorchFunctionMode):
    """Spells out two operations that the exporter lacks, or loses the shapes in."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.mT.__get__:  # type: ignore[attr-defined]
            return args[0].transpose(-2, -1)
        if func is Tensor.tensor_split and len(args) == 3 and isinstance(args[1], list):
            tensor, cuts, dim = args
            return tensor.split(np.diff([0, *map(int, cuts), int(tensor.shape[dim])]).tolist(), dim)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """The exporter warns of each size that becomes a constant, and when it fails its C++ prints the whole graph."""
    sys.stdout.flush()
    with warnings.catch_warnings(), open(os.devnull, "wb") as nowhere, open(os.dup(1), "wb") as stdout:
        warnings.simplefilter("ignore")
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(stdout.fileno(), 1)


def trace(graph: Any) -> bytes:
    """With the TorchScript exporter: the one built on torch.export is far slower, and fails on RAFT in torch 2.13."""
    inputs = tuple(torch.from_numpy(array[:TRACED_BATCH]) for array in graph.example.values())
    axes = {name: {0: "N"} | getattr(graph, "free_axes", {}) for name in graph.example} | {graph.output: {0: "N"}}
    names: Record = dict(input_names=list(graph.example), output_names=[graph.output])

    file: Any = io.BytesIO()
    try:
        with silenced(), Exportable():
            torch.onnx.export(graph, inputs, file, dynamo=False, opset_version=OPSET, dynamic_axes=axes, **names)
    except torch.onnx.OnnxExporterError as error:
        raise UserError(f"ONNX cannot express this model ({error!s:.200}); rewrite that operation") from None
    return file.getvalue()


def check(onnxruntime: Any, graph: Any, data: bytes) -> np.ndarray:
    """The output for the example, if it is the Predictor's."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors come as exceptions too
    options.intra_op_num_threads = torch.get_num_threads()

    fix = "the model's forward must not branch on values, nor turn the batch size into a Python number as len() does"
    try:
        session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        used = {entry.name: graph.example[entry.name] for entry in session.get_inputs()}
        (output,) = session.run(None, used)
    except Exception as error:  # its errors share no base class
        raise UserError(f"onnxruntime fails on a batch of {CHECKED_BATCH} ({error!s:.200}); {fix}") from None

    difference = graph.difference(output) if len(output) == CHECKED_BATCH else np.inf
    if not difference <= TOLERANCE:
        raise UserError(f"the exported model differs from the Predictor by {difference:.2g}, so is not written; {fix}")
    log(f"on a batch of {CHECKED_BATCH}, onnxruntime differs from the Predictor by {difference:.1g}")
    return output


def find_task(source: str) -> str:
    if not (os.path.exists(source) or re.search(r"[/\\:]|\.[a-z]+$", source)):  # the name of published weights
        task = next((task for task, zoo in ZOOS.items() if source in zoo), "cls")
    elif (checkpoint := common.read_checkpoint(source))["ours"]:
        if checkpoint["task"] not in GRAPHS:
            fix = f"give --script, and as --task the one of {', '.join(GRAPHS)} that it is a fork of"
            raise UserError(f"{source} is of train_{checkpoint['task']}.py; {fix}")
        return checkpoint["task"]
    else:
        parts = {part for name in checkpoint["state_dict"] for part in name.split(".")}
        task = next((task for part, task in TELLING_PARTS.items() if part in parts), "cls")
    log(f"by its names, {source} is for train_{task}.py; --task overrides that")
    return task


def build_graph(args: Args) -> Any:
    task = args.task or find_task(args.weights)
    for name in ("size", "iters", "classes", *SKELETON_FLAGS):
        if getattr(args, name) and name not in GRAPHS[task].flags:
            raise UserError(f"--{name} does not apply to a {task} model; leave it out")

    script = forks.load_script(task, args.script)
    checkpoint = script.read_checkpoint(args.weights)
    if args.edited:
        checkpoint.pop("answer", None)
    elif not args.script:
        forks.refuse_unknown_code(checkpoint, args.model)

    graph = GRAPHS[task](script, checkpoint, args).eval().requires_grad_(False)
    if sum(value.nbytes for value in graph.state_dict().values()) > MAX_BYTES:
        raise UserError(f"{args.weights} is too large: an ONNX file holds 2 GiB")
    if args.size:
        check_size(graph)

    graph.metadata["task"] = task
    if args.classes:
        names, count = common.read_lines(args.classes), len(graph.metadata["names"])
        if len(names) != count:
            raise UserError(f"{args.classes}: {len(names)} names for {count} classes; give one a line, in label order")
        graph.metadata["names"] = names
    return graph


def check_size(graph: Any) -> None:
    """Some models, such as vision transformers, take only the size that they were trained at."""
    try:
        graph(*(torch.from_numpy(array[:1]) for array in graph.example.values()))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(
            f"--size: the model fails at that size ({error!s:.200}); leave it out, or give another"
        ) from None


def parse_args(argv: list[str] | None) -> Args:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    side = common.number(int, 1, common.MAX_SIDE)
    parser.add_argument("weights", help="anything that --checkpoint takes")
    parser.add_argument("out", type=Path, help="the .onnx file to write")
    parser.add_argument("--size", nargs=2, type=side, metavar=("H", "W"), help="of the pictures that go in")
    parser.add_argument("--iters", type=common.number(int, 1, 100), help="flow: refinements; otherwise as --predict")
    parser.add_argument("--model", help="the file of a model of your own")
    parser.add_argument("--script", type=Path, help=forks.HELP)
    parser.add_argument("--edited", action="store_true", help="export them although other code trained them")
    parser.add_argument("--task", choices=list(GRAPHS), help="for another project's weights; otherwise recognised")
    parser.add_argument("--classes", help="a file of class names in label order, for weights that have none")
    for name in SKELETON_FLAGS:
        parser.add_argument(f"--{name}", nargs="+" if name == "feats" else 1, help="as in train_skeleton.py")
    args = parser.parse_args(argv)

    if args.out.suffix.lower() != ".onnx" or args.out.is_dir():
        raise UserError(f"{args.out} is to be written, so it must be a file whose name ends in .onnx")
    if args.model and not (args.model.endswith(".py") and Path(args.model).is_file()):
        raise UserError(f"--model {args.model} is no Python file; only a model of your own needs the flag")
    if args.weights.lower().endswith(".onnx"):
        raise UserError(f"{args.weights} is ONNX already; export a model that was trained from it")
    if Path(args.weights).is_dir():
        raise UserError(f"{args.weights} is a folder; name the weights, such as {Path(args.weights, 'best.pth')}")
    return args


@common.command()
def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    import onnx
    import onnxruntime

    graph = build_graph(args)
    data = trace(graph)
    output = check(onnxruntime, graph, data)

    model = onnx.load_from_string(data)
    for axis, size in zip(model.graph.output[0].type.tensor_type.shape.dim[1:], output.shape[1:], strict=True):
        axis.dim_value = size  # the exporter leaves some of them unknown
    onnx.helper.set_model_props(model, {name: json.dumps(value) for name, value in graph.metadata.items()})
    files.write_keeping(args.out, model.SerializeToString())

    shapes = [f"{name} (N, {', '.join(map(str, array.shape[1:]))})" for name, array in graph.example.items()]
    log(f"wrote {args.out}: {' and '.join(shapes)} -> {graph.output} (N, {', '.join(map(str, output.shape[1:]))})")


if __name__ == "__main__":
    main()
