"""What a diagnosis established, before it is put into words for one model."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from nancheck._capture.sites import Site
from nancheck._diagnosis.origin import Maker, Origin
from nancheck._incident import Phase
from nancheck._ops.record import Stats
from nancheck._step.damage import Damage
from nancheck._step.records import Role
from nancheck._step.settings import Setting


class Fault(enum.Enum):
    """The kind of mistake. The value is the report's headline."""

    OVERFLOW = "overflow"
    LOG_OF_ZERO = "logarithm of 0"
    LOG_OF_NEGATIVE = "logarithm of a negative number"
    ROOT_OF_NEGATIVE = "root of a negative number"
    ZERO_BY_ZERO = "0 / 0"
    DIVISION_BY_ZERO = "division by 0"
    OUTSIDE_DOMAIN = "argument outside the domain"
    EMPTY_MEAN = "average of no elements"
    LONE_SAMPLE = "variance of a single element"
    NO_ALIGNMENT = "target too long for its input"
    MASKED_ROW = "fully masked row"
    MASKED_LABEL = "a masked value counts in the result"
    MASK_ARITHMETIC = "arithmetic on a mask's inf"
    CONSTANT = "non-finite constant"
    ROOT_AT_ZERO = "infinite slope of a root at 0"
    SLOPE_AT_EDGE = "infinite slope at the edge of the domain"
    UNUSED_BRANCH = "derivative of a discarded non-finite value"
    REPEATED_VALUES = "derivative at repeated eigenvalues or singular values"
    SMALL_DIVISOR = "derivative at a tiny divisor"
    CUSTOM_BACKWARD = "non-finite result of a hand-written backward"
    GRADIENT_OVERFLOW = "gradient overflow"
    INFINITE_LIMIT = "clipping with an infinite limit"
    BAD_DATA = "non-finite input"
    BAD_WEIGHT = "non-finite parameter"
    BAD_BUFFER = "non-finite buffer"
    NEGATIVE_VARIANCE = "negative variance"
    BAD_OPTIMIZER_STATE = "non-finite optimizer state"
    EPS_UNDERFLOW = "the optimizer's eps rounds to 0"
    SQUARE_OVERFLOW = "a gradient's square overflows the optimizer's state"
    BAD_SETTING = "non-finite setting"
    BAD_UPDATE = "non-finite update"
    UNKNOWN = "non-finite value"


OF_A_DOMAIN = (
    *(Fault.LOG_OF_ZERO, Fault.ZERO_BY_ZERO, Fault.DIVISION_BY_ZERO),
    *(Fault.LOG_OF_NEGATIVE, Fault.ROOT_OF_NEGATIVE, Fault.OUTSIDE_DOMAIN),
)


class Suspicion(enum.Enum):
    """Why correct hardware may compute a step in two ways. The value is a report's note."""

    UNWRITTEN = (
        "it comes back when new memory is filled with NaN, so the step reads memory that it has "
        "not written, such as that of `torch.empty`"
    )
    NEAR_LIMIT = "values come near their type's limit, where the order of a sum decides an overflow"
    OUTSIDE = (
        "no module's output or gradient showed it, so it may come from a hook, or be left in a "
        "gradient from an earlier step"
    )


class Sighting(NamedTuple):
    """A live record, for the report."""

    role: Role
    subject: nn.Module | str  # a check has a name
    stats: Stats


class Argument(NamedTuple):
    """One that is outside its function's domain."""

    stats: Stats
    maker: Maker
    is_invalid: bool  # not by rounding, so a clamp would only hide it
    input_name: str | None = None  # of `maker.given`


@dataclass
class Finding:
    phase: Phase | None
    fault: Fault = Fault.UNKNOWN
    site: Site = field(default_factory=Site)
    op: str | None = None
    origin: Origin | None = None
    state: Tensor | None = None  # the parameter or buffer at fault
    damage: list[Damage] = field(default_factory=list)
    input_name: str | None = None
    micro_batch: tuple[int, int | None] | None = None  # which, from 1, and of how many
    received: bool = False  # from another rank
    moment: int = 0  # with no replay: how many records of its pass came before it
    first_skip: int | None = None
    samples: list[int] | None = None
    batch_size: int | None = None
    positions: list[int] | None = None
    tags: Mapping[Any, Any] = field(default_factory=dict)  # of the samples, by watch
    is_before_model: bool = False
    is_from_file: bool = False  # a saved operation, whose line may read otherwise today
    was_discarded: bool = False  # in forward, so that only its derivative did harm
    argument: Argument | None = None
    setting: Setting | None = None
    zero_gradient: bool = False  # of the parameter that an update damaged
    repeats: bool | None = None  # in a replay
    suspicion: Suspicion | None = None  # if it does not
    notes: list[str] = field(default_factory=list)
    evidence: list[Sighting] = field(default_factory=list)
    to_keep: list[nn.Module] = field(default_factory=list)  # in float32, which cures this step
