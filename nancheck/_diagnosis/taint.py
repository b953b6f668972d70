"""Remembers, for each piece of memory, where its non-finite elements came from."""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from nancheck import _torch
from nancheck._diagnosis.origin import Origin
from nancheck._ops.pieces import is_plain, local_part

# The index of one origin for all elements, or a tensor of indices. Only those at non-finite
# elements mean anything.
Labels = int | Tensor


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    tensor = _torch.jagged_values(tensor) if tensor.layout is torch.jagged else local_part(tensor)
    try:
        return (_torch.stored_values(tensor) if tensor.is_sparse else tensor).untyped_storage()
    except (RuntimeError, NotImplementedError, ValueError):
        return None


def fills_storage(tensor: Tensor, storage: UntypedStorage) -> bool:
    return not is_plain(tensor) or tensor.nbytes >= storage.nbytes()


def _view(labels: Tensor, tensor: Tensor, storage: UntypedStorage) -> Tensor | None:
    """The labels of a storage's elements, laid out like a tensor on it."""
    if not is_plain(tensor) or labels.numel() != storage.nbytes() // tensor.element_size():
        return None
    return labels.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Taints:
    def __init__(self) -> None:
        self.origins: list[Origin] = []
        # Per storage: the earliest origin, and, only where several meet, one for each element.
        self._labels = WeakKeyDictionary[UntypedStorage, tuple[int, Tensor | None]]()

    def add(self, origin: Origin) -> Origin:
        origin.index = len(self.origins)
        self.origins.append(origin)
        return origin

    def labels_of(self, tensor: Tensor) -> Labels | None:
        storage = storage_of(tensor)
        if storage is None or storage not in self._labels:
            return None
        earliest, elements = self._labels[storage]
        view = None if elements is None else _view(elements, tensor, storage)
        return earliest if view is None else view

    def origins_of(self, tensor: Tensor, *, nan_only: bool = False) -> list[Origin]:
        labels = self.labels_of(tensor)
        if not isinstance(labels, Tensor):
            return [] if labels is None else [self.origins[labels]]
        where = tensor.isnan() if nan_only else ~tensor.isfinite()
        return [self.origins[index] for index in labels[where].unique().tolist()]

    def assign(self, tensor: Tensor, labels: Labels) -> None:
        storage = storage_of(tensor)
        if storage is None:
            return
        rest = None if fills_storage(tensor, storage) else self._labels.get(storage)
        if isinstance(labels, Tensor):
            present = labels[~tensor.isfinite()].unique().tolist()
            earliest, labels = present[0], present[0] if len(present) == 1 else labels
        else:
            earliest = labels
        earlier, elements = rest or (earliest, None)
        if not isinstance(labels, Tensor) and labels == earlier and elements is None:
            self._labels[storage] = labels, None
            return
        if elements is None:
            size = storage.nbytes() // tensor.element_size()
            elements = torch.full((size,), earlier, dtype=torch.int32, device=tensor.device)
        view = _view(elements, tensor, storage)
        if view is not None:
            view[...] = labels
        self._labels[storage] = min(earlier, earliest), elements

    def clear(self, tensor: Tensor) -> None:
        storage = storage_of(tensor)
        if storage is not None and storage in self._labels and fills_storage(tensor, storage):
            del self._labels[storage]
