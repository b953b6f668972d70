"""Traces code that no watch knows."""

import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn

from nancheck import _torch
from nancheck._capture.sites import Site, is_users, module_of, stack
from nancheck._capture.tape import Entry, Kind
from nancheck._diagnosis.blame import Experiment
from nancheck._diagnosis.invocation import Invocation
from nancheck._diagnosis.origin import Operand, Origin, Place
from nancheck._diagnosis.places import Places
from nancheck._diagnosis.sandbox import Sandbox, cudnn_dropouts
from nancheck._diagnosis.taint import Labels, storage_of
from nancheck._diagnosis.tracer import Tracer
from nancheck._incident import Phase


class Stretch(Entry):
    """A run of operations that share a step and, outside modules, a phase."""

    __slots__ = ("phase", "step")

    def __init__(self, phase: Phase, step: int) -> None:
        super().__init__(Kind.OP, Stretch, Site())
        self.phase, self.step = phase, step


class _AnyModulePlaces(Places):
    def __init__(self, model_in: Callable[[nn.Module], nn.Module]) -> None:
        super().__init__()
        self._model_in = model_in
        self.models = weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]]()

    def _locate(self, top: FrameType | None, stop: FrameType | None) -> Site:
        """The model is the outermost running module, unless that is one of torch's losses."""
        filename, lineno, modules = None, None, []
        for frame in stack(top, stop):
            if filename is None and is_users(frame.f_code.co_filename):
                filename, lineno = frame.f_code.co_filename, frame.f_lineno
            if (module := module_of(frame)) is not None:
                modules.append(module)
        if not modules or type(modules[-1]).__module__ == nn.MSELoss.__module__:
            return Site(filename, lineno)
        # Checkpointing runs a part of the model again, with nothing around it.
        model = self.models.get(modules[-1]) if _torch.in_backward() else None
        model = model or weakref.ref(self._model_in(modules[-1]))
        for module in modules:
            self.models[module] = model
        return Site(filename, lineno, modules[0])


class LiveTracer(Tracer):
    def __init__(
        self, sandbox: Sandbox | None, model_in: Callable[[nn.Module], nn.Module] = lambda m: m
    ) -> None:
        """`model_in` finds the model in the outermost running module, which may only wrap it."""
        self._any_module = _AnyModulePlaces(model_in)
        super().__init__(sandbox, self._any_module)
        self._found_in = weakref.WeakKeyDictionary[torch.UntypedStorage, Origin]()
        self._begin(Stretch("forward", 0))

    def _begin(self, stretch: Stretch) -> None:
        self.stretch = stretch
        self.places.begin(stretch)

    def _trace(self, invocation: Invocation) -> Any:
        if (kernel := invocation.composite_kernel()) is None:
            return self._trace_whole(invocation)
        with self:
            return kernel(*invocation.args, **invocation.kwargs)

    def _trace_whole(self, invocation: Invocation) -> Any:
        return super()._trace(invocation)

    def _read_inputs(
        self, invocation: Invocation, place: Place, forward: Place | None
    ) -> tuple[list[Origin], Experiment | None]:
        causes, experiment = super()._read_inputs(invocation, place, forward)
        if experiment and experiment.draws and cudnn_dropouts(self._any_module.models):
            return causes, None
        return causes, experiment

    def model_around(self, place: Place) -> nn.Module | None:
        module = place.site.module
        model = None if module is None else self._any_module.models.get(module)
        return None if model is None else model()

    def _labels_of(self, tensor: torch.Tensor, operand: Operand, reader: Place) -> Labels:
        storage = storage_of(tensor)
        if storage is None:
            return super()._labels_of(tensor, operand, reader)
        if (labels := self.taints.labels_of(tensor)) is not None:
            # A data set or an embedding is read in every step, and does harm only in one.
            origin = self._found_in.get(storage)
            if origin is not None and reads_only_data(reader) and _is_later(reader, origin.place):
                origin.place = reader
            return labels
        for state in self._possible_state(tensor):
            if storage_of(state) is storage:
                self.state[storage] = state
        try:
            labels = super()._labels_of(tensor, operand, reader)
        finally:
            self.state.clear()  # its values would keep their own keys alive
        if not self.was_made_here(tensor):
            self._found_in[storage] = self.taints.origins[-1]
        return labels

    def _possible_state(self, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        """A loss may read a parameter or a buffer while its module is not running."""
        yield from (t for t in (tensor, _torch.view_base(tensor)) if isinstance(t, nn.Parameter))
        for reference in set(self._any_module.models.values()):
            if (model := reference()) is not None:
                yield from (*model.parameters(), *model.buffers())


def _is_later(place: Place, other: Place) -> bool:
    first, second = other.entry, place.entry
    return isinstance(first, Stretch) and isinstance(second, Stretch) and second.step > first.step


def reads_only_data(place: Place) -> bool:
    """Later in a step, an old tensor may as well be a gradient or an optimizer's state."""
    return isinstance(place.entry, Stretch) and place.entry.phase in ("forward", "loss")
