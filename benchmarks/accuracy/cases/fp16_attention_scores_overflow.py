"""The second block's queries and keys are so large that their product leaves float16 before it
is scaled down, and every step is skipped. The first block's -inf causal mask is harmless."""

import torch
from torch import nn

STEPS = 24
EXPECT = {"phase": "forward", "module": "1", "op": ("bmm", "matmul"), "step": 0}


class Attention(nn.Module):
    def __init__(self, width, length):
        super().__init__()
        self.qk, self.value = nn.Linear(width, 2 * width), nn.Linear(width, width)
        self.register_buffer("causal", torch.full((length, length), float("-inf")).triu(1))

    def forward(self, x):
        query, key = self.qk(x).chunk(2, dim=-1)
        scores = query @ key.transpose(1, 2)  # origin
        weights = (scores / x.size(-1) ** 0.5 + self.causal).softmax(-1)
        return x + weights @ self.value(x)


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(Attention(16, 6), Attention(16, 6), nn.Linear(16, 1))
    with torch.no_grad():
        model[1].qk.weight.mul_(400)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scaler = GradScaler("cpu")
    tokens, target = torch.randn(4, 6, 16), torch.randn(4, 6, 1)

    def step(i):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = nn.functional.mse_loss(model(tokens), target)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return model, optimizer, step
