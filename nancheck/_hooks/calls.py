"""The beginning and the end of an outermost call of a watched module."""

import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from itertools import islice
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from nancheck import _torch
from nancheck._capture.functions import running_function
from nancheck._capture.recording import Recording, is_scalar
from nancheck._capture.sites import locate
from nancheck._capture.tape import Call, Kind
from nancheck._faults import contained
from nancheck._hooks import backward, captured, glances, outsiders, refusals
from nancheck._hooks.attention import Start, attention
from nancheck._hooks.clamps import run_recording_clamps
from nancheck._hooks.function_mode import (
    FUSED,
    ModeHidden,
    hide_mode,
    run_as_one_entry,
    run_other_module,
    show_mode,
)
from nancheck._hooks.noting import hold_writes, is_loops_own_code, note_function
from nancheck._hooks.probes import Probe, probe_of
from nancheck._hooks.runner import Runner
from nancheck._hooks.threads import end_glances, machine, thread, traffic
from nancheck._ops import binary
from nancheck._step.adapter import NO_STAGE
from nancheck._step.records import Visit
from nancheck._step.state import Stage, Suspect
from nancheck._step.watch import LeadIn, Watch, link_of

_NUMBER = attrgetter("number")


@_torch.compiled_through
def run_outermost(
    probe: Probe,
    module: nn.Module,
    run: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    through_wrapper: bool = False,
) -> Any:
    if _stands_aside(probe, module):
        return run(*args, **kwargs)
    if thread.hold is not None and (thread.hold.has_held or torch.is_grad_enabled()):
        hold_writes(None)
    hide_mode()
    begun, attention.inside = None, False  # another module's call may have led here
    try:
        begun = _begin(probe, module, args, kwargs, through_wrapper)
        thread.runner, thread.busy = begun and begun[1], begun is None
        try:
            if begun is not None and begun[1].call.measures:
                eager = probe.compiled is None and not through_wrapper
                output = run_recording_clamps(module, eager, run, args, kwargs)
            else:
                output = run(*args, **kwargs)
        finally:
            thread.runner, thread.busy = None, False
            traffic.leave()
        if begun is not None:
            _end(*begun, output)
            if begun[1].call.is_alone:
                glances.allow(probe, begun[1].call, (args, kwargs), output, _record_late)
        return output
    except BaseException as error:
        if begun is not None:
            _fail(*begun, error, (args, kwargs))
        raise
    finally:
        show_mode()


@contained("ending a call")
def _fail(
    recording: Recording, runner: Runner, _: Visit, error: BaseException, inputs: Any
) -> None:
    refusals.entry_raised(error, recording, runner.call, inputs)
    machine.call_fails(recording)


def _record_late(
    probe: Probe, arguments: Any, mend: Callable[[Call], None], output: Any, error: Exception | None
) -> None:
    """A call that was only glanced at, and has ended."""
    if _stands_aside(probe, module := probe.module()):
        return
    try:
        begun = _begin(probe, module, arguments[0], arguments[1], False)
    finally:
        traffic.leave()
    if begun is not None:
        mend(begun[1].call)
        if error is None:
            _end(*begun, output)
        else:
            _fail(*begun, error, arguments)


@_torch.never_compiled
def _stands_aside(probe: Probe, module: nn.Module) -> bool:
    if _torch.backward_number() != -1 and not thread.replaying:
        for recording in machine.steps_of(probe.watches):
            with recording.log.turn:  # checkpointing repeats the call, so backward has reached it
                recording.log.gradients_seen += 1
        return True
    if thread.busy or not probe.watches:
        return True
    if _torch.is_tracing():
        if _torch.is_capturing() and torch.is_grad_enabled():
            captured.call_begins(probe.watches)
        if _torch.jit_trace() is not None and machine.open_step() is None:
            attention.calls_left = 0  # a mode that left half-way would rename the trace's values
            hide_mode()
        return True
    if traffic.calls and module is not probe.watches[-1].model:
        for call in list(traffic.calls.values()):
            if any(module is inner for inner in islice(call.function.modules(), 1, None)):
                call.uses_threads = True  # so this is a part of that call, and begins no step
                return True
    return any(map(methodcaller("is_outside", module), probe.watches[-1].outside_judges))


