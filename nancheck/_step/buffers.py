"""Buffers as they were before a step, and how they are put back."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nancheck._ops.pieces import is_plain
from nancheck._ops.record import NAN
from nancheck._ops.table import read_records


class Buffer(NamedTuple):
    name: str
    owner: dict[str, Tensor | None]
    key: str
    tensor: Any  # None among the vacancies, which are registered so
    persistent: bool = True

    def current(self) -> Tensor | None:
        """Forward may have replaced it."""
        return self.owner[self.key] if self.key in self.owner else None  # noqa: SIM401 (scripts)

    def put_back(self) -> None:
        """A sound cache that has been resized stays, as its module may have noted the new size."""
        now = self.current()
        resized = now is not None and (self.tensor is None or self.tensor.shape != now.shape)
        if self.persistent or now is None or not resized or read_records([now])[0][NAN]:
            self.owner[self.key] = self.tensor


@dataclass
class Snapshot:
    source: Any  # the BufferSet that took it
    buffers: list[Buffer]
    copies: list[Tensor]
    vacancies: list[Buffer]
    lazy: list[nn.Module]  # normalisation layers whose buffers did not exist yet
    large: Any = None  # what `LargeBuffers` needs to tell which of the others have changed
    lost: list[str] = field(default_factory=list)  # the names of those that did, with no copy
    at_the_end: list[Buffer] | None = None  # of a step that lags. The loop may cast the model next
    # If `functional_call` has lent the model buffers: the others that it had during the step.
    swapped: dict[int, tuple[Tensor, Tensor]] | None = None

    def note_swaps(self) -> None:
        """Those that are in the model now may be a caller's, so none is put back into it."""
        self.swapped = self.swapped or {}
        known = {id(buffer.tensor) for buffer in self.buffers} | self.swapped.keys()
        known |= {id(buffer.tensor) for buffer in (self.large.buffers if self.large else ())}
        for tensor in (buffer.tensor for buffer in self.source.all()):
            if id(tensor) not in known and is_plain(tensor):
                self.swapped[id(tensor)] = tensor, tensor.detach().clone()

    def copy_of(self, name: str) -> Tensor | None:
        pairs = zip(self.buffers, self.copies, strict=True)
        return next((copy for buffer, copy in pairs if buffer.name == name), None)

    def add(self, buffer: Buffer, copy: Tensor) -> None:
        self.buffers, self.copies = [*self.buffers, buffer], [*self.copies, copy]

    def _follow_casts(self, at_the_end: list[Buffer]) -> None:
        ended = {buffer.name: buffer.tensor for buffer in at_the_end}
        self.buffers = list(self.buffers)
        for index, buffer in enumerate(self.buffers):
            now, then = buffer.current(), ended.get(buffer.name, buffer.tensor)
            if now is not None and (now.dtype, now.device) != (then.dtype, then.device):
                self.copies[index] = self.copies[index].to(now)
                self.buffers[index] = buffer._replace(tensor=now)

    def restore(self) -> None:
        if self.at_the_end is not None:
            self._follow_casts(self.at_the_end)
        for buffer, copy in zip(self.buffers, self.copies, strict=True):
            overwrite(buffer.tensor, copy)
        for tensor, copy in (self.swapped or {}).values():
            overwrite(tensor, copy)
        for buffer in self.buffers + self.vacancies if self.swapped is None else ():
            buffer.put_back()
        for module in self.lazy:
            module.reset_running_stats()  # type: ignore[operator]


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """In place where possible, since CUDA graphs and engines hold on to the memory. Through
    `data`, so that a graph which saved the tensor stays usable."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
            tensor.data = values.to(tensor.device, copy=True)
        elif not (_may_be_read_only(tensor) and _are_equal(tensor, values.to(tensor.device))):
            # An expanded tensor has one element in memory for a whole dimension.
            once = tuple(slice(None if stride else 1) for stride in tensor.stride())
            tensor.data[once].copy_(values[once])


def _may_be_read_only(tensor: Tensor) -> bool:
    """Memory that torch did not allocate, such as a mapped file."""
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.untyped_storage().resizable()


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return bool(((a == b) | ((a != a) & (b != b))).all())
