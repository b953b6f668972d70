"""Notes of the code that runs before the model. They matter only if its input is non-finite."""

import weakref
from typing import Any

from torch import Tensor, nn

from nancheck import _torch
from nancheck._capture.context import RandomState
from nancheck._capture.recording import Recording
from nancheck._capture.tape import Call, Entry, Given, State, Value
from nancheck._capture.trees import Copier, leaves
from nancheck._step.records import RecordLog
from nancheck._step.watch import Watch

_KEPT = Tensor, Entry, Value  # as they are, in the copy of a finding
_MAX_ENTRIES = 4096


class OtherModule:
    """The call of an unwatched module. Notes must not keep an encoder that the user has deleted."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.name = weakref.ref(module), type(module).__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (module := self.module()) is None:
            raise ReferenceError(f"the {self.name} has been deleted")
        return _torch.plain_call(module)(*args, **kwargs)


def _weakly(leaf: Any, in_object: bool) -> Any:
    return weakref.ref(leaf) if isinstance(leaf, nn.Module) else leaf


def _strongly(leaf: Any, in_object: bool) -> Any:
    return leaf() if isinstance(leaf, weakref.ref) else leaf


class Prelude(Recording):
    """It is no step, and lives as long as the thread or a step refers to it."""

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch, RecordLog(capacity=1))
        self.devices = watch.devices
        self.tends_weights = False  # the loop has been seen to read them, or their gradients
        self.weight_addresses: set[int] | None = None
        self.writes: list[Entry] = []
        self.findings: dict[Value, Any] = {}  # for outputs of the model that are known to hold NaN
        self.picked: set[Entry | None] = set()  # whose results rows were taken from, in this step
        self.is_carried = False  # into the next step
        self._older = 0  # entries, from before this step

    def is_in_use(self) -> bool:
        return bool(self.picked or self.is_carried)

    def carry_on(self) -> None:
        """After a backward pass. The loop may go on taking minibatches from the same tensors."""
        picked, self.picked, recent = self.picked, set(), self.tape.entries[self._older :]
        self.is_carried = bool(picked)
        if picked and recent and self._older and picked <= set(recent):
            self.tape.drop_before(recent[0])
            self.writes, self.findings = [write for write in self.writes if write in recent], {}
        self._older = len(self.tape.entries)

    def __del__(self) -> None:
        self.tape.clear()

    def clear_notes(self) -> None:
        super().clear_notes()
        self.writes, self.findings = [], {}

    def random_state(self, *, quick: bool = True) -> RandomState:
        return RandomState(self.devices, (), quick=quick)

    def has_room(self) -> bool:
        return len(self.tape.entries) < _MAX_ENTRIES and not self.tape.over_limit

    def explain(self, tensor: Tensor, source: Entry, finding: Any) -> None:
        given = Given(source, tensor, computed=False)
        given.tensor = tensor.detach()
        self.tape.bytes += tensor.nbytes
        self.tape.name(tensor, given)
        # These notes belong to the thread, and must not keep the model alive.
        if isinstance(source, Call):
            source.let_go()
        self.findings[given] = Copier((nn.Module, *_KEPT), _weakly).copy(finding)

    def finding_for(self, value: Value) -> Any:
        return Copier((weakref.ref, *_KEPT), _strongly).copy(self.findings[value])

    def entries_behind(self, value: Value) -> list[Entry]:
        """Those that it depends on, in order. A write through another view of it counts too."""
        needed = ancestors(value.source)
        for write in self.writes:
            target = next(values_of(write), None)
            if target is not None and not needed.isdisjoint(ancestors(_maker(target))):
                needed |= ancestors(write)
        return [entry for entry in self.tape.entries if entry in needed]


def values_of(entry: Entry) -> Any:
    found = leaves(entry.arguments, objects=True, stop_at=Value)
    return (leaf for _, leaf in found if isinstance(leaf, Value))


def _maker(value: Value) -> Entry | None:
    return None if isinstance(value, Given | State) else value.source


def ancestors(entry: Entry | None) -> set[Entry]:
    found: set[Entry] = set()
    pending = [entry]
    while pending:
        if (entry := pending.pop()) is not None and entry not in found:
            found.add(entry)
            pending += map(_maker, values_of(entry))
    return found
