"""The kernels alone, under sanitizers and on another architecture, with warnings as errors."""

import io
import math
import os
import platform
import random
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from reference import BITS, FLOATS, expected, random_bits, spoiled

from nancheck import _C

CSRC = Path(__file__).parents[1] / "csrc"
SOURCES = [
    Path(__file__).parent / "native/harness.cpp",
    CSRC / "layout.cpp",
    *CSRC.glob("cpu/*.cpp"),
]
FLAGS = ["-std=c++17", "-pthread", "-Wall", "-Wextra", "-Wshadow", "-Werror", f"-I{CSRC}"]
SANITIZE = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
FACTOR = 1.37  # rounds, and overflows some
HERE = [name for name, missing in _C.instruction_sets().items() if not missing]


def require(*tools):
    for tool in tools:
        if shutil.which(tool) is None:
            # CI sets this, so that a missing tool cannot pass for a green run.
            (pytest.fail if os.environ.get("NANCHECK_REQUIRE_TOOLS") else pytest.skip)(f"no {tool}")


def build(folder, compiler, flags):
    def compile_(source):
        output = folder / f"{source.stem}.o"
        subprocess.run([compiler, *FLAGS, *flags, "-c", source, "-o", output], check=True)
        return output

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_, SOURCES))
    subprocess.run([compiler, *FLAGS, *flags, *objects, "-o", folder / "harness"], check=True)
    return folder / "harness"


def views():
    torch.manual_seed(0)
    choose = random.Random(0)
    for dtype in FLOATS:
        yield from (spoiled(length, dtype=dtype) for length in range(270))
        yield from (spoiled(n // dtype.itemsize + 1, dtype=dtype) for n in (2**15, 2**20))
        yield spoiled(70, 9000, dtype=dtype)[:, 3:]
        yield spoiled(3000, 200, dtype=dtype)[:, 1:].T
        yield from (spoiled(300, dtype=torch.float64).mul(s).to(dtype) for s in (1e-41, 1e-6, 1e30))
        if dtype != torch.float64:  # whose norm would not fit a double
            yield random_bits(20_000, dtype)
        if dtype.itemsize <= 2:
            patterns = torch.arange(256**dtype.itemsize).to(BITS[dtype.itemsize]).view(dtype)
            yield from patterns.split(32)
        for _ in range(40):
            sizes = [choose.randrange(7) for _ in range(choose.randrange(5))]
            strides = [choose.choice([0, 1, 2, 7, 40]) for _ in sizes]
            yield spoiled(1000, dtype=dtype).as_strided(sizes, strides)


def encode(view, misalignment):
    """Exactly the bytes from the first element to the last, so that reading past them is caught."""
    reach = sum((n - 1) * step for n, step in zip(view.shape, view.stride(), strict=True)) + 1
    span = view.as_strided([reach if view.numel() else 0], [1])
    data = bytes(misalignment) + span.view(torch.uint8).numpy().tobytes()
    header = [
        FLOATS.index(view.dtype),
        len(data),
        misalignment,
        view.ndim,
        *view.shape,
        *view.stride(),
    ]
    return struct.pack(f"{len(header)}q", *header) + data


def is_scalable(view):
    dims = sorted((step, n) for step, n in zip(view.stride(), view.shape, strict=True) if n > 1)
    dense = all(step == math.prod(n for _, n in dims[:i]) for i, (step, _) in enumerate(dims))
    return view.element_size() > 1 and (dense or not view.numel())


def product(view):
    wide = torch.promote_types(view.dtype, torch.float32)
    return (view.to(wide) * torch.tensor(FACTOR, dtype=wide)).to(view.dtype)


@pytest.fixture(scope="module")
def cases():
    tensors = list(views())
    encoded = b"".join(encode(tensor, index % 5) for index, tensor in enumerate(tensors))
    products = [product(tensor) for tensor in tensors if is_scalable(tensor)]
    return encoded, [list(expected(tensor).values()) for tensor in tensors * 2 + products]


def check(command, cases, instruction_sets):
    encoded, wanted = cases
    output = io.BytesIO(
        subprocess.run(
            [*command, str(FACTOR)], input=encoded, stdout=subprocess.PIPE, check=True
        ).stdout
    )
    for name in instruction_sets:
        assert output.readline().decode().strip() == name
        records = np.frombuffer(output.read(len(wanted) * 11 * 8)).reshape(-1, 11).tolist()
        for index, (record, right) in enumerate(zip(records, wanted, strict=True)):
            assert record == right, f"{name}, case {index}"
    assert not output.read()


def test_under_address_and_undefined_behaviour_sanitizers(tmp_path, cases):
    require("g++")
    harness = build(tmp_path, "g++", SANITIZE)
    check([harness], cases, HERE)

    # The same run must fail if a case claims one element more than it has.
    lie = struct.pack("6q", FLOATS.index(torch.float16), 66, 0, 1, 34, 1) + bytes(66)
    caught = subprocess.run([harness, "1"], input=lie, capture_output=True)
    assert b"heap-buffer-overflow" in caught.stderr


def test_built_by_clang(tmp_path, cases):
    require("clang++")
    check([build(tmp_path, "clang++", ["-O2"])], cases, HERE)


def test_neon_under_qemu(tmp_path, cases):
    require("aarch64-linux-gnu-g++", "qemu-aarch64")
    harness = build(tmp_path, "aarch64-linux-gnu-g++", ["-O3", "-static"])
    check(["qemu-aarch64", harness], cases, ["neon"])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 compiler")
def test_older_processors_get_only_what_they_can_run(tmp_path, cases):
    require("g++", "qemu-x86_64")
    harness = build(tmp_path, "g++", ["-O3", "-static"])
    check(["qemu-x86_64", "-cpu", "Nehalem", harness], cases, ["sse2"])
    check(["qemu-x86_64", "-cpu", "Haswell", harness], cases, ["avx2", "sse2"])
