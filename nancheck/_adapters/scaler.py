"""torch.amp.GradScaler and its subclasses."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.amp import GradScaler

from nancheck import _scaler, _torch
from nancheck._adapters.optimizer import TorchOptimizer
from nancheck._capture.stand_ins import divide_gradients, multiply_by_scale
from nancheck._capture.tape import Kind
from nancheck._capture.trees import tensors_in
from nancheck._faults import contained
from nancheck._hooks import updates
from nancheck._hooks.backward import step_behind
from nancheck._hooks.frames import caller
from nancheck._hooks.function_mode import ModeHidden, run_as_one_entry
from nancheck._hooks.threads import machine, thread
from nancheck._hooks.wrapping import original_of, undo_for, wrap_method
from nancheck._step.adapter import LossScale
from nancheck._step.state import Update


class ScaledOptimizer(TorchOptimizer):
    def __init__(self, scaler: GradScaler, optimizer: Any, scale: Tensor) -> None:
        super().__init__(optimizer)
        self._scaler, floor = scaler, getattr(scaler, "min_scale", 0.0)
        flags = _torch.overflow_flags(scaler, optimizer)
        others = _torch.overflow_flags_of_others(scaler, optimizer)
        self._scale = LossScale(scale, flags, floor, others, type(scaler).__name__)

    def loss_scale(self) -> LossScale:
        return self._scale

    def drop(self) -> None:
        """`run_step` leaves the step out. The scale was not at fault, so it stays as it is."""
        _torch.skip_without_backoff(self._scaler, self.optimizer)
        if isinstance(self._scaler, _scaler.GradScaler):
            self._scaler._note_dropped(self.optimizer)

    def abort(self) -> None:
        _torch.forget_unscaling(self._scaler, self.optimizer)

    def state(self) -> list[Tensor]:
        return _torch.scaler_state(self._scaler)


@_torch.compiled_through
def run_step(
    original: Callable[..., Any], scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """Stands in for GradScaler.step, which does not call the optimizer when it skips."""
    update = _begin(scaler, optimizer)
    if update is None:
        return original(scaler, optimizer, *args, **kwargs)
    try:
        result = None if update.dropped else caller()(original, (scaler, optimizer, *args), kwargs)
    except BaseException:
        updates.fail()
        raise
    updates.end(update)
    return result


@contained("preparing for an update")
def _begin(scaler: GradScaler, optimizer: Any) -> Update | None:
    scale = _torch.scale_of(scaler)
    if scale is None or not hasattr(optimizer, "param_groups"):
        return None  # also a disabled scaler, which leaves it all to the optimizer
    if original_of(type(scaler).scale) is type(scaler).scale and "scale" not in vars(scaler):
        wrap_method(undo_for(scaler), scaler, "scale", run_scale)  # a subclass has its own
    if (update := updates.begin(ScaledOptimizer(scaler, optimizer, scale))) is not None:
        updates.judge(update)
    return update


@_torch.compiled_through
def run_scale(original: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
    """Stands in for GradScaler.scale, where the loss can be seen before scaling."""
    scale = _note_losses(scaler, outputs)
    if scale is None:
        return original(scaler, outputs)
    stand_in = multiply_by_scale, (outputs, scale)
    return run_as_one_entry(Kind.SCALE, original, (scaler, outputs), {}, stand_in)


@contained("noting a scaled loss")
def _note_losses(scaler: GradScaler, outputs: Any) -> Tensor | float | None:
    if thread.busy or not scaler.is_enabled() or _torch.is_tracing():
        return None
    with ModeHidden():
        if (recording := step_behind(tensors_in(outputs))) is None:
            return None
        machine.loss_is_scaled(recording, recording.losses_among(tensors_in(outputs)))
    if recording.outside and _torch.UNSCALE_METHOD not in vars(scaler):
        wrap_method(undo_for(scaler), scaler, _torch.UNSCALE_METHOD, _run_unscale)
    scale = _torch.scale_of(scaler)
    return scaler.get_scale() if scale is None else scale


@_torch.compiled_through
def _run_unscale(original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Its loop asks eight questions of each gradient, which the function mode would all see."""
    if not args or machine.thread.update is not None:
        return original(scaler, *args, **kwargs)
    stand_in = divide_gradients, (args[0], _torch.scale_of(scaler))
    return run_as_one_entry(Kind.CLIP, original, (scaler, *args), kwargs, stand_in)