def begin_step(probe: Probe, module: nn.Module, training: bool, in_graph: bool) -> Recording:
    end_glances()
    if machine.unread and not (training or module.training or machine.open_step()):
        for watch in probe.watches:  # validation must not run on a held step's buffers
            machine.settle(watch)
    recording = machine.call_begins(probe.watches[-1], training=training, in_graph=in_graph)
    if not in_graph:
        traffic.enter()  # only now, since ending the last step may have taken a replay
    if training and not recording.calls:
        outsiders.hand_over(recording)
    for watch in probe.watches:
        buffers = watch.buffers if training or recording.calls else watch.buffers_in(module)
        share = buffers.modules / max(watch.buffers.modules, 1)
        if watch not in recording.runs or recording.stage is Stage.BACKWARD:
            watch.note_micro_batch(share)
        machine.model_joins(recording, watch, training=training, share=share)
        if watch.uncalled is module:
            watch.uncalled = None
        if training and not recording.calls and watch.lead_in is not None:
            _begin_with_frozen_parts(recording, watch, module)
        recording.include(watch, buffers if training or module.training else None)
    return recording


def _begin_with_frozen_parts(recording: Recording, watch: Watch, module: nn.Module) -> None:
    """They built no graph, and so began no step. Yet a dropped step undoes their writes too."""
    lead_in = watch.lead_in
    if lead_in is not None and id(module) not in lead_in.parts and not watch.buffers.is_outdated():
        recording.snapshots.setdefault(watch, lead_in.snapshot)
    else:
        watch.lead_in = None


def _note_lead_in(recording: Recording, call: Call) -> None:
    is_frozen = call.training and not (call.hooks or recording.calls)
    for watch, snapshot in recording.snapshots.items():
        if is_frozen and snapshot is not None and call.function is not watch.model:
            watch.lead_in = watch.lead_in or LeadIn(set(), snapshot)
            watch.lead_in.parts.add(id(call.function))
        else:
            watch.lead_in = None


@contained("beginning a call")
def _begin(
    probe: Probe, module: nn.Module, args: Any, kwargs: Any, through_wrapper: bool
) -> tuple[Recording, Runner, Visit] | None:
    if (borrows_weights := _in_functional_call()) and _torch.has_expanded_weights(module):
        return None
    function = running_function(sys._getframe())
    if function is not None and not (function.is_differentiable() and function.context):
        function = None
    training = torch.is_grad_enabled() or function is not None
    recording = begin_step(probe, module, training, False)

    parts = list(filter(None, map(attrgetter("part"), probe.watches)))
    deep = sum(map(attrgetter("sweeping"), probe.watches)) > list(map(_NUMBER, parts)).count(0)
    deep &= not recording.evaluates
    links = training and (deep or any(map(attrgetter("links_inside"), probe.watches)))
    call = Call(module, locate(), deep, links and recording.outside)
    if parts and training and not (deep or recording.evaluates):
        call.part = frozenset[int]().union(*(part.modules for part in parts))
        call.measures = recording.log.is_partial = True
    if function is not None:
        # Reentrant checkpointing runs the model without gradients, yet trains it.
        if recording.outside:
            note_function(recording, function)
        call.hooks.append(weakref.ref(function.context))
        machine.graph_is_built(recording, call)
        return None
    call.after_backward, call.random = recording.stage is Stage.BACKWARD, recording.random_state()
    call.borrows_weights = borrows_weights
    for snapshot in filter(None, recording.snapshots.values()):
        if call.borrows_weights or snapshot.swapped is not None:
            snapshot.note_swaps()
    call.is_compiled = through_wrapper or probe.compiled is not None
    call.is_alone = not training and recording is not machine.open_step()
    if not recording.tape.freeze_data(call, args, kwargs, recording.buffer_ids()):
        recording.tape.freeze(call, args, kwargs)
    if call.borrows_weights:
        recording.tape.freeze_weights(call)
    recording.tape.append(call)
    if recording.preludes:
        recording.trim_preludes()
    for watch in probe.watches:
        if watch.tags is not None:
            call.tags, watch.tags = {**call.tags, watch: watch.tags}, None
    traffic.calls[threading.get_ident()] = call
    runner = Runner(call, recording.log, partial(recording.tape.bind, call), through_wrapper)
    return recording, runner, runner.begin(probe, module, args, kwargs)


def _in_functional_call() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _torch.FUNCTIONAL_CALL_CODE:
        frame = frame.f_back
    return frame is not None


