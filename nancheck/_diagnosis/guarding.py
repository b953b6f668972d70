"""The part of a dispatch mode that tells a sandbox what an operation is about to change."""

from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from nancheck import _torch
from nancheck._diagnosis.invocation import FROM_PYTHON, Invocation
from nancheck._diagnosis.sandbox import Sandbox
from nancheck._diagnosis.taint import storage_of

Maker = TypeVar("Maker")


class Guarding(_torch.DispatchMode, Generic[Maker]):
    """With no sandbox, the operations are a live run's, and their writes are meant to stay."""

    def __init__(self, sandbox: Sandbox | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sandbox = sandbox
        self._made = WeakKeyDictionary[UntypedStorage, Maker]()

    def was_made_here(self, tensor: Tensor) -> bool:
        storage = storage_of(tensor)
        return storage is None or storage in self._made

    def _guard(self, invocation: Invocation) -> None:
        if self._sandbox is None:
            return
        for generator in invocation.generators():
            self._sandbox.guard_generator(generator)
        for tensor in invocation.tensors:
            if tensor.requires_grad and tensor.is_leaf and not self.was_made_here(tensor):
                self._sandbox.guard_leaf(tensor)
        for tensor in invocation.written:
            if not self.was_made_here(tensor):
                self._sandbox.guard_write(tensor)

    def _note_made(self, outputs: list[Tensor], invocation: Invocation, maker: Maker) -> None:
        if invocation.only_views():
            return
        fresh, inputs = invocation.name in FROM_PYTHON, list(map(storage_of, invocation.tensors))
        for storage in map(storage_of, outputs):
            # torch.from_numpy looks fresh, but shares an array's memory, and cannot be resized.
            if storage is not None and (storage.resizable() if fresh else storage not in inputs):
                self._made[storage] = maker
