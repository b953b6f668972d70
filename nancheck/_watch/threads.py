"""Where each thread stands in a step.

Only forward code consults this. Backward may run on autograd's own threads, so its hooks hold their
log directly, and the calls that checkpointing repeats there are known by `_torch.in_backward`.
"""

import os
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nancheck._watch.probes import Runner
    from nancheck._watch.recording import Recording
    from nancheck._watch.records import RecordLog
    from nancheck._watch.updates import Update


class _Thread(threading.local):
    runner: "Runner | None" = None  # inside a call of a watched module
    recording: "Recording | None" = None  # between a call with gradients and the update
    update: "Update | None" = None  # inside an optimizer's or a scaler's step
    early_log: "RecordLog | None" = None  # checks made before the step began
    busy = False  # inside something that the tape holds as a whole, or inside a replay
    replaying = False


thread = _Thread()

if hasattr(os, "register_at_fork"):
    # A data loader's worker must not go on noting its parent's step.
    os.register_at_fork(after_in_child=lambda: vars(thread).clear())
