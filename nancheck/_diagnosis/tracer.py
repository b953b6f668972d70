"""Watches every operation of a replay, and follows each non-finite value from its origin."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage, nn

from nancheck import _masks, _torch
from nancheck._capture.context import Modes
from nancheck._capture.tape import Given
from nancheck._diagnosis.blame import (
    BORN_HERE,
    CANNOT_EXPERIMENT,
    FROM_MASK,
    Experiment,
    only_passes_on,
)
from nancheck._diagnosis.compiled_random import CompiledRandom
from nancheck._diagnosis.invocation import (
    ALLOCATES,
    COLLECTIVES,
    FROM_PYTHON,
    Invocation,
    is_real_type,
    real,
)
from nancheck._diagnosis.makers import Makers
from nancheck._diagnosis.origin import Operand, Origin, Place, Source
from nancheck._diagnosis.places import Places
from nancheck._diagnosis.samples import Samples
from nancheck._diagnosis.sandbox import Guarding, Sandbox
from nancheck._diagnosis.taint import Labels, Taints, storage_of
from nancheck._diagnosis.unwritten import Marks
from nancheck._ops.pieces import is_plain, local_part
from nancheck._ops.table import read_stats

_TAKES_INTEGERS = ("div", "reciprocal", "log", "log2", "log10", "sqrt", "rsqrt", "pow", "exp")
_FUSED_LAYER = "transformer_encoder_layer_fwd"
_CONSTANT = "tensor"  # a report's name for a tensor made from Python values


class NeedsOtherRanks(Exception):
    """One rank alone must never enter a collective."""


class Tracer(Guarding[Place]):
    def __init__(self, sandbox: Sandbox | None, places: Places) -> None:
        super().__init__(sandbox)
        self.taints, self.places, self.samples = Taints(), places, Samples()
        self.state = WeakKeyDictionary[UntypedStorage, Tensor]()
        self.given = WeakKeyDictionary[UntypedStorage, Given]()
        self.found_spoiled = WeakSet[UntypedStorage]()  # by no operation of the replay
        self.parameters: list[Tensor] = []  # whose gradients the step computes
        self.takes_python_data = False  # the running entry was handed a NaN that is no tensor
        self.marks: Marks | None = None
        self.allocates = False  # memory that holds whatever was there
        self.makers = Makers(self.given, self.state)
        self.random: CompiledRandom | None = None
        self._paused = False
        self._read_out: Origin | None = None  # of the last non-finite number that Python got

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def origins_of(
        self, tensor: Tensor, *, nan_only: bool = False, module: nn.Module | None = None
    ) -> list[Origin]:
        """`module` is the one that has just returned the tensor."""
        with self.paused(), torch.no_grad():
            tensor = _torch.awaited(local_part(tensor))
            stats = read_stats([tensor])[0]
            if not (stats.nan if nan_only else stats.nonfinite):
                return []
            reader = self.places.here(None)[0]
            reader.site = reader.site._replace(module=module)
            self._labels_of(tensor, Operand(stats, tensor.dtype), reader)
            return self.taints.origins_of(tensor, nan_only=nan_only)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if self._paused or operator.namespace in ("nancheck", "profiler", "prim"):
            return operator(*args, **(kwargs or {}))
        if operator.namespace in COLLECTIVES:
            raise NeedsOtherRanks
        return self._trace(Invocation(operator, args, kwargs or {}))

    def _trace(self, invocation: Invocation) -> Any:
        name = invocation.name
        self.places.tag()
        self._guard(invocation)
        place, forward = self.places.here(_CONSTANT if name in FROM_PYTHON else name)
        self._before(invocation, place, forward)
        self.allocates |= name in ALLOCATES
        if name in ALLOCATES and self.marks is not None:
            result = self.marks.allocate(invocation)
        elif name in ALLOCATES or invocation.only_views():
            result = self._run(invocation)
        else:
            result = self._follow(invocation, place, forward)
        outputs = invocation.outputs(result)
        self._note_made(outputs, invocation, place)
        if not invocation.only_views():
            self.makers.note(invocation, outputs, place)
        self.places.tag_later(outputs, forward or place)
        return result

    def _before(self, invocation: Invocation, place: Place, forward: Place | None) -> None:
        """For subclasses: an operation is about to run. `forward` is given in backward."""

    def _run(self, invocation: Invocation) -> Any:
        """A mode switches autocast off, but these operators' kernels are meant to run under it."""
        if self.random is not None and (drawn := self.random.run(invocation)) is not None:
            return drawn
        if invocation.operator.namespace == "aten" and invocation.name != _FUSED_LAYER:
            return invocation.run()
        with _torch.as_at_the_call():
            autocast = Modes.current().autocast
        with ExitStack() as stack:
            for device in autocast:
                before = torch.is_autocast_enabled(device)
                stack.callback(torch.set_autocast_enabled, device, before)
                torch.set_autocast_enabled(device, True)
            return invocation.run()

    def _after(self, place: Place, causes: list[Origin], spoiled: list[Tensor | None]) -> None:
        """For subclasses: it took or returned non-finite values. A finite output is None."""

    def _follow(self, invocation: Invocation, place: Place, forward: Place | None) -> Any:
        causes, experiment = self._read_inputs(invocation, place, forward)
        result = self._run(invocation)
        outputs = invocation.real_outputs(result)
        operands = operands_of(outputs)
        spoiled = [operand for operand in operands if operand.stats.nonfinite]
        place.output = next(iter(spoiled or operands), None)
        if spoiled:
            wiped_out = _wipes_out(place, causes)
            owed = [FROM_MASK] * len(outputs) if wiped_out else _owed(experiment, outputs, causes)
            labelled = zip(outputs, operands, owed, strict=True)
            self._taint(labelled, causes, partial(self._birth, invocation, place, forward))
            if any(map(_is_whole, spoiled)) and not _is_flooded(place):
                for cause in causes:
                    cause.surfaced = place
        else:
            for tensor in invocation.written:
                self.taints.clear(tensor)
        if isinstance(result, float) and causes and not causes[0].deliberate:
            self._read_out = causes[0]
        if spoiled or causes:
            pairs = zip(outputs, operands, strict=True)
            self._after(place, causes, [t if o.stats.nonfinite else None for t, o in pairs])
        return result

    def _read_inputs(
        self, invocation: Invocation, place: Place, forward: Place | None
    ) -> tuple[list[Origin], Experiment | None]:
        """Return their origins in order of rank and, if it takes one to tell them apart, a test."""
        inputs = [] if place.op == _CONSTANT else real(invocation.tensors)
        place.inputs = operands_of(inputs)
        place.scalars = [value for value in invocation.values if type(value) in (int, float)]
        labels, origins = {}, set()
        for tensor, operand in zip(inputs, place.inputs, strict=True):
            if operand.stats.nonfinite:
                labels[id(tensor)] = self._labels_of(tensor, operand, forward or place)
                origins.update(self.taints.origins_of(tensor))
        constant = self._constant_of(place, forward)
        causes = sorted(origins | {constant} if constant else origins, key=lambda o: o.rank)
        if not causes or (not constant and _is_owed_to_first(invocation, place, causes, labels)):
            return causes, None
        return causes, Experiment(invocation, labels, constant)

    def _taint(
        self,
        outputs: Iterable[tuple[Tensor, Operand, Labels]],
        causes: list[Origin],
        birth: Callable[[Tensor, Operand, Origin | None], Origin],
    ) -> None:
        """In the labels, the markers of values that were born here give way to new origins."""
        born: dict[int, Origin] = {}

        def origin_for(marker: int, tensor: Tensor, operand: Operand) -> int:
            if marker not in born:
                masks = (origin for origin in causes if origin.deliberate and marker == FROM_MASK)
                born[marker] = birth(tensor, operand, next(masks, None))
            return born[marker].index

        for tensor, operand, label in outputs:
            if not operand.stats.nonfinite:
                self.taints.clear(tensor)
                continue
            if isinstance(label, Tensor):
                nonfinite = ~tensor.isfinite()
                for marker in (BORN_HERE, FROM_MASK):
                    if (here := nonfinite & (label == marker)).any():
                        own = tensor.masked_fill(nonfinite & ~here, 0)  # less what passed through
                        label[here] = origin_for(marker, own, operands_of([own])[0])
            elif label < 0:
                label = origin_for(label, tensor, operand)
            self.taints.assign(tensor, label)

    def _constant_of(self, place: Place, forward: Place | None) -> Origin | None:
        scalars = [value for value in place.scalars if not math.isfinite(value)]
        is_arithmetic = place.op in _masks.ARITHMETIC
        if scalars and self._read_out and (is_arithmetic or any(map(math.isnan, scalars))):
            return self._read_out
        if not scalars or is_arithmetic:
            return None
        values = operands_of([torch.tensor(scalars, device="cpu")])[0]
        if self.takes_python_data:
            return self.taints.add(Origin(Source.GIVEN, place, values))
        origin = Origin(Source.WRITTEN, forward or place, values, deliberate=True)
        origin.derivative = place if forward else None
        return self.taints.add(origin)

    def _birth(
        self,
        invocation: Invocation,
        place: Place,
        forward: Place | None,
        tensor: Tensor,
        operand: Operand,
        mask: Origin | None,
    ) -> Origin:
        if place.op in _TAKES_INTEGERS and len(invocation.tensors) > len(place.inputs):
            read = iter(place.inputs)  # these may have been overwritten since
            place.inputs = [
                next(read) if is_real_type(t.dtype) else operands_of([t])[0]
                for t in invocation.tensors
            ]
        origin = Origin(Source.BORN, forward or place, operand, from_mask=mask)
        origin.derivative, origin.device = place if forward else None, tensor.device
        if forward is None:
            taken = invocation.tensors if place.op in _TAKES_INTEGERS else real(invocation.tensors)
            origin.makers, origin.helper = list(map(self.makers.of, taken)), self.places.helper()
        if self.takes_python_data and (
            place.op == _CONSTANT or not all(map(math.isfinite, place.scalars))
        ):
            origin.source = Source.GIVEN
        elif place.op == _CONSTANT:
            origin.source, origin.deliberate = Source.WRITTEN, True
        node: Any = _torch.current_node()
        if forward is not None and hasattr(node, "variable"):
            origin.state = node.variable  # the sum of a parameter's gradients
        if place.entry.after_backward:
            gradients = [storage_of(p.grad) for p in self.parameters if p.grad is not None]
            origin.touches_gradients = any(storage_of(t) in gradients for t in invocation.tensors)
        self.samples.note_birth(origin, tensor)
        return self.taints.add(origin)

    def _labels_of(self, tensor: Tensor, operand: Operand, reader: Place) -> Labels:
        """For a non-finite tensor. One that no traced operation spoiled gets its origin here."""
        labels = self.taints.labels_of(tensor)
        if labels is not None:
            return labels
        storage = storage_of(tensor)
        origin = Origin(Source.UNSEEN, reader, operand, device=tensor.device)
        if storage is not None and storage in self.given:
            origin.given = self.given[storage]
            origin.source = Source.UNSEEN if origin.given.computed else Source.GIVEN
            origin.deliberate = _masks.is_mask(operand.stats)
            self.samples.note_input(origin, origin.given)
        elif storage is not None and storage not in self._made:
            origin.state = self._state_behind(tensor, storage)
            origin.source = Source.FOREIGN if origin.state is None else Source.STATE
            stored = not isinstance(origin.state, torch.nn.Parameter)
            origin.deliberate = _masks.is_mask(operand.stats, stored=stored)
        elif storage is not None and self._made[storage].site.module is reader.site.module:
            origin.stayed_in_module = reader.site.module is not None
        if storage is not None and not origin.deliberate:
            self.found_spoiled.add(storage)
        self.taints.assign(tensor, self.taints.add(origin).index)
        return origin.index

    def _state_behind(self, tensor: Tensor, storage: UntypedStorage) -> Tensor | None:
        """Engines keep many weights in one storage. This is the last that starts by the tensor."""
        sharing = (p for p in self.parameters if is_plain(p) and storage_of(p) is storage)
        before = [p for p in sharing if p.data_ptr() <= tensor.data_ptr()]
        if not before or self._sandbox is None:
            return self.state.get(storage)
        return self._sandbox.successor(max(before, key=Tensor.data_ptr))


