"""Loops with gradient buffers, master weights or a loss scaler of their own, and float8 layers."""

import contextlib
import gc

import pytest
import torch
from loops import NAN, Fn, here, sgd, step, watch, where
from torch import nn

import nancheck


class Loop:
    """In Megatron's style: float16 weights, float32 buffers and masters, and a scale of its own."""

    def __init__(self, scale=1.0, by_hand=False):
        gc.collect()  # an earlier loop's optimizer would pass for that of these masters
        torch.manual_seed(0)
        self.trap = Fn(lambda x: x)
        self.model = nn.Sequential(nn.Linear(4, 4), self.trap, nn.Linear(4, 2)).half()
        self.weights, self.scale, self.engine = list(self.model.parameters()), scale, None
        self.masters = [weight.detach().float().requires_grad_() for weight in self.weights]
        self.optimizer = None if by_hand else torch.optim.AdamW(self.masters)
        for weight in self.weights:
            weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
            weight.register_post_accumulate_grad_hook(self.gather)

    @staticmethod
    def gather(weight):
        weight.main_grad += weight.grad
        weight.grad = None

    def hand_over(self, monitor):
        gradients = {weight: weight.main_grad for weight in self.weights}
        state = [*self.masters, *filter(None, [self.optimizer])]
        self.engine = monitor.engine(gradients, scale=lambda: self.scale, state=state)

    def step(self, index, fault=None):
        batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(index)).half()
        batch[2, 1] = NAN if fault == "input" else 0.5
        self.trap.function = FAULTS.get(fault, lambda x: x)
        for weight in self.weights:
            weight.main_grad.zero_()
        loss = self.model(batch).float().square().mean()
        (self.engine.scale(loss) if self.engine else loss * self.scale).backward()
        with self.engine.update() if self.engine else contextlib.nullcontext(True) as goes_ahead:
            if goes_ahead:
                self.update()

    def update(self):
        if self.scale != 1 and not all(w.main_grad.isfinite().all() for w in self.weights):
            self.scale /= 16
            return
        for master, weight in zip(self.masters, self.weights, strict=True):
            master.grad = weight.main_grad / self.scale
            if self.optimizer is None:
                master.data.sub_(master.grad, alpha=0.01)
        if self.optimizer is not None:
            self.optimizer.step()
        for master, weight in zip(self.masters, self.weights, strict=True):
            weight.data.copy_(master)

    def state(self):
        states = self.optimizer.state.values() if self.optimizer else ()
        moments = [tensor for state in states for tensor in state.values()]
        return [tensor.detach().clone() for tensor in (*self.weights, *self.masters, *moments)]


FAULTS = {"forward": lambda x: (x - 100).log(), "backward": lambda x: x + (x * 0).sqrt()}
ORIGINS = {"input": (None, None), "forward": ("1", "log"), "backward": ("1", "sqrt")}


def assert_same(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0)


@pytest.mark.parametrize("policy", ["skip", "raise"])
@pytest.mark.parametrize("fault", ORIGINS)
@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("handed_over", [False, True])
def test_a_bad_step_is_named_and_reaches_no_master_weight(handed_over, by_hand, fault, policy):
    loop = Loop(by_hand=by_hand)
    with watch(loop.model, on_incident=policy) as monitor:
        if handed_over:
            loop.hand_over(monitor)
        loop.step(0)
        with (
            pytest.raises(nancheck.NonFiniteError)
            if policy == "raise"
            else contextlib.nullcontext()
        ):
            loop.step(1, fault)
        loop.step(2)
        assert monitor.coverage().protected
    assert where(monitor) == (1, fault, *ORIGINS[fault])
    plain = Loop(by_hand=by_hand)
    plain.step(0), plain.step(2)
    assert_same(loop.state(), plain.state())


@pytest.mark.parametrize(("handed_over", "by_hand"), [(False, False), (True, False), (True, True)])
def test_the_overflow_of_the_loops_own_scaler_is_no_incident(handed_over, by_hand):
    loop, plain = Loop(2.0**30, by_hand), Loop(2.0**30, by_hand)
    with watch(loop.model, on_incident="raise") as monitor:
        if handed_over:
            loop.hand_over(monitor)
        for index in range(8):
            loop.step(index), plain.step(index)
    assert 1 < loop.scale < 2**20 and not monitor.warnings
    assert_same(loop.state(), plain.state())
    assert not handed_over or monitor.metrics()["loss_scale"] == loop.scale


SCALINGS = {
    "number": lambda loss, scale: loss * scale,
    "number first": lambda loss, scale: int(scale) * loss / 3,
    "tensor": lambda loss, scale: loss * torch.tensor(scale),
}
MOMENTA = {
    "in place": lambda momentum, gradient: momentum.mul_(0.9).add_(gradient),
    "by a copy": lambda momentum, gradient: momentum.copy_(0.9 * momentum + gradient),
}


