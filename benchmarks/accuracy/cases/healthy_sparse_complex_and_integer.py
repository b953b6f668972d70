"""Nothing here is non-finite, but the tensors are awkward: sparse gradients, a complex parameter,
complex activations, and integer and boolean inputs and buffers."""

import torch
from torch import nn

STEPS = 8
EXPECT = None


class SpectralFilter(nn.Module):
    def __init__(self, bins):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(bins, dtype=torch.cfloat))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, spectrum):
        self.calls += 1
        return spectrum * self.weight


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 8, sparse=True)
        self.filter, self.head = SpectralFilter(5), nn.Linear(8, 3)

    def forward(self, ids, keep):
        pooled = (self.embed(ids) * keep[..., None]).sum(dim=1)
        return self.head(torch.fft.irfft(self.filter(torch.fft.rfft(pooled))))


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    ids, keep, labels = torch.randint(50, (8, 4)), torch.rand(8, 4) < 0.8, torch.randint(3, (8,))

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(ids, keep), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
