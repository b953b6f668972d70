"""Metrics, the summary and the history say what torch itself would."""

import gc
import json
import math
import runpy
import sys
import weakref
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from loops import INF, NAN, Fn, Net, here, sgd, step, watch
from torch import nn

import nancheck
from nancheck._measures.series import Curve, Grid

pytestmark = pytest.mark.usefixtures("device")

ROOT = Path(__file__).parents[1]


def norms_of(monitor):
    metrics = monitor.metrics()
    return {
        key: metrics[key]
        for key in metrics
        if key.startswith(("grad_2.0_norm/", "grad_2.0_norm_t"))
    }


def expected_norms(model, scale=1.0):
    from lightning.pytorch.utilities import grad_norm

    norms = {key: float(value) / scale for key, value in grad_norm(model, 2).items()}
    return pytest.approx(norms, rel=1e-4, abs=1e-12)


def names(monitor, kind="absmax"):
    return {key.partition("/")[2] for key in monitor.metrics() if key.startswith(f"{kind}/")}


def saved(monitor):
    monitor.save("history.json")
    return json.loads(Path("history.json").read_text(), parse_constant=pytest.fail)


def test_gradient_norms_are_lightnings(backend):
    model = Net()
    model.blocks[0].linear.bias.requires_grad_(False)
    model.blocks[2].linear.weight = model.blocks[1].linear.weight
    optimizer, monitor = sgd(model), watch(model)
    for _ in range(3):
        step(model, optimizer)
        assert norms_of(monitor) == expected_norms(model)
    assert {type(value) for value in monitor.metrics().values()} == {float}


@pytest.mark.parametrize("scaler_class", [torch.amp.GradScaler, nancheck.GradScaler])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale", [False, True])
def test_norms_are_unscaled_and_of_all_micro_batches(scaler_class, fused, unscale):
    model, scaler = Net(), scaler_class(here(), init_scale=512)
    optimizer, monitor = torch.optim.AdamW(model.parameters(), fused=fused), watch(model)
    losses = [model(torch.randn(8, 4)).square().mean() / 3 for _ in range(3)]
    for loss in losses:
        scaler.scale(loss).backward()
    expected = expected_norms(model, 512)
    if unscale:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert norms_of(monitor) == expected
    assert monitor.metrics()["loss_scale"] == 512
    assert saved(monitor)["loss"]["values"] == [pytest.approx(sum(losses).item())]


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nancheck.clip_grad_norm_])
def test_the_norm_before_clipping(clip):
    model = Net()
    optimizer, monitor = sgd(model), watch(model)
    model(torch.randn(8, 4)).square().mean().backward()
    before = clip(model.parameters(), 0.01).item()
    optimizer.step()
    assert norms_of(monitor) == expected_norms(model)
    assert monitor.metrics()["grad_2.0_norm_before_clipping"] == pytest.approx(before)
    assert saved(monitor)["grad_norm"]["values"] == [pytest.approx(before)]


def test_several_optimizers_and_another_models_parameters():
    model, other = Net(), nn.Linear(1, 1)
    head = torch.optim.SGD([*other.parameters(), *model.head.parameters()], 0.1)
    optimizers, monitor = [sgd(model.blocks), head], watch(model)
    for _ in range(2):
        model.zero_grad()
        other(model(torch.randn(8, 4))).square().mean().backward()
        before = nn.utils.clip_grad_norm_(model.parameters(), 0.01).item()
        for optimizer in optimizers:
            optimizer.step()
        assert norms_of(monitor) == expected_norms(model)
    assert monitor.metrics()["grad_2.0_norm_before_clipping"] == pytest.approx(before)


def test_only_this_steps_clips_of_this_model_are_undone():
    model, other = Net(), nn.Linear(1, 1)
    optimizer, monitor = sgd(model), watch(model)
    other(model(torch.randn(8, 4))).square().mean().backward()
    nn.utils.clip_grad_norm_(other.parameters(), 1e-4)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    before = norm.item()
    norm.mul_(100)
    optimizer.step()
    assert monitor.metrics()["grad_2.0_norm_before_clipping"] == pytest.approx(before)
    step(model, optimizer)
    assert "grad_2.0_norm_before_clipping" not in monitor.metrics()