def train_with_no_optimizer(scale, *, policy, scaling="number", keep="in place", **case):
    """With a `fault` at step 3 the loop makes no test of its own."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), trap := Fn(lambda x: x), nn.Linear(4, 1))
    momenta = {weight: torch.zeros_like(weight) for weight in list(model.parameters())[::-1]}
    batches, fault = torch.randn(8, 2, 8, 4), case.get("fault")
    with watch(model, on_incident=policy) if policy else contextlib.nullcontext() as monitor:
        for index in (index for index in range(8) if index != case.get("left_out")):
            model.zero_grad()
            trap.function = FAULTS[fault] if fault and index == 3 else lambda x: x
            for batch in batches[index]:
                with torch.autocast(here(), torch.float16):
                    loss = model(batch).float().square().mean()
                SCALINGS[scaling](loss, scale).backward()
            for weight in momenta:
                weight.grad /= scale
            if not fault and not all(weight.grad.isfinite().all() for weight in momenta):
                scale /= 64
                continue
            with torch.no_grad():
                for weight, momentum in momenta.items():
                    weight -= 0.01 * MOMENTA[keep](momentum, weight.grad)
    return [*model.parameters(), *momenta.values(), scale], monitor


@pytest.mark.parametrize("policy", ["skip", "raise"])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_loop_with_no_optimizer_may_leave_out_its_overflows(scaling, policy):
    state, monitor = train_with_no_optimizer(2.0**30, policy=policy, scaling=scaling)
    assert (monitor.incidents, monitor.warnings) == ([], [])
    assert 1 < state[-1] < 2**20
    assert_same(state, train_with_no_optimizer(2.0**30, policy=None, scaling=scaling)[0])


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("keep", MOMENTA)
def test_what_it_does_not_leave_out_is_held_back(keep, fault):
    state, monitor = train_with_no_optimizer(8.0, policy="skip", keep=keep, fault=fault)
    assert where(monitor) == (3, fault, *ORIGINS[fault])
    assert_same(state, train_with_no_optimizer(8.0, policy=None, keep=keep, left_out=3)[0])


def test_a_bad_loss_under_the_loops_scaler_is_an_incident_and_leaves_the_scale():
    loop = Loop(256.0)
    loop.hand_over(monitor := watch(loop.model, on_incident="skip"))
    loop.step(0, "forward")
    assert (where(monitor), loop.scale) == ((0, "forward", "1", "log"), 256)


@pytest.mark.parametrize("handed_over", [False, True])
def test_master_weights_are_rolled_back(handed_over):
    loop = Loop()
    monitor, before = watch(loop.model, on_incident="rollback"), loop.state()
    if handed_over:
        loop.hand_over(monitor)
    loop.step(0)
    loop.masters[0].data[0, 0] = NAN
    loop.step(1), loop.step(2)
    assert "rolled back to before step 0" in str(monitor.incidents[0])
    assert_same(loop.state(), before)


@pytest.mark.parametrize(
    "arguments", [{"gradients": [1]}, {"gradients": {"a": 1}}, {"scale": 4.0}, {"state": [None]}]
)
def test_what_is_handed_over_is_checked(arguments):
    with pytest.raises(TypeError, match=f"Monitor.engine: `{next(iter(arguments))}` must be"):
        watch(nn.Linear(2, 2)).engine(**{"gradients": {}, **arguments})


def float8_model(function):
    float8 = pytest.importorskip("torchao.float8")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 32), Fn(function), nn.Linear(32, 16))
    return float8.convert_to_float8_training(model, config=float8.Float8LinearConfig(emulate=True))


@pytest.mark.slow
@pytest.mark.xdist_group("float8")
@pytest.mark.parametrize(
    ("function", "phase", "op", "scale"),
    [
        (FAULTS["forward"], "forward", "log", "non-finite"),
        (lambda x: (x * 200).exp(), "forward", "exp", "saturated at 0"),
        (FAULTS["backward"], "backward", "sqrt", "non-finite"),
    ],
)
def test_a_float8_product_is_not_blamed_for_what_spoiled_its_scale(function, phase, op, scale):
    model = float8_model(function)
    monitor, before = watch(model, on_incident="skip"), [p.clone() for p in model.parameters()]
    step(model, sgd(model), torch.randn(16, 16))
    assert where(monitor) == (0, phase, "2", op)
    assert f"float8 scale of a Float8Linear was {scale} because of it" in str(monitor.incidents[0])
    assert_same(list(model.parameters()), before)


@pytest.mark.slow
@pytest.mark.xdist_group("float8")
def test_a_float8_scale_that_fails_by_itself_is_named(monkeypatch):
    model = float8_model(torch.zeros_like)
    monkeypatch.setattr("torchao.float8.float8_utils.EPS", 0.0)  # which guards against just this
    monitor = watch(model, on_incident="skip")
    step(model, sgd(model), torch.randn(16, 16))
    assert where(monitor)[:3] == (0, "forward", "3")
    assert "born in the float8 scale of a Float8Linear" in str(monitor.incidents[0])


@pytest.mark.slow
@pytest.mark.xdist_group("float8")
def test_healthy_float8_training_is_unchanged():
    models = [float8_model(torch.tanh) for _ in range(2)]
    monitor = watch(models[0], on_incident="raise", every=2)
    for model in models:
        optimizer = sgd(model)
        for index in range(4):
            step(model, optimizer, torch.eye(16) * index)
    assert_same(*(list(model.parameters()) for model in models))
    assert monitor.coverage().protected and not monitor.warnings
