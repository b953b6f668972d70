"""The rollout leaves one sample for the last minibatch, and advantages are divided by their
standard deviation. That arithmetic is outside the model and outside the graph.

Modelled on https://github.com/DLR-RM/stable-baselines3/issues/325
"""

import torch
from torch import nn

STEPS = 5
EXPECT = {"phase": "loss", "module": None, "op": ("std",), "step": 3}


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    rollout = torch.randn(25, 6), torch.randint(3, (25,)), torch.randn(25)
    minibatches = list(zip(*(part.split(8) for part in rollout), strict=True))

    def step(i):
        states, actions, returns = minibatches[i % 4]
        optimizer.zero_grad()
        output = model(states)
        policy = torch.distributions.Categorical(logits=output[:, :3], validate_args=False)
        advantage = returns - output[:, 3].detach()
        spread = advantage.std()  # origin
        advantage = (advantage - advantage.mean()) / (spread + 1e-8)
        loss = -(policy.log_prob(actions) * advantage).mean()
        loss = loss + nn.functional.mse_loss(output[:, 3], returns)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
