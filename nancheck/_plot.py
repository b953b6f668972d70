"""nancheck plot: draws histories side by side."""

import argparse
import io
import sys
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nancheck._extras import require
from nancheck._files import UnreadableFileError
from nancheck._measures.history import History, Mark, Points, read_history
from nancheck._measures.values import Floats
from nancheck._report.folders import HISTORY_FILE
from nancheck._report.stored import folder_of, incident_folders
from nancheck._wording import as_text

_MAX_RUNS = 8
_MAX_MODULES = 24  # rows of the map that can still be read
_MAX_MARKS = 64
_MAX_TEXT = 400  # of a mark, which is a headline
_ROOMY = 2.0**16  # more headroom than this all looks the same
_CURVE, _INCIDENT, _WARNING, _QUIET = "#1f5fa8", "#d11f1f", "#e08a00", "#555555"
# Names are text, never mathematics, whatever the user's matplotlibrc says.
_STYLE = {"text.parse_math": False, "text.usetex": False, "font.size": 8, "svg.fonttype": "none"}


class Run(NamedTuple):
    title: str
    history: History


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="a file from monitor.save, an incident's folder, or a folder of incidents",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("nancheck.png"),
        help="where to write the picture; its suffix gives the format (default: %(default)s)",
    )


def main(arguments: argparse.Namespace) -> int:
    try:
        if len(arguments.paths) > _MAX_RUNS:
            raise ValueError(f"at most {_MAX_RUNS} runs fit a picture; got {len(arguments.paths)}")
        titles = _titles(arguments.paths)
        runs = [Run(t, read_run(path)) for t, path in zip(titles, arguments.paths, strict=True)]
        _write(runs, arguments.output)
    except (ModuleNotFoundError, OSError, ValueError) as error:
        print(f"nancheck plot: {as_text(str(error))}", file=sys.stderr)
        return 2
    print(f"wrote {as_text(str(arguments.output))}")
    return 0


def read_run(path: Path) -> History:
    """A folder of incidents stands for its newest, whose history marks those before it too."""
    path = folder_of(path)
    if not path.is_dir():
        return read_history(path)
    files = [folder / HISTORY_FILE for folder in (*incident_folders(path), path)]
    newest = next((file for file in reversed(files) if file.exists()), None)
    if newest is None:
        raise UnreadableFileError(path, f"neither it nor an incident in it has a {HISTORY_FILE}")
    return read_history(newest)


