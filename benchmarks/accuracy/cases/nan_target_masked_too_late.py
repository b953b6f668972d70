"""A missing label is dropped after the squared error instead of before it. The loss is finite,
but backward multiplies the label's NaN by zero.

Modelled on https://github.com/pytorch/pytorch/issues/121416
"""

import torch
from torch import nn

STEPS = 4
EXPECT = {"phase": "input", "module": None, "op": None, "step": 2}


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    features, targets = torch.randn(8, 6), torch.randn(STEPS, 8, 3)
    targets[2, 5, 1] = torch.nan

    def step(i):
        optimizer.zero_grad()
        errors = nn.functional.mse_loss(model(features), targets[i], reduction="none")
        loss = errors[~targets[i].isnan()].mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
