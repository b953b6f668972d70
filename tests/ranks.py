"""What each rank does in tests/test_distributed.py."""

import contextlib
import copy
import logging
import multiprocessing
import os
import pkgutil
import queue
import socket
import time
import traceback
from datetime import timedelta
from itertools import product
from pathlib import Path
from unittest import mock

os.environ["NANCHECK_STRICT"] = "1"

import pytest
import torch
import torch.distributed as dist
from loops import INF, NAN, Flips, Fn, Net, here, sgd, step, watch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import nancheck
from nancheck import _log, _monitor
from nancheck._step import gate
from nancheck._step import ranks as team
from nancheck._step.watch import active_watches

SCENARIOS = []
BOTH = ("ddp", "fsdp")


def scenario(*choices, sizes=(2,)):
    def register(function):
        name = f"{function.__module__}.{function.__name__}".removeprefix("ranks.")
        SCENARIOS.extend((name, case, sizes) for case in product(*choices))
        return function

    return register


class World:
    def __init__(self, backend, size, folder):
        context = multiprocessing.get_context("forkserver" if backend == "gloo" else "spawn")
        self._orders, self._results = [context.Queue() for _ in range(size)], context.Queue()
        self._processes = [
            context.Process(
                target=_serve, args=(backend, rank, size, folder, orders, self._results)
            )
            for rank, orders in enumerate(self._orders)
        ]
        for process in self._processes:
            process.start()

    def is_alive(self):
        return all(process.is_alive() for process in self._processes)

    def run(self, *order):
        for orders in self._orders:
            orders.put(order)
        results = []
        try:
            while len(results) < len(self._orders) and not any(results):
                results.append(self._results.get(timeout=240))
        except queue.Empty:
            results.append("a rank hangs")
        if any(results):
            self.stop()
            pytest.fail(results[-1], pytrace=False)
        return results

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()


def _serve(backend, rank, size, folder, orders, results):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if backend == "nccl":
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ["NCCL_HOSTID"], os.environ["NCCL_IB_DISABLE"] = f"rank{rank}", "1"
        torch.cuda.set_device(rank % torch.cuda.device_count())
        torch.set_default_device("cuda")
    store, timeout = f"file://{folder}/store", timedelta(seconds=200)
    dist.init_process_group(backend, store, timeout, size, rank)
    while True:
        name, arguments, directory = orders.get()
        os.chdir(directory)
        try:
            pkgutil.resolve_name(name if "." in name else f"ranks.{name}")(rank, *arguments)
            for other in active_watches():
                _monitor.uninstall(other)
            assert everywhere(name) == [name] * size  # no collective is left over
            results.put(None)
        except BaseException:
            results.put(f"rank {rank}: {traceback.format_exc()}")


def everywhere(item):
    items = [None] * dist.get_world_size()
    dist.all_gather_object(items, item)
    return items


def last():
    return dist.get_world_size() - 1


