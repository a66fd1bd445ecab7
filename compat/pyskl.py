"""A PYSKL config as the flag values and the spec of train_skeleton.py.

Whatever could change a result is either translated or refused by name.
"""

import ast
import copy
import inspect
import itertools
import json
import math
import numbers
import re
import reprlib
from collections.abc import Callable
from typing import Any

import common
from common import Args, Record, UserError, log
from readers import clip_checks, clips

# isort: split
import numpy as np

Check = tuple[Callable[[Any], bool], str]  # a test of a value, and what to say if it fails

# ---------------------------------------------------------------- what a value may be


def whole(low: int, high: int) -> Check:
    return lambda value: isinstance(value, numbers.Integral) and low <= int(value) <= high, f"use {low} to {high:,}"


def amount(low: float = 0, high: float = math.inf) -> Check:
    return lambda value: isinstance(value, numbers.Real) and low <= float(value) <= high, f"use {low} to {high}"


def one_of(*choices: Any) -> Check:
    return lambda value: value in choices, f"use one of {list(choices)}"


def several(check: Check, lengths: range = range(1001)) -> Check:
    fits, fix = check
    count = f"{lengths[0]} to {lengths[-1]}" if len(lengths) > 1 else lengths[0]

    def all_fit(value: Any) -> bool:
        return isinstance(value, list | tuple) and len(value) in lengths and all(map(fits, value))

    return all_fit, f"give a list of {count} values, and for each {fix}"


def either(one: Check, other: Check) -> Check:
    return lambda value: one[0](value) or other[0](value), f"{one[1]}; or {other[1]}"


ANY: Check = (lambda value: True, "")
TEXT: Check = (lambda value: isinstance(value, str), "give a string")
OPTIONAL_TEXT = either(TEXT, one_of(None))
BOOLEAN = one_of(False, True)
SHARE = amount(0, 1)
COUNT = whole(1, 10**9)
PAIR = range(2, 3)
FRAMES = whole(1, common.MAX_FRAMES)
CLASSES = whole(1, common.MAX_CLASSES)
JOINT = whole(0, common.MAX_JOINTS - 1)
PLAIN = either(amount(-math.inf), either(OPTIONAL_TEXT, several(amount(-math.inf))))


def take(section: Any, where: str, **allowed: Check) -> Record:
    """A copy of a section of a config, in which every key is among `allowed` and passes its check."""
    if not isinstance(section, dict):
        raise UserError(f"{where} must be a dict, as in PYSKL's configs")

    for key in sorted(section, key=lambda key: key != "type"):  # a wrong type explains the other keys
        fits, fix = allowed.get(key, (lambda value: False, "remove it"))
        if not fits(section[key]):
            raise UserError(f"{where}: {key}={reprlib.repr(section[key])} is not supported; {fix}")
    return dict(section)


# ---------------------------------------------------------------- pipelines

NO_STEPS = ("PoseDecode", "Collect", "ToTensor")  # their work is done by the others
MODES = {"PreNormalize2D": ("fix", "auto"), "PadTo": ("loop", "zero"), "FormatGCNInput": ("loop", "zero")}
STEP_OPTIONS = dict(
    zaxis=several(JOINT, PAIR),
    xaxis=several(JOINT, PAIR),
    img_shape=several(COUNT, PAIR),
    threshold=amount(-math.inf),
    theta=amount(0, 7),
    scale=either(amount(), several(amount(), range(2, 4))),
    sigma=amount(),
    base=one_of("frame", "video"),
    dataset=TEXT,
    feats=several(one_of("j", "b", "jm", "bm"), range(1, 5)),
    axis=one_of(-1),
    clip_len=FRAMES,
    length=FRAMES,
    num_clips=COUNT,
    p_interval=either(SHARE, several(SHARE, PAIR)),
    seed=whole(0, 2**32 - 1),
    num_person=COUNT,
    padding=amount(0, 10),
    hw_ratio=either(amount(0.01, 100), one_of(None)),
    area_range=several(amount(0.001, 1), PAIR),
    aspect_ratio_range=several(amount(0.01, 100), PAIR),
    flip_ratio=SHARE,
    skeletons=several(several(JOINT, PAIR), range(1, 1001)),
    **dict.fromkeys(("left_kp", "right_kp", "left_limb", "right_limb"), several(JOINT)),
)
HEATMAP_STEPS = ("PoseCompact", "Resize", "RandomResizedCrop", "Flip", "GeneratePoseTarget")


