"""Takes the step's gradients off their device while a replay runs.

The step made its activations before them, so a replay beside them would need more memory than it
did. A GPU's go to the host, and a CPU's to an unnamed temporary file. Meanwhile they are empty
tensors, so no code can read memory that has been freed.
"""

import ctypes
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from typing import IO

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from nancheck import _torch
from nancheck._inventory import share_of_host_memory
from nancheck._ops.pieces import is_plain, local_part

_MIN_BYTES = 2**22  # of all together


def park(gradients: Iterable[Tensor], undo: ExitStack) -> None:
    """Memory that other tensors share, as an engine's buffer, was there all along and stays."""
    owners = defaultdict[UntypedStorage, dict[int, Tensor]](dict)
    for part in filter(is_plain, map(local_part, gradients)):
        for tensor in (part, _torch.view_base(part)):
            if tensor is not None and not tensor.requires_grad:
                owners[part.untyped_storage()][id(tensor)] = tensor
    movable = [s for s in owners if s.resizable() and _torch.tensors_on(s) == len(owners[s])]
    if sum(storage.nbytes() for storage in movable) < _MIN_BYTES:
        return
    room = share_of_host_memory()
    with suppress(OSError, RuntimeError), _torch.unobserved():  # with no room elsewhere, they stay
        is_on_host = any(storage.device.type == "cpu" for storage in movable)
        file = tempfile.TemporaryFile(buffering=0) if is_on_host else None  # noqa: SIM115
        undo.enter_context(file or nullcontext())
        for storage in movable:
            if (room := room - storage.nbytes()) < 0:
                return
            refill = _write(storage, file) if file and storage.device.type == "cpu" else None
            _empty(storage, list(owners[storage].values()), refill or _copy(storage), undo)


def _empty(
    storage: UntypedStorage, tensors: list[Tensor], refill: Callable[[], object], undo: ExitStack
) -> None:
    size, aliases = storage.nbytes(), [tensor.data for tensor in tensors]

    def bring_back() -> None:
        with _torch.unobserved():
            if storage.nbytes() != size:
                storage.resize_(size)
                refill()
            for tensor, alias in zip(tensors, aliases, strict=True):
                tensor.data = alias

    undo.callback(bring_back)
    for tensor in tensors:
        tensor.data = tensor.new_empty(0)
    storage.resize_(0)


def _copy(storage: UntypedStorage) -> Callable[[], object]:
    copy = torch.empty(storage.nbytes(), dtype=torch.uint8, device="cpu").untyped_storage()
    return partial(storage.copy_, copy.copy_(storage))


def _write(storage: UntypedStorage, file: IO[bytes]) -> Callable[[], object]:
    offset = file.tell()
    np.frombuffer(_bytes_of(storage), np.uint8).tofile(file)

    def read() -> None:
        with open(file.fileno(), "rb", closefd=False) as reader:
            reader.seek(offset)
            reader.readinto(_bytes_of(storage))

    return read


def _bytes_of(storage: UntypedStorage) -> memoryview:
    """`Tensor.numpy` would fix the storage's size for good."""
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
