"""Two optimizers share a scaler. The generator's backward pass always overflows the gradient of
the critic's bias, but that is cleared before the critic's own step and is never applied."""

import torch
from torch import nn

STEPS = 24
EXPECT = None


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    generator, critic = nn.Linear(4, 6), nn.Linear(6, 1)
    nn.init.uniform_(critic.weight, -0.01, 0.01)
    model = nn.ModuleDict({"generator": generator, "critic": critic})
    optimizer = torch.optim.Adam(generator.parameters(), lr=1e-4)
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=1e-4)
    scaler = GradScaler("cpu", init_scale=2.0**14)
    real = torch.randn(32, 6)

    def step(i):
        with torch.autocast("cpu", dtype=torch.float16):
            fake = generator(torch.randn(32, 4))
            critic_loss = critic(fake.detach()).mean() - critic(real).mean()
        critic_optimizer.zero_grad()
        scaler.scale(critic_loss).backward()
        scaler.step(critic_optimizer)
        with torch.autocast("cpu", dtype=torch.float16):
            loss = -16 * critic(fake).float().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    return model, optimizer, step
