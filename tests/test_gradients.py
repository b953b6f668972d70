"""nancheck.unscale_ and nancheck.clip_grad_norm_."""

import math

import pytest
import torch
from reference import BITS, FLOATS, expected, freed, random_bits, spoiled
from torch import nn

import nancheck

pytestmark = pytest.mark.usefixtures("backend")
TYPES = FLOATS[2:]


def unscale(grads, factor, found=0.0):
    found_inf = torch.tensor(found)
    return nancheck.unscale_(grads, found_inf, torch.tensor(factor)), found_inf.item()


def assert_same_bits(actual, wanted):
    assert torch.equal(actual.isnan(), wanted.isnan())
    bits = [t.masked_fill(t.isnan(), 0).view(BITS[t.dtype.itemsize]) for t in (actual, wanted)]
    assert torch.equal(*bits)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("factor", [2.0**-16, 1 / 3, 1 / 1000, 1.0, 2.0**14, 0.0, math.inf])
def test_products_are_torchs_for_every_bit_pattern(dtype, factor):
    small = dtype.itemsize == 2
    ours = torch.arange(65536).to(torch.int16).view(dtype) if small else random_bits(50_001, dtype)
    theirs = ours.to("cpu", copy=True)  # torch's CUDA kernel has no bfloat16
    unscale([ours], factor)
    torch._amp_foreach_non_finite_check_and_unscale_(
        [theirs], torch.zeros((), device="cpu"), torch.tensor(factor, device="cpu")
    )
    assert_same_bits(ours.cpu(), theirs)


def test_one_list_of_every_kind():
    padded = spoiled(40, 50)
    untouched = padded[:, 0].clone()
    grads = [spoiled(n, dtype=dtype) for dtype in TYPES for n in (0, 1, 33, 300_000)]
    grads += [spoiled(2, 8, 5, 5).to(memory_format=torch.channels_last), padded[:, 1:]]
    grads += [torch.sparse_coo_tensor([[0, 3, 3]], [1.0, 2.0, 6.0], (5,), check_invariants=True)]
    wanted = [gradient.to_dense() * 0.25 for gradient in grads]
    records, found = unscale(grads, 0.25)
    assert found == 1
    for gradient, right, record in zip(grads, wanted, records.tolist(), strict=True):
        assert_same_bits(gradient.to_dense(), right)
        assert record == list(expected(right).values())
    assert_same_bits(padded[:, 0], untouched)


@pytest.mark.parametrize(
    ("value", "factor", "before", "after"),
    [(1, 0.5, 0, 0), (1, 0.5, 1, 1), (math.nan, 1, 0, 1), (-math.inf, 0.5, 1, 1), (3e38, 4, 0, 1)],
)
def test_found_inf_is_set_and_never_cleared(value, factor, before, after):
    grads = [torch.ones(3), torch.full((3,), float(value))]
    assert unscale(grads, float(factor), float(before))[1] == after


@pytest.mark.cpu_only
def test_a_write_is_seen_by_autograd_and_a_check_only_reads():
    gradient = torch.ones(5)
    unscale([gradient], 1.0)
    assert gradient._version == 0
    unscale([gradient], 0.5)
    assert gradient._version > 0


def test_shared_memory():
    shared, original = torch.ones(1_000_000), torch.ones(100)
    lazy = original._lazy_clone()
    unscale([shared, shared, lazy], 0.5)
    assert (shared.unique().item(), lazy.unique().item(), original.unique().item()) == (
        0.25,
        0.5,
        1,
    )


def test_no_gradients():
    records, found = unscale([], 0.5)
    assert (records.shape, found) == ((0, 11), 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: None, "must be a float16.* got a NoneType"),
        (lambda: torch.ones(2, dtype=torch.int64), "must be a float16.* got a torch.int64"),
        (lambda: torch.ones(2, device="meta"), "meta"),
        (lambda: torch.ones(1).expand(3), "share memory"),
        (freed, "freed"),
    ],
)
def test_a_bad_gradient_is_named_before_any_is_changed(make, message):
    first = torch.ones(3)
    with pytest.raises(
        (TypeError, ValueError), match=rf"nancheck\.unscale_: .*grads\[1\].*{message}"
    ):
        unscale([first, make()], 0.5)
    assert first.tolist() == [1, 1, 1]


