"""A model's buffers: copied before each step, and checked after it.

A frozen parameter that forward writes to, such as an averaged codebook, counts as a large buffer.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nancheck import _torch
from nancheck._ops.pieces import is_plain
from nancheck._ops.record import NAN, NONFINITE, Records, Stats, from_row
from nancheck._ops.table import Table, read_records, read_stats
from nancheck._step.damage import is_worse

# Larger buffers are mostly constant tables. They are copied once a sweep has seen them change.
_SMALL_BYTES = 2**20
_FOREACH_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64)


class Buffer(NamedTuple):
    name: str
    owner: dict[str, Tensor | None]
    key: str
    tensor: Any  # None among the vacancies, which are registered so
    persistent: bool = True

    def put_back(self) -> None:
        """Forward may have replaced it. A sound cache that has been resized stays, since its
        module may have noted the new size."""
        now = self.owner[self.key] if self.key in self.owner else None  # noqa: SIM401 (scripts)
        resized = now is not None and (self.tensor is None or self.tensor.shape != now.shape)
        if self.persistent or now is None or not resized or read_records([now])[0][NAN]:
            self.owner[self.key] = self.tensor


class Snapshot(NamedTuple):
    buffers: list[Buffer]
    copies: list[Tensor]
    vacancies: list[Buffer]
    lazy: list[nn.Module]  # normalisation layers whose buffers did not exist yet
    large: tuple[list[Buffer], Table, slice] | None  # first records of some that are not copied

    def copy_of(self, name: str) -> Tensor | None:
        pairs = zip(self.buffers, self.copies, strict=True)
        return next((copy for buffer, copy in pairs if buffer.name == name), None)

    def restore(self) -> None:
        for buffer, copy in zip(self.buffers, self.copies, strict=True):
            overwrite(buffer.tensor, copy)
        for buffer in self.buffers + self.vacancies:
            buffer.put_back()
        for module in self.lazy:
            module.reset_running_stats()  # type: ignore[operator]


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """In place where possible, since CUDA graphs and engines hold on to the memory. Through
    `data`, so that a graph which saved the tensor stays usable."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if (tensor.shape, tensor.dtype) == (values.shape, values.dtype):
            tensor.data.copy_(values)
        else:
            tensor.data = values.to(tensor.device, copy=True)


