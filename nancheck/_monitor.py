"""nancheck.Monitor: the user's handle on a watch."""

import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from nancheck import _torch
from nancheck._adapters.ddp import Ddp
from nancheck._adapters.deepspeed import DeepSpeed
from nancheck._adapters.fsdp import Fsdp
from nancheck._adapters.megatron import Megatron
from nancheck._adapters.own_engine import Engine, Gradients, OwnBuffers
from nancheck._adapters.pipelining import Pipelining
from nancheck._adapters.wrappers import Lightning
from nancheck._coverage import Coverage, coverage_of
from nancheck._diagnosis.second_look import gradients_at, origin_in_words, overflows_in
from nancheck._faults import contained
from nancheck._files import write_json
from nancheck._hooks import looks
from nancheck._hooks.calls import run_outermost
from nancheck._hooks.function_mode import ModeHidden, hide_mode, show_mode
from nancheck._hooks.noting import hold_writes
from nancheck._hooks.probes import place_probes
from nancheck._hooks.threads import end_glances, machine, thread
from nancheck._incident import Incident
from nancheck._measures.measures import Measures
from nancheck._measures.summary import Summary
from nancheck._recovery.policy import Action, Policy, Strikes
from nancheck._recovery.responder import Responder
from nancheck._recovery.snapshots import Snapshots
from nancheck._refusals import expect
from nancheck._report.folders import Archive
from nancheck._step.verdict import StepReading
from nancheck._step.watch import Settings, Watch


class Monitor:
    """Watches one model. Made by `nancheck.install`; also a context manager that closes it."""

    incidents: list[Incident]
    """Oldest first."""
    warnings: list[str]
    """Signs of trouble that are no incident, and failures of nancheck itself. Oldest first."""

    def __init__(
        self,
        model: nn.Module,
        settings: Settings,
        policy: Policy,
        strikes: Strikes,
        snapshots: Snapshots,
        archive: Archive | None,
    ) -> None:
        self.incidents, self.warnings = [], list(_torch.lost.values())
        self._measures = Measures(
            settings, self.incidents, self.warnings, overflows_in, gradients_at, origin_in_words
        )
        responder = Responder(
            policy, strikes, snapshots, archive, self._measures, self.incidents, self.warnings
        )
        self._own_engines = OwnBuffers()
        adapters = (
            Fsdp(),
            Ddp(),
            Pipelining(),
            DeepSpeed(),
            Megatron(),
            self._own_engines,
            Lightning(),
        )
        place = partial(place_probes, run_outermost)
        self._watch = Watch(model, settings, adapters, place, responder)
        self._watch.undo.callback(responder.close)
        self._watch.undo.callback(weakref.finalize(model, _let_go, weakref.ref(self._watch)).detach)

    def coverage(self) -> Coverage:
        """What is guarded and what is not, from what nancheck has seen happen so far."""
        if not self._watch.closed and not _torch.is_tracing():
            with ModeHidden():
                self._watch.look_for_gaps(wait=True)
        return coverage_of(self._watch)

    def tag(self, ids: Sequence[Any] | Tensor) -> None:
        """Name the samples of the model's next call. An incident's `samples` then holds these."""
        tags: Any = ids
        if isinstance(ids, Tensor | np.ndarray) and ids.ndim != 1:
            raise ValueError(f"Monitor.tag: `ids` must have 1 dimension; got {list(ids.shape)}")
        if isinstance(ids, Tensor):
            with _torch.without_torch_function():
                tags = ids.detach().clone()  # read only for a report, so that nothing waits
        elif isinstance(ids, np.ndarray):
            tags = ids.tolist()
        elif isinstance(ids, str | bytes) or not isinstance(ids, Sequence):
            raise TypeError(
                f"Monitor.tag: `ids` must be a sequence or a 1-D tensor; got {type(ids).__name__}"
            )
        end_glances()  # they would leave the tags to a later call
        self._watch.tags = tags if isinstance(tags, Tensor) else tuple(tags)

    def engine(
        self,
        gradients: Gradients | Callable[[], Gradients],
        *,
        scale: Callable[[], Tensor | float] | None = None,
        state: Sequence[Tensor | Optimizer] = (),
    ) -> Engine:
        """Guard a loop that keeps gradients and updates weights in a way of its own.

        Args:
            gradients: For each parameter, the buffer with the gradient that an update uses, or
                with this rank's part of it. Or a function that returns such a mapping.
            scale: Returns the loss scale, which the gradients still carry at the update.
            state: What a rollback restores beside the model: master weights and optimizers.
        """
        check = partial(expect, "Monitor.engine")
        if not callable(gradients):
            accepted = "a mapping from parameters to tensors, or a function that returns one"
            check("gradients", accepted, gradients, Mapping)
            for tensor in (*gradients, *gradients.values()):
                check("gradients", accepted, tensor, Tensor)
        if not callable(scale):
            check("scale", "a function that returns the loss scale, or None", scale, type(None))
        check("state", "a list of tensors and optimizers", state, list | tuple)
        for item in state:
            check("state", "a list of tensors and optimizers", item, Tensor | Optimizer)
        self._own_engines.exist = True
        return Engine(self._watch, gradients, scale, state)

    def metrics(self) -> dict[str, float]:
        """The latest gradient norms, loss scale and ranges, flat, for any logger.

        It reads no tensor. A key is there only once its value has been measured.
        """
        _measure_unread_calls()
        return self._measures.metrics()

    def summary(self) -> Summary:
        """Prints as a table of each module's latest range, tightest headroom first."""
        _measure_unread_calls()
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
        _measure_unread_calls()
        write_json(target, self._measures.history())

    def close(self) -> None:
        """Check one last time, then undo everything. This may raise NonFiniteError."""
        try:
            if not self._watch.closed:
                if (error := sys.exc_info()[1]) is not None:
                    looks.explain_unseen(error)
                hide_mode()
                hold_writes(None)
                _check_last(self._watch)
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


_check_last = contained("checking one last time")(machine.check_last)


@contained("measuring a call")
def _measure_unread_calls() -> None:
    """Their verdicts, which may raise, still come later."""
    for reading in list(machine.unread):
        if type(reading) is StepReading and not _torch.is_tracing():
            reading.observe()


def _let_go(reference: "weakref.ref[Watch]") -> None:
    """An open step, a scan on its device or a snapshot would keep a dropped model's memory."""
    if (watch := reference()) is not None:
        machine.close(watch)
        watch.release()


def close_without_raising(monitor: Monitor) -> None:
    monitor._watch.listener.policy = Action.WARN
    monitor.close()


def uninstall(watch: Watch) -> None:
    hide_mode()
    machine.close(watch)
    watch.release()
    if thread.runner is None:
        show_mode()
