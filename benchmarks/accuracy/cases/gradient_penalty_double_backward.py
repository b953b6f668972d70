"""A blank sample switches off every ReLU of the critic, so its input gradient is zero. The
gradient penalty takes the square root of that, which fails in the second backward pass."""

import torch
from torch import nn

STEPS = 5
EXPECT = {"phase": "backward", "module": None, "op": ("sqrt",), "step": 2}


def gradient_penalty(critic, points):
    points = points.clone().requires_grad_()
    (slope,) = torch.autograd.grad(critic(points).sum(), points, create_graph=True)
    length = slope.square().sum(dim=1).sqrt()  # origin
    return (length - 1).square().mean()


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 1))
    nn.init.constant_(model[0].bias, -0.05)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, betas=(0.5, 0.9))
    batches = [(torch.randn(8, 6) + 1, torch.randn(8, 6)) for _ in range(STEPS)]
    for side in batches[2]:
        side[3] = 0

    def step(i):
        real, fake = batches[i]
        optimizer.zero_grad()
        loss = model(fake).mean() - model(real).mean()
        loss = loss + 10 * gradient_penalty(model, real.lerp(fake, 0.5))
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
