"""A step, with the notes that a replay needs."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from itertools import takewhile
from numbers import Real
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor

from nancheck._capture.context import RandomState
from nancheck._capture.sites import Site
from nancheck._capture.tape import Call, Entry, Given, Kind, Tape, Value
from nancheck._capture.trees import leaves, tensors_in
from nancheck._ops.pieces import unwrapped
from nancheck._step.buffer_set import BufferSet
from nancheck._step.buffers import Snapshot
from nancheck._step.records import ModuleCall, RecordLog
from nancheck._step.state import Run, Stage, Step, Suspect
from nancheck._step.watch import Watch

MAX_ENTRIES = 50_000
_MAX_PRELUDES = 256
HANDS_OUT_MODULES = "its forward hands modules to other threads"


def _is_buffer(watches: Iterable[Watch], tensor: Tensor) -> bool:
    return any(id(tensor) in watch.buffers.ids for watch in watches)


class Recording(Step):
    # While an update waits for them: the parameters that have some, and an engine's own.
    ready_gradients: tuple[list[Tensor], list[Tensor]] | None = None

    def __init__(self, watch: Watch, log: RecordLog | None = None) -> None:
        super().__init__(log or RecordLog())
        self.outside = watch.settings.outside
        self.snapshots: dict[Watch, Snapshot | None] = {}
        self.outsiders: dict[BufferSet, Snapshot] = {}  # of unwatched modules
        self.outsiders_in_step: set[BufferSet] = set()  # the others were called only before it
        # No method, which would leave every step to the garbage collector.
        self.is_buffer = partial(_is_buffer, self.snapshots)
        self.tape = Tape(watch.settings.replay_bytes, self.is_buffer)
        # What a replay has seen forward write to, and of which there is no copy. By name.
        self.written: dict[Watch, dict[str, Tensor]] = {}
        self.preludes: list[Recording] = []  # the notes of code before the model

    def follow(self, prelude: "Recording") -> None:
        """Its results may come into this step."""
        if prelude not in self.preludes[-1:]:
            self.preludes.append(prelude)
            self.tape.earlier.append(prelude.tape)

    def trim_preludes(self) -> None:
        """The step's own notes come first in `replay_bytes`."""
        excess = sum(tape.bytes for tape in self.tape.earlier) - self.tape.byte_limit
        if excess + self.tape.bytes > 0 or len(self.preludes) > _MAX_PRELUDES:
            for prelude in self.preludes:
                prelude.tape.clear()
                prelude.tape.over_limit = True
            self.preludes.clear()
            self.tape.earlier.clear()

    def include(self, watch: Watch, to_copy: BufferSet | None) -> None:
        if self.snapshots.setdefault(watch, None) is None and to_copy is not None:
            if to_copy is watch.buffers and to_copy.is_outdated():
                watch.refresh()
            with to_copy.turn:
                self.snapshots[watch] = to_copy.snapshot(self.log.table, sweep=watch.sweeping)

    def buffer_ids(self) -> list[set[int]]:
        return list(map(attrgetter("buffers.ids"), self.snapshots))

    def random_state(self, *, quick: bool = True) -> RandomState:
        devices, generators = set(), []
        for watch in self.snapshots:
            devices.update(watch.devices)
            generators += watch.generators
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
        scalars, losses = list(filter(is_scalar, tensors)), []
        for tensor, values in zip(scalars, unwrapped(scalars), strict=True):
            losses.append(Suspect(True, self.log.table.write(values), self.tape.value_of(tensor)))
        return losses

    def unused_outputs(self) -> set[int]:
        """The slots of those that no code outside has taken, such as the logits beside a model's
        own loss. Their gradient is large, and comes from inside, so only a sweep records it."""
        call: Any = self.calls[-1] if self.calls else None
        if call is None or len(call.output_slots) < 2 or call.deep or call.module_id in call.part:
            return set()
        if self.tape.has_gaps or not self.sees_all_code():
            return set()
        slots = dict(zip(call.output_values, call.output_slots, strict=False))
        used = set(filter(attrgetter("last_use"), call.results.values()))
        if not used or not used <= slots.keys() or None in slots:
            return set()  # the gradient may come in by a side door, such as an attribute
        return set(call.output_slots) - set(map(slots.__getitem__, used))

    def note_returning_gradient(self, output: Value, gradient: Tensor) -> None:
        entry = self.new_entry(Kind.BACKWARD, torch.autograd.backward, Site(), (gradient,), {})
        given: Any = entry.arguments[0][0]
        given.computed = True
        entry.arguments, output.last_use = ((output, given), {}), entry
        self.tape.append(entry)

    def buffers_before(self, watch: Watch | None = None) -> list[tuple[Tensor, Tensor]]:
        """Each buffer that was copied, of one model or all, with its values before the step."""
        snapshots = [s for w, s in self.snapshots.items() if s and watch in (None, w)]
        return [(b.tensor, c) for s in snapshots for b, c in zip(s.buffers, s.copies, strict=True)]

    def is_full(self, share: float = 1.0) -> bool:
        return len(self.tape.entries) >= share * MAX_ENTRIES or super().is_full(share)

    def size(self) -> int:
        """In bytes, with the copies of buffers."""
        return self.tape.bytes + sum(copy.nbytes for _, copy in self.buffers_before())

    def is_heavy(self) -> bool:
        return self.tape.bytes > self.tape.byte_limit / 2

    def sees_all_code(self) -> bool:
        return self.outside and bool(self.calls) and not (self.in_graph or self.is_full())

    def is_scaled_by_hand(self, loss: Suspect) -> bool:
        has_half = torch.float16 in map(itemgetter(1), (*self.log.outputs, *self.log.gradients))
        return has_half and self.sees_all_code() and _has_scale(loss.value)

    def micro_batches_left(self) -> int:
        last: Any = self.calls[-1]
        since = takewhile(lambda entry: entry is not last, reversed(self.tape.entries))
        begins_anew = self.updates or any(entry.kind is Kind.CLEAR for entry in since)
        return 0 if begins_anew or not last.training else self.left_out + 1

    def batch_size(self) -> int:
        if not self.calls or not isinstance(call := self.calls[0], Call):
            return 0
        if first := tensors_in(call.data, False, 1):
            return first[0].numel()
        given = (
            leaf.tensor
            for _, leaf in leaves(call.arguments, stop_at=Value)
            if isinstance(leaf, Given)
        )
        return next((tensor.numel() for tensor in given if tensor is not None), 0)

    def why_no_replay(self) -> str | None:
        if self.in_graph:
            return "the model runs as part of a larger compiled graph"
        if any(call.uses_threads for call in self.calls):
            return HANDS_OUT_MODULES
        over = self.tape.over_limit
        return f"its inputs are larger than replay_bytes={self.tape.byte_limit}" if over else None

    def snapshot_of(self, run: Run) -> Snapshot | None:
        return self.snapshots.get(run)  # type: ignore[call-overload, no-any-return]

    def restore_buffers(self) -> None:
        for snapshot in filter(None, () if self.is_superseded else self.snapshots.values()):
            snapshot.restore()

    def forget_before(self, call: ModuleCall) -> None:
        if isinstance(call, Call) and call in self.tape.entries:
            self.tape.drop_before(call)
            self.log.keep_only(set(self.tape.entries))

    def clear_notes(self) -> None:
        for watch in self.snapshots:
            watch.links_inside |= self.tape.has_gaps and self.outside
        self.tape.clear()
        self.log.clear()
        self.preludes.clear()
        self.snapshots.clear()
        self.outsiders, self.outsiders_in_step, self.written = {}, set(), {}


def _has_scale(value: object) -> bool:
    """Whether it is a product with a power of two, or with a tensor that came into the step."""
    if type(value) is not Value or value.source is None:
        return False
    name, operands = getattr(value.source.function, "__name__", ""), value.source.arguments[0]
    if "mul" in name and any(
        isinstance(factor, Given) or (isinstance(factor, Real) and _is_power_of_two(factor))
        for factor in operands
    ):
        return True
    return ("mul" in name or "div" in name) and any(map(_has_scale, operands))


def _is_power_of_two(number: Any) -> bool:
    return number > 1 and math.frexp(number)[0] == 0.5


def notes_of(step: Step | None) -> Recording:
    """The layer below makes no other kind of step, but cannot name this one."""
    assert isinstance(step, Recording)
    return step


def is_scalar(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and not tensor.is_nested and tensor.numel() == 1
