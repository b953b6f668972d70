"""The kernels alone, under sanitizers and on another architecture, with warnings as errors."""

import io
import os
import platform
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from harness import (
    CSRC,
    FACTOR,
    FLAGS,
    NATIVE,
    SANITIZE,
    encode,
    is_scalable,
    product,
    require,
    views,
)
from reference import FLOATS, expected

from nancheck import _C

pytestmark = pytest.mark.slow

SOURCES = [NATIVE / "harness.cpp", CSRC / "layout.cpp", *CSRC.glob("cpu/*.cpp")]
HERE = [name for name, missing in _C.instruction_sets().items() if not missing]


def build(folder, compiler, flags):
    def compile_(source):
        output = folder / f"{source.stem}.o"
        subprocess.run([compiler, *FLAGS, *flags, "-c", source, "-o", output], check=True)
        return output

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_, SOURCES))
    subprocess.run([compiler, *FLAGS, *flags, *objects, "-o", folder / "harness"], check=True)
    return folder / "harness"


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
