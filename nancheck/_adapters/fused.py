"""Torch's fused optimizers, which leave everything as it is while `found_inf` is 1."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, optim

from nancheck import _torch
from nancheck._gradients import parameters_of
from nancheck._ops.table import moved

_TAKE_A_FLAG = (optim.Adam, optim.AdamW, optim.SGD, optim.Adagrad)
_FROM_A_SCALER = ("found_inf", "grad_scale")
_OURS = "_nancheck_flag"


def why_no_flag(optimizer: Any, *, lags: bool) -> str | None:
    if type(optimizer) not in _TAKE_A_FLAG or not all(
        g.get("fused") for g in optimizer.param_groups
    ):
        return "it needs torch's own Adam, AdamW, SGD or Adagrad, with `fused=True`"
    if _torch.step_cell(optimizer) is None:
        return "its optimizer's `step` has been replaced"
    # They would run before an error is raised, or see an update that is yet to be made.
    return (
        "its optimizer has hooks" if not lags and _torch.has_other_post_hooks(optimizer) else None
    )


def prepare_flag(optimizer: Any) -> None:
    """Just before the step. A scaler sums its flags, and fused kernels skip only at exactly 1."""
    if isinstance(flag := vars(optimizer).get("found_inf"), Tensor):
        if _OURS in vars(flag):
            del optimizer.found_inf  # left by a step that raised
        else:
            optimizer.found_inf = flag.clamp(max=1)


class FusedGate:
    """See `adapter.Gate`."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, parameters = optimizer, parameters_of(optimizer)
        # Torch would copy the flag to the host without waiting, and its CPU kernel read it early.
        is_on_host = not parameters or any(map(attrgetter("is_cpu"), parameters))
        self.device = torch.device("cpu") if is_on_host else parameters[0].device
        # A held update still makes their state, and for SGD that is uninitialised memory.
        self._known = (
            set(map(id, optimizer.state))
            if all(optimizer.state.values())
            else {id(key) for key, state in optimizer.state.items() if state}
        )
        self._given: dict[str, Any] | None = None  # what the step had without the flag

    def hold(self, flag: Tensor) -> None:
        attributes = vars(self._optimizer)
        self._given = {name: attributes[name] for name in _FROM_A_SCALER if name in attributes}
        own = self._given.get("found_inf")
        flag = flag.clone() if own is None else moved(flag, own.device).maximum(own)
        vars(flag)[_OURS] = True
        attributes["found_inf"] = flag

    def release(self) -> None:
        attributes = vars(self._optimizer)
        if self._given is not None and attributes.pop("found_inf", None) is not None:
            attributes.update(self._given)

    def take_back(self) -> None:
        state = self._optimizer.state
        for key in [key for key in state if id(key) not in self._known]:
            del state[key]

    def repeat(self) -> bool:
        optimizer, cell = self._optimizer, _torch.step_cell(self._optimizer)
        if self._given is None or cell is None:
            return False
        before = {name: vars(optimizer)[name] for name in _FROM_A_SCALER if name in vars(optimizer)}
        vars(optimizer).update(self._given)
        try:
            cell.cell_contents(optimizer)  # the step itself, with no hooks
        finally:
            for name in self._given:
                del vars(optimizer)[name]
            vars(optimizer).update(before)
        return True

    def end(self, *, dropped: bool) -> None:
        self._given = None  # its gradients are about to go


class ScaledGate(FusedGate):
    """The scaler's step sets `found_inf` itself, so the flag joins it in the optimizer's hook."""

    _flag: Tensor | None = None

    def __init__(self, optimizer: Any, state: list[Tensor], drop: Callable[[], None]) -> None:
        """`state` is the scaler's, if its `update` will have run by the time of the verdict."""
        super().__init__(optimizer)
        self._state, self._drop = [(tensor, tensor.clone()) for tensor in state], drop

    def hold(self, flag: Tensor) -> None:
        self._flag = flag

    def join_scalers_flag(self) -> None:
        if self._flag is not None:
            super().hold(self._flag)

    def take_back(self) -> None:
        super().take_back()
        for tensor, before in self._state:
            tensor.copy_(before)

    def end(self, *, dropped: bool) -> None:
        super().end(dropped=dropped)
        if dropped:
            self._drop()
