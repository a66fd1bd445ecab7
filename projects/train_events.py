"""Dense flow from one picture and the events that follow it (DCEIFlow), built on the parts of train_flow.py.

python projects/train_events.py                             # demo on generated pairs
python projects/train_events.py -n small --work_dir my_run  # a usable model from generated pairs, on a CPU
python projects/train_events.py --work_dir my_run --predict slider_depth
python projects/train_events.py --stage chairs2 --isbi --data data/FlyingChairs2
python projects/train_events.py --test --stage mvsec --checkpoint DCEIFlow.pth --skip_num 4
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import common
from common import Args, Record, UserError, log

# isort: split
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import train_flow
from compat import dceiflow, raft
from prediction.flows import longest_vector, write_flow, write_picture
from prediction.results import Predictions
from projects import event_data
from projects.event_data import EventPairs
from readers import events as recordings
from readers import mvsec
from train_flow import conv, pad_frames

# ---------------------------------------------------------------- recipes

# DCEIFlow does not learn in minutes; see the class ShiftNet. Generated textures are faint, hence the low thresholds.
QUICK = dict(train_flow.BASE, model="shiftnet", threshold=[0.02, 0.2], crop_size=[64, 64], batch_size=8, lr=4e-3)
PAPER = dict(train_flow.BASE | raft.DCEIFLOW, isbi=True)

RECIPES: dict[str, Record] = {
    "demo": dict(QUICK, total_iter=400, eval_steps=100),
    "small": dict(QUICK, total_iter=1500, eval_steps=500),
    "chairs2": PAPER,
    "chairs2val": PAPER,  # the last three are DCEIFlow's names for what --test scores
    "chairs2train": PAPER,
    "mvsec": PAPER,
}

FEATURE_WEIGHT = 10

# ---------------------------------------------------------------- data


def load_data(args: Args, checkpoint: Record | None) -> tuple[Any, Record, Record]:
    """The training set, the validation sets by name, and the `spec` of a model for them."""
    spec = describe(args, checkpoint)
    to_grid = functools.partial(event_data.voxel_grid, **spec["grid"])
    root = Path(args.data or "data/FlyingChairs2")
    generated = not args.data and args.recipe in ("demo", "small")

    if sequences := {} if generated else mvsec.find_sequences(root):
        if not args.test or "threshold" in args.typed:
            raise UserError(f"{root} is MVSEC, whose real events are only scored; give --test, and no --threshold")
        return None, {name: mvsec.MVSEC(name, path, to_grid, args) for name, path in sequences.items()}, spec
    if args.recipe == "mvsec" or args.typed & {"skip_num", "skip_mode"}:
        raise UserError(f"{root} is not MVSEC, which --stage mvsec, --skip_num and --skip_mode need; check --data")

    if generated:
        if args.group_by:
            raise UserError("--group_by does not apply to generated pairs; give --data too")
        log(f"data: generated pairs, 100000 to train on and 200 others to validate; {event_data.SIMULATED}")
        train_pairs = train_flow.GeneratedPairs(range(200, 100_200), args.crop_size)
        val_set = EventPairs(train_flow.GeneratedPairs(range(200), args.crop_size), to_grid, args)
        return EventPairs(train_pairs, to_grid, args, training=True), {"generated": val_set}, spec

    training, scored, split = event_data.list_pairs(root, args, checkpoint)
    val_sets = {name: event_data.open_pairs(name, pairs, to_grid, args) for name, pairs in scored.items()}
    if args.test:
        return None, val_sets, spec

    pairs = list(itertools.chain(*training.values()))
    train_set = event_data.open_pairs("+".join(training), pairs, to_grid, args, training=True)
    train_set.split = split
    return train_set, val_sets, spec


# ---------------------------------------------------------------- model


class MotionEncoder(nn.Module):
    """RAFT's, with a third branch for the events."""

    def __init__(self) -> None:
        super().__init__()
        self.convc1 = conv(4 * 81, 256, 1)
        self.convc2 = conv(256, 192)
        self.conve1 = conv(256, 128, 1)
        self.conve2 = conv(128, 64)
        self.convf1 = conv(2, 128, 7)
        self.convf2 = conv(128, 64)
        self.conv = conv(192 + 64 + 64, 126)

    def prepare(self, events: Tensor) -> tuple[Tensor, Tensor]:
        """The events are the same in every iteration. Gives their share of `conv`, and its weight for the rest."""
        events = self.conve2(self.conve1(events).relu_()).relu_()
        of_matches, of_events, of_moves = self.conv.weight.split([192, 64, 64], 1)
        return F.conv2d(events, of_events, self.conv.bias, padding=1), torch.cat([of_matches, of_moves], 1)

    def forward(self, flow: Tensor, matches: Tensor, share: Tensor, weight: Tensor) -> Tensor:
        matches = self.convc2(self.convc1(matches).relu_()).relu_()
        moves = self.convf2(self.convf1(flow).relu_()).relu_()
        motion = F.conv2d(torch.cat([matches, moves], 1), weight, padding=1).add_(share).relu_()
        return torch.cat([motion, flow.to(motion.dtype)], 1)


