"""Each piece of advice is given for a failing run, and following it makes that run healthy."""

import copy
import re
from functools import reduce
from pathlib import Path

import pytest
import torch
from loops import INF, NAN, Fn, here, reseed, sgd, step, watch
from torch import nn
from torch.nn import functional as F

import nancheck
from nancheck._diagnosis.finding import Fault

pytestmark = pytest.mark.usefixtures("device")

EPS = 1e-4
ROW = torch.arange(8)[:, None].expand(8, 4) == 2
FIRST = torch.arange(4).expand(8, 4) == 0
LOWEST = torch.finfo(torch.float32).min


def train(function=lambda y: y, *, before=None, batch=None, between=None, dtype=None, make=None):
    """Three steps of a small model that ends in `function`. Returns the incidents."""
    reseed()
    model = nn.Sequential(nn.BatchNorm1d(4).eval(), nn.Linear(4, 4), Fn(function)).to(dtype)
    optimizer = (make or (lambda p: torch.optim.Adam(p, 1e-3)))(model.parameters())
    batch = (torch.randn(8, 4) if batch is None else batch).to(dtype)
    if before is not None:
        before(model, optimizer)
    with watch(model, every=1) as monitor:
        for _ in range(3):
            optimizer.zero_grad()
            model(batch).float().mean().backward()
            if between is not None:
                between(model)
            optimizer.step()
            if monitor.incidents:
                break
    assert monitor.incidents or all(t.isfinite().all() for t in model.state_dict().values())
    return monitor.incidents


def in_model(broken, mended):
    return lambda fixed: train(mended if fixed else broken)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, stable):
        ctx.save_for_backward(x)
        ctx.stable = stable
        return (x > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        x = 200 * ctx.saved_tensors[0]
        slope = x.sigmoid() * (1 - x.sigmoid()) if ctx.stable else x.exp() / (1 + x.exp()) ** 2
        return gradient * slope, None


def ctc(y, **options):
    lengths = torch.tensor([2]), torch.tensor([3])
    return F.ctc_loss(y[:, None].log_softmax(-1), torch.tensor([[1, 2, 3]]), *lengths, **options)


def whitening(y, jitter):
    return torch.linalg.eigh(0 * y[:4] + torch.diag(1 + jitter * torch.arange(4.0)))[1].sum()


def entropy(y, mask_value, clear):
    log_p = y.masked_fill(FIRST, mask_value).log_softmax(-1)
    return log_p.exp() * (log_p.masked_fill(FIRST, 0) if clear else log_p)


def with_nan_sample(fixed):
    batch = torch.ones(8, 4).masked_fill(ROW, NAN)
    return train(batch=batch[batch.isfinite().all(1)] if fixed else batch)


def with_state(spoil, mend):
    def run(fixed):
        def before(model, optimizer):
            model(torch.ones(8, 4)).sum().backward()
            optimizer.step()
            saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
            spoil(model, optimizer)
            if fixed:
                mend(model, optimizer, saved)

        return train(before=before)

    return run


def reload(model, optimizer, saved):
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])


def nan_variance(model, optimizer):
    model[0].running_var[1] = NAN


def nan_moment(model, optimizer):
    optimizer.state[model[1].weight]["exp_avg"][0, 0] = NAN


def logging_the_norm(fixed):
    def log(model):
        if fixed:
            return nancheck.clip_grad_norm_(model.parameters(), INF)
        return nn.utils.clip_grad_norm_(model.parameters(), INF)

    still = lambda p: torch.optim.SGD(p, 0.0)  # noqa: E731
    return train(
        lambda y: y.float() * 2e5, between=log, dtype=torch.half, make=still, batch=torch.ones(8, 4)
    )


def half_adam(eps, dtype):
    return train(lambda y: y[:, :2], dtype=dtype, make=lambda p: torch.optim.Adam(p, eps=eps))


def outlier(fixed):
    clip = lambda model: nn.utils.clip_grad_value_(model.parameters(), 1.0)  # noqa: E731
    return train(batch=torch.full((8, 4), 1e30), between=clip if fixed else None)


def autocast_product(y, enabled):
    with torch.autocast(here(), torch.float16, enabled):
        return (y + 1e5) @ torch.eye(4)


def cancelled(y):
    """0, but for rounding."""
    return (y + 3) ** 2 - (y**2 + 6 * y + 9)


def with_a_missing_label(fixed):
    model, batch = Fn(lambda input: input.log() * weight), torch.ones(8, 4).masked_fill(ROW, -1)
    model.forward, weight = model.function, nn.Parameter(torch.ones(4))
    with watch(model) as monitor:
        model(batch[(batch > 0).all(1)] if fixed else batch).sum().backward()
    return monitor.incidents


