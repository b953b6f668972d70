"""A buffer keeps recent activation peaks, with NaN for the slots not yet filled. The loop
empties it again every third step, and the model reads it only through nanmean."""

import torch
from torch import nn

STEPS = 8
EXPECT = None


class PeakScaler(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("peaks", torch.full((4,), torch.nan))

    def forward(self, x):
        self.peaks.copy_(self.peaks.roll(1))
        self.peaks[0] = x.detach().abs().max()
        return x / self.peaks.nanmean()


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), PeakScaler(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    features, target = torch.randn(8, 6), torch.randn(8, 1)

    def step(i):
        if i % 3 == 0:
            model[1].peaks.fill_(torch.nan)
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(features), target)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
