"""The update: the last moment at which a step's harm can be kept from the weights."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import LBFGS, Optimizer

from nancheck import _torch
from nancheck._capture.recording import Recording, Stage
from nancheck._faults import contained, is_meant
from nancheck._gradients import gradients_of, parameters_of
from nancheck._hooks.function_mode import hide_mode, open_recording, show_mode
from nancheck._hooks.threads import thread
from nancheck._step import verdict
from nancheck._step.damage import find_damage
from nancheck._step.harm import Outcome
from nancheck._step.watch import Watch, active_watches
from nancheck._watch import dropping
from nancheck._watch.dropping import HiddenGradients
from nancheck._watch.ledger import Ledger

# A GAN's generator output is used again after the discriminator's update, or after several.
_MAX_UPDATES_OUTLIVED = 8
_LAST_HOOK = -1  # a key that torch never hands out
_settle = contained("looking for damage")(Ledger.settle)  # or this rank would miss the vote

# Those that have been seen to call their closure more than once in a step.
_evaluate_again = weakref.WeakSet[Optimizer]()


class ReplayReachedUpdate(Exception):
    """Ends the replay of a forward that makes its own update."""


@dataclass
class Update:
    optimizer: Optimizer
    watches: list[Watch]
    scaler: GradScaler | None = None
    steps: dict[Watch, int] = field(default_factory=dict)
    swept: list[Watch] = field(default_factory=list)  # to be swept again afterwards
    reading: verdict.Reading | None = None
    depth: int = 1  # a subclass's step may call its parent's
    in_closure: bool = False
    awaits_hooks: bool = False
    dropped: bool = False
    hidden: HiddenGradients | None = None
    backward_number: int = field(default_factory=_torch.backward_number)

    @property
    def evaluates_again(self) -> bool:
        """Whether the optimizer may move the weights, and then call its closure once more."""
        return isinstance(self.optimizer, LBFGS) or self.optimizer in _evaluate_again


@contained("preparing for an update")
def before_optimizer_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_global: bool
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """An optimizer's pre-hook; `args` begins with the optimizer."""
    _forget_interrupted_update()
    if thread.update is not None and not thread.update.in_closure:
        thread.update.depth += thread.update.optimizer is optimizer
        if thread.update.scaler is not None or not open_recording() or thread.update.steps:
            return None
    update = _begin(optimizer, None)
    if update is None:
        return None
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _judged_closure(update, kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _judged_closure(update, args[1]), *args[2:]), kwargs
    if is_global and update.watches and _torch.step_pre_hooks(optimizer):
        # The user's hooks may still change the gradients, so judge after them.
        hooks = _torch.step_pre_hooks(optimizer)
        if _LAST_HOOK not in hooks:
            update.watches[0].undo.callback(hooks.pop, _LAST_HOOK, None)
        hooks[_LAST_HOOK] = _judge_after_hooks
        hooks.move_to_end(_LAST_HOOK)
        update.awaits_hooks = True
        show_mode()
    else:
        _judge(update)
    return None


def _forget_interrupted_update() -> None:
    """One that raises never reports its end. A model's next call forgets it, but no call runs on
    the thread of a GPU's backward pass."""
    update = thread.update
    if update is not None and update.backward_number not in (-1, _torch.backward_number()):
        thread.update = update if update.in_closure else None


