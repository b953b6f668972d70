"""Records that the user asks for by name."""

from torch import Tensor

from nancheck import _torch
from nancheck._faults import contained
from nancheck._hooks.function_mode import ModeHidden, open_recording
from nancheck._hooks.threads import thread
from nancheck._step.records import MAX_LABELS, RecordLog, Role
from nancheck._step.watch import active_watches

_MAX_EARLY = 256


@contained("recording a check")
def record_check(tensor: Tensor, name: str) -> None:
    if thread.replaying or _torch.is_tracing() or not active_watches():
        return
    recording = open_recording()
    if recording is None and _torch.in_backward():  # perhaps on a device's own thread
        recording = next(filter(None, (watch.recording for watch in active_watches())), None)
    if thread.runner is not None:
        log = thread.runner.log
    elif recording is not None:
        log = recording.log
    else:
        # A check on the batch comes before the call that begins the step, which takes it over.
        if thread.early_log is None or len(thread.early_log.labels) >= _MAX_EARLY:
            thread.early_log = RecordLog()
        log = thread.early_log
    with ModeHidden(), log.turn:
        if len(log.labels) < MAX_LABELS:
            log.labels.append((Role.CHECK, name, log.table.write(tensor)))
