"""One incident's way from the finding to the report and the recovery, on all ranks at once."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, cast

from nancheck import _faults
from nancheck._capture.recording import notes_of
from nancheck._diagnosis.finding import Finding
from nancheck._faults import contained
from nancheck._hooks.threads import thread
from nancheck._incident import Incident, NonFiniteError
from nancheck._recovery.claims import Claim, cause_of, claim_of, is_tied, note_on_other_ranks
from nancheck._recovery.guard import Guard, is_damaged, restore_buffers, what_is_left
from nancheck._recovery.policy import (
    CANNOT_UNDO,
    MOVED_WEIGHTS,
    Action,
    Plan,
    Stand,
    choose,
    make_plan,
)
from nancheck._report import output
from nancheck._report.folders import EncodedStep
from nancheck._report.incidents import without_rank
from nancheck._report.text import Restored, bare_incident, build_incident
from nancheck._step.damage import find_damage
from nancheck._step.harm import Harm, Verdict
from nancheck._step.ranks import own_rank
from nancheck._step.state import Ending, Outcome
from nancheck._step.together import Together
from nancheck._step.watch import Watch


def let_through(watches: Iterable[Watch]) -> Outcome:
    """The damage stays by the user's choice, and is no news from now on."""
    for watch in watches:
        watch.ledger.harmed = True
    return Outcome(list(watches), let_through=True)


