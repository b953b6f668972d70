"""The checkpoint's weights are fine but one Adam moment in it is NaN. The first loss and
gradients after resuming are finite, and the first update ruins the weight."""

import copy

import torch
from torch import nn

STEPS = 4
EXPECT = {"phase": "state", "module": None, "op": None, "step": 0, "tensor": "2.weight"}


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))
    features, target = torch.randn(8, 6), torch.randn(8, 1)

    earlier_run = torch.optim.Adam(model.parameters(), lr=1e-2)
    nn.functional.mse_loss(model(features), target).backward()
    earlier_run.step()
    earlier_run.zero_grad()
    checkpoint = copy.deepcopy(earlier_run.state_dict())
    checkpoint["state"][2]["exp_avg_sq"][0, 3] = float("nan")

    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    optimizer.load_state_dict(checkpoint)

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(features), target)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
