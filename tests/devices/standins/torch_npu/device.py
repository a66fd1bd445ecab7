"""The device "npu": tensors that are labelled so, while their bytes lie in CPU memory and CPU kernels work on them."""

import functools
import types

import relabel
import torch
from relabel import CPU_KEYS, HOST, on_device, on_host, operator, point_at, relabelled
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

MAY_MIX_DEVICES = {"copy_", "_copy_from", *relabel.INDEXING}
waits = []  # each operator for which the host had to wait
generator = torch.Generator()

module = types.ModuleType("torch.npu")
module.is_available = module.is_initialized = module.is_bf16_supported = lambda *_, **__: True
module.device_count, module.current_device, module._is_in_bad_fork = lambda: 2, lambda: 0, lambda: False
module.synchronize = lambda *_: None
module.manual_seed = module.manual_seed_all = generator.manual_seed
module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
_setup_privateuseone_for_python_backend("npu", backend_module=module)


def check(name, args, kwargs):
    """Refuse what a real NPU refuses, and count what makes the host wait."""
    tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
    dtypes = {tensor.dtype for tensor in tensors if on_device(tensor)} | {kwargs.get("dtype")}
    if name not in MAY_MIX_DEVICES and any(tensor.dim() and not on_device(tensor) for tensor in tensors):
        raise RuntimeError(f"{name}: tensors on the npu and on the cpu")
    if torch.float64 in dtypes:
        raise RuntimeError(f"{name}: the npu has no float64")
    lacks_bf16 = name.startswith(("grid_sampler", "replication_pad")) or (name == "convolution" and args[6])
    if torch.bfloat16 in dtypes and lacks_bf16:
        raise RuntimeError(f"{name}: the npu has no bf16 here")
    masked = name.startswith(("index", "_index")) and any(t.dtype == torch.bool and on_device(t) for t in tensors[1:])
    to_host = name == "copy_" and not on_device(args[0])
    if masked or to_host or name in relabel.READ_A_VALUE:
        waits.append(name)


def compute(op, *args, **kwargs):
    check(op._schema.name.removeprefix("aten::"), args, kwargs)
    originals = {}

    def down(value):
        if on_device(value):
            view = on_host(value)
            originals[id(view)] = view, value
            return view
        return HOST if isinstance(value, torch.device) else value

    def up(value):
        if id(value) in originals:  # an in-place or out= result
            tensor = originals[id(value)][1]
            return tensor if tensor.shape == value.shape else point_at(tensor, value)
        if isinstance(value, torch.Tensor) and op is not torch.ops.aten.copy_.default:
            return point_at(torch._C._acc.create_empty_tensor((0,), value.dtype), value)
        return value

    args, kwargs = tree_map(down, (args, kwargs))
    if op._overloadname == "Tensor" and isinstance(args[-1], int | float):  # as in x % 2
        op = op.overloadpacket
    elif torch.Tag.nondeterministic_seeded in op.tags and any(a.name == "generator" for a in op._schema.arguments):
        kwargs["generator"] = generator
    with torch.autocast("cpu", enabled=False):
        return tree_map(up, op(*args, **kwargs))


def resize(tensor, size, memory_format=None):
    return tensor if tensor.shape == tuple(size) else point_at(tensor, torch.empty(size, dtype=tensor.dtype))


def cast(op, dtype, *args, **kwargs):
    dtype = dtype or torch.get_autocast_dtype("npu")
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        args, kwargs = tree_map(lambda t: t.to(dtype) if on_device(t) and t.is_floating_point() else t, (args, kwargs))
        return op(*args, **kwargs)


def without_channels_last(method):
    def checked(tensor, *args, **kwargs):
        result = method(tensor, *args, **kwargs)
        if on_device(result) and kwargs.get("memory_format") == torch.channels_last:
            raise RuntimeError("the npu has no channels_last")
        return result

    return checked


kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
for name in relabel.device_operators():
    op = operator(name)
    if name == "resize_":
        kernels.impl(name, resize, "PrivateUse1")
    elif relabel.only_metadata(name):
        kernels.impl(name, functools.partial(op.redispatch, CPU_KEYS), "PrivateUse1")
    else:
        kernels.impl(name, functools.partial(compute, op), "PrivateUse1")
fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for name in ("conv1d", "conv2d", "conv_transpose2d.input", "linear", "matmul", "mm", "bmm", "addmm"):
    kernels.impl(name, functools.partial(cast, operator(name), None), "AutocastPrivateUse1")

# There is no allocator, neither for the NPU nor for pinned memory, so copies of whole storages go through the host.
clone_storage = torch.UntypedStorage.clone
torch.UntypedStorage.clone = lambda storage: relabelled(clone_storage(relabelled(storage, HOST)), storage.device)
torch.Tensor.double = lambda tensor: tensor.to(torch.float32 if on_device(tensor) else torch.float64)  # as on an NPU
torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor.clone()
torch.Tensor.to, torch.Tensor.contiguous = map(without_channels_last, (torch.Tensor.to, torch.Tensor.contiguous))
