"""The file that `Monitor.save` writes. docs/measurements.md explains its keys."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from nancheck._files import Format, UnreadableFileError, from_float, to_float

_FORMAT = Format("history", 1)
_MAX_STEP = 2**53
Item = TypeVar("Item")


class Points(NamedTuple):
    steps: list[int]
    values: list[float]


class Mark(NamedTuple):
    step: int
    text: str


@dataclass
class History:
    model: str  # its class
    unit: str  # "step", or "call" where nothing trains
    grad_norm: Points  # before clipping
    loss: Points
    loss_scale: Points
    skipped: list[int]
    nonfinite: list[int]  # steps whose gradient norm was
    headroom: dict[str, Points]  # by module
    incidents: list[Mark]
    warnings: list[Mark]

    def document(self) -> dict[str, Any]:
        content = {field.name: getattr(self, field.name) for field in fields(self)}
        for key in ("grad_norm", "loss", "loss_scale"):
            content[key] = _written(content[key], 7)
        content["headroom"] = {name: _written(p, 3) for name, p in self.headroom.items()}
        for key in ("incidents", "warnings"):
            content[key] = [mark._asdict() for mark in content[key]]
        return _FORMAT.stamp(content)


def _written(points: Points, digits: int) -> dict[str, Any]:
    values = [from_float(float(f"{value:.{digits}g}")) for value in points.values]
    return {"steps": list(points.steps), "values": values}


def read_history(path: Path) -> History:
    """Raises UnreadableFileError."""
    document = _FORMAT.read(path)
    readers: dict[str, Callable[[Any], Any]] = {
        "model": _text,
        "unit": _text,
        "grad_norm": _points,
        "loss": _points,
        "loss_scale": _points,
        "skipped": _steps,
        "nonfinite": _steps,
        "headroom": lambda found: {name: _at(found, name, _points) for name in _is(found, dict)},
        "incidents": _marks,
        "warnings": _marks,
    }
    try:
        return History(**{key: _at(document, key, read) for key, read in readers.items()})
    except ValueError as error:
        raise UnreadableFileError(path, f"it is a damaged history: {error}") from None


def _is(value: Any, kind: type[Item]) -> Item:
    if type(value) is not kind:
        wanted = {dict: "an object", list: "a list", str: "a string", int: "an integer"}
        raise ValueError(f"expected {wanted[kind]}; got {value!r:.40}")
    return value


def _at(parent: Any, key: str, read: Callable[[Any], Item]) -> Item:
    if key not in _is(parent, dict):
        raise ValueError(f"`{key}` is missing")
    try:
        return read(parent[key])
    except ValueError as error:
        raise ValueError(f"in `{key:.80}`, {error}") from None


def _text(value: Any) -> str:
    return _is(value, str)


def _step(value: Any) -> int:
    if not 0 <= _is(value, int) <= _MAX_STEP:
        raise ValueError(f"a step must be from 0 to 2^53; got {value!r:.40}")
    return int(value)


def _steps(found: Any) -> list[int]:
    return [_step(value) for value in _is(found, list)]


def _points(found: Any) -> Points:
    steps = _at(found, "steps", _steps)
    values = _at(found, "values", lambda values: [to_float(v) for v in _is(values, list)])
    if len(steps) != len(values):
        raise ValueError(f"there are {len(steps)} steps but {len(values)} values")
    if steps != sorted(set(steps)):
        raise ValueError("the steps must rise")
    return Points(steps, values)


def _marks(found: Any) -> list[Mark]:
    return [Mark(_at(mark, "step", _step), _at(mark, "text", _text)) for mark in _is(found, list)]
