"""A policy corrects its log-probability for the tanh using the action after it was scaled to
the limits. When a sampled action passes 1, the correction takes the log of a negative number.

Modelled on https://github.com/cpnota/autonomous-learning-library/issues/139
"""

import torch
from torch import nn

STEPS = 5
EXPECT = {"phase": "forward", "module": "", "op": ("log",), "step": 2}


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Linear(6, 2, bias=False)
        self.log_std = nn.Parameter(torch.full((2,), -3.0))

    def forward(self, state):
        normal = torch.distributions.Normal(
            self.mean(state), self.log_std.exp(), validate_args=False
        )
        raw = normal.rsample()
        action = 2 * raw.tanh()
        correction = torch.log(1 - action.square() + 1e-6)  # origin
        return action, (normal.log_prob(raw) - correction).sum(-1)


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = Policy()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    states = 0.05 * torch.randn(STEPS, 8, 6)
    states[2] *= 100

    def step(i):
        optimizer.zero_grad()
        action, log_prob = model(states[i])
        loss = (0.2 * log_prob + (action - 0.3).square().sum(-1)).mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
