"""The state that `machine.py` keeps. Anyone may read it; only the machine writes it."""

import enum
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from nancheck._locks import new_lock
from nancheck._step.adapter import Adapter, Gate
from nancheck._step.counter import StepCounter
from nancheck._step.records import MAX_LABELS, ModuleCall, RecordLog
from nancheck._step.spread import Part

_MAX_BACKWARDS = 4096


class Stage(enum.Enum):
    FORWARD = "all torch code outside the model may be part of the loss"
    BACKWARD = "only code that touches a gradient or a noted tensor is; the rest loads data"
    ENDED = "nothing more is added to the step"


class Ending(enum.Enum):
    UPDATE = "an optimizer or an engine is about to apply the gradients"
    BACKWARD = "there is no optimizer, so the loop will apply the gradients by itself"
    UNDONE = "likewise, but an earlier micro-batch has been dropped, and this one follows it"
    BY_HAND = "the loop is applying them now, which only an exception can stop"
    CALL = "a call without gradients has returned"
    GIVEN_UP = "no update will come"
    PART = "some calls are over, and the step goes on"
    UNJUDGED = "the call raised, nobody watches any more, or the update shares another's fate"
    UPDATED = "after the step: a look at what its update left"
    CLOSE = "after all steps: a last look at the state"


class Progress(enum.Enum):
    """Of a step with no optimizer, between a backward pass and the loop's own update."""

    CHECKED = enum.auto()
    CHANGED = enum.auto()  # the loop has written to the gradients since
    DROPPED = enum.auto()


class Suspect(NamedTuple):
    """A loss or an output, which is harm if its record says so."""

    is_loss: bool
    slot: int
    value: Any  # its name on the tape
    # For a scalar that the loop only looked at: it was a loss if this call was given up.
    looked_at_after: ModuleCall | None = None
    is_side: bool = False  # an output, but not the first

    def may_be_a_metric(self) -> bool:
        return self.looked_at_after is not None and self.looked_at_after.awaits_backward()


class Outsider(NamedTuple):
    """An optimizer of other weights, which got non-finite gradients from the step."""

    spoiled: list[Tensor]
    parameters: list[Tensor]
    backward: Any  # the entry of its last pass on the tape


class Run:
    """Where one model stands between steps. `Watch` answers the questions at the end."""

    is_trainable = True

    def __init__(self, counter: StepCounter, every: int) -> None:
        self.counter, self.start, self.every = counter, counter.next, every
        self.turn = new_lock()
        self.closed = False
        self.step: Step | None = None  # the latest that is open, and that backward may reach
        self.older_steps = weakref.WeakSet[Step]()  # which other threads may have left open
        self.sweeping = False
        self.next_sweep, self.sweep_asked = self.start, True
        self.part: Part | None = None  # all that this step reads of a sweep that is spread
        self.parts_left: list[tuple[int, Part]] = []  # each with the step at which it is due
        self.had_trouble = False  # so the next step is a sweep too
        self.calls_to_sweep = 0.0  # while nothing trains
        self.backwards = self.incidents = 0  # so far
        self.training_lines: set[object] = set()  # whose calls a backward pass has followed
        self.dropped_round: int | None = None
        self.updated_step: int | None = None  # the latest with an update that cannot be undone

    def was_dropped(self) -> bool:
        return self.dropped_round == self.counter.rounds

    def expects_optimizer(self) -> bool:
        return self.counter.has_stepped or bool(self.optimizers())

    def optimizers(self) -> Sequence[object]:
        raise NotImplementedError

    def parameters(self) -> list[Tensor]:
        raise NotImplementedError

    def intervenes(self) -> bool:
        """Whether its policy may raise or drop a step."""
        raise NotImplementedError

    def gradient_mark(self) -> Hashable:
        """Cheap. It changes when the gradients are cleared, and is None while there are none."""

    def has_gradients(self) -> bool:
        """Any that is not zero."""
        raise NotImplementedError

    def clear_stale_gradients(self) -> None:
        """Those that a dropped step has left."""

    def prepare(self, *, sweep: bool) -> None:
        """The model is joining a step."""

    def spread_sweep(self) -> list[tuple[int, Part]]:
        """Plan the one that begins at the next step. See `spread.py`."""
        return []


