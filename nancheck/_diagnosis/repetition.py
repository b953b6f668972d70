"""Says what it means that a replay came out clean.

It is a finding only if the replay was faithful: up to the first record that is suddenly wrong, it
computed what the step did. A fault of the device looks like that, but so do some faults of code.
"""

import enum
import math
import pickle
from contextlib import suppress
from typing import Any

import torch

from nancheck import _torch
from nancheck._capture.context import other_generators
from nancheck._capture.recording import Recording
from nancheck._capture.tape import Entry
from nancheck._diagnosis.evidence import by_visit
from nancheck._diagnosis.replay import CANNOT_REPLAY, replaying
from nancheck._hooks.probes import probe_of
from nancheck._ops.record import ABSMAX, Stats
from nancheck._step.records import RecordLog

_SAME = 1e-3  # the same kernels differ only in the order of their sums
_SUDDEN = 2
_NEAR_LIMIT = 0.25


class Course(enum.Enum):
    """Of a replay, beside the step's records."""

    SAME = enum.auto()
    CLEANER = enum.auto()  # the same up to a record that was far larger, or non-finite, in the step
    OTHER = enum.auto()


def course_of(live: RecordLog, replay: RecordLog) -> Course:
    again = by_visit(replay)
    for key, records in by_visit(live).items():
        for record, other in zip(records, again.get(key, ()), strict=False):
            if not _are_same(record, other):
                is_sudden = record.nonfinite > other.nonfinite or record.norm > _SUDDEN * other.norm
                return Course.CLEANER if is_sudden else Course.OTHER
    return Course.SAME


def _are_same(record: Stats, other: Stats) -> bool:
    same_norm = math.isclose(record.norm, other.norm, rel_tol=_SAME)
    return same_norm and record.nonfinite == other.nonfinite


def varies(recording: Recording, entries: list[Entry], first: RecordLog) -> bool:
    """Whether a second replay shows that the first was no repeat of the step: it computes something
    else again, or draws from a generator whose earlier state is not known."""
    rewound: list[Any] = [
        torch.default_generator,
        *(g for w in recording.snapshots for g in w.generators),
    ]
    rewound += [entry.arguments[1].get("generator") for entry in entries]
    known = {_torch.generator_id(g) for g in rewound if type(g) is torch.Generator}
    with suppress(*CANNOT_REPLAY), replaying(recording, None, entries) as replay:
        states = pickle.dumps(others := other_generators())
        replay.run(entries)
        has_drawn = states != pickle.dumps(others) or not replay.sandbox.drawn_from <= known
        return has_drawn or course_of(replay.log, first) is Course.OTHER
    return False


def ran_compiled(recording: Recording, entries: list[Entry]) -> bool:
    """A replay runs other kernels then."""
    modules = (module for watch in recording.snapshots for _, module in watch.named_modules())
    return (
        bool(recording.log.graph_runs)
        or any(entry.is_compiled for entry in entries)
        or any(map(_is_compiled, modules))
    )


def _is_compiled(module: torch.nn.Module) -> bool:
    probe = probe_of(module)
    has_own = probe is not None and probe.compiled is not None
    return has_own or _torch.unwrap_compiled(module) is not None


def is_near_limit(replay: RecordLog) -> bool:
    records = replay.table.read()
    return any(
        records[slot, ABSMAX] > _NEAR_LIMIT * torch.finfo(dtype).max
        for _, dtype, slot in (*replay.outputs, *replay.gradients)
    )
