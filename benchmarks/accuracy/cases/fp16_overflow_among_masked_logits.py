"""Each step first makes a -inf mask as the log of zeros and ones. In the third, the float16
head also overflows, so the logits mix infinities written on purpose with those of a fault.

Modelled on https://github.com/Peterande/D-FINE/issues/199
"""

import torch
from torch import nn

STEPS = 5
EXPECT = {"phase": "forward", "module": "head", "op": ("linear", "addmm"), "step": 2}


class Chooser(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(6, 16), nn.Linear(16, 5)

    def forward(self, features, allowed):
        mask = allowed.log()
        hidden = self.body(features).relu()
        logits = self.head(hidden)  # origin
        return logits + mask


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = Chooser()
    nn.init.uniform_(model.body.weight, 0.1, 0.3)
    nn.init.uniform_(model.head.weight, 0.5, 1.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    scaler = GradScaler("cpu", init_scale=128.0)
    features, labels = torch.rand(STEPS, 8, 6), torch.randint(3, (8,))
    features[2, 3] = 20000
    allowed = torch.tensor([1.0, 1.0, 1.0, 0.0, 0.0]).repeat(8, 1)

    def step(i):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.cross_entropy(model(features[i], allowed), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return model, optimizer, step