@pytest.mark.parametrize("value", [NAN, INF])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_skipped_step_counts_once_and_has_no_finite_norm(value, scaled):
    model, spoil = Net(), [1.0]
    model.head.weight.register_hook(lambda gradient: gradient * spoil[0])
    optimizer, monitor = sgd(model), watch(model, on_incident="skip")
    scaler = torch.amp.GradScaler(here()) if scaled else None
    for spoil[0] in (1.0, value, 1.0, value):
        step(model, optimizer, scaler=scaler)
    metrics, history = monitor.metrics(), saved(monitor)
    assert str(metrics["grad_2.0_norm_total"]) == str(metrics["grad_2.0_norm/head.weight"])
    assert str(metrics["grad_2.0_norm_total"]) == str(value)
    assert math.isfinite(metrics["grad_2.0_norm/head.bias"])
    assert metrics["skipped_steps"] == 2
    assert history["skipped"] == history["nonfinite"] == [1, 3]
    assert history["grad_norm"]["steps"] == [0, 2]


def test_ranges_are_those_of_the_latest_record_of_each_module():
    model, seen = Net(), {}
    for name, module in model.named_modules():
        module.register_forward_hook(lambda m, i, out, name=name: seen[-1].update({name: out}))
    optimizer, monitor, seen = sgd(model), watch(model, every=3), []
    for _ in range(5):
        seen.append({})
        with torch.autocast(here(), torch.float16):
            step(model, optimizer)
    metrics = monitor.metrics()
    for name, key, number in [
        ("", "__root__", 4),
        ("blocks.1", "blocks.1", 4),
        ("head", "head", 3),
    ]:
        output = seen[number][name]
        assert metrics[f"absmax/{key}"] == output.abs().max().item()
        room = torch.finfo(output.dtype).max / output.abs().max().item()
        assert metrics[f"headroom/{key}"] == pytest.approx(room)


def test_the_tightest_of_a_modules_calls_and_outputs_counts():
    inner = Fn(lambda x: (x * 1e6, x.half(), torch.ones(1, dtype=torch.int64), x[:0].half()))
    model = Fn(lambda x: [inner(x * 100), inner(x)][1])
    model.inner = inner
    monitor = watch(model)
    model(torch.ones(2))
    assert (monitor.metrics()["absmax/inner"], monitor.metrics()["headroom/inner"]) == (100, 655.04)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_masks_and_overflows_in_the_headroom(dtype):
    model, limit = Fn(torch.clone), torch.finfo(dtype).max
    monitor = watch(model)

    def measure(*values):
        model(torch.tensor(values, dtype=dtype))
        return monitor.metrics()["absmax/__root__"], monitor.metrics()["headroom/__root__"]

    assert measure(2, -limit) == measure(2, -INF) == measure(2, -1)
    assert measure(-limit) == measure(0) == (0, torch.finfo(torch.float32).max)
    assert measure(2, INF) == (INF, 0)
    assert measure(limit, -limit) == (limit, 1)


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("median", [1e-2, 1e-6, 1e-7, 3e-8, 1e-9])
def test_the_share_lost_to_underflow_leaves_out_true_zeros(backend, median, relu):
    exact = median * (2 * torch.randn(20_000)).exp() * (torch.randn(20_000) > 0 if relu else 1)
    truth = ((exact != 0) & (exact.half() == 0)).float().mean().item()
    model = Fn(lambda x: (x * weight).half())
    weight = model.weight = nn.Parameter(torch.ones(()))
    optimizer, monitor = sgd(model), watch(model)
    model(exact).float().backward(exact)
    optimizer.step()
    # Once nearly everything else is lost, true zeros cannot be told apart.
    highest = 1.0 if relu and truth > 0.4 else truth + 0.12
    for key in ("underflow", "grad_underflow"):
        assert (
            0.7 * truth - 0.001
            <= monitor.metrics()[f"{key}/__root__"]
            <= min(highest, 3 * truth + 0.001)
        )


