"""Records from inside a compiled graph.

While Dynamo traces a block, its probe adds operators that hand the block's first input, its outputs
and their gradients to Python as the graph runs. The graph is the same on every step, so a sweep
of a compiled model records no further modules. Nothing is added inside a block.
"""

import itertools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nancheck import _torch

if TYPE_CHECKING:
    from nancheck._watch.probes import Probe

INPUT, GRADIENT = -1, -2  # any other position is that of an output

probes = weakref.WeakValueDictionary[int, "Probe"]()
_numbers = itertools.count()


def new_key(probe: "Probe") -> Tensor:
    """A tensor, since Dynamo would compile a frame again for each block's constant."""
    number = next(_numbers)
    probes[number] = probe
    with _torch.without_torch_function(), torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def _floats(value: Any) -> list[Tensor]:
    """Simple enough for Dynamo to trace."""
    if isinstance(value, Tensor):
        return (
            [value]
            if value.is_floating_point() and type(value) is Tensor and not value.is_nested
            else []
        )
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in _floats(item)]
    if isinstance(value, dict):
        return [tensor for item in value.values() for tensor in _floats(item)]
    return []


def trace_call(key: Tensor, has_parameters: bool, run: Any, args: Any, kwargs: Any) -> Any:
    for tensor in _floats(args)[:1]:
        torch.ops.nancheck.record(tensor.detach(), key, INPUT)
    output = run(*args, **kwargs)
    tensors = _floats(output)
    for position, tensor in enumerate(tensors):
        torch.ops.nancheck.record(tensor.detach(), key, position)
    if not tensors or not tensors[0].requires_grad or tensors[0].is_leaf:
        return output

    def hook(gradient: Tensor) -> Tensor:
        torch.ops.nancheck.record(gradient.detach(), key, GRADIENT)
        return gradient

    if not _torch.TRACED_HOOKS_FORBID_WRITES:
        tensors[0].register_hook(hook)
    elif has_parameters and output is tensors[0] and not any(output is arg for arg in args):
        # The output is the module's own, so a copy, which the compiler elides, can stand for it.
        output.register_hook(hook)
        return output.clone()
    return output
