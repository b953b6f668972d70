"""Something that may be an incident, as the watch hands it over for diagnosis."""

import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from nancheck._capture.tape import Value
from nancheck._ops.record import Records, Stats
from nancheck._step.buffers import Buffer
from nancheck._step.damage import Damage, Scan
from nancheck._step.ranks import Team
from nancheck._step.watch import Watch

if TYPE_CHECKING:
    from nancheck._capture.recording import Recording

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
    gradient: Stats | None = None  # UPDATE: of the first damaged parameter, unscaled
    is_saved: bool = False  # read from a folder, so the model's code may have changed
    finding: Any = None  # these two are the listener's
    symptom: Any = None

    @property
    def scale(self) -> float | None:
        return None if self.recording is None else self.recording.scale


class AfterUpdate(NamedTuple):
    """A scan of what an update left. A device or other ranks make it wait for the next step."""

    scan: Scan
    harm: Harm  # if the scan finds damage
    parameters: list[Tensor]
    gradients: Records  # theirs, unscaled by `divisor`
    divisor: float


@dataclass
class Scene:
    """Where harm was found, which decides what can be done about it."""

    steps: dict[Watch, int]
    recording: "Recording | None" = None
    # An update is pending, and the caller will drop it if told to.
    can_drop: bool = False
    # The user's own code is applying the update, which only an exception can stop.
    updating: bool = False
    # No backward pass will follow, so the weights may be replaced.
    ends_step: bool = False
    # These ranks are all at this point. Otherwise the incident is local.
    team: Team | None = None
    scaler: GradScaler | None = None


class Outcome(enum.Enum):
    HARMLESS = enum.auto()
    REPORTED = enum.auto()
    DROPPED = enum.auto()


def deliver(scene: Scene, harms: list[Harm]) -> Outcome:
    """`harms` has the most telling first. With a team, it may be empty."""
    if not scene.steps or not (harms or scene.team):
        return Outcome.HARMLESS
    return next(iter(scene.steps)).listener.resolve(scene, harms)
