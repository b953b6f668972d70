"""What records say about how close values come to either end of their type."""

from functools import cache

import numpy as np
import numpy.typing as npt
import torch

from nancheck._masks import finite_magnitudes as finite_magnitudes
from nancheck._ops.record import ABSMAX, ABSMIN, NAN, NONFINITE, NUMEL, POSINF, ZEROS, Records
from nancheck._step.records import FAINT

Floats = npt.NDArray[np.float64]
Indices = npt.NDArray[np.intp]

HALF_LIMIT = torch.finfo(torch.float16).max
_SINGLE_LIMIT = torch.finfo(torch.float32).max


@cache
def limit_of(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max


@cache
def floor_of(dtype: torch.dtype) -> float:
    """The smallest number above zero."""
    return torch.finfo(dtype).tiny * torch.finfo(dtype).eps


def magnitudes(records: Records, limits: Floats) -> Floats:
    """Also inf for a tensor that holds +inf, and else NaN for one that holds a NaN."""
    largest = finite_magnitudes(records, limits)
    largest[records[..., NAN] > 0] = np.nan
    largest[records[..., POSINF] > 0] = np.inf
    return largest


def headroom(absmax: Floats, limits: Floats) -> Floats:
    """Loggers store float32, so it is at most that type's largest number."""
    with np.errstate(all="ignore"):
        return np.minimum(limits / absmax, _SINGLE_LIMIT)


def lost_shares(records: Records, slots: Indices, floors: Floats, faint: dict[int, int]) -> Floats:
    """Estimate the share of each tensor that was rounded to zero. NaN where nothing tells.

    Zeros are lost values only as far as the others crowd towards zero. With an even density there,
    one is lost for each 2 * FAINT that are faint. The divisor below fits that to log-normal
    magnitudes, as gradients have.
    """
    rows = records[slots]
    zeros, alive = rows[:, ZEROS], rows[:, NUMEL] - rows[:, NONFINITE] - rows[:, ZEROS]
    strong = np.where(rows[:, ABSMAX] <= FAINT * floors, 0.0, np.nan)
    for index, slot in enumerate(slots.tolist() if faint else ()):
        if slot in faint:
            product = records[faint[slot]]
            strong[index] = product[NUMEL] - product[NONFINITE] - product[ZEROS]
    lost = np.minimum(zeros, (alive - strong) / (2 * FAINT * (strong / alive) ** 2))
    lost[(alive > 0) & ((zeros == 0) | (rows[:, ABSMIN] > FAINT * floors))] = 0.0
    return np.asarray(lost / rows[:, NUMEL])
