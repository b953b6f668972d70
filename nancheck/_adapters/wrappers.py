"""What trainers and compilers put around a model or an optimizer."""

import gc
import sys
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nancheck import _torch
from nancheck._step.adapter import Adapter


class Lightning(Adapter):
    def is_outside(self, module: nn.Module) -> bool:
        # To pass through DDP, it puts a whole `training_step` in the place of `forward`.
        forward = vars(module).get("forward")
        if getattr(forward, "__name__", "") == "wrapped_forward":
            return "lightning" in forward.__module__
        # It has a model hold its metrics. They are no part of it, and may well be NaN.
        metrics: Any = sys.modules.get("torchmetrics")
        return hasattr(metrics, "MetricCollection") and isinstance(
            module, metrics.Metric | metrics.MetricCollection
        )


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
    wraps = type(optimizer).__name__.startswith(("Accelerated", "Lightning", "Fabric"))
    return unwrap_optimizer(inner) if wraps and isinstance(inner, Optimizer) else optimizer


def outermost_modules(*known: nn.Module) -> list[nn.Module]:
    """Those that no other holds. It walks all objects, but after `gc.freeze` sees only `known`."""
    found = (o for o in gc.get_objects() if issubclass(type(o), nn.Module))
    modules = [module for module in (*known, *found) if _torch.is_initialized(module)]
    inner = {id(child) for module in modules for child in module.children()}
    roots = (unwrap(module) for module in modules if id(module) not in inner)
    return list({id(root): root for root in roots}.values())
