"""Writes what a step did as data, so that another process can do it again."""

import weakref
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nancheck import _torch
from nancheck._capture.recording import notes_of
from nancheck._capture.tape import Call, Entry, Given, GradientOf, Kind, State, Value
from nancheck._capture.trees import attributes_of, is_object
from nancheck._files import Format, from_float, write_json
from nancheck._gradients import parameters_of
from nancheck._inventory import named_state
from nancheck._ops.pieces import is_plain
from nancheck._report import step_names
from nancheck._report.settings import PLAIN, settings_of
from nancheck._step.harm import Harm, Sign
from nancheck._step.watch import Watch

STEP = Format("step", 1, max_bytes=2**28)  # it holds the lists among a call's arguments
DEFAULT_LIMIT = 2**31
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_MAX_DEPTH = 16
_SHARDED = "the model is sharded in a way that one process could not replay"


class NotSaved(Exception):
    """The message completes "nancheck saves no tensors: ..."."""


def _tensor_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Such as a recurrent state that is carried from step to step."""

    def is_data(value: Any) -> bool:
        items = value if type(value) in (tuple, list) else [value]
        return bool(items) and all(type(item) is Tensor and is_plain(item) for item in items)

    return {name: value for name, value in attributes.items() if is_data(value)}


class StepSaver:
    def __init__(self, model: nn.Module, limit: int) -> None:
        self._limit = limit
        # What a run changes is state. The rest is the model's definition, which a fix may change.
        self._initial = weakref.WeakKeyDictionary(
            {module: settings_of(vars(module)) for module in model.modules()}
        )

    def encode(self, harm: Harm, watch: Watch) -> Callable[[Path], None]:
        """Return a function that writes it into a folder. Raises NotSaved."""
        if harm.refusal is not None:
            raise NotSaved("its step ended in an exception")
        if harm.sign in (Sign.UPDATE, Sign.SETTING) or (harm.damage and harm.damage[0].state):
            raise NotSaved("it lies in the optimizer's state or update, which are not saved")
        with _torch.without_torch_function(), torch.no_grad():
            encoder = _Encoder(watch, self._initial)
            document = STEP.stamp(encoder.step(harm, self._limit))
        _require_room(sum(t.numel() * t.element_size() for t in encoder.tensors), self._limit)

        # A copy, since a view would take along all the data that shares its memory.
        with _torch.without_torch_function():
            copies = [tensor.detach().to("cpu", copy=True) for tensor in encoder.tensors]

        def write(folder: Path) -> None:
            with (folder / "tensors.pt").open("wb") as file:
                torch.save(copies, file)
            write_json(folder / "step.json", document)

        return write


def _require_room(size: int, limit: int) -> None:
    if size > limit:
        raise NotSaved(
            f"they take {size} bytes, over the limit of {limit}; "
            "`save_tensors` also takes a limit in bytes"
        )


def _state_of(owner: Optimizer | nn.Module) -> list[State]:
    parameters = parameters_of(owner) if isinstance(owner, Optimizer) else owner.parameters()
    return [State(parameter) for parameter in parameters]


class _Unsaveable(Exception):
    """One entry is left out. A replay fails only if it needs that entry."""


class _Encoder:
    def __init__(self, watch: Watch, initial: "weakref.WeakKeyDictionary[nn.Module, Any]") -> None:
        assert watch.model is not None
        self.tensors: list[Tensor] = []
        self._watch, self._initial = watch, initial
        self._state = dict(named_state(watch.model))
        self._state_names = {id(tensor): name for name, tensor in self._state.items()}
        self._modules = {module: name for name, module in watch.named_modules()}
        self._values: dict[Value, int] = {}
        self._given: list[dict[str, Any]] = []
        self._foreign: dict[int, int] = {}

    def step(self, harm: Harm, limit: int) -> dict[str, Any]:
        recording, state = notes_of(harm.recording) if harm.recording else None, dict(self._state)
        before = recording.snapshot_of(self._watch) if recording else None
        for buffer, copy in zip(before.buffers, before.copies, strict=True) if before else ():
            self._state_names[id(buffer.tensor)] = buffer.name
            state[buffer.name] = copy
        whole = self._whole_weights(limit)
        vacant = [vacancy.name for vacancy in before.vacancies] if before else []
        document: dict[str, Any] = {
            "sign": harm.sign.name,
            "vacant": vacant,
            "state": {
                name: self._tensor(whole.get(id(tensor), tensor))
                for name, tensor in state.items()
                if name not in vacant
            },
            "frozen": [name for name, tensor in self._state.items() if not tensor.requires_grad],
        }
        if harm.sign is Sign.STATE:
            return document | {"damaged": self._state_names.get(id(harm.damage[0].tensor))}
        if recording is None or not any(isinstance(e, Call) for e in recording.tape.entries):
            raise NotSaved("no inputs were kept for its step")
        if recording.tape.over_limit:
            raise NotSaved(f"its inputs exceed replay_bytes={recording.tape.byte_limit}")
        entries = [self._entry(entry) for entry in recording.tape.entries]
        return document | {
            "outside": recording.outside,
            "on_accelerator": bool(self._watch.devices),
            "scale": None if harm.scale is None else from_float(harm.scale),
            "entries": entries,
            "given": self._given,
            "value": self._values.get(harm.value) if harm.value else None,
            "gradients": [n for p in harm.parameters if (n := self._state_names.get(id(p)))],
            "buffers": [buffer.name for buffer in harm.buffers],
        }

    def _whole_weights(self, limit: int) -> dict[int, Tensor]:
        """Those that are sharded, in host memory, by the id of the parameter."""
        watch, whole = self._watch, {}
        shards = [s for s in watch.shards or watch.find_shards() if s.group is not None or s.wrap]
        _require_room(sum(shard.nbytes for shard in shards), limit)
        for shard in shards:
            if watch.together is None or shard.wrap or id(shard.parameter) in whole:
                raise NotSaved(_SHARDED)
            weight = torch.empty(shard.shape, dtype=shard.dtype, device=shard.device)
            watch.together.fetch(shard, weight)
            whole[id(shard.parameter)] = weight.cpu()
        return whole

    def _tensor(self, tensor: Tensor) -> int:
        if _torch.is_dtensor(tensor):
            raise NotSaved(_SHARDED)
        if not (is_plain(tensor) or tensor.is_sparse):
            raise NotSaved(f"it uses a {type(tensor).__name__} that is no plain tensor")
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _entry(self, entry: Entry) -> dict[str, Any]:
        encoded: dict[str, Any] = {
            "kind": entry.kind.name,
            "filename": entry.site.filename,
            "lineno": entry.site.lineno,
            "grad": entry.modes.grad,
            "autocast": {device: str(dtype) for device, dtype in entry.modes.autocast.items()},
            "after_backward": entry.after_backward,
        }
        arguments = entry.arguments
        try:
            if isinstance(entry, Call):
                encoded |= self._call(entry)
            elif entry.kind is Kind.CLEAR:
                encoded["function"], arguments = "clear", ((_state_of(arguments[0][0]),), {})
            elif name := step_names.name_of_function(entry.function):
                encoded["function"] = name
            else:
                raise _Unsaveable(f"a call of {getattr(entry.function, '__name__', 'a module')}")
            encoded["arguments"] = self._encode(arguments)
        except _Unsaveable as what:
            return {"kind": entry.kind.name, "left_out": str(what)}
        if entry.random is not None:
            encoded["random"] = self._encode(entry.random.as_data())
        encoded["results"] = [
            [self._result_key(key), self._values.setdefault(value, len(self._values))]
            for key, value in entry.results.items()
        ]
        return encoded

    def _call(self, call: Call) -> dict[str, Any]:
        module: Any = call.function
        if module not in self._modules:
            raise _Unsaveable(f"a call of another model, a {type(module).__name__}")
        if call.borrows_weights:
            raise _Unsaveable("a call through `functional_call`")
        attributes = {}
        for inner, saved in call.attributes.items():
            now = {"training": saved} if isinstance(saved, bool) else settings_of(saved)
            first = self._initial.get(inner, {})
            changed = {k: v for k, v in now.items() if k == "training" or first.get(k, ...) != v}
            changed |= {} if isinstance(saved, bool) else _tensor_attributes(saved)
            if inner in self._modules:
                attributes[self._modules[inner]] = self._encode(changed)
        return {"module": self._modules[module], "attributes": attributes}

    def _result_key(self, key: Any) -> Any:
        """An index among the results or, for a module inside the call, which of its outputs."""
        if isinstance(key, int):
            return key
        visit, which = key
        return [self._modules.get(visit.module), visit.number, which]

    def _value(self, value: Value | Tensor) -> dict[str, Any]:
        if isinstance(value, GradientOf):
            return {"gradient": self._value(value.parameter)}
        if isinstance(value, State | Tensor):
            tensor = value if isinstance(value, Tensor) else value.tensor
            if id(tensor) in self._state_names:
                return {"state": self._state_names[id(tensor)]}
            if id(tensor) not in self._foreign:
                self._foreign[id(tensor)] = self._tensor(tensor)
            return {"parameter": self._foreign[id(tensor)], "requires_grad": tensor.requires_grad}
        if value not in self._values and isinstance(value, Given):
            tensor = value.tensor  # type: ignore[assignment]
            if tensor is None or value.version not in (None, _torch.version(tensor)):
                raise _Unsaveable("a large tensor that was overwritten during the step")
            flags = {
                name: getattr(value, name) for name in ("requires_grad", "is_leaf", "computed")
            }
            place = {"value": len(self._values), "device": tensor.device.type}
            self._given.append({**place, "tensor": self._tensor(tensor), **flags})
        return {"value": self._values.setdefault(value, len(self._values))}

    def _encode(self, item: Any, depth: int = 0) -> Any:
        def each(items: Any) -> list[Any]:
            return [self._encode(inner, depth + 1) for inner in items]

        if depth > _MAX_DEPTH:
            raise _Unsaveable("an argument that contains itself")
        if isinstance(item, np.generic):
            item = item.item()
        if type(item) is float:
            return item if (text := from_float(item)) == item else {"float": text}
        if type(item) in PLAIN:
            return item
        if isinstance(item, Value):
            return self._value(item)
        if isinstance(item, Tensor):
            return {"tensor": self._tensor(item), "from": item.device.type}
        if isinstance(item, np.ndarray) and item.dtype.kind in "biufc":
            return {"array": self._tensor(torch.from_numpy(item.copy()))}
        if isinstance(item, _TORCH_CONSTANTS):
            return {"constant": str(item)}
        if isinstance(item, torch.device):
            return {"device": item.type}
        if isinstance(item, slice):
            return {"slice": each((item.start, item.stop, item.step))}
        if isinstance(item, Optimizer):  # only its parameters matter before the update
            return self._encode(SimpleNamespace(param_groups=[{"params": _state_of(item)}]))
        if item is Ellipsis:
            return {"ellipsis": None}
        kind = step_names.name_of_type(type(item))
        if isinstance(item, list | tuple):
            encoded = {"list" if isinstance(item, list) else "tuple": each(item)}
            return {**encoded, "type": kind} if hasattr(item, "_fields") else encoded
        if type(item) is dict:
            return {"dict": each(item.items())}
        if isinstance(item, dict):
            attributes = each(attributes_of(item))
            return {"dict": each(item.items()), "type": kind, "attributes": attributes}
        if is_object(item):
            return {"object": each(attributes_of(item)), "type": kind}
        raise _Unsaveable(f"an argument of type {type(item).__name__}")
