"""A forward hook captures an autoencoder's code for a KL sparsity penalty, which takes mean
activations for probabilities. On a bright batch they pass 1, and the penalty takes the log of a
negative number.

Modelled on https://discuss.pytorch.org/t/autoencoder-sparsity-term/96005
"""

import torch
from torch import nn

STEPS = 5
EXPECT = {"phase": "loss", "module": None, "op": ("log",), "step": 3}


def sparsity_penalty(code, goal=0.05):
    rate = code.mean(0)
    log_off = torch.log(1 - rate)  # origin
    return -(goal * rate.log() + (1 - goal) * log_off).sum()


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 4), nn.Softplus(beta=4), nn.Linear(4, 6))
    nn.init.uniform_(model[0].weight, 0.02, 0.1)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    captured = {}
    model[1].register_forward_hook(lambda module, args, code: captured.update(code=code))
    batches = torch.rand(STEPS, 16, 6)
    batches[3] *= 255

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batches[i]), batches[i])
        loss = loss + 0.1 * sparsity_penalty(captured.pop("code"))
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