def read_step(step: Record, where: str, functions: Record) -> Record:
    """The options of a step are the parameters of its function, so a step that a fork adds needs no change here."""
    kind = take({"type": step["type"]}, where, type=one_of(*functions))["type"]
    _, *parameters = inspect.signature(functions[kind]).parameters.values()

    allowed = {"type": ANY}
    for parameter in parameters:
        allowed[parameter.name] = STEP_OPTIONS.get(parameter.name, PLAIN)
        if parameter.default is parameter.empty and parameter.name not in step:
            raise UserError(f"{where}: {kind} needs {parameter.name}")
    if kind in MODES:
        allowed["mode"] = one_of(*MODES[kind])
    if kind == "Resize":
        allowed["scale"] = several(either(whole(8, 512), one_of(-1)), PAIR)
    return take(step, f"{where}: {kind}", **allowed)


def read_drawing(step: Record, where: str) -> Record:
    """GeneratePoseTarget, with the stream j for joints and b for limbs."""
    step = dict(step)
    own = {name: step.pop(name) for name in ("with_kp", "with_limb", "sigma", "scaling") if name in step}
    take(own, f"{where}: GeneratePoseTarget", with_kp=BOOLEAN, with_limb=BOOLEAN, sigma=one_of(0.6), scaling=one_of(1))
    if own.get("with_kp", True) == own.get("with_limb", False):
        raise UserError(f"{where}: GeneratePoseTarget needs one of with_kp and with_limb, and not both")
    return step | {"feats": ["b" if own.get("with_limb") else "j"]}


def read_pipeline(given: list[Record], where: str, functions: Record) -> list[Record]:
    steps = []
    for step in given:
        if step["type"] == "DecompressPose":  # the reader does that, once
            take(step, f"{where}: DecompressPose", type=ANY, squeeze=one_of(True), max_person=one_of(clips.MOST_PEOPLE))
        elif step["type"] == "FormatShape":  # `describe` gives as many slots as the data needs
            take(step, f"{where}: FormatShape", type=ANY, input_format=one_of("NCTHW_Heatmap"))
            steps.append({"type": "FormatGCNInput", "num_person": None})
        elif step["type"] == "GeneratePoseTarget":
            steps.append(read_step(read_drawing(step, where), where, functions))
        elif step["type"] not in NO_STEPS:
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
            found = f"GenSkeFeat takes the bones of {layout}, and graph_cfg names {model['layout']}"
            raise UserError(f"{path}: {found}; give both the same layout")


def heatmap_options(pipelines: dict[str, list[Record]], heatmaps: int, functions: Record, path: str) -> Record:
    """The model draws the heatmaps, so it has to know their sizes and whether they are limbs."""
    sides = {role: heatmap_side(pipeline, f"{path}: data.{role}") for role, pipeline in pipelines.items()}
    if sides.get("val", sides["test"]) != sides["test"]:
        raise UserError(f"{path}: the heatmaps of val and test differ in size; give both the same Resize")

    parameters = inspect.signature(functions["GeneratePoseTarget"]).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    drawings = [defaults | pipeline[-2] for pipeline in pipelines.values()]
    limbs, *others = ([list(pair) for pair in step["skeletons"]] if "b" in step["feats"] else [] for step in drawings)
    if any(other != limbs for other in others) or len(limbs) not in (0, heatmaps):
        raise UserError(f"{path}: each GeneratePoseTarget must draw the same in_channels={heatmaps} joints or limbs")

    return {"heatmaps": heatmaps, "limbs": limbs, "sizes": [sides.get("train", sides["test"]), sides["test"]]}


def heatmap_side(pipeline: list[Record], where: str) -> int:
    kinds = [step["type"] for step in pipeline if step["type"] != "Flip"]
    if kinds[-3:-1] == ["Resize", "GeneratePoseTarget"] and pipeline[-2]["type"] != "Flip":
        resize = [step for step in pipeline if step["type"] == "Resize"][-1]
        width, height = resize["scale"]
        if width == height > 0 and not resize.get("keep_ratio", True):
            return width
    fix = "end in a square Resize with keep_ratio=False, at most a Flip, GeneratePoseTarget and FormatShape"
    raise UserError(f"{where}: this pipeline is not supported for a Recognizer3D; {fix}")


def check_sides(step: Record, kind: str, count: int, path: str) -> None:
    left, right = step.get(f"left_{kind}", ()), step.get(f"right_{kind}", ())
    if len(left) != len(right) or max([0, *left, *right]) >= count:
        raise UserError(f"{path}: {step['type']} needs as many left_{kind} as right_{kind}, all below {count}")


