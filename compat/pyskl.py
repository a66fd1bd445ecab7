"""A PYSKL config as the flag values and the spec of train_skeleton.py.

Whatever could change a result is either translated or refused by name.
"""

import ast
import copy
import inspect
import itertools
import json
import math
import re
from typing import Any

import common
from common import Args, Record, UserError, log
from readers import clip_checks, clip_options, clips
from readers.clip_options import ANY, BOOLEAN, COUNT, MODEL, SHARE, amount, either, one_of, pair, several, take, whole

# isort: split
import numpy as np
import torch.distributed as dist

# ---------------------------------------------------------------- the model

TRUNK = "in_channels num_person base_channels"
STAGES = "num_stages inflate_stages down_stages"
WIDER = "ch_ratio tcn_dropout data_bn_type"

# For each type: the keys that may have any value, and our arguments unless the config has its own.
GCNS: dict[str, tuple[str, Record]] = {
    "STGCN": (f"{TRUNK} {STAGES} {WIDER} tcn_type gcn_with_res gcn_adaptive", {}),
    "CTRGCN": (f"{TRUNK} {STAGES}", dict(ctr=True, data_bn_type="MVC")),
    "AAGCN": (f"{TRUNK} {STAGES} data_bn_type", dict(arch="aagcn", data_bn_type="MVC")),
    "MSG3D": (f"{TRUNK} num_gcn_scales num_g3d_scales tcn_dropout", dict(arch="msg3d", data_bn_type="MVC")),
    "DGSTGCN": (f"{TRUNK} {STAGES} {WIDER} gcn_ratio tcn_num_joints", dict(arch="dgstgcn", gcn_ratio=0.25)),
}
DYNAMIC = dict(gcn_ctr="T", gcn_ada="T", tcn_ms_cfg=[(3, 1), (3, 2), (3, 3), (3, 4), ("max", 3), "1x1"])

# PoseC3D's backbones: our name, the keys that may have any value, and those that must be as in its configs.
# All must be there, since PYSKL's defaults are those of larger networks for RGB video.
HALVING = dict(num_stages=3, spatial_strides=(2, 2, 2))
CNNS: dict[str, tuple[str, str, Record]] = {
    "ResNet3dSlowOnly": (
        "slowonly",
        "in_channels base_channels stage_blocks temporal_strides",
        dict(HALVING, out_indices=(2,), conv1_stride=(1, 1), pool1_stride=(1, 1), inflate=(0, 1, 1)),
    ),
    "C3D": ("c3d", "in_channels base_channels", dict(num_stages=3, temporal_downsample=False)),
    "X3D": ("x3d", "in_channels base_channels stage_blocks", dict(HALVING, gamma_d=1, se_ratio=None, use_swish=False)),
}


def read_gcn(backbone: Record, where: str, models: Any) -> Record:
    kind = backbone["type"]
    name = str(kind).lower()
    if kind not in GCNS and name not in models:
        raise UserError(f"{where}: type={kind!r:.40} is not supported; use {list(GCNS)}, or a file in models/skeleton/")

    # Any other type is the file of that name, whose `build` gets the keys as they are.
    free, defaults = GCNS.get(kind) or (backbone.keys() - {"type", "graph_cfg", "pretrained"}, {"arch": name})
    fixed = DYNAMIC if kind == "DGSTGCN" else {}
    options = take(backbone, where, free, type=ANY, graph_cfg=ANY, pretrained=None, **fixed)
    options = {"in_channels": 3, "layout": "coco", "max_hop": 1} | defaults | options

    graph = {"mode": "spatial"} | backbone["graph_cfg"]
    where += ": graph_cfg"
    if fixed:  # the model draws its graphs. These are PYSKL's defaults, not those of its configs
        options["num_filter"] = 3
        return options | take(graph, where, "layout max_hop num_filter init_off init_std", mode="random")
    return options | take(graph, where, "layout max_hop", mode=MODEL["graph"]) | {"graph": graph["mode"]}


def read_cnn(backbone: Record, where: str, models: Any) -> Record:
    take({"type": backbone["type"]}, where, type=one_of(*CNNS))
    name, free, fixed = CNNS[backbone["type"]]
    if name not in models:
        raise UserError(f"{where} needs models/skeleton/posec3d.py: copy that file from plainvision")

    backbone = {key: tuple(value) if isinstance(value, list) else value for key, value in backbone.items()}
    options = take(backbone, where, free, type=ANY, pretrained=None, **fixed)
    if missing := {*free.split(), *fixed} - backbone.keys():
        raise UserError(f"{where} lacks {', '.join(sorted(missing))}; set that as PoseC3D's configs do")
    return {"arch": name} | options


