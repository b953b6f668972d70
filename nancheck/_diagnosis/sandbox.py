"""Lets a step run again without leaving a mark on the run.

Modules work on copies of their attributes and on the buffers as they were before the step.
Parameters are the real ones, with their gradients set aside. Any write to memory that existed
before the replay is undone. What a forward or a hook does to globals or files is beyond reach.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage, nn

from nancheck import _torch
from nancheck._capture.context import RandomState, state_of
from nancheck._capture.tape import Call
from nancheck._capture.trees import Copier, tensors_in
from nancheck._diagnosis.invocation import FROM_PYTHON, Invocation
from nancheck._diagnosis.taint import storage_of
from nancheck._hooks.function_mode import ModeHidden
from nancheck._hooks.threads import thread, traffic
from nancheck._inventory import accelerators
from nancheck._ops.pieces import is_plain
from nancheck._step.buffers import Snapshot
from nancheck._step.watch import active_watches

Maker = TypeVar("Maker")

_MAX_OBJECTS = 50_000
_OVERWRITES = ("copy", "fill", "zero", "index_put", "index_copy", "scatter", "masked_fill")
_SCALARS = (bool, int, float, str, type(None))


class Unavailable(Exception):
    """The replay cannot go this way. The message completes "could not be replayed: ..."."""


def cudnn_dropouts(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Setting a CUDA generator's state, even to what it is, makes these seed their dropout anew."""
    rnns = (module for module in modules if isinstance(module, nn.RNNBase) and module.dropout)
    accepts: Callable[[Tensor], bool] = torch.backends.cudnn.is_acceptable
    return [rnn for rnn in rnns if any(map(accepts, rnn.parameters()))]


def _require_restorable_randomness(models: Iterable[nn.Module]) -> None:
    """All models share the generator, and one that is being validated will train again."""
    stepped = {watch.model: watch.counter.has_stepped for watch in active_watches()}
    for model in {*models, *stepped}:
        for rnn in () if model is None else cudnn_dropouts(model.modules()):
            if rnn.training or stepped.get(model):
                raise Unavailable(
                    "restoring the random state would reseed the dropout of a cuDNN RNN that "
                    "is training, and so change the run"
                )


