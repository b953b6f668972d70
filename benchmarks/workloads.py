"""The steps that are timed. The CPU's models are float32: most CPUs emulate 16-bit matrix products,
whose slowness would flatter us."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import gpt2
import pytest
import torch
from torch import Tensor, nn
from transformers import ResNetConfig, ResNetForImageClassification
from transformers.debug_utils import DebugUnderflowOverflow

from nancheck import _torch
from nancheck._adapters import optimizer as optimizer_adapter
from nancheck._adapters import scaler as scaler_adapter
from nancheck._hooks import backward, calls, compiled, function_mode, runner, updates
from nancheck._ops.table import Table
from nancheck._step import records

EVERY = 100


class Workload(NamedTuple):
    model: nn.Module
    loss_of: Callable[[Any], Tensor]


def language_model() -> Workload:
    tokens = torch.randint(50257, (4, 256))
    return Workload(gpt2.build(), lambda model: model(tokens, labels=tokens).loss)


def resnet50() -> Workload:
    images, labels = torch.randn(16, 3, 224, 224), torch.randint(1000, (16,))
    model = ResNetForImageClassification(ResNetConfig(num_labels=1000)).train()
    return Workload(model, lambda m: nn.functional.cross_entropy(m(images).logits, labels))


def tiny_layers(count: int = 100, width: int = 8) -> Workload:
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))
    batch = torch.randn(4, width)
    return Workload(model, lambda model: model(batch).square().mean())


class Twins:
    """Copies of a model that share parameters and optimizer state, so that none gets luckier
    memory. The learning rate is 0, so all compute the same."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._state = workload, None

    def make(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        shared = {id(parameter): parameter for parameter in self._workload.model.parameters()}
        twin = copy.deepcopy(self._workload.model, shared)
        optimizer = torch.optim.AdamW(twin.parameters(), lr=0.0, fused=True)
        self._state = optimizer.state = optimizer.state if self._state is None else self._state
        return twin, optimizer

    def step_of(self, model: Any, optimizer: Any, around: Any = nullcontext) -> Callable[[], float]:
        def step() -> float:
            with around():
                loss = self._workload.loss_of(model)
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        return step

    def unread_step_of(
        self, model: Any, optimizer: Any, scaler: Any, micro_batches: int
    ) -> Callable[[], Tensor]:
        scaler = scaler or torch.amp.GradScaler(enabled=False)

        def step() -> Tensor:
            for _ in range(micro_batches):
                loss = self._workload.loss_of(model)
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            return loss.detach()

        return step


def check_answers(sides):
    losses = [float(step()) for step in sides.values()]
    assert losses == pytest.approx([losses[0]] * len(losses), rel=1e-3)


def close(monitors):
    for monitor in monitors:
        monitor.close()
        assert not monitor.incidents
        assert not [warning for warning in monitor.warnings if "nancheck failed" in warning]


def with_sweeps(ordinary, sweeps):
    return [((EVERY - 1) * a + b) / EVERY for a, b in zip(ordinary, sweeps, strict=True)]


def isfinite_hooks(model):
    def hook(module, args, output):
        if isinstance(output, torch.Tensor) and not output.isfinite().all():
            raise ValueError(module)

    for module in model.modules():
        module.register_forward_hook(hook)


def peers(twins):
    sides = {"unwatched": twins.step_of(*twins.make())}
    sides["detect_anomaly"] = twins.step_of(*twins.make(), torch.autograd.detect_anomaly)
    for name, attach in (
        ("DebugUnderflowOverflow", DebugUnderflowOverflow),
        ("hooks", isfinite_hooks),
    ):
        model, optimizer = twins.make()
        attach(model)
        sides[name] = twins.step_of(model, optimizer)
    return sides


# Where a healthy step enters nancheck, but for the passage through probes that record nothing.
_ENTRANCES = {
    calls: ("_begin", "_end"),
    runner.Runner: ("_begin_visit", "leave"),
    records._GradientHook: ("__call__",),
    compiled: ("_record_forward", "_record_gradient"),
    function_mode: ("_before", "_after", "_before_whole", "_name_gradient"),
    backward: ("_begin", "_end"),
    optimizer_adapter: ("_begin", "_end"),
    scaler_adapter: ("_begin", "_note_losses"),
    updates: ("judge", "end"),
}


class Stopwatch:
    """Adds up the time inside nancheck, which a ratio of whole steps is too noisy to show."""

    seconds = 0.0

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @_torch.never_compiled
        def timed(*args: Any, **kwargs: Any) -> Any:
            before, start = self.seconds, time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds = before + time.perf_counter() - start  # inner calls count once

        return timed

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            for owner, names in _ENTRANCES.items():
                for name in names:
                    timed = self.timed(getattr(owner, name))
                    stack.enter_context(mock.patch.object(owner, name, timed))
            yield

    @contextmanager
    def counting_scans(self) -> Iterator[list[int]]:
        """Times the scans alone, and yields their sizes in bytes."""
        sizes: list[int] = []
        write, write_many = self.timed(Table.write), self.timed(Table.write_many)

        def one(table: Table, tensor: Tensor) -> int:
            sizes.append(tensor.nbytes)
            return write(table, tensor)

        def many(table: Table, tensors: list[Tensor], **options: bool) -> slice:
            sizes.extend(tensor.nbytes for tensor in tensors)
            return write_many(table, tensors, **options)

        with mock.patch.multiple(Table, write=one, write_many=many):
            yield sizes

    def lapping(self, step: Callable[[], object], laps: list[float]) -> Callable[[], object]:
        def lap() -> object:
            self.seconds = 0.0
            result = step()
            laps.append(self.seconds)
            return result

        return lap
