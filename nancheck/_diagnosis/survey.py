"""Finds the modules whose narrow values come near their type's limit, in one float32 pass.

A module that is found at risk returns float32 from then on, as it will under `keep_float32`. So a
dropout after it is not listed, and a matrix product that would cast its result down again is.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nancheck import _torch
from nancheck._capture.context import Modes
from nancheck._capture.sites import Site, locate
from nancheck._diagnosis.invocation import Invocation
from nancheck._diagnosis.masks import Mask, Masks
from nancheck._diagnosis.sandbox import Sandbox
from nancheck._diagnosis.widening import Widening
from nancheck._float32 import widened
from nancheck._ops.pieces import is_plain
from nancheck._ops.record import Stats
from nancheck._ops.table import read_stats

MARGIN = 2
# Masks of -1e4 are common. They matter only under a margin of more than 6.5.
_SMALLEST_MASK = 0.125  # of the limit


class Peak(NamedTuple):
    size: float
    op: str
    site: Site


class Survey(Widening):
    def __init__(self, sandbox: Sandbox, dtype: torch.dtype, margin: float) -> None:
        super().__init__(sandbox, dtype)
        self.peaks: dict[nn.Module | None, Peak] = {}  # None: outside the model
        self.callers: dict[nn.Module, set[tuple[nn.Module, ...]]] = {}  # outermost first
        self.first_blind: Peak | None = None  # the first result with nothing but NaN to measure
        self._threshold = self.limit / margin
        self._masks = Masks(min(self._threshold, _SMALLEST_MASK * self.limit))
        self._running: list[nn.Module] = []
        self._op = ""

    def is_at_risk(self, module: nn.Module | None) -> bool:
        return module in self.peaks and self.peaks[module].size > self._threshold

    def to_keep(self) -> list[nn.Module]:
        """The modules at risk, less those that only ever ran inside one of them."""
        kept = [m for m in self.peaks if m is not None and self.is_at_risk(m)]
        return [m for m in kept if any(set(kept).isdisjoint(path) for path in self.callers[m])]

    def follow(self, modules: list[nn.Module]) -> None:
        """For modules in a sandbox, which takes the change back."""
        for module in modules:
            followed = getattr(vars(module).get("forward"), "survey", None) is self
            if not followed and not isinstance(module, torch.jit.ScriptModule):
                vars(module)["forward"] = self._followed(module, module.forward)

    def _followed(self, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(forward)
        def followed(*args: Any, **kwargs: Any) -> Any:
            if not self._running:
                for device in Modes.current().autocast:  # `run` may have chosen another type
                    torch.set_autocast_dtype(device, self.dtype)
            self.callers.setdefault(module, set()).add(tuple(self._running))
            self._running.append(module)
            try:
                output = forward(*args, **kwargs)
                return widened(output) if self.is_at_risk(module) else output
            finally:
                self._running.pop()

        vars(followed)["survey"] = self
        return followed

    def _compute(self, invocation: Invocation) -> Any:
        op = self._op = invocation.name
        if _torch.in_backward():
            return super()._compute(invocation)
        inputs = list(filter(_is_measurable, invocation.tensors))
        self._meet([t for t in inputs if self._may_be_a_given_mask(t)])
        if "softmax" in op and inputs:
            self._check_rows(inputs[0], invocation.args[1])
        result = super()._compute(invocation)

        constants = invocation.constants()
        writes_huge = any(abs(constant) >= self._masks.huge for constant in constants)
        may_mask = writes_huge or any(map(self._masks.of, inputs))
        for tensor in invocation.real_outputs(result):
            if tensor.dtype == self.dtype or (may_mask and _is_measurable(tensor)):
                stats = self._stats_of(tensor)
                if tensor.dtype == self.dtype and stats.nonfinite:
                    self._note_nonfinite(tensor, stats, inputs)
                mask = self._masks.in_result(op, inputs, constants, stats)
                self._note(tensor, stats, mask if is_plain(tensor) else None)
        return result

    def _note_nonfinite(self, tensor: Tensor, stats: Stats, inputs: list[Tensor]) -> None:
        narrow_kernel = is_plain(tensor) and not self.has_twin(tensor)
        if narrow_kernel and inputs and not any(self._stats_of(t).nonfinite for t in inputs):
            self._note_size(math.inf)  # how far beyond the limit is unknown
        elif stats.nan == stats.numel and self.first_blind is None:
            self.first_blind = Peak(math.nan, self._op, self._site())

    def _may_be_a_given_mask(self, tensor: Tensor) -> bool:
        given = not self.was_made_here(tensor) or tensor.numel() == 1
        return given and self._masks.of(tensor) is None

    def _meet(self, tensors: list[Tensor]) -> None:
        for tensor, stats in zip(tensors, read_stats(tensors), strict=True):
            self._masks.meet(tensor, stats)

    def _stats_of(self, tensor: Tensor) -> Stats:
        return read_stats([self.wide(tensor) if is_plain(tensor) else tensor])[0]

    def _note(self, tensor: Tensor, stats: Stats, mask: Mask | None) -> None:
        size = stats.absmax
        if tensor.dtype == self.dtype and mask is not None:
            size = self._size_without(mask, self.wide(tensor))
            if stats.min < -self.limit and mask.rounded_at is None:
                mask = mask._replace(rounded_at=(self._op, self._site()))
        self._masks.note(tensor, mask)
        if tensor.dtype == self.dtype:
            self._note_size(size)

    def _size_without(self, mask: Mask, values: Tensor) -> float:
        masked = (values.abs() if mask.positive else -values) >= self._masks.huge
        return read_stats([values.masked_fill(masked, 0)])[0].absmax

    def _check_rows(self, scores: Tensor, dim: Any) -> None:
        """In float32 a fully masked row is uniform. Once its mask is -inf, it is NaN."""
        mask = self._masks.of(scores)
        if mask is not None and mask.rounded_at is not None and scores.numel():
            lowest = read_stats([self.wide(scores).amax(dim)])[0].min
            if lowest <= -self.limit * (1 + torch.finfo(self.dtype).eps / 4):
                self._note_peak(Peak(-lowest, *mask.rounded_at))

    def _refused(self, size: float) -> None:
        self._note_size(size)

    def _note_size(self, size: float) -> None:
        known = self.peaks.get(self._innermost())
        if known is None or size > known.size:
            self._note_peak(Peak(size, self._op, self._site()))

    def _note_peak(self, peak: Peak) -> None:
        if peak.size >= self.peaks.get(peak.site.module, peak).size:
            self.peaks[peak.site.module] = peak

    def _site(self) -> Site:
        return locate()._replace(module=self._innermost())

    def _innermost(self) -> nn.Module | None:
        return self._running[-1] if self._running else None


def _is_measurable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and is_plain(tensor)
