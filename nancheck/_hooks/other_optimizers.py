"""Optimizers that hold no watched weight, such as a loss's own or a discriminator's."""

from itertools import compress

from nancheck._capture.prelude import ancestors
from nancheck._capture.recording import Recording
from nancheck._capture.tape import Entry, Kind
from nancheck._gradients import gradients_of
from nancheck._hooks.threads import machine, thread
from nancheck._ops.record import NONFINITE
from nancheck._ops.table import read_records
from nancheck._step.adapter import Adapter
from nancheck._step.damage import find_damage
from nancheck._step.state import Outsider, Suspect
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
    steps, is_scaled = machine.steps_of(watches), adapter.loss_scale() is not None
    if not is_scaled and any(step.outsider for step in steps):
        return True  # the step is lost, and its replay needs these weights as they are
    # A scaler skips bad gradients by itself, but leaves the buffers.
    if not (any(step.outsiders for step in steps) if is_scaled else is_known or steps):
        return False
    parameters, gradients = adapter.gradients()
    if not (spoiled := list(compress(parameters, read_records(gradients)[:, NONFINITE]))):
        return False
    for step in (step for step in steps if not is_scaled or _has_spoiled_outsiders(step)):
        passes = [entry for entry in step.tape.entries if entry.kind is Kind.BACKWARD]
        if not step.updates and any(map(_learns_from_model, passes)):
            machine.outsider_is_spoiled(step, Outsider(spoiled, parameters, passes[-1]))
        elif not step.backwards:
            machine.outputs_are_used(step, outputs := _bad_outputs(step))
            is_known |= bool(outputs)
    pending = (w.parameters() for w in watches if w.step is not None and w.step.backwards)
    is_known |= any(step.outsider for step in steps)
    return not is_scaled and (is_known or any(find_damage(gradients_of(p), ()) for p in pending))


def _learns_from_model(backward: Entry) -> bool:
    """Whether its loss is of the model's outputs, be they detached."""
    return any(entry.kind is Kind.CALL for entry in ancestors(backward))


def _has_spoiled_outsiders(step: Recording) -> bool:
    return any(buffers.spoiled_since(before) for buffers, before in step.outsiders.items())


def _bad_outputs(step: Recording) -> list[Suspect]:
    """The loop may use them detached, before the model's own backward pass or with none."""
    records = step.log.table.read()
    return [
        Suspect(False, slot, value)
        for call in step.calls
        for slot, value in zip(call.output_slots, getattr(call, "output_values", ()), strict=False)
        if records[slot, NONFINITE]
    ]
