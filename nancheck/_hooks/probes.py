"""A probe stands between a module and its callers.

It is not a forward hook, because a hook is copied and pickled with the model, costs several times
as much, misses KeyboardInterrupt, and switches off TransformerEncoderLayer's fused path, which
changes results. It uses the slot that Module.compile does, which has none of these faults.

On an ordinary step, `csrc/probes.cpp` runs in the place of `__call__`.
"""

import math
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from nancheck import _inventory, _torch
from nancheck._hooks import graphs
from nancheck._hooks.clamps import run_recording_clamps
from nancheck._hooks.runner import Runner
from nancheck._hooks.threads import thread
from nancheck._ops import binary
from nancheck._step.watch import Watch

Run = Callable[..., Any]
RunOutermost = Callable[["Probe", nn.Module, Run, tuple[Any, ...], dict[str, Any]], Any]

_MAX_REWOUND = 1024  # items of a list or dict attribute
_FEW = 4  # blocks have their gradient read between sweeps, or their values in inference


class Probe:
    __slots__ = (
        "_is_stock",
        "_outermost",
        "compiled",
        "graph_key",
        "has_met_half",
        "is_among_few",
        "module",
        "routine",
        "spacing",
        "watches",
    )

    def __init__(self, module: nn.Module, outermost: RunOutermost) -> None:
        # Weak, so that `del model` frees its memory without waiting for the garbage collector.
        self.module: Callable[[], Any] = weakref.ref(module)
        self._outermost = outermost
        self.compiled: Run | None = vars(module).get(_torch.CALL_OVERRIDE)
        self.spacing = 0  # for a block, one in how many has its gradient read; otherwise 0
        self.is_among_few = self.has_met_half = False
        self.routine: Any = None  # see glances.py
        self.graph_key: Tensor | None = None  # set if compiled graphs record this module
        self._is_stock = type(module).__module__.startswith("torch.nn.")
        self.watches: list[Watch] = []

    @_torch.compiled_through
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            run = _torch.plain_call(self.module())
            if self.graph_key is None:
                return run(*args, **kwargs)
            return graphs.trace_call(self.graph_key, self.spacing > 0, run, args, kwargs)
        # Code that shares a module's __dict__, as DataParallel does, shares its probe. So the
        # module being called is the one in Module.__call__'s frame, which may not be ours.
        module = sys._getframe(1).f_locals["self"]
        run = self.compiled or _torch.plain_call(module)
        if module is not self.module() or not self.watches:
            return run(*args, **kwargs)
        runner = thread.runner
        if runner is None:
            return self._outermost(self, module, run, args, kwargs)
        visit = runner.enter(self, module, args, kwargs)
        if visit is None:
            return run(*args, **kwargs)
        if runner.call.measures:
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
        return {
            name: value.copy()
            if type(value) in (list, dict) and len(value) <= _MAX_REWOUND
            else value
            for name, value in vars(module).copy().items()
            if name not in _torch.MODULE_TABLES
        }

    def __del__(self) -> None:
        """Module.compile has taken the slot, so put a probe around what it compiled."""
        module = self.module()
        if module is not None and self.watches and probe_of(module) is None:
            heir = Probe(module, self._outermost)
            for name in set(self.__slots__) - {"compiled"}:
                setattr(heir, name, getattr(self, name))
            vars(module)[_torch.CALL_OVERRIDE] = heir

    def attach(self, watch: Watch, *, spacing: int, is_root: bool) -> None:
        if watch not in self.watches:
            self.watches.append(watch)
        self.routine = None
        self.spacing = spacing or self.spacing * (len(self.watches) > 1)
        self._record_in_graphs(bool(self.spacing) or is_root)

    def detach(self, watch: Watch) -> None:
        self.watches = [other for other in self.watches if other is not watch]
        if not self.watches:
            self._record_in_graphs(False)
            del vars(self.module())[_torch.CALL_OVERRIDE]
            if self.compiled is not None:
                vars(self.module())[_torch.CALL_OVERRIDE] = self.compiled

    def _record_in_graphs(self, wanted: bool) -> None:
        if wanted != (self.graph_key is not None):
            self.graph_key = graphs.new_key(self.module()) if wanted else None
            _torch.make_dynamo_call(self.module(), wanted)


if not binary.missing:
    binary.module.take_over_probes(
        Probe,
        Runner,
        thread,
        _torch.PLAIN_CALL,
        _torch.CALL_OVERRIDE,
        _torch.MODULE_TABLES,
        _torch.backward_number,
        _torch.frame_callback,
        _MAX_REWOUND,
    )


def probe_of(module: nn.Module) -> Probe | None:
    probe = vars(module).get(_torch.CALL_OVERRIDE)
    return probe if isinstance(probe, Probe) and probe.module() is module else None


def place_probes(outermost: RunOutermost, watch: Watch, modules: list[nn.Module]) -> None:
    """On these modules, of which the first is the model, and no longer on any other."""
    blocks = _inventory.choose_blocks(modules[0]) if modules else set()
    spacing = math.ceil(len(blocks) / _FEW)
    few = set([module for module in modules if module in blocks][:: -spacing or 1])
    for module in modules:
        if (probe := probe_of(module)) is None:
            probe = vars(module)[_torch.CALL_OVERRIDE] = Probe(module, outermost)
        probe.attach(watch, spacing=spacing * (module in blocks), is_root=module is modules[0])
        probe.is_among_few = module in few
    current = set(map(id, modules))
    for reference in watch.probed:
        earlier = reference()
        if earlier is not None and id(earlier) not in current and (probe := probe_of(earlier)):
            probe.detach(watch)
    watch.probed = list(map(weakref.ref, modules))
