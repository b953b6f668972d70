"""What trains or keeps state beside the watched model's own weights and optimizer."""

import contextlib
import copy

import pytest
import torch
from loops import NAN, Fn, Net, here, sgd, step, watch
from torch import nn
from torch.nn.functional import softplus
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

import nancheck

pytestmark = pytest.mark.usefixtures("device")


def mlp(outputs=1):
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, outputs))


def batch(is_bad=False):
    return torch.randn(6, 4).index_fill(0, torch.tensor([1]), NAN if is_bad else 1.0)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def values_of(*modules):
    return [tensor.tolist() for module in modules for tensor in module.state_dict().values()]


@pytest.mark.parametrize("generator_trains", [True, False])
@pytest.mark.parametrize("policy", ["raise", "skip"])
def test_an_unwatched_optimizer_that_steps_first_takes_no_nan(policy, generator_trains):
    generator, critic = mlp(4), nn.Linear(4, 1)
    ours, theirs = sgd(generator), sgd(critic, momentum=0.9)
    monitor = watch(generator, on_incident=policy)

    def train(is_bad, trains):
        fake = generator(batch(is_bad))
        update(theirs, softplus(critic(fake.detach())).mean())
        if trains:
            update(ours, softplus(-critic(fake)).mean())

    train(False, True)
    before = values_of(critic)
    with pytest.raises(nancheck.NonFiniteError) if policy == "raise" else monitor:
        train(True, generator_trains)
        monitor.close()
    assert values_of(critic) == before
    assert [incident.phase for incident in monitor.incidents] == ["input"]


SPOILED = batch(True)
CRITICS_LOSSES = {
    "input": lambda critic, fake, bad: (critic(SPOILED if bad else fake + 1) - critic(fake)).mean(),
    "loss": lambda critic, fake, bad: (critic(fake) * (fake.abs() * (not bad)).log()).mean(),
    "backward": lambda critic, fake, bad: (critic(fake).square() * (not bad)).sqrt().mean(),
}


@pytest.mark.parametrize(("policy", "lag"), [("skip", 0), ("raise", 0), ("skip", 1)])
@pytest.mark.parametrize("phase", CRITICS_LOSSES)
def test_nor_one_that_is_born_in_its_own_loss(phase, policy, lag):
    generator, critic = mlp(4), mlp()
    optimizer, others = sgd(generator, fused=True), torch.optim.Adam(critic.parameters())
    with watch(generator, on_incident=policy, lag=lag) as monitor:
        for number in range(7):
            before, fake = values_of(critic), generator(batch())
            for is_bad in (number in (2, 5), False):
                others.zero_grad()
                CRITICS_LOSSES[phase](critic, fake.detach(), is_bad).backward()
                critic(batch()).mean().backward()
                others.step()
            with contextlib.suppress(nancheck.NonFiniteError):
                update(optimizer, critic(fake).mean())
            assert lag or (values_of(critic) == before) == (number in (2, 5))
    assert [(found.step, found.phase) for found in monitor.incidents] == [(2, phase), (5, phase)]
    assert all(tensor.isfinite().all() for tensor in critic.state_dict().values())
    assert monitor.warnings == []


@pytest.mark.parametrize("is_bad", [False, True])
def test_under_a_scaler_its_buffers_count_and_its_overflows_do_not(is_bad):
    generator, critic = mlp(4), mlp()
    scaler = torch.amp.GradScaler(here(), 3e38)
    optimizer, others = sgd(generator), sgd(critic)
    with watch(generator, on_incident="skip") as monitor:
        fake = generator(batch())
        scaler.scale(1e3 * CRITICS_LOSSES["input"](critic, fake.detach(), is_bad)).backward()
        scaler.step(others)
        scaler.scale(critic(fake).mean()).backward()
        scaler.step(optimizer)
    assert [found.phase for found in monitor.incidents] == ["input"] * is_bad
    assert all(tensor.isfinite().all() for tensor in critic.state_dict().values())


