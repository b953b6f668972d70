"""The file that `Monitor.save` writes. docs/measurements.md explains its keys."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args, get_origin

from nancheck._files import Format, UnreadableFileError, from_float, to_float

_FORMAT = Format("history", 1, max_bytes=2**28)  # each module may take 10 kB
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
    try:
        return _read_fields(document, History)
    except ValueError as error:
        raise UnreadableFileError(path, f"it is a damaged history: {error}") from None


def _is(value: Any, kind: type[Item]) -> Item:
    if type(value) is not kind:
        wanted = {dict: "an object", list: "a list", str: "a string", int: "an integer"}
        raise ValueError(f"expected {wanted[kind]}; got {value!r:.40}")
    return value


def _at(parent: Any, key: str, kind: Any) -> Any:
    if key not in _is(parent, dict):
        raise ValueError(f"`{key}` is missing")
    try:
        return _read(parent[key], kind)
    except ValueError as error:
        raise ValueError(f"in `{key:.80}`, {error}") from None


def _read_fields(found: Any, kind: type[Item]) -> Item:
    """The annotations of the classes above are the file's schema. Every integer is a step."""
    return kind(**{key: _at(found, key, field) for key, field in kind.__annotations__.items()})


def _read(found: Any, kind: Any) -> Any:
    if kind is float:
        return to_float(found)
    if kind is int and not 0 <= _is(found, int) <= _MAX_STEP:
        raise ValueError(f"a step must be from 0 to 2^53; got {found!r:.40}")
    if kind in (int, str):
        return _is(found, kind)
    if get_origin(kind) is list:
        (item_kind,) = get_args(kind)
        return [_read(item, item_kind) for item in _is(found, list)]
    if get_origin(kind) is dict:
        return {name: _at(found, name, get_args(kind)[1]) for name in _is(found, dict)}
    return _points(found) if kind is Points else _read_fields(found, kind)


def _points(found: Any) -> Points:
    steps, values = _read_fields(found, Points)
    if len(steps) != len(values):
        raise ValueError(f"there are {len(steps)} steps but {len(values)} values")
    if steps != sorted(set(steps)):
        raise ValueError("the steps must rise")
    return Points(steps, values)
