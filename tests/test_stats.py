"""nancheck.stats on every kind of tensor, and what the kernel promises beyond the right answer."""

import math
import subprocess
import sys
import threading

import pytest
import torch
from reference import FLOATS, assert_describes, expected, freed, spoiled
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import nancheck
from nancheck._ops.record import NONFINITE, NUMEL
from nancheck._ops.table import Table, read_records

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|experimental|deprecated)")


class Tagged(torch.Tensor):
    pass


def complex_values(dtype=torch.complex64):
    return torch.view_as_complex(spoiled(30, 20, 2)).to(dtype)


DENSE = {
    "0-d": lambda: torch.tensor(-2.5),
    "empty": lambda: torch.empty(3, 0, 2),
    "empty integer": lambda: torch.empty(0, dtype=torch.int64),
    "complex32": lambda: complex_values(torch.complex32),
    "complex128": lambda: complex_values(torch.complex128).T,
    "conjugate": lambda: complex_values().conj(),
    "negative bit": lambda: complex_values().conj().imag,
    "expanded": lambda: spoiled(50, 1).expand(7, 50, 9),
    "expanded integer": lambda: torch.arange(-2, 3).expand(7, 5),
    "bool": lambda: torch.rand(300) < 0.3,
    "uint8": lambda: torch.randint(256, (300,), dtype=torch.uint8),
    "int8": lambda: torch.tensor([-128, 5, 0], dtype=torch.int8),
    "uint16": lambda: torch.tensor([65535, 7], dtype=torch.uint16),
    "int64": lambda: torch.randint(-(10**9), 10**9, (300, 400)).T[1:],
    "e4m3fnuz": lambda: spoiled(300).to(torch.float8_e4m3fnuz),
    "parameter": lambda: torch.nn.Parameter(spoiled(300)),
    "with a graph": lambda: spoiled(300).requires_grad_() * 2,
    "subclass": lambda: spoiled(300).as_subclass(Tagged),
    "inference": torch.inference_mode()(lambda: spoiled(300)),
    "lazy zeros": lambda: torch._efficientzerotensor(5),
}


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("kind", DENSE)
def test_dense_kinds(kind):
    tensor = DENSE[kind]()
    plain = tensor.as_subclass(torch.Tensor).clone()
    assert_describes(nancheck.stats(tensor), plain)
    assert read_records([tensor])[0].tolist() == list(expected(plain).values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.int64], ids=str)
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        lambda x: x.to_sparse(1),
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_sparse_csc,
        lambda x: x.to_sparse_bsr((2, 2)),
    ],
)
def test_sparse_tensors_count_their_implicit_zeros(convert, dtype):
    dense = torch.zeros(6, 8, dtype=dtype)
    dense[1, 2], dense[4, 4] = 3, 7 if dtype == torch.int64 else math.inf
    assert_describes(nancheck.stats(convert(dense)), dense)


def test_sparse_duplicates_are_summed():
    tensor = torch.sparse_coo_tensor(
        [[1, 1, 2, 2]], [3e38, 3e38, 1, -1], (4,), check_invariants=True
    )
    assert_describes(nancheck.stats(tensor), tensor.to_dense())
    assert not tensor.is_coalesced()


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(layout):
    parts = [spoiled(3, 16), spoiled(9, 16)]
    nested = torch.nested.nested_tensor(parts, layout=layout)
    assert_describes(nancheck.stats(nested), torch.cat(parts))


def test_the_gaps_of_a_jagged_tensor_do_not_count():
    padded = torch.tensor([[1.0, 2.0, math.nan], [3.0, math.nan, math.nan]])[..., None]
    nested = torch.nested.narrow(padded, 1, 0, torch.tensor([2, 1]), layout=torch.jagged)
    assert_describes(nancheck.stats(nested), torch.tensor([1.0, 2.0, 3.0]))


def test_quantized_and_mkldnn_tensors():
    values = torch.tensor([-1.0, 0.0, 0.5])
    assert_describes(nancheck.stats(torch.quantize_per_tensor(values, 0.5, 3, torch.qint8)), values)
    assert_describes(nancheck.stats(values.to_mkldnn()), values)


@pytest.mark.parametrize("kind", DENSE)
def test_a_tensor_alone_prints_as_in_a_list(kind):
    tensor = DENSE[kind]()
    assert repr(nancheck.stats(tensor)) == repr(nancheck.stats([tensor])[0])


def test_large_integers_are_exact():
    found = nancheck.stats(torch.tensor([-(2**63), 2**62 + 1, 0, 2**60 + 1]))
    assert (found.min, found.max) == (-(2**63), 2**62 + 1)
    assert (found.absmax, found.absmin) == (2**63, 2**60 + 1)
    assert nancheck.stats(torch.tensor([2**64 - 1], dtype=torch.uint64)).max == 2**64 - 1


def test_counts_are_exact_beyond_float64():
    copies = 2**60 + 1
    found = nancheck.stats(torch.tensor([math.nan, 0.0, 2.0]).expand(copies, 3))
    assert (found.nan, found.zeros, found.numel) == (copies, copies, 3 * copies)
    assert found.norm == pytest.approx(2 * 2**30)


