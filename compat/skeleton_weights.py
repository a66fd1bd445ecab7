"""PYSKL's weights: what their shapes show, and its zoo by name, as in --checkpoint stgcn++_ntu60_xsub_3dkp_j."""

import itertools
import re
from collections import Counter
from typing import Any

import common
from common import Args, Record, UserError
from compat import published

ZOO = "https://download.openmmlab.com/mmaction/pyskl/ckpt"
BENCHMARKS = ("ntu60_xsub", "ntu60_xview", "ntu120_xsub", "ntu120_xset")
BOTH = ("3dkp", "hrnet")  # Kinect's 3D joints, and HRNet's 2D joints
STREAMS = ("j", "b", "jm", "bm")

GCNS = {  # the start of the name: the start of the folder, and the benchmarks and joints that have weights
    "stgcn": ("stgcn/stgcn_pyskl_", BENCHMARKS, BOTH),
    "stgcn_vanilla": ("stgcn/stgcn_vanilla_", BENCHMARKS[:2], BOTH),
    "stgcn++": ("stgcnpp/stgcnpp_", BENCHMARKS, BOTH),
    "stgcn++_strong_aug": ("strong_aug/", BENCHMARKS, ["3dkp"]),
    "ctrgcn": ("ctrgcn/ctrgcn_pyskl_", BENCHMARKS, BOTH),
    "aagcn": ("aagcn/aagcn_pyskl_", BENCHMARKS, BOTH),
    "msg3d": ("msg3d/msg3d_pyskl_", BENCHMARKS, BOTH),
    "dgstgcn": ("dgstgcn/", BENCHMARKS, ["3dkp"]),
}

WEIGHTS = {  # name: address. PYSKL publishes no checksums
    f"{model}_{benchmark}_{joints}_{stream}": f"{ZOO}/{folder}{benchmark}_{joints}/{stream}.pth"
    for model, (folder, benchmarks, kinds) in GCNS.items()
    for benchmark, joints, stream in itertools.product(benchmarks, kinds, STREAMS)
}

CNNS = {  # PoseC3D, whose stream j is heatmaps of joints, and b of limbs
    "slowonly": ("slowonly_r50_", (*BENCHMARKS, "gym")),
    "slowonly_346": ("slowonly_r50_346_", ["k400"]),
    "slowonly_463": ("slowonly_r50_463_", ["k400"]),
    "c3d": ("c3d_light_", ["ntu60_xsub", "gym"]),
    "x3d": ("x3d_shallow_", ["ntu60_xsub", "gym"]),
}
WEIGHTS |= {
    f"{model}_{benchmark}_hrnet_{stream}": f"{ZOO}/posec3d/{folder}{benchmark}/{file}.pth"
    for model, (folder, benchmarks) in CNNS.items()
    for benchmark, (stream, file) in itertools.product(benchmarks, {"j": "joint", "b": "limb"}.items())
}
WEIGHTS |= {
    "slowonly_diving48_hrnet_j": f"{ZOO}/posec3d/slowonly_r50_diving48/joint.pth",
    "slowonly_hmdb51_hrnet_j": f"{ZOO}/posec3d/slowonly_r50_hmdb51_k400p/s1_joint.pth",
    "slowonly_ucf101_hrnet_j": f"{ZOO}/posec3d/slowonly_r50_ucf101_k400p/s1_joint.pth",
}


def translate(source: Any, models: Record, args: Args | None) -> Record:
    """A checkpoint or its name -> with its "epoch", and a spec of the "model" and its "joints".

    `models` are the script's. A bare backbone needs --model or a config, and its spec is empty.
    """
    checkpoint = source if isinstance(source, dict) else published.fetch(source, WEIGHTS, "docs/skeleton_models.md")
    if checkpoint.get("ours"):
        return checkpoint | {"spec": with_dims(checkpoint["spec"])}
    if "spec" in checkpoint:
        return checkpoint

    state = checkpoint["state_dict"]
    if isinstance(meta := checkpoint.get("meta"), dict) and "epoch" in meta:
        checkpoint = checkpoint | {"epoch": meta["epoch"]}

    if "cls_head.fc_cls.weight" in state and (found := read_model(state, models)):
        model = {"num_classes": len(state["cls_head.fc_cls.weight"]), "num_person": 2} | found
        graphs = [value for name, value in state.items() if name.endswith(".A")]  # PoseC3D has none, but a layout
        return checkpoint | {"spec": {"model": model, "joints": graphs[0].shape[-1] if graphs else None}}
    if args and (args.model or args.config):
        return checkpoint | {"spec": {}}

    known = ", ".join([*models, *common.model_files("skeleton")])
    fix = "for a backbone, add --model; for another model, copy its file to models/skeleton/"
    raise UserError(f"{checkpoint['source']} is no whole model of {known}; {fix}")


