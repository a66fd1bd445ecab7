"""For projects/train_faces.py: the makers' released CenterFace, torchvision's MobileNetV2, and the port's flags."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import common
from common import Args, Record, UserError, log
from compat import centernet
from readers import faces

# isort: split
import cv2
import numpy as np
import torch
from torch import Tensor

TRUNK = {"feature_1": 4, "feature_2": 3, "feature_4": 7, "feature_6": 4}  # its layers: the stem, then 17 blocks
LAYERS = [f"base.{part}.{place}" for part, count in TRUNK.items() for place in range(count)]

# ---------------------------------------------------------------- weights


def from_torchvision(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """An ImageNet MobileNetV2 under the port's names, less its last 1x1 and classifier, and for BGR in place of RGB."""
    renamed = {}
    for name, value in state.items():
        for number, layer in enumerate(LAYERS):
            if name.startswith(f"features.{number}."):
                renamed[name.replace(f"features.{number}", layer)] = value
    renamed["base.feature_1.0.0.weight"] = renamed["base.feature_1.0.0.weight"].flip(1)
    return renamed


def convolutions() -> Iterator[tuple[str, str | None, float]]:
    """In the order in which they run: the port's name of each, that of its batch norm, and that one's eps."""
    yield f"{LAYERS[0]}.0", f"{LAYERS[0]}.1", 1e-5
    for block in LAYERS[1:]:
        units = 1 if block == LAYERS[1] else 2  # the first block does not expand
        for unit in range(units):
            yield f"{block}.conv.{unit}.0", f"{block}.conv.{unit}.1", 1e-5
        yield f"{block}.conv.{units}", f"{block}.conv.{units + 1}", 1e-5

    for name in ["conv"] + [f"up_{level}.{side}" for level in range(3) for side in ("up", "conv")]:
        yield f"dla_up.{name}.0", f"dla_up.{name}.1", 1e-3
    yield "dla_up.conv_last.0", "dla_up.conv_last.1", 1e-5

    for head in ("hm.0", "wh", "hm_offset", "landmarks"):
        yield head, None, 0.0


def read_onnx(onnx: Any, data: bytes) -> dict[str, Tensor]:
    """The release, with its batch norms folded or not, under the port's names."""
    graph = onnx.load_from_string(data).graph
    nodes = [node for node in graph.node if node.op_type in ("Conv", "ConvTranspose")]
    norms = {node.input[0]: node for node in graph.node if node.op_type == "BatchNormalization"}
    if len(nodes) != len(list(convolutions())) or len(graph.output) != 4:
        raise ValueError("of ONNX files, only CenterFace's release can be read")
    if any(tensor.external_data for tensor in graph.initializer):
        raise ValueError("its weights lie in other files")
    tensors = {tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor)) for tensor in graph.initializer}

    state = {}
    for node, (conv, norm, eps) in zip(nodes, convolutions(), strict=True):
        state[f"{conv}.weight"] = tensors[node.input[1]]
        if norm is None:
            state[f"{conv}.bias"] = tensors[node.input[2]]
            continue

        if following := norms.get(node.output[0]):
            weight, bias, mean, variance = (tensors[name] for name in following.input[1:])
            variance = variance + next((option.f for option in following.attribute if option.name == "epsilon"), 1e-5)
        else:  # folded into the convolution: ours then only adds the bias
            bias = tensors[node.input[2]]
            weight = variance = torch.ones_like(bias)
            mean = torch.zeros_like(bias)
        values = {"weight": weight, "bias": bias, "running_mean": mean, "running_var": variance - eps}
        state |= {f"{norm}.{name}": value for name, value in values.items()}
    return state


def read_release(source: Any) -> Record | None:
    """The makers' ONNX file as a checkpoint; None for any other kind of weights."""
    if isinstance(source, dict) or str(source).startswith("hf:"):
        return None
    data = common.read_bytes(common.download(source) if re.match("https?://", str(source)) else source)
    if not data.startswith(b"\x08") or data[8:10] == b'{"':  # the second is safetensors
        return None

    import onnx

    try:
        return {"state_dict": read_onnx(onnx, data), "released": True, "source": str(source), "ours": False}
    except Exception as error:  # damaged bytes can raise almost anything
        raise UserError(f"{source}: damaged, or not a checkpoint ({error!s:.80}); check the file") from None


def translate(checkpoint: Record, models: dict[str, list[int]], training: bool) -> Record:
    """Our names and a spec. The release's heads have other targets, so a new run takes only its trunk."""
    state = checkpoint["state_dict"]
    if "features.0.0.weight" in state:
        state = from_torchvision(state)
    arch = {widths[0]: name for name, widths in models.items()}.get(len(state.get("base.feature_1.0.0.weight", ())))
    if not arch:
        raise UserError(f"{checkpoint['source']} holds neither CenterFace nor a MobileNetV2; check --checkpoint")

    options: Record = {"arch": arch}
    released = checkpoint.get("released", False)
    if released:
        options["released"] = True
    if released and training:
        log("of the released model, the trunk is taken and frozen; a new neck and new heads are trained")
        state = {name: value for name, value in state.items() if name.startswith("base.")}
    if "dla_up.conv.0.weight" in state:
        options["head_conv"] = len(state["dla_up.conv.0.weight"])

    spec = {"model": options, "zoom": None, "makers_heads": released and not training}
    if "hm.0.weight" in state:
        spec |= faces.SKELETON
    return checkpoint | {"state_dict": state, "spec": spec}