class Fusion(nn.Module):
    """The features of frame 1 and of the events -> a guess at frame 2's."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = conv(256, 192, 1)
        self.conv2 = conv(256, 192, 1)
        self.convo = conv(2 * 192, 256)

    def forward(self, features: Tensor, events: Tensor) -> Tensor:
        joined = torch.cat([self.conv1(features), self.conv2(events)], 1).relu_()
        return features + self.convo(joined).relu_()


class DCEIFlow(train_flow.RAFT):
    """RAFT, which matches frame 1 against a guess at frame 2's features. The names are those of its checkpoints."""

    def __init__(self, bins: int = 5, signed: bool = False) -> None:
        super().__init__()
        del self.update_block.mask
        self.update_block.encoder = MotionEncoder()
        self.fusion = Fusion()

        self.enet = train_flow.Encoder(256, train_flow.InstanceNorm, small=False)
        self.enet.conv1 = conv(bins if signed else 2 * bins, 64, 7, stride=2)
        nn.init.kaiming_normal_(self.enet.conv1.weight, mode="fan_out", nonlinearity="relu")

    def forward(  # type: ignore[override]
        self, frame: Tensor, grid: Tensor, iters: int = 6, frame2: Tensor | None = None
    ) -> Record:
        """Frames (N, 3, H, W), RGB in 0..255, and a grid (N, C, H, W) -> "flows", a list of (N, 2, H, W).

        Training also gives `frame2`, and gets its "features" beside the "guess" at them. If `grid` then holds 2N
        samples, the second half runs from frame 2 back to frame 1, and all results have 2N samples too.
        """
        n = frame.shape[0]
        frames = frame if frame2 is None else torch.cat([frame, frame2])
        frames, unpadded = pad_frames(frames / 127.5 - 1)
        grid, _ = pad_frames(2 * grid - 1)
        directions = 2 if grid.shape[0] > n else 1

        features = self.fnet(frames).float()  # (N or 2N, 256, h, w), on the 1/8 grid
        first = features[: directions * n]
        events = self.enet(grid)
        guess = self.fusion(first, events).float()
        correlation = self.correlation(first, guess)

        # Each direction has its own batch statistics.
        block = self.update_block
        context = torch.cat([self.cnet(frames[way * n : (way + 1) * n]) for way in range(directions)])
        hidden = context[:, : self.hidden].tanh()
        gates = block.gru.prepare(context[:, self.hidden :].relu())
        event_terms = block.encoder.prepare(events)

        pixels = train_flow.pixel_grid(hidden)
        flow = torch.zeros_like(first[:, :2])
        flows = []
        for _ in range(iters):
            flow = flow.detach()
            matches = correlation(pixels + flow.permute(0, 2, 3, 1))
            hidden = block.gru(hidden, block.encoder(flow, matches, *event_terms), gates)
            flow = flow + block.flow_head(hidden)
            flows.append(self.upsample(flow, hidden)[unpadded])

        if frame2 is None:
            return {"flows": flows, "guess": guess}
        second = torch.cat([features[n:], features[:n]])[: directions * n]
        return {"flows": flows, "guess": guess, "features": second}


