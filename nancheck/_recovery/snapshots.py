"""Keeps the last state that a sweep found healthy, in host memory."""

import torch
from torch import Tensor

from nancheck import _faults
from nancheck._capture.recording import notes_of
from nancheck._capture.savepoint import Savepoint, size_of
from nancheck._ops.pieces import is_plain
from nancheck._recovery.loads import Loads
from nancheck._step.buffers import Buffer
from nancheck._step.harm import Verdict
from nancheck._step.watch import Watch

# No update can damage a frozen parameter, and a large frozen base would dwarf what is trained.
_FROZEN_BYTES = 2**24


def worth_keeping(parameters: list[Tensor]) -> list[Tensor]:
    born = (p for p in parameters if not (torch.nn.parameter.is_lazy(p) or p.is_meta))
    return [p for p in born if p.requires_grad or size_of([p], ()) <= _FROZEN_BYTES]


def _weights_of(watch: Watch) -> list[Tensor]:
    stored = watch.stored()
    return [stored.get(id(p), p) for p in worth_keeping(watch.trained_parameters())]


def _outline_of(watch: Watch) -> list[object]:
    """Cheap enough for each step. It changes with new modules, a cast, or an optimizer's load."""
    outline: list[object] = [watch.buffers.generation]
    for optimizer in watch.known_optimizers():
        groups = [group["params"] for group in optimizer.param_groups]
        outline += id(optimizer.state), [(len(g), g[0].dtype, g[0].device) for g in groups if g]
    return outline


def _forms_of(watch: Watch) -> list[object]:
    return [(id(p), p.dtype, p.shape) for p in _weights_of(watch)]


class Snapshots:
    def __init__(self, every: int, limit: int) -> None:
        self.step: int | None = None  # the snapshot is of the state before this step
        self._every, self._limit = every, limit
        self.are_kept = bool(limit)
        self._savepoint: Savepoint | None = None
        self._absence = "the state has not been found finite yet" if limit else "snapshot_bytes=0"
        self._due = 0  # in rounds
        self.is_wished = False  # ahead of that
        self.loads = Loads()
        self._buffers: list[Buffer] = []
        self._outline: list[object] = []
        self._forms: list[object] = []

    def absence(self, watch: Watch) -> str | None:
        """Why there is none that fits the model as it is now."""
        if self._savepoint is None:
            return self._absence
        same = self._outline == _outline_of(watch) and self._forms == _forms_of(watch)
        return None if same else "the model or its optimizer has changed since the last one"

    def is_due(self, watch: Watch) -> bool:
        if not self._limit:
            return False
        self.is_wished |= self.loads.has_happened(watch)
        self.is_wished |= self._savepoint is not None and self._outline != _outline_of(watch)
        is_free = not (watch.lag and watch.team.stages)
        return watch.counter.rounds >= self._due or (self.is_wished and is_free)

    def discard(self, reason: str) -> None:
        if self._savepoint is not None:
            self._savepoint, self._buffers, self._absence, self.is_wished = None, [], reason, True

    def make_due(self, round_: int = 0) -> None:
        self._due = min(self._due, round_)

    def take(self, watch: Watch, verdict: Verdict) -> None:
        if self._savepoint is not None and (reason := self.absence(watch)):
            self.discard(reason)
        self._due, self.is_wished = watch.counter.rounds + self._every, False
        if watch.ledger.explained:
            return  # an incident that was only warned of has left damage
        optimizers = watch.known_optimizers()
        tensors = _weights_of(watch)
        tensors += [b.tensor for b in watch.buffers.all() if is_plain(b.tensor)]
        tensors += [] if verdict.adapter is None else verdict.adapter.state()
        recording = notes_of(verdict.recording)  # whose forward has already changed the buffers
        pairs, before = recording.buffers_before(watch), recording.snapshot_of(watch)
        old, self._savepoint = self._savepoint, None
        if (size := size_of(tensors, optimizers)) > self._limit:
            self._absence = f"it takes {size} bytes, and snapshot_bytes={self._limit}"
            self.release()
            message = f"nancheck keeps no snapshot, so it cannot roll back: {self._absence}."
            _faults.warn(message, to=watch.listener)
            return
        self._absence = "taking the last one failed"
        self._savepoint = Savepoint(
            pairs + [(t, t) for t in tensors], optimizers, on_host=True, reusing=old
        )
        earlier = [*before.buffers, *before.vacancies] if before else []
        self._buffers = list({b.name: b for b in [*watch.buffers.all(), *earlier]}.values())
        self.step = verdict.steps[watch]
        self._outline, self._forms = _outline_of(watch), _forms_of(watch)

    def release(self) -> None:
        self._savepoint, self._buffers, self._limit, self.are_kept = None, [], 0, False

    def restore(self) -> None:
        if self._savepoint is not None:
            self._savepoint.restore()
            for buffer in self._buffers:
                buffer.put_back()
