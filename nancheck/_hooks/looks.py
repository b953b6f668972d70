"""Notices an exception that the loop's own code raises after it has looked at a non-finite value.

No hook sees an `assert`. But a value must leave torch before Python can test it, and the host waits
for it there anyway. Only if it is non-finite is the loop traced, for a few lines.
"""

import dis
import linecache
import re
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from itertools import islice
from types import FrameType, TracebackType
from typing import Any, NamedTuple

from torch import Tensor

from nancheck import _masks, _torch
from nancheck._capture.prelude import values_of
from nancheck._capture.recording import Recording
from nancheck._capture.sites import callers_frames
from nancheck._capture.tape import Value
from nancheck._ops.pieces import is_float, is_plain
from nancheck._ops.table import read_stats

# How errors speak of it, and how code tests for it.
NAMES_IT = re.compile(
    r"(?<![a-z])(is_?)?(nans?|infs?|infinit[ey]|(non-?)?finite)(?![a-z])"
    r"|invalid (numeric|values)|between 0 and 1|infeasible|converge|positive.definite",
    re.IGNORECASE,
)
# Their messages quote a name, which may hold any word.
_QUOTING = (OSError, KeyError, ImportError, AttributeError, NameError)
_KEPT_BYTES = 2**20  # `assert (a / b).isfinite().all()` has let go of its operand by the test
_CALLERS = 3
_MAX_VALUES = 32  # between a comparison and its outcome
_MAX_LINES, _MAX_CALLS = 64, 50_000  # a message that prints a tensor takes thousands of calls
_RAISE = dis.opmap["RAISE_VARARGS"]

Explain = Callable[[BaseException, Recording, Value], None]


class _Compared(NamedTuple):
    tensor: Callable[[], Tensor | None]
    notes: "weakref.ref[Recording]"
    value: Value
    any_inf: bool  # the test is for inf, so a mask's -inf counts


class _Thread(threading.local):
    trace: "_Trace | None" = None

    def __init__(self) -> None:
        self.compared = deque[_Compared](maxlen=8)


thread = _Thread()


def names_it(error: BaseException) -> bool:
    return not isinstance(error, _QUOTING) and bool(NAMES_IT.search(str(error)))


def note_comparison(recording: Recording, name: str, operands: Any, names: Any) -> None:
    """`names` are those of the operands on the tape."""
    for tensor, value in zip(operands[:2], names, strict=False):
        if isinstance(value, Value) and is_scannable(tensor):
            kept = [tensor.detach()].pop if tensor.nbytes <= _KEPT_BYTES else weakref.ref(tensor)
            any_inf = name in ("isinf", "isfinite")
            thread.compared.append(_Compared(kept, weakref.ref(recording), value, any_inf))


def after_branch(explain: Explain, outcome: Value | None = None) -> None:
    """Python has been told the outcome of a test. If that has no name, any recent one counts."""
    latest = thread.compared if outcome is None else _behind(outcome)
    alive = [(t, compared) for compared in latest if (t := compared.tensor()) is not None]
    thread.compared.clear()
    for (_, compared), stats in zip(alive, read_stats([t for t, _ in alive]), strict=True):
        if _masks.is_spoiled(stats) or (stats.nonfinite and compared.any_inf):
            _Trace(compared.notes, compared.value, explain, is_branch=True)


def _behind(outcome: Value) -> list[_Compared]:
    """NaN labels that were tested for a mask have no part in a later test of something else."""
    wanted = {compared.value for compared in thread.compared}
    seen, pending = {outcome}, [outcome]
    while wanted and pending and len(seen) < _MAX_VALUES:
        if (value := pending.pop(0)) not in wanted and type(value) is Value and value.source:
            new = set(values_of(value.source)) - seen
            seen |= new
            pending += new
    return [compared for compared in thread.compared if compared.value in seen]


def after_look(recording: Recording, tensor: Tensor, explain: Explain) -> None:
    """It has been put in Python's or numpy's terms."""
    value = recording.tape.value_of(tensor)
    if value is not None and not tensor.is_floating_point() and tensor.numel() == 1:
        after_branch(explain, value)  # it may count the NaNs
    elif value is not None and is_scannable(tensor) and read_stats([tensor])[0].nonfinite:
        _Trace(weakref.ref(recording), value, explain, is_branch=False)


