"""A hand-written batch norm tracks the unbiased variance, which is NaN for a batch of one.
Training never reads that buffer, so every loss and gradient stays finite.

Modelled on https://github.com/facebookresearch/SparseConvNet/issues/190
"""

import torch
from torch import nn

STEPS = 6
EXPECT = {"phase": "forward", "module": "1", "op": ("var",), "step": 3}


class Standardize(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("running_var", torch.ones(8))

    def forward(self, x):
        unbiased = x.detach().var(0)  # origin
        self.running_var.lerp_(unbiased, 0.1)
        centred = x - x.mean(0)
        return centred * (centred.square().mean(0) + 1e-5).rsqrt()


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), Standardize(), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    batches = [(torch.randn(size, 6), torch.randn(size, 1)) for size in (8, 8, 8, 1, 8, 8)]

    def step(i):
        features, target = batches[i]
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(features), target)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
