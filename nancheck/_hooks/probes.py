"""A probe stands between a module and its callers.

It is not a forward hook, because a hook is copied and pickled with the model, costs several times
as much, misses KeyboardInterrupt, and switches off TransformerEncoderLayer's fused path, which
changes results. It uses the slot that Module.compile does, which has none of these faults.
"""

import sys
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from nancheck import _torch
from nancheck._capture.tape import Call
from nancheck._capture.trees import tensors_in
from nancheck._faults import contained
from nancheck._hooks import graphs
from nancheck._hooks.clamps import run_recording_clamps
from nancheck._hooks.threads import thread
from nancheck._step.records import MAX_LABELS, RecordLog, Visit

if TYPE_CHECKING:
    from nancheck._step.watch import Watch

Run = Callable[..., Any]
RunOutermost = Callable[["Probe", nn.Module, Run, tuple[Any, ...], dict[str, Any]], Any]


_MAX_REWOUND = 1024  # items of a list or dict attribute
_TORCHS_OWN = frozenset(vars(nn.Module()))


class Probe:
    def __init__(self, module: nn.Module, outermost: RunOutermost) -> None:
        # Weak, so that `del model` frees its memory without waiting for the garbage collector.
        self.module: Callable[[], Any] = weakref.ref(module)
        self._outermost = outermost
        self.compiled: Run | None = vars(module).get(_torch.CALL_OVERRIDE)
        self.is_block = False
        self.graph_key: Tensor | None = None  # set if compiled graphs record this module
        self._is_stock = type(module).__module__.startswith("torch.nn.")
        self._containers: list[str] = []
        self.watches: list[Watch] = []

    @_torch.compiled_through
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            run = _torch.plain_call(self.module())
            if self.graph_key is None or not _torch.graph_takes_effects():
                return run(*args, **kwargs)
            return graphs.trace_call(self.graph_key, run, args, kwargs)
        # Code that shares a module's __dict__, as DataParallel does, shares its probe. So the
        # module being called is the one in Module.__call__'s frame, which may not be ours.
        module = sys._getframe(1).f_locals["self"]
        run = self.compiled or _torch.plain_call(module)
        if module is not self.module() or not self.watches:
            return run(*args, **kwargs)
        runner = thread.runner
        if runner is None:
            return self._outermost(self, module, run, args, kwargs)
        if self._is_stock and runner.passes_by and not self.is_block:
            runner.attributes.setdefault(module, module.training)  # `enter`, without its calls
            return run(*args, **kwargs)
        visit = runner.enter(self, module, args, kwargs)
        if visit is None:
            return run(*args, **kwargs)
        if runner.call.deep:
            output = run_recording_clamps(module, self.compiled is None, run, args, kwargs)
        else:
            output = run(*args, **kwargs)
        runner.leave(self, visit, output)
        return output

    def __reduce__(self) -> tuple[Any, ...]:
        """RNNs and parametrized modules copy their whole __dict__; the copy gets None."""
        return type(None), ()

    def attributes_of(self, module: nn.Module) -> dict[str, Any] | bool:
        """What a replay must rewind. Torch's own modules keep no state but `training`."""
        if self._is_stock:
            return module.training
        attributes = vars(module).copy()
        for name in self._containers:
            value = attributes.get(name)
            if type(value) in (list, dict) and len(value) <= _MAX_REWOUND:  # type: ignore[arg-type]
                attributes[name] = value.copy()  # type: ignore[union-attr]
        return attributes

    def find_containers(self) -> None:
        own = () if self._is_stock else vars(self.module()).items()
        self._containers = [n for n, v in own if type(v) in (list, dict) and n not in _TORCHS_OWN]

    def record_in_graphs(self, wanted: bool) -> None:
        module = self.module()
        if module is not None and wanted != (self.graph_key is not None):
            self.graph_key = graphs.new_key(self) if wanted else None
            _torch.make_dynamo_call(module, wanted)

    def holds(self, module: nn.Module) -> bool:
        return self.module() is module

    def detach(self, watch: "Watch") -> None:
        self.watches.remove(watch)
        module = self.module()
        if self.watches:
            return
        self.record_in_graphs(False)
        if module is not None and probe_of(module) is self:
            del vars(module)[_torch.CALL_OVERRIDE]
            if self.compiled is not None:
                vars(module)[_torch.CALL_OVERRIDE] = self.compiled


