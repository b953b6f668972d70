"""`on_spike="skip"` leaves a spike out, says where it came from, and never stalls a run."""

import math
import random

import pytest
import torch
from loops import NAN, Flips, Fn, Net, fingerprint, here, sgd, step, watch
from torch import nn

import nancheck
from nancheck._ops.table import Table
from nancheck._step import gate
from nancheck._step.ranks import Ballot
from nancheck._step.spike_guard import SpikeGuard

pytestmark = pytest.mark.usefixtures("device")


class Loop:
    """Each step seeds itself, so that leaving one out changes no other."""

    def __init__(self, scaled=False, clip=None, fused=True, micro_batches=1):
        torch.manual_seed(0)
        self.model, self.clip, self.micro_batches = Net(2), clip, micro_batches
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=fused)
        self.scaler = torch.amp.GradScaler(here(), 64.0, 16, growth_interval=5, enabled=scaled)

    def step(self, number, fault=None, monitor=None):
        torch.manual_seed(number)
        self.optimizer.zero_grad()
        for part in range(self.micro_batches):
            targets, is_last = torch.zeros(8, 1), part == self.micro_batches - 1
            targets[5] = 1000 if fault == "sample" and is_last else 0
            if monitor is not None:
                monitor.tag([f"row {part}.{index}" for index in range(8)])
            loss = (self.model(torch.randn(8, 4)) - targets).square().mean()
            if fault == "layer":
                loss = loss + 1e3 * without_value(self.model.blocks[1].linear.weight.sum())
            self.scaler.scale(loss + (1e3 if fault == "loss" else 0)).backward()
        if self.clip is not None:
            self.scaler.unscale_(self.optimizer)
            self.clip(self.model)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def state(self):
        self.optimizer.zero_grad()
        torch.manual_seed(0)
        return fingerprint(self.model, self.optimizer), self.scaler.get_scale()


def without_value(tensor):
    return tensor - tensor.detach()


def without(left_out, steps=14, **kind):
    loop = Loop(**kind)
    for number in set(range(steps)) - set(left_out):
        loop.step(number)
    return loop.state()


def run(faults, steps=14, options=(), **kind):
    loop = Loop(**kind)
    with watch(
        loop.model, **{"on_incident": "raise", "on_spike": "skip", **dict(options)}
    ) as found:
        for number in range(steps):
            loop.step(number, faults.get(number), found)
    return loop.state(), found


@pytest.fixture(params=["waits", "gate", "lag"])
def lag(request, monkeypatch):
    monkeypatch.setattr(gate, "is_worth_a_flag", lambda step: request.param != "waits")
    return 2 * (request.param == "lag")


CLIPS = {
    "no clip": None,
    "torch": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "nancheck": lambda model: nancheck.clip_grad_norm_(model.parameters(), 0.1),
    "in halves": lambda model: nn.utils.clip_grads_with_norm_(
        model.parameters(), 0.1, nn.utils.get_total_norm([p.grad for p in model.parameters()])
    ),
    "in parts": lambda model: [nn.utils.clip_grad_norm_(b.parameters(), 0.1) for b in model.blocks],
}


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.slow
def test_the_run_is_one_that_left_the_spike_out(lag, scaled, clip):
    kind = {"scaled": scaled, "clip": CLIPS[clip]}
    state, monitor = run({9: "layer"}, options={"lag": lag}, **kind)
    assert state == without(range(9, 10 + lag), **kind)
    (incident,) = monitor.incidents
    assert (incident.kind, incident.step, incident.module) == ("spike", 9, "blocks.1.linear")
    assert (incident.samples, incident.repeats, monitor.warnings) == (None, True, [])
    assert "the gradient norm is 4000; it is usually" in str(incident)
    assert ("the 2 batches after it are lost" in str(incident)) == bool(lag)
    assert monitor.metrics()["skipped_steps"] == 1 + lag


@pytest.mark.parametrize("policy", ["raise", "warn", "skip", "rollback", lambda incident: 1 / 0])
def test_the_policy_for_nan_has_no_say(policy):
    state, monitor = run({9: "loss"}, options={"on_incident": policy, "max_skips": 0}, fused=False)
    assert state == without([9], fused=False)
    assert str(monitor.incidents[0]).startswith("error: spike in the loss, step 9\n")


