"""Decides, just before an update, whether it may go ahead.

A verdict
---------
1. Read: the gradients, buffers and, in a sweep, the state join the step's table, and it is read.
2. Vote: with other ranks, one all-reduce tells all whether any of them saw harm.
3. Resolve: if so, all go to the listener, which reports and then raises, drops the step or lets
   it through. Otherwise the state may be kept for a rollback.

A rank that left this path alone would hang the others. So a fault in one part is contained there,
and the rank goes on to the next exchange with nothing to say.
"""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nancheck import _shards, _torch
from nancheck._capture.recording import Recording
from nancheck._faults import contained
from nancheck._gradients import gradients_of, parameters_of
from nancheck._ops.record import ABSMAX, MAX, NORM
from nancheck._step.damage import Scan
from nancheck._step.harm import AfterUpdate, Harm, Outcome, Scene, Sign, deliver
from nancheck._step.ranks import Ballot, Team
from nancheck._step.watch import Watch
from nancheck._watch import judging, postponed
from nancheck._watch.observation import Observation
from nancheck._watch.waiting import judge_waiting_calls

if TYPE_CHECKING:
    from nancheck._hooks.updates import Update

_MAX_SKIPS_KEPT = 48


@dataclass
class Reading:
    """What this rank's records say."""

    observation: Observation
    harms: list[Harm] = field(default_factory=list)
    bad: list[Tensor] = field(default_factory=list)  # parameters with non-finite gradients
    bad_of_others: list[Tensor] = field(default_factory=list)  # of optimizers yet to step
    others: list[Tensor] = field(default_factory=list)
    scans: dict[Watch, Scan] = field(default_factory=dict)
    found_inf: bool | None = None  # None unless a scaler has looked
    largest_gradient: float = 0.0
    is_sharded: bool = False
    ballot: Ballot = field(default_factory=Ballot)

    @property
    def moves_weights(self) -> bool:
        """If the update goes ahead."""
        return bool(self.observation.parameters) and not self.observation.skipped


def reach(update: "Update", recording: Recording, first: bool) -> Outcome:
    """`first` is false for the later evaluations of a closure. May raise NonFiniteError."""
    team = _team_of(update.watches)
    scene = Scene(update.steps, recording, True, ends_step=True, team=team, scaler=update.scaler)
    reading = update.reading = _read(update, scene, recording, first)
    update.swept += reading.scans if reading else ()
    ballot = reading.ballot if reading else Ballot()
    if team is None:
        judge_waiting_calls(wait=True)  # their incidents are local, and must not stop a vote
    tally = ballot if team is None else team.vote(ballot)

    if team is not None and tally.harmed and tally.bad_gradients:
        _share_bad_gradients(update, reading, team)
    if reading is not None:
        _announce(update, reading, tally)
    if tally.harmed:
        return deliver(scene, reading.harms if reading else [])
    if reading is not None:
        _prepare_for_trouble(update, scene, reading, tally, first)
    return Outcome.HARMLESS


@contained("looking for other ranks")
def _team_of(watches: list[Watch]) -> Team | None:
    if _torch.in_backward():
        return None  # DDP's own collectives are still under way
    return next((w.team for w in watches if w.model is not None and w.team.assemble(w.model)), None)


@contained("reading a step's records")
def _read(update: "Update", scene: Scene, recording: Recording, first: bool) -> Reading:
    table, optimizer, scaler = recording.log.table, update.optimizer, update.scaler
    gradients = judging.Gradients(recording, parameters_of(optimizer))
    gradients.clips = update.watches[0].clips.write(table, optimizer)
    fresh = bool(recording.backwards)
    # In backward, the others' gradients are still arriving, and they may be in mid-update.
    shared = fresh and not _torch.in_backward()
    waiting = postponed.parameters_of_others(optimizer, update.watches) if shared else []
    others = judging.Gradients(recording, waiting) if waiting else None
    judging.write_buffers(recording)
    scans = judging.start_scans(update.watches, recording) if first else {}
    flags = None if scaler is None else _torch.overflow_flags(scaler, optimizer)
    scale_tensor = None if scaler is None else _torch.scale_of(scaler)
    scaler_slots = table.write_many([] if scale_tensor is None else [scale_tensor, *(flags or ())])
    records = table.read()

    scale, *found = records[scaler_slots, MAX].tolist() or [None]
    recording.scale, recording.scale_floor = scale, getattr(scaler, "min_scale", 0.0)
    observation = judging.observation_of(recording, records, gradients)
    observation.divisor = scale if scale and flags is None else 1.0
    reading = Reading(observation, bad=gradients.nonfinite(records), scans=scans)
    reading.found_inf = None if flags is None else any(found)
    largest = float(observation.gradients[:, ABSMAX].max(initial=0.0)) / observation.divisor
    reading.largest_gradient = largest
    if first and largest > 255 and largest > _square_limit(gradients.parameters):
        scans.update({watch: watch.scan() for watch in update.watches if watch not in scans})

    lead = update.watches[0]
    earlier, lead.postponed = None if fresh else lead.postponed, None
    gradient = _gradient_harm(update, reading, recording)
    reading.harms = [
        *judging.update_harms(update.watches),
        *([earlier] if earlier is not None and reading.bad else []),
        *judging.harms_in(recording, records, update.steps, gradient),
        *judging.state_harms(scans, scene),
    ]
    if others is not None and (scale is None or recording.scale_is_low()):
        reading.others, reading.bad_of_others = others.parameters, others.nonfinite(records)
    reading.ballot = _ballot(reading, scene)
    return reading


