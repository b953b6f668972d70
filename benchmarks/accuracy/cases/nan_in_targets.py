"""A missing label is stored as NaN. It never passes through the model, only through the loss."""

import torch
from torch import nn

STEPS = 6
EXPECT = {"phase": "input", "module": None, "op": None, "step": 2}


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 3))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    criterion = nn.MSELoss()
    batches = [(torch.randn(8, 6), torch.randn(8, 3)) for _ in range(STEPS)]
    batches[2][1][4, 1] = float("nan")

    def step(i):
        features, target = batches[i]
        optimizer.zero_grad()
        loss = criterion(model(features), target)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
