"""Time and memory that must not grow with the size of an argument or the length of a step."""

import gc
import random
import sys
import tracemalloc
import weakref
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from loops import NAN, Fn, Net, sgd, step, watch, where
from torch import nn

import nancheck
from nancheck._hooks.threads import machine

pytestmark = [pytest.mark.slow, pytest.mark.cpu_only]
MIB = 2**20
OURS = str(Path(nancheck.__file__).parent)


def our_calls(run):
    """How many of nancheck's Python functions it calls."""
    count = 0

    def note(frame, event, _):
        nonlocal count
        count += event == "call" and frame.f_code.co_filename.startswith(OURS)

    sys.setprofile(note)
    try:
        run()
    finally:
        sys.setprofile(None)
    return count


@contextmanager
def no_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def live_tensors():
    return [o for o in gc.get_objects() if issubclass(type(o), torch.Tensor)]


def tensor_bytes():
    parts = (t._values() if t.is_sparse else t for t in live_tensors() if type(t) in REAL)
    storages = [t.untyped_storage() for t in parts if t.layout == torch.strided]
    return sum({s.data_ptr(): s.nbytes() for s in storages}.values())


def growth(run, times):
    """In bytes: of tensors, and of all that Python and NumPy allocate."""
    for _ in range(3):
        run()
    before = tensor_bytes()
    tracemalloc.start()
    try:
        for _ in range(times):
            run()
        python = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    return tensor_bytes() - before + python


class Subclass(torch.Tensor):
    pass


REAL = (torch.Tensor, nn.Parameter, Subclass)  # other tests leave some that have no storage


def trained(model, **options):
    """With an optimizer that has stepped, and now stays idle."""
    optimizer, monitor = sgd(model), watch(model, **options)
    for _ in range(2):
        step(model, optimizer)
    return optimizer, monitor


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, cache):
        cache.keys = torch.cat([cache.keys, self.linear(x)])
        return x + cache.keys.mean(0)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.last = Layer(), Fn(lambda x: x)

    def forward(self, x, cache):
        return {"logits": self.last(self.layer(x, cache.layers[0])), "cache": cache}


def cache_of(layers):
    return SimpleNamespace(layers=[SimpleNamespace(keys=torch.ones(99, 4)) for _ in range(layers)])


@torch.no_grad()
def test_a_token_costs_few_calls_for_each_tensor_of_its_cache():
    model, x = Decoder(), torch.ones(1, 4)
    small, large, monitor = cache_of(1), cache_of(101), watch(model)
    for _ in range(2):
        model(x, small)
    assert our_calls(lambda: model(x, large)) - our_calls(lambda: model(x, small)) < 100
    model.last.function = lambda x: (x - 99).sqrt()
    model(x, large)
    assert where(monitor)[1:] == ("forward", "last", "sqrt")


@torch.no_grad()
def test_an_output_behind_its_cache_is_still_followed():
    model = Fn(lambda x, cache: (cache, (x - 2).log()))
    monitor = watch(model)
    model(torch.ones(4), cache_of(2))
    assert where(monitor)[3] == "log"


@pytest.mark.parametrize("number", [int, np.int64])
@pytest.mark.parametrize("pick", [lambda y, rows: y[rows], lambda y, rows: y[rows, 0]])
def test_a_long_list_is_not_walked_in_python(pick, number):
    model = Net()
    optimizer, monitor = trained(model)
    rows, y = [number(i % 8) for i in range(5000)], model(torch.randn(8, 4))
    assert our_calls(lambda: pick(y, rows)) < len(rows) / 20
    loss = (pick(y, rows) - 99).sqrt().sum()
    rows.clear()
    loss.backward()
    optimizer.step()
    assert where(monitor)[1:] == ("loss", None, "sqrt")


