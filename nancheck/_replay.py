"""nancheck.replay."""

import os
from collections.abc import Container, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nancheck import _inventory as inventory
from nancheck import _torch
from nancheck._adapters.wrappers import unwrap
from nancheck._capture.recording import notes_of
from nancheck._capture.tape import Call
from nancheck._diagnosis import search
from nancheck._diagnosis.diagnose import diagnose
from nancheck._diagnosis.explain import from_origin
from nancheck._diagnosis.finding import Finding
from nancheck._diagnosis.origin import Source
from nancheck._diagnosis.replay import HarmNotRepeated
from nancheck._diagnosis.sandbox import Unavailable
from nancheck._files import UnreadableFileError
from nancheck._hooks.function_mode import ModeHidden
from nancheck._hooks.threads import machine
from nancheck._incident import Incident
from nancheck._monitor import Monitor, uninstall
from nancheck._recovery.policy import Action, Strikes
from nancheck._recovery.snapshots import Snapshots
from nancheck._refusals import expect
from nancheck._report.step_loading import Decoder, UnfitModelError, read_tensors
from nancheck._report.step_saving import STEP
from nancheck._report.stored import read_incident
from nancheck._report.text import build_incident
from nancheck._step.buffer_set import BufferSet
from nancheck._step.coverage import quoted
from nancheck._step.damage import find_damage
from nancheck._step.harm import Harm, Sign
from nancheck._step.state import Step
from nancheck._step.watch import Settings, Watch
from nancheck._wording import as_text, listing

_MALFORMED = (AttributeError, IndexError, KeyError, RecursionError, TypeError, ValueError)


def replay(incident_directory: str | os.PathLike[str], model: nn.Module) -> Incident | None:
    """Run the step of a saved incident again, and return the incident, or None if it is gone.

    The folder must have been written with `save_tensors=True`. The model gets the saved weights
    and buffers only while this runs, and its code may have changed since: None shows that a fix
    works. A step that cannot be run again raises a ValueError that says why.
    """
    expect("nancheck.replay", "incident_directory", "a path", incident_directory, str | os.PathLike)
    expect("nancheck.replay", "model", "a torch.nn.Module", model, nn.Module)
    folder, model = Path(incident_directory).expanduser(), unwrap(model)
    original, absence = read_incident(folder)
    if absence is not None or not (folder / "step").is_dir():
        reason = absence or "they were removed, or the run could not finish writing them"
        raise _failure(f"{folder} holds no tensors: {reason}")
    path = folder / "step/step.json"
    document, tensors = STEP.read(path), read_tensors(folder / "step/tensors.pt")

    with ModeHidden(), ExitStack() as undo:
        try:
            replaced = _lend_state(model, document, tensors, undo)
            # It judges nothing, beside any that the model has, and gives the replay its probes.
            watch = Monitor(
                model, Settings(), Action.WARN, Strikes(0), Snapshots(1, 0), None
            )._watch
            undo.callback(uninstall, watch)
            harm, left_out = _read_harm(document, tensors, watch, original.step)
        except UnfitModelError as error:
            message = f"this is not the model that {folder} was saved from: {error}"
            raise _failure(message) from None
        except _MALFORMED as error:
            cause = f"it is damaged, or does not go with tensors.pt ({error!r:.200})"
            raise UnreadableFileError(path, cause) from None
        if harm.recording is not None:
            undo.callback(machine.release, harm.recording)
        try:
            finding = _finding_for(harm)
        except Unavailable as reason:
            without = f"; it was saved without {left_out[0]}" if left_out else ""
            raise _failure(f"the step cannot be replayed: {reason}{without}") from None
        if finding is None:
            return None
        if finding.origin is not None and finding.origin.source is Source.BORN:
            finding.is_from_file = not isinstance(finding.origin.place.entry, Call)
        if harm.recording is not None:
            replaced += _replaced_attributes(harm.recording, watch)
        finding.notes += _notes_on_what_was_saved(finding, original, replaced)
        return replace(build_incident(harm, finding, watch), rank=original.rank)


def _notes_on_what_was_saved(
    finding: Finding, original: Incident, replaced: list[str]
) -> Iterator[str]:
    """Each is a reason why a fix that works may not show."""
    if finding.phase == "input" and original.phase not in ("input", None):
        yield "it was born before the model, and only its result was saved, so no edit is seen"
    if finding.is_from_file:
        yield "that operation is outside `forward`, so it ran as it was saved, whatever you edited"
    if replaced:
        yield f"the step ran with the saved {quoted(replaced)}, and your model has other values"


