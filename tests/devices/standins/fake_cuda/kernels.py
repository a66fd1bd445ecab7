"""The stand-in's operators: each is checked as CUDA would check it, counted, and handed to the CPU's kernel."""

import collections
import dataclasses
import functools
import traceback

import relabel
import torch
from relabel import on_device, on_host, point_at

GPU = torch.device("cuda", 0)
HALVES = (torch.float16, torch.bfloat16)
PRODUCTS = {"convolution", "convolution_backward", "mm", "bmm", "addmm", "baddbmm"}


@dataclasses.dataclass
class Seen:
    """What has happened on the device."""

    kernels: collections.Counter = dataclasses.field(default_factory=collections.Counter)  # by operator
    dtypes: set = dataclasses.field(default_factory=set)
    waits: list = dataclasses.field(default_factory=list)  # for each host synchronisation, the function that asked
    unpinned: list = dataclasses.field(default_factory=list)  # the same for non_blocking copies of pageable memory
    products: set = dataclasses.field(default_factory=set)  # (operator, precision) of convolutions and matrix products

    def clear(self):
        for field in dataclasses.fields(self):
            getattr(self, field.name).clear()


seen = Seen()
generator = torch.Generator()
dry = False  # if set, results get their shape and memory, but no values

# ---------------------------------------------------------------- checking and counting


def replace_in(value, function):
    """`value` with `function` applied to whatever its lists, tuples and dicts hold."""
    if isinstance(value, list | tuple):
        return tuple(replace_in(item, function) for item in value)
    if isinstance(value, dict):
        return {key: replace_in(item, function) for key, item in value.items()}
    return function(value)


def caller():
    """The innermost named function outside the stand-in."""
    for frame, line in traceback.walk_stack(None):
        module, function = frame.f_globals["__name__"], frame.f_code.co_name
        if not module.startswith(("fake_cuda", "torch._")) and not function.startswith("<"):
            return f"{module}.{function}:{line}"
    return "autograd"


def check(name, args, tensors):
    """Refuse what CUDA refuses."""
    may_mix = name == "copy_" or name in relabel.INDEXING
    if not may_mix and any(tensor.dim() and tensor.is_cpu for tensor in tensors):
        raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found cuda and cpu")

    if name.startswith(("_fused_adam", "_fused_sgd")):
        lists = [value for value in args[:4] if isinstance(value, list | tuple) and value]
        for row in zip(*lists, strict=True):  # a parameter, its gradient and its moments
            if len({(layout_of(tensor), tensor.dtype) for tensor in row}) > 1:
                raise RuntimeError(f"{name}: a parameter and its state must have the same dtype and layout")


def layout_of(tensor):
    return tuple(stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)


def precision_of(name, dtype):
    library = torch.backends.cudnn.conv if name.startswith("convolution") else torch.backends.cuda.matmul
    if dtype == torch.float32 and library.fp32_precision == "tf32":
        return "tf32"
    return str(dtype).removeprefix("torch.")


def count(op, name, args, tensors):
    seen.kernels[op.name().removeprefix("aten::")] += 1
    seen.dtypes.update(tensor.dtype for tensor in tensors if on_device(tensor))

    if name in PRODUCTS:
        seen.products.add((name, precision_of(name, args[0].dtype)))
    elif name in relabel.READ_A_VALUE:
        seen.waits.append(caller())
    elif name in relabel.INDEXING:
        if any(index.dtype == torch.bool or index.is_cpu for index in args[1] if index is not None):
            seen.waits.append(caller())
    elif name == "copy_" and args[0].is_cpu != args[1].is_cpu:
        non_blocking = len(args) > 2 and args[2]
        if not non_blocking:
            seen.waits.append(caller())
        elif args[1].is_cpu and not args[1].is_pinned():
            seen.unpinned.append(caller())


# ---------------------------------------------------------------- computing


