"""Truncation leaves the third batch with prompt tokens only. All its labels are ignored, so the
mean loss is 0/0 (the gradients are zero, and the weights survive)."""

import torch
from torch import nn

STEPS = 5
EXPECT = {"phase": "loss", "module": None, "op": ("nll_loss", "cross_entropy"), "step": 2}


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 8), nn.LayerNorm(8), nn.Linear(8, 20))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    batches = []
    for prompt_length in (3, 5, 12, 4, 2):
        tokens = torch.randint(20, (2, 9))
        labels = tokens[:, 1:].clone()
        labels[:, :prompt_length] = -100
        batches.append((tokens[:, :-1], labels))

    def step(i):
        tokens, labels = batches[i]
        optimizer.zero_grad()
        logits = model(tokens).flatten(0, 1)
        loss = nn.functional.cross_entropy(logits, labels.flatten())  # origin
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
