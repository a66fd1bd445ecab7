"""Faces with five points, with CenterFace, on WIDER FACE's lists. It is built on the parts of train_pose.py.

python projects/train_faces.py                              # demo on generated faces
python projects/train_faces.py -n small --data my_faces --checkpoint centerface_bnmerged.onnx
torchrun --nproc_per_node 8 projects/train_faces.py --data wider_face --pretrained
python projects/train_faces.py --test --data wider_face --checkpoint centerface_bnmerged.onnx
python projects/train_faces.py --checkpoint best.pth --predict photo.jpg
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common
from common import Args, Record, UserError, log

# isort: split
import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import train_pose
from compat import centerface
from prediction import poses
from projects import wider
from readers import faces

# ---------------------------------------------------------------- recipes

QUICK = dict(schedule="onecycle_linear", clip=35.0, amp="auto", test_batch_size=8, head_conv=24, lr=5e-3)
QUICK |= dict(reg_loss="l1", wh_weight=1.0)  # the port's gentle loss learns sizes too slowly for minutes
CROPS = dict(input_res=160, object_size=18, min_face=8.0, keep_res=True)
PORT = dict(epochs=160, batch_size=128, gpu_batch=16, lr=2.5e-3, schedule="step", lr_step=[85, 120], eval_every=5)
RECIPES: dict[str, Record] = {
    "demo": dict(QUICK, model="mobilev2_5", input_res=96, batch_size=8, total_iter=600, eval_steps=200),
    "small": dict(QUICK | CROPS, model="mobilev2_10", batch_size=2, total_iter=8000, eval_steps=2000),
    "wider": dict(PORT, model="mobilev2_10", seed=317, test_batch_size=8),
}

# ---------------------------------------------------------------- data


def generate_faces(numbers: range, size: int = 96) -> list[Record]:
    """The demo's data: drawn faces of 12 to 64 px, among ovals that have no features."""
    layout = np.array([[-0.2, -0.15], [0.2, -0.15], [0, 0.05], [-0.17, 0.25], [0.17, 0.25]])  # as shares of the box

    records = []
    for number in numbers:
        rng = np.random.default_rng(number)
        image = cv2.resize(rng.integers(0, 120, (5, 5, 3), np.uint8), (size, size))
        drawn: list[Record] = []
        for place, tallest in zip(rng.permutation([0.25, 0.75]), (64, 32), strict=True):
            sides = rng.uniform(12, tallest) * np.array([rng.uniform(0.65, 0.75), 1])
            centre = np.array([place * size, rng.uniform(sides[1] / 2, size - sides[1] / 2)])
            cv2.ellipse(image, (centre, sides, 0), rng.integers(130, 256, 3).tolist(), -1, cv2.LINE_AA)
            if drawn and rng.random() < 0.5:
                continue

            points = (centre + (layout + rng.uniform(-0.08, 0.08, 2)) * sides).round().astype(int).tolist()
            for point in points[:3]:
                cv2.circle(image, point, round(sides[0] / 14), (0, 0, 0), -1, cv2.LINE_AA)
            cv2.line(image, points[3], points[4], (0, 0, 90), 1 + int(sides[0] / 20), cv2.LINE_AA)
            keypoints = np.c_[points, [1] * 5].flatten().tolist()
            drawn.append({"image_id": number, "bbox": [*centre - sides / 2, *sides], "keypoints": keypoints})

        (record,) = wider.as_records({"images": [{"id": number}], "annotations": drawn}, "the demo")
        records.append(record | {"pixels": image})
    return records


def as_face_targets(targets: Record, record: Record) -> Record:
    """CenterNet's targets under its names, but with sizes as logarithms, and no heat maps of the points."""
    del targets["hm_hp"]
    targets["wh"] = np.log(np.where(targets["reg_mask"][:, None], targets["wh"] / 4, 1))

    tiny = np.flatnonzero(record["boxes"][:, 2:].prod(1) <= 16)  # too small to have its points learnt
    targets["hp_mask"][tiny] = False
    return targets


