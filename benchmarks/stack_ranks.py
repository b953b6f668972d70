"""One rank of `bench_stacks.py`. Rank 0 prints the time and peak memory of each kind of step."""

import json
import logging
import os
import re
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import nancheck

WIDTH, ROWS, DEPTH, ROUNDS = 512, 512, 16, 3
# Two matrices, and what forward keeps for backward: its input and two hidden activations.
BLOCK_BYTES = 4 * (8 * WIDTH * WIDTH + 9 * ROWS * WIDTH)
FAULTS = {
    "forward": lambda x: x * (x.abs() - 1e9).sqrt(),
    "backward": lambda x: x + (0 * x).sqrt(),
}


class Block(nn.Module):
    fault = None

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        hidden = nn.functional.gelu(self.up(x))
        return x + self.down(FAULTS[self.fault](hidden) if self.fault else hidden)


def prepare(stack, blocks, batch):
    """Return this rank's model, what runs its forward and backward passes, and its update."""
    model, mesh, rank = nn.Sequential(*blocks), init_device_mesh("cpu", (2,)), dist.get_rank()
    if stack == "1F1B":
        part = model[rank * DEPTH // 2 : (rank + 1) * DEPTH // 2]
        stage = PipelineStage(part, rank, 2, torch.device("cpu"))
        schedule, whole = Schedule1F1B(stage, 4, nn.functional.mse_loss), batch.repeat(4, 1)
        passes = partial(schedule.step, target=whole) if rank else partial(schedule.step, whole)
        return part, passes, update_of(part)
    if stack.startswith("ZeRO"):
        engine = deepspeed_engine(model, int(stack[-1]))
        return engine, lambda: engine.backward(engine(batch).square().mean()), engine.step
    if stack == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
        return model, partial(accumulate_and_clip, model, batch), update_of(model)
    if stack == "FSDP1":
        policy, cpu = ModuleWrapPolicy([Block]), torch.device("cpu")
        model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu)
    elif stack == "FSDP2":
        for part in (*blocks, model):
            fully_shard(part, mesh=mesh)
    else:
        for block in blocks:
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model, lambda: model(batch).square().mean().backward(), update_of(model)


def update_of(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    return lambda: (optimizer.step(), optimizer.zero_grad())


def accumulate_and_clip(model, batch):
    for _ in range(2):
        model(batch).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def deepspeed_engine(model, stage):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile C++
    zero = {"stage": stage, "reduce_bucket_size": 2**20, "stage3_prefetch_bucket_size": 2**20}
    config = {"train_micro_batch_size_per_gpu": ROWS, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def measured(step):
    """The seconds that it takes, and this process's peak of resident bytes meanwhile."""
    Path("/proc/self/clear_refs").write_text("5")
    dist.barrier()
    start = time.perf_counter()
    step()
    seconds, status = time.perf_counter() - start, Path("/proc/self/status").read_text()
    return seconds, 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def main(stack):
    dist.init_process_group("gloo")
    logging.getLogger("nancheck").disabled = True
    torch.manual_seed(0)
    blocks = [Block() for _ in range(DEPTH)]
    model, passes, update = prepare(stack, blocks, torch.randn(ROWS, WIDTH))
    monitor = nancheck.install(model, on_incident="skip", directory=None)

    def step(fault=None):
        """Return its seconds, and the peaks of memory in its passes and in its update."""
        blocks[-1].fault = fault if dist.get_rank() else None  # so nearly all of it is replayed
        (first, in_passes), (second, in_update) = measured(passes), measured(update)
        if fault:
            found = monitor.incidents[-1]
            assert (found.rank, found.phase, found.op) == (1, fault, "sqrt")
        return first + second, in_passes, in_update

    figures = {fault: [] for fault in FAULTS}
    for _ in range(ROUNDS + 1):
        for fault, rounds in figures.items():
            step(), step()  # the steps after trouble are sweeps
            (usual, _, usual_update), (seconds, in_passes, in_update) = step(), step(fault)
            added = max(0, in_update - max(in_passes, usual_update)) / BLOCK_BYTES
            dist.all_reduce(worst := torch.tensor([seconds / usual, added]), dist.ReduceOp.MAX)
            rounds.append(worst.tolist())
    if not dist.get_rank():
        print(json.dumps({fault: rounds[1:] for fault, rounds in figures.items()}))
    monitor.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
