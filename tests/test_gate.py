"""A flag on the device holds an update back, at once or under a lag, and leaves no trace."""

import copy

import pytest
import torch
from loops import NAN, Fn, Net, fingerprint, here, watch
from torch import nn

import nancheck
from nancheck._adapters.fused import FusedGate
from nancheck._ops.table import Table
from nancheck._step import gate

pytestmark = pytest.mark.usefixtures("device")

OPTIMIZERS = {
    "Adam": lambda p: torch.optim.Adam(p, 0.01, fused=True),
    "AdamW": lambda p: torch.optim.AdamW(p, 0.01, fused=True),
    "SGD": lambda p: torch.optim.SGD(p, 0.01, momentum=0.9, fused=True),
}
SCALERS = {
    "no scaler": lambda: torch.amp.GradScaler(here(), enabled=False),
    "torch": lambda: torch.amp.GradScaler(here(), 1024.0, growth_interval=3),
    "nancheck": lambda: nancheck.GradScaler(here(), 1024.0, growth_interval=3),
}
STEPS = 10


@pytest.fixture(autouse=True)
def gated_on_a_cpu_too(monkeypatch):
    monkeypatch.setattr(gate, "is_worth_a_flag", lambda step: True)


class Loop:
    """Each step seeds itself, so that leaving one out changes no other."""

    def __init__(self, optimizer="AdamW", scaler="no scaler", fault="forward", clips=False):
        torch.manual_seed(0)
        self.model, self.fault, self.clips = Net(2), fault, clips
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())
        self.scaler = SCALERS[scaler]()

    def step(self, number, bad=False):
        torch.manual_seed(number)
        self.model.blocks[1].trap.armed = bad and self.fault == "forward"
        self.optimizer.zero_grad()
        batch = torch.randn(8, 4) * (1e25 if bad and self.fault == "buffer" else 1)
        output = self.model(batch) if self.fault != "buffer" else self.model(batch).tanh()
        loss = output.square().mean()
        if bad and self.fault == "backward":
            loss = loss + (output - output.detach()).sqrt().sum()
        if bad and self.fault == "loss":
            loss = loss + torch.ones(()).neg().log()  # its gradients are finite
        self.scaler.scale(loss).backward()
        if self.clips:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def state(self):
        self.optimizer.zero_grad()
        scale = self.scaler.get_scale(), self.scaler.state_dict().get("_growth_tracker")
        torch.manual_seed(0)
        return fingerprint(self.model, self.optimizer), scale


def without(left_out, steps=STEPS, **kind):
    loop = Loop(**kind)
    for number in range(steps):
        if number not in left_out:
            loop.step(number)
    return loop.state()


