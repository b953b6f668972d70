"""nancheck.keep_float32."""

import copy
import dataclasses
import functools
import gc
import inspect
import pickle
import weakref
from typing import NamedTuple

import pytest
import torch
from loops import Fn, Trap, here, sgd, step, watch, where
from torch import nn
from torch.utils.checkpoint import checkpoint

import nancheck

pytestmark = pytest.mark.usefixtures("device")

ONES = torch.ones(8, 4)


class Grow(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.linear.bias.data.fill_(15)

    def forward(self, x, shift=0.0):
        return self.linear(x).half().to(dtype=torch.float16).exp().log() + shift


def make():
    return nn.Sequential(nn.Linear(4, 4), Grow(), nn.Linear(4, 1))


def in_half(function, *args, dtype=torch.float16):
    with torch.autocast(here(), dtype):
        return function(*args)


def is_cured(model):
    return bool(in_half(model, ONES).isfinite().all())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_exactly_the_named_modules_compute_and_return_float32(dtype):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    keys, seen = list(model.state_dict()), []
    for module in model:
        module.register_forward_hook(lambda module, args, output: seen.append(output))
    nancheck.keep_float32(model, ["1"])
    in_half(model, ONES, dtype=dtype)
    assert [output.dtype for output in seen] == [dtype, torch.float32, dtype]
    assert seen[1].equal(model[1](seen[0].float()))
    assert list(model.state_dict()) == keys


def test_outside_autocast_nothing_changes():
    model = Grow()
    nancheck.keep_float32(model, "")
    assert model(ONES).dtype == torch.float16


def test_each_call_is_undone_by_its_own_handle():
    model = make()
    attributes = set(vars(model[1]))
    first = nancheck.keep_float32(model, ["1", "1"])
    with nancheck.keep_float32(model, ["1"]):
        first.remove()
        first.remove()
        assert is_cured(model)
    assert not is_cured(model)
    assert set(vars(model[1])) == attributes


def test_it_shares_forward_with_other_wrappers():
    model = make()
    earlier = model[1].forward = functools.partial(model[1].forward, shift=1.0)
    with nancheck.keep_float32(model, "1"):
        assert is_cured(model)
    assert model[1].forward is earlier
    with nancheck.keep_float32(model, "1"):
        later = model[1].forward = functools.partial(model[1].forward)
    assert model[1].forward is later
    assert not is_cured(model)


def test_a_static_forward():
    model = type("Static", (nn.Module,), {"forward": staticmethod(lambda x: x @ x.T)})()
    nancheck.keep_float32(model, "")
    assert in_half(model, ONES).dtype == torch.float32


class Pair(NamedTuple):
    x: torch.Tensor
    count: int


@dataclasses.dataclass(frozen=True)
class Batch:
    pair: Pair
    ids: torch.Tensor


def test_nested_inputs_are_widened_and_other_containers_are_not_copied():
    def forward(batch, cache):
        cache["product"] = batch["all"][0].pair.x @ torch.eye(4)
        return batch

    model, cache = Fn(forward), {}
    nancheck.keep_float32(model, "")
    batch = Batch(Pair(ONES.half(), 3), torch.arange(2))
    (result,) = in_half(model, {"all": [batch]}, cache)["all"]
    assert (result.pair.x.dtype, result.pair.count) == (torch.float32, 3)
    assert result.ids is batch.ids
    assert (cache["product"].dtype, batch.pair.x.dtype) == (torch.float32, torch.float16)


def test_weights_and_buffers_in_16_bits():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).bfloat16()
    reference, before = copy.deepcopy(model).float(), [*model.parameters(), *model.buffers()]
    nancheck.keep_float32(model, "")
    batch = torch.randn(8, 4)
    output = in_half(model, batch)
    output[0].sum().backward()
    assert output.equal(reference(batch))
    assert model[1].running_mean.equal(reference[1].running_mean.bfloat16())
    assert list(map(id, [*model.parameters(), *model.buffers()])) == list(map(id, before))
    assert model[0].weight.grad.dtype == torch.bfloat16


