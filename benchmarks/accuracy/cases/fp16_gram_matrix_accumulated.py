"""A style loss multiplies a frozen network's features under autocast. One large image, in the
first of two micro-batches, overflows the product. The scaler makes the fused optimizer skip,
and the run goes on.

Modelled on https://github.com/NVIDIA/apex/issues/973
"""

import torch
from torch import nn

STEPS = 5
EXPECT = {"phase": "loss", "module": None, "op": ("bmm",), "step": 2}


def gram(features):
    flat = features.flatten(2)
    product = flat.bmm(flat.mT)  # origin
    return product.float() / flat.shape[-1]


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Sigmoid())
    extractor = nn.Conv2d(3, 4, 1).requires_grad_(False)
    nn.init.uniform_(extractor.weight, 6.0, 8.0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    scaler = GradScaler("cpu", init_scale=16.0)
    images = [[torch.rand(1, 3, 8, 8) for _ in range(2)] for _ in range(STEPS)]
    images[2][0] = torch.rand(1, 3, 64, 64)

    def step(i):
        optimizer.zero_grad()
        for image in images[i]:
            with torch.autocast("cpu", dtype=torch.float16):
                loss = (gram(extractor(model(image))) / 50 - 1).square().mean()
            scaler.scale(loss / 2).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return model, optimizer, step