def test_a_model_that_merely_trains_in_the_middle_of_a_step_is_left_alone():
    model, other = mlp(), mlp()
    with watch(model, on_incident="raise") as monitor:
        loss = model(batch()).mean()
        update(sgd(other), other(batch(True)).mean())
        update(sgd(model), loss)
    assert not monitor.incidents and other[0].weight.isnan().any()


@pytest.mark.cpu_only
def test_per_sample_gradients_are_checked_at_the_update():
    model = nn.Sequential(nn.Linear(4, 2))
    optimizer = sgd(model)
    with watch(model, on_incident="skip") as monitor:
        for number in range(4):
            call_for_per_sample_grads(model)(batch(number == 2)).sum().backward()
            for weight in model.parameters():
                weight.grad = vars(weight).pop("grad_sample").mean(0)
            optimizer.step()
    assert ([found.step for found in monitor.incidents], monitor.warnings) == ([2], [])
    assert model[0].weight.isfinite().all()


def test_a_generators_loss_is_named_after_the_critics_update():
    generator, critic = mlp(4), mlp()
    ours, theirs = sgd(generator), sgd(critic, lr=1.0)
    monitor = watch(nn.ModuleList([generator, critic]), on_incident="skip")
    for number in range(3):
        fake = generator(batch())
        update(theirs, softplus(critic(fake.detach())).mean() + softplus(-critic(batch())).mean())
        update(ours, -(critic(fake) - 200 * (number == 2)).sigmoid().log().mean())
    assert [(i.step, i.phase, i.op) for i in monitor.incidents] == [(2, "loss", "log")]


@pytest.mark.parametrize("has_idle_optimizer", [False, True])
def test_inputs_that_are_optimised_through_a_frozen_model_are_guarded(has_idle_optimizer):
    model, images = mlp().eval().requires_grad_(False), [nn.Parameter(batch()) for _ in range(2)]
    optimizers = [torch.optim.Adam([image]) for image in images] + [sgd(model)][:has_idle_optimizer]
    monitor = watch(model, on_incident="skip")
    for image, optimizer in zip(images, optimizers, strict=False):
        for number in range(5):
            update(optimizer, (model(image) * (number != 3)).square().sum().sqrt())
        assert (image.isfinite().all(), optimizer.state[image]["step"]) == (True, 4)
    assert [(i.phase, i.op) for i in monitor.incidents] == [("backward", "sqrt")] * 2


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("place", ["loss", "encoder"])
def test_a_gradient_that_goes_on_into_an_unwatched_encoder_blames_no_device(place, is_frozen):
    encoder, model = nn.Linear(4, 4), nn.Linear(4, 1).requires_grad_(not is_frozen)
    optimizer = sgd(encoder if is_frozen else nn.ModuleList([encoder, model]))
    monitor = watch(model, on_incident="skip")
    for number in range(3):
        features = (encoder(batch()).square() * ((number, place) != (2, "encoder"))).sqrt()
        update(
            optimizer, (model(features) * ((number, place) != (2, "loss"))).square().sum().sqrt()
        )
    found = [(i.step, i.op, i.repeats) for i in monitor.incidents]
    assert found == [(2, "sqrt", True) if place == "loss" else (2, None, None)]


