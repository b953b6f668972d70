"""Turns a harm into a finding."""

from collections.abc import Sequence

import torch

from nancheck import _masks
from nancheck._capture.recording import Recording
from nancheck._diagnosis import evidence, faults, search
from nancheck._diagnosis.explain import from_origin
from nancheck._diagnosis.fallback import from_records, may_be_from_another_rank
from nancheck._diagnosis.finding import Fault, Finding, Suspicion
from nancheck._diagnosis.refusal import origin_of_refusal
from nancheck._diagnosis.replay import CANNOT_REPLAY, HarmNotRepeated
from nancheck._diagnosis.sandbox import Unavailable
from nancheck._faults import contain
from nancheck._ops.table import read_stats
from nancheck._step.harm import LOWEST_SCALE, OUTPUT_SIGNS, Harm, Sign
from nancheck._step.records import Role


def diagnose(harm: Harm, skips: Sequence[tuple[int, Recording]]) -> Finding | None:
    """None if it is no incident after all. `skips` are the loss scaler's recent skipped steps."""
    if harm.sign in (Sign.STATE, Sign.UPDATE):
        return _from_damage(harm)
    if harm.sign is Sign.CAPTURED:
        note = "the step ran in a CUDA graph, which keeps no inputs; run it eagerly for the origin"
        return Finding(None, notes=[note])
    if harm.setting is not None:
        state = harm.parameters[0]
        return Finding("optimizer", Fault.BAD_SETTING, state=state, setting=harm.setting)
    try:
        origin = origin_of_refusal(harm) if harm.refusal else search.find_origin(harm)
        finding = None if origin is None else from_origin(origin, harm)
        if finding is None and harm.sign is Sign.SKIP and _scale_is_exhausted(harm):
            finding = from_records(harm, "running the step again gave finite gradients")
    except HarmNotRepeated as clean:
        finding = _from_clean_replay(harm, clean)
    except Unavailable as reason:
        finding = _without_replay(harm, f"the step could not be replayed: {reason}")
    except (MemoryError, torch.OutOfMemoryError):
        finding = _without_replay(harm, "replaying the step ran out of memory")
    except Exception as error:
        contain(error, "replaying a step")
        finding = _without_replay(harm, f"nancheck failed to replay the step: {error!r:.200}")
    if finding is not None and harm.recording is not None:
        shown = evidence.sightings(harm.recording.log, harm.slot, finding)
        finding.evidence = [s for s in shown if s.role is Role.CHECK or not finding.is_before_model]
        if harm.sign is Sign.SKIP:
            finding.first_skip = _first_skip_with_cause(harm, finding, skips)
    return finding


def _from_clean_replay(harm: Harm, clean: HarmNotRepeated) -> Finding | None:
    is_seen = harm.sign is not Sign.GRADIENT or evidence.records_hold_a_spoiled_value(harm)
    if clean.faithful is None or (not is_seen and may_be_from_another_rank(harm)):
        return _without_replay(harm, f"the step could not be replayed: {clean}")
    if (finding := _without_replay(harm, str(clean))) is not None:
        finding.repeats = False
        finding.suspicion = clean.suspicion or (None if is_seen else Suspicion.OUTSIDE)
    return finding


def _scale_is_exhausted(harm: Harm) -> bool:
    return harm.scale is not None and harm.scale <= LOWEST_SCALE


def _without_replay(harm: Harm, reason: str) -> Finding | None:
    if harm.sign is Sign.SKIP and not _scale_is_exhausted(harm):
        return None  # a lower scale may yet cure it
    if harm.refusal is not None and not harm.refusal.is_evident:
        return None
    if harm.sign in OUTPUT_SIGNS and evidence.may_be_a_placeholder(harm):
        return None
    if harm.sign is Sign.BUFFER and all(
        _masks.is_mask(stats, stored=True) for stats in read_stats([b.tensor for b in harm.buffers])
    ):
        return None  # nothing but zeros and inf: a mask that was rebuilt, or an observer's reset
    return from_records(harm, reason)


def _first_skip_with_cause(
    harm: Harm, finding: Finding, skips: Sequence[tuple[int, Recording]]
) -> int | None:
    """Skips before the fault began may have been the scaler's ordinary probing."""
    if finding.origin is None:
        return None
    for step, recording in skips:
        if recording is harm.recording:
            break
        try:
            earlier = search.origin_at_lowest_scale(recording, harm.checked)
        except CANNOT_REPLAY:
            continue
        if earlier is not None and earlier.cause == finding.origin.cause:
            return step
    return None


def _from_damage(harm: Harm) -> Finding:
    damage = harm.damage
    if harm.sign is Sign.UPDATE and harm.optimizer is not None:
        fault = faults.classify_update(damage, harm.optimizer, harm.largest_gradient or 0.0)
        finding = Finding("optimizer", fault, state=damage[0].tensor, damage=damage)
        finding.zero_gradient = harm.gradient is not None and bool(harm.gradient.zeros)
        return finding
    first = damage[0]
    fault = Fault.BAD_OPTIMIZER_STATE if first.state else faults.classify_state(first.tensor)
    return Finding("state", fault, state=first.tensor, damage=damage)
