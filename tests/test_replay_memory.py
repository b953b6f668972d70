"""A replay of a large model keeps no more than the step did, unless it needs to."""

import tempfile
import weakref

import pytest
import torch
from loops import Fn, here, sgd, step, watch, where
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


def sizes_of_first_activation(keeps):
    """In bytes, when the step and then its replay reach the last module."""
    early, sizes = [], []

    def fail(x):
        sizes.append(early[-1]().nbytes())
        return bad_slope(x)

    def note(module, args, output):
        early.append(weakref.ref(output.untyped_storage()))
        keeps(output)

    model = large(nn.Linear(1024, 8), Fn(fail))
    model[1].register_forward_hook(note)
    monitor = watch(model, on_incident="skip")
    step(model, sgd(model), torch.randn(32, 4))
    assert where(monitor) == (0, "backward", "5", "sqrt")
    return sizes


def test_an_early_activation_makes_way_for_the_steps_gradients():
    assert sizes_of_first_activation(id) == [2**17, 0]


@pytest.mark.parametrize("part", [lambda x: x, torch.Tensor.detach, lambda x: x[0]])
def test_an_activation_that_the_user_holds_stays_where_it_is(part):
    kept = []
    assert sizes_of_first_activation(lambda output: kept.append(part(output))) == [2**17, 2**17]
    assert torch.equal(*kept)


def test_with_no_room_on_disk_the_activations_stay(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert sizes_of_first_activation(id) == [2**17, 2**17 * (here() == "cpu")]


def test_an_activation_comes_back_with_its_values():
    def cube_root(x):
        return (x.abs() - x.detach().abs().min()).pow(1 / 3)  # whose slope is inf at one element

    model, gradients = nn.Sequential(nn.Linear(4, 1024), Fn(cube_root), *large()[2:]), []
    model[0].register_forward_hook(lambda *a: a[2].register_hook(gradients.append) and None)
    monitor = watch(model, on_incident="skip")
    step(model, sgd(model), torch.randn(32, 4))
    assert where(monitor) == (0, "backward", "1", "pow")
    torch.testing.assert_close(*gradients, rtol=0, atol=0, equal_nan=True)


def accumulate(model, after_backward, weight=1.0):
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    for _ in range(2):
        (weight * model(torch.ones(1, 4)).sum()).backward()
    after_backward()
    optimizer.step()
    return where(monitor)


@pytest.mark.parametrize("clips", [False, True])
def test_a_replay_makes_no_second_set_of_gradients(clips):
    model, held = large(Fn(bad_slope)), []
    note = lambda gradient: held.append(model[2].weight.grad is not None)  # noqa: E731
    model[0].register_forward_hook(lambda *a: a[2].register_hook(note) and None)
    found = accumulate(model, lambda: clips and nn.utils.clip_grad_norm_(model.parameters(), 1.0))
    assert (found, held) == ((0, "backward", "4", "sqrt"), [True, True, False, False])


def test_an_overflow_in_the_sum_of_micro_batches_is_still_named():
    model = large(nn.Linear(1024, 1))
    nn.init.zeros_(model[4].weight), nn.init.zeros_(model[4].bias)
    step_number, phase, _, op = accumulate(model, int, weight=3e38)
    assert (step_number, phase, op) == (0, "backward", "add")


MENDS = {
    "in place": lambda p: p.grad.nan_to_num_(0, 0, 0),
    "through data": lambda p: p.grad.data.zero_(),
    "out": lambda p: torch.nan_to_num(p.grad, 0, 0, 0, out=p.grad),
    "replaced": lambda p: setattr(p, "grad", p.grad.nan_to_num(0, 0, 0)),
}


@pytest.mark.parametrize("mend", MENDS)
def test_what_the_loop_has_mended_is_not_blamed(mend):
    def mend_and_spoil():
        for parameter in model.parameters():
            MENDS[mend](parameter)
            parameter.grad.div_(0)

    model = large(Fn(bad_slope))
    assert accumulate(model, mend_and_spoil)[1::2] == ("clip", "div")
