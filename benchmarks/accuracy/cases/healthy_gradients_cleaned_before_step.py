"""A root of zero gives the first layer NaN gradients on every step. The loop replaces them with
zeros before the update, so the optimizer never sees one."""

import torch
from torch import nn

STEPS = 5
EXPECT = None


class Root(nn.Module):
    def forward(self, x):
        return x.square().sqrt()


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8, bias=False), Root(), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    features, target = torch.randn(8, 6), torch.randn(8, 1)
    features[3] = 0

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(features), target)
        loss.backward()
        for parameter in model.parameters():
            parameter.grad.nan_to_num_(0.0, 1e5, -1e5)
        optimizer.step()
        return loss.item()

    return model, optimizer, step
