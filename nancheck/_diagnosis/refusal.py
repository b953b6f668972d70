"""Finds out whether a non-finite value caused an exception, and which one."""

import math
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from nancheck._capture.prelude import Prelude
from nancheck._capture.recording import Recording, notes_of
from nancheck._capture.tape import Entry, Kind, Value
from nancheck._diagnosis import search
from nancheck._diagnosis.blame import HEALED
from nancheck._diagnosis.earlier import isolate_other_modules
from nancheck._diagnosis.invocation import Invocation, flat, is_real_type, real
from nancheck._diagnosis.origin import Origin, culprit
from nancheck._diagnosis.replay import Replay
from nancheck._diagnosis.step_tracer import StepTracer
from nancheck._diagnosis.taint import storage_of
from nancheck._hooks.looks import is_raised_on_purpose, names_it
from nancheck._step.harm import Harm


class _RefusalTracer(StepTracer):
    """Also follows a non-finite value into the booleans and indices that are made from it."""

    def __init__(self, unused: StepTracer) -> None:
        vars(self).update(vars(unused))
        self._derived = WeakKeyDictionary[UntypedStorage, list[Origin]]()
        self.latest: list[Origin] = []  # behind the last operation that took any
        self.told: list[Origin] = []  # behind the last answer that Python got
        self.refused: list[Origin] | None = None  # if an operation raised

    def _trace(self, invocation: Invocation) -> Any:
        self.refused = None
        if invocation.only_views():
            return super()._trace(invocation)
        causes = [origin for tensor in invocation.tensors for origin in self._behind(tensor)]
        self.latest = causes or self.latest
        try:
            result = super()._trace(invocation)
        except Exception as error:
            self.refused = causes if causes and self._is_owed_to_values(invocation, error) else []
            raise
        outputs = invocation.outputs(result)
        for tensor in (t for t in outputs if not is_real_type(t.dtype)):
            if (storage := storage_of(tensor)) is not None:
                self._derived[storage] = causes
        if not outputs and any(isinstance(value, bool | int | float) for value in flat(result)):
            self.told = causes
        elif outputs and not causes and not self.places.is_printing():
            self.told = []  # the code has gone on computing
        return result

    def _behind(self, tensor: Tensor) -> list[Origin]:
        if real([tensor]):
            return [origin for origin in self.origins_of(tensor) if _is_accident(origin)]
        storage = storage_of(tensor)
        return [] if storage is None else self._derived.get(storage, [])

    def _is_owed_to_values(self, invocation: Invocation, error: Exception) -> bool:
        """A wrong shape fails in the same way once the values are healed."""

        def heal(value: Any) -> Any:
            if isinstance(value, float) and not math.isfinite(value):
                return HEALED
            if not isinstance(value, Tensor):
                return value
            if real([value]):
                return value.masked_fill(~value.isfinite(), HEALED)
            return value.new_zeros(value.shape) if self._behind(value) else value.clone()

        try:
            invocation.mapped(heal).run()
        except Exception as again:
            return str(again) != str(error) or names_it(error)
        return True


def _is_accident(origin: Origin) -> bool:
    return not origin.deliberate or bool(origin.values.stats.nan)


def origin_of_refusal(harm: Harm) -> Origin | None:
    """None if the exception has some other cause. Raises Unavailable."""
    recording, refusal = notes_of(harm.recording), harm.refusal
    assert refusal is not None
    search.require_replayable(recording)
    entries = _entries(recording, refusal.entry, harm.value)

    def prepare(replay: Replay) -> None:
        isolate_other_modules(replay, entries)
        if refusal.entry is not None:
            replay.tracer = _RefusalTracer(replay.tracer)

    def origins_in(replay: Replay) -> list[Origin] | None:
        tracer, error = replay.tracer, replay.errors.get(refusal.entry)
        if not isinstance(tracer, _RefusalTracer):
            origins = tracer.origins_of(replay.tensor_for(harm.value))
            return list(filter(_is_accident, origins)) if origins else None
        if error is None or type(error) is not refusal.error:
            return None
        if tracer.refused is not None:
            return tracer.refused
        if tracer.told and is_raised_on_purpose(error):
            return tracer.told
        return tracer.latest if names_it(error) else []

    found = search.replay_and_read(
        recording, entries, origins_in, wanted=harm.value, prepare=prepare
    )
    return culprit(found)


def _entries(recording: Recording, failed: Entry | None, value: Value | None) -> list[Entry]:
    if isinstance(recording, Prelude):
        wanted = Value(failed) if value is None else value
        return [*recording.entries_behind(wanted), *filter(None, [failed])]
    entries = [entry for entry in recording.tape.entries if entry is not failed]
    needs_gradients = recording.tape.uses_gradients or (
        failed is not None and failed.kind not in search.FORWARD_KINDS
    )
    if not needs_gradients:
        entries = [e for e in entries if e.kind in (*search.FORWARD_KINDS, Kind.SCALE)]
    return [*entries, *filter(None, [failed])]
