"""Any torch.optim.Optimizer, through its step hooks."""

import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import LBFGS, Optimizer

from nancheck import _torch
from nancheck._capture.savepoint import Savepoint
from nancheck._faults import contained
from nancheck._gradients import parameters_of
from nancheck._hooks import checkpoints, updates
from nancheck._hooks.function_mode import show_mode
from nancheck._hooks.threads import machine
from nancheck._hooks.wrapping import undo_for
from nancheck._step.adapter import Adapter, ByHand
from nancheck._step.state import Update

_LAST_HOOK = -1  # a key that torch never hands out

# Those that have been seen to call their closure more than once in a step.
_evaluate_again = weakref.WeakSet[Optimizer]()


class TorchOptimizer(Adapter):
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.repeats = isinstance(optimizer, LBFGS) or optimizer in _evaluate_again

    def gradients(self) -> tuple[list[Tensor], list[Tensor]]:
        return ByHand(parameters_of(self.optimizer)).gradients()

    def drop(self) -> Callable[[], None] | None:
        """A hook cannot stop an optimizer's step, but optimizers pass over parameters without a
        gradient. Counts that they keep regardless are put back afterwards."""
        optimizer, (parameters, gradients) = self.optimizer, self.gradients()
        weights = ((p, p) for p in parameters_of(optimizer))
        savepoint = Savepoint(weights, [optimizer]) if self.repeats else None
        groups = [dict(group) for group in optimizer.param_groups]
        state = {k: dict(v) if type(v) is dict else v for k, v in optimizer.state.items()}
        for parameter in parameters:
            parameter.grad = None

        def reveal() -> None:
            """Code after the step may expect gradients, as it has them after a scaler's skip."""
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            for group, saved in zip(optimizer.param_groups, groups, strict=False):
                group.clear()
                group.update(saved)
            optimizer.state.clear()
            optimizer.state.update(state)
            if savepoint is not None:
                savepoint.restore()

        return reveal


@_torch.compiled_through
def before_step(optimizer: Optimizer, args: Any, kwargs: Any, is_global: bool = True) -> Any:
    if is_dynamo_compiling():
        _torch.leave_graph()  # torch's optimizers end the graph here anyway
        return None
    return _begin(optimizer, args, kwargs, is_global)


@_torch.compiled_through
def after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if is_dynamo_compiling():
        _torch.leave_graph()
    else:
        _end(optimizer)


@contained("preparing for an update")
def _begin(optimizer: Optimizer, args: Any, kwargs: Any, is_global: bool) -> Any:
    """`args` begins with the optimizer. Returns other arguments for its step, or None."""
    checkpoints.follow(optimizer)
    if (update := updates.begin(TorchOptimizer(optimizer))) is None:
        return None
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _judged(update, kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _judged(update, args[1]), *args[2:]), kwargs
    hooks = _torch.step_pre_hooks(optimizer)
    if is_global and update.runs and hooks and hooks.keys() != {_LAST_HOOK}:
        # The user's hooks may still change the gradients, so judge after them.
        if _LAST_HOOK not in hooks:
            undo_for(optimizer).callback(hooks.pop, _LAST_HOOK, None)
        hooks[_LAST_HOOK] = partial(_judge_after_hooks, weakref.ref(update))
        hooks.move_to_end(_LAST_HOOK)
        show_mode()
    else:
        updates.judge(update)
    return None


@contained("preparing for an update")
def _judge_after_hooks(reference: "weakref.ref[Update]", *hook_arguments: Any) -> None:
    update = machine.thread.update
    if update is not None and update is reference() and not update.judged:
        updates.judge(update)


@contained("finishing an update")
def _end(optimizer: Optimizer) -> None:
    if (update := machine.optimizer_returns(optimizer)) is not None:
        updates.end(update)


def _judged(update: Update, closure: Callable[..., Any]) -> Callable[..., Any]:
    first_loss: list[Any] = []

    @_torch.compiled_through
    def judged(*args: Any, **kwargs: Any) -> Any:
        if first_loss:
            _evaluate_again.add(update.adapter.optimizer)
        if update.dropped:
            return first_loss[0]  # with no gradients, a line search soon ends
        loss = updates.run_closure(update, closure, args, kwargs)
        first_loss[:] = first_loss or [loss]
        return first_loss[0] if update.dropped else loss

    return wraps(closure, updated=())(judged)
