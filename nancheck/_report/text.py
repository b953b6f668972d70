"""Builds the incident and its report: a headline, a place, facts as notes, and advice as help."""

import linecache
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from nancheck import _wording as say
from nancheck._diagnosis.finding import Fault, Finding, Sighting
from nancheck._diagnosis.origin import Origin, Place, Source
from nancheck._incident import Incident
from nancheck._ops.record import from_row
from nancheck._report.advice import History, advice_for
from nancheck._report.incidents import (
    device_of,
    incident_from,
    note_on_lost,
    notes_on_device,
    position,
)
from nancheck._report.names import Names
from nancheck._report.samples import samples_of
from nancheck._step.harm import OUTPUT_SIGNS, Harm, Sign
from nancheck._step.records import Role
from nancheck._step.watch import Watch

_MAX_SOURCE = 160
_FAILED = "nancheck failed to say more"
_LIMITED = (Fault.OVERFLOW, Fault.GRADIENT_OVERFLOW, Fault.SMALL_DIVISOR)


class Restored(NamedTuple):
    """What undoing the step achieves."""

    buffers: bool
    earlier_updates_stay: bool
    weights_are_damaged: bool
    written: list[str]  # parameters and attributes


def build_incident(
    harm: Harm,
    finding: Finding,
    watch: Watch,
    restored: Restored | None = None,
    done: str | None = None,
) -> Incident:
    """`done` says what was done about it, such as skipping the step."""
    names = Names(watch.model)
    module = finding.site.module
    in_optimizer = finding.phase == "optimizer" or (finding.damage and finding.damage[0].state)
    if finding.state is not None and not in_optimizer:
        module = names.owner(finding.state)
    step = harm.steps[watch]
    if finding.first_skip is not None:
        step -= next(iter(harm.steps.values())) - finding.first_skip
    samples, on_samples = samples_of(finding, watch)
    device = device_of(finding, watch.model)
    notes = [*_facts(finding, names, watch), *finding.notes, *on_samples]
    notes += [*notes_on_device(finding, device), *_reach(harm, watch, restored)]
    notes += [*filter(None, [done]), *note_on_lost(harm.lost)]
    if harm.lost and harm.buffers:
        notes.append("any copy or average of those buffers from the steps since is spoiled too")
    to_keep = [name for kept in finding.to_keep if (name := names.module(kept)) is not None]
    history = History(step > watch.start, names.tensor(finding.state) in watch.ledger.at_start)
    advice = advice_for(finding, names, to_keep * (len(to_keep) == len(finding.to_keep)), history)
    incident = _incident(finding, names, module, step, notes, advice)
    return replace(incident, samples=samples, device=device)


def bare_incident(finding: Finding, step: int) -> Incident:
    return _incident(Finding(finding.phase), Names(None), None, step, [_FAILED], None)


def build_unwatched_incident(finding: Finding, model: nn.Module | None, step: int) -> Incident:
    """For a fault that was traced with no watch. Names are those of `model`."""
    names = Names(model)
    module = finding.site.module if finding.state is None else names.owner(finding.state)
    notes = [*_facts(finding, names, None), *finding.notes]
    incident = _incident(finding, names, module, step, notes, advice_for(finding, names))
    return replace(incident, device=device_of(finding, model))


def _incident(
    finding: Finding,
    names: Names,
    module: nn.Module | None,
    step: int,
    notes: list[str],
    advice: str | None,
) -> Incident:
    tensor = names.tensor(finding.state) or finding.input_name
    lines = [
        f"error: {_headline(finding, names, module, tensor, step)}",
        *_source(finding),
        *(f"   = note: {note}" for note in notes),
        *_records(finding.evidence, names),
        *([f"   = help: {advice}"] if advice else []),
    ]
    name = names.module(module)
    return incident_from(lines, finding, step, kind="nonfinite", module=name, tensor=tensor)


