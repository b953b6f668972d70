"""An update that is queued before its verdict is read, with a flag that holds it on the device.

    wait first   scan -> host waits -> update
    gate         scan -> flag -> update(found_inf=flag) -> host waits for the scan
    lag=K        scan -> flag |= last flag -> update(found_inf=flag); read K steps later

The flag is set by whatever may be harm. If the host then finds none, it runs the update again,
which it can only do at once. So under a lag the flag must be exact on a healthy step. Where the
records alone cannot make it so, the host waits for them and sets the flag itself.
"""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from nancheck import _faults, _masks, _torch
from nancheck._ops.record import ABSMAX, EMPTY, FIELDS, MAX, NAN, NONFINITE, NORM
from nancheck._ops.table import moved, to_device
from nancheck._step.adapter import Gate
from nancheck._step.damage import find_damage
from nancheck._step.harm import Harm, Sign, Verdict
from nancheck._step.ranks import Ballot
from nancheck._step.state import Ending, Outcome, Reading, Sealed, Step
from nancheck._step.state_reading import StateReading
from nancheck._step.verdict import StepReading, square_limit
from nancheck._step.watch import Watch

# Below this loss scale a skipped step may be an incident, which only a replay can tell.
_LOW_SCALE = 4.0


def start_reading(sealed: Sealed) -> Reading:
    if (step := sealed.step) is None:
        return StateReading(sealed, cast("StepReading | None", sealed.before))
    watches: Any = sealed.numbers if sealed.adapter is not None else ()
    for watch in watches:
        if watch.lag and not watch.intervenes():
            watch.give_up_lag('under on_incident="warn" a replay must come before the update')
        is_wanted = (watch.lag or is_worth_a_flag(step)) and watch.intervenes()
        if is_wanted and (gate := _gate_for(sealed, step, watch)) is not None:
            return GatedReading(sealed, step, gate)
    return StepReading(sealed, step)


def is_worth_a_flag(step: Step) -> bool:
    """On the host there is no wait to save."""
    return not step.log.table.is_on_host()


@_faults.contained("preparing to hold an update on the device")
def _gate_for(sealed: Sealed, step: Step, watch: Watch) -> Gate | None:
    assert sealed.adapter is not None
    gate = _obstacle(sealed, step, watch) or sealed.adapter.gate(lags=bool(watch.lag))
    if watch.lag and sealed.ending is Ending.UPDATE and not watch.has_compared_obstacles:
        gate = _obstacle_of_any_rank(watch, gate if isinstance(gate, str) else None) or gate
    if not isinstance(gate, str):
        return None if watch.listener.wants_snapshot(watch) else gate
    if sealed.ending is Ending.UPDATE or watch.counter.rounds:  # or an optimizer may yet turn up
        watch.give_up_lag(gate)
    return None


def _obstacle_of_any_rank(watch: Watch, own: str | None) -> str | None:
    """Ranks must read a step's verdict together, and a pipeline's stages are not alike."""
    watch.has_compared_obstacles, model = True, watch.model
    if model is None or _torch.in_backward() or watch.team.may_shrink(model):
        return own
    others = watch.team.gather(own) if watch.team.assemble(model) else []
    return own or next((f"on another rank, {why}" for why in others if why), None)


def _obstacle(sealed: Sealed, step: Step, watch: Watch) -> str | None:
    if watch.has_engine:
        return "an engine makes its updates"
    if _torch.in_backward():
        return "its optimizer steps while backward is running"
    optimizers = {optimizer for run in step.runs for optimizer in run.optimizers()}
    if len(optimizers) > 1 or len(sealed.numbers) > 1:
        return "its step has several optimizers, or one for several watched models"
    if (model := watch.model) is not None and watch.team.may_shrink(model):
        return "its ranks may run out of inputs at different steps"
    if watch.lag and watch.ledger.at_start and watch.counter.rounds <= 1:
        held = find_damage([buffer.tensor for buffer in watch.buffers.all()], ())
        if any(_masks.is_spoiled(damage.stats) for damage in held):
            return "a buffer holds NaN or inf on purpose, and only a replay tells that from a fault"
    return None


