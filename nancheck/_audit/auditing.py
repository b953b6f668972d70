"""nancheck.audit."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from numbers import Real
from typing import Any

import torch
from torch import nn
from torch.backends import mha

from nancheck import _torch
from nancheck._adapters.fsdp import is_sharded
from nancheck._adapters.wrappers import unwrap
from nancheck._audit.result import Audit, Entry
from nancheck._capture.context import Modes
from nancheck._diagnosis.sandbox import Unavailable, rehearsing
from nancheck._diagnosis.survey import MARGIN, Survey
from nancheck._refusals import expect, refusal
from nancheck._report.names import Names

_NAME = "nancheck.audit"


def audit(
    model: nn.Module,
    run: Callable[[], object],
    dtype: torch.dtype = torch.float16,
    margin: float = MARGIN,
) -> Audit:
    """Find the modules whose forward would overflow, or nearly, under autocast to `dtype`.

    `run` is called once. Its operations are computed in float32, and only the values that autocast
    or the model would hold in `dtype` count. The model, its gradients and the random state are
    left as they were.

    Args:
        model: The model, or a torch.compile or DistributedDataParallel wrapper around it.
        run: Takes no arguments, and calls the model on one batch or several. It may call
            `backward`, but must not step an optimizer.
        dtype: torch.float16 or torch.bfloat16.
        margin: A module is at risk if its values, times this, pass the type's limit.
    """
    _check(model, run, dtype, margin)
    model = unwrap(model)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    anywhere = {"cpu"} if accelerator is None else {"cpu", accelerator.type}
    devices = {tensor.device.type for tensor in model.parameters()} or anywhere
    modes = Modes(torch.is_grad_enabled(), dict.fromkeys(devices, dtype))
    names, modules = Names(model), list(model.modules())
    with ExitStack() as stack:
        try:
            sandbox = stack.enter_context(rehearsing(model))
        except Unavailable as reason:
            raise ValueError(f"{_NAME}: {reason}; audit before training, in eval mode") from None
        # In eval mode, torch's encoder layer would be one operation, and hide what is inside it.
        sandbox.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        survey = _Survey(sandbox, dtype, margin)
        survey.follow(modules)
        with modes.applied(), survey:
            run()
    if not survey.callers:
        raise ValueError(f"{_NAME}: `run` must call the model, or a part of it; it did not")
    entries = {
        module: Entry(
            module=names.module(module),
            absmax=peak.size,
            headroom=survey.limit / peak.size if peak.size else math.inf,
            op=peak.op,
            filename=peak.site.filename,
            lineno=peak.site.lineno,
        )
        for module, peak in survey.peaks.items()
    }
    headroom = {names.module(m) or "": entries[m].headroom for m in survey.to_keep()}
    blind = None
    if survey.first_blind is not None:
        module = survey.first_blind.site.module
        blind = "code outside the model" if module is None else names.phrase(module)
    tightest = sorted(entries.values(), key=lambda entry: entry.headroom)
    return Audit(
        modules=list(headroom),
        headroom=headroom,
        _entries=tightest,
        _dtype=dtype,
        _margin=margin,
        _blind_from=blind,
    )


class _Survey(Survey):
    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if _torch.begins_optimizer_step(operator, args):
            raise ValueError(
                f"{_NAME}: `run` must not step an optimizer, whose state could not be put "
                "back; leave out `step()`"
            )
        return super().__torch_dispatch__(operator, types, args, kwargs)


def _check(model: Any, run: Any, dtype: Any, margin: Any) -> None:
    expect(_NAME, "model", "a torch.nn.Module", model, nn.Module)
    if not callable(run) or isinstance(run, nn.Module):
        accepted = "a function of no arguments, such as `lambda: model(batch)`"
        raise refusal(_NAME, "run", accepted, run)
    if dtype is not torch.float16 and dtype is not torch.bfloat16:
        raise refusal(_NAME, "dtype", "torch.float16 or torch.bfloat16", dtype, ValueError)
    if isinstance(margin, bool) or not isinstance(margin, Real):
        raise refusal(_NAME, "margin", "a number", margin)
    if not 1 <= float(margin) < math.inf:
        raise refusal(_NAME, "margin", "finite, and at least 1", margin, ValueError)
    must, state = f"{_NAME}: `model` must be", (*model.parameters(), *model.buffers())
    if is_sharded(model):
        raise ValueError(f"{must} audited before it is sharded; got a sharded one")
    if any(tensor.is_meta for tensor in state):
        raise ValueError(f"{must} loaded with its values; got one on the meta device")
    if any(map(nn.parameter.is_lazy, state)):
        raise ValueError(f"{must} called once before an audit; got one with lazy parameters")
