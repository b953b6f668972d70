"""Everything noted about one step. Models that train in one loop share it.

The life of a step
------------------
                 call with gradients          backward that reaches a model
    (no recording) ------------------> FORWARD <=============================> GRADIENTS
                                          |      next call with gradients          |
                                          +-------------------+--------------------+
                                                              v
                                                            CLOSED

FORWARD    All torch code outside the model is noted: it may be part of the loss.
GRADIENTS  Only code that touches a gradient or a noted tensor is: the rest is loading data.
CLOSED     Reached at an optimizer's or scaler's step, just before the update, once the records have
           been judged. Also at the end of a backward pass if there is no optimizer, and at the next
           call if the step was given up or has grown too long.

A call without gradients is judged as it returns. It joins a recording in FORWARD, since it may
compute a target, and otherwise has one to itself.
"""

import enum
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nancheck._capture.context import RandomState
from nancheck._capture.sites import Site
from nancheck._capture.tape import Call, Entry, Kind, Tape, Value
from nancheck._ops.record import NAN, NONFINITE, POSINF, Records
from nancheck._step.buffers import Buffer, Snapshot
from nancheck._step.harm import Harm, Sign
from nancheck._step.records import MAX_LABELS, RecordLog
from nancheck._step.watch import Watch

MAX_ENTRIES = 50_000
_MAX_BACKWARDS = 4096
# Evaluation with gradients on leaves calls that no backward will reach. This many are tolerated.
_MAX_ABANDONED = 8


class Stage(enum.Enum):
    FORWARD = enum.auto()
    GRADIENTS = enum.auto()
    CLOSED = enum.auto()


class Suspect(NamedTuple):
    """A tensor that is harm if its record says so."""

    sign: Sign
    slot: int
    value: Value | None
    # For a scalar that the user's code only looked at: it was a loss if this call was given up.
    looked_at_after: Call | None = None


def _is_buffer(watches: Iterable[Watch], tensor: Tensor) -> bool:
    return any(id(tensor) in watch.buffers.ids for watch in watches)