@contained("preparing for an update")
def _judge_after_hooks(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    update = thread.update
    if update is not None and update.awaits_hooks and update.optimizer is optimizer:
        update.awaits_hooks = False
        hide_mode()
        _judge(update)


@contained("finishing an update")
def after_optimizer_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    update = thread.update
    if update is not None and update.optimizer is optimizer:
        update.depth -= 1
        if not update.depth:
            _end(update)


@_torch.compiled_through
def run_scaler_step(
    original: Callable[..., Any], scaler: GradScaler, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """Stands in for GradScaler.step, which does not call the optimizer when it skips."""
    update = _before_scaler_step(scaler, optimizer)
    if update is None:
        return original(scaler, optimizer, *args, **kwargs)
    try:
        result = None if update.dropped else original(scaler, optimizer, *args, **kwargs)
    finally:
        thread.update = None
    _after_scaler_step(update)
    return result


@contained("preparing for an update")
def _before_scaler_step(scaler: GradScaler, optimizer: Any) -> Update | None:
    nested = thread.update is not None and thread.update.scaler is scaler
    if nested or _torch.scale_of(scaler) is None or not hasattr(optimizer, "param_groups"):
        return None  # also a disabled scaler, which leaves it all to the optimizer
    update = _begin(optimizer, scaler)
    if update is not None:
        try:
            _judge(update)
        except Exception as error:
            if is_meant(error):
                _torch.forget_unscaling(scaler, optimizer)
            raise
        if update.dropped:
            dropping.pass_over(scaler, optimizer)
    return update


@contained("finishing an update")
def _after_scaler_step(update: Update) -> None:
    try:
        _end(update)
    except Exception as error:
        if is_meant(error) and update.scaler is not None:
            _torch.forget_unscaling(update.scaler, update.optimizer)
        raise


def _begin(optimizer: Optimizer, scaler: GradScaler | None) -> Update | None:
    if thread.replaying:
        raise ReplayReachedUpdate
    if _torch.is_tracing():
        return None
    hide_mode()
    watches = [watch for watch in active_watches() if watch.uses(optimizer)]
    thread.update = Update(optimizer, watches, scaler)
    return thread.update


def _judged_closure(update: Update, closure: Callable[..., Any]) -> Callable[..., Any]:
    first_loss: list[Any] = []

    @_torch.compiled_through
    def judged(*args: Any, **kwargs: Any) -> Any:
        if first_loss:
            _evaluate_again.add(update.optimizer)
        if update.dropped:
            return first_loss[0]  # with no gradients, a line search soon ends
        update.in_closure = True
        try:
            loss = closure(*args, **kwargs)
        finally:
            update.in_closure = False
        first_loss[:] = first_loss or [loss]
        _after_closure(update)
        return first_loss[0] if update.dropped else loss

    return wraps(closure, updated=())(judged)


@contained("preparing for an update")
def _after_closure(update: Update) -> None:
    thread.update = update
    hide_mode()
    _judge(update)


def _recording_of(update: Update) -> Recording:
    """The forward pass may have run on another thread, or not at all."""
    recording = next(filter(None, (watch.recording for watch in update.watches)), None)
    if recording is None and thread.runner is not None:
        recording = open_recording()  # the model's own forward makes the update
    recording = recording or Recording(update.watches[0])
    for watch in update.watches:
        if watch not in recording.snapshots:
            _settle(watch.ledger, watch)
            recording.join(watch, copy_buffers=False)
    return recording


def _turns_of(update: Update) -> AbstractContextManager[object]:
    if not _torch.in_backward():
        return nullcontext()
    with ExitStack() as turns:
        for watch in update.watches:
            turns.enter_context(watch.turn)
        return turns.pop_all()


def _judge(update: Update) -> None:
    if not update.watches:
        if update.scaler is None and not update.dropped and _would_spread_harm(update.optimizer):
            update.dropped = True
            update.hidden = HiddenGradients(update.optimizer, moves_anyway=False)
        return
    with _turns_of(update):
        recording = _recording_of(update)
        with recording.log.turn if _torch.in_backward() else nullcontext():
            _judge_recording(update, recording)


def _judge_recording(update: Update, recording: Recording) -> None:
    first, fresh = not update.steps, recording.backwards > 0
    if first:
        update.steps = {w: w.counter.attempt(update.optimizer, fresh) for w in update.watches}
    lead = update.watches[0]
    recording.weights_moved |= not first and not (lead.savepoint and lead.listener.intervenes)
    # Another optimizer's update from the same backward pass was dropped.
    follows = not fresh and any(w.dropped_round == w.counter.rounds for w in update.watches)
    for watch in recording.snapshots if fresh else ():
        watch.dropped_round = None
    try:
        update.dropped = follows or verdict.reach(update, recording, first) is Outcome.DROPPED
    except BaseException:
        thread.update = None
        recording.close()
        raise
    for watch in recording.snapshots if update.dropped and fresh else ():
        if watch not in update.steps and watch.listener.intervenes:
            watch.dropped_round = watch.counter.rounds + 1  # its optimizer may be about to step
    if update.dropped and update.scaler is None:
        update.hidden = HiddenGradients(update.optimizer, moves_anyway=update.evaluates_again)
    applied = not update.dropped and update.reading is not None and update.reading.moves_weights
    if applied and lead.savepoint is None:
        for watch, step in update.steps.items():
            watch.updated_step = step
    recording.backwards, recording.discarded = 0, False
    recording.updates += 1
    others = any(o is not update.optimizer for w in recording.snapshots for o in w.optimizers())
    goes_on = others and recording.updates <= _MAX_UPDATES_OUTLIVED and recording.awaits_backward()
    if goes_on:
        recording.stage = Stage.FORWARD
    else:
        recording.close()


def _would_spread_harm(optimizer: Optimizer) -> bool:
    """For an optimizer of no watched model, such as that of a loss's own parameters: whether its
    gradients are non-finite, and come from a step that is dropped or soon will be."""
    watches = [
        watch
        for watch in active_watches()
        if watch.listener.intervenes and watch.known_optimizers() and not watch.settings.optimizers
    ]
    dropped = any(w.dropped_round == w.counter.rounds and w.recording is None for w in watches)
    pending = [w for w in watches if w.recording is not None and w.recording.backwards]
    if not (dropped or pending) or not _are_spoiled(parameters_of(optimizer)):
        return False
    return dropped or any(_are_spoiled(watch.parameters()) for watch in pending)


def _are_spoiled(parameters: Iterable[Tensor]) -> bool:
    return bool(find_damage(gradients_of(parameters), ()))


def _end(update: Update) -> None:
    thread.update = None
    with _turns_of(update):
        try:
            if update.hidden is not None:
                update.hidden.reveal()
            if not update.dropped:
                verdict.sweep_after(update)
        finally:
            for watch, step in update.steps.items():
                if watch.sweeping:
                    watch.end_sweep(step)
            if thread.runner is None and not thread.busy:
                show_mode()
