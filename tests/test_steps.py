"""Every shape of loop gets the right step number and the right origin."""

import copy
import math
import threading

import pytest
import torch
from loops import INF, NAN, Fn, Net, Trap, here, sgd, step, watch, where
from torch import nn
from torch.utils.checkpoint import checkpoint

import nancheck

pytestmark = pytest.mark.usefixtures("device")

IN_TRAP = ("forward", "blocks.1.trap", "log")


def loss_of(model):
    return model(torch.randn(8, 4)).square().mean()


def plain(model):
    optimizer = sgd(model)
    return lambda: step(model, optimizer)


def scaled(fused=False, enabled=True):
    def loop(model):
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler(
            here(), init_scale=2.0**127, enabled=enabled
        )  # skips at first
        return lambda: step(model, optimizer, scaler=scaler)

    return loop


def accumulating(model):
    optimizer = sgd(model)

    def run():
        for _ in range(3):
            (loss_of(model) / 3).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()

    return run


def with_closure(make_optimizer):
    def loop(model):
        optimizer = make_optimizer(model)

        def closure():
            loss = loss_of(model)
            optimizer.zero_grad()
            loss.backward()
            return loss

        return lambda: optimizer.step(closure)

    return loop


def two_optimizers(model):
    optimizers = sgd(model.blocks), sgd(model.head)

    def run():
        model.zero_grad()
        loss_of(model).backward()
        for optimizer in optimizers:
            optimizer.step()

    return run


def new_optimizer_each_step(model):
    return lambda: step(model, sgd(model))


def by_hand(micro_batches):
    def loop(model):
        def run():
            for _ in range(micro_batches):
                loss_of(model).backward()
            for parameter in model.parameters():
                parameter.data -= 0.01 * parameter.grad
                parameter.grad.data.zero_()

        return run

    return loop


def by_hand_beside_an_idle_optimizer(model):
    run, idle = by_hand(2)(model), sgd(model)
    return lambda: (run(), idle)


def subclassed(model):
    class Outer(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    sgd(model)  # torch hooks the parent's step once it has an instance
    optimizer = Outer(model.parameters(), lr=0.01)
    return lambda: step(model, optimizer)


def with_scheduler_and_validation(model):
    optimizer = sgd(model)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)

    def run():
        step(model.train(), optimizer)
        schedule.step()
        armed, model.blocks[1].trap.armed = model.blocks[1].trap.armed, False
        if not armed:
            for _ in range(12):
                loss_of(model.eval()).item()  # someone forgot no_grad

    return run


def on_other_threads(model):
    optimizer = sgd(model)

    def run():
        optimizer.zero_grad()
        loss = loss_of(model)
        for part in (loss.backward, optimizer.step):
            worker = threading.Thread(target=part)
            worker.start()
            worker.join()

    return run


def checkpointed(reentrant):
    def loop(model):
        optimizer = sgd(model)

        def run():
            optimizer.zero_grad()
            batch = torch.randn(8, 4, requires_grad=True)
            checkpoint(model, batch, use_reentrant=reentrant).square().mean().backward()
            optimizer.step()

        return run

    return loop


def through(forward):
    def loop(model):
        optimizer = sgd(model)
        return lambda: step(lambda x: forward(model, x), optimizer)

    return loop


def parts_only(model, x):
    for block in model.blocks:
        x = block(x).relu_()
    return model.head(x)


def skipping_bad_losses(model):
    optimizer = sgd(model)

    def run():
        optimizer.zero_grad()
        loss = loss_of(model)
        if math.isfinite(loss.item()):
            loss.backward()
            optimizer.step()

    return run


def skipping_bad_gradients(model):
    optimizer = sgd(model)

    def run():
        optimizer.zero_grad()
        loss_of(model).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()

    return run


