"""The names by which a saved step refers to functions and types.

A file can choose only among torch's tensor operations and what this process has already defined.
Nothing is imported or evaluated on its word.
"""

import dataclasses
import sys
from collections import UserDict
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from nancheck import _torch
from nancheck._capture.stand_ins import divide_gradients, multiply_by_scale
from nancheck._hooks.wrapping import original_of
from nancheck._inventory import subclasses

_FACTORIES = (
    "arange as_tensor empty eye full linspace logspace normal ones rand randint randn randperm "
    "scalar_tensor tensor tril_indices triu_indices zeros"
)
_METHODS = "new_empty new_full new_ones new_tensor new_zeros unflatten"
_CACHES = "transformers.cache_utils"  # whose methods only keep and join tensors
_SETTABLE = ("grad", "data", "requires_grad")
# These reach files or other processes, or take callables.
_BARRED = ("hook", "apply_", "map_", "map2_", "file", "share_memory", "reduce_ex", "setstate")


def _clear_gradients(parameters: list[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None


@cache
def _functions_by_name() -> dict[str, Callable[..., Any]]:
    operations = [
        f for group in torch.overrides.get_overridable_functions().values() for f in group
    ]
    found = {torch.overrides.resolve_name(f): f for f in operations}
    found |= {f"torch.{name}": getattr(torch, name) for name in _FACTORIES.split()}
    found |= {f"torch.Tensor.{name}": getattr(Tensor, name) for name in _METHODS.split()}
    found |= {f"torch.Tensor.{name}.__set__": getattr(Tensor, name).__set__ for name in _SETTABLE}
    found |= {
        "backward": torch.autograd.backward,
        "grad": torch.autograd.grad,
        "scale": multiply_by_scale,
        "unscale": divide_gradients,
        "clear": _clear_gradients,
        "total_norm": torch.nn.utils.get_total_norm,
        "clip_with_norm": torch.nn.utils.clip_grads_with_norm_,
        "multiply_each": _torch.foreach_mul_,
    }
    allowed = (name for name in found if name and not any(word in name for word in _BARRED))
    return {name: original_of(found[name]) for name in allowed}


@cache
def _names_by_function() -> dict[Any, str]:
    return {function: name for name, function in _functions_by_name().items()}


def name_of_function(function: Callable[..., Any]) -> str | None:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, Function):
        return f"Function:{owner.__qualname__}"
    name = _names_by_function().get(original_of(function)) or torch.overrides.resolve_name(function)
    return name if name in _functions_by_name() else None


def function_named(name: str) -> Callable[..., Any] | None:
    if not name.startswith("Function:"):
        return _functions_by_name().get(name)
    # By its own name only: the module that was __main__ may be imported here.
    found = [f for f in subclasses(Function) if f"Function:{f.__qualname__}" == name]
    safe = [f for f in found if not f.__module__.startswith(_torch.UNREPEATABLE_MODULES)]
    return safe[-1].apply if safe else None


def name_of_type(kind: type) -> list[str]:
    return [kind.__module__, kind.__qualname__]


def container_named(module: str, name: str, base: type) -> type:
    """A batch's own class, if it is defined here and is plain data; otherwise a stand-in."""
    found: Any = sys.modules.get(module) or sys.modules["__main__"]
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if isinstance(found, type) and not hasattr(found, "__del__") and "__call__" not in dir(found):
        is_record = dataclasses.is_dataclass(found) or issubclass(found, UserDict)
        is_record |= any(kind.__module__ == _CACHES for kind in found.__mro__)
        if is_record if base is object else issubclass(found, base):
            return found
    return SimpleNamespace if base is object else base
