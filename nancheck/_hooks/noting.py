"""Puts a torch call from outside the model on the tape. It reads no values."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nancheck import _torch
from nancheck._capture.functions import FunctionCall, running_function
from nancheck._capture.recording import MAX_ENTRIES, Recording, is_scalar
from nancheck._capture.sites import locate
from nancheck._capture.tape import Entry, GradientOf, Kind, ParameterAlias, Value
from nancheck._capture.trees import tensors_in
from nancheck._faults import contained
from nancheck._hooks import before_model, looks, refusals
from nancheck._hooks.attention import attention
from nancheck._hooks.by_hand import Hold
from nancheck._hooks.indexing import note_if_slow
from nancheck._hooks.threads import machine, thread
from nancheck._hooks.uses import Use
from nancheck._ops import handover
from nancheck._ops.pieces import is_plain
from nancheck._step.state import Progress, Stage

_SHOW_VALUES = ("item", "tolist", "__float__", "numpy", "__array__")


@_torch.never_compiled
def hold_writes(hold: Hold | None) -> None:
    """End this thread's hold, which may raise NonFiniteError, and begin another."""
    ended, thread.hold = thread.hold, hold
    for mode in filter(None, (ended, hold)):
        _torch.switch_mode(mode, mode is hold)
    if ended is not None:
        if ended.has_held and (step := machine.open_step()) is not None and step.by_hand:
            machine.give_up(step)
        ended.end()


def _noting_recording() -> Recording | None:
    """The recording that code running here and now belongs in."""
    recording = machine.open_step()
    if recording is None or not recording.outside or not is_loops_own_code():
        return None
    return recording if len(recording.tape.entries) < MAX_ENTRIES else None


def is_loops_own_code() -> bool:
    inside = thread.busy or thread.runner is not None or attention.inside
    return not inside and _torch.backward_number() == -1 and not _torch.is_tracing()


def touches_the_step(recording: Recording, args: Any, kwargs: Any) -> bool:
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


def _is_a_gradient(recording: Recording, written: Any) -> bool:
    """Or a view of one, or anything else that was computed from one."""
    value: Any = next(map(recording.tape.value_of, tensors_in(written)), None)
    while type(value) is Value and value.source is not None and value.source.arguments[0]:
        first = value.source.arguments[0][0]
        value = next(iter(first), None) if isinstance(first, list | tuple) else first
    return isinstance(value, GradientOf)


@contained("following an update that is written by hand")
def follow_update_by_hand(step: Recording, use: Use, args: Any, kwargs: Any) -> None:
    """The loop may change the gradients after backward, where they were checked."""
    written = kwargs.get("out", args[:1] if use is Use.WRITES else None)
    if _noting_recording() is not step:
        return
    is_changed = step.by_hand is Progress.CHANGED
    is_gradient = written is not None and _is_a_gradient(step, written)
    if is_gradient or use in (Use.SETS_GRADIENT, Use.EXPOSES):
        machine.gradients_are_written(step)
    may_update = step.may_overflow if use is Use.EXPOSES else not (written is None or is_gradient)
    if may_update and is_changed and machine.update_may_begin(step):
        hold_writes(Hold(list(step.snapshots), step.tape.results_after_backward()))


def note_function(recording: Recording, running: FunctionCall) -> bool:
    """Note a differentiable Function as one entry, once. False if its operations count singly."""
    if running.node_number in recording.tape.functions:
        return True
    for adapter in (adapter for watch in recording.snapshots for adapter in watch.adapters):
        function, args = adapter.stand_in(running.function, running.args)
        running = running._replace(function=function, args=args)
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


@_torch.never_compiled
def name_gradient(leaf: Tensor, gradient: Tensor) -> None:
    if (recording := machine.open_step()) is not None:
        recording.tape.name_gradient(leaf, gradient)


@contained("noting code outside the model")
def before(function: Any, use: Use, args: Any, kwargs: Any) -> tuple[Recording, Entry] | None:
    if handover.offers and (use in (Use.WRITES, Use.EXPOSES) or "out" in kwargs):
        handover.withdraw()
    if use is Use.EXPOSES or use is Use.BRANCHES:
        return None
    if use in (Use.LOADS, Use.WRITES) and len(args) > 1:
        note_if_slow(function, args[1])
    if (recording := _noting_recording()) is not None:
        noted = _before_in_step(recording, function, use, args, kwargs)
    elif machine.open_step() is None and is_loops_own_code():
        noted = before_model.begin_entry(function, use, args, kwargs)
    else:
        return None
    if noted is not None:
        name = getattr(function, "__name__", "")
        if use is Use.TESTS and name not in ("detach", "__get__", "nan_to_num"):
            looks.note_comparison(noted[0], name, args, noted[1].arguments[0])
        elif name in refusals.ASSERT_ON_DEVICE and args:
            refusals.before_assert(noted[0], args[0])
    return noted


