"""Remembers what made each tensor, so that advice can look behind a bad argument."""

from collections.abc import Iterator, Mapping, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from nancheck import _torch
from nancheck._capture.tape import Given
from nancheck._diagnosis.invocation import Invocation, flat, real
from nancheck._diagnosis.origin import Maker, Operand, Place
from nancheck._diagnosis.taint import storage_of
from nancheck._ops.pieces import is_plain

# These hand on the values of their first argument.
_MOVES = (
    *("to_copy", "clone", "unsafe_view", "repeat", "flip", "roll"),
    *("index", "index_select", "gather", "masked_select"),
)
_REORDERS = ("index_select", "gather", "flip", "roll", "sort", "topk")


Taken = tuple[Operand, Maker]


class _Computed(Maker):
    makers: Sequence[Maker]  # of `place.inputs`
    follows_model = False  # a module made it, or something that it was made from
    is_reordered = False  # since then, so that dimension 0 no longer counts the batch's samples
    is_picked = False  # likewise, but by a module, which may put the rows back later


def follows_model(maker: Maker) -> bool:
    return isinstance(maker, _Computed) and maker.follows_model


def is_picked(maker: Maker) -> bool:
    return isinstance(maker, _Computed) and maker.is_picked


def is_reordered(maker: Maker) -> bool:
    return isinstance(maker, _Computed) and maker.is_reordered


def arguments_of(maker: Maker) -> list[Taken]:
    if not isinstance(maker, _Computed) or maker.place is None:
        return []
    return paired(maker.place, maker.makers)


def paired(place: Place, makers: Sequence[Maker]) -> list[Taken]:
    is_whole = len(makers) == len(place.inputs)
    return list(zip(place.inputs, makers, strict=True)) if is_whole else []


def largest_behind(arguments: list[Taken]) -> Iterator[Taken]:
    """The largest of them, the largest that this was made from, and so on."""
    while arguments:
        largest = max(arguments, key=lambda argument: argument[0].stats.absmax)
        yield largest
        arguments = arguments_of(largest[1])


class Makers:
    def __init__(
        self, given: Mapping[UntypedStorage, Given], state: Mapping[UntypedStorage, Tensor]
    ) -> None:
        self._given, self._state = given, state
        self._known = WeakKeyDictionary[UntypedStorage, Maker]()

    def of(self, tensor: Tensor) -> Maker:
        if (storage := storage_of(tensor)) is None:
            return Maker()
        known = self._known.get(storage)
        return known or Maker(None, self._given.get(storage), self._state.get(storage))

    def note(self, invocation: Invocation, outputs: list[Tensor], place: Place) -> None:
        makers = [self.of(tensor) for tensor in invocation.tensors]
        if makers and invocation.name in _MOVES:
            maker = _Computed(*makers[0])
            maker.makers = getattr(makers[0], "makers", ())
        else:
            is_direct = len(makers) == 1 and makers[0].place is None
            maker = _Computed(place, makers[0].given if is_direct else None)
            maker.makers = [self.of(tensor) for tensor in real(invocation.tensors)]
        maker.follows_model = place.site.module is not None
        if place.site.module is None and makers:
            maker.follows_model = any(map(follows_model, makers))
            # Fewer rows of other data are how a loop picks its batch.
            counts = maker.follows_model or _has_same_rows(
                invocation.tensors[0], outputs, is_alone=True
            )
            maker.is_reordered = (counts and _reorders(invocation, outputs)) or any(
                is_reordered(source) and _has_same_rows(tensor, outputs, is_alone=len(makers) == 1)
                for tensor, source in zip(invocation.tensors, makers, strict=True)
            )
        elif makers:
            picks = makers[0].state is None and _picks_rows(invocation, outputs)
            maker.is_picked = picks or any(map(is_picked, makers))
        for storage in map(storage_of, outputs):
            if storage is not None:
                self._known[storage] = maker


def _has_same_rows(tensor: Tensor, outputs: list[Tensor], *, is_alone: bool) -> bool:
    """Beside a tensor with more dimensions it is broadcast, along that one's rows."""
    plain = (output for output in outputs if is_plain(output) and is_plain(tensor))
    return any(
        o.shape[:1] == tensor.shape[:1] and (is_alone or o.ndim <= tensor.ndim) for o in plain
    )


def _picks_rows(invocation: Invocation, outputs: list[Tensor]) -> bool:
    """As a model does that sorts its batch by length, or sends tokens to experts."""
    if invocation.name not in ("index", *_REORDERS):
        return False
    has_same_rows = _has_same_rows(invocation.tensors[0], outputs, is_alone=True)
    return not has_same_rows or _reorders(invocation, outputs)


def _reorders(invocation: Invocation, outputs: list[Tensor]) -> bool:
    """Whether it sorts, picks or reduces along dimension 0."""
    first, name = invocation.tensors[0], invocation.name
    if not is_plain(first) or not first.ndim:
        return False
    if name == "index":
        rows = invocation.args[1][0]
        if rows is None or rows.dtype == torch.bool:
            return False  # unless it keeps every row, the length shows it
        return not torch.equal(rows.flatten(), torch.arange(rows.numel()).to(rows))
    arguments = _torch.arguments_of(invocation.operator, invocation.args, invocation.kwargs)
    dims = flat([value for key, value, _ in arguments if key in ("dim", "dims")])
    dims = [-1] if name in ("sort", "topk") and None in dims else dims
    if not any(dim in (0, -first.ndim) for dim in dims):
        return False
    return name in _REORDERS or any(is_plain(t) and t.ndim < first.ndim for t in outputs)
