"""More of what each rank does in tests/test_distributed.py: the stacks of docs/stacks.md."""

import contextlib
import gc
import inspect
import os
import runpy
import signal
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from loops import NAN, here, watch
from ranks import agreed, assert_same, last, logged, scenario
from sync_batch_norm import allowed_on_the_host
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import nancheck
from nancheck import _log
from nancheck._step import together


class Trap(nn.Module):
    fault = None

    def forward(self, x):
        if self.fault == "forward":
            return x + (x - 100).log()
        if self.fault == "backward":
            return x + (x * 0).sqrt()
        return x


LINES = dict(zip(("forward", "backward"), (5, 7), strict=True))
LINES = {phase: inspect.getsourcelines(Trap)[1] + line for phase, line in LINES.items()}


class Block(nn.Module):
    recomputes = centres = False

    def __init__(self, width):
        super().__init__()
        self.up, self.trap, self.down = (
            nn.Linear(width, 2 * width),
            Trap(),
            nn.Linear(2 * width, width),
        )

    def forward(self, x):
        if self.centres:
            x = x - collectives.all_reduce(x.detach().mean(0), "sum", dist.group.WORLD) / 8
        return checkpoint(self.mix, x, use_reentrant=False) if self.recomputes else self.mix(x)

    def mix(self, x):
        return x + self.down(self.trap(self.up(x)).tanh())


class Tower(nn.Module):
    """Its blocks are in a ModuleDict, so that a pipeline's stage keeps their names."""

    def __init__(self, width=6, depth=4):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleDict({str(index): Block(width) for index in range(depth)})

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x)
        return x


def batch(seed, width=6):
    return torch.randn(8, width, generator=torch.Generator(here()).manual_seed(seed))


def local(tensor):
    tensor = getattr(tensor, "ds_tensor", tensor)
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


class Stack:
    """`reader` is the rank whose batch can be spoiled. The last rank has `layer`."""

    layer = "2"

    def __init__(self, rank, *options, **size):
        self.rank, self.reader, self.model = rank, last(), Tower(**size)
        self.width = size.get("width", 6)
        self.wrapped = self.watched = self.model
        self.spread(*options)
        self.optimizer = torch.optim.AdamW(self.wrapped.parameters(), foreach=False)

    def inputs(self, index, fault):
        for name, block in self.model.layers.items():
            block.trap.fault = fault if (self.rank, name) == (last(), self.layer) else None
        values = batch(10 * index + self.data_rank(), self.width)
        if fault == "input" and self.data_rank() == self.data_rank(self.reader):
            values[5, 1] = NAN
        return values

    def data_rank(self, rank=None):
        return self.rank if rank is None else rank

    def step(self, index, fault=None):
        self.optimizer.zero_grad()
        self.wrapped(self.inputs(index, fault)).float().square().mean().backward()
        self.optimizer.step()

    def state(self):
        moments = [t for state in self.optimizer.state.values() for t in state.values()]
        return [local(tensor).clone() for tensor in (*self.wrapped.parameters(), *moments)]


class Fsdp2(Stack):
    def spread(self, recomputes=False):
        mesh = init_device_mesh(here(), (last() + 1,))
        for part in (*self.model.layers.values(), self.model):
            part.recomputes = recomputes
            fully_shard(part, mesh=mesh)


class Fsdp1(Stack):
    def spread(self, original):
        self.wrapped = FullyShardedDataParallel(
            self.model,
            auto_wrap_policy=lambda module, recurse, **_: recurse or isinstance(module, Block),
            device_id=torch.zeros(()).device,
            use_orig_params=original,
            mixed_precision=None if original else MixedPrecision(torch.bfloat16),
        )
        self.watched = self.model if original else self.wrapped


class Communicating(Stack):
    def spread(self):
        for block in self.model.layers.values():
            block.centres = True
        self.wrapped = DistributedDataParallel(self.model)


class SyncBatchNorm(Stack):
    def spread(self):
        for block in self.model.layers.values():
            block.up = nn.Sequential(block.up, nn.SyncBatchNorm(2 * self.width))
        with allowed_on_the_host():
            self.wrapped = DistributedDataParallel(self.model)

    def step(self, index, fault=None):
        with allowed_on_the_host():
            super().step(index, fault)

    def state(self):
        return super().state() + [buffer.clone() for buffer in self.model.buffers()]


