"""Finds the custom autograd.Function whose forward is running.

No mode sees Function.apply, and it cannot be wrapped: it is written in C, and users bind it at
import. Its forward's frame has all that is needed.
"""

import inspect
import weakref
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction, Function

from nancheck import _torch
from nancheck._inventory import subclasses


class FunctionCall(NamedTuple):
    function: Any  # the subclass of Function
    args: tuple[Any, ...]
    node_number: int
    context: BackwardCFunction | None  # None if it has a separate setup_context
    frame: FrameType

    def is_differentiable(self) -> bool:
        if self.context is not None:
            return bool(self.context.next_functions)  # none under no_grad
        return any(isinstance(arg, Tensor) and arg.requires_grad for arg in self.args)

    def node_test(self) -> Callable[[Any], bool]:
        """Tells its node from another with the same number, which another thread may have made.

        It keeps no graph alive. With no context to go by, the node is known by its first input.
        """
        if self.context is not None:
            context = weakref.ref(self.context)
            return lambda node: node is context()
        first = next(arg for arg in self.args if isinstance(arg, Tensor) and arg.requires_grad)
        function, leaf, mark = self.function, id(first), object()
        if first.grad_fn is not None:
            first.grad_fn.metadata[mark] = True  # type: ignore[index]

        def is_first(node: Any) -> bool:
            return id(node.variable) == leaf if hasattr(node, "variable") else mark in node.metadata

        def is_its_node(node: Any) -> bool:
            parents = (parent for parent, _ in node.next_functions if parent is not None)
            return _torch.function_of(node) is function and any(map(is_first, parents))

        return is_its_node


@lru_cache(maxsize=1024)
def _function_with_forward(code: CodeType) -> Any:
    owners = (f for f in subclasses(Function) if getattr(f.forward, "__code__", None) is code)
    return next(owners, None)


def _positional(frame: FrameType) -> tuple[Any, ...]:
    code, values = frame.f_code, frame.f_locals
    named = tuple(values.get(name) for name in code.co_varnames[: code.co_argcount])
    if not code.co_flags & inspect.CO_VARARGS:
        return named
    rest = values.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
    return (*named, *rest) if isinstance(rest, tuple | list) else named


def running_function(frame: FrameType | None, stop: FrameType | None = None) -> FunctionCall | None:
    """The innermost one, seen from `frame`. Its arguments are right until it reassigns them."""
    if not _torch.in_function_forward():
        return None
    while frame is not None and frame is not stop:
        if frame.f_code.co_name == "forward":
            args = _positional(frame)
            if args and isinstance(context := args[0], BackwardCFunction):
                # A decorator such as custom_fwd has the arguments before it cast them.
                while (outer := frame.f_back) and any(a is context for a in _positional(outer)[:1]):
                    frame, args = outer, _positional(outer)
                function, number = _torch.function_of(context), _torch.node_number(context)
                return FunctionCall(function, args[1:], number, context, frame)
            if function := _function_with_forward(frame.f_code):
                return FunctionCall(function, args, _torch.next_node_number() - 1, None, frame)
        frame = frame.f_back
    return None