@pytest.mark.parametrize("fault", ["forward", "loss"])
def test_a_long_numpy_index_is_walked_only_once_and_hides_no_origin(fault):
    class Counted(np.ndarray):
        reads = 0

        def __getitem__(self, item):
            Counted.reads += 1
            return super().__getitem__(item)

    def pick(x):
        picked = model(x)[rows, :1]
        return (picked.abs() + shift).log()

    model, rows, shift = Net(), (np.arange(2**14) % 8).view(Counted), 1.0
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    step(pick, optimizer)
    assert Counted.reads >= len(rows)
    Counted.reads = 0
    step(pick, optimizer)
    assert Counted.reads < len(rows) or sys.gettrace() is not None
    model.blocks[1].trap.armed, shift = fault == "forward", -1e3 if fault == "loss" else 1.0
    step(pick, optimizer)
    assert [(i.step, i.phase, i.op) for i in monitor.incidents] == [(2, fault, "log")]
    assert not monitor.warnings


EXTRAS = {
    "small array": lambda: np.ones(MIB // 16),
    "large array": lambda: np.ones(MIB // 4),
    "view of an array": lambda: np.ones(2 * MIB)[: MIB // 4],
    "list": lambda: np.ones(MIB // 64).tolist(),
    "view in an object": lambda: SimpleNamespace(part=torch.ones(MIB)[:100]),
    "subclass": lambda: torch.ones(MIB // 4).as_subclass(Subclass),
    "sparse": lambda: torch.ones(MIB // 4).to_sparse(),
}


@pytest.mark.parametrize("name", EXTRAS)
def test_arguments_stay_within_replay_bytes(name):
    model = nn.Linear(4, 1)
    model.forward = lambda x, extra=None: x @ model.weight.T
    _optimizer, _ = trained(model, replay_bytes=8 * MIB)
    x = torch.ones(1, 4)
    assert growth(lambda: model(x, EXTRAS[name]()).sum().backward(), 30) < 8 * MIB


def test_a_view_in_the_loss_does_not_keep_its_storage():
    model, x = nn.Linear(4, 1), torch.ones(1, 4)
    _optimizer, _ = trained(model, replay_bytes=16 * MIB)

    def run():
        target = torch.ones(4 * MIB)[: MIB // 2]
        (model(x) + target).sum().backward()

    assert growth(run, 10) < 16 * MIB


@pytest.mark.parametrize("shared", ["array", "view", "sparse"])
def test_what_the_loop_holds_anyway_does_not_cost_the_origin(shared):
    data = {
        "array": np.ones(MIB),
        "view": SimpleNamespace(part=torch.ones(2 * MIB)[:100]),
        "sparse": torch.ones(MIB // 8).to_sparse(),
    }[shared]
    model = nn.Linear(4, 1)
    model.forward = lambda x, extra=None: x @ model.weight.T
    optimizer, monitor = trained(model, replay_bytes=4 * MIB)
    for shift in (9, 9, 9, 9, -9):
        (model(torch.ones(1, 4), data) + shift).sqrt().sum().backward()
    optimizer.step()
    assert where(monitor)[3] == "sqrt"


def test_an_array_that_was_not_kept_is_no_reason_to_guess():
    model = Fn(lambda x, array: (x - array[0]).sqrt())
    monitor = watch(model, replay_bytes=100)
    with torch.no_grad():
        model(torch.zeros(1), np.ones(100))
    assert where(monitor)[3] is None
    assert "larger than replay_bytes=100" in str(monitor.incidents[0])


class Remembers(nn.Linear):
    def forward(self, x):
        self.last = super().forward(x).repeat(1, MIB // 16 // len(x))
        return self.last.mean()


@pytest.mark.parametrize("backward", [True, False])
def test_replaced_attributes_stay_within_replay_bytes(backward):
    model = Remembers(4, 1)
    _optimizer, _ = trained(model, replay_bytes=4 * MIB)

    def run():
        loss = model(torch.ones(1, 4))
        if backward:
            loss.backward()

    assert growth(run, 60) < 5 * MIB


@pytest.mark.parametrize("draws", [False, True])
def test_an_idle_optimizer_keeps_little_for_each_pass(draws):
    model = nn.Sequential(Fn(torch.tanh), nn.Linear(4, 1))
    _optimizer, _ = trained(model, replay_bytes=MIB if draws else 2**28)

    def run():
        model(torch.full((1, 4), random.random() if draws else 1.0)).sum().backward()

    # 8,000 bytes for the pass, and 3,000 for the notes of the code before it.
    assert growth(run, 300) < 300 * 11_000 + draws * MIB


def test_each_micro_batch_is_replayed_with_its_own_random_state():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), Fn(lambda x: x * random.random()))
    optimizer, monitor = trained(model)
    for shift in (9, 9, 9, -9, 9):
        (model(torch.ones(8, 4)) + shift).sqrt().sum().backward()
    optimizer.step()
    assert where(monitor)[3] == "sqrt"


def test_skipped_steps_stay_within_replay_bytes():
    model, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu", 2.0**126, backoff_factor=0.99)
    model.register_buffer("table", torch.ones(MIB // 8))
    optimizer, monitor = sgd(model), watch(model, replay_bytes=4 * MIB)
    batch = torch.full((1, 4), 1e3)
    assert growth(lambda: step(model, optimizer, batch, scaler), 30) < 4 * MIB
    assert not monitor.incidents


def run_and_drop(ending, close, policy):
    model, scaler = Net(), torch.amp.GradScaler("cpu", 2.0**127, enabled=ending == "skip")
    optimizer = torch.optim.Adam(model.parameters())
    monitor = watch(model, on_incident=policy)
    for _ in range(2):
        step(model, optimizer, scaler=scaler)
    with suppress(nancheck.NonFiniteError):
        if ending == "forward":
            model(torch.randn(8, 4)).sum()
        elif ending == "backward":
            optimizer.zero_grad()
            model(torch.randn(8, 4)).sum().backward()
        elif ending == "incident":
            model.blocks[1].trap.armed = True
            step(model, optimizer)
        elif ending == "eval at the root":
            model.register_forward_hook(lambda _, __, output: (output - 99).log())
            with torch.no_grad():
                model.eval()(torch.ones(8, 4)).mean()
        elif ending == "eval":
            with torch.no_grad():
                model.eval()(torch.full((8, 4), NAN))
    with suppress(nancheck.NonFiniteError):
        if close:
            monitor.close()
    return monitor, weakref.ref(model)


@pytest.mark.parametrize("policy", ["raise", "rollback"])
@pytest.mark.parametrize("close", [False, True])
@pytest.mark.parametrize(
    "ending", ["update", "forward", "backward", "skip", "incident", "eval", "eval at the root"]
)
def test_a_dropped_model_leaves_no_tensor(ending, close, policy):
    run_and_drop(ending, close, policy)  # torch's lazy imports keep the frames that caused them
    with no_collector():
        before = len(live_tensors())
        _monitor, model = run_and_drop(ending, close, policy)
        assert model() is None
        assert len(live_tensors()) == before
    assert machine.open_step() is None


@pytest.mark.parametrize("fault", [NAN, 1e6])
def test_a_replay_keeps_no_layer_alive(fault):
    def train():
        layer = nn.utils.parametrizations.weight_norm(nn.Linear(4, 2))
        model, prompt = nn.Sequential(layer), nn.Parameter(torch.randn(4))
        optimizer = torch.optim.Adam([prompt, *model.parameters()])
        with watch(model, on_incident="skip", on_spike="skip") as monitor:
            for number in range(8):
                optimizer.zero_grad()
                loss = model(prompt + torch.randn(8, 4)).square().mean()
                (loss * (fault if number == 7 else 1)).backward()
                optimizer.step()
        assert len(monitor.incidents) == 1
        return weakref.ref(layer)

    train()  # torch's lazy imports keep the frames that caused them
    layer = train()
    gc.collect(), gc.collect()  # its class, and then what that held
    assert layer() is None


def test_a_step_outlives_the_model_that_computed_its_target():
    student, teacher = nn.Linear(4, 1), Net()
    optimizer, monitor, _ = sgd(student), watch(student), watch(teacher)
    output = student(torch.ones(8, 4))
    with torch.no_grad():
        target = teacher(torch.randn(8, 4))
    del teacher
    (output - target - 99).sqrt().sum().backward()
    optimizer.step()
    assert where(monitor)[3] == "sqrt"
