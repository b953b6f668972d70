"""Where each thread stands in nancheck's hooks, and the one machine that they all send events to.

Only forward code consults `thread`. Backward may run on autograd's own threads, so its hooks hold
their log directly, and the calls that checkpointing repeats there are known by `in_backward`.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nancheck import _torch
from nancheck._capture.recording import Recording
from nancheck._hooks.attention import attention
from nancheck._hooks.by_hand import Hold
from nancheck._hooks.runner import Runner
from nancheck._ops import binary
from nancheck._step.gate import start_reading
from nancheck._step.machine import Machine
from nancheck._step.records import ModuleCall, RecordLog
from nancheck._step.state import Run


class _Thread(threading.local):
    runner: Runner | None = None  # inside a call of a watched module
    early_log: RecordLog | None = None  # checks made before the step began
    busy = False  # inside something that the tape holds as a whole, or inside a replay
    replaying = False
    in_state_dict = False
    hold: Hold | None = None  # from a dropped step with no optimizer to the next step


def _new_recording(run: Run) -> Recording:
    log, thread.early_log = thread.early_log, None
    recording = Recording(run, log)  # type: ignore[arg-type]
    if (prelude := attention.take()) is not None:
        recording.follow(prelude)
    return recording


end_glances: Callable[[], object] = bool if binary.missing else binary.module.end_glances


def forget_this_thread() -> None:
    end_glances()
    vars(thread).clear()
    vars(machine.thread).clear()
    attention.calls_left = attention.stretches_left = 0


def _begin_child() -> None:
    """A data loader's worker must not go on noting its parent's step, or wait for its threads."""
    forget_this_thread()
    vars(traffic).update(vars(_Traffic()))


thread, machine = _Thread(), Machine(_new_recording, start_reading)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_begin_child)


class _Traffic:
    """A replay swaps modules' attributes, so no other thread may be inside a watched call.

    Every wait has a limit, because a forward may itself hand a module to another thread.
    """

    def __init__(self) -> None:
        self.inside: set[int] = set()
        self.calls: dict[int, ModuleCall] = {}  # the outermost ones, by thread
        self._open = threading.Event()
        self._open.set()
        self.replay = threading.Lock()

    def enter(self) -> None:
        me = threading.get_ident()
        self.inside.add(me)
        while self.replay.locked() and not self._open.is_set():
            self.inside.discard(me)
            opened = self._open.wait(_CALL_PATIENCE)
            self.inside.add(me)
            if not opened:
                return

    @_torch.never_compiled
    def leave(self) -> None:
        self.inside.discard(me := threading.get_ident())
        self.calls.pop(me, None)

    @contextmanager
    def stopped(self) -> Iterator[bool]:
        """Yields whether the other threads did stop."""
        with self.replay:
            self._open.clear()
            end_glances()
            try:
                me, deadline = {threading.get_ident()}, time.monotonic() + _REPLAY_PATIENCE
                while self.inside.copy() - me and time.monotonic() < deadline:
                    time.sleep(0.001)
                yield not self.inside.copy() - me
            finally:
                self._open.set()


_CALL_PATIENCE, _REPLAY_PATIENCE = 60.0, 5.0  # seconds
traffic = _Traffic()
