"""A loss outside the model divides float16 distances by their minimum, which is nearly zero. The
loss is finite, the quotient's gradient overflows at any scale, and the scale falls for ever."""

import torch
from torch import nn
from torch.nn import functional as F

STEPS = 24
EXPECT = {"phase": "backward", "module": None, "op": ("div",), "step": 0}


def contextual_loss(ours, theirs):
    ours, theirs = F.normalize(ours, dim=1), F.normalize(theirs, dim=1)
    similarity = F.conv2d(ours, theirs[0].flatten(1).T[..., None, None])
    distance = ((1 - similarity) / 2).clamp(min=0)
    relative = distance / (distance.min(1, keepdim=True).values + 1e-5)  # origin
    weight = torch.exp((1 - relative) * 2)
    return -(weight / weight.sum(1, keepdim=True)).flatten(2).amax(2).mean().log()


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Conv2d(16, 16, 1)
    nn.init.dirac_(model.weight)
    nn.init.zeros_(model.bias)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    scaler = GradScaler("cpu", init_scale=1024.0)
    target = torch.randn(1, 16, 6, 6)
    noisy = target + 0.01 * torch.randn_like(target)

    def step(i):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = contextual_loss(model(noisy), target)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return model, optimizer, step
