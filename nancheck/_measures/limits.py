"""Warns of a float16 module that is near its limit, or on its way there."""

import numpy as np

from nancheck._measures.catalog import Catalog, ModuleLayout
from nancheck._measures.ranges import Ranges
from nancheck._measures.trend import Trend, find_trend
from nancheck._measures.values import HALF_LIMIT
from nancheck._measures.warning import Warner
from nancheck._ops.record import ABSMAX, Records
from nancheck._wording import count, keep_call, listing, number

_NEAR = HALF_LIMIT / 2  # the audit's default margin
_HIGH = HALF_LIMIT / 32  # healthy runs grow fast too, but they do so below this
_NEW_HIGH = 1.1  # times the last one: worth another look
_REACH = 4  # a trend is carried forward for at most this many times as long as it was seen
_MAX_TOGETHER = 3  # warnings about modules that grow at the same time


class Limits:
    def __init__(self, catalog: Catalog, ranges: Ranges, warner: Warner, every: int) -> None:
        self._catalog, self._ranges, self._warner, self._every = catalog, ranges, warner, every
        self._highs: dict[int, float] = {}  # by column, at the last look
        self._explained: set[int] = set()
        self._trends_said: list[int] = []  # when
        self.next_sweep: int | None = None  # sooner than usual, to follow a module inside a block

    def deserves_a_look(self, layout: ModuleLayout, records: Records) -> bool:
        """All that an ordinary step runs."""
        if layout.gates is None:
            rows = records[layout.slots]
            self._set_gates(layout, rows)
            return bool((rows[layout.half, ABSMAX] > _HIGH).any())
        item = records.item
        return any(item(slot, ABSMAX) > gate for slot, gate in layout.gates)

    def _set_gates(self, layout: ModuleLayout, rows: Records) -> None:
        gates = np.where(layout.half, _HIGH, np.inf)
        for index in (rows[:, ABSMAX] > gates).nonzero()[0].tolist():
            column, now = int(layout.columns[index]), rows[index, ABSMAX]
            gate = min(_NEW_HIGH * self._highs.get(column, 0.0), _NEAR)
            # A record that is still above its gate holds a mask.
            gates[index] = np.inf if column in self._explained else max(gate, 1.02 * now)
        half = layout.half
        layout.gates = list(zip(layout.slots[half].tolist(), gates[half].tolist(), strict=True))

    def check(self, layout: ModuleLayout, rows: Records, *, sweep: bool) -> None:
        peaks = self._ranges.take_peaks()
        for column, peak in sorted(peaks.items(), key=lambda item: not self._name(item[0])):
            if column in self._explained:
                continue
            high = self._highs.get(column, 0.0)
            if peak >= _NEAR or peak >= max(_HIGH, _NEW_HIGH * high):
                self._highs[column] = peak
                self._look_at(column, peak, peaks)
            elif peak < high / 2:
                self._highs[column] = high / _NEW_HIGH
            if sweep and column not in self._explained and self._outruns_sweeps(column):
                self.next_sweep = self._warner.now + max(1, self._every // 10)
        if peaks and layout.has_half:
            self._set_gates(layout, rows)

    def explain(self, column: int, peaks: dict[int, float]) -> list[int]:
        """Keep quiet about a module and those that are high with it. Return these."""
        level = max(_HIGH, peaks.get(column, HALF_LIMIT) / 8)
        high = [other for other, peak in peaks.items() if peak >= level and other != column]
        others = [other for other in high if other not in self._explained and self._name(other)]
        causes = [column, *high]
        names = {self._name(cause) for cause in causes} - {""}
        around = {name[:end] for name in names for end, char in enumerate(name) if char == "."}
        inside = tuple(f"{name}." for name in names)
        self._explained.update(causes)
        self._explained.update(
            other
            for other, name in enumerate(self._catalog.modules.names)
            if not name or name in around or name.startswith(inside)
        )
        return others

    def _name(self, column: int) -> str:
        return self._catalog.modules.names[column]

    def _outruns_sweeps(self, column: int) -> bool:
        """Whether only sweeps see the module, and two more would come too late at its pace."""
        steps, fills = self._ranges.grid.column(column)
        if len(steps) < 2 or steps[-1] - steps[-2] == 1:
            return False
        earlier = fills[max(0, np.searchsorted(steps, steps[-1] - self._every, "right") - 1)]
        growth = fills[-1] / earlier
        return bool(earlier and growth > 1.5 and fills[-1] * growth**2 > 0.5)

    def _look_at(self, column: int, peak: float, peaks: dict[int, float]) -> None:
        trend = find_trend(*self._ranges.grid.column(column))
        if peak < _NEAR and (trend is None or trend.steps_left > _REACH * trend.steps):
            return
        others, now = self.explain(column, peaks), self._warner.now
        if trend is not None:
            if sum(now - said <= trend.steps for said in self._trends_said) >= _MAX_TOGETHER:
                return
            self._trends_said.append(now)
        self._warn(column, peak, trend, others)

    def _warn(self, column: int, peak: float, trend: Trend | None, others: list[int]) -> None:
        warner = self._warner
        headline = f"{warner.module(column)} is near float16's limit"
        notes = [
            f"its output reached {number(peak)}; float16 ends at {number(HALF_LIMIT)}, "
            f"so its headroom is {number(HALF_LIMIT / peak)}x"
        ]
        if trend is not None:
            left = count(round(float(f"{trend.steps_left:.2g}")), warner.unit)
            if peak < _NEAR:
                headline = f"{warner.module(column)} is growing towards float16's limit"
            notes.append(
                f"it grew {number(trend.growth)}x in the last {count(trend.steps, warner.unit)}; "
                f"at that pace it will overflow in about {left}"
            )
        if others:
            notes.append(f"also high: {listing([warner.name(other) for other in others])}")
        advice = "use bfloat16"
        if name := self._name(column):
            advice += f", or under autocast call {keep_call([name])}"
        if trend is not None:
            advice = f"if the run is diverging, lower the learning rate; otherwise {advice}"
        warner.warn(headline, notes, advice)
