"""A table of records, with a label that says what each one measured.

`csrc/records.cpp` takes over the methods that a module's call and its gradient run. Those here are
for an installation without the compiled module, and `tests/test_probes.py` holds them equal.
"""

import enum
import weakref
from _thread import RLock
from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nancheck import _faults, _torch
from nancheck._ops import binary
from nancheck._ops.pieces import is_plain
from nancheck._ops.record import ABSMIN, ZEROS
from nancheck._ops.table import Table

# A recurrent cell can run a block very often in one step. Later calls go unrecorded.
MAX_LABELS = 2**17
# A value is faint if it is at most this many times the smallest number of its type.
FAINT = 4
_FAINT_HALF = FAINT * 2.0**-24


class Role(enum.Enum):
    INPUT = "input"
    OUTPUT = "output"
    GRADIENT = "gradient at the output"
    CHECK = "check"


_GONE = nn.Module()


class _LetGo:
    """Stands in for a call's module once the call has let go of it."""

    def __get__(self, call: "ModuleCall", owner: type) -> nn.Module:
        return _GONE if (module := call.reference()) is None else module


class ModuleCall:
    """An outermost call of a watched module."""

    function: Any = _LetGo()
    reference: weakref.ref[nn.Module]
    part: frozenset[int] = frozenset()  # the modules, by id, that a spread sweep records in it
    line: object = None  # of the user's code that made it
    got_gradient = False
    is_outdated = False  # an update has since changed its weights, and the step went on
    uses_threads = False  # it handed one of its modules to another thread
    has_unread_gradient = False  # see Recording.unused_outputs

    def __init__(self, module: Any, deep: bool) -> None:
        self.function, self.module_id, self.training = module, id(module), module.training
        self.deep = deep  # every module inside is recorded, not only the blocks
        self.measures = deep  # its records, whichever they are, serve the warnings too
        self.hooks: list[weakref.ref[Any]] = []  # the autograd graph keeps these alive
        self.output_slots: list[int] = []

    def let_go(self) -> None:
        """For a whole model. A step that is open or kept must not keep it from being freed."""
        self.reference = weakref.ref(self.function)
        vars(self).pop("function", None)

    def awaits_backward(self) -> bool:
        return not self.got_gradient and any(hook() is not None for hook in self.hooks)

    def is_abandoned(self) -> bool:
        return not (self.got_gradient or self.awaits_backward())


class Visit(NamedTuple):
    """One call of one module."""

    call: ModuleCall
    inner: nn.Module | None  # None for the call itself, which may let go of its module
    number: int  # among the recorded visits of this module in `call`, from 1

    @classmethod
    def of(cls, call: ModuleCall, module: nn.Module, number: int) -> "Visit":
        return cls(call, None if module is call.function else module, number)

    @property
    def module(self) -> nn.Module:
        return self.call.function if self.inner is None else self.inner


Label = tuple[Role, Visit | str, int]  # the last is the slot
Scanned = dict[int, tuple[weakref.ref[Tensor], int, int]]  # by id: with its version, and its slot
Measured = tuple[int, torch.dtype, int]  # the module's id, so as not to keep it alive, and the slot


class Clamp(NamedTuple):
    """What a clamp, or a function like it, took."""

    measured: Measured
    function: str
    filename: str | None
    lineno: int | None


class GraphRun(NamedTuple):
    """One run of a compiled graph, whose backward pass writes to its `records`."""

    records: Tensor | None
    visits: list[Visit]
    gradients: dict[Visit, tuple[int, torch.dtype]]  # with their rows


class _GradientHook:
    """Holds nothing alive but itself: users keep graphs around long after the step."""

    __slots__ = ("__weakref__", "_log", "_output", "_slot")

    def __init__(self, log: "RecordLog", slot: int, output: int) -> None:
        self._log, self._slot, self._output = weakref.ref(log), slot, output

    @_torch.never_compiled
    def __call__(self, gradients: tuple[Tensor | None, ...]) -> None:
        log, gradient = self._log(), gradients[self._output]
        if log is not None and gradient is not None:
            try:
                log.add_gradient_at(self._slot, gradient)
            except Exception as error:
                _faults.contain(error, "recording a gradient")


