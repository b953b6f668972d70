"""A linear recurrence factors its decay into exp(total) and exp(-total). The second overflows
on a long sequence. The weights are updated by hand, so no optimizer ever steps and each
backward pass is a step.

Modelled on https://github.com/pytorch/executorch/pull/21417
"""

import torch
from torch import nn

STEPS = 5
EXPECT = {"phase": "forward", "module": "1", "op": ("exp",), "step": 3}


class DecayingSum(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 8)

    def forward(self, x):
        total = nn.functional.logsigmoid(self.gate(x)).cumsum(1)
        undo = torch.exp(-total)  # origin
        return total.exp() * (x * undo).cumsum(1)


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), DecayingSum(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters())  # only for the scorer
    batches = [torch.randn(2, length, 4) for length in (16, 16, 16, 400, 16)]

    def step(i):
        loss = nn.functional.mse_loss(model(batches[i]), batches[i][..., :1])
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad
                parameter.grad = None
        return loss.item()

    return model, optimizer, step
