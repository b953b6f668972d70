"""Warns of a negative running variance, whose results may be finite but are wrong."""

import re

from nancheck import _wording as wording
from nancheck._measures.catalog import Catalog
from nancheck._measures.warning import Warner
from nancheck._ops.record import MIN, Records
from nancheck._ops.table import Table
from nancheck._step.buffers import Buffer
from nancheck._step.watch import Watch

_VARIANCE = re.compile(r"(running|moving|ema)_?var(iance)?$")


class Variances:
    def __init__(self, catalog: Catalog, warner: Warner) -> None:
        self._catalog, self._warner = catalog, warner
        self._warned: set[str] = set()
        self.arriving: tuple[list[str], Table] | None = None  # from a device

    def check(self, watch: Watch, *, wait: bool) -> None:
        """In a table of its own, since calls in evaluation mode record no buffers."""
        if self.arriving is not None and not wait:
            return
        if buffers := list(filter(self._is_variance, watch.buffers.all())):
            table = Table(len(buffers))
            table.write_many([buffer.tensor for buffer in buffers])
            self.arriving = [buffer.name for buffer in buffers], table
            self.collect(wait=wait)

    def collect(self, *, wait: bool) -> None:
        if self.arriving is not None and (wait or self.arriving[1].ready()):
            (names, table), self.arriving = self.arriving, None
            self._judge(names, table.read())

    def _is_variance(self, buffer: Buffer) -> bool:
        named = _VARIANCE.search(buffer.key) and buffer.name not in self._warned
        return bool(named) and self._catalog.measures(buffer.name)

    def _judge(self, names: list[str], records: Records) -> None:
        negative = (records[:, MIN] < 0).nonzero()[0].tolist()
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
