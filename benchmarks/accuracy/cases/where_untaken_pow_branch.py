"""A gamma curve sends dark and negative pixels down the linear branch of torch.where. The output
is finite, but the unused power branch is still differentiated at those pixels."""

import torch
from torch import nn

STEPS = 4
EXPECT = {"phase": ("backward", "forward"), "module": "1", "op": ("pow",), "step": 0}


class GammaCurve(nn.Module):
    def forward(self, light):
        curved = light.pow(1 / 2.2)  # origin
        return torch.where(light > 0.01, curved, 12 * light)


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), GammaCurve())
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    raw, photo = torch.rand(2, 3, 8, 8), torch.rand(2, 3, 8, 8)

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.l1_loss(model(raw), photo)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
