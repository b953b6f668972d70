"""Something that may be an incident, as the watch hands it over for diagnosis."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from nancheck._watch.buffers import Buffer
from nancheck._watch.tape import Value
from nancheck._watch.watch import Watch
from nancheck._watch.weights import Damage

if TYPE_CHECKING:
    from nancheck._watch.recording import Recording

# Float16's smallest normal number. A gradient that overflows even at this scale is beyond cure.
LOWEST_SCALE = 2.0**-14


class Sign(enum.Enum):
    LOSS = enum.auto()
    OUTPUT = enum.auto()  # a NaN from a call without gradients
    GRADIENT = enum.auto()  # about to be applied
    SKIP = enum.auto()  # by a loss scaler, at a scale of 1 or less
    BUFFER = enum.auto()  # spoiled by this step
    STATE = enum.auto()  # found damaged by a sweep
    UPDATE = enum.auto()  # damaged by the update that just ran


@dataclass
class Harm:
    sign: Sign
    steps: dict[Watch, int]  # the watches that it concerns, each with its number for the step
    recording: "Recording | None" = None
    slot: int | None = None  # LOSS, OUTPUT
    value: Value | None = None  # LOSS, OUTPUT; None if the tape did not see it computed
    parameters: list[Tensor] = field(default_factory=list)  # GRADIENT, SKIP: the non-finite ones
    checked: list[Tensor] = field(default_factory=list)  # all whose gradients were read
    buffers: list[Buffer] = field(default_factory=list)  # spoiled by this step
    damage: list[Damage] = field(default_factory=list)  # STATE, UPDATE
    optimizer: Optimizer | None = None
    largest_gradient: float | None = None
    finding: Any = None  # these two are the listener's
    symptom: Any = None

    @property
    def scale(self) -> float | None:
        return None if self.recording is None else self.recording.scale


class Postponed(NamedTuple):
    """Harm in the gradients of an optimizer that has yet to step, after another that has."""

    harm: Harm
    undo: Callable[[], None]


def deliver(harm: Harm) -> bool:
    """Return whether it was an incident."""
    listener = next(iter(harm.steps)).listener
    recording = harm.recording
    follows_from_last = recording is not None and recording.reported
    if not follows_from_last and not listener.investigate(harm):
        return False
    for watch in harm.steps:
        watch.note_harm()
    if not follows_from_last:
        listener.respond(harm)
        if recording is not None:
            recording.reported = True
    return True
