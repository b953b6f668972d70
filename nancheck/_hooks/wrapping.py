"""Puts a wrapper in the place of a function or method, and takes it out again."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

from torch.compiler import is_dynamo_compiling

from nancheck import _torch

Around = Callable[..., Any]  # takes the original, then the original's arguments
_ORIGINAL = "_nancheck_original"


def wrapper_of(
    original: Callable[..., Any], around: Around, *, ends_graph: bool = False
) -> Callable[..., Any]:
    """Dynamo traces straight through to the original. With `ends_graph`, it leaves the graph."""

    @_torch.compiled_through
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            if ends_graph:
                _torch.leave_graph()
            return original(*args, **kwargs)
        return around(original, *args, **kwargs)

    vars(wraps(original)(wrapper))[_ORIGINAL] = original
    return wrapper


def original_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function itself, unless it is one of these wrappers."""
    return getattr(function, _ORIGINAL, function)


def replace(undo: ExitStack, owner: Any, name: str, replacement: Any) -> None:
    missing = object()
    original = vars(owner).get(name, missing)
    setattr(owner, name, replacement)

    def restore() -> None:
        if vars(owner).get(name) is not replacement:
            return  # somebody wrapped it in turn; with no watch left, ours does nothing
        if original is missing:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    undo.callback(restore)


def wrap(
    undo: ExitStack, owner: Any, name: str, around: Around, *, ends_graph: bool = False
) -> None:
    replace(undo, owner, name, wrapper_of(getattr(owner, name), around, ends_graph=ends_graph))


class _Method:
    """A wrapped method on one object. Copies and pickles of the object get the plain one."""

    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._owner, self._name, self._wrapper = weakref.ref(owner), name, wrapper

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._owner(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner(), self._name)


def wrap_method(
    undo: ExitStack, owner: object, name: str, around: Around, *, ends_graph: bool = False
) -> None:
    wrapper = wrapper_of(getattr(type(owner), name), around, ends_graph=ends_graph)
    method = vars(owner)[name] = _Method(owner, name, wrapper)
    reference = weakref.ref(owner)  # a model that is dropped takes its watch with it

    def restore() -> None:
        if (alive := reference()) is not None and vars(alive).get(name) is method:
            del vars(alive)[name]

    undo.callback(restore)
