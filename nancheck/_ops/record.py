"""A record as Python sees it. csrc/record.h states the numerical contract."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import numpy.typing as npt

Records = npt.NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Stats:
    """What one pass over a tensor finds.

    `min`, `max`, `absmax`, `absmin` and `norm` (L2) are over the finite elements, and `absmin`
    leaves out zeros. With nothing to measure, `min` and `absmin` are +inf, `max` is -inf, and
    `absmax` and `norm` are 0. A complex element counts as two real ones.
    """

    min: float
    max: float
    absmax: float
    nonfinite: int
    nan: int
    posinf: int
    neginf: int
    zeros: int
    absmin: float
    norm: float
    numel: int


FIELDS = len(fields(Stats))
MIN, MAX, ABSMAX, NONFINITE, NAN, POSINF, NEGINF, ZEROS, ABSMIN, NORM, NUMEL = range(FIELDS)
COUNTS = (NONFINITE, NAN, POSINF, NEGINF, ZEROS, NUMEL)
EMPTY = (math.inf, -math.inf, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, math.inf, 0.0, 0.0)


def from_row(row: Sequence[float]) -> Stats:
    low, high, absmax, nonfinite, nan, posinf, neginf, zeros, absmin, norm, numel = row
    counts = int(nonfinite), int(nan), int(posinf), int(neginf), int(zeros)
    return Stats(low, high, absmax, *counts, absmin, norm, int(numel))
