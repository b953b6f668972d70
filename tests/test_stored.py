"""What a release stored opens, whole, in this one. stored.py wrote the samples."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import stored
import torch

import nancheck
from nancheck._cli import main

pytestmark = pytest.mark.parametrize("release", ["0.1.0"])

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def objects(release):
    return pickle.loads((SAMPLES / release / "objects.pickle").read_bytes())


@pytest.mark.parametrize("sign", stored.SIGNS)
def test_a_folder_is_shown_and_replays_to_the_same_incident(release, sign, capsys):
    folder = SAMPLES / release / sign.lower()
    assert main(["show", str(folder)]) == 0
    assert capsys.readouterr().out == (folder / "report.txt").read_text()
    saved = json.loads((folder / "incident.json").read_text())["incident"]
    again = nancheck.replay(folder, stored.Model())
    for field in ("step", "phase", "module", "tensor", "op", "rank"):
        assert getattr(again, field) == saved[field]


def test_a_history_is_plotted(release):
    assert main(["plot", str(SAMPLES / release / "state/history.json")]) == 0
    assert Path("nancheck.png").stat().st_size


def test_incidents_and_errors(release, objects):
    report = (SAMPLES / release / "loss/report.txt").read_text().strip()
    incident, error, detected = (objects[key] for key in ("incident", "error", "debugger's error"))
    assert (incident.op, str(incident)) == ("log", report)
    assert isinstance(error, nancheck.NonFiniteError) and str(error.incident) == report
    assert detected.incident.phase == "input" and "inf/nan detected" in str(detected)


def test_scalers_go_on_from_where_they_were(objects):
    loaded = nancheck.GradScaler("cpu")
    loaded.load_state_dict(objects["scaler state"])
    assert objects["scaler"].min_scale == 0.5
    for scaler in (objects["scaler"], loaded):
        assert scaler.get_scale() == 8
        stored.train(stored.Model(), 2, scaler)
        scaler.update()
        assert scaler.skipped and scaler.get_scale() == 4


def test_a_model_stays_in_float32(objects):
    layer = objects["kept"]
    with torch.autocast("cpu", torch.float16):
        types = [part(torch.ones(1, 2)).dtype for part in (layer.linear1, layer.linear2)]
    assert types == [torch.float32, torch.float16]


def test_a_debugged_model_still_detects(objects, capsys):
    with pytest.raises(ValueError, match="inf/nan detected"):
        objects["debugged"](torch.full((2,), torch.inf))
    assert "Last 2 forward frames" in capsys.readouterr().out


@pytest.mark.parametrize("trainer", ["lightning", "transformers"])
def test_a_callback_keeps_its_options(objects, trainer):
    callback, model = copy.deepcopy(objects[trainer]), stored.Model()
    assert callback.monitor is None
    callback._supervisor.open(model, (), None, lambda: 7)
    stored.fail("GRADIENT", model)
    assert [incident.step for incident in callback.monitor.incidents] == [7]
    assert model.weight.isfinite().all()