class TensorParallel(Stack):
    def spread(self, plain_inside=True):
        shape = ((last() + 1) // 2, 2)
        mesh, self.reader = init_device_mesh(here(), shape, mesh_dim_names=("dp", "tp")), last() - 1
        plan = {"up": ColwiseParallel(use_local_output=plain_inside), "down": RowwiseParallel()}
        for block in self.model.layers.values():
            parallelize_module(block, mesh["tp"], plan)
        for part in (*self.model.layers.values(), self.model) if last() > 1 else ():
            fully_shard(part, mesh=mesh["dp"])

    def data_rank(self, rank=None):
        return super().data_rank(rank) // 2


class Pipeline(Stack):
    """Two stages. With four ranks, FSDP2 shards each."""

    layer = "3"

    def spread(self, schedule):
        shape = (2, (last() + 1) // 2)
        mesh, self.reader = (
            init_device_mesh(here(), shape, mesh_dim_names=("pp", "dp")),
            shape[1] - 1,
        )
        self.index = mesh["pp"].get_local_rank()
        for name in ("2", "3") if self.index == 0 else ("0", "1"):
            del self.model.layers[name]
        for part in (*self.model.layers.values(), self.model) if last() > 1 else ():
            fully_shard(part, mesh=mesh["dp"])
        device, group = torch.zeros(()).device, mesh["pp"].get_group()
        stage = pipelining.PipelineStage(self.model, self.index, 2, device, group=group)
        self.schedule = getattr(pipelining, schedule)(stage, 4, nn.functional.mse_loss)

    def step(self, index, fault=None):
        self.optimizer.zero_grad()
        values = self.inputs(index, fault)
        self.schedule.step(target=batch(index)) if self.index else self.schedule.step(values)
        self.optimizer.step()


def import_deepspeed():
    os.environ.update(
        RANK=str(dist.get_rank()), WORLD_SIZE=str(last() + 1), MASTER_ADDR="127.0.0.1"
    )
    os.environ["DS_ACCELERATOR"] = here()
    os.environ["LOCAL_RANK"] = str(torch.zeros(()).device.index or 0)
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile C++
    return deepspeed


def filled(empty, value, *args, **kwargs):
    tensor = empty(*args, **kwargs)
    return tensor.fill_(value) if tensor.is_floating_point() else tensor


def deepspeed_engine(model, stage, zero=(), unwritten=0.0, **config):
    """ZeRO-3 never writes its padding, so `unwritten` is put there to leave nothing to chance."""
    deepspeed = import_deepspeed()
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": stage,
            "stage3_param_persistence_threshold": 10,
            "reduce_bucket_size": 1000,
            **dict(zero),
        },
        **config,
    }
    decayed = [[p for p in model.parameters() if p.ndim == ndim] for ndim in (1, 2)]
    optimizer = torch.optim.AdamW([{"params": some} for some in decayed], eps=1e-4)
    with (
        mock.patch.object(deepspeed.get_accelerator(), "is_fp16_supported", lambda: True),
        mock.patch.object(torch, "empty", partial(filled, torch.empty, unwritten)),
    ):
        return deepspeed.initialize(
            None, model, optimizer, config=config, dist_init_required=False
        )[0]


