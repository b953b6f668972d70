"""The finding that the live records prove by themselves, when no replay has the answer."""

from dataclasses import dataclass, field
from typing import cast

from torch import distributed, nn

from nancheck._capture.recording import Recording
from nancheck._capture.sites import Site
from nancheck._capture.tape import Call, Given, Kind, Value
from nancheck._capture.trees import leaves
from nancheck._diagnosis.evidence import any_nonfinite, by_visit, is_outermost
from nancheck._diagnosis.finding import Fault, Finding
from nancheck._masks import has_overflowed, is_spoiled
from nancheck._step.damage import find_damage
from nancheck._step.harm import Harm, Sign
from nancheck._step.ranks import own_rank
from nancheck._step.records import RecordLog, Role, Visit
from nancheck._step.watch import link_of


@dataclass
class _Node:
    visit: Visit
    bad_input: bool = False
    bad_output: bool = False
    moment: int = 0  # how many records came before its output
    children: list["_Node"] = field(default_factory=list)

    @property
    def gave_birth(self) -> bool:
        return self.bad_output and not self.bad_input


def _call_trees(log: RecordLog) -> list[_Node]:
    """Outputs are recorded as modules return, so a module's children come before it."""
    records = by_visit(log)
    started = {key: position for position, key in enumerate(records)}
    finished: list[tuple[int, _Node]] = []
    for (role, visit), outputs in records.items():
        if role is not Role.OUTPUT:
            continue
        inputs = records.get((Role.INPUT, visit), [])
        masked = any(record.neginf for record in inputs)
        overflowed = not masked and any(map(has_overflowed, outputs))
        bad_output = any(map(is_spoiled, outputs)) or overflowed
        # A sweep records more modules, but does so on every rank.
        node = _Node(visit, any(map(is_spoiled, inputs)), bad_output, started[role, visit])
        start = started.get((Role.INPUT, visit), -1)
        inside = set(visit.module.modules())
        while finished and finished[-1][0] > start and finished[-1][1].visit.call is visit.call:
            child = finished[-1][1].visit.module
            if start < 0 and (child not in inside or child is visit.module):
                break
            node.children.insert(0, finished.pop()[1])
        finished.append((started[role, visit], node))
    return [node for _, node in finished]


def _birthplace(node: _Node) -> _Node:
    """Descend while exactly one child turned finite inputs into a spoiled output."""
    births = [child for child in node.children if child.gave_birth]
    first_bad = next((c for c in node.children if c.bad_output or c.bad_input), None)
    return _birthplace(births[0]) if len(births) == 1 and births[0] is first_bad else node


def from_another_rank() -> Finding:
    return Finding(None, notes=["the value came to this rank from another"], received=True)


def from_records(harm: Harm, reason: str) -> Finding:
    """`reason` says why no replay has the answer."""
    finding = _read(harm)
    finding.notes.append(f"the operation is not known, because {reason}")
    return finding


def _read(harm: Harm) -> Finding:
    log = harm.recording.log if harm.recording else RecordLog()
    trees = _call_trees(log)
    bad = [tree for tree in trees if tree.bad_output]
    # A call that backward never reached is the less likely source.
    root = max(bad, key=lambda tree: tree.visit.call.got_gradient, default=None)
    if root is None:
        if trees:
            return _after_finite_outputs(harm, log)
        return _damaged_state(harm, None) or Finding(None)
    node = _birthplace(root)
    if node is root and root.bad_input:
        return _from_inputs(harm, root)
    if cast("Call", root.visit.call).borrows_weights:
        return Finding(None, notes=["the model ran on weights from `functional_call`"])
    if state := _damaged_state(harm, node.visit.module):
        return state
    if harm.recording is not None and harm.recording.weights_moved:
        return Finding(None, notes=["parameters were written to during the step"])
    leaf = next(node.visit.module.children(), None) is None
    all_recorded = node.visit.call.deep and bool(node.children)
    exact = leaf or (all_recorded and not any(child.gave_birth for child in node.children))
    if node is root and not exact:
        notes = ["the model took finite inputs and returned non-finite values"]
        first = next((c for c in root.children if c.bad_input or c.bad_output), root)
        clean = [child.visit for child in root.children if child.moment < first.moment]
        notes += _between(harm, "after", clean[-1:], "before", [first.visit][: first is not root])
        return Finding("forward", notes=notes, moment=first.moment)
    note = "this module took finite inputs and returned non-finite values"
    inside = "" if exact else "; they may have been born in a module inside it"
    site = Site(module=node.visit.module)
    return Finding("forward", site=site, notes=[note + inside], moment=node.moment)


