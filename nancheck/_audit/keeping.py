"""nancheck.keep_float32."""

import difflib
from collections.abc import Iterable

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from nancheck import _torch
from nancheck._adapters.wrappers import unwrap
from nancheck._faults import contained
from nancheck._float32 import Float32Forward, stay_unfused
from nancheck._inventory import clean_name
from nancheck._refusals import expect


class Kept:
    """Undoes one call of `keep_float32`: by `remove()`, or as a context manager."""

    def __init__(
        self, forwards: dict[nn.Module, Float32Forward], hooks: list[RemovableHandle]
    ) -> None:
        self._forwards, self._hooks = forwards, hooks

    def remove(self) -> None:
        """A module that another call has kept too stays in float32 until that one is undone."""
        forwards, self._forwards = self._forwards, {}
        for module, forward in forwards.items():
            forward.release(module)
        for hook in self._hooks:
            hook.remove()
        _forget_compiled_code(forwards)

    def __enter__(self) -> "Kept":
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def keep_float32(model: nn.Module, modules: str | Iterable[str]) -> Kept:
    """Make the named modules compute and return float32 under autocast.

    Their inputs and their own casts to 16 bits become float32 too. Outside autocast nothing
    changes, nor does the state dict. Copies and pickles of the model keep the change.

    Args:
        model: The model, or a torch.compile or DistributedDataParallel wrapper around it.
        modules: Names from `named_modules()`, such as `audit.modules`; "" is the model itself.

    Returns:
        A handle whose `remove()` undoes this call.
    """
    expect("nancheck.keep_float32", "model", "a torch.nn.Module", model, nn.Module)
    names = modules if isinstance(modules, Iterable) and not isinstance(modules, str) else [modules]
    known = dict(model.named_modules(remove_duplicate=False))
    inside = unwrap(model).named_modules(remove_duplicate=False)
    known.update((clean_name(name), module) for name, module in inside)
    chosen = dict.fromkeys(_module_named(name, known) for name in names)
    layers = [part for part in model.modules() if isinstance(part, nn.TransformerEncoderLayer)]
    fusable = {child for layer in layers for child in layer.children()}
    hooks = [
        module.register_forward_pre_hook(stay_unfused) for module in chosen if module in fusable
    ]
    kept = Kept({module: Float32Forward.attach(module) for module in chosen}, hooks)
    _forget_compiled_code(chosen)
    return kept


def _module_named(name: object, known: dict[str, nn.Module]) -> nn.Module:
    if not isinstance(name, str):
        raise TypeError(
            "nancheck.keep_float32: `modules` must hold names, such as `audit.modules`; "
            f"got a {type(name).__name__}"
        )
    if name not in known:
        close = difflib.get_close_matches(name, known, 1)
        hint = f"; did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"nancheck.keep_float32: the model has no module {name!r:.200}{hint}")
    module = known[name]
    only_holds = type(module).forward is nn.Module.forward and "forward" not in vars(module)
    if only_holds or isinstance(module, torch.jit.ScriptModule):
        raise ValueError(
            f"nancheck.keep_float32: {name!r} is a {type(module).__name__}, which has no forward "
            "in Python; name the module that calls it, or the modules inside it"
        )
    return module


@contained("looking for compiled code")
def _forget_compiled_code(modules: Iterable[nn.Module]) -> None:
    _torch.forget_code_compiled_for(set(map(type, modules)))
