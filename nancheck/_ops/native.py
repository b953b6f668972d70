"""Loads the compiled kernels, or says why they are not in use."""

import ctypes
import os
import warnings
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from nancheck import _torch
from nancheck._ops.record import EMPTY, Records

SWITCH = "NANCHECK_CPU"


class Rows(Protocol):
    """See nancheck._C.Rows."""

    def write(self, slot: int, tensor: Tensor, /) -> bool: ...
    def write_many(self, first_slot: int, tensors: Sequence[Tensor], /) -> list[int]: ...
    def scale_many(self, tensors: Sequence[Tensor], factor: float, /) -> list[int]: ...


class _DecliningRows:
    def __init__(self, array: Records) -> None:
        self._array = array

    def write(self, slot: int, tensor: Tensor, /) -> bool:
        return False

    def write_many(self, first_slot: int, tensors: Sequence[Tensor], /) -> list[int]:
        self._array[first_slot : first_slot + len(tensors)] = EMPTY
        return list(range(len(tensors)))

    def scale_many(self, tensors: Sequence[Tensor], factor: float, /) -> list[int]:
        return self.write_many(0, tensors)


def _thread_pool_address() -> int:
    # A library's handle also finds the symbols of the libraries that it loaded.
    function = getattr(ctypes.CDLL(_torch.LIBRARY_PATH), "torch_parallel_for", None)
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


def _load() -> str | None:
    """Return why the kernels cannot be used, if so."""
    wanted = os.environ.get(SWITCH)
    if wanted == "torch":
        return f"{SWITCH}=torch is set"
    try:
        _C.attach(Tensor, torch.nn.Parameter, torch.UntypedStorage, _thread_pool_address())
    except (AttributeError, RuntimeError, ValueError) as error:
        return _warn(f"they do not fit torch {torch.__version__}: {error}")
    if wanted:
        try:
            _C.select_instruction_set(wanted)
        except ValueError as error:
            warnings.warn(f"nancheck ignores {SWITCH}, which is not torch: {error}", stacklevel=2)
    return None


def _warn(reason: str) -> str:
    message = f"nancheck uses plain torch, which is much slower than its kernels, because {reason}"
    warnings.warn(message, stacklevel=2)
    return reason


try:
    import nancheck._C as _C
except ImportError as _error:
    missing: str | None = _warn(f"they did not load ({_error}); install nancheck again with pip")
else:
    missing = _load()


def rows(array: Records) -> Rows:
    return _DecliningRows(array) if missing else _C.Rows(array)


def describe() -> dict[str, str]:
    if missing:
        return {"cpu": f"plain torch; the kernels are not in use because {missing}"}
    sets = _C.instruction_sets()
    threads = f"{torch.get_num_threads()}, from torch's pool"
    return {
        "cpu": f"native kernels, {_C.instruction_set()}",
        **{f"  {name}": reason or "available" for name, reason in sets.items()},
        "  threads": threads if _thread_pool_address() else "1; torch_parallel_for was not found",
    }
