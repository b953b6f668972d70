"""clip_grad_norm_ is called with an infinite limit, only to log the norm. One batch has finite
float16 gradients whose norm overflows, and inf / inf then turns all of them into NaN."""

import torch
from torch import nn

STEPS = 5
EXPECT = {"phase": "clip", "module": None, "op": ("norm", "clip", "mul"), "step": 2}


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 8)).half()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batches = [torch.rand(16, 32).half() for _ in range(STEPS)]
    batches[2] *= 2000
    target = torch.randn(16, 8)
    norms = []

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.l1_loss(model(batches[i]).float(), target, reduction="sum")
        loss.backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), float("inf")))  # origin
        optimizer.step()
        return loss.item()

    return model, optimizer, step
