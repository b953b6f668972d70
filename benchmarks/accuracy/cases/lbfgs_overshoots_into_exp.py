"""A Poisson regression starts where its loss is almost flat in curvature, so L-BFGS without a
line search leaps far ahead. The exp overflows in a later call of the closure, within the first
step.

Modelled on https://github.com/pytorch/pytorch/issues/5953
"""

import torch
from torch import nn

STEPS = 2
EXPECT = {"phase": "forward", "module": "1", "op": ("exp",), "step": 0}


class Rate(nn.Module):
    def forward(self, log_rate):
        return log_rate.exp()  # origin


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 1), Rate())
    nn.init.constant_(model[0].bias, -6.0)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=5)
    features, counts = 0.1 * torch.randn(32, 3), torch.randint(15, 25, (32, 1)).float()

    def closure():
        optimizer.zero_grad()
        rate = model(features)
        loss = (rate - counts * rate.log()).mean()
        loss.backward()
        return loss

    def step(i):
        return optimizer.step(closure).item()

    return model, optimizer, step
