"""The beginning and the end of an outermost call of a watched module."""

import sys
import weakref
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from nancheck import _torch
from nancheck._capture.functions import running_function
from nancheck._capture.recording import Recording, Stage, Suspect, is_scalar
from nancheck._capture.sites import Site, locate
from nancheck._capture.tape import Call
from nancheck._faults import contained
from nancheck._hooks import backward
from nancheck._hooks.clamps import run_recording_clamps
from nancheck._hooks.function_mode import hide_mode, note_function, open_recording, show_mode
from nancheck._hooks.probes import Probe, Run, Runner
from nancheck._hooks.threads import thread, traffic
from nancheck._step.harm import Scene, Sign, deliver
from nancheck._step.records import Visit
from nancheck._step.watch import Watch
from nancheck._watch import judging
from nancheck._watch.waiting import judge_waiting_calls, judge_when_ready


class _Begun(NamedTuple):
    recording: Recording
    runner: Runner
    visit: Visit


@_torch.compiled_through
def run_outermost(
    probe: Probe,
    module: nn.Module,
    run: Run,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    through_wrapper: bool = False,
) -> Any:
    if _stands_aside(probe):
        return run(*args, **kwargs)
    hide_mode()
    begun = None
    try:
        begun = _begin(probe, module, args, kwargs)
        if begun is not None:
            begun.runner.through_wrapper = through_wrapper
        thread.runner, thread.busy = begun and begun.runner, begun is None
        try:
            if begun is not None and begun.runner.call.deep:
                eager = probe.compiled is None and not through_wrapper
                output = run_recording_clamps(module, eager, run, args, kwargs)
            else:
                output = run(*args, **kwargs)
        finally:
            thread.runner, thread.busy = None, False
            traffic.leave()
        if begun is not None:
            _end(begun, output)
        return output
    except BaseException:
        if begun is not None and not begun.recording.calls:
            _discard(begun.recording)
        raise
    finally:
        show_mode()


@_torch.never_compiled
def _stands_aside(probe: Probe) -> bool:
    if _torch.in_backward() and not thread.replaying:
        for watch in probe.watches:  # checkpointing repeats the call, so backward has reached it
            if (recording := watch.recording) is not None:
                with recording.log.turn:
                    recording.log.gradients_seen += 1
        return True
    module = probe.module()
    return thread.busy or _torch.is_tracing() or _is_redirected(module) or _is_metric(module)


def _is_metric(module: nn.Module) -> bool:
    """Lightning has a model hold its metrics. They are no part of it, and may well be NaN."""
    metrics: Any = sys.modules.get("torchmetrics")
    return hasattr(metrics, "MetricCollection") and isinstance(
        module, metrics.Metric | metrics.MetricCollection
    )


def _is_redirected(module: nn.Module) -> bool:
    """To pass through DDP, Lightning puts a whole `training_step` in the place of `forward`.

    That logs, talks to other ranks and may update, so it is code outside the model.
    """
    forward = vars(module).get("forward")
    return (
        getattr(forward, "__name__", "") == "wrapped_forward" and "lightning" in forward.__module__
    )


@contained("beginning a call")
def _discard(recording: Recording) -> None:
    recording.close()


@contained("beginning a call")
def _begin(probe: Probe, module: nn.Module, args: Any, kwargs: Any) -> _Begun | None:
    function = running_function(sys._getframe())
    if function is not None and not (function.is_differentiable() and function.context):
        function = None
    training = torch.is_grad_enabled() or function is not None
    if training and thread.update is not None and not thread.update.in_closure:
        thread.update = None  # its optimizer raised, so it never reported its end
    judge_waiting_calls(wait=False)
    recording = _recording_for(probe, training)
    traffic.enter()
    _join(recording, probe, training, copy_buffers=training or module.training)

    deep = any(watch.sweeping for watch in probe.watches) and not recording.evaluates
    links = training and (deep or any(watch.links_inside for watch in probe.watches))
    call = Call(module, locate(), deep, links and recording.outside)
    if function is not None:
        # Reentrant checkpointing runs the model without gradients, yet trains it.
        if recording.outside:
            note_function(recording, function)
        call.hooks.append(weakref.ref(function.context))
        recording.note_call(call)
        return None
    call.after_backward = recording.stage is Stage.GRADIENTS
    call.training, call.borrows_weights = module.training, _in_functional_call()
    call.random = recording.random_state()
    recording.tape.freeze(call, args, kwargs)
    recording.tape.append(call)
    runner = Runner(call, recording.log, partial(recording.tape.bind, call))
    return _Begun(recording, runner, runner.begin(probe, module, args, kwargs))


