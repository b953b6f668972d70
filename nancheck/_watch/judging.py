"""Reads a recording's table, and hands whatever looks like harm to the listener."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from torch import Tensor

from nancheck._capture.recording import Recording
from nancheck._faults import contained
from nancheck._gradients import gradients_of
from nancheck._ops import handover
from nancheck._ops.record import NONFINITE, Records, from_row
from nancheck._ops.table import read_stats
from nancheck._step.clips import Clip, factors_of
from nancheck._step.damage import Damage, Scan
from nancheck._step.harm import Harm, Outcome, Scene, Sign, deliver
from nancheck._step.watch import Watch
from nancheck._watch.observation import Observation


class Gradients:
    """The records of some parameters' gradients."""

    def __init__(self, recording: Recording, parameters: Iterable[Tensor]) -> None:
        self.parameters, table = list(parameters), recording.log.table
        gradients = gradients_of(self.parameters)
        if len(gradients) < len(self.parameters):
            self.parameters = [p for p in self.parameters if p.grad is not None]
        records = handover.take(gradients, sees_all_writes=recording.sees_all_code())
        if records is None:
            self.slots = table.write_many(gradients, coarse=True)
        else:
            self.slots = table.write_records(records)
        self.clips: list[tuple[Clip, int]] = []

    def nonfinite(self, records: Records) -> list[Tensor]:
        return [self.parameters[i] for i in records[self.slots, NONFINITE].nonzero()[0]]


def observation_of(
    recording: Recording, records: Records, gradients: Gradients | None = None
) -> Observation:
    losses = [s.slot for s in recording.suspects if s.sign is Sign.LOSS and not s.looked_at_after]
    parameters, slots = (gradients.parameters, gradients.slots) if gradients else ([], slice(0))
    observation = Observation(recording, records, losses, parameters, records[slots])
    if gradients is not None:
        observation.clip_factors = factors_of(gradients.clips, records, parameters)
    return observation


def observe(steps: dict[Watch, int], observation: Observation) -> None:
    """Before any incident is delivered, so that a history ends with the step that failed."""
    for watch, step in steps.items():
        for observer in watch.observers:
            observer(watch, step, observation)


def write_buffers(recording: Recording) -> None:
    """Only a call in training mode is expected to change buffers."""
    recording.buffer_slots = {
        watch: watch.buffers.write(recording.log.table, watch.sweeping)
        for watch, snapshot in recording.snapshots.items()
        if snapshot is not None and not watch.closed
    }


def harms_in(
    recording: Recording, records: Records, steps: dict[Watch, int], gradient: Harm | None = None
) -> Iterator[Harm]:
    """The most telling first: a bad loss explains bad gradients and buffers."""
    spoiled, found_spoiled = [], []
    for watch, (buffers, slots) in recording.buffer_slots.items():
        now, earlier = watch.buffers.judge(buffers, records[slots], recording.snapshots[watch])
        spoiled += now
        found_spoiled += [
            buffer.tensor for buffer in earlier if buffer.name not in watch.ledger.at_start
        ]
    recording.buffer_slots = {}

    for harm in recording.suspected_harms(records, steps, final=True):
        if gradient is not None:
            harm.parameters, harm.checked = gradient.parameters, gradient.checked
        yield replace(harm, buffers=spoiled)
    if gradient is not None and gradient.sign is Sign.GRADIENT:
        yield replace(gradient, buffers=spoiled)
    if spoiled:
        yield Harm(Sign.BUFFER, steps, recording, buffers=spoiled)
    if gradient is not None and gradient.sign is Sign.SKIP and recording.scale_is_low():
        yield gradient
    if found_spoiled:
        pairs = zip(found_spoiled, read_stats(found_spoiled), strict=True)
        yield Harm(Sign.STATE, steps, recording, damage=[Damage(t, None, s) for t, s in pairs])


def judge_suspects(recording: Recording, only: Sign | None = None) -> None:
    """Judge losses and outputs while the step goes on."""
    later = [suspect for suspect in recording.suspects if only not in (None, suspect.sign)]
    recording.suspects = [suspect for suspect in recording.suspects if only in (None, suspect.sign)]
    records, steps = recording.log.table.read(), recording.upcoming_steps()
    harms = list(recording.suspected_harms(records, steps, final=False))
    recording.suspects[:0] = later
    deliver(Scene(steps, recording), harms)