def read_model_config(model: Record, path: str, models: Any = ()) -> Record:
    """`models` names the models in models/skeleton/."""
    kinds = one_of("RecognizerGCN", "Recognizer3D")
    take(model, f"{path}: model", "backbone cls_head test_cfg", type=kinds, train_cfg=one_of(None, {}))
    is_cnn = model.get("type") == "Recognizer3D"
    options = (read_cnn if is_cnn else read_gcn)(model["backbone"], f"{path}: backbone", models)

    fixed: Record = dict(type="I3DHead" if is_cnn else "GCNHead", loss_cls=dict(type="CrossEntropyLoss"))
    head = take(model["cls_head"], f"{path}: cls_head", "num_classes dropout in_channels", **fixed)
    options |= dict(num_classes=head["num_classes"], dropout=head.get("dropout", 0.5 if is_cnn else 0))
    return {"backbone": options} | take(model.get("test_cfg") or {}, f"{path}: test_cfg", "average_clips", SETTINGS)


# ---------------------------------------------------------------- pipelines

TEXT = clip_options.Rule(lambda value: isinstance(value, str | None), "give a string")
FRAMES = whole(1, common.MAX_FRAMES)
JOINT = whole(0, common.MAX_JOINTS - 1)
STEP_OPTIONS = dict(
    zaxis=pair(JOINT),
    xaxis=pair(JOINT),
    img_shape=pair(COUNT),
    threshold=amount(-math.inf),
    theta=amount(0, 7),
    scale=either(amount(), several(amount(), 2, 3)),
    sigma=amount(),
    base=one_of("frame", "video"),
    dataset=TEXT,
    feats=several(one_of("j", "b", "jm", "bm"), 1, 4),
    axis=-1,
    clip_len=FRAMES,
    length=FRAMES,
    num_clips=COUNT,
    p_interval=either(SHARE, pair(SHARE)),
    seed=whole(0, 2**32 - 1),
    num_person=COUNT,
    padding=amount(0, 10),
    hw_ratio=either(amount(0.01, 100), one_of(None)),
    area_range=pair(amount(0.001, 1)),
    aspect_ratio_range=pair(amount(0.01, 100)),
    flip_ratio=SHARE,
    skeletons=several(pair(JOINT), 1),
    **dict.fromkeys(("left_kp", "right_kp", "left_limb", "right_limb"), several(JOINT)),
)
FILLING = dict(mode=one_of("loop", "zero"))
OWN_RULES: dict[str, Record] = {  # for a name that means something else in these steps
    "PreNormalize2D": dict(mode=one_of("fix", "auto")),
    "PadTo": FILLING,
    "FormatGCNInput": FILLING,
    "Resize": dict(scale=pair(either(clip_options.SIDE, one_of(-1)))),
    "GeneratePoseTarget": dict(with_kp=BOOLEAN, with_limb=BOOLEAN, sigma=0.6, scaling=1),
}
HEATMAP_STEPS = ("PoseCompact", "Resize", "RandomResizedCrop", "Flip", "GeneratePoseTarget")


def read_step(step: Record, where: str, functions: Record) -> Record:
    """The options of a step are the parameters of its function, so a step that a fork adds needs no change here."""
    kind = step["type"]
    take({"type": kind}, where, type=one_of(*functions))
    _, *parameters = inspect.signature(functions[kind]).parameters.values()
    for parameter in parameters:
        if parameter.default is parameter.empty and parameter.name not in step:
            raise UserError(f"{where}: {kind} needs {parameter.name}")

    free = ["type", *(parameter.name for parameter in parameters)]
    options = take(step, f"{where}: {kind}", free, STEP_OPTIONS, **OWN_RULES.get(kind, {}))
    if kind == "GeneratePoseTarget":  # our stream j is its joints, and b its limbs
        if step.get("with_kp", True) == step.get("with_limb", False):
            raise UserError(f"{where}: GeneratePoseTarget needs one of with_kp and with_limb, and not both")
        options["feats"] = ["b" if step.get("with_limb") else "j"]
    return options


