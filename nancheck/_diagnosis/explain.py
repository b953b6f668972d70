"""Says what an origin amounts to: its phase, its kind of fault, and its place."""

import inspect
from dataclasses import replace
from typing import Any

from nancheck._capture.prelude import OtherModule
from nancheck._capture.recording import notes_of
from nancheck._capture.sites import Site
from nancheck._capture.tape import Call, Entry, Given, Kind
from nancheck._capture.trees import leaves, spell
from nancheck._diagnosis import faults
from nancheck._diagnosis.cure import modules_to_keep
from nancheck._diagnosis.domain import argument_at_fault
from nancheck._diagnosis.earlier import Earlier, behind
from nancheck._diagnosis.fallback import from_another_rank, from_records
from nancheck._diagnosis.finding import OF_A_DOMAIN, Fault, Finding
from nancheck._diagnosis.live import Stretch, reads_only_data
from nancheck._diagnosis.micro_batches import micro_batches, tags_for, tags_in_pipeline
from nancheck._diagnosis.origin import Float8Scale, Origin, Source
from nancheck._incident import Phase
from nancheck._ops.table import read_stats
from nancheck._step.adapter import NO_STAGE
from nancheck._step.damage import Damage
from nancheck._step.harm import Harm, Sign
from nancheck._step.watch import link_of


def from_origin(origin: Origin, harm: Harm) -> Finding:
    """For the replay of a watched step."""
    origin, fault = _blamed(origin)
    if fault is not None:
        finding = _negative_variance(origin) or _in_step(origin, fault, harm)
    elif origin.source is Source.STATE and (state := origin.state) is not None:
        damage = [Damage(state, None, origin.values.stats)]
        finding = Finding("state", faults.classify_state(state), state=state, damage=damage)
    elif origin.source is Source.GIVEN:
        finding = _from_input(origin, harm)
    elif origin.source is Source.RECEIVED:
        finding = from_another_rank()
    else:
        finding = _from_unseen_code(origin, harm)
    finding.origin, finding.repeats = finding.origin or origin, True
    entry = origin.given.source if origin.given else origin.place.entry
    if finding.phase not in ("clip", "state") and entry is not None:
        _place_in_step(finding, origin, entry, harm)
    if finding.origin is origin:
        finding.to_keep = modules_to_keep(harm, finding) or []
    if (scale := origin.float8_scale) is not None:
        _explain_scale(scale, finding)
    return finding


def _place_in_step(finding: Finding, origin: Origin, entry: Entry, harm: Harm) -> None:
    recording = notes_of(harm.recording)
    calls = (other for other in recording.tape.entries if isinstance(other, Call))
    is_stage = any(link_of(harm.steps, call.function) is not NO_STAGE for call in calls)
    parts = (
        _micro_batches_of_stage(recording.tape.entries, entry)
        if is_stage
        else micro_batches(recording.tape.entries)
    )
    number, part = next(((n, p) for n, p in enumerate(parts, 1) if entry in p), (0, []))
    if number and len(parts) > 1:
        before = recording.left_out
        finding.micro_batch = before + number, before + len(parts) if harm.checked else None
    finding.samples, finding.positions = origin.samples, origin.positions
    finding.batch_size, finding.tags = origin.batch_size, tags_for(entry, part) if part else {}
    if is_stage and number and origin.batch_size:
        finding.tags = tags_in_pipeline(
            recording.tape.entries, number, len(parts), origin.batch_size
        )
    if finding.origin is origin and finding.phase == "loss":
        finding.is_before_model = entry.after_backward


def _micro_batches_of_stage(entries: list[Entry], entry: Entry) -> list[list[Entry]]:
    """A pipeline's stage takes them in order, whenever its schedule has it run backward. A rank
    may have several stages, so this is for the one that `entry` follows."""
    found: dict[object, list[list[Entry]]] = {}
    current: list[Entry] = []
    for other in entries:
        if isinstance(other, Call):
            found.setdefault(other.function, []).append(current := [])
        if other.kind is not Kind.BACKWARD:
            current.append(other)
    return next((parts for parts in found.values() if any(entry in part for part in parts)), [])


