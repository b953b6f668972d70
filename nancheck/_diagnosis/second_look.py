"""Replays a step whose records suggest silent damage, but cannot prove it."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from nancheck import _masks
from nancheck._capture.recording import Recording, notes_of
from nancheck._capture.sites import Site
from nancheck._capture.tape import Entry, Kind, Value
from nancheck._capture.trees import Copier
from nancheck._diagnosis import faults, search
from nancheck._diagnosis.finding import Fault
from nancheck._diagnosis.origin import Origin, Source, culprit
from nancheck._diagnosis.replay import CANNOT_REPLAY, Replay
from nancheck._measures.swallowed import Overflow
from nancheck._ops.record import Records
from nancheck._step.records import Measured
from nancheck._step.state import Step

Result = TypeVar("Result")


def overflows_in(step: Step) -> list[Overflow] | None:
    """Those of the forward pass, in order. None if the step cannot be replayed."""

    def read(replay: Replay) -> list[Overflow]:
        found = []
        for origin in filter(_is_overflow, replay.tracer.taints.origins):
            place = origin.place
            largest = max((operand.stats.absmax for operand in place.inputs), default=0.0)
            found.append((place.site, place.op, largest, *origin.values))
        return found

    return _replayed(notes_of(step), search.forward_part(notes_of(step)), read)


def origin_in_words(step: Step, value: Value) -> str:
    """Up to a semicolon, it is the same for the same cause."""

    def read(replay: Replay) -> Origin | None:
        return culprit(replay.tracer.origins_of(replay.tensor_for(value)))

    recording, site = notes_of(step), value.source.site if value.source else Site()
    origin = _replayed(recording, search.forward_part(recording), read, value)
    if origin is None or origin.source not in (Source.BORN, Source.WRITTEN):
        return f"it is computed at {site.filename}:{site.lineno}; where it is born is not known"
    place, fault = origin.place, faults.classify(origin)
    return f"it is born in `{place.op}` at {place.site.filename}:{place.site.lineno}; {fault.value}"


def _is_overflow(origin: Origin) -> bool:
    """Building a mask, adding to one, or casting one may overflow on purpose."""
    if origin.source is not Source.BORN or faults.classify(origin) is not Fault.OVERFLOW:
        return False
    return not _masks.fill_overflowed(origin.place.inputs, origin.place.scalars, origin.values)


def gradients_at(step: Step, factor: float) -> tuple[list[Measured], Records] | None:
    """The modules' gradients if the loss were multiplied by `factor`."""
    recording = notes_of(step)
    entries = search.through_backward(recording)
    entries = [_amplified(e, factor) if e.kind is Kind.BACKWARD else e for e in entries]
    return _replayed(recording, entries, lambda r: (r.log.gradients, r.log.table.read()))


def _amplified(entry: Entry, factor: float) -> Entry:
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        roots = Copier(Tensor, lambda tensor, _: tensor * factor).copy(tensors)
        entry.function(roots, *args, **kwargs)

    amplified = copy.copy(entry)
    amplified.function = backward
    return amplified


def _replayed(
    recording: Recording,
    entries: list[Entry],
    read: Callable[[Replay], Result | None],
    wanted: Value | None = None,
) -> Result | None:
    if not entries:
        return None
    try:
        search.require_replayable(recording)
        return search.replay_and_read(
            recording, entries, lambda r: None if r.obstacle else read(r), wanted=wanted
        )
    except CANNOT_REPLAY:
        return None
