"""A model that generates on a CPU is only glanced at, and its reports are those of a record."""

import gc
import random
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from loops import INF, NAN, Fn, sgd, watch, where
from torch import nn
from torch.utils.checkpoint import checkpoint

import nancheck
from nancheck import _C

BAD = 9  # the token at which a planted fault strikes
WARM_UP = [0] * 8  # until the code between the calls is no longer noted


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale, self.notes = nn.Linear(128, 128), 1.0, [1.0]
        self.act = Fn(lambda x, token: x.tanh())

    def forward(self, x, token, past):
        x = self.act(self.linear(x), token) / self.scale / self.notes[0]
        past.keys = torch.cat([past.keys, x], 1)
        return past.keys.mean(1, keepdim=True)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(16, 128), nn.Linear(128, 16)
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, token, cache):
        x = self.embed(token)
        for layer, past in zip(self.layers, cache, strict=True):
            x = layer(x, token, past)
        return self.head(x)


def decoder(act=None):
    model = Decoder().eval()
    model.layers[1].act.function = act or model.layers[1].act.function
    return model


def new_cache():
    return [types.SimpleNamespace(keys=torch.zeros(2, 1, 128)) for _ in range(3)]


def call(model, token=0, cache=None):
    return model(torch.full((2, 1), token), cache or new_cache())


@torch.no_grad()
def generate(model, tokens=range(BAD + 1)):
    cache = new_cache()
    return torch.cat([call(model, token, cache) for token in tokens])


def is_glanced_at(model):
    """Whether the next token's call scans nothing but its output."""
    before = _C.bytes_read()
    with torch.no_grad():
        return call(model).nbytes == _C.bytes_read() - before


def warmed(model, **options):
    monitor = watch(model, **options)
    generate(model, WARM_UP)
    assert is_glanced_at(model)
    return monitor


def fails_at_bad(x, token):
    return (x.abs() + 1 - 99 * (token == BAD)[..., None]).log()


def test_a_token_runs_no_python_of_ours_and_gives_the_same_bits():
    model, entered = decoder(), []
    wanted = generate(model)
    monitor = warmed(model)
    sys.setprofile(lambda frame, event, _: entered.append(frame.f_globals["__name__"]))
    try:
        found = generate(model)
    finally:
        sys.setprofile(None)
    assert torch.equal(found, wanted) and not (monitor.incidents or monitor.warnings)
    assert not [name for name in entered if name.startswith("nancheck")]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_fault_gets_the_report_that_a_recorded_call_gives(mode):
    def report(every):
        torch.manual_seed(0)
        model = decoder(fails_at_bad)
        with watch(model, every=every, on_incident="raise"), mode():
            generate(model, WARM_UP)
            assert is_glanced_at(model) == (every > 1)
            with pytest.raises(nancheck.NonFiniteError) as caught:
                generate(model)
        found = caught.value.incident
        return found.phase, found.module, found.op, found.lineno, found.samples, found.repeats

    assert report(100) == report(1)
    assert report(100)[:3] == ("forward", "layers.1.act", "log")


@pytest.mark.parametrize(
    "draw",
    [lambda: torch.rand(()).item(), random.random, lambda: random.gauss(0, 1), np.random.rand],
)
def test_the_replay_draws_what_the_call_drew(draw):
    drawn = []

    def act(x, token):
        drawn.append(draw())
        return fails_at_bad(x, token)

    monitor = warmed(model := decoder(act))
    generate(model, [0])
    drawn.clear()
    generate(model, [BAD])
    assert monitor.incidents[0].op == "log" and len(drawn) > 1 and len(set(drawn)) == 1
    assert draw() not in drawn


def test_the_replay_has_the_attributes_that_the_call_found():
    def act(x, token):
        layer = model.layers[0]
        x = x / (layer.scale - (token == BAD).float().mean()) * 0
        layer.scale = 5.0 if (token == BAD).any() else layer.scale
        return x

    monitor = warmed(model := decoder(act))
    generate(model)
    assert where(monitor) == (0, "forward", "layers.1.act", "div") and model.layers[0].scale == 5


@pytest.mark.parametrize(
    "change", [lambda m: setattr(m, "scale", 0.0), lambda m: m.notes.__setitem__(0, 0.0)]
)
def test_and_those_that_the_loop_has_changed_since(change):
    monitor = warmed(model := decoder())
    change(model.layers[1])
    generate(model, [0])
    assert where(monitor) == (0, "forward", "layers.1", "div")


def test_a_weight_that_is_spoiled_between_two_tokens():
    monitor = warmed(model := decoder())
    model.layers[2].linear.weight.data[0, 0] = NAN
    generate(model, [0])
    assert (monitor.incidents[0].phase, monitor.incidents[0].tensor) == (
        "state",
        "layers.2.linear.weight",
    )


