"""nancheck.stats."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

from nancheck import _shards, _torch
from nancheck._ops import cuda, native, plain, scan
from nancheck._ops.pieces import Piece, UnreadableError, pieces_of
from nancheck._ops.record import FIELDS, Stats, from_row

Key = TypeVar("Key")

# Beyond this, a float64 no longer holds every integer.
_EXACT = 2**53


@overload
def stats(tensor: Tensor) -> Stats: ...
@overload
def stats(tensor: Mapping[Key, Tensor]) -> dict[Key, Stats]: ...
@overload
def stats(tensor: Sequence[Tensor]) -> list[Stats]: ...
def stats(tensor: Any) -> Any:
    """Measure a tensor in one pass over its memory.

    A list, tuple or iterator of tensors gives a list, and a dict gives a dict; their tensors share
    one call of the kernel. This waits for the device, which `torch.ops.nancheck.stats` does not.
    Of a DTensor it describes the whole, so every rank of its mesh must make the call.
    """
    if isinstance(tensor, Tensor):
        return _measure_one(tensor)
    if isinstance(tensor, Mapping):
        return dict(zip(tensor, _measure(list(tensor.values()), list(tensor)), strict=True))
    if isinstance(tensor, list | tuple | Iterator | torch.nn.ParameterList):
        tensors = list(tensor)
        return _measure(tensors, range(len(tensors)))
    raise TypeError(
        "nancheck.stats: expected a tensor, or a list or dict of tensors; "
        f"got {type(tensor).__name__}"
    )


@_torch.never_compiled
def _measure_one(tensor: Tensor) -> Stats:
    """The general way takes as long as the scan of half a mebibyte."""
    return native.measure(tensor) or _measure([tensor], None)[0]


@_torch.never_compiled
def _measure(tensors: list[Any], keys: Sequence[object] | None) -> list[Stats]:
    measured = _measure_here([_own_part(t) if _torch.is_dtensor(t) else t for t in tensors], keys)
    return [
        _with_other_shards(found, tensor) if _torch.is_dtensor(tensor) else found
        for found, tensor in zip(measured, tensors, strict=True)
    ]


def _own_part(dtensor: Any) -> Any:
    """A partial sum says nothing about the whole, so only that is gathered."""
    measurable = _shards.are_measurable([dtensor])
    part = _torch.local_shard(dtensor) if measurable else dtensor.full_tensor()
    return part.wait() if hasattr(part, "wait") else part  # a collective may still be filling it


def _with_other_shards(found: Stats, dtensor: Any) -> Stats:
    mesh = dtensor.device_mesh
    if not _shards.are_measurable([dtensor]) or mesh.get_coordinate() is None:
        return found
    for dim in _shards.split_dims(dtensor):
        shards = [found] * mesh.size(dim)
        torch.distributed.all_gather_object(shards, found, mesh.get_group(dim))
        found = _total(shards)
    return found


def _measure_here(tensors: list[Any], keys: Sequence[object] | None) -> list[Stats]:
    array = np.empty((len(tensors), FIELDS))
    with _torch.without_torch_function():
        on_gpus, declined = cuda.records_of(tensors, native.rows(array).write_many(0, tensors))
        for indices, records in on_gpus:
            array[indices] = records.cpu().numpy()
    results = [from_row(row) for row in array.tolist()]
    huge = [index for index, result in enumerate(results) if result.numel >= _EXACT]

    # Start every scan before waiting for any.
    started = {}
    for index in declined + huge:
        what = "the tensor" if keys is None else f"item {keys[index]!r}"
        pieces = _readable_pieces(tensors[index], what)
        with _torch.without_torch_function():
            started[index] = [(piece, scan.values_record(piece.values)) for piece in pieces]
    for index, parts in started.items():
        results[index] = _total([_piece_stats(piece, record) for piece, record in parts])
    return results


def _readable_pieces(tensor: Any, what: str) -> list[Piece]:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"nancheck.stats: {what} must be a tensor; got {type(tensor).__name__}")
    try:
        return pieces_of(tensor)
    except UnreadableError as error:
        raise ValueError(f"nancheck.stats: cannot read {what}: {error}") from None


def _piece_stats(piece: Piece, record: Tensor) -> Stats:
    found = from_row(record.tolist())
    if not piece.values.is_floating_point() and found.numel:
        found = _with_integer_extrema(found, piece.values)
    if piece.negated:
        found = replace(
            found, min=-found.max, max=-found.min, posinf=found.neginf, neginf=found.posinf
        )
    names = ("nonfinite", "nan", "posinf", "neginf", "zeros", "numel")
    counts: dict[str, Any] = {name: getattr(found, name) * piece.copies for name in names}
    return replace(found, norm=found.norm * math.sqrt(piece.copies), **counts)


def _with_integer_extrema(found: Stats, values: Tensor) -> Stats:
    low, high, absmin = int(found.min), int(found.max), found.absmin
    if found.absmax >= (_EXACT if plain.record_dtype(values.device) == torch.float64 else 2**24):
        candidates = [n for part in plain.slices(values) for n in _extreme_integers(part)]
        low, high = min(candidates), max(candidates)
        absmin = min(abs(n) for n in candidates if n)
    absmin = absmin if math.isinf(absmin) else int(absmin)
    return replace(found, min=low, max=high, absmax=max(-low, high), absmin=absmin)


def _extreme_integers(values: Tensor) -> list[int]:
    """The least and greatest of each sign, through numpy: torch cannot order uint64."""
    array = values.cpu().numpy()
    groups = (array[array < 0], array[array == 0], array[array > 0])
    return [int(n) for group in groups if group.size for n in (group.min(), group.max())]


def _total(parts: list[Stats]) -> Stats:
    return Stats(
        min=min((part.min for part in parts), default=math.inf),
        max=max((part.max for part in parts), default=-math.inf),
        absmax=max((part.absmax for part in parts), default=0.0),
        nonfinite=sum(part.nonfinite for part in parts),
        nan=sum(part.nan for part in parts),
        posinf=sum(part.posinf for part in parts),
        neginf=sum(part.neginf for part in parts),
        zeros=sum(part.zeros for part in parts),
        absmin=min((part.absmin for part in parts), default=math.inf),
        norm=math.hypot(*(part.norm for part in parts)),
        numel=sum(part.numel for part in parts),
    )
