"""What a probe adds to a graph while Dynamo traces it.

Operators hand a block's inputs, its outputs and their gradient to Python as the graph runs. The
graph is the same on every step, so a sweep of a compiled model records no further modules.
"""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from nancheck import _torch

INPUT, OUTPUT, GRADIENT, BEGIN_TRAINING, BEGIN_INFERENCE, END = range(6)

modules = weakref.WeakValueDictionary[int, nn.Module]()
_numbers = itertools.count()


def new_key(module: nn.Module) -> Tensor:
    """A tensor, since Dynamo would compile a frame again for each block's constant."""
    number = next(_numbers)
    modules[number] = module
    with _torch.without_torch_function(), torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def _floats(value: Any) -> list[Tensor]:
    """Simple enough for Dynamo to trace."""
    if isinstance(value, Tensor):
        plain = type(value) is Tensor and not value.is_nested
        return [value] if plain and value.is_floating_point() else []
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _floats(item)]
    if isinstance(value, dict):
        return [tensor for item in value.values() for tensor in _floats(item)]
    return []


def trace_call(key: Tensor, run: Any, args: Any, kwargs: Any) -> Any:
    record = torch.ops.nancheck.record
    record(key, key, BEGIN_TRAINING if torch.is_grad_enabled() else BEGIN_INFERENCE)
    for tensor in _floats([args, kwargs]):
        record(key, tensor.detach(), INPUT)
    output = run(*args, **kwargs)
    tensors = _floats(output)
    for tensor in tensors:
        record(key, tensor.detach(), OUTPUT)
    if tensors:
        torch.ops.nancheck.record_gradient(tensors[0], key)
    record(key, key, END)
    return output


def record_gradient(tensor: Tensor, key: Tensor) -> None:
    """Dynamo sees only an operator here. Its own handling of hooks fails on common models."""

    def hook(gradient: Tensor | None) -> None:
        if gradient is not None:
            torch.ops.nancheck.record(key, gradient.detach(), GRADIENT)

    if tensor.grad_fn is not None:
        tensor.register_hook(hook)
