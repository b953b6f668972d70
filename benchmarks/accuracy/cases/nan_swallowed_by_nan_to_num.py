"""The log of a negative activation is hidden by nan_to_num. Outputs and loss are finite, but
backward multiplies by the saved NaN and the first layer is ruined."""

import torch
from torch import nn

STEPS = 4
EXPECT = {"phase": "forward", "module": "1", "op": ("log",), "step": 0}


class EntropyFeatures(nn.Module):
    def forward(self, x):
        log_x = x.log()  # origin
        terms = -x * log_x
        return terms.nan_to_num(0.0)


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), EntropyFeatures(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    features, target = torch.randn(8, 6), torch.randn(8, 1)

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(features), target)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