def test_an_exception_leaves_autocast_as_it_was():
    def interrupt():
        raise KeyboardInterrupt

    model = Fn(interrupt)
    nancheck.keep_float32(model, "")
    with torch.autocast(here(), torch.float16):
        with pytest.raises(KeyboardInterrupt):
            model()
        assert (ONES @ ONES.T).dtype == ONES.half().dtype == torch.float16


def replica(model):
    """As DataParallel makes them."""
    twin = copy.deepcopy(model)
    twin[1] = model[1]._replicate_for_data_parallel()
    twin[1].linear = copy.deepcopy(model[1].linear)
    return twin


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), replica]
)
def test_a_copy_keeps_the_fix_and_uses_its_own_weights(duplicate):
    model = make()
    nancheck.keep_float32(model, "1")
    expected, twin = in_half(model, ONES), duplicate(model)
    model[1].linear.bias.data.zero_()
    assert in_half(twin, ONES).equal(expected)


def test_the_pickled_form_stays_as_it_is():
    module = nn.ReLU()
    nancheck.keep_float32(module, "")
    kind, *rest = module.forward.__reduce__()
    assert f"{kind.__module__}.{kind.__name__}" == "nancheck._float32.Float32Forward"
    assert rest == [(module, None), {"_users": 1}]


def test_the_signature_stays_and_the_model_is_freed_at_once():
    model = make()
    nancheck.keep_float32(model, "1")
    assert list(inspect.signature(model[1].forward).parameters) == ["x", "shift"]
    gc.disable()
    try:
        reference = weakref.ref(model[1])
        del model
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("names", ["1", ["", "1.linear"]])
@pytest.mark.slow
def test_it_compiles_into_one_graph_also_after_the_first_call(watched, names):
    torch.compiler.reset()
    model = make()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert not is_cured(compiled)
    monitor = watch(model) if watched else None
    with nancheck.keep_float32(model, names):
        results = []
        for runnable in (model, compiled):
            model.zero_grad()
            output = in_half(runnable, ONES)
            output.sum().backward()
            results.append((output, [parameter.grad for parameter in model.parameters()]))
        torch.testing.assert_close(*results)
    assert not watched or (monitor.close(), monitor.incidents) == (None, [])
    assert not is_cured(compiled)


def test_a_compiled_backward_stays_in_float32_too():
    model = nn.Sequential(nn.Linear(4, 1))
    nancheck.keep_float32(model, "0")
    in_half(torch.compile(model, backend="aot_eager", fullgraph=True), 1e6 * ONES).sum().backward()
    assert model[0].weight.grad.tolist() == [[8e6] * 4]
    assert torch._functorch.config.backward_pass_autocast == "same_as_forward"


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant):
    model, batch = make(), ONES.clone().requires_grad_()
    nancheck.keep_float32(model, "1")
    in_half(lambda: checkpoint(model, batch, use_reentrant=reentrant)).sum().backward()
    torch.testing.assert_close(
        batch.grad, torch.autograd.grad(in_half(model, batch).sum(), batch)[0]
    )


@pytest.mark.parametrize("installs_first", [True, False])
def test_a_monitor_replays_it(installs_first):
    model = nn.Sequential(make(), Trap())
    monitor = watch(model) if installs_first else None
    nancheck.keep_float32(model, ["0.1", "1"])
    monitor, optimizer = monitor or watch(model), sgd(model, lr=1e-5)
    for armed in (False, True):
        model[1].armed = armed
        step(lambda batch: in_half(model, batch), optimizer)
    assert where(monitor) == (1, "forward", "1", "log")
    assert monitor.incidents[0].filename.endswith("loops.py")


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["1", "1.liner"], "no module '1.liner'; did you mean '1.linear'"),
        (["1", nn.ReLU()], "must hold names.*got a ReLU"),
        (None, "must hold names.*got a NoneType"),
        (["1", "1.parts"], "'1.parts' is a ModuleList, which has no forward"),
    ],
)
def test_a_bad_name_changes_nothing(names, words):
    model = make()
    model[1].parts = nn.ModuleList()
    with pytest.raises((TypeError, ValueError), match=f"nancheck.keep_float32: .*{words}"):
        nancheck.keep_float32(model, names)
    assert not is_cured(model)
