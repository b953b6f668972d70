"""Several optimizers that step after one backward pass.

When the first steps, bad gradients of another may yet be mended or cleared, so they are no harm
now. But only now can the step be replayed, and the first update be kept undoable.
"""

from torch import Tensor
from torch.optim import Optimizer

from nancheck._capture.recording import Recording
from nancheck._capture.savepoint import Savepoint
from nancheck._gradients import parameters_of
from nancheck._step.harm import Harm, Scene, Sign
from nancheck._step.watch import Watch


def parameters_of_others(optimizer: Optimizer, watches: list[Watch]) -> list[Tensor]:
    others = {other for watch in watches for other in watch.optimizers()} - {optimizer}
    ours = set(map(id, parameters_of(optimizer))) if others else set()
    return [p for other in others for p in parameters_of(other) if id(p) not in ours]


def postpone(scene: Scene, recording: Recording, bad: list[Tensor], checked: list[Tensor]) -> None:
    """An optimizer is about to step. `bad` are the others' parameters with non-finite gradients
    on this rank."""
    watch = next(iter(scene.steps))
    sign = Sign.GRADIENT if recording.scale is None else Sign.SKIP
    harm = Harm(sign, scene.steps, recording, parameters=bad, checked=checked)
    if bad and watch.listener.investigate(harm):
        watch.postponed = harm
    if watch.postponed is not None or scene.team is not None:
        keep_undoable(watch, recording)


def keep_undoable(watch: Watch, recording: Recording) -> None:
    """Copy the state as it was before this step, in case a later part of the step does harm."""
    if watch.listener.intervenes:
        optimizers = watch.known_optimizers()
        pairs = recording.buffers_before()
        pairs += [(p, p) for optimizer in optimizers for p in parameters_of(optimizer)]
        watch.savepoint = watch.counter.rounds, Savepoint(pairs, optimizers)
