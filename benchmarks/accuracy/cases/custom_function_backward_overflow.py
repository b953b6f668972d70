"""A spiking unit's hand-written surrogate gradient uses a bare exp. For a potential far below
threshold (second batch) it computes inf / inf, although the forward output is just 0 or 1."""

import torch
from torch import nn

STEPS = 4
EXPECT = {"phase": "backward", "module": "1", "op": ("heaviside",), "step": 1}


class Heaviside(torch.autograd.Function):
    @staticmethod
    def forward(ctx, potential):
        ctx.save_for_backward(potential)
        return (potential > 0).to(potential.dtype)

    @staticmethod
    def backward(ctx, grad):
        decay = torch.exp(-10 * ctx.saved_tensors[0])
        return grad * 10 * (decay / (1 + decay)) / (1 + decay)


class Spike(nn.Module):
    def forward(self, potential):
        return Heaviside.apply(potential)  # origin


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), Spike(), nn.Linear(16, 3))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    batches = [torch.randn(8, 6) for _ in range(STEPS)]
    batches[1][0] *= 50
    labels = torch.randint(3, (8,))

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batches[i]), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