def with_spectral_norm(fixed):
    model = nn.Sequential(nn.Linear(4, 4))
    nn.init.constant_(model[0].weight, 0.1 * fixed)
    nn.utils.spectral_norm(model[0])
    with watch(model) as monitor:
        step(model, sgd(model))
    return monitor.incidents


class Signs(torch.optim.Optimizer):
    def __init__(self, parameters, eps):
        super().__init__(parameters, {"slack": eps})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= 1e-3 * parameter.grad / (parameter.grad.abs() + group["slack"])


LABELS = torch.ones(8, dtype=torch.long)
IGNORED = torch.full((8,), -100)

# The fault, words of its advice, and a run that takes whether to follow them.
CASES = [
    (
        Fault.OVERFLOW,
        "`exp` in float32",
        in_model(lambda y: (y + 12).half().exp(), lambda y: (y + 12).exp()),
    ),
    (
        Fault.OVERFLOW,
        "at or below 11",
        in_model(lambda y: (y + 12).half().exp(), lambda y: (y + 12).half().clamp(max=11).exp()),
    ),
    (
        Fault.OVERFLOW,
        "subtract the exponents first",
        in_model(
            lambda y: (y + 90).exp() / (y + 90).exp().sum(),
            lambda y: (y - y.max()).exp() / (y - y.max()).exp().sum(),
        ),
    ),
    (
        Fault.OVERFLOW,
        "factor at or below 1",
        lambda fixed: train(lambda y: reduce(torch.mul, [0.9 if fixed else 1e3] * 20, y)),
    ),
    (
        Fault.OVERFLOW,
        "`1.bias` holds values as large as 200: start it smaller",
        lambda fixed: train(torch.exp, before=lambda m, o: m[1].bias.data.fill_(200 - 200 * fixed)),
    ),
    (
        Fault.OVERFLOW,
        "train in bfloat16",
        in_model(lambda y: (y.half() + 999) ** 2, lambda y: (y.bfloat16() + 999) ** 2),
    ),
    (
        Fault.OVERFLOW,
        "disable autocast",
        lambda fixed: train(lambda y: autocast_product(y, not fixed)),
    ),
    (
        Fault.OVERFLOW,
        "normalise the data",
        lambda fixed: train(torch.square, batch=torch.ones(8, 4) * (1 if fixed else 1e25)),
    ),
    (
        Fault.LOG_OF_ZERO,
        "`log_softmax(logits)`",
        in_model(lambda y: (999 * y).softmax(-1).log(), lambda y: (999 * y).log_softmax(-1)),
    ),
    (
        Fault.LOG_OF_ZERO,
        "`logsigmoid(logits)`",
        in_model(lambda y: (y - 200).sigmoid().log(), lambda y: F.logsigmoid(y - 200)),
    ),
    (
        Fault.LOG_OF_ZERO,
        "clamp",
        in_model(lambda y: y.relu().log(), lambda y: y.relu().clamp(min=EPS).log()),
    ),
    (Fault.LOG_OF_NEGATIVE, "softplus", in_model(torch.log, lambda y: F.softplus(y).log())),
    (
        Fault.ROOT_OF_NEGATIVE,
        "only by rounding",
        in_model(lambda y: cancelled(y).sqrt(), lambda y: cancelled(y).clamp(min=EPS).sqrt()),
    ),
    (
        Fault.ROOT_OF_NEGATIVE,
        "correct what made it: `sub`",
        in_model(lambda y: (y.exp() - 9).sqrt(), lambda y: (y.exp() + 9).sqrt()),
    ),
    (Fault.LOG_OF_NEGATIVE, "invalid values came in `input`", with_a_missing_label),
    (Fault.OUTSIDE_DOMAIN, "`tanh`", in_model(torch.atanh, lambda y: y.tanh().atanh())),
    (
        Fault.DIVISION_BY_ZERO,
        "eps under the root",
        in_model(lambda y: y.relu().rsqrt(), lambda y: (y.relu() + EPS).rsqrt()),
    ),
    (Fault.ZERO_BY_ZERO, "initialise `0.weight_orig`", with_spectral_norm),
    (
        Fault.ZERO_BY_ZERO,
        "clamp",
        in_model(lambda y: y.relu() / y.relu(), lambda y: y.relu() / y.relu().clamp(min=EPS)),
    ),
    (
        Fault.DIVISION_BY_ZERO,
        "eps",
        in_model(lambda y: 1 / y.relu(), lambda y: 1 / (y.relu() + EPS)),
    ),
    (
        Fault.OUTSIDE_DOMAIN,
        "clamp",
        in_model(
            lambda y: (1 - cancelled(y)).acos(),
            lambda y: (1 - cancelled(y)).clamp(-1 + EPS, 1 - EPS).acos(),
        ),
    ),
    (
        Fault.EMPTY_MEAN,
        "count.clamp",
        in_model(
            lambda y: F.cross_entropy(y, IGNORED),
            lambda y: (
                F.cross_entropy(y, IGNORED, reduction="sum") / (IGNORED >= 0).sum().clamp(min=1)
            ),
        ),
    ),
    (
        Fault.LONE_SAMPLE,
        "correction=0",
        in_model(lambda y: y[:1].std(0), lambda y: y[:1].std(0, correction=0)),
    ),
    (Fault.NO_ALIGNMENT, "zero_infinity", in_model(ctc, lambda y: ctc(y, zero_infinity=True))),
    (
        Fault.MASKED_ROW,
        "unmasked",
        in_model(
            lambda y: y.masked_fill(ROW, -INF).softmax(-1),
            lambda y: y.masked_fill(ROW & ~FIRST, -INF).softmax(-1),
        ),
    ),
    (
        Fault.MASKED_ROW,
        "finfo",
        in_model(
            lambda y: y.masked_fill(ROW, -INF).softmax(-1),
            lambda y: y.masked_fill(ROW, LOWEST).softmax(-1),
        ),
    ),
    (
        Fault.MASKED_LABEL,
        "label's class",
        lambda fixed: train(lambda y: F.cross_entropy(y.masked_fill(FIRST, -INF), LABELS * fixed)),
    ),
    (Fault.MASK_ARITHMETIC, "masked_fill", lambda fixed: train(lambda y: entropy(y, -INF, fixed))),
    (
        Fault.MASK_ARITHMETIC,
        "finfo",
        lambda fixed: train(lambda y: entropy(y, LOWEST if fixed else -INF, False)),
    ),
    (
        Fault.CONSTANT,
        "finite value",
        lambda fixed: train(lambda y: y.masked_fill(ROW, 0 if fixed else NAN)),
    ),
    (
        Fault.ROOT_AT_ZERO,
        "eps",
        in_model(lambda y: (y - y.detach()).sqrt(), lambda y: (y - y.detach() + EPS).sqrt()),
    ),
    (
        Fault.SLOPE_AT_EDGE,
        "eps",
        in_model(
            lambda y: (y - y.detach() + 1).acos(),
            lambda y: (y - y.detach() + 1).clamp(-1 + EPS, 1 - EPS).acos(),
        ),
    ),
    (
        Fault.UNUSED_BRANCH,
        "make the input safe",
        in_model(
            lambda y: torch.where(y > 0, y.pow(0.3), 0),
            lambda y: torch.where(y > 0, y.clamp(min=EPS).pow(0.3), 0),
        ),
    ),
    (Fault.REPEATED_VALUES, "diagonal", lambda fixed: train(lambda y: whitening(y, 1e-3 * fixed))),
    (
        Fault.SMALL_DIVISOR,
        "float32",
        in_model(
            lambda y: 1 / (y - y.detach() + 1e-4).half(), lambda y: 1 / (y - y.detach() + 1e-4)
        ),
    ),
    (Fault.CUSTOM_BACKWARD, "rewrite", lambda fixed: train(lambda y: Spike.apply(y, fixed))),
    (
        Fault.GRADIENT_OVERFLOW,
        "bfloat16",
        in_model(lambda y: y.half().float() * 1e8, lambda y: y.bfloat16().float() * 1e8),
    ),
    (Fault.INFINITE_LIMIT, "nancheck.clip_grad_norm_", logging_the_norm),
    (Fault.BAD_DATA, "drop these samples", with_nan_sample),
    (Fault.BAD_WEIGHT, "reload", with_state(lambda m, o: m[1].bias.data.fill_(NAN), reload)),
    (Fault.BAD_BUFFER, "reload", with_state(nan_variance, reload)),
    (
        Fault.BAD_BUFFER,
        "reset_running_stats",
        with_state(nan_variance, lambda m, o, s: m[0].reset_running_stats()),
    ),
    (
        Fault.NEGATIVE_VARIANCE,
        "reset_running_stats",
        with_state(
            lambda m, o: m[0].running_var[1].fill_(-1e-4),
            lambda m, o, s: m[0].reset_running_stats(),
        ),
    ),
    (
        Fault.NEGATIVE_VARIANCE,
        "writes or loads",
        with_state(lambda m, o: m[0].running_var.fill_(-1), reload),
    ),
    (Fault.BAD_OPTIMIZER_STATE, "reload", with_state(nan_moment, reload)),
    (
        Fault.BAD_OPTIMIZER_STATE,
        "state.clear",
        with_state(nan_moment, lambda m, o, s: o.state.clear()),
    ),
    (
        Fault.EPS_UNDERFLOW,
        "raise `eps`",
        lambda fixed: half_adam(1e-4 if fixed else 1e-8, torch.half),
    ),
    (
        Fault.EPS_UNDERFLOW,
        "float32",
        lambda fixed: half_adam(1e-8, torch.float if fixed else torch.half),
    ),
    (Fault.SQUARE_OVERFLOW, "clip_grad_value_", outlier),
    (
        Fault.BAD_SETTING,
        "the code that sets `lr`",
        lambda fixed: train(make=lambda p: torch.optim.SGD(p, 0.1 if fixed else INF)),
    ),
    (
        Fault.BAD_UPDATE,
        "add an eps",
        lambda fixed: train(lambda y: y[:, :2], make=lambda p: Signs(p, EPS * fixed)),
    ),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("fault", "words", "run"), CASES, ids=[f"{f.name} {w}" for f, w, _ in CASES]
)
@pytest.mark.slow
def test_following_the_advice_cures_the_run(fault, words, run):
    headline, *_, advice = str(run(False)[0]).splitlines()
    assert fault.value in headline
    assert advice.startswith("   = help: ")
    assert words in advice
    assert run(True) == []


