"""Questions about a model's structure, and about the optimizers in this process."""

import gc
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nancheck import _torch
from nancheck._gradients import parameters_of

MAX_BLOCKS = 16
# Recording a block takes about as long as training this many parameters on a few samples, so a
# deep model of tiny layers gets fewer.
_PARAMETERS_PER_BLOCK = 2**13
_MIN_BLOCKS = 4
_LISTS = (nn.ModuleList, nn.Sequential)


def accelerators(devices: Iterable[torch.device]) -> list[torch.device]:
    """The distinct ones that have a random state of their own."""
    return [device for device in set(devices) if device.type not in ("cpu", "meta")]


def clean_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _torch.WRAPPER_NAMES)


def named_state(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters, then buffers, without the names of wrappers."""
    buffers: dict[int, tuple[str, Tensor]] = {}
    for prefix, module in model.named_modules():
        # Unlike `named_buffers`, safe while another thread's forward adds one.
        for key, tensor in list(_torch.buffers_of(module).items()):
            if tensor is not None:
                buffers.setdefault(id(tensor), (f"{prefix}.{key}".removeprefix("."), tensor))
    named = chain(model.named_parameters(), buffers.values())
    return ((clean_name(name), tensor) for name, tensor in named)


def names_by_id(model: nn.Module) -> dict[int, str]:
    return {id(tensor): name for name, tensor in named_state(model)}


def name_filter(
    include: tuple[str, ...] | None, exclude: tuple[str, ...] | None
) -> Callable[[str], bool]:
    """A pattern that matches a module also matches everything inside it."""

    def matches(name: str, patterns: tuple[str, ...]) -> bool:
        lineage = accumulate(name.split("."), "{}.{}".format)
        return any(fnmatchcase(part, pattern) for part in lineage for pattern in patterns)

    return lambda name: (
        (include is None or matches(name, include)) and not matches(name, exclude or ())
    )


def _holds_blocks(module: nn.Module) -> bool:
    """A ModuleDict may also be a model's trunk, around the list of its blocks."""
    if isinstance(module, nn.ModuleDict):
        return not any(isinstance(child, (*_LISTS, nn.ModuleDict)) for child in module.children())
    return isinstance(module, _LISTS)


def all_blocks(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    holds_blocks = _holds_blocks(module)
    for child in module.children():
        if child in seen:
            continue
        seen.add(child)
        if holds_blocks and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from all_blocks(child, seen)


def choose_blocks(model: nn.Module) -> set[nn.Module]:
    """Evenly spaced children of the model's outermost ModuleLists, ModuleDicts and Sequentials."""
    blocks = list(all_blocks(model, {model}))
    count = len(blocks)
    if count > MAX_BLOCKS:
        affordable = _elements(model.parameters()) // _PARAMETERS_PER_BLOCK
        count = max(_MIN_BLOCKS, min(MAX_BLOCKS, affordable))
    return {blocks[(index + 1) * len(blocks) // count - 1] for index in range(count)}


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """A wrapper may keep its state in another optimizer."""
    return [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]


def mirrors(optimizer: Optimizer, parameters: Sequence[Tensor]) -> bool:
    """Whether it holds master copies of these: other tensors, with just as many elements."""
    ours = set(map(id, parameters))
    held = _elements(p for p in parameters_of(optimizer) if id(p) not in ours)
    trained = _elements(p for p in parameters if p.requires_grad)
    return held > 0 and held in (_elements(parameters), trained)


def _elements(parameters: Iterable[Tensor]) -> int:
    """ZeRO-3 empties a parameter, and keeps its size beside it."""
    born = (p for p in parameters if not nn.parameter.is_lazy(p))
    return sum(vars(p).get("ds_numel") or p.numel() for p in born)


def callers() -> Iterator[object]:
    """The objects whose `forward` is running, from the inside out."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")


def subclasses(base: type[Any]) -> Iterator[type[Any]]:
    yield base
    for subclass in base.__subclasses__():
        yield from subclasses(subclass)


def instances(base: type[Any], attribute: str) -> list[Any]:
    """Those that are far enough built to have the attribute. Instances refer to their class, so
    the garbage collector can list them in a few ms."""
    found = (o for o in gc.get_referrers(*subclasses(base)) if issubclass(type(o), base))
    return [instance for instance in found if attribute in vars(instance)]


def existing_optimizers() -> list[Optimizer]:
    return instances(Optimizer, "param_groups")


def share_of_host_memory() -> int:
    """Half of this machine's memory, shared among its ranks."""
    try:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return memory // 2 // max(1, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    except (AttributeError, OSError, ValueError):
        return 2**34
