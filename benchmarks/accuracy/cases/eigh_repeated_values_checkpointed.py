"""A batch of identical rows has covariance eps * I. The eigenvectors' gradient divides by the
gaps between those equal eigenvalues, here inside an activation-checkpointed whitening layer."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

STEPS = 3  # one more and eigh itself raises, on the NaN weights
EXPECT = {"phase": "backward", "module": "whiten", "op": ("eigh",), "step": 2}


class Whiten(nn.Module):
    def forward(self, x):
        centred = x - x.mean(dim=0)
        covariance = centred.T @ centred / len(x) + 1e-3 * torch.eye(x.size(1))
        values, vectors = torch.linalg.eigh(covariance)  # origin
        return centred @ (vectors * values.rsqrt()) @ vectors.T


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.whiten = nn.Linear(6, 3, bias=False), Whiten()
        self.head = nn.Linear(3, 1)

    def forward(self, x):
        return self.head(checkpoint(self.whiten, self.encoder(x), use_reentrant=False))


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    batches = [torch.randn(16, 6) for _ in range(STEPS)]
    batches[2].zero_()
    target = torch.randn(16, 1)

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batches[i]), target)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
