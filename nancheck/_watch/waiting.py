"""Calls without gradients whose records are still on their way from a device."""

from collections import deque

from nancheck import _torch
from nancheck._capture.recording import Recording
from nancheck._faults import contained
from nancheck._watch import judging

_waiting: deque[Recording] = deque()
_MAX_WAITING = 64


def judge_when_ready(recording: Recording) -> None:
    judging.write_buffers(recording)
    if recording.log.table.is_on_host():
        judging.judge_and_close(recording)
    else:
        recording.log.table.ready()  # starts its copy, so that the very next call can judge it
        _waiting.append(recording)


def judge_waiting_calls(*, wait: bool) -> None:
    """A call without gradients never waits for its device; a later one picks up the result."""
    while _waiting:
        try:
            recording = _waiting.popleft()
        except IndexError:
            return  # another thread was quicker
        crowded = len(_waiting) >= _MAX_WAITING
        if not (wait or crowded or recording.log.table.ready()):
            _waiting.appendleft(recording)
            return
        judging.judge_and_close(recording)


def rewind_waiting_calls(undone: Recording) -> None:
    """Later calls ran before its verdict came, so their copies of the buffers hold its damage."""
    for later in list(_waiting):
        for watch, snapshot in undone.snapshots.items():
            if snapshot is not None and later.snapshots.get(watch) is not None:
                later.snapshots[watch] = snapshot


@contained("measuring a call")
def observe_waiting_calls() -> None:
    """For whoever asks for measurements now. The verdicts, which may raise, still come later."""
    for recording in list(_waiting):
        if not (recording.observed or _torch.is_tracing()):
            recording.observed, records = True, recording.log.table.read()
            judging.observe(recording.upcoming_steps(), judging.observation_of(recording, records))
