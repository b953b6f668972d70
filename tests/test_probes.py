"""Every shape of model, input and output."""

import collections
import dataclasses
import threading
import types
import typing

import numpy as np
import pytest
import torch
from loops import INF, NAN, Block, Fn, Net, Trap, sgd, step, watch, where
from torch import nn
from torch.utils.checkpoint import checkpoint

import nancheck
from nancheck._inventory import choose_blocks

pytestmark = pytest.mark.usefixtures("device")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: torch.Tensor
    note: str = "text"


class Pair(typing.NamedTuple):
    other: object
    value: torch.Tensor


class Holder:
    def __init__(self, value):
        self.value, self.itself = value, self


CONTAINERS = {
    "[1][0]": (lambda t: (None, [t, 3]), lambda c: c[1][0]),
    "['a']['b']": (lambda t: {"a": collections.OrderedDict(b=t)}, lambda c: c["a"]["b"]),
    "['k']": (lambda t: collections.defaultdict(list, k=t), lambda c: c["k"]),
    ".data['k']": (lambda t: collections.UserDict(k=t), lambda c: c["k"]),
    ".value": (Frozen, lambda c: c.value),
    "[1]": (lambda t: Pair(object(), t), lambda c: c.value),
    ".held.value": (lambda t: types.SimpleNamespace(held=Holder(t)), lambda c: c.held.itself.value),
}


@pytest.mark.parametrize("path", CONTAINERS)
@pytest.mark.parametrize("fault", ["input", "forward", "loss"])
def test_containers_in_and_out(path, fault):
    pack, unpack = CONTAINERS[path]

    class Packed(Net):
        def forward(self, *, batch):
            return pack(super().forward(unpack(batch)))

    model = Packed()
    optimizer, monitor = sgd(model), watch(model)
    for bad in (False, True):
        batch = torch.randn(8, 4)
        batch[2, 1] = NAN if bad and fault == "input" else 0
        model.blocks[2].trap.armed = bad and fault == "forward"
        output = unpack(model(batch=pack(batch)))
        (output.abs() + 1 - 99 * (bad and fault == "loss")).sqrt().mean().backward()
        optimizer.step()
    origins = {"input": (None, None), "forward": ("blocks.2.trap", "log"), "loss": (None, "sqrt")}
    assert where(monitor) == (1, fault, *origins[fault])
    assert monitor.incidents[0].tensor == (f"batch{path}" if fault == "input" else None)


@pytest.mark.cpu_only
def test_a_numpy_batch():
    model = nn.Sequential(Fn(lambda array: torch.from_numpy(array)), nn.Linear(4, 1))
    with watch(model) as monitor:
        step(model, sgd(model), np.full((8, 4), NAN, dtype=np.float32))
    assert where(monitor) == (0, "input", None, None)


def test_a_model_that_edits_its_input():
    model = nn.Sequential(Fn(lambda x: x.sub_(1).log_()), nn.Linear(4, 1))
    batch = torch.ones(8, 4)
    with watch(model) as monitor:
        step(model, sgd(model), batch)
    assert where(monitor) == (0, "forward", "0", "log")
    assert batch.isneginf().all()


def test_the_second_call_of_a_module():
    shared = Fn(torch.exp)
    model = nn.Sequential(nn.Linear(4, 4), shared, Fn(lambda x: x + 100), shared)
    optimizer, monitor = sgd(model), watch(model)
    step(model, optimizer)
    assert where(monitor) == (0, "forward", "1", "exp")
    assert "`1` (Fn, second call)" in str(monitor.incidents[0])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: (-x.abs()).log(), ("forward", "log")),
        (lambda x: (x * (-x.abs()).log()).nan_to_num(), ("forward", "log")),
        (lambda x: x + (x - x).sqrt(), ("backward", "sqrt")),
    ],
)
def test_activation_checkpointing(reentrant, function, expected):
    class Checkpointed(Net):
        def forward(self, x):
            x = self.blocks[0](x)
            for block in self.blocks[1:]:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return self.head(x)

    model = Checkpointed()
    model.blocks[1].trap = inner = Fn(lambda x: x)
    optimizer, monitor = sgd(model), watch(model)
    step(model, optimizer)
    inner.function = function
    step(model, optimizer)
    assert where(monitor) == (1, expected[0], "blocks.1.trap", expected[1])


@pytest.mark.parametrize("bad_step", [0, 2])
def test_lazy_modules(bad_step):
    model = nn.Sequential(nn.LazyLinear(4), Trap(), nn.LazyBatchNorm1d(), nn.LazyLinear(1))
    monitor = nancheck.install(model, directory=None)
    optimizer = sgd(model)
    with pytest.raises(nancheck.NonFiniteError):
        for index in range(3):
            model[1].armed = index == bad_step
            step(model, optimizer)
    assert where(monitor) == (bad_step, "forward", "1", "log")
    assert all(buffer.isfinite().all() for buffer in model.buffers())


