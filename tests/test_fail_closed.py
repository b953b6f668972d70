"""What could not be checked is not healthy, and a dropped step is safe under any optimizer."""

import contextlib

import pytest
import torch
from loops import NAN, Net, fingerprint, here, sgd, step, watch
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing._internal.two_tensor import TwoTensor

import nancheck
from nancheck._ops.table import Table

pytestmark = pytest.mark.usefixtures("device")


def state_of(model, *optimizers):
    tensors = [*model.state_dict().values()]
    tensors += [t for o in optimizers for s in o.state.values() for t in s.values()]
    return [tensor.tolist() for tensor in tensors]


def bad_batch():
    return torch.full((8, 4), NAN)


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("policy", ["raise", "skip", "rollback"])
@pytest.mark.parametrize("part", ["read", "write_many"])
def test_an_update_that_cannot_be_checked_is_held_back(part, policy, scaled, monkeypatch):
    monkeypatch.setattr("nancheck._faults._STRICT", False)
    model, scaler = Net(), torch.amp.GradScaler(here(), enabled=scaled)
    optimizer, _ = sgd(model, momentum=0.9), watch(model, on_incident=policy)
    step(model, optimizer, scaler=scaler)
    before = state_of(model, optimizer)
    scaler.scale(model(bad_batch()).mean()).backward()
    with monkeypatch.context() as patch:
        patch.setattr(Table, part, raising(OSError("the device is lost")))
        with pytest.raises(RuntimeError, match=r"could not check this step.*the device is lost"):
            scaler.step(optimizer)
    assert state_of(model, optimizer) == before
    assert step(model, optimizer, scaler=scaler) < 1e3


def test_under_warn_an_unchecked_update_goes_ahead_and_says_so(monkeypatch):
    monkeypatch.setattr("nancheck._faults._STRICT", False)
    monkeypatch.setattr("nancheck._faults._reported", set())
    model = Net()
    optimizer, monitor, before = sgd(model), watch(model), model.head.bias.item()
    model(torch.randn(8, 4)).mean().backward()
    monkeypatch.setattr(Table, "read", raising(OSError("the device is lost")))
    optimizer.step()
    assert model.head.bias.item() != before
    assert "the device is lost" in monitor.warnings[0]


@pytest.mark.parametrize("scaled", [False, True])
def test_ctrl_c_during_a_replay_leaves_the_step_undone(scaled):
    model, scaler, calls = Net(), torch.amp.GradScaler(here(), enabled=scaled), []
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")

    def interrupt(*_):
        calls.append(1)
        if len(calls) == 2:
            raise KeyboardInterrupt

    model.head.register_forward_hook(interrupt)
    before = state_of(model)
    with pytest.raises(KeyboardInterrupt):
        step(model, optimizer, bad_batch(), scaler)
    assert state_of(model) == before
    assert step(model, optimizer, scaler=scaler) < 1e3
    assert not monitor.incidents


class Boxed(torch.Tensor):
    """Keeps its values where nothing can find them, but computes."""

    @staticmethod
    def __new__(cls, values):
        box = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=values.device
        )
        box.open = lambda: values
        return box

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        opened = [arg.open() if isinstance(arg, Boxed) else arg for arg in args]
        return function(*opened, **(kwargs or {}))