class Buffers:
    def __init__(self) -> None:
        self._owners: list[tuple[str, dict[str, Tensor | None], set[str]]] = []
        self._vacancies: list[Buffer] = []
        self._frozen: list[tuple[str, dict[str, Tensor | None], str]] = []
        self._tensors: list[Tensor | None] = []
        self._copied: list[Buffer] = []  # ordered as _groups
        self._groups: list[list[Tensor]] = []
        self._checked: list[Buffer] = []
        self._large: list[Buffer] = []
        self._lazy = weakref.WeakSet[nn.Module]()
        self._unborn = False  # some buffer is lazy, and will change with no change of identity
        self._changing: set[str] = set()
        self._large_records: dict[str, Stats] = {}
        self._known: dict[str, Stats] | None = None  # those that were non-finite at the last look
        self.ids: set[int] = set()

    def refresh(self, modules: list[tuple[str, nn.Module]]) -> None:
        self._lazy = weakref.WeakSet(m for _, m in modules if _is_lazy_norm(m))
        self._owners = [
            (f"{name}." if name else "", owner, _torch.unsaved_buffers(module))
            for name, module in modules
            if len(owner := _torch.buffers_of(module))
        ]
        self._frozen = [
            (f"{name}.{key}".lstrip("."), _torch.own_parameters(module), key)
            for name, module in modules
            for key, parameter in _torch.own_parameters(module).items()
            if parameter is not None and not parameter.requires_grad and _is_modest(parameter)
        ]
        self._plan()

    def all(self) -> list[Buffer]:
        return [
            Buffer(prefix + key, owner, key, tensor, key not in unsaved)
            for prefix, owner, unsaved in self._owners
            for key, tensor in owner.items()
            if tensor is not None
        ]

    def snapshot(self, sweep: Table | None = None) -> Snapshot:
        """A sweep also records large buffers, in its own table, to see whether they change."""
        self._follow_replacements()
        copies: list[Tensor] = []
        if self._groups:
            with torch.no_grad():
                for group in self._groups:
                    fused = group[0].dtype in _FOREACH_TYPES  # one launch for the whole group
                    copies += _torch.foreach_mul(group, 1) if fused else map(torch.clone, group)
        large = None
        if sweep is not None:
            # A parameter may be frozen only for now, so only a change within one step counts.
            new = [b for b in self._large if b.name not in self._large_records or _is_frozen(b)]
            large = new, sweep, sweep.write_many([buffer.tensor for buffer in new])
        return Snapshot(self._copied, copies, self._vacancies, list(self._lazy), large)

    def write(self, table: Table, sweep: bool, *, large: bool) -> tuple[list[Buffer], slice]:
        self._follow_replacements()
        buffers = self._checked + self._large if sweep and large else self._checked
        coarse = not (sweep or self._known)
        return buffers, table.write_many([buffer.tensor for buffer in buffers], coarse=coarse)

    def judge(
        self, buffers: list[Buffer], records: Records, before: Snapshot
    ) -> tuple[list[Buffer], list[Buffer]]:
        """Return those that this step has spoiled, and those that got a NaN before it."""
        known, self._known = self._known, {}
        by_this_step, before_it = [], []
        changed = self._note_large(buffers, records, before)
        for index in records[:, NONFINITE].nonzero()[0]:
            buffer, now = buffers[index], from_row(records[index].tolist())
            last = None if known is None else known.get(buffer.name)
            if last is None or (last.nonfinite, last.nan) != (now.nonfinite, now.nan):
                (now,), copy = read_stats([buffer.tensor]), before.copy_of(buffer.name)
                start = changed.get(buffer.name, now) if copy is None else read_stats([copy])[0]
                if is_worse(now, start):
                    by_this_step.append(buffer)
                elif known is not None and now.nan > (last.nan if last else 0):
                    before_it.append(buffer)
            self._known[buffer.name] = now
        return by_this_step, before_it

    def note_restored(self) -> None:
        self._known = None

    def _note_large(
        self, buffers: list[Buffer], records: Records, before: Snapshot
    ) -> dict[str, Stats]:
        """Return the earlier records of the large buffers that this sweep saw change."""
        if before.large is not None:
            new, table, slots = before.large
            for buffer, row in zip(new, table.read()[slots].tolist(), strict=True):
                self._large_records[buffer.name] = from_row(row)
        changed = {}
        for index in range(len(self._checked), len(buffers)):
            name, now = buffers[index].name, from_row(records[index].tolist())
            if (earlier := self._large_records.setdefault(name, now)) != now:
                changed[name] = earlier
        if changed:
            self._changing.update(changed)
            self._plan()
        return changed

    def _current(self) -> list[Tensor | None]:
        return [tensor for _, owner, _ in self._owners for tensor in owner.values()]

    def _follow_replacements(self) -> None:
        current = self._current()
        same = len(current) == len(self._tensors) and all(map(is_, current, self._tensors))
        if self._unborn or not same:
            self._plan()

    def _plan(self) -> None:
        self._tensors = self._current()
        self.ids = set(map(id, self._tensors))
        self._unborn = _any_lazy(self._tensors)
        self._vacancies = [
            Buffer(prefix + key, owner, key, None, key not in unsaved)
            for prefix, owner, unsaved in self._owners
            if isinstance(owner, dict)  # a ScriptModule's keep their type
            for key, tensor in owner.items()
            if tensor is None
        ]
        self._lazy = weakref.WeakSet(filter(_is_lazy_norm, self._lazy))
        alike: dict[tuple[torch.device, torch.dtype], list[Buffer]] = defaultdict(list)
        self._checked, self._large = [], []
        frozen = [
            Buffer(*place, t) for place in self._frozen if (t := place[1].get(place[2])) is not None
        ]
        for buffer in self.all() + frozen:
            tensor = buffer.tensor
            if not is_plain(tensor):
                continue
            small = tensor.nbytes < _SMALL_BYTES and not _is_frozen(buffer)
            copied = small or buffer.name in self._changing
            if copied:
                alike[tensor.device, tensor.dtype].append(buffer)
            if tensor.is_floating_point() or tensor.is_complex():
                (self._checked if copied else self._large).append(buffer)
        self._copied = [buffer for group in alike.values() for buffer in group]
        self._groups = [[buffer.tensor for buffer in group] for group in alike.values()]


def _is_modest(parameter: Tensor) -> bool:
    """A large frozen model is not worth reading twice more at every sweep."""
    return is_plain(parameter) and parameter.nbytes <= 16 * _SMALL_BYTES


def _any_lazy(tensors: Iterable[Tensor | None]) -> bool:
    return any(isinstance(tensor, nn.UninitializedBuffer) for tensor in tensors)


def _is_lazy_norm(module: nn.Module) -> bool:
    lazy = _any_lazy(_torch.buffers_of(module).values())
    return lazy and hasattr(module, "reset_running_stats")


def _is_frozen(buffer: Buffer) -> bool:
    return isinstance(buffer.tensor, nn.Parameter)
