"""The origin of values that mix, hide, or take unusual ways."""

import types

import pytest
import torch
from loops import INF, NAN, Fn, Net, Trap, here, sgd, step, watch, where
from torch import nn

import nancheck
from nancheck._diagnosis.replay import Replay

pytestmark = pytest.mark.usefixtures("device")


def origin_of(function, loss=lambda y: y.square().mean(), **options):
    """Of a fault that comes after the sweep of step 0."""
    model = nn.Sequential(nn.Linear(4, 4), inner := Fn(lambda x: x), nn.Identity())
    optimizer, monitor = sgd(model), watch(model, **options)
    step(model, optimizer)
    inner.function = function
    optimizer.zero_grad()
    loss(model(torch.randn(8, 4))).backward()
    optimizer.step()
    return where(monitor)[1:], str(monitor.incidents[0])


def test_the_first_nan_in_time_is_not_the_origin_if_it_is_dropped():
    def forward(x):
        harmless = (-x.detach().abs()).sqrt()
        both = torch.cat([harmless, (x + 100).exp()])
        return both[8:]

    assert origin_of(forward)[0] == ("forward", "1", "exp")


def test_two_origins_in_one_tensor_that_was_written_in_parts():
    def forward(x):
        parts = torch.zeros(2, 8, 4)
        parts[0] = (-x.detach().abs()).log()
        parts[1] = x / 0
        return parts[1]

    assert origin_of(forward)[0] == ("forward", "1", "div")


def test_a_mask_is_no_origin_but_what_turns_it_into_nan_is():
    def entropy(x):
        log_p = x.masked_fill(torch.eye(8, 4, dtype=torch.bool), -INF).log_softmax(-1)
        return log_p.exp() * log_p

    origin, report = origin_of(entropy)
    assert origin == ("forward", "1", "mul")
    assert "written on purpose, by `masked_fill`" in report


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: x * INF, "mul"),
        (lambda x: x * torch.tensor(INF), "mul"),
        (lambda x: x + torch.full_like(x, INF), "add"),
        (lambda x: x + torch.tensor(NAN), "tensor"),
    ],
)
def test_a_constant_that_spoils_everything_is_no_mask(function, op):
    assert origin_of(function)[0] == ("forward", "1", op)


def test_division_by_an_integer_zero():
    origin, report = origin_of(lambda x: x / torch.arange(8)[:, None])
    assert origin == ("forward", "1", "div")
    assert report.startswith("error: division by 0")
    assert "[0 to 7]" in report


def test_samples_are_numbered_as_the_caller_passed_them():
    class Sorting(nn.Module):
        def __init__(self):
            super().__init__()
            self.grow = Fn(torch.exp)

        def forward(self, x):
            return self.grow(x.flip(0)).flip(0) * 0

    model, batch = Sorting(), torch.zeros(8, 4)
    batch[6] = 100
    with watch(model) as monitor:
        model(batch)
    assert "sample 6 of" in str(monitor.incidents[0])


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(root := x.abs().sqrt())
        return root

    @staticmethod
    def backward(ctx, gradient):
        return gradient / ctx.saved_tensors[0]


class NewStyleRoot(Root):
    @staticmethod
    def forward(x):
        return x.abs().sqrt()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)


@pytest.mark.parametrize("function", [Root, NewStyleRoot])
def test_custom_functions_in_the_model_and_in_the_loss(function):
    apply = function.apply
    assert origin_of(lambda x: apply(x - x))[0] == ("backward", "1", function.__name__)
    in_loss = origin_of(lambda x: x, loss=lambda y: apply(y - y).sum())
    assert in_loss[0] == ("backward", None, function.__name__)


def test_a_users_gradient_hook():
    def forward(x):
        x = x * 2
        x.register_hook(lambda gradient: gradient / 0)
        return x

    origin, report = origin_of(forward)
    assert origin == ("backward", "1", "div")
    assert "gradient / 0" in report


