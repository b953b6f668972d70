"""One unnormalised 16-bit image overflows a float16 convolution. The scaler skips that step and
the loss recovers, but BatchNorm's running statistics stay non-finite for good."""

import torch
from torch import nn

STEPS = 6
EXPECT = {"phase": "forward", "module": "0", "op": ("conv",), "step": 2}


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 2),
    )
    nn.init.uniform_(model[0].weight, 0.0, 0.3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    scaler = GradScaler("cpu", init_scale=1024.0)
    batches = [torch.rand(4, 3, 8, 8) for _ in range(STEPS)]
    batches[2][1] *= 60000
    labels = torch.randint(2, (4,))

    def step(i):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.cross_entropy(model(batches[i]), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return model, optimizer, step
