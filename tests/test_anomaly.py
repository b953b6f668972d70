"""nancheck.detect_anomaly."""

import contextlib
import copy
from functools import partial

import pytest
import torch
from loops import INF, NAN, Fn, Net, here, reseed, sgd, step, watch, where
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import nancheck
from nancheck import _anomaly, _faults

pytestmark = pytest.mark.usefixtures("device")

CAUSAL = torch.ones(4, 4).triu(1).bool()


def incident_of(run):
    with pytest.raises(nancheck.NonFiniteError) as caught, nancheck.detect_anomaly():
        run()
    return caught.value.incident


def leaf(*values):
    return torch.tensor(values, requires_grad=True)


class Steep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 0


@pytest.mark.parametrize(
    ("phase", "op", "run"),
    [
        ("forward", "exp", lambda: leaf(100.0).exp().sigmoid()),
        ("forward", "log", lambda: leaf(0.0, 1.0).log()),
        ("forward", "sqrt", lambda: (leaf(-1.0, 1.0).sqrt() * 2).sum().backward()),
        ("forward", "div", lambda: (torch.zeros(2) / 0).sum().item()),
        ("forward", "sqrt", lambda: torch.multinomial(leaf(-1.0, 1.0).sqrt(), 1)),
        ("forward", "full", lambda: torch.full((2,), NAN) * 2),
        ("forward", "softmax", lambda: torch.full((2,), -INF).softmax(0)),
        ("backward", "sqrt", lambda: leaf(0.0).sqrt().backward()),
        ("backward", "sqrt", lambda: torch.autograd.grad((x := leaf(0.0)).sqrt(), x)),
        ("backward", "log", lambda: torch.where((x := leaf(0.0)) > 0, x.log(), 0).backward()),
        ("backward", "Steep", lambda: Steep.apply(leaf(1.0)).backward()),
    ],
)
def test_plain_tensors(phase, op, run):
    incident = incident_of(run)
    assert (incident.phase, incident.op, incident.module) == (phase, op, None)
    assert (incident.filename, incident.lineno) == (__file__, run.__code__.co_firstlineno)


def test_it_names_the_step_and_the_module_and_raises_before_the_update():
    model = Net()
    optimizer = sgd(model)

    def run():
        for number in range(5):
            model.blocks[1].trap.armed = number == 2
            step(model, optimizer)

    incident = incident_of(run)
    assert (incident.step, incident.module, incident.op) == (2, "blocks.1.trap", "log")
    assert "logarithm of a negative number in `blocks.1.trap` (Trap), forward" in str(incident)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_derivative_under_checkpointing(reentrant):
    inner = nn.Sequential(nn.Linear(4, 4), Fn(lambda x: (x * 0).sqrt()))
    model = Fn(lambda x: checkpoint(inner, x, use_reentrant=reentrant))
    model.inner = inner
    incident = incident_of(lambda: model(torch.ones(4, requires_grad=True)).sum().backward())
    assert (incident.phase, incident.module, incident.op) == ("backward", "inner.1", "sqrt")


def test_the_other_phases():
    model, ignored = nn.Sequential(nn.Linear(4, 4)), torch.full((8,), -100)
    incident = incident_of(lambda: nn.CrossEntropyLoss()(model(torch.ones(8, 4)), ignored))
    assert (incident.phase, incident.module) == ("loss", None)

    batch = torch.full((8, 4), NAN)
    assert incident_of(lambda: step(model, sgd(model), batch)).phase == "input"
    assert incident_of(lambda: model(batch)).phase == "input"

    def normalise():
        model(torch.zeros(4)).sum().backward()
        model[0].weight.grad /= model[0].weight.grad.norm()

    assert incident_of(normalise).phase == "clip"
    adam = torch.optim.Adam(model.parameters(), eps=0)
    incident = incident_of(lambda: step(model, adam, torch.zeros(8, 4)))
    assert (incident.phase, incident.step) == ("optimizer", 0)
    incident = incident_of(lambda: step(model, adam))
    assert (incident.phase, incident.module, incident.tensor) == ("state", "0", "0.weight")


def two_optimizers(model, batch):
    for optimizer in (model.first, model.second):
        step(model, optimizer, batch)


def with_a_closure(model, batch):
    def closure():
        model.zero_grad()
        (loss := model(batch).square().mean()).backward()
        return loss

    model.closing.step(closure)