@pytest.mark.parametrize("include", ["block", r"blocks\..*", "blocks", "head.weight", None])
def test_patterns_that_leave_nothing_are_pointed_out(include, caplog):
    model = Net()
    monitor = watch(model, include=include)
    step(model, sgd(model))
    is_empty = not any("/" in key for key in monitor.metrics())
    assert ("leave no module" in caplog.text) == is_empty == (include in ("block", r"blocks\..*"))


def test_include_and_exclude():
    model = Net()
    monitor = watch(model, include="blocks.[01]", exclude=["*.norm", "*.trap"])
    step(model, sgd(model))
    wanted = {f"blocks.{n}{part}" for n in (0, 1) for part in ("", ".linear", ".drop")}
    assert names(monitor) == set(saved(monitor)["headroom"]) == wanted
    assert {line.split()[0] for line in str(monitor.summary()).splitlines()[2:]} == wanted
    assert {name.rpartition(".")[0] for name in names(monitor, "grad_2.0_norm")} == {
        "blocks.0.linear",
        "blocks.1.linear",
    }
    total = nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()
    assert norms_of(monitor)["grad_2.0_norm_total"] == pytest.approx(total, rel=1e-4)


def test_a_compiled_model_shows_its_blocks():
    model = Net()
    compiled = torch.compile(model, backend="aot_eager")
    optimizer, monitor = sgd(model), watch(compiled)
    for _ in range(2):
        step(compiled, optimizer)
    assert names(monitor) == {"__root__", "blocks.0", "blocks.1", "blocks.2"}
    assert norms_of(monitor) == expected_norms(model)


def test_a_replaced_module_is_measured_under_its_name():
    model = nn.Sequential(Fn(lambda x: x), Fn(lambda x: x))
    monitor = watch(model, every=1)
    for factor in range(1, 20):
        model[factor % 2] = Fn(lambda x, factor=factor: torch.full_like(x, factor))
        model(torch.ones(1))
        assert monitor.metrics()[f"absmax/{factor % 2}"] == factor


def test_a_renamed_module_is_measured_under_its_new_name():
    model = nn.Sequential(nn.Linear(4, 1))
    optimizer, monitor = sgd(model), watch(model, every=1)
    step(model, optimizer)
    model.head = model.pop(0)
    step(model, optimizer)
    assert "head" in names(monitor)
    assert names(monitor, "grad_2.0_norm") == {"head.weight", "head.bias"}


def test_before_the_first_step_and_after_close():
    model = Net()
    monitor, alive = watch(model), weakref.ref(model)
    assert monitor.metrics() == {"skipped_steps": 0.0}
    assert "Nothing" in str(monitor.summary())
    assert saved(monitor)["headroom"] == {}
    step(model, sgd(model))
    before = monitor.metrics(), str(monitor.summary()), saved(monitor)
    del model
    assert alive() is None
    monitor.close()
    assert (monitor.metrics(), str(monitor.summary()), saved(monitor)) == before


def test_where_nothing_trains_calls_are_counted():
    model = Net().eval()
    monitor = watch(model, every=3)
    with torch.inference_mode():
        for number in range(6):
            model.blocks[1].trap.armed = number == 4
            model(torch.randn(8, 4)).cpu()  # on a GPU, the next call judges one that has finished
    history = saved(monitor)
    assert not norms_of(monitor)
    assert (history["unit"], history["headroom"]["head"]["steps"]) == ("call", [0, 3])
    assert [mark["step"] for mark in history["incidents"]] == [4]


def test_validation_neither_clears_nor_adds_steps():
    model = Net()
    optimizer, monitor = sgd(model), watch(model, start_step=50)
    for _ in range(3):
        for _ in range(4):
            torch.no_grad()(model)(torch.randn(8, 4))
        step(model, optimizer)
    torch.no_grad()(model)(torch.randn(8, 4))
    history = saved(monitor)
    assert norms_of(monitor) == expected_norms(model)
    assert (history["unit"], history["grad_norm"]["steps"]) == ("step", [50, 51, 52])
    assert history["headroom"]["blocks.0"]["steps"] == [50, 51, 52, 53]


class Cells(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text)