def test_modules_added_and_converted_after_install():
    model = Net()
    monitor = watch(model)
    model.blocks.append(Block())
    optimizer = sgd(model.double())
    step(model, optimizer, torch.randn(8, 4).double())
    model.blocks[3].trap = Trap()
    model.blocks[3].trap.armed = True
    step(model, optimizer, torch.randn(8, 4).double())
    assert where(monitor) == (1, "forward", "blocks.3.trap", "log")


@pytest.mark.parametrize(
    ("depth", "width", "chosen"),
    [(48, 64, slice(2, None, 3)), (48, 4, slice(11, None, 12)), (16, 4, slice(None))],
)
def test_blocks_are_spread_over_the_whole_depth_and_fewer_if_tiny(depth, width, chosen):
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))
    assert choose_blocks(model) == set(model[chosen])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.cpu_only
def test_inference(mode):
    model = Net().eval().requires_grad_(False)
    monitor = nancheck.install(model, directory=None)
    with mode():
        for _ in range(3):
            model(torch.randn(8, 4))
        model.blocks[2].trap.armed = True
        with pytest.raises(nancheck.NonFiniteError, match="call without gradients"):
            model(torch.randn(8, 4))
    assert where(monitor) == (0, "forward", "blocks.2.trap", "log")


def test_inference_mode_names_the_same_op_as_training():
    model = nn.Sequential(nn.Linear(4, 4), nn.Softmax(-1)).half()
    nn.init.constant_(model[0].weight, 60000)
    with watch(model) as monitor, torch.inference_mode():
        model(torch.ones(2, 4).half())
    assert where(monitor) == (0, "forward", "0", "addmm")


@pytest.mark.parametrize(
    "extra",
    [
        lambda x, labels: torch.tensor(NAN),
        lambda x, labels: x.new_full((8,), NAN),
        lambda x, labels: nn.functional.pad(x, (0, 2), value=NAN),
        lambda x, labels: x.masked_fill(x > 0, -INF),
        lambda x, labels: labels,
    ],
)
def test_placeholders_in_an_inference_output_are_no_harm(extra):
    calls = []
    model = Fn(lambda x, labels: calls.append(1) or (2 * x, extra(x, labels)))
    with watch(model) as monitor, torch.no_grad():
        for _ in range(100):
            model(torch.randn(8, 4), torch.tensor([1.0, NAN]))
        assert not monitor.incidents
        assert len(calls) < 120
        model(torch.full((8, 4), NAN), torch.tensor([1.0, NAN]))
    assert where(monitor) == (0, "input", None, None)


@pytest.mark.cpu_only
def test_serving_from_several_threads():
    model = Net().eval()
    monitor, failures = watch(model), []
    batch = torch.randn(8, 4)
    with torch.no_grad():
        wanted = model(batch)

    @torch.no_grad()
    def serve(bad):
        for index in range(200):
            if bad and index % 50 == 7:
                model(torch.full((8, 4), NAN))
            elif not torch.equal(model(batch), wanted):
                failures.append(index)

    workers = [threading.Thread(target=serve, args=(n == 0,)) for n in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert not failures
    assert where(monitor) == (0, "input", None, None)


@pytest.mark.cpu_only
def test_tensors_without_data_are_passed_over():
    with torch.device("meta"):
        model = Net()
        with watch(model) as monitor:
            model(torch.randn(8, 4)).mean().backward()
            sgd(model).step()
    assert not monitor.incidents


@pytest.mark.cpu_only
def test_tools_that_trace_a_watched_model():
    model, batch = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(8, 4)
    wanted, monitor = model(batch), watch(model)
    for traced in (
        torch.jit.trace(model, batch),
        torch.jit.script(model),
        torch.fx.symbolic_trace(model),
        torch.export.export(model, (batch,)).module(),
        torch.vmap(model),
    ):
        torch.testing.assert_close(traced(batch), wanted)
    gradient = torch.func.grad(lambda p: torch.func.functional_call(model, p, batch).sum())
    assert gradient(dict(model.named_parameters()))["0.bias"].shape == (4,)
    monitor.close()
    assert not monitor.incidents


def test_a_large_buffer_is_restored_once_a_sweep_has_seen_it_change():
    class Queue(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("queue", torch.zeros(2**17, 4))

        def forward(self, x):
            self.queue[:8] = 1 / x.detach()
            return super().forward(x)

    model = Queue()
    optimizer, monitor = sgd(model), nancheck.install(model, directory=None)
    step(model, optimizer)
    before = model.queue.clone()
    with pytest.raises(nancheck.NonFiniteError, match=r"`queue` \(restored\)"):
        step(model, optimizer, torch.zeros(8, 4))
    assert where(monitor) == (1, "forward", "", "reciprocal")
    assert torch.equal(model.queue, before)


def test_a_mask_buffer_that_is_rebuilt_is_no_harm():
    class Causal(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("mask", None)

        def forward(self, x):
            self.mask = torch.full((len(x), len(x)), -INF).triu(1)
            return (x @ x.T + self.mask).softmax(-1) @ super().forward(x)

    model = Causal()
    with watch(model) as monitor:
        optimizer = sgd(model)
        for length in range(2, 30):
            step(model, optimizer, torch.randn(length, 4))
    assert not monitor.incidents
