"""nancheck.GradScaler against torch's, and beside a monitor."""

import copy
import inspect
import math
import pickle
import random

import pytest
import torch
from loops import INF, NAN, Fn, Net, fingerprint, here, sgd, step, watch, where
from torch import nn

import nancheck
from nancheck._ops import cuda, native

pytestmark = pytest.mark.usefixtures("device")

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, foreach=False),
    "foreach": lambda p: torch.optim.AdamW(p, foreach=True),
    "fused": lambda p: torch.optim.AdamW(p, fused=True),
    "fused sgd": lambda p: torch.optim.SGD(p, lr=0.1, fused=True),
}


def random_run(scaler_class, seed):
    """Mostly sensible calls, and some that are mistakes. Returns all that they did."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    options = {
        "init_scale": choose.choice([2.0**16, 1000.0, 3.0]),
        "growth_factor": choose.choice([2.0, 1.7]),
        "backoff_factor": choose.choice([0.5, 0.9]),
        "growth_interval": choose.choice([1, 3]),
        "enabled": seed % 8 != 7,
    }
    scaler = scaler_class(here(), **options)
    model = nn.Sequential(nn.Linear(4, 70), nn.Tanh(), nn.Linear(70, 1))
    narrow = torch.bfloat16 if here() == "cpu" else torch.float32  # torch cannot unscale it on CUDA
    model.to(choose.choice([torch.float32, torch.float32, torch.float64, narrow]))
    parts = [model] if seed % 2 else [model[0], model[2]]
    optimizers = [choose.choice(list(OPTIMIZERS.values()))(part.parameters()) for part in parts]

    def backward():
        loss = model(torch.randn(8, 4).to(model[0].weight.dtype)).square().mean()
        scaler.scale([loss])[0].backward()
        if choose.random() < 0.15 and scaler.is_enabled():
            choose.choice(list(model.parameters())).grad.view(-1)[-1] = choose.choice([INF, NAN])

    def reload():
        nonlocal scaler
        other = choose.choice([torch.amp.GradScaler, scaler_class])(
            here(), enabled=options["enabled"]
        )
        other.load_state_dict(scaler.state_dict())
        scaler = scaler_class(here(), enabled=options["enabled"])
        scaler.load_state_dict(other.state_dict())

    history = []
    for _ in range(25):
        calls = [model.zero_grad] + [backward] * choose.choice([1, 1, 3])
        for optimizer in optimizers:
            calls += [lambda o=optimizer: scaler.unscale_(o)] * choose.choice([0, 1])
            calls += [lambda o=optimizer: scaler.step(o)]
        calls += [lambda: scaler.update(choose.choice([None] * 9 + [512.0]))]
        calls += [reload] * (choose.random() < 0.1)
        if choose.random() < 0.3:
            calls.insert(choose.randrange(len(calls)), choose.choice(calls))
        for call in calls:
            try:
                call()
            except Exception as error:  # torch has many, and ours must be the same
                history.append(repr(error))
        model.zero_grad()
        history.append((scaler.state_dict(), fingerprint(model, *optimizers)))
    return history


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(48))
def test_random_sequences_of_calls_give_torchs_results(seed):
    assert random_run(nancheck.GradScaler, seed) == random_run(torch.amp.GradScaler, seed)


@pytest.mark.parametrize("seed", range(6))
def test_so_does_the_plain_path(seed, monkeypatch):
    monkeypatch.setattr(cuda, "serves", lambda device: False)
    monkeypatch.setattr(native, "missing", "a test says so")
    assert random_run(nancheck.GradScaler, seed) == random_run(torch.amp.GradScaler, seed)


def test_it_takes_torchs_arguments():
    ours, theirs = (
        inspect.signature(c).parameters for c in (nancheck.GradScaler, torch.amp.GradScaler)
    )
    assert [(p.name, p.default) for p in ours.values()][: len(theirs)] == [
        (p.name, p.default) for p in theirs.values()
    ]
    assert isinstance(nancheck.GradScaler(here()), torch.amp.GradScaler)
    with pytest.raises(ValueError, match="`min_scale` must be a finite number of at least 0"):
        nancheck.GradScaler(here(), min_scale=-1)


def one_step(model, optimizer, scaler, spoil=None, factor=1.0):
    optimizer.zero_grad()
    scaler.scale(factor * model(torch.ones(2, 4).to(model.weight.dtype)).sum()).backward()
    if spoil is not None:
        spoil.grad.view(-1)[0] = INF
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_says_what_it_skipped(name):
    model, scaler = nn.Linear(4, 1), nancheck.GradScaler(here())
    optimizer = OPTIMIZERS[name](model.parameters())
    assert (scaler.skipped, scaler.overflowed) == (False, [])
    for spoil in (None, model.bias, None):
        before = model.weight.clone()
        one_step(model, optimizer, scaler, spoil)
        assert scaler.skipped is torch.equal(before, model.weight) is (spoil is not None)
        assert list(map(id, scaler.overflowed)) == ([] if spoil is None else [id(spoil)])
    assert (
        copy.deepcopy(scaler).get_scale() == pickle.loads(pickle.dumps(scaler)).get_scale() == 2**15
    )


def test_skipped_with_two_optimizers():
    model, scaler = nn.Linear(4, 1), nancheck.GradScaler(here())
    optimizers, seen = [torch.optim.SGD([p], lr=0.1) for p in model.parameters()], []
    scaler.scale(model(torch.ones(4)).sum()).backward()
    model.weight.grad[0, 0] = NAN
    for call in (
        lambda: scaler.step(optimizers[0]),
        lambda: scaler.step(optimizers[1]),
        scaler.update,
    ):
        call()
        seen.append(scaler.skipped)
    assert seen == [True, False, True]


@pytest.mark.parametrize("name", ["sgd", "fused"])
def test_the_floor_keeps_weights_finite_and_is_announced_once(name, caplog):
    model, scaler = nn.Linear(4, 1), nancheck.GradScaler(here())
    optimizer = OPTIMIZERS[name](model.parameters())
    for index in range(200):
        one_step(model, optimizer, scaler, model.bias)
        late = here() == "cuda" and index in (30, 31, 32)  # the scaler does not wait for a GPU
        assert late or len(caplog.records) == (index >= 30)
    assert scaler.get_scale() == 2**-14
    assert "stuck at its floor" in caplog.text
    one_step(model, optimizer, scaler)
    assert not scaler.skipped
    assert model.weight.isfinite().all()


def test_a_monitor_looks_into_skips_at_a_high_floor():
    model = nn.Sequential(nn.Linear(4, 4), Fn(lambda x: x + (x - x).sqrt()))
    optimizer, scaler, monitor = (
        sgd(model),
        nancheck.GradScaler(here(), 32.0, min_scale=8),
        watch(model),
    )
    for _ in range(5):
        step(model, optimizer, scaler=scaler)
    assert where(monitor) == (0, "backward", "1", "sqrt")
    assert ["min_scale=8" in warning for warning in monitor.warnings] == [True]


@pytest.mark.parametrize("name", ["sgd", "fused"])
def test_a_gradient_that_overflows_by_being_unscaled_is_skipped(name):
    model, scaler = nn.Linear(4, 1), nancheck.GradScaler(here(), init_scale=0.125)
    one_step(model, OPTIMIZERS[name](model.parameters()), scaler, factor=3e38)
    assert scaler.skipped
    assert model.weight.isfinite().all()


def test_float16_gradients_on_request():
    model = nn.Linear(4, 1).half()
    optimizer, before = sgd(model, lr=1.0), model.bias.item()
    with pytest.raises(ValueError, match=r"Attempting to unscale FP16 gradients.*allow_fp16=True"):
        one_step(model, optimizer, nancheck.GradScaler(here(), 8.0))
    one_step(model, optimizer, nancheck.GradScaler(here(), 8.0, allow_fp16=True))
    assert model.bias.item() == pytest.approx(before - 2, abs=0.01)


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("max_norm", [None, 0.1, 1e9])
def test_unscale_returns_the_norm_and_clips(enabled, max_norm):
    def run(scaler, clip):
        torch.manual_seed(0)
        model = Net()
        optimizer = sgd(model)
        scaler.scale(model(torch.randn(8, 4)).square().mean()).backward()
        norm = clip(scaler, optimizer, model)
        scaler.step(optimizer)
        return norm, list(model.parameters()), [p.grad for p in model.parameters()]

    def in_two_passes(scaler, optimizer, model):
        scaler.unscale_(optimizer)
        return nn.utils.clip_grad_norm_(model.parameters(), max_norm or INF)

    torch.testing.assert_close(
        run(nancheck.GradScaler(here(), enabled=enabled), lambda s, o, _: s.unscale_(o, max_norm)),
        run(torch.amp.GradScaler(here(), enabled=enabled), in_two_passes),
    )


def test_the_norm_of_an_overflow_is_not_finite():
    model, scaler = nn.Linear(4, 1), nancheck.GradScaler(here(), 2.0**127)
    scaler.scale(9 * model(torch.ones(4)).sum()).backward()
    assert math.isinf(scaler.unscale_(sgd(model), max_norm=1.0))


class CountingRows:
    """The real kernel, with a count of the passes over one tensor."""

    def __init__(self, rows, count):
        self.write, self._rows, self._count = rows.write, rows, count

    def write_many(self, slot, tensors):
        self._count(tensors)
        return self._rows.write_many(slot, tensors)

    def scale_many(self, tensors, factor):
        self._count(tensors)
        return self._rows.scale_many(tensors, factor)


BETWEEN = {
    "nothing": (lambda s, o, m: None, 1, 1),
    "unscale": (lambda s, o, m: s.unscale_(o, max_norm=1e9), 1, 2),
    "unscale and log": (lambda s, o, m: (s.unscale_(o), m.weight.grad.norm().item()), 1, 2),
    "unscale and clip": (lambda s, o, m: s.unscale_(o, max_norm=1e-3), 2, 3),
    "unscale and write": (lambda s, o, m: (s.unscale_(o), m.weight.grad.mul_(2)), 2, 2),
}


@pytest.mark.parametrize("outside", [True, False])
@pytest.mark.parametrize("name", ["sgd", "fused"])
@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.cpu_only
def test_a_monitor_reuses_the_scalers_records(between, name, outside, monkeypatch):
    model, scaler, passes = nn.Linear(4, 1), nancheck.GradScaler(here()), []
    optimizer, real = OPTIMIZERS[name](model.parameters()), native.rows

    def count(tensors):
        passes.extend(t for t in tensors if t is model.weight.grad)

    monkeypatch.setattr(native, "rows", lambda array: CountingRows(real(array), count))
    watch(model, optimizer, scaler=scaler, outside=outside)
    action, *wanted = BETWEEN[between]
    scaler.scale(model(torch.ones(4)).sum()).backward()
    action(scaler, optimizer, model)
    scaler.step(optimizer)
    assert len(passes) == wanted[not outside]


@pytest.mark.parametrize("outside", [True, False])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda p: p.grad.div_(0),
        lambda p: p.grad.data.div_(0),
        lambda p: p.grad.numpy().fill(NAN),
        lambda p: torch.div(p.grad, 0, out=p.grad.data),
        lambda p: setattr(p, "grad", p.grad / 0),
        lambda p: setattr(p.grad, "data", p.grad / 0),
    ],
)
@pytest.mark.cpu_only
def test_no_change_after_unscaling_escapes_the_monitor(spoil, outside):
    model, scaler = nn.Linear(4, 1), nancheck.GradScaler(here())
    optimizer = sgd(model)
    nancheck.install(model, optimizer, scaler=scaler, outside=outside, directory=None)
    scaler.scale(model(torch.ones(4)).sum()).backward()
    scaler.unscale_(optimizer, max_norm=1.0)
    spoil(model.bias)
    with pytest.raises(nancheck.NonFiniteError):
        scaler.step(optimizer)
    one_step(model, optimizer, scaler)
    assert model.bias.isfinite().all()
    assert not scaler.skipped


@pytest.mark.parametrize("way", ["init", "load", "update"])
def test_no_way_leads_below_the_floor(way):
    model, scaler = nn.Linear(4, 1), nancheck.GradScaler(here(), 0.0 if way == "init" else 4.0)
    scaler.scale(torch.ones(()))
    if way == "load":
        scaler.load_state_dict(torch.amp.GradScaler(here(), 0.0).state_dict())
    if way == "update":
        scaler.update(0.0)
    one_step(model, OPTIMIZERS["fused"](model.parameters()), scaler)
    assert scaler.get_scale() == 2**-14
    assert model.weight.isfinite().all()


@pytest.mark.cpu_only
def test_step_calls_a_subclasss_unscale():
    class Spoiling(nancheck.GradScaler):
        def unscale_(self, optimizer):
            super().unscale_(optimizer)
            model.bias.grad.numpy().fill(NAN)

    model = nn.Linear(4, 1)
    nancheck.install(model, directory=None)
    with pytest.raises(nancheck.NonFiniteError):
        one_step(model, sgd(model), Spoiling("cpu"))