# ---------------------------------------------------------------- the release's input and output

TESTING = {"keep_res": True, "K": 10_000, "vis_thresh": 0.35}  # the makers' way to run it, in our flags
LOWEST_SCORE = 0.05
NMS_IOU = 0.3


def released_settings(checkpoint: Record | None, given: set[str]) -> Record:
    """The release is run as its makers run it, but for the settings that are `given`."""
    if not (checkpoint or {}).get("released"):
        return {}
    settings = TESTING | {"keep_res": not given & {"input_res", "input_h", "input_w"}}
    return {name: value for name, value in settings.items() if name not in given}


def stretch(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The picture with its sides stretched up to multiples of 32, and the 2x3 map that does that."""
    height, width = image.shape[:2]
    size = [side + -side % 32 for side in (width, height)]
    return cv2.resize(image, size), np.array([[size[0] / width, 0, 0], [0, size[1] / height, 0]])


def decode(batch: dict[str, Tensor], picture: int, limit: int) -> Tensor:
    """A batch of maps, `hm` as probabilities -> one picture's detection rows as in train_pose.py, in cells."""
    maps = {name: value[picture].cpu().numpy() for name, value in batch.items()}
    heat = maps["hm"][0]
    ys, xs = np.nonzero(heat > LOWEST_SCORE)

    def pairs(name: str) -> np.ndarray:  # (cells, pairs, 2); the release has y first
        return maps[name][:, ys, xs].T.reshape(len(ys), len(maps[name]) // 2, 2)[..., ::-1].astype(float)

    sides = np.exp(pairs("wh")[:, 0])
    centres = np.column_stack([xs, ys]) + pairs("hm_offset")[:, 0] + 0.5
    low = (centres - sides / 2).clip(0, heat.shape[::-1])
    high = (low + sides).clip(0, heat.shape[::-1])
    scores = heat[ys, xs]

    columns = [low, high - low, scores, np.zeros_like(scores)]
    for shares in pairs("landmarks").swapaxes(0, 1):
        columns += [low + shares * sides, scores]
    rows = np.column_stack(columns)

    boxes = rows[:, :4] + [0, 0, 0.25, 0.25]  # the makers count each side one pixel longer
    kept = cv2.dnn.NMSBoxes(boxes, rows[:, 4], 0, NMS_IOU)  # best first
    return torch.from_numpy(rows[list(kept[:limit])])


# ---------------------------------------------------------------- the port's flags

# A command with one of these is the port's, though it names no data.
PORTS_OWN = "--task --arch --exp_id --num_epochs --device_list --distributed_launch --val_intervals".split()

LEFT_OUT = {  # as in train_pose.py
    "look at preview.png, or use --predict": "debug=0 debugger_theme=white",
    "use --predict": "demo output_video",
    "leave it out: train.log has the loss and the timing": "print_iter=0 hide_data_time",
    "leave it out: all devices get equal shares of --batch_size": "master_batch_size=15",
    "use --total_iter": "num_iters=-1",
    "name the files with --train_json and --val_json": "trainval",
    "leave it out: best.pth follows the hard AP": "metric",
    "leave it out: the maps have a stride of 4": "down_ratio=4",
    "leave it out: there is one test scale, which --input_res or --keep_res sets": "test_scales=1 nms fix_res",
    "use --workers 0": "not_prefetch_test",
    "edit Faces": "shift=0.1 scale=0.4 not_rand_crop no_color_aug",
    "edit compute_loss": "mse_loss dense_hp",
    "all four heads are trained; weigh them with --off_weight and --wh_weight": "not_reg_offset not_reg_bbox",
    "leave it out: there are no heat maps of the points": "hm_hp_weight=1 not_hm_hp not_reg_hp_offset",
    "use --profile": "profiling start_step=90 stop_step=100",
    "leave it out: the only task here is multi_pose": "task=multi_pose",
}

IMAGENET = "https://download.pytorch.org/models/mobilenet_v2-b0353104.pth"  # torchvision's, as in the port


def read_flags(parser: common.Parser, argv: Sequence[str] | None) -> Record:
    """`parser.typed`, as the port means them."""
    typed = centernet.read_flags(parser, argv, LEFT_OUT, "wider")
    if typed.get("head_conv") == 0:
        parser.error("--head_conv 0: the neck needs a width of 1 or more")
    if typed.get("head_conv") == -1:  # the port's way to say "not given"
        del typed["head_conv"]

    words = {word.split("=")[0] for word in parser.argv}
    if words.intersection(PORTS_OWN):
        typed.setdefault("recipe", "wider")
    if {"--device_list", "--batch_size"} <= words and len(typed["gpus"]) > 1:
        log("warning: --batch_size is the total over all devices here, where the port's is for each")
    return typed


def imagenet_weights(args: Args) -> str:
    if args.model != "mobilev2_10":
        raise UserError(f"--pretrained knows no weights for --model {args.model}; give them as --checkpoint")
    return IMAGENET
