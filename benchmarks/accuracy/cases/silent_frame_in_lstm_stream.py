"""The log spectrogram of a silent frame is -inf. It arrives in the third chunk of a stream, and
the LSTM's state carries the NaN into every later one.

Modelled on https://github.com/KimythAnly/AGAIN-VC/issues/5
"""

import torch
from torch import nn

STEPS = 5
EXPECT = {"phase": "input", "module": None, "op": None, "step": 2}


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 8), nn.Linear(8, 3)

    def forward(self, frames, state):
        _, state = self.lstm(frames, state)
        return self.head(state[0][-1]), state


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = Tagger()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    power, labels = torch.rand(STEPS, 10, 4, 6) + 0.1, torch.randint(3, (4,))
    power[2, 7, 1] = 0
    chunks, state = power.log(), None

    def step(i):
        nonlocal state
        optimizer.zero_grad()
        logits, state = model(chunks[i], state)
        state = tuple(part.detach() for part in state)
        loss = nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
