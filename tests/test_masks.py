"""What counts as a mask."""

import math

import pytest
import torch

from nancheck import _masks, stats

INF, NAN = math.inf, math.nan
HALF, SINGLE = torch.finfo(torch.float16), torch.finfo(torch.float32)


def stats_of(*values):
    return stats(torch.tensor(values, dtype=torch.float32))


@pytest.mark.parametrize(
    ("values", "anywhere", "stored", "over_data"),
    [
        ((0, -INF), True, True, True),
        ((0, INF), False, True, False),
        ((3, -INF), False, False, True),
        ((0, NAN), False, False, False),
    ],
)
def test_infinite_fills(values, anywhere, stored, over_data):
    found = stats_of(*values)
    assert _masks.is_mask(found) == anywhere
    assert _masks.is_mask(found, stored=True) == stored
    assert _masks.is_mask(found, over_data=True) == over_data
    assert _masks.is_spoiled(found) != over_data


def test_a_scalar_is_not_masked():
    assert _masks.may_be_masked(stats_of(3, -INF))
    assert not _masks.may_be_masked(stats_of(-INF))


def test_minus_inf_beside_huge_values_is_an_overflow():
    assert _masks.has_overflowed(stats_of(-45000, -INF))
    assert not _masks.has_overflowed(stats_of(3, -1e4, -INF))


@pytest.mark.parametrize(
    ("values", "op", "constants", "expected"),
    [
        ((0, -1e4), "", [], True),
        ((3, SINGLE.min), "", [], True),
        ((3, -45000), "", [], False),
        ((3, -45000), "masked_fill", [-45000], True),
        ((0, -1e9), "mul", [-1e9], True),
        ((-1e9, -2e9), "mul", [-1e9], False),
        ((0, -45000), "mm", [], False),
    ],
)
def test_finite_fills(values, op, constants, expected):
    assert _masks.holds_fill(stats_of(*values), _masks.HUGE * HALF.max, op, constants) == expected


@pytest.mark.parametrize(
    ("values", "dtype", "factor", "expected"),
    [
        ((3, SINGLE.min), torch.float32, 1, True),
        ((3, -1e12), torch.float32, 1, True),
        ((-1e9, -1e9), torch.float32, 1, True),
        ((3, HALF.min), torch.float16, 2, True),
        ((0, -4e4), torch.float16, 2, True),
        ((0, 1), torch.float16, -1e9, True),
        ((1, 1), torch.float16, -1e9, True),
        ((3e4, -1e5), torch.float32, 1, False),
        ((1, -100), torch.float16, 1000, False),
        ((1, -4e4), torch.float16, 2, False),
        ((1, 2), torch.float16, -1e9, False),
        ((HALF.max, HALF.min), torch.float16, 2, False),
    ],
)
def test_a_fill_that_overflows_float16(values, dtype, factor, expected):
    x = torch.tensor(values, dtype=dtype)
    result = stats((x.float() * factor).half()), torch.float16
    assert result[0].nonfinite
    assert _masks.fill_overflowed([(stats(x), dtype)], [factor], result) == expected