def read_pipeline(given: list[Record], where: str, functions: Record) -> list[Record]:
    steps: list[Record] = []
    for step in given:
        kind = step["type"]
        if kind == "DecompressPose":  # the reader does that, once
            take(step, where, "type", squeeze=True, max_person=clips.MOST_PEOPLE)
        elif kind == "FormatShape":  # `describe` gives as many slots as the data needs
            take(step, where, "type", input_format="NCTHW_Heatmap")
            steps.append({"type": "FormatGCNInput", "num_person": None})
        elif kind not in ("PoseDecode", "Collect", "ToTensor"):  # their work is done by the others
            steps.append(read_step(step, where, functions))

    kinds = [step["type"] for step in steps]
    if "PreNormalize3D" in kinds[1:] or "FormatGCNInput" in kinds[:-1] or kinds[-1:] != ["FormatGCNInput"]:
        raise UserError(f"{where}: PreNormalize3D must come first, and FormatGCNInput last")
    return steps


def check_pipeline(pipeline: list[Record], test_first: Record, model: Record, path: str) -> None:
    """What one pipeline must have in common with the test's first step and with the model."""
    if "PreNormalize3D" in (pipeline[0]["type"], test_first["type"]) and pipeline[0] != test_first:
        raise UserError(f"{path}: PreNormalize3D differs between the pipelines; give all three the same")

    slots = pipeline[-1].get("num_person", 2)
    if model.get("data_bn_type") == "MVC" and slots != model.get("num_person", 2):
        raise UserError(f"{path}: FormatGCNInput has num_person={slots}; give the backbone the same")

    for step in pipeline:
        if step["type"] in HEATMAP_STEPS and "sizes" not in model:
            raise UserError(f"{path}: {step['type']} is for heatmaps; remove it, or use a Recognizer3D")

        layout = step.get("dataset", "nturgb+d")
        if step["type"] == "GenSkeFeat" and {"b", "bm"} & set(step.get("feats", ())) and layout != model["layout"]:
            raise UserError(f"{path}: GenSkeFeat takes the bones of {layout}; give it the layout of graph_cfg")


def read_heatmaps(pipeline: list[Record], where: str, functions: Record) -> tuple[int, list]:
    """The side of the heatmaps that a pipeline ends in, and their limbs if they have any."""
    *_, resize, drawing, _ = (step for step in [{}, {}, *pipeline] if step.get("type") != "Flip")
    if resize.get("type") == "Resize" and pipeline[-2]["type"] == "GeneratePoseTarget":
        width, height = resize["scale"]
        usual = inspect.signature(functions["GeneratePoseTarget"]).parameters["skeletons"].default
        limbs = drawing.get("skeletons", usual) if "b" in drawing["feats"] else []
        if width == height > 0 and not resize.get("keep_ratio", True):
            return width, list(map(list, limbs))
    fix = "end in a square Resize with keep_ratio=False, at most a Flip, GeneratePoseTarget and FormatShape"
    raise UserError(f"{where}: this pipeline is not supported for a Recognizer3D; {fix}")


def heatmap_options(pipelines: dict[str, list[Record]], heatmaps: int, functions: Record, path: str) -> Record:
    """The model draws the heatmaps, so it has to know their sizes and whether they are limbs."""
    (side, limbs), (val_side, val_limbs), (train_side, train_limbs) = (
        read_heatmaps(pipelines.get(role, pipelines["test"]), f"{path}: data.{role}", functions)
        for role in ("test", "val", "train")
    )
    if val_side != side:
        raise UserError(f"{path}: the heatmaps of val and test differ in size; give both the same Resize")
    if not limbs == val_limbs == train_limbs or len(limbs) not in (0, heatmaps):
        raise UserError(f"{path}: each GeneratePoseTarget must draw the same in_channels={heatmaps} joints or limbs")
    return {"heatmaps": heatmaps, "limbs": limbs, "sizes": [train_side, side], "in_channels": 3}  # of a keypoint


# ---------------------------------------------------------------- data and training

SETTINGS = dict(
    dict.fromkeys("ann_file split work_dir resume_from load_from".split(), TEXT),
    average_clips=one_of("prob", "score"),
    videos_per_gpu=COUNT,
    workers_per_gpu=whole(0, 1000),
    times=whole(1, 1000),
    lr=amount(),
    momentum=SHARE,
    weight_decay=amount(),
    nesterov=BOOLEAN,
    max_norm=amount(),
    total_epochs=COUNT,
    step=several(COUNT),
    interval=COUNT,
)


