"""Any torch.optim.Optimizer, through its step hooks."""

import inspect
import sys
import weakref
from collections.abc import Callable
from functools import lru_cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parameter import is_lazy
from torch.optim import LBFGS, Optimizer

from nancheck import _torch
from nancheck._adapters.fused import FusedGate, ScaledGate, prepare_flag, why_no_flag
from nancheck._capture.savepoint import Savepoint
from nancheck._capture.trees import tensors_in
from nancheck._faults import contained
from nancheck._gradients import gradients_of, parameters_of
from nancheck._hooks import captured, checkpoints, updates
from nancheck._hooks.function_mode import show_mode
from nancheck._hooks.threads import machine
from nancheck._hooks.wrapping import undo_for
from nancheck._inventory import inner_optimizers
from nancheck._ops.pieces import samples_of
from nancheck._ops.record import Records
from nancheck._ops.table import read_records
from nancheck._step.adapter import Adapter, Gate, with_gradients
from nancheck._step.settings import exposed_parameters
from nancheck._step.state import Update

_CHECKPOINT = "torch.distributed.checkpoint.state_dict"
_LAST_HOOK = -1  # a key that torch never hands out
# In these, and now and then later, a closure's optimizer is seen to move the weights first or not.
_FIRST_STEPS = 4

# What optimizers have been seen to do inside their step.
_evaluate_again = weakref.WeakSet[Optimizer]()  # get gradients after they may have moved weights
_move_first = weakref.WeakKeyDictionary[Optimizer, bool]()  # the weights, before their closure
_run_backward = weakref.WeakKeyDictionary[Optimizer, bool]()


class TorchOptimizer(Adapter):
    has_begun = False  # its step is past the hooks, and has called its closure or run backward
    has_had_gradients = False  # that a backward pass of this step made
    weights_before: Savepoint | None = None

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.repeats = isinstance(optimizer, LBFGS) or optimizer in _evaluate_again

    def gradients(self) -> tuple[list[Tensor], list[Tensor]]:
        return with_gradients(parameters_of(self.optimizer))

    def gate(self, *, lags: bool) -> Gate | str:
        return why_no_flag(self.optimizer, lags=lags) or FusedGate(self.optimizer)

    def exposed(self, largest_gradient: float) -> list[Tensor]:
        return exposed_parameters(self.optimizer, largest_gradient)

    def abort(self) -> None:
        if self.weights_before is not None:
            self.weights_before.restore()

    def is_running(self) -> bool:
        return _torch.is_in_step_of(self.optimizer)

    def note_backward(self) -> None:
        if self.has_had_gradients and not self.repeats:
            self.has_moved_weights = True
            _evaluate_again.add(self.optimizer)
        self.has_begun = self.has_had_gradients = _run_backward[self.optimizer] = True

    def drop(self) -> Callable[[], None] | None:
        """A hook cannot stop an optimizer's step. Torch's own pass over parameters without a
        gradient. Any other is left out or, once it has begun, run on zeros and undone."""
        optimizer, gradients = self.optimizer, gradients_of(parameters_of(self.optimizer))
        parameters = [p for p in parameters_of(optimizer) if p.grad is not None]
        is_safe = _is_stock(optimizer) or (not self.has_begun and _leave_out_step(self))
        savepoint = None if is_safe and not self.repeats else _savepoint_of(optimizer)
        attributes = dict(vars(optimizer))
        groups = [dict(group) for group in optimizer.param_groups]
        state = {k: dict(v) if type(v) is dict else v for k, v in optimizer.state.items()}
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = None if is_safe else torch.zeros_like(gradient)

        def reveal() -> None:
            """Code after the step may expect gradients, as it has them after a scaler's skip."""
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
            for group, saved in zip(optimizer.param_groups, groups, strict=False):
                group.clear()
                group.update(saved)
            vars(optimizer).update(attributes)
            optimizer.state.clear()
            optimizer.state.update(state)
            if savepoint is not None:
                savepoint.restore()
            if self.weights_before is not None:
                self.weights_before.restore()

        return reveal


def _is_stock(optimizer: Optimizer) -> bool:
    return type(optimizer).step.__module__.startswith("torch.optim.")


def _savepoint_of(optimizer: Optimizer) -> Savepoint:
    """A custom one may keep state in its attributes, or in another optimizer."""
    attributes, inner = list(vars(optimizer).values()), inner_optimizers(optimizer)
    tensors = [t for t in parameters_of(optimizer) + tensors_in(attributes) if not is_lazy(t)]
    return Savepoint(((tensor, tensor) for tensor in tensors), [optimizer, *inner])


