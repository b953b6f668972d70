"""Warns when a `state_dict` holds damage, so that no poisoned checkpoint is saved in silence."""

import weakref
from collections.abc import Callable, Mapping
from itertools import chain
from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch.optim import Optimizer

from nancheck import _faults, _torch
from nancheck._inventory import clean_name, names_by_id
from nancheck._step.damage import Damage, find_damage

if TYPE_CHECKING:
    from nancheck._step.watch import Watch

# Code that has called it at this many steps in a row is taken to do so at every step.
_HABIT = 3
# Past this many calls in one step, a call is checked only if torch has written to a tensor.
_CALLS_PER_STEP = 4


class _Habit:
    """Decides which of the calls on one model or optimizer are checked."""

    def __init__(self) -> None:
        self.step: int | None = None
        self.streak = self.calls = 0
        self.checked_at: int | None = None
        self.writes = 0
        self.passed_over = False
        self.said: tuple[int, str] | None = None

    def is_due(self, step: int, every: int, tensors: Callable[[], list[Tensor]]) -> bool:
        if step != self.step:
            self.streak = self.streak + 1 if self.step == step - 1 else 1
            self.step, self.calls = step, 0
        self.calls += 1
        if self.checked_at is None or step - self.checked_at >= every:
            return True
        if self.streak >= _HABIT:
            return False
        before, self.writes = self.writes, sum(_torch.version(t) or 0 for t in tensors())
        return self.calls <= _CALLS_PER_STEP or before != self.writes


class CheckpointGuard:
    def __init__(self, every: int) -> None:
        self._every = every
        self._habits = weakref.WeakKeyDictionary[nn.Module | Optimizer, _Habit]()

    def suspect_damage(self) -> None:
        for habit in self._habits.values():
            habit.checked_at = None

    def check(
        self, watch: "Watch", owner: nn.Module | Optimizer, saved: Mapping[str, object] | None
    ) -> None:
        """`saved` is what a module's `state_dict` returned, with any prefix."""
        habit, step = self._habits.setdefault(owner, _Habit()), watch.counter.rounds
        is_module = isinstance(owner, nn.Module)
        habit.passed_over = not habit.is_due(step, self._every, watch.state if is_module else list)
        if habit.passed_over:
            return
        habit.checked_at = step
        if message := _describe(watch, owner, saved):
            if habit.said != (step, message):
                kind = "model's" if is_module else "optimizer's"
                _faults.warn(
                    f"nancheck: this {kind} state_dict is damaged: {message}. "
                    "A checkpoint of it cannot resume the run, so keep your last good one.",
                    to=watch.listener,
                )
            habit.said = step, message

    def check_passed_over(self, watch: "Watch") -> None:
        """Something is being written to a file, beside which a scan costs nothing."""
        for owner, habit in list(self._habits.items()):
            if habit.passed_over and habit.step == watch.counter.rounds:
                habit.checked_at = None
                self.check(watch, owner, None)


def _describe(
    watch: "Watch", owner: nn.Module | Optimizer, saved: Mapping[str, object] | None
) -> str | None:
    if isinstance(owner, nn.Module):
        found = find_damage(chain(owner.parameters(), owner.buffers()), ())
    else:
        found = [damage for damage in find_damage((), [owner]) if damage.spoils_steps]
    if not found or watch.model is None:
        return None
    if isinstance(owner, nn.Module):
        keys = [f".{clean_name(key)}" for key in saved or ()]
        own = names_by_id(owner)
        if saved is not None:  # some buffers are not persistent
            found = [d for d in found if any(k.endswith(f".{own[id(d.tensor)]}") for k in keys)]
    names = names_by_id(watch.model)
    found = [d for d in found if d.state or id(d.tensor) in names]
    found = [d for d in found if not _is_deliberate(d, names.get(id(d.tensor)), watch)]
    if not found:
        return None
    tensor, state, stats = found[0]
    name = f"`{repr(names[id(tensor)])[1:-1]}`" if id(tensor) in names else "a parameter"
    holder = f"`{repr(state)[1:-1]}` for {name}" if state else name
    others = f", and {len(found) - 1} more of its tensors hold some" if found[1:] else ""
    return f"{stats.nonfinite} of the {stats.numel} values of {holder} are NaN or inf{others}"


def _is_deliberate(damage: Damage, name: str | None, watch: "Watch") -> bool:
    """Masks and observers hold inf on purpose, and a buffer may begin as a NaN placeholder."""
    tensor, state, stats = damage
    if state is not None:
        return False
    from_the_start = not watch.ledger.has_looked or name in watch.ledger.at_start
    if isinstance(tensor, nn.Parameter):
        return from_the_start and not (stats.nan or stats.posinf)
    if stats.nan or "running_" in (name or ""):
        return name in watch.ledger.at_start and "running_" not in (name or "")
    return from_the_start or not stats.absmax
