"""The training code calls the model's parts and never the model itself, as many trainers do. One
batch makes the decoder take the logarithm of zero."""

import torch
from torch import nn

STEPS = 6
EXPECT = {"phase": "forward", "module": "decoder.1", "op": ("log",), "step": 3}


class LogEnergy(nn.Module):
    def forward(self, x):
        return x.square().sum(-1).log()  # origin


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {
            "encoder": nn.Linear(6, 8, bias=False),
            "decoder": nn.Sequential(nn.Linear(8, 4, bias=False), LogEnergy()),
        }
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    batches = torch.randn(STEPS, 8, 6)
    batches[3, 2] = 0

    def step(i):
        optimizer.zero_grad()
        loss = model.decoder(model.encoder(batches[i])).square().mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