def as_cuda_does(op, name, args, kwargs):
    """The CPU's kernel, except where CUDA's has another contract."""
    if name == "convolution_backward" and args[2].shape[1] < 16 and args[2].shape[2:] == (1, 1) and max(args[4]) > 1:
        plain = [tensor.clone(memory_format=torch.contiguous_format) for tensor in args[:3]]
        args = (*plain, *args[3:])  # only the CPU has the fault that common.avoid_cpu_faults describes

    if name in PRODUCTS and args[0].dtype in HALVES:  # it sums in float32, which is also far quicker on a CPU
        wide = replace_in(args, lambda value: value.float() if torch.is_tensor(value) else value)
        return replace_in(op(*wide, **kwargs), lambda value: None if value is None else value.to(args[0].dtype))

    if "group_norm" in name:  # only the CPU keeps channels_last
        args = replace_in(args, lambda value: value.contiguous() if torch.is_tensor(value) else value)
    elif name in ("_softmax", "_log_softmax") and args[2]:  # only CUDA takes half and gives float
        args = (args[0].float(), args[1], False)
    elif name.endswith("softmax_backward_data"):
        return op(*args[:3], args[0].dtype).to(args[3])

    if torch.Tag.nondeterministic_seeded in op.tags and any(arg.name == "generator" for arg in op._schema.arguments):
        kwargs = kwargs | {"generator": generator}
    if op._overloadname == "Tensor" and isinstance(args[-1], int | float):  # as in x % 2
        op = op.overloadpacket
    return op(*args, **kwargs)


def allocate_like(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=GPU)


def compute(op, name, args, kwargs):
    originals = {}

    def down(value):
        if not on_device(value):
            return relabel.HOST if isinstance(value, torch.device) else value
        view = on_host(value)
        originals[id(view)] = view, value
        return view

    def up(value):
        if not torch.is_tensor(value):
            return value
        if name == "copy_":
            return args[0]

        original = originals.get(id(value), (None, None))[1]
        if original is not None and original.shape == value.shape:
            return original  # written in place

        result = allocate_like(value)
        on_host(result).copy_(value)
        return result if original is None else point_at(original, result)  # an out= of another size

    return replace_in(as_cuda_does(op, name, *replace_in((args, kwargs), down)), up)


# ---------------------------------------------------------------- dry runs

Shape = collections.namedtuple("Shape", "size stride dtype")
known_results = {}


def pretend(op, name, args, kwargs):
    """Allocate what `op` returns, as its meta kernel tells. Every value that the host reads is zero."""
    if name == "_local_scalar_dense":
        return torch.zeros((), dtype=args[0].dtype).item()
    if name == "copy_" and args[0].is_cpu:
        return args[0].zero_()
    if not op._schema.returns:
        return None
    if "out" in kwargs:
        return fill_out(op, name, args, kwargs)
    if name.endswith("_"):
        return args[0]

    def signature(value):
        return Shape(value.shape, value.stride(), value.dtype) if torch.is_tensor(value) else value

    key = op, replace_in((args, list(kwargs.items())), signature)
    if key not in known_results:  # many meta kernels are slow Python
        known_results[key] = as_cuda_does(op, name, *replace_in((args, kwargs), on_meta))
    return replace_in(known_results[key], lambda value: allocate_like(value) if torch.is_tensor(value) else value)


def on_meta(value):
    if torch.is_tensor(value):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def fill_out(op, name, args, kwargs):
    result = as_cuda_does(op, name, *replace_in((args, kwargs), on_meta))
    return resize(kwargs["out"], result.shape)


# ---------------------------------------------------------------- registering


def kernel(op, name, *args, **kwargs):
    tensors = []
    replace_in((args, kwargs), lambda value: torch.is_tensor(value) and tensors.append(value))
    check(name, args, tensors)
    count(op, name, args, tensors)
    return (pretend if dry else compute)(op, name, args, kwargs)


def resize(tensor, size, memory_format=None):
    if tensor.shape == tuple(size):
        return tensor
    return point_at(tensor, torch.empty(size, dtype=tensor.dtype, device=GPU, memory_format=memory_format))


def register():
    library = torch.library.Library("aten", "IMPL")
    for name in relabel.device_operators():
        op = relabel.operator(name)
        if name == "resize_":
            library.impl(name, resize, "CUDA")
        elif relabel.only_metadata(name):
            library.impl(name, functools.partial(op.redispatch, relabel.CPU_KEYS), "CUDA")
        elif name not in ("empty.memory_format", "empty_strided"):  # shim.cpp has those
            library.impl(name, functools.partial(kernel, op, name.partition(".")[0]), "CUDA")
    return library


library = register()  # the kernels last as long as this object
