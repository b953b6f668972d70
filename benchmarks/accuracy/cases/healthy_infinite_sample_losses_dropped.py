"""One clip is too short for its transcript. The training loss zeroes it, and a second call of
the same loss function, made only to count such clips, returns inf for it."""

import torch
from torch import nn

STEPS = 4
EXPECT = None


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 5), nn.LogSoftmax(-1))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    clips, unaligned = torch.randn(12, 3, 6), []
    labels = torch.randint(1, 5, (3, 4)), torch.tensor([12, 3, 12]), torch.full((3,), 4)

    def step(i):
        optimizer.zero_grad()
        log_probs = model(clips)
        unaligned.append(nn.functional.ctc_loss(log_probs, *labels, reduction="none").isinf().sum())
        loss = nn.functional.ctc_loss(log_probs, *labels, zero_infinity=True)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