LOOPS = {
    "plain": plain,
    "scaler": scaled(),
    "fused scaler": scaled(fused=True),
    "disabled scaler": scaled(enabled=False),
    "accumulation": accumulating,
    "closure": with_closure(sgd),
    "lbfgs": with_closure(lambda m: torch.optim.LBFGS(m.parameters(), lr=0.01, max_iter=3)),
    "two optimizers": two_optimizers,
    "new optimizers": new_optimizer_each_step,
    "by hand": by_hand(1),
    "by hand with accumulation": by_hand(3),
    "by hand, idle optimizer": by_hand_beside_an_idle_optimizer,
    "subclass": subclassed,
    "validation": with_scheduler_and_validation,
    "threads": on_other_threads,
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
    "root never called": through(parts_only),
    "forward called directly": through(lambda model, x: model.forward(x)),
    "called twice": through(lambda model, x: model(x) - model(-x)),
    "skips bad losses": skipping_bad_losses,
    "skips bad gradients": skipping_bad_gradients,
}


@pytest.mark.parametrize("every", [1, 100])
@pytest.mark.parametrize("name", LOOPS)
def test_loop_shapes(name, every):
    model = Net()
    run, monitor = LOOPS[name](model), watch(model, every=every)
    for index in range(7):
        model.blocks[1].trap.armed = index == 4
        run()
    monitor.close()
    assert where(monitor) == (4, *IN_TRAP)


@pytest.mark.parametrize("name", ["skips bad losses", "skips bad gradients"])
def test_a_loop_that_never_steps_again_is_stopped(name):
    model = Net()
    run = LOOPS[name](model)
    nancheck.install(model, directory=None)
    run()
    model.blocks[1].trap.armed = True
    with pytest.raises(nancheck.NonFiniteError, match="step 1"):
        for _ in range(3):
            run()
    assert all(buffer.isfinite().all() for buffer in model.buffers())


@pytest.mark.cpu_only
def test_the_micro_batch_is_named_although_the_loader_reuses_its_tensors():
    model, batch, target = Net(), torch.empty(8, 4), torch.empty(8, 1)
    optimizer, monitor = sgd(model), watch(model)
    for index in range(3):
        batch.numpy()[:], target.numpy()[:] = torch.randn(8, 4).numpy(), 1.0
        if index == 1:
            target.numpy()[6] = NAN
        nn.functional.mse_loss(model(batch), target).backward()
    optimizer.step()
    assert where(monitor) == (0, "input", None, None)
    assert "micro-batch 2 of 3" in str(monitor.incidents[0])
    assert "sample 6 of" in str(monitor.incidents[0])


def gan_step(generator, critic, optimizers):
    fake = generator(torch.randn(8, 4)).expand(8, 4)
    optimizers[1].zero_grad()
    (critic(fake.detach()).mean() - critic(torch.randn(8, 4)).mean()).backward()
    optimizers[1].step()
    optimizers[0].zero_grad()
    (-critic(fake).mean()).backward()
    optimizers[0].step()


@pytest.mark.parametrize("arrangement", ["one model", "two models", "generator only"])
def test_a_generators_backward_after_the_critics_update(arrangement):
    generator, critic = Net(), nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    generator.head = nn.Sequential(nn.Linear(4, 1), root := Fn(lambda x: x))
    optimizers = sgd(generator), sgd(critic)
    both = nn.ModuleDict({"g": generator, "d": critic})
    monitor = watch(both if arrangement == "one model" else generator)
    other = watch(critic) if arrangement == "two models" else None
    for _ in range(3):
        gan_step(generator, critic, optimizers)
    root.function = lambda x: x + (x - x).sqrt()
    gan_step(generator, critic, optimizers)
    prefix = "g." if arrangement == "one model" else ""
    assert where(monitor) == (3, "backward", f"{prefix}head.1", "sqrt")
    assert other is None or not other.incidents


def test_harm_born_in_one_watched_model_is_named_there():
    generator, critic = Net(), nn.Linear(4, 1)
    optimizers, monitors = (sgd(generator), sgd(critic)), (watch(generator), watch(critic))
    gan_step(generator, critic, optimizers)
    generator.blocks[1].trap.armed = True
    gan_step(generator, critic, optimizers)
    assert (monitors[0].incidents[0].step, monitors[0].incidents[0].module) == (1, "blocks.1.trap")
    assert monitors[1].incidents[0].module is None
    assert "another model's Trap" in str(monitors[1].incidents[0])