def _headline(
    finding: Finding, names: Names, module: nn.Module | None, tensor: str | None, step: int
) -> str:
    what, origin = finding.fault.value, finding.origin
    if finding.fault in (Fault.OVERFLOW, Fault.GRADIENT_OVERFLOW) and origin is not None:
        what = f"{say.type_name(origin.values.dtype)} {what}"
    if finding.setting is not None:
        what = f"{what} `{finding.setting.key}`"
    elif tensor is not None:
        what += f" {'for' if finding.damage and finding.damage[0].state else 'in'} `{tensor}`"
    elif module is not None:
        details = [type(module).__name__] if names.module(module) is not None else []
        if origin is not None and origin.place.call_number > 1:
            details.append(say.call_number(origin.place.call_number))
        what += f" in {names.phrase(module)}" + (f" ({', '.join(details)})" if details else "")
    elif finding.op is not None:
        what += f" in `{finding.op}`"
    what += " before the model" if finding.is_before_model else ""
    return ", ".join([what, finding.phase or "phase unknown", *position(finding, step)])


def _source(finding: Finding) -> Iterator[str]:
    filename, lineno = finding.site.filename, finding.site.lineno
    if filename is None or lineno is None:
        return
    try:
        shown = filename.removeprefix(os.getcwd().rstrip(os.sep) + os.sep)
    except OSError:
        shown = filename
    yield f"  --> {shown}:{lineno}"
    if not finding.is_from_file and (line := linecache.getline(filename, lineno).strip()):
        yield f"   |     {line[:_MAX_SOURCE]}{'...' if len(line) > _MAX_SOURCE else ''}"


def _took(place: Place) -> str:
    spans = [say.span(operand.stats) for operand in place.inputs]
    return f"took {say.listing([f'[{span}]' for span in spans])}, and " if spans else ""


def _facts(finding: Finding, names: Names, watch: Watch | None) -> Iterator[str]:
    origin = finding.origin
    if finding.damage:
        yield from _damage(finding, names, watch)
    elif origin is not None and origin.source in (Source.BORN, Source.WRITTEN):
        yield from _birth(origin, finding.fault, names)
        if origin.helper is not None and finding.argument is not None:
            yield f"that operation is inside torch's `{origin.helper}`"
    elif finding.setting is not None:
        key, value, _ = finding.setting
        yield f"`{key}` is {value} in the group that holds `{names.tensor(finding.state) or '?'}`"
    elif origin is not None and finding.phase == "input":
        stats = origin.values.stats
        what = f"`{finding.input_name}`" if finding.input_name else "a tensor that this line uses"
        yield f"{what} was non-finite when it arrived: it held {say.nonfinite(stats)}"


def _birth(origin: Origin, fault: Fault, names: Names) -> Iterator[str]:
    place, inner = origin.place, origin.derivative
    result = say.nonfinite(origin.values.stats)
    if fault in _LIMITED:
        top = torch.finfo(origin.values.dtype).max
        result += f"; {say.type_name(origin.values.dtype)} ends at {say.number(top)}"
        result += f" = exp({math.log(top):.2f})" if (inner or place).op == "exp" else ""
    if origin.source is Source.WRITTEN:
        yield f"`{place.op}` wrote it as a constant"
    elif inner is None:
        yield f"`{place.op}` {_took(place)}returned {result}"
    else:
        if place.output is not None:
            returned = say.span(place.output.stats)
            yield f"in forward, `{place.op}` {_took(place)}returned [{returned}]"
        where = f" at {_short(inner)}" if place.custom and inner.site != place.site else ""
        yield f"in its derivative, `{inner.op}`{where} {_took(inner)}returned {result}"
    if (mask := origin.from_mask) is None:
        return
    if mask.source is Source.WRITTEN:
        yield f"the inf was written on purpose, by `{mask.place.op}` at {_short(mask.place)}"
    else:
        holder = names.tensor(mask.state)
        yield f"the inf is a mask's, from {f'`{holder}`' if holder else 'before the step'}"


def _short(place: Place) -> str:
    return f"{os.path.basename(place.site.filename or '?')}:{place.site.lineno}"


