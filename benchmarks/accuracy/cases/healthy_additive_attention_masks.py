"""One -inf attention mask lives in a buffer and another comes in with every batch. No row is
fully masked, so the softmax is always well defined."""

import torch
from torch import nn

STEPS = 8
EXPECT = None


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(12, 8)
        self.attn = nn.MultiheadAttention(8, 2, batch_first=True)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.head = nn.Linear(8, 12)
        self.register_buffer("causal", torch.full((6, 6), float("-inf")).triu(1))

    def forward(self, tokens, padding):
        x = self.embed(tokens)
        x = x + self.attn(x, x, x, attn_mask=self.causal, key_padding_mask=padding)[0]
        return self.head(self.layer(x, self.causal, padding))


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = Decoder()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    tokens = torch.randint(12, (4, 7))
    padding = torch.zeros(4, 6)
    padding[::2, 4:] = float("-inf")

    def step(i):
        optimizer.zero_grad()
        logits = model(tokens[:, :-1], padding)
        loss = nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:])
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