class Overflows(nn.Module):
    """The report names `first`, but keeping that alone would only move the overflow."""

    def __init__(self, function=lambda y: y):
        super().__init__()
        self.first, self.function, self.second = nn.Linear(4, 4), Fn(function), nn.Linear(4, 4)
        self.norm, self.head = nn.LayerNorm(4), nn.Linear(4, 1)
        nn.init.constant_(self.first.weight, 3e4)

    def forward(self, x):
        return self.head(self.norm(self.second(self.function(self.first(x)))))


def under_autocast(model, loss=lambda y: y.float().mean(), scale=None, grad=True, **options):
    optimizer = sgd(model, lr=1e-6)
    scaler = torch.amp.GradScaler(here(), scale or 1.0, enabled=scale is not None)
    with watch(model, optimizer, **options) as monitor, torch.set_grad_enabled(grad):
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast(here(), torch.float16):
                value = loss(model(torch.ones(8, 4)))
            if grad:
                scaler.scale(value).backward()
                scaler.step(optimizer)
                scaler.update()
    return monitor.incidents


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": 8.0},
        {"grad": False},
        {"outside": False},
        {"on_incident": "skip"},
    ],
    ids=["plain", "scaler", "inference", "inside", "skip"],
)
def test_the_call_for_an_overflow_can_be_pasted(options):
    model = Overflows(lambda y: y.half() * 2)
    incident = under_autocast(copy.deepcopy(model), **options)[0]
    (call,) = re.findall(r"help: call `(.*?)`", str(incident))
    assert incident.module == "first"
    assert call == "nancheck.keep_float32(model, ['first', 'function', 'second'])"
    eval(call)
    assert under_autocast(model, **options) == []


