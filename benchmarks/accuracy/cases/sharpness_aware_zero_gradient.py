"""Sharpness-aware training moves the weights along the unit gradient, takes a second gradient
there and moves them back. On a batch that already meets every margin, the unit gradient is 0 /
0.

Modelled on https://github.com/google-deepmind/optax/pull/1743
"""

import torch
from torch import nn

STEPS = 5
EXPECT = {"phase": "clip", "module": None, "op": ("div",), "step": 2}


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.Linear(8, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    parameters = list(model.parameters())
    features, signs = torch.randn(STEPS, 8, 6), torch.randn(STEPS, 8, 1).sign()
    with torch.no_grad():
        features[2] *= 10 / model(features[2]).abs()
        signs[2] = model(features[2]).sign()

    def hinge_backward(i):
        optimizer.zero_grad()
        loss = (1 - signs[i] * model(features[i])).relu().mean()
        loss.backward()
        return loss

    def step(i):
        loss = hinge_backward(i)
        saved = [p.detach().clone() for p in parameters]
        norm = torch.cat([p.grad.flatten() for p in parameters]).norm()
        for p in parameters:
            p.data.add_(p.grad / norm, alpha=0.05)  # origin
        hinge_backward(i)
        for p, before in zip(parameters, saved, strict=True):
            p.data.copy_(before)
        optimizer.step()
        return loss.item()

    return model, optimizer, step
