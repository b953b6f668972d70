"""Follows a run through its steps and phases, from its operations and their callers alone."""

import sys
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage
from torch.amp import GradScaler
from torch.optim import Optimizer

from nancheck import _torch
from nancheck._capture.sites import stack
from nancheck._diagnosis.invocation import Invocation
from nancheck._diagnosis.taint import storage_of
from nancheck._incident import Phase


class Callers(NamedTuple):
    scaling: bool = False  # GradScaler.scale
    starts_backward: bool = False  # the operation makes the gradient of a root
    update: FrameType | None = None  # the outermost `step` of an optimizer or a scaler

    @classmethod
    def find(cls) -> "Callers":
        scaling = starts_backward = False
        update = None
        for frame in stack(sys._getframe(1)):
            code = frame.f_code
            starts_backward |= code is _torch.ROOT_GRADIENT_CODE
            if code.co_name == "scale":
                scaling |= isinstance(frame.f_locals.get("self"), GradScaler)
            elif code.co_name == "step" and _optimizer_of(frame) is not None:
                update = frame
        return cls(scaling, starts_backward and not _torch.in_backward(), update)


def _optimizer_of(frame: FrameType) -> Any:
    owner = frame.f_locals.get("self")
    if isinstance(owner, GradScaler):
        return frame.f_locals.get("optimizer")
    return owner if isinstance(owner, Optimizer) else None


class Progress:
    """Several optimizers share a step until one of them steps again."""

    def __init__(self) -> None:
        self.step = 0
        self.phase: Phase = "forward"  # of code outside modules
        self._round = 0
        self._known: set[int] = set()
        self._stepped: set[int] = set()  # in this round
        self._update: FrameType | None = None
        self._leaves = WeakSet[UntypedStorage]()
        self._model_ran = self._moved_by_hand = False

    def note_leaf(self, leaf: Tensor) -> None:
        if (storage := storage_of(leaf)) is not None:
            self._leaves.add(storage)

    def advance(self, invocation: Invocation, callers: Callers, in_module: bool) -> None:
        if callers.update is not self._update:
            self._cross_update(callers.update)
        records = torch.is_grad_enabled() and invocation.name != "detach"
        if _torch.in_backward():
            self.phase = "clip"
        elif in_module or (records and any(tensor.requires_grad for tensor in invocation.tensors)):
            if self._moved_by_hand:
                self.step, self._moved_by_hand, self._model_ran = self.step + 1, False, False
            self._model_ran |= in_module
            self.phase = "loss" if self._model_ran else "forward"
        elif callers.update is not None and not torch.is_grad_enabled():
            self.phase = "optimizer"
        elif self.phase == "clip" and not self._known:
            self._moved_by_hand |= any(storage_of(t) in self._leaves for t in invocation.written)

    def _cross_update(self, update: FrameType | None) -> None:
        if update is None:
            self.step = self._round + (self._stepped == self._known)
            self.phase, self._model_ran = "forward", False
        else:
            optimizer = id(_optimizer_of(update))
            if optimizer in self._stepped:
                self._round += 1
                self._stepped.clear()
            self._stepped.add(optimizer)
            self._known.add(optimizer)
            self.step, self._moved_by_hand = self._round, False
        self._update = update
