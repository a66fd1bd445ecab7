"""The backend "hccl": gloo moves the bytes, but only for npu tensors, and it reduces no float64."""

import torch
import torch.distributed as dist
from relabel import finished_work, on_device, on_host


def completed(work, result):
    work.wait()
    return finished_work(result)


def host_views(tensors):
    if not all(map(on_device, tensors)):
        raise RuntimeError("hccl takes npu tensors only")
    return list(map(on_host, tensors))


class Group(dist.ProcessGroup):
    _device_types = [torch.device("npu")]

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "hccl"

    def allreduce(self, tensors, opts=None):
        if tensors[0].dtype == torch.float64:
            raise RuntimeError("hccl cannot reduce float64")
        return completed(self.gloo.allreduce(host_views(tensors), opts or dist.AllreduceOptions()), tensors)

    def broadcast(self, tensors, opts):
        return completed(self.gloo.broadcast(host_views(tensors), opts), tensors)

    def allgather(self, outputs, tensors, opts=None):
        return completed(self.gloo.allgather(list(map(host_views, outputs)), host_views(tensors)), outputs[0])


dist.Backend.register_backend("hccl", Group, devices=["npu"])
