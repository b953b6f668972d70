"""Chooses, among the ranks that saw harm, the one where it was born."""

from collections.abc import Hashable
from typing import NamedTuple

from nancheck._diagnosis import evidence
from nancheck._diagnosis.finding import Finding
from nancheck._faults import contained
from nancheck._incident import Incident
from nancheck._step.damage import find_damage
from nancheck._step.harm import Harm, Sign

# Damage that was there before the step explains all that follows it, and so on down.
_ORDER = ("optimizer", "state", "input", "forward", "loss", "backward", "clip", None)


class Claim(NamedTuple):
    """What one rank found by itself. The least is the best."""

    second_hand: bool  # nothing shows that the value did not come from another rank
    lateness: int
    unexplained: bool  # the operation is not known
    rank: int
    incident: Incident
    models: tuple[int, ...]  # that it concerns, numbered among those in the step


def claim_of(
    harm: Harm, finding: Finding, incident: Incident, rank: int, models: tuple[int, ...]
) -> Claim:
    lateness, unexplained = _ORDER.index(incident.phase), finding.origin is None
    return Claim(not _is_first_hand(harm, finding), lateness, unexplained, rank, incident, models)


@contained("looking for the rank of birth")
def _is_first_hand(harm: Harm, finding: Finding) -> bool:
    if finding.state is not None and finding.damage and harm.sign not in (Sign.STATE, Sign.UPDATE):
        is_a_shard = any(w.whole and id(finding.state) in w.whole.parameters for w in harm.steps)
        return bool(find_damage([finding.state], ())) or not is_a_shard
    own = harm.sign not in (Sign.GRADIENT, Sign.SKIP) or finding.origin is not None
    return own or evidence.records_hold_a_spoiled_value(harm)


def note_on_other_ranks(best: Claim, claims: list[Claim]) -> str | None:
    if best.second_hand:
        return "no rank's own records show where it was born, so the rank is not known"
    others = [c for c in claims if c is not best and not c.second_hand]
    same = sum(cause_of(c.incident) == cause_of(best.incident) for c in others)
    if same:
        return f"{same} other rank{'s' if same > 1 else ''} found the same cause"
    if others and best.incident.phase is None:
        ranks, their = ("ranks", "their") if len(others) > 1 else ("rank", "its")
        return f"{len(others)} other {ranks} also held non-finite values of {their} own"
    return None


def cause_of(incident: Incident) -> Hashable:
    where = incident.module, incident.tensor, incident.filename, incident.lineno
    return incident.phase, incident.op, *where
