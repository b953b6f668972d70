"""A detector decodes widths and heights with an in-place exp on a slice of its last layer's
output. An unnormalised image overflows it. The tensor that holds the infinity was finite when
that layer returned it.

Modelled on https://github.com/CharlesShang/FastMaskRCNN/issues/20
"""

import torch
from torch import nn

STEPS = 4
EXPECT = {"phase": "forward", "module": "", "op": ("exp",), "step": 2}


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(12, 16), nn.ReLU(inplace=True), nn.Linear(16, 4))

    def forward(self, patches):
        boxes = self.layers(patches)
        boxes[:, 2:].exp_()  # origin
        return boxes


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = Detector()
    nn.init.uniform_(model.layers[2].weight, 0.0, 0.2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2, momentum=0.9)
    patches, boxes = torch.rand(STEPS, 8, 12), torch.rand(8, 4)
    patches[2, 6] *= 65535

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.smooth_l1_loss(model(patches[i]), boxes)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