@pytest.mark.parametrize("is_in_frame", [True, False])
def test_an_exception_gets_its_report(is_in_frame):
    def act(x, token):
        y = fails_at_bad(x, token) if is_in_frame else x
        if fails_at_bad(x, token).isnan().any():
            raise ValueError("it is bad" if is_in_frame else "it is NaN")
        return y

    warmed(model := decoder(act))
    with pytest.raises(ValueError, match="it is") as caught:
        generate(model)
    assert "layers.1.act" in caught.value.__notes__[0]


@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt])
def test_the_guard_outlives_any_other_exception(kind):
    def act(x, token):
        if (token == 1).any():
            raise kind
        return fails_at_bad(x, token)

    monitor = warmed(model := decoder(act))
    with pytest.raises(kind):
        generate(model, [1])
    assert not monitor.incidents
    generate(model, [BAD])
    assert monitor.incidents[0].op == "log"


def test_tags_go_to_the_next_call_and_no_later_one():
    def samples(tokens):
        monitor = warmed(model := decoder(fails_at_bad))
        monitor.tag(["a", "b"])
        generate(model, tokens)
        return monitor.incidents[0].samples

    assert (samples([BAD]), samples([0, BAD])) == (("a", "b"), (0, 1))


def test_one_call_in_every_is_measured():
    monitor = warmed(model := decoder(), every=20)
    model.head.bias.data += 1000
    assert [is_glanced_at(model) for _ in range(40)].count(False) == 2
    assert monitor.metrics()["absmax/__root__"] > 900


def test_calls_of_another_kind_are_recorded():
    monitor = warmed(model := decoder())
    model.head.bias.data += 1000
    with torch.no_grad():
        model(token=torch.zeros(2, 1, dtype=torch.int64), cache=new_cache())
    assert monitor.metrics()["absmax/__root__"] > 900


@pytest.mark.parametrize("prepare", [nn.Module.half, nn.Module.train])
def test_so_is_a_model_in_float16_or_in_training_mode(prepare):
    warmed(model := decoder())
    prepare(model)
    keys = torch.zeros(2, 1, 128, dtype=model.head.weight.dtype)
    with torch.no_grad():
        for _ in range(3):
            before = _C.bytes_read()
            call(model, 0, [types.SimpleNamespace(keys=keys) for _ in range(3)])
    assert _C.bytes_read() - before > 3 * keys.nbytes


def test_an_infinite_output_is_measured_and_is_no_incident():
    monitor = warmed(model := decoder())
    model.head.bias.data[0] = INF
    generate(model, [0])
    assert monitor.metrics()["absmax/__root__"] == INF and not monitor.incidents


@pytest.mark.parametrize("reentrant", [False, True])
def test_training_after_generation_is_guarded(reentrant):
    model = decoder(fails_at_bad)
    optimizer, before = sgd(model), model.head.weight.clone()
    monitor = warmed(model, on_incident="skip")
    if reentrant:
        one = torch.ones((), requires_grad=True)
        output = checkpoint(lambda one: call(model, BAD) * one, one, use_reentrant=True)
    else:
        output = call(model, BAD)
    output.sum().backward()
    optimizer.step()
    assert where(monitor) == (0, "forward", "layers.1.act", "log")
    assert torch.equal(model.head.weight, before)


def test_a_teachers_call_joins_the_step_that_is_open():
    teacher, student = decoder(fails_at_bad), nn.Linear(4, 16)
    optimizer, students = sgd(student), watch(student)
    teachers = warmed(teacher)
    generate(teacher, WARM_UP)
    output = student(torch.ones(2, 1, 4))
    assert not any(is_glanced_at(teacher) for _ in range(3))
    output.sum().backward()
    optimizer.step()
    assert not (students.incidents or teachers.incidents)


def test_another_thread_is_watched_meanwhile():
    def act(x, token):
        if (token == 1).any():
            thread = threading.Thread(target=generate, args=(other, [BAD]))
            thread.start()
            thread.join()
        return x

    other = decoder(fails_at_bad)
    theirs, ours = watch(other, replay_bytes=0), warmed(model := decoder(act))
    generate(model, [1])
    assert len(theirs.incidents) == 1 and not ours.incidents


def test_a_part_that_is_handed_to_a_thread_begins_no_step():
    def act(x, token):
        if not (token == BAD).any():
            return x
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.no_grad()(model.layers[0].linear), x * NAN).result()

    monitor = warmed(model := decoder(act))
    generate(model, [BAD])
    assert len(monitor.incidents) == 1 and "other threads" in str(monitor.incidents[0])


def test_a_model_that_changes_itself_in_each_call_is_recorded():
    def act(x, token):
        model.layers[0].scale += 1e-3
        return x

    watch(model := decoder(act))
    generate(model, WARM_UP)
    assert not any(is_glanced_at(model) for _ in range(3))


