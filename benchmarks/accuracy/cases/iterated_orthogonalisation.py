"""A matrix is made orthogonal by a fixed number of iterations, which diverge once a singular
value passes sqrt(5). The weights drift there slowly and look ordinary when it happens."""

import torch
from torch import nn

STEPS = 12
EXPECT = {"phase": "forward", "module": "1", "op": ("mm", "matmul"), "step": 9}


class Orthogonal(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(width))

    def forward(self, x):
        k = self.weight
        for _ in range(10):
            k = 1.5 * k - 0.5 * k @ k.T @ k  # origin
        return x @ k


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 4), Orthogonal(4), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    features, target = torch.randn(8, 6), torch.randn(8, 1)

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(features), target) - 145 * model[1].weight.trace()
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
