"""Each gradient is rescaled to unit length before the update. On a batch where every margin is
already met, the gradients are exactly zero and the rescaling is 0 / 0."""

import torch
from torch import nn

STEPS = 6
EXPECT = {"phase": "clip", "module": None, "op": ("div",), "step": 3}


def normalise_gradients(parameters):
    for parameter in parameters:
        parameter.grad.div_(parameter.grad.norm())  # origin


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    batches = [[torch.randn(8, 6) for _ in range(3)] for _ in range(STEPS)]
    anchor = batches[3][0]
    batches[3] = [anchor, anchor + 0.01, -5 * anchor]

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.triplet_margin_loss(*map(model, batches[i]), margin=0.2)
        loss.backward()
        normalise_gradients(model.parameters())
        optimizer.step()
        return loss.item()

    return model, optimizer, step