@pytest.mark.parametrize("mended", [False, True])
def test_harm_in_the_second_optimizers_gradients_only(mended):
    model = nn.Sequential(nn.Linear(4, 4), Fn(lambda x: x + (x - x).sqrt()), nn.Linear(4, 1))
    first, second = torch.optim.Adam(model[2].parameters()), sgd(model[0])
    monitor, before = nancheck.install(model, directory=None), copy.deepcopy(model.state_dict())
    loss_of(model).backward()
    first.step()
    if mended:
        for parameter in model[0].parameters():
            parameter.grad.nan_to_num_(0.0)
        second.step()
        assert not monitor.incidents
        return
    with pytest.raises(nancheck.NonFiniteError):
        second.step()
    assert where(monitor) == (0, "backward", "1", "sqrt")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not first.state


def test_gradients_that_the_user_mends_are_no_harm():
    model = nn.Sequential(nn.Linear(4, 4), Fn(lambda x: x + (x - x).sqrt()))
    optimizer, monitor = sgd(model), watch(model)
    for _ in range(3):
        loss_of(model).backward()
        for parameter in model.parameters():
            parameter.grad.nan_to_num_(0.0)
        optimizer.step()
    assert not monitor.incidents


def test_another_models_nan_in_the_same_step_is_not_ours():
    model, other = Net(), nn.Linear(4, 1)
    optimizer, other_optimizer, monitor = sgd(model), sgd(other), watch(model)
    for _ in range(2):
        loss = loss_of(model)
        step(other, other_optimizer, torch.full((8, 4), NAN))
        (loss * 0 / 0).item()  # a metric
        loss.backward()
        optimizer.step()
    monitor.close()
    assert not monitor.incidents


def test_only_the_given_optimizer_counts():
    model = Net()
    main, helper = sgd(model), sgd(model)
    monitor = watch(model, main)
    for index in range(3):
        step(model, helper)
        model.blocks[1].trap.armed = index == 2
        step(model, main)
    assert where(monitor) == (2, *IN_TRAP)


