"""A model's policy: it decides which harms are looked into, and keeps what has happened."""

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any

from nancheck import _faults
from nancheck._case import Case
from nancheck._diagnosis import evidence
from nancheck._diagnosis.diagnose import diagnose
from nancheck._diagnosis.finding import Finding
from nancheck._faults import contained
from nancheck._incident import Incident
from nancheck._recovery import restoring
from nancheck._recovery.claims import cause_of
from nancheck._recovery.gathering import gathered
from nancheck._recovery.policy import Action, Policy, Strikes
from nancheck._recovery.snapshots import Snapshots
from nancheck._report.folders import Archive
from nancheck._step.damage import find_damage
from nancheck._step.harm import Harm, Outcome, Scene, Sign
from nancheck._step.watch import Watch

# A replay costs several steps. After this many of one symptom with nothing new to show for them,
# only its 16th, 32nd, 64th... return is looked into.
_PATIENCE = 8
_MAX_SYMPTOMS = 4096
_OFTEN_HARMLESS = (Sign.OUTPUT, Sign.BUFFER)


class Responder:
    def __init__(
        self, policy: Policy, strikes: Strikes, snapshots: Snapshots, archive: Archive | None
    ) -> None:
        self.policy, self.strikes, self.snapshots = policy, strikes, snapshots
        self.archive = archive
        self.incidents, self.warnings = list[Incident](), list[str]()
        self.history: Callable[[], dict[str, Any]] | None = None  # for an incident's folder
        self.causes: set[Hashable] = set()
        self.unshared: set[Hashable] = set()  # causes that other ranks have not heard of
        self._fruitless = Counter[Hashable]()
        _faults.listeners.add(self)

    @property
    def intervenes(self) -> bool:
        return self.policy is not Action.WARN

    def only_warn(self) -> None:
        self.policy = Action.WARN

    def wants_snapshot(self, watch: Watch) -> bool:
        return self.snapshots.is_due(watch.counter.rounds)

    def ask_for_snapshot(self) -> None:
        self.snapshots.make_due()

    def take_snapshot(self, watch: Watch, scene: Scene) -> None:
        self.snapshots.take(watch, scene)
        self.strikes.note_snapshot(watch.counter.rounds)

    def adopt(self, incident: Incident) -> None:
        if incident not in self.incidents:
            self.add(incident)

    def add(self, incident: Incident) -> None:
        self.causes.add(cause_of(incident))
        self.incidents.append(incident)

    def investigate(self, harm: Harm) -> bool:
        return self._is_worth_a_look(harm) and self._is_incident(harm)

    def resolve(self, scene: Scene, harms: list[Harm]) -> Outcome:
        recording, team = scene.recording, scene.team
        if team is None and recording is not None and recording.reported:
            restoring.accept_damage(scene)
            return Outcome.REPORTED  # it follows from what was warned of earlier in the step
        looks = [harm for harm in harms if self._is_worth_a_look(harm)]
        wanted = any(harm.finding is None and not harm.damage for harm in looks)
        with nullcontext() if team is None else gathered(scene.steps, team, wanted=wanted):
            found = (h for h in filter(self._is_incident, looks) if not _awaits_its_step(h, scene))
            harm = next(found, None)
            case = Case(scene, harm, harms)
            if not case.find_origin():
                return Outcome.HARMLESS
            plan = case.decide()
            incident = case.report(plan)
        restores = plan.action is not Action.WARN and harm is not None and harm.buffers
        if incident is not None or restores:
            for fruitful in looks:
                del self._fruitless[fruitful.symptom]
        return case.act(plan, incident)

    def _is_worth_a_look(self, harm: Harm) -> bool:
        if harm.finding is not None:
            return True
        harm.symptom = evidence.symptom(harm) or harm.sign
        if len(self._fruitless) > _MAX_SYMPTOMS:
            self._fruitless.clear()
        # Harm that an update would apply is never waved through to save time.
        if any(w.listener.intervenes for w in harm.steps) and harm.sign not in _OFTEN_HARMLESS:
            return True
        self._fruitless[harm.symptom] += 1
        times = self._fruitless[harm.symptom]
        if times > _PATIENCE and times & (times - 1) and harm.sign is not Sign.SKIP:
            for watch in harm.steps:
                watch.ledger.harmed |= harm.sign in (Sign.LOSS, Sign.GRADIENT)
            return False
        return True

    def _is_incident(self, harm: Harm) -> bool:
        try:
            harm.finding = harm.finding or diagnose(harm)
        except Exception as error:
            _faults.contain(error, "diagnosing a harm")
            if harm.sign not in (*_OFTEN_HARMLESS, Sign.SKIP):
                harm.finding = Finding(None, notes=["nancheck failed to diagnose it"])
        return harm.finding is not None


@contained("looking at a harm")
def _awaits_its_step(harm: Harm, scene: Scene) -> bool:
    """Validation between micro-batches may meet a buffer that one of them has spoiled.

    The verdict on their step will name the true origin, and restore the buffer.
    """
    state = harm.finding.state
    if harm.finding.phase != "state" or scene.can_drop or scene.updating:
        return False
    for watch in harm.steps:
        training = watch.recording
        if training is None or training is scene.recording:
            continue
        names = [b.name for b in watch.buffers.all() if b.tensor is state]
        before = training.snapshots.get(watch)
        copy = before.copy_of(names[0]) if before and names else None
        if copy is not None and find_damage([state], ()) and not find_damage([copy], ()):
            watch.buffers.note_restored()  # so that the verdict does not take it for known
            return True
    return False
