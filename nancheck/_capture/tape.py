"""What a step did, noted without reading a value, so that it can be done again after harm.

An entry is a whole call of a watched module, one torch function outside the model, or one backward
pass. Its arguments are kept with each tensor replaced by a Value that says where to get it from.
"""

import enum
import sys
import weakref
from collections.abc import Callable, Container, Hashable, Mapping
from functools import cached_property, partial
from operator import is_
from typing import Any

import numpy as np
from torch import Generator, Tensor, cuda, nn
from torch.autograd.function import BackwardCFunction

from nancheck import _torch
from nancheck._capture.context import Modes, RandomState
from nancheck._capture.sites import Site
from nancheck._capture.trees import PLAIN_ATOMS, Borrowed, Copier, tensors_in
from nancheck._ops import binary
from nancheck._ops.pieces import is_plain
from nancheck._step.records import ModuleCall

# Outside code also handles large tensors that are no input, such as a teacher's logits. Those are
# held, not copied, and a replay does without them if they were written to since.
_COPY_BYTES = 2**20
# Of a KV cache only the counters are copied. A call writes the same entries again when repeated.
OBJECT_COPY_BYTES = 256
# Even the smallest limit leaves room for the random state and the attributes of a few calls.
_MIN_STATE_BYTES = 2**20

_STATE_TYPES = (nn.Parameter, nn.UninitializedBuffer)
_FLAT = PLAIN_ATOMS | {Tensor}  # the arguments of most operations
_NOTHING = Tensor()

Attributes = dict[nn.Module, dict[str, Any] | bool]


class Kind(enum.Enum):
    """Saved steps hold these names."""

    CALL = enum.auto()  # of a watched module
    OP = enum.auto()
    FUNCTION = enum.auto()  # a custom autograd.Function; its results are keyed by output_nr
    SCALE = enum.auto()  # GradScaler.scale; the scale is the last argument
    BACKWARD = enum.auto()
    CLIP = enum.auto()  # torch's unscaling or gradient norm, or what is computed from that norm
    CLEAR = enum.auto()  # zero_grad


class Value:
    """A tensor that an entry returned."""

    __slots__ = ("last_use", "source")

    def __init__(self, source: "Entry | None") -> None:
        self.source = source
        self.last_use: Entry | None = None


class ParameterAlias(Value):
    """The result of `parameter.data` or `parameter.detach()`."""

    __slots__ = ()


class GradientOf(Value):
    __slots__ = ("parameter",)

    def __init__(self, parameter: Tensor | Value) -> None:
        super().__init__(None)
        self.parameter = parameter


class State(Value):
    """A parameter or buffer, which a replay uses as it is."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(None)
        self.tensor = tensor


class Given(Value):
    """A tensor from outside the tape. `source` is the entry that used it first."""

    __slots__ = ("computed", "earlier", "is_copy", "is_leaf", "requires_grad", "tensor", "version")

    def __init__(self, source: "Entry", tensor: Tensor, computed: bool) -> None:
        super().__init__(source)
        self.requires_grad, self.is_leaf = tensor.requires_grad, tensor.is_leaf
        self.computed = computed  # during this step, by code that the tape did not see
        self.tensor: Tensor | None = None  # None if it was over the limit
        self.is_copy = True  # or it shares the memory of the original
        self.version: int | None = None
        self.earlier: tuple[Tape, Value] | None = None  # its name in the notes before the step


class Entry:
    is_alone = False  # a call without gradients, outside any step: nothing will follow it
    was_glanced_at = False  # so it has no records from inside
    is_compiled = False  # its module is, as a whole
    held: tuple[object, ...] = ()  # the arguments that are counted, but not copied
    data: Any = (), {}  # copies of the arguments, if they are all from outside the tape

    def __init__(self, kind: Kind, function: Callable[..., Any], site: Site) -> None:
        self.kind, self.function, self.site = kind, function, site
        self.modes = Modes.current()
        self.results: dict[Hashable, Value] = {}
        self.random: RandomState | None = None
        self.after_backward = False
        self.bytes = 0

    @cached_property
    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Unless `Tape.freeze` has set them. Only a replay needs the names of mere data."""

        def to_value(tensor: Tensor, in_object: bool) -> Value:
            value = Given(self, tensor, computed=False)
            value.tensor, value.last_use = tensor, self
            value.is_copy = not in_object or tensor.nbytes <= OBJECT_COPY_BYTES
            return value

        args, kwargs = map(Copier(Tensor, to_value).copy, self.data)
        return args, kwargs


