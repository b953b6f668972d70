"""The CUDA kernels and their launch planning, unchanged, on the CPU and under sanitizers."""

import os
import shutil
import subprocess

import numpy as np
import pytest
import torch
from emulation import compile_, compile_kernels, compile_shim
from harness import CSRC, FACTOR, NATIVE, SANITIZE, encode, is_scalable, product, views
from reference import FLOATS, expected, spoiled

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cuda_shim")]

ADDRESS = [flag for flag in SANITIZE if flag != "-g"]
THREAD = ["-fsanitize=thread"]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    shim, hosts = compile_shim(tmp_path_factory.mktemp("shim")), {}

    def build(flags, csrc=CSRC):
        folder = tmp_path_factory.mktemp("harness")
        if (key := tuple(flags)) not in hosts:
            sources = (NATIVE / "cuda_harness.cpp", CSRC / "layout.cpp")
            hosts[key] = [compile_(source, folder, *flags) for source in sources]
        objects = [shim, *hosts[key], compile_kernels(folder, *flags, csrc=csrc)]
        subprocess.run(["g++", "-pthread", *flags, *objects, "-o", folder / "run"], check=True)
        return folder / "run"

    return build


def run(harness, tensors):
    """Return what the sanitizer said, and the indices of the wrong records."""
    encoded = b"".join(encode(t, i * t.element_size() % 16) for i, t in enumerate(tensors))
    # Old sanitizers cannot start where addresses are randomized widely.
    fixed = (
        ["setarch", "-R"] if subprocess.run("setarch -R true", shell=True).returncode == 0 else []
    )
    result = subprocess.run(
        [*fixed, harness, str(FACTOR)],
        input=encoded,
        capture_output=True,
        env={**os.environ, "TSAN_OPTIONS": "halt_on_error=1"},
    )
    if result.returncode:
        return result.stderr.decode() or f"exit status {result.returncode}", None
    scanned = [list(expected(tensor).values()) for tensor in tensors]
    scaled = [list(expected(product(t)).values()) for t in tensors if is_scalable(t)]
    records = np.frombuffer(result.stdout).reshape(-1, 11).tolist()
    pairs = zip(records, scanned * 2 + scaled * 2, strict=True)
    return "", [index for index, (record, right) in enumerate(pairs) if record != right]


def lists():
    """Empty tensors first, in the middle and last, in lists that need several launches."""
    torch.manual_seed(0)
    lengths = [0, 0, *range(1, 178), 0, 0, 9000, *range(178), 70_001, 0]
    return [spoiled(length) for length in lengths]


def several_blocks():
    torch.manual_seed(0)
    dense = [spoiled(100_003 // dtype.itemsize, dtype=dtype) for dtype in FLOATS]
    return [*dense, spoiled(30, 700)[:, 1:], spoiled(5)]


def test_the_cpu_kernels_cases_under_address_and_undefined_behaviour_sanitizers(build):
    assert run(build(ADDRESS), [*views(), *lists(), *several_blocks()]) == ("", [])


def test_the_cpu_kernels_cases_under_thread_sanitizer(build):
    """A sample, since a block costs five times as much here and values do not order threads."""
    tensors = [*list(views())[::29], *lists()[:190], *several_blocks()]
    assert run(build(THREAD), tensors) == ("", [])


def mutated(tmp_path, file, line, replacement=""):
    csrc = shutil.copytree(CSRC, tmp_path / "csrc")
    source = (csrc / "cuda" / file).read_text()
    assert source.count(line) == 1
    (csrc / "cuda" / file).write_text(source.replace(line, replacement))
    return csrc


@pytest.mark.parametrize(
    "line",
    [
        "__syncthreads();  // the warps' tallies are written",
        "__syncthreads();  // is_last is written",
        "__threadfence();  // whoever sees the ticket sees the partial",
        "__threadfence();  // no partial is read before the ticket",
    ],
    ids=["first barrier", "second barrier", "first fence", "second fence"],
)
def test_a_missing_barrier_or_fence_is_caught(build, tmp_path, line):
    said, _ = run(build(THREAD, mutated(tmp_path, "reduce.cuh", line)), several_blocks())
    assert "ThreadSanitizer: data race" in said


def test_a_missing_tail_is_caught(build, tmp_path):
    csrc = mutated(tmp_path, "kernels.cuh", "edge < count", "edge < head")
    said, wrong = run(build(THREAD, csrc), several_blocks())
    assert not said
    assert wrong


def test_a_read_past_the_end_is_caught(build, tmp_path):
    csrc = mutated(tmp_path, "kernels.cuh", "edge < count", "edge <= count")
    said, _ = run(build(["-fsanitize=address"], csrc), several_blocks())
    assert "heap-buffer-overflow" in said
