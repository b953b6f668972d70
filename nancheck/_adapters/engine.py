"""What the engines that step in their own way have in common, the user's own among them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from nancheck._capture.recording import Recording
from nancheck._capture.stand_ins import multiply_by_scale
from nancheck._capture.tape import Kind
from nancheck._capture.trees import tensors_in
from nancheck._faults import contained
from nancheck._hooks import updates
from nancheck._hooks.backward import step_behind
from nancheck._hooks.function_mode import ModeHidden, run_as_one_entry
from nancheck._hooks.threads import machine, thread
from nancheck._step.adapter import Adapter
from nancheck._step.watch import Watch


class EngineOptimizer:
    """Stands for an engine where the core expects an optimizer: it holds what is trained."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.param_groups = [{"params": list(parameters)}]
        self.state: dict[Tensor, Any] = {}


def optimizer_named(name: str, parameters: Sequence[Tensor]) -> Any:
    """`coverage()` shows the name."""
    return type(name, (EngineOptimizer,), {})(parameters)


@contextmanager
def guarded(adapter: Adapter) -> Iterator[bool]:
    """Around an update. Yields whether it may go ahead, or raises NonFiniteError."""
    if (update := updates.begin(adapter)) is None:
        yield True
        return
    updates.judge(update)
    try:
        yield not update.dropped
    except BaseException:
        updates.fail()
        raise
    updates.end(update)


def run_scaling(scale: Tensor | float, original: Callable[..., Any], *args: Any) -> Any:
    """Around a function that multiplies its last argument, the loss, by `scale`."""
    if note_losses(args[-1]) is None:
        return original(*args)
    return run_as_one_entry(Kind.SCALE, original, args, {}, (multiply_by_scale, (args[-1], scale)))


@contained("noting a scaled loss")
def note_losses(losses: Any) -> Recording | None:
    """They are about to be scaled. Return their step."""
    with ModeHidden():
        if thread.busy or (recording := step_behind(tensors_in(losses))) is None:
            return None
        machine.loss_is_scaled(recording, recording.losses_among(tensors_in(losses)))
    return recording


def note_unknown(watch: Watch, engine: str, what: str, *, guards: bool) -> None:
    effect = (
        "may miss a bad update or misplace its origin" if guards else "does not check its updates"
    )
    watch.coverage.add_gap(
        f"{engine}: {what}",
        f"nancheck does not know {engine} {what}, so it {effect}. Use a version and a mode that "
        "docs/stacks.md lists, or hand the gradients to `monitor.engine`.",
    )
