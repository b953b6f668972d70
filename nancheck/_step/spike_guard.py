"""Decides, under `on_spike="skip"`, which steps are left out.

Each rank puts its share of the step's loss and squared gradient norm on its ballot, beside the
limits that its history gives. So the tally alone says whether the step is a spike, on a device as
on the host, and the same on every rank.
"""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nancheck._ops.record import ABSMAX, MAX, NONFINITE, NORM
from nancheck._ops.table import to_device
from nancheck._step.clips import Clipped
from nancheck._step.ranks import Ballot
from nancheck._step.usual import WINDOW, Usual, UsualLoss, UsualNorm

# So many skips, in a row or within the window, are a lasting change.
MAX_IN_A_ROW = 4
MAX_IN_WINDOW = 8
# After so many steps in a row at the old level, a row of spikes or a mix has turned out to be over.
_CALM_AFTER_ROW, _CALM_AFTER_MIX = 4, 32
_MAX_KINDS = 64
_STEADY_AFTER = 32  # steps; until then, the limit is that of a warning
_SPREADS = 6  # from the median to the 97th percentile: 11 sigma of a normal distribution


class Jump(NamedTuple):
    value: float
    usual: float
    is_spike: bool


class Spike(NamedTuple):
    norm: Jump
    loss: Jump
    in_a_row: int
    is_accepted: bool  # as the run's new level, from the next step on
    so_far: int  # spikes
    steps: int  # among so many


Kind = frozenset[int]  # of a step: the ids of the parameters that it trains
_Values = tuple[float, float]  # a norm and a loss


class _Level:
    """What is usual, and the limits that follow from it."""

    def __init__(self) -> None:
        self.norm: Usual = UsualNorm()
        self.loss: Usual = UsualLoss()
        self.limits = {"norm_limit": math.inf, "loss_limit": math.inf}
        self.skipped: deque[tuple[int, _Values]] = deque()  # each with its step's count
        self.former: _Level | None = None  # before a change that may not last
        self.calm, self.patience = 0, _CALM_AFTER_MIX

    def learn(self, norm: float, loss: float) -> None:
        """A step with no gradient, as in a group of equal rewards, says nothing of the others."""
        renewed = 0 < norm < math.inf and self.norm.add(norm)
        if (norm and math.isfinite(loss) and self.loss.add(loss)) or renewed:
            largest = _limit(self.norm, 1.0)
            self.limits = {"norm_limit": largest * largest, "loss_limit": _limit(self.loss, 0.2)}

    def anew(self, values: Sequence[_Values]) -> "_Level":
        level = _Level()
        level.norm, level.loss = self.norm.anew(), self.loss.anew()
        for norm, loss in values:
            level.learn(norm, loss)
        return level

    def after(self, norm: float, loss: float) -> "_Level":
        """The level that holds after this step, which was no spike."""
        self.learn(norm, loss)
        if (former := self.former) is None:
            return self
        is_low = 2 * norm <= former.norm.median + math.sqrt(former.limits["norm_limit"])
        is_low &= 2 * loss <= former.loss.median + former.limits["loss_limit"]
        self.calm = self.calm + 1 if is_low else 0
        self.former = former if self.norm.size < WINDOW else None
        return former if self.calm >= self.patience else self


