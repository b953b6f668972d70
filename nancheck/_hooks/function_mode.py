"""The mode that sees the torch code outside the model, and when it is on. `noting.py` notes it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nancheck import _torch
from nancheck._capture.prelude import OtherModule
from nancheck._capture.recording import Recording, notes_of
from nancheck._capture.sites import callers_frames
from nancheck._capture.tape import Entry, Kind
from nancheck._faults import contained
from nancheck._hooks import before_model, looks, noting, refusals
from nancheck._hooks.attention import Start, attention, session
from nancheck._hooks.frames import caller, follow_thread
from nancheck._hooks.indexing import slow_instructions, step_around
from nancheck._hooks.threads import machine, thread
from nancheck._hooks.uses import Use, use_of
from nancheck._hooks.wrapping import undo_for, wrap_method
from nancheck._ops import handover
from nancheck._step.state import Stage
from nancheck._step.watch import active_watches

# These leave their fused path under any function mode, which changes results.
FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_FUSED_FORWARDS = {kind.forward.__code__: kind.forward for kind in FUSED}
_DIM = Tensor.dim  # which each of them calls before it chooses
_LEAVE_TORCH = (Use.LOOKS, Use.BRANCHES, Use.EXPOSES)


class _NotingMode(TorchFunctionMode):
    @_torch.compiled_through
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        if (step := machine.thread.step) is None or step.stage is Stage.ENDED:
            step = None
            if not attention.spend():
                result = caller()(func, args, kwargs)
                follow_thread(_retire)
                return result
        if func is _torch.OPENS_RANGE:
            if args and args[0].startswith(_torch.LOADER_RANGE):
                _follow_loader()
            return _torch.kernel_of(func)(*args, **kwargs)
        if func is _torch.CLOSES_RANGE:
            return _torch.kernel_of(func)(*args, **kwargs)
        use = use_of(func) if func.__hash__ is not None else Use.IGNORED
        # Loops over all parameters ask for these, so they take the short way.
        if use is Use.IGNORED:
            if func is _DIM and (frame := sys._getframe(1)).f_code in _FUSED_FORWARDS:
                _make_way(frame)
            return func(*args, **kwargs)
        if use is Use.GETS_GRADIENT:
            gradient = func(*args) if type(args[0]) is nn.Parameter else caller()(func, args, {})
            if gradient is not None:
                noting.name_gradient(args[0], gradient)
            return gradient
        if step is not None and step.by_hand is not None:
            noting.follow_update_by_hand(notes_of(step), use, args, kwargs)
        noted = noting.before(func, use, args, kwargs)
        try:
            result = caller()(func, args, kwargs)
        except Exception as error:
            noting.raised(error, noted, args, kwargs)
            raise
        if noted is not None:
            noting.after(*noted, args, result, use in (Use.WRITES, Use.MARKS, Use.SETS_GRADIENT))
        elif use in _LEAVE_TORCH:
            noting.after_look(func, use, args, result, _look_raised)
        return result


_mode = _NotingMode()


@_torch.never_compiled
def hide_mode() -> bool:
    """Return whether the mode was on. It never is while one of its own calls is running."""
    if slow_instructions:
        step_around(None)
    if looks.thread.compared or looks.thread.trace:
        looks.forget()
    return bool(_torch.count_modes()) and _torch.switch_mode(_mode, False)


@_torch.never_compiled
def show_mode() -> None:
    """Switch the mode on if there is something for it to note."""
    recording = machine.open_step()
    if recording is None:
        wanted = attention.is_listening() and not thread.busy and _torch.backward_number() == -1
        if wanted:
            _torch.before_compiling(_leave_compiler_alone)
    else:
        wanted = recording.outside and bool(recording.calls) and not recording.in_graph
    if wanted:
        _torch.switch_mode(_mode, True)
        if slow_instructions:
            step_around(_noting_operators)


def _leave_compiler_alone(*trigger: object) -> None:
    """A whole training step may be compiled. It must be traced as it would be unwatched, once."""
    if machine.open_step() is None and hide_mode():
        attention.avoid()


@_torch.never_compiled
def listen(start: Start, *, trains: bool = True) -> None:
    """The loop may be about to prepare a batch."""
    attention.listen(start, trains=trains)
    if thread.runner is None and not thread.busy:
        ensure_mode()


@_torch.never_compiled
def ensure_mode() -> None:
    """`show_mode`, unless one of its own calls is running, after which torch puts it back."""
    own, frame = _NotingMode.__torch_function__.__code__, sys._getframe().f_back
    while frame is not None and frame.f_code is not own:
        frame = frame.f_back
    if frame is None:
        show_mode()


class _OperatorMode(_torch.DispatchMode):
    @_torch.never_compiled
    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        noted = noting.before_whole(Kind.OP, func, args, kwargs or {})
        result = func(*args, **(kwargs or {}))
        if noted is not None:
            noting.after(*noted, (), result, True)
        return result


@contextmanager
def _noting_operators() -> Iterator[None]:
    was_on = _torch.switch_mode(_mode, False)
    try:
        with _OperatorMode() if was_on else nullcontext():  # type: ignore[no-untyped-call]
            yield
    finally:
        _torch.switch_mode(_mode, was_on)


def _look_raised(*what: Any) -> None:
    with ModeHidden():  # or each replayed operation would seem to come from the line that raised
        refusals.look_raised(*what)


def _retire(*event: object) -> bool:
    """The step is over, and perhaps the watch, so no later hook may come to this thread."""
    return machine.open_step() is not None or hide_mode()


@contained("making way for a fused module")
def _make_way(frame: FrameType) -> None:
    """Its `forward` was called directly. If it could take its fused path, note it as a whole."""
    code, module = frame.f_code, frame.f_locals["self"]
    trains = torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
    if module.training or trains:
        return
    given = {name: frame.f_locals[name] for name in code.co_varnames[1 : code.co_argcount]}
    noted = noting.before_whole(Kind.OP, partial(_FUSED_FORWARDS[code], module), (), given)

    def is_done(running: FrameType, event: str, result: Any) -> bool:
        if running is not frame:
            return False
        hide_mode()
        if event == "return":
            if noted is not None:
                noting.after(*noted, (), result, True)
            show_mode()
        return event == "return"

    follow_thread(is_done)


class ModeHidden:
    """Switches the mode off for a block."""

    __slots__ = ("_was_on",)

    @_torch.never_compiled
    def __enter__(self) -> bool:
        self._was_on = hide_mode()
        return self._was_on

    @_torch.never_compiled
    def __exit__(self, *error: object) -> None:
        if self._was_on:
            show_mode()


@_torch.compiled_through
def run_as_one_entry(
    kind: Kind,
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    stand_in: tuple[Callable[..., Any], tuple[Any, ...]] | None = None,
) -> Any:
    """Run a function with the mode off. A replay runs `stand_in` in its place, if given."""
    if machine.thread.step is None or thread.busy or thread.runner is not None:
        return function(*args, **kwargs)
    with ModeHidden():
        noted = noting.before_whole(
            kind, *((*stand_in, {}) if stand_in else (function, args, kwargs))
        )
        thread.busy = True
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            noting.raised(error, noted, (), args)
            raise
        finally:
            thread.busy = False
        if noted is not None:
            noting.after(*noted, (), result, True)
        return result


@_torch.compiled_through
def run_other_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Before a step, the call of an unwatched module is one entry."""
    hide_mode()
    noted = _before_other_module(module, args, kwargs)
    step, attention.inside = machine.thread.step, noted is not None
    if noted is None:
        ensure_mode()
    try:
        result = _torch.plain_call(module)(*args, **kwargs)
    except Exception as error:
        attention.inside = False
        noting.raised(error, noted, (), args)
        raise
    finally:
        attention.inside = False
        ensure_mode()
    if noted is not None and machine.thread.step is step:
        with ModeHidden():
            noting.after(*noted, (), result, True)
    return result