def finding_for(origin: Origin) -> Finding:
    """For code that a LiveTracer has traced."""
    origin, fault = _blamed(origin)
    place, line = origin.place, _line(origin.place.site)
    if variance := _negative_variance(origin):
        finding = variance
    elif fault is not None:
        outside = place.entry.phase if isinstance(place.entry, Stretch) else None
        finding = _at_operation(origin, fault, outside)
        if place.op is None:
            finding.notes.append("the forward operation of this derivative was not traced")
    elif (state := origin.state) is not None:
        notes = ["it was already non-finite when this line read it"]
        finding = Finding("state", faults.classify_state(state), line, state=state, notes=notes)
    elif origin.source is Source.FOREIGN and reads_only_data(place):
        finding = Finding("input", Fault.BAD_DATA, line)
    else:
        notes = ["this line read it, and no traced operation wrote it"]
        finding = Finding(None, site=line, notes=notes)
    finding.origin, finding.samples = origin, origin.samples
    return finding


def _blamed(origin: Origin) -> tuple[Origin, Fault | None]:
    """The origin to report and, if it is an operation, the fault of that."""
    if origin.deliberate and not origin.values.stats.nan and origin.surfaced is not None:
        # An inf written on purpose is no origin, so blame what made it the whole result.
        values = origin.surfaced.output or origin.values
        return Origin(Source.BORN, origin.surfaced, values, from_mask=origin), Fault.MASKED_LABEL
    made = origin.source in (Source.BORN, Source.WRITTEN)
    return origin, faults.classify(origin) if made else None


def _explain_scale(scale: Float8Scale, finding: Finding) -> None:
    layer = "" if scale.site.module is None else f" of a {type(scale.site.module).__name__}"
    if scale.is_first:
        finding.notes.append(f"it was born in the float8 scale{layer}, whose data was finite")
    else:
        what = "saturated at 0" if scale.is_zero else "non-finite"
        finding.notes.append(
            f"the float8 scale{layer} was {what} because of it, and is not at fault"
        )


def _line(site: Site) -> Site:
    return site._replace(module=None)


def _at_operation(origin: Origin, fault: Fault, outside: Phase | None) -> Finding:
    """`outside` is the phase of forward code that runs in no module."""
    place = origin.place
    forward: Phase | None = "forward" if place.site.module is not None else outside
    phase: Phase | None = forward if origin.derivative is None else "backward"
    finding = Finding(phase, fault, place.site, place.op, argument=argument_at_fault(origin, fault))
    if (argument := finding.argument) and (given := argument.maker.given) and given.source:
        finding.argument = argument._replace(input_name=_input_name(given.source, given))
    if isinstance(other := place.entry.function, OtherModule):
        finding.notes.append(f"that was in a call of {other.name}, which is not watched")
    return finding


def _in_step(origin: Origin, fault: Fault, harm: Harm) -> Finding:
    place = origin.place
    if fault is Fault.CONSTANT and place.entry.kind is Kind.CLIP:
        fault = Fault.INFINITE_LIMIT
    clips = origin.derivative is None and _is_clipping(origin, place.entry, harm)
    finding = _at_operation(origin, fault, "clip" if clips else "loss")
    is_forward = finding.phase in ("forward", "loss")
    finding.was_discarded = is_forward and harm.loss_is_finite and fault in OF_A_DOMAIN
    if finding.was_discarded:
        finding.notes.append("the loss stayed finite, but the derivative used that result")
    if origin.state is not None and origin.derivative is not None:
        finding.state, finding.op = origin.state, origin.derivative.op
        finding.notes.append("it was born where this parameter's gradients are added up")
    elif place.op is None:
        finding.notes.append("the forward operation of the failing derivative was not identified")
    return finding


