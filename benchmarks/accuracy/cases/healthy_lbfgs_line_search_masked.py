"""L-BFGS calls its closure many times a step, with a line search that moves the weights and
puts them back. The model rules out two classes with -inf."""

import torch
from torch import nn

STEPS = 3
EXPECT = None


class Suppress(nn.Module):
    def forward(self, logits):
        return logits.index_fill(-1, torch.tensor([0, 1]), -torch.inf)


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 5), Suppress())
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    features, labels = torch.randn(64, 6), torch.randint(2, 5, (64,))

    def closure():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(features), labels)
        loss.backward()
        return loss

    def step(i):
        return optimizer.step(closure).item()

    return model, optimizer, step