class Case:
    """One incident, from this rank's side. Each method ends in one exchange with the others."""

    def __init__(
        self, verdict: Verdict, found: tuple[Harm, Finding] | None, together: Together | None = None
    ) -> None:
        self._together = together
        self._verdict, self._found, self._team = verdict, found, verdict.team
        self._present = with_others(verdict)  # ranks name a model by its place in here
        self._watches = list(verdict.steps) if found is None else _concerned(*found)
        self._rank = own_rank() or 0
        self._best: Claim
        self._first_hand: list[Claim] = []
        self._to_log: str | None = None
        self._users_error: BaseException | None = None
        self._encoded: EncodedStep | None = None
        self._is_undone = False  # on this rank, as a scan has shown

    def _gather(self, item: Any) -> list[Any]:
        return [item] if self._together is None else self._together.gather(item)

    def find_origin(self) -> bool:
        """Return whether any rank has an incident."""
        own = None
        if self._found is not None:
            draft = self._incident(self._watches[0], restores=False)
            own = claim_of(*self._found, draft, self._rank, tuple(map(self._place, self._watches)))
        claims = [claim for claim in self._gather(own) if claim is not None]
        if not claims:
            return False
        self._best = min(claims)
        if self._together is not None:
            if is_tied(self._best, claims):
                self._best = self._best._replace(second_hand=True)
            if (note := note_on_other_ranks(self._best, claims)) and self._found is not None:
                self._found[1].notes.append(note)
            if self._best.second_hand:
                self._forget_rank(claims)
            if self._best.rank != self._rank:
                self._watches = list(
                    self._models(self._best.models).values() or self._verdict.steps
                )
        self._first_hand = [c for c in claims if not (c.second_hand or self._best.second_hand)]
        return True

    def _forget_rank(self, claims: list[Claim]) -> None:
        """One rank's clean replay says nothing of a value that may be another's."""
        draft = self._best.incident
        if draft.repeats is False and any(c.incident.repeats is not False for c in claims):
            draft = replace(draft, repeats=None)
            if self._found is not None:
                self._found[1].repeats = self._found[1].suspicion = None
        self._best = self._best._replace(incident=without_rank(draft))

    def _place(self, watch: Watch) -> int:
        return [*self._present, watch].index(watch)

    def _models(self, places: Iterable[int]) -> dict[int, Watch]:
        present = list(self._present)
        return {place: present[place] for place in places if place < len(present)}

    def decide(self) -> Plan:
        stands = [self._stand(watch) or Stand(Action.RAISE) for watch in self._watches]
        # Alone, a rank must not restore what the others keep.
        alone = self._team is None and any(watch.team.stages for watch in self._watches)
        return make_plan(
            [stand for of_a_rank in self._gather(stands) for stand in of_a_rank],
            can_drop=self._verdict.can_drop,
            can_roll_back=self._verdict.ends_step and not alone,
            updating=self._verdict.ending is Ending.BY_HAND,
        )

    @contained("choosing what to do")
    def _stand(self, watch: Watch) -> Stand:
        guard: Guard = watch.listener
        was_busy, thread.busy = thread.busy, True  # the callable may run the model
        try:
            wanted = choose(guard.policy, self._best.incident)
        except Exception as error:
            wanted, self._users_error = Action.RAISE, error
        finally:
            thread.busy = was_busy
        recovers = wanted in (Action.SKIP, Action.ROLLBACK)
        damaged = recovers and bool(is_damaged(watch, self._best.incident, self._verdict))
        snapshots, strikes = guard.snapshots, guard.strikes
        counts = strikes.before(watch.counter.rounds), strikes.rollbacks, strikes.limit
        absence = snapshots.absence(watch) if wanted is Action.ROLLBACK else None
        return Stand(wanted, damaged, snapshots.step, absence, *counts)

    def recover(self, plan: Plan) -> Plan:
        """Return the plan as it worked out, so that the report claims nothing else."""
        if plan.action is Action.WARN:
            return plan
        archive = self._watches[0].listener.archive if self._best.rank == self._rank else None
        moves_weights = plan.restores_snapshot or self._verdict.can_drop
        if moves_weights and self._found is not None and archive is not None:
            self._encoded = archive.encode(self._found[0], self._watches[0])
        if plan.restores_snapshot:
            self._gather(None)  # the saved step may have parts of the weights of every rank
        try:
            left = self._recover(self._steps(), plan)
        except Exception as error:
            _faults.contain(error, "restoring the state")
            left = f"putting it back raised {error!r:.200}"
        self._is_undone = left is None
        left = next(filter(None, self._gather(left)), None)
        if left is None or (
            plan.action is Action.RAISE and plan.note and not plan.restores_snapshot
        ):
            return plan
        what = "the rollback did not mend the state" if plan.restores_snapshot else CANNOT_UNDO
        return Plan(Action.RAISE, f"{what}: {left}")

    def report(self, plan: Plan) -> Incident | None:
        """The rank of birth saves it, and the first rank logs it. None if it is nothing new."""
        ours = self._best.rank == self._rank
        published = (self._publish(plan) or {}) if ours else {}
        parts = self._gather((published, self._to_log, self._rank))
        said: dict[int, Incident]
        said, text, _ = max(parts, key=lambda part: len(part[0]))
        if text is not None and self._rank == min(rank for _, _, rank in parts):
            output.log(text)
        for place, watch in () if ours else self._models(said).items():
            if watch.listener.incidents[-1:] != [said[place]] or plan.action > Action.SKIP:
                watch.listener.add(said[place])
        found = ((claim.incident, claim.has_doubt) for claim in self._first_hand)
        self._watches[0].listener.count_unrepeated(found, self._watches[0])
        return next(iter(said.values()), None)

    @contained("writing a report")
    def _publish(self, plan: Plan) -> dict[int, Incident]:
        """Return each model's incident, by its place."""
        said, news, draft = {}, [], self._best.incident
        for watch in self._watches:
            guard: Guard = watch.listener
            untold = guard.unshared if self._team is not None else ()
            if not self._is_news(watch, draft, plan) and cause_of(draft) not in untold:
                continue
            incident = self._incident(watch, plan.note, restores=plan.action is not Action.WARN)
            if draft.rank is None:
                incident = without_rank(incident)
            cause = cause_of(incident)
            if self._is_news(watch, incident, plan):
                news.append((watch, incident, cause in guard.causes))
                guard.add(incident)
            elif cause not in untold:
                continue
            (guard.unshared.add if self._team is None else guard.unshared.discard)(cause)
            said[self._place(watch)] = incident
        if news:
            self._write(plan, *news[0])
        return said

    def _incident(self, watch: Watch, done: str | None = None, *, restores: bool) -> Incident:
        """A report that cannot be written must not let the harm through."""
        assert self._found is not None
        harm, finding = self._found
        try:
            restored = _restored(harm, watch, self._is_undone) if restores else None
            return build_incident(harm, finding, watch, restored, done)
        except Exception as error:
            _faults.contain(error, "writing a report")
        return bare_incident(finding, harm.steps[watch])

    @contained("writing a report")
    def _write(self, plan: Plan, watch: Watch, incident: Incident, again: bool) -> None:
        guard: Guard = watch.listener
        if self._team is not None and not self._team.is_complete:
            self._team.post((incident, False))
        if plan.action is not Action.RAISE:
            self._to_log = output.in_brief(incident, plan.note if again else None)
        if guard.archive is not None and self._found is not None:
            kept = self._encoded if watch is self._watches[0] else None
            encoded = kept or guard.archive.encode(self._found[0], watch)
            guard.archive.save(incident, encoded, watch, guard.measures.history)

    def _is_news(self, watch: Watch, incident: Incident, plan: Plan) -> bool:
        """What raises or changes the run always is. Otherwise each cause is reported once."""
        guard: Guard = watch.listener
        if plan.action is Action.RAISE or plan.action is Action.ROLLBACK:
            return True
        if plan.action is Action.SKIP and self._verdict.can_drop:
            has_lost = any(harm.lost for harm in self._verdict.harms)
            return has_lost or guard.incidents[-1:] != [incident]  # it may be known from mid-step
        if incident.phase == "state" and incident.tensor in watch.ledger.explained:
            return False
        return cause_of(incident) not in guard.causes

    def _steps(self) -> dict[Watch, int]:
        """The same models on every rank, or a rollback would part the replicas."""
        known = {**self._present, **({} if self._found is None else self._found[0].steps)}
        return {watch: known[watch] for watch in self._watches} | self._verdict.steps

    def outcome(self, plan: Plan, incident: Incident | None) -> Outcome:
        steps = self._steps()
        if plan.action is Action.WARN:
            return let_through(steps)
        error = self._users_error and _faults.let_through(self._users_error)
        if error is None and plan.action is Action.RAISE:
            error = NonFiniteError(incident or self._best.incident)
            if self._team is not None:
                self._team.raised = error.incident
        return Outcome(list(steps), dropped=self._verdict.can_drop, error=error)

    def _recover(self, steps: dict[Watch, int], plan: Plan) -> str | None:
        """Return what could not be put back."""
        verdict, stays = self._verdict, plan.action is Action.RAISE and not plan.gives_up
        undone = verdict.recording if verdict.ends_step or stays else None
        if undone is not None:
            restore_buffers(undone)
        for watch, step in steps.items():
            guard: Guard = watch.listener
            guard.undo(watch, step, verdict, damage_stays=stays)
            if plan.restores_snapshot:
                guard.snapshots.restore()
                guard.strikes.note_rollback(watch.counter.rounds)
            if plan.gives_up:
                guard.strikes.reset()  # the user may catch the error, and go on
            elif verdict.can_drop and plan.action is not Action.RAISE:
                guard.strikes.add(watch.counter.rounds)
        stay = [a.mend() for watch in steps for a in watch.adapters] if verdict.can_drop else []
        if any(stay):
            return next(filter(None, stay))
        if verdict.adapter and verdict.adapter.has_moved_weights and not plan.restores_snapshot:
            return MOVED_WEIGHTS
        # A skip makes no claim about damage that is older than its step.
        state = undone is not None and self._best.incident.phase not in ("state", "optimizer")
        state &= plan.action is Action.SKIP
        older = [damage.tensor for harm in verdict.harms for damage in harm.damage] if state else []
        lefts = (
            what_is_left(
                watch, undone, rolled_back=plan.restores_snapshot, state=state, older=older
            )
            for watch in steps
        )
        return next(filter(None, lefts), None)


def _restored(harm: Harm, watch: Watch, buffers: bool) -> Restored:
    earlier_updates = watch.updated_step == harm.steps[watch]
    written = {} if harm.recording is None else notes_of(harm.recording).written.get(watch, {})
    return Restored(buffers, earlier_updates, bool(find_damage(watch.parameters(), ())), [*written])


def with_others(judged: Verdict | Harm) -> dict[Watch, int]:
    """Its own models first, then the others in its step."""
    others = {} if judged.recording is None else judged.recording.numbers()
    return judged.steps | cast("dict[Watch, int]", others) | judged.steps


def _concerned(harm: Harm, finding: Finding) -> list[Watch]:
    """The watch whose model gave birth to the value comes first, then those that it harms."""
    holders = {
        watch: step
        for watch, step in with_others(harm).items()
        if any(module is finding.site.module for _, module in watch.named_modules())
        or any(tensor is finding.state for tensor in watch.state())
    }
    harm.steps = harm.steps | holders
    return list(holders | harm.steps)
