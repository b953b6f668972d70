"""FSDP2 (`fully_shard`), and who votes under FSDP1 and any other device mesh.

A replay that went through FSDP's collectives would hang every rank if it failed on one. So the
ranks gather the model first, and each replays a plain copy.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from nancheck import _torch
from nancheck._capture.trees import Copier
from nancheck._faults import contained
from nancheck._step.adapter import Adapter, Whole

# Where a device cannot say how much memory is free.
_MAX_HOST_BYTES = 2**32


class Fsdp(Adapter):
    def voters(self, model: nn.Module) -> list[Any]:
        shards: list[Any] = list(filter(_torch.is_dtensor, model.parameters()))
        if shards:
            mesh = max((shard.device_mesh for shard in shards), key=lambda mesh: mesh.size())
            is_world = mesh.ndim > 1 and mesh.size() == distributed.get_world_size()
            return [distributed.group.WORLD] if is_world else list(mesh.get_all_groups())
        for module in model.modules():
            if _is_a(module, "FullyShardedDataParallel"):
                unit: Any = module
                hybrid = "HYBRID" in unit.sharding_strategy.name
                return [distributed.group.WORLD if hybrid else unit.process_group]
        return []

    def gather(self, model: nn.Module, ask_all: Callable[[bool], bool]) -> Whole | None:
        if not _torch.any_dtensor(model.parameters()):
            return None
        plan = _plan(model)
        if not ask_all(plan is not None) or plan is None:
            return None
        with _torch.without_torch_function(), torch.no_grad():
            whole = {id(shard): _gathered(shard, dtype) for shard, dtype in plan}
        return Whole(whole, partial(_make_plain, whole))

    def obstacle(self, model: nn.Module, *, backward_of_round: int | None) -> str | None:
        if backward_of_round is None and is_sharded(model):
            return "the model is sharded, and could not be gathered on one rank"
        return None


def is_sharded(model: nn.Module) -> bool:
    units = (
        _is_a(m, "FSDPModule") or _is_a(m, "FullyShardedDataParallel") for m in model.modules()
    )
    return any(units) or _torch.any_dtensor(model.parameters())


def _is_a(module: nn.Module, name: str) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), name, ()))


def _policy_of(module: nn.Module) -> Any:
    return _torch.precision_of_fsdp(module) if _is_a(module, "FSDPModule") else None


def _comes_from(hook: object, package: str) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(f"torch.distributed.{package}")


@contained("preparing to gather a sharded model")
def _plan(model: nn.Module) -> list[tuple[Any, torch.dtype]] | None:
    """Each sharded parameter, with the type that forward sees. None if there is no room, or if
    anything but FSDP2 spreads the model, since ranks then compute together."""
    found: dict[int, tuple[Any, torch.dtype]] = {}
    pending = [(model, None)]
    while pending:
        module, policy = pending.pop()
        policy = _policy_of(module) or policy
        hooks = [hook for some in _torch.forward_hooks(module) for hook in some.values()]
        if any(_comes_from(hook, "tensor") for hook in hooks):
            return None
        for parameter in filter(_torch.is_dtensor, module.parameters(recurse=False)):
            placements = parameter.placements  # type: ignore[attr-defined]
            if policy is None or sum(not p.is_replicate() for p in placements) > 1:
                return None
            cast = policy.param_dtype if parameter.is_floating_point() else None
            found[id(parameter)] = parameter, cast or parameter.dtype
        pending += [(child, policy) for child in module.children()]
    plan = list(found.values())
    # The parameters, their gradients, and as much again for activations and the tracer.
    needed = 3 * sum(parameter.numel() * dtype.itemsize for parameter, dtype in plan)
    return plan if needed <= _room(plan[0][0].device_mesh.device_type) else None


def _room(device_type: str) -> int:
    module = torch.get_device_module(device_type)
    if not hasattr(module, "mem_get_info"):
        return 3 * _MAX_HOST_BYTES
    return int(module.mem_get_info()[0] + module.memory_reserved() - module.memory_allocated())


def _gathered(shard: Any, dtype: torch.dtype) -> Tensor:
    local = shard.detach().to(shard.device_mesh.device_type, dtype)  # it may be offloaded
    return nn.Parameter(local.full_tensor().clone(), shard.requires_grad)


def _make_plain(whole: dict[int, Tensor], module: nn.Module) -> None:
    parameters = _torch.own_parameters(module)
    parameters.update({name: whole[id(p)] for name, p in parameters.items() if id(p) in whole})
    if (policy := _policy_of(module)) is None:
        return
    inputs = policy.param_dtype if policy.cast_forward_inputs else None
    stand_ins = (
        lambda module, args, kwargs: _cast(inputs, (args, kwargs)),
        lambda module, args, output: _cast(policy.output_dtype, output),
    )
    for hooks, stand_in in zip(_torch.forward_hooks(module), stand_ins, strict=True):
        hooks.update({key: stand_in for key, hook in hooks.items() if _comes_from(hook, "fsdp")})


def _cast(dtype: torch.dtype | None, tree: Any) -> Any:
    def convert(tensor: Tensor, in_object: bool) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and not in_object else tensor

    return tree if dtype is None else Copier(Tensor, convert).copy(tree)
