"""Backward passes: they show which tensor is the loss."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from nancheck import _torch
from nancheck._capture.recording import Recording, Stage, Suspect, is_scalar
from nancheck._capture.sites import locate
from nancheck._capture.tape import Call, Kind
from nancheck._capture.trees import tensors_in
from nancheck._faults import contained
from nancheck._gradients import parameters_of
from nancheck._hooks.function_mode import (
    ModeHidden,
    open_recording,
    run_as_one_entry,
)
from nancheck._hooks.threads import thread
from nancheck._ops import handover
from nancheck._step.harm import Sign
from nancheck._step.watch import active_watches
from nancheck._watch import judging


class _Pass(NamedTuple):
    recording: Recording
    losses: list[Suspect]
    gradients_before: int


@_torch.compiled_through
def run_backward(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Stands in for torch.autograd.backward."""
    was_busy = thread.busy
    with ModeHidden():
        begun = _begin(original, args, kwargs)
        thread.busy = True
        try:
            original(*args, **kwargs)
        finally:
            thread.busy = was_busy
        if begun is not None:
            _end(begun, _keeps_graph(*args, **kwargs))


@_torch.never_compiled
def _keeps_graph(
    tensors: Any = None,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *args: Any,
    **kwargs: Any,
) -> bool:
    return bool(create_graph if retain_graph is None else retain_graph)


@contained("beginning a backward pass")
def _begin(original: Callable[..., None], args: Any, kwargs: Any) -> _Pass | None:
    if thread.busy or _torch.in_backward() or _torch.is_tracing():
        return None
    handover.withdraw()
    roots = tensors_in(args[0] if args else kwargs.get("tensors"))
    recording = open_recording() or _recording_of_another_thread(roots)
    if recording is None or not recording.outside:
        return None
    with recording.log.turn:
        if recording.stage is Stage.CLOSED:
            return None  # by an update in another thread's backward pass
        if thread.runner is None:  # otherwise a replay of the call repeats it
            entry = recording.new_entry(Kind.BACKWARD, original, locate(), args, kwargs)
            recording.tape.append(entry)
        recording.log.unused_outputs = recording.unused_outputs()
        losses, recording.scaled_losses = recording.scaled_losses, None
        if losses is None:
            losses = [recording.suspect(root) for root in roots if is_scalar(root)]
        return _Pass(recording, losses, recording.log.gradients_seen)


def _recording_of_another_thread(roots: list[Tensor]) -> Recording | None:
    recordings = filter(None, (watch.recording for watch in active_watches()))
    return next((r for r in recordings if any(map(r.tape.value_of, roots))), None)


@contained("ending a backward pass")
def _end(begun: _Pass, keeps_graph: bool) -> None:
    recording = begun.recording
    with recording.log.turn:
        recording.log.unused_outputs = ()
        reached = recording.log.gradients_seen > begun.gradients_before or thread.runner is not None
        if not reached or not recording.snapshots:
            return  # some other model's loss, or the optimizer stepped during backward
        recording.note_backward(begun.losses, keeps_graph)
        if recording.scaled or any(watch.expects_optimizer() for watch in recording.snapshots):
            return
    judging.judge_without_optimizer(recording, goes_on=keeps_graph)


@_torch.compiled_through
def run_scale(original: Callable[..., Any], scaler: torch.amp.GradScaler, outputs: Any) -> Any:
    """Stands in for GradScaler.scale, where the loss can be seen before scaling."""
    scale = _note_losses(scaler, outputs)
    if scale is None:
        return original(scaler, outputs)
    stand_in = multiply_by_scale, (outputs, scale)
    return run_as_one_entry(Kind.SCALE, original, (scaler, outputs), {}, stand_in)


@contained("noting a scaled loss")
def _note_losses(scaler: torch.amp.GradScaler, outputs: Any) -> Tensor | float | None:
    recording = open_recording()
    if recording is None or thread.busy or not scaler.is_enabled() or _torch.is_tracing():
        return None
    with ModeHidden():
        losses = [recording.suspect(t) for t in tensors_in(outputs) if is_scalar(t)]
    recording.scaled = True
    if recording.outside:
        recording.scaled_losses = (recording.scaled_losses or []) + losses
    else:
        recording.suspects += losses
    scale = _torch.scale_of(scaler)
    return scaler.get_scale() if scale is None else scale


def multiply_by_scale(outputs: Any, scale: Tensor | float) -> list[Tensor]:
    factor = torch.as_tensor(scale, dtype=torch.float32)
    return [tensor * factor.to(tensor.device) for tensor in tensors_in(outputs)]


def divide_gradients(optimizer: Optimizer, scale: Tensor) -> None:
    for parameter in parameters_of(optimizer):
        if parameter.grad is not None:
            parameter.grad.mul_(scale.double().reciprocal().float().to(parameter.device))


def follow_returning_gradients(
    recording: Recording, call: Call, outputs: list[tuple[Tensor, int]]
) -> None:
    """With `outside=False`, a replay starts its backward pass from the gradients that came back."""
    keys = {value: key for key, value in call.results.items()}
    for tensor, slot in outputs:
        value = recording.tape.value_of(tensor)
        if tensor.grad_fn is not None and value is not None:
            loss_slot = slot if is_scalar(tensor) else None
            hook = _ReturningGradient(recording, call, keys[value], tensor.output_nr, loss_slot)
            tensor.grad_fn.register_prehook(hook)


class _ReturningGradient:
    def __init__(
        self, recording: Recording, call: Call, key: Hashable, output: int, loss_slot: int | None
    ) -> None:
        self._recording, self._call = weakref.ref(recording), weakref.ref(call)
        self._key, self._output, self._loss_slot = key, output, loss_slot

    @contained("noting a gradient")
    def __call__(self, gradients: tuple[Tensor | None, ...]) -> None:
        recording, call, gradient = self._recording(), self._call(), gradients[self._output]
        if recording is None or call is None or gradient is None:
            return
        with recording.log.turn:
            if (value := call.results.get(self._key)) is not None:
                recording.note_returning_gradient(value, gradient)
                if self._loss_slot is not None:
                    recording.suspects.append(Suspect(Sign.LOSS, self._loss_slot, value))
