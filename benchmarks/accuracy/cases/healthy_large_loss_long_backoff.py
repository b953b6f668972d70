"""The loss is large, so the scaler skips a dozen steps in a row before it settles and trains."""

import torch
from torch import nn

STEPS = 24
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
            loss = 300 * model(features).float().square().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return model, optimizer, step
