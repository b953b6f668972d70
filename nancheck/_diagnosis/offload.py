"""Makes room for a replay's activations, which the step did not have to hold beside its gradients.

The earliest ones, which backward needs last, leave their device until then: as many bytes as the
gradients take. A CPU's go to an unnamed temporary file. Each keeps its storage, by which the tracer
knows it, and only one that nothing but autograd refers to is emptied.
"""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import IO
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, UntypedStorage, nn

from nancheck import _torch
from nancheck._ops.pieces import is_plain, local_part

_MIN_BYTES = 2**16


class _Saved:
    def __init__(self, tensor: Tensor) -> None:
        """Detached, since an output that held its own node would never be freed."""
        with _torch.unobserved() if type(tensor) in (Tensor, nn.Parameter) else nullcontext():
            self.tensor = tensor.detach()
        part = local_part(self.tensor)
        self.storage = part.untyped_storage() if is_plain(part) else None


class Offload(ExitStack):
    """`pack` and `unpack` are hooks for saved tensors."""

    def __init__(self, wanted: int, is_own: Callable[[Tensor], bool]) -> None:
        """`is_own` tells whether the replay made a tensor."""
        super().__init__()
        self.wanted, self._is_own = wanted, is_own
        self._waiting = WeakKeyDictionary[UntypedStorage, WeakSet[_Saved]]()
        self._away = WeakKeyDictionary[UntypedStorage, tuple[int, Tensor | int]]()
        self._file: IO[bytes] | None = None
        self.callback(delattr, self, "_is_own")  # a cycle, which would keep the replay's tensors

    def pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(tensor)
        if self.wanted <= 0:
            return saved
        for storage, holders in list(self._waiting.items()):
            if self.wanted > 0 and _torch.tensors_on(storage) == len(holders):
                self._move_out(storage)
        memory = saved.storage
        is_movable = memory is not None and memory.nbytes() >= _MIN_BYTES and memory.resizable()
        if memory is not None and is_movable and self._is_own(tensor):
            self._waiting.setdefault(memory, WeakSet()).add(saved)
        return saved

    def unpack(self, saved: _Saved) -> Tensor:
        if (storage := saved.storage) is not None:
            self._waiting.pop(storage, None)
            if storage in self._away:
                self._bring_back(storage, *self._away[storage])
                del self._away[storage]
        return saved.tensor

    def _move_out(self, storage: UntypedStorage) -> None:
        del self._waiting[storage]
        size = storage.nbytes()
        try:
            with _torch.unobserved():
                copy = torch.empty(size, dtype=torch.uint8, device="cpu")
                copy.untyped_storage().copy_(storage)
                place = self._write(copy) if storage.device.type == "cpu" else copy
            storage.resize_(0)
        except (OSError, RuntimeError):  # there is no room elsewhere, so the rest may as well stay
            self.wanted = 0
        else:
            self._away[storage], self.wanted = (size, place), self.wanted - size

    def _write(self, copy: Tensor) -> int:
        if self._file is None:
            self._file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        offset = self._file.seek(0, 2)
        self._file.write(copy.numpy().data)
        self._file.flush()
        return offset

    def _bring_back(self, storage: UntypedStorage, size: int, place: Tensor | int) -> None:
        with _torch.unobserved():
            if isinstance(place, int):
                assert self._file is not None
                self._file.seek(place)
                place = torch.frombuffer(bytearray(self._file.read(size)), dtype=torch.uint8)
            storage.resize_(size)
            storage.copy_(place.untyped_storage())
