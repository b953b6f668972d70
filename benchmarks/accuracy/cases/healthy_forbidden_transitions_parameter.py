"""A trained transition matrix holds -inf for moves that are not allowed. Their gradient is
zero, so they stay -inf through every update, and a Categorical copes with them in its entropy."""

import torch
from torch import nn

STEPS = 5
EXPECT = None


class Transitions(nn.Module):
    def __init__(self):
        super().__init__()
        self.emit = nn.Linear(6, 4)
        self.moves = nn.Parameter(torch.randn(4, 4).fill_diagonal_(-torch.inf))

    def forward(self, features, previous):
        return torch.distributions.Categorical(logits=self.emit(features) + self.moves[previous])


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = Transitions()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    features, previous = torch.randn(16, 6), torch.randint(4, (16,))

    def step(i):
        optimizer.zero_grad()
        tags = model(features, previous)
        loss = -(tags.log_prob((previous + 1) % 4) + 0.01 * tags.entropy()).mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