WRAPPERS = {
    "collective": AsyncCollectiveTensor,
    "two inside": lambda values: TwoTensor(torch.zeros_like(values), values),
    "nested": lambda values: TwoTensor(*[AsyncCollectiveTensor(values)] * 2),
    "opaque": Boxed,
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_gradient_in_a_wrapper_subclass_is_read(name):
    model = Net()
    optimizer, monitor = sgd(model, foreach=False), watch(model, on_incident="skip")
    model(torch.randn(8, 4)).mean().backward()
    weight, before = model.head.weight, model.head.weight.tolist()
    weight.grad = WRAPPERS[name](weight.grad * NAN)
    optimizer.step()
    assert weight.tolist() == before
    assert len(monitor.incidents) == 1
    assert monitor.coverage().protected


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_overflows_on_two_devices_still_stop_a_fused_optimizer(kind):
    class TwoDevices(torch.amp.GradScaler):
        def _unscale_grads_(self, *args):
            (flag,) = super()._unscale_grads_(*args).values()
            return {"first": flag, "second": flag}

    model, scaler = nn.Linear(4, 1), TwoDevices(here(), 2.0**127)
    optimizer, before = kind(model.parameters(), fused=True), state_of(model)
    with watch(model, on_incident="raise"):
        step(lambda x: 100 * model(x), optimizer, scaler=scaler)
    assert state_of(model) == before


def test_a_scaler_with_its_own_scale_overflows_quietly_and_still_shows_a_bad_loss():
    class Narrow(torch.amp.GradScaler):
        def scale(self, loss):
            if self._scale is None:
                self._lazy_init_scale_growth_tracker(loss.device)
            return loss.half() * self._scale.half()

    model, scaler = Net(), Narrow(here(), 2.0**30)
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    for _ in range(8):
        step(model, optimizer, scaler=scaler)
    assert scaler.get_scale() < 2.0**30
    assert not monitor.incidents
    step(lambda x: model(x) / 0, optimizer, scaler=scaler)
    assert [incident.step for incident in monitor.incidents] == [8]


class Counting(torch.optim.Optimizer):
    """It assumes gradients, moves weights without them, and keeps a count of its own."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.count = 0

    def step(self, closure=None):
        loss = closure and closure()
        self.count += 1
        with torch.no_grad():
            for parameter in self.param_groups[0]["params"]:
                momentum = self.state[parameter].setdefault("m", torch.zeros_like(parameter))
                parameter.mul_(0.99).sub_(momentum.lerp_(parameter.grad, 0.1), alpha=0.01)
        return loss


@pytest.mark.parametrize("with_closure", [False, True])
def test_a_dropped_step_is_safe_under_any_optimizer(with_closure):
    model, hooked = Net(), []
    optimizer, twin = Counting(model.parameters()), Counting(nn.Linear(1, 1).parameters())
    watch(model, on_incident="skip")
    optimizer.register_step_post_hook(lambda *_: hooked.append(1))

    def train(batch):
        def closure():
            optimizer.zero_grad()
            model(batch).square().mean().backward()

        optimizer.step(closure if with_closure else closure())

    train(torch.randn(8, 4))
    before = state_of(model, optimizer)
    train(bad_batch())
    assert (state_of(model, optimizer), optimizer.count, len(hooked)) == (before, 1, 2)
    train(torch.randn(8, 4))
    assert state_of(model, optimizer) != before
    assert (optimizer.count, twin.count) == (2, 0)


def test_state_in_attributes_and_in_an_inner_optimizer_is_put_back():
    class Lookahead(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups[0]["params"], {})
            self.inner, self.slow = inner, [p.detach().clone() for p in model.parameters()]

        def step(self, closure):
            self.inner.step(closure)
            for slow, fast in zip(self.slow, model.parameters(), strict=True):
                slow.lerp_(fast.detach(), 0.5)

    model = Net()
    optimizer, _ = Lookahead(torch.optim.Adam(model.parameters())), watch(model, on_incident="skip")
    states = []
    for batch in (torch.randn(8, 4), bad_batch()):
        optimizer.zero_grad()
        optimizer.step(lambda batch=batch: model(batch).mean().backward())
        states.append((state_of(model, optimizer.inner), [t.tolist() for t in optimizer.slow]))
    assert states[0] == states[1]


def test_a_part_that_the_loop_updates_by_hand_gets_no_bad_gradient():
    model = Net()
    optimizer, _, before = sgd(model.blocks), watch(model, on_incident="skip"), state_of(model)
    step(model, optimizer, bad_batch())
    model.head.bias.data.sub_(model.head.bias.grad)
    assert state_of(model) == before


@pytest.mark.cpu_only
def test_an_update_through_numpy_cannot_be_held_so_it_raises():
    model = Net()
    before, monitor = state_of(model), watch(model, on_incident="skip")
    model(bad_batch()).mean().backward()
    model.head.bias.detach().numpy()[...] *= 0.9
    with pytest.raises(nancheck.NonFiniteError, match="ran outside torch"):
        monitor.close()
    assert state_of(model) == before


def test_a_function_that_is_no_closure_does_not_put_off_the_check():
    class Scheduled(torch.optim.SGD):
        def step(self, schedule):
            self.param_groups[0]["lr"] = schedule.rate
            super().step()

    def schedule():
        raise AssertionError

    model, schedule.rate = Net(), 0.1
    optimizer, before = Scheduled(model.parameters()), state_of(model)
    with watch(model, on_incident="skip"):
        model(bad_batch()).mean().backward()
        optimizer.step(schedule)
    assert state_of(model) == before


def in_place(parameter, momenta):
    momenta[parameter].mul_(0.9).add_(parameter.grad)
    parameter.mul_(0.99).sub_(0.1 * momenta[parameter])


def through_data(parameter, momenta):
    momenta[parameter] *= 0.9
    momenta[parameter] += parameter.grad.data
    parameter.data = parameter.data - 0.1 * momenta[parameter]


def momentum_last(parameter, momenta):
    parameter -= 0.1 * (momenta[parameter] + parameter.grad).sign()
    momenta[parameter].mul_(0.9).add_(parameter.grad)


def rebinding(parameter, momenta):
    momenta[parameter] = 0.9 * momenta[parameter] + parameter.grad
    parameter -= 0.1 * momenta[parameter]


def train_by_hand(update, bad, *, watched, micro_batches=1):
    torch.manual_seed(0)
    model, batches = Net(), torch.randn(4, micro_batches, 8, 4)
    momenta = {parameter: torch.zeros_like(parameter) for parameter in model.parameters()}
    with watch(model, on_incident="skip") if watched else contextlib.nullcontext() as monitor:
        for index in range(4) if watched else (0, 1, 3):
            torch.manual_seed(index)
            model.zero_grad()
            for number, batch in enumerate(batches[index]):
                model(bad_batch() if (index, number) == (2, bad) else batch).mean().backward()
            if (index, bad) == (2, "afterwards"):
                model.head.bias.grad.data.fill_(NAN)
            with torch.no_grad():
                for parameter in model.parameters():
                    update(parameter, momenta)
    assert not watched or ([i.step for i in monitor.incidents], monitor.warnings) == ([2], [])
    torch.ones(1)
    assert torch._C._len_torch_function_stack() == (here() != "cpu")  # the default device's
    return fingerprint(model), [momentum.tolist() for momentum in momenta.values()]


@pytest.mark.parametrize(("bad", "count"), [(0, 1), (0, 3), (2, 3), ("afterwards", 1)])
@pytest.mark.parametrize("update", [in_place, through_data, momentum_last])
def test_a_dropped_step_holds_back_an_update_by_hand(update, bad, count):
    watched = train_by_hand(update, bad, watched=True, micro_batches=count)
    assert watched == train_by_hand(update, bad, watched=False, micro_batches=count)


def test_momentum_in_a_new_tensor_cannot_be_put_back_so_it_raises():
    with pytest.raises(nancheck.NonFiniteError, match="cannot be undone") as raised:
        train_by_hand(rebinding, 0, watched=True)
    assert "skipped" not in str(raised.value)


def test_a_model_may_be_loaded_and_cast_right_after_a_dropped_step_with_no_optimizer():
    model, other = Net(), Net()
    with watch(model, on_incident="skip"):
        model(bad_batch()).mean().backward()
        model.load_state_dict(other.state_dict())
        assert model.double().head.weight.dtype == torch.float64
    assert state_of(model) == state_of(other)