def _titles(paths: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    parts = [path.absolute().parts for path in paths]
    length = 1
    while len({part[-length:] for part in parts}) < len(set(parts)):
        length += 1
    return [str(Path(*part[-length:])).removesuffix(".json") for part in parts]


def _write(runs: list[Run], output: Path) -> None:
    matplotlib = require("matplotlib", extra="plot", user="drawing")
    from matplotlib.backend_bases import FigureCanvasBase

    formats = sorted(FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"})
    if output.suffix[1:].lower() not in formats:
        raise ValueError(f"the output must end in one of .{', .'.join(formats)}; got {output}")
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        picture = io.BytesIO()  # some of matplotlib's writers do not survive a full disk
        draw(runs).savefig(picture, format=output.suffix[1:].lower(), dpi=110)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_bytes(picture.getvalue())


def draw(runs: list[Run]) -> Any:
    """A column for each run. Rows share their axes, so that runs can be compared by eye."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    histories = [run.history for run in runs]
    modules = _tightest(histories)
    heights = [1.9, 1.0, 0.9, max(0.9, 0.135 * len(modules))]
    figure = Figure((2.8 + 3.8 * len(runs), 1.3 + sum(heights)), layout="constrained")
    same_unit = len({history.unit for history in histories}) == 1
    spans = [_span(history) for history in histories]
    lengths = [last - first + 1 for first, last in spans]
    # A run that failed at once would be a sliver on a long one's axis.
    shared = same_unit and max(s[1] for s in spans) - min(s[0] for s in spans) < 5 * min(lengths)
    if shared:
        spans = [(min(s[0] for s in spans), max(s[1] for s in spans))] * len(runs)
    grid = figure.subplots(
        4, len(runs), sharex="col", sharey="row", squeeze=False, height_ratios=heights
    )

    for run, span, (norm, loss, scale, room) in zip(runs, spans, grid.T, strict=True):
        history = run.history
        _curve(norm, history.grad_norm, history.nonfinite, "finite gradients")
        _curve(loss, history.loss, history.nonfinite, "finite loss", log=False)
        _curve(scale, history.loss_scale, [], "loss scaler", drawstyle="steps-post")
        _ticks(norm, history.nonfinite, "NaN or inf gradients", "^")
        _ticks(scale, history.skipped, "skipped step", "x")
        mesh = _map(room, history, modules)
        for axes in (norm, loss, scale, room):
            _lines(axes, history.warnings, "warning", _WARNING, ":")
            _lines(axes, history.incidents, "incident", _INCIDENT, "--")
        norm.set_title(_heading(run), loc="left", fontsize=8)
        room.set_xlabel(_short(history.unit, 20))
        room.set_xlim(span[0] - 0.5, span[1] + 0.5 + 0.01 * (span[1] - span[0]))
        room.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        room.xaxis.set_major_formatter("{x:.0f}")

    _label(grid[:, 0], histories, modules)
    bar = figure.colorbar(mesh, ax=grid[3], ticks=2.0 ** np.arange(0, 17, 4), format="{x:.0f}x")
    bar.minorticks_off()
    bar.set_label("headroom (black: inf or NaN)" if len(modules) > 12 else "headroom")
    legend = {
        label: handle
        for axes in grid.flat
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if legend:
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    return figure


def _label(column: Any, histories: list[History], modules: list[str]) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    norm, loss, scale, room = column
    losses = [value for history in histories for value in history.loss.values]
    if losses and 0 < 30 * min(losses) < max(losses):
        loss.set_yscale("log")
    for axes, label in ((norm, "gradient norm"), (loss, "loss"), (scale, "loss scale")):
        axes.set_ylabel(label)
        if axes.get_yscale() == "log":
            low, high = axes.get_ylim()
            if high < 20 * low:  # so that there are ticks
                axes.set_ylim(np.sqrt(low * high / 20), np.sqrt(low * high * 20))
            if high < 200 * low:  # one label alone gives no scale
                axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(NullFormatter())
        elif axes is not loss or not losses:
            axes.set_yticks([])
    if scale.get_yscale() == "log":
        scale.yaxis.set_major_locator(LogLocator(2, numticks=5))
        scale.yaxis.set_major_formatter(_power_of_two)
    scale.minorticks_off()
    names = [_short(name, 44) or "(model)" for name in modules]
    room.set_yticks(range(len(modules)), names, fontsize=7)
    room.set_ylim(max(len(modules), 1) - 0.5, -0.5)


def _power_of_two(value: float, _: object) -> str:
    return f"{value:.0f}" if 1 <= value < 1e6 else f"2^{np.log2(value):.0f}"


def _short(text: str, width: int) -> str:
    text = as_text(text[-2 * width :])
    return text if len(text) <= width else f"…{text[1 - width :]}"


def _heading(run: Run) -> str:
    incidents = run.history.incidents
    outcome = as_text(incidents[0].text[:_MAX_TEXT]) if incidents else "no incident"
    if len(incidents) > 1:
        outcome += f" (and {len(incidents) - 1} more)"
    return "\n".join([_short(run.title, 60), *textwrap.wrap(outcome, 60, max_lines=3)])


def _span(history: History) -> tuple[int, int]:
    series = history.grad_norm, history.loss, history.loss_scale, *history.headroom.values()
    steps = [step for points in series for step in (*points.steps[:1], *points.steps[-1:])]
    steps += history.skipped + history.nonfinite + [mark.step for mark in history.incidents]
    return min(steps, default=0), max(steps, default=0)


def _say(axes: Any, text: str) -> None:
    axes.text(0.5, 0.5, text, color=_QUIET, ha="center", va="center", transform=axes.transAxes)


def _curve(
    axes: Any, points: Points, breaks: list[int], name: str, *, log: bool = True, **style: Any
) -> None:
    """The line is broken at those of the `breaks` that have no value."""
    steps, values = np.array(points.steps), np.array(points.values)
    shown = np.isfinite(values) & (values > 0 if log else True)
    axes.grid(alpha=0.25)
    if not shown.any():
        _say(axes, "all zero" if points.values else f"no {name}")
        return
    gaps = np.setdiff1d(breaks, steps)
    # Beyond these, matplotlib's own arithmetic overflows.
    values = np.where(shown, np.clip(values, 1e-100 if log else -1e100, 1e100), np.nan)
    places = np.searchsorted(steps, gaps)
    steps, values = np.insert(steps, places, gaps), np.insert(values, places, np.nan)
    missing = np.pad(np.isnan(values), 1, constant_values=True)
    dotted = (missing[:-2] & missing[2:]) | (len(values) <= 50)
    axes.plot(steps, values, ".-", color=_CURVE, linewidth=1, markevery=dotted, **style)
    if log:
        axes.set_yscale("log")


def _ticks(axes: Any, steps: list[int], label: str, marker: str) -> None:
    """Along the top edge: these steps have no value to be drawn at."""
    if steps:
        style = {"color": _QUIET, "markersize": 4, "linestyle": "", "clip_on": False}
        top = axes.get_xaxis_transform()
        axes.plot(steps, [1] * len(steps), marker=marker, label=label, transform=top, **style)


def _lines(axes: Any, marks: list[Mark], label: str, colour: str, style: str) -> None:
    steps = sorted({mark.step for mark in marks})
    for step in steps[:: len(steps) // _MAX_MARKS + 1]:
        axes.axvline(step, color=colour, linestyle=style, linewidth=1.2, label=label)


def _tightest(histories: list[History]) -> list[str]:
    """In the model's order. An overflow floods later modules, so only finite ranges count."""
    least: dict[str, float] = {}
    for history in histories:
        for name, points in history.headroom.items():
            room = min((value for value in points.values if value > 0), default=np.inf)
            least[name] = min(room, least.get(name, np.inf))
    for history in histories:
        marks = history.incidents[:4] + history.warnings[:4]
        named = " ".join(mark.text[:_MAX_TEXT] for mark in marks)
        least.update({name: 0.0 for name in history.headroom if f"`{name}`" in named})
    chosen = set(sorted(least, key=least.__getitem__)[:_MAX_MODULES])
    return _inner_first([name for name in least if name in chosen])


def _inner_first(names: list[str]) -> list[str]:
    """A module returns after those inside it, so an overflow's first row is near its origin."""
    ordered: list[str] = []
    around: list[str] = []
    for name in names:
        while around and around[-1] and not name.startswith(f"{around[-1]}."):
            ordered.append(around.pop())
        around.append(name)
    return ordered + around[::-1]


def _cells(history: History, modules: list[str]) -> tuple[Floats, Floats]:
    """The edges of the map's columns, and its values. Each lasts until the module's next record."""
    series = [history.headroom.get(name, Points([], [])) for name in modules]
    steps = np.array(sorted({step for points in series for step in points.steps}), float)
    cells = np.full((len(modules), len(steps)), np.nan)
    for row, points in zip(cells, series, strict=True):
        latest = np.searchsorted(points.steps, steps, "right")
        values = np.array([np.nan, *points.values])
        row[:] = np.clip(values, 0.5, _ROOMY)[latest]
    return np.append(steps, steps[-1:] + 1) - 0.5, cells


def _map(axes: Any, history: History, modules: list[str]) -> Any:
    from matplotlib import colormaps
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import LogNorm

    colours = colormaps["RdYlBu"].with_extremes(under="black", bad="white")
    norm = LogNorm(0.999, _ROOMY)
    edges, cells = _cells(history, modules)
    if cells.size:
        rows = np.arange(len(modules) + 1) - 0.5
        axes.pcolormesh(edges, rows, cells, cmap=colours, norm=norm, rasterized=True)
    else:
        _say(axes, "no ranges")
    return ScalarMappable(norm, colours)
