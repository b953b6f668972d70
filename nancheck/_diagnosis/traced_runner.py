"""Runs one call of a module in a replay."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn

from nancheck import _torch
from nancheck._capture.tape import Call
from nancheck._capture.trees import tensors_in
from nancheck._diagnosis.invocation import real
from nancheck._diagnosis.makers import is_picked
from nancheck._diagnosis.sandbox import Unavailable
from nancheck._diagnosis.shares import Shares
from nancheck._diagnosis.tracer import Tracer
from nancheck._hooks.probes import probe_of
from nancheck._hooks.runner import Probed, Runner
from nancheck._hooks.threads import thread
from nancheck._ops.pieces import is_plain
from nancheck._step.records import RecordLog, Role, Visit


class TracedRunner(Runner):
    """Records every module, out of the tracer's sight."""

    unwritten: set[tuple[Role, Visit]]
    shares: Shares | None

    def __init__(
        self, call: Call, log: RecordLog, bind: Callable[[Hashable, Tensor], None], tracer: Tracer
    ) -> None:
        super().__init__(call, log, bind, False)
        self._tracer = tracer
        self._deep, self.passes_by = True, False
        self.attributes = {}

    def run(self, args: Any, kwargs: Any) -> list[Tensor]:
        module: Any = self.call.function
        tracer, probe = self._tracer, probe_of(module)
        if self.call.after_backward:
            tracer.places.calls.clear()  # a new micro-batch
        if probe is None:
            raise Unavailable("its module is no longer watched")
        with tracer.paused():
            visit = self.begin(probe, module, args, kwargs)
            self._note_unwritten(Role.INPUT, visit, (args, kwargs))
            tracer.samples.begin_call(module, [*args, *kwargs.values()])
            self._note_inputs(module, args, kwargs)
        tracer.places.calls[module] += 1
        thread.runner = self
        try:
            output = _torch.plain_call(module)(*args, **kwargs)
        finally:
            thread.runner = None
        with tracer.paused():
            outputs = [tensor for tensor, _ in self.end(visit, output)]
            self._note_unwritten(Role.OUTPUT, visit, outputs)
            self._note_samples(module, outputs)
            tracer.samples.end_call(outputs)
        return outputs

    def enter(self, probe: Probed, module: nn.Module, args: Any, kwargs: Any) -> Visit | None:
        with self._tracer.paused():
            visit = super().enter(probe, module, args, kwargs)
            self._note_unwritten(Role.INPUT, visit, (args, kwargs))
            self._tracer.samples.enter_module(module)
            self._note_inputs(module, args, kwargs)
        if visit is not None:
            self._tracer.places.calls[module] += 1
        return visit

    def leave(self, probe: Probed, visit: Visit, output: Any) -> None:
        with self._tracer.paused():
            self._note_samples(visit.module, tensors_in(output))
            self._note_unwritten(Role.OUTPUT, visit, output)
            super().leave(probe, visit, output)

    def _note_unwritten(self, role: Role, visit: Visit | None, values: Any) -> None:
        marks = self._tracer.marks
        if marks and visit is not None and any(map(marks.count, tensors_in(values))):
            self.unwritten.add((role, visit))

    def _note_inputs(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self.shares is not None:
            self.shares.enter(module, tensors_in((args, kwargs)), self._tracer.samples.batch_size)

    def _note_samples(self, module: nn.Module, outputs: list[Tensor]) -> None:
        if self.shares is not None:
            in_order = [t for t in outputs if not is_picked(self._tracer.makers.of(t))]
            self.shares.leave(self.call, module, in_order, self._tracer.samples.batch_size)
        for tensor in real(filter(is_plain, outputs)):
            self._tracer.samples.note_output(tensor, self._tracer.origins_of(tensor, module=module))