def run(bad, lag, policy="skip", steps=STEPS, every=100, **kind):
    loop, raised = Loop(**kind), []
    with watch(loop.model, on_incident=policy, lag=lag, every=every) as monitor:
        for number in range(steps):
            try:
                loop.step(number, number in bad)
            except nancheck.NonFiniteError:
                raised.append(number)
    return loop.state(), monitor, raised


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize("scaler", SCALERS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.slow
def test_the_run_is_one_that_left_the_held_steps_out(optimizer, scaler, lag):
    kind = {"optimizer": optimizer, "scaler": scaler}
    state, monitor, _ = run([], lag, every=3, **kind)
    assert (state, monitor.incidents, monitor.warnings) == (without([], **kind), [], [])
    for policy, bad in [("skip", 0), ("skip", 4), ("rollback", 4), ("raise", 4)]:
        state, monitor, raised = run([bad], lag, policy, **kind)
        (incident,) = monitor.incidents
        assert (incident.step, incident.module, incident.op) == (bad, "blocks.1.trap", "log")
        assert raised == ([bad + lag] if policy == "raise" else [])
        assert state == without(range(bad, bad + lag + 1), **kind)
        assert ("the 2 batches after it are lost" in str(incident)) == bool(lag)
        assert not monitor.warnings


@pytest.mark.parametrize("lag", [0, 1, 3])
@pytest.mark.parametrize("every", [1, 100])
@pytest.mark.parametrize("fault", ["loss", "backward", "buffer"])
def test_the_flag_covers_the_loss_the_gradients_and_the_buffers(fault, every, lag):
    state, monitor, _ = run([3], lag, every=every, fault=fault, clips=True)
    assert [incident.step for incident in monitor.incidents] == [3]
    assert monitor.incidents[0].op is not None
    assert state == without(range(3, 4 + lag), fault=fault, clips=True)


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize("clips", [False, True])
def test_a_scalers_ordinary_skip_holds_nothing_else(lag, clips):
    plain = Loop(scaler="torch", fault="backward", clips=clips)
    for number in range(STEPS):
        plain.step(number, number == 4)
    state, monitor, _ = run([4], lag, scaler="torch", fault="backward", clips=clips)
    assert (state, monitor.incidents) == (plain.state(), [])


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.slow
def test_a_scale_that_keeps_falling_is_still_an_incident(lag):
    _, monitor, raised = run(range(2, 99), lag, "raise", 24, scaler="torch", fault="backward")
    assert raised
    assert (monitor.incidents[0].step, monitor.incidents[0].op) == (2, "sqrt")


@pytest.mark.parametrize("lag", [0, 2])
def test_warning_holds_nothing(lag):
    plain = Loop()
    for number in range(STEPS):
        plain.step(number, number == 4)
    state, monitor, _ = run([4], lag, "warn")
    assert state == plain.state()
    assert (monitor.incidents[0].step, monitor.incidents[0].op) == (4, "log")
    assert ["runs with lag=0" in warning for warning in monitor.warnings] == [True][:lag]


def just_after_a_bad_step(**kind):
    loop = Loop(**kind)
    monitor = watch(loop.model, on_incident="skip", lag=3)
    for number in range(6):
        loop.step(number, number == 4)
    assert not monitor.incidents
    return loop, monitor


def test_a_second_install_first_reads_what_lags():
    loop, first = just_after_a_bad_step()
    watch(loop.model)
    assert [incident.step for incident in first.incidents] == [4]
    assert "any copy or average of those buffers" in str(first.incidents[0])
    assert loop.state() == without([4, 5], 6)


def test_a_model_that_is_saved_whole_has_caught_up():
    torch.save(just_after_a_bad_step()[0].model, "model.pt")
    assert all(b.isfinite().all() for b in torch.load("model.pt", weights_only=False).buffers())


@pytest.mark.parametrize("scaler", ["torch", "nancheck"])
def test_a_scaler_that_is_saved_first_has_caught_up(scaler):
    loop, _ = just_after_a_bad_step(scaler=scaler)
    saved = loop.scaler.state_dict()
    assert (saved["scale"], saved["_growth_tracker"]) == without([4, 5], 6, scaler=scaler)[1]


@pytest.mark.parametrize("scaler", SCALERS)
def test_an_update_that_a_callable_lets_through_is_made_after_all(scaler):
    plain = Loop(scaler=scaler, fault="loss")
    for number in range(STEPS):
        plain.step(number, number == 4)
    state, monitor, _ = run([4], 0, lambda incident: "warn", scaler=scaler, fault="loss")
    assert (state, len(monitor.incidents)) == (plain.state(), 1)


def test_under_a_lag_that_is_too_late_and_is_said():
    state, monitor, _ = run([4], 2, lambda incident: "warn", fault="loss")
    assert state == without([4, 5, 6], fault="loss")
    assert "step 4 and the 2 after it were held back" in monitor.warnings[0]


def test_a_fault_that_never_ends_uses_up_max_skips():
    _, monitor, raised = run(range(2, 99), 2, steps=35)
    assert raised == [2 + 11 * 3 - 1]
    assert "gives up" in str(monitor.incidents[-1])


@pytest.mark.parametrize(
    "settle",
    [
        lambda loop, monitor: monitor.close(),
        lambda loop, monitor: loop.model.state_dict(),
        lambda loop, monitor: loop.optimizer.state_dict(),
        lambda loop, monitor: torch.no_grad()(loop.model.eval())(torch.ones(8, 4)),
    ],
    ids=["close", "state_dict", "the optimizer's", "validation"],
)
@pytest.mark.parametrize("scaler", ["no scaler", "torch"])
def test_what_is_pending_is_settled(settle, scaler):
    loop = Loop(scaler=scaler)
    monitor = watch(loop.model, on_incident="raise", lag=5)
    for number in range(5):
        loop.step(number, number == 3)
    assert not monitor.incidents
    loop.model.blocks[1].trap.armed = False
    with pytest.raises(nancheck.NonFiniteError, match="step 3"):
        settle(loop, monitor)
    assert loop.state() == without([3, 4], 5, scaler=scaler)


@pytest.mark.parametrize("lag", [1, 2, 20])
def test_updates_that_are_not_read_yet_are_no_gap(lag):
    model = nn.Linear(4, 1)
    optimizer = OPTIMIZERS["AdamW"](model.parameters())
    with watch(model, on_incident="raise", lag=lag) as monitor:
        for _ in range(8):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
        assert monitor.coverage().protected
    assert not monitor.warnings


def test_the_head_of_an_unwatched_optimizer_is_not_spoiled():
    loop, head = Loop(), nn.Linear(1, 1)
    other, monitor = (
        torch.optim.SGD(head.parameters(), 0.1),
        watch(loop.model, on_incident="skip", lag=3),
    )
    for number in range(5):
        loop.model.blocks[0].trap.armed = number == 2
        loop.optimizer.zero_grad(), other.zero_grad()
        head(loop.model(torch.randn(8, 4))).mean().backward()
        loop.optimizer.step(), other.step()
    assert head.weight.isfinite().all()
    assert [incident.step for incident in monitor.incidents] == [2]


def test_a_closure_is_gated_too():
    loop = Loop()
    with watch(loop.model, on_incident="skip", lag=2) as monitor:
        for number in range(STEPS):
            torch.manual_seed(number)
            loop.model.blocks[1].trap.armed = number == 4
            loop.optimizer.zero_grad()
            loop.optimizer.step(lambda: loop.model(torch.randn(8, 4)).square().mean().backward())
    assert (loop.state(), monitor.warnings) == (without([4, 5, 6]), [])


@pytest.mark.parametrize("lag", [0, 2])
def test_damage_by_an_update_has_that_step(lag):
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.0), eps=0.0, fused=True)
    with (
        pytest.raises(nancheck.NonFiniteError) as caught,
        watch(model, on_incident="raise", lag=lag),
    ):
        for number in range(STEPS):
            optimizer.zero_grad()
            model(torch.randn(8, 4) * (torch.arange(4) >= (number == 3))).square().mean().backward()
            optimizer.step()
    assert (caught.value.incident.phase, caught.value.incident.step) == ("optimizer", 3)


