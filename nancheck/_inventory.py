"""Questions about a model's structure, and about the optimizers in this process."""

import gc
from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nancheck import _torch
from nancheck._capture.functions import subclasses

MAX_BLOCKS = 16
# Recording a block takes about as long as training this many parameters on a few samples, so a
# deep model of tiny layers gets fewer.
_PARAMETERS_PER_BLOCK = 2**13
_MIN_BLOCKS = 4
_CONTAINERS = (nn.ModuleList, nn.Sequential)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any torch.compile, DDP, DataParallel and Fabric wrappers."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(model.module)
    if type(model).__name__ == "_FabricModule":
        return unwrap(model.module)  # type: ignore[arg-type]
    inner = _torch.unwrap_compiled(model)
    return model if inner is None else unwrap(inner)


def unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    """Accelerate's and Lightning's wrappers pass for optimizers, but hooks fire inside them."""
    inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
    wraps = isinstance(inner, Optimizer) and type(optimizer).__name__.startswith(
        ("Accelerated", "Lightning", "Fabric")
    )
    return unwrap_optimizer(inner) if wraps else optimizer  # type: ignore[arg-type]


def clean_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _torch.WRAPPER_NAMES)


def named_state(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, then buffers, without the names of wrappers."""
    named = chain(model.named_parameters(), model.named_buffers())
    return ((clean_name(name), tensor) for name, tensor in named)


def names_by_id(model: nn.Module) -> dict[int, str]:
    return {id(tensor): name for name, tensor in named_state(model)}


def _all_blocks(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    for child in module.children():
        if child in seen:
            continue
        seen.add(child)
        if isinstance(module, _CONTAINERS) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _all_blocks(child, seen)


def choose_blocks(model: nn.Module) -> set[nn.Module]:
    """Evenly spaced children of the model's outermost ModuleLists and Sequentials."""
    blocks = list(_all_blocks(model, {model}))
    count = len(blocks)
    if count > MAX_BLOCKS:
        sizes = (p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))
        count = max(_MIN_BLOCKS, min(MAX_BLOCKS, sum(sizes) // _PARAMETERS_PER_BLOCK))
    return {blocks[(index + 1) * len(blocks) // count - 1] for index in range(count)}


def private_generators(modules: list[nn.Module]) -> list[torch.Generator]:
    values = (value for module in modules for value in vars(module).values())
    return [value for value in values if type(value) is torch.Generator]


def existing_optimizers() -> list[Optimizer]:
    """Instances refer to their class, so the garbage collector can list them in a few ms."""
    found = (o for o in gc.get_referrers(*subclasses(Optimizer)) if issubclass(type(o), Optimizer))
    return [optimizer for optimizer in found if "param_groups" in vars(optimizer)]
