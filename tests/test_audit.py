"""nancheck.audit. What it predicts is held against real float16 runs."""

import copy
import random

import numpy as np
import pytest
import torch
from loops import INF, Fn, Net, here, reseed, sgd, step, watch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import nancheck

pytestmark = pytest.mark.usefixtures("device")

CAUSAL = torch.ones(4, 4).triu(1).bool()
ONES = torch.ones(4, 4)


def gain(factor):
    linear = nn.Linear(4, 4, bias=False)
    linear.weight.data = factor * torch.eye(4)
    return linear


def in_half(model, *batch):
    with torch.autocast(here(), torch.float16):
        return model(*batch)


def audited(model, *batch, **options):
    return nancheck.audit(model, lambda: model(*(batch or [ONES])), **options)


def check_fix(model, expected, batch=None):
    """The audit lists `expected`; the run fails without them, and is float32's with them."""
    batch = ONES if batch is None else batch
    audit = audited(model, batch)
    assert audit.modules == expected
    reseed()
    wanted = model(batch)
    reseed()
    assert not in_half(model, batch).isfinite().all()
    nancheck.keep_float32(model, audit.modules)
    reseed()
    torch.testing.assert_close(in_half(model, batch).float(), wanted, rtol=1e-2, atol=1e-2)
    assert audited(model, batch).modules == []


class Residual(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.norm, self.up, self.out, self.drop = (
            nn.RMSNorm(4),
            gain(1e3),
            gain(factor),
            nn.Dropout(),
        )

    def forward(self, x):
        return x + self.drop(self.out(self.up(self.norm(x))))


def test_a_float32_residual_stream_and_what_follows_a_kept_module_do_not_count():
    blocks = Residual(1), Residual(200), Residual(1), Residual(100), nn.RMSNorm(4)
    check_fix(nn.Sequential(*blocks), ["1.out", "3.out"])


def test_a_product_that_casts_a_kept_result_down_again_counts():
    check_fix(nn.Sequential(gain(1e3), gain(1e3), nn.ReLU(), gain(1e-6), gain(2)), ["1", "3"])


def test_an_overflow_inside_a_module_whose_output_is_small():
    check_fix(nn.Sequential(gain(20), Fn(lambda x: x.exp() / x.exp().sum())), ["1"])


def test_writes_in_place_and_through_views():
    def grow(x):
        result = torch.zeros_like(x)
        result[:, 1::2] += x.t()[:, ::2]
        result.t()[1].mul_(1e3)
        return result.view(-1) / 1e5

    check_fix(nn.Sequential(gain(1e3), Fn(grow)), ["1"])


def test_a_parent_at_risk_covers_its_children_but_not_one_that_it_shares():
    child, shared = gain(1e-3), gain(1e5)
    parent = Fn(lambda x: child(x * x) + shared(x) / 1e5)
    parent.child, parent.shared = child, shared
    check_fix(nn.Sequential(gain(1e3), parent, nn.Tanh(), shared), ["1", "1.shared"])


def test_a_modules_own_cast_counts_and_is_cured():
    model = nn.Sequential(Fn(lambda x: (20 * x).half().exp().log()))
    assert audited(model).modules == ["0"]
    nancheck.keep_float32(model, "0")
    torch.testing.assert_close(in_half(model, ONES), 20 * ONES)


def test_what_stays_in_float32_does_not_count():
    def unaffected(x):
        with torch.autocast(here(), enabled=False):
            return x.float() @ (1e9 * ONES)

    model = nn.Sequential(gain(1), Fn(unaffected), Fn(lambda x: x.square()))
    assert audited(model).modules == []


@pytest.mark.parametrize(("margin", "expected"), [(1, []), (2, ["0"]), (100, ["0", "2"])])
def test_the_margin_and_the_headroom(margin, expected):
    audit = audited(nn.Sequential(gain(4e4), nn.Tanh(), gain(1e3)), margin=margin)
    assert audit.modules == expected
    headroom = {"0": 65504 / 4e4, "2": 65.504}
    assert audit.headroom == pytest.approx({name: headroom[name] for name in expected})


def test_the_text():
    model = nn.Sequential(gain(1e5), nn.Tanh(), gain(2))
    line = test_the_text.__code__.co_firstlineno + 3
    audit = nancheck.audit(model, lambda: model(ONES) * 2e4)
    assert str(audit).splitlines() == [
        "1 module at risk in float16, which ends at 65504, with a margin of 2",
        "  headroom  largest  module               operation",
        f"  0.655     100000   0                    to_copy at test_audit.py:{line}  overflows",
        f"  1.64      40000    (outside the model)  mul at test_audit.py:{line}      near",
        f"  32752     2        2                    to_copy at test_audit.py:{line}  ok",
        "   = help: call `nancheck.keep_float32(model, ['0'])`",
        "   = help: outside the model, switch autocast off and use `.float()`",
    ]


def test_bfloat16_has_room():
    assert audited(nn.Sequential(gain(1e30)), dtype=torch.bfloat16).modules == []


def lowest(x):
    return torch.finfo(x.dtype).min


GIVEN = CAUSAL * torch.finfo().min


@pytest.mark.parametrize("margin", [2, 20])
@pytest.mark.parametrize(
    "attend",
    [
        lambda x: x.masked_fill(CAUSAL, lowest(x)).softmax(-1),
        lambda x: x.clone().masked_fill_(CAUSAL, -1e4).div(2).softmax(-1),
        lambda x: x.masked_fill(CAUSAL, -INF).softmax(-1),
        lambda x: (x + CAUSAL.to(x.dtype) * lowest(x)).softmax(-1),
        lambda x: (x - CAUSAL.to(x.dtype) * 6e4).softmax(-1),
        lambda x: (x + torch.full_like(x, lowest(x)).triu(1)).log_softmax(-1).exp(),
        lambda x: torch.where(CAUSAL, torch.tensor(lowest(x), dtype=x.dtype), x).softmax(-1),
        lambda x: torch.where(CAUSAL, -1e9, x).softmax(-1),
        lambda x: x.masked_fill(CAUSAL, -lowest(x)).amin(-1),
        lambda x: torch.baddbmm(GIVEN[None], x[None], x[None]).softmax(-1),
        lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], GIVEN + ONES),
        lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, CAUSAL * -1e9),
    ],
)
def test_masks_do_not_count(attend, margin):
    model = nn.Sequential(gain(3), Fn(attend))
    assert audited(model, margin=margin).modules == []
    assert in_half(model, ONES).isfinite().all()


