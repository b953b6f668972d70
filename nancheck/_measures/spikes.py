"""Warns of a spike in the gradient norm or the loss, and says which layers it comes from."""

import math
from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

from nancheck._measures.catalog import Catalog, ModuleLayout
from nancheck._measures.norms import Norms
from nancheck._measures.ranges import Ranges
from nancheck._measures.values import Floats, Indices, finite_magnitudes
from nancheck._measures.warning import Warner
from nancheck._ops.record import Records
from nancheck._wording import listing, number

_WINDOW = 128  # steps that say what is usual
_REFRESH = 16  # steps between looks at the window
_WARM_UP = 5
_EARLY = 32  # steps that say what the run began with
_CALM = 10  # steps without a spike that end one
_MAX_NAMED = 3


class _Usual:
    """Says what a value must pass to be a spike. An ordinary step costs one comparison."""

    def __init__(self) -> None:
        self.median, self.threshold = math.nan, math.inf
        self.count = 0
        self.crept = False  # the threshold is the one for slow growth
        self._recent: deque[float] = deque(maxlen=_WINDOW)
        self._early = self._early_top = 0.0
        self._may_creep = True

    def add(self, value: float) -> bool:
        """Return whether the threshold was renewed."""
        self._recent.append(min(value, self.threshold))  # or one spike would hide the next
        self.count += 1
        if self.count % _REFRESH and self.count > _REFRESH:
            return False
        ordered = sorted(self._recent)
        size = len(ordered)
        self.median, top = ordered[size // 2], ordered[-1 - size // 32]
        if self.count <= _EARLY:
            self._early, self._early_top = self.median, top
        if size >= _WARM_UP:
            sudden = self._sudden(top, 1 + _WARM_UP / size)
            slow = self._slow() if self._may_creep and self.count > _EARLY else math.inf
            self.threshold, self.crept = min(sudden, slow), slow < sudden
        return True

    def note_spike(self) -> None:
        self._may_creep &= not self.crept

    @property
    def reference(self) -> float:
        return self._early if self.crept else self.median

    def _sudden(self, top: float, caution: float) -> float:
        raise NotImplementedError

    def _slow(self) -> float:
        raise NotImplementedError


class _UsualNorm(_Usual):
    def _sudden(self, top: float, caution: float) -> float:
        # Near a minimum the norm is tiny, and its ups and downs are no news.
        return max(caution * max(8 * self.median, 3 * top), self._early / 2) or math.inf

    def _slow(self) -> float:
        return 100 * self._early_top or math.inf


class _UsualLoss(_Usual):
    def _sudden(self, top: float, caution: float) -> float:
        rise = max(abs(self.median), 5 * (top - self.median), abs(self._early) / 2)
        return self.median + caution * rise if rise else math.inf

    def _slow(self) -> float:
        rise = 10 * max(abs(self._early), self._early_top - self._early)
        return self._early_top + rise if rise else math.inf


_Passed = dict[str, tuple[_Usual, float]]  # by name, the values that are above their thresholds


class _Stream:
    """One optimizer's steps."""

    def __init__(self) -> None:
        self.norm, self.loss = _UsualNorm(), _UsualLoss()
        self.samples: deque[Norms] = deque(maxlen=_WINDOW // _REFRESH)
        self.steps = 0
        self.calm_from = 0


class _Layer(NamedTuple):
    name: str
    share: float  # of the rise in the squared norm
    ratio: float  # to its usual norm


class Spikes:
    def __init__(self, catalog: Catalog, ranges: Ranges, warner: Warner) -> None:
        self._catalog, self._ranges, self._warner = catalog, ranges, warner
        self._streams = defaultdict[int, _Stream](_Stream)
        self._causes: set[str | None] = set()  # None: no layer in particular

    def check(self, norms: Norms, layout: ModuleLayout, records: Records) -> None:
        stream, norm, loss = self._streams[norms.layout.group], norms.unclipped, norms.loss
        norm = norm if norm is not None and math.isfinite(norm) else None
        loss = loss if loss is not None and math.isfinite(loss) else None
        passed: _Passed = {}
        if norm is not None and norm > stream.norm.threshold:
            passed["gradient norm"] = stream.norm, norm
        if loss is not None and loss > stream.loss.threshold:
            passed["loss"] = stream.loss, loss
        stream.steps += 1
        if passed:
            if stream.steps >= stream.calm_from:
                with np.errstate(all="ignore"):
                    self._warn(passed, stream, norms, layout, records[layout.slots])
            stream.calm_from = stream.steps + _CALM
            for usual, _ in passed.values():
                usual.note_spike()
        if norm is not None and stream.norm.add(norm) and "gradient norm" not in passed:
            stream.samples.append(norms.detached())
        if loss is not None:
            stream.loss.add(loss)

    def _layers(self, stream: _Stream, norms: Norms) -> list[_Layer]:
        """Those whose gradients rose, the largest rise first."""
        if not stream.samples or not (norms.unclipped or 0.0) > 2 * stream.norm.reference:
            return []
        names = [name.rpartition(".")[0] for name in self._catalog.parameters.names]
        numbers = {name: index for index, name in enumerate(dict.fromkeys(names))}
        owners: Indices = np.array([numbers[name] for name in names])

        def by_layer(found: Norms) -> Floats:
            each = found.each_unclipped()
            return np.bincount(owners[found.layout.columns], each**2, len(numbers)).astype(float)

        now, usual = by_layer(norms), np.median([by_layer(s) for s in stream.samples], axis=0)
        rise = np.maximum(now - usual, 0.0)
        if not 0 < rise.sum() < math.inf:
            return []
        shares, ratios = (rise / rise.sum()).tolist(), np.sqrt(now / usual).tolist()
        layers = (_Layer(name, shares[i], ratios[i]) for name, i in numbers.items() if now[i])
        return sorted(layers, key=lambda layer: -layer.share)

    def _first_jump(self, layout: ModuleLayout, rows: Records) -> tuple[int, float] | None:
        """The first module whose output is far above its usual size, and by what factor."""
        self._ranges.catch_up()
        fills = finite_magnitudes(rows, layout.limits) / layout.limits
        for column, fill in zip(layout.columns.tolist(), fills.tolist(), strict=True):
            earlier = self._ranges.grid.column(column)[1][-_WINDOW:-1]
            if len(earlier) >= _WARM_UP - 1 and 0 < 4 * (usual := np.median(earlier)) < fill:
                return column, float(fill / usual)
        return None

    def _warn(
        self, passed: _Passed, stream: _Stream, norms: Norms, layout: ModuleLayout, rows: Records
    ) -> None:
        layers = self._layers(stream, norms)
        warner, jump = self._warner, self._first_jump(layout, rows)
        included = [layer for layer in layers if self._catalog.measures(layer.name)]
        if layers and sum(layer.share for layer in included) < 0.1:
            return  # it is the excluded modules' spike
        named = [layer for layer in included if layer.share >= included[0].share / 10][:_MAX_NAMED]
        # Where the largest gradients merely rose with all others, they are not the cause.
        alike = sum(layer.ratio > named[0].ratio / 3 for layer in layers) if named else 0
        everywhere = len(layers) > 1 and alike >= 0.8 * len(layers)
        causes: list[str | None] = [] if everywhere else [layer.name for layer in named]
        if jump is not None:
            causes.insert(0, self._catalog.modules.names[jump[0]])
        if (causes or [None])[0] in self._causes:
            return
        self._causes.update(causes or [None])

        notes = [
            f"the {what} is {number(value)}; "
            f"{'it began at' if usual.crept else 'it is usually'} {number(usual.reference)}"
            for what, (usual, value) in passed.items()
        ]
        if named:
            whose = "in this rank's shards, the" if norms.layout.sharded else "the"
            notes.append(
                f"{whose} gradients' rise is mostly in {listing([*map(_described, named)])}"
            )
        elif "gradient norm" not in passed:
            notes.append("no layer's gradient is known to have risen with it")
        if everywhere:
            notes.append("nearly all layers' gradients rose alike")
        if jump is not None:
            notes.append(
                f"the first recorded output that is unusually large is that of "
                f"{warner.module(jump[0])}, at {number(jump[1])}x its usual size"
            )
        kind = "spike"
        advice = "look at this step's batch; if spikes return, lower the learning rate"
        if all(usual.crept for usual, _ in passed.values()):
            kind, advice = "slow rise", "if the run is diverging, lower the learning rate"
        warner.warn(f"{kind} in the {' and the '.join(passed)}", notes, advice)


def _described(layer: _Layer) -> str:
    name = f"`{layer.name}`" if layer.name else "the model's own parameters"
    usual = f"{number(layer.ratio)}x its usual norm" if layer.ratio < math.inf else "usually none"
    return f"{name} ({layer.share:.0%}, {usual})"
