"""Replays as much of a step as a harm needs, and picks the origin of the harmful value."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from torch import Tensor

from nancheck import _torch
from nancheck._capture.recording import HANDS_OUT_MODULES, Recording, notes_of
from nancheck._capture.tape import Call, Entry, Kind, Value
from nancheck._diagnosis import evidence
from nancheck._diagnosis.origin import Origin, Source, culprit
from nancheck._diagnosis.replay import HarmNotRepeated, Replay, replaying
from nancheck._diagnosis.sandbox import Unavailable
from nancheck._ops.table import read_stats
from nancheck._step.harm import LOWEST_SCALE, Harm, Sign

Result = TypeVar("Result")

FORWARD_KINDS = (Kind.CALL, Kind.OP, Kind.FUNCTION)
_DIFFERS = "running it again gave other values (compiled, random or stateful code can)"


def find_origin(harm: Harm) -> Origin | None:
    """None if the value turns out to be harmless. Raises Unavailable."""
    recording = notes_of(harm.recording)
    require_replayable(recording)
    if harm.sign is Sign.SKIP:
        origin = origin_at_lowest_scale(recording, harm.checked)
        confirmed = origin is not None and _also_at_live_scale(origin, recording, harm)
        return origin if confirmed else None
    if harm.sign is Sign.BUFFER:
        return _buffer_origin(recording, harm)
    if harm.value is not None and harm.value.source in recording.tape.entries:
        return _value_origin(recording, harm.value, harm.sign is Sign.OUTPUT)
    if harm.sign is Sign.GRADIENT or (harm.parameters and _loss_is_unseen(recording)):
        return _gradient_origin(recording, harm)
    raise Unavailable(
        "the loss was computed by code that nancheck cannot see, such as compiled code"
    )


def require_replayable(recording: Recording) -> None:
    if _torch.REPLAY in _torch.lost:
        raise Unavailable("this torch has moved a private name that a replay needs")
    if _torch.in_backward():
        raise Unavailable("the optimizer steps while backward is still running")
    if recording.in_graph:
        raise Unavailable("the model ran inside a larger compiled graph, which keeps no inputs")
    if any(isinstance(entry, Call) and entry.uses_threads for entry in recording.tape.entries):
        raise Unavailable(HANDS_OUT_MODULES)
    if not any(entry.kind in (Kind.CALL, Kind.FUNCTION) for entry in recording.tape.entries):
        raise Unavailable("no call of the model was seen in it")


def forward_part(recording: Recording, last: Entry | None = None) -> list[Entry]:
    """Backward matters to a later forward only if the user's code reads gradients in between."""
    entries, everything = recording.tape.entries, recording.tape.uses_gradients
    entries = entries if last is None else entries[: entries.index(last) + 1]
    return [entry for entry in entries if everything or entry.kind in FORWARD_KINDS]


def through_backward(recording: Recording) -> list[Entry]:
    """Unscaling and clipping were for the live scale."""
    entries = [entry for entry in recording.tape.entries if entry.kind is not Kind.CLIP]
    while entries and entries[-1].kind is not Kind.BACKWARD:
        entries.pop()
    return entries


def _loss_is_unseen(recording: Recording) -> bool:
    """Whether it is by design that the tape lacks the loss; its gradients then lead the way."""
    if not recording.outside:
        return True
    return not any(entry.kind is Kind.BACKWARD for entry in recording.tape.entries)


def replay_and_read(
    recording: Recording,
    entries: list[Entry],
    read: Callable[[Replay], Result | None],
    *,
    wanted: Value | None = None,
    leaves: Iterable[Tensor] = (),
    scale: float | None = None,
) -> Result:
    """Raises Unavailable unless the replay agrees with the step.

    `read` returns None if the replay does not show the harm that the step did.
    """
    with replaying(recording, scale) as replay:
        for leaf in leaves:
            replay.sandbox.guard_leaf(leaf)
        replay.run(entries, wanted)
        try:
            found = read(replay)
        except Unavailable as reason:
            raise Unavailable(replay.obstacle or str(reason)) from None
        backwards = {entry for entry in recording.tape.entries if entry.kind is Kind.BACKWARD}
        gradients = scale is None and bool(backwards) and backwards.issubset(entries)
        if found is None and replay.obstacle is None:
            raise HarmNotRepeated(_DIFFERS)
        if found is None or evidence.disagreement(recording.log, replay.log, entries, gradients):
            raise Unavailable(replay.obstacle or _DIFFERS)
        return found


