"""A router leaves its balancing loss in an attribute. It starts at zero, so the experts' loads
are equal and the square root of their variance has no derivative. No output depends on that
root.

Modelled on https://github.com/google-research/vmoe/pull/218
"""

import torch
from torch import nn

STEPS = 3
EXPECT = {"phase": "backward", "module": "1", "op": ("sqrt",), "step": 0}


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 4, bias=False)
        nn.init.zeros_(self.router.weight)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x):
        gates = self.router(x).softmax(-1)
        load = gates.sum(0)
        spread = load.var().sqrt()  # origin
        self.balance_loss = (spread / load.mean()).square()
        return sum(gates[:, [k]] * expert(x) for k, expert in enumerate(self.experts))


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), Mixture(), nn.Linear(8, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    features, labels = torch.randn(16, 6), torch.randint(3, (16,))

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(features), labels) + 0.01 * model[1].balance_loss
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
