"""A stand-in for torch_npu: `import torch_npu` gives an "npu" device and an "hccl" backend that compute on the CPU.

It shows that tensors are on the right device and that what Ascend NPUs lack is avoided; nothing of real kernels or
speed. It rests on private interfaces of torch 2.13 and cannot be unloaded, so use it in a subprocess only.
With NPU_REPORT=FILE, the options that were set and the host's waits before each update are written there at exit.
"""

import atexit
import json
import os
import types

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import device, hccl, optim  # noqa: F401


class GradScaler(torch.amp.GradScaler):
    """Like the real one, its state has a key that torch's lacks."""

    def __init__(self):
        super().__init__("npu")
        options["scaler"] = "npu"

    def state_dict(self):
        return super().state_dict() | {"dynamic": True}

    def load_state_dict(self, state):
        assert state["dynamic"]
        super().load_state_dict(state)


def report():
    chosen = options | {name: vars(getattr(torch.npu, name)) for name in ("conv", "matmul", "config")}
    with open(os.environ["NPU_REPORT"] + os.environ.get("RANK", ""), "w") as file:
        json.dump(chosen | {"waits": waits}, file)


def note_waits(optimizer, args, kwargs):
    waits.append(device.waits.copy())
    device.waits.clear()


options, waits = {}, []
register_optimizer_step_post_hook(note_waits)
torch.npu.amp = types.SimpleNamespace(GradScaler=GradScaler)
torch.npu.conv, torch.npu.matmul, torch.npu.config = (types.SimpleNamespace() for _ in range(3))
torch.npu.set_option = torch.npu.set_compile_mode = options.update
torch.npu.set_device = lambda card: options.update(card=card.index)
if "NPU_REPORT" in os.environ:
    atexit.register(report)
