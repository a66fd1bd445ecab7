"""CenterNet's and its Ascend port's flags and weights, and ImageNet trunks, in train_pose.py's terms."""

import argparse
import functools
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

import common
from common import Args, Record, UserError
from readers import sides

# isort: split
from torch import Tensor

# ---------------------------------------------------------------- weights

RESNETS = {18: [2, 2, 2, 2], 34: [3, 4, 6, 3], 50: [3, 4, 6, 3], 101: [3, 4, 23, 3], 152: [3, 8, 36, 3]}


def imagenet_weights(args: Args, built_in: Collection[str]) -> str | None:
    """What --pretrained stands for; nothing, unless a run starts."""
    if args.resume or args.test or args.predict:
        return None
    if not args.model_file:
        kind, _, depth = args.model.rpartition("_")
        if args.model in built_in:
            return "hf:timm/dla34.in1k" if kind == "dla" else f"hf:timm/resnet{depth}.a1_in1k"
        if source := getattr(common.import_model("pose", args.model), "PRETRAINED", None):
            return source
    raise UserError(f"--pretrained knows no weights for --model {args.model}; leave it out, or give --checkpoint")


def head_weights(state: Record, head: str) -> list[Tensor]:
    """The kernels of the modules with this name, at any depth, in order."""
    return [value for name, value in state.items() if head in name.split(".") and name.endswith(".weight")]


def read_backbone(state: Record) -> str | None:
    """Which of train_pose.MODELS these weights are for, if any."""
    parts = {name.split(".")[0] for name in state}
    if state.keys() & {"base.base_layer.0.weight", "base_layer.0.weight"}:
        return "dla_34" if "ida_up" in parts or "dla_up" not in parts else None  # dlav0_34 has the same trunk

    stages = [name[:6] for name in state if re.fullmatch(r"layer\d\.\d+\.conv1\.weight", name)]
    counts = [stages.count(f"layer{stage}") for stage in (1, 2, 3, 4)]
    bottleneck = "layer1.0.conv3.weight" in state
    for depth, blocks in RESNETS.items():
        if blocks == counts and (depth >= 50) == bottleneck:
            return f"resdcn_{depth}" if "deconv_layers.0.bias" in state else f"res_{depth}"
    return None


def recognise(state: Record, source: str) -> Record:
    """The name and keywords of the model, in the script or in models/pose/, that these weights are for."""
    if arch := read_backbone(state):
        heads = {"head_conv": len(state.get("hm.0.weight", ()))} if head_weights(state, "hm") else {}
        return {"arch": arch} | heads

    for name in common.model_files("pose"):
        reader = getattr(common.import_model("pose", name), "read_architecture", None)
        if reader and (keywords := reader(state)) is not None:
            return {"arch": name} | keywords

    if head_weights(state, "landmarks"):
        raise UserError(f"{source} holds CenterFace; use projects/train_faces.py")
    known = ", ".join(["ResNet", "dla_34", *common.model_files("pose")])
    fix = "copy its model's file, such as hourglass.py or dlav0_34.py, into models/pose/, or give it as --model FILE.py"
    raise UserError(f"{source} holds no {known}; check --checkpoint, {fix}")


def translate(checkpoint: Record, args: Args | None, built_in: Collection[str]) -> Record:
    """`checkpoint` with a spec. That of a bare trunk has only "model"."""
    if checkpoint["ours"]:  # the first release stored neither of these
        first = {"mirror": sides.plain_twins(checkpoint["spec"]["names"]), "multiple": 32}
        return checkpoint | {"spec": checkpoint["spec"] | first}
    if "spec" in checkpoint:
        return checkpoint

    state = dict(checkpoint["state_dict"])
    file = args.model_file if args else None
    if args and (file or args.model not in built_in):  # a model's file is to take the weights
        arch = Path(file).stem if file else args.model
        reader = getattr(common.import_model("pose", arch, file), "read_architecture", lambda state: None)
        options: Record = {"arch": arch} | (reader(state) or {})
    else:
        options = recognise(state, checkpoint["source"])

    if centres := head_weights(state, "hm"):
        joints = head_weights(state, "hm_hp")  # a detector has none
        options |= {"classes": len(centres[-1]), "joints": len(joints[-1]) if joints else 17}

        is_coco = options["joints"] == 17
        names = sides.COCO_NAMES if is_coco else list(map(str, range(options["joints"])))
        spec: Record = {"model": options, "zoom": None, "names": names, "mirror": sides.mirror_order(names)}
        spec |= {"edges": sides.COCO_EDGES if is_coco else [], "categories": list(range(1, options["classes"] + 1))}
        return checkpoint | {"spec": spec}

    if not file:  # ImageNet's ResNet or DLA: CenterNet's names, and a first layer for BGR in place of RGB
        if "base_layer.0.weight" in state:
            state = {f"base.{name}": value for name, value in state.items()}
        for stem in state.keys() & {"conv1.weight", "base.base_layer.0.weight"}:
            state[stem] = state[stem].flip(1)
    return checkpoint | {"state_dict": state, "spec": {"model": options}}