class Recurrent(Decoder):
    """Each way of keeping a state is in use from the token `start` on."""

    def __init__(self, keep, start):
        super().__init__()
        self.keep, self.start, self.box = keep, start, types.SimpleNamespace(h=torch.zeros(128))
        self.register_buffer("h", torch.zeros(128))
        self.layers[1].act.function = fails_at_bad

    def forward(self, token, cache):
        if token.max() < self.start:
            return super().forward(token, cache)
        owner = {"buffer": self, "attribute": self.box, "cache": cache[0]}[self.keep[0]]
        x = self.embed(token) + owner.h
        for layer, past in zip(self.layers, cache, strict=True):
            x = layer(x, token, past)
        if self.keep[1] == "in place":
            owner.h.copy_(x[0, 0])
        else:
            owner.h = x[0, 0].clone()
        return self.head(x)


KEEPS = [("cache", "in place")]
KEEPS += [(where, how) for where in ("buffer", "attribute") for how in ("in place", "replaced")]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("keep", KEEPS, ids=" ".join)
@pytest.mark.parametrize(("start", "module"), [(0, "layers.1"), (BAD, None)])
def test_a_state_that_the_call_has_spoiled_is_not_blamed(keep, start, module, mode):
    monitor = watch(model := Recurrent(keep, start).eval())
    with mode():
        cache = new_cache()
        cache[0].h = torch.zeros(128)
        for token in (*WARM_UP, BAD):
            call(model, token, cache)
    assert where(monitor) == (0, "forward", module, None)
    assert "overwritten a buffer or a cache" in str(monitor.incidents[0])


def test_a_replay_from_a_later_position_is_not_believed():
    def act(x, token):
        if (token != BAD).all():
            return x
        x = (x * 0 + 0.5 - model.position).sqrt() / model.position * 0
        model.position += 1
        return x

    model = decoder(act)
    model.register_buffer("position", torch.zeros(()))
    monitor = warmed(model)
    generate(model, [BAD])
    assert where(monitor) == (0, "forward", None, None)


def test_a_list_that_the_model_made_after_the_last_sweep_is_rewound():
    def act(x, token):
        past = vars(model.layers[1]).setdefault("past", [0.0])
        past.append(fails_at_bad(x + past[-1], token))
        return past[-1]

    monitor = watch(model := decoder(act))
    generate(model, [*WARM_UP, BAD])
    assert where(monitor) == (0, "forward", "layers.1.act", "log")


def test_a_generator_among_the_arguments_is_rewound():
    class Drawing(nn.Module):
        def forward(self, token, generator):
            return (torch.rand(1, generator=generator) - 0.02).log()

    monitor, generator = watch(model := Drawing().eval()), torch.Generator().manual_seed(1)
    with torch.no_grad():
        calls = [model(torch.zeros(1, 1).long(), generator=generator) for _ in range(200)]
    assert torch.cat(calls[:8]).isfinite().all() and monitor.incidents[0].op == "log"


def test_a_large_attribute_is_freed_when_the_user_drops_it():
    model = decoder()
    model.layers[0].table = torch.zeros(2**19)
    watch(model)
    generate(model, WARM_UP)
    reference, model.layers[0].table = weakref.ref(model.layers[0].table), None
    assert reference() is None


def test_the_model_is_freed_at_once():
    warmed(model := decoder())
    references = [weakref.ref(model), weakref.ref(model.layers[1].linear.weight)]
    gc.disable()
    try:
        del model
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def llama(transformers):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=3, **sizes)
    return transformers.LlamaForCausalLM(config), "model.layers.1.mlp.act_fn"


def t5(transformers):
    sizes = {"d_model": 64, "d_kv": 32, "d_ff": 32, "num_heads": 2, "num_layers": 3}
    config = transformers.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
    name = "decoder.block.1.layer.2.DenseReluDense.act"
    return transformers.T5ForConditionalGeneration(config), name


@pytest.mark.parametrize("make", [llama, t5])
def test_transformers_generate(make):
    import transformers

    (model, name), prompt = make(transformers), torch.randint(3, 50, (2, 5))
    options = {"min_new_tokens": 9, "max_new_tokens": 9}
    wanted = model.eval().generate(prompt, **options)
    monitor, read, armed = nancheck.install(model, directory=None), [], []
    assert torch.equal(model.generate(prompt, **options), wanted)

    def after_each_token(tokens, scores):
        read.append(_C.bytes_read())
        armed.extend(read[5:])
        return scores

    model.get_submodule(name).register_forward_hook(lambda _, __, x: (-x).log() if armed else x)
    with pytest.raises(nancheck.NonFiniteError):
        model.generate(prompt, logits_processor=[after_each_token], **options)
    assert read[5] - read[4] == 4 * (2 * 50 + 2 * 5 * 64 * (make is t5))  # the outputs alone
    assert where(monitor) == (0, "forward", name, "log")
