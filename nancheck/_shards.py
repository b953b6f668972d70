"""Gradients that are DTensors: each rank measures its shards, and the ranks add up."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from nancheck import _torch
from nancheck._ops.record import NAN, NONFINITE, NORM, Records


def split_dims(gradient: Any) -> tuple[int, ...]:
    return tuple(dim for dim, place in enumerate(gradient.placements) if not place.is_replicate())


def are_measurable(grads: Sequence[Any]) -> bool:
    """A partial sum says nothing about the whole."""
    return not any(p.is_partial() for g in grads if _torch.is_dtensor(g) for p in g.placements)


def shares(grads: Sequence[Any], ranks: int) -> Records:
    """Weights with which a sum over all ranks counts every element once."""
    parts = [
        math.prod(map(g.device_mesh.size, split_dims(g))) if _torch.is_dtensor(g) else 1
        for g in grads
    ]
    return np.array([count / ranks for count in parts])


def total_norm(grads: Sequence[Any], records: Tensor, overflowed: Tensor | None = None) -> Tensor:
    """The L2 norm of the whole gradients, NaN or inf if one is, and the same on every rank.

    `records` are of this rank's parts, and `overflowed` marks rows to count as inf. It takes one
    all-reduce for each dimension of a mesh, and never waits for the device.
    """
    bad = records[:, NONFINITE] > 0 if overflowed is None else overflowed
    squares = records[:, NORM].square().masked_fill(bad, math.inf)
    squares.masked_fill_(records[:, NAN] > 0, math.nan)
    alike: dict[Any, list[int]] = defaultdict(list)
    for index, g in enumerate(grads):
        alike[(g.device_mesh, split_dims(g)) if _torch.is_dtensor(g) else (None, ())].append(index)
    total = squares.new_zeros(())
    for (mesh, dims), indices in alike.items():
        part = (squares if len(alike) == 1 else torch.stack([squares[i] for i in indices])).sum()
        # Replicas take part too, so that ranks agree even if one of them was written to.
        for dim in range(0 if mesh is None else mesh.ndim):
            part = part.to(mesh.device_type) / (1 if dim in dims else mesh.size(dim))
            distributed.all_reduce(part, group=mesh.get_group(dim))
        total += part.to(total.device)
    return total.sqrt()


def like_torchs_norm(total: Tensor, grads: Sequence[Any]) -> Tensor:
    """Torch returns a DTensor, on which callers go on to call `full_tensor`."""
    gradient = next(filter(_torch.is_dtensor, grads))
    replicated: Tensor = type(gradient).from_local(total, gradient.device_mesh)
    return replicated
