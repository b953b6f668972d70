"""One pass over a list of gradients: multiply them if asked, and record them.

A `coarse` record from the plain-torch path has only what `plain.coarse_records` gives.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nancheck import _torch
from nancheck._ops import native, plain, scan
from nancheck._ops.pieces import pieces_of
from nancheck._ops.record import ABSMAX, FIELDS, NAN, NONFINITE
from nancheck._ops.table import foreach_groups, on_host


def measure(grads: Sequence[Tensor], device: torch.device, *, coarse: bool) -> Tensor:
    """Return one row for each gradient, on `device`."""
    array = np.empty((len(grads), FIELDS))
    declined = native.rows(array).write_many(0, grads)
    return _completed(array, grads, declined, device, coarse)


def multiply_(
    grads: Sequence[Tensor], factor: Tensor, device: torch.device, *, coarse: bool
) -> Tensor:
    """Return the records of the products. A factor of 1 that is known to the host only reads."""
    factor = factor.reshape(())
    if on_host(factor) and factor.item() == 1:
        return measure(grads, device, coarse=coarse)
    array = np.empty((len(grads), FIELDS))
    rows = native.rows(array)
    on_cpu = any(gradient.is_cpu for gradient in grads)
    declined = rows.scale_many(grads, factor.item()) if on_cpu else list(range(len(grads)))
    groups, others = foreach_groups(grads, declined)
    for indices in groups:
        plain.scale_([grads[index].detach() for index in indices], factor)
    for index in others:
        for values in _stored_values(grads[index].detach()):
            plain.scale_([values], factor)
    torch.autograd.graph.increment_version(grads)  # a raw write does not
    return _completed(array, grads, declined, device, coarse)


def unscale_(
    grads: Sequence[Tensor], found_inf: Tensor, inv_scale: Tensor, *, coarse: bool
) -> Tensor:
    """Judging the product, not the factor as torch does, also catches an overflow made here."""
    records = multiply_(grads, inv_scale, found_inf.device, coarse=coarse)
    found_inf.masked_fill_(records[:, NONFINITE].any(), 1.0)
    return records


def total_norm(records: Tensor, *, largest: bool = False) -> Tensor:
    """The L2 norm, or the largest magnitude. Like torch's, it is NaN or inf if a gradient is."""
    if not len(records):
        return records.new_zeros(())
    finite = records[:, ABSMAX].max() if largest else plain.total_norm(records)
    spoiled = torch.where(records[:, NAN].any(), math.nan, math.inf)
    return torch.where(records[:, NONFINITE].any(), spoiled, finite)


def _stored_values(gradient: Tensor) -> list[Tensor]:
    if gradient.is_sparse:
        return [_torch.stored_values(gradient)]
    if gradient.layout != torch.strided:
        return [gradient.values()]
    return [piece.values for piece in pieces_of(gradient)]


def _completed(
    array: np.ndarray,
    grads: Sequence[Tensor],
    declined: list[int],
    device: torch.device,
    coarse: bool,
) -> Tensor:
    """Add the rows that the kernel declined."""
    dtype = plain.record_dtype(device)
    records = torch.from_numpy(array)
    if not declined:
        return records.to(device, dtype)
    rows: dict[int, Tensor] = {}
    groups, others = foreach_groups(grads, declined) if coarse else ([], declined)
    for indices in groups:
        found = plain.coarse_records([grads[index].detach() for index in indices], with_norm=True)
        rows.update(zip(indices, found.to(device, dtype).unbind(), strict=True))
    for index in others:
        rows[index] = scan.record_of(grads[index]).to(device, dtype)
    if len(rows) < len(grads):
        records = records.to(device, dtype)
    return torch.stack([rows[i] if i in rows else records[i] for i in range(len(grads))])
