"""What to try for each kind of fault. tests/test_advice.py applies every piece to a failing run."""

import math
from collections.abc import Sequence

import torch

from nancheck._diagnosis.finding import Fault, Finding
from nancheck._wording import keep_call

_ADVICE = {
    Fault.LOG_OF_ZERO: "take the logarithm of logits with `logsigmoid` or `log_softmax`, "
    "or clamp its input with `.clamp(min=eps)`",
    Fault.LOG_OF_NEGATIVE: "keep the input positive, with `softplus` or `.clamp(min=eps)`",
    Fault.ROOT_OF_NEGATIVE: "keep the input positive, with `.clamp(min=eps)`",
    Fault.ZERO_BY_ZERO: "use `divisor.clamp(min=eps)`, with an eps that its type can hold",
    Fault.DIVISION_BY_ZERO: "keep the divisor away from 0, with an eps that its type can hold",
    Fault.OUTSIDE_DOMAIN: "clamp the input to just inside the function's domain, "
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
    Fault.INFINITE_LIMIT: "use `nancheck.clip_grad_norm_`, whose norm cannot overflow",
    Fault.BAD_DATA: "drop these samples when loading, or mask them before any arithmetic",
    Fault.BAD_WEIGHT: "reload a checkpoint whose values are finite, with its optimizer state",
    Fault.BAD_BUFFER: "reload a checkpoint whose buffers are finite, "
    "or call `reset_running_stats()` on a normalisation layer",
    Fault.NEGATIVE_VARIANCE: "repair the buffer with `.clamp_(min=0)`",
    Fault.BAD_OPTIMIZER_STATE: "reload the optimizer's state from a finite checkpoint, "
    "or start it afresh with `optimizer.state.clear()`",
    Fault.EPS_UNDERFLOW: "keep the parameters in float32 and use autocast, or raise `eps` to 1e-4",
    Fault.SQUARE_OVERFLOW: "clip the gradients with `clip_grad_value_`, "
    "and look for an outlier in this batch",
    Fault.BAD_UPDATE: "check that the learning rate is finite, and that the optimizer adds an eps "
    "to whatever it divides by",
}


def advice_for(finding: Finding, to_keep: Sequence[str] = ()) -> str | None:
    """`to_keep` names modules that are known to cure this step under `keep_float32`."""
    if finding.fault is not Fault.OVERFLOW or finding.origin is None:
        return _ADVICE.get(finding.fault)
    dtype, op = finding.origin.values.dtype, finding.op
    limit = torch.finfo(dtype).max
    smaller = f"keep its input at or below {math.floor(math.log(limit))}" if op == "exp" else None
    if limit > 1e38:
        return smaller or "keep its inputs smaller: normalise the data, or lower the learning rate"
    if to_keep:
        other = smaller and smaller.replace("its input", "the input of `exp`")
        cure = f"call `{keep_call(to_keep)}`, with which this step's forward ran clean"
        return f"{cure}; or {other or 'train in bfloat16'}"
    if op == "to_copy":
        return (
            "leave this value in float32; if autocast casts it, disable autocast around this line"
        )
    wider = f"compute `{op}` in float32 and keep its result in float32"
    return f"{wider}, or {smaller or 'train in bfloat16'}"