class SpikeGuard:
    """For the steps of one optimizer."""

    def __init__(self) -> None:
        self._levels: dict[Kind | None, _Level] = {None: _Level()}  # a rare task has its own
        self._rows: dict[Kind, list[_Values]] = {}  # the spikes since a kind's last update
        self._trained: Kind = frozenset()  # by the last update
        self._sizes = deque[int](maxlen=9)
        self._count = self._spikes = self._in_a_row = self._losses = 0

    def limits_for(self, kind: Kind, losses: int, size: int) -> dict[str, float]:
        """An epoch's last step may be short. A mean of fewer samples varies more, and a sum of
        fewer negative losses is higher. `size` is that of the step's inputs, or 0."""
        level = self._levels.get(kind) or self._levels[None]
        is_short, self._losses, limits = losses < self._losses, losses, dict(level.limits)
        self._sizes.append(size)
        if 0 < size < (usual := statistics.median(self._sizes)):
            limits["norm_limit"] *= usual / size
            if (limit := limits["loss_limit"]) < math.inf:
                limits["loss_limit"] += (limit - level.loss.median) * (math.sqrt(usual / size) - 1)
        if is_short and level.limits["loss_limit"] < 0:
            limits["loss_limit"] = math.inf
        return limits

    def note(self, kind: Kind, tally: Ballot) -> Spike | None:
        """Every step whose gradients are finite comes here, in order."""
        key, values = kind if kind in self._levels else None, (math.sqrt(tally.norm), tally.loss)
        level, self._count = self._levels[key], self._count + 1
        if not tally.is_spike():
            self._in_a_row, self._trained, self._levels[key] = 0, kind, level.after(*values)
            self._rows.pop(kind, None)
            return None
        self._spikes, self._in_a_row = self._spikes + 1, self._in_a_row + 1
        norm = Jump(values[0], level.norm.median, tally.norm_is_high())
        loss = Jump(values[1], level.loss.median, tally.loss_is_high())
        in_a_row = self._in_a_row
        is_accepted = self._accept_change(key, values) or self._accept_kind(kind, level, values)
        return Spike(norm, loss, in_a_row, is_accepted, self._spikes, self._count)

    def _accept_change(self, key: Kind | None, values: _Values) -> bool:
        level = self._levels[key]
        level.skipped.append((self._count, values))
        while level.skipped[0][0] <= self._count - WINDOW:
            level.skipped.popleft()
        if self._in_a_row < MAX_IN_A_ROW and len(level.skipped) < MAX_IN_WINDOW:
            return False
        new = self._levels[key] = level.anew([v for _, v in level.skipped][-MAX_IN_A_ROW:])
        new.former = level
        new.patience = _CALM_AFTER_ROW if self._in_a_row >= MAX_IN_A_ROW else _CALM_AFTER_MIX
        level.skipped.clear()
        self._in_a_row = 0
        self._rows.clear()
        return True

    def _accept_kind(self, kind: Kind, level: _Level, values: _Values) -> bool:
        """Skipping all steps of a rare task would leave its own parameters untrained."""
        if kind <= self._trained or max(len(self._rows), len(self._levels)) > _MAX_KINDS:
            return False
        self._rows.setdefault(kind, []).append(values)
        if len(self._rows[kind]) < MAX_IN_A_ROW:
            return False
        self._levels[kind] = level.anew(self._rows.pop(kind))
        return True


def _limit(usual: Usual, least_rise: float) -> float:
    """Once the values have fallen far below the first ones, a hard batch stands out by itself."""
    median = usual.median
    rise = max(least_rise * abs(median), _SPREADS * (usual.top - median))
    rise = max(rise, abs(usual.early) / 2 - 2 * abs(median))
    return median + rise if usual.size >= _STEADY_AFTER and rise else usual.threshold


def unclipped_squares(records: Tensor, slots: slice, clips: Sequence[Clipped]) -> Tensor:
    """The squared norm of each gradient before it was clipped. It reads no value."""
    squares = records[slots, NORM] ** 2
    for limit, slot, covered in clips:
        factor = (limit / (records[slot, ABSMAX] + 1e-6)).clamp(max=1)
        # A norm that overflows leaves nothing of the gradients.
        whole = torch.where(records[slot, NONFINITE] > 0, math.inf, squares / factor**2)
        if covered is not None:
            whole = torch.where(to_device(covered, records.device, torch.bool), whole, squares)
        squares = whole
    return squares


def total_loss(records: Tensor, slots: list[int]) -> Tensor:
    losses = [records[slot, MAX] for slot in slots]
    return torch.stack(losses).sum() if losses else records.new_zeros(())
