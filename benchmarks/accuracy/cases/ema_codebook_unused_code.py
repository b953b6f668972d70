"""After two warm-up steps a codebook follows moving averages that start at zero. A code that
nothing picks becomes 0 / 0. That step's output, loss and gradients are all finite.

Modelled on https://github.com/rosinality/vq-vae-2-pytorch/pull/72
"""

import torch
from torch import nn

STEPS = 5
EXPECT = {"phase": "forward", "module": "1", "op": ("div",), "step": 2}


class Quantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(32, 4))
        self.register_buffer("sums", torch.zeros(32, 4))
        self.register_buffer("counts", torch.zeros(32, 1))
        self.adapt = False

    def forward(self, x):
        with torch.no_grad():
            nearest = (x[:, None] - self.codes).square().sum(-1).argmin(1)
            chosen = self.codes[nearest]
            if self.adapt:
                picks = nn.functional.one_hot(nearest, 32).float().T
                self.sums.lerp_(picks @ x, 0.1)
                self.counts.lerp_(picks.sum(1, keepdim=True), 0.1)
                self.codes = self.sums / self.counts  # origin
        return x + (chosen - x).detach()


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 4), Quantizer(), nn.Linear(4, 6))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    batches = torch.randn(STEPS, 16, 6)

    def step(i):
        model[1].adapt = i >= 2
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batches[i]), batches[i])
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
