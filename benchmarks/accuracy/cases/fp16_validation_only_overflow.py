"""Training is in float32, but validation, after four steps, runs in float16. There the second
layer overflows and the layer norm turns its infinities into NaN.

Modelled on https://github.com/EuroEval/EuroEval/issues/106
"""

import torch
from torch import nn

STEPS = 6
EXPECT = {"phase": "forward", "module": "2", "op": ("linear", "addmm"), "step": 4}


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 8), nn.LayerNorm(8), nn.Linear(8, 3)
    )
    with torch.no_grad():
        model[0].weight.mul_(2000)
        model[2].weight.mul_(2000)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    features, held_out, labels = torch.randn(8, 6), torch.randn(8, 6), torch.randint(3, (8,))

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model.train()(features), labels)
        loss.backward()
        optimizer.step()
        if i == 3:
            with torch.inference_mode(), torch.autocast("cpu", dtype=torch.float16):
                model.eval()(held_out)
        return loss.item()

    return model, optimizer, step
