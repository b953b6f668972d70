"""The numbers and strings of a module that a run may change, such as an annealed temperature.

They are its attributes, and those one level further in: `config.temperature`, `weights[0]`.
"""

import re
from typing import Any

from torch import Tensor

from nancheck._capture.trees import Copier, assemble, attributes_of, is_object, set_attributes

PLAIN = (bool, int, float, str, type(None))
_MAX_ITEMS = 1000  # more are a log or a vocabulary
_INNER = re.compile(r"(\w+)(?:\.(.*)|\[(.*)\])", re.DOTALL)


def settings_of(attributes: dict[str, Any]) -> dict[str, Any]:
    found = dict(attributes)
    for name, value in attributes.items():
        if _holds_settings(value):
            found |= {f"{name}.{key}": item for key, item in attributes_of(value)}
            found |= {f"{name}[{key}]": item for key, item in _items_of(value).items()}
    return {path: value for path, value in found.items() if type(value) in PLAIN}


def with_settings(attributes: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Whatever gets a change is copied first."""
    found = dict(attributes)
    for path, setting in changes.items():
        if (inner := _INNER.fullmatch(path)) is None:
            found[path] = setting
        elif _holds_settings(holder := found.get(inner[1])):
            found[inner[1]] = _changed(holder, inner[2], inner[3], setting)
    return found


def _is_sequence(value: Any) -> bool:
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_fields")
    return type(value) in (list, tuple) or is_named_tuple


def _holds_settings(value: Any) -> bool:
    if isinstance(value, dict) or _is_sequence(value):
        return len(value) <= _MAX_ITEMS
    return is_object(value) and not callable(value)


def _items_of(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return {key: item for key, item in dict.items(value) if type(key) is str}
    return {str(index): item for index, item in enumerate(value)} if _is_sequence(value) else {}


def _changed(holder: Any, attribute: str | None, key: str, setting: Any) -> Any:
    if attribute is None and _is_sequence(holder):
        items = [setting if index == key else item for index, item in _items_of(holder).items()]
        return assemble(type(holder), items, attributes_of(holder))
    if is_object(holder):
        holder = assemble(type(holder), [], attributes_of(holder))
    else:
        holder = Copier(Tensor, lambda tensor, _: tensor).copy(holder)
    if attribute is not None:
        set_attributes(holder, [(attribute, setting)])
    elif isinstance(holder, dict):
        holder[key] = setting
    return holder
