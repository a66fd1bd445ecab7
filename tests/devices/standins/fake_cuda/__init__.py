"""Two stand-in GPUs for a CPU build of torch 2.13, on Linux with g++. To run any command on them:

    PYTHONPATH=tests/devices/standins/fake_cuda/site python train_flow.py --device cuda

torch's own CUDA autocast, GradScaler, DDP and `is_cuda` branches run; the arithmetic is the CPU's. It shows nothing of
cuDNN, real NCCL, races between streams or speed. It rests on private interfaces and cannot be unloaded.
"""

from . import shim  # noqa: F401  (first: torch looks for GPUs while it is imported)

# isort: split
from . import kernels, nccl, runtime  # noqa: F401