class Sandbox(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._copier = Copier(Tensor, self._alias, _MAX_OBJECTS)
        self._real: dict[int, dict[str, Any]] = {}  # by id: a metric's hash follows its state
        self._copies: list[dict[str, Any]] = []  # in their place
        self._stand_ins: dict[int, Tensor] = {}
        self._successors: dict[int, Tensor | None] = {}
        self._guarded: dict[int, UntypedStorage | None] = {}  # each leaf's memory, by its id
        self._written: set[UntypedStorage | None] = set()
        self._updated: set[UntypedStorage | None] = set()  # written, from what they held before
        self._read = WeakSet[UntypedStorage]()  # before any write
        self._rewound: set[UntypedStorage | None] = set()  # copies of buffers
        self.scratch: set[UntypedStorage | None] = set()  # memory that only the replay has
        self.drawn_from: set[int] = set()  # torch's generators that operations were handed
        self.callback(delattr, self, "_copier")  # a cycle, which would keep the replay's tensors
        self.callback(self._copies.clear)

    def isolate(
        self,
        models: Collection[nn.Module],
        snapshots: Iterable[Snapshot | None],
        random: RandomState,
    ) -> None:
        """`snapshots` hold the buffers to start from, and `random` the state to leave behind."""
        _require_restorable_randomness(models)
        self._set_thread_aside()
        self.callback(random.restore)
        self.enter_context(torch.inference_mode(False))
        self.enter_context(torch.no_grad())
        self.enter_context(torch.autograd.set_multithreading_enabled(False))
        self.enter_context(torch.autograd.set_detect_anomaly(False))
        self.enter_context(_torch.without_saved_tensor_hooks())
        self.enter_context(_torch.running_eagerly())
        for model in models:
            for parameter in model.parameters():
                self.guard_leaf(parameter)
            for module in model.modules():
                self._isolate_module(module)
        for snapshot in filter(None, snapshots):
            self._rewind_buffers(snapshot)

    def replace(self, parameter: Tensor, stand_in: Tensor) -> None:
        self._stand_ins[id(parameter)], self._successors[id(stand_in)] = stand_in, parameter
        self.guard_leaf(stand_in)

    def copy(self, value: Any) -> Any:
        """What the replay has in place of one of the modules' attributes."""
        return self._copier.copy(value)

    def stand_in(self, state: Tensor) -> Tensor:
        """What the replay has in place of a parameter or buffer."""
        known = self._stand_ins.get(id(state))
        return self._alias(state, False) if known is None else known

    def successor(self, state: Tensor) -> Tensor:
        """The tensor that has its name now, if the step replaced it."""
        current = self._successors.get(id(state))
        return state if current is None else current

    def rewind(self, call: Call, replayed: Callable[[Tensor], Tensor | None]) -> None:
        """Give the modules the attributes that they had when this call reached them."""
        for module, saved in call.attributes.items():
            self._isolate_module(module)
            attributes = vars(module)
            if isinstance(saved, bool):
                attributes["training"] = saved
                continue
            for name in attributes.keys() - saved.keys() - _torch.MODULE_TABLES:
                del attributes[name]
            for name, value in saved.items():
                if isinstance(value, Tensor):
                    again = replayed(value)
                    attributes[name] = self.copy(value) if again is None else again
                elif isinstance(value, _SCALARS) or value is not self._real[id(module)].get(name):
                    attributes[name] = self.copy(value)

    def guard_leaf(self, leaf: Tensor) -> None:
        """Set aside its gradient, and the hooks that would pass a new one on to an optimizer."""
        if id(leaf) in self._guarded or torch.nn.parameter.is_lazy(leaf):
            return
        self._guarded[id(leaf)] = storage_of(leaf)
        hooks = _torch.accumulation_hooks(leaf)
        self.callback(hooks.update, dict(hooks))
        self.callback(setattr, leaf, "grad", leaf.grad)
        self.callback(_restore_data, leaf, leaf.data, leaf.requires_grad)
        if attributes := vars(leaf):  # hooks may count calls or collect gradients there
            self.callback(attributes.update, dict(attributes))
            attributes.update({k: v[:] for k, v in attributes.items() if type(v) is list})
        self.callback(attributes.clear)
        hooks.clear()
        leaf.grad = None

    def note_read(self, tensor: Tensor) -> None:
        storage = storage_of(tensor)
        if storage is not None and storage not in self._written and storage not in self.scratch:
            self._read.add(storage)

    def carried(self) -> set[UntypedStorage | None]:
        """Memory that was read, and then written or replaced. The step did so too, so the replay
        has read what the step left, and not what it found."""
        kept = {storage_of(t) for copies in self._copies for t in tensors_in(copies, True)}
        live = (tensor for real in self._real.values() for tensor in tensors_in(real, True))
        replaced = {storage_of(self._stand_ins.get(id(tensor), tensor)) for tensor in live} - kept
        return (self._written | replaced).intersection(self._read) - self._rewound

    def guard_write(self, tensor: Tensor, *, overwrites: bool) -> None:
        if storage_of(tensor) not in self.scratch:
            if not overwrites and storage_of(tensor) not in self._written:
                self._updated.add(storage_of(tensor))
            self._written.add(storage_of(tensor))
            version = _torch.version(tensor)
            self.callback(_restore_values, tensor, tensor.data, tensor.clone(), version)

    def written_in(self, module: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Its live parameters and attributes that the replay has changed so far.

        An attribute that it only overwrites, such as a cache, carries nothing into the next step.
        """
        real, now = self._real.get(id(module), {}), _torch.own_parameters(module)
        for name, live in _torch.parameters_among(real).items():
            if id(live) in self._guarded and id(live) not in self._stand_ins and is_plain(live):
                again, memory = dict.get(now, name), self._guarded[id(live)]
                if again is None or storage_of(again) is not memory or memory in self._written:
                    yield name, live
        for name, value in real.items():
            if type(value) is Tensor and is_plain(value) and storage_of(value) in self._updated:
                yield name, value

    def guard_generator(self, generator: torch.Generator) -> None:
        self.drawn_from.add(_torch.generator_id(generator))
        self.callback(generator.set_state, state_of(generator))

    def _set_thread_aside(self) -> None:
        saved = dict(vars(thread))
        self.callback(vars(thread).update, saved)
        self.callback(vars(thread).clear)
        vars(thread).clear()
        thread.busy = thread.replaying = True

    def _isolate_module(self, module: nn.Module) -> None:
        if id(module) not in self._real:
            real = self._real[id(module)] = vars(module)
            copies = {k: v if k == _torch.CALL_OVERRIDE else self.copy(v) for k, v in real.items()}
            self._copies.append(copies)
            object.__setattr__(module, "__dict__", copies)
            self.callback(object.__setattr__, module, "__dict__", real)

    def _rewind_buffers(self, snapshot: Snapshot) -> None:
        for buffer, copy in zip(snapshot.buffers, snapshot.copies, strict=True):
            if isinstance(buffer.owner, dict):  # a ScriptModule's buffers live in C++
                stand_in = self._stand_ins[id(buffer.tensor)] = copy.clone()
                self.copy(buffer.owner)[buffer.key] = stand_in
                self._rewound.add(storage_of(stand_in))
                self._successors[id(buffer.tensor)] = buffer.owner.get(buffer.key)
        for vacancy in snapshot.vacancies:
            self.copy(vacancy.owner)[vacancy.key] = None

    def _alias(self, tensor: Tensor, in_object: bool) -> Tensor:
        """The same memory, cut off from the live autograd graph."""
        if isinstance(tensor, nn.Parameter) or torch.nn.parameter.is_lazy(tensor):
            return tensor
        if tensor.requires_grad and tensor.is_leaf:
            self.guard_leaf(tensor)
            return tensor
        return self._stand_ins.setdefault(id(tensor), writable_alias(tensor))


@contextmanager
def rehearsing(model: nn.Module, snapshot: Snapshot | None = None) -> Iterator[Sandbox]:
    """A sandbox around a model that need not be watched.

    The block runs without gradients, on the buffers of `snapshot`, and no watch sees it.
    Its writes to tensors are undone only under a `Guarding` mode. Raises Unavailable.
    """
    devices = accelerators(tensor.device for tensor in (*model.parameters(), *model.buffers()))
    with ModeHidden(), traffic.stopped(), Sandbox() as sandbox:
        sandbox.isolate([model], [snapshot], RandomState(devices, ()))
        yield sandbox


class Guarding(_torch.DispatchMode, Generic[Maker]):
    """The part of a dispatch mode that tells a sandbox what an operation is about to change.

    With no sandbox, the operations are a live run's, and their writes are meant to stay.
    """

    def __init__(self, sandbox: Sandbox | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sandbox = sandbox
        self.notes_reads = False
        self._made = WeakKeyDictionary[UntypedStorage, Maker]()

    def was_made_here(self, tensor: Tensor) -> bool:
        storage = storage_of(tensor)
        return storage is None or storage in self._made

    def _guard(self, invocation: Invocation) -> None:
        if self._sandbox is None:
            return
        for generator in invocation.generators():
            self._sandbox.guard_generator(generator)
        for tensor in invocation.tensors:
            if tensor.requires_grad and tensor.is_leaf and not self.was_made_here(tensor):
                self._sandbox.guard_leaf(tensor)
        overwrites = invocation.name in _OVERWRITES or "out" in invocation.kwargs
        for tensor in (
            invocation.tensors if self.notes_reads and not invocation.only_views() else ()
        ):
            if not (self.was_made_here(tensor) or (overwrites and invocation.writes(tensor))):
                self._sandbox.note_read(tensor)
        for tensor in invocation.written:
            if not self.was_made_here(tensor):
                self._sandbox.guard_write(tensor, overwrites=overwrites)

    def _note_made(self, outputs: list[Tensor], invocation: Invocation, maker: Maker) -> None:
        if invocation.only_views():
            return
        fresh, inputs = invocation.name in FROM_PYTHON, list(map(storage_of, invocation.tensors))
        for storage in map(storage_of, outputs):
            # torch.from_numpy looks fresh, but shares an array's memory, and cannot be resized.
            if storage is not None and (storage.resizable() if fresh else storage not in inputs):
                self._made[storage] = maker


def writable_alias(tensor: Tensor) -> Tensor:
    """Outside inference mode, its tensors can be read but not written."""
    return tensor.clone() if tensor.is_inference() else tensor.detach()


def _restore_data(leaf: Tensor, data: Tensor, requires_grad: bool) -> None:
    """`parameter.data = ...` reaches no dispatcher, so the tracer cannot guard it."""
    if is_plain(leaf) and leaf.untyped_storage() is not data.untyped_storage():
        leaf.data = data
    if leaf.requires_grad != requires_grad:
        leaf.requires_grad_(requires_grad)


def _restore_values(tensor: Tensor, data: Tensor, values: Tensor, version: int | None) -> None:
    with torch.inference_mode(version is None), torch.no_grad():
        data.copy_(values)
        if tensor.shape != data.shape:
            tensor.data = data
    if version is not None:
        _torch.set_version(tensor, version)
