"""Finds races without luck: stops one thread at each place in turn, and runs another meanwhile."""

import sys
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count
from pathlib import Path

import nancheck

PACKAGE = Path(nancheck.__file__).parent


def interleavings(scenario, *, within="", unit="line", patience=0.02):
    """Yield the state and both results, once for each `unit` of nancheck that the first side runs.

    `scenario()` returns a new state and two functions. The second gets `patience` seconds, since it
    may be waiting for a lock. Too few can hide a race, but cannot fail correct code.
    """
    with ThreadPoolExecutor(1) as pool:
        for stop in count():
            state, first, second = scenario()
            switch = _Switch(str(PACKAGE / within), unit, stop, pool, second, patience)
            result = switch.run(first)
            if switch.started is None:
                assert stop, f"nothing ran in nancheck/{within}"
                return
            yield state, result, switch.started.result(timeout=60)


class _Switch:
    started = None

    def __init__(self, prefix, unit, stop, pool, other, patience):
        self._prefix, self._unit, self._left = prefix, unit, stop
        self._pool, self._other, self._patience = pool, other, patience

    def run(self, function):
        before = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 looks for this in `settrace`
        sys.settrace(self._trace)
        try:
            return function()
        finally:
            sys.settrace(before)

    def _trace(self, frame, event, argument):
        if self.started is not None or not frame.f_code.co_filename.startswith(self._prefix):
            return None
        frame.f_trace_opcodes = self._unit == "opcode"
        if event == self._unit:
            if not self._left:
                self.started = self._pool.submit(self._other)
                wait([self.started], self._patience)
            self._left -= 1
        return self._trace
