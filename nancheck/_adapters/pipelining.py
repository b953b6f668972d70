"""torch.distributed.pipelining, whose stages each hold a part of the model."""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, distributed, nn

from nancheck import _torch_ranks
from nancheck._adapters.fsdp import is_sharded
from nancheck._adapters.wrappers import run_unnoted, unwrap
from nancheck._capture.recording import Recording
from nancheck._capture.sites import stack
from nancheck._capture.tape import Kind
from nancheck._faults import contained
from nancheck._hooks.backward import step_behind
from nancheck._hooks.function_mode import ModeHidden, run_as_one_entry
from nancheck._hooks.threads import machine
from nancheck._hooks.wrapping import undo_for, wrap_method
from nancheck._step.adapter import Adapter, Link
from nancheck._step.state import Suspect

_MODULE = "torch.distributed.pipelining.stage"


class Pipelining(Adapter):
    spans_stages = True

    def __init__(self) -> None:
        self._links = weakref.WeakKeyDictionary[nn.Module, Link]()
        self._group: Callable[[], Any] = lambda: None

    def is_outside(self, module: nn.Module) -> bool:
        """Before its first step, a stage runs the module on unwritten memory to learn shapes."""
        if (stages := sys.modules.get(_MODULE)) is None:
            return False
        for frame in stack(sys._getframe()):
            if frame.f_globals is vars(stages):
                if frame.f_code.co_name in _torch_ranks.SHAPE_INFERENCE:
                    return True
                self._meet(frame.f_locals.get("self"))
                break
        return False

    def _meet(self, stage: Any) -> None:
        if hasattr(stage, "submod") and (part := unwrap(stage.submod)) not in self._links:
            self._links[part] = Link(earlier=not stage.is_first, later=not stage.is_last)
            self._group = weakref.ref(stage.group or distributed.group.WORLD)
            wrap = partial(wrap_method, undo_for(stage), stage)
            wrap("backward_maybe_with_nosync", _run_backward)
            if is_sharded(part) and hasattr(stage, "perform_reduce_grad"):
                wrap("perform_reduce_grad", run_unnoted)  # FSDP's own code, outside backward

    def voters(self, model: nn.Module) -> list[Any]:
        return list(filter(None, [self._group()]))

    def link(self, module: nn.Module) -> Link | None:
        return self._links.get(module)


def _run_backward(
    original: Callable[..., Any], stage: Any, kind: str, given: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Zero-bubble schedules take the gradients of inputs and weights apart, in ways of their own.
    The first half is noted as a whole backward pass."""
    run = partial(original, stage, kind, given, *args, **kwargs)
    if kind != "input":
        return run() if kind == "full" else run_unnoted(run)
    pairs = zip_longest(given["stage_output"], given["output_grads"] or ())
    used = [(output, gradient) for output, gradient in pairs if output.requires_grad]
    roots, gradients = [output for output, _ in used], [gradient for _, gradient in used]
    noted = _begin_backward(roots)
    # The stand-in returns no gradients, so a stage on this rank must take them as given.
    results, stand_in = [], (torch.autograd.backward, (roots, gradients))
    run_as_one_entry(Kind.BACKWARD, lambda: results.append(run()), (), {}, stand_in)
    if noted is not None:
        _end_backward(*noted, keeps_graph=False)
    return results[0]


@contained("beginning a backward pass")
def _begin_backward(roots: list[Tensor]) -> tuple[Recording, list[Suspect]] | None:
    with ModeHidden():
        if (step := step_behind(roots)) is None or not step.outside:
            return None
        return step, machine.backward_begins(step) or step.losses_among(roots)


_end_backward = contained("ending a backward pass")(machine.backward_ends)
