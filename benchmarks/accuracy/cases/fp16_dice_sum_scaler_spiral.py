"""When the crop size goes up at step 3, the Dice loss sums more float16 pixels than float16 can
count. The model is innocent, and the scaler halves its scale forever without helping."""

import torch
from torch import nn

STEPS = 24
EXPECT = {"phase": "loss", "module": None, "op": ("sum",), "step": 3}


def dice_loss(prob, mask):
    overlap, total = (prob * mask).sum(), (prob + mask).sum()  # origin
    return 1 - 2 * overlap / (total + 1)


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 1), nn.Sigmoid())  # a per-pixel classifier
    nn.init.constant_(model[0].bias, 2.0)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    scaler = GradScaler("cpu", init_scale=1024.0)
    small, large = (
        (torch.rand(side, side, 2), (torch.rand(side, side, 1) < 0.9).half()) for side in (32, 320)
    )

    def step(i):
        image, mask = small if i < 3 else large
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            prob = model(image)
        loss = dice_loss(prob, mask)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return model, optimizer, step
