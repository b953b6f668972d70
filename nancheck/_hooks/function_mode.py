"""Notes the torch code that runs between a model and its update. It reads no values."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nancheck import _torch
from nancheck._capture.functions import FunctionCall, PassOn, running_function
from nancheck._capture.recording import MAX_ENTRIES, Recording, Stage, is_scalar
from nancheck._capture.sites import locate
from nancheck._capture.tape import Entry, GradientOf, Kind, ParameterAlias
from nancheck._capture.trees import tensors_in
from nancheck._faults import contained
from nancheck._hooks.threads import thread
from nancheck._hooks.uses import Use, use_of
from nancheck._ops import handover
from nancheck._ops.pieces import is_plain
from nancheck._watch import judging


class _NotingMode(TorchFunctionMode):
    @_torch.compiled_through
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or thread.recording is None:
            return func(*args, **kwargs)
        noted = _before(func, args, kwargs)
        result = func(*args, **kwargs)
        if noted is not None:
            _after(noted, args, result)
        return result


_mode = _NotingMode()


@_torch.never_compiled
def hide_mode() -> bool:
    """Return whether the mode was on. It never is while one of its own calls is running."""
    return _torch.remove_mode(_mode)


@_torch.never_compiled
def show_mode() -> None:
    """Switch the mode on if there is something for it to note."""
    recording = open_recording()
    if recording is not None and recording.outside and recording.calls and not recording.in_graph:
        _torch.insert_mode(_mode)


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


def open_recording() -> Recording | None:
    recording = thread.recording
    if recording is not None and recording.stage is Stage.CLOSED:
        recording = thread.recording = None  # perhaps by another thread
    return recording


def noting_recording() -> Recording | None:
    """The recording that code running here and now belongs in."""
    recording = open_recording()
    if recording is None or not recording.outside or thread.busy or thread.runner is not None:
        return None
    return recording if len(recording.tape.entries) < MAX_ENTRIES else None


def _touches_the_step(recording: Recording, args: Any, kwargs: Any) -> bool:
    tensors = tensors_in((args, kwargs) if kwargs else args)
    return any(t.requires_grad or _is_known(recording, t) for t in tensors)


def _is_known(recording: Recording, tensor: Tensor) -> bool:
    state = isinstance(tensor, nn.Parameter) or recording.is_buffer(tensor)
    return state or recording.tape.value_of(tensor) is not None


def _is_a_parameter(recording: Recording, written: Any) -> bool:
    return any(
        isinstance(t, nn.Parameter) or isinstance(recording.tape.value_of(t), ParameterAlias)
        for t in tensors_in(written)[:1]
    )


def note_function(recording: Recording, running: FunctionCall) -> bool:
    """Note a differentiable Function as one entry, once. False if its operations count singly."""
    if running.node_number in recording.tape.functions:
        return True
    if _torch.is_ddp_sink(running.function):
        running = running._replace(function=PassOn, args=running.args[1:])
    if running.function.__module__.startswith(_torch.UNREPEATABLE_MODULES):
        return True
    if not running.is_differentiable():
        return False
    site = locate(running.frame.f_back)
    entry = recording.new_entry(Kind.FUNCTION, running.function.apply, site, running.args, {})
    entry.modes, entry.random = entry.modes._replace(grad=True), recording.random_state()
    recording.tape.functions[running.node_number] = entry, running.node_test()
    recording.tape.append(entry)
    return True


@contained("noting code outside the model")
def _before(function: Any, args: Any, kwargs: Any) -> tuple[Recording, Use, Entry | None] | None:
    use = use_of(function)
    if handover.offers and (use in (Use.WRITES, Use.EXPOSES) or "out" in kwargs):
        handover.withdraw()
    recording = None if use in (Use.IGNORED, Use.EXPOSES) else noting_recording()
    if recording is None:
        return None
    if use is Use.GETS_GRADIENT:
        return recording, use, None
    if _torch.in_backward() or _torch.is_tracing():
        return None
    running = running_function(sys._getframe())
    if running is not None and note_function(recording, running):
        return None
    subject = args[0] if args and isinstance(args[0], Tensor) else None
    on_tape = subject is not None and recording.tape.value_of(subject) is not None
    if use in (Use.LOOKS, Use.TESTS) and on_tape and is_scalar(subject) and args[0].requires_grad:
        recording.note_look(args[0])
    if use is Use.LOOKS or (use is Use.MARKS and not on_tape):
        return None
    # Picking a batch from a data set would otherwise put the whole data set on the tape.
    optional = recording.stage is Stage.GRADIENTS or use is Use.LOADS
    if optional and not _touches_the_step(recording, args, kwargs):
        return None
    if function is torch.autograd.grad and any(
        isinstance(t, nn.Parameter) for t in tensors_in(args[1:2])
    ):
        roots = [recording.suspect(t) for t in tensors_in(args[0]) if is_scalar(t)]
        recording.note_backward([] if recording.scaled else roots, keeps_graph=True)
    if use is Use.WRITES and args and _is_a_parameter(recording, args[0]):
        if recording.backwards and not any(w.counter.has_stepped for w in recording.snapshots):
            judging.judge_without_optimizer(recording, updating=True)
            return None
        recording.weights_moved = True
    return recording, use, recording.new_entry(Kind.OP, function, locate(), args, kwargs)


@contained("noting code outside the model")
def _after(noted: tuple[Recording, Use, Entry | None], args: Any, result: Any) -> None:
    recording, use, entry = noted
    if entry is not None:
        _finish(recording, entry, result, use in (Use.WRITES, Use.MARKS, Use.SETS_GRADIENT))
        if args and isinstance(args[0], nn.Parameter) and _is_alias(result, args[0]):
            entry.results[0] = alias = ParameterAlias(entry)
            recording.tape.name(result, alias)
    elif result is not None and recording.tape.value_of(result) is None:
        # A leaf that is no parameter is a copy in a replay, so it is looked up on the tape.
        recording.tape.name(result, GradientOf(recording.tape.value_of(args[0]) or args[0]))


def _is_alias(result: Any, parameter: Tensor) -> bool:
    plain = type(result) is Tensor and is_plain(result) and is_plain(parameter)
    return plain and result.data_ptr() == parameter.data_ptr()


def _finish(recording: Recording, entry: Entry, result: Any, has_effects: bool) -> None:
    tensors = tensors_in(result)
    for index, tensor in enumerate(tensors):
        recording.tape.bind(entry, index, tensor)
    if tensors or has_effects:
        recording.tape.append(entry)


@contained("noting code outside the model")
def _before_whole(
    kind: Kind, function: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Recording, Entry] | None:
    recording = noting_recording()
    if recording is None or _torch.in_backward() or _torch.is_tracing():
        return None
    return recording, recording.new_entry(kind, function, locate(), args, kwargs)


@contained("noting code outside the model")
def _after_whole(noted: tuple[Recording, Entry], result: Any) -> None:
    _finish(*noted, result, has_effects=True)


@_torch.compiled_through
def run_as_one_entry(
    kind: Kind,
    function: Callable[..., Any],
    args: Any,
    kwargs: Any,
    stand_in: tuple[Callable[..., Any], tuple[Any, ...]] | None = None,
) -> Any:
    """Run a function with the mode off. A replay runs `stand_in` in its place, if given."""
    if thread.recording is None or thread.busy or thread.runner is not None:
        return function(*args, **kwargs)
    with ModeHidden():
        noted = _before_whole(kind, *((*stand_in, {}) if stand_in else (function, args, kwargs)))
        thread.busy = True
        try:
            result = function(*args, **kwargs)
        finally:
            thread.busy = False
        if noted is not None:
            _after_whole(noted, result)
        return result
