"""One incident's way from the diagnosis to the report and the recovery, on all ranks at once."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from nancheck import _faults
from nancheck._faults import contained
from nancheck._hooks.threads import thread
from nancheck._incident import Incident, NonFiniteError
from nancheck._recovery import restoring
from nancheck._recovery.claims import Claim, cause_of, claim_of, note_on_other_ranks
from nancheck._recovery.policy import Action, Plan, Stand, choose, make_plan
from nancheck._report import output
from nancheck._report.text import build_incident
from nancheck._step.harm import Harm, Outcome, Scene
from nancheck._step.watch import Watch
from nancheck._watch.groups import own_rank

if TYPE_CHECKING:
    from nancheck._responder import Responder


def _responder_of(watch: Watch) -> "Responder":
    return cast("Responder", watch.listener)


class Case:
    """One incident, from this rank's side. Each method ends in one exchange with the others."""

    def __init__(self, scene: Scene, harm: Harm | None, harms: list[Harm]) -> None:
        self._scene, self._harm, self._harms = scene, harm, harms
        self._watches = list(scene.steps) if harm is None else _concerned(harm)
        upcoming = scene.recording.upcoming_steps() if scene.recording else {}
        others = {watch: step for watch, step in upcoming.items() if watch not in scene.steps}
        self._present = {**scene.steps, **others}  # ranks name a model by its place in here
        self._rank = own_rank() or 0
        self._best: Claim
        self._users_error: BaseException | None = None

    def _gather(self, item: Any) -> list[Any]:
        return [item] if self._scene.team is None else self._scene.team.gather(item)

    def find_origin(self) -> bool:
        """Return whether any rank has an incident."""
        claims = [claim for claim in self._gather(self._claim()) if claim is not None]
        if not claims:
            return False
        self._best = min(claims)
        if self._scene.team is not None:
            note = note_on_other_ranks(self._best, claims)
            if note and self._harm is not None:
                self._harm.finding.notes.append(note)
            if self._best.second_hand:
                self._best = self._best._replace(incident=_without_rank(self._best.incident))
            if self._best.rank != self._rank:
                self._watches = list(self._models(self._best.models).values() or self._scene.steps)
        return True

    def _claim(self) -> Claim | None:
        if self._harm is None:
            return None
        draft = _incident_of(self._harm, self._watches[0], restores=False)
        return claim_of(self._harm, draft, self._rank, tuple(map(self._place, self._watches)))

    def _place(self, watch: Watch) -> int:
        return [*self._present, watch].index(watch)

    def _models(self, places: Iterable[int]) -> dict[int, Watch]:
        present = list(self._present)
        return {place: present[place] for place in places if place < len(present)}

    def decide(self) -> Plan:
        scene = self._scene
        stands = [self._stand(watch) or Stand(Action.RAISE) for watch in self._watches]
        # Alone, a rank must not restore what the others keep.
        alone = scene.team is None and any(watch.team.stages for watch in self._watches)
        return make_plan(
            [stand for of_a_rank in self._gather(stands) for stand in of_a_rank],
            can_drop=scene.can_drop,
            can_roll_back=scene.ends_step and not alone,
            updating=scene.updating,
        )

    @contained("choosing what to do")
    def _stand(self, watch: Watch) -> Stand:
        responder, was_busy = _responder_of(watch), thread.busy
        thread.busy = True  # the callable may run the model
        try:
            wanted = choose(responder.policy, self._best.incident)
        except Exception as error:
            wanted, self._users_error = Action.RAISE, error
        finally:
            thread.busy = was_busy
        recovers = wanted in (Action.SKIP, Action.ROLLBACK)
        snapshots, strikes = responder.snapshots, responder.strikes
        return Stand(
            wanted,
            recovers and bool(restoring.is_damaged(watch, self._best.incident, self._harms)),
            snapshots.step,
            snapshots.absence,
            strikes.before(watch.counter.rounds),
            strikes.rollbacks,
            strikes.limit,
        )

    def report(self, plan: Plan) -> Incident | None:
        """The rank of birth logs and saves it. None if there is nothing new to say."""
        ours = self._best.rank == self._rank
        parts = self._gather((self._publish(plan) or {}) if ours else {})
        said: dict[int, Incident] = max(parts, key=len)
        for place, watch in () if ours else self._models(said).items():
            responder = _responder_of(watch)
            if responder.incidents[-1:] != [said[place]] or plan.action > Action.SKIP:
                responder.add(said[place])
        return next(iter(said.values()), None)

    @contained("writing a report")
    def _publish(self, plan: Plan) -> dict[int, Incident]:
        """Return each model's incident, by its place."""
        harm, team = self._harm, self._scene.team
        assert harm is not None
        harm.finding.outcome = plan.note
        said, news = {}, []
        for watch in self._watches:
            responder = _responder_of(watch)
            untold = responder.unshared if team is not None else ()
            draft = self._best.incident
            if not self._is_news(watch, draft, plan) and cause_of(draft) not in untold:
                continue
            incident = _incident_of(harm, watch, restores=plan.action is not Action.WARN)
            if draft.rank is None:
                incident = _without_rank(incident)
            cause = cause_of(incident)
            if self._is_news(watch, incident, plan):
                news.append((watch, incident, cause in responder.causes))
                responder.add(incident)
            elif cause not in untold:
                continue
            (responder.unshared.add if team is None else responder.unshared.discard)(cause)
            said[self._place(watch)] = incident
        if news:
            self._write(plan, harm, *news[0])
        return said

    @contained("writing a report")
    def _write(self, plan: Plan, harm: Harm, watch: Watch, incident: Incident, again: bool) -> None:
        team, responder = self._scene.team, _responder_of(watch)
        if team is not None and not team.is_complete:
            team.post((incident, False))
        if plan.action is not Action.RAISE:
            output.log(incident, briefly=plan.note if again else None)
        if responder.archive is not None:
            responder.archive.save(incident, harm, watch, responder.history)

    def _is_news(self, watch: Watch, incident: Incident, plan: Plan) -> bool:
        """What raises or changes the run always is. Otherwise each cause is reported once."""
        responder = _responder_of(watch)
        if plan.action is Action.RAISE or plan.action is Action.ROLLBACK:
            return True
        if plan.action is Action.SKIP and self._scene.can_drop:
            return responder.incidents[-1:] != [incident]  # it may have been found mid-step
        if incident.phase == "state" and incident.tensor in watch.ledger.explained:
            return False
        return cause_of(incident) not in responder.causes

    def act(self, plan: Plan, incident: Incident | None) -> Outcome:
        scene = replace(self._scene, steps={**self._scene.steps, **self._steps_of_harm()})
        if plan.action is Action.WARN:
            restoring.accept_damage(scene)
            return Outcome.REPORTED
        self._recover(scene, plan)
        if self._users_error is not None:
            raise _faults.let_through(self._users_error)
        if plan.action is Action.RAISE:
            incident = incident or self._best.incident
            if scene.team is not None:
                scene.team.raised = incident
            raise NonFiniteError(incident)
        return Outcome.DROPPED if scene.can_drop else Outcome.REPORTED

    def _steps_of_harm(self) -> dict[Watch, int]:
        """The same models on every rank, or a rollback would part the replicas."""
        steps = {**self._present, **({} if self._harm is None else self._harm.steps)}
        return {watch: steps[watch] for watch in self._watches if watch not in self._scene.steps}

    @contained("restoring the state")
    def _recover(self, scene: Scene, plan: Plan) -> None:
        stays = plan.action is Action.RAISE and not plan.gives_up
        restoring.undo_step(scene, self._harms, damage_stays=stays)
        for watch in scene.steps:
            responder = _responder_of(watch)
            if plan.restores_snapshot:
                responder.snapshots.restore()
                responder.strikes.note_rollback(watch.counter.rounds)
            if plan.gives_up:
                responder.strikes.reset()  # the user may catch the error, and go on
            elif scene.can_drop and plan.action is not Action.RAISE:
                responder.strikes.add(watch.counter.rounds)