@pytest.mark.cpu_only
def test_a_kernel_that_torch_does_not_see():
    def forward(x):
        output = x + 1
        output.detach().numpy()[0, 0] = NAN
        return output

    assert origin_of(forward)[0] == ("forward", "1", None)


@pytest.mark.parametrize("way", ["attribute", "hook"])
def test_a_value_that_leaves_the_model_by_a_side_door(way):
    class Keeper(nn.Linear):
        def forward(self, x):
            self.kept = super().forward(x)
            return self.kept.tanh()

    model, features = nn.Sequential(Keeper(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)), {}
    model[1].register_forward_hook(lambda module, args, output: features.update(kept=output))
    optimizer, monitor = sgd(model), watch(model)
    for shift in (1, 1, 1, 0):
        loss = model(torch.randn(8, 4)).mean()
        kept = model[0].kept if way == "attribute" else features["kept"]
        (loss + (kept * 0 + shift).sqrt().mean()).backward()
        optimizer.step()
    assert where(monitor) == (3, "backward", None, "sqrt")


def test_a_frozen_parameter_that_forward_writes_is_restored():
    class Centred(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.centre = nn.Parameter(torch.zeros(4), requires_grad=False)

        def forward(self, x):
            y = (super().forward(x) - self.centre).exp()
            self.centre.data.lerp_(y.detach().mean(0), 0.1)
            return y

    model = Centred()
    optimizer, monitor = sgd(model), nancheck.install(model, directory=None)
    step(model, optimizer)
    before = model.centre.clone()
    with pytest.raises(nancheck.NonFiniteError):
        step(model, optimizer, 1000 * torch.randn(8, 4))
    assert where(monitor) == (1, "forward", "", "exp")
    assert torch.equal(model.centre, before)


def test_a_list_that_forward_appends_to_is_rewound():
    class Remembering(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.seen = []

        def forward(self, x):
            self.seen.append(1)
            return super().forward(x) / (3 - len(self.seen))

    model = Remembering()
    optimizer, monitor = sgd(model), watch(model)
    for _ in range(3):
        step(model, optimizer)
    assert where(monitor) == (2, "forward", "", "div")


@pytest.mark.parametrize("where_kept", ["argument", "attribute", "object", "replaced in an object"])
def test_a_state_that_the_step_has_spoiled_is_not_blamed(where_kept):
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.trap, self.state = Trap(), torch.zeros(128)
            self.box = types.SimpleNamespace(state=torch.zeros(128))

        def forward(self, x, cache):
            owner = {"argument": cache, "attribute": self}.get(where_kept, self.box)
            x = self.trap(x + owner.state.sum())
            if where_kept.startswith("replaced"):
                owner.state = x.detach().mean().repeat(128)
            else:
                owner.state.copy_(x.detach().mean() / 128)
            return x

    class Stack(Net):
        def forward(self, x, cache):
            for block in self.blocks:
                x = block(x, cache) if isinstance(block, Remembering) else block(x)
            return self.head(x)

    model, cache = Stack(), types.SimpleNamespace(state=torch.zeros(128))
    model.blocks[1] = Remembering()
    optimizer, monitor = sgd(model), watch(model)
    for bad in (False, False, True):
        model.blocks[1].trap.armed = bad
        optimizer.zero_grad()
        model(torch.randn(8, 4), cache).mean().backward()
        optimizer.step()
    assert where(monitor) == (2, "forward", "blocks.1", None)


@pytest.mark.parametrize("cache", [None, "static"])
def test_generate_with_a_kv_cache(cache):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=3, **sizes)).eval()
    model.model.layers[1].mlp.act_fn = trap = Fn(lambda x: x)
    prompt, options = torch.randint(3, 50, (2, 5)), {"min_new_tokens": 6, "max_new_tokens": 6}
    wanted = model.generate(prompt, cache_implementation=cache, **options)
    monitor = nancheck.install(model, directory=None)
    assert torch.equal(model.generate(prompt, cache_implementation=cache, **options), wanted)
    trap.function = lambda x: x.log() if x.shape[1] == 1 else x  # once the cache is in use
    with pytest.raises(nancheck.NonFiniteError):
        model.generate(prompt, cache_implementation=cache, **options)
    assert where(monitor) == (0, "forward", "model.layers.1.mlp.act_fn", "log")


