"""Student and teacher both rule out two tokens with -inf, which is harmless until distillation
starts at step 2. The KL divergence then subtracts one -inf from the other.

Modelled on https://github.com/p-e-w/heretic/pull/348
"""

import torch
from torch import nn

STEPS = 4
EXPECT = {"phase": "loss", "module": None, "op": ("kl_div", "sub"), "step": 2}


class Suppress(nn.Module):
    def forward(self, logits):
        return logits.index_fill(-1, torch.tensor([0, 1]), -torch.inf)


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model, teacher = (
        nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10), Suppress(), nn.LogSoftmax(-1))
        for _ in range(2)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    divergence = nn.KLDivLoss(reduction="batchmean", log_target=True)
    tokens, labels = torch.randint(10, (16,)), torch.randint(2, 10, (16,))

    def step(i):
        optimizer.zero_grad()
        log_probs = model(tokens)
        loss = nn.functional.nll_loss(log_probs, labels)
        if i >= 2:
            with torch.no_grad():
                guide = teacher(tokens)
            loss = loss + divergence(log_probs, guide)  # origin
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
