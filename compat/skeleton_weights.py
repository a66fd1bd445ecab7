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
