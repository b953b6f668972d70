"""Every change that nancheck makes outside the model. Each is undone when its last user leaves."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from nancheck import _torch
from nancheck._capture.tape import Kind
from nancheck._faults import contained
from nancheck._hooks import backward, calls, updates
from nancheck._hooks.function_mode import (
    ModeHidden,
    noting_recording,
    run_as_one_entry,
)
from nancheck._hooks.probes import probe_of
from nancheck._hooks.threads import thread
from nancheck._hooks.wrapping import replace, wrap, wrap_method, wrapper_of
from nancheck._ops import handover
from nancheck._step.watch import active_watches
from nancheck._watch import joins


@_torch.compiled_through
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any, is_global: bool = True) -> Any:
    if is_dynamo_compiling():
        _torch.leave_graph()  # torch's optimizers end the graph here anyway
        return None
    return updates.before_optimizer_step(optimizer, args, kwargs, is_global=is_global)


@_torch.compiled_through
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if is_dynamo_compiling():
        _torch.leave_graph()
    else:
        updates.after_optimizer_step(optimizer, args, kwargs)


@_torch.compiled_through
def _clip(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if original.__name__ == _torch.CLIP_HELPERS[1]:
        _note_clipped_norm(*args, **kwargs)
    return run_as_one_entry(Kind.CLIP, original, args, kwargs)


@contained("noting a clipped norm")
def _note_clipped_norm(parameters: Any, max_norm: Any, total_norm: Any, *_: Any, **__: Any) -> None:
    # An iterator must not be used up.
    readable = type(total_norm) is torch.Tensor and isinstance(parameters, list | tuple)
    if readable and not thread.replaying and not _torch.is_tracing():
        with ModeHidden():
            handover.offer_clip(parameters, total_norm, float(max_norm))


@_torch.compiled_through
def _state_dict(original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if thread.in_state_dict or thread.replaying:
        return original(owner, *args, **kwargs)
    thread.in_state_dict = True  # a module calls its children's
    try:
        saved = original(owner, *args, **kwargs)
        _check_state_dict(owner, saved)
    finally:
        thread.in_state_dict = False
    return saved


@contained("checking a state_dict")
def _check_state_dict(owner: nn.Module | Optimizer, saved: Any) -> None:
    if _torch.is_tracing():
        return
    with ModeHidden():
        for watch in active_watches():
            if watch.uses(owner) if isinstance(owner, Optimizer) else watch.holds_part_of(owner):
                watch.checkpoints.check(watch, owner, saved)


def _save(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _check_before_saving()
    return original(*args, **kwargs)


@contained("checking a state_dict")
def _check_before_saving() -> None:
    with ModeHidden():
        for watch in active_watches():
            watch.checkpoints.check_passed_over(watch)


@_torch.compiled_through
def _unscale(original: Callable[..., Any], scaler: GradScaler, optimizer: Any) -> Any:
    scale = _torch.scale_of(scaler)
    if scale is None or thread.update is not None:
        return original(scaler, optimizer)
    stand_in = backward.divide_gradients, (optimizer, scale)
    return run_as_one_entry(Kind.CLIP, original, (scaler, optimizer), {}, stand_in)


@_torch.compiled_through
def _zero_grad(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _note_discarded_gradients(args[0])
    return run_as_one_entry(Kind.CLEAR, original, args, kwargs)


@contained("noting cleared gradients")
def _note_discarded_gradients(owner: Optimizer | nn.Module) -> None:
    recording = noting_recording()
    if recording is None or not recording.backwards:
        return
    # Clearing all of a model's gradients gives the step up. Clearing some of them may not.
    recording.discarded |= all(
        watch.model is owner or watch.known_optimizers() == [owner] for watch in recording.snapshots
    )


@_torch.compiled_through
def _call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return nn.Module.__call__(module, *args, **kwargs)  # looked up now, since torch.fx replaces it


@_torch.compiled_through
def _unseen_by_the_mode(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """These modules leave their fused path under any function mode, which changes results."""
    with ModeHidden() as was_on:
        if not was_on or _holds_a_probe(args[0]):
            return original(*args, **kwargs)
        return run_as_one_entry(Kind.OP, original, args, kwargs)


@_torch.never_compiled
def _holds_a_probe(module: nn.Module) -> bool:
    return any(map(probe_of, module.modules()))


def _compile(original: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    """Module.compile takes the probe's place, so put the probe back around what it compiled."""
    probe = probe_of(module)
    original(module, *args, **kwargs)
    if probe is not None:
        probe.compiled = vars(module)[_torch.CALL_OVERRIDE]
        vars(module)[_torch.CALL_OVERRIDE] = probe


