"""Steps around a long NumPy index.

Under any function mode, torch asks each of its items whether it overrides torch, which takes some
40 times as long as the indexing and is over before the mode is called. So once that has happened,
the mode is off for that one instruction, and the operators that it runs are noted instead.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import CodeType, FrameType
from typing import Any

import numpy as np

from nancheck import _torch
from nancheck._capture.sites import callers_frames

_LONG = 2**14

slow_instructions: dict[CodeType, set[int]] = {}


def note_if_slow(function: Any, index: Any) -> None:
    parts = index if type(index) is tuple else (index,)
    is_long = any(isinstance(p, np.ndarray) and p.ndim and len(p) >= _LONG for p in parts)
    if is_long and getattr(function, "__name__", "") in ("__getitem__", "__setitem__"):
        frame = next(callers_frames())
        slow_instructions.setdefault(frame.f_code, set()).add(frame.f_lasti)


class _Tracer:
    def __init__(self, around: Callable[[], AbstractContextManager[Any]]) -> None:
        self._around, self._inside = around, ExitStack()

    @_torch.never_compiled
    def __call__(self, frame: FrameType, event: str, argument: Any) -> "_Tracer | None":
        if not slow_instructions:  # the last watch was closed on another thread
            sys.settrace(None)
        if (instructions := slow_instructions.get(frame.f_code)) is None:
            return None
        frame.f_trace_opcodes = True
        self._inside.close()
        if event == "opcode" and frame.f_lasti in instructions:
            self._inside.enter_context(self._around())
        return self


@_torch.never_compiled
def step_around(around: Callable[[], AbstractContextManager[Any]] | None) -> None:
    """From now on, run this thread's slow instructions in that context. It yields to a debugger."""
    current = sys.gettrace()
    if around is None and isinstance(current, _Tracer):
        sys.settrace(None)
    elif around is not None and current is None:
        tracer = _Tracer(around)
        for frame in callers_frames():
            if frame.f_code in slow_instructions:
                frame.f_trace, frame.f_trace_opcodes = tracer, True
        sys.settrace(tracer)
