"""Healthy runs that watching could disturb: their bits, their warnings, their threads."""

import contextlib
import multiprocessing
import pickle
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from loops import NAN, Fn, Net, fingerprint, sgd, step, watch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from nancheck._measures.measures import Measures


def both_ways(build, run, **options):
    """Return what the unwatched and the watched run give. The watch must have nothing to say."""
    results = []
    for watched in (False, True):
        torch.manual_seed(0)
        model = build()
        with watch(model, **options) if watched else contextlib.nullcontext() as monitor:
            results.append((run(model), fingerprint(model)))
    assert (monitor.incidents, monitor.warnings) == ([], [])
    return results


@pytest.mark.parametrize("kept", ["clone", "mul", "all"])
def test_a_selective_checkpoint_sees_none_of_our_operations(kept):
    def policy(context, operator, *args, **kwargs):
        seen.append(str(operator))
        return kept in (operator.overloadpacket.__name__, "all") and not operator.is_view

    def run(model):
        seen.clear()
        contexts = partial(create_selective_checkpoint_contexts, policy)
        call, optimizer = (
            partial(checkpoint, model, use_reentrant=False, context_fn=contexts),
            sgd(model),
        )
        for _ in range(3):
            step(call, optimizer)
        return list(seen)

    def build():
        model = nn.Sequential(nn.Linear(4, 4), Fn(lambda x: x.clone().clamp(-1, 1) * x))
        model.register_buffer("table", torch.ones(3))
        return model

    seen = []
    plain, watched = both_ways(build, run, every=2)
    assert plain == watched


@pytest.mark.parametrize("part", ["stack", "layer", "attention"])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("directly", [False, True])
def test_a_teacher_keeps_its_fused_path(part, directly):
    def run(model):
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
        x, padding = torch.randn(3, 5, 8), torch.arange(5).expand(3, 5) > 3
        teacher, args = {
            "stack": (nn.TransformerEncoder(layer, 1).eval(), (x, None, padding)),
            "layer": (layer, (x,)),
            "attention": (layer.self_attn, (x, x, x)),
        }[part]
        pending = model(torch.randn(8, 4))
        with torch.no_grad():
            target = (teacher.forward if directly else teacher)(*args)[0]
        (pending.mean() * target.mean()).backward()
        return target.tolist(), sys.getprofile()

    plain, watched = both_ways(Net, run)
    assert plain == watched


def test_close_leaves_no_mode_on_any_thread():
    model, barrier = Net(), threading.Barrier(3)

    def on_each_thread(function):
        return list(pool.map(lambda _: (barrier.wait(), function())[1], range(3)))

    with ThreadPoolExecutor(3) as pool:
        with watch(model):
            outputs = on_each_thread(lambda: model(torch.randn(8, 4)))
        on_each_thread(lambda: outputs[0] + 1)
        left = on_each_thread(lambda: (torch._C._len_torch_function_stack(), sys.getprofile()))
    assert left == [(0, None)] * 3


def test_torchs_functions_can_be_pickled():
    with watch(Net(), on_incident="rollback"):
        for function in (torch.save, torch.autograd.backward, nn.Module.load_state_dict):
            assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize("given", ["the model", "an object"])
def test_an_optimizer_gets_the_argument_that_it_was_given(given):
    class Loss:
        calls = 0

        def __call__(self):
            return None

    class Curious(torch.optim.SGD):
        def step(self, thing):
            assert isinstance(thing, type(argument))
            thing.calls = len(list(thing.parameters()))

    model = Net(1)
    argument = model if given == "the model" else Loss()
    argument.parameters = model.parameters
    with watch(model):
        model(torch.randn(8, 4)).mean().backward()
        Curious(model.parameters()).step(argument)
    assert argument.calls == 6


class Experts(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.experts, self.map = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), pool.map

    def forward(self, x):
        return sum(self.map(lambda expert: expert(x), self.experts))


def test_a_forward_that_uses_a_thread_pool_is_guarded_and_does_not_wait_for_a_replay():
    with ThreadPoolExecutor(3) as pool:
        model = Experts(pool)
        optimizer, monitor = sgd(model), watch(model, on_incident="skip")
        for index in range(3):
            step(model, optimizer, torch.full((8, 4), NAN if index == 1 else 1.0))
    assert [incident.step for incident in monitor.incidents] == [1]
    assert "hands modules to other threads" in str(monitor.coverage())
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_threads_that_add_buffers_bring_no_warning():
    class Caching(nn.Linear):
        def forward(self, x):
            self.register_buffer(f"for_{len(x)}", torch.ones(len(x)), persistent=False)
            return super().forward(x)

    def serve(size):
        with torch.no_grad():
            model(torch.ones(size, 4))

    model, interval = nn.Sequential(Caching(4, 4), Caching(4, 4)), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with watch(model, every=1) as monitor, ThreadPoolExecutor(4) as pool:
            list(pool.map(serve, range(1, 150)))
    finally:
        sys.setswitchinterval(interval)
    assert not monitor.warnings


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_its_parents_threads(monkeypatch):
    model, inside, forked = Net().eval().requires_grad_(False), threading.Event(), threading.Event()

    def linger(*args, time_of=Measures._time_of):
        if not inside.is_set():
            inside.set()
            forked.wait()
        return time_of(*args)

    monkeypatch.setattr(Measures, "_time_of", linger)  # under the lock of the model's measures
    with watch(model), ThreadPoolExecutor(1) as pool:
        pool.submit(model, torch.ones(8, 4))
        inside.wait()
        child = multiprocessing.get_context("fork").Process(target=model, args=[torch.ones(8, 4)])
        child.start()
        forked.set()
        child.join(60)
        child.kill()
    assert child.exitcode == 0


