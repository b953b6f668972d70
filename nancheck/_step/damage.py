"""Parameters and optimizer state, which only sweeps read, and what is known to be wrong there."""

from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from nancheck._faults import contained
from nancheck._inventory import names_by_id
from nancheck._ops.pieces import is_float
from nancheck._ops.record import NONFINITE, Stats, from_row
from nancheck._ops.table import Table


class Damage(NamedTuple):
    tensor: Tensor  # a parameter or a buffer
    state: str | None  # the key in the optimizer's state for it, if the damage is there
    stats: Stats

    @property
    def spoils_steps(self) -> bool:
        """An optimizer may keep a best loss of inf, but no inf for each element of a parameter."""
        return self.state is None or bool(self.stats.nan) or self.stats.numel > 1


class Scan:
    """Begins when it is made. Given a table, it shares that table's wait for the device."""

    def __init__(
        self,
        tensors: Iterable[Tensor],
        optimizers: Iterable[Optimizer],
        table: Table | None = None,
        stored: dict[int, Tensor] | None = None,
        owners: Container[int] | None = None,
    ) -> None:
        """`stored` has, by id, the values of tensors that do not hold them.

        Given `owners`, only the state of the parameters with these ids is read.
        """
        items: list[tuple[Tensor, str | None, Tensor]] = [
            (t, None, stored.get(id(t), t) if stored else t) for t in tensors
        ]
        items += [  # from copies: in backward, another device's optimizer may be adding state
            (parameter, str(key), value)
            for optimizer in optimizers
            for parameter, entries in dict(optimizer.state).items()
            if isinstance(parameter, Tensor) and isinstance(entries, dict)
            if owners is None or id(parameter) in owners
            for key, value in entries.copy().items()
            if isinstance(value, Tensor)
        ]
        items = [item for item in items if is_float(item[2])]
        self.table = Table(len(items)) if table is None else table
        self.slots = self.table.write_many([item[2] for item in items])
        self._owners = [item[:2] for item in items]

    def damage(self) -> list[Damage]:
        """Everything non-finite, whether or not it is so on purpose."""
        records = self.table.read()[self.slots]
        bad = records[:, NONFINITE].nonzero()[0]
        return [Damage(*self._owners[index], from_row(records[index].tolist())) for index in bad]


def find_damage(tensors: Iterable[Tensor], optimizers: Iterable[Optimizer]) -> list[Damage]:
    return Scan(tensors, optimizers).damage()


def holds_nan(tensors: Iterable[Tensor]) -> bool:
    return any(damage.stats.nan for damage in find_damage(tensors, ()))


class Ledger:
    """What is known to be non-finite in a model's state. Only a change for the worse is news."""

    def __init__(self, model: Callable[[], nn.Module | None]) -> None:
        self._model = model
        self._counts: dict[tuple[int, str | None], Stats] = {}  # by tensor and state
        self.has_looked = False
        self.harmed = False  # since the last step began, by an incident whose damage stays
        self.explained: set[str | None] = set()  # whose damage follows from a known incident
        self.at_start: set[str | None] = set()
        self.last_clean_sweep: int | None = None
        self._updated: set[int] = set()  # parameters, by id

    def meets(self, updated: list[Tensor]) -> bool:
        """Whether one of them has had no update so far."""
        before = len(self._updated)
        self._updated.update(map(id, updated))
        return len(self._updated) > before

    def is_clean(self) -> bool:
        return self.has_looked and not self._counts

    def knows(self, damage: Damage) -> bool:
        return not is_worse(damage.stats, self._counts.get((id(damage.tensor), damage.state)))

    @contained("looking for damage")  # or this rank would miss the vote
    def catch_up(self, scan: Callable[..., Scan]) -> None:
        if not self.has_looked and (model := self._model()) is not None:
            # A checkpoint may be loaded after `install`, so this is the first look that counts.
            self.at_start = self._note(find_damage([*model.parameters(), *model.buffers()], ()))
        if self.harmed:  # whatever is damaged after an incident is its consequence, not a new cause
            self.harmed = False
            self.explained = self._note(scan(buffers=True).damage())

    @contained("looking for damage")  # a fault must not cost the step the rest of its verdict
    def news(self, scan: Scan) -> list[Damage]:
        """What has become worse since the last scan."""
        found, known, model = scan.damage(), self._counts, self._model()
        names = self._note(found)
        if self.explained and model is not None:
            self.explained &= names | self._names_of(find_damage(model.buffers(), ()))
            self.explained -= self.at_start
        return [d for d in found if is_worse(d.stats, known.get((id(d.tensor), d.state)))]

    def forget(self, found: Iterable[Damage]) -> None:
        """If it is still there at the next look, it is news again."""
        for damage in found:
            self._counts.pop((id(damage.tensor), damage.state), None)

    def note_clean_sweep(self, step: int) -> None:
        if not self.explained:
            self.last_clean_sweep = step

    def _note(self, found: list[Damage]) -> set[str | None]:
        self.has_looked, self._counts = True, {(id(d.tensor), d.state): d.stats for d in found}
        return self._names_of(found)

    def _names_of(self, found: list[Damage]) -> set[str | None]:
        names = names_by_id(model) if found and (model := self._model()) is not None else {}
        return {names.get(id(damage.tensor)) for damage in found}


def is_worse(now: Stats, before: Stats | None) -> bool:
    """Masks and observers hold inf on purpose, so only a change for the worse counts."""
    if before is None:
        return bool(now.nonfinite)
    return now.nonfinite > before.nonfinite or now.nan > before.nan