@contained("noting code outside the model")
def _before_other_module(
    module: nn.Module, args: Any, kwargs: Any
) -> tuple[Recording, Entry] | None:
    step = machine.open_step()
    if step is not None and noting.touches_the_step(step, args, kwargs):
        return None
    attention.listen(Start.CALL)
    if not attention.spend():
        return None
    return before_model.begin_entry(OtherModule(module), Use.COMPUTES, args, kwargs)


@contained("following a data loader")
def _follow_loader() -> None:
    """Its iterator has just told the profiler of its next batch."""
    asking = (frame for frame in callers_frames() if frame.f_code.co_name == "__next__")
    iterator = next((frame.f_locals.get("self") for frame in asking), None)
    if hasattr(iterator, _torch.NEXT_BATCH) and _torch.NEXT_BATCH not in vars(iterator):
        wrap_method(undo_for(iterator), iterator, _torch.NEXT_BATCH, _run_loader)


@_torch.compiled_through
def _run_loader(original: Callable[..., Any], iterator: object) -> Any:
    """A loader's work is the same with workers or without: out of sight, and free of cost."""
    step = machine.open_step()
    if attention.inside or thread.busy or thread.runner or (step and step.stage is Stage.FORWARD):
        return original(iterator)
    hide_mode()
    attention.inside = True
    try:
        return original(iterator)
    finally:
        attention.inside = False
        listen(Start.BATCH)


def run_swap_tensors(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for torch.utils.swap_tensors, which refuses a tensor with a weak reference."""
    handover.withdraw()
    with ModeHidden():
        for watch in active_watches():
            machine.gradients_may_change(watch)
        for recording in (*machine.steps_of(active_watches()), *session.all_notes()):
            for tensor in (*args, *kwargs.values()):
                recording.tape.forget(tensor)
        return original(*args, **kwargs)