def _before_in_step(
    recording: Recording, function: Any, use: Use, args: Any, kwargs: Any
) -> tuple[Recording, Entry] | None:
    if use is Use.SETS_GRADIENT and args[1] is None and not recording.log.gradients_seen:
        return None  # a replay begins with no gradients anyway
    running = running_function(sys._getframe())
    if running is not None and note_function(recording, running):
        return None
    subject = args[0] if args and isinstance(args[0], Tensor) else None
    on_tape = subject is not None and recording.tape.value_of(subject) is not None
    looks = use in (Use.LOOKS, Use.TESTS) and on_tape and recording.stage is Stage.FORWARD
    if looks and is_scalar(subject) and args[0].requires_grad and not recording.is_full():
        machine.scalar_is_looked_at(recording, *recording.losses_among(args[:1]))
    if use is Use.LOOKS or (use is Use.MARKS and not on_tape):
        return None
    # Picking a batch from a data set would otherwise put the whole data set on the tape.
    optional = recording.stage is Stage.BACKWARD or use is Use.LOADS
    if optional and not touches_the_step(recording, args, kwargs):
        affordable = recording.stage is Stage.FORWARD or attention.spend()
        return before_model.begin_entry(function, use, args, kwargs) if affordable else None
    if function is torch.autograd.grad:
        recording.tape.has_derivative |= bool(kwargs.get("create_graph"))
        if any(isinstance(t, nn.Parameter) for t in tensors_in(args[1:2])):
            losses = [] if recording.scaled else recording.losses_among(tensors_in(args[0]))
            machine.gradients_arrive(recording, losses)
    if use is Use.WRITES and args and _is_a_parameter(recording, args[0]):
        machine.weights_are_written(recording)
    if recording.stage is Stage.ENDED:
        return None
    return recording, recording.new_entry(Kind.OP, function, locate(), args, kwargs)


@contained("noting code outside the model")
def after(recording: Recording, entry: Entry, args: Any, result: Any, has_effects: bool) -> None:
    tape, tensors = recording.tape, tensors_in(result)
    for index, tensor in enumerate(tensors):
        tape.bind(entry, index, tensor)
    if tensors or has_effects:
        tape.append(entry)
    if args and isinstance(args[0], nn.Parameter) and _is_alias(result, args[0]):
        entry.results[0] = alias = ParameterAlias(entry)
        tape.name(result, alias)


def raised(error: Exception, noted: tuple[Recording, Entry] | None, *inputs: Any) -> None:
    if noted is not None:
        refusals.entry_raised(error, *noted, inputs)
    elif inputs[0] and isinstance(subject := inputs[0][0], Tensor):  # as `int(nan)` does
        notes = _notes_with(subject)
        if notes and (value := notes.tape.value_of(subject)) and looks.names_it(error):
            refusals.look_raised(error, notes, value)


def _notes_with(tensor: Tensor) -> Recording | None:
    candidates = machine.open_step(), attention.notes(create=False)
    return next((n for n in candidates if n is not None and n.tape.value_of(tensor)), None)


@contained("noting what the loop looks at")
def after_look(function: Any, use: Use, args: Any, result: Any, explain: looks.Explain) -> None:
    if type(result) is float and math.isfinite(result):
        return
    name, subject = getattr(function, "__name__", ""), args[0] if args else None
    if not isinstance(subject, Tensor) or not is_loops_own_code():
        return
    if use is not Use.BRANCHES and name not in _SHOW_VALUES:
        return
    if (notes := _notes_with(subject)) is not None and name in ("equal", "allclose"):
        looks.note_comparison(notes, name, args, map(notes.tape.value_of, tensors_in(args)))
    if use is Use.BRANCHES or type(result) is bool:
        looks.after_branch(explain, notes.tape.value_of(subject) if notes else None)
    elif notes is not None:
        looks.after_look(notes, subject, explain)


def _is_alias(result: Any, parameter: Tensor) -> bool:
    plain = type(result) is Tensor and is_plain(result) and is_plain(parameter)
    return plain and result.data_ptr() == parameter.data_ptr()


@contained("noting code outside the model")
def before_whole(
    kind: Kind, function: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Recording, Entry] | None:
    if (recording := _noting_recording()) is None:
        return None
    return recording, recording.new_entry(kind, function, locate(), args, kwargs)
