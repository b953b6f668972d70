"""One model's policy, what has happened under it, and what it can put back."""

import math
import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from nancheck import _torch
from nancheck._capture.recording import Recording, notes_of
from nancheck._capture.savepoint import Savepoint
from nancheck._capture.tape import Call
from nancheck._capture.trees import tensors_in
from nancheck._faults import contained
from nancheck._gradients import parameters_of
from nancheck._hooks.threads import machine
from nancheck._incident import Incident
from nancheck._inventory import names_by_id
from nancheck._measures.measures import Measures
from nancheck._recovery.claims import cause_of
from nancheck._recovery.devices import Devices
from nancheck._recovery.policy import Action, Policy, Strikes
from nancheck._recovery.snapshots import Snapshots
from nancheck._report.folders import Archive
from nancheck._step.adapter import ByHand
from nancheck._step.buffers import Snapshot
from nancheck._step.damage import Damage, find_damage, holds_nan
from nancheck._step.harm import Verdict
from nancheck._step.state import Step
from nancheck._step.watch import Watch


@dataclass(eq=False)
class Guard:
    policy: Policy
    strikes: Strikes
    snapshots: Snapshots
    archive: Archive | None
    measures: Measures
    incidents: list[Incident]
    warnings: list[str]
    causes: set[Hashable] = field(default_factory=set)
    unshared: set[Hashable] = field(default_factory=set)  # causes that other ranks do not know
    devices: Devices = field(default_factory=Devices)
    savepoint: tuple[int, list[Savepoint | Snapshot]] | None = None  # undoes that round's updates
    # An exception jumps over a `zero_grad` that follows the step. With each one's version.
    stale: list[tuple[Tensor, "weakref.ref[Tensor]", int | None]] = field(default_factory=list)
    # Spoiled attributes that were None. The loop may still read them, so they wait for a step.
    to_reset: list[tuple["weakref.ref[nn.Module]", str]] = field(default_factory=list)

    @property
    def intervenes(self) -> bool:
        return self.policy is not Action.WARN

    def add(self, incident: Incident) -> None:
        self.causes.add(cause_of(incident))
        self.incidents.append(incident)

    @contained("counting incidents by device")
    def count_unrepeated(self, found: Iterable[tuple[Incident, bool]], watch: Watch) -> None:
        """Each comes with whether a cause in the code is known to be possible."""
        unrepeated = [(incident, doubt) for incident, doubt in found if incident.repeats is False]
        for incident, has_doubt in unrepeated:
            self.devices.note(incident, has_doubt)
        if unrepeated and (warning := self.devices.news(watch.team.stage_size)):
            self.measures.warn(warning)

    def can_undo(self, watch: Watch) -> bool:
        if self.savepoint is not None and self.savepoint[0] != watch.counter.rounds:
            self.savepoint = None
        return self.savepoint is not None

    def keep_undoable(self, watch: Watch, step: Step | None) -> None:
        """Copy the state as it was before this step, in case a later part of the step does harm."""
        if self.intervenes:
            optimizers, recording = watch.known_optimizers(), notes_of(step)
            weights = [(p, p) for optimizer in optimizers for p in parameters_of(optimizer)]
            buffers = [*filter(None, recording.snapshots.values())]
            buffers += [recording.outsiders[other] for other in recording.outsiders_in_step]
            self.savepoint = watch.counter.rounds, [Savepoint(weights, optimizers), *buffers]

    def undo(self, watch: Watch, step: int, verdict: Verdict, *, damage_stays: bool) -> None:
        """Unless `damage_stays`, damage that this does not undo is found again at the next step."""
        watch.ledger.harmed |= damage_stays
        watch.buffers.note_restored()
        if not damage_stays:
            watch.ledger.forget(damage for harm in verdict.harms for damage in harm.damage)
        if verdict.can_drop:
            if self.can_undo(watch) and self.savepoint is not None:
                for part in self.savepoint[1]:
                    part.restore()
                self.savepoint = None
            self.measures.note_skip(step)
            held = {id(p) for other in watch.known_optimizers() for p in parameters_of(other)}
            if held and not damage_stays:  # the loop may update the others by hand
                ByHand([p for p in watch.parameters() if id(p) not in held]).drop()
        if verdict.can_drop or verdict.recording is None:
            left = ((p, p.grad) for p in watch.trained_parameters() if p.grad is not None)
            self.stale = [(p, weakref.ref(grad), _torch.version(grad)) for p, grad in left]

    def reset_attributes(self) -> None:
        while self.to_reset:
            reference, name = self.to_reset.pop()
            attributes = {} if (module := reference()) is None else vars(module)
            if _is_spoiled(attributes.get(name)):
                attributes[name] = None

    def clear_stale_gradients(self) -> None:
        """Those that nobody has touched since their step was given up."""
        stale, self.stale = self.stale, []
        for parameter, reference, version in stale:
            gradient = parameter.grad
            if gradient is not None and gradient is reference():
                parameter.grad = None if _torch.version(gradient) == version else gradient