# ---------------------------------------------------------------- flags

# Flags of CenterNet and its Ascend port that we leave out: what to do instead, and their names. One that is written
# with its default, as debug=0, is accepted at that value.
LEFT_OUT = {
    "look at preview.png, or use --predict": "debug=0 debugger_theme=white",
    "use --predict": "demo= output_video",
    "leave it out: train.log has the loss and the timing": "print_iter=0 hide_data_time",
    "leave it out: all GPUs get equal shares of --batch_size": "master_batch_size=-1 master_batch=-1",
    "use --total_iter": "num_iters=-1",
    "name the files with --train_json and --val_json": "trainval",
    "leave it out: the maps have a stride of 4": "down_ratio=4",
    "leave it out: there is one test scale, which --input_res or --keep_res sets": "test_scales=1 nms fix_res",
    "use --workers 0": "not_prefetch_test",
    "edit train_input or draw_colours": "shift=0.1 scale=0.4 not_rand_crop no_color_aug",
    "edit compute_loss": "reg_loss=l1 mse_loss dense_hp",
    "all six heads are trained; weigh them with --hm_hp_weight, --off_weight and --wh_weight": "not_hm_hp "
    "not_reg_offset not_reg_hp_offset not_reg_bbox",
    "use --hp_weight, or for CenterFace projects/train_faces.py": "lm_weight",
    "use --profile": "profiling start_step=90 stop_step=100",
    "score your own detections with --test --results": "eval_oracle_hm eval_oracle_wh eval_oracle_offset "
    "eval_oracle_kps eval_oracle_hmhp eval_oracle_hp_offset eval_oracle_dep",
    "leave it out: the only task here is multi_pose": "task=multi_pose norm_wh dense_wh cat_spec_wh aug_ddd=0.5 "
    "rect_mask kitti_split=3dop dep_weight=1 dim_weight=1 rot_weight=1 peak_thresh=0.2 agnostic_ex "
    "scores_thresh=0.1 center_thresh=0.1 aggr_weight=0.0",
}


def read_flags(parser: common.Parser, argv: Sequence[str] | None, left_out: dict[str, str], recipe: str) -> Record:
    """`parser.typed`, with the flags and the habits that CenterNet, CenterFace and their ports share."""
    add = parser.group("CenterNet and its Ascend port")
    add("--save_all", "keep a checkpoint at each validation", False)
    add("--distributed_launch", "implied by --world_size", False)
    parser.alias(arch="model", exp_id="name", num_workers="workers", num_epochs="epochs", val_intervals="eval_every")
    parser.alias(load_model="checkpoint", pretrained_weight_path="checkpoint", device_list="gpus")
    parser.show()

    def only(default: str, advice: str, text: str) -> None:
        if text != default:
            raise argparse.ArgumentTypeError(f"only '{default}' is supported; {advice}")

    for advice, flags in left_out.items():
        for flag in flags.split():
            name, has_default, default = flag.partition("=")
            if has_default:
                check = functools.partial(only, default, advice)
                parser.add_argument(f"--{name}", type=check, default=argparse.SUPPRESS, help=argparse.SUPPRESS)
            else:
                parser.refuse(**{name: advice})

    # A side of -1, or an empty path, is their way to say "not given".
    side = common.number(int, 1, common.MAX_SIDE)
    for flag in ("--input_res", "--input_h", "--input_w"):
        parser.known[flag].type = lambda text: None if text == "-1" else side(text)
    typed = {name: value for name, value in parser.typed(argv).items() if value not in (None, "")}

    if typed.keys() & {"dataset", "centernet_task"}:
        typed.setdefault("recipe", recipe)
    if typed.get("save_all"):
        typed.setdefault("keep_every", parser.resolve(typed, recipe).eval_every)
    return typed


def typed(parser: common.Parser, argv: Sequence[str] | None) -> Record:
    """train_pose.py's `parser.typed`, for a command that may be CenterNet's."""
    command = " ".join(sys.argv if argv is None else argv)
    if faces := re.search(r"--(arch|model|dataset)[ =](mobilev2_\d+|facehp)(?!\S)", command):
        raise UserError(f"{faces[0]} is CenterFace's; give this command to projects/train_faces.py")

    add = parser.group("CenterNet and its Ascend port")
    add("centernet_task", "the only task here", None, ["multi_pose"], nargs="?", metavar="multi_pose")
    add("--dataset", "the recipe coco", None, ["coco_hp", "coco"])
    flags = read_flags(parser, argv, LEFT_OUT, "coco")

    if "results" in flags:
        if not flags.get("test"):
            raise UserError("--results scores an existing file; add --test")
        flags.setdefault("name", f"pose_{Path(flags['results']).stem}")  # a run's test.json is about its own weights
    return flags
