"""Finds models that nobody has handed over."""

import gc

from torch import nn

from nancheck import _torch
from nancheck._inventory import unwrap


def outermost_modules(*known: nn.Module) -> list[nn.Module]:
    """Those that no other holds. It walks all objects, but after `gc.freeze` sees only `known`."""
    found = (o for o in gc.get_objects() if issubclass(type(o), nn.Module))
    modules = [module for module in (*known, *found) if _torch.is_initialized(module)]
    inner = {id(child) for module in modules for child in module.children()}
    roots = (unwrap(module) for module in modules if id(module) not in inner)
    return list({id(root): root for root in roots}.values())