class Recording:
    def __init__(self, watch: Watch) -> None:
        self.stage = Stage.FORWARD
        self.outside = watch.settings.outside
        self.log = RecordLog()
        self.snapshots: dict[Watch, Snapshot | None] = {}
        # No method, which would leave every step to the garbage collector.
        self.is_buffer = partial(_is_buffer, self.snapshots)
        self.tape = Tape(watch.settings.replay_bytes, self.is_buffer)
        self.calls: deque[Call] = deque()  # those with gradients, but for abandoned ones in front
        self.suspects: list[Suspect] = []
        self.scaled_losses: list[Suspect] | None = None  # since the last backward pass
        self.scaled = False
        self.scale: float | None = None  # the loss scaler's, known at its step
        self.scale_floor = 0.0
        self.reported = False  # and the run goes on regardless
        self.evaluates = False  # with gradients on, for so long that a sweep should not go on
        self.observed = False  # ahead of its verdict
        self.in_graph = False  # it began inside a compiled graph
        self.weights_moved = False  # by the user's code or the optimizer, during the step
        self.buffer_slots: dict[Watch, tuple[list[Buffer], slice]] = {}
        self.backwards = 0  # that reached a model, since the last update
        self.discarded = False  # gradients were cleared with no update
        self.updates = 0  # that this recording outlived
        self._abandoned = 0
        self._holders = 1

    def join(self, watch: Watch, *, copy_buffers: bool) -> None:
        if self.snapshots.get(watch) is None:
            self.snapshots[watch] = watch.buffers.snapshot() if copy_buffers else None

    def random_state(self, *, quick: bool = True) -> RandomState:
        devices = {device for watch in self.snapshots for device in watch.devices}
        return RandomState(
            devices, (g for watch in self.snapshots for g in watch.generators), quick=quick
        )

    def new_entry(
        self, kind: Kind, function: Callable[..., Any], site: Site, args: Any, kwargs: Any
    ) -> Entry:
        entry = Entry(kind, function, site)
        entry.after_backward = self.stage is Stage.GRADIENTS
        self.tape.freeze(entry, args, kwargs)
        return entry

    def suspect(self, tensor: Tensor, looked_at_after: Call | None = None) -> Suspect:
        slot = self.log.table.write(tensor)
        return Suspect(Sign.LOSS, slot, self.tape.value_of(tensor), looked_at_after)

    def note_call(self, call: Call) -> None:
        """A call with gradients has returned."""
        self.calls.append(call)
        self.stage = Stage.FORWARD
        for watch in self.snapshots:
            watch.recording = self

    def note_look(self, scalar: Tensor) -> None:
        if self.stage is Stage.FORWARD and self.calls and len(self.suspects) < MAX_ENTRIES:
            self.suspects.append(self.suspect(scalar, self.calls[-1]))

    def note_backward(self, losses: list[Suspect], keeps_graph: bool) -> None:
        """A backward pass reached a model, so the scalars looked at before it were only metrics."""
        latest = self.calls[-1] if self.calls else None
        while self.suspects and latest is not None and self.suspects[-1].looked_at_after is latest:
            self.suspects.pop()
        self.suspects += losses
        self._count_backward()
        if not keeps_graph:
            self.stage = Stage.GRADIENTS

    def unused_outputs(self) -> set[int]:
        """The slots of those that no code outside has taken, such as the logits beside a model's
        own loss. Their gradient is large, and comes from inside, so only a sweep records it."""
        if not self.sees_all_code() or self.tape.has_gaps or (call := self.calls[-1]).deep:
            return set()
        slots = dict(zip(call.output_values, call.output_slots, strict=False))
        used = {value for value in call.results.values() if value.last_use is not None}
        if not used or not used <= slots.keys() or None in slots:
            return set()  # the gradient may come in by a side door, such as an attribute
        return set(call.output_slots) - {slots[value] for value in used}

    def note_returning_gradient(self, output: Value, gradient: Tensor) -> None:
        entry = self.new_entry(Kind.BACKWARD, torch.autograd.backward, Site(), (gradient,), {})
        given: Any = entry.arguments[0][0]
        given.computed = True
        entry.arguments, output.last_use = ((output, given), {}), entry
        self.tape.append(entry)
        self._count_backward()

    def _count_backward(self) -> None:
        self.backwards += 1
        for watch in self.snapshots:
            watch.clips.clear()

    def awaits_backward(self) -> bool:
        return any(call.awaits_backward() for call in self.calls)

    def is_full(self, share: float = 1.0) -> bool:
        return (
            len(self.tape.entries) >= share * MAX_ENTRIES
            or len(self.log.table) >= share * MAX_LABELS
            or self.backwards >= share * _MAX_BACKWARDS
        )

    def pass_abandoned_calls(self) -> bool:
        """Return whether there were any."""
        before = self._abandoned
        while self.calls and not (self.calls[0].got_gradient or self.calls[0].awaits_backward()):
            self.calls.popleft()
            self._abandoned += 1
        self.evaluates |= self._abandoned > _MAX_ABANDONED // 2
        return self._abandoned > before

    def forget_abandoned_calls(self) -> None:
        crowded = self._abandoned >= _MAX_ABANDONED or self.tape.bytes > self.tape.byte_limit / 2
        if self._abandoned and crowded and self.calls and self.calls[0] in self.tape.entries:
            self.tape.drop_before(self.calls[0])
            self.log.keep_only(set(self.tape.entries))
            self._abandoned = 0

    def suspected_harms(
        self, records: Records, steps: dict[Watch, int], *, final: bool
    ) -> Iterator[Harm]:
        """Each suspect is judged once. Unless `final`, one whose call may go on is kept."""
        suspects, self.suspects = self.suspects, []
        harms = []
        for suspect in suspects:
            record, call = records[suspect.slot], suspect.looked_at_after
            if call is None:
                harmful = record[NONFINITE if suspect.sign is Sign.LOSS else NAN]
            elif call.awaits_backward() and not final:
                self.suspects.append(suspect)
                continue
            else:
                # In evaluation a metric may be NaN; the model's own outputs may not.
                trusted = call.training or records[call.output_slots, NAN].any()
                harmful = trusted and not call.got_gradient and (record[NAN] or record[POSINF])
            if harmful:
                harms.append(Harm(suspect.sign, steps, self, suspect.slot, suspect.value))
        return iter(harms)

    def buffers_before(self, watch: Watch | None = None) -> list[tuple[Tensor, Tensor]]:
        """Each buffer that was copied, of one model or all, with its values before the step."""
        snapshots = (s for w, s in self.snapshots.items() if s and watch in (None, w))
        return [(b.tensor, c) for s in snapshots for b, c in zip(s.buffers, s.copies, strict=True)]

    def can_restore(self, buffers: list[Buffer]) -> bool:
        copied = {
            b.name for snapshot in self.snapshots.values() if snapshot for b in snapshot.buffers
        }
        return all(buffer.name in copied for buffer in buffers)

    def scale_is_low(self) -> bool:
        """Whether a skipped step is worth looking into."""
        return self.scale is not None and self.scale <= max(1.0, self.scale_floor)

    def sees_all_code(self) -> bool:
        """Whether the noting mode has been on since the backward pass."""
        return self.outside and bool(self.calls) and not (self.in_graph or self.is_full())

    def upcoming_steps(self) -> dict[Watch, int]:
        return {watch: watch.counter.next for watch in self.snapshots if not watch.closed}

    def hold(self) -> "Recording":
        """Keep the notes past `close`, until a matching `release`."""
        self._holders += 1
        return self

    def close(self) -> None:
        if self.stage is Stage.CLOSED:
            return
        self.stage, self.log.open = Stage.CLOSED, False
        for watch in self.snapshots:
            watch.links_inside |= self.tape.has_gaps and self.outside
            if watch.recording is self:
                watch.recording = None
        self.release()

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self.tape.clear()
            self.log.clear()
            self.snapshots.clear()
            self.calls.clear()
            self.suspects.clear()


def is_scalar(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and not tensor.is_nested and tensor.numel() == 1
