import torch


class NpuFusedAdam(torch.optim.Adam):
    def zero_grad(self, set_to_none=False):
        if set_to_none:
            raise ValueError("the fused optimiser's gradients are one flat buffer and cannot be set to None")
        super().zero_grad(set_to_none=False)
