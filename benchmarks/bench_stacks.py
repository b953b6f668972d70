"""What a report costs on two ranks, with a fault in the last block of rank 1."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

LAUNCH = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
STACKS = "DDP", "FSDP2", "FSDP1", "tensor parallel", "1F1B", "ZeRO-2", "ZeRO-3"


@pytest.mark.parametrize("stack", STACKS)
def test_report_on(race, stack):
    """Each tensor gets a mapping of its own, so that the peak is not the allocator's slack."""
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
    command = [*LAUNCH, Path(__file__).with_name("stack_ranks.py"), stack]
    printed = subprocess.check_output(command, env=environment, text=True)
    for fault, rounds in json.loads(printed.splitlines()[-1]).items():
        steps, blocks = map(list, zip(*rounds, strict=True))
        race.report(f"{fault} / ordinary", steps, at_most=6)
        race.report(f"{fault}: blocks of memory added", blocks, at_most=1)
