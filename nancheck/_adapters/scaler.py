"""torch.amp.GradScaler and its subclasses."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.amp import GradScaler

from nancheck import _scaler, _torch
from nancheck._adapters.engine import note_losses
from nancheck._adapters.fused import ScaledGate, why_no_flag
from nancheck._adapters.optimizer import TorchOptimizer
from nancheck._capture.stand_ins import divide_gradients, multiply_by_scale
from nancheck._capture.tape import Kind
from nancheck._faults import contained
from nancheck._hooks import updates
from nancheck._hooks.checkpoints import run_scaler_state
from nancheck._hooks.frames import caller
from nancheck._hooks.function_mode import run_as_one_entry
from nancheck._hooks.threads import machine
from nancheck._hooks.wrapping import original_of, undo_for, wrap_method
from nancheck._step.adapter import Gate, LossScale
from nancheck._step.state import Update


class ScaledOptimizer(TorchOptimizer):
    def __init__(self, scaler: GradScaler, optimizer: Any, scale: Tensor) -> None:
        super().__init__(optimizer)
        self._scaler, floor = scaler, getattr(scaler, "min_scale", 0.0)
        flags = _torch.overflow_flags(scaler, optimizer)
        others = _torch.overflow_flags_of_others(scaler, optimizer)
        self._scale = LossScale(scale, flags, floor, others, type(scaler).__name__)
        self.overflow: Tensor | None = None  # as the monitor's scan found it
        if flags is None and _only_checks(scaler, optimizer):
            self._scale = self._scale._replace(take_overflow=partial(_note, weakref.ref(self)))

    def loss_scale(self) -> LossScale:
        return self._scale

    def gate(self, *, lags: bool) -> Gate | str:
        if _overrides(self._scaler, ("step",), (GradScaler, _scaler.GradScaler)):
            return f"its {type(self._scaler).__name__} has a `step` of its own"
        state = self.state() if lags else []
        if lags and "state_dict" not in vars(self._scaler):
            for name in "state_dict", "load_state_dict":
                wrap_method(undo_for(self._scaler), self._scaler, name, run_scaler_state)
        return why_no_flag(self.optimizer, lags=lags) or ScaledGate(
            self.optimizer, state, self.drop
        )

    def drop(self) -> None:
        """`run_step` leaves the step out. The scale was not at fault, so it stays as it is."""
        _torch.skip_without_backoff(self._scaler, self.optimizer)
        if isinstance(self._scaler, _scaler.GradScaler):
            self._scaler._note_dropped(self.optimizer)

    def abort(self) -> None:
        _torch.forget_unscaling(self._scaler, self.optimizer)

    def state(self) -> list[Tensor]:
        return _torch.scaler_state(self._scaler)


def _note(adapter: "weakref.ref[ScaledOptimizer]", overflow: Tensor) -> None:
    vars(adapter())["overflow"] = overflow


def _overrides(scaler: GradScaler, names: tuple[str, ...], known: tuple[type, ...]) -> bool:
    others = (kind for kind in type(scaler).__mro__ if kind not in known)
    return any(name in vars(kind) for kind in others for name in names)


def _only_checks(scaler: GradScaler, optimizer: Any) -> bool:
    """For a fused optimizer, torch's scaler reads and rewrites all gradients just for its flag."""
    methods = "step", _torch.CHECK_METHOD, _torch.UNSCALE_METHOD
    is_torchs = hasattr(scaler, _torch.CHECK_METHOD) and not _overrides(
        scaler, methods, (GradScaler,)
    )
    return is_torchs and why_no_flag(optimizer, lags=True) is None


@_torch.compiled_through
def run_step(
    original: Callable[..., Any], scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """Stands in for GradScaler.step, which does not call the optimizer when it skips."""
    update = _begin(scaler, optimizer)
    if update is None:
        return original(scaler, optimizer, *args, **kwargs)
    if (overflow := getattr(update.adapter, "overflow", None)) is not None:
        flags = partial(_torch.set_overflow_flags, scaler, flags={overflow.device: overflow})
        vars(scaler)[_torch.CHECK_METHOD] = flags
    try:
        result = None if update.dropped else caller()(original, (scaler, optimizer, *args), kwargs)
    except BaseException:
        updates.fail()
        raise
    finally:
        if overflow is not None:
            del vars(scaler)[_torch.CHECK_METHOD]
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
    scale = _note_scale(scaler, outputs)
    if scale is None:
        return original(scaler, outputs)
    stand_in = multiply_by_scale, (outputs, scale)
    return run_as_one_entry(Kind.SCALE, original, (scaler, outputs), {}, stand_in)


@contained("noting a scaled loss")
def _note_scale(scaler: GradScaler, outputs: Any) -> Tensor | float | None:
    if not scaler.is_enabled() or _torch.is_tracing() or not (recording := note_losses(outputs)):
        return None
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
