"""Reads a saved step back as a recording of the given model. See step_saving.py."""

import pickle
import zipfile
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nancheck._capture.context import Modes, RandomState
from nancheck._capture.recording import Recording
from nancheck._capture.sites import Site
from nancheck._capture.tape import Call, Entry, Given, GradientOf, Kind, State, Value
from nancheck._capture.trees import assemble
from nancheck._files import UnreadableFileError, to_float
from nancheck._inventory import named_state
from nancheck._report import step_names
from nancheck._report.settings import with_settings
from nancheck._step.harm import Harm, Sign
from nancheck._step.records import Visit
from nancheck._step.watch import Watch

_QUALIFIERS = ("type", "attributes", "from")


def read_tensors(path: Path) -> list[Tensor]:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise UnreadableFileError(path, "it is cut short, or is no file of torch.save")
            with zipfile.ZipFile(file) as archive:
                if archive.testzip() is not None:
                    raise UnreadableFileError(path, "it is damaged: a checksum does not match")
            file.seek(0)
            tensors = torch.load(file, map_location="cpu", weights_only=True)
    except OSError as error:
        raise UnreadableFileError(path, error.strerror or str(error)) from None
    except pickle.UnpicklingError:
        raise UnreadableFileError(path, "it holds objects other than tensors") from None
    except (RuntimeError, EOFError, zipfile.BadZipFile) as error:
        raise UnreadableFileError(path, f"torch cannot load it ({error!s:.200})") from None
    if type(tensors) is not list or not all(type(tensor) is Tensor for tensor in tensors):
        raise UnreadableFileError(path, "it is not the list of tensors that nancheck writes")
    return tensors


class Decoder:
    """Raises KeyError, TypeError and the like for a document that nancheck did not write."""

    def __init__(self, document: dict[str, Any], tensors: list[Tensor], watch: Watch) -> None:
        assert watch.model is not None
        self.left_out: list[str] = []
        self._document, self._tensors, self._watch = document, tensors, watch
        self._state, self._modules = dict(named_state(watch.model)), dict(watch.named_modules())
        self._device = watch.devices[0] if watch.devices else torch.device("cpu")
        self._given = {given["value"]: given for given in document["given"]}
        self._values: dict[int, Value] = {}
        self._foreign: dict[int, Tensor] = {}
        self._recording = Recording(watch)
        self._entry: Entry

    def harm(self, step: int) -> Harm:
        document, recording = self._document, self._recording
        recording.include(self._watch, self._watch.buffers)
        recording.outside = bool(document["outside"])
        recording.log.scale = None if document["scale"] is None else to_float(document["scale"])
        for saved in document["entries"]:
            if (entry := self._read_entry(saved)) is not None:
                recording.tape.append(entry)
        harm = Harm(Sign[document["sign"]], {self._watch: step}, recording)
        harm.value = self._values.get(document["value"])
        harm.parameters = [self._state[name] for name in document["gradients"]]
        harm.checked = [p for p in self._watch.parameters() if p.requires_grad]
        harm.buffers = [b for b in self._watch.buffers.all() if b.name in document["buffers"]]
        return harm

    def _read_entry(self, saved: dict[str, Any]) -> Entry | None:
        if "left_out" in saved:
            self.left_out.append(str(saved["left_out"]))
            return None
        filename, lineno = saved["filename"], saved["lineno"]
        site = Site(str(filename), int(lineno)) if filename is not None else Site()
        entry: Entry
        if saved["kind"] == Kind.CALL.name:
            entry = self._call(saved, site)
        elif function := step_names.function_named(saved["function"]):
            entry = Entry(Kind[saved["kind"]], function, site)
        else:
            self.left_out.append(f"{saved['function']:.80}, which is not available here")
            return None
        self._entry, entry.after_backward = entry, bool(saved["after_backward"])
        autocast = {self._place(d).type: _constant(t) for d, t in saved["autocast"].items()}
        entry.modes = Modes(bool(saved["grad"]), autocast)
        entry.arguments = self._decode(saved["arguments"])
        if "random" in saved:
            watch, data = self._watch, self._decode(saved["random"])
            entry.random = RandomState.from_data(data, watch.devices, watch.generators)
        for key, number in saved["results"]:
            entry.results[self._result_key(key)] = self._values[number] = Value(entry)
        return entry

    def _call(self, saved: dict[str, Any], site: Site) -> Call:
        module = self._module(saved["module"])
        links = any(not isinstance(key, int) for key, _ in saved["results"])
        call = Call(module, site, deep=False, links=links)
        for name, attributes in saved["attributes"].items():
            if (inner := self._modules.get(name)) is not None:
                call.attributes[inner] = with_settings(vars(inner), self._decode(attributes))
        return call

    def _module(self, name: str) -> nn.Module:
        if name not in self._modules:
            raise UnfitModelError(f"it has no module {name!r:.80}, which the step called")
        return self._modules[name]

    def _result_key(self, key: Any) -> Hashable:
        if isinstance(key, int):
            return key
        name, number, which = key
        return Visit.of(self._entry, self._modules.get(name), number), which  # type: ignore[arg-type]

    def _place(self, device_type: str) -> torch.device:
        """What was on an accelerator goes wherever the model is."""
        was_on_host = device_type == "cpu" and self._document.get("on_accelerator")
        return torch.device("cpu") if was_on_host else self._device

    def _value(self, item: dict[str, Any]) -> Value:
        value: Value
        if "gradient" in item:
            of = self._value(item["gradient"])
            value = GradientOf(of.tensor if isinstance(of, State) else of)
            self._recording.tape.uses_gradients = True
        elif "state" in item:
            value = State(self._state[item["state"]])
        elif "parameter" in item:
            index = item["parameter"]
            whole = nn.Parameter(self._tensors[index].to(self._device), item["requires_grad"])
            value = State(self._foreign.setdefault(index, whole))
        else:
            if (number := item["value"]) not in self._values:
                given = self._given.get(number)
                self._values[number] = Value(None) if given is None else self._read_given(given)
            value = self._values[number]
        value.last_use = self._entry
        return value

    def _read_given(self, saved: dict[str, Any]) -> Given:
        tensor = self._tensors[saved["tensor"]].to(self._place(saved["device"]))
        given = Given(self._entry, tensor, bool(saved["computed"]))
        given.tensor = tensor
        given.requires_grad, given.is_leaf = bool(saved["requires_grad"]), bool(saved["is_leaf"])
        return given

    def _decode(self, item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        if item.keys() & {"value", "state", "parameter", "gradient"}:
            return self._value(item)
        ((tag, content),) = ((k, v) for k, v in item.items() if k not in _QUALIFIERS)
        if tag == "tensor":
            return self._tensors[content].to(self._place(item["from"]))
        if tag == "array":
            return self._tensors[content].numpy()
        if tag in ("float", "constant", "device", "ellipsis"):
            readers = {"float": to_float, "constant": _constant, "device": self._place}
            return Ellipsis if tag == "ellipsis" else readers[tag](content)
        items = [self._decode(inner) for inner in content]
        if tag == "slice":
            return slice(*items)
        base = {"list": list, "tuple": tuple, "dict": dict, "object": object}[tag]
        kind = step_names.container_named(*item["type"], base) if "type" in item else base  # type: ignore[call-arg]
        attributes = items if tag == "object" else map(self._decode, item.get("attributes", ()))
        return assemble(kind, [] if tag == "object" else items, list(attributes))


class UnfitModelError(Exception):
    """The model is not the one that the step was saved from."""


def _constant(name: str) -> Any:
    value = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        raise ValueError(f"{name!r:.40} is no type, layout or memory format")
    return value