class GatedReading(StepReading):
    _own: tuple[list[Harm], Ballot] | None = None
    _tally: Ballot | None = None
    _held_with: Sequence["GatedReading"] = ()  # later updates

    def __init__(self, sealed: Sealed, step: Step, gate: Gate) -> None:
        super().__init__(sealed, step)
        (self._watch,) = self.steps
        self.gate, self._may_scan_late = gate, False
        self.round = self._watch.counter.rounds
        if self._watch.lag and self._watch.latch is None:
            self._watch.latch = torch.zeros(FIELDS, dtype=torch.float64, device=gate.device)
        for watch, (buffers, _) in self._buffers.items():
            if (snapshot := step.snapshot_of(watch)) is not None:
                snapshot.at_the_end = buffers
        self.lag = 0 if self._scale_is_low() else self._watch.lag

    def _scale_is_low(self) -> bool:
        """By a step that every rank has read."""
        latest = self.round - self._watch.lag - 1
        known = [scale for read, scale in self._watch.scales if read <= latest]
        return (
            self._scale is not None and bool(known) and known[-1] <= self._low_scale() * _LOW_SCALE
        )

    def _low_scale(self) -> float:
        return max(1.0, self._scale.floor if self._scale else 0.0)

    # Before the update

    def hold_update(self, earlier: Sequence[Any], unread: Sequence[Any]) -> Outcome:
        """`earlier` are looks at what the last update left, and `unread` the updates before."""
        self._earlier: Sequence[StateReading] = earlier
        try:
            with _torch.unobserved():
                ballot = self._attempt("setting a flag", self._ballot_on_device, unread)
                if ballot is None:
                    ballot = self._ballot_from_host(unread)
                if self._team is not None:
                    if self._watch.lag and self._watch.listener.wishes_for_snapshot():
                        ballot[Ballot._fields.index("ready")] = 1
                    self._team.add_up(ballot)
                holds = ballot[0] > 0
                if self._watch.settings.skips_spikes:
                    holds = holds | Ballot._make(ballot.unbind()).is_spike()
                self.flag = moved(holds.float(), self.gate.device)
                self.flag = self.flag.maximum(unread[-1].flag) if unread else self.flag
                # It has as many fields as a record, and so comes to the host with them.
                self._tally_slot = self._step.log.table.write_records(ballot[None]).start
            self._step.log.table.ready()  # its copy is queued before the update is
            self.gate.hold(self.flag)
        except Exception as error:
            return self._undo()._replace(error=_faults.unchecked(error))
        assert self.sealed.adapter is not None
        if self._gradients is not None:  # now, or under a lag the weights would change unexplained
            self._note_coverage(self._gradients)
        self.exposed = () if self.scans else self.sealed.adapter.exposed(0.0)
        return Outcome(swept=bool(self.scans or self.exposed), is_queued=True)

    def _ballot_from_host(self, unread: Sequence["GatedReading"]) -> Tensor:
        for reading in unread:  # in order, since each notes what it finds for the next
            reading._own_verdict(reading._earlier)
        harms, ballot = self._own_verdict(self._earlier)
        holds = any(
            harm.sign not in (Sign.SIDE_OUTPUT, Sign.SKIP) or not self.lag for harm in harms
        )
        ballot = ballot._replace(harmed=ballot.harmed * holds if harms else ballot.harmed)
        if self._failure is not None:
            ballot = Ballot(harmed=math.inf)
        return to_device(ballot._replace(provisional=1), self._voting_device())

    def _voting_device(self) -> torch.device:
        return self.gate.device if self._team is None else self._team.device

    def _ballot_on_device(self, unread: Sequence["GatedReading"]) -> Tensor | None:
        """None if the records alone cannot say."""
        step, gradients, device = self._step, self._gradients, self._voting_device()
        if gradients is None or self._failure is not None or not self._records_suffice():
            return None
        records = step.log.table.on_device(device)
        counts = records[:, NONFINITE]
        bad = counts[gradients.slots].any()
        signs = [self._bad_gradients_are_harm(records, bad)]
        for suspect in self.sealed.suspects:
            if not (suspect.looked_at_after or suspect.is_side):
                signs.append(records[suspect.slot, NONFINITE if suspect.is_loss else NAN] > 0)
        for watch, (buffers, slots) in self._buffers.items():
            if buffers and (snapshot := step.snapshot_of(watch)) is not None:
                if (usual := snapshot.source.usual_count(buffers)) is None:
                    return None
                signs += [counts[slots].sum() > usual]
                signs += [records[slots, NAN].any()] if usual else []
        signs += [counts[scan.slots].any() for scan in self.scans.values()]
        signs += [counts[self._setting_slots].any()] if self._settings else []
        signs += [other.table.on_device(device)[:, NONFINITE].any() for other in self._earlier]
        divisor: Any = 1.0
        if self._scale is not None and self._scale.overflow is None:
            divisor = records[self._scale_slots.start, MAX]
        if not self.lag and gradients.parameters:  # the state is then read before the update
            limit = square_limit(gradients.parameters) * divisor
            signs.append(records[gradients.slots, ABSMAX].max() > limit)

        limits = {} if self._spike_guard is None else self._limits
        ballot = to_device(Ballot(provisional=1, **limits), device)
        ballot[0], ballot[1] = torch.stack(signs).any(), bad
        if (shares := self._shares) is not None:
            squares = (records[gradients.slots, NORM] / divisor) ** 2
            ballot[Ballot._fields.index("squares")] = squares @ to_device(shares, device)
        if limits:
            first = Ballot._fields.index("norm")
            ballot[first : first + 2] = self._sizes(records, divisor)
        return ballot

    def _records_suffice(self) -> bool:
        """Not where the state is known to hold non-finite values, or the host has the facts."""
        reads_state = self.scans or self._earlier
        if self.sealed.outsider or (reads_state and not self._watch.ledger.is_clean()):
            return False
        if self._scale is not None and not self._step.scaled:
            return False  # an inf in the loss may be the scaler's own
        if any(not isinstance(setting.value, Tensor) for setting in self._settings):
            return False
        looked_at = (suspect.looked_at_after for suspect in self.sealed.suspects)
        return all(call is None or call.got_gradient for call in looked_at)

    def _bad_gradients_are_harm(self, records: Tensor, bad: Tensor) -> Tensor:
        """Unless the scaler skips them, at a scale that is too high to be suspect."""
        if self._scale is None:
            return bad
        scale, *overflow = records[self._scale_slots, MAX]
        is_missed = torch.stack(overflow).sum() == 0 if overflow else torch.zeros_like(bad)
        return bad & (is_missed if self.lag else is_missed | (scale <= self._low_scale()))

    # After it

    def is_held(self) -> bool:
        """It waits for the step's scans, and for nothing later."""
        if self._tally is None:
            row = self._step.log.table.read()[self._tally_slot]
            self._tally = Ballot(*row.tolist())
            row[:] = EMPTY  # or it would pass for a record
        return bool(self._tally.harmed or self._tally.is_spike())

    def lose(self, later: Sequence[Any], more: int) -> None:
        """Those updates were held with this one, and so many `more` will be."""
        self._held_with, self._lost = later, len(later) + more

    def restore_buffers(self) -> None:
        """Ahead of the verdict, which this rank cannot act on alone."""
        self._own_verdict(self._earlier)
        self._step.restore_buffers()

    def _own_verdict(self, earlier: Sequence[StateReading]) -> tuple[list[Harm], Ballot]:
        if self._own is None:
            harms, ballot = super()._own_verdict(earlier)
            self._own = harms, ballot._replace(ready=0)  # a snapshot is of a step that waits first
        return self._own

    def _holds_back(self) -> bool:
        return super()._holds_back() and (self._tally is None or self.is_held())

    def read(self, earlier: Sequence[StateReading]) -> Outcome:
        watch, is_held = self._watch, self.is_held()
        self._may_scan_late = is_held
        if not is_held:
            outcome = self._read_applied()
            if self._step.log.scale is not None:
                watch.scales.append((self.round, self._step.log.scale))
            return outcome
        for reading in reversed(self._held_with):
            reading.gate.take_back()
            reading._step.restore_buffers()  # it may have modules that this step did not
        self.gate.take_back()
        first = self.steps[watch]
        watch.listener.note_lost(range(first + 1, first + 1 + self._lost))
        self._team = self._team if watch.intervenes() else None  # an exception is closing it
        outcome = super().read(self._earlier)
        if outcome.dropped or outcome.error is not None:
            return outcome
        if not self._lost and self.gate.repeat():
            return outcome
        watch.note_needless_hold(first, self._lost, again=not outcome.harmed)
        return self._undo()._replace(harmed=outcome.harmed)

    def _read_applied(self) -> Outcome:
        """What the flag let through is at most worth a warning, or a look at the next step."""
        assert self._tally is not None
        harms, ballot = self._own_verdict(self._earlier)
        own = ballot._replace(harmed=0, norm_limit=math.inf, loss_limit=math.inf)
        tally = self._tally if self.votes else own
        if tally.ready and self._watch.lag:  # by that round, every rank has read this
            self._watch.listener.plan_snapshot(self.round + self._watch.lag + 1)
            tally = tally._replace(ready=0)
        outcome = self._act([], tally._replace(provisional=0))
        outcome = outcome._replace(wants_sweep=outcome.wants_sweep or self._needs_sweep)
        if harms := [harm for harm in harms if harm.sign is not Sign.SKIP]:
            verdict = Verdict(Ending.PART, self.steps, self._step, None, harms, Ballot(harmed=1))
            return cast("Outcome", self._watch.listener.respond(verdict))
        return outcome
