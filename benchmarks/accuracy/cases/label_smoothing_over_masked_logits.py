"""Label smoothing, switched on at step 2, puts weight on classes that the model rules out with
-inf. The loss is infinite, while no NaN appears anywhere and the gradients stay finite.

Modelled on https://github.com/facebookresearch/pytext/pull/1698
"""

import torch
from torch import nn

STEPS = 4
EXPECT = {"phase": "loss", "module": None, "op": ("cross_entropy", "nll_loss", "sum"), "step": 2}


class Suppress(nn.Module):
    def forward(self, logits):
        return logits.index_fill(-1, torch.tensor([0, 1]), -torch.inf)


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 10), Suppress())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    features, labels = torch.randn(16, 6), torch.randint(2, 10, (16,))

    def step(i):
        optimizer.zero_grad()
        criterion = nn.CrossEntropyLoss(label_smoothing=0.1 if i >= 2 else 0.0)
        logits = model(features)
        loss = criterion(logits, labels)  # origin
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
