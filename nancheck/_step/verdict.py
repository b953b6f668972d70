"""From a sealed step to the verdict on it.

1. Scan: the gradients, the buffers and, in a sweep, the state join the step's table.
2. Read: the table comes to the host, and shows what may be harm.
3. Vote: with other ranks, one all-reduce tells all whether any of them saw harm.
4. Respond: the listener reports, and says what is to be done.

What could not be checked is not healthy: unless the policy is "warn", a failure on this path holds
the update back and raises. A rank that left alone would hang the others, so it votes first.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from nancheck import _faults, _shards, _torch
from nancheck._faults import contained
from nancheck._gradients import parameters_of
from nancheck._ops import handover, native
from nancheck._ops.pieces import is_readable, unwrapped
from nancheck._ops.record import MAX, NAN, NONFINITE, NORM, POSINF, Records
from nancheck._ops.table import read_stats, to_device
from nancheck._step.adapter import Adapter, ByHand, LossScale
from nancheck._step.buffers import Buffer
from nancheck._step.clips import Clipped, factors_of
from nancheck._step.damage import Damage, Scan
from nancheck._step.harm import Harm, Listener, Observation, Sign, Spiked, Verdict
from nancheck._step.ranks import Ballot, Team
from nancheck._step.settings import Setting, doubtful_settings
from nancheck._step.spike_guard import SpikeGuard, total_loss, unclipped_squares
from nancheck._step.spread import Part
from nancheck._step.state import Ending, Outcome, Sealed, Step, Suspect
from nancheck._step.state_reading import StateReading, state_harms, watches_of
from nancheck._step.watch import Watch

Result = TypeVar("Result")
_dtype = attrgetter("dtype")
_DROPPABLE = (Ending.UPDATE, Ending.BACKWARD)


class _Gradients:
    """The records of those that an adapter names."""

    def __init__(self, step: Step, adapter: Adapter) -> None:
        self.parameters, gradients = adapter.gradients()
        records = handover.take(gradients, step.sees_all_code)
        values = unwrapped(gradients)
        self.are_plain = values is gradients
        self.unreadable = [] if values is gradients else _unreadable(self.parameters, values)
        if records is None or (values is not gradients and not _torch.any_dtensor(gradients)):
            self.slots = step.log.table.write_many(values, coarse=True)
        else:
            self.slots = step.log.table.write_records(records)

    def nonfinite(self, records: Records) -> list[Tensor]:
        return list(map(self.parameters.__getitem__, native.fold(records[self.slots])[0]))


class StepReading:
    _gradients: _Gradients | None = None
    _others: _Gradients | None = None  # of optimizers that have yet to step
    _clips: Sequence[Clipped] = ()
    _scale: LossScale | None = None
    _shares: Any = None  # of each sharded gradient, that count on this rank
    _observed = False
    _failure: Exception | None = None
    observation: Observation | None = None  # once the table has been read
    largest_gradient = 0.0
    exposed: Sequence[Tensor] = ()  # parameters to read again after the update
    _settings: Sequence[Setting] = ()
    _may_scan_late = True  # the update has not been made yet
    _needs_sweep = False  # its records show a reason to read all of the state
    _parts: Sequence[tuple[Watch, Part, Scan]] = ()  # of sweeps that are spread
    _spike_guard: SpikeGuard | None = None
    _is_spike = False
    _lost = 0  # later updates that were held with this one
    lag: int | None = None

    def __init__(self, sealed: Sealed, step: Step) -> None:
        self.sealed, self.steps, self._step = sealed, watches_of(sealed), step
        self.scans: dict[Watch, Scan] = {}
        self._buffers: dict[Watch, tuple[list[Buffer], slice]] = {}
        self._team: Team | None = None
        if sealed.ending is Ending.UPDATE:
            self._team = self._attempt("looking for other ranks", _team_of, self.steps)
        self.votes = self._team is not None
        self._bad: list[Tensor] = []  # parameters with non-finite gradients
        self._bad_of_others: list[Tensor] = []
        self._spoiled: list[Buffer] = []
        self._damage: list[Harm] = []
        self._is_scanned = self._attempt("scanning a step", self._scan)

    def _attempt(self, doing: str, part: Callable[..., Result], *args: object) -> Result | None:
        try:
            return part(*args)
        except Exception as error:
            if not self._holds_back():
                _faults.contain(error, doing)
            self._failure = self._failure or error
            return None

    def _holds_back(self) -> bool:
        return self.sealed.adapter is not None and any(w.intervenes() for w in self.steps)

    def _scan(self) -> bool:
        sealed, step, table = self.sealed, self._step, self._step.log.table
        if (adapter := sealed.adapter) is not None and self.steps:
            lead = next(iter(self.steps))  # each has noted the same clips
            self._gradients = _Gradients(step, adapter)
            if self._team is not None and self._is_sharded():
                self._shares = (
                    [self._team.share or 1.0] * len(self._gradients.parameters)
                    if adapter.is_sharded or self._team.share
                    else _shards.shares(adapter.gradients()[1], self._team.stage_size)
                )
            parameters = self._gradients.parameters
            self._clips = lead.clips.write(table, adapter.optimizer, lead.backwards, parameters)
            for watch in self.steps:
                if watch.settings.skips_spikes and self._spike_guard is None:
                    self._prepare_for_spike(watch, adapter, parameters)
            # In backward, the others' gradients are still arriving, and they may be in mid-update.
            shared = sealed.ending is Ending.UPDATE and sealed.fresh and not _torch.in_backward()
            if shared and (waiting := _parameters_of_others(adapter, self.steps)):
                self._others = _Gradients(step, ByHand(waiting))
            is_update = sealed.ending is Ending.UPDATE and hasattr(
                adapter.optimizer, "param_groups"
            )
            for watch in () if sealed.repeated else self.steps:
                # An optimizer's first update of a parameter is the likeliest to go wrong.
                is_first = is_update and watch.ledger.meets(self._gradients.parameters)
                is_whole = is_first or (watch.sweeping and watch.part is None)
                if is_whole or watch.listener.wants_snapshot(watch):
                    self.scans[watch] = watch.scan(table)
                elif (part := watch.part) is not None:
                    self._parts = [*self._parts, (watch, part, watch.scan_part(table, part))]
            if is_update and (settings := doubtful_settings(adapter.optimizer)):
                self._settings = settings
                self._setting_slots = table.write_many([torch.as_tensor(s.value) for s in settings])
            if (scale := adapter.loss_scale()) is not None:
                self._scale = scale
                self._scale_slots = table.write_many([scale.value, *(scale.overflow or ())])
                self._other_flags = table.write_many(scale.overflow_of_others)
                if scale.take_overflow is not None and self._gradients.are_plain:
                    scale.take_overflow(
                        table.any_nonfinite(self._gradients.slots, scale.value.device)
                    )
        watches: list[Watch] = step.runs  # type: ignore[assignment]
        for watch in () if sealed.ending is Ending.PART else watches:
            # Only a call in training mode is expected to change buffers, and has copied them.
            before = step.snapshot_of(watch)
            if not watch.closed and (before is not None or watch.sweeping):
                buffers = watch.buffers if before is None else before.source
                with buffers.turn:
                    self._buffers[watch] = buffers.write(table, before, watch.sweeping)
        return True

    def _prepare_for_spike(self, watch: Watch, adapter: Adapter, parameters: list[Tensor]) -> None:
        if self.sealed.ending is Ending.UPDATE and _torch.in_backward():
            watch.coverage.add_gap(
                "spikes",
                "Spikes are not skipped, since the optimizer steps before all gradients are known. "
                "Step after backward.",
            )
        elif parameters and self.sealed.ending in _DROPPABLE and not self.sealed.repeated:
            # Not by the first that has a gradient, which changes when a layer is unfrozen.
            held = [] if adapter.optimizer is None else parameters_of(adapter.optimizer)
            self._spike_guard = watch.spike_guards[id((held or parameters)[0])]
            self._kind = frozenset(map(id, parameters))
            self._limits = self._spike_guard.limits_for(
                self._kind, len(self._losses()), self._step.batch_size()
            )

    def _losses(self) -> list[Suspect]:
        return [s for s in self.sealed.suspects if s.is_loss and not s.looked_at_after]

    def _sizes(self, records: Tensor, divisor: Any) -> Tensor:
        """This rank's share of the squared gradient norm, and of the loss."""
        assert self._gradients is not None
        ranks = 1 if self._team is None else self._team.stage_size
        squares = unclipped_squares(records, self._gradients.slots, self._clips) / divisor**2
        shares = 1 / ranks if self._shares is None else to_device(self._shares, records.device)
        # A loss whose scaling was not seen would jump with the scale.
        losses = self._losses() if self._scale is None or self._step.scaled else []
        loss = total_loss(records, [suspect.slot for suspect in losses])
        return torch.stack([(squares * shares).sum(), loss / ranks])

    def can_wait(self) -> bool:
        table = self._step.log.table
        if self.sealed.ending is not Ending.CALL or table.is_on_host():
            return False
        table.ready()  # starts its copy, so that the very next call can read it
        return True

    def is_ready(self, *, wait: bool) -> bool:
        if wait:
            self._step.log.table.read()
        return wait or self._step.log.table.ready()

    def read(self, earlier: Sequence[StateReading]) -> Outcome:
        ending = self.sealed.ending
        try:
            is_reported = ending is Ending.GIVEN_UP and self._step.refused
            if is_reported and any(watch.intervenes() for watch in self.steps):
                return self._undo()
            return self._undo() if ending is Ending.UNDONE else self._judge(earlier)
        except BaseException as error:
            interrupted = not isinstance(error, Exception)
            if not (
                self._holds_back() or (interrupted and any(w.intervenes() for w in self.steps))
            ):
                raise
            return self._undo()._replace(error=_faults.unchecked(error))

    def _undo(self) -> Outcome:
        verdict = Verdict(self.sealed.ending, self.steps, self._step, None, [], Ballot())
        for watch in list(self.steps)[:1]:
            watch.listener.give_up(verdict)
        return Outcome(list(self.steps), dropped=verdict.can_drop)

    def _judge(self, earlier: Sequence[StateReading]) -> Outcome:
        team = self._team
        if self.sealed.ending is Ending.BACKWARD and self._is_premature():
            return Outcome(premature=True)
        harms, ballot = self._own_verdict(earlier)
        may_overflow = self.sealed.ending is Ending.BACKWARD and self._step.may_overflow
        if may_overflow and [harm.sign for harm in harms] == [Sign.GRADIENT]:
            return Outcome(premature=True)
        tally = ballot if team is None else team.vote(ballot)
        if tally.harmed == math.inf:
            raise self._failure or RuntimeError("the check failed on another rank")
        if team is not None and tally.harmed and tally.bad_gradients and self._share_bad(team):
            harms = self._before + self._harms()
        return self._act(harms, tally)

    def _own_verdict(self, earlier: Sequence[StateReading]) -> tuple[list[Harm], Ballot]:
        before = [harm for reading in earlier for harm in reading.harms()] if earlier else []
        self._before = before
        assessed = self._attempt("reading a step's records", self._assess, before)
        harms, ballot = assessed or (before, Ballot(bool(before)))
        if self._failure is not None and self._holds_back():
            ballot = Ballot(harmed=math.inf)
        return harms, ballot

    def _act(self, harms: list[Harm], tally: Ballot) -> Outcome:
        sealed, team = self.sealed, self._team
        guard = None if tally.bad_gradients else self._spike_guard
        spike = None if guard is None else guard.note(self._kind, tally)
        self._is_spike = spike is not None
        self.observe(tally)
        if not self.steps:
            return Outcome()

        seen, lead = self.observation, next(iter(self.steps))
        listener: Listener = lead.listener
        skipped = seen is not None and seen.skipped
        may_repeat = sealed.adapter is not None and sealed.adapter.repeats and not sealed.repeated
        outcome = None
        is_eventful = tally.harmed or tally.postponing or tally.ready or spike
        if is_eventful or self.scans or skipped or may_repeat:
            harms = [replace(harm, lost=self._lost) for harm in harms]
            verdict = Verdict(sealed.ending, self.steps, self._step, sealed.adapter, harms, tally)
            verdict.team, verdict.fresh, verdict.may_repeat = team, sealed.fresh, may_repeat
            verdict.skipped, verdict.swept, verdict.later = skipped, list(self.scans), self._later()
            if spike is not None and seen is not None:
                verdict.spiked = Spiked(spike, self._losses(), seen, self._lost)
            outcome = listener.respond(verdict)
        moves = seen is not None and bool(seen.parameters) and not skipped
        irreversible = moves and not listener.can_undo(lead)
        swept = bool(self.scans or self.exposed)
        if outcome is None:
            return Outcome(swept=swept, irreversible=irreversible)
        return outcome._replace(wants_sweep=skipped, swept=swept, irreversible=irreversible)

    def _is_premature(self) -> bool:
        """An optimizer that was made after the search for one may still find them mended."""
        if self._gradients is None:
            return False
        bad = self._gradients.nonfinite(self._step.log.table.read())
        return bool(bad) and any(watch.optimizers(search_again=True) for watch in self.steps)

    def _look(self) -> Observation:
        step, gradients = self._step, self._gradients
        records = step.log.table.read()
        losses = [s.slot for s in self.sealed.suspects if s.is_loss and not s.looked_at_after]
        parameters, slots = (gradients.parameters, gradients.slots) if gradients else ([], slice(0))
        seen = Observation(step, records, losses, parameters, records[slots], self._buffers)
        seen.clip_factors = factors_of(self._clips, records) if self._clips else None
        if self._scale is not None:
            step.log.scale, *overflow = records[self._scale_slots, MAX].tolist()
            seen.divisor = (
                step.log.scale if step.log.scale and self._scale.overflow is None else 1.0
            )
            seen.skipped = any(overflow)
        elif gradients is not None:
            step.log.scale = None
        return seen

    def _assess(self, before: list[Harm]) -> tuple[list[Harm], Ballot] | None:
        if not self._is_scanned:
            return None
        seen = self.observation = self._look()
        step, steps, records = self._step, self.steps, seen.records
        if self._gradients is not None:
            spoiled, _, largest, _ = native.fold(seen.gradients)
            self._bad = list(map(seen.parameters.__getitem__, spoiled))
            self._note_coverage(self._gradients)
            self.largest_gradient = largest = largest / seen.divisor
            first = self.sealed.ending is Ending.UPDATE and not self.sealed.repeated
            is_huge = first and largest > 255 and largest > square_limit(seen.parameters)
            self._needs_sweep = is_huge or (bool(self._parts) and self._parts_show_damage())
            if self._needs_sweep and self._may_scan_late:
                self.scans.update({w: w.scan() for w in steps if w not in self.scans})
            if first and not self.scans and seen.parameters and self.sealed.adapter is not None:
                self.exposed = self.sealed.adapter.exposed(largest)
            if self._settings and not (seen.skipped or self._bad):
                self._damage += self._setting_harms(seen)[:1]
        if self._others is not None and (self._is_worth_a_look() or self._others_go_ahead(records)):
            self._bad_of_others = self._others.nonfinite(records)

        older: list[Tensor] = []
        for watch, (buffers, slots) in self._buffers.items():
            if (snapshot := step.snapshot_of(watch)) is not None:
                with snapshot.source.turn:
                    now, earlier = snapshot.source.judge(buffers, records[slots], snapshot)
                self._spoiled += now
                for buffer in earlier:
                    older += [] if buffer.name in watch.ledger.at_start else [buffer.tensor]
        if older:
            damage = [Damage(t, None, s) for t, s in zip(older, read_stats(older), strict=True)]
            self._damage.append(Harm(Sign.STATE, steps, step, damage=damage))
        self._damage += state_harms(self.scans, steps, step) if self.scans else []

        if (outsider := self.sealed.outsider) is not None:
            self._damage.append(
                Harm(
                    Sign.GRADIENT,
                    steps,
                    step,
                    parameters=outsider.spoiled,
                    checked=outsider.parameters,
                    last_entry=outsider.backward,
                )
            )
        harms, squares = before + self._harms(), 0.0
        if self._team is not None and (shares := self._shares) is not None:
            squares = float((seen.gradients[:, NORM] / seen.divisor) ** 2 @ shares)
        ready = bool(self.scans) and any(w.listener.wants_snapshot(w) for w in self.scans)
        ballot = Ballot(bool(harms), bool(self._bad), bool(self._bad_of_others), ready, squares)
        if self._spike_guard is None:
            return harms, ballot
        with _torch.unobserved():
            norm, loss = self._sizes(torch.from_numpy(records), seen.divisor).tolist()
        return harms, ballot._replace(norm=norm, loss=loss, **self._limits)

    def _parts_show_damage(self) -> bool:
        for watch, part, scan in self._parts:
            if not all(map(watch.ledger.knows, scan.damage())):
                return True
            if part.is_last:
                watch.ledger.note_clean_sweep(part.first_step)
        return False

    def _setting_harms(self, seen: Observation) -> list[Harm]:
        harms, updated = [], set(map(id, seen.parameters))
        for setting, record in zip(self._settings, seen.records[self._setting_slots], strict=True):
            reached = [p for p in setting.parameters if id(p) in updated]
            if record[NONFINITE] and reached:
                found = setting._replace(value=float(setting.value))
                harms.append(Harm(Sign.SETTING, self.steps, self._step, parameters=reached))
                harms[-1].setting = found
        return harms

    @contained("noting what is guarded")
    def _note_coverage(self, gradients: _Gradients) -> None:
        adapter = self.sealed.adapter
        assert adapter is not None
        for watch in self.steps:
            is_new = watch.coverage.is_new(adapter, gradients.parameters)
            if is_new or gradients.unreadable:
                watch.note_checked_update(adapter, gradients.parameters, gradients.unreadable)
                watch.note_replay_and_ranks(self._step, voted=self.votes)

    def _harms(self) -> list[Harm]:
        """The most telling first: a bad loss explains bad gradients and buffers."""
        seen, step, steps = self.observation, self._step, self.steps
        assert seen is not None
        suspects = [s for s in self.sealed.suspects if _is_harmful(s, seen.records, steps)]
        if not (suspects or self._bad or self._spoiled):
            return self._damage
        reach = Harm(Sign.GRADIENT, steps, step, parameters=self._bad, checked=seen.parameters)
        reach.loss_is_finite = bool(seen.losses) and not seen.records[seen.losses, NONFINITE].any()
        whole = replace(reach, buffers=self._spoiled)
        if self._scale is not None and not step.scaled:
            # Its scaling was not seen, so an inf may be the scaler's ordinary overflow.
            suspects = [s for s in suspects if seen.records[s.slot, NAN] or not s.is_loss]
        harms = [replace(whole, sign=_sign_of(s), slot=s.slot, value=s.value) for s in suspects]
        # A scaler skips unless it has already looked, and something spoiled the gradients since.
        skips = self._scale is not None and (self._scale.overflow is None or seen.skipped)
        if self._bad and not skips:
            harms.append(whole)
        if self._spoiled:
            harms.append(Harm(Sign.BUFFER, steps, step, buffers=self._spoiled))
        if self._bad and skips and self._is_worth_a_look():
            harms.append(replace(reach, sign=Sign.SKIP))
        return harms + self._damage

    def _is_worth_a_look(self) -> bool:
        """At a high loss scale, non-finite gradients are the scaler's ordinary probing."""
        return self._scale is None or (self._step.log.scale or 0.0) <= max(1.0, self._scale.floor)

    def _others_go_ahead(self, records: Records) -> bool:
        """Their scaler has looked already, and so will not skip what has been spoiled since."""
        flags = records[self._other_flags, MAX]
        return bool(len(flags)) and not flags.any()

    def _later(self) -> Harm | None:
        if self._others is None or not self._bad_of_others:
            return None
        skips = self._scale is not None and not self._others_go_ahead(self._step.log.table.read())
        harm = Harm(Sign.SKIP if skips else Sign.GRADIENT, self.steps, self._step)
        return replace(harm, parameters=self._bad_of_others, checked=self._others.parameters)

    def _is_sharded(self) -> bool:
        if self._gradients is None or self.sealed.adapter is None:
            return False
        if self._team is not None and self._team.share:
            return True
        return self.sealed.adapter.is_sharded or _torch.any_dtensor(self._gradients.parameters)

    def _share_bad(self, team: Team) -> bool:
        """The shard that holds the NaN need not be on the rank that made it."""
        assert self.sealed.adapter is not None
        parameters, sharded = parameters_of(self.sealed.adapter.optimizer), self._is_sharded()
        ours = set(map(id, self._bad)) if sharded else set()
        lists = team.gather(
            [index for index, p in enumerate(parameters) if id(p) in ours], stage_only=True
        )
        if sharded:
            self._bad = [parameters[i] for i in sorted(set().union(*lists)) if i < len(parameters)]
        return sharded

    @contained("noting a step")
    def observe(self, tally: Ballot | None = None) -> None:
        """Once, and before any incident, so that a history ends with the step that failed."""
        if self._observed or not self._is_scanned or self.sealed.ending is Ending.PART:
            return
        self._observed, seen, bad = True, self.observation or self._look(), bool(self._bad)
        if tally is not None and self.votes and self._is_sharded():
            bad = bool(tally.bad_gradients)
            seen.norm_of_all_shards = math.nan if bad else math.sqrt(tally.squares)
        if self._scale is not None and self._scale.overflow is None:
            seen.skipped = bad
        seen.is_spike, seen.is_repeat = self._is_spike, self.sealed.repeated
        for watch, number in self.steps.items():
            watch.listener.observe(watch, number, seen)


