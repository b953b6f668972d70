"""The scaler skips its first steps as usual and settles. From step 12 a saturated prediction
gives a focal loss with gamma below 1 a NaN derivative at any scale, though the loss stays
finite.

Modelled on https://github.com/kornia/kornia/issues/918
"""

import torch
from torch import nn

STEPS = 48
EXPECT = {"phase": "backward", "module": None, "op": ("pow",), "step": 12}


def focal_loss(logits, targets):
    entropy = nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    miss = 1 - torch.exp(-entropy)
    weight = miss**0.5  # origin
    return (weight * entropy).mean()


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 1))
    nn.init.uniform_(model[0].weight, 0.0, 0.3)
    nn.init.uniform_(model[2].weight, 0.1, 0.3)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    scaler = GradScaler("cpu", init_scale=2.0**22)
    ordinary, targets = torch.randn(16, 6), torch.randint(2, (16, 1)).float()
    saturating = ordinary.clone()
    saturating[0], targets[0] = 100.0, 1.0

    def step(i):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            logits = model(ordinary if i < 12 else saturating)
        loss = focal_loss(logits.float(), targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return model, optimizer, step