def judge_and_close(recording: Recording) -> None:
    """For a recording that ends with no update, so its gradients do no harm."""
    try:
        if not recording.buffer_slots:
            write_buffers(recording)
        records, steps = recording.log.table.read(), recording.upcoming_steps()
        if not recording.observed:
            observe(steps, observation_of(recording, records))
        deliver(Scene(steps, recording, ends_step=True), list(harms_in(recording, records, steps)))
    finally:
        recording.close()


def judge_without_optimizer(
    recording: Recording, *, goes_on: bool = False, updating: bool = False
) -> None:
    """The user's own code applies the gradients: right now if `updating`, else at some time."""
    steps = recording.upcoming_steps()
    gradients = Gradients(recording, (p for watch in steps for p in watch.parameters()))
    for watch in list(steps)[:1]:  # each has noted the same
        gradients.clips = watch.clips.write(recording.log.table, None)
    write_buffers(recording)
    scans = start_scans(steps, recording)
    records = recording.log.table.read()
    harm = None
    if bad := gradients.nonfinite(records):
        if not updating and any(watch.optimizers(search_again=True) for watch in steps):
            for watch in steps:
                watch.counter.forget_manual_steps()
            return
        harm = Harm(Sign.GRADIENT, steps, recording, parameters=bad, checked=gradients.parameters)
    scene = Scene(steps, recording, can_drop=not updating, ends_step=True, updating=updating)
    try:
        observe(steps, observation_of(recording, records, gradients))
        harms = [*harms_in(recording, records, steps, harm), *state_harms(scans, scene)]
        outcome = deliver(scene, harms)
        if outcome is Outcome.DROPPED:
            for gradient in gradients_of(gradients.parameters):
                gradient.detach().zero_()
        elif not harms:
            note_healthy(scans, scene)
    finally:
        for watch, step in steps.items():
            left = next((p.grad for p in watch.parameters() if p.grad is not None), None)
            if left is not None:
                watch.counter.note_manual_backward(left)
            elif updating:
                watch.counter.next += 1  # its gradients came from torch.autograd.grad
            if watch.sweeping:
                watch.end_sweep(step)
        if updating or not (goes_on or recording.awaits_backward()):
            recording.close()


@contained("looking for damage")
def _new_damage(watch: Watch, scan: Scan) -> list[Damage] | None:
    """A fault here must not cost the step the rest of its verdict."""
    return watch.ledger.news(watch, scan)


def start_scans(watches: Iterable[Watch], recording: Recording) -> dict[Watch, Scan]:
    """Of the parameters and optimizer state of those that are due."""
    due = (w for w in watches if w.sweeping or w.listener.wants_snapshot(w))
    return {watch: watch.scan(recording.log.table) for watch in due}


def state_harms(scans: dict[Watch, Scan], scene: Scene) -> list[Harm]:
    """Parameters and optimizer state that were damaged since the last scan."""
    return [
        Harm(Sign.STATE, {watch: scene.steps[watch]}, scene.recording, damage=damage)
        for watch, scan in scans.items()
        if (damage := [d for d in _new_damage(watch, scan) or () if d.spoils_steps])
    ]


def note_healthy(scans: dict[Watch, Scan], scene: Scene, *, snapshot: bool = True) -> None:
    for watch in scans:
        watch.ledger.note_clean_sweep(scene.steps[watch])
        if snapshot and watch.listener.wants_snapshot(watch):
            watch.listener.take_snapshot(watch, scene)


def update_harms(watches: Iterable[Watch]) -> list[Harm]:
    """What the scans after the last update found."""
    harms = []
    for watch in watches:
        after, watch.after_update = watch.after_update, None
        if after is None or (damage := _new_damage(watch, after.scan)) is None:
            continue
        if not damage:
            watch.ledger.note_clean_sweep(after.harm.steps[watch])
            continue
        rows = zip(after.parameters, after.gradients, strict=True)
        row = next((row for parameter, row in rows if parameter is damage[0].tensor), None)
        gradient = None if row is None else from_row(row.tolist())
        if gradient is not None:
            ends = gradient.min / after.divisor, gradient.max / after.divisor
            gradient = replace(gradient, min=ends[0], max=ends[1])
        harms.append(replace(after.harm, damage=damage, gradient=gradient))
    return harms
