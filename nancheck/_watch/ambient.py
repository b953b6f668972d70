"""The state around a computation that decides its result: grad mode, autocast and randomness."""

import random
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
import torch


@cache
def _device_types() -> tuple[str, ...]:
    accelerator = torch.accelerator.current_accelerator()
    known = accelerator is not None and torch.amp.is_autocast_available(accelerator.type)
    return ("cpu", accelerator.type) if accelerator is not None and known else ("cpu",)


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: dict[str, torch.dtype]

    @classmethod
    def current(cls) -> "Modes":
        autocast = {
            device: torch.get_autocast_dtype(device)
            for device in _device_types()
            if torch.is_autocast_enabled(device)
        }
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Autocast's cache of cast weights belongs to the live run, so it is neither read nor
        filled. The count of open regions is raised so that none of ours empties it on exit."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            torch.autocast_increment_nesting()
            stack.callback(torch.autocast_decrement_nesting)
            for device in _device_types():
                dtype = self.autocast.get(device)
                enabled = dtype is not None
                stack.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
            yield


class RandomState:
    """Of torch, Python and numpy, of the given devices, and of the given generators."""

    __slots__ = ("_devices", "_generators", "_numpy", "_python")

    def __init__(
        self, devices: Iterable[torch.device], generators: Iterable[torch.Generator]
    ) -> None:
        self._generators = [(g, g.get_state()) for g in (torch.default_generator, *generators)]
        self._devices = [(d, torch.get_device_module(d).get_rng_state(d)) for d in devices]
        self._python = random.getstate()
        self._numpy = np.random.get_state(legacy=False)

    def restore(self) -> None:
        for generator, state in self._generators:
            generator.set_state(state)
        for device, state in self._devices:
            torch.get_device_module(device).set_rng_state(state, device)
        random.setstate(self._python)
        np.random.set_state(self._numpy)
