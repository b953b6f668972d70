"""nancheck.GradScaler. It overrides the private methods through which torch's reads gradients."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from nancheck import _faults, _shards, _torch
from nancheck._gradients import (
    checked_limit,
    clip_grad_norm_,
    clip_measured_,
    gradients_of,
    parameters_of,
)
from nancheck._ops import gradients, handover
from nancheck._ops.pieces import local_shards
from nancheck._ops.record import ABSMAX, MAX, NONFINITE
from nancheck._ops.table import Table
from nancheck._refusals import refusal


@dataclass
class _Pass:
    """What one pass over an optimizer's gradients found."""

    parameters: list[Tensor]
    records: Tensor | None  # None for partial DTensors, which torch's own operator handles
    flags: dict[torch.device, Tensor]
    overflowed: Tensor  # one bool for each parameter
    norm: Tensor | None = None  # of all ranks' shards
    dropped: bool = False  # by a monitor


class GradScaler(torch.amp.GradScaler):
    """torch.amp.GradScaler, with one fused pass to unscale, check and measure the gradients.

    Args:
        min_scale: The scale never falls below this. Torch's falls to 0, and writes NaN weights.
        allow_fp16: Accept float16 gradients, which may underflow when they are unscaled.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        *,
        min_scale: float = 2.0**-14,
        allow_fp16: bool = False,
    ) -> None:
        is_number = isinstance(min_scale, int | float) and not isinstance(min_scale, bool)
        if not is_number or not 0 <= min_scale < math.inf:
            accepted = "a finite number of at least 0"
            raise refusal("nancheck.GradScaler", "min_scale", accepted, min_scale, ValueError)
        super().__init__(
            device, init_scale, growth_factor, backoff_factor, growth_interval, enabled
        )
        self.min_scale = float(min_scale)
        self._allow_fp16 = allow_fp16
        self._raise_to_floor()
        self._passes: dict[int, _Pass] = {}  # by optimizer, since the last update
        self._last: list[_Pass] = []
        self._checked_ahead: int | None = None
        self._floor_news: Table | None = None
        self._told_of_floor = False

    def _raise_to_floor(self) -> None:
        if self.is_enabled():
            self._init_scale: float = max(self._init_scale, self.min_scale)
        if (scale := _torch.scale_of(self)) is not None:
            scale.clamp_(min=self.min_scale)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._raise_to_floor()  # torch's scaler may have saved a scale of 0

    def __getstate__(self) -> dict[str, Any]:
        blank: dict[str, Any] = {"_passes": {}, "_last": [], "_floor_news": None}
        return {**super().__getstate__(), **blank}

    @property
    def skipped(self) -> bool:
        """Whether the last `step` was skipped; after `update`, whether any of its steps was.

        Reading this waits for the device.
        """
        return any(found.dropped or any(map(bool, found.flags.values())) for found in self._last)

    @property
    def overflowed(self) -> list[Tensor]:
        """The parameters whose gradients made `skipped` true."""
        return [
            parameter
            for found in self._last
            for parameter, bad in zip(found.parameters, found.overflowed.tolist(), strict=True)
            if bad
        ]

    @_torch.never_compiled
    def unscale_(self, optimizer: Optimizer, max_norm: float | None = None) -> Tensor:  # type: ignore[override]
        """Unscale the optimizer's gradients, and return their L2 norm.

        With `max_norm`, also clip them as `nancheck.clip_grad_norm_` would, using the same pass.
        """
        limit = math.inf if max_norm is None else checked_limit(max_norm, "GradScaler.unscale_")
        super().unscale_(optimizer)
        found = self._passes.get(id(optimizer))
        with _torch.without_torch_function(), torch.no_grad():
            if found is not None and found.records is not None:
                total = gradients.total_norm(found.records) if found.norm is None else found.norm
                return clip_measured_(gradients_of(found.parameters), found.records, total, limit)
        return clip_grad_norm_(parameters_of(optimizer), limit)

    @_torch.compiled_through
    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> float | None:
        if "closure" not in kwargs:
            self._pass_ahead(optimizer)
        try:
            result = self._step(optimizer, *args, **kwargs)
        finally:
            self._checked_ahead = None
        if (found := self._passes.get(id(optimizer))) is not None:
            self._last = [found]
        return result

    @_torch.compiled_through
    def _step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> float | None:
        return super().step(optimizer, *args, **kwargs)

    def _note_dropped(self, optimizer: Optimizer) -> None:
        if (found := self._passes.get(id(optimizer))) is not None:
            found.dropped = True

    @_torch.never_compiled
    def _pass_ahead(self, optimizer: Optimizer) -> None:
        """Make the pass that torch's `step` is about to, so that a monitor can use its records."""
        if _torch.scale_of(self) is None or _torch.overflow_flags(self, optimizer) is not None:
            return
        if not _torch.unscales_by_itself(optimizer):
            self.unscale_(optimizer)
            if getattr(self.unscale_, "__func__", None) is not GradScaler.unscale_:
                return  # a subclass may have changed the gradients since the pass
        elif "grad_scaler" in inspect.signature(optimizer.step).parameters:
            return  # it calls back into the scaler as it sees fit
        else:
            self._check_inf_per_device(optimizer)
            self._checked_ahead = id(optimizer)
        found = self._passes[id(optimizer)]
        if found.records is not None:
            with _torch.without_torch_function():
                handover.offer(gradients_of(found.parameters), found.records, immediate=True)

    @_torch.never_compiled
    def update(self, new_scale: float | Tensor | None = None) -> None:
        scale = _torch.scale_of(self)
        if scale is None:
            super().update(new_scale)
        else:
            at_floor = scale <= self.min_scale
            super().update(new_scale)
            self._raise_to_floor()
            flags = [
                f.to(scale.device) for found in self._passes.values() for f in found.flags.values()
            ]
            self._watch_floor(at_floor, flags)
        self._last, self._passes = list(self._passes.values()), {}

    def _watch_floor(self, at_floor: Tensor, flags: list[Tensor]) -> None:
        """Says so once for each stay at the floor. It hears of it late, rather than wait."""
        if self._floor_news is None and flags:
            self._floor_news = Table(1)
            self._floor_news.write(at_floor * (1 + torch.stack(flags).sum().sign()))
        if self._floor_news is None or not self._floor_news.ready():
            return
        state, self._floor_news = self._floor_news.read()[0, MAX], None
        if state == 2 and not self._told_of_floor:
            _faults.warn(
                f"nancheck.GradScaler is stuck at its floor, min_scale={self.min_scale:g}: "
                "gradients are non-finite even at that scale, so steps are being skipped. "
                "`nancheck.install(model)` says where they are born."
            )
        self._told_of_floor = state == 2 or (state == 1 and self._told_of_floor)

    @_torch.never_compiled
    def _unscale_grads_(
        self, optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        return self._make_pass(optimizer, inv_scale, found_inf, allow_fp16 or self._allow_fp16)

    @_torch.never_compiled
    def _check_inf_per_device(self, optimizer: Optimizer) -> dict[Any, Any]:
        """For a fused optimizer, which divides by the scale itself. This only reads."""
        if self._checked_ahead == id(optimizer):
            return self._passes[id(optimizer)].flags
        scale, _ = self._check_scale_growth_tracker("_check_inf_per_device")
        with _torch.without_torch_function():
            found_inf = torch.zeros((), dtype=torch.float32, device=scale.device)
            one = torch.ones((), device="cpu")
        flags = self._make_pass(optimizer, one, found_inf, True, divisor_to_come=scale)
        _torch.set_overflow_flags(self, optimizer, flags)
        return flags

    def _make_pass(
        self,
        optimizer: Optimizer,
        inv_scale: Tensor,
        found_inf: Tensor,
        allow_fp16: bool,
        divisor_to_come: Tensor | None = None,
    ) -> dict[torch.device, Tensor]:
        with _torch.without_torch_function(), torch.no_grad():
            parameters = [p for p in parameters_of(optimizer) if p.grad is not None]
            grads = gradients_of(parameters)
            if not allow_fp16 and any(gradient.dtype == torch.float16 for gradient in grads):
                raise ValueError(
                    "Attempting to unscale FP16 gradients. Keep the parameters in float32, or pass "
                    "allow_fp16=True to nancheck.GradScaler."
                )
            sharded = _torch.any_dtensor(grads)
            if sharded and not _shards.are_measurable(grads):
                # Torch's operator makes the ranks agree on found_inf.
                flags = super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)
                local = gradients.measure(grads, found_inf.device, coarse=True)[:, NONFINITE] > 0
                self._passes[id(optimizer)] = _Pass(parameters, None, flags, local)
                return flags
            for index, gradient in enumerate(grads):
                if gradient.is_sparse and gradient.dtype == torch.float16:
                    grads[index] = parameters[index].grad = gradient.coalesce()  # as torch does
            records = gradients.unscale_(local_shards(grads), found_inf, inv_scale, coarse=True)
            flags = {found_inf.device: found_inf} if grads else {}
            found = _Pass(parameters, records, flags, records[:, NONFINITE] > 0)
            if divisor_to_come is not None and parameters:
                # Dividing by a scale below 1 can overflow.
                limits = divisor_to_come.to(records.dtype) * _largest_numbers(parameters, records)
                found.overflowed |= records[:, ABSMAX] > limits
                found_inf.masked_fill_(found.overflowed.any(), 1.0)
            if sharded:
                found.norm = _shards.total_norm(grads, records, found.overflowed)
                found_inf.masked_fill_(~found.norm.isfinite(), 1.0)
            self._passes[id(optimizer)] = found
            return flags


def _largest_numbers(parameters: list[Tensor], like: Tensor) -> Tensor | float:
    """Of each one's type. They are filled in on the device: a copy from the host would wait."""
    types = [parameter.dtype for parameter in parameters]
    if len(set(types)) == 1:
        return torch.finfo(types[0]).max
    largest = {dtype: like.new_full((), torch.finfo(dtype).max) for dtype in set(types)}
    return torch.stack([largest[dtype] for dtype in types])