def _unreadable(parameters: list[Tensor], values: list[Tensor]) -> list[Tensor]:
    return [p for p, tensor in zip(parameters, values, strict=True) if not is_readable(tensor)]


def _team_of(watches: dict[Watch, int]) -> Team | None:
    if _torch.in_backward():
        return None  # the gradients' own collectives are still under way
    for watch in watches:
        if (model := watch.model) is not None and watch.team.assemble(model):
            return watch.team
        if watch.team.absence is not None:
            watch.note_solitude(watch.team.absence)
    return None


def _parameters_of_others(adapter: Adapter, watches: dict[Watch, int]) -> list[Tensor]:
    others = set[Any]().union(*map(Watch.optimizers, watches)) - {adapter.optimizer}
    if not others:
        return []
    ours = set(map(id, parameters_of(adapter.optimizer)))
    return [p for other in others for p in parameters_of(other) if id(p) not in ours]


def _sign_of(suspect: Suspect) -> Sign:
    return Sign.LOSS if suspect.is_loss else Sign.SIDE_OUTPUT if suspect.is_side else Sign.OUTPUT


def _is_harmful(suspect: Suspect, records: Records, watches: Iterable[Watch]) -> bool:
    record, call = records[suspect.slot], suspect.looked_at_after
    if call is None:
        return bool(record[NONFINITE if suspect.is_loss else NAN])
    # In evaluation a metric may be NaN; the model's own outputs may not. A loop may evaluate
    # without `eval()`, but then calls the model from another line than it trains from.
    lines = set[object]().union(*(watch.training_lines for watch in watches))
    trains = call.training and (call.line in lines or not lines)
    trusted = trains or records[call.output_slots, NAN].any()
    return bool(trusted and not call.got_gradient and (record[NAN] or record[POSINF]))


def square_limit(parameters: list[Tensor]) -> float:
    return math.sqrt(min(torch.finfo(dtype).max for dtype in set(map(_dtype, parameters))))