class ShiftNet(nn.Module):
    """Not DCEIFlow: a small model that learns in a minute. It takes the same arguments, and has no iterations.

    DCEIFlow's guess starts as frame 1's own features, whose large and constant matches saturate its GRU. Here the
    matches need no learning: a pixel's events add up to its change in log brightness, so they are correlated with the
    change that each shift of the frame would cause. That holds at any threshold. Without events the flow is zero.
    """

    radius = 3  # at half size, so 6 px. The first bin ends after an eighth of the motion, and so sees further

    def __init__(self, bins: int = 5, signed: bool = False, width: int = 32) -> None:
        super().__init__()
        self.bins = bins
        self.signed = signed

        self.layers = nn.Sequential(nn.Conv2d(3 * bins, width, 1, bias=False), nn.ReLU())
        for dilation in (1, 2, 4, 1):
            self.layers.extend([nn.Conv2d(width, width, 3, 1, dilation, dilation, bias=False), nn.ReLU()])
        for weight in self.layers.parameters():
            nn.init.kaiming_normal_(weight)
        self.layers.append(nn.Conv2d(width, 2, 3, padding=1, bias=False))

    def match(self, frame: Tensor, grid: Tensor) -> Tensor:
        """(N, 3 bins, H/4, W/4): for the events up to each bin, the shift that explains them, and how well."""

        def around(x: Tensor) -> Tensor:  # the mean over 12x12 px, at every fourth
            return F.avg_pool2d(F.avg_pool2d(x, 2), 3, stride=1, padding=1)

        def unit(x: Tensor, floor: float) -> Tensor:
            return (around(x * x) + floor).rsqrt()

        brightness = F.avg_pool2d((frame.mean(1, keepdim=True) / 255 + event_data.DARK).log(), 2)
        shifted = F.unfold(F.pad(brightness, [self.radius] * 4, "replicate"), 2 * self.radius + 1)
        changes = shifted.view(-1, shifted.shape[1], *brightness.shape[2:]) - brightness  # (N, 49, H/2, W/2)
        changes = changes.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)  # channels_last pools faster
        to_unit = unit(changes, 1e-6)

        steps = torch.arange(-self.radius, self.radius + 1, device=frame.device, dtype=torch.float32)
        shifts = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1).view(-1, 2)
        counts = grid if self.signed else grid[:, : self.bins] - grid[:, self.bins :]

        found = []
        for so_far in F.avg_pool2d(counts, 2).cumsum(1).split(1, 1):
            cosines = around(changes * so_far) * to_unit * unit(so_far, 1e-3)
            shift = (20 * cosines).permute(0, 2, 3, 1).softmax(3) @ shifts  # a soft argmax
            found += [shift.permute(0, 3, 1, 2), cosines.amax(1, keepdim=True) ** 3]
        return torch.cat(found, 1)

    def forward(self, frame: Tensor, grid: Tensor, iters: int = 6, frame2: Tensor | None = None) -> Record:
        if frame2 is not None and len(grid) > len(frame):
            frame = torch.cat([frame, frame2])
        frame, unpadded = pad_frames(frame)
        grid, _ = pad_frames(grid)

        with torch.autocast(frame.device.type, enabled=False):
            matches = self.match(frame, grid)
        flow = F.interpolate(8 * self.layers(matches).float(), frame.shape[2:], mode="bilinear")
        return {"flows": [flow[unpadded]]}


MODELS = {"dceiflow": DCEIFlow, "shiftnet": ShiftNet}


def build_model(spec: Record, model_file: Any = None) -> Any:
    if spec["model"] in MODELS:
        return MODELS[spec["model"]](**spec["grid"])
    return common.import_model("events", spec["model"], model_file).build(**spec["grid"])


@torch.no_grad()
def estimate(model: nn.Module, frames: Any, grids: Any, iters: int) -> Tensor:
    """RGB frames (N, H, W, 3) and their grids (N, H, W, C), as arrays or tensors -> (N, H, W, 2)."""
    device = next(model.parameters()).device
    inputs = [common.to_images(torch.as_tensor(array), device) for array in (frames, grids)]
    return model(*inputs, iters)["flows"][-1].permute(0, 2, 3, 1).float()


