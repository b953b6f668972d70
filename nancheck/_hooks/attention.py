"""Decides when code before the model is noted, so that noting it has a bounded cost.

A stretch begins where a loop is likely to prepare a batch, and has a budget of torch calls. One
that overruns it is something else, such as an average of the weights or a long rollout. Each time
that happens, stretches with the same start are left alone for twice as long.
"""

import enum
import math
import threading
import weakref
from contextlib import ExitStack

import torch

from nancheck import _torch
from nancheck._capture.prelude import Prelude
from nancheck._step.watch import active_watches

_CALLS = 512
_STRETCHES = 64  # begun by calls of modules, between two steps
_STRETCHES_PER_BATCH = 4
_LONGEST_REST = 127


class Start(enum.IntEnum):
    STEP = enum.auto()  # `install`, or the end of an update
    MICRO_BATCH = enum.auto()  # the end of a backward pass
    CLEAR = enum.auto()  # zero_grad
    BATCH = enum.auto()  # a DataLoader has returned one
    CALL = enum.auto()  # of another module, or of the model without gradients


class _Attention(threading.local):
    calls_left = 0
    inside = False  # a call that is noted as a whole or not at all
    start = Start.STEP
    stretches_left = 0
    _prelude: Prelude | None = None
    _is_taken = False  # a call of the model has had the notes
    _is_trained_on = False  # with gradients; its step may then end on another thread

    def __init__(self) -> None:
        self._overruns = dict.fromkeys(Start, 0)  # in a row
        self._rests: dict[Start, float] = dict.fromkeys(Start, 0)
        self._session: weakref.WeakSet[Prelude] | None = None
        self._prelude = None

    @_torch.never_compiled
    def listen(self, start: Start, *, trains: bool = True) -> None:
        if session.preludes is None:
            return
        if self._session is not session.preludes:
            self.__init__()  # type: ignore[misc]
            self._session = session.preludes
        if self.calls_left:
            self._overruns[self.start] = 0
        is_spent = start is Start.CALL and not (self.stretches_left or self.calls_left)
        is_new = start <= Start.MICRO_BATCH
        is_used = start is Start.BATCH or (start is Start.CLEAR and self._is_trained_on)
        if is_new or is_spent or (is_used and self._is_taken):
            if self._prelude and start is Start.MICRO_BATCH and self._prelude.is_in_use():
                self._prelude.carry_on()
            if is_spent or not (self._prelude and self._prelude.is_in_use()):
                self._prelude = None
            self._is_taken = False
        if is_new:
            self.stretches_left = _STRETCHES if trains else _STRETCHES_PER_BATCH
        elif start is not Start.CALL:
            self.stretches_left = max(self.stretches_left, _STRETCHES_PER_BATCH)
        elif not self.stretches_left:
            return
        else:
            self.stretches_left -= 1
        if self._rests[start]:
            self._rests[start] -= 1
            self.calls_left *= not is_new
        else:
            self.start, self.calls_left = start, _CALLS

    @_torch.never_compiled
    def spend(self) -> bool:
        """For one torch call. False once the stretch is over."""
        if self._session is not session.preludes or not self.calls_left:
            self.calls_left = 0
            return False
        self.calls_left -= 1
        if not self.calls_left:
            self._rests[self.start] = min(2 ** self._overruns[self.start] - 1, _LONGEST_REST)
            self._overruns[self.start] = min(self._overruns[self.start] + 1, _LONGEST_REST)
        return True

    def expect_inference(self) -> None:
        """A model that only infers must not pay for notes between its calls."""
        self.stretches_left = min(self.stretches_left, _STRETCHES_PER_BATCH)

    def is_listening(self) -> bool:
        return bool(self.calls_left) and self._session is session.preludes and not self.inside

    def avoid(self) -> None:
        """No stretch with this start is noted any more."""
        self._rests[self.start], self.calls_left = math.inf, 0

    def take(self) -> Prelude | None:
        """For a call of the model."""
        self._is_taken, self._is_trained_on = True, torch.is_grad_enabled()
        return self._prelude if self._session is session.preludes else None

    def notes(self, *, create: bool = True) -> Prelude | None:
        prelude = self._prelude if self._session is session.preludes else None
        if not create or session.preludes is None or (prelude and prelude.has_room()):
            return prelude
        watch = next((watch for watch in active_watches() if watch.settings.outside), None)
        if watch is None:
            return None
        session.preludes.add(prelude := Prelude(watch))
        self._prelude, self._session = prelude, session.preludes
        return prelude


class _Session:
    """While torch is patched. A thread's notes end with the thread, or with this."""

    preludes: weakref.WeakSet[Prelude] | None = None

    def begin(self, undo: ExitStack) -> None:
        self.preludes = weakref.WeakSet()
        undo.callback(self._end)

    def all_notes(self) -> list[Prelude]:
        """Unlike a loop over the set, safe while another thread adds to it."""
        references = list(self.preludes.data) if self.preludes else []  # type: ignore[attr-defined]
        return [prelude for reference in references if (prelude := reference()) is not None]

    def _end(self) -> None:
        for prelude in self.all_notes():
            prelude.clear_notes()
        self.preludes = None


attention, session = _Attention(), _Session()
