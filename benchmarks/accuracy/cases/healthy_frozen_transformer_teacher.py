"""A frozen teacher runs between the student's forward and its backward. In eval mode it takes
torch's fused path, which zeroes padded tokens; watching the student must not switch that off."""

import torch
from torch import nn

STEPS = 6
EXPECT = None


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    teacher = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2
    ).eval()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    tokens = torch.randn(3, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [3], [4]])

    def step(i):
        optimizer.zero_grad()
        ours = model(tokens)
        with torch.no_grad():
            theirs = teacher(tokens, src_key_padding_mask=padding)
        loss = nn.functional.mse_loss(ours, theirs)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
