"""Knows a sharded model, and turns one under `fully_shard` into a plain one inside a sandbox."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nancheck import _torch
from nancheck._capture.trees import Copier


def is_sharded(model: nn.Module) -> bool:
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")
    units = () if fsdp is None else (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)
    wrapped = any(isinstance(module, units) for module in model.modules())
    return wrapped or any(map(_torch.is_dtensor, model.parameters()))


def _policy_of(module: nn.Module) -> Any:
    fsdp: Any = sys.modules.get("torch.distributed.fsdp")
    is_unit = fsdp is not None and isinstance(module, fsdp.FSDPModule)
    return _torch.precision_of_fsdp(module) if is_unit else None


def compute_types(model: nn.Module) -> list[tuple[Any, torch.dtype]] | None:
    """Each sharded parameter, with the type that forward sees. None if anything but FSDP2 spreads
    the model, since ranks then compute together."""
    found: dict[int, tuple[Any, torch.dtype]] = {}
    pending = [(model, None)]
    while pending:
        module, policy = pending.pop()
        policy = _policy_of(module) or policy
        hooks = [hook for some in _torch.forward_hooks(module) for hook in some.values()]
        if any(_spreads(hook) for hook in hooks):
            return None
        for parameter in filter(_torch.is_dtensor, module.parameters(recurse=False)):
            placements = parameter.placements  # type: ignore[attr-defined]
            if policy is None or sum(not p.is_replicate() for p in placements) > 1:
                return None
            cast = policy.param_dtype if parameter.is_floating_point() else None
            found[id(parameter)] = parameter, cast or parameter.dtype
        pending += [(child, policy) for child in module.children()]
    return list(found.values())


def _spreads(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.tensor")


def make_plain(module: nn.Module, whole: dict[int, Tensor]) -> None:
    """The module's attributes must be the sandbox's copies."""
    parameters = _torch.own_parameters(module)
    parameters.update({name: whole[id(p)] for name, p in parameters.items() if id(p) in whole})
    if (policy := _policy_of(module)) is None:
        return
    before, after = _torch.forward_hooks(module)
    inputs = policy.param_dtype if policy.cast_forward_inputs else None
    for hooks, stand_in in (
        (before, partial(_cast_inputs, inputs)),
        (after, partial(_cast_output, policy.output_dtype)),
    ):
        hooks.update({key: stand_in for key, hook in hooks.items() if _torch.is_fsdp_hook(hook)})


def _cast(dtype: torch.dtype | None, tree: Any) -> Any:
    def convert(tensor: Tensor, in_object: bool) -> Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() and not in_object else tensor

    return tree if dtype is None else Copier(Tensor, convert).copy(tree)


def _cast_inputs(dtype: torch.dtype | None, module: nn.Module, args: Any, kwargs: Any) -> Any:
    return _cast(dtype, (args, kwargs))


def _cast_output(dtype: torch.dtype | None, module: nn.Module, args: Any, output: Any) -> Any:
    return _cast(dtype, output)
