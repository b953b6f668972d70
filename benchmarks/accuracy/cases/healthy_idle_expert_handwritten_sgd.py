"""An expert gets no tokens, so the mean activation kept for logging is NaN. The experts run
under a reentrant checkpoint, and the weights are updated by hand."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

STEPS = 5
EXPECT = None


class Expert(nn.Linear):
    def forward(self, x):
        output = super().forward(x)
        self.activity = output.detach().abs().mean()
        return output


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(6, 8)
        self.experts = nn.ModuleList(Expert(8, 3) for _ in range(3))

    def forward(self, features, routes):
        hidden, output = self.stem(features), features.new_zeros(len(features), 3)
        for k, expert in enumerate(self.experts):
            output[routes == k] = checkpoint(expert, hidden[routes == k], use_reentrant=True)
        return output, torch.stack([expert.activity for expert in self.experts])


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = Routed()
    optimizer = torch.optim.SGD(model.parameters())  # only for the scorer
    features, routes, labels = torch.randn(8, 6), torch.arange(8) % 2, torch.randint(3, (8,))

    def step(i):
        model.zero_grad()
        loss = nn.functional.cross_entropy(model(features, routes)[0], labels)
        loss.backward()
        for parameter in model.parameters():
            parameter.data.add_(parameter.grad, alpha=-0.05)
        return loss.item()

    return model, optimizer, step
