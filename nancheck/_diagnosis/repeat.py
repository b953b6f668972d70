"""Keeps one call of a model that no watch records, and repeats it under the tracer."""

import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from nancheck._capture.context import Modes, RandomState
from nancheck._capture.tape import OBJECT_COPY_BYTES
from nancheck._capture.trees import Copier
from nancheck._diagnosis.live import LiveTracer
from nancheck._diagnosis.sandbox import Unavailable, cudnn_dropouts, rehearsing, writable_alias
from nancheck._inventory import accelerators
from nancheck._ops.pieces import is_plain
from nancheck._step.buffers import Snapshot

_MAX_COPIED_BYTES = 2**28


def _kept(tensor: Tensor, in_object: bool) -> Tensor:
    """Models edit their inputs. Of a KV cache only the counters are worth copying."""
    limit = OBJECT_COPY_BYTES if in_object else _MAX_COPIED_BYTES
    alias = tensor.detach()
    return alias.clone() if is_plain(tensor) and tensor.nbytes <= limit else alias


class KeptCall:
    def __init__(self, module: nn.Module, args: Any, kwargs: Any, buffers: Snapshot) -> None:
        self.module, self._buffers = module, buffers
        self._arguments = Copier(Tensor, _kept).copy((args, kwargs))
        self.tracer: LiveTracer | None = None  # while it is being repeated
        self._modes = Modes.current()
        weight = next(module.parameters(), None) if torch.accelerator.is_available() else None
        devices = accelerators([] if weight is None else [weight.device])
        self._random = RandomState(devices, (), quick=True)

    def repeat(self, model: nn.Module) -> None:
        """As far as it goes: the user's code may not like running twice, or may refuse a NaN."""
        if not cudnn_dropouts(model.modules()):  # with no watch, one in eval mode may yet train
            with suppress(Unavailable):
                self._repeat(model)

    def _repeat(self, model: nn.Module) -> None:
        with warnings.catch_warnings(), rehearsing(model, self._buffers) as sandbox:
            warnings.simplefilter("ignore")  # the user has had them once
            stand_ins = dict(model.named_buffers())
            args, kwargs = Copier(Tensor, lambda t, _: writable_alias(t)).copy(self._arguments)
            self._random.restore()
            tracer = self.tracer = LiveTracer(sandbox)
            sandbox.callback(setattr, self, "tracer", None)
            with suppress(Exception), self._modes.applied(), tracer:
                self.module(*args, **kwargs)
        real = {id(stand_ins.get(name)): buffer for name, buffer in model.named_buffers()}
        for origin in tracer.taints.origins:
            if origin.state is not None:  # a report names the buffer, not the repeat's copy of it
                origin.state = real.get(id(origin.state), origin.state)
