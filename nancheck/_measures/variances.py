"""Warns of a negative running variance, whose results may be finite but are wrong."""

import re

from nancheck import _wording as wording
from nancheck._measures.catalog import Catalog
from nancheck._measures.warning import Warner
from nancheck._ops.record import MIN, Records
from nancheck._step.buffers import Buffer

_VARIANCE = re.compile(r"(running|moving|ema)_?var(iance)?$")


class Variances:
    def __init__(self, catalog: Catalog, warner: Warner) -> None:
        self._catalog, self._warner = catalog, warner
        self._warned: set[str] = set()

    def check(self, buffers: list[Buffer], records: Records) -> None:
        names = [buffer.name for buffer in buffers]
        negative = [i for i in (records[:, MIN] < 0).nonzero()[0] if self._is_variance(buffers[i])]
        if not negative:
            return
        first, *others = (names[index] for index in negative)
        self._warned.update([first, *others])
        notes = [
            f"its lowest value is {wording.number(records[negative[0], MIN])}; normalising with it "
            "gives values that are too large, or NaN once it is below -eps"
        ]
        if others:
            notes.append(f"also negative: {wording.listing([f'`{name}`' for name in others])}")
        self._warner.warn(
            f"negative running variance in `{first}`",
            notes,
            "if it came with a checkpoint, or from averaging weights, estimate it again, "
            "for example with torch.optim.swa_utils.update_bn",
        )

    def _is_variance(self, buffer: Buffer) -> bool:
        named = _VARIANCE.search(buffer.key) and buffer.name not in self._warned
        return bool(named) and self._catalog.measures(buffer.name)
