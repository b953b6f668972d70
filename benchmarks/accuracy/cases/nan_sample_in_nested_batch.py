"""One sample of the fourth batch has a NaN reading, deep inside a dict of lists of tensors."""

import torch
from torch import nn

STEPS = 6
EXPECT = {"phase": "input", "module": None, "op": None, "step": 3}


class Fusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.site = nn.Embedding(5, 8)
        self.sensors = nn.ModuleList([nn.Linear(4, 8), nn.Linear(6, 8)])
        self.head = nn.Linear(8, 1)

    def forward(self, batch):
        hidden = self.site(batch["site"])
        for encoder, reading in zip(self.sensors, batch["readings"], strict=True):
            hidden = hidden + encoder(reading)
        return self.head(hidden.tanh())


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = Fusion()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    batches = [
        {"site": torch.randint(5, (8,)), "readings": [torch.randn(8, 4), torch.randn(8, 6)]}
        for _ in range(STEPS)
    ]
    batches[3]["readings"][1][5, 2] = float("nan")
    target = torch.randn(8, 1)

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batches[i]), target)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