def test_bad_flags_are_named():
    with pytest.raises(
        TypeError, match="`inv_scale` must be a floating-point tensor of one element"
    ):
        nancheck.unscale_([], torch.zeros(()), 0.5)


def holding(*grads):
    parameters = [nn.Parameter(torch.zeros(g.shape, dtype=g.dtype)) for g in grads]
    for parameter, gradient in zip(parameters, grads, strict=True):
        parameter.grad = gradient.clone()
    return parameters


@pytest.mark.parametrize("norm_type", [2, 1, 3.5, "inf"])
@pytest.mark.parametrize("max_norm", [0.0, 0.5, 1e6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=str)
def test_clipping_agrees_with_torch(norm_type, max_norm, dtype):
    grads = [torch.randn(shape, dtype=dtype) for shape in [(), (7,), (30, 40)]]
    ours, theirs = holding(*grads), holding(*grads)
    total = nancheck.clip_grad_norm_(
        iter([*ours, nn.Parameter(torch.ones(1))]), max_norm, norm_type
    )
    torch.testing.assert_close(total, nn.utils.clip_grad_norm_(theirs, max_norm, norm_type))
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs])


@pytest.mark.parametrize(
    ("value", "dtype"), [(60000, torch.float16), (1e30, torch.bfloat16), (1e30, torch.float32)]
)
@pytest.mark.parametrize("max_norm", [100.0, math.inf])
def test_a_norm_that_overflows_torchs_makes_no_nan(value, dtype, max_norm):
    (parameter,) = holding(torch.full((100,), value, dtype=dtype))
    norm = nancheck.clip_grad_norm_(parameter, max_norm)
    assert norm.item() == pytest.approx(10 * value, rel=0.01)
    wanted = 10 if max_norm == 100 else value
    assert parameter.grad.tolist() == pytest.approx([wanted] * 100, rel=0.01)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("norm_type", [2, 1, math.inf])
def test_a_nonfinite_gradient_shows_in_the_norm_and_spoils_no_other(bad, norm_type):
    parameters = holding(torch.tensor([3.0, 4.0]), torch.tensor([bad, 1.0]))
    assert str(nancheck.clip_grad_norm_(parameters, 1.0, norm_type).item()) == str(bad)
    assert (parameters[0].grad.tolist(), parameters[1].grad[1]) == ([3, 4], 1)
    with pytest.raises(RuntimeError, match="non-finite"):
        nancheck.clip_grad_norm_(parameters, 1.0, norm_type, error_if_nonfinite=True)


@pytest.mark.cpu_only
def test_nothing_to_clip_writes_nothing():
    (parameter,) = holding(torch.tensor([3.0, 4.0]))
    assert nancheck.clip_grad_norm_([parameter], 10) == pytest.approx(5)
    assert parameter.grad._version == 0
    assert nancheck.clip_grad_norm_([], 10) == 0


def test_sparse_gradients_are_clipped_by_their_sum():
    embedding = nn.Embedding(5, 1, sparse=True)
    embedding(torch.tensor([1, 1, 1, 2, 2, 2, 2])).sum().backward()
    assert nancheck.clip_grad_norm_(embedding.parameters(), 1.0).item() == pytest.approx(5)
    assert embedding.weight.grad.to_dense()[1:3, 0].tolist() == pytest.approx([0.6, 0.8])


@pytest.mark.parametrize("max_norm", [-1, math.nan, None, "high"])
def test_a_wrong_limit_is_named(max_norm):
    with pytest.raises(ValueError, match="`max_norm` must be a number of at least 0"):
        nancheck.clip_grad_norm_([], max_norm)
