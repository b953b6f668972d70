"""Models for generated loops. Each layer is residual, so that none can swallow a fault."""

from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

SAMPLES, LENGTH, WIDTH, VOCABULARY = 4, 3, 8, 5


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class ChannelsFirst(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x.transpose(1, 2)).transpose(1, 2)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cells = kind(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return x + self.cells(x)[0]


class ExpandedBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        # `load_state_dict` cannot write to it.
        self.register_buffer("offsets", torch.rand(WIDTH).expand(LENGTH, -1), persistent=False)

    def forward(self, x):
        return x + self.offsets


class LargeQueue(nn.Module):
    filling = False

    def __init__(self):
        super().__init__()
        self.register_buffer("features", torch.zeros(66_000, WIDTH))  # over 1 MiB in 16 bits too

    def forward(self, x):
        output = x + 0.1 * self.features[:SAMPLES].mean(0)
        if self.training and self.filling:
            self.features[:SAMPLES] = x.detach()[:, 0]
        return output


class AssignedBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(WIDTH))

    def forward(self, x):
        if self.training:
            self.average = 0.9 * self.average + 0.1 * x.detach().mean((0, 1))
        return x - self.average


def tied_layers():
    first, second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    second.weight = first.weight
    return Residual(first, nn.Tanh(), second)


LAYERS = {
    "mlp": lambda: Residual(nn.Linear(WIDTH, WIDTH), nn.ReLU()),
    "batch norm": lambda: ChannelsFirst(nn.BatchNorm1d(WIDTH)),
    "conv": lambda: ChannelsFirst(nn.Conv1d(WIDTH, WIDTH, 3, padding=1)),
    "dropout": lambda: Residual(nn.Dropout(0.3)),
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
    "transformer": lambda: Residual(nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True)),
    "tied": tied_layers,
    "expanded buffer": ExpandedBuffer,
    "large queue": LargeQueue,
    "assigned buffer": AssignedBuffer,
}


class Stem(nn.Module):
    def __init__(self, embedding):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH) if embedding else None

    def forward(self, features, tokens):
        x = self.linear(features)
        return x if self.embedding is None else x + self.embedding(tokens)


# Finite numbers that come with the batch, so that a replay or a compiled graph meets the fault too.
HARMLESS_DIALS = (1, 1, 1, 1)
FAULTY_DIALS = {
    ("forward", "nan"): (-1, 1, 1, 1),
    ("forward", "inf"): (1, 0, 1, 1),
    ("backward", "nan"): (1, 1, 0, 0),
    ("backward", "inf"): (1, 1, 1, 0),
}


class Tripwire(nn.Linear):
    """Its weights always train, so a fault in its backward always reaches a gradient."""

    def forward(self, x, dials):
        radicand, divisor, slope, offset = dials.unbind()
        x = (x + super().forward(x)) * radicand.sqrt() / divisor
        return x + (slope * (x - x.detach()) + offset).sqrt() - offset


def checkpointed(kind, function, *inputs):
    if kind is None or not torch.is_grad_enabled():
        return function(*inputs)
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        kept = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
        kept += [torch.ops.aten.clone.default]
        options["context_fn"] = partial(create_selective_checkpoint_contexts, kept)
    return checkpoint(function, *inputs, **options)


def plain_norm():
    return ChannelsFirst(nn.BatchNorm1d(WIDTH, affine=False))


def call_parts(parts, checkpointing, features, tokens, dials):
    stem, layers, tripwire, heads = parts
    x = stem(features, tokens)
    for layer in layers[:1]:
        x = checkpointed(checkpointing, layer, x)
    x = checkpointed(checkpointing, tripwire, x, dials)
    for layer in layers[1:]:
        x = checkpointed(checkpointing, layer, x)
    return sum(head(x) for head in heads)


class Assembled(nn.Module):
    def __init__(self, parts, checkpointing):
        super().__init__()
        self.parts, self.checkpointing = parts, checkpointing

    def forward(self, features, tokens, dials):
        return call_parts(self.parts, self.checkpointing, features, tokens, dials)


class CenteredLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(2))

    def forward(self, output, target):
        loss = nn.functional.mse_loss(output - self.center, target)
        if self.training:
            self.center.lerp_(output.detach().mean((0, 1)), 0.1)
        return loss
