"""What counts as a mask. Every test and threshold for one is here.

A mask hides elements on purpose, by giving them a fill: -inf, or a huge negative number that stands
for it. It is no fault, and says nothing about the size of the data. It may be bare, with zeros
between the fills, or laid over data. A NaN is never a fill.
"""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch

from nancheck._ops.record import ABSMAX, MAX, MIN, NAN, POSINF, Records, Stats

_Floats = npt.NDArray[np.float64]
_Typed = tuple[Stats, torch.dtype]

_HALF_LIMIT, _SINGLE_LIMIT = torch.finfo(torch.float16).max, torch.finfo(torch.float32).max
_SMALLEST_FILL = 10_000
# What code writes where it means infinity: as a mask, or as the bound of a clamp.
_CUSTOMARY_FILLS = np.array(
    [*range(_SMALLEST_FILL, 60_001, 10_000), 65e3, 1e9]
    + [limit / part for limit in (_HALF_LIMIT, _SINGLE_LIMIT) for part in (1, 2)]
)
_NEARLY = 0.99  # a score that is added to a fill moves it a little
_APART = 50  # a fill is at least this many times the size of the data under it
_ONLY_A_FILL = 1e30  # no activation of a working float32 model comes near this

# Shares of a type's limit.
HUGE = 1 / 8  # the smallest fill in float16 is larger
NEAR_OVERFLOW = 1 / 16  # beside data this large, an inf is no fill
ABOVE_SCORES = 1 / 256  # scores under a mask are far smaller than this

# An inf that these take as a number spoils every element, so it is no fill.
ARITHMETIC = ("add", "sub", "rsub", "mul", "div")
KEEPING = ("to_copy", "copy", *ARITHMETIC)  # after these, a fill is still one
_FILLING = (
    *("fill", "full", "full_like", "new_full", "scalar_tensor"),
    *("constant_pad_nd", "index_fill", "masked_fill", "scatter", "threshold"),
)


def is_spoiled(stats: Stats) -> bool:
    """Whether it holds what no mask explains. A lone -inf is too often a fill to count."""
    return bool(stats.nan or stats.posinf)


def are_spoiled(records: Records) -> npt.NDArray[np.bool_]:
    """`is_spoiled` for each row."""
    return records[:, NAN] + records[:, POSINF] > 0


def is_mask(stats: Stats, *, stored: bool = False, over_data: bool = False) -> bool:
    """Whether its values alone say that its infinities are fills.

    Args:
        stored: It may hold +inf too, as a buffer may: observers start there.
        over_data: It need not be bare, since the caller has other grounds to trust it.
    """
    spoiled = stats.nan if stored else is_spoiled(stats)
    return not spoiled and (over_data or not stats.absmax)


def may_be_masked(stats: Stats) -> bool:
    """Whether a mask could explain its non-finite values. A scalar is more likely a loss."""
    return not is_spoiled(stats) and stats.numel > 1


def has_overflowed(stats: Stats) -> bool:
    """Where neither type nor origin is known, a -inf beside huge values is taken for no fill."""
    return bool(stats.neginf) and stats.absmax > _SMALLEST_FILL


def finite_magnitudes(records: Records, limits: _Floats) -> _Floats:
    """The largest finite magnitude, but for a mask, which hides the other negative values."""
    largest = records[..., ABSMAX].copy()
    depth, top = -records[..., MIN], np.abs(records[..., MAX])
    if not (depth >= _NEARLY * _SMALLEST_FILL).any():
        return largest
    at_the_end = depth >= _NEARLY * limits
    masked = at_the_end | (_is_customary(depth) & (top < depth / _APART))
    largest[masked] = top[masked]
    largest[at_the_end & (records[..., MAX] <= -_NEARLY * limits)] = 0.0
    return largest


def holds_fill(stats: Stats, huge: float, op: str = "", constants: Sequence[float] = ()) -> bool:
    """Whether a finite fill of at least `huge` first appears in this tensor.

    It is the result of `op` with these constants or, with no `op`, was made out of sight.
    """
    if stats.min <= -_ONLY_A_FILL:
        return True
    if not op:
        return stats.min <= -huge and (_is_bare(stats) or stats.numel == 1)
    fills = [abs(constant) for constant in constants if abs(constant) >= huge]
    if op == "mul" and _is_constant(stats):  # as in `(1 - keep) * -1e9`
        return any(math.isclose(stats.absmax, fill, rel_tol=1e-6) for fill in fills)
    return op in _FILLING and bool(fills)


def fill_overflowed(inputs: Sequence[_Typed], scalars: Sequence[float], result: _Typed) -> bool:
    """Whether an operation overflowed only because it built a mask, added to one or cast one."""
    values, dtype = result
    end = _NEARLY * torch.finfo(dtype).max
    if is_mask(values, stored=True) and any(abs(scalar) >= end for scalar in scalars):
        hides_all = values.neginf and all(_is_constant(stats) for stats, _ in inputs)
        if values.zeros or hides_all:
            return True
    return not values.posinf and any(_brings_fill(*operand, end) for operand in inputs)


def _brings_fill(stats: Stats, dtype: torch.dtype, end: float) -> bool:
    """`end` is where the result's type ends."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return False
    depth = -stats.min
    if _is_bare(stats) or depth >= _NEARLY * torch.finfo(dtype).max:
        return True
    if depth < end:
        return False
    is_round = math.isclose(depth, float(f"{depth:.0e}"), rel_tol=1e-4)  # as people write them
    is_apart = abs(stats.max) < depth / _APART
    return (is_round and is_apart) or depth >= _ONLY_A_FILL or bool(_is_customary(depth))


def _is_customary(depth: _Floats | float) -> npt.NDArray[np.bool_]:
    distances = np.abs(np.asarray(depth)[..., None] / _CUSTOMARY_FILLS - 1)
    return np.asarray((distances <= 0.005).any(-1))


def _is_bare(stats: Stats) -> bool:
    """Whether its finite elements are zeros and one negative number."""
    return _is_constant(stats) and stats.max <= 0 and bool(stats.zeros)


def _is_constant(stats: Stats) -> bool:
    """Whether all finite elements but the zeros have one magnitude."""
    return stats.absmin == stats.absmax
