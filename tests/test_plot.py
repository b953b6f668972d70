"""nancheck plot draws what was saved, and says why it cannot read a file."""

import json
import runpy
import sys
from argparse import ArgumentParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from loops import Net, sgd, step, watch

from nancheck import _plot

ROOT = Path(__file__).parents[1]
# Every later release must open this file. Add a sample for a new version, and never change one.
SAMPLE = ROOT / "tests/samples/history-1.json"


def plot(*arguments):
    parser = ArgumentParser()
    _plot.add_arguments(parser)
    return _plot.main(parser.parse_args(list(map(str, arguments))))


def texts(svg):
    return [element.text for element in ElementTree.parse(svg).iterfind(".//{*}text")]


def changed(**changes):
    return json.dumps(json.loads(SAMPLE.read_text()) | changes)


def test_the_first_format_still_opens():
    history = _plot.read_run(SAMPLE)
    assert history.grad_norm.steps == [0, 1, 2, 3, 4, 5, 6, 7, 9]
    assert history.loss_scale.values == [256] * 9 + [128]
    assert history.skipped == history.nonfinite == [mark.step for mark in history.incidents] == [8]
    assert history.headroom["blocks.0.trap"].values[2] == 0


def test_what_is_drawn_is_what_was_saved():
    model = Net(depth=1)
    optimizer, monitor = sgd(model), watch(model)
    totals = []
    for _ in range(10):
        step(model, optimizer)
        totals.append(monitor.metrics()["grad_2.0_norm_total"])
    monitor.save("healthy.json")
    runs = [_plot.Run("run", _plot.read_run(path)) for path in (Path("healthy.json"), SAMPLE)]
    healthy, broken, _, _, no_scale, scale, first_map, second_map, _ = _plot.draw(runs).axes

    assert healthy.lines[0].get_ydata() == pytest.approx(totals)
    assert (healthy.get_yscale(), healthy.get_ylim()) == ("log", broken.get_ylim())
    assert np.isnan(broken.lines[0].get_ydata()).nonzero()[0].tolist() == [8]
    assert [text.get_text() for text in no_scale.texts] == ["no loss scaler"]
    assert scale.lines[0].get_ydata()[-1] == 128
    for axes, marked in ((healthy, []), (broken, [8]), (scale, [8]), (second_map, [8])):
        assert [x.get_xdata()[0] for x in axes.lines if x.get_label() == "incident"] == marked
    modules = [label.get_text() for label in first_map.get_yticklabels()]
    spoiled = second_map.collections[0].get_array()[:, 8] < 1
    assert np.array(modules)[spoiled][0] == "blocks.0.norm"
    assert not spoiled[modules.index("blocks.0.linear")]
    assert modules[-1] == "(model)"


def test_marks_that_are_too_many_to_draw_still_span_the_run():
    history = _plot.read_run(SAMPLE)
    history.incidents[:] = [history.incidents[0]._replace(step=step) for step in range(1000)]
    lines = _plot.draw([_plot.Run("run", history)]).axes[0].lines
    marked = [line.get_xdata()[0] for line in lines if line.get_label() == "incident"]
    assert len(marked) <= 64 and marked[0] == 0 and marked[-1] > 980


