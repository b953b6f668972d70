"""Findings that are told to the user, but that the policy has no say in."""

from nancheck._capture.prelude import Prelude
from nancheck._capture.recording import notes_of
from nancheck._diagnosis.finding import Finding
from nancheck._faults import contained
from nancheck._hooks.attention import attention
from nancheck._incident import Incident
from nancheck._recovery.case import Case
from nancheck._recovery.claims import cause_of
from nancheck._recovery.guard import Guard
from nancheck._recovery.policy import Action, Plan
from nancheck._report.text import build_incident
from nancheck._step.harm import Harm, Verdict
from nancheck._step.ranks import Ballot
from nancheck._step.state import Ending


def report_refusal(harm: Harm, finding: Finding) -> Incident:
    """The exception goes on its way, on this rank alone."""
    watch = next(iter(harm.steps))
    if finding.phase == "input" and isinstance(harm.recording, Prelude):
        # The outputs of a call without gradients look like data to the notes that follow it.
        for incident in watch.listener.incidents[-1:]:
            if incident.step == harm.steps[watch]:
                return incident  # type: ignore[no-any-return]
    verdict = Verdict(Ending.PART, harm.steps, harm.recording, None, [harm], Ballot(harmed=1))
    case = Case(verdict, (harm, finding))
    case.find_origin()
    return case.report(Plan(Action.WARN)) or build_incident(harm, finding, watch)


@contained("warning of an output")
def note_side_output(harm: Harm, finding: Finding) -> None:
    watch = next(iter(harm.steps))
    guard: Guard = watch.listener
    incident = build_incident(harm, finding, watch)
    if (cause := ("side output", cause_of(incident))) not in guard.causes:
        guard.causes.add(cause)
        guard.measures.warn(str(incident).replace("error", "warning", 1))


@contained("noting an output")
def remember_output(harm: Harm, finding: Finding) -> None:
    """If a later step reads it, this finding is that step's."""
    tensor = None if harm.value is None else notes_of(harm.recording).tape.tensor_of(harm.value)
    if tensor is not None and (prelude := attention.notes()) is not None:
        prelude.explain(tensor, harm.value.source, finding)
