"""What to try, where that follows from the finding. Tests apply every piece to a failing run."""

import linecache
import math
import os
import re
from collections.abc import Sequence
from itertools import islice, takewhile
from typing import NamedTuple

import torch
from torch import nn

from nancheck._diagnosis.finding import OF_A_DOMAIN, Argument, Fault, Finding, Suspicion
from nancheck._diagnosis.makers import Taken, arguments_of, largest_behind, paired
from nancheck._diagnosis.origin import Operand, Origin
from nancheck._report.names import Names
from nancheck._wording import keep_call, number, span

_ROUNDED = "the input is negative only by rounding, so use `.clamp(min=eps)` on it"
FOR_UNREPEATED = "if it comes again, `nancheck show` tells whether it keeps to one device"
_ADVICE = {
    Fault.LOG_OF_ZERO: "clamp its input with `.clamp(min=eps)`, with an eps that its type can hold",
    Fault.LOG_OF_NEGATIVE: _ROUNDED,
    Fault.ROOT_OF_NEGATIVE: _ROUNDED,
    Fault.ZERO_BY_ZERO: "use `divisor.clamp(min=eps)`, with an eps that its type can hold",
    Fault.DIVISION_BY_ZERO: "keep the divisor away from 0, with an eps that its type can hold",
    Fault.OUTSIDE_DOMAIN: "the input is outside only by rounding, so clamp it to just inside, "
    "such as `.clamp(-1 + eps, 1 - eps)` for `acos`",
    Fault.EMPTY_MEAN: "take the sum and divide it by `count.clamp(min=1)`, "
    "or drop batches that have nothing to average",
    Fault.LONE_SAMPLE: "pass `correction=0`, or avoid batches of one with `drop_last=True`",
    Fault.NO_ALIGNMENT: "drop samples whose input is too short, or pass `zero_infinity=True`",
    Fault.MASKED_ROW: "leave one position of every row unmasked, "
    "or mask with `torch.finfo(dtype).min` in place of -inf",
    Fault.MASKED_LABEL: "mask nothing that the loss counts: a label's class, "
    "and with label smoothing any class",
    Fault.MASK_ARITHMETIC: "replace the inf with `masked_fill` before this operation, "
    "or mask with `torch.finfo(dtype).min`",
    Fault.CONSTANT: "use a finite value here",
    Fault.ROOT_AT_ZERO: "add an eps under the root, as in `(x + eps).sqrt()`",
    Fault.SLOPE_AT_EDGE: "keep the input an eps away from the edge, "
    "such as `.clamp(-1 + eps, 1 - eps)` for `acos`",
    Fault.UNUSED_BRANCH: "make the input safe before the operation; "
    "discarding its result afterwards, as `torch.where` does, leaves its derivative in the graph",
    Fault.REPEATED_VALUES: "separate the values by adding a small diagonal with distinct entries, "
    "or detach the vectors",
    Fault.SMALL_DIVISOR: "compute this in float32, or keep the divisor further from 0",
    Fault.CUSTOM_BACKWARD: "rewrite `backward` so that no step of it overflows or is 0 / 0",
    Fault.GRADIENT_OVERFLOW: "compute this in a type with more range, such as bfloat16 or float32, "
    "or scale the loss down",
    Fault.INFINITE_LIMIT: "use `nancheck.clip_grad_norm_`, whose norm cannot overflow, "
    "and give it a finite limit, since a gradient this large upsets training",
    Fault.BAD_DATA: "look at the data, and at any code that prepares it out of nancheck's sight; "
    "if the data set holds it, drop these samples or mask them before any arithmetic",
    Fault.BAD_WEIGHT: "reload a checkpoint whose values are finite, with its optimizer state",
    Fault.BAD_BUFFER: "reload a checkpoint whose buffers are finite, "
    "or call `reset_running_stats()` on a normalisation layer",
    Fault.NEGATIVE_VARIANCE: "estimate it afresh, as `reset_running_stats()` and some batches in "
    "training mode do; a variance of 0 would magnify its channel",
    Fault.BAD_OPTIMIZER_STATE: "reload the optimizer's state from a finite checkpoint, "
    "or start it afresh with `optimizer.state.clear()`",
    Fault.EPS_UNDERFLOW: "keep the parameters in float32 and use autocast, or raise `eps` to 1e-4",
    Fault.SQUARE_OVERFLOW: "clip the gradients with `clip_grad_value_`, "
    "and look for an outlier in this batch",
}
_DIVISIONS = (Fault.ZERO_BY_ZERO, Fault.DIVISION_BY_ZERO)
_SHOWS_A_DIVISION = re.compile(r"/|div|reciprocal|rsqrt|pow|\*\*|%|mod|remainder")
_LAYERS = ("addmm", "convolution")
_SPREADS = ("std", "var")
_LARGE = 16  # more than normalised data and ordinary weights reach
_ROUNDS = 4  # a line may repeat an operation once or twice without a loop
_ROUNDED_VARIANCE = 1e-3  # of the largest


