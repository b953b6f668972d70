"""The update: the last moment at which a step's harm can be kept from the weights.

An adapter calls `begin`, then `judge` when the gradients are final, and `end` after the update,
which it must leave out or make harmless if `update.dropped`. Both may raise NonFiniteError.
"""

from collections.abc import Callable, Sequence
from typing import Any

from nancheck import _torch
from nancheck._faults import contained, is_meant, let_through, unchecked
from nancheck._hooks import captured, other_optimizers, outsiders
from nancheck._hooks.attention import Start, attention
from nancheck._hooks.function_mode import hide_mode, show_mode
from nancheck._hooks.threads import machine, thread
from nancheck._step.adapter import Adapter
from nancheck._step.state import Update
from nancheck._step.watch import active_watches


class ReplayReachedUpdate(Exception):
    """Ends the replay of a forward that makes its own update."""


def begin(adapter: Adapter) -> Update | None:
    """None if there is nothing to judge, as inside another update."""
    if thread.replaying:
        raise let_through(ReplayReachedUpdate())
    if _torch.is_tracing():
        for watch in active_watches() if _torch.is_capturing() else ():
            if watch.uses(adapter.optimizer) and adapter.loss_scale() is None:  # it comes again
                captured.update_begins(watch, adapter)
        return None
    watches = [watch for watch in active_watches() if watch.uses(adapter.optimizer)]
    if not watches and machine.thread.update is None:
        watches = other_optimizers.adopters_of(adapter.optimizer)
        outsiders.note_update()
    for watch in watches if machine.unread else ():
        if watch in captured.graphed:
            machine.settle(watch)  # a step that runs eagerly has a flag of its own
    update = machine.update_begins(adapter, watches, _torch.backward_number())
    if update is not None:
        hide_mode()
    return update


@contained("preparing for an update")
def judge(update: Update) -> None:
    hide_mode()
    if update.runs:
        try:
            _send(machine.update_is_due, update)
        except Exception as error:
            if is_meant(error) or not any(run.intervenes() for run in update.runs):
                raise
            update.adapter.abort()
            raise unchecked(error) from error
    elif not update.dropped and other_optimizers.would_spread_harm(update.adapter):
        machine.drop(update)


@contained("finishing an update")
def end(update: Update) -> None:
    try:
        _send(machine.update_ends, update)
        watches: Sequence[Any] = update.runs
        for watch in watches:
            if watch.listener.follows_updates:
                watch.listener.end_update(watch)
    finally:
        if update.runs:
            attention.listen(Start.STEP)
        if thread.runner is None and not thread.busy:
            show_mode()


def _send(event: Callable[[Update], None], update: Update) -> None:
    try:
        event(update)
    except BaseException as error:
        if is_meant(error) or not isinstance(error, Exception):  # the others may be contained
            update.adapter.abort()
        raise


fail = contained("finishing an update")(machine.update_fails)
_closure_runs = contained("preparing for an update")(machine.closure_runs)


@_torch.compiled_through
def run_closure(update: Update, closure: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    _closure_runs(update, True)
    try:
        loss = closure(*args, **kwargs)
    except BaseException:
        fail()
        raise
    _closure_runs(update, False)
    judge(update)
    return loss


@contained("preparing for an update")
def backward_ends(update: Update) -> None:
    """Some optimizers take the loss or the model, and run the pass themselves."""
    is_free = not (update.in_closure or thread.busy or _torch.in_backward())
    if update.runs and update.backward == -1 and is_free and update.adapter.is_running():
        update.adapter.note_backward()
        judge(update)