def restore_buffers(step: Step) -> None:
    if (recording := notes_of(step)).is_superseded:
        return
    snapshots = {watch: before for watch, before in recording.snapshots.items() if before}
    for snapshot in snapshots.values():
        snapshot.source.note_changes(snapshot)
        snapshot.source.note_restored()
        snapshot.restore()
    for buffers, snapshot in recording.outsiders.items():
        buffers.note_changes(snapshot)
        # One that ran only before the step may belong to another loop, whose own step was sound.
        if buffers in recording.outsiders_in_step or buffers.spoiled_since(snapshot):
            snapshot.restore()
    _restore_attributes(recording)
    # Calls that ran before this verdict came have copied the buffers with its damage.
    unread = [reading.sealed.step for reading in list(machine.unread)]
    still_open = [step for watch in snapshots for step in (watch.step, *watch.older_steps)]
    for later in filter(None, [*unread, *still_open]):
        theirs = notes_of(later).snapshots
        theirs.update({watch: before for watch, before in snapshots.items() if theirs.get(watch)})


def _restore_attributes(recording: Recording) -> None:
    """Those that the step spoiled, such as a hidden state that a module keeps for its next call."""
    earliest: dict[nn.Module, Any] = {}
    for entry in reversed(recording.tape.entries):
        earliest |= entry.attributes if isinstance(entry, Call) else {}
    for module, saved in earliest.items():
        for name, old in saved.items() if isinstance(saved, dict) else ():
            new = vars(module).get(name, old)
            if new is old or not _is_spoiled(new) or _is_spoiled(old):
                continue
            if old is not None:
                vars(module)[name] = old
            else:
                guard: Guard = next(iter(recording.snapshots)).listener
                guard.to_reset.append((weakref.ref(module), name))


def _is_spoiled(value: object) -> bool:
    return math.isnan(value) if isinstance(value, float) else holds_nan(tensors_in(value))


@contained("looking for damage")
def is_damaged(watch: Watch, incident: Incident, verdict: Verdict) -> bool:
    """Whether this rank's state would be damaged even without the step."""
    if incident.phase in ("state", "optimizer"):
        # A rare row that began as NaN is in every snapshot too, so only its batches are skipped.
        from_the_start = incident.tensor in watch.ledger.at_start
        trained_with = from_the_start and watch.ledger.last_clean_sweep is not None
        return not trained_with or any(harm.damage for harm in verdict.harms)
    before = None if verdict.recording is None else verdict.recording.snapshot_of(watch)
    if before is not None:
        spoiled = _spoiled_buffers(watch, before)
        if before.lost or any(before.copy_of(name) is None for name in spoiled):
            return True
    # Forward may have written to a parameter, or the origin may not be known.
    return any(harm.damage for harm in verdict.harms) or bool(_damaged_state(watch))


def what_is_left(
    watch: Watch, step: Step | None, *, rolled_back: bool, state: bool, older: Sequence[Tensor] = ()
) -> str | None:
    """Read what a recovery has restored, and with `state` the weights and optimizer state too.

    `older` were spoiled before they were copied, as by a method that the loop calls first.
    """
    before = None if step is None else step.snapshot_of(watch)
    others = [] if step is None else list(notes_of(step).outsiders.values())
    spoiled = [name for other in others for name in other.source.spoiled_since(other)]
    in_step = () if step is None else notes_of(step).outsiders_in_step
    lost = [name for other in others if other.source in in_step for name in other.lost]
    spoiled += [] if before is None else _spoiled_buffers(watch, before)
    still = {id(damage.tensor) for damage in find_damage(older, ())} if older else ()
    spoiled += [buffer.name for buffer in watch.buffers.all() if id(buffer.tensor) in still]
    if spoiled:
        return f"NaN or inf is left in the buffer `{spoiled[0]}`"
    if lost := lost + ([] if before is None or rolled_back else before.lost):
        return f"it changed `{lost[0]}`, of which there was no copy"
    for name, tensor in () if step is None else notes_of(step).written.get(watch, {}).items():
        if not isinstance(tensor, nn.Parameter) and holds_nan([tensor]):
            return f"NaN is left in the attribute `{name}`, which can be put back if it is a buffer"
    names = {} if watch.model is None else names_by_id(watch.model)
    for tensor, key, _ in _damaged_state(watch) if state or rolled_back else ():
        if key is not None or names.get(id(tensor)) not in watch.ledger.at_start:
            name = f"`{names[id(tensor)]}`" if id(tensor) in names else "a parameter"
            return f"NaN or inf is left in {name if key is None else f'`{key}` for {name}'}"
    return None


def _spoiled_buffers(watch: Watch, before: Snapshot) -> list[str]:
    """A step that called one part may have written to another's."""
    known = watch.ledger.at_start | watch.ledger.explained
    spoiled = watch.buffers.spoiled_since(before)
    return [name for name in spoiled if name not in known or before.copy_of(name) is not None]


def _damaged_state(watch: Watch) -> list[Damage]:
    found = watch.ledger.news(watch.scan()) or []
    watch.ledger.forget(found)
    return [damage for damage in found if damage.spoils_steps]
