"""What nancheck keeps about one model between steps."""

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nancheck import _inventory as inventory
from nancheck._capture.context import accelerators
from nancheck._capture.savepoint import Savepoint
from nancheck._gradients import parameters_of
from nancheck._hooks import probes
from nancheck._hooks.checkpoints import CheckpointGuard
from nancheck._incident import Incident
from nancheck._ops import handover
from nancheck._ops.table import Table
from nancheck._step.buffers import Buffers
from nancheck._step.clips import Clips
from nancheck._step.damage import Scan
from nancheck._step.ranks import Team
from nancheck._watch.counter import StepCounter
from nancheck._watch.dropping import StaleGradients
from nancheck._watch.ledger import Ledger

if TYPE_CHECKING:
    from nancheck._capture.recording import Recording
    from nancheck._step.harm import AfterUpdate, Harm, Outcome, Scene
    from nancheck._watch.observation import Observation

Key = TypeVar("Key")


class Listener(Protocol):
    """What the watch needs from the policy. See the note on verdicts in `verdict.py`."""

    @property
    def intervenes(self) -> bool:
        """Whether it may raise or drop a step."""

    def investigate(self, harm: "Harm") -> bool:
        """Diagnose while the weights are still those of the step. False if it is no incident."""

    def resolve(self, scene: "Scene", harms: "list[Harm]") -> "Outcome":
        """Report the first harm that is an incident, and act on it. May raise NonFiniteError."""

    def wants_snapshot(self, watch: "Watch") -> bool: ...

    def ask_for_snapshot(self) -> None: ...

    def take_snapshot(self, watch: "Watch", scene: "Scene") -> None:
        """The state has just been found healthy, on every rank."""

    def adopt(self, incident: Incident) -> None:
        """It happened while this rank had run out of inputs."""


@dataclass(frozen=True)
class Settings:
    every: int
    start_step: int
    replay_bytes: int
    outside: bool
    optimizers: tuple[Optimizer, ...]  # empty: find them
    measures: Callable[[str], bool]  # whether the module of this name is included
    process_group: Any = None  # None: find it; False: stay local


# The model's probes own its watch, so a model that is dropped takes the watch with it.
_active: "weakref.WeakKeyDictionary[Watch, None]" = weakref.WeakKeyDictionary()


def active_watches() -> list["Watch"]:
    """Oldest first."""
    return [watch for watch in _keys_of(_active) if watch.model is not None]


def _keys_of(mapping: "weakref.WeakKeyDictionary[Key, Any]") -> list[Key]:
    """Unlike a loop over the mapping, safe while another thread adds to it."""
    return [key for reference in mapping.keyrefs() if (key := reference()) is not None]


def _let_go(reference: "weakref.ref[Watch]", _: object) -> None:
    """A scan that is still on its device would keep a dropped model's weights there."""
    if (watch := reference()) is not None:
        watch.after_update = None


