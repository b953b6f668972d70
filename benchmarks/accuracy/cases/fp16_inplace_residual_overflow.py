"""Weights pretrained in bfloat16 push one residual channel up by 25000 per block. In float16
each branch fits, but the third in-place residual add does not."""

import torch
from torch import nn

STEPS = 4
EXPECT = {"phase": "forward", "module": "3", "op": ("add",), "step": 0}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Linear(width, width)
        with torch.no_grad():
            self.mlp.bias[0] = 25000.0

    def forward(self, x):
        out = self.mlp(self.norm(x))
        out += x  # origin
        return out


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    blocks = [Block(8) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(10, 8), *blocks, nn.LayerNorm(8), nn.Linear(8, 10)).half()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    tokens, labels = torch.randint(10, (16,)), torch.randint(10, (16,))

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens).float(), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
