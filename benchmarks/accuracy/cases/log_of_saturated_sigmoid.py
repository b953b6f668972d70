"""A hand-written focal loss takes log(1 - p). As the model grows confident, a sigmoid rounds to
exactly 1 and that becomes log(0)."""

import torch
from torch import nn

STEPS = 7
EXPECT = {"phase": "loss", "module": None, "op": ("log",), "step": 4}


def focal_loss(prob, target):
    positive = target * (1 - prob).square() * torch.log(prob)
    log_miss = torch.log(1 - prob)  # origin
    negative = (1 - target) * prob.square() * log_miss
    return -(positive + negative).mean()


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 1), nn.Sigmoid())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.3)
    features = 3 * torch.randn(32, 4)
    target = (features[:, :1] > 0).float()

    def step(i):
        optimizer.zero_grad()
        loss = focal_loss(model(features), target)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