@_torch.compiled_through
def _call_compiled(
    original: Callable[..., Any], wrapper: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    """Dynamo may trace a module's whole call, probe and all, so the call begins out here."""
    module = _torch.unwrap_compiled(wrapper)
    probe = None if module is None or thread.runner is not None else probe_of(module)
    if module is None or probe is None:
        return original(wrapper, *args, **kwargs)
    return calls.run_outermost(probe, module, partial(original, wrapper), args, kwargs, True)


def _patch_compiler() -> None:
    global _compiler_is_patched
    with _lock:
        if _users and not _compiler_is_patched and (wrapper := _torch.compiled_wrapper_class()):
            _compiler_is_patched = True
            wrap(_undo, wrapper, "__call__", _call_compiled)


def _torch_compile(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Its first call imports the class that `_patch_compiler` needs."""
    compiled = original(*args, **kwargs)
    _patch_compiler()
    return compiled


def _swap_tensors(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """It refuses a tensor that anything refers to weakly."""
    handover.withdraw()
    for watch in active_watches():
        watch.counter.notice_manual_step()
        watch.clear_stale_gradients()
        for tensor in (*args, *kwargs.values()) if watch.recording else ():
            watch.recording.tape.forget(tensor)  # type: ignore[union-attr]
    with ModeHidden():
        return original(*args, **kwargs)


def _patch_torch(undo: ExitStack) -> None:
    undo.callback(register_optimizer_step_pre_hook(_before_step).remove)
    undo.callback(register_optimizer_step_post_hook(_after_step).remove)
    ignored = _torch.attributes_that_scripting_ignores()  # torch.jit.script fails on a probe
    ignored.append(_torch.CALL_OVERRIDE)
    undo.callback(ignored.remove, _torch.CALL_OVERRIDE)
    wrap(undo, torch.autograd, "backward", backward.run_backward)
    wrap(undo, GradScaler, "scale", backward.run_scale)
    wrap(undo, GradScaler, "unscale_", _unscale)
    wrap(undo, GradScaler, "step", updates.run_scaler_step, ends_graph=True)
    wrap(undo, Optimizer, "zero_grad", _zero_grad)
    wrap(undo, nn.Module, "zero_grad", _zero_grad)
    wrap(undo, Optimizer, "state_dict", _state_dict)
    wrap(undo, nn.Module, "state_dict", _state_dict)
    wrap(undo, torch, "save", _save)
    if torch.distributed.is_available():
        join = torch.distributed.algorithms.join.Join
        notify = wrapper_of(join.notify_join_context, joins.run_notify)
        replace(undo, join, "notify_join_context", staticmethod(notify))
        wrap(undo, join, "__exit__", joins.run_exit)
    wrap(undo, nn.Module, "compile", _compile)
    wrap(undo, torch.utils, "swap_tensors", _swap_tensors)
    wrap(undo, torch, "compile", _torch_compile)
    for helper in _torch.CLIP_HELPERS:
        wrap(undo, clip_grad, helper, _clip)
    for module in (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder):
        # Not `forward`: torch.compile goes by the file that it is in.
        replace(undo, module, "__call__", wrapper_of(_call_module, _unseen_by_the_mode))


_lock = threading.RLock()
_users = 0
_compiler_is_patched = False
_undo = ExitStack()


def acquire() -> None:
    global _users
    with _lock:
        if not _users:
            _patch_torch(_undo)
        _users += 1
        _patch_compiler()


def release() -> None:
    global _users, _compiler_is_patched
    with _lock:
        _users -= 1
        if not _users:
            _undo.close()
            _compiler_is_patched = False


def patch_instances(
    undo: ExitStack, model: nn.Module, optimizers: tuple[Optimizer, ...], scaler: GradScaler | None
) -> None:
    """For `outside=False`: touch only the objects that the user handed over."""
    for owner in (model, *optimizers):
        if "state_dict" not in vars(owner):
            wrap_method(undo, owner, "state_dict", _state_dict)
    for optimizer in optimizers:
        undo.callback(
            optimizer.register_step_pre_hook(partial(_before_step, is_global=False)).remove
        )
        undo.callback(optimizer.register_step_post_hook(_after_step).remove)
    if scaler is not None:
        wrap_method(undo, scaler, "scale", backward.run_scale)
        step = "_step" if hasattr(scaler, "_step") else "step"  # ours, after its own pass
        wrap_method(undo, scaler, step, updates.run_scaler_step, ends_graph=True)