def with_dims(spec: Record) -> Record:
    """Our own spec of version 0.1.0, which does not say whether its clips are 2D or 3D."""
    kinds = {step["type"] for step in spec["pipelines"]["test"]}
    is_flat = "PreNormalize2D" in kinds or spec["model"]["layout"] in ("coco", "openpose", "handmp")
    return {"dims": 2 if is_flat and "PreNormalize3D" not in kinds else 3} | spec


# ---------------------------------------------------------------- a model's arguments, as far as the shapes tell

FIRST_LAYERS = {
    "ctrgcn": "net.0.gcn1.convs.0.conv3",
    "aagcn": "gcn.0.gcn.conv_d.0",
    "dgstgcn": "gcn.0.gcn.conv1",
    "stgcn": "gcn.0.gcn.conv",
    "msg3d": "sgcn1.0.mlp.layers.0",
    "slowonly": "conv1.conv",
    "c3d": "conv1a.conv",
    "x3d": "conv1_s.conv",
}


def read_model(state: Record, models: Record) -> Record | None:
    backbone = {key.removeprefix("backbone."): value for key, value in state.items()}
    name = next((name for name, layer in FIRST_LAYERS.items() if f"{layer}.weight" in backbone), None)
    if not name:
        return read_other(state)

    width, channels = backbone[f"{FIRST_LAYERS[name]}.weight"].shape[:2]
    if name in CNNS:  # they show neither strides nor limbs
        block = r"(?:layer(\d)\.\d+\.conv1|conv([2-9])[a-z])\.conv\.weight"
        stages = Counter(match[1] or match[2] for key in backbone if (match := re.fullmatch(block, key)))
        layout = "coco" if channels == 17 else f"0-{channels - 1}"
        return dict(arch=name, layout=layout, in_channels=3, base_channels=width, stage_blocks=list(stages.values()))

    if name == "msg3d":
        scales, windows = len(backbone["sgcn1.0.PA"]), len(backbone["gcn3d1.gcn3d.0.gcn3d.1.PA"])
        channels //= scales
        model = dict(base_channels=width, num_gcn_scales=scales, num_g3d_scales=windows)
    else:  # strides do not show; PYSKL halves the frames where it widens
        widths = [len(value) for key, value in backbone.items() if re.fullmatch(r"\w+\.\d+\.gcn1?\.bn\.bias", key)]
        wider = [stage for stage, (before, after) in enumerate(itertools.pairwise(widths), 2) if before != after]
        model = dict(base_channels=widths[0], num_stages=len(widths), inflate_stages=wider, down_stages=wider)
    model["in_channels"] = channels

    if name in models:
        row = models["stgcn++" if "gcn.0.tcn.transform.0.weight" in backbone else name]
        return model | row
    if name == "dgstgcn":
        groups = len(backbone["gcn.0.gcn.A"])
        last_inner = len(backbone[f"gcn.{len(widths) - 1}.gcn.conv1.bias"])
        ratio = (last_inner // groups + 1e-6) / widths[-1]  # the margin survives rounding down
        joints = len(backbone["gcn.0.tcn.add_coeff"])
        return model | dict(arch=name, num_filter=groups, gcn_ratio=ratio, tcn_num_joints=joints)
    persons = len(backbone["data_bn.bias"]) // (len(backbone["A"][0]) * channels)
    return model | dict(arch=name, data_bn_type="MVC", num_person=persons)


def read_other(state: Record) -> Record | None:
    """A model of the user's own, if its file in models/skeleton/ can tell."""
    for name in common.model_files("skeleton"):
        recognise = getattr(common.import_model("skeleton", name), "read_architecture", None)
        if recognise and (found := recognise(state)):
            return {"arch": name} | found
    return None