# ---------------------------------------------------------------- the model

STAGES = several(whole(1, 100))
TRUNK = dict(
    type=TEXT,
    graph_cfg=ANY,
    pretrained=one_of(None),
    in_channels=whole(1, 4096),
    num_person=COUNT,
    base_channels=whole(6, 1024),
    num_stages=whole(1, 100),
    inflate_stages=several(whole(1, 100), range(6)),
    down_stages=STAGES,
)
WIDER_TRUNK = dict(TRUNK, ch_ratio=amount(1, 4), tcn_dropout=SHARE, data_bn_type=one_of("VC", "MVC"))
GRAPH = dict(layout=TEXT, mode=one_of("spatial", "stgcn_spatial", "binary_adj"), max_hop=whole(1, 16))
RANDOM_GRAPH = dict(GRAPH, mode=one_of("random"), num_filter=whole(1, 64), init_off=amount(-1), init_std=amount())


def read_stgcn(backbone: Record, where: str) -> Record:
    return take(
        backbone,
        where,
        **WIDER_TRUNK,
        tcn_type=one_of("unit_tcn", "mstcn"),
        gcn_with_res=BOOLEAN,
        gcn_adaptive=one_of("importance", "init", "offset", None),
    )


def read_ctrgcn(backbone: Record, where: str) -> Record:
    return dict(ctr=True, data_bn_type="MVC") | take(backbone, where, **TRUNK)


def read_dgstgcn(backbone: Record, where: str) -> Record:
    branches = [(3, 1), (3, 2), (3, 3), (3, 4), ("max", 3), "1x1"]
    only_choice = dict(gcn_ctr=one_of("T"), gcn_ada=one_of("T"), tcn_ms_cfg=one_of(branches))
    found = take(backbone, where, **WIDER_TRUNK, **only_choice, gcn_ratio=SHARE, tcn_num_joints=whole(1, 1000))
    options = {name: value for name, value in found.items() if name not in only_choice}
    return dict(arch="dgstgcn", gcn_ratio=0.25, num_filter=3) | options  # PYSKL's defaults, not those of its configs


def read_other(backbone: Record, where: str) -> Record:
    """Any other backbone is the file of that name in models/skeleton/, whose `build` gets the keys as they are."""
    options = take(backbone, where, **dict.fromkeys(map(str, backbone), PLAIN) | TRUNK)
    return {"arch": backbone["type"].lower()} | options


def read_aagcn(backbone: Record, where: str) -> Record:
    return dict(arch="aagcn", data_bn_type="MVC") | take(backbone, where, **TRUNK, data_bn_type=one_of("VC", "MVC"))


def read_msg3d(backbone: Record, where: str) -> Record:
    shared = {name: check for name, check in TRUNK.items() if not name.endswith("stages")}
    own = dict(num_gcn_scales=whole(1, 64), num_g3d_scales=whole(1, 64), tcn_dropout=SHARE)
    return dict(arch="msg3d", data_bn_type="MVC") | take(backbone, where, **shared, **own)


BACKBONES = dict(STGCN=read_stgcn, CTRGCN=read_ctrgcn, DGSTGCN=read_dgstgcn, AAGCN=read_aagcn, MSG3D=read_msg3d)

# PoseC3D's backbones: our name, the keys that may have any value, and those that must be as in its configs.
# All must be there, since PYSKL's defaults are those of larger networks for RGB video.
FREE = dict(
    in_channels=whole(1, 1000),
    base_channels=whole(6, 1024),
    stage_blocks=several(whole(1, 26), range(3, 4)),
    temporal_strides=several(whole(1, 4), range(3, 4)),
)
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


def read_cnn(model: Record, path: str, models: Any) -> Record:
    where = f"{path}: backbone"
    backbone = {name: tuple(value) if isinstance(value, list) else value for name, value in model["backbone"].items()}
    name, free, fixed = CNNS[take({"type": backbone["type"]}, where, type=one_of(*CNNS))["type"]]
    if name not in models:
        raise UserError(f"{path} needs models/skeleton/posec3d.py: copy that file from plainvision")

    checks = {key: FREE[key] for key in free.split()} | {key: one_of(value) for key, value in fixed.items()}
    take(backbone, where, type=ANY, pretrained=one_of(None), **checks)
    if missing := checks.keys() - backbone.keys():
        raise UserError(f"{where} lacks {', '.join(sorted(missing))}; set that as PoseC3D's configs do")
    return {"arch": name} | {key: backbone[key] for key in free.split()}