def spread(kind, model=None, **options):
    torch.manual_seed(0)
    model = Net() if model is None else model()
    if kind == "ddp":
        return model, DistributedDataParallel(model, **options)
    shape = (2, 2) if kind == "hsdp" else (dist.get_world_size(),)
    mesh = init_device_mesh(here(), shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    for part in (*getattr(model, "blocks", ()), model):
        fully_shard(part, mesh=mesh, **options)
    return model, model


def batch(rank, index, bad=False):
    torch.manual_seed(1000 * index + rank)
    values = torch.randn(8, 4)
    values[3, 1] = NAN if bad else 0.0
    return values


def state_of(model, optimizer):
    moments = [t for state in optimizer.state.values() for t in state.values()]
    tensors = [*model.parameters(), *model.buffers(), *moments]
    return [(t.to_local() if isinstance(t, DTensor) else t).detach().clone() for t in tensors]


def assert_same(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)


def agreed(monitor):
    """The incidents, once it is clear that every rank has the same."""
    reports = [(incident, str(incident)) for incident in monitor.incidents]
    assert everywhere(reports) == [reports] * dist.get_world_size()
    return [(i.step, i.phase, i.module, i.op, i.rank) for i in monitor.incidents]


@contextlib.contextmanager
def logged():
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("nancheck").addHandler(handler)
    yield messages
    logging.getLogger("nancheck").removeHandler(handler)


@scenario(BOTH, (None, "torch", "ours"), sizes=(2, 4))
def skip_equals_a_run_without_the_step(rank, kind, scaled):
    def train(steps, bad=None):
        model, wrapped = spread(kind)
        optimizer = torch.optim.AdamW(model.parameters())
        scaler = scaled and (nancheck if scaled == "ours" else torch.amp).GradScaler(here(), 4.0)
        monitor = bad and nancheck.install(model, on_incident="skip")
        for index in steps:
            model.blocks[1].trap.armed = index == bad and rank == last()
            step(wrapped, optimizer, batch(rank, index), scaler)
        return monitor, state_of(model, optimizer), scaler and scaler.get_scale()

    with logged() as messages:
        monitor, *state = train(range(5), bad=2)
    assert_same(state, list(train([0, 1, 3, 4])[1:]))
    assert agreed(monitor) == [(2, "forward", "blocks.1.trap", "log", last())]
    assert everywhere(len(messages)) == [1] + [0] * last()
    assert len(list(Path("nancheck-reports").iterdir())) == 1


@scenario(("hsdp",), sizes=(4,))
def a_mesh_of_two_dimensions_votes_as_one(rank, kind):
    model, wrapped = spread(kind)
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    step(wrapped, optimizer, batch(rank, 0, bad=rank == 2))
    step(wrapped, optimizer, batch(rank, 1))
    assert agreed(monitor) == [(0, "input", None, None, 2)]
    whole = torch.stack([p.grad.full_tensor().norm() for p in model.parameters()]).norm()
    assert monitor.metrics()["grad_2.0_norm_total"] == pytest.approx(whole.item(), rel=1e-3)


@scenario(BOTH)
def warn_changes_nothing(rank, kind):
    def train(watched):
        model, wrapped = spread(kind)
        optimizer = sgd(model)
        monitor = watched and watch(wrapped, every=2)
        losses = [step(wrapped, optimizer, batch(rank, i, (i, rank) == (2, 1))) for i in range(14)]
        return monitor, repr([losses, state_of(model, optimizer), torch.rand(1)])

    monitor, numbers = train(watched=True)
    monitor.close()
    assert numbers == train(watched=False)[1]
    assert agreed(monitor) == [(2, "input", None, None, 1)]


@scenario(BOTH, sizes=(2, 4))
def all_raise_and_go_on(rank, kind):
    model, wrapped = spread(kind)
    optimizer, monitor = torch.optim.Adam(model.parameters()), nancheck.install(wrapped)
    step(wrapped, optimizer, batch(rank, 0))
    with pytest.raises(nancheck.NonFiniteError, match="sample 3 of the batch"):
        step(wrapped, optimizer, batch(rank, 1, bad=rank == 1))
    assert step(wrapped, optimizer, batch(rank, 2)) < INF
    assert agreed(monitor) == [(1, "input", None, None, 1)]


class Edge(nn.Module):
    """Its slope is infinite for a batch of zeros, in the first row of `weight` only."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 4))

    def forward(self, x):
        hidden = x @ self.weight.T
        return hidden[:, 1:].sum() + hidden[:, 0].abs().sqrt().sum()


@scenario(BOTH, (False, True))
def a_gradient_is_blamed_on_its_rank_of_birth(rank, kind, clipped):
    """Under FSDP the bad shard is on rank 0, and rank 1 has nothing but finite values."""
    model, wrapped = spread(kind, Edge)
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    wrapped(torch.full((8, 4), 1.0 - rank)).backward()
    if clipped:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    assert agreed(monitor) == [(0, "backward", "", "sqrt", 1)]
    assert_same(state_of(model, optimizer)[0], torch.ones(4 if kind == "ddp" else 2, 4))


@scenario(BOTH)
def a_birth_that_no_rank_can_show_has_no_rank(rank, kind):
    model, wrapped = spread(kind, Edge)
    optimizer, monitor = sgd(model), watch(model, on_incident="skip", replay_bytes=0)
    wrapped(torch.full((8, 4), 1.0 - rank)).backward()
    optimizer.step()
    assert [incident[-1] for incident in agreed(monitor)] == [None]
    assert "rank unknown" in str(monitor.incidents[0])


@scenario(BOTH)
def harm_that_only_one_rank_sees(rank, kind):
    class Tracking(nn.Linear):
        def __init__(self):
            super().__init__(4, 1)
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, x):
            self.seen += x[0, 0].log()
            return super().forward(x)

    model, wrapped = spread(kind, Tracking)
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    before = state_of(model, optimizer)
    step(wrapped, optimizer, torch.full((8, 4), 2.0 - 3 * rank))
    assert_same(state_of(model, optimizer), before)
    assert agreed(monitor) == [(0, "forward", "", "log", 1)]


@scenario(BOTH, ("weight", "moment"), sizes=(2, 4))
def all_roll_back(rank, kind, where):
    model, wrapped = spread(kind, **({"broadcast_buffers": False} if kind == "ddp" else {}))
    optimizer = torch.optim.Adam(model.parameters())
    monitor = watch(model, on_incident="rollback", every=2)
    for index in range(4):
        if index == 2:
            kept = state_of(model, optimizer)
        step(wrapped, optimizer, batch(rank, index))
    weight = model.blocks[1].linear.weight
    target = weight.data if where == "weight" else optimizer.state[weight]["exp_avg"]
    if rank == 1:
        (target.to_local() if kind == "fsdp" else target)[0, 0] = NAN
    step(wrapped, optimizer, batch(rank, 4))
    assert_same(state_of(model, optimizer), kept)
    assert step(wrapped, optimizer, batch(rank, 5)) < INF
    assert [(i[0], i[1], i[-1]) for i in agreed(monitor)] == [(4, "state", 1)]


@scenario(BOTH)
def damage_by_the_update_is_rolled_back_at_the_next_step(rank, kind):
    model, wrapped = spread(kind, lambda: nn.Linear(4, 2))
    optimizer, monitor = torch.optim.Adam(model.parameters()), watch(model, on_incident="rollback")
    before = state_of(model, optimizer)
    for size in (1e30, 1.0):
        optimizer.zero_grad()
        wrapped(torch.full((1, 4), size)).sum().backward()
        optimizer.step()
    assert_same(state_of(model, optimizer), before)
    assert agreed(monitor) == [(0, "optimizer", None, None, 0)]


@scenario((False, True))
def the_state_inside_a_zero_optimizer_is_rolled_back(rank, given):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, wrapped = spread("ddp")
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    monitor = watch(model, optimizer if given else None, on_incident="rollback", every=2)
    for index in range(4):
        if (index, rank) == (2, 1):
            next(iter(optimizer.optim.state.values()))["exp_avg"].fill_(NAN)
        step(wrapped, optimizer, batch(rank, index))
    assert all(tensor.isfinite().all() for tensor in state_of(model, optimizer.optim))
    assert agreed(monitor) == [(2, "state", None, None, 1)]


@scenario((False, True))
def two_models_roll_back_alike(rank, one_optimizer):
    (body, first), (head, second) = spread("ddp", lambda: nn.Linear(4, 4)), spread("ddp")
    both = nn.ModuleList([body, head])
    optimizers = [sgd(both)] if one_optimizer else [sgd(head), sgd(body)]
    monitors = [watch(model, on_incident="rollback") for model in both]
    for index in range(4):
        if (index, rank) == (2, 1):
            body.weight.data[0, 0] = NAN
        both.zero_grad()
        second(first(batch(rank, index))).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
    assert_same(*everywhere([parameter.detach() for parameter in both.parameters()]))
    assert agreed(monitors[0]) == [(2, "state", "", None, 1)]
    assert [(i[0], i[1], i[-1]) for i in agreed(monitors[1])] == [(2, "state", 1)]


@scenario(("skip", "warn"))
def harm_that_one_rank_found_in_mid_step_reaches_the_others(rank, policy):
    model, wrapped = spread("ddp")
    optimizer, monitor = sgd(model), watch(model, on_incident=policy)
    model.blocks[0].trap.armed = rank == 1
    output = wrapped(batch(rank, 0))
    with torch.no_grad():
        target = model(batch(rank, 0))
    (output - target).square().mean().backward()
    optimizer.step()
    found = [(i.step, i.op, i.rank) for i in monitor.incidents]
    assert everywhere(found) == [[(0, "log", 1)]] * 2


@scenario()
def ranks_that_choose_differently_take_the_strictest(rank):
    model, wrapped = spread("ddp")
    optimizer, _ = sgd(model), watch(model, on_incident=lambda _: ("skip", "warn")[rank])
    step(wrapped, optimizer, batch(rank, 0, bad=rank == 1))
    assert all(tensor.isfinite().all() for tensor in state_of(model, optimizer))


@scenario(({}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}))
def accumulation_under_no_sync(rank, options):
    def train(steps, bad=None):
        model, wrapped = spread("ddp", **options)
        optimizer, monitor = sgd(model), bad and watch(model, on_incident="skip")
        for index in steps:
            optimizer.zero_grad()
            for part in range(3):
                with wrapped.no_sync() if part < 2 else contextlib.nullcontext():
                    output = wrapped(batch(rank, 3 * index + part))
                    floor = -1.0 if (index, part, rank) == (bad, 2, 1) else 1.0
                    (output.square() * 0 + floor).log().add(output).mean().backward()
            optimizer.step()
        return monitor, state_of(model, optimizer)

    monitor, state = train(range(3), bad=1)
    assert_same(state, train([0, 2])[1])
    assert agreed(monitor) == [(1, "loss", None, "log", 1)]
    assert "micro-batch 3 of 3" in str(monitor.incidents[0])


@scenario((0, 2))
def a_static_graph_survives_a_replay(rank, bad):
    model, wrapped = spread("ddp", Edge, static_graph=True)
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    for index in range(5):
        optimizer.zero_grad()
        wrapped(torch.full((8, 4), 0.0 if (index, rank) == (bad, 1) else rank + 1.0)).backward()
        optimizer.step()
    assert [incident[0] for incident in agreed(monitor)] == [bad]
    assert_same(*everywhere(model.weight.detach()))


@scenario()
def mixed_precision_under_fsdp_is_replayed(rank):
    def build():
        return nn.Sequential(nn.Linear(4, 4), Fn(torch.exp), nn.Linear(4, 1))

    model, _ = spread("fsdp", build, mp_policy=MixedPrecisionPolicy(torch.float16, torch.float32))
    optimizer, monitor = sgd(model), nancheck.install(model, on_incident="skip", save_tensors=True)
    step(model, optimizer, batch(rank, 0) * (100 if rank else 0.1))
    assert agreed(monitor) == [(0, "forward", "1", "exp", 1)]
    assert "float16 overflow" in str(monitor.incidents[0])


@scenario(BOTH)
def a_saved_step_replays_in_one_process(rank, kind):
    model, wrapped = spread(kind)
    optimizer, monitor = sgd(model), nancheck.install(model, on_incident="skip", save_tensors=True)
    model.blocks[2].trap.armed = rank == 1
    step(wrapped, optimizer, batch(rank, 0))
    (folder,) = Path("nancheck-reports").iterdir()
    assert rank or nancheck.replay(folder, Net()) == monitor.incidents[0]


@scenario(BOTH)
def a_healthy_step_adds_one_small_collective(rank, kind):
    def collectives(watched):
        model, wrapped = spread(kind)
        optimizer, _ = sgd(model), watched and watch(model, on_incident="rollback", every=3)
        before = dist.group.WORLD._get_sequence_number_for_group()
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            for index in range(7):
                step(wrapped, optimizer, batch(rank, index))
        count = dist.group.WORLD._get_sequence_number_for_group() - before
        return count, {call.args[0].nbytes for call in spy.call_args_list}

    (plain, _), (watched, sizes) = collectives(False), collectives(True)
    assert (watched - plain, sizes) == (7, {88})


@scenario(sizes=(4,))
def each_group_judges_by_itself(rank):
    group = [dist.new_group(pair) for pair in ([0, 1], [2, 3])][rank // 2]
    model, wrapped = spread("ddp", process_group=group)
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    step(wrapped, optimizer, batch(rank, 0, bad=rank == 3))
    assert everywhere([i.rank for i in monitor.incidents]) == [[], [], [3], [3]]


@scenario(("plain", "false", "given"))
def only_a_distributed_model_votes_by_default(rank, how):
    model, wrapped = spread("ddp") if how == "false" else (Net(),) * 2
    group = {"plain": None, "false": False, "given": dist.group.WORLD}[how]
    optimizer, monitor = sgd(model), watch(model, process_group=group)
    step(wrapped, optimizer, batch(rank, 0, bad=rank == 1))
    expected = {"plain": [[], [1]], "false": [[0], [1]], "given": [[1], [1]]}[how]
    assert everywhere([incident.rank for incident in monitor.incidents]) == expected


@scenario()
def install_may_come_before_the_wrapper(rank):
    model = Net()
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    step(DistributedDataParallel(model), optimizer, batch(rank, 0, bad=rank == 1))
    assert agreed(monitor) == [(0, "input", None, None, 1)]


@scenario()
def one_rank_validates_alone(rank):
    model, wrapped = spread("ddp")
    optimizer, monitor = sgd(model), watch(model, on_incident="rollback")
    step(wrapped, optimizer, batch(rank, 0))
    if rank == 0:
        with torch.no_grad():
            model.eval()(batch(rank, 1, bad=True))
        model.train().state_dict()
    step(wrapped, optimizer, batch(rank, 2))
    assert everywhere(len(monitor.incidents)) == [1, 0]


@scenario(BOTH)
def only_one_rank_installed(rank, kind):
    model, wrapped = spread(kind)
    optimizer, monitor = sgd(model), watch(model) if rank else None
    with mock.patch.object(team, "HANDSHAKE_SECONDS", 0.3):
        for index in range(3):
            step(wrapped, optimizer, batch(rank, index, bad=index == 2))
    if monitor is not None:
        assert "only 1 of the 2 ranks" in monitor.warnings[0]
        assert [incident.step for incident in monitor.incidents] == [2]


@scenario(BOTH)
def a_slow_rank_is_waited_for(rank, kind):
    model, wrapped = spread(kind)
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    with mock.patch.object(team, "HANDSHAKE_SECONDS", 0.1):
        wrapped(batch(rank, 0)).mean().backward()
        time.sleep(0.6 * rank)
        optimizer.step()
    step(wrapped, optimizer, batch(rank, 1, bad=rank == 1))
    assert agreed(monitor) == [(1, "input", None, None, 1)]
    assert monitor.coverage().protected
    assert "voting ranks  2" in str(monitor.coverage())


@scenario(("vote", "scan"))
def a_failed_check_holds_every_ranks_update(rank, part):
    model, wrapped = spread("ddp")
    optimizer, _ = sgd(model), watch(model, on_incident="skip")
    step(wrapped, optimizer, batch(rank, 0))
    before = copy.deepcopy(list(model.parameters()))
    wrapped(batch(rank, 1, bad=True)).mean().backward()
    target = "torch.distributed.all_reduce" if part == "vote" else "nancheck._ops.handover.take"
    fails = mock.patch(target, side_effect=OSError("lost"))
    with (
        fails if part == "vote" or rank else contextlib.nullcontext(),
        pytest.raises(RuntimeError, match="could not check this step"),
    ):
        optimizer.step()
    torch.testing.assert_close(list(model.parameters()), before, rtol=0, atol=0)
    assert all(buffer.isfinite().all() for buffer in model.buffers())
    assert step(wrapped, optimizer, batch(rank, 2)) < INF


@scenario(("no wrapper", "told not to", "independent"))
def ranks_that_do_not_vote_are_a_gap(rank, why):
    model, wrapped = spread("ddp") if why == "told not to" else (Net(),) * 2
    optimizer = sgd(model)
    monitor = watch(model, process_group=None if why == "no wrapper" else False)
    for index in range(3):
        step(wrapped, optimizer, batch(rank, index))
    gaps = monitor.coverage().gaps
    assert len(gaps) == len(monitor.warnings) == (why != "independent")
    assert all("process_group" in gap for gap in gaps)


@scenario((False, True))
def the_sharded_scalers_overflow_is_ordinary(rank, fused):
    model, wrapped = spread("ddp")
    optimizer, scaler = sgd(model, fused=fused), ShardedGradScaler(here(), 2.0**24)
    monitor = watch(model, on_incident="raise")
    for index in range(4):
        optimizer.zero_grad()
        scaler.scale(wrapped(batch(rank, index)).square().mean().half()).backward()
        scaler.unscale_(optimizer)  # which sums the ranks' flags
        scaler.step(optimizer)
        scaler.update()
    assert (monitor.incidents, scaler.get_scale()) == ([], 2.0**20)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@scenario(("skip", "raise"), (0, 2), sizes=(2, 4))
def uneven_inputs_under_join(rank, policy, fewest):
    model, wrapped = spread("ddp")
    optimizer, monitor = sgd(model), watch(model, on_incident=policy)
    raises = pytest.raises(nancheck.NonFiniteError)
    with raises if policy == "raise" else contextlib.nullcontext(), Join([wrapped]):
        for index in range(4 + rank if rank else fewest):
            step(wrapped, optimizer, batch(rank, index, bad=(index, rank) == (3, last())))
    assert agreed(monitor) == [(3, "input", None, None, last())]
    with Join([wrapped]):
        for index in range(2):
            assert step(wrapped, optimizer, batch(rank, index)) < INF
    assert len(monitor.incidents) == 1


@scenario((False, True), sizes=(2, 4))
def the_scaler_agrees_on_shards(rank, fused):
    def train(kind):
        model, _ = spread("fsdp")
        optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=fused), kind(here())
        for index in range(4):
            optimizer.zero_grad()
            scaler.scale(model(batch(rank, index)).square().mean()).backward()
            if (index, rank) == (1, 0):
                model.blocks[0].linear.weight.grad.to_local()[0, 0] = INF
            scaler.step(optimizer)
            scaler.update()
            assert kind is not nancheck.GradScaler or scaler.skipped == (index == 1)
        return state_of(model, optimizer), scaler.get_scale()

    ours = train(nancheck.GradScaler)
    assert ours[1] == 2**15
    assert_same(ours, train(torch.amp.GradScaler))


@scenario(BOTH[1:], ("clip", "scaler"), sizes=(2, 4))
@scenario(("hsdp",), ("clip",), sizes=(4,))
def clipping_agrees_on_shards(rank, kind, how):
    model, _ = spread(kind)
    optimizer, scaler = sgd(model), nancheck.GradScaler(here(), enabled=how == "scaler")
    scaler.scale(model(batch(rank, 0)).square().mean()).backward()
    whole = [p.grad.full_tensor() / scaler.get_scale() for p in model.parameters()]
    expected = torch.stack([gradient.norm() for gradient in whole]).norm()
    norm = scaler.unscale_(optimizer, max_norm=0.01)
    assert len(set(everywhere(norm.item()))) == 1
    torch.testing.assert_close(norm.full_tensor(), expected)
    clipped = [p.grad.full_tensor() for p in model.parameters()]
    torch.testing.assert_close(clipped, [gradient * 0.01 / expected for gradient in whole])

    if rank == 0:
        model.head.weight.grad.to_local()[0, 0] = NAN
    assert nancheck.clip_grad_norm_(model.parameters(), 0.001).isnan()
    assert_same(model.blocks[0].linear.weight.grad.full_tensor(), clipped[0])


@scenario(sizes=(2, 4))
def stats_describe_the_whole_tensor(rank):
    whole, mesh = torch.tensor([1.0, -7.0, NAN]), init_device_mesh(here(), (last() + 1,))
    for placement in (Shard(0), Replicate()):
        found = nancheck.stats(distribute_tensor(whole, mesh, [placement]))
        assert (found.min, found.max, found.nan, found.numel) == (-7, 1, 1, 3)
        assert found.norm == pytest.approx(50**0.5)


@scenario()
def a_state_dict_of_a_damaged_shard_warns_its_own_rank(rank):
    model, _ = spread("fsdp")
    monitor = watch(model)
    if rank == 1:
        model.blocks[0].linear.weight.data.to_local()[0, 0] = NAN
    model.state_dict()
    assert ["`blocks.0.linear.weight`" in text for text in monitor.warnings] == [True] * rank


@scenario(("ddp",), (0, 2), (False, True), ("skip", "raise", "rollback"))
@scenario(("fsdp",), (0, 2), (False,), ("skip",))
def a_flag_holds_the_update_on_every_rank(rank, kind, lag, scales, policy):
    def train(watched):
        options = {"broadcast_buffers": False} if kind == "ddp" else {}
        model, wrapped = spread(kind, **options)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler(here(), 64.0, growth_interval=3, enabled=scales)
        if rank == 0 and scales and not lag:  # so this rank waits first, and the other does not
            optimizer.register_step_post_hook(lambda *arguments: None)
        monitor, raised = watched and watch(model, on_incident=policy, lag=lag), []
        for index in (i for i in range(9) if watched or not 3 <= i <= 3 + lag):
            try:
                step(wrapped, optimizer, batch(rank, index, (rank, index) == (1, 3)), scaler)
            except nancheck.NonFiniteError:
                raised.append(index)
            if rank == 1 and index in (1, 4) and kind == "ddp":
                assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
        if watched:
            monitor.close()
        return monitor, raised, [scaler.get_scale(), state_of(model, optimizer)]

    with mock.patch.object(gate, "is_worth_a_flag", lambda step: True):
        monitor, raised, result = train(watched=True)
    assert_same(result, train(watched=False)[2])
    assert agreed(monitor) == [(3, "input", None, None, 1)]
    assert (raised, monitor.warnings) == ([3 + lag] if policy == "raise" else [], [])


@scenario()
def two_thousand_steps_with_a_bad_batch_in_every_fifty(rank):
    def train(watched):
        model, wrapped = spread("ddp", lambda: nn.Sequential(nn.Linear(4, 2), nn.Tanh()))
        optimizer = torch.optim.Adam(model.parameters())
        monitor = watched and watch(model, on_incident="skip")
        for index in range(2000):
            if watched or index % 50 != 25:
                bad = index % 50 == 25 and rank == index // 50 % 2
                loss = step(wrapped, optimizer, batch(rank, index, bad))
        return monitor, copy.deepcopy([loss, state_of(model, optimizer)])

    monitor, result = train(watched=True)
    assert_same(result, train(watched=False)[1])
    assert [incident[-1] for incident in agreed(monitor)] == [0, 1] * 20


@scenario(BOTH, ((False, 0), (True, 0), (True, 2)), sizes=(2, 4))
def a_spike_on_one_rank_is_skipped_by_all(rank, kind, gating):
    gated, lag = gating

    def train(left_out=(), **options):
        model, wrapped = spread(kind, lambda: Net(1))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        monitor = options and watch(model, on_incident="raise", **options)
        for index in (index for index in range(14) if index not in left_out):
            values, targets = batch(rank, index), torch.zeros(8, 1)
            targets[5] = 1000 if (index, rank) == (9, last()) else 0
            optimizer.zero_grad()
            (wrapped(values) - targets).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return monitor and (monitor.close(), monitor)[1], state_of(model, optimizer)

    with mock.patch.object(gate, "is_worth_a_flag", lambda step: gated), logged() as messages:
        monitor, state = train(on_spike="skip", lag=lag)
    assert_same(state, train(range(9, 10 + lag))[1])
    assert [(found[0], found[-1]) for found in agreed(monitor)] == [(9, last())]
    (incident,) = monitor.incidents
    assert (incident.kind, incident.samples, incident.repeats) == ("spike", (5,), True)
    assert messages == ([] if rank else [str(incident)])


@scenario(("alone", "ddp"), (("raise", 0), ("skip", 0), ("skip", 2)))
def an_unwatched_critics_nan_drops_the_step_on_all_ranks(rank, kind, options):
    model, wrapped = spread("ddp", lambda: nn.Linear(4, 4))
    critic = nn.Linear(4, 1)
    shared = DistributedDataParallel(critic) if kind == "ddp" else critic
    optimizer, others = sgd(model, fused=True), sgd(critic)
    with watch(model, on_incident=options[0], lag=options[1]) as monitor:
        for index in range(8):
            fake, factor = wrapped(batch(rank, index)), (index, rank) != (3, last())
            others.zero_grad()
            (shared(fake.detach()).square() * factor).sqrt().mean().backward()
            others.step()
            optimizer.zero_grad()
            fake.square().mean().backward()
            with contextlib.suppress(nancheck.NonFiniteError):
                optimizer.step()
    assert [(found[0], found[-1]) for found in agreed(monitor)] == [(3, last())]
    assert (monitor.incidents[0].op, monitor.warnings) == ("sqrt", [])
    dist.all_gather_object(weights := [None, None], model.weight.tolist())
    assert weights[0] == weights[1] and critic.weight.isfinite().all()


@scenario(BOTH, (True, False))
def a_short_batch_on_another_rank_is_not_blamed_for_a_spike(rank, kind, replays):
    model, wrapped = spread(
        kind, lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    )
    optimizer = sgd(model)
    monitor = watch(model, on_spike="skip", replay_bytes=2**28 * replays)
    for index in range(10):
        length = 2000 if rank == last() or index < 9 else 2
        inputs, targets = torch.randn(4, length, 4), torch.zeros(4, length, 1)
        targets[2] = 100 * ((index, rank) == (9, last()))
        optimizer.zero_grad()
        (wrapped(inputs) - targets).square().mean().backward()
        optimizer.step()
    (incident,) = monitor.incidents
    assert (incident.rank, incident.samples) == (last(), (2,) if replays else None)


@scenario(BOTH[1:], (False, True))
@scenario(("hsdp",), (False,), sizes=(4,))
def torchs_clip_hides_no_spike_in_shards(rank, kind, in_halves):
    model, _ = spread(kind, lambda: Net(1))
    optimizer, monitor, parameters = sgd(model), watch(model, on_spike="skip"), model.parameters
    for index in range(10):
        optimizer.zero_grad()
        loss = model(batch(rank, index)).square().mean()
        (loss + 1e3 * (index == 8) * (loss - loss.detach())).backward()
        if in_halves:
            norm = nn.utils.get_total_norm([p.grad for p in parameters()])
            nn.utils.clip_grads_with_norm_(parameters(), 0.1, total_norm=norm)
        else:
            norm = nn.utils.clip_grad_norm_(parameters(), 0.1)
        optimizer.step()
    assert [(found.kind, found.step) for found in monitor.incidents] == [("spike", 8)]
    before = monitor.metrics()["grad_2.0_norm_before_clipping"]
    assert before == pytest.approx(norm.full_tensor().item(), rel=1e-3)


@scenario(BOTH)
def ranks_accept_a_lasting_change_together(rank, kind):
    model, wrapped = spread(kind, lambda: Net(1))
    optimizer, monitor = sgd(model, lr=1e-5), watch(model, on_spike="skip", max_skips=1)
    for index in range(24):
        optimizer.zero_grad()
        (wrapped(batch(rank, index)) - 100 * (index >= 10)).square().mean().backward()
        optimizer.step()
    assert [(found[0], found[-1]) for found in agreed(monitor)] == [
        (n, None) for n in range(10, 14)
    ]


def with_flips(rank, kind, flips, backward=False, huge=False):
    """`flips` gives the ranks that have one, by step."""
    model, wrapped = spread(kind)
    device = Flips(model.blocks[1].linear, backward)
    optimizer, monitor = sgd(model), watch(model, on_incident="skip", on_spike="skip")
    with logged() as messages:
        for index in range(max(flips) + 2):
            if rank in flips.get(index, ()):
                (device.to_huge if huge else device.to_nan)()
            step(wrapped, optimizer, batch(rank, index))
        monitor.close()
    agreed(monitor)
    assert all(tensor.isfinite().all() for tensor in state_of(model, optimizer))
    assert rank == 0 or not messages
    return monitor, messages


@scenario(BOTH, (False, True), sizes=(4,))
def a_bit_that_flips_once_does_not_repeat(rank, kind, backward):
    monitor, messages = with_flips(rank, kind, {2: [2]}, backward)
    (incident,) = monitor.incidents
    assert (incident.repeats, incident.rank, incident.module) == (False, 2, "blocks.1")
    assert (incident.host, incident.device) == (socket.gethostname(), str(torch.ones(1).device))
    assert (monitor.warnings, "hardware" in str(incident)) == ([], False)
    assert rank or (messages == [str(incident)] and socket.gethostname() in messages[0])


@scenario(BOTH, (False, True), sizes=(4,))
def bits_that_keep_flipping_on_one_rank_are_a_suspicion(rank, kind, huge):
    monitor, messages = with_flips(rank, kind, {n: [2] for n in (7, 9, 11, 13)}, huge, huge)
    found = {(incident.kind, incident.rank, incident.repeats) for incident in monitor.incidents}
    assert found == {("spike" if huge else "nonfinite", 2, False)}
    (warning,) = monitor.warnings
    assert warning.startswith("warning: suspected hardware fault on rank 2, device")
    assert rank or (len(messages), messages.count(warning)) == (5, 1)


@scenario(
    ({1: [0], 2: [1], 3: [2], 4: [3], 5: [1]}, {n: range(4) for n in range(1, 5)}), sizes=(4,)
)
def faults_on_every_rank_are_not_one_devices(rank, flips):
    monitor, _ = with_flips(rank, "ddp", flips)
    assert ({incident.repeats for incident in monitor.incidents}, monitor.warnings) == ({False}, [])


@scenario(sizes=(4,))
def bad_data_on_one_rank_is_no_bad_device(rank):
    model, wrapped = spread("ddp")
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    for index in range(5):
        step(wrapped, optimizer, batch(rank, index, bad=rank == 2))
    assert ({incident.repeats for incident in monitor.incidents}, monitor.warnings) == ({True}, [])


@scenario(sizes=(2, 4))
def rank_0_logs_each_warning_and_incident_once(rank):
    def near_limit(where):
        return Fn(lambda x: (x.tanh() * (5e4 + rank if where else 1)).half())

    def make():
        shrink = [Fn(lambda x: x.float() / 5e4) for _ in range(2)]
        shared, own = near_limit(True), near_limit(rank == last())
        return nn.Sequential(nn.Linear(4, 4), shared, shrink[0], own, shrink[1])

    model, wrapped = spread("ddp", make)
    optimizer, monitor = sgd(model), watch(model, on_incident="skip", every=1)
    with logged() as messages:
        for index in range(3):
            step(wrapped, optimizer, batch(rank, index) * 10)
        with torch.no_grad():
            model(batch(rank, 3, bad=rank == last()))
        dist.barrier()
        monitor.close()
    dist.barrier()
    assert any("`1`" in warning.splitlines()[0] for warning in monitor.warnings)
    if rank == 0:
        assert sum(message.startswith("warning: `1`") for message in messages) == 1
        (incident,) = [message for message in messages if message.startswith("error")]
        assert f"rank {last()}\n" in incident
        assert socket.gethostname() in incident
    assert rank == 0 or not messages


@scenario()
def a_line_that_rank_0_does_not_fetch_is_logged_by_its_own_rank(rank):
    with logged() as messages, mock.patch.object(_log, "_LAST_WAIT_SECONDS", 0.1):
        if rank:
            _log.warn("warning: only here")
            _log.flush()
        dist.barrier()
    assert [message.splitlines()[0] for message in messages] == ["warning: only here"] * rank
    _log.flush()
