"""Finds and replaces the tensors in whatever modules take and return."""

import copy
import dataclasses
import enum
import io
import logging
import random
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nancheck import _torch
from nancheck._ops import binary

# An argument may be a trainer that reaches everything. Beyond these limits, objects are shared.
_MAX_DEPTH = 8
_MAX_OBJECTS = 1000
_MAX_ARRAY_BYTES = 2**20
_MAX_TYPES = 1024
_MIN_BULK = 16
_ITEM_BYTES = 32  # a number's object, and the pointer to it
_NUMBERS = (int, float, np.number, np.bool_)

_SHARED = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.Size,
    type,
    enum.Enum,
    logging.Logger,
    types.ModuleType,
)


# Written in C, hold no tensors worth finding, and change when they are used.
_DUPLICATED = (deque, set, random.Random, np.random.Generator, np.random.RandomState)
PLAIN_ATOMS = frozenset([type(None), bool, int, float, str, torch.dtype, torch.device])


class _Shape(enum.IntEnum):
    ATOM = enum.auto()
    ITERATOR = enum.auto()
    SEQUENCE = enum.auto()
    DICT = enum.auto()
    DATACLASS = enum.auto()
    OBJECT = enum.auto()


def _classify(kind: type) -> _Shape:
    if issubclass(kind, _SHARED):
        return _Shape.ATOM
    if issubclass(kind, list | tuple):
        return _Shape.SEQUENCE
    if issubclass(kind, dict):
        return _Shape.DICT
    if hasattr(kind, "__next__") and not issubclass(kind, io.IOBase):
        return _Shape.ITERATOR
    if hasattr(kind, "__del__"):
        return _Shape.ATOM  # a copy would release what the original still needs
    try:
        blank = _blank(kind)
    except TypeError:
        return _Shape.ATOM  # written in C: its state is not in its attributes
    if dataclasses.is_dataclass(kind):
        return _Shape.DATACLASS
    return _Shape.OBJECT if _has_dict(blank) or _slots_of(kind) else _Shape.ATOM


def _blank(kind: type) -> Any:
    """An instance, made without running any of the user's code."""
    namespace: Any = types.SimpleNamespace
    return namespace.__new__(kind) if issubclass(kind, namespace) else object.__new__(kind)


def _has_dict(value: object) -> bool:
    return type(value).__dictoffset__ != 0


def _find_slots(kind: type) -> tuple[types.MemberDescriptorType, ...]:
    members = (m for base in kind.__mro__ if "__slots__" in vars(base) for m in vars(base).values())
    return tuple(member for member in members if isinstance(member, types.MemberDescriptorType))


class _Remembered(dict[type, Any]):
    """But not for modules: a parametrized one has a class of its own, which holds its weights."""

    def __init__(self, find: Callable[[type], Any]) -> None:
        self._find = find

    @_torch.never_compiled
    def __missing__(self, kind: type) -> Any:
        if len(self) >= _MAX_TYPES:
            self.clear()
        found = self._find(kind)
        return found if issubclass(kind, torch.nn.Module) else self.setdefault(kind, found)


_shape_of: Callable[[type], _Shape] = _Remembered(_classify).__getitem__
_slots_of: Callable[[type], tuple[Any, ...]] = _Remembered(_find_slots).__getitem__


def _outline_of(kind: type) -> tuple[_Shape, bool]:
    """For `csrc/trees.cpp`: the shape, and whether it can share or copy one by itself."""
    if (shape := _shape_of(kind)) is _Shape.ATOM:
        return shape, kind not in (np.ndarray, torch.Generator, *_DUPLICATED)
    is_special = _slots_of(kind) or issubclass(kind, (types.SimpleNamespace, *_DUPLICATED))
    is_special = is_special and kind is not types.SimpleNamespace
    is_open = shape >= _Shape.DATACLASS or issubclass(kind, OrderedDict)
    return shape, is_open and bool(kind.__dictoffset__) and not is_special


