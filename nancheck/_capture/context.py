"""The state around a computation that decides its result: grad mode, autocast and randomness."""

import ctypes
import gc
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from nancheck._ops import binary

_MERSENNE_BYTES = 4 * 625
_Mersenne = ctypes.c_char * _MERSENNE_BYTES


@cache
def _device_types() -> tuple[str, ...]:
    accelerator = torch.accelerator.current_accelerator()
    known = accelerator is not None and torch.amp.is_autocast_available(accelerator.type)
    return ("cpu", accelerator.type) if accelerator is not None and known else ("cpu",)


def _leave_autocast_region() -> None:
    """A `forward` with an autocast of its own, as Accelerate's has, does fill the cache."""
    if torch.autocast_decrement_nesting() == 0:
        torch.clear_autocast_cache()


class Modes(NamedTuple):
    grad: bool
    autocast: dict[str, torch.dtype]

    @classmethod
    def current(cls) -> "Modes":
        if not any(map(torch.is_autocast_enabled, _device_types())):
            return _WITHOUT_AUTOCAST[torch.is_grad_enabled()]
        autocast = {}
        for device in filter(torch.is_autocast_enabled, _device_types()):
            autocast[device] = torch.get_autocast_dtype(device)
        return cls(torch.is_grad_enabled(), autocast)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inference mode becomes no_grad, under which a tracer sees training's operations.

        Autocast's cache of cast weights belongs to the live run, so it is neither read nor
        filled. The count of open regions is raised so that none of ours empties it on exit."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            # That has switched autograd's threads on, where a GPU's backward would be out of sight.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            torch.autocast_increment_nesting()
            stack.callback(_leave_autocast_region)
            for device in _device_types():
                dtype = self.autocast.get(device)
                enabled = dtype is not None
                stack.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
            yield


_WITHOUT_AUTOCAST = Modes(False, {}), Modes(True, {})


def _state_of_a_clone(generator: torch.Generator) -> torch.Tensor:
    return generator.clone_state().get_state()


# `get_state` by itself can deadlock threads; `csrc/tensors.cpp` says how.
state_of = _state_of_a_clone if binary.missing else binary.module.generator_state


def _device_state(device: torch.device) -> torch.Tensor:
    module = torch.get_device_module(device)
    if device.index in range(len(generators := getattr(module, "default_generators", ()))):
        return state_of(generators[device.index])
    return cast(torch.Tensor, module.get_rng_state(device))