@pytest.mark.slow
def test_more_than_two_to_the_31_elements():
    count = 2**31 + 77
    tensor = torch.zeros(count, dtype=torch.uint8).view(torch.float8_e5m2)
    tensor[-3:] = torch.tensor([-4.0, math.nan, 3.0]).to(tensor.dtype)
    found = nancheck.stats(tensor)
    assert (found.min, found.max, found.nan, found.norm) == (-4, 3, 1, 5)
    assert (found.zeros, found.numel) == (count - 3, count)
    rows = nancheck.stats(tensor.as_strided((2, 40), (count - 40, 1)))
    assert (rows.min, rows.nan, rows.zeros) == (-4, 1, 77)


def test_lists_and_dicts():
    tensors = [spoiled(n, dtype=d) for d in FLOATS for n in (0, 5, 200_000)] + [torch.arange(4)]
    found = nancheck.stats(tensors)
    assert found == [nancheck.stats(tensor) for tensor in tensors]
    assert nancheck.stats(iter(tensors)) == found
    assert nancheck.stats({"a": tensors[1], 3: tensors[2]}) == {"a": found[1], 3: found[2]}
    assert (nancheck.stats([]), nancheck.stats({})) == ([], {})


def shrunk():
    tensor = torch.ones(100)[60:]
    tensor.untyped_storage().resize_(200)
    return tensor


UNREADABLE = {
    "meta": lambda: torch.empty(3, device="meta"),
    "fake": lambda: FakeTensorMode().from_tensor(torch.ones(3)),
    "has 0 bytes": lambda: freed(0),
    "freed": lambda: freed(10),
    "has 200": shrunk,
    "float4": lambda: torch.empty(2, dtype=torch.float4_e2m1fn_x2),
    "lazy module": torch.nn.UninitializedParameter,
    "TwoTensor": lambda: TwoTensor(torch.ones(3), torch.ones(3)),
    "torch.func": lambda: torch._to_functional_tensor(torch.ones(3)),
}


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("reason", UNREADABLE)
def test_a_tensor_without_data_is_refused_by_stats_and_passed_over_by_hooks(reason):
    tensor = UNREADABLE[reason]()
    with pytest.raises(ValueError, match=f"nancheck.stats: cannot read item 'bad': .*{reason}"):
        nancheck.stats({"good": torch.ones(1), "bad": tensor})
    table = Table(1)
    table.write(tensor)
    table.write_many([tensor, torch.tensor([math.nan])], coarse=True)
    assert table.read()[:, NONFINITE].tolist() == [0, 0, 1]
    assert table.read()[0, NUMEL] == 0


def test_inside_vmap():
    with pytest.raises(ValueError, match=r"torch\.func"):
        torch.vmap(nancheck.stats)(torch.ones(2, 3))


@pytest.mark.parametrize("wrong", [None, 1.0, "abc", [torch.ones(1), 2], {"a": [torch.ones(1)]}])
def test_what_is_no_tensor_is_refused(wrong):
    with pytest.raises(TypeError, match=r"nancheck\.stats: .*tensor.*; got"):
        nancheck.stats(wrong)


def test_the_number_of_threads_changes_no_bit():
    tensors, before = (
        [torch.randn(3_000_001), torch.randn(70, 9000)[:, 5:]],
        torch.get_num_threads(),
    )
    try:
        results = []
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(nancheck.stats(tensors))
    finally:
        torch.set_num_threads(before)
    assert results[0] == results[1] == results[2]


def test_flushing_subnormals_changes_nothing_and_stays_on():
    tensor = torch.tensor([1e-40, -3e-41])
    wanted = nancheck.stats(tensor)
    assert torch.set_flush_denormal(True)
    try:
        assert nancheck.stats(tensor) == wanted
        assert (tensor * 1.0).abs().sum() == 0
    finally:
        torch.set_flush_denormal(False)


def test_other_threads_run_during_a_scan():
    tensor, go, ran = torch.ones(2**25), threading.Event(), []
    other = threading.Thread(target=lambda: (go.wait(), ran.append(True)))
    before = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # the GIL now changes hands only when it is given up
    try:
        other.start()
        table = Table()
        go.set()
        for _ in range(50):
            table.write(tensor)
        assert ran
    finally:
        sys.setswitchinterval(before)
        other.join()


@pytest.mark.slow
def test_no_temporary_the_size_of_the_tensor():
    script = """
import resource, torch, nancheck
floats, integers = torch.ones(8192, 8192), torch.ones(8192, 8192, dtype=torch.int32)
nancheck.stats([floats[:99], integers[:99]])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
nancheck.stats([floats, floats.T[1:], floats[:, ::2], torch._neg_view(floats), integers.T])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    kibibytes = subprocess.check_output([sys.executable, "-I", "-c", script], text=True)
    assert int(kibibytes) < 16 * 1024  # each tensor has 256 MiB
