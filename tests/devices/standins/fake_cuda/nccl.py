"""Process groups for the stand-in's tensors. gloo moves the bytes, whether "nccl" or "gloo" was asked for."""

import time

import relabel
import torch
import torch.distributed as dist

from . import runtime


def host_views(tensors):
    for tensor in tensors:
        if not tensor.is_cuda:
            raise RuntimeError("No backend type associated with device type cpu")
        if not (tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)):
            raise ValueError("Tensors must be contiguous")
    return list(map(relabel.on_host, tensors))


class Gloo(dist.ProcessGroup):
    _device_types = [torch.device("cuda")]

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return f"fake_{type(self).__name__.lower()}"

    def finish(self, work, result):
        work.wait()
        return relabel.finished_work(result)

    def allreduce(self, tensors, opts=None):
        return self.finish(self.gloo.allreduce(host_views(tensors), opts or dist.AllreduceOptions()), tensors)

    def broadcast(self, tensors, opts):
        return self.finish(self.gloo.broadcast(host_views(tensors), opts), tensors)

    def allgather(self, outputs, tensors, opts=None):
        return self.finish(self.gloo.allgather(list(map(host_views, outputs)), host_views(tensors)), outputs[0])


class Nccl(Gloo):
    """Like the real one, it refuses two ranks on one GPU, and waits ten minutes for a peer that has gone."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(store, rank, size, timeout)
        store.set(f"gpu{rank}", str(runtime.gpu.current))
        if len({store.get(f"gpu{peer}") for peer in range(size)}) < size:
            raise RuntimeError("NCCL error: Duplicate GPU detected")

    def finish(self, work, result):
        try:
            return super().finish(work, result)
        except RuntimeError:
            time.sleep(600)
            raise


def init_process_group(backend, *args, real=dist.init_process_group, **options):
    return real(f"fake_{backend}", *args, **options)


def get_backend(group=None, real=dist.get_backend):
    return real(group).removeprefix("fake_")


dist.Backend.register_backend("fake_gloo", Gloo, devices=["cuda"])
dist.Backend.register_backend("fake_nccl", Nccl, devices=["cuda"])
dist.init_process_group = init_process_group
dist.get_backend = get_backend
dist.is_nccl_available = lambda: True
dist.Logger.set_runtime_stats_and_log = lambda logger: None  # DDP's CUDA timer is not in a CPU build
