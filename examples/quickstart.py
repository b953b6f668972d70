"""A float16 run that fails at its fourth batch, and the report that says why."""

import torch
from torch import nn

import nancheck


class Gate(nn.Module):
    def forward(self, x):
        weights = torch.exp(x)
        return x * weights / (1 + weights)


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 32), Gate(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters())
batches = torch.randn(6, 8, 16)
batches[3, 5] *= 20  # one sample was not normalised

nancheck.install(model)

try:
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = model(batch).float().square().mean()
        loss.backward()
        optimizer.step()
except nancheck.NonFiniteError as error:
    print(error.incident)
