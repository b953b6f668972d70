"""A shared encoder embeds both sides of each pair. A duplicate pair in the third batch has
distance zero, where the square root has no finite slope."""

import torch
from torch import nn

STEPS = 5
EXPECT = {"phase": "backward", "module": "", "op": ("sqrt",), "step": 2}


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))

    def forward(self, left, right):
        squared = (self.encoder(left) - self.encoder(right)).square().sum(dim=-1)
        return squared.sqrt()  # origin


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = Siamese()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    batches = [(torch.randn(8, 6), torch.randn(8, 6)) for _ in range(STEPS)]
    batches[2][1][4] = batches[2][0][4]
    same = torch.tensor([1.0, -1.0]).repeat(4)

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.hinge_embedding_loss(model(*batches[i]), same)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