class RandomState:
    """Of torch, Python and numpy, of the given devices, and of the given generators."""

    __slots__ = ("_devices", "_generators", "_numpy", "_python")

    def __init__(
        self,
        devices: Iterable[torch.device],
        generators: Iterable[torch.Generator],
        *,
        quick: bool = False,
    ) -> None:
        """`quick` omits the spare normal that numpy may hold: good enough for a replay's start."""
        self._generators: list[tuple[Any, Any]] = []
        self._devices: list[tuple[Any, Any]] = []
        for generator in (torch.default_generator, *generators):
            self._generators.append((generator, state_of(generator)))
        for device in devices:
            self._devices.append((device, _device_state(device)))
        self._python = _PYTHONS_MEMORY.raw, _PYTHONS.gauss_next
        self._numpy = _numpy_reader(quick)()

    @staticmethod
    def readers(generators: Iterable[torch.Generator]) -> tuple[Callable[[], Any], ...]:
        """They read the host's part of a quick state, and run no Python."""
        torchs = (partial(state_of, one) for one in (torch.default_generator, *generators))
        python = partial(bytes, _PYTHONS_MEMORY), partial(getattr, _PYTHONS, "gauss_next")
        return *python, _numpy_reader(True), *torchs

    def take_readings(self, readings: tuple[Any, ...]) -> None:
        self._python, (self._numpy, *states) = readings[:2], readings[2:]
        self._generators = _matched(self._generators, states)

    def share_with(self, earlier: "RandomState") -> int:
        """Take its objects for the parts that are equal. Return the bytes of the others."""
        size = _share(self._generators, earlier._generators)
        size += _share(self._devices, earlier._devices)
        if self._python == earlier._python:
            self._python = earlier._python
        else:
            size += len(self._python[0])
        if isinstance(self._numpy, bytes) and self._numpy == earlier._numpy:
            self._numpy = earlier._numpy
        else:
            size += _MERSENNE_BYTES
        return size

    def as_data(self) -> dict[str, Any]:
        """Of numpy, only its default generator is kept."""
        words = np.frombuffer(self._numpy, np.uint32) if isinstance(self._numpy, bytes) else None
        version, python, spare = _python_state(*self._python)
        return {
            "generators": [state for _, state in self._generators],
            "devices": [state for _, state in self._devices],
            "python": (version, np.array(python, np.int64), spare),
            "numpy": None if words is None else words.astype(np.int64),
        }

    @classmethod
    def from_data(
        cls, data: dict[str, Any], devices: list[torch.device], generators: list[torch.Generator]
    ) -> "RandomState":
        """Generators that do not match the saved ones stay as they are."""
        state = cls(devices, generators)
        state._generators = _matched(state._generators, data["generators"])
        state._devices = _matched(state._devices, data["devices"])
        version, python, spare = data["python"]
        (scratch := random.Random()).setstate((version, tuple(python.tolist()), spare))
        state._python = _memory_of(scratch).raw, spare
        if data["numpy"] is not None:
            state._numpy = data["numpy"].astype(np.uint32).tobytes()
        return state

    def restore(self) -> None:
        for generator, state in self._generators:
            generator.set_state(state)
        for device, state in self._devices:
            torch.get_device_module(device).set_rng_state(state, device)
        random.setstate(_python_state(*self._python))
        if isinstance(self._numpy, bytes):
            words = np.frombuffer(self._numpy, np.uint32)
            np.random.set_state(("MT19937", words[:-1], int(words[-1]), 0, 0.0))
        else:
            np.random.set_state(self._numpy)


def _share(states: list[tuple[Any, Any]], earlier: list[tuple[Any, Any]]) -> int:
    size = 0
    for index, (owner, state) in enumerate(states):
        if index < len(earlier) and torch.equal(state, earlier[index][1]):
            states[index] = owner, earlier[index][1]
        else:
            size += state.nbytes
    return size


def _matched(current: list[tuple[Any, Any]], saved: list[Any]) -> list[tuple[Any, Any]]:
    pairs = zip(current, saved, strict=False)
    return [(owner, state.cpu()) for (owner, now), state in pairs if state.shape == now.shape]


def _memory_of(generator: random.Random) -> Any:
    """A copy of it is much quicker than `getstate`, which makes 625 objects."""
    size = random.Random.__mro__[1].__basicsize__ - object.__basicsize__
    return (ctypes.c_char * size).from_address(id(generator) + object.__basicsize__)


_PYTHONS: Any = random.getstate.__self__  # type: ignore[attr-defined]
_PYTHONS_MEMORY = _memory_of(_PYTHONS)


def other_generators() -> list[Any]:
    """All of Python's and numpy's that a RandomState does not hold. It walks every object."""
    kinds = random.Random, np.random.Generator, np.random.RandomState
    known = _PYTHONS, np.random.get_state.__self__  # type: ignore[attr-defined]
    return [found for found in gc.get_objects() if type(found) in kinds and found not in known]


def _python_state(memory: bytes, spare: float | None) -> tuple[Any, ...]:
    _memory_of(scratch := random.Random()).raw = memory
    return *scratch.getstate()[:2], spare


def _numpy_reader(quick: bool) -> Callable[[], Any]:
    """The 624 words and the position take 1 us; numpy's get_state takes 60."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if not quick or type(generator) is not np.random.MT19937:
        return partial(np.random.get_state, legacy=False)
    memory = _Mersenne.from_address(generator.ctypes.state_address)
    memory.owner = generator  # type: ignore[attr-defined]
    return partial(bytes, memory)
