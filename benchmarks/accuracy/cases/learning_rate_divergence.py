"""The learning rate is far too high for unscaled features. The error grows a thousandfold each
step until its square overflows; the weights follow a few steps later."""

import torch
from torch import nn

STEPS = 16
EXPECT = {"phase": "loss", "module": None, "op": ("mse",), "step": 5}


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    features = 200 * torch.rand(16, 4)
    target = features.mean(dim=1, keepdim=True)

    def step(i):
        optimizer.zero_grad()
        prediction = model(features)
        loss = nn.functional.mse_loss(prediction, target)  # origin
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