def read_gcn(model: Record, path: str, models: Any) -> Record:
    kind = model["backbone"]["type"]
    if kind not in BACKBONES and str(kind).lower() not in models:
        fix = f"use one of {list(BACKBONES)}, or write models/skeleton/{str(kind).lower():.40}.py"
        raise UserError(f"{path}: backbone: type={reprlib.repr(kind)} is not supported; {fix}")

    options: Record = {"in_channels": 3}
    options |= BACKBONES.get(kind, read_other)(model["backbone"], f"{path}: backbone")
    del options["type"]
    options.pop("pretrained", None)

    graph_cfg = {"layout": "coco", "mode": "spatial", "max_hop": 1} | options.pop("graph_cfg")
    options |= take(graph_cfg, f"{path}: graph_cfg", **RANDOM_GRAPH if kind == "DGSTGCN" else GRAPH)
    if (mode := options.pop("mode")) != "random":  # a random graph is drawn by the model
        options["graph"] = mode
    return options


def read_model_config(model: Record, path: str, models: Any = ()) -> Record:
    """`models` names the models in models/skeleton/."""
    sections = dict(backbone=ANY, cls_head=ANY, test_cfg=ANY, train_cfg=one_of(None, {}))
    take(model, f"{path}: model", type=one_of("RecognizerGCN", "Recognizer3D"), **sections)
    is_cnn = model.get("type") == "Recognizer3D"
    options = read_cnn(model, path, models) if is_cnn else read_gcn(model, path, models)

    head = take(
        model["cls_head"],
        f"{path}: cls_head",
        type=one_of("I3DHead" if is_cnn else "GCNHead"),
        num_classes=CLASSES,
        in_channels=ANY,  # follows from the backbone
        dropout=SHARE,
        loss_cls=one_of(dict(type="CrossEntropyLoss")),
    )
    options |= dict(num_classes=head["num_classes"], dropout=head.get("dropout", 0.5 if is_cnn else 0))

    testing = take(model.get("test_cfg") or {}, f"{path}: test_cfg", average_clips=one_of("prob", "score"))
    return {"backbone": options} | testing


# ---------------------------------------------------------------- data and training

DATASET = dict(
    type=one_of("PoseDataset"),
    ann_file=TEXT,
    split=OPTIONAL_TEXT,
    pipeline=ANY,
    memcached=ANY,
    mc_cfg=ANY,
    test_mode=ANY,
    multi_class=one_of(False),
    class_prob=ANY,  # as in PYSKL, only training reads it
    box_thr=ANY,  # counts only with a valid_ratio
    valid_ratio=one_of(None, 0),
)