def _leave_out_step(adapter: Adapter) -> bool:
    """For one call, put a gate in the place of the `step` that torch calls after the hooks."""
    if (cell := _torch.step_cell(adapter.optimizer)) is None:
        return False
    step, dropped = cell.cell_contents, weakref.ref(adapter)

    @_torch.compiled_through
    def gate(*args: Any, **kwargs: Any) -> Any:
        update = machine.thread.update
        if update is None or update.adapter is not dropped():
            return step(*args, **kwargs)  # another optimizer of this class
        cell.cell_contents = step
        return None

    cell.cell_contents = wraps(step)(gate)
    return True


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
    may_resume = _CHECKPOINT in sys.modules and not optimizer.state
    if may_resume and _torch.is_making_empty_state():
        return None
    if "found_inf" in vars(optimizer):
        prepare_flag(optimizer)
        gated = None if (outer := machine.thread.update) is None else outer.gated
        if gated is not None and isinstance(gated.gate, ScaledGate):
            gated.gate.join_scalers_flag()
    if (update := updates.begin(adapter := TorchOptimizer(optimizer))) is None:
        return None
    learned = _run_backward.data  # type: ignore[attr-defined]
    if args[1:] or kwargs or (learned and optimizer in _run_backward):
        steps = machine.steps_of(update.runs)
        adapter.has_had_gradients = any(step.backwards for step in steps)
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": _follow_closure(update, kwargs["closure"], False)}
        if args[1:] and callable(args[1]) and not isinstance(args[1], nn.Module | type):
            may_be_unused = not _takes_a_closure(type(optimizer).step)
            return (args[0], _follow_closure(update, args[1], may_be_unused), *args[2:]), kwargs
        given = tensors_in((args[1:], kwargs))
        takes_loss = any(t.grad_fn for t in given) and any(s.awaits_backward() for s in steps)
        if not adapter.has_had_gradients and _run_backward.get(optimizer, takes_loss):
            _run_backward[optimizer] = False  # until this step's pass has come
            return None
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
    else:
        captured.update_ends()


@lru_cache(maxsize=256)
def _takes_a_closure(step: Callable[..., Any]) -> bool:
    """As far as the name of its first argument tells."""
    others = list(inspect.signature(step).parameters.values())[1:2]
    return any("closure" in p.name or p.kind is p.VAR_POSITIONAL for p in others)


def _follow_closure(update: Update, closure: Callable[..., Any], may_be_unused: bool) -> Any:
    """Gradients that are there already may be an earlier micro-batch's, which nothing uses yet.
    But some optimizers move the weights before they call the closure, even along those."""
    adapter: Any = update.adapter
    optimizer, check = adapter.optimizer, None
    if _is_stock(optimizer):
        return _Closure(update, closure)
    weights = [p for p in parameters_of(optimizer) if not is_lazy(p)]
    # Most that are sharpness-aware have this option.
    may_move = adapter.has_had_gradients and "rho" in optimizer.param_groups[0]
    moves = _move_first.get(optimizer, may_move)
    looks = (
        run.counter.rounds < _FIRST_STEPS or run.counter.next % run.every == 0
        for run in update.runs
    )
    if not _move_first.get(optimizer) and any(looks):
        check = partial(_notice_moved_weights, adapter, weights, read_records(samples_of(weights)))
    if adapter.has_had_gradients and (moves or may_be_unused):
        adapter.repeats |= moves
        adapter.has_begun = moves  # so it is not left out, since a trainer needs its closure to run
        updates.judge(update)
    elif moves and any(run.intervenes() for run in update.runs):
        adapter.weights_before = Savepoint(((weight, weight) for weight in weights), ())
    return _Closure(update, closure, check)


@contained("preparing for an update")
def _notice_moved_weights(adapter: Adapter, weights: list[Tensor], before: Records) -> None:
    moved = read_records(samples_of(weights)).tobytes() != before.tobytes()
    _move_first[adapter.optimizer] = moved
    adapter.has_moved_weights = moved and not adapter.repeats


class _Closure:
    """Has each evaluation judged. In all else it is the closure, which may be any object."""

    def __init__(
        self, update: Update, closure: Callable[..., Any], first: Callable[[], None] | None = None
    ) -> None:
        vars(self).update(__wrapped__=closure, _nancheck=(update, [], first))

    @_torch.compiled_through
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        update, first_loss, first = self._nancheck
        if first is not None and not first_loss:
            first()
        update.adapter.has_begun = True
        if first_loss:
            _evaluate_again.add(update.adapter.optimizer)
        if update.dropped and first_loss:
            return first_loss[0]  # with no gradients, a line search soon ends
        loss = updates.run_closure(update, self.__wrapped__, args, kwargs)
        first_loss[:] = first_loss or [loss]
        return first_loss[0] if update.dropped else loss

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["__wrapped__"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)
