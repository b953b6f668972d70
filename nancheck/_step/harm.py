"""What harm is, and the verdict as it is handed to those who measure, diagnose and recover."""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.optim import Optimizer

from nancheck._ops.record import Records, Stats
from nancheck._step.adapter import Adapter
from nancheck._step.buffers import Buffer
from nancheck._step.damage import Damage
from nancheck._step.ranks import Ballot, Team
from nancheck._step.settings import Setting
from nancheck._step.spike_guard import Spike
from nancheck._step.state import Ending, Outcome, Step, Suspect
from nancheck._step.watch import Watch

# Float16's smallest normal number. A gradient that overflows even at this scale is beyond cure.
LOWEST_SCALE = 2.0**-14


class Sign(enum.Enum):
    """Saved steps hold these names."""

    LOSS = enum.auto()
    OUTPUT = enum.auto()  # a NaN from a call without gradients
    GRADIENT = enum.auto()  # about to be applied
    SKIP = enum.auto()  # by a loss scaler, at a scale of 1 or less
    BUFFER = enum.auto()  # spoiled by this step
    STATE = enum.auto()  # found damaged by a sweep
    UPDATE = enum.auto()  # damaged by the update that just ran
    SETTING = enum.auto()  # of the optimizer, with which the update would damage the weights
    SIDE_OUTPUT = enum.auto()  # a NaN beside the first output, which is worth only a warning
    CAPTURED = enum.auto()  # a latch, set by a step in a CUDA graph
    REFUSAL = enum.auto()  # an exception, which reaches the user whatever the policy


OUTPUT_SIGNS = (Sign.OUTPUT, Sign.SIDE_OUTPUT)


class Refusal(NamedTuple):
    error: type[BaseException] | None  # None if a device is about to assert
    entry: Any  # the one on the tape that raised it; None if the loop's own code did
    is_evident: bool = True  # that a non-finite value caused it, even without a replay


@dataclass
class Harm:
    """Something that may be an incident."""

    sign: Sign
    steps: dict[Watch, int]  # the watches that it concerns, each with its number for the step
    recording: Step | None = None
    slot: int | None = None  # LOSS, OUTPUT
    value: Any = None  # LOSS, OUTPUT: its name on the tape; None if that did not see it computed
    parameters: list[Tensor] = field(default_factory=list)  # those with non-finite gradients
    checked: list[Tensor] = field(default_factory=list)  # all whose gradients were read
    loss_is_finite: bool = False  # and was seen
    last_entry: Any = None  # GRADIENT: those gradients were read after it, not at the step's end
    buffers: list[Buffer] = field(default_factory=list)  # spoiled by this step
    damage: list[Damage] = field(default_factory=list)  # STATE, UPDATE
    optimizer: Optimizer | None = None  # UPDATE
    largest_gradient: float | None = None  # UPDATE
    gradient: Stats | None = None  # UPDATE: of the first damaged parameter, unscaled
    setting: Setting | None = None  # SETTING
    refusal: Refusal | None = None  # REFUSAL
    lost: int = 0  # later steps whose updates were held back with its own
    is_saved: bool = False  # read from a folder, so the model's code may have changed

    @property
    def scale(self) -> float | None:
        return None if self.recording is None else self.recording.log.scale


@dataclass(slots=True)
class Observation:
    """What a step showed. Several optimizers give several for one step."""

    recording: Step
    records: Records  # its table
    losses: list[int]  # slots, unscaled
    parameters: list[Tensor]  # those with a gradient; none if there was no backward pass
    gradients: Records  # one row for each of them, after their last change
    buffers: dict[Watch, tuple[list[Buffer], slice]]  # with their slots
    divisor: float = 1.0  # that unscales `gradients`
    clip_factors: float | list[float] | None = None  # for all of `gradients`, or for each
    norm_of_all_shards: float | None = None  # unscaled, where `gradients` are this rank's shards
    skipped: bool = False  # by the loss scaler
    is_spike: bool = False  # and so its update is left out
    is_repeat: bool = False  # a later evaluation within one update, as in a line search


class Spiked(NamedTuple):
    """A step that is left out for a spike."""

    spike: Spike
    losses: list[Suspect]
    seen: Observation
    lost: int  # see Harm


@dataclass
class Verdict:
    ending: Ending
    steps: dict[Watch, int]
    recording: Step | None
    adapter: Adapter | None
    harms: list[Harm]  # on this rank, the most telling first
    tally: Ballot
    team: Team | None = None  # these ranks are all at this point; otherwise the verdict is local
    fresh: bool = False  # see Sealed
    may_repeat: bool = False  # the update will move the weights, and then be judged again
    skipped: bool = False  # by the loss scaler
    swept: list[Watch] = field(default_factory=list)  # whose state was scanned
    later: Harm | None = None  # bad gradients of optimizers that have yet to step
    spiked: Spiked | None = None

    @property
    def can_drop(self) -> bool:
        return self.ending in (Ending.UPDATE, Ending.BACKWARD, Ending.UNDONE)

    @property
    def ends_step(self) -> bool:
        """No backward pass will follow, so the weights may be replaced."""
        return self.ending is not Ending.PART


class Listener(Protocol):
    """What a watch needs from the layers above."""

    follows_updates: bool  # otherwise a healthy step is spared `end_update`

    @property
    def intervenes(self) -> bool: ...

    def begin_step(self, watch: Watch) -> None: ...

    def end_update(self, watch: Watch) -> None: ...

    def wants_snapshot(self, watch: Watch) -> bool: ...

    def wishes_for_snapshot(self) -> bool:
        """For a reason of its own. Ranks that lag take one only in a round that they agree on."""

    def plan_snapshot(self, round_: int) -> None: ...

    def observe(self, watch: Watch, step: int, observation: Observation) -> None: ...

    def respond(self, verdict: Verdict) -> Outcome:
        """For every model in it. An ordinary, healthy step does not get here."""

    def explain(self, harm: Harm) -> object | None:
        """Return the incident behind a refusal, if there is one."""

    def give_up(self, verdict: Verdict) -> None:
        """Its check failed or was interrupted. Undo the step, with no report."""

    def note_lost(self, steps: range) -> None:
        """Their updates were held back with that of the step before them."""

    def retract(self, reason: str) -> None:
        """The last skip has turned out to be incomplete. It may raise NonFiniteError."""

    def can_undo(self, watch: Watch) -> bool:
        """Whether the state from before this step's updates has been kept."""
