"""nancheck.check."""

from typing import TypeVar

import torch
from torch import Tensor

from nancheck import _torch
from nancheck._hooks.compiled import record_check
from nancheck._refusals import refusal

Checked = TypeVar("Checked", bound=Tensor)


def check(tensor: Checked, name: str) -> Checked:
    """Record a tensor's range under a name, and return the tensor itself.

    The record appears in the report if this step has an incident. A non-finite value is no incident
    by itself, and with no model watched this does nothing. It never waits for the device.
    """
    if not isinstance(tensor, Tensor):
        raise refusal("nancheck.check", "tensor", "a tensor", tensor)
    if not isinstance(name, str):
        raise refusal("nancheck.check", "name", "a string", name)
    if not torch.compiler.is_compiling():
        record_check(tensor, name)
    elif _torch.graph_takes_effects():
        torch.ops.nancheck.check(tensor.detach(), name)
    return tensor