def _replaced_attributes(step: Step, watch: Watch) -> list[str]:
    calls = (entry for entry in notes_of(step).tape.entries if isinstance(entry, Call))
    saved = {module: found for call in calls for module, found in call.attributes.items()}
    return [
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in watch.named_modules()
        if isinstance(attributes := saved.get(module), dict)
        for name, value in attributes.items()
        if isinstance(value, Tensor) and _differs(vars(module).get(name), value)
    ]


def _differs(own: object, saved: Tensor) -> bool:
    return isinstance(own, Tensor) and not torch.equal(own.to(saved), saved)


def _failure(message: str) -> ValueError:
    return ValueError(as_text(f"nancheck.replay: {message}"))


def _lend_state(
    model: nn.Module, document: dict[str, Any], tensors: list[Tensor], undo: ExitStack
) -> list[str]:
    """Return the buffers that differ, and that no checkpoint would have replaced."""
    saved = {name: tensors[index] for name, index in document["state"].items()}
    _match_vacancies(model, saved, document.get("vacant", ()), undo)
    own = dict(inventory.named_state(model))
    parameters = {name for name, tensor in own.items() if isinstance(tensor, nn.Parameter)}
    if lacking := sorted(saved.keys() - own.keys()):
        raise UnfitModelError(f"it lacks {listing(lacking)}")
    if extra := sorted(parameters - saved.keys()):
        raise UnfitModelError(f"it also has {listing(extra)}")
    unsaved = {b.name for b in BufferSet(list(model.named_modules())).all() if not b.persistent}
    replaced = []
    for name, values in saved.items():
        tensor = own[name]
        if _torch.is_dtensor(tensor) or tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            raise UnfitModelError(f"its {name} is sharded, lazy or on the meta device")
        if name in parameters and tensor.shape != values.shape:
            raise UnfitModelError(f"its {name} is {list(tensor.shape)}, not {list(values.shape)}")
        replaced += [name] if name in unsaved and _differs(tensor, values) else []
        undo.callback(setattr, tensor, "data", tensor.data)
        tensor.data = values.to(tensor.device)
        if name in parameters and tensor.is_floating_point():
            undo.callback(tensor.requires_grad_, tensor.requires_grad)
            tensor.requires_grad_(name not in document["frozen"])
    return replaced


def _match_vacancies(
    model: nn.Module, saved: dict[str, Tensor], vacant: Container[str], undo: ExitStack
) -> None:
    """A buffer that is registered as None may have been filled in one model and not the other."""
    device = next((parameter.device for parameter in model.parameters()), None)
    for prefix, module in model.named_modules():
        owner = _torch.buffers_of(module)
        for key, tensor in list(owner.items()) if isinstance(owner, dict) else ():
            name = inventory.clean_name(f"{prefix}.{key}".lstrip("."))
            undo.callback(owner.__setitem__, key, tensor)
            if name in vacant:
                owner[key] = None
            elif tensor is None and name in saved:
                owner[key] = saved[name].to(device)


def _read_harm(
    document: dict[str, Any], tensors: list[Tensor], watch: Watch, step: int
) -> tuple[Harm, list[str]]:
    if document["sign"] == Sign.STATE.name:
        assert watch.model is not None
        state = dict(inventory.named_state(watch.model))
        damage = find_damage([state[name] for name in state if name == document["damaged"]], ())
        return Harm(Sign.STATE, {watch: step}, damage=damage), []
    decoder = Decoder(document, tensors, watch)
    return decoder.harm(step), decoder.left_out


def _finding_for(harm: Harm) -> Finding | None:
    if harm.sign is Sign.STATE:
        return diagnose(harm, ()) if harm.damage else None
    harm.is_saved = True
    origin = None
    try:
        origin = search.find_origin(harm)
    except HarmNotRepeated:
        if harm.sign is Sign.LOSS and harm.parameters:
            # A fix may leave the loss finite and its gradients not.
            harm.sign = Sign.GRADIENT if harm.scale is None else Sign.SKIP
            harm.value = None
            return _finding_for(harm)
    return None if origin is None else from_origin(origin, harm)
