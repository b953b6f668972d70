"""A replay of a large model needs no more memory than the step did."""

import tempfile
import weakref

import pytest
import torch
from loops import Fn, fingerprint, here, reseed, sgd, step, watch, where
from torch import nn

pytestmark = pytest.mark.usefixtures("device")


def large(*last):
    return nn.Sequential(nn.Linear(4, 1024), nn.Tanh(), nn.Linear(1024, 1024), nn.Tanh(), *last)


def test_an_early_activation_is_freed_before_the_fault_is_reached():
    early, alive = [], []

    def fail(x):
        alive.append(early[-1]() is not None)
        return (x - 2).log()

    model = large(Fn(fail))
    model[1].register_forward_hook(lambda *a: early.append(weakref.ref(a[2].untyped_storage())))
    monitor = watch(model, on_incident="skip")
    step(model, sgd(model))
    assert (monitor.incidents[0].op, alive[:2]) == ("log", [True, False])


def slope_by_autograd(x):
    return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("slope", [slope_by_autograd, torch.func.grad(lambda x: x.sin().sum())])
def test_a_forward_that_takes_a_derivative_is_still_named(slope):
    model = large(Fn(lambda x: (slope(x) - 2).log()))
    monitor = watch(model, on_incident="skip")
    step(model, sgd(model))
    assert monitor.incidents[0].op == "log"


def bad_slope(x):
    return x + (0 * x).sqrt()


def run_bad_step(watched, keeps=id):
    """Return the state, and the bytes of a gradient whenever the last module ran."""
    reseed()
    model, memories, sizes = large(Fn(bad_slope)), [], []
    model[4].register_forward_hook(lambda *_: sizes.extend(m.nbytes() for m in memories))
    optimizer, monitor = sgd(model), watched and watch(model)
    model(torch.randn(8, 4)).sum().backward()
    gradient = model[2].weight.grad
    gradient.copy_(torch.randn(1024, 1024))[0, 0] = torch.nan
    memories.append(gradient.untyped_storage())
    kept, version = keeps(gradient), gradient._version
    optimizer.step()
    assert model[2].weight.grad is gradient and gradient._version == version and kept is not None
    assert not watched or where(monitor) == (0, "backward", "4", "sqrt")
    return fingerprint(model), sizes


def test_the_steps_gradients_make_way_and_come_back_as_they_were():
    assert run_bad_step(True) == (run_bad_step(False)[0], [0])


@pytest.mark.parametrize("part", [torch.Tensor.detach, lambda x: x[0]])
def test_memory_that_another_tensor_shares_stays(part):
    assert run_bad_step(True, part) == (run_bad_step(False)[0], [2**22])


def test_with_no_room_on_disk_they_stay(monkeypatch, tmp_path):
    plain = run_bad_step(False)[0]
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert run_bad_step(True) == (plain, [2**22 * (here() == "cpu")])


def test_a_disk_that_fills_up_loses_nothing():
    resource, plain = pytest.importorskip("resource"), run_bad_step(False)[0]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        assert run_bad_step(True) == (plain, [2**22 * (here() == "cpu")])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_gradient_that_forward_holds_is_empty_meanwhile_and_not_freed_memory():
    held, seen = [], []
    model = large(Fn(lambda x: seen.extend(g[:1].tolist() for g in held) or bad_slope(x)))
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    model(torch.randn(8, 4)).sum().backward()
    held.append(model[2].weight.grad)
    optimizer.step()
    assert (monitor.incidents[0].op, seen, held[0].shape) == ("sqrt", [[]], (1024, 1024))


def mend_and_spoil(model):
    for parameter in model.parameters():
        parameter.grad.nan_to_num_(0, 0, 0).div_(0)


@pytest.mark.parametrize(
    ("outside", "afterwards", "expected"),
    [(True, id, "sqrt"), (False, id, "sqrt"), (True, mend_and_spoil, "div")],
)
def test_a_clip_that_spreads_the_harm_does_not_hide_its_origin(outside, afterwards, expected):
    model = nn.Sequential(nn.Linear(4, 4), Fn(bad_slope), nn.Linear(4, 1))
    optimizer = sgd(model)
    monitor = watch(model, optimizer, on_incident="skip", outside=outside)
    model(torch.randn(8, 4)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    afterwards(model)
    optimizer.step()
    assert monitor.incidents[0].op == expected
