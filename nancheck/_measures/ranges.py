"""Each module's range, now and over time. Steps wait in a queue, and are worked off together."""

from itertools import groupby, repeat
from typing import Any, NamedTuple

import numpy as np
import torch

from nancheck._measures.catalog import ModuleLayout
from nancheck._measures.series import Grid
from nancheck._measures.values import (
    HALF_LIMIT,
    Floats,
    Indices,
    finite_magnitudes,
    lost_shares,
    magnitudes,
)
from nancheck._ops.record import ABSMAX, MAX, MIN, NUMEL, Records

_MAX_WAITING_STEPS = 32
_MAX_WAITING_ROWS = 2**14
_NOTABLE = HALF_LIMIT / 256


class Range(NamedTuple):
    """Of the call, or the output, that came closest to its type's limit."""

    step: int
    dtype: torch.dtype
    low: float
    high: float
    absmax: float


class Ranges:
    def __init__(self) -> None:
        self.grid = Grid()
        self.lost: dict[int, float] = {}  # by column: of the outputs
        self.lost_gradients: dict[int, float] = {}
        self._latest: dict[int, tuple[Any, ...]] = {}  # a Range each is too slow for a sweep
        self._waiting: list[tuple[ModuleLayout, int, Records]] = []
        self._waiting_rows = 0
        self._peaks: dict[int, float] = {}

    def add(self, layout: ModuleLayout, step: int, records: Records) -> bool:
        """Return whether it is time to `catch_up`."""
        self._waiting.append((layout, step, records))
        self._waiting_rows += len(records)
        return len(self._waiting) >= _MAX_WAITING_STEPS or self._waiting_rows > _MAX_WAITING_ROWS

    def latest(self) -> dict[int, Range]:
        self.catch_up()
        return {column: Range(*found) for column, found in sorted(self._latest.items())}

    def count_in_steps(self, step: int) -> None:
        """Training begins. Earlier calls leave only their latest ranges, as its first step's."""
        self._latest = {c: found._replace(step=step) for c, found in self.latest().items()}
        self.grid = Grid()

    def take_peaks(self) -> dict[int, float]:
        """By column, in order of time: notable float16 magnitudes since the last call."""
        self.catch_up()
        peaks, self._peaks = self._peaks, {}
        return peaks

    def catch_up(self) -> None:
        waiting, self._waiting, self._waiting_rows = self._waiting, [], 0
        for layout, alike in groupby(waiting, key=lambda item: item[0]):
            _, steps, tables = zip(*alike, strict=True)
            records = np.array([table.take(layout.slots, 0) for table in tables])
            largest = magnitudes(records, layout.limits)
            fills = np.where(np.isnan(largest), np.inf, largest / layout.limits)
            fills[records[..., NUMEL] == 0] = np.nan  # empty, or unreadable
            self.grid.put(list(steps), layout.columns, fills)
            self._note_latest(layout, steps[-1], records[-1], largest[-1], fills[-1])
            if layout.has_half:
                peaks = finite_magnitudes(records, layout.limits).max(0)
                for index in (layout.half & (peaks >= _NOTABLE)).nonzero()[0].tolist():
                    column = int(layout.columns[index])
                    self._peaks[column] = max(self._peaks.get(column, 0.0), float(peaks[index]))

    def _note_latest(
        self, layout: ModuleLayout, step: int, rows: Records, largest: Floats, fills: Floats
    ) -> None:
        """The tightest of a module's records comes last, and stays."""
        order = np.argsort(fills)[: np.count_nonzero(~np.isnan(fills))]
        dtypes = map(layout.dtypes.__getitem__, order.tolist())
        sizes = (values[order].tolist() for values in (rows[:, MIN], rows[:, MAX], largest))
        ranges = zip(repeat(step), dtypes, *sizes)
        self._latest.update(zip(layout.columns[order].tolist(), ranges, strict=True))


def note_losses(
    shares: dict[int, float], layout: ModuleLayout, records: Records, faint: dict[int, int]
) -> Floats:
    """Update each module's share of lost values, over all its records. Return each record's."""
    each = lost_shares(records, layout.slots, layout.floors, faint)
    known = ~np.isnan(each)
    columns: Indices = layout.columns[known]
    sizes = records[layout.slots[known], NUMEL]
    lost, total = np.bincount(columns, each[known] * sizes), np.bincount(columns, sizes)
    for column in layout.columns[records[layout.slots, ABSMAX] == 0].tolist():
        shares.pop(column, None)
    shares.update(zip(columns.tolist(), (lost[columns] / total[columns]).tolist(), strict=True))
    return each
