"""Times rivals in turn, so that a noisy machine slows them alike, and prints the ratios."""

import math
import platform
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

from nancheck import _C

Sides = dict[str, Callable[[], object]]
_lines: list[str] = []


def median_with_interval(values: list[float]) -> tuple[float, float, float]:
    """The 95% interval comes from the order statistics, so it assumes no distribution."""
    ordered = sorted(values)
    cut = max(0, math.floor(len(ordered) / 2 - 0.98 * math.sqrt(len(ordered))) - 1)
    return statistics.median(ordered), ordered[cut], ordered[-1 - cut]


class Race:
    def __init__(self, benchmark: Any, name: str) -> None:
        self._benchmark, self._name = benchmark, name
        self._seconds: dict[str, list[float]] = {}

    def run(self, sides: Sides, *, rounds: int, calls: int = 1) -> None:
        self._seconds = {name: [] for name in sides}
        order = list(sides)

        def one_round() -> None:
            order.append(order.pop(0))  # no side always follows the same one
            for name in order:
                function, start = sides[name], time.perf_counter()
                for _ in range(calls):
                    function()
                self._seconds[name].append((time.perf_counter() - start) / calls)

        one_round()
        self._seconds = {name: [] for name in sides}
        self._benchmark.pedantic(one_round, rounds=rounds)

    def ratio(self, slower: str, faster: str, *, at_least: float = 0, at_most: float = 0) -> None:
        """Report the median of `slower`'s time over `faster`'s, round by round."""
        pairs = zip(self._seconds[slower], self._seconds[faster], strict=True)
        self._report(f"{slower} / {faster}", [a / b for a, b in pairs], at_least, at_most)

    def microseconds(self, side: str, *, at_most: float = 0) -> None:
        self._report(f"{side}, us", [1e6 * s for s in self._seconds[side]], 0, at_most)

    def bandwidth(self, side: str, size: int) -> None:
        self._report(f"{side}, GB/s", [size / s / 1e9 for s in self._seconds[side]], 0, 0)

    def _report(self, what: str, values: list[float], at_least: float, at_most: float) -> None:
        median, low, high = self._benchmark.extra_info[what] = median_with_interval(values)
        target = f">= {at_least}" if at_least else f"<= {at_most}" if at_most else ""
        met = median >= at_least and median <= (at_most or math.inf)
        verdict = f"{target} {'met' if met else 'MISSED'}" if target else ""
        _lines.append(f"{self._name:44} {what:34} {median:8.3f} [{low:.3f}, {high:.3f}] {verdict}")


@pytest.fixture
def race(benchmark: Any, request: pytest.FixtureRequest) -> Iterator[Race]:
    torch.manual_seed(0)
    yield Race(benchmark, request.node.name.removeprefix("test_"))


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def pytest_terminal_summary(terminalreporter: Any) -> None:
    if _lines:
        machine = f"{_processor()}, {_C.instruction_set()}, {torch.get_num_threads()} threads"
        terminalreporter.section(f"medians and 95% intervals: {machine}, torch {torch.__version__}")
        terminalreporter.write_line("\n".join(_lines))
