"""A step, with the notes that a replay needs."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from nancheck._capture.context import RandomState
from nancheck._capture.sites import Site
from nancheck._capture.tape import Call, Entry, Kind, Tape, Value
from nancheck._step.buffers import Buffer, Snapshot
from nancheck._step.records import ModuleCall, RecordLog
from nancheck._step.state import Run, Stage, Step, Suspect
from nancheck._step.watch import Watch

MAX_ENTRIES = 50_000


def _is_buffer(watches: Iterable[Watch], tensor: Tensor) -> bool:
    return any(id(tensor) in watch.buffers.ids for watch in watches)


class Recording(Step):
    def __init__(self, watch: Watch, log: RecordLog | None = None) -> None:
        super().__init__(log or RecordLog())
        self.outside = watch.settings.outside
        self.snapshots: dict[Watch, Snapshot | None] = {}
        # No method, which would leave every step to the garbage collector.
        self.is_buffer = partial(_is_buffer, self.snapshots)
        self.tape = Tape(watch.settings.replay_bytes, self.is_buffer)

    def include(self, watch: Watch, *, copy_buffers: bool) -> None:
        if self.snapshots.get(watch) is None:
            sweep = self.log.table if watch.sweeping else None
            self.snapshots[watch] = watch.buffers.snapshot(sweep) if copy_buffers else None

    def random_state(self, *, quick: bool = True) -> RandomState:
        devices = {device for watch in self.snapshots for device in watch.devices}
        generators = (generator for watch in self.snapshots for generator in watch.generators)
        return RandomState(devices, generators, quick=quick)

    def new_entry(
        self, kind: Kind, function: Callable[..., Any], site: Site, args: Any, kwargs: Any
    ) -> Entry:
        entry = Entry(kind, function, site)
        entry.after_backward = self.stage is Stage.BACKWARD
        self.tape.freeze(entry, args, kwargs)
        return entry

    def losses_among(self, tensors: Iterable[Tensor]) -> list[Suspect]:
        """Record the scalars."""
        write, value_of = self.log.table.write, self.tape.value_of
        return [Suspect(True, write(t), value_of(t)) for t in tensors if is_scalar(t)]

    def unused_outputs(self) -> set[int]:
        """The slots of those that no code outside has taken, such as the logits beside a model's
        own loss. Their gradient is large, and comes from inside, so only a sweep records it."""
        if not self.sees_all_code() or self.tape.has_gaps or self.calls[-1].deep:
            return set()
        call = cast("Call", self.calls[-1])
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

    def buffers_before(self, watch: Watch | None = None) -> list[tuple[Tensor, Tensor]]:
        """Each buffer that was copied, of one model or all, with its values before the step."""
        snapshots = (s for w, s in self.snapshots.items() if s and watch in (None, w))
        return [(b.tensor, c) for s in snapshots for b, c in zip(s.buffers, s.copies, strict=True)]

    def can_restore(self, buffers: list[Buffer]) -> bool:
        snapshots = filter(None, self.snapshots.values())
        return {b.name for b in buffers} <= {b.name for s in snapshots for b in s.buffers}

    def is_full(self, share: float = 1.0) -> bool:
        return len(self.tape.entries) >= share * MAX_ENTRIES or super().is_full(share)

    def is_heavy(self) -> bool:
        return self.tape.bytes > self.tape.byte_limit / 2

    def sees_all_code(self) -> bool:
        return self.outside and bool(self.calls) and not (self.in_graph or self.is_full())

    def snapshot_of(self, run: Run) -> Snapshot | None:
        return self.snapshots.get(cast("Watch", run))

    def forget_before(self, call: ModuleCall) -> None:
        if isinstance(call, Call) and call in self.tape.entries:
            self.tape.drop_before(call)
            self.log.keep_only(set(self.tape.entries))

    def clear_notes(self) -> None:
        for watch in self.snapshots:
            watch.links_inside |= self.tape.has_gaps and self.outside
        self.tape.clear()
        self.log.clear()
        self.snapshots.clear()


def notes_of(step: Step | None) -> Recording:
    """The layer below makes no other kind of step, but cannot name this one."""
    assert isinstance(step, Recording)
    return step


def is_scalar(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and not tensor.is_nested and tensor.numel() == 1
