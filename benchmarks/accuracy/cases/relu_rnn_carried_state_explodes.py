"""A ReLU RNN keeps its hidden state on the module from one chunk to the next. The state grows
by eleven orders of magnitude a chunk, unseen behind a tanh, and overflows in the fourth.

Modelled on https://github.com/yandex/faster-rnnlm/issues/17
"""

import torch
from torch import nn

STEPS = 5
EXPECT = {
    "phase": "forward",
    "module": "rnn",
    "op": ("rnn", "linear", "addmm", "mm", "matmul"),
    "step": 3,
}


class Streaming(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(4, 8, nonlinearity="relu")
        self.head = nn.Linear(8, 3)
        self.hidden = torch.ones(1, 2, 8)

    def forward(self, chunk):
        states, hidden = self.rnn(chunk, self.hidden)  # origin
        self.hidden = hidden.detach()
        return self.head(states[-1].tanh())


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = Streaming()
    with torch.no_grad():
        model.rnn.weight_hh_l0.copy_(3.5 * torch.eye(8))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    chunks, labels = torch.randn(STEPS, 20, 2, 4), torch.randint(3, (2,))

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(chunks[i]), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
