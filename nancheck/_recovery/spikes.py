"""Leaves out a step that is a spike, on all ranks at once, and reports it. It never raises."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from nancheck._capture.recording import Recording, notes_of
from nancheck._diagnosis.finding import Finding
from nancheck._diagnosis.spike import look_into
from nancheck._faults import contained
from nancheck._incident import Incident
from nancheck._measures.norms import loss_of
from nancheck._measures.spikes import Rise, rise_of_all
from nancheck._ops.record import NORM, NUMEL
from nancheck._recovery.guard import Guard, restore_buffers, what_is_left
from nancheck._recovery.joint_search import joined
from nancheck._recovery.policy import MOVED_WEIGHTS
from nancheck._report import output
from nancheck._report.incidents import without_rank
from nancheck._report.spike import spike_incident
from nancheck._step.harm import Spiked, Verdict
from nancheck._step.ranks import own_rank
from nancheck._step.state import Outcome
from nancheck._step.watch import Watch

_STANDS_OUT = 4  # times every other rank's
_LAYERS_SENT = 64  # by each rank
_UNSAVED = None, "a spike is saved without its tensors"


class _Part(NamedTuple):
    """One rank's part in a spike."""

    rise: Rise
    is_unrepeated: bool
    loss: float  # above the usual one
    gradient: float  # as a replay estimates it; the live one is mixed with the other ranks'
    returned: float  # the norm of the gradients at its modules' outputs
    elements: float  # of those
    rank: int


def skip_spike(verdict: Verdict, spiked: Spiked) -> Outcome:
    recording, rank = notes_of(verdict.recording), own_rank() or 0
    watch = max(verdict.steps, key=lambda watch: _rise(watch).factor)
    with joined(verdict) as together:

        def gather(item: Any) -> list[Any]:
            return [item] if together is None else together.gather(item)

        # The stages of a pipeline cannot be compared.
        is_alike = verdict.team is None or verdict.team.stage_size == verdict.tally.voters
        found = _look(spiked, recording, is_alone=together is None) if is_alike else None
        if together is not None and any(gather(together.met_collective)):
            together.in_lockstep = True
            found = _look(spiked, recording, is_alone=False)
        finding, size = found or (Finding(None), 0.0)
        parts: list[_Part] = gather(_own_part(spiked, recording, watch, finding, size))
        born = _rank_of_birth(parts, spiked) if is_alike else None
        left = _undo(verdict, recording)
        writer = max(parts, key=lambda part: part.rise.factor).rank if born is None else born
        own = None
        if rank == writer:
            rises = [part.rise for part in sorted(parts, key=lambda p: (p.rank != born, p.rank))]
            rise = rise_of_all(rises) if rises[0].is_partial or not is_alike else _rise(watch)
            finding = Finding(None) if born is None else finding
            own = _report(spiked, finding, rise, watch, verdict, left, born is not None)
        incident, has_doubt = next(filter(None, gather(own)), (None, False))
    if incident is not None:
        _tell(incident, has_doubt, verdict, is_first=rank == min(part.rank for part in parts))
    return Outcome(list(verdict.steps), dropped=True)


_look = contained("replaying a step")(look_into)


def _rise(watch: Watch) -> Rise:
    rise: Rise = watch.listener.measures.spike_rise
    return rise


def _own_part(
    spiked: Spiked, recording: Recording, watch: Watch, finding: Finding, size: float
) -> _Part:
    rows = spiked.seen.records[[slot for _, _, slot in recording.log.gradients]]
    loss = loss_of(spiked.seen)
    return _Part(
        _rise(watch).largest(_LAYERS_SENT),
        is_unrepeated=finding.repeats is False,
        loss=0.0 if loss is None else loss - spiked.spike.loss.usual,
        gradient=size,
        returned=math.hypot(*rows[:, NORM].tolist()),
        elements=float(rows[:, NUMEL].sum()),
        rank=own_rank() or 0,
    )


def _rank_of_birth(parts: list[_Part], spiked: Spiked) -> int | None:
    """The one whose own batch stands out, by the first measure that shows one."""

    def top(size_of: Callable[[_Part], float]) -> int | None:
        first, *others = sorted(parts, key=size_of, reverse=True)
        stands_out = all(size_of(first) > _STANDS_OUT * abs(size_of(other)) for other in others)
        return first.rank if stands_out else None

    found = [top(lambda part: part.is_unrepeated)]
    if spiked.spike.norm.is_spike and all(part.gradient for part in parts):
        found.append(top(lambda part: part.gradient))
    elif spiked.spike.norm.is_spike:
        # A short batch has large gradients at its outputs under a mean, but not under a sum.
        by_mean = top(lambda part: part.returned * math.sqrt(part.elements))
        found.append(by_mean if by_mean == top(lambda part: part.returned) else None)
    found.append(top(lambda part: part.loss) if spiked.spike.loss.is_spike else None)
    return next((rank for rank in found if rank is not None), None)


@contained("undoing a spike")
def _undo(verdict: Verdict, recording: Recording) -> str | None:
    restore_buffers(recording)
    for watch, step in verdict.steps.items():
        watch.listener.undo(watch, step, verdict, damage_stays=False)
    lefts = [what_is_left(w, recording, rolled_back=False, state=False) for w in verdict.steps]
    if verdict.adapter and verdict.adapter.has_moved_weights:
        lefts.append(MOVED_WEIGHTS)
    if any(watch.updated_step == step for watch, step in verdict.steps.items()):
        lefts.append("earlier updates of the step were applied")
    return next(filter(None, lefts), None)


@contained("writing a report")
def _report(
    spiked: Spiked,
    finding: Finding,
    rise: Rise,
    watch: Watch,
    verdict: Verdict,
    left: str | None,
    is_own: bool,
) -> tuple[Incident, bool]:
    sources = watch.listener.measures.spikes.sources(rise)
    module = next(iter(sources.modules), None)
    incident = spike_incident(
        spiked,
        finding,
        watch,
        verdict.steps[watch],
        module=module,
        sources=sources.notes,
        left=left,
    )
    incident = incident if is_own else without_rank(incident)
    if verdict.team is not None and not verdict.team.is_complete:
        verdict.team.post((incident, False))
    return incident, finding.suspicion is not None


@contained("writing a report")
def _tell(incident: Incident, has_doubt: bool, verdict: Verdict, *, is_first: bool) -> None:
    for watch in verdict.steps:
        watch.listener.measures.spike_rise = Rise()
        watch.listener.incidents.append(incident)
    watch = next(iter(verdict.steps))
    guard: Guard = watch.listener
    if is_first:
        output.log(str(incident))
    guard.count_unrepeated([(incident, has_doubt)], watch)
    is_writer = is_first if incident.rank is None else incident.rank == (own_rank() or 0)
    if is_writer and guard.archive is not None:
        guard.archive.save(incident, _UNSAVED, watch, guard.measures.history)
