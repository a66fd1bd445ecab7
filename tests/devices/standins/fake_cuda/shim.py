"""Compiles shim.cpp, once, and loads it. That must happen before torch is imported."""

import ctypes
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import zlib
from pathlib import Path

assert "torch" not in sys.modules, "import fake_cuda before torch"


def build():
    source = Path(__file__).with_suffix(".cpp")
    torch = importlib.util.find_spec("torch").submodule_search_locations[0]
    version = zlib.crc32(source.read_bytes() + (torch + importlib.metadata.version("torch")).encode())
    path = source.parent / "__pycache__" / f"shim-{version:08x}.so"

    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")  # another process may be building it too
        linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-ltorch_cpu", "-lc10"]
        compiling = ["-std=c++20", "-shared", "-fPIC", f"-I{torch}/include"]
        subprocess.run(["g++", *compiling, "-o", partial, source, *linking], check=True)
        partial.replace(path)
    return path


library = ctypes.CDLL(str(build()))
allocated = ctypes.c_int64.in_dll(library, "fake_cuda_allocated")
peak = ctypes.c_int64.in_dll(library, "fake_cuda_peak")
