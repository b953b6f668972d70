"""One watched model: its parts, its optimizers, and what is known of its state."""

import gc
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nancheck import _faults, _inventory, _log, _torch
from nancheck._faults import contained
from nancheck._gradients import gradients_of, parameters_of
from nancheck._ops import handover
from nancheck._ops.record import ABSMAX, NONFINITE
from nancheck._ops.table import Table, read_records
from nancheck._step import spread
from nancheck._step.adapter import NO_STAGE, Adapter, Link, Shard
from nancheck._step.buffer_set import BufferSet
from nancheck._step.buffers import Snapshot
from nancheck._step.clips import Clips
from nancheck._step.counter import StepCounter
from nancheck._step.coverage import Evidence, quoted
from nancheck._step.damage import Ledger, Scan
from nancheck._step.ranks import Team, own_rank
from nancheck._step.spike_guard import SpikeGuard
from nancheck._step.state import Run, Step
from nancheck._step.together import Together

Key = TypeVar("Key")


@dataclass(frozen=True)
class Settings:
    every: int = 1
    start_step: int = 0
    replay_bytes: int = 2**62
    outside: bool = True
    optimizers: tuple[Optimizer, ...] = ()  # empty: find them
    measures: Callable[[str], bool] = bool  # whether the module of this name is included
    lag: int = 0
    skips_spikes: bool = False
    process_group: Any = False  # None: find it; False: stay local


class LeadIn(NamedTuple):
    """Frozen parts that have been called since the last step, and the buffers before them."""

    parts: set[int]
    snapshot: Snapshot


# The model's probes own its watch, so a model that is dropped takes the watch with it.
_active: "weakref.WeakKeyDictionary[Watch, None]" = weakref.WeakKeyDictionary()


def active_watches() -> list["Watch"]:
    """Oldest first."""
    found = []
    for reference in _active.keyrefs():
        if (watch := reference()) is not None and not watch.closed:
            found.append(watch)
    return found


def link_of(watches: Iterable["Watch"], module: nn.Module) -> Link:
    links = (adapter.link(module) for watch in watches for adapter in watch.adapters)
    return next(filter(None, links), NO_STAGE)


def _keys_of(mapping: "weakref.WeakKeyDictionary[Key, Any]") -> list[Key]:
    """Unlike a loop over the mapping, safe while another thread adds to it."""
    return [key for reference in mapping.keyrefs() if (key := reference()) is not None]