def test_input(image: np.ndarray, spec: Record, args: Args) -> tuple[np.ndarray, np.ndarray]:
    """A whole picture as the model takes it, and the 2x3 map that leads there."""
    usual = train_pose.test_input(image, spec, args)  # which also refuses what is too large
    return centerface.stretch(image) if args.keep_res and spec["makers_heads"] else usual


class Faces(train_pose.Poses):
    def __getitem__(self, index: int) -> Record:
        record = self.records[index]
        if self.train:
            return as_face_targets(super().__getitem__(index), record)
        pixels, matrix = test_input(train_pose.read_picture(record), self.spec, self.args)
        return {"image": pixels, "matrix": matrix.astype(np.float32)}


# ---------------------------------------------------------------- model

MODELS = {  # the widths of the stem and of MobileNetV2's seven stages
    "mobilev2_10": [32, 16, 24, 32, 64, 96, 160, 320],
    "mobilev2_5": [16, 8, 16, 16, 32, 48, 80, 160],
}
STAGES = [(1, 1, 1), (6, 2, 2), (6, 3, 2), (6, 4, 2), (6, 3, 1), (6, 3, 2), (6, 1, 1)]  # expansion, blocks, stride
HEADS = {
    "hm": 1,  # logits of the faces' centres
    "wh": 2,  # at a centre: ln(side in pixels / 16),
    "hm_offset": 2,  # its place within its cell,
    "landmarks": 10,  # and the way from that cell to each point
}
NECK_AND_HEADS = r"(dla_up|hm|wh|hm_offset|landmarks)\."  # what a trunk alone lacks


