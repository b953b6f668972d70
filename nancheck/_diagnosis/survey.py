"""Finds the modules whose narrow values come near their type's limit, in one float32 pass.

A module that is found at risk returns float32 from then on, as it will under `keep_float32`. So a
dropout after it is not listed, and a matrix product that would cast its result down again is.
A mask's huge finite values are told from data that has grown by where they come from.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from nancheck import _masks, _torch
from nancheck._capture.context import Modes
from nancheck._capture.sites import Site, locate
from nancheck._diagnosis.faults import is_product
from nancheck._diagnosis.invocation import Invocation
from nancheck._diagnosis.sandbox import Sandbox
from nancheck._diagnosis.taint import fills_storage, storage_of
from nancheck._diagnosis.widening import Widening
from nancheck._float32 import widened
from nancheck._ops.pieces import is_plain
from nancheck._ops.record import Stats
from nancheck._ops.table import read_stats

MARGIN = 2
_ADDS_A_BIAS = ("addmm", "baddbmm")


class Peak(NamedTuple):
    size: float
    op: str
    site: Site


class _Mask(NamedTuple):
    positive: bool = False  # as before a minimum; the negative side is always the mask's
    rounded_at: tuple[str, Site] | None = None  # where it first became -inf in the narrow type


class Survey(Widening):
    def __init__(self, sandbox: Sandbox, dtype: torch.dtype, margin: float) -> None:
        super().__init__(sandbox, dtype)
        self.peaks: dict[nn.Module | None, Peak] = {}  # None: outside the model
        self.callers: dict[nn.Module, set[tuple[nn.Module, ...]]] = {}  # outermost first
        self.first_blind: Peak | None = None  # the first result with nothing but NaN to measure
        self._threshold = self.limit / margin
        self._huge = min(self._threshold, _masks.HUGE * self.limit)
        self._masked = WeakKeyDictionary[UntypedStorage, _Mask]()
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
        self._find_given_masks(inputs)
        if "softmax" in op and inputs:
            self._check_rows(inputs[0], invocation.args[1])
        result = super()._compute(invocation)

        constants = invocation.constants()
        writes_huge = any(abs(constant) >= self._huge for constant in constants)
        may_mask = writes_huge or any(map(self._mask_in, inputs))
        for tensor in invocation.real_outputs(result):
            if tensor.dtype == self.dtype or (may_mask and _is_measurable(tensor)):
                stats = self._stats_of(tensor)
                if tensor.dtype == self.dtype and stats.nonfinite:
                    self._note_nonfinite(tensor, stats, inputs)
                mask = self._mask_of_result(inputs, constants, stats) if is_plain(tensor) else None
                self._note(tensor, stats, mask)
        return result

    def _note_nonfinite(self, tensor: Tensor, stats: Stats, inputs: list[Tensor]) -> None:
        narrow_kernel = is_plain(tensor) and not self.has_twin(tensor)
        if narrow_kernel and inputs and not any(self._stats_of(t).nonfinite for t in inputs):
            self._note_size(math.inf)  # how far beyond the limit is unknown
        elif stats.nan == stats.numel and self.first_blind is None:
            self.first_blind = Peak(math.nan, self._op, self._site())

    def _mask_in(self, tensor: Tensor) -> _Mask | None:
        storage = storage_of(tensor)
        return None if storage is None else self._masked.get(storage)

    def _find_given_masks(self, inputs: list[Tensor]) -> None:
        """Among the tensors that no operation here has made: arguments, buffers and constants."""
        given = [t for t in inputs if not self.was_made_here(t) or t.numel() == 1]
        unknown = [tensor for tensor in given if self._mask_in(tensor) is None]
        for tensor, stats in zip(unknown, read_stats(unknown), strict=True):
            if _masks.holds_fill(stats, self._huge):
                self._masked[tensor.untyped_storage()] = _Mask()

    def _mask_of_result(
        self, inputs: list[Tensor], constants: list[float], stats: Stats
    ) -> _Mask | None:
        op, huge = self._op, self._huge
        if stats.absmax < huge:
            return None
        if is_product(op) and op not in ("sum", "cumsum"):
            inputs = inputs[:1] if op in _ADDS_A_BIAS else []
        given = list(filter(None, map(self._mask_in, inputs)))
        if not (given or _masks.holds_fill(stats, huge, op, constants)):
            return None
        positive = any(mask.positive for mask in given) or any(c >= huge for c in constants)
        positive |= op in ("abs", "neg") and bool(given)
        rounded_at = next((mask.rounded_at for mask in given if mask.rounded_at), None)
        return _Mask(positive and stats.max >= huge, rounded_at)

    def _stats_of(self, tensor: Tensor) -> Stats:
        return read_stats([self.wide(tensor) if is_plain(tensor) else tensor])[0]

    def _note(self, tensor: Tensor, stats: Stats, mask: _Mask | None) -> None:
        size = stats.absmax
        if tensor.dtype == self.dtype and mask is not None:
            size = self._size_without(mask, self.wide(tensor))
            if stats.min < -self.limit and mask.rounded_at is None:
                mask = mask._replace(rounded_at=(self._op, self._site()))
        storage = storage_of(tensor)
        if storage is not None and mask is not None:
            self._masked[storage] = mask
        elif storage is not None and fills_storage(tensor, storage):
            self._masked.pop(storage, None)
        if tensor.dtype == self.dtype:
            self._note_size(size)

    def _size_without(self, mask: _Mask, values: Tensor) -> float:
        masked = (values.abs() if mask.positive else -values) >= self._huge
        return read_stats([values.masked_fill(masked, 0)])[0].absmax

    def _check_rows(self, scores: Tensor, dim: Any) -> None:
        """In float32 a fully masked row is uniform. Once its mask is -inf, it is NaN."""
        mask = self._mask_in(scores)
        if mask is not None and mask.rounded_at is not None and scores.numel():
            lowest = read_stats([self.wide(scores).amax(dim)])[0].min
            if lowest <= -self.limit * (1 + torch.finfo(self.dtype).eps / 4):
                self._note_peak(Peak(-lowest, *mask.rounded_at))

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
