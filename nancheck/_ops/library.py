"""Registers torch.ops.nancheck. Library.impl costs a fifth of what custom_op does per call."""

import torch
from torch import Tensor

from nancheck import _torch
from nancheck._ops import plain, scan
from nancheck._ops.record import FIELDS

_library = torch.library.Library("nancheck", "DEF")


def _stats_without_gradient(tensor: Tensor) -> Tensor:
    with _torch.below_autograd():
        record: Tensor = torch.ops.nancheck.stats.default(tensor)
    return record


def _fake_stats(tensor: Tensor) -> Tensor:
    return torch.empty(FIELDS, dtype=plain.record_dtype(tensor.device), device=tensor.device)


_library.define("stats(Tensor tensor) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
_library.impl("stats", _torch.never_compiled(scan.record_of), "CompositeExplicitAutograd")
_library.impl("stats", _stats_without_gradient, "Autograd")
torch.library.register_fake("nancheck::stats", _fake_stats, lib=_library)