def _incident_of(harm: Harm, watch: Watch, *, restores: bool) -> Incident:
    """A report that cannot be written must not let the harm through."""
    try:
        return build_incident(harm, harm.finding, watch, restores)
    except Exception as error:
        _faults.contain(error, "writing a report")
    step, rank = harm.steps[watch], own_rank()
    where = f"step {step}" if rank is None else f"step {step}, rank {rank}"
    return Incident(
        step=step,
        phase=harm.finding.phase,
        module=None,
        tensor=None,
        op=None,
        filename=None,
        lineno=None,
        rank=rank or 0,
        _report=f"error: non-finite value, {where}\n   = note: nancheck failed to say more",
    )


def _without_rank(incident: Incident) -> Incident:
    text = str(incident).replace(f", rank {incident.rank}\n", ", rank unknown\n", 1)
    return replace(incident, rank=None, _report=text)


def _concerned(harm: Harm) -> list[Watch]:
    """The watch whose model gave birth to the value comes first, then those that it harms."""
    others = harm.recording.upcoming_steps() if harm.recording else {}
    holders = [
        watch
        for watch in {**harm.steps, **others}
        if any(module is harm.finding.site.module for _, module in watch.named_modules())
        or any(tensor is harm.finding.state for tensor in watch.state())
    ]
    harm.steps = {**harm.steps, **{w: others[w] for w in holders if w not in harm.steps}}
    return list(dict.fromkeys([*holders, *harm.steps]))
