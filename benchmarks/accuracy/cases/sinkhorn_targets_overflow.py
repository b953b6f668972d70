"""Soft targets come from a Sinkhorn iteration under no_grad, which exponentiates scores over a
low temperature. The optimizer is fused. The model's own outputs stay small.

Modelled on https://github.com/facebookresearch/dinov2/pull/583
"""

import torch
from torch import nn

STEPS = 5
EXPECT = {"phase": "loss", "module": None, "op": ("exp",), "step": 3}


@torch.no_grad()
def sinkhorn(scores):
    plan = torch.exp(scores / 0.04)  # origin
    for _ in range(3):
        plan /= plan.sum(0, keepdim=True)
        plan /= plan.sum(1, keepdim=True)
    return plan


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 5))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    views = torch.randn(STEPS, 2, 8, 6)
    views[3] *= 40

    def step(i):
        optimizer.zero_grad()
        first, second = model(views[i, 0]), model(views[i, 1])
        loss = nn.functional.cross_entropy(second, sinkhorn(first))
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