class RecordLog:
    def __init__(self, capacity: int = 512) -> None:
        self.table = Table(capacity)
        self.turn = RLock()  # see machine.py
        self.labels: list[Label] = []
        self.outputs: list[Measured] = []
        self.inputs: list[Measured] = []  # only on sweeps
        self.gradients: list[Measured] = []
        self.faint: dict[int, int] = {}  # by slot: that of a record where faint values are zeros
        self.clamps: list[Clamp] = []
        self.scale: float | None = None  # the loss scaler's, known at its step
        self.measures = self.is_partial = False  # see ModuleCall
        self.open = True
        self.gradients_seen = 0
        self.graph_runs: dict[object, GraphRun] = {}  # those that backward may reach
        # By an output's slot. A container returns what its last child did, and they share a hook.
        self._hooked: dict[int, tuple[weakref.ref[_GradientHook], list[Visit]]] = {}
        self._scanned: Scanned = {}
        self.unused_outputs: Container[int | None] = ()  # slots, during a backward pass

    def _add(self, role: Role, visit: Visit, tensor: Tensor, known: Scanned | None) -> int | None:
        """Return the slot. One module's output is the next one's input, and is read only once.

        Not so outside autograd, where kernels and compiled code write with no new version, unless
        the caller has a place for the tensors that are `known`.
        """
        dtype = tensor.dtype
        if not (dtype.is_floating_point or dtype.is_complex):
            return None
        known, version = known if tensor.is_leaf else self._scanned, _torch.version(tensor)
        found = None if known is None else known.get(id(tensor))
        if found is not None and found[0]() is tensor and found[1] == version:
            slot = found[2]
        else:
            slot = self.table.write(tensor)
            if known is not None and version is not None:
                known[id(tensor)] = weakref.ref(tensor), version, slot
        self.labels.append((role, visit, slot))
        if role is Role.OUTPUT:
            self.outputs.append((id(visit.module), dtype, slot))
        return slot

    def add_inputs(
        self, visit: Visit, tensors: list[Tensor], side_inputs: Scanned | None = None
    ) -> None:
        """A mask or a table of positions goes to every block beside its first input."""
        for index, tensor in enumerate(tensors):
            slot = self._add(Role.INPUT, visit, tensor, side_inputs if index else None)
            if visit.call.measures and slot is not None:
                self.inputs.append((id(visit.module), tensor.dtype, slot))

    def add_output(
        self, visit: Visit, tensor: Tensor, follows: bool = True, outermost: bool = False
    ) -> int | None:
        """Record a module's output now and, if it `follows`, its gradient when that arrives."""
        slot, node = self._add(Role.OUTPUT, visit, tensor, None), tensor.grad_fn
        if slot is None:
            return None
        if follows and node is not None:
            if slot not in self._hooked:
                hook = _GradientHook(self, slot, tensor.output_nr)
                self._hooked[slot] = weakref.ref(hook), []
                node.register_prehook(hook)
            reference, visits = self._hooked[slot]
            visits.append(visit)
            if outermost:
                visit.call.hooks.append(reference)
        if visit.call.measures:
            self.measures = True
            self._count_faint(slot, tensor)
        return slot

    def add_gradient_at(self, output_slot: int, gradient: Tensor) -> None:
        with self.turn:
            if self.open and (hooked := self._hooked.get(output_slot)):
                self._add_gradient(hooked[1], gradient, output_slot)

    def add_row(self, role: Role, visit: Visit, dtype: torch.dtype, slot: int) -> None:
        """Label a record that a compiled graph has made."""
        self.labels.append((role, visit, slot))
        if role is not Role.INPUT:
            measured = self.outputs if role is Role.OUTPUT else self.gradients
            measured.append((id(visit.module), dtype, slot))

    def _add_gradient(self, visits: list[Visit], gradient: Tensor, output_slot: int) -> None:
        slot = None
        for visit in visits:
            call = visit.call
            call.got_gradient = True
            self.gradients_seen += 1
            if visit.inner is None and output_slot in self.unused_outputs:
                call.has_unread_gradient = True
                continue
            if len(self.labels) >= MAX_LABELS:
                continue
            if slot is None:
                slot = self.table.write(gradient)
            self.labels.append((Role.GRADIENT, visit, slot))
            self.gradients.append((id(visit.module), gradient.dtype, slot))
            if call.measures:
                self._count_faint(slot, gradient)

    @_torch.never_compiled
    def _count_faint(self, slot: int, tensor: Tensor) -> None:
        """How many values are about to underflow tells lost ones from the zeros of a ReLU."""
        if tensor.dtype != torch.float16 or slot in self.faint or not is_plain(tensor):
            return
        if self.table.is_on_host():
            record = self.table.read()[slot]
            if not record[ZEROS] or record[ABSMIN] > _FAINT_HALF:
                return
        self.faint[slot] = self.table.write_product(tensor, 0.5 / FAINT)  # just they round to zero

    def keep_only(self, calls: Container[object]) -> None:
        self.labels = [x for x in self.labels if isinstance(x[1], Visit) and x[1].call in calls]
        self.graph_runs = {k: r for k, r in self.graph_runs.items() if r.visits[0].call in calls}
        for _, visits in self._hooked.values():
            visits[:] = [visit for visit in visits if visit.call in calls]
        self._hooked = {slot: hooked for slot, hooked in self._hooked.items() if hooked[1]}
        self._scanned.clear()

    def clear(self) -> None:
        self.open = False
        self.labels.clear()
        self._hooked.clear()
        self.graph_runs.clear()
        self._scanned.clear()


if not binary.missing:
    binary.module.take_over_records(RecordLog, _GradientHook, Visit, Role, Table.write, MAX_LABELS)
