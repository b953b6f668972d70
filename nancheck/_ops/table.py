"""Records by slot number. Writing never waits for a device; reading waits once for each."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nancheck import _torch
from nancheck._ops import native, plain, scan
from nancheck._ops.pieces import UnreadableError, is_plain
from nancheck._ops.record import EMPTY, FIELDS, Records, Stats, from_row

_COARSE_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def on_host(tensor: Tensor) -> bool:
    """Whether reading the tensor is free of any wait."""
    return tensor.is_cpu


def foreach_groups(
    tensors: Sequence[Tensor], indices: list[int]
) -> tuple[list[list[int]], list[int]]:
    """Split indices into groups that torch's foreach operators take together, and the rest."""
    alike: dict[tuple[torch.device, torch.dtype], list[int]] = defaultdict(list)
    others = []
    for index in indices:
        tensor = tensors[index]
        if tensor.dtype in _COARSE_TYPES and is_plain(tensor) and tensor.numel():
            alike[tensor.device, tensor.dtype].append(index)
        else:
            others.append(index)
    return list(alike.values()), others


class Table:
    """A tensor with no readable data gets the empty record."""

    def __init__(self, capacity: int = 256) -> None:
        self._array = np.empty((capacity, FIELDS))
        self._rows = native.rows(self._array)
        self._capacity = capacity
        self._size = 0
        self._unread: dict[torch.device, tuple[list[int], list[Tensor]]] = {}
        self._arriving: list[tuple[list[int], Tensor, torch.Event]] = []

    def __len__(self) -> int:
        return self._size

    def write(self, tensor: Tensor) -> int:
        """Return the slot."""
        slot = self._size
        if slot == self._capacity:
            self._grow(slot + 1)
        self._size = slot + 1
        if not self._rows.write(slot, tensor):
            self._write_declined(slot, tensor)
        return slot

    def write_many(self, tensors: Sequence[Tensor], *, coarse: bool = False) -> slice:
        """Return the slots. With `coarse`, only absmax and whether nonfinite is 0 are promised."""
        first = self._reserve(len(tensors))
        declined = self._rows.write_many(first, tensors)
        if declined:
            groups, others = foreach_groups(tensors, declined) if coarse else ([], declined)
            for indices in groups:
                records = plain.coarse_records([tensors[index].detach() for index in indices])
                self._store([first + index for index in indices], records)
            for index in others:
                self._write_declined(first + index, tensors[index])
        return slice(first, self._size)

    def write_records(self, records: Tensor) -> slice:
        """Take over records that another pass has made."""
        first = self._reserve(len(records))
        self._store(list(range(first, self._size)), records)
        return slice(first, self._size)

    def is_on_host(self) -> bool:
        return not (self._unread or self._arriving)

    def ready(self) -> bool:
        """Whether `read` would return at once. If not, this starts the copies that it needs."""
        for device, (slots, records) in self._unread.items():
            copy = torch.cat(records).to("cpu", non_blocking=True)
            event = torch.accelerator.current_stream(device).record_event()
            self._arriving.append((slots, copy, event))
        self._unread.clear()
        return all(event.query() for _, _, event in self._arriving)

    def read(self) -> Records:
        for slots, copy, event in self._arriving:
            event.synchronize()
            self._array[slots] = copy.numpy()
        for slots, records in self._unread.values():
            self._array[slots] = torch.cat(records).cpu().numpy()
        self._arriving.clear()
        self._unread.clear()
        return self._array[: self._size]

    def _reserve(self, count: int) -> int:
        first = self._size
        self._size += count
        if self._size > self._capacity:
            self._grow(self._size)
        return first

    def _grow(self, needed: int) -> None:
        self._capacity = max(needed, 2 * self._capacity)
        self._array = np.resize(self._array, (self._capacity, FIELDS))
        self._rows = native.rows(self._array)

    def _write_declined(self, slot: int, tensor: Tensor) -> None:
        self._array[slot] = EMPTY
        if tensor.is_sparse and not on_host(tensor):
            tensor = _torch.stored_values(tensor)  # summing duplicates would wait
        try:
            self._store([slot], scan.record_of(tensor)[None])
        except UnreadableError:
            return

    def _store(self, slots: list[int], records: Tensor) -> None:
        if on_host(records):
            self._array[slots] = records.numpy()
        else:
            unread_slots, unread = self._unread.setdefault(records.device, ([], []))
            unread_slots += slots
            unread.append(records)


def read_records(tensors: Sequence[Tensor]) -> Records:
    table = Table(len(tensors))
    table.write_many(tensors)
    return table.read()


def read_stats(tensors: Sequence[Tensor]) -> list[Stats]:
    return [from_row(row) for row in read_records(tensors).tolist()]