def _square_limit(parameters: list[Tensor]) -> float:
    return math.sqrt(min(torch.finfo(dtype).max for dtype in {p.dtype for p in parameters}))


def _gradient_harm(update: "Update", reading: Reading, recording: Recording) -> Harm | None:
    if not reading.bad:
        return None
    # A scaler skips unless it has already looked, and something spoiled the gradients since.
    skips = update.scaler is not None and reading.found_inf is not False
    harm = Harm(Sign.SKIP if skips else Sign.GRADIENT, update.steps, recording)
    harm.parameters, harm.checked = reading.bad, reading.observation.parameters
    harm.optimizer = update.optimizer
    return harm


def _ballot(reading: Reading, scene: Scene) -> Ballot:
    squares, observation = 0.0, reading.observation
    if scene.team is not None and _torch.any_dtensor(observation.parameters):
        reading.is_sharded = True
        shares = _shards.shares(gradients_of(observation.parameters), scene.team.size)
        squares = float((observation.gradients[:, NORM] / observation.divisor) ** 2 @ shares)
    ready = any(watch.listener.wants_snapshot(watch) for watch in reading.scans)
    return Ballot(
        bool(reading.harms), bool(reading.bad), bool(reading.bad_of_others), ready, squares
    )


def _share_bad_gradients(update: "Update", reading: Reading | None, team: Team) -> None:
    """The shard that holds the NaN need not be on the rank that made it."""
    parameters = parameters_of(update.optimizer)
    ours = set(map(id, reading.bad)) if reading is not None and reading.is_sharded else set()
    lists = team.gather([index for index, p in enumerate(parameters) if id(p) in ours])
    if reading is None or not reading.is_sharded:
        return
    had_none = not reading.bad
    reading.bad[:] = [parameters[i] for i in sorted(set().union(*lists)) if i < len(parameters)]
    recording = reading.observation.recording
    harm = _gradient_harm(update, reading, recording) if had_none else None
    if harm is not None and (harm.sign is Sign.GRADIENT or recording.scale_is_low()):
        for other in reading.harms:
            other.parameters, other.checked = harm.parameters, harm.checked
        reading.harms.append(harm)


@contained("noting a step")
def _announce(update: "Update", reading: Reading, tally: Ballot) -> None:
    observation, recording = reading.observation, reading.observation.recording
    bad = bool(tally.bad_gradients if reading.is_sharded else reading.bad)
    if update.scaler is not None:
        observation.skipped = bad if reading.found_inf is None else reading.found_inf
    if reading.is_sharded:
        observation.norm_of_all_shards = math.nan if bad else math.sqrt(tally.squares)
    judging.observe(update.steps, observation)

    # Keep skipped steps: if the scale goes on falling, they show when its cause began.
    for watch, step in update.steps.items():
        if observation.skipped:
            watch.ask_for_sweep()
            watch.skips.append((step, recording.hold()))
            watch.forget_skips(keep=_MAX_SKIPS_KEPT)
            while sum(kept.tape.bytes for _, kept in watch.skips[:-1]) > recording.tape.byte_limit:
                watch.forget_skips(keep=len(watch.skips) - 1)
        elif watch.skips and step - watch.skips[-1][0] > watch.settings.every:
            watch.forget_skips()


@contained("keeping the state before an update")
def _prepare_for_trouble(
    update: "Update", scene: Scene, reading: Reading, tally: Ballot, first: bool
) -> None:
    recording, lead = reading.observation.recording, update.watches[0]
    complete = scene.team is None or scene.team.is_complete
    judging.note_healthy(
        reading.scans, scene, snapshot=complete and tally.snapshot_ready == tally.voters
    )
    if complete and 0 < tally.snapshot_ready < tally.voters:
        for watch in update.watches:  # uneven inputs have left the ranks at different counts
            watch.listener.ask_for_snapshot()
    if lead.savepoint is not None and lead.savepoint[0] != lead.counter.rounds:
        lead.savepoint = None
    if tally.postponing and not tally.bad_gradients:
        postponed.postpone(scene, recording, reading.bad_of_others, reading.others)
    if first and update.evaluates_again:
        postponed.keep_undoable(lead, recording)


def sweep_after(update: "Update") -> None:
    """Look at what a swept step's update did. May raise NonFiniteError."""
    reading = update.reading
    if reading is None:
        return
    observation, now = reading.observation, []
    for watch in update.swept:
        if watch.ledger.harmed:
            continue
        harm = Harm(Sign.UPDATE, {watch: update.steps[watch]}, optimizer=update.optimizer)
        harm.largest_gradient, scan = reading.largest_gradient, watch.scan()
        gradients = observation.parameters, observation.gradients, observation.divisor
        watch.after_update = AfterUpdate(scan, harm, *gradients)
        if scan.table.is_on_host() and not watch.team.stages:
            now.append(watch)
        else:
            scan.table.ready()  # starts its copy; the next step's wait and vote will cover it
    scene = Scene(update.steps, ends_step=True, scaler=update.scaler)
    deliver(scene, judging.update_harms(now))