class Resets(nn.Linear):
    """A buffer that is filled with NaN on purpose."""

    def __init__(self, first):
        super().__init__(4, 1)
        self.register_buffer("history", torch.full((2,), first))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.resets = False

    def forward(self, x):
        if self.resets:
            self.history.fill_(NAN)
        return super().forward(x)


def with_resets(first, **options):
    torch.manual_seed(0)
    model = Resets(first)
    optimizer = OPTIMIZERS["SGD"](model.parameters())
    monitor = options and watch(model, on_incident="raise", **options)
    for number in range(8):
        model.resets = number == 3
        optimizer.zero_grad()
        model(torch.ones(8, 4) * number).mean().backward()
        optimizer.step()
    return model.weight.tolist(), monitor and (monitor.close(), monitor.warnings)[1]


def test_a_harmless_value_that_sets_the_flag_costs_no_update():
    assert with_resets(0.0, lag=0) == (with_resets(0.0)[0], [])
    weights, (warning,) = with_resets(NAN, lag=2)
    assert weights == with_resets(NAN)[0]
    assert "lag=0" in warning


def test_under_a_lag_it_does_so_once_and_says_which():
    _, (warning,) = with_resets(0.0, lag=2)
    assert "step 3 and the 2 after it were held back" in warning
    assert "lag=0 from here on" in warning


@pytest.mark.parametrize(
    "make",
    [
        lambda model: [torch.optim.AdamW(model.parameters())],
        lambda model: [OPTIMIZERS["Adam"]([p]) for p in model.parameters()],
        lambda model: [],
    ],
    ids=["unfused", "several", "none"],
)
def test_a_loop_that_cannot_be_gated_gets_one_warning_and_no_lag(make):
    model = nn.Sequential(nn.Linear(4, 4), Fn(torch.log))
    nn.init.constant_(model[0].bias, 99)
    optimizers, monitor = make(model), watch(model, on_incident="skip", lag=2)
    for number in range(5):
        model.zero_grad()
        model(torch.ones(8, 4) * (NAN if number == 3 else 1)).mean().backward()
        for optimizer in optimizers:
            optimizer.step()
        assert len(monitor.incidents) == (number >= 3)
    (warning,) = monitor.warnings
    assert "lag=0 from here on, not with lag=2" in warning


