"""Bags are pooled with logsumexp under a reentrant checkpoint. An empty bag pools to -inf and
is clamped, so the loss is finite, but the derivative of logsumexp there is NaN.

Modelled on https://github.com/pytorch/pytorch/issues/31829
"""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

STEPS = 4
EXPECT = {"phase": "backward", "module": "pool", "op": ("logsumexp",), "step": 2}


class SoftPool(nn.Module):
    def forward(self, items, present):
        padding = torch.where(present, 0.0, -torch.inf).unsqueeze(-1)
        pooled = (items + padding).logsumexp(dim=1)  # origin
        return pooled.clamp(min=-10)


class BagClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.pool, self.head = nn.Linear(6, 8), SoftPool(), nn.Linear(8, 3)

    def forward(self, bags, present):
        return self.head(checkpoint(self.pool, self.encoder(bags), present, use_reentrant=True))


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = BagClassifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    bags, labels = torch.randn(STEPS, 4, 5, 6), torch.randint(3, (4,))
    present = torch.arange(5) < torch.randint(1, 5, (STEPS, 4, 1))
    present[2, 1] = False

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(bags[i], present[i]), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
