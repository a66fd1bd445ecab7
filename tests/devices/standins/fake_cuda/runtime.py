"""The functions of torch.cuda that would ask the driver."""

import contextlib
import dataclasses
import functools
import os
import types

import torch
import torch._dynamo  # on import it would ask the driver, if it found a GPU

from . import kernels, shim


@dataclasses.dataclass
class Gpu:
    """What the stand-in claims to be. A test may change it."""

    capability: tuple = (9, 0)
    memory: int = 80 * 2**30
    current: int = 0


class Stream:
    def __init__(self, *args, **options):
        pass

    def wait_stream(self, other):
        pass


def index_of(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return gpu.current if index is None else index


def set_device(device):
    """With FAKE_CUDA_LOG=FILE, each process adds a line there: its rank and its GPU."""
    gpu.current = index_of(device)
    if gpu.current >= torch.cuda.device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    if "FAKE_CUDA_LOG" in os.environ:
        with open(os.environ["FAKE_CUDA_LOG"], "a") as file:
            file.write(f"{os.environ.get('RANK', 0)} {gpu.current}\n")


def properties(device=None):
    major, minor = gpu.capability
    facts = dict(name="stand-in", uuid=f"GPU-{index_of(device)}", major=major, minor=minor, total_memory=gpu.memory)
    return types.SimpleNamespace(**facts)


def reset_peak(device=None):
    shim.peak.value = shim.allocated.value


def pin_memory(tensor, *args, **options):
    pinned = tensor.clone()
    pinned.untyped_storage().pinned = True
    return pinned


def clone_storage(storage, real=torch.UntypedStorage.clone):
    """For deepcopy: a CPU build cannot make a CUDA storage from Python."""
    if storage.device.type != "cuda":
        return real(storage)
    return torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage).clone().untyped_storage()


def nothing(*args, **options):
    pass


gpu, first_process = Gpu(), os.getpid()
vars(torch.cuda).update(
    _lazy_init=nothing,
    is_available=lambda: True,
    is_initialized=lambda: os.getpid() == first_process,  # a forked worker must keep off the GPU
    is_bf16_supported=lambda *args, **options: True,
    device_count=lambda: 2,
    current_device=lambda: 0,
    set_device=set_device,
    get_device_properties=properties,
    # memory
    mem_get_info=lambda device=None: (gpu.memory - shim.allocated.value, gpu.memory),
    memory_allocated=lambda device=None: shim.allocated.value,
    memory_reserved=lambda device=None: shim.allocated.value,
    max_memory_allocated=lambda device=None: shim.peak.value,
    reset_peak_memory_stats=reset_peak,
    empty_cache=nothing,
    # random numbers
    manual_seed=kernels.generator.manual_seed,
    manual_seed_all=kernels.generator.manual_seed,
    get_rng_state=lambda device=None: kernels.generator.get_state(),
    set_rng_state=lambda state, device=None: kernels.generator.set_state(state),
    # streams
    Stream=Stream,
    current_stream=Stream,
    stream=lambda stream: contextlib.nullcontext(),
    is_current_stream_capturing=lambda: False,
    synchronize=nothing,
)
torch.cuda.get_device_capability = lambda device=None: gpu.capability
torch.cuda.get_device_name = lambda device=None: properties(device).name
torch.Tensor.record_stream = nothing
torch.Tensor.pin_memory = pin_memory
torch.Tensor.is_pinned = lambda tensor: hasattr(tensor.untyped_storage(), "pinned")
torch.UntypedStorage.clone = clone_storage
torch.compile = functools.partial(torch.compile, backend="eager")  # it traces, but generates no Triton kernels
