"""Replays as much of a step as a harm needs, and picks the origin of the harmful value."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import chain
from math import inf, nan
from typing import TypeVar

from torch import Tensor

from nancheck import _torch
from nancheck._capture.prelude import Prelude
from nancheck._capture.recording import HANDS_OUT_MODULES, Recording, notes_of
from nancheck._capture.tape import Call, Entry, Kind, Value
from nancheck._diagnosis import evidence, repetition
from nancheck._diagnosis.compiled_random import CompiledRandom
from nancheck._diagnosis.finding import Suspicion
from nancheck._diagnosis.origin import Origin, Source, culprit
from nancheck._diagnosis.replay import CANNOT_REPLAY, HarmNotRepeated, Replay, replaying
from nancheck._diagnosis.sandbox import Unavailable
from nancheck._diagnosis.unwritten import Marks
from nancheck._ops.record import NAN
from nancheck._ops.table import read_stats
from nancheck._step.harm import LOWEST_SCALE, OUTPUT_SIGNS, Harm, Sign
from nancheck._step.together import Course

Result = TypeVar("Result")
_Reader = Callable[[Replay], list[Origin] | None]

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
        return _value_origin(recording, harm)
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
    is_step = not isinstance(recording, Prelude)
    if is_step and not any(e.kind in (Kind.CALL, Kind.FUNCTION) for e in recording.tape.entries):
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
    marks: Marks | None = None,
    prepare: Callable[[Replay], None] = lambda replay: None,
) -> Result:
    """Raises Unavailable unless the replay agrees with the step.

    `read` returns None if the replay does not show the harm that the step did.
    """

    allocates = False

    def attempt(random: CompiledRandom | None, marks: Marks | None) -> Result:
        had_graph = recording.tape.needs_graph
        try:
            return once(random, marks)
        except Unavailable:
            if had_graph or not recording.tape.needs_graph:
                raise
        return once(random, marks)

    def once(random: CompiledRandom | None, marks: Marks | None) -> Result:
        nonlocal allocates
        with replaying(recording, scale, entries) as replay:
            replay.tracer.marks, replay.tracer.random = marks, random
            for leaf in leaves:
                replay.sandbox.guard_leaf(leaf)
            prepare(replay)
            replay.run(entries, wanted)
            allocates = replay.tracer.allocates
            return _believed(replay, entries, read, scale)

    def reads_unwritten() -> bool:
        try:
            attempt(None, Marks(nan))
        except Unavailable as reason:  # its records may differ, by the NaN
            return not isinstance(reason, HarmNotRepeated)
        return True

    random = CompiledRandom() if _torch.inductor_draws() else None
    try:
        try:
            return attempt(random, marks)
        except Unavailable:
            if random is None or not random.used:
                raise
        return attempt(None, marks)  # another back end compiled it
    except HarmNotRepeated as clean:
        if clean.faithful is not None and allocates and marks is None and reads_unwritten():
            clean.suspicion = Suspicion.UNWRITTEN
        elif clean.faithful is not None and repetition.varies(recording, entries, clean.faithful):
            raise HarmNotRepeated(_DIFFERS) from None
        raise


def _believed(
    replay: Replay, entries: list[Entry], read: Callable[[Replay], Result | None], scale: object
) -> Result:
    recording = replay.recording
    try:
        found = read(replay)
    except Unavailable as reason:
        raise Unavailable(replay.obstacle or str(reason)) from None
    backwards = {entry for entry in recording.tape.entries if entry.kind is Kind.BACKWARD}
    gradients = scale is None and bool(backwards) and backwards.issubset(entries)
    if found is None and replay.obstacle is None:
        raise _not_repeated(replay, entries, scale)
    if found is None or evidence.disagreement(
        recording.log, replay.log, entries, gradients, replay.unwritten
    ):
        raise Unavailable(replay.obstacle or _DIFFERS)
    return found


def _not_repeated(replay: Replay, entries: list[Entry], scale: object) -> HarmNotRepeated:
    if (recording := replay.recording).is_superseded:
        return HarmNotRepeated("a checkpoint has been loaded since, so it ran on other weights")
    is_other = repetition.course_of(recording.log, replay.log) is repetition.Course.OTHER
    if scale is not None or is_other or repetition.ran_compiled(recording, entries):
        return HarmNotRepeated(_DIFFERS)
    clean = HarmNotRepeated("it did not come back when the step was run again")
    clean.faithful = replay.log
    clean.suspicion = Suspicion.NEAR_LIMIT if repetition.is_near_limit(replay.log) else None
    return clean


def _value_origin(recording: Recording, harm: Harm) -> Origin | None:
    value, is_output = harm.value, harm.sign in OUTPUT_SIGNS

    def origins_in(replay: Replay) -> list[Origin] | None:
        tensor = replay.tensor_for(value)
        origins = replay.tracer.origins_of(tensor, nan_only=is_output)
        if not is_output:
            return _with_those_that_left(replay, [origins]) if origins else None
        if not origins:
            live = 1 if harm.slot is None else recording.log.table.read()[harm.slot, NAN]
            return [] if _is_unwritten(replay, tensor, live) else None
        # A placeholder, or an input that is only handed back, was not computed.
        computed = replay.tracer.was_made_here(tensor)
        return [o for o in origins if not o.deliberate and (computed or o.source is Source.BORN)]

    find = _written_origin if is_output else _any_origin
    return find(recording, forward_part(recording, value.source), origins_in, value)


def _buffer_origin(recording: Recording, harm: Harm) -> Origin | None:
    def origins_in(replay: Replay) -> list[Origin] | None:
        tensors = [replay.sandbox.copy(buffer.owner)[buffer.key] for buffer in harm.buffers]
        origins = [o for t in tensors if t is not None for o in replay.tracer.origins_of(t)]
        if origins:
            return [origin for origin in origins if not origin.deliberate]
        pairs = zip(tensors, read_stats([buffer.tensor for buffer in harm.buffers]), strict=True)
        unwritten = [t is not None and _is_unwritten(replay, t, s.nonfinite) for t, s in pairs]
        return [] if unwritten and all(unwritten) else None

    return _written_origin(recording, forward_part(recording), origins_in, None)


def _is_unwritten(replay: Replay, tensor: Tensor, spoiled: float) -> bool:
    """Whether enough of it was never written to explain that many non-finite elements."""
    marks = replay.tracer.marks
    return marks is not None and marks.count(tensor) >= max(spoiled, 1)


def _written_origin(
    recording: Recording, entries: list[Entry], read: _Reader, wanted: Value | None
) -> Origin | None:
    """Memory that is only left unwritten is harmless. If it was computed with, it is not."""
    marks = Marks()
    try:
        origin = _any_origin(recording, entries, read, wanted, marks)
        if origin is None or not marks.caused(origin):
            return origin
    except Unavailable:
        if not marks.used:
            raise
    return _any_origin(recording, entries, read, wanted)


def _any_origin(
    recording: Recording,
    entries: list[Entry],
    read: _Reader,
    wanted: Value | None,
    marks: Marks | None = None,
) -> Origin | None:
    return culprit(replay_and_read(recording, entries, read, wanted=wanted, marks=marks))


def _with_those_that_left(replay: Replay, spoiled: Iterable[list[Origin]]) -> list[Origin]:
    """What a stage passed on may have come back to it, or have done its harm elsewhere."""
    origins = [*replay.in_gradients] or list(chain(*spoiled))
    if (first := culprit(origins)) is None or first.source is Source.RECEIVED:
        origins += [origin for origin in replay.passed_on if not origin.deliberate]
    own = [o.index for o in origins if o.source is not Source.RECEIVED and not o.deliberate]
    return [
        o for o in origins if o.source is not Source.RECEIVED or o.index < min(own, default=inf)
    ]


def follow(recording: Recording, course: Course) -> None:
    """Replay for the sake of another rank, which needs this one in its collectives."""
    entries = recording.tape.entries if course.backward else forward_part(recording)
    with suppress(*CANNOT_REPLAY):
        require_replayable(recording)
        with replaying(recording, course.scale or None) as replay:
            replay.run(through_backward(recording) if course.scale else entries)


def _gradient_origin(recording: Recording, harm: Harm) -> Origin | None:
    def origins_in(replay: Replay) -> list[Origin] | None:
        spoiled = replay.spoiled_gradients(harm.checked)
        origins = _with_those_that_left(replay, spoiled.values())
        # The live gradients also hold what other ranks contributed.
        shared = any(watch.team.stages for watch in harm.steps)
        live = set(map(id, harm.parameters))
        if replay.into_inputs is not None and not shared:
            origins = origins or replay.into_inputs
            reached = {*replay.gradients_of(harm.checked), *replay.dropped}
            if not origins and not live <= reached:
                raise Unavailable("its backward pass went on into code before the model")
            live &= reached
        if harm.is_saved:
            harm.parameters = [parameter for parameter in harm.checked if id(parameter) in spoiled]
            shared = True
        # A clip that was left out, or code out of sight, may have spread it to the others.
        if origins and not (shared or replay.in_gradients or spoiled.keys() <= live):
            raise Unavailable(_DIFFERS)
        return origins or None

    def spare_the_clip(replay: Replay) -> None:
        replay.clipped = harm.checked
        replay.drop_gradients_if_crowded(harm.checked)

    def read_without_clip(replay: Replay) -> list[Origin] | None:
        return origins_in(replay) or ([] if replay.is_abridged else None)

    entries = recording.tape.entries
    if harm.last_entry is not None:
        if harm.last_entry not in entries:
            raise Unavailable("the notes of that backward pass have made way for later ones")
        entries = entries[: entries.index(harm.last_entry) + 1]
    find = partial(replay_and_read, recording, entries, leaves=harm.checked)
    origins = [] if harm.is_saved else find(read_without_clip, prepare=spare_the_clip)
    return culprit(origins or find(origins_in))


def origin_at_lowest_scale(recording: Recording, parameters: list[Tensor]) -> Origin | None:
    """None if that scale cures the step."""

    def origins_in(replay: Replay) -> list[Origin] | None:
        origins = _with_those_that_left(replay, replay.spoiled_gradients(parameters).values())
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
