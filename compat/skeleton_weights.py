"""PYSKL's model zoo by name, as in --checkpoint stgcn++_ntu60_xsub_3dkp_j: the model, the benchmark, the stream."""

import itertools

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

WEIGHTS = {  # name: (address, sha256). PYSKL publishes no checksums
    f"{model}_{benchmark}_{joints}_{stream}": (f"{ZOO}/{folder}{benchmark}_{joints}/{stream}.pth", "")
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
    f"{model}_{benchmark}_hrnet_{stream}": (f"{ZOO}/posec3d/{folder}{benchmark}/{file}.pth", "")
    for model, (folder, benchmarks) in CNNS.items()
    for benchmark, (stream, file) in itertools.product(benchmarks, {"j": "joint", "b": "limb"}.items())
}
WEIGHTS |= {
    "slowonly_diving48_hrnet_j": (f"{ZOO}/posec3d/slowonly_r50_diving48/joint.pth", ""),
    "slowonly_hmdb51_hrnet_j": (f"{ZOO}/posec3d/slowonly_r50_hmdb51_k400p/s1_joint.pth", ""),
    "slowonly_ucf101_hrnet_j": (f"{ZOO}/posec3d/slowonly_r50_ucf101_k400p/s1_joint.pth", ""),
}
