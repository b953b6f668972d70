"""The forward of a module that `keep_float32` was applied to.

Pickled models name this module, `Float32Forward` and `stay_unfused`, so none may be renamed.
"""

import copy
import dataclasses
import inspect
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from nancheck import _torch

_NARROW = (torch.float16, torch.bfloat16)


def widened(tree: Any) -> Any:
    """A container with nothing to widen is returned itself, since callees may write to it."""
    if isinstance(tree, Tensor):
        return Tensor.float(tree) if tree.dtype in _NARROW else tree
    items, rebuild = _torch.flatten_tree(tree)
    if len(items) != 1 or items[0] is not tree:
        wide = [widened(item) for item in items]
        return tree if all(a is b for a, b in zip(wide, items, strict=True)) else rebuild(wide)
    if not dataclasses.is_dataclass(tree) or isinstance(tree, type):
        return tree
    result = tree
    for field in dataclasses.fields(tree):
        value = getattr(tree, field.name, None)
        if (new := widened(value)) is not value:
            result = copy.copy(tree) if result is tree else result
            object.__setattr__(result, field.name, new)
    return result


def _wide_type(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in _NARROW else value


class _WideCasts(TorchFunctionMode):
    """Switching autocast off does not stop a module's own `x.half()`."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.half or func is Tensor.bfloat16:
            return Tensor.float(*args, **kwargs)
        if func is Tensor.to or func is Tensor.type:
            args = tuple(_wide_type(value) for value in args)
            kwargs = {name: _wide_type(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)


class Float32Forward:
    """Stands in a module's `forward` attribute. Hooks could not end a `with` block reliably."""

    def __init__(self, module: nn.Module, replaced: Callable[..., Any] | None) -> None:
        self._module: Callable[[], Any] = weakref.ref(module)  # `del model` must free it at once
        self._replaced = replaced  # the attribute's earlier value; mostly there is none
        self._users = 1
        declared = inspect.getattr_static(type(module), "forward")
        self._takes_self = not isinstance(declared, staticmethod | classmethod)
        accelerator = torch.accelerator.current_accelerator()
        known = accelerator is not None and torch.amp.is_autocast_available(accelerator.type)
        self._accelerator = accelerator.type if accelerator is not None and known else "cpu"

    @classmethod
    def attach(cls, module: nn.Module) -> "Float32Forward":
        forward = vars(module).get("forward")
        if not isinstance(forward, cls):
            forward = vars(module)["forward"] = cls(module, forward)
        else:
            forward._users += 1
        return forward

    def release(self, module: nn.Module) -> None:
        """If something has wrapped it since, it stays, and only passes calls on."""
        self._users -= 1
        if not self._users and vars(module).get("forward") is self:
            del vars(module)["forward"]
            if self._replaced is not None:
                vars(module)["forward"] = self._replaced

    def __reduce__(self) -> tuple[Any, ...]:
        return Float32Forward, (self._module(), self._replaced), {"_users": self._users}

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainers choose a batch's columns by it."""
        return inspect.signature(self._forward_of(self._module()))

    def _forward_of(self, module: nn.Module) -> Callable[..., Any]:
        if self._replaced is not None:
            return self._replaced
        forward = type(module).forward  # Dynamo cannot trace `__get__` in torch 2.11
        return partial(forward, module) if self._takes_self else forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if not is_dynamo_compiling():
            # DataParallel's replicas and shallow copies share this object with the original.
            caller = sys._getframe(1).f_locals.get("self")
            if isinstance(caller, nn.Module) and vars(caller).get("forward") is self:
                module = caller
        forward = self._forward_of(module)
        autocast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled(self._accelerator)
        if not (autocast and self._users):
            return forward(*args, **kwargs)
        if is_dynamo_compiling():
            _torch.compile_backward_without_autocast()
        args = tuple(widened(value) for value in args)
        kwargs = {name: widened(value) for name, value in kwargs.items()}
        narrow = _narrow_state(module)
        try:
            for owner, name, tensor, _ in narrow:
                owner[name] = tensor.float()
            with (
                torch.autocast("cpu", enabled=False),
                torch.autocast(self._accelerator, enabled=False),
                _WideCasts(),
            ):
                return widened(forward(*args, **kwargs))
        finally:
            for owner, name, tensor, is_buffer in narrow:
                _put_back(owner, name, tensor, is_buffer)


def stay_unfused(module: nn.Module, args: Any) -> None:
    """A hook that does nothing. Seeing one, TransformerEncoderLayer calls its children in eval mode
    too; on a CPU it would otherwise run as one kernel, even under autocast."""


def _narrow_state(module: nn.Module) -> list[tuple[dict[str, Any], str, Tensor, bool]]:
    """Parameters and buffers that are stored in 16 bits; mostly there are none."""
    return [
        (owner, name, tensor, is_buffer)
        for part in module.modules()
        for is_buffer, owner in (
            (False, _torch.own_parameters(part)),
            (True, _torch.buffers_of(part)),
        )
        for name, tensor in owner.items()
        if tensor is not None and tensor.dtype in _NARROW
    ]


def _put_back(owner: dict[str, Any], name: str, tensor: Tensor, is_buffer: bool) -> None:
    """Forward may have updated a buffer, or replaced it."""
    wide = owner.get(name)
    if not is_buffer:
        owner[name] = tensor
    elif wide is not None and wide.shape == tensor.shape:
        with torch.no_grad():
            owner[name] = tensor.copy_(wide)
    elif wide is not None:
        owner[name] = wide.to(tensor.dtype)