def test_the_summary_in_a_terminal_and_a_notebook():
    model = nn.Sequential()
    model.add_module("wide", Fn(lambda x: x * 1e9))
    model.add_module("<b>tight", Fn(lambda x: (x / 1e6).half()))
    model.add_module("loose", Fn(lambda x: x / 1000))
    monitor = watch(model, include=["wide", "*tight", "loose"])
    model(torch.tensor([-1.0, 2.0]))
    summary = monitor.summary()
    assert str(summary) == repr(summary)
    assert str(summary).splitlines() == [
        "call 0",
        "module    type  dtype       min    max  absmax  headroom  underflow  grad underflow  call",
        "<b>tight  Fn    float16   -1000   2000    2000     32.8x         0%               -     0",
        "loose     Fn    float16      -1      2       2    32752x         0%               -     0",
        "wide      Fn    float32  -1e+09  2e+09   2e+09    2e+29x         0%               -     0",
    ]
    page = Cells(summary._repr_html_())
    assert page.tags == {"p", "table", "thead", "tbody", "tr", "th", "td"}
    assert page.texts.index("<b>tight") < page.texts.index("loose") < page.texts.index("wide")


def test_a_long_history_is_thinned_evenly_and_keeps_its_extremes():
    highs, lows, grid = Curve(), Curve(keeps_lowest=True), Grid()
    values = np.random.default_rng(0).uniform(1, 2, 100_000)
    values[[17, 31_337]], values[4242] = 50, 0.5
    for number, value in enumerate(values.tolist()):
        highs.put(number, value)
        lows.put(number, value)
    for first in range(0, len(values), 1000):
        grid.put(list(range(first, first + 1000)), np.array([0]), values[first:][:1000, None])
    assert [s for s, v in zip(highs.steps, highs.values, strict=True) if v == 50] == [17, 31_337]
    assert lows.steps[np.argmin(lows.values)] == 4242
    assert list(highs.steps[-1000:]) == list(range(99_000, 100_000))
    assert len(highs.steps) <= Curve.CAPACITY and np.diff(highs.steps).max() < 128
    steps, fills = grid.column(0)
    assert steps[fills == 50].tolist() == [0, 31_337 // 512 * 512]
    assert len(steps) <= Grid.CAPACITY and np.diff(steps).max() <= 512


def test_memory_stays_flat_once_the_history_is_full(monkeypatch):
    monkeypatch.setattr(Curve, "CAPACITY", 64)
    monkeypatch.setattr(Grid, "CAPACITY", 64)
    model = nn.Sequential(nn.Linear(4, 1))
    optimizer, monitor = sgd(model), watch(model, every=64)

    def held_after(steps):
        for _ in range(steps):
            step(model, optimizer)
        found, pending = {}, [monitor._measures]
        while pending:
            item = pending.pop()
            assert not isinstance(item, torch.Tensor | nn.Module)
            if id(item) not in found and not callable(item):
                found[id(item)] = item
                pending += [*gc.get_referents(item), getattr(item, "base", None)]
        return sum(map(sys.getsizeof, found.values()))

    early, late = held_after(256), held_after(512)
    assert 0 < late < early + 2000


def test_save_makes_folders_and_refuses_what_is_no_file():
    monitor = watch(Net())
    monitor.save(Path("a/b/run.json"))
    assert [path.name for path in Path("a/b").iterdir()] == ["run.json"]
    with pytest.raises(IsADirectoryError, match="must name a file; got the folder 'a'"):
        monitor.save("a")
    with pytest.raises(TypeError, match="must be a path; got 3"):
        monitor.save(3)


def test_tensorboard_gets_every_metric(capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    metrics = runpy.run_path(str(ROOT / "examples/tensorboard_metrics.py"))["monitor"].metrics()
    events = EventAccumulator("runs/nancheck").Reload()
    assert {
        tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]
    } == pytest.approx(metrics)
    assert [event.step for event in events.Scalars("grad_2.0_norm_total")] == list(range(50))
    assert {"loss_scale", "headroom/0", "grad_underflow/2"} <= set(metrics)
    assert "headroom" in capsys.readouterr().out
