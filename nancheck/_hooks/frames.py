"""Two things that a function mode cannot do from its own frame."""

import ast
import sys
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from nancheck import _torch
from nancheck._capture.sites import is_ours

_DISPATCHER = torch.overrides.handle_torch_function.__code__


@lru_cache(maxsize=4096)
@_torch.never_compiled
def _relay_at(filename: str, lineno: int) -> CodeType:
    tree = ast.parse("lambda function, args, kwargs: function(*args, **kwargs)", mode="eval")
    for node in ast.walk(tree):
        vars(node).update(lineno=lineno, end_lineno=lineno, col_offset=-1, end_col_offset=-1)
    code: CodeType = compile(tree, filename, "eval").co_consts[0]
    return _torch.compiled_through(FunctionType(code.replace(co_name="<nancheck>"), {})).__code__


@_torch.never_compiled
def caller() -> Callable[[Any, Any, Any], Any]:
    """Calls a function as if from the line that called us, which is where torch's warnings point.

    It has that line's globals too, by which warnings are filtered and shown only once.
    """
    frame = sys._getframe(2)
    while frame.f_back is not None and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    if frame.f_code is _DISPATCHER and frame.f_back is not None:
        frame = frame.f_back.f_back or frame  # past the function that is now called again
    return FunctionType(_relay_at(frame.f_code.co_filename, frame.f_lineno or 1), frame.f_globals)


@_torch.never_compiled
def follow_thread(is_done: Callable[[FrameType, str, Any], bool]) -> None:
    """Ask at each call and return on this thread. Torch puts a mode back after each of its calls,
    so this is the first chance to switch it off. It yields to a profiler."""

    @_torch.never_compiled
    def on_event(frame: FrameType, event: str, result: Any) -> None:
        if is_done(frame, event, result):
            sys.setprofile(None)

    if sys.getprofile() is None:
        sys.setprofile(on_event)
