"""What an audit found."""

import os
from dataclasses import dataclass

import torch

from nancheck import _wording as say

_TIGHTEST_SHOWN = 3  # of the modules that are not at risk


@dataclass(frozen=True, kw_only=True)
class Entry:
    """The largest value that one module's own operations would hold in the narrow type."""

    module: str | None  # None: code outside the model
    absmax: float
    headroom: float  # the type's limit over `absmax`; below 1 it overflows
    op: str
    filename: str | None
    lineno: int | None


@dataclass(frozen=True, kw_only=True, repr=False)
class Audit:
    """`str(audit)` is a table."""

    modules: list[str]
    """The names for `keep_float32`, in the order in which the modules ran."""
    headroom: dict[str, float]
    """Of each of those: the type's limit over its largest value. Below 1 it overflows."""
    _entries: list[Entry]  # tightest first
    _dtype: torch.dtype
    _margin: float
    _blind_from: str | None  # a phrase for the module where all values were NaN

    def __repr__(self) -> str:
        at_risk = [entry for entry in self._entries if entry.headroom < self._margin]
        others = self._entries[len(at_risk) :][:_TIGHTEST_SHOWN]
        name, limit = say.type_name(self._dtype), say.number(torch.finfo(self._dtype).max)
        found = say.count(len(self.modules), "module") if self.modules else "no module"
        lines = [
            f"{found} at risk in {name}, which ends at {limit}, with a margin of {self._margin:g}"
        ]
        if self._entries:
            rows = [("headroom", "largest", "module", "operation", "")]
            rows += [_row(entry, self._verdict(entry)) for entry in at_risk + others]
            widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
            lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        else:
            lines.append(f"   = note: nothing was computed in {name}")
        if (where := self._blind_from) is not None:
            lines.append(f"   = note: a result in {where} was all NaN, which hides what follows")
        if self.modules:
            lines.append(f"   = help: call `{say.keep_call(self.modules)}`")
        if any(entry.module is None for entry in at_risk):
            lines.append("   = help: outside the model, switch autocast off and use `.float()`")
        return "\n".join(map(say.as_text, lines))

    def _verdict(self, entry: Entry) -> str:
        return (
            "overflows" if entry.headroom < 1 else "near" if entry.headroom < self._margin else "ok"
        )


def _row(entry: Entry, verdict: str) -> tuple[str, str, str, str, str]:
    module = "(outside the model)" if entry.module is None else entry.module or "(the model)"
    line = f" at {os.path.basename(entry.filename)}:{entry.lineno}" if entry.filename else ""
    return say.number(entry.headroom), say.number(entry.absmax), module, entry.op + line, verdict
