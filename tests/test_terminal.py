"""What nancheck prints cannot drive a terminal, and a stream that fails costs one line at most."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from loops import NAN, sgd, step, watch
from torch import nn

import nancheck
from nancheck._cli import main
from nancheck.integrations._underflow_overflow import DebugUnderflowOverflow

SAMPLES = Path(__file__).parent / "samples"
ODD = "a\x1b[2Jb\x9bc\rd\u202ee"
SHOWN = r"a\x1b[2Jb\x9bc\rd\u202ee"
needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no /dev/full")


def assert_escaped(text):
    assert SHOWN in text
    assert text.replace("\n", "").isprintable()


def odd_model():
    layer = type(ODD, (nn.Linear,), {})(4, 4)
    layer.register_parameter(ODD, nn.Parameter(torch.ones(1)))
    model = nn.Sequential()
    model.add_module(ODD, layer)
    return model


def test_names_in_reports_tables_and_pictures(capsys):
    model = odd_model()
    assert_escaped(str(nancheck.audit(model, lambda: model(torch.ones(2, 4)))))
    with watch(model, directory=ODD, save_tensors=True) as monitor:
        step(model, optimizer := sgd(model))
        assert_escaped(str(monitor.summary()))
        step(model, optimizer, torch.full((2, 4), 3e38))
    assert_escaped("\n".join(map(str, monitor.incidents)))
    with pytest.raises(ValueError, match="not the model") as refusal:
        nancheck.replay(min(Path(ODD).iterdir()), nn.Linear(4, 4))
    assert_escaped(str(refusal.value))
    assert main(["show", ODD, ODD]) == main(["plot", ODD, "-o", f"{ODD}.svg"]) == 0
    assert_escaped(capsys.readouterr().out)
    assert_escaped(Path(f"{ODD}.svg").read_text())


def test_names_in_warnings():
    model = odd_model().half()
    nn.init.constant_(model[0].bias, 6e4)
    with watch(model) as monitor, torch.no_grad():
        model(torch.ones(2, 4).half())
    assert_escaped("\n".join(monitor.warnings))


def test_names_in_the_underflow_debugger(capsys, caplog):
    Path(ODD).touch()
    DebugUnderflowOverflow(model := odd_model(), log_dir=ODD)
    with pytest.raises(ValueError, match="inf/nan detected"):
        model(torch.full((2, 4), NAN))
    assert_escaped(capsys.readouterr().out)
    assert_escaped(caplog.messages[0])


def test_the_content_of_a_report(capsys):
    document = json.loads((SAMPLES / "incident-1/incident.json").read_text())
    Path("incident.json").write_text(json.dumps(document | {"report": ODD}))
    assert main(["show", "."]) == 0
    assert_escaped(capsys.readouterr().out)


@pytest.mark.parametrize(
    "words", [[ODD], ["info", ODD], ["show", ODD], ["plot", ODD], ["run", ODD], ["run", f"--{ODD}"]]
)
def test_arguments(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(words))
    assert_escaped(capsys.readouterr().err)


def command(words, unbuffered="", **streams):
    environment = {**os.environ, "PYTHONUNBUFFERED": unbuffered}
    words = [sys.executable, "-m", "nancheck", *words]
    done = subprocess.run(words, env=environment, stderr=subprocess.PIPE, text=True, **streams)
    return done.returncode, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_is_no_news(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        assert command(["show", SAMPLES / "0.1.0"], unbuffered, stdout=pipe) == (2, "")


@pytest.mark.slow
@needs_full_device
@pytest.mark.parametrize("word", ["info", "--help"])
def test_a_full_disk_costs_one_line(word):
    with open("/dev/full", "w") as full:
        assert command([word], stdout=full) == (2, "nancheck: [Errno 28] No space left on device\n")


@needs_full_device
def test_so_does_one_under_a_picture(capsys):
    Path("full.pdf").symlink_to("/dev/full")
    assert main(["plot", str(SAMPLES / "history-1.json"), "-o", "full.pdf"]) == 2
    assert capsys.readouterr().err == "nancheck plot: [Errno 28] No space left on device\n"


def test_no_standard_output_at_all(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert main(["show", str(SAMPLES / "incident-1")]) == 0


def test_the_underflow_debugger_stops_though_it_cannot_print(monkeypatch):
    with open(os.devnull) as unwritable:
        monkeypatch.setattr(sys, "stdout", unwritable)
        DebugUnderflowOverflow(model := nn.Linear(4, 4))
        with pytest.raises(ValueError, match="inf/nan detected"):
            model(torch.full((2, 4), NAN))