def _between(
    harm: Harm, since: str, last: list[Visit], until: str, first: list[Visit]
) -> list[str]:
    """A deep model has records of only some of its blocks."""
    names = {module: name for watch in harm.steps for name, module in watch.named_modules()}
    bounds = [(word, v.module) for word, some in ((since, last), (until, first)) for v in some]
    words = [f"{word} `{names[module]}`" for word, module in bounds if names.get(module)]
    return [f"it was born {' and '.join(words)}"] if words else []


def _from_inputs(harm: Harm, root: _Node) -> Finding:
    if link_of(harm.steps, root.visit.call.function).earlier:
        return from_another_rank()
    call = cast("Call", root.visit.call)
    values = (v for _, v in leaves(call.arguments, objects=True, stop_at=Value))
    given = all(isinstance(v, Given) and not v.computed for v in values if isinstance(v, Value))
    in_graph = harm.recording is not None and harm.recording.in_graph
    if given and not in_graph and (not root.children or root.children[0].bad_input):
        return Finding("input", Fault.BAD_DATA, call.site._replace(module=None))
    return Finding(None, notes=["the model's inputs and outputs both held non-finite values"])


def _damaged_state(harm: Harm, module: nn.Module | None) -> Finding | None:
    parameters = [p for watch in harm.steps for p in watch.parameters()]
    found = find_damage(parameters if module is None else module.parameters(), ())
    damage = [d for d in found if is_spoiled(d.stats)]
    if not damage:
        return None
    return Finding("state", Fault.BAD_WEIGHT, state=damage[0].tensor, damage=damage)


def _after_finite_outputs(harm: Harm, log: RecordLog) -> Finding:
    if harm.sign not in (Sign.GRADIENT, Sign.SKIP):
        return Finding(None, notes=["the model's outputs held no NaN or +inf"])
    gradients = {v: r for (role, v), r in by_visit(log).items() if role is Role.GRADIENT}
    spoiled = [visit for visit, records in gradients.items() if any_nonfinite(records)]
    if not spoiled and (block := _block_with_bad_gradients(harm, list(gradients))) is not None:
        note = "a finite gradient entered this module, and only its parameters got others"
        return Finding("backward", site=Site(module=block), notes=[note], moment=len(gradients))
    if not spoiled:
        note = "every output and gradient that nancheck read was finite"
        if may_be_from_another_rank(harm):
            note += ", so the value may have come from another rank"
        return Finding(None, notes=[note])
    if any(v.call is spoiled[0].call and is_outermost(v) for v in spoiled):
        if link_of(harm.steps, spoiled[0].call.function).later:
            return from_another_rank()
        note = "the gradient was already non-finite when it came back from the code after the model"
        return Finding(None, notes=[note])
    moment = list(gradients).index(spoiled[0])
    clean = [
        v for v in list(gradients)[:moment] if v.call is spoiled[0].call and not is_outermost(v)
    ]
    outputs = {slot for role, v, slot in log.labels if role is Role.OUTPUT and v == spoiled[0]}
    takers = {v for role, v, slot in log.labels if role is Role.INPUT and slot in outputs}
    # Of several, the outermost has the others inside it.
    modules = [visit.module for visit in clean if visit in takers]
    for module in (m for m in modules[:1] if set(modules) <= set(m.modules())):
        note = "the gradient was finite at this module's output, and not at its input"
        return Finding("backward", site=Site(module=module), notes=[note], moment=moment)
    notes = ["a finite gradient entered the model, and turned non-finite inside"]
    notes += _between(harm, "in the derivative of code after", spoiled[:1], "up to", clean[-1:])
    return Finding("backward", notes=notes, moment=moment)


def _block_with_bad_gradients(harm: Harm, visits: list[Visit]) -> nn.Module | None:
    """The first block has no record behind it, but its parameters tell."""
    entries = harm.recording.tape.entries if isinstance(harm.recording, Recording) else []
    blocks = [visit.module for visit in visits if not is_outermost(visit)]
    if not blocks or any(entry.after_backward and entry.kind is Kind.OP for entry in entries):
        return None
    bad, inside = set(map(id, harm.parameters)), set(map(id, blocks[-1].parameters()))
    return blocks[-1] if bad and bad <= inside else None


def may_be_from_another_rank(harm: Harm) -> bool:
    """From one that does not vote, and so could not say so."""
    has_others = own_rank() is not None and distributed.get_world_size() > 1
    return has_others and not any(watch.team.stages for watch in harm.steps)
