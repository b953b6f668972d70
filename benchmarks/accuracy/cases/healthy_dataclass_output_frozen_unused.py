"""The model returns a dataclass with a string, a None and a NaN placeholder metric. Its backbone
is frozen and one head is never used, so most parameters have no gradient."""

from dataclasses import dataclass

import torch
from torch import nn

STEPS = 8
EXPECT = None


@dataclass
class Output:
    logits: torch.Tensor
    aux_score: torch.Tensor
    task: str = "main"
    attention: object = None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(6, 16), nn.Tanh()).requires_grad_(False)
        self.head, self.aux_head = nn.Linear(16, 3), nn.Linear(16, 1)

    def forward(self, *, features):
        return Output(self.head(self.backbone(features)), aux_score=torch.tensor(float("nan")))


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    features, labels = torch.randn(16, 6), torch.randint(3, (16,))

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(features=features).logits, labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return model, optimizer, step
