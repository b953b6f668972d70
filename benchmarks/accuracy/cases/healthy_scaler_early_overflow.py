"""The default loss scale is too high for this loss, so the first several steps overflow in
backward and are skipped. Once the scale has come down, training is ordinary."""

import torch
from torch import nn

STEPS = 20
EXPECT = None


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scaler = GradScaler("cpu")
    features, target = torch.randn(16, 6), torch.randn(16, 1) + 20

    def step(i):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.mse_loss(model(features), target)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return model, optimizer, step
