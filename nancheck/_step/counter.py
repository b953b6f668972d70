"""Numbers the steps of one model, as the machine tells it of updates."""

import weakref
from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from nancheck._gradients import parameters_of
from nancheck._ops.record import Stats
from nancheck._ops.table import read_stats
from nancheck._step.adapter import gradient_of


class StepCounter:
    """Optimizers share a step until one of them, or one of their parameters, comes round again."""

    def __init__(self, start: int) -> None:
        self.next = start
        self.has_stepped = False
        self.rounds = 0  # steps begun, however they are numbered
        self._start = start
        self._round: list[weakref.ref[Optimizer]] = []
        self._round_parameters: list[frozenset[int]] = []
        self._parameter_ids = weakref.WeakKeyDictionary[Optimizer, frozenset[int]]()
        self._left_gradient: tuple[weakref.ref[Tensor], Stats] | None = None

    def attempt(self, optimizer: Optimizer, fresh_gradients: bool) -> int:
        """Return the number of the step that this update belongs to."""
        ids = self._parameter_ids.get(optimizer)
        if ids is None:
            ids = self._parameter_ids[optimizer] = frozenset(map(id, parameters_of(optimizer)))
        again = weakref.ref(optimizer) in self._round or (
            fresh_gradients and not all(map(ids.isdisjoint, self._round_parameters))
        )
        again |= fresh_gradients and None in map(weakref.ref.__call__, self._round)  # it is gone
        if not self.has_stepped:
            self.forget_manual_steps()
            self.has_stepped = again = True
        if again:
            self.next += 1
            self.rounds += 1
            self._round.clear()
            self._round_parameters.clear()
        self._round.append(weakref.ref(optimizer))
        self._round_parameters.append(ids)
        return self.next - 1

    # With no optimizer, a step ends when the gradients that a backward pass left are cleared.

    def note_manual_update(self, parameters: list[Tensor], is_under_way: bool) -> None:
        gradient = next((g for g in map(gradient_of, parameters) if g is not None), None)
        if gradient is not None:
            self._left_gradient = weakref.ref(gradient), read_stats([gradient])[0]
        elif is_under_way:
            self.next += 1  # its gradients came from torch.autograd.grad

    def notice_manual_step(self, parameters: Callable[[], list[Tensor]]) -> None:
        if self._left_gradient is not None:
            gradient, stats = self._left_gradient[0](), self._left_gradient[1]
            if (
                gradient is None
                or not stats.norm
                or all(gradient_of(p) is not gradient for p in parameters())  # another model has it
                or read_stats([gradient])[0] != stats
            ):
                self.next += 1
                self.rounds += 1
                self._left_gradient = None

    def forget_manual_steps(self) -> None:
        """An optimizer turned up, so the backward passes before it were no steps."""
        self.next, self._left_gradient = self._start, None


class TrainersCounter(StepCounter):
    """Takes its numbers from a trainer, whose idea of a step may differ from `install`'s."""

    def __init__(self, global_step: Callable[[], int]) -> None:
        self._global_step = global_step
        super().__init__(self.next)

    @property
    def next(self) -> int:
        return self._global_step()

    @next.setter
    def next(self, value: int) -> None:
        """Only the trainer moves it."""

    def attempt(self, optimizer: Optimizer, fresh_gradients: bool) -> int:
        super().attempt(optimizer, fresh_gradients)
        return self.next

    def stop(self) -> None:
        """A closed monitor must not keep the trainer alive."""
        self._global_step = self._global_step().__int__
