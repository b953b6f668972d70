"""Reads a step's live records: what they show of a harm, and whether a replay agrees."""

import math
from collections import defaultdict
from collections.abc import Container, Hashable

from nancheck._capture.tape import Entry
from nancheck._diagnosis.finding import Finding, Sighting
from nancheck._faults import contained
from nancheck._masks import are_spoiled, is_spoiled
from nancheck._ops.record import NAN, NUMEL, Stats, from_row
from nancheck._step.harm import Harm
from nancheck._step.records import RecordLog, Role, Visit

# Another kernel or another order of summation moves a norm by far less; other dropout, by more.
_NORM_TOLERANCE = 0.05
_SIGHTINGS = 4


def by_visit(log: RecordLog) -> dict[tuple[Role, Visit], list[Stats]]:
    """The modules' records, in order of time."""
    rows, records = log.table.read().tolist(), defaultdict(list)
    for role, subject, slot in log.labels:
        # A compiled graph has a row for each gradient, whether or not that arrives.
        if isinstance(subject, Visit) and (role is not Role.GRADIENT or rows[slot][NUMEL]):
            records[role, subject].append(from_row(rows[slot]))
    return dict(records)


def disagreement(
    live: RecordLog,
    replay: RecordLog,
    entries: list[Entry],
    gradients: bool,
    ignored: Container[tuple[Role, Visit]],
) -> bool:
    """Whether the replay of these entries computed something else than the step did."""
    again, replayed, spoiled = by_visit(replay), set[object](entries), False
    for (role, visit), records in by_visit(live).items():
        if visit.call not in replayed or (role, visit) in ignored:
            continue
        others = again.get((role, visit))
        if role is Role.GRADIENT:
            is_partial = visit.call.has_unread_gradient and is_outermost(visit)
            known = any_nonfinite(records) or not is_partial
            if gradients and others and known and any_nonfinite(records) != any_nonfinite(others):
                return True
            continue
        if others is None or len(others) != len(records):
            if any(map(is_spoiled, records)):
                return True
            continue
        for record, other in zip(records, others, strict=True):
            if bool(record.nonfinite) != bool(other.nonfinite):
                return True
            spoiled |= is_spoiled(record)
            is_close = math.isclose(record.norm, other.norm, rel_tol=_NORM_TOLERANCE)
            if not (spoiled or is_close or visit.call.is_outdated):
                return True
    return False


def any_nonfinite(records: list[Stats]) -> bool:
    return any(record.nonfinite for record in records)


def may_be_a_placeholder(harm: Harm) -> bool:
    """Whether the NaN output stands alone, beside finite ones, with no trace inside the model."""
    if harm.recording is None:
        return False
    log = harm.recording.log
    spoiled = log.table.read()[:, NAN] > 0
    outermost = [s for role, v, s in log.labels if role is Role.OUTPUT and is_outermost(v)]
    inner = [s for role, v, s in log.labels if role is Role.OUTPUT and not is_outermost(v)]
    return not spoiled[outermost].all() and not spoiled[inner].any()


def records_hold_a_spoiled_value(harm: Harm) -> bool:
    """Activations and their gradients, unlike those of parameters, are this rank's own."""
    if harm.recording is None:
        return False
    log = harm.recording.log
    records = log.table.read()[[slot for role, _, slot in log.labels if role is not Role.CHECK]]
    return bool(are_spoiled(records).any())


def is_outermost(subject: Visit | str) -> bool:
    return isinstance(subject, Visit) and subject.module is subject.call.function


@contained("looking at a harm")
def symptom(harm: Harm) -> Hashable:
    """Tells harms apart as far as that is possible without a replay."""
    spoiled: list[Hashable] = []
    if harm.recording is not None:
        log = harm.recording.log
        records = log.table.read()
        bad, whole = are_spoiled(records), records[:, NAN] == records[:, NUMEL]
        spoiled = [
            (role, id(subject.module), slot == harm.slot, bool(whole[slot]))
            for role, subject, slot in log.labels
            if bad[slot] and isinstance(subject, Visit)
        ]
    reach = len(harm.parameters), len(harm.buffers), len(harm.damage)
    return harm.sign, hash(tuple(spoiled)), reach


def sightings(log: RecordLog, last_slot: int | None, finding: Finding) -> list[Sighting]:
    """The records that lead up to the first spoiled one, and the user's checks around them."""
    wanted = Role.GRADIENT if finding.phase in ("backward", "clip") else Role.OUTPUT
    negative = finding.origin is not None and finding.origin.values.stats.neginf > 0
    rows = log.table.read().tolist()
    found: dict[Hashable, Sighting] = {}
    for role, subject, slot in log.labels:
        stats = from_row(rows[slot])
        if isinstance(subject, str):
            found[slot] = Sighting(role, subject, stats)
        elif role is wanted and (last_slot is None or slot <= last_slot):
            shown = found.get(subject)  # one line for a module, however many outputs it has
            if shown is None or stats.nonfinite > shown.stats.nonfinite:
                found[subject] = Sighting(role, subject.module, stats)
    ordered = list(found.values())
    spoiled = (is_spoiled(s.stats) or (negative and s.stats.neginf) for s in ordered)
    end = next((position for position, bad in enumerate(spoiled, 1) if bad), len(ordered))
    calls = {n: key.call for n, key in enumerate(list(found)[:end], 1) if isinstance(key, Visit)}
    last = next(reversed(calls.values()), None)
    others = (n for n, call in calls.items() if call is not last)  # earlier micro-batches
    start = max(0, end - _SIGHTINGS, *others)
    before, after = (
        [s for s in part if s.role is Role.CHECK] for part in (ordered[:start], ordered[end:])
    )
    return before[-_SIGHTINGS:] + ordered[start:end] + after[:_SIGHTINGS]