def probe_of(module: nn.Module) -> Probe | None:
    probe = vars(module).get(_torch.CALL_OVERRIDE)
    return probe if isinstance(probe, Probe) and probe.holds(module) else None


def attach(module: nn.Module, watch: "Watch", outermost: RunOutermost) -> Probe:
    probe = probe_of(module)
    if probe is None:
        probe = vars(module)[_torch.CALL_OVERRIDE] = Probe(module, outermost)
    if watch not in probe.watches:
        probe.watches.append(watch)
    return probe


class Runner:
    """Records what the modules do during one outermost call."""

    def __init__(
        self, call: Call, log: RecordLog, bind: Callable[[Hashable, Tensor], None]
    ) -> None:
        self.call, self.log, self._bind = call, log, bind
        self.visits: dict[nn.Module, int] = {}
        self.through_wrapper = False  # torch.compile's wrapper has begun the module's call
        self._deep = call.deep
        self.passes_by = not (call.deep or call.links_inside)  # all modules but the blocks
        self.attributes = call.attributes

    @_torch.never_compiled
    def enter(
        self, probe: Probe, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Visit | None:
        """Most calls of most modules end here, with None."""
        if module not in self.attributes:
            self.attributes[module] = probe.attributes_of(module)
        if probe.is_block or not self.passes_by:
            return self._begin_visit(module, args, kwargs, probe.is_block or self._deep)
        return None

    @contained("recording a module's inputs")
    def _begin_visit(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], record: bool
    ) -> Visit | None:
        if len(self.log.labels) >= MAX_LABELS or _torch.in_backward():
            return None
        if module is self.call.function and self.through_wrapper:
            self.through_wrapper = False
            return None
        number = self.visits[module] = self.visits.get(module, 0) + 1
        visit = Visit(self.call, module, number)
        if record:
            self.log.add_inputs(visit, args, kwargs)
        return visit

    @contained("recording a module's outputs")
    def leave(self, probe: Probe, visit: Visit, output: Any) -> None:
        tensors = tensors_in(output)
        if probe.is_block or self._deep:
            for tensor in tensors:
                self.log.add_output(visit, tensor)
        if self.call.links_inside:
            for index, tensor in enumerate(tensors):
                self._bind((visit, index), tensor)
            self._bind_attributes(visit)

    def begin(self, probe: Probe, module: nn.Module, args: Any, kwargs: Any) -> Visit:
        """`enter`, for the outermost module, which is always recorded."""
        self.attributes[module] = probe.attributes_of(module)
        self.visits[module] = 1
        visit = Visit(self.call, module, 1)
        self.log.add_inputs(visit, args, kwargs)
        return visit

    def end(self, visit: Visit, output: Any) -> list[tuple[Tensor, int]]:
        """`leave`, for the outermost module. Returns the recorded outputs and their slots."""
        if self.call.links_inside:
            self._bind_attributes(visit)
        everything = tensors_in(output, objects=True)
        for index, tensor in enumerate(everything):
            self._bind(index, tensor)
        # An object beside the outputs is usually a KV cache, too large to read at every token.
        tensors = tensors_in(output) or everything
        slots = [self.log.add_output(visit, tensor, outermost=True) for tensor in tensors]
        return [(t, slot) for t, slot in zip(tensors, slots, strict=True) if slot is not None]

    def _bind_attributes(self, visit: Visit) -> None:
        # Auxiliary losses often leave a model as attributes, not as outputs.
        for name, value in vars(visit.module).items():
            if isinstance(value, Tensor) and value.grad_fn is not None:
                self._bind((visit, name), value)
