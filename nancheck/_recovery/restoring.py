"""Puts back what a bad step has changed, or accepts that it stays."""

from nancheck._faults import contained
from nancheck._incident import Incident
from nancheck._step.harm import Harm, Scene
from nancheck._step.watch import Watch
from nancheck._watch import waiting
from nancheck._watch.dropping import StaleGradients


@contained("looking for damage")
def is_damaged(watch: Watch, incident: Incident, harms: list[Harm]) -> bool:
    """Whether this rank's state would be damaged even without the step."""
    if incident.phase in ("state", "optimizer"):
        # A rare row that began as NaN is in every snapshot too, so only its batches are skipped.
        from_the_start = incident.tensor in watch.ledger.at_start
        trained_with = from_the_start and watch.ledger.last_clean_sweep is not None
        return not trained_with or any(harm.damage for harm in harms)
    for harm in harms:
        if harm.damage or (harm.recording and not harm.recording.can_restore(harm.buffers)):
            return True
    # Forward may have written to a parameter, or the origin may not be known.
    found = watch.ledger.news(watch, watch.scan())
    watch.ledger.forget(found)
    return any(damage.spoils_steps for damage in found)


def accept_damage(scene: Scene) -> None:
    for watch in scene.steps:
        watch.note_harm(stays=True)
    if scene.recording is not None:
        scene.recording.reported = True


def undo_step(scene: Scene, harms: list[Harm], *, damage_stays: bool) -> None:
    """Unless `damage_stays`, damage that this does not undo is found again at the next step."""
    recording = scene.recording
    if recording is not None and (scene.ends_step or damage_stays):
        for snapshot in filter(None, recording.snapshots.values()):
            snapshot.restore()
        waiting.rewind_waiting_calls(recording)
    for watch, step in scene.steps.items():
        watch.note_harm(stays=damage_stays)
        watch.buffers.note_restored()
        if not damage_stays:
            watch.ledger.forget(damage for harm in harms for damage in harm.damage)
        if scene.can_drop:
            if watch.savepoint and watch.savepoint[0] == watch.counter.rounds:
                watch.savepoint[1].restore()
                watch.savepoint = None
            watch.dropped_round = watch.counter.rounds
            for callback in watch.on_dropped:
                callback(step)
        if scene.can_drop or recording is None:
            watch.stale_gradients = StaleGradients(watch.trained_parameters())