def _damage(finding: Finding, names: Names, watch: Watch | None) -> Iterator[str]:
    tensor, state, stats = finding.damage[0]
    name = f"`{names.tensor(tensor)}`" if names.tensor(tensor) else "a parameter outside the model"
    holder = f"the optimizer's `{state}` for {name}" if state else name
    if finding.fault is Fault.NEGATIVE_VARIANCE:
        yield f"{holder} goes down to {say.number(stats.min)}, and `{finding.op}` takes its root"
        return
    when = (
        "after this step's update, and did not before"
        if finding.phase == "optimizer"
        else "before this step's update"
    )
    others = (
        f"; {say.count(len(finding.damage) - 1, 'other tensor')} too" if finding.damage[1:] else ""
    )
    yield f"{holder} held {say.nonfinite(stats)} {when}{others}"
    if finding.phase == "state" and watch is not None:
        if names.tensor(tensor) in watch.ledger.at_start and not state:
            yield "it held non-finite values from the first step on"
            return
        clean = watch.ledger.last_clean_sweep
        yield (
            "the state has not been found finite at any step"
            if clean is None
            else f"all of the state was finite at step {clean}; `every=1` finds the very step"
        )


def _reach(harm: Harm, watch: Watch, restored: Restored | None) -> Iterator[str]:
    if harm.sign is Sign.SKIP:
        yield (
            f"the loss scaler has been skipping steps; at step {harm.steps[watch]} its scale is "
            f"{say.number(harm.scale or 0)}, and no scale down to 2^-14 helps"
        )
        return
    if harm.sign is Sign.UPDATE and harm.gradient is not None:
        yield f"its gradient was [{say.span(harm.gradient)}]"
    if harm.sign in (Sign.UPDATE, Sign.STATE):
        return
    if harm.sign is Sign.CAPTURED:
        yield "it reached the loss, a gradient or a buffer; no weight was changed"
        return
    if harm.setting is not None:
        reach = say.count(len(harm.parameters), "parameter")
        yield f"the update damages {reach} if it runs{_fate_of_weights(harm, restored)}"
        return
    if harm.refusal is not None:
        error = harm.refusal.error
        yield f"it caused this {error.__name__}" if error else "the device is about to assert on it"
        return
    reached = []
    if harm.slot is not None and harm.recording is not None:
        stats = from_row(harm.recording.log.table.read()[harm.slot].tolist())
        what = "the loss" if harm.sign is Sign.LOSS else "the output of a call without gradients"
        what = (
            what.replace("the output", "a side output") if harm.sign is Sign.SIDE_OUTPUT else what
        )
        reached.append(f"{what} ({say.nonfinite(stats)})")
    if harm.parameters:
        reached.append(f"{len(harm.parameters)} of {say.count(len(harm.checked), 'gradient')}")
    if harm.buffers:
        one = f"the buffer `{harm.buffers[0].name}`"
        buffers = say.count(len(harm.buffers), "buffer") if harm.buffers[1:] else one
        reached.append(buffers + (" (restored)" if restored and restored.buffers else ""))
    yield f"it reached {say.listing(reached or ['other ranks'])}{_fate_of_weights(harm, restored)}"


def _fate_of_weights(harm: Harm, restored: Restored | None) -> str:
    if harm.recording is not None and harm.recording.weights_moved:
        return "; the weights had been moved earlier in this step"
    if restored is None or harm.sign in OUTPUT_SIGNS:
        return ""
    if restored.written and not restored.earlier_updates_stay:
        changed = say.listing([f"`{name}`" for name in restored.written])
        return f"; the update was not applied, but what the step itself wrote to {changed} stays"
    if restored.earlier_updates_stay:
        return "; this update was not applied, but earlier ones of the step were"
    return (
        "; the update was not applied"
        if restored.weights_are_damaged
        else "; no weight was changed"
    )


def _records(sightings: list[Sighting], names: Names) -> Iterator[str]:
    labels = [
        f"check `{subject}`"
        if isinstance(subject, str)
        else f"{role.value} of {names.phrase(subject)}"
        for role, subject, _ in sightings
    ]
    if sightings and (len(sightings) > 1 or sightings[0].role is Role.CHECK):
        yield "   = note: values seen during the step:"
        width = max(map(len, labels))
        for label, sighting in zip(labels, sightings, strict=True):
            yield f"             {label:{width}}  {say.span(sighting.stats)}"
