"""The third batch has a sequence made only of padding, so MultiheadAttention takes a softmax
over a row of -inf. Ordinary padding makes harmless -inf scores in every step."""

import torch
from torch import nn

STEPS = 5
EXPECT = {"phase": "forward", "module": "attn", "op": ("softmax",), "step": 2}


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8, padding_idx=0)
        self.attn = nn.MultiheadAttention(8, 2, batch_first=True)
        self.head = nn.Linear(8, 2)

    def forward(self, tokens):
        x = self.embed(tokens)
        mixed, _ = self.attn(x, x, x, key_padding_mask=tokens == 0)
        return self.head(mixed[:, 0])


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    batches = [nn.functional.pad(torch.randint(1, 20, (4, 4)), (0, 2)) for _ in range(STEPS)]
    batches[2][1] = 0
    labels = torch.randint(2, (4,))

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batches[i]), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return model, optimizer, step
