"""What nvcc has made of the kernels. With `-rP`, pytest prints the figures of docs/cuda.md."""

import functools
import os
import re
import shutil
import subprocess
import sysconfig
from collections import Counter, deque
from itertools import pairwise

import pytest
from harness import lacking, require

from nancheck import _C

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cuda_binary")]

KERNELS = {f"{kind} {name}" for kind in ("tensor", "list") for name in ("Float8E4M3", "Float8E5M2")}
KERNELS |= {
    f"{kind} {name}"
    for kind in ("tensor", "list", "scale")
    for name in ("Float16", "BFloat16", "Float32", "Float64")
}

# Multiprocessor cycles for each byte of memory traffic, at the data sheets' peak bandwidths.
CYCLES_PER_BYTE = {"sm_80": 108 * 1.41e9 / 2039e9, "sm_90": 132 * 1.755e9 / 3352e9}

# Each unit's instructions, and the threads that a multiprocessor runs through it in a cycle.
# Whatever is not named counts as integer work, which is the scarcest.
UNITS = {
    "float": (r"FFMA|FMUL|FADD|IMAD|IDP|HADD2|HFMA2", {"sm_80": 64, "sm_90": 128}),
    "integer product": (r"IMAD|IDP|HADD2|HFMA2", {"sm_80": 64, "sm_90": 64}),
    "double": (r"DFMA|DMUL|DADD|DSETP", {"sm_80": 32, "sm_90": 64}),
    "conversion": (r"F2F", {"sm_80": 16, "sm_90": 16}),
    "control": (r"BRA|BSSY|BSYNC|LDG|STG|ULDC|UMOV", {"sm_80": 128, "sm_90": 128}),
}
NAMED = "|".join(names for names, _ in UNITS.values())
UNITS["integer"] = (rf"(?!({NAMED})$).*", {"sm_80": 64, "sm_90": 64})
UNITS["issue"] = (r".*", {"sm_80": 128, "sm_90": 128})


@functools.cache
def dump(*options):
    if _C.CUDA_MISSING:
        lacking(f"CUDA kernels: {_C.CUDA_MISSING}")
    path = f"{os.environ['PATH']}:{sysconfig.get_path('platlib')}/nvidia/cu13/bin"
    for tool in ("cuobjdump", "nvdisasm"):
        if shutil.which(tool, path=path) is None:
            lacking(tool)
    command = [shutil.which("cuobjdump", path=path), *options, _C.__file__]
    return subprocess.check_output(command, env={**os.environ, "PATH": path}, text=True)


def short_name(symbol):
    kind, name, scales = re.search(
        r"(tensor|list)_kernelINS_\d+(\w+?)E(Lb1)?(?:Lb0)?E", symbol
    ).groups()
    return f"{'scale' if scales else kind} {name}"


def machine_code(architecture):
    """For each kernel, its instructions by address."""
    if not _C.CUDA_MISSING and architecture not in _C.CUDA_ARCHITECTURES.split():
        pytest.skip(f"this build has no {architecture}")
    kernels = {}
    for text in dump("-sass", "-arch", architecture).split("Function : ")[1:]:
        lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?)\s*;", text)
        kernels[short_name(text.split()[0])] = {int(at, 16): line for at, line in lines}
    assert set(kernels) == KERNELS
    return kernels


def opcode(line):
    return re.match(r"(?:@\S+ )?(\w+)", line)[1]


def shortest_path(code, start, goal):
    came_from, queue = {}, deque([start])
    while goal not in came_from:
        at = queue.popleft()
        line = code[at]
        after = [int(line.split()[-1], 16)] if opcode(line) == "BRA" else []
        if not re.fullmatch(r"BRA 0x\w+|EXIT|RET.*", line):
            after.append(at + 16)
        for successor in after:
            if successor not in came_from:
                came_from[successor] = at
                queue.append(successor)
    path = [came_from[goal]]
    while path[-1] != start:
        path.append(came_from[path[-1]])
    return path[::-1]


def main_loop(code):
    """One turn over finite values: the shortest way round through its loads and its stores."""
    last = next(at for at, line in code.items() if re.search(r"LDG\S*\.128.*\+0x3000\]", line))
    loads = [at for at, line in code.items() if re.search(r"LDG\S*\.128", line)]
    loads = sorted(sorted(loads, key=lambda at: abs(at - last))[:4])
    stores = [at for at, line in code.items() if re.search(r"STG\S*\.128", line)][:4]
    stops = [*loads, *stores, loads[0]]
    return [code[at] for a, b in pairwise(stops) for at in shortest_path(code, a, b)]


def test_every_architecture_that_nvcc_knows_is_there_with_ptx():
    built = set(re.findall(r"sm_\d+", dump("--list-elf")))
    assert built == set(_C.CUDA_ARCHITECTURES.split())
    assert ".ptx" in dump("--list-ptx")
    if not os.environ.get("NANCHECK_CUDA_ARCHS"):
        require("nvcc")
        known = subprocess.check_output(["nvcc", "--list-gpu-code"], text=True).split()
        assert built == {name for name in known if int(name[3:]) >= 75}


def test_nothing_spills_and_four_blocks_fit_a_multiprocessor():
    usage = re.findall(r"REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", dump("-res-usage"))
    assert len(usage) == len(KERNELS) * len(_C.CUDA_ARCHITECTURES.split())
    assert {(stack, local) for _, stack, local in usage} == {("0", "0")}
    assert 4 * 256 * max(int(registers) for registers, _, _ in usage) <= 65536


@pytest.mark.parametrize("architecture", CYCLES_PER_BYTE)
def test_four_16_byte_loads_are_in_flight_and_16_bit_arithmetic_is_packed(architecture):
    for name, code in machine_code(architecture).items():
        loop = main_loop(code)
        loads = [index for index, line in enumerate(loop) if opcode(line) == "LDG"]
        assert [".128" in loop[index] for index in loads] == [True] * 4, name
        before_the_last = set(map(opcode, loop[: loads[-1]]))
        assert not before_the_last & {"FFMA", "DFMA", "FMUL", "DMUL", "HADD2"}, name
        opcodes = Counter(map(opcode, loop))
        assert opcodes["STG"] == (4 if name.startswith("scale") else 0), name
        assert name.endswith(("32", "64")) or opcodes["HMNMX2"] + 2 * opcodes["VHMNMX"] >= 3 * 16, (
            name
        )


@pytest.mark.parametrize("architecture", CYCLES_PER_BYTE)
def test_memory_is_the_bound(architecture):
    busiest = {}
    for name, code in sorted(machine_code(architecture).items()):
        loop = main_loop(code)
        traffic = 128 if name.startswith("scale") else 64
        cycles = {
            unit: sum(bool(re.fullmatch(names, opcode(line))) for line in loop)
            / rates[architecture]
            for unit, (names, rates) in UNITS.items()
        }
        unit = max(cycles, key=cycles.get)
        busiest[name] = cycles[unit] / (traffic * CYCLES_PER_BYTE[architecture])
        print(f"{name:18} {len(loop) / traffic:.1f} per byte, {unit} {busiest[name]:.0%} busy")
    assert {name: share for name, share in busiest.items() if share >= 1} == {}


def test_the_runtime_is_static_and_private():
    dump("--list-elf")
    require("nm", "readelf")
    assert not re.search(
        r"(?i)\b_*cuda[A-Z]", subprocess.check_output(["nm", "-D", _C.__file__], text=True)
    )
    assert "libcuda" not in subprocess.check_output(["readelf", "-d", _C.__file__], text=True)
