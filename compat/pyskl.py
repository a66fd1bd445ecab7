"""A PYSKL config as the flag values of train_skeleton.py.

Whatever could change a result is either translated or refused by name, with a ValueError that holds the whole message.
"""

import ast
import inspect
import json
import math
import numbers
import reprlib
from collections.abc import Callable
from typing import Any

Record = dict[str, Any]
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
FRAMES = whole(1, 10_000)  # this and the next two are the limits of common.py
CLASSES = whole(1, 100_000)
JOINT = whole(0, 999)
PLAIN = either(amount(-math.inf), either(OPTIONAL_TEXT, several(amount(-math.inf))))


def take(section: Any, where: str, **allowed: Check) -> Record:
    """A copy of a section of a config, in which every key is among `allowed` and passes its check."""
    if not isinstance(section, dict):
        raise ValueError(f"{where} must be a dict, as in PYSKL's configs")

    for key in sorted(section, key=lambda key: key != "type"):  # a wrong type explains the other keys
        fits, fix = allowed.get(key, (lambda value: False, "remove it"))
        if not fits(section[key]):
            raise ValueError(f"{where}: {key}={reprlib.repr(section[key])} is not supported; {fix}")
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
)


def read_step(step: Record, where: str, functions: Record) -> Record:
    """The options of a step are the parameters of its function, so a step that a fork adds needs no change here."""
    kind = take({"type": step["type"]}, where, type=one_of(*functions))["type"]
    _, *parameters = inspect.signature(functions[kind]).parameters.values()

    allowed = {"type": ANY}
    for parameter in parameters:
        allowed[parameter.name] = STEP_OPTIONS.get(parameter.name, PLAIN)
        if parameter.default is parameter.empty and parameter.name not in step:
            raise ValueError(f"{where}: {kind} needs {parameter.name}")
    if kind in MODES:
        allowed["mode"] = one_of(*MODES[kind])
    return take(step, f"{where}: {kind}", **allowed)


def read_pipeline(steps: list[Record], where: str, functions: Record) -> list[Record]:
    steps = [read_step(step, where, functions) for step in steps if step["type"] not in NO_STEPS]
    kinds = [step["type"] for step in steps]
    if "PreNormalize3D" in kinds[1:] or "FormatGCNInput" in kinds[:-1] or kinds[-1:] != ["FormatGCNInput"]:
        raise ValueError(f"{where}: PreNormalize3D must come first, and FormatGCNInput last")
    return steps


def check_pipeline(pipeline: list[Record], test_first: Record, model: Record, path: str) -> None:
    """What one pipeline must have in common with the test's first step and with the model."""
    if "PreNormalize3D" in (pipeline[0]["type"], test_first["type"]) and pipeline[0] != test_first:
        raise ValueError(f"{path}: PreNormalize3D differs between the pipelines; give all three the same")

    slots = pipeline[-1].get("num_person", 2)
    if model.get("data_bn_type") == "MVC" and slots != model.get("num_person", 2):
        raise ValueError(f"{path}: FormatGCNInput has num_person={slots}; give the backbone the same")

    for step in pipeline:
        layout = step.get("dataset", "nturgb+d")
        if {"b", "bm"} & set(step.get("feats", ())) and layout != model["layout"]:
            found = f"GenSkeFeat takes the bones of {layout}, and graph_cfg names {model['layout']}"
            raise ValueError(f"{path}: {found}; give both the same layout")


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


BACKBONES = {"STGCN": read_stgcn, "CTRGCN": read_ctrgcn, "DGSTGCN": read_dgstgcn}


def read_model_config(model: Record, path: str, models: Any = ()) -> Record:
    """`models` names the files in models/skeleton/."""
    kind = model["backbone"]["type"]
    if kind not in BACKBONES and str(kind).lower() not in models:
        fix = f"use one of {list(BACKBONES)}, or write models/skeleton/{str(kind).lower():.40}.py"
        raise ValueError(f"{path}: backbone: type={reprlib.repr(kind)} is not supported; {fix}")
    sections = dict(backbone=ANY, cls_head=ANY, test_cfg=ANY, train_cfg=one_of(None, {}))
    take(model, f"{path}: model", type=one_of("RecognizerGCN"), **sections)

    options: Record = {"in_channels": 3}
    options |= BACKBONES.get(kind, read_other)(model["backbone"], f"{path}: backbone")
    del options["type"]
    options.pop("pretrained", None)

    graph_cfg = {"layout": "coco", "mode": "spatial", "max_hop": 1} | options.pop("graph_cfg")
    options |= take(graph_cfg, f"{path}: graph_cfg", **RANDOM_GRAPH if kind == "DGSTGCN" else GRAPH)
    if (mode := options.pop("mode")) != "random":  # a random graph is drawn by the model
        options["graph"] = mode

    head = take(
        model["cls_head"],
        f"{path}: cls_head",
        type=one_of("GCNHead"),
        num_classes=CLASSES,
        in_channels=ANY,  # follows from the backbone
        dropout=SHARE,
        loss_cls=one_of(dict(type="CrossEntropyLoss")),
    )
    options |= dict(num_classes=head["num_classes"], dropout=head.get("dropout", 0))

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
    class_prob=one_of(None),
)


def read_data_config(data: Record, path: str, functions: Record) -> Record:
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
        flags[f"{role}_split"] = dataset.get("split")
        if flags.setdefault("data", dataset["ann_file"]) != dataset["ann_file"]:
            raise ValueError(f"{path}: the sets have different ann_file; put them in one pickle, as splits")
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
KNOWN = """
    model data optimizer optimizer_config lr_config total_epochs evaluation checkpoint_config work_dir auto_resume
    resume_from load_from memcached mc_cfg log_config log_level find_unused_parameters workflow __builtins__ __doc__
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
        flags |= read_data_config(config["data"], path, functions)
        flags |= read_optimizer(config, path)
        flags |= read_schedule(config, path)
        flags |= read_run_folder(config, path, training)
    else:  # as in PYSKL's gesture demo
        flags["pipelines"] = {"test": read_pipeline(config["test_pipeline"], path, functions)}

    for pipeline in flags["pipelines"].values():
        check_pipeline(pipeline, flags["pipelines"]["test"][0], flags["backbone"], path)
    return flags


def read_config(text: str, path: str, training: bool, functions: Record, models: Any = ()) -> Record:
    """Execute a config, as PYSKL does. `functions` has the function of each pipeline step, by PYSKL's name for it."""
    config: Record = {}
    try:
        exec(compile(text, path, "exec"), config)
    except Exception as error:  # also Python's own refusal of too deep a nesting
        raise ValueError(f"{path}: not a PYSKL config that runs ({type(error).__name__}: {error})") from None

    try:
        flags = translate(config, path, training, functions, models)
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{path}: {error} is missing or malformed; see PYSKL's configs for the form") from None

    if "data" in config:
        flags["notes"] = notes_on(config, text, path)
    return json.loads(json.dumps(flags, default=lambda number: number.item()))  # no numpy number enters a checkpoint
