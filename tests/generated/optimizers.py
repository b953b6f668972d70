"""Optimizers, scalers and clippers for generated loops."""

import torch
from torch import nn

import nancheck

MOMENTUM = {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1}


@torch.no_grad()
def descend(parameter, momentum):
    momentum.mul_(MOMENTUM["momentum"]).add_(parameter.grad)
    parameter.mul_(0.999).sub_(momentum, alpha=MOMENTUM["lr"])


class FillsGradients(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        super().step()


class AssumesGradients(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for group in self.param_groups:
            self.update(p for p in group["params"] if p.requires_grad)

    def update(self, parameters):
        for parameter in parameters:
            state = self.state[parameter]
            descend(parameter, state.setdefault("momentum", torch.zeros_like(parameter)))


class TakesModel(AssumesGradients):
    def step(self, model):
        self.update(p for p in model.parameters() if p.grad is not None)


OPTIMIZERS = {
    "sgd": lambda p: [torch.optim.SGD(p, **MOMENTUM)],
    "adamw": lambda p: [torch.optim.AdamW(p, foreach=False)],
    "adamw foreach": lambda p: [torch.optim.AdamW(p, foreach=True)],
    "adamw fused": lambda p: [torch.optim.AdamW(p, fused=True)],
    "two": lambda p: [torch.optim.AdamW(p[-2:]), torch.optim.SGD(p[:-2], **MOMENTUM)],
    "closure": lambda p: [torch.optim.SGD(p, **MOMENTUM)],
    "lbfgs": lambda p: [torch.optim.LBFGS(p, lr=0.05, max_iter=2, history_size=2)],
    "fills gradients": lambda p: [FillsGradients(p, **MOMENTUM)],
    "assumes gradients": lambda p: [AssumesGradients(p)],
    "takes model": lambda p: [TakesModel(p)],
    "by hand": lambda p: [],
    "master copies": lambda p: [torch.optim.AdamW(p)],
}
SCALERS = {"torch": torch.amp.GradScaler, "nancheck": nancheck.GradScaler}
CLIPPERS = {"torch": nn.utils.clip_grad_norm_, "nancheck": nancheck.clip_grad_norm_}
