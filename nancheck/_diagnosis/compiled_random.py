"""Gives a replay the random numbers that inductor's code drew.

That takes one seed from torch's generator for each random operation, and computes each element from
the seed and its own index with Philox 4x32-10 (Salmon et al., 2011). If a new torch does otherwise,
the replay disagrees with the step's records and is not believed.
"""

import math
import sys
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from nancheck import _torch
from nancheck._capture.sites import callers_frames, stack
from nancheck._diagnosis.invocation import Invocation

_LOW = 2**32 - 1
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_TO_UNIT = 4.6566127342e-10
_SEEDS = (-(2**63), 2**63 - 1)
_POOL = 1024  # a GPU draws a graph's seeds at once, and the first few do not depend on their number
_CHUNK = 2**22
_UNIFORM, _NORMAL = ("rand", "rand_like"), ("randn", "randn_like")


def _philox(seed: int, counters: Tensor) -> tuple[Tensor, Tensor]:
    """The first two words for each counter. Products wrap around in int64, as unsigned ones do."""
    first, second = seed & _LOW, (seed >> 32) & _LOW
    words: list[Any] = [counters, 0, 0, 0]
    for _ in range(10):
        even, odd = words[0] * _MULTIPLIERS[0], words[2] * _MULTIPLIERS[1]
        high_even, high_odd = (even >> 32) & _LOW, (odd >> 32) & _LOW
        words = [
            high_odd ^ words[1] ^ first,
            odd & _LOW,
            high_even ^ words[3] ^ second,
            even & _LOW,
        ]
        first, second = (first + _KEY_STEPS[0]) & _LOW, (second + _KEY_STEPS[1]) & _LOW
    return words[0], words[1]


def _values(seed: int, counters: Tensor, normal: bool) -> Tensor:
    """The CPU's kernels take 32 bits of the seed. Triton takes all, and folds a word's sign."""
    if counters.is_cpu:
        u, v = ((word & (_LOW >> 1)).float() * _TO_UNIT for word in _philox(seed & _LOW, counters))
        u, v = (1 - u, 1 - v) if normal else (u, v)
    else:
        u, v = (torch.minimum(w, _LOW - w).float() * _TO_UNIT for w in _philox(seed, counters))
        u = u.clamp(min=1e-7) if normal else u
    return (-2 * u.log()).sqrt() * (2 * math.pi * v).cos() if normal else u


class CompiledRandom:
    def __init__(self) -> None:
        self.in_compiled_call = False  # the entry's module was compiled as a whole
        self.used = False
        self._pools: dict[tuple[object, torch.device], list[int]] = {}

    def begin_entry(self, is_compiled: bool) -> None:
        self.in_compiled_call = is_compiled
        self._pools.clear()

    def run(self, invocation: Invocation) -> Any:
        """None if the step ran this operation as eager code does."""
        name = invocation.name
        if name not in (*_UNIFORM, *_NORMAL, "native_dropout", "bernoulli"):
            return None
        region = self._region()
        if region is None or invocation.generators():
            return None
        first, rest = invocation.args[0], invocation.args[1:]
        if name == "native_dropout":
            if rest[1] is False or not 0 < rest[0] < 1:
                return None
            keep = self._like(first, region, False).to(first.dtype) > rest[0]
            return keep * first * (1 / (1 - rest[0])), keep
        if name == "bernoulli":
            return self._bernoulli(invocation, region)
        options = {key: value for key, value in invocation.kwargs.items() if key != "generator"}
        make: Any = torch.empty_like if name.endswith("like") else torch.empty
        result = make(first, **options)
        return result.copy_(self._like(result, region, name in _NORMAL))

    def _bernoulli(self, invocation: Invocation, region: object) -> Any:
        first, chance = invocation.args[0], next(iter(invocation.args[1:]), None)
        if not invocation.written and chance is None:
            return (self._like(first.contiguous(), region, False) < first).to(first.dtype)
        if not invocation.written or not isinstance(chance, float):
            return None
        if "bernoulli_" not in next(callers_frames()).f_code.co_names:  # dropout, taken apart
            return first.copy_(self._like(first, region, False).to(first.dtype) > 1 - chance)
        return None if first.is_cpu else first.copy_(self._like(first, region, False) < chance)

    def _region(self) -> object | None:
        """The outermost compiled call that is running."""
        if self.in_compiled_call:
            return self
        own = takewhile(lambda frame: frame.f_code.co_name != "_run_entry", stack(sys._getframe()))
        return next(filter(_torch.runs_compiled_code, reversed(list(own))), None)

    def _like(self, tensor: Tensor, region: object, normal: bool) -> Tensor:
        """The numbers follow the order of the tensor's memory."""
        self.used = True
        seed, device = self._next_seed(region, tensor.device), tensor.device
        starts = range(0, max(tensor.numel(), 1), _CHUNK)
        ranges = (torch.arange(s, min(s + _CHUNK, tensor.numel()), device=device) for s in starts)
        values = torch.cat([_values(seed, counters, normal) for counters in ranges])
        return values.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride())

    def _next_seed(self, region: object, device: torch.device) -> int:
        if device.type == "cpu":
            return int(torch.randint(*_SEEDS, (1,), device=device))
        if not self._pools.get((region, device)):
            seeds = torch.randint(*_SEEDS, (_POOL,), device=device)
            self._pools[region, device] = seeds.tolist()
        return self._pools[region, device].pop(0)
