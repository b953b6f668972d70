"""What a watch has been seen to guard, and what it has not."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from nancheck import _faults
from nancheck._gradients import parameters_of
from nancheck._inventory import mirrors, names_by_id
from nancheck._ops.table import Table
from nancheck._step.adapter import Adapter
from nancheck._wording import listing

_MAX_CALLS_BETWEEN_LOOKS = 100
_SAMPLE = 8  # of the smallest parameters, where no backward pass has been seen
_UNCHECKED = "unchecked parameters"


class _Look(NamedTuple):
    names: list[str]
    table: Table


class Evidence:
    """Parameters go by name too, since a sharded model swaps them in and out."""

    def __init__(self, listener: Any) -> None:
        self.gaps: dict[str, str] = {}  # by kind
        self.optimizers: dict[int, str] = {}  # of the updates that were checked, by id
        self.scaler: str | None = None
        self.no_replay: str | None = None  # why
        self.calls_to_look = 0.0
        self._listener, self._told = listener, set[str]()
        self._looks = 0  # in a row, that found parameters to compare
        self._needs_names = True
        self._updates: set[Hashable] = set()  # the kinds that have been noted since the last look
        self._checked: set[int | str | None] = set()  # ids and names
        self._checked_before: set[int | str | None] = set()
        self._backwards = 0  # when those two last moved on
        self._unread: _Look | None = None
        self._records: dict[str, bytes] = {}
        self._changes = Counter[str]()
        self._trained: set[str] = set()
        self._hooks = ExitStack()

    def add_gap(self, kind: str, sentence: str, *, warns: bool = True) -> None:
        self.gaps[kind] = sentence
        if warns and kind not in self._told:
            self._told.add(kind)
            _faults.warn(f"nancheck does not guard all of this run. {sentence}", to=self._listener)

    def is_new(self, adapter: Adapter, with_gradients: list[Tensor]) -> bool:
        """Whether this update could teach `note_update` anything."""
        optimizer = adapter.optimizer
        kind = (
            id(optimizer),
            len(with_gradients) if optimizer else hash(tuple(map(id, with_gradients))),
        )
        known = kind in self._updates
        self._updates.add(kind)
        return bool(with_gradients) and not known

    def note_update(self, model: nn.Module, adapter: Adapter, with_gradients: list[Tensor]) -> None:
        optimizer = adapter.optimizer
        held = with_gradients if optimizer is None else parameters_of(optimizer)
        self._checked.update(map(id, held))
        if self._needs_names:
            if optimizer is not None and mirrors(optimizer, everything := list(model.parameters())):
                held = list(everything)
            self._checked.update(map(names_by_id(model).get, map(id, held)))
        self.optimizers[id(optimizer)] = type(optimizer).__name__ if optimizer else "the loop's own"
        if (scale := adapter.loss_scale()) is not None:
            self.scaler = scale.owner

    def look(self, model: nn.Module, *, backwards: int, wait: bool = False) -> None:
        """Compare the parameters that no checked update holds with the last look. A guarded run
        has none. While there are some, looks come at each call, and then ever more rarely."""
        checked = self._checked | self._checked_before
        strays = [p for p in model.parameters() if p.requires_grad and id(p) not in checked]
        name_of = names_by_id(model) if strays else {}
        others = {
            name_of[id(p)]: p
            for p in strays
            if name_of[id(p)] not in checked and not nn.parameter.is_lazy(p)
        }
        self._needs_names = bool(strays)
        self._updates.clear()
        if backwards > self._backwards:  # the loop may stop using its optimizer
            self._checked_before, self._checked, self._backwards = self._checked, set(), backwards
        if not wait or not others:
            self._looks = self._looks + 1 if others else 0
            interval = 2 ** min(max(self._looks - 3, 0), 8) if others else _MAX_CALLS_BETWEEN_LOOKS
            self.calls_to_look = min(interval, _MAX_CALLS_BETWEEN_LOOKS)
        self._compare(others)
        names = (
            list(others) if backwards else sorted(others, key=lambda n: others[n].numel())[:_SAMPLE]
        )
        self._unread = _Look(names, table := Table(len(names)))
        table.write_many([others[name] for name in names])
        if wait or table.ready():
            self._compare(others)

    def release(self) -> None:
        self._hooks.close()

    def _compare(self, others: Mapping[str, Tensor]) -> None:
        look, self._unread = self._unread, None
        if look is None:
            return
        now = {name: row.tobytes() for name, row in zip(look.names, look.table.read(), strict=True)}
        changed = [n for n in others if n in now and self._records.get(n, now[n]) != now[n]]
        self._records = now
        if not self._changes.keys() >= set(changed):
            self.calls_to_look, self._looks = 1, 0
        self._changes.update(changed)
        # One change is a loaded checkpoint, and an average of the weights gets no gradients.
        unguarded = [
            name
            for name in others
            if self._changes[name] >= (2 if name in self._trained else 3)
            and (name in self._trained or not self.optimizers)
        ]
        if changed:
            self._hooks.close()
        for name in changed if _UNCHECKED not in self.gaps else ():
            self._hooks.enter_context(
                others[name].register_hook(partial(_note, self._trained, name))
            )
        if unguarded:
            self._hooks.close()
            # With no backward pass, it is more likely a served model that gets new weights.
            self.add_gap(_UNCHECKED, _unchecked_sentence(unguarded), warns=bool(self._trained))
        else:
            self.gaps.pop(_UNCHECKED, None)


def _note(trained: set[str], name: str, gradient: Tensor) -> None:
    trained.add(name)


def quoted(names: Sequence[str]) -> str:
    return listing([f"`{name}`" for name in names])


def _unchecked_sentence(names: list[str]) -> str:
    return (
        f"The values of {quoted(names)} change, but no update of them was checked, so a NaN would "
        "go in. Update them from `.grad` in the `step` of a torch.optim.Optimizer, listed in "
        "`optimizer=` if you pass that; or, if they are only copies, set `requires_grad=False`."
    )