class Watch(Run):
    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        adapters: Sequence[Adapter],
        place_probes: Callable[["Watch", list[nn.Module]], None],
        listener: Any,
    ) -> None:
        """`place_probes` puts them on just these modules. For `listener`, see `harm.Listener`."""
        super().__init__(StepCounter(settings.start_step), settings.every)
        self.settings, self.adapters, self.listener = settings, adapters, listener
        self.outside_judges = [a for a in adapters if type(a).is_outside is not Adapter.is_outside]
        self._model, self._place_probes = weakref.ref(model), place_probes
        # Until it is called: a container that was made for `install` has no other owner.
        self.uncalled: nn.Module | None = model
        self.undo = ExitStack()  # what was changed outside the model on this watch's behalf
        self.buffers, self.clips, self.ledger = BufferSet(), Clips(), Ledger(self._model)
        self._parts: dict[int, tuple[weakref.ref[nn.Module], BufferSet]] = {}
        self.lead_in: LeadIn | None = None
        self.coverage = Evidence(listener)
        self.team = Team(settings.process_group, adapters)
        self.together: Together | None = None  # while its ranks look into a harm
        self.shards: list[Shard] = []  # likewise
        self._has_met_callers = self.has_engine = self.has_compared_obstacles = False
        self.probed: list[weakref.ref[nn.Module]] = []
        self.links_inside = False  # code outside has used a tensor from a module's inside
        self.kept_gradients = True  # from before the step, as a sample of its modules shows
        self.lag = settings.lag
        self.latch: Tensor | None = None  # for a captured step, which can allocate none
        self.scales = deque[tuple[int, float]](maxlen=min(self.lag, 2**16) + 2)  # by round
        self.spike_guards = defaultdict[int, SpikeGuard](SpikeGuard)  # by a parameter of theirs
        self.tags: Any = None  # for the samples of the next call
        self._asked_why_alone = False
        self._searched = bool(settings.optimizers)
        self._uses = weakref.WeakKeyDictionary[Optimizer, bool]()
        for optimizer in settings.optimizers:
            inner = _inventory.inner_optimizers(optimizer)
            self._uses.update(dict.fromkeys([optimizer, *inner], True))
        self.refresh()
        _active[self] = None
        handover.takers.add(self)

    @property
    def model(self) -> nn.Module | None:
        return self._model()

    def named_modules(self) -> list[tuple[str, nn.Module]]:
        found = self.model.named_modules() if self.model is not None else ()
        return [(_inventory.clean_name(name), module) for name, module in found]

    def parameters(self) -> list[Tensor]:
        return list(self.model.parameters()) if self.model is not None else []

    def trained_parameters(self) -> list[Tensor]:
        """The model's, and any others that its optimizers hold."""
        others = (p for optimizer in self.known_optimizers() for p in parameters_of(optimizer))
        return list({id(p): p for p in (*self.parameters(), *others)}.values())

    def state(self) -> list[Tensor]:
        return self.parameters() + [buffer.tensor for buffer in self.buffers.all()]

    def scan(self, table: Table | None = None, *, buffers: bool = False) -> Scan:
        """Of the parameters and the optimizers' state."""
        tensors = self.trained_parameters() + [b.tensor for b in self.buffers.all() if buffers]
        return Scan(tensors, self.known_optimizers(), table, self.stored())

    def scan_part(self, table: Table, part: spread.Part) -> Scan:
        modules = (reference() for reference in self.probed)
        ours = (module for module in modules if id(module) in part.modules and module is not None)
        tensors = [p for m in ours for p in _torch.own_parameters(m).values() if p is not None]
        optimizers = self.known_optimizers()
        held = list(chain(*map(parameters_of, optimizers)))
        if not part.number:
            in_model = set(map(id, self.parameters()))
            tensors += [parameter for parameter in held if id(parameter) not in in_model]
        # Neighbours are alike in size, so each part takes the state of some from all over.
        owners = set(map(id, held[part.number :: part.parts]))
        return Scan(tensors, optimizers, table, self.stored(), owners)

    def stored(self) -> dict[int, Tensor]:
        """See `Adapter.stored`."""
        parts = (a.stored(model) for a in self.adapters if (model := self.model) is not None)
        return {key: tensor for part in parts for key, tensor in part.items()}

    def find_shards(self) -> list[Shard]:
        """Where two adapters name one weight, the first counts."""
        found: list[Shard] = []
        if (model := self.model) is None:
            return found
        for adapter in self.adapters:
            named = {id(shard.parameter) for shard in found}
            found += [s for s in adapter.shards(model) if id(s.parameter) not in named]
        return found

    @contained("looking for the engine that runs the model")
    def meet(self, wrappers: Iterable[object]) -> None:
        for wrapper in wrappers:
            for adapter in self.adapters:
                adapter.meet(self, wrapper)

    def adopt(self, optimizers: Iterable[Any]) -> None:
        """Those of an engine, which no search would match with the model."""
        self._uses.update(dict.fromkeys(optimizers, True))
        self._searched = self.has_engine = True

    def note_optimizer(self, optimizer: Any) -> None:
        self._uses[optimizer] = True

    def note_update_of_others(self) -> None:
        """The loop may train copies of the model and merge them into it, without calling it."""
        if self.uncalled is not None:
            self.prepare(sweep=False)
            self.note_micro_batch(1.0)

    def expects_optimizer(self) -> bool:
        """No search finds one in a frozen heap, and a rank must not act before the others vote."""
        if self.has_engine or self.counter.has_stepped or self.optimizers():
            return True
        return self._has_met_callers and gc.get_freeze_count() > 0

    def prepare(self, *, sweep: bool) -> None:
        if sweep:
            self.refresh()
        if self.ledger.harmed or not self.ledger.has_looked:
            self.ledger.catch_up(self.scan)

    def spread_sweep(self) -> list[tuple[int, spread.Part]]:
        modules = [module for reference in self.probed if (module := reference()) is not None]
        return spread.plan(modules, self.parameters(), self.counter.next, self.every)

    def note_micro_batch(self, share: float) -> None:
        """Or a call without gradients, of this share of the model."""
        if not self.counter.has_stepped and torch.is_grad_enabled() and own_rank() is not None:
            self._has_met_callers = True
            self.meet(_inventory.callers())
        self.coverage.calls_to_look -= share
        if self.coverage.calls_to_look <= 0:
            self.look_for_gaps()

    @contained("looking for unguarded parameters")
    def look_for_gaps(self, *, wait: bool = False) -> None:
        if (model := self.model) is not None:
            self.team.announce(model, self.undo)
            self.coverage.look(model, backwards=self.backwards, wait=wait)

    def note_checked_update(
        self, adapter: Adapter, parameters: list[Tensor], unreadable: list[Tensor]
    ) -> None:
        """`parameters` are those with a gradient."""
        if (model := self.model) is None:
            return
        self.coverage.note_update(model, adapter, parameters)
        if unreadable:
            names = _inventory.names_by_id(model)
            listed = quoted([names.get(id(p), "a parameter outside the model") for p in unreadable])
            self.coverage.add_gap(
                "unreadable gradients",
                f"The gradients of {listed} are in a tensor subclass that hides its values, so a "
                "NaN there would go in. Give the subclass `__tensor_flatten__`, or `isfinite`.",
            )

    def note_replay_and_ranks(self, step: Step, *, voted: bool) -> None:
        if (model := self.model) is None:
            return
        self.coverage.no_replay = step.why_no_replay()
        if step.in_graph and not self.expects_optimizer():
            self.coverage.add_gap(
                "compiled, by hand",
                "The model runs inside a larger compiled graph and has no optimizer, so what the "
                "loop does to the gradients after backward is not checked. Use a "
                "torch.optim.Optimizer, or compile the model by itself.",
            )
        if not (voted or self._asked_why_alone) and (why := self.team.why_alone(model)):
            self.note_solitude(why)
        self._asked_why_alone |= not voted

    def give_up_lag(self, why: str) -> None:
        if self.lag:
            message = f"nancheck runs with lag=0 from here on, not with lag={self.lag}: {why}."
            self.lag = 0
            _faults.warn(message, to=self.listener)

    def note_needless_hold(self, step: int, later: int, *, again: bool) -> None:
        """It could happen `again` if there was no incident."""
        what = f"step {step} and the {later} after it" if later else f"step {step}"
        lost = f"the updates of {what} were held back, and those batches are lost"
        if again and self.lag:
            self.give_up_lag(f"{lost}, for a non-finite value that turned out to be harmless")
        else:
            _faults.warn(f"nancheck: under `lag`, {lost} whatever the policy.", to=self.listener)

    def note_solitude(self, why: str) -> None:
        self.coverage.add_gap(
            "ranks",
            f"nancheck watches rank {own_rank()} by itself, so it may raise or skip a step that "
            f"other ranks do not: {why}.",
        )

    def refresh(self) -> None:
        """Catch up with modules, buffers and devices that were added or replaced."""
        named, parameters = self.named_modules(), self.parameters()
        modules = [module for _, module in named]
        self._place_probes(self, modules)
        with self.buffers.turn:
            self.buffers.refresh(named)
        self.post = _log.post()
        self._names = {id(module): name for name, module in named}
        self._parts = {key: part for key, part in self._parts.items() if key in self._names}
        attributes = (value for module in modules for value in vars(module).values())
        self.generators = [value for value in attributes if type(value) is torch.Generator]
        trained = [m for m in modules if any(p.requires_grad for p in m.parameters(False))]
        self._sample = list(map(weakref.ref, trained[:: len(trained) // 4 + 1]))
        self.is_trainable = any(parameter.requires_grad for parameter in parameters)
        self.devices = _inventory.accelerators(parameter.device for parameter in parameters)
        for optimizer in _keys_of(self._uses):
            if not self._uses.get(optimizer):
                self._uses.pop(optimizer, None)

    def release(self) -> None:
        handover.takers.discard(self)
        self._place_probes(self, [])
        self.coverage.release()
        self.undo.close()
        self.buffers, self.clips, self._parts = BufferSet(), Clips(), {}
        self.uncalled = self.lead_in = None

    def buffers_in(self, module: nn.Module) -> BufferSet:
        """A loop may call each layer by itself, and must not pay for the whole model each time."""
        if module is self.model:
            return self.buffers
        known = self._parts.get(id(module))
        if known is None or known[0]() is not module or known[1].is_outdated():
            found = module.named_modules(prefix=self._names.get(id(module), ""))
            named = [(_inventory.clean_name(name), inner) for name, inner in found]
            known = self._parts[id(module)] = weakref.ref(module), BufferSet(named)
        return known[1]

    def uses(self, optimizer: Optimizer) -> bool:
        used = self._uses.get(optimizer)
        if used is None:
            # Between micro-batches, sharding may leave gathered weights in the modules.
            held = [*self.parameters(), *(shard.parameter for shard in self.find_shards())]
            ours = set() if self.settings.optimizers else set(map(id, held))
            used = self._uses[optimizer] = not ours.isdisjoint(map(id, parameters_of(optimizer)))
        return used

    def optimizers(self, *, search_again: bool = False) -> list[Optimizer]:
        """Until one has stepped, only a search can tell whether to wait for an optimizer."""
        if not self._searched or search_again:
            self._searched = True
            existing = _inventory.existing_optimizers()
            if not list(filter(self.uses, existing)) and not self.settings.optimizers:
                halves = [p for p in self.parameters() if p.element_size() < 4]
                self._uses.update({o: True for o in existing if _inventory.mirrors(o, halves)})
        return self.known_optimizers()

    def known_optimizers(self) -> list[Optimizer]:
        found = []
        for reference, used in list(self._uses.data.items()):  # type: ignore[attr-defined]
            if used and (optimizer := reference()) is not None:
                found.append(optimizer)
        return found

    def intervenes(self) -> bool:
        return bool(self.listener.intervenes)

    def clear_stale_gradients(self) -> None:
        self.listener.begin_step(self)
        self.kept_gradients = False
        for reference in self._sample:
            if (module := reference()) is not None:
                for weight in _torch.parameter_table(module).values():
                    self.kept_gradients |= weight is not None and weight.grad is not None

    def note_clip(self, covered: Sequence[Tensor], norm: Tensor, limit: float) -> None:
        self.clips.note(covered, norm, limit, self.backwards)

    def gradient_mark(self) -> Hashable:
        """An engine moves them out of `grad` whenever it likes, so that shows nothing."""
        for parameters in () if self.has_engine else self._updated_parameters():
            for parameter in parameters:
                if (gradient := parameter.grad) is not None:
                    return id(gradient), _torch.version(gradient)
        return None

    def has_gradients(self) -> bool:
        records = read_records(gradients_of(chain(*self._updated_parameters())))
        return bool(records[:, [ABSMAX, NONFINITE]].any())

    def _updated_parameters(self) -> list[Iterable[Tensor]]:
        found: list[Iterable[Tensor]] = []
        for optimizer in self.known_optimizers():
            found += map(itemgetter("params"), optimizer.param_groups)
        return found if found or self.model is None else [self.model.parameters()]