def _in_functional_call() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not _torch.FUNCTIONAL_CALL_CODE:
        frame = frame.f_back
    return frame is not None


def begin_in_graph(probe: Probe, module: nn.Module, training: bool) -> tuple[Recording, Call]:
    judge_waiting_calls(wait=False)
    recording = open_recording() if training else None
    if recording is not None and (recording.discarded or recording.is_full(0.5)):
        judging.judge_and_close(recording)
        recording = None
    if recording is None:
        recording = Recording(probe.watches[-1])
    recording.in_graph = True
    _join(recording, probe, training, copy_buffers=training or module.training)
    call = Call(module, Site(), deep=False, links=False)
    if training:
        thread.recording = recording
        recording.note_call(call)
    return recording, call


def end_in_graph(recording: Recording, call: Call) -> None:
    if not recording.calls:
        recording.suspects += [Suspect(Sign.OUTPUT, slot, None) for slot in call.output_slots]
        judge_when_ready(recording)


def _join(recording: Recording, probe: Probe, training: bool, *, copy_buffers: bool) -> None:
    for watch in probe.watches:
        if watch not in recording.snapshots:
            watch.begin_step(training)
        if watch.uncalled is not None and watch.uncalled is probe.module():
            watch.uncalled = None
        recording.join(watch, copy_buffers=copy_buffers)


def _recording_for(probe: Probe, training: bool) -> Recording:
    recording = open_recording()
    if recording is not None and recording.calls:
        _retire_if_over(recording)
        recording = open_recording()
    if recording is not None:
        tape = recording.tape
        has_room = not recording.is_full(0.5) and tape.bytes <= tape.byte_limit / 2
        if training or (recording.stage is Stage.FORWARD and has_room):
            return recording
    recording = Recording(probe.watches[-1])
    if thread.early_log is not None:
        recording.log, thread.early_log = thread.early_log, None
    if training:
        thread.recording = recording
    return recording


def _retire_if_over(recording: Recording) -> None:
    """Steps that never reach an optimizer must still be judged, and must not pile up."""
    abandoned = recording.pass_abandoned_calls()
    # Sharpness-aware training clears its first gradients, but only after using them.
    discarded = recording.discarded and not recording.weights_moved
    given_up = not recording.calls or (discarded and not recording.awaits_backward())
    if given_up or recording.is_full():
        judging.judge_and_close(recording)
    elif abandoned:
        if any(suspect.looked_at_after for suspect in recording.suspects):
            judging.judge_suspects(recording)
        recording.forget_abandoned_calls()


@contained("ending a call")
def _end(begun: _Begun, output: Any) -> None:
    recording, runner, visit = begun
    if recording.stage is Stage.CLOSED:
        return  # the call made its own update
    call, outputs = runner.call, runner.end(visit, output)
    tape = recording.tape
    if call.hooks or call.got_gradient:
        recording.note_call(call)
        call.output_slots = [slot for _, slot in outputs]
        call.output_values = [tape.value_of(tensor) for tensor, _ in outputs]
        if recording.outside:
            scalars = [(t, slot) for t, slot in outputs if is_scalar(t) and t.requires_grad]
            recording.suspects += [
                Suspect(Sign.LOSS, s, tape.value_of(t), call) for t, s in scalars
            ]
        else:
            backward.follow_returning_gradients(recording, call, outputs)
        return

    recording.suspects += [Suspect(Sign.OUTPUT, slot, tape.value_of(t)) for t, slot in outputs]
    if recording.calls:
        if recording.log.table.is_on_host():
            judging.judge_suspects(recording, only=Sign.OUTPUT)
        return
    if thread.recording is recording:
        thread.recording = None
    judge_when_ready(recording)


@contained("checking one last time")
def last_check(watch: Watch) -> None:
    hide_mode()
    judge_waiting_calls(wait=True)
    recording = watch.recording
    if recording is not None and set(recording.upcoming_steps()) == {watch}:
        judging.judge_and_close(recording)
    elif recording is not None:
        judging.judge_suspects(recording)  # other models go on with it
    if watch.model is not None:
        harms = judging.update_harms([watch])
        watch.ledger.settle(watch)
        scene = Scene({watch: watch.counter.next}, ends_step=True)
        deliver(scene, harms + judging.state_harms({watch: watch.scan()}, scene))


def leave(watch: Watch) -> None:
    """Take a watch out of the step that is under way."""
    hide_mode()
    recording = watch.recording
    if recording is not None and set(recording.upcoming_steps()) <= {watch}:
        recording.close()
    if thread.runner is None:
        show_mode()