def by_hand(model, batch):
    for _ in range(2):
        model(batch).sum().backward()
    for parameter in model.parameters():
        parameter.data -= 0.01 * parameter.grad


@pytest.mark.parametrize("one_step", [two_optimizers, with_a_closure, by_hand])
def test_steps_are_counted_as_a_monitor_counts_them(one_step):
    model = nn.Linear(4, 1)
    model.first, model.second = sgd(model), sgd(model)
    model.closing = torch.optim.LBFGS(model.parameters(), max_iter=3)
    batches = [torch.randn(8, 4)] * 3 + [torch.full((8, 4), NAN)]
    assert incident_of(lambda: [one_step(model, batch) for batch in batches]).step == 3


def test_buffers():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).eval())
    model[1].running_var[0] = -1
    incident = incident_of(lambda: model(torch.ones(8, 4)))
    assert (incident.phase, incident.tensor) == ("state", "1.running_var")

    def spoil():
        model[1].running_mean.div_(0)
        leaf(1.0).backward()

    assert incident_of(spoil).op == "div"


def test_a_forward_from_before_the_block_is_not_guessed():
    incident = incident_of(leaf(0.0).sqrt().backward)
    assert (incident.phase, incident.op, incident.lineno) == ("backward", None, None)
    assert "overflow" not in str(incident)


@pytest.mark.parametrize(
    "refuse", [lambda p: torch.multinomial(p, 1), lambda p: F.binary_cross_entropy(p, p.round())]
)
def test_it_raises_before_an_operation_that_would_assert_on_a_gpu(refuse):
    data = torch.tensor([NAN, 0.5])
    assert "which refuses it" in str(incident_of(lambda: refuse(data)))


def test_a_nan_weight_that_is_masked_afterwards_raises_nothing():
    weights, half = torch.tensor([1.0, NAN]), torch.full((2,), 0.5)
    with nancheck.detect_anomaly():
        losses = F.binary_cross_entropy(half, half, weights, reduction="none")
        assert losses[weights.isfinite()].item() == pytest.approx(0.693, abs=1e-3)


def test_a_placeholder_raises_nothing():
    with nancheck.detect_anomaly():
        padded = torch.cat([torch.full((2,), NAN), torch.ones(2)])
    assert padded.isnan().sum() == 2


def test_a_by_product_of_a_healthy_step_raises_nothing():
    with nancheck.detect_anomaly():
        statistic = torch.empty(0).mean()
        leaf(1.0).backward()
    assert statistic.isnan()


def test_a_masked_label():
    masked = lambda: leaf(1.0, 2.0).masked_fill(torch.tensor([True, False]), -INF)  # noqa: E731
    incident = incident_of(lambda: F.cross_entropy(masked(), torch.tensor(0)).backward())
    assert "a masked value counts in the result" in str(incident)


def attention(x, mask):
    with torch.autocast(here(), torch.float16):
        return F.scaled_dot_product_attention(x[None], x[None], x[None], mask)


def ctc(x):
    lengths = torch.tensor([4]), torch.tensor([5])
    labels = torch.tensor([[1, 2, 3, 1, 2]])
    return F.ctc_loss(x[:, None].log_softmax(-1), labels, *lengths, zero_infinity=True)


LABELS = torch.ones(4, 4).masked_fill(CAUSAL, NAN)


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize(
    "healthy",
    [
        lambda x: x.masked_fill(CAUSAL, -INF).softmax(-1),
        lambda x: (x + nn.Transformer.generate_square_subsequent_mask(4)).softmax(-1),
        lambda x: (x + (~CAUSAL).float().log()).softmax(-1),
        lambda x: attention(x, CAUSAL * torch.finfo().min),
        lambda x: attention(x, CAUSAL * -1e9),
        lambda x: x.masked_fill(CAUSAL, INF).amin(-1),
        lambda x: (x - LABELS.clone())[LABELS.isfinite()],
        lambda x: x * torch.where(x > 0, x.detach().log(), 0),
        lambda x: x * min(torch.tensor(INF).item(), 1),
        lambda x: x * torch.isclose(*[x.masked_fill(CAUSAL, -INF)] * 2),
        lambda x: torch.nested.as_nested_tensor([x, x[:2]], layout=torch.jagged).sin().values(),
        lambda x: (x + copy.deepcopy(torch.zeros(4, 4).masked_fill(CAUSAL, -INF))).softmax(-1),
        ctc,
    ],
)
def test_healthy_code_raises_nothing(healthy, grad):
    x = torch.randn(4, 4, requires_grad=grad)
    with nancheck.detect_anomaly():
        loss = healthy(x).sum()
        if grad:
            loss.backward()
    assert loss.isfinite()


