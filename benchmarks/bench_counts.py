"""What does not depend on the machine: a step of a 7B Llama, counted on the meta device.

The cost on an H100 that follows from the counts is an estimate.
"""

import math
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import distributed
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (it registers the back end)
from transformers import LlamaConfig, LlamaForCausalLM

import nancheck
from nancheck._ops.table import Table
from nancheck._step.ranks import Team

TOKENS, EVERY = 16_384, 100
FLOPS, BYTES_PER_SECOND = 400e12, 3e12
LAUNCH, WAIT = 6e-6, 2e-3  # as measured on an H200; see docs/benchmarks.md
# The limits of one launch over a list, from csrc/cuda/plan.h, for tensors of 16 MiB and more.
TENSORS_PER_LAUNCH, LARGE_TENSORS_PER_LAUNCH = 180, 12


class Tally(Counter):
    def scan(self, tensors, gradients):
        tensors = [tensor for tensor in tensors if tensor.is_meta]
        large = sum(tensor.nbytes >= 2**24 for tensor in tensors)
        launches = max(len(tensors) / TENSORS_PER_LAUNCH, large / LARGE_TENSORS_PER_LAUNCH)
        self["launches"] += math.ceil(launches)
        self["bytes"] += sum(tensor.nbytes for tensor in tensors)
        self["gradient bytes"] += sum(t.nbytes for t in tensors if id(t) in gradients)


@pytest.fixture
def group():
    """Of eight ranks, seven of which do not exist."""
    distributed.init_process_group("cpu:fake", store=distributed.HashStore(), rank=0, world_size=8)
    yield distributed.group.WORLD
    distributed.destroy_process_group()


def counted_steps(count, group):
    config = LlamaConfig(use_cache=False)
    with torch.device("meta"):
        model = LlamaForCausalLM(config).train()
        tokens = torch.zeros(4, TOKENS // 4, dtype=torch.int64)
        mask = torch.zeros(1, 1, 1, 1, dtype=torch.bfloat16).expand(4, 1, 1, TOKENS // 4)
    model.to(torch.bfloat16)
    optimizer, tallies = torch.optim.AdamW(model.parameters()), []
    write, write_many, read = Table.write, Table.write_many, Table.read

    def scan(table, tensors):
        tallies[-1].scan(tensors, {id(p.grad) for p in model.parameters()})
        table.unread = getattr(table, "unread", False) or any(t.is_meta for t in tensors)

    def collective(*args, **kwargs):
        tallies[-1]["collectives"] += 1

    def counted_read(table):
        tallies[-1]["waits"] += vars(table).pop("unread", False) and not vars(table).get("deferred")
        return read(table)

    with (
        mock.patch.object(Table, "write", lambda t, x: scan(t, [x]) or write(t, x)),
        mock.patch.object(
            Table, "write_many", lambda t, x, **o: scan(t, x) or write_many(t, x, **o)
        ),
        mock.patch.object(Table, "read", counted_read),
        mock.patch.object(Team, "_shake_hands", lambda team, group: None),
        mock.patch.object(distributed, "all_reduce", collective),
        mock.patch.object(distributed, "all_gather_object", collective),
        # As on a GPU, where a later step's wait covers what was scanned after an update.
        mock.patch.object(Table, "is_on_host", lambda table: not getattr(table, "unread", False)),
        mock.patch.object(Table, "ready", lambda t: vars(t).update(deferred=True) or True),
    ):
        tallies.append(Tally())
        with nancheck.install(model, every=2, directory=None, process_group=group) as monitor:
            for _ in range(count):
                tallies.append(Tally())
                model(tokens, attention_mask=mask, labels=tokens).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            tallies.append(Tally())
    assert not monitor.incidents and not monitor.warnings
    return sum(p.numel() for p in model.parameters()), tallies[1:-1]


def test_llama(race, group):
    parameters, (_, ordinary, sweep) = counted_steps(3, group)
    assert 6.7e9 < parameters < 6.8e9
    assert ordinary["gradient bytes"] == 2 * parameters
    for name, tally in (("ordinary", ordinary), ("sweep", sweep)):
        race.report(f"{name}: GB scanned", [tally["bytes"] / 1e9])
        for what in ("launches", "waits", "collectives"):
            race.report(f"{name}: {what}", [tally[what]])
    step = 6 * parameters * TOKENS / FLOPS

    def cost(tally, free):
        scanned = (tally["bytes"] - (tally[free] if free else 0)) / BYTES_PER_SECOND
        return (scanned + tally["launches"] * LAUNCH + tally["waits"] * WAIT) / step

    for name, free, target in (("install", None, 1), ("with the scaler", "gradient bytes", 0.3)):
        share = ((EVERY - 1) * cost(ordinary, free) + cost(sweep, free)) / EVERY
        race.report(f"{name}: estimated %", [100 * share], at_most=target)
