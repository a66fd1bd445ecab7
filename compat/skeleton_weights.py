"""PYSKL's weights: what their shapes show, and its zoo by name, as in --checkpoint stgcn++_ntu60_xsub_3dkp_j."""

import difflib
import itertools
import re
from typing import Any

import common
from common import Args, Record, UserError, log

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


def fetch(name: str) -> Record:
    """The checkpoint of this name, downloaded once."""
    if name not in WEIGHTS:
        close = difflib.get_close_matches(name, WEIGHTS)
        fix = f"did you mean {', '.join(close)}?" if close else "docs/skeleton.md lists the names"
        raise UserError(f"{name}: no such file, and no weights of that name; {fix}")
    return common.read_checkpoint(common.download(WEIGHTS[name])) | {"source": name}


def translate(source: Any, models: Record, args: Args | None) -> Record:
    """A checkpoint or its name -> with its "epoch", and a spec of the "model" and its "joints".

    `models` are the script's. A bare backbone needs --model or a config, and its spec is empty.
    """
    checkpoint = source if isinstance(source, dict) else fetch(str(source))
    if "spec" in checkpoint:
        return checkpoint

    state = checkpoint["state_dict"]
    if isinstance(meta := checkpoint.get("meta"), dict) and "epoch" in meta:
        checkpoint = checkpoint | {"epoch": meta["epoch"]}

    if "cls_head.fc_cls.weight" in state and (found := read_recognizer(state, models) or read_other(state)):
        model = {"num_classes": len(state["cls_head.fc_cls.weight"]), "num_person": 2} | found
        graphs = [value for name, value in state.items() if name.endswith(".A")]  # PoseC3D has none, but a layout
        return checkpoint | {"spec": {"model": model, "joints": graphs[0].shape[-1] if graphs else None}}
    if args and (args.model or args.config):
        return checkpoint | {"spec": {}}

    known = ", ".join([*models, *common.model_files("skeleton")])
    fix = "for a backbone, add --model; for another model, copy its file to models/skeleton/"
    raise UserError(f"{checkpoint['source']} is no whole model of {known}; {fix}")


def read_recognizer(state: Record, models: Record) -> Record | None:
    """Recognizer's arguments, as far as the shapes tell. Strides are taken to be the usual."""
    if (first := state.get("backbone.net.0.gcn1.convs.0.conv3.weight")) is not None:
        name = "ctrgcn"
    elif (first := state.get("backbone.gcn.0.gcn.conv.weight")) is not None:
        name = "stgcn++" if "backbone.gcn.0.tcn.transform.0.weight" in state else "stgcn"
    else:
        return None

    widths = [len(value) for key, value in state.items() if re.fullmatch(r"backbone\.\w+\.\d+\.gcn1?\.bn\.bias", key)]
    wider = [stage for stage, (before, after) in enumerate(itertools.pairwise(widths), 2) if before != after]
    plain = dict(ctr=False, data_bn_type="VC", gcn_adaptive="importance", gcn_with_res=False, tcn_type="unit_tcn")
    sizes = dict(base_channels=widths[0], num_stages=len(widths), inflate_stages=wider, down_stages=wider)
    return plain | models[name] | sizes | {"in_channels": first.shape[1]}


def read_other(state: Record) -> Record | None:
    for name in common.model_files("skeleton"):
        recognise = getattr(common.import_model("skeleton", name), "read_architecture", None)
        if recognise and (found := recognise(state)):
            return {"arch": name} | found
    return None


def guess_feats(args: Args, source: str, channels: int) -> list[str]:
    """The streams that weights with this many input channels were trained on."""
    feats = args.feats if channels / len(args.feats) in (2, 3) else ["j"]
    if named := re.search(r"(?:^|/|_3dkp_|_hrnet_)([jb]m?|limb)(\.pth)?$", source):  # as in the zoo
        feats = [named[1].replace("limb", "b")]
    assumed = f"--feats {' '.join(feats)} and --clip_len {args.clip_len} are assumed"
    log(f"warning: {source} does not record its input, so {assumed}; give its config, or those flags")
    return feats
