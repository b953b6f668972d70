"""Makes an update that has already been called do nothing."""

import weakref
from collections.abc import Iterable

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from nancheck import _scaler, _torch
from nancheck._capture.savepoint import Savepoint
from nancheck._gradients import parameters_of


class HiddenGradients:
    """A hook cannot stop an optimizer's step, but optimizers pass over parameters without a
    gradient. Counts that they keep regardless are put back afterwards."""

    def __init__(self, optimizer: Optimizer, *, moves_anyway: bool) -> None:
        self._optimizer = optimizer
        weights = ((p, p) for p in parameters_of(optimizer))
        self._savepoint = Savepoint(weights, [optimizer]) if moves_anyway else None
        self._groups = [dict(group) for group in optimizer.param_groups]
        self._state = {k: dict(v) if type(v) is dict else v for k, v in optimizer.state.items()}
        self._gradients = [(p, p.grad) for p in parameters_of(optimizer) if p.grad is not None]
        for parameter, _ in self._gradients:
            parameter.grad = None

    def reveal(self) -> None:
        """Code after the step may expect gradients, as it has them after a loss scaler's skip."""
        for parameter, gradient in self._gradients:
            parameter.grad = gradient
        for group, saved in zip(self._optimizer.param_groups, self._groups, strict=False):
            group.clear()
            group.update(saved)
        self._optimizer.state.clear()
        self._optimizer.state.update(self._state)
        if self._savepoint is not None:
            self._savepoint.restore()


class StaleGradients:
    """Those of a step that was given up. An exception jumps over a `zero_grad` that follows the
    step, so any that nobody has touched are cleared when the next step begins."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._gradients = [
            (parameter, weakref.ref(gradient), _torch.version(gradient))
            for parameter in parameters
            if (gradient := parameter.grad) is not None
        ]

    def clear(self) -> None:
        for parameter, reference, version in self._gradients:
            gradient = parameter.grad
            if gradient is not None and gradient is reference():
                parameter.grad = None if _torch.version(gradient) == version else gradient


def pass_over(scaler: GradScaler, optimizer: Optimizer) -> None:
    """In place of `scaler.step`. The scale was not at fault, so `update` will leave it alone."""
    _torch.skip_without_backoff(scaler, optimizer)
    if isinstance(scaler, _scaler.GradScaler):
        scaler._note_dropped(optimizer)