def _value_origin(recording: Recording, value: Value, is_output: bool) -> Origin | None:
    def origins_in(replay: Replay) -> list[Origin] | None:
        tensor = replay.tensor_for(value)
        origins = replay.tracer.origins_of(tensor, nan_only=is_output)
        if not is_output or not origins:
            return origins or None
        # A placeholder, or an input that is only handed back, was not computed.
        computed = replay.tracer.was_made_here(tensor)
        return [o for o in origins if not o.deliberate and (computed or o.source is Source.BORN)]

    needed = forward_part(recording, value.source)
    return culprit(replay_and_read(recording, needed, origins_in, wanted=value))


def _buffer_origin(recording: Recording, harm: Harm) -> Origin | None:
    def origins_in(replay: Replay) -> list[Origin] | None:
        tensors = [replay.sandbox.copy(buffer.owner)[buffer.key] for buffer in harm.buffers]
        origins = [o for t in tensors if t is not None for o in replay.tracer.origins_of(t)]
        return [origin for origin in origins if not origin.deliberate] if origins else None

    return culprit(replay_and_read(recording, forward_part(recording), origins_in))


def _spoiled_gradients(replay: Replay, parameters: list[Tensor]) -> dict[int, Tensor]:
    gradients = {id(p): g for p in parameters if (g := replay.gradient_of(p)) is not None}
    found = zip(gradients.items(), read_stats(list(gradients.values())), strict=True)
    return dict(item for item, stats in found if stats.nonfinite)


def _gradient_origin(recording: Recording, harm: Harm) -> Origin | None:
    def origins_in(replay: Replay) -> list[Origin] | None:
        spoiled = _spoiled_gradients(replay, harm.checked)
        # The live gradients also hold what other ranks contributed.
        shared = any(watch.team.stages for watch in harm.steps)
        live = set(map(id, harm.parameters))
        if harm.is_saved:
            harm.parameters = [parameter for parameter in harm.checked if id(parameter) in spoiled]
            live, shared = set(spoiled), True
        if not (spoiled and spoiled.keys() <= live if shared else spoiled.keys() == live):
            return None
        return [o for gradient in spoiled.values() for o in replay.tracer.origins_of(gradient)]

    entries = recording.tape.entries
    return culprit(replay_and_read(recording, entries, origins_in, leaves=harm.checked))


def origin_at_lowest_scale(recording: Recording, parameters: list[Tensor]) -> Origin | None:
    """None if that scale cures the step."""

    def origins_in(replay: Replay) -> list[Origin] | None:
        gradients = _spoiled_gradients(replay, parameters).values()
        origins = [o for gradient in gradients for o in replay.tracer.origins_of(gradient)]
        if not recording.outside and any(origin.source is Source.UNSEEN for origin in origins):
            raise Unavailable("the code outside the model cannot be run at a lower scale")
        return origins if origins or replay.obstacle is None else None

    entries = through_backward(recording)
    if recording.outside and not any(entry.kind is Kind.SCALE for entry in entries):
        raise Unavailable("the scaling of its loss was not seen")
    origins = replay_and_read(recording, entries, origins_in, leaves=parameters, scale=LOWEST_SCALE)
    return culprit(origins)


def _also_at_live_scale(origin: Origin, recording: Recording, harm: Harm) -> bool:
    """A very low scale has faults of its own: a gradient penalty's slope underflows to 0."""

    def origins_in(replay: Replay) -> list[Origin]:
        return [other for other in replay.tracer.taints.origins if other.cause == origin.cause]

    entries = through_backward(recording)
    return bool(replay_and_read(recording, entries, origins_in, leaves=harm.checked))
