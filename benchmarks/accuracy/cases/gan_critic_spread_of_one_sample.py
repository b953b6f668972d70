"""The critic appends the batch's standard deviation to its features, and the fourth batch has
one sample. The two optimizers share each step.

Modelled on https://github.com/bbldCVer/EDEN/issues/11
"""

import torch
from torch import nn

STEPS = 5
EXPECT = {"phase": "forward", "module": "critic.1", "op": ("std",), "step": 3}


class BatchSpread(nn.Module):
    def forward(self, x):
        spread = x.std(dim=0)  # origin
        return torch.cat([x, spread.mean().expand(len(x), 1)], dim=1)


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    generator = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 6))
    critic = nn.Sequential(nn.Linear(6, 8), BatchSpread(), nn.Linear(9, 1))
    model = nn.ModuleDict({"generator": generator, "critic": critic})
    optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3)
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=1e-3)
    batches = [torch.randn(size, 6) for size in (8, 8, 8, 1, 8)]

    def step(i):
        fake = generator(torch.randn(len(batches[i]), 4))
        critic.requires_grad_(True).zero_grad()
        (critic(fake.detach()).mean() - critic(batches[i]).mean()).backward()
        critic_optimizer.step()
        critic.requires_grad_(False)
        optimizer.zero_grad()
        loss = -critic(fake).mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