def test_an_optimizer_that_steps_during_backward():
    model = nn.Sequential(nn.Linear(4, 4), Trap(), nn.Linear(4, 1))
    optimizers = {p: torch.optim.SGD([p], lr=0.01) for p in model.parameters()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(update)
    monitor = nancheck.install(model, directory=None)
    for _ in range(3):
        loss_of(model).backward()
    model[1].armed = True
    with pytest.raises(nancheck.NonFiniteError):
        loss_of(model).backward()
    assert where(monitor) == (3, "forward", "1", None)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_a_forward_that_makes_its_own_update():
    class SelfTraining(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = Net()
            self.optimizer = sgd(self.net)

        def forward(self, x):
            return step(self.net, self.optimizer, x)

    model = SelfTraining()
    monitor = watch(model)
    for index in range(3):
        model.net.blocks[1].trap.armed = index == 2
        model(torch.randn(8, 4))
    assert where(monitor) == (2, "forward", "net.blocks.1.trap", "log")


def test_a_nan_made_by_clipping_after_unscale_is_stopped():
    model, scaler = nn.Linear(4, 1), torch.amp.GradScaler(here())
    optimizer, monitor = sgd(model), watch(model)
    scaler.scale(0 * loss_of(model)).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    model.weight.grad /= model.weight.grad.norm()
    scaler.step(optimizer)
    assert where(monitor) == (0, "clip", None, "div")


def test_a_spiral_is_dated_from_its_cause_not_from_ordinary_skips():
    model = nn.Sequential(nn.Linear(4, 4), root := Fn(lambda x: 1000 * x))
    optimizer, scaler, monitor = sgd(model), torch.amp.GradScaler(here()), watch(model)
    for index in range(24):
        if index == 3:
            root.function = lambda x: 1000 * x + (x - x).sqrt()
        with torch.autocast(here(), dtype=torch.float16):
            step(lambda x: model(x).float(), optimizer, scaler=scaler)
    assert where(monitor) == (3, "backward", "1", "sqrt")


def test_damage_between_sweeps_is_state_and_names_the_last_clean_one():
    model = Net()
    optimizer, monitor = sgd(model, momentum=0.9), watch(model, every=4)
    for index in range(8):
        if index == 6:
            optimizer.state[model.head.bias]["momentum_buffer"].fill_(NAN)
        step(model, optimizer)
    assert (where(monitor), monitor.incidents[0].tensor) == (
        (7, "state", "head", None),
        "head.bias",
    )
    assert "all of the state was finite at step 4" in str(monitor.incidents[0])


def test_an_infinite_learning_rate_is_the_optimizers_fault():
    model = Net()
    with watch(model) as monitor:
        step(model, sgd(model, lr=INF))
    assert where(monitor) == (0, "optimizer", None, None)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_watching_survives_an_interrupted_step(error):
    def interrupt(*args):
        raise error

    model = Net()
    optimizer, monitor = sgd(model), watch(model)
    for register in (model.head.register_forward_hook, model.head.weight.register_hook):
        with register(interrupt), pytest.raises(error):
            step(model, optimizer)
    with optimizer.register_step_post_hook(interrupt), pytest.raises(error):
        step(model, optimizer)
    model.blocks[1].trap.armed = True
    step(model, optimizer)
    assert where(monitor) == (1, *IN_TRAP)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: (-x.abs()).log(), ("forward", "1", "log")),
        (lambda x: x + (x - x).sqrt(), ("backward", "1", "sqrt")),
    ],
)
def test_outside_false_still_finds_the_op_inside_the_model(function, expected, scaled):
    model = nn.Sequential(nn.Linear(4, 4), inner := Fn(lambda x: x), nn.Linear(4, 1))
    optimizer, scaler = sgd(model), torch.amp.GradScaler(here(), 4.0) if scaled else None
    monitor = watch(model, optimizer, scaler=scaler, outside=False)
    for index in range(6):
        if index == 2:
            inner.function = function
        step(model, optimizer, scaler=scaler)
    assert where(monitor) == (2, *expected)


def test_outside_false_does_not_guess_about_the_loss():
    model = Net()
    optimizer = sgd(model)
    monitor = watch(model, optimizer, outside=False)
    (model(torch.randn(8, 4)) * NAN).mean().backward()
    optimizer.step()
    assert where(monitor) == (0, None, None, None)
    assert "came back from the code after the model" in str(monitor.incidents[0])


@pytest.mark.parametrize(
    "is_bad",
    [torch.isnan, lambda x: math.isnan(x.data.item()), lambda x: not x < 1e9, lambda x: x != x],
)
def test_every_way_to_test_a_loss(is_bad):
    model = Net()
    with watch(model) as monitor:
        assert is_bad(model(torch.full((8, 4), NAN)).mean())
    assert where(monitor) == (0, "input", None, None)


def test_a_nan_metric_of_an_evaluation_with_gradients_is_no_loss():
    model = Net().eval()
    with watch(model) as monitor:
        for _ in range(3):
            assert math.isnan(model(torch.randn(8, 4))[:0].mean().item())
    assert not monitor.incidents


def test_a_nan_metric_of_an_evaluation_without_eval_is_no_loss():
    model = Net()
    optimizer = sgd(model)
    with watch(model, on_incident="raise") as monitor:
        for _ in range(2):
            step(model, optimizer)
            for _ in range(3):
                assert math.isnan(model(torch.randn(8, 4))[:0].mean().item())
    assert not monitor.incidents


