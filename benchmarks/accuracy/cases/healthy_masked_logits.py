"""The model returns -inf log-probabilities for classes that are ruled out. Labels never point at
them, so loss and gradients are finite."""

import torch
from torch import nn

STEPS = 8
EXPECT = None


class RuleOut(nn.Module):
    def forward(self, logits, banned):
        return logits.masked_fill(banned, float("-inf"))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 5))
        self.rule_out = RuleOut()
        self.normalise = nn.LogSoftmax(dim=-1)

    def forward(self, x, banned):
        return self.normalise(self.rule_out(self.net(x), banned))


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    features, labels = torch.randn(16, 6), torch.randint(5, (16,))
    banned = (torch.rand(16, 5) < 0.5).scatter(1, labels[:, None], False)

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.nll_loss(model(features, banned), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
