"""With float16 parameters Adam's eps of 1e-8 rounds to zero, so embedding rows that got no
gradient are updated by 0 / 0. Loss and gradients are finite up to that point."""

import torch
from torch import nn

STEPS = 4
EXPECT = {
    "phase": "optimizer",
    "module": None,
    "op": ("addcdiv", "div"),
    "step": 0,
    "tensor": "0.weight",
}


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(40, 4), nn.Linear(4, 1)).half()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    batches = [torch.randint(40, (16,)) for _ in range(STEPS)]
    target = torch.randn(16, 1) + 3

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batches[i]).float(), target)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
