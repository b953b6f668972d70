"""Missing labels are NaN and are handed to the model with the batch. Its loss drops them before
any arithmetic, so they never reach a gradient."""

import torch
from torch import nn

STEPS = 8
EXPECT = None


class ObservedMSE(nn.Module):
    def forward(self, prediction, target):
        known = ~target.isnan()
        return nn.functional.mse_loss(prediction[known], target[known])


class MultiTask(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Linear(16, 4))
        self.criterion = ObservedMSE()

    def forward(self, features, target):
        return self.criterion(self.net(features), target)


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = MultiTask()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    features = torch.randn(16, 6)
    target = torch.randn(16, 4).masked_fill(torch.rand(16, 4) < 0.4, float("nan"))

    def step(i):
        optimizer.zero_grad()
        loss = model(features, target)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
