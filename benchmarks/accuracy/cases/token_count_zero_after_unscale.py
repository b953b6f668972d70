"""Summed losses are accumulated, unscaled and then divided by the number of labelled tokens.
Truncation leaves one step with none. The scaler has already looked at the gradients, so it lets
the NaN through.

Modelled on https://github.com/microsoft/LMOps/issues/38
"""

import torch
from torch import nn

STEPS = 5
EXPECT = {"phase": "clip", "module": None, "op": ("div",), "step": 3}


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 12))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scaler = GradScaler("cpu", init_scale=64.0)
    tokens, labels = torch.randint(12, (2, STEPS, 2, 10))
    labels[..., :4] = -100
    labels[3] = -100

    def step(i):
        optimizer.zero_grad()
        for inputs, targets in zip(tokens[i], labels[i], strict=True):
            with torch.autocast("cpu", dtype=torch.float16):
                loss = nn.functional.cross_entropy(model(inputs), targets, reduction="sum")
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        count = (labels[i] >= 0).sum()
        for parameter in model.parameters():
            parameter.grad /= count  # origin
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return model, optimizer, step
