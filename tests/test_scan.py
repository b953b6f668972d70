"""Every back end against the reference, on values and layouts."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from reference import BITS, FLOATS, assert_describes, expected, random_bits, spoiled

import nancheck
from nancheck._ops import plain

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("backend")]
all_floats = pytest.mark.parametrize("dtype", FLOATS, ids=str)
quick = settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])


def every_pattern(dtype):
    return torch.arange(256**dtype.itemsize).to(BITS[dtype.itemsize]).view(dtype)


@pytest.mark.parametrize("dtype", FLOATS[:4], ids=str)
def test_every_bit_pattern(dtype, backend):
    patterns = every_pattern(dtype)
    assert_describes(nancheck.stats(patterns), patterns)
    if "torch" in backend or "emulated" in backend:
        patterns = patterns[::61]  # a hundred times slower per call
    alone = nancheck.stats(list(patterns.split(1)))
    for value, found in zip(patterns.double().tolist(), alone, strict=True):
        size = abs(value) if math.isfinite(value) else 0
        low, high = (value, value) if math.isfinite(value) else (math.inf, -math.inf)
        assert (found.min, found.max, found.absmax) == (low, high, size)
        assert (found.absmin, found.zeros) == (size or math.inf, value == 0)
        assert (found.nan, found.posinf) == (math.isnan(value), value == math.inf)
        assert (found.neginf, found.nonfinite) == (value == -math.inf, not math.isfinite(value))
        assert math.isclose(found.norm, size, rel_tol=1e-6)


@all_floats
def test_every_short_length_at_every_offset(dtype):
    values = spoiled(400, dtype=dtype)
    for length in range(300):
        view = values[length % 67 :][:length]
        assert_describes(nancheck.stats(view), view)


@all_floats
@pytest.mark.parametrize("boundary", [32 * 1024, 256 * 1024, 512 * 1024])
def test_lengths_around_blocks_and_chunks(dtype, boundary):
    for extra in (-1, 0, 1):
        values = torch.rand(boundary // dtype.itemsize + extra)
        values[0], values[-1] = -3.0, math.nan
        assert_describes(nancheck.stats(values.to(dtype)), values.to(dtype))


@all_floats
@pytest.mark.parametrize("odd", [0.0, -0.0, -0.125, math.nan])
def test_one_odd_element_in_each_stretch_of_a_block(dtype, odd):
    stretch = 4096 // dtype.itemsize
    for position in (0, stretch - 1, 3 * stretch + 5, 8 * stretch - 1, 9 * stretch + 1):
        values = torch.rand(9 * stretch + 2) + 1
        values[position], values[2 * stretch] = odd, 0.5
        assert_describes(nancheck.stats(values.to(dtype)), values.to(dtype))


@all_floats
def test_one_bad_element_is_found_at_any_position(dtype):
    rows = torch.ones(260, 260).fill_diagonal_(math.nan).to(dtype)
    assert {(s.nan, s.min, s.max) for s in nancheck.stats(list(rows))} == {(1, 1.0, 1.0)}


@all_floats
@pytest.mark.cpu_only
def test_addresses_that_split_an_element(dtype):
    values = spoiled(5000, dtype=dtype)
    for offset in (1, 3, 7):
        memory = bytearray(offset) + values.view(torch.uint8).numpy().tobytes()
        shifted = torch.frombuffer(memory, dtype=dtype, offset=offset)
        assert_describes(nancheck.stats(shifted), values)


@all_floats
@pytest.mark.parametrize("fill", [0.0, -0.0, 1.5, -1.5, math.nan, math.inf, -math.inf])
def test_constant_tensors_wrap_no_counter(dtype, fill):
    values = torch.full((70_001,), fill).to(dtype)
    assert_describes(nancheck.stats(values), values)


@pytest.mark.parametrize("values", [[-2, -1], [-2, 0], [-2, -0.0], [0, 3], [-0.0, 3], [2, 3]])
def test_extrema_with_one_sign(values):
    tensor = torch.tensor(values, dtype=torch.float16)
    assert_describes(nancheck.stats(tensor), tensor)


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_norm_at_every_magnitude(dtype):
    limits = torch.finfo(dtype)
    lowest = int(math.log2(limits.tiny * limits.eps))
    highest = int(math.log2(limits.max)) - (6 if dtype == torch.float64 else 1)
    for exponent in [*range(lowest, highest, 1 + (highest - lowest) // 300), highest]:
        values = ((torch.rand(300, dtype=torch.float64) - 0.5) * 2.0**exponent).to(dtype)
        assert_describes(nancheck.stats(values), values)


def test_norm_of_a_long_sum_does_not_drift():
    assert nancheck.stats(torch.full((2**23,), 0.1)).norm == pytest.approx(0.1 * 2**11.5, rel=1e-4)


@quick
@given(st.sampled_from(FLOATS[:5]), st.integers(1, 40_000), st.integers(0, 2**31))
def test_random_bits(dtype, count, seed):
    torch.manual_seed(seed)
    values = random_bits(count, dtype)
    assert_describes(nancheck.stats(values), values)


@quick
@given(
    st.sampled_from([*FLOATS, torch.complex64]),
    st.lists(st.tuples(st.integers(0, 9), st.sampled_from([0, 1, 2, 3, 9, 27, 81])), max_size=5),
    st.integers(0, 50),
)
def test_any_strides_overlapping_ones_too(dtype, dims, offset):
    memory = spoiled(4000, dtype=dtype)
    view = memory.as_strided([size for size, _ in dims], [stride for _, stride in dims], offset)
    assert_describes(nancheck.stats(view), view)


MODEL_VIEWS = {
    "heads": lambda x: x.view(4, 40, 12, -1).transpose(1, 2),
    "channels_last": lambda x: x.view(4, 40, 48, -1).permute(0, 3, 1, 2),
    "qkv": lambda x: x.chunk(3, dim=-1)[1],
    "shifted_logits": lambda x: x[:, :-1],
    "first_token": lambda x: x[:, 0],
    "rotary_pairs": lambda x: x[..., 1::2],
    "cropped": lambda x: x.view(4, 40, 48, -1)[:, 1:, 2:-2, 3:],
    "repeated_heads": lambda x: x[:, None, :3].expand(4, 5, 3, -1),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("view", MODEL_VIEWS)
def test_the_views_of_models_take_the_fast_path(view, dtype, backend, monkeypatch):
    if "torch" not in backend:
        monkeypatch.delattr(plain, "slices")
    tensor = MODEL_VIEWS[view](spoiled(4, 40, 3 * 1024, dtype=dtype))
    assert_describes(nancheck.stats(tensor), tensor)


def test_more_dimensions_than_the_kernel_takes():
    tensor = spoiled(*[3] * 10)[(slice(0, 2),) * 10]
    assert_describes(nancheck.stats(tensor), tensor)


def test_the_op_returns_the_same_record():
    tensor = spoiled(1000).requires_grad_()
    record = torch.ops.nancheck.stats(tensor)
    assert (record.dtype, record.requires_grad) == (torch.float64, False)
    assert record.tolist() == list(expected(tensor).values())
