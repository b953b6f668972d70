"""The report's text, and where it goes."""
# ruff: noqa: E501

import logging
import os
import pickle
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from loops import NAN, Fn, Net, here, sgd, step, watch
from torch import nn

import nancheck

pytestmark = pytest.mark.usefixtures("device")


class Grow(nn.Module):
    def forward(self, x):
        return torch.exp(x)


def test_the_whole_text():
    grow = Grow()
    model = nn.Sequential(nn.Linear(1, 1, bias=False), grow, grow, nn.BatchNorm1d(1)).half()
    nn.init.ones_(model[0].weight)
    optimizer = sgd(model)
    nancheck.install(model, directory=None, start_step=12)
    with pytest.raises(nancheck.NonFiniteError) as caught:
        for batch in ([0.0, 1.0, 0.5, 1.0], [0.0, 3.0, 0.0, 2.5]):
            model(torch.tensor(batch).half()[:, None]).sum().backward()
        optimizer.step()
    line = Grow.forward.__code__.co_firstlineno + 1
    assert (caught.value.incident.filename, caught.value.incident.lineno) == (__file__, line)
    assert (
        str(caught.value)
        == f"""\
error: float16 overflow in `1` (Grow, second call), forward, step 12, micro-batch 2 of 2
  --> {__file__}:{line}
   |     return torch.exp(x)
   = note: `exp` took [1 to 20.1], and returned 2 inf; float16 ends at 65504 = exp(11.09)
   = note: samples 1 and 3 of the batch (dimension 0) are affected
   = note: it reached the loss (NaN), 2 of 3 gradients and 2 buffers (restored); no weight was changed
   = note: values seen during the step:
             output of `0`  0 to 3
             output of `1`  1 to 20.1
             output of `1`  2.72 with 2 inf
   = help: compute `exp` in float32 and keep its result in float32, or keep its input at or below 11"""
    )


def test_no_samples_are_named_when_the_batch_is_not_first():
    model, batch = nn.Sequential(nn.LSTM(4, 4), Fn(lambda pair: pair[0])), torch.randn(8, 2, 4)
    batch[5, 1, 0] = NAN
    with watch(model) as monitor:
        step(model, sgd(model), batch)
    assert monitor.incidents[0].phase == "input"
    assert "affected" not in str(monitor.incidents[0])


def test_names_stay_text():
    model = nn.Sequential()
    model.add_module("a\n\x1b[2J%s{}\ud800", Grow())
    model.add_module("head", nn.Linear(4, 1))
    with watch(model, directory="reports") as monitor:
        step(model, sgd(model), torch.full((8, 4), 100.0))
    (incident,) = monitor.incidents
    assert incident.module == "a\n\x1b[2J%s{}\ud800"
    assert r"in `a\n\x1b[2J%s{}\ud800` (Grow)" in str(incident).splitlines()[0]
    assert next(Path("reports").glob("*/report.txt")).read_text() == f"{incident}\n"


def test_the_error_crosses_to_another_process():
    model = Net()
    nancheck.install(model, directory=None)
    with pytest.raises(nancheck.NonFiniteError) as caught:
        step(model, sgd(model), torch.full((8, 4), NAN))
    data = pickle.dumps(caught.value)
    error = pickle.loads(data)
    assert (error.incident, str(error)) == (caught.value.incident, str(caught.value))
    assert len(data) < len(str(error)) + 1000  # so it holds no tensor and no model


def test_the_folder_appears_only_with_an_incident_and_where_install_was_called(monkeypatch):
    model, start = Net(), Path.cwd()
    optimizer = sgd(model)
    nancheck.install(model, on_incident="warn")
    step(model, optimizer)
    assert not list(start.iterdir())
    (start / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    step(model, optimizer, torch.full((8, 4), NAN))
    (folder,) = (start / "nancheck-reports").iterdir()
    assert "step1-rank0" in folder.name
    assert {path.name for path in folder.iterdir()} == {
        "report.txt",
        "incident.json",
        "history.json",
    }


def test_a_folder_that_cannot_be_written_hides_nothing(caplog):
    Path("file").touch()
    model = Net()
    nancheck.install(model, directory="file/reports")
    with pytest.raises(nancheck.NonFiniteError):
        step(model, sgd(model), torch.full((8, 4), NAN))
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert "could not save its report" in caplog.text


@pytest.mark.parametrize(
    ("setup", "coloured"),
    [("", True), ("logging.basicConfig()", False), ("os.environ['NO_COLOR'] = '1'", False)],
)
@pytest.mark.cpu_only
@pytest.mark.slow
def test_colour_only_on_the_way_to_a_terminal(setup, coloured):
    script = f"""
import logging, os, torch, nancheck
{setup}
nancheck.install(model := torch.nn.Tanh(), on_incident="warn", directory=None)
model(torch.tensor([torch.nan]))
"""
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    subprocess.run([sys.executable, "-c", script], stderr=theirs, env=environment, check=True)
    shown = os.read(ours, 65536)
    os.close(ours)
    os.close(theirs)
    assert b"non-finite input" in shown
    assert (b"\x1b[" in shown) == coloured


@pytest.mark.parametrize("first", ["applied", "undone", "skipped", "no gradients", "a step ago"])
def test_it_says_whether_an_earlier_update_of_the_step_stays(first):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    early, late = sgd(model[0]), sgd(model[1])
    scaler = torch.amp.GradScaler(here())
    monitor = watch(model, on_incident="skip")

    def backward(part, slope, scale=lambda loss: loss):
        loss = model(torch.ones(2, 4)).mean()
        scale(loss + (model[1].bias * 0 + slope).sqrt().sum()).backward(inputs=[*part.parameters()])

    if first == "a step ago":
        step(model, late)
        model.zero_grad()
    before = [parameter.clone() for parameter in model.parameters()]
    if first == "skipped":
        backward(model[0], 1, scaler.scale)
        model[0].bias.grad.fill_(torch.inf)
        scaler.step(early)
    elif first != "a step ago":
        if first != "no gradients":
            backward(*((model, 0) if first == "undone" else (model[0], 1)))
        early.step()
    if first != "undone":
        backward(model[1], 0)
    late.step()

    unchanged = all(map(torch.equal, before, model.parameters()))
    assert unchanged == (first != "applied")
    words = "no weight was changed" if unchanged else "but earlier ones of the step were"
    assert words in str(monitor.incidents[0])
