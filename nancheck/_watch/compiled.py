"""Receives the records that a compiled graph hands over as it runs."""

from torch import Tensor, nn

from nancheck import _torch
from nancheck._faults import contained
from nancheck._ops.library import define_recorder
from nancheck._watch import calls, graphs
from nancheck._watch.checks import record_check
from nancheck._watch.probes import Probe
from nancheck._watch.records import MAX_LABELS, RecordLog, Role, Visit
from nancheck._watch.threads import thread


@contained("recording from a compiled graph")
def _record(tensor: Tensor, key: Tensor, position: int) -> None:
    with _torch.without_torch_function():
        probe = graphs.probes.get(int(key))
        module = None if probe is None else probe.module()
        if probe is None or module is None or not probe.watches or thread.replaying:
            return
        if position == graphs.GRADIENT:
            _record_gradient(probe, module, tensor)
        elif not _torch.in_backward():  # where checkpointing repeats a call
            _record_forward(probe, module, tensor, position)


def _record_forward(probe: Probe, module: nn.Module, tensor: Tensor, position: int) -> None:
    if thread.runner is not None:
        log, call = thread.runner.log, thread.runner.call
        if module is call.function:
            return  # the wrapper around the graph records this one
    else:
        log, call = calls.inside_compiled_code(probe)
    if len(log.labels) >= MAX_LABELS:
        return
    finished = log.graph_visits.setdefault(module, [])
    if position > 0 and finished:
        visit = finished[-1]
    else:
        number = finished[-1].number + 1 if finished and finished[-1].call is call else 1
        visit = Visit(call, module, number)
    if position == 0:
        finished.append(visit)
    role = Role.FIRST_INPUT if position == graphs.INPUT else Role.OUTPUT
    slot = log.table.write(tensor)
    log.labels.append((role, visit, slot))


def _record_gradient(probe: Probe, module: nn.Module, gradient: Tensor) -> None:
    recording = probe.watches[-1].recording
    log: RecordLog | None = None if recording is None else recording.log
    if log is not None and log.graph_visits.get(module):
        log.add_gradient_of(log.graph_visits[module].pop(), gradient)


define_recorder("record(Tensor tensor, Tensor key, int position)", _record)
define_recorder("check(Tensor tensor, str name)", record_check)
