"""Runs code under real autocast, but computes in float32.

Only autocast knows which tensors would be narrow, so it does make them. Each narrow tensor gets a
float32 twin, and operations read and write the twins. Types, and the branches that code takes on
them, are those of the narrow run; values are those of the float32 run, so nothing overflows.
"""

from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from nancheck import _torch
from nancheck._diagnosis.invocation import ALLOCATES, COLLECTIVES, Invocation, flat
from nancheck._diagnosis.sandbox import Guarding, Sandbox
from nancheck._ops.pieces import is_plain

# They return their operands' type, and are too slow in float16 on a CPU to ask.
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")


class Widening(Guarding[None]):
    supports_higher_order_operators = True

    def __init__(self, sandbox: Sandbox, dtype: torch.dtype) -> None:
        super().__init__(sandbox)
        self.dtype, self.limit = dtype, torch.finfo(dtype).max
        self._twins = WeakKeyDictionary[UntypedStorage, Tensor]()
        self._result_types: dict[Hashable, list[torch.dtype | None]] = {}

    def wide(self, tensor: Tensor) -> Tensor:
        """Its values as float32 would have them. For use inside an operation."""
        twin = self._twins[tensor.untyped_storage()] if self.has_twin(tensor) else None
        if twin is None or len(twin) * tensor.element_size() != tensor.untyped_storage().nbytes():
            return tensor.float() if tensor.dtype == self.dtype else tensor
        return twin.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    @_torch.never_compiled
    def __torch_dispatch__(
        self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if _torch.is_higher_order(operator) or operator.namespace in ("nancheck", "prim"):
            return operator(*args, **(kwargs or {}))
        invocation = Invocation(operator, args, kwargs or {})
        if (kernel := invocation.composite_kernel()) is not None:
            with self:
                return kernel(*args, **invocation.kwargs)
        self._guard(invocation)
        reshapes = operator.is_view or torch.Tag.inplace_view in operator.tags
        holds_no_news = (
            reshapes or invocation.name in ALLOCATES or operator.namespace in COLLECTIVES
        )
        result = invocation.run() if holds_no_news else self._compute(invocation)
        self._note_made(invocation.outputs(result), invocation, None)
        return result

    def _compute(self, invocation: Invocation) -> Any:
        tensors, written = invocation.tensors, invocation.written
        asks_for_narrow = any(value is self.dtype for value in invocation.values)
        if not (asks_for_narrow or any(tensor.dtype == self.dtype for tensor in tensors)):
            return invocation.run()
        # A custom kernel may take only the narrow type, and an empty `out` is about to be resized.
        known = invocation.operator.namespace == "aten" and all(map(is_plain, tensors))
        if known and all(tensor.numel() for tensor in written):
            types = self._types_of(invocation)
            try:
                return self._compute_wide(invocation, types)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                pass  # flash attention has no float32 kernel; a user's mistake raises again below
        for tensor in filter(self._is_narrow, written):
            self._twins.pop(tensor.untyped_storage(), None)
        return invocation.mapped(self._saturated).run()

    def _saturated(self, value: Any) -> Any:
        """An inf from an overflow that is known already would hide every later one."""
        if not (isinstance(value, Tensor) and self.has_twin(value)):
            return value
        wide = self.wide(value)
        clamped = torch.where(wide.isfinite(), wide.clamp(-self.limit, self.limit), wide)
        return clamped.to(self.dtype)

    def has_twin(self, tensor: Tensor) -> bool:
        return self._is_narrow(tensor) and tensor.untyped_storage() in self._twins

    def _compute_wide(self, invocation: Invocation, types: list[torch.dtype | None]) -> Any:
        written = filter(self._is_narrow, invocation.written)
        targets = {id(tensor): (tensor, self._writable_twin(tensor)) for tensor in written}

        def widen(value: Any) -> Any:
            if isinstance(value, Tensor):
                return targets[id(value)][1] if id(value) in targets else self.wide(value)
            return torch.float32 if value is self.dtype else value

        result = invocation.mapped(widen).run()
        originals = {id(twin): tensor.copy_(twin) for tensor, twin in targets.values()}
        remaining = iter(types)

        def narrow(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(narrow, value))
            dtype = next(remaining, types[-1])
            if id(value) in originals:
                return originals[id(value)]
            if not isinstance(value, Tensor) or dtype != self.dtype:
                return value
            tensor = value.to(dtype)
            if is_plain(tensor):
                self._writable_twin(tensor, fill=False).copy_(value)
            return tensor

        return narrow(result)

    def _writable_twin(self, tensor: Tensor, fill: bool = True) -> Tensor:
        storage = tensor.untyped_storage()
        size = storage.nbytes() // tensor.element_size()
        if storage not in self._twins or len(self._twins[storage]) != size:
            whole = tensor.as_strided((size,), (1,), 0)
            with torch.inference_mode(False), torch.no_grad():
                twin = self._twins[storage] = whole.new_empty(size, dtype=torch.float32)
            if fill:
                twin.copy_(whole)
        return self.wide(tensor)

    def _types_of(self, invocation: Invocation) -> list[torch.dtype | None]:
        """Of the narrow run's results. It is asked once for each kind of call."""
        alike = all(tensor.dtype == self.dtype for tensor in invocation.tensors)
        if alike and invocation.name in _PRODUCTS:
            return [self.dtype]
        key = invocation.operator, *map(_kind_of, invocation.values)
        large = [value for value in invocation.constants() if abs(value) > self.limit]
        if key not in self._result_types or large:
            try:
                result = _try(invocation)
            except RuntimeError as error:
                if not large or "overflow" not in str(error):
                    raise
                self._note_size(max(map(abs, large)))  # the narrow run would raise here
                small = invocation.mapped(lambda v: 1 if any(v is n for n in large) else v)
                result = _try(small)
            self._result_types[key] = [getattr(v, "dtype", None) for v in flat(result)] or [None]
        return self._result_types[key]

    def _note_size(self, size: float) -> None:
        """For subclasses: the narrow run needs room for a value of this size."""

    def _is_narrow(self, tensor: Tensor) -> bool:
        return tensor.dtype == self.dtype and is_plain(tensor)


def _try(invocation: Invocation) -> Any:
    """Run it, and leave no mark."""
    random = invocation.random_state()
    try:
        return invocation.mapped(lambda v: v.clone() if invocation.writes(v) else v).run()
    finally:
        random.restore()


def _kind_of(value: Any) -> object:
    if isinstance(value, Tensor):
        return value.dtype, value.device, value.ndim == 0
    return value if isinstance(value, bool | str | torch.dtype) else type(value)