def conv(c_in: int, c_out: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Conv2d(c_in, c_out, kernel, stride, kernel // 2, groups=groups, bias=False)


def unit(layer: Any, relu: Callable[..., nn.Module] = nn.ReLU, **options: Any) -> nn.Module:
    # ReLU6 in place would first copy its input for the backward pass
    return nn.Sequential(layer, nn.BatchNorm2d(layer.out_channels, **options), relu(inplace=relu is nn.ReLU))


class InvertedResidual(nn.Module):
    def __init__(self, c_in: int, c_out: int, stride: int, expansion: int, relu: Callable[..., nn.Module]) -> None:
        super().__init__()
        self.adds_input = stride == 1 and c_in == c_out
        wide = c_in * expansion
        self.conv = nn.Sequential()
        if expansion > 1:
            self.conv.append(unit(conv(c_in, wide), relu))
        self.conv.extend([unit(conv(wide, wide, 3, stride, wide), relu), conv(wide, c_out), nn.BatchNorm2d(c_out)])

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv(x)
        return y.add_(x) if self.adds_input else y


def make_trunk(widths: list[int], relu: Callable[..., nn.Module]) -> nn.ModuleDict:
    """MobileNetV2 in four parts, which end at strides 4, 8, 16 and 32."""
    parts = nn.ModuleDict()
    layers = [unit(conv(3, widths[0], 3, 2), relu)]
    for stage, (expansion, blocks, stride) in enumerate(STAGES):
        c_in, c_out = widths[stage : stage + 2]
        layers.append(InvertedResidual(c_in, c_out, stride, expansion, relu))
        layers += [InvertedResidual(c_out, c_out, 1, expansion, relu) for _ in range(blocks - 1)]
        if stage in (1, 2, 4, 6):
            parts[f"feature_{stage}"] = nn.Sequential(*layers)
            layers = []
    return parts


class Double(train_pose.Upsample):
    """A transposed 2x2 convolution. The depthwise one starts by repeating each cell."""

    def __init__(self, width: int, groups: int) -> None:
        nn.ConvTranspose2d.__init__(self, width, width, 2, 2, groups=groups, bias=False)
        if groups == width:
            nn.init.ones_(self.weight)
        else:
            nn.init.normal_(self.weight, std=width**-0.5)


class Neck(nn.ModuleDict):
    """Maps at strides 4 to 32 -> one at stride 4: the coarser is doubled and added to the next, three times."""

    def __init__(self, channels: list[int], width: int, groups: int) -> None:
        super().__init__()
        self["conv"] = unit(conv(channels[3], width), eps=1e-3)
        self["conv_last"] = unit(conv(width, width, 3), momentum=0.01)
        for level in range(3):
            up = unit(Double(width, groups), eps=1e-3)
            self[f"up_{level}"] = nn.ModuleDict({"up": up, "conv": unit(conv(channels[2 - level], width), eps=1e-3)})

    def forward(self, maps: list[Tensor]) -> Tensor:
        x = self["conv"](maps[3])
        for level in range(3):
            merge: Any = self[f"up_{level}"]
            x = merge["up"](x) + merge["conv"](maps[2 - level])
        return self["conv_last"](x)


class CenterFace(nn.Module):
    """(N, 3, H, W) normalised BGR, sides multiples of 32 -> the maps of HEADS, each (N, C, H/4, W/4).

    The makers' `released` trunk has plain ReLUs and reads raw RGB, and the doublings after it are not depthwise.
    It is frozen, since its batch norms are folded away.
    """

    def __init__(self, arch: str = "mobilev2_10", head_conv: int = 64, released: bool = False) -> None:
        super().__init__()
        widths = MODELS[arch]
        self.released = released
        self.base = make_trunk(widths, nn.ReLU if released else nn.ReLU6).requires_grad_(not released)
        self.dla_up = Neck([widths[i] for i in (2, 3, 5, 7)], head_conv, groups=1 if released else head_conv)

        starts = {"hm": -4.6, "hm_offset": 0.5}  # a score of 0.01, and the middle of the cell
        for name, channels in HEADS.items():
            head: Any = nn.Conv2d(head_conv, channels, 1)
            nn.init.normal_(head.weight, std=0.001)
            nn.init.constant_(head.bias, starts.get(name, 0))
            self.add_module(name, nn.Sequential(head) if name == "hm" else head)  # the port's hm.1 is a sigmoid

    def train(self, mode: bool = True) -> "CenterFace":
        """On the released trunk the neck's batch norms rest too: in small batches, their noise spoils the sizes."""
        return super().train(mode and not self.released)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        x = images
        if self.released:
            x = torch.stack([255 * (x[:, c] * train_pose.STD[c] + train_pose.MEAN[c]) for c in (2, 1, 0)], 1)

        maps = []
        for part in self.base.values():
            x = part(x)
            maps.append(x)
        features = self.dla_up(maps)
        return {name: getattr(self, name)(features) for name in HEADS}


def build_model(options: Record, model_file: Any = None) -> nn.Module:
    """The model for spec["model"]: one of MODELS, or what `model_file` builds."""
    if options["arch"] in MODELS:
        return CenterFace(**options)
    return common.import_model("faces", options["arch"], model_file).build(HEADS, options["head_conv"])


# ---------------------------------------------------------------- loss and metrics


def compute_loss(maps: dict[str, Tensor], batch: Record, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The weighted sum, and its unweighted terms."""

    def regression(head: str, target: str, mask: str, smooth: bool) -> Tensor:
        found = train_pose.at_cells(maps[head], batch["ind"]).float().reshape(batch[target].shape)  # (..., 2): x, y
        errors = F.smooth_l1_loss(found, batch[target], reduction="none", beta=1.0 if smooth else 0.0)
        count = batch[mask].sum() * (1 if smooth else 2)  # as in the port, only plain L1 counts x and y apart
        return (errors * batch[mask][..., None]).sum() / (count + 1e-4)

    smooth = args.reg_loss == "sl1"
    terms = {  # each with its weight
        "hm_loss": (args.hm_weight, train_pose.focal_loss(maps["hm"], batch["hm"], batch["ignore"])),
        "wh_loss": (args.wh_weight, regression("wh", "wh", "reg_mask", smooth)),
        "off_loss": (args.off_weight, regression("hm_offset", "reg", "reg_mask", smooth)),
        "lm_loss": (args.lm_weight, regression("landmarks", "hps", "hp_mask", smooth=False)),
    }
    total = torch.stack([weight * term for weight, term in terms.values()]).sum()
    return total, {name: term for name, (_, term) in terms.items()}


@torch.no_grad()
def evaluate(run: common.Run, model: nn.Module, dataset: Faces, name: str = "val") -> Record:
    """WIDER's figures."""
    detections = train_pose.detect_all(run, dataset, lambda images, _: detect(model, images, dataset.spec, run.args))
    detections = train_pose.recorded(run, dataset, detections, name, draw)
    figures = wider.average_precision(dataset.records, map(wider.as_submitted, detections), run.args.iou)
    return {"samples": len(dataset), "iou": run.args.iou} | figures


# ---------------------------------------------------------------- the spec: what rebuilds a model and its input


def load_data(args: Args, checkpoint: Record | None) -> tuple[Faces, Faces, Record]:
    """The training and validation sets, and the `spec` of a model for them."""
    split = None
    if args.recipe == "demo" and not any((args.data, args.train_json, args.val_json)):
        log("the data is generated faces; --data names your own")
        train = generate_faces(range(0) if args.test else range(200, 2200))
        val = generate_faces(range(200))
    else:
        train, val, split = wider.read_sets(args, checkpoint)
    train = wider.without_small_faces([record for record in train if len(record["boxes"])], args.min_face)
    log(f"data: {common.plural(len(train), 'picture')} to train on, {len(val)} to score")

    if checkpoint and (args.test or (args.continues and checkpoint["ours"])):
        spec = describe(args, checkpoint, train_pose.trained_spec(args, checkpoint))
    else:
        if not wider.usable(train):
            raise UserError(f"no face to train on is {args.min_face:g} px high; add some, or lower --min_face")
        spec = describe(args, checkpoint, {"zoom": train_pose.choose_zoom(args, train)})
        spec["has_points"] = any(record["joints"][..., 2].any() for record in train)
        if not spec["has_points"]:
            log("no face has points, so this model learns only boxes, and gives its points a confidence of 0")
    return Faces(train, spec, args, True, split), Faces(val, spec, args, False), spec


def read_checkpoint(source: Any, args: Args | None = None) -> Record:
    """Ours as it is. The port's, the makers' .onnx or an ImageNet trunk gets our names and a spec."""
    checkpoint = centerface.read_release(source) or common.read_checkpoint(source, "faces")
    if "spec" in checkpoint:
        return checkpoint
    return centerface.translate(checkpoint, MODELS, training=bool(args and not (args.test or args.predict)))


def describe(args: Args, checkpoint: Record | None, known: Record) -> Record:
    """What is `known` of the spec, with the rest and the model's arguments."""
    stated = checkpoint and checkpoint["spec"]["model"]
    options = {"head_conv": args.head_conv} | common.choose_model(args, {"arch": args.model}, stated)
    if "head_conv" in args.typed:
        options["head_conv"] = args.head_conv
    return faces.SKELETON | {"multiple": 32, "makers_heads": False, "has_points": True} | known | {"model": options}


def probe(model: nn.Module, spec: Record) -> Record:
    """A checkpoint stores this answer, which tells an edited network from the one that it was trained in."""
    pixels = torch.from_numpy(255 * common.pattern(1, 3, 64, 64)).to(next(model.parameters()).device)
    return find_maps(model, train_pose.normalise(pixels), flip_test=False)


def load_model(source: str, model_file: Any = None) -> nn.Module:
    """A checkpoint of ours or of the port's, or the released .onnx, in eval mode."""
    return Predictor(source, "cpu", model_file).model


# ---------------------------------------------------------------- prediction


def find_maps(model: nn.Module, images: Tensor, flip_test: bool) -> dict[str, Tensor]:
    """The maps, `hm` as probabilities. `flip_test` averages that and the sizes with the mirror image's."""
    maps = {name: value.float() for name, value in model(images).items()}
    maps["hm"] = maps["hm"].sigmoid()
    if flip_test:
        mirrored = find_maps(model, images.flip(3), False)
        maps |= {name: (maps[name] + mirrored[name].flip(3)) / 2 for name in ("hm", "wh")}
    return maps


def decode(maps: dict[str, Tensor], k: int, has_points: bool = True) -> Tensor:
    """Maps, `hm` as probabilities -> (N, k, 21) of train_pose.py's detection rows, in cells and best first."""
    scores, _, cells, xy = train_pose.best_peaks(maps["hm"], k, 1)  # xy: (N, 1, K, 2)
    centres = xy[:, 0] + train_pose.at_cells(maps["hm_offset"], cells)  # (N, K, 2)
    sides = 4 * train_pose.at_cells(maps["wh"], cells).clamp(max=10).exp()  # untrained weights could overflow
    scores = scores.transpose(1, 2)
    columns = [centres - sides / 2, sides, scores, torch.zeros_like(scores)]

    # A point is measured from the cell, as it was learnt. Its confidence is its face's score.
    for way in train_pose.at_cells(maps["landmarks"], cells).split(2, 2):
        columns += [xy[:, 0] + way, scores * float(has_points)]
    return torch.cat(columns, 2)


def detect(model: nn.Module, images: Tensor, spec: Record, args: Args) -> Any:
    """The model's input -> each picture's detections, in cells."""
    maps = find_maps(model, images, args.flip_test)
    if spec["makers_heads"]:
        return [centerface.decode(maps, picture, args.K) for picture in range(len(images))]
    return decode(maps, args.K, spec["has_points"])


def draw(image: np.ndarray, found: list[Record], spec: Record) -> np.ndarray:
    """Boxes and points on a copy of the picture, enlarged if it is tiny."""
    scale = max(1, 384 // max(image.shape))
    image = cv2.resize(image, None, fx=scale, fy=scale)
    colours = [(255, 160, 0), (0, 0, 255), (0, 255, 255), (255, 255, 0), (255, 0, 255)]

    for face in found:
        x, y, w, h = np.multiply(face["bbox"], scale).clip(-1e5, 1e5).round().astype(int).tolist()
        cv2.rectangle(image, (x, y), (x + w, y + h), (0, 255, 0), 1 + max(image.shape) // 1000)
        for point, colour in zip(np.reshape(face["keypoints"], (5, 3)), colours, strict=True):
            if point[2] > 0:
                centre = ((point[:2] + 0.5) * scale).clip(-1e5, 1e5).astype(int).tolist()
                cv2.circle(image, centre, 1 + min(w, h, 400) // 40, colour, -1)
    return image


class Predictor(train_pose.Predictor):
    """As train_pose.py's."""

    def __init__(
        self, source: Any, device: Any = "auto", model_file: Any = None, args: Args | None = None, **settings: Any
    ) -> None:
        self.args = args or parse_args(["--recipe", "wider"])
        checkpoint = read_checkpoint(source)
        settings |= centerface.released_settings(checkpoint, self.args.explicit | settings.keys())
        train_pose.take_settings(self.args, checkpoint, settings)

        self.spec = describe(self.args, checkpoint, train_pose.trained_spec(self.args, checkpoint))
        self.device = common.choose_device(device)
        self.model = build_model(self.spec["model"], model_file or self.args.model_file).eval()
        common.load_weights(self.model, checkpoint)
        common.check_answer(self.model, checkpoint, probe)
        common.to_device(self.model, self.device)

    def prepare(self, picture: Any) -> tuple[np.ndarray, np.ndarray]:
        return test_input(common.as_picture(picture), self.spec, self.args)

    def rows(self, images: Tensor) -> Any:
        return detect(self.model, images, self.spec, self.args)


# ---------------------------------------------------------------- flags


def make_parser() -> common.Parser:
    parser = common.Parser("faces", __doc__, RECIPES, MODELS)

    add = parser.group("data")
    add("--train_json", "the training list: a json, a label.txt or WIDER's own; otherwise found in --data")
    add("--val_json", "the validation list")
    add("--ground_truth", "the folder with wider_easy_val.mat and its like; otherwise found in --data")
    add("--group_by", "a regular expression: samples whose path gives the same match stay on one side of the hold-out")
    add("--exif", "how photos with an EXIF turn were labelled, if unclear", None, ["upright", "stored"], older="stored")

    add = parser.group("model")
    add("--head_conv", "width of the neck", 64, common.number(int, -1, 4096))
    add("--input_res", "side of the input, a multiple of 32", 800, int)
    add("--input_h", "its height, if that differs", None, int)
    add("--input_w", "its width, if that differs", None, int)
    add("--keep_res", "evaluate pictures at their own size", False)
    add("--object_size", "train on crops in which the median face spans N pixels; 0 is off", None, common.NATURAL)

    add = parser.group("training")
    add("--hm_weight", "weight of the centres' heat map in the loss", 1.0, common.AMOUNT)
    add("--wh_weight", "of the box's size", 0.1, common.AMOUNT)
    add("--off_weight", "of the centre's place within its cell", 1.0, common.AMOUNT)
    add("--lm_weight", "of the five points", 0.1, common.AMOUNT)
    add("--reg_loss", "for size and place: smooth or plain L1", "sl1", ["sl1", "l1"])
    add("--min_face", "ignore faces that are lower than this, in the picture's pixels", 0.0, common.AMOUNT)
    add("--rotate", "deviation of the random rotation, in degrees", 0.0, common.AMOUNT)
    add("--aug_rot", "share of the samples that it applies to", 1.0, common.SHARE)
    add("--flip", "share that is mirrored", 0.5, common.SHARE)

    add = parser.group("testing")
    add("--iou", "overlap at which a face is found; the port's figures use 0.4", 0.5, common.number(float, 0.01, 1))
    add("--K", "faces a picture, at most", 200, common.number(int, 1, 10_000))
    add("--flip_test", "average with the mirror image", False)
    add("--vis_thresh", "lowest score that is drawn, and kept by --predict", 0.4, common.SHARE)
    parser.add_video_flags()

    add = parser.group("CenterNet and its Ascend port")
    add("--dataset", "the recipe wider", None, ["facehp"])
    add("--pretrained", "start the trunk from torchvision's ImageNet weights", False)

    parser.show("train_json", "val_json", "input_res", "pretrained", "iou", "vis_thresh")
    return parser


def parse_args(argv: Sequence[str] | None = None) -> Args:
    parser = make_parser()
    typed = centerface.read_flags(parser, argv)
    if typed.get("object_size"):  # crops at one scale need a test at that scale
        typed.setdefault("keep_res", True)
    args = parser.resolve(typed, "wider")
    train_pose.check_input_size(args, 32)

    if args.pretrained and not any((args.checkpoint, args.resume, args.test, args.predict)):
        args.checkpoint = centerface.imagenet_weights(args)
    return args


# ---------------------------------------------------------------- main


@common.command()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with common.Run(args, lambda source: read_checkpoint(source, args)) as run:
        if not run.training:
            run.adopt(centerface.released_settings(run.checkpoint, args.explicit))
        if args.predict:
            return poses.predict(run, Predictor(run.checkpoint, run.device, args=args), draw)

        train_set, val_set, spec = load_data(args, run.checkpoint)
        model = build_model(spec["model"], args.model_file)
        if not run.checkpoint and args.recipe != "demo":
            log("warning: the trunk starts from random weights, and this recipe expects --checkpoint or --pretrained")
        net = run.prepare(model, spec, fresh=NECK_AND_HEADS, probe=probe)
        if args.test:
            return run.write_test({"val": evaluate(run, model, val_set)})

        optimizer = run.optimizer(torch.optim.Adam, model.parameters())
        for batches in run.rounds(train_set, optimizer, score_start=True):
            for batch in map(train_set.trimmed, batches):
                images = train_pose.normalise(run.images(batch["image"]), batch["colours"])
                with run.autocast():
                    maps = net(images)
                loss, terms = compute_loss(maps, batch, args)
                run.update(loss, **terms)

            results = {"val" + end: evaluate(run, scored, val_set, "val" + end) for end, scored in run.models.items()}
            run.report(results, "hard", lower=False)


if __name__ == "__main__":
    main()
