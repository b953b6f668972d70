"""Gradients are accumulated over three micro-batches. In the middle one of the third step a
clip has fewer frames than its transcript has letters, so no alignment exists.

Modelled on https://github.com/wenet-e2e/wenet/pull/2299
"""

import torch
from torch import nn

STEPS = 4
EXPECT = {"phase": "loss", "module": None, "op": ("ctc_loss",), "step": 2}


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 5), nn.LogSoftmax(-1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    criterion = nn.CTCLoss()
    clips, text = torch.randn(STEPS, 3, 12, 2, 6), torch.randint(1, 5, (2, 4))
    frames, letters = torch.full((STEPS, 3, 2), 12), torch.full((2,), 4)
    frames[2, 1, 0] = 3

    def step(i):
        total = 0.0
        for clip, lengths in zip(clips[i], frames[i], strict=True):
            log_probs = model(clip)
            loss = criterion(log_probs, text, lengths, letters)  # origin
            (loss / 3).backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        return total

    return model, optimizer, step