def attributes_of(value: object) -> list[tuple[str, Any]]:
    found = list(object.__getattribute__(value, "__dict__").items()) if _has_dict(value) else []
    for slot in _slots_of(type(value)):
        try:
            found.append((slot.__name__, slot.__get__(value)))
        except AttributeError:
            continue  # never assigned
    return found


def is_object(value: object) -> bool:
    """Whether its attributes are all that there is to it."""
    return _shape_of(type(value)) in (_Shape.OBJECT, _Shape.DATACLASS)


def assemble(kind: type, items: list[Any], attributes: list[tuple[str, Any]]) -> Any:
    """A container or object, made without running any of the user's code."""
    result: Any
    if issubclass(kind, tuple):
        result = tuple.__new__(kind, items)
    elif issubclass(kind, list):
        result = list.__new__(kind)
        list.extend(result, items)
    elif issubclass(kind, dict):
        base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
        result = base.__new__(kind)
        for key, item in items:
            base.__setitem__(result, key, item)
    else:
        result = _blank(kind)
    set_attributes(result, attributes)
    return result


def set_attributes(target: Any, attributes: Iterable[tuple[str, Any]]) -> None:
    if not _slots_of(type(target)) and _has_dict(target):
        object.__getattribute__(target, "__dict__").update(attributes)
        return
    slots = {slot.__name__: slot for slot in _slots_of(type(target))}
    for name, value in attributes:
        if name in slots:
            slots[name].__set__(target, value)
        elif _has_dict(target):
            object.__getattribute__(target, "__dict__")[name] = value


def _items(value: dict[Any, Any]) -> Iterable[tuple[Any, Any]]:
    return OrderedDict.items(value) if isinstance(value, OrderedDict) else dict.items(value)


