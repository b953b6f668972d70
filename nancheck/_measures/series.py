"""Values by step, in bounded memory. Old steps are merged, and each bin keeps its extreme."""

import math
from array import array
from bisect import bisect_left
from operator import lt

import numpy as np

from nancheck._measures.history import Points
from nancheck._measures.values import Floats, Indices


def _bin_starts(steps: Indices, capacity: int) -> Indices:
    """Leave the newest quarter as it is, and put the rest in at most as many bins of equal width.

    Widths are powers of two, so that a later bin is always made of whole earlier ones.
    """
    old = len(steps) - capacity // 4
    span = int(steps[old - 1] - steps[0]) + 1
    width = 2 ** math.ceil(math.log2(max(1.0, span / (capacity // 2))))
    first = np.ones(len(steps), bool)
    first[1:old] = np.diff(steps[:old] // width) != 0
    return first.nonzero()[0]


class Curve:
    """One finite number for each step. An extreme keeps its own step."""

    CAPACITY = 4096

    def __init__(self, *, keeps_lowest: bool = False) -> None:
        self.steps, self.values = array("q"), array("d")
        self._sign = -1.0 if keeps_lowest else 1.0

    def put(self, step: int, value: float) -> None:
        """Replace whatever is known from this step on."""
        if self.steps and self.steps[-1] >= step:
            self.drop_from(step)
        self.steps.append(step)
        self.values.append(value)
        if len(self.steps) > self.CAPACITY:
            self._thin()

    def drop_from(self, step: int) -> None:
        first = bisect_left(self.steps, step)
        del self.steps[first:], self.values[first:]

    def points(self) -> Points:
        return Points(list(self.steps), list(self.values))

    def _thin(self) -> None:
        steps, values = np.array(self.steps), np.array(self.values)
        starts = _bin_starts(steps, self.CAPACITY)
        bins = np.searchsorted(starts, np.arange(len(steps)), "right")
        kept = np.lexsort((-self._sign * values, bins))[starts]
        self.steps, self.values = array("q", steps[kept]), array("d", values[kept])


class Grid:
    """For each step, the share of its type's range that each module fills; NaN if not recorded."""

    CAPACITY = 512

    def __init__(self) -> None:
        self._steps = array("q")  # the first of each bin
        self._rows = np.empty((self.CAPACITY + 1, 0), np.float32)  # one in use for each step

    def put(self, steps: list[int], columns: Indices, fills: Floats) -> None:
        """`fills` has a row for each step. Values for one step and column merge."""
        missing = int(columns.max()) + 1 - self._rows.shape[1]
        if missing > 0:
            self._rows = np.pad(self._rows, ((0, 0), (0, missing)), constant_values=np.nan)
        rows = np.full((len(steps), self._rows.shape[1]), np.nan, np.float32)
        if len(set(columns.tolist())) == len(columns):
            rows[:, columns] = fills
        else:
            np.fmax.at(rows, (slice(None), columns), fills)  # type: ignore[arg-type]
        size, last = len(self._steps), self._steps[-1] if self._steps else -1
        if size + len(steps) <= self.CAPACITY and all(map(lt, [last, *steps], steps)):
            self._rows[size : size + len(steps)] = rows
            self._steps.fromlist(steps)
            return
        for step, row in zip(steps, rows, strict=True):
            index = bisect_left(self._steps, step)
            if step == last:
                np.fmax(self._rows[index], row, out=self._rows[index])
                continue
            del self._steps[index:]
            self._steps.append(step)
            self._rows[index], last = row, step
            if len(self._steps) > self.CAPACITY:
                self._thin()

    def column(self, column: int) -> tuple[Indices, Floats]:
        """The steps at which the module was recorded, and its values there."""
        steps = np.array(self._steps)
        values = self._rows[: len(steps), column] if column < self._rows.shape[1] else np.empty(0)
        known = (~np.isnan(values)).nonzero()[0]
        return steps[known], values[known].astype(np.float64)

    def _thin(self) -> None:
        """With hundreds of modules, np.fmax.reduceat is many times slower than this loop."""
        steps = np.array(self._steps)
        starts = _bin_starts(steps, self.CAPACITY)
        ends, rows = np.append(starts[1:], len(steps)), self._rows[starts]
        for index in (ends - starts > 1).nonzero()[0].tolist():
            rows[index] = np.fmax.reduce(self._rows[starts[index] : ends[index]])
        self._steps = array("q", steps[starts].tobytes())
        self._rows[: len(starts)] = rows
