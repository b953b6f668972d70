"""Follows a non-finite input back into the code that ran before the model."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from nancheck._capture.prelude import OtherModule, Prelude
from nancheck._capture.recording import Recording
from nancheck._capture.tape import Entry, Given, Value
from nancheck._diagnosis import faults
from nancheck._diagnosis.finding import Fault, Finding
from nancheck._diagnosis.origin import Origin, Source, culprit
from nancheck._diagnosis.replay import CANNOT_REPLAY, Replay, replaying
from nancheck._diagnosis.sandbox import Unavailable
from nancheck._diagnosis.taint import storage_of
from nancheck._faults import contained
from nancheck._ops.pieces import local_part
from nancheck._step.watch import active_watches

_TOLERANCE = 0.05  # of the largest value; other kernels move it by far less, other inputs by more


class Earlier(NamedTuple):
    origin: Origin | None = None
    finding: Finding | None = None  # an output of the model, which was traced when it was returned


@contained("replaying the code before the model")
def behind(given: Given, recording: Recording) -> Earlier | None:
    """None if the start is out of sight, or the value was only written down, as data is."""
    if given.earlier is None or given.tensor is None:
        return None
    tape, value = given.earlier
    prelude = next((p for p in recording.preludes if p.tape is tape), None)
    if not isinstance(prelude, Prelude):
        return None
    if value in prelude.findings:
        return Earlier(finding=prelude.finding_for(value))
    try:
        origin = _origin_of(value, prelude, given.tensor)
    except CANNOT_REPLAY:
        return None
    if origin is None:
        return None
    if origin.given in prelude.findings:
        return Earlier(finding=prelude.finding_for(origin.given))
    is_born = origin.source is Source.BORN and faults.classify(origin) is not Fault.CONSTANT
    return Earlier(origin) if is_born or origin.source is Source.STATE else None


def _origin_of(value: Value, prelude: Prelude, arrived: Tensor) -> Origin | None:
    entries = prelude.entries_behind(value)
    with replaying(prelude) as replay:
        isolate_other_modules(replay, entries)
        replay.run(entries, value)
        tensor = replay.tensor_for(value)
        return culprit(replay.tracer.origins_of(tensor)) if _agree(tensor, arrived) else None


def isolate_other_modules(replay: Replay, entries: list[Entry]) -> None:
    others = (entry.function for entry in entries if isinstance(entry.function, OtherModule))
    modules = [module for other in others if (module := other.module()) is not None]
    if any(map(_is_sharded, modules)):
        raise Unavailable("it calls a sharded model that is not watched")
    replay.sandbox.isolate(modules, (), replay.recording.random_state(quick=False))
    for module in modules:
        for tensor in (*module.parameters(), *module.buffers()):
            if (storage := storage_of(tensor)) is not None:
                replay.tracer.state[storage] = tensor


def _is_sharded(module: nn.Module) -> bool:
    """Its engine would gather weights on this rank alone, and not recover from being stopped."""
    adapters = (adapter for watch in active_watches()[:1] for adapter in watch.adapters)
    spread = (s for adapter in adapters for s in adapter.shards(module) if s.group is not None)
    return not {owner for shard in spread for owner, _ in shard.slots}.isdisjoint(module.modules())


def _agree(again: Tensor, arrived: Tensor) -> bool:
    again, arrived = local_part(again), local_part(arrived)  # the other ranks are not here
    if again.shape != arrived.shape or not torch.equal(again.isfinite(), arrived.isfinite()):
        return False
    finite = arrived.isfinite()
    if not finite.any():
        return True
    distance = (again.detach()[finite] - arrived[finite]).abs().max()
    return bool(distance <= _TOLERANCE * arrived[finite].abs().max())
