"""Decides which origin each non-finite element of an operation's output is owed to.

Healthy models hold inf and NaN on purpose, so a non-finite input need not be the cause of a
non-finite output. The operation is run again with chosen origins healed, which works for any
operation with no rule about it.
"""

import math
from collections.abc import Container
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from nancheck._diagnosis.invocation import Invocation
from nancheck._diagnosis.origin import Origin
from nancheck._diagnosis.taint import Labels
from nancheck._ops.table import read_stats

BORN_HERE = -1
FROM_MASK = -2  # a deliberate inf that became a NaN here

# In the domain of nearly every function, and no pole of any.
HEALED = 0.625
# Each origin costs a run. When more meet, the run is ruined already and the earliest are enough.
_MAX_ORIGINS = 6
# As for sparse and float8 tensors, or a shape that depends on the values.
CANNOT_EXPERIMENT = (RuntimeError, IndexError, ValueError)


def only_passes_on(invocation: Invocation, spoiled: Container[int]) -> bool:
    """Whether it is finite once those inputs, by id, are healed. Most operations are, and this
    needs far less memory than an experiment."""

    def heal(value: Any) -> Any:
        if id(value) in spoiled:
            return value.nan_to_num(HEALED, HEALED, HEALED)
        return value.clone() if invocation.writes(value) else value

    operator = invocation.operator  # a custom one may draw, or have effects, without saying so
    if operator.namespace != "aten" or torch.Tag.nondeterministic_seeded in operator.tags:
        return False
    with suppress(*CANNOT_EXPERIMENT):
        again = invocation.mapped(heal)
        return not any(stats.nonfinite for stats in read_stats(again.real_outputs(again.run())))
    return False


class Experiment:
    """Made before the operation runs, since it may overwrite its inputs."""

    def __init__(
        self, invocation: Invocation, labels: dict[int, Labels], constant: Origin | None
    ) -> None:
        """`labels` are the non-finite inputs', by id. `constant` is a non-finite scalar's."""
        self._invocation, self._constant = invocation, constant
        self.draws = torch.Tag.nondeterministic_seeded in invocation.operator.tags
        self._random = invocation.random_state() if self.draws else None
        self._before = {id(tensor): tensor.clone() for tensor in invocation.written}
        self._labels = {
            key: value.clone() if isinstance(value, Tensor) and key in self._before else value
            for key, value in labels.items()
        }

    def labels(self, outputs: list[Tensor], origins: list[Origin]) -> list[Tensor]:
        """One tensor of origin indices for each output. `origins` is in order of rank."""
        # How many random numbers an operation draws may depend on its inputs, as rrelu's does.
        after = None if self._random is None else self._invocation.random_state()
        try:
            return self._find_labels(outputs, origins)
        finally:
            if after is not None:
                after.restore()

    def _find_labels(self, outputs: list[Tensor], origins: list[Origin]) -> list[Tensor]:
        accidents = [origin for origin in origins if not origin.deliberate]
        anyway = [~t.isfinite() for t in self._run(None)]
        # What no origin explains alone needed several together.
        labels = [torch.where(born, BORN_HERE, origins[0].index).int() for born in anyway]

        for origin in reversed(origins[:_MAX_ORIGINS]) if len(origins) > 1 else ():
            for label, alone, born in zip(labels, self._run(origin), anyway, strict=True):
                label[~alone.isfinite() & ~born] = origin.index
        if accidents and any(born.any() for born in anyway):
            self._credit_overflow_to(accidents[0], labels)

        masks = [o.index for o in origins if o.deliberate and not o.values.stats.nan]
        for label, output in zip(labels, outputs, strict=True):
            for index in masks:
                label[(label == index) & output.isnan()] = FROM_MASK
        return labels

    def _credit_overflow_to(self, origin: Origin, labels: list[Tensor]) -> None:
        """Values beside an inf are often huge too, and overflow here by themselves. Where the
        earlier inf flows into the same element, it stays the origin."""
        pairs = zip(labels, self._run(origin, as_nan=True), self._run(None), strict=True)
        for label, marked, healed in pairs:
            label[marked.isnan() & ~healed.isnan()] = origin.index

    def _run(self, kept: Origin | None, as_nan: bool = False) -> list[Tensor]:
        def heal(value: Any) -> Any:
            if isinstance(value, float) and not math.isfinite(value):
                return value if kept is self._constant else HEALED
            if not isinstance(value, Tensor):
                return value
            tensor = self._before.get(id(value), value)
            if id(value) not in self._labels:
                return tensor.clone() if tensor is not value else tensor
            nonfinite = ~tensor.isfinite()
            stays = nonfinite & (self._labels[id(value)] == (kept.index if kept else BORN_HERE))
            healed = tensor.clone().masked_fill_(nonfinite & ~stays, HEALED)
            return healed.masked_fill_(stays, math.nan) if as_nan else healed

        if self._random is not None:
            self._random.restore()
        again = self._invocation.mapped(heal)
        return again.real_outputs(again.run())
