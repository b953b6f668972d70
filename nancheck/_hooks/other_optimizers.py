"""Optimizers that hold no watched weight, such as a loss's own or a discriminator's."""

from torch import Tensor

from nancheck._capture.prelude import ancestors
from nancheck._capture.recording import Recording
from nancheck._capture.tape import Kind
from nancheck._gradients import gradients_of
from nancheck._hooks.threads import machine, thread
from nancheck._ops.record import NONFINITE
from nancheck._step.adapter import Adapter
from nancheck._step.damage import find_damage
from nancheck._step.state import Suspect
from nancheck._step.watch import Watch, active_watches


def adopters_of(optimizer: object) -> list[Watch]:
    """Where the gradients have come through a frozen model, its input is what trains."""
    found = []
    for watch in active_watches():
        is_alone = not (watch.is_trainable or watch.settings.optimizers)
        if is_alone and watch.step is not None and watch.step.backwards:
            if any(other.is_trainable for other in watch.step.runs):
                return []
            found.append(watch)
    for watch in found:
        watch.note_optimizer(optimizer)
    return found


def would_spread_harm(adapter: Adapter) -> bool:
    """Whether its gradients are non-finite, and come from a step that is or will be reported."""
    if thread.hold is not None and thread.hold.comes_from_gradients(adapter.gradients()[1]):
        return True  # it has copies of the weights
    watches = []
    for watch in active_watches():
        if not watch.known_optimizers():
            watch.note_update_of_others()
        if watch.intervenes() and not watch.settings.optimizers:
            watches.append(watch)
    is_known = bool(sum(map(machine.settle, watches)))
    is_known |= any(watch.had_trouble or watch.was_dropped() for watch in watches)
    if adapter.loss_scale():
        return False
    steps = machine.steps_of(watches)
    if not (is_known or steps) or not _are_spoiled(adapter.gradients()[1]):
        return False
    early = {step: _bad_outputs(step) for step in steps if not step.backwards}
    for step, outputs in early.items():
        machine.outputs_are_used(step, outputs)
    pending = (watch for watch in watches if watch.step is not None and watch.step.backwards)
    if any(early.values()) or any(_are_spoiled(gradients_of(w.parameters())) for w in pending):
        return True
    for step in (step for step in steps if not step.updates and _learns_from_model(step)):
        return machine.outsider_is_spoiled(step, adapter) or is_known
    return is_known


def _learns_from_model(step: Recording) -> bool:
    """Whether its last backward pass was of a loss on the model's outputs, be they detached."""
    passes = [entry for entry in step.tape.entries if entry.kind is Kind.BACKWARD]
    return bool(passes) and any(entry.kind is Kind.CALL for entry in ancestors(passes[-1]))


def _bad_outputs(step: Recording) -> list[Suspect]:
    """The loop may use them detached, before the model's own backward pass or with none."""
    records = step.log.table.read()
    return [
        Suspect(False, slot, value)
        for call in step.calls
        for slot, value in zip(call.output_slots, getattr(call, "output_values", ()), strict=False)
        if records[slot, NONFINITE]
    ]


def _are_spoiled(gradients: list[Tensor]) -> bool:
    return bool(find_damage(gradients, ()))
