"""Range observers start at min = +inf and max = -inf. One fills in on the first step, one only
after a warm-up, and one is never switched on."""

import torch
from torch import nn

STEPS = 8
EXPECT = None


class FakeQuantise(nn.Module):
    def __init__(self, enabled):
        super().__init__()
        self.enabled = enabled
        self.register_buffer("min_val", torch.tensor(float("inf")))
        self.register_buffer("max_val", torch.tensor(float("-inf")))

    def forward(self, x):
        if not self.enabled:
            return x
        self.min_val.copy_(torch.minimum(self.min_val, x.detach().min()))
        self.max_val.copy_(torch.maximum(self.max_val, x.detach().max()))
        size = (self.max_val - self.min_val) / 255
        return x + ((x / size).round() * size - x).detach()


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(
        FakeQuantise(True),
        nn.Linear(6, 16),
        nn.ReLU(),
        FakeQuantise(False),
        nn.Linear(16, 3),
        FakeQuantise(False),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    features, labels = torch.randn(16, 6), torch.randint(3, (16,))

    def step(i):
        model[3].enabled = i >= 3
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(features), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