def test_steps_are_counted_when_another_model_takes_the_gradients():
    model, shared = Net(), Net()
    optimizer, monitor = sgd(shared), watch(model, on_incident="skip")
    for index in range(4):
        model.blocks[1].trap.armed = index == 3
        model.zero_grad()
        loss_of(model).backward()
        for ours, theirs in zip(model.parameters(), shared.parameters(), strict=True):
            theirs.grad = ours.grad
        optimizer.step()
    assert where(monitor) == (3, *IN_TRAP)


def test_an_optimizer_for_new_weights_begins_a_step():
    monitor = watch(model := Net())
    for index in range(3):
        model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
        model.blocks[1].trap.armed = index == 2
        step(model, sgd(model))
    assert where(monitor) == (2, *IN_TRAP)


def test_autograd_grad_with_an_update_by_hand():
    model = Net()
    parameters, monitor = list(model.parameters()), watch(model)
    for index in range(4):
        model.blocks[1].trap.armed = index == 2
        gradients = torch.autograd.grad(loss_of(model), parameters)
        with torch.no_grad():
            torch._foreach_sub_(parameters, gradients, alpha=0.01)
    assert where(monitor) == (2, *IN_TRAP)


def test_optimising_the_input():
    model, image = nn.Linear(4, 4).requires_grad_(False), torch.randn(8, 4, requires_grad=True)
    optimizer = torch.optim.Adam([image])
    monitor = watch(model, optimizer)
    for factor in (1, 1, 0):
        optimizer.zero_grad()
        (model(image).abs() * factor).sqrt().sum().backward()
        optimizer.step()
    assert where(monitor) == (2, "backward", None, "sqrt")


def test_a_fault_that_only_the_lowest_scale_has_is_none():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer, scaler = sgd(model, lr=1e-9), torch.amp.GradScaler(here(), 2.0)
    monitor, batch = watch(model), torch.randn(8, 4, requires_grad=True)
    for _ in range(8):
        optimizer.zero_grad()
        with torch.autocast(here(), dtype=torch.float16):
            output = model(batch).float()
        (slope,) = torch.autograd.grad(scaler.scale(1e-4 * output.sum()), batch, create_graph=True)
        penalty = (slope / scaler.get_scale()).square().sum().sqrt()
        scaler.scale(1e5 * output.square().sum() + penalty).backward()
        scaler.step(optimizer)
        scaler.update()
    assert 2**-10 < scaler.get_scale() < 1
    assert not monitor.incidents


def test_gradients_are_judged_after_the_users_optimizer_hooks():
    model = nn.Sequential(nn.Linear(4, 4), Fn(lambda x: x + (x - x).sqrt()))
    optimizer, divisors = sgd(model), iter([1, 1, 0])

    def mend(*_):
        divisor = next(divisors)
        for parameter in model.parameters():
            parameter.grad.nan_to_num_(1.0).div_(divisor)

    with watch(model) as monitor, optimizer.register_step_pre_hook(mend):
        for _ in range(3):
            step(model, optimizer)
    assert where(monitor) == (2, "clip", None, "div")
    assert not optimizer._optimizer_step_pre_hooks


def test_a_call_between_backward_and_the_update_costs_no_sweep():
    model = Net()
    optimizer, monitor = sgd(model, lr=INF), watch(model)
    loss_of(model).backward()
    with torch.no_grad():
        loss_of(model)
    optimizer.step()
    assert where(monitor) == (0, "optimizer", None, None)


@pytest.mark.parametrize("mode", ["no_grad", "frozen", "gradients on"])
def test_serving_sweeps_only_now_and_then(mode):
    model, seen = Net().eval().requires_grad_(mode != "frozen"), []
    monitor = watch(model, every=20)
    with torch.set_grad_enabled(mode != "no_grad"):
        for _ in range(40):
            kept = model(torch.randn(8, 4))
            seen.append(monitor.metrics())
    monitor.close()
    assert kept.isfinite().all()
    whole, inner = (
        {m[key] for m in (*seen, monitor.metrics()) if key in m}
        for key in ("absmax/__root__", "absmax/head")
    )
    assert len(inner) in ((2,) if mode != "gradients on" else range(1, 8))
    assert len(whole) == 40 or mode == "gradients on"
