"""The table that `Monitor.summary` returns."""

import html
import math
from typing import NamedTuple

from nancheck._measures.ranges import Range
from nancheck._wording import as_text, number, type_name

_TEXT_COLUMNS = 3  # aligned to the left


class Row(NamedTuple):
    name: str
    kind: str
    range: Range
    headroom: float
    lost: float | None
    lost_gradients: float | None

    def cells(self) -> list[str]:
        found = self.range
        ends = [number(v) if found.low <= found.high else "-" for v in (found.low, found.high)]
        return [
            as_text(self.name) or "(model)",
            as_text(self.kind),
            type_name(found.dtype),
            *ends,
            number(found.absmax),
            _times(self.headroom),
            _share(self.lost),
            _share(self.lost_gradients),
            str(found.step),
        ]


def _times(headroom: float) -> str:
    if math.isnan(headroom):
        return "nan"
    return f"{number(headroom)}x" if headroom < 1e6 else f"{headroom:.0e}x"


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}" if 0 < share < 0.1 else f"{share:.0%}"


class Summary:
    """Prints as a table, and shows as one in a notebook."""

    def __init__(self, caption: str, unit: str, rows: list[Row]) -> None:
        self._caption = caption
        self._header = ["module", "type", "dtype", "min", "max", "absmax", "headroom"]
        self._header += ["underflow", "grad underflow", unit]
        # An overflow has no headroom, and NaN mostly follows from one.
        rows = sorted(rows, key=lambda row: 1e-9 if math.isnan(row.headroom) else row.headroom)
        self._rows = [row.cells() for row in rows]

    def __repr__(self) -> str:
        table = [self._header, *self._rows] if self._rows else []
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = (
            "  ".join(
                cell.ljust(width) if index < _TEXT_COLUMNS else cell.rjust(width)
                for index, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            for row in table
        )
        return "\n".join([self._caption, *lines])

    def _repr_html_(self) -> str:
        def line(tag: str, cells: list[str]) -> str:
            sides = ["left"] * _TEXT_COLUMNS + ["right"] * (len(cells) - _TEXT_COLUMNS)
            parts = (
                f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )
            return f"<tr>{''.join(parts)}</tr>"

        caption = f"<p>{html.escape(self._caption)}</p>"
        if not self._rows:
            return caption
        head, body = line("th", self._header), "\n".join(line("td", row) for row in self._rows)
        # These classes keep Jupyter from reading a name with dollar signs as mathematics.
        table = '<table class="tex2jax_ignore mathjax_ignore">'
        return f"{caption}\n{table}<thead>{head}</thead>\n<tbody>{body}</tbody></table>"
