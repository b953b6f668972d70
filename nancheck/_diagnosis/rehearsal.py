"""A sandbox around a model that need not be watched."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from nancheck._capture.context import RandomState, accelerators
from nancheck._diagnosis.sandbox import Sandbox
from nancheck._hooks.function_mode import ModeHidden
from nancheck._hooks.threads import traffic
from nancheck._step.buffers import Snapshot


@contextmanager
def rehearsing(model: nn.Module, snapshot: Snapshot | None = None) -> Iterator[Sandbox]:
    """The block runs without gradients, on the buffers of `snapshot`, and no watch sees it.

    Its writes to tensors are undone only under a `Guarding` mode.
    """
    devices = accelerators(tensor.device for tensor in (*model.parameters(), *model.buffers()))
    with ModeHidden(), traffic.stopped(), Sandbox() as sandbox:
        sandbox.isolate([model], [snapshot], RandomState(devices, ()))
        yield sandbox