class History(NamedTuple):
    has_trained: bool = True
    began_damaged: bool = False  # the parameter at fault


_ANY_HISTORY = History()


def advice_for(
    finding: Finding, names: Names, to_keep: Sequence[str] = (), history: History = _ANY_HISTORY
) -> str | None:
    """`to_keep` names modules that are known to cure this step under `keep_float32`."""
    fault = finding.fault
    if finding.suspicion is Suspicion.UNWRITTEN:
        return "write all of a new tensor before it is read, or make it with `torch.zeros`"
    if finding.repeats is False:
        return FOR_UNREPEATED
    if fault is Fault.OVERFLOW:
        return _for_overflow(finding, names, to_keep, history)
    if fault in OF_A_DOMAIN:
        advice = finding.argument and _for_argument(finding, finding.argument, names)
        if finding.was_discarded:  # the invalid values may be meant, or not
            otherwise = f". If you expect no such values: {advice}" if advice else ""
            return _ADVICE[Fault.UNUSED_BRANCH] + otherwise
        return advice
    if finding.setting is not None:
        return f"correct the code that sets `{finding.setting.key}`, such as a schedule's formula"
    if fault is Fault.BAD_UPDATE and finding.zero_gradient:
        return "add an eps to whatever the optimizer divides by, so that it takes a gradient of 0"
    if fault is Fault.BAD_WEIGHT and history.began_damaged:
        return "initialise all of it, or reload a checkpoint in which it is finite"
    if fault is Fault.NEGATIVE_VARIANCE:
        stats = finding.damage[0].stats
        if -stats.min > _ROUNDED_VARIANCE * stats.absmax:
            return "this is more than rounding, so correct the code that writes or loads the buffer"
    output = finding.origin.place.output if finding.origin else None
    if fault is Fault.UNUSED_BRANCH and output and output.stats.nan == output.stats.numel > 1:
        return "all of its input is invalid, so correct what makes it"
    return _ADVICE.get(fault)


def _for_argument(finding: Finding, argument: Argument, names: Names) -> str | None:
    assert finding.origin is not None
    origin, made = finding.origin, argument.maker.place
    if finding.fault in _DIVISIONS and (origin.helper or not _shows_a_division(finding)):
        weight = names.tensor(origin.makers[0].state)
        if weight is not None and not origin.place.inputs[0].stats.absmax:
            return f"initialise `{weight}` with values that are not all 0"
        return None  # the divisor is in code that the user cannot edit
    if finding.fault in _DIVISIONS and finding.op == "div" and origin.place.scalars == [0]:
        return "correct the divisor, a Python number that is 0; for a size, use `max(size, 1)`"
    behind = list(
        islice(largest_behind([(Operand(argument.stats, origin.values.dtype), argument.maker)]), 3)
    )
    for operand, maker in behind:
        if operand.stats.nonfinite and isinstance(maker.state, nn.Parameter):
            name = names.tensor(maker.state)
            return name and f"the argument comes from `{name}`, so make all of that finite"
    if (
        finding.fault is Fault.LOG_OF_ZERO
        and finding.op == "log"
        and (stable := _stable_logarithm(behind))
    ):
        return f"compute it from the logits, as `{stable}`"
    if (
        made is not None
        and made.op in _SPREADS
        and finding.fault in (*_DIVISIONS, Fault.LOG_OF_ZERO)
    ):
        return (
            "the values are all equal, so use `.clamp(min=floor)` on their spread, with a floor "
            "not far below the usual spread: a tiny one would magnify any later change"
        )
    if finding.op == "rsqrt" and finding.fault in _DIVISIONS and not argument.is_invalid:
        return "add an eps under the root, one that its type can hold"
    if not argument.is_invalid:
        return None if origin.helper else _ADVICE[finding.fault]
    data = argument.input_name and f"`{argument.input_name}`"
    if made is None and argument.maker.given is not None:
        if not data:  # it may be a label, a table or a constant
            return "correct the argument where it is made, or leave those elements out"
        return f"correct the data, or leave those elements out: the invalid values came in {data}"
    if made is None:
        state = names.tensor(argument.maker.state)
        return state and f"keep `{state}` in range: store it unconstrained, and map it into range"
    where = f"`{made.op}` at {os.path.basename(made.site.filename or '?')}:{made.site.lineno}"
    if made.op in _LAYERS:
        bound = "`tanh`" if finding.fault is Fault.OUTSIDE_DOMAIN else "`softplus`"
        return f"{where} may return any number, so pass its result through {bound}"
    took = " and ".join(f"[{span(operand.stats)}]" for operand in made.inputs[:2])
    source = f" from {data}" if data else ""
    if not data and (large := _large_data(arguments_of(argument.maker))):
        source = f", after {large}"
    return f"this is more than rounding, so correct what made it: {where} took {took}{source}"


