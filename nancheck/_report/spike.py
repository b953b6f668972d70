"""Builds the incident for a step that was left out as a spike."""

from collections.abc import Sequence

from nancheck import _wording as say
from nancheck._diagnosis.finding import Finding
from nancheck._incident import Incident
from nancheck._report.advice import FOR_UNREPEATED
from nancheck._report.incidents import (
    device_of,
    incident_from,
    note_on_lost,
    notes_on_device,
    position,
)
from nancheck._report.samples import samples_of
from nancheck._step.harm import Spiked
from nancheck._step.watch import Watch

_MANY, _OFTEN = 16, 0.005  # spikes, and their share of the steps


def spike_incident(
    spiked: Spiked,
    finding: Finding,
    watch: Watch,
    step: int,
    *,
    module: str | None,
    sources: Sequence[str],
    left: str | None,
) -> Incident:
    """`left` is what leaving the step out did not undo."""
    spike = spiked.spike
    jumps = {"gradient norm": spike.norm, "loss": spike.loss}
    jumps = {what: jump for what, jump in jumps.items() if jump.is_spike}
    samples, on_samples = samples_of(finding, watch, verbs=("stands out", "stand out"))
    notes = [
        f"the {what} is {say.number(jump.value)}; it is usually {say.number(jump.usual)}"
        for what, jump in jumps.items()
    ]
    device = device_of(finding, watch.model)
    notes += [*sources, *on_samples, *notes_on_device(finding, device)]
    done = "the step was skipped" if left is None else f"the update was left out, but {left}"
    notes.append(done + (f", {spike.in_a_row} in a row" if spike.in_a_row > 1 else ""))
    notes += note_on_lost(spiked.lost)
    advice = "look at this step's batch; if spikes return, lower the learning rate"
    if spike.is_accepted:
        notes.append("it keeps coming, so from the next step on this level counts as usual")
        advice = "if neither the data nor the schedule has changed, lower the learning rate"
    elif finding.repeats is False:
        advice = FOR_UNREPEATED
    elif spike.so_far >= max(_MANY, _OFTEN * spike.steps):
        notes.append(f"{spike.so_far} of {spike.steps} steps have been skipped as spikes")
        advice = (
            "look at that data; if it is rare but sound, the model is not learning it, "
            'so use on_spike="warn" and clip the gradients'
        )
    elif finding.samples:
        advice = "look at that data, and remove it if it is corrupt"
    what = f"spike in the {' and the '.join(jumps)}"
    lines = [f"error: {', '.join([what, *position(finding, step)])}"]
    lines += [*(f"   = note: {note}" for note in notes), f"   = help: {advice}"]
    return incident_from(
        lines,
        finding,
        step,
        kind="spike",
        module=module,
        tensor=None,
        samples=samples,
        device=device,
    )
