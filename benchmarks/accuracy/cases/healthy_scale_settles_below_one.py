"""The loss is so large that float16 gradients fit only at a loss scale below 1. The scaler gets
there, settles, and the model trains."""

import torch
from torch import nn

STEPS = 32
EXPECT = None


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    scaler = GradScaler("cpu")
    features = torch.randn(8, 4)

    def step(i):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = 30_000 * model(features).float().square().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return model, optimizer, step
