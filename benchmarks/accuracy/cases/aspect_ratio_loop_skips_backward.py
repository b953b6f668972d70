"""A box loss divides width by height, and one predicted box has neither. The loop sees the NaN
loss and moves on without a backward pass or an update.

Modelled on https://github.com/ultralytics/yolov5/issues/13416
"""

import torch
from torch import nn

STEPS = 5
EXPECT = {"phase": "loss", "module": None, "op": ("div", "truediv"), "step": 2}


def shape_loss(sizes, angles):
    aspect = sizes[:, 0] / sizes[:, 1]  # origin
    return (aspect.atan() - angles).square().mean()


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 2), nn.Sigmoid())
    nn.init.uniform_(model[0].weight, 0.1, 0.3)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    features, angles = torch.randn(STEPS, 8, 6), torch.rand(8)
    features[2, 4] = -999

    def step(i):
        optimizer.zero_grad()
        loss = shape_loss(model(features[i]), angles)
        if loss.isfinite():
            loss.backward()
            optimizer.step()
        return loss.item()

    return model, optimizer, step