def read_class_prob(given: Any, times: int, classes: int, where: str) -> Record:
    """An epoch takes each clip `times` x its class's value: here in `repeat` passes, each with whole copies."""
    values = given if isinstance(given, dict) else dict(enumerate(given))
    take({"class_prob": list(values.values())}, where, class_prob=several(amount(0, 1000)))
    counts = [times * values.get(label, 1) for label in range(classes)]
    if not any(counts) or any(abs(count - round(count)) > 1e-6 for count in counts):
        raise UserError(f"{where}: class_prob x times must be whole numbers, not all 0; raise RepeatDataset's times")

    repeat = math.gcd(times, *map(round, counts))
    return {"repeat": repeat, "class_prob": [round(count) // repeat for count in counts]}


def read_data(data: Record, path: str, functions: Record, classes: int) -> Record:
    free = "train val test videos_per_gpu workers_per_gpu val_dataloader test_dataloader persistent_workers"
    take(data, f"{path}: data", free, SETTINGS)
    batch = data["videos_per_gpu"]  # the script multiplies it by the number of processes
    flags = dict(batch_size=None, batch_per_process=batch, gpu_batch=batch, workers=data.get("workers_per_gpu"))

    pipelines = flags["pipelines"] = {}
    for role, stand_in in (("test", "val"), ("val", "test"), ("train", "test")):
        where = f"{path}: data.{role}"
        dataset = data.get(role) or data[stand_in]
        if dataset["type"] == "RepeatDataset" and role == "train":
            flags["repeat"] = take(dataset, where, "type dataset times", SETTINGS)["times"]
            dataset = dataset["dataset"]

        # box_thr counts only with a valid_ratio. As in PYSKL, only training reads class_prob.
        free = "ann_file split pipeline memcached mc_cfg test_mode class_prob box_thr"
        take(dataset, where, free, SETTINGS, type="PoseDataset", multi_class=False, valid_ratio=one_of(None, 0))
        if dataset.get("class_prob") is not None and role == "train":
            flags |= read_class_prob(dataset["class_prob"], flags.get("repeat", 1), classes, where)

        pipelines[role] = read_pipeline(dataset["pipeline"], where, functions)
        flags[f"{role}_split"] = dataset.get("split")
        if flags.setdefault("data", dataset["ann_file"]) != dataset["ann_file"]:
            raise UserError(f"{path}: the sets have different ann_file; put them in one pickle, as splits")
    return flags


def read_training(config: Record, path: str, training: bool) -> Record:
    def section(name: str, free: str, **others: Any) -> Record:
        return take(config.get(name, {}), f"{path}: {name}", free, SETTINGS, **others)

    flags: Record = dict(epochs=config["total_epochs"], lr=config["optimizer"]["lr"], momentum=0, nesterov=False)
    flags |= section("optimizer", "lr momentum weight_decay nesterov", type="SGD")
    clipping = section("optimizer_config", "grad_clip").get("grad_clip") or {}
    flags["clip"] = take(clipping, f"{path}: grad_clip", "max_norm", SETTINGS, norm_type=2).get("max_norm", 0)

    policy = config["lr_config"] = {"by_epoch": True} | config["lr_config"]
    if policy["policy"] == "step":
        section("lr_config", "policy step", by_epoch=True, gamma=0.1, warmup=None)
        flags |= dict(schedule="step", lr_step=policy["step"])
    else:
        section("lr_config", "", policy=one_of("CosineAnnealing", "step"), by_epoch=False, min_lr=0, warmup=None)

    keeping = section("checkpoint_config", "interval", interval=whole(-1, 10**9))
    flags["keep_every"] = max(0, keeping.get("interval", 0))
    flags["eval_every"] = section("evaluation", "interval metrics topk").get("interval", 1)
    flags["work_dir"] = config.get("work_dir")
    flags["fresh"] = not config.get("auto_resume", True)
    if training:
        flags["checkpoint"] = config.get("resume_from") or config.get("load_from")
        flags["resume"] = bool(config.get("resume_from"))
    return flags


# ---------------------------------------------------------------- the whole file

REFUSED = "_base_ fp16 custom_hooks custom_imports momentum_config runner workflow".split()
PLAIN = "total_epochs work_dir resume_from load_from".split()
KNOWN = """
    model data optimizer optimizer_config lr_config evaluation checkpoint_config auto_resume memcached mc_cfg
    log_config log_level find_unused_parameters workflow dist_params __builtins__ __doc__
""".split()
DECIDED = """
    recipe model backbone feats clip_len num_person normalize_2d test_clips rotation scale shortest batch_per_process
    fill_gaps occlusion
""".split()


def notes_on(config: Record, text: str, path: str) -> list[str]:
    """Lines for the log, on what a config asks for in vain."""
    notes = []
    if "memcached" in text:
        notes.append("memcached is not needed and not started: all workers share one copy of the skeletons")

    read = {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name) and type(node.ctx) is ast.Load}
    if unused := sorted(config.keys() - {*KNOWN, *PLAIN, *read}):
        notes.append(f"warning: {path} sets {', '.join(unused)}, which nothing here reads")
    return notes


def translate(config: Record, path: str, training: bool, steps: Record) -> Record:
    take({key: config[key] for key in REFUSED if config.get(key)}, path, workflow=[("train", 1)])
    take({key: config[key] for key in PLAIN if key in config}, path, PLAIN, SETTINGS)
    models = common.model_files("skeleton")
    flags = read_model_config(config["model"], path, models)
    model = flags["backbone"]

    functions = STEPS | steps
    for name in models:
        functions = getattr(common.import_model("skeleton", name), "STEPS", {}) | functions

    if "data" in config or training:
        flags |= read_data(config["data"], path, functions, model["num_classes"])
        flags |= read_training(config, path, training)
    else:  # as in PYSKL's gesture demo
        flags["pipelines"] = {"test": read_pipeline(config["test_pipeline"], path, functions)}

    pipelines = flags["pipelines"]
    if config["model"].get("type") == "Recognizer3D":
        model |= heatmap_options(pipelines, model["in_channels"], functions, path)
        flags["dims"] = 2
    for pipeline in pipelines.values():
        check_pipeline(pipeline, pipelines["test"][0], model, path)
    return flags


def read_config(typed: Record, steps: Record) -> Record:
    """Execute the config that the `typed` flags name, as PYSKL does. `steps` are the script's."""
    path = typed["config"]
    if clashes := typed.keys() & DECIDED:
        raise UserError(f"--{min(clashes)} does not go with a config, which decides that; edit {path}")

    text = common.read_text(path)
    if sign := re.search(r"^(train_dataloader|optim_wrapper|default_scope)\b|PackActionInputs|SkeletonGCN", text, re.M):
        fix = "its pickle needs no config: give that as --data, with --model. Or take PYSKL's config of this model"
        raise UserError(f"{path} has {sign[0]}, so it is MMAction2's, and only PYSKL's are read; {fix}")
    if video := re.search(r"""^[^#\n]*type=['"](MMDecode|DecordDecode)['"]""", text, re.M):
        raise UserError(f"{path}: {video[1]} reads RGB video, which is not supported; use a config for poses alone")

    config: Record = {}
    try:
        exec(compile(text, path, "exec"), config)
    except Exception as error:  # also Python's own refusal of too deep a nesting
        raise UserError(f"{path}: not a PYSKL config that runs ({type(error).__name__}: {error})") from None

    try:
        flags = translate(config, path, not typed.keys() & {"test", "predict"}, steps)
        flags["notes"] = notes_on(config, text, path) if "data" in config else []
        return json.loads(json.dumps(flags, default=np.generic.item))  # no numpy number enters a checkpoint
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{path}: {error} is missing or malformed; see PYSKL's configs for the form") from None


# ---------------------------------------------------------------- once the data is read


def describe(args: Args, data: Record, entries: list[Record], layouts: Record) -> Record:
    """The spec of a config. Only the data can tell a layout of a fork of PYSKL, and how many people there are."""
    advise(args)
    model = {"num_person": 2} | args.backbone
    heatmaps = model.pop("heatmaps", None)
    pipelines = copy.deepcopy(args.pipelines)
    joints = clip_checks.sample_poses(entries).shape[1]

    has_own_layout = args.layout or args.edges or model.get("layout") not in list(layouts)
    if has_own_layout:
        model["layout"] = args.layout or args.edges or data.get("layout")
    if not model["layout"]:
        if not heatmaps:
            raise UserError(f"{args.config}: the layout {args.backbone['layout']} is unknown here; give its --edges")
        model["layout"] = "coco" if joints == 17 else f"{joints - 1}-{joints - 1}"  # of which only the count matters

    for step in itertools.chain(*pipelines.values()):
        check_joints(step, joints, heatmaps, f"{args.config}: {step['type']}")
        if step["type"] == "GenSkeFeat" and has_own_layout:
            step["dataset"] = model["layout"]
        if step.get("num_person", 2) is None:  # PoseC3D draws everybody
            step["num_person"] = max(1, *(len(entry["keypoint"]) for entry in entries))

    kinds = {step["type"] for step in pipelines["test"]}
    dims = next((dims for dims in (3, 2) if f"PreNormalize{dims}D" in kinds), None)
    if dims and args.dims not in (None, dims):
        raise UserError(f"--dims {args.dims} does not go with {args.config}, which has PreNormalize{dims}D")
    return {"model": model, "pipelines": pipelines, "dims": dims or clip_checks.choose_dims(args, entries)}


def advise(args: Args) -> None:
    for note in args.notes:
        log(note)
    if not (args.test or args.predict or "lr" in args.typed):
        world = dist.get_world_size() if dist.is_initialized() else 1
        gpus = args.batch_size / args.batch_per_process if args.batch_size else world
        if gpus != 8:
            log(f"warning: PYSKL's configs are meant for 8 GPUs; for this batch, use --lr {args.lr * gpus / 8:g}")


def check_joints(step: Record, joints: int, heatmaps: Any, where: str) -> None:
    """A step must name only joints that the clips have, and a mirrored view must know each one's twin."""
    kind = step["type"]
    if kind == "PreNormalize3D" and step.get("align_spine", True):
        if max(*step.get("zaxis", (0, 1)), *step.get("xaxis", (8, 4))) >= joints:
            raise UserError(f"{where} names joints that the clips lack; set zaxis and xaxis, or align_spine=False")
    elif kind == "Flip":
        check_sides(step, "kp", joints, where)
    elif kind == "GeneratePoseTarget":
        side = "limb" if "b" in step["feats"] else "kp"
        fits = np.max(step.get("skeletons", 16)) < joints if side == "limb" else heatmaps == joints
        if not fits:
            raise UserError(f"{where}: its skeletons or in_channels do not fit the clips' {joints} joints; mend them")
        if step.get("double"):
            if heatmaps != 17 and f"left_{side}" not in step:
                raise UserError(f"{where}: double=True would swap COCO's sides; give left_{side} and right_{side}")
            check_sides(step, side, heatmaps, where)


def check_sides(step: Record, side: str, count: int, where: str) -> None:
    left, right = step.get(f"left_{side}", ()), step.get(f"right_{side}", ())
    if len(left) != len(right) or max([0, *left, *right]) >= count:
        raise UserError(f"{where} needs as many left_{side} as right_{side}, all below {count}")


# ---------------------------------------------------------------- steps that only configs use


def random_noise(clip: Record, sigma: float = 0.01, base: str = "frame", shared: bool = False) -> None:
    """Move each joint by about `sigma` times the size of its person, in that frame or in the whole clip."""
    x = clip["x"][..., : clip["dims"]]
    persons, frames, joints, dims = x.shape
    present = x.any((2, 3), keepdims=True)

    over = (2,) if base == "frame" else (1, 2)
    high = x.max(over, keepdims=True, where=present, initial=-1e9)
    low = x.min(over, keepdims=True, where=present, initial=1e9)
    size = np.linalg.norm(high - low, axis=3, keepdims=True) * present  # (M, T, 1, 1); 0 in an empty frame

    shape = (persons, 1 if shared else frames, joints)
    direction = np.random.uniform(-1, 1, (*shape, dims))
    direction /= np.linalg.norm(direction, axis=3, keepdims=True)
    x += direction * np.random.randn(*shape, 1) * sigma * size


def pad_to(clip: Record, length: int, mode: str = "loop") -> None:
    total = clip["x"].shape[1]
    if total > length:
        raise UserError(f"clip {clip['id']} has {total} frames: raise PadTo's length of {length}")
    clip["x"] = clip["x"].take(np.arange(length) % total, 1)
    if mode == "zero":
        clip["x"][:, total:] = 0


STEPS: Record = {"RandomGaussianNoise": random_noise, "PadTo": pad_to}
