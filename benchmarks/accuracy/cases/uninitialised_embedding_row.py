"""A row added to a loaded embedding was never initialised and holds NaN. It does no harm until
its token first turns up, in the fourth batch.

Modelled on https://github.com/huggingface/transformers/issues/30953
"""

import torch
from torch import nn

STEPS = 5
EXPECT = {"phase": "state", "module": "0", "op": None, "step": 3, "tensor": "0.weight"}


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(21, 8), nn.LayerNorm(8), nn.Linear(8, 3))
    with torch.no_grad():
        model[0].weight[20, ::3] = torch.nan
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    tokens, labels = torch.randint(20, (STEPS, 16)), torch.randint(3, (16,))
    tokens[3, 7] = 20

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens[i]), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