def test_a_saved_overflow_gets_the_call_too_and_is_gone_with_it():
    model = Overflows()
    under_autocast(copy.deepcopy(model), directory="reports", save_tensors=True)
    (folder,) = Path("reports").iterdir()
    (call,) = re.findall(r"help: call `(.*?)`", str(nancheck.replay(folder, model)))
    eval(call)
    assert nancheck.replay(folder, model) is None


def reopens_autocast(y):
    with torch.autocast(here(), torch.float16):
        return y @ torch.eye(4)


@pytest.mark.parametrize(
    "run",
    [
        lambda: train(lambda y: (y + 12).half().exp()),  # no autocast
        lambda: under_autocast(Overflows(reopens_autocast)),
        lambda: under_autocast(Overflows(torch.exp)),  # beyond float32 too
        lambda: under_autocast(Overflows(lambda y: (-y).sqrt())),  # another fault follows
        lambda: under_autocast(nn.Linear(4, 4), loss=lambda y: (y + 20).exp().mean()),
    ],
)
def test_the_call_is_not_offered_where_it_would_not_cure(run):
    report = str(run()[0])
    assert "float16 overflow" in report
    assert "keep_float32" not in report
    assert "= help: " in report


def test_an_overflow_with_nothing_large_behind_it_gets_no_advice():
    report = str(train(lambda y: (y + 9) ** 99)[0])
    assert "float32 overflow" in report
    assert "help" not in report


def test_every_kind_of_fault_has_a_case():
    assert {fault for fault, _, _ in CASES} == set(Fault) - {Fault.UNKNOWN}


def test_a_root_that_where_discards_is_told_to_make_its_input_safe():
    (incident,) = train(lambda y: torch.where(y > 0, y.sqrt(), y))
    assert incident.op == "sqrt" and "as `torch.where` does" in str(incident)
    assert not train(lambda y: torch.where(y > 0, y.clamp(min=EPS).sqrt(), y))


def test_a_logit_is_not_told_to_become_another_function():
    (incident,) = train(lambda y: (y - 200).sigmoid().logit())
    assert incident.op == "logit" and "logsigmoid" not in str(incident)
