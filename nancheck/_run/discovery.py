"""Finds the models that a script trains, and installs on each before its first step.

A model is the outermost module that holds an optimizer's parameters. Until some optimizer has led
to one, it is any module that is called with gradients, since the update may be written by hand.
"""

import atexit
import json
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from nancheck import _faults, _patches, _torch
from nancheck._adapters.wrappers import outermost_modules
from nancheck._gradients import parameters_of
from nancheck._hooks.calls import unwatched_calls
from nancheck._hooks.threads import machine, thread
from nancheck._hooks.wrapping import wrap
from nancheck._install import install
from nancheck._monitor import Monitor, close_without_raising, uninstall
from nancheck._step.watch import Watch, active_watches

OPTIONS_VARIABLE = "NANCHECK_RUN"  # `install`'s options, as JSON


def _models_holding(wanted: set[int], *known: nn.Module) -> Iterator[nn.Module]:
    """Where several hold a parameter, it goes to the one with the most to train."""

    def size(root: nn.Module) -> tuple[int, int]:
        return sum(p.requires_grad for p in root.parameters()), len(list(root.modules()))

    for root in sorted(outermost_modules(*known), key=size, reverse=True):
        if held := wanted.intersection(map(id, root.parameters())):
            wanted = wanted - held
            yield root


def _is_trained(tensor: Tensor) -> bool:
    return tensor.requires_grad or isinstance(tensor, nn.Parameter)  # which may be thawed later


def _unwatched(tensors: Iterable[Tensor]) -> set[int]:
    watched = {id(parameter) for watch in active_watches() for parameter in watch.parameters()}
    return {id(tensor) for tensor in tensors if isinstance(tensor, nn.Parameter)} - watched


def _has_gradients() -> bool:
    return any(p.grad is not None for root in outermost_modules() for p in root.parameters())


class Discovery:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._outside = options.get("outside", True)
        self._monitors = weakref.WeakKeyDictionary[nn.Module, Monitor]()
        self._guessed: list[Watch] = []  # installed for a call, not for an optimizer
        self._passed_over = weakref.WeakSet[nn.Module]()
        self._optimizers = weakref.WeakSet[Optimizer]()
        self._scaler: GradScaler | None = None
        self._saw_work = self._found_model = False
        self._undo = ExitStack()
        self._calls = self._undo.enter_context(ExitStack())
        self._process = os.getpid()

        wrap(self._undo, Optimizer, "add_param_group", self._add_param_group)
        if self._outside:
            self._follow_calls()
            wrap(self._undo, Optimizer, "__setstate__", self._set_state)
        else:
            wrap(self._undo, GradScaler, "__init__", self._init_scaler)

    def _follow_calls(self) -> None:
        self._calls.close()
        self._passed_over.clear()
        self._calls.enter_context(_patches.call_slot)
        self._calls.callback(setattr, unwatched_calls, "on_call", None)
        unwatched_calls.on_call = self._called

    def _set_state(
        self, original: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any
    ) -> None:
        is_a_copy = "param_groups" not in vars(optimizer)
        original(optimizer, *args, **kwargs)
        if is_a_copy and not thread.replaying:
            self._follow_calls()  # its model may be only half unpickled

    def _add_param_group(
        self, original: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any
    ) -> None:
        original(optimizer, *args, **kwargs)
        self._adopt_models_of(optimizer)

    def _init_scaler(
        self, original: Callable[..., None], scaler: GradScaler, /, *args: Any, **kwargs: Any
    ) -> None:
        original(scaler, *args, **kwargs)
        if scaler.is_enabled():
            self._scaler = scaler
            self._hand_over_again()

    @_faults.contained("looking for the model of an optimizer")
    def _adopt_models_of(self, optimizer: Optimizer) -> None:
        parameters = optimizer.param_groups[-1]["params"]
        if thread.replaying or _torch.is_tracing() or not any(map(_is_trained, parameters)):
            return
        self._saw_work = True
        is_new = optimizer not in self._optimizers
        self._optimizers.add(optimizer)
        self._withdraw_guesses()
        if is_new and not self._outside:
            self._hand_over_again()
        wanted = _unwatched(parameters)
        for model in _models_holding(wanted) if wanted else ():
            self._install(model)
            if self._outside:
                # The script may drop the outermost module, and go on training a part of it.
                vars(optimizer).setdefault("_nancheck_models", []).append(model)
        if active_watches():
            self._found_model = True
            self._calls.close()

    def _withdraw_guesses(self) -> None:
        """A model that has been called, but has made no step, may be a teacher."""
        self._passed_over.clear()
        while self._guessed:
            if not (watch := self._guessed.pop()).closed:
                machine.gradients_may_change(watch)
                if not watch.counter.rounds:
                    uninstall(watch)

    @_faults.contained("looking for the model of a call")
    def _called(self, module: nn.Module) -> None:
        if thread.runner is not None or thread.busy or _torch.in_backward() or _torch.is_tracing():
            return
        self._saw_work = self._saw_work or next(module.parameters(), None) is not None
        if module in self._passed_over or not torch.is_grad_enabled():
            return
        trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if trainable or next(module.parameters(), None) is None:
            self._passed_over.add(module)  # a frozen one may yet be thawed
        wanted = _unwatched(trainable)
        for model in _models_holding(wanted, module) if wanted else ():
            self._guessed.append(self._install(model)._watch)
            self._found_model = True

    def _install(self, model: nn.Module, **changes: Any) -> Monitor:
        for part in model.modules():
            if replaced := self._monitors.pop(part, None):
                uninstall(replaced._watch)
        options = {**self._options, **changes}
        if not self._outside:
            ours = set(map(id, model.parameters()))
            optimizers = [o for o in self._optimizers if ours & set(map(id, parameters_of(o)))]
            options.update(optimizer=optimizers, scaler=self._scaler)
        monitor = self._monitors[model] = install(model, **options)
        return monitor

    @_faults.contained("handing over an optimizer or a scaler")
    def _hand_over_again(self) -> None:
        """With `outside=False`, a monitor knows only of what `install` was given."""
        for model, monitor in list(self._monitors.items()):
            if not monitor._watch.closed:
                self._install(model, start_step=monitor._watch.counter.next)

    @_faults.contained("checking one last time")
    def finish(self) -> None:
        if os.getpid() != self._process:
            return  # a fork, whose models are its parent's
        self._undo.close()
        for monitor in list(self._monitors.values()):
            close_without_raising(monitor)  # the script has chosen its exit code
        if not self._found_model and (self._saw_work or _has_gradients()):
            needs = "an optimizer holds" + (", or that is called with gradients" * self._outside)
            _faults.warn(
                f"nancheck run watched nothing in this process: it found no module that {needs}. "
                "Call nancheck.install(model) in the script."
            )


def start() -> None:
    atexit.register(Discovery(json.loads(os.environ[OPTIONS_VARIABLE])).finish)