@pytest.mark.parametrize(
    "attend",
    [
        lambda x: (x @ x).masked_fill(CAUSAL, lowest(x)).softmax(-1),
        lambda x: (x.masked_fill(CAUSAL, -6e4) * x).softmax(-1),
        lambda x: (x @ -x).softmax(-1),
        lambda x: torch.baddbmm(GIVEN[None], x[None], x[None]).softmax(-1),
        lambda x: (x + (ONES * torch.finfo().min).to(x.dtype)).softmax(-1),  # no position is left
    ],
)
def test_a_mask_hides_no_overflow(attend):
    check_fix(nn.Sequential(gain(300), Fn(attend)), ["1"])


def test_a_constant_that_float16_refuses():
    model = nn.Sequential(gain(1), Fn(lambda x: x.masked_fill(CAUSAL, -1e9).softmax(-1)))
    with pytest.raises(RuntimeError, match="without overflow"):
        in_half(model, ONES)
    nancheck.keep_float32(model, audited(model).modules)
    torch.testing.assert_close(in_half(model, ONES), model(ONES))


@torch.library.custom_op("audit_test::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x * x


def test_a_custom_kernel_runs_as_it_is():
    check_fix(nn.Sequential(gain(1e3), Fn(square)), ["1"])


def test_it_says_where_even_float32_has_only_nan():
    audit = audited(nn.Sequential(gain(-1), Fn(torch.sqrt), gain(1e3)))
    assert "a result in `1` was all NaN" in str(audit)


def test_every_batch_counts():
    model = nn.Sequential(gain(100))
    assert nancheck.audit(model, lambda: [model(ONES * n) for n in (1, 500, 1)]).modules == ["0"]


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast(here(), torch.float16),
        lambda: torch.autocast(here(), torch.bfloat16),
    ],
)
def test_the_modes_of_run_and_of_its_caller_change_no_answer(context):
    model = nn.Sequential(gain(1e3), Fn(lambda x: x.t().reshape(4, 4)), gain(1e3), nn.Dropout())

    def run():
        with context():
            model(ONES)

    assert nancheck.audit(model, run).headroom == pytest.approx({"2": 65504 / 1e6})
    with context():
        assert audited(model).modules == ["2"]