def leaves(
    tree: Any, *, objects: bool = False, stop_at: type = Tensor
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield (path, leaf), depth first. Plain objects are entered only on request."""
    pending: list[tuple[tuple[Any, ...], Any]] = [((), tree)]
    entered: set[int] = set()
    while pending:
        path, value = pending.pop()
        shape = _Shape.ATOM if isinstance(value, stop_at) else _shape_of(type(value))
        if shape is _Shape.OBJECT and (not objects or len(entered) > _MAX_OBJECTS):
            shape = _Shape.ATOM
        if shape in (_Shape.ATOM, _Shape.ITERATOR) or len(path) == _MAX_DEPTH:
            yield path, value
        elif id(value) not in entered:
            entered.add(id(value))
            if shape is _Shape.SEQUENCE:
                children = [((*path, [index]), item) for index, item in enumerate(value)]
            elif shape is _Shape.DICT:
                children = [((*path, [key]), item) for key, item in _items(value)]
            else:
                children = [((*path, name), item) for name, item in attributes_of(value)]
            pending += reversed(children)


def spell(path: tuple[Any, ...]) -> str:
    """A path as it would be written in Python, such as ['readings'][1].values."""
    return "".join(repr(step) if isinstance(step, list) else f".{step}" for step in path)


def _tensors_in(tree: Any, objects: bool = False, limit: int = sys.maxsize) -> list[Tensor]:
    found = (leaf for _, leaf in leaves(tree, objects=objects) if isinstance(leaf, Tensor))
    return list(islice(found, limit))


if not binary.missing:
    binary.module.attach_trees(
        _Remembered(_outline_of).__getitem__, attributes_of, _MAX_DEPTH, _MAX_OBJECTS, _ITEM_BYTES
    )
tensors_in = _tensors_in if binary.missing else binary.module.tensors_in


def _are_numbers(items: Any) -> bool:
    """A long run of them, such as an index, is not to be walked in Python."""
    kinds = set(map(type, items))
    return kinds <= PLAIN_ATOMS or all(issubclass(kind, _NUMBERS) for kind in kinds)


class _Untouchable(Iterator[Any]):
    """Stands in for an iterator, which can be neither copied nor rewound."""

    def __next__(self) -> Any:
        raise RuntimeError("a replay must not advance an iterator")


class Borrowed:
    """Stands in for an array that there was no room to keep. Its owner may still have it."""

    __slots__ = ("_array", "_otherwise")

    def __init__(self, array: Any, otherwise: object) -> None:
        self._array, self._otherwise = weakref.ref(array), otherwise

    def get(self) -> Any:
        return self._otherwise if (array := self._array()) is None else array


def _copy_array(array: Any) -> tuple[Any, int]:
    """With the bytes that it keeps alive. A large one is only made read-only."""
    whole = array.base.nbytes if isinstance(array.base, np.ndarray) else array.nbytes
    if array.nbytes <= _MAX_ARRAY_BYTES or whole > 2 * array.nbytes:
        return array.copy(), array.nbytes
    return np.broadcast_to(array, array.shape), whole


class Copier:
    """Copies a tree's structure, and passes each leaf of one type through a function.

    The function also learns whether the leaf lies inside a plain object, such as a KV cache.
    What is shared in the original is shared in the copy. `admit` gets each array and each long
    list of numbers, with its copy and its bytes, and returns what is to be kept.
    """

    __slots__ = ("_admit", "_convert", "_done", "_leaf_type", "_objects_left", "_originals")

    def __init__(
        self,
        leaf_type: type | tuple[type, ...],
        convert: Callable[[Any, bool], Any],
        objects: int = _MAX_OBJECTS,
        admit: Callable[[Any, Any, int], Any] = lambda original, copied, size: copied,
    ) -> None:
        self._leaf_type, self._convert, self._admit = leaf_type, convert, admit
        self._done: dict[int, Any] = {}
        self._originals: list[Any] = []  # or a new object could get the id of one that is done
        self._objects_left = objects

    def copy(self, value: Any, depth: int = 0, in_object: bool = False) -> Any:
        if type(value) in PLAIN_ATOMS:
            return value
        if id(value) in self._done:
            return self._done[id(value)]
        if isinstance(value, self._leaf_type):
            result = self._convert(value, in_object)
        elif type(value) is np.ndarray:
            result = self._admit(value, *_copy_array(value))
        elif type(value) is Borrowed:
            result = self.copy(value.get(), depth, in_object)
        elif type(value) in (list, tuple) and len(value) >= _MIN_BULK and _are_numbers(value):
            result = self._admit(value, value[:], _ITEM_BYTES * len(value))
        elif type(value) in _DUPLICATED:
            result = copy.copy(value) if isinstance(value, deque | set) else copy.deepcopy(value)
        else:
            shape = _shape_of(type(value))
            if shape is _Shape.ATOM or depth == _MAX_DEPTH:
                return value
            if shape is _Shape.ITERATOR:
                result = _Untouchable()
            elif shape is _Shape.SEQUENCE:
                result = self._sequence(value, depth + 1, in_object)
            elif shape is _Shape.DICT:
                result = self._dict(value, depth + 1, in_object)
            elif self._objects_left and attributes_of(value):
                self._objects_left -= 1
                result = _blank(type(value))
                self._fill(result, value, depth + 1, in_object or shape is _Shape.OBJECT)
            else:
                return value
        self._done[id(value)] = result
        self._originals.append(value)
        return result

    def _sequence(self, value: Any, depth: int, in_object: bool) -> Any:
        kind = type(value)
        items = list(map(self.copy, value, repeat(depth), repeat(in_object)))
        if kind in (list, tuple) or hasattr(kind, "n_sequence_fields"):  # torch.return_types
            return kind(items)
        return self._fill(assemble(kind, items, []), value, depth, in_object)

    def _dict(self, value: Any, depth: int, in_object: bool) -> Any:
        if type(value) is dict:
            return {key: self.copy(item, depth, in_object) for key, item in value.items()}
        items = [(key, self.copy(item, depth, in_object)) for key, item in _items(value)]
        result = assemble(type(value), items, [])
        if isinstance(value, defaultdict):
            result.default_factory = value.default_factory
        return self._fill(result, value, depth, in_object)

    def _fill(self, result: Any, value: Any, depth: int, in_object: bool) -> Any:
        self._done[id(value)] = result
        copies = [
            (name, item if type(item) in PLAIN_ATOMS else self.copy(item, depth, in_object))
            for name, item in attributes_of(value)
        ]
        set_attributes(result, copies)
        return result
