"""A focal loss is a custom autograd Function. Its hand-derived backward raises 1 - p to a
negative power, which gives inf * 0 once a probability rounds to 1.

Modelled on https://github.com/rsokl/MyGrad/pull/269
"""

import torch
from torch import nn

STEPS = 4
EXPECT = {"phase": "backward", "module": None, "op": ("focal",), "step": 2}


class Focal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, p):
        ctx.save_for_backward(p)
        return -(1 - p).sqrt() * p.log()

    @staticmethod
    def backward(ctx, grad):
        (p,) = ctx.saved_tensors
        return grad * (0.5 * (1 - p) ** -0.5 * p.log() - (1 - p).sqrt() / p)


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 3), nn.Softmax(-1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    features, labels = torch.randn(STEPS, 8, 6), torch.randint(3, (8, 1))
    features[2, 0] = 500 * model[0].weight.detach().pinverse()[:, labels[0, 0]]

    def step(i):
        optimizer.zero_grad()
        right = model(features[i]).gather(1, labels)
        loss = Focal.apply(right).mean()  # origin
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