def is_scannable(tensor: Tensor) -> bool:
    return is_float(tensor) and is_plain(tensor)


@_torch.never_compiled
def forget() -> None:
    """The loop has gone on to something else."""
    thread.compared.clear()
    if thread.trace is not None:
        thread.trace.stop()


def explain_unseen(error: BaseException) -> None:
    """A debugger keeps the trace from running, so the monitor asks as it closes."""
    trace, frames = thread.trace, _tracebacks(error.__traceback__)
    if trace is not None and frames:
        at_the_look = (frames[-1].tb_frame.f_code, frames[-1].tb_lineno) == trace.start
        if at_the_look or names_it(error):
            trace.explain(error)


def _tracebacks(traceback: TracebackType | None) -> list[TracebackType]:
    found = []
    while traceback is not None:
        found.append(traceback)
        traceback = traceback.tb_next
    return found


def is_raised_on_purpose(error: BaseException, traceback: TracebackType | None = None) -> bool:
    """By `raise` or `assert`."""
    last = _tracebacks(traceback or error.__traceback__)[-1]
    return last.tb_frame.f_code.co_code[last.tb_lasti] == _RAISE


class _Trace:
    is_branch: bool
    lines_left: int
    passed_over = 0  # the id of an exception that an inner frame has found unrelated

    def __init__(
        self, notes: "weakref.ref[Recording]", value: Value, explain: Explain, is_branch: bool
    ) -> None:
        if thread.trace is not None:
            is_branch |= thread.trace.is_branch and thread.trace.lines_left == _MAX_LINES
            thread.trace.stop()
        self._notes, self._value, self._explain = notes, value, explain
        self.is_branch, self.lines_left, self._calls_left = is_branch, _MAX_LINES, _MAX_CALLS
        frames = list(islice(callers_frames(), _CALLERS))
        self.start = frames[0].f_code, frames[0].f_lineno
        thread.trace = self
        if sys.gettrace() is None:
            for frame in frames:
                frame.f_trace = _Lines(self, frame)
            sys.settrace(self)

    @_torch.never_compiled
    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        self._calls_left -= 1
        if not self._calls_left:
            self.stop()

    def stop(self) -> None:
        thread.trace = None
        if sys.gettrace() is self:
            sys.settrace(None)

    def explain(self, error: BaseException) -> None:
        self.stop()
        if (notes := self._notes()) is not None:
            self._explain(error, notes, self._value)


class _Lines:
    """Follows one frame, and knows whether it is still in the block that the look decided on."""

    def __init__(self, trace: _Trace, frame: FrameType) -> None:
        self._trace, self._test = weakref.ref(trace), frame.f_lineno
        text = _text_of(frame)
        self._depth = _depth(text) if trace.is_branch or NAMES_IT.search(text) else None

    @_torch.never_compiled
    def __call__(self, frame: FrameType, event: str, argument: Any) -> "_Lines | None":
        if (trace := self._trace()) is None or trace is not thread.trace:
            frame.f_trace = None
            return None
        if event == "line":
            self._advance(frame)
            trace.lines_left -= 1
            if not trace.lines_left:
                trace.stop()
        elif event == "exception" and isinstance(error := argument[1], Exception):
            is_new, trace.passed_over = trace.passed_over != id(error), id(error)
            decided = (
                self._depth is not None and is_new and is_raised_on_purpose(error, argument[2])
            )
            if decided or names_it(error):
                trace.explain(error)
        return self

    def _advance(self, frame: FrameType) -> None:
        text = _text_of(frame)
        if text.lstrip().startswith(("if", "assert")) and NAMES_IT.search(text):
            self._test, self._depth = frame.f_lineno, _depth(text)
        elif self._depth is not None and text and frame.f_lineno > self._test:
            goes_on = text.lstrip().startswith(("raise", ")"))
            self._depth = self._depth if goes_on or _depth(text) > self._depth else None


def _text_of(frame: FrameType) -> str:
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)


def _depth(line: str) -> int:
    return len(line) - len(line.lstrip())