def _is_clipping(origin: Origin, entry: Entry, harm: Harm) -> bool:
    if harm.sign is not Sign.GRADIENT:
        return origin.touches_gradients
    entries = notes_of(harm.recording).tape.entries
    position = entries.index(entry)
    backwards = [index for index, other in enumerate(entries) if other.kind is Kind.BACKWARD]
    after_all = bool(backwards) and position > backwards[-1]
    return after_all or entry.kind is Kind.CLIP or origin.touches_gradients


def _negative_variance(origin: Origin) -> Finding | None:
    module = origin.place.site.module
    if module is None or not faults.may_read_a_variance(origin):
        return None
    if module.training and "norm" in (origin.place.op or ""):
        return None  # it used the batch's own variance
    for name, buffer in module.named_buffers(recurse=False):
        stats = read_stats([buffer])[0]
        if "var" in name and stats.min < 0:
            site = _line(origin.place.site)
            damage = [Damage(buffer, None, stats)]
            fault = Fault.NEGATIVE_VARIANCE
            return Finding("state", fault, site, origin.place.op, state=buffer, damage=damage)
    return None


def _from_input(origin: Origin, harm: Harm) -> Finding:
    given = origin.given
    entry = given.source if given and given.source else origin.place.entry
    site = _line(entry.site)
    if given is not None and (earlier := behind(given, notes_of(harm.recording))):
        return _from_earlier(earlier)
    if _is_clipping(origin, entry, harm):
        note = "it was in a tensor that this line applied to the gradients"
        return Finding("clip", site=site, notes=[note])
    if entry.kind is Kind.BACKWARD:
        note = "it was in the gradient that this line gave to backward, which was computed earlier"
        return Finding(None, site=site, notes=[note])
    if entry.site.module is not None and isinstance(entry, Call):
        note = "it was in this line's arguments, which come from the batch or from the lines above"
        return Finding(None, site=site, notes=[note])
    name = None if given is None else _input_name(entry, given)
    return Finding("input", Fault.BAD_DATA, site, input_name=name)


def _from_earlier(earlier: Earlier) -> Finding:
    if earlier.finding is not None:
        note = "an earlier call without gradients returned it"
        return replace(earlier.finding, notes=[*earlier.finding.notes, note])
    assert earlier.origin is not None
    origin, fault = _blamed(earlier.origin)
    if fault is not None:
        finding = _at_operation(origin, fault, "loss")
    else:
        assert origin.state is not None
        damage = [Damage(origin.state, None, origin.values.stats)]
        fault, site = faults.classify_state(origin.state), _line(origin.place.site)
        finding = Finding("state", fault, site, state=origin.state, damage=damage)
    finding.origin, finding.is_before_model = origin, True
    return finding


def _input_name(entry: Entry, given: Given) -> str | None:
    if not isinstance(entry, Call):
        return None
    module: Any = entry.function
    args, kwargs = entry.arguments
    try:
        arguments = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        arguments = {"args": args, **kwargs}
    for name, argument in arguments.items():
        for path, leaf in leaves(argument, objects=True, stop_at=Given):
            if leaf is given:
                return name + spell(path)
    return None


def _from_unseen_code(origin: Origin, harm: Harm) -> Finding:
    site = origin.place.site
    if origin.given is not None:
        what = "code that it does not see (compiled, scripted, or outside with outside=False)"
        return from_records(harm, f"the value came to nancheck from {what}")
    if origin.source is Source.FOREIGN:
        note = "this line read it from a tensor that is no input, parameter or buffer of the model"
        return Finding(None, site=_line(site), notes=[note])
    note = "no torch operation wrote it: a custom kernel did, or the memory was never written"
    if origin.stayed_in_module and origin.place.entry.kind is Kind.CALL:
        return Finding("forward", site=Site(module=site.module), notes=[note])
    return Finding(None, site=_line(site), notes=[f"{note}; this line read it"])
