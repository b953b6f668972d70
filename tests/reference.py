"""The record, worked out with numpy and Python's own arithmetic."""

import dataclasses
import math

import numpy as np
import pytest
import torch

FLOATS = [
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
]
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def expected(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg().cpu()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    values = tensor.to(torch.float64).numpy().ravel()
    finite = values[np.isfinite(values)]
    magnitudes = np.abs(finite)
    return {
        "min": finite.min(initial=math.inf),
        "max": finite.max(initial=-math.inf),
        "absmax": magnitudes.max(initial=0.0),
        "nonfinite": values.size - finite.size,
        "nan": np.isnan(values).sum(),
        "posinf": np.isposinf(values).sum(),
        "neginf": np.isneginf(values).sum(),
        "zeros": (values == 0).sum(),
        "absmin": magnitudes[magnitudes > 0].min(initial=math.inf),
        "norm": pytest.approx(math.hypot(*finite.tolist()), rel=1e-4, abs=5e-324),
        "numel": values.size,
    }


def assert_describes(stats, tensor):
    assert dataclasses.asdict(stats) == expected(tensor)


def random_bits(count, dtype):
    """Any bit pattern is as likely as any other: subnormals, NaN payloads and all."""
    return torch.randint(256, (count * dtype.itemsize,), dtype=torch.uint8).view(dtype)


def spoiled(*shape, dtype=torch.float32):
    """Ordinary values, with some zeros and non-finite ones."""
    values, dice = torch.randn(shape), torch.randint(40, shape)
    for face, special in enumerate((0.0, -0.0, math.nan, math.inf, -math.inf)):
        values[dice == face] = special
    return values.to(dtype)


def freed(offset=0):
    tensor = torch.ones(100)[offset:]
    tensor.untyped_storage().resize_(0)
    return tensor
