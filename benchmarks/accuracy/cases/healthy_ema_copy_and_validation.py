"""An averaged copy of the model is made after training has begun, and both are validated between
steps. The copy's NaN on an unlabelled probe batch is no business of the model that is watched."""

import torch
from torch import nn

STEPS = 8
EXPECT = None


def build(GradScaler=torch.amp.GradScaler):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2, momentum=0.9)
    features, target, copies = torch.randn(8, 6), torch.randn(8, 1), []

    def step(i):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model.train()(features), target)
        loss.backward()
        optimizer.step()
        if not copies:
            copies.append(torch.optim.swa_utils.AveragedModel(model).eval())
        copies[0].update_parameters(model)
        with torch.inference_mode():
            model.eval()(features)
            copies[0](torch.full((2, 6), float("nan")))
        return loss.item()

    return model, optimizer, step
