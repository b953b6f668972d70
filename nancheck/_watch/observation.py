"""What a judged step showed, for those who measure it and do not judge it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from nancheck._ops.record import Records

if TYPE_CHECKING:
    from nancheck._capture.recording import Recording


@dataclass(slots=True)
class Observation:
    """Valid only while it is being handed over. Several optimizers give several for one step."""

    recording: "Recording"
    records: Records  # the recording's table
    losses: list[int]  # slots, unscaled
    parameters: list[Tensor]  # those with a gradient; none if there was no backward pass
    gradients: Records  # one row for each of them, after their last change
    divisor: float = 1.0  # that unscales `gradients`
    clip_factors: float | list[float] | None = None  # for all of `gradients`, or for each
    norm_of_all_shards: float | None = None  # unscaled, where `gradients` are this rank's shards
    skipped: bool = False  # by the loss scaler