def test_by_default_it_is_a_warning():
    state, monitor = run({9: "loss"}, options={"on_spike": "warn"})
    assert (state, monitor.incidents, len(monitor.warnings)) == (without([]), [], 1)


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_the_sample_that_stands_out_is_named(micro_batches):
    _, monitor = run({9: "sample"}, micro_batches=micro_batches)
    (incident,) = monitor.incidents
    assert incident.samples == (f"row {micro_batches - 1}.5",)
    assert "sample 5 of the batch (dimension 0) stands out" in str(incident)
    assert ("micro-batch 3 of 3" in str(incident)) == (micro_batches == 3)
    assert (incident.rank, incident.device) == (0, str(torch.ones(1).device))


def test_a_hard_sample_is_not_blamed_for_a_layers_spike():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer, monitor = sgd(model, lr=0.0), watch(model, on_spike="skip")
    targets = torch.tensor([0.0] * 7 + [20.0])[:, None]
    for number in range(12):
        loss = (model(torch.randn(8, 4)) - targets).square().mean()
        optimizer.zero_grad()
        (loss + 1e4 * (number == 9) * without_value(model[0].weight.sum())).backward()
        optimizer.step()
    assert [(found.module, found.samples) for found in monitor.incidents] == [("0", None)]


def test_a_lasting_change_is_accepted(lag):
    faults = dict.fromkeys(range(10, 40), "loss") | {36: "layer"}
    _, monitor = run(faults, 40, {"max_skips": 1, "lag": lag})
    skipped = [10 + n * (lag + 1) for n in range(4)]
    assert [incident.step for incident in monitor.incidents] == [*skipped, 36]
    assert "this level counts as usual" in str(monitor.incidents[3])
    assert monitor.warnings == []


def test_a_short_last_step_of_negative_losses_is_no_spike(lag):
    loop = Loop()
    with watch(loop.model, on_incident="raise", on_spike="skip", lag=lag) as monitor:
        for number in range(48):
            loop.optimizer.zero_grad()
            for _ in range(1 if number % 20 == 19 else 3):
                loss = loop.model(torch.randn(8, 4)).square().mean() - 50 * (number != 44)
                loss.backward()
            loop.optimizer.step()
    assert [incident.step for incident in monitor.incidents] == [44]


def skipped_of(values):
    """Each is a norm and a loss, and perhaps the parameters that the step trains."""
    guard, skipped = SpikeGuard(), []
    for number, (norm, loss, *trained) in enumerate(values):
        limits = guard.limits_for(kind := frozenset(trained), 1, 0)
        skipped += [number] if guard.note(kind, Ballot(norm=norm**2, loss=loss, **limits)) else []
    return skipped


def test_a_new_mix_of_data_is_accepted_and_rare_spikes_never_are():
    choose = random.Random(0)
    mix = [(1.0, 3.0 + 9 * (n > 200 and choose.random() < 0.3)) for n in range(2000)]
    assert 4 <= len(skipped_of(mix)) <= 8
    rare = [(1.0, 3.0 + 9 * (n % 25 == 24)) for n in range(2000)]
    assert skipped_of(rare) == list(range(24, 2000, 25))


@pytest.mark.parametrize("length", [4, 6])
def test_the_old_level_is_back_soon_after_a_burst(length):
    values = [(1.0, 3.0 + 9 * (50 <= n < 50 + length or n == 62)) for n in range(70)]
    assert skipped_of(values) == [50, 51, 52, 53, 62]


def test_and_after_a_second_burst_or_a_few_spikes_that_came_together():
    spikes = [*range(50, 54), *range(80, 84), 100, *range(250, 330, 10), 360]
    assert skipped_of((1.0, 3.0 + 9 * (n in spikes)) for n in range(400)) == spikes


def test_a_mix_that_begins_with_a_burst_is_accepted_all_the_same():
    choose = random.Random(0)
    hard = [200 <= n < 204 or (n > 210 and choose.random() < 0.3) for n in range(2000)]
    assert len(skipped_of((1.0, 3.0 + 9 * is_hard) for is_hard in hard)) <= 12


def test_a_rare_task_with_parameters_of_its_own_gets_a_level_of_its_own():
    values = [
        (5.0, 9.0, "trunk", "b") if n % 50 == 49 else (1.0, 1.0, "trunk", "a") for n in range(999)
    ]
    values[800], values[949] = (5.0, 9.0, "trunk", "a"), (500.0, 9.0, "trunk", "b")
    assert skipped_of(values) == [49, 99, 149, 199, 800, 949]


