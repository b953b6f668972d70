"""Gathers a sharded model's parameters, so that each rank can replay its own part of a step.

A replay that went through FSDP's collectives would hang every rank if it failed on one.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nancheck import _torch
from nancheck._diagnosis.unsharding import compute_types
from nancheck._faults import contained
from nancheck._step.ranks import Team
from nancheck._step.watch import Watch

# Where a device cannot say how much memory is free.
_MAX_HOST_BYTES = 2**32


@contextmanager
def gathered(watches: Iterable[Watch], team: Team, *, wanted: bool) -> Iterator[None]:
    """Every rank of the team enters this. It gathers if any wants to, and all have room."""
    sharded = [watch for watch in watches if any(map(_torch.is_dtensor, watch.parameters()))]
    try:
        for watch in sharded:
            plan = _plan(watch)
            answers = team.gather((wanted, plan is not None))
            if plan and any(wants for wants, _ in answers) and all(can for _, can in answers):
                with _torch.without_torch_function(), torch.no_grad():
                    watch.unsharded = {id(p): _whole(p, dtype) for p, dtype in plan}
        yield
    finally:
        for watch in sharded:
            watch.unsharded = {}


@contained("preparing to gather a sharded model")
def _plan(watch: Watch) -> list[tuple[Any, torch.dtype]] | None:
    plan = None if watch.model is None else compute_types(watch.model)
    if not plan:
        return None
    # The parameters, their gradients, and as much again for activations and the tracer.
    needed = 3 * sum(parameter.numel() * dtype.itemsize for parameter, dtype in plan)
    return plan if needed <= _room(plan[0][0].device_mesh.device_type) else None


def _room(device_type: str) -> int:
    module = torch.get_device_module(device_type)
    if not hasattr(module, "mem_get_info"):
        return 3 * _MAX_HOST_BYTES
    return int(module.mem_get_info()[0] + module.memory_reserved() - module.memory_allocated())


def _whole(shard: Any, dtype: torch.dtype) -> Tensor:
    local = shard.detach().to(shard.device_mesh.device_type, dtype)  # it may be offloaded
    return nn.Parameter(local.full_tensor().clone(), shard.requires_grad)
