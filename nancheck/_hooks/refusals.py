"""An exception is leaving the step. If a non-finite value caused it, the report goes with it."""

import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from nancheck import _masks, _torch
from nancheck._capture.prelude import Prelude
from nancheck._capture.recording import Recording
from nancheck._capture.sites import is_ours
from nancheck._capture.tape import Entry, Value
from nancheck._capture.trees import attributes_of, is_object, tensors_in
from nancheck._faults import contained, is_meant
from nancheck._hooks.looks import is_scannable, names_it
from nancheck._hooks.threads import machine, thread
from nancheck._incident import NonFiniteError
from nancheck._ops.table import on_host, read_records
from nancheck._step.harm import Harm, Refusal, Sign
from nancheck._step.state import Stage
from nancheck._step.watch import active_watches

_MAX_TENSORS = 256
_EXPLAINED = "_nancheck_explained"
_UNRELATED = (MemoryError, torch.OutOfMemoryError, RecursionError, StopIteration)
# On a GPU these assert in their kernel, after which the process can read nothing from it.
ASSERT_ON_DEVICE = ("binary_cross_entropy", "multinomial", "bernoulli", "poisson")


@contained("explaining an exception")
def entry_raised(error: BaseException, recording: Recording, entry: Entry, inputs: Any) -> None:
    """Most exceptions have other causes, and must cost no replay."""
    if not _may_be_explained(error):
        return
    with _torch.without_torch_function(), suppress(torch.AcceleratorError):
        nearby = [t for t in (*tensors_in(inputs), *_in_frames(error)) if is_scannable(t)]
        records = recording.log.table.read(), read_records(nearby[-_MAX_TENSORS:])
        is_spoiled = any(_masks.are_spoiled(part).any() for part in records)
        if not (is_spoiled or (entry.was_glanced_at and names_it(error))):
            return
    _explain(error, recording, Refusal(type(error), entry, names_it(error)), None)


@contained("explaining an exception")
def look_raised(error: BaseException, recording: Recording, value: Value) -> None:
    if _may_be_explained(error):
        _explain(error, recording, Refusal(type(error), None), value)


@contained("checking what may stop the device")
def before_assert(recording: Recording, tensor: Any) -> None:
    """Wait for it, and report while that is still possible. Torch then fails as it would have."""
    if isinstance(tensor, Tensor) and is_scannable(tensor) and not on_host(tensor):
        value = recording.tape.value_of(tensor)
        if value is not None and _masks.are_spoiled(read_records([tensor])).any():
            _explain(None, recording, Refusal(None, None), value)


def _may_be_explained(error: BaseException) -> bool:
    ordinary = isinstance(error, Exception) and not isinstance(error, _UNRELATED)
    return ordinary and not (is_meant(error) or _EXPLAINED in vars(error) or thread.replaying)


def _in_frames(error: BaseException) -> Iterator[Tensor]:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for value in () if is_ours(frame.f_code.co_filename) else list(frame.f_locals.values()):
            yield from tensors_in(value)
            if not isinstance(value, Tensor) and is_object(value):
                yield from (t for _, t in attributes_of(value) if isinstance(t, Tensor))


def _explain(
    error: BaseException | None, recording: Recording, refusal: Refusal, value: Value | None
) -> None:
    watches: Any = recording.runs or active_watches()[-1:]
    steps = {watch: watch.counter.next for watch in watches if not watch.closed}
    if not steps or recording.stage is Stage.ENDED:
        return
    harm = Harm(Sign.REFUSAL, steps, recording, value=value, refusal=refusal)
    if isinstance(recording, Prelude):
        # A device's calls are judged late. An exception that is under way must stay the one.
        with suppress(*() if error is None else (NonFiniteError,)):
            machine.read_calls()
    report = next(iter(steps)).listener.explain(harm)
    if report is None:
        return
    machine.step_is_refused(recording)
    if error is not None:
        vars(error)[_EXPLAINED] = True
        vars(error)["__notes__"] = [*vars(error).get("__notes__", ()), f"nancheck: {report}"]