def test_corrupt_batches_that_reach_only_some_parameters_are_no_task():
    values = [(5.0, 9.0, "a") if n % 50 == 49 else (1.0, 1.0, "a", "b") for n in range(999)]
    assert skipped_of(values) == list(range(49, 999, 50))


def test_steps_with_no_gradient_do_not_make_the_others_spikes():
    assert skipped_of((1.5 * (n % 40 == 39), 0.0) for n in range(2000)) == []


def test_a_report_says_when_spikes_are_too_many_to_be_accidents():
    _, monitor = run(dict.fromkeys(range(19, 320, 20), "loss"), 320)
    *earlier, last = map(str, monitor.incidents)
    assert "16 of 320 steps have been skipped" in last and "not learning it" in last
    assert not any("have been skipped" in report for report in earlier)


def test_unfreezing_a_layer_does_not_make_the_guard_forget():
    loop = Loop()
    loop.model.blocks[0].requires_grad_(False)
    with watch(loop.model, on_spike="skip") as monitor:
        for number in range(12):
            loop.model.blocks[0].requires_grad_(number >= 9)
            loop.step(number, "loss" if number == 10 else None)
    assert [incident.step for incident in monitor.incidents] == [10]


@pytest.mark.parametrize("sorts_first", [False, True])
def test_a_model_that_sorts_its_batch_gets_no_wrong_sample(sorts_first):
    first, rest, order = nn.Linear(4, 4), nn.Linear(4, 1), torch.arange(8).roll(3)
    sort, unsort = Fn(lambda x: x[order]), Fn(lambda x: x[order.argsort()])
    model = nn.Sequential(*((sort, first) if sorts_first else (first, sort)), rest, unsort)
    optimizer, monitor = sgd(model), watch(model, on_spike="skip")
    for number in range(12):
        inputs = torch.randn(8, 4)
        inputs[2] *= 300 if number == 10 else 1
        step(model, optimizer, inputs)
    assert [found.samples for found in monitor.incidents] == [None if sorts_first else (2,)]


def test_a_run_that_diverges_is_not_stalled():
    assert len(skipped_of((3.0**n, 3.0**n) for n in range(200))) < 100


@pytest.mark.parametrize("spread", [0.02, 0.2, 0.5, 1.0])
def test_under_one_noisy_step_in_a_thousand_is_skipped(spread):
    choose = random.Random(0)
    noise = [(choose.lognormvariate(0, spread), choose.gauss(3, spread)) for _ in range(20_000)]
    assert len(skipped_of(noise)) < 20


def test_a_steady_run_shows_a_small_spike():
    values = [(0.3 + 0.01 * math.sin(n), 2.5 + 0.02 * math.cos(n)) for n in range(300)]
    values[200], values[250] = (0.3, 3.2), (0.7, 2.5)
    assert skipped_of(values) == [200, 250]


@pytest.mark.parametrize("scaled", [False, True])
def test_a_healthy_run_is_unchanged(lag, scaled):
    state, monitor = run({}, 40, {"lag": lag}, scaled=scaled)
    assert (state, monitor.incidents, monitor.warnings) == (without([], 40, scaled=scaled), [], [])


def test_a_nan_and_a_scalers_overflow_are_no_spike():
    loop = Loop(scaled=True)
    with watch(loop.model, on_incident="skip", on_spike="skip") as monitor:
        for number in range(14):
            loop.model.blocks[0].trap.armed = number == 8
            if number == 10:
                loop.scaler.update(3e38)
            loop.step(number, "layer" if number == 10 else None)
            if number == 10:
                loop.scaler.update(64.0)
    assert [(found.kind, found.step) for found in monitor.incidents] == [("nonfinite", 8)]


