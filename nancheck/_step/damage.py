"""Parameters and optimizer state, which only sweeps read."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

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
        self, tensors: Iterable[Tensor], optimizers: Iterable[Optimizer], table: Table | None = None
    ) -> None:
        items: list[tuple[Tensor, str | None, Tensor]] = [(t, None, t) for t in tensors]
        items += [  # from copies: in backward, another device's optimizer may be adding state
            (parameter, str(key), value)
            for optimizer in optimizers
            for parameter, entries in dict(optimizer.state).items()
            if isinstance(parameter, Tensor) and isinstance(entries, dict)
            for key, value in entries.copy().items()
            if isinstance(value, Tensor)
        ]
        items = [item for item in items if item[2].is_floating_point() or item[2].is_complex()]
        self.table = Table(len(items)) if table is None else table
        self._slots = self.table.write_many([item[2] for item in items])
        self._owners = [item[:2] for item in items]

    def damage(self) -> list[Damage]:
        """Everything non-finite, whether or not it is so on purpose."""
        records = self.table.read()[self._slots]
        bad = records[:, NONFINITE].nonzero()[0]
        return [Damage(*self._owners[index], from_row(records[index].tolist())) for index in bad]


def find_damage(tensors: Iterable[Tensor], optimizers: Iterable[Optimizer]) -> list[Damage]:
    return Scan(tensors, optimizers).damage()
