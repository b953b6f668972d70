"""Whether the loop may have mended a gradient. If so, what spoiled it once need not be the harm."""

import re
from itertools import dropwhile

from nancheck._capture.tape import Entry, Kind, State, Value, stems_from_gradient
from nancheck._capture.trees import leaves
from nancheck._hooks.uses import Use, use_of

_KEEPS_NONFINITE = re.compile(r"_*(foreach_|i|itrue)?(add|sub|mul|div|detach)_*")


def may_mend_gradients(entries: list[Entry]) -> bool:
    return any(map(_may_mend, dropwhile(lambda entry: entry.kind is not Kind.BACKWARD, entries)))


def _may_mend(entry: Entry) -> bool:
    if entry.kind not in (Kind.OP, Kind.CLIP):
        return entry.kind is Kind.CLEAR
    (args, kwargs), use = entry.arguments, use_of(entry.function)
    if use is Use.SETS_GRADIENT:
        return isinstance(args[0], State)
    if _KEEPS_NONFINITE.fullmatch(getattr(entry.function, "__name__", "")) and "out" not in kwargs:
        return False
    written = kwargs.get("out", args[:1] if use is Use.WRITES else None)
    return any(stems_from_gradient(value) for _, value in leaves(written, stop_at=Value))
