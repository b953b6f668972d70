"""The scale grows every other step, so it overflows again and again. A fused optimizer is
called even on those steps, with accumulated gradients that clipping has turned into NaN, and
skips them itself."""

import torch
from torch import nn

STEPS = 24
EXPECT = None


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    scaler = GradScaler("cpu", growth_interval=2)
    features, targets = torch.randn(2, 8, 6), torch.randn(2, 8, 1) + 5

    def step(i):
        optimizer.zero_grad()
        for inputs, target in zip(features, targets, strict=True):
            with torch.autocast("cpu", dtype=torch.float16):
                loss = nn.functional.mse_loss(model(inputs), target)
            scaler.scale(loss / 2).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return model, optimizer, step
