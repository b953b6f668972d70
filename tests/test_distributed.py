"""Ranks do not vote yet, but watching must not disturb them, and their scalers must agree."""

import math

import pytest
import torch
import torch.distributed as dist
from loops import Net, sgd, step, watch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import nancheck


def train(rank, sharded, ours):
    torch.manual_seed(0)
    model = wrapped = Net()
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    else:
        wrapped = torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    scaler = (nancheck.GradScaler if ours else torch.amp.GradScaler)("cpu")
    optimizer, monitor = sgd(model), watch(wrapped, every=2) if ours else None
    torch.manual_seed(rank)
    history = []
    for index in range(5):
        model.blocks[1].trap.armed = index == 2 and rank == 1
        history.append((repr(step(wrapped, optimizer, scaler=scaler)), scaler.get_scale()))
    if ours:
        monitor.close()
    return history, monitor


def worker(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for sharded in (False, True):
        history, monitor = train(rank, sharded, ours=True)
        assert history == train(rank, sharded, ours=False)[0]
        assert history[-1][1] == 2**15
        found = [(i.step, i.module, i.op, i.rank) for i in monitor.incidents]
        assert found == [(2, "blocks.1.trap", None if sharded else "log", 1)] * rank, found

    whole = torch.tensor([1.0, -7.0, math.nan, 3.0])
    found = nancheck.stats(distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)]))
    assert found == nancheck.stats(whole)
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
def test_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(worker, (tmp_path / "store",), nprocs=2)
