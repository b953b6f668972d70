"""Sequences are padded with NaN and packed inside the model, so the LSTM never reads the
padding. Its state is carried between steps, and validation gets the same kind of batch."""

import torch
from torch import nn

STEPS = 5
EXPECT = None


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(6, 8), nn.Linear(8, 3)

    def forward(self, frames, lengths, state=None):
        _, state = self.lstm(nn.utils.rnn.pack_padded_sequence(frames, lengths), state)
        return self.head(state[0][-1]), tuple(part.detach() for part in state)


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = Tagger()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    lengths, labels, state = [7, 5, 2], torch.randint(3, (3,)), None
    frames = nn.utils.rnn.pad_sequence(
        [torch.randn(n, 6) for n in lengths], padding_value=torch.nan
    )

    def step(i):
        nonlocal state
        with torch.no_grad():
            model(frames, lengths)
        optimizer.zero_grad()
        logits, state = model(frames, lengths, state)
        loss = nn.functional.cross_entropy(logits, labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
