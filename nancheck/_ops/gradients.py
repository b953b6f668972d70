"""One pass over a list of gradients: multiply them if asked, and record them.

A `coarse` record from the plain-torch path has only what `plain.coarse_records` gives.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nancheck import _torch
from nancheck._ops import cuda, native, plain, scan
from nancheck._ops.pieces import local_shards, pieces_of
from nancheck._ops.record import ABSMAX, FIELDS, NAN, NONFINITE, Records
from nancheck._ops.table import foreach_groups, on_host


def measure(grads: Sequence[Tensor], device: torch.device, *, coarse: bool) -> Tensor:
    """Return one row for each gradient, on `device`. Of a DTensor, it describes the local shard."""
    array, grads = np.empty((len(grads), FIELDS)), local_shards(grads)
    parts, rest = cuda.records_of(grads, native.rows(array).write_many(0, grads))
    return _assembled(array, parts + _plain_parts(grads, rest, coarse), device)


def multiply_(
    grads: Sequence[Tensor],
    factor: Tensor,
    device: torch.device,
    *,
    coarse: bool,
    known: Tensor | None = None,
) -> Tensor:
    """Return the records of the products. The kernels only read if the factor is 1.

    With the gradients' present records as `known`, a GPU then does not even read.
    """
    factor = factor.reshape(())
    number = float(factor.item()) if on_host(factor) else None
    if number == 1:
        return measure(grads, device, coarse=coarse)
    array, declined = np.empty((len(grads), FIELDS)), list(range(len(grads)))
    if any(map(on_host, grads)):
        declined = native.rows(array).scale_many(grads, factor.item())
    parts, rest = cuda.records_of(grads, declined, factor if number is None else number, known)
    groups, others = foreach_groups(grads, rest)
    for indices in groups:
        members = [grads[index] for index in indices]
        is_listed_twice = len(set(map(id, members))) < len(members)  # one launch would race
        for together in [[member] for member in members] if is_listed_twice else [members]:
            plain.scale_([gradient.detach() for gradient in together], factor)
    for index in others:
        for values in _stored_values(grads[index].detach()):
            plain.scale_([values], factor)
    torch.autograd.graph.increment_version(grads)  # a raw write does not
    return _assembled(array, parts + _plain_parts(grads, rest, coarse), device)


def unscale_(
    grads: Sequence[Tensor], found_inf: Tensor, inv_scale: Tensor, *, coarse: bool
) -> Tensor:
    """Judging the product, not the factor as torch does, also catches an overflow made here."""
    records = multiply_(grads, inv_scale, found_inf.device, coarse=coarse)
    found_inf.masked_fill_(records[:, NONFINITE].any(), 1.0)
    return records


def total_norm(records: Tensor, *, largest: bool = False) -> Tensor:
    """The L2 norm, or the largest magnitude."""
    if not len(records):
        return records.new_zeros(())
    finite = records[:, ABSMAX].max() if largest else plain.total_norm(records)
    return unless_spoiled(finite, records.amax(0))


def unless_spoiled(norms: Tensor, records: Tensor) -> Tensor:
    """Like torch's, a gradient's norm is NaN or inf if the gradient holds one."""
    spoiled = torch.where(records[..., NAN] > 0, math.nan, math.inf)
    return torch.where(records[..., NONFINITE] > 0, spoiled, norms)


def _stored_values(gradient: Tensor) -> list[Tensor]:
    if gradient.is_sparse:
        return [_torch.stored_values(gradient)]
    if gradient.layout != torch.strided:
        return [gradient.values()]
    return [piece.values for piece in pieces_of(gradient)]


def _plain_parts(grads: Sequence[Tensor], indices: list[int], coarse: bool) -> list[cuda.Part]:
    groups, others = foreach_groups(grads, indices) if coarse else ([], indices)
    parts = [(group, plain.coarse_records([grads[i].detach() for i in group])) for group in groups]
    return parts + [([index], scan.record_of(grads[index])[None]) for index in others]


def _assembled(array: Records, parts: list[cuda.Part], device: torch.device) -> Tensor:
    """The CPU kernel's rows, overridden by each part in turn. Indexing by a list would wait."""
    dtype, records = plain.record_dtype(device), torch.from_numpy(array)
    if not parts:
        return records.to(device, dtype)
    if len(parts) == 1 and len(parts[0][0]) == len(array):
        return parts[0][1].to(device, dtype)
    rows: dict[int, Tensor] = {}
    for indices, found in parts:
        rows.update(zip(indices, found.to(device, dtype).unbind(), strict=True))
    if len(rows) < len(array):
        records = records.to(device, dtype)
    return torch.stack([rows[i] if i in rows else records[i] for i in range(len(array))])
