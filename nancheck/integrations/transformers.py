"""nancheck for the Trainer of Transformers."""

import copy
from collections.abc import Callable, Container
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

from nancheck._capture.sites import callers_frames
from nancheck._extras import require
from nancheck._faults import contained
from nancheck._monitor import Monitor
from nancheck.integrations._supervisor import News, Supervisor
from nancheck.integrations._underflow_overflow import DebugUnderflowOverflow

if TYPE_CHECKING:
    import transformers as _transformers
    from transformers import Trainer, TrainerState
else:
    _transformers = require("transformers", extra="transformers", user=__name__)

__all__ = ["DebugUnderflowOverflow", "NanCheckCallback"]

_Method = Callable[..., Any]
_PRINTERS = {"PrinterCallback", "ProgressCallback", "NotebookProgressCallback"}


def _is_one_of(names: Container[str], callback: object) -> bool:
    return any(kind.__name__ in names for kind in type(callback).__mro__)


def _calling_trainer() -> "Trainer | None":
    """Callbacks are handed neither the Trainer nor its scaler, but it is on the stack."""
    for frame in callers_frames():
        if "self" in frame.f_code.co_varnames[:1]:
            caller = frame.f_locals.get("self")
            if isinstance(caller, _transformers.Trainer):
                return caller
    return None


@contained("sending a report to the Trainer's logger")
def _send(news: list[News], trainer: "Trainer | None") -> None:
    """Only to the loggers that take text, where other callbacks expect numbers."""
    if trainer is None:
        return
    for item, callback in product(news, trainer.callback_handler.callbacks):
        if _is_one_of({"TensorBoardCallback"}, callback):
            state = copy.copy(trainer.state)
            state.global_step, text = item.step, item.as_code
        elif _is_one_of({"WandbCallback"}, callback):
            state, text = trainer.state, item.text
        else:
            continue
        logs = {item.tag: text}
        callback.on_log(trainer.args, state, trainer.control, model=trainer.model, logs=logs)


class NanCheckCallback(_transformers.TrainerCallback):
    """Watches the Trainer's model through `train`, `evaluate` and `predict`.

    Args:
        **install_options: Those of `nancheck.install`. The optimizer, the scaler and the step
            come from the Trainer.
    """

    def __init__(self, **install_options: Any) -> None:
        self._supervisor = Supervisor(install_options)

    @property
    def monitor(self) -> Monitor | None:
        """That of the latest run, with the incidents of all; None before the first."""
        return self._supervisor.monitor

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        self._attach()

    def on_train_begin(self, args: Any, state: "TrainerState", control: Any, **kwargs: Any) -> None:
        trainer = self._attach()  # `add_callback` skips `on_init_end`
        scaler = None if trainer is None else trainer.accelerator.scaler
        model, optimizer = kwargs["model"], kwargs["optimizer"]
        self._supervisor.open(model, [optimizer], scaler, lambda: state.global_step)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        try:
            self._supervisor.close()
        finally:
            self._send_news(_calling_trainer())

    def on_step_end(self, args: Any, state: "TrainerState", control: Any, **kwargs: Any) -> None:
        if news := self._supervisor.take_news(state.global_step):
            _send(news, _calling_trainer())

    def _send_news(self, trainer: "Trainer | None") -> None:
        if trainer is not None:
            _send(self._supervisor.take_news(trainer.state.global_step), trainer)

    def _attach(self) -> "Trainer | None":
        """No event tells of an exception, of an evaluation's start, or of a log not yet sent.

        So these methods are wrapped, on this Trainer alone.
        """
        trainer = _calling_trainer()
        if trainer is None or self in vars(trainer).setdefault("_nancheck_callbacks", []):
            return trainer
        vars(trainer)["_nancheck_callbacks"].append(self)
        wrappers: dict[str, _Method] = {
            "train": self._close_on_error,
            "_run_epoch": self._close_on_error,  # for a `train` that is already running
            "evaluation_loop": self._evaluate,
            "log": self._log,
        }
        for name, wrapper in wrappers.items():
            if hasattr(trainer, name):
                setattr(trainer, name, partial(wrapper, trainer, getattr(trainer, name)))
        return trainer

    def _close_on_error(
        self, trainer: "Trainer", run: _Method, /, *args: Any, **kwargs: Any
    ) -> Any:
        try:
            return run(*args, **kwargs)
        except BaseException:
            self._supervisor.abort()
            self._send_news(trainer)
            raise

    def _evaluate(self, trainer: "Trainer", run: _Method, /, *args: Any, **kwargs: Any) -> Any:
        if self._supervisor.is_open or self not in trainer.callback_handler.callbacks:
            return run(*args, **kwargs)
        model: Any = trainer.model
        self._supervisor.open(model, (), None, lambda: trainer.state.global_step)
        output = self._close_on_error(trainer, run, *args, **kwargs)
        self._close_on_error(trainer, self._supervisor.close)
        self._send_news(trainer)
        return output

    def _log(
        self, trainer: "Trainer", run: _Method, /, logs: dict[str, float], *args: Any, **kwargs: Any
    ) -> Any:
        metrics = self._supervisor.metrics() if "loss" in logs else {}
        # There are several for each module: too many to print, or to keep in every checkpoint.
        details = {key: metrics.pop(key) for key in list(metrics) if "/" in key}
        logs.update(metrics)
        result = run(logs, *args, **kwargs)
        if details:
            loggers = copy.copy(trainer.callback_handler)
            loggers.callbacks = [c for c in loggers.callbacks if not _is_one_of(_PRINTERS, c)]
            loggers.on_log(trainer.args, trainer.state, trainer.control, details)
        return result
