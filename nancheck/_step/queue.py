"""The one queue of verdicts that have not been read, and the order in which they are."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from nancheck._incident import NonFiniteError
from nancheck._step.state import Ending, Gated, Outcome, Reading, Run, Sealed, Step

_MAX_UNREAD_CALLS = 64


class Queue:
    def __init__(
        self,
        apply: Callable[[Sealed, Outcome], Outcome],
        hold: Callable[[Step], None],
        release: Callable[[Step], None],
    ) -> None:
        """These are the machine's, which alone changes a step. `apply` may raise NonFiniteError."""
        self.unread: deque[Reading] = deque()
        self._apply, self._hold, self._release = apply, hold, release

    def submit(self, reading: Reading) -> Outcome:
        sealed = reading.sealed
        if reading.lag is not None:
            return self._hold_update(reading)
        updates = list(filter(self._updates_of, sealed.numbers)) if self.unread else []
        if reading.can_wait() or (updates and sealed.ending is Ending.CALL):
            self._append(reading)
            return Outcome()
        is_update = sealed.ending is Ending.UPDATE
        for run in updates:
            waiting = sealed.step if is_update else None
            if self.read_updates(run, alone=not is_update, waiting=waiting).dropped:
                return Outcome(dropped=is_update)  # whatever it shows follows from that
        if not self.unread or not (is_update or sealed.ending is Ending.CLOSE):
            return self._apply(sealed, reading.read([]))
        try:
            # Its wait covers those of the calls. Their incidents are local, and would stop a vote.
            if reading.is_ready(wait=True) and not reading.votes:
                self.read_calls(wait=True)
        finally:  # even if one of them raises, since this step may have to be undone too
            outcome = self._apply(sealed, reading.read(self._looks_before(sealed)))
        return outcome

    def _hold_update(self, gated: Any) -> Outcome:
        (run,) = gated.sealed.numbers
        outcome: Outcome = gated.hold_update(
            self._looks_before(gated.sealed), self._updates_of(run)
        )
        if outcome.is_queued:
            self._append(gated)
        return self._apply(gated.sealed, outcome)

    def read_calls(self, *, wait: bool, settles: bool = True) -> None:
        """Oldest first. A call without gradients never waits for its device; a later one does."""
        for reading in list(self.unread):
            is_full = len(self.unread) > _MAX_UNREAD_CALLS + 2 * (reading.lag or 0)
            if reading.lag is not None:  # later calls may only show what that update's step did
                for run in reading.sealed.numbers if settles and is_full else ():
                    self.read_updates(run, alone=True)
                return
            if reading.sealed.ending is Ending.CALL:
                waits = wait or is_full
                if not waits and any(map(self._has_update_ahead, reading.sealed.numbers)):
                    return
                if not reading.is_ready(wait=waits):
                    return
                try:
                    self._read(reading)
                except NonFiniteError:
                    # Had it been read at once, the later ones would not have run to raise again.
                    with suppress(NonFiniteError):
                        self.read_calls(wait=True, settles=False)
                    raise

    def _has_update_ahead(self, run: Run) -> bool:
        """A frozen part's NaN reaches that too, so the two are read together, and raise once."""
        return bool(self._updates_of(run)) or (run.counter.has_stepped and _is_in_mid_step(run))

    def read_updates(
        self, run: Run, until: float = math.inf, *, alone: bool = False, waiting: Step | None = None
    ) -> Outcome:
        """Oldest first, up to that round or to one that was held, and all later ones with it.

        If this rank may be `alone` in asking and others must act with it, it only mends buffers.
        Likewise in the middle of a later step, which has used them and so must be held too.
        A step that is `waiting` for its own update is held with them.
        """
        outcome = Outcome()
        for gated in self._updates_of(run):
            if gated.round > until:
                break
            later: list[Reading] = []
            if gated.is_held():
                behind = list(self.unread)[self.unread.index(gated) + 1 :]
                later = [reading for reading in behind if run in reading.sealed.numbers]
                if alone and (gated.votes or _is_in_mid_step(run)):
                    gated.restore_buffers()
                    self._discard([r for r in later if r.sealed.ending is Ending.CALL])
                    return Outcome(dropped=True)
                gated.lose([r for r in later if r.lag is not None], waiting is not None)
                if waiting is not None:
                    waiting.restore_buffers()  # it may have modules that the held step did not
            try:
                if not gated.votes:  # as in `submit`
                    self.read_calls(wait=True, settles=False)
            finally:
                outcome = self._read(gated, later)
            if later:
                break
        return outcome

    def forget(self, wanted: Callable[[Sealed], bool]) -> None:
        self._discard([reading for reading in list(self.unread) if wanted(reading.sealed)])

    def _append(self, reading: Reading) -> None:
        if reading.sealed.step is not None:
            self._hold(reading.sealed.step)
        self.unread.append(reading)

    def _updates_of(self, run: Run) -> list[Gated]:
        unread: list[Any] = list(self.unread)
        return [r for r in unread if r.lag is not None and run in r.sealed.numbers]

    def _looks_before(self, sealed: Sealed) -> list[Reading]:
        """At what earlier updates have left. Their harms count towards this verdict."""
        looks = (r for r in list(self.unread) if r.sealed.ending is Ending.UPDATED)
        shared = (r for r in looks if not sealed.numbers.keys().isdisjoint(r.sealed.numbers))
        return list(filter(self._claim, shared))

    def _read(self, reading: Reading, lost: Sequence[Reading] = ()) -> Outcome:
        if not self._claim(reading):
            return Outcome()
        try:
            return self._apply(reading.sealed, reading.read([]))
        finally:
            self._release_step_of(reading)
            self._discard(lost)

    def _discard(self, readings: Sequence[Reading]) -> None:
        for reading in filter(self._claim, readings):
            self._release_step_of(reading)

    def _claim(self, reading: Reading) -> bool:
        """False if another thread was quicker."""
        try:
            self.unread.remove(reading)
        except ValueError:
            return False
        return True

    def _release_step_of(self, reading: Reading) -> None:
        if reading.sealed.step is not None:
            self._release(reading.sealed.step)


def _is_in_mid_step(run: Run) -> bool:
    """An evaluation with gradients leaves a step open too, whose calls are all in eval mode."""
    if (step := run.step) is None:
        return False
    return bool(step.backwards) or not step.calls or any(call.training for call in step.calls)
