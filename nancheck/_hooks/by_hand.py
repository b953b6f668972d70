"""Holds back an update that the loop writes by hand, after its step has been dropped.

Zeroed gradients are not enough, since momentum and weight decay would still apply. So until the
next step a function mode follows the data, and leaves out the writes that make up the update.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from nancheck import _torch
from nancheck._capture.trees import tensors_in
from nancheck._gradients import gradients_of
from nancheck._hooks.frames import follow_thread
from nancheck._hooks.uses import Use, use_of
from nancheck._ops.pieces import is_plain, local_part
from nancheck._step.buffers import overwrite
from nancheck._step.watch import Watch

Memory = weakref.ref[UntypedStorage]

_ARITHMETIC = ("add", "sub", "mul", "div", "lerp")  # as parts of a name; `copy_` may be a load
_OUT_OF_SIGHT = "the loop's own update ran outside torch, so only the weights were put back"
_NEW_WEIGHTS = "the loop's own update put new weights in the model, and they hold NaN"
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_REPLACED = "the loop's own update replaced a tensor of its state, such as its momentum"


def _memory_of(tensors: Iterable[Tensor]) -> set[Memory]:
    return {weakref.ref(t.untyped_storage()) for t in map(local_part, tensors) if is_plain(t)}


class Hold(TorchFunctionMode):
    def __init__(self, watches: list[Watch], computed: Iterable[Tensor] = ()) -> None:
        """`computed` may come from the gradients already."""
        parameters = [parameter for watch in watches for parameter in watch.parameters()]
        self._watch = weakref.ref(watches[0])
        self._round = watches[0].counter.rounds
        self._weights = _memory_of(parameters)
        self._gradients = _memory_of(gradients_of(parameters))
        # For what has been computed since the drop: the older memory that it came from.
        made = _memory_of(computed) - self._weights - self._gradients
        self._sources = dict.fromkeys(made, self._gradients)
        self._earlier: dict[Memory, list[tuple[Tensor, Tensor]]] = {}  # values, before each write
        self._state: set[Memory] = set()  # what the update reads or keeps, beside the weights
        self._scalars: set[Memory] = set()
        self._exposed: list[tuple[Tensor, Tensor]] = []  # weights that NumPy may write to
        self.has_held = self._has_ended = False

    @_torch.compiled_through
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():
            return func(*args, **kwargs)
        return self._run(func, args, kwargs)

    @_torch.never_compiled
    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        use = use_of(func) if func.__hash__ is not None else Use.IGNORED
        if use in (Use.IGNORED, Use.GETS_GRADIENT) or self._is_over():
            result = func(*args, **kwargs)
            if self._is_over():
                follow_thread(lambda *_: _torch.switch_mode(self, False))
            return result
        target = kwargs.get("out", args[0] if use is Use.WRITES and args else None)
        with _torch.without_torch_function():
            inputs = tensors_in((args, kwargs))
            self._scalars |= _memory_of(tensor for tensor in inputs if tensor.numel() == 1)
            sources, before = self._sources_of(inputs), _memory_of(inputs)
            if use is Use.EXPOSES and _memory_of(inputs[:1]) & self._weights:
                self._exposed.append((weight := local_part(inputs[0]).detach(), weight.clone()))
            if target is not None and self._holds(func, tensors_in(target), inputs, sources):
                self._require_whole_state()
                return target
        result = func(*args, **kwargs)
        with _torch.without_torch_function():
            for memory in _memory_of(tensors_in(result)) - before:
                self._sources[memory] = sources
        return result

    def _is_over(self) -> bool:
        """The next step may have begun on another thread."""
        if self._has_ended or (watch := self._watch()) is None:
            return True
        return watch.closed or watch.counter.rounds != self._round

    def comes_from_gradients(self, tensors: list[Tensor]) -> bool:
        with _torch.without_torch_function():
            return not self._sources_of(tensors).isdisjoint(self._gradients | self._state)

    def _require_whole_state(self) -> None:
        """A new tensor in the place of the old one is the loop's own variable, out of our reach."""
        gone = {memory for memory in self._state - self._scalars if memory() is None}
        made = self._sources.items() if gone else ()
        heirs = (sources for memory, sources in made if memory() is not None)
        if any(sources & gone and sources & self._gradients for sources in heirs):
            self._retract(_REPLACED)

    def end(self) -> None:
        """It may raise NonFiniteError."""
        self._has_ended = True
        with _torch.without_torch_function():
            moved = [pair for pair in self._exposed if not torch.equal(*pair)]
            for tensor, values in reversed(moved):
                overwrite(tensor, values)
            weights = [] if (watch := self._watch()) is None else watch.parameters()
            are_new = any(not _memory_of([w]) <= self._weights and w.isnan().any() for w in weights)
        if moved or are_new:
            self._retract(_OUT_OF_SIGHT if moved else _NEW_WEIGHTS)
        self._require_whole_state()

    def _retract(self, reason: str) -> None:
        if (watch := self._watch()) is not None and not watch.closed:
            self._state.clear()
            watch.listener.retract(reason)

    def _sources_of(self, tensors: list[Tensor]) -> set[Memory]:
        return set().union(*(self._sources.get(memory, {memory}) for memory in _memory_of(tensors)))

    def _holds(
        self, func: Any, targets: list[Tensor], inputs: list[Tensor], sources: set[Memory]
    ) -> bool:
        written = _memory_of(targets)
        older = {m for m in written if m in self._sources.get(m, {m})} - self._gradients
        if older & self._weights:
            read = self._sources_of(inputs[len(targets) :])
            is_arithmetic = any(part in getattr(func, "__name__", "") for part in _ARITHMETIC)
            held = is_arithmetic or not read.isdisjoint(self._weights | self._gradients)
            is_cast = len({(t.dtype, t.device) for t in inputs}) > 1 and func == _SET_DATA
            held &= not is_cast
            self.has_held |= held
        else:
            held = bool(older & self._state or (older and sources & self._gradients))
        if not held:
            self._sources.update(dict.fromkeys(written - self._weights - self._gradients, sources))
        else:
            self._state |= sources - self._weights - self._gradients
            for memory in sources:
                for tensor, values in reversed(self._earlier.pop(memory, [])):
                    overwrite(tensor, values)
        for tensor in () if held else map(local_part, targets):
            for memory in _memory_of([tensor]) & older - self._weights:
                self._earlier.setdefault(memory, []).append((tensor, tensor.detach().clone()))
        return held
