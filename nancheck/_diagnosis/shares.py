"""Estimates, during a replay, how much of the gradient each sample makes.

For a linear layer, a sample's gradient has the norm of its input times that of the gradient at its
output. Other modules are counted alike, since only the ratios between samples matter.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from nancheck._capture.tape import Call
from nancheck._ops.pieces import is_plain


class Shares:
    def __init__(self, paused: Callable[[], AbstractContextManager[None]], undo: ExitStack) -> None:
        self.squares: dict[Call, Tensor] = {}  # for each sample of that call
        # Those of the module nearest the loss, before a BatchNorm has mixed the samples.
        self.nearest: dict[Call, Tensor] = {}
        self._paused, self._undo = paused, undo
        self._inputs: dict[nn.Module, Tensor | float] = {}

    def enter(self, module: nn.Module, inputs: list[Tensor], batch_size: int | None) -> None:
        if any(parameter.requires_grad for parameter in module.parameters(recurse=False)):
            rows = (_row_squares(tensor) for tensor in inputs if _is_batch(tensor, batch_size))
            self._inputs[module] = next(rows, 1.0)

    def leave(
        self, call: Call, module: nn.Module, outputs: list[Tensor], batch_size: int | None
    ) -> None:
        if (taken := self._inputs.pop(module, None)) is None:
            return
        for tensor in outputs:
            if tensor.requires_grad and _is_batch(tensor, batch_size):
                self._undo.enter_context(tensor.register_hook(partial(self._add, call, taken)))

    def _add(self, call: Call, taken: Tensor | float, gradient: Tensor | None) -> None:
        if gradient is not None and is_plain(gradient):
            with self._paused():
                squares = taken * _row_squares(gradient)
                self.nearest.setdefault(call, squares)
                self.squares[call] = self.squares.get(call, 0) + squares


def _is_batch(tensor: Tensor, batch_size: int | None) -> bool:
    is_float = is_plain(tensor) and tensor.is_floating_point() and tensor.element_size() > 1
    return is_float and tensor.ndim > 0 and len(tensor) == batch_size and tensor.numel() > 0


def _row_squares(tensor: Tensor) -> Tensor:
    rows = tensor.detach().reshape(len(tensor), -1)
    wide = torch.promote_types(rows.dtype, torch.float32)
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1, dtype=wide)
    return norms.cpu().double() ** 2