def scaled_run(context, scaler, fused=False, last=None, steps=8):
    reseed()
    model = nn.Sequential(Net(1), last or nn.Identity())
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    with context:
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast(here(), torch.float16):
                loss = model(torch.randn(8, 4)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            float(nn.utils.clip_grad_norm_(model.parameters(), 1.0))
            scaler.step(optimizer)
            scaler.update()
    return model.state_dict(), scaler.get_scale(), torch.get_rng_state()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", [torch.amp.GradScaler, nancheck.GradScaler])
def test_a_scalers_skips_are_left_alone_and_no_result_changes(kind, fused):
    plain = scaled_run(contextlib.nullcontext(), kind(here(), 2.0**20), fused)
    traced = scaled_run(nancheck.detect_anomaly(), kind(here(), 2.0**20), fused)
    assert 2**12 < traced[1] < 2**19  # some steps were skipped, and some were not
    torch.testing.assert_close(traced, plain, rtol=0, atol=0)


def test_what_no_scale_cures_is_raised_under_a_scaler():
    root = Fn(lambda x: (x * 0).sqrt() + 1)
    with pytest.raises(nancheck.NonFiniteError, match=r"root at 0 in `1`.*step 0"):
        scaled_run(nancheck.detect_anomaly(), torch.amp.GradScaler(here(), 1.0), last=root)
    steep = Fn(lambda x: x.float() * 1e9)
    with pytest.raises(nancheck.NonFiniteError, match=r"(?s)step 2.*has fallen to 2\^-14"):
        scaled_run(nancheck.detect_anomaly(), torch.amp.GradScaler(here(), 2.0**-12), last=steep)


@torch.library.custom_op("anomaly_test::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return x @ x.mT


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_transformers_results_stay_bit_for_bit(mode, autocast):
    def run(context):
        reseed()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        with context, mode(), torch.autocast(here(), enabled=autocast):
            model.train(torch.is_grad_enabled())
            output = model(torch.randn(2, 4, 8), CAUSAL)
            if model.training:
                output.square().sum().backward()
            output = output, gram(output.detach().float())
        return output, [parameter.grad for parameter in model.parameters()], torch.rand(1)

    expected = run(contextlib.nullcontext())
    torch.testing.assert_close(run(nancheck.detect_anomaly()), expected, rtol=0, atol=0)


def test_random_numbers_stay_where_their_count_depends_on_a_mask():
    def run(context):
        reseed()
        with context:
            weights = F.rrelu(torch.randn(4, 4).masked_fill(CAUSAL, -INF), training=True).softmax(1)
        return weights, torch.rand(1)

    expected = run(contextlib.nullcontext())
    torch.testing.assert_close(run(nancheck.detect_anomaly()), expected, rtol=0, atol=0)


def test_inference_mode():
    model = nn.Sequential(nn.Linear(4, 4), Fn(lambda x: (x + 1e5).half()))
    with torch.inference_mode():
        incident = incident_of(lambda: model(torch.ones(1, 4)))
    assert (incident.module, incident.op) == ("1", "to_copy")


def test_a_compiled_model_runs_eagerly():
    model = Net()
    model.blocks[0].trap.armed = True
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert incident_of(lambda: compiled(torch.ones(8, 4))).module == "blocks.0.trap"


def test_beside_a_monitor():
    model = Net()
    with watch(model) as monitor:
        with nancheck.detect_anomaly():
            step(model, sgd(model))
        model.blocks[0].trap.armed = True
        step(model, sgd(model))
    assert where(monitor)[1:] == ("forward", "blocks.0.trap", "log")


def test_other_errors_pass_and_nothing_stays_on():
    with pytest.raises(RuntimeError, match="must match the size"), nancheck.detect_anomaly():
        torch.tensor([-1.0]).sqrt()
        torch.ones(2) + torch.ones(3)
    assert torch.tensor(100.0).exp() == INF


def test_a_caught_error_is_not_raised_again():
    with nancheck.detect_anomaly(), pytest.raises(nancheck.NonFiniteError):
        leaf(-1.0).sqrt().backward()


def test_a_fault_in_nancheck_costs_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(_faults, "_STRICT", False)
    monkeypatch.setattr(_anomaly._Detector, "_after", None)
    with nancheck.detect_anomaly():
        result = torch.tensor([1.0, -INF]).add_(1)
    assert result.tolist() == [2, -INF]
    assert "nancheck failed while tracing an operation" in caplog.text


def test_a_fault_in_nancheck_does_not_swallow_an_operations_error(monkeypatch):
    monkeypatch.setattr(_faults, "_STRICT", False)
    monkeypatch.setattr(_anomaly._Detector, "_origins_in", None)
    with pytest.raises(RuntimeError, match=r"^The size of tensor a"), nancheck.detect_anomaly():
        torch.ones(2) + torch.ones(3)


def test_one_object_serves_many_blocks_and_decorates():
    context = nancheck.detect_anomaly(check_nan=True)

    @context
    def descend(depth, value):
        return descend(depth - 1, value) if depth else leaf(value).sqrt().backward()

    for _ in range(2):
        with context:
            descend(1, 1.0)
        with pytest.raises(nancheck.NonFiniteError, match="sqrt"):
            descend(1, 0.0)
    assert torch.tensor(100.0).exp() == INF


def test_without_check_nan_it_is_torchs():
    context = nancheck.detect_anomaly(check_nan=False)
    assert not torch.is_anomaly_enabled()
    with context:
        assert torch.is_anomaly_enabled()
        leaf(-1.0).sqrt().backward()
    assert not torch.is_anomaly_enabled()
    with pytest.raises(TypeError, match="`check_nan` must be True or False; got a Linear"):
        nancheck.detect_anomaly(nn.Linear(1, 1))


def test_a_part_that_is_called_alone_has_its_name_in_the_whole():
    model = nn.ModuleDict({"decoder": nn.Sequential(nn.Identity(), Fn(torch.log))})
    assert incident_of(lambda: model["decoder"](leaf(-1.0))).module == "decoder.1"
    other = nn.Sequential(model["decoder"])
    assert incident_of(lambda: other[0](leaf(-1.0))).module == "1"


def test_state_that_the_loss_reads_is_no_input():
    model = nn.Sequential(nn.Linear(4, 4))
    model.register_buffer("centre", torch.full((4,), NAN))
    model.spare = nn.Parameter(torch.full((4, 4), NAN))
    incident = incident_of(lambda: (model(torch.ones(4)) - model.centre).sum().backward())
    assert (incident.phase, incident.tensor) == ("state", "centre")
    incident = incident_of(lambda: F.linear(torch.ones(4), model.spare).sum().backward())
    assert (incident.phase, incident.tensor) == ("state", "spare")
    bare = nn.Parameter(torch.tensor(NAN))
    assert incident_of(lambda: (bare * 2).backward()).phase == "state"


def test_a_refusal_in_python_comes_with_the_origin(caplog):
    with pytest.raises(ValueError, match="Expected parameter loc"), nancheck.detect_anomaly():
        torch.distributions.Normal(leaf(-1.0, 1.0).sqrt(), 1.0, validate_args=True)
    assert "root of a negative number in `sqrt`" in caplog.text


@pytest.mark.parametrize("phase", ["input", "state"])
def test_a_bad_row_is_blamed_at_the_step_that_draws_it(phase):
    table = nn.Embedding(4, 4).requires_grad_(False)
    table.weight[2, 0] = NAN
    model, data = nn.Linear(4, 1), table.weight.clone()
    optimizer, draw = sgd(model), table if phase == "state" else data.__getitem__
    rows = torch.arange(4)[:, None]
    incident = incident_of(lambda: [step(model, optimizer, draw(row)) for row in rows])
    assert (incident.phase, incident.step) == (phase, 2)


class Reenters(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, differentiate):
        ctx.differentiate = differentiate
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.differentiate()
        return gradient, None


@pytest.mark.parametrize("depth", [0, 61])
def test_a_derivative_on_one_of_autograds_threads(depth):
    """A GPU's work goes there after inference_mode(False), and any work beyond 60 nested passes."""

    def run():
        differentiate = partial(torch.autograd.grad, (x := leaf(0.0)).sqrt(), x)
        for _ in range(depth):
            differentiate = Reenters.apply(leaf(1.0), differentiate).backward
        with torch.inference_mode(False):
            differentiate()

    incident = incident_of(run)
    assert (incident.phase, incident.op) == ("backward", "sqrt")
    assert incident.lineno == run.__code__.co_firstlineno + 1