class Watch:
    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        listener: Listener,
        outermost: probes.RunOutermost,
    ) -> None:
        self.settings, self.listener, self._outermost = settings, listener, outermost
        self._model = weakref.ref(model, partial(_let_go, weakref.ref(self)))
        # Until it is called: a container that was made for `install` has no other owner.
        self.uncalled: nn.Module | None = model
        self._probes: set[probes.Probe] = set()
        self._uses = weakref.WeakKeyDictionary[Optimizer, bool]()
        self._searched = bool(settings.optimizers)
        self._next_sweep = settings.start_step
        self._sweep_asked = True
        self._had_trouble = False
        self._trainable = False

        self.turn = threading.RLock()  # see threads.py
        self.undo = ExitStack()  # what was changed outside the model on this watch's behalf
        self.observers: list[Callable[[Watch, int, Observation], None]] = []  # int: the step
        self.on_dropped: list[Callable[[int], None]] = []
        self.buffers = Buffers()
        self.checkpoints = CheckpointGuard(settings.every)
        self.clips = Clips()
        self.team = Team(settings.process_group)
        self.unsharded: dict[int, Tensor] = {}  # by the id of the shard, while ranks replay
        self.counter = StepCounter(settings.start_step)
        self.devices: list[torch.device] = []
        self.generators: list[torch.Generator] = []
        self.recording: Recording | None = None
        self.skips: list[tuple[int, Recording]] = []  # a loss scaler's recent skipped steps
        self.postponed: Harm | None = None
        self.savepoint: tuple[int, Savepoint] | None = None  # undoes the updates of that round
        self.updated_step: int | None = None  # the latest with an update that cannot be undone
        self.dropped_round: int | None = None
        self.stale_gradients: StaleGradients | None = None
        self.after_update: AfterUpdate | None = None
        self.ledger = Ledger()
        self.inference_calls = 0
        self.sweeping = False
        self.links_inside = False

        for optimizer in settings.optimizers:
            # A wrapper, such as ZeroRedundancyOptimizer, keeps its state in another optimizer.
            inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
            self._uses.update(dict.fromkeys([optimizer, *inner], True))
        self.refresh()
        _active[self] = None
        handover.takers.add(self)

    @property
    def model(self) -> nn.Module | None:
        return self._model()

    @property
    def closed(self) -> bool:
        return self not in _active

    def named_modules(self) -> list[tuple[str, nn.Module]]:
        found = self.model.named_modules() if self.model is not None else ()
        return [(inventory.clean_name(name), module) for name, module in found]

    def parameters(self) -> list[Tensor]:
        return list(self.model.parameters()) if self.model is not None else []

    def trained_parameters(self) -> list[Tensor]:
        """The model's, and any others that its optimizers hold."""
        others = (p for optimizer in self.known_optimizers() for p in parameters_of(optimizer))
        return list({id(p): p for p in (*self.parameters(), *others)}.values())

    def holds_part_of(self, module: nn.Module) -> bool:
        """Whether the module is in the model, or is a wrapper or container around some of it."""
        found = (probes.probe_of(inner) for inner in module.modules())
        return any(probe is not None and self in probe.watches for probe in found)

    def state(self) -> list[Tensor]:
        return self.parameters() + [buffer.tensor for buffer in self.buffers.all()]

    def refresh(self) -> None:
        """Catch up with modules, buffers and devices that were added or replaced."""
        named = self.named_modules()
        modules = [module for _, module in named]
        blocks = inventory.choose_blocks(modules[0]) if modules else set()
        current = set()
        for module in modules:
            probe = probes.attach(module, self, self._outermost)
            probe.is_block = module in blocks or (probe.is_block and len(probe.watches) > 1)
            probe.record_in_graphs(probe.is_block or module is modules[0])
            probe.find_containers()
            current.add(probe)
        for probe in self._probes - current:
            probe.detach(self)
        self._probes = current
        self.buffers.refresh(named)
        self.generators = inventory.private_generators(modules)
        parameters = self.parameters()
        self._trainable = any(parameter.requires_grad for parameter in parameters)
        self.devices = accelerators(parameter.device for parameter in parameters)
        for optimizer in _keys_of(self._uses):
            if not self._uses.get(optimizer):
                self._uses.pop(optimizer, None)

    def close(self) -> None:
        _active.pop(self, None)
        handover.takers.discard(self)
        for probe in self._probes:
            probe.detach(self)
        self._probes.clear()
        self.forget_skips()
        self.undo.close()
        self.postponed = self.savepoint = self.stale_gradients = self.after_update = None
        self.buffers, self.uncalled = Buffers(), None

    def uses(self, optimizer: Optimizer) -> bool:
        used = self._uses.get(optimizer)
        if used is None:
            ours = set() if self.settings.optimizers else set(map(id, self.parameters()))
            used = self._uses[optimizer] = not ours.isdisjoint(map(id, parameters_of(optimizer)))
        return used

    def optimizers(self, *, search_again: bool = False) -> list[Optimizer]:
        """Until one has stepped, only a search can tell whether to wait for an optimizer."""
        if not self._searched or search_again:
            self._searched = True
            for optimizer in inventory.existing_optimizers():
                self.uses(optimizer)
        return self.known_optimizers()

    def expects_optimizer(self) -> bool:
        return self.counter.has_stepped or bool(self.optimizers())

    def known_optimizers(self) -> list[Optimizer]:
        return list(filter(self._uses.get, _keys_of(self._uses)))

    def begin_step(self, training: bool) -> None:
        """Decide whether this step, or this call without gradients, is a sweep."""
        if training and (self._trainable or self.counter.has_stepped):
            self.clear_stale_gradients()
            self.counter.notice_manual_step()
            self.sweeping = self._sweep_asked or self.counter.next >= self._next_sweep
        elif self.recording is None:
            due = self.inference_calls % self.settings.every == 0
            self.sweeping = due and not self.counter.has_stepped
            self.inference_calls += 1
        else:
            return  # in the middle of a training step
        if self.sweeping:
            self.refresh()
        self.ledger.begin_step(self)

    def clear_stale_gradients(self) -> None:
        if self.stale_gradients is not None:
            self.stale_gradients.clear()
            self.stale_gradients = None

    def end_sweep(self, step: int) -> None:
        start, every = self.settings.start_step, self.settings.every
        self._next_sweep = step + every - (step - start) % every
        self._sweep_asked = self._had_trouble
        self._had_trouble = False

    def ask_for_sweep(self) -> None:
        self._sweep_asked = True

    def note_harm(self, *, stays: bool) -> None:
        """If its damage `stays` by the user's choice, that is no news from now on."""
        self._sweep_asked = self._had_trouble = True
        self.ledger.harmed |= stays
        self.checkpoints.suspect_damage()

    def scan(self, table: Table | None = None, *, buffers: bool = False) -> Scan:
        """Of the parameters and the optimizers' state."""
        tensors = self.trained_parameters() + [b.tensor for b in self.buffers.all() if buffers]
        return Scan(tensors, self.known_optimizers(), table)

    def forget_skips(self, keep: int = 0) -> None:
        while len(self.skips) > keep:
            self.skips.pop(len(self.skips) // 2)[1].release()
