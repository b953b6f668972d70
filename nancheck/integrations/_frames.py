"""The frames of transformers' DebugUnderflowOverflow: measured at once, put into words later."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from nancheck import _torch
from nancheck._capture.trees import leaves, spell
from nancheck._ops.record import NAN, NONFINITE, NUMEL, Stats, from_row
from nancheck._ops.table import Table
from nancheck._wording import as_text

COLUMNS = "abs min  abs max  metadata"
_INDENT = " " * 18

Item = tuple[str, Any]  # a label such as "input[0]", and its value


def items_of(module: nn.Module, inputs: tuple[Any, ...], output: Any) -> list[Item]:
    items = [item for item in _torch.own_parameters(module).items() if item[1] is not None]
    items += [(f"input[{index}]", value) for index, value in enumerate(inputs)]
    if isinstance(output, Tensor):
        items.append(("output", output))
    else:
        items += [(f"output{spell(path)}", value) for path, value in leaves(output)]
    return items


class Frame(NamedTuple):
    title: str
    labels: list[tuple[str, str | None]]  # each with the words for it, unless it has a row
    rows: list[list[float]]
    starts_batch: int | None

    @classmethod
    def measure(
        cls, title: str, items: list[Item], starts_batch: int | None, table: Table
    ) -> "Frame":
        labels: list[tuple[str, str | None]] = []
        tensors = []
        for label, value in items:
            if isinstance(value, Tensor):
                tensors.append(value.detach().abs() if value.is_complex() else value)
                labels.append((label, None))
            else:
                labels.append((label, "None" if value is None else "not a tensor"))
        return cls(title, labels, table.read_alone(tensors), starts_batch)

    def is_finite(self) -> bool:
        return not any(row[NONFINITE] for row in self.rows)

    def spoiled(self) -> Iterator[tuple[str, Stats]]:
        labels = (label for label, words in self.labels if words is None)
        pairs = zip(labels, self.rows, strict=True)
        return ((label, from_row(row)) for label, row in pairs if row[NONFINITE])

    def alarms(self) -> Iterator[str]:
        for label, stats in self.spoiled():
            if stats.nan:
                yield f"{as_text(label)} has nans"
            if stats.posinf or stats.neginf:
                yield f"{as_text(label)} has infs"

    def text(self) -> str:
        lines, rows = [_INDENT + self.title], iter(self.rows)
        lines += [f"{words or _extremes(next(rows)):>17} {label}" for label, words in self.labels]
        start = f"\n\n{_INDENT}*** Starting batch number={self.starts_batch} ***\n{COLUMNS}\n"
        return ("" if self.starts_batch is None else start) + "\n".join(map(as_text, lines))


def _extremes(row: list[float]) -> str:
    if not row[NUMEL]:
        return "no elements"
    stats = from_row(row)
    low, high = 0.0 if stats.zeros else stats.absmin, math.inf if stats.nonfinite else stats.absmax
    return f"{math.nan:8.2e} {math.nan:8.2e}" if row[NAN] else f"{low:8.2e} {high:8.2e}"
