"""nancheck.grad_norm."""

import math

import torch
from torch import Tensor, nn

from nancheck import _torch
from nancheck._gradients import as_users_norm, records_give_norm
from nancheck._ops import gradients
from nancheck._ops.record import ABSMAX, NORM
from nancheck._refusals import expect, refusal


@_torch.never_compiled
def grad_norm(
    module: nn.Module, norm_type: float | int | str, group_separator: str = "/"
) -> dict[str, Tensor]:
    """The norm of each parameter's gradient, and their total, under Lightning's keys.

    Orders 2 and inf take one fused pass, which cannot overflow on the way. A norm is NaN or inf
    only if its gradient holds one. Nothing waits for the device.
    """
    expect("nancheck.grad_norm", "module", "a torch.nn.Module", module, nn.Module)
    order = _checked_order(norm_type)
    with _torch.without_torch_function(), torch.no_grad():
        named = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
        if not named:
            return {}
        grads = list(named.values())
        norms = _norms(grads, order)
        values = as_users_norm(torch.cat([norms, _norm(norms, order)[None]]), grads).unbind()
    keys = [f"grad_{order}_norm{group_separator}{name}" for name in named]
    return dict(zip([*keys, f"grad_{order}_norm_total"], values, strict=True))


def _checked_order(norm_type: float | int | str) -> float:
    try:
        order = float(norm_type)
    except (TypeError, ValueError):
        order = math.nan
    if not order > 0:
        accepted = "a positive number or 'inf'"
        raise refusal("nancheck.grad_norm", "norm_type", accepted, norm_type, ValueError)
    return order


def _norms(grads: list[Tensor], order: float) -> Tensor:
    device = grads[0].device
    if not records_give_norm(grads, order) or _torch.any_dtensor(grads):
        return torch.stack([_norm(gradient, order).to(device) for gradient in grads])
    records = gradients.measure(grads, device, coarse=True)
    return gradients.unless_spoiled(records[:, NORM if order == 2 else ABSMAX], records)


def _norm(values: Tensor, order: float) -> Tensor:
    """Of the values over their largest magnitude, whose powers cannot overflow."""
    if _torch.is_dtensor(values):
        whole: Tensor = torch.linalg.vector_norm(values, order).full_tensor()
        return whole
    if values.layout != torch.strided:
        values = (values.coalesce() if values.is_sparse else values).values()
    sizes = values.to(torch.promote_types(values.dtype, torch.float32)).abs()
    if not sizes.numel():
        return sizes.new_zeros(())
    largest = sizes.max()
    scaled = largest * torch.linalg.vector_norm(sizes / largest, order)
    return torch.where(largest.isfinite() & (largest > 0), scaled, largest)
