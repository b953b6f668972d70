"""A converted checkpoint holds a slightly negative running variance. Every stored number is
finite, but the frozen BatchNorm takes a square root of it."""

import torch
from torch import nn

STEPS = 4
EXPECT = {
    "phase": "state",
    "module": "1",
    "op": ("batch_norm",),
    "step": 0,
    "tensor": "1.running_var",
}


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.SiLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 2),
    )
    checkpoint = {name: value.clone() for name, value in model.state_dict().items()}
    checkpoint["1.running_var"][2] = -3e-5
    model.load_state_dict(checkpoint)
    model[1].eval().requires_grad_(False)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    images, labels = torch.randn(4, 3, 8, 8), torch.randint(2, (4,))

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