def test_a_loss_of_the_models_derivative_alone_is_judged():
    class Energy(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh().sum(1)

    model = Energy(4, 8)
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    for shift in 9, 9, -9:
        places = batch().requires_grad_()
        (force,) = torch.autograd.grad(model(places).sum(), places, create_graph=True)
        update(optimizer, (force + shift).log().mean())
    assert [(i.step, i.phase, i.op) for i in monitor.incidents] == [(2, "loss", "log")]


@pytest.mark.parametrize("pick", [lambda n: slice(n, n + 3), lambda n: torch.arange(n, n + 3)])
def test_advantages_from_before_earlier_updates_are_followed_back(pick):
    model = nn.Linear(4, 1)
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    for rollout in range(3):
        states, rewards = torch.rand(12, 4), torch.rand(4, 3)
        rewards[2] *= rollout < 2
        advantages = (rewards / rewards.std(1, keepdim=True)).view(-1)
        for rows in map(pick, range(0, 12, 3)):
            update(optimizer, (model(states[rows])[:, 0] * advantages[rows]).mean())
    assert [(i.step, i.phase, i.op) for i in monitor.incidents] == [(10, "loss", "div")]


def test_labels_that_the_loss_has_sorted_name_no_wrong_sample():
    model, labels = nn.Linear(4, 1), torch.tensor([[1.0], [2], [3], [4], [5], [-1]])
    monitor = watch(model, on_incident="skip")
    scores, order = model(batch()), labels[:, 0].argsort()
    update(sgd(model), (scores[order] - labels[order].log()).square().mean())
    assert [(i.op, i.samples) for i in monitor.incidents] == [("log", None)]


def test_a_row_that_became_minus_inf_is_a_sample_too():
    model = nn.Sequential(Fn(lambda x: x[:, :1] / x[:, 1:]), nn.Linear(1, 1))
    monitor = watch(model, on_incident="skip")
    step(model, sgd(model), torch.tensor([[1.0, 1], [2, 0], [-3, 0], [4, 1]]))
    assert monitor.incidents[0].samples == (1, 2)


def test_bad_class_weights_are_no_empty_average():
    model, labels = nn.Linear(4, 3), torch.tensor([0, 0, 0, 2, 2, 2])
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    scores, weights = model(batch()), 1 / labels.bincount()
    update(optimizer, nn.functional.cross_entropy(scores, labels, weights / weights.sum()))
    assert "average of no elements" not in str(monitor.incidents[0])
    assert "help" not in str(monitor.incidents[0])


def test_an_attribute_that_the_loop_logs_and_clears_is_there_after_a_skip():
    class Attends(nn.Linear):
        def forward(self, x):
            self.attention = super().forward(x).softmax(-1)
            return self.attention

    model = Attends(4, 4)
    optimizer, _ = sgd(model), watch(model, on_incident="skip")
    for is_bad in False, True, False:
        model.attention = None
        step(model, optimizer, batch(is_bad))
        assert model.attention.isnan().any() == is_bad


def test_an_encoder_that_saw_two_views_is_put_back_to_before_both():
    encoder, head = mlp(4), mlp()
    optimizer = sgd(nn.ModuleList([encoder, head]))
    watch(head, on_incident="skip")
    for number in range(3):
        before, views = values_of(encoder, head), (batch(number == 2), batch())
        first, second = (head(features) for features in list(map(encoder, views)))
        update(optimizer, (first - second).square().mean())
    assert values_of(encoder, head) == before


def test_a_buffer_that_the_loop_spoiled_ahead_of_the_call_is_not_said_to_be_skipped():
    model = nn.Sequential(mlp())
    model.register_buffer("mean", torch.zeros(4))
    optimizer, _ = sgd(model), watch(model, on_incident="skip")

    def train(inputs):
        model.mean.lerp_(inputs.mean(0), 0.1)
        update(optimizer, model(inputs - model.mean).square().mean())

    train(batch())
    with pytest.raises(nancheck.NonFiniteError, match=r"cannot be undone.*`mean`"):
        train(batch(True))


@pytest.mark.parametrize("bad", [0, 2])
@pytest.mark.parametrize("cell", [nn.GRUCell, nn.LSTMCell])
def test_a_hidden_state_that_a_module_keeps_is_put_back(cell, bad):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.hidden = cell(4, 4), None

        def forward(self, x):
            new = self.cell(x, self.hidden)
            self.hidden = new.detach() if cell is nn.GRUCell else tuple(t.detach() for t in new)
            return new if cell is nn.GRUCell else new[0]

    model = Stateful()
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    for number in range(5):
        step(model, optimizer, batch(number == bad))
    assert [incident.step for incident in monitor.incidents] == [bad]


def test_a_replay_leaves_what_hooks_keep_on_parameters():
    def count(module, args):
        module.weight.calls = getattr(module.weight, "calls", 0) + 1
        vars(module.weight).setdefault("inputs", []).append(args)

    model = Net()
    model.head.register_forward_pre_hook(count)
    optimizer, _ = sgd(model), watch(model, on_incident="skip")
    step(model, optimizer, batch(True))
    assert (model.head.weight.calls, len(model.head.weight.inputs)) == (1, 1)


def test_a_cached_gradient_is_not_blamed_on_the_data():
    model, inputs = nn.Linear(4, 3), batch()
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    with torch.no_grad():
        features = model(inputs)
    (features.requires_grad_() * 0).sum().log().backward()
    (gradient,) = features.grad.split(6)
    model(inputs).backward(gradient)
    optimizer.step()
    assert [incident.phase for incident in monitor.incidents] == [None]
    assert "the gradient that this line gave to backward" in str(monitor.incidents[0])


def test_a_model_that_is_only_averaged_from_its_copies_is_a_gap_and_is_read_at_the_close():
    model = nn.Linear(4, 1)
    monitor = watch(model)
    for number in range(9):
        local = copy.deepcopy(model)
        step(local, sgd(local), batch(number == 8))
        for ours, theirs in zip(model.parameters(), local.parameters(), strict=True):
            ours.data.lerp_(theirs.data, 0.5)
        assert number != 7 or "no update of them was checked" in monitor.coverage().gaps[0]
    monitor.close()
    assert [incident.phase for incident in monitor.incidents] == ["state"]


def test_new_weights_that_a_dropped_update_left_nan_take_back_the_skip():
    model = nn.Linear(4, 1, bias=False)
    monitor = watch(model, on_incident="skip")
    model(batch(True)).square().mean().backward()
    model.weight = nn.Parameter(model.weight - model.weight.grad / model.weight.grad.norm())
    with pytest.raises(nancheck.NonFiniteError, match=r"cannot be undone.*new weights"):
        model(batch())
    assert "skipped" not in str(monitor.incidents[0])


@pytest.mark.parametrize(("passes", "warnings"), [(20, 0), (60, 1)])
def test_a_loop_that_keeps_leaving_out_bad_gradients_is_warned_once(passes, warnings):
    model = mlp()
    optimizer, monitor = sgd(model), watch(model, on_incident="raise")
    for number in range(passes):
        optimizer.zero_grad()
        (model(batch()) * (number < 3)).square().sum().sqrt().backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
            optimizer.step()
    assert ["with no update" in warning for warning in monitor.warnings] == [True] * warnings


class CountsInGroups(torch.optim.SGD):
    def step(self):
        super().step()
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            group.setdefault("total", torch.zeros(())).add_(1)


@pytest.mark.parametrize("every", [3, 100])
def test_a_rollback_gives_each_optimizer_its_own_state_and_counts_but_not_its_rate(every):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizers = [CountsInGroups(layer.parameters(), momentum=0.9) for layer in model]
    watch(model, on_incident="rollback", snapshot_every=every)

    def state():
        counts = [
            (g.get("count"), float(g.get("total", 0))) for o in optimizers for g in o.param_groups
        ]
        return counts, str([o.state_dict()["state"] for o in optimizers])

    states = []
    for number in range(6):
        states.append(state())
        model.zero_grad()
        model[1].weight.data[0, 0] += NAN if number == 5 else 0
        model(batch()).square().mean().backward()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.01 * number
            optimizer.step()
    assert state() == states[3 if every == 3 else 0]
    assert optimizers[0].param_groups[0]["lr"] == 0.05