def test_incident_folders_and_their_directory():
    model = Net(depth=2)
    optimizer = sgd(model)
    watch(model, on_incident="skip", directory="reports")
    for number in range(6):
        model.blocks[0].trap.armed, model.blocks[1].trap.armed = number == 2, number == 4
        step(model, optimizer)
    first, second = sorted(Path("reports").iterdir())
    for path, marked in ((first, [2]), (first / "report.txt", [2]), (Path("reports"), [2, 4])):
        history = _plot.read_run(path)
        assert [mark.step for mark in history.incidents] == marked
        assert history.nonfinite == marked
    assert plot(first, second, "-o", "pictures/both.png") == 0
    assert Path("pictures/both.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("steps", [0, 1])
def test_a_run_alone_that_lacks_most_curves(steps):
    model = torch.nn.Linear(2, 1)
    with watch(model) as monitor:
        for _ in range(steps):
            (0 * model(torch.ones(1, 2)).sum()).backward()
    monitor.save("run.json")
    assert plot("run.json", "-o", "run.svg") == 0
    assert {"no loss scaler", "all zero" if steps else "no ranges"} <= set(texts("run.svg"))


def test_odd_names_stay_text_and_odd_values_are_drawn():
    points = {"steps": [0, 1, 2, 2**40], "values": [0, 1e308, "nan", -1e308]}
    name = "$\\frac{$ <b>\x1b"
    Path("$a^$.json").write_text(changed(headroom={name: points}, loss=points, grad_norm=points))
    watch(Net()).save("empty.json")
    assert plot("$a^$.json", "empty.json", "-o", "odd.svg") == 0
    assert {"$\\frac{$ <b>\\x1b", "$a^$", "no ranges"} <= set(texts("odd.svg"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (SAMPLE.read_text()[:400], "it is cut short"),
        ("", "it is empty"),
        ("step,loss\n0,1.5\n", "it is not JSON"),
        (b"PK\x03\x04\x80\x81", "it is not JSON"),
        ("[" * 100_000, "nancheck did not write it"),
        ('{"loss": []}', "it is JSON, but not a nancheck history"),
        (changed(format="nancheck incident"), "it is a nancheck incident, but not"),
        (changed(version=2), "a newer nancheck wrote it, in version 2"),
        (changed(version="1"), "`version` must be an integer"),
        (changed(loss=None), "in `loss`, expected an object; got None"),
        (changed(loss={"steps": [0], "values": []}), "1 steps but 0 values"),
        (changed(loss={"steps": [1, 0], "values": [1, 1]}), "the steps must rise"),
        (changed(headroom={"a": {"steps": [0], "values": ["1,5"]}}), "in `a`, in `values`"),
        (changed(incidents=[{"step": 1}]), "`text` is missing"),
        (changed(skipped=[10**30]), "a step must be from 0"),
    ],
    ids=lambda value: value[:20] if len(value) < 60 else "",
)
def test_a_bad_file_is_named_with_its_cause(content, cause, capsys):
    Path("run.json").write_bytes(content if isinstance(content, bytes) else content.encode())
    assert plot(SAMPLE, "run.json") == 2
    message = capsys.readouterr().err
    assert message.startswith("nancheck plot: cannot read run.json: ")
    assert cause in message
    assert not Path("nancheck.png").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_or_a_later_release_added_to(encoding):
    text = json.dumps(json.loads(changed(something_new=1)), indent=2, sort_keys=True)
    Path("run.json").write_text(text, encoding, newline="\r\n")
    assert _plot.read_run(Path("run.json")) == _plot.read_run(SAMPLE)


def test_the_text_that_is_searched_for_each_module_is_bounded():
    headroom = {f"m{n}": {"steps": [0], "values": [n + 1]} for n in range(100)}
    incidents = [{"step": 0, "text": f"error: in `m98` {'.' * 1000} `m99`"}]
    Path("run.json").write_text(changed(headroom=headroom, incidents=incidents))
    modules = _plot._tightest([_plot.read_run(Path("run.json"))])
    assert modules == [*list(headroom)[:23], "m98"]


def test_other_refusals(capsys, monkeypatch):
    def refusal(*arguments):
        assert plot(*arguments) == 2
        return capsys.readouterr().err

    assert "No such file" in refusal("missing.json")
    assert "neither it nor an incident in it has a history.json" in refusal(".")
    assert "must end in one of" in refusal(SAMPLE, "-o", "run.json")
    assert "at most 8 runs" in refusal(*[SAMPLE] * 9)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "pip install matplotlib" in refusal(SAMPLE)


@pytest.mark.slow
def test_the_tutorial_draws_its_broken_run_against_its_healthy_one(monkeypatch):
    tutorial = runpy.run_path(str(ROOT / "examples/unstable_resnet.py"))
    whole, image = tutorial["resnet18"], tutorial["augmented_noise"]

    def first_half(classes):
        model = whole(classes)
        model.layer3 = model.layer4 = torch.nn.Identity()
        model.fc = torch.nn.Linear(128, classes)
        return model

    # Less of the model and of each image, since float16 convolutions are slow on a CPU.
    tutorial["main"].__globals__.update(
        resnet18=first_half, augmented_noise=lambda: image()[:, :16, :16]
    )
    monkeypatch.setattr(sys, "argv", ["", "--steps", "1", "--scale", "4", "--plot", "runs.svg"])
    with pytest.raises(SystemExit) as end:
        tutorial["main"]()
    assert end.value.code == 0
    drawn = texts("runs.svg")
    assert {"healthy", "no incident", "broken", "layer2.1.relu", "incident"} <= set(drawn)
    assert any("float16 overflow in `layer2.1.relu`" in text for text in drawn)


def test_narrow_and_large_ranges_get_readable_labels():
    history = _plot.read_run(SAMPLE)
    history.grad_norm.values[:] = np.linspace(0.7, 5, len(history.grad_norm.values))
    history.loss_scale.values[:] = [2.0**24] * 9 + [2.0**16]
    figure = _plot.draw([_plot.Run("run", history)])
    figure.draw_without_rendering()

    def labels(axes):
        low, high = axes.get_ylim()
        return [t.get_text() for t in axes.get_yticklabels() if low <= t.get_position()[1] <= high]

    assert labels(figure.axes[0]) == ["1", "3"]
    assert labels(figure.axes[2])[-1].startswith("2^2")
