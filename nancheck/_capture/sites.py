"""Where in the user's code something happens."""

import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType, FunctionType
from typing import NamedTuple

import torch
from torch import nn

from nancheck import _torch

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_CONTEXTLIB = os.path.join(sysconfig.get_path("stdlib"), "contextlib.py")
_ENGINES = [os.sep.join(["", "deepspeed", part, ""]) for part in ("runtime", "utils")]
_MODULE_CODE = ("forward", "_call_impl")


class Site(NamedTuple):
    filename: str | None = None  # of the innermost frame outside torch and nancheck
    lineno: int | None = None
    module: nn.Module | None = None  # the innermost watched module that is running


@lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    generated = filename.startswith(("<frozen", "<eval_with_key>"))
    is_library = filename.startswith((_OURS, _TORCH)) or any(part in filename for part in _ENGINES)
    return not (is_library or generated or filename == _CONTEXTLIB)


@lru_cache(maxsize=4096)
def is_ours(filename: str) -> bool:
    return filename.startswith(_OURS)


def stack(frame: FrameType | None, stop: FrameType | None = None) -> Iterator[FrameType]:
    """From the inside out. Unlike `traceback.walk_stack`, it works out no line numbers."""
    while frame is not None and frame is not stop:
        yield frame
        frame = frame.f_back


def callers_frames() -> Iterator[FrameType]:
    """Those that are not nancheck's."""
    return (frame for frame in stack(sys._getframe(1)) if not is_ours(frame.f_code.co_filename))


def module_of(frame: FrameType) -> nn.Module | None:
    """The module whose forward or hooks this frame runs.

    Frames, unlike probes, also see a `forward` that is called directly.
    """
    code = frame.f_code
    if code.co_name not in _MODULE_CODE or not code.co_argcount:
        return None
    names = frame.f_locals
    owner, called = names.get(code.co_varnames[0]), names.get(_torch.CALLED_FORWARD)
    if not isinstance(owner, nn.Module):
        return None
    # A trainer may put its whole step in the place of `forward`, just until that is called.
    return None if type(called) is FunctionType and called is not owner.forward else owner


def _is_watched(module: nn.Module) -> bool:
    return hasattr(vars(module).get(_torch.CALL_OVERRIDE), "watches")


def locate(start: FrameType | None = None, *, stop: FrameType | None = None) -> Site:
    frame: FrameType | None = start or sys._getframe(1)
    filename = lineno = module = None
    while frame is not None and frame is not stop and (filename is None or module is None):
        if filename is None and is_users(frame.f_code.co_filename):
            filename, lineno = frame.f_code.co_filename, frame.f_lineno
        may_run_one = module is None and frame.f_code.co_name in _MODULE_CODE
        if may_run_one and (running := module_of(frame)) is not None and _is_watched(running):
            module = running
        frame = frame.f_back
    return Site(filename, lineno, module)
