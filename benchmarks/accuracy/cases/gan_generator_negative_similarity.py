"""A GAN's generator also maximises a fractional power of its correlation with the target, as
MS-SSIM does. The third target is inverted, so the base is negative. The two optimizers share
each step.

Modelled on https://github.com/VainF/pytorch-msssim/issues/7
"""

import torch
from torch import nn

STEPS = 4
EXPECT = {"phase": "loss", "module": None, "op": ("pow",), "step": 2}


def similarity(restored, clean):
    correlation = nn.functional.cosine_similarity(restored, clean)
    return (correlation**0.3).mean()  # origin


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    generator, critic = (
        nn.Linear(16, 16),
        nn.Sequential(nn.Linear(16, 8), nn.ELU(), nn.Linear(8, 1)),
    )
    nn.init.eye_(generator.weight)
    model = nn.ModuleDict({"generator": generator, "critic": critic})
    optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3)
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=1e-3)
    clean = torch.randn(STEPS, 8, 16)
    noisy = clean + 0.1 * torch.randn_like(clean)
    clean[2, 5] *= -1
    softplus = nn.functional.softplus

    def step(i):
        restored = generator(noisy[i])
        critic_optimizer.zero_grad()
        (softplus(critic(restored.detach())) + softplus(-critic(clean[i]))).mean().backward()
        critic_optimizer.step()
        optimizer.zero_grad()
        loss = softplus(-critic(restored)).mean() - similarity(restored, clean[i])
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
