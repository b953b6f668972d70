"""nancheck.Monitor: the user's handle on a watch."""

import os
from itertools import chain
from pathlib import Path
from typing import Any

from torch import nn

from nancheck import _faults
from nancheck._diagnosis.second_look import gradients_at, overflows_in
from nancheck._files import write_json
from nancheck._hooks import calls
from nancheck._incident import Incident
from nancheck._measures.measures import Measures
from nancheck._measures.summary import Summary
from nancheck._refusals import expect
from nancheck._responder import Responder
from nancheck._step.watch import Settings, Watch
from nancheck._watch import waiting


class Monitor:
    """Watches one model. Made by `nancheck.install`; also a context manager that closes it."""

    incidents: list[Incident]
    """Oldest first."""
    warnings: list[str]
    """Signs of trouble that are no incident, and failures of nancheck itself. Oldest first."""

    def __init__(self, model: nn.Module, settings: Settings, responder: Responder) -> None:
        self.incidents = responder.incidents
        self.warnings = responder.warnings
        self._responder = responder
        self._watch = Watch(model, settings, responder, calls.run_outermost)
        self._measures = Measures(
            settings, self.incidents, self.warnings, overflows_in, gradients_at
        )
        self._watch.observers.append(self._measures.observe)
        self._watch.on_dropped.append(self._measures.note_skip)
        responder.history = self._measures.history
        names = (name for name, _ in chain(self._watch.named_modules(), model.named_parameters()))
        if not any(map(settings.measures, names)):
            _faults.logger.warning(
                "nancheck.install: `include` and `exclude` leave no module to measure. They take "
                'shell patterns such as "decoder.*", on the names in `named_modules()`'
            )

    def metrics(self) -> dict[str, float]:
        """The latest gradient norms, loss scale and ranges, flat, for any logger.

        It reads no tensor. A key is there only once its value has been measured.
        """
        waiting.observe_waiting_calls()
        return self._measures.metrics()

    def summary(self) -> Summary:
        """Prints as a table of each module's latest range, tightest headroom first."""
        waiting.observe_waiting_calls()
        return self._measures.summary()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the history as JSON, for `nancheck plot`. Missing folders are created."""
        expect("Monitor.save", "path", "a path", path, str | os.PathLike)
        target = Path(path).expanduser()
        if target.is_dir():
            raise IsADirectoryError(
                f"Monitor.save: `path` must name a file; got the folder {os.fspath(path)!r}"
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        waiting.observe_waiting_calls()
        write_json(target, self._measures.history())

    def close(self) -> None:
        """Check one last time, then undo everything. This may raise NonFiniteError."""
        if not self._watch.closed:
            try:
                calls.last_check(self._watch)
                self._measures.finish(self._watch)
            finally:
                uninstall(self._watch)

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            close_without_raising(self)  # the last check must not replace that exception

    def __repr__(self) -> str:
        state = "closed" if self._watch.closed else f"at step {self._watch.counter.next}"
        return f"<nancheck.Monitor {state}, incidents: {len(self.incidents)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """A model may hold its monitor. Its copies and pickles are not watched, and hold None."""
        return type(None), ()


def close_without_raising(monitor: Monitor) -> None:
    monitor._responder.only_warn()
    monitor.close()


def uninstall(watch: Watch) -> None:
    calls.leave(watch)
    watch.close()
    _faults.listeners.discard(watch.listener)
