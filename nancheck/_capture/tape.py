"""What a step did, noted without reading a value, so that it can be done again after harm.

An entry is a whole call of a watched module, one torch function outside the model, or one backward
pass. Its arguments are kept with each tensor replaced by a Value that says where to get it from.
"""

import enum
import weakref
from collections.abc import Callable, Container, Hashable
from typing import Any

from torch import Generator, Tensor, cuda, nn
from torch.autograd.function import BackwardCFunction

from nancheck import _torch
from nancheck._capture.context import Modes, RandomState
from nancheck._capture.sites import Site
from nancheck._capture.trees import Copier
from nancheck._ops.pieces import is_plain
from nancheck._step.records import ModuleCall

# Outside code also handles large tensors that are no input, such as a teacher's logits. Those are
# held, not copied, and a replay does without them if they were written to since.
_COPY_BYTES = 2**20
# Of a KV cache only the counters are copied. A call writes the same entries again when repeated.
OBJECT_COPY_BYTES = 256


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

    __slots__ = ("computed", "is_leaf", "requires_grad", "tensor", "version")

    def __init__(self, source: "Entry", tensor: Tensor, computed: bool) -> None:
        super().__init__(source)
        self.requires_grad, self.is_leaf = tensor.requires_grad, tensor.is_leaf
        self.computed = computed  # during this step, by code that the tape did not see
        self.tensor: Tensor | None = None  # None if it was over the limit
        self.version: int | None = None


class Entry:
    def __init__(self, kind: Kind, function: Callable[..., Any], site: Site) -> None:
        self.kind, self.function, self.site = kind, function, site
        self.modes = Modes.current()
        self.arguments: tuple[tuple[Any, ...], dict[str, Any]] = ((), {})
        self.results: dict[Hashable, Value] = {}
        self.random: RandomState | None = None
        self.after_backward = False
        self.bytes = 0


class Tape:
    def __init__(self, byte_limit: int, is_buffer: Callable[[Tensor], bool]) -> None:
        self.entries: list[Entry] = []
        self.byte_limit = byte_limit
        self.bytes = 0
        self.over_limit = False
        self.has_gaps = False  # some tensor came from a module's inside, or from unseen code
        self._is_buffer = is_buffer
        self._values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        self.uses_gradients = False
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

    def forget(self, tensor: Tensor) -> None:
        self._values.pop(id(tensor), None)

    def bind(self, entry: Entry, key: Hashable, tensor: Tensor) -> None:
        """Note a result of the entry, under a key by which a replay can find its own."""
        entry.results[key] = value = Value(entry)
        self.name(tensor, value)

    def freeze(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Keep the entry's arguments as they are now; the entry is about to run."""

        def to_value(tensor: Tensor, in_object: bool) -> Value:
            value = self.value_of(tensor) or self._outside_value(entry, tensor, in_object)
            value.last_use = entry
            self.uses_gradients |= type(value) is GradientOf
            if entry.kind is Kind.OP and value.source and value.source.kind is Kind.CLIP:
                entry.kind = Kind.CLIP
            return value

        copier = Copier(Tensor, to_value)
        entry.arguments = copier.copy(args), copier.copy(kwargs) if kwargs else {}
        if type(generator := kwargs.get("generator")) is Generator:
            entry.arguments[1]["generator"] = generator.clone_state()

    def append(self, entry: Entry) -> None:
        self.entries.append(entry)
        self.bytes += entry.bytes

    def drop_before(self, first_kept: Entry) -> None:
        start = self.entries.index(first_kept)
        dropped: Container[Entry | None] = set(self.entries[:start])
        for entry in self.entries[:start]:
            self.bytes -= entry.bytes
            _release(entry)
        del self.entries[:start]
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
        self.functions.clear()
        self._values.clear()

    def _may_be_from_this_step(self, tensor: Tensor) -> bool:
        """A device's backward pass numbers the nodes that it makes on its own thread. So once any
        code has run, a low number no longer proves that a node is older than the step."""
        if (node := tensor.grad_fn) is None:
            return False
        if self.entries and _may_have_autograd_threads(tensor):
            return True
        return _torch.node_number(node) >= self._first_node

    def _outside_value(self, entry: Entry, tensor: Tensor, in_object: bool) -> Value:
        if isinstance(tensor, nn.Parameter) or self._is_buffer(tensor):
            return State(tensor)
        computed = self._may_be_from_this_step(tensor)
        self.has_gaps |= computed
        value = Given(entry, tensor, computed)
        plain = is_plain(tensor)
        size = tensor.nbytes if plain else 0
        if self.bytes + entry.bytes + size > self.byte_limit:
            self.over_limit = True
            return value
        entry.bytes += size
        value.tensor = tensor.detach()
        limit = OBJECT_COPY_BYTES if in_object else size if entry.kind is Kind.CALL else _COPY_BYTES
        if plain and size <= limit:
            value.tensor = value.tensor.clone()
        elif not in_object:
            value.version = _torch.version(tensor)
        if tensor.requires_grad:
            self.name(tensor, value)  # torch.autograd.grad will ask for this very tensor
        return value


def _may_have_autograd_threads(tensor: Tensor) -> bool:
    return not tensor.is_cpu or cuda.is_initialized()


def _release(entry: Entry) -> None:
    """Entries and values refer to each other; copies must not wait for the garbage collector."""
    entry.arguments, entry.results, entry.random = ((), {}), {}, None
    if isinstance(entry, Call):
        entry.attributes, entry.output_values = {}, []


class Call(Entry, ModuleCall):
    borrows_weights = False  # torch.func.functional_call has replaced the module's own

    def __init__(self, module: nn.Module, site: Site, deep: bool, links: bool) -> None:
        Entry.__init__(self, Kind.CALL, module, site)
        ModuleCall.__init__(self, module, deep)
        self.links_inside = links  # what inner modules return or store counts as a result too
        self.attributes: dict[nn.Module, dict[str, Any] | bool] = {}
        self.output_values: list[Value | None] = []