def test_a_norm_that_overflows_in_the_clip_is_a_spike():
    model = nn.Linear(4, 4)
    optimizer, monitor = sgd(model, lr=0.0), watch(model, on_spike="skip")
    for number in range(10):
        optimizer.zero_grad()
        without_value(model(torch.ones(8, 4)).sum() * (1e25 if number == 8 else 1)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert [(found.kind, found.step) for found in monitor.incidents] == [("spike", 8)]


@pytest.mark.parametrize("optimizers", [0, 2])
def test_any_loop_leaves_it_out(optimizers):
    def train(steps, **options):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        parts = [sgd(part, momentum=0.9) for part in (model[:2], model[2])[:optimizers]]
        monitor = options and watch(model, **options)
        for number in steps:
            torch.manual_seed(number)
            model.zero_grad()
            (model(torch.randn(8, 4)) - 1e3 * (number == 9)).square().mean().backward()
            for optimizer in parts:
                optimizer.step()
            with torch.no_grad():
                for parameter in () if parts else model.parameters():
                    parameter -= 0.01 * parameter.grad
        return fingerprint(model, *parts), monitor and (monitor.close(), len(monitor.incidents))[1]

    assert train(range(12), on_spike="skip") == (train([*range(9), 10, 11])[0], 1)


@pytest.mark.parametrize("backward", [False, True])
def test_a_flipped_bit_is_a_spike_that_does_not_repeat(backward):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
    device, optimizer, monitor = (
        Flips(model[1], backward),
        sgd(model),
        watch(model, on_spike="skip"),
    )
    for number in range(12):
        if number == 9:
            device.to_huge()
        optimizer.zero_grad()
        (model(torch.randn(8, 4)) - 1).square().mean().backward()
        optimizer.step()
    assert [(found.step, found.repeats, found.samples) for found in monitor.incidents] == [
        (9, False, None)
    ]


def test_it_adds_no_wait_to_the_gate(monkeypatch):
    monkeypatch.setattr(gate, "is_worth_a_flag", lambda step: True)
    loop, events = Loop(scaled=True, clip=CLIPS["in parts"]), []
    watch(loop.model, on_incident="raise", on_spike="skip")
    for number in range(8):
        loop.step(number)
    read, fused = Table.read, torch._fused_adamw_
    monkeypatch.setattr(Table, "read", lambda table: (events.append("read"), read(table))[1])
    monkeypatch.setattr(
        torch, "_fused_adamw_", lambda *a, **k: (events.append("update"), fused(*a, **k))
    )
    loop.step(8, "layer")
    assert events[:2] == ["update", "read"]


def test_an_optimizer_that_steps_in_backward_is_a_gap():
    model = nn.Sequential(nn.Linear(4, 1), Fn(torch.tanh))
    for parameter in model.parameters():
        optimizer = torch.optim.SGD([parameter], 0.1)
        parameter.register_post_accumulate_grad_hook(lambda p, o=optimizer: o.step())
    monitor = watch(model, on_spike="skip")
    model(torch.randn(8, 4)).sum().backward()
    assert "Spikes are not skipped" in monitor.coverage().gaps[0]


def test_it_is_saved_like_any_incident(tmp_path, capsys):
    from nancheck._cli import main

    _, monitor = run({9: "sample"}, options={"directory": tmp_path, "save_tensors": True})
    assert main(["show", str(tmp_path)]) == 0
    assert capsys.readouterr().out == f"{monitor.incidents[0]}\n"


@pytest.mark.parametrize("value", ["raise", "Skip", True, None, NAN, ["skip"]])
def test_a_bad_value_is_refused(value):
    with pytest.raises(ValueError, match="`on_spike` must be 'warn' or 'skip'"):
        watch(Net(), on_spike=value)


def test_an_epochs_short_last_batch_is_no_spike_unless_it_is_corrupt():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer, monitor = torch.optim.AdamW(model.parameters(), 3e-3), watch(model, on_spike="skip")
    for number in range(41 * 10):
        inputs = torch.randn(1 if number % 41 == 40 else 32, 8)
        labels = (inputs[:, :4] + torch.randn(len(inputs), 4)).argmax(1)
        optimizer.zero_grad()
        scores = model(inputs) * (-100 if number == 409 else 1)
        nn.functional.cross_entropy(scores, labels).backward()
        optimizer.step()
    assert [incident.step for incident in monitor.incidents] == [409]


def test_gradients_that_the_loop_rescales_still_repeat():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer, monitor = sgd(model), watch(model, on_spike="skip")
    for number in range(41):
        inputs = torch.randn(32, 8)
        inputs[7] *= 100 if number == 40 else 1
        optimizer.zero_grad()
        ((model(inputs) - inputs[:, :1]).square().mean() / 4).backward()
        for parameter in model.parameters():
            parameter.grad.mul_(4)
        optimizer.step()
    assert [(i.step, i.repeats, i.samples) for i in monitor.incidents] == [(40, True, (7,))]
