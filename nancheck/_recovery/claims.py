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
    moment: int  # see Finding
    rank: int
    incident: Incident
    models: tuple[int, ...]  # that it concerns, numbered among those in the step
    has_doubt: bool  # see `Finding.suspicion`


def claim_of(
    harm: Harm, finding: Finding, incident: Incident, rank: int, models: tuple[int, ...]
) -> Claim:
    lateness, unexplained = _ORDER.index(incident.phase), finding.origin is None
    second_hand = not is_first_hand(harm, finding)
    has_doubt = finding.suspicion is not None
    return Claim(
        second_hand, lateness, unexplained, finding.moment, rank, incident, models, has_doubt
    )


@contained("looking for the rank of birth")
def is_first_hand(harm: Harm, finding: Finding) -> bool:
    if finding.received:
        return False
    if finding.state is not None and finding.damage and harm.sign not in (Sign.STATE, Sign.UPDATE):
        parts = [s for w in harm.steps for s in w.shards if s.parameter is finding.state]
        return not parts or bool(find_damage([part.local for part in parts], ()))
    own = harm.sign not in (Sign.GRADIENT, Sign.SKIP) or finding.origin is not None
    return own or evidence.records_hold_a_spoiled_value(harm)


def is_tied(best: Claim, claims: list[Claim]) -> bool:
    """Whether the records of another rank show the same. The module may communicate, as
    SyncBatchNorm does, so either of them may have had the value from the other."""
    is_a_guess = best.unexplained and best.incident.phase in ("forward", "backward", None)
    return is_a_guess and any(c is not best and c[:4] == best[:4] for c in claims)


def note_on_other_ranks(best: Claim, claims: list[Claim]) -> str | None:
    if best.second_hand:
        return "no rank's own values show that it was born there alone, so the rank is not known"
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
