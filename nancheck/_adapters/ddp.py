"""DistributedDataParallel, and `Join`, under which ranks run out of inputs at different steps."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, distributed, nn
from torch.autograd import Function
from torch.nn.parallel import DistributedDataParallel

from nancheck import _torch, _torch_ranks
from nancheck._capture.trees import tensors_in
from nancheck._faults import contained
from nancheck._hooks.function_mode import ModeHidden
from nancheck._incident import Incident, NonFiniteError
from nancheck._step.adapter import Adapter
from nancheck._step.damage import find_damage, holds_nan
from nancheck._step.watch import Watch, active_watches

# By process group: the all-reduce with which Join last counted the ranks that still have inputs.
_join_counts = weakref.WeakKeyDictionary[Any, Any]()


class PassOn(Function):
    """What DDP's sink is to a replay, without its calls to the reducer. Saved steps name it."""

    @staticmethod
    def forward(context: Any, *values: Any) -> tuple[Any, ...]:
        context.set_materialize_grads(False)
        return tuple(value.clone() if isinstance(value, Tensor) else value for value in values)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        return gradients


class Ddp(Adapter):
    def __init__(self) -> None:
        self._wrapper: Callable[[], Any] = lambda: None  # weak, since it holds the model
        self._around = weakref.WeakSet[DistributedDataParallel]()

    def meet(self, watch: Any, wrapper: object) -> None:
        if isinstance(wrapper, DistributedDataParallel):
            self._around.add(wrapper)

    def voters(self, model: nn.Module) -> list[Any]:
        """The wrapper may be around the model, around something that holds it, or inside it."""
        ours = set(map(id, model.parameters()))
        inside = (
            module for module in model.modules() if isinstance(module, DistributedDataParallel)
        )
        for wrapper in (*self._around, *inside):
            trained = (id(p) for p in wrapper.parameters() if p.requires_grad)
            with suppress(ValueError):  # its group has been destroyed
                if (
                    not ours.isdisjoint(trained)
                    and distributed.get_rank(wrapper.process_group) >= 0
                ):
                    self._wrapper = weakref.ref(wrapper)
                    return [wrapper.process_group]
        return []

    def ranks_left(self, groups: Sequence[Any]) -> int | str | None:
        if (wrapper := self._wrapper()) is None or not _torch.is_under_join(wrapper):
            return None
        count = _join_counts.get(wrapper.process_group)
        if count is None or groups != [wrapper.process_group]:
            needs = "`outside=True`, DDP's own group, and `install` after `init_process_group`"
            return f"under Join, it needs {needs}"
        count.wait()
        active: int = round(count.result()[0].item())
        return active if active < wrapper.process_group.size() else None

    def may_shrink(self, model: nn.Module) -> bool:
        return (wrapper := self._wrapper()) is not None and _torch.is_under_join(wrapper)

    def mend(self) -> str | None:
        """PowerSGD would feed the bad gradients back for ever, so it begins those buckets anew."""
        for _, state in _torch_ranks.communication_hooks(self._wrapper()):
            if type(state).__name__ == "PowerSGDState":
                for damage in find_damage(state.error_dict.values(), ()):
                    damage.tensor.zero_()
                for bucket, q in list(state.q_memory_dict.items()):  # the same on every rank
                    if find_damage([q, state.p_memory_dict[bucket]], ()):
                        del state.p_memory_dict[bucket], state.q_memory_dict[bucket]
            if holds_nan(tensors_in(state, True)):
                return "NaN is left in the state of DDP's communication hook"
        return None

    def stand_in(self, function: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
        return (PassOn, args[1:]) if function is _torch.DDP_SINK else (function, args)

    def obstacle(self, model: nn.Module, *, backward_of_round: int | None) -> str | None:
        if backward_of_round in (0, 1) and getattr(self._wrapper(), "static_graph", False):
            return "DDP is still learning its static graph from backward passes"
        return None


def run_notify(original: Callable[..., Any], joinable: Any) -> Any:
    """Stands in for Join.notify_join_context."""
    count = original(joinable)
    if count is not None:
        _join_counts[joinable.join_process_group] = count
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
    for watch in active_watches():  # a rank with no inputs has never called its wrapper
        watch.meet(_torch_ranks.members_of_join(join))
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
            if incident not in watch.listener.incidents:
                watch.listener.add(incident)
            raised = incident if raises else raised
    return raised
