"""A layer-wise optimizer divides each weight's norm by its gradient's. The head starts at zero,
so the layer below it has no gradient on the first step and is updated by inf * 0.

Modelled on https://github.com/cybertronai/pytorch-lamb/pull/6
"""

import torch
from torch import nn

STEPS = 3
EXPECT = {"phase": "optimizer", "module": None, "op": ("div",), "step": 0, "tensor": "0.weight"}


class LayerWise(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                trust = parameter.norm().clamp(min=1e-3) / parameter.grad.norm()
                parameter.sub_(group["lr"] * trust * parameter.grad)


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.Tanh(), nn.Linear(8, 3))
    nn.init.zeros_(model[2].weight)
    optimizer = LayerWise(model.parameters(), lr=1e-2)
    features, labels = torch.randn(8, 6), torch.randint(3, (8,))

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(features), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