class Tape:
    def __init__(self, byte_limit: int, is_buffer: Callable[[Tensor], bool]) -> None:
        self.entries: list[Entry] = []
        self.byte_limit = byte_limit
        self.bytes = 0
        self.over_limit = False
        self.has_gaps = False  # some tensor came from a module's inside, or from unseen code
        self._is_buffer = is_buffer
        self._values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        self._held: set[int] = set()  # the ids of all entries' `held`
        self._last_two: tuple[Entry | None, Entry | None] = None, None  # with a random state
        self.uses_gradients = False
        self.has_derivative = False  # with a graph, whose backward pass may reach no probe
        self.needs_graph = False  # a replay of forward has failed without its saved tensors
        self.earlier: list[Tape] = []  # of the code before each micro-batch
        # By the number of their autograd node, each with a test for that node.
        self.functions: dict[int, tuple[Entry, Callable[[Any], bool]]] = {}
        self._first_node = _torch.next_node_number()

    def value_of(self, tensor: Tensor) -> Value | None:
        if self.functions and isinstance(node := tensor.grad_fn, BackwardCFunction):
            entry, is_its_node = self.functions.get(_torch.node_number(node), (None, bool))
            if entry is not None and is_its_node(node):
                return entry.results.setdefault(tensor.output_nr, Value(entry))
        known = self._values.get(id(tensor))
        return known[1] if known is not None and known[0]() is tensor else None

    def name(self, tensor: Tensor, value: Value) -> None:
        # A weak reference would stop torch from swapping a parameter's contents in Module.to.
        if not isinstance(tensor, nn.Parameter):
            self._values[id(tensor)] = weakref.ref(tensor), value

    def name_gradient(self, leaf: Tensor, gradient: Tensor) -> None:
        known = self._values.get(id(gradient))
        if known is None or known[0]() is not gradient:
            # A leaf that is no parameter is a copy in a replay, so it is looked up on the tape.
            source = leaf if type(leaf) is nn.Parameter else self.value_of(leaf) or leaf
            self._values[id(gradient)] = weakref.ref(gradient), GradientOf(source)

    def results_after_backward(self) -> list[Tensor]:
        """Those that are still alive."""
        named = ((tensor(), value.source) for tensor, value in self._values.values())
        return [t for t, source in named if t is not None and source and source.after_backward]

    def tensor_of(self, value: Value) -> Tensor | None:
        return next((tensor() for tensor, named in self._values.values() if named is value), None)

    def forget(self, tensor: Tensor) -> None:
        self._values.pop(id(tensor), None)

    def bind(self, entry: Entry, key: Hashable, tensor: Tensor) -> None:
        """Note a result of the entry, under a key by which a replay can find its own."""
        entry.results[key] = value = Value(entry)
        if type(tensor) is Tensor:
            self._values[id(tensor)] = weakref.ref(tensor), value
        else:
            self.name(tensor, value)

    def freeze_data(self, call: Entry, args: Any, kwargs: Any, buffers: list[set[int]]) -> bool:
        """The short way for a call that takes only data, such as a batch or a KV cache."""
        known, room = (self._values, *buffers), self.byte_limit - self.bytes
        for tape in self._nearest_earlier() if self.earlier else ():
            known += (tape._values,)
        copied = not binary.missing and binary.module.copy_data(
            args, kwargs, known, min(room, sys.maxsize), OBJECT_COPY_BYTES, call.is_alone
        )
        if copied:
            call.data, call.bytes = copied
        return bool(copied)

    def freeze(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Keep the entry's arguments as they are now; the entry is about to run."""

        def to_value(tensor: Tensor, in_object: bool) -> Value:
            value = self.value_of(tensor) or self._outside_value(entry, tensor, in_object)
            value.last_use = entry
            self.uses_gradients |= type(value) is GradientOf
            if entry.kind is Kind.OP and value.source and value.source.kind is Kind.CLIP:
                entry.kind = Kind.CLIP
            return value

        if _FLAT.issuperset(map(type, (*args, *kwargs.values()))):
            done: dict[int, Value] = {}
            kept = []
            for item in (*args, *kwargs.values()):
                if type(item) is Tensor and id(item) not in done:
                    done[id(item)] = to_value(item, False)
                kept.append(done.get(id(item), item))
            entry.arguments = (
                tuple(kept[: len(args)]),
                dict(zip(kwargs, kept[len(args) :], strict=True)),
            )
            return
        copier = Copier(Tensor, to_value, admit=partial(self._admit, entry))
        entry.arguments = copier.copy(args), copier.copy(kwargs) if kwargs else {}
        if type(generator := kwargs.get("generator")) is Generator:
            entry.arguments[1]["generator"] = generator.clone_state()

    def freeze_weights(self, call: "Call") -> None:
        """Those that `functional_call` has put in the place of the module's own."""
        call.borrowed = []
        for module in call.function.modules():
            for holder in (_torch.own_parameters, _torch.buffers_of):
                for name, tensor in holder(module).items():
                    if tensor is not None and not self._is_buffer(tensor):
                        value = self.value_of(tensor) or self._outside_value(call, tensor, False)
                        value.last_use = call
                        call.borrowed.append((module, holder, name, value))

    def append(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.bytes += entry.bytes
        if entry.held:
            self._held.update(map(id, entry.held))
        if entry.random is not None:
            before, last = self._last_two
            self._last_two = last, entry
            if last is not None:
                self._weigh(before, last, entry)

    def drop_before(self, first_kept: Entry) -> None:
        start = self.entries.index(first_kept)
        dropped: Container[Entry | None] = set(self.entries[:start])
        for entry in self.entries[:start]:
            self.bytes -= entry.bytes
            _release(entry)
        del self.entries[:start]
        self._held = {id(held) for entry in self.entries for held in entry.held}
        self.functions = {
            n: noted for n, noted in self.functions.items() if noted[0] not in dropped
        }
        self._values = {
            key: (tensor, value)
            for key, (tensor, value) in self._values.items()
            if tensor() is not None and value.source not in dropped
        }

    def clear(self) -> None:
        for entry in self.entries:
            _release(entry)
        self.entries.clear()
        self._held, self._last_two = set(), (None, None)
        self.functions.clear()
        self._values.clear()
        self.earlier.clear()

    def _nearest_earlier(self) -> list["Tape"]:
        """A loop prepares each micro-batch just before it, or all of them before the first."""
        return self.earlier[:1] + self.earlier[1:][-1:]

    def _may_be_from_this_step(self, tensor: Tensor) -> bool:
        """A device's backward pass numbers the nodes that it makes on its own thread. So once any
        code has run, a low number no longer proves that a node is older than the step."""
        if (node := tensor.grad_fn) is None:
            return False
        if self.entries and _may_have_autograd_threads(tensor):
            return True
        return _torch.node_number(node) >= self._first_node

    def _has_room(self, entry: Entry, size: int, held: object = None) -> bool:
        """If so, the entry takes it. What is `held`, not copied, counts once for all entries."""
        if held is not None and id(held) in self._held:
            return True
        if self.bytes + entry.bytes + size > self.byte_limit:
            self.over_limit = True
            return False
        entry.bytes += size
        if held is not None:
            entry.held += (held,)
        return True

    def _admit(self, entry: Entry, original: Any, copied: Any, size: int) -> Any:
        is_array = isinstance(original, np.ndarray)
        is_held = is_array and copied.base is not None
        if self._has_room(entry, size, original if is_held else None):
            return copied
        return Borrowed(original, _missing(entry)) if is_held else _missing(entry)

    def _weigh(self, before: Entry | None, last: Entry, entry: Entry) -> None:
        """Count the state that the last call was noted with, now that another follows it.

        Most steps have one call, and so never pay for this.
        """
        if last.random is None or entry.random is None:
            return
        size = entry.random.share_with(last.random)
        if isinstance(last, Call):
            size += self._weigh_attributes(last, before)
        if self.bytes + size <= max(self.byte_limit, _MIN_STATE_BYTES):
            last.bytes += size
            self.bytes += size
            return
        # Without its state it would compute something else, so a replay must stop at it.
        self.over_limit, last.random = True, None
        last.arguments = last.arguments[0], last.arguments[1] | {"": _missing(last)}
        if isinstance(last, Call):
            last.forget_attributes()

    def _weigh_attributes(self, call: "Call", before: Entry | None) -> int:
        """It makes no call for a module that is as it was."""
        attributes, earlier = call.attributes, before.attributes if isinstance(before, Call) else {}
        size = sys.getsizeof(attributes)
        for module, saved in attributes.items():
            if isinstance(saved, bool):
                continue
            same = earlier.get(module) if module in call.saved else None
            is_alike = isinstance(same, dict) and list(saved) == list(same)
            if is_alike and all(map(is_, saved.values(), same.values())):  # type: ignore[union-attr]
                call.saved[module] = same  # type: ignore[assignment]
                continue
            size, now = size + sys.getsizeof(saved), vars(module)
            for name, value in list(saved.items()):
                if value is not now.get(name):
                    size += self._weigh_replaced(saved, name, now.get(name))
        return size

    def _weigh_replaced(self, saved: dict[str, Any], name: str, now: Any) -> int:
        """Only the tape still holds it. Its graph is of no use to a replay, and is let go."""
        old, current = saved[name], set(map(id, tensors_in(now)))
        gone = [t for t in tensors_in(old) if id(t) not in current and is_plain(t)]
        if isinstance(old, Tensor) and old.grad_fn is not None:
            saved[name] = old.detach()
            if (value := self.value_of(old)) is not None:
                self.name(saved[name], value)
        return sys.getsizeof(old) + sum(tensor.untyped_storage().nbytes() for tensor in gone)

    def _outside_value(self, entry: Entry, tensor: Tensor, in_object: bool) -> Value:
        if isinstance(tensor, _STATE_TYPES) or self._is_buffer(tensor):
            return State(tensor)
        computed = self._may_be_from_this_step(tensor)
        self.has_gaps |= computed
        value = Given(entry, tensor, computed)
        for tape in self._nearest_earlier() if self.earlier else ():
            if (known := tape.value_of(tensor)) is not None:
                value.earlier = tape, known
        plain = is_plain(tensor)
        size = tensor.nbytes if plain else _bytes_of_unusual(tensor)
        whole = tensor.untyped_storage().nbytes() if plain else size
        limit = OBJECT_COPY_BYTES if in_object else size if entry.kind is Kind.CALL else _COPY_BYTES
        # A view holds its whole storage. But a cache's views must go on sharing theirs.
        is_cache = in_object and not entry.modes.grad
        copied = plain and (size <= limit or (whole > 2 * size and not is_cache))
        held = None if copied or tensor.requires_grad else tensor
        if not self._has_room(entry, size if copied or is_cache else whole, held):
            return value
        value.tensor, value.is_copy = tensor.detach(), copied
        if copied:
            value.tensor = value.tensor.clone()
        elif not in_object:
            value.version = _torch.version(tensor)
        if tensor.requires_grad:
            self.name(tensor, value)  # torch.autograd.grad will ask for this very tensor
        return value


def _missing(entry: Entry) -> Given:
    """For something other than a tensor that there was no room for."""
    return Given(entry, _NOTHING, computed=False)


def _bytes_of_unusual(tensor: Tensor) -> int:
    """Of one that is not plain. An estimate, since a subclass may store anything."""
    if _torch.is_dtensor(tensor):
        tensor = _torch.local_shard(tensor)
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        return 0
    if tensor.is_sparse:
        values = _torch.stored_values(tensor)
        return values.nbytes + 8 * tensor.sparse_dim() * len(values)
    if str(tensor.layout).startswith("torch.sparse"):
        values = tensor.detach().values()
        return values.nbytes + 8 * values.numel()
    return tensor.numel() * tensor.element_size()


def _may_have_autograd_threads(tensor: Tensor) -> bool:
    return not tensor.is_cpu or cuda.is_initialized()


def _release(entry: Entry) -> None:
    """Entries and values refer to each other; copies must not wait for the garbage collector."""
    entry.arguments, entry.results, entry.random, entry.held = ((), {}), {}, None, ()
    if isinstance(entry, Call):
        entry.data, entry.output_values, entry.borrowed = entry.arguments, [], ()
        entry.forget_attributes()


class Call(Entry, ModuleCall):
    function: Any
    borrows_weights = False  # torch.func.functional_call has replaced the module's own
    borrowed: Any = ()  # for each of those: the module, its table of them, the name, and a Value
    tags: Mapping[Any, Any] = {}  # the user's names for its samples, by watch

    def __init__(self, module: nn.Module, site: Site, deep: bool, links: bool) -> None:
        Entry.__init__(self, Kind.CALL, module, site)
        ModuleCall.__init__(self, module, deep)
        self.line = site[:2]
        self.links_inside = links  # what inner modules return or store counts as a result too
        self.saved: Attributes = {}  # without the call's own module, once it has let go of that
        self._own: dict[str, Any] | bool | None = None
        self.output_values: list[Value | None] = []

    @property
    def attributes(self) -> Attributes:
        """Each module's, as the call found them."""
        return self.saved if self._own is None else {self.function: self._own} | self.saved

    def forget_attributes(self) -> None:
        self.saved, self._own = {}, None

    def let_go(self) -> None:
        self._own = self.saved.pop(self.function, self._own)
        super().let_go()