MODES = {
    "plain": {},
    "accumulating": {"gradient_accumulation_steps": 2, "gradient_clipping": 0.1},
    "bfloat16": {"bf16": {"enabled": True}},
    "float32 gradients": {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
    "offloading": {"zero": {"offload_optimizer": {"device": "cpu"}}},
    "float16": {"fp16": {"enabled": True, "initial_scale_power": 0}},
}


class DeepSpeed(Stack):
    def __init__(self, rank, stage, mode, config=None, **size):
        self.rank, self.reader, self.model = rank, last(), Tower(**size)
        self.width = size.get("width", 6)
        self.wrapped = deepspeed_engine(self.model, stage, **(config or MODES[mode]))
        self.optimizer = self.wrapped.basic_optimizer
        self.watched = self.wrapped if mode == "plain" else self.model

    def step(self, index, fault=None):
        for part in range(self.wrapped.gradient_accumulation_steps()):
            values = self.inputs(index, None if part else fault)
            loss = self.wrapped(values.to(self.wrapped.get_data_types()[0])).float().square().mean()
            self.wrapped.backward(loss)
            self.wrapped.step()

    def state(self):
        masters = [local(master).clone() for master in self.optimizer.state]
        return super().state() + masters


@contextlib.contextmanager
def cuda_on_the_host():
    """Megatron-Core names "cuda" wherever it makes a tensor. All else of it runs on a CPU."""

    def on_host(make):
        return lambda *a, **k: make(
            *a, **{**k, "device": "cpu"} if k.get("device") == "cuda" else k
        )

    def type_on_gpu(tensor, *args, type_of=torch.Tensor.type):
        return type_of(tensor, *args) if args else type_of(tensor).replace("torch.", "torch.cuda.")

    with contextlib.ExitStack() as undo:
        if here() == "cpu":
            streams = dict.fromkeys(("synchronize", "current_stream", "Stream"), mock.MagicMock())
            factories = {
                name: on_host(getattr(torch, name)) for name in ("tensor", "zeros", "empty")
            }
            undo.enter_context(
                mock.patch.multiple(torch.cuda, current_device=lambda: "cpu", **streams)
            )
            undo.enter_context(mock.patch.multiple(torch, **factories))
            undo.enter_context(mock.patch.object(torch.Tensor, "type", type_on_gpu))
        yield


class Megatron(Stack):
    @cuda_on_the_host()
    def __init__(self, rank, mode, scale=1.0):
        from megatron.core import distributed, optimizer, parallel_state, transformer

        if not parallel_state.is_initialized():
            parallel_state.initialize_model_parallel()
        self.dtype = torch.bfloat16 if mode == "distributed" else getattr(torch, mode)
        self.rank, self.reader, self.width, self.model = rank, last(), 6, Tower().to(self.dtype)
        types = {"fp16": mode == "float16", "bf16": self.dtype == torch.bfloat16}
        shards = {"use_distributed_optimizer": mode == "distributed"}
        self.model.config = transformer.TransformerConfig(
            num_layers=1, num_attention_heads=1, hidden_size=6, **types
        )
        options = distributed.DistributedDataParallelConfig(overlap_grad_reduce=True, **shards)
        self.wrapped = distributed.DistributedDataParallel(self.model.config, options, self.model)
        settings = optimizer.OptimizerConfig(
            lr=1e-3,
            params_dtype=self.dtype,
            initial_loss_scale=scale,
            hysteresis=1,
            **types,
            **shards,
        )
        self.engine = optimizer.get_megatron_optimizer(settings, [self.wrapped])
        self.model.config.grad_scale_func = self.engine.scale_loss  # as its training loop does
        self.optimizer, self.watched = self.engine.chained_optimizers[0].optimizer, self.model

    @cuda_on_the_host()
    def step(self, index, fault=None):
        self.wrapped.zero_grad_buffer()
        self.engine.zero_grad()
        loss = self.wrapped(self.inputs(index, fault).to(self.dtype)).float().square().mean()
        self.model.config.grad_scale_func(loss).backward()
        self.wrapped.finish_grad_sync()
        applied, self.norm, _ = self.engine.step()
        return applied


STACKS = {kind.__name__: kind for kind in Stack.__subclasses__()}
BOTH_SIZES = [
    ("Fsdp2",),
    ("Fsdp1", True),
    ("Communicating",),
    ("SyncBatchNorm",),
    ("TensorParallel",),
    ("Pipeline", "Schedule1F1B"),
    *(("DeepSpeed", stage, "plain") for stage in (1, 2, 3)),
]
TWO_RANKS = [
    ("Fsdp2", True),
    ("Fsdp1", False),
    ("TensorParallel", False),
    ("Pipeline", "ScheduleGPipe"),
    *(("DeepSpeed", stage, "accumulating") for stage in (0, 1, 2, 3)),
    *(("DeepSpeed", stage, mode) for stage in (2, 3) for mode in ("float16", "offloading")),
    *(("DeepSpeed", stage, "bfloat16") for stage in (0, 3)),
    *(("DeepSpeed", stage, "float32 gradients") for stage in (1, 2)),
    *(("Megatron", mode) for mode in ("float32", "float16", "distributed")),
]


def build(rank, kind, **size):
    return STACKS[kind[0]](rank, *kind[1:], **size)


@scenario(BOTH_SIZES, sizes=(2, 4))
@scenario(TWO_RANKS)
def each_fault_is_named_and_leaves_no_mark(rank, kind):
    """The run ends as one that had neither nancheck nor the bad steps."""
    faults = [None, "input", "forward", None, "backward", "forward", None]
    stack, answers = build(rank, kind), iter(["skip", "raise", "skip", "skip"])
    monitor = watch(stack.watched, on_incident=lambda _: next(answers), every=4)
    for index, fault in enumerate(faults):
        before, raises = stack.state(), pytest.raises(nancheck.NonFiniteError)
        with raises if index == 2 else contextlib.nullcontext(), logged() as messages:
            stack.step(index, fault)
        assert fault or not messages, messages
        if fault:
            assert_same(stack.state(), before)
    trap = f"layers.{stack.layer}.trap"
    assert agreed(monitor) == [
        (1, "input", None, None, stack.reader),
        (2, "forward", trap, "log", last()),
        (4, "backward", trap, "sqrt", last()),
        (5, "forward", trap, "log", last()),
    ], "\n".join(map(str, monitor.incidents))
    assert all(i.lineno == LINES[i.phase] for i in monitor.incidents[1:])
    assert kind[0] in ("Pipeline", "Megatron") or monitor.incidents[0].filename == __file__
    assert monitor.coverage().protected and not monitor.warnings
    assert f"voting ranks  {last() + 1}" in str(monitor.coverage())
    monitor.close()
    plain = build(rank, kind)
    for index in (index for index, fault in enumerate(faults) if not fault):
        plain.step(index)
    assert_same(stack.state(), plain.state())


@scenario(BOTH_SIZES)
@scenario([("DeepSpeed", 3, "bfloat16"), ("DeepSpeed", 2, "float16")])
@scenario([("Megatron", "distributed"), ("Megatron", "float16")])
def a_damaged_weight_is_rolled_back(rank, kind):
    stack = build(rank, kind)
    monitor = watch(stack.watched, on_incident="rollback", every=100, snapshot_every=2)
    for index in range(3):
        if index == 2:
            kept = stack.state()
        stack.step(index)
    if rank == 1:
        parts = [local(p) for p in stack.wrapped.parameters() if local(p).numel() > 12]
        parts[-1].view(-1)[0] = NAN
    stack.step(3)
    assert_same(stack.state(), kept)
    assert [(i[0], i[1], i[-1]) for i in agreed(monitor)] == [(3, "state", 1)]
    assert "parameter in `layers.3.down.weight`" in str(monitor.incidents[0]), monitor.incidents[0]
    stack.step(2)
    monitor.close()
    plain = build(rank, kind)
    for index in range(3):
        plain.step(index)
    assert_same(stack.state(), plain.state())


@scenario([kind for kind in BOTH_SIZES if kind[0] != "DeepSpeed" or kind[1] == 3])
def with_no_replay_the_block_is_named(rank, kind):
    stack = build(rank, kind)
    monitor = watch(stack.watched, on_incident="skip", replay_bytes=0)
    for index, fault in enumerate([None, None, "forward", None, None, None, "backward"]):
        stack.step(index, fault)
    # Tensor parallelism hands the value to the other rank inside the block, as does the norm.
    born = None if kind[0] == "TensorParallel" else 1
    block = f"layers.{stack.layer}"
    assert agreed(monitor) == [
        (2, "forward", block, None, born),
        (6, "backward", block, None, None if kind[0] == "SyncBatchNorm" else born),
    ]


@scenario(("ScheduleGPipe", "Schedule1F1B"))
def a_pipeline_names_the_stage_and_micro_batch(rank, schedule):
    class Entrance(nn.Module):
        """It comes before all parameters of the last stage, which so has only finite gradients."""

        def forward(self, x):
            return x + (x * (x[:, :1] - 7).abs().clamp(max=1).detach()).abs().sqrt()

    def spoil(module, args, output):
        return output + (5 - args[0][:, :1]).log()

    torch.manual_seed(0)
    part = nn.Sequential(Entrance(), nn.Linear(6, 6)) if rank else nn.Sequential(nn.PReLU(init=1.0))
    stage = pipelining.PipelineStage(part, rank, 2, torch.zeros(()).device)
    run = getattr(pipelining, schedule)(stage, 4, nn.functional.mse_loss).step
    optimizer, monitor = torch.optim.SGD(part.parameters(), 0.0), watch(part, on_incident="skip")
    for index in range(3):
        values = batch(index)
        values[5 if index == 1 else 2, 0] = 7.0 if index else 0.5
        if (index, rank) == (2, 0):
            part[0].register_forward_hook(spoil)
        optimizer.zero_grad()
        run(target=batch(9)) if rank else run(values)
        optimizer.step()
    assert agreed(monitor) == [(1, "backward", "0", "sqrt", 1), (2, "forward", "0", "log", 0)]
    assert "micro-batch 3 of 4" in str(monitor.incidents[0])
    assert "micro-batch 2 of 4" in str(monitor.incidents[1])


@scenario([("Fsdp2",), ("Fsdp1", True), ("DeepSpeed", 3, "plain")])
def a_replay_holds_one_blocks_weights(rank, kind):
    stack, held = build(rank, kind, width=320, depth=4), []
    monitor, fetch = watch(stack.watched, on_incident="skip"), together.Together.fetch
    memories = {}

    def spy(self, shard, into):
        memories[id(shard)] = into.untyped_storage()
        held.append(sum(memory.nbytes() for memory in memories.values()))
        fetch(self, shard, into)

    with mock.patch.object(together.Together, "fetch", spy):
        stack.step(0, "backward")
    assert agreed(monitor) == [(0, "backward", "layers.2.trap", "sqrt", 1)]
    block = 4 * (4 * 320 * 320 + 3 * 320)
    assert rank == 0 or (len(memories) == 16 and max(held) <= block)
    assert not any(memory.nbytes() for memory in memories.values())


@scenario([("Fsdp2",), ("TensorParallel",), ("Communicating",)])
def a_replay_that_fails_on_one_rank_hangs_no_other(rank, kind):
    stack, calls = build(rank, kind), []
    monitor = watch(stack.watched, on_incident="skip")

    def fail_when_repeated(*_):
        calls.append(None)
        if len(calls) > 1 and rank == (kind[0] == "Fsdp2"):
            raise OSError("only once")

    stack.model.layers["1"].register_forward_pre_hook(fail_when_repeated)
    before = stack.state()
    stack.step(0, "forward")
    assert_same(stack.state(), before)
    assert agreed(monitor) == [(0, "forward", "layers.2.trap", None, 1)]
    assert "could not be replayed" in str(monitor.incidents[0])


@scenario()
def a_rank_that_is_stuck_in_a_replay_is_an_error_on_the_others(rank):
    group, calls = dist.new_group(), []
    model = Tower()
    wrapped = DistributedDataParallel(model, process_group=group)
    optimizer, _ = torch.optim.AdamW(model.parameters()), watch(model, on_incident="skip")
    before = [p.detach().clone() for p in model.parameters()]
    store = dist.distributed_c10d._get_default_store()

    def stall(*_):
        calls.append(None)
        if calls[1:] and rank == 1:
            store.wait(["given up"])
            raise KeyboardInterrupt

    model.register_forward_pre_hook(stall)
    model.layers["2"].trap.fault = "forward" if rank else None
    wrapped(batch(rank)).mean().backward()
    error = (KeyboardInterrupt, None) if rank else (RuntimeError, "silent for 1 s")
    with (
        mock.patch.object(together, "SILENCE_SECONDS", 1.0),
        pytest.raises(error[0], match=error[1]),
    ):
        optimizer.step()
    store.set("given up", "")
    assert_same(list(model.parameters()), before)
    KEPT.append(group)  # its last collective never ends


KEPT = []


def a_rank_dies_in_a_replay(rank):
    """It ends its world, so it is no scenario like the others."""
    stack, calls = build(rank, ("Fsdp2",)), []
    watch(stack.watched, on_incident="skip")

    def die_when_repeated(*_):
        calls.append(None)
        if calls[1:] and rank == last():
            os.kill(os.getpid(), signal.SIGKILL)

    stack.model.layers["1"].register_forward_pre_hook(die_when_repeated)
    before, store = stack.state(), dist.distributed_c10d._get_default_store()
    with (
        mock.patch.object(together, "SILENCE_SECONDS", 3.0),
        pytest.raises(RuntimeError, match="that rank has died"),
    ):
        stack.step(0, "forward")
    assert_same(stack.state(), before)
    store.set(f"told {rank}", "")
    store.wait([f"told {other}" for other in range(last())])
    raise SystemExit("all the others were told")


@scenario((1, 3))
def deepspeeds_own_overflow_is_no_incident(rank, stage):
    config = {"fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}}
    states = []
    for watched in (False, True):
        stack = DeepSpeed(rank, stage, None, config)
        monitor = watched and watch(stack.watched)
        for index in range(8):
            stack.step(index)
        states.append(stack.state())
    assert_same(*states)
    metrics, skipped = monitor.metrics(), stack.wrapped.skipped_steps
    assert 0 < skipped == metrics["skipped_steps"] < 8 and not monitor.incidents
    assert metrics["loss_scale"] == stack.wrapped.optimizer.loss_scale
    norm = float(stack.wrapped.get_global_grad_norm())
    assert metrics["grad_2.0_norm_total"] == pytest.approx(norm, rel=1e-2)


@scenario()
def deepspeed_may_come_after_install_and_an_unknown_version_is_a_gap(rank):
    model = Tower()
    monitor, engine = watch(model, on_incident="skip"), deepspeed_engine(model, 3)
    with mock.patch("deepspeed.__version__", "7.0.0"):
        engine.backward(engine(batch(0) * (NAN if rank else 1)).mean())
    engine.step()
    assert agreed(monitor) == [(0, "input", None, None, 1)]
    assert ["DeepSpeed 7.0.0" in gap for gap in monitor.coverage().gaps] == [True]


@scenario(("plain", "bfloat16"))
def a_nan_in_deepspeeds_padding_is_no_incident(rank, mode):
    stack = DeepSpeed(rank, 3, mode, {**MODES[mode], "unwritten": NAN}, width=5)
    assert any(local(p).isnan().any() for p in stack.model.parameters()) == (rank == 1)
    monitor = watch(stack.watched, on_incident="raise", every=1)
    for index in range(3):
        stack.step(index)
    monitor.close()
    assert not monitor.incidents and not monitor.warnings


@scenario()
def deepspeeds_own_pipeline_engine_is_a_gap(rank):
    layers = import_deepspeed().PipelineModule(
        [nn.Linear(6, 6), nn.Linear(6, 6)], num_stages=1, loss_fn=nn.functional.mse_loss
    )
    engine = deepspeed_engine(layers, 1)
    monitor = watch(engine)
    assert engine.train_batch(iter([(batch(rank), batch(9))])).isfinite()
    assert ["its own pipeline engine" in gap for gap in monitor.coverage().gaps] == [True]


@scenario((1, 2, 3), ("before", "after"))
def deepspeed_under_accelerate(rank, stage, when):
    import accelerate

    def train(steps, watched):
        zero = {"stage": stage, "reduce_bucket_size": 1000}
        config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero}
        plugin = accelerate.DeepSpeedPlugin(config, zero3_init_flag=False)
        accelerator, model = accelerate.Accelerator(deepspeed_plugin=plugin), Tower()
        monitor = watched and when == "before" and watch(model, on_incident="skip")
        inner = torch.optim.AdamW(model.parameters())
        engine, optimizer = accelerator.prepare(model, inner)
        monitor = monitor or (watched and watch(engine, optimizer, on_incident="skip"))
        for index, fault in steps:
            model.layers["2"].trap.fault = fault if rank else None
            accelerator.backward(engine(batch(2 * index + rank)).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        moments = [t for state in inner.state.values() for t in state.values()]
        return monitor, [local(tensor) for tensor in (*model.parameters(), *moments)]

    import_deepspeed()
    with fresh_accelerate():
        monitor, state = train(enumerate([None, "forward", "backward", None]), watched=True)
    assert agreed(monitor) == [
        (1, "forward", "layers.2.trap", "log", 1),
        (2, "backward", "layers.2.trap", "sqrt", 1),
    ]
    assert monitor.coverage().protected and not monitor.warnings
    monitor.close()
    with fresh_accelerate():
        assert_same(state, train([(0, None), (3, None)], watched=False)[1])


@contextlib.contextmanager
def fresh_accelerate():
    """It keeps its settings in the environment and in classes."""
    from accelerate.state import AcceleratorState

    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)


@scenario(
    [
        ("Fsdp2",),
        ("Fsdp1", True),
        ("Communicating",),
        ("TensorParallel",),
        ("DeepSpeed", 3, "plain"),
    ],
    ("input", "target", "refused"),
)
def a_spread_model_that_is_not_watched_is_not_replayed_alone(rank, kind, use):
    """Such as a frozen encoder or a teacher. It must still work afterwards."""
    teacher, model = build(rank, kind), nn.Linear(6, 6)
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.AdamW(model.parameters())
    monitor, taught = watch(model, optimizer, on_incident="skip"), []
    for fault in (None, "forward", None):
        optimizer.zero_grad()
        output = wrapped(batch(rank)) if use == "target" else None
        with torch.no_grad():
            taught.append(teacher.wrapped(teacher.inputs(0, fault)))
        if use == "refused" and taught[-1].isnan().any():
            with pytest.raises(RuntimeError, match="probability tensor"):
                torch.multinomial(taught[-1].softmax(-1), 1)
        inputs = batch(rank) if use == "refused" else taught[-1]
        (wrapped(inputs) if output is None else output - inputs).square().mean().backward()
        optimizer.step()
    assert_same(taught[2], taught[0])
    assert model.weight.isfinite().all()
    assert use == "refused" or [incident[0] for incident in agreed(monitor)] == [1]


@scenario()
def a_sharded_input_is_followed_back_by_one_rank(rank):
    class Local(nn.Linear):
        def forward(self, x):
            return super().forward(x.to_local())

    model, mesh = Local(6, 6), init_device_mesh(here(), (2,))
    wrapped, optimizer = DistributedDataParallel(model), torch.optim.AdamW(model.parameters())
    monitor = watch(model, on_incident="skip")
    for index in range(2):
        rows = DTensor.from_local(batch(rank).abs() - index * rank, mesh, [Shard(0)])
        wrapped(rows.sqrt()).mean().backward()
        optimizer.step()
    assert [incident[-2:] for incident in agreed(monitor)] == [("sqrt", 1)], monitor.incidents[0]


FREEZE_COUNT = gc.get_freeze_count  # the real one; see preloaded.py


@scenario(("Fsdp2", "Communicating"))
def a_frozen_heap_hides_neither_ranks_nor_optimizer(rank, kind):
    stack = build(rank, (kind,))
    gc.freeze()
    try:
        with mock.patch.object(gc, "get_freeze_count", FREEZE_COUNT):
            monitor = watch(stack.model, on_incident="skip")
            stack.step(0, "forward")
    finally:
        if gc.get_freeze_count():
            gc.unfreeze()
    assert agreed(monitor) == [(0, "forward", "layers.2.trap", "log", 1)]


@scenario()
def megatrons_own_overflow_is_no_incident(rank):
    stack = Megatron(rank, "float16", scale=2.0**20)
    monitor = watch(stack.watched, on_incident="raise")
    applied = [stack.step(index) for index in range(8)]
    assert not applied[0] and applied[-1] and not monitor.incidents
    assert monitor.metrics()["loss_scale"] == stack.engine.get_loss_scale()


@scenario()
def megatrons_shards_give_one_norm_and_an_unknown_version_is_a_gap(rank):
    stack = Megatron(rank, "distributed")
    monitor = watch(stack.watched)
    with mock.patch("megatron.core.__version__", "7.0.0"):
        stack.step(0)
    assert ["Megatron-Core 7.0.0" in gap for gap in monitor.coverage().gaps] == [True]
    assert monitor.metrics()["grad_2.0_norm_total"] == pytest.approx(float(stack.norm), rel=1e-2)


class Experts(nn.Module):
    """Each rank has one expert, and sends it the rows that are meant for it."""

    def __init__(self):
        super().__init__()
        self.expert = nn.Sequential(nn.Linear(6, 6), Trap())

    def forward(self, x):
        counts = torch.tensor([3, 5] if dist.get_rank() else [8, 0])
        arriving = collectives.all_to_all_single(counts, None, None, dist.group.WORLD).tolist()
        send, counts = collectives.all_to_all_single_autograd, counts.tolist()
        rows = self.expert(send(x, arriving, counts, dist.group.WORLD))
        return x + send(rows, counts, arriving, dist.group.WORLD)


@scenario(("forward", "backward"))
def an_expert_is_blamed_on_its_own_rank(rank, phase):
    model = nn.Sequential(nn.Linear(6, 6), Experts(), nn.Linear(6, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    monitor = watch(model, on_incident="skip", process_group=dist.group.WORLD)
    model[1].expert[1].fault = None if rank else phase
    model(batch(rank)).mean().backward()
    optimizer.step()
    assert agreed(monitor) == [(0, phase, "1.expert.1", "log" if phase == "forward" else "sqrt", 0)]


@scenario([("TensorParallel",), ("Pipeline", "ScheduleGPipe"), ("DeepSpeed", 3, "plain")])
def a_healthy_step_adds_one_collective_and_a_warning_changes_nothing(rank, kind):
    def train(watched):
        stack = build(rank, kind)
        monitor = watched and watch(stack.watched)
        stack.step(0)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            stack.step(1)
        stack.step(2, "backward")
        assert not watched or agreed(monitor)[0][1:4:2] == ("backward", "sqrt")
        count = sum(event.name.startswith("c10d::") for event in profile.events())
        return count, repr(stack.state())

    (plain, numbers), (count, same) = train(False), train(True)
    assert (count - plain, same) == (1, numbers)


@scenario((1, 2, 3))
@fresh_accelerate()
def deepspeed_under_the_trainer(rank, stage):
    import transformers

    from nancheck.integrations.transformers import NanCheckCallback

    class Arm(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            trap.fault = {1: "forward", 2: "backward"}.get(state.global_step) if rank else None

    sizes = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    zero = {"stage": stage, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 10}
    automatic = dict.fromkeys(
        ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"
    )
    import_deepspeed()
    arguments = transformers.TrainingArguments(
        max_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        save_strategy="no",
        disable_tqdm=True,
        ddp_backend=dist.get_backend(),
        deepspeed={**automatic, "zero_optimization": zero},
    )
    model, callback = transformers.LlamaForCausalLM(config), NanCheckCallback(on_incident="skip")
    trap = model.model.layers[1].mlp.act_fn = Trap()
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (32, 4), device="cpu")]
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback, Arm()]).train()
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    name = "model.layers.1.mlp.act_fn"
    assert agreed(callback.monitor) == [
        (1, "forward", name, "log", 1),
        (2, "backward", name, "sqrt", 1),
    ]
    assert not callback.monitor.warnings and all(
        local(p).isfinite().all() for p in model.parameters()
    )


EXAMPLES = Path(__file__).parents[1] / "examples" / "stacks"


@scenario(sorted(path.stem for path in EXAMPLES.glob("*.py") if path.stem != "toy"))
def an_example_reports_its_fault(rank, name):
    command = f"torchrun --standalone --nproc-per-node 2 examples/stacks/{name}.py"
    if "deepspeed" in name:
        import_deepspeed()
    with (
        mock.patch.dict(os.environ, LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2"),
        mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]),
        cuda_on_the_host() if "megatron" in name else contextlib.nullcontext(),
        logged() as messages,
    ):
        example = runpy.run_path(str(EXAMPLES / f"{name}.py"))
        dist.barrier()
        _log.flush()  # as the end of the process does
    monitor, born = example["monitor"], int(name != "pipeline")
    assert agreed(monitor) == [(2, "forward", "0", "log1p", born)], messages
    assert messages == [str(monitor.incidents[0])] * (rank == 0)
    assert monitor.coverage().protected and command in example["__doc__"]


@scenario(("transformers", "lightning"), ("float16", "bfloat16"))
@fresh_accelerate()
def the_trainers_name_the_same_sample_and_skip_together(rank, library, precision):
    import trainers

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1")
    getattr(trainers, f"check_{library}")(rank, precision)