# ---------------------------------------------------------------- loss and metrics


def both_ways(batch: Record, signed: bool) -> Record:
    """For --isbi: the batch, whose grid and truth are followed by those from frame 2 back to frame 1."""
    backward = batch["grid"].flip(3)  # reverses time, and swaps brighter and darker
    return batch | {
        "grid": torch.cat([batch["grid"], -backward if signed else backward]),
        "flow": torch.cat([batch["flow"], batch["backward_flow"]]),
        "valid": torch.cat([batch["valid"], batch["backward_valid"]]),
    }


def compute_loss(output: Record, batch: Record, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """RAFT's loss, and the distance of the guess from frame 2's features. As published, that also trains `fnet`."""
    loss, terms = train_flow.compute_loss(output, batch, args)
    if "features" in output:
        terms["features"] = FEATURE_WEIGHT * F.l1_loss(output["guess"], output["features"])
        loss = loss + terms["features"]
    return loss, terms


def flow_metrics(scores: Sequence[Record], prefix: str = "") -> Record:
    """From each sample's score_pair. As in DCEIFlow, each is a mean over samples, not over pixels."""
    scored = [score | {"ol": 100 - score["px3"]} for score in scores if score]
    names = ("epe", "zero_epe", "fl_all", "px1", "px3", "px5", "ol")
    return {prefix + name: float(np.mean([score[name] for score in scored])) if scored else None for name in names}


def draw_events(grid: np.ndarray, signed: bool) -> np.ndarray:
    """BGR: red where a pixel grew brighter, and blue where darker."""
    change = grid.sum(2) if signed else np.subtract(*np.split(grid, 2, axis=2)).sum(2)
    picture = np.full((*change.shape, 3), 255, np.uint8)
    picture[change > 0.5] = (0, 0, 220)
    picture[change < -0.5] = (220, 0, 0)
    return picture


@torch.no_grad()
def evaluate(run: common.Run, model: nn.Module, val_sets: Record) -> dict[str, Record]:
    """Each set's metrics: over all valid pixels, and as sparse_ over those with an event. Also writes preview.png."""
    results = {}
    tiles: list[Any] = []
    for name, dataset in val_sets.items():
        scores = {}
        rows = {}
        for batch in run.eval_batches(dataset):
            with run.autocast():
                found = estimate(model, batch["frame"], batch["grid"], run.args.iters).cpu().numpy()

            samples = [batch[key].cpu().numpy() for key in ("frame", "grid", "flow", "valid")]
            for index, flow, frame, grid, truth, valid in zip(batch["index"], found, *samples, strict=True):
                scores[index] = [train_flow.score_pair(flow, truth, mask) for mask in (valid, valid & grid.any(2))]
                if index < max(1, 4 // len(val_sets)):
                    rows[index] = train_flow.preview_row(name, frame, flow, truth, valid)
                    rows[index].insert(1, (draw_events(grid, run.spec["grid"]["signed"]), "events"))

        dense, sparse = zip(*run.gather(scores), strict=True)
        if unscored := dense.count({}):
            log(f"warning: {unscored} of the {len(dense)} samples of {name} have no valid truth, and are not scored")
        results[name] = {"samples": len(dense)} | flow_metrics(dense) | flow_metrics(sparse, "sparse_")
        results[name]["settings"] = {"iters": run.args.iters}
        tiles += itertools.chain(*run.gather(rows))

    run.preview(tiles, columns=4)
    return results


# ---------------------------------------------------------------- the spec: what rebuilds a model and its input


def read_checkpoint(source: str | Path | Record, args: Args | None = None) -> Record:
    """Ours as it is. DCEIFlow's gets a spec."""
    checkpoint = common.read_checkpoint(source, "events")
    if "spec" in checkpoint:
        return checkpoint
    return dceiflow.translate(checkpoint, not args.event_polarity if args and "event_polarity" in args.typed else None)


def describe(args: Args, checkpoint: Record | None) -> Record:
    """The model's name and its grid: from the checkpoint, with which typed flags must agree, else from the flags."""
    if not checkpoint:
        return {"model": args.model or "dceiflow", "grid": {"bins": args.event_bins, "signed": not args.event_polarity}}

    spec = checkpoint["spec"]
    held = {"model": spec["model"], "event_bins": spec["grid"]["bins"], "event_polarity": not spec["grid"]["signed"]}
    for name, value in held.items():
        if name in args.typed and getattr(args, name) != value:
            raise UserError(f"{checkpoint['source']} has --{name} {value}, not {getattr(args, name)}; leave that out")
    return spec


def probe(model: nn.Module, spec: Record) -> Tensor:
    """A checkpoint stores this answer, which tells an edited network from the one that it was trained in."""
    events = common.pattern(4000, 4) * (64, 64, 1, 2) // (1, 1, 1e-3, 1)
    frame = (255 * common.pattern(1, 64, 64, 3)).astype(np.uint8)
    return estimate(model, frame, event_data.voxel_grid(events, (64, 64), **spec["grid"])[None], iters=2)


def load_model(source: str | Path | Record, model_file: Any = None) -> Any:
    """A checkpoint of ours or of DCEIFlow's, in eval mode. A model of your own needs its `model_file` again."""
    checkpoint = read_checkpoint(source)
    model = build_model(checkpoint["spec"], model_file)
    common.load_weights(model, checkpoint)
    common.check_answer(model, checkpoint, probe)
    return model.eval()


# ---------------------------------------------------------------- prediction


class Predictor:
    """predict = Predictor("best.pth"); predict(picture, events) is float32 (H, W, 2): right and down, in pixels.

    The picture is a path or a BGR uint8 array. The events that follow it are (N, 4): x, y, t and polarity; or a
    record array with such fields in any order.
    """

    def __init__(self, source: Any, device: Any = "auto", iters: int | None = None, model_file: Any = None) -> None:
        checkpoint = read_checkpoint(source)
        self.spec = checkpoint["spec"]
        self.device = common.choose_device(device)
        self.model = common.to_device(load_model(checkpoint, model_file), self.device)
        self.iters = iters or checkpoint.get("settings", {}).get("iters", 6)
        self.autocast: Callable[[], Any] = contextlib.nullcontext

    def grid(self, events: Any, size: Sequence[int]) -> np.ndarray:
        """(H, W, C) float32, as this model takes it."""
        return event_data.voxel_grid(recordings.checked(events, size, "the events"), size, **self.spec["grid"])

    def __call__(self, picture: Any, events: Any) -> np.ndarray:
        frame = common.as_picture(picture)[..., ::-1].copy()  # RGB
        grid = self.grid(events, frame.shape[:2])
        with torch.no_grad(), common.full_float32(self.device), self.autocast():
            return estimate(self.model, frame[None], grid[None], self.iters)[0].contiguous().cpu().numpy()


def predict(run: common.Run) -> None:
    """--predict: a .flo and a colour picture for each frame of a recording but its last."""
    args = run.args
    if args.skip_mode not in ("i", "interrupt"):
        raise UserError("--skip_mode is for MVSEC; leave it out")
    describe(args, run.checkpoint)  # refuses flags that do not fit
    predictor = Predictor(run.checkpoint, run.device, args.iters, args.model_file)
    predictor.autocast = run.autocast

    def read(folder: str) -> Iterator[tuple[str, recordings.Span]]:
        return ((str(span[0]), span) for span in recordings.read_recording(Path(folder), args.skip_num))

    files = [file for folder in args.predict for file in recordings.files_of(Path(folder))]
    with Predictions(run, args.predict, files) as out:
        for item, (frame, start, end, events) in out.items(read):
            try:
                flow = predictor(frame, events)
            except (UserError, OSError) as error:
                out.skip(error)
                continue

            path, picture = out.file_for(item, ".flo"), out.file_for(item, ".png")
            write_flow(path, flow)
            write_picture(picture, flow, longest_vector(flow), train_flow.colour_flow)

            u, v = np.median(flow, (0, 1)).tolist()
            row = {"start": start, "end": end, "events": len(events), "median": [u, v]}
            row |= {"flow": str(path), "picture": str(picture)}
            out.add(item, row, f"{common.plural(len(events), 'event')}, median flow ({u:.1f}, {v:.1f}) px, {picture}")


# ---------------------------------------------------------------- flags


def make_parser() -> common.Parser:
    parser = common.Parser("events", __doc__, RECIPES, MODELS)
    side = common.number(int, 1, 2048)
    contrast = common.number(float, 0.01, 10)
    metrics = ["epe", "fl_all", "sparse_epe", "sparse_fl_all"]

    add = parser.group("data")
    add("--group_by", "a regular expression: samples whose path gives the same match stay on one side of the hold-out")
    add("--threshold", "range of log brightness a simulated event", [0.1, 0.6], contrast, nargs=2, metavar="C")
    add("--skip_num", "MVSEC and --predict: the frames that a flow spans, dt", 1, common.number(int, 1, 100))
    add("--skip_mode", "MVSEC: with c, samples overlap", "i", ["i", "c", "interrupt", "continue"])

    add = parser.group("model")
    add("--event_bins", "time steps of the voxel grid", 5, common.number(int, 1, 64))
    add("--event_polarity", "a grid for each polarity, not one of their difference", True)
    add("--iters", "DCEIFlow's refinements", 6, common.number(int, 1, 1000))

    add = parser.group("training")
    add("--isbi", "also train from frame 2 back to frame 1", False)
    add("--crop_size", "of training pairs", [368, 496], side, nargs=2, metavar=("H", "W"))
    add("--gamma", "each earlier iteration's loss counts this much less", 0.8, common.AMOUNT)
    add("--loss", "DCEIFlow has only this one", ["l1"], ["l1", "L1Loss"], nargs=1)
    add("--loss_weights", "of the flow's loss, beside 10 for the features'", [1], common.AMOUNT, nargs=1)
    add("--epsilon", "AdamW's", 1e-8, common.AMOUNT)
    add("--metric", "best.pth follows this", ["epe"], metrics, nargs=1)
    parser.show("skip_num", "isbi", "crop_size", "threshold")

    raft.add_flags(parser)
    parser.alias(stage="recipe")
    parser.refuse(**dict.fromkeys(["small", "warm_start"], "leave it out; it has no effect in DCEIFlow either"))
    return parser


def parse_args(argv: Sequence[str] | None = None) -> Args:
    parser = make_parser()
    typed = raft.in_our_flags(parser.typed(argv))
    if typed.get("recipe") == "mvsec":
        typed.setdefault("data", "data/MVSEC_HDF5")
    return parser.resolve(typed, "chairs2")


# ---------------------------------------------------------------- main


@common.command()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with common.Run(args, lambda source: read_checkpoint(source, args)) as run:
        name = run.checkpoint["spec"]["model"] if run.checkpoint else args.model
        if name == "shiftnet" and args.typed & {"iters", "gamma"}:
            raise UserError("shiftnet has no iterations; leave --iters and --gamma out, or give --model dceiflow")
        if args.predict:
            return predict(run)

        train_set, val_sets, spec = load_data(args, run.checkpoint)
        model = build_model(spec, args.model_file)
        net = run.prepare(model, spec, probe=probe, large=min(args.crop_size) >= 256)
        if args.test:
            return run.write_test(evaluate(run, model, val_sets))

        optimizer = run.optimizer(torch.optim.AdamW, model.parameters(), eps=args.epsilon)
        for batches in run.rounds(train_set, optimizer, score_start=True):
            torch.backends.cuda.matmul.allow_tf32 = False  # it would round the correlation
            for batch in batches:
                if args.isbi:
                    batch = both_ways(batch, spec["grid"]["signed"])
                frame, grid, frame2 = (run.images(batch[name]) for name in ("frame", "grid", "frame2"))
                with run.autocast():
                    output = net(frame, grid, args.iters, frame2)
                loss, terms = compute_loss(output, batch, args)
                run.update(loss, **terms)

            results: Record = {}
            for ending, scored in run.models.items():  # the model, and with --ema its average
                results |= evaluate(run, scored, {name + ending: data for name, data in val_sets.items()})
            run.report(results, args.metric[0], lower=True)


if __name__ == "__main__":
    main()