def read_class_prob(given: Any, times: int, classes: int, where: str) -> Record:
    """An epoch takes each clip `times` x its class's value: here in `repeat` passes, each with whole copies."""
    values = given if isinstance(given, dict) else dict(enumerate(given))
    take({"class_prob": list(values.values())}, where, class_prob=several(amount(0, 1000), range(100_001)))
    counts = [times * values.get(label, 1) for label in range(classes)]
    if not any(counts) or any(abs(count - round(count)) > 1e-6 for count in counts):
        raise UserError(f"{where}: class_prob x times must be whole numbers, not all 0; raise RepeatDataset's times")

    repeat = math.gcd(times, *map(round, counts))
    return {"repeat": repeat, "class_prob": [round(count) // repeat for count in counts]}


def read_data_config(data: Record, path: str, functions: Record, classes: int) -> Record:
    sections = dict.fromkeys("train val test val_dataloader test_dataloader persistent_workers".split(), ANY)
    take(data, f"{path}: data", videos_per_gpu=COUNT, workers_per_gpu=whole(0, 1000), **sections)
    flags: Record = {
        "batch_size": None,  # the script multiplies by the number of processes
        "batch_per_process": data["videos_per_gpu"],
        "gpu_batch": data["videos_per_gpu"],
        "workers": data.get("workers_per_gpu"),
        "pipelines": {},
    }

    for role, stand_in in (("test", "val"), ("val", "test"), ("train", "test")):
        where = f"{path}: data.{role}"
        dataset = data.get(role) or data[stand_in]
        if dataset["type"] == "RepeatDataset" and role == "train":
            flags["repeat"] = take(dataset, where, type=ANY, dataset=ANY, times=whole(1, 1000))["times"]
            dataset = dataset["dataset"]

        take(dataset, where, **DATASET)
        flags["pipelines"][role] = read_pipeline(dataset["pipeline"], where, functions)
        if dataset.get("class_prob") is not None and role == "train":
            flags |= read_class_prob(dataset["class_prob"], flags.get("repeat", 1), classes, where)
        flags[f"{role}_split"] = dataset.get("split")
        if flags.setdefault("data", dataset["ann_file"]) != dataset["ann_file"]:
            raise UserError(f"{path}: the sets have different ann_file; put them in one pickle, as splits")
    return flags


def read_optimizer(config: Record, path: str) -> Record:
    options = dict(lr=amount(), momentum=SHARE, weight_decay=amount(), nesterov=BOOLEAN)
    sgd = take(config["optimizer"], f"{path}: optimizer", type=one_of("SGD"), **options)
    sgd.pop("type", None)

    clipping = take(config.get("optimizer_config", {}), f"{path}: optimizer_config", grad_clip=ANY).get("grad_clip")
    clipping = take(clipping or {}, f"{path}: grad_clip", max_norm=amount(), norm_type=one_of(2))
    return dict(momentum=0, nesterov=False, clip=clipping.get("max_norm", 0)) | sgd


def read_schedule(config: Record, path: str) -> Record:
    epochs = take({"total_epochs": config["total_epochs"]}, path, total_epochs=COUNT)["total_epochs"]
    policy = {"by_epoch": True} | config["lr_config"]
    where = f"{path}: lr_config"
    shared = dict(policy=one_of("CosineAnnealing", "step"), warmup=one_of(None))

    if policy["policy"] == "step":
        take(policy, where, **shared, by_epoch=one_of(True), gamma=one_of(0.1), step=several(COUNT))
        return dict(epochs=epochs, schedule="step", lr_step=policy["step"])
    take(policy, where, **shared, by_epoch=one_of(False), min_lr=one_of(0))
    return dict(epochs=epochs)


def read_run_folder(config: Record, path: str, training: bool) -> Record:
    paths = {name: config.get(name) for name in ("work_dir", "resume_from", "load_from")}
    take(paths, path, **dict.fromkeys(paths, OPTIONAL_TEXT))
    evaluation = take(config.get("evaluation", {}), f"{path}: evaluation", interval=COUNT, metrics=ANY, topk=ANY)
    keeping = take(config.get("checkpoint_config", {}), f"{path}: checkpoint_config", interval=whole(-1, 10**9))

    flags = {
        "eval_every": evaluation.get("interval", 1),
        "keep_every": max(0, keeping.get("interval", 0)),
        "work_dir": paths["work_dir"],
        "fresh": not config.get("auto_resume", True),
    }
    if training:
        flags["checkpoint"] = paths["resume_from"] or paths["load_from"]
        flags["resume"] = bool(paths["resume_from"])
    return flags


# ---------------------------------------------------------------- the whole file

REFUSED = "_base_ fp16 custom_hooks custom_imports momentum_config runner workflow".split()
DECIDED = """
    recipe model backbone feats clip_len num_person normalize_2d test_clips rotation scale shortest batch_per_process
    fill_gaps occlusion
""".split()
KNOWN = """
    model data optimizer optimizer_config lr_config total_epochs evaluation checkpoint_config work_dir auto_resume
    resume_from load_from memcached mc_cfg log_config log_level find_unused_parameters workflow
    dist_params __builtins__ __doc__
""".split()


def notes_on(config: Record, text: str, path: str) -> list[str]:
    """Lines for the log, on what a config asks for in vain."""
    notes = []
    if "memcached" in text:
        notes.append("memcached is not needed and not started: all workers share one copy of the skeletons")

    names = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)]
    used_within = {name.id for name in names if isinstance(name.ctx, ast.Load)}
    if unused := sorted(config.keys() - KNOWN - used_within):
        notes.append(f"warning: {path} sets {', '.join(unused)}, which nothing here reads")
    return notes


