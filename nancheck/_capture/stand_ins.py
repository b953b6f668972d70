"""What a replay runs in place of a loss scaler, whose own state it must not touch."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nancheck._capture.trees import tensors_in
from nancheck._gradients import gradients_of, parameters_of


def multiply_by_scale(outputs: Any, scale: Tensor | float) -> list[Tensor]:
    factor = torch.as_tensor(scale, dtype=torch.float32)
    return [tensor * factor.to(tensor.device) for tensor in tensors_in(outputs)]


def divide_gradients(optimizer: Optimizer, scale: Tensor) -> None:
    for gradient in gradients_of(parameters_of(optimizer)):
        gradient.mul_(scale.double().reciprocal().float().to(gradient.device))
