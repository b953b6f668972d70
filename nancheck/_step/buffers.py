"""A model's buffers: copied before each step, and checked after it.

A frozen parameter that forward writes to, such as an averaged codebook, counts as a large buffer.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from operator import is_
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nancheck import _torch
from nancheck._ops.pieces import is_plain
from nancheck._ops.record import NAN, NONFINITE, Records
from nancheck._ops.table import Table, read_records

# Larger buffers are mostly constant tables. They are copied once a sweep has seen them change.
_SMALL_BYTES = 2**20
_FOREACH_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64)


class Buffer(NamedTuple):
    name: str
    owner: dict[str, Tensor | None]
    key: str
    tensor: Tensor
    persistent: bool = True

    def put_back(self) -> None:
        """Forward may have replaced it."""
        _put_back(self.owner, self.key, self.tensor, self.persistent)


class Vacancy(NamedTuple):
    """A buffer that is registered as None."""

    name: str
    owner: dict[str, Tensor | None]
    key: str
    persistent: bool

    def put_back(self) -> None:
        _put_back(self.owner, self.key, None, self.persistent)


def _put_back(
    owner: dict[str, Tensor | None], key: str, earlier: Tensor | None, persistent: bool
) -> None:
    """A sound cache that has been resized stays, since its module may have noted the new size."""
    now = owner[key] if key in owner else None  # noqa: SIM401 (a ScriptModule's has no `get`)
    resized = now is not None and (earlier is None or earlier.shape != now.shape)
    if persistent or now is None or not resized or read_records([now])[0][NAN]:
        owner[key] = earlier


class Snapshot:
    def __init__(
        self,
        buffers: list[Buffer],
        copies: list[Tensor],
        lazy: list[nn.Module],
        vacancies: list[Vacancy],
    ) -> None:
        self.buffers, self.copies, self.vacancies = buffers, copies, vacancies
        self._lazy = lazy  # normalisation layers whose buffers did not exist yet

    def copy_of(self, name: str) -> Tensor | None:
        pairs = zip(self.buffers, self.copies, strict=True)
        return next((copy for buffer, copy in pairs if buffer.name == name), None)

    def restore(self) -> None:
        for buffer, copy in zip(self.buffers, self.copies, strict=True):
            tensor = buffer.tensor
            # Through .data, so that a graph which saved the buffer stays usable.
            with torch.inference_mode(tensor.is_inference()):
                if (tensor.shape, tensor.dtype) == (copy.shape, copy.dtype):
                    tensor.data.copy_(copy)
                else:
                    tensor.data = copy.clone()
            buffer.put_back()
        for vacancy in self.vacancies:
            vacancy.put_back()
        for module in self._lazy:
            module.reset_running_stats()  # type: ignore[operator]


class Spoiled(NamedTuple):
    by_this_step: list[Buffer]
    before_it: list[Buffer]


class Buffers:
    def __init__(self) -> None:
        self._owners: list[tuple[str, dict[str, Tensor | None], set[str]]] = []
        self._vacancies: list[Vacancy] = []
        self._frozen: list[tuple[str, dict[str, Tensor | None], str]] = []
        self._tensors: list[Tensor | None] = []
        self._copied: list[Buffer] = []  # ordered as _groups
        self._groups: list[list[Tensor]] = []
        self._checked: list[Buffer] = []
        self._large: list[Buffer] = []
        self._lazy = weakref.WeakSet[nn.Module]()
        self._unborn = False  # some buffer is lazy, and will change with no change of identity
        self._changing: set[str] = set()
        self._large_records: dict[str, list[float]] = {}
        self._arriving: tuple[list[str], Table] | None = None  # more of those, from a device
        self._known: dict[str, tuple[float, float]] | None = None  # non-finite and NaN counts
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
        self._collect()
        # A parameter may be frozen only for now, so only a change within one step counts.
        new = [
            buffer
            for buffer in self._large
            if buffer.name not in self._large_records or isinstance(buffer.tensor, nn.Parameter)
        ]
        if new:
            table = Table(len(new))
            table.write_many([buffer.tensor for buffer in new])
            table.ready()  # starts its copy, which the step's own wait will cover
            self._arriving = [buffer.name for buffer in new], table

    def _collect(self) -> None:
        if self._arriving is not None:
            (names, table), self._arriving = self._arriving, None
            self._large_records.update(zip(names, table.read().tolist(), strict=True))

    def all(self) -> list[Buffer]:
        return [
            Buffer(prefix + key, owner, key, tensor, key not in unsaved)
            for prefix, owner, unsaved in self._owners
            for key, tensor in owner.items()
            if tensor is not None
        ]

    def snapshot(self) -> Snapshot:
        self._follow_replacements()
        copies: list[Tensor] = []
        if self._groups:
            with torch.no_grad():
                for group in self._groups:
                    fused = group[0].dtype in _FOREACH_TYPES  # one launch for the whole group
                    copies += _torch.foreach_mul(group, 1) if fused else map(torch.clone, group)
        return Snapshot(self._copied, copies, list(self._lazy), self._vacancies)

    def write(self, table: Table, sweep: bool) -> tuple[list[Buffer], slice]:
        self._follow_replacements()
        buffers = self._checked + self._large if sweep else self._checked
        coarse = not (sweep or self._known)
        return buffers, table.write_many([buffer.tensor for buffer in buffers], coarse=coarse)

    def judge(self, buffers: list[Buffer], records: Records, before: Snapshot | None) -> Spoiled:
        """Masks and observers hold inf on purpose, so only a change for the worse counts."""
        known, self._known = self._known, {}
        spoiled = Spoiled([], [])
        large_before = self._note_large(buffers, records)
        for index in records[:, NONFINITE].nonzero()[0]:
            buffer, counts = buffers[index], _counts(records[index])
            if known is None or counts != known.get(buffer.name):
                counts = _counts(read_records([buffer.tensor])[0])
                copy = before.copy_of(buffer.name) if before else None
                start = large_before.get(buffer.name, counts)
                if copy is not None:
                    start = _counts(read_records([copy])[0])
                if counts[0] > start[0] or counts[1] > start[1]:
                    spoiled.by_this_step.append(buffer)
                elif known is not None and counts[1] > known.get(buffer.name, (0, 0))[1]:
                    spoiled.before_it.append(buffer)
            self._known[buffer.name] = counts
        return spoiled

    def note_restored(self) -> None:
        self._known = None

    def _note_large(
        self, buffers: list[Buffer], records: Records
    ) -> dict[str, tuple[float, float]]:
        """Return the earlier counts of the large buffers that this sweep saw change."""
        self._collect()
        changed = {}
        for index in range(len(self._checked), len(buffers)):
            name, record = buffers[index].name, records[index].tolist()
            earlier = self._large_records.setdefault(name, record)
            if earlier != record:
                changed[name] = earlier[NONFINITE], earlier[NAN]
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
            Vacancy(prefix + key, owner, key, key not in unsaved)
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
            small = tensor.nbytes < _SMALL_BYTES and not isinstance(tensor, nn.Parameter)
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


def _counts(record: Records) -> tuple[float, float]:
    return float(record[NONFINITE]), float(record[NAN])
