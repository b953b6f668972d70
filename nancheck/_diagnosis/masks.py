"""Tells a mask's huge finite values from data that has grown, by where they come from."""

import math
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from nancheck._capture.sites import Site
from nancheck._diagnosis.faults import is_product
from nancheck._diagnosis.origin import is_constant
from nancheck._diagnosis.taint import fills_storage, storage_of
from nancheck._ops.record import Stats

_FILLS = (
    *("fill", "full", "full_like", "new_full", "scalar_tensor"),
    *("constant_pad_nd", "index_fill", "masked_fill", "scatter", "threshold"),
)
_ADDS_A_BIAS = ("addmm", "baddbmm")
# No activation of a working float32 model comes near this.
_ONLY_A_MASK = -1e30


class Mask(NamedTuple):
    positive: bool  # as before a minimum; the negative side is always the mask's
    rounded_at: tuple[str, Site] | None  # where it first became -inf in the narrow type


class Masks:
    def __init__(self, huge: float) -> None:
        self.huge = huge
        self._masks = WeakKeyDictionary[UntypedStorage, Mask]()

    def of(self, tensor: Tensor) -> Mask | None:
        storage = storage_of(tensor)
        return None if storage is None else self._masks.get(storage)

    def note(self, tensor: Tensor, mask: Mask | None) -> None:
        storage = storage_of(tensor)
        if storage is not None and mask is not None:
            self._masks[storage] = mask
        elif storage is not None and fills_storage(tensor, storage):
            self._masks.pop(storage, None)

    def meet(self, tensor: Tensor, stats: Stats) -> None:
        """A tensor that no operation here has made: an argument, a buffer or a constant."""
        pure = is_constant(stats) and (stats.zeros or stats.numel == 1)
        if stats.min <= _ONLY_A_MASK or (pure and stats.max <= 0 and stats.min <= -self.huge):
            self.note(tensor, Mask(False, None))

    def in_result(
        self, op: str, inputs: list[Tensor], constants: list[float], stats: Stats
    ) -> Mask | None:
        """`stats` are those of one result of the operation."""
        if stats.absmax < self.huge:
            return None
        if is_product(op) and op not in ("sum", "cumsum"):
            inputs = inputs[:1] if op in _ADDS_A_BIAS else []
        given = [mask for tensor in inputs if (mask := self.of(tensor)) is not None]
        written = [constant for constant in constants if abs(constant) >= self.huge]
        # As in `(1 - keep) * -1e9`.
        scaled = op == "mul" and is_constant(stats)
        scaled &= any(math.isclose(stats.absmax, abs(c), rel_tol=1e-6) for c in written)
        if not (given or (written and op in _FILLS) or scaled or stats.min <= _ONLY_A_MASK):
            return None
        positive = any(mask.positive for mask in given) or any(c > 0 for c in written)
        positive |= op in ("abs", "neg") and bool(given)
        rounded_at = next((mask.rounded_at for mask in given if mask.rounded_at), None)
        return Mask(positive and stats.max >= self.huge, rounded_at)
