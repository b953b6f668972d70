"""A replay of a large model needs no more memory than the step did."""

import tempfile
import weakref
from functools import partial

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


def run_bad_step(watched, keeps=id, stale=False):
    """Return the state, and the bytes of a gradient whenever the last module ran."""
    reseed()
    model, memories, sizes = large(Fn(bad_slope)), [], []
    model[4].register_forward_hook(lambda *_: sizes.extend(m.nbytes() for m in memories))
    optimizer, monitor = sgd(model), watched and watch(model)
    for parameter in model.parameters() if stale else ():
        parameter.grad = torch.zeros_like(parameter)
    model(torch.randn(8, 4)).sum().backward()
    weight = model[2].weight
    weight.grad.copy_(torch.randn(1024, 1024))[0, 0] = torch.nan
    kept, mark = keeps(weight.grad), (id(weight.grad), weight.grad._version)
    memories.append(weight.grad.untyped_storage())
    optimizer.step()
    assert (id(weight.grad), weight.grad._version) == mark and kept is not None
    assert not watched or where(monitor) == (0, "backward", "4", "sqrt")
    return fingerprint(model), sizes


def test_the_steps_gradients_make_way_and_come_back_as_they_were():
    assert run_bad_step(True) == (run_bad_step(False)[0], [0])


def test_they_make_way_for_a_second_replay_too():
    sizes, model = [], large(nn.Linear(1024, 1), Fn(bad_slope))
    optimizer, scaler = sgd(model), torch.amp.GradScaler(here(), 1.0)
    monitor = watch(model, on_incident="skip")
    scaler.scale(model(torch.randn(8, 4)).sum()).backward()
    memory = model[2].weight.grad.untyped_storage()
    model.register_forward_hook(lambda *_: sizes.append(memory.nbytes()))
    scaler.step(optimizer)
    assert (monitor.incidents[0].op, sizes) == ("sqrt", [0, 0])


def persistent_step(model, micro_batches=1, after_backward=lambda: None):
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for _ in range(micro_batches):
        model(torch.randn(8, 4)).sum().backward()
    after_backward()
    optimizer.step()
    return where(monitor)


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("clips", [False, True])
def test_beside_gradients_that_stay_the_replays_own_are_dropped(micro_batches, clips):
    model, held = large(Fn(bad_slope)), []

    def note(module, args, output):
        output.register_hook(lambda _: held.append(model[2].weight.grad is not None))

    model[0].register_forward_hook(note)
    clip = partial(nn.utils.clip_grad_norm_, list(model.parameters()), 1.0) if clips else bool
    assert persistent_step(model, micro_batches, clip) == (0, "backward", "4", "sqrt")
    assert held == [True] * micro_batches + [False] * micro_batches


def test_a_sum_of_them_that_overflows_is_still_named():
    model = large(nn.Linear(1024, 1), Fn(lambda x: x * 0 + (x - x.detach()) * 3e37))
    model[4].weight.data.zero_()
    assert persistent_step(model, 2)[1:] == ("backward", "4", "add")


def test_and_so_is_code_that_mends_them_and_then_spoils_them():
    def mend_and_spoil():
        for parameter in model.parameters():
            parameter.grad.nan_to_num_()
        for parameter in model.parameters():
            parameter.grad.zero_().log_()

    model = large(Fn(bad_slope))
    assert persistent_step(model, 1, mend_and_spoil)[3] == "log"


HOLDERS = {
    "itself": lambda x: x,
    "alias": torch.Tensor.detach,
    "view": lambda x: x[0],
    "DLPack": torch.to_dlpack,
    "other processes": lambda x: x.share_memory_().is_shared() if x.is_cpu else x,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_gradient_that_something_else_knows_stays(holder):
    assert run_bad_step(True, HOLDERS[holder]) == (run_bad_step(False)[0], [2**22])


def test_gradients_that_outlive_their_step_stay():
    assert run_bad_step(True, stale=True) == (run_bad_step(False, stale=True)[0], [2**22])


def test_an_evaluation_between_micro_batches_moves_no_gradient():
    seen, model = [], large(Fn(lambda x: x if torch.is_grad_enabled() else (x - 2).log()))
    _, monitor = sgd(model), watch(model)
    model(torch.randn(8, 4)).sum().backward()
    memory = model[2].weight.grad.untyped_storage()
    model.register_forward_hook(lambda *_: seen.append(memory.nbytes()))
    with torch.no_grad():
        model(torch.randn(8, 4))
    monitor.close()
    assert (monitor.incidents[0].op, seen) == ("log", [2**22] * 2)


def test_ctrl_c_while_they_come_back_loses_none(monkeypatch):
    def resize(storage, size, resize=torch.UntypedStorage.resize_):
        if size and not interrupts:
            interrupts.append(size)
            raise KeyboardInterrupt
        resize(storage, size)

    model, interrupts = large(Fn(bad_slope)), []
    optimizer, _ = sgd(model), watch(model)
    model(torch.randn(8, 4)).sum().backward()
    before = [parameter.grad.clone() for parameter in model.parameters()]
    monkeypatch.setattr(torch.UntypedStorage, "resize_", resize)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    after = [parameter.grad for parameter in model.parameters()]
    torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)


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


def mend_and_spoil(model):
    for parameter in model.parameters():
        parameter.grad.nan_to_num_(0, 0, 0).div_(0)


def clear_first_layer(model):
    for parameter in model[0].parameters():
        parameter.grad.zero_()


@pytest.mark.parametrize(
    ("afterwards", "expected"), [(id, "sqrt"), (clear_first_layer, "sqrt"), (mend_and_spoil, "div")]
)
def test_a_clip_that_spreads_the_harm_does_not_hide_its_origin(afterwards, expected):
    model = nn.Sequential(nn.Linear(4, 4), Fn(bad_slope), nn.Linear(4, 1))
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    model(torch.randn(8, 4)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    afterwards(model)
    optimizer.step()
    assert monitor.incidents[0].op == expected
