"""Finds the process groups that train a model."""

import gc
import sys
from typing import Any, NamedTuple

from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from nancheck import _torch
from nancheck._capture.functions import subclasses


class Groups(NamedTuple):
    # A collective over each of these in turn reaches every rank.
    stages: list[Any]
    ddp: DistributedDataParallel | None = None


def own_rank() -> int | None:
    initialised = distributed.is_available() and distributed.is_initialized()
    return distributed.get_rank() if initialised else None


def find_groups(model: nn.Module, given: Any) -> Groups:
    """`given` is the `process_group` argument of `install`."""
    if given is False or own_rank() is None or distributed.get_world_size() == 1:
        return Groups([])
    ddp = _wrapper_of(model)
    if given is not None:
        stages = [given]
    else:
        stages = _sharding_groups(model) + ([] if ddp is None else [ddp.process_group])
    sizes = [distributed.get_world_size(group) for group in stages]
    if distributed.get_world_size() in sizes:
        return Groups([stages[sizes.index(distributed.get_world_size())]], ddp)
    return Groups([group for group, size in zip(stages, sizes, strict=True) if size > 1], ddp)


def _wrapper_of(model: nn.Module) -> DistributedDataParallel | None:
    """It may be around the model, around something that holds the model, or inside it."""
    ours = set(map(id, model.parameters()))
    for candidate in gc.get_referrers(*subclasses(DistributedDataParallel)):
        if issubclass(type(candidate), DistributedDataParallel) and "reducer" in vars(candidate):
            trained = (id(p) for p in candidate.parameters() if p.requires_grad)
            if not ours.isdisjoint(trained) and _is_alive(candidate.process_group):
                return candidate  # type: ignore[no-any-return]
    return None


def _is_alive(group: Any) -> bool:
    try:
        return distributed.get_rank(group) >= 0
    except ValueError:
        return False


def _sharding_groups(model: nn.Module) -> list[Any]:
    meshes = [p.device_mesh for p in model.parameters() if _torch.is_dtensor(p)]  # type: ignore[attr-defined]
    if meshes:
        mesh = max(meshes, key=lambda mesh: mesh.size())
        if mesh.ndim > 1 and mesh.size() == distributed.get_world_size():
            return [distributed.group.WORLD]
        return list(mesh.get_all_groups())
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")
    for module in model.modules() if fsdp else ():
        if isinstance(module, fsdp.FullyShardedDataParallel):
            hybrid = "HYBRID" in module.sharding_strategy.name
            return [distributed.group.WORLD if hybrid else module.process_group]
    return []
