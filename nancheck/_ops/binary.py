"""Loads the compiled module, or says why it cannot be used."""

import ctypes
import os
import warnings

import torch

from nancheck import _torch


def thread_pool_address() -> int:
    # A library's handle also finds the symbols of the libraries that it loaded.
    function = getattr(ctypes.CDLL(_torch.LIBRARY_PATH), "torch_parallel_for", None)
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


def _attach(pool: int) -> str | None:
    try:
        module.attach(torch.Tensor, torch.nn.Parameter, torch.UntypedStorage, pool)
    except (AttributeError, RuntimeError, ValueError) as error:
        return f"they do not fit torch {torch.__version__}: {error}"
    return None


try:
    import nancheck._C as module
except ImportError as _error:
    missing: str | None = f"they did not load ({_error}); install nancheck again with pip"
else:
    missing = _attach(thread_pool_address())
    if hasattr(os, "register_at_fork"):
        # OpenMP's pool hangs in a forked child, whose own operations may be too small to use it.
        os.register_at_fork(after_in_child=lambda: _attach(0))
if missing:
    warnings.warn(
        f"nancheck uses plain torch, which is much slower than its kernels, because {missing}",
        stacklevel=2,
    )

__all__ = ["missing", "module", "thread_pool_address"]