def translate(config: Record, path: str, training: bool, functions: Record, models: Any) -> Record:
    take({key: config[key] for key in REFUSED if config.get(key)}, path, workflow=one_of([("train", 1)]))
    flags = read_model_config(config["model"], path, models)

    if "data" in config or training:
        flags |= read_data_config(config["data"], path, functions, flags["backbone"]["num_classes"])
        flags |= read_optimizer(config, path)
        flags |= read_schedule(config, path)
        flags |= read_run_folder(config, path, training)
    else:  # as in PYSKL's gesture demo
        flags["pipelines"] = {"test": read_pipeline(config["test_pipeline"], path, functions)}

    if config["model"].get("type") == "Recognizer3D":
        options = heatmap_options(flags["pipelines"], flags["backbone"]["in_channels"], functions, path)
        flags["backbone"] |= options | {"in_channels": 3}  # for the script, those of a keypoint
        flags["dims"] = 2

    for pipeline in flags["pipelines"].values():
        check_pipeline(pipeline, flags["pipelines"]["test"][0], flags["backbone"], path)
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

    models = common.model_files("skeleton")
    functions = STEPS | steps
    for name in models:
        functions = getattr(common.import_model("skeleton", name), "STEPS", {}) | functions
    try:
        flags = translate(config, path, not typed.keys() & {"test", "predict"}, functions, models)
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{path}: {error} is missing or malformed; see PYSKL's configs for the form") from None

    if "data" in config:
        flags["notes"] = notes_on(config, text, path)
    return json.loads(json.dumps(flags, default=lambda number: number.item()))  # no numpy number enters a checkpoint


def advise(run: common.Run) -> None:
    args = run.args
    for note in args.notes:
        log(note)
    if run.training and "lr" not in args.typed:
        share = (args.batch_size or args.batch_per_process * run.world) / (8 * args.batch_per_process)
        if share != 1:
            log(f"warning: PYSKL's configs are meant for 8 GPUs; for this batch, use --lr {args.lr * share:g}")


def describe(args: Args, data: Record, entries: list[Record], layouts: Record) -> Record:
    """The spec of a config. Only the data can tell a layout of a fork of PYSKL, and how many people there are."""
    model = {"num_person": 2} | args.backbone
    pipelines = copy.deepcopy(args.pipelines)
    steps = list(itertools.chain(*pipelines.values()))
    joints = clip_checks.sample_poses(entries).shape[1]

    if args.layout or args.edges or model.get("layout") not in layouts:
        model["layout"] = args.layout or args.edges or data.get("layout")
        if not model["layout"] and "sizes" in model:  # heatmaps need no edges: a joint tied to itself gives the count
            model["layout"] = "coco" if joints == 17 else f"{joints - 1}-{joints - 1}"
        if not model["layout"]:
            raise UserError(f"{args.config}: the layout {args.backbone['layout']} is unknown here; give its --edges")
        for step in steps:
            if step["type"] == "GenSkeFeat":
                step["dataset"] = model["layout"]

    for step in steps:
        check_joints(step, joints, model.get("heatmaps"), args.config)
        if step.get("num_person", 2) is None:  # PoseC3D draws everybody
            step["num_person"] = max(1, *(len(entry["keypoint"]) for entry in entries))
    model.pop("heatmaps", None)

    kinds = {step["type"] for step in pipelines["test"]}
    dims = next((dims for dims in (3, 2) if f"PreNormalize{dims}D" in kinds), None)
    if dims and args.dims not in (None, dims):
        raise UserError(f"--dims {args.dims} does not go with {args.config}, which has PreNormalize{dims}D")
    return {"model": model, "pipelines": pipelines, "dims": dims or clip_checks.choose_dims(args, entries)}


def check_joints(step: Record, joints: int, heatmaps: Any, path: str) -> None:
    """A step must name only joints that the clips have, and a mirrored view must know each one's twin."""
    kind = step["type"]
    if kind == "PreNormalize3D" and step.get("align_spine", True):
        if max(*step.get("zaxis", (0, 1)), *step.get("xaxis", (8, 4))) >= joints:
            raise UserError(
                f"{path}: {kind} names joints that the clips lack; set zaxis and xaxis, or align_spine=False"
            )
    elif kind == "Flip":
        check_sides(step, "kp", joints, path)
    elif kind == "GeneratePoseTarget":
        side = "limb" if step["feats"] == ["b"] else "kp"
        needed = int(np.max(step.get("skeletons", 16))) + 1 if side == "limb" else heatmaps
        if needed > joints or (side == "kp" and needed != joints):
            raise UserError(
                f"{path}: its in_channels or skeletons are for {needed} joints, and the clips have {joints}"
            )
        if step.get("double"):
            if heatmaps != 17 and f"left_{side}" not in step:
                raise UserError(f"{path}: double=True would swap COCO's sides; give left_{side} and right_{side}")
            check_sides(step, side, heatmaps, path)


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