def operands_of(tensors: list[Tensor]) -> list[Operand]:
    return [Operand(stats, t.dtype) for stats, t in zip(read_stats(tensors), tensors, strict=True)]


def _is_owed_to_first(
    invocation: Invocation, place: Place, causes: list[Origin], labels: dict[int, Labels]
) -> bool:
    """Whether it is clear without an experiment that all its non-finite results are."""
    if causes[0].deliberate:
        return False
    if len(causes) == 1:
        return _is_flooded(place) or only_passes_on(invocation, labels)
    # As when the gradients of micro-batches are added up.
    has_whole = causes[0].index in (label for label in labels.values() if isinstance(label, int))
    return place.op == "add" and has_whole and _is_flooded(place)


def _owed(
    experiment: Experiment | None, outputs: list[Tensor], causes: list[Origin]
) -> list[Labels]:
    if experiment is not None:
        with suppress(*CANNOT_EXPERIMENT):
            return list(experiment.labels(outputs, causes))
    accident = next((origin for origin in causes if not origin.deliberate), None)
    if accident is not None or not causes:
        return [BORN_HERE if accident is None else accident.index] * len(outputs)
    kept_nan = any(cause.values.stats.nan for cause in causes)
    return [FROM_MASK if s.nan and not kept_nan else causes[0].index for s in read_stats(outputs)]


def _wipes_out(place: Place, causes: list[Origin]) -> bool:
    """Arithmetic with a written +inf that leaves nothing of finite data is no masking."""
    written = all(cause.source is Source.WRITTEN and cause.values.stats.posinf for cause in causes)
    whole = place.output is not None and _is_whole(place.output)
    data = any(not operand.stats.nonfinite for operand in place.inputs)
    return place.op in _masks.ARITHMETIC and bool(causes) and written and whole and data


def _is_flooded(place: Place) -> bool:
    """Whether some input is non-finite, and every such input has nothing finite left."""
    spoiled = [operand for operand in place.inputs if operand.stats.nonfinite]
    return bool(spoiled) and all(map(_is_whole, spoiled))


def _is_whole(spoiled: Operand) -> bool:
    return spoiled.stats.nonfinite == spoiled.stats.numel