class Step:
    """`Recording` adds the notes that a replay needs."""

    outside = True  # False if only the gradients that come back show a backward pass

    def __init__(self, log: RecordLog) -> None:
        self.log = log
        self.stage = Stage.FORWARD
        self.runs: list[Run] = []
        self.calls: deque[ModuleCall] = deque()  # those with a graph, less abandoned ones in front
        self.suspects: list[Suspect] = []
        self.outsider: Outsider | None = None
        self.scaled = False
        self.scaled_losses: list[Suspect] | None = None  # since the last backward pass
        self.backwards = 0  # that reached a model, since the last update
        self.marks: list[Hashable] = []  # of each run's gradients, as backward left them
        self.cleared = False  # its gradients were, with no update
        self.weights_moved = False  # by the loop or the optimizer, during the step
        self.is_superseded = False  # a checkpoint was loaded before its verdict was read
        self.in_graph = False  # a call began inside a compiled graph
        self.abandoned = 0  # calls that no backward pass can reach, and that are still noted
        self.evaluates = False  # with gradients on, for so long that a sweep should not go on
        self.updates = 0  # that it outlived
        self.reported = False  # and the run goes on regardless
        self.refused = False  # by an exception that has its incident; no backward pass since
        self.left_out = 0  # micro-batches that the loop gave up just before it began
        self.looked_at: list[Suspect] = []  # scalars that turned out to be no loss
        self.by_hand: Progress | None = None
        self.may_overflow = False  # the loop scales its loss, and may yet leave out the update
        self.holders = 1

    def numbers(self) -> dict[Run, int]:
        """What each model that is still watched calls its next step."""
        return {run: run.counter.next for run in self.runs if not run.closed}

    def awaits_backward(self) -> bool:
        return any(map(ModuleCall.awaits_backward, self.calls))

    def takes_targets(self) -> bool:
        return self.stage is Stage.FORWARD and not (self.is_full(0.5) or self.is_heavy())

    def is_full(self, share: float = 1.0) -> bool:
        return len(self.log.table) >= share * MAX_LABELS or self.backwards >= share * _MAX_BACKWARDS

    def is_heavy(self) -> bool:
        """Whether its notes take half of the memory that they may."""
        return False

    def sees_all_code(self) -> bool:
        """Whether every write to a gradient since the backward pass has been noticed."""
        return False

    def is_scaled_by_hand(self, loss: Suspect) -> bool:
        """As in `loss * 1024`, with float16 gradients."""
        return False

    def micro_batches_left(self) -> int:
        """How many the next step comes after, if this one is given up before any backward pass."""
        return 0

    def batch_size(self) -> int:
        """The elements in the first input of its first call, or 0."""
        return 0

    def why_no_replay(self) -> str | None:
        return None

    def snapshot_of(self, run: Run) -> Any:
        """The model's buffers as they were before the step, if they were copied."""

    def restore_buffers(self) -> None:
        """To what they were before it."""

    def forget_before(self, call: ModuleCall) -> None:
        """Drop the notes of all that came before it."""

    def clear_notes(self) -> None:
        self.log.clear()


class Sealed(NamedTuple):
    """What a verdict is about."""

    ending: Ending
    step: Step | None
    numbers: dict[Run, int]  # the models, each with its number for the step
    suspects: list[Suspect]
    adapter: Adapter | None = None
    fresh: bool = False  # the gradients have not been judged for another optimizer
    repeated: bool = False  # a later evaluation of an update's closure
    before: "Reading | None" = None  # UPDATED: the update's own
    outsider: Outsider | None = None


class Outcome(NamedTuple):
    """What came of a verdict. By default, nothing."""

    harmed: Sequence[Run] = ()  # the models that an incident concerns
    let_through: bool = False  # it was only reported
    dropped: bool = False
    error: BaseException | None = None  # to raise
    wants_sweep: bool = False  # as after a step that the loss scaler has skipped
    swept: bool = False  # the state was scanned, and is to be again after the update
    irreversible: bool = False  # the update will move weights, of which there is no copy
    replayed: int = 0  # steps that ran in a CUDA graph
    is_queued: bool = False  # the verdict is still to be read; a flag holds the update if need be
    premature: bool = False  # an optimizer turned up, or the loop may leave out the update


class Reading(Protocol):
    """A verdict that has not been read. Making one starts its scans."""

    sealed: Sealed
    votes: bool  # other ranks take part
    lag: int | None  # None unless it is `Gated`

    def can_wait(self) -> bool:
        """Whether nothing depends on it now, and reading it would hold up the run."""

    def is_ready(self, *, wait: bool) -> bool: ...

    def read(self, earlier: Sequence[Any]) -> Outcome:
        """The harms of `earlier` readings count towards it."""


class Gated(Reading, Protocol):
    """The verdict on an update that is queued before it is read. See `gate.py`."""

    lag: int
    round: int
    gate: Gate

    def hold_update(self, earlier: Sequence[Any], unread: Sequence[Any]) -> Outcome: ...

    def is_held(self) -> bool: ...

    def lose(self, later: Sequence[Any], more: int) -> None: ...

    def restore_buffers(self) -> None: ...


@dataclass
class Update:
    adapter: Adapter
    runs: Sequence[Run]  # none if it trains no watched model
    numbers: dict[Run, int]  # none until it is first judged
    backward: int = -1  # the number of the backward pass that it runs in
    depth: int = 1
    in_closure: bool = False
    judged: bool = False
    swept: Reading | None = None
    gated: Gated | None = None
    dropped: bool = False
    after_drop: Callable[[], None] | None = None