def test_the_deepest_recursion_that_runs_unwatched_runs_watched():
    class Recursive(nn.Linear):
        def forward(self, x, depth):
            return self(super().forward(x).clamp(-1, 1), depth - 1) if depth else x

    model, depth, limit = Recursive(2, 2), 0, sys.getrecursionlimit()
    with contextlib.suppress(RecursionError):
        while depth < 300:
            model(torch.ones(2), depth + 20)
            depth += 20
    with watch(model) as monitor:
        model(torch.ones(2), depth).sum().backward()
    assert depth > 100
    assert (monitor.warnings, sys.getrecursionlimit()) == ([], limit)


def test_batched_gradients_bring_no_warning():
    def run(model):
        x, optimizer = torch.randn(3, 4), sgd(model)
        torch.autograd.functional.jacobian(model, x, vectorize=True)
        torch.autograd.functional.hessian(lambda x: model(x).sum(), x, vectorize=True)
        parameters = list(model.parameters())
        each = torch.autograd.grad(model(x)[:, 0], parameters, torch.eye(3), is_grads_batched=True)
        for parameter, gradients in zip(parameters, each, strict=True):
            parameter.grad = gradients.mean(0)
        optimizer.step()

    plain, watched = both_ways(lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh()), run, every=1)
    assert plain == watched


def test_torchs_warnings_point_where_they_do_unwatched():
    def clamped(x):
        return functional.softmax(x.clamp(-1, 1))

    def run(model):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            output = model(torch.randn(8, 4))
            functional.mse_loss(output, torch.zeros(4))
            torch.tensor(output)
            assert output.grad is None
            torch.std(output[:1], dim=0)
            model.state_dict({})
        return [(warning.filename, warning.lineno) for warning in caught]

    class Clamped(nn.Linear):
        def forward(self, x):
            return clamped(super().forward(x))

    torch.set_warn_always(True)
    try:
        plain, watched = both_ways(lambda: Clamped(4, 4), run)
    finally:
        torch.set_warn_always(False)
    assert [filename for filename, _ in plain[0]] == [__file__] * 6
    assert plain == watched


def test_calling_ten_times_as_many_parts_takes_ten_times_the_calls():
    def calls(depth):
        layers = nn.ModuleList(nn.BatchNorm1d(4) for _ in range(depth))
        events = []
        with watch(layers), torch.no_grad():
            sys.setprofile(lambda *_: events.append(1))
            for layer in [*layers] * 3:
                layer(torch.ones(2, 4))
            sys.setprofile(None)
        return len(events)

    assert calls(200) < 13 * calls(20)


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_a_trace_may_begin_just_before_the_notes_after_a_step_end():
    class Residual(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x).relu()
            return x + hidden

    for calls in range(490, 514, 2):
        model, batch = nn.Sequential(Residual(4, 4)), torch.randn(8, 4)
        with watch(model):
            step(model, sgd(model))
            for _ in range(calls):
                batch.sum()
            assert torch.equal(torch.jit.trace(model, batch)(batch), model(batch))


COLLECTING = """
import gc, torch, nancheck

class Noisy(torch.nn.Linear):
    def forward(self, x):
        return (super().forward(x) + torch.rand(4, generator=own)).log()

def collecting(phase, info):
    torch.get_rng_state(), own.get_state()
    spare.append([[] for _ in range(3)])  # so the next allocation collects too

model, own, spare = Noisy(4, 4), torch.Generator(), []
torch.nn.init.constant_(model.bias, 9)
with nancheck.install(model, on_incident="warn", directory=None) as monitor:
    gc.freeze(), gc.callbacks.append(collecting), gc.set_threshold(1, 10**9, 10**9)
    for value in (0.0, 0.0, torch.nan):
        model(torch.full((2, 4), value)).sum().backward()
    gc.callbacks.remove(collecting)
print(len(monitor.incidents), gc.isenabled())
"""


@pytest.mark.slow
def test_no_garbage_is_collected_while_nancheck_holds_a_generators_lock():
    """A finalizer may let another thread run. The callback stands for one that wants that lock."""
    found = subprocess.check_output([sys.executable, "-c", COLLECTING], text=True, timeout=60)
    assert found.split() == ["1", "True"]