@contained("ending a call")
def _end(recording: Recording, runner: Runner, visit: Visit, output: Any) -> None:
    if recording.stage is Stage.ENDED:
        return  # the call made its own update
    call, outputs, value_of = runner.call, runner.end(visit, output), recording.tape.value_of
    if call.modes.grad:
        _note_lead_in(recording, call)
    # A teacher that only gave a target stays, since another model's replay needs it.
    whole = []
    for watch in recording.snapshots:
        whole += [watch] if watch.model is call.function else []
    if whole and (call.hooks or any(watch.step for watch in whole)):
        call.let_go()
    if call.modes.grad and not call.hooks and _is_stage_that_votes(recording, call):
        call.hooks.append(weakref.ref(recording))  # the later stages' backward pass will follow
        suspects = [Suspect(False, slot, value_of(tensor)) for tensor, slot in outputs]
        machine.graph_is_built(recording, call, suspects)
        return
    if not (call.hooks or call.got_gradient):
        # What a frozen part computes in mid-step does harm only by reaching the loss.
        outputs = [] if call.modes.grad and not whole and recording.calls else outputs
        suspects = []
        for tensor, slot in outputs:
            suspects.append(Suspect(False, slot, value_of(tensor), None, bool(suspects)))
        if attention.stretches_left and call.is_alone and not call.training:
            attention.expect_inference()
        attention.listen(Start.CALL)
        machine.call_returns(recording, suspects)
        return
    losses = []
    for tensor, slot in outputs:
        call.output_slots.append(slot)
        call.output_values.append(value := value_of(tensor))
        if tensor.requires_grad and is_scalar(tensor):
            losses.append(Suspect(True, slot, value, call))
    if recording.outside:
        machine.graph_is_built(recording, call, losses)
    else:
        machine.graph_is_built(recording, call)
        backward.follow_returning_gradients(recording, call, outputs)


def _is_stage_that_votes(recording: Recording, call: Call) -> bool:
    """A frozen stage must not act by itself in the middle of a pipeline's schedule."""
    stages = (w for w in recording.snapshots if link_of([w], call.function) is not NO_STAGE)
    return any(map(Watch.optimizers, stages))


class UnwatchedCalls:
    """Stands in `nn.Module` for the slot that a probe fills in an instance.

    So it sees the calls of unwatched modules only. Unlike a global hook, it can go around a call.
    """

    # It may watch the module, whose probe then gets this very call.
    on_call: Callable[[nn.Module], None] | None = None

    @_torch.never_compiled
    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if is_dynamo_compiling() or module is None:
            return None
        if sys._getframe(1).f_code is _torch.MODULE_CALL_CODE:
            if self.on_call is not None:
                self.on_call(module)
                if (probe := probe_of(module)) is not None:
                    return probe
            if not any(map(len, _torch.buffers_and_children(module))):
                return None
            if module.training and type(module).__module__ != "torch.nn.modules.loss":
                outsiders.before_call(module)
            if not attention.inside and _comes_before_a_step(module):
                return partial(run_other_module, module)
        if isinstance(module, FUSED):
            return partial(_run_fused, module)
        inner = _torch.unwrap_compiled(module)
        if inner is None or thread.runner is not None or (probe := probe_of(inner)) is None:
            return None
        return partial(_run_compiled, probe, inner, _torch.plain_call(module))


unwatched_calls = UnwatchedCalls()
if not binary.missing:
    binary.module.take_over_unwatched(UnwatchedCalls)


@_torch.compiled_through
def _run_compiled(probe: Probe, module: nn.Module, run: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo may trace a module's whole call, probe and all, so the call begins out here."""
    return run_outermost(probe, module, run, args, kwargs, True)


@_torch.compiled_through
def _run_fused(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    with ModeHidden() as was_on:
        if not was_on or _holds_a_probe(module):
            return _torch.plain_call(module)(*args, **kwargs)
        return run_as_one_entry(Kind.OP, _torch.plain_call(module), args, kwargs)


@_torch.never_compiled
def _holds_a_probe(module: nn.Module) -> bool:
    return any(map(probe_of, module.modules()))


def _comes_before_a_step(module: nn.Module) -> bool:
    step = machine.open_step()
    if not attention.stretches_left or (step is not None and step.stage is Stage.FORWARD):
        return False
    # A wrong answer costs only detail: the call is noted piecemeal, or not at all.
    if (wraps_model := _wrappers.get(id(module))) is None:
        wraps_model = _wrappers[id(module)] = _holds_a_probe(module)
        weakref.finalize(module, _wrappers.pop, id(module), None)
    return not wraps_model and is_loops_own_code()


_wrappers: dict[int, bool] = {}  # by id, since a metric's hash follows its state