@pytest.mark.parametrize("reentrant", [True, False])
def test_backward_through_checkpoints(reentrant):
    inner = Residual(200)
    model = Fn(lambda x: checkpoint(inner, x, use_reentrant=reentrant))
    model.inner = inner
    batch = ONES.clone().requires_grad_()
    assert nancheck.audit(model, lambda: model(batch).sum().backward()).modules == ["inner.out"]
    assert batch.grad is None


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("backward", [False, True])
def test_an_audit_in_the_middle_of_a_step_leaves_no_mark(watched, backward):
    def train(audits):
        reseed()
        model = Net()
        optimizer, generator = sgd(model, momentum=0.9), torch.Generator(here()).manual_seed(1)
        monitor = watch(model) if watched else None

        def run():
            model.zero_grad(set_to_none=False)
            noise = random.random() + np.random.rand() + torch.rand(8, 4, generator=generator)
            loss = model(1e6 * noise).square().mean()
            model.eval().seen = True
            if backward:
                loss.backward()

        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(8, 4)).sum().backward()
            loss = model(torch.randn(8, 4)).sum()
            assert not audits or nancheck.audit(model, run).modules
            loss.backward()
            optimizer.step()
        assert [vars(m).get("forward") for m in model.modules()] == [None] * len([*model.modules()])
        assert not hasattr(model, "seen")
        assert not watched or repr(monitor) == "<nancheck.Monitor at step 2, incidents: 0>"
        draws = random.random(), np.random.rand(), torch.rand(1), generator.get_state()
        return model.state_dict(), [p.grad for p in model.parameters()], draws

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_an_error_in_run_passes_and_leaves_no_mark():
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        nancheck.audit(model, lambda: [model(ONES), model(torch.ones(4, 5))])
    with pytest.raises(ValueError, match="must not step an optimizer"):
        nancheck.audit(model, lambda: step(model, optimizer))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state
    assert not torch.is_autocast_enabled(here())


def test_names_lose_a_wrappers_prefix():
    compiled = torch.compile(nn.Sequential(gain(1e5)), backend="eager", fullgraph=True)
    assert not in_half(compiled, ONES).isfinite().all()
    assert audited(compiled).modules == ["0"]
    nancheck.keep_float32(compiled, ["0"])
    assert in_half(compiled, ONES).equal(1e5 * ONES)


def test_weights_in_float16():
    model = nn.Sequential(gain(1e3), gain(1e3), nn.Tanh(), gain(1)).half()
    assert audited(model, ONES.half()).headroom == pytest.approx({"1": 65504 / 1e6})


@pytest.mark.parametrize("training", [True, False])
def test_torchs_transformer(training):
    model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).train(training)
    model.linear1.weight.data *= 1e3
    model.linear2.weight.data *= 1e3
    with torch.set_grad_enabled(training):
        check_fix(model, ["linear2"], torch.randn(2, 4, 4))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNNCell])
def test_recurrent_layers(kind):
    model = nn.Sequential(gain(1), kind(4, 4))
    assert audited(model).modules == []


@pytest.mark.parametrize(
    ("words", "arguments"),
    [
        ("`model` must be a torch.nn.Module; got 't5'", {"model": "t5"}),
        ("`run` must be a function of no arguments.*got a Tensor", {"run": ONES}),
        ("`run` must call the model", {"run": lambda: None}),
        ("`dtype` must be.*got torch.float32", {"dtype": torch.float32}),
        ("`margin` must be finite, and at least 1; got 0.5", {"margin": 0.5}),
        ("`margin` must be a number; got '2'", {"margin": "2"}),
        ("meta device", {"model": nn.Linear(4, 4, device="meta")}),
        ("lazy parameters", {"model": nn.LazyLinear(4)}),
    ],
)
def test_bad_arguments(words, arguments):
    model = gain(1)
    with pytest.raises((TypeError, ValueError), match=f"nancheck.audit: .*{words}"):
        nancheck.audit(**{"model": model, "run": lambda: model(ONES), **arguments})


@pytest.mark.parametrize("fill", [0, -2e4])
def test_a_sparse_value(fill):
    sparse = Fn(lambda x: (x.masked_fill(CAUSAL, fill).to_sparse() * 0.5).to_dense())
    assert audited(nn.Sequential(gain(1), sparse, gain(1e5))).modules[-1] == "2"
