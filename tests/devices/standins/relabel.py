"""What the stand-in devices share: a device's bytes lie in CPU memory, so a CPU tensor can look at them."""

import torch

HOST = torch.device("cpu")
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
INDEXING = {"index", "index_put_", "_index_put_impl_"}  # their indices may be on the CPU
READ_A_VALUE = {"_local_scalar_dense", "nonzero", "masked_select", "equal"}  # so the host waits for the device


def on_device(value):
    return isinstance(value, torch.Tensor) and not value.is_cpu


def relabelled(storage, device):
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    alias.owner = storage  # keeps the bytes alive
    return alias


def point_at(tensor, source):
    place = relabelled(source.untyped_storage(), tensor.device), source.storage_offset(), source.size(), source.stride()
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(CPU_KEYS, tensor, *place)
    return tensor


def on_host(tensor):
    """A CPU tensor on the same bytes."""
    blank = torch.empty(0, dtype=tensor.dtype)
    return point_at(blank, tensor) if tensor.numel() else blank.new_empty(tensor.shape)


def operator(name):
    base, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, base), overload or "default")


def device_operators():
    """The names of the operators that a device must implement. torch composes all others of these."""
    composite = ("convolution", "convolution_backward", "copy_", "native_batch_norm")
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace == "aten" and (
            name in composite or torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CPU")
        ):
            yield name


def only_metadata(name):
    return operator(name).is_view or name.startswith("set_.") or name == "is_set_to"


def finished_work(result):
    """What a process group returns for a collective that is already done."""
    future = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)
