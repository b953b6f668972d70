"""Takes the step's gradients off their device while a replay runs.

The step made its activations before them, so a replay beside them would need more memory than it
did. A GPU's go to the host, and a CPU's to an unnamed temporary file. They come back at another
address, so one stays if anything else may know it.
"""

import ctypes
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from operator import le
from typing import IO

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from nancheck import _torch
from nancheck._diagnosis.sandbox import Sandbox
from nancheck._gradients import gradients_of
from nancheck._inventory import share_of_host_memory
from nancheck._ops.pieces import is_plain, local_part

_MIN_BYTES = 2**22  # of all together


def park(parameters: list[Tensor], others: list[Tensor], sandbox: Sandbox) -> bool:
    """Call it before the sandbox has guarded those. The `others` are an engine's own gradients.

    Return whether all of the parameters' have left.
    """
    control = torch.zeros(1, device="cpu", requires_grad=True)  # whose gradient nobody else has
    control.grad = torch.zeros(2, device="cpu")[1:]
    gradients = gradients_of(parameters := [control, *parameters])
    for parameter in parameters:
        sandbox.guard_leaf(parameter)  # so that no other thread gets hold of it from now on
    usual, *holders = map(_holders_of, gradients)
    free = [g for g, some in zip(gradients[1:], holders, strict=True) if all(map(le, some, usual))]
    _move_out(free + others, sandbox)
    for parameter in parameters:  # the replay's own make way for them again
        sandbox.callback(setattr, parameter, "grad", None)
    return len(gradients) > 1 and not any(local_part(g).numel() for g in gradients[1:])


def _holders_of(gradient: Tensor) -> tuple[int, int, int]:
    base = _torch.view_base(local_part(gradient))
    of_base = 0 if base is None else sys.getrefcount(base)
    return sys.getrefcount(gradient), _torch.holders_in_torch(gradient), of_base


def _move_out(gradients: list[Tensor], undo: ExitStack) -> None:
    owners = defaultdict[UntypedStorage, dict[int, Tensor]](dict)
    for part in filter(is_plain, map(local_part, gradients)):
        for tensor in (part, _torch.view_base(part)):
            if tensor is not None and not tensor.requires_grad:
                owners[part.untyped_storage()][id(tensor)] = tensor
    movable = [s for s in owners if _is_private(s) and _torch.tensors_on(s) == len(owners[s])]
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


def _is_private(storage: UntypedStorage) -> bool:
    return storage.resizable() and not (storage.device.type == "cpu" and storage.is_shared())


def _empty(
    storage: UntypedStorage, tensors: list[Tensor], refill: Callable[[], object], undo: ExitStack
) -> None:
    aliases = [(tensor, tensor.data) for tensor in tensors]
    undo.callback(_bring_back, storage, storage.nbytes(), refill, aliases)
    for tensor in tensors:
        tensor.data = tensor.new_empty(0)
    storage.resize_(0)


def _bring_back(
    storage: UntypedStorage,
    size: int,
    refill: Callable[[], object],
    aliases: list[tuple[Tensor, Tensor]],
) -> None:
    try:
        with _torch.unobserved():
            storage.resize_(size)
            refill()
            for tensor, alias in aliases:
                tensor.data = alias
    except KeyboardInterrupt:
        _bring_back(storage, size, refill, aliases)
        raise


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
