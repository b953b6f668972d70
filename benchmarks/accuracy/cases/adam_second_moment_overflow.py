"""A finite 1e30 fill value in one feature gives a finite gradient whose square overflows Adam's
second moment. Loss and weights stay finite, but that weight can never move again."""

import torch
from torch import nn

STEPS = 6
EXPECT = {
    "phase": "optimizer",
    "module": None,
    "op": ("addcmul", "mul"),
    "step": 2,
    "tensor": "wide.weight",
}


class WideAndDeep(nn.Module):
    def __init__(self):
        super().__init__()
        self.deep = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 1))
        self.wide = nn.Linear(3, 1)

    def forward(self, dense, counts):
        return self.deep(dense) + self.wide(counts)


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = WideAndDeep()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    batches = [(torch.randn(8, 6), torch.rand(8, 3)) for _ in range(STEPS)]
    batches[2][1][5, 1] = 1e30
    target = torch.randn(8, 1)

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.l1_loss(model(*batches[i]), target)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