def _stable_logarithm(behind: list[Taken]) -> str | None:
    first, second, *_ = *(maker.place and maker.place.op for _, maker in behind), None
    if (first, second) == ("rsub", "sigmoid"):
        return "logsigmoid(-logits)"
    return {"sigmoid": "logsigmoid(logits)", "softmax": "log_softmax(logits)"}.get(first or "")


def _large_behind(arguments: list[Taken]) -> list[Taken]:
    return list(takewhile(lambda taken: taken[0].stats.absmax > _LARGE, largest_behind(arguments)))


def _large_data(arguments: list[Taken]) -> str | None:
    for operand, maker in _large_behind(arguments):
        if maker.place is None and maker.given is not None:
            return f"values as large as {number(operand.stats.absmax)} came into this step"
    return None


def _shows_a_division(finding: Finding) -> bool:
    line = linecache.getline(finding.site.filename or "", finding.site.lineno or 0)
    return not line or line.rstrip().endswith("(") or bool(_SHOWS_A_DIVISION.search(line))


def _for_overflow(
    finding: Finding, names: Names, to_keep: Sequence[str], history: History
) -> str | None:
    if finding.origin is None:
        return None
    dtype, op = finding.origin.values.dtype, finding.op
    limit = torch.finfo(dtype).max
    if limit > 1e38:
        return _for_growth(finding.origin, names, history)
    smaller = f"keep its input at or below {math.floor(math.log(limit))}" if op == "exp" else None
    data = _large_data(paired(finding.origin.place, finding.origin.makers))
    if to_keep:
        other = smaller and smaller.replace("its input", "the input of `exp`")
        cure = f"call `{keep_call(to_keep)}`, with which this step's forward ran clean"
        if data is not None:
            return f"{cure}; but {data}, so normalise the data first"
        return f"{cure}; or {other or 'train in bfloat16'}"
    if op == "to_copy":
        return (
            "leave this value in float32; if autocast casts it, disable autocast around this line"
        )
    wider = f"compute `{op}` in float32 and keep its result in float32"
    return f"{wider}, or {smaller or 'train in bfloat16'}"


def _for_growth(origin: Origin, names: Names, history: History) -> str | None:
    """No wider type is at hand, and a clamp at the limit would only move the overflow."""
    place = origin.place
    large = _large_behind(paired(place, origin.makers))
    made = [maker.place for _, maker in large if maker.place is not None]
    if sum((other.op, other.site) == (place.op, place.site) for other in made) >= _ROUNDS:
        return "its result is fed back into it and grows: keep each round's factor at or below 1"
    if data := _large_data(paired(place, origin.makers)):
        return f"normalise the data: {data}"
    for operand, source in large:
        if isinstance(source.state, nn.Parameter) and (name := names.tensor(source.state)):
            size = f"`{name}` holds values as large as {number(operand.stats.absmax)}"
            rate = "lower the learning rate if updates drove it there"
            return f"{size}: {rate if history.has_trained else f'start it smaller, or {rate}'}"
    if place.op != "exp":
        return None
    return (
        f"keep its input far below {math.floor(math.log(torch.finfo(origin.values.dtype).max))}; "
        "if the result is divided by its sum or by another `exp`, subtract the exponents first"
    )
