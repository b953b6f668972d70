"""Follows torch.distributed's Join, under which ranks run out of inputs at different steps."""

from collections.abc import Callable
from typing import Any

from nancheck import _torch
from nancheck._faults import contained
from nancheck._hooks.function_mode import ModeHidden
from nancheck._incident import Incident, NonFiniteError
from nancheck._step.ranks import join_counts
from nancheck._step.watch import Watch, active_watches


def run_notify(original: Callable[..., Any], joinable: Any) -> Any:
    """Stands in for Join.notify_join_context."""
    count = original(joinable)
    if count is not None:
        join_counts[joinable.join_process_group] = count
    return count


def run_exit(original: Callable[..., Any], join: Any, *exception: Any) -> Any:
    """Stands in for Join.__exit__, where the ranks that have run out of inputs wait."""
    with ModeHidden():
        watches = _watches_of(join) or []
        error = exception[1]
        if isinstance(error, NonFiniteError) and _announce(watches, error):
            exception = None, None, None  # join them, or they would wait for ever
        result = original(join, *exception)
        raised = None if exception[1] is not None else _catch_up(watches)
    if raised is not None and error is None:
        raise NonFiniteError(raised)
    return result


@contained("leaving a Join block")
def _watches_of(join: Any) -> list[Watch]:
    group = _torch.group_of_join(join)
    return [w for w in active_watches() if w.model and w.team.groups(w.model) == [group]]


@contained("leaving a Join block")
def _announce(watches: list[Watch], error: NonFiniteError) -> bool:
    team = next((w.team for w in watches if w.team.raised is error.incident), None)
    if team is None or team.is_complete:
        return False
    team.post((error.incident, True))
    return True


@contained("leaving a Join block")
def _catch_up(watches: list[Watch]) -> Incident | None:
    """Return the incident that the other ranks raised."""
    raised = None
    for watch in watches:
        for incident, raises in watch.team.read_news():
            watch.listener.adopt(incident)
            raised = incident if raises else raised
    return raised
