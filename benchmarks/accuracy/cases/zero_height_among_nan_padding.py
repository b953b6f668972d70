"""Unused object slots have a NaN height in every batch and are dropped properly. One real
object has a height of zero, so the same tensor of depths holds harmless NaNs and one harmful
infinity.

Modelled on https://github.com/tensorflow/models/issues/6392
"""

import torch
from torch import nn

STEPS = 5
EXPECT = {
    "phase": "loss",
    "module": None,
    "op": ("div", "reciprocal", "rdiv", "rtruediv"),
    "step": 3,
}


def size_loss(predicted, heights):
    depth = torch.div(50.0, heights)  # origin
    real = ~heights.isnan()
    return (predicted[real] - depth[real]).square().mean()


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 5))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    features, heights = torch.randn(8, 6), torch.randint(10, 50, (STEPS, 8, 5)).float()
    heights[..., 3:] = torch.nan
    heights[3, 2, 1] = 0

    def step(i):
        optimizer.zero_grad()
        loss = size_loss(model(features), heights[i])
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
