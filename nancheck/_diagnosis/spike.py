"""Replays a step that was a spike, to see whether it repeats and which samples stand out."""

import math
import statistics
from contextlib import suppress

from torch import Tensor

from nancheck._capture.recording import Recording
from nancheck._capture.tape import Call
from nancheck._diagnosis import repetition, search
from nancheck._diagnosis.finding import Finding, Suspicion
from nancheck._diagnosis.micro_batches import micro_batches
from nancheck._diagnosis.repetition import Course
from nancheck._diagnosis.replay import CANNOT_REPLAY, Replay, replaying
from nancheck._diagnosis.shares import Shares
from nancheck._ops.record import MAX
from nancheck._ops.table import read_stats
from nancheck._step.harm import Spiked

_CLEAR_GAP = 4.0
_LEAST_GAP = 1.5  # among samples that are much alike
_LEAST_RISE = 1.5  # of the norm, below which a sample's gradient explains nothing


def look_into(spiked: Spiked, recording: Recording, *, is_alone: bool) -> tuple[Finding, float]:
    """With an estimate of the gradient that this rank's batch made, or 0.

    A rank that `is_alone` made all of the step's gradients.
    """
    finding, entries, size = Finding(None), search.through_backward(recording), 0.0
    with suppress(*CANNOT_REPLAY):
        search.require_replayable(recording)
        with replaying(recording, None, entries) as replay:
            shares = replay.shares = Shares(replay.tracer.paused, replay.sandbox)
            for parameter in spiked.seen.parameters:
                replay.sandbox.guard_leaf(parameter)
            replay.run(entries, *(loss.value for loss in spiked.losses))
            course = repetition.course_of(recording.log, replay.log)
            if replay.obstacle is not None or not entries:
                return finding, size
            is_lower = _is_lower(spiked, replay, is_alone)
        if not repetition.ran_compiled(recording, entries) and course is not Course.OTHER:
            finding.repeats = course is Course.SAME and not is_lower
            if not finding.repeats and repetition.varies(recording, entries, replay.log):
                finding.repeats = None
            elif course is Course.SAME and is_lower:
                finding.suspicion = Suspicion.OUTSIDE
        if course is not Course.CLEANER and not is_lower:
            size = math.sqrt(sum(float(squares.sum()) for squares in shares.squares.values()))
            for squares in (shares.squares, shares.nearest):
                if finding.samples is None:
                    _name_samples(finding, squares, spiked, recording)
    return finding, size


def _is_lower(spiked: Spiked, replay: Replay, is_alone: bool) -> bool:
    """Whether the replay lacks what made the step a spike."""
    norm, loss = spiked.spike.norm, spiked.spike.loss
    losses = [suspect for suspect in spiked.losses if suspect.value is not None]
    if loss.is_spike and losses:
        live = sum(spiked.seen.records[suspect.slot, MAX] for suspect in losses)
        again = read_stats([replay.tensor_for(suspect.value) for suspect in losses])
        return bool(live - sum(stats.max for stats in again) > (loss.value - loss.usual) / 2)
    gradients = replay.gradients_of(spiked.seen.parameters).values()
    if not (norm.is_spike and is_alone and gradients):
        return False
    total = math.hypot(*(stats.norm for stats in read_stats(list(gradients))))
    # Halfway by ratio, since the loop may rescale its gradients after backward.
    return total / (replay.recording.log.scale or 1.0) < math.sqrt(norm.value * norm.usual)


def _name_samples(
    finding: Finding, squares: dict[Call, Tensor], spiked: Spiked, recording: Recording
) -> None:
    norm = spiked.spike.norm
    rise = norm.value / norm.usual if norm.usual else math.inf
    sizes = [
        (size, call, index)
        for call, rows in squares.items()
        for index, size in enumerate(rows.sqrt().tolist())
    ]
    sizes.sort(key=lambda found: -found[0])
    number = _standing_out([size for size, _, _ in sizes], rise) if rise > _LEAST_RISE else 0
    if not number:
        return
    call: Call = sizes[0][1]
    finding.samples = sorted(index for _, other, index in sizes[:number] if other is call)
    finding.batch_size, finding.tags = len(squares[call]), call.tags
    parts = micro_batches(recording.tape.entries)
    if len(parts) > 1:
        position = next(n for n, part in enumerate(parts, 1) if call in part)
        finding.micro_batch = recording.left_out + position, recording.left_out + len(parts)


def _standing_out(sizes: list[float], rise: float) -> int:
    """How many of the largest are far above the rest, and large enough to explain the `rise`."""
    for number in range(1, min(len(sizes), max(1, len(sizes) // 4) + 1)):
        top, rest = sizes[:number], sizes[number:]
        typical = statistics.median(rest)
        spread = rest[0] / typical if typical and len(rest) > 2 else math.inf
        gap = min(_CLEAR_GAP, max(_LEAST_GAP, spread * spread))
        if top[-1] > gap * rest[0] and 4 * math.hypot(*top) > min(rise, 1e6) * math.hypot(*rest):
            return number
    return 0
