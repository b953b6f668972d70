"""Takes each verdict that needs more than measuring, and decides which harms are looked into."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from nancheck import _faults, _log
from nancheck._capture.recording import Recording, notes_of
from nancheck._diagnosis import evidence
from nancheck._diagnosis.diagnose import diagnose
from nancheck._diagnosis.finding import Finding
from nancheck._faults import contained
from nancheck._hooks.threads import machine
from nancheck._incident import Incident, NonFiniteError
from nancheck._recovery.asides import note_side_output, remember_output, report_refusal
from nancheck._recovery.case import Case, let_through
from nancheck._recovery.guard import Guard, restore_buffers
from nancheck._recovery.joint_search import Found, joined, search_together
from nancheck._recovery.policy import CANNOT_UNDO
from nancheck._recovery.spikes import skip_spike
from nancheck._step.damage import find_damage
from nancheck._step.harm import OUTPUT_SIGNS, Harm, Observation, Sign, Verdict
from nancheck._step.state import Ending, Outcome
from nancheck._step.watch import Watch

# A replay costs several steps. After this many of one symptom with nothing new to show for them,
# only its 16th, 32nd, 64th... return is looked into.
_PATIENCE = 8
_MAX_SYMPTOMS = 4096
_MAX_SKIPS_KEPT = 48
_OFTEN_HARMLESS = (Sign.OUTPUT, Sign.SIDE_OUTPUT, Sign.BUFFER, Sign.REFUSAL)


class Responder(Guard):
    """See `harm.Listener`."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.follows_updates = self.snapshots.are_kept
        self._fruitless = Counter[Hashable]()
        # If the loss scale goes on falling, its skipped steps show when the cause began.
        self._skips: list[tuple[int, Recording]] = []
        # When the first of several optimizers steps, bad gradients of another may yet be mended or
        # cleared, so they are no harm then. But only then can the step be replayed.
        self._postponed: tuple[Harm, Finding] | None = None
        _faults.listeners.add(self)

    def begin_step(self, watch: Watch) -> None:
        if self.stale and not watch.has_engine:  # which clears its own, and may keep the tensors
            self.clear_stale_gradients()
        if self.to_reset:
            self.reset_attributes()
        if self._skips and watch.counter.next - self._skips[-1][0] > watch.every:
            self._forget_skips(keep=0)
        self._postponed = None
        if watch.post is not None:
            watch.post.poll()
        if self.snapshots.are_kept:
            self.snapshots.loads.step_begins(watch)

    def end_update(self, watch: Watch) -> None:
        if self.snapshots.are_kept:
            self.snapshots.loads.update_ends(watch)

    def wants_snapshot(self, watch: Watch) -> bool:
        return self.snapshots.is_due(watch)

    def wishes_for_snapshot(self) -> bool:
        return self.snapshots.is_wished

    def plan_snapshot(self, round_: int) -> None:
        self.snapshots.make_due(round_)

    def note_load(self) -> None:
        self.snapshots.discard("a checkpoint has been loaded since the last one")

    def observe(self, watch: Watch, step: int, observation: Observation) -> None:
        self.measures.observe(watch, step, observation)

    def close(self) -> None:
        _faults.listeners.discard(self)
        _log.flush()
        self._forget_skips(keep=0)
        self.snapshots.release()
        self._postponed, self.savepoint, self.stale = None, None, []

    def respond(self, verdict: Verdict) -> Outcome:
        for watch, step in verdict.steps.items() if verdict.skipped else ():
            watch.listener.keep_skip(step, notes_of(verdict.recording))
        if verdict.spiked is None and not verdict.tally.harmed:
            self._prepare_for_trouble(verdict)
            return Outcome()
        with _offering_gradients(verdict):
            if verdict.spiked is not None and not verdict.tally.harmed:
                return skip_spike(verdict, verdict.spiked)
            return self._respond_to_harm(verdict)

    def _respond_to_harm(self, verdict: Verdict) -> Outcome:
        if verdict.team is None and verdict.recording is not None and verdict.recording.reported:
            return let_through(verdict.steps)  # it follows from what was warned of earlier
        symptoms: list[Hashable] = []
        looks = [harm for harm in verdict.harms if self._is_worth_a_look(harm, symptoms)]
        postponed, self._postponed = None if verdict.fresh else self._postponed, None
        with joined(verdict) as together:
            look = partial(self._first_finding, verdict, postponed)
            found = (
                look(looks) if together is None else search_together(verdict, together, looks, look)
            )
            case = Case(verdict, found, together)
            plan = case.recover(case.decide()) if case.find_origin() else None
            incident = None if plan is None else case.report(plan)
        if plan is None:
            return Outcome() if verdict.spiked is None else skip_spike(verdict, verdict.spiked)
        if incident is not None or (plan.action and found is not None and found[0].buffers):
            for symptom in symptoms:
                del self._fruitless[symptom]
        return case.outcome(plan, incident)

    def explain(self, harm: Harm) -> Incident | None:
        symptoms: list[Hashable] = []
        finding = self._diagnose(harm) if self._is_worth_a_look(harm, symptoms) else None
        if finding is None:
            return None
        del self._fruitless[symptoms[0]]
        return report_refusal(harm, finding)

    @contained("undoing a step that could not be checked")
    def give_up(self, verdict: Verdict) -> None:
        for watch, step in verdict.steps.items():
            watch.listener.undo(watch, step, verdict, damage_stays=False)
        if verdict.recording is not None:
            restore_buffers(verdict.recording)

    def note_lost(self, steps: range) -> None:
        self.strikes.pass_over(len(steps))
        for step in steps:
            self.measures.note_skip(step)

    def retract(self, reason: str) -> None:
        skipped = self.incidents[-1]
        text = re.sub("the step was skipped.*", f"{CANNOT_UNDO}: {reason}", str(skipped))
        self.incidents[-1] = replace(skipped, _report=text)
        if skipped.kind != "spike":
            raise NonFiniteError(self.incidents[-1])
        self.measures.warn(str(self.incidents[-1]).replace("error", "warning", 1))

    def keep_skip(self, step: int, recording: Recording) -> None:
        machine.hold(recording)
        self._skips.append((step, recording))
        self._forget_skips(keep=_MAX_SKIPS_KEPT)
        limit = recording.tape.byte_limit
        while len(self._skips) > 1 and sum(kept.size() for _, kept in self._skips) > limit:
            self._forget_skips(keep=len(self._skips) - 1)

    def _forget_skips(self, *, keep: int) -> None:
        while len(self._skips) > keep:
            machine.release(self._skips.pop(len(self._skips) // 2)[1])

    @contained("keeping the state before an update")
    def _prepare_for_trouble(self, verdict: Verdict) -> None:
        tally, team, lead = verdict.tally, verdict.team, next(iter(verdict.steps))
        complete = team is None or team.is_complete
        for watch in verdict.swept:
            guard: Responder = watch.listener
            watch.ledger.note_clean_sweep(verdict.steps[watch])
            if complete and tally.ready == tally.voters and guard.wants_snapshot(watch):
                guard.snapshots.take(watch, verdict)
                guard.strikes.note_snapshot(watch.counter.rounds)
        if complete and 0 < tally.ready < tally.voters:
            for watch in verdict.steps:  # uneven inputs have left the ranks at different counts
                watch.listener.snapshots.make_due()
        self._postponed, postpones = None, tally.postponing and not tally.bad_gradients
        if postpones and verdict.later is not None and self._is_worth_a_look(verdict.later, []):
            finding = self._diagnose(verdict.later)
            self._postponed = None if finding is None else (verdict.later, finding)
        if verdict.may_repeat or self._postponed or (postpones and team is not None):
            self.keep_undoable(lead, verdict.recording)

    def _first_finding(
        self, verdict: Verdict, postponed: Found | None, harms: list[Harm]
    ) -> Found | None:
        for harm in harms:
            if postponed is not None and harm.parameters:
                return postponed
            finding = self._diagnose(harm)
            if finding is not None and harm.sign in OUTPUT_SIGNS:
                remember_output(harm, finding)
            if finding is not None and harm.sign is Sign.SIDE_OUTPUT:
                note_side_output(harm, finding)
            elif finding is not None and not _awaits_its_step(harm, finding, verdict):
                return harm, finding
        return None

    def _is_worth_a_look(self, harm: Harm, symptoms: list[Hashable]) -> bool:
        """If so, its symptom is added to `symptoms`."""
        symptom = evidence.symptom(harm) or harm.sign
        if len(self._fruitless) > _MAX_SYMPTOMS:
            self._fruitless.clear()
        # Harm that an update would apply is never waved through to save time.
        if harm.sign in _OFTEN_HARMLESS or not any(watch.intervenes() for watch in harm.steps):
            times = self._fruitless[symptom] = self._fruitless[symptom] + 1
            if times > _PATIENCE and times & (times - 1) and harm.sign is not Sign.SKIP:
                for watch in harm.steps:
                    watch.ledger.harmed |= harm.sign in (Sign.LOSS, Sign.GRADIENT)
                return False
        symptoms.append(symptom)
        return True

    def _diagnose(self, harm: Harm) -> Finding | None:
        try:
            return diagnose(harm, self._skips)
        except Exception as error:
            _faults.contain(error, "diagnosing a harm")
        if harm.sign in (*_OFTEN_HARMLESS, Sign.SKIP):
            return None
        return Finding(None, notes=["nancheck failed to diagnose it"])


@contextmanager
def _offering_gradients(verdict: Verdict) -> Iterator[None]:
    """To `parking.py`. Those that outlive a step were in its peak, and may be in a CUDA graph."""
    if verdict.recording is None or verdict.ending is not Ending.UPDATE:
        yield
        return
    recording = notes_of(verdict.recording)
    recording.ready_gradients = _new_gradients(verdict)
    try:
        yield
    finally:
        recording.ready_gradients = None


@contained("looking at a harm")
def _new_gradients(verdict: Verdict) -> tuple[list[Tensor], list[Tensor]]:
    watches = (watch for watch in verdict.steps if not watch.kept_gradients)
    trained = {id(p): p for watch in watches for p in watch.trained_parameters()}
    adapter = verdict.adapter
    others = adapter.gradients()[1] if adapter and adapter.frees_gradients else []
    return [p for p in trained.values() if p.grad is not None], others


@contained("looking at a harm")
def _awaits_its_step(harm: Harm, finding: Finding, verdict: Verdict) -> bool:
    """Validation between micro-batches may meet a buffer that one of them has spoiled.

    The verdict on their step will name the true origin, and restore the buffer.
    """
    state, is_update = finding.state, verdict.can_drop or verdict.ending is Ending.BY_HAND
    if finding.phase != "state" or state is None or is_update:
        return False
    for watch in harm.steps:
        if (training := watch.step) is None or training is verdict.recording:
            continue
        names = [b.name for b in watch.buffers.all() if b.tensor is state]
        before = training.snapshot_of(watch)
        copy = before.copy_of(names[0]) if before and names else None
        if copy is not None and find_damage([state], ()) and not find_damage([copy], ()):
            watch.buffers.note_restored()  # so that the verdict does not take it for known
            return True
    return False
