"""A model that generates is called for each token, and on a CPU a call's records are then dear.

So after a healthy token, `csrc/glances.cpp` only glances at the calls like it. A glance keeps what
a replay needs, and scans the outputs. If they hold a NaN or inf, or anything else has happened, the
call is recorded after all, from what was kept. Any recorded call ends the glances, so none comes
while a step is open. A device's outputs cannot be read without a wait, and a warning about
float16's limit needs the blocks, so such calls are always recorded.
"""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nancheck import _torch
from nancheck._capture.context import RandomState
from nancheck._capture.tape import OBJECT_COPY_BYTES, Call
from nancheck._capture.trees import tensors_in
from nancheck._faults import contained
from nancheck._hooks.attention import attention
from nancheck._hooks.probes import Probe, probe_of
from nancheck._hooks.threads import machine, traffic
from nancheck._ops import binary
from nancheck._ops.pieces import is_plain
from nancheck._ops.table import read_records
from nancheck._step.watch import Watch

_MAX_HELD_BYTES = 2**20

# A glance needs the same answers as the recorded call before it had.
_QUESTIONS = (
    torch.is_grad_enabled,
    _torch.has_forward_mode,  # which a custom Function's forward has not
    partial(torch.is_autocast_enabled, "cpu"),
    _torch.count_modes,
    _torch.count_dispatch_modes,
    _torch.jit_trace,
)

# Takes the probe, the copies of the arguments, what mends the call, and its output or its error.
Record = Callable[[Probe, Any, Callable[[Call], None], Any, Exception | None], None]


class Routine:
    """What the glances at one module share. It holds while no attribute inside has changed."""

    __slots__ = (
        "_record",
        "_saved",
        "_state",
        "answers",
        "containers",
        "count",
        "known",
        "mark",
        "modules",
        "names",
        "outlived_a_call",
        "questions",
        "readers",
        "room",
        "traffic",
        "uses_threads",
    )

    def __init__(self, model: nn.Module, arguments: Any, watch: Watch, record: Record) -> None:
        self.modules: list[weakref.ref[nn.Module]] = []
        self._saved: list[dict[str, Any] | bool] = []
        self.containers: list[object] = []  # lists and dicts, of which `_saved` has copies
        self._record = record
        for module in model.modules():
            if (probe := probe_of(module)) is None:
                continue
            if isinstance(saved := probe.attributes_of(module), dict):
                live = vars(module)
                self.containers += [live[name] for name in saved if saved[name] is not live[name]]
            elif module is not model:
                continue
            self.modules.append(weakref.ref(module))
            self._saved.append(saved)
        self.mark = binary.module.fingerprint(self.modules, self.containers)
        self.known = (watch.buffers.ids,)
        self.room = min(watch.settings.replay_bytes, sys.maxsize)
        self.outlived_a_call = self.uses_threads = False
        # Each with its record, and whether it is the model's. An argument may be replaced.
        own = [*tensors_in(self._saved, True), *model.buffers()]
        state = own + tensors_in(arguments, True)
        self._state = [
            (weakref.ref(tensor), bytes(record), index < len(own))
            for index, (tensor, record) in enumerate(zip(state, read_records(state), strict=True))
        ]

    def suits(self) -> bool:
        """Asked after the next recorded call. Not if that has changed a state, since only the
        blocks' records can then vouch for a replay. Nor if this keeps much memory alive."""
        held = 0
        while self._state:
            reference, before, is_own = self._state.pop()
            if (tensor := reference()) is None:
                if is_own:
                    return False
            elif bytes(read_records([tensor])[0]) != before:
                return False
            elif is_own and is_plain(tensor) and id(tensor) not in self.known[0]:
                held += tensor.nbytes
        return held <= _MAX_HELD_BYTES

    @property
    def function(self) -> Any:
        """In `traffic`, it stands for the call."""
        return self.modules[0]()

    def holds(self) -> bool:
        return self.mark == binary.module.fingerprint(self.modules, self.containers)

    def expect(self, watch: Watch, args: Any, kwargs: Any) -> None:
        self.readers = RandomState.readers(watch.generators)
        self.count, self.names = len(args), tuple(kwargs)
        self.questions = *_QUESTIONS, traffic.replay.locked
        self.answers = *(ask() for ask in _QUESTIONS), False
        self.traffic = traffic.inside, traffic.calls
        binary.module.allow_glances(self, watch.every - 1)

    @_torch.never_compiled
    def record(self, data: Any, random: Any, output: Any, error: Exception | None) -> None:
        def mend(call: Call) -> None:
            assert call.random is not None
            call.random.take_readings(random)
            call.was_glanced_at, call.uses_threads = True, self.uses_threads
            for reference, saved in zip(self.modules, self._saved, strict=True):
                if (module := reference()) is not None:
                    call.saved[module] = saved

        if (probe := probe_of(self.function)) is not None:
            self._record(probe, data[0], mend, output, error)


@contained("ending a call")
def allow(probe: Probe, call: Call, arguments: Any, output: Any, record: Record) -> None:
    """After a call that stood alone, and was recorded."""
    if binary.missing or len(probe.watches) != 1:
        return
    (args, kwargs), (watch,) = arguments, probe.watches
    is_unusual = call.training or call.is_compiled or call.borrows_weights or call.uses_threads
    if is_unusual or probe.has_met_half or watch.devices or watch.every == 1:
        return
    if not any(map(_is_token, (*args, *kwargs.values()))):
        return
    if attention.stretches_left or not machine.needs_no_record(watch):
        return
    routine = probe.routine
    if routine is False or not binary.module.is_plainly_finite(output):
        return
    if routine is None or routine.uses_threads or not routine.holds():
        # A model that changes its attributes in each call would pay for a routine in each.
        is_futile = routine is not None and not routine.outlived_a_call
        probe.routine = not is_futile and Routine(call.function, arguments, watch, record)
    elif routine.suits():
        attention.calls_left = 0  # the notes between tokens would cost more than the glances
        routine.expect(watch, args, kwargs)
    else:
        probe.routine = False


def _is_token(value: object) -> bool:
    """One for each sequence."""
    return type(value) is Tensor and value.dtype is torch.int64 and value.shape[1:] == (1,)


if not binary.missing:
    binary.module.attach_glances(Routine, OBJECT_COPY_BYTES)