def failing_net(**options):
    model = Net()
    optimizer, monitor = sgd(model), watch(model, **options)
    step(model, optimizer)
    model.blocks[1].trap.armed = True
    return model, optimizer, monitor


def test_inputs_beyond_replay_bytes_leave_the_block():
    model, optimizer, monitor = failing_net(replay_bytes=100)
    step(model, optimizer)
    assert where(monitor) == (1, "forward", "blocks.1", None)
    assert "larger than replay_bytes=100" in str(monitor.incidents[0])


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError, KeyError])
def test_a_replay_that_raises_leaves_the_block(error):
    def once(*args):
        calls.append(1)
        if len(calls) > 1:
            raise error("second time")

    (model, optimizer, monitor), calls = failing_net(), []
    model.blocks[0].register_forward_hook(once)
    step(model, optimizer)
    assert where(monitor) == (1, "forward", "blocks.1", None)
    assert "second time" in str(monitor.incidents[0])


def test_a_tracer_that_runs_out_of_memory_leaves_the_block(monkeypatch):
    def exhausted(*args):
        raise torch.OutOfMemoryError("no room")

    model, optimizer, monitor = failing_net()
    monkeypatch.setattr(Replay, "run", exhausted)
    step(model, optimizer)
    assert where(monitor) == (1, "forward", "blocks.1", None)
    assert "ran out of memory" in str(monitor.incidents[0])


def test_a_spiral_is_reported_although_its_earlier_skips_cannot_be_replayed(monkeypatch):
    def run(replay, *args):
        if replay.recording.log.scale > 1:
            raise torch.OutOfMemoryError("no room")
        whole_run(replay, *args)

    whole_run = Replay.run
    monkeypatch.setattr(Replay, "run", run)
    model = nn.Sequential(nn.Linear(4, 4), Fn(lambda x: x + (x - x).sqrt()))
    optimizer, scaler, monitor = sgd(model), torch.amp.GradScaler(here(), 4.0), watch(model)
    for _ in range(4):
        step(model, optimizer, scaler=scaler)
    assert where(monitor) == (2, "backward", "1", "sqrt")


def test_a_replay_that_fails_elsewhere_is_not_believed():
    (model, optimizer, monitor), calls = failing_net(), []
    model.blocks[0].trap = Fn(lambda x: calls.append(1) or (x / 0 if len(calls) > 1 else x))
    step(model, optimizer)
    assert where(monitor) == (1, "forward", "blocks.1", None)


def test_a_placeholder_is_no_incident_although_it_cannot_be_replayed():
    model = Fn(lambda x: (x * 2, torch.tensor(NAN)))
    with watch(model, replay_bytes=0) as monitor:
        model(torch.ones(3))
    assert not monitor.incidents


def test_a_replayed_backward_stays_on_the_calling_thread():
    """Otherwise a GPU's would run on autograd's own, where the tracer cannot follow it."""

    def root(x):
        uses_threads.append(torch.autograd.is_multithreading_enabled())
        return x + (x - x).sqrt()

    uses_threads, model = [], nn.Sequential(nn.Linear(4, 4), Fn(root))
    monitor = watch(model)
    step(model, sgd(model))
    assert where(monitor) == (0, "backward", "1", "sqrt")
    assert uses_threads[0] and uses_threads[1:] and not any(uses_threads[1:])


@pytest.mark.slow
def test_a_value_is_followed_through_a_jagged_tensor():
    def through_jagged(x):
        nested = torch.nested.nested_tensor_from_jagged((x - 9).sqrt(), torch.tensor([0, 3, 8]))
        return (2 * nested).values()

    model = nn.Sequential(nn.Linear(4, 4), Fn(through_jagged))
    monitor = watch(model)
    step(model, sgd(model))
    assert where(monitor) == (0, "forward", "1", "sqrt")