@pytest.mark.parametrize("lag", [-1, 1.5, "2", None, True])
def test_a_bad_lag_is_refused(lag):
    with pytest.raises((TypeError, ValueError), match="`lag` must be"):
        watch(Net(), lag=lag)


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize("scaler", SCALERS)
def test_no_record_of_a_step_is_read_before_its_update_is_queued(lag, scaler, monkeypatch):
    loop, events = Loop(scaler=scaler, clips=True), []
    watch(loop.model, on_incident="raise", lag=lag)
    for number in range(4):
        loop.step(number)
    read, fused = Table.read, torch._fused_adamw_
    monkeypatch.setattr(Table, "read", lambda table: (events.append("read"), read(table))[1])
    monkeypatch.setattr(
        torch, "_fused_adamw_", lambda *a, **k: (events.append("update"), fused(*a, **k))
    )
    loop.step(4)
    assert events[:2] == ["update", "read"]


@pytest.mark.parametrize("policy", ["raise", "warn"])
def test_torchs_scaler_makes_no_pass_of_its_own_for_a_fused_optimizer(policy, monkeypatch):
    expected = without([], scaler="torch")
    monkeypatch.setattr(torch, "_amp_foreach_non_finite_check_and_unscale_", None)
    assert run([], 0, policy, scaler="torch")[0] == expected


def test_the_optimizer_keeps_no_flag():
    loop = Loop()
    with watch(loop.model, on_incident="skip", lag=2):
        loop.step(0)
        assert not hasattr(copy.deepcopy(loop.optimizer), "found_inf")
        assert not hasattr(loop.optimizer, "found_inf")


@pytest.mark.cpu_only
@pytest.mark.parametrize(("lag", "waits"), [(0, [0, 1]), (2, [0, 0])])
def test_on_a_device_the_host_waits_only_after_the_update_or_never(
    emulated, lag, waits, monkeypatch
):
    loop, seen, fused = Loop(), [], torch._fused_adamw_
    monitor = watch(loop.model, on_incident="skip", lag=lag)
    for number in range(4):
        loop.step(number)
    monkeypatch.setattr(
        torch, "_fused_adamw_", lambda *a, **k: (seen.append(emulated.waits), fused(*a, **k))
    )
    emulated.is_slow, emulated.waits = True, 0
    loop.step(4)
    assert [*seen, emulated.waits] == waits
    for number in range(5, STEPS):
        loop.step(number, number == 5)
    monitor.close()
    assert [(incident.step, incident.op) for incident in monitor.incidents] == [(5, "log")]
    assert loop.state() == without(range(5, 6 + lag))


def test_a_flag_for_weights_on_the_host_has_arrived_before_their_update(monkeypatch):
    """As with offloading, where the ranks vote on their GPUs. A CPU kernel follows no stream."""
    monkeypatch.setattr(gate, "is_worth_a_flag", lambda step: True)
    model, to, early = nn.Linear(4, 1, device="cpu"), torch.Tensor.to, []

    def spy(tensor, *args, **options):
        result = to(tensor, *args, **options)
        early.append(result.is_cpu and result.ndim == 0 and options.get("non_blocking"))
        return result

    optimizer = torch.optim.SGD(model.parameters(), fused=True)
    with watch(model, on_incident="skip"):
        model(torch.ones(4, device="cpu")).backward()
        monkeypatch.setattr(torch.Tensor, "to", spy)
        monkeypatch.setattr(torch, "_fused_sgd_", lambda *args, **options: None)
        optimizer.step()
    assert early and not any(early)


@pytest.mark.parametrize("devices", [("meta", "cpu"), ("cpu", "meta")])
def test_so_the_flag_is_on_the_host_if_any_weight_is(devices):
    weights = [torch.ones(1, device=device, requires_grad=True) for device in devices]
    assert FusedGate(torch.optim.SGD(weights)).device.type == "cpu"
